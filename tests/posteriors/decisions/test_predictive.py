import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from posteriors.grid_reference import CASES, compute_grid_posterior
from scipy import stats

import priorfit as pf
from priorfit import priors


@pytest.mark.parametrize("case", CASES)
def test_predictions_match_a_grid(case):
    reference = compute_grid_posterior(case)
    predictive = reference.post.predictive()
    mass = reference.mass
    conditional = reference.sampling_distribution

    def compute_cdf(y):
        return (mass * conditional.cdf(y)).sum(axis=0)

    mean = (mass * conditional.mean()).sum(axis=0)
    variance = (mass * (conditional.var() + (conditional.mean() - mean) ** 2)).sum(axis=0)
    assert_allclose(predictive.mean(), mean, atol=2e-5)
    assert_allclose(predictive.sd(), np.sqrt(variance), rtol=2e-4)
    assert_allclose(predictive.cdf(reference.observed), compute_cdf(reference.observed), atol=1e-5)
    assert_allclose(predictive.sf(2.5), 1 - compute_cdf(2.5), atol=1e-5)
    for q, y in zip((0.1, 0.9), predictive.interval(0.8), strict=True):
        if hasattr(conditional, "pmf"):
            assert (compute_cdf(y - 1) < q).all() and (compute_cdf(y) >= q).all()
        else:
            assert_allclose(compute_cdf(y), q, atol=1e-5)
    empirical_cdf = (predictive.sample(1500, rng=0) <= reference.observed).mean(axis=0)
    assert_allclose(empirical_cdf, compute_cdf(reference.observed), atol=0.05)


def test_binomial_prediction_matches_beta_binomial():
    post = pf.posterior(pf.Binomial([0, 3], [1, 9]), priors.Beta(0.3, 2))
    predictive, expected = post.predictive(trials=5000), stats.betabinom(5000, [0.3, 3.3], [3, 8])
    assert_allclose(predictive.cdf(0), expected.cdf(0), rtol=1e-5)
    assert_array_equal(predictive.quantile([0.3, 0.99]), expected.ppf([0.3, 0.99]))
    far_tail = expected.pmf(np.arange(4901, 5001)[:, None]).sum(axis=0)
    assert_allclose(predictive.sf(4900), far_tail, rtol=1e-4)
    assert_array_equal([predictive.quantile(0), predictive.quantile(1)], [[0, 0], [5000, 5000]])
    assert_array_equal(predictive.cdf([-np.inf, np.inf]), [0, 1])


def test_common_exposure_gives_negative_binomial():
    counts = np.random.default_rng(0).poisson(3, 5000)
    predictive = pf.posterior(pf.Poisson(counts), priors.Gamma(2, 1)).predictive(exposure=3)
    assert_array_equal(predictive.median(), stats.nbinom(2 + counts, 2 / 5).median())


@pytest.mark.parametrize("highest", [None, 6])
def test_truncated_prediction_matches_enumeration(highest):
    atoms, y = np.array([0.4, 3, 9]), np.arange(1, (highest or 60) + 1)
    probabilities = stats.poisson.pmf(y[:, None], atoms)
    probabilities /= probabilities.sum(axis=0)
    pmf = (
        probabilities @ (probabilities[[0, 4]] / probabilities[[0, 4]].sum(axis=1, keepdims=True)).T
    )
    predictive = pf.posterior(
        pf.TruncatedPoisson([1, 5], highest=highest), priors.Discrete(atoms)
    ).predictive()
    assert_allclose(predictive.mean(), y @ pmf)
    assert_allclose(predictive.sd() ** 2, y**2 @ pmf - (y @ pmf) ** 2)
    assert_allclose(predictive.cdf(3), pmf[:3].sum(axis=0))
    assert_array_equal(predictive.quantile(0.7), 1 + (pmf.cumsum(axis=0) < 0.7).sum(axis=0))


