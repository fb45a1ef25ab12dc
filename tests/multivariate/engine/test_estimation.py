"""Fitted models on simulated and real rows. benchmarks/multivariate.py has the long runs."""

import json

import numpy as np
import pytest
from multivariate_reference import (
    build_equicorrelation,
    draw_errors,
    draw_shared_effects,
    score_discoveries,
)
from scipy import special

import priorfit as pf
from priorfit.errors import InputError
from priorfit.fitting.loading import decode_fit
from priorfit.fitting.serialisation.document import Record
from priorfit.multivariate.engine import decode_model, estimate_model

LOADINGS = np.array([1.0, 0.7, -0.8, 0.0, 1.2])


def simulate_rows(seed, row_count=600, correlation=0.0, has_equal_errors=True, loadings=LOADINGS):
    rng = np.random.default_rng(seed)
    theta = draw_shared_effects(rng, row_count, loadings)
    se = np.ones(theta.shape) if has_equal_errors else rng.uniform(0.5, 2, theta.shape)
    return theta, theta + draw_errors(rng, se, correlation), se


def compute_means(x, se):
    return estimate_model(x, se).compute_cell_summaries(x, se).mean


def compute_excess_error(means, theta, x, se, correlation=0.0):
    """Return the mean squared error relative to that under the true prior of `simulate_rows`."""
    precision = np.linalg.inv(build_equicorrelation(5, correlation))
    weighted = LOADINGS / se @ precision / se
    scores, information = (weighted * x).sum(axis=1), weighted @ LOADINGS + 1 / 9
    log_odds = np.log(0.3 / 0.7) + (scores**2 / information - np.log(9 * information)) / 2
    oracle_means = np.outer(special.expit(log_odds) * scores / information, LOADINGS)
    return np.mean((means - theta) ** 2) / np.mean((oracle_means - theta) ** 2) - 1


def reload_model(record):
    return decode_model(Record(json.loads(json.dumps(record))), decode_fit)


@pytest.mark.parametrize("has_equal_errors", [True, False])
@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_shared_effects_and_error_correlation_are_recovered(correlation, has_equal_errors):
    theta, x, se = simulate_rows(0, 1000, correlation, has_equal_errors)
    model = estimate_model(x, se)
    summaries = model.compute_cell_summaries(x, se)
    lower, upper = model.compute_cell_bounds(x, se, 0.9)
    false_count, correct_count = score_discoveries(summaries.signed_lfsr, theta)
    np.testing.assert_allclose(model.correlation[np.triu_indices(5, 1)], correlation, atol=0.07)
    assert compute_excess_error(summaries.mean, theta, x, se, correlation) < 0.08
    assert np.mean(((lower <= theta) & (theta <= upper))[theta != 0]) > 0.75
    assert false_count < 0.06 * correct_count
    assert correct_count > 600


@pytest.mark.parametrize(
    ("shape", "correlation"), [((400, 5), 0.0), ((400, 5), 0.5), ((300, 30), 0)]
)
def test_null_rows_give_no_discoveries(shape, correlation):
    se = np.ones(shape)
    for seed in range(100, 104):
        x = draw_errors(np.random.default_rng(seed), se, correlation)
        assert np.abs(estimate_model(x, se).compute_cell_summaries(x, se).signed_lfsr).min() > 0.05


@pytest.mark.parametrize("correlation", [0.0, 0.5])
def test_cells_that_are_null_at_random_keep_the_false_sign_rate(correlation):
    rng, se, false_shares = np.random.default_rng(1), np.ones((1500, 8)), []
    for _ in range(3):
        theta = draw_shared_effects(rng, 1500, np.full(8, 1.3)) * (rng.random(se.shape) < 0.6)
        x = theta + draw_errors(rng, se, correlation)
        summaries = estimate_model(x, se).compute_cell_summaries(x, se)
        false_count, correct_count = score_discoveries(summaries.signed_lfsr, theta)
        false_shares.append(false_count / (false_count + correct_count))
    assert np.mean(false_shares) < 0.06


def test_unidentified_correlation_keeps_coverage():
    # These estimates have the distribution of purely shared effects with independent errors.
    rng, se = np.random.default_rng(0), np.ones((800, 5))
    theta = draw_errors(rng, se, 0.5)
    x = theta + draw_errors(rng, se, 0.5)
    model = estimate_model(x, se)
    lower, upper = model.compute_cell_bounds(x, se, 0.9)
    assert np.mean((lower <= theta) & (theta <= upper)) > 0.87
    assert any("correlation" in note for note in model.notes)
    for weights in (np.ones(5), np.array([1.0, -1, 0, 0, 0])):
        ((_, posteriors),) = model.iterate_contrast_posteriors(x, se, weights)
        lower, upper = posteriors.compute_bounds(0.9)
        assert np.mean((lower <= theta @ weights) & (theta @ weights <= upper)) > 0.87


