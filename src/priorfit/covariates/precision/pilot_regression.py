"""Pilot regressions: parametric models of dependence on precision, and strata made of them.

Theta is exactly null with a logistic probability, and otherwise comes from a slab of fixed form
whose location and log scale are linear in the terms. A flexible base prior can absorb a dependence,
so the alternation has poor local optima. This model cannot, and so supplies its starting points.

A table that mixes metrics has clusters of standard errors. Strata end at the gaps between such
clusters, and at change points in the estimates. Each stratum has a separate pilot.
"""

from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.covariates.fitting.null_proportion import (
    MAX_LOGIT,
    NON_NULL_COUNT,
    NULL_COUNT,
    compute_leverages,
)
from priorfit.covariates.model import CovariateModel
from priorfit.covariates.predictor import Feature, LinearPredictor, assign_bands, build_step
from priorfit.numerics.arrays import Floats, Indices, RowSelector, find_run_starts
from priorfit.numerics.special_functions import SQRT_TWO_PI
from priorfit.priors import Members, Prior
from priorfit.solvers.newton import QuadraticModel, maximise_objective
from priorfit.solvers.result import SolverResult, select_best_result

# The slab is a scale mixture of normals, so that outliers do not decide its scale.
_SLAB_SDS = np.array([[1.0], [3.0], [30.0]])
_SLAB_WEIGHTS = np.array([[0.96], [0.038], [0.002]])
# The weight of a log-uniform component about the median, which takes the rows far beyond the slab.
_OUTLIER_WEIGHT = 1e-4
# Iteration stops once a step predicts a smaller gain than this, in total or for each row.
_TOLERANCE, _ROW_TOLERANCE = 0.025, 5e-6
# Steps with an approximate Hessian converge only linearly, so the limit is generous.
_MAX_ITERATIONS = 400
# The bound on the log of a scale, in median standard errors, and on a logit. It prevents overflow.
_MAX_LOG_SCALE = 100.0
# A row this many standard errors from the null counts as non-null in the sparse starting point.
_SIGNIFICANT_Z = 2.0
# The relative weight of the other rows in that starting point.
_INSIGNIFICANT_WEIGHT = 1e-3
# The null logits of the two starting points: null proportions of 0.82 and 0.27.
_SPARSE_INITIAL_LOGIT, _DENSE_INITIAL_LOGIT = 1.5, -1.0
# The number of reweighted least squares fits that give a starting point.
_INITIAL_ITERATIONS = 2
# Keeps the information about a log scale positive.
_MIN_INFORMATION = 1e-200
# Fewer rows cannot determine three parameters.
_MIN_STRATUM_ROWS = 8.0
# A change point without a gap has to be located as well.
_MIN_SPLIT_ROWS = 20.0
# Binary splits of one cluster, which gives at most 8 strata.
_MAX_SPLIT_DEPTH = 3
# A wider range of log(se), a factor of 33, may hold several metrics.
_MAX_SPAN = 3.5
# A steeper slope of the log scale in log(se) probably approximates a step.
_MAX_SCALE_SLOPE = 1.5
# Gaps are sought in a histogram of log(se), with windows that span a factor of 1.5.
_BIN_WIDTH, _WINDOW_BINS = 0.1, 4
# A window is in a gap if it has at most this fraction of the rows of the peak on either side.
_MAX_GAP_DENSITY = 0.03
# A gap must be expected to hold this many rows at the density of its sides, so that it is not due
# to sampling variation.
_MIN_MISSING_ROWS = 15.0
# The minimum distance in log(se) between the facing quartiles of two clusters.
_MIN_SEPARATION = np.log(4)
# This keeps the statistic finite where every score is 0.
_MIN_VARIANCE = 1e-200
# A split is fitted once its score statistic reaches this fraction of its selection threshold.
_SCREENING_FRACTION = 0.7


