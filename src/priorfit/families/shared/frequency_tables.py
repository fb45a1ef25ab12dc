"""Frequency tables of the data, which minimum-distance families compare with a model."""

from abc import ABC, abstractmethod

import numpy as np
from scipy import special

from priorfit.data import Binomial, Data, Normal
from priorfit.data.columns import to_float64
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    find_run_starts,
    iterate_blocks,
)

#: Compression can leave relative errors of up to this size in a value common to all rows.
EQUALITY_TOLERANCE = 1e-5
# A count with at most this variance has its own cell. Compression preserves such counts exactly.
_MAX_UNGROUPED_VARIANCE = 50
# The spacing of the lattice for larger counts, in standard errors.
_LATTICE_STEP_SES = 0.5
# The minimum sd of the noise that is added to an estimate, in its standard errors.
_MIN_BANDWIDTH_SES = 0.5
# The number of strata for each factor of 2 in the standard error.
_STRATA_PER_DOUBLING = 4
# The width of a cell in its stratum's standard errors, and the number of cells on each side of an
# estimate at which its kernel is truncated.
_CELL_WIDTH_SES, _KERNEL_RADIUS_CELLS = 0.4, 12
# A row is omitted from a stratum that receives less than this proportion of its weight.
_MIN_PROPORTION = 1e-9
# Kernel masses below this fraction of their maximum are dropped, to keep the table small.
_MIN_RELATIVE_MASS = _MIN_PROPORTION**1.5
# A count this close to an integer is rounded, since it is recovered from a rate with rounding
# error.
_INTEGER_TOLERANCE = 1e-6


class FrequencyTable(ABC):
    """A partition of the data into cells.

    Attributes
    ----------
    cells : Data
        One row per cell, whose weight is the cell's frequency.
    cell_sizes : ndarray of shape (cell_count,)
        The factors that convert the marginal densities of `cells` to cell probabilities.
    """

    cells: Data
    cell_sizes: Floats

    @abstractmethod
    def select_cut_points(self, max_count: int) -> Floats:
        """Return at most `max_count` sorted values of theta at which to compare the CDFs."""

    @abstractmethod
    def compute_empirical_cdf(self, cut_points: Floats) -> Floats:
        """Return the proportion of the data below each of `cut_points`."""

    @abstractmethod
    def compute_model_cdf(self, cut_points: Floats, theta: Floats) -> Floats:
        """Return the CDF of an observation given `theta`, of shape (cut points, thetas)."""


def _compute_quantile_levels(count: int) -> Floats:
    """Return `count` Chebyshev-spaced probabilities, dense in the tails where data are sparse."""
    return np.sin(np.pi / 2 * (np.arange(count) + 0.5) / count) ** 2


