"""Reading of tables in any format, from bytes, a file, a pipe or a directory of files."""

import io
import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import polars as pl

from priorfit.errors import InputError
from priorfit.files import spool_pipe
from priorfit.tables import limits
from priorfit.tables.formats import FORMAT_HANDLERS, detect_binary_format, get_extension_format
from priorfit.tables.formats.parquet import SchemaUnifier
from priorfit.tables.header import SAMPLE_ROW_COUNT, make_unique_names
from priorfit.tables.messages import format_list, quote_value, summarise_error
from priorfit.tables.notation import (
    ALPHANUMERIC_LABEL_PATTERN,
    MINUS_SIGNS,
    extract_numeral,
    is_suppression_code,
)
from priorfit.tables.number_format import is_numeric_text
from priorfit.tables.number_parser import NumberParser, ValueKind, infer_value_kind
from priorfit.tables.options import ReadOptions
from priorfit.tables.table import Column, CorruptFileError, Format, Table, concatenate_batches

_DEFAULT_OPTIONS = ReadOptions()
# Leading bytes that identify the format. They cover the header of Parquet's first page, whose
# zero bytes distinguish it from text.
_SIGNATURE_BYTES = 1 << 16
# A leading zero, or more digits than a float holds, indicates an identifier.
_IDENTIFIER_PATTERN = rf"^\s*(0[0-9]+|-?[0-9]{{16,}})\s*$|{ALPHANUMERIC_LABEL_PATTERN}"


def read_table(
    source: str | os.PathLike[str] | BinaryIO,
    numbers: str | Sequence[str] | None = None,
    *,
    sheet: str | None = None,
    encoding: str = "utf-8",
    separator: str | None = None,
    decimal: str | None = None,
    skip: int | None = None,
    row_names: bool | None = None,
    percent: str | None = None,
    parentheses: str | None = None,
    missing: str | Sequence[str] = (),
) -> pl.DataFrame:
    """Read a table in the same way as ``priorfit shrink``.

    The formats are delimited text, Parquet, Excel, Feather, JSON Lines, Stata, SPSS and SAS.
    The keyword arguments are the command's options, and error messages use the option names:
    ``--decimal comma`` is ``decimal="comma"``.

    Parameters
    ----------
    source : str, path-like or binary file
        The file. Its format is detected from its content.
    numbers : str or sequence of str, optional
        The columns to parse as floats. They are returned under exactly these names, and the other
        columns are unchanged. By default, each column of text that holds only numbers and missing
        values is parsed, unless it has identifiers such as 007.
    sheet : str, optional
        The sheet of a workbook. By default, the only sheet that has the columns in `numbers`.
    encoding : str, default "utf-8"
        The encoding of a text file. It is never detected.
    separator : {"comma", "semicolon", "tab", "bar", "space"}, optional
        The separator of a text file. By default it is detected from the first 200 lines.
    decimal : {"point", "comma"}, optional
        The decimal mark; the other mark then separates thousands. By default it is detected.
    skip : int, optional
        The number of lines above the header. By default the header is detected.
    row_names : bool, optional
        Whether a header that is one cell short lacks its first cell (True) or its last (False).
        By default the first, provided that the first column holds distinct labels.
    percent : {"fraction", "points"}, optional
        Whether 5% is 0.05 or 5. By default it is 0.05, and an error beside numbers without a
        percent sign.
    parentheses : {"negative", "ignore"}, optional
        The meaning of (1.5). By default it is an error, except in a column named like ``se``,
        where it is positive, or with a currency symbol, where it is negative.
    missing : str or sequence of str, optional
        Further cells that denote a missing number, such as "-999".

    Returns
    -------
    polars.DataFrame
        The table. Column names are stripped of surrounding whitespace, a duplicate name gets a
        suffix, and an unnamed first column is ``column_0``.

    Raises
    ------
    InputError
        If the file is malformed or ambiguous, or if a column in `numbers` is absent or has a cell
        that is neither a number nor a missing value.

    Warns
    -----
    UserWarning
        If suppression codes such as ``<10`` are read as missing values.

    Examples
    --------
    >>> from io import BytesIO
    >>> import priorfit as pf
    >>> file = BytesIO(b"Trial 7\\n\\nid;Lift\\n007;1,5\\n008;NA\\n")
    >>> pf.read_table(file, ["lift"]).to_dict(as_series=False)
    {'id': ['007', '008'], 'lift': [1.5, None]}
    """
    numeric_names = (
        (numbers,) if isinstance(numbers, str) else tuple(() if numbers is None else numbers)
    )
    missing = (missing,) if isinstance(missing, str) else tuple(map(str, missing))
    options = ReadOptions(
        encoding,
        separator,
        decimal,
        skip,
        row_names,
        sheet,
        percent,
        parentheses,
        missing,
        numeric_names,
    )
    if isinstance(source, str | os.PathLike):
        table = parse_table(Path(source).expanduser().read_bytes(), os.fspath(source), options)
    else:
        table = parse_table(source.read(), "", options)

    requested_names = {table.find_column_index(name): name for name in numeric_names}
    infers_types = numbers is None and not table.format.is_typed
    columns: dict[str, pl.Series] = {}
    for index in range(table.cells.width):
        column = table.get_column_at(index)
        name = requested_names.get(index, column.name or f"column_{index}")
        if name in columns or (index not in requested_names and name in numeric_names):
            [name] = make_unique_names([name], [*table.names, *columns])
        columns[name] = column.cells
        if index in requested_names or infers_types:
            columns[name] = _convert_column(column, options, is_optional=infers_types)
    return pl.DataFrame([cells.alias(name) for name, cells in columns.items()])


