"""Conversion of a table of raw observations, or one batch of it, to validated arrays."""

import datetime
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from priorfit.covariates.columns import (
    Categories,
    Covariates,
    convert_to_covariates,
    encode_categories,
)
from priorfit.data.columns import (
    convert_columns,
    reject_rows,
    reject_tiny_values,
    to_float64,
    validate_finite,
    validate_magnitude,
)
from priorfit.design.combinations import encode_combinations
from priorfit.design.labels import encode_labels, is_library_instance
from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, Indices, Mask

# The smallest standard error whose precision, summed over any table, can be squared.
_MIN_SE = 1e-60
# An error message lists at most this many column names.
_MAX_LISTED_COLUMNS = 20
_SECONDS_PER_DAY = 86400
#: The number for each word that a column of binary values may hold, in lower case.
BOOLEAN_WORDS = {"true": 1, "false": 0, "yes": 1, "no": 0, "y": 1, "n": 0}


@dataclass(frozen=True)
class ColumnNames:
    """The names of the columns that a unit model reads."""

    value: str
    #: The unit column, then its ancestors from the innermost to the outermost.
    levels: tuple[str, ...]
    adjust: tuple[str, ...] = ()
    time: str | None = None
    weights: str | None = None
    exposure: str | None = None
    se: str | None = None

    def __post_init__(self) -> None:
        precisions = [name for name in (self.weights, self.exposure, self.se) if name is not None]
        if len(precisions) > 1:
            raise InputError(
                f"pass at most one of weights, exposure and se, but got columns {precisions}"
            )
        for names in ([self.value, *self.keys], [self.value, *self.levels, *self.adjust]):
            for name in names:
                if names.count(name) > 1:
                    raise InputError(
                        f"column {name!r} is named twice among value, unit, within, adjust and time"
                    )

    @property
    def keys(self) -> tuple[str, ...]:
        """The columns that identify a cell: the levels, then the time."""
        return self.levels if self.time is None else (*self.levels, self.time)

    @property
    def precision(self) -> str | None:
        """The column of weights, exposures or standard errors."""
        return self.weights or self.exposure or self.se


class LabelColumn(NamedTuple):
    """Distinct labels, and an index into them for each entry; -1 if the label is missing."""

    labels: list[Any]
    codes: Indices


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a table. A key is a distinct combination of labels and time."""

    #: The index of the first row in the whole table.
    start: int
    #: Each row's key.
    key_codes: Indices
    #: The first row of each key, counted in the whole table.
    key_rows: Indices
    #: The labels of each key, by column name. A table for prediction may lack some columns.
    keys: dict[str, LabelColumn]
    adjust: Covariates
    values: Floats
    #: Precision weights or exposures.
    weights: Floats
    #: A mask of the missing entries of each column that has any.
    missing: dict[str, Mask]
    #: The pandas or Polars data type of each key column, or None for other containers.
    dtypes: dict[str, Any]

    def __len__(self) -> int:
        return len(self.key_codes)

    def find_complete_rows(self) -> Mask:
        """Return a mask of the rows that have no missing entry."""
        is_complete = np.ones(len(self), bool)
        for is_missing in self.missing.values():
            is_complete &= ~is_missing
        return is_complete


def is_table(table: Any) -> bool:
    """Return whether `table` is a pandas or Polars data frame, or a mapping of columns."""
    return isinstance(table, Mapping) or any(
        is_library_instance(table, library, "DataFrame") for library in ("pandas", "polars")
    )


def read_batch(
    table: Any,
    names: ColumnNames,
    start: int = 0,
    categorical: Collection[str] = (),
    *,
    has_values: bool = True,
) -> Batch:
    """Validate and encode the rows of `table`, the first of which has index `start`.

    The `categorical` adjustment columns are read as labels, whatever their type. Without
    `has_values` the rows are for prediction: they need no value, weight or parent column.
    """
    if not is_table(table):
        raise InputError(
            "table must be a pandas or Polars data frame, or a dict of columns, but it is a "
            f"{type(table).__name__}"
        )
    available = list(table.keys() if isinstance(table, Mapping) else table.columns)
    key_names = [
        name
        for name in names.keys
        if has_values or name in available or name not in names.levels[1:]
    ]
    numeric_names = (names.value, names.precision) if has_values else (names.exposure,)
    columns = _get_columns(table, [*key_names, *names.adjust, *numeric_names], available)
    with offset_row_errors(start):
        if has_values:
            columns[names.value] = _convert_boolean_words(names.value, columns[names.value])
        keys = {
            name: LabelColumn(*encode_labels(columns[name], name=format_column(name)))
            for name in key_names
        }
        adjust = {
            name: encode_categories(columns[name])
            if name in categorical
            else _read_adjustment(name, columns[name])
            for name in names.adjust
        }
        numbers = {
            name: _read_numbers(name, columns[name]) for name in numeric_names if name is not None
        }
        row_count = len(keys[names.levels[0]].codes)
        weights = _compute_weights(names, numbers.get(names.precision or ""), row_count)
        values = numbers.get(names.value, np.empty(0))
        validate_finite(format_column(names.value), values, allow_negative=True)
    masks = {name: np.isnan(column) for name, column in numbers.items()}
    for name, column in (*keys.items(), *adjust.items()):
        masks[name] = np.isnan(column) if isinstance(column, np.ndarray) else column.codes < 0
    key_codes, key_rows = encode_combinations([column.codes for column in keys.values()])
    return Batch(
        start,
        key_codes,
        start + key_rows,
        {name: LabelColumn(labels, codes[key_rows]) for name, (labels, codes) in keys.items()},
        adjust,
        values,
        weights,
        {name: mask for name, mask in masks.items() if mask.any()},
        {name: _get_frame_dtype(columns[name]) for name in key_names},
    )


def convert_times(name: str, column: LabelColumn, rows: Indices) -> Floats:
    """Return each entry's time as a number, or NaN if it is missing. Dates become days."""
    numbers = np.array([*map(_convert_time, column.labels), np.nan])
    is_invalid = ~np.isfinite(numbers[column.codes]) & (column.codes >= 0)
    if is_invalid.any():
        entry = np.flatnonzero(is_invalid)[rows[is_invalid].argmin()]
        label = column.labels[column.codes[entry]]
        raise RowError(
            format_column(name), int(rows[entry]), label, "must hold finite numbers or dates"
        )
    return numbers[column.codes]


