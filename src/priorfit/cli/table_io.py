"""Table input and output for the commands that read a table and write it back."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from priorfit.cli.messages import UsageError, suppress_native_stderr
from priorfit.cli.streams import STANDARD_STREAM, is_same_file
from priorfit.errors import InputError
from priorfit.parallel import ProgressBar
from priorfit.tables import (
    Format,
    Table,
    TableSource,
    WriteOptions,
    encode_batches,
    format_count,
    quote_value,
    select_output_format,
)


@contextmanager
def open_batches(
    source: TableSource, progress: ProgressBar | None = None
) -> Iterator[Iterator[Table]]:
    """Start one pass over `source`, advancing `progress` by the number of bytes read."""

    def track_batches(batches: Iterator[Table]) -> Iterator[Table]:
        reported_bytes = 0
        while True:
            with suppress_native_stderr():
                batch = next(batches, None)
            if batch is None:
                return
            if progress is not None:
                progress.advance(source.bytes_read - reported_bytes)
                reported_bytes = source.bytes_read
            yield batch

    with source.open_batches() as batches:
        yield track_batches(batches)


def register_distinct_column(table: Table, name: str, names_by_index: dict[int, str]) -> None:
    """Add the column `name` to `names_by_index`, or raise if it is there under another name."""
    if (first := names_by_index.setdefault(table.find_column_index(name), name)) != name:
        raise InputError(
            f"{quote_value(first)} and {quote_value(name)} are one column: name it once"
        )


def validate_in_place_output(table: Table, input_path: str, output_path: str) -> None:
    """Raise UsageError if the output would replace the input and lose part of its content."""
    is_replaceable = table.format.is_text or table.format is Format.PARQUET
    if not is_replaceable and is_same_file(input_path, output_path):
        raise UsageError(
            f"{input_path} cannot be replaced, since only text and Parquet files are rewritten in "
            "place: name another file with -o"
        )


def encode_output(
    batches: Iterable[Table], input_path: str, output_path: str, *, include_header: bool = True
) -> Generator[tuple[bytes, int], None, None]:
    """Encode `batches` for `output_path`, and yield blocks of bytes with their row counts."""
    remaining_batches = iter(batches)
    first_batch = next(remaining_batches)
    if output_path == STANDARD_STREAM:
        # Other programs in a pipeline would read a byte order mark as part of the first name.
        layout = replace(first_batch.layout, has_byte_order_mark=False)
        first_batch = replace(first_batch, layout=layout)
    yield from encode_batches(
        itertools.chain([first_batch], remaining_batches),
        select_output_format(first_batch, input_path, output_path),
        WriteOptions(include_header, include_title_lines=is_same_file(input_path, output_path)),
        output_path,
    )


def describe_detected_layout(table: Table) -> Iterator[str]:
    """Yield a note for each detected property of the input that the user might not expect.

    For a long input, `table` is the last batch.
    """
    layout = table.layout
    if layout.sheet is not None:
        yield f"read sheet {quote_value(layout.sheet)}"
    yield from layout.notes
    if any(line.strip() for line in layout.title_lines):
        unit = "line" if layout.sheet is None else "row"
        yield f"the table begins at {unit} {len(layout.title_lines) + 1} (see --skip)"
    if layout.has_row_names:
        yield "the header is one cell short, so the first column is taken as row names"
    if layout.number_format.decimal_mark == "," and not layout.number_format.is_explicit:
        yield "numbers have a decimal comma (see --decimal)"
    if layout.is_aligned:
        yield "consecutive spaces are one separator"
    if footer_lines := [line for line in table.footer_lines if line.strip(layout.separator + " ")]:
        yield (
            f"skipped {format_count(len(footer_lines), 'line')} of notes below the table, "
            f"starting with {quote_value(footer_lines[0])}"
        )
    if table.dropped_row_count:
        yield f"dropped {format_count(table.dropped_row_count, 'row')} of empty cells"
