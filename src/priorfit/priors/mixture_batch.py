"""A mixture distribution for each row, which computes the summaries of priors and posteriors."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    Mask,
    RowSelector,
    compute_cumulative_sums,
    iterate_blocks,
    select_broadcast_rows,
)
from priorfit.numerics.roots import MonotoneFunction, find_first_roots
from priorfit.priors.components import Component, PointMasses

# A variance below this fraction of its second moment has lost too many digits to cancellation.
_MIN_VARIANCE_RATIO = 1e-6
# A probability below this is computed directly, because `1 - cdf` has lost digits.
_MIN_COMPLEMENT = 0.01
# A cumulative weight within this relative tolerance of q reaches it, as 0.7 + 0.1 should reach 0.8.
_WEIGHT_TOLERANCE = 1e-14
# Cumulative weights are searched linearly up to this many members, and by bisection beyond.
_MAX_LINEAR_SEARCH_MEMBERS = 48
# Bracket for a quantile of a distribution with infinite variance: nearly the floating-point range.
_MAX_QUANTILE = 1e300
# Factor that widens a bracket from Cantelli's inequality, so that round-off cannot exclude a root.
_BRACKET_MARGIN = 1.01
# Root-finding tolerance for the logarithm of a quantile's tail probability.
_QUANTILE_TOLERANCE = 1e-11
# Number of draws from one component at a time, which bounds the size of temporary arrays.
_DRAW_BLOCK_SIZE = 8192


class WeightedComponent(NamedTuple):
    """A component and its members' weights, of shape (member_count, row_count)."""

    weights: Floats
    component: Component


