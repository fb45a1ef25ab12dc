"""Sparse priors with a geometric lattice as their tail, and the search for the least favourable.

A least favourable prior has an equaliser rule: the risk attains its maximum at every non-zero atom.
`generate_equaliser_rules` solves that condition by Newton's method, for increasing numbers of
free atoms. All lengths are in standard errors.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from priorfit.minimax.expansions import MIN_EPS, spacing
from priorfit.minimax.risk_curve import (
    NOISE_RADIUS,
    ROUNDING_MARGIN,
    RiskCurve,
    build_bayes_risk_curve,
    build_trapezoid_rule,
    compute_posterior_means,
    compute_posterior_probabilities,
    compute_risk_derivatives,
)
from priorfit.minimax.tuning import soft_threshold
from priorfit.numerics.arrays import Floats
from priorfit.priors import Discrete
from priorfit.rules import RowRule
from priorfit.solvers.newton import backtrack_step
from priorfit.solvers.result import SolverResult, SolverStatus

# An atom at this distance from theta changes the risk there by about exp(-13**2 / 4), or 4e-19.
_INFLUENCE_RADIUS = 13.0
# The listed prior ends where the remaining fraction of non-zero mass is exp(-46), about 1e-20.
_LOG_TRUNCATED_MASS = -46.0
# A one-sided rule is 0 to within underflow below this z. Clipping avoids cancellation further out.
_MIN_ONE_SIDED_Z = -1e3

# Iteration limit of Newton's method for one number of free atoms.
_MAX_ITERATIONS = 25
# Largest residual at convergence, relative to the risk level: near the risk's rounding error.
_RELATIVE_TOLERANCE = 1e-13
# Limit on the change in any location or log weight in one step, and on the damping factor.
_MAX_PARAMETER_CHANGE, _MIN_STEP_LENGTH = 0.5, 0.01
# Trial points with atoms closer than this are rejected as infeasible.
_MIN_ATOM_GAP = 0.5
# Range of the number of free atoms in the candidate priors.
_MIN_FREE_ATOMS, _MAX_FREE_ATOMS = 4, 28
# Fraction of the tail's excess risk by which the risk at the last free atoms is lowered.
_DEFICIT_FRACTION = 0.3
# From this eps on, the initial tail decays at a multiple of the optimal soft threshold per unit
# length. Below it, the mass ratio of the paper's geometric prior is used.
_MIN_DENSE_EPS, _DENSE_DECAY_FACTOR = 0.05, 1.1


@dataclass(frozen=True, eq=False, repr=False)
class LatticeRule(RowRule):
    """Bayes rule of a prior with mass 1 - eps at 0 and mass eps on infinitely many atoms.

    Attributes
    ----------
    eps : float
        Total mass of the non-zero atoms.
    sides : {1, 2}
        With 2 the atoms are mirrored, and each weight is that of a pair.
    atoms, log_weights : ndarray of shape (free_count,)
        The first positive atoms, and the logarithms of their masses as fractions of `eps`.
    spacing, log_ratio : float
        The gap between the later atoms, and the logarithm of the ratio of successive masses.
    """

    eps: float
    sides: int
    atoms: Floats
    log_weights: Floats
    spacing: float
    log_ratio: float

    def __repr__(self) -> str:
        return f"<LatticeRule for eps = {self.eps:g}, sides = {self.sides}>"

    def list_positive_atoms(self, tail_count: int) -> tuple[Floats, Floats]:
        """List the free atoms and `tail_count` tail atoms, with their log weights."""
        steps = np.arange(1, tail_count + 1)
        return (
            np.concatenate([self.atoms, self.atoms[-1] + steps * self.spacing]),
            np.concatenate([self.log_weights, self.log_weights[-1] + steps * self.log_ratio]),
        )

    def list_all_atoms(self, tail_count: int) -> tuple[Floats, Floats]:
        """List 0, the positive atoms and then any negative atoms, with their log masses."""
        atoms, log_masses = self.list_positive_atoms(tail_count)
        log_masses += np.log(self.eps / self.sides)
        return (
            np.concatenate([[0], *[atoms, -atoms][: self.sides]]),
            np.concatenate([[np.log1p(-self.eps)], *[log_masses] * self.sides]),
        )

    def count_tail_atoms(self, location: float) -> int:
        """Count the tail atoms that are needed to reach `location`."""
        return max(int(np.ceil((location - self.atoms[-1]) / self.spacing)), 0)

    @cached_property
    def transient_count(self) -> int:
        """The number of tail atoms after which the rule's bias and risk are periodic."""
        decay_rate = -self.log_ratio / self.spacing
        atoms, log_masses = self.list_all_atoms(0)
        # An atom with more mass than the extrapolated lattice has a larger radius of influence.
        last = len(self.atoms)
        log_excess = np.max(log_masses - log_masses[last] + decay_rate * (atoms - atoms[last]))
        return self.count_tail_atoms(
            self.atoms[-1] + decay_rate + _INFLUENCE_RADIUS + np.sqrt(2 * log_excess)
        )

    @property
    def first_period_end(self) -> float:
        """The end of the first full period after the transient."""
        return float(self.atoms[-1] + (self.transient_count + 1) * self.spacing)

    @property
    def max_gap(self) -> float:
        """The largest distance between adjacent atoms."""
        return max(self.spacing, *np.diff(self.atoms, prepend=0))

    def standard(self, z: Floats) -> Floats:
        folded_z = np.abs(z) if self.sides == 2 else np.maximum(z, _MIN_ONE_SIDED_Z)
        # The bias is periodic, so z is reduced by a multiple of the spacing.
        remainder = np.fmod(np.maximum(folded_z - self.first_period_end, 0), self.spacing)
        reduced_z = np.minimum(folded_z, self.first_period_end) + remainder
        max_z = reduced_z.max(initial=0)
        atoms, log_masses = self.list_all_atoms(self.count_tail_atoms(max_z + NOISE_RADIUS))
        is_near = np.abs(atoms) <= np.where(atoms < 0, 0, max_z) + NOISE_RADIUS + self.atoms[0]
        estimates = compute_posterior_means(atoms[is_near], log_masses[is_near], reduced_z)
        estimates += folded_z - reduced_z
        return np.sign(z) * np.abs(estimates) if self.sides == 2 else estimates

    def knots(self) -> tuple[float, ...]:
        return tuple(np.arange(0, self.first_period_end + NOISE_RADIUS, NOISE_RADIUS).tolist())

    def far_risk(self) -> None:
        return None

    @cached_property
    def risk_curve(self) -> RiskCurve:
        """The risk curve for theta from 0 to `first_period_end`."""
        end = self.first_period_end
        low = -NOISE_RADIUS - (end if self.sides == 2 else 0)
        atoms, log_masses = self.list_all_atoms(self.count_tail_atoms(end + 2 * NOISE_RADIUS))
        return build_bayes_risk_curve(atoms, log_masses, low, end + NOISE_RADIUS)

    @cached_property
    def risk_at_zero(self) -> float:
        """The risk at theta = 0."""
        return self.risk_curve.compute_risk_at_zero()

    @cached_property
    def supremum_risk(self) -> float:
        """The supremum of the risk over all theta."""
        return float(self.risk_curve.find_local_maxima(0, self.first_period_end)[1].max())

    @cached_property
    def lower(self) -> float:
        """The Bayes risk of the prior, which is a lower bound on the minimax risk."""
        atoms, log_weights = self.list_positive_atoms(self.transient_count)
        weights = np.exp(log_weights)
        # Every later atom has the same risk as the last, so their geometric series is summed.
        weights[-1] /= -np.expm1(self.log_ratio)
        mean_risk = weights @ self.risk_curve.compute_risk(atoms) / weights.sum()
        bayes_risk = (1 - self.eps) * self.risk_at_zero + self.eps * mean_risk
        return float(bayes_risk) * (1 - ROUNDING_MARGIN)

    @cached_property
    def upper(self) -> float:
        """The rule's worst-case risk for its own eps, an upper bound on the minimax risk."""
        return self.compute_worst_case_risk(self.eps)

    def compute_worst_case_risk(self, eps: float) -> float:
        """Bound the rule's risk under any prior with mass 1 - `eps` at 0."""
        return ((1 - eps) * self.risk_at_zero + eps * self.supremum_risk) * (1 + ROUNDING_MARGIN)

    def build_prior(self, sigma: float) -> Discrete:
        """Build the prior for noise sd `sigma`, omitting the last 1e-20 of the non-zero mass."""
        log_tail_mass = self.log_weights[-1] - np.log(-np.expm1(self.log_ratio))
        tail_count = max(int(np.ceil((_LOG_TRUNCATED_MASS - log_tail_mass) / self.log_ratio)), 1)
        atoms, log_masses = self.list_all_atoms(tail_count)
        order = np.argsort(atoms)
        return Discrete(sigma * atoms[order], np.exp(log_masses[order]))


