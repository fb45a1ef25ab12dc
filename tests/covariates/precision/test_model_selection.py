import numpy as np
import polars as pl
import pytest
from scipy import special

import priorfit as pf
from priorfit.covariates import estimation
from priorfit.covariates.coefficient_table import compute_coefficients

CONSTANT_PRIOR_FAMILY = pf.families.Auto(by_precision=False)


def simulate_dependent_rows(row_count, slope=2.0, power=0.0, seed=0):
    """Return data with prior N(slope * log(se), se**(2 * power)), theta and the oracle's means."""
    rng = np.random.default_rng(seed)
    se = rng.uniform(0.4, 2.5, row_count)
    mean, sd = slope * np.log(se), se**power
    theta = rng.normal(mean, sd)
    x = rng.normal(theta, se)
    return pf.Normal(x, se), theta, mean + sd**2 / (sd**2 + se**2) * (x - mean)


@pytest.mark.parametrize(("slope", "power"), [(2, 0), (0, 1), (-1.5, -0.7)])
def test_default_fit_detects_dependence_on_precision(slope, power):
    data, theta, oracle_mean = simulate_dependent_rows(1500, slope, power)
    fit = pf.fit(data)
    regrets = [
        np.sum((model.posterior().mean() - oracle_mean) ** 2)
        for model in (fit, pf.fit(data, CONSTANT_PRIOR_FAMILY))
    ]
    assert regrets[0] < 0.2 * regrets[1]
    assert "depend on the rows' precision" in str(fit)
    lower, upper = fit.posterior().interval(0.9)
    for is_in_half in (data.se < 1.4, data.se > 1.4):
        assert np.mean(((lower <= theta) & (theta <= upper))[is_in_half]) > 0.85
    assert fit.prior_at(se=2).mean() == pytest.approx(slope * np.log(2), abs=0.2)
    assert fit.prior_at(se=1e30).mean() == fit.prior_at(se=100).mean()
    with pytest.raises(pf.InputError, match="pass se="):
        fit.prior_at()


def test_independent_precision_gives_constant_prior():
    for seed in range(5):
        data = simulate_dependent_rows(500, slope=0, seed=seed)[0]
        fit = pf.fit(data)
        assert fit.dependence is None
        assert fit.prior == fit.prior_at(se=3)
        assert fit.posterior().mean() == pytest.approx(
            pf.fit(data, CONSTANT_PRIOR_FAMILY).posterior().mean(), abs=1e-5
        )
    assert fit.coefficients().is_empty()
    assert pf.fit(simulate_dependent_rows(500)[0], "normal").dependence is None


def test_scale_alone_keeps_the_atom_at_zero():
    rng = np.random.default_rng(0)
    se = rng.uniform(0.3, 3, 3000)
    theta = se * rng.normal(0, 4, 3000) * (rng.random(3000) < 0.2)
    fit = pf.fit(pf.Normal(rng.normal(theta, se), se))
    assert fit.coefficients()["part"].to_list() == ["location", "scale"]
    assert fit.posterior().lfdr().mean() == pytest.approx(0.8, abs=0.06)


@pytest.mark.parametrize("likelihood", ["normal", "binomial"])
def test_lookup_tables_match_exact_values(likelihood):
    if likelihood == "normal":
        data, null = simulate_dependent_rows(40_000, power=0.5)[0], 0
    else:
        rng, null = np.random.default_rng(0), 0.3
        trials = rng.integers(3, 40, 5000)
        probability = special.expit(rng.normal(0.5 * np.log(trials) - 2, 0.4))
        data = pf.Binomial(rng.binomial(trials, probability), trials)
    posterior = pf.fit(data).posterior()
    interpolated, exact = posterior.columns(null=null), posterior.take(slice(50)).columns(null=null)
    for name in interpolated.keys() - {"svalue"}:
        assert interpolated[name][:50] == pytest.approx(
            exact[name], rel=1e-4, abs=1e-5 * (name != "lfsr")
        )


def test_certificate_applies_to_base_prior():
    data, *_ = simulate_dependent_rows(300)
    fit = pf.fit(data, "npmle", covariates={"log se": np.log(data.se)})
    assert fit.certify() < 0.5
    assert 0.5 < pf.fit(data).certify() < 15


def test_batting_prediction_error_is_below_bound(shared_data):
    table = pl.read_csv(shared_data("batting_2005.csv"), null_values="NA").filter(
        pl.col("ab1") > 10
    )
    first_half, second_half = (
        np.arcsin(np.sqrt((table[f"h{k}"] + 0.25) / (table[f"ab{k}"] + 0.5))).to_numpy()
        for k in (1, 2)
    )
    is_scored = table["ab2"].to_numpy() > 10

    def compute_squared_error(estimates):
        return np.sum(
            (second_half - estimates)[is_scored] ** 2 - 0.25 / table["ab2"].to_numpy()[is_scored]
        )

    data = pf.Normal(first_half, 0.5 / np.sqrt(table["ab1"]))
    for covariates, max_error_ratio in [(None, 0.33), (table.select("pitcher"), 0.25)]:
        assert compute_squared_error(
            pf.fit(data, covariates=covariates).posterior().mean()
        ) < max_error_ratio * compute_squared_error(first_half)


def test_audit_simulates_from_the_varying_prior():
    data, *_ = simulate_dependent_rows(400)
    audit = pf.regret.audit(pf.fit(data), repeats=3, rng=0, workers=1)
    oracle_error = np.mean(data.se**2 / (1 + data.se**2))
    assert audit.oracle_error.value == pytest.approx(oracle_error, rel=0.25)
    constant_prior_audit = pf.regret.audit(
        pf.fit(data), family=CONSTANT_PRIOR_FAMILY, repeats=3, rng=0, workers=1
    )
    assert constant_prior_audit.regret.value > 5 * audit.regret.value


@pytest.mark.parametrize("has_covariates", [False, True])
def test_log_precision_replaces_log_se(has_covariates):
    rng = np.random.default_rng(0)
    log_precision = rng.uniform(-1, 1, 500)
    data = pf.Normal(rng.normal(rng.normal(2 * log_precision, 0.5)), 1)
    family = pf.families.Auto()
    if has_covariates:
        covariates = {"noise": rng.normal(size=500)}
        _, model = estimation.fit_with_covariates(data, covariates, family, "both", log_precision)
    else:
        _, model = estimation.fit_with_precision(data, family, log_precision)
    estimates = {
        (row.part, row.term): row.estimate for row in compute_coefficients(model, model.base_prior)
    }
    assert estimates["location", "log se"] == pytest.approx(2, abs=0.25)
