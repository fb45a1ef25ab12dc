"""Piecewise polynomial interpolation that is used only where it passes an error check."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.polynomial import chebyshev

from priorfit.numerics.arrays import Floats, Indices, Mask, iterate_blocks

#: Evaluations per cell of a `CubicInterpolator`. The even ones fix a cubic; the odd ones check it.
SAMPLES_PER_CELL = 6
#: The largest number of patches, which are indexed by 16-bit integers to save memory and sort fast.
MAX_PATCH_COUNT = int(np.iinfo(np.int16).max)

# The sample points of a unit cell, the matrix that maps differences at the even ones to a cubic's
# coefficients, and the matrix that evaluates the cubic at the odd ones.
_CELL_NODES = np.arange(SAMPLES_PER_CELL + 1) / SAMPLES_PER_CELL
_CUBIC_FIT_MATRIX = np.linalg.inv(np.vander(_CELL_NODES[2::2], 4, increasing=True)[:, 1:])
_CUBIC_CHECK_MATRIX = np.vander(_CELL_NODES[1::2], 4, increasing=True)[:, 1:]
# Points per evaluation block, so that the matrices of powers stay in the processor's cache.
_BLOCK_POINT_COUNT = 8192
# Nodes per call of a sampler, which bounds the memory that fitting takes.
_BLOCK_NODE_COUNT = 1 << 16
# `interpolate_monotone_steps` first evaluates one sorted point in this many, and then divides the
# stride by the refinement factor until it is 1.
_INITIAL_STRIDE, _STRIDE_REFINEMENT = 256, 4

#: Maps nodes (a, b), each of shape (patch_count, nodes_per_patch), to the values at the flattened
#: nodes, of shape (function_count, node_count), and the absolute tolerance, which broadcasts to it.
PatchSampler = Callable[[Floats, Floats], tuple[Floats, Floats]]


class AdaptiveInterpolator(ABC):
    """Piecewise polynomials for several functions of one or two variables.

    A piece is kept only if its error estimate is within the tolerance. Points in any other piece
    are reported to the caller, which evaluates them exactly. A constant is reproduced exactly, and
    a function that is non-negative at every node is never interpolated below 0.
    """

    def __init__(self) -> None:
        self._lower_bounds = np.zeros(1)

    @property
    def function_count(self) -> int:
        """The number of interpolated functions, once any node has been evaluated."""
        return len(self._lower_bounds)

    @abstractmethod
    def fill_values(self, coordinates: Sequence[Floats], out: Floats) -> Indices:
        """Interpolate every function at the given points.

        Parameters
        ----------
        coordinates : sequence of ndarray of shape (point_count,)
            One array for each variable.
        out : ndarray of shape (function_count, point_count)
            Receives the values. Its entries at the returned indices are unspecified.

        Returns
        -------
        ndarray of int
            The indices of the points that lie in no accepted piece.
        """

    def _update_lower_bounds(self, node_values: Floats) -> None:
        """Remove the bound of 0 from each function that has a negative value in `node_values`."""
        self._lower_bounds = np.where((node_values < 0).any(axis=1), -np.inf, self._lower_bounds)


class CubicInterpolator(AdaptiveInterpolator):
    """Cubics in one variable on cells of equal width, which need no sorting of the points.

    Parameters
    ----------
    compute_values : callable
        Maps n points to an array of shape (function_count, n).
    start, step : float
        The left end of the first cell, and the width of a cell.
    cell_count : int
        The number of cells.
    tolerance : float
        The largest absolute error at the three check points of an accepted cell.
    """

    def __init__(
        self,
        compute_values: Callable[[Floats], Floats],
        start: float,
        step: float,
        cell_count: int,
        tolerance: float,
    ) -> None:
        super().__init__()
        self._start, self._step = start, step
        node_indices = np.arange(SAMPLES_PER_CELL * cell_count + 1)
        values = compute_values(start + step / SAMPLES_PER_CELL * node_indices)
        self._update_lower_bounds(values)
        cell_values = np.stack(
            [values[:, k::SAMPLES_PER_CELL][:, :cell_count] for k in range(len(_CELL_NODES))], 1
        )
        with np.errstate(invalid="ignore"):
            # Differences from the cell's left end reproduce a constant exactly.
            differences = cell_values[:, 1:] - cell_values[:, :1]
            coefficients = _CUBIC_FIT_MATRIX @ differences[:, 1::2]
            errors = np.abs(_CUBIC_CHECK_MATRIX @ coefficients - differences[:, ::2])
            is_accepted = (errors <= tolerance).all(axis=(0, 1))
        # NaN marks rejected cells, and one extra cell at each end for points outside the range.
        self._coefficients = np.full((len(values), 4, cell_count + 2), np.nan)
        self._coefficients[:, :, 1:-1] = np.where(
            is_accepted, np.concatenate([cell_values[:, :1], coefficients], axis=1), np.nan
        )

    def fill_values(self, coordinates: Sequence[Floats], out: Floats) -> Indices:
        offsets = coordinates[0] - (self._start - self._step)
        offsets *= 1 / self._step
        np.clip(offsets, 0, self._coefficients.shape[2] - 1, out=offsets)
        cells = offsets.astype(np.intp)
        offsets -= cells
        for coefficients, lower_bound, values in zip(
            self._coefficients, self._lower_bounds, out, strict=True
        ):
            total = coefficients[3].take(cells, mode="wrap")
            for power in (2, 1, 0):
                total *= offsets
                total += coefficients[power].take(cells, mode="wrap")
            np.maximum(total, lower_bound, out=values)
        return np.flatnonzero(np.isnan(out[0]))


@dataclass(frozen=True)
class PatchSettings:
    """The size, polynomial order and refinement rule of a `ChebyshevInterpolator`.

    Attributes
    ----------
    shape : (int, int)
        The size of an initial patch, in grid cells.
    node_counts : (int, int)
        The number of nodes along each axis. 1 makes the functions constant along that axis.
    error_term_count : int
        How many of the last Chebyshev terms along an axis add up to its error estimate.
    min_point_count : float
        A patch with fewer points is not fitted, since its nodes would cost more than it saves.
    growth_factor : float, default 1
        Multiplies `min_point_count` at each bisection, which limits the cost of rough functions.
    """

    shape: tuple[int, int]
    node_counts: tuple[int, int]
    error_term_count: int
    min_point_count: float
    growth_factor: float = 1.0


class ChebyshevInterpolator(AdaptiveInterpolator):
    """Tensor-product Chebyshev series on rectangular patches of a grid of unit cells.

    A patch is accepted if the last terms of its series are small, and is otherwise bisected. Its
    nodes include its edges and corners, so a discontinuity or a kink cannot cross it undetected.

    Parameters
    ----------
    sample_nodes : PatchSampler
        Gives the exact values and the tolerance at the nodes.
    point_counts : ndarray of int, of shape (a_cell_count, b_cell_count)
        The number of points that will be interpolated in each cell.
    settings : PatchSettings
        The patch size, polynomial order and refinement rule.
    """

    def __init__(
        self, sample_nodes: PatchSampler, point_counts: Indices, settings: PatchSettings
    ) -> None:
        super().__init__()
        self._settings = settings
        self._cell_patches = np.full(point_counts.shape, -1, dtype=np.int16)
        self._coefficients: list[Floats] = []
        #: The accepted patches, of shape (lower and upper corner, axis, patch_count).
        self._bounds = np.zeros((2, 2, 0), dtype=np.intp)
        cumulative = np.pad(point_counts.cumsum(axis=0).cumsum(axis=1), ((1, 0), (1, 0)))
        (a_size, b_size), (a_step, b_step) = point_counts.shape, settings.shape
        corners = np.mgrid[:a_size:a_step, :b_size:b_step].reshape(2, -1)
        bounds = np.array([corners, corners + np.array(settings.shape)[:, None]])
        min_point_count = settings.min_point_count
        block_size = _BLOCK_NODE_COUNT // (settings.node_counts[0] * settings.node_counts[1])
        while True:
            (a_low, b_low), (a_high, b_high) = bounds
            counts = cumulative[a_high, b_high] - cumulative[a_low, b_high]
            counts -= cumulative[a_high, b_low] - cumulative[a_low, b_low]
            bounds = bounds[..., counts >= min_point_count]
            if not 0 < bounds.shape[2] < MAX_PATCH_COUNT - self.patch_count:
                break
            exceeds_tolerance = [
                self._fit_patches(sample_nodes, bounds[..., block])
                for block in iterate_blocks(bounds.shape[2], block_size)
            ]
            bounds = _bisect_patches(bounds, np.hstack(exceeds_tolerance))
            min_point_count *= settings.growth_factor

    @property
    def patch_count(self) -> int:
        """The number of accepted patches."""
        return len(self._coefficients)

    def fill_values(self, coordinates: Sequence[Floats], out: Floats) -> Indices:
        a, b = coordinates
        patches = self._cell_patches.take(compute_cell_indices(a, b, len(self._cell_patches[0])))
        # A radix sort makes one pass for each byte of the key.
        order = np.argsort(patches.astype(np.min_scalar_type(-self.patch_count - 1)), kind="stable")
        starts = np.searchsorted(
            patches.take(order), np.arange(self.patch_count + 1, dtype=np.int16)
        )
        remaining_indices, order = order[: starts[0]], order[starts[0] :]
        if not len(order):
            return remaining_indices
        starts -= starts[0]
        sorted_values = np.empty((len(out), len(order)))
        for block in iterate_blocks(len(order), _BLOCK_POINT_COUNT):
            first, last = np.searchsorted(starts, [block.start, block.stop - 1], side="right") - 1
            self._evaluate_patches(
                [axis.take(order[block]) for axis in coordinates],
                slice(first, last + 1),
                np.clip(starts[first : last + 2], block.start, block.stop) - block.start,
                sorted_values[:, block],
            )
        np.maximum(sorted_values, self._lower_bounds[:, None], out=sorted_values)
        for values, function_values in zip(out, sorted_values, strict=True):
            values[order] = function_values
        return remaining_indices

    def _evaluate_patches(
        self, coordinates: Sequence[Floats], patches: slice, boundaries: Indices, out: Floats
    ) -> None:
        """Fill `out` for sorted points, which `boundaries` divide among consecutive `patches`."""
        sizes, powers = np.diff(boundaries), []
        for points, low, high, node_count in zip(
            coordinates, *self._bounds[..., patches], self._settings.node_counts, strict=True
        ):
            if node_count > 1:
                points -= np.repeat((low + high) / 2, sizes)
                points *= np.repeat(2 / (high - low), sizes)
            powers.append(_compute_powers(points, node_count))
        a_powers, b_powers = powers
        sums = np.empty((len(out) * len(b_powers), out.shape[1]))
        for coefficients, (start, stop) in zip(
            self._coefficients[patches], pairwise(boundaries.tolist()), strict=True
        ):
            np.matmul(coefficients, a_powers[:, start:stop], out=sums[:, start:stop])
        np.einsum("fkn,kn->fn", sums.reshape(len(out), len(b_powers), -1), b_powers, out=out)

    def _fit_patches(self, sample_nodes: PatchSampler, bounds: Indices) -> Mask:
        """Store the accurate patches. Return, by axis and patch, whether the error is too large."""
        (a_nodes, a_series, a_powers), (b_nodes, b_series, b_powers) = map(
            _build_chebyshev_basis, self._settings.node_counts
        )
        (a_low, b_low), (a_high, b_high) = bounds[..., None, None]
        a, b = np.broadcast_arrays(
            a_low + (a_high - a_low) * a_nodes, b_low + (b_high - b_low) * b_nodes[:, None]
        )
        values, tolerances = sample_nodes(a.reshape(len(a), -1), b.reshape(len(a), -1))
        self._update_lower_bounds(values)
        values = values.reshape(-1, *a.shape)
        tolerances = tolerances.reshape(-1, len(a), a[0].size).min(axis=2)
        with np.errstate(invalid="ignore"):
            # Differences from one corner reproduce a constant exactly.
            series = b_series @ (values - values[..., :1, :1]) @ a_series.T
        last_terms = slice(-self._settings.error_term_count, None)
        tails = series[..., 1:][..., last_terms], series[..., 1:, :][..., last_terms, :]
        exceeds_tolerance = np.array(
            [~(np.abs(tail).sum(axis=(2, 3)) <= tolerances).all(axis=0) for tail in tails]
        )
        is_accepted = ~exceeds_tolerance.any(axis=0)
        coefficients = b_powers @ series[:, is_accepted] @ a_powers.T
        coefficients[..., 0, 0] += values[:, is_accepted, 0, 0]
        bounds = bounds[..., is_accepted]
        for index, (low, high) in enumerate(np.moveaxis(bounds, 2, 0).tolist(), self.patch_count):
            self._cell_patches[low[0] : high[0], low[1] : high[1]] = index
        self._coefficients.extend(
            coefficients.swapaxes(0, 1).reshape(-1, len(values) * len(b_nodes), len(a_nodes))
        )
        self._bounds = np.concatenate([self._bounds, bounds], axis=2)
        return exceeds_tolerance


def compute_cell_indices(a: Floats, b: Floats, b_cell_count: int) -> Indices:
    """Return the flat index of the unit cell that contains each point (`a`, `b`)."""
    indices = a.astype(np.intp)
    indices *= b_cell_count
    indices += b.astype(np.intp)
    return indices


def interpolate_monotone_steps(
    compute_values: Callable[[Indices], Floats], points: Floats
) -> Floats:
    """Evaluate non-decreasing functions exactly, skipping the points between two equal values.

    Parameters
    ----------
    compute_values : callable
        Maps n indices into `points` to an array of shape (function_count, n).
    points : ndarray of shape (point_count,)
        The arguments, in any order.

    Returns
    -------
    ndarray of shape (function_count, point_count)
    """
    order, last, stride = np.argsort(points), len(points) - 1, _INITIAL_STRIDE
    indices = np.append(np.arange(0, last, stride), last)
    initial_values = compute_values(order[indices])
    values = np.empty((len(initial_values), len(points)))
    values[:, indices] = initial_values
    while stride > 1:
        indices = np.arange(0, last, stride // _STRIDE_REFINEMENT)
        indices = indices[indices % stride > 0]
        previous = indices - indices % stride
        values[:, indices] = previous_values = values[:, previous]
        next_values = values[:, np.minimum(previous + stride, last)]
        indices = indices[(previous_values != next_values).any(axis=0)]
        values[:, indices] = compute_values(order[indices])
        stride //= _STRIDE_REFINEMENT
    unsorted_values = np.empty_like(values)
    unsorted_values[:, order] = values
    return unsorted_values


def _bisect_patches(bounds: Indices, exceeds_tolerance: Mask) -> Indices:
    """Bisect each patch along the axes that exceed the tolerance and span more than one cell."""
    is_split = exceeds_tolerance & (bounds[1] - bounds[0] > 1)
    bounds, is_split = bounds[..., is_split.any(axis=0)], is_split[:, is_split.any(axis=0)]
    for axis in range(2):
        mask = is_split[axis]
        upper_halves = bounds[..., mask]
        upper_halves[0, axis] = bounds[1, axis, mask] = upper_halves[:, axis].sum(axis=0) // 2
        bounds = np.concatenate([bounds, upper_halves], axis=2)
        is_split = np.hstack([is_split, is_split[:, mask]])
    return bounds


@cache
def _build_chebyshev_basis(node_count: int) -> tuple[Floats, Floats, Floats]:
    """Return nodes on [0, 1], and the matrices from values to a series and on to monomials."""
    nodes = chebyshev.chebpts2(node_count) if node_count > 1 else np.zeros(1)
    monomials = [
        np.pad(chebyshev.cheb2poly(np.eye(k + 1)[k]), (0, node_count - 1 - k))
        for k in range(node_count)
    ]
    series = np.linalg.inv(chebyshev.chebvander(nodes, node_count - 1))
    return (nodes + 1) / 2, series.astype(float), np.transpose(monomials)


def _compute_powers(points: Floats, power_count: int) -> Floats:
    """Return `points` to the powers 0 to `power_count` - 1, of shape (power_count, point_count)."""
    powers = np.empty((power_count + 1, len(points)))
    powers[0], powers[1] = 1, points
    degree = 1
    while degree < power_count - 1:
        count = min(degree, power_count - 1 - degree)
        np.multiply(
            powers[1 : count + 1], powers[degree], out=powers[degree + 1 : degree + count + 1]
        )
        degree += count
    return powers[:power_count]
