"""The component distributions of the parametric candidates, and the mixtures that are tried.

A shape's parameters are standardised so that each has a standard normal hyperprior. Its methods
are vectorised over draws: they take an array of shape (draw_count, parameter_count).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.families.auto.grid import KernelGrid
from priorfit.numerics.arrays import Floats
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK

# The hyperprior of a component's sd is log-normal, with this median in units of the pilot's scale
# and this sd of the logarithm.
_MEDIAN_SCALE = 0.8
_LOG_SCALE_SD = 1.1
# The lower limit on a component's sd, in local cell lengths. The cell masses of a much narrower
# component would not respond to its location.
_MIN_SD_PER_CELL_LENGTH = 0.35
# The largest initial sd of a heavy-tailed component, in units of the pilot's scale.
_MAX_HEAVY_TAILED_INITIAL_SD = 4
# The largest hyperprior scale of a log or logit location.
_MAX_LINK_SCALE = 1.3
# Limits on the absolute values of standardised parameters, which prevent overflow.
_MAX_LOCATION_PARAMETER, _MAX_SCALE_PARAMETER, _MAX_SHAPE_PARAMETER = 30, 20, 5
# Bounds on a location's logarithm and logit, which keep theta strictly inside the support.
_LOG_BOUNDS, _LOGIT_BOUNDS = (-200, 200), (-150, 30)
# The step for the derivative of the stabilising transform, as a fraction of the distance to the
# nearer bound of the support.
_FINITE_DIFFERENCE_STEP = 1e-3
# Cell masses below this are damped. Differences of a cdf near 1 are rounding error, which would
# dominate finite-difference derivatives.
_NEGLIGIBLE_MASS = 1e-8
# The width over which each end of a uniform density is smoothed, as a fraction of its range. The
# likelihood then stays differentiable where an end crosses a cell edge.
_UNIFORM_SMOOTHING_WIDTH = 0.004


class Parameterisation:
    """The map between standard normal parameters and the locations and scales of components."""

    def __init__(self, grid: KernelGrid) -> None:
        self.grid, pilot = grid, grid.pilot
        self.lower, self.upper = pilot.data.support
        self._link = (
            IDENTITY_LINK
            if np.isinf(self.lower)
            else LOG_LINK
            if np.isinf(self.upper)
            else LOGIT_LINK
        )
        self.null = pilot.null
        centre = pilot.interior_centre
        self._link_origin, *neighbours = self._apply_link(
            pilot.convert_to_theta(centre + np.array([0, -0.1, 0.1]) * pilot.scale)
        )
        # This is 1.5 times the pilot's scale, transformed to the link scale.
        self._link_scale = 7.5 * (neighbours[1] - neighbours[0])
        if np.isfinite(self.lower):
            self._link_scale = min(self._link_scale, _MAX_LINK_SCALE)
        # An edge at a bound of the support is moved far out, so its cell gets the mass beyond it.
        offsets = np.select(
            [grid.edges <= pilot.support[0], grid.edges >= pilot.support[1]], [-1e9, 1e9]
        )
        self.edges, self.theta_edges = grid.edges + offsets, grid.theta_edges

    @cached_property
    def null_likelihoods(self) -> Floats:
        """Each row's likelihood under the atom at `null`, which many candidates include."""
        return self.grid.compute_atom_likelihoods(np.array([self.null], dtype=float))[0]

    def decode_location(self, parameter: Floats) -> Floats:
        """Return theta. Its hyperprior is heavy-tailed, so a distant cluster is not shrunk."""
        linked = self._link_origin + self._link_scale * np.sinh(
            np.clip(parameter, -_MAX_LOCATION_PARAMETER, _MAX_LOCATION_PARAMETER)
        )
        if self._link is IDENTITY_LINK:
            return linked
        bounds = _LOG_BOUNDS if self._link is LOG_LINK else _LOGIT_BOUNDS
        return self._link.inverse(np.clip(linked, *bounds))

    def encode_location(self, u: float) -> float:
        """Return the parameter for the stabilised location `u`, clipped to the interior."""
        bounds = self.grid.midpoints[[1, -2]] if np.isfinite(self.lower) else (-np.inf, np.inf)
        theta = self.grid.pilot.convert_to_theta(np.clip(u, *bounds))
        return float(np.arcsinh((self._apply_link(theta) - self._link_origin) / self._link_scale))

    def decode_scale(self, parameter: Floats, u: Floats) -> Floats:
        """Return the stabilised sd of a component at the stabilised location `u`."""
        sd = (
            _MEDIAN_SCALE
            * self.grid.pilot.scale
            * np.exp(
                _LOG_SCALE_SD * np.clip(parameter, -_MAX_SCALE_PARAMETER, _MAX_SCALE_PARAMETER)
            )
        )
        return np.hypot(
            sd, _MIN_SD_PER_CELL_LENGTH * np.interp(u, self.grid.midpoints, self.grid.lengths)
        )

    def encode_scale(self, sd: float) -> float:
        """Return the parameter for a stabilised `sd`."""
        return float(np.log(sd / (_MEDIAN_SCALE * self.grid.pilot.scale)) / _LOG_SCALE_SD)

    def compute_jacobian(self, theta: Floats) -> Floats:
        """Return the derivative of `theta` with respect to its stabilised value."""
        if np.isinf(self.lower):
            return np.ones(())
        step = _FINITE_DIFFERENCE_STEP * np.minimum(theta - self.lower, self.upper - theta)
        stabilise = self.grid.rows.stabilise
        return 2 * step / np.maximum(stabilise(theta + step) - stabilise(theta - step), 1e-300)

    def _apply_link(self, theta: Floats) -> Floats:
        """Map `theta` from its support to the real line."""
        if self._link is IDENTITY_LINK:
            return theta
        return self._link.forward(np.clip(theta, 1e-300, self.upper * (1 - 1e-15)))


