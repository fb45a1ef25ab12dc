"""Excel workbooks (.xlsx), read and written with openpyxl, which is imported on first use.

Each cell is read as its text. A table from a workbook is written into a copy of that workbook (see
`excel_xml`), and any other table to a new one.
"""

import datetime
import io
import itertools
import os
import re
import warnings
import zipfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from typing import Any, BinaryIO

import polars as pl

from priorfit.errors import InputError, format_missing_extra
from priorfit.tables import limits
from priorfit.tables.formats.excel_xml import (
    SheetStructure,
    copy_workbook,
    escape_text,
    unescape_text,
)
from priorfit.tables.header import (
    SAMPLE_ROW_COUNT,
    HeaderMatch,
    detect_header,
    find_column_indices,
    find_unique_index,
)
from priorfit.tables.messages import MAX_LISTED_NAMES, format_list, quote_value, summarise_error
from priorfit.tables.notation import MISSING_VALUE_TOKENS
from priorfit.tables.number_format import detect_number_format
from priorfit.tables.options import ReadOptions, WriteOptions
from priorfit.tables.table import (
    STRING_DTYPES,
    CorruptFileError,
    Format,
    Layout,
    Table,
    WorkbookSource,
    concatenate_batches,
    should_drop_empty_rows,
    validate_scalar_columns,
)

#: A workbook is a ZIP archive.
SIGNATURE = re.compile(b"PK\x03\x04")

# The significant digits that Excel keeps, and the range of years in its dates.
_MAX_EXACT_DIGITS = 15
_MIN_YEAR, _MAX_YEAR = 1900, 9999
# Excel's serial number for 29 February 1900, a date that did not exist.
_FICTITIOUS_LEAP_DAY = 60

_ZERO_PADDED_FORMAT = re.compile("0{2,30}")
# Numbers that Excel displays unchanged. It would show a longer integer as 1.23E+11.
_LOSSLESS_NUMBER_TEMPLATE = (
    r"^-?(0|[1-9][0-9]{{0,10}})([{decimal_mark}](0|[0-9]*[1-9]))?([eE][-+][0-9]{{1,2}})?$"
)

_Row = list[str | None]


class _NumberText(str):
    """The digits of a cell that is stored as a number, and not as a string."""

    __slots__ = ()


def read_batches(
    stream: BinaryIO, extension_format: Format | None, options: ReadOptions, batch_bytes: int
) -> Iterator[Table]:
    """Yield one sheet as one batch: `options.sheet`, or else the only plausible sheet."""
    yield _read_sheet(stream, options)


def validate_batch(batch: Table, format: Format, preceding_row_count: int) -> None:
    """Raise InputError if a sheet cannot hold `batch`, or if openpyxl is not installed."""
    validate_scalar_columns(batch, format)
    _import_openpyxl()
    row_count, column_count = preceding_row_count + len(batch), batch.cells.width
    if source := batch.layout.workbook:
        column_count += source.free_column - 1 - len(source.columns)
    if row_count >= limits.MAX_SHEET_ROWS or column_count > limits.MAX_SHEET_COLUMNS:
        raise InputError(
            f"a sheet holds {limits.MAX_SHEET_ROWS:,} rows and {limits.MAX_SHEET_COLUMNS:,} "
            "columns at most: write CSV or Parquet"
        )
    max_length = limits.MAX_SHEET_CELL_LENGTH
    for index in range(batch.cells.width):
        column = batch.get_column_at(index)
        if column.cells.dtype in STRING_DTYPES:
            is_too_long = column.cells.cast(pl.String).str.len_chars() > max_length
            if is_too_long.any():
                raise column.build_cell_error(
                    is_too_long.arg_true()[0],
                    f"must fit the {max_length:,} characters of a sheet's cell",
                    "write CSV or Parquet",
                )


