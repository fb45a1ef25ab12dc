"""Totals, best variants and arms in a report."""

import numpy as np
import polars as pl
import pytest
from reports.pages import find_texts, read_headlines, read_methods, read_table
from reports.simulations import simulate_scenario
from scipy import stats

import priorfit as pf
from priorfit.reports import result_figures
from priorfit.reports.layout import RenderedFigure

pytestmark = pytest.mark.usefixtures("skip_rendering_of_figures")


@pytest.fixture
def render_report(tmp_path):
    def write_and_read(fit, **options):
        pf.report(fit, tmp_path / "report.html", **options)
        return (tmp_path / "report.html").read_text("utf-8")

    return write_and_read


@pytest.fixture(scope="module")
def fit():
    return pf.fit(simulate_scenario("normal", 60), "normal")


def read_estimate_and_interval(page_html):
    [text] = find_texts(read_headlines(page_html), r" is (\S+ \(\d+% interval: .*?)\)")
    mean, _, _, lower, _, upper = text.replace(",", "").replace("%", "").split()
    return [float(mean), float(lower), float(upper)]


def test_total_of_shipped_rows_follows_the_decision(fit, render_report):
    posterior = fit.posterior()
    total = posterior.estimate_total(posterior.decide(1), 0.9)
    text = render_report(fit, threshold=1, total=True, level=0.9)
    assert f"of the {total.row_count} shipped rows" in read_headlines(text)
    expected = [total.mean, total.lower, total.upper]
    np.testing.assert_allclose(read_estimate_and_interval(text), expected, rtol=0.005)
    assert "(Efron, 2011)" in read_methods(text)
    assert "No row is shipped" in read_headlines(render_report(fit, threshold=99, total=True))


def test_compounded_total_is_a_percentage(fit, render_report):
    total = fit.posterior().estimate_total(fit.data.x > 2, multipliers=0.01, compound=True)
    expected = 100 * np.array([total.mean, total.lower, total.upper])
    actual = read_estimate_and_interval(render_report(fit, total=total))
    np.testing.assert_allclose(actual, expected, rtol=0.005)


def test_best_row_of_each_test_is_tabulated(fit, render_report):
    tests = [f"<b>{index // 6}" for index in range(60)]
    best = fit.posterior().select_best(tests)
    text = render_report(fit, best=best)
    table = read_table(text, 0)
    expected = {label: f"Row {index + 1}" for label, index in best.chosen.items()}
    assert dict(zip(table["Test"], table["Choice"], strict=True)) == expected
    improbable_count = np.sum(best.probability[best.is_chosen] < 0.5)
    assert f"In {improbable_count} tests, the choice has a chance under 50%" in text


def test_arms_report_chooses_control_and_shows_ratios(render_report):
    # The variant doubles the rate in tests 0 to 5, and halves it in the other four.
    clicks = np.column_stack([np.full(10, 4000), np.repeat([8000, 2000], [6, 4])]).ravel()
    arms = pf.fit_arms(pf.Binomial(clicks, 100_000), np.arange(20) // 2, "first", family="normal")
    text = render_report(arms, total=True, plan=arms.lift_fit.plan_experiment([1000], sd=6))
    assert "gains of the plan are logarithms of ratios" in text
    assert "chosen in 6 of 10 tests, and the control in 4" in read_headlines(text)
    assert read_estimate_and_interval(text)[0] == pytest.approx(2**0.6, abs=0.01)
    choices = read_table(text, 0)
    assert choices["Choice"][-1] == "Row 19 (control)"
    np.testing.assert_allclose(np.array(choices["Estimate"], float), [2] * 6 + [1] * 4, atol=0.01)
    assert read_table(text)["Note"].count("Control") == 10
    assert "10 lifts in 10 tests" in read_methods(text)


def test_plan_names_smallest_design_with_most_of_the_gain(fit, render_report):
    # For effects of -1 or 1, the gain is Phi(1 / se) - 1/2, and the power is Phi(1 / se - 1.96).
    plan = fit.plan_experiment([900, 100, 400], sd=10, prior=pf.priors.Discrete([-1, 1]))
    text = render_report(fit, plan=plan)
    assert "sample size of 400 has an expected gain of 0.477, and a power of 51.6%" in text
    table = read_table(text, 0)
    assert table["Sample size"] == ["100", "400", "900"]
    assert table["Power"] == ["16.9%", "51.6%", "85.1%"]
    assert "(Gelman and Carlin, 2014)" in read_methods(text)


def test_only_the_chosen_row_of_a_test_ships(fit, render_report):
    posterior = fit.posterior()
    best, is_above = posterior.select_best(np.arange(60) // 6), posterior.decide(0)
    ship_count = np.sum(best.is_chosen & is_above)
    text = render_report(fit, best=best, threshold=0)
    assert f"Ship {ship_count} of 60 rows" in read_headlines(text)
    assert f"excludes {is_above.sum() - ship_count} rows above" in read_headlines(text)
    assert read_table(text)["Decision"].count("Ship") == ship_count


def test_plot_labels_of_arms_include_the_test(render_report, monkeypatch):
    plotted_labels = []

    def record_labels(draw_plot, *_):
        if draw_plot.func is result_figures._draw_estimates:
            plotted_labels.extend(draw_plot.args[0]["label"])
        return RenderedFigure("", "", "", 1, 1)

    monkeypatch.setattr(result_figures, "render_figure", record_labels)
    data = pf.Binomial([400, 800, 400, 200], 10_000)
    arms = pf.fit_arms(data, ["T1", "T1", "T2", "T2"], "first", family="normal")
    render_report(arms, labels=["A", "B", "A", "B"])
    assert plotted_labels == ["B in T1", "B in T2"]


def test_plan_for_pure_noise_states_that_gains_may_be_zero(render_report):
    noise_fit = pf.fit(pf.Normal(1.05 * stats.norm.ppf(np.arange(0.5, 60) / 60), 1), "normal")
    text = render_report(noise_fit, plan=noise_fit.plan_experiment())
    assert "every gain may be 0" in read_headlines(text)


def test_invalid_experiment_arguments_are_named(fit, render_report):
    for options, message in [
        ({"total": True}, "needs threshold or best"),
        ({"total": 1.5}, "total must be"),
        ({"plan": fit.plan_extension()}, "plan must be a result of plan_experiment"),
        ({"best": [0, 1]}, "best must be a result"),
        ({"best": fit.posterior().take([0, 1]).select_best()}, "60 rows, but it has 2"),
    ]:
        with pytest.raises(pf.InputError, match=message):
            render_report(fit, **options)


def test_unit_report_describes_true_values_on_the_scale_of_the_observations(render_report):
    rng, unit = np.random.default_rng(0), np.arange(400) // 10
    table = pl.DataFrame({"score": rng.normal(rng.normal(50, 2, 40)[unit]), "teacher": unit})
    units = pf.fit_units(table, value="score", unit="teacher", family="normal")
    [median] = find_texts(render_report(units), "Median true value</dt>(.*?)</dd>")
    assert float(median) == pytest.approx(table["score"].mean(), abs=0.2)
    with pytest.raises(pf.InputError, match="labels cannot be passed"):
        render_report(units, labels=range(40))
