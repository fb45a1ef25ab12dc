"""Atomic file replacement and temporary files."""

import errno
import functools
import io
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, cast

#: Temporary data of fewer bytes than this stays in memory, so that short runs need no disk.
MAX_IN_MEMORY_BYTES = 1 << 22
# Linux follows at most this many symbolic links in one path.
_MAX_SYMBOLIC_LINKS = 40


@contextmanager
def open_atomic_output(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a stream whose content atomically replaces `path` if the block raises no exception.

    An unwritable directory raises on entry, but the temporary file exists only from the first
    write, so a process that is killed earlier leaves nothing. A symbolic link still points to the
    file, which keeps its permissions and, where permitted, its owner and group. A device, a named
    pipe or an open descriptor such as /dev/stderr is written directly. Each OSError names `path`.
    """
    name = os.fspath(path)
    descriptor = _find_descriptor(Path(path))
    if descriptor is not None or (Path(path).exists() and not Path(path).is_file()):
        with report_path_in_errors(name):
            device = io.FileIO(name if descriptor is None else os.dup(descriptor), "w")
        with device:
            yield wrap_output(lambda: device, name, is_terminal=device.isatty())
        return
    target_path = Path(path).resolve()
    temporary_path = target_path.with_name(f".priorfit-{os.urandom(8).hex()}.tmp")
    with report_path_in_errors(name):
        temporary_path.touch(exist_ok=False)
        temporary_path.unlink()
    with ExitStack() as stack:
        stack.callback(temporary_path.unlink, missing_ok=True)

        @functools.cache
        def open_temporary_file() -> io.FileIO:
            file = stack.enter_context(io.FileIO(temporary_path, "x"))
            if target_path.exists():
                _copy_access_rights(target_path, temporary_path)
            return file

        yield wrap_output(open_temporary_file, name)
        with report_path_in_errors(name):
            with open_temporary_file() as file:
                os.fsync(file.fileno())
            temporary_path.replace(target_path)


def wrap_output(
    get_stream: Callable[[], BinaryIO], name: str, *, is_terminal: bool = False
) -> BinaryIO:
    """Return an unbuffered stream that writes to ``get_stream()`` and has `name` in its errors."""
    return cast(BinaryIO, _NamedOutput(get_stream, name, is_terminal))


class _NamedOutput(io.RawIOBase):
    def __init__(self, get_stream: Callable[[], BinaryIO], name: str, is_terminal: bool) -> None:
        self._get_stream, self._name, self._is_terminal = get_stream, name, is_terminal

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return self._is_terminal

    def write(self, content: Any) -> int:
        """Write all of `content` at once, so that a full disk raises before a file is replaced."""
        remaining = memoryview(content)
        with report_path_in_errors(self._name):
            stream = self._get_stream()
            try:
                while remaining:
                    remaining = remaining[stream.write(remaining) :]
                stream.flush()
            except OSError as error:
                # Windows reports a write to a closed pipe as an invalid argument.
                if sys.platform == "win32" and error.errno == errno.EINVAL:
                    raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
                raise
        return len(content)


@contextmanager
def report_path_in_errors(name: str) -> Iterator[None]:
    """Set the file name of an OSError to `name`."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


def _find_descriptor(path: Path) -> int | None:
    """Return the open descriptor that `path` denotes, as /dev/stderr denotes 2, or None."""
    for _ in range(_MAX_SYMBOLIC_LINKS):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _copy_access_rights(source_path: Path, destination_path: Path) -> None:
    """Copy the group, the owner, the mode and any access control list, as far as permitted."""
    status = source_path.stat()
    if hasattr(os, "chown"):
        # Any member of a group may assign it, but only root may assign the owner.
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with suppress(OSError):
                os.chown(destination_path, owner, group)
    shutil.copystat(source_path, destination_path)


@contextmanager
def spool_pipe(pipe: BinaryIO) -> Iterator[BinaryIO]:
    """Copy the content of `pipe` to a seekable stream.

    Content of `MAX_IN_MEMORY_BYTES` or more goes to an unlinked file, so no crash leaves it behind.
    """
    block = pipe.read(MAX_IN_MEMORY_BYTES)
    if len(block) < MAX_IN_MEMORY_BYTES:
        yield io.BytesIO(block)
        return
    with ExitStack() as stack:
        with report_temporary_directory_errors():
            file = stack.enter_context(tempfile.TemporaryFile())
        while block:
            with report_temporary_directory_errors():
                file.write(block)
                file.flush()
            block = pipe.read(MAX_IN_MEMORY_BYTES)
        yield file


@contextmanager
def report_temporary_directory_errors() -> Iterator[None]:
    """Name the temporary directory in an OSError, which would otherwise seem to be the output's."""
    try:
        yield
    except OSError as error:
        message = f"{error.strerror} for temporary files: set TMPDIR to another directory"
        raise OSError(error.errno, message, tempfile.gettempdir()) from None
