"""The truncated Poisson likelihood, for units that are observed only within count limits."""

from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.columns import reject_rows
from priorfit.data.poisson import CountData, Poisson, compute_mean_bounds
from priorfit.errors import RowError
from priorfit.numerics.arrays import Floats, Indices, RowSelector
from priorfit.numerics.special_functions import (
    compute_gamma_tail,
    compute_poisson_log_peak,
    compute_poisson_log_ratio,
)
from priorfit.numerics.truncated_poisson import UPPER_LIMIT_OFFSET, TruncatedPoissonDistribution
from priorfit.priors.base import Seed
from priorfit.validation import validate_number

# The likelihood of a count at `highest` never decreases, so `reach` stops at exp(this) times it.
_MAX_LOG_FACTOR = 30.0
# The corresponding limit towards 0, which keeps the mean above floating-point underflow.
_MIN_LOG_FACTOR = -600
# `core` is where the untruncated log-likelihood is within this of its maximum, a factor of 1e-14.
_CORE_DROP = 32.0
# Maximum value of `lowest` and `highest`.
_MAX_COUNT_LIMIT = 1e12
# Relative range below which exposures differ only by round-off.
_EXPOSURE_TOLERANCE = 1e-12
# Absolute and relative distance from a limit within which a computed count is set to the limit.
_COUNT_ABSOLUTE_TOLERANCE, _COUNT_RELATIVE_TOLERANCE = 1e-7, 1e-13
# Number of Newton steps that tighten a bound of `reach`. The bound is valid after any number.
_NEWTON_STEP_COUNT = 2
# A Newton step divides by the slope in log(mean). It is skipped unless the slope's magnitude
# exceeds the first value plus the second times the mean, which allows for round-off.
_MIN_SLOPE, _MIN_SLOPE_PER_MEAN = 1e-3, 1e-10

# Data with equal limits share one distribution object.
_get_distribution = lru_cache(maxsize=32)(TruncatedPoissonDistribution)


