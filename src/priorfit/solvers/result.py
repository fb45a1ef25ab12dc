"""The result that every iterative solver returns."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, Generic, Protocol, TypeVar


class Evaluation(Protocol):
    """The objective at one point: its value, and whatever else the caller computes with it."""

    @property
    def value(self) -> float:
        """The value of the objective."""


ParametersT = TypeVar("ParametersT")
EvaluationT = TypeVar("EvaluationT", bound=Evaluation)


class SolverStatus(Enum):
    """The reason why a solver stopped.

    Attributes
    ----------
    CONVERGED
        The tolerance was met, or only rounding error prevents further progress.
    MAX_ITERATIONS
        The iteration limit was reached first.
    LINE_SEARCH_FAILED
        No trial step improved the objective. The result is the last accepted iterate.
    STALLED
        Progress stopped before the tolerance was met.
    PRUNED
        The caller abandoned the search because it cannot produce the best maximum.

    Examples
    --------
    >>> SolverStatus.MAX_ITERATIONS.name
    'MAX_ITERATIONS'
    """

    CONVERGED = 0
    MAX_ITERATIONS = 1
    LINE_SEARCH_FAILED = 2
    STALLED = 3
    PRUNED = 4


@dataclass(frozen=True)
class SolverResult(Generic[ParametersT]):
    """The final iterate of a solver, and the reason why it stopped.

    Attributes
    ----------
    parameters : object
        The last accepted iterate.
    objective_value : float
        The objective at `parameters`.
    status : SolverStatus
        The reason for stopping.
    iteration_count : int
        The number of steps after the initial point or grid scan.
    optimality_gap : float or None
        A bound on, or an estimate of, the increase in the objective that remains. None if the
        solver has neither.
    evaluation : object, default None
        What the objective function returned at `parameters`, so that it need not be recomputed.

    Examples
    --------
    >>> result = SolverResult(2.0, -1.5, SolverStatus.MAX_ITERATIONS, 50, 0.3)
    >>> result.converged, result.format_status()
    (False, 'status MAX_ITERATIONS after 50 iterations')
    """

    parameters: ParametersT
    objective_value: float
    status: SolverStatus
    iteration_count: int
    optimality_gap: float | None = None
    evaluation: Any = field(default=None, repr=False, compare=False)

    @property
    def converged(self) -> bool:
        """Whether `status` is `SolverStatus.CONVERGED`."""
        return self.status is SolverStatus.CONVERGED

    def format_status(self) -> str:
        """Format the status and the iteration count for a message.

        Returns
        -------
        str
            A phrase without capitalisation or final punctuation.

        Examples
        --------
        >>> SolverResult(0.0, 0.0, SolverStatus.STALLED, 1).format_status()
        'status STALLED after 1 iteration'
        """
        unit = "iteration" if self.iteration_count == 1 else "iterations"
        return f"status {self.status.name} after {self.iteration_count} {unit}"


def select_best_result(results: Iterable[SolverResult[ParametersT]]) -> SolverResult[ParametersT]:
    """Select the highest maximum of a multi-start search.

    Parameters
    ----------
    results : iterable of SolverResult
        One result per start. At least one must have a status other than `PRUNED`.

    Returns
    -------
    SolverResult
        The first unpruned result with the highest `objective_value`. Its `iteration_count` is the
        total over all starts.

    Examples
    --------
    >>> results = [SolverResult(x, -x * x, SolverStatus.CONVERGED, 3) for x in (2, 1)]
    >>> best = select_best_result(results)
    >>> best.parameters, best.iteration_count
    (1, 6)
    """
    results = list(results)
    if len(results) == 1:
        return results[0]
    unpruned = [result for result in results if result.status is not SolverStatus.PRUNED]
    best = max(unpruned, key=lambda result: result.objective_value)
    return replace(best, iteration_count=sum(result.iteration_count for result in results))
