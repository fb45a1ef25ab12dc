"""A table or a batch of its rows in memory, with its columns and the layout of its file."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import NDArray

from priorfit.design.labels import MISSING_CODE, encode_labels
from priorfit.errors import InputError
from priorfit.tables import limits
from priorfit.tables.header import find_name_indices, find_unique_index, make_unique_names
from priorfit.tables.messages import ROW_NUMBERING_NOTE, quote_value
from priorfit.tables.number_format import NumberFormat
from priorfit.tables.number_parser import NumberParser
from priorfit.tables.options import ReadOptions

STRING_DTYPES = (pl.String, pl.Categorical, pl.Enum)


class Format(Enum):
    """A file format for tables. The value is its name in messages."""

    #: Cells separated by commas, semicolons or vertical bars.
    CSV = "CSV"
    TSV = "TSV"
    SPACE_SEPARATED = "space-separated text"
    PARQUET = "Parquet"
    WORKBOOK = "a workbook"
    FEATHER = "Feather"
    JSON_LINES = "JSON Lines"
    STATA = "Stata"
    SPSS = "SPSS"
    SAS = "SAS"

    @property
    def is_text(self) -> bool:
        """Whether the format is delimited text."""
        return self in (Format.CSV, Format.TSV, Format.SPACE_SEPARATED)

    @property
    def is_typed(self) -> bool:
        """Whether the file declares the name and type of each column."""
        return not self.is_text and self is not Format.WORKBOOK


class CorruptFileError(Exception):
    """A library failed to decode a file. `read_batches` converts it to an InputError."""


@dataclass(frozen=True)
class WorkbookSource:
    """The workbook from which a table was read, into a copy of which it is written."""

    content: bytes = field(repr=False)
    #: The paths of two parts within the archive.
    sheet_path: str
    workbook_path: str
    #: The sheet's columns that hold the table, and the first for appended ones, counting from 1.
    columns: range
    free_column: int


@dataclass(frozen=True)
class ArrowSource:
    """A PyArrow record batch or table as it was read, and the cells that were converted from it."""

    columns: Any
    cells: pl.DataFrame

    def has_column(self, index: int, cells: pl.Series) -> bool:
        """Test whether `cells` is the unchanged column at `index`. New values are floats."""
        return index < self.cells.width and (
            not cells.dtype.is_float()
            or cells.equals(self.cells.to_series(index), check_dtypes=True)
        )


@dataclass(frozen=True)
class Layout:
    """The properties of a file, apart from its header, that all its batches share."""

    format: Format
    separator: str = ","
    number_format: NumberFormat = field(default_factory=NumberFormat)
    #: The lines above the header.
    title_lines: tuple[str, ...] = ()
    #: Consecutive spaces are one separator.
    is_aligned: bool = False
    #: Blank lines separate the rows, so one does not start a footer.
    is_double_spaced: bool = False
    #: The header has no cell for the first column, as R writes it.
    has_row_names: bool = False
    #: Rows of empty cells are padding and not missing values.
    drops_empty_rows: bool = False
    #: Excel needs the byte order mark to recognise UTF-8.
    has_byte_order_mark: bool = False
    #: The name of a workbook's sheet.
    sheet: str | None = None
    workbook: WorkbookSource | None = None
    #: The key-value metadata of a Parquet file that has no `ArrowSource`.
    metadata: Mapping[str, str] = field(default_factory=dict)
    #: Notes for the summary.
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Column:
    """One column of a table or of a batch."""

    name: str
    cells: pl.Series
    number_format: NumberFormat = field(default_factory=NumberFormat)
    #: The number of the file's rows that precede this batch.
    row_offset: int = 0

    def parse_numbers(self, parser: NumberParser | None = None) -> NDArray[np.float64]:
        """Parse the cells as floats, with NaN for missing values. Other text raises InputError.

        `parser` holds the options, and the state that the batches of one column share.
        """
        cells, dtype = self.cells, self.cells.dtype
        if dtype in STRING_DTYPES:
            cells = cells.cast(pl.String)
        elif not dtype.is_numeric() and dtype != pl.Null:
            raise InputError(
                f"column {quote_value(self.name)} must hold numbers, but its type is {dtype}"
            )
        parser = parser or NumberParser()
        return parser.parse_cells(cells, self.number_format, self.build_cell_error)

    def parse_labels(self) -> pl.Series:
        """Convert the cells to stripped strings in Unicode NFC form, with null for empty cells.

        `NA` is an ordinary label: it is the country code of Namibia.
        """
        cells = self.cells.fill_nan(None) if self.cells.dtype.is_float() else self.cells
        try:
            text = cells.cast(pl.String).str.strip_chars().str.normalize("NFC")
        except pl.exceptions.PolarsError:
            raise InputError(
                f"column {quote_value(self.name)} must hold labels, but its type is {cells.dtype}"
            ) from None
        return text.replace("", None)

    def build_cell_error(self, row_index: int, requirement: str, remedy: str = "") -> InputError:
        """Build the error for the cell at the zero-based `row_index` in this batch."""
        row_number, cell = self.row_offset + row_index + 1, self.cells[row_index]
        description = "is empty" if cell is None else f"has {quote_value(cell)}"
        return InputError(
            f"column {quote_value(self.name)} {requirement}, but row {row_number} "
            f"{description} {ROW_NUMBERING_NOTE}{remedy and '; '}{remedy}"
        )


class IncrementalLabelEncoder:
    """An incremental label encoder, whose codes are consistent across the batches of a column."""

    def __init__(self) -> None:
        #: The code of each label, assigned in order of first appearance.
        self.codes_by_label: dict[str, int] = {}

    def encode_column(self, column: Column) -> NDArray[np.intp]:
        """Return the code of each row's label, or -1 where the label is missing."""
        levels, batch_codes = encode_labels(column.parse_labels(), sort=False)
        level_codes = [
            self.codes_by_label.setdefault(level, len(self.codes_by_label)) for level in levels
        ]
        if len(self.codes_by_label) > limits.MAX_LABELS:
            raise InputError(
                f"column {quote_value(column.name)} exceeds the limit of "
                f"{limits.MAX_LABELS:,} labels"
            )
        return np.array([*level_codes, MISSING_CODE], np.intp)[batch_codes]


