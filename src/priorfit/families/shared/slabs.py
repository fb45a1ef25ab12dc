"""Slabs: continuous scale families, with their marginal likelihood as a function of log(scale)."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from scipy import special

from priorfit import priors
from priorfit.data import Data
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import compute_log_likelihood_matrix, compute_row_maxima
from priorfit.numerics.arrays import Floats, exponentiate_differences
from priorfit.posteriors.bayes_rule import MOMENT_LOG_CUTOFF, iterate_exact_posteriors
from priorfit.priors.components import Component, Exponentials, Normals
from priorfit.priors.distributions import Exponential
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

# The spacing of a heavy-tailed slab's nodes in log(sd). The trapezoid rule's relative error is
# about exp(-pi**2 / (2 * spacing)).
_NODE_SPACING = 0.4
# The number of further nodes on each side whose weight is added to the first or last component.
_TAIL_NODE_COUNT = 120
# The range of sds in a fitted prior, relative to its scale and the standard error. It is wider than
# the fit needs, because the prior may be applied to new rows.
_MIN_PRIOR_SD_RATIO, _MAX_PRIOR_SD_RATIO = 1e-6, 1e8
# The smallest sd during a fit, relative to the smallest row width. It is effectively a point mass.
_MIN_FIT_SD_RATIO = 1e-3
# The sds extend to at least this multiple of the range of the data.
_DATA_SD_MARGIN = 1e3


@dataclass(frozen=True, eq=False)
class Slab(ABC):
    """The priors `mode` + scale * Z for one distribution of Z, bound to the `rows` being fitted."""

    rows: Data
    mode: float

    @cached_property
    def se(self) -> float:
        """The standard error of the precise rows, at the mode."""
        return row_statistics.compute_precise_row_se(self.rows, self.mode)

    @cached_property
    def max_distance(self) -> float:
        """The largest distance from an estimate to the mode, and at least `se`."""
        return max(float(np.abs(self.rows.estimate() - self.mode).max()), self.se)

    @abstractmethod
    def compute_log_marginals(self, log_scales: Floats) -> Floats:
        """Return the log marginal densities minus `log_peak`, of shape (scales, rows)."""

    @abstractmethod
    def compute_derivatives(self, log_scale: float) -> tuple[Floats, Floats, Floats]:
        """Return `compute_log_marginals` at one scale, and two derivatives in `log_scale`."""

    @abstractmethod
    def build_prior(self, mode: float, scale: float) -> priors.Prior:
        """Build the slab's distribution with this mode and scale."""


