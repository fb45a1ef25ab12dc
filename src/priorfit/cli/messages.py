"""Text for the terminal: usage errors, tables, escaping, and control of standard error."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from io import StringIO
from pathlib import Path

from priorfit.errors import InputError

# Spaces before each column of a text table.
_COLUMN_GAP = 2
# A console width, in characters, that no table reaches, so that Rich never wraps a cell.
_UNLIMITED_WIDTH = 1 << 20
#: The file descriptors of the standard streams.
STDIN_DESCRIPTOR, STDOUT_DESCRIPTOR, STDERR_DESCRIPTOR = 0, 1, 2


class UsageError(InputError):
    """Options that are invalid whatever the content of the input."""


def escape_control_characters(text: str, keep: str = "") -> str:
    r"""Escape the non-printable characters of `text`, except those in `keep`.

    >>> print(escape_control_characters("é\x1b[2J\n"))
    é\x1b[2J\n
    """
    return "".join(
        char if char.isprintable() or char in keep else ascii(char)[1:-1] for char in text
    )


def print_to_stderr(*lines: str) -> None:
    """Write escaped `lines` to standard error. Rich would read the user's text as markup."""
    # If standard error is closed or fails, the failure cannot be reported either.
    if sys.stderr is not None:
        with suppress(OSError):
            sys.stderr.write("".join(f"{escape_control_characters(line)}\n" for line in lines))


def redirect_to_devnull(descriptor: int) -> None:
    """Discard all further output to a file descriptor."""
    with Path(os.devnull).open("wb") as devnull:
        os.dup2(devnull.fileno(), descriptor)


@contextmanager
def suppress_native_stderr() -> Iterator[None]:
    """Discard standard error. For corrupt Parquet, Polars prints a panic before it raises."""
    if sys.stderr is None:
        yield
        return
    saved_descriptor = os.dup(STDERR_DESCRIPTOR)
    try:
        redirect_to_devnull(STDERR_DESCRIPTOR)
        yield
    finally:
        os.dup2(saved_descriptor, STDERR_DESCRIPTOR)
        os.close(saved_descriptor)


def format_table(rows: Sequence[Sequence[str]]) -> list[str]:
    """Format `rows` as indented lines, the first column left-aligned and the rest right-aligned.

    The lines are plain text and are never wrapped, whatever the width of the terminal.

    >>> format_table([["rule", "risk"], ["[b]soft", "0.5"]])
    ['  rule     risk', '  [b]soft   0.5']
    """
    from rich.align import Align
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, show_header=False, padding=(0, 0, 0, _COLUMN_GAP))
    for first_cell, *other_cells in rows:
        # Text disables markup. Align keeps a cell's trailing spaces, which `justify` would strip.
        table.add_row(Text(first_cell), *(Align.right(Text(cell)) for cell in other_cells))
    console = Console(file=StringIO(), width=_UNLIMITED_WIDTH, legacy_windows=False)
    lines = console.render_lines(table, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
