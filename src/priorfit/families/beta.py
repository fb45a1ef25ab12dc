"""Beta priors for probabilities: the beta-binomial model."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from priorfit import priors
from priorfit.data import Binomial, Data
from priorfit.families.base import Optimum, WarmStartFamily
from priorfit.families.shared.conjugate import compute_gamma_evidence, fit_concentration
from priorfit.numerics.arrays import Floats
from priorfit.numerics.roots import find_first_roots
from priorfit.numerics.special_functions import compute_digamma_minus_log, compute_poisson_log_ratio

# Tolerance on the log ratio of the two terms of the score equation for the mean.
_ROOT_TOLERANCE = 1e-11
# Half-width of the bracket for the logit of the mean, around that of the mean observed rate.
_LOGIT_RADIUS = 100
# One trial, plus rounding error. Bernoulli rows identify only the mean of the prior.
_MAX_BERNOULLI_TRIALS = 1 + 1e-9


@dataclass(frozen=True)
class Beta(WarmStartFamily):
    """Beta priors for a probability, under which the successes are beta-binomial.

    The maximum may be on the boundary of the family, and the fitted prior is then `Discrete`: one
    atom if the rows are not overdispersed, and atoms at 0 and 1 if no row has both successes and
    failures.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(pf.fit(pf.Binomial([1, 5, 9], trials=10), "beta").prior.mean(), 6)
    0.5
    """

    name = "beta"
    likelihoods = ("binomial",)

    def fit_prior(self, rows: Data, initial_prior: priors.Prior | None) -> Optimum:
        assert isinstance(rows, Binomial)
        successes, failures, trials = rows.successes, rows.failures, rows.trials
        proportions = rows.weights / rows.weights.sum()
        pooled_rate = min(proportions @ successes / (proportions @ trials), 1)
        if not successes.any() or not failures.any() or trials.max() < _MAX_BERNOULLI_TRIALS:
            return Optimum(priors.Discrete([pooled_rate]))
        interior_proportion = float(proportions @ ((successes > 0) & (failures > 0)))
        mean_rates = np.array(
            [proportions @ (failures / trials), proportions @ (successes / trials)]
        )
        if not interior_proportion:
            return Optimum(priors.Discrete([0, 1], mean_rates))

        def fit_shapes(concentration: Floats) -> tuple[Floats, Floats]:
            """Return the maximum likelihood a and b whose sum is each `concentration`."""

            def compute_residual(logit: Floats) -> tuple[Floats, Floats]:
                mean, complement = special.expit(logit), special.expit(-logit)
                success_term, success_slope = _compute_digamma_difference(
                    concentration * mean[:, None], successes, proportions
                )
                failure_term, failure_slope = _compute_digamma_difference(
                    concentration * complement[:, None], failures, proportions
                )
                slope = success_slope * complement + failure_slope * mean
                return np.log(failure_term / success_term), slope

            start = np.full(len(concentration), np.log(mean_rates[1] / mean_rates[0]))
            logit = find_first_roots(
                compute_residual,
                start - _LOGIT_RADIUS,
                start + _LOGIT_RADIUS,
                start,
                _ROOT_TOLERANCE,
            )[:, None]
            return concentration * special.expit(logit), concentration * special.expit(-logit)

        def evaluate_profile(log_concentration: Floats) -> tuple[Floats, Floats]:
            # A beta variable is X / (X + Y) for independent gamma variables X and Y.
            concentration = np.exp(log_concentration)[:, None]
            log_likelihoods, slopes = (
                -term for term in compute_gamma_evidence(concentration, trials)
            )
            for shape, counts in zip(fit_shapes(concentration), (successes, failures), strict=True):
                posterior_mean = (shape + counts) / (concentration + trials)
                log_evidence, evidence_slope = compute_gamma_evidence(
                    shape, counts, posterior_mean * (concentration / shape)
                )
                log_likelihoods += log_evidence + compute_poisson_log_ratio(
                    counts, trials * posterior_mean
                )
                slopes += evidence_slope
            return log_likelihoods @ proportions, slopes @ proportions

        initial_concentration = None
        if isinstance(initial_prior, priors.Beta):
            initial_concentration = initial_prior.a + initial_prior.b
        result = fit_concentration(
            evaluate_profile, interior_proportion, trials.max(), rows.weights, initial_concentration
        )
        if result.parameters == np.inf:
            return Optimum.from_solver_result(priors.Discrete([pooled_rate]), result)
        a, b = fit_shapes(np.array([[result.parameters]]))
        return Optimum.from_solver_result(priors.Beta(a.item(), b.item()), result)


def _compute_digamma_difference(
    shape: Floats, counts: Floats, proportions: Floats
) -> tuple[Floats, Floats]:
    """Return the mean of digamma(shape + counts) - digamma(shape), and its negative elasticity.

    The elasticity in `shape` only sets the length of Newton steps, and is accurate to about 1%.
    """
    posterior_shape = shape + counts
    difference = (
        np.log1p(counts / shape)
        + (compute_digamma_minus_log(posterior_shape) - compute_digamma_minus_log(shape))
    ) @ proportions
    # Approximate trigamma by two terms of its series and an integral for the remainder.
    trigamma_difference = counts / ((shape + 1.52) * (posterior_shape + 1.52))
    trigamma_difference += (shape**-2 + (shape + 1) ** -2) - (
        posterior_shape**-2 + (posterior_shape + 1) ** -2
    )
    return difference, shape[:, 0] * (trigamma_difference @ proportions) / difference
