"""Mixtures of fixed components: likelihood matrices, adaptive grids, blockwise EM and kernels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.families.shared.row_statistics import take_reweighted_rows
from priorfit.mixing.weights import fit_mixture_weights
from priorfit.numerics.arrays import Floats, Indices, compute_min_sd, exponentiate_differences
from priorfit.numerics.statistics import compute_transformed_moments
from priorfit.posteriors.bayes_rule import (
    MOMENT_LOG_CUTOFF,
    compute_member_marginals,
    iterate_exact_posteriors,
)
from priorfit.priors import Prior
from priorfit.priors.components import Component, Kernel
from priorfit.solvers.result import SolverResult, SolverStatus
from priorfit.validation import validate_float_array

#: The maximum size of a likelihood matrix that a family holds in memory: 64 MB of floats.
MAX_MATRIX_ENTRIES = 8_000_000
# The maximum number of times that the grid spacing is halved.
_MAX_REFINEMENTS = 12
# The optimality gap, in log-likelihood, to which the weights on each grid are solved.
_WEIGHT_TOLERANCE = 1e-6
# The weights count as converged at this optimality gap, in total or per unit of row weight, even
# if rounding error keeps the solver from its own tolerance.
_MAX_GAP, _MAX_GAP_PER_ROW = 1e-3, 1e-10
# The proportion of equal weights in a warm start, which gives every row a positive density.
_UNIFORM_PROPORTION = 1e-6
# The iteration limit of `fit_blocks`. Each iteration refits every block.
_MAX_EM_ITERATIONS = 50
# A block's fit omits the rows whose responsibility is below this fraction of the block's largest.
_MIN_RELATIVE_RESPONSIBILITY = 1e-7
# Gauss-Hermite nodes for a kernel's moments. They reach 4.5 sds, so they cover its tails.
_NODE_COUNT = 9


class ImpossibleRowsError(InputError):
    """A row has zero likelihood under every component."""


def compute_log_likelihood_matrix(rows: Data, *components: Component) -> Floats:
    """Return the log marginals, of shape (members, rows), skipping components without members."""
    matrices = [compute_member_marginals(rows, c) for c in components if len(c.support()[0])]
    return matrices[0] if len(matrices) == 1 else np.concatenate(matrices)


def compute_row_maxima(log_likelihoods: Floats) -> Floats:
    """Return each data row's maximum over the members. Raise an error if any is -inf."""
    maxima = log_likelihoods.max(axis=0)
    if maxima.min() == -np.inf:
        raise ImpossibleRowsError(
            "some rows are impossible: their likelihood is 0 under every prior "
            "that these options allow"
        )
    return maxima


class WeightedGrid(NamedTuple):
    """The grid points of positive weight, and their weights."""

    points: Floats
    weights: Floats


def fit_grid(
    rows: Data,
    compute_log_likelihoods: Callable[[Floats], Floats],
    grid: Floats,
    tolerance: float | None,
    penalty: float = 0.0,
    initial_weights: Floats | None = None,
) -> SolverResult[WeightedGrid]:
    """Fit mixture weights on a sorted grid, and refine the grid if `tolerance` is not None.

    `compute_log_likelihoods` maps sorted points to a matrix of shape (points, rows).
    `penalty` * log(weight at 0) is added to the log-likelihood.

    Refinement requires a grid with spacing 1. It halves the spacing around the points of positive
    weight, within the range of `grid`, until that gains less than `tolerance` per such point or
    the matrix would exceed `MAX_MATRIX_ENTRIES`.

    `initial_weights` on `grid` are used if they are more likely than equal weights. The result's
    `optimality_gap` bounds the gain from other weights on the final grid.
    """
    frequencies = np.append(rows.weights, penalty) if penalty else np.array(rows.weights)

    def build_matrix(log_likelihoods: Floats, points: Floats) -> Floats:
        matrix = exponentiate_differences(log_likelihoods, row_maxima)
        return np.column_stack([matrix, points == 0]) if penalty else matrix

    matrix = compute_log_likelihoods(grid)
    row_maxima = compute_row_maxima(matrix)
    matrix = build_matrix(matrix, grid)
    bounds, start, value = (grid[0], grid[-1]), None, -np.inf
    if initial_weights is not None:
        smoothed = (1 - _UNIFORM_PROPORTION) * initial_weights + _UNIFORM_PROPORTION / len(grid)
        if frequencies @ np.log(smoothed @ matrix / matrix.mean(axis=0)) > 0:
            start = smoothed
    iteration_count = 0
    for refinement in range(1, _MAX_REFINEMENTS + 2):
        result = fit_mixture_weights(matrix, frequencies, _WEIGHT_TOLERANCE, start)
        weights, iteration_count = result.parameters, iteration_count + result.iteration_count
        previous_value, value = value, float(frequencies @ np.log(weights @ matrix))
        is_active = weights > 0
        if (
            tolerance is None
            or value - previous_value < tolerance * is_active.sum()
            or refinement > _MAX_REFINEMENTS
        ):
            break
        neighbours = grid[is_active] + np.array([[-1], [1]]) / 2**refinement
        new_points = np.setdiff1d(np.clip(neighbours, *bounds), grid)
        capacity = MAX_MATRIX_ENTRIES // len(rows) - len(new_points)
        if not len(new_points) or is_active.sum() > capacity:
            break
        if len(grid) > capacity:
            grid, weights, matrix = grid[is_active], weights[is_active], matrix[is_active]
        refined_grid = np.union1d(grid, new_points)
        old_indices = np.searchsorted(refined_grid, grid)
        start = np.zeros(len(refined_grid))
        refined_matrix = np.empty((len(refined_grid), len(frequencies)))
        start[old_indices], refined_matrix[old_indices] = weights, matrix
        grid, matrix = refined_grid, refined_matrix
        matrix[np.searchsorted(grid, new_points)] = build_matrix(
            compute_log_likelihoods(new_points), new_points
        )
    gap, status = result.optimality_gap, result.status
    if gap is not None and gap <= max(_MAX_GAP, _MAX_GAP_PER_ROW * frequencies.sum()):
        status = SolverStatus.CONVERGED
    value += float(rows.weights @ row_maxima)
    return SolverResult(
        WeightedGrid(grid[is_active], weights[is_active]), value, status, iteration_count, gap
    )


