"""Vectorised distributions, which are the mixture components of priors and posteriors.

A component holds many distributions of one type, called its members. Its parameters broadcast to
the shape (member_count, row_count), and its methods take a scalar or one value for each row.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats, Indices, Mask, RowSelector
from priorfit.numerics.special_functions import (
    LARGE_SHAPE,
    LOG_SQRT_TWO_PI,
    compute_beta_log_density,
    compute_beta_tail,
    compute_gamma_log_density,
    compute_gamma_tail,
)

# Minimum a + b of a moment-matched beta distribution. It applies where `sd` is unattainable.
_MIN_BETA_CONCENTRATION = 0.01
# Beta quantiles with a smaller tail probability are left to root finding: `1 - q` loses digits.
_MIN_BETA_TAIL = 1e-6
# Relative error in the tail probability above which SciPy's beta quantile is discarded.
_BETA_QUANTILE_TOLERANCE = 1e-8
# Maximum of scale / theta for an inverse gamma distribution, which keeps it finite at theta = 0.
_MAX_GAMMA_VARIATE = 1e290


@dataclass(frozen=True, eq=False)
class Component(ABC):
    """Distributions of one type. Every type except `PointMasses` is continuous."""

    #: Every subclass that can be saved, by its name in model files.
    registry: ClassVar[dict[str, type["Component"]]] = {}

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            Component.registry[name] = cls

    @abstractmethod
    def support(self) -> tuple[Floats, Floats]:
        """Return the lower and upper bounds of each member's support."""

    @abstractmethod
    def compute_moments(self) -> tuple[Floats, Floats]:
        """Compute the mean and the variance."""

    @abstractmethod
    def log_pdf(self, t: Floats) -> Floats:
        """Compute the logarithm of the density."""

    @abstractmethod
    def cdf(self, t: Floats) -> Floats:
        """Compute P(theta <= t), with a small relative error."""

    @abstractmethod
    def sf(self, t: Floats) -> Floats:
        """Compute P(theta > t), with a small relative error."""

    def compute_interval_probability(self, low: Floats, high: Floats) -> Floats:
        """Compute P(low <= theta <= high), from the tail with less cancellation."""
        if np.all(low == high):
            return np.zeros((len(self.support()[0]), 1))
        upper_tail = self.sf(low)
        if np.all(high == np.inf):
            return upper_tail
        lower_tail = self.cdf(high)
        probability = np.where(
            lower_tail < upper_tail, lower_tail - self.cdf(low), upper_tail - self.sf(high)
        )
        return np.maximum(probability, 0)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        """Compute the t with probability 0 < `q` < 1 below it or, if `upper`, above it.

        The result is NaN where no formula is accurate; the caller then uses root finding.
        """
        return np.full((1, 1), np.nan)

    def compute_tail_index(self) -> float:
        """Return the smallest a for which a member's P(theta > t) decays as t**-a, or infinity."""
        return np.inf

    def draw_samples(self, rng: np.random.Generator) -> Floats | None:
        """Draw from each distribution, or return None to request inverse transform sampling."""
        return None

    def take(self, members: RowSelector, rows: RowSelector) -> Self:
        """Select members and rows."""
        parameters = {}
        for field in fields(self):
            values = getattr(self, field.name)
            values = values[members] if len(values) > 1 else values
            parameters[field.name] = values[:, rows] if values.shape[1] > 1 else values
        return replace(self, **parameters)

    def select_members(self, members: Indices, rows: Indices) -> Self:
        """Select member ``members[i]`` of row ``rows[i]``, as a component with a single member."""
        parameters = {}
        for field in fields(self):
            values = getattr(self, field.name)
            parameters[field.name] = values[members % len(values), rows % values.shape[1]][None]
        return replace(self, **parameters)


class Kernel(Component):
    """A component type that can match any mean in its support and any small standard deviation."""

    @classmethod
    @abstractmethod
    def from_moments(cls, mean: Floats, sd: Floats) -> Self:
        """Build the distributions with these means and standard deviations."""


@dataclass(frozen=True, eq=False)
class PointMasses(Component, name="points"):
    """Point masses, in increasing order."""

    location: Floats

    def support(self) -> tuple[Floats, Floats]:
        return self.location, self.location

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self.location, np.zeros((len(self.location), 1))

    def log_pdf(self, t: Floats) -> Floats:
        return np.where(self.location == t, np.inf, -np.inf)

    def cdf(self, t: Floats) -> Floats:
        return (self.location <= t).astype(float)

    def sf(self, t: Floats) -> Floats:
        return (self.location > t).astype(float)

    def compute_interval_probability(self, low: Floats, high: Floats) -> Floats:
        return ((self.location >= low) & (self.location <= high)).astype(float)

    def draw_samples(self, rng: np.random.Generator) -> Floats:
        return self.location


