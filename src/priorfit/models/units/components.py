"""Restricted maximum likelihood (REML) estimation of the variance components."""

from collections.abc import Callable
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.models.units.drift import Drift, merge_cells
from priorfit.models.units.hierarchy import Hierarchy
from priorfit.models.units.tree import Messages, Regression, Tree
from priorfit.numerics.arrays import Floats
from priorfit.solvers.newton import (
    NewtonStep,
    QuadraticModel,
    compute_newton_step,
    maximise_objective,
)

# The finite-difference step in the parameters, which are of order 1.
_DIFFERENCE_STEP = 1e-3
# The maximum length of a Newton step, which changes a large standard deviation about sevenfold.
_MAX_STEP_LENGTH = 2.0
# Under the penalty, one step reduces a standard deviation by at most this fraction.
_MAX_REDUCTION = 0.7
# The step away from a minimum at a standard deviation of 0.
_ESCAPE_STEP = 0.05
# Parameters are clipped to this magnitude, at which a standard deviation is 1e10 standard errors.
_MAX_PARAMETER = 24.0
# The remaining gain in log-likelihood at convergence, and the gain that rounding can conceal.
_TOLERANCE, _ROUNDING_TOLERANCE = 1e-6, 1e-2
_MAX_ITERATIONS = 60
# Newton steps in each iteration of expectation propagation.
_UPDATE_ITERATIONS = 2
# An update that reverses this fraction of the previous one halves later ones, down to this factor.
_REVERSAL_RATIO, _MIN_DAMPING = 0.5, 0.1
# Curvature added in every direction, which bounds the step along an unidentified combination.
_MIN_CURVATURE = 1e-3
# The weight of log(rho * (1 - rho)) in the objective. It determines the persistence rho where the
# data cannot, as with two periods.
_PERSISTENCE_PENALTY = 0.5


class VarianceComponents(NamedTuple):
    """The variance of the effects of each level, from the units outward, and of the noise."""

    levels: tuple[float, ...]
    drift: Drift | None = None
    #: The variance of an observation of weight 1.
    noise: float = 1.0

    def scale_variances(self, factor: float) -> "VarianceComponents":
        """Multiply every variance by `factor`."""
        drift = self.drift and Drift(self.drift.variance * factor, self.drift.persistence)
        levels = tuple(variance * factor for variance in self.levels)
        return VarianceComponents(levels, drift, self.noise * factor)


class _Value(NamedTuple):
    value: float


