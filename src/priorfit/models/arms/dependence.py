"""The dependence of lifts that share a control, in a model of their first two moments.

A lift's estimate is theta + e - c, where c is the control's error. The true lifts of one test have
a common correlation. Under that model, the other arms of a test refine an arm's estimate by
generalised least squares. The refined estimate is unbiased given the arm's theta, so the fitted
prior applies to it as to any other row, whatever its shape.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.models.arms.lifts import Lifts, sum_by_test
from priorfit.numerics.arrays import Floats

# The values over which the posterior mean of the correlation is taken, under a uniform prior.
_CORRELATION_GRID = np.linspace(0, 0.95, 96)
# The variance of the true lifts is at least this fraction of a typical error variance.
_MIN_VARIANCE_RATIO = 1e-6
# A loading of 1 would make a conditional distribution degenerate.
_MAX_LOADING = 0.995


@dataclass(frozen=True)
class LiftMoments:
    """The mean and variance of the true lifts, and their correlation within a test."""

    mean: float
    variance: float
    correlation: float

    def __post_init__(self) -> None:
        if not (self.variance > 0 and 0 <= self.correlation < 1):
            raise InputError(
                "expected a positive variance and a correlation in [0, 1), "
                f"got {self.variance} and {self.correlation}"
            )


class RefinedLifts(NamedTuple):
    """Estimates that use every arm of their test, and the dependence of their posteriors."""

    data: Data
    #: The correlation of each row's posterior with a factor that its test shares.
    loadings: Floats
    #: The derivative of each refined estimate by the prior's mean.
    sensitivities: Floats


def estimate_lift_moments(lifts: Lifts, rows: Data, posterior_moments: Floats) -> LiftMoments:
    """Estimate the moments from `rows`, the corrected lifts, and their posterior means and sds."""
    is_used = lifts.is_informative
    means, sds = posterior_moments[:, is_used]
    noise = np.broadcast_to(rows.width(), len(rows))[is_used] ** 2
    mean = float(means.mean())
    variance = float(np.mean((means - mean) ** 2 + sds**2))
    variance = max(variance, _MIN_VARIANCE_RATIO * float(np.median(noise)))
    if lifts.baseline == "average":
        return LiftMoments(mean, variance, 0.0)
    weights, codes = 1 / (variance + noise), lifts.tests.codes[is_used]

    def sum_pair_products(values: Floats) -> Floats:
        return (np.bincount(codes, values) ** 2 - np.bincount(codes, values**2)) / 2

    pair_weights = sum_pair_products(weights)
    products = sum_pair_products(weights * (rows.estimate()[is_used] - mean))
    products -= sum_pair_products(weights * np.sqrt(lifts.control_shares[is_used] * noise))
    log_densities = np.zeros(len(_CORRELATION_GRID))
    if (total := pair_weights.sum()) > 0:
        covariance = products.sum() / total
        # The sandwich variance is unreliable for a few tests, so that of independent pairs is a
        # lower limit.
        sampling_variance = (
            max(np.sum((products - covariance * pair_weights) ** 2), total) / total**2
        )
        log_densities = -((_CORRELATION_GRID * variance - covariance) ** 2) / sampling_variance / 2
    densities = np.exp(log_densities - log_densities.max())
    return LiftMoments(mean, variance, float(np.average(_CORRELATION_GRID, weights=densities)))


def compute_estimate_correlations(lifts: Lifts, moments: LiftMoments) -> Floats:
    """Return the correlation of each estimated lift with the others of its test."""
    noise = np.where(lifts.is_informative, lifts.data.width(), 0) ** 2
    covariances = lifts.control_shares * noise + moments.correlation * moments.variance
    return covariances / (noise + moments.variance)


def refine_lifts(
    lifts: Lifts, rows: Data, posterior_moments: Floats, moments: LiftMoments
) -> RefinedLifts:
    """Combine each of `rows`, the corrected lifts, with the other rows of its test."""
    is_used, codes = lifts.is_informative, lifts.tests.codes
    variance, correlation = moments.variance, moments.correlation
    deviations = np.where(is_used, rows.estimate() - moments.mean, 0)
    noise = np.where(is_used, rows.width(), 1) ** 2
    shares = lifts.control_shares
    control_noise = sum_by_test(shares * noise, codes, is_used) / np.maximum(lifts.sizes, 1)
    own_noise = noise * (1 - shares)
    # An arm that is evidently far from the mean says little about the control's error. Its larger
    # variance keeps a heavy-tailed prior from shifting the other arms of its test.
    means, sds = np.where(is_used, posterior_moments, 0)
    own_variances = (1 - correlation) * np.maximum(variance, (means - moments.mean) ** 2 + sds**2)
    weights = np.where(is_used, 1 / (own_variances + own_noise), 0)

    test_weights = sum_by_test(weights, codes, is_used)
    other_weights = np.where(lifts.sizes > 1, np.maximum(test_weights - weights, 0), 0)
    other_sums = sum_by_test(weights * deviations, codes, is_used) - weights * deviations
    # The other arms' mean, less the part that this row's error explains, is `slopes` times this
    # row's true deviation, plus an independent error of precision `gains` times `other_weights`.
    slopes = correlation - shares
    residual_variances = control_noise * (1 - shares) + correlation * (1 - correlation) * variance
    gains = 1 / (1 + other_weights * residual_variances)
    precisions = 1 / noise + slopes**2 * gains * other_weights
    scores = deviations / noise + slopes * gains * (
        other_sums - other_weights * shares * deviations
    )

    refined = rows.take(slice(None))
    refined.index = rows.index
    refined.columns["x"] = np.where(is_used, moments.mean + scores / precisions, rows.estimate())
    refined.columns["se"] = np.where(is_used, precisions**-0.5, rows.width())
    sensitivities = slopes * (correlation - 1) * gains * other_weights / precisions

    # A row's posterior error is u - B * w plus an independent term, where u is the part of the true
    # lifts that the test shares, w is u - c, and B is the weight of the row's own estimate.
    covariance, data_weights = correlation * variance, own_variances / (own_variances + own_noise)
    shared_variances = (
        covariance * (1 - data_weights) ** 2
        + control_noise * (data_weights**2 + covariance * test_weights)
    ) / (1 + (covariance + control_noise) * test_weights)
    loadings = np.sqrt(shared_variances / (shared_variances + data_weights * own_noise))
    return RefinedLifts(
        refined,
        np.where(is_used, np.minimum(loadings, _MAX_LOADING), 0),
        np.where(is_used, sensitivities, 0),
    )
