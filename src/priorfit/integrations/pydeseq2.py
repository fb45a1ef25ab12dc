"""Conversion of PyDESeq2 and DESeq2 results to data, with detection of shrunken estimates."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy import special

from priorfit.data import Normal
from priorfit.data.columns import convert_columns, to_float64
from priorfit.design.labels import is_library_instance
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats

_REQUIRED_COLUMNS = ("log2FoldChange", "lfcSE")
_OPTIONAL_COLUMNS = ("stat", "pvalue", "baseMean")

# Rounding moves the ratio of log2FoldChange / lfcSE to the test's z both ways, so its median stays
# within a percent of 1. Shrinkage lowers it.
_MIN_WALD_RATIO = 0.97
# A Wald z is within a few percent of the root of a likelihood-ratio statistic, provided that
# log2FoldChange and lfcSE are both below the second limit. Zero counts lower it further.
_MIN_LIKELIHOOD_RATIO = 0.95
_MAX_QUADRATIC_CHANGE = 1.0
# Below this z, the ratio is dominated by rounding.
_MIN_Z = 0.5
# The relative error that rounding to two decimals leaves in stat * lfcSE, and the quantile of the
# rows' errors that must be within it in a threshold test.
_THRESHOLD_TOLERANCE = 0.05
_THRESHOLD_ERROR_QUANTILE = 0.75
# Unshrunk standard errors fall as counts rise, so the lowest decile of baseMean has the largest
# median. With this many rows, sampling error does not take it below this ratio to another's.
_MIN_TREND_ROW_COUNT = 500
_MIN_LOW_COUNT_SE_RATIO = 0.75


def from_pydeseq2(results: Any, *, keep_outliers: bool = False) -> Normal:
    """Convert the log fold changes of a differential expression analysis to data for `pf.fit`.

    Parameters
    ----------
    results : DeseqStats, pandas.DataFrame or polars.DataFrame
        A `DeseqStats` after ``summary()``, or a table with DESeq2's result columns.
    keep_outliers : bool, default False
        Whether to keep genes without a `pvalue`, which marks a count outlier. By default they are
        missing rows.

    Returns
    -------
    Normal
        Each gene's `log2FoldChange` and `lfcSE`, with the index of `results`.

    Raises
    ------
    InputError
        If the fold changes are already shrunk, or a required column is absent.

    Examples
    --------
    >>> import pandas as pd
    >>> frame = pd.DataFrame({"log2FoldChange": [1.5, -0.2], "lfcSE": 0.4}, index=["FKBP5", "ACTB"])
    >>> data = from_pydeseq2(frame)
    >>> list(data.index), data.x
    (['FKBP5', 'ACTB'], array([ 1.5, -0.2]))
    """
    frame = _get_results_frame(results)
    if absent_names := [name for name in _REQUIRED_COLUMNS if name not in frame.columns]:
        column_names = ", ".join(map(str, frame.columns))
        raise InputError(f"results has no column {absent_names[0]!r}: it has {column_names}")
    names = [name for name in (*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS) if name in frame.columns]
    columns, index = convert_columns(**{name: frame[name] for name in names})
    # These are copied, since lfc_shrink overwrites these columns.
    log_fold_change, se = (to_float64(columns[name]).copy() for name in _REQUIRED_COLUMNS)
    # A DeseqStats records whether it was shrunk.
    if frame is results and (evidence := _find_shrinkage_evidence(columns)):
        raise InputError(
            f"these fold changes are already shrunk, since {evidence}: pass the results from "
            "before lfcShrink() or lfc_shrink()"
        )
    if "pvalue" in columns and not keep_outliers:
        log_fold_change = np.where(np.isnan(columns["pvalue"]), np.nan, log_fold_change)
    data = Normal(log_fold_change, se)
    data.index = index
    return data


def _get_results_frame(results: Any) -> Any:
    if any(is_library_instance(results, library, "DataFrame") for library in ("pandas", "polars")):
        return results
    if not hasattr(results, "lfc_shrink"):
        raise InputError(
            "results must be a DeseqStats object or its results_df, "
            f"but it is a {type(results).__name__}"
        )
    if getattr(results, "shrunk_LFCs", False):
        raise InputError("these fold changes are already shrunk: pass them before lfc_shrink()")
    if not hasattr(results, "results_df"):
        raise InputError("this DeseqStats has no results yet: call its summary() first")
    return results.results_df


def _find_shrinkage_evidence(columns: Mapping[str, Any]) -> str | None:
    """Describe how the columns of a DESeq2 table contradict unshrunk estimates, if they do."""
    log_fold_change, se = to_float64(columns["log2FoldChange"]), to_float64(columns["lfcSE"])
    statistic, p_value, base_mean = (
        np.broadcast_to(
            to_float64(columns[name]) if name in columns else np.nan, log_fold_change.shape
        )
        for name in _OPTIONAL_COLUMNS
    )
    is_usable = np.isfinite(log_fold_change) & np.isfinite(se) & (se > 0)
    if _has_small_errors_at_low_counts(se[is_usable], base_mean[is_usable]):
        return "lfcSE is smaller at the lowest baseMean than at higher ones"

    source, test_z, min_ratio = "pvalue", -special.ndtri(p_value / 2), _MIN_LIKELIHOOD_RATIO
    if np.isfinite(statistic).any():
        source, test_z, min_ratio = "stat", np.abs(statistic), _MIN_WALD_RATIO
        if degrees_of_freedom := _infer_chi_squared_df(statistic, p_value):
            if degrees_of_freedom > 1:
                return None  # The test is of several coefficients, so it does not bound this one.
            test_z, min_ratio = np.sqrt(test_z), _MIN_LIKELIHOOD_RATIO
    if min_ratio == _MIN_LIKELIHOOD_RATIO:
        is_usable &= np.maximum(np.abs(log_fold_change), se) < _MAX_QUADRATIC_CHANGE
    is_usable &= np.isfinite(test_z) & (test_z > _MIN_Z)
    if not is_usable.any():
        return None
    log_fold_change, se, statistic, test_z = (
        column[is_usable] for column in (log_fold_change, se, statistic, test_z)
    )
    ratio = float(np.median(np.abs(log_fold_change / se) / test_z))
    if ratio >= min_ratio or _is_threshold_test(log_fold_change, se, statistic):
        return None
    return f"log2FoldChange / lfcSE is typically {ratio:.2f} of the z that {source} implies"


def _has_small_errors_at_low_counts(se: Floats, base_mean: Floats) -> bool:
    if len(se) < _MIN_TREND_ROW_COUNT or not np.ptp(base_mean) > 0:
        return False
    medians = [np.median(decile) for decile in np.array_split(se[np.argsort(base_mean)], 10)]
    return bool(medians[0] < _MIN_LOW_COUNT_SE_RATIO * max(medians))


def _infer_chi_squared_df(statistic: Floats, p_value: Floats) -> int:
    """Return the degrees of freedom of a likelihood-ratio test, or 0 for another kind of test."""
    is_usable = (statistic > 0) & (p_value > 0) & (p_value < 1)
    if not is_usable.any() or (statistic < -_MIN_Z).any():
        return 0
    statistic, p_value = statistic[is_usable], p_value[is_usable]
    estimates = special.chdtriv(1 - p_value, statistic)
    degrees_of_freedom = np.round(np.median(np.nan_to_num(estimates)))
    errors = np.abs(special.chdtrc(degrees_of_freedom, statistic) / p_value - 1)
    return int(degrees_of_freedom) if np.median(errors) < 1 - _MIN_WALD_RATIO else 0


def _is_threshold_test(log_fold_change: Floats, se: Floats, statistic: Floats) -> bool:
    """Return whether `statistic` is the distance of each estimate from one non-zero null value."""
    distance = statistic * se
    for thresholds in (
        log_fold_change - distance,
        log_fold_change + distance,
        np.abs(log_fold_change) + np.abs(distance),
    ):
        threshold = np.median(thresholds)
        errors = np.abs(thresholds - threshold) / (se + np.abs(distance))
        if (
            len(errors) > 2
            and np.quantile(errors, _THRESHOLD_ERROR_QUANTILE) < _THRESHOLD_TOLERANCE
        ):
            return bool(abs(threshold) > _THRESHOLD_TOLERANCE * np.median(se))
    return False
