"""Every pair of likelihood and prior, against 100-digit arithmetic."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from posteriors.mpmath_reference import ReferencePosterior, mp

import priorfit as pf
from priorfit.priors import Discrete, Gamma, Laplace, Mixture, Normal, Uniform

LEVELS = [1e-100, 1e-6, 0.025, 0.5, 0.975, 1 - 1e-12]


def build_location_priors(shift=0.0, scale=1.0):
    atoms = Discrete(shift + scale * np.array([3, -1, 0, 0.5]), [1, 2, 6, 1])
    zero, normal = Discrete([shift]), Normal(shift + scale, 2 * scale)
    uniform, laplace = Uniform(shift - scale, shift + 2 * scale), Laplace(shift, scale)
    return {
        "discrete": atoms,
        "normal": normal,
        "uniform": uniform,
        "laplace": laplace,
        "point_normal": Mixture([zero, normal], [9, 1]),
        "point_laplace": Mixture([zero, laplace], [9, 1]),
        "nested": Mixture([Mixture([atoms, laplace]), uniform, normal, Normal(shift, scale / 9)]),
    }


def build_positive_priors(scale=1.0):
    gammas = {f"gamma_{a:g}": Gamma(a, a / scale) for a in (0.01, 0.5, 1, 1.3, 40, 1e6)}
    atoms = Discrete(scale * np.array([0, 0.4, 1, 5]), [4, 3, 2, 1])
    return {
        **gammas,
        "atoms": atoms,
        "from_zero": Uniform(0, 3 * scale),
        "narrow": Uniform(scale, 1.001 * scale),
        "mixed": Mixture([atoms, Uniform(scale / 2, 2 * scale), Gamma(2, 1 / scale), Gamma(9, 1)]),
    }


def assert_matches_reference(model, rows, prior, thresholds, tolerance=1e-7):
    """Compare every summary. `tolerance` is relative for probabilities, and otherwise in sds."""
    data = {"normal": pf.Normal, "poisson": pf.Poisson}[model](*np.transpose(rows))
    post = pf.posterior(data, prior)
    references = [ReferencePosterior(model, row, prior) for row in rows]
    mean, sd, log_marginal = np.transpose([(t.mean, t.sd, t.log_marginal) for t in references])
    absolute_tolerance = tolerance * sd + 8 * np.spacing(abs(mean)) + 1e-30 * prior.sd()
    assert_allclose(pf.marginal(data, prior, log=True), log_marginal, rtol=1e-12, atol=tolerance)
    assert_allclose((post.mean() - mean) / absolute_tolerance, 0, atol=1)
    assert_allclose((post.sd() - sd) / absolute_tolerance, 0, atol=1)
    for t in [*map(float, thresholds), mean - 9 * sd, mean + sd, mean + 30 * sd]:
        pairs = list(zip(references, np.broadcast_to(t, len(rows)), strict=True))
        assert_allclose(post.cdf(t), [a.cdf(b) for a, b in pairs], rtol=10 * tolerance, atol=1e-290)
        assert_allclose(post.sf(t), [a.sf(b) for a, b in pairs], rtol=10 * tolerance, atol=1e-290)
    for q in LEVELS:
        for row, reference, t, margin in zip(
            rows, references, post.quantile(q), absolute_tolerance, strict=True
        ):
            margin += 8 * np.spacing(abs(t))
            if q <= 0.5:
                assert reference.cdf(t - margin) <= q * (1 + tolerance), (row, q, t)
                assert reference.cdf(t + margin) >= q * (1 - tolerance), (row, q, t)
            else:
                assert reference.sf(t - margin) >= (1 - q) * (1 - tolerance), (row, q, t)
                assert reference.sf(t + margin) <= (1 - q) * (1 + tolerance), (row, q, t)


# Ordinary rows, rows in conflict with every prior, then errors far below and above its scale.
ESTIMATES = np.array(
    [
        *[(0.3, 1), (-2, 0.5), (4, 1), (30, 1), (-30, 1), (1e3, 2)],
        *[(0.9, 1e-6), (2e-6, 1e-6), (-1e-3, 1e-6), (5, 1e3), (-2e6, 1e6)],
    ]
)
COUNTS = np.array(
    [
        *[(0, 1), (1, 0.5), (7, 3), (900, 1), (0, 900), (0, 1e-6), (2, 1e-6)],
        *[(3, 1e6), (2e6, 1e6), (1_000_020_000, 1e9), (1e9, 1e3)],
    ]
)


@pytest.mark.parametrize("name", [*build_location_priors(), *build_positive_priors()])
def test_normal_posterior_matches_reference(name):
    assert_matches_reference(
        "normal",
        ESTIMATES,
        (build_location_priors() | build_positive_priors())[name],
        [0, 1e-30, 1],
    )


@pytest.mark.parametrize("name", build_positive_priors())
def test_poisson_posterior_matches_reference(name):
    assert_matches_reference("poisson", COUNTS, build_positive_priors()[name], [0, 1e-30, 1])


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_posterior_is_accurate_at_extreme_scales(scale):
    for prior in (
        build_location_priors(scale=scale)["nested"],
        build_positive_priors(scale)["gamma_0.5"],
    ):
        assert_matches_reference("normal", ESTIMATES[:4] * scale, prior, [0])
    assert_matches_reference(
        "poisson", COUNTS[:4] / [1, scale], build_positive_priors(scale)["mixed"], [scale]
    )


@pytest.mark.parametrize("name", build_location_priors())
def test_posterior_is_accurate_at_large_offset(name):
    rows = ESTIMATES[:4] + np.array([1e9, 0])
    assert_matches_reference(
        "normal", rows, build_location_priors(shift=1e9)[name], [1e9], tolerance=1e-6
    )


@pytest.mark.parametrize("name", [name for name in build_location_priors() if name != "uniform"])
def test_sign_rates_are_accurate_at_thirty_standard_errors(name):
    prior = build_location_priors()[name]
    post = pf.posterior(pf.Normal([30, -30], 1), prior)
    right, left = (ReferencePosterior("normal", (x, 1), prior) for x in (30, -30))
    expected = np.array([right.cdf(0), left.compute_interval_probability(0, np.inf)])
    assert (expected > 0).all()
    assert_allclose(post.lfsr(), expected, rtol=1e-9)
    means = [expected[expected <= rate].mean() for rate in expected]
    assert_allclose(post.svalue(), means, rtol=1e-9)
    assert_allclose(
        post.lfdr((-1, 0.5)),
        [t.compute_interval_probability(-1, 0.5) for t in (right, left)],
        rtol=1e-9,
    )


def test_reference_matches_direct_integration():
    def compute_joint_density(t):
        return mp.npdf(1.5, t, 0.5) * 27 * t**2 * mp.exp(-3 * t) / 2

    reference = ReferencePosterior("normal", (1.5, 0.5), Gamma(3, 3))
    with mp.workdps(15):
        total = mp.quad(compute_joint_density, [0, 1, 2, 9])
        mean = mp.quad(lambda t: t * compute_joint_density(t), [0, 1, 2, 9])
        below = mp.quad(compute_joint_density, [0, 1])
    assert_allclose(
        [float(reference.marginal), reference.mean, reference.cdf(1)],
        [float(total), float(mean / total), float(below / total)],
        rtol=1e-11,
    )
