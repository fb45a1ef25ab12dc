"""Stata, SPSS and SAS files, read with pyreadstat, which is imported on first use."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

import polars as pl

from priorfit.errors import InputError, format_missing_extra
from priorfit.tables.formats import typed
from priorfit.tables.header import find_column_indices
from priorfit.tables.options import ReadOptions
from priorfit.tables.table import CorruptFileError, Format, Table

#: Stata 13 and later start with a tag. Earlier versions start with their release and byte order.
STATA_SIGNATURE = re.compile(rb"<stata_dta>|[\x68-\x73][\x01\x02]\x01")
SPSS_SIGNATURE = re.compile(rb"\$FL[23]@\(#\)")
_XPORT_SIGNATURE = b"HEADER RECORD"
SAS_SIGNATURE = re.compile(rb"\0{12}\xc2\xea\x81\x60|" + _XPORT_SIGNATURE + rb"\*{7}LIB")

# Bytes in a record of a SAS transport file, which does not store its row count.
_XPORT_RECORD_BYTES = 80
# Floats up to this magnitude represent every integer.
_MAX_EXACT_INTEGER = 2**53
# pyreadstat converts only the display formats that it lists, with their widths. These patterns
# cover the variants, and are keyed by its parameters. Stata's formats begin with a percent sign.
_TEMPORAL_FORMAT_PATTERNS = {
    "extra_date_formats": r"%-?t?d.*|(DATE|(DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQ)[BCDNPS]?|MONYY|"
    r"YYMON|(WORD|WEEK)DAT[EX]|[BE]8601DA|[AEJS]DATE|MOYR|QYR)[\d.]*",
    "extra_datetime_formats": r"%-?tc.*|(DATETIME|DATEAMPM|[BE]8601DT|YMDHMS)[\d.]*",
}
# Stata counts these periods from the start of 1960. The key is the letter in the display format.
_STATA_PERIODS_PER_YEAR = {"w": 52, "m": 12, "q": 4, "h": 2}
_STATA_EPOCH_YEAR = 1960


def read_batches(
    format: Format,
    stream: BinaryIO,
    extension_format: Format | None,
    options: ReadOptions,
    batch_bytes: int,
) -> Iterator[Table]:
    """Yield a file as one batch. System, extended and user-defined missing values become null."""
    try:
        import pyreadstat
    except ImportError:
        raise InputError(format_missing_extra(f"{format.value} input", "readstat")) from None
    typed.validate_file_size(stream, format)
    is_xport = stream.read(len(_XPORT_SIGNATURE)) == _XPORT_SIGNATURE
    if is_xport and stream.seek(0, os.SEEK_END) % _XPORT_RECORD_BYTES:
        raise CorruptFileError(f"its size is not a multiple of {_XPORT_RECORD_BYTES} bytes")
    readers: dict[Format, Any] = {
        Format.STATA: pyreadstat.read_dta,
        Format.SPSS: pyreadstat.read_sav,
        Format.SAS: pyreadstat.read_xport if is_xport else pyreadstat.read_sas7bdat,
    }
    # By default the file's own declaration applies.
    encoding = None if options.encoding == ReadOptions.encoding else options.encoding

    def read_file(**arguments: object) -> tuple[pl.DataFrame, Any]:
        stream.seek(0)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                return readers[format](
                    stream, encoding=encoding, output_format="polars", **arguments
                )
        except UnicodeError:
            raise InputError(
                f"the {format.value} file has text that is not {options.encoding}: give --encoding"
            ) from None
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, OverflowError) as error:
            raise CorruptFileError(str(error)) from None

    _, metadata = read_file(metadataonly=True)
    column_count = max(metadata.number_columns, 1)
    typed.validate_cell_count((metadata.number_rows or 0) * column_count, format)
    display_formats = set(filter(None, metadata.original_variable_types.values()))
    cells, metadata = read_file(
        row_limit=typed.MAX_IN_MEMORY_CELLS // column_count + 1,
        **{
            parameter: [name for name in display_formats if re.fullmatch(pattern, name)]
            for parameter, pattern in _TEMPORAL_FORMAT_PATTERNS.items()
        },
    )
    typed.validate_cell_count(cells.height * column_count, format)
    numeric_indices = find_column_indices(options.numeric_columns, cells.columns)
    columns = []
    for index, column in enumerate(cells):
        column = _restore_type(column, metadata.readstat_variable_types[column.name])
        if index not in numeric_indices:
            column = _apply_value_labels(column, metadata.variable_value_labels.get(column.name))
            column = _format_periods(column, metadata.original_variable_types[column.name])
        columns.append(column)
    yield typed.build_table(pl.DataFrame(columns), format, options)


def _restore_type(column: pl.Series, storage_type: str) -> pl.Series:
    """Convert `column` so that its text is what the statistical package displays."""
    if column.dtype == pl.String:
        return column.replace("", None)
    if not column.dtype.is_float():
        return column
    column = column.fill_nan(None)
    # SPSS and SAS store identifiers and counts as doubles.
    if ((column == column.round()) & (column.abs() < _MAX_EXACT_INTEGER)).all():
        return column.cast(pl.Int64)
    return column.cast(pl.Float32) if storage_type == "float" else column


def _apply_value_labels(column: pl.Series, labels: Mapping[Any, str] | None) -> pl.Series:
    """Replace codes with `labels`, provided that every code in `column` has a distinct label."""
    if not labels:
        return column
    labels_by_code = {code: labels.get(code) for code in column.drop_nulls().unique()}
    if len(set(filter(None, labels_by_code.values()))) < max(len(labels_by_code), 1):
        return column
    return column.replace_strict(labels_by_code, return_dtype=pl.String)


def _format_periods(column: pl.Series, display_format: str | None) -> pl.Series:
    """Format Stata's weeks, months, quarters and half-years as it does, as in 2024m3."""
    match = re.match("%-?t([wmqh])", display_format or "")
    if match is None or not column.dtype.is_integer():
        return column
    period_count = _STATA_PERIODS_PER_YEAR[match[1]]
    years, periods = column // period_count + _STATA_EPOCH_YEAR, column % period_count + 1
    return years.cast(pl.String) + match[1] + periods.cast(pl.String)
