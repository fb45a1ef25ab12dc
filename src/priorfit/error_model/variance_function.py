"""Variance functions, which describe how a standard error depends on the estimated value.

This module represents them, estimates them on the hypothesis that they explain how se varies with
x, and gives the normal approximation to a row's likelihood under one.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from priorfit.error_model.statistics import (
    compute_interpolated_quantiles,
    compute_residuals,
    compute_smooth_quantiles,
)
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.numerics.statistics import compute_weighted_sd
from priorfit.solvers.fixed_point import find_fixed_point

# Integrating g**(-2/3) removes the skewness of a mean whose standard deviation is g (Wilson and
# Hilferty's cube root is the case g(x) = x).
SYMMETRISING_POWER = 2 / 3
# Integrating 1 / g makes the variance constant, which matters more where g has a wide range.
STABILISING_POWER = 1.0
# The corrections are expansions in the slope of se in theta, whose size is capped at this.
_MAX_SE_SLOPE = 0.5
# The secant's weight vanishes at about this many standard errors from the prior's median.
_MAX_CENTRE_DISTANCE = 7.0
# A row this many standard errors from the prior's median is not shrunk to its central mass.
_MIN_OUTLIER_DISTANCE = 7.0
# The tail correction reaches full weight this many standard errors beyond the tail's quantile.
_TAIL_TRANSITION_WIDTH = 3.0
# The interquartile range of the standard normal distribution.
_NORMAL_INTERQUARTILE_RANGE = 1.349
# Knots of the piecewise linear log g. An odd count puts one at 0 on a symmetric grid.
_KNOT_COUNT = 129
# g is a power of a line: 1 for amounts and ratios, and 1/2 for counts and proportions.
_LINE_POWERS = (1.0, 0.5)
# The line is smoothed so that g stays positive. This is the value of g at the line's root.
_VALUE_AT_ROOT = 0.1
# A chi-square statistic below this is too small to justify a likelihood comparison.
_MIN_CHI_SQUARE = 4.0
# Below this sd of log |x|, a power of a line describes a power law well.
_MIN_POWER_LAW_SD = 0.3
# Beyond this sd of log g(theta), the noise on the symmetrised scale varies by more than 15%.
_MAX_SYMMETRISED_SD = 0.5
# A standardised g is constant beyond this many standard errors from 0. It is tried if the median
# row is within the second number of them, and its slope is at most that of a count of 1.
_MAX_SCORE, _MAX_MEDIAN_SCORE, _MAX_STANDARDISED_SLOPE = 6.0, 1.5, 0.5
# The search for a slope stops after a step shorter than the tolerance, or at the iteration limit.
_MAX_ITERATIONS = 30
_TOLERANCE = 1e-7
# The longest step of that search, since the estimating equation is close to linear only locally.
_MAX_SLOPE_STEP = 0.25
# Estimates are clipped this many robust standard deviations from the median, to bound the
# influence of outliers without giving a skewed prior a slope.
_CLIP_LIMIT = 8.0
# Least squares also finds curvature in heteroscedastic data without shared noise, where it
# explains less than this fraction of the variance of log se.
_MIN_SPLINE_GAIN = 0.3
# The knot counts among which BIC selects, and the rows that each knot requires.
_SPLINE_KNOT_COUNTS = (3, 5, 9, 17)
_MIN_ROWS_PER_KNOT = 6
# Below this residual sd of log se, a better fit changes no result.
_NEGLIGIBLE_SD = 0.005
# A scale below this multiple of the median is rounding error.
_MIN_RELATIVE_SCALE = 1e-12


@dataclass(frozen=True, eq=False)
class VarianceFunction:
    """se = g(x) * (a factor that does not depend on x), with log g = `log_factors` at `knots`.

    log g is linear between knots and constant beyond them, and is 0 at the median estimate. If
    `is_standardised`, the argument of g is x divided by that factor, and log g is 0 at 0.
    """

    knots: Floats
    log_factors: Floats
    power: float = SYMMETRISING_POWER
    is_standardised: bool = False

    def __post_init__(self) -> None:
        knots, log_factors = self.knots, self.log_factors
        if knots.ndim != 1 or len(knots) < 2 or log_factors.shape != knots.shape:
            raise InputError(
                "expected knots and log_factors of one length, at least 2, "
                f"got shapes {knots.shape} and {log_factors.shape}"
            )
        if not (np.isfinite([knots, log_factors]).all() and (np.diff(knots) > 0).all()):
            raise InputError("knots must be finite and increasing, and log_factors finite")
        if not 0 < self.power <= 1:
            raise InputError(f"power must be above 0 and at most 1, but it is {self.power}")

    def compute_unit(self, x: Floats, se: Floats) -> Floats:
        """Return the number by which each estimate is divided to give the argument of g."""
        if not self.is_standardised:
            return np.ones(())
        scores = self.knots * np.exp(-self.log_factors)
        return se * np.exp(-np.interp(x / se, scores, self.log_factors))

    def compute_log_jacobian(self, x: Floats, se: Floats) -> Floats:
        """Return the log Jacobian of the map from x and log se to the symmetrised pair."""
        argument = x / self.compute_unit(x, se)
        logs = -self.power * self.compute_log_factor(argument)
        if self.is_standardised:
            logs -= np.log1p(-argument * self.compute_log_slope(argument))
        return logs

    def compute_log_factor(self, x: Floats) -> Floats:
        """Return log g(x)."""
        return np.interp(x, self.knots, self.log_factors)

    def compute_log_slope(self, x: Floats) -> Floats:
        """Return the derivative of log g at `x`."""
        slopes = np.gradient(self.log_factors, self.knots)
        return np.interp(x, self.knots, slopes, left=0, right=0)

    def symmetrise(self, x: Floats) -> Floats:
        """Return the integral of g**-power up to `x`, which equals `x` at the median."""
        return _interpolate_linearly(x, self.knots, self._symmetrised_knots, self._end_slopes)

    def unsymmetrise(self, y: Floats) -> Floats:
        """Return the inverse of `symmetrise`."""
        return _interpolate_linearly(y, self._symmetrised_knots, self.knots, 1 / self._end_slopes)

    @cached_property
    def _end_slopes(self) -> Floats:
        return np.exp(-self.power * self.log_factors[[0, -1]])

    @cached_property
    def _symmetrised_knots(self) -> Floats:
        midpoints = (self.log_factors[1:] + self.log_factors[:-1]) / 2
        steps = np.diff(self.knots) * np.exp(-self.power * midpoints)
        integrals = np.append(0, np.cumsum(steps))
        origin = np.abs(self.log_factors).argmin()
        return integrals - integrals[origin] + self.knots[origin]


class PilotSummary(NamedTuple):
    """Each row's posterior moments and prior quantiles, on the symmetrised scale."""

    posterior_mean: Floats
    posterior_sd: Floats
    prior_median: Floats
    prior_interquartile_range: Floats
    prior_lower_tail: Floats
    prior_upper_tail: Floats