@dataclass(frozen=True, eq=False)
class MixtureBatch:
    """Components whose weights sum to 1 in each row. At most one is `PointMasses`."""

    parts: list[WeightedComponent]

    @property
    def member_count(self) -> int:
        """The number of distributions in each row's mixture."""
        return sum(len(part.weights) for part in self.parts)

    @property
    def row_count(self) -> int:
        """The number of mixtures."""
        return self.parts[0].weights.shape[1]

    @cached_property
    def atoms(self) -> WeightedComponent | None:
        """The point masses, if there are any."""
        return next((part for part in self.parts if isinstance(part.component, PointMasses)), None)

    @cached_property
    def cumulative_weights(self) -> Floats:
        """The cumulative sums of the weights over the members of all parts."""
        weights = [part.weights for part in self.parts]
        return compute_cumulative_sums(np.concatenate(weights) if len(weights) > 1 else weights[0])

    def take(self, rows: RowSelector) -> "MixtureBatch":
        """Select rows. A batch with one row broadcasts, so it is returned unchanged."""
        if self.row_count == 1 or (isinstance(rows, slice) and rows == slice(None)):
            return self
        return MixtureBatch(
            [
                WeightedComponent(select_broadcast_rows(w, rows), c.take(slice(None), rows))
                for w, c in self.parts
            ]
        )

    def drop_atoms(self) -> "MixtureBatch":
        """Return the continuous parts, without renormalising their weights."""
        return MixtureBatch([part for part in self.parts if part is not self.atoms])

    def split_disjoint_supports(self) -> list["MixtureBatch"]:
        """Group the members into ordered clusters with disjoint supports, keeping their weights."""
        if self.member_count == 1:
            return [self]
        supports = [part.component.support() for part in self.parts]
        lower_bounds = [low.min(axis=1) for low, _ in supports]
        starts = np.sort(np.concatenate(lower_bounds))
        stops = np.sort(np.concatenate([high.max(axis=1) for _, high in supports]))
        boundaries = starts[1:][starts[1:] >= stops[:-1]]
        clusters: list[list[WeightedComponent]] = [[] for _ in range(len(boundaries) + 1)]
        for (weights, component), low in zip(self.parts, lower_bounds, strict=True):
            cluster_indices = np.searchsorted(boundaries, low, side="right")
            for index in np.unique(cluster_indices):
                members = np.flatnonzero(cluster_indices == index)
                subset = (
                    component if len(members) == len(low) else component.take(members, slice(None))
                )
                clusters[index].append(WeightedComponent(weights[members], subset))
        return [MixtureBatch(parts) for parts in clusters]

    def compute_total_weight(self) -> Floats:
        """Compute each row's total weight, which is below 1 for a subset of a batch's members."""
        return sum((part.weights.sum(axis=0) for part in self.parts), np.zeros(1))

    def normalise_weights(self) -> tuple["MixtureBatch", Floats]:
        """Return the batch with weights that sum to 1, and their previous sums."""
        total = np.maximum(self.compute_total_weight(), np.finfo(float).tiny)
        parts = [WeightedComponent(weights / total, component) for weights, component in self.parts]
        return MixtureBatch(parts), total

    def support(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of each row's support."""
        supports = [part.component.support() for part in self.parts]
        low = np.broadcast_arrays(*(low.min(axis=0) for low, _ in supports))
        high = np.broadcast_arrays(*(high.max(axis=0) for _, high in supports))
        return np.min(low, axis=0), np.max(high, axis=0)

    def compute_moments(self) -> tuple[Floats, Floats]:
        """Compute the mean and the standard deviation."""
        if self.atoms is None or len(self.parts) > 1 or self.row_count == 1:
            return self._compute_two_pass_moments()
        location = self.atoms.component.support()[0]
        if location.shape[1] > 1:
            return self._compute_two_pass_moments()
        # Atoms that are common to all rows need only one matrix product. Centring on the mode of
        # the first row makes cancellation rare.
        centre = location[self.atoms.weights[:, 0].argmax(), 0]
        offsets = location[:, 0] - centre
        first_moment, second_moment = np.array([offsets, offsets**2]) @ self.atoms.weights
        mean, variance = centre + first_moment, second_moment - first_moment**2
        sd = np.sqrt(np.abs(variance))
        inaccurate_rows = np.flatnonzero(variance < _MIN_VARIANCE_RATIO * second_moment)
        if len(inaccurate_rows):
            subset = self.take(inaccurate_rows)
            mean[inaccurate_rows], sd[inaccurate_rows] = subset._compute_two_pass_moments()
        return mean, sd

    def pdf(self, t: Floats) -> Floats:
        """Compute the density, which is infinite at an atom."""
        return self._average_members(lambda component: np.exp(component.log_pdf(t)))

    def cdf(self, t: Floats) -> Floats:
        """Compute P(theta <= t)."""
        return np.minimum(self._average_members(lambda component: component.cdf(t)), 1)

    def sf(self, t: Floats) -> Floats:
        """Compute P(theta > t)."""
        return np.minimum(self._average_members(lambda component: component.sf(t)), 1)

    def compute_interval_probability(self, low: Floats, high: Floats) -> Floats:
        """Compute P(low <= theta <= high)."""
        probability = self._average_members(lambda c: c.compute_interval_probability(low, high))
        return np.minimum(probability, 1)

    def compute_tail_probabilities(self, low: Floats, high: Floats) -> tuple[Floats, Floats]:
        """Compute P(theta <= high) and P(theta >= low), for scalar `low` and `high`."""
        lower_tail, infinity = self.cdf(high), np.array(np.inf)
        if low != high:
            return lower_tail, self.compute_interval_probability(low, infinity)
        upper_tail = np.minimum(1 - lower_tail + self.compute_interval_probability(low, high), 1)
        inaccurate_rows = np.flatnonzero(upper_tail < _MIN_COMPLEMENT)
        if len(inaccurate_rows):
            subset = self.take(inaccurate_rows)
            upper_tail[inaccurate_rows] = subset.compute_interval_probability(low, infinity)
        return lower_tail, upper_tail

    def quantile(self, q: Floats) -> Floats:
        """Compute the smallest t with cdf(t) >= q; for q = 0 and 1, the bounds of the support."""
        # The search goes through the atoms, the gaps in the support, then the continuous cdf. It
        # solves for `tail`: the probability below the quantile or, if `upper`, above it. A small
        # upper tail therefore keeps its relative precision.
        quantiles = np.empty(np.broadcast_shapes(q.shape, (self.row_count,)))
        if self.atoms is not None and len(self.parts) == 1:
            location = self.atoms.component.support()[0]
            quantiles[:] = _gather_entries(location, find_member_at_probability(self, q))
            return _apply_support_bounds(self, quantiles, q, upper=False)
        search = _search_clusters if self.atoms is None else _search_atoms
        for upper in (False, True):
            for rows in _select_rows_if_any((q > 0.5) == upper):
                probability, subset = select_broadcast_rows(q, rows), self.take(rows)
                tail = 1 - probability if upper else probability
                tolerance = _WEIGHT_TOLERANCE * probability
                roots = search(subset, np.where(tail > 0, tail, 0.5), tolerance, upper)
                quantiles[rows] = _apply_support_bounds(subset, roots, tail, upper)
        return quantiles

    def sample(self, size: int, rng: np.random.Generator) -> Floats:
        """Draw samples of shape (size, row_count)."""
        draws = np.empty((size, self.row_count))
        for block in iterate_blocks(size, BLOCK_ENTRY_COUNT // self.row_count):
            members = find_member_at_probability(self, 1 - rng.random(draws[block].shape)).ravel()
            flat_draws = draws[block].reshape(-1)
            for weights, component in self.parts:
                part_indices = np.flatnonzero((members >= 0) & (members < len(weights)))
                for chunk in iterate_blocks(len(part_indices), _DRAW_BLOCK_SIZE):
                    indices = part_indices[chunk]
                    selected = component.select_members(members[indices], indices % self.row_count)
                    flat_draws[indices] = _draw_samples(selected, len(indices), rng)
                members -= len(weights)
        return draws

    def _compute_two_pass_moments(self) -> tuple[Floats, Floats]:
        moments = [(weights, *component.compute_moments()) for weights, component in self.parts]
        mean = sum((_sum_weighted(weights, means) for weights, means, _ in moments), np.zeros(1))
        # An infinite mean implies an infinite variance about any centre.
        variance, centre = np.zeros(1), np.where(np.isinf(mean), 0, mean)
        for weights, means, variances in moments:
            squares = means - centre
            squares *= squares
            variance = (
                variance + _sum_weighted(weights, squares) + _sum_weighted(weights, variances)
            )
        return mean, np.sqrt(variance)

    def _average_members(self, function: Callable[[Component], Floats]) -> Floats:
        """Compute the weighted sum of `function` over the members of all parts."""
        # A standardised distance that overflows is correctly treated as infinite.
        with np.errstate(over="ignore"):
            return sum((_sum_weighted(w, function(c)) for w, c in self.parts), np.zeros(1))


def find_member_at_probability(batch: MixtureBatch, q: Floats) -> Indices:
    """Find the first member at which each row's cumulative weight reaches `q`."""
    cumulative_weights = batch.cumulative_weights
    target = q * (1 - _WEIGHT_TOLERANCE) * cumulative_weights[-1]
    if batch.row_count == 1:
        return np.searchsorted(cumulative_weights[:, 0], target)
    if len(cumulative_weights) <= _MAX_LINEAR_SEARCH_MEMBERS:
        count_below = np.zeros(target.shape, dtype=np.uint8)
        for cumulative_weight in cumulative_weights[:-1]:
            count_below += (cumulative_weight < target).view(np.uint8)
        return count_below.astype(np.intp)
    index = np.zeros(target.shape, dtype=np.intp)
    for bit in reversed(range(len(cumulative_weights).bit_length())):
        index += (_gather_entries(cumulative_weights, index + (1 << bit) - 1) < target) << bit
    return index


def _sum_weighted(weights: Floats, values: Floats) -> Floats:
    """Sum ``weights * values`` over the members."""
    if values.shape[1] == 1 and np.isfinite(values).all():
        return np.dot(values[:, 0], weights)
    total = np.einsum("kn,kn->n", *np.broadcast_arrays(weights, values))
    if np.isnan(total).any():
        # An infinite density with weight 0 contributes 0.
        total = (weights * np.where(weights > 0, values, 0)).sum(axis=0)
    return total


def _draw_samples(component: Component, row_count: int, rng: np.random.Generator) -> Floats:
    """Draw one sample for each row of a component with a single member."""
    draws = component.draw_samples(rng)
    if draws is not None:
        return draws[0]
    uniform = np.maximum(rng.random(row_count), np.finfo(float).epsneg)
    return MixtureBatch([WeightedComponent(np.ones((1, row_count)), component)]).quantile(uniform)


def _search_atoms(batch: MixtureBatch, tail: Floats, tolerance: Floats, upper: bool) -> Floats:
    """Compute the quantiles of a mixture of atoms and continuous parts."""
    assert batch.atoms is not None
    location, sign = batch.atoms.component.support()[0], -1 if upper else 1
    atom_tails, continuous = _compute_tail_sums(batch.atoms.weights, upper), batch.drop_atoms()
    compute_continuous_tail = continuous.sf if upper else continuous.cdf

    # Bisect for the first atom at which the cdf has reached its target.
    shape = np.broadcast_shapes(tail.shape, (batch.row_count,))
    index, continuous_tail = np.zeros(shape, dtype=np.intp), np.full(shape, sign * np.inf)
    for bit in reversed(range(len(location).bit_length())):
        trial = index + (1 << bit) - 1
        mass = compute_continuous_tail(_gather_entries(location, trial))
        is_reached = sign * (_gather_entries(atom_tails, trial + 1) + mass - tail) >= -tolerance
        is_in_range = trial < len(location)
        continuous_tail = np.where(is_in_range & is_reached, mass, continuous_tail)
        index += (is_in_range & ~is_reached) << bit

    # The quantile is that atom, unless the continuous parts reach the target before it.
    remaining_tail = tail - _gather_entries(atom_tails, index)
    bounds = np.pad(location, ((1, 1), (0, 0)), constant_values=(-np.inf, np.inf))
    quantiles = _gather_entries(bounds, index + 1)
    for rows in _select_rows_if_any(sign * (continuous_tail - remaining_tail) >= -tolerance):
        subset, weight = continuous.take(rows).normalise_weights()
        subset_tolerance = select_broadcast_rows(tolerance, rows) / weight
        roots = _search_clusters(subset, remaining_tail[rows] / weight, subset_tolerance, upper)
        quantiles[rows] = np.clip(roots, _gather_entries(bounds, index)[rows], quantiles[rows])
    return quantiles


def _search_clusters(batch: MixtureBatch, tail: Floats, tolerance: Floats, upper: bool) -> Floats:
    """Compute the quantiles of a continuous mixture whose support may have gaps."""
    clusters = batch.split_disjoint_supports()
    if len(clusters) == 1:
        return _invert_cluster_cdf(batch, tail, upper)
    tails = _compute_tail_sums(np.array([c.compute_total_weight() for c in clusters]), upper)
    cluster_indices = ((-1 if upper else 1) * (tails[1:-1] - tail) < -tolerance).sum(axis=0)
    quantiles = np.empty(cluster_indices.shape)
    for index, cluster in enumerate(clusters):
        for rows in _select_rows_if_any(cluster_indices == index):
            subset, weight = cluster.take(rows).normalise_weights()
            remaining_tail = select_broadcast_rows(tail - tails[index + upper], rows)
            quantiles[rows] = _invert_cluster_cdf(subset, remaining_tail / weight, upper)
    return quantiles


def _invert_cluster_cdf(batch: MixtureBatch, tail: Floats, upper: bool) -> Floats:
    """Compute the quantiles of a mixture whose cdf is continuous and strictly increasing."""
    interior_tail = np.where((tail > 0) & (tail < 1), tail, 0.5)
    quantiles = np.full(np.broadcast_shapes(tail.shape, (batch.row_count,)), np.nan)
    if batch.member_count == 1:
        quantiles[:] = batch.parts[0].component.quantile(interior_tail, upper)[0]
    for rows in _select_rows_if_any(np.isnan(quantiles)):
        subset_tail = select_broadcast_rows(interior_tail, rows)
        quantiles[rows] = _solve_quantiles(batch.take(rows), subset_tail, upper)
    return _apply_support_bounds(batch, quantiles, tail, upper)


def _solve_quantiles(batch: MixtureBatch, tail: Floats, upper: bool) -> Floats:
    """Solve for the quantiles by Newton's method on the logarithm of the tail probability."""
    sign = -1 if upper else 1

    def build_residual(rows: RowSelector) -> MonotoneFunction:
        subset, log_target = batch.take(rows), np.log(select_broadcast_rows(tail, rows))

        def compute_value_and_slope(t: Floats) -> tuple[Floats, Floats]:
            mass, density = subset.sf(t) if upper else subset.cdf(t), subset.pdf(t)
            with np.errstate(all="ignore"):
                return sign * (np.log(mass) - log_target), density / mass

        return compute_value_and_slope

    low, high, start = _bracket_quantiles(batch, tail, upper)
    return find_first_roots(
        build_residual(slice(None)), low, high, start, _QUANTILE_TOLERANCE, restrict=build_residual
    )


def _bracket_quantiles(
    batch: MixtureBatch, tail: Floats, upper: bool
) -> tuple[Floats, Floats, Floats]:
    """Return a lower bound, an upper bound and an initial value for each quantile."""
    sign = -1 if upper else 1
    mean, sd = batch.compute_moments()
    is_heavy_tailed = np.isinf(sd)
    mean, sd = np.where(is_heavy_tailed, 0, mean), np.where(is_heavy_tailed, 0, sd)
    # Cantelli's inequality brackets a quantile of any distribution that has a variance.
    sqrt_odds = (np.sqrt(tail) / np.sqrt(1 - tail)) ** sign
    radius = _BRACKET_MARGIN * sd
    low, high = mean - radius / sqrt_odds, mean + radius * sqrt_odds
    start = mean + sign * sd * special.ndtri(tail)
    if is_heavy_tailed.any():
        low = np.where(is_heavy_tailed, -_MAX_QUANTILE, low)
        high = np.where(is_heavy_tailed, _MAX_QUANTILE, high)
        start = np.where(is_heavy_tailed, _compute_dominant_quantile(batch, tail, upper), start)
    support_low, support_high = batch.support()
    return np.maximum(support_low, low), np.minimum(support_high, high), start


def _compute_dominant_quantile(batch: MixtureBatch, tail: Floats, upper: bool) -> Floats:
    """Compute the quantile of the highest-weight part's highest-weight member; 0 if unavailable."""
    weights, component = max(batch.parts, key=lambda part: float(part.weights.sum()))
    member = component.select_members(weights.argmax(axis=0), np.arange(batch.row_count))
    return np.nan_to_num(member.quantile(tail, upper)[0])


def _apply_support_bounds(
    batch: MixtureBatch, quantiles: Floats, tail: Floats, upper: bool
) -> Floats:
    """Replace `quantiles` by a bound of the support where `tail` is at most 0 or at least 1."""
    if np.all((tail > 0) & (tail < 1)):
        return quantiles
    tail_bound, opposite_bound = batch.support()[:: -1 if upper else 1]
    return np.where(tail <= 0, tail_bound, np.where(tail >= 1, opposite_bound, quantiles))


def _compute_tail_sums(weights: Floats, upper: bool) -> Floats:
    """Return sums whose entry k is the weight of the first k members or, if `upper`, the rest."""
    order = slice(None, None, -1 if upper else 1)
    padded = np.concatenate([np.zeros_like(weights[:1]), weights[order]])
    return compute_cumulative_sums(padded)[order]


def _select_rows_if_any(mask: Mask) -> Iterator[RowSelector]:
    """Yield one selector for `mask` unless it is all false; a slice if it is all true."""
    if mask.any():
        yield slice(None) if mask.all() else np.flatnonzero(mask)


def _gather_entries(table: Floats, members: Indices) -> Floats:
    """Return ``table[members[i], i]``, clipping `members` and broadcasting a single column."""
    if table.shape[1] == 1:
        return table[:, 0].take(members, mode="clip")
    return table[np.minimum(members, len(table) - 1), np.arange(table.shape[1])]
