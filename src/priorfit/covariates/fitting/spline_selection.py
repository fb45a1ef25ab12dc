"""Selection of penalised splines in the location, the log scale and the null logit.

A spline is linear between knots at quantiles of its covariate, and its values at the knots have a
Gaussian smoothness prior. The rows' scores give a quadratic approximation of the likelihood, from
which the prior is selected by marginal likelihood. The spline enters a predictor as its leading
Demmler-Reinsch components, whose coefficients have independent priors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from priorfit.covariates.fitting.alternation import AlternationResult, CovariateProblem
from priorfit.covariates.fitting.null_logit_selection import (
    MIN_NULL_MASS,
    compute_null_logit_scores,
    restart_without_column,
    separate_null_atom,
)
from priorfit.covariates.fitting.term_selection import ApproximateNormal, compute_likelihood_ratio
from priorfit.covariates.predictor import Feature, LinearPredictor, compute_gram_matrix
from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.splines import locate_between_knots
from priorfit.numerics.statistics import compute_weighted_quantiles

# The knots' quantile levels. The extra ones follow a curve into the tails of a skewed covariate.
_KNOT_LEVELS = np.sort(np.append(np.linspace(0, 1, 29), [0.004, 0.015, 0.985, 0.996]))
# The sd of the coefficient of frequency j is j**-order. Order 1 gives a random walk, which suits
# steps, and order 2 approximates a cubic smoothing spline.
_PENALTY_ORDERS = 1, 2
# The candidate prior variances, as multiples of the sampling variance of the leading component.
_VARIANCE_RATIOS = 2.0 ** np.arange(-2, 30, 0.5)[:, None]
# A component is dropped if the data determine less than this fraction of its variance.
_MIN_RELIABILITY = 0.1
# Components with less than this fraction of the largest information are round-off.
_RANK_TOLERANCE = 1e-9
# Twice the log Bayes factor must exceed this plus 2 log k, for k covariates.
_MIN_STATISTIC = 8.0
# A spline is fitted once its approximate statistic reaches this fraction of the threshold.
_SCREENING_FRACTION = 0.75
# The smoothness prior is selected again after the first fit, which changes the rows' information.
_FIT_COUNT = 2
# Fewer rows cannot distinguish a curve from the shape of the base prior.
_MIN_ROW_COUNT = 30
# The most splines that one selection adds. Each adds up to 32 values per row to the design matrix.
_MAX_SPLINE_COUNT = 10


class _Spline(NamedTuple):
    """The components of a spline, and the terms of its log Bayes factor."""

    features: tuple[Feature, ...]
    #: Twice the approximate log Bayes factor against the predictor without the spline.
    statistic: float
    #: The log of the ratio of the determinants of the posterior and the prior precision.
    log_determinant: float


def select_splines(
    problem: CovariateProblem,
    result: AlternationResult,
    terms: Sequence[Feature],
    parts: Sequence[str],
) -> AlternationResult:
    """Add a spline in each of the linear `terms` to each of `parts`, where the evidence suffices.

    `parts` are among "location", "scale" and "null_logit", in that order. If no spline is added,
    `result` itself is returned.
    """
    if not terms or min(len(problem.rows), problem.total_weight) < _MIN_ROW_COUNT:
        return result
    threshold = (_MIN_STATISTIC + 2 * np.log(len(terms))) * problem.threshold_factor
    candidates = [
        (part, term)
        for part in parts
        for term in terms
        if not _get_spline_mask(getattr(result.model, part), term.column).any()
    ]
    for _ in range(_MAX_SPLINE_COUNT):
        screened = [
            (spline, part, term)
            for part, term in candidates
            if (spline := _estimate_spline(problem, result, part, term))
            and spline.statistic > _SCREENING_FRACTION * threshold
        ]
        if not screened:
            break
        # A missing trend in the location also looks like one in the scale or the null proportion,
        # and one in the scale like one in the null proportion, whose false atoms shorten intervals.
        screened.sort(key=lambda entry: (-parts.index(entry[1]), entry[0].statistic))
        spline, part, term = screened.pop()
        candidates = [entry[1:] for entry in screened]
        trial, statistic = _fit_spline(problem, result, part, term, spline)
        if statistic > threshold:
            result = trial
            if part == "scale":
                # The restart below compares the two, where adding both would confound them.
                candidates = [entry for entry in candidates if entry != ("null_logit", term)]
    if "null_logit" in parts:
        for term in terms:
            if trial_result := _restart_from_null_logit(problem, result, term, threshold):
                result = select_splines(problem, trial_result, [term], ["location", "scale"])
    return result


def reselect_location_splines(
    problem: CovariateProblem, result: AlternationResult, terms: Sequence[Feature]
) -> AlternationResult:
    """Select the location's splines again if an atom at the null was added after them.

    Null rows attenuate a curve that is fitted without that atom, so its smoothness prior is too
    strong. A flexible base prior then absorbs the rest, so the refit uses a normal one.
    """
    terms = [term for term in terms if term.column in result.model.location.spline_indices]
    if not terms or result.model.null_proportion < MIN_NULL_MASS:
        return result
    normal_problem = replace(problem, family=ApproximateNormal(), is_coarse=True)
    trial = normal_problem.run_alternation(result.evaluation)
    for term in terms:
        if spline := _estimate_spline(normal_problem, trial, "location", term):
            trial, _ = _fit_spline(normal_problem, trial, "location", term, spline)
    trial = problem.run_alternation(trial.evaluation)
    statistic = compute_likelihood_ratio(trial.evaluation, result.evaluation)
    return trial if statistic > _MIN_STATISTIC else result


def _restart_from_null_logit(
    problem: CovariateProblem, result: AlternationResult, term: Feature, threshold: float
) -> AlternationResult | None:
    """Return a better model in which the column of `term` acts only on the null proportion, if any.

    A term in the scale or a curve in the location can imitate a varying null proportion. That local
    optimum gives no score to the null logit, and its sign rates are too small.
    """
    model, column = result.model, term.column
    is_in_scale = any(feature.column == column for feature in model.scale.features)
    if not (is_in_scale or column in model.location.spline_indices):
        return None
    if (start := restart_without_column(problem, result, column)) is None:
        return None
    spline = _estimate_spline(problem, start, "null_logit", term)
    if spline is None or spline.statistic < threshold:
        return None
    trial, _ = _fit_spline(problem, start, "null_logit", term, spline)
    gain = trial.evaluation.scores.log_likelihood - result.evaluation.scores.log_likelihood
    # If both models have the spline, the trial is nested in `result`, whose other terms must pass.
    is_nested = column in model.null_logit.spline_indices
    return trial if 2 * gain > -threshold * is_nested else None


def _fit_spline(
    problem: CovariateProblem, result: AlternationResult, part: str, term: Feature, spline: _Spline
) -> tuple[AlternationResult, float]:
    """Return `result` with `spline`, and a Laplace approximation of twice its log Bayes factor."""
    trial = separate_null_atom(result) if part == "null_logit" else result
    for fit_index in range(_FIT_COUNT):
        if fit_index:
            spline = _estimate_spline(problem, trial, part, term) or spline
        changes: dict[str, Any] = {
            part: _replace_spline(getattr(trial.model, part), spline.features)
        }
        evaluation = problem.evaluate_model(replace(trial.model, **changes))
        if part == "null_logit":
            evaluation = problem.update_null_logit(evaluation)
        trial = problem.run_alternation(
            evaluation.maximise_coefficients(problem.stopping_rule.tolerance)
        )
    coefficients = getattr(trial.model, part).coefficients[-len(spline.features) :]
    penalty = coefficients**2 @ [feature.prior_precision for feature in spline.features]
    gain = trial.evaluation.scores.log_likelihood - result.evaluation.scores.log_likelihood
    return trial, float(2 * gain - penalty - spline.log_determinant)


def _get_spline_mask(predictor: LinearPredictor, column: str) -> Mask:
    """Return a mask of the coefficients of `predictor` that belong to its spline in `column`."""
    return np.array(
        [False, *(bool(term.knots) and term.column == column for term in predictor.features)]
    )


def _replace_spline(predictor: LinearPredictor, features: Sequence[Feature]) -> LinearPredictor:
    """Append `features` to `predictor`, with the projection of any spline that they replace."""
    is_old = _get_spline_mask(predictor, features[0].column)
    updated = predictor.select_coefficients(~is_old)
    for feature in features:
        updated = updated.add_term(feature)
    for index in np.flatnonzero(is_old):
        values = predictor.coefficients[index] * np.array(predictor.features[index - 1].values)
        components = np.transpose([feature.values for feature in features])
        updated.coefficients[-len(features) :] += np.linalg.lstsq(components, values)[0]
    return updated


def _compute_derivatives(result: AlternationResult, part: str) -> tuple[Floats, Floats] | None:
    """Return each row's score and information for `part`, or None if that part cannot vary."""
    if part == "null_logit":
        score = compute_null_logit_scores(result)
        return None if score is None else (score, score**2)
    derivatives = getattr(result.evaluation.scores, part)
    return derivatives.score, derivatives.information


