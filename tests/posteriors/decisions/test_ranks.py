import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from posteriors.grid_reference import (
    CASES,
    SPECIAL_ROWS,
    compute_grid_posterior,
    compute_win_matrix,
)
from samples import simulate
from scipy import special, stats

import priorfit as pf
from priorfit import priors

SPARSE = priors.Mixture([priors.Discrete([0]), priors.Normal(0, 3)], [0.7, 0.3])


def simulate_posterior(prior, n, seed=0, errors=(0.3, 2)):
    rng = np.random.default_rng(seed)
    theta, se = prior.sample(n, rng), rng.uniform(*errors, n)
    return theta, pf.posterior(pf.Normal(rng.normal(theta, se), se), prior)


@pytest.mark.parametrize("case", CASES)
def test_ranks_match_all_pairs_on_a_grid(case):
    reference = compute_grid_posterior(case)
    above = compute_win_matrix(reference)
    expected = 0.5 + ((1 + above.T - above) / 2).sum(axis=1)
    assert_allclose(reference.post.ranks(), expected, atol=1e-3)
    assert_allclose(reference.post.ranks(ascending=True), 6 - expected, atol=1e-3)


@pytest.mark.parametrize(
    ("n", "errors"), [(800, (0.3, 2)), (20_000, (0.3, 2)), (20_000, (1e-3, 1))]
)
def test_many_ranks_match_the_normal_formula(n, errors):
    post = simulate_posterior(priors.Normal(0, 1), n, errors=errors)[1]
    mean, sd = post.mean(), post.sd()
    rows = np.append(np.arange(100), post.top(10))
    expected = 0.5 + special.ndtr((mean - mean[rows, None]) / np.hypot(sd, sd[rows, None])).sum(1)
    actual = post.ranks()[rows]
    assert_allclose(actual, expected, atol=1e-3 * n)
    assert_allclose(actual, expected, rtol=0.02)


def test_degenerate_posteriors_get_midranks():
    x = np.random.default_rng(0).integers(0, 30, 6000)
    post = pf.posterior(pf.Normal(x, 1e-3), priors.Discrete(np.arange(30)))
    assert_allclose(post.ranks(), stats.rankdata(-x))


def test_ranks_treat_weights_as_frequencies_and_skip_missing_rows():
    x, counts = np.array([0.5, -1, 3, 2]), np.array([3, 1, 2, 4])
    table = pf.posterior(pf.Normal([*x, np.nan, 30], 1, [*counts, 1, 0]), SPARSE)
    expanded, first = pf.posterior(pf.Normal(np.repeat(x, counts), 1), SPARSE), [0, 3, 4, 6]
    assert_allclose(table.ranks(), [*expanded.ranks()[first], np.nan, 1], atol=2e-3)
    for table_bound, expanded_bound in zip(
        table.rank_interval(0.8), expanded.rank_interval(0.8), strict=True
    ):
        assert_array_equal(table_bound, [*expanded_bound[first], np.nan, 1])
    for match in ("variance", "distribution"):
        expected = expanded.spread_matched(match)[first]
        assert_allclose(table.spread_matched(match)[:5], [*expected, np.nan], atol=5e-3)
    assert_array_equal(table.top(5), [5, 2, 3, 0, 1])


def test_ranks_handle_single_and_missing_row():
    one, none = (pf.posterior(pf.Normal([x], 1), SPARSE) for x in (1.0, np.nan))
    assert_array_equal([one.ranks(), *one.rank_interval()], np.ones((3, 1)))
    assert np.isnan([none.ranks(), *none.rank_interval(), none.spread_matched()]).all()
    assert_array_equal(one.spread_matched(), one.mean())


def test_ranks_are_invariant_to_row_order():
    post = pf.fit(simulate("unequal", 100)).posterior()
    order = np.random.default_rng(1).permutation(100)
    assert_allclose(post.take(order).ranks(), post.ranks()[order], atol=1e-6)