@dataclass(frozen=True)
class Shape:
    """A parametric family of component distributions.

    Attributes
    ----------
    name : str
        The name in the summary of a fit.
    cdf : callable or None
        ``cdf(edges, location, sd, shape_parameter)``, up to an additive constant. None for an atom.
    has_location : bool
        Whether the location is a parameter. Otherwise it is the null.
    has_scale, has_shape_parameter : bool
        Whether the sd is a parameter, and whether there is a third parameter.
    is_stabilised : bool
        Whether `cdf` takes stabilised values instead of theta.
    is_heavy_tailed : bool
        Whether the initial sd is limited, since a sample sd overestimates the scale.
    """

    name: str
    cdf: Callable[..., Floats] | None = None
    has_location: bool = True
    has_scale: bool = True
    has_shape_parameter: bool = False
    is_stabilised: bool = False
    is_heavy_tailed: bool = False

    @property
    def parameter_count(self) -> int:
        """The number of parameters."""
        return (
            self.has_location + (self.has_scale and self.cdf is not None) + self.has_shape_parameter
        )

    def match_moments(self, mapping: Parameterisation, mean: float, sd: float) -> list[float]:
        """Return initial parameters for a cluster with this stabilised `mean` and `sd`."""
        if not self.has_location and self.cdf is not None:
            sd = float(np.hypot(sd, mean - mapping.grid.rows.stabilise(np.array(mapping.null))))
        if self.is_heavy_tailed:
            sd = min(sd, _MAX_HEAVY_TAILED_INITIAL_SD * mapping.grid.pilot.scale)
        location = [mapping.encode_location(mean)] * self.has_location
        return [*location, mapping.encode_scale(sd), 0.0][: self.parameter_count]

    def compute_locations(self, mapping: Parameterisation, parameters: Floats) -> Floats:
        """Return the location for each draw of `parameters`, on the scale of theta."""
        if self.has_location:
            return mapping.decode_location(parameters[:, 0])
        return np.full(len(parameters), mapping.null)

    def compute_cell_masses(self, mapping: Parameterisation, parameters: Floats) -> Floats:
        """Return masses of shape (draw_count, cell_count). Mass outside the grid is dropped."""
        assert self.cdf is not None
        theta = self.compute_locations(mapping, parameters)[:, None]
        u = mapping.grid.rows.stabilise(theta)
        sd = (
            mapping.decode_scale(parameters[:, [int(self.has_location)]], u)
            if self.has_scale
            else np.ones(())
        )
        shape_parameter = np.clip(parameters[:, -1:], -_MAX_SHAPE_PARAMETER, _MAX_SHAPE_PARAMETER)
        cdf = (
            self.cdf(mapping.edges, u, sd, shape_parameter)
            if self.is_stabilised
            else self.cdf(
                mapping.theta_edges, theta, sd * mapping.compute_jacobian(theta), shape_parameter
            )
        )
        masses = np.maximum(np.diff(cdf), 0)
        return masses**3 / (masses**2 + _NEGLIGIBLE_MASS**2)


