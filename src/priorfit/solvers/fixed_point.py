"""Fixed-point iteration in one variable, for equations that have no objective to search on."""

import math
from collections.abc import Callable

from priorfit.solvers.result import SolverResult, SolverStatus


def find_fixed_point(
    update: Callable[[float], float], initial_point: float, *, tolerance: float, max_iterations: int
) -> SolverResult[float]:
    """Apply an update, such as a scoring step on an estimating equation, until it stops moving.

    Parameters
    ----------
    update : callable
        Maps a point to the next one.
    initial_point : float
        The starting point.
    tolerance : float
        The iteration has converged after a step shorter than this.
    max_iterations : int
        The maximum number of updates.

    Returns
    -------
    SolverResult
        The last point. `objective_value` is NaN.

    Examples
    --------
    >>> round(find_fixed_point(math.cos, 1.0, tolerance=1e-9, max_iterations=100).parameters, 6)
    0.739085
    """
    point = initial_point
    for iteration_count in range(1, max_iterations + 1):
        previous_point, point = point, update(point)
        if abs(point - previous_point) < tolerance:
            return SolverResult(point, math.nan, SolverStatus.CONVERGED, iteration_count)
    return SolverResult(point, math.nan, SolverStatus.MAX_ITERATIONS, max_iterations)
