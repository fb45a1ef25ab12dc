"""The correlation between the rows of a matrix, and its effect on their t-statistics.

Variation between samples that many rows share shifts and widens the histogram of the t-statistics
by chance, which a prior would attribute to true effects (Efron, 2007). Each residual direction is a
replicate of a null contrast, so the residuals measure how large that variation is.
"""

import numpy as np
from scipy import special

from priorfit.models.linear_models.least_squares import compute_weighted_residuals
from priorfit.numerics.arrays import Floats, Mask

# Limits on the rows and the cells whose residuals are examined, which bound the cost.
_MAX_SAMPLE_ROWS = 5000
_MAX_SAMPLE_CELLS = 1_000_000
# Fewer rows than this cannot tell correlation from noise.
_MIN_ROW_COUNT = 20
# The correlation is taken as 0 unless independent rows would give its estimate this rarely.
_SIGNIFICANCE_LEVEL = 0.001
# The t-statistics' variance is attributed to shared noise up to this many of its standard
# deviations above 1: the 99.5% point of a normal distribution.
_MAX_INFLATION_DEVIATIONS = 2.576


def estimate_variance_inflation(t: Floats, df: Floats, mean_squared_correlation: float) -> float:
    """Return the factor, at least 1, by which shared noise may have widened the null of `t`."""
    if not mean_squared_correlation:
        return 1.0
    observed = np.nanmedian(np.abs(t) / special.stdtrit(df, 0.75)) ** 2
    limit = 1 + _MAX_INFLATION_DEVIATIONS * np.sqrt(2 * mean_squared_correlation)
    return float(np.clip(observed, 1, limit))


def estimate_mean_squared_correlation(
    values: Floats, weights: Floats | None, basis: Floats, variances: Floats, is_used: Mask
) -> float:
    """Average over pairs of the rows in `is_used`, or return 0 if they may be independent."""
    rows, df = np.flatnonzero(is_used), len(basis) - basis.shape[1]
    row_count = len(rows)
    if row_count < _MIN_ROW_COUNT or df < 2:
        return 0.0
    limit = np.clip(_MAX_SAMPLE_CELLS // len(basis), _MIN_ROW_COUNT, _MAX_SAMPLE_ROWS)
    if row_count > limit:
        rows = np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))
    row_weights = weights[rows] if weights is not None and weights.ndim == 2 else weights
    residuals = compute_weighted_residuals(values[rows], row_weights, basis)
    residuals /= np.sqrt(variances[rows])[:, None]
    # The two Gram matrices have the same eigenvalues.
    gram = residuals.T @ residuals if len(rows) > len(basis) else residuals @ residuals.T
    row_squares = np.einsum("rs,rs->r", residuals, residuals)
    pair_squares = np.vdot(gram, gram) - row_squares @ row_squares
    # The mean squared sample correlation of two rows. For independent rows it is 1 / df.
    sample_square = pair_squares / (row_squares.sum() ** 2 - row_squares @ row_squares)
    df = min(df, int(residuals.any(axis=0).sum()) - basis.shape[1])
    if df < 2:
        return 0.0
    mean_square = (df * sample_square - 1) / (df - 1)
    # Under independence this is John's statistic for sphericity, which is about chi-squared.
    statistic_df = (df - 1) * (df + 2) / 2
    statistic = statistic_df * (1 + len(rows) * mean_square)
    is_significant = special.chdtrc(statistic_df, max(statistic, 0)) < _SIGNIFICANCE_LEVEL
    return float(min(mean_square, 1)) if is_significant else 0.0
