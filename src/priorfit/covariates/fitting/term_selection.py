"""Selection of terms, and empirical Bayes shrinkage of the location's coefficients.

Forward selection adds a term only if it passes a likelihood-ratio test. Spike-and-slab priors then
reduce the error that irrelevant coefficients add.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit import data
from priorfit.covariates.columns import Covariates
from priorfit.covariates.fitting.alternation import (
    AlternationResult,
    CovariateProblem,
    ModelEvaluation,
)
from priorfit.covariates.fitting.newton_step import compute_predictor_step
from priorfit.covariates.fitting.null_proportion import estimate_null_proportion, fit_spike_mixture
from priorfit.covariates.predictor import (
    Factor,
    Feature,
    LinearPredictor,
    Term,
    compute_gram_matrix,
)
from priorfit.data import Data
from priorfit.families.base import Optimum
from priorfit.families.normal import Normal
from priorfit.numerics.arrays import Floats, Indices

# A term is fitted once its score statistic reaches this fraction of its selection threshold.
_SCREENING_FRACTION = 0.6
# A term is accepted without a likelihood-ratio test if its score statistic exceeds this multiple of
# its threshold, which neither a misfit base prior nor a few rows can cause.
_DECISIVE_FACTOR = 30.0
# An atom at the null that gains this much log-likelihood is fitted without further screening.
_DECISIVE_SPIKE_GAIN = 30.0
# An atom at the null is screened on a subsample of about this many rows.
_SPIKE_ROW_COUNT = 5000
# The selection threshold of an atom at the null. It is low because exactly null effects are common.
_SPIKE_THRESHOLD = 4.0
# The thresholds were tuned where the prior on a slope shrinks a statistic by up to this fraction.
_INCLUDED_SHRINKAGE = 0.1
# The initial null proportion under a normal base prior, and the floor on an estimated initial
# value.
_INITIAL_NULL_PROPORTION, _MIN_INITIAL_NULL_PROPORTION = 0.5, 0.01
# A standardised feature whose residuals on the current terms are below this is collinear with them.
_COLLINEARITY_TOLERANCE = 1e-6
# Keeps a score statistic finite where every score is 0.
_MIN_SCORE_VARIANCE = 1e-300
# The likelihood-ratio statistic that shows a group of coefficients to be non-zero. For a single
# covariate it corresponds to |z| = 2.6.
_MIN_STATISTIC = 4.0
# Standard errors at the fitted coefficients are too small if the base prior has fitted their noise.
# This statistic is decisive even so; a smaller one is recomputed at zero coefficients.
_DECISIVE_STATISTIC = 20.0
# With an atom at the null, terms can fit a few rows while the atom explains the rest. No statistic
# is decisive with fewer non-null rows per term than this.
_MIN_ROWS_PER_TERM = 5.0
# The minimum fraction of its estimate that a coefficient keeps, which keeps its precision finite.
_MIN_SHRINKAGE_FACTOR = 0.02
# The floor on the precision without a coefficient's prior, as a fraction of that with it.
_MIN_CAVITY_FACTOR = _MIN_SHRINKAGE_FACTOR / 100
# A refit must remove at least this many effective coefficients per row to justify its cost.
_MIN_REMOVED_PER_ROW = 1e-3
# The grid of spike-and-slab priors. Slab variances are multiples of the median sampling variance.
_SLAB_PROBABILITIES = (1.0, 0.5, 0.25, 0.1, 0.03, 0.01)
_SLAB_VARIANCE_RATIOS = 2.0 ** np.arange(-6, 40)
# For levels the spike may have these fractions of the slab's variance, which fits heavy tails.
_SPIKE_VARIANCE_RATIOS = (0.0, 1 / 64, 1 / 16)
# Levels keep one normal prior unless a spike and slab has this likelihood-ratio statistic over it.
_MIN_SPARSITY_STATISTIC = 10.0
# Keeps a relative likelihood above 0.
_MIN_LOG_LIKELIHOOD_RATIO = -700.0
# Coordinate-wise updates of the prior precisions change little after this many sweeps.
_SWEEP_COUNT = 4


class CandidateTerm(NamedTuple):
    """A term for the "location" or "scale", and the likelihood-ratio statistic it must exceed."""

    part: str
    term: Term
    threshold: float
    #: The prior sd of the term's coefficient; for the location, in marginal sds of the estimates.
    prior_sd: float = np.inf


def select_terms(
    problem: CovariateProblem, result: AlternationResult, candidates: list[CandidateTerm]
) -> AlternationResult:
    """Screen `candidates` by score tests, and add those that pass a likelihood-ratio test."""
    remaining, result = list(candidates), _select_null_atom(problem, result)
    columns = problem.columns if remaining else {}
    while remaining := [
        candidate
        for candidate in remaining
        if not _has_term(getattr(result.model, candidate.part), candidate.term)
    ]:
        scored = [
            (_compute_score_statistic(result, candidate, columns), candidate)
            for candidate in remaining
        ]
        scored = [
            (statistic, _raise_threshold(result, candidate)) for statistic, candidate in scored
        ]
        scored = [
            (statistic, candidate)
            for statistic, candidate in scored
            if statistic > _SCREENING_FRACTION * candidate.threshold
        ]
        if not scored:
            break
        statistic, best = max(scored, key=lambda pair: pair[0] - pair[1].threshold)
        part, term, threshold, prior_sd = best
        remaining = [
            candidate
            for candidate in remaining
            if candidate.part != part or candidate.term is not term
        ]
        model = replace(result.model, **{part: getattr(result.model, part).add_term(term)})
        # The scores are unchanged, since the new term's coefficient is 0.
        bases = model.build_bases(problem.rows, columns)
        evaluation = ModelEvaluation(model, bases, result.evaluation.scores).maximise_coefficients(
            problem.stopping_rule.tolerance
        )
        is_decisive = statistic > _DECISIVE_FACTOR * threshold
        if (
            is_decisive
            or compute_likelihood_ratio(evaluation, result.evaluation)
            > _SCREENING_FRACTION * threshold
        ):
            trial = problem.run_alternation(evaluation)
            if part == "scale" and isinstance(term, Feature):
                threshold *= compute_steepness_factor(trial.model.scale.coefficients[-1], prior_sd)
            if (
                is_decisive
                or compute_likelihood_ratio(trial.evaluation, result.evaluation) > threshold
            ):
                result = _select_null_atom(problem, trial) if part == "location" else trial
    return result


def compute_steepness_factor(coefficient: float, prior_sd: float) -> float:
    """Return the factor on the threshold of a scale's `coefficient` that exceeds its `prior_sd`.

    Such a term collapses the prior of the rows at one end, which weak evidence cannot justify.
    """
    return float(max(abs(coefficient) / prior_sd, 1) ** 2)


class SpikeSlab(NamedTuple):
    """A coefficient is N(0, `variance`) with `probability`, and else N(0, `spike_variance`)."""

    probability: float
    variance: float
    spike_variance: float
    #: Twice the log-likelihood ratio against all coefficients being 0.
    statistic: float

    def compute_equivalent_precision(self, estimates: Floats, variances: Floats) -> Floats:
        """Return the precisions of the normal priors that give the same posterior means."""
        components = self.variance, self.spike_variance
        slab, spike = (_compute_log_bayes_factor(estimates, variances, v) for v in components)
        inclusion = special.expit(special.logit(self.probability) + slab - spike)
        slab, spike = (variances / (v + variances) for v in components)
        shrinkage = np.minimum(spike + inclusion * (slab - spike), 1 - _MIN_SHRINKAGE_FACTOR)
        return np.maximum(shrinkage, np.finfo(float).eps) / (1 - shrinkage) / variances


def regularise_location(
    problem: CovariateProblem,
    result: AlternationResult,
    fit_without_location: Callable[[], AlternationResult],
) -> AlternationResult:
    """Return `result` with shrunken coefficients, or without covariates in its location.

    They are removed if none has evidence of an effect: the slightest shift would move an atom of
    null rows off the null. `fit_without_location` returns that alternative.
    """
    location = result.model.location
    if location.spline_indices:
        return _shrink_coefficients(problem, result)
    non_null_count = (1 - result.model.null_proportion) * problem.total_weight
    is_overfitted = (
        result.model.null_proportion and non_null_count < _MIN_ROWS_PER_TERM * location.effective_df
    )
    if is_overfitted or _compute_statistic(location, problem.covariates) < _DECISIVE_STATISTIC:
        reduced = fit_without_location()
        one_step = _estimate_from_zero(problem, reduced, location.terms)
        if _compute_statistic(one_step, problem.covariates) < _MIN_STATISTIC:
            return reduced
    return _shrink_coefficients(problem, result)


class ApproximateNormal(Normal):
    """The normal family, with Student t errors taken as normal, which needs no quadrature."""

    def maximise(self, rows: Data) -> Optimum:
        return super().maximise(
            data.Normal.from_estimates(rows.estimate(), rows.width(), rows.weights)
        )


def _raise_threshold(result: AlternationResult, candidate: CandidateTerm) -> CandidateTerm:
    """Return `candidate` with a threshold that allows for the prior on its coefficient.

    The prior shrinks the statistic by information / (information + prior precision).
    """
    if candidate.prior_sd == np.inf:
        return candidate
    scores = result.evaluation.scores
    row_information = scores.scale.information if candidate.part == "scale" else 1.0
    information = max(float(np.sum(scores.rows.weights * row_information)), np.finfo(float).eps)
    factor = max(1 + 1 / (information * candidate.prior_sd**2) - _INCLUDED_SHRINKAGE, 1)
    return candidate._replace(threshold=candidate.threshold * factor)


def _select_null_atom(problem: CovariateProblem, result: AlternationResult) -> AlternationResult:
    """Under `auto`, add an atom that stays at the null if it passes a likelihood-ratio test."""
    model, uncertainty = result.model, result.optimum.doubt
    if (
        uncertainty is None
        or uncertainty.guard is None
        or model.null_proportion
        or not model.location.terms
    ):
        return result
    subsample = problem.subsample_rows(_SPIKE_ROW_COUNT)
    subsample_evaluation = (
        result.evaluation if subsample is problem else subsample.evaluate_model(model)
    )
    if (
        estimate_null_proportion(
            subsample_evaluation.scores.null_log_ratios, subsample.rows.weights
        )[1]
        > _DECISIVE_SPIKE_GAIN
    ):
        spike = fit_spike_mixture(subsample_evaluation.scores, is_guard=False)
        start = replace(
            model,
            base_prior=spike.non_null_prior,
            null_proportion=max(spike.null_proportion, _MIN_INITIAL_NULL_PROPORTION),
        )
    else:
        # A flexible base prior can absorb the null rows. A normal one cannot, and is fast to fit.
        normal_problem = replace(subsample, family=ApproximateNormal(), is_coarse=True)
        without_atom = normal_problem.run_alternation(subsample_evaluation).evaluation
        trial = normal_problem.run_alternation(
            without_atom.evaluate_model(
                replace(without_atom.model, null_proportion=_INITIAL_NULL_PROPORTION)
            )
        )
        if compute_likelihood_ratio(trial.evaluation, without_atom) < _SPIKE_THRESHOLD:
            return result
        start = trial.model
    trial = problem.run_alternation(result.evaluation.evaluate_model(start))
    return (
        trial
        if compute_likelihood_ratio(trial.evaluation, result.evaluation) > _SPIKE_THRESHOLD
        else result
    )


def _has_term(predictor: LinearPredictor, term: Term) -> bool:
    return any(existing.label == term.label for existing in predictor.terms)


def compute_likelihood_ratio(new: ModelEvaluation, old: ModelEvaluation) -> float:
    """Return twice the gain in log-likelihood, penalised by the factors' effective df."""

    def compute_penalised_likelihood(evaluation: ModelEvaluation) -> float:
        predictors = evaluation.model.location, evaluation.model.scale, evaluation.model.null_logit
        return evaluation.scores.log_likelihood - sum(
            predictor.effective_df - len(predictor.features) for predictor in predictors
        )

    return 2 * (compute_penalised_likelihood(new) - compute_penalised_likelihood(old))


