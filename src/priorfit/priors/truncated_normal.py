"""Truncated normal components: posteriors of normal data under uniform or exponential priors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats
from priorfit.numerics.special_functions import (
    compute_gaussian_tail_moments,
    integrate_gaussian_tail,
)
from priorfit.priors.components import Component

# `quantile` inverts the normal cdf only between these probabilities. Beyond them, the probability
# underflows or has too few digits left in its complement.
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-300, 0.999999
# A quantile within this many standard deviations of a bound loses digits to cancellation.
_MIN_BOUND_DISTANCE = 1e-5
# Distance from the mode, in standard deviations, beyond which the density underflows to 0.
_MAX_MODE_DISTANCE = 50


@dataclass(frozen=True, eq=False)
class TruncatedNormals(Component):
    """N(centre, sd**2) restricted to [low, high].

    Densities and moments are relative to the mode, so `centre` may be far outside the interval.
    """

    centre: Floats
    sd: Floats
    low: Floats
    high: Floats

    @cached_property
    def mode(self) -> Floats:
        """The point of maximum density."""
        return np.clip(self.centre, self.low, self.high)

    def support(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self._moments

    def log_pdf(self, t: Floats) -> Floats:
        log_ratio = self._compute_log_density_ratio(np.clip(t, self.low, self.high))
        log_density = log_ratio - np.log(self._normaliser * self.sd)
        return np.where((t >= self.low) & (t <= self.high), log_density, -np.inf)

    def cdf(self, t: Floats) -> Floats:
        if np.all((t <= self.low) | (t >= self.high)):
            return (t >= self.high).astype(float)
        return self._integrate_density(self.low, self._clip_to_support(t)) / self._normaliser

    def sf(self, t: Floats) -> Floats:
        if np.all((t <= self.low) | (t >= self.high)):
            return (t <= self.low).astype(float)
        return self._integrate_density(self._clip_to_support(t), self.high) / self._normaliser

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        # Reflect where necessary, so that both bounds are on the accurate side of `ndtr`.
        is_reflected = self.centre - self.low < self.high - self.centre
        scale = np.where(is_reflected, -self.sd, self.sd)
        z_bounds = (self.low - self.centre) / scale, (self.high - self.centre) / scale
        z_low, z_high = np.minimum(*z_bounds), np.maximum(*z_bounds)
        fraction = np.where(is_reflected == upper, q, 1 - q)
        probability = (1 - fraction) * special.ndtr(z_low) + fraction * special.ndtr(z_high)
        z = special.ndtri(np.clip(probability, _MIN_PROBABILITY, _MAX_PROBABILITY))
        is_accurate = (
            (probability > _MIN_PROBABILITY)
            & (probability < _MAX_PROBABILITY)
            & (np.minimum(z - z_low, z_high - z) > _MIN_BOUND_DISTANCE)
        )
        return np.where(is_accurate, self.centre + scale * z, np.nan)

    @cached_property
    def _distances(self) -> tuple[Floats, Floats, Floats]:
        return self._compute_distances(self.mode, self.low, self.high)

    @cached_property
    def _normaliser(self) -> Floats:
        return integrate_gaussian_tail(*self._distances)

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        first, second = compute_gaussian_tail_moments(*self._distances, self._normaliser)
        shift = first / self._normaliser
        # The mean is shifted from the mode towards the further bound.
        signed_sd = np.copysign(self.sd, (self.high - self.mode) - (self.mode - self.low))
        return self.mode + signed_sd * shift, self.sd**2 * (second / self._normaliser - shift**2)

    def _clip_to_support(self, t: Floats) -> Floats:
        """Clip `t` to a finite interval within the support that holds all of the mass."""
        radius = _MAX_MODE_DISTANCE * self.sd
        return np.clip(np.clip(t, self.mode - radius, self.mode + radius), self.low, self.high)

    def _compute_log_density_ratio(self, t: Floats) -> Floats:
        """Compute the log density at `t` minus that at the mode."""
        z = (t - self.mode) / self.sd
        return -z * (z / 2 + (self.mode - self.centre) / self.sd)

    def _integrate_density(self, low: Floats, high: Floats) -> Floats:
        """Integrate over [`low`, `high`], in units of `sd` times the density at the mode."""
        mode = np.clip(self.centre, low, high)
        integral = integrate_gaussian_tail(*self._compute_distances(mode, low, high))
        return np.exp(self._compute_log_density_ratio(mode)) * integral

    def _compute_distances(
        self, mode: Floats, low: Floats, high: Floats
    ) -> tuple[Floats, Floats, Floats]:
        """Compute the distances in `sd` from `mode` to the centre, nearer and further bounds."""
        below, above = mode - low, high - mode
        distances = np.abs(mode - self.centre), np.minimum(below, above), np.maximum(below, above)
        return distances[0] / self.sd, distances[1] / self.sd, distances[2] / self.sd