def linearise_likelihood(
    function: VarianceFunction, y: Floats, se: Floats, pilot: PilotSummary
) -> tuple[Floats, Floats]:
    """Return estimates and standard errors on the original scale, for symmetrised rows.

    The result is the tangent of the likelihood at the pilot's posterior mean, as in a step of
    iteratively reweighted least squares. `se` is the standard error where g is 1.
    """
    theta = function.unsymmetrise(pilot.posterior_mean)
    log_factor = function.compute_log_factor(theta)
    tangent_se = se * np.exp(log_factor)
    se_slope = np.clip(
        function.compute_log_slope(theta) * tangent_se, -_MAX_SE_SLOPE, _MAX_SE_SLOPE
    )
    reliability = np.minimum(pilot.posterior_sd / se, 1) ** 2
    # The first term corrects the bias that symmetrising causes in the residual. The second
    # averages the score (x - theta) / g(theta)**2 over the pilot's posterior.
    offset = se_slope * ((1 - reliability) * function.power / 2 + 2 * reliability) * tangent_se
    x = theta + (y - pilot.posterior_mean) * np.exp(function.power * log_factor) + offset

    # Where g falls away from the prior's centre, the tangent overstates the evidence against that
    # centre. The secant does not, and is weighted by the prior's concentration there.
    distance = np.abs(y - pilot.prior_median) / se
    centre = function.unsymmetrise(pilot.prior_median)
    secant_ratio = np.maximum(np.abs(x - centre) / tangent_se, 1) / np.maximum(distance, 1)
    prior_sd = pilot.prior_interquartile_range / _NORMAL_INTERQUARTILE_RANGE
    secant_weight = np.exp(-(np.minimum(distance / _MAX_CENTRE_DISTANCE, 5) ** 4))
    secant_weight /= 1 + (prior_sd / se) ** 2
    is_decreasing = log_factor < function.compute_log_factor(centre)
    inflation = np.maximum(secant_ratio, 1) ** (secant_weight * is_decreasing)
    # Where g rises, the tangent understates that evidence, so a row in the far tail could be shrunk
    # to the centre. Its se is reduced to keep it `_MIN_OUTLIER_DISTANCE` from the centre.
    excess = np.maximum(y - pilot.prior_upper_tail, pilot.prior_lower_tail - y) / se
    tail_weight = np.clip(excess / _TAIL_TRANSITION_WIDTH, 0, 1) * ~is_decreasing
    secant_ratio *= np.maximum(distance / _MIN_OUTLIER_DISTANCE, 1)
    if function.power == STABILISING_POWER:
        inflation *= np.minimum(secant_ratio, 1) ** tail_weight
    # The squared se is unbiased, so its typical value is too small by a term of second order.
    return x, tangent_se * inflation * (1 + se_slope**2)


