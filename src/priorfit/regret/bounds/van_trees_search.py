"""Search for a base prior, directions and half-widths that maximise the van Trees bound.

Every feasible box gives a valid bound, so the search is heuristic. Each base prior stays in its
class when any of its weights is doubled. Lengths are in standard errors, on the
variance-stabilised scale.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete
from priorfit.regret.bounds.van_trees import (
    PriorBox,
    Responses,
    RiskTerms,
    compute_atom_responses,
    compute_linearised_bound,
)
from priorfit.regret.classes import PriorClass
from priorfit.regret.models import NORMAL, POISSON, ObservationModel

# Widths of Chebyshev grids and spacings of uniform grids. They are absolute, not fractions of the
# class's interval, so that a larger class also tries the base priors of a smaller one.
_CHEBYSHEV_WIDTHS = 2.0 ** np.arange(-8, 3.1, 0.25)
_ATOM_SPACINGS = 2.0 ** (np.arange(-4, 7) / 3)
# Chebyshev grids narrower than both the widest / this ratio and this width are skipped.
_MAX_WIDTH_RATIO, _MAX_SKIPPED_WIDTH = 2.1, 1.9
# Numbers of Chebyshev atoms that are tried, as offsets from the highest detectable degree.
_DEGREE_OFFSETS = (0, 1, 2, 3, 5)
# A degree is detectable if log(n * chi-squared divergence) exceeds this.
_MIN_LOG_DIVERGENCE = 2
# Limit on the atoms of a base prior. The cost of a candidate is cubic in their number.
_MAX_ATOMS = 132
# Shorter uniform grids that are tried for counts, where the highest rates give the most regret.
_REDUCED_ATOM_COUNTS = (6, 12, 24, 48)
# Atoms on one side of a base prior that follows the class's tail. The last gives 131 if mirrored.
_TAIL_ATOM_COUNTS = (4, 6, 9, 13, 19, 28, 42, 66)
# Such a prior extends to the tail probability exp(-this) / n, which n rows are unlikely to sample.
_TAIL_LOG_MARGIN = 6
# Atoms per block that are tried, provided that the block's width is strictly within the range.
_BLOCK_LENGTHS = (2, 3, 6, 12, 22)
_MIN_BLOCK_WIDTH, _MAX_BLOCK_WIDTH = 2, 30
# Limit on abs(theta). Beyond it a float is too coarse for differences of likelihoods.
_MAX_RADIUS = 1e12

# Limit on the sample sizes in the search's objective, which bounds the cost of an evaluation.
_MAX_SEARCH_SIZES = 64
# This many of the best candidates are optimised, and as many more among those with at most
# _SMALL_ATOM_COUNT atoms, which are cheap to optimise.
_OPTIMISED_CANDIDATE_COUNT, _SMALL_ATOM_COUNT = 8, 12
# Step and margin of the quadrature grid for y. It is coarse because it only ranks candidates.
_COARSE_STEP, _COARSE_MARGIN = 0.4, 6.0
# Directions with a half-width below this fraction of the largest are dropped from the result.
_MIN_RELATIVE_HALF_WIDTH = 1e-7

# Initial half-widths, in units of pi standard errors of the coefficient. A direction contributes
# most of its possible bound once its half-width is a few standard errors.
_INITIAL_WIDTH_MULTIPLES = (0.8, 2.0, 5.0)
# Limits on the initial relative change of a weight: from one direction, and from all of them
# before they are rescaled to satisfy the constraint.
_MAX_SINGLE_CHANGE, _MAX_TOTAL_CHANGE = 0.7, 1.4
# Added to the Fisher information, so that an undetectable direction has a finite standard error.
_MIN_INFORMATION = 1e-30
# The constraint is on a maximum, which is not differentiable. It is replaced by p-norms of these
# orders, in sequence.
_NORM_ORDERS = (12, 100)
# L-BFGS-B settings. They are loose, because a suboptimal box still gives a valid bound.
_MAX_EVALUATIONS, _OBJECTIVE_TOLERANCE = 40, 1e-5
# Bounds on the log half-widths before normalisation, which keep their exponentials finite.
_LOG_WIDTH_BOUNDS = (-40.0, 5)
# Added to the initial log half-widths. The p-norm normalisation then shrinks them again.
_INITIAL_LOG_OFFSET = 0.2
# Lower limit on divisors and on arguments of logarithms.
_MIN_POSITIVE = 1e-300


class _BasePrior(NamedTuple):
    """A discrete prior whose atoms are perturbed in `block_count` disjoint contiguous blocks."""

    atoms: Floats
    weights: Floats
    block_count: int = 1


class _WidthSolution(NamedTuple):
    """Half-widths, and the linearised bound at them."""

    bound: float
    half_widths: Floats


class _Candidate(NamedTuple):
    base: _BasePrior
    directions: Floats
    responses: Responses
    solution: _WidthSolution


class _InnerInterval(NamedTuple):
    """An interval such that every prior supported on it is in the class."""

    model: ObservationModel
    radius: float

    @property
    def length(self) -> float:
        """The length in standard errors."""
        upper = float(self.model.likelihood.stabilise(np.array(self.radius)))
        return 2 * upper if self.model is NORMAL else upper

    def compute_atoms(self, offsets: Floats) -> Floats:
        """Centre `offsets` on 0, or for counts end them at `radius`: regret grows with the rate."""
        start = -offsets[-1] / 2 if self.model is NORMAL else self.length - offsets[-1]
        atoms = self.model.likelihood.unstabilise(start + offsets)
        return np.clip(atoms, -self.radius, self.radius)


def find_best_box(prior_class: PriorClass, terms: RiskTerms) -> PriorBox:
    """Search for the box of priors in `prior_class` with the highest linearised bound."""
    model, terms = prior_class.model, terms.coarsen_sizes(_MAX_SEARCH_SIZES)
    count = _OPTIMISED_CANDIDATE_COUNT
    with limit_blas_threads():
        bases = _generate_base_priors(prior_class, terms.sample_sizes[-1] + 1)
        candidates = [_build_candidate(model, base, terms) for base in bases]
        candidates.sort(key=lambda candidate: -candidate.solution.bound)
        small_candidates = [
            candidate
            for candidate in candidates[count:]
            if len(candidate.base.atoms) <= _SMALL_ATOM_COUNT
        ]
        optimised = [
            _optimise_candidate(candidate, terms)
            for candidate in candidates[:count] + small_candidates[:count]
        ]
    base, directions, _, (_, half_widths) = max(
        optimised, key=lambda candidate: candidate.solution.bound
    )
    is_active = half_widths > _MIN_RELATIVE_HALF_WIDTH * half_widths.max()
    prior = Discrete(base.atoms, base.weights)
    return PriorBox(model, prior, directions[:, is_active], half_widths[is_active])


def _generate_base_priors(prior_class: PriorClass, n: float) -> Iterator[_BasePrior]:
    interval = _InnerInterval(prior_class.model, min(prior_class.inner_radius, _MAX_RADIUS))
    yield from _generate_chebyshev_priors(interval, n)
    yield from _generate_uniform_priors(interval)
    if prior_class.name in ("subgaussian", "subexponential"):
        yield from _generate_tail_priors(prior_class, n)


def _generate_chebyshev_priors(interval: _InnerInterval, n: float) -> Iterator[_BasePrior]:
    """Yield Chebyshev points, which follow the arcsine law and are best in a short interval."""
    max_width = min(interval.length, _CHEBYSHEV_WIDTHS[-1])
    min_width = min(max_width / _MAX_WIDTH_RATIO, _MAX_SKIPPED_WIDTH)
    widths = [width for width in _CHEBYSHEV_WIDTHS if min_width < width < max_width]
    for width in [*widths, max_width]:
        degree = _estimate_detectable_degree(width, n)
        for atom_count in sorted({max(degree + offset, 2) for offset in _DEGREE_OFFSETS}):
            weights = np.r_[0.5, np.ones(atom_count - 2), 0.5]
            offsets = width * np.sin(np.linspace(0, np.pi / 2, atom_count)) ** 2
            yield _BasePrior(interval.compute_atoms(offsets), weights / weights.sum())


def _estimate_detectable_degree(width: float, n: float) -> int:
    """Estimate the highest degree of a Chebyshev perturbation that `n` rows can detect.

    Degree k changes no moment below the k-th, so its chi-squared divergence is about
    (width / 4)**(2 k) / k!.
    """
    log_divergences = np.cumsum(np.log((width / 4) ** 2 / np.arange(1, _MAX_ATOMS) + _MIN_POSITIVE))
    return int(np.count_nonzero(np.log(n) + log_divergences > _MIN_LOG_DIVERGENCE))


def _generate_uniform_priors(interval: _InnerInterval) -> Iterator[_BasePrior]:
    """Yield equally spaced atoms of equal weight, which are best in a long interval."""
    reduced_counts = () if interval.model is NORMAL else _REDUCED_ATOM_COUNTS
    for spacing in _ATOM_SPACINGS[interval.length / 2 > _ATOM_SPACINGS]:
        max_count = min(int(np.ceil(interval.length / spacing)) + 1, _MAX_ATOMS)
        for atom_count in [*(count for count in reduced_counts if count < max_count), max_count]:
            offsets = np.linspace(0, min(interval.length, spacing * (atom_count - 1)), atom_count)
            weights = np.full(atom_count, 1 / atom_count)
            yield from _generate_partitions(interval.compute_atoms(offsets), weights, spacing)


def _generate_tail_priors(prior_class: PriorClass, n: float) -> Iterator[_BasePrior]:
    """Yield priors whose tail mass at each atom is at most half of the class's limit."""
    likelihood = prior_class.model.likelihood
    for atom_count in _TAIL_ATOM_COUNTS:
        # For the model's default class these atoms are about equally spaced in standard errors.
        tail_masses = np.exp(-(np.log(n) + _TAIL_LOG_MARGIN) * np.linspace(0, 1, atom_count) ** 2)
        locations = likelihood.stabilise(prior_class.compute_radius(2 * tail_masses))
        weights, max_gap = -np.diff(tail_masses, append=0), np.diff(locations).max()
        if prior_class.model is NORMAL:
            locations = np.concatenate([-locations[:0:-1], locations])
            weights = np.concatenate([weights[:0:-1] / 2, weights[:1], weights[1:] / 2])
        # If even the largest atom count leaves wide gaps, a contracted copy may give more.
        is_largest = atom_count == _TAIL_ATOM_COUNTS[-1]
        spacings = [spacing for spacing in _ATOM_SPACINGS if spacing < max_gap and is_largest]
        if max_gap < _ATOM_SPACINGS[-1]:
            spacings.append(max_gap)
        for spacing in spacings:
            atoms = likelihood.unstabilise(locations * spacing / max_gap)
            yield from _generate_partitions(atoms, weights, spacing)