class PrecisionSample(NamedTuple):
    """Estimates as distances from the null, in ascending order of the precision covariate."""

    estimate: Floats
    se: Floats
    weights: Floats
    log_precision: Floats
    #: The index of each row before sorting.
    indices: Indices

    def take(self, indices: RowSelector) -> "PrecisionSample":
        """Return the rows at `indices`."""
        return PrecisionSample._make(column[indices] for column in self)


class PilotTerms(NamedTuple):
    """The features of each predictor. If `has_null_pivot`, the slab is scaled about the null."""

    location: tuple[Feature, ...] = ()
    scale: tuple[Feature, ...] = ()
    null_logit: tuple[Feature, ...] = ()
    has_null_pivot: bool = False


@dataclass(frozen=True, eq=False)
class PilotFit:
    """A fitted model. The predictors include their intercepts."""

    location: LinearPredictor
    scale: LinearPredictor
    null_logit: LinearPredictor
    has_null_pivot: bool
    log_likelihood: float
    #: Each row's score for its location, log scale and null logit, of shape (3, row_count).
    scores: Floats
    #: The variances of the scores, to within a factor for each part.
    information: Floats
    solver_result: SolverResult[Floats]

    def build_slab(self, scale_factor: float = 1.0) -> Prior:
        """Return the slab of a row whose every term is 0, with its sd times `scale_factor`."""
        sds = scale_factor * np.exp(self.scale.coefficients[0]) * _SLAB_SDS[:, 0]
        means = np.full(len(sds), self.location.coefficients[0])
        return Members("normals", [means, sds], _SLAB_WEIGHTS[:, 0])

    def build_model(self, likelihood: str) -> CovariateModel:
        """Return the same model as a `CovariateModel`, with the slab as its base prior."""
        mean, logit = float(self.location.coefficients[0]), self.null_logit.coefficients[0]
        return CovariateModel(
            likelihood,
            (),
            self.build_slab(),
            0.0 if self.has_null_pivot else mean,
            self.location.replace_intercept(0),
            self.scale.replace_intercept(0),
            float(special.expit(np.clip(logit, -MAX_LOGIT, MAX_LOGIT))),
            null_logit=self.null_logit.replace_intercept(0),
        )


def fit_pilot(
    sample: PrecisionSample, terms: PilotTerms, tries_sparse_start: bool = False
) -> PilotFit:
    """Return the posterior mode of the model with `terms`.

    The null proportion has a beta prior, and the scale a half-Cauchy prior whose unit is the
    standard error. The mode is taken in the logit and the logarithm, so weak evidence leaves
    neither on its boundary.
    """
    objective = _PilotObjective(sample, terms)
    tolerance = max(_TOLERANCE, _ROW_TOLERANCE * sample.weights.sum())
    result = select_best_result(
        maximise_objective(
            objective.evaluate_objective,
            objective.compute_initial_coefficients(is_sparse),
            tolerance=tolerance,
            max_iterations=_MAX_ITERATIONS,
        )
        for is_sparse in (False, True)[: 1 + tries_sparse_start]
    )
    return objective.build_pilot(result)


class Stratum(NamedTuple):
    """The rows of a stratum and their model."""

    sample: PrecisionSample
    pilot: PilotFit


