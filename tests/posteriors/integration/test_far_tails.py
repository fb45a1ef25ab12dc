"""Far tails of binomial, t, variance and truncated rows, against mpmath's quadrature.

`test_bayes_rule.py` has normal and Poisson rows.
"""

import mpmath
import numpy as np
import pytest

import priorfit as pf
from priorfit.priors import Beta, Discrete, Gamma, InverseGamma, Laplace, Mixture, Normal, Uniform

mp = mpmath.MPContext()
mp.dps = 20
SLAB_WEIGHT = 0.25


def build_binomial_case(k, n):
    return pf.Binomial([k], n), lambda t: mp.binomial(n, k) * t**k * (1 - t) ** (n - k)


def build_student_t_case(x, df):
    peak = 1 / (mp.sqrt(df) * mp.beta(0.5, df / 2))
    return pf.StudentT([x], 1, df), lambda t: peak * (1 + (x - t) ** 2 / df) ** (-(df + 1) / 2)


def build_variance_case(s2, df):
    return pf.Variance([s2], df), lambda t: compute_gamma_density(mp.mpf(s2), df / 2, df / 2 / t)


def build_truncated_case(count, lowest, highest):
    def compute_likelihood(t):
        normaliser = mp.fsum(t**k / mp.factorial(k) for k in range(lowest, highest + 1))
        return t**count / mp.factorial(count) / normaliser

    return pf.TruncatedPoisson([count], lowest=lowest, highest=highest), compute_likelihood


def compute_gamma_density(t, shape, rate):
    return (t * rate) ** shape / t * mp.exp(-rate * t) / mp.gamma(shape)


def compute_prior_density(prior, t):
    a, b = map(mp.mpf, prior.parameters().values())
    return {
        Beta: lambda: t ** (a - 1) * (1 - t) ** (b - 1) / mp.beta(a, b),
        Gamma: lambda: compute_gamma_density(t, a, b),
        InverseGamma: lambda: compute_gamma_density(1 / t, a, b) / t**2,
        Laplace: lambda: mp.exp(-abs(t - a) / b) / (2 * b),
        Normal: lambda: mp.npdf(t, a, b),
        Uniform: lambda: 1 / (b - a),
    }[type(prior)]()


def integrate_tail(compute_joint_density, start, end, step):
    """Integrate from `start` towards `end`, on panels that double until they are negligible."""
    total, near = mp.zero, mp.mpf(start)
    while near != end:
        far = near + mp.sign(end - near) * step if step < abs(end - near) else mp.mpf(end)
        panel_mass = mp.fsum(
            compute_joint_density((near + far) / 2 + (far - near) / 2 * node) * weight
            for node, weight in zip(*np.polynomial.legendre.leggauss(16), strict=True)
        ) * abs(far - near)
        total, near, step = total + panel_mass / 2, far, 2 * step
        if panel_mass < 1e-12 * total:
            break
    return total


# Each entry has a row, a slab, the atom's location (a low threshold) and a high threshold.
CASES = {
    "binomial, beta": (build_binomial_case(400, 1000), Beta(2, 5), 0.1, 0.8),
    "binomial, uniform": (build_binomial_case(400, 1000), Uniform(0.05, 0.9), 0.1, 0.8),
    "no successes, uniform": (build_binomial_case(0, 300), Uniform(0, 1), 1e-40, 0.7),
    "t, normal": (build_student_t_case(30, 60), Normal(0, 8), 0, 200),
    "t, Laplace": (build_student_t_case(1e3, 4), Laplace(0, 500), 0, 1e5),
    "t in conflict": (build_student_t_case(30, 3), Normal(0, 1), -25, 33),
    "variance, inverse gamma": (build_variance_case(2, 40), InverseGamma(3, 2), 0.1, 1e6),
    "variance, gamma": (build_variance_case(2, 40), Gamma(3, 2), 0.1, 150),
    "truncated, gamma": (build_truncated_case(9, 2, 12), Gamma(2, 0.5), 1e-9, 600),
    "at the top, inverse gamma": (build_truncated_case(6, 1, 6), InverseGamma(3, 8), 0.03, 1e9),
}


@pytest.mark.parametrize("name", CASES)
def test_far_tails_have_small_relative_error(name):
    (data, compute_likelihood), slab, low, high = CASES[name]
    prior = Mixture([Discrete([low]), slab], [1 - SLAB_WEIGHT, SLAB_WEIGHT])
    posterior, (minimum, maximum) = pf.posterior(data, prior), slab.support()
    atom = (1 - SLAB_WEIGHT) * compute_likelihood(mp.mpf(low))

    def integrate_slab(t, end):
        def compute_joint_density(t):
            return SLAB_WEIGHT * compute_prior_density(slab, t) * compute_likelihood(t)

        return integrate_tail(
            compute_joint_density, t, end, 1e-3 * (min(abs(t), abs(end - t)) or 1)
        )

    middle = pf.posterior(data, slab).median()[0]
    total = atom + integrate_slab(middle, minimum) + integrate_slab(middle, maximum)
    below = (atom + integrate_slab(low, minimum)) / total
    above = integrate_slab(high, maximum) / total
    actual = pf.marginal(data, prior), posterior.cdf(low), posterior.sf(high), posterior.lfdr(low)
    expected = [float(value) for value in (total, below, above, atom / total)]
    assert np.ravel(actual) == pytest.approx(expected, rel=1e-6, abs=0)
    assert posterior.lfsr(high)[0] == pytest.approx(float(above), rel=1e-6, abs=0)

    slab_posterior, total = pf.posterior(data, slab), total - atom
    for q in (1e-12, 1e-60):
        t = slab_posterior.quantile(q)[0]
        if t > minimum:
            assert float(integrate_slab(t, minimum) / total) == pytest.approx(q, rel=1e-4, abs=0)
    t = slab_posterior.quantile(1 - 2**-40)[0]
    assert float(integrate_slab(t, maximum) / total) == pytest.approx(2**-40, rel=1e-4, abs=0)


@pytest.mark.parametrize("shape", [0.5, 1, 1.02, 1.5, 2, 2.02, 2.9])
def test_moments_include_power_tail_under_bounded_likelihood(shape):
    # With counts truncated to {0, 1}, P(1) = t / (1 + t) and P(0) = 1 / (1 + t).
    data = pf.TruncatedPoisson([1, 0], lowest=0, highest=1)
    posterior = pf.posterior(data, InverseGamma(shape, 3))

    def compute_integral(power):
        """Integrate t**power / (1 + t) against the unnormalised prior."""
        exponent = shape + 1 - power
        return (
            mp.gamma(exponent) * mp.exp(3) * mp.gammainc(1 - exponent, 3)
            if exponent > 0
            else mp.inf
        )

    for count, mean, sd in zip([1, 0], posterior.mean(), posterior.sd(), strict=True):
        first, second = (
            float(compute_integral(count + k) / compute_integral(count)) for k in (1, 2)
        )
        assert mean == pytest.approx(first, rel=1e-5)
        assert sd == pytest.approx(second if np.isinf(second) else (second - first**2) ** 0.5, 1e-5)
    assert np.isfinite(posterior.interval()).all()


def test_normal_moments_under_power_tail_are_scale_equivariant():
    unscaled, scaled = (
        pf.posterior(pf.Normal([3 * u], u), InverseGamma(0.5, u)) for u in (1, 1e-70)
    )
    assert scaled.mean() / 1e-70 == pytest.approx(unscaled.mean(), rel=1e-6)
    assert scaled.sd() / 1e-70 == pytest.approx(unscaled.sd(), rel=1e-6)