def _compute_normal_cdf(t: Floats, mean: Floats, sd: Floats, _: Floats) -> Floats:
    return special.ndtr((t - mean) / sd)


def _compute_student_cdf(t: Floats, mean: Floats, sd: Floats, shape_parameter: Floats) -> Floats:
    # This is the midpoint rule in arcsinh(z), as the exact cdf is ten times slower. Its total has
    # an error of a few per cent at the smallest sd, which normalisation removes.
    df = 4 * np.exp(0.7 * shape_parameter)
    edges = np.arcsinh((t - mean) / sd)
    midpoints = (edges[:, 1:] + edges[:, :-1]) / 2
    masses = (
        np.diff(edges) * np.cosh(midpoints) * (1 + np.sinh(midpoints) ** 2 / df) ** (-(df + 1) / 2)
    )
    tail_mass = special.stdtr(df, np.sinh(edges[:, [0, -1]]) * [1, -1]).sum(axis=1, keepdims=True)
    cdf = np.zeros_like(edges)
    np.cumsum(masses, axis=1, out=cdf[:, 1:])
    return cdf * ((1 - tail_mass) / (cdf[:, -1:] + 1e-300))


def _compute_laplace_cdf(t: Floats, mean: Floats, sd: Floats, _: Floats) -> Floats:
    z = (t - mean) * (np.sqrt(2) / sd)
    return 0.5 - 0.5 * np.sign(z) * np.expm1(-np.abs(z))


def _compute_softplus(z: Floats) -> Floats:
    """Return max(z, 0), smoothed over `_UNIFORM_SMOOTHING_WIDTH`."""
    return _UNIFORM_SMOOTHING_WIDTH * np.logaddexp(0, z / _UNIFORM_SMOOTHING_WIDTH)


def _compute_uniform_cdf(t: Floats, mean: Floats, sd: Floats, _: Floats) -> Floats:
    z = np.clip((t - mean) / (np.sqrt(12) * sd) + 0.5, -9, 9)
    return _compute_softplus(z) - _compute_softplus(z - 1)


def _compute_uniform_from_zero_cdf(t: Floats, mean: Floats, *_: Floats) -> Floats:
    z = np.clip(t / (2 * mean), 0, 9)
    return z - _compute_softplus(z - 1)


def _build_skewed_cdf(sign: int) -> Callable[..., Floats]:
    """Return the cdf of a shifted gamma distribution whose skewness has this `sign`."""

    def compute_cdf(t: Floats, mean: Floats, sd: Floats, shape_parameter: Floats) -> Floats:
        shape = 3 * np.exp(shape_parameter)
        z = shape + sign * (t - mean) * (np.sqrt(shape) / sd)
        return sign * special.gammainc(shape, np.maximum(z, 0))

    return compute_cdf


