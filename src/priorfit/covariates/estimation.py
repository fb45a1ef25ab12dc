"""Estimation of a prior that varies with covariates, or with each row's precision."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.covariates.fitting.alternation import (
    AlternationResult,
    CovariateProblem,
    ModelEvaluation,
)
from priorfit.covariates.fitting.null_logit_selection import select_null_factors
from priorfit.covariates.fitting.null_proportion import build_guard
from priorfit.covariates.fitting.spline_selection import reselect_location_splines, select_splines
from priorfit.covariates.fitting.term_construction import build_terms
from priorfit.covariates.fitting.term_selection import (
    CandidateTerm,
    regularise_location,
    select_terms,
)
from priorfit.covariates.model import CovariateModel
from priorfit.covariates.precision.model_selection import (
    Solution,
    build_precision_feature,
    limit_scale_decline,
    list_precision_candidates,
    reselect_precision_model,
    round_rows,
    search_precision_models,
)
from priorfit.covariates.precision.overdispersion import estimate_design_effect
from priorfit.covariates.predictor import (
    Factor,
    Feature,
    LinearPredictor,
    Term,
    compute_gram_matrix,
)
from priorfit.covariates.transform import LINKS, compute_null_mass, get_fixed_mode, select_pivot
from priorfit.data import Data, summarise
from priorfit.errors import InputError
from priorfit.families import Family
from priorfit.families.auto.family import Auto
from priorfit.families.base import Optimum, fit_family, resolve_family
from priorfit.families.scale_mixture import ScaleMixture
from priorfit.families.shared.scale_grid import ScaleGridFamily
from priorfit.numerics.arrays import Floats
from priorfit.numerics.links import IDENTITY_LINK
from priorfit.numerics.statistics import compute_weighted_quantiles
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Prior

# The maximum number of numeric terms. The design matrix is dense, with one value per term and row.
_MAX_FEATURE_COUNT = 500
# Initial coefficients and terms come from a subsample of about this many rows.
_INITIAL_ROW_COUNT = 20_000
# The guard is fitted to a subsample of about this many rows.
GUARD_ROW_COUNT = 5000
# A base prior with more mixture components than this counts as flexible.
_MAX_PARAMETRIC_MEMBERS = 3
# The selection threshold of a covariate is log n less the discount, and at least the minimum.
_MIN_THRESHOLD, _BIC_DISCOUNT = 6.0, 2
# The largest of k irrelevant terms' statistics exceeds 2 log k plus this in about 4% of fits.
_MULTIPLICITY_OFFSET = 4.0
# Selection gives `auto` few rounds. The selected model gets this many more runs to converge.
_MAX_EXTRA_RUNS = 3
# Blocks of correlated rows differ in size, so one design effect understates the largest statistics.
_CORRELATED_THRESHOLD_FACTOR = 2.0
# A standardised feature is collinear with earlier ones if its residual variance is below the
# absolute tolerance plus the relative tolerance times its variance.
_ABSOLUTE_RANK_TOLERANCE, _RELATIVE_RANK_TOLERANCE = 1e-9, 1e-14
# The number of rows that a fit needs in addition to one for each feature.
_MIN_RESIDUAL_ROWS = 3
# The initial model has no term in precision, which a spline could imitate. It gets only curves that
# are strong enough for a flexible base prior to absorb; weaker ones are selected last.
_INITIAL_SPLINE_THRESHOLD_FACTOR = 4.0


def find_independent_terms(problem: CovariateProblem) -> tuple[list[Term], list[str]]:
    """Return the covariates' terms without collinear features, and a note that lists those."""
    columns, weights = problem.covariates, problem.rows.weights
    terms_by_column = {name: build_terms(name, columns, weights) for name in columns}
    features = [
        term for terms in terms_by_column.values() for term in terms if isinstance(term, Feature)
    ]
    if len(features) > _MAX_FEATURE_COUNT:
        raise InputError(
            f"at most {_MAX_FEATURE_COUNT} numeric covariates can be fitted, got {len(features)}"
        )
    matrix = np.empty((len(features), len(weights)))
    for values, feature in zip(matrix, features, strict=True):
        values[:] = feature.compute_values(columns)
        values -= np.average(values, weights=weights)
    gram = compute_gram_matrix(matrix, weights) / problem.total_weight
    tolerances = _ABSOLUTE_RANK_TOLERANCE + _RELATIVE_RANK_TOLERANCE * np.diag(gram)
    independent: list[Term] = []
    dropped_labels = [name for name, terms in terms_by_column.items() if not terms]
    for index, feature in enumerate(features):
        if gram[index, index] < tolerances[index]:
            dropped_labels.append(feature.label)
            continue
        independent.append(feature)
        gram -= np.outer(gram[index], gram[index] / gram[index, index])
    min_row_count = len(independent) + _MIN_RESIDUAL_ROWS if independent else 0
    if min(len(weights), problem.total_weight) < min_row_count:
        raise InputError(
            f"{len(independent)} numeric covariates need at least {min_row_count} usable rows, "
            f"but there are {min(len(weights), problem.total_weight):g}"
        )
    independent += [
        term for terms in terms_by_column.values() for term in terms if isinstance(term, Factor)
    ]
    note = f"left out, as constant or determined by other covariates: {', '.join(dropped_labels)}"
    return independent, [note] if dropped_labels else []


