"""Splines in the prior's location and null proportion, on simulated data."""

import json

import numpy as np
import pytest
from scipy import special

import priorfit as pf
from priorfit.errors import InputError


@pytest.fixture(scope="module")
def curved_fit():
    rng = np.random.default_rng(1)
    age = rng.uniform(-2, 2, 600)
    return pf.fit(pf.Normal(rng.normal(age**2, 1), se=0.7), covariates={"age": age})


def test_spline_recovers_a_u_shape_and_is_reported(curved_fit):
    ages = np.array([-1.8, -1, 0, 1, 1.8])
    means = [curved_fit.prior_at({"age": age}).mean() for age in ages]
    np.testing.assert_allclose(means, ages**2, atol=0.35)
    assert "a spline in age" in str(curved_fit)
    assert curved_fit.coefficients()["term"].str.contains("age spline at").sum() > 20


def test_far_extrapolation_leaves_the_estimate_unshrunk(curved_fit):
    posterior = curved_fit.posterior(pf.Normal([30.0, 30], se=1), covariates={"age": [-6, 1e9]})
    np.testing.assert_allclose(posterior.mean(), 30, atol=0.5)


def test_saved_spline_gives_the_same_posterior_and_is_validated(curved_fit, tmp_path):
    path, data = tmp_path / "model.json", pf.Normal([1.0, 2, 3], se=1)
    curved_fit.save(path)
    posteriors = [
        fit.posterior(data, covariates={"age": [0.3, np.nan, 3]})
        for fit in (curved_fit, pf.load(path))
    ]
    np.testing.assert_allclose(*(posterior.interval() for posterior in posteriors))
    document = json.loads(path.read_text())
    document["fit"]["dependence"]["location"]["features"][-1]["knots"].reverse()
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="increasing knots"):
        pf.load(path)


@pytest.mark.parametrize("slope", [0, 1])
def test_linear_or_all_null_data_get_no_spline(slope):
    rng = np.random.default_rng(2)
    age = rng.normal(size=500)
    fit = pf.fit(pf.Normal(rng.normal(slope * age), se=1), covariates={"age": age})
    assert "spline" not in str(fit)


def test_null_proportion_follows_a_covariate(tmp_path):
    rng = np.random.default_rng(3)
    score = rng.normal(size=1500)
    is_null = rng.random(1500) < special.expit(1 - 2.5 * score)
    theta = rng.choice([-4, 4], 1500) * ~is_null
    pf.fit(pf.Normal(rng.normal(theta), se=1), covariates={"score": score}).save(tmp_path / "m")
    fit = pf.load(tmp_path / "m")
    assert "null proportion" in fit.coefficients()["part"]
    low, high = (fit.prior_at({"score": value}) for value in (-1.5, 1.5))
    assert low.cdf(0.5) - low.cdf(-0.5) > 0.9
    assert high.cdf(0.5) - high.cdf(-0.5) < 0.25
    assert np.isfinite(fit.posterior(pf.Normal([1.0], se=1), covariates={"score": [50]}).lfsr())


def test_coefficient_table_gives_the_whole_curve(curved_fit):
    rows = curved_fit.coefficients().filter(part="location").rows()
    (_, _, intercept, _), *knot_rows = rows
    assert all(term.startswith("age spline at ") for _, term, _, _ in knot_rows)
    for _, term, value, se in knot_rows[1:-1]:
        expected = curved_fit.prior_at({"age": float(term.split()[-1])}).mean()
        assert intercept + value == pytest.approx(expected, abs=1e-3)
        assert se < 0.3


def test_spline_is_selected_on_a_subsample(monkeypatch):
    monkeypatch.setattr("priorfit.covariates.estimation._INITIAL_ROW_COUNT", 400)
    rng = np.random.default_rng(4)
    hour = rng.uniform(0, 6, 2000)
    counts = rng.poisson(np.exp(1 + np.sin(2 * hour)) * rng.gamma(8, 1 / 8, 2000))
    fit, hours = pf.fit(pf.Poisson(counts), covariates={"hour": hour}), np.array([0.8, 2.4, 3.9])
    means = [fit.prior_at({"hour": value}).mean() for value in hours]
    np.testing.assert_allclose(means, np.exp(1 + np.sin(2 * hours)), rtol=0.2)


def test_curve_in_the_scale_is_not_fitted_as_a_null_proportion():
    rng = np.random.default_rng(1)
    age = rng.normal(size=1000)
    theta = rng.normal(0, np.exp(np.cos(2.5 * age)))
    fit = pf.fit(pf.Normal(rng.normal(theta), se=1), covariates={"age": age})
    lower, upper = fit.posterior().interval(0.9)
    assert not fit.dependence.null_logit.terms
    assert np.mean((lower <= theta) & (theta <= upper)) > 0.87


def test_null_rows_do_not_attenuate_a_curve_in_the_location():
    rng = np.random.default_rng(202)
    age = rng.uniform(size=1500)
    theta = (rng.random(1500) < 0.3) * (4 * np.sin(6 * age) + 0.5 * rng.normal(size=1500))
    model = pf.fit(pf.Normal(rng.normal(theta), se=1), covariates={"age": age}).dependence
    assert model.null_proportion == pytest.approx(0.7, abs=0.05)
    assert np.ptp(model.location.compute_spline("age")[1]) == pytest.approx(8, abs=1)


def test_curve_in_the_null_proportion_is_not_fitted_as_a_location():
    rng = np.random.default_rng(300)
    age = rng.normal(size=1500)
    theta = rng.normal(2.5, 1, 1500) * (rng.random(1500) >= special.expit(3 - 2 * age**2))
    model = pf.fit(pf.Normal(rng.normal(theta), se=1), covariates={"age": age}).dependence
    assert model.null_logit.spline_indices and not model.location.spline_indices
