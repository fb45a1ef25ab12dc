"""The classical model against dense conditioning and published results."""

import numpy as np
import polars as pl
import pytest
from models.units.gaussian_reference import predict_targets, solve_model
from models.units.unit_tables import NESTED, select_rows, simulate_table
from numpy.testing import assert_allclose

import priorfit as pf


def build_design(table):
    kinds = table["kind"]
    return np.column_stack([np.ones(len(kinds)), table["x"], kinds == "b", kinds == "c"])


@pytest.fixture(scope="module", params=[None, "year"])
def case(request):
    table = simulate_table(1)
    table["y"] += 1.5 * table["district"]
    fit = pf.fit_units(
        table, "y", "unit", **NESTED, time=request.param, weights="weight", family="normal"
    )
    variances = dict(fit.variance_components().select("component", "variance").rows())
    assert min(variances.values()) > 0.01
    return table, fit, variances


def test_variance_components_maximise_dense_restricted_likelihood(case):
    table, fit, variances = case
    design = build_design(table)
    minimum = solve_model(table, design, variances, fit.persistence)[3]
    # With time, weak penalties on the persistence and on the noise displace the maximum.
    factors = (0.99, 1.01) if fit.persistence is None else (0.6, 1.5)
    for name, variance in variances.items():
        for factor in factors:
            changed = {**variances, name: variance * factor}
            assert solve_model(table, design, changed, fit.persistence)[3] > minimum


def test_coefficients_match_generalised_least_squares(case):
    table, fit, variances = case
    _, expected, covariance, _ = solve_model(table, build_design(table), variances, fit.persistence)
    coefficients = fit.coefficients()
    assert coefficients["term"].to_list() == ["intercept", "x", "kind[b]", "kind[c]"]
    assert_allclose(coefficients["estimate"], expected, rtol=1e-8)
    assert_allclose(coefficients["se"], np.sqrt(np.diag(covariance)), rtol=1e-8)


@pytest.mark.parametrize("estimand", ["adjusted", "unadjusted"])
def test_posterior_matches_dense_conditioning(case, estimand):
    table, fit, variances = case
    design, keys = build_design(table), [name for name in ("unit", "year") if name in variances]
    _, first_rows, cells = np.unique(
        [table[key] for key in keys], axis=1, return_index=True, return_inverse=True
    )
    weights = np.equal.outer(np.arange(len(first_rows)), cells.ravel()) * table["weight"]
    if estimand == "adjusted":
        weights = np.ones_like(weights)
    target_design = weights @ design / weights.sum(axis=1, keepdims=True)
    means, covariance = predict_targets(
        table, design, select_rows(table, first_rows), target_design, variances, fit.persistence
    )
    posterior = fit.posterior(estimand)
    assert_allclose(posterior.mean(), means, atol=1e-8)
    assert_allclose(posterior.sd(), np.sqrt(np.diag(covariance)), rtol=1e-7)
    is_selected = table["district"][first_rows] == 0
    total = posterior.estimate_total(is_selected)
    assert total.mean == pytest.approx(means[is_selected].sum())
    assert 0.9 < total.sd / np.sqrt(is_selected @ covariance @ is_selected) < 1.4


def test_predictions_match_dense_conditioning_for_unseen_levels_and_periods(case):
    table, fit, variances = case
    new = select_rows(table, np.arange(40))
    new["year"] = np.resize([1998, 2001, 2003, 2005, 2009], 40)
    for name, start in (("unit", 25), ("school", 30), ("district", 35)):
        new[name][start:] += 100
    expected, _ = predict_targets(
        table, build_design(table), new, build_design(new), variances, fit.persistence
    )
    assert_allclose(fit.predict(new), expected, atol=1e-8)


def test_parent_effects_match_dense_conditioning(case):
    table, fit, variances = case
    schools, design = np.arange(12), build_design(table)
    targets = {"unit": -1 - schools, "school": schools, "district": schools // 3, "year": schools}
    means, covariance = predict_targets(
        table, design, targets, np.tile(design.mean(axis=0), (12, 1)), variances, fit.persistence
    )
    parents = fit.parent_effects("school")
    assert_allclose(parents["post_mean"], means, atol=1e-8)
    new_unit_variance = variances["unit"] + variances.get("year", 0)
    assert_allclose(parents["post_sd"] ** 2 + new_unit_variance, np.diag(covariance), rtol=1e-7)


def test_fay_herriot_estimates_match_sae(shared_data):
    table = pl.read_csv(shared_data("milk.csv")).cast({"MajorArea": pl.String})
    expected = pl.read_csv(shared_data("milk_sae.csv"))
    fit = pf.fit_units(table, "yi", "SmallArea", adjust="MajorArea", se="SD", family="normal")
    assert fit.variance_components()["variance"][0] == pytest.approx(0.01855022, rel=1e-3)
    assert_allclose(fit.posterior("unadjusted").mean(), expected["eblup"], atol=1e-4)
    assert_allclose(fit.predict(table), expected["eblup"], atol=1e-4)
    # The published error also has a term for the estimated variance, which only intervals include.
    assert_allclose(fit.posterior("unadjusted").sd() ** 2, expected["mse"], rtol=0.12)


def test_premiums_match_buhlmann_straub(shared_data):
    wide = pl.read_csv(shared_data("hachemeister.csv")).to_numpy()
    table = {"state": wide[:, 0].repeat(12), "y": wide[:, 1:13].ravel(), "w": wide[:, 13:].ravel()}
    posterior = pf.fit_units(table, "y", "state", weights="w", family="normal").posterior()
    # The published premiums use a moment estimate of the variance between states, not REML.
    assert_allclose(posterior.mean(), [2055.165, 1523.706, 1793.444, 1442.967, 1603.285], rtol=0.02)