def initialise_model(problem: CovariateProblem, terms: list[Term]) -> ModelEvaluation:
    """Fit the location's `terms` under a unimodal base prior.

    A more flexible base prior would absorb the variation that the terms should explain.
    """
    rows, family, location = problem.rows, problem.family, LinearPredictor()
    compressed = summarise(rows).rows()
    mode = get_fixed_mode(family)
    if LINKS[rows.name] is not IDENTITY_LINK:
        unimodal_family = resolve_family("beta" if rows.name == "binomial" else "gamma", rows)
        pivot = select_pivot(rows, unimodal_family.maximise(compressed).prior)
    else:
        median = float(compute_weighted_quantiles(rows.estimate(), rows.weights, 0.5))
        pivot = select_pivot(rows, family.maximise(compressed).prior) if not terms else median
        if mode is not None:
            pivot = mode
        if terms:
            location = location.replace_intercept(median - pivot)
            compressed = compressed.shift_estimates(pivot - median) or compressed
        unimodal_family = ScaleMixture(mode=pivot, null_weight=1)
    for term in terms:
        location = location.add_term(term)
    base_prior = unimodal_family.maximise(compressed).prior
    evaluation = problem.evaluate_model(
        CovariateModel(rows.name, tuple(problem.covariates), base_prior, pivot, location)
    )
    if not terms:
        return evaluation
    coarse_problem = replace(
        problem, family=unimodal_family, is_coarse=True, initial_base_prior=None
    )
    result = coarse_problem.run_alternation(
        evaluation.maximise_coefficients(coarse_problem.stopping_rule.tolerance)
    )
    if isinstance(family, Auto):
        factor = _INITIAL_SPLINE_THRESHOLD_FACTOR * problem.threshold_factor
        strict_problem = replace(coarse_problem, threshold_factor=factor)
        result = select_splines(strict_problem, result, _get_linear_terms(terms), ["location"])
    return result.evaluation


class CovariateFit(NamedTuple):
    """The family's fit of the base prior, and the covariate model if the prior varies."""

    optimum: Optimum
    covariate_model: CovariateModel | None


@limit_blas_threads()
def fit_with_precision(
    rows: Data,
    family: Family,
    log_precision: Floats | None = None,
    initial_prior: Prior | None = None,
) -> CovariateFit:
    """Fit `family` to compressed `rows`. Under `auto` the prior may vary with their precision.

    `log_precision` has one finite value for each of `rows`, and replaces log(se) in every term.
    `initial_prior` is a warm start, which is used if the prior cannot vary with precision.
    """
    problem = CovariateProblem(rows, {}, family, log_precision=log_precision)
    if build_precision_feature(problem) is None:
        return CovariateFit(fit_family(family, rows, initial_prior), None)
    rows, notes = round_rows(rows), []
    if (design_effect := estimate_design_effect(rows, log_precision)) > 1:
        rows = rows.from_estimates(rows.estimate(), rows.width(), rows.weights / design_effect)
        problem = replace(problem, threshold_factor=_CORRELATED_THRESHOLD_FACTOR)
        notes.append(
            f"rows of similar precision are correlated: {design_effect:.1f} rows count as one"
        )
    problem = replace(problem, rows=rows)
    if (precision_feature := build_precision_feature(problem)) is None:
        optimum, model = family.maximise(rows), None
    else:
        problem, result = search_precision_models(problem, precision_feature)
        has_terms = result.model.uses_precision
        optimum, model = _finalise_fit(problem, result) if has_terms else (result.optimum, None)
    return CovariateFit(replace(optimum, notes=(*optimum.notes, *notes)), model)