def test_prediction_handles_special_rows():
    post = pf.posterior(pf.Normal([np.nan, 2, 2, 2], [1, 1, np.inf, 0]), priors.Normal(0, 1))
    assert_allclose(post.predictive().sd(), [np.nan, 1.5**0.5, np.nan, 0])
    assert_allclose(post.predictive(se=0).quantile(0.9), post.quantile(0.9))
    assert_allclose(post.predictive(se=0).cdf(1.2), post.cdf(1.2))
    assert_allclose(post.predictive(se=1).median(), [np.nan, 1, 0, 2], atol=1e-9)
    predictive = pf.posterior(pf.Poisson([0, np.nan], [0, 1]), priors.Gamma(1, 1)).predictive()
    for values in (
        predictive.mean(),
        predictive.sd(),
        predictive.sf(0),
        predictive.median(),
        predictive.sample(1, rng=0)[0],
    ):
        assert_array_equal(values, [0, np.nan])


@pytest.mark.parametrize("q", [0.03, 0.5, 0.9])
def test_interpolated_count_quantiles_are_exact(q):
    rng = np.random.default_rng(1)
    exposure = rng.uniform(0.5, 4, 12_000)
    counts = rng.poisson(exposure * rng.gamma(2, 2, len(exposure))).astype(float)
    counts[7], counts[8], exposure[8] = np.nan, 0, 0
    # Identical members equal one gamma prior, but are slow enough that a table is built.
    prior = priors.Members("gammas", [np.full(40, 2.0), np.full(40, 0.5)], np.ones(40))
    actual = pf.posterior(pf.Poisson(counts, exposure), prior).predictive().quantile(q)
    expected = stats.nbinom(2 + counts, (0.5 + exposure) / (0.5 + 2 * exposure)).ppf(q)
    expected[8] = 0
    assert_array_equal(actual, expected)


def test_binomial_quantile_is_smallest_value_at_cdf_tie():
    trials = np.random.default_rng(2).integers(1, 9, 6000)
    predictive = pf.posterior(pf.Binomial(trials // 2, trials), priors.Beta(1, 1)).predictive(
        trials=3
    )
    # A symmetric posterior has exactly half of its predictions at or below 1.
    assert_array_equal(predictive.median(), np.ones(6000))
    assert_array_equal(predictive.interval(0.999), np.outer([0, 3], np.ones(6000)))


def test_variance_prediction_matches_f_distribution():
    rng = np.random.default_rng(3)
    df = rng.uniform(4, 8, 9000)
    s2 = rng.chisquare(df) / df
    prior = priors.Members("inverse_gammas", [np.full(40, 3.0), np.full(40, 2.0)], np.ones(40))
    predictive = pf.posterior(pf.Variance(s2, df), prior).predictive()
    expected = stats.f(df, 6 + df, scale=(4 + df * s2) / (6 + df))
    assert_allclose(predictive.quantile(0.9), expected.ppf(0.9), rtol=1e-4)
    assert_allclose(predictive.sf(3), expected.sf(3), rtol=1e-4)


def test_predictive_cdf_is_accurate_for_multiscale_posterior():
    prior = priors.Mixture([priors.Normal(0, 0.01), priors.Normal(8, 1)], [0.5, 0.5])
    theta = np.concatenate([np.linspace(-0.1, 0.1, 2001), np.linspace(0.1, 20, 40_000)[1:]])
    mass = (stats.norm(0, 0.01).pdf(theta) + stats.norm(8, 1).pdf(theta)) * stats.t(3).pdf(
        4 - theta
    )
    predictive = pf.posterior(pf.StudentT([4.0], 1, 3), prior).predictive()
    for y in (-30, 1, 7):
        expected = np.trapezoid(mass * stats.t(3).cdf(y - theta), theta) / np.trapezoid(mass, theta)
        assert_allclose(predictive.cdf(y), expected, rtol=1e-5)


def test_predictive_tails_below_cdf_rounding_error_sum_to_one():
    rng = np.random.default_rng(0)
    post = pf.fit(pf.Poisson(rng.poisson(20 * rng.lognormal(-1, 0.9, 6000)))).posterior()
    predictive = post.predictive()
    assert_allclose(predictive.cdf(12) + predictive.sf(12), 1, atol=1e-4)
    assert predictive.cdf(12).mean() == pytest.approx(np.mean(post.data.counts <= 12), abs=0.01)
