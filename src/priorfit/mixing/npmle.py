"""The nonparametric maximum likelihood estimate (NPMLE) of a mixing distribution.

Let L be a row's likelihood and f its marginal density. The gradient function D(t) is the weighted
mean of L(t) / f over the rows. Adding mass at t increases the likelihood where D(t) > 1, and at the
maximum D <= 1 everywhere. For another power mean, the rows' weights are tilted.

The solver is a constrained Newton method: it adds atoms at the local maxima of D and updates the
weights. Near the optimum it polishes the iterate by also updating the locations of the atoms.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.mixing.objective import LIKELIHOOD_OBJECTIVE, PowerMean
from priorfit.mixing.problem import ROUNDING_ERROR_PER_ROW, LikelihoodMatrix, MixtureProblem
from priorfit.mixing.weights import MAX_DENSITY_REDUCTION, MIN_DENSITY, find_step_length
from priorfit.mixing.windows import LOG_LIKELIHOOD_CUTOFF, LikelihoodWindows
from priorfit.numerics.arrays import Floats, find_run_starts
from priorfit.numerics.statistics import compute_weighted_quantiles
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete
from priorfit.solvers.quadratic import solve_bounded_quadratic
from priorfit.solvers.result import SolverResult, SolverStatus

# Connected components are batched up to about this row count, to amortise each step's overhead.
_BATCH_ROW_COUNT = 8192
# A cold start for heavy-tailed rows has atoms at this many quantiles of the modes.
_INITIAL_ATOM_COUNT = 32
# EM steps on the weights of a start that has new atoms.
_INITIAL_EM_STEPS = 5
# Local maxima of D above about this value become candidate atoms. The margin below 1 includes
# those that can exceed 1 after a step.
_MIN_CANDIDATE_GRADIENT = 0.9
# The central-difference step for derivatives in an atom's location, in local resolutions. Atoms
# that are closer together than this are always merged.
_FINITE_DIFFERENCE_STEP = 1e-3
# The largest shift of an atom in one step, in local resolutions, as the quadratic model is local.
_MAX_LOCATION_STEP = 0.5
# Added to the curvature in an atom's location, to keep the Hessian positive definite.
_MIN_LOCATION_CURVATURE = 1e-12
# The fractions of a Newton step on locations and weights that are tried, in order.
_POLISH_STEP_LENGTHS = (1, 1 / 3, 1 / 10)
# Polishing starts once a step gains less log-likelihood than this.
_POLISH_GAIN_THRESHOLD = 0.02
# Polishing stops after this many Newton steps, or below this predicted gain in log-likelihood.
_MAX_POLISH_STEPS = 8
_POLISH_GAIN_TOLERANCE = 1e-9
# The search targets this fraction of the tolerance, so that the result does not depend on the
# start, but for at most this many iterations after it meets the tolerance.
_TARGET_TOLERANCE_FRACTION = 0.01
_MAX_EXTRA_ITERATIONS = 6
# Double precision cannot bring the maximum of D closer to 1 than about this.
_MIN_GAP_PER_ROW = 1e-13
# After this many iterations without a smaller gap, rounding error has stalled the search.
_MAX_STALLED_ITERATIONS = 30


@limit_blas_threads()
def fit_mixing_distribution(
    rows: Data,
    bounds: tuple[float, float],
    initial_prior: Discrete | None,
    tolerance: float,
    max_iterations: int,
    objective: PowerMean = LIKELIHOOD_OBJECTIVE,
) -> SolverResult[Discrete]:
    """Compute the NPMLE.

    Rows whose likelihoods do not overlap cannot affect one another, so the problem separates into
    connected components, each with its rows' proportion of the mass. A component whose rows have
    the same mode has one atom there.

    Parameters
    ----------
    rows : Data
        Informative rows of positive weight.
    bounds : tuple of float
        The interval that contains the atoms.
    initial_prior : Discrete or None
        A warm start. Atoms are added for the rows that it gives too little density.
    tolerance : float
        The optimality gap, in log-likelihood, at which the search has converged.
    max_iterations : int
        The iteration limit for each batch of components.
    objective : PowerMean, optional
        A power mean of the densities to maximise instead of the likelihood.

    Returns
    -------
    SolverResult
        The prior, and an upper bound as `optimality_gap`. `objective_value` omits terms that depend
        only on the rows. `iteration_count` is the largest among the batches.
    """
    windows = LikelihoodWindows.from_data(rows, *bounds)
    order, starts = windows.find_connected_components()
    sizes = np.diff(starts, append=len(order))
    modes, total_weight = windows.mode[order], float(rows.weights.sum())
    has_one_mode = np.minimum.reduceat(modes, starts) == np.maximum.reduceat(modes, starts)
    atoms = [modes[starts[has_one_mode]]]
    power_sums = np.add.reduceat(rows.weights[order] ** objective.curvature, starts)[has_one_mode]
    weights = [power_sums ** (1 / objective.curvature)]
    gap, objective_value, iteration_count = 0.0, 0.0, 0

    remaining_indices, sizes = order[np.repeat(~has_one_mode, sizes)], sizes[~has_one_mode]
    offsets = np.cumsum(sizes) - sizes
    batch_starts = offsets[find_run_starts(offsets // _BATCH_ROW_COUNT)]
    for batch in np.split(remaining_indices, batch_starts)[1:]:
        tolerance_fraction = (
            rows.weights[batch].sum() / total_weight + len(batch) / len(remaining_indices)
        ) / 2
        solution = _solve_batch(
            windows.select_rows(batch),
            initial_prior,
            tolerance * tolerance_fraction,
            max_iterations,
            objective,
        )
        atoms.append(solution.atoms)
        weights.append(solution.weights)
        gap += solution.gap
        objective_value += solution.objective_value
        iteration_count = max(iteration_count, solution.iteration_count)
    unique_atoms, atom_indices = np.unique(np.concatenate(atoms), return_inverse=True)
    # This term bounds the likelihood outside the windows, and rounding error.
    gap += float(
        total_weight * (len(unique_atoms) * np.exp(-LOG_LIKELIHOOD_CUTOFF) + ROUNDING_ERROR_PER_ROW)
    )
    prior = Discrete(unique_atoms, np.bincount(atom_indices, np.concatenate(weights)))
    status = SolverStatus.CONVERGED
    if not gap <= tolerance:
        is_at_limit = iteration_count >= max_iterations
        status = SolverStatus.MAX_ITERATIONS if is_at_limit else SolverStatus.STALLED
    return SolverResult(prior, objective_value, status, iteration_count, gap)


class _BatchSolution(NamedTuple):
    """The NPMLE of a batch of connected components. `weights` are in units of row weight."""

    atoms: Floats
    weights: Floats
    objective_value: float
    gap: float
    iteration_count: int


@dataclass(frozen=True, eq=False)
class _DiscreteMixture:
    """Sorted atoms, positive weights that sum to 1, and each row's marginal density."""

    atoms: Floats
    weights: Floats
    density: Floats

    @classmethod
    def from_matrix(
        cls, matrix: LikelihoodMatrix, atoms: Floats, weights: Floats
    ) -> "_DiscreteMixture":
        """Build the mixture with these `weights` on the `atoms` that are the matrix's columns."""
        weights = weights / weights.sum()
        is_positive = weights > 0
        return cls(
            atoms[is_positive],
            weights[is_positive],
            np.maximum(matrix.multiply(weights), MIN_DENSITY),
        )

    @classmethod
    def from_atoms(
        cls, problem: MixtureProblem, atoms: Floats, weights: Floats
    ) -> "_DiscreteMixture":
        """Build the mixture of `atoms`, which may be unsorted or repeated."""
        order = np.argsort(atoms)
        starts = find_run_starts(atoms[order])
        atoms, weights = atoms[order[starts]], np.add.reduceat(weights[order], starts)
        return cls.from_matrix(LikelihoodMatrix(problem, atoms), atoms, weights)

    def compute_gain(self, baseline: "_DiscreteMixture", problem: MixtureProblem) -> float:
        """Return this mixture's objective value minus that of `baseline`."""
        log_ratios = np.log(self.density / baseline.density)
        return problem.total_weight * problem.objective.compute_gain(
            problem.tilt_proportions(baseline.density), log_ratios
        )


