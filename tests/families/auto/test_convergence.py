"""`converged` under `auto`, and the line search of its nonparametric candidates."""

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit.data import summarise
from priorfit.families.auto import nonparametric_candidates, parametric_candidates
from priorfit.families.auto.grid import KernelGrid
from priorfit.families.auto.pilot import fit_pilot
from priorfit.solvers.result import SolverStatus

CONSTANT_PRIOR_FAMILY = pf.families.Auto(by_precision=False)


def simulate_irregular_prior():
    """Return rows from seven separated uniforms, which no parametric candidate can fit."""
    rng = np.random.default_rng(0)
    theta = 5 * rng.integers(1, 8, 5000) + rng.uniform(-1.5, 1.5, 5000)
    return pf.Normal(rng.normal(theta), 1)


@pytest.mark.parametrize(
    ("module", "data"),
    [
        (parametric_candidates, simulate("equal", 2000)),
        (nonparametric_candidates, simulate_irregular_prior()),
    ],
)
def test_auto_is_not_converged_when_a_dominant_candidate_stops_early(monkeypatch, module, data):
    assert pf.fit(data).converged
    monkeypatch.setattr(module, "_MAX_ITERATIONS", 1)
    with pytest.warns(
        pf.ConvergenceWarning,
        match=r"auto fit did not converge .status MAX_ITERATIONS after 1 iteration",
    ):
        fit = pf.fit(data)
    assert "NOT converged" in str(fit)


def test_auto_is_converged_when_only_negligible_candidates_stop_early(monkeypatch):
    monkeypatch.setattr(parametric_candidates, "_MAX_ITERATIONS", 0)
    assert pf.fit(simulate_irregular_prior()).converged


@pytest.mark.parametrize("scenario", ["six orders", "wide exposures"])
def test_auto_converges_on_few_rows_of_very_unequal_precision(scenario):
    assert all(
        pf.fit(simulate(scenario, 5, seed), CONSTANT_PRIOR_FAMILY).converged for seed in range(2, 5)
    )


def test_gaussian_process_search_rejects_a_descent_direction(monkeypatch):
    rows = summarise(simulate("equal", 500)).rows()
    grid = KernelGrid(fit_pilot(rows))
    compute_derivatives = grid.compute_gradient_and_information

    def compute_negated_derivatives(density, jacobian):
        gradient, information = compute_derivatives(density, jacobian)
        return -gradient, information

    monkeypatch.setattr(grid, "compute_gradient_and_information", compute_negated_derivatives)
    basis = np.cos(np.outer(np.arange(1, 5), np.linspace(0, np.pi, len(grid.lengths))))
    mode = nonparametric_candidates._find_mode(
        grid, grid.cell_likelihoods, np.log(grid.lengths), basis, np.zeros(4)
    )
    np.testing.assert_array_equal(mode.solver_result.parameters, 0)
    assert mode.solver_result.status is SolverStatus.LINE_SEARCH_FAILED
    assert mode.solver_result.optimality_gap > 1
