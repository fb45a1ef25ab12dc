"""Conversion of matrices and data frames to arrays, and matching of their columns by name."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from priorfit.data.columns import convert_columns
from priorfit.data.dask_data import has_dask_collection
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.validation import validate_float_array

Names = tuple[str, ...]

# A correlation matrix that was computed in single precision is symmetric to this tolerance.
CORRELATION_TOLERANCE = 1e-6
# Below this eigenvalue, a column's error is a linear function of the others' within rounding.
_MIN_EIGENVALUE = 1e-8


def get_column_names(values: Any) -> Names | None:
    """Return the column names of a data frame or a mapping, or the labels of a pandas series."""
    if isinstance(values, Mapping):
        return tuple(map(str, values))
    if hasattr(values, "columns"):
        return tuple(map(str, values.columns))
    if hasattr(values, "iloc") and not has_dask_collection([values]):
        return tuple(map(str, values.index))
    return None


def validate_unique_names(argument: str, names: Sequence[str]) -> None:
    """Raise if `argument` has two columns with one name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{argument} has {count} columns named {name!r}: names must be unique")


def split_columns(argument: str, values: Any) -> list[Any]:
    """Return the columns of a data frame, a mapping or a matrix, without copying them."""
    if isinstance(values, Mapping):
        return list(values.values())
    if hasattr(values, "columns"):
        validate_unique_names(argument, get_column_names(values) or ())
        return [values[name] for name in values.columns]
    if not hasattr(values, "ndim") or hasattr(values, "iloc"):
        values = np.array(values, dtype=object)
    if values.ndim != 2:
        raise InputError(
            f"{argument} must have shape (rows, columns), but has shape {values.shape}"
        )
    return [values[:, index] for index in range(values.shape[1])]


def convert_matrix(values: Any, columns: Mapping[str, Any]) -> Floats:
    """Return the matrix of `columns`: a view of `values` if that is already a float array."""
    if type(values) in (np.ndarray, np.memmap) and values.dtype.kind in "iuf":
        return np.asarray(values, dtype=float).view()
    return np.stack(list(convert_columns(**columns)[0].values()), axis=1, dtype=float)


def find_column_order(
    argument: str, names: Names | None, expected: Names | None
) -> list[int] | None:
    """Return the index in `names` of each `expected` name, or None to match by position.

    Columns are matched by position if either has no names, or if they share none.
    """
    if names is None or expected is None or names == expected or not set(names) & set(expected):
        return None
    if sorted(names) != sorted(expected):
        raise InputError(f"{argument} must have the columns {list(expected)}, not {list(names)}")
    return [names.index(name) for name in expected]


def find_column_index(argument: str, column: object, names: Names | None, count: int) -> int:
    """Return the index of `column`, which is a name or, failing that, an index."""
    if names is not None and str(column) in names:
        return names.index(str(column))
    if isinstance(column, int | np.integer) and -count <= column < count:
        return int(column) % count
    choices = f"an index from 0 to {count - 1}" if names is None else f"one of {list(names)}"
    raise InputError(f"{argument} must be {choices}, but it is {column!r}")


def validate_correlation(correlation: Any, names: Names | None, count: int) -> Floats:
    """Return the correlation matrix of `count` columns. A number applies to every pair."""
    matrix = validate_float_array("correlation", correlation)
    if not matrix.ndim:
        matrix = np.where(np.eye(count, dtype=bool), 1.0, matrix)
    if matrix.shape != (count, count):
        raise InputError(
            f"x has {count} columns, so correlation must be a number or have shape "
            f"({count}, {count}), but has shape {matrix.shape}"
        )
    if order := find_column_order("correlation", get_column_names(correlation), names):
        matrix = matrix[np.ix_(order, order)]
    requirements = {
        "have entries from -1 to 1": ~(np.abs(matrix) <= 1 + CORRELATION_TOLERANCE),
        "have 1 on its diagonal": np.diag(np.abs(np.diag(matrix) - 1) > CORRELATION_TOLERANCE),
        "be symmetric": np.abs(matrix - matrix.T) > CORRELATION_TOLERANCE,
    }
    for requirement, is_invalid in requirements.items():
        for row, column in np.argwhere(is_invalid)[:1]:
            raise InputError(
                f"correlation must {requirement}, but entry ({row}, {column}) is "
                f"{matrix[row, column]:g}"
            )
    matrix = (matrix + matrix.T) / 2
    np.fill_diagonal(matrix, 1)
    if (eigenvalue := np.linalg.eigvalsh(matrix)[0]) < _MIN_EIGENVALUE:
        raise InputError(
            f"correlation must be positive definite, but it has the eigenvalue {eigenvalue:.3g}"
        )
    return matrix
