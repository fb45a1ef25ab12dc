"""The distribution of a z-score that is observed with a probability that depends on its value."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.special_functions import LOG_SQRT_TWO_PI

# Beyond this distance from the threshold, selection changes the expected score by less than 1e-12.
_SELECTION_RANGE = 10.0
# Under one-sided truncation the estimate tends to -infinity as z approaches the threshold. It is
# limited to this distance below the threshold, which raises z by at most the inverse.
_MAX_ESTIMATE_DISTANCE = 50.0
# Under one-sided truncation, the log kernel of a lower mean would be lost to cancellation.
_MIN_TRUNCATED_MEAN = -1e7
# Means are clipped here inside normal densities and tails, whose squares then stay finite.
_MAX_MEAN = 1e100
# Linear interpolation with this step, and one Newton step, invert the expected score to 1e-9.
_TABLE_STEP = 0.004
# Cubic interpolation with this step gives the log selection probability to 1e-12 at a threshold of
# 2, and to 1e-7 at a threshold of 20.
_CUBIC_STEP = 2.0**-9


@dataclass(frozen=True)
class SelectedNormalDistribution:
    """z ~ N(mean, 1), observed always beyond `threshold`, and otherwise with `probability`.

    It is an exponential family in the mean, so its likelihood is log-concave.
    """

    threshold: float
    probability: float
    sides: int

    @cached_property
    def min_score(self) -> float:
        """The z at which the maximum likelihood mean reaches its lower limit."""
        return float(self._table[1][0]) if self._is_bounded_below else -np.inf

    @cached_property
    def max_sd(self) -> float:
        """The maximum standard deviation of an observed z: the likelihood's sharpest curvature."""
        return float(np.sqrt(max(self._table[2].max(), 1)))

    def is_significant(self, z: Floats) -> Mask:
        """Return whether each `z` is at or beyond the threshold."""
        return np.asarray((np.abs(z) if self.sides == 2 else z) >= self.threshold)

    def compute_log_selection_probability(self, mean: Floats) -> Floats:
        """Return the log probability that a z with this `mean` is observed."""
        mean = np.clip(mean, -_MAX_MEAN, _MAX_MEAN)
        if self._is_bounded_below:
            return special.log_ndtr(mean - self.threshold)
        power = special.ndtr(mean - self.threshold)
        if self.sides == 2:
            power += special.ndtr(-mean - self.threshold)
        return np.log(self.probability + (1 - self.probability) * power)

    def compute_log_kernel(self, z: Floats, mean: Floats) -> Floats:
        """Return the log density of an observed `z`, without the terms that are free of `mean`."""
        if self._is_bounded_below:
            mean = np.maximum(mean, _MIN_TRUNCATED_MEAN)
            return -0.5 * (z - mean) ** 2 - self.compute_log_selection_probability(mean)
        return -0.5 * (z - mean) ** 2 - self._interpolate_log_selection_probability(mean)

    def compute_bias_and_variance(self, mean: Floats) -> tuple[Floats, Floats]:
        """Return E z - `mean` and Var z, for an observed z."""
        mean = np.clip(mean, _MIN_TRUNCATED_MEAN, _MAX_MEAN)
        log_scale = self.compute_log_selection_probability(mean) + LOG_SQRT_TWO_PI
        bias, curvature = np.zeros(()), np.zeros(())
        for sign in (1, -1)[: self.sides]:
            distance = self.threshold - sign * mean
            hazard = (1 - self.probability) * np.exp(-0.5 * distance**2 - log_scale)
            bias, curvature = bias + sign * hazard, curvature + distance * hazard
        return bias, 1 + curvature - bias**2

    def maximise_likelihood(self, z: Floats) -> Floats:
        """Return the mean whose expected observed score is `z`, which is at least `min_score`."""
        means, scores, _ = self._table
        mean = z - np.interp(z, scores, scores - means)
        bias, variance = self.compute_bias_and_variance(mean)
        return mean + (z - mean - bias) / variance

    def draw_scores(self, mean: Floats, rng: np.random.Generator) -> Floats:
        """Draw an observed z for each `mean`."""
        # The density is a mixture of the whole normal and of its tails beyond the threshold.
        log_scale = self.compute_log_selection_probability(mean)
        choice, log_uniform = rng.random(len(mean)), -rng.standard_exponential(len(mean))
        z = mean + special.ndtri_exp(log_uniform)
        for sign in (1, -1)[: self.sides]:
            log_tail = special.log_ndtr(sign * mean - self.threshold)
            weight = (1 - self.probability) * np.exp(log_tail - log_scale)
            tail_z = np.maximum(
                sign * mean - special.ndtri_exp(log_uniform + log_tail), self.threshold
            )
            z = np.where((choice >= 0) & (choice < weight), sign * tail_z, z)
            choice = choice - weight
        return z

    def _interpolate_log_selection_probability(self, mean: Floats) -> Floats:
        """Evaluate `_cubic_coefficients`, which is several times faster than the normal tails."""
        coefficients = self._cubic_coefficients
        radius = coefficients.shape[1] // 2
        offsets = np.fmax(np.fmin(mean / _CUBIC_STEP, radius), -radius) + radius
        indices = offsets.astype(np.intp)
        offsets -= indices
        values = coefficients[0].take(indices)
        for row in coefficients[1:]:
            values *= offsets
            values += row.take(indices)
        return np.asarray(values)

    @cached_property
    def _cubic_coefficients(self) -> Floats:
        """Hermite cubics of the log selection probability, on a grid that is centred at 0."""
        radius = round((self.threshold + _SELECTION_RANGE) / _CUBIC_STEP)
        means = _CUBIC_STEP * np.arange(-radius, radius + 2, dtype=np.float64)
        values = self.compute_log_selection_probability(means)
        slopes = _CUBIC_STEP * self.compute_bias_and_variance(means)[0]
        change, left, right = np.diff(values), slopes[:-1], slopes[1:]
        return np.array(
            [left + right - 2 * change, 3 * change - 2 * left - right, left, values[:-1]]
        )

    @property
    def _is_bounded_below(self) -> bool:
        return self.sides == 1 and self.probability == 0

    @cached_property
    def _table(self) -> tuple[Floats, Floats, Floats]:
        """A grid of means, with the expected value and the variance of an observed z."""
        high = self.threshold + _SELECTION_RANGE
        low = self.threshold - _MAX_ESTIMATE_DISTANCE if self._is_bounded_below else -high
        means = np.arange(low, high, _TABLE_STEP)
        bias, variance = self.compute_bias_and_variance(means)
        return means, means + bias, variance
