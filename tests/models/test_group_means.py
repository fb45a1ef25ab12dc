"""Group means of raw observations, with moderated standard errors."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, stats

import priorfit as pf
from priorfit.integrations import group_means


def simulate_observations(group_count=400, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.repeat(np.arange(group_count), rng.integers(1, 6, group_count)))
    theta, sd = rng.normal(size=group_count), np.sqrt(6 / rng.chisquare(6, group_count))
    return theta, pd.DataFrame({"shop": codes, "y": rng.normal(theta[codes], sd[codes])})


def test_standard_errors_match_scaled_f_fit():
    table = simulate_observations()[1]
    summary = table.groupby("shop").y.agg(["mean", "var", "size"])
    replicated_groups = summary.dropna()

    def compute_negative_log_likelihood(log_parameters):
        df, scale = np.exp(log_parameters)
        return -stats.f.logpdf(
            replicated_groups["var"], replicated_groups["size"] - 1, df, scale=scale
        ).sum()

    prior_df, prior_variance = np.exp(optimize.minimize(compute_negative_log_likelihood, [1, 0]).x)
    df = prior_df + summary["size"] - 1
    variance = (prior_df * prior_variance + (summary["size"] - 1) * summary["var"].fillna(0)) / df
    data = group_means(table.y, table.shop)
    pd.testing.assert_index_equal(data.index, summary.index)
    np.testing.assert_allclose(data.x, summary["mean"])
    np.testing.assert_allclose(data.df, df, rtol=1e-3)
    np.testing.assert_allclose(data.se, np.sqrt(variance / summary["size"]), rtol=1e-3)


def test_standard_errors_are_calibrated_and_posterior_keeps_labels():
    theta, table = simulate_observations(5000)
    data = group_means(table.y, table.shop)
    assert stats.kstest(stats.t.cdf((data.x - theta) / data.se, data.df), "uniform").pvalue > 0.01
    frame = pf.fit(group_means(table.y, table.shop, normal=True), "normal").posterior().to_frame()
    assert frame.index.name == "shop"
    assert np.mean((frame.post_mean - theta) ** 2) < 0.7 * np.mean((data.x - theta) ** 2)


def test_singleton_constant_and_missing_groups_are_supported():
    values = [1, 3, 2, 6, 5, 0.1, 0.1, 0.1, 0.3, 0.1 + 0.2, None, 100]
    groups = [*"aabbcdddeef", None]
    with pytest.warns(pf.MissingRowsWarning, match="2 of 12"):
        data = group_means(values, groups)
    assert list(data.index) == list("abcdef")
    np.testing.assert_allclose(data.x, [2, 4, 5, 0.1, 0.3, np.nan])
    np.testing.assert_allclose(data.se[:5], np.sqrt(5 / np.array([2, 2, 1, 3, 2])))
    assert (data.df == 5).all()


def test_standard_errors_are_shift_invariant():
    table = simulate_observations()[1]
    shifted, unshifted = group_means(table.y + 1e9, table.shop), group_means(table.y, table.shop)
    np.testing.assert_allclose(shifted.se, unshifted.se, rtol=1e-5)


def test_multiple_keys_match_pandas_groupby():
    table = simulate_observations()[1].assign(town=lambda t: (t.shop % 7).map("town {}".format))
    expected = table.groupby(["town", "shop"]).y.mean()
    for frame in (table, pl.DataFrame(table.to_dict("list"))):
        data = group_means(frame["y"], frame[["town", "shop"]])
        assert data.index.equals(expected.index)
        assert data.index.names == ["town", "shop"]
        np.testing.assert_allclose(data.x, expected)


@pytest.mark.parametrize(
    "labels",
    [
        np.array([-128, 127], dtype=np.int8),
        np.array([2**64 - 2, 2**64 - 1], dtype=np.uint64),
        np.array([False, True]),
        np.array(["2024-01-01", "2024-01-02"], dtype="datetime64[s]"),
        np.array([1, "1"], dtype=object),
    ],
)
def test_labels_keep_their_type(labels):
    data = group_means(np.arange(600), np.repeat(labels[::-1], 300))
    assert list(data.index) == list(labels)
    assert list(data.x) == [449.5, 149.5]


@pytest.mark.parametrize(
    ("values", "groups", "message"),
    [
        ([1, 2], ["a", "b"], "no group has two different values"),
        ([], [], "no group"),
        ([1, 2, 3], ["a", "a"], "lengths"),
        ([1, np.inf], ["a", "a"], "values must be finite"),
        ([1, 2], [{}, {}], "labels"),
        ([1, 2], "shop", "one column"),
        (pd.Series([1, 2]), pd.Series(["a", "a"], [1, 0]), "different order"),
    ],
)
def test_invalid_argument_raises_input_error(values, groups, message):
    with pytest.raises(pf.InputError, match=message):
        group_means(values, groups)