class _GradientScan:
    """The gradient function of a mixture, at its atoms and at each maximum that could exceed 1."""

    def __init__(self, problem: MixtureProblem, mixture: _DiscreteMixture) -> None:
        self.problem, self.mixture = problem, mixture
        coefficients = problem.tilt_proportions(mixture.density) / mixture.density
        self.atoms = np.union1d(
            mixture.atoms, problem.find_local_maxima(coefficients, _MIN_CANDIDATE_GRADIENT)
        )
        self.weights = np.zeros(len(self.atoms))
        self.weights[np.searchsorted(self.atoms, mixture.atoms)] = mixture.weights
        self.matrix = LikelihoodMatrix(problem, self.atoms)
        self.gradient = self.matrix.multiply_transposed(coefficients)
        #: An upper bound on the maximum log-likelihood minus that of `mixture`.
        self.gap = problem.total_weight * float(np.log(max(self.gradient.max(), 1)))

    def update_weights(self) -> _DiscreteMixture:
        """Return the mixture after a Newton step and an EM step on the weights of `atoms`."""
        objective, density = self.problem.objective, self.mixture.density
        proportions = self.problem.tilt_proportions(density)
        hessian = self.matrix.compute_gram_blocks(
            np.sqrt(objective.curvature * proportions) / density
        )
        step = solve_bounded_quadratic(
            hessian, np.zeros(len(self.atoms)), self.gradient - 1, -self.weights
        )
        density_change = self.matrix.multiply(step) / density
        length = find_step_length(proportions, density_change, step, self.gradient - 1, objective)
        density = np.maximum(density * (1 + length * density_change), MIN_DENSITY)
        gradient = self.matrix.multiply_transposed(self.problem.tilt_proportions(density) / density)
        weights = (self.weights + length * step) * objective.compute_em_factors(gradient)
        return _DiscreteMixture.from_matrix(self.matrix, self.atoms, np.maximum(weights, 0))


