"""`priorfit shrink --by`."""

import numpy as np
import polars as pl
import pytest

import priorfit as pf

NORMAL = "--estimate x --se se"
INCOMPLETE_TABLE = b"g,x,se\n01,1,1\n1,5,1\n,2,1\nNA,3,1\nvoid,NA,1\n01,2,1\nvoid,1,\n1,,1\n"


def test_each_group_equals_separate_run(run_shrink, estimates):
    grouped = run_shrink(estimates, f"{NORMAL} --by g").frame
    assert grouped["x"].to_list() == estimates["x"].tolist()
    for label in ["low", "high"]:
        rows = estimates["g"] == label
        separate = run_shrink(
            {name: values[rows] for name, values in estimates.items()}, NORMAL
        ).frame
        assert grouped.filter(pl.col("g") == label).equals(separate)


@pytest.mark.parametrize("has_covariate", [False, True])
def test_shrink_by_equals_fit_groups(run_shrink, estimates, has_covariate):
    covariates = {"dose": estimates["x"] + np.random.default_rng(1).normal(size=200)}
    extra_options = "--covariates dose --prior normal" if has_covariate else ""
    arguments = {"family": "normal", "covariates": covariates} if has_covariate else {}
    table, options = estimates | covariates, f"{NORMAL} --fsr 0.1"
    frame = run_shrink(table, f"{options} --by g {extra_options}").frame
    fits = pf.fit_groups(
        pf.Normal(table["x"], table["se"]), pl.Series("g", table["g"]), **arguments
    )
    posterior = fits.posterior()
    expected = posterior.columns() | {"discovery": posterior.discoveries(fsr=0.1)}
    fits.save("m.json")
    for actual in (frame, run_shrink(table, f"{options} --model m.json").frame):
        for name, values in expected.items():
            np.testing.assert_allclose(actual[name], values, rtol=1e-9, err_msg=name)


def test_rows_without_prior_are_kept_and_reported(run_shrink):
    result = run_shrink(INCOMPLETE_TABLE, f"{NORMAL} --by g --save m.json")
    assert result.frame["post_mean"].is_null().arg_true().to_list() == [2, 4, 6, 7]
    assert list(pf.load_groups("m.json")) == ["01", "1", "NA"]
    assert "1 row with a missing value" in result.stderr
    assert "1 row with no group label" in result.stderr
    assert "2 rows in 1 group ('void') with no row to fit" in result.stderr
    assert "rests on under 10 rows" in result.stderr


@pytest.mark.parametrize("options", ["", "--by g"])
def test_saved_model_stores_group_column(run_shrink, options):
    fitted = run_shrink(INCOMPLETE_TABLE, f"{NORMAL} --by g --save m.json")
    assert (
        run_shrink(INCOMPLETE_TABLE, f"{NORMAL} --model m.json {options}").stdout == fitted.stdout
    )


def test_unseen_group_gets_no_result(run_shrink, estimates):
    run_shrink(estimates, f"{NORMAL} --by g --save m.json")
    result = run_shrink(b"h,x,se\nnew,0,1\nlow,0,1\nhigh,0,1\n", f"{NORMAL} --by h --model m.json")
    new, low, high = result.frame["post_mean"]
    assert new is None
    assert low < 0 < high
    assert "1 row in 1 group ('new') that the model lacks" in result.stderr
    error = run_shrink(b"g,x,se\nnew,0,1\n", f"{NORMAL} --model m.json").error_message
    assert "no group in column 'g'" in error


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (b"g,x,se\n,1,1\n", "no group label in any row"),
        (b"g,x,se\na,NA,1\nb,1,NA\n", "no row of 'x', 'se' can be fitted"),
        (b"g,x,se\na,1,1\nb,1,1\nb,1,-1\n", "row 3 has '-1'"),
    ],
)
def test_invalid_grouped_input_gives_error(run_shrink, table, message):
    assert message in run_shrink(table, f"{NORMAL} --by g").error_message


def test_summary_length_is_bounded_for_many_groups(run_shrink):
    rng = np.random.default_rng(0)
    table = {"g": np.arange(900) % 300, "x": rng.normal(size=900), "se": np.ones(900)}
    result = run_shrink(table, f"{NORMAL} --by g --prior normal")
    assert result.frame["post_mean"].null_count() == 0
    assert "300 groups" in result.stderr
    assert len(result.stderr.splitlines()) < 15
    assert len(result.stderr) < 1000


def test_summary_escapes_markup_and_control_characters_in_labels(run_shrink):
    result = run_shrink(b"g,x,se\n[/red]:smile:,1,1\n\x1b[2J,2,1\n", f"{NORMAL} --by g")
    assert "[/red]:smile:" in result.stderr
    assert "\x1b" not in result.stderr
    assert b"\n\x1b[2J,2,1," in result.stdout


@pytest.mark.parametrize("other", ["CAF\u00c9", "\uff43af\xe9", "caf\u00e9."])
def test_similar_labels_stay_separate_with_warning(run_shrink, other):
    result = run_shrink(f"g,x,se\ncaf\u00e9,1,1\n{other},2,1\n".encode(), f"{NORMAL} --by g")
    assert "2 groups" in result.stderr
    assert "look alike" in result.stderr


def test_frequency_table_gets_no_small_sample_note(run_shrink):
    result = run_shrink(b"y,w\n0,800\n1,150\n2,50\n", "--count y --weight w")
    assert result.frame.height == 3
    assert "rests on" not in result.stderr


def test_shrink_rejects_normalised_weights(run_shrink):
    result = run_shrink(b"y,w\n0,0.8\n1,0.15\n2,0.05\n", "--count y --weight w")
    assert "weights are frequencies" in result.error_message
