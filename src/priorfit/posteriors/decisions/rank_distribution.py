"""The sum of all the rows' posteriors, and the expected number of units ranked before each row."""

from functools import cached_property

import numpy as np

from priorfit.data.base import Data, Kind
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    Mask,
    find_run_starts,
    iterate_blocks,
)
from priorfit.posteriors.decisions.losses import compute_monotone_expectation
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors.mixture_batch import (
    MixtureBatch,
    WeightedComponent,
    find_member_at_probability,
)

#: With more rows than this, a stratified sample of about this size represents them.
MAX_REPRESENTATIVE_ROWS = 4096

# Bands of the posterior mean in that sample.
_BAND_COUNT = 256
# Points that discretise all the continuous posteriors, and the limits on the points per row.
_TOTAL_POINT_COUNT, _ROW_POINT_LIMITS = 1 << 17, (48, 4096)
# Multiples of this number, modulo 1, are evenly spread for any number of rows.
_GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2
# The points stay this far in probability from the ends of a member, so that they are finite.
_PROBABILITY_MARGIN = 1e-9
# The number of heaviest atoms that quadrature treats as discontinuities.
_DISCONTINUITY_COUNT = 16
# An atom with more than this fraction of the units rules out a linear approximation.
_HEAVY_ATOM_FRACTION = 0.01
# The relative tolerance of the quadrature, and the tail probability that it ignores.
_QUADRATURE_TOLERANCE, _NEGLIGIBLE_PROBABILITY = 2e-4, 1e-7
# Multiplies the tolerance of a lookup table, which would reject the quadrature's own errors.
_TOLERANCE_FACTOR = 256
# A linear approximation is used from this many rows, if at least this many calibrate it.
_MIN_APPROXIMATED_ROWS, _MIN_CALIBRATION_ROWS = 8 * MAX_REPRESENTATIVE_ROWS, 1024
# Its nodes, in posterior sd from the mean, and its optional nodes at posterior quantiles.
_NODE_OFFSETS, _NODE_PROBABILITIES = np.array([0.0, -1, 1, -2, 2]), (0.5, 0.05, 0.95)
# Its least-squares fit ignores singular values below this fraction of the largest.
_SINGULAR_VALUE_CUTOFF = 1e-6
# As fractions of all units: its largest error, and each end at which that error is too large.
_APPROXIMATION_TOLERANCE, _EXTREME_FRACTION = 3e-3, 0.01


def find_ranked_rows(data: Data) -> Mask:
    """Return a mask of the rows that enter rankings: not missing, exact or uninformative."""
    return data.row_kinds() == Kind.INFORMATIVE


