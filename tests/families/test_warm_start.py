"""Warm starts: `Family.refit_prior` and the `start` argument of `pf.fit`."""

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit import priors
from priorfit.data import summarise
from priorfit.families import log_spline
from priorfit.families.base import resolve_family
from priorfit.fitting.family_checks import FamilyCheckError
from priorfit.posteriors import compute_log_likelihood

DISTANT_STARTS = [
    priors.Discrete([0]),
    priors.Normal(1e6, 1e-3),
    priors.Normal(0, 1e100),
    priors.Gamma(1e-3, 1e5),
    priors.InverseGamma(0.5, 1e-8),
    priors.Discrete(np.linspace(-1e4, 1e4, 50)),
]
CASES = [
    ("npmle", "unequal"),
    ("npmle", "binomial"),
    ("smooth_npmle", "unequal"),
    ("hellinger", "counts"),
    ("normal", "unequal"),
    ("gamma", "counts"),
    ("gamma", "variances"),
    ("beta", "binomial"),
    ("inverse_gamma", "variances"),
    ("point_normal", "unequal"),
    ("point_laplace", "unequal"),
    ("horseshoe", "unequal"),
    ("scale_mixture", "unequal"),
    ("unimodal", "unequal"),
    ("log_spline", "counts"),
]


def compress_sample(shape):
    return summarise(simulate(shape, 100)).rows()


def assert_same_optimum(rows, warm, cold):
    assert warm.converged
    expected = compute_log_likelihood(rows, cold.prior)
    assert compute_log_likelihood(rows, warm.prior) == pytest.approx(expected, abs=1e-4)
    assert warm.prior.median() == pytest.approx(cold.prior.median(), abs=1e-3)


@pytest.mark.parametrize(("name", "shape"), CASES)
def test_near_start_reaches_the_cold_optimum_in_fewer_iterations(name, shape):
    rows = compress_sample(shape)
    family = resolve_family(name, rows)
    weights = rows.weights * np.random.default_rng(0).uniform(0.99, 1.01, len(rows))
    previous_fit = family.maximise(rows.from_estimates(rows.estimate(), rows.width(), weights))
    cold, warm = family.maximise(rows), family.refit_prior(rows, previous_fit.prior)
    assert_same_optimum(rows, warm, cold)
    assert warm.solver_result.parameters is warm.prior
    assert warm.solver_result.iteration_count < cold.solver_result.iteration_count


@pytest.mark.parametrize(("name", "shape"), [*CASES, ("normal", "t")])
def test_distant_start_reaches_the_cold_optimum(name, shape):
    rows = compress_sample(shape)
    family = resolve_family(name, rows)
    cold = family.maximise(rows)
    for start in DISTANT_STARTS:
        assert_same_optimum(rows, family.refit_prior(rows, start), cold)


@pytest.mark.parametrize("name", ["npmle", "point_normal", "scale_mixture", "log_spline"])
@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_start_in_other_units_reaches_the_cold_optimum(name, unit):
    data = simulate("unequal", 100)
    start = pf.fit(pf.Normal(unit * data.x, unit * data.se), name)
    expected = pf.fit(data, name).log_likelihood
    assert pf.fit(data, name, start=start).log_likelihood == pytest.approx(expected, abs=1e-4)


def test_start_accepts_a_fit_a_loaded_fit_or_a_prior(tmp_path):
    data = simulate("unequal", 100)
    previous_fit = pf.fit(data, "npmle")
    previous_fit.save(tmp_path / "model.json")
    for start in (previous_fit, pf.load(tmp_path / "model.json"), previous_fit.prior):
        # Without iterations, only a start at the optimum converges.
        assert pf.fit(data, pf.families.NPMLE(max_steps=0), start=start).converged


def test_start_rejects_another_type_or_likelihood():
    data = simulate("equal", 30)
    with pytest.raises(pf.InputError, match="start must be a Fit or a Prior, not str"):
        pf.fit(data, "npmle", start="normal")
    with pytest.raises(pf.InputError, match="fitted to poisson data, but these are normal data"):
        pf.fit(data, "npmle", start=pf.fit(simulate("counts", 30), "npmle"))


def test_auto_does_not_depend_on_the_start():
    data = simulate("equal", 30)
    assert pf.fit(data, start=priors.Discrete([0])).prior == pf.fit(data).prior


def test_covariate_fit_does_not_depend_on_the_start():
    rng = np.random.default_rng(0)
    covariates = {"dose": rng.normal(size=200)}
    data = pf.Normal(rng.normal(covariates["dose"], 2), 1)
    cold = pf.fit(data, "normal", covariates=covariates)
    for start in (cold, priors.Normal(1e6, 1e-3)):
        warm = pf.fit(data, "normal", covariates=covariates, start=start)
        np.testing.assert_allclose(warm.posterior().mean(), cold.posterior().mean(), atol=1e-8)


def test_warm_start_calls_the_maximise_of_a_subclass():
    class FixedNormal(pf.families.Normal):
        def maximise(self, rows):
            return pf.families.Optimum(priors.Normal(7, 1))

    optimum = FixedNormal().refit_prior(compress_sample("equal"), priors.Normal(0, 1))
    assert optimum.prior == priors.Normal(7, 1)


def test_checker_rejects_a_family_that_depends_on_its_start():
    class StartDependentNormal(pf.families.Normal):
        def refit_prior(self, rows, initial_prior):
            return pf.families.Optimum(initial_prior)

    with pytest.raises(FamilyCheckError, match="a warm start: a posterior mean or sd moved"):
        pf.check_family(StartDependentNormal(), simulate("equal", 30))


def test_convergence_warning_gives_the_status_and_iteration_count(monkeypatch):
    monkeypatch.setattr(log_spline, "_MAX_ITERATIONS", 2)
    with pytest.warns(pf.ConvergenceWarning, match="status MAX_ITERATIONS after 2 iterations"):
        fit = pf.fit(simulate("counts", 100), "log_spline")
    assert (fit.converged, fit.solver_result.iteration_count) == (False, 2)
