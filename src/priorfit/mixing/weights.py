"""Maximum likelihood mixture weights for fixed components, with an optional bonus for the null."""

import numpy as np

from priorfit.mixing.objective import LIKELIHOOD_OBJECTIVE, MIN_RELATIVE_CHANGE, PowerMean
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.solvers.newton import backtrack_step
from priorfit.solvers.quadratic import HessianBlock, solve_bounded_quadratic
from priorfit.solvers.result import SolverResult, SolverStatus

#: The largest factor by which one step may divide a row's density. The quadratic model of the
#: logarithm underestimates the loss when the density of an isolated row approaches 0.
MAX_DENSITY_REDUCTION = 20.0
#: The lower limit on a row's density, which keeps its logarithm and reciprocal finite.
MIN_DENSITY = 1e-100
# Newton steps usually converge within 20 iterations, so this limit only ends a stalled search.
_MAX_ITERATIONS = 200
# EM steps before the first Newton step of a cold start. They bring each row's density to the right
# order of magnitude.
_INITIAL_EM_STEPS = 3
# Rounding error keeps the optimality gap from falling below about this much per unit of frequency.
_MIN_GAP_PER_ROW = 1e-12
# A line search fails below this fraction of the Newton step.
_MIN_STEP_LENGTH = 1e-6
# Armijo's condition: the fraction of the first-order gain that a step must achieve.
_SUFFICIENT_INCREASE = 0.25
# Rows per block of the Gram matrix computation, which bounds the size of its temporary copy.
_GRAM_BLOCK_SIZE = 2048
# At null proportion p, the null bonus acts like `null_row_count` * p**exponent extra null rows.
# With 0 it would put mass in a trough of the prior, which costs power and widens intervals. With 2,
# the false sign rate exceeds 0.06 in simulations where 30% of the rows are null.
_NULL_BONUS_EXPONENT = 1.5
# Minorise-maximise iterations. Each bounds the null bonus from below by a logarithmic one.
_NULL_BONUS_ITERATION_COUNT = 3


def best_weights(
    likelihoods: Floats, frequencies: Floats, tolerance: float = 1e-6, start: Floats | None = None
) -> tuple[Floats, float]:
    """Find the maximum likelihood mixture weights for fixed components.

    Parameters
    ----------
    likelihoods : ndarray of shape (component_count, row_count)
        The likelihood of each row under each component, scaled so that each row's largest entry
        is about 1. To add a penalty of ``k * log(weight)`` for one component, append a row of
        frequency k whose likelihood is 1 under that component and 0 under the others.
    frequencies : ndarray of shape (row_count,)
        The frequency weight of each row.
    tolerance : float, default 1e-6
        The optimality gap, in log-likelihood, at which the search stops.
    start : ndarray of shape (component_count,), optional
        Initial weights, which must give every row a positive density. The default is equal weights.

    Returns
    -------
    weights : ndarray of shape (component_count,)
        Non-negative weights that sum to 1.
    gap : float
        An upper bound on the maximum log-likelihood minus that of `weights`.

    Examples
    --------
    >>> weights, gap = best_weights(np.eye(2), np.array([3.0, 1.0]))
    >>> weights
    array([0.75, 0.25])
    >>> gap < 1e-6
    True
    """
    result = fit_mixture_weights(likelihoods, frequencies, tolerance, start)
    assert result.optimality_gap is not None
    return result.parameters, result.optimality_gap


