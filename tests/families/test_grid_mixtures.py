"""Mixtures on grids, against optimality conditions and known priors."""

import numpy as np
import pytest
from samples import simulate
from scipy import interpolate, stats

import priorfit as pf
from priorfit.families import LogSpline, ScaleMixture, SmoothNPMLE, Unimodal
from priorfit.mixing.weights import best_weights
from priorfit.numerics.splines import build_natural_spline_basis


def compute_optimality_gap(fit, likelihoods):
    """Bound the log-likelihood that any mixture of the members could gain over `fit`."""
    frequencies = fit.data.weights
    return (
        likelihoods @ (frequencies / pf.marginal(fit.data, fit.prior))
    ).max() - frequencies.sum()


def test_weights_converge_with_more_components_than_rows():
    likelihoods = [
        [0.329, 0.669],
        [0.355, 0.692],
        [0.45, 0.764],
        [0.674, 0.878],
        [1, 0.9875],
        [0.977, 1],
    ]
    weights, gap = best_weights(np.array(likelihoods), np.ones(2))
    assert gap <= 1e-6
    assert weights == pytest.approx([0, 0, 0, 0, 1, 0], abs=1e-6)


def test_scale_mixture_matches_likelihood_of_fine_grid():
    data = simulate("unequal", 20_000)
    fine_grid_fit = pf.fit(data, ScaleMixture(null_weight=1, grid=np.geomspace(0.02, 20, 150)))
    assert fine_grid_fit.gap < 1e-3
    assert (
        pf.fit(data, ScaleMixture(null_weight=1)).log_likelihood
        > fine_grid_fit.log_likelihood - 0.1
    )


def test_weights_on_fixed_grid_are_optimal():
    data, grid = simulate("unequal", 100), np.array([0, 0.5, 1, 2, 4, 8])
    fit = pf.fit(data, ScaleMixture(null_weight=1, grid=grid))
    assert (
        compute_optimality_gap(fit, stats.norm.pdf(data.x, 0, np.hypot(grid[:, None], data.se)))
        < 1e-3
    )


def test_null_weight_acts_as_dirichlet_parameter():
    fit = pf.fit(pf.Normal([50.0] * 11, 1), ScaleMixture(null_weight=10))
    assert fit.prior.weights[0] == pytest.approx(9 / 20, abs=1e-6)


def test_grid_refinement_resolves_discontinuity_far_from_mode():
    rng = np.random.default_rng(0)
    data = pf.Normal(rng.normal(rng.uniform(0, 137, 5000)), 1)
    oracle_log_likelihood = pf.marginal(data, pf.priors.Uniform(0, 137), log=True).sum()
    assert pf.fit(data, Unimodal(null_weight=1)).log_likelihood > oracle_log_likelihood


@pytest.mark.parametrize("shape", ["free", "symmetric", "non-negative", "non-positive"])
@pytest.mark.parametrize(("sample_name", "mode"), [("unequal", 0.5), ("counts", 3.0)])
def test_unimodal_prior_satisfies_shape_constraint(shape, sample_name, mode):
    prior = pf.fit(simulate(sample_name, 500), Unimodal(mode=mode, shape=shape)).prior
    steps = np.geomspace(1e-3, 30, 200)
    left, right = prior.pdf(mode - steps), prior.pdf(mode + steps)
    assert max(np.diff(left).max(), np.diff(right).max()) <= 1e-12
    assert (left.any(), right.any()) == (shape != "non-negative", shape != "non-positive")
    assert np.allclose(left, right) == (shape == "symmetric")


def test_unimodal_estimates_mode_of_counts_by_default():
    rng = np.random.default_rng(0)
    prior = pf.fit(pf.Poisson(rng.poisson(20 * rng.gamma(50, 0.2, 500)), 20), "unimodal").prior
    grid = np.linspace(0, 20, 401)
    assert grid[np.diff(prior.cdf(grid)).argmax()] == pytest.approx(9.8, abs=1.5)


def test_symmetric_unimodal_avoids_mode_on_support_boundary():
    fit = pf.fit(pf.Binomial([1, 9], 9), Unimodal(shape="symmetric"))
    assert fit.log_likelihood > np.log(0.01) - 0.01


def test_smooth_npmle_is_optimal_for_normal_data():
    data = simulate("unequal", 100)
    likelihoods = stats.norm.pdf(
        data.x, np.linspace(-12, 12, 2001)[:, None], np.hypot(0.7, data.se)
    )
    assert compute_optimality_gap(pf.fit(data, SmoothNPMLE(width=0.7)), likelihoods) < 0.02


def test_smooth_npmle_is_optimal_for_counts():
    data, width = simulate("counts", 300), 0.6
    # The moments of (u + width * Z)**2 / 4.
    u = np.linspace(0, 12, 1001)[:, None]
    mean, variance = (u**2 + width**2) / 4, (2 * u**2 + width**2) * width**2 / 8
    likelihoods = stats.nbinom.pmf(data.counts, mean**2 / variance, mean / (mean + variance))
    assert compute_optimality_gap(pf.fit(data, SmoothNPMLE(width=width)), likelihoods) < 0.1


def test_spline_basis_spans_natural_splines():
    points = np.sort(np.random.default_rng(0).exponential(size=40))
    knots = np.quantile(points, np.linspace(0, 1, 6))
    splines = interpolate.CubicSpline(knots, np.eye(6), bc_type="natural")(points)
    basis = np.column_stack([np.ones(40), build_natural_spline_basis(points, 5)])
    np.testing.assert_allclose(basis @ np.linalg.lstsq(basis, splines)[0], splines, atol=1e-10)


@pytest.mark.parametrize("shape", ["six orders", "wide exposures", "huge counts"])
def test_default_log_spline_adapts_to_data_scale(shape):
    data = simulate(shape, 1000)
    parametric_family = "normal" if shape == "six orders" else "gamma"
    assert (
        pf.fit(data, "log_spline").log_likelihood
        > pf.fit(data, parametric_family).log_likelihood - 10
    )


def test_log_spline_with_large_penalty_has_equal_weights():
    prior = pf.fit(simulate("counts", 50), LogSpline(grid=range(1, 11), penalty=1e3)).prior
    np.testing.assert_allclose(prior.weights, 0.1)
