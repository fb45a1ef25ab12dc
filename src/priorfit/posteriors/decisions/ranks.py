"""Comparisons between rows: pairwise probabilities, ranks, the top rows and ensemble estimates.

Ensemble estimates have the same variance or distribution, across rows, as the true values.
"""

from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, find_run_starts
from priorfit.posteriors.arguments import validate_indices, validate_row_order
from priorfit.posteriors.decisions.losses import compute_monotone_expectation, repeat_rows
from priorfit.posteriors.decisions.rank_distribution import (
    MAX_REPRESENTATIVE_ROWS,
    PooledPosterior,
    compute_pooled_ranks,
    find_ranked_rows,
)
from priorfit.posteriors.evaluator import compute_interval_probabilities
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors.components import Normals
from priorfit.priors.mixture_batch import MixtureBatch
from priorfit.validation import validate_choice, validate_number

# Up to this many units, a rank is far from normal, so its interval comes from simulation.
_MAX_SIMULATED_UNITS = 64
# The number of simulated rankings.
_SIMULATION_COUNT = 8192
# At an atom, the conditional tail probability is at least the interval's divided by this.
_MAX_TAIL_REDUCTION = 20

# The relative tolerance of the quadrature, and the tail probability that it ignores.
_QUADRATURE_TOLERANCE, _NEGLIGIBLE_PROBABILITY = 1e-5, 1e-8
# Added before interpolation, whose tolerance is relative and would reject vanishing probabilities.
_PROBABILITY_OFFSET = 1e-3
# Multiplies the tolerance of a lookup table, which would reject the quadrature's own errors.
_TOLERANCE_FACTOR = 16
# With more pairs of normal members than this, quadrature replaces the closed form for each pair.
_MAX_CLOSED_FORM_PAIRS = 64


def compute_ranks(source: PosteriorSource, ascending: bool) -> Floats:
    """Return each row's expected rank, where rank 1 is the largest theta unless `ascending`."""
    return compute_expected_ranks(source, PooledPosterior(source, -1 if ascending else 1))


def compute_expected_ranks(source: PosteriorSource, pool: PooledPosterior) -> Floats:
    """Return each row's expected rank among the units of `pool`."""
    # The pool includes an independent copy of the row's unit, which precedes it half the time.
    self_weight = np.minimum(source.data.get_weight_column(), 1)
    ranks = compute_pooled_ranks(source, pool) + (1 - self_weight) / 2
    ranks = np.clip(ranks, 1, pool.total_weight + 1 - self_weight)
    ranks[~pool.is_ranked] = np.nan
    return ranks


def compute_rank_interval(
    source: PosteriorSource, level: float, ascending: bool
) -> tuple[Floats, Floats]:
    """Return the integer ends of the equal-tailed rank interval with coverage `level`."""
    tail, sign = compute_interval_probabilities(level)[0], -1 if ascending else 1
    pool = PooledPosterior(source, sign)
    trailing_theta, leading_theta = source.compute_bounds(level)[::sign]
    median = source.compute_quantiles(0.5)[0]
    min_ranks = _compute_rank_bound(source, pool, leading_theta, median, tail, False)
    max_ranks = _compute_rank_bound(source, pool, trailing_theta, median, tail, True)
    weights = source.data.weights[pool.is_ranked]
    is_small = pool.total_weight <= _MAX_SIMULATED_UNITS and len(weights) <= MAX_REPRESENTATIVE_ROWS
    if pool.total_weight > 0 and is_small and not (weights % 1).any():
        min_ranks[pool.indices], max_ranks[pool.indices] = _simulate_rank_bounds(source, pool, tail)
    return np.where(pool.is_ranked, min_ranks, np.nan), np.where(pool.is_ranked, max_ranks, np.nan)


def select_top_rows(source: PosteriorSource, k: int, by: str, ascending: bool) -> Indices:
    """Return the indices of the best `k` rows under the criterion `by`, best first."""
    validate_choice("by", by, "mean", "rank", "probability")
    sign = -1 if ascending else 1
    mean_scores = -sign * source.compute_moments()[0]
    rows = np.flatnonzero(find_ranked_rows(source.data))
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 0 <= k <= len(rows):
        raise InputError(
            f"k must be a whole number from 0 to {len(rows):,}, the number of rows that are "
            f"not missing, exact or uninformative, but it is {k!r}"
        )
    if not k:
        return rows[:0]
    scores = compute_ranks(source, ascending) if by == "rank" else mean_scores
    if by == "probability" and (pool := PooledPosterior(source, sign)).total_weight:
        unit_count = k * pool.total_weight / len(rows)
        cutoff = pool.invert_count(np.array([unit_count]))
        # Of the units tied at the cutoff, only a fraction are among the best.
        low, high = pool.count_preceding(cutoff, 0)[0], pool.count_preceding(cutoff, 1)[0]
        fraction = (unit_count - low) / (high - low) if high > low else 0
        below_cutoff = np.nextafter(cutoff[0], -np.inf)
        exclusive, inclusive = (np.asarray(cutoff[0]), np.asarray(below_cutoff))[::sign]
        compute_tail = partial(source.compute_tail_probability, upper=not ascending)
        scores = -(1 - fraction) * compute_tail(exclusive)
        if fraction:
            scores -= fraction * compute_tail(inclusive)
    candidates = rows[scores[rows] <= np.partition(scores[rows], k - 1)[k - 1]]
    return candidates[np.lexsort((mean_scores[candidates], scores[candidates]))[:k]]


