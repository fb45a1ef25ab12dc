import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, special, stats

import priorfit as pf


def get_coefficients(fit):
    return {(part, term): (value, se) for part, term, value, se in fit.coefficients().rows()}


def simulate_design(row_count=300, seed=1):
    rng = np.random.default_rng(seed)
    X = rng.normal([5, -2], [2, 0.1], (row_count, 2))
    return rng, X, np.column_stack([np.ones(row_count), X]), rng.uniform(0.5, 2, row_count)


def test_normal_family_is_a_random_effects_regression():
    rng, X, design_matrix, se = simulate_design()
    x = rng.normal(design_matrix @ [1, 0.5, 4], np.hypot(se, 1.2))

    def compute_restricted_likelihood(variance):
        weights = 1 / (variance + se**2)
        inverse = np.linalg.inv(design_matrix.T * weights @ design_matrix)
        beta = inverse @ (design_matrix.T * weights) @ x
        deviance = weights @ (x - design_matrix @ beta) ** 2 - np.log(weights).sum()
        return deviance - np.linalg.slogdet(inverse)[1], beta, np.sqrt(np.diag(inverse))

    variance = optimize.minimize_scalar(
        lambda v: compute_restricted_likelihood(v)[0], bounds=(0, 9)
    ).x
    fit = pf.fit(pf.Normal(x, se), "normal", covariates=X, vary="location")
    (_, beta, standard_errors), actual = compute_restricted_likelihood(variance), fit.coefficients()
    assert actual["term"].to_list() == ["intercept", "x1", "x2"]
    assert np.abs(actual["estimate"].to_numpy() - beta) / standard_errors == pytest.approx(
        0, abs=0.02
    )
    assert actual["se"].to_numpy() == pytest.approx(standard_errors, rel=0.05)
    assert fit.prior.var() == pytest.approx(variance, rel=0.02)
    assert fit.converged


def test_gamma_family_is_a_negative_binomial_regression():
    rng, X, design_matrix, exposure = simulate_design()
    counts = rng.poisson(exposure * np.exp(design_matrix @ [2, 0.2, 1]) * rng.gamma(4, 1 / 4, 300))

    def compute_negative_log_likelihood(parameters):
        shape = np.exp(parameters[3])
        return -stats.nbinom.logpmf(
            counts, shape, shape / (shape + exposure * np.exp(design_matrix @ parameters[:3]))
        )

    reference = optimize.minimize(
        lambda parameters: compute_negative_log_likelihood(parameters).sum(), [2, 0.2, 1, 1]
    )
    fit = pf.fit(pf.Poisson(counts, exposure), "gamma", covariates=X, vary="location")
    actual = fit.coefficients()
    assert np.abs(actual["estimate"].to_numpy() - reference.x[:3]).max() < 0.05 * actual["se"].max()
    assert -reference.fun - 0.05 < fit.log_likelihood <= -reference.fun + 1e-6


@pytest.mark.parametrize("likelihood", ["normal", "student_t", "poisson", "binomial"])
def test_coefficients_match_simulated_values(likelihood, fit_example):
    actual = get_coefficients(
        fit_example(likelihood, "auto" if likelihood != "student_t" else "normal")
    )
    link_factor = 0.5 if likelihood == "poisson" else 1
    for key, expected in {("location", "a"): 0.6 * link_factor, ("scale", "b"): 0.6}.items():
        assert abs(actual[key][0] - expected) < 3.5 * actual[key][1] < 0.35
    contrast = actual["location", "g = y"][0] - actual["location", "g = x"][0]
    assert contrast == pytest.approx(0.8 * link_factor, abs=0.2)


@pytest.mark.parametrize("family", ["normal", "npmle"])
def test_standard_errors_are_calibrated(family):
    z = []
    for seed in range(24):
        rng, X, _, se = simulate_design(200, seed)
        theta = X[:, 0] + np.exp(0.4 * (X[:, 0] - 5)) * 3 * rng.normal(size=200)
        actual = get_coefficients(
            pf.fit(pf.Normal(rng.normal(theta, se), se), family, covariates=X)
        )
        expected_coefficients = {("location", "x1"): 1, ("location", "x2"): 0, ("scale", "x1"): 0.4}
        z.append(
            [
                (actual[key][0] - expected) / actual[key][1]
                for key, expected in expected_coefficients.items()
            ]
        )
    assert np.sqrt(np.mean(np.square(z), axis=0)) == pytest.approx(1, abs=0.35)


