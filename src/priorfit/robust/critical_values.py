"""Critical values for |Z + b|, where only two moments of the squared bias b**2 are known.

The noncoverage probability is convex and then concave in b**2, so the least favourable distribution
has two atoms. Given the upper atom, the lower one is as small as the kurtosis bound allows, which
leaves a search in one variable.
"""

from collections.abc import Callable
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data.columns import convert_columns, reject_rows, to_float64, validate_finite
from priorfit.errors import RowError
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.numerics.interpolation import SAMPLES_PER_CELL, CubicInterpolator
from priorfit.numerics.roots import MonotoneFunction, find_first_roots
from priorfit.numerics.special_functions import SQRT_TWO_PI

# The mean squared bias is clipped to this range, outside which the bias or the noise is negligible.
_MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE = 1e-20, 1e16
# Replaces a larger or infinite kurtosis: the constraint is inactive throughout that range.
_MAX_KURTOSIS = 1e50
# The largest supported confidence level. The smallest is its complement.
_MAX_LEVEL = 1 - 1e-9
# The floor on an interpolated noncoverage probability, which keeps its logarithm finite.
_MIN_NONCOVERAGE = 1e-15
# The floor on quantities that are used as divisors.
_MIN_DIVISOR = 1e-300

# The upper atom is within this many standard errors of the critical value. Beyond that its
# noncoverage probability is 0 or 1 to machine precision.
_SEARCH_RADIUS = 9.0
# Each refinement evaluates this grid on every row's bracket, and narrows the bracket fivefold.
_UNIT_GRID = np.linspace(0, 1, 11)[:, None]
_GRID_REFINEMENT_COUNT = 7
# The tolerance of the root search on log(alpha / noncoverage).
_ROOT_TOLERANCE = 1e-8
# Rows per exact evaluation, which bounds the size of the grid arrays.
_BLOCK_ROW_COUNT = 1024

# The absolute error allowed at a table's check points. Tables hold logarithms, so this keeps the
# relative error of the result below about 1e-6.
_TABLE_TOLERANCE = 5e-7
# The cell width in log(mean square). It is divided by the factor wherever the check fails, and
# below the minimum the function is evaluated exactly.
_INITIAL_CELL_WIDTH = 0.3
_CELL_REFINEMENT_FACTOR = 4
_MIN_CELL_WIDTH = 1e-5
# Padding of a table's range, so that rounding cannot put the extreme points outside it.
_TABLE_MARGIN = 1e-9


def critical_value(
    mean_square: ArrayLike, kurtosis: float = np.inf, level: float = 0.95
) -> Floats | float:
    """Compute the critical value that is valid for every bias distribution with bounded moments.

    This is the smallest c with ``P(|Z + b| <= c) >= level`` for standard normal Z and every
    distribution of b with ``E b**2 = mean_square`` and ``E b**4 <= kurtosis * mean_square**2``.

    Parameters
    ----------
    mean_square : float or array_like of shape (row_count,)
        Non-negative mean square of the bias b, which is in units of the standard error.
    kurtosis : float, default inf
        Upper bound on the kurtosis of b, at least 1.
    level : float, default 0.95
        Confidence level, between 1e-9 and 1 - 1e-9.

    Returns
    -------
    float or ndarray of shape (row_count,)
        The critical value, with a relative error of at most about 1e-6.

    Examples
    --------
    >>> critical_value([0, 1, 4]).round(3)
    array([1.96 , 3.259, 7.216])
    >>> round(critical_value(4, kurtosis=3), 3)
    4.62
    """
    mean_squares = _validate_columns(mean_square=mean_square)["mean_square"]
    values = compute_robust_z(mean_squares, validate_kurtosis(kurtosis), validate_level(level))
    values *= np.sqrt(1 + mean_squares)
    return values if np.ndim(mean_square) else float(values[0])


def worst_noncoverage(
    critical: ArrayLike, mean_square: ArrayLike, kurtosis: float = np.inf
) -> Floats | float:
    """Compute the maximum noncoverage probability over bias distributions with bounded moments.

    Parameters
    ----------
    critical : float or array_like of shape (row_count,)
        Non-negative critical value.
    mean_square : float or array_like of shape (row_count,)
        Non-negative mean square of the bias b, which is in units of the standard error.
    kurtosis : float, default inf
        Upper bound on the kurtosis of b, at least 1.

    Returns
    -------
    float or ndarray of shape (row_count,)
        The maximum of ``P(|Z + b| > critical)`` over the distributions in `critical_value`.

    Examples
    --------
    >>> round(worst_noncoverage(1.96 * 5**0.5, mean_square=4), 3)
    0.117
    """
    kurtosis = min(validate_kurtosis(kurtosis), _MAX_KURTOSIS)
    arguments = {"critical": critical, "mean_square": mean_square}
    # The first column sets the row count, so arrays precede scalars.
    ordered_arguments = sorted(arguments.items(), key=lambda item: np.isscalar(item[1]))
    columns = _validate_columns(**dict(ordered_arguments))
    validate_finite("critical", columns["critical"])
    validate_finite("mean_square", columns["mean_square"])
    critical_values, mean_squares = np.broadcast_arrays(columns["critical"], columns["mean_square"])
    critical_values = critical_values / np.sqrt(np.maximum(mean_squares / _MAX_MEAN_SQUARE, 1))
    mean_squares = mean_squares.clip(_MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE)
    values = np.empty(len(critical_values))
    for rows in iterate_blocks(len(values), _BLOCK_ROW_COUNT):
        values[rows] = _maximise_noncoverage(critical_values[rows], mean_squares[rows], kurtosis)[0]
    return values if np.ndim(critical) or np.ndim(mean_square) else float(values[0])