@dataclass(frozen=True, eq=False)
class Normals(Kernel, name="normals"):
    """Normal distributions.

    Parameters
    ----------
    mean, sd : ndarray of shape (member_count, row_count)
        The means and the positive standard deviations.

    Examples
    --------
    >>> Normals(np.array([[0.0, 1.0]]), np.ones((1, 1))).cdf(np.array(1.0)).round(3)
    array([[0.841, 0.5  ]])
    """

    mean: Floats
    sd: Floats

    @classmethod
    def from_moments(cls, mean: Floats, sd: Floats) -> Self:
        return cls(mean, sd)

    def support(self) -> tuple[Floats, Floats]:
        bound = np.full((len(self.mean), 1), np.inf)
        return -bound, bound

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self.mean, self.sd**2

    def log_pdf(self, t: Floats) -> Floats:
        return -0.5 * ((t - self.mean) / self.sd) ** 2 - np.log(self.sd) - LOG_SQRT_TWO_PI

    def cdf(self, t: Floats) -> Floats:
        return special.ndtr((t - self.mean) / self.sd)

    def sf(self, t: Floats) -> Floats:
        return special.ndtr((self.mean - t) / self.sd)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        return self.mean + self.sd * (-special.ndtri(q) if upper else special.ndtri(q))

    def draw_samples(self, rng: np.random.Generator) -> Floats:
        return rng.normal(self.mean, self.sd)


@dataclass(frozen=True, eq=False)
class Uniforms(Component, name="uniforms"):
    """Uniform distributions."""

    low: Floats
    high: Floats

    def support(self) -> tuple[Floats, Floats]:
        return self.low, self.high

    def compute_moments(self) -> tuple[Floats, Floats]:
        return (self.low + self.high) / 2, (self.high - self.low) ** 2 / 12

    def log_pdf(self, t: Floats) -> Floats:
        is_in_support = (t >= self.low) & (t <= self.high)
        return np.where(is_in_support, -np.log(self.high - self.low), -np.inf)

    def cdf(self, t: Floats) -> Floats:
        return np.clip((t - self.low) / (self.high - self.low), 0, 1)

    def sf(self, t: Floats) -> Floats:
        return np.clip((self.high - t) / (self.high - self.low), 0, 1)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        tail_bound, opposite_bound = (self.high, self.low) if upper else (self.low, self.high)
        return np.clip((1 - q) * tail_bound + q * opposite_bound, self.low, self.high)


@dataclass(frozen=True, eq=False)
class Exponentials(Component, name="exponentials"):
    """Exponential distributions that start at `origin`, reflected where `scale` < 0."""

    origin: Floats
    scale: Floats

    def support(self) -> tuple[Floats, Floats]:
        is_positive = self.scale > 0
        low = np.where(is_positive, self.origin, -np.inf)
        return low, np.where(is_positive, np.inf, self.origin)

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self.origin + self.scale, self.scale**2

    def log_pdf(self, t: Floats) -> Floats:
        distance = (t - self.origin) / self.scale
        # Only the positive side includes the origin, so a Laplace density counts it once.
        is_in_support = (t >= self.origin) == (self.scale > 0)
        return np.where(is_in_support, -distance - np.log(np.abs(self.scale)), -np.inf)

    def cdf(self, t: Floats) -> Floats:
        return self._compute_tail(t, is_outer_tail=self.scale < 0)

    def sf(self, t: Floats) -> Floats:
        return self._compute_tail(t, is_outer_tail=self.scale > 0)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        is_outer_tail = (self.scale > 0) == upper
        return self.origin - self.scale * np.where(is_outer_tail, np.log(q), np.log1p(-q))

    def _compute_tail(self, t: Floats, is_outer_tail: Mask) -> Floats:
        """Compute the mass beyond `t` where `is_outer_tail`, or else that from `origin` to `t`."""
        distance = np.maximum((t - self.origin) / self.scale, 0)
        return np.where(is_outer_tail, np.exp(-distance), -np.expm1(-distance))


@dataclass(frozen=True, eq=False)
class Gammas(Kernel, name="gammas"):
    """Gamma distributions, the components for rates.

    Parameters
    ----------
    shape, rate : ndarray of shape (member_count, row_count)
        Positive parameters. The mean is ``shape / rate``.

    Examples
    --------
    >>> Gammas(np.array([[2.0]]), np.array([[0.5]])).compute_moments()
    (array([[4.]]), array([[8.]]))
    """

    shape: Floats
    rate: Floats

    @classmethod
    def from_moments(cls, mean: Floats, sd: Floats) -> Self:
        return cls((mean / sd) ** 2, mean / sd**2)

    def support(self) -> tuple[Floats, Floats]:
        low = np.zeros((len(self.shape), 1))
        return low, low + np.inf

    def compute_moments(self) -> tuple[Floats, Floats]:
        mean = self.shape / self.rate
        return mean, mean / self.rate

    def log_pdf(self, t: Floats) -> Floats:
        return compute_gamma_log_density(self.shape, self.rate, t)

    def cdf(self, t: Floats) -> Floats:
        return compute_gamma_tail(self.shape, self.rate * np.maximum(t, 0), upper=False)

    def sf(self, t: Floats) -> Floats:
        return compute_gamma_tail(self.shape, self.rate * np.maximum(t, 0), upper=True)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        inverse = special.gammainccinv if upper else special.gammaincinv
        return inverse(np.where(self.shape < LARGE_SHAPE, self.shape, np.nan), q) / self.rate

    def draw_samples(self, rng: np.random.Generator) -> Floats:
        return rng.gamma(self.shape, 1 / self.rate)


