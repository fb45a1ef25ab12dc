"""Integrals of each row's likelihood over a window of a condensed prior, with error bounds.

A condensed prior is a set of Gauss rules for the prior on cells of v, built on demand.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from priorfit.data import Normal
from priorfit.numerics.arrays import Floats, Indices, Mask, iterate_blocks
from priorfit.numerics.links import IDENTITY_LINK, LOGIT_LINK
from priorfit.numerics.quadrature import (
    LEGENDRE_WEIGHTS,
    compute_gauss_rules,
    compute_panel_nodes,
    estimate_interpolation_error,
    subdivide_panels,
)
from priorfit.posteriors.integration.likelihood_profiles import LikelihoodProfile
from priorfit.posteriors.integration.log_density import LogDensity
from priorfit.posteriors.integration.panels import iterate_panels

# Nodes in each cell's Gauss rule, which is then exact for polynomials of degree 15.
_RULE_NODE_COUNT = 8
# The number of lattices, whose cell lengths differ by factors of sqrt(2), and the number of cells
# on each side of a lattice's origin.
_LEVEL_COUNT, _CELLS_PER_SIDE = 96, 4096
# A row that needs more cells uses adaptive quadrature.
_MAX_CELLS_PER_ROW = 40
# A cell is built if this many rows need it, since a rule costs about as much as their quadrature.
_MIN_ROWS_PER_CELL = 3
# The largest interpolation error of the density, relative to the cell's mass, in a smooth cell.
_SMOOTHNESS_TOLERANCE = 1e-5
# Each panel of the prior is divided into this many intervals, to tabulate its tail masses.
_TAIL_SUBDIVISIONS = 16
# A normal likelihood with this standard error is constant, so that integrals are prior masses.
_FLAT_LIKELIHOOD_SE = 1e150
#: Maps row indices, their profile and values of v to the functions whose posterior means are
#: needed. The last axis of v corresponds to the rows.
WindowFunctions = Callable[[Indices, LikelihoodProfile, Floats], Sequence[Floats]]
#: The values of this many cells fit in the processor's cache.
CELLS_PER_BLOCK = 3072
# The decrease in log-likelihood at which a window ends, and the largest relative error bound of an
# accurate total.
_WINDOW_LOG_CUTOFF, _WINDOW_TOLERANCE = 25.0, 1e-6
# Log-likelihoods are clipped to this magnitude, to avoid subnormal floats and overflow.
_MIN_LOG_LIKELIHOOD = -300.0
# A smaller total may be dominated by clipped likelihoods.
_MIN_TOTAL = 1e-100
# If the log-likelihood changes by r over a cell, the best polynomial that the cell's rule
# integrates exactly has an error below (r / this) ** 10 times the likelihood's maximum there.
_STEEPNESS_SCALE = 70.0


class CellRules(NamedTuple):
    """The Gauss rules of the cells. The last axis of each field corresponds to the cells."""

    #: The left edge, the right edge, and then the nodes.
    points: Floats
    weights: Floats
    #: The prior mass below the cell, inside it and above it.
    masses: Floats
    #: The density at the Gauss-Legendre nodes, and whether their interpolating polynomial is
    #: accurate.
    densities: Floats
    is_smooth: Mask
    #: The index of the first of the cell's two children, or 0 if it has not been split.
    children: Indices


class CondensedPrior:
    """A cache of Gauss rules for `prior`, on lattices with an edge at `knot`.

    A cell is identified by its index in `rules`. Index 0 represents any cell that was not built.
    """

    def __init__(self, prior: LogDensity, knot: float = np.inf) -> None:
        self.prior = prior
        parent, left, right = subdivide_panels(prior.left, prior.right, _TAIL_SUBDIVISIONS)
        # The tail masses are slight overestimates. They only position windows and bound errors.
        log_masses = prior(np.array([left, right]), parent).max(axis=0)
        log_masses += np.log(np.maximum(right - left, 1e-300))
        self._edges = np.append(left, right[-1])
        self._log_lower_tails = np.append(-1e300, np.logaddexp.accumulate(log_masses))
        self._log_upper_tails = np.append(np.logaddexp.accumulate(log_masses[::-1])[::-1], -1e300)
        low, middle, high = np.searchsorted(
            self._log_lower_tails, self._log_lower_tails[-1] + np.log([0.1, 0.5, 0.9])
        )
        self._origin = knot if np.isfinite(knot) else self._edges[middle]
        spread = (
            self._edges[high] - self._edges[low - 1] if prior.link is IDENTITY_LINK else 1 / 256
        )
        self._lengths = spread * 2.0 ** (np.arange(_LEVEL_COUNT) / 2 - _LEVEL_COUNT / 4)
        self._cell_indices = np.zeros(_LEVEL_COUNT * 2 * _CELLS_PER_SIDE, dtype=np.int32)
        shapes = (2 + _RULE_NODE_COUNT, _RULE_NODE_COUNT, 3, len(LEGENDRE_WEIGHTS))
        points, weights, masses, densities = (np.zeros((size, 1)) for size in shapes)
        self.rules = CellRules(
            points, weights, masses, densities, np.ones(1, bool), np.zeros(1, int)
        )

    def estimate_log_tail(self, v: Floats, upper: bool) -> Floats:
        """Return an upper estimate of the log prior mass below `v`, or above it if `upper`."""
        index = np.searchsorted(self._edges, v) - upper
        return (self._log_upper_tails if upper else self._log_lower_tails).take(index, mode="clip")

    def find_tail_cutoff(self, v: Floats, drop: float, upper: bool) -> Floats:
        """Return the point at which the prior's tail mass is exp(-`drop`) times that at `v`."""
        log_mass = self.estimate_log_tail(v, upper) - drop
        index = (
            np.searchsorted(-self._log_upper_tails, -log_mass)
            if upper
            else np.searchsorted(self._log_lower_tails, log_mass) - 1
        )
        return self._edges.take(index, mode="clip")

    def cover_intervals(
        self, low: Floats, high: Floats, max_length: Floats
    ) -> tuple[Indices, Indices]:
        """Cover each [`low`, `high`] with consecutive cells no longer than `max_length`.

        Return the number of cells for each interval, and the concatenated cell indices.
        """
        with np.errstate(all="ignore"):
            level = np.floor(2 * np.log2(max_length / self._lengths[0]))
            is_coverable = level >= 0
            level = np.where(is_coverable, np.minimum(level, _LEVEL_COUNT - 1), 0).astype(np.intp)
            first, last = (np.floor((v - self._origin) / self._lengths[level]) for v in (low, high))
            is_coverable &= (
                (first >= -_CELLS_PER_SIDE)
                & (last < _CELLS_PER_SIDE)
                & (last - first < _MAX_CELLS_PER_ROW)
            )
            is_coverable &= first <= last
            counts = np.where(is_coverable, last - first + 1, 1).astype(np.intp)
            first_keys = (2 * level + 1) * _CELLS_PER_SIDE + first
            starts = np.where(is_coverable, first_keys, 0).astype(np.intp)
        stops = np.cumsum(counts)
        keys = np.repeat(starts - stops + counts, counts) + np.arange(stops[-1])
        cells = self._cell_indices.take(keys)
        missing_keys, request_counts = np.unique(keys[cells == 0], return_counts=True)
        missing_keys = missing_keys[(request_counts >= _MIN_ROWS_PER_CELL) & (missing_keys > 0)]
        if len(missing_keys):
            level, index = np.divmod(missing_keys, 2 * _CELLS_PER_SIDE)
            ends = (
                self._origin
                + (index - _CELLS_PER_SIDE + np.array([[0], [1]])) * self._lengths[level]
            )
            self._cell_indices[missing_keys] = self._add_cells(*ends)
            cells = self._cell_indices.take(keys)
        return counts, cells.astype(np.intp)

    def split_cells(self, cells: Indices) -> Indices:
        """Return the index of each cell's first child, splitting at a discontinuity if any."""
        unsplit = np.unique(cells[self.rules.children.take(cells) == 0])
        if len(unsplit):
            (left, right), edges = self.rules.points[:2, unsplit], self.prior.left
            middle = (left + right) / 2
            first, stop = np.searchsorted(edges, left, side="right"), np.searchsorted(edges, right)
            edge = edges.take((first + stop) // 2, mode="clip")
            middle = np.where((first < stop) & ~self.rules.is_smooth[unsplit], edge, middle)
            ends = np.column_stack([left, middle, right])
            new_cells = self._add_cells(ends[:, :2].ravel(), ends[:, 1:].ravel())
            self.rules.children[unsplit] = new_cells[::2]
        return self.rules.children.take(cells)

    def _add_cells(self, left: Floats, right: Floats) -> Indices:
        """Build the rules for the cells [`left`, `right`], and return their indices."""
        count, length = len(left), right - left
        flat_rows = Normal.from_validated_columns(
            None, x=np.zeros(count), se=np.array(_FLAT_LIKELIHOOD_SE)
        )
        blocks = [(np.zeros(0, np.intp), *np.zeros((2, len(LEGENDRE_WEIGHTS), 0)))]
        for row, _, start, stop, log_scale, _, values in iterate_panels(
            flat_rows, self.prior, (left, right)
        ):
            masses = values * np.exp(log_scale) * LEGENDRE_WEIGHTS[:, None]
            blocks.append((row, compute_panel_nodes(start - left[row], stop - left[row]), masses))
        cell_indices, offsets, masses = (
            np.concatenate(c, axis=-1) for c in zip(*blocks, strict=True)
        )
        nodes, weights = compute_gauss_rules(
            cell_indices, offsets / length[cell_indices], masses, count, _RULE_NODE_COUNT
        )
        mass = weights.sum(axis=0)
        densities = np.exp(self.prior.evaluate_points(compute_panel_nodes(left, right)))
        # A mode that the nodes miss causes a discrepancy in the mass.
        error = (
            np.abs(LEGENDRE_WEIGHTS @ densities * length - mass) * 100
            + estimate_interpolation_error(densities) * length
        )
        mass_below = np.exp(self.estimate_log_tail(left, False))
        mass_above = np.exp(self.estimate_log_tail(right, True))
        new_rules = CellRules(
            np.vstack([left, right, left + length * nodes.clip(0, 1)]),
            weights,
            np.array([mass_below, mass, mass_above]),
            densities,
            error <= _SMOOTHNESS_TOLERANCE * mass + 1e-250,
            np.zeros(count, dtype=np.intp),
        )
        previous_count = len(self.rules.is_smooth)
        self.rules = CellRules(
            *(np.concatenate(c, axis=-1) for c in zip(self.rules, new_rules, strict=True))
        )
        return previous_count + np.arange(count)


class IntegrationWindows:
    """Each row's integral `total` of the likelihood ratio, over consecutive cells of a prior.

    Entry k of `cells` belongs to ``row[k]``, and a row's entries begin at ``starts[row]``. `span`
    holds each window's lower end, upper end and largest cell length. Likelihoods are divided by
    exp(`log_scale`). `means` holds the posterior means of the optional `functions`.
    """

    def __init__(
        self,
        profile: LikelihoodProfile,
        condensed_prior: CondensedPrior,
        span: tuple[Floats, Floats, Floats],
        log_scale: Floats | None = None,
        functions: WindowFunctions | None = None,
    ) -> None:
        self.profile, self.condensed_prior, self._log_scale = profile, condensed_prior, log_scale
        counts, self.cells = condensed_prior.cover_intervals(*span)
        self.starts = np.append(0, np.cumsum(counts))
        self.row = np.repeat(np.arange(len(counts)), counts)
        rules, edge_log_values, sums = condensed_prior.rules, np.empty((2, len(self.row))), []
        for block in iterate_blocks(len(self.row), CELLS_PER_BLOCK):
            cells, rows = self.cells[block], self.row[block]
            row_profile, v = profile.take(rows), rules.points.take(cells, axis=1)
            log_values = self._compute_log_likelihood(row_profile, rows, v)
            edge_log_values[:, block] = log_values[:2]
            masses = np.exp(log_values[2:], out=log_values[2:])
            masses *= rules.weights.take(cells, axis=1)
            values = functions(rows, row_profile, v[2:]) if functions else ()
            sums.append([masses.sum(axis=0), *(np.einsum("kn,kn->n", masses, f) for f in values)])
        self._masses, *weighted = np.concatenate(sums, axis=1)
        self.total = np.maximum(self._sum_by_row(self._masses), _MIN_TOTAL)
        self.means = [self._sum_by_row(values) / self.total for values in weighted]

        log_changes = np.abs(edge_log_values[0] - edge_log_values[1])
        steepness = np.minimum(log_changes * (1 / _STEEPNESS_SCALE), 1) ** 2 + 1e-8
        self._errors = np.exp(np.maximum(*edge_log_values)) * rules.masses[1].take(self.cells)
        self._errors *= steepness * np.square(np.square(steepness))
        first, last = self.starts[:-1], self.starts[1:] - 1
        self.left = rules.points[0].take(self.cells[first])
        self.right = rules.points[1].take(self.cells[last])
        # Outside a window the likelihood is at most its edge value, unless the mode is there.
        mode = profile.compute_mode()
        log_max = 0 if log_scale is None else np.minimum(-log_scale, -_MIN_LOG_LIKELIHOOD)
        lower_mass = np.exp(np.where(mode < self.left, log_max, edge_log_values[0, first]))
        upper_mass = np.exp(np.where(mode > self.right, log_max, edge_log_values[1, last]))
        lower_mass *= rules.masses[0].take(self.cells[first])
        upper_mass *= rules.masses[2].take(self.cells[last])
        #: Bounds on the mass below and above each window, as fractions of its total.
        self.omitted_fractions = np.minimum([lower_mass, upper_mass], self.total) / self.total
        #: Whether all of a row's cells were built, and its total exceeds `_MIN_TOTAL`.
        self.is_usable = self.total > _MIN_TOTAL
        self.is_usable[self.row[self.cells == 0]] = False

    @classmethod
    def from_profile(
        cls,
        profile: LikelihoodProfile,
        condensed_prior: CondensedPrior,
        functions: WindowFunctions | None = None,
    ) -> "IntegrationWindows":
        """Build windows around the likelihoods' modes that are wide enough for most rows."""
        find_tail_cutoff, end = condensed_prior.find_tail_cutoff, np.array(np.inf)
        low, high = profile.compute_bounds(_WINDOW_LOG_CUTOFF)
        # The prior's tail can contribute half of the required decrease.
        half_cutoff = _WINDOW_LOG_CUTOFF / 2
        inner_low, inner_high = profile.compute_bounds(half_cutoff)
        low = np.maximum(low, np.minimum(inner_low, find_tail_cutoff(end, half_cutoff, False)))
        high = np.minimum(high, np.maximum(inner_high, find_tail_cutoff(-end, half_cutoff, True)))
        # Near an end of the support a small count gives no bound, so only the prior's tail does.
        if profile.link is not IDENTITY_LINK:
            low = np.maximum(low, find_tail_cutoff(end, _WINDOW_LOG_CUTOFF, False))
        if profile.link is LOGIT_LINK:
            high = np.minimum(high, find_tail_cutoff(-end, _WINDOW_LOG_CUTOFF, True))
        span = low, high, profile.compute_max_cell_length()
        return cls(profile, condensed_prior, span, None, functions)

    @cached_property
    def relative_error(self) -> Floats:
        """A bound on the relative error of each `total`."""
        error = self._sum_by_row(self._errors) / self.total + self.omitted_fractions.sum(axis=0)
        return np.where(self.is_usable, error, np.inf)

    @cached_property
    def is_accurate(self) -> Mask:
        """Whether each row's total and means are within the tolerance."""
        return self.relative_error <= _WINDOW_TOLERANCE

    def compute_normalised_likelihood(self, rows: Indices, v: Floats) -> Floats:
        """Return the likelihood at `v` over the total. The last axis corresponds to `rows`."""
        log_values = self._compute_log_likelihood(self.profile.take(rows), rows, v)
        np.exp(log_values, out=log_values)
        log_values *= 1 / self.total.take(rows)
        return log_values

    def compute_outer_probability(
        self, rows: Indices, entries: Indices, upper: bool
    ) -> tuple[Floats, Floats]:
        """Return the probability below each entry, or above it if `upper`, and an error bound.

        The bound includes the error of the entry's own probability.
        """
        cumulative, errors = self._cumulative_sums
        if upper:
            stop = self.starts[1:].take(rows)
            probability = cumulative[stop] - cumulative[entries + 1]
            error = errors[stop] - errors[entries]
        else:
            start = self.starts.take(rows)
            probability = cumulative[entries] - cumulative[start]
            error = errors[entries + 1] - errors[start]
        omitted_fraction = self.omitted_fractions[int(upper)].take(rows)
        return probability, error + omitted_fraction + 2e-16 * cumulative[-1]

    def find_entry_at_point(self, rows: Indices, v: Floats) -> Indices:
        """Return each row's entry whose cell contains `v`, or is nearest to it."""
        first, left = self.starts.take(rows), self.left.take(rows)
        counts = self.starts[1:].take(rows) - first
        with np.errstate(all="ignore"):
            offset = (v - left) / (self.right.take(rows) - left) * counts
        offset = np.fmin(np.fmax(offset, 0), counts - 1)
        return first + offset.astype(np.intp)

    def find_entry_at_quantile(self, rows: Indices, tail: Floats, upper: bool) -> Indices:
        """Return the entry with the point whose lower (or `upper`) tail probability is `tail`."""
        cumulative = self._cumulative_sums[0]
        first = self.starts.take(rows)
        stop = self.starts[1:].take(rows)
        level = cumulative[stop] - tail if upper else cumulative[first] + tail
        return np.clip(np.searchsorted(cumulative, level) - 1, first, stop - 1)

    @cached_property
    def _cumulative_sums(self) -> Floats:
        sums = np.zeros((2, len(self.row) + 1))
        totals = self.total.take(self.row)
        np.cumsum(self._masses / totals, out=sums[0, 1:])
        np.cumsum(np.minimum(self._errors, totals) / totals, out=sums[1, 1:])
        return sums

    def _compute_log_likelihood(
        self, row_profile: LikelihoodProfile, rows: Indices, v: Floats
    ) -> Floats:
        log_values = row_profile(v)
        if self._log_scale is None:
            return np.maximum(log_values, _MIN_LOG_LIKELIHOOD, out=log_values)
        log_values -= self._log_scale.take(rows)
        return np.clip(log_values, _MIN_LOG_LIKELIHOOD, -_MIN_LOG_LIKELIHOOD, out=log_values)

    def _sum_by_row(self, values: Floats) -> Floats:
        return np.bincount(self.row, values, len(self.starts) - 1).astype(float, copy=False)
