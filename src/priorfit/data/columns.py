"""Conversion of input columns to validated arrays, without copying or modifying the input."""

import sys
from collections.abc import Callable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, Mask, iterate_blocks

#: A numeric array of shape (row_count,), or of shape () if one value applies to all rows.
Column = NDArray[Any]

# Within these limits the square of any ratio of two values is a finite float.
MAX_MAGNITUDE = 1e75
MIN_MAGNITUDE = 1e-75
# Minimum positive degrees of freedom. With fewer, typical draws are outside those limits.
MIN_DF = 0.1
# Number of rows that are checked at a time, which bounds the size of temporary arrays.
_VALIDATION_BLOCK_ROWS = 1 << 17


def convert_columns(**arguments: Any) -> tuple[dict[str, Column], Any]:
    """Return the arguments as read-only numeric arrays, and their pandas index or None.

    The first argument determines the number of rows. Any other may be a scalar.
    """
    columns = {name: _convert_column(name, values) for name, values in arguments.items()}
    first_name = next(iter(columns))
    columns[first_name] = np.atleast_1d(columns[first_name])
    row_count = len(columns[first_name])
    for name, column in columns.items():
        if column.ndim and len(column) != row_count:
            raise InputError(
                f"{first_name} has {row_count:,} rows but {name} has {len(column):,}: "
                "their lengths must be the same"
            )
    indexes = [(name, v.index) for name, v in arguments.items() if _is_pandas_series(v)]
    if not indexes:
        return columns, None
    reference_name, reference_index = indexes[0]
    for name, index in indexes[1:]:
        # Rows pair by position, which would silently mismatch the same labels in another order.
        if not index.equals(reference_index) and index.isin(reference_index).all():
            raise InputError(
                f"{reference_name} and {name} have the same pandas labels in a different order: "
                "align them, or pass arrays to pair them by position"
            )
    return columns, reference_index


def to_float64(column: Column) -> Floats:
    """Return `column` in double precision, without a copy if it already is."""
    return column.astype(float, copy=False)


def reject_rows(
    name: str, requirement: str, is_invalid: Callable[..., Mask], *columns: Column
) -> None:
    """Raise `RowError` for the first row where ``is_invalid(*columns)`` is true.

    The error reports that row's value in the first of `columns`.
    """
    for block in iterate_blocks(max(column.size for column in columns), _VALIDATION_BLOCK_ROWS):
        values = [column[block] if column.ndim else column for column in columns]
        invalid_mask = is_invalid(*(to_float64(v) if v.dtype.kind == "f" else v for v in values))
        if invalid_mask.any():
            row = block.start + int(invalid_mask.argmax())
            if columns[0].ndim:
                raise RowError(name, row, columns[0][row].item(), requirement)
            raise RowError(name, None, columns[0].item(), requirement)


def reject_negative_values(name: str, column: Column) -> None:
    """Raise `RowError` for the first negative value."""
    reject_rows(name, "must not be negative", lambda v: v < 0, column)


def reject_tiny_values(name: str, column: Column) -> None:
    """Raise `RowError` for the first positive value below `MIN_MAGNITUDE`."""
    requirement = f"must be 0 or at least {MIN_MAGNITUDE:g}"
    reject_rows(name, requirement, lambda v: (v > 0) & (v < MIN_MAGNITUDE), column)


def is_out_of_range(values: Column, minimum: float = MIN_MAGNITUDE) -> Mask:
    """Return which values are positive and finite, but outside [`minimum`, `MAX_MAGNITUDE`]."""
    return (values > 0) & (values < minimum) | (values > MAX_MAGNITUDE) & (values < np.inf)


def compute_range(column: Column) -> tuple[float, float]:
    """Return the minimum and maximum, which are NaN if a value is missing or there are none."""
    return (float(column.min()), float(column.max())) if column.size else (np.nan, np.nan)


def validate_finite(
    name: str, column: Column, *, allow_negative: bool = False
) -> tuple[float, float]:
    """Return the range of a column that must be finite and, by default, non-negative."""
    minimum, maximum = compute_range(column)
    if not (allow_negative or minimum >= 0):
        reject_negative_values(name, column)
    if not -MAX_MAGNITUDE <= minimum <= maximum <= MAX_MAGNITUDE:
        reject_rows(name, "must be finite", np.isinf, column)
        requirement = f"must be at most {MAX_MAGNITUDE:g} in size"
        reject_rows(name, requirement, lambda v: abs(v) > MAX_MAGNITUDE, column)
    return minimum, maximum


def validate_counts(name: str, column: Column) -> tuple[float, float]:
    """Return the range of a column that must hold non-negative integers."""
    value_range = validate_finite(name, column)
    if column.dtype.kind == "f":
        reject_rows(name, "must be a whole number", lambda v: np.floor(v) < v, column)
    return value_range


def validate_magnitude(name: str, column: Column, lower_limit: float) -> tuple[float, float]:
    """Return the range of a column that must be 0, infinite or in [`lower_limit`, 1e75]."""
    minimum, maximum = compute_range(column)
    if not lower_limit <= minimum <= maximum <= MAX_MAGNITUDE:
        reject_negative_values(name, column)
        requirement = f"must be 0, infinite, or from {lower_limit:g} to {MAX_MAGNITUDE:g}"
        reject_rows(name, requirement, lambda v: is_out_of_range(v, lower_limit), column)
    return minimum, maximum


def _is_pandas_series(values: Any) -> bool:
    return "pandas" in sys.modules and isinstance(values, sys.modules["pandas"].Series)


def _convert_column(name: str, values: Any) -> Column:
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"{name} must be one column of numbers, but it is ragged") from None
    if array.ndim > 1:
        raise InputError(f"{name} must be one column of numbers, but has shape {array.shape}")
    if array.dtype.kind in "mM":
        raise InputError(f"{name} must be numbers, but has type {array.dtype}")
    if array.dtype.kind not in "iuf":
        cells = np.asarray(values, dtype=object)
        rows = range(cells.size) if cells.ndim else [None]
        floats = [_convert_cell(name, row, v) for row, v in zip(rows, cells.flat, strict=True)]
        array = np.array(floats, dtype=float).reshape(cells.shape)
    view = array.view()
    view.flags.writeable = False
    return view


def _convert_cell(name: str, row: int | None, cell: Any) -> float:
    if isinstance(cell, Real | Decimal | np.bool_):
        return float(cell)
    if cell is None or ("pandas" in sys.modules and cell is sys.modules["pandas"].NA):
        return np.nan
    raise RowError(name, row, cell, "must be a number")
