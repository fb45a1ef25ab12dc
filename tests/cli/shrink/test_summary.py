"""The notes and warnings in the summary of `priorfit shrink`."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import priorfit as pf

NORMAL = "--estimate x --se se"
NORMAL_PRIOR = f"{NORMAL} --prior normal"


@pytest.fixture
def table(estimates):
    dose = np.random.default_rng(1).normal(size=200)
    return {**estimates, "x": estimates["x"] + dose, "dose": dose}


@pytest.mark.parametrize("groups", ["", "--by g"])
def test_flag_columns_are_integers_and_are_counted(run_shrink, table, groups):
    table["x"][0] = np.nan
    result = run_shrink(table, f"{NORMAL_PRIOR} --fsr 0.05 --threshold 0 --top 3 {groups}")
    for name in ("discovery", "ship", "top"):
        column = result.frame[name]
        assert (column.dtype, set(column)) == (pl.Int64, {0, 1, None})
        assert f"{name} is 1 in {column.sum()} of 199 rows" in result.stderr


def test_summary_notes_missing_unseen_and_extreme_covariates(run_shrink, table):
    assert (
        "Note" not in run_shrink(table, f"{NORMAL_PRIOR} --covariates dose g --save m.json").stderr
    )
    reloaded_summary = run_shrink(table, f"{NORMAL} --model m.json").stderr
    assert "Note" not in reloaded_summary
    assert "Warning" not in reloaded_summary
    new = {"g": ["low", "High", "low"], "dose": [None, 0.0, 500.0], "x": [0.0] * 3, "se": [1.0] * 3}
    summary = run_shrink(new, f"{NORMAL} --model m.json --add robust").stderr
    assert "'dose' is missing in 1 row" in summary
    assert "has not seen 'High' in 'g'" in summary
    assert "'high' and 'High' look alike" in summary
    assert "in 1 row, 'dose' is over 10 standard deviations" in summary
    assert "robust columns are learned from these rows alone" in summary
    assert "1 normals" not in summary


def test_summary_warns_of_similar_pooled_group_labels(run_shrink, table):
    table["g"][-1] = "LOW"
    assert "'low' and 'LOW' look alike" in run_shrink(table, f"{NORMAL_PRIOR} --by g --pool").stderr


def test_duplicate_and_infinite_covariates_are_rejected(run_shrink, table):
    assert (
        "are one column"
        in run_shrink(table, f"{NORMAL_PRIOR} --by g --pool --covariates G").error_message
    )
    table["dose"][0] = np.inf
    assert (
        "must be finite, but row 1 has"
        in run_shrink(table, f"{NORMAL_PRIOR} --covariates dose").error_message
    )


def test_beats_rejects_row_with_missing_value(run_shrink, table):
    table["x"][4] = np.nan
    assert (
        "row 5, which has a missing value"
        in run_shrink(table, f"{NORMAL_PRIOR} --beats 5").error_message
    )


def test_error_advice_names_command_options(run_shrink, table):
    assert "use --fsr" in run_shrink(table, f"{NORMAL} --no-null-guard --fdr 0.1").error_message


def test_robust_intervals_use_leave_one_out_for_small_groups(run_shrink):
    x, g = np.random.default_rng(0).normal(size=120), [f"g{k // 4}" for k in range(120)]
    frame = run_shrink(
        {"x": x, "se": np.ones(120), "g": g}, f"{NORMAL_PRIOR} --by g --pool --add robust"
    ).frame
    expected = pf.robust_intervals(pf.Normal(x, 1), covariates={"g": g}, leave_one_out=True)
    assert frame["robust_lower"].to_numpy() == pytest.approx(expected.lower)


@pytest.mark.parametrize("null", [0, 0.3])
def test_interval_excludes_null_exactly_when_lfsr_is_small(run_shrink, null):
    rng = np.random.default_rng(0)
    x = rng.normal(0.6, 1, 200) + 5 * (np.arange(200) < 20)
    frame = run_shrink({"x": x, "se": np.ones(200)}, f"{NORMAL} --null {null}").frame
    excludes_null = (frame["post_lower"] > null) | (frame["post_upper"] < null)
    assert 0 < excludes_null.sum() < 200
    assert excludes_null.to_list() == (frame["lfsr"] < 0.025).to_list()


def test_row_with_zero_se_is_counted_and_enters_no_decision(run_shrink, estimates):
    estimates["x"][0], estimates["se"][0] = 50, 0
    result = run_shrink(estimates, f"{NORMAL_PRIOR} --fsr 0.05 --threshold 0 --top 3 --add rank")
    row = result.frame.row(0, named=True)
    assert (row["post_mean"], row["ship"], result.frame["top"].sum()) == (50, 0, 3)
    assert [row[name] for name in ("lfsr", "svalue", "discovery", "top", "rank")] == [None] * 5
    assert "1 row with a standard error of 0" in result.stderr


def test_rows_without_trials_are_counted_and_not_ranked(run_shrink):
    # Most rates are below the prior mean, which rows without trials would otherwise outrank.
    table = {"k": [0] * 5 + [1] * 40 + [90] * 2, "n": [0] * 5 + [100] * 42}
    result = run_shrink(table, "--successes k --trials n --prior beta --top 5 --add rank")
    assert result.frame["top"][:5].to_list() == result.frame["rank"][:5].to_list() == [None] * 5
    assert result.frame["top"].sum() == 5
    assert "5 rows without data" in result.stderr


def test_report_replaces_small_sample_note_with_its_own(run_shrink):
    result = run_shrink({"x": [0.0, 3, -2, 5], "se": [1.0] * 4}, f"{NORMAL_PRIOR} --report r.html")
    assert "rests on under 10 rows" in result.stderr
    page = Path("r.html").read_text("utf-8")
    assert page.count("rests on only 4 rows") == 1
    assert "rests on under" not in page
    assert "false, meaning exactly 0 or in the wrong direction" in page


def test_missing_covariate_count_excludes_missing_rows(run_shrink, table):
    table["x"][:3] = table["dose"][:5] = np.nan
    assert (
        "'dose' is missing in 2 rows"
        in run_shrink(table, f"{NORMAL_PRIOR} --covariates dose").stderr
    )


@pytest.mark.parametrize("option", ["--threshold 30", "--null 30", "--null -0.1,0.1"])
def test_binomial_thresholds_outside_unit_interval_are_rejected(run_shrink, option):
    error = run_shrink({"s": [1, 2, 5]}, f"--successes s --trials 9 {option}").error_message
    assert f"{option.split()[0]} is a probability" in error


def test_ratio_report_states_log_scale(run_shrink):
    run_shrink({"r": [0.5, 1, 2, 4]}, "--ratio r --log-se 0.1 --prior normal --report r.html")
    assert "0 is a ratio of 1" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize("grouping", ["", "--by group"])
def test_summary_reports_underdispersion_once(run_shrink, grouping):
    x = np.random.default_rng(0).normal(0, 0.3, 200)
    content = "x,se,group\n" + "".join(f"{v},1,{k % 2}\n" for k, v in enumerate(x))
    result = run_shrink(content.encode(), f"--estimate x --se se --prior normal {grouping}")
    assert result.stderr.count("vary less than their stated noise") == 1
