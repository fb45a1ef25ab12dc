"""Minimisation of a convex quadratic with lower bounds, for Newton steps on mixture weights."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats, Mask

# Added to the unit diagonal of the scaled Hessian, so that collinear variables can be solved for.
_RIDGE = 1e-13
# Floor on the Hessian's diagonal, which keeps the scaling finite.
_MIN_CURVATURE = 1e-100
# A large problem is solved by block coordinate descent, in overlapping windows of variables.
_WINDOW_SIZE = 128
_WINDOW_OVERLAP = 40
# The sweeps over the windows end at this count, or at this fraction of the first sweep's gain.
_MAX_SWEEP_COUNT = 30
_SWEEP_TOLERANCE = 1e-4
# The active-set method ends once no bound variable could add this fraction of the gain so far.
_GAIN_TOLERANCE = 1e-9
# Initial half-width of the neighbourhood within which one variable at a time is bound or freed,
# and the factor by which it grows after an iteration without progress.
_INITIAL_RADIUS, _RADIUS_GROWTH = 2, 4


class HessianBlock(NamedTuple):
    """`basis @ core @ basis.T`, or just `core`, on the variables from `start` onwards.

    `basis` is a sparse array in compressed row form.
    """

    start: int
    core: Floats
    basis: Any = None

    @property
    def stop(self) -> int:
        """One past the last variable."""
        return self.start + (self.core if self.basis is None else self.basis).shape[0]


def solve_bounded_quadratic(
    terms: list[HessianBlock], diagonal: Floats, gradient: Floats, lower_bounds: Floats
) -> Floats:
    """Find the d >= `lower_bounds` that minimises ``d @ H @ d / 2 - gradient @ d``.

    H is the sum of `terms` and `diagonal`, and `lower_bounds` <= 0. A large problem is solved to a
    few digits only, which is all that a Newton step needs.
    """
    size = len(gradient)
    if size <= 3 * _WINDOW_SIZE // 2:
        hessian = _Window(terms, range(len(terms)), diagonal, slice(0, size)).hessian
        return _solve_active_set(hessian, gradient, lower_bounds, lower_bounds < np.inf)
    starts, stops = np.array([(term.start, term.stop) for term in terms]).T
    windows = []
    for start in range(0, size - _WINDOW_OVERLAP, _WINDOW_SIZE - _WINDOW_OVERLAP):
        span = slice(start, min(start + _WINDOW_SIZE, size))
        term_indices = np.flatnonzero((starts < span.stop) & (stops > start)).tolist()
        windows.append(_Window(terms, term_indices, diagonal, span))
    step = np.zeros(size)
    # Each term's core @ basis.T @ step.
    responses = [np.zeros(len(term.core)) for term in terms]
    first_gain = 0.0
    for _ in range(_MAX_SWEEP_COUNT):
        gain = 0.0
        for window in windows:
            span = window.span
            residual = gradient[span] - diagonal[span] * step[span]
            for index, window_slice, core_slice, basis in window.term_parts:
                response = responses[index][core_slice]
                residual[window_slice] -= response if basis is None else basis @ response
            change_bounds = np.minimum(lower_bounds[span] - step[span], 0)
            change = _solve_active_set(
                window.hessian, residual, change_bounds, (change_bounds < 0) | (residual > 0)
            )
            gain += float(residual @ change)
            step[span] = np.where(change > change_bounds, step[span] + change, lower_bounds[span])
            for index, window_slice, core_slice, basis in window.term_parts:
                core_change = (
                    change[window_slice] if basis is None else change[window_slice] @ basis
                )
                responses[index] += core_change @ terms[index].core[core_slice]
        first_gain = first_gain or gain
        if gain <= _SWEEP_TOLERANCE * first_gain:
            break
    return step


class _Window:
    """Consecutive variables, with their Hessian and the part of each term that involves them."""

    def __init__(
        self, terms: list[HessianBlock], term_indices: Iterable[int], diagonal: Floats, span: slice
    ) -> None:
        self.span, self.hessian = span, np.diag(diagonal[span])
        self.term_parts: list[tuple[int, slice, slice, Floats | None]] = []
        for index in term_indices:
            term = terms[index]
            low, high = max(term.start, span.start), min(term.stop, span.stop)
            window_slice = slice(low - span.start, high - span.start)
            core_slice, basis = slice(low - term.start, high - term.start), None
            if term.basis is None:
                self.hessian[window_slice, window_slice] += term.core[core_slice, core_slice]
            else:
                rows = term.basis[core_slice]
                core_slice = slice(rows.indices.min(), rows.indices.max() + 1)
                basis = rows[:, core_slice].toarray()
                self.hessian[window_slice, window_slice] += (
                    basis @ term.core[core_slice, core_slice] @ basis.T
                )
            self.term_parts.append((index, window_slice, core_slice, basis))


def _solve_active_set(
    hessian: Floats, gradient: Floats, lower_bounds: Floats, is_free: Mask
) -> Floats:
    """Run Lawson and Hanson's method from d = 0. `is_free` guesses the variables off their bounds.

    Variables that are not neighbours hardly interact, so many are bound or freed at once. If that
    makes no progress, the neighbourhood grows until one variable changes at a time, which must.
    """
    size = len(gradient)
    scale = 1 / np.sqrt(np.maximum(hessian.diagonal(), _MIN_CURVATURE))
    hessian = hessian * scale * scale[:, None]
    hessian.flat[:: size + 1] = 1 + _RIDGE
    unscaled_bounds = lower_bounds
    gradient, lower_bounds = gradient * scale, lower_bounds / scale
    step = np.zeros(size)
    best_step, best_gain, radius = step, 0.0, _INITIAL_RADIUS
    for _ in range(4 * size + 20):
        free_indices = is_free.nonzero()[0]
        free_values, free_bounds = step[free_indices], lower_bounds[free_indices]
        free_rows = hessian.take(free_indices, axis=0)
        direction = np.linalg.solve(
            free_rows.take(free_indices, axis=1), gradient[free_indices] - free_rows @ step
        )
        is_blocked = free_values + direction < free_bounds
        step = step.copy()
        if is_blocked.any():
            step_lengths = np.divide(
                free_bounds - free_values,
                direction,
                out=np.full(len(free_indices), np.inf),
                where=is_blocked,
            )
            step[free_indices] = np.maximum(
                free_values + step_lengths.min() * direction, free_bounds
            )
            bound_indices = free_indices[_select_local_minima(step_lengths, is_blocked, radius)]
            step[bound_indices], is_free[bound_indices] = lower_bounds[bound_indices], False
            continue
        step[free_indices] = free_values + direction
        residual = gradient - hessian @ step
        gain = float((gradient + residual) @ step)
        if gain > best_gain:
            best_step, best_gain = step, gain
        elif radius >= size:
            break
        else:
            step, radius = best_step, _RADIUS_GROWTH * radius
            residual, is_free = gradient - hessian @ step, step > lower_bounds
        violations = np.where(is_free, 0, residual)
        if best_gain and violations.max() ** 2 <= _GAIN_TOLERANCE * best_gain:
            break
        is_free = is_free | _select_local_minima(-violations, violations > 0, radius)
    return np.where(best_step > lower_bounds, best_step * scale, unscaled_bounds)


def _select_local_minima(values: Floats, is_candidate: Mask, radius: int) -> Mask:
    """Return the candidates whose value is the minimum within `radius` indices.

    The value of every candidate is below that of every other entry.
    """
    if np.count_nonzero(is_candidate) <= 1:
        return is_candidate
    if radius >= len(values):
        return values == values.min()
    minima = values.copy()
    for _ in range(radius):
        np.minimum(minima[1:], minima[:-1], out=minima[1:])
        np.minimum(minima[:-1], minima[1:], out=minima[:-1])
    return is_candidate & (values == minima)
