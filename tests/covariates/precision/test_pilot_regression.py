"""Strata, priors of z-scores, varying null proportions and correlated rows under `auto`."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from precision_scenarios import SCENARIOS, draw_table, simulate_blocks, simulate_two_precisions
from scipy import special, stats

import priorfit as pf
from priorfit.covariates.fitting import alternation
from priorfit.covariates.precision.overdispersion import estimate_design_effect
from priorfit.covariates.precision.pilot_regression import (
    PrecisionSample,
    fit_strata,
    join_strata,
    split_at_gaps,
)


def simulate_table(name, seed=0):
    return SCENARIOS[name](np.random.default_rng(seed))


def assert_calibrated(table, posterior, max_mse):
    """Assert coverage in every group, the false sign rate, and the MSE in standard errors."""
    data, theta, group = table
    mean, (lower, upper) = posterior.mean(), posterior.interval(0.9)
    is_covered = (lower <= theta) & (theta <= upper)
    assert is_covered.mean() > 0.85
    assert (np.bincount(group, is_covered) / np.bincount(group)).min() > 0.8
    is_discovery = posterior.discoveries(fsr=0.05)
    false_count = np.sum(is_discovery & (mean * theta <= 0))
    assert false_count <= stats.binom.ppf(0.99, is_discovery.sum(), 0.05)
    assert np.mean(((mean - theta) / data.se) ** 2) < max_mse


def build_sample(estimate, se):
    order = np.argsort(se)
    return PrecisionSample(estimate[order], se[order], np.ones(len(se)), np.log(se[order]), order)


# A normal prior of variance v, in squared standard errors, has MSE v / (1 + v).
@pytest.mark.parametrize(
    ("name", "max_mse"),
    [
        ("proportional", 0.27),
        ("proportional_wide", 0.57),
        ("metrics_same_shape", 0.58),
        ("metrics_opposite", 0.43),
        ("metrics_precise_null", 0.3),
        ("metrics_noisy_null", 0.3),
        ("metrics_all_null", 0.03),
        ("metrics_weak", 0.2),
        ("metrics_random", 0.45),
        ("null_step_reversed", 0.27),
        ("null_step_early", 0.23),
        ("null_smooth", 0.48),
        ("null_smooth_scaled", 0.48),
        ("blocks_long", 0.4),
    ],
)
def test_default_fit_is_calibrated(name, max_mse):
    table = simulate_table(name)
    assert_calibrated(table, pf.fit(table.data).posterior(), max_mse)


def test_two_precisions_avoid_local_optimum():
    # Forward selection alone covers half of the true values with this seed.
    table = simulate_two_precisions(np.random.default_rng(1))
    assert_calibrated(table, pf.fit(table.data).posterior(), 0.53)


def test_mixed_units_are_calibrated_with_covariates():
    table = simulate_table("metrics_same_shape")
    fit = pf.fit(table.data, covariates={"metric": table.group.astype(str)})
    assert_calibrated(table, fit.posterior(), 0.58)


def test_null_proportion_follows_true_curve():
    fit = pf.fit(simulate_table("null_smooth").data)
    for se in (0.4, 1, 2.5):
        prior, expected = fit.prior_at(se=se), special.expit(1 + 2.5 * np.log(se))
        assert prior.cdf(1e-9) - prior.cdf(-1e-9) == pytest.approx(expected, abs=0.06)
    assert fit.coefficients()["part"].to_list() == ["location", "null proportion"]


def test_strata_are_invariant_to_saving_shuffling_and_outlier(tmp_path):
    data = simulate_table("metrics_middle_null").data
    fit, path = pf.fit(data), tmp_path / "model.json"
    expected = fit.posterior().mean()
    fit.save(path)
    assert np.array_equal(pf.load(path).posterior(data).mean(), expected)
    order = np.random.default_rng(0).permutation(len(data))
    shuffled = pf.fit(data.take(order)).posterior().mean()
    assert np.abs((shuffled - expected[order]) / data.se[order]).max() < 1e-6
    means = pf.fit(pf.Normal(np.append(data.x, 1e7), np.append(data.se, 1))).posterior().mean()
    assert means[-1] == pytest.approx(1e7, abs=3)
    assert np.mean(((means[:-1] - expected) / data.se) ** 2) < 0.01

    document = json.loads(path.read_text())
    document["fit"]["dependence"]["null_logit"]["features"][0]["column"] = "dose"
    path.write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match="null_logit must be features of 'log se'"):
        pf.load(path)


def test_clusters_are_pooled_if_prior_is_wider_than_their_noise():
    rng = np.random.default_rng(0)
    se = np.repeat([0.1, 1], 200) * rng.uniform(0.8, 1.25, 400)
    assert pf.fit(draw_table(rng, rng.normal(1, 3, 400), se).data).dependence is None


def test_gaps_separate_clusters_but_not_sparse_samples():
    rng = np.random.default_rng(0)
    se = np.repeat([1, 12, 500], [4000, 300, 20]) * np.exp(rng.normal(0, 0.25, 4320))
    assert [len(part.se) for part in split_at_gaps(build_sample(se, se))] == [4000, 300, 20]
    for se in 10 ** rng.uniform(-3, 3, (20, 60)):
        assert len(split_at_gaps(build_sample(se, se))) == 1


def test_joined_predictor_equals_each_stratum():
    rng = np.random.default_rng(0)
    log_se = rng.uniform(-0.5, 0.5, 900)
    unit = np.repeat([1.0, 30, 900], 300)
    se = unit * np.exp(log_se)
    theta = unit * rng.normal(5 + np.repeat([6, -6, 0], 300) * log_se)
    clusters = split_at_gaps(build_sample(rng.normal(theta, se), se))
    strata = [stratum for part in clusters for stratum in fit_strata(part, "log se", 8)[0]]
    assert [len(stratum.pilot.location.features) for stratum in strata] == [1, 1, 0]
    joined = join_strata(strata, "log se").location
    for sample, pilot in strata:
        actual, expected = (
            part.compute_values(part.build_basis({"log se": sample.log_precision}, len(sample.se)))
            for part in (joined, pilot.location)
        )
        assert actual == pytest.approx(np.broadcast_to(expected, len(actual)), abs=1e-9)


def test_design_effect_matches_block_size():
    rng = np.random.default_rng(0)
    effects = [
        estimate_design_effect(simulate_blocks(rng, 300, 10, 0.5, correlation=1).data)
        for _ in range(20)
    ]
    assert min(effects) > 1
    assert 7 < np.median(effects) < 14


def test_independent_rows_have_no_design_effect():
    rng = np.random.default_rng(0)
    effects = []
    for log_se in rng.uniform(-0.7, 0.7, (20, 2000)):
        z = rng.normal(size=2000)
        for theta in (0 * z, rng.standard_t(2, 2000), 5 * log_se**2 + z, 3 * (log_se > 0.2) + z):
            effects.append(estimate_design_effect(draw_table(rng, theta, np.exp(log_se)).data))
    assert np.mean(np.array(effects) > 1) < 0.03


def test_nearly_equal_errors_need_strong_evidence():
    rng = np.random.default_rng(0)
    z = rng.normal(size=500)
    x = rng.normal(0.25 * z, 1.4)
    # Shared noise would explain this table too, so the errors are declared exact.
    uncorrected_family = pf.families.Auto(correct_errors=False)
    assert pf.fit(pf.Normal(x, np.exp(0.2 * z)), uncorrected_family).dependence is not None
    assert pf.fit(pf.Normal(x, np.exp(0.02 * z)), uncorrected_family).dependence is None
    assert pf.fit(pf.Normal(x, np.exp(0.02 * z))).dependence is None


def test_scale_does_not_collapse_on_weak_evidence():
    # The precise rows support a steep line, and the noisy rows cannot contradict it.
    rng = np.random.default_rng(3)
    se = np.exp(rng.uniform(0, 1.5, 1000))
    table = draw_table(rng, rng.normal(0, np.where(se < 1.25, 1.3, 0.3)), se)
    fit = pf.fit(table.data)
    assert fit.dependence is not None
    assert_calibrated(table, fit.posterior(), 0.2)


def test_linked_variants_give_no_discovery(shared_data):
    table = pl.read_csv(shared_data("dgi_gwas.txt"), separator="\t", columns=["BETA", "SE"])
    fit = pf.fit(pf.Normal(table["BETA"], table["SE"]))
    assert "rows of similar precision are correlated" in str(fit)
    assert fit.posterior().sd().min() > 0.001
    assert not fit.posterior().discoveries(fsr=0.05).any()


def test_alternation_at_iteration_limit_is_not_converged(monkeypatch):
    run_alternation = alternation.CovariateProblem.run_alternation

    def run_from_displaced_start(problem, evaluation):
        location = evaluation.model.location
        displaced = replace(location, coefficients=location.coefficients + 0.5)
        return run_alternation(
            problem, evaluation.evaluate_model(replace(evaluation.model, location=displaced))
        )

    monkeypatch.setattr(alternation, "_AUTO_STOPPING_RULE", (1, 0.5))
    monkeypatch.setattr(alternation.CovariateProblem, "run_alternation", run_from_displaced_start)
    rng = np.random.default_rng(0)
    log_se = rng.uniform(-0.7, 0.7, 200)
    data = draw_table(rng, rng.normal(2 * log_se, 0.5), np.exp(log_se)).data
    with pytest.warns(pf.errors.ConvergenceWarning):
        assert not pf.fit(data).converged
