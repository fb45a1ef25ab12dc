import dataclasses

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import priorfit as pf

S2, DF = np.array([0.5, 3, 0, np.nan, 1.2]), np.array([4, 9, 4, 0, 1])
ESTIMATES = np.array([0.01, -4, 1, 2, 9])


def run_test_with_prior(prior):
    fit = dataclasses.replace(pf.fit(pf.Variance(S2, DF), "npmle"), prior=prior)
    return pf.moderated_t(ESTIMATES, fit, scale=0.7)


@pytest.mark.parametrize("prior_df", [1, 7])
def test_inverse_gamma_prior_matches_smyth_formulas(prior_df):
    result = run_test_with_prior(pf.priors.InverseGamma(prior_df / 2, prior_df * 1.3 / 2))
    se = 0.7 * np.sqrt((prior_df * 1.3 + DF * np.nan_to_num(S2)) / (prior_df + DF))
    p = 2 * stats.t.sf(np.abs(ESTIMATES) / se, prior_df + DF)
    assert_allclose(result, [se, ESTIMATES / se, prior_df + DF, p], rtol=1e-9)


def test_mixture_of_identical_components_matches_single_component():
    mixture = pf.priors.Members(
        "inverse_gammas", [np.full(200, 3.5), np.full(200, 2.0)], np.ones(200)
    )
    assert_allclose(
        run_test_with_prior(mixture), run_test_with_prior(pf.priors.InverseGamma(3.5, 2)), rtol=1e-9
    )


GRID = np.geomspace(1e-3, 100, 20_001)


@pytest.mark.parametrize(
    ("prior", "atoms", "weights"),
    [
        (pf.priors.Discrete([0.4, 3], [2, 1]), np.array([0.4, 3]), np.array([2, 1])),
        (pf.priors.Gamma(8, 5), GRID, GRID * stats.gamma.pdf(GRID, 8, scale=0.2)),
        (pf.priors.Uniform(0.5, 2), 0.5 + 1.5 * (np.arange(9000) + 0.5) / 9000, 1),
    ],
)
def test_other_priors_average_over_the_posterior(prior, atoms, weights):
    half_df = DF[:, None] / 2
    posterior = weights * atoms**-half_df * np.exp(-half_df * np.nan_to_num(S2)[:, None] / atoms)
    posterior /= posterior.sum(axis=1, keepdims=True)
    precision, second_moment = posterior @ (1 / atoms), posterior @ atoms**-2
    p = 2 * special.ndtr(-np.abs(ESTIMATES[:, None]) / (0.7 * atoms**0.5))
    result = run_test_with_prior(prior)
    assert_allclose(result.se, 0.7 / precision**0.5, rtol=1e-5)
    assert_allclose(result.df, 2 * precision**2 / (second_moment - precision**2), rtol=1e-4)
    assert_allclose(result.p, (posterior * p).sum(axis=1), rtol=1e-4)


@pytest.mark.parametrize("family", ["auto", "inverse_gamma", "npmle"])
def test_null_p_values_are_uniform(family):
    rng = np.random.default_rng(0)
    theta = 2 / rng.gamma(2, size=5000)
    fit = pf.fit(pf.Variance(theta * rng.chisquare(3, 5000) / 3, 3), family)
    p = pf.moderated_t(rng.normal(0, theta**0.5), fit).p
    assert stats.kstest(p, "uniform").pvalue > 0.01


def test_special_rows_are_handled_and_invalid_input_raises():
    fit = pf.fit(pf.Variance([1, 1], 3), "inverse_gamma")
    result = pf.moderated_t([2, 2, None], fit, data=pf.Variance([4, None, 1], [np.inf, 3, 3]))
    assert_allclose(result.p, [2 * special.ndtr(-1), np.nan, np.nan])
    with pytest.raises(pf.InputError, match="has 2 rows but estimates has 3"):
        pf.moderated_t([1, 2, 3], fit)
    with pytest.raises(pf.InputError, match="scale must be positive"):
        pf.moderated_t([1, 2], fit, scale=0)
    with pytest.raises(pf.InputError, match="Variance data"):
        pf.moderated_t([1], pf.fit(pf.Normal([1], 1), "normal"))
