"""Nonparametric candidate priors: logistic Gaussian process densities, and the NPMLE."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.families.auto.grid import Candidate, KernelGrid
from priorfit.numerics.arrays import Floats
from priorfit.solvers.newton import ArmijoLineSearch, NewtonStep, maximise_objective
from priorfit.solvers.result import SolverResult

# Each roughness (the amplitude of the Gaussian process) with its log prior weight. Evidence favours
# smoother densities than squared error does, so the smoothest has a lower weight.
_ROUGHNESS_LEVELS = [(0.9, -6.5), (2.2, -2.8), (5.0, -2.8)]
# The regret of a slightly misspecified parametric candidate grows with the row count, so the prior
# weight of the Gaussian process candidates grows as this power of the row count.
_PRIOR_WEIGHT_EXPONENT = 0.75
# At this frequency, in radians per cell, the spectrum equals that of Brownian motion with the same
# roughness.
_REFERENCE_FREQUENCY = 0.35
# The cosine series has one term for about this many cells.
_CELLS_PER_BASIS_FUNCTION = 2.2
# The scale of the base densities, in units of the pilot's scale.
_BASE_DENSITY_SCALE = 1.5
# For the candidate with an atom at the null: the hyperprior sd of the atom's logit weight, and the
# term that is added to the candidate's log prior weight.
_NULL_LOGIT_SD, _NULL_LOG_PRIOR_WEIGHT = 3.0, -1.5
# Newton's method stops when it predicts a smaller gain in log posterior than this.
_GAIN_TOLERANCE = 0.005
# Rows that concentrate in one cell slow the search, since the step in log density is limited.
_MAX_ITERATIONS = 200
# The last trial is 3**-7 of the Newton step. If even that is no ascent, the search has failed.
_LINE_SEARCH = ArmijoLineSearch(sufficient_increase=0.0, shrink_factor=1 / 3, max_trials=8)
# The largest change in any cell's log density in one step, as the quadratic model is only local.
_MAX_LOG_DENSITY_STEP = 3.0
# The lower limit on a cell's log weight relative to the largest, which prevents underflow.
_MIN_LOG_WEIGHT = -200


def fit_gaussian_process_candidates(grid: KernelGrid) -> Iterator[Candidate]:
    """Yield priors whose log density is a Gaussian process over the cells, around a t density.

    The process is a cosine series whose amplitudes decay as frequency**-1.5.
    """
    cell_count, pilot = len(grid.lengths), grid.pilot
    frequencies = np.pi * np.arange(1, int(cell_count / _CELLS_PER_BASIS_FUNCTION) + 2) / cell_count
    cosines = np.cos(frequencies[:, None] * (np.arange(cell_count) + 0.5))
    cosines *= np.sqrt(2 / cell_count * _REFERENCE_FREQUENCY / frequencies**3)[:, None]
    distances = (grid.midpoints - pilot.centre) / (_BASE_DENSITY_SCALE * pilot.scale)
    base_log_weights = np.log(grid.lengths) - 2 * np.log1p(distances**2)
    sample_size_bonus = _PRIOR_WEIGHT_EXPONENT * np.log1p(pilot.total_weight)
    amplitudes = np.zeros(len(frequencies))
    for roughness, log_prior_weight in _ROUGHNESS_LEVELS:
        basis = roughness * cosines
        mode = _find_mode(
            grid, grid.cell_likelihoods, base_log_weights, basis, amplitudes / roughness
        )
        amplitudes = mode.solver_result.parameters * roughness
        log_evidence = mode.log_evidence + log_prior_weight + sample_size_bonus
        yield Candidate("flexible density", log_evidence, mode.solver_result, mode.weights)
    if pilot.null is None:
        return
    # The atom is treated as an extra cell, whose log weight has a separate parameter.
    roughness, log_prior_weight = _ROUGHNESS_LEVELS[1]
    atoms, basis = np.array([pilot.null]), np.pad(roughness * cosines, (0, 1))
    basis[-1, -1] = _NULL_LOGIT_SD
    likelihoods = np.concatenate([grid.cell_likelihoods, grid.compute_atom_likelihoods(atoms)])
    base_log_weights = np.append(base_log_weights, special.logsumexp(base_log_weights))
    log_evidence, weights, result = _find_mode(
        grid, likelihoods, base_log_weights, basis, np.zeros(len(basis))
    )
    log_evidence += log_prior_weight + sample_size_bonus + _NULL_LOG_PRIOR_WEIGHT
    yield Candidate(
        "zero + flexible density", log_evidence, result, weights[:-1], atoms, weights[-1:]
    )


def build_npmle_candidate(grid: KernelGrid) -> Candidate:
    """Return the pilot NPMLE, with the Laplace approximation to its Dirichlet process evidence."""
    pilot = grid.pilot
    atoms, weights = pilot.prior.atoms, pilot.prior.weights
    distances = (pilot.atoms - pilot.centre) / (_BASE_DENSITY_SCALE * pilot.scale)
    # The base measure is a Cauchy distribution. These are its log masses within one row width.
    log_base_masses = np.log(
        pilot.typical_width / (_BASE_DENSITY_SCALE * np.pi * pilot.scale)
    ) - np.log1p(distances**2)
    log_occam_factors = np.minimum(
        log_base_masses + np.log(2 * np.pi / (1 + pilot.total_weight * weights)), -1
    )
    log_evidence = (
        grid.compute_log_likelihood(weights @ grid.compute_atom_likelihoods(atoms))
        + log_occam_factors.sum()
    )
    log_evidence -= np.log(2 * np.pi * (1 + pilot.total_weight)) / 2
    cell_weights = np.zeros(len(grid.lengths))
    return Candidate(
        "many points", float(log_evidence), pilot.solver_result, cell_weights, atoms, weights
    )


class _Mode(NamedTuple):
    """The cell weights at the posterior mode, with the Laplace approximation to the evidence."""

    log_evidence: float
    weights: Floats
    solver_result: SolverResult[Floats]


class _Evaluation(NamedTuple):
    """The log posterior, with the cell weights and the rows' marginal densities."""

    value: float
    weights: Floats
    density: Floats