def _build_one_sided_cdf(sign: int) -> Callable[..., Floats]:
    """Return the cdf of an exponential distribution on the side of the origin with this `sign`."""

    def compute_cdf(t: Floats, origin: Floats, sd: Floats, _: Floats) -> Floats:
        return -sign * np.expm1(-np.maximum(sign * (t - origin) * (np.sqrt(2) / sd), 0))

    return compute_cdf


def _compute_exponential_cdf(t: Floats, mean: Floats, *_: Floats) -> Floats:
    return -np.expm1(-np.maximum(t, 0) / mean)


def _compute_gamma_cdf(t: Floats, mean: Floats, sd: Floats, _: Floats) -> Floats:
    return special.gammainc((mean / sd) ** 2, np.maximum(t, 0) * (mean / sd**2))


def _compute_inverse_gamma_cdf(t: Floats, mean: Floats, sd: Floats, _: Floats) -> Floats:
    shape = (mean / sd) ** 2
    return special.gammaincc(shape, shape * mean / np.maximum(t, 1e-200))


def _compute_log_normal_cdf(t: Floats, median: Floats, sd: Floats, _: Floats) -> Floats:
    return special.ndtr(np.log(np.maximum(t / median, 1e-300)) * (median / sd))


def _compute_truncated_normal_cdf(t: Floats, mode: Floats, sd: Floats, _: Floats) -> Floats:
    return special.ndtr((np.maximum(t, 0) - mode) / sd) / special.ndtr(mode / sd)


def _compute_beta_cdf(t: Floats, mean: Floats, sd: Floats, _: Floats) -> Floats:
    concentration = mean * (1 - mean) / sd**2
    return special.betainc(mean * concentration, (1 - mean) * concentration, np.clip(t, 0, 1))


def _compute_logit_normal_cdf(t: Floats, median: Floats, sd: Floats, _: Floats) -> Floats:
    log_odds_ratios = special.logit(np.clip(t, 0, 1)) - special.logit(median)
    return special.ndtr(log_odds_ratios * (median * (1 - median) / sd))


NULL_ATOM = Shape("zero", has_location=False)
_ATOM = Shape("point")
_NORMAL = Shape("normal", _compute_normal_cdf, is_stabilised=True)
_STUDENT = Shape(
    "t", _compute_student_cdf, has_shape_parameter=True, is_stabilised=True, is_heavy_tailed=True
)
_LAPLACE = Shape("Laplace", _compute_laplace_cdf)
_UNIFORM = Shape("uniform", _compute_uniform_cdf)
_RIGHT_SKEWED = Shape("right-skewed", _build_skewed_cdf(1), has_shape_parameter=True)
_LEFT_SKEWED = Shape("left-skewed", _build_skewed_cdf(-1), has_shape_parameter=True)
_CENTRED_NORMAL = Shape("centred normal", _compute_normal_cdf, has_location=False)
_CENTRED_STUDENT = Shape(
    "centred t",
    _compute_student_cdf,
    has_location=False,
    has_shape_parameter=True,
    is_heavy_tailed=True,
)
_CENTRED_LAPLACE = Shape("centred Laplace", _compute_laplace_cdf, has_location=False)
_POSITIVE_EXPONENTIAL = Shape("positive exponential", _build_one_sided_cdf(1), has_location=False)
_NEGATIVE_EXPONENTIAL = Shape("negative exponential", _build_one_sided_cdf(-1), has_location=False)
_EXPONENTIAL = Shape("exponential", _compute_exponential_cdf, has_scale=False)
_UNIFORM_FROM_ZERO = Shape("uniform from 0", _compute_uniform_from_zero_cdf, has_scale=False)
_GAMMA = Shape("gamma", _compute_gamma_cdf)
_INVERSE_GAMMA = Shape("inverse gamma", _compute_inverse_gamma_cdf)
_LOG_NORMAL = Shape("log-normal", _compute_log_normal_cdf)
_TRUNCATED_NORMAL = Shape("truncated normal", _compute_truncated_normal_cdf)
_BETA = Shape("beta", _compute_beta_cdf)
_LOGIT_NORMAL = Shape("logit-normal", _compute_logit_normal_cdf)

