import numpy as np
import pytest
from samples import simulate
from scipy import integrate, stats

import priorfit as pf
from priorfit import rules
from priorfit.rules.kernel_density import KERNELS, find_unique_integers


@pytest.mark.parametrize("floor", [None, 0.02])
def test_gmleb_matches_floored_tweedie_formula(floor):
    fitted = simulate("unequal", 300)
    x, se = np.append(fitted.x, np.arange(-30, 30)), np.append(fitted.se, np.ones(60))
    prior = pf.fit(fitted, "npmle").prior
    z = (prior.atoms - x[:, None]) / se[:, None]
    density, slope = stats.norm.pdf(z) @ prior.weights, (z * stats.norm.pdf(z)) @ prior.weights
    expected = x + se * slope / np.maximum(density, floor or stats.norm.pdf(0) / 300)
    actual = rules.gmleb(floor)(pf.Normal(x, se, weights=np.arange(360) < 300))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize("shape", ["equal", "cauchy", "outlier"])
def test_kernel_rules_match_the_double_sum(name, shape):
    x, weights = simulate(shape, 300).x, np.random.default_rng(1).integers(0, 4, 300)
    n, h = weights.sum(), 2.5 if name == "polynomial" else 0.4
    kernel, u = KERNELS[name](n), (x[:, None] - x) / h
    evaluate_kernel = stats.norm.pdf if name == "gaussian" else kernel.evaluate
    density = evaluate_kernel(u) @ weights / (n * h)
    slope = (evaluate_kernel(u + 1e-6) - evaluate_kernel(u - 1e-6)) @ weights / (2e-6 * n * h * h)
    slope *= 1 + h * h / 2 * (name == "gaussian")
    max_correction = np.sqrt(2 * np.log(n))
    expected = x + np.clip(slope / np.maximum(density, 0.004), -max_correction, max_correction)
    actual = rules.tweedie(name, h, 0.004)(pf.Normal(3 * x, 3, weights)) / 3
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-4)


def test_sinc_kernel_is_untapered_on_half_its_support():
    u = np.linspace(0.1, 32, 50)
    np.testing.assert_allclose(KERNELS["sinc"](9).evaluate(-u), np.sin(u) / (np.pi * u), atol=1e-15)


@pytest.mark.parametrize("n", [1, 1e3, 1e9, 1e30])
def test_polynomial_kernel_moments_vanish_below_its_order(n):
    kernel = KERNELS["polynomial"](n)
    moments = [
        integrate.fixed_quad(lambda u, k=k: u**k * kernel.evaluate(u), -1, 1, n=40)[0]
        for k in range(kernel.order)
    ]
    np.testing.assert_allclose(moments, np.arange(kernel.order) == 0, atol=1e-9)


@pytest.mark.parametrize("name", KERNELS)
def test_default_kernel_rules_approach_the_oracle(name):
    rng, prior = np.random.default_rng(0), pf.priors.Discrete([-2, 2])
    small, large = (pf.Normal(rng.normal(prior.sample(n, rng)), 1) for n in (1000, 100_000))

    def compute_regret(rule, data):
        return np.mean((rule(data) - 2 * np.tanh(2 * data.x)) ** 2)

    assert (
        compute_regret(rules.tweedie(name), small) < compute_regret(rules.james_stein(), small) / 5
    )
    assert (
        compute_regret(rules.tweedie(name), large) < compute_regret(rules.tweedie(name), small) / 4
    )


@pytest.mark.parametrize("scale", [1, 1e3, 1e9, 1e30])
@pytest.mark.parametrize("n", [1, 3, 5000])
def test_find_unique_integers_matches_numpy_unique(scale, n):
    values = np.floor(np.random.default_rng(0).standard_cauchy(n) * scale)
    np.testing.assert_equal(find_unique_integers(values), np.unique(values, return_inverse=True))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rules.tweedie("box"), "kernel must be one of gaussian, sinc, polynomial"),
        (lambda: rules.tweedie(bandwidth=0), "bandwidth must be positive"),
        (lambda: rules.gmleb(-1), "floor must be positive"),
        (lambda: rules.tweedie()(pf.Normal([1, 2], [1, 2])), "one se for all rows"),
        (lambda: rules.gmleb()(pf.Poisson([1])), r"needs pf\.Normal data"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