def test_mixed_patterns_are_separated():
    rng = np.random.default_rng(0)
    directions = np.array([[1.0, 1, 1, 0, 0, 0], [0, 0, 1, -2, 1, 1], [0] * 6])
    theta = rng.normal(0, 3, (2000, 1)) * directions[rng.choice(3, 2000, p=[0.15, 0.15, 0.7])]
    x = theta + rng.normal(size=theta.shape)
    null, *patterns = estimate_model(x, np.ones(x.shape)).list_patterns()
    assert (null.name, len(patterns)) == ("null", 2)
    for direction in directions[:2] / np.linalg.norm(directions[:2], axis=1, keepdims=True):
        assert (
            max(direction @ p.covariance @ direction / p.covariance.trace() for p in patterns)
            > 0.98
        )


def test_means_are_equivariant_to_units_order_and_sign():
    _, x, se = simulate_rows(0, 400, 0.3, has_equal_errors=False)
    expected, units = compute_means(x, se), 10.0 ** np.array([-40, -3, 0, 7, 40])
    np.testing.assert_allclose(compute_means(x * units, se * units) / units, expected, atol=1e-6)
    reflected = -compute_means(-x[::-1, ::-1], se[::-1, ::-1])[::-1, ::-1]
    np.testing.assert_allclose(reflected, expected, atol=1e-6)


@pytest.mark.parametrize("row_count", [12, 500])
def test_few_rows_or_independent_columns_get_the_univariate_answer(row_count):
    rng = np.random.default_rng(2)
    theta = rng.normal(0, 4, (row_count, 4)) * (rng.random((row_count, 4)) < 0.3)
    x, se = theta + rng.normal(size=theta.shape), np.ones(theta.shape)
    model = estimate_model(x, se)
    summaries = reload_model(model.record()).compute_cell_summaries(x, se)
    expected = pf.fit(pf.Normal(x[:, 1], se[:, 1])).posterior()
    np.testing.assert_allclose(summaries.mean[:, 1], expected.mean(), atol=1e-9)
    np.testing.assert_allclose(np.abs(summaries.signed_lfsr[:, 1]), expected.lfsr(), atol=1e-9)


def test_column_fits_propagate_correlated_errors_to_contrasts_and_samples():
    rng, se = np.random.default_rng(0), np.ones((400, 3))
    theta = rng.choice([-60.0, 0, 25], se.shape) + rng.normal(0, 4, se.shape)
    x = theta + draw_errors(rng, se, 0.5)
    model = estimate_model(x, se, 0.5 + 0.5 * np.eye(3))
    assert model.column_fits is not None
    ((_, posteriors),) = model.iterate_contrast_posteriors(x, se, np.ones(3))
    mean, sd = posteriors.fitted.compute_moments()
    assert np.mean(sd**2) == pytest.approx(np.mean((mean - theta.sum(axis=1)) ** 2), rel=0.15)
    sums = model.draw_samples(x[:40], se[:40], 400, rng).sum(axis=2)
    assert sums.var(axis=0).mean() == pytest.approx(np.mean(sd[:40] ** 2), rel=0.1)


def test_effects_proportional_to_errors_are_detected():
    theta, x, _ = simulate_rows(0)
    se = np.exp(np.random.default_rng(1).normal(size=(len(x), 1))) * np.ones(5)
    model = estimate_model(x * se, se)
    assert model.standardiser.se_exponent == 1
    means = model.compute_cell_summaries(x * se, se).mean / se
    assert compute_excess_error(means, theta, x, np.ones(x.shape)) < 0.08
    huge, missing = (np.where(np.arange(5) == 1, value, se[:20]) for value in (1e12, np.inf))
    actual, expected = (model.compute_cell_summaries(x[:20], e).mean for e in (huge, missing))
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_offset_and_outliers_are_not_shrunk_to_zero():
    theta, x, se = simulate_rows(0)
    assert compute_excess_error(compute_means(x + 1e4, se) - 1e4, theta, x, se) < 0.15
    model, outlier = estimate_model(x, se), np.array([[0, 0, 0, 500.0, 0]])
    np.testing.assert_allclose(
        model.compute_cell_summaries(outlier, se[:1]).mean, outlier, atol=0.1
    )


def test_huge_errors_act_as_missing_cells():
    theta, x, se = simulate_rows(0)
    is_missing = np.random.default_rng(1).random(x.shape) < 0.15
    predicted = compute_means(np.where(is_missing, np.nan, x), se)
    assert np.mean((predicted - theta)[is_missing] ** 2) < 0.25 * np.mean(theta**2)
    means = compute_means(np.where(is_missing, 0, x), np.where(is_missing, 1e8, se))
    assert np.mean((means - predicted) ** 2) < 0.005