def _convert_column(column: Column, options: ReadOptions, *, is_optional: bool) -> pl.Series:
    """Parse `column` as floats. If `is_optional`, return a column of other text unchanged."""
    cells, kind = column.cells, infer_value_kind(column.name)
    parser = NumberParser(options, kind)
    # The first cells reject most columns of labels, without parsing all their rows.
    if is_optional and not all(
        is_numeric_text(cell) or is_suppression_code(cell) or cell.strip() in options.missing
        for cell in cells.head(SAMPLE_ROW_COUNT).drop_nulls()
    ):
        return cells
    try:
        values = column.parse_numbers(parser)
    except InputError:
        # An ambiguous decimal mark is an error, unlike mixed units or labels such as (1).
        if is_optional and not all(map(_is_number_without_notation, cells.drop_nulls())):
            return cells
        raise
    # If bounds are its only codes, the column may hold classes, such as the ages <1, 1 and 2.
    has_classes = kind is not ValueKind.COUNT and all(
        map(re.compile("[0-9]").search, parser.code_counts)
    )
    has_labels = parser.code_counts and (has_classes or np.isnan(values).all())
    if is_optional and (has_labels or cells.str.contains(_IDENTIFIER_PATTERN).any()):
        return cells
    if parser.code_counts:
        warnings.warn(list(parser.describe_conversions(column.name))[-1], stacklevel=3)
    return pl.Series(values, nan_to_null=True)


def _is_number_without_notation(cell: str) -> bool:
    unsigned_cell = cell.strip().lstrip(f"+-{MINUS_SIGNS}")
    return is_numeric_text(cell) and extract_numeral(cell) in (None, unsigned_cell)


def parse_table(
    content: bytes, file_name: str = "", options: ReadOptions = _DEFAULT_OPTIONS
) -> Table:
    """Parse all of `content`, dropping padding rows. `file_name` breaks ties between separators.

    >>> table = parse_table(b"id;x\\n007;1,5\\n008;NA\\n")
    >>> table.names, table.cells.rows()
    (['id', 'x'], [('007', '1,5'), ('008', 'NA')])
    """
    table = concatenate_batches(list(read_batches(io.BytesIO(content), file_name, options)))
    return table.drop_empty_rows() if table.format.is_text else table


def read_batches(
    stream: BinaryIO,
    file_name: str = "",
    options: ReadOptions = _DEFAULT_OPTIONS,
    batch_bytes: int = limits.BATCH_BYTES,
) -> Iterator[Table]:
    """Yield all rows of a seekable `stream`, in one or more batches with the same layout.

    A batch of text covers about `batch_bytes`, and omits only blank lines. A workbook is one batch.
    """
    extension_format = get_extension_format(file_name)
    binary_format = extension_format
    try:
        stream.seek(0)
        binary_format = detect_binary_format(stream.read(_SIGNATURE_BYTES), extension_format)
        stream.seek(0)
        if options.sheet is not None and binary_format is not Format.WORKBOOK:
            raise InputError("--sheet is for workbooks, and the input is not one")
        # All text formats share one reader, which detects the separator.
        handler = FORMAT_HANDLERS[binary_format or Format.CSV]
        yield from handler.read_batches(stream, extension_format, options, batch_bytes)
    except (
        CorruptFileError,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
        OSError,
    ) as error:
        format_name = "text" if binary_format is None else binary_format.value
        description = "a damaged workbook" if binary_format is Format.WORKBOOK else ""
        raise InputError(
            f"{file_name or 'the input'} is {description or f'damaged {format_name}'}: "
            f"{summarise_error(error)}"
        ) from None


class _FileVersion(NamedTuple):
    """The file properties that reveal a modification."""

    size: int
    modification_time_ns: int