def compute_factor_statistic(codes: Indices, scores: Floats, variances: Sequence[Floats]) -> float:
    """Return the score statistic of the levels `codes`, on the scale of a chi-square with 1 df.

    Each level takes the largest of its sums of `variances`.
    """
    level_variances = np.max([np.bincount(codes, values) for values in variances], axis=0)
    is_observed = level_variances > 0
    statistic = np.sum(np.bincount(codes, scores)[is_observed] ** 2 / level_variances[is_observed])
    p_value = special.chdtrc(max(is_observed.sum() - 1, 1), statistic)
    return float(special.ndtri(p_value / 2) ** 2)


def _compute_score_statistic(
    result: AlternationResult, candidate: CandidateTerm, columns: Covariates
) -> float:
    """Return the score statistic of `candidate`, on the scale of a chi-square with 1 df."""
    part, term = candidate.part, candidate.term
    predictor, derivatives = getattr(result.model, part), getattr(result.evaluation.scores, part)
    weights = result.evaluation.scores.rows.weights
    # Using the observed variance as well as the expected one is robust to outliers and misfit.
    variances = weights * derivatives.information, weights * derivatives.score**2
    if isinstance(term, Factor):
        codes = term.compute_codes(columns)
        intercept_scores = variances[0] * (weights @ derivatives.score / variances[0].sum())
        return compute_factor_statistic(
            codes, weights * derivatives.score - intercept_scores, variances
        )
    matrix, information = getattr(result.evaluation.bases, part).matrix, variances[0]
    gram = compute_gram_matrix(matrix, information)

    def compute_residuals(feature: Feature) -> Floats:
        values = feature.compute_values(columns)
        values -= np.linalg.lstsq(gram, matrix @ (information * values))[0] @ matrix
        return values

    values = compute_residuals(term)
    if term.form == "square" and not _has_term(
        predictor, linear_term := replace(term, form="value")
    ):
        linear_residuals = compute_residuals(linear_term)
        if np.ptp(linear_residuals) > _COLLINEARITY_TOLERANCE:
            values -= (
                (information * linear_residuals)
                @ values
                / (information @ linear_residuals**2)
                * linear_residuals
            )
    if max(values.max(), -values.min()) < _COLLINEARITY_TOLERANCE:
        return 0.0
    score, squares = (weights * derivatives.score) @ values, np.square(values, out=values)
    return float(
        score**2 / max(np.mean([variance @ squares for variance in variances]), _MIN_SCORE_VARIANCE)
    )


