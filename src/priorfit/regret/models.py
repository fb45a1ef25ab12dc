"""The normal and Poisson observation models, and quadrature over y under any prior."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import Data, Normal, Poisson
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.numerics.quadrature import (
    LEGENDRE_ORDER,
    LEGENDRE_WEIGHTS,
    compute_panel_nodes,
    estimate_interpolation_error,
    subdivide_panels,
)
from priorfit.posteriors.arguments import validate_data_and_prior
from priorfit.posteriors.bayes_rule import MOMENT_LOG_CUTOFF, iterate_exact_posteriors
from priorfit.priors import Prior

# Prior mass, and second moment, that quadrature may omit. It is below double-precision rounding.
_DEFAULT_TAIL_MASS = 1e-20
# Geometric grid of distances from the prior's median, with four points per doubling. Beyond the
# last one, a float is too coarse for quadrature within one standard error.
_TAIL_DISTANCES = 2.0 ** np.arange(-2, 43.1, 0.25)
# A prior with more mass than this beyond the last tail distance is rejected.
_MAX_OMITTED_MASS = 1e-6
# Panel edges around each prior component's mean, in its standard deviations.
_COMPONENT_Z_SCORES = np.array([0, 1, -1, 3, -3, 9, -9, 27, -27])
# Panel edges around each breakpoint, in units of two standard errors, to cover its likelihood.
_EDGE_OFFSETS = (-6, -4, -2, -1, 0, 1, 2, 4, 6)
# A panel is bisected while its error estimate exceeds this fraction of the integral.
_PANEL_TOLERANCE = 1e-9
# Bisections per panel, which bounds the cost when the tolerance cannot be met.
_MAX_BISECTIONS = 12
# Largest count that is summed term by term. A longer sum is replaced by an integral.
_MAX_SUMMED_COUNT = 8192
# Centre and standard deviation, in counts, of the Gaussian blend from the sum to the integral.
# The blend is smooth on the scale of one count, so it adds no discretisation error.
_BLEND_CENTRE, _BLEND_SCALE = 256, 4
# Panel edges across the blend, in units of _BLEND_SCALE. The blend is complete at both ends.
_BLEND_Z_SCORES = np.arange(-10.0, 11, 2)


class OracleValues(NamedTuple):
    """The marginal density, and the posterior mean and variance of theta, at each y."""

    density: Floats
    posterior_mean: Floats
    posterior_variance: Floats


class MarginalQuadrature(NamedTuple):
    """Quadrature nodes with the posterior moments at each. E[g(y)] is `mass @ g(y)`."""

    y: Floats
    mass: Floats
    posterior_mean: Floats
    posterior_variance: Floats


class ObservationModel(ABC):
    """The distribution of one observation y given theta. `get_model` returns the instances."""

    name: ClassVar[str]
    likelihood: ClassVar[type[Data]]

    @abstractmethod
    def build_data(self, y: Floats, weights: Floats | None = None) -> Data:
        """Wrap observations in a data object, without validating them."""

    @abstractmethod
    def draw_observations(self, theta: Floats, rng: np.random.Generator) -> Floats:
        """Draw one observation for each theta."""

    def __reduce__(self) -> tuple[object, tuple[str]]:
        # Models are compared by identity, so unpickling must return the singleton.
        return get_model, (self.name,)

    def validate_prior(self, prior: Prior) -> Prior:
        """Return `prior`, or raise InputError if it is not a prior on this model's theta."""
        validate_data_and_prior(self.build_data(np.zeros(1)), prior)
        return prior

    def evaluate_oracle(self, prior: Prior, y: Floats) -> OracleValues:
        """Compute the marginal density and posterior moments at each y, without interpolation."""
        data, values = self.build_data(y), np.empty((3, len(y)))
        for rows, posterior, log_mean in iterate_exact_posteriors(
            data, prior.batch, MOMENT_LOG_CUTOFF
        ):
            mean, sd = posterior.compute_moments()
            values[0, rows] = np.exp(log_mean + data.take(rows).log_peak())
            values[1, rows], values[2, rows] = mean, sd**2
        return OracleValues(*values)

    def build_marginal(self, prior: Prior, breaks: ArrayLike = ()) -> MarginalQuadrature:
        """Build a quadrature rule for the marginal distribution of y under `prior`.

        >>> import priorfit as pf
        >>> marginal = get_model("normal").build_marginal(pf.priors.Normal(0, 2))
        >>> round(float(marginal.mass @ marginal.y**2), 10)
        5.0
        >>> round(float(marginal.mass @ marginal.posterior_variance), 10)
        0.8
        """
        y, weights = self.build_nodes(prior, breaks=breaks)
        density, mean, variance = self.evaluate_oracle(prior, y)
        return MarginalQuadrature(y, weights * density, mean, variance)

    def find_range(self, prior: Prior, tail_mass: float) -> tuple[float, float]:
        """Find an interval that contains y except with a probability of about `tail_mass`."""
        median, support = self.validate_prior(prior).median(), prior.support()
        theta_limits = []
        for sign, compute_tail in ((-1, prior.cdf), (1, prior.sf)):
            tail_moments = compute_tail(median + sign * _TAIL_DISTANCES) * (1 + _TAIL_DISTANCES**2)
            grid_index = np.flatnonzero(tail_moments > tail_mass).max(initial=-1) + 1
            distance = _TAIL_DISTANCES[min(grid_index, len(_TAIL_DISTANCES) - 1)]
            theta_limits.append(np.clip(median + sign * distance, *support))
        margin = np.sqrt(-2 * np.log(tail_mass)) + 1
        limits = self.likelihood.stabilise(np.array(theta_limits)) + np.array([-margin, margin])
        min_limit = self.build_data(np.zeros(1)).get_stabilised_support()[0]
        lower, upper = self.likelihood.unstabilise(np.maximum(limits, min_limit))
        return float(lower), float(upper)

    def build_nodes(
        self, *priors: Prior, tail_mass: float = _DEFAULT_TAIL_MASS, breaks: ArrayLike = ()
    ) -> tuple[Floats, Floats]:
        """Build increasing quadrature nodes y and their weights.

        `weights @ g(y)` is the integral (for counts, the sum) of g, where g is the marginal
        density under any of `priors` times a function that is smooth between `breaks`.

        Counts are consecutive integers of weight 1, unless they exceed `_MAX_SUMMED_COUNT`. Then
        some nodes are fractional, and the gamma function defines the likelihood there.
        """
        return self._build_panels(priors, *self._find_joint_range(priors, tail_mass), breaks)

    def _find_joint_range(self, priors: tuple[Prior, ...], tail_mass: float) -> tuple[float, float]:
        ranges = [self.find_range(prior, tail_mass) for prior in priors]
        for prior in priors:
            lower, upper = prior.median() + _TAIL_DISTANCES[-1] * np.array([-1, 1])
            if prior.cdf(lower) + prior.sf(upper) > _MAX_OMITTED_MASS:
                raise InputError(
                    f"prior has more than {_MAX_OMITTED_MASS:g} of its mass outside the quadrature "
                    f"range, which is {_TAIL_DISTANCES[-1]:.1g} from its median: {prior}"
                )
        return min(lower for lower, _ in ranges), max(upper for _, upper in ranges)

    def _build_panels(
        self, priors: tuple[Prior, ...], lower: float, upper: float, breaks: ArrayLike
    ) -> tuple[Floats, Floats]:
        """Bisect Gauss-Legendre panels until densities and posterior variances are resolved."""
        breakpoints = self.likelihood.stabilise(
            np.clip(np.concatenate([_find_breakpoints(prior) for prior in priors]), lower, upper)
        )
        # On the stabilised scale no feature is narrower than one standard error, so nearby
        # breakpoints can be merged.
        breakpoints = np.unique(np.round(breakpoints / 2))[:, None] + _EDGE_OFFSETS
        edges = np.append(self.likelihood.unstabilise(2 * breakpoints.ravel()), [lower, upper])
        edges = np.unique(np.clip(np.append(edges, breaks), lower, upper))
        starts, ends = edges[:-1], edges[1:]
        accepted_panels, integrals = [], None
        for bisection_count in range(_MAX_BISECTIONS + 1):
            y = compute_panel_nodes(starts, ends)
            oracles = [self.evaluate_oracle(prior, y.ravel()) for prior in priors]
            integrands = np.array(
                [[density, density * variance] for density, _, variance in oracles]
            )
            integrands = integrands.reshape(-1, LEGENDRE_ORDER, len(starts)) * (ends - starts)
            if integrals is None:
                integrals = (LEGENDRE_WEIGHTS @ integrands).sum(
                    axis=1, keepdims=True
                ) + _DEFAULT_TAIL_MASS
            errors = (
                np.array([estimate_interpolation_error(integrand) for integrand in integrands])
                / integrals
            )
            is_unresolved = errors.max(axis=0) > _PANEL_TOLERANCE
            is_unresolved &= bisection_count < _MAX_BISECTIONS
            accepted_panels.append(np.array([starts, ends])[:, ~is_unresolved])
            if not is_unresolved.any():
                break
            _, starts, ends = subdivide_panels(starts[is_unresolved], ends[is_unresolved], 2)
        starts, ends = np.sort(np.concatenate(accepted_panels, axis=1))
        return compute_panel_nodes(starts, ends).T.ravel(), np.outer(
            ends - starts, LEGENDRE_WEIGHTS
        ).ravel()


