"""Two-parameter priors under non-conjugate likelihoods, against direct numerical integration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from samples import simulate
from scipy import integrate, optimize, stats

import priorfit as pf
from priorfit.families.shared.parametric import (
    GammaParameterisation,
    NormalParameterisation,
    evaluate_likelihood,
)

LOG_THETA = np.linspace(-40, 12, 5201)


def simulate_with_density(likelihood, n=60):
    """Return data, and their density as a function of a column of theta."""
    rng = np.random.default_rng(1)
    theta, size, df = rng.gamma(2, 2, n), rng.uniform(0.5, 2, n), rng.integers(3, 9, n)
    if likelihood == "normal":
        x = rng.normal(theta, size)
        return pf.Normal(x, size), lambda t: stats.norm.pdf(x, t, size)
    if likelihood == "t":
        x = theta + size * rng.standard_t(4, n)
        return pf.StudentT(x, size, 4), lambda t: stats.t.pdf(x, 4, t, size)
    if likelihood == "variance":
        s2 = theta * rng.chisquare(df) / df
        return pf.Variance(s2, df), lambda t: stats.chi2.pdf(s2, df, scale=t / df)
    y = rng.poisson(theta * size)
    if likelihood == "poisson":
        return pf.Poisson(y, size), lambda t: stats.poisson.pmf(y, t * size)
    y, size = y[y > 0], size[y > 0]
    data = pf.TruncatedPoisson(y, size)
    return data, lambda t: stats.poisson.pmf(y, t * size) / -np.expm1(-t * size)


def maximise_by_nelder_mead(objective, start):
    options = {"xatol": 1e-6, "fatol": 1e-9}
    result = optimize.minimize(
        lambda point: -objective(*point), start, method="Nelder-Mead", options=options
    )
    return result.x, -result.fun


@pytest.mark.parametrize(
    ("family", "likelihood"),
    [("gamma", name) for name in ("truncated", "variance", "normal", "t")]
    + [("inverse_gamma", name) for name in ("poisson", "truncated")],
)
def test_positive_prior_reaches_maximum_likelihood(family, likelihood):
    data, compute_density = simulate_with_density(likelihood)
    theta, distribution = np.exp(LOG_THETA), stats.gamma if family == "gamma" else stats.invgamma
    likelihoods = compute_density(theta[:, None]) * theta[:, None] * (LOG_THETA[1] - LOG_THETA[0])
    log_parameters, max_log_likelihood = maximise_by_nelder_mead(
        lambda a, b: np.log(
            distribution.pdf(theta, np.exp(a), scale=np.exp(b)) @ likelihoods
        ).sum(),
        [0.5, 1],
    )
    fit = pf.fit(data, family)
    assert_allclose([fit.prior.shape, fit.prior.scale], np.exp(log_parameters), rtol=1e-3)
    assert_allclose(fit.log_likelihood, max_log_likelihood, rtol=0, atol=1e-5)
    prior = distribution(fit.prior.shape, scale=fit.prior.scale)
    mass, moment = (
        integrate.quad(
            lambda t, k=k: t**k * prior.pdf(t) * compute_density(t)[0], 0, 200, points=[1, 9]
        )[0]
        for k in (0, 1)
    )
    assert_allclose(fit.posterior().mean()[0], moment / mass, rtol=1e-6)


@pytest.mark.parametrize("mean", [None, 1.0])
def test_normal_prior_with_t_errors_reaches_maximum_likelihood(mean):
    data, compute_density = simulate_with_density("t")
    theta = np.linspace(-50, 50, 2001)
    likelihoods = compute_density(theta[:, None]) * (theta[1] - theta[0])

    def compute_log_likelihood(sd, centre=mean):
        return np.log(stats.norm.pdf(theta, centre, sd) @ likelihoods).sum()

    point, max_log_likelihood = maximise_by_nelder_mead(
        compute_log_likelihood, [2.0] if mean else [2.0, 3.0]
    )
    fit = pf.fit(data, pf.families.Normal(mean))
    assert_allclose([fit.prior.sd(), fit.prior.mean()], [point[0], mean or point[1]], rtol=1e-3)
    assert_allclose(fit.log_likelihood, max_log_likelihood, rtol=0, atol=1e-5)


@pytest.mark.parametrize(("outlier_count", "is_wide"), [(1, False), (30, True)])
def test_fit_finds_higher_of_two_local_maxima(outlier_count, is_wide):
    x = np.append(
        np.random.default_rng(0).normal(0, 2, 100), 1000 * (-1) ** np.arange(outlier_count)
    )
    data = pf.StudentT(x, 1, 5)
    fit = pf.fit(data, "normal")
    assert (fit.prior.sd() > 100) == is_wide
    for sd in np.geomspace(0.1, 2000, 30):
        assert pf.marginal(data, pf.priors.Normal(0, sd), log=True).sum() < fit.log_likelihood


@pytest.mark.parametrize(
    "parameterisation",
    [NormalParameterisation(), GammaParameterisation(1), GammaParameterisation(-1)],
)
def test_derivatives_match_finite_differences(parameterisation):
    data, point = simulate_with_density("t")[0], np.array([1.0, -0.5])
    evaluation = evaluate_likelihood(data, parameterisation, point)
    for k, step in enumerate(1e-4 * np.eye(2)):
        forward, backward = (
            evaluate_likelihood(data, parameterisation, point + step),
            evaluate_likelihood(data, parameterisation, point - step),
        )
        assert_allclose(evaluation.gradient[k], (forward.value - backward.value) / 2e-4, rtol=1e-5)
        assert_allclose(
            evaluation.hessian[k], (forward.gradient - backward.gradient) / 2e-4, rtol=1e-4
        )


@pytest.mark.parametrize(
    ("data", "family", "atom"),
    [
        (pf.Poisson([3, 4, 5]), "inverse_gamma", 4),
        (pf.Poisson([0, 0]), "inverse_gamma", 0),
        (pf.TruncatedPoisson([1, 1, 1]), "gamma", 0),
        (pf.TruncatedPoisson([29, 30, 31]), "gamma", 30),
        (pf.Variance([0.9, 1.0, 1.4], 4), "gamma", 1.1),
        (pf.Normal([4.5, 5.5], 1), "gamma", 5),
        (pf.Normal([-9, -8, -3], 1, weights=[1e4, 1e4, 1]), "gamma", 0),
        (pf.StudentT([4.5, 5.5], 1, 4), "gamma", 5),
    ],
)
def test_boundary_optimum_is_point_mass(data, family, atom):
    assert_allclose(pf.fit(data, family).prior.atoms, [atom], rtol=1e-6)


def test_gamma_far_from_zero_matches_normal_limit():
    data = simulate("unequal", 300)
    expected = pf.fit(data, "normal").posterior().mean()
    for shift in (1e5, 1e9):
        actual = pf.fit(pf.Normal(data.x + shift, data.se), "gamma").posterior().mean() - shift
        assert np.all(np.abs(actual - expected) < 0.01 * data.se)


@pytest.mark.parametrize("family", ["gamma", "inverse_gamma"])
def test_fit_preserves_one_large_count_among_million_singletons(family):
    fit = pf.fit(pf.TruncatedPoisson([1, 900], weights=[1e6, 1]), family)
    assert_allclose(fit.posterior().mean(), [0, 900], atol=2)


def test_pilot_on_thinned_rows_leads_to_full_data_maximum():
    data = simulate("wide exposures", 3000)
    fit = pf.fit(data, "inverse_gamma")
    for a, b in [(1.01, 1), (0.99, 1), (1, 1.01), (1, 0.99), (1.01, 1.01), (0.99, 0.99)]:
        perturbed = pf.priors.InverseGamma(a * fit.prior.shape, b * fit.prior.scale)
        assert pf.marginal(data, perturbed, log=True).sum() < fit.log_likelihood


def test_mode_from_coarse_rows_is_full_data_maximum():
    data = simulate("t", 2000)
    fit = pf.fit(data, pf.families.PointLaplace(mode="estimate"))
    for step in (-0.003, 0.003):
        perturbed = pf.families.PointLaplace(mode=fit.prior.mean() + step)
        assert pf.fit(data, perturbed).log_likelihood < fit.log_likelihood