class _Iterate(NamedTuple):
    """The unknowns of the equaliser equations, with the residuals and the Jacobian there."""

    parameters: Floats
    residuals: Floats
    jacobian: Floats

    @property
    def relative_residual(self) -> float:
        return float(np.abs(self.residuals).max() / abs(self.parameters[-1]))


class _EqualiserEquations(NamedTuple):
    """The conditions under which a lattice prior's Bayes rule has maximum risk at every atom.

    The parameters are, in order: the free atoms and the tail's spacing; their log weights and the
    tail's log ratio; and the common risk level. At each free atom the risk has that level and zero
    slope. It also has that level in the periodic tail, the spacing is proportional to the last
    free gap, and the weights sum to 1.
    """

    eps: float
    sides: int
    #: The tail's spacing divided by the last free gap.
    spacing_ratio: float = 1.0
    #: The level minus the target risk at each free atom. The last also applies to the tail.
    risk_deficits: Floats | float = 0.0

    def build_rule(self, parameters: Floats) -> LatticeRule:
        locations, log_weights = parameters[:-1].reshape(2, -1)
        return LatticeRule(
            self.eps, self.sides, locations[:-1], log_weights[:-1], locations[-1], log_weights[-1]
        )

    def find_solution(self, initial_parameters: Floats) -> SolverResult[Floats]:
        """Solve by damped Newton steps. The objective value is minus the relative residual."""
        iterate = self._linearise_equations(initial_parameters)
        status, iteration_count = SolverStatus.CONVERGED, 0
        while not iterate.relative_residual <= _RELATIVE_TOLERANCE:
            if iteration_count == _MAX_ITERATIONS:
                status = SolverStatus.MAX_ITERATIONS
                break
            if (next_iterate := self._take_newton_step(iterate)) is None:
                status = SolverStatus.LINE_SEARCH_FAILED
                break
            iterate, iteration_count = next_iterate, iteration_count + 1
        return SolverResult(iterate.parameters, -iterate.relative_residual, status, iteration_count)

    def _take_newton_step(self, iterate: _Iterate) -> _Iterate | None:
        inverse_jacobian = np.linalg.inv(iterate.jacobian)
        step = -inverse_jacobian @ iterate.residuals

        def try_step_length(length: float) -> _Iterate | None:
            parameters = iterate.parameters + length * step
            if not self._is_feasible(parameters):
                return None
            trial = self._linearise_equations(parameters)
            # The equations differ widely in scale, so this is the affine-invariant monotonicity
            # test: the simplified Newton step must be shorter than the current one.
            is_shorter = np.linalg.norm(inverse_jacobian @ trial.residuals) < np.linalg.norm(step)
            return trial if is_shorter or trial.relative_residual <= _RELATIVE_TOLERANCE else None

        initial_length = min(1.0, _MAX_PARAMETER_CHANGE / np.abs(step[:-1]).max())
        return backtrack_step(
            try_step_length, initial_length=initial_length, min_length=_MIN_STEP_LENGTH
        )

    def _is_feasible(self, parameters: Floats) -> bool:
        rule = self.build_rule(parameters)
        min_gap = min(rule.spacing, *np.diff(rule.atoms, prepend=0))
        return min_gap > _MIN_ATOM_GAP and rule.log_ratio < 0

    def _linearise_equations(self, parameters: Floats) -> _Iterate:
        rule = self.build_rule(parameters)
        free_count = len(rule.atoms)
        tail_count = rule.count_tail_atoms(rule.first_period_end + 2 * NOISE_RADIUS)
        # The locations, and the log weights, of all positive atoms are linear in their parameters.
        identity = np.eye(free_count + 1)
        design = identity[np.minimum(np.arange(free_count + tail_count), free_count - 1)]
        design[free_count:, free_count] = np.arange(1, tail_count + 1)
        curve, sensitivities = _differentiate_estimates(rule, tail_count, design)

        # The risk is constrained at the free atoms, and at one atom of the periodic tail.
        constrained = design[[*range(free_count), free_count - 1 + rule.transient_count]]
        noise, probability, error = curve.compute_terms(constrained @ parameters[: free_count + 1])
        risks, slopes, curvatures = compute_risk_derivatives(noise, probability, error)
        residuals, jacobian = np.zeros(len(parameters)), np.zeros((len(parameters),) * 2)
        level_rows = location_columns = slice(free_count + 1)
        slope_rows = slice(free_count + 1, -2)

        deficits = np.broadcast_to(self.risk_deficits, free_count)
        residuals[level_rows] = risks - parameters[-1] + np.append(deficits, deficits[-1])
        jacobian[level_rows, :-1] = 2 * (probability * error) @ sensitivities.T
        jacobian[level_rows, location_columns] += slopes[:, None] * constrained
        jacobian[level_rows, -1] = -1

        residuals[slope_rows] = slopes[:-1]
        jacobian[slope_rows, :-1] = 2 * (probability * (noise * error - 1))[:-1] @ sensitivities.T
        jacobian[slope_rows, location_columns] += (curvatures[:, None] * constrained)[:-1]

        last_gap = np.diff(identity[:free_count], axis=0, prepend=0)[-1]
        jacobian[-2, location_columns] = identity[free_count] - self.spacing_ratio * last_gap
        residuals[-2] = jacobian[-2] @ parameters

        weights = np.exp(rule.log_weights)
        weights[-1] /= -np.expm1(rule.log_ratio)
        residuals[-1] = np.log(weights.sum())
        ratio_derivative = weights[-1] / np.expm1(-rule.log_ratio)
        jacobian[-1, free_count + 1 : -1] = np.append(weights, ratio_derivative) / weights.sum()
        return _Iterate(parameters, residuals, jacobian)


