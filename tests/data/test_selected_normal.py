"""The likelihood of selected rows, and the check that refuses undeclared selection."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf
from priorfit.data.selection_check import (
    SelectionError,
    build_score_histogram,
    reject_selected_rows,
)
from priorfit.inference import estimate_publication_probability, estimate_replicability

every_selection = pytest.mark.parametrize(
    ("sides", "probability"), [(2, 0), (1, 0), (2, 0.2), (1, 0.2)]
)


def draw_selected_noise(count, threshold, seed=0):
    rng = np.random.default_rng(seed)
    return stats.norm.isf(rng.random(count) * stats.norm.sf(threshold)) * rng.choice([-1, 1], count)


def build_rows(sides, probability):
    x = [4.3, 5.0, 30.0, -4.5 if sides == 2 else 6.0, 1.0 if probability else 7.0]
    return pf.SelectedNormal(x, 2, threshold=2, sides=sides, publication_probability=probability)


def compute_density(data, theta):
    selection, z, mean = data.selection, data.x / data.se, theta / data.se
    power = stats.norm.sf(2 - mean) + (selection.sides == 2) * stats.norm.cdf(-2 - mean)
    weight = np.where(abs(z) >= 2, 1, selection.probability)
    return (
        weight * stats.norm.pdf(z - mean) / data.se / (power + selection.probability * (1 - power))
    )


@every_selection
def test_likelihood_and_posterior_match_direct_formulas(sides, probability):
    data, theta = build_rows(sides, probability), np.linspace(-35, 45, 2001)[:, None]
    densities = compute_density(data, theta)
    assert_allclose(np.exp(data.log_likelihood(theta)), densities, rtol=1e-9, atol=1e-300)
    assert_allclose(data.estimate(), theta[densities.argmax(axis=0), 0], atol=0.04)
    assert_allclose(data.from_estimates(data.estimate(), data.width()).x, data.x, rtol=1e-8)
    assert np.all(data.log_ratio(np.array(data.reach(8.0))) <= -8 + 1e-9)
    weights = densities * stats.norm(1, 4).pdf(theta)
    expected = (weights * theta).sum(axis=0) / weights.sum(axis=0)
    assert_allclose(pf.posterior(data, pf.priors.Normal(1, 4)).mean(), expected, atol=1e-5)


@every_selection
def test_simulation_matches_rejection_sampling(sides, probability):
    rng = np.random.default_rng(0)
    x = rng.normal(0.8, 2, 40_000)
    x = x[((abs(x) if sides == 2 else x) >= 4) | (rng.random(len(x)) < probability)]
    simulated = build_rows(sides, probability).take(np.zeros(4000, int)).simulate(0.8, rng)
    assert stats.ks_2samp(simulated.x, x).pvalue > 0.001


@pytest.mark.parametrize(("count", "sides"), [(40, 2), (240, 2), (240, 1), (3000, 2)])
def test_selected_noise_has_no_discovery(count, sides):
    z = draw_selected_noise(count, 3, seed=count)
    data = pf.SelectedNormal(z if sides == 2 else abs(z), 1, threshold=3, sides=sides)
    assert pf.fit(data).posterior().svalue().min() > 0.05


def test_predictive_describes_an_unselected_replication():
    data = pf.SelectedNormal([2.5, -8], [1, 2])
    predictive = pf.posterior(data, pf.priors.Discrete([1.0])).predictive()
    assert_allclose(predictive.cdf(0.0), stats.norm.cdf(0, 1, [1, 2]))
    assert_allclose(predictive.quantile(0.9), stats.norm.ppf(0.9, 1, [1, 2]))


def test_unequal_errors_give_scaled_posteriors_of_z():
    rng = np.random.default_rng(1)
    z = rng.normal(0, 3, 300)
    z = z[abs(z) > 1.96]
    se = rng.uniform(0.5, 2, len(z))
    expected = pf.fit(pf.SelectedNormal(z, 1), "normal").posterior().mean() * se
    posterior = pf.fit(pf.SelectedNormal(z * se, se), "normal").posterior()
    assert_allclose(posterior.mean(), expected, atol=0.01)
    assert_allclose(posterior.predictive().sd() ** 2, posterior.sd() ** 2 + se**2)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"threshold": 3}, "threshold 3, unless publication_probability.*row 1 has -2.5"),
        ({"sides": 1}, "must have x / se of at least"),
        ({"sides": 0}, "sides must be 1 or 2"),
        ({"threshold": 0}, "threshold must be a z above 0"),
        ({"publication_probability": 1.5}, "publication_probability must be 0, or from"),
    ],
)
def test_invalid_selection_is_rejected(settings, message):
    with pytest.raises(pf.InputError, match=message):
        pf.SelectedNormal([4, -2.5], 1, **settings)


def test_saved_model_loads_and_rejects_another_threshold():
    fit = pf.load(Path(__file__).parents[1] / "fitting" / "version_4" / "selected_normal.json")
    means = fit.posterior(pf.SelectedNormal([2.5, -8], [1, 2])).mean()
    assert_allclose(means, [1.73891, -6.5946], rtol=1e-4)
    with pytest.raises(pf.InputError, match="fitted with threshold"):
        fit.posterior(pf.SelectedNormal([4.0], 1, threshold=3))


def test_fit_refuses_undeclared_selection():
    z = draw_selected_noise(240, 3)
    data = pf.Normal(z, 1)
    for covariates in (None, {"index": np.arange(240)}):
        with pytest.raises(pf.InputError, match=r"threshold=3\).*check_selection=False"):
            pf.fit(data, "normal", covariates=covariates)
    assert pf.fit(data, "normal", check_selection=False).converged
    assert np.isfinite(pf.rules.posterior_mean("normal")(data)).all()


@pytest.mark.parametrize("count", [100, 20_000])
def test_check_accepts_tables_without_a_hard_edge(count):
    rng = np.random.default_rng(count)
    noise = rng.normal(size=count)
    tables = [
        noise,
        5 + noise,
        rng.choice([-4, 4], count) + noise,
        4 + rng.exponential(2, count) + noise,
        np.round(4 + noise),
        5 + 0.3 * noise,
        np.linspace(2, 9, count),
        draw_selected_noise(20, 3),
    ]
    for z in tables:
        reject_selected_rows(build_score_histogram(pf.Normal(z, 1)))
    with pytest.raises(SelectionError, match=r"above 5\.4"):
        reject_selected_rows(build_score_histogram(pf.Normal(draw_selected_noise(count, 5.45), 1)))


@pytest.mark.parametrize("count", [30, 100, 1000])
def test_check_accepts_overstated_errors_and_square_roots_of_counts(count):
    rng = np.random.default_rng(count)
    for _ in range(10):
        noise = 0.2 * rng.normal(size=count)
        for z in (
            3 + rng.exponential(1, count) + noise,
            rng.choice([3, 5], count, p=[0.8, 0.2]) + noise,
            np.sqrt(rng.geometric(0.1, count) + 4),
        ):
            reject_selected_rows(build_score_histogram(pf.Normal(z, 1)))


def test_check_refuses_selected_student_t_rows_and_high_power():
    rng = np.random.default_rng(0)
    t, z = rng.standard_t(5, 4000), rng.normal(2.8, 1, 4000)
    for data in (pf.StudentT(t[abs(t) > 2.571], 1, 5), pf.Normal(z[z > 1.96], 1)):
        with pytest.raises(SelectionError):
            pf.fit(data)


def test_fit_groups_refuses_a_selected_table_or_group():
    z = draw_selected_noise(240, 3)
    with pytest.raises(SelectionError, match="the rows appear"):
        pf.fit_groups(pf.Normal(z, 1), np.arange(240) // 10)
    data = pf.Normal(np.append(z, np.random.default_rng(0).normal(size=240)), 1)
    labels = np.repeat(["filtered", "complete"], 240)
    with pytest.raises(SelectionError, match=r"group .filtered. appear"):
        pf.fit_groups(data, labels, "normal")
    assert len(pf.fit_groups(data, labels, "normal", check_selection=False)) == 2


@pytest.mark.parametrize(("sides", "probability"), [(2, 0), (2, 0.2), (1, 1e-6)])
def test_interpolated_likelihood_matches_the_normal_tails(sides, probability):
    data = pf.SelectedNormal(
        [4.0], 1, threshold=3, sides=sides, publication_probability=probability
    )
    theta = np.linspace(-30, 30, 1001)[:, None]
    power = stats.norm.sf(3 - theta) + (sides == 2) * stats.norm.sf(3 + theta)
    expected = stats.norm.logpdf(4 - theta) - np.log(probability + (1 - probability) * power)
    assert_allclose(data.log_ratio(theta) + data.log_peak(), expected, rtol=0, atol=1e-9)


def test_publication_probability_and_rates_match_the_simulation():
    rng = np.random.default_rng(3)
    means = rng.choice([1.0, 3.0], 30_000)
    z, replications = means + rng.normal(size=(2, len(means)))
    is_significant = abs(z) > 1.96
    published = z[is_significant | (rng.random(len(z)) < 0.3)]
    probability = estimate_publication_probability(pf.Normal(published, 1))
    assert 0.25 < probability.lower < 0.3 < probability.upper < 0.35
    rates = estimate_replicability(pf.SelectedNormal(published, 1, publication_probability=0.3))
    expected = np.mean((replications * np.sign(z))[is_significant] > 1.96)
    assert rates.replication_rate.value == pytest.approx(expected, abs=0.015)
    assert rates.discovery_rate.value == pytest.approx(is_significant.mean(), abs=0.015)


def test_replicability_agrees_with_zcurve(shared_data):
    z = np.loadtxt(shared_data("osc_z.csv"), skiprows=1)
    rates = estimate_replicability(pf.SelectedNormal(z[z > 1.95996], 1))
    assert rates.replication_rate.value == pytest.approx(0.615, abs=0.01)
    assert rates.discovery_rate.lower < 0.388 < rates.discovery_rate.upper
    with pytest.raises(SelectionError):
        pf.fit(pf.Normal(z, 1))