class CountTable(FrequencyTable):
    """The frequencies of counts with one exposure or one number of trials.

    Small counts have a cell each. Large counts seldom repeat, so they are binned linearly onto a
    lattice. Binning adds a little variance, which is also added to the model.
    """

    def __init__(self, rows: Data) -> None:
        self._is_binomial = isinstance(rows, Binomial)
        exposure = float(np.sum(rows.weights / rows.width() ** 2) / rows.weights.sum())
        self._exposure = float(np.rint(exposure)) if self._is_binomial else exposure
        self._max_count = self._exposure if self._is_binomial else np.inf
        counts = np.clip(rows.estimate() * self._exposure, 0, self._max_count)
        counts = np.where(
            np.abs(counts - np.rint(counts)) < _INTEGER_TOLERANCE, np.rint(counts), counts
        )
        nodes = self._nodes = self._build_lattice(rows, counts)
        lower_indices = np.searchsorted(nodes, counts, side="right") - 1
        upper_weights = rows.weights * (
            (counts - nodes[lower_indices]) / (nodes[lower_indices + 1] - nodes[lower_indices])
        )
        self._frequencies = to_float64(
            np.bincount(lower_indices, rows.weights - upper_weights, len(nodes))
        )
        self._frequencies += np.bincount(lower_indices + 1, upper_weights, len(nodes))

        occupied = np.flatnonzero(self._frequencies)
        left_spacing = nodes[occupied] - nodes[occupied - 1]
        right_spacing = nodes[occupied + 1] - nodes[occupied]
        centres = nodes[occupied] + (right_spacing - left_spacing) / 3
        dispersion = self._compute_dispersion(
            centres, (left_spacing**2 + left_spacing * right_spacing + right_spacing**2 - 3) / 18
        )
        self.cells = rows.from_estimates(
            centres / self._exposure,
            np.sqrt(dispersion / self._exposure),
            self._frequencies[occupied],
        )
        self.cell_sizes = (left_spacing + right_spacing) / (2 * dispersion)

    def _build_lattice(self, rows: Data, counts: Floats) -> Floats:
        """Return the lattice nodes around `counts`, and one beyond each end of the support."""
        step = _LATTICE_STEP_SES / np.sqrt(self._exposure)
        cell_indices = np.unique(np.floor(rows.stabilise(counts / self._exposure) / step))
        stabilised_nodes = np.maximum(cell_indices + np.arange(-2, 4)[:, None], 0) * step
        small_counts = np.arange(2.0 * _MAX_UNGROUPED_VARIANCE + 1)
        small_counts = small_counts[
            (small_counts <= self._max_count / 2)
            & (self._compute_variance(small_counts) <= _MAX_UNGROUPED_VARIANCE)
        ]
        edge_nodes = [[-1.0], small_counts, self._max_count - small_counts, [self._max_count + 1]]
        large_counts = np.rint(rows.unstabilise(stabilised_nodes.ravel()) * self._exposure)
        return np.unique(
            np.concatenate([large_counts, *edge_nodes[: 4 if self._is_binomial else 2]])
        )

    def _compute_variance(self, counts: Floats) -> Floats:
        return counts * (1 - counts / self._max_count)

    def _compute_dispersion(self, counts: Floats, added_variance: Floats) -> Floats:
        return 1 + added_variance / np.maximum(self._compute_variance(counts), 1)

    def select_cut_points(self, max_count: int) -> Floats:
        # The empirical CDF is constant between observed counts, so the largest difference from the
        # model is adjacent to one.
        occupied = np.flatnonzero(self._frequencies)
        intervals = np.union1d(occupied - 1, occupied)
        intervals = intervals[
            (self._nodes[intervals] >= 0) & (self._nodes[intervals] < self._max_count)
        ]
        if len(intervals) > max_count:
            cdf = np.cumsum(self._frequencies)[intervals] / self._frequencies.sum()
            levels = _compute_quantile_levels(max_count)
            intervals = np.unique(intervals[np.searchsorted(cdf[:-1], levels)])
        return (self._nodes[intervals] + self._nodes[intervals + 1]) / (2 * self._exposure)

    def compute_empirical_cdf(self, cut_points: Floats) -> Floats:
        return (
            np.cumsum(self._frequencies)[self._find_intervals(cut_points)] / self._frequencies.sum()
        )

    def compute_model_cdf(self, cut_points: Floats, theta: Floats) -> Floats:
        intervals = self._find_intervals(cut_points)[:, None]
        low, high = self._nodes[intervals], self._nodes[intervals + 1]
        midpoints = (low + high) / 2
        dispersion = self._compute_dispersion(midpoints, ((high - low) ** 2 - 1) / 12)
        if self._is_binomial:
            return special.betainc(
                (self._exposure - midpoints) / dispersion + 0.5,
                midpoints / dispersion + 0.5,
                1 - theta,
            )
        return special.gammaincc(midpoints / dispersion + 0.5, theta * self._exposure / dispersion)

    def _find_intervals(self, cut_points: Floats) -> Indices:
        return np.searchsorted(self._nodes, cut_points * self._exposure) - 1


