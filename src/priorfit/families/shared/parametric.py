"""Maximum likelihood for two-parameter priors whose marginal density has no closed form.

The parameters are (centre, log variance) on the scale v of the quadrature: log(theta) for positive
priors, and otherwise theta. The likelihood and its derivatives come from one quadrature.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
from scipy import special

from priorfit import priors
from priorfit.data import Data
from priorfit.families.base import Optimum
from priorfit.families.shared import row_statistics
from priorfit.families.shared.row_statistics import thin_rows
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.numerics.quadrature import LEGENDRE_WEIGHTS, compute_panel_nodes, subdivide_panels
from priorfit.numerics.special_functions import compute_digamma_minus_log
from priorfit.parallel.blas import limit_blas_threads
from priorfit.posteriors.integration.log_density import LogDensity, tabulate_log_density
from priorfit.posteriors.integration.panels import iterate_panels
from priorfit.priors import Discrete, Prior
from priorfit.solvers.newton import ArmijoLineSearch, NewtonStep, maximise_objective
from priorfit.solvers.result import SolverResult, SolverStatus, select_best_result
from priorfit.solvers.scalar import maximise_scalar_function

# Nodes this far into a doubly exponential tail have zero weight. Clipping keeps their scores
# finite.
_MAX_EXPONENT = 100.0
# From this shape the Fisher information of log(shape) is taken as its limit, 1/2, since the exact
# formula suffers from cancellation.
_MIN_ASYMPTOTIC_SHAPE = 1e4
# The quadrature covers the region where the log integrand is within this of its maximum.
_QUADRATURE_DEPTH = 30.0
# The number of rows integrated at once, which bounds memory.
_BLOCK_ROW_COUNT = 1024
# The iteration limit from each start. Every iteration costs a quadrature over all rows.
_MAX_ITERATIONS = 100
# A warm start that needs more iterations than this is not near a maximum, and is discarded.
_MAX_WARM_ITERATIONS = 8
# The longest step in either parameter, in the units of `_MultistartSearch.compute_units`.
_MAX_STEP = 3.0
# A search is pruned within this distance, in the same units, of a better iterate of another.
_PRUNING_DISTANCES = np.array([0.25, 0.5])
# The last step is taken without evaluation if it is below this fraction of the longest step.
_MAX_UNCHECKED_STEP = 0.01
# Trials are costly, so the line search shrinks the step quickly and accepts any increase.
_LINE_SEARCH = ArmijoLineSearch(sufficient_increase=0.0, shrink_factor=0.25, max_trials=8)
# The number of local maxima that are refined in the search for the best single atom.
_ATOM_PEAK_COUNT = 2
# The number of thinned rows on which the starts are first optimised.
_PILOT_ROW_COUNT = 600
# Quadrature on the log scale loses precision under a prior with a smaller relative sd.
_MIN_LOG_SCALE_SD = 1e-7
# The rows cannot distinguish a point mass from a prior whose sd is this fraction of their se.
_MIN_SD_RATIO = 1e-3
# Twice the predicted gain in log-likelihood up to which a failed line search is attributed to
# rounding.
_ROUNDING_GAP = 1e-3
# The tolerance on the log-likelihood, in total plus per unit of row weight for rounding error.
_TOLERANCE, _TOLERANCE_PER_UNIT = 1e-9, 1e-12
# A single atom is returned unless a continuous prior gains this multiple of the tolerance.
_ATOM_TOLERANCE_FACTOR = 100
# The quantile levels of the estimates that are scanned for the best single atom.
_ATOM_LEVELS = np.linspace(0, 1, 51)
# The accuracy of that atom, in widths of the precise rows.
_ATOM_RESOLUTION_WIDTHS = 1e-8
# This fraction of the tolerance is added to each curvature, so that a flat direction has a finite
# step.
_RIDGE_RATIO = 1e-3
# The log scale factor of a panel is clipped here, which avoids underflow.
_MIN_LOG_FACTOR = -600
# The number of subpanels per panel with which the mass of a tabulated prior is measured.
_SUBPANEL_COUNT = 8
# Up to this many rows, the starts are optimised on all rows directly.
_MAX_ROW_COUNT_WITHOUT_PILOT = 3 * _PILOT_ROW_COUNT
# The centre of a positive prior may lie this far below the smallest log estimate, short of
# underflow.
_LOG_CENTRE_MARGIN = 250
# The upper bound on 1 / shape of a positive prior, per row or per unit of row weight.
_MAX_VARIANCE_PER_ROW = 1e4
# A start's sd is at least the se divided by this, since the likelihood is flat in a smaller one.
_MAX_INITIAL_SE_TO_SD = 10
# The quantile levels at which estimates are clipped, for the start that treats outliers as noise.
_WINSORISING_LEVELS = np.array([0.1, 0.9])


class Parameterisation(ABC):
    """A two-parameter family that tends to a point mass at its centre as the variance falls."""

    is_positive: ClassVar[bool]

    @abstractmethod
    def build_prior(self, centre: float, log_variance: float) -> priors.Prior:
        """Build the prior with these parameters."""

    @abstractmethod
    def get_parameters(self, prior: priors.Prior) -> Floats | None:
        """Return the centre and log variance of `prior`, or None if it is not in this family."""

    @abstractmethod
    def compute_scores(self, offset: Floats, log_variance: float) -> list[Floats]:
        """Return the gradient of the log density in the two parameters, at v = centre + offset."""

    @abstractmethod
    def compute_mean_hessian(self, scores: Floats, log_variance: float) -> Floats:
        """Return the mean Hessian of the log density, given its mean `scores`."""

    @abstractmethod
    def estimate_moments(self, v: Floats, proportions: Floats) -> tuple[float, float]:
        """Return approximate maximum likelihood centre and variance, for noise-free `v`."""


class NormalParameterisation(Parameterisation):
    """Normal priors."""

    is_positive = False

    def build_prior(self, centre: float, log_variance: float) -> priors.Prior:
        return priors.Normal(centre, math.exp(log_variance / 2))

    def get_parameters(self, prior: priors.Prior) -> Floats | None:
        if not isinstance(prior, priors.Normal) or not prior.sd():
            return None
        return np.array([prior.mean(), 2 * math.log(prior.sd())])

    def compute_scores(self, offset: Floats, log_variance: float) -> list[Floats]:
        centre_score = offset * math.exp(-log_variance)
        return [centre_score, (centre_score * offset - 1) / 2]

    def compute_mean_hessian(self, scores: Floats, log_variance: float) -> Floats:
        return -np.array([[math.exp(-log_variance), scores[0]], [scores[0], scores[1] + 0.5]])

    def estimate_moments(self, v: Floats, proportions: Floats) -> tuple[float, float]:
        mean = float(proportions @ v)
        return mean, float(proportions @ (v - mean) ** 2)


@dataclass(frozen=True)
class GammaParameterisation(Parameterisation):
    """theta**power is gamma, with mean exp(power * centre) and shape 1 / variance."""

    is_positive = True

    #: 1 or -1.
    power: int

    def build_prior(self, centre: float, log_variance: float) -> priors.Prior:
        prior_class = priors.Gamma if self.power > 0 else priors.InverseGamma
        return prior_class(math.exp(-log_variance), math.exp(-log_variance - self.power * centre))

    def get_parameters(self, prior: priors.Prior) -> Floats | None:
        if not isinstance(prior, priors.Gamma if self.power > 0 else priors.InverseGamma):
            return None
        log_shape, log_rate = map(math.log, prior.parameters().values())
        return np.array([self.power * (log_shape - log_rate), -log_shape])

    def compute_scores(self, offset: Floats, log_variance: float) -> list[Floats]:
        shape, z = math.exp(-log_variance), np.minimum(self.power * offset, _MAX_EXPONENT)
        relative_deviation = np.expm1(z)
        return [
            self.power * shape * relative_deviation,
            shape * (relative_deviation - z + _compute_scalar_digamma_minus_log(shape)),
        ]

    def compute_mean_hessian(self, scores: Floats, log_variance: float) -> Floats:
        shape = math.exp(-log_variance)
        information = 0.5
        if shape < _MIN_ASYMPTOTIC_SHAPE:
            information = shape * (shape * float(special.polygamma(1, shape)) - 1)
        return -np.array(
            [[shape + self.power * scores[0], scores[0]], [scores[0], scores[1] + information]]
        )

    def estimate_moments(self, v: Floats, proportions: Floats) -> tuple[float, float]:
        z = self.power * v
        log_mean = float(z.max() + np.log(proportions @ np.exp(z - z.max())))
        return self.power * log_mean, max(2 * (log_mean - float(proportions @ z)), 0)


def _compute_scalar_digamma_minus_log(shape: float) -> float:
    return float(compute_digamma_minus_log(np.array([shape]))[0])


class LikelihoodEvaluation(NamedTuple):
    """The log-likelihood at `parameters`, minus the saturated one, and its derivatives."""

    parameters: Floats
    value: float
    gradient: Floats
    hessian: Floats


def evaluate_likelihood(
    rows: Data, parameterisation: Parameterisation, parameters: Floats
) -> LikelihoodEvaluation:
    """Compute the log-likelihood and its derivatives from one quadrature.

    A row's gradient is the posterior mean of the prior's score. Its Hessian is the posterior mean
    of the prior's Hessian plus the posterior covariance of the score.
    """
    centre, log_variance = parameters.tolist()
    density = tabulate_log_density(
        parameterisation.build_prior(centre, log_variance).components()[0], rows
    )
    value, gradient, hessian = 0.0, np.zeros(2), np.zeros((2, 2))
    for block in iterate_blocks(len(rows), _BLOCK_ROW_COUNT):
        block_rows, panel_integrals = rows.take(block), []
        for panels in iterate_panels(block_rows, density, log_cutoff=_QUADRATURE_DEPTH):
            offsets = compute_panel_nodes(panels.left - centre, panels.right - centre)
            centre_score, variance_score = parameterisation.compute_scores(offsets, log_variance)
            centre_term = panels.values * centre_score
            variance_term = panels.values * variance_score
            terms = (
                panels.values,
                centre_term,
                variance_term,
                centre_term * centre_score,
                centre_term * variance_score,
                variance_term * variance_score,
            )
            panel_integrals.append(
                [panels.row, panels.log_scale, *(LEGENDRE_WEIGHTS @ term for term in terms)]
            )
        row_indices, log_factors, *sums = (
            np.concatenate(column) for column in zip(*panel_integrals, strict=True)
        )
        row_maxima = np.full(len(block_rows), -np.inf)
        np.maximum.at(row_maxima, row_indices, log_factors)
        if row_maxima.min() == -np.inf:
            return LikelihoodEvaluation(parameters, -np.inf, gradient, hessian)
        factors = np.exp(np.maximum(log_factors - row_maxima[row_indices], _MIN_LOG_FACTOR))
        totals = np.array(
            [np.bincount(row_indices, factors * term, len(block_rows)) for term in sums]
        )
        means, second_moments = np.split(totals[1:] / totals[0], [2])
        value += float(block_rows.weights @ (row_maxima + np.log(totals[0])))
        gradient += means @ block_rows.weights
        moment_matrix = (second_moments @ block_rows.weights)[[[0, 1], [1, 2]]]
        hessian += moment_matrix - (means * block_rows.weights) @ means.T
    # The tabulated prior has mass 1 and mean score 0 only up to errors that n rows would multiply.
    total_weight = float(rows.weights.sum())
    log_mass, score_bias = _compute_quadrature_errors(density, parameterisation, parameters)
    value -= total_weight * log_mass
    gradient -= total_weight * score_bias
    hessian += total_weight * parameterisation.compute_mean_hessian(
        gradient / total_weight, log_variance
    )
    return LikelihoodEvaluation(parameters, value, gradient, hessian)


def _compute_quadrature_errors(
    density: LogDensity, parameterisation: Parameterisation, parameters: Floats
) -> tuple[float, Floats]:
    """Return the log mass and the mean score of a tabulated prior, both ideally 0."""
    panel_indices = np.flatnonzero(density.log_masses[1] > -2 * _QUADRATURE_DEPTH)
    parent, left, right = subdivide_panels(
        density.left[panel_indices], density.right[panel_indices], _SUBPANEL_COUNT
    )
    masses = np.exp(density(compute_panel_nodes(left, right), panel_indices[parent]))
    masses *= LEGENDRE_WEIGHTS[:, None] * (right - left)
    scores = parameterisation.compute_scores(
        compute_panel_nodes(left - parameters[0], right - parameters[0]), parameters[1]
    )
    mass = float(masses.sum())
    return float(np.log(mass)), np.array([np.vdot(masses, part) for part in scores]) / mass


class _AtomEvaluation(NamedTuple):
    theta: float
    value: float


def fit_parametric_prior(
    rows: Data,
    parameterisation: Parameterisation,
    initial_prior: Prior | None,
    centre: float | None = None,
) -> Optimum:
    """Find the best prior in `parameterisation`, or its point-mass limit. `centre` may be fixed.

    The likelihood can have several local maxima: outliers may be noise or signal, and precise rows
    may agree when imprecise ones do not. So Newton's method starts from a prior for each case.
    `initial_prior` is tried first, and the other searches are pruned when they come near its path.
    """
    with limit_blas_threads():
        atom = (
            _find_best_atom(rows, parameterisation)
            if centre is None
            else _evaluate_atom(rows, centre)
        )
        if centre is None and not np.ptp(rows.estimate()):
            return Optimum(Discrete([atom.theta]))
        search = _MultistartSearch(rows, parameterisation, atom, centre)
        starts = search.starts
        if len(rows) > _MAX_ROW_COUNT_WITHOUT_PILOT:
            pilots = search.run_from_starts(thin_rows(rows, _PILOT_ROW_COUNT), starts)
            starts = [
                search.clip_start(pilot.parameters)
                for pilot in pilots
                if pilot.status is not SolverStatus.PRUNED
            ]
        warm_start = (
            None if initial_prior is None else parameterisation.get_parameters(initial_prior)
        )
        result = select_best_result(search.run_from_starts(rows, starts, warm_start))
    if result.objective_value <= atom.value + _ATOM_TOLERANCE_FACTOR * search.tolerance:
        result = replace(result, objective_value=atom.value, status=SolverStatus.CONVERGED)
        return Optimum.from_solver_result(Discrete([atom.theta]), result)
    return Optimum.from_solver_result(
        parameterisation.build_prior(*result.parameters.tolist()), result
    )


def _evaluate_atom(rows: Data, theta: float) -> _AtomEvaluation:
    return _AtomEvaluation(theta, float(rows.weights @ rows.log_ratio(np.array([theta]))))


def _find_best_atom(rows: Data, parameterisation: Parameterisation) -> _AtomEvaluation:
    pooled = rows.stabilise(np.array(row_statistics.compute_pooled_estimate(rows)))
    candidates = np.append(row_statistics.compute_estimate_quantiles(rows, _ATOM_LEVELS), pooled)
    lower_bound = rows.stabilise(np.array(0.0)) if parameterisation.is_positive else -np.inf
    candidates = np.unique(np.maximum(candidates, lower_bound))

    def evaluate_location(stabilised_theta: float) -> _AtomEvaluation:
        return _evaluate_atom(rows, float(rows.unstabilise(np.array(stabilised_theta))))

    resolution = max(
        _ATOM_RESOLUTION_WIDTHS * row_statistics.compute_precise_row_width(rows),
        4 * float(np.spacing(np.abs(candidates).min())),
    )
    return maximise_scalar_function(
        evaluate_location, candidates, resolution=resolution, max_peak_count=_ATOM_PEAK_COUNT
    ).evaluation


class _MultistartSearch:
    """Bound-constrained Newton's method from several starts."""

    def __init__(
        self,
        rows: Data,
        parameterisation: Parameterisation,
        atom: _AtomEvaluation,
        centre: float | None,
    ) -> None:
        self.parameterisation = parameterisation
        total_weight = float(rows.weights.sum())
        self.tolerance = _TOLERANCE + _TOLERANCE_PER_UNIT * total_weight
        v, atom_location = rows.estimate(), atom.theta
        self.se = row_statistics.compute_precise_row_se(rows, atom_location)
        if parameterisation.is_positive:
            # Estimates within a standard error of 0 hardly determine their logarithm.
            min_estimate = row_statistics.compute_precise_row_se(rows, 0.0)
            v = np.log(np.maximum(v, min_estimate))
            atom_location = math.log(max(atom_location, min_estimate))
            theta = math.exp(atom_location)
            self.se = min(row_statistics.compute_precise_row_se(rows, theta) / theta, 1)
            # One outlier in n rows requires a shape of about 1 / (n * log(distance)).
            low, max_log_variance = (
                v.min() - _LOG_CENTRE_MARGIN,
                math.log(_MAX_VARIANCE_PER_ROW * max(total_weight, len(rows))),
            )
            high = max(v.max(), atom_location)
        else:
            low, high = (v.min(), v.max()) if centre is None else (centre, centre)
            max_log_variance = 2 * math.log(np.ptp(np.append(v, atom_location)) + self.se) + 2
        min_sd = (
            _MIN_LOG_SCALE_SD
            if parameterisation.is_positive
            else 100 * float(np.spacing(abs(atom_location)))
        )
        min_log_variance = 2 * math.log(max(_MIN_SD_RATIO * self.se, min_sd))
        self.low = np.array([low, min_log_variance])
        self.high = np.array([high, max(max_log_variance, min_log_variance)])

        proportions = rows.weights / total_weight
        stabilised = row_statistics.compute_stabilised_estimates(rows)
        deciles = row_statistics.compute_estimate_quantiles(rows, _WINSORISING_LEVELS)
        is_central = (stabilised >= deciles[0]) & (stabilised <= deciles[1])
        winsorised = np.clip(v, v[is_central].min(), v[is_central].max())
        initial_moments = (
            parameterisation.estimate_moments(v, proportions),
            parameterisation.estimate_moments(winsorised, proportions),
            (atom_location, 0.0),
        )
        self.starts = []
        for mean, variance in initial_moments:
            bias = 0.0 if centre is None else mean - centre
            start = mean, math.log(variance + bias**2 + self.se**2)
            self.starts.append(np.clip(start, self.low, self.high))

    def run_from_starts(
        self, rows: Data, starts: list[Floats], warm_start: Floats | None = None
    ) -> list[SolverResult[Floats]]:
        """Run Newton's method from each start, pruning searches that approach an earlier one."""
        iterates: list[LikelihoodEvaluation] = []
        results = []
        if warm_start is not None:
            start = self.clip_start(warm_start)
            results.append(self._run_newton(rows, start, iterates, _MAX_WARM_ITERATIONS))
            if not results[0].converged:
                results[0], iterates = replace(results[0], status=SolverStatus.PRUNED), []
        return results + [self._run_newton(rows, s, iterates, _MAX_ITERATIONS) for s in starts]

    def clip_start(self, parameters: Floats) -> Floats:
        """Clip a start to the bounds, with an sd that the rows can distinguish from 0."""
        return np.clip(
            np.maximum(parameters, [-np.inf, 2 * math.log(self.se / _MAX_INITIAL_SE_TO_SD)]),
            self.low,
            self.high,
        )

    def _run_newton(
        self, rows: Data, start: Floats, iterates: list[LikelihoodEvaluation], max_iterations: int
    ) -> SolverResult[Floats]:
        """Run one search, and append its iterates to those of the earlier searches."""
        control = _StepControl(self, list(iterates))
        result = maximise_objective(
            partial(evaluate_likelihood, rows, self.parameterisation),
            start,
            tolerance=self.tolerance / 2,
            max_iterations=max_iterations,
            compute_step=control.compute_step,
            line_search=control.search_line,
            rounding_tolerance=_ROUNDING_GAP / 2,
            pruning_callback=lambda *_: control.is_redundant,
        )
        iterates += control.iterates
        if control.is_redundant:
            return replace(result, status=SolverStatus.PRUNED)
        if result.converged and control.unchecked_step is not None:
            parameters = np.clip(result.parameters + control.unchecked_step, self.low, self.high)
            return replace(result, parameters=parameters)
        return result

    def compute_units(self, parameters: Floats) -> Floats:
        """Return changes in the two parameters that affect the likelihood about equally."""
        spread = math.hypot(math.exp(parameters[1] / 2), self.se)
        return np.array([min(spread, 1) if self.parameterisation.is_positive else spread, 1])

    def compute_direction(self, current: LikelihoodEvaluation, units: Floats) -> Floats:
        """Return the Newton ascent direction in the parameters whose bounds are inactive."""
        is_at_lower, is_at_upper = current.parameters <= self.low, current.parameters >= self.high
        is_free = ~np.where(current.gradient > 0, is_at_upper, is_at_lower)
        while is_free.any():
            scale, step = units[is_free], np.zeros(2)
            hessian = current.hessian[np.ix_(is_free, is_free)] * np.outer(scale, scale)
            curvatures, eigenvectors = np.linalg.eigh(hessian)
            slopes = current.gradient[is_free] * scale @ eigenvectors
            step[is_free] = scale * (
                eigenvectors @ (slopes / (np.abs(curvatures) + _RIDGE_RATIO * self.tolerance))
            )
            is_blocked = (step > 0) & is_at_upper | (step < 0) & is_at_lower
            if not is_blocked.any():
                return step
            is_free &= ~is_blocked
        return np.zeros(2)