def _compute_rank_bound(
    source: PosteriorSource,
    pool: PooledPosterior,
    theta: Floats,
    median: Floats,
    tail: float,
    is_worst: bool,
) -> Floats:
    """Return one end of the rank interval, from the same end `theta` of the interval for theta.

    Given theta, the rank is a count with a known mean and variance. That variance is added to the
    one from theta as if both were normal, except at an atom, where theta contributes none.
    """
    self_weight = np.minimum(source.data.get_weight_column(), 1)
    counts = pool.count_preceding(theta, is_worst)
    is_atom = (counts != pool.count_preceding(theta, not is_worst)) & pool.is_ranked
    atom_rows = np.flatnonzero(is_atom)
    outer_mass, z = np.full(len(source), tail), np.full(len(source), -special.ndtri(tail))
    if len(atom_rows):
        subset, locations = source.select_rows(atom_rows), theta[atom_rows]
        above = subset.compute_tail_probability(locations, upper=True)
        below = subset.compute_tail_probability(np.nextafter(locations, -np.inf), upper=False)
        outer_mass[atom_rows] = above if is_worst == (pool.sign < 0) else below
        # The mass beyond the atom accounts for part of the tail.
        conditional_tail = (tail - outer_mass[atom_rows]) / np.maximum(1 - above - below, tail)
        z[atom_rows] = -special.ndtri(np.clip(conditional_tail, tail / _MAX_TAIL_REDUCTION, 0.5))
    counts -= self_weight * (1 - outer_mass if is_worst else outer_mass)
    self_variance = self_weight * outer_mass * (1 - outer_mass)
    variance = np.maximum(pool.compute_count_variance(theta, is_worst) - self_variance, 0)
    distance = np.abs(counts - pool.count_preceding(median, is_worst) + self_weight / 2)
    distance[atom_rows] = 0
    extension = np.sqrt(distance**2 + z**2 * variance) - distance
    bound = np.round(1 + counts + (extension if is_worst else -extension))
    return np.clip(bound, 1, np.ceil(pool.total_weight + 1 - self_weight))


def _simulate_rank_bounds(
    source: PosteriorSource, pool: PooledPosterior, tail: float
) -> tuple[Floats, Floats]:
    """Return the rank bounds of the representative rows, from simulated rankings."""
    weights, row_count = source.data.weights, len(pool.indices)
    unit_rows = np.repeat(np.arange(row_count), weights[pool.indices].astype(np.intp))
    point_indices = np.arange(_SIMULATION_COUNT) * len(pool.points) // _SIMULATION_COUNT
    draws = np.random.default_rng(0).permuted(pool.points.T[unit_rows][:, point_indices], axis=1)
    is_degenerate = pool.is_ranked & (weights > 0)
    is_degenerate[pool.indices] = False
    means = pool.sign * source.compute_moments()[0][is_degenerate]
    constants = np.repeat(means, weights[is_degenerate].astype(np.intp))[:, None]
    all_draws = np.vstack([draws, np.broadcast_to(constants, (len(constants), _SIMULATION_COUNT))])
    min_ranks, max_ranks = np.empty((2, row_count))
    compute_quantile = partial(np.quantile, method="inverted_cdf")
    for row, row_draws in enumerate(draws[np.searchsorted(unit_rows, np.arange(row_count))]):
        min_ranks[row] = compute_quantile(1 + (all_draws > row_draws).sum(axis=0), tail)
        max_ranks[row] = compute_quantile((all_draws >= row_draws).sum(axis=0), 1 - tail)
    return min_ranks, max_ranks


def match_spread(source: PosteriorSource, match: str) -> Floats:
    """Return estimates with the expected variance or distribution of the true values."""
    validate_choice("match", match, "variance", "distribution")
    (mean, sd), is_ranked = source.compute_moments(), find_ranked_rows(source.data)
    rows = np.flatnonzero(is_ranked & (source.data.weights > 0))
    if not len(rows):
        return mean
    weights = source.data.weights[rows]
    if match == "distribution":
        pool = PooledPosterior(source)
        # A row of weight below 1 is ranked as an additional unit, which must not reorder it.
        ranks = compute_expected_ranks(source, pool) + np.minimum(source.data.weights, 1) / 2
        order = np.argsort(ranks[rows])
        sorted_ranks = ranks[rows][order]
        starts = find_run_starts(sorted_ranks)
        tied_weights = np.add.reduceat(weights[order], starts)
        matched = np.interp(
            ranks,
            sorted_ranks[starts],
            pool.invert_count(np.cumsum(tied_weights) - tied_weights / 2),
        )
        return np.where(is_ranked, matched, mean)
    centre = np.average(mean[rows], weights=weights) if np.isfinite(mean[rows]).all() else 0.0
    between_variance = np.average((mean[rows] - centre) ** 2, weights=weights)
    # The mean of the thetas is itself random, which removes one degree of freedom.
    within_variance = np.average(sd[rows] ** 2, weights=weights) * max(1 - 1 / weights.sum(), 0)
    if not np.isfinite(between_variance + within_variance):
        return match_spread(source, "distribution")
    if mean[rows].min() == mean[rows].max():
        return mean
    matched = centre + np.sqrt(1 + within_variance / between_variance) * (mean - centre)
    return np.where(is_ranked, np.clip(matched, *source.data.support), mean)