def compute_robust_z(mean_square: Floats, kurtosis: float, level: float) -> Floats:
    """Return critical value / sqrt(1 + mean_square), which replaces the normal critical value."""
    kurtosis = min(kurtosis, _MAX_KURTOSIS)

    def compute_exact_values(points: Floats) -> Floats:
        return solve_critical_value(points, kurtosis, 1 - level) / np.sqrt(1 + points)

    return _interpolate_on_log_scale(compute_exact_values, mean_square)


def compute_parametric_noncoverage(mean_square: Floats, kurtosis: float, level: float) -> Floats:
    """Return the maximum noncoverage of the interval that assumes a normally distributed bias."""
    kurtosis, z = min(kurtosis, _MAX_KURTOSIS), compute_normal_z(level)

    def compute_exact_values(points: Floats) -> Floats:
        noncoverage, _ = _maximise_noncoverage(z * np.sqrt(1 + points), points, kurtosis)
        return np.maximum(noncoverage, _MIN_NONCOVERAGE)

    return _interpolate_on_log_scale(compute_exact_values, mean_square)


def compute_normal_z(level: float) -> float:
    """Return the z with P(|Z| <= z) = `level` for standard normal Z."""
    return float(-special.ndtri((1 - level) / 2))


def validate_level(level: float) -> float:
    """Return `level` as a float, or raise `RowError` if it is outside the supported range."""
    if not (isinstance(level, Real) and 1 - _MAX_LEVEL <= level <= _MAX_LEVEL):
        raise RowError("level", None, level, "must be between 1e-9 and 1 - 1e-9, such as 0.95")
    return float(level)


def validate_kurtosis(kurtosis: float) -> float:
    """Return `kurtosis` as a float, or raise `RowError` unless it is at least 1."""
    if not (isinstance(kurtosis, Real) and kurtosis >= 1):
        raise RowError("kurtosis", None, kurtosis, "must be one number from 1 to infinity")
    return float(kurtosis)


def solve_critical_value(mean_square: Floats, kurtosis: float, alpha: float) -> Floats:
    """Find the critical value whose maximum noncoverage is `alpha`, without interpolation."""

    def build_equation(rows: Indices | slice) -> MonotoneFunction:
        def compute_residual_and_slope(critical: Floats) -> tuple[Floats, Floats]:
            noncoverage, density = _maximise_noncoverage(critical, mean_square[rows], kurtosis)
            noncoverage = np.maximum(noncoverage, _MIN_DIVISOR)
            return np.log(alpha / noncoverage), density / noncoverage

        return compute_residual_and_slope

    # A constant bias gives the lower bound, and Markov's inequality the upper bound.
    normal_z = -special.ndtri(alpha / 2)
    lower = np.maximum(normal_z, np.sqrt(mean_square) - special.ndtri(alpha))
    upper = np.sqrt((1 + mean_square) / alpha)
    # Without noise, critical**2 / mean_square is Markov's or Cantelli's bound on the squared bias.
    noiseless_ratio = min(1 / alpha, 1 + np.sqrt((kurtosis - 1) * (1 - alpha) / alpha))
    initial = np.sqrt(normal_z**2 + noiseless_ratio * mean_square)
    equation = build_equation(slice(None))
    return find_first_roots(equation, lower, upper, initial, _ROOT_TOLERANCE, build_equation)


