"""Classes of priors over which the worst-case regret is taken."""

from dataclasses import dataclass

import numpy as np

from priorfit.errors import InputError
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.numerics.quadrature import LEGENDRE_WEIGHTS, compute_panel_nodes
from priorfit.priors import Prior
from priorfit.regret.models import NORMAL, ObservationModel, get_model
from priorfit.validation import validate_choice, validate_number

CLASS_NAMES = ("compact", "subgaussian", "subexponential", "moment")

# Relative tolerance for rounding error, so that a prior on the boundary of a class is a member.
_BOUNDARY_TOLERANCE = 1e-9
# The same for the moment class, where it must also cover quadrature error.
_MOMENT_TOLERANCE = 1e-6
# Tail probabilities at which a prior is compared with the class's bound, down to near underflow.
_TAIL_PROBABILITIES = np.exp(-np.geomspace(1e-4, 680, 2000))
# Panel edges for the moment integral, geometric so that they resolve a tail at any scale.
_MOMENT_PANEL_EDGES = 2.0 ** np.arange(-40, 200, 0.25)


@dataclass(frozen=True)
class PriorClass:
    """A set of priors in one model, from `class_named`. The `in` operator tests membership."""

    name: str
    scale: float
    model: ObservationModel
    power: float = 2.0

    @property
    def inner_radius(self) -> float:
        """The largest r such that every prior with abs(theta) <= r is a member."""
        return float(self.compute_radius(np.ones(1))[0])

    def compute_radius(self, probability: Floats) -> Floats:
        """Compute the largest distance from 0 at which a member can have this much mass."""
        if self.name == "compact":
            return np.full_like(probability, self.scale)
        if self.name == "moment":
            return self.scale * probability ** (-1 / self.power)
        exponent = np.log(2 / probability)
        if self.name == "subgaussian":
            return np.sqrt(2 * self.scale * exponent)
        return self.scale * exponent

    def __contains__(self, prior: Prior) -> bool:
        """Test whether `prior` is a member, up to rounding.

        Tails are compared at every atom, and at 2,000 probabilities from 1 down to 1e-295.
        """
        if not isinstance(prior, Prior):
            raise InputError(f"prior must come from pf.priors or fit.prior, but it is {prior!r}")
        lower, upper = prior.support()
        if lower < self.model.likelihood.support[0]:
            return False
        if self.name == "compact":
            return max(-lower, upper) <= self.scale * (1 + _BOUNDARY_TOLERANCE)
        if self.name == "moment":
            return _compute_absolute_moment(prior, self.scale, self.power) <= 1 + _MOMENT_TOLERANCE
        atom_radii = _sort_atoms_by_radius(prior)[0] * (1 - _BOUNDARY_TOLERANCE)
        radii = np.append(self.compute_radius(_TAIL_PROBABILITIES), atom_radii)
        exponent = radii**2 / (2 * self.scale) if self.name == "subgaussian" else radii / self.scale
        max_tail_mass = 2 * np.exp(-exponent) * (1 + _BOUNDARY_TOLERANCE)
        return bool(np.all(_compute_tail_mass(prior, radii) <= max_tail_mass))

    def __str__(self) -> str:
        if self.name == "compact":
            lower = max(-self.scale, self.model.likelihood.support[0])
            return f"priors on [{lower:g}, {self.scale:g}]"
        if self.name == "moment":
            return f"priors with E|theta|^{self.power:g} at most {self.scale**self.power:g}"
        return f"{self.name} priors of scale {self.scale:g}"


def class_named(
    prior_class: str, scale: float, model: str | ObservationModel, power: float = 2.0
) -> PriorClass:
    """Build a class of priors from its name.

    Parameters
    ----------
    prior_class : {"compact", "subgaussian", "subexponential", "moment"}
        The condition on the priors:

        - compact: the support is in [-scale, scale], or [0, scale] for counts.
        - subgaussian: ``P(abs(theta) > t) <= 2 exp(-t**2 / (2 scale))``.
        - subexponential: ``P(abs(theta) > t) <= 2 exp(-t / scale)``.
        - moment: ``E[abs(theta)**power] <= scale**power``.
    scale : float
        Positive scale of the class. For "subgaussian" it is a variance.
    model : {"normal", "poisson"}
        y ~ N(theta, 1) or y ~ Poisson(theta).
    power : float, default 2.0
        Order of the moment, for the "moment" class.

    Returns
    -------
    PriorClass
        An object that supports ``prior in result``.

    Examples
    --------
    >>> import priorfit as pf
    >>> subgaussian = class_named("subgaussian", 4.0, "normal")
    >>> pf.priors.Normal(0, 2) in subgaussian, pf.priors.Laplace(0, 1) in subgaussian
    (True, False)
    """
    validate_choice("prior_class", prior_class, *CLASS_NAMES)
    for name, value in (("scale", scale), ("power", power)):
        if validate_number(name, value) <= 0:
            raise InputError(f"{name} must be positive, but it is {value!r}")
    return PriorClass(prior_class, float(scale), get_model(model), float(power))


def get_default_class_name(model: ObservationModel) -> str:
    """Return the unbounded class that Polyanskiy and Wu pair with `model`."""
    return "subgaussian" if model is NORMAL else "subexponential"


def _sort_atoms_by_radius(prior: Prior) -> tuple[Floats, Floats]:
    """Return the absolute values of the prior's atoms in increasing order, and their masses."""
    if (atoms := prior.batch.atoms) is None:
        return np.zeros(0), np.zeros(0)
    radii = np.abs(atoms.component.support()[0][:, 0])
    order = np.argsort(radii)
    return radii[order], atoms.weights[order, 0]


def _compute_tail_mass(prior: Prior, radii: Floats) -> Floats:
    """Compute P(abs(theta) > radius) for each of `radii`."""
    # There can be as many atoms as radii, so a binary search avoids a quadratic cost.
    atom_radii, masses = _sort_atoms_by_radius(prior)
    indices = atom_radii.searchsorted(radii.ravel(), "right")
    tail_mass = np.append(np.cumsum(masses[::-1])[::-1], 0)[indices]
    if (continuous := prior.batch.drop_atoms()).parts:
        for block in iterate_blocks(radii.size, BLOCK_ENTRY_COUNT // continuous.member_count):
            tail_mass[block] += continuous.sf(radii.flat[block]) + continuous.cdf(
                -radii.flat[block]
            )
    return tail_mass.reshape(radii.shape)


def _compute_absolute_moment(prior: Prior, scale: float, power: float) -> float:
    """Compute E[abs(theta / scale)**power] as the integral of its survival function."""
    endpoints = np.concatenate([np.ravel(part.component.support()) for part in prior.batch.parts])
    with np.errstate(over="ignore"):
        breaks = (np.abs(endpoints) / scale) ** power
        edges = np.unique(np.concatenate([[0], _MOMENT_PANEL_EDGES, breaks[np.isfinite(breaks)]]))
        radii = scale * compute_panel_nodes(edges[:-1], edges[1:]) ** (1 / power)
    return float(LEGENDRE_WEIGHTS @ _compute_tail_mass(prior, radii) @ np.diff(edges))
