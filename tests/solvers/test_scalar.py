"""Maximisation in one variable, against closed forms."""

import math

import numpy as np
import pytest

from priorfit.solvers.fixed_point import find_fixed_point
from priorfit.solvers.result import SolverStatus
from priorfit.solvers.scalar import (
    ScalarDerivatives,
    locate_local_maxima,
    maximise_scalar_function,
    maximise_vectorised_function,
    refine_maximum_by_newton,
)


def evaluate_gamma_kernel(t):
    """Return 3 t - exp(t), whose maximum is at log(3)."""
    return ScalarDerivatives(3 * t - math.exp(t), 3 - math.exp(t), -math.exp(t))


@pytest.mark.parametrize(("low", "high"), [(-5, 5), (2, 5), (-5, 0)])
def test_maximisers_find_interior_and_boundary_maxima(low, high):
    grid = np.linspace(low, high, 6)
    results = [
        maximise_scalar_function(evaluate_gamma_kernel, grid, resolution=1e-7),
        refine_maximum_by_newton(evaluate_gamma_kernel, grid[2], (low, high), tolerance=1e-14),
        maximise_vectorised_function(lambda t: (3 * t - np.exp(t), 3 - np.exp(t)), grid),
    ]
    expected = np.clip(math.log(3), low, high)
    for result in results:
        assert result.converged
        assert result.parameters == pytest.approx(expected, abs=1e-6)
        assert result.objective_value == pytest.approx(evaluate_gamma_kernel(expected).value)


@pytest.mark.parametrize(("max_peak_count", "expected"), [(1, 1.0), (2, 4.4)])
def test_second_grid_peak_can_hold_the_global_maximum(max_peak_count, expected):
    def evaluate_bimodal(t):
        return ScalarDerivatives(max(-((t - 1) ** 2), 1 - 10 * (t - 4.4) ** 2), 0, 0)

    result = maximise_scalar_function(
        evaluate_bimodal, np.arange(7.0), resolution=1e-7, max_peak_count=max_peak_count
    )
    assert result.parameters == pytest.approx(expected, abs=1e-6)


def test_iteration_limit_is_reported():
    function, grid = evaluate_gamma_kernel, np.arange(-5.0, 5.0)
    for result in (
        maximise_scalar_function(function, grid, resolution=1e-7, max_iterations=1),
        refine_maximum_by_newton(function, -4, (-5, 5), tolerance=1e-14, max_iterations=1),
    ):
        assert (result.status, result.iteration_count) == (SolverStatus.MAX_ITERATIONS, 1)


def test_local_maxima_include_the_ends_in_order():
    maxima = locate_local_maxima(lambda t: -np.sin(t), np.linspace(1, 17, 20))
    assert maxima == pytest.approx([1, 2 * np.pi, 4 * np.pi, 17], abs=1e-9)


@pytest.mark.parametrize("initial_point", [None, 6.38, 0.1, -50.0])
@pytest.mark.parametrize(("stop", "expected"), [(9, 2 * np.pi + np.arcsin(0.1)), (6.2, 6.2)])
def test_global_maximum_is_found_from_any_initial_point(stop, expected, initial_point):
    def evaluate_profile(t):
        return np.cos(t) + t / 10, 0.1 - np.sin(t)

    grid = np.linspace(-1, stop, 12)
    result = maximise_vectorised_function(evaluate_profile, grid, initial_point=initial_point)
    np.testing.assert_allclose(result.parameters, expected)


def test_fixed_point_iteration_reports_its_status():
    def solve_square_root(max_iterations):
        return find_fixed_point(
            lambda x: (x + 2 / x) / 2, 1.0, tolerance=1e-9, max_iterations=max_iterations
        )

    assert solve_square_root(10).converged
    assert solve_square_root(10).parameters == pytest.approx(math.sqrt(2), rel=1e-15)
    assert solve_square_root(1).status is SolverStatus.MAX_ITERATIONS
