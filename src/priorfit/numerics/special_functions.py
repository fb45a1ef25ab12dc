"""Special functions in forms that avoid cancellation at extreme arguments.

The Poisson, gamma, binomial and beta functions are accurate for very large counts and shapes. The
Gaussian tail integrals are accurate at any distance from the mean.
"""

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.quadrature import compute_legendre_rule

# From this argument, the asymptotic series are more accurate than the direct formulas.
_MIN_SERIES_ARGUMENT = 30.0
#: From about ten times this shape, SciPy's incomplete gamma function is wrong in the lower tail.
LARGE_SHAPE = 1e5

# Temme's first two coefficient functions, as power series with the highest term first.
_TEMME_COEFFICIENTS = (
    [-139 / 777600, 1 / 2835, 1 / 864, -2 / 135, 1 / 12, -1 / 3],
    [1 / 378, -1 / 288, -1 / 540],
)
# Cap on rate * t in the gamma density, which prevents overflow.
_MAX_SCALED_ARGUMENT = 1e290
# For a shape of `LARGE_SHAPE` or more, both tails underflow well within this relative deviation.
_MAX_RELATIVE_DEVIATION = 0.2
# Below this t, computing 1 - t loses too many digits for the upper tail of a beta distribution.
_MIN_REFLECTED_ARGUMENT = 1e-4

#: The normalising constant of the standard normal density.
SQRT_TWO_PI = float(np.sqrt(2 * np.pi))
#: The logarithm of that constant.
LOG_SQRT_TWO_PI = 0.5 * float(np.log(2 * np.pi))
# A Gaussian tail is truncated where its logarithm has decreased by at least this much.
_NEGLIGIBLE_EXPONENT = 45.0
# The closed forms of the tail's mass and moments cancel if the log integrand decreases by less than
# these amounts, and those of the moments also beyond this `start`. Quadrature then replaces them.
_MIN_MASS_DECREASE, _MIN_MOMENT_DECREASE, _MAX_MOMENT_START = 0.01, 1.0, 12.0
# Gauss-Legendre nodes for those two cases. The integrand of the first is nearly constant.
_MASS_NODE_COUNT, _MOMENT_NODE_COUNT = 6, 32


def compute_poisson_log_ratio(count: Floats, mean: Floats) -> Floats:
    """Return log P(count | mean) - log P(count | count), for any real `count` >= 0."""
    is_zero = count == 0
    divisor = count + is_zero
    ratio = mean / divisor
    with np.errstate(divide="ignore"):
        logs = np.log(ratio + is_zero)
    logs *= count
    ratio -= ~is_zero
    ratio *= divisor
    logs -= ratio
    return logs


def compute_poisson_log_peak(count: Floats) -> Floats:
    """Return log P(count | count), by Stirling's series where the direct terms would cancel."""
    clipped = np.maximum(count, _MIN_SERIES_ARGUMENT)
    inverse_square = clipped**-2
    series = (
        1 / 12 - inverse_square * (1 / 360 - inverse_square * (1 / 1260 - inverse_square / 1680))
    ) / clipped
    direct = special.xlogy(count, count) - count - special.gammaln(count + 1)
    return np.where(
        count < _MIN_SERIES_ARGUMENT, direct, -0.5 * np.log(2 * np.pi * clipped) - series
    )


def compute_gamma_log_density(shape: Floats, rate: Floats, t: Floats) -> Floats:
    """Return the log density of a gamma distribution at `t`, which is -inf below 0."""
    is_interior = (t > 0) & (t < np.inf)
    interior_t = np.where(is_interior, t, 1.0)
    logs = compute_poisson_log_ratio(
        shape, np.minimum(rate * interior_t, _MAX_SCALED_ARGUMENT)
    ) + compute_poisson_log_peak(shape)
    logs += np.log(shape) - np.log(interior_t)
    if is_interior.all():
        return logs
    at_zero = np.where(shape == 1, np.log(rate), np.where(shape < 1, np.inf, -np.inf))
    return np.where(is_interior, logs, np.where(t == 0, at_zero, -np.inf))


def compute_gamma_tail(shape: Floats, x: Floats, upper: bool) -> Floats:
    """Return the cdf at `x` >= 0 of Gamma(shape, 1), or its survival function if `upper`."""
    incomplete_gamma = special.gammaincc if upper else special.gammainc
    if shape.max() < LARGE_SHAPE:
        return incomplete_gamma(shape, x)
    shape, x = np.broadcast_arrays(shape, x)
    is_large, tails = shape >= LARGE_SHAPE, np.empty(shape.shape)
    tails[~is_large] = incomplete_gamma(shape[~is_large], x[~is_large])
    shape, sign = shape[is_large], 1 if upper else -1
    deviation = np.clip(
        (x[is_large] - shape) / shape, -_MAX_RELATIVE_DEVIATION, _MAX_RELATIVE_DEVIATION
    )
    eta = np.copysign(np.sqrt(2 * np.abs(deviation - np.log1p(deviation))), deviation)
    series = (
        np.polyval(_TEMME_COEFFICIENTS[0], eta) + np.polyval(_TEMME_COEFFICIENTS[1], eta) / shape
    )
    correction = np.exp(-shape * eta**2 / 2) / np.sqrt(2 * np.pi * shape) * series
    tails[is_large] = np.maximum(special.ndtr(-sign * eta * np.sqrt(shape)) + sign * correction, 0)
    return tails


