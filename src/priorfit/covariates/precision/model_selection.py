"""Choosing the form in which the prior depends on precision.

Forward selection from one prior finds moderate trends in location and scale. Pilot regressions
propose the forms that it cannot reach: strata, a prior of z-scores, and a varying null proportion.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from priorfit.covariates.fitting.alternation import AlternationResult, CovariateProblem
from priorfit.covariates.fitting.term_construction import build_terms
from priorfit.covariates.fitting.term_selection import (
    CandidateTerm,
    compute_steepness_factor,
    select_terms,
)
from priorfit.covariates.model import CovariateModel, get_precision_column
from priorfit.covariates.precision.pilot_regression import (
    PilotFit,
    PilotTerms,
    PrecisionSample,
    Stratum,
    compute_split_threshold,
    find_change_point,
    fit_pilot,
    fit_strata,
    is_split_promising,
    join_strata,
    limit_spans,
    split_at_gaps,
)
from priorfit.covariates.predictor import Feature, LinearPredictor, is_step
from priorfit.covariates.transform import LINKS, compute_null_mass, select_pivot
from priorfit.data import Data, summarise
from priorfit.families.auto.family import Auto
from priorfit.numerics.arrays import Floats
from priorfit.numerics.links import IDENTITY_LINK
from priorfit.priors import Mixture, Prior

# With a smaller sd of log(se), no plausible slope changes the prior enough to need another form.
_MIN_PRECISION_SD = 0.1
# With a larger sd of log(se), a step from one prior cannot reach a scale that follows se.
_WIDE_PRECISION_SD = 1.0
# With covariates, rows are not compressed, and the form is sought on about this many.
_SUBSAMPLE_ROWS = 5000
# Expected number of null rows below which strata get no atom at the null.
_MIN_NULL_ROWS = 4.0
# The weight of the slab in the prior that gives the intervals of strata. They share one fitted base
# prior, although their true distributions may differ in form.
_SLAB_WEIGHT = 0.5
# The slab is widened to compensate for the atom, which shortens the intervals of a dense stratum.
_SLAB_SCALE_FACTOR = 1.25
# A proposal whose criterion gains less than this over the polynomial pilot is the same model.
_MIN_ADVANTAGE = 2.0
# The log-likelihood that the slab's fixed form loses on each row if true values are normal. A
# smaller advantage of a proposal may reflect only that misfit.
_ROW_MISFIT = 0.01
# The increase of a pilot's selection threshold for each row: many rows make misfit significant.
_ROW_THRESHOLD = 2e-4
# A stratum has a location, a scale and a null proportion.
_STRATUM_PARAMETER_COUNT = 3
# This many polynomial terms can approximate a prior of z-scores.
_MIMICKING_TERM_COUNT = 3
# No reduced pilot is fitted if both Wald statistics exceed this multiple of the threshold.
_DECISIVE_WALD_FACTOR = 2
# The minimum total row weight at which the prior may vary with precision.
_MIN_TOTAL_WEIGHT = 30
#: Prior sd of a slope per unit of log precision: for the location in marginal sds of the estimates,
#: and for the log of the scale. Effects proportional to se have a scale slope of 1.
SLOPE_SDS = {"location": 0.7, "scale": 2.0}
# The significant bits that `round_rows` keeps, of estimates and widths and of weights.
_VALUE_BITS, _WEIGHT_BITS = 24, 18
# Rows with less information about the log of their scale leave it a standard error above 1.4.
_MIN_INFORMATION = 0.5
# The scale of a smaller fraction of the rows is a short extrapolation, and is left as fitted.
_MIN_ROW_FRACTION = 0.15
# The resolution of the new limits, over the range of the precision covariate.
_BIN_COUNT = 128
# Compression can give equally precise rows an sd of log precision as large as this.
_MIN_DISTINCT_SD = 1e-4
# The floor on n in the selection threshold. With few rows a false term has a large cost, and a true
# one is seldom detected.
_MIN_THRESHOLD_ROWS = 300
# Additions to the threshold of a location term: a constant, and a multiple of the null mass. A
# false shift costs more than a false scale factor, especially if it moves an atom off the null.
_LOCATION_PENALTY, _NULL_MASS_PENALTY = 2, 8
# The addition to the threshold of a quadratic term.
_SQUARE_PENALTY = 6


class Solution(NamedTuple):
    """An alternation's result, and the problem with the constraints under which it was fitted."""

    problem: CovariateProblem
    result: AlternationResult