def fit_mixture_weights(
    likelihoods: Floats, frequencies: Floats, tolerance: float, start: Floats | None = None
) -> SolverResult[Floats]:
    """Compute `best_weights`, with the solver's status and iteration count.

    Each iteration is a Newton step within the non-negativity bounds, followed by an EM step.
    """
    total_weight = float(frequencies.sum())
    proportions = frequencies / total_weight
    weights = np.full(len(likelihoods), 1 / len(likelihoods)) if start is None else start.copy()
    for iteration_count in range(_MAX_ITERATIONS + 1):
        density = np.maximum(weights @ likelihoods, MIN_DENSITY)
        gradient = likelihoods @ (proportions / density)
        gap = total_weight * float(np.log(max(gradient.max(), 1)))
        has_converged = gap <= max(tolerance, _MIN_GAP_PER_ROW * total_weight)
        if has_converged or iteration_count == _MAX_ITERATIONS:
            break
        if iteration_count >= _INITIAL_EM_STEPS or start is not None:
            active_indices = np.flatnonzero((weights > 0) | (gradient > 1))
            lagrangian_gradient = gradient[active_indices] - 1
            gram = _compute_gram_matrix(likelihoods, active_indices, np.sqrt(proportions) / density)
            step = solve_bounded_quadratic(
                [HessianBlock(0, gram)],
                np.zeros(len(active_indices)),
                lagrangian_gradient,
                -weights[active_indices],
            )
            density_change = np.bincount(active_indices, step, len(weights)) @ likelihoods / density
            step_length = find_step_length(proportions, density_change, step, lagrangian_gradient)
            weights[active_indices] = np.maximum(weights[active_indices] + step_length * step, 0)
            gradient = likelihoods @ (proportions / np.maximum(weights @ likelihoods, MIN_DENSITY))
        weights *= gradient
    status = SolverStatus.CONVERGED if has_converged else SolverStatus.MAX_ITERATIONS
    log_likelihood = float(frequencies @ np.log(density))
    return SolverResult(weights / weights.sum(), log_likelihood, status, iteration_count, gap)


def find_step_length(
    proportions: Floats,
    density_change: Floats,
    step: Floats,
    lagrangian_gradient: Floats,
    objective: PowerMean = LIKELIHOOD_OBJECTIVE,
) -> float:
    """Return the length of a Newton `step` on the weights, or 0 if the line search fails.

    `density_change` is the relative change in each row's density under the full step. The
    Lagrangian is the objective minus the sum of the weights.
    """

    def try_step_length(length: float) -> float | None:
        log_ratios = np.log1p(np.maximum(length * density_change, MIN_RELATIVE_CHANGE))
        gain = objective.compute_gain(proportions, log_ratios) - length * step.sum()
        min_gain = length * (lagrangian_gradient @ step) * _SUFFICIENT_INCREASE
        return length if gain >= min_gain else None

    is_full_step_allowed = density_change.min() > 1 / MAX_DENSITY_REDUCTION - 1
    initial_length = 1.0 if is_full_step_allowed else 1 - 1 / MAX_DENSITY_REDUCTION
    length = backtrack_step(
        try_step_length, initial_length=initial_length, min_length=_MIN_STEP_LENGTH
    )
    return length or 0.0


def compute_null_bonus(null_proportion: Floats, null_row_count: float) -> Floats:
    """Return the term that `fit_weights_with_null_bonus` adds to the log-likelihood."""
    return null_row_count * null_proportion**_NULL_BONUS_EXPONENT / _NULL_BONUS_EXPONENT


def fit_weights_with_null_bonus(
    likelihoods: Floats,
    frequencies: Floats,
    null_row_count: float,
    tolerance: float,
    start: Floats | None = None,
) -> Floats:
    """Return the weights that maximise the log-likelihood plus `compute_null_bonus`.

    The first component of `likelihoods` is the null. At a null proportion of 1, the bonus acts
    like `null_row_count` extra null rows. The other arguments are as for `best_weights`.
    """
    likelihoods = np.hstack([likelihoods, np.eye(len(likelihoods), 1)])
    frequencies = np.append(frequencies, null_row_count)
    weights, _ = best_weights(likelihoods, frequencies, tolerance, start)
    for _ in range(_NULL_BONUS_ITERATION_COUNT - 1):
        frequencies[-1] = null_row_count * weights[0] ** _NULL_BONUS_EXPONENT
        weights, _ = best_weights(likelihoods, frequencies, tolerance, weights)
    return weights


def _compute_gram_matrix(
    likelihoods: Floats, component_indices: Indices, row_scales: Floats
) -> Floats:
    """Return the Gram matrix of the selected components, with each row times its scale."""
    gram = np.zeros((len(component_indices), len(component_indices)))
    for block in iterate_blocks(len(row_scales), _GRAM_BLOCK_SIZE):
        scaled = likelihoods[component_indices, block]
        scaled *= row_scales[block]
        gram += scaled @ scaled.T
    return gram