@limit_blas_threads()
def fit_with_covariates(
    data: Data,
    covariates: Covariates,
    family: Family,
    vary: str,
    log_precision: Floats | None = None,
    initial_base_prior: Prior | None = None,
) -> CovariateFit:
    """Fit a prior whose "location", "scale" or "both", as `vary` says, depend on `covariates`.

    `log_precision` has one value for each row of `data`, and replaces log(se) in every term.
    `initial_base_prior` is a warm start for each fit of the base prior.
    """
    # A shift of theta would move the threshold of selected rows.
    if data.name not in LINKS or data.name == "selected_normal":
        raise InputError(
            "covariates need normal, Student t, Poisson, negative binomial, gamma or binomial "
            f"data, not {data.name} data"
        )
    is_fitted = data.get_fitted_mask()
    problem = CovariateProblem(
        data.take_informative(is_fitted),
        select_covariate_rows(covariates, is_fitted),
        family,
        initial_base_prior=initial_base_prior,
    )
    if log_precision is not None:
        problem = replace(problem, log_precision=log_precision[is_fitted])
    terms, notes = find_independent_terms(problem)
    clipped_terms = [
        term.add_clip_limits(problem.covariates) if isinstance(term, Feature) else term
        for term in terms
    ]
    threshold = max(_MIN_THRESHOLD, np.log(problem.total_weight) - _BIC_DISCOUNT)
    if isinstance(family, Auto) and terms:
        threshold = max(threshold, _MULTIPLICITY_OFFSET + 2 * np.log(len(terms)))
    candidates = [
        CandidateTerm("scale", term, threshold) for term in clipped_terms if vary != "location"
    ]

    if build_precision_feature(problem) is not None:
        rows = summarise(problem.rows).rows() if log_precision is None else problem.rows
        design_effect = estimate_design_effect(rows, problem.log_precision)
        if design_effect > 1:
            problem = replace(
                problem, threshold_factor=_CORRELATED_THRESHOLD_FACTOR * design_effect
            )

    subsample = problem.subsample_rows(_INITIAL_ROW_COUNT)
    evaluation = initialise_model(subsample, [] if vary == "scale" else terms)
    if not isinstance(family, Auto) and _is_flexible(subsample, evaluation):
        # A flexible base prior can fit the errors of the coefficients, and so understate their
        # standard errors.
        auto_family = Auto(null_guard=False, by_precision=False)
        subsample, problem = (
            replace(original, family=auto_family) for original in (subsample, problem)
        )
    if len(subsample.rows) < len(problem.rows):
        result = select_terms(
            subsample,
            subsample.run_alternation(evaluation),
            candidates + list_precision_candidates(subsample, evaluation.model.base_prior),
        )
        evaluation = problem.evaluate_model(result.model).maximise_coefficients(
            problem.stopping_rule.tolerance
        )

    def fit_and_select_terms(start: ModelEvaluation) -> AlternationResult:
        initial_result = problem.run_alternation(start)
        return select_terms(
            problem,
            initial_result,
            candidates + list_precision_candidates(problem, initial_result.model.base_prior),
        )

    result = fit_and_select_terms(evaluation)
    if isinstance(family, Auto) and terms and vary != "scale":
        result = regularise_location(
            problem, result, lambda: fit_and_select_terms(initialise_model(problem, []))
        )
    if isinstance(family, Auto):
        candidates += [
            CandidateTerm("location", term, threshold) for term in terms if vary != "scale"
        ]
        problem, result = reselect_precision_model(Solution(problem, result), subsample, candidates)
        result = _add_flexible_terms(problem, result, terms, candidates, vary)
        is_location_constant = not any(
            term.column in covariates for term in result.model.location.terms
        )
        if terms and vary != "scale" and is_location_constant:
            notes.append("no covariate predicts the location, so they are left out of it")
    if problem.family is not family:
        problem = replace(problem, family=family)
        result = AlternationResult(
            *problem.update_base_prior(_align_with_mode(result.evaluation, family))
        )
    optimum, model = _finalise_fit(problem, result)
    return CovariateFit(replace(optimum, notes=(*optimum.notes, *notes)), model)