def _generate_partitions(atoms: Floats, weights: Floats, spacing: float) -> Iterator[_BasePrior]:
    """Yield the prior as one block, and divided into blocks of each suitable length."""
    block_counts = {
        len(atoms) // length
        for length in _BLOCK_LENGTHS
        if _MIN_BLOCK_WIDTH < length * spacing < _MAX_BLOCK_WIDTH
    }
    return (_BasePrior(atoms, weights, count) for count in sorted((block_counts | {1}) - {0}))


def _build_candidate(model: ObservationModel, base: _BasePrior, terms: RiskTerms) -> _Candidate:
    y, node_weights = _build_coarse_nodes(model, base.atoms)
    atom_responses = compute_atom_responses(model, base.atoms, base.weights, y, node_weights)
    directions = _compute_singular_directions(atom_responses, base)
    responses = atom_responses.combine_directions(directions)
    solution = _initialise_half_widths(responses, np.abs(directions), terms)
    return _Candidate(base, directions, responses, solution)


def _optimise_candidate(candidate: _Candidate, terms: RiskTerms) -> _Candidate:
    _, directions, responses, initial = candidate
    optimised = _optimise_half_widths(responses, np.abs(directions), initial.half_widths, terms)
    return candidate._replace(solution=max(optimised, initial, key=lambda solution: solution.bound))


