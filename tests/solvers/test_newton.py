"""The Newton loop and its line search, against closed forms."""

import numpy as np
import pytest

from priorfit.solvers.newton import (
    ArmijoLineSearch,
    NewtonStep,
    QuadraticModel,
    backtrack_step,
    compute_newton_step,
    maximise_objective,
)
from priorfit.solvers.result import SolverResult, SolverStatus, select_best_result

COUNTS = np.array([3.0, 40.0, 0.5])


def evaluate_poisson(log_rates):
    rates = np.exp(log_rates)
    return QuadraticModel(COUNTS @ log_rates - rates.sum(), COUNTS - rates, -np.diag(rates))


def maximise_poisson(initial_parameters=(0.0, 0.0, 0.0), **options):
    options = {"tolerance": 1e-12, "max_iterations": 100} | options
    return maximise_objective(evaluate_poisson, np.array(initial_parameters), **options)


def test_quadratic_objective_converges_in_one_iteration():
    precision, linear = np.array([[2.0, 1.0], [1.0, 3.0]]), np.array([1.0, -2.0])

    def evaluate_quadratic(x):
        return QuadraticModel(
            linear @ x - x @ precision @ x / 2, linear - precision @ x, -precision
        )

    result = maximise_objective(evaluate_quadratic, np.zeros(2), tolerance=1e-12, max_iterations=1)
    assert (result.status, result.iteration_count) == (SolverStatus.CONVERGED, 1)
    assert result.parameters == pytest.approx(np.linalg.solve(precision, linear))
    assert result.objective_value == result.evaluation.value == pytest.approx(1.5)


def test_warm_start_reaches_the_poisson_mle_in_fewer_iterations():
    cold = maximise_poisson()
    warm = maximise_poisson(cold.parameters + 0.01)
    for result in (cold, warm):
        assert result.converged
        assert result.parameters == pytest.approx(np.log(COUNTS), abs=1e-5)
    assert warm.iteration_count < cold.iteration_count


def test_convex_region_gives_an_ascent_direction():
    def evaluate_cosine(x):
        return QuadraticModel(np.cos(x[0]), -np.sin(x), -np.diag(np.cos(x)))

    result = maximise_objective(
        evaluate_cosine, np.array([3.0]), tolerance=1e-14, max_iterations=50
    )
    assert result.objective_value == pytest.approx(1)


def test_iteration_limit_is_reported():
    result = maximise_poisson(max_iterations=1)
    assert result.format_status() == "status MAX_ITERATIONS after 1 iteration"
    assert result.optimality_gap > 1


@pytest.mark.parametrize(
    ("predicted_gain", "expected"),
    [
        (1.0, SolverStatus.LINE_SEARCH_FAILED),
        (np.nan, SolverStatus.LINE_SEARCH_FAILED),
        (1e-6, SolverStatus.CONVERGED),
    ],
)
def test_failed_line_search_takes_no_step(predicted_gain, expected):
    result = maximise_poisson(
        compute_step=lambda _, model: NewtonStep(-model.gradient, predicted_gain),
        rounding_tolerance=1e-3,
    )
    assert (result.status, result.iteration_count) == (expected, 0)
    assert not result.parameters.any()


def test_pruning_callback_stops_the_search():
    result = maximise_poisson(pruning_callback=lambda _, model, step: model.value > 0)
    assert result.status is SolverStatus.PRUNED


def test_final_step_is_taken_and_ends_the_search():
    def compute_final_step(x, model):
        return compute_newton_step(x, model)._replace(is_final=True)

    result = maximise_poisson(compute_step=compute_final_step)
    assert (result.status, result.iteration_count) == (SolverStatus.CONVERGED, 1)
    assert result.objective_value > evaluate_poisson(np.zeros(3)).value


def test_projected_line_search_stops_at_the_active_bound():
    upper = np.full(3, 2.0)

    def compute_projected_step(x, model):
        gradient = np.where((x >= upper) & (model.gradient > 0), 0, model.gradient)
        return compute_newton_step(x, model._replace(gradient=gradient))

    line_search = ArmijoLineSearch(0.0, slack=1e-12, bounds=(-upper, upper))
    result = maximise_poisson(compute_step=compute_projected_step, line_search=line_search)
    assert result.converged
    assert result.parameters == pytest.approx(np.minimum(np.log(COUNTS), 2), abs=1e-5)


@pytest.mark.parametrize("limit", [{"max_trials": 3}, {"min_length": 0.125}])
def test_backtracking_respects_its_limits(limit):
    lengths = []
    assert backtrack_step(lengths.append, **limit) is None
    assert lengths == [1, 0.5, 0.25]


def test_best_result_ignores_pruned_searches_but_counts_their_iterations():
    pruned = SolverResult("pruned", 2.0, SolverStatus.PRUNED, 1)
    best = select_best_result([pruned, SolverResult("stalled", 1.0, SolverStatus.STALLED, 4)])
    assert best == SolverResult("stalled", 1.0, SolverStatus.STALLED, 5)