class ComponentEstimator:
    """Maximises the restricted likelihood. Each call starts from the previous call's result.

    A standard deviation is a typical standard error times the sinh of a parameter, so that 0 is an
    interior point. If `is_penalised`, the objective includes the log of each small standard
    deviation, so that no variance is estimated as exactly 0 (Chung and others, 2013).
    """

    def __init__(self, tree: Tree, hierarchy: Hierarchy, is_penalised: bool) -> None:
        self._tree, self._hierarchy, self._is_penalised = tree, hierarchy, is_penalised
        # The effect of a level's only node is the intercept.
        self._free_levels = np.array([len(level) > 1 for level in hierarchy.levels])
        self._has_drift = hierarchy.time_name is not None
        self._parameters = np.ones(self._free_levels.sum() + 2 * self._has_drift)
        self._scale, self._damping, self._last_step = 0.0, 1.0, np.zeros(len(self._parameters))
        self.converged = True

    def estimate_components(
        self, cells: Messages, row_count: float | None = None, max_iterations: int = _MAX_ITERATIONS
    ) -> VarianceComponents:
        """Estimate all variances. With `row_count`, the precisions have an unknown factor."""
        self._scale = self._scale or np.median(cells.precisions[cells.precisions > 0]) ** -0.5
        df = None if row_count is None else row_count - (len(cells.means) - 1)

        def fit_regression(parameters: Floats) -> Regression:
            components = self._build_components(parameters)
            units = merge_cells(cells, self._hierarchy, components.drift)
            unit_variance, *variances = components.levels
            return self._tree.fit_regression(units.add_variance(unit_variance), variances)

        def compute_objective(parameters: Floats) -> float:
            *_, deviance, log_determinant = fit_regression(parameters)
            if df is not None:
                deviance = df * np.log(max(deviance, np.finfo(float).tiny))
            value = -(deviance + log_determinant) / 2
            if not self._has_drift:
                return value + self._compute_penalty(parameters)
            logit = parameters[-1]
            value += _PERSISTENCE_PENALTY * (special.log_expit(logit) + special.log_expit(-logit))
            if df is not None:
                # This keeps the noise variance positive where the drift could replace it.
                value -= np.log(np.cosh(parameters[-2]))
            return float(value + self._compute_penalty(parameters[:-1]))

        start, sd_count = self._parameters, len(self._parameters) - self._has_drift
        self._parameters = self._maximise(compute_objective, start, sd_count, max_iterations)
        components = self._build_components(self._parameters)
        if df is None:
            return components
        return components.scale_variances(fit_regression(self._parameters).deviance / df)

    def update_components(self, cells: Messages) -> VarianceComponents:
        """Move toward the estimate for `cells`, whose messages depend on the previous result."""
        previous = self._parameters
        self.estimate_components(cells, max_iterations=_UPDATE_ITERATIONS)
        # A standard deviation's sign is arbitrary, and a damped change of it would pass through 0.
        sds = slice(len(previous) - self._has_drift)
        self._parameters[sds] = np.abs(self._parameters[sds])
        step = self._parameters - previous
        if step @ self._last_step < -_REVERSAL_RATIO * (self._last_step @ self._last_step):
            # For rare events the undamped iteration oscillates.
            self._damping = max(self._damping / 2, _MIN_DAMPING)
        self._parameters, self._last_step = previous + self._damping * step, step
        return self._build_components(self._parameters)

    def estimate_parent_variances(self, sites: Messages, start: VarianceComponents) -> Floats:
        """Estimate the variances above the units, from messages that include the units' own."""
        variances, is_free = np.array(start.levels[1:]), self._free_levels[1:]
        if not is_free.any():
            return variances
        parents = sites.merge_siblings(self._tree.parents[0])
        tree = Tree(self._tree.parents[1:], self._tree.ridge)
        scale = np.median(sites.precisions[sites.precisions > 0]) ** -0.5

        def build_variances(parameters: Floats) -> Floats:
            variances[is_free] = (scale * np.sinh(parameters)) ** 2
            return variances

        def compute_objective(parameters: Floats) -> float:
            first, *others = build_variances(parameters)
            *_, deviance, log_determinant = tree.fit_regression(parents.add_variance(first), others)
            return self._compute_penalty(parameters) - (deviance + log_determinant) / 2

        parameters = np.arcsinh(np.sqrt(variances[is_free]) / scale)
        return build_variances(
            self._maximise(compute_objective, parameters, len(parameters), _MAX_ITERATIONS)
        )

    def _build_components(self, parameters: Floats) -> VarianceComponents:
        variances = (self._scale * np.sinh(parameters)) ** 2
        levels = np.zeros(len(self._free_levels))
        levels[self._free_levels] = variances[: self._free_levels.sum()]
        if not self._has_drift:
            return VarianceComponents(tuple(levels.tolist()))
        drift = Drift(float(variances[-2]), float(special.expit(parameters[-1])))
        return VarianceComponents(tuple(levels.tolist()), drift)

    def _compute_penalty(self, parameters: Floats) -> float:
        with np.errstate(divide="ignore"):
            return float(np.log(np.abs(np.tanh(parameters))).sum()) if self._is_penalised else 0.0

    def _maximise(
        self,
        objective: Callable[[Floats], float],
        start: Floats,
        sd_count: int,
        max_iterations: int,
    ) -> Floats:
        if not len(start):
            return start

        def evaluate(parameters: Floats) -> _Value:
            return _Value(objective(np.clip(parameters, -_MAX_PARAMETER, _MAX_PARAMETER)))

        def compute_step(parameters: Floats, centre: _Value) -> NewtonStep:
            model = _differentiate(lambda point: evaluate(point).value, parameters, centre.value)
            curvatures = np.diag(model.hessian)
            # The gradient vanishes at a standard deviation of 0, even if that is a minimum.
            is_saddle = (np.abs(parameters) < _ESCAPE_STEP / 2) & (curvatures > 0)
            if (gain := curvatures @ is_saddle * _ESCAPE_STEP**2 / 2) > _ROUNDING_TOLERANCE**2:
                direction = is_saddle * np.copysign(_ESCAPE_STEP, parameters)
                if evaluate(parameters + direction).value > centre.value + gain / 2:
                    return NewtonStep(direction, float(gain))
            step = compute_newton_step(parameters, model)
            excess = np.abs(step.direction).max() / _MAX_STEP_LENGTH
            if self._is_penalised:
                # Finite differences fail close to the penalty's singularity at 0.
                reductions = -step.direction[:sd_count] / parameters[:sd_count]
                excess = max(excess, reductions.max() / _MAX_REDUCTION)
            fraction = 1 / max(excess, 1)
            return NewtonStep(fraction * step.direction, fraction * step.predicted_gain)

        result = maximise_objective(
            evaluate,
            start,
            tolerance=_TOLERANCE,
            max_iterations=max_iterations,
            compute_step=compute_step,
            rounding_tolerance=_ROUNDING_TOLERANCE,
        )
        self.converged = result.converged or (result.optimality_gap or 0) < _ROUNDING_TOLERANCE
        return np.clip(result.parameters, -_MAX_PARAMETER, _MAX_PARAMETER)


def _differentiate(
    function: Callable[[Floats], float], point: Floats, value: float
) -> QuadraticModel:
    """Return the derivatives of `function` by finite differences, given its `value` at `point`."""
    steps = _DIFFERENCE_STEP * np.eye(len(point))
    forward = np.array([function(point + step) - value for step in steps])
    backward = np.array([function(point - step) - value for step in steps])
    differences = np.diag(forward + backward)
    for i, j in combinations(range(len(point)), 2):
        difference = function(point + steps[i] + steps[j]) - value - forward[i] - forward[j]
        differences[i, j] = differences[j, i] = difference
    hessian = differences / _DIFFERENCE_STEP**2 - _MIN_CURVATURE * np.eye(len(point))
    return QuadraticModel(value, (forward - backward) / (2 * _DIFFERENCE_STEP), hessian)
