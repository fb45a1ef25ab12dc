"""Each likelihood against independent formulas, and against the contract of `Data`."""

import mpmath as mp
import numpy as np
import pytest
from likelihood_reference import (
    SCENARIOS,
    compute_log_likelihood_matrix,
    compute_truncated_log_probability,
    simulate_data,
)
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf
from priorfit.data import summarise

THETAS = np.array([0.003, 0.2, 0.55, 0.97])
PRIOR = pf.priors.Discrete(THETAS)
parametrize_scenarios = pytest.mark.parametrize("scenario", SCENARIOS)


@parametrize_scenarios
def test_log_likelihood_matches_reference(scenario):
    data = simulate_data(scenario, 200)
    thetas = THETAS if scenario == "binomial" else np.append(THETAS, [8, 300])
    assert_allclose(
        data.log_likelihood(thetas[:, None]).T,
        compute_log_likelihood_matrix(data, thetas),
        1e-11,
        1e-11,
    )


@parametrize_scenarios
@pytest.mark.parametrize("drop", [0.5, 32, 140])
def test_reach_is_conservative_within_factor_of_three(scenario, drop):
    data = simulate_data(scenario, 200)
    data = data.take(data.counts < data.highest - 8) if scenario == "doubly truncated" else data
    for bound, limit in zip(data.reach(drop), data.support, strict=True):
        log_ratios = data.log_ratio(bound)[bound != limit]
        assert np.all(log_ratios <= -drop * (1 - 1e-9))
        assert not len(log_ratios) or np.median(log_ratios) > -3 * drop


@parametrize_scenarios
def test_estimate_maximises_likelihood_and_reconstructs_row(scenario):
    data = simulate_data(scenario, 200)
    estimate = data.estimate()
    interior_rows = data.counts < data.highest if scenario == "doubly truncated" else slice(None)
    assert_allclose(data.log_ratio(estimate), 0, atol=1e-12)
    for factor in (0.999, 1.001):
        assert np.all(
            data.log_ratio(np.clip(estimate * factor, *data.support))[interior_rows] < 1e-12
        )
    rebuilt = data.from_estimates(estimate, data.width())
    assert_allclose(rebuilt.log_ratio(THETAS[:, None]), data.log_ratio(THETAS[:, None]), 1e-9, 1e-9)
    inflated = data.inflate_widths(2 * data.width())
    assert_allclose(inflated.estimate(), estimate, rtol=1e-7)
    assert_allclose(inflated.width(), 2 * data.width())


def test_log_likelihood_is_accurate_for_large_counts():
    s, n, df, p, v = 300_000_000, 10**9, 10**9, 0.30002, 1.0001
    with mp.workdps(50):
        binomial = mp.log(mp.binomial(n, s)) + s * mp.log(p) + (n - s) * mp.log(1 - mp.mpf(p))
        h = mp.mpf(df) / 2
        variance = h * mp.log(h / v) - h / v - mp.loggamma(h)
        t = mp.loggamma(h + 0.5) - mp.loggamma(h) - mp.log(mp.pi * df) / 2
        t -= (h + 0.5) * mp.log1p(mp.mpf(9) / df)
    for data, theta, expected in [
        (pf.Binomial([s], n), p, binomial),
        (pf.Variance([1], df), v, variance),
        (pf.StudentT([3], 1, df), 0, t),
    ]:
        assert_allclose(data.log_likelihood(np.array([float(theta)])), float(expected), atol=1e-9)


