"""Conjugate priors, fitted by profiling the mean out and maximising over the concentration."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from priorfit.numerics.arrays import Floats
from priorfit.numerics.roots import find_first_roots
from priorfit.numerics.special_functions import (
    compute_digamma_minus_log,
    compute_poisson_log_peak,
    compute_poisson_log_ratio,
)
from priorfit.solvers.result import SolverResult
from priorfit.solvers.scalar import maximise_vectorised_function

# At a concentration this many times a row's information, the row cannot distinguish the prior from
# a point mass.
_MAX_RELATIVE_CONCENTRATION = 1e6
# The scan starts this far below log(interior_proportion), since the optimal concentration can be as
# small as a fraction of that proportion.
_LOG_CONCENTRATION_MARGIN = 8
# The bracket for the log prior mean extends this far below the log mean rate, short of underflow.
_LOG_MEAN_MARGIN = 400
# Tolerance on the log ratio of the two sides of the score equation for the mean.
_ROOT_TOLERANCE = 1e-13


def fit_concentration(
    evaluate_profile: Callable[[Floats], tuple[Floats, Floats]],
    interior_proportion: float,
    max_information: float,
    weights: Floats,
    initial_concentration: float | None,
) -> SolverResult[float]:
    """Maximise a profile likelihood. An infinite concentration denotes a single atom.

    `evaluate_profile` returns the mean log-likelihood and its slope in the log concentration.
    `interior_proportion` is the proportion of rows that are impossible at concentration 0, and
    `max_information` is the largest information of any row. `weights` are those of the rows.
    """
    low = np.log(interior_proportion) - _LOG_CONCENTRATION_MARGIN
    high = np.log(_MAX_RELATIVE_CONCENTRATION * max(max_information, 1))
    result = maximise_vectorised_function(
        evaluate_profile,
        np.linspace(low, high, int(high - low) + 2),
        entries_per_point=len(weights),
        initial_point=np.log(initial_concentration) if initial_concentration else None,
    )
    return replace(
        result,
        parameters=np.inf if result.parameters == high else float(np.exp(result.parameters)),
        objective_value=result.objective_value * float(weights.sum()),
    )


def fit_gamma_prior(
    counts: Floats, exposure: Floats, weights: Floats, initial_shape: float | None
) -> tuple[float, float, SolverResult[float] | None]:
    """Return the shape and mean of the best gamma prior for a rate, and the solver's result.

    The likelihood is rate**count * exp(-rate * exposure), for any real counts. An infinite shape
    is a single atom.
    """
    proportions, rates = weights / weights.sum(), counts / exposure
    pooled_rate = float(proportions @ counts / (proportions @ exposure))
    if pooled_rate == 0:
        return np.inf, 0.0, None
    log_mean_rate, log_max_rate = np.log(proportions @ rates), np.log(rates.max())

    def fit_mean(shape: Floats) -> Floats:
        def compute_residual(log_mean: Floats) -> tuple[Floats, Floats]:
            # The best mean equals an average of the rows' rates, weighted by credibility.
            expected_counts = np.exp(log_mean)[:, None] * exposure
            inverse = 1 / (shape + expected_counts)
            credibility = expected_counts * inverse
            mean_credibility, scaled_counts = credibility @ proportions, counts * inverse
            slope = (credibility * inverse * shape) @ proportions / mean_credibility
            slope += (scaled_counts * credibility) @ proportions / (scaled_counts @ proportions)
            return np.log(mean_credibility / (scaled_counts @ proportions)), slope

        start = np.full(len(shape), log_mean_rate)
        low, high = start - _LOG_MEAN_MARGIN, np.full(len(shape), log_max_rate + 1)
        return np.exp(find_first_roots(compute_residual, low, high, start, _ROOT_TOLERANCE))

    def evaluate_profile(log_shape: Floats) -> tuple[Floats, Floats]:
        shape = np.exp(log_shape)[:, None]
        expected_counts = fit_mean(shape)[:, None] * exposure
        posterior_shape = shape + counts
        # The posterior mean of the rate, over the prior mean.
        ratio = posterior_shape / (shape + expected_counts)
        log_likelihoods, slopes = compute_gamma_evidence(shape, counts, ratio)
        log_likelihoods += compute_poisson_log_ratio(counts, expected_counts * ratio)
        return log_likelihoods @ proportions, slopes @ proportions

    information = max(counts.max(), pooled_rate * exposure.max())
    nonzero_proportion = float(proportions @ (counts > 0))
    result = fit_concentration(
        evaluate_profile, nonzero_proportion, information, weights, initial_shape
    )
    shape = result.parameters
    mean = pooled_rate if shape == np.inf else float(fit_mean(np.array([[shape]]))[0])
    return shape, mean, result


def compute_gamma_evidence(
    shape: Floats, counts: Floats, ratio: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return a gamma prior's term of the log marginal likelihood, and its slope in log(shape).

    The term is the log ratio of the prior density to the posterior density at the posterior mean,
    which is `ratio` times the prior mean. It is free of cancellation for any `shape`.
    """
    posterior_shape = shape + counts
    log_ratio = 0.0 if ratio is None else compute_poisson_log_ratio(shape, shape * ratio)
    log_evidence = (
        log_ratio
        + np.log(shape / posterior_shape)
        + compute_poisson_log_peak(shape)
        - compute_poisson_log_peak(posterior_shape)
    )
    digamma_term = compute_digamma_minus_log(posterior_shape) - compute_digamma_minus_log(shape)
    return log_evidence, shape * digamma_term + log_ratio
