"""Interpolation with an error check."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from priorfit.numerics.interpolation import CubicInterpolator, interpolate_monotone_steps


def test_interpolator_skips_jumps_and_points_outside_its_range():
    def evaluate_functions(t):
        return np.array([np.sin(t), np.where(t > 0.503, 0.7, 0.1)])

    points, out = np.linspace(-0.0995, 1.0995, 1200), np.empty((2, 1200))
    skipped_indices = CubicInterpolator(evaluate_functions, 0, 0.01, 100, 1e-9).fill_values(
        [points], out
    )
    is_skipped = (points < 0) | (points > 1) | (abs(points - 0.505) < 0.005)
    assert_array_equal(skipped_indices, np.flatnonzero(is_skipped))
    assert_allclose(out[0, ~is_skipped], np.sin(points[~is_skipped]), rtol=0, atol=1e-9)
    assert set(out[1, ~is_skipped]) == {0.1, 0.7}


def test_interpolant_of_a_positive_function_is_non_negative():
    interpolator = CubicInterpolator(lambda t: np.exp(-20 * t)[None], 1, 1, 1, 1e-6)
    out = np.empty((1, 50))
    assert not len(interpolator.fill_values([np.linspace(1, 1.99, 50)], out))
    assert out.min() >= 0


@pytest.mark.parametrize("count", [1, 2, 257, 20_000])
def test_monotone_steps_are_exact_with_few_evaluations(count):
    points, evaluated_indices = np.random.default_rng(0).normal(size=count), []
    expected = np.array([np.floor(points), np.ceil(3 * points)])

    def evaluate_functions(indices):
        evaluated_indices.extend(indices)
        return expected[:, indices]

    assert_array_equal(interpolate_monotone_steps(evaluate_functions, points), expected)
    assert len(evaluated_indices) <= min(count, 500)
