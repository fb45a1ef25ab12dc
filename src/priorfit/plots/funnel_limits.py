"""Quantiles of the fitted marginal distribution as smooth functions of precision."""

import numpy as np

from priorfit.numerics.arrays import Floats
from priorfit.plots.plot_data import PlotData
from priorfit.plots.replicates import (
    JITTER_STREAM,
    create_rng,
    get_denominators,
    get_displayed_rows,
    get_precision_column,
    is_count_data,
    is_selected_data,
)

# Bins of log precision. The replicates in each bin are pooled.
_BIN_COUNT = 24
# Limits on the smoother's bandwidth, as a fraction of the range of log precision and in its units.
# The second bounds the bias where the noise starts to exceed the prior's spread.
_BANDWIDTH_FRACTION = 0.2
_MAX_BANDWIDTH = 0.5
# Ridge penalty on a local slope, in squared bandwidths. It keeps an isolated bin's slope finite.
_SLOPE_PENALTY = 1e-3
# Points at which the smoother is evaluated. Linear interpolation between them is invisible.
_GRID_SIZE = 200


def compute_funnel_limits(plot_data: PlotData, precisions: Floats, tail: float) -> Floats:
    """Return the `tail`, 0.5 and 1 - `tail` quantiles at `precisions`, with shape (3, count).

    Binned quantiles vary with the simulation and with the covariates of the rows in each bin, so
    they are smoothed. The distances from the median are nearly powers of the precision, so they
    are smoothed on a logarithmic scale.
    """
    scale, log_precisions = plot_data.scale, np.log(precisions)
    centres, sizes, quantiles = _compute_binned_quantiles(plot_data, [tail, 0.5, 1 - tail])
    lower, median, upper = scale.to_coordinates(quantiles)
    origin = (lower + upper) / 2 if is_selected_data(plot_data.data) else median
    distances = np.array([origin - lower, upper - origin])
    log_distances = np.log(np.maximum(distances, np.finfo(float).tiny))
    grid = np.linspace(log_precisions.min(), log_precisions.max(), _GRID_SIZE)
    smoother = _build_smoother_matrix(centres, sizes, grid)
    median, origin, log_below, log_above = (
        np.interp(log_precisions, grid, smoother @ curve)
        for curve in (median, origin, *log_distances)
    )
    limits = np.array([origin - np.exp(log_below), median, origin + np.exp(log_above)])
    limits = scale.to_values(limits)
    return limits.clip(*plot_data.data.support) if is_count_data(plot_data.data) else limits


def _compute_binned_quantiles(
    plot_data: PlotData, levels: list[float]
) -> tuple[Floats, Floats, Floats]:
    """Return the centre, the row count and the replicates' quantiles of each precision bin."""
    data, replicates = plot_data.sample_posterior.data, plot_data.replicates
    if is_count_data(data):
        # The quantiles of a count over its exposure form a sawtooth. Jitter interpolates them.
        jitter = create_rng(JITTER_STREAM).uniform(-0.5, 0.5, replicates.shape)
        replicates = replicates + jitter / get_denominators(data)
    log_precisions = np.log(get_precision_column(get_displayed_rows(plot_data.sample_posterior))[1])
    fractions = np.linspace(0, 1, _BIN_COUNT + 1)[1:-1]
    # Average the edges of equal-count bins, which are too wide in the tails, and of equal-width
    # bins, which have too few rows there.
    equal_count_edges = np.quantile(log_precisions, fractions)
    edges = (equal_count_edges + log_precisions.min() + fractions * np.ptp(log_precisions)) / 2
    bin_indices = np.searchsorted(edges, log_precisions)
    centres, quantiles = [], []
    occupied_bins, sizes = np.unique(bin_indices, return_counts=True)
    for bin_index in occupied_bins:
        members = np.flatnonzero(bin_indices == bin_index)
        draws, row_weights = replicates[:, members], plot_data.sample.weights[members]
        weights = np.broadcast_to(row_weights, draws.shape) if np.ptp(row_weights) else None
        centres.append(np.average(log_precisions[members], weights=row_weights))
        quantiles.append(np.quantile(draws, levels, weights=weights, method="inverted_cdf"))
    return np.array(centres), sizes.astype(float), np.transpose(quantiles)


def _build_smoother_matrix(centres: Floats, sizes: Floats, grid: Floats) -> Floats:
    """Return the weights of local linear regression on `centres`, one row for each grid point."""
    bandwidth = min(_BANDWIDTH_FRACTION * np.ptp(centres), _MAX_BANDWIDTH) or 1.0
    offsets = (centres - grid[:, None]) / bandwidth
    # The kernel widens with the distance to the nearest bin, so that it spans a gap between bins.
    offsets /= np.hypot(1, np.abs(offsets).min(axis=1, keepdims=True))
    weights = sizes * np.exp(-(offsets**2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    mean_offsets = (weights * offsets).sum(axis=1, keepdims=True)
    deviations = offsets - mean_offsets
    variances = (weights * deviations**2).sum(axis=1, keepdims=True) + _SLOPE_PENALTY
    smoother: Floats = weights * (1 - mean_offsets * deviations / variances)
    return smoother