def split_at_gaps(sample: PrecisionSample) -> list[PrecisionSample]:
    """Return the well separated clusters of the precision covariate, in ascending order."""
    values, weights = sample.log_precision, sample.weights
    if values[-1] - values[0] < _MIN_SEPARATION:
        return [sample]
    histogram = np.bincount(((values - values[0]) / _BIN_WIDTH).astype(np.intp), weights)
    counts = np.convolve(histogram, np.ones(_WINDOW_BINS))
    peaks = np.minimum(np.maximum.accumulate(counts), np.maximum.accumulate(counts[::-1])[::-1])
    edges = np.flatnonzero(np.diff(counts <= _MAX_GAP_DENSITY * peaks)) + 1
    cumulative = np.append(0, np.cumsum(weights))
    for start, stop in sorted(edges.reshape(-1, 2).tolist(), key=lambda run: run[0] - run[1]):
        midpoint = values[0] + _BIN_WIDTH * (start + stop + 1 - _WINDOW_BINS) / 2
        index = int(np.searchsorted(values, midpoint))
        lower_weight, upper_weight = cumulative[index], cumulative[-1] - cumulative[index]
        if min(lower_weight, upper_weight) < _MIN_STRATUM_ROWS:
            continue
        # The expected number of other rows in the window of a row.
        density = min(side @ side / side.sum() - 1 for side in (counts[:start], counts[stop:]))
        quartiles = values[
            np.searchsorted(cumulative, [0.75 * lower_weight, lower_weight + 0.25 * upper_weight])
            - 1
        ]
        missing_count = density * (stop - start + _WINDOW_BINS - 1) / _WINDOW_BINS
        if missing_count >= _MIN_MISSING_ROWS and np.ptp(quartiles) >= _MIN_SEPARATION:
            sides = sample.take(slice(index)), sample.take(slice(index, None))
            return [cluster for side in sides for cluster in split_at_gaps(side)]
    return [sample]


def find_change_point(
    sample: PrecisionSample, scores: Floats, information: Floats
) -> tuple[int, float]:
    """Return the index of the best split of `sample` and its score statistic, with 3 df.

    `scores` and `information` have shape (3, row_count). Only the ratios within a row of
    `information` matter.
    """
    starts = find_run_starts(assign_bands(np.exp(sample.log_precision)))

    def sum_sides(values: Floats) -> Floats:
        sums = np.add.reduceat(sample.weights * values, starts, axis=-1)
        return np.array([sums.cumsum(-1)[..., :-1], sums[..., ::-1].cumsum(-1)[..., -2::-1]])

    if len(starts) == 1:
        return 0, 0.0
    sums, observed, expected = sum_sides(scores), sum_sides(scores**2), sum_sides(information)
    expected *= observed.sum(axis=0) / expected.sum(axis=0)
    # Where effects are rare, a side without any has far less than the expected variance.
    variances = np.maximum(observed, expected) + _MIN_VARIANCE
    statistics = (sums**2 / variances).sum(axis=0) - sums.sum(axis=0) ** 2 / variances.sum(axis=0)
    statistics = statistics.sum(axis=0) * (sum_sides(np.ones(())).min(axis=0) >= _MIN_SPLIT_ROWS)
    return int(starts[statistics.argmax() + 1]), float(statistics.max())


def compute_split_threshold(term_threshold: float) -> float:
    """Return the selection threshold of a change point, from that of a single term."""
    return 2.5 * term_threshold


def is_split_promising(statistic: float, term_threshold: float) -> bool:
    """Return whether the score `statistic` of a change point justifies fitting it."""
    return statistic > _SCREENING_FRACTION * compute_split_threshold(term_threshold)


def fit_strata(
    sample: PrecisionSample, column: str, term_threshold: float, depth: int = 0
) -> tuple[list[Stratum], float]:
    """Return the best strata of one cluster, and twice their log-likelihood less thresholds.

    A stratum is constant, or its location and log scale are both linear in `column`.
    """
    pilot = _fit_constant(sample)
    criterion = 2 * pilot.log_likelihood
    index, statistic = find_change_point(sample, pilot.scores, pilot.information)
    if not is_split_promising(statistic, term_threshold):
        return [Stratum(sample, pilot)], criterion
    low, high = sample.log_precision[[0, -1]].tolist()
    linear_terms = (Feature(column, "value", (low + high) / 2, (high - low) / 2, (low, high)),)
    linear = fit_pilot(sample, PilotTerms(linear_terms, linear_terms), tries_sparse_start=True)
    if (linear_criterion := 2 * (linear.log_likelihood - term_threshold)) > criterion:
        pilot, criterion = linear, linear_criterion
    residual_statistic = find_change_point(sample, pilot.scores, pilot.information)[1]
    is_steep = np.abs(pilot.scale.coefficients[1:]).sum() > _MAX_SCALE_SLOPE * linear_terms[0].unit
    has_step = is_steep or is_split_promising(residual_statistic, term_threshold / 2)
    if depth < _MAX_SPLIT_DEPTH and has_step:
        (lower, lower_criterion), (upper, upper_criterion) = (
            fit_strata(sample.take(side), column, term_threshold, depth + 1)
            for side in (slice(index), slice(index, None))
        )
        total = lower_criterion + upper_criterion - compute_split_threshold(term_threshold)
        if total > criterion:
            return lower + upper, total
    return [Stratum(sample, pilot)], criterion


