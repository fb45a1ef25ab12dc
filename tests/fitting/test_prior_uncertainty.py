"""Intervals and sign rates of named families, which allow for the error in the fitted prior."""

import pickle
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from samples import simulate
from scipy import special

import priorfit as pf
from priorfit import priors
from priorfit.data import Digest
from priorfit.families import Family, Optimum
from priorfit.fitting import fit_digest, prior_uncertainty
from priorfit.fitting.null_guard import GuardProblem
from priorfit.posteriors.prior_uncertainty import GuardTable

SCHOOL_EFFECTS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
SAMPLERS = {
    "normal": lambda theta, rng: pf.Normal(rng.normal(theta), 1),
    "poisson": lambda theta, rng: pf.Poisson(rng.poisson(theta)),
    "binomial": lambda theta, rng: pf.Binomial(rng.binomial(20, theta), 20),
    "variance": lambda theta, rng: pf.Variance(theta * rng.chisquare(4, len(theta)) / 4, 4),
}


def compute_hierarchical_interval(row):
    """Return a school's 95% interval under flat hyperpriors, by integration over tau."""
    tau = np.linspace(0.01, 200, 4000)[:, None]
    precision = 1 / (SCHOOL_ERRORS**2 + tau**2)
    total = precision.sum(axis=1)
    mu = precision @ SCHOOL_EFFECTS / total
    misfit = precision * (SCHOOL_EFFECTS - mu[:, None]) ** 2
    weights = np.exp((np.log(precision) - misfit).sum(axis=1) / 2) / np.sqrt(total)
    pooling = SCHOOL_ERRORS[row] ** 2 * precision[:, row]
    mean = pooling * mu + (1 - pooling) * SCHOOL_EFFECTS[row]
    sd = np.sqrt((1 - pooling) * SCHOOL_ERRORS[row] ** 2 + pooling**2 / total)
    theta = np.linspace(-40, 60, 101)
    cdf = special.ndtr((theta[:, None] - mean) / sd) @ weights / weights.sum()
    return np.interp([0.025, 0.975], cdf, theta)


def test_eight_schools_keep_their_mean_and_get_hierarchical_intervals():
    posterior = pf.fit(pf.Normal(SCHOOL_EFFECTS, SCHOOL_ERRORS), "normal").posterior()
    np.testing.assert_allclose(posterior.mean(), 7.69, atol=0.005)
    np.testing.assert_array_equal(posterior.sd(), 0)
    expected = np.array([compute_hierarchical_interval(row) for row in range(8)]).T
    assert expected[:, 0] == pytest.approx([-2.1, 31.6], abs=0.2)
    np.testing.assert_allclose(posterior.interval(0.95), expected, atol=2.5)


@pytest.mark.parametrize(
    ("family", "likelihood", "prior", "row_count", "replicate_count"),
    [
        ("normal", "normal", priors.Normal(1, 0.5), 8, 80),
        ("npmle", "normal", priors.Normal(0, 1), 300, 8),
        ("scale_mixture", "normal", priors.Normal(0, 0.5), 30, 40),
        ("gamma", "poisson", priors.Gamma(20, 5), 30, 40),
        ("beta", "binomial", priors.Beta(30, 70), 10, 40),
        ("inverse_gamma", "variance", priors.InverseGamma(20, 20), 10, 40),
    ],
)
def test_intervals_cover_where_plug_in_intervals_do_not(
    family, likelihood, prior, row_count, replicate_count
):
    rng, coverages = np.random.default_rng(0), []
    for _ in range(replicate_count):
        theta = prior.sample(row_count, rng)
        data = SAMPLERS[likelihood](theta, rng)
        fit = pf.fit(data, family)
        intervals = fit.posterior().interval(0.9), pf.posterior(data, fit.prior).interval(0.9)
        coverages.append([np.mean((low <= theta) & (theta <= high)) for low, high in intervals])
    calibrated, plug_in = np.mean(coverages, axis=0)
    assert plug_in < 0.8
    assert calibrated >= 0.87


@pytest.mark.parametrize(
    ("family", "likelihood", "null"),
    [
        *((name, "normal", 0) for name in ["npmle", "normal", "hellinger", "log_spline"]),
        *((name, "poisson", 3) for name in ["npmle", "gamma", "smooth_npmle"]),
        ("beta", "binomial", 0.3),
        ("inverse_gamma", "variance", 1),
    ],
)
def test_null_rows_give_no_discoveries(family, likelihood, null):
    for seed, row_count in enumerate([5, 30, 1000]):
        data = SAMPLERS[likelihood](np.full(row_count, null), np.random.default_rng(seed))
        assert not pf.fit(data, family).posterior().discoveries(fsr=0.05, null=null).any()


