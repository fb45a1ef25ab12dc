"""Accuracy, coverage and null guard of the `auto` family."""

import numpy as np
import pytest
from samples import simulate
from scipy import stats

import priorfit as pf
from priorfit.priors import Discrete, Gamma, Laplace, Mixture, Normal, Uniform

SPARSE_PRIOR = Mixture([Discrete([0]), Normal(0, 3)], [0.9, 0.1])


def simulate_replicates(likelihood, prior, n, replicate_count):
    """Yield true values and data for each seed."""
    for seed in range(replicate_count):
        rng = np.random.default_rng(seed)
        theta = prior.sample(n, rng)
        yield theta, likelihood(np.zeros(n), 1).simulate(theta, rng)


def test_auto_is_the_default_and_reports_its_dominant_candidate():
    fit = pf.fit(next(simulate_replicates(pf.Normal, Discrete([0, 4], [0.8, 0.2]), 5000, 1))[1])
    assert fit.family == pf.families.Auto()
    assert "% zero + point" in str(fit).split("chose")[1].split(",")[0]


@pytest.mark.parametrize(
    ("likelihood", "prior"),
    [
        (pf.Normal, SPARSE_PRIOR),
        (pf.Normal, Laplace(1, 1)),
        (pf.Normal, Uniform(-1, 4)),
        (pf.Poisson, Gamma(2, 0.5)),
    ],
    ids=str,
)
def test_regret_is_below_a_third_of_the_npmle_regret(likelihood, prior):
    regrets = np.zeros(2)
    for _, data in simulate_replicates(likelihood, prior, 3000, 6):
        means = [pf.fit(data, family).posterior().mean() for family in ("auto", "npmle")]
        regrets += np.sum((means - pf.posterior(data, prior).mean()) ** 2, axis=1)
    assert regrets[0] < regrets[1] / 3


def test_regret_for_many_separated_atoms_is_close_to_the_npmle_regret():
    prior = Discrete(6 * np.arange(15))
    _, data = next(simulate_replicates(pf.Normal, prior, 6000, 1))
    oracle = pf.posterior(data, prior).mean()
    auto, npmle = (
        np.sum((pf.fit(data, family).posterior().mean() - oracle) ** 2)
        for family in ("auto", "npmle")
    )
    assert auto < 1.3 * npmle


@pytest.mark.parametrize(
    ("likelihood", "prior"),
    [
        (pf.Normal, Normal(0, 1.5)),
        (pf.Normal, Discrete([-1, 2])),
        (pf.Normal, SPARSE_PRIOR),
        (pf.Poisson, Mixture([Discrete([0]), Gamma(3, 1)])),
    ],
    ids=str,
)
@pytest.mark.parametrize(("n", "replicate_count"), [(30, 40), (1000, 3)])
def test_intervals_have_near_nominal_coverage(likelihood, prior, n, replicate_count):
    is_covered = []
    for theta, data in simulate_replicates(likelihood, prior, n, replicate_count):
        lower, upper = pf.fit(data).posterior().interval(0.9)
        is_covered.append((lower <= theta) & (theta <= upper))
    assert np.mean(is_covered) >= 0.87


@pytest.mark.parametrize("scenario", ["unequal", "exposures", "binomial", "variances"])
def test_cdf_quantiles_sd_and_samples_are_consistent(scenario):
    data = simulate(scenario, 200)
    posterior = pf.fit(data).posterior(data.take(slice(5)))
    upper = posterior.quantile(0.75)
    assert np.all(posterior.cdf(upper - 1e-9) < 0.75 + 1e-8)
    assert np.all(posterior.cdf(upper) > 0.75 - 1e-8)
    samples = posterior.sample(40_000, rng=0)
    np.testing.assert_allclose((samples <= upper).mean(axis=0), posterior.cdf(upper), atol=0.01)
    np.testing.assert_allclose(samples.std(axis=0), posterior.sd(), rtol=0.1)


def test_posterior_has_plug_in_means_and_wider_intervals():
    data = simulate("unequal", 300)
    fit = pf.fit(data)
    plug_in = pf.posterior(data, fit.prior)
    np.testing.assert_allclose(fit.posterior().mean(), plug_in.mean(), atol=1e-12)
    assert (
        np.diff(fit.posterior().interval(), axis=0).mean()
        > np.diff(plug_in.interval(), axis=0).mean()
    )


@pytest.mark.parametrize(
    ("likelihood", "null"), [(pf.Normal, 0.0), (pf.Normal, 5.0), (pf.Poisson, 3.0)]
)
def test_svalue_controls_discoveries_under_the_global_null(likelihood, null):
    has_discovery = [
        (pf.fit(data).posterior().svalue(null) <= 0.05).any()
        for _, data in simulate_replicates(likelihood, Discrete([null]), 500, 20)
    ]
    assert sum(has_discovery) <= 1


def test_lfdr_is_high_for_unresolvably_small_effects():
    _, data = next(simulate_replicates(pf.Normal, Discrete([0.02]), 2000, 1))
    assert np.median(pf.fit(data).posterior().lfdr()) > 0.9


def test_disabling_null_guard_increases_power_and_preserves_means():
    _, data = next(simulate_replicates(pf.Normal, Normal(0, 1.5), 2000, 1))
    guarded, unguarded = (
        pf.fit(data, pf.families.Auto(null_guard)).posterior() for null_guard in (True, False)
    )
    assert np.all(unguarded.lfsr() <= guarded.lfsr())
    assert np.sum(unguarded.svalue() <= 0.05) > 1.3 * np.sum(guarded.svalue() <= 0.05)
    np.testing.assert_array_equal(unguarded.mean(), guarded.mean())