def _solve_batch(
    windows: LikelihoodWindows,
    initial_prior: Discrete | None,
    tolerance: float,
    max_iterations: int,
    objective: PowerMean,
) -> _BatchSolution:
    windows, origin = windows.shift_to_origin()
    problem = MixtureProblem(windows, objective)
    atoms = weights = np.zeros(0)
    if initial_prior is not None:
        atoms = initial_prior.atoms - origin
        is_relevant = (
            (atoms >= windows.lower.min())
            & (atoms <= windows.upper.max())
            & (initial_prior.weights > 0)
        )
        atoms, weights = atoms[is_relevant], initial_prior.weights[is_relevant]
    tolerance = max(tolerance, _MIN_GAP_PER_ROW * problem.total_weight)
    initial_mixture = _build_initial_mixture(problem, atoms, weights)
    scan, iteration_count = _optimise_mixture(problem, initial_mixture, tolerance, max_iterations)
    atoms, weights, gap = scan.mixture.atoms + origin, scan.mixture.weights, scan.gap
    if origin:
        rounded_mixture = _DiscreteMixture.from_atoms(problem, atoms - origin, weights)
        gap += max(scan.mixture.compute_gain(rounded_mixture, problem), 0)
    mass_factor = objective.compute_mass_factor(problem.row_proportions, scan.mixture.density)
    objective_value = problem.total_weight * objective.compute_gain(
        problem.row_proportions, np.log(scan.mixture.density)
    )
    return _BatchSolution(
        atoms, weights * problem.total_weight * mass_factor, objective_value, gap, iteration_count
    )


def _build_initial_mixture(
    problem: MixtureProblem, atoms: Floats, weights: Floats
) -> _DiscreteMixture:
    """Return a mixture of `atoms`, which may be empty, and new atoms for rows of low density."""
    proportions = problem.row_proportions
    uncovered_indices = np.arange(len(proportions))
    if problem.has_heavy_tails and not len(atoms):
        # Heavy tails produce many outlying rows, and few of those need a separate atom.
        levels = (np.arange(_INITIAL_ATOM_COUNT) + 0.5) / _INITIAL_ATOM_COUNT
        atoms = compute_weighted_quantiles(problem.windows.mode, proportions, levels)
        weights = np.full(_INITIAL_ATOM_COUNT, 1 / _INITIAL_ATOM_COUNT)
    if len(atoms):
        mixture = _DiscreteMixture.from_atoms(problem, np.clip(atoms, *problem.bounds), weights)
        # At the maximum, each row's density is at least its proportion of the total weight.
        uncovered_indices = np.flatnonzero(mixture.density < proportions / MAX_DENSITY_REDUCTION)
        if not len(uncovered_indices):
            return mixture
        atoms, weights = mixture.atoms, mixture.weights
    modes = problem.windows.mode[uncovered_indices]
    u = problem.stabilise(modes)
    resolution = problem.get_resolution(u)
    bins = np.floor(u / resolution) * resolution
    order = np.lexsort((problem.windows.compute_resolution()[uncovered_indices], bins))
    starts = find_run_starts(bins[order])
    # Each bin gets an atom at its narrowest row's mode, so an isolated row starts at its optimum.
    atoms = np.concatenate([atoms, modes[order[starts]]])
    weights = np.concatenate(
        [weights, np.add.reduceat(proportions[uncovered_indices][order], starts)]
    )
    mixture = _DiscreteMixture.from_atoms(problem, atoms, weights)
    atoms, weights = mixture.atoms, mixture.weights
    matrix = LikelihoodMatrix(problem, atoms)
    for _ in range(_INITIAL_EM_STEPS):
        density = np.maximum(matrix.multiply(weights), MIN_DENSITY)
        weights = weights * matrix.multiply_transposed(proportions / density)
    return _DiscreteMixture.from_matrix(matrix, atoms, np.maximum(weights, 0))


