"""One univariate prior for all columns whose estimates have the same distribution."""

from dataclasses import replace

import numpy as np
from scipy import special

from priorfit.covariates.transform import LINKS, LocationScaleTransform
from priorfit.data import Normal
from priorfit.families import Auto
from priorfit.fitting.estimation import defer_fit_warnings, fit
from priorfit.fitting.model import Fit
from priorfit.multivariate.engine.rows import Standardiser, build_cells
from priorfit.numerics.arrays import Floats, Mask

# With fewer rows, differences among the columns that matter could go undetected.
_MIN_ROW_COUNT = 2000
# With more cells, their copies would take too much memory, and pooling saves little time.
_MAX_CELL_COUNT = 2_000_000
# The quantiles at which histograms are split. Effects differ most in the tails.
_TAIL_PROBABILITIES = np.array([0.0025, 0.01, 0.03, 0.1, 0.3])
# The probability that any of several identically distributed columns is left out.
_TEST_LEVEL = 0.02
# Each round of tests compares the columns with those that passed the previous one.
_ROUND_COUNT = 3
# Columns whose log scales span less than this share one `Fit`, and so its lookup tables.
_MAX_LOG_SCALE_RANGE = 0.05
# Fits of so few rows give too many false signs across this many columns, which pooling prevents.
_MAX_SHORT_ROW_COUNT = 40
_MIN_SHORT_COLUMN_COUNT = 5
# Such columns are pooled only if they all pass two rank tests. The level is high, since pooling
# unlike columns raises the squared error.
_RANK_TEST_LEVEL = 0.05
# With fewer usable cells in a column, those tests have too little power.
_MIN_SHORT_CELL_COUNT = 8


def fit_pooled_columns(
    x: Floats, se: Floats, standardiser: Standardiser, family: Auto
) -> dict[int, Fit]:
    """Return fits, by column, that are one prior in units of each column's typical error."""
    is_short = len(x) <= _MAX_SHORT_ROW_COUNT and x.shape[1] >= _MIN_SHORT_COLUMN_COUNT
    if (len(x) < _MIN_ROW_COUNT and not is_short) or x.size > _MAX_CELL_COUNT:
        return {}
    cells = build_cells(x, se, standardiser.correlation, standardiser.reference)
    scales = standardiser.column_scales
    is_informative = cells.is_informative
    z_scores = cells.x / np.where(is_informative, cells.se, 1)
    if is_short:
        is_pooled = np.full(len(scales), _test_rank_homogeneity(z_scores, is_informative))
    else:
        is_pooled = is_informative.sum(axis=0) >= _MIN_ROW_COUNT / 2
        for _ in range(_ROUND_COUNT):
            if is_pooled.sum() < 2:
                return {}
            is_pooled &= _test_homogeneity(z_scores, is_informative, is_pooled)
    if len(columns := np.flatnonzero(is_pooled)) < 2:
        return {}
    factors, is_used = np.ones(len(columns)), is_informative[:, columns]
    if np.ptp(logs := np.log(scales[columns])) > _MAX_LOG_SCALE_RANGE:
        factors = np.exp(logs - logs.mean())
    # The cells of a row are not independent observations if they are correlated.
    covariance = np.cov(np.tanh(z_scores[:, columns]), rowvar=False)
    if not (variances := np.diag(covariance)).all():
        return {}
    design_effect = (np.square(covariance) / np.outer(variances, variances)).sum(axis=1).mean()
    estimates, errors = ((values[:, columns] / factors)[is_used] for values in cells)
    with defer_fit_warnings():
        pooled = fit(
            Normal(estimates, errors, weights=1 / design_effect), family, check_selection=False
        )
    if pooled.dependence or pooled.error_model or pooled.roundoff_se:
        return {}
    pooled = pooled.without_rows(pooled.log_likelihood)
    return {int(j): _rescale_fit(pooled, f) for j, f in zip(columns, factors, strict=True)}


def _test_homogeneity(values: Floats, is_observed: Mask, is_pooled: Mask) -> Mask:
    """Return which columns pass a chi-square test against the median histogram of `is_pooled`."""
    probabilities = [*_TAIL_PROBABILITIES, *(1 - _TAIL_PROBABILITIES[::-1])]
    edges = np.quantile(values[is_observed & is_pooled], probabilities)
    bin_count, column_count = len(edges) + 1, len(is_pooled)
    indices = np.searchsorted(edges, values) + bin_count * np.arange(column_count)
    counts = np.bincount(indices[is_observed], minlength=bin_count * column_count)
    counts = counts.reshape(column_count, bin_count)
    totals = counts.sum(axis=1, keepdims=True)
    expected = totals * np.median(counts[is_pooled] / totals[is_pooled], axis=0)
    # The square root stabilises the variance of the small counts in the tails.
    statistics = 4 * np.square(np.sqrt(counts) - np.sqrt(expected)).sum(axis=1)
    return np.asarray(special.chdtrc(len(edges), statistics) > _TEST_LEVEL / column_count)


def _test_rank_homogeneity(values: Floats, is_observed: Mask) -> bool:
    """Return whether the columns pass Friedman-type tests of equal location and equal spread.

    Ranks are centred within rows, so that correlated columns do not lower the tests' power.
    """
    observed, counts = values[is_observed], is_observed.sum(axis=0)
    if counts.min() < _MIN_SHORT_CELL_COUNT:
        return False
    for sample in (observed, np.abs(observed - np.median(observed))):
        ranks = np.zeros(values.shape)
        ranks[is_observed] = np.searchsorted(np.sort(sample), sample)
        row_counts = np.maximum(is_observed.sum(axis=1, keepdims=True), 1)
        ranks -= is_observed * ranks.sum(axis=1, keepdims=True) / row_counts
        if not ranks.any():
            return False
        variance = np.square(ranks).sum() / (row_counts - 1).sum()
        statistic = (np.square(ranks.sum(axis=0)) / counts).sum() / variance
        if special.chdtrc(len(counts) - 1, statistic) < _RANK_TEST_LEVEL / 2:
            return False
    return True


def _rescale_fit(original: Fit, factor: float) -> Fit:
    """Return the fit to estimates and standard errors that are `factor` times as large."""
    if factor == 1:
        return original
    transform = LocationScaleTransform(LINKS["normal"], 0.0, np.zeros(()), np.asarray(factor))
    doubt = original.doubt
    assert doubt is not None
    doubt = replace(
        doubt,
        blurred=transform.transform_prior(doubt.blurred),
        resolution_limit=factor * doubt.resolution_limit,
        guard=doubt.guard and transform.transform_prior(doubt.guard),
        margin=factor * doubt.margin,
    )
    rescaled = replace(original, prior=transform.transform_prior(original.prior), doubt=doubt)
    jacobian = original.n_fitted * np.log(factor)
    return rescaled.without_rows(original.log_likelihood - jacobian)