def write_batches(
    batches: Iterator[Table], stream: BinaryIO, format: Format, options: WriteOptions
) -> Generator[int, None, None]:
    """Write all `batches` to `stream` as one sheet, and yield the total row count."""
    table = concatenate_batches(list(batches))
    validate_batch(table, format, 0)
    if source := table.layout.workbook:
        stream.write(copy_workbook(table, source, include_header=options.include_header))
    else:
        stream.write(_build_workbook(table, options))
    yield len(table)


def _import_openpyxl() -> Any:
    try:
        import defusedxml  # noqa: F401
        import openpyxl
    except ImportError:
        raise InputError(format_missing_extra("a workbook", "excel")) from None
    return openpyxl


@contextmanager
def _open_reader(stream: BinaryIO) -> Iterator[Any]:
    """Open openpyxl's reader. Cells hold cached values, escaped text and dates as numbers."""
    _import_openpyxl()
    from defusedxml.ElementTree import iterparse
    from openpyxl.cell.text import Text
    from openpyxl.reader.excel import ExcelReader
    from openpyxl.xml.constants import SHARED_STRINGS

    def read_escaped_strings() -> None:
        # openpyxl deletes each "x005F_", after which a literal looks like an escape sequence.
        if part := reader.package.find(SHARED_STRINGS):
            with reader.archive.open(part.PartName[1:]) as source:
                for _, element in iterparse(source):
                    if element.tag.endswith("}si"):
                        reader.shared_strings.append(Text.from_tree(element).content)
                        element.clear()

    try:
        _validate_archive(stream)
        with warnings.catch_warnings():
            # The warnings concern styles, charts and data validation, none of which is read.
            warnings.filterwarnings("ignore", module="openpyxl")
            reader = ExcelReader(stream, read_only=True, data_only=True, keep_links=False)
            reader.read_strings = read_escaped_strings
            reader.read()
            # openpyxl would replace a number that is not a valid date with #VALUE!.
            reader.wb._date_formats = set()
            with closing(reader.wb):
                yield reader
    except (InputError, MemoryError):
        raise
    # Sheets are parsed lazily, and openpyxl has no exception type for a corrupt file.
    except Exception as error:
        raise CorruptFileError(summarise_error(error)) from None


def _validate_archive(stream: BinaryIO) -> None:
    with zipfile.ZipFile(stream) as archive:
        members = archive.infolist()
    if not any(
        member.filename.startswith("xl/") and member.filename.endswith(".xml") for member in members
    ):
        raise InputError(
            "the input is a ZIP archive, but not an .xlsx workbook: extract it, or save it as CSV"
        )
    # The zipfile module stops at a member's declared size, so an understated size is harmless.
    total_bytes = sum(member.file_size for member in members)
    is_bomb = limits.is_decompression_bomb(stream.seek(0, os.SEEK_END), total_bytes)
    if total_bytes > limits.MAX_WORKBOOK_BYTES or is_bomb:
        raise InputError(
            f"the workbook decompresses to {total_bytes // limits.MIB:,} MiB; the limit is "
            f"{limits.MAX_WORKBOOK_BYTES // limits.MIB:,} MiB, and {limits.MAX_COMPRESSION_RATIO} "
            "times its size: save the sheet as CSV"
        )


def _iterate_rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    # A sheet's declared dimensions are often wrong, and openpyxl would truncate or pad to them.
    sheet.reset_dimensions()
    cell_count = 0
    for row_count, row in enumerate(sheet.iter_rows(), 1):
        cell_count += len(row)
        _validate_sheet_size(sheet, row_count, cell_count)
        yield row


def _validate_sheet_size(sheet: Any, row_count: int, cell_count: int) -> None:
    if row_count > limits.MAX_SHEET_ROWS or cell_count > limits.MAX_SHEET_CELLS:
        raise InputError(
            f"sheet {quote_value(sheet.title)} exceeds the limit of {limits.MAX_SHEET_ROWS:,} rows "
            f"and {limits.MAX_SHEET_CELLS:,} cells: save it as CSV"
        )


