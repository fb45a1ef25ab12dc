"""Conjugate families, against general-purpose optimisers and closed forms."""

import numpy as np
import pytest
from likelihood_reference import simulate_data
from numpy.testing import assert_allclose
from samples import simulate
from scipy import optimize, stats

import priorfit as pf


def maximise_from_starts(compute_log_likelihood, starts):
    options = {"xatol": 1e-8, "fatol": 1e-9}
    results = [
        optimize.minimize(
            lambda p: -compute_log_likelihood(*p), start, method="Nelder-Mead", options=options
        )
        for start in starts
    ]
    return -min(result.fun for result in results)


def test_normal_with_equal_se_matches_closed_form():
    data = simulate("equal", 20_000)
    prior = pf.fit(data, "normal").prior
    assert prior.mean() == pytest.approx(data.x.mean(), abs=1e-10)
    assert prior.var() == pytest.approx(data.x.var() - 1, rel=1e-9)
    centred = pf.fit(data, pf.families.Normal(mean=1)).prior
    assert centred.mean() == 1
    assert centred.var() == pytest.approx(np.mean((data.x - 1) ** 2) - 1, rel=1e-9)


@pytest.mark.parametrize(
    "data",
    [
        *(simulate(shape, 2000) for shape in ("unequal", "outlier", "six orders")),
        # The precise rows favour a tiny variance and the noisy ones a large one: two local maxima.
        pf.Normal([-0.02, 0.02, 0, 30, -30], [0.01, 0.01, 0.01, 5, 5]),
        pf.Normal([-0.02, 0.02, 0, 15, -15], [0.01, 0.01, 0.01, 5, 5]),
    ],
)
def test_normal_finds_global_maximum(data):
    def compute_log_likelihood(mean, log_sd):
        return stats.norm.logpdf(data.x, mean, np.hypot(np.exp(log_sd), data.se)).sum()

    fit = pf.fit(data, "normal")
    expected = maximise_from_starts(compute_log_likelihood, [(0.1, -4), (0.1, 1), (500, 10)])
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-4)
    assert fit.gap is None


@pytest.mark.parametrize("shape", ["counts", "exposures", "wide exposures"])
def test_gamma_maximises_negative_binomial_likelihood(shape):
    data = simulate(shape, 2000)

    def compute_log_likelihood(log_shape, log_rate):
        probability = 1 / (1 + data.exposure / np.exp(log_rate))
        return stats.nbinom.logpmf(data.counts, np.exp(log_shape), probability).sum()

    assert pf.fit(data, "gamma").log_likelihood == pytest.approx(
        maximise_from_starts(compute_log_likelihood, [(0.1, 0.1)]), abs=1e-4
    )


def test_gamma_is_accurate_for_huge_counts():
    data = simulate("huge counts", 5000)
    prior = pf.fit(data, "gamma").prior
    assert prior.mean() == pytest.approx(data.counts.mean(), rel=1e-12)
    assert prior.var() == pytest.approx(data.counts.var() - data.counts.mean(), rel=1e-4)


def test_underdispersed_data_give_point_mass():
    assert pf.fit(pf.Normal([0.9, 1.1], 1), "normal").prior.sd() == 0
    assert pf.fit(pf.Poisson([3, 4, 5]), "gamma").prior.atoms == pytest.approx([4])


def test_parametric_certificate_bounds_gap_to_npmle():
    data = simulate("equal", 2000)
    fit = pf.fit(data, "normal")
    gap = pf.fit(data, "npmle").log_likelihood - fit.log_likelihood
    assert gap <= fit.certify() <= gap + 0.05


def fit_positive_parameters(compute_log_densities):
    options = {"xatol": 1e-7, "fatol": 1e-10}
    result = optimize.minimize(
        lambda log_parameters: -compute_log_densities(*np.exp(log_parameters)).sum(),
        [0, 0],
        method="Nelder-Mead",
        options=options,
    )
    return np.exp(result.x), -result.fun


