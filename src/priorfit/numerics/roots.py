"""Vectorised root finding by Newton's method, safeguarded by bisection."""

from collections.abc import Callable

import numpy as np

from priorfit.numerics.arrays import Floats, Indices

# A bracket narrower than the smallest normal float has converged.
_MIN_BRACKET_WIDTH = np.finfo(float).tiny
# Bisection of the float ordinals closes any bracket in 64 steps, so this limit is only a safeguard.
_MAX_ITERATIONS = 300
# A root can lie hundreds of orders of magnitude from an end of its bracket. After this iteration,
# bisection therefore halves the number of floats in the bracket instead of its length.
_LAST_ARITHMETIC_ITERATION = 12
# The problem is restricted to its unconverged elements once more than this fraction has converged.
_RESTRICTION_FRACTION = 0.5
# All bits of a float except its sign.
_MAGNITUDE_BITS = np.iinfo(np.int64).max

#: Maps points to the values of a non-decreasing function, and to its slopes or None.
MonotoneFunction = Callable[[Floats], tuple[Floats, Floats | None]]


def find_first_roots(
    function: MonotoneFunction,
    low: Floats,
    high: Floats,
    start: Floats,
    tolerance: float,
    restrict: Callable[[Indices], MonotoneFunction] | None = None,
    previous_evaluation: tuple[Floats, Floats] | None = None,
) -> Floats:
    """Find the smallest point in each bracket at which a non-decreasing function reaches 0.

    Newton steps are taken while they stay in the bracket and shrink. Otherwise it is bisected.

    Parameters
    ----------
    function : callable
        Returns values and slopes. If the slopes are None, secant slopes replace them.
    low, high : ndarray
        The brackets.
    start : ndarray
        The initial points, which are clipped to the brackets.
    tolerance : float
        A point is accepted if its absolute value is at most this, and its slope is positive.
    restrict : callable, optional
        Maps indices of brackets to the function for only those brackets, so that converged
        elements are not evaluated again.
    previous_evaluation : tuple of ndarray, optional
        Points and their values, for the first secant.

    Returns
    -------
    ndarray
        The roots, with the shape of the brackets.
    """
    point = np.clip(start, low, high)
    has_converged = low >= high
    roots, indices = np.empty(point.shape), np.arange(point.size)
    last_step = second_last_step = np.full(point.shape, np.inf)
    last_point, last_value = previous_evaluation or (np.full(point.shape, np.nan),) * 2
    for iteration in range(_MAX_ITERATIONS):
        value, slope = function(point)
        is_non_negative = value >= 0
        low, high = np.where(is_non_negative, low, point), np.where(is_non_negative, point, high)
        with np.errstate(all="ignore"):
            if slope is None:
                slope = (value - last_value) / (point - last_point)
            newton_point = point - value / slope
        has_slope = (slope > 0) & (slope < np.inf)
        has_converged = has_converged | has_slope & (
            (np.abs(value) <= tolerance) | (newton_point == point)
        )
        midpoint = (
            low + (high - low) / 2
            if iteration <= _LAST_ARITHMETIC_ITERATION
            else _compute_median_float(low, high)
        )
        is_collapsed = ~has_converged & (
            (midpoint <= low) | (midpoint >= high) | (high - low <= _MIN_BRACKET_WIDTH)
        )
        point = np.where(is_collapsed, high, point)
        has_converged = has_converged | is_collapsed
        if has_converged.all():
            break
        is_newton_safe = (
            (newton_point > low)
            & (newton_point < high)
            & (np.abs(newton_point - point) < second_last_step / 2)
        )
        next_point = np.where(
            has_converged, point, np.where(is_newton_safe, newton_point, midpoint)
        )
        second_last_step, last_step = last_step, np.abs(next_point - point)
        last_point, last_value, point = point, value, next_point
        if restrict is not None and has_converged.mean() > _RESTRICTION_FRACTION:
            roots[indices], active = point, np.flatnonzero(~has_converged)
            indices, has_converged, point = indices[active], has_converged[active], point[active]
            low, high = low[active], high[active]
            second_last_step, last_step = second_last_step[active], last_step[active]
            last_point, last_value = last_point[active], last_value[active]
            function = restrict(indices)
    roots.flat[indices] = point
    return roots


def _compute_median_float(low: Floats, high: Floats) -> Floats:
    """Return the float with as many floats between it and `low` as between it and `high`."""

    def convert_ordinals(bits: np.typing.NDArray[np.int64]) -> np.typing.NDArray[np.int64]:
        return np.where(bits < 0, bits ^ _MAGNITUDE_BITS, bits)

    first, last = convert_ordinals(low.view(np.int64)), convert_ordinals(high.view(np.int64))
    return convert_ordinals((first >> 1) + (last >> 1) + (first & last & 1)).view(float)