def compute_win_probabilities(source: PosteriorSource, rival: ArrayLike, margin: float) -> Floats:
    """Return P(theta > theta of the reference row + `margin`), for reference indices `rival`."""
    margin = validate_number("margin", margin)
    references = validate_indices("rival", rival, len(source))
    if references.shape not in ((), (len(source),)):
        raise InputError(
            f"rival must be one row index or one for each of the {len(source):,} rows, "
            f"but has shape {references.shape}"
        )
    validate_row_order("rival", rival, source.data)

    def compare_pairs(batch: MixtureBatch, rows: Indices) -> Floats:
        def compare_subset(reference: MixtureBatch, subset: Indices) -> Floats:
            return _compare_mixtures(batch.take(subset), reference, margin)[None]

        reference_source = source.select_rows(references[rows])
        return reference_source.map_mixtures(compare_subset, has_many_cdf_calls=True)

    if references.ndim:
        probabilities = source.map_mixtures(compare_pairs, has_many_cdf_calls=True)[0]
    else:
        probabilities = _compare_with_row(source, source.select_rows(references[None]), margin)
    is_self_comparison = (references == np.arange(len(source))) & ~np.isnan(probabilities)
    return np.where(is_self_comparison, float(margin < 0), probabilities)


def _compare_with_row(source: PosteriorSource, reference: PosteriorSource, margin: float) -> Floats:
    """Compare every row with the single row of `reference`, which allows lookup tables."""
    reference_batches: list[MixtureBatch] = []

    def store_batch(batch: MixtureBatch, _: Indices) -> Floats:
        reference_batches.append(batch)
        return np.zeros((1, 1))

    reference.map_mixtures(store_batch, has_many_cdf_calls=True)
    if not reference_batches:
        return np.full(len(source), np.nan)

    def compute_offset_probability(batch: MixtureBatch) -> Floats:
        probabilities = _compare_mixtures(batch, reference_batches[0], margin)
        return (probabilities + _PROBABILITY_OFFSET) / (1 + _PROBABILITY_OFFSET)

    values = source.evaluate_smooth_probability(compute_offset_probability, _TOLERANCE_FACTOR)
    return np.clip(values * (1 + _PROBABILITY_OFFSET) - _PROBABILITY_OFFSET, 0, 1)


def _compare_mixtures(batch: MixtureBatch, reference: MixtureBatch, margin: float) -> Floats:
    """Return P(theta > reference + `margin`). `reference` has one row, or one for each."""
    total = np.zeros(batch.row_count)
    if reference.atoms is not None:
        locations = reference.atoms.component.support()[0] + margin
        for weights, location in zip(reference.atoms.weights, locations, strict=True):
            total += weights * batch.sf(location)
    for part in reference.drop_atoms().parts:
        total += _compare_with_continuous_part(batch, MixtureBatch([part]), margin)
    return np.minimum(total, 1)


def _compare_with_continuous_part(
    batch: MixtureBatch, reference: MixtureBatch, margin: float
) -> Floats:
    """Return the probability of exceeding the single part of `reference`, times its weight."""
    (weights, other), total, remaining_parts = reference.parts[0], np.zeros(batch.row_count), []
    for part in batch.parts:
        component = part.component
        is_small = len(part.weights) * len(weights) <= _MAX_CLOSED_FORM_PAIRS
        if isinstance(component, Normals) and isinstance(other, Normals) and is_small:
            differences = component.mean[:, None] - other.mean - margin
            z = differences / np.hypot(component.sd[:, None], other.sd)
            total += (part.weights[:, None] * weights * special.ndtr(z)).sum(axis=(0, 1))
        else:
            remaining_parts.append(part)

    def compute_reference_cdf(t: Floats, rows: Indices) -> Floats:
        subset = repeat_rows(reference, rows % reference.row_count)
        return np.array([subset.cdf(points - margin) for points in t])

    if remaining_parts:
        total += compute_monotone_expectation(
            MixtureBatch(remaining_parts),
            compute_reference_cdf,
            _QUADRATURE_TOLERANCE,
            upper=True,
            negligible_probability=_NEGLIGIBLE_PROBABILITY,
        )
    return total