class EstimateTable(FrequencyTable):
    """Kernel density estimates of normal data on a lattice, one for each stratum of standard error.

    Continuous estimates have no frequencies to compare with a density. Convolving them with normal
    noise gives a density, and the model remains a normal mixture with the same prior and a larger
    standard error. The noise also raises unequal standard errors to a geometric grid of strata.
    """

    def __init__(self, rows: Normal) -> None:
        # Compression keeps these two exactly, so the lattices follow any change of units.
        precisions = rows.weights / rows.se**2
        unit = float(precisions.sum() / rows.weights.sum()) ** -0.5
        mean = float(np.average(rows.x, weights=precisions))

        # Divide each row among three strata by a quadratic B-spline, so that the table is smooth in
        # its standard error. Otherwise the fit would be sensitive to compression.
        log_se = np.log2(rows.se / unit) * _STRATA_PER_DOUBLING
        if np.ptp(log_se) < EQUALITY_TOLERANCE * _STRATA_PER_DOUBLING:
            strata, proportions = np.zeros((1, len(rows))), np.ones((1, len(rows)))
        else:
            first_stratum = np.ceil(log_se)
            strata, offset = first_stratum + np.arange(3)[:, None], first_stratum - log_se
            proportions = (
                np.array([offset**2, 1 + 2 * offset * (1 - offset), (1 - offset) ** 2]) / 2
            )
        is_kept = proportions > _MIN_PROPORTION
        row_indices = np.nonzero(is_kept)[1]
        self._x, self._weights = rows.x[row_indices], (proportions * rows.weights)[is_kept]
        stratum_ses = (
            np.hypot(1, _MIN_BANDWIDTH_SES) * unit * 2 ** (strata[is_kept] / _STRATA_PER_DOUBLING)
        )
        self._bandwidths = np.sqrt(stratum_ses**2 - rows.se[row_indices] ** 2)
        self._stratum_ses, stratum = np.unique(stratum_ses, return_inverse=True)
        self._stratum_proportions = np.bincount(stratum, self._weights) / self._weights.sum()

        steps = _CELL_WIDTH_SES * stratum_ses
        # Take only the lattice's phase from the mean, which an outlier can move far from most rows.
        origin = mean % steps.min()
        position = (self._x - origin) / steps
        nearest_node = np.rint(position)
        order = np.lexsort((nearest_node, stratum))
        starts = find_run_starts(stratum[order], nearest_node[order])
        lags = np.arange(-_KERNEL_RADIUS_CELLS, _KERNEL_RADIUS_CELLS + 1)[:, None]
        kernel = np.exp(
            -0.5 * ((lags + (nearest_node - position)) * (steps / self._bandwidths)) ** 2
        )
        kernel *= self._weights / kernel.sum(axis=0)
        mass = np.add.reduceat(kernel[:, order], starts, axis=1)
        is_kept = mass > _MIN_RELATIVE_MASS * mass.max(axis=0)
        nodes = (nearest_node[order[starts]] + lags)[is_kept]
        stratum = np.broadcast_to(stratum[order[starts]], mass.shape)[is_kept]
        order = np.lexsort((nodes, stratum))
        starts = find_run_starts(stratum[order], nodes[order])
        nodes, stratum = nodes[order[starts]], stratum[order[starts]]
        se = self._stratum_ses[stratum]
        frequencies = np.add.reduceat(mass[is_kept][order], starts)
        # Downweight strata with few rows, whose densities are mostly sampling noise.
        reliability = self._stratum_proportions / (
            self._stratum_proportions + self._stratum_proportions.max()
        )
        reliability /= reliability @ self._stratum_proportions
        frequencies *= reliability[stratum]
        self.cells = Normal.from_validated_columns(
            frequencies, x=origin + nodes * _CELL_WIDTH_SES * se, se=se
        )
        self.cell_sizes = _CELL_WIDTH_SES * se * (reliability * self._stratum_proportions)[stratum]

    def select_cut_points(self, max_count: int) -> Floats:
        x = self.cells.estimate()
        order = np.argsort(x, kind="stable")
        proportions = self.cells.weights[order] / self.cells.weights.sum()
        return np.interp(
            _compute_quantile_levels(max_count), np.cumsum(proportions) - proportions / 2, x[order]
        )

    def compute_empirical_cdf(self, cut_points: Floats) -> Floats:
        cdf = np.zeros(len(cut_points))
        for block in iterate_blocks(len(self._x), BLOCK_ENTRY_COUNT // len(cut_points)):
            z = (cut_points[:, None] - self._x[block]) / self._bandwidths[block]
            cdf += special.ndtr(z) @ self._weights[block]
        return cdf / self._weights.sum()

    def compute_model_cdf(self, cut_points: Floats, theta: Floats) -> Floats:
        distances, cdf = cut_points[:, None] - theta, np.zeros((len(cut_points), len(theta)))
        for se, proportion in zip(self._stratum_ses, self._stratum_proportions, strict=True):
            cdf += proportion * special.ndtr(distances / se)
        return cdf
