"""Optimisation over the priors whose cell probabilities pass Pearson's chi-square test.

A prior is a vector w >= 0 on columns j, with cell probabilities f = A w. It is feasible if
sum((f - p)**2 / f) <= r, where p holds the observed proportions. By convex duality, every y > 0
gives an inequality that all feasible priors satisfy:

    w' R <= 0, with R_j = (p - A_j)' y - H(y), H(y) = p' y - (p' sqrt(y))**2 / (1 + r).

So a' w / b' w >= min_j (a_j + R_j) / b_j. An interior-point method searches for the best y, and
the bound is valid whether or not it converges.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack
from scipy.optimize import nnls

from priorfit.numerics.arrays import Floats

# The search stops at this duality gap, in the units of the ratio, which are of order 1.
_GAP_TOLERANCE = 2e-5
# About three times the usual number of iterations.
_MAX_ITERATION_COUNT = 70
# The duals are a prior divided by the row's marginal density, which may be tiny. An infeasible
# start converges only slowly unless it is larger than the solution.
_INITIAL_MASS = 1e12
# A step covers at most this fraction of the distance to the boundary.
_STEP_FRACTION = 0.98
# H is far from quadratic if an entry of y shrinks by more than this fraction in one step.
_MAX_MULTIPLIER_DECREASE = 0.8
# Relative ridge on the Newton matrix, at the size of its rounding error.
_RIDGE = 1e-14
# Gauss-Newton steps for the minimum chi-square, which settles within 0.01 in about five.
_FIT_ITERATION_COUNT = 8
# Active-set iterations allowed for each column. Nearly collinear columns need more than usual.
_NNLS_ITERATION_FACTOR = 20
# Smallest expected count of a cell during that fit, which keeps its weight finite.
_MIN_EXPECTED_COUNT = 1e-4


@dataclass(frozen=True)
class PearsonBall:
    """The cell probabilities f with ``sum((f - proportions)**2 / f) <= radius``."""

    proportions: Floats
    radius: float

    def compute_penalty(self, multipliers: Floats) -> float:
        """Return H(y), in a form without cancellation."""
        roots = np.sqrt(multipliers)
        mean = self.proportions @ roots
        variance = self.proportions @ (roots - mean) ** 2
        return float(variance + mean**2 * self.radius / (1 + self.radius))

    def compute_derivatives(self, multipliers: Floats) -> tuple[Floats, Floats]:
        """Return the gradient and the Hessian of H."""
        slopes = self.proportions / np.sqrt(multipliers)
        mean = slopes @ multipliers
        hessian = np.diag(mean * slopes / multipliers) - slopes[:, None] * slopes
        return self.proportions - mean / (1 + self.radius) * slopes, hessian / (2 + 2 * self.radius)


def minimise_pearson_statistic(
    probabilities: Floats, proportions: Floats, sample_size: float, target: float
) -> tuple[float, Floats]:
    """Return the smallest statistic over priors on the rows of `probabilities`, and that prior.

    The search stops at the first prior whose statistic is at most `target`.
    """
    min_probability = _MIN_EXPECTED_COUNT / sample_size
    fitted = proportions + 0.5 / sample_size
    best_statistic, best_weights = np.inf, np.zeros(len(probabilities))
    for _ in range(_FIT_ITERATION_COUNT):
        slopes = (fitted + proportions) / fitted**1.5
        targets = fitted * (3 * proportions - fitted) / (fitted + proportions)
        weights, _ = nnls(
            (probabilities * slopes).T,
            targets * slopes,
            maxiter=_NNLS_ITERATION_FACTOR * len(probabilities),
        )
        weights /= weights.sum()
        candidate = np.maximum(weights @ probabilities, min_probability)
        statistic = sample_size * float(np.sum((candidate - proportions) ** 2 / candidate))
        if statistic < best_statistic:
            best_statistic, best_weights = statistic, weights
        if statistic <= target:
            break
        fitted = (fitted + candidate) / 2
    return best_statistic, best_weights


def minimise_ratio(
    numerators: Floats, denominators: Floats, probabilities: Floats, ball: PearsonBall
) -> float:
    """Return a lower bound on a' w / b' w over the feasible priors, which is nearly attained.

    `probabilities` has shape (column_count, cell_count), and `denominators` must be positive.
    """
    column_count, cell_count = probabilities.shape
    # The variables are (t, rho, y). The method maximises t subject to a - t b + (p - A)' y >= rho
    # for each column, y >= 0, and rho >= H(y). Only the last row of the Jacobian changes.
    jacobian = np.zeros((column_count + cell_count + 1, cell_count + 2))
    jacobian[:column_count, 0], jacobian[:column_count, 1] = -denominators, -1
    jacobian[:column_count, 2:] = differences = ball.proportions - probabilities
    jacobian[column_count:-1, 2:], jacobian[-1, 1] = np.eye(cell_count), 1
    offsets = np.append(numerators, np.zeros(cell_count + 1))
    best_bound = float(np.min(numerators / denominators))
    start = np.min(numerators / (denominators + 1e-3)) - 1
    variables = np.concatenate([[start, 0], np.full(cell_count, 1 / ball.radius)])
    slacks = np.maximum(offsets + jacobian @ variables, 1 + np.abs(offsets))
    slacks[column_count:-1] = variables[2:]
    # The nonlinear constraint gets a heavier barrier, which keeps iterates off its curved boundary.
    barrier_weights = np.append(np.ones(len(slacks) - 1), cell_count)
    duals = _INITIAL_MASS * barrier_weights / slacks / column_count
    diagonal = np.diag_indices(cell_count + 2)
    for _ in range(_MAX_ITERATION_COUNT):
        multipliers = variables[2:]
        penalty = ball.compute_penalty(multipliers)
        bound = np.min((numerators + (differences @ multipliers - penalty)) / denominators)
        best_bound, gap = max(best_bound, float(bound)), slacks @ duals
        if gap < _GAP_TOLERANCE and best_bound > variables[0] - _GAP_TOLERANCE:
            break
        gradient, hessian = ball.compute_derivatives(multipliers)
        jacobian[-1, 2:] = -gradient
        residuals = offsets + jacobian @ variables - slacks
        residuals[-1] = variables[1] - penalty - slacks[-1]
        ratios = duals / slacks
        scaled = jacobian * np.sqrt(ratios)[:, None]
        matrix = scaled.T @ scaled
        matrix[2:, 2:] += duals[-1] * hessian
        matrix[diagonal] *= 1 + _RIDGE
        factor, status = lapack.dpotrf(matrix)
        if status:
            break
        # Mehrotra's predictor, with no centring, sets the centring of the corrector.
        targets = np.zeros(len(slacks))
        for is_predictor in (True, False):
            right_side = (targets - ratios * residuals) @ jacobian
            right_side[0] += 1
            step = lapack.dpotrs(factor, right_side)[0]
            slack_step = jacobian @ step + residuals
            dual_step = targets - duals - ratios * slack_step
            decreases = slack_step / -slacks
            decreases[column_count:-1] /= _MAX_MULTIPLIER_DECREASE
            length = 1 / max(1, max(decreases.max(), (dual_step / -duals).max()) / _STEP_FRACTION)
            if is_predictor:
                new_gap = (slacks + length * slack_step) @ (duals + length * dual_step)
                centring = max((new_gap / gap) ** 3 * gap, _GAP_TOLERANCE / 2)
                targets = centring / barrier_weights.sum() * barrier_weights
                targets = (targets - length * slack_step * dual_step) / slacks
        variables = variables + length * step
        slacks, duals = slacks + length * slack_step, duals + length * dual_step
        # The two are equal apart from rounding error, which could make an entry of y negative.
        variables[2:] = slacks[column_count:-1]
    return best_bound