@dataclass(frozen=True)
class Table:
    """The unparsed cells of a file or batch: strings, unless the format has typed columns.

    The header is stored separately and the columns of `cells` are identified by index, because
    Polars renames duplicate names and interprets some others as patterns.
    """

    header: tuple[str | None, ...]
    cells: pl.DataFrame
    layout: Layout
    #: The number of the file's rows that precede this batch.
    row_offset: int = 0
    #: The number of rows of empty cells that were dropped from this batch.
    dropped_row_count: int = 0
    #: No input cell was quoted, so none needs quoting in output with the same separator.
    is_unquoted: bool = False
    #: For a workbook, the number in the sheet of the header and then of each row.
    sheet_rows: pl.Series | None = None
    #: For Parquet, the same rows in their original types.
    arrow_source: ArrowSource | None = None
    #: The approximate fraction of the file that has been read, including this batch.
    fraction_read: float = 1.0
    #: In the last batch of a text file, the lines below the rows.
    footer_lines: tuple[str, ...] = ()

    def __len__(self) -> int:
        return self.cells.height

    @property
    def format(self) -> Format:
        """The format of the file."""
        return self.layout.format

    @property
    def names(self) -> list[str]:
        """The column names, which may be empty or duplicated."""
        return [name or "" for name in self.header]

    def has_column(self, name: str) -> bool:
        """Test whether any column matches `name`."""
        return bool(find_name_indices(name, self.names))

    def find_column_index(self, name: str) -> int:
        """Return the index of the only column that matches `name`, or raise InputError."""
        container = "the file"
        if not self.format.is_typed:
            unit = "row" if self.format is Format.WORKBOOK else "line"
            line_number = len(self.layout.title_lines) + 1
            container = f"the header ({unit} {line_number}, unless --skip moves it)"
        return find_unique_index(name, self.names, "column", container)

    def get_column(self, name: str) -> Column:
        """Return the only column that matches `name`, or raise InputError."""
        return self.get_column_at(self.find_column_index(name))

    def get_column_at(self, index: int) -> Column:
        """Return the column at the zero-based `index`."""
        name = (self.header[index] or "").strip()
        return Column(name, self.cells.to_series(index), self.layout.number_format, self.row_offset)

    def make_unique_names(self, new_names: Iterable[str]) -> list[str]:
        """Return `new_names`, all with one suffix (_2, _3, ...) if any is already a column name."""
        return make_unique_names(new_names, self.names)

    def append_columns(
        self, columns: Mapping[str, NDArray[np.float64]], integer_names: Collection[str] = ()
    ) -> "Table":
        """Return a table with `columns` appended under unique names. NaN becomes an empty cell.

        The second argument names the columns to store as integers.
        """
        new_cells = [
            pl.Series(f"added_{self.cells.width + index}", values, nan_to_null=True).cast(
                pl.Int64 if name in integer_names else pl.Float64
            )
            for index, (name, values) in enumerate(columns.items())
        ]
        header = (*self.header, *self.make_unique_names(columns))
        return replace(self, header=header, cells=self.cells.hstack(new_cells))

    def drop_empty_rows(self) -> "Table":
        """Return a table without rows of empty cells, if the layout treats them as padding."""
        if not self.layout.drops_empty_rows:
            return self
        first_column = self.cells.to_series()
        # Whitespace sorts before "!", so the minimum rules out empty rows in most tables.
        if not first_column.has_nulls() and str(first_column.min()) >= "!":
            return self
        empty_rows = pl.Series(np.arange(len(self)))
        for column in self.cells.iter_columns():
            cells = column if len(empty_rows) == len(self) else column.gather(empty_rows)
            empty_rows = empty_rows.filter((cells.str.strip_chars(" \t\r\n") == "").fill_null(True))
            if empty_rows.is_empty():
                return self
        # Entry 0 is the header's, which `sheet_rows` includes.
        is_kept = np.ones(len(self) + 1, bool)
        is_kept[empty_rows.to_numpy() + 1] = False
        return replace(
            self,
            cells=self.cells.filter(is_kept[1:]),
            sheet_rows=None if self.sheet_rows is None else self.sheet_rows.filter(is_kept),
            dropped_row_count=len(empty_rows),
        )