def limit_spans(strata: list[Stratum]) -> list[Stratum]:
    """Return `strata`, with those halved whose noisiest rows cannot test the stratum's prior.

    In a table known to mix priors, such rows may as well belong to another metric.
    """
    limited = []
    for sample, pilot in strata:
        low, high = sample.log_precision[[0, -1]]
        index = int(np.searchsorted(sample.log_precision, (low + high) / 2))
        halves = sample.take(slice(index)), sample.take(slice(index, None))
        if (
            high - low > _MAX_SPAN
            and min(half.weights.sum() for half in halves) >= _MIN_SPLIT_ROWS
            and np.exp(pilot.scale.coefficients.sum()) < np.median(halves[1].se)
        ):
            limited += limit_spans([Stratum(half, _fit_constant(half)) for half in halves])
        else:
            limited.append(Stratum(sample, pilot))
    return limited


def join_strata(strata: list[Stratum], column: str) -> PilotFit:
    """Return one model with a step in `column` between adjacent `strata`."""
    steps = [
        build_step(column, float(lower.log_precision[-1] + upper.log_precision[0]) / 2)
        for lower, upper in pairwise(stratum.sample for stratum in strata)
    ]
    pilots = [stratum.pilot for stratum in strata]
    scales = [pilot.scale for pilot in pilots]
    # The base prior takes over the first stratum's scale, so the others do not inherit its error.
    covariance = scales[0].covariance.copy()
    covariance[0] = covariance[:, 0] = 0
    scales[0] = replace(scales[0], covariance=covariance)
    return PilotFit(
        _join_predictors([pilot.location for pilot in pilots], steps),
        _join_predictors(scales, steps),
        _join_predictors([pilot.null_logit for pilot in pilots], steps),
        has_null_pivot=False,
        log_likelihood=sum(pilot.log_likelihood for pilot in pilots),
        scores=np.hstack([pilot.scores for pilot in pilots]),
        information=np.hstack([pilot.information for pilot in pilots]),
        solver_result=min(
            (pilot.solver_result for pilot in pilots), key=lambda result: result.converged
        ),
    )


