"""The default family and the other likelihoods: accuracy, calibration and equivariance."""

import numpy as np
import pytest
from models.units.unit_tables import NESTED, select_rows, simulate_table
from numpy.testing import assert_allclose
from scipy import special, stats

import priorfit as pf


def simulate_units(rng, unit_count=300, mean_size=8):
    return np.repeat(np.arange(unit_count), rng.geometric(1 / mean_size, unit_count))


def compute_coverage(posterior, truth):
    lower, upper = posterior.interval(0.9)
    return np.mean((lower <= truth) & (truth <= upper))


def test_auto_halves_error_of_normal_family_on_sparse_effects():
    rng = np.random.default_rng(0)
    units = simulate_units(rng, 400, 10)
    truth = 3.0 * (np.arange(400) % 10 == 0) + rng.normal(0, 0.5, 20).repeat(20)
    table = {"y": rng.normal(truth[units]), "unit": units, "group": units // 20}
    auto, normal = (
        pf.fit_units(table, "y", "unit", within="group", family=family)
        for family in ("auto", "normal")
    )
    errors = [np.mean((fit.posterior().mean() - truth) ** 2) for fit in (auto, normal)]
    assert errors[0] < 0.5 * errors[1]
    assert compute_coverage(auto.posterior(), truth) > 0.87
    is_found = auto.to_frame()["effect_svalue"].to_numpy() <= 0.05
    assert is_found[::10].mean() > 0.8
    assert is_found[::10].sum() > 0.85 * is_found.sum()


@pytest.mark.parametrize(
    ("draw_values", "expected"),
    [
        (lambda rng, size: rng.integers(0, 11, size), "normal"),
        (lambda rng, size: 50 + rng.lognormal(0, 1, size), "normal"),
        (lambda rng, size: rng.lognormal(0, 1, size), "gamma"),
        (lambda rng, size: rng.poisson(1.5, size), "poisson"),
        (lambda rng, size: rng.random(size) < 0.02, "binomial"),
    ],
)
def test_default_likelihood_follows_values(draw_values, expected):
    rng = np.random.default_rng(1)
    units = simulate_units(rng, 100)
    fit = pf.fit_units({"y": draw_values(rng, len(units)), "unit": units}, "y", "unit")
    assert fit.likelihood == expected


def test_overdispersion_is_estimated_and_covered():
    rng = np.random.default_rng(2)
    units, rates = simulate_units(rng, 500), rng.lognormal(1.5, 0.5, 500)
    exposure = rng.uniform(0.5, 2, len(units))
    counts = rng.poisson(exposure * rates[units] * rng.gamma(2, 0.5, len(units)))
    table = {"y": counts, "unit": units, "years": exposure}
    fit = pf.fit_units(table, "y", "unit", exposure="years")
    assert fit.dispersion == pytest.approx(0.5, rel=0.12)
    assert compute_coverage(fit.posterior(), rates) > 0.86
    assert fit.predict(table).sum() == pytest.approx(counts.sum(), rel=0.03)


def test_rare_outcomes_of_many_small_equal_units_give_no_discovery():
    # With this many rows, plain binomial data would be looked up by their truncated counts.
    rng = np.random.default_rng(0)
    units = simulate_units(rng, 3000, 3)
    fit = pf.fit_units({"y": rng.random(len(units)) < 0.03, "unit": units}, "y", "unit")
    assert fit.effect_fit.prior.mean() == pytest.approx(0.03, rel=0.2)
    assert fit.posterior("effect").svalue(fit.null).min() > 0.05


def test_proportions_with_trials_equal_their_binary_rows():
    rng = np.random.default_rng(3)
    trials = rng.integers(1, 30, 50)
    successes = rng.binomial(trials, rng.beta(2, 5, 50))
    binary = np.concatenate([np.arange(n) < k for k, n in zip(successes, trials, strict=True)])
    rows = pf.fit_units({"y": binary, "unit": np.arange(50).repeat(trials)}, "y", "unit")
    table = {"y": successes / trials, "unit": np.arange(50), "n": trials}
    proportions = pf.fit_units(table, "y", "unit", weights="n", likelihood="binomial")
    assert_allclose(proportions.posterior().mean(), rows.posterior().mean(), rtol=1e-4)


@pytest.mark.parametrize("likelihood", ["binomial", "poisson"])
def test_normal_family_matches_quadrature_on_link_scale(likelihood):
    rng = np.random.default_rng(4)
    units, x = np.arange(200).repeat(12), rng.normal(size=2400)
    inverse_link = special.expit if likelihood == "binomial" else np.exp
    distribution = stats.bernoulli if likelihood == "binomial" else stats.poisson
    y = distribution.rvs(inverse_link(rng.normal(-1, 0.7, 200)[units] + 0.6 * x), random_state=rng)
    table = {"y": y, "unit": units, "x": x}
    fit = pf.fit_units(table, "y", "unit", adjust="x", likelihood=likelihood, family="normal")
    nodes = np.linspace(-5, 5, 61)

    def compute_joint(intercept, slope, sd):
        means = inverse_link(intercept + slope * x + sd * nodes[:, None])
        logs = distribution.logpmf(y, means).reshape(-1, 200, 12).sum(axis=2)
        return np.exp(logs - nodes[:, None] ** 2 / 2)

    estimates = np.append(fit.coefficients()["estimate"], fit.variance_components()["sd"])
    joint = compute_joint(*estimates)
    for step in 0.03 * np.vstack([np.eye(3), -np.eye(3)]):
        assert np.log(compute_joint(*estimates + step).sum(axis=0) / joint.sum(axis=0)).sum() < 0
    values = inverse_link(estimates[0] + estimates[1] * x.mean() + estimates[2] * nodes)
    assert_allclose(fit.posterior().mean(), values @ joint / joint.sum(axis=0), rtol=0.03)


def test_results_are_equivariant_to_row_order_shift_scale_and_sign():
    table = simulate_table(5)
    expected = pf.fit_units(table, "y", "unit", **NESTED).posterior()
    changed = select_rows(table, np.random.default_rng(0).permutation(240))
    changed |= {"y": 1e3 - 1e-3 * changed["y"], "x": 1e9 + 1e4 * changed["x"]}
    posterior = pf.fit_units(changed, "y", "unit", **NESTED).posterior()
    assert_allclose((1e3 - posterior.mean()) * 1e3, expected.mean(), atol=2e-3)
    assert_allclose(posterior.sd() * 1e3, expected.sd(), rtol=0.01)


def test_extreme_unit_is_unshrunk_and_barely_changes_others():
    table = simulate_table(6, 1200, 180)
    expected = pf.fit_units(table, "y", "unit", **NESTED).posterior()
    table["y"] = table["y"] + 1e6 * (table["unit"] == 0)
    means = pf.fit_units(table, "y", "unit", **NESTED).posterior().mean()
    assert means[0] == pytest.approx(1e6, abs=3)
    assert np.sqrt(np.mean(((means - expected.mean()) / expected.sd())[1:] ** 2)) < 0.2


@pytest.mark.parametrize(
    "table",
    [
        {"y": [1.0, 2.5], "unit": ["a", "a"]},
        {"y": [1.0, 2.5, 4.0], "unit": ["a", "a", "b"]},
        {"y": [0, 0, 0, 0], "unit": [1, 1, 2, 3]},
        {"y": [True, True, True], "unit": [1, 2, 2]},
    ],
)
@pytest.mark.parametrize("family", ["auto", "normal"])
def test_tiny_tables_give_finite_uncertain_results(table, family):
    fit = pf.fit_units(table, "y", "unit", family=family)
    frame = fit.to_frame()
    assert np.isfinite(frame.drop("unit").to_numpy()).all()
    assert (frame["post_lower"] < frame["post_upper"]).all()
    assert frame["effect_lfsr"].min() > 0.05
    assert np.isfinite(fit.predict(table)).all()