def should_drop_empty_rows(names: Sequence[str], options: ReadOptions) -> bool:
    """Test whether a row of empty cells is padding. If all columns are used, it is missing data."""
    used_count = sum(bool(find_name_indices(name, names)) for name in options.numeric_columns)
    return not options.keep_empty_rows and len(names) > max(used_count, 1)


def validate_scalar_columns(table: Table, format: Format) -> None:
    """Raise InputError if a column's type has no text form, which `format` requires."""
    for name, dtype in zip(table.names, table.cells.dtypes, strict=True):
        if dtype.is_nested() or dtype in (pl.Binary, pl.Duration):
            raise InputError(
                f"{format.value} cannot hold column {quote_value(name)} of type {dtype}: "
                "write Parquet"
            )


def rename_columns_by_index(cells: pl.DataFrame) -> pl.DataFrame:
    """Rename the columns of `cells` in place to column_0, column_1 and so on, and return it."""
    cells.columns = [f"column_{index}" for index in range(cells.width)]
    return cells


def concatenate_batches(batches: Sequence[Table]) -> Table:
    """Concatenate batches of one file."""
    if len(batches) == 1:
        return batches[0]
    return replace(
        batches[0],
        cells=pl.concat([batch.cells for batch in batches]),
        arrow_source=_concatenate_arrow_sources(batches),
        dropped_row_count=sum(batch.dropped_row_count for batch in batches),
        footer_lines=batches[-1].footer_lines,
        is_unquoted=all(batch.is_unquoted for batch in batches),
    )


def _concatenate_arrow_sources(batches: Sequence[Table]) -> ArrowSource | None:
    """Return the common source of `batches`, or None if one has none or has lost rows."""
    sources = [batch.arrow_source for batch in batches if batch.arrow_source is not None]
    if [source.cells.height for source in sources] != list(map(len, batches)):
        return None
    import pyarrow as pa

    tables = [pa.table(source.columns) for source in sources]
    if any(table.schema != tables[0].schema for table in tables):
        return None
    return ArrowSource(pa.concat_tables(tables), pl.concat([source.cells for source in sources]))
