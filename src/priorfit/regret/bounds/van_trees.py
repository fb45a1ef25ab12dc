"""The van Trees inequality (Bayesian Cramer-Rao bound) for a box of perturbed priors.

The prior is (1 + t @ r) times a base prior. Each t[j] has density proportional to
cos(pi t / (2 w[j]))**2 on [-w[j], w[j]], whose Fisher information is (pi / w[j])**2. Write
h = K r. The density of y is then (1 + t @ h) f0, and the Bayes rule is its value under the base
prior plus (t @ K1 r) / (1 + t @ h). Any estimate of a smooth function of t, from m observations,
has a mean squared error of at least D @ inv(J) @ D, where D is the function's mean gradient and

    J = m * integral of outer(h, h) E[1 / (1 + t @ h)] f0 + diag(pi / w)**2.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete
from priorfit.priors.base import Seed
from priorfit.regret.models import ObservationModel, get_model
from priorfit.validation import validate_choice, validate_float_array, validate_integer

RISK_NAMES = ("total", "accumulative", "hellinger")

# Rounding error that is allowed in the constraint largest_change <= 1.
_CONSTRAINT_TOLERANCE = 1e-12
# Ratio of consecutive sample sizes in the accumulative bound. Rounding up costs at most about 2%.
_SIZE_RATIO = 1.02
# Nodes with less probability than this contribute nothing at any sample size up to 1e18.
_MIN_NODE_MASS = 1e-26
# Double-exponential quadrature on (0, inf) for 1 / x = integral of exp(-u x) du: the step and
# grid of the transformed variable, then the nodes u and their weights.
_LAPLACE_STEP = 0.35
_LAPLACE_GRID = np.arange(-3.2, 11, _LAPLACE_STEP)
_LAPLACE_NODES = np.exp(_LAPLACE_GRID - np.exp(-_LAPLACE_GRID))
_LAPLACE_WEIGHTS = _LAPLACE_STEP * _LAPLACE_NODES * (1 + np.exp(-_LAPLACE_GRID))
# Below this argument the Langevin function uses its Taylor series, to avoid cancellation.
_LANGEVIN_SERIES_LIMIT = 0.02
# Arguments of the cumulant function are raised to this, to avoid 0 / 0.
_MIN_CUMULANT_ARGUMENT = 1e-100
# Adjacent nodes are processed in blocks of this size, skipping the directions whose response in
# the block is below _MIN_RESPONSE. Most directions are local, so few remain.
_NODES_PER_BLOCK, _MIN_RESPONSE = 32, 1e-12


@add_summary_display
class PriorBox:
    """The priors with weights ``(1 + directions @ t) * base.weights``, for abs(t) <= half_widths.

    ``len(box)`` is the number of directions.

    Parameters
    ----------
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    base : Discrete
        Base prior. It is discrete, so non-negativity can be checked at every possible theta.
    directions : array_like of shape (atom_count, direction_count)
        Perturbation functions at the atoms of `base`. Each column is centred under `base`.
    half_widths : array_like of shape (direction_count,)
        Non-negative limit on the absolute value of each coefficient.

    Attributes
    ----------
    largest_change : float
        The largest relative change of a weight: the maximum of ``abs(directions) @ half_widths``.

    Raises
    ------
    InputError
        If `largest_change` exceeds 1, so that a weight could be negative.

    Examples
    --------
    >>> import priorfit as pf
    >>> box = PriorBox("normal", pf.priors.Discrete([-1, 1]), [[-1], [1]], [0.5])
    >>> len(box), box.largest_change
    (1, 0.5)
    """

    def __init__(
        self,
        model: str | ObservationModel,
        base: Discrete,
        directions: ArrayLike,
        half_widths: ArrayLike,
    ) -> None:
        if not isinstance(base, Discrete):
            raise InputError(f"base must be a Discrete prior (see discretise), but it is {base!r}")
        self.model, self.base = get_model(model), base
        self.model.validate_prior(base)
        self.half_widths = np.array(validate_float_array("half_widths", half_widths), ndmin=1)
        if self.half_widths.ndim > 1 or not self.half_widths.size or self.half_widths.min() < 0:
            raise InputError(f"half_widths must list non-negative numbers, not {half_widths!r}")
        values, expected_shape = (
            validate_float_array("directions", directions),
            (len(base.atoms), len(self)),
        )
        if values.shape != expected_shape:
            raise InputError(
                f"directions must have shape {expected_shape}, a row for each atom and a column "
                f"for each half-width, but has shape {values.shape}"
            )
        if not (np.isfinite(values).all() and np.isfinite(self.half_widths).all()):
            raise InputError("directions and half_widths must be finite")
        self.directions = values - base.weights @ values
        self.largest_change = float((np.abs(self.directions) @ self.half_widths).max())
        if self.largest_change > 1 + _CONSTRAINT_TOLERANCE:
            raise InputError(
                "half_widths allow a negative prior weight: "
                f"divide them by {self.largest_change:.6g} or more"
            )

    def __len__(self) -> int:
        return len(self.half_widths)

    def prior(self, point: ArrayLike) -> Discrete:
        """Build the prior at one point of the box.

        Parameters
        ----------
        point : array_like of shape (direction_count,)
            Coefficients t, with ``abs(t) <= half_widths``.

        Returns
        -------
        Discrete
            The perturbed prior.

        Examples
        --------
        >>> import priorfit as pf
        >>> box = PriorBox("normal", pf.priors.Discrete([-1, 1]), [[-1], [1]], [0.5])
        >>> box.prior([0.5]).weights
        array([0.25, 0.75])
        """
        t = validate_float_array("point", point)
        if t.shape != self.half_widths.shape or not np.all(np.abs(t) <= self.half_widths):
            raise InputError(f"point must be {len(self)} numbers within half_widths, not {t}")
        return Discrete(self.base.atoms, np.maximum(1 + self.directions @ t, 0) * self.base.weights)

    def draw(self, rng: Seed = None) -> Discrete:
        """Draw a prior from the distribution over which the lower bounds hold on average.

        The coefficients are independent, with densities proportional to
        ``cos(pi t / (2 half_widths))**2``.

        Parameters
        ----------
        rng : int or numpy.random.Generator, optional
            Seed.

        Returns
        -------
        Discrete
            The perturbed prior.

        Examples
        --------
        >>> import priorfit as pf
        >>> box = PriorBox("normal", pf.priors.Discrete([-1, 1]), [[-1], [1]], [0.5])
        >>> abs(box.draw(rng=0).mean()) <= 0.5
        True
        """
        semicircle_draws = 2 * np.random.default_rng(rng).beta(1.5, 1.5, len(self)) - 1
        return self.prior(self.half_widths * (np.arcsin(semicircle_draws) / (np.pi / 2)))

    def lower_bound(self, n: int, risk: str = "total") -> float:
        """Compute the van Trees bound on any method's mean risk over the priors of `draw`.

        Parameters
        ----------
        n : int
            Number of rows.
        risk : {"total", "accumulative", "hellinger"}, default "total"
            Total regret, accumulative regret or Hellinger risk.

        Returns
        -------
        float
            The lower bound.

        Examples
        --------
        >>> import priorfit as pf
        >>> box = PriorBox("normal", pf.priors.Discrete([-1, 1]), [[-1], [1]], [0.5])
        >>> round(box.lower_bound(100), 2)
        0.28
        """
        terms = build_risk_terms(risk, validate_integer("n", n))
        with limit_blas_threads():
            return _compute_exact_bound(self._responses, self.half_widths, terms)

    @cached_property
    def _responses(self) -> "Responses":
        y, node_weights = self.model.build_nodes(self.base)
        responses = compute_atom_responses(
            self.model, self.base.atoms, self.base.weights, y, node_weights
        )
        return responses.combine_directions(self.directions)

    def __str__(self) -> str:
        return f"Box of {self.model.name} priors in {len(self)} directions around {self.base}"


class RiskTerms(NamedTuple):
    """A risk as a sum: `multiplicities[k]` losses, each after `sample_sizes[k]` observations.

    The loss is the individual regret, or if `is_hellinger` the squared Hellinger distance.
    """

    sample_sizes: Floats
    multiplicities: Floats
    is_hellinger: bool = False

    def coarsen_sizes(self, max_size_count: int) -> "RiskTerms":
        """Merge adjacent terms into at most `max_size_count`, each at its largest sample size."""
        term_count = len(self.sample_sizes)
        starts = np.arange(0, term_count, -(-term_count // max_size_count))
        last_indices = np.append(starts[1:], term_count) - 1
        multiplicities = np.add.reduceat(self.multiplicities, starts)
        return RiskTerms(self.sample_sizes[last_indices], multiplicities, self.is_hellinger)


def build_risk_terms(risk: str, n: int) -> RiskTerms:
    """Express the risk named `risk` on `n` rows as a sum of losses."""
    if validate_choice("risk", risk, *RISK_NAMES) == "total":
        # Each row is estimated from the other n - 1.
        return RiskTerms(np.array([n - 1.0]), np.array([float(n)]))
    if risk == "hellinger":
        return RiskTerms(np.array([float(n)]), np.ones(1), is_hellinger=True)
    # Row t is estimated from the t - 1 earlier rows. Each block of rows is assigned the sample
    # size of its last row, which can only lower the bound.
    block_count = int(np.log(n) / np.log(_SIZE_RATIO)) + 1
    block_ends = np.unique(np.minimum(np.ceil(_SIZE_RATIO ** np.arange(block_count + 1)), float(n)))
    return RiskTerms(block_ends - 1, np.diff(block_ends, prepend=0))


class Responses(NamedTuple):
    """The operators K and K1 at quadrature nodes y, whose probabilities are `mass`.

    `density` is K r, the relative change in the density of y, and `rule` is K1 r, the change in
    the Bayes rule. Each has one row per node and one column per direction r.
    """

    mass: Floats
    density: Floats
    rule: Floats

    def combine_directions(self, coefficients: Floats) -> "Responses":
        """Return the responses to one linear combination per column of `coefficients`."""
        return Responses(self.mass, self.density @ coefficients, self.rule @ coefficients)

    def select_directions(self, indices: Indices) -> "Responses":
        """Return the responses to the directions at `indices`."""
        return Responses(self.mass, self.density[:, indices], self.rule[:, indices])

    def scale_directions(self, factors: Floats) -> "Responses":
        """Return the responses to each direction times its factor."""
        return Responses(self.mass, self.density * factors, self.rule * factors)


def compute_atom_responses(
    model: ObservationModel, atoms: Floats, weights: Floats, y: Floats, node_weights: Floats
) -> Responses:
    """Compute the responses to the indicator function of each atom, at the nodes `y`."""
    data = model.build_data(y)
    joint_density = np.exp(data.log_ratio(atoms[:, None]) + data.log_peak()).T * weights
    density = joint_density.sum(axis=1)
    is_retained = density * node_weights > _MIN_NODE_MASS
    posterior = joint_density[is_retained] / density[is_retained, None]
    deviations = atoms - (posterior @ atoms)[:, None]
    return Responses((density * node_weights)[is_retained], posterior, posterior * deviations)


class BoundEvaluation(NamedTuple):
    """A bound, and its gradient with respect to the logarithms of the half-widths."""

    bound: float
    gradient: Floats


def compute_linearised_bound(
    responses: Responses, half_widths: Floats, terms: RiskTerms
) -> BoundEvaluation:
    """Approximate the bound by replacing 1 + t @ h with 1.

    The result is within a few percent but is not a valid bound, so it only guides the search.
    """
    mass, density, rule = responses.scale_directions(half_widths)
    information = (density.T * mass) @ density
    if terms.is_hellinger:
        return _compute_trace_bound(information, information / 4, terms)
    absolute_density = np.abs(density)
    inverse = _InverseInformation.decompose_matrix(information, terms)
    rotated_rule = rule @ inverse.eigenvectors
    node_bounds = mass * (rotated_rule**2 @ (terms.multiplicities @ inverse.eigenvalues))
    min_density_ratio = 1 - absolute_density.sum(axis=1)
    gradient = inverse.compute_gradient(
        (rotated_rule.T * (mass * min_density_ratio)) @ rotated_rule, terms
    )
    return BoundEvaluation(
        float(node_bounds @ min_density_ratio), gradient - node_bounds @ absolute_density
    )


def _compute_exact_bound(responses: Responses, half_widths: Floats, terms: RiskTerms) -> float:
    mass, density, rule = responses.scale_directions(half_widths)
    reciprocal, reciprocal_gradient = _compute_reciprocal_means(density)
    information = (density.T * (mass * reciprocal)) @ density
    if terms.is_hellinger:
        # The gradient of sqrt(1 + t @ h) is h / (2 sqrt(1 + t @ h)), and by Jensen's inequality
        # the mean of that last factor is at least 1 / 2.
        return _compute_trace_bound(information, (density.T * mass) @ density / 4, terms).bound
    gradient = rule * reciprocal[:, None] + density * (rule * reciprocal_gradient).sum(
        axis=1, keepdims=True
    )
    min_mass = mass * np.maximum(1 - np.abs(density).sum(axis=1), 0)
    return _compute_trace_bound(information, (gradient.T * min_mass) @ gradient, terms).bound


class _InverseInformation(NamedTuple):
    """The eigenvectors of inv(J), common to all sample sizes, and its eigenvalues at each size."""

    eigenvectors: Floats
    eigenvalues: Floats

    @classmethod
    def decompose_matrix(cls, information: Floats, terms: RiskTerms) -> "_InverseInformation":
        """Diagonalise inv(J), given the Fisher information of one observation."""
        eigenvalues, eigenvectors = np.linalg.eigh(information)
        # Eigenvalues are rounded up, since understating the information would overstate the bound.
        eigenvalues = np.maximum(eigenvalues, 0) + np.finfo(float).eps * eigenvalues[-1]
        return cls(eigenvectors, 1 / (np.outer(terms.sample_sizes, eigenvalues) + np.pi**2))

    def compute_gradient(self, rotated_gram: Floats, terms: RiskTerms) -> Floats:
        """Differentiate the bound in the log half-widths. `rotated_gram` is in the eigenbasis."""
        products = (self.eigenvalues.T * terms.multiplicities) @ self.eigenvalues
        return (
            2
            * np.pi**2
            * ((self.eigenvectors @ (rotated_gram * products)) * self.eigenvectors).sum(axis=1)
        )


def _compute_trace_bound(information: Floats, gram: Floats, terms: RiskTerms) -> BoundEvaluation:
    """Sum trace(inv(J) @ gram) over `terms`, where `gram` is the integral of outer(D, D)."""
    inverse = _InverseInformation.decompose_matrix(information, terms)
    rotated_gram = inverse.eigenvectors.T @ gram @ inverse.eigenvectors
    bound = terms.multiplicities @ inverse.eigenvalues @ np.diag(rotated_gram)
    return BoundEvaluation(float(bound), inverse.compute_gradient(rotated_gram, terms))


def _compute_reciprocal_means(density: Floats) -> tuple[Floats, Floats]:
    """Compute E[1 / (1 + t @ h)] and -E[t / (1 + t @ h)**2] for each row h, over the unit box.

    Both are integrals over u of exp(-u (1 + t @ h)), whose mean factorises over the directions.
    """
    reciprocal, gradient = np.empty(len(density)), np.zeros(density.shape)
    for rows in iterate_blocks(len(density), _NODES_PER_BLOCK):
        magnitudes = np.abs(density[rows])
        is_active = magnitudes.max(axis=0) > _MIN_RESPONSE
        cumulant, derivative = _compute_cumulant(magnitudes[:, is_active, None] * _LAPLACE_NODES)
        summands = np.exp(cumulant.sum(axis=1) - _LAPLACE_NODES) * _LAPLACE_WEIGHTS
        reciprocal[rows] = summands.sum(axis=1)
        gradient[rows, is_active] = (derivative @ (summands * _LAPLACE_NODES)[:, :, None])[:, :, 0]
    return reciprocal, gradient * np.sign(density)


def _compute_cumulant(z: Floats) -> tuple[Floats, Floats]:
    """Compute log E[exp(z t)] and its derivative, for z >= 0.

    It equals log(pi**2 sinh(z) / (z (pi**2 + z**2))).
    """
    z = np.maximum(z, _MIN_CUMULANT_ARGUMENT)
    scaled_sinh, quadratic = -np.expm1(-2 * z), np.pi**2 + z * z
    langevin = np.where(
        z < _LANGEVIN_SERIES_LIMIT, z * (15 - z * z) / 45, 2 / scaled_sinh - 1 - 1 / z
    )
    return z + np.log(np.pi**2 / 2 * scaled_sinh / (z * quadratic)), langevin - 2 * z / quadratic