class NormalModel(ObservationModel):
    """The model y ~ N(theta, 1)."""

    name, likelihood = "normal", Normal

    def build_data(self, y: Floats, weights: Floats | None = None) -> Normal:
        return Normal.from_validated_columns(weights, x=y, se=np.ones(()))

    def draw_observations(self, theta: Floats, rng: np.random.Generator) -> Floats:
        return theta + rng.standard_normal(theta.shape)


class PoissonModel(ObservationModel):
    """The model y ~ Poisson(theta)."""

    name, likelihood = "poisson", Poisson

    def build_data(self, y: Floats, weights: Floats | None = None) -> Poisson:
        return Poisson.from_validated_columns(weights, counts=y, exposure=np.ones(()))

    def draw_observations(self, theta: Floats, rng: np.random.Generator) -> Floats:
        return rng.poisson(theta).astype(float)

    def build_nodes(
        self, *priors: Prior, tail_mass: float = _DEFAULT_TAIL_MASS, breaks: ArrayLike = ()
    ) -> tuple[Floats, Floats]:
        upper = self._find_joint_range(priors, tail_mass)[1]
        if upper <= _MAX_SUMMED_COUNT:
            counts = np.arange(np.ceil(upper) + 1)
            return counts, np.ones(len(counts))
        # The sum of a smooth term equals its integral, if a smooth partition of unity joins them.
        blend_edges = _BLEND_CENTRE + _BLEND_SCALE * _BLEND_Z_SCORES
        counts = np.arange(blend_edges[-1])
        tail_nodes, tail_weights = self._build_panels(
            priors, blend_edges[0], upper, np.append(blend_edges, breaks)
        )
        y = np.append(counts, tail_nodes)
        weights = np.append(
            special.ndtr((_BLEND_CENTRE - counts) / _BLEND_SCALE),
            tail_weights * special.ndtr((tail_nodes - _BLEND_CENTRE) / _BLEND_SCALE),
        )
        order = np.argsort(y)
        return y[order], weights[order]


