"""JSON Lines, and the code that all formats with typed columns share."""

import codecs
import io
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import polars as pl

from priorfit.errors import InputError
from priorfit.tables import limits
from priorfit.tables.formats.compression import read_decompressed_blocks
from priorfit.tables.header import SAMPLE_ROW_COUNT, find_column_indices
from priorfit.tables.number_format import detect_number_format
from priorfit.tables.options import ReadOptions
from priorfit.tables.table import Format, Layout, Table, rename_columns_by_index

#: Bytes and cells of a file that is read into memory at once. Each bounds its data to about 1 GB.
MAX_IN_MEMORY_BYTES = 1024 * limits.MIB
MAX_IN_MEMORY_CELLS = 100_000_000

#: An optional byte order mark, and an object up to its first key.
JSON_LINES_SIGNATURE = re.compile(rb'(\xef\xbb\xbf)?\s*\{[ \t]*"([^"\\\n]|\\.)*"[ \t]*:')
# Python's json module writes these constants, which are not JSON. Infinities become strings,
# which are parsed as numbers later. The pattern matches strings in order to skip them.
_JSON_CONSTANTS = {b"NaN": b"null", b"Infinity": b'"inf"', b"-Infinity": b'"-inf"'}
_JSON_STRING_OR_CONSTANT = re.compile(rb'"(?:[^"\\\n]|\\.)*+"|NaN|-?Infinity')


def read_json_lines(
    stream: BinaryIO, extension_format: Format | None, options: ReadOptions, batch_bytes: int
) -> Iterator[Table]:
    """Yield JSON Lines as one batch, with a column for each key that any line has."""
    validate_file_size(stream, Format.JSON_LINES)
    buffer = io.BytesIO()
    for block in read_decompressed_blocks(stream, batch_bytes):
        buffer.write(block)
        _validate_byte_count(buffer.tell(), Format.JSON_LINES)
    content = buffer.getvalue().removeprefix(codecs.BOM_UTF8)
    if any(constant in content for constant in _JSON_CONSTANTS):
        content = _JSON_STRING_OR_CONSTANT.sub(
            lambda match: _JSON_CONSTANTS.get(match[0], match[0]), content
        )
    # With many distinct keys the table is much larger than the file.
    schema = pl.scan_ndjson(content, infer_schema_length=None).collect_schema()
    validate_cell_count(content.count(b"\n") * len(schema), Format.JSON_LINES)
    yield build_table(pl.read_ndjson(content, schema=schema), Format.JSON_LINES, options)


def build_table(cells: pl.DataFrame, format: Format, options: ReadOptions) -> Table:
    """Build the only batch of a file from `cells`, whose column names become the header."""
    header = tuple(cells.columns)
    layout = detect_layout(header, cells, format, options)
    return Table(header, rename_columns_by_index(cells), layout)


def detect_layout(
    header: Sequence[str], columns: Iterable[pl.Series], format: Format, options: ReadOptions
) -> Layout:
    """Detect the decimal mark of numbers that are stored as strings, from the first rows."""
    if not header:
        raise InputError("the input has no columns")
    number_format = detect_number_format(
        [column.head(SAMPLE_ROW_COUNT) if column.dtype == pl.String else () for column in columns],
        find_column_indices(options.numeric_columns, header),
        options.decimal,
    )
    return Layout(format, number_format=number_format)


def validate_file_size(stream: BinaryIO, format: Format) -> None:
    """Raise InputError if `stream` is too large to read into memory at once, and rewind it."""
    _validate_byte_count(stream.seek(0, os.SEEK_END), format)
    stream.seek(0)


def validate_cell_count(cell_count: int, format: Format) -> None:
    """Raise InputError if `cell_count` exceeds `MAX_IN_MEMORY_CELLS`."""
    if cell_count > MAX_IN_MEMORY_CELLS:
        raise _build_size_error(f"{MAX_IN_MEMORY_CELLS:,} cells", format)


def _validate_byte_count(byte_count: int, format: Format) -> None:
    if byte_count > MAX_IN_MEMORY_BYTES:
        raise _build_size_error(f"{MAX_IN_MEMORY_BYTES // limits.MIB:,} MiB", format)


def _build_size_error(limit: str, format: Format) -> InputError:
    return InputError(
        f"this {format.value} file must be read into memory at once, and exceeds the limit of "
        f"{limit}: convert it to CSV, which is read in batches"
    )
