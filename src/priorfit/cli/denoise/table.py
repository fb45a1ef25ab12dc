"""Tables, read as one signal per column or as a single image."""

import itertools
from dataclasses import replace

import numpy as np
import polars as pl

from priorfit.cli.denoise.document import Document, FileType, NamedArray
from priorfit.cli.denoise.request import DenoiseRequest
from priorfit.cli.messages import UsageError
from priorfit.cli.table_io import describe_detected_layout, encode_output, validate_in_place_output
from priorfit.denoise.inputs import MAX_MAGNITUDE, Array
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.tables import (
    Column,
    Format,
    Layout,
    NumberParser,
    Table,
    format_list,
    is_missing_text,
    is_numeric_text,
    parse_table,
    quote_value,
)

# The numbers of column names, and of consecutive integer labels, that an error message lists.
_MAX_LISTED_COLUMNS = 8
_MAX_LISTED_INTEGER_LABELS = 4


def read_document(content: bytes, request: DenoiseRequest) -> Document:
    """Parse a table as the columns in --column, or with --matrix as one image."""
    options = request.reading.build_read_options(request.column, keep_empty_rows=True)
    table = parse_table(content, request.file, options)
    validate_in_place_output(table, request.file, request.output)
    has_header = _has_header(table, request)
    if not has_header:
        table = _move_header_into_rows(table)
    if not len(table):
        raise InputError("the table has a header but no rows")
    # A single row of numbers is one signal.
    is_matrix = request.matrix or (not has_header and len(table) == 1 and not request.column)
    names = table.names
    if is_matrix and has_header and not names[0]:
        raise InputError("the first column has no name, so it seems to label the rows: remove it")
    indices = list(range(len(names))) if is_matrix else _select_columns(table, request, has_header)
    parsers = {index: NumberParser(options) for index in indices}
    columns = [_parse_signal(table.get_column_at(i), parsers[i], has_header) for i in indices]
    if is_matrix:
        arrays = [NamedArray("table", np.column_stack(columns))]
    else:
        labels = [quote_value(names[index]) if has_header else names[index] for index in indices]
        arrays = [
            NamedArray(f"column {label}", values)
            for label, values in zip(labels, columns, strict=True)
        ]

    def encode_with_values(new_values: list[Array]) -> bytes:
        cells = table.cells.get_columns()
        for index, values in zip(
            indices, new_values[0].T if is_matrix else new_values, strict=True
        ):
            cells[index] = pl.Series(cells[index].name, values, nan_to_null=True)
        return _encode_table(replace(table, cells=pl.DataFrame(cells)), request, has_header)

    notes = [f"Note: {note}." for note in describe_detected_layout(table)]
    conversions = (note for i in indices for note in parsers[i].describe_conversions(names[i]))
    notes += [f"Note: {note}." for note in itertools.islice(conversions, _MAX_LISTED_COLUMNS)]
    if table.layout.workbook and request.output.lower().endswith(".xlsx"):
        notes.append("Any formulas in the sheet are replaced by their values before denoising.")
    if not has_header and request.header is None:
        notes.append("The first line is taken as data, since it holds only numbers (see --header).")
    return Document(FileType.TABLE, arrays, encode_with_values, notes)


def encode_array(values: Array, template: NamedArray, request: DenoiseRequest) -> bytes:
    """Encode a signal or a grey image as a table without a header."""
    matrix = values.astype(values.dtype.newbyteorder("="), copy=False).reshape(len(values), -1)
    cells = pl.DataFrame(matrix, orient="row", nan_to_null=True)
    table = Table(_build_numbered_header(cells.width), cells, Layout(Format.CSV))
    return _encode_table(table, request, has_header=False)


def _encode_table(table: Table, request: DenoiseRequest, has_header: bool) -> bytes:
    blocks = encode_output([table], request.file, request.output, include_header=has_header)
    return b"".join(block for block, _ in blocks)


def _has_header(table: Table, request: DenoiseRequest) -> bool:
    if table.format.is_typed:
        request.reject_options(["header"], "is for text files and workbooks")
        return True
    if request.header is not None:
        return request.header
    names = table.names
    if not all(map(is_numeric_text, names)):
        return True
    labels = names[1:] if names[0] == "" else names
    if len(names) > 1 and labels == [str(index) for index in range(len(labels))]:
        raise InputError(
            f"the first line, {format_list(names, _MAX_LISTED_INTEGER_LABELS)}, may be pandas' "
            "column labels or data: give --header or --no-header"
        )
    # Names such as NA and None also denote missing numbers.
    return all(map(is_missing_text, names)) and len(names) > 1 and any(names)


def _move_header_into_rows(table: Table) -> Table:
    """Return a table whose first row is the old header, and whose columns are named 1, 2, ..."""
    first_row = pl.DataFrame([table.header], table.cells.schema, orient="row")
    header = _build_numbered_header(first_row.width)
    return replace(table, header=header, cells=first_row.vstack(table.cells))


def _build_numbered_header(column_count: int) -> tuple[str, ...]:
    return tuple(str(number) for number in range(1, column_count + 1))


def _select_columns(table: Table, request: DenoiseRequest, has_header: bool) -> list[int]:
    """Return the indices of the columns in --column, or of the table's only column."""
    names = table.names
    if not request.column and len(names) > 1:
        choices = format_list(names, _MAX_LISTED_COLUMNS) if has_header else f"1 to {len(names)}"
        raise UsageError(
            f"the table has {len(names):,} columns: choose a signal with --column ({choices}), "
            "or take them all as an image with --matrix"
        )
    for name in request.column:
        if not table.has_column(name) and not has_header:
            raise InputError(
                f"there is no column {quote_value(name)}: the first line is taken as data, so "
                f"give a number from 1 to {len(names)}, or --header if that line holds names"
            )
        if not table.has_column(name) and name.isdecimal():
            raise InputError(
                f"there is no column {quote_value(name)}: the header has "
                f"{format_list(names, _MAX_LISTED_COLUMNS)}; if that line is data, give --no-header"
            )
    return list(dict.fromkeys(map(table.find_column_index, request.column))) or [0]


def _parse_signal(column: Column, parser: NumberParser, has_header: bool) -> Floats:
    try:
        values = column.parse_numbers(parser)
        if (is_too_large := np.abs(values) > MAX_MAGNITUDE).any():
            requirement = f"must be finite and at most {MAX_MAGNITUDE:g}"
            raise column.build_cell_error(int(is_too_large.argmax()), requirement)
    except InputError as error:
        if has_header:
            raise
        raise InputError(str(error).replace(", below the header", "")) from None
    if len(values) > 1 and np.isnan(values).all():
        raise InputError(f"column {quote_value(column.name)} holds no number")
    return values
