"""Maximisation in one variable: scan a grid, then refine the best brackets.

`maximise_scalar_function` needs only values, `refine_maximum_by_newton` refines one bracket with
derivatives, and `maximise_vectorised_function` refines all brackets at once from their slopes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.numerics.roots import find_first_roots
from priorfit.solvers.result import (
    Evaluation,
    EvaluationT,
    SolverResult,
    SolverStatus,
    select_best_result,
)

# Golden sections alone shrink a bracket by a factor of 1e40 in this many iterations.
_MAX_ITERATIONS = 200
# The fraction of the larger subinterval at which a golden-section step lands.
_GOLDEN_FRACTION = (3 - math.sqrt(5)) / 2
# About the square root of machine epsilon: values cannot locate a maximum more precisely.
_MIN_BRACKET_WIDTH = 1e-8
# If a step shorter than the first constant leaves more than the second constant's fraction of the
# slope, the supplied curvature is inaccurate, and the secant of the slopes replaces it.
_MAX_SECANT_STEP = 0.1
_SLOW_SLOPE_RATIO = 0.25
# A slope counts as zero below this fraction of its decrease across the grid interval.
_RELATIVE_SLOPE_TOLERANCE = 1e-11


class ScalarDerivatives(NamedTuple):
    """The value and first two derivatives of a function of one variable.

    Attributes
    ----------
    value, slope, curvature : float
        The function and its derivatives. `curvature` may be approximate.

    Examples
    --------
    >>> ScalarDerivatives(0.0, 1.0, -2.0).slope
    1.0
    """

    value: float
    slope: float
    curvature: float


def find_peak_indices(values: Floats, max_count: int | None = None) -> list[int]:
    """Find the highest local maxima of a sequence, including its ends.

    Parameters
    ----------
    values : ndarray of shape (point_count,)
        Function values on a sorted grid.
    max_count : int, optional
        The maximum number of indices. By default all are returned.

    Returns
    -------
    list of int
        The indices of values that no neighbour exceeds, highest value first.

    Examples
    --------
    >>> find_peak_indices(np.array([1.0, 0.0, 3.0, 2.0]))
    [2, 0]
    """
    padded = np.concatenate([[-np.inf], values, [-np.inf]])
    peaks = np.flatnonzero((values >= padded[:-2]) & (values >= padded[2:]))
    return peaks[np.argsort(-values[peaks], kind="stable")[:max_count]].tolist()


def maximise_scalar_function(
    function: Callable[[float], EvaluationT],
    grid: Floats,
    *,
    resolution: float,
    max_peak_count: int = 1,
    max_iterations: int = _MAX_ITERATIONS,
) -> SolverResult[float]:
    """Maximise a function without derivatives, by a grid scan and Brent's method.

    Parameters
    ----------
    function : callable
        Maps a float to an evaluation: any object with a `value`, which may be -inf.
    grid : ndarray of shape (point_count,)
        Increasing points that separate the local maxima. Its ends bound the search.
    resolution : float
        The shortest step. Refinement stops when both ends of the bracket are within twice this
        distance of the best point.
    max_peak_count : int, default 1
        How many of the grid's highest local maxima to refine.
    max_iterations : int, default 200
        The maximum number of evaluations per refined maximum.

    Returns
    -------
    SolverResult
        The best point, with the result of `function` there as `evaluation`.

    Examples
    --------
    >>> from types import SimpleNamespace
    >>> function = lambda t: SimpleNamespace(value=t * math.exp(-t / 2))
    >>> round(maximise_scalar_function(function, np.arange(9.0), resolution=1e-6).parameters, 4)
    2.0
    """
    points = [(t, function(t)) for t in grid.tolist()]
    values = np.array([evaluation.value for _, evaluation in points])
    padded = [points[0], *points, points[-1]]
    return select_best_result(
        _refine_maximum_by_brent(function, padded[index : index + 3], resolution, max_iterations)
        for index in find_peak_indices(values, max_peak_count)
    )


def _refine_maximum_by_brent(
    function: Callable[[float], Evaluation],
    bracket: list[tuple[float, EvaluationT]],
    resolution: float,
    max_iterations: int,
) -> SolverResult[float]:
    """Refine three ordered points, of which the middle is highest and may coincide with an end."""
    low, high = bracket[0][0], bracket[2][0]
    best_points: list[tuple[float, Evaluation]] = [
        bracket[1],
        *sorted(bracket[::2], key=lambda pair: -pair[1].value),
    ]
    last_length = second_last_length = math.inf
    status, iteration_count = SolverStatus.CONVERGED, 0
    while True:
        point, evaluation = best_points[0]
        far_end_offset = high - point if high - point > point - low else low - point
        if abs(far_end_offset) <= 2 * resolution:
            break
        if iteration_count >= max_iterations:
            status = SolverStatus.MAX_ITERATIONS
            break
        step = 0.0 if point in (low, high) else _compute_parabolic_step(best_points)
        if not (abs(step) < second_last_length / 2 and low <= point + step <= high):
            step = _GOLDEN_FRACTION * far_end_offset
        if min(abs(step), point + step - low, high - point - step) < resolution:
            step = math.copysign(resolution, far_end_offset)
        second_last_length, last_length = last_length, abs(step)
        trial = point + step, function(point + step)
        best_points = sorted([*best_points, trial], key=lambda pair: -pair[1].value)[:3]
        new_end = point if best_points[0] is trial else trial[0]
        low, high = (new_end, high) if new_end < best_points[0][0] else (low, new_end)
        iteration_count += 1
    return SolverResult(point, evaluation.value, status, iteration_count, None, evaluation)


def _compute_parabolic_step(points: list[tuple[float, Evaluation]]) -> float:
    """Return the step from the first of three points to their parabola's maximum, or NaN."""
    (origin, best), *others = points
    (a, change_a), (b, change_b) = ((t - origin, other.value - best.value) for t, other in others)
    if a * b * (a - b) == 0:
        return math.nan
    coefficient = (change_a / a - change_b / b) / (a - b)
    return (a - change_a / a / coefficient) / 2 if -math.inf < coefficient < 0 else math.nan


