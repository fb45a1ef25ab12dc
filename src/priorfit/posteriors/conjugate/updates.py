"""Conjugate updates for normal estimates, counts and sample variances."""

import numpy as np

from priorfit.data import Binomial, Gamma, Normal, Poisson, Variance
from priorfit.data.gamma import ScaledGammaData
from priorfit.posteriors.conjugate.base import ConjugateUpdate, apply_bayes_identity, closed_form
from priorfit.priors.components import Betas, Exponentials, Gammas, InverseGammas, Normals, Uniforms
from priorfit.priors.truncated_normal import TruncatedNormals


@closed_form(Normal, Normals)
def _update_normal_normal(data: Normal, prior: Normals) -> ConjugateUpdate:
    noise_variance, prior_variance = data.width() ** 2, prior.sd**2
    precision = 1 / (noise_variance + prior_variance)
    shrinkage, distance = noise_variance * precision, data.x - prior.mean
    # Compute both weights without subtraction, to keep the digits of the more precise term.
    mean = prior_variance * precision * data.x
    mean += shrinkage * prior.mean
    distance *= distance
    distance *= precision
    log_marginals = np.subtract(np.log(shrinkage), distance, out=distance)
    log_marginals *= 0.5
    return Normals(mean, np.sqrt(shrinkage) * prior.sd), log_marginals


@closed_form(Normal, Uniforms)
def _update_normal_uniform(data: Normal, prior: Uniforms) -> ConjugateUpdate:
    posterior = TruncatedNormals(data.x[None], data.se[None], prior.low, prior.high)
    return apply_bayes_identity(data, prior, posterior, posterior.mode)


@closed_form(Normal, Exponentials)
def _update_normal_exponential(data: Normal, prior: Exponentials) -> ConjugateUpdate:
    centre = data.x - data.se**2 / prior.scale
    posterior = TruncatedNormals(centre, data.se[None], *prior.support())
    # Apply Bayes' identity with an explicit prior density: the mode is often the origin, where
    # `log_pdf` of a negative scale is -inf.
    mode = posterior.mode
    log_prior = (prior.origin - mode) / prior.scale - np.log(np.abs(prior.scale))
    return posterior, data.log_ratio(mode) + log_prior - posterior.log_pdf(mode)


@closed_form(Poisson, Gammas)
def _update_poisson_gamma(data: Poisson, prior: Gammas) -> ConjugateUpdate:
    posterior = Gammas(prior.shape + data.counts, prior.rate + data.exposure)
    return apply_bayes_identity(data, prior, posterior, posterior.compute_moments()[0])


@closed_form(Binomial, Betas)
def _update_binomial_beta(data: Binomial, prior: Betas) -> ConjugateUpdate:
    posterior = Betas(prior.a + data.successes, prior.b + data.failures)
    # A mean next to 1 may round to it.
    interior_mean = np.minimum(posterior.compute_moments()[0], 1 - np.finfo(float).epsneg)
    return apply_bayes_identity(data, prior, posterior, interior_mean)


@closed_form(Gamma, InverseGammas)
@closed_form(Variance, InverseGammas)
def _update_gamma_inverse_gamma(data: ScaledGammaData, prior: InverseGammas) -> ConjugateUpdate:
    shape = data.gamma_shape
    posterior = InverseGammas(prior.shape + shape, prior.scale + shape * data.get_observations())
    return apply_bayes_identity(data, prior, posterior, posterior.scale / posterior.shape)
