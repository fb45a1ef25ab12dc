"""Calibration with few rows, and of contrasts."""

import numpy as np
import pytest
from multivariate_reference import draw_errors

import priorfit as pf


def simulate_dense_rows(seed, row_count, correlation, column_count=5):
    """Return effects with a strong common factor and weak independent parts, and estimates."""
    rng, shape = np.random.default_rng(seed), (row_count, column_count)
    theta = rng.normal(0, 1.3, (row_count, 1)) + rng.normal(0, 0.5, shape)
    return theta, theta + draw_errors(rng, np.ones(shape), correlation)


def test_intervals_allow_for_factors_that_are_too_weak_to_learn():
    coverages = []
    for seed in range(6):
        theta, x = simulate_dense_rows(seed, 100, 0.0)
        lower, upper = pf.fit(pf.MultivariateNormal(x, 1, 0)).posterior().interval(0.9)
        coverages.append(np.mean((lower <= theta) & (theta <= upper)))
    assert np.mean(coverages) > 0.87


def test_contrasts_under_separate_priors_allow_for_shared_effects():
    theta, x = simulate_dense_rows(0, 140, 0.5, column_count=4)
    fit = pf.fit(pf.MultivariateNormal(x, 1))
    assert fit.has_separate_priors
    total = fit.posterior().compute_contrast(np.ones(4))
    squared_error = np.mean((total.mean() - theta.sum(axis=1)) ** 2)
    assert np.mean(total.sd() ** 2) > 0.9 * squared_error
    variances = fit.posterior().take(slice(20)).sample(500, 0).sum(axis=2).var(axis=0)
    assert variances.mean() == pytest.approx(np.mean(total.sd()[:20] ** 2), rel=0.1)


def test_missing_cells_are_predicted_from_few_rows():
    theta, x = simulate_dense_rows(0, 140, 0.0)
    is_missing = np.random.default_rng(1).random(x.shape) < [0, 0.3, 0.3, 0.3, 0.3]
    means = pf.fit(pf.MultivariateNormal(np.where(is_missing, np.nan, x), 1)).posterior().mean()
    assert np.mean((means - theta)[is_missing] ** 2) < 0.6 * np.mean(theta[is_missing] ** 2)


def test_uncorrelated_estimates_get_intervals_of_the_oracle_width():
    x = np.random.default_rng(0).normal(0, np.sqrt(2.5), (600, 3))
    lower, upper = pf.fit(pf.MultivariateNormal(x, 1)).posterior().interval(0.9)
    assert np.mean(upper - lower) < 1.1 * 3.29 * np.sqrt(1.5 / 2.5)


def test_dense_effects_with_student_t_errors_keep_coverage():
    coverages = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        theta = 50 + simulate_dense_rows(seed, 300, 0.0, column_count=4)[0]
        se = np.exp(rng.normal(0, 0.4, (300, 1))) * np.ones(4)
        x = theta + draw_errors(rng, se, 0.3)
        se *= np.sqrt(rng.chisquare(10, se.shape) / 10)
        posterior = pf.fit(pf.MultivariateNormal(x, se, sample_size=11)).posterior()
        lower, upper = posterior.interval(0.9)
        coverages.append(np.mean((lower <= theta) & (theta <= upper)))
    assert np.mean(coverages) > 0.87


@pytest.mark.parametrize("seed", [102, 104])
def test_null_contrast_with_strongly_correlated_errors_has_no_discoveries(seed):
    rng = np.random.default_rng(seed)
    theta = rng.standard_t(4, (300, 1)) * 1.5 * np.linspace(1, -1, 4)
    x = theta + draw_errors(rng, np.ones(theta.shape), 0.9)
    posterior = pf.fit(pf.MultivariateNormal(x, 1)).posterior()
    assert not posterior.compute_contrast(np.ones(4)).discoveries().any()
    assert posterior.compute_contrast([1, 0, 0, -1]).discoveries().sum() > 100


def test_total_column_keeps_false_sign_rate_of_sparse_parts():
    rng, shape = np.random.default_rng(101), (400, 5)
    theta = (rng.random(shape) < 0.1) * rng.normal(0, 3, shape)
    design = np.column_stack([np.eye(5), np.ones(5)])
    x, se = (theta + rng.normal(size=shape)) @ design, np.sqrt(design.sum(axis=0))
    posterior = pf.fit(pf.MultivariateNormal(x, se * np.ones(x.shape))).posterior()
    is_correct = (posterior.mean() * (theta @ design) > 0)[posterior.discoveries()]
    assert len(is_correct) > 50
    assert is_correct.mean() > 0.9
