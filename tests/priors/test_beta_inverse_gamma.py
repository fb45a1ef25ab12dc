"""Beta and inverse gamma priors, against SciPy and mpmath."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf
from priorfit.priors.components import Betas, InverseGammas

PROBABILITIES = np.array([0, 1e-12, 0.01, 0.5, 0.9, 0.9999, 1])
PRIORS_AND_REFERENCES = [
    *((pf.priors.Beta(a, b), stats.beta(a, b)) for a, b in [(0.3, 0.6), (1, 3), (40, 1), (2, 1e6)]),
    *((pf.priors.InverseGamma(a, 3), stats.invgamma(a, scale=3)) for a in (0.3, 1, 2, 2.5, 900)),
]


@pytest.mark.parametrize(
    ("prior", "reference"),
    PRIORS_AND_REFERENCES,
    ids=[str(prior) for prior, _ in PRIORS_AND_REFERENCES],
)
def test_summaries_match_scipy(prior, reference):
    assert_allclose([prior.mean(), prior.sd()], [reference.mean(), reference.std()])
    assert_allclose(prior.quantile(PROBABILITIES), reference.ppf(PROBABILITIES), rtol=1e-8)
    t = np.append(reference.ppf(PROBABILITIES[1:-1]), [-1, 2])
    for method in ("pdf", "cdf", "sf"):
        assert_allclose(getattr(prior, method)(t), getattr(reference, method)(t), rtol=1e-8)
    assert prior.cdf([0, np.inf]).tolist() == [0, 1]
    assert stats.kstest(prior.sample(500, rng=0), reference.cdf).pvalue > 0.001


def test_beta_density_has_limits_at_support_bounds():
    assert pf.priors.Beta(1, 3).pdf([0, 1]) == pytest.approx([3, 0])
    assert pf.priors.Beta(2, 0.5).pdf([0, 1]).tolist() == [0, np.inf]


@pytest.mark.parametrize("z", [-20, -3, 0.2, 8])
@pytest.mark.parametrize(("a", "b"), [(3e8, 7e8), (2e5, 1e9), (900, 1e9)])
def test_beta_is_accurate_for_large_parameters(a, b, z):
    prior = pf.priors.Beta(a, b)
    t, step = prior.mean() + z * prior.sd(), np.sign(z) * prior.sd() / max(abs(z), 1)
    with mp.workdps(30):
        constant = mp.loggamma(a + b) - mp.loggamma(a) - mp.loggamma(b)

        def compute_log_density(x):
            return constant + (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x)

        log_density = compute_log_density(mp.mpf(t))
        integral = mp.quad(
            lambda s: mp.exp(compute_log_density(t + step * s) - log_density),
            [0, 4, 12, 40],
            method="gauss-legendre",
        )
    assert_allclose(prior.pdf(t), float(mp.exp(log_density)), rtol=1e-8)
    tail = prior.sf(t) if z > 0 else prior.cdf(t)
    assert_allclose(tail, float(integral * mp.exp(log_density)) * abs(step), rtol=1e-6)


@pytest.mark.parametrize(("a", "b"), [(1000, 3.8e8), (3e8, 7e8), (0.02, 5)])
def test_beta_quantiles_invert_the_cdf(a, b):
    prior, probabilities = pf.priors.Beta(a, b), np.linspace(0.001, 0.999, 21)
    assert_allclose(prior.cdf(prior.quantile(probabilities)), probabilities, rtol=1e-7)


def test_quantiles_invert_cdf_of_mixture_with_infinite_moments():
    parts = [pf.priors.InverseGamma(0.2, 1), pf.priors.InverseGamma(5, 40), pf.priors.Gamma(2, 1)]
    prior = pf.priors.Mixture(parts)
    assert prior.mean() == prior.sd() == np.inf
    assert_allclose(prior.cdf(prior.quantile(PROBABILITIES)), PROBABILITIES, rtol=1e-9)


@pytest.mark.parametrize("component_class", [Betas, InverseGammas])
def test_from_moments_reproduces_moments(component_class):
    mean, sd = np.array([[0.01], [0.5], [0.9]]), np.array([[0.02], [1e-6], [0.1]])
    component = component_class.from_moments(mean, sd)
    assert_allclose(component.compute_moments(), [mean, sd**2])
    assert_allclose(pf.priors.Members.of(component, [1, 1, 1]).mean(), mean.mean())


@pytest.mark.parametrize(
    ("build_prior", "message"),
    [
        (lambda: pf.priors.Gamma(1e-310, 1), "shape must be at least 1e-300"),
        (lambda: pf.priors.Beta(1, 1e-310), "b must be at least 1e-300"),
        (lambda: pf.priors.Laplace(0, 1e-310), "scale must be at least 1e-300"),
        (lambda: pf.priors.Normal(0, 1e200), "sd must be at most"),
        (lambda: pf.priors.Members("betas", [[1, 1e-310], [2, 2]], [1, 1]), "not valid"),
    ],
)
def test_overflowing_parameters_are_rejected(build_prior, message):
    with pytest.raises(pf.InputError, match=message):
        build_prior()