def _optimise_mixture(
    problem: MixtureProblem, mixture: _DiscreteMixture, tolerance: float, max_iterations: int
) -> tuple[_GradientScan, int]:
    """Alternate weight updates with polishing, and return the best iterate and iteration count."""
    best_scan = scan = _GradientScan(problem, mixture)
    gain, polish_threshold = np.inf, _POLISH_GAIN_THRESHOLD
    is_best_polished, remaining_iterations = False, _MAX_STALLED_ITERATIONS
    polished = None
    for iteration_count in range(1, max_iterations + 1):
        if polished is None and (gain < polish_threshold or scan.gap <= tolerance):
            polished = _polish_mixture(problem, mixture)
            polish_threshold = (
                _POLISH_GAIN_THRESHOLD if polished else min(gain, polish_threshold) / 10
            )
        else:
            polished = None
        next_mixture = polished or scan.update_weights()
        gain, mixture = next_mixture.compute_gain(mixture, problem), next_mixture
        scan = _GradientScan(problem, mixture)
        if polished and scan.gap <= _TARGET_TOLERANCE_FRACTION * tolerance:
            return scan, iteration_count
        is_polished = polished is not None and scan.gap <= tolerance
        remaining_iterations -= 1
        if (is_polished, -scan.gap) > (is_best_polished, -best_scan.gap):
            if best_scan.gap > tolerance:
                remaining_iterations = (
                    _MAX_STALLED_ITERATIONS if scan.gap > tolerance else _MAX_EXTRA_ITERATIONS
                )
            best_scan, is_best_polished = scan, is_polished
        if not remaining_iterations:
            return best_scan, iteration_count
    return best_scan, max_iterations


def _polish_mixture(
    problem: MixtureProblem, initial_mixture: _DiscreteMixture
) -> _DiscreteMixture | None:
    """Merge near-duplicate atoms and run Newton's method. Return None if the objective falls."""
    mixture = _merge_adjacent_atoms(problem, initial_mixture)
    for _ in range(_MAX_POLISH_STEPS):
        previous_mixture = mixture
        mixture, predicted_gain = _update_locations_and_weights(problem, previous_mixture)
        if mixture is previous_mixture or predicted_gain < _POLISH_GAIN_TOLERANCE:
            break
    gain = mixture.compute_gain(initial_mixture, problem)
    return mixture if gain >= -problem.rounding_error else None


def _merge_adjacent_atoms(problem: MixtureProblem, mixture: _DiscreteMixture) -> _DiscreteMixture:
    """Replace adjacent atoms on one peak of the gradient function by their weighted mean."""
    atoms, weights = mixture.atoms, mixture.weights
    u = problem.stabilise(atoms)
    midpoints = (u[1:] + u[:-1]) / 2
    points = np.empty(2 * len(atoms) - 1)
    points[::2] = atoms
    points[1::2] = np.clip(problem.convert_to_theta(midpoints), atoms[:-1], atoms[1:])
    coefficients = problem.tilt_proportions(mixture.density) / mixture.density
    gradient = LikelihoodMatrix(problem, points).multiply_transposed(coefficients)
    distance = np.diff(u) / problem.get_resolution(midpoints)
    is_concave = 2 * gradient[1::2] >= gradient[:-1:2] + gradient[2::2]
    is_merged = (distance < 1) & is_concave | (distance < _FINITE_DIFFERENCE_STEP)
    if not is_merged.any():
        return mixture
    is_start = np.append(True, ~is_merged)
    starts = np.flatnonzero(is_start)
    offsets = atoms - atoms[starts][np.cumsum(is_start) - 1]
    merged_weights = np.add.reduceat(weights, starts)
    merged_atoms = atoms[starts] + np.add.reduceat(weights * offsets, starts) / merged_weights
    return _DiscreteMixture.from_atoms(problem, merged_atoms, merged_weights)