def _estimate_from_zero(
    problem: CovariateProblem, reduced: AlternationResult, terms: Sequence[Term]
) -> LinearPredictor:
    """Return the location after one Newton step that adds the covariates' `terms` to `reduced`."""
    location, derivatives = reduced.model.location, reduced.evaluation.scores.location
    for term in terms:
        if isinstance(term, Factor):
            location = location.add_term(replace(term, effects=np.zeros(len(term.levels))))
        elif term.column in problem.covariates:
            location = location.add_term(term)
    basis, weights = location.build_basis(problem.columns, len(problem.rows)), problem.rows.weights
    return compute_predictor_step(
        location, basis, weights * derivatives.score, weights * derivatives.information, 0.0
    )[0]


def _compute_statistic(location: LinearPredictor, covariates: Covariates) -> float:
    """Return the largest likelihood-ratio statistic of a factor or the covariates' features."""
    groups = [factor.compute_unshrunk_effects() for factor in location.factors]
    if indices := [
        index for index, term in enumerate(location.features, 1) if term.column in covariates
    ]:
        estimates = location.coefficients[indices]
        covariance = location.covariance[np.ix_(indices, indices)]
        # Correlated features can be significant together while none is alone.
        variances, axes = np.linalg.eigh(covariance)
        groups += [(estimates, np.diag(covariance)), (estimates @ axes, variances)]
    return max(
        _fit_spike_slab(estimates, variances).statistic if variances.min() > 0 else np.inf
        for estimates, variances in groups
    )


