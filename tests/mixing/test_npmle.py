"""Optimality, bounds and warm starts of the NPMLE, for normal and Poisson data."""

import mixture_reference
import numpy as np
import pytest
from samples import simulate
from scipy import optimize

import priorfit as pf
from priorfit.families import NPMLE
from priorfit.solvers.quadratic import HessianBlock, solve_bounded_quadratic

CASES = [
    ("equal", 3000),
    ("unequal", 3000),
    ("cauchy", 3000),
    ("outlier", 1000),
    ("six orders", 500),
    ("counts", 3000),
    ("exposures", 2000),
    ("wide exposures", 500),
    ("huge counts", 500),
]


@pytest.mark.parametrize(("scenario", "n"), CASES)
def test_certificate_bounds_the_brute_force_gain(scenario, n):
    data = simulate(scenario, n)
    fit = pf.fit(data, "npmle")
    log_likelihood = mixture_reference.compute_total_log_likelihood(data, fit.prior)
    # SciPy's Poisson probabilities lose five digits at counts near 1e9.
    tolerance = 1e-3 if scenario == "huge counts" else 1e-8
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(log_likelihood, abs=tolerance)
    assert (
        mixture_reference.maximise_log_likelihood(data, fit.prior) - log_likelihood
        <= fit.certify() + tolerance
    )
    assert fit.certify() <= 0.05
    # By concavity, this alone proves that the fit is within 0.05 of the maximum.
    assert n * np.log(
        mixture_reference.compute_gradient_function(
            data, fit.prior, mixture_reference.build_dense_grid(data)
        ).max()
    ) < (0.05 if n <= 500 else 0.5)


@pytest.mark.parametrize(("scenario", "n"), CASES[:5] + CASES[6:7])
@pytest.mark.parametrize("max_steps", [0, 2])
def test_fit_at_iteration_limit_is_unconverged_with_valid_bounds(scenario, n, max_steps):
    data = simulate(scenario, min(n, 1000))
    with pytest.warns(pf.ConvergenceWarning):
        truncated_fit = pf.fit(data, NPMLE(max_steps=max_steps))
    remaining_gain = (
        mixture_reference.compute_total_log_likelihood(data, pf.fit(data, "npmle").prior)
        - truncated_fit.log_likelihood
    )
    assert not truncated_fit.converged
    assert "NOT converged" in str(truncated_fit)
    assert 0 < remaining_gain <= truncated_fit.gap
    assert remaining_gain - 1e-8 <= truncated_fit.certify() <= remaining_gain + 0.05


@pytest.mark.parametrize("distance", [0.3, 0.99, 1.01, 1.5, 4.0])
def test_two_row_fit_matches_the_analytic_solution(distance):
    prior = pf.fit(pf.Normal([-distance, distance], 1), "npmle").prior
    if distance < 1:
        np.testing.assert_allclose(prior.atoms, [0], atol=1e-6)
        return
    atom = optimize.brentq(lambda t: distance * np.tanh(distance * t) - t, 1e-3, 5)
    np.testing.assert_allclose(prior.atoms, [-atom, atom], atol=1e-4)
    np.testing.assert_allclose(prior.weights, [0.5, 0.5], atol=1e-4)


@pytest.mark.parametrize("seed", range(12))
def test_small_weighted_problems_meet_the_optimality_condition(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 15)
    likelihood, values = (
        (pf.Normal, rng.normal(0, 4, n))
        if seed % 2
        else (pf.Poisson, rng.poisson(rng.gamma(0.5, 9, n)))
    )
    data = likelihood(values, 10 ** rng.uniform(-1, 1, n), weights=10 ** rng.uniform(-2, 3, n))
    fit = pf.fit(data, "npmle")
    gradient = mixture_reference.compute_gradient_function(
        data, fit.prior, mixture_reference.build_dense_grid(data, points_per_se=200)
    )
    assert fit.converged
    assert data.weights.sum() * np.log(gradient.max()) <= 0.005


