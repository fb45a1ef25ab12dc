import json

import numpy as np
import pytest
from scipy import special, stats

import priorfit as pf
from priorfit.covariates.transform import LocationScaleTransform

CASES = [
    ("normal", "auto"),
    ("normal", "npmle"),
    ("normal", "point_laplace"),
    ("normal", "unimodal"),
    ("half null", "auto"),
    ("student_t", "normal"),
    ("poisson", "auto"),
    ("poisson", "gamma"),
    ("poisson", "npmle"),
    ("binomial", "auto"),
    ("binomial", "beta"),
]
parametrize_cases = pytest.mark.parametrize(("scenario", "family"), CASES)


def get_covariate_row(covariates, index):
    return {name: column[index] for name, column in covariates.items()}


def get_precision_argument(data, index):
    name = list(data.columns)[1]
    return {name: float(data.columns[name][index])}


@parametrize_cases
def test_row_posterior_matches_posterior_under_prior_at(
    scenario, family, simulate_example, fit_example
):
    (data, covariates, _), fit = simulate_example(scenario), fit_example(scenario, family)
    posterior = fit.posterior().take(slice(4))
    threshold = float(np.median(data.estimate()))
    for index in range(4):
        prior = fit.prior_at(
            get_covariate_row(covariates, index), **get_precision_argument(data, index)
        )
        expected = pf.posterior(data.take(np.array([index])), prior)
        tolerance = {"abs": 1e-3 * expected.sd()[0] + 1e-9}
        for summary in ("mean", "sd", "median"):
            assert getattr(posterior, summary)()[index] == pytest.approx(
                getattr(expected, summary)()[0], **tolerance
            )
        assert posterior.expected_loss(threshold)[index] == pytest.approx(
            expected.expected_loss(threshold)[0], **tolerance
        )
        assert posterior.cdf(threshold)[index] == pytest.approx(
            expected.cdf(threshold)[0], abs=1e-3
        )
        assert posterior.lfsr(threshold)[index] >= expected.lfsr(threshold)[0] - 1e-3
        assert posterior.before().mean()[index] == pytest.approx(prior.mean(), rel=0.02, abs=1e-6)
        assert fit.marginal()[index] == pytest.approx(
            pf.marginal(expected.data, prior)[0], rel=1e-3
        )


def test_nonlinear_posterior_matches_grid_integration(simulate_example, fit_example):
    (data, _, _), fit = simulate_example("binomial"), fit_example("binomial", "beta")
    model, posterior = fit.dependence, fit.posterior()
    transform: LocationScaleTransform = model.compute_transform(
        model.build_bases(data, fit.covariates)
    )
    tau = np.linspace(0, 1, 20_001)[1:-1, None]
    linear_predictor = (
        transform.pivot
        + transform.shift[:9]
        + transform.scale_factor[:9] * (special.logit(tau) - transform.pivot)
    )
    theta = special.expit(linear_predictor)
    joint = stats.beta.pdf(tau, model.base_prior.a, model.base_prior.b) / 20_000
    joint = joint * stats.binom.pmf(data.successes[:9], data.trials[:9], theta)
    assert fit.marginal()[:9] == pytest.approx(joint.sum(axis=0), rel=1e-5)
    assert posterior.mean()[:9] == pytest.approx((joint * theta).sum(0) / joint.sum(0), rel=1e-5)
    assert fit.log_likelihood == pytest.approx(np.log(fit.marginal()).sum())


@parametrize_cases
def test_posterior_summaries_are_consistent(scenario, family, simulate_example, fit_example):
    (data, _, theta), fit = simulate_example(scenario), fit_example(scenario, family)
    posterior = fit.posterior()
    lower, upper = posterior.quantile(0.05), posterior.quantile(0.95)
    assert np.all(posterior.cdf(upper) >= 0.95 - 1e-6)
    assert np.all(posterior.cdf(lower - 1e-4 * np.abs(lower) - 1e-9) <= 0.05 + 1e-6)
    assert posterior.quantile(np.full(len(data), 0.95)) == pytest.approx(upper, rel=1e-5)
    subset = posterior.take(slice(20))
    assert (subset.sample(400, rng=0) <= upper[:20] + 1e-9).mean() > 0.93
    if family == "auto":
        lower, upper = posterior.interval(0.9)
        assert np.mean((lower <= theta) & (theta <= upper)) > 0.85
    errors = [np.mean((estimate - theta) ** 2) for estimate in (posterior.mean(), data.estimate())]
    assert errors[0] < errors[1]


@parametrize_cases
def test_loaded_model_reproduces_posterior_of_new_rows(
    scenario, family, simulate_example, fit_example, tmp_path
):
    (data, covariates, _), fit = simulate_example(scenario), fit_example(scenario, family)
    fit.save(tmp_path / "model.json")
    loaded, rows = pf.load(tmp_path / "model.json"), np.arange(20)
    new_rows = data.take(rows), {name: column[rows] for name, column in covariates.items()}
    expected, actual = (
        model.posterior(new_rows[0], covariates=new_rows[1]).columns(null=0.3)
        for model in (fit, loaded)
    )
    assert all(np.array_equal(expected[name], actual[name]) for name in expected)
    assert expected["post_mean"] == pytest.approx(fit.posterior().mean()[:20], rel=1e-5, abs=1e-8)
    assert loaded.to_json() == fit.to_json()
    assert loaded.coefficients().equals(fit.coefficients())


