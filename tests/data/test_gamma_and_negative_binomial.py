"""The gamma and negative binomial likelihoods, against SciPy's distributions."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf
from priorfit.posteriors.lookup_tables import disable_lookup_tables

SIZES = np.array([0.3, 1.0, 4.0, 50.0])
GAMMA = pf.Gamma([0.2, 3.0, 9.0, 4.0], SIZES)
COUNTS = pf.NegativeBinomial([0, 3, 40, 170], SIZES, [2.0, 0.5, 0.01, 0.2])
both_likelihoods = pytest.mark.parametrize("data", [GAMMA, COUNTS], ids=lambda data: data.name)


def build_distribution(data, theta):
    if isinstance(data, pf.Gamma):
        return stats.gamma(data.gamma_shape, scale=theta / data.gamma_shape)
    return stats.nbinom(1 / data.dispersion, 1 / (1 + data.dispersion * data.exposure * theta))


def compute_log_density(data, theta):
    distribution = build_distribution(data, theta)
    function = distribution.logpdf if isinstance(data, pf.Gamma) else distribution.logpmf
    return function(data.get_observations())


@both_likelihoods
def test_log_likelihood_matches_scipy(data):
    theta = np.geomspace(1e-3, 1e5, 9)[:, None]
    assert_allclose(data.log_likelihood(theta), compute_log_density(data, theta), rtol=1e-8)


@both_likelihoods
@pytest.mark.parametrize("drop", [0.5, 30.0])
def test_reach_contains_likelihood_interval(data, drop):
    for bound in data.reach(drop):
        assert np.all((data.log_ratio(bound) <= -drop * (1 - 1e-9)) | (bound == 0))


@both_likelihoods
def test_posterior_and_predictive_match_numerical_integration(data):
    theta = np.geomspace(1e-5, 200, 3000)[:, None]
    weights = theta * stats.gamma(3, scale=2).pdf(theta) * np.exp(compute_log_density(data, theta))
    weights /= weights.sum(axis=0)
    posterior = pf.posterior(data, pf.priors.Gamma(3, 0.5))
    assert_allclose(posterior.mean(), (weights * theta).sum(axis=0), rtol=1e-6)
    new, observations = build_distribution(data, theta), data.get_observations()
    predictive = posterior.predictive()
    assert_allclose(predictive.cdf(observations), (weights * new.cdf(observations)).sum(0), 1e-5)
    variance = (weights * (new.var() + new.mean() ** 2)).sum(axis=0) - predictive.mean() ** 2
    assert_allclose(predictive.sd() ** 2, variance, rtol=1e-5)


def test_zero_dispersion_is_poisson():
    counts, theta = [0, 7, 10**6], np.array([0.5, 9.0, 1.001e6])
    expected = pf.Poisson(counts).log_likelihood(theta)
    assert_allclose(pf.NegativeBinomial(counts, 1, 0).log_likelihood(theta), expected, rtol=1e-9)


def test_gamma_fit_equals_variance_fit():
    amounts = np.random.default_rng(0).lognormal(size=50)
    expected = pf.fit(pf.Variance(amounts, 6), "inverse_gamma").posterior().mean()
    assert_allclose(pf.fit(pf.Gamma(amounts, 3), "inverse_gamma").posterior().mean(), expected)


@pytest.mark.parametrize(
    ("constructor", "arguments", "message"),
    [
        (pf.Gamma, ([1, 0], 2), "mean must be positive.*row 1"),
        (pf.Gamma, ([1, 2], [1, -1]), "shape must not be negative, but row 1"),
        (pf.NegativeBinomial, ([1, 2], 1, [0, 21]), "dispersion must be at most 20, but row 1"),
        (pf.NegativeBinomial, ([1, 2],), "dispersion is required"),
        (pf.NegativeBinomial, ([1.5], 1, 1), "counts must be a whole number"),
    ],
)
def test_invalid_values_are_rejected(constructor, arguments, message):
    with pytest.raises(pf.InputError, match=message):
        constructor(*arguments)


def test_special_gamma_rows():
    data = pf.Gamma([None, 0, 7, None], [0, 0, np.inf, 2])
    assert_allclose(pf.posterior(data, pf.priors.InverseGamma(3, 4)).mean(), [2, 2, 7, np.nan])


def test_compression_and_tables_keep_unequal_dispersions():
    rng, prior = np.random.default_rng(1), pf.priors.Gamma(3, 1)
    design = pf.NegativeBinomial(np.zeros(8000), 2, rng.choice([0, 0.05, 1.5], 8000))
    data = design.simulate(prior.sample(8000, rng), rng)
    rows = pf.data.summarise(data).rows()
    theta = np.array([[1.0], [3.0], [8.0]])
    actual, expected = rows.log_ratio(theta) @ rows.weights, data.log_ratio(theta).sum(axis=1)
    assert_allclose(actual, expected, rtol=1e-4)
    means = pf.posterior(data, prior).mean()
    with disable_lookup_tables():
        assert_allclose(means[:200], pf.posterior(data.take(slice(200)), prior).mean(), rtol=1e-5)


@pytest.mark.parametrize(("data", "spread_slope"), [(GAMMA, 0), (GAMMA, 0.5), (COUNTS, 0.5)])
def test_covariate_model_recovers_slope_and_matches_row_priors(data, spread_slope):
    rng, count = np.random.default_rng(2), 150
    x, ones = rng.uniform(-1.5, 1.5, count), np.ones(count)
    theta = 20 * np.exp(0.6 * x + 0.4 * np.exp(spread_slope * x) * rng.normal(size=count))
    design = pf.Gamma(ones, 20) if data is GAMMA else pf.NegativeBinomial(ones, 3, 0.04)
    rows = design.simulate(theta, rng)
    fit = pf.fit(rows, "inverse_gamma" if data is GAMMA else "gamma", covariates={"x": x})
    model = fit.dependence
    assert bool(model.scale.terms) == bool(spread_slope)
    transform = model.compute_transform(model.build_bases(rows, fit.covariates))
    assert np.polyfit(x, transform.shift, 1)[0] == pytest.approx(0.6, abs=0.1)
    tau = model.base_prior.quantile((np.arange(4000) + 0.5) / 4000)[:, None]
    expected = np.exp(compute_log_density(rows, transform.to_theta(tau))).mean(axis=0)
    assert np.median(np.abs(fit.marginal(log=True) - np.log(expected))) < 1e-3


def test_gamma_credibility_is_near_buehlmann_straub(shared_data):
    table = np.loadtxt(shared_data("hachemeister.csv"), delimiter=",", skiprows=1)
    ratios, weights = table[:, 1:13], table[:, 13:]
    means = np.average(ratios, axis=1, weights=weights)
    cv2 = (weights * (ratios / means[:, None] - 1) ** 2).sum() / (5 * 11)
    fit = pf.fit(pf.Gamma(means, weights.sum(axis=1) / cv2), "inverse_gamma")
    expected = [2055.165, 1523.706, 1793.444, 1442.967, 1603.285]
    assert_allclose(fit.posterior().mean(), expected, rtol=0.03)


@pytest.mark.parametrize(
    ("data", "expected"),
    [(GAMMA, [4.32297, 4.32297, 4.32297, 4.32297]), (COUNTS, [6.30031, 6.02, 9.25501, 5.26813])],
    ids=["gamma", "counts"],
)
def test_saved_model_loads(data, expected):
    fit = pf.load(Path(__file__).parents[1] / "fitting" / "version_4" / f"{data.name}.json")
    assert_allclose(fit.posterior(data).mean(), expected, rtol=1e-4)


@pytest.mark.parametrize("likelihood", ["gamma", "negative_binomial"])
def test_moments_with_a_varying_scale_do_not_depend_on_the_row_count(likelihood):
    rng = np.random.default_rng(0)
    covariate, ones = rng.uniform(-1, 1, 300), np.ones(300)
    theta = np.exp(3 + covariate + 0.5 * np.exp(covariate) * rng.normal(size=300))
    design = pf.Gamma(ones, 20) if likelihood == "gamma" else pf.NegativeBinomial(ones, 5, 0.05)
    data = design.simulate(theta, rng)
    fit = pf.fit(data, covariates={"covariate": covariate})
    assert fit.dependence.scale.terms
    # Few rows use adaptive quadrature, and many use a condensed prior.
    subset = fit.posterior(data.take(slice(20)), covariates={"covariate": covariate[:20]})
    assert_allclose(fit.posterior().mean()[:20], subset.mean(), rtol=1e-3)
    assert_allclose(fit.posterior().sd()[:20], subset.sd(), rtol=1e-2)