def _get_linear_terms(terms: list[Term]) -> list[Feature]:
    return [term for term in terms if isinstance(term, Feature) and term.form == "value"]


def _add_flexible_terms(
    problem: CovariateProblem,
    result: AlternationResult,
    terms: list[Term],
    candidates: list[CandidateTerm],
    vary: str,
) -> AlternationResult:
    """Return `result` with the splines and the null logit's factors that a subsample supports."""
    parts = ["location", "scale"] if vary == "both" else [vary]
    uncertainty = result.optimum.doubt
    if vary == "both" and uncertainty is not None and uncertainty.guard is not None:
        parts += ["null_logit"] if LINKS[problem.rows.name] is IDENTITY_LINK else []
    linear_terms = _get_linear_terms(terms)
    if not (terms if "null_logit" in parts else linear_terms):
        return result
    subsample = problem.subsample_rows(_INITIAL_ROW_COUNT)

    def select_flexible_terms(start: AlternationResult) -> AlternationResult:
        start = reselect_location_splines(subsample, start, linear_terms)
        # Splines come last, because one in the scale can partly imitate a missing factor.
        if "null_logit" in parts:
            start = select_null_factors(subsample, start, candidates)
        return select_splines(subsample, start, linear_terms, parts)

    if subsample is problem:
        return select_flexible_terms(result)
    # Refit the coefficients, so that the gain of a spline excludes that of the existing terms.
    evaluation = subsample.evaluate_model(result.model).maximise_coefficients(
        subsample.stopping_rule.tolerance
    )
    start = replace(result, evaluation=evaluation)
    if (selected := select_flexible_terms(start)) is start:
        return result
    return problem.run_alternation(problem.evaluate_model(selected.model))


def _is_flexible(problem: CovariateProblem, evaluation: ModelEvaluation) -> bool:
    if isinstance(problem.family, ScaleGridFamily):
        return True
    return (
        problem.update_base_prior(evaluation)[1].prior.batch.member_count > _MAX_PARAMETRIC_MEMBERS
    )


def _align_with_mode(evaluation: ModelEvaluation, family: Family) -> ModelEvaluation:
    """Set the location's intercept so that the base prior's median is the family's fixed mode."""
    model, mode = evaluation.model, get_fixed_mode(family)
    if (
        mode is None
        or not model.location.terms
        or evaluation.scores.transform.link is not IDENTITY_LINK
    ):
        return evaluation
    median = float(model.typical_transform.to_theta(np.array(model.base_prior.median())))
    return evaluation.evaluate_model(
        replace(model, location=model.location.replace_intercept(median - mode), pivot=mode)
    )


def _finalise_fit(problem: CovariateProblem, result: AlternationResult) -> CovariateFit:
    """Continue an unconverged fit under `auto`, limit its scale, and attach its guard."""
    for _ in range(_MAX_EXTRA_RUNS if isinstance(problem.family, Auto) else 0):
        result = result if result.converged else problem.run_alternation(result.evaluation)
    optimum, null = result.optimum, problem.rows.default_null
    model = replace(limit_scale_decline(problem, result), prior_uncertainty=optimum.doubt)
    has_null_atom = (
        optimum.doubt.guard is not None
        if optimum.doubt
        else compute_null_mass(problem.rows, model.base_prior) > 0
    )
    if (
        null is not None
        and has_null_atom
        and (model.location.terms or model.null_proportion or model.pivot != null)
    ):
        scores = (
            problem.subsample_rows(GUARD_ROW_COUNT)
            .evaluate_model(model)
            .compute_leave_one_out_scores()
        )
        stratum_count = 1 + sum(not term.knots for term in model.null_logit.features)
        stratum_count += len(model.null_logit.spline_indices) + len(model.null_logit.factors)
        model = replace(model, guard=build_guard(scores, stratum_count))
    return CovariateFit(optimum.include_solver_result(result.solver_result), model)