@pytest.mark.parametrize("family", ["normal", "npmle"])
def test_null_rows_with_covariates_give_no_discoveries(family):
    rng = np.random.default_rng(0)
    for _ in range(5):
        fit = pf.fit(pf.Normal(rng.normal(size=40), 1), family, covariates=rng.normal(size=(40, 4)))
        assert not fit.posterior().discoveries(fsr=0.05).any()


def test_npmle_controls_false_signs_among_sparse_effects_with_the_oracle_power():
    rng = np.random.default_rng(0)
    prior = priors.Mixture([priors.Discrete([0]), priors.Normal(0, 3)], [0.9, 0.1])
    counts = np.zeros(3)
    for _ in range(15):
        theta = prior.sample(3000, rng)
        data = SAMPLERS["normal"](theta, rng)
        is_discovery = pf.fit(data, "npmle").posterior().discoveries(fsr=0.05)
        is_oracle_discovery = pf.posterior(data, prior).discoveries(fsr=0.05)
        is_false = is_discovery & (data.x * theta <= 0)
        counts += np.sum([is_false, is_discovery, is_oracle_discovery], axis=1)
    false_count, discovery_count, oracle_count = counts
    assert false_count <= 0.06 * discovery_count
    assert discovery_count > 0.9 * oracle_count


@pytest.mark.parametrize(
    ("family", "likelihood", "null", "slab"),
    [
        ("normal", "normal", 0, priors.Normal(0, 3)),
        ("normal", "normal", 3, priors.Normal(5.5, 1)),
        ("gamma", "poisson", 10, priors.Gamma(1.5, 0.1)),
        ("beta", "binomial", 0.3, priors.Beta(1, 1)),
        ("inverse_gamma", "variance", 1, priors.InverseGamma(2, 10)),
    ],
)
def test_families_without_an_atom_control_false_signs_at_any_null(family, likelihood, null, slab):
    rng = np.random.default_rng(0)
    prior = priors.Mixture([priors.Discrete([null]), slab], [0.8, 0.2])
    counts = np.zeros(3)
    for _ in range(8):
        theta = prior.sample(2000, rng)
        data = SAMPLERS[likelihood](theta, rng)
        is_discovery = pf.fit(data, family).posterior().discoveries(fsr=0.05, null=null)
        is_oracle_discovery = pf.posterior(data, prior).discoveries(fsr=0.05, null=null)
        is_false = is_discovery & ((data.estimate() - null) * (theta - null) <= 0)
        counts += np.sum([is_false, is_discovery, is_oracle_discovery], axis=1)
    false_count, discovery_count, oracle_count = counts
    assert false_count <= 0.06 * discovery_count
    assert discovery_count > 0.75 * oracle_count


def test_irrelevant_covariates_give_few_false_signs_at_an_interior_null():
    rng, rates = np.random.default_rng(0), []
    for _ in range(8):
        theta = np.where(rng.random(400) < 0.9, 10, rng.gamma(1.5, 10, 400))
        data = SAMPLERS["poisson"](theta, rng)
        fit = pf.fit(data, "gamma", covariates=rng.normal(size=(400, 5)))
        rates.append(np.mean(theta[fit.posterior().discoveries(fsr=0.05, null=10)] == 10))
    assert np.mean(rates) <= 0.06


@pytest.mark.parametrize("has_covariates", [False, True])
def test_saved_fit_has_the_same_sign_rates_at_an_interior_null(tmp_path, has_covariates):
    rng = np.random.default_rng(0)
    data = SAMPLERS["poisson"](np.where(rng.random(200) < 0.9, 10, 30), rng)
    covariates = rng.normal(size=(200, 2)) if has_covariates else None
    fit = pf.fit(data, "gamma", covariates=covariates)
    fit.save(tmp_path / "model.json")
    actual = pf.load(tmp_path / "model.json").posterior(data, covariates=covariates).lfsr(10)
    np.testing.assert_allclose(actual, fit.posterior().lfsr(10), atol=1e-9)
    assert np.median(actual) > 0.8


@pytest.mark.parametrize(
    ("nulls", "weights", "message"),
    [
        ([1, 0], [[0.5, 0.5]] * 2, "increasing"),
        ([0, 1], [[0.5, 0.5]], "shape"),
        ([0], [[-0.5, 0.5]], "shape"),
        ([0], [[1, 0]], "include a member"),
    ],
)
def test_inconsistent_guard_table_is_rejected(nulls, weights, message):
    with pytest.raises(pf.InputError, match=message):
        GuardTable.from_values(nulls, weights, [priors.Normal(0, 1)])


