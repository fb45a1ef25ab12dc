"""The lower bounds of Polyanskiy and Wu, from Assouad's lemma, with explicit constants.

Take m functions r_j of absolute value at most a, and a step of at most 1 / (16 m a). Each vertex
u of the cube {0, 1}**m gives the prior proportional to (1 + step * u @ r) times the base prior.
If adjacent vertices are within V of each other in total variation, any estimator of u has an
expected Hamming error of at least m (1 - V) / 2.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import Floats
from priorfit.priors import Discrete
from priorfit.priors.base import Seed
from priorfit.regret.bounds.orthogonal_systems import Hermite, Laguerre, OrthogonalSystem
from priorfit.regret.bounds.perturbations import (
    discretise,
    hellinger_truncation_cost,
    regret_truncation_cost,
    truncate,
)
from priorfit.regret.classes import PriorClass, get_default_class_name
from priorfit.regret.models import NORMAL
from priorfit.validation import validate_float_array

# Largest cube dimension m that is tried. The best m grows at most as log n.
_MAX_DIMENSION = 24
# Shapes of the gamma base priors that are tried for a compact class of Poisson rates.
_GAMMA_SHAPES = (1, 2, 4, 8, 16, 32, 64)
# Steps that are tried, as fractions of the largest useful step.
_STEP_FRACTIONS = np.linspace(0, 1, 1001)
# A dimension is skipped if its smallest squared norm is below this, to avoid underflow.
_MIN_SQUARED_NORM = 1e-280
# Upper bound on the ratio of any vertex prior's density to the base prior's.
_MAX_DENSITY_RATIO = 1.5


@add_summary_display
@dataclass(frozen=True, eq=False)
class PriorCube:
    """A hypercube of priors for Assouad's lemma, as returned by `hard_priors`.

    The prior at vertex u is proportional to the base prior times
    ``1 + sum of u[j] amplitudes[j] (r_j - offsets[j])``. ``len(cube)`` is the dimension.

    Attributes
    ----------
    system : Hermite or Laguerre
        The base prior and its basis functions.
    orders : tuple of int
        Order of each function r_j in `system`.
    amplitudes, offsets : ndarray of shape (dimension,)
        Multiplier and centring constant of each function.
    untruncated_bound : float
        The lower bound before truncation.
    radius : float, default inf
        Each prior is truncated to ``abs(theta) <= radius``.
    truncation_cost : float, default 0.0
        Amount by which truncation reduces the bound.

    Examples
    --------
    >>> from priorfit.regret.bounds import hard_priors
    >>> cube = hard_priors("normal", 10**9, method="assouad")
    >>> cube.orders, round(cube.bound, 3)
    ((5, 8), 0.025)
    """

    system: OrthogonalSystem
    orders: tuple[int, ...]
    amplitudes: Floats
    offsets: Floats
    untruncated_bound: float
    radius: float = math.inf
    truncation_cost: float = 0.0

    @property
    def bound(self) -> float:
        """The lower bound after truncation, clipped at 0."""
        return max(self.untruncated_bound - self.truncation_cost, 0.0)

    def __len__(self) -> int:
        return len(self.orders)

    def prior(self, corner: ArrayLike) -> Discrete:
        """Build the prior at one vertex of the cube.

        Parameters
        ----------
        corner : array_like of shape (dimension,)
            The vertex, as zeros and ones.

        Returns
        -------
        Discrete
            The prior, on the grid of `discretise`.

        Examples
        --------
        >>> from priorfit.regret.bounds import hard_priors
        >>> round(hard_priors("normal", 10**9, method="assouad").prior([0, 0]).var(), 9)
        1.0
        """
        vertex, system = validate_float_array("corner", corner), self.system
        if vertex.shape != (len(self),) or not np.isin(vertex, (0, 1)).all():
            raise InputError(f"corner must be {len(self)} zeros and ones, but it is {vertex}")
        if self.radius < math.inf:
            base = truncate(system.base, self.radius, system.model)
        else:
            base = discretise(system.base, system.model)
        values = np.reshape([system(k, base.atoms) for k in self.orders], (-1, len(base.atoms)))
        factors = 1 + (vertex * self.amplitudes) @ (values - self.offsets[:, None])
        return Discrete(base.atoms, base.weights * factors)

    def draw(self, rng: Seed = None) -> Discrete:
        """Draw the prior at a uniformly random vertex.

        Parameters
        ----------
        rng : int or numpy.random.Generator, optional
            Seed.

        Returns
        -------
        Discrete
            The prior, on the grid of `discretise`.

        Examples
        --------
        >>> from priorfit.regret.bounds import hard_priors
        >>> round(hard_priors("normal", 10**9, method="assouad").draw(rng=0).var(), 1)
        1.0
        """
        return self.prior(np.random.default_rng(rng).integers(2, size=len(self)))

    def __str__(self) -> str:
        entries = {
            "dimension": len(self),
            "lower bound": self.bound,
            "truncation radius": self.radius,
            "truncation cost": self.truncation_cost,
        }
        return format_summary(f"Hypercube of priors from {self.system}", entries)


def find_best_cube(prior_class: PriorClass, n: int, is_hellinger: bool) -> PriorCube:
    """Find the cube with the highest bound on the total regret, or on the Hellinger risk."""
    build_cube = _build_hellinger_cube if is_hellinger else _build_regret_cube
    best_cubes = []
    for system, tail_mass, fourth_moment in _generate_systems(prior_class, n):
        cubes = [PriorCube(system, (), np.zeros(0), np.zeros(0), 0.0)]
        for dimension in range(1, _MAX_DIMENSION + 1):
            if system.rule_energy(4 * dimension) > _MIN_SQUARED_NORM:
                cubes.append(build_cube(system, dimension, n))
        cube = max(cubes, key=lambda cube: cube.bound)
        if tail_mass:
            radius, max_tail_mass = prior_class.scale, _MAX_DENSITY_RATIO * tail_mass
            cost = (
                hellinger_truncation_cost(n, max_tail_mass)
                if is_hellinger
                else regret_truncation_cost(
                    n, radius, max_tail_mass, _MAX_DENSITY_RATIO * fourth_moment
                )
            )
            cube = replace(cube, radius=radius, truncation_cost=cost)
        best_cubes.append(cube)
    return max(best_cubes, key=lambda cube: (cube.bound, cube.untruncated_bound))


def _generate_systems(
    prior_class: PriorClass, n: int
) -> Iterator[tuple[OrthogonalSystem, float, float]]:
    """Yield systems, with the base prior's tail mass and fourth moment (0 if not truncated)."""
    scale, is_normal = prior_class.scale, prior_class.model is NORMAL
    # Truncating this mass reduces the total regret by an amount of order 1 / n.
    tail_mass = (n + 1.0) ** -5
    if prior_class.name == get_default_class_name(prior_class.model):
        yield Hermite(scale) if is_normal else Laguerre(1, 1 / scale), 0.0, 0.0
    elif prior_class.name != "compact":
        raise InputError(
            f"Assouad's bound does not cover {prior_class.name} priors in the "
            f"{prior_class.model.name} model: use method='van_trees'"
        )
    elif is_normal:
        variance = float(scale / special.ndtri(tail_mass / 2)) ** 2
        yield Hermite(variance), tail_mass, 3 * variance**2
    else:
        for shape in _GAMMA_SHAPES:
            rate = float(special.gammainccinv(shape, tail_mass)) / scale
            yield Laguerre(shape, rate), tail_mass, float(special.poch(shape, 4)) * (1 / rate) ** 4