def test_beta_maximises_the_beta_binomial_likelihood():
    data = simulate_data("binomial", 300)
    fit = pf.fit(data, "beta")
    expected_parameters, max_log_likelihood = fit_positive_parameters(
        lambda a, b: stats.betabinom.logpmf(data.successes, data.trials, a, b)
    )
    assert_allclose([fit.prior.a, fit.prior.b], expected_parameters, rtol=1e-4)
    assert_allclose(fit.log_likelihood, max_log_likelihood, atol=1e-6)
    expected_posterior = stats.beta(fit.prior.a + data.successes, fit.prior.b + data.failures)
    assert_allclose(fit.posterior().sd(), expected_posterior.std())
    assert_allclose(
        [fit.posterior().quantile(q) for q in (0.05, 0.95)],
        expected_posterior.interval(0.9),
        rtol=1e-8,
    )


@pytest.mark.parametrize("shape", ["variance", "one df"])
def test_inverse_gamma_maximises_the_scaled_f_likelihood(shape):
    data = simulate_data(shape, 300)
    fit = pf.fit(data, "inverse_gamma")
    expected_parameters, max_log_likelihood = fit_positive_parameters(
        lambda a, b: stats.f.logpdf(data.s2, data.df, 2 * a, scale=b / a)
    )
    assert_allclose([fit.prior.shape, fit.prior.scale], expected_parameters, rtol=1e-3)
    assert_allclose(fit.log_likelihood, max_log_likelihood, atol=1e-4)
    expected_posterior = stats.invgamma(
        fit.prior.shape + data.df / 2, scale=fit.prior.scale + data.df * data.s2 / 2
    )
    assert_allclose(fit.posterior().mean(), expected_posterior.mean())
    assert_allclose(
        [fit.posterior().quantile(q) for q in (0.05, 0.95)],
        expected_posterior.interval(0.9),
        rtol=1e-8,
    )


@pytest.mark.parametrize(("a", "b"), [(3e7, 7e7), (2, 1e8), (1e8, 2), (2, 3)])
def test_beta_recovers_parameters_from_billion_trials(a, b):
    rng = np.random.default_rng(0)
    fit = pf.fit(pf.Binomial(rng.binomial(10**9, rng.beta(a, b, 1500)), 10**9), "beta")
    assert_allclose([fit.prior.a, fit.prior.b], [a, b], rtol=0.15)
    assert pf.marginal(fit.data, pf.priors.Beta(a, b), log=True).sum() < fit.log_likelihood


@pytest.mark.parametrize(
    ("successes", "trials", "atoms", "weights"),
    [
        ([0, 0], 5, [0], [1]),
        ([5, 3], [5, 3], [1], [1]),
        ([0, 1, 1, 1], 1, [0.75], [1]),
        ([4, 5, 6], 10, [0.5], [1]),
        ([2], 8, [0.25], [1]),
        ([0, 0, 0, 9], [3, 4, 5, 9], [0, 1], [0.75, 0.25]),
    ],
)
def test_beta_boundary_optimum_is_discrete(successes, trials, atoms, weights):
    prior = pf.fit(pf.Binomial(successes, trials), "beta").prior
    assert_allclose([prior.atoms, prior.weights], [atoms, weights])


def test_prior_with_infinite_moments_prints_saves_and_gives_quantiles(tmp_path):
    rng = np.random.default_rng(0)
    data = pf.Variance(rng.chisquare(1, 30_000) / rng.gamma(0.4, size=30_000), 1)
    fit = pf.fit(data, "inverse_gamma")
    assert "mean inf, sd inf" in str(fit)
    fit.save(tmp_path / "model.json")
    posterior = pf.load(tmp_path / "model.json").posterior(data)
    columns = posterior.columns()
    assert np.isinf([columns["post_mean"], columns["post_sd"]]).all()
    expected_posterior = stats.invgamma(fit.prior.shape + 0.5, scale=fit.prior.scale + data.s2 / 2)
    assert_allclose(
        [posterior.quantile(q) for q in (0.025, 0.975)],
        expected_posterior.interval(0.95),
        rtol=1e-5,
    )
    assert_allclose(
        [columns["post_lower"], columns["post_upper"]], expected_posterior.interval(0.95), rtol=0.15
    )
