"""One distribution per row, and intervals that agree with sign rates, for every kind of fit."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import priorfit as pf

ROW_COUNT = 400
#: A null other than the default for each case.
OTHER_NULLS = {
    "sparse": 1.0,
    "smooth": (-0.5, 0.5),
    "precision": 0.5,
    "covariates": 1.0,
    "null and covariates": (-0.2, 0.2),
    "poisson": 3.0,
    "binomial covariates": 0.3,
}
parametrize_cases = pytest.mark.parametrize("case", OTHER_NULLS)


@cache
def fit_case(case):
    rng = np.random.default_rng(0)
    se, z = np.exp(rng.uniform(-1, 1, ROW_COUNT)), rng.normal(size=ROW_COUNT)
    effect, is_null = rng.normal(size=ROW_COUNT), rng.random(ROW_COUNT) < 0.7
    if case == "poisson":
        return pf.fit(pf.Poisson(rng.poisson(rng.gamma(3, 1, ROW_COUNT))))
    if case == "binomial covariates":
        successes = rng.binomial(30, 1 / (1 + np.exp(1 - z / 2 - effect / 3)))
        return pf.fit(pf.Binomial(successes, 30), covariates=z)
    theta = {
        "sparse": 3 * effect * ~is_null,
        "smooth": 2 + effect,
        "precision": 4 * se * effect * ~is_null,
        "covariates": 1 + z + effect,
        "null and covariates": (4 + 2 * z + effect) * ~is_null,
    }[case]
    data = pf.Normal(rng.normal(theta, se), se)
    fit = pf.fit(data, covariates=z if "covariates" in case else None)
    assert (fit.dependence is None) == (case in ("sparse", "smooth"))
    return fit


def assert_interval_agrees_with_lfsr(post, level, null):
    lower, upper = post.interval(level, null)
    low, high = np.broadcast_to(0 if null is None else null, 2)
    assert_array_equal((lower > high) | (upper < low), post.lfsr(null) < (1 - level) / 2)


@parametrize_cases
def test_summaries_describe_one_distribution(case):
    post = fit_case(case).posterior().take(slice(8))
    mean, sd, threshold = post.mean(), post.sd(), 0.3
    samples = post.sample(4000, rng=0)
    assert np.all(np.abs(samples.mean(axis=0) - mean) < 4 * sd / np.sqrt(len(samples)))
    assert_allclose((samples > threshold).mean(axis=0), post.sf(threshold), atol=0.03)
    assert_array_equal(post.exceeds(threshold), post.sf(threshold))
    assert_allclose(post.cdf(threshold) + post.sf(threshold), 1, atol=1e-5)
    assert np.all(post.cdf(post.median() + 1e-5) >= 0.5)
    assert np.all(post.cdf(post.median() - 1e-5) <= 0.5)
    holding_loss, shipping_loss = (
        post.expected_loss(threshold, ship=ship) for ship in (False, True)
    )
    assert_allclose(holding_loss - shipping_loss, mean - threshold, atol=1e-5)
    assert_array_equal(post.decide(threshold), shipping_loss < holding_loss)


@parametrize_cases
@pytest.mark.parametrize("level", [0.02, 0.5, 0.9, 0.999])
def test_interval_agrees_with_lfsr_and_contains_median(case, level):
    post = fit_case(case).posterior().take(slice(150))
    median = post.median()
    for null in [OTHER_NULLS[case], *([None] if post.data.default_null == 0 else [])]:
        assert_interval_agrees_with_lfsr(post, level, null)
        lower, upper = post.interval(level, null)
        assert np.all((lower <= median) & (median <= upper))


def test_interval_agrees_with_an_lfsr_equal_to_its_tail_probability():
    post = fit_case("smooth").posterior().take(slice(30))
    lfsr = post.lfsr()
    for rate in lfsr[lfsr < 0.4][:5]:
        for factor in (1 - 1e-9, 1 + 1e-9):
            assert_interval_agrees_with_lfsr(post, 1 - 2 * rate * factor, None)


def test_interpolated_interval_agrees_with_lfsr():
    x = np.random.default_rng(1).normal(0, 3, 40_000)
    post = fit_case("sparse").posterior(pf.Normal(x, 1))
    columns = post.columns(0.9)
    excludes_null = (columns["post_lower"] > 0) | (columns["post_upper"] < 0)
    assert_array_equal(excludes_null, columns["lfsr"] < 0.05)


def test_columns_pass_their_null_to_the_interval():
    columns = fit_case("poisson").posterior().columns(0.8, null=3.0)
    excludes_null = (columns["post_lower"] > 3) | (columns["post_upper"] < 3)
    assert 0 < excludes_null.sum() < ROW_COUNT
    assert_array_equal(excludes_null, columns["lfsr"] < 0.1)


def test_lfsr_without_null_guard_is_at_most_one_half():
    data = pf.Normal(np.random.default_rng(0).normal(size=1000), 1)
    post = pf.fit(data, pf.families.Auto(null_guard=False)).posterior()
    assert post.lfsr().max() <= 0.5
    assert not post.lfdr().any()
    assert_interval_agrees_with_lfsr(post, 0.5, None)


@pytest.mark.parametrize("family", ["auto", "normal"])
@pytest.mark.parametrize("has_covariates", [False, True])
def test_exact_and_uninformative_rows_are_not_ranked(family, has_covariates):
    rng = np.random.default_rng(0)
    z = rng.normal(size=42)
    x, se = np.append(rng.normal(z[:40] - 3, 2), [50, 0]), np.append(np.ones(40), [0, np.inf])
    post = pf.fit(pf.Normal(x, se), family, covariates=z if has_covariates else None).posterior()
    informative = post.take(slice(40))
    assert post.mean()[40] == 50
    for rates in (post.lfsr(), post.svalue(), post.lfdr(), post.qvalue()):
        assert_array_equal(np.flatnonzero(np.isnan(rates)), [40])
    assert not post.discoveries()[40]
    assert not post.decide()[40]
    assert_allclose(post.ranks(), [*informative.ranks(), np.nan, np.nan])
    assert_array_equal(post.rank_interval()[1], [*informative.rank_interval()[1], np.nan, np.nan])
    assert_allclose(post.spread_matched(), [*informative.spread_matched(), *post.mean()[40:]])
    for by in ("mean", "rank", "probability"):
        assert_array_equal(post.top(40, by=by), informative.top(40, by=by))
    with pytest.raises(pf.InputError, match="from 0 to 40"):
        post.top(41)


def test_per_row_arguments_in_another_row_order_are_rejected():
    pd = pytest.importorskip("pandas")
    post = pf.posterior(pf.Normal(pd.Series([1.0, 2, 3], list("abc")), 1), pf.priors.Normal(0, 1))
    values = pd.Series([0.2, 0.4, 0.6], list("abc"))
    methods = [post.exceeds, post.decide, post.expected_loss, post.cdf, post.quantile]
    methods += [post.predictive().sf, lambda se: post.predictive(se=se).sd()]
    methods += [lambda v: post.take(v > 0.3).mean(), lambda v: post.beats((4 * v).astype(int))]
    for method in methods:
        assert_array_equal(method(values), method(values.to_numpy()))
        with pytest.raises(pf.InputError, match="different order"):
            method(values[::-1])