def _build_regret_cube(system: OrthogonalSystem, dimension: int, n: int) -> PriorCube:
    """Maximise the bound n m step**2 ((1 - V) / 4 - 1 / 16) / 8, with the K1 r_j orthonormal."""
    orders = tuple(range(dimension + 3, 4 * dimension + 1, 3))
    norms = np.sqrt(_evaluate_orders(system.rule_energy, orders))
    max_energy = (_evaluate_orders(system.density_energy, orders) / norms**2).max()
    sup_norm = (_evaluate_orders(system.peak, orders) / norms).max()
    steps, total_variation = _build_step_grid(
        dimension * sup_norm, (16 / 15) ** 2 * (17 / 15) * max_energy, n - 1
    )
    bounds = n * dimension * steps**2 * ((1 - total_variation) / 4 - 1 / 16) / 8
    amplitudes = steps[bounds.argmax()] / norms
    return PriorCube(system, orders, amplitudes, np.zeros(dimension), float(bounds.max()))


def _build_hellinger_cube(system: OrthogonalSystem, dimension: int, n: int) -> PriorCube:
    """Maximise the bound m step**2 c (1 - V) / 34, with the K r_j orthonormal and then centred.

    Here c is the smallest eigenvalue of their Gram matrix after centring. Every density is within
    1/16 of the base density, so a squared Hellinger distance is at least 4/17 of the squared
    distance between the relative changes. Rounding an estimate to a vertex costs a factor of 4.
    """
    orders = tuple(range(1, dimension + 1))
    norms = np.sqrt(_evaluate_orders(system.density_energy, orders))
    means = _evaluate_orders(system.mean, orders)
    sup_norm = ((_evaluate_orders(system.peak, orders) + np.abs(means)) / norms).max()
    steps, total_variation = _build_step_grid(dimension * sup_norm, 16 / 15, n)
    bounds = dimension * steps**2 * (1 - np.sum((means / norms) ** 2)) * (1 - total_variation) / 34
    return PriorCube(system, orders, steps[bounds.argmax()] / norms, means, float(bounds.max()))


def _build_step_grid(sup_norm: float, divergence: float, sample_size: int) -> tuple[Floats, Floats]:
    """Return feasible steps and V at each, for a chi-squared of divergence * step**2 per row."""
    # V reaches 1 at this chi-squared divergence.
    max_divergence = math.expm1(math.log(5) / max(sample_size, 1))
    steps = _STEP_FRACTIONS * min(1 / (16 * sup_norm), math.sqrt(max_divergence / divergence))
    return steps, np.sqrt(np.expm1(sample_size * np.log1p(divergence * steps**2))) / 2


def _evaluate_orders(function: Callable[[int], float], orders: tuple[int, ...]) -> Floats:
    return np.array([function(order) for order in orders])
