"""Fits whose standard errors are corrected, through each interface."""

import json
import pickle
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from calibration.pipelines import PIPELINES
from numpy.testing import assert_allclose, assert_array_equal

import priorfit as pf

# One pipeline for each combination of variance function, moderation and real dependence.
PIPELINE_NAMES = [
    "odds_ratios",
    "proportions_follow_given_size",
    "small_sample_means",
    "welch_tests",
    "mixed_metrics_null",
    "unequal_arms_null",
]


@cache
def fit_pipeline(name):
    fit = pf.fit(PIPELINES[name](np.random.default_rng(0)).data)
    assert fit.error_model is not None
    return fit


def rebuild_data(data, transform):
    return type(data)(**{name: transform(name, column) for name, column in data.columns.items()})


@pytest.mark.parametrize("name", PIPELINE_NAMES)
def test_saved_and_pickled_models_give_the_same_results(tmp_path, name):
    fit = fit_pipeline(name)
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    assert loaded.to_json() == fit.to_json()
    for model in (loaded, pickle.loads(pickle.dumps(fit))):
        np.testing.assert_equal(model.posterior(fit.data).columns(), fit.posterior().columns())


@pytest.mark.parametrize("name", PIPELINE_NAMES)
def test_row_order_and_units_do_not_change_the_means(name):
    fit = fit_pipeline(name)
    data, mean = fit.data, fit.posterior().mean()
    order = np.random.default_rng(1).permutation(len(data))
    shuffled = pf.fit(data.take(order)).posterior().mean()
    assert np.abs((shuffled - mean[order]) / data.se[order]).max() < 1e-6
    scaled = rebuild_data(data, lambda key, column: column * 1e8 if key in ("x", "se") else column)
    assert np.abs((pf.fit(scaled).posterior().mean() / 1e8 - mean) / data.se).max() < 0.01


