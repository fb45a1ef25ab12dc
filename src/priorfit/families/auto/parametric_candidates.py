"""Parametric candidate priors: mixtures of up to four shapes, with their parameters integrated out.

Each candidate starts from a clustering of the pilot's atoms. Its evidence is the Laplace
approximation at the posterior mode, corrected by importance sampling.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from math import lgamma
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.families.auto.grid import Candidate, KernelGrid
from priorfit.families.auto.shapes import (
    EFFECT_SPECS,
    NULL_ATOM,
    MixtureSpec,
    Parameterisation,
    Shape,
    get_mixture_specs,
)
from priorfit.numerics.arrays import Floats, Mask
from priorfit.solvers.newton import NewtonStep, maximise_objective
from priorfit.solvers.result import SolverResult, SolverStatus

# The hyperprior sd of the components' log weights.
_LOG_WEIGHT_SD = 1.4
# The hyperprior mean of the null's log weight for effects, most of which are usually null.
_NULL_LOG_WEIGHT_MEAN = 1.5
# For initial values, the null takes up to this fraction of each pilot atom's weight, and half as
# much from an atom at this distance in typical widths.
_MAX_INITIAL_NULL_FRACTION, _NULL_RADIUS = 0.98, 0.8
# The lower limit on a component's initial weight, in rows, which keeps its logarithm finite.
_MIN_INITIAL_ROW_COUNT = 0.1
# Clusterings of the pilot's atoms are recorded up to this cluster count.
_MAX_CLUSTER_COUNT = 8
# The forward-difference step for the density's Jacobian, in hyperprior standard deviations.
# A larger step increases truncation error; a smaller step increases rounding error.
_FINITE_DIFFERENCE_STEP = 2e-5
# Few searches need more than 25, since those that cannot reach the best evidence are pruned.
_MAX_ITERATIONS = 100
# The search stops when it predicts a smaller gain in log posterior than this.
_GAIN_TOLERANCE = 1e-3
# A candidate whose log evidence is this far below the best has negligible weight, and is dropped.
_MAX_LOG_EVIDENCE_DEFICIT = 10.0
# The number of importance sampling draws, besides the mode. They form antithetic pairs.
_DRAW_COUNT = 48
# A search is pruned if it could not reach the evidence threshold even by gaining these multiples
# of its predicted gain and of its last step's gain.
_PREDICTED_GAIN_FACTOR, _LAST_GAIN_FACTOR = 4, 8
# A step's gain over its first-order prediction is 1/2 for an exact quadratic. Below the first ratio
# the step overshot, and above the second it was too short.
_OVERSHOOT_RATIO, _UNDERSHOOT_RATIO = 1 / 8, 0.85
# The factors by which the damping rises and falls, and by which a step that was too short grows.
_DAMPING_INCREASE, _DAMPING_DECREASE, _STEP_GROWTH = 4, 5, 3


def fit_parametric_candidates(grid: KernelGrid, best_log_evidence: float) -> Iterator[Candidate]:
    """Yield the parametric candidates whose evidence is not negligible beside the best.

    `best_log_evidence` is the largest log evidence among the candidates that are already fitted.
    """
    mapping = Parameterisation(grid)
    log_prior_weights = get_mixture_specs(mapping.lower, mapping.upper)
    initialiser = _Initialiser(mapping)
    fits = []
    for spec in sorted(
        log_prior_weights, key=lambda spec: sum(shape.parameter_count + 1 for shape in spec)
    ):
        if mapping.null is None and not all(shape.has_location for shape in spec):
            continue
        initial_parameters = initialiser.compute_parameters(spec)
        if initial_parameters is None:
            continue
        model = _MixtureModel(mapping, spec)
        mode = model.find_mode(initial_parameters, best_log_evidence - _MAX_LOG_EVIDENCE_DEFICIT)
        if mode is not None:
            fits.append((model, mode))
            best_log_evidence = max(best_log_evidence, mode.log_evidence)
    for model, mode in fits:
        if mode.log_evidence > best_log_evidence - _MAX_LOG_EVIDENCE_DEFICIT:
            yield model.integrate_parameters(mode, log_prior_weights[model.spec])


class _Initialiser:
    """Initial parameters for any candidate, from a hierarchical clustering of the pilot's atoms."""

    def __init__(self, mapping: Parameterisation) -> None:
        self.mapping, pilot = mapping, mapping.grid.pilot
        atoms, weights = pilot.atoms, pilot.prior.weights
        # The key is whether the weight of the null has been removed.
        self.clusterings = {False: _cluster_atoms(atoms, weights)}
        if mapping.null is not None:
            distances = (atoms - pilot.data.stabilise(np.array(mapping.null))) / pilot.typical_width
            null_weights = (
                weights * _MAX_INITIAL_NULL_FRACTION / (1 + (distances / _NULL_RADIUS) ** 4)
            )
            self.null_weight = null_weights.sum()
            self.clusterings[True] = _cluster_atoms(atoms, weights - null_weights)

    def compute_parameters(self, spec: MixtureSpec) -> Floats | None:
        """Return initial parameters, or None if `spec` has more components than the pilot."""
        pilot, has_null = self.mapping.grid.pilot, spec[0] is NULL_ATOM
        shapes = spec[has_null:]
        clusters = self.clusterings[has_null].get(len(shapes)) if shapes else []
        if clusters is None:
            return None
        min_sd = min(pilot.typical_width, pilot.scale) / 3
        parameters = [
            value
            for shape, (_, mean, variance) in zip(shapes, clusters, strict=True)
            for value in shape.match_moments(self.mapping, mean, np.sqrt(variance + min_sd**2))
        ]
        null_weights = [self.null_weight] if has_null else []
        weights = np.maximum(
            [*null_weights, *(cluster[0] for cluster in clusters)],
            _MIN_INITIAL_ROW_COUNT / pilot.total_weight,
        )
        return np.concatenate([parameters, _encode_weights(spec, weights)])


