"""--test, compared with the library and with held-out impressions."""

import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from reports.pages import read_headlines, read_methods

import priorfit as pf

pytestmark = pytest.mark.usefixtures("skip_rendering_of_figures")

COUNTS = "--successes k --trials n --test t"
MEANS = "--estimate x --se se --test t"


@pytest.fixture
def arms():
    rng = np.random.default_rng(0)
    effects = rng.normal(0, 0.15, 90)
    return {
        "t": [f"T{index // 3}" for index in range(90)],
        "arm": ["B", "A", "C"] * 30,
        "k": rng.binomial(4000, 0.05 * np.exp(effects)),
        "n": [4000] * 90,
        "x": rng.normal(1 + effects, 0.1),
        "se": [0.1] * 90,
    }


def test_counts_match_the_library_and_a_saved_model(run_shrink, arms):
    options = f"{COUNTS} --control arm=A --threshold 1.05 --fsr 0.2"
    result = run_shrink(arms, f"{options} --prior normal --save model.json")
    is_control = np.array(arms["arm"]) == "A"
    data = pf.Binomial(arms["k"], arms["n"])
    posterior = pf.fit_arms(data, arms["t"], is_control, family="normal").posterior()
    frame = result.frame
    assert_allclose(frame["post_ratio"], np.exp(posterior.mean()), rtol=1e-5)
    assert_allclose(frame["prob_best"], posterior.select_best().probability, atol=1e-5)
    assert frame["ship"].to_list() == posterior.decide(np.log(1.05)).tolist()
    assert_allclose(
        run_shrink(arms, f"{options} --model model.json").frame["post_sd"], frame["post_sd"]
    )
    assert "with --control" in run_shrink(arms, f"{COUNTS} --model model.json").error_message


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ("", {}),
        ("--control first", {"control": "first"}),
        ("--control-se 0.07", {"control_se": 0.07}),
    ],
)
def test_each_baseline_matches_the_library(run_shrink, arms, options, arguments):
    arms["x"] -= "control_se" in arguments
    result = run_shrink(arms, f"{MEANS} --prior normal --total {options}")
    data = pf.Normal(arms["x"], arms["se"])
    posterior = pf.fit_arms(data, arms["t"], family="normal", **arguments).posterior()
    assert_allclose(result.frame["post_mean"], posterior.mean(), atol=1e-5)
    total = posterior.estimate_total(posterior.select_best().is_chosen)
    assert f"{total.mean:.4g} (95% interval {total.lower:.4g} to" in result.stderr


def test_rows_without_a_result_are_counted(run_shrink, arms):
    arms["t"][2], arms["n"][3] = None, None
    result = run_shrink(arms, f"{COUNTS} --control first --prior normal")
    assert result.frame["post_mean"].is_null().arg_true().to_list() == [2, 3, 4, 5]
    assert "3 rows with a missing value, or whose control has one" in result.stderr
    assert "1 row with no test label" in result.stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{COUNTS} --control arm", "--control COL=VALUE"),
        (f"{COUNTS} --control t=T0", "marks 3 in the test 'T0'"),
        (f"{COUNTS} --by arm", "--by does not go with --test"),
        (f"{COUNTS} --add rank", "--add rank does not go with --test"),
        (f"{COUNTS} --plan", "--test needs --control"),
        (f"{COUNTS} --threshold 0", "a ratio above 0"),
        (f"{COUNTS} --control-se 1", "for counts, give --control"),
        (f"{MEANS} --null 0 --control-se 0.2", "which fails in row 1"),
        (f"{MEANS} --df 5", "--test needs"),
        ("--estimate x --se se --test x --control first", "no test in column 'x'"),
        ("--estimate x --se se --control first", "--control needs --test"),
    ],
)
def test_invalid_arms_are_refused(run_shrink, arms, options, message):
    assert message in run_shrink(arms, options).error_message


def test_tutorial_steps_predict_held_out_upworthy_clicks(run_shrink, shared_data):
    table = pl.read_csv(shared_data("upworthy_arms.csv.gz"))
    table = table.filter(pl.col("test").rank("dense") % 10 == 0)
    clicks, impressions = table["clicks"].to_numpy(), table["impressions"].to_numpy()
    trials = impressions // 2
    successes = np.random.default_rng(0).hypergeometric(clicks, impressions - clicks, trials)
    options = "--control first --threshold 1.01 --total --plan --report page.html"
    result = run_shrink({"t": table["test"], "k": successes, "n": trials}, f"{COUNTS} {options}")

    rates = (clicks - successes + 0.5) / (impressions - trials)
    frame = result.frame.with_columns(rate=np.log(rates), variance=1 / (clicks - successes + 0.5))
    shipped = frame.with_columns(
        pl.col("rate") - pl.col("rate").first().over("t"),
        pl.col("variance") + pl.col("variance").first().over("t"),
    ).filter(chosen=1, ship=1)
    match = re.search(
        r"log scale: (\S+) \(95% interval (\S+) .*\n(?:.*\n)?.* give (\S+)", result.stderr
    )
    mean, lower, naive = map(float, match.groups())
    tolerance = np.hypot(mean - lower, 1.96 * shipped["variance"].sum() ** 0.5)
    assert abs(mean - shipped["rate"].sum()) < tolerance < naive - shipped["rate"].sum()
    page = Path("page.html").read_text("utf-8")
    for text in ("A variant is chosen in", "chosen and shipped rows", "A new test with"):
        assert text in read_headlines(page)
    assert "Gaussian copula" in read_methods(page)
