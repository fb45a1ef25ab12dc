"""Damped Newton's method: the iteration, the default step and the backtracking line search."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from priorfit.numerics.arrays import Floats
from priorfit.solvers.result import EvaluationT, ParametersT, SolverResult, SolverStatus

TrialT = TypeVar("TrialT")
LineSearch = Callable[[Any, Any, Any, "NewtonStep"], tuple[Any, Any] | None]

# After 60 halvings a step is below the double-precision resolution of its initial length.
_MAX_TRIALS = 60
# Curvatures are raised to this fraction of the largest, the rounding error of an eigenvalue.
_MIN_RELATIVE_CURVATURE = 1e-14
# Keeps the step finite where the Hessian is exactly zero.
_MIN_CURVATURE = 1e-100
# Armijo's constant, as a fraction of the predicted gain: 0.1 of the directional derivative.
_SUFFICIENT_INCREASE = 0.2


class QuadraticModel(NamedTuple):
    """The value and first two derivatives of an objective at one point.

    Attributes
    ----------
    value : float
        The objective.
    gradient : ndarray of shape (parameter_count,)
        Its gradient.
    hessian : ndarray of shape (parameter_count, parameter_count)
        Its Hessian, or an approximation to it.

    Examples
    --------
    >>> QuadraticModel(0.0, np.zeros(1), -np.eye(1)).value
    0.0
    """

    value: float
    gradient: Floats
    hessian: Floats


class NewtonStep(NamedTuple):
    """A proposed step.

    Attributes
    ----------
    direction : object
        The full step, in the form that the line search expects: by default an array that is added
        to the parameters.
    predicted_gain : float
        The increase in the objective at the maximum of the quadratic model, which is half the
        squared Newton decrement.
    is_final : bool, default False
        Whether the search has converged once this step is taken. It saves computing derivatives
        at the last iterate, for a caller that needs only an approximate maximum.

    Examples
    --------
    >>> NewtonStep(np.ones(2), 0.5).predicted_gain
    0.5
    """

    direction: Any
    predicted_gain: float
    is_final: bool = False


def compute_newton_step(parameters: Floats, model: QuadraticModel) -> NewtonStep:
    """Compute the Newton step, using the absolute eigenvalues of the Hessian.

    The step is therefore an ascent direction even where the objective is not concave.

    Parameters
    ----------
    parameters : ndarray of shape (parameter_count,)
        The current iterate. The step does not depend on it.
    model : QuadraticModel
        The derivatives at `parameters`.

    Returns
    -------
    NewtonStep
        The step and its predicted gain.

    Examples
    --------
    >>> compute_newton_step(np.zeros(1), QuadraticModel(0.0, np.array([4.0]), -2 * np.eye(1)))
    NewtonStep(direction=array([2.]), predicted_gain=4.0, is_final=False)
    """
    eigenvalues, eigenvectors = np.linalg.eigh(-model.hessian)
    curvatures = np.abs(eigenvalues)
    curvatures = np.maximum(curvatures, _MIN_RELATIVE_CURVATURE * curvatures.max() + _MIN_CURVATURE)
    direction = eigenvectors @ (model.gradient @ eigenvectors / curvatures)
    return NewtonStep(direction, float(model.gradient @ direction) / 2)


def backtrack_step(
    try_step_length: Callable[[float], TrialT | None],
    *,
    initial_length: float = 1.0,
    shrink_factor: float = 0.5,
    max_trials: int = _MAX_TRIALS,
    min_length: float = 0.0,
) -> TrialT | None:
    """Shorten a step geometrically until the caller accepts it.

    Parameters
    ----------
    try_step_length : callable
        Takes a step length, and returns the trial to accept it or None to reject it.
    initial_length : float, default 1
        The first step length.
    shrink_factor : float, default 0.5
        The ratio of successive lengths.
    max_trials : int, default 60
        The maximum number of lengths.
    min_length : float, default 0
        Only lengths above this are tried.

    Returns
    -------
    object or None
        The first accepted trial, or None if the line search failed.

    Examples
    --------
    >>> backtrack_step(lambda length: length if length < 0.3 else None)
    0.25
    """
    length = initial_length
    for _ in range(max_trials):
        if not length > min_length:
            break
        trial = try_step_length(length)
        if trial is not None:
            return trial
        length *= shrink_factor
    return None


@dataclass(frozen=True)
class ArmijoLineSearch:
    """A backtracking line search on an array of parameters, for `maximise_objective`.

    Parameters
    ----------
    sufficient_increase : float, default 0.2
        A trial must gain more than this fraction of ``length * predicted_gain``.
    shrink_factor : float, default 0.5
        The ratio of successive step lengths.
    max_trials : int, default 60
        The maximum number of objective evaluations.
    slack : float, default 0
        The full step may fall short by this much, to allow for rounding error in the objective.
    bounds : tuple of ndarray, optional
        Lower and upper bounds, onto which each trial is projected. The step computation must
        leave out the parameters whose bounds are active.

    Examples
    --------
    >>> objective = lambda x: QuadraticModel(-x @ x, -2 * x, -2 * np.eye(1))
    >>> x = np.ones(1)
    >>> ArmijoLineSearch()(objective, x, objective(x), NewtonStep(-4 * x, 1.0))[0]
    array([0.])
    """

    sufficient_increase: float = _SUFFICIENT_INCREASE
    shrink_factor: float = 0.5
    max_trials: int = _MAX_TRIALS
    slack: float = 0.0
    bounds: tuple[Floats, Floats] | None = None

    def __call__(
        self,
        objective: Callable[[Floats], EvaluationT],
        parameters: Floats,
        evaluation: EvaluationT,
        step: NewtonStep,
    ) -> tuple[Floats, EvaluationT] | None:
        """Return the accepted parameters and their evaluation, or None if there are none."""

        def try_step_length(length: float) -> tuple[Floats, EvaluationT] | None:
            trial_parameters = parameters + length * step.direction
            if self.bounds is not None:
                trial_parameters = np.clip(trial_parameters, *self.bounds)
            trial = objective(trial_parameters)
            min_gain = self.sufficient_increase * length * step.predicted_gain
            if length == 1:
                min_gain -= self.slack
            return (trial_parameters, trial) if trial.value - evaluation.value > min_gain else None

        return backtrack_step(
            try_step_length, shrink_factor=self.shrink_factor, max_trials=self.max_trials
        )


def maximise_objective(
    objective: Callable[[ParametersT], EvaluationT],
    initial_parameters: ParametersT,
    *,
    tolerance: float,
    max_iterations: int,
    compute_step: Callable[[Any, Any], NewtonStep] = compute_newton_step,
    line_search: LineSearch | None = None,
    rounding_tolerance: float = 0.0,
    pruning_callback: Callable[[ParametersT, EvaluationT, NewtonStep], bool] | None = None,
) -> SolverResult[ParametersT]:
    """Find a local maximum by damped Newton steps.

    For a warm start, pass the `parameters` of an earlier result as `initial_parameters`.

    Parameters
    ----------
    objective : callable
        Maps parameters to an evaluation: any object with a `value`. The default `compute_step`
        needs a `QuadraticModel`.
    initial_parameters : object
        The starting point. The default step and line search need an array.
    tolerance : float
        The search has converged when the predicted gain is at most this.
    max_iterations : int
        The maximum number of line searches.
    compute_step : callable, default compute_newton_step
        Maps the parameters and their evaluation to a `NewtonStep`. It is called once per iterate,
        including the last, so derivatives that trial points do not need can be computed here.
    line_search : callable, optional
        Maps ``(objective, parameters, evaluation, step)`` to the next parameters and their
        evaluation, or to None on failure. A trust-region method rejects a step by returning the
        current ones. The default is an `ArmijoLineSearch` with a slack of ``tolerance / 5``.
    rounding_tolerance : float, default 0
        If a step with a smaller predicted gain than this does not increase the objective, the
        cause is taken to be rounding error and the search has converged.
    pruning_callback : callable, optional
        Called with ``(parameters, evaluation, step)`` before each line search. If it returns
        True, the search stops with status `PRUNED`.

    Returns
    -------
    SolverResult
        The last accepted iterate. `optimality_gap` is the last predicted gain.

    Examples
    --------
    >>> def objective(x):  # The Poisson log-likelihood of a count of 3, in the log rate.
    ...     return QuadraticModel(3 * x[0] - np.exp(x[0]), 3 - np.exp(x), -np.diag(np.exp(x)))
    >>> result = maximise_objective(objective, np.zeros(1), tolerance=1e-14, max_iterations=50)
    >>> result.converged, np.exp(result.parameters).round(6)
    (True, array([3.]))
    """
    search_line: LineSearch = line_search or ArmijoLineSearch(
        slack=_SUFFICIENT_INCREASE * tolerance
    )
    parameters, evaluation = initial_parameters, objective(initial_parameters)
    status, iteration_count = SolverStatus.CONVERGED, 0
    while not (step := compute_step(parameters, evaluation)).predicted_gain <= tolerance:
        if iteration_count >= max_iterations:
            status = SolverStatus.MAX_ITERATIONS
            break
        if pruning_callback is not None and pruning_callback(parameters, evaluation, step):
            status = SolverStatus.PRUNED
            break
        is_within_rounding = step.predicted_gain < rounding_tolerance
        accepted = search_line(objective, parameters, evaluation, step)
        if accepted is None:
            if not is_within_rounding:
                status = SolverStatus.LINE_SEARCH_FAILED
            break
        previous_value = evaluation.value
        parameters, evaluation = accepted
        iteration_count += 1
        if step.is_final or (is_within_rounding and evaluation.value <= previous_value):
            break
    return SolverResult(
        parameters, evaluation.value, status, iteration_count, step.predicted_gain, evaluation
    )