def search_precision_models(
    problem: CovariateProblem, linear_term: Feature, is_compressed: bool = True
) -> Solution:
    """Return the best model of `problem.rows`, which has no term if one prior suffices.

    `linear_term` is the linear term in the precision covariate.
    """
    if LINKS[problem.rows.name] is not IDENTITY_LINK or linear_term.unit < _MIN_PRECISION_SD:
        return _select_precision_terms(_fit_constant_prior(problem, is_compressed))
    sample = _sort_rows(problem, linear_term)
    threshold = compute_term_threshold(problem) + _ROW_THRESHOLD * problem.total_weight
    if strata := _fit_separated_clusters(sample, linear_term, threshold):
        return _refine_pilot(problem, join_strata(strata, linear_term.column))
    constant_solution = _fit_constant_prior(problem, is_compressed)
    is_wide = linear_term.unit > _WIDE_PRECISION_SD
    selected = None
    if not (is_wide or _has_misfit(constant_solution, sample, threshold)):
        selected = _select_precision_terms(constant_solution)
        if not selected.result.model.uses_precision:
            return selected

    # Proposals are compared with a pilot of the polynomial terms, whose slab is equally rigid.
    polynomial, proposal = _fit_pilots(sample, linear_term, threshold)
    advantage = _compute_pilot_criterion(proposal, threshold) - 2 * polynomial.log_likelihood
    solutions = [constant_solution]
    if has_clear_advantage := advantage > (_MIN_ADVANTAGE - threshold if is_wide else 0):
        solutions.append(alternative := _refine_pilot(problem, proposal))
        slab_misfit = alternative.result.evaluation.scores.log_likelihood - proposal.log_likelihood
        if is_wide or advantage > 2 * max(slab_misfit, _ROW_MISFIT * problem.total_weight):
            return _choose_solution(solutions, threshold)
    solutions[0] = selected = selected or _select_precision_terms(constant_solution)
    # Polynomial terms can mimic a varying null proportion, with wrong sign rates, and three of
    # them can mimic a prior of z-scores. Otherwise they are preferred where they fit as well.
    penalty = _compute_penalty(selected.result.model, threshold)
    may_be_mimicked = (
        bool(proposal.null_logit.terms) or penalty >= _MIMICKING_TERM_COUNT * threshold
    )
    if not has_clear_advantage and may_be_mimicked and advantage > _MIN_ADVANTAGE - penalty:
        solutions.append(_refine_pilot(problem, proposal))
    best = _choose_solution(solutions, threshold)
    if (
        _compute_pilot_criterion(polynomial, threshold)
        > _compute_criterion(best, threshold) + threshold
    ):
        # Forward selection stopped at a local optimum.
        return _choose_solution([best, _refine_pilot(problem, polynomial)], threshold)
    return best


def reselect_precision_model(
    solution: Solution, subsample: CovariateProblem, candidates: list[CandidateTerm]
) -> Solution:
    """Return `solution`, or a better model that has a pilot's form in precision.

    `solution` was fitted with covariates. The form is sought without them, on the rows of
    `subsample`, and the covariates' `candidates` are then selected on all rows.
    """
    problem, result = solution
    if (linear_term := build_precision_feature(subsample)) is None or LINKS[
        problem.rows.name
    ] is not IDENTITY_LINK:
        return solution
    subsample = replace(subsample.subsample_rows(_SUBSAMPLE_ROWS), covariates={})
    if not (
        result.model.uses_precision
        or linear_term.unit > _WIDE_PRECISION_SD
        or len(split_at_gaps(_sort_rows(subsample, linear_term))) > 1
    ):
        return solution
    subsample_problem, start = search_precision_models(subsample, linear_term, is_compressed=False)
    if subsample_problem.fixed_pivot is None:
        return solution
    problem = replace(problem, fixed_pivot=subsample_problem.fixed_pivot)
    evaluation = problem.evaluate_model(replace(start.model, columns=result.model.columns))
    alternative = Solution(
        problem, select_terms(problem, replace(start, evaluation=evaluation), candidates)
    )
    return _choose_solution([solution, alternative], compute_term_threshold(problem))


