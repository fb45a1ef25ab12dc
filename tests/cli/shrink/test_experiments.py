"""--total, --best-in, --plan and --add bounds, compared with the library and closed forms."""

import re
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from reports.pages import read_headlines, read_table
from scipy import stats

import priorfit as pf
from priorfit.cli.shrink import analysis

pytestmark = pytest.mark.usefixtures("skip_rendering_of_figures")

NORMAL = "--estimate x --se se --prior normal"


def assert_total(summary, expected, factor=1):
    match = re.search(r"effect of .*: (\S+?)%? \(95% interval (\S+?)%? to (\S+?)%?\)", summary)
    values = factor * np.array([expected.mean, expected.lower, expected.upper])
    assert_allclose(list(map(float, match.groups())), values, rtol=2e-3)


def build_data(estimates):
    return pf.Normal(estimates["x"], estimates["se"])


@pytest.mark.parametrize("partition_rows", [1000, 150])
def test_total_sums_rows_that_pass_every_decision(
    run_shrink, estimates, monkeypatch, partition_rows
):
    monkeypatch.setattr(analysis, "PARTITION_ROWS", partition_rows)
    table = {**estimates, "value": np.linspace(1, 3, 200)}
    result = run_shrink(table, f"{NORMAL} --threshold 0 --fsr 0.01 --total --multiplier value")
    posterior = pf.fit(build_data(estimates), "normal").posterior()
    is_selected = posterior.decide(0) & posterior.discoveries(fsr=0.01)
    assert f"of {is_selected.sum()} shipped and discovered rows" in result.stderr
    assert_total(result.stderr, posterior.estimate_total(is_selected, multipliers=table["value"]))


def test_selected_rows_are_compounded_under_a_saved_model(run_shrink, estimates):
    run_shrink(estimates, f"{NORMAL} --save model.json")
    options = "--total --selected g=low --top 3 --compound --multiplier 0.01 --report page.html"
    result = run_shrink(estimates, f"--estimate x --se se --model model.json {options}")
    posterior = pf.load("model.json").posterior(build_data(estimates))
    expected = posterior.estimate_total(estimates["g"] == "low", multipliers=0.01, compound=True)
    assert_total(result.stderr, expected, 100)
    assert "The compounded effect of the" in read_headlines(Path("page.html").read_text("utf-8"))