@pytest.mark.parametrize("n", [8, 100, 400])
@pytest.mark.parametrize("prior", [priors.Normal(0, 2), SPARSE, priors.Discrete([-2, 0, 2])])
@pytest.mark.parametrize("ascending", [False, True])
def test_rank_intervals_match_simulation(n, prior, ascending):
    post = simulate_posterior(prior, n)[1]
    draws = post.sample(1500, rng=1) * (1 if ascending else -1)
    min_ranks, max_ranks = (stats.rankdata(draws, method, axis=1) for method in ("min", "max"))
    lower, upper = post.rank_interval(0.9, ascending=ascending)
    assert np.mean(min_ranks < lower) <= 0.055
    assert np.mean(max_ranks > upper) <= 0.055
    width = np.quantile(max_ranks, 0.95, axis=0) - np.quantile(min_ranks, 0.05, axis=0)
    assert np.mean(upper - lower) == pytest.approx(width.mean(), rel=0.1)


@pytest.mark.parametrize("ascending", [False, True])
def test_top_maximises_utility_of_each_criterion(ascending):
    post = simulate_posterior(priors.Normal(0, 1), 300, errors=(0.1, 3))[1]
    draws = post.sample(4000, rng=1) * (-1 if ascending else 1)
    ranks = stats.rankdata(-draws, axis=1)
    utilities = {"mean": draws, "rank": -ranks, "probability": ranks <= 30}
    selected = {by: post.top(30, by=by, ascending=ascending) for by in utilities}
    for by, values in utilities.items():
        totals = {other: values.mean(axis=0)[rows].sum() for other, rows in selected.items()}
        assert totals[by] == pytest.approx(max(totals.values()), rel=2e-3)
    assert set(selected["rank"]) != set(selected["probability"])


def test_spread_matched_estimates_match_prior():
    prior = priors.Mixture([priors.Normal(-1, 0.3), priors.Normal(1.5, 0.6)], [0.6, 0.4])
    post = simulate_posterior(prior, 5000)[1]
    assert post.mean().std() < 0.8 * prior.sd()
    assert post.spread_matched().std() == pytest.approx(prior.sd(), rel=0.02)
    assert stats.kstest(post.spread_matched("distribution"), prior.cdf).statistic < 0.02


def test_prior_uncertainty_does_not_change_spread_or_credibility():
    fit = pf.fit(simulate("equal", 100))
    known_prior_posterior = pf.posterior(fit.data, fit.prior)
    assert_allclose(fit.posterior().spread_matched(), known_prior_posterior.spread_matched())
    assert_allclose(fit.posterior().credibility(), known_prior_posterior.credibility())


def test_ranks_with_covariates_match_normal_formula():
    rng, n = np.random.default_rng(0), 40_000
    size, se = rng.normal(size=n), rng.uniform(0.5, 2, n)
    data = pf.Normal(rng.normal(2 * size, np.hypot(1, se)), se)
    fit = pf.fit(data, "normal", covariates={"size": size})
    post = fit.posterior()
    mean, sd, rows = post.mean(), post.sd(), np.append(np.arange(50), post.top(5))
    expected = 0.5 + special.ndtr((mean - mean[rows, None]) / np.hypot(sd, sd[rows, None])).sum(1)
    assert_allclose(post.ranks()[rows], expected, rtol=0.02)
    assert_allclose(post.credibility(), 1 / (1 + se**2), atol=0.03)
    assert fit.prior_moments().variance.value == pytest.approx(5, rel=0.03)


@pytest.mark.parametrize("case", CASES)
def test_beats_matches_a_grid(case):
    reference = compute_grid_posterior(case)
    expected, rivals = compute_win_matrix(reference), np.array([3, 2, 1, 3, 0])
    np.fill_diagonal(expected, 0)
    assert_allclose(reference.post.beats(1), expected[:, 1], atol=1e-5)
    assert_allclose(reference.post.beats(rivals), expected[np.arange(5), rivals], atol=1e-5)


def test_beats_handles_margin_and_special_rows():
    post = pf.posterior(SPECIAL_ROWS, priors.Normal(0, 1))
    expected = [stats.norm.sf(1.5, 0.5, 0.5**0.5), np.nan, 1, stats.norm.sf(1.5)]
    assert_allclose(post.beats(2, margin=-0.5), expected)
    assert_allclose(post.beats([-1] * 4)[[0, 2]], stats.norm.cdf([0.5 / 1.5**0.5, 2]), rtol=1e-6)
    assert np.isnan(post.beats(1)).all()
