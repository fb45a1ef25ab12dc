"""Estimation of an atom that stays at the null while the rest of the prior varies.

Its mass, the null proportion, is a constant or a logistic function of precision or covariates.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from priorfit.covariates.model import CovariateModel, SpikeMixture
from priorfit.covariates.predictor import Basis, Factor, build_incidence_matrix, compute_gram_matrix
from priorfit.covariates.scores import Scores
from priorfit.covariates.transform import standardise_data
from priorfit.mixing.weights import best_weights
from priorfit.numerics.arrays import Floats, exponentiate_differences
from priorfit.posteriors.bayes_rule import compute_member_marginals
from priorfit.priors import Members, Mixture
from priorfit.solvers.newton import QuadraticModel, maximise_objective

#: The bound on a logit, which keeps the proportion and its complement representable.
MAX_LOGIT = 30.0
#: The prior of a null proportion, as pseudo-observations. Weak effects are indistinguishable from
#: an atom, and a false atom truncates intervals, so the prior favours non-null rows. The guard
#: favours null rows instead.
NULL_COUNT, NON_NULL_COUNT = 1.5, 5.0
# Iteration stops once a step predicts a smaller gain in log-likelihood than this.
_TOLERANCE = 5e-4
# Fisher scoring converges only linearly, so the limit is generous.
_MAX_ITERATIONS = 400
# The null pseudo-observations of a guard, as for a prior that does not vary.
_GUARD_PSEUDOCOUNT = 10.0
# The fraction of those pseudo-observations that a guard keeps if no row is near the null.
_MIN_GUARD_FRACTION = 0.05
# A row counts as near the null with weight exp(log-likelihood ratio / this scale): for estimates, a
# normal kernel with an sd of about 2 standard errors.
_NEAR_NULL_SCALE = 4.5
# The null pseudo-observations of a mixture that is not a guard, which keep its atom positive.
_MIN_NULL_PSEUDOCOUNT = 0.01
# The non-null pseudo-observations, which keep the null proportion below 1.
_NON_NULL_PSEUDOCOUNT = 0.5
# Keeps the logit of a null proportion finite.
_MIN_NULL_PROPORTION = 1e-12
# The floor on a posterior probability that is used as a row weight, which must be positive.
MIN_NON_NULL_PROBABILITY = 1e-9
# The candidate increases of the null logit from the fitted model to its guard.
_GUARD_LOGIT_OFFSETS = np.arange(0, 6, 0.1)[:, None]
# Tolerances in log-likelihood: for the null proportion alone, and for all mixture weights.
_PROPORTION_TOLERANCE, _SPIKE_TOLERANCE = 1e-3, 0.05


def compute_leverages(matrix: Floats, weights: Floats) -> Floats:
    """Return each row's leverage in a weighted regression on the rows of `matrix`.

    They sum to the number of coefficients, and to 1 within a stratum that has its own intercept.
    They weight priors that are stated per row, as in Firth's correction.
    """
    solved = np.linalg.pinv(compute_gram_matrix(matrix, weights), hermitian=True) @ matrix
    return weights * np.einsum("kn,kn->n", solved, matrix)


def fit_null_logits(
    null_log_ratios: Floats,
    weights: Floats,
    matrix: Any,
    start: Floats,
    prior_counts: Floats,
    prior_precisions: Floats | float = 0.0,
) -> tuple[Floats, Floats]:
    """Return the posterior mode and covariance of the coefficients of the null logit.

    Parameters
    ----------
    null_log_ratios : ndarray of shape (row_count,)
        Log-likelihood ratio of the null against the non-null prior.
    weights : ndarray of shape (row_count,)
    matrix : ndarray or sparse array of shape (coefficient_count, row_count)
    start : ndarray of shape (coefficient_count,)
    prior_counts : ndarray of shape (row_count,)
        The fraction of the prior's pseudo-observations that lies at each row.
    prior_precisions : float or ndarray of shape (coefficient_count,), default 0
        The precisions of zero-mean normal priors on the coefficients.
    """
    penalty = prior_precisions * np.eye(len(start))
    null_counts = NULL_COUNT * prior_counts
    prior_totals = (NULL_COUNT + NON_NULL_COUNT) * prior_counts
    totals = weights + prior_totals

    def evaluate_objective(coefficients: Floats) -> QuadraticModel:
        logits = coefficients @ matrix
        prior, posterior = special.expit(logits), special.expit(logits + null_log_ratios)
        value = totals @ special.log_expit(-logits) + null_counts @ logits
        value += weights @ np.logaddexp(logits + null_log_ratios, 0)
        gradient = matrix @ (weights * posterior + null_counts - totals * prior)
        information = weights * (posterior - prior) ** 2 + prior_totals * prior * (1 - prior)
        gram = (
            compute_gram_matrix(matrix, information)
            if isinstance(matrix, np.ndarray)
            else ((matrix * information) @ matrix.T).toarray()
        )
        return QuadraticModel(
            float(value - coefficients @ penalty @ coefficients / 2),
            gradient - penalty @ coefficients,
            -gram - penalty,
        )

    result = maximise_objective(
        evaluate_objective, start, tolerance=_TOLERANCE, max_iterations=_MAX_ITERATIONS
    )
    return result.parameters, np.asarray(np.linalg.pinv(-result.evaluation.hessian, hermitian=True))


def refit_null_proportion(
    model: CovariateModel, null_log_ratios: Floats, weights: Floats, basis: Basis
) -> CovariateModel:
    """Return `model` with `null_proportion` and `null_logit` at their posterior mode.

    The variance of each factor's levels then takes one EM step.
    """
    predictor = model.null_logit.replace_intercept(special.logit(model.null_proportion))
    factors, precisions, matrix = predictor.factors, predictor.get_precisions(0), basis.matrix
    # Only the coefficients without a normal prior get pseudo-observations.
    prior_counts = compute_leverages(matrix[precisions == 0], weights)
    if factors:
        from scipy import sparse

        incidence = build_incidence_matrix(factors, basis.codes)
        matrix = sparse.vstack([sparse.csc_array(matrix), incidence], format="csr")
    starts = [predictor.coefficients, *(factor.effects for factor in factors)]
    precisions = np.concatenate([precisions, *(1 / factor.prior_variances for factor in factors)])
    parameters, covariance = fit_null_logits(
        null_log_ratios, weights, matrix, np.concatenate(starts), prior_counts, precisions
    )
    offsets = np.cumsum([len(start) for start in starts[:-1]], dtype=int)
    coefficients, *effects = np.split(parameters, offsets)
    variances = np.split(np.diag(covariance), offsets)[1:]
    predictor = replace(
        predictor,
        coefficients=coefficients,
        covariance=covariance[: len(coefficients), : len(coefficients)],
        factors=tuple(map(_update_factor, factors, effects, variances)),
    )
    proportion = special.expit(np.clip(coefficients[0], -MAX_LOGIT, MAX_LOGIT))
    return replace(
        model, null_proportion=float(proportion), null_logit=predictor.replace_intercept(0)
    )


def _update_factor(factor: Factor, effects: Floats, variances: Floats) -> Factor:
    pooled_variance = float(np.mean(effects**2 + variances))
    return replace(factor, effects=effects, variances=variances, pooled_variance=pooled_variance)


def estimate_null_proportion(null_log_ratios: Floats, weights: Floats) -> tuple[float, float]:
    """Return the maximum likelihood null proportion, and its log-likelihood gain over 0."""
    log_likelihoods = np.array([null_log_ratios, np.zeros(len(null_log_ratios))])
    proportions, _ = best_weights(
        exponentiate_differences(log_likelihoods, log_likelihoods.max(axis=0)),
        weights,
        tolerance=_PROPORTION_TOLERANCE,
    )
    proportion = float(
        np.clip(
            proportions[0], _MIN_NULL_PROPORTION, 1 - _NON_NULL_PSEUDOCOUNT / max(weights.sum(), 1)
        )
    )
    return proportion, float(
        weights
        @ (np.log1p(-proportion) - special.log_expit(-null_log_ratios - special.logit(proportion)))
    )


def build_guard(scores: Scores, stratum_count: int) -> SpikeMixture:
    """Return the prior with the largest null proportion that the data allow.

    If the null proportion varies, the guard keeps its differences in logit between rows.
    """
    if not scores.transform.null_offset.ndim:
        return fit_spike_mixture(scores, is_guard=True)
    rows, offsets = scores.rows, scores.transform.null_offset
    weights = rows.weights * np.maximum(scores.non_null_probabilities, MIN_NON_NULL_PROBABILITY)
    non_null_rows = rows.from_estimates(rows.estimate(), rows.width(), weights)
    non_null_prior = fit_spike_mixture(
        replace(scores, rows=non_null_rows), is_guard=True
    ).non_null_prior
    null_log_ratios = replace(scores, base_prior=non_null_prior).null_log_ratios
    # Distribute the pseudo-observations in proportion to the rows' null probabilities.
    null_weights = rows.weights - weights + MIN_NON_NULL_PROBABILITY * rows.weights
    null_weights *= min(_GUARD_PSEUDOCOUNT * stratum_count / null_weights.sum(), 1)
    logits = special.logit(scores.null_proportion) + _GUARD_LOGIT_OFFSETS
    log_posteriors = np.logaddexp(logits + offsets + null_log_ratios, 0) @ rows.weights
    log_posteriors += special.log_expit(-logits - offsets) @ (rows.weights + null_weights)
    log_posteriors += (logits + offsets) @ null_weights
    return SpikeMixture(float(special.expit(logits[log_posteriors.argmax(), 0])), non_null_prior)


def fit_spike_mixture(scores: Scores, is_guard: bool) -> SpikeMixture:
    """Fit the weights of an atom at the null and of the transformed base prior's members.

    If `is_guard`, pseudo-observations favour the atom. A shifted base prior has no atom at the
    null, so without a guard a null row could have a false sign rate near 0.
    """
    rows, parts = scores.rows, scores.base_prior.batch.parts
    tau_data, total_weight = standardise_data(rows, scores.transform), rows.weights.sum()
    null_log_likelihood = rows.log_ratio(np.array(rows.default_null))
    log_likelihoods = np.vstack(
        [
            null_log_likelihood,
            *(compute_member_marginals(tau_data, part.component) for part in parts),
        ]
    )
    likelihoods = np.hstack(
        [
            exponentiate_differences(log_likelihoods, log_likelihoods.max(axis=0)),
            np.eye(len(log_likelihoods), 1),
        ]
    )
    near_null_count = float(rows.weights @ np.exp(null_log_likelihood / _NEAR_NULL_SCALE))
    pseudocount = (
        _GUARD_PSEUDOCOUNT * (near_null_count + _MIN_GUARD_FRACTION) / (near_null_count + 1)
        if is_guard
        else _MIN_NULL_PSEUDOCOUNT
    )
    weights, _ = best_weights(
        likelihoods, np.append(rows.weights, pseudocount), tolerance=_SPIKE_TOLERANCE
    )
    # Add a small multiple of the fitted weights, so that every new row has a positive density.
    member_weights = weights[1:] + _NON_NULL_PSEUDOCOUNT / total_weight * np.concatenate(
        [part.weights[:, 0] for part in parts]
    )
    part_weights = np.split(
        member_weights, np.cumsum([len(part.weights) for part in parts[:-1]], dtype=int)
    )
    priors = [
        Members.of(part.component, component_weights)
        for part, component_weights in zip(parts, part_weights, strict=True)
    ]
    return SpikeMixture(
        float(weights[0] / (1 + _NON_NULL_PSEUDOCOUNT / total_weight)),
        Mixture(priors, list(map(sum, part_weights))),
    )