class TableSource:
    """A context manager that reads a file, pipe or directory in batches, any number of times.

    `path_or_pipe` is a path or an open binary pipe, which is first copied to a temporary file.
    The tables in a directory are read in natural sort order, and must have the same layout.
    """

    def __init__(self, path_or_pipe: str | BinaryIO, options: ReadOptions) -> None:
        self._options, self._exit_stack = options, ExitStack()
        self._stream: BinaryIO | None = None
        # The batch of an input that has only one, so that it is not parsed again.
        self._cached_batch: Table | None = None
        self._current_path: str | None = None
        #: The paths of the tables; a single empty string for a pipe.
        self.paths = [path_or_pipe if isinstance(path_or_pipe, str) else ""]
        #: The names of a directory's other files.
        self.skipped_names: list[str] = []
        self.is_directory = isinstance(path_or_pipe, str) and Path(path_or_pipe).is_dir()
        if self.is_directory:
            self.paths, self.skipped_names = _list_tables(Path(self.paths[0]))
            self._versions = [
                _FileVersion(status.st_size, status.st_mtime_ns)
                for status in map(os.stat, self.paths)
            ]
        else:
            self._stream = self._exit_stack.enter_context(_open_seekable(path_or_pipe))
            self._versions = [_get_file_version(self._stream)]
        self._schema_unifier = SchemaUnifier(self.paths)
        #: The size of the input in bytes.
        self.total_bytes = sum(version.size for version in self._versions)
        #: The number of bytes that the current pass has read.
        self.bytes_read = 0

    def __enter__(self) -> "TableSource":
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @contextmanager
    def open_batches(self) -> Iterator[Iterator[Table]]:
        """Start a pass over the batches. For a directory, an InputError names the current file."""
        try:
            yield self._read_files() if self._cached_batch is None else iter([self._cached_batch])
        except InputError as error:
            if self.is_directory and self._current_path is not None:
                raise type(error)(f"in {self._current_path}, {error}") from None
            raise
        finally:
            self._current_path = None

    def _read_files(self) -> Iterator[Table]:
        first_batch, batch_count, preceding_bytes = None, 0, 0
        for path, version in zip(self.paths, self._versions, strict=True):
            self._current_path = path
            with nullcontext(self._stream) if self._stream else Path(path).open("rb") as stream:
                for batch in read_batches(stream, path, self._options, limits.BATCH_BYTES):
                    _validate_unmodified(stream, version)
                    if self.is_directory:
                        batch = self._schema_unifier.promote_batch(batch)
                    first_batch = batch if first_batch is None else first_batch
                    batch_count += 1
                    if self.is_directory:
                        _validate_same_layout(batch, first_batch, self.paths[0])
                    self.bytes_read = preceding_bytes + int(batch.fraction_read * version.size)
                    yield batch
                _validate_unmodified(stream, version)
            preceding_bytes += version.size
        self._current_path = None
        self._cached_batch = first_batch if batch_count == 1 else None


def _validate_unmodified(stream: BinaryIO, expected_version: _FileVersion) -> None:
    """Raise if the file has changed, since a later pass matches results to rows by index."""
    if _get_file_version(stream) != expected_version:
        raise InputError("the input changed while it was being read")


def _get_file_version(stream: BinaryIO) -> _FileVersion:
    if isinstance(stream, io.BytesIO):
        return _FileVersion(len(stream.getvalue()), 0)
    status = os.fstat(stream.fileno())
    return _FileVersion(status.st_size, status.st_mtime_ns)


@contextmanager
def _open_seekable(source: str | BinaryIO) -> Iterator[BinaryIO]:
    # Polars receives a stream and never a path, which it might interpret as a glob pattern.
    with Path(source).open("rb") if isinstance(source, str) else nullcontext(source) as stream:
        is_regular = isinstance(source, str) and stat.S_ISREG(os.fstat(stream.fileno()).st_mode)
        with nullcontext(stream) if is_regular else spool_pipe(stream) as seekable_stream:
            yield seekable_stream


def _list_tables(directory: Path) -> tuple[list[str], list[str]]:
    """Return the paths of the tables in `directory`, and the names of its other files."""

    def build_natural_sort_key(path: Path) -> list[str | int]:
        parts = re.split("([0-9]+)", path.name)
        return [int(part) if index % 2 else part for index, part in enumerate(parts)]

    # Spark and Dask write files such as _SUCCESS and .part-0.crc next to their tables.
    paths = [path for path in sorted(directory.iterdir()) if not path.name.startswith((".", "_"))]
    table_paths, skipped_names = [], []
    for path in sorted(paths, key=build_natural_sort_key):
        if path.is_dir():
            raise InputError(
                f"{directory} has the subdirectory {quote_value(path.name)}: all tables must be "
                "directly in the directory, and each must have every column"
            )
        if get_extension_format(path.name) not in (Format.CSV, Format.TSV, Format.PARQUET):
            skipped_names.append(path.name)
        else:
            table_paths.append(str(path))
    if not table_paths:
        raise InputError(f"{directory} holds no .csv, .tsv or .parquet file, compressed or not")
    return table_paths, skipped_names


def _validate_same_layout(batch: Table, first_batch: Table, first_path: str) -> None:
    """Raise unless `batch` matches `first_batch`, since the output has one header and layout."""

    def describe_layout(table: Table) -> dict[str, str]:
        layout = table.layout
        return {
            "format": layout.format.value,
            "separator": repr(layout.separator),
            "columns": format_list(table.names, len(table.names)),
            "column types": ", ".join(map(str, table.cells.dtypes)),
            "decimal mark (see --decimal)": repr(layout.number_format.decimal_mark),
        }

    actual, expected = describe_layout(batch), describe_layout(first_batch)
    for key in actual:
        if actual[key] != expected[key]:
            raise InputError(
                f"the {key} must be as in {first_path}: {expected[key]}, not {actual[key]}"
            )
    # The description truncates long names.
    if batch.names != first_batch.names:
        raise InputError(f"the columns must have the same names as in {first_path}")