def test_small_groups_are_partially_pooled():
    group, coverage = np.repeat(np.arange(300), 3), []
    prior_covariance = np.full((3, 3), 1.5**2) + np.eye(3)
    for rng in map(np.random.default_rng, range(4)):
        theta = rng.normal(0, 1.5, 300)[group] + rng.normal(0, 1, 900)
        data = pf.Normal(rng.normal(theta, 1), 1)
        fit = pf.fit(data, covariates={"g": group.astype(str)})
        oracle_mean = (
            data.x.reshape(-1, 3) @ np.linalg.solve(prior_covariance + np.eye(3), prior_covariance)
        ).ravel()
        regrets = [
            np.mean((model.posterior().mean() - oracle_mean) ** 2) for model in (fit, pf.fit(data))
        ]
        assert regrets[0] < 0.15 * regrets[1]
        lower, upper = fit.posterior().interval(0.9)
        coverage.append((lower <= theta) & (theta <= upper))
    assert 0.87 < np.mean(coverage) < 0.95
    new_posterior = fit.posterior(pf.Normal([0, 0], np.inf), covariates={"g": ["7", "never seen"]})
    assert (
        new_posterior.sd()[0] < new_posterior.sd()[1] == pytest.approx(np.hypot(1.5, 1), rel=0.05)
    )
    assert new_posterior.mean()[1] == pytest.approx(data.x.mean(), abs=0.1)


def test_any_container_gives_the_same_fit(simulate_example):
    data, covariates, _ = simulate_example("normal")
    expected = pf.fit(data, "normal", covariates=covariates).posterior().mean()
    frame = pd.DataFrame(covariates)
    for input_columns in [
        frame,
        frame.astype({"g": "category", "a": "Float64"}),
        pl.DataFrame(covariates),
        pl.DataFrame(covariates).cast({"g": pl.Categorical}),
        frame.to_numpy(),
        frame.to_numpy().tolist(),
    ]:
        fit = pf.fit(data, "normal", covariates=input_columns)
        assert fit.posterior().mean() == pytest.approx(expected, abs=1e-12)
        assert fit.posterior(data, covariates=frame.to_numpy()).mean() == pytest.approx(expected)


@pytest.mark.parametrize("family", ["normal", "auto"])
def test_fit_is_invariant_to_units_row_order_and_weighted_duplicates(
    family, simulate_example, fit_example
):
    data, covariates, _ = simulate_example("normal")
    expected, order = fit_example("normal", family).posterior().mean(), np.arange(400)[::-1]

    def compute_means(rows, input_columns):
        return pf.fit(rows, family, covariates=input_columns).posterior().mean()

    rescaled = {**covariates, "a": 1e9 + 1e3 * covariates["a"]}
    actual = compute_means(pf.Normal(1e-8 * data.x, 1e-8 * data.se), rescaled)
    assert (1e8 * actual - expected) / data.se == pytest.approx(0, abs=0.01)
    actual = compute_means(
        data.take(order), {name: column[order] for name, column in covariates.items()}
    )
    assert (actual[order] - expected) / data.se == pytest.approx(0, abs=1e-6)
    duplicated = {name: np.tile(column, 2) for name, column in covariates.items()}
    actual = compute_means(pf.Normal(np.tile(data.x, 2), np.tile(data.se, 2)), duplicated)[:400]
    weighted = compute_means(pf.Normal(data.x, data.se, weights=2), covariates)
    assert (actual - weighted) / data.se == pytest.approx(0, abs=1e-6)


def test_fit_handles_missing_constant_and_collinear_covariates():
    rng, X, _, se = simulate_design()
    is_missing = np.arange(300) < 60
    x = rng.normal(np.where(is_missing, 20, X[:, 0]), se)
    input_columns = {"a": np.where(is_missing, np.nan, X[:, 0]), "one": np.ones(300), "b": X[:, 1]}
    input_columns |= {
        "twice b": 2 * X[:, 1] + 1,
        "kind": [None] * 9 + ["u"] * 291,
        "none": [None] * 300,
    }
    fit = pf.fit(pf.Normal(x, se), "normal", covariates=input_columns)
    assert "determined by other covariates: one, none, twice b" in str(fit)
    assert get_coefficients(fit)["location", "a is missing"][0] == pytest.approx(15, abs=0.5)
    assert ("location", "kind is missing") in get_coefficients(fit)
    assert fit.prior_at({"a": None, "b": -2, "kind": "u"}).mean() == pytest.approx(20, abs=0.5)
    constant = pf.fit(pf.Normal(x, se), "normal", covariates=np.ones(300))
    assert constant.posterior().mean() == pytest.approx(
        pf.fit(constant.data, "normal").posterior().mean()
    )


def test_far_outlier_does_not_move_the_coefficients():
    rng, X, _, se = simulate_design()
    x = rng.normal(X[:, 0], np.hypot(se, 1))
    x[0] = 1e6
    fit = pf.fit(pf.Normal(x, se), covariates=X)
    assert get_coefficients(fit)["location", "x1"][0] == pytest.approx(1, abs=0.15)
    assert fit.posterior().mean()[0] == pytest.approx(1e6, abs=1)


