"""Discoveries, and s-values from merged histograms against their definition."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import priorfit as pf
from priorfit import priors
from priorfit.parallel import reduce_tree
from priorfit.posteriors.decisions.discoveries import RateHistogram


def compute_reference_means(rates, weights):
    is_present = ~np.isnan(rates)
    distinct, inverse = np.unique(rates[is_present], return_inverse=True)
    weight = np.bincount(inverse, weights[is_present])
    with np.errstate(invalid="ignore"):
        means = np.cumsum(weight * distinct) / np.cumsum(weight)
    result = np.full(len(rates), np.nan)
    result[is_present] = np.fmin(means, distinct)[inverse]
    return result


def build_merged_histogram(rates, weights, count):
    parts = np.array_split(np.arange(len(rates)), count)
    histograms = (
        RateHistogram.from_rates(rates[p], weights[p] if weights.ndim else weights) for p in parts
    )
    return reduce_tree(histograms, RateHistogram.merge)


RNG = np.random.default_rng(0)
RATES = {
    "long tail": np.exp(-(RNG.exponential(2.0, 100_000) ** 2).clip(max=600)),
    "dense cluster above two rates": np.r_[1e-3, 0.5, 0.5001 + 1e-5 * RNG.random(50_000)],
    "ties, zeros and gaps": RNG.choice([0, 1e-200, 0.01, 0.5, 1, np.nan], 20_000),
}


@pytest.mark.parametrize("count", [1, 7, 300])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("name", RATES)
def test_histogram_means_are_within_relative_tolerance(name, weighted, count):
    rates = RATES[name]
    weights = (
        np.random.default_rng(1).choice([0, 1, 1000.0], len(rates)) if weighted else np.ones(())
    )
    expected = compute_reference_means(rates, np.broadcast_to(weights, len(rates)))
    actual = build_merged_histogram(rates, weights, count).compute_cumulative_means(rates)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)


def test_histogram_keeps_ties_despite_interpolation_error():
    rates = np.tile([0.01, 0.3, 0.3, 0.3], 2) * np.repeat([1, 1 + 1e-6], 4)
    actual = build_merged_histogram(rates, np.ones(()), 2).compute_cumulative_means(rates)
    np.testing.assert_allclose(actual[rates > 0.1], 0.91 / 4, rtol=1e-5)


def test_histogram_has_far_fewer_bins_than_rows():
    rates = np.random.default_rng(0).random(10**6)
    assert len(build_merged_histogram(rates, np.ones(()), 4).edges) < len(rates) / 8


def test_histogram_ignores_empty_partitions():
    rates = np.array([0.2, np.nan, 0.4])
    np.testing.assert_allclose(
        build_merged_histogram(rates, np.ones(()), 5).compute_cumulative_means(rates),
        [0.2, np.nan, 0.3],
    )


def test_discoveries_are_largest_set_within_error_rate():
    rng = np.random.default_rng(0)
    prior = priors.Mixture([priors.Discrete([0]), priors.Normal(0, 3)], [0.8, 0.2])
    theta = prior.sample(40_000, rng)
    post = pf.posterior(pf.Normal(rng.normal(theta), 1), prior)
    is_discovery = post.discoveries(fdr=0.1)
    assert np.mean(theta[is_discovery] == 0) == pytest.approx(0.1, abs=0.015)
    assert np.sort(post.lfdr())[: is_discovery.sum() + 1].mean() > 0.1
    is_discovery = post.discoveries()
    assert np.mean((theta * post.mean())[is_discovery] <= 0) == pytest.approx(0.05, abs=0.01)


def test_fdr_requires_null_with_positive_probability():
    post = pf.posterior(pf.Normal([0.0, np.nan, 9.0], 1), priors.Normal(0, 3))
    with pytest.raises(pf.InputError, match="no probability"):
        post.discoveries(fdr=0.1)
    assert_array_equal(post.discoveries(fdr=0.05, null=(-1, 1)), [False, False, True])
    assert pf.posterior(pf.Normal([90.0], 1), priors.Discrete([0, 90])).discoveries(fdr=0.1).all()