def compute_digamma_minus_log(x: Floats) -> Floats:
    """Return digamma(x) - log(x), which is near -1/(2x) for large x."""
    clipped = np.maximum(x, _MIN_SERIES_ARGUMENT)
    inverse_square = clipped**-2
    series = -0.5 / clipped - inverse_square * (
        1 / 12 - inverse_square * (1 / 120 - inverse_square * (1 / 252 - inverse_square / 240))
    )
    is_small = x < _MIN_SERIES_ARGUMENT
    series[is_small] = special.digamma(x[is_small]) - np.log(x[is_small])
    return series


def compute_binomial_log_ratio(successes: Floats, failures: Floats, p: Floats) -> Floats:
    """Return the log probability at `p` minus that at the sample proportion, for real counts."""
    trials = successes + failures
    logs = compute_poisson_log_ratio(successes, trials * p)
    logs += compute_poisson_log_ratio(failures, trials * (1 - p))
    return logs


def compute_binomial_log_peak(successes: Floats, failures: Floats) -> Floats:
    """Return the log probability at the sample proportion, which is its maximum."""
    numerator = compute_poisson_log_peak(successes) + compute_poisson_log_peak(failures)
    return numerator - compute_poisson_log_peak(successes + failures)


def compute_beta_log_density(a: Floats, b: Floats, t: Floats) -> Floats:
    """Return the log density of Beta(a, b) at `t`, which is -inf outside [0, 1]."""
    is_interior = (t > 0) & (t < 1)
    interior_t = np.where(is_interior, t, 0.5)
    logs = compute_binomial_log_ratio(a, b, interior_t) + (
        compute_binomial_log_peak(a, b) + np.log(a * (b / (a + b)))
    )
    logs -= np.log(interior_t * (1 - interior_t))
    if is_interior.all():
        return logs
    end_shape, other_shape = np.where(t == 0, a, b), np.where(t == 0, b, a)
    at_end = np.where(end_shape == 1, np.log(other_shape), np.where(end_shape < 1, np.inf, -np.inf))
    return np.where(is_interior, logs, np.where((t == 0) | (t == 1), at_end, -np.inf))


def compute_beta_tail(a: Floats, b: Floats, t: Floats, upper: bool) -> Floats:
    """Return the cdf at `t` in [0, 1] of Beta(a, b), or its survival function if `upper`."""
    if not upper:
        return special.betainc(a, b, t)
    # `betaincc` is several times slower, so it is used only where 1 - t loses digits.
    tails = special.betainc(b, a, 1 - t)
    a, b, t = np.broadcast_arrays(a, b, t)
    is_small = (t > 0) & (t < _MIN_REFLECTED_ARGUMENT)
    tails[is_small] = special.betaincc(a[is_small], b[is_small], t[is_small])
    return tails


def integrate_gaussian_tail(start: Floats, backward_length: Floats, length: Floats) -> Floats:
    """Integrate ``exp(-start * s - s**2 / 2)`` over s from -`backward_length` to `length`.

    The integrand is the standard normal density at `start` + s, divided by its value at `start`.
    Its maximum must be at s = 0, so `start` >= 0, and `backward_length` is 0 unless `start` is.
    `backward_length` is finite and in [0, `length`]. The arguments have one shape.
    """
    mass = _compute_gaussian_kernel(backward_length) * _compute_mills_ratio(start + backward_length)
    mass += (backward_length > 0) * (SQRT_TWO_PI - 2 * mass)
    if length.min(initial=np.inf) == np.inf:
        return mass
    log_decrease = length * (start + length / 2)
    mass -= np.exp(-log_decrease) * _compute_mills_ratio(start + length)
    is_short = (log_decrease < _MIN_MASS_DECREASE) & (length > 0)
    if is_short.any():
        mass[is_short] = _integrate_moments_numerically(
            start, backward_length, length, is_short, _MASS_NODE_COUNT
        )[0]
    return mass


def compute_gaussian_tail_moments(
    start: Floats, backward_length: Floats, length: Floats, mass: Floats
) -> tuple[Floats, Floats]:
    """Return the integrals with factors s and s**2, given `mass` from `integrate_gaussian_tail`."""
    lower_kernel = _compute_gaussian_kernel(backward_length)
    first_moment = lower_kernel - start * mass
    boundary_terms, has_cancellation = backward_length * lower_kernel, start > _MAX_MOMENT_START
    if length.min(initial=np.inf) < np.inf:
        log_decrease = length * (start + length / 2)
        upper_kernel = np.exp(-log_decrease)
        first_moment -= upper_kernel
        boundary_terms += np.where(length < np.inf, length, 0) * upper_kernel
        has_cancellation |= log_decrease < _MIN_MOMENT_DECREASE
    second_moment = mass - start * first_moment - boundary_terms
    if has_cancellation.any():
        moments = _integrate_moments_numerically(
            start, backward_length, length, has_cancellation, _MOMENT_NODE_COUNT
        )
        _, first_moment[has_cancellation], second_moment[has_cancellation] = moments
    return first_moment, second_moment


def _compute_gaussian_kernel(z: Floats) -> Floats:
    return np.exp(-0.5 * z * z)


def _compute_mills_ratio(z: Floats) -> Floats:
    return SQRT_TWO_PI / 2 * special.erfcx(z * np.sqrt(0.5))


def _integrate_moments_numerically(
    start: Floats, backward_length: Floats, length: Floats, mask: Mask, order: int
) -> list[Floats]:
    """Return the tail's moments of order 0, 1 and 2 for the elements in `mask`."""
    start, backward_length = start[mask], backward_length[mask]
    span = backward_length + np.minimum(length[mask], _NEGLIGIBLE_EXPONENT / np.maximum(start, 1))
    nodes, weights = compute_legendre_rule(order)
    s = nodes[:, None] * span - backward_length
    integrand = np.exp(-s * (start + s / 2))
    return [weights @ values * span for values in (integrand, integrand * s, integrand * s * s)]