@pytest.mark.parametrize(
    ("lowest", "highest"),
    [(0, 1), (0, 5), (1, np.inf), (1, 2), (3, np.inf), (1, 100), (400, 403), (10**6, 10**6 + 50)],
)
def test_truncated_likelihood_is_accurate_in_both_tails(lowest, highest):
    max_count = min(highest, lowest + 7)
    data = pf.TruncatedPoisson([lowest, lowest + 1, max_count], lowest=lowest, highest=highest)
    means = [1e-200, 1e-9, 0.5, 1, 7, 150, 1e4, *(max_count * np.array([0.3, 0.98, 1, 1.02, 2.5]))]
    for mean in means + [1e9, 1e200] * (highest < np.inf):
        expected = [
            compute_truncated_log_probability(y, mean, lowest, highest) for y in data.counts
        ]
        assert_allclose(data.log_likelihood(np.array([mean])), expected, rtol=1e-10, atol=1e-9)
    assert_allclose(np.exp(data.log_likelihood(np.zeros(1))), [1, 0, 0], atol=1e-12)


def test_truncated_likelihood_is_accurate_for_large_limits():
    lowest, highest = 10**9, 10**9 + 2000
    data = pf.TruncatedPoisson([lowest, lowest + 3, highest - 1], lowest=lowest, highest=highest)
    for mean in (5e8, 9.999e8, 1.000001e9, 1.0003e9, 2e9):
        expected = [
            compute_truncated_log_probability(y, mean, lowest, highest) for y in data.counts
        ]
        assert_allclose(data.log_likelihood(np.array([mean])), expected, rtol=1e-9, atol=1e-8)
    # Next to a limit the count is geometric, with ratio mean / lowest or highest / mean.
    assert_allclose(data.estimate(), [0, 0.75e9, 2e9], rtol=1e-3)


@pytest.mark.parametrize(("mean", "highest"), [(0.01, 9), (3, 9), (400, 9), (50, 200)])
def test_simulated_truncated_counts_match_cdf(mean, highest):
    n = 20_000
    draws = pf.TruncatedPoisson(np.full(n, 2), lowest=2, highest=highest).simulate(mean, 0).counts
    counts = np.arange(2, highest + 1)
    cdf = np.cumsum(
        np.exp([compute_truncated_log_probability(y, mean, 2, highest) for y in counts])
    )
    assert np.abs((draws[:, None] <= counts).mean(axis=0) - cdf).max() < 1.7 / n**0.5


def test_simulated_t_variance_and_binomial_rows_match_distributions():
    ones = np.ones(3000)
    t = pf.StudentT(ones, 2, 3).simulate(5, 0).x
    assert stats.kstest(t, stats.t(3, 5, 2).cdf).pvalue > 0.01
    s2 = pf.Variance(ones, 3).simulate(6, 0).s2
    assert stats.kstest(s2, stats.chi2(3, scale=2).cdf).pvalue > 0.01
    assert abs(pf.Binomial(ones, 10).simulate(0.3, 0).successes.mean() - 3) < 0.1


@parametrize_scenarios
def test_merged_summaries_preserve_likelihood(scenario):
    data = simulate_data(scenario, 6000)
    compressed = summarise(data).rows()
    merged = (summarise(data.take(slice(1000))) + summarise(data.take(slice(1000, None)))).rows()
    coarse = summarise(data, coarseness=2).rows()
    assert len(coarse) < len(compressed) < len(data)
    prior = pf.fit(data, "npmle").prior

    def compute_total_log_ratio(rows):
        log_ratios = rows.log_ratio(prior.atoms[:, None])
        return rows.weights @ np.log(prior.weights @ np.exp(log_ratios))

    assert_allclose(compute_total_log_ratio(merged), compute_total_log_ratio(compressed), rtol=1e-7)
    assert_allclose([compressed.weights.sum(), coarse.weights.sum()], len(data))
    error = compute_total_log_ratio(compressed) - compute_total_log_ratio(data)
    assert abs(error) < 1e-4 * len(data)