class VarianceFunctionFit(NamedTuple):
    """A variance function, and the number of parameters that were fitted for it."""

    function: VarianceFunction
    parameter_count: int


def fit_variance_functions(
    x: Floats, log_sd: Floats, size_offset: Floats, weights: Floats
) -> list[VarianceFunctionFit]:
    """Return functions g for which `log_sd` - log g(x) is unrelated to x.

    They are powers of a line, if its slope is significant; a spline, if that explains more; and a
    power law. `size_offset` is log se minus `log_sd`, and theta may depend on it.
    """
    centre, scale = _compute_median_and_scale(x, weights)
    if not scale > _MIN_RELATIVE_SCALE * abs(centre):
        return []
    z = (x - centre) / scale
    design = np.array([np.ones(len(x)), size_offset - np.average(size_offset, weights=weights)])
    positions = np.arcsinh(z)
    grid = np.linspace(positions.min(), positions.max(), _KNOT_COUNT)
    # A knot at the median keeps the symmetrised scale close to that of x.
    grid[np.abs(grid).argmin()] = 0

    def build_function(log_factors: Floats) -> VarianceFunction:
        knots, indices = np.unique(centre + scale * np.sinh(grid), return_index=True)
        return VarianceFunction(knots, (log_factors - np.interp(0, grid, log_factors))[indices])

    fits, log_factors = [], np.zeros(_KNOT_COUNT)
    for power in _LINE_POWERS:
        slope = _fit_slope(z, log_sd, size_offset - np.log(scale), design, weights, power)
        if not slope:
            break
        log_factors = _compute_log_line(slope * np.sinh(grid), power)
        fits.append(VarianceFunctionFit(build_function(log_factors), 1))
    residuals = log_sd - np.interp(positions, grid, log_factors)
    min_gain = 0.0 if fits else _MIN_SPLINE_GAIN
    spline, knot_count = _fit_spline(positions, residuals, weights, grid, min_gain)
    if knot_count:
        fits.append(VarianceFunctionFit(build_function(log_factors + spline), knot_count))
    se = np.exp(log_sd + size_offset)
    fits = [
        VarianceFunctionFit(_select_power(function, x, se, weights), count)
        for function, count in fits
    ]
    if fits and (power_law := _fit_power_law(x, log_sd, weights, centre)) is not None:
        power_law = _select_power(power_law, x, se, weights)
        # Where only noise takes estimates near 0, a power law would make them far too precise.
        if power_law.power == STABILISING_POWER:
            fits.append(VarianceFunctionFit(power_law, 1))
    return fits