class TruncatedPoisson(CountData):
    """Truncated counts: `counts` ~ Poisson(theta * `exposure`), given the limits of observation.

    The likelihood is P(count) / P(lowest <= Y <= highest), so a fitted prior is the distribution
    of theta among the observed units. The likelihood of a count at `highest` increases with theta;
    its estimate is that of a count 0.1 lower, about 11 * highest / exposure.

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    counts : array_like of shape (row_count,)
        Integers from `lowest` to `highest`.
    exposure : float or array_like of shape (row_count,), default 1
        Non-negative exposures. A row with exposure 0 must have count 0, and is uninformative.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.
    lowest : int, default 1
        The minimum observable count, from 0 to 1e12.
    highest : int, optional
        The maximum observable count, above `lowest` and at most 1e12. By default there is none.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> TruncatedPoisson([1, 2, 30]).estimate().round(3)
    array([ 0.   ,  1.594, 30.   ])
    """

    name = "truncated_poisson"
    settings = ("lowest", "highest")

    def __init__(
        self,
        counts: ArrayLike,
        exposure: ArrayLike = 1.0,
        weights: ArrayLike | None = None,
        lowest: float = 1,
        highest: float | None = None,
    ) -> None:
        lowest = _validate_count_limit("lowest", lowest)
        is_unbounded = highest is None or (isinstance(highest, float) and highest == np.inf)
        highest = np.inf if is_unbounded else _validate_count_limit("highest", highest)
        if highest <= lowest:
            raise RowError("highest", None, int(highest), f"must be above the lowest, {lowest:.0f}")
        super().__init__(weights, counts=counts, exposure=exposure, lowest=lowest, highest=highest)

    @property
    def lowest(self) -> float:
        """The minimum observable count."""
        return float(self.columns["lowest"])

    @property
    def highest(self) -> float:
        """The maximum observable count, which may be infinite."""
        return float(self.columns["highest"])

    @property
    def truncation(self) -> TruncatedPoissonDistribution:
        """The distribution of a count, given its mean before truncation."""
        return _get_distribution(self.lowest, self.highest)

    @cached_property
    def _maximum(self) -> Floats:
        """The maximum likelihood means and their log kernels, of shape (2, row_count)."""
        return self.truncation.maximise_likelihood(np.fmax(self.counts, self.lowest))

    def validate(self) -> bool:
        is_informative = super().validate()
        counts, exposure = self.columns["counts"], self.columns["exposure"]
        requirement = f"must be at least {self.lowest:.0f}, the lowest count that is seen"
        reject_rows(
            "counts", requirement, lambda y, e: (y < self.lowest) & (e > 0), counts, exposure
        )
        requirement = f"must be at most {self.highest:.0f}, the highest count that is seen"
        reject_rows("counts", requirement, lambda y: y > self.highest, counts)
        return is_informative

    def take(self, rows: RowSelector) -> Self:
        subset = super().take(rows)
        if "_maximum" in vars(self):
            vars(subset)["_maximum"] = self._maximum[:, rows]
        return subset

    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        exposure = np.asarray(1 / width**2)
        if exposure.size and np.ptp(exposure) <= _EXPOSURE_TOLERANCE * exposure.max():
            # With a scalar exposure, the costly normalising constant is computed once for all rows.
            exposure = np.asarray(exposure.flat[0])
        counts = np.maximum(
            self.truncation.compute_expected_count(estimate * exposure)[0], self.lowest
        )
        # Round-off must not move a row off a limit, where its likelihood has another shape.
        tolerance = _COUNT_ABSOLUTE_TOLERANCE + _COUNT_RELATIVE_TOLERANCE * counts
        counts[counts < self.lowest + tolerance] = self.lowest
        counts[counts > self.highest - UPPER_LIMIT_OFFSET - tolerance] = self.highest
        return self._build_rows(counts, exposure, weights)

    def estimate(self) -> Floats:
        return np.where(np.isnan(self.counts), np.nan, self._maximum[0]) / self._exposure_column

    def log_ratio(self, theta: Floats) -> Floats:
        return self._compute_log_ratio_at_mean(np.atleast_1d(theta * self._exposure_column))

    def log_peak(self) -> Floats:
        return self._maximum[1] + compute_poisson_log_peak(self.counts)

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        lower, upper = compute_mean_bounds(
            self.counts, drop - compute_poisson_log_peak(self.counts)
        )
        lower = self._find_mean_bound(np.maximum(np.floor(lower), max(self.lowest, 1)), drop, -1)
        upper = self._find_mean_bound(np.minimum(np.floor(upper) + 1, self.highest), drop, 1)
        return lower / self._exposure_column, upper / self._exposure_column

    def core(self) -> tuple[Floats, Floats] | None:
        if self.lowest <= 1 and self.highest == np.inf:
            return None
        lower, upper = compute_mean_bounds(self.counts, _CORE_DROP)
        return lower / self._exposure_column, upper / self._exposure_column

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        means = self.exposure * np.asarray(theta, dtype=float)
        draws = self.truncation.draw_counts(np.nan_to_num(means), np.random.default_rng(rng))
        counts = np.where(np.isnan(means), np.nan, draws * (self.exposure > 0))
        weights = self.columns.get("weights")
        return type(self)(counts, self._exposure_column, weights, self.lowest, self.highest)

    def build_design(self, precision: dict[str, Any]) -> Self:
        exposure = precision.get("exposure", self._exposure_column)
        counts = self.lowest * (Poisson(np.zeros(len(self)), exposure).exposure > 0)
        return type(self)(counts, exposure, lowest=self.lowest, highest=self.highest)

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        mean = np.maximum(theta * self.exposure, 1e-100)
        return _compute_truncated_tail(self, observations, mean, upper)

    def compute_integration_scale(self) -> Floats:
        return (self.counts + 4) ** -0.5

    @property
    def is_zero_truncated(self) -> bool:
        return self.lowest == 1

    def possible_rows(self) -> Self | None:
        return self._enumerate_counts(self.lowest)

    def positions(self) -> Indices:
        return self.columns["counts"].astype(np.intp, copy=False) - int(self.lowest)

    def _compute_log_ratio_at_mean(self, mean: Floats) -> Floats:
        log_ratios = self.truncation.compute_log_kernel(self.counts, mean)
        log_ratios -= self._maximum[1]
        return log_ratios

    def _find_mean_bound(
        self, reference_count: Floats, drop: Floats | float, direction: int
    ) -> Floats:
        """Find a mean slightly beyond the point where `log_ratio` equals -`drop`.

        `direction` is -1 for the lower bound and 1 for the upper. `reference_count` is an
        observable count, on that side of each row's count if there is one.
        """
        counts, mle_mean = self.counts, self._maximum[0]
        is_bounded = direction * (reference_count - counts) > 0
        count_difference = np.where(is_bounded, reference_count - counts, direction)
        # P(count) is at most P(count) / P(reference_count), which is a power of the mean.
        log_excess = (
            compute_poisson_log_ratio(counts, reference_count)
            - compute_poisson_log_peak(reference_count)
            - self._maximum[1]
            + drop
        )
        log_factor = np.clip(log_excess / count_difference, _MIN_LOG_FACTOR, _MAX_LOG_FACTOR)
        mean = reference_count * np.exp(log_factor)
        # The log-likelihood is concave in log(mean), so Newton steps never cross the root.
        for _ in range(_NEWTON_STEP_COUNT):
            slope = counts - self.truncation.compute_expected_count(mean)[0]
            residual = np.minimum(self._compute_log_ratio_at_mean(mean) + drop, 0)
            has_slope = is_bounded & (direction * slope < -_MIN_SLOPE - _MIN_SLOPE_PER_MEAN * mean)
            mean *= np.exp(-residual * has_slope / np.where(has_slope, slope, 1))
        default_mean = (direction > 0) * reference_count * np.exp(_MAX_LOG_FACTOR)
        mean = np.where(is_bounded, mean, default_mean)
        mean = np.maximum(mean, mle_mean) if direction > 0 else np.minimum(mean, mle_mean)
        return np.where(drop > 0, mean, mle_mean)


def _validate_count_limit(name: str, value: object) -> float:
    limit = validate_number(name, value)
    if not (limit.is_integer() and 0 <= limit <= _MAX_COUNT_LIMIT):
        raise RowError(name, None, value, f"must be a whole number from 0 to {_MAX_COUNT_LIMIT:g}")
    return limit


def _compute_truncated_tail(
    design: TruncatedPoisson, y: Floats, mean: Floats, upper: bool
) -> Floats:
    # Take each difference in the tail that contains the range, to avoid cancellation.
    def compute_range_probability(low: Floats, high: Floats) -> Floats:
        ends = np.maximum(low, 1e-300), np.minimum(high + 1, 1e18)
        from_below = compute_gamma_tail(ends[1], mean, True) - compute_gamma_tail(
            ends[0], mean, True
        )
        from_above = compute_gamma_tail(ends[0], mean, False) - compute_gamma_tail(
            ends[1], mean, False
        )
        return np.maximum(np.where(mean > high, from_below, from_above), 0)

    below = compute_range_probability(0 * y + design.lowest, y)
    above = compute_range_probability(y + 1, 0 * y + design.highest)
    # If the probability of the truncation range underflows, all the mass is at its nearer end.
    limiting_value = ((mean > y) == upper).astype(float)
    return np.divide(
        above if upper else below, below + above, out=limiting_value, where=below + above > 0
    )