@pytest.mark.parametrize("family", ["auto", "beta"])
def test_fit_is_finite_under_complete_separation(family):
    dose = np.linspace(-1, 1, 60)
    posterior = pf.fit(pf.Binomial(10 * (dose > 0), 10), family, covariates=dose).posterior()
    assert np.all(np.abs(posterior.mean() - (dose > 0)) < 0.5)
    assert special.logit(posterior.mean()[[5, -5]]) @ [-1, 1] > 6


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda data, columns, fit: pf.fit(data, covariates=columns["a"][:-1]),
            "lengths must be the same",
        ),
        (
            lambda data, columns, fit: pf.fit(data, covariates={"a": columns["a"] * np.inf}),
            "must be finite",
        ),
        (
            lambda data, columns, fit: pf.fit(data, covariates={"id": columns["a"].astype(str)}),
            "identifier",
        ),
        (lambda data, columns, fit: pf.fit(data, covariates={}), "no column"),
        (lambda data, columns, fit: pf.fit(data, covariates="a"), "must be a data frame"),
        (lambda data, columns, fit: pf.fit(data, covariates=columns, vary="shape"), "vary"),
        (
            lambda data, columns, fit: pf.fit(pf.Variance(data.se, 3), covariates=columns),
            "not variance data",
        ),
        (
            lambda data, columns, fit: pf.fit(data.take(slice(3)), covariates=np.eye(3)),
            "usable rows",
        ),
        (lambda data, columns, fit: fit.posterior(data), "pass covariates="),
        (
            lambda data, columns, fit: fit.posterior(data, covariates={"a": columns["a"]}),
            "varies with 'b'",
        ),
        (
            lambda data, columns, fit: fit.posterior(data, covariates=columns["a"]),
            "has 3 covariates",
        ),
        (
            lambda data, columns, fit: fit.posterior(
                data, covariates={**columns, "a": columns["g"]}
            ).mean(),
            "now holds text",
        ),
        (lambda data, columns, fit: fit.prior_at(columns, exposure=1), "cannot vary with exposure"),
        (
            lambda data, columns, fit: pf.fit(data, "normal").posterior(covariates=columns),
            "without covariates",
        ),
    ],
)
def test_invalid_covariates_raise_input_error(call, message, simulate_example, fit_example):
    with pytest.raises(pf.InputError, match=message):
        call(*simulate_example("normal")[:2], fit_example("normal", "normal"))


def test_extreme_covariate_does_not_bias_binomial_coefficient():
    rng = np.random.default_rng(0)
    dose = np.append(rng.normal(size=199), 1e3)
    data = pf.Binomial(rng.binomial(50, special.expit(rng.normal(2 * dose, 0.3))), 50)
    fit = pf.fit(data, "beta", covariates=dose)
    assert fit.posterior().mean()[-1] == pytest.approx(1)
    assert get_coefficients(fit)["location", "x1"][0] == pytest.approx(2, abs=0.2)


def test_coefficients_are_finite_if_base_prior_has_no_mean():
    rng = np.random.default_rng(0)
    dose = rng.normal(size=200)
    data = pf.Poisson(rng.poisson(np.exp(dose) * np.minimum(1 / rng.gamma(0.7, 1, 200), 1e6)))
    fit = pf.fit(data, "inverse_gamma", covariates=dose, vary="location")
    assert get_coefficients(fit)["location", "x1"][0] == pytest.approx(1, abs=0.3)
    assert np.isfinite(fit.coefficients()["estimate"].to_numpy()).all()


@pytest.mark.parametrize("likelihood", ["normal", "poisson", "binomial"])
@pytest.mark.parametrize("covariate_type", ["category", "number"])
def test_rows_with_unseen_covariates_are_not_overshrunk(likelihood, covariate_type):
    rng = np.random.default_rng(0)
    group, dose = np.repeat(np.arange(80), 6), rng.normal(size=480)
    linear_predictor = rng.normal(0, 1.2, 80)[group] if covariate_type == "category" else 1.2 * dose
    linear_predictor += rng.normal(0, 0.05, 480)
    theta = {
        "normal": linear_predictor,
        "poisson": np.exp(linear_predictor),
        "binomial": special.expit(linear_predictor),
    }[likelihood]
    templates = {"normal": pf.Normal(0 * dose, 0.2), "poisson": pf.Poisson(0 * group, 25)}
    data = templates.get(likelihood, pf.Binomial(0 * group, 100)).simulate(theta, rng)
    observed_values, unseen_values = (
        (group.astype(str), ["new"] * 480)
        if covariate_type == "category"
        else (dose, dose * np.nan)
    )
    fit = pf.fit(data, covariates={"c": observed_values})
    mixed_values = np.where(group % 2, observed_values, unseen_values)
    posterior = fit.posterior(data, covariates={"c": mixed_values})
    is_observed, lower, upper = group % 2 == 1, *posterior.interval(0.9)
    assert posterior.mean()[is_observed] == pytest.approx(
        fit.posterior().mean()[is_observed], rel=1e-4, abs=1e-6
    )
    errors = [
        np.mean((estimate - theta)[~is_observed] ** 2)
        for estimate in (posterior.mean(), data.estimate())
    ]
    assert errors[0] < 1.1 * errors[1]
    assert np.mean(((lower <= theta) & (theta <= upper))[~is_observed]) > 0.85
    prior = fit.prior_at({"c": unseen_values[0]})
    assert posterior.mean()[0] == pytest.approx(
        pf.posterior(data.take(slice(1)), prior).mean()[0], rel=1e-3
    )