NORMAL, POISSON = NormalModel(), PoissonModel()
_MODELS: dict[str, ObservationModel] = {"normal": NORMAL, "poisson": POISSON}


def get_model(model: str | ObservationModel) -> ObservationModel:
    """Return the model "normal", y ~ N(theta, 1), or "poisson", y ~ Poisson(theta).

    >>> import priorfit as pf
    >>> get_model("poisson").evaluate_oracle(pf.priors.Gamma(1, 1), np.arange(3.0)).posterior_mean
    array([0.5, 1. , 1.5])
    """
    if isinstance(model, ObservationModel):
        return model
    if not isinstance(model, str) or model.lower() not in _MODELS:
        raise InputError(f"model must be 'normal' or 'poisson', but it is {model!r}")
    return _MODELS[model.lower()]


def _find_breakpoints(prior: Prior) -> Floats:
    """Find each component's support limits and bulk, and a geometric grid for the tails."""
    point_sets = [prior.median() + np.outer([-1, 1], _TAIL_DISTANCES[::4])]
    for _, component in prior.batch.parts:
        mean, variance = component.compute_moments()
        with np.errstate(invalid="ignore"):
            point_sets += [*component.support(), mean + np.sqrt(variance) * _COMPONENT_Z_SCORES]
    breakpoints = np.concatenate([points.ravel() for points in point_sets])
    return breakpoints[np.isfinite(breakpoints)]