def test_summaries_preserve_degrees_of_freedom_and_limits():
    heavy_tailed, light_tailed = (summarise(pf.StudentT([0.0], 1, df)) for df in (3, np.inf))
    assert_allclose(sorted((heavy_tailed + light_tailed).rows().df), [3, np.inf])
    assert heavy_tailed.rows().columns["df"].shape == ()
    truncated = summarise(pf.TruncatedPoisson([2, 9], lowest=2, highest=9))
    assert (truncated.rows().counts.tolist(), truncated.rows().highest) == ([2, 9], 9)
    with pytest.raises(pf.InputError, match="differ in highest"):
        truncated + summarise(pf.TruncatedPoisson([2, 9], lowest=2))
    with pytest.raises(pf.InputError, match="coarseness"):
        heavy_tailed + summarise(pf.StudentT([0.0], 1, 3), coarseness=2)


@pytest.mark.parametrize(
    "data",
    [
        pf.Binomial(np.arange(300) % 7, 6),
        pf.Binomial(np.arange(300) % 7 // 2, np.arange(300) % 7),
        pf.TruncatedPoisson(np.arange(300) % 7 + 3, 2, lowest=3, highest=9),
    ],
)
def test_lookup_of_repeated_rows_matches_single_rows(data):
    assert len(data.possible_rows()) < 30
    means = pf.posterior(data, PRIOR).mean()
    single_row_means = [pf.posterior(data.take(slice(k, k + 1)), PRIOR).mean()[0] for k in range(7)]
    assert_allclose(means, np.resize(single_row_means, 300), rtol=1e-12)


@pytest.mark.parametrize(
    ("data", "exact"),
    [
        (pf.Binomial([1, None, 0], [4, 4, 0]), []),
        (pf.StudentT([1, 1, 1, 0.3], [1, 1, 1, 0], [3, None, 0, 3]), [0.3]),
        (pf.StudentT([1, None, 1], [1, 1, np.inf], 3), []),
        (pf.Variance([1, None, None, 0.3, 0], [3, 3, 0, np.inf, np.inf]), [0.3, 0]),
        (pf.TruncatedPoisson([1, None, 0], [1, 1, 0]), []),
    ],
)
def test_special_rows_are_excluded_from_fit_and_have_posteriors(data, exact):
    assert data.n_fitted == data.n_missing == 1
    assert_allclose(pf.posterior(data, PRIOR).mean()[1:], [np.nan, PRIOR.mean(), *exact])
    with pytest.warns(pf.MissingRowsWarning):
        assert pf.fit(data, "npmle").converged


def test_zero_variance_has_posterior_but_is_not_fitted():
    data, prior = pf.Variance([0, 1, 4, 0.2], 4), pf.priors.InverseGamma(3, 2)
    assert pf.fit(data, "npmle").prior == pf.fit(pf.Variance([1, 4, 0.2], 4), "npmle").prior
    assert_allclose(pf.posterior(data, prior).mean()[0], 2 / (3 + 2 - 1))
    assert_allclose(pf.posterior(data, PRIOR).mean()[0], THETAS @ THETAS**-2 / sum(THETAS**-2))


@pytest.mark.parametrize(
    ("build_data", "message"),
    [
        (lambda: pf.Binomial([1, 5], 4), "successes must not exceed the trials, but row 1 has 5"),
        (lambda: pf.Binomial([1, 0.5], 4), "successes must be a whole number, but row 1 has 0.5"),
        (lambda: pf.Binomial([1, 1], [2, 2.5]), "trials must be a whole number, but row 1"),
        (lambda: pf.Binomial([0, 0], [2, -1]), "trials must not be negative, but row 1 has -1"),
        (lambda: pf.Binomial([0, 0], np.inf), "trials must be finite"),
        (lambda: pf.StudentT([0, 0], 1, [3, -1]), "df must not be negative, but row 1 has -1"),
        (lambda: pf.StudentT([0, 0], 1, 1e-3), "df must be 0, infinite, or from 0.1"),
        (lambda: pf.StudentT([0, np.inf], 1, 3), "x must be finite, but row 1"),
        (lambda: pf.StudentT([0, 0], 1, [1, 2, 3]), "x has 2 rows but df has 3"),
        (lambda: pf.Variance([1, -2], 3), "s2 must not be negative, but row 1 has -2"),
        (lambda: pf.TruncatedPoisson([1, 0]), "counts must be at least 1, .* row 1 has 0"),
        (lambda: pf.TruncatedPoisson([1, 9], highest=8), "at most 8, .* row 1 has 9"),
        (lambda: pf.TruncatedPoisson([1], highest=1), "highest must be above the lowest"),
        (lambda: pf.TruncatedPoisson([1], lowest=0.5), "lowest must be a whole number"),
        (lambda: pf.fit(pf.Variance([0, 0], 3), "npmle"), "no usable row"),
    ],
)
def test_invalid_values_raise_input_error(build_data, message):
    with pytest.raises(pf.InputError, match=message):
        build_data()


def test_narrow_dtypes_match_float64():
    successes, trials = np.array([100, 3, 127]), np.array([120, 127, 127])
    for dtype in (np.int8, np.uint8, np.float32):
        for build_data in (pf.Binomial, pf.Variance, pf.TruncatedPoisson):
            narrow_data = build_data(successes.astype(dtype), trials.astype(dtype))
            assert_allclose(
                pf.marginal(narrow_data, PRIOR), pf.marginal(build_data(successes, trials), PRIOR)
            )


@parametrize_scenarios
@pytest.mark.parametrize(
    ("prior", "density"),
    [
        (pf.priors.Beta(3, 4), stats.beta(3, 4)),
        (pf.priors.Uniform(0.1, 0.9), stats.uniform(0.1, 0.8)),
    ],
    ids=["beta", "uniform"],
)
def test_posteriors_under_smooth_priors_match_quadrature(scenario, prior, density):
    data = simulate_data(scenario, 8)
    low, high = density.support()
    nodes, weights = np.polynomial.legendre.leggauss(400)
    thetas = low + (high - low) * (nodes + 1) / 2
    mass = (
        np.exp(compute_log_likelihood_matrix(data, thetas))
        * density.pdf(thetas)
        * weights
        * (high - low)
        / 2
    )
    assert_allclose(pf.marginal(data, prior), mass.sum(axis=1), rtol=1e-6)
    assert_allclose(pf.posterior(data, prior).mean(), mass @ thetas / mass.sum(axis=1), rtol=1e-6)


def test_normal_and_poisson_log_likelihoods_match_scipy():
    theta = np.array([[0.0], [1e-12], [0.3], [40.0]])
    x, scale = np.array([0, 1, 29, 30, 5000]), np.array([1, 0.1, 2, 1, 100])
    normal, poisson = pf.Normal(x, scale), pf.Poisson(x, scale)
    np.testing.assert_allclose(normal.log_likelihood(theta), stats.norm.logpdf(x, theta, scale))
    expected = stats.poisson.logpmf(x, theta * scale)
    np.testing.assert_allclose(poisson.log_likelihood(theta), expected, rtol=1e-11)


@pytest.mark.parametrize("data_class", [pf.Normal, pf.Poisson])
@pytest.mark.parametrize("drop", [0.5, 32, 700])
def test_normal_and_poisson_reach_is_conservative(data_class, drop):
    data = data_class([0, 1, 7, 300, 10**9], [3, 0.01, 1, 5, 1])
    for bound in data.reach(drop):
        is_interior = bound > data.support[0]
        assert np.all(data.log_ratio(bound)[is_interior] <= -drop * (1 - 1e-6))


def test_simulated_normal_and_poisson_rows_match_distributions():
    scale = np.repeat([0.5, 4.0], 20_000)
    x = pf.Normal(0 * scale, scale).simulate(3.0, rng=0).x
    assert stats.kstest((x - 3) / scale, "norm").pvalue > 0.01
    counts = pf.Poisson(0 * scale, scale).simulate(3.0, rng=0).counts.reshape(2, -1)
    np.testing.assert_allclose(
        [counts.mean(axis=1), counts.var(axis=1)], [[1.5, 12]] * 2, rtol=0.04
    )