@dataclass(frozen=True, eq=False)
class Betas(Kernel, name="betas"):
    """Beta distributions, the components for probabilities.

    Parameters
    ----------
    a, b : ndarray of shape (member_count, row_count)
        Positive shape parameters. The mean is ``a / (a + b)``.

    Examples
    --------
    >>> Betas(np.array([[2.0]]), np.array([[6.0]])).compute_moments()[0]
    array([[0.25]])
    """

    a: Floats
    b: Floats

    @classmethod
    def from_moments(cls, mean: Floats, sd: Floats) -> Self:
        concentration = np.maximum(mean * (1 - mean) / sd**2 - 1, _MIN_BETA_CONCENTRATION)
        return cls(mean * concentration, (1 - mean) * concentration)

    def support(self) -> tuple[Floats, Floats]:
        low = np.zeros((len(self.a), 1))
        return low, low + 1

    def compute_moments(self) -> tuple[Floats, Floats]:
        concentration = self.a + self.b
        mean = self.a / concentration
        return mean, mean * (self.b / concentration) / (concentration + 1)

    def log_pdf(self, t: Floats) -> Floats:
        return compute_beta_log_density(self.a, self.b, t)

    def cdf(self, t: Floats) -> Floats:
        return compute_beta_tail(self.a, self.b, np.clip(t, 0, 1), upper=False)

    def sf(self, t: Floats) -> Floats:
        return compute_beta_tail(self.a, self.b, np.clip(t, 0, 1), upper=True)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        probability = np.where(q > _MIN_BETA_TAIL, 1 - q if upper else q, np.nan)
        quantiles = special.betaincinv(self.a, self.b, probability)
        # SciPy's inverse can be inaccurate, as at a = 1000 with a large b, so check it.
        error = np.abs(special.betainc(self.a, self.b, quantiles) - probability)
        return np.where(error <= _BETA_QUANTILE_TOLERANCE * q, quantiles, np.nan)

    def draw_samples(self, rng: np.random.Generator) -> Floats:
        return rng.beta(self.a, self.b)


@dataclass(frozen=True, eq=False)
class InverseGammas(Kernel, name="inverse_gammas"):
    """Inverse gamma distributions, the components for variances.

    Parameters
    ----------
    shape, scale : ndarray of shape (member_count, row_count)
        Positive parameters: ``scale / theta`` is gamma with rate 1. The mean is infinite for
        ``shape <= 1``, and the variance for ``shape <= 2``.

    Examples
    --------
    >>> InverseGammas(np.array([[2.0]]), np.array([[3.0]])).compute_moments()
    (array([[3.]]), array([[inf]]))
    """

    shape: Floats
    scale: Floats

    @classmethod
    def from_moments(cls, mean: Floats, sd: Floats) -> Self:
        shape = 2 + (mean / sd) ** 2
        return cls(shape, mean * (shape - 1))

    def support(self) -> tuple[Floats, Floats]:
        low = np.zeros((len(self.shape), 1))
        return low, low + np.inf

    def compute_moments(self) -> tuple[Floats, Floats]:
        with np.errstate(divide="ignore"):
            mean = self.scale / np.maximum(self.shape - 1, 0)
            return mean, mean**2 / np.maximum(self.shape - 2, 0)

    def log_pdf(self, t: Floats) -> Floats:
        is_in_support = (t > 0) & (t < np.inf)
        safe_t = np.where(is_in_support, t, 1.0)
        log_density = compute_gamma_log_density(
            self.shape, np.ones(()), self._compute_gamma_variate(safe_t)
        )
        return np.where(
            is_in_support, log_density + (np.log(self.scale) - 2 * np.log(safe_t)), -np.inf
        )

    def cdf(self, t: Floats) -> Floats:
        return compute_gamma_tail(self.shape, self._compute_gamma_variate(t), upper=True)

    def sf(self, t: Floats) -> Floats:
        return compute_gamma_tail(self.shape, self._compute_gamma_variate(t), upper=False)

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        with np.errstate(divide="ignore", over="ignore"):
            return self.scale / Gammas(self.shape, np.ones((1, 1))).quantile(q, not upper)

    def compute_tail_index(self) -> float:
        return float(self.shape.min())

    def draw_samples(self, rng: np.random.Generator) -> Floats:
        shape, scale = np.broadcast_arrays(self.shape, self.scale)
        with np.errstate(divide="ignore", over="ignore"):
            return scale / rng.gamma(shape)

    def _compute_gamma_variate(self, t: Floats) -> Floats:
        """Compute `scale` / `t`, which has a gamma distribution with rate 1."""
        with np.errstate(divide="ignore", over="ignore"):
            return np.minimum(self.scale / np.where(t <= 0, 0.0, t), _MAX_GAMMA_VARIATE)