def _read_sheet(stream: BinaryIO, options: ReadOptions) -> Table:
    with _open_reader(stream) as reader:
        sheet = _select_sheet(reader.wb, options)
        header = _detect_sheet_header(sheet, options)
        if header is None:
            raise InputError(f"sheet {quote_value(sheet.title)} is empty")
        rows = _read_rows(sheet)
        part_paths = sheet._worksheet_path, reader.parser.workbook_part_name
        structure = SheetStructure(reader.archive, *part_paths)
        if structure.uncomputed_address is not None:
            raise InputError(
                f"cell {structure.uncomputed_address} of sheet {quote_value(sheet.title)} has a "
                "formula that was never computed: open the workbook in a spreadsheet program, "
                "recalculate it and save it"
            )
        hidden_sheets = [
            other.title for other in reader.wb.worksheets if other.sheet_state != "visible"
        ]
        start_row = header.row_index
        _fill_merged_ranges(rows, start_row, structure.merged_ranges)

    columns = list(itertools.zip_longest(*rows[start_row:]))
    start_column = next(
        index for index, column in enumerate(columns) if any(cell is not None for cell in column)
    )
    sheet_columns = range(start_column + 1, len(columns) + 1)
    columns = columns[start_column:]
    names = [column[0] or "" for column in columns]
    # Only numbers that were entered as strings can reveal a decimal comma.
    string_samples = [
        list(itertools.islice((cell for cell in column[1:] if type(cell) is str), SAMPLE_ROW_COUNT))
        for column in columns
    ]
    number_format = detect_number_format(
        string_samples, find_column_indices(options.numeric_columns, names), options.decimal
    )
    mark = number_format.decimal_mark
    cells = pl.DataFrame(
        pl.Series(
            f"column_{index}",
            [cell.replace(".", mark) if type(cell) is _NumberText else cell for cell in column],
            pl.String,
        )
        for index, column in enumerate(columns)
    )
    merged_columns = [bounds[2] for bounds in structure.merged_ranges if bounds[3] > start_row]
    free_column = max(sheet_columns[-1], structure.last_formula_column, *merged_columns) + 1
    sheet_rows = range(start_row + 1, len(rows) + 1)
    notes = list(_describe_hidden_cells(structure, sheet_rows, sheet_columns, names))
    if hidden_sheets:
        sheet_list = format_list(hidden_sheets, MAX_LISTED_NAMES)
        notes.append(f"an .xlsx output keeps the hidden sheets: {sheet_list}")
    stream.seek(0)
    layout = Layout(
        Format.WORKBOOK,
        number_format=number_format,
        title_lines=tuple(" ".join(filter(None, row)) for row in rows[:start_row]),
        drops_empty_rows=should_drop_empty_rows(names, options),
        sheet=sheet.title,
        notes=tuple(notes),
        workbook=WorkbookSource(stream.read(), *part_paths, sheet_columns, free_column),
    )
    table = Table(cells.row(0), cells.slice(1), layout, sheet_rows=pl.Series(sheet_rows))
    return table.drop_empty_rows()


def _fill_merged_ranges(
    rows: list[_Row], header_index: int, ranges: Iterable[tuple[int, int, int, int]]
) -> None:
    """Copy the value of each merged range to its other cells, where it applies to them."""
    names = rows[header_index]
    numeric_indices = {
        index
        for row in rows[header_index + 1 : header_index + SAMPLE_ROW_COUNT]
        for index, cell in enumerate(row)
        if type(cell) is _NumberText
    }
    for first_column, first_row, last_column, last_row in ranges:
        first_cells = rows[first_row - 1] if first_row <= len(rows) else []
        if len(first_cells) < first_column or (value := first_cells[first_column - 1]) is None:
            continue
        indices = [first_column - 1]
        if first_row - 1 <= header_index:
            # A name must neither become a duplicate nor extend into the data.
            target_rows = [names] if header_index < last_row else []
        else:
            target_rows = rows[first_row - 1 : last_row]
            # A footnote that spans the table is not a value of its numeric columns.
            indices += [
                index
                for index in range(first_column, min(last_column, len(names)))
                if names[index] and (type(value) is _NumberText or index not in numeric_indices)
            ]
        for row in target_rows:
            row.extend([None] * (indices[-1] + 1 - len(row)))
            for index in indices:
                row[index] = value


