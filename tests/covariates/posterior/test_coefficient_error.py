"""Calibration when coefficients and level effects are estimated, irrelevant or extrapolated."""

from functools import cache

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import priorfit as pf

NULLS = {"normal": 0.0, "poisson": 8.0, "binomial": 0.5}


def simulate_rows(rng, likelihood, effect):
    """Return theta and data, for an `effect` in units of about one standard error."""
    if likelihood == "normal":
        return effect, pf.Normal(rng.normal(effect), 1)
    if likelihood == "poisson":
        theta = 8 * np.exp(effect / 3)
        return theta, pf.Poisson(rng.poisson(theta))
    theta = special.expit(effect / 2.5)
    return theta, pf.Binomial(rng.binomial(25, theta), 25)


@cache
def fit_levels(likelihood, is_sparse, family="auto"):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 120 if is_sparse else 250, 600)
    if is_sparse:
        effect = np.where(level % 10 == 0, np.where(level % 20 == 0, 4.0, -4.0), 0)
    else:
        effect = rng.normal(0, 1.2, 250)[level] + rng.normal(0, 0.2, 600)
    theta, data = simulate_rows(rng, likelihood, effect)
    return theta, pf.fit(data, family, covariates={"level": level.astype(str)})


@pytest.mark.parametrize("is_sparse", [False, True])
@pytest.mark.parametrize(
    ("likelihood", "family"),
    [("normal", "auto"), ("poisson", "auto"), ("binomial", "auto"), ("normal", "normal")],
)
def test_many_levels_are_calibrated(likelihood, family, is_sparse):
    (theta, fit), null = fit_levels(likelihood, is_sparse, family), NULLS[likelihood]
    posterior = fit.posterior()
    lower, upper = posterior.interval(0.9, null)
    assert np.mean((lower <= theta) & (theta <= upper)) >= 0.87
    is_discovery = posterior.lfsr(null) < 0.05
    assert_array_equal(is_discovery, (lower > null) | (upper < null))
    has_false_sign = (posterior.mean() - null) * (theta - null) <= 0
    assert is_discovery.sum() >= 30
    assert has_false_sign[is_discovery].mean() <= 0.06


@pytest.mark.parametrize("likelihood", NULLS)
def test_distribution_includes_the_error_of_level_effects(likelihood):
    theta, fit = fit_levels(likelihood, False)
    posterior = fit.posterior()
    assert (
        0.85
        < np.sqrt(np.mean(posterior.sd() ** 2) / np.mean((posterior.mean() - theta) ** 2))
        < 1.4
    )
    posterior, threshold = posterior.take(slice(6)), NULLS[likelihood]
    mean, sd = posterior.mean(), posterior.sd()
    hold_loss, ship_loss = (posterior.expected_loss(threshold, ship=ship) for ship in (False, True))
    assert_allclose((hold_loss - ship_loss - (mean - threshold)) / sd, 0, atol=1e-4)
    assert_allclose(posterior.sample(3000, rng=0).std(axis=0), sd, rtol=0.1)
    assert_allclose(posterior.cdf(posterior.quantile(0.3)), 0.3, atol=1e-4)


def test_sparse_levels_are_not_shrunk_by_one_normal_prior(tmp_path):
    theta, fit = fit_levels("normal", True)
    # A normal prior on the levels has an error of 0.16 here; five rows per level allow 0.02.
    assert np.mean((fit.posterior().mean() - theta) ** 2) < 0.06
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json").posterior(fit.data, covariates=fit.covariates)
    assert_allclose(loaded.lfsr(), fit.posterior().lfsr(), rtol=1e-9)