def fit_standardised_variance_function(
    x: Floats, se: Floats, size_offset: Floats, weights: Floats
) -> VarianceFunction | None:
    """Return a variance that is linear in x over its null standard error, if most rows are near 0.

    This suits differences between unequal groups whose baselines vary by row, since their skewness
    does not grow with se. Then log g = asinh(slope * x / se).
    """
    scores = np.clip(x / se, -_MAX_SCORE, _MAX_SCORE)
    if compute_interpolated_quantiles(np.abs(scores), weights, [0.5])[0] > _MAX_MEDIAN_SCORE:
        return None
    design = np.array([np.ones(len(x)), size_offset])

    def update_slope(slope: float) -> float:
        log_factor = np.arcsinh(slope * scores)
        instrument = weights * compute_residuals(scores * np.exp(log_factor), design, weights)
        residual = instrument @ (np.log(se) - size_offset - log_factor)
        step = residual / max(float(instrument @ (scores / np.hypot(1, slope * scores))), 1e-300)
        return float(np.clip(slope + step, -_MAX_STANDARDISED_SLOPE, _MAX_STANDARDISED_SLOPE))

    slope = find_fixed_point(
        update_slope, 0.0, tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS
    ).parameters
    grid = np.linspace(-_MAX_SCORE, _MAX_SCORE, _KNOT_COUNT)
    log_factors = np.arcsinh(slope * grid)
    return VarianceFunction(grid * np.exp(log_factors), log_factors, is_standardised=True)


def add_curvature(
    function: VarianceFunction, x: Floats, weights: Floats, curvature: float
) -> VarianceFunction:
    """Return `function` with a parabola added to log g.

    The unit of `curvature` is the change in log g over one sd of `x`.
    """
    centre, scale = _compute_median_and_scale(x, weights)
    log_factor_change = np.ptp(function.compute_log_factor(centre + np.array([-scale, scale]))) / 2
    parabola = np.arcsinh((function.knots - centre) / scale) ** 2
    return replace(
        function, log_factors=function.log_factors + curvature * log_factor_change * parabola
    )


def _interpolate_linearly(x: Floats, knots: Floats, values: Floats, end_slopes: Floats) -> Floats:
    """Interpolate linearly, and extrapolate with `end_slopes`."""
    excess = x - np.clip(x, knots[0], knots[-1])
    return np.interp(x, knots, values) + excess * np.where(excess < 0, *end_slopes)


def _select_power(
    function: VarianceFunction, x: Floats, se: Floats, weights: Floats
) -> VarianceFunction:
    """Return `function`, set to stabilise the variance if g varies much between the true values."""
    noise_variance = np.average((function.compute_log_slope(x) * se) ** 2, weights=weights)
    variance = compute_weighted_sd(function.compute_log_factor(x), weights) ** 2 - noise_variance
    is_wide = variance > _MAX_SYMMETRISED_SD**2
    return replace(function, power=STABILISING_POWER) if is_wide else function


def _fit_power_law(
    x: Floats, log_sd: Floats, weights: Floats, centre: float
) -> VarianceFunction | None:
    """Return g = |x| ** p by least squares, if the estimates have one sign and a wide range."""
    if not (x * np.sign(centre)).min() > 0:
        return None
    log_x = np.log(x / centre)
    if (log_x_sd := compute_weighted_sd(log_x, weights)) < _MIN_POWER_LAW_SD:
        return None
    deviations = log_x - np.average(log_x, weights=weights)
    exponent = np.average(deviations * log_sd, weights=weights) / log_x_sd**2
    grid = np.linspace(log_x.min(), log_x.max(), _KNOT_COUNT)
    grid[np.abs(grid).argmin()] = 0
    knots, indices = np.unique(centre * np.exp(grid), return_index=True)
    return VarianceFunction(knots, exponent * grid[indices])