#: The components of one parametric candidate. An atom at the null comes first.
MixtureSpec = tuple[Shape, ...]

# Each table maps a candidate to its log prior weight. Simple candidates are favoured over the many
# similar ones, by amounts that were tuned on the benchmark's tuning priors.
EFFECT_SPECS: dict[MixtureSpec, float] = {
    (NULL_ATOM,): 0,
    (_ATOM,): 0,
    (_ATOM,) * 2: 1.5,
    (_ATOM,) * 3: 0,
    (_ATOM,) * 4: -0.5,
    (_NORMAL,): 1.5,
    (_NORMAL,) * 2: -0.5,
    (_NORMAL,) * 3: 0.5,
    (_NORMAL,) * 4: 0,
    (_STUDENT,): -0.5,
    (_LAPLACE,): -1,
    (_UNIFORM,): 1.5,
    (_RIGHT_SKEWED,): 0.5,
    (_LEFT_SKEWED,): 0.5,
    (_CENTRED_NORMAL,): 0.5,
    (_CENTRED_STUDENT,): -0.5,
    (_CENTRED_LAPLACE,): 0.5,
    (NULL_ATOM, _ATOM): 1.5,
    (NULL_ATOM, _ATOM, _ATOM): 0,
    (NULL_ATOM, _NORMAL): -1,
    (NULL_ATOM, _NORMAL, _NORMAL): -2,
    (NULL_ATOM, _CENTRED_NORMAL): 1,
    (NULL_ATOM, _CENTRED_STUDENT): 0,
    (NULL_ATOM, _CENTRED_LAPLACE): 0.5,
    (NULL_ATOM, _POSITIVE_EXPONENTIAL): 0.5,
    (NULL_ATOM, _NEGATIVE_EXPONENTIAL): 0.5,
}
_NON_NEGATIVE_SPECS: dict[MixtureSpec, float] = {
    **{(_ATOM,) * count: 0.5 * (count == 2) for count in (1, 2, 3, 4)},
    **{(_NORMAL,) * count: 0.5 * (count == 2) for count in (1, 2, 3, 4)},
    (NULL_ATOM,): 0,
    (_UNIFORM,): 1,
    (_UNIFORM_FROM_ZERO,): 1,
    (NULL_ATOM, _ATOM): 0.5,
    (NULL_ATOM, _ATOM, _ATOM): -0.5,
    (NULL_ATOM, _NORMAL): 0,
    (NULL_ATOM, _NORMAL, _NORMAL): -2,
}
_RATE_SPECS: dict[MixtureSpec, float] = {
    **_NON_NEGATIVE_SPECS,
    (_EXPONENTIAL,): 3,
    (_GAMMA,): 2.5,
    (_LOG_NORMAL,): 0.5,
    (_INVERSE_GAMMA,): 0.5,
    (_TRUNCATED_NORMAL,): -1,
    (_GAMMA, _GAMMA): 0,
    (NULL_ATOM, _GAMMA): 2.5,
    (NULL_ATOM, _EXPONENTIAL): 0,
}
_PROBABILITY_SPECS: dict[MixtureSpec, float] = {
    **_NON_NEGATIVE_SPECS,
    (_BETA,): 2.5,
    (_LOGIT_NORMAL,): 0.5,
    (_BETA, _BETA): 0,
    (NULL_ATOM, _BETA): 2,
}


def get_mixture_specs(lower: float, upper: float) -> dict[MixtureSpec, float]:
    """Return the candidates for the support [lower, upper], with their log prior weights."""
    if np.isinf(lower):
        return EFFECT_SPECS
    return _RATE_SPECS if np.isinf(upper) else _PROBABILITY_SPECS