@pytest.mark.parametrize("tail_sd", [0, 6])
def test_warm_started_guard_table_matches_separate_guards(tail_sd):
    # Only the heavy tail needs the wide member.
    rng = np.random.default_rng(0)
    rows = pf.Normal(rng.normal(rng.normal(0, tail_sd, 300) * (rng.random(300) < 0.1)), 1)
    problem = GuardProblem(rows, rows, priors.Normal(0, 1), priors.Normal(0, 5))
    table = problem.fit_table((-np.inf, np.inf))
    expected = [problem.fit_guard(null).null_proportion for null in table.nulls]
    np.testing.assert_allclose(np.array(table.weights)[:, 0], expected, atol=0.01)
    assert np.array(table.weights)[:, -1].any() == (tail_sd > 0)


def test_auto_intervals_are_near_the_oracle_width_when_the_null_is_between_two_modes():
    rng, widths = np.random.default_rng(0), np.zeros(2)
    prior = priors.Mixture([priors.Normal(-2, 0.8), priors.Normal(2, 0.8)], [0.5, 0.5])
    for _ in range(10):
        data = SAMPLERS["normal"](prior.sample(300, rng), rng)
        posteriors = pf.fit(data).posterior(), pf.posterior(data, prior)
        widths += [np.diff(posterior.interval(0.9), axis=0).mean() for posterior in posteriors]
    assert widths[0] <= 1.1 * widths[1]


def test_interval_width_tends_to_the_plug_in_width():
    rng, ratios = np.random.default_rng(0), []
    new_row = pf.Normal([0.0], 1)
    for row_count in (10, 300, 100_000):
        fit = pf.fit(pf.Normal(rng.normal(0, 2, row_count), 1), "normal")
        posteriors = fit.posterior(new_row), pf.posterior(new_row, fit.prior)
        ratios.append(np.divide(*(np.ptp(posterior.interval()) for posterior in posteriors)))
    assert ratios[0] > ratios[1] > ratios[2] == 1
    assert ratios[1] < 1.03


@pytest.mark.parametrize(
    "family", [pf.families.NPMLE(lower=0), pf.families.Unimodal(shape="non-negative")]
)
def test_intervals_stay_within_the_family_bounds(family):
    lower, upper = pf.fit(pf.Normal([-4.0, -1, 0, 0.5, 1], 1), family).posterior().interval()
    assert np.all((lower >= 0) & (upper > lower))


def test_user_defined_family_gets_calibrated_intervals(monkeypatch):
    monkeypatch.setattr(Family, "registry", dict(Family.registry))

    @dataclass(frozen=True)
    class CommonMean(Family):
        name = "common_mean"

        def maximise(self, rows):
            return Optimum(priors.Discrete([np.average(rows.x, weights=rows.weights)]))

    posterior = pf.fit(pf.Normal([0.3, -0.5, 1.1, 0.2], 1), CommonMean()).posterior()
    lower, upper = posterior.interval(0.95)
    # The common mean alone has a standard error of 0.5.
    assert np.all(upper - lower > 2 * 1.96 * 0.5)
    assert posterior.lfsr().min() > 0.2


def test_distribution_summaries_do_not_compute_the_estimation_error(monkeypatch):
    monkeypatch.delattr(prior_uncertainty, "estimate_added_variances")
    data = simulate("unequal", 200)
    fit = pf.fit(data, "point_normal")
    posterior, plug_in = fit.posterior(), pf.posterior(data, fit.prior)
    for name in ("mean", "sd", "median"):
        np.testing.assert_array_equal(getattr(posterior, name)(), getattr(plug_in, name)())
    with pytest.raises(NameError):
        posterior.interval()


def test_saved_pickled_and_digest_fits_have_the_same_bounds(tmp_path):
    data = simulate("unequal", 60)
    fit = pf.fit(data, "npmle")
    fit.save(tmp_path / "model.json")
    digest = Digest.of(data.take(slice(20))) + Digest.of(data.take(slice(20, None)))
    payload = pickle.dumps(fit.without_rows())
    assert b"LazyPriorUncertainty" not in payload
    expected = list(fit.posterior().columns().values())
    for other in (
        pf.load(tmp_path / "model.json"),
        pickle.loads(payload),
        fit_digest(digest, "npmle"),
    ):
        actual = list(other.posterior(data).columns().values())
        np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_version_2_file_of_a_named_family_says_that_it_omits_the_estimation_error():
    directory = Path(__file__).with_name("version_2")
    for name in ("point_normal", "gamma_covariates"):
        assert "fit again" in str(pf.load(directory / f"{name}.json"))
    assert "fit again" not in str(pf.load(directory / "auto.json"))