def _describe_hidden_cells(
    structure: SheetStructure, rows: range, columns: range, names: list[str]
) -> Iterator[str]:
    """Yield notes that name the hidden rows and columns of the table."""
    hidden_names = [
        name
        for column, name in zip(columns, names, strict=True)
        if any(column in hidden for hidden in structure.hidden_columns)
    ]
    if hidden_names:
        yield f"hidden columns are included: {format_list(hidden_names, MAX_LISTED_NAMES)}"
    if hidden_rows := [str(row) for row in structure.hidden_rows if row in rows]:
        row_list = format_list(hidden_rows, MAX_LISTED_NAMES).replace("'", "")
        yield f"hidden rows of the sheet are used as data: {row_list}"


def _select_sheet(workbook: Any, options: ReadOptions) -> Any:
    if options.sheet is not None:
        titles = [sheet.title for sheet in workbook.worksheets]
        index = find_unique_index(options.sheet, titles, "sheet", "the workbook")
        return workbook.worksheets[index]
    scores = {
        sheet.title: (header.match_count, sheet.sheet_state == "visible", header.has_data)
        for sheet in workbook.worksheets
        if (header := _detect_sheet_header(sheet, options))
    }
    if not scores:
        raise InputError("the workbook is empty")
    best_titles = [title for title, score in scores.items() if score == max(scores.values())]
    if len(best_titles) > 1:
        raise InputError(
            f"choose one of the sheets {format_list(best_titles, MAX_LISTED_NAMES)} with --sheet"
        )
    return workbook[best_titles[0]]


def _detect_sheet_header(sheet: Any, options: ReadOptions) -> HeaderMatch | None:
    """Find the header, with a row index that counts blank rows. Return None for an empty sheet."""
    # `islice` rejects an index that overflows a C integer.
    skip = min(options.skip or 0, limits.MAX_SHEET_ROWS)
    sample = itertools.islice(enumerate(_iterate_rows(sheet)), skip, skip + SAMPLE_ROW_COUNT)
    rows = {index: [_format_cell(cell) or "" for cell in row] for index, row in sample}
    rows = {index: row for index, row in rows.items() if "".join(row).strip()}
    if not rows:
        return None
    width = max(map(len, rows.values()))
    padded_rows = [row + [""] * (width - len(row)) for row in rows.values()]
    header = detect_header(
        padded_rows, options.numeric_columns, is_first_row=options.skip is not None
    )
    return replace(header, row_index=list(rows)[header.row_index])


def _read_rows(sheet: Any) -> list[_Row]:
    """Return the text of the cells, without the empty cells that end a row or the sheet."""
    rows: list[_Row] = []
    column_count = row_count = 0
    for row in _iterate_rows(sheet):
        cells = list(map(_format_cell, row))
        while cells and cells[-1] is None:
            cells.pop()
        rows.append(cells)
        if cells:
            column_count, row_count = max(column_count, len(cells)), len(rows)
            _validate_sheet_size(sheet, row_count, column_count * row_count)
    return rows[:row_count]


