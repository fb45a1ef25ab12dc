"""`MultivariateNormal`: rows of estimates whose normal errors may be correlated."""

import copy
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from priorfit import markup
from priorfit.data.columns import (
    MIN_MAGNITUDE,
    convert_columns,
    validate_finite,
    validate_magnitude,
)
from priorfit.data.dask_data import DaskData, has_dask_collection
from priorfit.errors import InputError, RowError
from priorfit.multivariate.columns import (
    Names,
    convert_matrix,
    find_column_index,
    find_column_order,
    get_column_names,
    split_columns,
    validate_correlation,
    validate_unique_names,
)
from priorfit.multivariate.engine import MAX_COLUMN_COUNT
from priorfit.numerics.arrays import Floats, Mask, RowSelector

# One observation gives no standard error.
_MIN_SAMPLE_SIZE = 2


class MultivariateNormal:
    """Rows of estimates, each with a normal error. The errors of one row may be correlated.

    Parameters
    ----------
    x : array_like, data frame or dict of columns, of shape (rows, columns)
        The estimates, in at most 256 columns. NaN marks a missing cell, which is predicted from
        the rest of its row. Dask arrays and frames give lazy results.
    se : float, array_like or data frame
        Standard errors: one number, one for each column, shape (rows, 1), or the shape of `x`.
        Columns with the names of those of `x` are matched by name, and others by position.
    correlation : float or array_like of shape (columns, columns), optional
        The correlation of a row's errors; a number applies to every pair. By default it is
        estimated or, with a `reference`, taken as 0.
    reference : str or int, optional
        A column, such as a control, to subtract from the others. The differences share its error.
        Results are for the differences, so they omit this column.
    sample_size : float, array_like or data frame, optional
        The number of observations behind each standard error, at least 2, in any shape that `se`
        may have. Pass it if it is below about 100: the errors are then moderated, and allow for
        Student t tails. New rows may then need it too. It cannot be used with `reference`.
    columns : sequence of str, optional
        Column names. The default is those of a frame `x`.

    Attributes
    ----------
    x, se : ndarray of shape (rows, columns)
    sample_size : ndarray of shape (rows, columns), or None
    correlation : ndarray or None
    reference : int or None
    column_names : tuple of str, or None
    index : pandas.Index or None

    Raises
    ------
    InputError
        If shapes differ, a value is invalid, `correlation` is not positive definite, or there are
        too many columns.

    Examples
    --------
    >>> import priorfit as pf
    >>> pf.MultivariateNormal({"clicks": [1.2, 0.1], "orders": [0.8, None]}, se=[0.5, 0.4])
    <MultivariateNormal data: 2 rows, 2 columns>
    """

    name = "multivariate_normal"

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """Return `DaskData` if `x` or `se` is a Dask collection."""
        if has_dask_collection([*args, *kwargs.values()]):
            return _build_dask_data(*args, **kwargs)
        return super().__new__(cls)

    def __init__(
        self,
        x: Any,
        se: Any,
        correlation: Any = None,
        *,
        reference: str | int | None = None,
        sample_size: Any = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        names, x_columns, se_columns, size_columns = _split_arguments(x, se, sample_size, columns)
        count, labels = len(x_columns), names or range(len(x_columns))
        named_x = {f"x[:, {label!r}]": v for label, v in zip(labels, x_columns, strict=True)}
        named_se = {f"se[:, {label!r}]": v for label, v in zip(labels, se_columns, strict=True)}
        named_sizes = {
            f"sample_size[:, {label!r}]": v for label, v in zip(labels, size_columns, strict=False)
        }
        arrays, self.index = convert_columns(**named_x, **named_se, **named_sizes)
        for name in named_x:
            validate_finite(name, arrays[name], allow_negative=True)
        for name in named_se:
            validate_magnitude(name, arrays[name], MIN_MAGNITUDE)
        self.x = convert_matrix(x, {name: arrays[name] for name in named_x})
        self.x.flags.writeable = False
        self.se = _broadcast_matrix(se, {name: arrays[name] for name in named_se}, self.x.shape)
        self.sample_size: Floats | None = None
        if named_sizes:
            if reference is not None:
                raise InputError("sample_size cannot be used with reference: omit one of them")
            sizes = {name: arrays[name] for name in named_sizes}
            self.sample_size = _broadcast_matrix(sample_size, sizes, self.x.shape)
            _validate_sample_sizes(self.sample_size, self.x, self.se, list(named_sizes))
        self.column_names = names
        self.correlation, self.reference = None, None
        if correlation is not None:
            self.correlation = validate_correlation(correlation, names, count)
        if reference is not None:
            self.reference = find_column_index("reference", reference, names, count)
            if count == 1:
                raise InputError("reference needs another column to compare, but x has 1 column")

    def __len__(self) -> int:
        return len(self.x)

    def __repr__(self) -> str:
        return f"<MultivariateNormal data: {len(self):,} rows, {self.x.shape[1]} columns>"

    def _repr_html_(self) -> str:
        return markup.format_notebook_summary(repr(self))

    def _select_rows(self, rows: RowSelector) -> Self:
        subset = copy.copy(self)
        subset.x, subset.se = self.x[rows], self.se[rows]
        subset.sample_size = None if self.sample_size is None else self.sample_size[rows]
        subset.index = None if self.index is None else self.index[rows]
        return subset


def select_rows(data: MultivariateNormal, rows: RowSelector) -> MultivariateNormal:
    """Return the `rows` of `data`, without validating them again."""
    return data._select_rows(rows)


def find_missing_rows(x: Floats, se: Floats, reference: int | None) -> Mask:
    """Return which rows have no observed cell, or no observed difference from `reference`."""
    is_missing = np.isnan(x) | np.isnan(se)
    if reference is not None:
        is_missing = np.delete(is_missing | is_missing[:, [reference]], reference, axis=1)
    return np.asarray(is_missing.all(axis=1))


def _broadcast_matrix(original: Any, columns: dict[str, Floats], shape: tuple[int, ...]) -> Floats:
    """Return a read-only matrix of `columns`, each of which is a vector or a scalar."""
    if not any(column.ndim for column in columns.values()):
        return np.broadcast_to(np.array(list(columns.values()), dtype=float), shape)
    vectors = np.broadcast_arrays(*columns.values())
    return np.broadcast_to(
        convert_matrix(original, dict(zip(columns, vectors, strict=True))), shape
    )


def _validate_sample_sizes(sizes: Floats, x: Floats, se: Floats, names: list[str]) -> None:
    """Raise unless each observed cell has a sample size from which to estimate a variance."""
    for column, name in enumerate(names):
        is_observed = np.isfinite(x[:, column]) & np.isfinite(se[:, column])
        is_valid = (sizes[:, column] >= _MIN_SAMPLE_SIZE) & (sizes[:, column] < np.inf)
        if len(rows := np.flatnonzero(is_observed & ~is_valid)):
            requirement = f"must be finite and at least {_MIN_SAMPLE_SIZE}"
            raise RowError(name, int(rows[0]), float(sizes[rows[0], column]), requirement)


def _split_arguments(
    x: Any, se: Any, sample_size: Any, columns: Sequence[str] | None
) -> tuple[Names | None, list[Any], list[Any], list[Any]]:
    """Return the names, and the columns of `x`, `se` and `sample_size`, if that is given."""
    x_columns, names = split_columns("x", x), get_column_names(x)
    if not 1 <= (count := len(x_columns)) <= MAX_COLUMN_COUNT:
        raise InputError(
            f"x has {count:,} columns, but must have from 1 to the limit of {MAX_COLUMN_COUNT}; "
            "its rows are the units"
        )
    given_names = names
    if columns is not None:
        given_names = tuple(map(str, [columns] if isinstance(columns, str) else columns))
        if len(given_names) != count:
            raise InputError(f"x has {count} columns, but columns has {len(given_names)} names")
        validate_unique_names("columns", given_names)
    se_columns = _split_matrix("se", se, count, names or given_names)
    if sample_size is None:
        return given_names, x_columns, se_columns, []
    size_columns = _split_matrix("sample_size", sample_size, count, names or given_names)
    return given_names, x_columns, se_columns, size_columns


def _split_matrix(argument: str, values: Any, count: int, names: Names | None) -> list[Any]:
    """Return a column or a scalar of `values` for each of the `count` columns of x."""
    is_frame = isinstance(values, Mapping) or hasattr(values, "columns")
    is_lazy = has_dask_collection([values])
    if not is_frame and not hasattr(values, "shape"):
        values = np.array(values, dtype=object)
    if is_frame or len(values.shape) == 2:
        columns = split_columns(argument, values)
        columns *= count if len(columns) == 1 else 1
    elif not values.shape:
        columns = [values] * count
    else:
        columns = list(values) if len(values.shape) == 1 and not is_lazy else []
    if len(columns) != count:
        actual = f"{len(columns)} columns" if is_frame else f"shape {values.shape}"
        raise InputError(
            f"x has {count} columns, so {argument} must be a number, or have shape ({count},), "
            f"(rows, 1) or (rows, {count}), but has {actual}"
        )
    if order := find_column_order(argument, get_column_names(values), names):
        columns = [columns[index] for index in order]
    return columns


class _PartitionConstructor:
    """Builds `MultivariateNormal` from one argument for each column, as `DaskData` requires."""

    def __init__(self, column_count: int, arguments: list[str], options: dict[str, Any]) -> None:
        self._options, self._column_count = options, column_count
        self._keys = {
            argument: [f"{argument}_{index}" for index in range(column_count)]
            for argument in arguments
        }
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(name, kind) for keys in self._keys.values() for name in keys]
        )

    def __call__(self, **columns: Any) -> MultivariateNormal:
        names = self._options["columns"] or range(self._column_count)
        matrices: dict[str, Any] = {
            argument: {str(name): columns[key] for name, key in zip(names, keys, strict=True)}
            for argument, keys in self._keys.items()
        }
        data = MultivariateNormal(**matrices, **self._options)
        data.column_names = self._options["columns"]
        return data


def _build_dask_data(
    x: Any,
    se: Any,
    correlation: Any = None,
    *,
    reference: str | int | None = None,
    sample_size: Any = None,
    columns: Sequence[str] | None = None,
) -> DaskData:
    names, x_columns, se_columns, size_columns = _split_arguments(x, se, sample_size, columns)
    options = {"correlation": correlation, "reference": reference, "columns": names}
    arguments = ["x", "se"] + ["sample_size"] * bool(size_columns)
    constructor = _PartitionConstructor(len(x_columns), arguments, options)
    return DaskData(constructor, (*x_columns, *se_columns, *size_columns), {})