def round_rows(rows: Data) -> Data:
    """Return compressed `rows` without the low-order bits, which depend on the input order.

    Where the evidence is ambiguous, term selection can amplify any rounding difference.
    """

    def round_to_bits(values: Floats, unit: Floats, bits: int = _VALUE_BITS) -> Floats:
        step = np.ldexp(1.0, np.frexp(unit)[1] - bits)
        return np.rint(values / step) * step

    width = round_to_bits(rows.width(), rows.width())
    estimate = rows.unstabilise(round_to_bits(rows.stabilise(rows.estimate()), width))
    return rows.from_estimates(
        estimate, width, round_to_bits(rows.weights, rows.weights, _WEIGHT_BITS)
    )


def build_precision_feature(problem: CovariateProblem) -> Feature | None:
    """Return the linear term in log precision, or None if the prior may not vary with it."""
    rows, family = problem.rows, problem.family
    if not (isinstance(family, Auto) and family.by_precision and rows.name in LINKS):
        return None
    name, columns = get_precision_column(rows.name), problem.columns
    if name in problem.covariates or problem.total_weight < _MIN_TOTAL_WEIGHT:
        return None
    features = [
        term for term in build_terms(name, columns, rows.weights) if isinstance(term, Feature)
    ]
    return (
        features[0].add_clip_limits(columns)
        if features and features[0].unit > _MIN_DISTINCT_SD
        else None
    )


def compute_term_threshold(problem: CovariateProblem) -> float:
    """Return the likelihood-ratio statistic that a term in precision must exceed."""
    return problem.threshold_factor * (
        float(np.log(max(problem.total_weight, _MIN_THRESHOLD_ROWS))) + 1
    )


def list_precision_candidates(problem: CovariateProblem, prior: Prior) -> list[CandidateTerm]:
    """Return the candidate terms in precision: linear, and for estimates also quadratic."""
    if (linear_term := build_precision_feature(problem)) is None:
        return []
    rows, threshold = problem.rows, compute_term_threshold(problem)
    part_penalties = {
        "location": _LOCATION_PENALTY + _NULL_MASS_PENALTY * compute_null_mass(rows, prior),
        "scale": 0,
    }
    form_penalties = (
        {"value": 0, "square": _SQUARE_PENALTY}
        if LINKS[rows.name] is IDENTITY_LINK
        else {"value": 0}
    )
    return [
        CandidateTerm(
            part,
            replace(linear_term, form=form),
            threshold + part_penalties[part] + form_penalty,
            SLOPE_SDS[part] * linear_term.unit,
        )
        for part in part_penalties
        for form, form_penalty in form_penalties.items()
    ]


def limit_scale_decline(problem: CovariateProblem, result: AlternationResult) -> CovariateModel:
    """Return the model of `result`, with its scale constant across uninformative end rows.

    Rows whose noise far exceeds their prior sd fit any smaller sd equally well. A trend that other
    rows determine would continue through them towards 0, and their intervals would collapse.
    """
    model, name = result.model, result.model.precision_column
    features = model.scale.features
    is_precision = np.array([False, *(feature.column == name for feature in features)])
    if name in model.columns or not is_precision.any() or any(map(is_step, features)):
        return model
    values, weights = np.asarray(problem.columns[name]), problem.rows.weights
    information = weights * result.evaluation.scores.scale.score**2
    counts, edges = np.histogram(values, _BIN_COUNT, weights=weights)
    bin_information = np.histogram(values, _BIN_COUNT, weights=information)[0]
    terms = [feature for feature in features if feature.column == name]
    log_scales = model.scale.coefficients[is_precision] @ [
        term.compute_values({name: edges}) for term in terms
    ]
    limits = list(terms[0].limits or edges[[0, -1]])
    for end, direction in enumerate((slice(None), slice(None, None, -1))):
        bin_count = np.searchsorted(np.cumsum(bin_information[direction]), _MIN_INFORMATION)
        bin_count = min(bin_count, log_scales[direction].argmax())
        is_declining = log_scales[direction][0] < log_scales[direction][bin_count]
        if (
            is_declining
            and counts[direction][:bin_count].sum() > _MIN_ROW_FRACTION * problem.total_weight
        ):
            limits[end] = edges[direction][bin_count]
    low, high = map(float, limits)
    limited_features = tuple(
        replace(feature, limits=(low, high)) if feature.column == name else feature
        for feature in features
    )
    return replace(model, scale=replace(model.scale, features=limited_features))