def format_column(name: str) -> str:
    """Format a column name as the subject of an error message."""
    return f"column {name!r}"


@contextmanager
def offset_row_errors(start: int) -> Iterator[None]:
    """Add `start` to the row of a `RowError`, so that it refers to the whole table."""
    try:
        yield
    except RowError as error:
        row = None if error.row is None else start + error.row
        raise RowError(error.argument, row, error.value, error.requirement) from None


def _get_columns(table: Any, names: list[str | None], available: list[Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name in (name for name in names if name is not None):
        if available.count(name) != 1:
            listed = ", ".join(map(repr, available[:_MAX_LISTED_COLUMNS]))
            problem = "more than one" if name in available else "no"
            raise InputError(f"the table has {problem} column {name!r}; its columns are {listed}")
        column = columns[name] = table[name]
        if isinstance(column, str) or not hasattr(column, "__len__"):
            raise InputError(f"column {name!r} must be a sequence, but it is {column!r}")
        first_name = next(iter(columns))
        if len(column) != len(columns[first_name]):
            raise InputError(
                f"column {first_name!r} has {len(columns[first_name]):,} rows but column {name!r} "
                f"has {len(column):,}: their lengths must be the same"
            )
    return columns


def _read_adjustment(name: str, column: Any) -> Floats | Categories:
    """Convert a column of `adjust`. Dates become days, so that they can carry a trend."""
    dtype_name = str(getattr(column, "dtype", "object")).lower()
    is_date = dtype_name.startswith(("date", "period", "timestamp"))
    if dtype_name == "object":
        is_date = isinstance(next((v for v in column if v is not None), None), datetime.date)
    if not is_date:
        return convert_to_covariates({name: column})[str(name)]
    dates = LabelColumn(*encode_labels(column, name=format_column(name)))
    return convert_times(name, dates, np.arange(len(column)))


def _convert_boolean_words(name: str, column: Any) -> Any:
    """Return a column of words such as yes and no as numbers, and any other column unchanged."""
    first = next(
        (value for value in column if isinstance(value, str | Real) and value == value), None
    )
    if not isinstance(first, str) or first.lower() not in BOOLEAN_WORDS:
        return column
    labels, codes = encode_labels(column, name=format_column(name))
    numbers = np.array([*(BOOLEAN_WORDS.get(str(label).lower(), -1) for label in labels), np.nan])
    if (is_invalid := numbers[codes] < 0).any():
        row = int(is_invalid.argmax())
        raise RowError(
            format_column(name), row, labels[codes[row]], f"must be binary, like {first!r}"
        )
    return numbers[codes]


def _read_numbers(name: str, column: Any) -> Floats:
    if str(getattr(column, "dtype", "")).lower().startswith("bool"):
        # `convert_columns` would convert booleans one at a time.
        array = np.asarray(column)
        column = array.astype(float) if array.dtype == bool else column
    label = format_column(name)
    return to_float64(convert_columns(**{label: column})[0][label])


def _compute_weights(names: ColumnNames, column: Floats | None, row_count: int) -> Floats:
    if column is None or names.precision is None:
        return np.broadcast_to(1.0, row_count)
    label = format_column(names.precision)
    if names.se is None:
        validate_finite(label, column)
        reject_tiny_values(label, column)
        return column
    reject_rows(label, "must be positive", lambda se: se <= 0, column)
    validate_magnitude(label, column, _MIN_SE)
    return column**-2.0


def _get_frame_dtype(column: Any) -> Any:
    is_series = any(is_library_instance(column, name, "Series") for name in ("pandas", "polars"))
    return column.dtype if is_series else None


def _convert_time(label: Any) -> float:
    """Return a number unchanged, a date as days since 1970, and NaN for anything else."""
    if isinstance(label, Real):
        return float(label)
    if is_library_instance(label, "pandas", "Period"):
        label = label.to_timestamp()
    if isinstance(label, datetime.datetime) and label.tzinfo is not None:
        return label.timestamp() / _SECONDS_PER_DAY
    if isinstance(label, datetime.date | np.datetime64):
        return float(
            (np.array(label, "datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
        )
    return np.nan