def test_duplicate_columns_add_no_evidence():
    theta, x, se = simulate_rows(0, loadings=np.ones(1))
    x, se = np.repeat(x, 3, axis=1), np.repeat(se, 3, axis=1)
    summaries = estimate_model(x, se).compute_cell_summaries(x, se)
    assert np.mean(summaries.sd**2) == pytest.approx(
        np.mean((summaries.mean - theta) ** 2), rel=0.25
    )


def test_more_columns_than_rows():
    theta, x, se = simulate_rows(0, 40, loadings=np.ones(60))
    assert np.mean((compute_means(x, se) - theta) ** 2) < 0.05


def test_rare_effects_survive_subsampling():
    rng = np.random.default_rng(0)
    x, se = rng.normal(size=(100_000, 3)), np.broadcast_to(1.0, (100_000, 3))
    x[1::1000] += rng.normal(0, 8, (100, 1))
    null, shared = estimate_model(x, se).list_patterns()[:2]
    assert (null.name, shared.name) == ("null", "shared")
    assert shared.weight == pytest.approx(0.001, rel=0.5)


def test_lifts_whose_errors_share_their_noise_give_no_discoveries():
    rng = np.random.default_rng(0)
    visits = rng.binomial(20_000, 0.02, (2, 300))
    control, treated = np.stack([visits, rng.binomial(visits, 0.5)], axis=2)
    ratio = treated / control
    x, se = ratio - 1, ratio * np.sqrt(1 / control + 1 / treated - 2 / 20_000)
    model = reload_model(estimate_model(x, se).record())
    assert model.corrections
    assert np.abs(model.compute_cell_summaries(x, se).signed_lfsr).min() > 0.05


def test_gtex_held_out_likelihood_exceeds_udr(shared_data):
    z = np.loadtxt(
        shared_data("gtex_z_1000x44.csv"), delimiter=",", skiprows=1, usecols=range(1, 45)
    )
    is_held_out, se = np.arange(len(z)) % 5 == 4, np.ones(z.shape)
    model = estimate_model(z[~is_held_out], se[~is_held_out], np.eye(44))
    assert model.compute_log_marginal(z[is_held_out], se[is_held_out]).mean() > -79.68


def test_unusable_input_is_rejected():
    with pytest.raises(InputError, match="257 columns, but the limit is 256"):
        estimate_model(np.zeros((2, 257)), np.ones((2, 257)))
    with pytest.raises(InputError, match="column 1 has no usable cell"):
        estimate_model(np.array([[1, np.nan], [2, 3]]), np.array([[1.0, 1], [1, 0]]))


@pytest.fixture(scope="module")
def saved_model():
    _, x, se = simulate_rows(0, correlation=0.4)
    return estimate_model(x, se), x, se


def test_record_round_trip_preserves_summaries(saved_model):
    model, x, se = saved_model
    loaded = reload_model(model.record())
    np.testing.assert_allclose(
        loaded.compute_cell_summaries(x, se), model.compute_cell_summaries(x, se), atol=1e-12
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("column_scales", [1, 1, 1, 1, -1]),
        ("se_exponent", 2),
        ("reference", 9),
        ("correlation", np.ones((5, 5)).tolist()),
        ("joint_models", []),
        ("column_fits", []),
        ("kind", "other"),
        ("loadings", [[1, 2]]),
        ("scales", [0.0]),
        ("weights", [5.0]),
        ("null_proportions", [[1.0] * 5]),
        ("min_variance", -1),
    ],
)
def test_decoding_rejects_invalid_values(saved_model, key, value):
    record = saved_model[0].record()
    (record if key in record else record["joint_models"][0]["patterns"][0])[key] = value
    with pytest.raises(InputError, match=key):
        reload_model(record)


def test_column_fits_need_no_joint_model():
    _, x, se = simulate_rows(0, 12, loadings=np.zeros(2))
    model = reload_model({**estimate_model(x * 3, se).record(), "joint_models": []})
    ((_, posteriors),) = model.iterate_contrast_posteriors(x, se, np.array([2.0, 0]))
    expected = 2 * model.compute_cell_summaries(x, se).mean[:, 0]
    np.testing.assert_allclose(posteriors.fitted.compute_moments()[0], expected)


def test_row_of_zeros_among_three():
    x = np.array([[-9.0, -8], [0, 0], [8, 9]])
    means = (
        estimate_model(x, np.ones(x.shape), np.eye(2))
        .compute_cell_summaries(x, np.ones(x.shape))
        .mean
    )
    np.testing.assert_allclose(means, x, atol=1)
