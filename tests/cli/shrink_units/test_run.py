"""`priorfit shrink-units`, compared with closed forms and with the library."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

import priorfit as pf
from priorfit.cli.shrink_units import input_loading
from priorfit.tables import limits

BALANCED = "shop,sales\na,1\na,3\nb,5\nb,7\nc,9\nc,11\n"
# The between-shop variance is 15 and that of a mean is 1, so the credibility is 15/16.
BALANCED_MEANS = [2.25, 6.0, 9.75]
SHOP_OPTIONS = "--value sales --unit shop --prior normal"
PUPIL_OPTIONS = "--value y --unit teacher --within school --adjust x kind --prior normal"


@pytest.fixture
def run_units(run_cli):
    def invoke_command(table, options):
        if isinstance(table, pl.DataFrame):
            table = table.write_csv()
        Path("in.csv").write_text(table, "utf-8")
        return run_cli(f"shrink-units in.csv {options}")

    return invoke_command


@pytest.fixture
def pupils():
    rng = np.random.default_rng(0)
    teacher = rng.integers(0, 24, 400)
    x, kind = rng.normal(size=400), rng.choice(["p", "q"], 400)
    y = rng.normal(0, 1, 24)[teacher] + 2 * x + (kind == "p") + rng.normal(size=400)
    year = rng.integers(2020, 2024, 400)
    columns = {"teacher": teacher, "school": teacher // 4, "x": x, "kind": kind, "y": y}
    return pl.DataFrame({**columns, "year": year})


def fit_pupils(pupils, **arguments):
    arguments |= {"within": "school", "adjust": ["x", "kind"], "family": "normal"}
    return pf.fit_units(pupils, "y", "teacher", **arguments)


def test_balanced_table_gives_closed_form_means(run_units):
    frame = run_units(BALANCED, SHOP_OPTIONS).frame
    assert frame["shop"].to_list() == ["a", "b", "c"]
    assert frame["n"].to_list() == [2, 2, 2]
    assert frame["post_mean"].to_list() == pytest.approx(BALANCED_MEANS, abs=1e-3)


def test_streamed_batches_match_library(run_units, pupils, monkeypatch):
    monkeypatch.setattr(limits, "BATCH_BYTES", 4096)
    monkeypatch.setattr(input_loading, "_BATCH_ROWS", 150)
    assert_frame_equal(run_units(pupils, PUPIL_OPTIONS).frame, fit_pupils(pupils).to_frame())


def test_decisions_match_library(run_units, pupils):
    options = f"{PUPIL_OPTIONS} --fsr 0.1 --threshold 1 --top 3 --add rank --unadjusted"
    frame, fit = run_units(pupils, options).frame, fit_pupils(pupils)
    posterior = fit.posterior("unadjusted")
    np.testing.assert_allclose(frame["post_mean"], posterior.mean())
    np.testing.assert_allclose(frame["rank"], posterior.ranks())
    np.testing.assert_allclose(frame["p_above"], posterior.exceeds(1))
    assert set(np.flatnonzero(frame["top"])) == set(posterior.top(3))
    np.testing.assert_array_equal(frame["discovery"], frame["effect_svalue"] <= 0.1)
    assert 0 < frame["discovery"].sum() < len(frame)
    assert "lfsr" not in frame.columns


def test_null_makes_discoveries_refer_to_the_expected_value(run_units, pupils):
    frame = run_units(pupils, f"{PUPIL_OPTIONS} --fsr 0.05 --null -20").frame
    assert frame["discovery"].to_list() == [1] * 24


def test_iso_dates_give_the_results_of_equally_spaced_numbers(run_units, pupils):
    expected = run_units(pupils, f"{PUPIL_OPTIONS} --time year").frame
    dated = pupils.with_columns(year=pl.format("2020-01-0{}", pl.col("year") - 2019))
    actual = run_units(dated, f"{PUPIL_OPTIONS} --time year").frame
    assert expected["year"].dtype == pl.Int64
    assert sorted(set(actual["year"])) == [f"2020-01-0{day}" for day in range(1, 5)]
    np.testing.assert_allclose(actual["post_mean"], expected["post_mean"], atol=1e-5)


def test_boolean_words_are_binary_values(run_units, pupils):
    options = "--value y --unit teacher --prior normal"
    expected = run_units(pupils.with_columns((pl.col("y") > 0).cast(int)), options)
    words = pl.when(pl.col("y") > 0).then(pl.lit("TRUE")).otherwise(pl.lit("no"))
    assert run_units(pupils.with_columns(y=words), options).stdout == expected.stdout
    assert "binomial likelihood" in expected.stderr


def test_saved_model_predicts_seen_and_unseen_units(run_units, pupils):
    assert run_units(pupils, f"{PUPIL_OPTIONS} --save m.json").exit_code == 0
    new_rows = pl.DataFrame({"teacher": [3, 99], "school": [0, 1], "x": 1.0, "kind": "p"})
    expected = fit_pupils(pupils).predict(new_rows)
    np.testing.assert_allclose(run_units(new_rows, "--model m.json").frame["prediction"], expected)
    np.testing.assert_allclose(pf.load("m.json").predict(new_rows), expected)


def test_text_labels_of_a_model_match_a_table_with_only_numerals(run_units):
    run_units(BALANCED.replace("a,", "1,").replace("b,", "007,"), f"{SHOP_OPTIONS} --save m.json")
    frame = run_units("shop,note\n1,x\n7,x\n", "--model m.json").frame
    assert frame["prediction"].to_list() == pytest.approx([2.25, 6.0], abs=1e-3)


def test_semicolon_table_keeps_its_notation(run_units):
    table = "shop;sales\na;1,5\na;3,5\nb;5,5\nb;7,5\nc;9,5\nc;11,5\n"
    frame = pl.read_csv(run_units(table, SHOP_OPTIONS).stdout, separator=";", decimal_comma=True)
    assert (frame["post_mean"] - 0.5).to_list() == pytest.approx(BALANCED_MEANS, abs=1e-3)


def test_missing_value_is_reported_with_its_column_and_row_number(run_units):
    result = run_units(BALANCED + "c,NA\n", SHOP_OPTIONS)
    assert result.frame["post_mean"].to_list() == pytest.approx(BALANCED_MEANS, abs=1e-3)
    assert "1 with missing values ('sales' from row 7)" in result.stderr


def test_total_row_is_refused_unless_excluded(run_units):
    assert "row 7 has 'Total'" in run_units(BALANCED + "Total,36\n", SHOP_OPTIONS).error_message
    frame = run_units(BALANCED + "Total,36\n", f"{SHOP_OPTIONS} --totals exclude").frame
    assert frame["post_mean"].to_list() == pytest.approx(BALANCED_MEANS, abs=1e-3)


@pytest.mark.parametrize(
    ("table", "options", "expected"),
    [
        ("u,g,y\nrow 0,A,1\nb,A,2\nrow 0,B,3\n", "--within g", "--local-labels.*'row 0'.*row 3"),
        ("u,y\na,1\na,oops\n", "", "'y'.*row 2 has 'oops'"),
        ("u,y,e\na,1,1\na,2,-1\n", "--exposure e", "'e'.*row 2"),
        ("u,y,t\na,1,2020-01\na,2,2020-13\n", "--time t", "'t' must hold dates.*row 2"),
        ("u,y,t\na,1,2020Q1\n", "--time t", "'t'.*write dates as"),
        ("u,y\n", "", "no rows"),
        ("u,y\na,1.5\nb,2\n", "", "noise variance cannot be estimated.*--se"),
        ("u,y\na,1\n", "--adjust Y", "'y' and 'Y' are one column"),
        ("u,y\na,1\n", "--model m.json", "--value does not go with --model"),
    ],
)
def test_invalid_input_is_rejected_with_its_cause(run_units, table, options, expected):
    assert re.search(expected, run_units(table, f"--value y --unit u {options}").error_message)


def test_output_cannot_replace_the_observations(run_units):
    assert "cannot replace" in run_units(BALANCED, f"{SHOP_OPTIONS} -o in.csv").error_message
    assert Path("in.csv").read_text("utf-8") == BALANCED


def test_models_of_the_other_command_are_rejected(run_units, run_cli):
    run_units(BALANCED, f"{SHOP_OPTIONS} --save m.json")
    result = run_cli("shrink in.csv --estimate sales --se 1 --model m.json")
    assert "shrink-units" in result.error_message
    pf.fit(pf.Normal([1.0, 5.0], 1), "normal").save("m.json")
    assert "was not saved by" in run_units(BALANCED, "--model m.json").error_message


@pytest.mark.usefixtures("skip_rendering_of_figures")
def test_report_answers_the_decisions_and_escapes_labels(run_units, pupils):
    pupils = pupils.with_columns(teacher=pl.format("<b>{}", "teacher"))
    result = run_units(pupils, f"{PUPIL_OPTIONS} --fsr 0.1 --add rank --report r.html")
    frame, page = result.frame, Path("r.html").read_text("utf-8")
    above_count = len(frame.filter(pl.col("discovery") == 1, pl.col("effect") > 0))
    assert f"{above_count} can be declared above a typical teacher of the same school" in page
    best_label = frame["teacher"][frame["rank"].arg_min()].replace("<b>", "&lt;b&gt;")
    assert f"teacher {best_label} ranks highest" in page
    assert f"<b>{frame['teacher'][0][3:]}" not in page


def test_total_sums_the_top_units(run_units, pupils):
    result = run_units(BALANCED, f"{SHOP_OPTIONS} --top 2 --total --multiplier 2")
    assert f"Total effect of 2 top rows: {2 * sum(BALANCED_MEANS[1:]):.4g}" in result.stderr
    nested_total = fit_pupils(pupils).posterior().estimate_total()
    stderr = run_units(pupils, f"{PUPIL_OPTIONS} --total").stderr
    assert f"{nested_total.lower:.4g} to {nested_total.upper:.4g}" in stderr
    assert (
        "for priorfit shrink" in run_units(BALANCED, f"{SHOP_OPTIONS} --add bounds").error_message
    )


def test_column_names_in_notes_are_not_translated(run_units, pupils):
    table = pupils.with_columns(pl.lit(1).alias("se"))
    result = run_units(table, "--value y --unit teacher --adjust se --prior normal")
    assert "left out of --adjust, as constant or determined by other columns: 'se'" in result.stderr