@pytest.mark.parametrize(
    ("scenario", "lower", "upper"),
    [("unequal", 0, np.inf), ("cauchy", -2, 3), ("outlier", -np.inf, 0.5), ("exposures", 1, 6)],
)
def test_bounded_fit_is_feasible_and_optimal(scenario, lower, upper):
    data = simulate(scenario, 600)
    fit = pf.fit(data, NPMLE(lower=lower, upper=upper))
    assert fit.converged
    assert lower <= fit.prior.atoms.min() <= fit.prior.atoms.max() <= upper
    assert {lower, upper} & set(fit.prior.atoms)
    gain = mixture_reference.maximise_log_likelihood(
        data, fit.prior, lower, upper
    ) - mixture_reference.compute_total_log_likelihood(data, fit.prior)
    assert gain <= fit.certify() + 1e-15 * abs(fit.log_likelihood) + 1e-8
    assert fit.certify() <= 0.05


def test_degenerate_bounds_give_a_point_mass():
    data = simulate("equal", 100)
    assert pf.fit(data, NPMLE(lower=1e3)).prior == pf.priors.Discrete([1e3])
    assert pf.fit(data, NPMLE(lower=2, upper=2)).prior == pf.priors.Discrete([2])


@pytest.mark.parametrize(
    "start",
    [
        pf.priors.Discrete([0.0]),
        pf.priors.Discrete([-3, 0, 3], [0, 1, 0]),
        pf.priors.Discrete([1e9]),
        pf.priors.Discrete([0, 1e-13, 5], [1, 1, 1e-300]),
        pf.priors.Discrete(np.linspace(-20, 20, 500)),
    ],
)
@pytest.mark.parametrize("scenario", ["unequal", "cauchy", "counts"])
def test_any_warm_start_reaches_the_same_maximum(scenario, start):
    data = simulate(scenario, 1000)
    warm_fit = pf.fit(data, NPMLE(start=start))
    assert warm_fit.converged
    assert warm_fit.prior.weights.min() > 0
    assert warm_fit.log_likelihood == pytest.approx(pf.fit(data, "npmle").log_likelihood, abs=0.005)


def test_warm_start_at_the_optimum_converges_without_iterating():
    data = simulate("unequal", 5000)
    assert pf.fit(data, NPMLE(start=pf.fit(data, "npmle").prior, max_steps=0)).converged


def test_fit_is_unconverged_when_tolerance_exceeds_double_precision():
    data = simulate("equal", 200)
    with pytest.warns(pf.ConvergenceWarning):
        fit = pf.fit(pf.Normal(data.x, 1, weights=1e15), "npmle")
    assert not fit.converged
    np.testing.assert_allclose(fit.prior.atoms, pf.fit(data, "npmle").prior.atoms, atol=1e-3)


@pytest.mark.parametrize("scenario", ["equal", "unequal", "exposures"])
def test_large_fits_are_certified(scenario):
    fit = pf.fit(simulate(scenario, 100_000), "npmle")
    assert fit.converged
    assert fit.certify() <= 0.05


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lower": 2, "upper": 1}, "lower must not exceed upper"),
        ({"lower": np.nan}, "lower must be one finite number"),
        ({"start": pf.priors.Normal()}, "start must be a discrete prior"),
        ({"tolerance": 0}, "tolerance must be positive"),
        ({"upper": -1}, "leave no room"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(pf.InputError, match=message):
        pf.fit(pf.Poisson([1, 2]), NPMLE(**options))


@pytest.mark.parametrize("size", [1, 12, 60, 400])
def test_bounded_newton_step_matches_nonnegative_least_squares(size):
    rng = np.random.default_rng(size)
    design = np.exp(-0.5 * (rng.uniform(0, size, (8 * size, 1)) - np.arange(size)) ** 2)
    target, start = rng.normal(1, 2, len(design)), rng.random(size)
    gradient = design.T @ (target - design @ start)
    step = solve_bounded_quadratic(
        [HessianBlock(0, design.T @ design)], np.zeros(size), gradient, -start
    )
    assert np.all(start + step >= 0)
    np.testing.assert_allclose(start + step, optimize.nnls(design, target)[0], atol=1e-6)
