"""Parsing of a table of raw observations into the batches that `fit_units` reads."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import polars as pl

from priorfit.cli.shrink.input_diagnostics import find_similar_labels
from priorfit.cli.shrink.options import TotalsMode
from priorfit.cli.table_io import register_distinct_column
from priorfit.data.row_store import Columns, ColumnStore
from priorfit.design.labels import MISSING_CODE
from priorfit.errors import InputError
from priorfit.models.units.batches import BOOLEAN_WORDS, ColumnNames
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.tables import (
    Column,
    IncrementalLabelEncoder,
    NumberParser,
    ReadOptions,
    Table,
    is_missing_text,
    quote_value,
)
from priorfit.tables.number_parser import infer_value_kind

# Stored rows that are read back at a time. With text labels, ten columns take about 100 MB.
_BATCH_ROWS = 1 << 19
_BOOLEAN_NUMERALS = {word: str(number) for word, number in BOOLEAN_WORDS.items()}
# An integer that fits in 64 bits and whose text is recovered from its value, unlike 007.
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")
_DATE_PATTERN = r"^[0-9]{4}-[0-9]{2}(-[0-9]{2}([T ][0-9:.]+)?)?$"
_TOTAL_PATTERN = re.compile(r"(?i)(^|\W)(grand ?|sub-?)?totals?\W*$|^\W*(grand |sub-?)?total:")


@dataclass(frozen=True)
class StoredObservations:
    """Parsed columns in a `ColumnStore`. Each iteration is a pass over them."""

    store: ColumnStore
    row_count: int
    #: The label of each code of a label column, and then None for a missing label.
    labels_by_column: Mapping[str, pl.Series]

    def __iter__(self) -> Iterator[pl.DataFrame]:
        for rows in iterate_blocks(self.row_count, _BATCH_ROWS):
            columns = self.store.read_columns(self.store.column_names, [(rows.start, rows.stop)])
            yield decode_columns(columns, self.labels_by_column)


class ObservationParser:
    """Parses the columns of `names` to numbers and label codes, one batch at a time."""

    def __init__(
        self,
        names: ColumnNames,
        factor_names: Collection[str],
        options: ReadOptions,
        totals: TotalsMode,
    ) -> None:
        self._names, self._options, self._totals = names, options, totals
        self._encoders = {
            name: IncrementalLabelEncoder() for name in (*names.levels, *factor_names)
        }
        self._parsers: dict[str, NumberParser] = {}
        self._dates = IncrementalLabelEncoder()
        #: For each level, the codes of the labels that denote a total.
        self._total_codes: dict[str, list[int]] = {name: [] for name in names.levels}
        self.total_row_count = 0

    def parse_batch(self, table: Table, column_names: Collection[str]) -> Columns:
        """Return the named columns. The label of an excluded total is missing."""
        columns, names_by_index = Columns(), dict[int, str]()
        for name in column_names:
            register_distinct_column(table, name, names_by_index)
            column = table.get_column(name)
            if name in self._encoders:
                columns[name] = self._encode_labels(name, column)
            elif name == self._names.time and name not in self._parsers and self._has_dates(column):
                columns[name] = self._encode_dates(column)
            else:
                columns[name] = self._parse_numbers(name, column)
        is_total = np.zeros(len(table), bool)
        for name in columns.keys() & self._total_codes.keys():
            is_total |= np.isin(columns[name], self._total_codes[name])
        columns[self._names.levels[0]][is_total] = MISSING_CODE
        self.total_row_count += int(is_total.sum())
        return columns

    def build_labels(self, integer_names: Collection[str] | None = None) -> dict[str, pl.Series]:
        """Return the label of each code of each label column, followed by None.

        The labels of `integer_names` are integers: by default, those of each level that has no
        other kind. They then sort by value, and match the labels of a data frame.
        """
        labels = {}
        for name, encoder in self._encoders.items():
            texts = list(encoder.codes_by_label)
            labels[name] = pl.Series([*texts, None], dtype=pl.String)
            if integer_names is None:
                if name in self._names.levels and all(map(_INTEGER_PATTERN.fullmatch, texts)):
                    labels[name] = labels[name].cast(pl.Int64)
            elif name in integer_names:
                labels[name] = _convert_integer_labels(name, labels[name])
        if self._names.time is not None and self._dates.codes_by_label:
            times = np.array([*self._dates.codes_by_label, "NaT"], "datetime64[us]")
            days = times.astype("datetime64[D]")
            labels[self._names.time] = pl.Series(days if (days == times)[:-1].all() else times)
        return labels

    def describe_conversions(self) -> Iterator[str]:
        """Yield the notes for the summary, after the last batch."""
        for name, parser in self._parsers.items():
            yield from parser.describe_conversions(name)

    def describe_doubtful_labels(self) -> Iterator[str]:
        """Yield a warning for labels that may be misspelt, or may denote a missing value."""
        for name, encoder in self._encoders.items():
            prefix = f"in column {quote_value(name)},"
            if pair := find_similar_labels(encoder.codes_by_label):
                yield f"{prefix} {' and '.join(map(quote_value, pair))} look alike, but differ"
            if label := next(filter(is_missing_text, encoder.codes_by_label), None):
                yield f"{prefix} {quote_value(label)} is used as a label (see --missing)"

    def _parse_labels(self, column: Column) -> Column:
        labels = column.parse_labels()
        if column.cells.dtype.is_float():
            # A typed column of integers with missing values is often stored as floats.
            labels = labels.str.strip_suffix(".0")
        return replace(column, cells=labels.replace(list(self._options.missing), None))

    def _encode_labels(self, name: str, column: Column) -> Indices:
        encoder = self._encoders[name]
        first_new_code = len(encoder.codes_by_label)
        codes = encoder.encode_column(self._parse_labels(column))
        if self._totals == "include" or name not in self._total_codes:
            return codes
        for label in filter(_TOTAL_PATTERN.search, list(encoder.codes_by_label)[first_new_code:]):
            code = encoder.codes_by_label[label]
            self._total_codes[name].append(code)
            if self._totals == "detect":
                raise column.build_cell_error(
                    int((codes == code).argmax()),
                    "must label observations, and not their total",
                    "give --totals exclude to omit such rows, or --totals include to fit them",
                )
        return codes

    def _has_dates(self, column: Column) -> bool:
        labels = self._parse_labels(column).cells
        return bool(self._dates.codes_by_label) or labels.str.contains(_DATE_PATTERN).any()

    def _encode_dates(self, column: Column) -> Indices:
        labels, first_new_code = self._parse_labels(column).cells, len(self._dates.codes_by_label)
        missing_labels = [text for text in labels.drop_nulls().unique() if is_missing_text(text)]
        dates = replace(column, cells=labels.replace(missing_labels, None))
        codes = self._dates.encode_column(dates)
        for label, code in list(self._dates.codes_by_label.items())[first_new_code:]:
            if not _is_date(label):
                row = int((codes == code).argmax())
                raise column.build_cell_error(row, "must hold dates such as 2024-03-31")
        return codes

    def _parse_numbers(self, name: str, column: Column) -> Floats:
        if name not in self._parsers:
            kind = infer_value_kind(name)
            self._parsers[name] = NumberParser(self._options, kind, allows_bounds=False)
        parser = self._parsers[name]
        if column.cells.dtype == pl.Boolean:
            return column.cells.cast(pl.Float64).to_numpy()
        if name == self._names.value and column.cells.dtype == pl.String:
            words = {
                text: _BOOLEAN_NUMERALS[text.strip().lower()]
                for text in column.cells.filter(
                    column.cells.str.contains(r"^\s*[TtFfYyNn]")
                ).unique()
                if text.strip().lower() in _BOOLEAN_NUMERALS
            }
            column = replace(column, cells=column.cells.replace(words))
        try:
            return column.parse_numbers(parser)
        except InputError as error:
            if name == self._names.time:
                raise InputError(f"{error}; write dates as 2024-03-31 or 2024-03") from None
            if name in self._names.adjust:
                remedy = "if its values are categories, give it as --categorical"
                raise InputError(f"{error}; {remedy}") from None
            raise


def decode_columns(columns: Columns, labels_by_column: Mapping[str, pl.Series]) -> pl.DataFrame:
    """Replace the codes of each label column by its labels."""
    decoded: dict[str, Any] = dict(columns)
    for name in columns.keys() & labels_by_column.keys():
        decoded[name] = labels_by_column[name].gather(columns[name] % len(labels_by_column[name]))
    return pl.DataFrame(decoded)


def _is_date(text: str) -> bool:
    with suppress(ValueError):
        return bool(re.match(_DATE_PATTERN, text)) and not np.isnat(np.datetime64(text, "us"))
    return False


def _convert_integer_labels(name: str, labels: pl.Series) -> pl.Series:
    integers = labels.str.strip_suffix(".0").cast(pl.Int64, strict=False)
    if len(invalid := labels.filter(integers.is_null()).drop_nulls()):
        raise InputError(
            f"the model's labels of {quote_value(name)} are integers, but the column has "
            f"{quote_value(invalid[0])} (see --missing)"
        )
    return integers