def _build_coarse_nodes(model: ObservationModel, atoms: Floats) -> tuple[Floats, Floats]:
    locations = model.likelihood.stabilise(atoms)
    y = np.arange(locations.min() - _COARSE_MARGIN, locations.max() + _COARSE_MARGIN, _COARSE_STEP)
    if model is POISSON:
        y = np.unique(np.round(model.likelihood.unstabilise(np.maximum(y, 0))))
    return y, np.gradient(y)


def _compute_singular_directions(atom_responses: Responses, base: _BasePrior) -> Floats:
    """Compute the singular vectors of K among the functions with mean 0 on each block of atoms.

    They are discrete analogues of the Hermite and Laguerre functions. Directions on different
    blocks have disjoint supports, so their half-widths are constrained independently.
    """
    atom_count = len(base.atoms)
    operator = np.sqrt(atom_responses.mass)[:, None] * atom_responses.density
    directions = np.zeros((atom_count, atom_count - base.block_count))
    for block_index, indices in enumerate(np.array_split(np.arange(atom_count), base.block_count)):
        basis = _build_zero_mean_basis(base.weights[indices])
        image = operator[:, indices] @ basis
        vectors = basis @ np.linalg.svd(np.linalg.qr(image, mode="r"))[2].T
        columns = slice(indices[0] - block_index, indices[-1] - block_index)
        directions[indices, columns] = vectors / np.abs(vectors).max(axis=0)
    return directions