def _cluster_atoms(atoms: Floats, weights: Floats) -> dict[int, list[tuple[float, float, float]]]:
    """Merge adjacent sorted `atoms` by a Ward-type criterion.

    Return a map from each small cluster count to the clusters' masses, means and variances.
    """
    mass, mean, variance = weights + 1e-300, atoms.copy(), np.zeros(len(atoms))
    clusterings = {}
    while True:
        if len(mass) <= _MAX_CLUSTER_COUNT:
            clusterings[len(mass)] = np.column_stack([mass, mean, variance]).tolist()
        if len(mass) == 1:
            return clusterings
        pair_mass, gaps = mass[1:] + mass[:-1], np.diff(mean)
        right_fraction = mass[1:] / pair_mass
        k = int((np.sqrt(mass[:-1] * right_fraction) * gaps**2).argmin())
        variance[k] += right_fraction[k] * (
            variance[k + 1] - variance[k] + (1 - right_fraction[k]) * gaps[k] ** 2
        )
        mass[k], mean[k] = pair_mass[k], mean[k] + right_fraction[k] * gaps[k]
        mass, mean, variance = (np.delete(values, k + 1) for values in (mass, mean, variance))


class _Mode(NamedTuple):
    """The result of a search, with the Laplace approximation to the log evidence there."""

    log_evidence: float
    solver_result: SolverResult[Floats]


class _Evaluation(NamedTuple):
    """The log posterior, its gradient and the information matrix."""

    value: float
    gradient: Floats
    information: Floats


class _LevenbergMarquardt:
    """Step control for `maximise_objective`: one trial per iteration, with adaptive damping."""

    def __init__(self, parameter_count: int, min_value: float) -> None:
        self.identity, self.min_value = np.eye(parameter_count), min_value
        self.damping, self.step_length, self.last_gain = 0.0, 1.0, np.inf

    def compute_step(self, parameters: Floats, current: _Evaluation) -> NewtonStep:
        # The predicted gain includes the damping, as the information of few rows underestimates
        # the curvature.
        damped_information = current.information + self.damping * self.identity
        direction = np.linalg.solve(damped_information, current.gradient)
        return NewtonStep(direction, float(current.gradient @ direction / 2))

    def should_prune(self, parameters: Floats, current: _Evaluation, step: NewtonStep) -> bool:
        max_gain = _PREDICTED_GAIN_FACTOR * step.predicted_gain
        max_gain += _LAST_GAIN_FACTOR * abs(self.last_gain)
        return current.value + max_gain < self.min_value

    def try_step(
        self,
        objective: Callable[[Floats], _Evaluation],
        parameters: Floats,
        current: _Evaluation,
        step: NewtonStep,
    ) -> tuple[Floats, _Evaluation]:
        """Return the trial if it increases the log posterior, and else the current iterate."""
        change = step.direction * min(self.step_length, 1 / np.abs(step.direction).max())
        trial = objective(parameters + change)
        gain, linear_gain = trial.value - current.value, current.gradient @ change
        if gain > 0:
            parameters, current = parameters + change, trial
        # Far from the mode, a few badly fitted rows inflate the information and shorten steps.
        has_overshot = gain < _OVERSHOOT_RATIO * linear_gain
        if has_overshot and self.step_length == 1:
            curvature = (change @ current.information @ change) / (change @ change)
            self.damping = max(_DAMPING_INCREASE * self.damping, curvature)
        elif not has_overshot:
            self.damping /= _DAMPING_DECREASE
        is_too_short = gain > _UNDERSHOOT_RATIO * linear_gain
        self.step_length = _STEP_GROWTH * self.step_length if is_too_short else 1.0
        self.last_gain = gain
        return parameters, current