def _fit_constant_prior(problem: CovariateProblem, is_compressed: bool) -> Solution:
    rows = problem.rows
    optimum = problem.family.maximise(rows if is_compressed else summarise(rows).rows())
    model = CovariateModel(rows.name, (), optimum.prior, select_pivot(rows, optimum.prior))
    return Solution(problem, AlternationResult(problem.evaluate_model(model), optimum))


def _select_precision_terms(solution: Solution) -> Solution:
    problem, result = solution
    return Solution(
        problem,
        select_terms(problem, result, list_precision_candidates(problem, result.model.base_prior)),
    )


def _choose_solution(solutions: list[Solution], threshold: float) -> Solution:
    return max(solutions, key=lambda solution: _compute_criterion(solution, threshold))


def _fit_pilots(
    sample: PrecisionSample, linear_term: Feature, threshold: float
) -> tuple[PilotFit, PilotFit]:
    """Return the pilot with polynomial location and scale, and the best pilot of another form."""

    def has_step(pilot: PilotFit) -> bool:
        return is_split_promising(
            find_change_point(sample, pilot.scores, pilot.information)[1], threshold
        )

    polynomial = fit_pilot(sample, PilotTerms((linear_term,), (linear_term,)))
    if is_split := has_step(polynomial):
        terms = (linear_term, replace(linear_term, form="square"))
        quadratic = fit_pilot(sample, PilotTerms(terms, terms))
        if quadratic.log_likelihood > polynomial.log_likelihood + threshold:
            polynomial, is_split = quadratic, has_step(quadratic)
    proposal = _fit_null_pivot_pilot(sample, linear_term, threshold)
    if is_split or linear_term.unit > _WIDE_PRECISION_SD:
        strata, criterion = fit_strata(sample, linear_term.column, threshold)
        if len(strata) > 1 and criterion > _compute_pilot_criterion(proposal, threshold):
            proposal = join_strata(limit_spans(strata), linear_term.column)
    return polynomial, proposal


def _sort_rows(problem: CovariateProblem, linear_term: Feature) -> PrecisionSample:
    rows, log_precision = problem.rows, np.asarray(problem.columns[linear_term.column])
    se = np.broadcast_to(rows.width(), len(rows))
    sample = PrecisionSample(rows.estimate(), se, rows.weights, log_precision, np.arange(len(rows)))
    return sample.take(np.argsort(log_precision, kind="stable"))


def _fit_separated_clusters(
    sample: PrecisionSample, linear_term: Feature, threshold: float
) -> list[Stratum]:
    """Return the strata of well separated clusters, or none if one prior is shown to suffice.

    Absence of evidence does not show that: a prior far narrower than a cluster's noise fits it
    whatever its true values are.
    """
    clusters = split_at_gaps(sample)
    if len(clusters) == 1:
        return []
    fits = [fit_strata(cluster, linear_term.column, threshold) for cluster in clusters]
    pooled = fit_pilot(sample, PilotTerms(), tries_sparse_start=True)
    gain = sum(criterion for _, criterion in fits) - 2 * pooled.log_likelihood
    is_resolved = np.exp(pooled.scale.coefficients[0]) > max(
        np.median(cluster.se) for cluster in clusters
    )
    if is_resolved and gain < threshold + _STRATUM_PARAMETER_COUNT * (len(clusters) - 1):
        return []
    return limit_spans([stratum for strata, _ in fits for stratum in strata])


def _has_misfit(solution: Solution, sample: PrecisionSample, threshold: float) -> bool:
    """Return whether score tests suggest a step, or a trend in the null proportion."""
    problem, scores = solution.problem, solution.result.evaluation.scores
    # The score for moving mass to the null is the likelihood ratio less 1.
    null_scores = np.expm1(np.minimum(scores.null_log_ratios, np.log(problem.total_weight)))
    location, scale = scores.location, scores.scale
    stacked = np.array(
        [
            [location.score, scale.score, null_scores],
            [location.information, scale.information, np.ones(len(null_scores))],
        ]
    )
    statistic = find_change_point(sample, *stacked[..., sample.indices])[1]
    return is_split_promising(statistic, threshold)


