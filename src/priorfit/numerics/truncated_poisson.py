"""The Poisson distribution conditional on a count from `lowest` to `highest`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats
from priorfit.numerics.roots import find_first_roots
from priorfit.numerics.special_functions import (
    compute_gamma_tail,
    compute_poisson_log_peak,
    compute_poisson_log_ratio,
)

#: A count equal to `highest` has no finite estimate, and takes that of a count this much lower.
UPPER_LIMIT_OFFSET = 0.1

# Below this log likelihood ratio, the probability of the interval is computed relative to that of
# its nearer limit, by Gauss-Laguerre quadrature, so that it does not underflow.
_FAR_TAIL_LOG_RATIO = -100.0
_LAGUERRE_NODES, _LAGUERRE_WEIGHTS = np.polynomial.laguerre.laggauss(10)
# Number of integer counts, from `lowest`, whose estimates are cached.
_LOOKUP_SIZE = 256
# Truncation does not affect the estimate of a count that is further from both limits than this
# many standard deviations plus this offset.
_TRUNCATION_SDS, _TRUNCATION_OFFSET = 9, 40
# Relative tolerance of the likelihood equation, which is near its rounding error.
_ROOT_TOLERANCE = 2e-14
# The mean is clipped to these limits where it would divide by 0, or where exp(-mean) underflows.
_MIN_MEAN, _MAX_EXPONENT = 1e-300, 700


@dataclass(frozen=True)
class TruncatedPoissonDistribution:
    """A Poisson distribution within integer limits, where `lowest` < `highest` <= inf.

    In every method, `mean` is the Poisson mean before truncation.
    """

    lowest: float
    highest: float

    def compute_log_probability(self, count: Floats, mean: Floats) -> Floats:
        """Return the log probability of any real `count` within the limits, for `mean` >= 0."""
        return self.compute_log_kernel(count, mean) + compute_poisson_log_peak(count)

    def compute_log_kernel(self, count: Floats, mean: Floats) -> Floats:
        """Return the log probability minus the constant ``compute_poisson_log_peak(count)``."""
        # Relative to the nearest possible count, no large terms cancel.
        anchor = np.clip(mean, self.lowest, self.highest)
        is_zero = anchor == 0
        logs = compute_poisson_log_ratio(count, anchor)
        logs += special.xlogy(count - anchor, (mean + is_zero) / (anchor + is_zero))
        logs -= self._compute_log_normaliser(mean, anchor)
        return logs

    def compute_expected_count(self, mean: Floats) -> tuple[Floats, Floats]:
        """Return the expected count and its derivative with respect to `mean`."""
        at_lowest = self.lowest * np.exp(
            self.compute_log_probability(np.array([self.lowest]), mean)
        )
        count, slope = mean + at_lowest, np.ones(mean.shape)
        if self.highest < np.inf:
            at_highest = np.exp(self.compute_log_probability(np.array([self.highest]), mean))
            count -= mean * at_highest
            slope -= at_highest * (1 + self.highest - count)
        return count, slope - at_lowest * (count - self.lowest) / np.maximum(mean, _MIN_MEAN)

    def maximise_likelihood(self, counts: Floats) -> Floats:
        """Return two rows: each count's maximum likelihood mean, and its log kernel there."""
        offsets = np.fmin(counts - self.lowest, _LOOKUP_SIZE)
        indices = offsets.astype(np.intp)
        estimates = self._lookup_table.take(indices, axis=1, mode="clip")
        uncached = np.flatnonzero((indices != offsets) | (indices == _LOOKUP_SIZE))
        if len(uncached):
            distinct, inverse = np.unique(counts[uncached], return_inverse=True)
            estimates[:, uncached] = self._solve_likelihood_equation(distinct)[:, inverse]
        return estimates

    def draw_counts(self, mean: Floats, rng: np.random.Generator) -> Floats:
        """Draw one count for each entry of `mean`."""
        counts = np.empty(len(mean))
        pending = np.arange(len(mean))
        # Rejection from a two-sided geometric envelope, which suits any log-concave distribution
        # on the integers (Devroye), and so does not slow down where the interval is improbable.
        mode = np.clip(np.floor(mean), self.lowest, self.highest)
        log_peak = self.compute_log_probability(mode, mean)
        while len(pending):
            peak = np.exp(log_peak[pending])
            plateau_width = 1 + peak / 2
            tail_draws = rng.exponential(size=len(pending))
            is_on_plateau = rng.random(len(pending)) * (1 + plateau_width) < plateau_width
            distance = (
                np.where(
                    is_on_plateau,
                    rng.random(len(pending)) * plateau_width,
                    plateau_width + tail_draws,
                )
                / peak
            )
            proposal = mode[pending] + rng.choice([-1, 1], len(pending)) * np.round(distance)
            clipped = np.clip(proposal, self.lowest, self.highest)
            logs = (
                self.compute_log_probability(clipped, mean[pending])
                - log_peak[pending]
                + tail_draws * ~is_on_plateau
            )
            is_accepted = (proposal == clipped) & (logs >= -rng.exponential(size=len(pending)))
            counts[pending[is_accepted]] = proposal[is_accepted]
            pending = pending[~is_accepted]
        return counts

    @cached_property
    def _lookup_table(self) -> Floats:
        return self._solve_likelihood_equation(
            np.minimum(self.lowest + np.arange(_LOOKUP_SIZE), self.highest)
        )

    def _solve_likelihood_equation(self, counts: Floats) -> Floats:
        target = np.minimum(counts, self.highest - UPPER_LIMIT_OFFSET)
        means = np.where(counts > self.lowest, counts, 0)
        margin = np.minimum(counts - self.lowest, self.highest - counts)
        max_margin = _TRUNCATION_SDS * np.sqrt(counts) + _TRUNCATION_OFFSET
        indices = np.flatnonzero((counts > self.lowest) & (margin < max_margin))
        if len(indices):
            expected_counts = target[indices]

            def compute_residual(mean: Floats) -> tuple[Floats, Floats]:
                count, slope = self.compute_expected_count(mean)
                return count / expected_counts - 1, slope / expected_counts

            upper_bounds = expected_counts * (2 + 2 / (self.highest - expected_counts)) + 2
            means[indices] = find_first_roots(
                compute_residual,
                0 * expected_counts,
                upper_bounds,
                expected_counts,
                _ROOT_TOLERANCE,
            )
        return np.array([means, self.compute_log_kernel(counts, means)])

    def _compute_log_normaliser(self, mean: Floats, anchor: Floats) -> Floats:
        """Return the log probability of the interval, minus the log ratio at `anchor`."""
        if self.highest == np.inf and self.lowest <= 1:
            if not self.lowest:
                return np.zeros(mean.shape)
            small_mean_logs = np.log(special.exprel(np.minimum(mean, 1))) - 1
            return np.where(
                mean < 1, small_mean_logs, np.log1p(-np.exp(-np.clip(anchor, 1, _MAX_EXPONENT)))
            )
        ratio = compute_poisson_log_ratio(anchor, mean)
        logs, is_far_tail = np.empty(mean.shape), ratio < _FAR_TAIL_LOG_RATIO
        for is_mean_above in (False, True):
            is_on_side = (mean > self.highest) == is_mean_above
            if (rows := is_on_side & ~is_far_tail).any():
                logs[rows] = (
                    np.log(self._compute_interval_probability(mean[rows], is_mean_above))
                    - ratio[rows]
                )
            if (rows := is_on_side & is_far_tail).any():
                logs[rows] = self._compute_far_tail_log_normaliser(mean[rows], is_mean_above)
        return logs

    def _compute_interval_probability(self, mean: Floats, is_mean_above: bool) -> Floats:
        """Return the interval's probability, as a difference of tails on its side of `mean`."""

        def compute_tail(count: float) -> Floats | float:
            if count in (0, np.inf):
                return float((count == 0) != is_mean_above)
            return compute_gamma_tail(np.array([count]), mean, upper=is_mean_above)

        return np.abs(np.subtract(compute_tail(self.lowest), compute_tail(self.highest + 1)))

    def _compute_far_tail_log_normaliser(self, mean: Floats, is_mean_above: bool) -> Floats:
        near_limit, excluded_count = (
            (self.highest, self.lowest - 1) if is_mean_above else (self.lowest, self.highest + 1)
        )
        total, end = _compute_tail_ratio(near_limit, mean, is_mean_above), np.array([near_limit])
        if 0 <= excluded_count < np.inf:
            far = np.array([excluded_count])
            logs = compute_poisson_log_ratio(far, end) + special.xlogy(
                excluded_count - near_limit, mean / near_limit
            )
            logs += compute_poisson_log_peak(far) - compute_poisson_log_peak(end)
            total -= np.exp(logs) * _compute_tail_ratio(excluded_count, mean, is_mean_above)
        return np.log(total) + compute_poisson_log_peak(end)


def _compute_tail_ratio(count: float, mean: Floats, is_mean_above: bool) -> Floats:
    """Return the tail probability from `count` away from a distant `mean`, divided by P(count).

    It is an incomplete gamma integral, whose integrand is then nearly exponential.
    """
    distance = np.abs(mean - count)
    steps = _LAGUERRE_NODES[:, None] / distance
    if is_mean_above:
        return mean / distance * (_LAGUERRE_WEIGHTS @ np.exp(count * (np.log1p(steps) - steps)))
    return count / distance * (_LAGUERRE_WEIGHTS @ np.exp(-mean * (np.expm1(-steps) + steps)))