def test_one_precise_row_does_not_reduce_other_posterior_sds():
    data = simulate("equal", 300)
    augmented_fit = pf.fit(pf.Normal(np.append(data.x, 0), np.append(data.se, 1e-6)))
    assert augmented_fit.posterior(data).sd().mean() > 0.9 * pf.fit(data).posterior().sd().mean()


def test_precise_row_is_significant_against_a_custom_null():
    rng = np.random.default_rng(0)
    trials = np.append(10**6, rng.integers(5, 30, 300))
    successes = np.append(540_000, rng.binomial(trials[1:], rng.beta(5, 5, 300)))
    posterior = pf.fit(pf.Binomial(successes, trials)).posterior()
    assert posterior.lfsr(0.5)[0] < 1e-20
    assert posterior.lfdr(0.5)[0] < 1e-20


def test_narrow_interval_null_matches_the_point_null():
    data = pf.Binomial(
        np.random.default_rng(0).binomial(20, np.where(np.arange(300) < 30, 0.7, 0.5)), 20
    )
    posterior = pf.fit(data).posterior()
    np.testing.assert_allclose(posterior.lfsr((0.4999, 0.5001)), posterior.lfsr(0.5), atol=0.01)
    with pytest.raises(pf.InputError, match="runs from 0 to 1, so the null cannot be 50"):
        posterior.lfsr(50)


@pytest.mark.parametrize("n", [1, 30, 1000, 100_000])
def test_interval_for_all_zero_counts_has_a_positive_upper_limit(n):
    # Jeffreys' upper limit for a rate common to all rows is 2.5 / n.
    lower, upper = pf.fit(pf.Poisson(np.zeros(n))).posterior(pf.Poisson([0])).interval(0.95)
    assert lower == 0
    assert upper * n > 2


@pytest.mark.parametrize("centres", [[0, 1e4], [0, 1e3, 1e5], [0, 300, 600], [0, 30]])
def test_distant_clusters_are_shrunk_separately(centres):
    prior = Mixture([Normal(centre, 1) for centre in centres])
    theta, data = next(simulate_replicates(pf.Normal, prior, 1500, 1))
    auto, npmle = (pf.fit(data, family).posterior() for family in ("auto", "npmle"))
    oracle, (lower, upper) = pf.posterior(data, prior).mean(), auto.interval(0.9)
    assert np.sum((auto.mean() - oracle) ** 2) < np.sum((npmle.mean() - oracle) ** 2)
    assert np.mean((lower <= theta) & (theta <= upper)) >= 0.87


def test_precise_new_row_has_its_mean_near_its_interval():
    fit = pf.fit(next(simulate_replicates(pf.Normal, Discrete([0]), 1000, 1))[1])
    columns = fit.posterior(pf.Normal(np.linspace(-0.008, 0.008, 200), 0.001)).columns()
    clipped_mean = np.clip(columns["post_mean"], columns["post_lower"], columns["post_upper"])
    np.testing.assert_allclose(clipped_mean, columns["post_mean"], atol=0.05 * 0.001)


def test_null_guard_adds_no_null_mass_far_from_the_data():
    data = pf.Normal(np.random.default_rng(0).normal(0.3, 0.04, 700), 0.03)
    assert pf.fit(data).posterior(pf.Normal([0.0], 0.15)).lfsr() < 0.02


def test_outlying_small_variance_is_not_shrunk():
    fit = pf.fit(simulate("variances", 300))
    np.testing.assert_allclose(
        fit.posterior(pf.Variance([1e-12, 1e-20], 100)).mean(), [1e-12, 1e-20], rtol=0.2
    )


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (pf.Normal([7.0], 2), stats.norm(7, 2)),
        (pf.Poisson([4]), stats.gamma(4.5)),
        (pf.Binomial([3], 10), stats.beta(3.5, 7.5)),
        (pf.Variance([2.0], 6), stats.invgamma(3, scale=6)),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_single_row_interval_approximates_the_jeffreys_interval(data, expected):
    limits = np.ravel(pf.fit(data).posterior().interval(0.9))
    np.testing.assert_allclose(expected.cdf(limits), [0.05, 0.95], atol=0.025)


def test_posterior_is_accurate_within_rounding_error_of_probability_one():
    successes, trials = [31, 2, 2706, 1483, 282_252], [1490, 36, 302_070, 111_875, 282_252]
    fit = pf.fit(pf.Binomial(successes, trials, weights=[14, 18, 3, 20, 20]))
    columns = fit.posterior().columns(null=0.5)
    assert columns["post_lower"][-1] > 0.9999
    assert columns["lfsr"].max() < 1e-9


@pytest.mark.parametrize("outlier", [1e20, -1e30])
def test_outlier_whose_error_is_below_its_floating_point_spacing_is_not_shrunk(outlier):
    x = np.random.default_rng(0).normal(0, 2, 100)
    with pytest.warns(pf.MissingRowsWarning) as records:
        means = pf.fit(pf.Normal([*x, outlier, np.nan], 1)).posterior().mean()
    assert [record.filename for record in records] == [__file__]
    assert means[100] == pytest.approx(outlier, rel=1e-14)
    assert means[:100] == pytest.approx(pf.fit(pf.Normal(x, 1)).posterior().mean(), abs=0.05)
