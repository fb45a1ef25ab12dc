"""Public data sets, against published and independently computed values."""

import re

import numpy as np
import polars as pl
import pytest

from priorfit import load, load_groups


@pytest.fixture
def shrink_data_set(run_shrink, shared_data):
    """Run on a data set, and check that each line of it begins a line of the output."""

    def invoke_command(name, options):
        path = shared_data(name)
        result = run_shrink(path, f"{options} --save m.json")
        assert result.exit_code == 0, result.stderr
        pairs = zip(path.read_bytes().splitlines(), result.stdout.splitlines(), strict=True)
        assert all(new.startswith(old + b",") for old, new in pairs)
        return result

    return invoke_command


def parse_log_likelihood(result):
    return float(re.search(r"log-likelihood (\S+)", result.stderr)[1])


@pytest.mark.slow
def test_airway_shrinks_estimates_and_keeps_strong_signs(shrink_data_set):
    frame = shrink_data_set("airway_deseq2.csv", "--estimate log2FoldChange --se lfcSE").frame
    assert frame["post_mean"].is_finite().all(ignore_nulls=False)
    assert frame["post_mean"].std() < frame["log2FoldChange"].std()
    strong = frame.filter(pl.col("stat").abs() > 10)
    assert (strong["post_mean"].sign() == strong["stat"].sign()).all()
    assert strong["lfsr"].max() < 1e-6


def test_asos_groups_and_missing_rows_are_reported(shrink_data_set):
    result = shrink_data_set("asos_ab_tests.csv", "--estimate diff --se se --by metric_id")
    assert result.frame["post_mean"].null_count() == 15
    assert "15 rows with a missing value" in result.stderr
    assert list(load_groups("m.json")) == ["1", "2", "3", "4"]


def test_woba_matches_published_estimates(shrink_data_set):
    normal = shrink_data_set("woba_2022.csv", "--estimate x --se s --prior normal")
    published = [0.303, 0.308, 0.310, 0.311, 0.339, 0.394]
    assert normal.frame["post_mean"][:6].to_list() == pytest.approx(published, abs=6e-4)
    assert parse_log_likelihood(normal) == pytest.approx(989.64, abs=0.011)
    npmle = shrink_data_set("woba_2022.csv", "--estimate x --se s --prior npmle")
    assert parse_log_likelihood(npmle) >= 994.27 - 0.05


def test_norberg_matches_published_prior(shrink_data_set):
    options = "--count Death --exposure Exposure"
    result = shrink_data_set("norberg.csv", f"{options} --prior gamma")
    assert parse_log_likelihood(result) == pytest.approx(-142.448, abs=0.011)
    # The published prior is for exposures in units of 344.
    published = (6.02 + result.frame["Death"]) / (5.25 * 344 + result.frame["Exposure"])
    np.testing.assert_allclose(result.frame["post_mean"], published, rtol=0.005)
    shrink_data_set("norberg.csv", f"{options} --prior npmle")
    assert 344 * load("m.json").prior.atoms.max() == pytest.approx(8, abs=1)


def test_insurance_claims_match_reference_gamma_prior(shrink_data_set):
    options = "--count claims --weight n_policies --prior gamma"
    frame = shrink_data_set("insurance_claims.csv", options).frame
    expected = (0.7015 + frame["claims"]) / (1 / 0.3056 + 1)
    np.testing.assert_allclose(frame["post_mean"], expected, rtol=0.002)


def test_nhl_goals_match_reference_prediction_error(shrink_data_set):
    frame = shrink_data_set("nhl_goals.csv", "--count goals_2018").frame
    error = ((frame["post_mean"] - frame["goals_2019"]) ** 2).mean() ** 0.5
    assert error == pytest.approx(6.035, abs=0.005)
