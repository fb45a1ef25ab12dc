"""Model selection between two explanations of why estimates vary with their standard errors.

Either the true values depend on precision, or the standard errors share the estimates' noise.
Each gives a joint likelihood for x and se, and these are compared.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from priorfit.covariates import estimation
from priorfit.covariates.posterior.source import CovariateSource
from priorfit.covariates.precision.overdispersion import estimate_design_effect
from priorfit.data import Data, StudentT, summarise
from priorfit.data.base import SAMPLE_SIZE
from priorfit.data.normal import LocationData
from priorfit.error_model.candidates import (
    Candidate,
    add_moderation,
    add_variance_function,
    build_uncorrected_candidate,
    get_approximate_score,
    has_stated_df,
)
from priorfit.error_model.finite_precision import find_rounding_step, widen_rounded_rows
from priorfit.error_model.model import (
    ErrorModel,
    NoiseModel,
    compute_cluster_key,
    find_cluster_edges,
)
from priorfit.families import Auto, Family
from priorfit.numerics.statistics import compute_weighted_sd
from priorfit.parallel.blas import limit_blas_threads
from priorfit.posteriors import compute_log_likelihood

# With fewer rows, the relation between x and se cannot be estimated.
_MIN_ROW_COUNT = 10
# Compression leaves differences below this between rows that were equally precise.
_MIN_LOG_SE_RANGE = 1e-4
# Real dependence must exceed shared noise by this much log-likelihood, because mistaking noise for
# signal costs more than the reverse. No variance function is exact, so the margin also grows with
# the row count, and with the variance function's gain beyond `_LARGE_GAIN_PER_ROW`.
_MARGIN, _MARGIN_PER_ROW, _MARGIN_PER_GAIN = 3.0, 0.005, 0.05
_LARGE_GAIN_PER_ROW = 0.25
# The residual log sd still contains part of the estimate's noise. The prior depends on it only if
# it has at least this sd, and if that gains this much log-likelihood per row.
_MIN_RESIDUAL_SD, _MIN_LOG_SD_GAIN_PER_ROW = 0.25, 0.03


class Selection(NamedTuple):
    """The selected model, if any, and the fit to its corrected rows if that is already known."""

    error_model: ErrorModel | None
    covariate_fit: estimation.CovariateFit | None = None


class _ScoredFit(NamedTuple):
    model: NoiseModel
    covariate_fit: estimation.CovariateFit
    score: float


def select_error_model(
    rows: Data, row_count: int, family: Family, *, is_compressed: bool
) -> Selection:
    """Return the model of the standard errors of `rows`, which represent `row_count` fitted rows.

    A family other than `auto` leaves the standard errors unchanged, unless there are sample sizes.
    """
    is_enabled = family.correct_errors if isinstance(family, Auto) else SAMPLE_SIZE in rows.columns
    if not (is_enabled and isinstance(rows, LocationData)) or row_count < _MIN_ROW_COUNT:
        return Selection(None)
    rows = rows if is_compressed else summarise(rows).rows()
    step = find_rounding_step(rows)
    rows = widen_rounded_rows(rows, step)
    edges = find_cluster_edges(rows)
    cluster_indices = np.searchsorted(edges, compute_cluster_key(rows))
    clusters = [rows.take(cluster_indices == index) for index in range(len(edges) + 1)]
    models, fits = zip(*(_select_noise_model(cluster, family) for cluster in clusters), strict=True)
    covariate_fit = None if len(edges) else fits[0]
    if not step and all(model.is_identity for model in models):
        return Selection(None, covariate_fit)
    if family.likelihoods is not None and StudentT.name not in family.likelihoods:
        models = tuple(replace(model, has_heavy_tails=False) for model in models)
    return Selection(ErrorModel(models, edges, step), covariate_fit)


@limit_blas_threads()
def _select_noise_model(
    rows: Data, family: Family
) -> tuple[NoiseModel, estimation.CovariateFit | None]:
    """Return the model for one cluster, and the fit to its corrected rows if that is known."""
    uncorrected = build_uncorrected_candidate(rows)
    if len(rows) < _MIN_ROW_COUNT or np.ptp(np.log(rows.width())) < _MIN_LOG_SE_RANGE:
        return uncorrected.model, None
    baseline = add_moderation(uncorrected) if has_stated_df(rows) else uncorrected
    alternative = _build_alternative(uncorrected, baseline)
    if alternative is None:
        return baseline.model, None
    margin, gain = 0.0, alternative.approximate_score - baseline.approximate_score
    # Correlated rows inflate the gain by their design effect.
    if gain < (estimate_design_effect(rows) - 1) * np.log(rows.weights.sum()):
        return baseline.model, None

    scoring_family = family if isinstance(family, Auto) and family.by_precision else Auto()
    selected_fit = _fit_alternative(alternative, scoring_family)
    if alternative.model.variance_function is not None:
        total_weight = rows.weights.sum()
        excess_gain = max(gain - _LARGE_GAIN_PER_ROW * total_weight, 0)
        margin = min(
            _MARGIN + _MARGIN_PER_ROW * total_weight + _MARGIN_PER_GAIN * excess_gain, gain
        )
    # No prior gives a row more than its maximum likelihood, so the baseline may not need a fit.
    max_log_likelihoods = baseline.model.symmetrise_rows(rows).data.log_peak()
    max_baseline_score = baseline.score_offset + np.sum(rows.weights * max_log_likelihoods)
    if selected_fit.score + margin < max_baseline_score:
        baseline_fit = _fit_candidate(baseline, scoring_family)
        if baseline_fit.score > selected_fit.score + margin:
            selected_fit = baseline_fit
    is_final = scoring_family is family and selected_fit.model.variance_function is None
    return selected_fit.model, selected_fit.covariate_fit if is_final else None


def _build_alternative(uncorrected: Candidate, baseline: Candidate) -> Candidate | None:
    """Return the best model with noise that `baseline` lacks, if it has a higher score."""
    shared_noise = add_variance_function(uncorrected)
    alternatives = [] if shared_noise is None else [add_moderation(shared_noise)]
    if (
        not has_stated_df(uncorrected.rows)
        and (moderated := add_moderation(uncorrected)) is not uncorrected
    ):
        alternatives.append(moderated)
    alternatives = [
        alternative
        for alternative in alternatives
        if alternative.approximate_score > baseline.approximate_score
    ]
    return max(alternatives, key=get_approximate_score, default=None)


def _fit_alternative(alternative: Candidate, family: Auto) -> _ScoredFit:
    """Fit `alternative`. With shared noise the prior depends on log sd only for a large gain."""
    rows, model = alternative.rows, alternative.model
    if model.variance_function is None:
        return _fit_candidate(alternative, family)
    log_sd = np.log(model.symmetrise_rows(rows).data.width()) - model.compute_size_offset(rows)
    model = replace(model, common_log_sd=float(np.average(log_sd, weights=rows.weights)))
    constant_fit = _fit_candidate(replace(alternative, model=model), family)
    if compute_weighted_sd(log_sd, rows.weights) < _MIN_RESIDUAL_SD:
        return constant_fit
    varying_fit = _fit_candidate(alternative, family)
    has_gain = (
        varying_fit.score > constant_fit.score + _MIN_LOG_SD_GAIN_PER_ROW * rows.weights.sum()
    )
    return varying_fit if has_gain else constant_fit


def _fit_candidate(candidate: Candidate, family: Auto) -> _ScoredFit:
    """Fit the symmetrised rows, with any real dependence on precision that they still show."""
    model = candidate.model
    symmetrised = model.symmetrise_rows(candidate.rows)
    data = symmetrised.data
    covariate_fit = estimation.fit_with_precision(data, family, symmetrised.log_precision)
    prior, covariate_model = covariate_fit.optimum.prior, covariate_fit.covariate_model
    if covariate_model is None:
        score = compute_log_likelihood(data, prior, exact=True)
    else:
        source = CovariateSource(data, prior, covariate_model, symmetrised.covariates)
        log_marginals = source.compute_log_marginal()
        terms = (
            covariate_model.location.terms
            + covariate_model.scale.terms
            + covariate_model.null_logit.terms
        )
        score = data.weights @ log_marginals - len(terms) * np.log(data.weights.sum()) / 2
    if model.variance_function is not None:
        model = replace(model, pilot_prior=prior, pilot_dependence=covariate_model)
    return _ScoredFit(model, covariate_fit, candidate.score_offset + score)