def _fit_null_pivot_pilot(
    sample: PrecisionSample, linear_term: Feature, threshold: float
) -> PilotFit:
    """Return the best pilot with a null pivot and a slope in its scale, null logit or both."""
    full = fit_pilot(sample, PilotTerms((), (linear_term,), (linear_term,), has_null_pivot=True))
    scale_wald, null_wald = (
        part.coefficients[1] ** 2 / part.covariance[1, 1] for part in (full.scale, full.null_logit)
    )
    if min(scale_wald, null_wald) > _DECISIVE_WALD_FACTOR * threshold:
        return full
    terms = (
        PilotTerms(scale=(linear_term,))
        if scale_wald > null_wald
        else PilotTerms(null_logit=(linear_term,))
    )
    reduced = fit_pilot(sample, terms._replace(has_null_pivot=True))
    return max(full, reduced, key=lambda pilot: _compute_pilot_criterion(pilot, threshold))


def _refine_pilot(problem: CovariateProblem, pilot: PilotFit) -> Solution:
    """Return the model that starts at `pilot`, with the family's prior instead of the slab."""
    model = pilot.build_model(problem.rows.name)
    problem = replace(problem, fixed_pivot=model.pivot)
    evaluation = problem.evaluate_model(model)
    null_count = problem.rows.weights @ (1 - evaluation.scores.non_null_probabilities)
    if not model.null_logit.terms or null_count < _MIN_NULL_ROWS:
        # A constant atom at the null is part of the base prior.
        evaluation = problem.evaluate_model(
            replace(model, null_proportion=0.0, null_logit=LinearPredictor())
        )
    if not any(map(is_step, model.location.features)):
        return _select_precision_terms(Solution(problem, problem.run_alternation(evaluation)))
    # Strata keep the pilot's coefficients. If refitted, they would compensate for differences
    # between the strata's distributions with false atoms at the null.
    optimum = problem.fit_base_prior(
        evaluation.model, evaluation.scores.transform, evaluation.scores.non_null_probabilities
    )
    optimum = optimum.include_solver_result(pilot.solver_result)
    if optimum.doubt is not None:
        slab = pilot.build_slab(_SLAB_SCALE_FACTOR)
        blurred = Mixture([optimum.doubt.blurred, slab], [1 - _SLAB_WEIGHT, _SLAB_WEIGHT])
        optimum = replace(optimum, doubt=replace(optimum.doubt, blurred=blurred))
    evaluation = evaluation.evaluate_model(replace(evaluation.model, base_prior=optimum.prior))
    return Solution(problem, AlternationResult(evaluation, optimum))


def _compute_penalty(model: CovariateModel | PilotFit, threshold: float) -> float:
    """Return the sum of the selection thresholds of the terms in precision of `model`."""
    features = [*model.location.features, *model.scale.features, *model.null_logit.features]
    columns = model.columns if isinstance(model, CovariateModel) else ()
    slope_count = sum(not (is_step(feature) or feature.column in columns) for feature in features)
    split_count = sum(map(is_step, model.location.features))
    penalty = slope_count * threshold + split_count * compute_split_threshold(threshold)
    for feature, coefficient in zip(
        model.scale.features, model.scale.coefficients[1:], strict=True
    ):
        if not (is_step(feature) or feature.column in columns):
            factor = compute_steepness_factor(coefficient, SLOPE_SDS["scale"] * feature.unit)
            penalty += (factor - 1) * threshold
    return penalty


def _compute_pilot_criterion(pilot: PilotFit, threshold: float) -> float:
    return 2 * pilot.log_likelihood - _compute_penalty(pilot, threshold)


def _compute_criterion(solution: Solution, threshold: float) -> float:
    """Return twice the log-likelihood, less the thresholds and 2 per covariate coefficient."""
    model, log_likelihood = solution.result.model, solution.result.evaluation.scores.log_likelihood
    coefficient_count = sum(
        part.effective_df - sum(feature.column not in model.columns for feature in part.features)
        for part in (model.location, model.scale)
    )
    return 2 * (log_likelihood - coefficient_count) - _compute_penalty(model, threshold)
