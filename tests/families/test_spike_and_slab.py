"""The spike-and-slab families and the horseshoe, against closed forms and direct search."""

import mpmath
import numpy as np
import pytest
from samples import simulate
from scipy import optimize, special, stats

import priorfit as pf
from priorfit.families import Horseshoe, PointExponential, PointLaplace, PointNormal, QuasiCauchy


def compute_normal_log_marginal(x, se, scale):
    return stats.norm.logpdf(x, 0, np.hypot(se, scale))


def compute_exponential_log_marginal(x, se, scale):
    return (se / scale) ** 2 / 2 - x / scale + special.log_ndtr(x / se - se / scale) - np.log(scale)


def compute_laplace_log_marginal(x, se, scale):
    return np.logaddexp(
        compute_exponential_log_marginal(x, se, scale),
        compute_exponential_log_marginal(-x, se, scale),
    ) - np.log(2)


SLAB_LOG_MARGINALS = {
    PointNormal: compute_normal_log_marginal,
    PointLaplace: compute_laplace_log_marginal,
    PointExponential: compute_exponential_log_marginal,
}


def compute_mixture_log_likelihood(spike, slab, logit):
    return np.logaddexp(spike + special.log_expit(-logit), slab + special.log_expit(logit)).sum(-1)


def maximise_by_nelder_mead(function, *starts):
    options = {"xatol": 1e-6, "fatol": 1e-7}
    return -min(
        optimize.minimize(lambda p: -function(*p), s, method="Nelder-Mead", options=options).fun
        for s in starts
    )


@pytest.mark.parametrize("family", SLAB_LOG_MARGINALS)
@pytest.mark.parametrize("mode", [0, "estimate"])
def test_maximum_matches_nelder_mead(family, mode):
    data = simulate("unequal", 400)
    data = pf.Normal(data.x + 0.3, data.se)

    def compute_log_likelihood(logit, log_scale, centre=0):
        x = data.x - centre
        return compute_mixture_log_likelihood(
            compute_normal_log_marginal(x, data.se, 0),
            SLAB_LOG_MARGINALS[family](x, data.se, np.exp(log_scale)),
            logit,
        )

    expected = maximise_by_nelder_mead(
        compute_log_likelihood, [-1, 1] if mode == 0 else [-1, 1, 0.2]
    )
    assert pf.fit(data, family(mode=mode)).log_likelihood == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("family", SLAB_LOG_MARGINALS)
@pytest.mark.parametrize("seed", range(6))
def test_fit_is_at_least_grid_maximum_on_multimodal_data(family, seed):
    rng = np.random.default_rng(seed)
    se = 10 ** rng.uniform(-1, 1, 10)
    x = rng.normal(rng.choice([0, 0.5, 3, 20], 10), se)
    scale, logit = np.geomspace(0.01, 100, 30)[:, None], np.linspace(-4, 8, 13)[:, None, None]
    expected = max(
        compute_mixture_log_likelihood(
            compute_normal_log_marginal(x - mode, se, 0),
            SLAB_LOG_MARGINALS[family](x - mode, se, scale),
            logit,
        ).max()
        for mode in x
    )
    assert pf.fit(pf.Normal(x, se), family(mode="estimate")).log_likelihood >= expected - 1e-3


@pytest.mark.parametrize(
    ("family", "density"),
    [(PointNormal(), stats.norm.pdf), (PointLaplace(), stats.laplace.pdf)],
)
def test_fit_with_t_errors_matches_nelder_mead(family, density):
    rng = np.random.default_rng(0)
    x = rng.normal(0, 6, 80) * (rng.random(80) < 0.4) + rng.standard_t(4, 80)
    theta, step = np.linspace(-80, 80, 8001, retstep=True)
    likelihoods = stats.t.pdf(x[:, None] - theta, 4) * step

    def compute_log_likelihood(logit, log_scale):
        slab = np.log(likelihoods @ density(theta, 0, np.exp(log_scale)))
        return compute_mixture_log_likelihood(stats.t.logpdf(x, 4), slab, logit)

    fit = pf.fit(pf.StudentT(x, 1, 4), family)
    assert fit.log_likelihood == pytest.approx(
        maximise_by_nelder_mead(compute_log_likelihood, [-0.5, 1.5]), abs=1e-3
    )