class _MixtureModel:
    """The posterior of one candidate's parameters.

    The parameter vector has each shape's parameters in turn, then contrasts of their log weights.
    """

    def __init__(self, mapping: Parameterisation, spec: MixtureSpec) -> None:
        self.mapping, self.grid, self.spec = mapping, mapping.grid, spec
        stops = np.cumsum([shape.parameter_count for shape in spec]).tolist()
        self.shape_slices = [
            slice(stop - shape.parameter_count, stop)
            for shape, stop in zip(spec, stops, strict=True)
        ]
        self.weight_slice = slice(stops[-1], None)
        self.contrasts = _build_contrasts(len(spec))
        # Label switching among equal shapes gives the posterior this many equivalent modes.
        self.log_mode_count = sum(lgamma(count + 1) for count in Counter(spec).values())

    def find_mode(self, initial_parameters: Floats, min_log_evidence: float) -> _Mode | None:
        """Return the posterior mode, or None if it cannot reach `min_log_evidence`."""
        control = _LevenbergMarquardt(
            len(initial_parameters), min_log_evidence - self.log_mode_count
        )
        result = maximise_objective(
            self._evaluate_log_posterior,
            initial_parameters,
            tolerance=_GAIN_TOLERANCE,
            max_iterations=_MAX_ITERATIONS,
            compute_step=control.compute_step,
            line_search=control.try_step,
            pruning_callback=control.should_prune,
        )
        if result.status is SolverStatus.PRUNED:
            return None
        log_determinant = np.linalg.slogdet(result.evaluation.information)[1]
        return _Mode(result.objective_value + self.log_mode_count - log_determinant / 2, result)

    def integrate_parameters(self, mode: _Mode, log_prior_weight: float) -> Candidate:
        """Average the prior over the parameters' posterior, by truncated importance sampling."""
        result = mode.solver_result
        points = _build_normal_points(len(result.parameters))
        offsets = np.linalg.solve(np.linalg.cholesky(result.evaluation.information).T, points.T).T
        draws = result.parameters + offsets
        weights = self._decode_weights(draws)
        components = [
            self._evaluate_component(shape, draws[:, shape_slice])
            for shape, shape_slice in zip(self.spec, self.shape_slices, strict=True)
        ]
        densities = np.einsum("tk,ktn->tn", weights, [density for _, density in components])
        log_ratios = (
            self.grid.compute_log_likelihood(densities)
            + ((points**2).sum(axis=1) - (draws**2).sum(axis=1)) / 2
        )
        log_ratios = np.where(self._find_ordered_draws(draws), log_ratios - log_ratios[0], -np.inf)
        ratios = np.exp(log_ratios - log_ratios.max())
        ratios = np.minimum(ratios, ratios.mean() * np.sqrt(len(ratios)))
        log_evidence = (
            mode.log_evidence + log_prior_weight + log_ratios.max() + np.log(ratios.mean())
        )
        weights *= (ratios / ratios.sum())[:, None]
        cell_weights = np.zeros(len(self.grid.lengths))
        atoms, atom_weights = [np.zeros(0)], [np.zeros(0)]
        for shape, weight, (values, _) in zip(self.spec, weights.T, components, strict=True):
            if shape.cdf is None:
                atoms.append(values)
                atom_weights.append(weight)
            else:
                cell_weights += weight @ values
        name = " + ".join(
            f"{count} {shape.name}s" if count > 1 else shape.name
            for shape, count in Counter(self.spec).items()
        )
        locations, masses = np.concatenate(atoms), np.concatenate(atom_weights)
        return Candidate(name, log_evidence, result, cell_weights, locations, masses)

    def _find_ordered_draws(self, draws: Floats) -> Mask:
        """Mark the draws without label switching: equal shapes keep the first draw's order."""
        location_columns: dict[Shape, list[int]] = defaultdict(list)
        for shape, shape_slice in zip(self.spec, self.shape_slices, strict=True):
            if shape.has_location:
                location_columns[shape].append(shape_slice.start)
        is_ordered = np.ones(len(draws), dtype=bool)
        for columns in location_columns.values():
            locations = draws[:, columns]
            is_ordered &= (np.diff(locations[:, np.argsort(locations[0])]) >= 0).all(axis=1)
        return is_ordered

    def _decode_weights(self, draws: Floats) -> Floats:
        """Return the mixture weights, of shape (draw_count, component_count)."""
        logits = draws[:, self.weight_slice] @ self.contrasts + _build_mean_log_weights(self.spec)
        weights = np.exp(logits - logits.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def _evaluate_component(self, shape: Shape, draws: Floats) -> tuple[Floats, Floats]:
        """Return a shape's atom or cell masses for each draw, and the rows' marginal densities."""
        if shape.cdf is None:
            atoms = shape.compute_locations(self.mapping, draws)
            if shape is NULL_ATOM:
                return atoms, np.broadcast_to(
                    self.mapping.null_likelihoods, (len(atoms), len(self.grid.rows))
                )
            return atoms, self.grid.compute_atom_likelihoods(atoms)
        masses = shape.compute_cell_masses(self.mapping, draws)
        return masses, self.grid.banded_cell_likelihoods.multiply_left(masses)

    def _evaluate_log_posterior(self, parameters: Floats) -> _Evaluation:
        weights = self._decode_weights(parameters[None])[0]
        component_densities = np.empty((len(weights), len(self.grid.frequencies)))
        jacobian = np.empty((len(parameters), component_densities.shape[1]))
        for k, (shape, shape_slice) in enumerate(zip(self.spec, self.shape_slices, strict=True)):
            if shape is NULL_ATOM:
                component_densities[k] = self.mapping.null_likelihoods
                continue
            _, densities = self._evaluate_component(
                shape, parameters[shape_slice] + _build_difference_steps(shape.parameter_count)
            )
            component_densities[k] = densities[0]
            jacobian[shape_slice] = (densities[1:] - densities[0]) * (
                weights[k] / _FINITE_DIFFERENCE_STEP
            )
        density = weights @ component_densities
        jacobian[self.weight_slice] = (self.contrasts * weights) @ (component_densities - density)
        gradient, information = self.grid.compute_gradient_and_information(density, jacobian)
        value = float(self.grid.compute_log_likelihood(density) - parameters @ parameters / 2)
        return _Evaluation(value, gradient - parameters, information + np.eye(len(parameters)))


def _encode_weights(spec: MixtureSpec, weights: Floats) -> Floats:
    """Return the parameters that give the components of `spec` these `weights`."""
    return (
        _build_contrasts(len(spec))
        @ (np.log(weights) - _build_mean_log_weights(spec))
        / _LOG_WEIGHT_SD**2
    )


@cache
def _build_contrasts(count: int) -> Floats:
    """Return Helmert contrasts, scaled so that standard normal parameters give the hyperprior."""
    contrasts = np.tril(np.ones((count - 1, count)))
    contrasts[np.arange(count - 1), np.arange(1, count)] = -np.arange(1, count)
    return _LOG_WEIGHT_SD * contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True)


@cache
def _build_mean_log_weights(spec: MixtureSpec) -> Floats:
    """Return the hyperprior means of the components' unnormalised log weights."""
    return np.array(
        [_NULL_LOG_WEIGHT_MEAN * (spec in EFFECT_SPECS and shape is NULL_ATOM) for shape in spec]
    )


@cache
def _build_difference_steps(dimension: int) -> Floats:
    """Return a row of zeros, followed by a forward-difference step in each parameter."""
    return _FINITE_DIFFERENCE_STEP * np.eye(dimension + 1, dimension, -1)


@cache
def _build_normal_points(dimension: int) -> Floats:
    """Return 0 and quasi-Monte Carlo points, with the first three moments of a standard normal."""
    primes = np.array([2, 3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37, 41, 43, 47, 53, 59, 61, 67, 71])
    points = special.ndtri(
        (np.arange(1, _DRAW_COUNT // 2 + 1)[:, None] * np.sqrt(primes[:dimension])) % 1
    )
    points = np.linalg.solve(
        np.linalg.cholesky(2 * points.T @ points / (_DRAW_COUNT + 1)), points.T
    ).T
    return np.concatenate([np.zeros((1, dimension)), points, -points])
