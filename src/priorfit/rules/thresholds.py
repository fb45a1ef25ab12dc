"""Threshold rules, with a fixed threshold or one selected from the data."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, fields

import numpy as np
from scipy import special

from priorfit.data import Data
from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, Mask
from priorfit.rules.base import select_fitted_rows
from priorfit.rules.rowwise import RowRule, validate_location_data
from priorfit.validation import validate_number, validate_sides

_SINGLE_THRESHOLD_KINDS = ("soft", "hard", "garrote")


@dataclass(frozen=True)
class ThresholdRule(RowRule):
    """Base class of rules that are 0 for abs(z) <= `threshold`, and for z < 0 if `sides` is 1."""

    threshold: float
    sides: int = field(default=2, kw_only=True)

    def __post_init__(self) -> None:
        validate_sides(self.sides)
        for name in (parameter.name for parameter in fields(self) if parameter.name != "sides"):
            value = validate_number(name, getattr(self, name))
            if value < 0:
                raise RowError(name, None, value, "must not be negative")
            object.__setattr__(self, name, value)

    @abstractmethod
    def shrunk(self, size: Floats) -> Floats:
        """Compute the estimates for non-negative observations with standard error 1.

        Parameters
        ----------
        size : ndarray of shape (row_count,)
            Absolute values of z.

        Returns
        -------
        ndarray of shape (row_count,)
            Absolute values of the estimates.

        Examples
        --------
        >>> import numpy as np
        >>> soft(2.0).shrunk(np.array([1.0, 5.0]))
        array([0., 3.])
        """

    def standard(self, z: Floats) -> Floats:
        if self.sides == 1:
            return self.shrunk(np.maximum(z, 0))
        estimates = np.copysign(self.shrunk(np.abs(z)), z)
        # Adding 0 turns -0.0 into 0.0.
        estimates += 0
        return estimates

    def knots(self) -> tuple[float, ...]:
        return (self.threshold,)

    def far_risk(self) -> float:
        return 1.0


@dataclass(frozen=True)
class soft(ThresholdRule):
    """Soft thresholding (the l1 rule, or lasso): ``sign(z) * max(abs(z) - threshold, 0)``.

    Parameters
    ----------
    threshold : float
        Non-negative threshold, in standard errors.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> soft(2.0)(pf.Normal([-5.0, 1.0, 5.0], se=[1, 1, 2]))
    array([-3.,  0.,  1.])
    """

    def shrunk(self, size: Floats) -> Floats:
        return np.maximum(size - self.threshold, 0)

    def far_risk(self) -> float:
        return 1 + self.threshold**2


@dataclass(frozen=True)
class hard(ThresholdRule):
    """Hard thresholding: z if abs(z) exceeds `threshold`, and 0 otherwise.

    Parameters
    ----------
    threshold : float
        Non-negative threshold, in standard errors.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> hard(2.0, sides=1)(pf.Normal([-5.0, 1.0, 5.0], se=1))
    array([0., 0., 5.])
    """

    def shrunk(self, size: Floats) -> Floats:
        return size * (size > self.threshold)


@dataclass(frozen=True)
class firm(ThresholdRule):
    """Firm thresholding: 0 up to `threshold`, z beyond `upper`, and linear in between.

    Equal thresholds give the hard rule, and a large `upper` approaches the soft rule.

    Parameters
    ----------
    threshold : float
        Non-negative lower threshold, in standard errors.
    upper : float
        Upper threshold, at least `threshold`.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> firm(1.0, 3.0)(pf.Normal([0.5, 2.0, -4.0], se=1))
    array([ 0. ,  1.5, -4. ])
    """

    upper: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.upper < self.threshold:
            raise InputError(
                f"upper must be at least the threshold, {self.threshold:g}, "
                f"but it is {self.upper:g}"
            )

    def shrunk(self, size: Floats) -> Floats:
        if self.upper == self.threshold:
            return hard(self.threshold).shrunk(size)
        slope = self.upper / (self.upper - self.threshold)
        return np.clip(slope * (size - self.threshold), 0, size)

    def knots(self) -> tuple[float, ...]:
        return (self.threshold, self.upper)


@dataclass(frozen=True)
class garrote(ThresholdRule):
    """Non-negative garrote: ``z - threshold**2 / z`` if abs(z) exceeds `threshold`, else 0.

    Parameters
    ----------
    threshold : float
        Non-negative threshold, in standard errors.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> garrote(2.0)(pf.Normal([1.0, -4.0], se=1))
    array([ 0., -3.])
    """

    def shrunk(self, size: Floats) -> Floats:
        denominator = np.maximum(size, max(self.threshold, np.finfo(float).tiny))
        return np.maximum(size - self.threshold * (self.threshold / denominator), 0)


THRESHOLD_RULES: dict[str, type[ThresholdRule]] = {
    rule_class.__name__: rule_class for rule_class in (soft, hard, firm, garrote)
}


@dataclass(frozen=True)
class AdaptiveThreshold(ABC):
    """Base class of rules that select a threshold from the fitted rows and apply it to all rows."""

    sides: int = field(default=2, kw_only=True)
    counts_only = True

    def __post_init__(self) -> None:
        validate_sides(self.sides)
        if (kind := getattr(self, "kind", "soft")) not in _SINGLE_THRESHOLD_KINDS:
            raise InputError(f"kind must be soft, hard or garrote, but it is {kind!r}")

    @abstractmethod
    def _select_rule(self, statistics: Floats, weights: Floats) -> ThresholdRule:
        """Select the rule. `statistics` is z if one-sided, else abs(z); `weights` may be 0-d."""

    def chosen(self, data: Data) -> ThresholdRule:
        """Select the threshold for `data`.

        Parameters
        ----------
        data : Normal or StudentT
            Estimates with standard errors.

        Returns
        -------
        RowRule
            The fixed-threshold rule, with the attribute `threshold`.

        Raises
        ------
        InputError
            If `data` has no informative row of positive weight.

        Examples
        --------
        >>> import priorfit as pf
        >>> sure().chosen(pf.Normal([0.5, -0.25, 6.0, -8.0], se=1))
        soft(threshold=0.5, sides=2)
        """
        rows = validate_location_data(data, f"the {type(self).__name__} rule")
        rows = select_fitted_rows(rows, "x and se")
        z = rows.x / rows.width()
        return self._select_rule(
            z if self.sides == 1 else np.abs(z, out=z), rows.get_weight_column()
        )

    def __call__(self, data: Data) -> Floats:
        return self.chosen(data)(data)


@dataclass(frozen=True)
class universal(AdaptiveThreshold):
    """Thresholding at sqrt(2 log n), which the maximum of n noise values rarely exceeds.

    Parameters
    ----------
    kind : {"hard", "soft", "garrote"}, default "hard"
        The threshold function.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(universal().chosen(pf.Normal([0.0] * 100, se=1)).threshold, 3)
    3.035
    """

    kind: str = "hard"

    def _select_rule(self, statistics: Floats, weights: Floats) -> ThresholdRule:
        threshold = _compute_universal_threshold(_sum_weights(weights, len(statistics)))
        return THRESHOLD_RULES[self.kind](threshold, sides=self.sides)


@dataclass(frozen=True)
class sure(AdaptiveThreshold):
    """Soft thresholding that minimises Stein's unbiased risk estimate (SURE).

    The threshold is at most the universal threshold.

    Parameters
    ----------
    hybrid : bool, default True
        Use the universal threshold unless the mean of z**2 exceeds
        ``1 + log2(n)**1.5 / sqrt(n)``, as in Donoho and Johnstone's SureShrink. The risk estimate
        is too noisy when the signal is very sparse.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> sure()(pf.Normal([0.5, -0.25, 6.0, -8.0], se=1))
    array([ 0. ,  0. ,  5.5, -7.5])
    """

    hybrid: bool = True

    def _select_rule(self, statistics: Floats, weights: Floats) -> ThresholdRule:
        n = _sum_weights(weights, len(statistics))
        max_threshold = _compute_universal_threshold(n)
        excess_variance = float(np.sum(weights * statistics**2)) / n - 1
        if self.hybrid and excess_variance <= np.log2(max(n, 1)) ** 1.5 / np.sqrt(n):
            return soft(max_threshold, sides=self.sides)
        # SURE increases between observations, so its minimum is at an observation or at 0.
        is_candidate = statistics <= max_threshold
        candidates, weights = _sort_with_weights(
            np.maximum(statistics[is_candidate], 0), _select_weights(weights, is_candidate)
        )
        weight_above = n - np.cumsum(weights)
        risks = np.cumsum(weights * candidates**2) + weight_above * (2 + candidates**2)
        is_better_than_zero = len(risks) and risks.min() < 2 * n
        return soft(candidates[risks.argmin()] if is_better_than_zero else 0.0, sides=self.sides)


@dataclass(frozen=True)
class fdr(AdaptiveThreshold):
    """Thresholding that keeps the rows rejected by the Benjamini-Hochberg procedure.

    Parameters
    ----------
    rate : float, default 0.05
        False discovery rate, in (0, 1).
    kind : {"hard", "soft", "garrote"}, default "hard"
        The threshold function.
    sides : {1, 2}, default 2
        1 if theta is non-negative, which sets every negative z to 0.

    Examples
    --------
    >>> import priorfit as pf
    >>> fdr(0.05)(pf.Normal([0.3, -1.0, 2.5, -4.0], se=1))
    array([ 0. ,  0. ,  2.5, -4. ])
    """

    rate: float = 0.05
    kind: str = "hard"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < validate_number("rate", self.rate) < 1:
            raise RowError("rate", None, self.rate, "must be above 0 and below 1")

    def _select_rule(self, statistics: Floats, weights: Floats) -> ThresholdRule:
        n = _sum_weights(weights, len(statistics))
        level_per_rank = self.rate / self.sides / n
        is_candidate = statistics > -special.ndtri(self.rate / self.sides)
        negated_statistics, weights = _sort_with_weights(
            -statistics[is_candidate], _select_weights(weights, is_candidate)
        )
        ranks = np.cumsum(weights)
        rejected_ranks = ranks[special.ndtr(negated_statistics) < level_per_rank * ranks]
        # With no rejection, the threshold is the critical value for the first rank.
        rank = rejected_ranks[-1] if len(rejected_ranks) else min(1.0, n, *ranks[:1])
        threshold = max(-special.ndtri(level_per_rank * rank), 0)
        return THRESHOLD_RULES[self.kind](threshold, sides=self.sides)


def _sum_weights(weights: Floats, row_count: int) -> float:
    return float(weights.sum() if weights.ndim else weights * row_count)


def _compute_universal_threshold(n: float) -> float:
    return float(np.sqrt(2 * np.log(max(n, 1))))


def _select_weights(weights: Floats, mask: Mask) -> Floats:
    return weights[mask] if weights.ndim else weights


def _sort_with_weights(values: Floats, weights: Floats) -> tuple[Floats, Floats]:
    if not weights.ndim:
        return np.sort(values), np.broadcast_to(weights, len(values))
    order = np.argsort(values)
    return values[order], weights[order]