def refine_maximum_by_newton(
    function: Callable[[float], ScalarDerivatives],
    initial_point: float,
    bounds: tuple[float, float],
    *,
    tolerance: float,
    max_iterations: int = _MAX_ITERATIONS,
) -> SolverResult[float]:
    """Find a local maximum in an interval, by Newton steps safeguarded by bisection.

    Steps have a length of at most 1, so the variable should be on a scale such as a logarithm.

    Parameters
    ----------
    function : callable
        Maps a float to its `ScalarDerivatives`.
    initial_point : float
        The starting point, within `bounds`.
    bounds : tuple of float
        The ends of the interval. The maximum may be at either.
    tolerance : float
        The search has converged when the slope times the step is at most this.
    max_iterations : int, default 200
        The maximum number of evaluations after the first.

    Returns
    -------
    SolverResult
        The last accepted point.

    Examples
    --------
    >>> function = lambda t: ScalarDerivatives(math.sin(t), math.cos(t), -math.sin(t))
    >>> round(refine_maximum_by_newton(function, 0.5, (0, 3), tolerance=1e-12).parameters, 4)
    1.5708
    """
    point, current = initial_point, function(initial_point)
    low, high = bounds
    curvature, unevaluated_ends = current.curvature, {low, high} - {point}
    status, iteration_count = SolverStatus.CONVERGED, 0
    while True:
        low, high = (point, high) if current.slope > 0 else (low, point)
        length = min(abs(current.slope / curvature), 1) if curvature < 0 else 1
        if abs(current.slope) * length <= tolerance or high - low < _MIN_BRACKET_WIDTH:
            break
        if iteration_count >= max_iterations:
            status = SolverStatus.MAX_ITERATIONS
            break
        iteration_count += 1
        trial_point = min(max(point + math.copysign(length, current.slope), low), high)
        if trial_point in (low, high) and trial_point not in unevaluated_ends:
            trial_point = (low + high) / 2
        unevaluated_ends.discard(trial_point)
        trial, step = function(trial_point), trial_point - point
        if trial.value < current.value - tolerance:
            low, high = (low, trial_point) if step > 0 else (trial_point, high)
            continue
        is_slow = abs(trial.slope) > _SLOW_SLOPE_RATIO * abs(current.slope)
        uses_secant = is_slow and abs(step) < _MAX_SECANT_STEP
        curvature = (trial.slope - current.slope) / step if uses_secant else trial.curvature
        point, current = trial_point, trial
    return SolverResult(point, current.value, status, iteration_count, None, current)


