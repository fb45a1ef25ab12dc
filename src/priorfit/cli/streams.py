"""The input and output streams of a command: files, pipes, standard output and figure files."""

import errno
import os
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, TextIO

from priorfit.cli.messages import STDIN_DESCRIPTOR, STDOUT_DESCRIPTOR, UsageError
from priorfit.files import open_atomic_output, wrap_output

if TYPE_CHECKING:
    from matplotlib.figure import Figure

#: The path that denotes standard input or standard output.
STANDARD_STREAM = "-"

# Their default file systems ignore case, so two new paths that differ in case are one file.
_CASE_INSENSITIVE_PLATFORMS = ("darwin", "win32")
_FIGURE_FORMATS = ("png", "svg", "pdf")
# The resolution of PNG figures, in dots per inch.
_FIGURE_DPI = 150


def resolve_input(path: str) -> str | BinaryIO:
    """Return standard input if `path` denotes it, and otherwise `path`."""
    return _get_binary_stream(sys.stdin, "standard input") if path == STANDARD_STREAM else path


def read_input(path: str) -> bytes:
    """Read all of a file or pipe. Polars might interpret the path as a glob pattern."""
    source = resolve_input(path)
    return Path(source).read_bytes() if isinstance(source, str) else source.read()


def open_output(path: str) -> AbstractContextManager[BinaryIO]:
    """Open standard output, or a temporary file that replaces `path` if the block succeeds."""
    if path == STANDARD_STREAM:
        stream = _get_binary_stream(sys.stdout, "standard output")
        return nullcontext(
            wrap_output(lambda: stream, "standard output", is_terminal=stream.isatty())
        )
    if Path(path).exists() and not os.access(path, os.W_OK):
        raise _build_os_error(errno.EACCES, path)
    if path.endswith(os.sep):
        raise _build_os_error(errno.EISDIR, path)
    return open_atomic_output(path)


def print_lines(*lines: str) -> None:
    """Write `lines` to standard output in UTF-8."""
    with open_output(STANDARD_STREAM) as output:
        output.write("".join(f"{line}\n" for line in lines).encode())


@contextmanager
def open_figure(path: str | None, size_inches: tuple[float, float]) -> Iterator["Figure | None"]:
    """Yield a figure that is saved to `path` if the block succeeds, or None if `path` is None.

    The path is validated and opened on entry, so that an error precedes the computation.
    """
    if path is None:
        yield None
        return
    format = Path(path).suffix[1:].lower()
    if format not in _FIGURE_FORMATS:
        raise UsageError(f"a plot's name must end in .png, .svg or .pdf, but it is {path!r}")
    with open_output(path) as output:
        from matplotlib.figure import Figure

        figure, buffer = Figure(size_inches, dpi=_FIGURE_DPI, layout="constrained"), BytesIO()
        yield figure
        figure.savefig(buffer, format=format)
        output.write(buffer.getvalue())


def validate_distinct_paths(
    input_path: str, output_path: str, paths_by_option: Mapping[str, str | None]
) -> None:
    """Raise UsageError if a path in `paths_by_option` is the same file as any other path.

    The output may be the same file as the input.
    """
    identities = {
        "the input": _get_file_identity(input_path, STDIN_DESCRIPTOR),
        "the output": _get_file_identity(output_path, STDOUT_DESCRIPTOR),
    }
    for option, path in paths_by_option.items():
        identity = None if path is None else _get_file_identity(path, STDOUT_DESCRIPTOR)
        for role, other_identity in identities.items():
            if identity is not None and identity == other_identity:
                raise UsageError(f"{option} and {role} are the same file, {path}")
        identities[option] = identity


def is_same_file(input_path: str, output_path: str) -> bool:
    """Test whether the output replaces the input."""
    input_identity = _get_file_identity(input_path, STDIN_DESCRIPTOR)
    return (
        output_path != STANDARD_STREAM
        and input_identity is not None
        and input_identity == _get_file_identity(output_path, STDOUT_DESCRIPTOR)
    )


def _get_file_identity(path: str, descriptor: int) -> object:
    """Return a key that is equal for all paths to one file, or None for a device like /dev/null."""
    try:
        status = os.fstat(descriptor) if path == STANDARD_STREAM else Path(path).stat()
    except OSError:
        real_path = os.path.realpath(path)
        return real_path.casefold() if sys.platform in _CASE_INSENSITIVE_PLATFORMS else real_path
    return None if stat.S_ISCHR(status.st_mode) else (status.st_dev, status.st_ino)


def _get_binary_stream(stream: TextIO | None, name: str) -> BinaryIO:
    if stream is None:
        raise _build_os_error(errno.EBADF, name)
    return stream.buffer


def _build_os_error(error_number: int, file_name: str) -> OSError:
    return OSError(error_number, os.strerror(error_number), file_name)