def _compute_median_and_scale(x: Floats, weights: Floats) -> tuple[float, float]:
    """Return the median and a robust standard deviation."""
    lower, centre, upper = compute_smooth_quantiles(x, weights, [0.16, 0.5, 0.84])
    return float(centre), float(upper - lower) / 2 or compute_weighted_sd(x, weights)


def _compute_log_line(z: Floats, power: float) -> Floats:
    """Return power * log(1 + z / power), smoothed so that it is finite for every z."""
    return power * np.arcsinh((1 + z / power) / (2 * _VALUE_AT_ROOT ** (1 / power))) + np.log(
        _VALUE_AT_ROOT
    )


def _fit_slope(
    z: Floats, log_sd: Floats, offset: Floats, design: Floats, weights: Floats, power: float
) -> float:
    """Return the slope of log g at the median, by instrumental variables; 0 if not significant."""
    clipped = np.clip(z, -_CLIP_LIMIT, _CLIP_LIMIT)

    def update_slope(slope: float) -> float:
        exogenous = log_sd - _compute_log_line(slope * z, power)
        # Weights of one over a row's sd bound the influence of imprecise rows.
        robust_weights = weights / np.hypot(1, np.exp(np.minimum(exogenous + offset, 300)))
        instrument = robust_weights * compute_residuals(clipped, design, robust_weights)
        terms = instrument * compute_residuals(exogenous, design, robust_weights)
        if slope == 0 and terms.sum() ** 2 <= _MIN_CHI_SQUARE * (terms @ (terms / weights)):
            return slope
        derivative = instrument @ (
            z / np.hypot(1 + slope * z / power, 2 * _VALUE_AT_ROOT ** (1 / power))
        )
        if not derivative > 0:
            return slope
        return slope + float(np.clip(terms.sum() / derivative, -_MAX_SLOPE_STEP, _MAX_SLOPE_STEP))

    return find_fixed_point(
        update_slope, 0.0, tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS
    ).parameters


def _fit_spline(
    positions: Floats, residuals: Floats, weights: Floats, grid: Floats, min_gain: float
) -> tuple[Floats, int]:
    """Return a linear spline for `residuals` on `grid`, and its knot count.

    The spline is 0 unless it explains a fraction `min_gain` of the variance. BIC chooses the knots.
    """
    total_weight, variance = float(weights.sum()), compute_weighted_sd(residuals, weights) ** 2
    best_spline, best_score = (np.zeros(len(grid)), 0), 0.0
    for count in _SPLINE_KNOT_COUNTS:
        if (
            variance < _NEGLIGIBLE_SD**2
            or min(total_weight, len(weights)) < _MIN_ROWS_PER_KNOT * count
        ):
            break
        # Chebyshev spacing of the quantiles puts knots in the tails, where g is most curved.
        levels = (1 - np.cos(np.linspace(0, np.pi, count))) / 2
        knots = np.unique(compute_interpolated_quantiles(positions, weights, levels))
        basis = np.array([np.interp(positions, knots, row) for row in np.eye(len(knots))])
        weighted = basis * weights
        values = np.linalg.lstsq(weighted @ basis.T, weighted @ residuals, 1e-10)[0]
        ratio = (
            compute_weighted_sd(residuals - values @ basis, weights) ** 2 + _NEGLIGIBLE_SD**2
        ) / (variance + _NEGLIGIBLE_SD**2)
        score = -total_weight * np.log(ratio) - len(knots) * np.log(total_weight)
        if ratio < 1 - min_gain and score > best_score:
            best_spline, best_score = (np.interp(grid, knots, values), len(knots)), score
        elif (score < 0 or ratio > 1 - min_gain / 2) and count > 3:
            break
    return best_spline