def _shrink_coefficients(problem: CovariateProblem, result: AlternationResult) -> AlternationResult:
    """Return `result` refitted with a learned prior variance for each feature and sparse level."""
    location = result.model.location
    features = _shrink_features(location, _MIN_REMOVED_PER_ROW * problem.total_weight)
    factors = tuple(map(_shrink_levels, location.factors))
    if features is location.features and all(term.relative_variances is None for term in factors):
        return result
    model = replace(result.model, location=replace(location, features=features, factors=factors))
    return problem.run_alternation(
        replace(result.evaluation, model=model).maximise_coefficients(
            problem.stopping_rule.tolerance
        )
    )


def _shrink_features(location: LinearPredictor, min_removed: float) -> tuple[Feature, ...]:
    """Return the features with prior precisions, if those remove `min_removed` coefficients."""
    # The components of a spline already have a prior.
    indices = [index for index, term in enumerate(location.features, 1) if not term.knots]
    estimates = location.coefficients[indices]
    covariance = location.covariance[np.ix_(indices, indices)]
    if len(estimates) <= min_removed or np.linalg.eigvalsh(covariance).min() <= 0:
        return location.features
    precisions, shrunk_variances = _estimate_precisions(estimates, covariance)
    if precisions @ shrunk_variances < min_removed:
        return location.features
    features = list(location.features)
    for index, precision in zip(indices, precisions.tolist(), strict=True):
        features[index - 1] = replace(features[index - 1], prior_precision=precision)
    return tuple(features)


