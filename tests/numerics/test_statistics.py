"""Weighted quantiles and transformed moments, against NumPy and closed forms."""

import numpy as np
import pytest

from priorfit.numerics.statistics import compute_transformed_moments, compute_weighted_quantiles

LEVELS = [0, 0.1, 0.5, 0.77, 1]


def test_weighted_quantiles_equal_those_of_repeated_values():
    values, counts = np.array([3.0, -1.0, 8.0, 2.0]), np.array([2, 5, 1, 3])
    expected = np.quantile(np.repeat(values, counts), LEVELS, method="inverted_cdf")
    np.testing.assert_array_equal(
        compute_weighted_quantiles(values, 0.5 * counts, LEVELS), expected
    )


def test_interpolated_quantiles_of_equal_weights_follow_hazen():
    values = np.random.default_rng(0).normal(size=9)
    quantiles = compute_weighted_quantiles(values, np.ones(9), LEVELS, interpolate=True)
    assert quantiles == pytest.approx(np.quantile(values, LEVELS, method="hazen"))


def test_transformed_moments_match_the_lognormal():
    means, sd = np.array([-1.0, 2.0]), 0.3
    mean, variance = compute_transformed_moments(np.exp, means, sd, 9)
    assert mean == pytest.approx(np.exp(means + sd**2 / 2))
    assert variance == pytest.approx(mean**2 * np.expm1(sd**2))
