"""Selection of factors in the logit of the null proportion, and initial models for its terms."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from priorfit.covariates.fitting.alternation import AlternationResult, CovariateProblem
from priorfit.covariates.fitting.null_proportion import estimate_null_proportion
from priorfit.covariates.fitting.term_selection import (
    CandidateTerm,
    compute_factor_statistic,
    compute_likelihood_ratio,
    select_terms,
)
from priorfit.covariates.predictor import Factor
from priorfit.covariates.transform import compute_null_mass
from priorfit.numerics.arrays import Floats
from priorfit.priors import Members, Mixture, Normal, Prior

# The null proportion can vary only if the base prior's atom at the null has a mass in this range.
MIN_NULL_MASS, _MAX_NULL_MASS = 0.05, 1 - 1e-6
# Rows beyond this z-score give the initial prior of the non-null rows.
_NON_NULL_Z = 2.0
# The levels' effects share a dense Hessian, whose inversion is cubic in their number.
_MAX_LEVEL_COUNT = 200
# The initial variance of the levels' logits, which spans null proportions from 0.1 to 0.9.
_INITIAL_LEVEL_VARIANCE = 2.0


def select_null_factors(
    problem: CovariateProblem, result: AlternationResult, candidates: Sequence[CandidateTerm]
) -> AlternationResult:
    """Add each factor among `candidates` to the null logit, where the evidence suffices.

    `candidates` are those for the location and the scale. If no factor is added, `result` itself is
    returned.
    """
    thresholds = {
        term: threshold * problem.threshold_factor
        for _, term, threshold, _ in candidates
        if isinstance(term, Factor) and len(term.levels) <= _MAX_LEVEL_COUNT
    }
    for factor, threshold in thresholds.items():
        model, trials = result.model, [_fit_factor(problem, result, factor, threshold)]
        # A factor in the scale, or in the location of the non-null rows, can imitate a varying null
        # proportion. That local optimum has sign rates that are too small.
        imitators = model.scale.factors + (model.location.factors if model.null_proportion else ())
        is_imitated = any(other.column == factor.column for other in imitators)
        if (
            is_imitated
            and (start := restart_without_column(problem, result, factor.column))
            and (trial := _fit_factor(problem, start, factor, threshold))
        ):
            own_candidates = [entry for entry in candidates if entry.term is factor]
            trials.append(select_terms(problem, trial, own_candidates))
        best, best_statistic = result, 0.0
        for trial in filter(None, trials):
            statistic = compute_likelihood_ratio(trial.evaluation, result.evaluation)
            # A factor that only moves between predictors has already passed a threshold.
            statistic -= threshold * (len(trial.model.terms) - len(model.terms))
            if statistic > best_statistic:
                best, best_statistic = trial, statistic
        result = best
    return result


def compute_null_logit_scores(result: AlternationResult) -> Floats | None:
    """Return each row's score for the null logit, or None if the null proportion cannot vary."""
    model, scores = result.model, result.evaluation.scores
    if model.null_proportion:
        return 1 - scores.non_null_probabilities - special.expit(scores.null_logit)
    mass = compute_null_mass(scores.rows, model.base_prior)
    is_atom_fixed = model.pivot == 0 and not np.any(scores.transform.shift)
    if not (is_atom_fixed and MIN_NULL_MASS < mass < _MAX_NULL_MASS):
        return None
    return np.exp(np.minimum(np.log(mass) + scores.null_log_ratios, 0)) - mass


def separate_null_atom(result: AlternationResult) -> AlternationResult:
    """Return `result` with the base prior's atom at the null moved to `null_proportion`."""
    if (model := result.model).null_proportion:
        return result
    model = replace(
        model,
        base_prior=_drop_null_atom(model.base_prior),
        null_proportion=compute_null_mass(result.evaluation.scores.rows, model.base_prior),
    )
    return replace(result, evaluation=result.evaluation.evaluate_model(model))


def restart_without_column(
    problem: CovariateProblem, result: AlternationResult, column: str
) -> AlternationResult | None:
    """Return an initial point-normal model without the terms of `column`.

    Return None if that model has too few null rows, or no row is far from the null.
    """
    model, rows = result.model, problem.rows
    model = replace(
        model,
        location=model.location.remove_column(column).replace_intercept(0),
        scale=model.scale.remove_column(column),
        null_logit=model.null_logit.remove_column(column),
    )
    weights = rows.weights * (np.abs(rows.estimate()) > _NON_NULL_Z * rows.width())
    if not weights.any():
        return None
    tau = problem.evaluate_model(model).scores.transform.to_tau(rows.estimate())
    mean = float(np.average(tau, weights=weights))
    sd = float(np.sqrt(np.average((tau - mean) ** 2, weights=weights)))
    model = replace(model, base_prior=Normal(mean, sd))
    proportion, _ = estimate_null_proportion(
        problem.evaluate_model(model).scores.null_log_ratios, rows.weights
    )
    if proportion < MIN_NULL_MASS:
        return None
    return replace(
        result, evaluation=problem.evaluate_model(replace(model, null_proportion=proportion))
    )


def _fit_factor(
    problem: CovariateProblem, result: AlternationResult, factor: Factor, threshold: float
) -> AlternationResult | None:
    """Return `result` with `factor` in its null logit, or None if it fails a score test."""
    if (scores := compute_null_logit_scores(result)) is None:
        return None
    weights, codes = problem.rows.weights, factor.compute_codes(problem.covariates)
    scores = scores - np.average(scores, weights=weights)
    variances = (weights * scores**2,)
    if compute_factor_statistic(codes, weights * scores, variances) < threshold:
        return None
    model = separate_null_atom(result).model
    null_logit = model.null_logit.add_term(replace(factor, pooled_variance=_INITIAL_LEVEL_VARIANCE))
    evaluation = problem.evaluate_model(replace(model, null_logit=null_logit))
    return problem.run_alternation(problem.update_null_logit(evaluation))


def _drop_null_atom(prior: Prior) -> Prior:
    """Return `prior` conditional on theta not being 0."""
    batch, priors, masses = prior.batch, [], []
    for part in batch.parts:
        weights = part.weights[:, 0]
        if part is batch.atoms:
            weights = weights * (part.component.support()[0][:, 0] != 0)
        if weights.any():
            priors.append(Members.of(part.component, weights))
            masses.append(weights.sum())
    return Mixture(priors, masses)
