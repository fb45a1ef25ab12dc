"""Log-likelihood ratios as functions of v, which is theta, its logarithm or its logit."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import singledispatch
from typing import Any, Self

import numpy as np
from scipy import special

from priorfit.data import Binomial, Data, Normal, Poisson
from priorfit.numerics.arrays import Floats, Indices
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK, Link
from priorfit.posteriors.integration.panels import compute_finite_log_ratio

ThetaConverter = Callable[[Any, Floats], Floats]

# Cell length in likelihood standard deviations. Eight Gauss nodes integrate a normal density over
# this length to within 1e-7.
_WIDTHS_PER_CELL = 3.8
# With a larger count, the direct formula for the log-likelihood suffers from cancellation.
_MAX_COUNT = 1e8
# The linear predictor is clipped here, so that its exponential times an exposure stays finite.
_MAX_LINEAR_PREDICTOR = 300


@dataclass(frozen=True, eq=False)
class LikelihoodProfile(ABC):
    """Unimodal log-likelihoods. The last axis of `parameters` and of v corresponds to the rows."""

    link: Link
    parameters: Floats
    #: The only v at which the likelihood is not smooth.
    knot: float = np.inf

    def take(self, rows: Indices) -> Self:
        """Return the profile of the row indices `rows`."""
        return replace(self, parameters=self.parameters.take(rows, axis=1))

    @abstractmethod
    def __call__(self, v: Floats) -> Floats:
        """Return the log-likelihood at `v` minus its maximum, as a new array."""

    @abstractmethod
    def compute_theta(self, v: Floats) -> Floats:
        """Return the theta that corresponds to `v` in each row."""

    @abstractmethod
    def compute_mode(self) -> Floats:
        """Return the v that maximises each row's likelihood."""

    @abstractmethod
    def compute_max_cell_length(self) -> Floats:
        """Return the longest cell on which a Gauss rule is accurate, or 0 if there is none."""

    @abstractmethod
    def compute_bounds(self, drop: Floats | float) -> tuple[Floats, Floats]:
        """Return bounds on v, outside which the log-likelihood ratio is below -`drop`."""


class _NormalProfile(LikelihoodProfile):
    """Normal rows. The parameters are the estimate and 1 / (se * sqrt(2))."""

    def __call__(self, v: Floats) -> Floats:
        log_ratios = v - self.parameters[0]
        log_ratios *= log_ratios
        log_ratios *= -(self.parameters[1] ** 2)
        return log_ratios

    def compute_theta(self, v: Floats) -> Floats:
        return v

    def compute_mode(self) -> Floats:
        return self.parameters[0]

    def compute_max_cell_length(self) -> Floats:
        return _WIDTHS_PER_CELL * 0.5**0.5 / self.parameters[1]

    def compute_bounds(self, drop: Floats | float) -> tuple[Floats, Floats]:
        distance = np.sqrt(drop) / self.parameters[1]
        return self.parameters[0] - distance, self.parameters[0] + distance


class _CountProfile(LikelihoodProfile):
    """Poisson or binomial rows.

    The parameters are the count, the exposure or trials, the maximum of the unnormalised
    log-likelihood, and a and b. link(theta) = a + b * v up to the knot, and has slope 1 above it.
    """

    def __call__(self, v: Floats) -> Floats:
        count, size, log_max = self.parameters[:3]
        log_ratios = self._compute_linear_predictor(v)
        cumulant = np.exp(log_ratios)
        if self.link is LOGIT_LINK:
            np.log1p(cumulant, out=cumulant)
        cumulant *= size
        cumulant += log_max
        log_ratios *= count
        log_ratios -= cumulant
        return log_ratios

    def compute_theta(self, v: Floats) -> Floats:
        theta = self._compute_linear_predictor(v)
        np.exp(theta, out=theta)
        return theta if self.link is LOG_LINK else np.divide(theta, 1 + theta, out=theta)

    def compute_mode(self) -> Floats:
        return self._convert_to_v(self.parameters[0] / self.parameters[1])

    def compute_max_cell_length(self) -> Floats:
        count, size, _, _, slope = self.parameters
        events = count if self.link is LOG_LINK else count * (1 - count / size)
        slope = slope if self.knot == np.inf else np.maximum(slope, 1)
        # The log-likelihood of a small count has more curvature on one side than at its mode.
        return (count < _MAX_COUNT) * _WIDTHS_PER_CELL / (slope * np.sqrt(events + 4))

    def compute_bounds(self, drop: Floats | float) -> tuple[Floats, Floats]:
        count, size = self.parameters[:2]
        if self.link is LOG_LINK:
            poisson = Poisson.from_validated_columns(None, counts=count, exposure=size)
            low, high = poisson.reach(drop)
        else:
            binomial = Binomial.from_validated_columns(None, successes=count, trials=size)
            low, high = binomial.reach(drop)
            high = np.minimum(high, 1 - _compute_min_poisson_mean(size - count, drop) / size)
        low = np.maximum(low, _compute_min_poisson_mean(count, drop) / size)
        return self._convert_to_v(low), self._convert_to_v(high)

    def _compute_linear_predictor(self, v: Floats) -> Floats:
        a, b = self.parameters[3:]
        predictor = v * b
        predictor += a
        if self.knot < np.inf and v.max(initial=-np.inf) > self.knot:
            predictor += np.maximum(v - self.knot, 0) * (1 - b)
        if predictor.max(initial=0) < _MAX_LINEAR_PREDICTOR:
            return predictor
        return np.minimum(predictor, _MAX_LINEAR_PREDICTOR)

    def _convert_to_v(self, theta: Floats) -> Floats:
        a, b = self.parameters[3:]
        with np.errstate(divide="ignore"):
            v = (np.log(theta if self.link is LOG_LINK else theta / (1 - theta)) - a) / b
        return v if self.knot == np.inf else np.minimum(v, self.knot) + (v - self.knot).clip(0) * b