def _differentiate_estimates(
    rule: LatticeRule, tail_count: int, design: Floats
) -> tuple[RiskCurve, Floats]:
    """Return the risk curve, and its estimates' derivatives in each parameter except the level."""
    atoms, log_masses = rule.list_all_atoms(tail_count)
    high = rule.first_period_end + NOISE_RADIUS
    nodes, weights = build_trapezoid_rule(-NOISE_RADIUS, high, rule.max_gap)
    probabilities = compute_posterior_probabilities(atoms, log_masses, nodes)
    estimates = atoms @ probabilities
    mass_derivatives = probabilities * (atoms[:, None] - estimates)
    location_derivatives = probabilities + mass_derivatives * (nodes - atoms[:, None])
    signs, shape = np.array([1.0, -1.0])[: rule.sides, None, None], (rule.sides, len(design), -1)
    location_derivatives = (signs * location_derivatives[1:].reshape(shape)).sum(axis=0)
    mass_derivatives = mass_derivatives[1:].reshape(shape).sum(axis=0)
    derivatives = np.vstack([design.T @ location_derivatives, design.T @ mass_derivatives])
    return RiskCurve(nodes, weights, estimates), derivatives


def generate_equaliser_rules(eps: float, sides: int) -> Iterator[LatticeRule]:
    """Yield rules with increasing numbers of free atoms, each warm-started from the previous."""
    equations, parameters = _EqualiserEquations(eps, sides), _initialise_parameters(eps, sides)
    for free_count in range(1, _MAX_FREE_ATOMS + 1):
        result = equations.find_solution(parameters)
        if not result.converged:
            return
        rule = equations.build_rule(result.parameters)
        if free_count >= _MIN_FREE_ATOMS and free_count % 2 == 0:
            yield rule
            yield from _generate_tail_corrections(equations, result.parameters, rule)
        atoms, log_weights = rule.list_positive_atoms(1)
        parameters = np.array([*atoms, rule.spacing, *log_weights, *result.parameters[-2:]])