def locate_local_maxima(
    compute_slopes: Callable[[Floats], Floats],
    grid: Floats,
    *,
    entries_per_point: int = 1,
    initial_point: float | None = None,
) -> Floats:
    """Locate every local maximum of a smooth function from its slope, all at once.

    Parameters
    ----------
    compute_slopes : callable
        Maps an array of points to the function's slopes there.
    grid : ndarray of shape (point_count,)
        Increasing points that separate the stationary points.
    entries_per_point : int, default 1
        The size of the temporary arrays of `compute_slopes` per point. The grid is scanned in
        blocks to bound their memory.
    initial_point : float, optional
        A warm start for the root finder in the grid interval that contains it.

    Returns
    -------
    ndarray of shape (maximum_count,)
        The maxima in increasing order, including an end of the grid if the function increases
        towards it.

    Examples
    --------
    >>> locate_local_maxima(np.cos, np.arange(8.0)).round(4)
    array([1.5708, 7.    ])
    """
    scan_blocks = iterate_blocks(len(grid), BLOCK_ENTRY_COUNT // entries_per_point)
    slopes = np.concatenate([compute_slopes(grid[block]) for block in scan_blocks])
    indices = np.flatnonzero((slopes[:-1] > 0) & (slopes[1:] <= 0))
    maxima = low = grid[indices]
    if len(indices):
        high, decrease = grid[indices + 1], slopes[indices] - slopes[indices + 1]
        start, secant_origin = low + (high - low) * slopes[indices] / decrease, None
        if (
            initial_point is not None
            and (is_warm := (low < initial_point) & (initial_point < high)).any()
        ):
            # A first secant from the end of the interval avoids a bisection away from the start.
            start = np.where(is_warm, initial_point, start)
            secant_origin = low, -slopes[indices] / decrease
        maxima = find_first_roots(
            lambda t: (-compute_slopes(t) / decrease, None),
            low,
            high,
            start,
            _RELATIVE_SLOPE_TOLERANCE,
            None,
            secant_origin,
        )
    return np.concatenate([grid[:1][slopes[:1] <= 0], maxima, grid[-1:][slopes[-1:] > 0]])


def maximise_vectorised_function(
    function: Callable[[Floats], tuple[Floats, Floats]],
    grid: Floats,
    *,
    entries_per_point: int = 1,
    initial_point: float | None = None,
) -> SolverResult[float]:
    """Maximise a smooth function that returns its values and slopes at many points at once.

    Parameters
    ----------
    function : callable
        Maps an array of points to the values and the slopes there.
    grid : ndarray of shape (point_count,)
        Increasing points that separate the stationary points. Its ends bound the search.
    entries_per_point : int, default 1
        As in `locate_local_maxima`.
    initial_point : float, optional
        As in `locate_local_maxima`. The whole grid is still scanned.

    Returns
    -------
    SolverResult
        The highest local maximum. Bracketed root finding always converges. `iteration_count` is
        the number of calls of `function`.

    Examples
    --------
    >>> function = lambda t: (np.sin(t), np.cos(t))
    >>> round(maximise_vectorised_function(function, np.arange(8.0)).parameters, 4)
    1.5708
    """
    call_count, last_points, last_values = 0, grid[:0], grid[:0]

    def compute_slopes(points: Floats) -> Floats:
        nonlocal call_count, last_points, last_values
        last_values, slopes = function(points)
        call_count, last_points = call_count + 1, points
        return slopes

    maxima = locate_local_maxima(
        compute_slopes, grid, entries_per_point=entries_per_point, initial_point=initial_point
    )
    if not np.array_equal(maxima, last_points):
        compute_slopes(maxima)
    best = int(np.argmax(last_values))
    return SolverResult(
        float(maxima[best]), float(last_values[best]), SolverStatus.CONVERGED, call_count
    )


def find_scalar_root(
    function: Callable[[float], float], low: float, high: float, tolerance: float = 0.0
) -> float:
    """Find where an increasing function on [low, high] is within `tolerance` of 0.

    This is `find_first_roots` for one bracket. It avoids importing `scipy.optimize`, which takes
    longer than most solves.
    """

    def evaluate_function(points: Floats) -> tuple[Floats, None]:
        return np.array([function(float(points[0]))]), None

    lows, highs = np.array([[low], [high]], dtype=float)
    return float(find_first_roots(evaluate_function, lows, highs, (lows + highs) / 2, tolerance)[0])