def _format_cell(cell: Any) -> str | None:
    """Return the text of an openpyxl cell."""
    value = cell.value
    if value is None:
        return None
    if isinstance(value, str):
        return unescape_text(value)
    if isinstance(value, bool):
        return str(value).upper()
    cell_format = cell.number_format
    if isinstance(value, int | float):
        value = _convert_serial_date(value, cell_format, cell.parent.parent.epoch)
    if isinstance(value, int | float):
        # Postcodes and identifiers are often integers that their format pads with zeros.
        is_padded = isinstance(value, int) and _ZERO_PADDED_FORMAT.fullmatch(cell_format)
        return _NumberText(repr(value).zfill(len(cell_format) if is_padded else 0))
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(value).total_seconds(), 60)
        text = f"{minutes // 60:.0f}:{minutes % 60:02.0f}:{seconds:06.3f}".removesuffix(".000")
        return "-" * (value.days < 0) + text
    has_hours = "h" in cell_format.lower()
    return str(value) if has_hours else str(value).removesuffix(" 00:00:00")


def _convert_serial_date(value: float, cell_format: str, epoch: datetime.datetime) -> Any:
    """Return the date, time or duration that Excel displays for `value`, or else `value`."""
    if cell_format == "General":
        return value
    from openpyxl.styles.numbers import is_date_format, is_timedelta_format
    from openpyxl.utils.datetime import WINDOWS_EPOCH, from_excel

    is_duration = is_timedelta_format(cell_format)
    is_invalid = value < 0 or (value // 1 == _FICTITIOUS_LEAP_DAY and epoch == WINDOWS_EPOCH)
    if is_duration or (is_date_format(cell_format) and not is_invalid):
        with suppress(OverflowError, ValueError):
            return from_excel(value, epoch, timedelta=is_duration)
    return value


def _build_workbook(table: Table, options: WriteOptions) -> bytes:
    """Encode `table` as a new workbook with one sheet."""
    openpyxl = _import_openpyxl()
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def build_cell(value: object) -> Any:
        if value is None:
            return None
        is_number = type(value) is _NumberText
        cell = openpyxl.cell.WriteOnlyCell(
            sheet, escape_text(value) if isinstance(value, str) else value
        )
        if isinstance(value, str):
            # By default openpyxl stores a string that starts with = as a formula. Numbers are
            # passed as their digits, since it would round a float from 17 digits to 16.
            cell.data_type = "n" if is_number else "s"
        return cell

    if options.include_header:
        sheet.freeze_panes = "A2"
        sheet.append(list(map(build_cell, table.header)))
    for row in zip(*(_iterate_values(table, column) for column in table.cells), strict=True):
        sheet.append(list(map(build_cell, row)))
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def _iterate_values(table: Table, column: pl.Series) -> Iterator[object]:
    """Yield the value for each cell of `column`, which is its text if Excel would change it."""
    dtype, text = column.dtype, column.cast(pl.String)
    values: Iterable[object] = (cell and _NumberText(cell.replace(",", ".")) for cell in text)
    if dtype == pl.String and table.format.is_text:
        # Text files have no types. A column becomes numeric only if no cell changes, as 007 would.
        decimal_mark = table.layout.number_format.decimal_mark
        is_typed = text.str.contains(_LOSSLESS_NUMBER_TEMPLATE.format(decimal_mark=decimal_mark))
        is_typed &= (is_typed | text.str.to_lowercase().is_in(MISSING_VALUE_TOKENS)).all()
    elif dtype.is_float():
        is_typed = column.is_finite()
    elif dtype.is_numeric():
        is_typed = text.str.count_matches("[0-9]") <= _MAX_EXACT_DIGITS
    elif dtype == pl.Date or (isinstance(dtype, pl.Datetime) and dtype.time_zone is None):
        is_typed = column.dt.year().is_between(_MIN_YEAR, _MAX_YEAR)
        values = column.zip_with(is_typed, column.clear(len(column)))
    else:
        is_typed, values = column.is_not_null(), column if dtype in (pl.Boolean, pl.Time) else text
    return (
        value if is_cell_typed else cell
        for value, is_cell_typed, cell in zip(values, is_typed, text, strict=True)
    )
