"""Moment estimates of the dispersion of counts, proportions and amounts.

They compare the variation within each cell with its expectation given the cell's total, so they do
not depend on the distribution of the cells' effects.
"""

import numpy as np

from priorfit.models.units.likelihoods import compute_means
from priorfit.models.units.observations import CellSums, Observations
from priorfit.models.units.tree import divide_sums
from priorfit.numerics.arrays import Floats
from priorfit.numerics.links import LOGIT_LINK
from priorfit.solvers.scalar import find_scalar_root

# Counts and proportions are overdispersed if Pearson's statistic is this many standard errors
# above its expectation.
_MIN_OVERDISPERSION_Z = 2.0
# The range of the log dispersion that is searched, and the tolerance of its moment equation.
_LOG_DISPERSION_RANGE, _TOLERANCE = (-60.0, 60.0), 1e-4
# The dispersion is at most this multiple of the estimate that ignores the cells' sizes. The
# equation has no root if every cell's total is concentrated in one row.
_MAX_CORRECTION = 20.0
# At the overall mean, the linear term of the variance of amounts relative to the quadratic one is
# this multiple of the odds that a cell has only zeros.
_ZERO_ODDS_FACTOR = 2.0


def compute_zero_overdispersion(sums: CellSums, origin: float) -> float:
    """Return a in the variance function m + a * m**2 of amounts, or 0 if no cell has only zeros.

    Under the variance function m**2, such a cell's likelihood grows without bound as m falls.
    """
    is_zero = sums.means[-1, sums.counts > 0] < -1 + np.finfo(float).eps ** 0.5
    if not is_zero.any():
        return 0.0
    odds = is_zero.sum() / (np.count_nonzero(~is_zero) + 1)
    return float(np.exp(-origin) / (_ZERO_ODDS_FACTOR * odds))


def estimate_dispersion(
    observations: Observations,
    sums: CellSums,
    points: Floats,
    overdispersion: float,
    term_count: int,
    is_tested: bool,
) -> float:
    """Estimate the dispersion from `sums`, which were computed at `points` and `overdispersion`.

    For counts it is a in the variance m + a * m**2, and otherwise a factor of the variance. It is 0
    if `is_tested` and counts or proportions are not significantly overdispersed.
    """
    df, residuals = np.maximum(sums.counts - 1, 0), sums.means[-1]
    likelihood, observed = observations.likelihood, float(sums.squares.sum())
    is_binary = likelihood == "binomial" and observations.names.weights is None
    if is_binary or not observed or df.sum() <= term_count:
        return float(likelihood == "gamma")
    df *= 1 - term_count / df.sum()
    ratios, inverse_weights = 1 + residuals, divide_sums(np.ones(()), sums.weights)
    # The expectation is (constant + dispersion * linear) / (1 + dispersion * shrinkage).
    if likelihood == "gamma":
        # This is the share of the variance that is proportional to the squared mean.
        shares = overdispersion * sums.mean_weights if overdispersion else np.ones(())
        constant, linear = np.zeros(len(df)), df * ratios * (1 - shares + shares * ratios)
        shrinkage = shares * inverse_weights
    elif likelihood == "poisson":
        inflations = 1 / (1 - overdispersion * sums.mean_weights)
        constant = df * ratios / inflations
        linear = df * ratios**2 * sums.mean_weights
        shrinkage = sums.mean_weights * inverse_weights
    else:
        means = compute_means(LOGIT_LINK, points)
        trials = sums.weights / (means * (1 - means))
        constant = df * np.maximum((1 + (1 - means) * residuals) * (1 - means * residuals), 0)
        constant *= trials / np.maximum(trials - 1, np.minimum(trials, 1) + (trials == 0))
    excess = observed - constant.sum()
    se = np.sqrt(2 * divide_sums(constant**2, df).sum())
    if likelihood != "gamma" and excess <= is_tested * _MIN_OVERDISPERSION_Z * se:
        return 0.0
    if likelihood == "binomial":
        return observed / (float(constant.sum()) or observed)

    def compute_residual(log_dispersion: float) -> float:
        dispersion = np.exp(log_dispersion)
        expected = (constant + dispersion * linear) / (1 + dispersion * shrinkage)
        return float(expected.sum() - observed) / excess

    low, high = _LOG_DISPERSION_RANGE
    high = min(high, np.log(_MAX_CORRECTION * excess / linear.sum()))
    return float(np.exp(find_scalar_root(compute_residual, min(low, high - 1), high, _TOLERANCE)))
