"""Expected losses and exceedance probabilities."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from posteriors.grid_reference import (
    CASES,
    SPECIAL_ROWS,
    compute_grid_posterior,
)
from scipy import stats

import priorfit as pf
from priorfit import priors


@pytest.mark.parametrize("case", CASES)
def test_expected_losses_match_a_grid(case):
    reference = compute_grid_posterior(case)
    for t in (0.25, np.array([0.1, 0.2, 0.9, 0.5, -3.0]), 20.0):
        shipping_loss = (reference.mass * np.maximum(t - reference.theta, 0)).sum(axis=0)
        holding_loss = (reference.mass * np.maximum(reference.theta - t, 0)).sum(axis=0)
        assert_allclose(reference.post.expected_loss(t), shipping_loss, atol=1e-5)
        assert_allclose(reference.post.expected_loss(t, ship=False), holding_loss, atol=1e-5)
        assert_array_equal(reference.post.decide(t), shipping_loss < holding_loss)


def test_expected_loss_handles_special_rows():
    post = pf.posterior(SPECIAL_ROWS, priors.Uniform(0, 4))
    assert_allclose(post.expected_loss(3)[1:], [np.nan, 1, 9 / 8])
    assert_allclose(post.expected_loss([np.nan, 3, 3, 3], ship=False), [np.nan, np.nan, 0, 1 / 8])
    assert_array_equal(post.decide(1.9)[1:], [False, False, True])


def test_infinite_mean_gives_infinite_loss_only_without_shipping():
    post = pf.posterior(pf.Variance([1.0], df=1), priors.InverseGamma(0.25, 1))
    exact = stats.invgamma(0.75, scale=1.5).expect(lambda t: 2 - t, ub=2)
    assert_allclose(post.expected_loss(2), exact, rtol=1e-6)
    assert post.expected_loss(2, ship=False)[0] == np.inf


@pytest.mark.parametrize("case", CASES)
def test_exceeds_equals_sf_under_known_prior(case):
    post = compute_grid_posterior(case).post
    assert_array_equal(post.exceeds(0.25), post.sf(0.25))


@pytest.mark.parametrize("varying", [False, True])
def test_exceedance_probabilities_are_calibrated_with_null_rows(varying):
    rng = np.random.default_rng(0)
    se = np.exp(rng.uniform(-1, 1, 3000))
    theta = (rng.random(3000) < 0.3) * rng.laplace(0, 3, 3000) * (se if varying else 1)
    fit = pf.fit(pf.Normal(rng.normal(theta, se), se))
    assert (fit.dependence is not None) == varying
    post = fit.posterior()
    probabilities = np.array([post.exceeds(t) for t in (-1, -1e-9, 0, 1e-9, 1)])
    assert (np.diff(probabilities, axis=0) <= 1e-3).all()
    for t, probability in zip((-1, 0, 1), probabilities[::2], strict=True):
        assert probability.mean() == pytest.approx(np.mean(theta > t), abs=0.025)
    assert np.mean(theta[probabilities[2] > 0.9] > 0) > 0.9
    assert probabilities[1].mean() == pytest.approx(np.mean(theta >= 0), abs=0.06)


@pytest.mark.parametrize("nulls", [0, 0.9])
def test_exceedance_probabilities_are_calibrated_with_irrelevant_covariate(nulls):
    rng = np.random.default_rng(0)
    theta = (rng.random(3000) >= nulls) * rng.normal(0.5, 3, 3000)
    data, noise = pf.Normal(rng.normal(theta), 1), rng.normal(size=3000)
    fit = pf.fit(data, covariates={"noise": noise})
    new = fit.posterior(pf.Normal([-6.0, 6], 1), covariates={"noise": [np.nan, np.nan]})
    assert_allclose(new.exceeds(), [0, 1], atol=1e-3)
    probability = fit.posterior().exceeds()
    assert probability.mean() == pytest.approx(np.mean(theta > 0), abs=0.05)
    assert np.mean(theta[probability > 0.9] > 0) > 0.9
