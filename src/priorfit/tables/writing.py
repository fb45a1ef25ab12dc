"""Selection of the output format, and encoding of tables in any format."""

import io
import itertools
from collections.abc import Generator, Iterable
from contextlib import closing

from priorfit.tables.formats import FORMAT_HANDLERS, get_extension_format, get_output_format
from priorfit.tables.formats.compression import is_gzip, open_compressor
from priorfit.tables.options import WriteOptions
from priorfit.tables.table import Format, Table

_DEFAULT_OPTIONS = WriteOptions()


def select_output_format(table: Table, input_name: str, output_name: str) -> Format:
    """Select the format in which to write `table`, from the input and output file names."""
    requested_format = get_output_format(output_name)
    if table.format.is_text and (
        requested_format is None
        or (requested_format.is_text and requested_format is get_extension_format(input_name))
    ):
        return table.format
    keeps_parquet = table.format is Format.PARQUET and not is_gzip(output_name)
    return requested_format or (Format.PARQUET if keeps_parquet else Format.CSV)


def validate_writable(table: Table, format: Format, preceding_row_count: int = 0) -> None:
    """Raise InputError if `format` cannot hold `table` after `preceding_row_count` other rows."""
    FORMAT_HANDLERS[format].validate_batch(table, format, preceding_row_count)


def encode_batches(
    batches: Iterable[Table],
    format: Format,
    options: WriteOptions = _DEFAULT_OPTIONS,
    file_name: str = "",
) -> Generator[tuple[bytes, int], None, None]:
    """Encode one or more batches as one file, and yield its blocks with their row counts.

    The extension of `file_name` selects the compression. The caller writes the blocks, because
    Polars would replace the error for a closed pipe or a full disk with its own.
    """
    remaining_batches = iter(batches)
    first_batch = next(remaining_batches)
    validate_writable(first_batch, format)
    write_batches = FORMAT_HANDLERS[format].write_batches
    assert write_batches is not None, "validation rejects a read-only format"
    buffer = io.BytesIO()

    def pop_bytes() -> bytes:
        block = buffer.getvalue()
        buffer.seek(0)
        buffer.truncate()
        return block

    with open_compressor(buffer, file_name) as stream:
        row_counts = write_batches(
            itertools.chain([first_batch], remaining_batches), stream, format, options
        )
        with closing(row_counts):
            for row_count in row_counts:
                yield pop_bytes(), row_count
    yield pop_bytes(), 0
