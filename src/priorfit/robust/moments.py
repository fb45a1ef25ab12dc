"""Estimation of the variance and kurtosis of theta about its regression on the covariates."""

from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats, iterate_blocks

CORRECTIONS = ("truncate", "flat_prior")

# A sum of squared deviations below this fraction of the uncentred sum is rounding error.
_ROUNDING_TOLERANCE = 1e-12
# Below this mean / sd, the truncated normal mean uses its asymptote, which avoids cancellation.
_ASYMPTOTIC_Z = -1e3


class Moments(NamedTuple):
    """Corrected estimates, and the raw ones, which may be outside the parameter space."""

    variance: float
    kurtosis: float
    raw_variance: float
    raw_kurtosis: float


def estimate_moments(
    residuals: Floats, se: Floats, weights: Floats, frequencies: Floats, correction: str
) -> Moments:
    """Estimate the moments from rows of positive weight, with variance > 0 and kurtosis > 1."""
    # Values are divided by `scale`, so that their eighth powers do not overflow.
    max_se = se.max()
    scale = max(max_se, np.abs(residuals).max())
    power_sums = np.zeros(3)
    noise_sums = np.zeros((2, 2))
    cross_products = np.zeros((3, 3))
    for rows in iterate_blocks(len(se)):
        total_weights = weights[rows] * frequencies[rows]
        squared_weights = total_weights * weights[rows]
        squares, noise_variances = (residuals[rows] / scale) ** 2, (se[rows] / scale) ** 2
        # Unbiased estimates of the powers 0, 2 and 4 of the residual of theta.
        second_power = squares - noise_variances
        fourth_power = second_power**2 - noise_variances * (4 * squares - 2 * noise_variances)
        powers = np.stack([np.ones(len(total_weights)), second_power, fourth_power])
        power_sums += powers @ total_weights
        if correction == "flat_prior":
            cross_products += (powers * squared_weights) @ powers.T
        relative_variances = (se[rows] / max_se) ** 2
        for index, power in enumerate([relative_variances, relative_variances**2]):
            noise_sums[index] += total_weights @ power, squared_weights @ power**2
    weight_sum = power_sums[0]
    second_moment, fourth_moment = power_sums[1:] / weight_sum
    max_noise_variance = (max_se / scale) ** 2
    bound_factors = np.array([2 * max_noise_variance, 32 * max_noise_variance**2])
    lower_bounds = bound_factors * noise_sums[:, 1] / (weight_sum * noise_sums[:, 0])
    variance = max(second_moment, lower_bounds[0])
    variance_of_square = max(fourth_moment - variance**2, lower_bounds[1])

    def compute_posterior_mean(estimate: float, influence: list[float], fallback: float) -> float:
        """Apply a flat positive prior to an estimate with influence function influence @ powers."""
        sum_of_squares = np.dot(influence, cross_products @ influence)
        pair_weight = weight_sum**2 - cross_products[0, 0]
        rounding_error = _ROUNDING_TOLERANCE * np.square(influence) @ cross_products.diagonal()
        # Identical rows give no estimate of the standard error.
        if pair_weight <= 0 or sum_of_squares <= rounding_error:
            return fallback
        return _compute_truncated_normal_mean(estimate, np.sqrt(sum_of_squares / pair_weight))

    if correction == "flat_prior":
        variance = compute_posterior_mean(second_moment, [-second_moment, 1, 0], variance)
        influence = [2 * variance * second_moment - fourth_moment, -2 * variance, 1]
        variance_of_square = compute_posterior_mean(
            fourth_moment - second_moment**2, influence, variance_of_square
        )
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return Moments(
            float(variance * scale**2),
            float(1 + variance_of_square / variance / variance),
            float(second_moment * scale**2),
            float(fourth_moment / second_moment / second_moment),
        )


def _compute_truncated_normal_mean(mean: float, sd: float) -> float:
    """Return E[X | X > 0] for X ~ N(mean, sd**2)."""
    z = mean / sd
    if z < _ASYMPTOTIC_Z:
        return sd / -z
    return mean + sd * np.sqrt(2 / np.pi) / special.erfcx(-z / np.sqrt(2))