def _update_locations_and_weights(
    problem: MixtureProblem, mixture: _DiscreteMixture
) -> tuple[_DiscreteMixture, float]:
    """Return the mixture after a joint Newton step, and the step's predicted gain.

    The variables are each atom's weight, and its weight times its shift, because the density is
    nearly linear in those. If the line search fails, `mixture` itself is returned.
    """
    atoms, weights = mixture.atoms, mixture.weights
    u = problem.stabilise(atoms)
    resolution = problem.get_resolution(u)
    difference_step = np.maximum(_FINITE_DIFFERENCE_STEP * resolution, 4 * np.spacing(np.abs(u)))
    points = problem.convert_to_theta(u[:, None] + difference_step[:, None] * [-1, 0, 1])
    points[:, 1] = atoms
    stencil = _build_stencil((problem.stabilise(points) - u[:, None]) / resolution[:, None])
    matrix = LikelihoodMatrix(problem, points, stencil)
    proportions = problem.tilt_proportions(mixture.density)
    gradient, slope, curvature = (
        matrix.multiply_transposed(proportions / mixture.density).reshape(-1, 3).T
    )
    hessian = matrix.compute_gram_blocks(
        np.sqrt(problem.objective.curvature * proportions) / mixture.density
    )
    is_interior = stencil[:, 1, 0] != 0
    location_damping = (
        np.where(
            is_interior, np.maximum(-curvature, 0) + np.abs(slope) + _MIN_LOCATION_CURVATURE, 1
        )
        / weights
    )
    lagrangian_gradient = np.column_stack([gradient - 1, slope]).ravel()
    step = solve_bounded_quadratic(
        hessian,
        np.column_stack([np.zeros(len(atoms)), location_damping]).ravel(),
        lagrangian_gradient,
        np.column_stack([-weights, np.full(len(atoms), -np.inf)]).ravel(),
    )
    predicted_gain = problem.total_weight * float(lagrangian_gradient @ step) / 2
    for length in _POLISH_STEP_LENGTHS:
        trial_weights = weights + length * step[::2]
        is_positive = trial_weights > 0
        shift = np.clip(
            length * step[1::2][is_positive] / trial_weights[is_positive],
            -_MAX_LOCATION_STEP,
            _MAX_LOCATION_STEP,
        )
        trial_atoms = np.where(
            is_interior[is_positive],
            problem.convert_to_theta(u[is_positive] + shift * resolution[is_positive]),
            atoms[is_positive],
        )
        trial = _DiscreteMixture.from_atoms(problem, trial_atoms, trial_weights[is_positive])
        if trial.compute_gain(mixture, problem) >= -problem.rounding_error:
            return trial, predicted_gain
    return mixture, predicted_gain


def _build_stencil(offsets: Floats) -> Floats:
    """Return three-point weights for a value and two derivatives, of shape (atom_count, 3, 3).

    `offsets` are the points minus the atom. The derivatives are 0 for an atom at a bound.
    """
    left_step, right_step = -offsets[:, 0], offsets[:, 2]
    is_interior = (left_step > 0) & (right_step > 0)
    left_step, right_step = (
        np.where(is_interior, left_step, 1),
        np.where(is_interior, right_step, 1),
    )
    left_factor, right_factor = (
        is_interior / (left_step * (left_step + right_step)),
        is_interior / (right_step * (left_step + right_step)),
    )
    stencil = np.zeros((len(offsets), 3, 3))
    stencil[:, 0, 1] = 1
    stencil[:, 1, 0], stencil[:, 1, 2] = -left_factor * right_step, right_factor * left_step
    stencil[:, 2, 0], stencil[:, 2, 2] = 2 * left_factor, 2 * right_factor
    stencil[:, 1:, 1] = -stencil[:, 1:, 0] - stencil[:, 1:, 2]
    return stencil