@pytest.mark.parametrize("name", PIPELINE_NAMES)
def test_correction_preserves_special_rows(name):
    fit = fit_pipeline(name)
    frame = pd.DataFrame(fit.data.take(slice(6)).columns, index=list("abcdef"))
    frame.loc[["a", "b"], "se"], frame.loc["c", "x"] = [0, np.inf], np.nan
    result = fit.posterior(type(fit.data)(**frame)).to_frame()
    assert result.post_mean["a"] == frame.x["a"]
    assert result.post_sd["a"] == 0 < result.post_sd["b"]
    assert np.isnan(result.post_mean["c"])
    assert_allclose(result.post_mean[3:], fit.posterior().mean()[3:6], rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", PIPELINE_NAMES)
def test_outlying_new_row_is_not_shrunk(name):
    fit = fit_pipeline(name)
    outliers = rebuild_data(
        fit.data.take(slice(2)), lambda key, column: np.array([-1e6, 1e6]) if key == "x" else column
    )
    assert_allclose(fit.posterior(outliers).mean(), outliers.x, rtol=1e-3)


@pytest.mark.parametrize("name", PIPELINE_NAMES)
def test_corrected_posterior_supports_plots_and_decisions(name):
    fit = fit_pipeline(name)
    posterior = fit.posterior().take(slice(20))
    table = pf.plots.shrinkage_table(posterior)
    assert_array_equal(table["estimate"], fit.data.x[:20])
    assert_array_equal(table["se"], fit.data.se[:20])
    assert posterior.ranks().sum() == pytest.approx(210, rel=1e-3)
    assert_allclose(posterior.predictive(se=0.01).mean(), posterior.mean(), atol=1e-6)


def test_dask_data_give_the_same_means():
    da = pytest.importorskip("dask.array")
    fit = fit_pipeline("proportions_follow_given_size")
    dask_data = rebuild_data(fit.data, lambda _, column: da.from_array(column, chunks=250))
    assert_allclose(
        pf.fit(dask_data).posterior().mean().compute(), fit.posterior().mean(), rtol=1e-6
    )


def test_covariates_are_fitted_to_corrected_rows():
    replicate = PIPELINES["revenue_lifts_null"](np.random.default_rng(0))
    covariates = {"page": np.arange(len(replicate.theta)) % 3}
    posterior = pf.fit(replicate.data, covariates=covariates).posterior()
    assert not posterior.discoveries().any()
    assert np.mean(posterior.mean() ** 2) < 0.05 * np.mean(replicate.data.x**2)


def test_named_family_and_correct_errors_false_leave_se_unchanged():
    data = fit_pipeline("welch_tests").data
    for family in ("normal", pf.families.Auto(correct_errors=False)):
        fit = pf.fit(data, family)
        assert fit.error_model is None
        assert_array_equal(fit.posterior().data.se, data.se)


def test_sample_size_enables_correction_for_a_named_family():
    replicate = PIPELINES["lognormal_means_given_size"](np.random.default_rng(0))
    data = replicate.data
    bias_with_sizes, bias_without_sizes = (
        np.mean(pf.fit(rows, "normal").posterior().mean() - replicate.theta)
        for rows in (data, pf.Normal(data.x, data.se))
    )
    assert abs(bias_with_sizes) < abs(bias_without_sizes) / 2


def test_prior_at_sample_size_matches_the_row_prior():
    fit = fit_pipeline("proportions_follow_given_size")
    row = fit.data.take(slice(1))
    prior = fit.prior_at(se=row.se[0], sample_size=row.columns["sample_size"][0])
    assert prior.mean() == pytest.approx(fit.posterior(row).before().mean()[0], rel=1e-3)
    with pytest.raises(pf.InputError, match="pass sample_size="):
        fit.prior_at(se=0.01)


def test_normal_only_family_accepts_small_sample_sizes():
    data = PIPELINES["small_sample_means_given_size"](np.random.default_rng(0)).data
    normal_data = pf.Normal(data.x, data.se, sample_size=data.columns["sample_size"])
    assert pf.fit(normal_data, "hellinger").posterior().data.name == "normal"


def test_rounded_estimates_are_calibrated():
    rng = np.random.default_rng(0)
    se, theta = rng.uniform(0.001, 0.01, 3000), rng.normal(0, 0.02, 3000)
    fit = pf.fit(pf.Normal(rng.normal(theta, se).round(2), se))
    lower, upper = fit.posterior().interval(0.9)
    assert fit.error_model.rounding_step == pytest.approx(0.01)
    assert np.mean((lower <= theta) & (theta <= upper)) > 0.87


def test_sample_size_errors_name_the_cause():
    with pytest.raises(pf.InputError, match=r"sample_size.* at least 1"):
        pf.Normal([1, 2], [1, 1], sample_size=[5, 0])
    with pytest.raises(pf.InputError, match="fitted with sample_size"):
        fit_pipeline("proportions_follow_given_size").posterior(pf.Normal([0.2], 0.01))
    data = pf.Normal([1, 2], 1, sample_size=[5, None])
    assert_array_equal(pf.posterior(data, pf.priors.Normal(0, 1)).mean(), [0.5, np.nan])


@pytest.mark.parametrize(
    ("corrupt_record", "message"),
    [
        (lambda model: model["variance_function"]["knots"].reverse(), "increasing"),
        (lambda model: model.update(pilot_prior=None), "pilot_prior"),
        (lambda model: model.update(size_column="n"), "size_column"),
    ],
)
def test_load_rejects_a_corrupt_error_model(tmp_path, corrupt_record, message):
    document = json.loads(fit_pipeline("odds_ratios").to_json())
    corrupt_record(document["fit"]["error_model"]["noise_models"][0])
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match=message):
        pf.load(tmp_path / "model.json")


def test_real_dependence_is_selected_for_batting_and_woba(shared_data):
    table = pl.read_csv(shared_data("batting_2005.csv")).filter(pl.col("ab1") > 10)
    x = np.arcsin(np.sqrt((table["h1"] + 0.25) / (table["ab1"] + 0.5)))
    woba = pl.read_csv(shared_data("woba_2022.csv"))
    for data in (pf.Normal(x, 0.5 / np.sqrt(table["ab1"])), pf.Normal(woba["x"], woba["s"])):
        fit = pf.fit(data)
        assert fit.dependence.location.terms
        assert fit.error_model is None or not fit.error_model.has_shared_noise
