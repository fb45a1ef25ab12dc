"""Experiment plans, against closed forms and brute-force simulation."""

import numpy as np
import pytest
from scipy import special, stats

import priorfit as pf
from priorfit.errors import InputError

# The fitted prior is N(0, 4**2).
FIT = pf.fit(pf.Normal([-5.0, 5.0], se=3), "normal")


def compute_normal_gain(mean, sd):
    return mean * stats.norm.cdf(mean / sd) + sd * stats.norm.pdf(mean / sd)


@pytest.mark.parametrize("threshold", [0, 1.5, -2])
def test_normal_gain_matches_closed_form(threshold):
    se = np.array([0.5, 3, 20])
    plan, sd = FIT.plan_experiment(se=se, threshold=threshold), 16 / np.hypot(4, se)
    np.testing.assert_allclose(plan["gain"], compute_normal_gain(-threshold, sd), rtol=1e-4)
    np.testing.assert_allclose(plan["ship_probability"], stats.norm.sf(threshold / sd), atol=1e-4)


@pytest.mark.parametrize("likelihood", ["normal", "binomial", "poisson"])
def test_plan_matches_simulation(likelihood):
    rng, count, threshold = np.random.default_rng(0), 400_000, 0.3
    theta = rng.beta(3, 6, count)
    if likelihood == "normal":
        plan = FIT.plan_experiment(40, sd=1, threshold=threshold, prior=pf.priors.Beta(3, 6))
        estimate = rng.normal(theta, 40**-0.5)
        null, measurement = stats.norm(threshold, 40**-0.5), estimate
        upper, bins = null.sf(measurement), np.floor(estimate * 100).clip(-20, 100).astype(int) + 20
    else:
        is_binomial = likelihood == "binomial"
        fit = pf.fit((pf.Binomial if is_binomial else pf.Poisson)([3, 20], 40), "npmle")
        plan = fit.plan_experiment(40, threshold=threshold, prior=pf.priors.Beta(3, 6))
        bins = measurement = rng.binomial(40, theta) if is_binomial else rng.poisson(40 * theta)
        null = stats.binom(40, threshold) if is_binomial else stats.poisson(40 * threshold)
        estimate, upper = measurement / 40, null.sf(np.arange(100) - 1)[measurement]
    effect, excess = theta - threshold, estimate - threshold
    is_upper = upper <= 0.025
    is_significant = is_upper | (measurement <= null.ppf(0.025) - (likelihood != "normal"))
    expected = {
        "gain": np.maximum(np.bincount(bins, effect), 0).sum() / count,
        "test_gain": np.mean(effect * is_upper),
        "test_ship_probability": is_upper.mean(),
        "power": np.mean(is_significant & (effect * excess > 0)),
        "exaggeration": abs(excess[is_significant]).sum() / abs(effect[is_significant]).sum(),
    }
    for name, value in expected.items():
        assert plan[name][0] == pytest.approx(value, rel=0.015), name
    sign_error = np.mean((effect * excess <= 0)[is_significant])
    assert plan["sign_error"][0] == pytest.approx(sign_error, abs=0.002)


def test_all_null_prior_gains_nothing_and_every_significant_result_is_wrong():
    plan = FIT.plan_experiment(prior=pf.priors.Discrete([0]))
    np.testing.assert_allclose([plan["gain"], plan["ship_probability"]], 0, atol=1e-15)
    np.testing.assert_allclose(plan["test_ship_probability"], 0.025)
    np.testing.assert_allclose(plan["sign_error"], 1)


def test_sample_sizes_convert_to_standard_errors():
    sized_fit = pf.fit(pf.Normal([-5.0, 5.0], se=3, sample_size=10_000), "normal")
    assert sized_fit.plan_experiment(40_000)["se"] == pytest.approx(1.5)
    assert FIT.plan_experiment(400, reference_size=100)["se"] == pytest.approx(1.5)
    assert "relative_size" in str(FIT.plan_experiment())


def test_varying_prior_is_averaged_over_rows_and_loaded_fit_needs_a_prior(tmp_path):
    data = pf.Normal([0.0, 2, 4, 6, 10, 12, 14, 16], se=1)
    fit = pf.fit(data, "normal", covariates={"dose": [0] * 4 + [5] * 4})
    prior = pf.priors.Mixture([fit.prior_at({"dose": dose}) for dose in (0, 5)], [1, 1])
    fit.save(tmp_path / "model.json")
    loaded, options = pf.load(tmp_path / "model.json"), {"se": [1, 9], "threshold": 6}
    expected = loaded.plan_experiment(prior=prior, **options)["gain"]
    np.testing.assert_allclose(fit.plan_experiment(**options)["gain"], expected, rtol=2e-3)
    with pytest.raises(InputError, match="prior_at"):
        loaded.plan_experiment()


def test_extension_matches_normal_closed_form_and_keeps_special_rows():
    x = np.array([0.0, 2, -4, np.nan, 1])
    plan = FIT.plan_extension(pf.Normal(x, se=[3, 3, 3, 3, 0]), relative_size=4)
    mean, sd = -0.64 * abs(x[:3]), 2.4**2 / np.hypot(2.4, 1.5)
    expected = [*compute_normal_gain(mean, sd), np.nan, 0]
    np.testing.assert_allclose(plan["value"], expected, rtol=1e-3)
    np.testing.assert_allclose(plan["change_probability"][:3], special.ndtr(mean / sd), atol=1e-3)
    assert len(plan.to_frame()) == 5


def test_extension_matches_beta_binomial_enumeration():
    fit = pf.fit(pf.Binomial([3, 9, 20, 14, 30], 50), "beta")
    posterior, counts = fit.posterior(), np.arange(51)[:, None]
    mean = posterior.mean()
    size = mean * (1 - mean) / posterior.sd() ** 2 - 1
    gains = np.maximum((mean * size + counts) / (size + 50) - 0.3, 0)
    probabilities = stats.betabinom.pmf(counts, 50, mean * size, (1 - mean) * size)
    expected = np.sum(gains * probabilities, axis=0) - np.maximum(mean - 0.3, 0)
    np.testing.assert_allclose(fit.plan_extension(threshold=0.3)["value"], expected, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_size": 10}, "needs sd"),
        ({"sample_size": 10, "se": 1}, "not both"),
        ({"se": [1, -1]}, "se must"),
        ({"se": []}, "1 to 500"),
        ({"alpha": 5}, "alpha"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        FIT.plan_experiment(**options)


@pytest.mark.parametrize("prior_sd", [0, 1])
def test_plan_notes_data_that_are_consistent_with_no_effect(prior_sd):
    estimates = np.random.default_rng(3).normal(0, np.hypot(prior_sd, 1), 300)
    fit = pf.fit(pf.Normal(estimates, se=1))
    assert ("every gain may be 0" in str(fit.plan_experiment(se=1))) == (prior_sd == 0)
    assert "note" not in fit.plan_experiment(se=1, prior=pf.priors.Normal(0, 1)).settings


def test_student_t_fit_with_large_df_gives_the_normal_plans():
    estimates = np.random.default_rng(0).normal(0, 2, 40)
    fits = [
        pf.fit(data, "normal") for data in (pf.StudentT(estimates, 1, 1e5), pf.Normal(estimates, 1))
    ]
    np.testing.assert_allclose(*(fit.plan_experiment()["gain"] for fit in fits), rtol=1e-2)
    np.testing.assert_allclose(*(fit.plan_extension()["value"] for fit in fits), atol=1e-3)