class PooledPosterior:
    """The sum of the rows' posteriors, each multiplied by its weight.

    Atoms are kept exactly. The continuous part of each row becomes points of equal mass.

    Parameters
    ----------
    source : PosteriorSource
        The rows.
    sign : {1, -1}, default 1
        1 ranks larger values first, and -1 smaller ones.

    Attributes
    ----------
    is_ranked : ndarray of bool, of shape (row_count,)
        Which rows enter the sum.
    total_weight : float
        Their number of units.
    indices : ndarray of int
        The representative rows.
    points : ndarray of shape (point_count, len(indices))
        Equally probable values of ``sign * theta`` for each representative row.
    """

    def __init__(self, source: PosteriorSource, sign: int = 1) -> None:
        mean, sd = source.compute_moments()
        self.sign, self.is_ranked = sign, find_ranked_rows(source.data)
        weights = np.where(self.is_ranked, source.data.weights, 0)
        self.total_weight = float(weights.sum())
        degenerate_rows = np.flatnonzero((sd == 0) & (weights > 0))
        self.indices, self._weights = _select_representatives(mean, sd, weights * (sd > 0))
        count = int(np.clip(_TOTAL_POINT_COUNT // max(len(self.indices), 1), *_ROW_POINT_LIMITS))
        # Rows with the same offset would all omit the same tails.
        offsets = (0.5 + _GOLDEN_RATIO_FRACTION * np.arange(len(self.indices))) % 1
        atoms = [(mean[degenerate_rows], weights[degenerate_rows])]
        knots = [(np.zeros(0), np.zeros(0))]

        def collect_points(batch: MixtureBatch, rows: Indices) -> Floats:
            levels = (np.arange(count)[:, None] + offsets[rows]) / count
            if batch.atoms is not None:
                masses, location = batch.atoms.weights, batch.atoms.component.support()[0]
                masses = masses * self._weights[rows]
                if location.shape[1] == 1:
                    masses = masses.sum(axis=1, keepdims=True)
                atoms.append((np.broadcast_to(location, masses.shape).ravel(), masses.ravel()))
            if (continuous := batch.drop_atoms()).parts:
                continuous, mass = continuous.normalise_weights()
                points = _compute_stratified_points(continuous, levels)
                knots.append((points.ravel(), np.tile(mass * self._weights[rows] / count, count)))
                if batch.atoms is None:
                    return points
            return _compute_stratified_points(batch, levels)

        self.points = sign * source.select_rows(self.indices).map_mixtures(collect_points, count)
        self._atoms, self._atom_masses = _merge_masses(atoms, sign)
        self._atom_tail_masses = _compute_suffix_sums(self._atom_masses)
        self._knots, masses = _merge_masses(knots, sign)
        self._knot_tail_masses = _compute_suffix_sums(masses)[:-1] - masses / 2

    def count_preceding(self, theta: Floats, tie_weight: float = 0.5) -> Floats:
        """Return the expected units ranked before `theta`. A tied unit counts as `tie_weight`."""
        t = self.sign * theta
        counts = np.interp(t, self._knots, self._knot_tail_masses) if len(self._knots) else 0 * t
        if len(self._atoms):
            indices = np.searchsorted(self._atoms, t, side="right")
            tied_masses = self._atom_masses[indices - 1] * (self._atoms[indices - 1] == t)
            counts += self._atom_tail_masses[indices] + tie_weight * tied_masses
        return counts

    def compute_count_variance(self, theta: Floats, includes_ties: bool) -> Floats:
        """Return the variance of the number of units ranked before `theta`."""
        points, variances = self._count_variances
        indices = np.searchsorted(points, self.sign * theta, "left" if includes_ties else "right")
        return variances[indices]

    def invert_count(self, counts: Floats) -> Floats:
        """Return the theta before which `counts` units are expected."""
        t = np.union1d(self._atoms, self._knots)[::-1] * self.sign
        limits = np.column_stack([self.count_preceding(t, 0), self.count_preceding(t, 1)]).ravel()
        return np.interp(counts, limits, np.repeat(t, 2))

    @property
    def has_heavy_atom(self) -> bool:
        """Whether one value holds a substantial fraction of the units."""
        return bool(self._atom_masses.max(initial=0) > _HEAVY_ATOM_FRACTION * self.total_weight)

    @cached_property
    def discontinuities(self) -> Floats:
        """The heaviest atoms, as a column."""
        return self.sign * self._atoms[np.argsort(self._atom_masses)[-_DISCONTINUITY_COUNT:], None]

    @cached_property
    def _count_variances(self) -> tuple[Floats, Floats]:
        # Each of a row's points, in order, raises its cdf p by one step, and changes p (1 - p).
        cdf = np.linspace(0, 1, len(self.points) + 1)
        changes = np.outer(np.diff(cdf * (1 - cdf)), self._weights).ravel()
        points, changes = _merge_masses([(np.sort(self.points, axis=0).ravel(), changes)], 1)
        return points, np.maximum(np.append(0, np.cumsum(changes)), 0)


def compute_pooled_ranks(source: PosteriorSource, pool: PooledPosterior) -> Floats:
    """Return E[pool.count_preceding(theta)] + 1/2: the rank of a row whose unit is in `pool`."""
    is_small = len(source) < _MIN_APPROXIMATED_ROWS or len(pool.indices) < _MIN_CALIBRATION_ROWS
    if not source.has_covariates or pool.has_heavy_atom or is_small:
        return _integrate_ranks(source, pool)
    # No lookup table applies. But a smooth pool needs only a few values of each row's theta, with
    # weights that are fitted to the representative rows and checked on them.
    representatives = source.select_rows(pool.indices)
    expected = _integrate_ranks(representatives, pool) - 0.5
    nodes = _compute_nodes(representatives, True)
    # Quantiles cost far more than moments, so they are used only if moments fail the check.
    for has_quantiles in (False, True):
        counts = pool.count_preceding(nodes if has_quantiles else nodes[: len(_NODE_OFFSETS)])
        steps, offsets = counts[1:] - counts[0], expected - counts[0]
        if np.isfinite(steps).all():
            weights = np.linalg.lstsq(steps.T, offsets, rcond=_SINGULAR_VALUE_CUTOFF)[0]
            error = np.abs(weights @ steps - offsets).max()
            if error <= _APPROXIMATION_TOLERANCE * pool.total_weight:
                weights = np.append(1 - weights.sum(), weights)
                return _approximate_ranks(source, pool, weights, has_quantiles)
    return _integrate_ranks(source, pool)


def _integrate_ranks(source: PosteriorSource, pool: PooledPosterior) -> Floats:
    scale = pool.total_weight + 1

    def compute_relative_rank(batch: MixtureBatch) -> Floats:
        ranks = compute_monotone_expectation(
            batch,
            lambda theta, _: pool.count_preceding(theta) + 0.5,
            _QUADRATURE_TOLERANCE,
            pool.discontinuities,
            negligible_probability=_NEGLIGIBLE_PROBABILITY,
        )
        return ranks / scale

    return source.evaluate_smooth_probability(compute_relative_rank, _TOLERANCE_FACTOR) * scale


def _compute_nodes(source: PosteriorSource, has_quantiles: bool) -> Floats:
    mean, sd = source.compute_moments()
    with np.errstate(invalid="ignore"):
        nodes = mean + _NODE_OFFSETS[:, None] * sd
    if not has_quantiles:
        return nodes
    return np.vstack([nodes, source.compute_quantiles(*_NODE_PROBABILITIES)])


def _approximate_ranks(
    source: PosteriorSource, pool: PooledPosterior, weights: Floats, has_quantiles: bool
) -> Floats:
    nodes, ranks = _compute_nodes(source, has_quantiles), np.empty(len(source))
    for rows in iterate_blocks(len(source)):
        ranks[rows] = weights @ pool.count_preceding(nodes[:, rows]) + 0.5
    is_central = np.abs(ranks / pool.total_weight - 0.5) < 0.5 - _EXTREME_FRACTION
    extreme_rows = np.flatnonzero(pool.is_ranked & ~is_central)
    ranks[extreme_rows] = _integrate_ranks(source.select_rows(extreme_rows), pool)
    return ranks


def _select_representatives(mean: Floats, sd: Floats, weights: Floats) -> tuple[Indices, Floats]:
    """Return a stratified sample of rows with its weights, independently of the order of the rows.

    Bands of the mean narrow towards both ends, so that extreme rows represent only themselves.
    Each band is divided by the sd into strata, and the median row of a stratum represents it.
    """
    rows = np.flatnonzero(weights > 0)
    if len(rows) <= MAX_REPRESENTATIVE_ROWS:
        rows = rows[np.lexsort((weights[rows], sd[rows], mean[rows]))]
        return rows, weights[rows]
    rows = rows[np.argsort(mean[rows])]
    stratum_count, selected_indices, totals = MAX_REPRESENTATIVE_ROWS // _BAND_COUNT, [], []
    fractions = np.linspace(0, 1, _BAND_COUNT // 2 + 1) ** 3 / 2
    edges = np.unique(np.round(np.append(fractions, 1 - fractions) * len(rows)).astype(np.intp))
    for band in np.split(rows, edges[1:-1]):
        band = band[np.argsort(sd[band], kind="stable")]
        sums = np.cumsum(weights[band])
        strata = ((sums - weights[band] / 2) * (stratum_count / sums[-1])).astype(np.intp)
        starts = find_run_starts(strata) if len(band) > stratum_count else np.arange(len(band))
        total = np.add.reduceat(weights[band], starts)
        selected_indices.append(band[np.searchsorted(sums, np.cumsum(total) - total / 2)])
        totals.append(total)
    return np.concatenate(selected_indices), np.concatenate(totals)


def _compute_stratified_points(batch: MixtureBatch, levels: Floats) -> Floats:
    """Return a sample that is stratified by member, which needs no search of the mixture's cdf."""
    sums = np.vstack([np.zeros(batch.row_count), batch.cumulative_weights])
    rows = np.tile(np.arange(batch.row_count), len(levels))
    members = find_member_at_probability(batch, levels).ravel()
    start, stop = sums[members, rows], sums[members + 1, rows]
    member_levels = (levels.ravel() - start) / np.maximum(stop - start, np.finfo(float).tiny)
    member_levels = np.clip(member_levels, _PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)
    points = np.empty(levels.size)
    for weights, component in batch.parts:
        part_indices = np.flatnonzero((members >= 0) & (members < len(weights)))
        for block in iterate_blocks(len(part_indices), BLOCK_ENTRY_COUNT // 8):
            indices = part_indices[block]
            part = WeightedComponent(
                np.ones((1, len(indices))),
                component.select_members(members[indices], rows[indices]),
            )
            points[indices] = MixtureBatch([part]).quantile(member_levels[indices])
        members -= len(weights)
    return points.reshape(levels.shape)


def _merge_masses(pairs: list[tuple[Floats, Floats]], sign: int) -> tuple[Floats, Floats]:
    """Return the sorted distinct values of `sign` * location, and the total mass at each."""
    locations, masses = (np.concatenate(column) for column in zip(*pairs, strict=True))
    distinct, inverse = np.unique(sign * locations[masses != 0], return_inverse=True)
    return distinct, np.bincount(inverse, masses[masses != 0], len(distinct)).astype(float)


def _compute_suffix_sums(masses: Floats) -> Floats:
    """Return the sums from each index to the end, which keep the precision of the first ranks."""
    return np.append(np.cumsum(masses[::-1])[::-1], 0)