class _PowerSlab(Slab):
    """A slab whose density is proportional to exp(-|Z|**power / power) on one side or both.

    The derivatives of a marginal density are then posterior moments of |Z|**power, so they are
    analytic under every likelihood.
    """

    power: ClassVar[int]

    @abstractmethod
    def _build_sides(self, scale: Floats) -> list[Component]:
        """Build one component, or two equally weighted halves, with a member for each scale."""

    @abstractmethod
    def _compute_power_moments(self, mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
        """Return the first two moments of |Z|**power, from the posterior mean and variance of Z."""

    def compute_log_marginals(self, log_scales: Floats) -> Floats:
        sides = self._build_sides(np.exp(log_scales)[:, None])
        log_marginals = compute_log_likelihood_matrix(self.rows, *sides)
        if len(sides) == 1:
            return log_marginals
        return np.logaddexp(
            log_marginals[: len(log_scales)], log_marginals[len(log_scales) :]
        ) - np.log(2)

    def compute_derivatives(self, log_scale: float) -> tuple[Floats, Floats, Floats]:
        scale = np.exp(log_scale)
        # Each side is a separate component, so that no posterior member straddles the mode.
        sides = self._build_sides(np.full((1, 1), scale))
        prior = MixtureBatch(
            [WeightedComponent(np.full((1, 1), 1 / len(sides)), side) for side in sides]
        )
        log_marginals, first_moment, second_moment = np.zeros((3, len(self.rows)))
        for indices, posterior, values in iterate_exact_posteriors(
            self.rows, prior, MOMENT_LOG_CUTOFF
        ):
            log_marginals[indices] = values
            for weights, component in posterior.parts:
                mean, variance = component.compute_moments()
                moments = self._compute_power_moments(
                    (mean - self.mode) / scale, variance / scale**2
                )
                first_moment[indices] += (weights * moments[0]).sum(axis=0)
                second_moment[indices] += (weights * moments[1]).sum(axis=0)
        return (
            log_marginals,
            first_moment - 1,
            second_moment - first_moment * (first_moment + self.power),
        )


class NormalSlab(_PowerSlab):
    """The slab mode + scale * Z with Z standard normal.

    Parameters
    ----------
    rows : Data
        Compressed rows.
    mode : float
        The location of the slab.

    Examples
    --------
    >>> import priorfit as pf
    >>> slab = NormalSlab(pf.Normal([3.0], se=1), 0.0)
    >>> print(slab.build_prior(0.0, 2.0))
    Normal(mean=0, sd=2)
    """

    power = 2

    def _build_sides(self, scale: Floats) -> list[Component]:
        return [Normals(np.full(scale.shape, self.mode), scale)]

    def compute_derivatives(self, log_scale: float) -> tuple[Floats, Floats, Floats]:
        if self.rows.name != "normal":
            return super().compute_derivatives(log_scale)
        # This closed form avoids building a posterior, which is most of the cost of a small fit.
        noise_variance, prior_variance = self.rows.width() ** 2, np.exp(2 * log_scale)
        marginal_variance = noise_variance + prior_variance
        credibility = prior_variance / marginal_variance
        squared_z = (self.rows.estimate() - self.mode) ** 2 / marginal_variance
        slope = credibility * (squared_z - 1)
        curvature = 2 * (slope - credibility * (slope + credibility * squared_z))
        return (np.log(noise_variance / marginal_variance) - squared_z) / 2, slope, curvature

    def _compute_power_moments(self, mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
        # The second moment is exact for a normal posterior. Otherwise it only affects step lengths.
        square = mean * mean
        first_moment = square + variance
        return first_moment, first_moment * first_moment + 2 * variance * (square + first_moment)

    def build_prior(self, mode: float, scale: float) -> priors.Prior:
        return priors.Normal(mode, scale)


class ExponentialSlab(_PowerSlab):
    """The slab mode + scale * Z with Z exponential with mean 1.

    Parameters
    ----------
    rows : Data
        Compressed rows.
    mode : float
        The location of the slab.

    Examples
    --------
    >>> import priorfit as pf
    >>> slab = ExponentialSlab(pf.Normal([3.0], se=1), 0.0)
    >>> print(slab.build_prior(0.0, 2.0))
    Exponential(loc=0, scale=2)
    """

    power = 1

    def _build_sides(self, scale: Floats) -> list[Component]:
        return [Exponentials(np.full(scale.shape, self.mode), scale)]

    def _compute_power_moments(self, mean: Floats, variance: Floats) -> tuple[Floats, Floats]:
        return np.abs(mean), mean * mean + variance

    def build_prior(self, mode: float, scale: float) -> priors.Prior:
        return Exponential(mode, scale)


class LaplaceSlab(ExponentialSlab):
    """The slab mode + scale * Z, where Z has density exp(-abs(z)) / 2.

    Parameters
    ----------
    rows : Data
        Compressed rows.
    mode : float
        The location of the slab.

    Examples
    --------
    >>> import priorfit as pf
    >>> slab = LaplaceSlab(pf.Normal([3.0], se=1), 0.0)
    >>> print(slab.build_prior(0.0, 2.0))
    Laplace(loc=0, scale=2)
    """

    def _build_sides(self, scale: Floats) -> list[Component]:
        return [*super()._build_sides(-scale), *super()._build_sides(scale)]

    def build_prior(self, mode: float, scale: float) -> priors.Prior:
        return priors.Laplace(mode, scale)


class HeavyTailedSlab(Slab):
    """Z is normal with a random sd, whose logarithm has a smooth density.

    The accuracy of the trapezoid rule in log(sd) does not depend on the offset of its nodes. So
    the normal components are fixed during a fit, and only their weights depend on the scale.
    """

    @staticmethod
    @abstractmethod
    def compute_log_sd_density(t: Floats) -> Floats:
        """Return the density of log(sd) at `t` and two derivatives, along a new first axis."""

    def compute_log_marginals(self, log_scales: Floats) -> Floats:
        nodes, likelihoods, row_maxima = self._likelihood_matrix
        weights = self._compute_node_weights(nodes, log_scales[:, None])[0]
        return np.log(weights @ likelihoods) + row_maxima

    def compute_derivatives(self, log_scale: float) -> tuple[Floats, Floats, Floats]:
        nodes, likelihoods, row_maxima = self._likelihood_matrix
        density, density_slope, density_curvature = (
            self._compute_node_weights(nodes, np.array(log_scale)) @ likelihoods
        )
        slope = -density_slope / density
        return np.log(density) + row_maxima, slope, density_curvature / density - slope**2

    def build_prior(self, mode: float, scale: float) -> priors.Prior:
        min_sd = _MIN_PRIOR_SD_RATIO * min(scale, self.se)
        nodes = self._build_nodes(
            min_sd,
            max(_MAX_PRIOR_SD_RATIO * max(scale, self.se), _DATA_SD_MARGIN * self._data_range),
        )
        weights = self._compute_node_weights(nodes, np.log(scale))[0]
        return priors.Members("normals", [np.full(len(nodes), mode), np.exp(nodes)], weights)

    @property
    def _data_range(self) -> float:
        return self.max_distance + float(self.rows.width().max())

    @cached_property
    def _likelihood_matrix(self) -> tuple[Floats, Floats, Floats]:
        nodes = self._build_nodes(
            _MIN_FIT_SD_RATIO * float(self.rows.width().min()), _DATA_SD_MARGIN * self._data_range
        )
        sds = np.exp(nodes)[:, None]
        log_marginals = compute_log_likelihood_matrix(
            self.rows, Normals(np.full(sds.shape, self.mode), sds)
        )
        row_maxima = compute_row_maxima(log_marginals)
        return nodes, exponentiate_differences(log_marginals, row_maxima), row_maxima

    def _build_nodes(self, min_sd: float, max_sd: float) -> Floats:
        min_index, max_index = np.log(np.array([min_sd, max_sd]) / self.se) / _NODE_SPACING
        return np.log(self.se) + _NODE_SPACING * np.arange(
            np.floor(min_index), np.ceil(max_index) + 1
        )

    def _compute_node_weights(self, nodes: Floats, log_scale: Floats) -> Floats:
        steps = np.arange(-_TAIL_NODE_COUNT, len(nodes) + _TAIL_NODE_COUNT)
        terms = self.compute_log_sd_density(nodes[0] + _NODE_SPACING * steps - log_scale)
        starts = np.append(0, _TAIL_NODE_COUNT + np.arange(1, len(nodes)))
        return _NODE_SPACING * np.add.reduceat(terms, starts, axis=-1)


class HorseshoeSlab(HeavyTailedSlab):
    """The slab mode + scale * Z, where Z is normal with a standard half-Cauchy sd.

    Parameters
    ----------
    rows : Data
        Compressed rows.
    mode : float
        The location of the slab.

    Examples
    --------
    >>> import priorfit as pf
    >>> slab = HorseshoeSlab(pf.Normal([3.0], se=1), 0.0)
    >>> slab.compute_log_marginals(np.zeros(2)).shape
    (2, 1)
    """

    @staticmethod
    def compute_log_sd_density(t: Floats) -> Floats:
        slope = -np.tanh(t)
        return np.array([np.ones_like(t), slope, 2 * slope**2 - 1]) / (np.pi * np.cosh(t))


class QuasiCauchySlab(HeavyTailedSlab):
    """The slab mode + scale * Z, where Z is N(0, 1 / b - 1) with b ~ Beta(1/2, 1).

    Parameters
    ----------
    rows : Data
        Compressed rows.
    mode : float
        The location of the slab.

    Examples
    --------
    >>> import priorfit as pf
    >>> slab = QuasiCauchySlab(pf.Normal([3.0], se=1), 0.0)
    >>> slab.compute_log_marginals(np.zeros(2)).shape
    (2, 1)
    """

    @staticmethod
    def compute_log_sd_density(t: Floats) -> Floats:
        credibility, shrinkage = special.expit(2 * t), special.expit(-2 * t)
        slope = 2 - 3 * credibility
        factors = [np.ones_like(t), slope, slope**2 - 6 * credibility * shrinkage]
        return credibility * np.sqrt(shrinkage) * np.array(factors)
