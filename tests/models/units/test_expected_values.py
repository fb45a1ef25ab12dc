"""Unadjusted values, forecasts and displayed rows under nonlinear links."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import special

import priorfit as pf


def simulate_table(likelihood, row_count=3000, unit_count=30):
    """Return a table with a strong covariate, and each unit's mean expected value."""
    rng = np.random.default_rng(0)
    units, x = np.arange(row_count) % unit_count, rng.normal(size=row_count)
    predictors = rng.normal(0, 0.5, unit_count)[units] + x
    means = special.expit(predictors - 2) if likelihood == "binomial" else np.exp(predictors)
    values = {
        "binomial": rng.random(row_count) < means,
        "poisson": rng.poisson(means),
        "gamma": rng.gamma(2, means / 2),
    }
    table = {"y": values[likelihood], "unit": units, "x": x}
    return table, np.bincount(units, means) / np.bincount(units)


def build_panel(values):
    return {
        "y": values.ravel(),
        **dict(zip(["unit", "year"], np.indices(values.shape).reshape(2, -1), strict=True)),
    }


@pytest.mark.parametrize("likelihood", ["binomial", "poisson", "gamma"])
def test_unadjusted_value_is_the_mean_over_the_rows_of_the_unit(likelihood, tmp_path):
    table, expected = simulate_table(likelihood)
    fit = pf.fit_units(table, "y", "unit", adjust="x", likelihood=likelihood)
    means = fit.posterior("unadjusted").mean()
    assert means.mean() == pytest.approx(expected.mean(), rel=0.06)
    assert means.mean() == pytest.approx(fit.predict(table).mean(), rel=0.02)
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    np.testing.assert_allclose(loaded.posterior("unadjusted").mean(), means)


def test_amounts_never_show_effective_counts():
    table, _ = simulate_table("gamma", row_count=610)
    fit = pf.fit_units(table, "y", "unit", likelihood="gamma")
    sizes = np.bincount(table["unit"])
    for posterior in (fit.posterior(), fit.posterior("effect")):
        np.testing.assert_array_equal(pf.plots.shrinkage_table(posterior)["n"], sizes)
        with pytest.raises(pf.InputError, match="no predictive distribution"):
            posterior.take([0, 1]).predictive()
    raw_means = np.bincount(table["unit"], table["y"]) / sizes
    np.testing.assert_allclose(pf.plots.shrinkage_table(fit)["estimate"], raw_means)
    np.testing.assert_array_equal(pf.plots.precision_table(fit)["n"], np.sort(sizes))


def test_forecast_of_overdispersed_panel_counts_has_the_mean_of_the_data():
    rng = np.random.default_rng(1)
    counts = rng.poisson(10 * rng.lognormal(0, 0.5, (200, 1)) * rng.gamma(0.4, 2.5, (200, 5)))
    fit = pf.fit_units(build_panel(counts), "y", "unit", time="year")
    forecasts = fit.predict({"unit": np.arange(200), "year": np.full(200, 5)})
    assert fit.likelihood == "poisson"
    assert forecasts.mean() == pytest.approx(counts.mean(), rel=0.1)


def test_whole_amounts_with_zeros_are_not_counts():
    rng = np.random.default_rng(1)
    table = build_panel(np.round(rng.gamma(2, 1500, (80, 5))) * (rng.random((80, 5)) < 0.3))
    fit = pf.fit_units(table, "y", "unit", time="year")
    forecasts = fit.predict({"unit": np.arange(80), "year": np.full(80, 5)})
    assert forecasts.mean() == pytest.approx(table["y"].mean(), rel=0.1)
    with pytest.raises(pf.InputError, match="far more than counts"):
        pf.fit_units(table, "y", "unit", time="year", likelihood="poisson")


def test_skewed_ratings_are_not_amounts():
    rng = np.random.default_rng(0)
    scores = rng.normal(1.2, 0.5, (100, 1)) + rng.normal(size=(100, 15))
    table = build_panel(np.clip(np.round(scores), 1, 5))
    assert pf.fit_units(table, "y", "unit").likelihood == "normal"


def test_binary_singletons_are_rejected():
    with pytest.raises(pf.InputError, match="no 'unit' has two rows"):
        pf.fit_units({"y": [0, 1, 1, 0], "unit": list("abcd")}, "y", "unit")


@pytest.mark.parametrize(
    "convert", [list, pl.Series, lambda dates: pd.Series(pd.to_datetime(dates))]
)
def test_dates_in_adjust_are_days(convert):
    table, _ = simulate_table("gamma", row_count=90)
    days = np.arange(90) % 7
    dates = [datetime.date(1970, 1, 1 + day) for day in days.tolist()]
    expected, fit = (
        pf.fit_units({**table, "x": x}, "y", "unit", adjust="x", family="normal")
        for x in (days, convert(dates))
    )
    np.testing.assert_allclose(fit.coefficients()["estimate"], expected.coefficients()["estimate"])


@pytest.mark.parametrize(
    "convert", [list, pl.Series, lambda words: pd.Series(words, dtype="category")]
)
def test_yes_and_no_are_binary_values(convert):
    table, _ = simulate_table("binomial", row_count=90)
    words = np.where(table["y"], "Y", "N").tolist()
    expected, fit = (
        pf.fit_units({**table, "y": y}, "y", "unit", family="normal")
        for y in (table["y"], convert(words))
    )
    np.testing.assert_allclose(fit.posterior().mean(), expected.posterior().mean())
    with pytest.raises(pf.InputError, match="row 89 has 'maybe'"):
        pf.fit_units({**table, "y": convert([*words[:-1], "maybe"])}, "y", "unit")