def _maximise_noncoverage(
    critical: Floats, mean_square: Floats, kurtosis: float
) -> tuple[Floats, Floats]:
    """Return each row's maximum noncoverage, and its negative derivative in `critical`."""
    squared_bias_variance = (kurtosis - 1) * mean_square**2

    def average_over_atoms(
        function: Callable[[Floats, Floats], Floats], upper_atom: Floats
    ) -> Floats:
        """Return E function(b, critical) under the two-point distribution with `upper_atom`."""
        upper_deviation = np.maximum(upper_atom**2 - mean_square, _MIN_DIVISOR)
        with np.errstate(over="ignore"):
            lower_deviation = np.minimum(squared_bias_variance / upper_deviation, mean_square)
        lower_atom = np.sqrt(mean_square - lower_deviation)
        upper_weight = lower_deviation / (upper_deviation + lower_deviation)
        lower_term = (1 - upper_weight) * function(lower_atom, critical)
        return lower_term + upper_weight * function(upper_atom, critical)

    lower = np.maximum(np.sqrt(mean_square), critical - _SEARCH_RADIUS)
    upper = np.maximum(lower, critical + _SEARCH_RADIUS)
    # The objective has a kink where the lower atom becomes positive. Grid refinement converges
    # slowly at a kink, so that point is a separate candidate.
    kink = np.clip(np.sqrt(kurtosis * mean_square), lower, upper)
    rows = np.arange(len(lower))
    for _ in range(_GRID_REFINEMENT_COUNT):
        grid = lower + (upper - lower) * _UNIT_GRID
        best_index = average_over_atoms(_compute_folded_normal_sf, grid).argmax(axis=0)
        lower = grid[(best_index - 1).clip(0), rows]
        upper = grid[(best_index + 1).clip(0, len(grid) - 1), rows]
    candidates = np.stack([grid[best_index, rows], kink])
    noncoverage = average_over_atoms(_compute_folded_normal_sf, candidates)
    upper_atom = candidates[noncoverage.argmax(axis=0), rows]
    return noncoverage.max(axis=0), average_over_atoms(_compute_folded_normal_pdf, upper_atom)


def _compute_folded_normal_sf(bias: Floats, critical: Floats) -> Floats:
    """Return P(|Z + bias| > critical)."""
    return special.ndtr(bias - critical) + special.ndtr(-bias - critical)


def _compute_folded_normal_pdf(bias: Floats, critical: Floats) -> Floats:
    """Return the density of |Z + bias| at `critical`."""
    kernel_sum = np.exp(-((bias - critical) ** 2) / 2) + np.exp(-((bias + critical) ** 2) / 2)
    return kernel_sum / SQRT_TWO_PI


def _validate_columns(**arguments: ArrayLike) -> dict[str, Floats]:
    columns = {name: to_float64(column) for name, column in convert_columns(**arguments)[0].items()}
    reject_rows(
        "mean_square", "must not be negative", lambda value: value < 0, columns["mean_square"]
    )
    return columns


def _interpolate_on_log_scale(function: Callable[[Floats], Floats], mean_square: Floats) -> Floats:
    """Evaluate a positive `function` of the mean square from a log-log table. NaN stays NaN."""
    logs = np.log(mean_square.clip(_MIN_MEAN_SQUARE, _MAX_MEAN_SQUARE))
    is_observed = ~np.isnan(logs)
    rows = slice(None) if is_observed.all() else is_observed
    logs[rows] = _interpolate_adaptively(lambda t: np.log(function(np.exp(t))), logs[rows])
    return np.exp(logs, out=logs)


def _interpolate_adaptively(
    function: Callable[[Floats], Floats], points: Floats, step: float = _INITIAL_CELL_WIDTH
) -> Floats:
    """Evaluate `function` at finite `points`, refining each run of cells that fails its check."""
    if not len(points):
        return np.empty(0)
    lower, upper = points.min(), points.max()
    if lower == upper:
        return np.full(len(points), function(points[:1])[0])
    cell_count = int((upper - lower) / step) + 1
    if len(points) <= 2 * SAMPLES_PER_CELL * cell_count or step < _MIN_CELL_WIDTH:
        row_blocks = iterate_blocks(len(points), _BLOCK_ROW_COUNT)
        return np.concatenate([function(points[rows]) for rows in row_blocks])
    cell_width = (upper - lower + 2 * _TABLE_MARGIN) / cell_count
    table = CubicInterpolator(
        lambda t: function(t)[None], lower - _TABLE_MARGIN, cell_width, cell_count, _TABLE_TOLERANCE
    )
    values = np.empty(len(points))
    failed_rows = np.concatenate(
        [
            rows.start + table.fill_values([points[rows]], values[None, rows])
            for rows in iterate_blocks(len(points))
        ]
    )
    cell_indices = ((points[failed_rows] - lower + _TABLE_MARGIN) / cell_width).astype(np.intp)
    is_failed = np.bincount(cell_indices, minlength=1) > 0
    run_labels = np.cumsum(is_failed & ~np.append(False, is_failed[:-1]))[cell_indices]
    for label in range(1, run_labels.max(initial=0) + 1):
        rows = failed_rows[run_labels == label]
        values[rows] = _interpolate_adaptively(
            function, points[rows], step / _CELL_REFINEMENT_FACTOR
        )
    return values
