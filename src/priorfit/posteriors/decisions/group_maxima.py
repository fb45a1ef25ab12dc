"""The distribution of the largest theta in each group of rows.

Each group gets a grid of cells, at whose edges the cdf of every competing row is evaluated.
`cell_comparison` derives the distribution of the maximum from those.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, iterate_blocks
from priorfit.posteriors.decisions.cell_comparison import CdfEvaluator, CellComparison
from priorfit.posteriors.decisions.losses import repeat_rows
from priorfit.posteriors.row_priors import PriorTable
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors import Prior
from priorfit.priors.mixture_batch import MixtureBatch

#: The group code of a row that does not compete.
NO_GROUP = -1

# Cells per group. Probabilities are within about 3e-4 with the maximum, and 5e-3 with the minimum.
# Between those limits the count falls with the number of rows, at a constant total cost.
_MIN_CELL_COUNT, _MAX_CELL_COUNT, _CELL_BUDGET = 36, 160, 2_000_000
# The expected number of a group's units that lie beyond its grid.
_OMITTED_MASS = 1e-4
# The grid is nearly uniform within this many sds of its centre, and geometric beyond. That scale
# is at least this fraction of its range, for a posterior that is nearly a point mass.
_CORE_SDS, _MIN_CORE_FRACTION = 2.0, 5e-3
# A row is evaluated exactly if the tabulated prior moves its mean by more than this fraction of
# its sd plus the grid's scale, divided by the number of cells.
_MEAN_TOLERANCE = 2.0
# If the priors of a group's rows have different peaks, this many of the best get their own cells.
_MAX_PEAK_COUNT = 16
# The tables of this many priors take about 25 MB.
_MAX_TABLE_COUNT = 512
# Matrix entries per block of groups.
_BLOCK_ENTRIES = 2 * BLOCK_ENTRY_COUNT
# Gauss-Hermite nodes for a common factor. A finer grid and a steeper dependence get more.
_MIN_FACTOR_NODES, _MAX_FACTOR_NODES, _EDGES_PER_NODE = 3, 48, 24
# Below this many points, a call of an exact cdf costs mostly overhead.
_MIN_EXACT_POINTS = 512


class Competitors:
    """The posteriors of rows that may belong to several sources.

    Parameters
    ----------
    sources : sequence of PosteriorSource
        The sources, whose rows are disjoint.
    row_indices : sequence of ndarray
        The index among all rows of each row of each source.
    row_count : int
        The number of all rows. Those that belong to no source have NaN moments.
    """

    def __init__(
        self, sources: Sequence[PosteriorSource], row_indices: Sequence[Indices], row_count: int
    ) -> None:
        self._sources, self._row_indices, self._row_count = sources, row_indices, row_count
        self._source_codes, self._positions = np.zeros((2, row_count), np.intp)
        for code, indices in enumerate(row_indices):
            self._source_codes[indices], self._positions[indices] = code, np.arange(len(indices))
        self.means, self.sds = self._gather(lambda source: source.compute_moments())
        # The tables of the priors, by identity. Each entry keeps its prior alive.
        self._tables: dict[int, tuple[Prior, PriorTable]] = {}

    def compute_ranges(self, z: float) -> Floats:
        """Return bounds on each row's theta, with about the tail probability of a normal at `z`.

        Extreme quantiles would cost more than the whole comparison. A tail that is heavier than
        normal still lies within the likelihood's interval.
        """

        def compute_likelihood_bounds(source: PosteriorSource) -> Floats:
            with np.errstate(all="ignore"):
                return np.array(source.data.reach((z + 1) ** 2 / 2))

        low, high = ranges = self._gather(compute_likelihood_bounds)
        radii = z * np.where(np.isfinite(self.sds), self.sds, 0)
        np.fmin(low, self.means - radii, out=low)
        np.fmax(high, self.means + radii, out=high)
        # Chebyshev's inequality is the tighter bound if the prior is much narrower than the noise.
        radii = self.sds / np.sqrt(special.ndtr(-z))
        np.fmax(low, self.means - radii, out=low)
        np.fmin(high, self.means + radii, out=high)
        return np.clip(ranges, *self._sources[0].data.support, out=ranges)

    @cached_property
    def peaks(self) -> Floats:
        """The location of the main point mass or peak of each row's prior."""
        peaks = np.full(self._row_count, np.nan)
        for source, indices in zip(self._sources, self._row_indices, strict=True):
            for rows in iterate_blocks(len(source)):
                row_priors = source.select_rows(rows).build_row_priors()
                peaks[indices[rows]] = row_priors.compute_peak_locations()
        return peaks

    def compute_cdfs(self, rows: Indices, edges: Floats, scales: Floats) -> tuple[Floats, Floats]:
        """Return the cdfs at `edges`, and a typical value of theta in each cell between them.

        `rows` has shape (member_count, group_count), and `edges` (edge_count, group_count). The
        cdfs have shape (edge_count, member_count, group_count).
        """
        indices, group_count = rows.ravel(), rows.shape[1]
        codes = self._source_codes[indices]
        if (codes == codes[0]).all():
            cdfs, centres = self._evaluate_source(indices, edges, scales)
        else:
            cdfs, centres = np.empty((len(edges), rows.size)), (edges[:-1] + edges[1:]) / 2
            for code in np.unique(codes):
                selected = np.flatnonzero(codes == code)
                groups = selected % group_count
                cdfs[:, selected] = self._evaluate_source(
                    indices[selected], edges[:, groups], scales[groups]
                )[0]
        return cdfs.reshape(-1, *rows.shape), centres

    def _evaluate_source(
        self, indices: Indices, edges: Floats, scales: Floats
    ) -> tuple[Floats, Floats]:
        """Evaluate rows of one source from its tabulated prior, or exactly where that fails."""
        source = self._sources[self._source_codes[indices[0]]]
        source = source.select_rows(self._positions[indices], are_informative=True)
        row_priors, group_count = source.build_row_priors(), edges.shape[1]
        if row_priors.is_exact:
            cdfs, centres, means = row_priors.compute_grid_posteriors(edges, self._get_table)
            tolerances = self.sds[indices] + np.tile(scales, len(indices) // group_count)
            errors = np.abs(means - self.means[indices]) * len(edges)
            remaining = np.flatnonzero(~(errors <= _MEAN_TOLERANCE * tolerances))
        else:
            cdfs, centres = np.empty((len(edges), len(source))), (edges[:-1] + edges[1:]) / 2
            remaining = np.arange(len(source))

        def compute_exact_cdfs(batch: MixtureBatch, subset: Indices) -> Floats:
            points = edges[1:-1, remaining[subset] % group_count]
            # For a few rows, one call evaluates many edges.
            for block in iterate_blocks(len(points), _MIN_EXACT_POINTS // len(subset)):
                repeats = np.tile(np.arange(len(subset)), block.stop - block.start)
                values = repeat_rows(batch, repeats).cdf(points[block].ravel())
                points[block] = values.reshape(-1, len(subset))
            return points

        if len(remaining):
            values = source.select_rows(remaining).map_mixtures(
                compute_exact_cdfs, len(edges) - 2, has_many_cdf_calls=True
            )
            cdfs[1:-1, remaining] = np.maximum.accumulate(values, axis=0)
            if row_priors.is_exact:
                groups = np.unique(remaining % group_count)
                centres[:, groups] = (edges[:-1, groups] + edges[1:, groups]) / 2
        cdfs[0], cdfs[-1] = 0, 1
        return cdfs, centres

    def _get_table(self, prior: Prior) -> PriorTable:
        if id(prior) not in self._tables:
            if len(self._tables) == _MAX_TABLE_COUNT:
                self._tables.clear()
            self._tables[id(prior)] = prior, PriorTable.from_prior(prior)
        return self._tables[id(prior)][1]

    def _gather(self, compute_pair: Callable[[PosteriorSource], Floats]) -> Floats:
        values = np.full((2, self._row_count), np.nan)
        for source, indices in zip(self._sources, self._row_indices, strict=True):
            values[:, indices] = compute_pair(source)
        return values


class GroupMaxima(NamedTuple):
    """Each row's probability of being best, and each group's expected maximum of sign * theta."""

    probabilities: Floats
    expected_maxima: Floats


def find_group_leaders(scores: Floats, codes: Indices, group_count: int) -> Indices:
    """Return the first row with the largest score in each group, or -1 for an empty group."""
    rows = np.flatnonzero(codes != NO_GROUP)
    maxima, leaders = np.full(group_count, -np.inf), np.full(group_count, len(codes))
    np.maximum.at(maxima, codes[rows], scores[rows])
    rows = rows[scores[rows] == maxima[codes[rows]]]
    np.minimum.at(leaders, codes[rows], rows)
    return np.where(leaders < len(codes), leaders, -1)


def _compute_range_score(codes: Indices, weights: Floats | None) -> float:
    """Return the normal score of the probability that a row may have beyond its group's grid."""
    is_competing = codes != NO_GROUP
    sizes = np.bincount(codes[is_competing], None if weights is None else weights[is_competing])
    return -float(special.ndtri(_OMITTED_MASS / float(sizes.max(initial=1))))


def compute_group_maxima(
    competitors: Competitors,
    codes: Indices,
    group_count: int,
    sign: int,
    *,
    weights: Floats | None = None,
    has_control: bool = False,
    loadings: Floats | None = None,
) -> GroupMaxima:
    """Compare sign * theta among the rows that have the same code. Those rows must be informative.

    A row of weight w is w units. With `has_control`, each group has one more unit, whose theta is
    0. With `loadings`, the rows of a group have a Gaussian copula with one factor, and these are
    the correlations of their normal scores with it.
    """
    probabilities = np.where(codes == NO_GROUP, np.nan, 0.0)
    expected_maxima = np.full(group_count, np.nan)
    z = _compute_range_score(codes, weights)
    ranges = competitors.compute_ranges(z)
    worst, best = sign * ranges[::sign]
    # The maximum exceeds the lower end of the anchor's posterior. Any row that is more precise lies
    # near or below that end, so a grid that resolves the anchor resolves every row that matters.
    lower_ends = np.fmax(sign * competitors.means - z * competitors.sds, worst)
    anchors = find_group_leaders(lower_ends, codes, group_count)
    rows = np.flatnonzero(codes != NO_GROUP)
    rows = rows[best[rows] >= worst[anchors[codes[rows]]]]
    rows = rows[np.lexsort((rows != anchors[codes[rows]], codes[rows]))]
    sizes = np.bincount(codes[rows], minlength=group_count)
    starts = np.cumsum(sizes) - sizes
    cell_count = int(np.clip(_CELL_BUDGET // max(len(rows), 1), _MIN_CELL_COUNT, _MAX_CELL_COUNT))
    for size in np.unique(sizes[sizes > 0]).tolist():
        all_groups = np.flatnonzero(sizes == size)
        # The maximum of many rows is concentrated, so a large group keeps the finest grid.
        count = _MAX_CELL_COUNT if size > _MAX_CELL_COUNT else cell_count
        for block in iterate_blocks(len(all_groups), _BLOCK_ENTRIES // (size * count)):
            groups = all_groups[block]
            members = rows[starts[groups] + np.arange(size)[:, None]]
            grid = _build_grid(competitors, members, ranges, count, sign, has_control)
            expected_maxima[groups] = 0
            block_weights = None if weights is None else weights[members]
            control_cdf = (grid.edges >= 0)[:, None].astype(float) if has_control else None
            for mass, evaluate in _iterate_conditional_cdfs(competitors, members, grid, loadings):
                comparison = CellComparison(
                    evaluate, size, grid.edges.size, sign, block_weights, control_cdf
                )
                probabilities[members] += mass * comparison.compute_probabilities()
                anchor_means = competitors.means[members[0]]
                expected_maxima[groups] += mass * comparison.compute_expected_maxima(anchor_means)
    return GroupMaxima(probabilities, expected_maxima)


class _Grid(NamedTuple):
    """Edges of shape (edge_count, group_count), and the scale of each group's central cells."""

    edges: Floats
    scales: Floats


def _build_grid(
    competitors: Competitors,
    members: Indices,
    ranges: Floats,
    cell_count: int,
    sign: int,
    has_control: bool,
) -> _Grid:
    """Return a grid around each group's first member, with additional cells for point masses."""
    low, high = ranges[0, members].min(axis=0), ranges[1, members].max(axis=0)
    anchor_low, anchor_high = ranges[:, members[0]]
    centres = np.clip(competitors.means[members[0]], anchor_low, anchor_high)
    scales = _CORE_SDS * np.minimum(competitors.sds[members[0]], anchor_high - anchor_low)
    scales = np.maximum(scales, _MIN_CORE_FRACTION * (anchor_high - anchor_low))
    scales = np.where(scales > 0, scales, _MIN_CORE_FRACTION * (high - low))
    start, stop = np.arcsinh((np.array([low, high]) - centres) / np.where(scales > 0, scales, 1))
    edges = np.empty((cell_count + 3, len(low)))
    steps = np.linspace(0, 1, cell_count + 1)[:, None]
    edges[:-2] = centres + scales * np.sinh(start + steps * (stop - start))
    edges[0], edges[cell_count] = np.nextafter(low, -np.inf), high
    peaks = np.clip(competitors.peaks[members], low, high)
    has_common_peak = bool((peaks == peaks[0]).all())
    # Priors that differ by row can still share a point mass at 0.
    atoms = peaks[0] if has_common_peak else np.clip(0, low, high)
    edges[-1] = 0 if has_control else atoms
    edges[-2] = np.nextafter(edges[-1], -np.inf)
    if not has_common_peak:
        # Peaks that shared a cell would count as a tie, however slightly they differ.
        peaks = np.sort(peaks, axis=0)[::sign][-_MAX_PEAK_COUNT:][::sign]
        gaps = np.diff(peaks, axis=0, prepend=-np.inf, append=np.inf)
        gaps[gaps == 0] = np.inf
        radii = np.minimum(np.minimum(gaps[:-1], gaps[1:]) / 2, scales / cell_count)
        edges = np.vstack([edges, peaks - radii, peaks + radii])
    return _Grid(np.sort(edges, axis=0), scales)


def _iterate_conditional_cdfs(
    competitors: Competitors, members: Indices, grid: _Grid, loadings: Floats | None
) -> Iterator[tuple[float, CdfEvaluator]]:
    """Yield quadrature weights for the common factor, each with the cdfs given its value."""

    def evaluate_marginals(start: int, stop: int) -> tuple[Floats, Floats]:
        return competitors.compute_cdfs(members[start:stop], *grid)

    if loadings is None or len(members) == 1:
        yield 1.0, evaluate_marginals
        return
    slopes = loadings[members] / np.sqrt(1 - loadings[members] ** 2)

    @lru_cache(maxsize=1)
    def compute_scores(start: int, stop: int) -> tuple[Floats, Floats]:
        cdfs, centres = evaluate_marginals(start, stop)
        return special.ndtri(np.clip(cdfs, 0, 1)) * np.hypot(1, slopes[start:stop]), centres

    def evaluate_conditionals(factor: float, start: int, stop: int) -> tuple[Floats, Floats]:
        scores, centres = compute_scores(start, stop)
        return special.ndtr(scores - factor * slopes[start:stop]), centres

    node_count = _MIN_FACTOR_NODES + len(grid.edges) * (0.5 + slopes.max() ** 2) / _EDGES_PER_NODE
    nodes, masses = special.roots_hermitenorm(min(int(node_count), _MAX_FACTOR_NODES))
    for node, mass in zip(nodes, masses / masses.sum(), strict=True):
        yield mass, partial(evaluate_conditionals, node)
