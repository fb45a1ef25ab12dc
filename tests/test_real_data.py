"""Published and independently computed values for public data sets."""

import numpy as np
import polars as pl
import pytest

import priorfit as pf


@pytest.fixture
def read_dataset(shared_data):
    return lambda name: pl.read_csv(shared_data(name), null_values="NA", infer_schema_length=None)


def test_insurance_claims_match_reference_robbins_and_gamma_fits(read_dataset):
    claims = read_dataset("insurance_claims.csv")
    data = pf.Poisson(claims["claims"], weights=claims["n_policies"])
    expected_estimates = [0.168, 0.363, 0.527, 1.333, 1.429, 6.000, 1.750]
    np.testing.assert_allclose(pf.rules.robbins(data)[:7], expected_estimates, atol=5e-4)
    prior = pf.fit(data, "gamma").prior
    np.testing.assert_allclose([prior.shape, prior.scale], [0.7015, 0.3056], atol=5e-5)


def test_norberg_fits_match_reference_priors(read_dataset):
    groups = read_dataset("norberg.csv")
    data = pf.Poisson(groups["Death"], groups["Exposure"] / 344)
    fit = pf.fit(data, "gamma")
    np.testing.assert_allclose([fit.prior.shape, fit.prior.rate], [6.02, 5.25], atol=5e-3)
    assert fit.log_likelihood == pytest.approx(-142.448, abs=5e-4)
    prior = pf.fit(data, "npmle").prior
    assert 7 < prior.atoms[-1] < 9
    assert prior.weights[-1] < 0.02


def test_nhl_goal_predictions_match_reference_errors(read_dataset):
    goals = read_dataset("nhl_goals.csv")
    data = pf.Poisson(goals["goals_2018"])
    predictions = [pf.rules.robbins(data), pf.fit(data, "npmle").posterior().mean(), data.counts]
    errors = np.sqrt(np.mean((predictions - goals["goals_2019"].to_numpy()) ** 2, axis=1))
    np.testing.assert_allclose(errors[[0, 2]], [15.589, 6.186], atol=5e-4)
    # Near-maximal priors on grids of 100 to 1,000 points give 6.0355 to 6.0365.
    assert errors[1] == pytest.approx(6.035, abs=1e-3)


def test_woba_fits_match_reference_likelihoods(read_dataset):
    players = read_dataset("woba_2022.csv")
    data = pf.Normal(players["x"], players["s"])
    normal = pf.fit(data, "normal")
    assert normal.log_likelihood == pytest.approx(989.64, abs=5e-3)
    expected_means = [0.303, 0.308, 0.310, 0.311, 0.339, 0.394]
    np.testing.assert_allclose(normal.posterior().mean()[:6], expected_means, atol=5e-4)
    assert pf.fit(data, "npmle").log_likelihood >= 994.265


def test_airway_npmle_is_certified(read_dataset):
    genes = read_dataset("airway_deseq2.csv")
    fit = pf.fit(pf.Normal(genes["log2FoldChange"], genes["lfcSE"]), "npmle")
    assert fit.converged
    assert fit.certify() <= 0.05


@pytest.mark.filterwarnings("ignore::priorfit.MissingRowsWarning")
def test_asos_npmle_is_certified_with_missing_rows(read_dataset):
    metrics = read_dataset("asos_ab_tests.csv").partition_by("metric_id")
    fits = [pf.fit(pf.Normal(tests["diff"], tests["se"]), "npmle") for tests in metrics]
    assert all(fit.converged and fit.certify() <= 0.05 for fit in fits)
    assert sum(np.isnan(fit.posterior().mean()).sum() for fit in fits) == 15