def _generate_tail_corrections(
    equations: _EqualiserEquations, parameters: Floats, rule: LatticeRule
) -> Iterator[LatticeRule]:
    """Yield variants of `rule` whose risk exceeds the level by less at the start of the tail.

    The exact gaps keep decreasing, so a tail that repeats the last gap has excess risk. A smaller
    spacing removes most of it. Lowering the risk at the last free atoms removes the rest, and
    barely reduces the lower bound while their mass is small.
    """
    previous_gap, last_gap = np.diff(rule.atoms)[-2:]
    narrowed = equations._replace(spacing_ratio=np.sqrt(last_gap / previous_gap))
    taper = np.exp(2 * np.minimum(rule.log_weights[-1] - rule.log_weights, 0))
    deficits = _DEFICIT_FRACTION * max(rule.supremum_risk - parameters[-1], 0) * taper
    for variant in (narrowed, narrowed._replace(risk_deficits=deficits)):
        if (result := variant.find_solution(parameters)).converged:
            yield variant.build_rule(result.parameters)


def _initialise_parameters(eps: float, sides: int) -> Floats:
    """Return the parameters of a geometric prior with one free atom."""
    gap, threshold = spacing(max(eps / sides, MIN_EPS)), soft_threshold(eps, sides).threshold
    if eps < _MIN_DENSE_EPS:
        log_ratio = np.log(eps / sides)
    else:
        log_ratio = -_DENSE_DECAY_FACTOR * threshold * gap
    return np.array([gap, gap, np.log(-np.expm1(log_ratio)), log_ratio, 1 + threshold**2])
