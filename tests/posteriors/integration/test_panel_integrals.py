"""Adaptive quadrature, against fixed fine grids and against closed forms."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

import priorfit as pf
from priorfit.posteriors import bayes_rule
from priorfit.posteriors.integration.log_density import tabulate_log_density
from priorfit.posteriors.integration.panel_integrals import PanelIntegrals
from priorfit.posteriors.integration.panels import iterate_panels
from priorfit.priors import Discrete, Members, Mixture
from priorfit.priors.components import Betas, Gammas, Normals, Uniforms
from priorfit.priors.mixture_batch import WeightedComponent

NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)

MEANS = np.concatenate([np.arange(-8, 8, 0.25), np.zeros(4)])[:, None]
SDS = np.concatenate([np.full(64, 0.175), [10, 1e3, 1e7, 1e12]])[:, None]
WEIGHTS = np.concatenate([np.random.default_rng(0).dirichlet(np.full(64, 0.3)), np.full(4, 1e-6)])
# Ordinary rows, bimodal rows, then rows with very small se, very large se and extreme estimates.
T_ROWS = np.array(
    [
        *[(0.3, 1, 4), (-2, 0.5, 1), (5, 2, 300), (14, 1, 3), (30, 1, 4), (30, 1, 60)],
        *[(1.1, 1e-3, 3), (9, 1e-3, 10), (50, 1e3, 5), (1e6, 1, 4), (-1e6, 1, 1)],
    ]
)


def build_quadrature_rule(*edges):
    edges = np.unique(np.concatenate(edges))
    half = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + half * (1 + NODES)).ravel(), (half * NODE_WEIGHTS).ravel()


def compute_t_masses(x, se, df, extra_edges=()):
    """Return nodes, and the mass of the likelihood times each member at each node."""
    steps = np.geomspace(1e-2, 1e14, 150)
    theta, weights = build_quadrature_rule(
        np.arange(-12, 12, 0.125), steps, -steps, x + se * steps, x - se * steps, extra_edges
    )
    return theta, stats.norm.pdf(theta, MEANS, SDS) * stats.t.pdf(theta, df, x, se) * weights


def test_t_posterior_under_many_normals_matches_reference():
    prior = Mixture([Discrete([0]), Members.of(Normals(MEANS, SDS), WEIGHTS)])
    post = pf.posterior(pf.StudentT(*T_ROWS.T), prior)
    summaries = post.mean(), post.sd(), *post.interval(0.9), post.cdf(-3), post.sf(9), post.lfsr()
    for row, *actual in zip(T_ROWS, *summaries, strict=True):
        theta, masses = compute_t_masses(*row, extra_edges=actual[2:4])
        theta = np.append(theta, 0)
        masses = np.append(WEIGHTS / WEIGHTS.sum() @ masses, stats.t.pdf(0, row[2], *row[:2]))
        masses /= masses.sum()
        mean = masses @ theta
        sd = np.sqrt(masses @ (theta - mean) ** 2)
        assert_allclose(actual[:2], [mean, sd], rtol=0, atol=1e-6 * max(row[1], sd))
        for end, level in zip(actual[2:4], [0.05, 0.95], strict=True):
            assert masses @ (theta < end) - 1e-7 < level < masses @ (theta <= end) + 1e-7
        signs = min(masses @ (theta <= 0), masses @ (theta >= 0))
        assert_allclose(actual[4:], [masses @ (theta <= -3), masses @ (theta > 9), signs], 1e-6)


def assert_likelihood_matrix_matches(data, component, expected):
    logs = bayes_rule.compute_member_marginals(data, component) + data.log_peak()
    log_max = expected.max(axis=0)
    assert_allclose(np.exp(logs - log_max), np.exp(expected - log_max), rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("members", [slice(None), slice(63, 66)])
def test_t_likelihood_matrix_matches_reference(members):
    expected = np.transpose([compute_t_masses(*row)[1][members].sum(axis=1) for row in T_ROWS])
    assert_likelihood_matrix_matches(
        pf.StudentT(*T_ROWS.T), Normals(MEANS[members], SDS[members]), np.log(expected)
    )


def test_poisson_uniform_likelihood_matrix_matches_formula():
    counts, exposure = np.array([(0, 1), (3, 0.5), (0, 1e3), (4e3, 1e3), (2, 1e-3), (25, 1)]).T
    high = np.geomspace(0.01, 40, 30)[:, None]
    probability = special.gammainc(counts + 1, high * exposure) / (high * exposure)
    expected = np.log(np.maximum(probability, 1e-300))
    assert_likelihood_matrix_matches(
        pf.Poisson(counts, exposure), Uniforms(0 * high, high), expected
    )


def test_truncated_likelihood_matrix_matches_reference():
    counts = np.array([1, 2, 7, 30, 50])
    gammas = Gammas.from_moments(
        np.geomspace(0.1, 200, 20)[:, None], np.geomspace(0.1, 30, 20)[:, None]
    )
    theta, weights = build_quadrature_rule(np.geomspace(1e-14, 600, 600))
    normaliser = stats.poisson.pmf(np.arange(1, 51)[:, None], theta).sum(axis=0)
    likelihood = stats.poisson.pmf(counts[:, None], theta) / normaliser
    expected = stats.gamma.pdf(theta, gammas.shape, scale=1 / gammas.rate) * weights @ likelihood.T
    assert_likelihood_matrix_matches(
        pf.TruncatedPoisson(counts, highest=50), gammas, np.log(expected)
    )


@pytest.mark.parametrize(
    ("data", "start", "stop"),
    [
        (pf.Poisson([0, 0, 3, 40, 1e4, 1e9], [1, 1e4, 0.5, 2, 1, 1e8]), 0.1, 12),
        (pf.Binomial([0, 3, 9, 0, 5e4, 1e6], [4, 10, 9, 1e5, 1e5, 1e6]), 0.03, 3.11),
        (pf.Variance([1e-6, 0.3, 1, 5, 1e6], [3, 1, 10, 1e5, 4]), -3, 3),
    ],
)
def test_many_kernels_match_their_closed_form(data, start, stop, monkeypatch):
    means = data.unstabilise(np.linspace(start, stop, 80))
    kernels = data.kernel.from_moments(means[:, None], 0.7 * np.gradient(means)[:, None])
    post = pf.posterior(data, Members.of(kernels, np.random.default_rng(0).dirichlet(np.ones(80))))

    def compute_summaries():
        locations = post.mean(), post.sd(), *post.interval()
        return np.array(locations), np.array([post.cdf(means[20]), post.sf(means[60])])

    monkeypatch.setattr(bayes_rule, "_MAX_CLOSED_FORM_KERNELS", (0, 0))
    locations, rates = compute_summaries()
    monkeypatch.setattr(bayes_rule, "_MAX_CLOSED_FORM_KERNELS", (np.inf, np.inf))
    exact_locations, exact_rates = compute_summaries()
    assert_allclose((locations - exact_locations) / exact_locations[1], 0, atol=1e-6)
    assert_allclose(rates, exact_rates, rtol=1e-6, atol=1e-250)


@pytest.mark.parametrize(("max_member_count", "tolerance"), [(np.inf, 1e-9), (0, 1e-7)])
def test_normal_mixture_quantiles_invert_cdf(max_member_count, tolerance, monkeypatch):
    monkeypatch.setattr(
        bayes_rule, "_MAX_CLOSED_FORM_NORMALS", (max_member_count, max_member_count)
    )
    rng = np.random.default_rng(0)
    x, se = rng.normal(0, 6, 300), 10 ** rng.uniform(-2, 2, 300)
    post = pf.posterior(pf.Normal(x, se), Members.of(Normals(MEANS, SDS), WEIGHTS))
    total = SDS**2 + se**2
    weights = special.softmax(np.log(WEIGHTS[:, None]) + stats.norm.logpdf(x, MEANS, total**0.5), 0)
    members = stats.norm((x * SDS**2 + MEANS * se**2) / total, SDS * se / total**0.5)
    for q in (1e-5, 0.025, 0.5, 0.975):
        assert_allclose((weights * members.cdf(post.quantile(q))).sum(axis=0), q, rtol=tolerance)


@pytest.mark.parametrize("x", [1e9, 1e20, 1e40])
def test_median_of_extreme_row_equals_its_estimate(x):
    post = pf.posterior(pf.Normal([x], 1), Members.of(Normals(MEANS, SDS), WEIGHTS))
    assert_allclose(post.median(), x, rtol=1e-12)


def test_fractional_failures_are_accurate_near_theta_one():
    data = pf.Binomial([0], 1).from_estimates(np.array([0.97, 0.999]), np.array([0.3, 0.3]))
    prior = WeightedComponent(np.ones((1, 1)), Betas(np.array([[2.0]]), np.array([[0.5]])))
    density = tabulate_log_density(prior, data)
    assert sum(len(panels.row) for panels in iterate_panels(data, density)) < 400
    expected = special.betaln(2 + data.successes, 0.5 + data.failures) - special.betaln(2, 0.5)
    expected -= data.successes * np.log(data.estimate()) + data.failures * np.log1p(
        -data.estimate()
    )
    assert_allclose(PanelIntegrals(data, density).log_total, expected, rtol=0, atol=1e-7)