@pytest.mark.parametrize(
    "corrupt_record",
    [
        lambda record: record.update(likelihood="variance"),
        lambda record: record.update(null_share=2),
        lambda record: record.update(columns=[]),
        lambda record: record["location"]["coefficients"].pop(),
        lambda record: record["location"]["features"][0].update(unit=0),
        lambda record: record["location"]["factors"][0]["effects"].pop(),
        lambda record: record["scale"].update(features=7),
        lambda record: record.pop("guard"),
    ],
)
def test_load_rejects_corrupt_covariate_model(corrupt_record, fit_example, tmp_path):
    document = json.loads(fit_example("normal", "npmle").to_json())
    corrupt_record(document["fit"]["dependence"])
    (tmp_path / "model.json").write_text(json.dumps(document))
    with pytest.raises(pf.InputError, match="cannot load"):
        pf.load(tmp_path / "model.json")


@pytest.mark.parametrize("scenario", ["normal", "half null"])
def test_posterior_handles_missing_exact_and_uninformative_estimates(scenario, fit_example):
    fit = fit_example(scenario, "auto")
    covariates = {"a": [1.0] * 4, "b": [0.0] * 4, "g": ["y"] * 4}
    rows = pf.Normal([np.nan, 0.1, 5.0, 1e7], [1, 0, np.inf, 1])
    columns = fit.posterior(rows, covariates=covariates).columns()
    assert all(np.isnan(values[0]) and np.isfinite(values[2:]).all() for values in columns.values())
    exact_row = [values[1] for values in columns.values()]
    np.testing.assert_array_equal(exact_row, [0.1, 0, 0.1, 0.1, np.nan, np.nan])
    assert columns["post_mean"][2] == pytest.approx(
        fit.prior_at(get_covariate_row(covariates, 0), se=np.inf).mean()
    )
    assert columns["post_mean"][3] == pytest.approx(1e7, abs=1)


@pytest.mark.parametrize("scenario", ["poisson", "binomial"])
def test_posterior_handles_missing_and_uninformative_counts(
    scenario, fit_example, simulate_example
):
    fit = fit_example(scenario, "auto")
    covariates = {"a": [0, 1, 1e9, -1e9], "b": [0, 0, 1e9, 0], "g": ["y"] * 4}
    rows = type(simulate_example(scenario)[0])([None, 0, 3, 3], [5, 0, 9, 9])
    columns = fit.posterior(rows, covariates=covariates).columns(null=0.2)
    assert all(np.isnan(values[0]) and np.isfinite(values[1:]).all() for values in columns.values())
    prior = fit.prior_at(get_covariate_row(covariates, 1), **get_precision_argument(rows, 1))
    assert columns["post_lower"][1] < prior.median() < columns["post_upper"][1]


def test_false_sign_rate_is_controlled_under_varying_location(simulate_example, fit_example):
    (_, _, theta), fit = simulate_example("half null"), fit_example("half null", "auto")
    assert fit.dependence.null_proportion == pytest.approx(0.5, abs=0.1)
    for posterior in (fit.posterior(), fit_example("half null", "point_normal").posterior()):
        is_discovery = posterior.svalue() <= 0.05
        assert is_discovery.sum() > 80
        assert np.mean(posterior.mean()[is_discovery] * theta[is_discovery] <= 0) < 0.1


@pytest.mark.parametrize("scenario", ["normal", "binomial"])
def test_decision_summaries_match_posterior_samples(scenario, fit_example):
    posterior = fit_example(scenario, "auto").posterior().take(slice(12))
    draws = posterior.sample(4000, rng=0)
    assert posterior.ranks() == pytest.approx(stats.rankdata(-draws, axis=1).mean(axis=0), abs=0.15)
    assert posterior.beats(0)[1:] == pytest.approx(
        (draws > draws[:, :1]).mean(axis=0)[1:], abs=0.03
    )
    assert np.all((posterior.credibility() > 0) & (posterior.credibility() <= 1))
    assert np.isfinite(posterior.spread_matched()).all()


@pytest.mark.parametrize("slope", [0, 0.2])
@pytest.mark.parametrize("scenario", ["normal", "poisson", "binomial"])
def test_outlier_with_missing_covariate_is_not_overshrunk_by_sparse_prior(scenario, slope):
    rng = np.random.default_rng(0)
    x, effect = rng.normal(size=3000), (rng.random(3000) < 0.1) * rng.normal(0, 1, 3000)
    linear_predictor = slope * x + effect
    if scenario == "normal":
        data = pf.Normal(rng.normal(linear_predictor, 0.3), 0.3)
        new_rows = pf.Normal([-2.5, 2.5], 0.3)
    elif scenario == "poisson":
        data = pf.Poisson(rng.poisson(20 * np.exp(linear_predictor)), 20)
        new_rows = pf.Poisson([2, 200], 20)
    else:
        data = pf.Binomial(rng.binomial(50, 1 / (1 + np.exp(-linear_predictor))), 50)
        new_rows = pf.Binomial([4, 46], 50)
    posterior = pf.fit(data, covariates={"x": x}).posterior(
        new_rows, covariates={"x": [np.nan] * 2}
    )
    stabilised = new_rows.stabilise(np.array([posterior.mean(), new_rows.estimate()]))
    assert np.abs(np.diff(stabilised, axis=0) / new_rows.width()).max() < 2