def partition_locations(locations: Floats, max_size: int) -> list[Indices]:
    """Split sorted `locations` at large gaps into index blocks of at most `max_size`."""
    pending, blocks = [np.arange(len(locations))], []
    while pending:
        block = pending.pop()
        if len(block) <= max_size:
            blocks.append(block)
            continue
        margin = len(block) // 4
        gaps = np.diff(locations[block[margin : len(block) - margin]])
        pending += np.split(block, [margin + 1 + gaps.argmax()])[::-1]
    return blocks


def fit_blocks(
    rows: Data,
    block_priors: list[Prior],
    block_weights: Floats,
    refit_block: Callable[[int, Data], Prior],
    tolerance: float,
) -> SolverResult[Floats]:
    """Fit a mixture of blocks by EM, until an iteration gains less than `tolerance`.

    `refit_block(k, rows)` fits block k to rows weighted by their responsibilities. One iteration
    is exact if every responsibility is 0 or 1. The result's parameters are the block weights.
    """
    log_marginals = np.array([_compute_log_marginals(rows, prior) for prior in block_priors])
    log_mixture = special.logsumexp(log_marginals + np.log(block_weights)[:, None], axis=0)
    for iteration_count in range(1, _MAX_EM_ITERATIONS + 1):
        totals = np.empty(len(block_weights))
        for k, block_weight in enumerate(block_weights):
            responsibility = np.exp(log_marginals[k] + np.log(block_weight) - log_mixture)
            indices = np.flatnonzero(
                responsibility >= _MIN_RELATIVE_RESPONSIBILITY * responsibility.max()
            )
            weights = rows.weights[indices] * responsibility[indices]
            log_marginals[k] = _compute_log_marginals(
                rows, refit_block(k, take_reweighted_rows(rows, indices, weights))
            )
            totals[k] = weights.sum()
        block_weights = totals / totals.sum()
        previous_log_mixture = log_mixture
        log_mixture = special.logsumexp(log_marginals + np.log(block_weights)[:, None], axis=0)
        if rows.weights @ (log_mixture - previous_log_mixture) < tolerance:
            return SolverResult(
                block_weights, rows.weights @ log_mixture, SolverStatus.CONVERGED, iteration_count
            )
    return SolverResult(
        block_weights, rows.weights @ log_mixture, SolverStatus.MAX_ITERATIONS, _MAX_EM_ITERATIONS
    )


def _compute_log_marginals(rows: Data, prior: Prior) -> Floats:
    log_marginals = np.empty(len(rows))
    for indices, _, values in iterate_exact_posteriors(rows, prior.batch, MOMENT_LOG_CUTOFF):
        log_marginals[indices] = values
    return log_marginals


def build_kernels(rows: Data, centres: Floats, widths: Floats | float) -> Kernel:
    """Build the likelihood's kernels, matching N(centre, width**2) on the stabilised scale."""
    mean, variance = compute_transformed_moments(rows.unstabilise, centres, widths, _NODE_COUNT)
    sd = np.maximum(np.sqrt(variance), compute_min_sd(mean))
    return rows.kernel.from_moments(mean[:, None], sd[:, None])


def validate_grid(name: str, values: Any) -> tuple[float, ...]:
    """Return `values` as a sorted tuple of distinct finite numbers."""
    array = validate_float_array(name, values)
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise InputError(f"{name} must list one or more finite numbers, but it is {values!r}")
    return tuple(np.unique(array).tolist())