@pytest.mark.parametrize("non_null_fraction", [0, 0.1])
def test_irrelevant_covariates_leave_the_posterior_unchanged(non_null_fraction):
    rng = np.random.default_rng(3)
    theta = rng.normal(0, 3, 200) * (rng.random(200) < non_null_fraction)
    data = pf.Normal(rng.normal(theta), 1)
    covariates = {f"x{k}": rng.normal(size=200) for k in range(20)}
    covariates["level"] = rng.integers(0, 40, 200).astype(str)
    fit = pf.fit(data, covariates=covariates)
    posterior, expected = fit.posterior(), pf.fit(data).posterior()
    assert "no covariate predicts the location" in str(fit)
    for summary in ("mean", "exceeds", "lfsr"):
        assert_allclose(getattr(posterior, summary)(), getattr(expected, summary)(), atol=0.02)
    min_rank, max_rank = posterior.rank_interval(0.9)
    assert np.median(max_rank - min_rank) > 150


@pytest.mark.parametrize(("likelihood", "family"), [("normal", "normal"), ("poisson", "gamma")])
def test_irrelevant_covariates_give_no_discoveries_under_a_named_family(likelihood, family):
    has_discoveries = []
    for rng in map(np.random.default_rng, range(6)):
        data = simulate_rows(rng, likelihood, np.zeros(200))[1]
        posterior = pf.fit(data, family, covariates=rng.normal(size=(200, 20))).posterior()
        has_discoveries.append(posterior.discoveries(null=NULLS[likelihood]).any())
    assert sum(has_discoveries) <= 1


def test_irrelevant_coefficients_are_shrunk_and_collinear_effect_is_kept():
    rng = np.random.default_rng(0)
    covariates = rng.normal(size=(200, 20))
    covariates[:, 1] = covariates[:, 0] + rng.normal(0, 0.02, 200)
    data = pf.Normal(rng.normal(covariates[:, 0], 1.1), 1)
    shrunk, unshrunk = (
        np.asarray(pf.fit(data, family, covariates=covariates).coefficients()["estimate"])[1:21]
        for family in ("auto", "normal")
    )
    assert shrunk[:2].sum() == pytest.approx(1, abs=0.2)
    assert np.sum(shrunk[2:] ** 2) < 0.2 * np.sum(unshrunk[2:] ** 2)


@pytest.mark.parametrize(
    ("likelihood", "family"),
    [
        ("normal", "auto"),
        ("normal", "normal"),
        ("poisson", "auto"),
        ("poisson", "gamma"),
        ("binomial", "beta"),
    ],
)
def test_extrapolated_row_has_posterior_mean_near_its_estimate(likelihood, family, tmp_path):
    rng = np.random.default_rng(0)
    covariate = rng.normal(size=300)
    data = simulate_rows(rng, likelihood, 2 * covariate + rng.normal(0, 0.5, 300))[1]
    pf.fit(data, family, covariates=covariate).save(tmp_path / "model.json")
    values = np.array([-1e30, -999, -30, -10, 10, 30, 999, 1e30])
    counts = np.full(len(values), 50)
    new_data = {
        "normal": pf.Normal(counts, 1),
        "poisson": pf.Poisson(counts),
        "binomial": pf.Binomial(counts, 100),
    }[likelihood]
    posterior = pf.load(tmp_path / "model.json").posterior(new_data, covariates=values)
    lower, upper = posterior.interval(0.9)
    assert_allclose(posterior.mean(), new_data.estimate(), rtol=0.1)
    assert np.all((lower < new_data.estimate()) & (new_data.estimate() < upper))


@pytest.mark.parametrize(
    ("fitted_labels", "new_labels"),
    [
        (["0", "4"], [0.0, 4.0]),
        (["0", "4"], ["0.0", "4.0"]),
        (["0.0", "4.0"], [0, 4]),
        (["1.1", "1.10"], ["1.1", "1.10"]),
        (["false", "true"], [False, True]),
    ],
)
def test_categories_are_matched_by_value(fitted_labels, new_labels):
    data = pf.Normal([0.0, 0.2, -0.1, 5.0, 5.2, 4.9], 0.5)
    fit = pf.fit(data, "normal", covariates={"group": np.repeat(fitted_labels, 3)})
    new_data = pf.Normal([2.0, 2.0], 3)
    expected = fit.posterior(new_data, covariates={"group": fitted_labels}).mean()
    assert expected[1] - expected[0] > 4
    assert_array_equal(fit.posterior(new_data, covariates={"group": new_labels}).mean(), expected)
