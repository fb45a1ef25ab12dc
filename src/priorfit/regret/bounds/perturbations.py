"""Discretisation, truncation and perturbation of a prior, and their effects on the data.

Under the prior proportional to (1 + size * r) times a base prior, the marginal density of y is
proportional to (1 + size * K r) times the base marginal, and the Bayes rule changes by
size * K1 r / (1 + size * K r). `density_response` is K and `rule_response` is K1.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.errors import InputError
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.numerics.quadrature import LEGENDRE_WEIGHTS, compute_panel_nodes
from priorfit.posteriors.bayes_rule import apply_bayes_rule
from priorfit.priors import Discrete, Prior
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent
from priorfit.regret.models import ObservationModel, get_model
from priorfit.validation import validate_float_array, validate_integer, validate_number

#: Maps an array of values of theta to an array of the same shape.
ThetaFunction = Callable[[Floats], ArrayLike]

# Quantile levels of the panel edges. They are equally spaced in z, out to the limit of precision.
_QUANTILE_LEVELS = special.ndtr(np.arange(-8.25, 8.1, 0.25))
# Panel edges around each component's mean, in its standard deviations, to resolve narrow ones.
_COMPONENT_Z_SCORES = np.array([-8, -4, -2, 0, 2, 4, 8])
# Maximum panel width in standard errors. The 16 nodes of a panel resolve a likelihood over it.
_MAX_PANEL_WIDTH = 4.0
# Limit on the equally spaced panel edges, which bounds the number of atoms for a wide prior.
_MAX_UNIFORM_EDGES = 512
# Densities are clipped to this range, so that normalising a panel never gives NaN.
_DENSITY_RANGE = (1e-300, 1e300)


def discretise(prior: Prior, model: str | ObservationModel, breaks: ArrayLike = ()) -> Discrete:
    """Approximate `prior` by a discrete prior with numerically the same distribution of y.

    Atoms are retained. The continuous part becomes Gauss-Legendre panels between its quantiles
    from 1e-16 to 1 - 1e-15, each with its exact mass. Panels are at most four standard errors
    wide, unless that requires more than 512 of them.

    Parameters
    ----------
    prior : Prior
        Prior to approximate. A discrete prior is returned unchanged.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    breaks : array_like, optional
        Values of theta that must be panel edges.

    Returns
    -------
    Discrete
        The quadrature nodes and weights.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(discretise(pf.priors.Gamma(3, 2), "poisson").var(), 9)
    0.75
    """
    model = get_model(model)
    model.validate_prior(prior)
    if isinstance(prior, Discrete):
        return prior
    lower, upper = model.likelihood.stabilise(prior.quantile(_QUANTILE_LEVELS[[0, -1]]))
    edge_count = min(int((upper - lower) / _MAX_PANEL_WIDTH) + 2, _MAX_UNIFORM_EDGES)
    edges = model.likelihood.unstabilise(np.linspace(lower, upper, edge_count))
    return Discrete(
        *_discretise_mixture(prior.batch, np.append(edges, validate_float_array("breaks", breaks)))
    )


def perturb(
    prior: Prior, function: ThetaFunction, size: float, model: str | ObservationModel
) -> Discrete:
    """Build the prior proportional to ``1 + size * function(theta)`` times `prior`.

    Parameters
    ----------
    prior : Prior
        Base prior.
    function : callable
        Maps an array of theta to finite values of the same shape.
    size : float
        Multiplier of `function`.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    Discrete
        The perturbed prior, on the grid of `discretise`.

    Raises
    ------
    InputError
        If ``1 + size * function(theta)`` is negative at a grid point.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(perturb(pf.priors.Uniform(-1, 1), lambda theta: theta, 0.6, "normal").mean(), 9)
    0.2
    """
    base = discretise(prior, model)
    factors = 1 + validate_number("size", size) * _evaluate_function(function, base.atoms)
    if factors.min() < 0:
        raise InputError(
            "1 + size * function(theta) must not be negative, but it is "
            f"{factors.min():.4g} at theta = {base.atoms[factors.argmin()]:.4g}"
        )
    return Discrete(base.atoms, base.weights * factors)


def density_response(
    function: ThetaFunction, y: ArrayLike, prior: Prior, model: str | ObservationModel
) -> Floats:
    """Apply the operator K, which gives ``E[function(theta) | y]``.

    Parameters
    ----------
    function : callable
        Maps an array of theta to finite values of the same shape. Unless `prior` is discrete, it
        should be smooth on the scale of the posterior.
    y : float or array_like
        Observations.
    prior : Prior
        Base prior.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    ndarray
        The posterior expectation, in the shape of `y`.

    Examples
    --------
    >>> import priorfit as pf
    >>> density_response(lambda theta: theta, [0, 3], pf.priors.Gamma(1, 1), "poisson")
    array([0.5, 2. ])
    """
    return _integrate_posterior(function, y, prior, model, lambda atoms, weights: weights)


def rule_response(
    function: ThetaFunction, y: ArrayLike, prior: Prior, model: str | ObservationModel
) -> Floats:
    """Apply the operator K1, which gives ``Cov(theta, function(theta) | y)``.

    Parameters
    ----------
    function : callable
        Maps an array of theta to finite values of the same shape. Unless `prior` is discrete, it
        should be smooth on the scale of the posterior.
    y : float or array_like
        Observations.
    prior : Prior
        Base prior.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    ndarray
        The posterior covariance, in the shape of `y`.

    Examples
    --------
    >>> import priorfit as pf
    >>> rule_response(lambda theta: theta**2, [1, 2], pf.priors.Normal(0, 1), "normal")
    array([0.5, 1. ])
    """
    return _integrate_posterior(
        function, y, prior, model, lambda atoms, weights: weights * (atoms - weights @ atoms)
    )


def hellinger(prior_a: Prior, prior_b: Prior, model: str | ObservationModel) -> float:
    """Compute the squared Hellinger distance between the marginal distributions of two priors.

    Parameters
    ----------
    prior_a, prior_b : Prior
        Priors, under which y has the densities f_a and f_b.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    float
        The integral (for counts, the sum) of ``(sqrt(f_a) - sqrt(f_b))**2``. It has no factor 1/2,
        so it is from 0 to 2.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(hellinger(pf.priors.Discrete([0]), pf.priors.Discrete([2]), "normal"), 6)
    0.786939
    """
    model = get_model(model)
    y, weights = model.build_nodes(prior_a, prior_b)
    sqrt_a, sqrt_b = (
        np.sqrt(model.evaluate_oracle(prior, y).density) for prior in (prior_a, prior_b)
    )
    return min(float(weights @ (sqrt_a - sqrt_b) ** 2), 2.0)


def truncate(prior: Prior, radius: float, model: str | ObservationModel) -> Discrete:
    """Condition `prior` on ``abs(theta) <= radius``.

    Parameters
    ----------
    prior : Prior
        Prior to truncate. It must have mass within `radius`.
    radius : float
        Non-negative limit on the absolute value of theta.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).

    Returns
    -------
    Discrete
        The truncated prior, on the grid of `discretise`.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(truncate(pf.priors.Uniform(0, 4), 1, "poisson").mean(), 9)
    0.5
    """
    radius = _validate_non_negative("radius", radius)
    discretised = discretise(prior, model, breaks=[-radius, radius])
    is_inside = (np.abs(discretised.atoms) <= radius) & (discretised.weights > 0)
    if not is_inside.any():
        raise InputError(f"the discretised prior has no mass within radius = {radius:g} of 0")
    return Discrete(discretised.atoms[is_inside], discretised.weights[is_inside])


def regret_truncation_cost(n: int, radius: float, tail: float, fourth_moment: float) -> float:
    """Bound the reduction in minimax total regret from truncating a set of priors.

    The minimax regret of the original priors, minus this cost, is a lower bound for the priors
    supported within `radius`.

    Parameters
    ----------
    n : int
        Number of rows.
    radius : float
        Truncation radius.
    tail : float
        Upper bound, at most 1/2, on ``P(abs(theta) > radius)`` under every prior.
    fourth_moment : float
        Upper bound on ``E[theta**4]`` under every prior.

    Returns
    -------
    float
        ``6 n sqrt((fourth_moment + radius**4) n tail)``.

    Examples
    --------
    >>> round(regret_truncation_cost(100, radius=1, tail=1e-10, fourth_moment=3), 9)
    0.12
    """
    fourth_moment = _validate_non_negative("fourth_moment", fourth_moment)
    moment_sum = fourth_moment + _validate_non_negative("radius", radius) ** 4
    return 6 * validate_integer("n", n) ** 1.5 * math.sqrt(moment_sum * _validate_tail(tail))


def hellinger_truncation_cost(n: int, tail: float) -> float:
    """Bound the reduction in minimax Hellinger risk from truncating a set of priors.

    Parameters
    ----------
    n : int
        Number of rows.
    tail : float
        Upper bound, at most 1/2, on the mass that is removed from each prior.

    Returns
    -------
    float
        ``8 n sqrt(tail)``.

    Examples
    --------
    >>> round(hellinger_truncation_cost(100, tail=1e-10), 9)
    0.008
    """
    return 8 * validate_integer("n", n) * math.sqrt(_validate_tail(tail))


def _integrate_posterior(
    function: ThetaFunction,
    y: ArrayLike,
    prior: Prior,
    model: str | ObservationModel,
    transform_weights: Callable[[Floats, Floats], Floats],
) -> Floats:
    """Sum `function` over each discretised posterior, weighted by `transform_weights`."""
    model, y_array = get_model(model), validate_float_array("y", y)
    points, parts = y_array.ravel(), model.validate_prior(prior).batch.parts
    is_invalid = ~np.isfinite(points) | (points < model.likelihood.support[0])
    if is_invalid.any():
        raise InputError(f"y cannot be {points[is_invalid][0]} in the {model.name} model")
    integrals = np.empty(len(points))
    for index in range(len(points)):
        # A posterior without a closed form evaluates one argument per row, so its row must be
        # replicated. That needs a batch of at least two rows.
        posterior = apply_bayes_rule(
            model.build_data(points[[index, index]]), parts, has_many_cdf_calls=True
        )[0]
        atoms, weights = _discretise_mixture(posterior, np.zeros(0))
        integrals[index] = transform_weights(atoms, weights) @ _evaluate_function(function, atoms)
    return integrals.reshape(y_array.shape)[()]


def _discretise_mixture(mixture: MixtureBatch, breaks: Floats) -> tuple[Floats, Floats]:
    """Return atoms and weights that approximate `mixture`, whose rows must be identical."""
    quadrature_rules = []
    if mixture.atoms is not None:
        quadrature_rules.append(
            (mixture.atoms.component.support()[0][:, 0], mixture.atoms.weights[:, 0])
        )
    parts = mixture.drop_atoms().parts
    continuous_mass = sum(float(part.weights[:, 0].sum()) for part in parts)
    if continuous_mass > 0:
        continuous = MixtureBatch(
            [
                WeightedComponent(weights / continuous_mass, component)
                for weights, component in parts
            ]
        )
        atoms, weights = _discretise_density(continuous, breaks)
        quadrature_rules.append((atoms, continuous_mass * weights))
    atoms, weights = np.concatenate(quadrature_rules, axis=1)
    return atoms[weights > 0], weights[weights > 0]


def _discretise_density(mixture: MixtureBatch, breaks: Floats) -> tuple[Floats, Floats]:
    """Return Gauss-Legendre nodes, with weights scaled to the exact mass of each panel."""

    def replicate_row(values: Floats) -> MixtureBatch:
        return mixture.take(np.zeros(values.size, dtype=np.intp))

    quantiles = replicate_row(_QUANTILE_LEVELS).quantile(_QUANTILE_LEVELS)
    point_sets = [quantiles, breaks]
    for _, component in mixture.parts:
        mean, variance = component.compute_moments()
        with np.errstate(invalid="ignore"):
            point_sets += [
                *component.support(),
                mean[:, :1] + np.sqrt(variance[:, :1]) * _COMPONENT_Z_SCORES,
            ]
    edges = np.concatenate([points.ravel() for points in point_sets])
    edges = np.unique(edges[(edges >= quantiles[0]) & (edges <= quantiles[-1])])
    cdf, sf = replicate_row(edges).cdf(edges), replicate_row(edges).sf(edges)
    cdf[0] = sf[-1] = 0
    masses = np.maximum(np.where(cdf[1:] < 0.5, np.diff(cdf), -np.diff(sf)), 0)
    nodes = compute_panel_nodes(edges[:-1], edges[1:]).T
    chunks = [
        nodes.ravel()[block]
        for block in iterate_blocks(nodes.size, BLOCK_ENTRY_COUNT // mixture.member_count)
    ]
    densities = np.concatenate([replicate_row(chunk).pdf(chunk) for chunk in chunks])
    weights = np.clip(densities, *_DENSITY_RANGE).reshape(nodes.shape) * LEGENDRE_WEIGHTS
    return nodes.ravel(), (weights / weights.sum(axis=1, keepdims=True) * masses[:, None]).ravel()


def _evaluate_function(function: ThetaFunction, theta: Floats) -> Floats:
    """Return `function(theta)`, or raise InputError unless it is one finite number per theta."""
    if not callable(function):
        raise InputError(f"function must be callable, but it is {function!r}")
    values = validate_float_array("the function's values", function(theta))
    if values.shape not in ((), theta.shape) or not np.isfinite(values).all():
        raise InputError("function must return one finite number for each theta in an array")
    return np.broadcast_to(values, theta.shape)


def _validate_tail(tail: float) -> float:
    if _validate_non_negative("tail", tail) > 0.5:
        raise InputError(f"tail must be at most 1/2, but it is {tail!r}")
    return float(tail)


def _validate_non_negative(name: str, value: float) -> float:
    if validate_number(name, value) < 0:
        raise InputError(f"{name} must not be negative, but it is {value!r}")
    return float(value)