@dataclass(frozen=True, eq=False)
class _GenericProfile(LikelihoodProfile):
    """Rows evaluated by the methods of `data`. The only parameter is their length scale in v."""

    data: Data = field(kw_only=True)
    convert_to_theta: ThetaConverter | None = field(kw_only=True)

    def take(self, rows: Indices) -> Self:
        return replace(super().take(rows), data=self.data.take(rows))

    def __call__(self, v: Floats) -> Floats:
        return compute_finite_log_ratio(self.data, self.link.inverse(v))

    def compute_theta(self, v: Floats) -> Floats:
        values = self.link.inverse(v)
        return self.convert_to_theta(self.data, values) if self.convert_to_theta else values

    def compute_mode(self) -> Floats:
        return self.link.forward(self.data.estimate())

    def compute_max_cell_length(self) -> Floats:
        return _WIDTHS_PER_CELL * self.parameters[0]

    def compute_bounds(self, drop: Floats | float) -> tuple[Floats, Floats]:
        low, high = self.data.reach(drop)
        return self.link.forward(low), self.link.forward(high)


def _compute_min_poisson_mean(count: Floats, drop: Floats | float) -> Floats:
    """Return a Poisson mean below which the log-likelihood ratio of `count` is below -`drop`."""
    drop_per_event = np.minimum(drop / np.maximum(count, 1e-9), 600)
    return count * np.exp(-drop_per_event - np.minimum(np.sqrt(2 * drop_per_event), 1))


def build_count_profile(
    data: Data, a: Floats | float = 0.0, b: Floats | float = 1.0, knot: float = np.inf
) -> LikelihoodProfile:
    """Build the profile of Poisson or binomial rows, with link(theta) = a + b * v.

    The slope is 1 above `knot`.
    """
    parameters = np.empty((5, len(data)))
    parameters[0], parameters[1] = list(data.columns.values())[:2]
    parameters[3], parameters[4] = a, b
    count, size = parameters[:2]
    non_event_term = (
        special.xlog1py(size - count, -count / size) if isinstance(data, Binomial) else -count
    )
    parameters[2] = count * np.log(np.maximum(count / size, 1e-300)) + non_event_term
    return _CountProfile(LOGIT_LINK if isinstance(data, Binomial) else LOG_LINK, parameters, knot)


def build_generic_profile(
    data: Data, lengths: Floats, convert_to_theta: ThetaConverter | None = None
) -> LikelihoodProfile:
    """Build the profile of any unimodal likelihood whose length scales in v are `lengths`.

    If the parameter of `data` is not theta itself, `convert_to_theta(rows, values)` maps it there.
    """
    link = LOG_LINK if data.support[0] == 0 else IDENTITY_LINK
    return _GenericProfile(
        link, np.broadcast_to(lengths, (1, len(data))), data=data, convert_to_theta=convert_to_theta
    )


@singledispatch
def build_profile(data: Data) -> LikelihoodProfile | None:
    """Build the profile of informative rows, or return None if their likelihood has none."""
    if type(data) is Normal:
        return _NormalProfile(IDENTITY_LINK, np.array([data.x, 0.5**0.5 / data.se]))
    if (lengths := data.compute_integration_scale()) is not None:
        return build_generic_profile(data, lengths)
    return build_count_profile(data) if type(data) in (Poisson, Binomial) else None