def _build_zero_mean_basis(weights: Floats) -> Floats:
    """Build an orthonormal basis orthogonal to `weights`, by a Householder reflection."""
    reflector = weights / np.linalg.norm(weights)
    reflector[0] += 1
    return (np.eye(len(weights)) - np.outer(reflector, reflector / reflector[0]))[:, 1:]


def _rescale_to_feasible(constraints: Floats, half_widths: Floats) -> Floats:
    """Shrink `half_widths`, if necessary, until `constraints @ half_widths` is at most 1."""
    return half_widths / max((constraints @ half_widths).max(), 1)


def _initialise_half_widths(
    responses: Responses, constraints: Floats, terms: RiskTerms
) -> _WidthSolution:
    """Return the best of a few greedy solutions, which add the best-estimated directions first."""
    information = (terms.sample_sizes[-1] + 1) * (responses.mass @ responses.density**2)
    standard_errors = 1 / np.sqrt(information + _MIN_INFORMATION)
    sup_norms = constraints.max(axis=0)
    order = np.argsort(standard_errors * sup_norms, kind="stable")
    solutions = []
    for multiple in _INITIAL_WIDTH_MULTIPLES:
        target_widths = np.minimum(
            multiple * np.pi * standard_errors, _MAX_SINGLE_CHANGE / sup_norms
        )
        total_changes = np.cumsum(constraints[:, order] * target_widths[order], axis=1).max(axis=0)
        indices = order[: np.searchsorted(total_changes, _MAX_TOTAL_CHANGE)]
        half_widths = np.zeros(len(order))
        half_widths[indices] = target_widths[indices]
        half_widths = _rescale_to_feasible(constraints, half_widths)
        evaluation = compute_linearised_bound(
            responses.select_directions(indices), half_widths[indices], terms
        )
        solutions.append(_WidthSolution(evaluation.bound, half_widths))
    return max(solutions, key=lambda solution: solution.bound)


def _optimise_half_widths(
    responses: Responses, constraints: Floats, initial_widths: Floats, terms: RiskTerms
) -> _WidthSolution:
    """Locally maximise the linearised bound over the non-zero entries of `initial_widths`."""
    from scipy.optimize import minimize

    indices = np.flatnonzero(initial_widths)
    responses, constraints = responses.select_directions(indices), constraints[:, indices]

    def compute_objective(log_widths: Floats, norm_order: int) -> tuple[float, Floats]:
        # Minus the log bound, and its gradient, after dividing by the p-norm of the constraints.
        widths = np.exp(log_widths)
        changes = np.append(constraints @ widths, 1)
        powers = (changes / changes.max()) ** norm_order
        norm = changes.max() * powers.sum() ** (1 / norm_order)
        log_norm_gradient = (
            (powers[:-1] / np.maximum(changes[:-1], _MIN_POSITIVE))
            @ constraints
            * widths
            / powers.sum()
        )
        bound, gradient = compute_linearised_bound(responses, widths / norm, terms)
        bound = max(bound, _MIN_POSITIVE)
        return -np.log(bound), (gradient.sum() * log_norm_gradient - gradient) / bound

    log_widths = np.log(initial_widths[indices]) + _INITIAL_LOG_OFFSET
    for norm_order in _NORM_ORDERS:
        log_widths = minimize(
            compute_objective,
            log_widths,
            args=(norm_order,),
            jac=True,
            method="L-BFGS-B",
            bounds=[_LOG_WIDTH_BOUNDS] * len(indices),
            options={"maxfun": _MAX_EVALUATIONS, "ftol": _OBJECTIVE_TOLERANCE},
        ).x
    half_widths = np.zeros(len(initial_widths))
    half_widths[indices] = _rescale_to_feasible(constraints, np.exp(log_widths))
    bound = compute_linearised_bound(responses, half_widths[indices], terms).bound
    return _WidthSolution(bound, half_widths)
