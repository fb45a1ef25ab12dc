"""The NPMLE for binomial, t, variance and truncated data, against brute force."""

import numpy as np
import pytest
from likelihood_reference import SCENARIOS, compute_log_likelihood_matrix, simulate_data
from numpy.testing import assert_allclose
from scipy import special

import priorfit as pf


def compute_brute_force_gap(data, prior):
    """Return n * log(max D) on a grid that covers the rows, and the log-likelihood."""
    estimates = data.stabilise(data.estimate())
    offsets = np.linspace(-1.5, 1.5, 13)[:, None] * data.width()
    u = np.append(estimates + offsets, np.linspace(estimates.min(), estimates.max(), 500))
    thetas = data.unstabilise(np.unique(np.clip(u, estimates.min(), estimates.max())))
    log_densities = special.logsumexp(
        compute_log_likelihood_matrix(data, prior.atoms), b=prior.weights, axis=1
    )
    gradient = np.exp(compute_log_likelihood_matrix(data, thetas) - log_densities[:, None]).mean(
        axis=0
    )
    return len(data) * np.log(gradient.max()), log_densities.sum()


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_npmle_reaches_the_brute_force_maximum(scenario):
    data = simulate_data(scenario, 120)
    fit = pf.fit(data, "npmle")
    gap, log_likelihood = compute_brute_force_gap(data, fit.prior)
    assert fit.converged
    assert_allclose(fit.log_likelihood, log_likelihood, rtol=1e-10)
    assert gap < 0.05
    assert fit.certify() < 0.05


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_compression_loses_negligible_log_likelihood(scenario):
    fit = pf.fit(simulate_data(scenario, 5000), "npmle")
    assert fit.converged
    assert fit.certify() < 0.05


@pytest.mark.parametrize("df", [1, 4, 40])
def test_outlier_under_t_errors_does_not_affect_other_means(df):
    inliers = simulate_data("t", 100)
    data = pf.StudentT(np.append(inliers.x, 1e6), np.append(inliers.se, 1), df)
    fit = pf.fit(data, "npmle")
    means = fit.posterior().mean()
    assert compute_brute_force_gap(data, fit.prior)[0] < 0.05
    assert abs(means[-1] - 1e6) < 0.01 if df > 1 else abs(means[-1] / 1e6 - 1) < 1e-9
    inlier_means = pf.fit(pf.StudentT(inliers.x, inliers.se, df), "npmle").posterior().mean()
    assert_allclose(means[:-1], inlier_means, atol=0.01)


def test_t_fit_with_infinite_df_matches_the_normal_fit():
    rows = simulate_data("t", 300)
    t, normal = (
        pf.fit(data, "npmle")
        for data in (pf.StudentT(rows.x, rows.se, np.inf), pf.Normal(rows.x, rows.se))
    )
    assert_allclose(t.posterior().mean(), normal.posterior().mean(), atol=1e-4)


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_means_are_equivariant_under_scaling_and_shifting(scale):
    t, variances = simulate_data("t", 200), simulate_data("variance", 200)
    shift = 1e9 * scale

    def compute_means(data):
        return pf.fit(data, "npmle").posterior().mean()

    transformed_means = compute_means(pf.StudentT(t.x * scale + shift, t.se * scale, t.df))
    assert_allclose((transformed_means - shift) / scale, compute_means(t), atol=0.005)
    assert_allclose(
        compute_means(pf.Variance(variances.s2 * scale, variances.df)) / scale,
        compute_means(variances),
        rtol=1e-3,
    )


def generate_edge_cases():
    rng = np.random.default_rng(0)
    scales, billion = 10 ** rng.uniform(-3, 3, 150), 10**9
    trials = np.ceil(scales**1.5 * 3e4).astype(int)
    ones = np.ones(150)
    for probability in (
        rng.normal(0.3, 3e-5, 150),
        rng.gamma(1, 3e-9, 150),
        1 - rng.gamma(1, 3e-9, 150),
    ):
        yield pf.Binomial(rng.binomial(billion, probability), billion)
    yield pf.Binomial(rng.binomial(trials, rng.beta(2, 2, 150)), trials)
    yield from (pf.Binomial(s, n) for s, n in [([0, 0], 5), ([5, 5], 5), ([0, 1, 1], 1), ([2], 7)])
    yield pf.StudentT(rng.normal(size=150) + scales * rng.standard_t(2, 150), scales, 2)
    yield pf.StudentT(rng.standard_t(0.3, 150), 1, 0.3)
    yield pf.StudentT([0.0], 1, 3)
    yield pf.Variance(scales**4, rng.integers(1, 5, 150))
    yield pf.Variance(rng.normal(1, 1e-4, 150), billion)
    yield pf.Variance(rng.chisquare(0.2, 150), 0.2)
    yield pf.Variance([2, 2], 3)
    yield pf.TruncatedPoisson(ones, scales).simulate(rng.gamma(2, 2, 150), rng)
    yield pf.TruncatedPoisson(ones, scales, highest=20).simulate(rng.gamma(2, 2, 150), rng)
    yield pf.TruncatedPoisson(ones, highest=billion).simulate(rng.normal(1e9, 1e5, 150), rng)
    yield pf.TruncatedPoisson(ones * billion, lowest=billion).simulate(1e9, rng)
    yield from (pf.TruncatedPoisson(y, highest=2) for y in ([1, 1], [2, 2], [1, 2, 2]))


@pytest.mark.parametrize("data", list(generate_edge_cases()), ids=lambda data: data.name)
def test_npmle_converges_on_edge_cases(data):
    fit = pf.fit(data, "npmle")
    assert fit.converged
    assert fit.certify() < 0.05
    assert np.isfinite(list(fit.posterior().columns().values())).all()


@pytest.mark.parametrize("df", [2, 1000])
def test_bounded_fit_is_optimal_with_rows_far_outside_the_bounds(df):
    data = pf.StudentT([-300, -20, 0.3, 2, 5, 400], 1, df)
    fit = pf.fit(data, pf.families.NPMLE(lower=0, upper=10))
    log_densities = special.logsumexp(
        compute_log_likelihood_matrix(data, fit.prior.atoms), b=fit.prior.weights, axis=1
    )
    gradient = np.exp(
        compute_log_likelihood_matrix(data, np.linspace(0, 10, 2001)) - log_densities[:, None]
    ).mean(axis=0)
    assert fit.converged
    assert gradient.max() < 1.001
