"""The Hermite and Laguerre systems, against quadrature of the definitions."""

import numpy as np
import pytest
from scipy import special, stats

import priorfit as pf
from priorfit.regret.bounds import Hermite, Laguerre

ORDERS = range(7)
SYSTEMS = [
    Hermite(0.2),
    Hermite(1),
    Hermite(3),
    Laguerre(1, 1),
    Laguerre(1, 0.3),
    Laguerre(4, 2),
    Laguerre(2.5, 0.7),
    Laguerre(0.5, 1.5),
]
parametrize_systems = pytest.mark.parametrize("system", SYSTEMS, ids=repr)


def build_quadrature(system):
    """Return nodes and weights for theta, masses of y, and posterior densities (y by theta)."""
    if isinstance(system, Hermite):
        theta, y = np.linspace(-30, 30, 1201), np.linspace(-22, 22, 221)
        node_weights = np.full(len(theta), 0.05)
        joint = stats.norm.pdf(y[:, None], theta) * stats.norm.pdf(theta, 0, system.variance**0.5)
        joint *= 0.2
    else:
        legendre_rule, y = special.roots_legendre(500), np.arange(170)
        sqrt_theta = 8 * (legendre_rule[0] + 1)
        theta, node_weights = sqrt_theta**2, 16 * legendre_rule[1] * sqrt_theta
        prior = stats.gamma.pdf(theta, system.shape, scale=1 / system.rate)
        joint = stats.poisson.pmf(y[:, None], theta) * prior
    mass = joint @ node_weights
    return theta, node_weights, mass, joint / mass[:, None]


@parametrize_systems
def test_inner_products_match_quadrature(system):
    theta, node_weights, mass, posterior = build_quadrature(system)
    weights = posterior * node_weights
    values = np.transpose([system(k, theta) for k in ORDERS])
    density = weights @ values
    rule = (weights * theta) @ values - (weights @ theta)[:, None] * density

    energies = [system.density_energy(k) for k in ORDERS]
    products = np.array([[system.rule_product(j, k) for k in ORDERS] for j in ORDERS])
    for image, expected in ((density, np.diag(energies)), (rule, products)):
        norm_products = np.sqrt(np.outer(np.diag(expected), np.diag(expected)))
        np.testing.assert_allclose(
            (image.T * mass) @ image / norm_products, expected / norm_products, atol=1e-9
        )
    assert not np.triu(products, 3).any()
    np.testing.assert_allclose(mass @ density, [system.mean(k) for k in ORDERS], atol=1e-11)

    for k in ORDERS[:-1]:
        expansion = sum(c * density[:, j] for j, c in system.rule_expansion(k).items())
        assert mass @ (expansion - rule[:, k]) ** 2 < 1e-22


@parametrize_systems
def test_kernel_equals_mean_product_of_posterior_densities(system):
    theta, _, mass, posterior = build_quadrature(system)
    indices = np.flatnonzero(np.abs(theta) < 4)[::9]
    expected = (posterior[:, indices].T * mass) @ posterior[:, indices]
    np.testing.assert_allclose(
        system.kernel(theta[indices, None], theta[indices]), expected, rtol=1e-9
    )


@pytest.mark.parametrize("system", SYSTEMS[:5], ids=repr)
def test_basis_functions_are_eigenfunctions_of_kernel(system):
    theta, node_weights, _, _ = build_quadrature(system)
    points = np.array([0.1, 0.8, 2.5])
    for k in ORDERS:
        image = system.kernel(points[:, None], theta) @ (node_weights * system(k, theta))
        np.testing.assert_allclose(image, system.eigenvalue(k) * system(k, points), atol=1e-11)


@parametrize_systems
@pytest.mark.parametrize("order", [0, 1, 4, 17, 60])
def test_peak_bounds_absolute_value(system, order):
    max_value = np.abs(system(order, np.linspace(0, 40, 20001))).max()
    assert max_value <= system.peak(order) * (1 + 1e-12)
    if getattr(system, "shape", 1) >= 1:
        assert max_value == pytest.approx(system.peak(order), rel=1e-4)


def test_basis_functions_match_scipy_polynomials():
    theta, hermite, laguerre = np.linspace(0, 9, 40), Hermite(2), Laguerre(2.5, 3)
    x = hermite.dilation * theta
    expected = special.eval_hermitenorm(9, x) * np.sqrt(stats.norm.pdf(x) / special.factorial(9))
    np.testing.assert_allclose(hermite(9, theta), hermite.dilation**0.5 * expected, atol=1e-13)
    x = laguerre.dilation * theta
    expected = special.eval_genlaguerre(9, 1.5, x) * np.exp(-x / 2)
    np.testing.assert_allclose(laguerre(9, theta), expected, atol=1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Hermite(0), "variance must be positive"),
        (lambda: Laguerre(1, -1), "rate must be positive"),
        (lambda: Hermite(1)(-1, 0.0), "order must be a whole number"),
        (lambda: Laguerre(1, 1)(2, -0.5), "theta must not be negative"),
        (lambda: Laguerre(2, 1).eigenvalue(0), "only for shape 1"),
    ],
)
def test_systems_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