def _iterate_prior_factors(knots: Floats, ranks: Floats) -> Iterator[Floats]:
    """Yield a square root of each candidate prior covariance of the values at `knots`."""
    frequencies = np.arange(1.0, len(knots))
    for points in (ranks, knots):
        points = (points - points[0]) / (points[-1] - points[0])
        cosines = np.cos(np.pi * points[:, None] * frequencies)
        # Cosines have zero slope at both ends, so a line and a parabola are added.
        polynomials = (2 * points[:, None] - 1) ** [1, 2]
        for order in _PENALTY_ORDERS:
            yield np.hstack([polynomials, cosines * frequencies**-order])


def _estimate_spline(
    problem: CovariateProblem, result: AlternationResult, part: str, term: Feature
) -> _Spline | None:
    """Select the smoothness prior of a spline in the column of `term`, from the rows' scores."""
    if (derivatives := _compute_derivatives(result, part)) is None:
        return None
    column = np.asarray(problem.covariates[term.column])
    is_present = ~np.isnan(column)
    column, weights = column[is_present], problem.rows.weights[is_present]
    if not len(column):
        return None
    knots = np.unique(compute_weighted_quantiles(column, weights, _KNOT_LEVELS))
    predictor, basis = getattr(result.model, part), getattr(result.evaluation.bases, part)
    is_spline = _get_spline_mask(predictor, term.column)
    # The intercept and the column's linear term are profiled out. Omitting the other columns
    # overstates the information, so the screening statistic is conservative.
    is_profiled = np.array([True, *(other.column == term.column for other in predictor.features)])
    is_profiled &= ~is_spline
    if len(knots) <= is_profiled.sum():
        return None
    matrix = np.ones((1, len(is_present))) if basis is None else basis.matrix
    score, information = derivatives
    if is_spline.any():
        score = score + information * (predictor.coefficients[is_spline] @ matrix[is_spline])
    else:
        # The observed variance makes the screening robust to outliers and to misfit.
        information = (information + score**2) / 2
    score, information = weights * score[is_present], weights * information[is_present]
    matrix = matrix[is_profiled][:, is_present]
    indices, fractions = locate_between_knots(column, knots)

    def sum_by_knot(values: Floats) -> Floats:
        upper = np.bincount(indices + 1, values * fractions, len(knots))
        return np.asarray(upper + np.bincount(indices, values * (1 - fractions), len(knots)), float)

    off_diagonal = np.bincount(indices, information * fractions * (1 - fractions), len(knots) - 1)
    hessian = np.diag(off_diagonal, 1) + np.diag(off_diagonal, -1)
    hessian += np.diag(sum_by_knot(information) - hessian.sum(axis=0))
    cross_information = np.array([sum_by_knot(information * values) for values in matrix])
    projection = np.linalg.lstsq(compute_gram_matrix(matrix, information), cross_information)[0]
    gradient = sum_by_knot(score) - (matrix @ score) @ projection
    min_information = _RANK_TOLERANCE * information.sum()
    hessian -= cross_information.T @ projection
    masses = sum_by_knot(weights) / weights.sum()

    best = None
    for factor in _iterate_prior_factors(knots, np.cumsum(masses) - masses / 2):
        eigenvalues, eigenvectors = np.linalg.eigh(factor.T @ hessian @ factor)
        if not (is_kept := eigenvalues > min_information).any():
            continue
        eigenvalues, components = eigenvalues[is_kept], (factor @ eigenvectors[:, is_kept]).T
        ratios = _VARIANCE_RATIOS * eigenvalues / eigenvalues[-1]
        squares = (components @ gradient) ** 2 / eigenvalues
        statistics = np.sum(squares * ratios / (1 + ratios) - np.log1p(ratios), axis=1)
        if best is None or statistics.max() > best[0]:
            best = statistics.max(), components, eigenvalues, ratios[statistics.argmax()]
    if best is None:
        return None
    statistic, components, eigenvalues, ratios = best
    is_kept = ratios / (1 + ratios) > _MIN_RELIABILITY
    components = components[is_kept] - (components[is_kept] @ masses)[:, None]
    sds = np.sqrt(components**2 @ masses)
    precisions = (eigenvalues / ratios)[is_kept] / sds**2
    template = Feature(term.column, "value", 0.0, 1.0, fitted_range=term.fitted_range)
    features = tuple(
        replace(
            template,
            form="spline",
            prior_precision=precision,
            knots=tuple(knots.tolist()),
            values=tuple(values.tolist()),
        )
        for values, precision in zip(components / sds[:, None], precisions.tolist(), strict=True)
    )
    return _Spline(features, float(statistic), float(np.log1p(ratios[is_kept]).sum()))