def _find_mode(
    grid: KernelGrid,
    likelihoods: Floats,
    base_log_weights: Floats,
    basis: Floats,
    initial_parameters: Floats,
) -> _Mode:
    """Maximise the log posterior of the standard normal coefficients of `basis`."""
    matrix = (
        grid.banded_cell_likelihoods
        if likelihoods is grid.cell_likelihoods
        else grid.build_banded_matrix(likelihoods)
    )
    information = identity = np.eye(len(initial_parameters))

    def evaluate_log_posterior(parameters: Floats) -> _Evaluation:
        log_weights = base_log_weights + parameters @ basis
        weights = np.exp(np.maximum(log_weights - log_weights.max(), _MIN_LOG_WEIGHT))
        weights /= weights.sum()
        density = matrix.multiply_left(weights)
        value = float(grid.compute_log_likelihood(density) - parameters @ parameters / 2)
        return _Evaluation(value, weights, density)

    def compute_step(parameters: Floats, evaluation: _Evaluation) -> NewtonStep:
        nonlocal information
        _, weights, density = evaluation
        centred_basis = basis - (basis @ weights)[:, None]
        gradient, information = grid.compute_gradient_and_information(
            density, matrix.multiply_left(centred_basis * weights)
        )
        gradient -= parameters
        information += identity
        # In cells whose weight should decrease, the exponential adds curvature. Without that term
        # steps overshoot, and rounding errors grow from one to the next.
        cell_gradient = likelihoods @ (grid.frequencies / (density + grid.background_density))
        curvatures = weights * np.maximum(weights @ cell_gradient - cell_gradient, 0)
        direction = np.linalg.solve(
            information + (centred_basis * curvatures) @ centred_basis.T, gradient
        )
        step_ratio = np.abs(direction @ basis).max() / _MAX_LOG_DENSITY_STEP
        return NewtonStep(direction / max(1, step_ratio), float(gradient @ direction / 2))

    result = maximise_objective(
        evaluate_log_posterior,
        initial_parameters,
        tolerance=_GAIN_TOLERANCE,
        max_iterations=_MAX_ITERATIONS,
        compute_step=compute_step,
        line_search=_LINE_SEARCH,
    )
    log_evidence = result.objective_value - np.linalg.slogdet(information)[1] / 2
    return _Mode(log_evidence, result.evaluation.weights, result)