class _PilotObjective:
    """The log posterior of the coefficients, with the median standard error as the unit."""

    def __init__(self, sample: PrecisionSample, terms: PilotTerms) -> None:
        self.terms, self.weights = terms, sample.weights
        self.unit = float(sample.se[len(sample.se) // 2])
        self.estimate, self.variance = sample.estimate / self.unit, (sample.se / self.unit) ** 2
        self.null_density = np.exp(self.estimate**2 / self.variance / -2) / np.sqrt(self.variance)
        median = np.quantile(self.estimate, 0.5, method="inverted_cdf", weights=self.weights)
        self.outlier_density = _OUTLIER_WEIGHT / np.sqrt(
            (self.estimate - median) ** 2 + self.variance
        )
        self.matrices = [
            np.array(
                [
                    np.ones(len(self.weights)),
                    *(
                        feature.compute_values({feature.column: sample.log_precision})
                        for feature in features
                    ),
                ]
            )
            for features in terms[:3]
        ]
        self.splits = np.cumsum([len(matrix) for matrix in self.matrices])[:2]
        self.scale_counts, self.null_counts = (
            compute_leverages(matrix, self.weights) for matrix in self.matrices[1:]
        )

    def compute_initial_coefficients(self, is_sparse: bool) -> Floats:
        """Return coefficients from least squares on all rows, or on the significant ones."""
        estimate, weights = self.estimate, self.weights
        location_matrix, scale_matrix, null_matrix = self.matrices
        if is_sparse:
            weights = weights * (
                _INSIGNIFICANT_WEIGHT + (estimate**2 > _SIGNIFICANT_Z**2 * self.variance)
            )

        def solve_least_squares(matrix: Floats, values: Floats, row_weights: Floats) -> Floats:
            weighted = matrix * row_weights
            return np.asarray(np.linalg.lstsq(weighted @ matrix.T, weighted @ values)[0])

        median = np.quantile(estimate, 0.5, method="inverted_cdf", weights=weights)
        residuals = estimate if self.terms.has_null_pivot else estimate - median
        for _ in range(_INITIAL_ITERATIONS):
            scale = solve_least_squares(
                scale_matrix, np.log(residuals**2 + self.variance / 4) / 2, weights
            )
            log_sd = scale @ scale_matrix
            design = location_matrix * self._compute_scale_factor(log_sd, scale)
            location = solve_least_squares(
                design, estimate, weights / (np.exp(2 * log_sd) + residuals**2)
            )
            residuals = estimate - location @ design
        null_logit = np.zeros(len(null_matrix))
        null_logit[0] = _SPARSE_INITIAL_LOGIT if is_sparse else _DENSE_INITIAL_LOGIT
        return np.concatenate([location, scale, null_logit])

    def evaluate_objective(self, coefficients: Floats) -> QuadraticModel:
        """Return the value, the gradient and the outer-product approximation to the Hessian."""
        location, scale, null_logit = np.split(coefficients, self.splits)
        location_matrix, scale_matrix, null_matrix = self.matrices
        log_sd = np.clip(scale @ scale_matrix, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
        logit = np.clip(null_logit @ null_matrix, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
        slab_variance = np.exp(2 * log_sd)
        location_matrix = location_matrix * self._compute_scale_factor(log_sd, scale)
        mean = location @ location_matrix
        log_null = special.log_expit(logit)
        null_proportion = np.exp(log_null)

        residuals = self.estimate - mean
        precisions = 1 / (_SLAB_SDS**2 * slab_variance + self.variance)
        squares = residuals**2 * precisions
        slab_terms = _SLAB_WEIGHTS * np.sqrt(precisions) * np.exp(squares / -2)
        null_terms = self.null_density * np.exp(logit)
        totals = slab_terms.sum(axis=0) + null_terms + self.outlier_density
        slab_terms *= precisions / totals
        self.log_likelihood = float(self.weights @ (np.log(totals) + log_null - logit))
        self.scores = np.array(
            [
                slab_terms.sum(axis=0) * residuals,
                _SLAB_SDS[:, 0] ** 2 @ (slab_terms * (squares - 1)) * slab_variance,
                null_terms / totals - null_proportion,
            ]
        )

        jacobian = np.concatenate(
            [matrix * score for matrix, score in zip(self.matrices, self.scores, strict=True)]
        )
        scale_start, null_start = self.splits
        if self.terms.has_null_pivot:
            jacobian[:scale_start] = location_matrix * self.scores[0]
            jacobian[scale_start + 1 : null_start] += scale_matrix[1:] * (mean * self.scores[0])
        gradient, information = jacobian @ self.weights, (jacobian * self.weights) @ jacobian.T

        prior_count = NULL_COUNT + NON_NULL_COUNT
        self.precision, self.reliability = precisions[0], slab_variance * precisions[0]
        noise_fraction = self.variance * precisions[0]
        log_prior = self.scale_counts @ (log_sd + np.log(noise_fraction))
        log_prior += self.null_counts @ (prior_count * log_null - NON_NULL_COUNT * logit)
        gradient[scale_start:null_start] += scale_matrix @ (
            self.scale_counts * (2 * noise_fraction - 1)
        )
        gradient[null_start:] += null_matrix @ (
            self.null_counts * (NULL_COUNT - prior_count * null_proportion)
        )
        # These terms are about one row's information, and keep steps finite where scores vanish.
        for block, matrix, damping in (
            (slice(scale_start), location_matrix, self.scale_counts * precisions[0]),
            (slice(scale_start, null_start), scale_matrix, self.scale_counts),
            (slice(null_start, None), null_matrix, self.null_counts * NULL_COUNT),
        ):
            information[block, block] += (matrix * damping) @ matrix.T
        return QuadraticModel(self.log_likelihood + float(log_prior), gradient, -information)

    def build_pilot(self, result: SolverResult[Floats]) -> PilotFit:
        """Return the model at the parameters of `result`, in the units of the data."""
        coefficients = result.parameters
        information = -self.evaluate_objective(coefficients).hessian
        norms = np.sqrt(np.diag(information))
        covariance = np.linalg.pinv(information / np.outer(norms, norms)) / np.outer(norms, norms)
        blocks = np.split(np.arange(len(coefficients)), self.splits)
        location, scale, null_logit = (
            LinearPredictor(
                features, unit * coefficients[block], unit**2 * covariance[np.ix_(block, block)]
            )
            for features, block, unit in zip(self.terms[:3], blocks, (self.unit, 1, 1), strict=True)
        )
        scale = scale.replace_intercept(scale.coefficients[0] + np.log(self.unit))
        constant = self.weights.sum() * np.log(self.unit * SQRT_TWO_PI)
        return PilotFit(
            location,
            scale,
            null_logit,
            self.terms.has_null_pivot,
            self.log_likelihood - float(constant),
            self.scores,
            np.array(
                [self.precision, self.reliability**2 + _MIN_INFORMATION, np.ones(len(self.weights))]
            ),
            result,
        )

    def _compute_scale_factor(self, log_sd: Floats, scale: Floats) -> Floats | float:
        """Return the factor by which the scale multiplies the location under a null pivot."""
        if not self.terms.has_null_pivot:
            return 1.0
        return np.exp(np.clip(log_sd - scale[0], -_MAX_LOG_SCALE, _MAX_LOG_SCALE))


def _fit_constant(sample: PrecisionSample) -> PilotFit:
    return fit_pilot(sample, PilotTerms(), tries_sparse_start=True)


def _join_predictors(predictors: list[LinearPredictor], steps: list[Feature]) -> LinearPredictor:
    """Return the predictor that equals each of `predictors` between the adjacent `steps`.

    Every term of a later stratum is 0 in the earlier ones, whose values may be far smaller.
    """
    features = list(predictors[0].features)
    coefficients = np.concatenate([predictor.coefficients for predictor in predictors])
    covariance, transform = np.zeros((2, len(coefficients), len(coefficients)))
    np.fill_diagonal(transform, 1)
    start = previous = 0
    for stratum_index, predictor in enumerate(predictors):
        stop = start + len(predictor.coefficients)
        covariance[start:stop, start:stop] = predictor.covariance
        if stratum_index:
            # A line runs from -1 to 1, so the jump is this lower end less the last upper end.
            transform[start, previous:start] = transform[start, start + 1 : stop] = -1
            features.append(steps[stratum_index - 1])
            features += [
                replace(feature, centre=feature.centre - feature.unit)
                for feature in predictor.features
            ]
        previous, start = start, stop
    covariance = transform @ covariance @ transform.T
    return LinearPredictor(tuple(features), transform @ coefficients, covariance)