def test_normal_family_with_t_errors_matches_nelder_mead():
    rng = np.random.default_rng(0)
    x = rng.normal(5, 2, 60) + rng.standard_t(3, 60)
    theta, step = np.linspace(-20, 30, 1001, retstep=True)
    likelihoods = stats.t.pdf(x[:, None] - theta, 3) * step
    expected = maximise_by_nelder_mead(
        lambda mean, sd: np.log(likelihoods @ stats.norm.pdf(theta, mean, sd)).sum(), [5, 2]
    )
    assert pf.fit(pf.StudentT(x, 1, 3), "normal").log_likelihood == pytest.approx(
        expected, abs=1e-3
    )
    fixed_fit = pf.fit(pf.StudentT([0.9, 1.1], 1, 3), pf.families.Normal(mean=1))
    assert fixed_fit.prior == pf.priors.Normal(1, 0)


def test_point_exponential_on_counts_matches_closed_form():
    counts = np.array([0] * 30 + [1, 2, 2, 5, 9, 11])
    prior = pf.fit(pf.Poisson(counts), "point_exponential").prior
    assert prior.parts[1].scale == pytest.approx(counts[counts > 0].mean() - 1, rel=1e-4)
    assert prior.mean() == pytest.approx(counts.mean(), rel=1e-4)


def integrate_horseshoe_marginal(x, scale):
    def evaluate_integrand(t):
        return mpmath.npdf(x, 0, mpmath.hypot(1, scale * mpmath.exp(t))) / mpmath.cosh(t)

    return float(mpmath.quad(evaluate_integrand, np.linspace(-30, 40, 36)) / mpmath.pi)


@pytest.mark.parametrize("scale", [1e-3, 5])
def test_horseshoe_density_is_accurate_at_pole_and_in_tail(scale):
    prior = pf.fit(pf.Normal([0.0, 3.0], 1), Horseshoe(scale=scale)).prior
    x = [0, 4, 1e3, 1e6]
    expected = [integrate_horseshoe_marginal(value, scale) for value in x]
    np.testing.assert_allclose(pf.marginal(pf.Normal(x, 1), prior), expected, rtol=2e-4)
    half_square = np.array([1e-4, 0.1, 3]) ** 2 / 2
    density = np.exp(half_square) * special.exp1(half_square) / np.sqrt(2 * np.pi**3) / scale
    np.testing.assert_allclose(prior.pdf(np.sqrt(2 * half_square) * scale), density, rtol=2e-4)


def test_quasi_cauchy_marginal_matches_closed_form():
    def compute_slab_log_marginal(x):
        return np.log(-np.expm1(-(x**2) / 2) / x**2 / np.sqrt(2 * np.pi))

    data = simulate("equal", 300)
    fit = pf.fit(data, QuasiCauchy(scale=1))
    expected = maximise_by_nelder_mead(
        lambda logit: compute_mixture_log_likelihood(
            compute_normal_log_marginal(data.x, 1, 0), compute_slab_log_marginal(data.x), logit
        ),
        [-1],
    )
    assert fit.log_likelihood == pytest.approx(expected, abs=1e-3)
    x = np.array([1e-3, 1, 4, 30, 1e3, 1e6])
    actual = pf.marginal(pf.Normal(x, 1), fit.prior.parts[1], log=True)
    np.testing.assert_allclose(actual, compute_slab_log_marginal(x), rtol=0, atol=2e-4)


@pytest.mark.parametrize("family", [Horseshoe, QuasiCauchy])
def test_estimated_scale_is_at_least_as_likely_as_fixed_scales(family):
    data = simulate("cauchy", 300)
    fixed_scale_values = [
        pf.fit(data, family(scale=s)).log_likelihood for s in np.geomspace(0.3, 5, 40)
    ]
    assert -1e-3 < pf.fit(data, family()).log_likelihood - max(fixed_scale_values) < 0.1


@pytest.mark.parametrize("family", [*SLAB_LOG_MARGINALS, QuasiCauchy, Horseshoe])
def test_null_data_give_point_mass(family):
    assert pf.fit(pf.Normal([-0.5, 0.1, 0.3], 1), family()).prior == pf.priors.Discrete([0])
