"""Validation of the arguments of posterior summaries, and masking of special rows."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.base import Data, Kind
from priorfit.data.columns import MAX_MAGNITUDE, convert_columns, reject_rows
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices
from priorfit.priors.base import Prior
from priorfit.validation import validate_float_array

#: A null value, an interval (low, high), or None for the likelihood's default.
Null = float | tuple[float, float] | None


def validate_row_order(name: str, values: Any, data: Data) -> None:
    """Raise if `values` is a pandas series with the labels of `data` in a different order."""
    if data.index is not None and hasattr(values, "iloc") and values.shape == data.index.shape:
        convert_columns(**{"data": data.index.to_series().isna(), name: values.isna()})


def validate_row_values(name: str, values: ArrayLike, data: Data) -> Floats:
    """Return the argument `name` as a scalar array, or one with an entry for each row of `data`."""
    array = validate_float_array(name, values)
    if array.shape not in ((), (len(data),)):
        raise InputError(
            f"{name} must be one number or one for each of the {len(data):,} rows, "
            f"but has shape {array.shape}"
        )
    validate_row_order(name, values, data)
    return array


def validate_threshold(threshold: ArrayLike | None, data: Data) -> Floats:
    """Return `threshold` as `validate_row_values` does; if it is None, the default null."""
    threshold = data.default_null if threshold is None else threshold
    if threshold is None:
        raise InputError(f"{data.name} data have no natural threshold: pass one")
    t = validate_row_values("threshold", threshold, data)
    reject_rows(
        "threshold",
        f"must be at most {MAX_MAGNITUDE:g} in size",
        lambda v: np.abs(v) > MAX_MAGNITUDE,
        t,
    )
    return t


def validate_null(null: Null, data: Data) -> tuple[Floats, Floats]:
    """Return the ends (low, high) of `null` or, if it is None, of the default null of `data`."""
    value = data.default_null if null is None else null
    if value is None:
        raise InputError(
            f"{data.name} data have no natural null value: "
            "pass null=, such as null=1.0 or null=(0.8, 1.25)"
        )
    ends = validate_float_array("null", value)
    if ends.shape not in ((), (2,)) or not ends.flat[0] <= ends.flat[-1]:
        raise InputError(f"null must be a number or a pair (low, high), but it is {null!r}")
    support_low, support_high = data.support
    if ends.flat[-1] < support_low or ends.flat[0] > support_high:
        raise InputError(
            f"for {data.name} data theta runs from {support_low:g} to {support_high:g}, "
            f"so the null cannot be {null!r}"
        )
    return np.array(ends.flat[0], dtype=float), np.array(ends.flat[-1], dtype=float)


def validate_indices(name: str, indices: ArrayLike, row_count: int) -> Indices:
    """Return the argument `name` as non-negative indices into `row_count` rows."""
    array = np.asarray(indices)
    if array.size and array.dtype.kind not in "iu":
        raise InputError(f"{name} must be integer row indices, but it is {indices!r:.60}")
    if (is_invalid := (array < -row_count) | (array >= row_count)).any():
        raise InputError(
            f"there are {row_count:,} rows, so {name} cannot be {array[is_invalid].flat[0]}"
        )
    return np.asarray(array.astype(np.intp) % max(row_count, 1))


def validate_row_selection(rows: ArrayLike | slice, data: Data, name: str = "rows") -> Indices:
    """Return the indices of the rows of `data` that indices, a boolean mask or a slice select."""
    if isinstance(rows, slice):
        return np.arange(len(data))[rows]
    array = np.atleast_1d(rows)
    if array.ndim > 1 or (array.dtype == bool and len(array) != len(data)):
        raise InputError(
            f"{name} must be a list of indices, or a boolean for each of the {len(data):,} "
            f"rows, but has shape {array.shape}"
        )
    if array.dtype == bool:
        validate_row_order(name, rows, data)
        return np.flatnonzero(array)
    return validate_indices(name, array, len(data))


def mask_rows(values: Any, data: Data, *kinds: Kind, fill_value: float = np.nan) -> Any:
    """Set the last axis of `values` to `fill_value` at rows of the given `kinds`, in place."""
    if not data.is_all_informative:
        values[..., np.isin(data.row_kinds(), kinds)] = fill_value
    return values


def validate_data_and_prior(data: Data, prior: Prior) -> None:
    """Raise `InputError` unless the support of `prior` is within the parameter range of `data`."""
    validate_data(data)
    if not isinstance(prior, Prior):
        raise InputError(f"prior must come from pf.priors or fit.prior, but it is {prior!r}")
    low, high = prior.support()
    if low < data.support[0] or high > data.support[1]:
        raise InputError(
            f"for {data.name} data theta runs from {data.support[0]:g} to {data.support[1]:g}, "
            f"but this prior runs from {low:g} to {high:g}"
        )


def validate_data(data: Data) -> None:
    """Raise `InputError` unless `data` is an instance of `Data`."""
    if not isinstance(data, Data):
        raise InputError(
            "data must be a data object, such as pf.Normal(x, se) or pf.Poisson(counts), "
            f"but it is a {type(data).__name__}"
        )