class _StepControl:
    """The step limit, line search and pruning test of one search, for `maximise_objective`."""

    def __init__(
        self, search: _MultistartSearch, earlier_iterates: list[LikelihoodEvaluation]
    ) -> None:
        self.search, self.earlier_iterates = search, earlier_iterates
        self.line_search = replace(
            _LINE_SEARCH, slack=search.tolerance, bounds=(search.low, search.high)
        )
        self.iterates: list[LikelihoodEvaluation] = []
        self.max_centre_step, self.is_truncated, self.is_redundant = _MAX_STEP, False, False
        #: A last step that is too short to need evaluation.
        self.unchecked_step: Floats | None = None

    def compute_step(self, parameters: Floats, current: LikelihoodEvaluation) -> NewtonStep:
        units = self.search.compute_units(parameters)
        self.is_redundant = any(
            other.value >= current.value
            and np.all(np.abs(other.parameters - parameters) < units * _PRUNING_DISTANCES)
            for other in self.earlier_iterates
        )
        if not self.is_redundant:
            self.iterates.append(current)
        direction = self.search.compute_direction(current, units)
        predicted_gain = float(current.gradient @ direction) / 2
        length = float(np.max(np.abs(direction) / units / [self.max_centre_step, _MAX_STEP]))
        self.is_truncated = length > 1
        is_unchecked = length < _MAX_UNCHECKED_STEP and 2 * predicted_gain <= self.search.tolerance
        self.unchecked_step = direction if is_unchecked else None
        return NewtonStep(direction / max(length, 1), predicted_gain)

    def search_line(
        self,
        objective: Callable[[Floats], LikelihoodEvaluation],
        parameters: Floats,
        current: LikelihoodEvaluation,
        step: NewtonStep,
    ) -> tuple[Floats, LikelihoodEvaluation] | None:
        accepted = self.line_search(objective, parameters, current, step)
        full_step = np.clip(parameters + step.direction, self.search.low, self.search.high)
        is_full_step = accepted is not None and np.array_equal(accepted[0], full_step)
        # The centre may be thousands of standard errors from the maximum, so its limit can grow.
        should_grow = is_full_step and self.is_truncated
        self.max_centre_step = 2 * self.max_centre_step if should_grow else _MAX_STEP
        return accepted