def test_groups_have_a_total_choices_and_plans(run_shrink, estimates):
    table = {**estimates, "t": np.arange(200) // 10}
    options = "--by g --workers 1 --best-in t --total --plan --report page.html"
    result = run_shrink(table, f"{NORMAL} {options}")
    posterior = pf.fit_groups(build_data(estimates), estimates["g"], "normal").posterior()
    best = posterior.select_best(np.char.add(estimates["g"], table["t"].astype(str)))
    assert_allclose(result.frame["prob_best"], best.probability, atol=1e-3)
    assert_total(result.stderr, posterior.estimate_total(best.is_chosen))
    headlines = read_headlines(Path("page.html").read_text("utf-8"))
    assert "Group low: A variant is chosen" in headlines
    assert "A new test in group high" in headlines
    assert "The choice in each test of group low" in Path("page.html").read_text("utf-8")
    assert "one new experiment in 'low'" in result.stderr


def test_total_of_ratios_with_multipliers_is_not_exponentiated(run_shrink, estimates):
    table = {"ratio": np.exp(estimates["x"] / 10), "se": estimates["se"] / 10}
    options = "--ratio ratio --log-se se --prior normal --total"
    assert "product of ratios" in run_shrink(table, options).stderr
    result = run_shrink(table, f"{options} --multiplier 2 --report page.html")
    assert "product of ratios" not in result.stderr
    page = Path("page.html").read_text("utf-8")
    assert "each row is multiplied by" in page
    assert "curse" not in page


@pytest.mark.parametrize(("threshold", "has_warning"), [(0.01, True), (0.98, False)])
def test_lift_given_as_ratio_threshold_gets_warning(run_shrink, estimates, threshold, has_warning):
    table = {"ratio": np.exp(estimates["x"] / 10), "se": estimates["se"] / 10}
    result = run_shrink(table, f"--ratio ratio --log-se se --prior normal --threshold {threshold}")
    assert ("for a lift of 1%, give --threshold 1.01" in result.stderr) == has_warning


def test_report_shows_bounds_and_agrees_with_summary_on_shipping(run_shrink, estimates):
    table = {**estimates, "t": np.arange(200) // 10}
    result = run_shrink(
        table, f"{NORMAL} --best-in t --threshold 0 --add bounds --report page.html"
    )
    page, frame = Path("page.html").read_text("utf-8"), result.frame
    ship_count = (frame["chosen"] * frame["ship"]).sum()
    assert f"chosen and ship are both 1 in {ship_count} rows" in result.stderr
    assert f"Ship {ship_count} of 200 rows" in read_headlines(page)
    bounds = read_table(page)["Bounds on the estimate"][0].split(" to ")
    expected = frame["mean_lower", "mean_upper"].row(frame["post_mean"].arg_max())
    assert_allclose(list(map(float, bounds)), expected, atol=0.05)


def test_best_of_two_rows_matches_closed_form(run_shrink, estimates):
    labels = [f"test {index // 2}" for index in range(198)] + [None, None]
    frame = run_shrink({**estimates, "t": labels}, f"{NORMAL} --best-in t").frame
    means, sds = (frame[name].to_numpy().reshape(-1, 2) for name in ("post_mean", "post_sd"))
    expected = stats.norm.cdf((means[:, 0] - means[:, 1]) / np.hypot(*sds.T))
    assert_allclose(frame["prob_best"][:198:2], expected[:99], atol=5e-3)
    assert frame["chosen"].sum() == 99
    assert frame["chosen"].null_count() == 2


def test_total_of_ratios_is_a_product(run_shrink, estimates):
    table = {"r": np.exp(estimates["x"] / 10), "se": estimates["se"] / 10}
    result = run_shrink(table, "--ratio r --log-se se --prior normal --top 2 --total")
    product = result.frame.filter(top=1)["post_ratio"].product()
    assert f"as a product of ratios: {product:.4g}" in result.stderr


def test_plan_matches_the_library(run_shrink, estimates):
    options = "--plan --plan-sizes 50,4000 --reference-size 100 --threshold 1"
    plan = pf.fit(build_data(estimates), "normal").plan_experiment(
        [50, 4000], reference_size=100, threshold=1
    )
    assert str(plan) in run_shrink(estimates, f"{NORMAL} {options}").stderr


def test_bounds_match_the_library(run_shrink):
    rng = np.random.default_rng(0)
    successes = rng.binomial(5, rng.beta(2, 2, 400))
    options = (
        "--successes k --trials 5 --prior beta --add bounds --threshold 0.5 --report page.html"
    )
    result = run_shrink({"k": successes}, options)
    data = pf.Binomial(successes, 5)
    lower, _ = pf.compute_confidence_bounds(data, "mean")
    _, upper = pf.compute_confidence_bounds(data, "sf", threshold=0.5)
    assert_allclose(result.frame["mean_lower"], lower, atol=1e-5)
    assert_allclose(result.frame["p_above_upper"], upper, atol=1e-5)
    for text in (result.stderr, Path("page.html").read_text("utf-8")):
        assert f"above 0.5 in {np.sum(lower > 0.5)} rows" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{NORMAL} --compound", "--compound needs --total"),
        (f"{NORMAL} --total --compound", "--multiplier 0.01"),
        (f"{NORMAL} --total --selected g", "must be 1 or 0, but row 1"),
        (f"{NORMAL} --total --selected g=middle", "matches no row"),
        (f"{NORMAL} --total --multiplier gap", "must be a finite number, but row 200 is empty"),
        (f"{NORMAL} --plan --plan-sizes 100", "--sample-size or --reference-size"),
        (f"{NORMAL} --plan --plan-sizes 1,050", "thousands separators"),
        (f"{NORMAL} --add bounds --by g --pool", "one prior"),
        (f"{NORMAL} --df 4 --add bounds", "needs normal, Poisson or binomial"),
        ("--count x --plan", "--plan needs --threshold"),
        ("--ratio x --log-se se --total --compound", "omit --compound"),
        ("--estimate x gap --se 1 --best-in g", "--best-in is not available"),
        ("--estimate x gap --se 1 --total", "--total is not available"),
    ],
)
def test_invalid_requests_are_refused(run_shrink, estimates, options, message):
    table = {**estimates, "gap": [1.0] * 199 + [None]}
    assert message in run_shrink(table, options).error_message


def test_total_row_needs_no_indicator_or_multiplier(run_shrink):
    table = b"name,k,live,value\na,3,1,2\nb,9,1,2\nc,20,0,2\nd,5,0,2\nTotal,37,2,\n"
    result = run_shrink(table, "--count k --prior gamma --total --selected live --multiplier value")
    assert f"2 selected rows: {2 * result.frame['post_mean'][:2].sum():.4g}" in result.stderr
