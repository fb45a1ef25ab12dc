"""Weighted statistics of compressed rows."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.mixing.weights import best_weights
from priorfit.numerics.arrays import Floats, exponentiate_differences
from priorfit.numerics.statistics import compute_weighted_quantiles, compute_weighted_sd

# The kernel's sd, as a fraction of the sd of the values. It resolves edges and clusters.
_RELATIVE_BANDWIDTH = 0.15
# The resolution of linear binning.
_BINS_PER_BANDWIDTH = 4
# The kernel is truncated at 4 sds. The unit is bins.
_KERNEL_RADIUS = 4 * _BINS_PER_BANDWIDTH
# Quantiles are averaged over normal scores with this sd, which spans a few compression cells.
_SMOOTHING_SD = 0.2
# Equally probable standard normal scores, for that average.
_SMOOTHING_SCORES = special.ndtri((np.arange(64) + 0.5) / 64)


def compute_interpolated_quantiles(values: Floats, weights: Floats, levels: ArrayLike) -> Floats:
    """Return weighted quantiles, which are continuous in the weights."""
    return compute_weighted_quantiles(values, weights, levels, interpolate=True)


def compute_smooth_quantiles(values: Floats, weights: Floats, levels: ArrayLike) -> Floats:
    """Return local averages of the quantile function, which barely depend on compression cells."""
    scores = special.ndtri(levels)[:, None] + _SMOOTHING_SD * _SMOOTHING_SCORES
    return compute_interpolated_quantiles(values, weights, special.ndtr(scores)).mean(axis=1)


def compute_residuals(values: Floats, design: Floats, weights: Floats) -> Floats:
    """Return the residuals of weighted least squares on the rows of `design`."""
    weighted = design * weights
    return values - np.linalg.lstsq(weighted @ design.T, weighted @ values, 1e-13)[0] @ design


def compute_kernel_density(
    values: Floats, weights: Floats, bandwidth: float
) -> tuple[Floats, Floats]:
    """Return an even grid, and a normal kernel estimate of the density of `values` on it."""
    step = bandwidth / _BINS_PER_BANDWIDTH
    positions = (values - values.min()) / step
    bin_indices = positions.astype(np.intp)
    fractions, bin_count = positions - bin_indices, bin_indices.max() + 2
    counts = np.bincount(bin_indices, weights * (1 - fractions), bin_count)
    counts += np.bincount(bin_indices + 1, weights * fractions, bin_count)
    offsets = np.arange(-_KERNEL_RADIUS, _KERNEL_RADIUS + 1)
    kernel = np.exp(-((offsets / _BINS_PER_BANDWIDTH) ** 2) / 2)
    density = np.convolve(counts, kernel / (kernel.sum() * step * weights.sum()))
    return values.min() + step * (np.arange(len(density)) - _KERNEL_RADIUS), density.astype(float)


def compute_kernel_log_likelihood(values: Floats, weights: Floats, min_bandwidth: float) -> float:
    """Return the log-likelihood of `values` under their kernel density estimate."""
    bandwidth = max(_RELATIVE_BANDWIDTH * compute_weighted_sd(values, weights), min_bandwidth)
    grid, density = compute_kernel_density(values, weights, bandwidth)
    return float(weights @ np.log(np.interp(values, grid, density)))


def fit_mixture_proportions(
    log_likelihoods: Floats, weights: Floats, tolerance: float
) -> tuple[float, Floats]:
    """Return a mixture's maximum log-likelihood, within `tolerance`, and its proportions.

    `log_likelihoods` has shape (component_count, row_count).
    """
    row_maxima = log_likelihoods.max(axis=0)
    likelihoods = exponentiate_differences(log_likelihoods, row_maxima)
    proportions, _ = best_weights(likelihoods, weights, tolerance)
    return float(weights @ (np.log(proportions @ likelihoods) + row_maxima)), proportions