def _shrink_levels(factor: Factor) -> Factor:
    """Return `factor` with a prior variance per level, if a few levels have much larger effects.

    One normal prior would shrink those levels too much and the others too little.
    """
    effects, variances = factor.compute_unshrunk_effects()
    priors = [_fit_spike_slab(effects, variances, ratio) for ratio in _SPIKE_VARIANCE_RATIOS]
    prior = max(priors, key=lambda candidate: candidate.statistic)
    normal_statistic = (
        2 * _compute_log_bayes_factor(effects, variances, factor.pooled_variance).sum()
    )
    if prior.probability == 1 or prior.statistic - normal_statistic < _MIN_SPARSITY_STATISTIC:
        return factor
    precisions = prior.compute_equivalent_precision(effects, variances)
    return replace(factor, relative_variances=1 / (precisions * factor.pooled_variance))


def _estimate_precisions(estimates: Floats, covariance: Floats) -> tuple[Floats, Floats]:
    """Return the coefficients' prior precisions, and their posterior variances under those.

    Updates are sequential, so one of two collinear features keeps their common effect.
    """
    mean, covariance, precisions = estimates.copy(), covariance.copy(), np.zeros(len(estimates))

    def compute_cavity_moments() -> tuple[Floats, Floats]:
        variances = np.diag(covariance)
        factors = np.maximum(1 - precisions * variances, _MIN_CAVITY_FACTOR)
        return mean / factors, variances / factors

    for _ in range(_SWEEP_COUNT):
        prior = _fit_spike_slab(*compute_cavity_moments())
        for index in np.argsort(mean**2 / np.diag(covariance)):
            estimate, variance = (values[index] for values in compute_cavity_moments())
            precision = prior.compute_equivalent_precision(estimate, variance)
            change, column = precision - precisions[index], covariance[index].copy()
            gain = change / (1 + change * column[index])
            mean -= gain * mean[index] * column
            covariance -= gain * np.outer(column, column)
            precisions[index] = precision
    return precisions, np.diag(covariance)


def _fit_spike_slab(estimates: Floats, variances: Floats, spike_ratio: float = 0.0) -> SpikeSlab:
    """Return the grid's most likely prior whose spike has `spike_ratio` of the slab's variance."""
    priors = []
    # The slab must be expected to hold at least one coefficient.
    probabilities = [p for p in _SLAB_PROBABILITIES if p * len(estimates) >= 1]
    for variance in (np.median(variances) * _SLAB_VARIANCE_RATIOS).tolist():
        components = variance, variance * spike_ratio
        log_factors = np.array(
            [_compute_log_bayes_factor(estimates, variances, v) for v in components]
        )
        largest = log_factors.max(axis=0)
        slab, spike = np.exp(np.maximum(log_factors - largest, _MIN_LOG_LIKELIHOOD_RATIO))
        for probability in probabilities:
            log_mixture = np.log(probability * slab + (1 - probability) * spike)
            priors.append(
                SpikeSlab(probability, *components, 2 * float((log_mixture + largest).sum()))
            )
        if variance > np.max(estimates**2):
            break
    return max(priors, key=lambda prior: prior.statistic)


def _compute_log_bayes_factor(estimates: Floats, variances: Floats, slab_variance: float) -> Floats:
    ratios = slab_variance / variances
    return (estimates**2 / variances * ratios / (1 + ratios) - np.log1p(ratios)) / 2
