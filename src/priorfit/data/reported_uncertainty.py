"""Conversion of published variances, intervals, p-values and ratios to standard errors.

Published numbers are rounded, so every conversion adds the rounding error to the standard error.
`digits` is the `DigitSummary` of the whole table if the arguments are one partition of it; by
default it is computed from the arguments. With `log`, the estimates are ratios, and theta is their
natural logarithm.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import erfinv, ndtri_exp

from priorfit.data.columns import (
    MAX_MAGNITUDE,
    MIN_MAGNITUDE,
    Column,
    convert_columns,
    is_out_of_range,
    reject_negative_values,
    reject_rows,
    to_float64,
    validate_finite,
)
from priorfit.data.rounding import (
    DigitSummary,
    compute_resolution,
    quantise_ratio,
    summarise_digits,
)
from priorfit.errors import RowError
from priorfit.numerics.arrays import Floats

#: Estimates, their standard errors, and the pandas index of the input or None.
ConvertedEstimates = tuple[Floats, Floats, Any]

# The variance of a rounding error is this multiple of the squared resolution.
_UNIFORM_VARIANCE = 1 / 12
# Smallest standard error, in units of the resolution. With a smaller one, a flexible prior puts
# its mass on the printable numbers: 90% intervals then cover 72%.
_MIN_SE_PER_RESOLUTION = 0.45
# The rounding error of a width or standard error of at most this many steps is 7% of it or more.
_NARROW_SPREAD_STEPS = 4.5
# The largest rounding error of a standard error, in steps. It is added in quadrature.
_SE_MARGIN = 0.5


def convert_variances(
    x: ArrayLike, variance: ArrayLike, digits: DigitSummary | None
) -> ConvertedEstimates:
    """Compute se = sqrt(`variance`)."""
    columns, index = convert_columns(x=x, variance=variance)
    reject_negative_values("variance", columns["variance"])
    se = _validate_implied_se("variance", columns, np.sqrt(to_float64(columns["variance"])))
    digits = digits or summarise_digits(columns, False)
    se = _add_rounding_error(columns["x"], se, False, digits, se_power=2)
    return to_float64(columns["x"]), se, index


def convert_ratios(
    x: ArrayLike, log_se: ArrayLike, digits: DigitSummary | None
) -> ConvertedEstimates:
    """Compute the estimates log(`x`), whose standard errors are `log_se`."""
    columns, index = convert_columns(x=x, log_se=log_se)
    reject_negative_values("log_se", columns["log_se"])
    estimates = _convert_estimates(columns["x"], True)
    se = _validate_implied_se("log_se", columns, to_float64(columns["log_se"]))
    digits = digits or summarise_digits({"x": columns["x"], "se": se}, True)
    return estimates, _add_rounding_error(columns["x"], se, True, digits), index


def convert_intervals(
    x: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    level: float,
    log: bool,
    digits: DigitSummary | None,
) -> ConvertedEstimates:
    """Compute se = (`upper` - `lower`) / 2z, where P(|Z| <= z) = `level`."""
    if not 0 < level < 1:
        raise RowError("level", None, level, "must be between 0 and 1, such as 0.95")
    columns, index = convert_columns(x=x, lower=lower, upper=upper)
    x, lower, upper = columns.values()
    estimates = _convert_estimates(x, log)
    reject_rows("lower", "must not exceed the estimate", np.greater, lower, x)
    reject_rows("upper", "must not be below the estimate", np.less, upper, x)
    lower, upper = to_float64(lower), to_float64(upper)
    if log:
        reject_rows("lower", "must not be negative for a ratio", lambda v: v < 0, lower)
    width_per_se = 2 * np.sqrt(2) * erfinv(level)
    with np.errstate(all="ignore"):
        width = np.log(upper) - np.log(lower) if log else upper - lower
    se = _validate_implied_se("upper", columns, width / width_per_se)
    digits = digits or summarise_digits(columns, log)
    resolution = compute_resolution(to_float64(x), digits.estimates, log, se)
    lower_step, upper_step = (
        compute_resolution(bound, digits.uncertainties, log, se) for bound in (lower, upper)
    )
    if not (resolution.any() or lower_step.any() or upper_step.any()):
        return estimates, se, index

    with np.errstate(all="ignore"):
        scale = quantise_ratio(np.sqrt(lower * upper)) if log else 1.0
        narrow_width = _NARROW_SPREAD_STEPS * np.maximum(lower_step, upper_step)
        # The logarithms of a few printable widths would reveal the estimate; see `quantise_ratio`.
        width = np.where(width < narrow_width, (upper - lower) / scale, width)
        # Equal bounds are due to rounding only in a table that has other narrow intervals.
        is_exact = (width == 0) & (digits.min_spread >= narrow_width * scale)
    width_variance = _UNIFORM_VARIANCE * (lower_step**2 + upper_step**2)
    se = inflate_se_for_rounding(np.sqrt(width**2 + width_variance) / width_per_se, resolution)
    return estimates, np.where(is_exact, 0, se), index


def convert_p_values(
    x: ArrayLike, p: ArrayLike, log: bool, digits: DigitSummary | None
) -> ConvertedEstimates:
    """Compute se = |estimate| / z, where P(|Z| > z) = `p`."""
    columns, index = convert_columns(x=x, p=p)
    estimates = _convert_estimates(columns["x"], log)
    reject_rows("p", "must be from 0 to 1", lambda v: (v < 0) | (v > 1), columns["p"])
    reject_rows("p", "must be above 0 to imply a standard error", lambda v: v == 0, columns["p"])
    log_p = np.log(to_float64(columns["p"]))
    return estimates, _compute_z_test_se("p", columns, estimates, log_p, log, digits), index


def convert_log_p_values(
    x: ArrayLike, log_p: ArrayLike, log: bool, digits: DigitSummary | None
) -> ConvertedEstimates:
    """Compute se = |estimate| / z, where log P(|Z| > z) = `log_p`."""
    columns, index = convert_columns(x=x, log_p=log_p)
    estimates = _convert_estimates(columns["x"], log)
    log_p = to_float64(columns["log_p"])
    reject_rows("log_p", "must not be positive", lambda v: v > 0, log_p)
    reject_rows("log_p", "must be finite to imply a standard error", np.isinf, log_p)
    return estimates, _compute_z_test_se("log_p", columns, estimates, log_p, log, digits), index


def inflate_se_for_rounding(se: Floats, resolution: Floats) -> Floats:
    """Return the standard errors of estimates that were rounded to `resolution`."""
    total_se = np.hypot(se, np.sqrt(_UNIFORM_VARIANCE) * resolution)
    return np.maximum(total_se, _MIN_SE_PER_RESOLUTION * resolution)


def _add_rounding_error(
    x: Column, se: Floats, log: bool, digits: DigitSummary, se_power: int = 1
) -> Floats:
    """Add the rounding errors of the printed `x` and of the printed ``se**se_power`` to `se`.

    An `se` of 0 stays 0 unless it is due to rounding.
    """
    resolution = compute_resolution(to_float64(x), digits.estimates, log, se)
    if not resolution.any():
        return se
    # Round standard errors often come from a design, so they count as rounded only beside an
    # estimate that is rounded at least as coarsely.
    printed = se**se_power
    se_step = compute_resolution(printed, digits.uncertainties, False, printed) ** (1 / se_power)
    se_step = se_step * (se_step < 2 * resolution)
    is_exact = (se == 0) & (digits.min_spread >= _NARROW_SPREAD_STEPS * se_step)
    se = np.hypot(se, _SE_MARGIN * se_step)
    return np.where(is_exact, 0, inflate_se_for_rounding(se, resolution))


def _compute_z_test_se(
    name: str,
    columns: dict[str, Column],
    estimates: Floats,
    log_p: Floats,
    log: bool,
    digits: DigitSummary | None,
) -> Floats:
    """Compute the standard errors that two-sided p-values imply. Errors refer to column `name`."""
    z = np.where(log_p == 0, 0, np.abs(ndtri_exp(log_p - np.log(2))))
    digit_counts = (digits or summarise_digits(columns, log)).estimates
    with np.errstate(all="ignore"):
        se = np.where(estimates == 0, 0, np.abs(estimates) / z)
        resolution = compute_resolution(to_float64(columns["x"]), digit_counts, log, se)
        # An estimate that was rounded to the null had a mean magnitude of resolution / 4.
        # One that is exactly null implies no standard error.
        se = np.where(estimates == 0, np.where(resolution > 0, resolution / 4, np.nan) / z, se)
    return inflate_se_for_rounding(_validate_implied_se(name, columns, se), resolution)


def _convert_estimates(x: Column, log: bool) -> Floats:
    """Validate `x` and return it on the scale of theta."""
    validate_finite("x", x, allow_negative=True)
    if not log:
        return to_float64(x)
    reject_rows("x", "must be above 0 for a ratio", lambda v: v <= 0, x)
    return np.log(to_float64(x))


def _validate_implied_se(name: str, columns: dict[str, Column], se: Floats) -> Floats:
    """Return `se`, or raise `RowError` for the argument `name` where `se` is out of range."""
    requirement = (
        f"must imply a standard error of 0, infinity, or {MIN_MAGNITUDE:g} to {MAX_MAGNITUDE:g}"
    )
    reject_rows(name, requirement, lambda _, v: is_out_of_range(v), columns[name], np.asarray(se))
    return se
