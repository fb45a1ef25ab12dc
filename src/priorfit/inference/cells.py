"""Histogram cells of the estimates: their observed weights, and their probabilities given theta.

Locations and widths are on the likelihood's variance-stabilised scale. Cell edges are on the
scale of theta. A count is spread uniformly over one unit, so that the probability of a cell is
continuous in the exposure or the number of trials.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from priorfit.data import Binomial, Data, Normal
from priorfit.numerics.arrays import Floats, Indices

# Rows whose log widths round to the same multiple of this share their mean precision. That
# changes a variance by at most 0.05%.
_CLASS_SPACING = 0.04
# Adjacent cells are merged up to this weight, the usual condition for Pearson's statistic.
_MIN_CELL_WEIGHT = 5
# Up to this number of trials, each outcome is a cell, as in Lord and Cressie (1975).
_MAX_UNMERGED_TRIALS = 24
# A fractional count below this is rounding error.
_COUNT_TOLERANCE = 1e-6


@dataclass(frozen=True)
class Histogram:
    """The weight of each cell, and the mean precision and weight of each class of its rows."""

    edges: Floats
    cell_weights: Floats
    precisions: Floats
    class_weights: Floats

    def merge_cells(self, edges: Floats) -> "Histogram":
        """Return the histogram whose edges are `edges`, a subset of this one's."""
        starts = np.append(0, np.searchsorted(self.edges, edges) + 1)
        return replace(self, edges=edges, cell_weights=np.add.reduceat(self.cell_weights, starts))


def classify_widths(widths: Floats, unit: float) -> Indices:
    """Return the precision class of each width. Class 0 is centred on `unit`."""
    return np.rint(np.log(widths / unit) / _CLASS_SPACING).astype(np.intp)


def select_edges(rows: Data, low: float, high: float, spacing: float, width: float) -> Floats:
    """Return edges between the locations `low` and `high`, for compressed rows of about `width`."""
    precision, estimates = width**-2, rows.estimate()
    has_equal_trials = isinstance(rows, Binomial) and np.ptp(rows.trials) < _COUNT_TOLERANCE
    if has_equal_trials and (trial_count := round(precision)) <= _MAX_UNMERGED_TRIALS:
        return (np.arange(trial_count) + 0.5) / trial_count
    locations = low + spacing * np.arange(round((high - low) / spacing) + 1)
    edges = rows.unstabilise(np.clip(locations, *rows.get_stabilised_support()))
    if not isinstance(rows, Normal):
        edges = np.unique(np.floor(edges * precision + _COUNT_TOLERANCE) + 0.5) / precision
    weights = np.bincount(np.searchsorted(edges, estimates), rows.weights, len(edges) + 1)
    selected, previous_weight, total_weight = [], 0.0, weights.sum()
    for edge, weight_below in zip(edges, np.cumsum(weights), strict=False):
        cell_weight = min(weight_below - previous_weight, total_weight - weight_below)
        if cell_weight > _MIN_CELL_WEIGHT - _COUNT_TOLERANCE:
            selected.append(edge)
            previous_weight = weight_below
    return np.array(selected)


def build_histogram(data: Data, edges: Floats, classes: range, unit: float) -> Histogram:
    """Count the fitted rows of `data` whose precision class is in `classes`."""
    weights_below = np.zeros(len(edges))
    class_weights, precision_sums = np.zeros((2, len(classes)))
    for block in data.iterate_fitted_blocks():
        indices = np.broadcast_to(classify_widths(block.width(), unit) - classes.start, len(block))
        is_included = (indices >= 0) & (indices < len(classes))
        if not is_included.all():
            selected = np.flatnonzero(is_included)
            block, indices = block.take(selected), indices[selected]
        weights, precisions = np.ascontiguousarray(block.weights), block.width() ** -2
        class_weights += np.bincount(indices, weights, len(classes))
        precision_sums += np.bincount(indices, weights * precisions, len(classes))
        observations = block.get_observations()
        if isinstance(block, Normal):
            cell_indices = np.searchsorted(edges, observations)
            weights_below += np.bincount(cell_indices, weights, len(edges) + 1)[:-1].cumsum()
            continue
        for index, edge in enumerate(edges):
            weights_below[index] += weights @ (edge * precisions + 0.5 - observations).clip(0, 1)
    is_used = class_weights > 0
    return Histogram(
        edges,
        np.maximum(np.diff(weights_below, prepend=0, append=class_weights.sum()), 0),
        precision_sums[is_used] / class_weights[is_used],
        class_weights[is_used],
    )


def compute_expected_weights(like: Data, histogram: Histogram, theta: Floats) -> Floats:
    """Return the expected cell weights if all rows have the same theta, as (theta, cell)."""
    weights_below = np.zeros((len(theta), len(histogram.edges)))
    for precision, weight in zip(histogram.precisions, histogram.class_weights, strict=True):
        if isinstance(like, Binomial):
            for trials, share in _split_number(np.array(precision)):
                cdf = _compute_cdf(like, histogram.edges, float(trials), theta[:, None])
                weights_below += weight * share * cdf
        else:
            weights_below += weight * _compute_cdf(like, histogram.edges, precision, theta[:, None])
    return np.diff(weights_below, prepend=0, append=histogram.class_weights.sum(), axis=1)


def _split_number(values: Floats) -> list[tuple[Floats, Floats]]:
    """Return the adjacent integers of `values` with their linear interpolation weights."""
    floors = np.floor(values + _COUNT_TOLERANCE)
    fractions = np.where(values - floors > _COUNT_TOLERANCE, values - floors, 0)
    return [(floors, 1 - fractions), *([(floors + 1, fractions)] if fractions.any() else [])]


def _compute_cdf(like: Data, edges: Floats, precision: float, theta: Floats) -> Floats:
    if isinstance(like, Normal):
        return special.ndtr((edges - theta) * np.sqrt(precision))
    cdf = np.zeros((len(theta), len(edges)))
    for counts, shares in _split_number(edges * precision - 0.5):
        shapes = np.maximum(counts + 1, 1)
        if isinstance(like, Binomial):
            values = 1 - special.betainc(shapes, np.maximum(precision - counts, 1), theta)
            values[:, counts >= precision] = 1
        else:
            values = special.gammaincc(shapes, theta * precision)
        cdf += shares * (counts >= 0) * values
    return cdf
