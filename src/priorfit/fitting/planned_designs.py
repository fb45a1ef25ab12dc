"""The sampling distribution of a planned estimate, and the best decision rule that it allows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats, Mask, exponentiate_differences

# A cutoff this many standard errors beyond every effect is as good as an infinite one.
_BRACKET_SDS = 9.0
# The gain is stationary at the best cutoff, so this error, in standard errors, is negligible.
_CUTOFF_TOLERANCE = 1e-4
# Enough bisections to reach adjacent floating-point numbers from any bracket of realistic width.
_MAX_BISECTIONS = 100
# Keeps the logarithm of a rate finite.
_MIN_RATE = 1e-300


@dataclass(frozen=True)
class NormalDesign:
    """Estimates with the standard errors `precision`, of shape (design_count,).

    In every method, `theta` broadcasts to (node_count, design_count), and a cutoff applies to the
    measurement: the estimate here, and the count in subclasses.
    """

    precision: Floats

    def compute_tail(self, theta: Floats, cutoff: Floats, sign: int = 1) -> Floats:
        """Return P(measurement > cutoff), or P(measurement <= cutoff) if `sign` is -1."""
        return special.ndtr(sign * (theta - cutoff) / self.precision)

    def compute_partial_mean(self, theta: Floats, cutoff: Floats, sign: int) -> Floats:
        """Return the expectation of the estimate times the indicator of that tail."""
        density = np.exp(-(((theta - cutoff) / self.precision) ** 2) / 2) / np.sqrt(2 * np.pi)
        return theta * self.compute_tail(theta, cutoff, sign) + sign * self.precision * density

    def find_critical_value(self, null: Floats, probability: float, sign: int) -> Floats:
        """Return the cutoff of the largest tail with at most `probability` under `null`."""
        return null - sign * self.precision * special.ndtri(probability)

    def find_best_cutoff(self, theta: Floats, weighted_gains: Floats) -> Floats:
        """Return the measurement above which the posterior expectation of the gain is positive.

        The likelihood ratio is monotone, so that expectation changes sign at most once.
        """

        def is_positive(measurement: Floats) -> Mask:
            logs = self._compute_log_likelihood(theta, measurement) + log_sizes
            return np.sum(signs * exponentiate_differences(logs, logs.max(axis=0)), axis=0) > 0

        signs = np.sign(weighted_gains)
        log_sizes = np.log(np.maximum(np.abs(weighted_gains), _MIN_RATE))
        # The floor is only for rows whose gains are all 0. Other zero gains must not set the scale.
        log_sizes[(signs == 0) & signs.any(axis=0)] = -np.inf
        return self._bisect(is_positive, theta.min(axis=0), theta.max(axis=0))

    def _compute_log_likelihood(self, theta: Floats, measurement: Floats) -> Floats:
        return -(((measurement - theta) / self.precision) ** 2) / 2

    def _bisect(
        self, is_above: Callable[[Floats], Mask], min_theta: Floats, max_theta: Floats
    ) -> Floats:
        """Return the largest measurement at which the increasing predicate `is_above` is false."""
        low, high = self._get_bracket(min_theta, max_theta)
        for _ in range(_MAX_BISECTIONS):
            middle, is_open = self._split_bracket(low, high)
            if not is_open.any():
                break
            is_true = is_above(middle)
            low = np.where(is_open & ~is_true, middle, low)
            high = np.where(is_open & is_true, middle, high)
        return low

    def _get_bracket(self, min_theta: Floats, max_theta: Floats) -> tuple[Floats, Floats]:
        return min_theta - _BRACKET_SDS * self.precision, max_theta + _BRACKET_SDS * self.precision

    def _split_bracket(self, low: Floats, high: Floats) -> tuple[Floats, Mask]:
        return (low + high) / 2, high - low > _CUTOFF_TOLERANCE * self.precision


class PoissonDesign(NormalDesign):
    """Counts with the exposures `precision`."""

    def compute_tail(self, theta: Floats, cutoff: Floats, sign: int = 1) -> Floats:
        function = special.pdtrc if sign > 0 else special.pdtr
        return np.where(cutoff < 0, sign > 0, function(cutoff.clip(0), self.precision * theta))

    def compute_partial_mean(self, theta: Floats, cutoff: Floats, sign: int) -> Floats:
        return theta * self.compute_tail(theta, cutoff - 1, sign)

    def find_critical_value(self, null: Floats, probability: float, sign: int) -> Floats:
        def is_above(count: Floats) -> Mask:
            return (self.compute_tail(null, count, sign) <= probability) == (sign > 0)

        return self._bisect(is_above, null, null) + (sign > 0)

    def _compute_log_likelihood(self, theta: Floats, measurement: Floats) -> Floats:
        return measurement * np.log(np.maximum(theta, _MIN_RATE)) - self.precision * theta

    def _get_bracket(self, min_theta: Floats, max_theta: Floats) -> tuple[Floats, Floats]:
        high = np.ceil((np.sqrt(self.precision * max_theta) + _BRACKET_SDS) ** 2)
        return np.full_like(high, -1), high

    def _split_bracket(self, low: Floats, high: Floats) -> tuple[Floats, Mask]:
        return np.floor((low + high) / 2), high - low > 1


class BinomialDesign(PoissonDesign):
    """Successes in `precision` trials."""

    def compute_tail(self, theta: Floats, cutoff: Floats, sign: int = 1) -> Floats:
        function = special.betainc if sign > 0 else special.betaincc
        tails = function((cutoff + 1).clip(1), (self.precision - cutoff).clip(1), theta)
        return np.where(cutoff < 0, sign > 0, np.where(cutoff >= self.precision, sign < 0, tails))

    def compute_partial_mean(self, theta: Floats, cutoff: Floats, sign: int) -> Floats:
        return theta * BinomialDesign(self.precision - 1).compute_tail(theta, cutoff - 1, sign)

    def _compute_log_likelihood(self, theta: Floats, measurement: Floats) -> Floats:
        log_rates = np.log(np.maximum([theta, 1 - theta], _MIN_RATE))
        return measurement * log_rates[0] + (self.precision - measurement) * log_rates[1]

    def _get_bracket(self, min_theta: Floats, max_theta: Floats) -> tuple[Floats, Floats]:
        return np.full_like(self.precision, -1), self.precision + 1


#: The design for each likelihood. A planned sample is taken as large enough to know its sd.
DESIGNS = {
    "normal": NormalDesign,
    "student_t": NormalDesign,
    "poisson": PoissonDesign,
    "binomial": BinomialDesign,
}
