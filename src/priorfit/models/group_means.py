"""Group means of raw observations, with moderated standard errors."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data import Normal, StudentT
from priorfit.data.columns import convert_columns, to_float64, validate_finite
from priorfit.design.combinations import encode_combinations
from priorfit.design.labels import (
    MISSING_CODE,
    encode_labels,
    get_frame_columns,
    is_library_instance,
)
from priorfit.errors import InputError, MissingRowsWarning
from priorfit.models.units.variances import compute_sample_variances, moderate_variances
from priorfit.numerics.arrays import Floats, Indices


class GroupStatistics(NamedTuple):
    """Sufficient statistics of each group. An empty group has mean 0."""

    sizes: Floats
    means: Floats
    #: Sums of squared deviations from the group's mean.
    sums_of_squares: Floats


def group_means(values: ArrayLike, groups: Any, *, normal: bool = False) -> StudentT | Normal:
    """Compute each group's mean and a moderated standard error.

    The groups' variances have a fitted inverse gamma prior with d0 degrees of freedom and scale v0.
    A group of n rows with sample variance s2 has ``df = d0 + n - 1`` and
    ``se**2 = (d0 * v0 + (n - 1) * s2) / (df * n)``, which is positive even if n = 1 or s2 = 0. No
    df exceeds the pooled degrees of freedom. If the variances depend on the means, as they do for
    skewed values, v0 is a fitted function of the group's mean.

    Parameters
    ----------
    values : array_like of shape (row_count,)
        Raw observations.
    groups : array_like of shape (row_count,) or data frame
        Group labels. The columns of a frame define a group for each observed combination. Rows
        with a missing value or label are excluded, with a warning.
    normal : bool, default False
        Whether to return `Normal` instead of `StudentT` data.

    Returns
    -------
    StudentT or Normal
        One row for each group, in sorted order, with n as its `sample_size`. If pandas is
        installed, `index` holds the labels.

    Raises
    ------
    InputError
        If no group has two different values.

    Examples
    --------
    >>> data = group_means([1, 3, 5, 7, 9], ["a", "a", "b", "b", "c"])
    >>> list(data.index), data.x, data.se.round(2)
    (['a', 'b', 'c'], array([2., 6., 9.]), array([1.  , 1.  , 1.41]))
    """
    keys = get_frame_columns(groups)
    keys = [groups] if keys is None else keys
    if not keys:
        raise InputError("groups has no column")
    labels, codes = _encode_label_combinations(keys)
    # A column with the length and index of `groups`, against which `values` is aligned.
    reference = keys[0].isna() if is_library_instance(keys[0], "pandas", "Series") else codes
    column = to_float64(convert_columns(values=values, groups=reference)[0]["values"])
    validate_finite("values", column, allow_negative=True)
    is_complete = (codes >= 0) & ~np.isnan(column)
    if not is_complete.all():
        message = f"missing values in {(~is_complete).sum():,} of {len(column):,} rows: excluded"
        warnings.warn(message, MissingRowsWarning, stacklevel=2)
        column, codes = column[is_complete], codes[is_complete]

    group_count = len(labels[0])
    sizes, means, sums_of_squares = compute_group_statistics(column, codes, group_count)
    df = np.maximum(sizes - 1, 0)
    s2 = compute_sample_variances(means, sums_of_squares, df)
    if not s2.any():
        raise InputError(
            "no group has two different values, so the within-group variance cannot be estimated: "
            "pass known standard errors to pf.Normal"
        )
    sample_sizes = np.maximum(sizes, 1)
    sds, dfs = moderate_variances(s2, df, means)
    se = sds / np.sqrt(sample_sizes)
    means[sizes == 0] = np.nan
    data = (
        Normal(means, se, sample_size=sample_sizes)
        if normal
        else StudentT(means, se, dfs, sample_size=sample_sizes)
    )
    data.index = _build_pandas_index(labels, [getattr(key, "name", None) for key in keys])
    return data


def compute_group_statistics(
    values: Floats, codes: Indices, group_count: int, frequencies: Floats | None = None
) -> GroupStatistics:
    """Compute the statistics of the groups with codes from 0 to `group_count` - 1."""
    # Subtracting one of the group's values avoids cancellation when its mean is large, and gives
    # a constant group a sum of squares of exactly 0.
    origins = np.zeros(group_count)
    origins[codes] = values
    offsets = values - origins[codes]
    weighted_offsets = offsets if frequencies is None else frequencies * offsets
    sizes = np.bincount(codes, frequencies, group_count).astype(float)
    sums = np.bincount(codes, weighted_offsets, group_count)
    mean_offsets = sums / np.where(sizes > 0, sizes, 1)
    squares = np.bincount(codes, weighted_offsets * offsets, group_count) - sums * mean_offsets
    return GroupStatistics(sizes, origins + mean_offsets, np.maximum(squares, 0))


def _encode_label_combinations(keys: list[Any]) -> tuple[list[list[Any]], Indices]:
    """Return each key's label in every observed combination, and each row's combination code."""
    columns = [encode_labels(key, name="groups") for key in keys]
    if len(columns) == 1:
        return [columns[0][0]], columns[0][1]
    combinations, first_rows = encode_combinations([codes for _, codes in columns])
    is_complete = np.all([codes[first_rows] >= 0 for _, codes in columns], axis=0)
    labels = [
        [levels[code] for code in codes[first_rows[is_complete]]] for levels, codes in columns
    ]
    return labels, np.where(is_complete, np.cumsum(is_complete) - 1, MISSING_CODE)[combinations]


def _build_pandas_index(labels: list[list[Any]], names: list[Any]) -> Any:
    try:
        import pandas as pd
    except ImportError:
        return None
    if len(labels) > 1:
        return pd.MultiIndex.from_arrays(labels, names=names)
    return pd.Index(labels[0], name=None if names[0] == "" else names[0])
