"""Cross-validated comparison of families."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from samples import simulate
from scipy import stats

import priorfit as pf
from priorfit.fitting import compare


def test_leave_one_out_scores_match_the_closed_form():
    x = np.array([-4.0, -1.5, 0.2, 2.0, 3.5, 7.0])
    training_sets = np.array([np.delete(x, row) for row in range(6)])
    free_mean_scores = stats.norm.logpdf(x, training_sets.mean(axis=1), training_sets.std(axis=1))
    fixed_mean_scores = stats.norm.logpdf(x, 20, np.sqrt(((training_sets - 20) ** 2).mean(axis=1)))
    table = compare(pf.Normal(x, 1), [pf.families.Normal(mean=20), "normal"], folds=6)
    assert table["family"].to_list() == ["normal", "Normal(mean=20.0)"]
    assert table["log_likelihood"][0] == pytest.approx(stats.norm.logpdf(x, 1.2, x.std()).sum())
    assert table["held_out"].to_list() == pytest.approx(
        [free_mean_scores.sum(), fixed_mean_scores.sum()]
    )
    assert table["difference"].to_list() == pytest.approx(
        [0, (fixed_mean_scores - free_mean_scores).sum()]
    )
    assert table["difference_se"].to_list() == pytest.approx(
        [0, (fixed_mean_scores - free_mean_scores).std() * 6**0.5]
    )


def test_overfitting_shows_only_in_the_held_out_column():
    data = pf.Normal(np.random.default_rng(0).normal(0, 10, 200), 1)
    table = compare(data, ["npmle", "normal"])
    assert table["family"].to_list() == ["normal", "npmle"]
    assert table["log_likelihood"][0] < table["log_likelihood"][1]


def test_scores_are_invariant_to_row_order_and_tabulation():
    counts = simulate("counts", 400).counts
    values, frequencies = np.unique(counts, return_counts=True)
    expected = compare(pf.Poisson(counts), ["gamma", "npmle"])
    for data in pf.Poisson(counts[::-1]), pf.Poisson(values, weights=frequencies):
        assert_frame_equal(compare(data, ["gamma", "npmle"]), expected)


@pytest.mark.parametrize("weights", [[30, 20, 7], [0.3, 4.5, 2.2], [3e12, 2e12, 1e12]])
def test_every_unit_is_scored_once(weights):
    @dataclass(frozen=True)
    class Fixed(pf.families.Gamma):
        def maximise(self, rows):
            return pf.families.Optimum(pf.priors.Gamma(2, 1))

    table = compare(pf.Poisson([0, 1, 5], weights=weights), Fixed())
    assert table["held_out"][0] == pytest.approx(table["log_likelihood"][0], rel=1e-12)


def test_default_lists_supported_families_in_a_pandas_frame():
    table = compare(pf.Poisson(pd.Series(simulate("counts", 100).counts)), folds=2)
    assert isinstance(table, pd.DataFrame)
    assert {"gamma", "npmle", "unimodal"} < set(table["family"])
    assert "normal" not in set(table["family"])


def test_missing_rows_are_reported_once():
    data = pf.Normal([None, 1, 2, 5, 9], [1, 1, 0, 1, 1])
    with pytest.warns(pf.MissingRowsWarning) as caught:
        assert isinstance(compare(data, ["normal", "npmle"], folds=3), pl.DataFrame)
    assert len(caught) == 1


def test_family_with_zero_held_out_probability_ranks_last():
    table = compare(pf.Poisson([0] * 9 + [3]), ["npmle", "smooth_npmle"])
    assert table.row(1)[::2] == ("npmle", -np.inf, None)


@pytest.mark.parametrize(
    ("families", "folds", "message"),
    [
        ([], 2, "at least one family"),
        (["beta"], 2, "does not fit normal data"),
        (["normal"], 1, "folds must be a whole number from 2 to"),
        (["normal"], 4, "4 folds need as many usable units, but there are 3"),
    ],
)
def test_invalid_arguments_raise_input_error(families, folds, message):
    with pytest.raises(pf.InputError, match=message):
        compare(pf.Normal([1, 2, 3], 1), families, folds)
