"""Integrals under a condensed prior, against adaptive quadrature."""

import numpy as np
import pytest
from scipy import special

import priorfit as pf
from priorfit.covariates.scores import compute_expectations
from priorfit.covariates.transform import LINKS, LocationScaleTransform, standardise_data
from priorfit.numerics.quadrature import compute_gauss_rules
from priorfit.posteriors.integration.condensed_integrals import CondensedIntegrals, condense_prior
from priorfit.posteriors.integration.log_density import tabulate_log_density
from priorfit.posteriors.integration.panel_integrals import PanelIntegrals
from priorfit.posteriors.integration.panels import iterate_panels
from priorfit.priors import Members

ROW_COUNT, CHECKED_ROW_COUNT = 2000, 200
CASES = [
    "multimodal",
    "spike",
    "steps",
    "wide errors",
    "poisson",
    "transformed poisson",
    "rare",
    "huge",
]
CASES += ["t", "variance", "truncated", "doubly truncated"]


def build_case(name):
    """Return rows, some of which conflict with the prior, and that prior."""
    rng = np.random.default_rng(1)
    z, grid = rng.standard_t(3, ROW_COUNT), np.linspace(-4, 4, 41)
    member_weights = np.exp(-(grid**2) / 4) * (1.05 + np.sin(3 * grid))
    if name in CASES[:4]:
        se = np.exp(rng.normal(0, 2.5 if name == "wide errors" else 0.4, ROW_COUNT))
        prior = Members("normals", [grid, np.full(41, 0.12)], member_weights)
        if name == "spike":
            prior = Members(
                "normals", [np.zeros(30), np.geomspace(1e-5, 30, 30)], member_weights[:30]
            )
        if name == "steps":
            prior = Members("uniforms", [grid, grid + 0.17], member_weights)
        return pf.Normal(rng.normal(z, se), se), prior
    if name == "t":
        se, df = np.exp(rng.normal(0, 0.4, ROW_COUNT)), 3 + np.exp(rng.normal(3, 1.5, ROW_COUNT))
        prior = Members("normals", [grid, np.full(41, 0.12)], member_weights)
        return pf.StudentT(z + se * rng.standard_t(df), se, df), prior
    if name == "variance":
        df, shape = 1 + np.exp(rng.normal(2, 2, ROW_COUNT)), np.geomspace(3, 40, 41)
        prior = Members("inverse_gammas", [shape, shape * np.exp(grid)], member_weights)
        return pf.Variance(np.exp(z.clip(-9, 9)) * rng.chisquare(df) / df, df), prior
    if name in ("truncated", "doubly truncated"):
        low, high = (1, None) if name == "truncated" else (3, 25)
        exposure = np.exp(rng.normal(1, 1, ROW_COUNT))
        counts = rng.poisson(exposure * np.exp(z.clip(-9, 6))).clip(low, high)
        prior = Members(
            "gammas", [np.geomspace(0.6, 40, 41), np.geomspace(30, 0.7, 41)], member_weights
        )
        return pf.TruncatedPoisson(counts, exposure, lowest=low, highest=high), prior
    if "poisson" in name:
        exposure = np.exp(rng.normal(1, 1.5, ROW_COUNT))
        data = pf.Poisson(rng.poisson(exposure * np.exp(z.clip(-9, 6))), exposure)
        prior = Members(
            "gammas", [np.geomspace(0.6, 40, 41), np.geomspace(30, 0.7, 41)], member_weights
        )
    else:
        centre, trials = (
            (-6, 300) if name == "rare" else (0, 10 ** (10 * rng.random(ROW_COUNT) ** 6))
        )
        trials = np.broadcast_to(trials, ROW_COUNT).astype(np.int64)
        data = pf.Binomial(rng.binomial(trials, special.expit(centre + z)), trials)
        mean = special.expit(centre + grid)
        prior = Members("betas", [6 / (1 - mean), 6 / mean], member_weights)
    if name != "poisson":
        pivot, (shift, stretch) = -6.0 * (name == "rare"), rng.normal(0, 0.3, (2, ROW_COUNT))
        data = standardise_data(
            data, LocationScaleTransform(LINKS[data.name], pivot, shift, np.exp(stretch))
        )
    return data, prior


@pytest.mark.parametrize("name", CASES)
def test_integrals_agree_with_quadrature(name):
    data, prior = build_case(name)
    density = tabulate_log_density(prior.batch.parts[0], data)
    rows = np.arange(ROW_COUNT)
    checked_rows = np.arange(CHECKED_ROW_COUNT)
    condensed = CondensedIntegrals(data, condense_prior(data, density))
    exact = PanelIntegrals(data.take(checked_rows), density)
    assert condensed._is_accurate.mean() > 0.4
    mean, sd = exact.moments[0], np.sqrt(exact.moments[1])
    assert condensed.log_total[checked_rows] == pytest.approx(exact.log_total, abs=2e-6)
    assert np.abs((condensed.moments[0][checked_rows] - mean) / sd).max() < 2e-5
    assert np.sqrt(condensed.moments[1][checked_rows]) == pytest.approx(sd, rel=2e-5)
    # From the centre of each posterior to where the tail probability underflows.
    steps = np.random.default_rng(2).standard_t(1, ROW_COUNT).clip(-60, 60) * 3
    low, high = (
        condensed.compute_quantile(rows, np.full(ROW_COUNT, 0.16), upper) for upper in (False, True)
    )
    v = (low + high) / 2 + steps * (high - low) / 2
    if data.name == "binomial":
        # Quadrature evaluates theta, whose floats are too sparse near 1.
        v = np.minimum(v, 20)
    for upper in (False, True):
        expected = exact.compute_tail_probability(checked_rows, v[checked_rows], upper)
        assert condensed.compute_tail_probability(rows, v, upper)[checked_rows] == pytest.approx(
            expected, rel=5e-5, abs=1e-290
        )
        tail = 10 ** np.random.default_rng(3).uniform(-7, -0.3, ROW_COUNT)
        error = condensed.compute_quantile(rows, tail, upper)[
            checked_rows
        ] - exact.compute_quantile(checked_rows, tail[checked_rows], upper)
        assert np.abs(error / (high - low)[checked_rows]).max() < 5e-5


@pytest.mark.parametrize("name", ["transformed poisson", "rare", "huge"])
def test_expectations_agree_with_quadrature(name):
    data, prior = build_case(name)
    densities = [tabulate_log_density(prior.batch.parts[0], data)]
    atom = pf.priors.Discrete([0.01]).batch.atoms
    condensed, exact = (
        compute_expectations(rows, atom, densities, lambda _, v, theta: (theta, np.exp(v / 8)))
        for rows in (data, data.take(slice(90)))
    )
    assert condensed[0, :90] == pytest.approx(exact[0], abs=5e-6)
    assert condensed[1:, :90] == pytest.approx(exact[1:], rel=5e-6)


@pytest.mark.parametrize("name", ["multimodal", "poisson"])
def test_summaries_are_invariant_to_row_count_and_order(name):
    data, continuous = build_case(name)
    post = pf.posterior(data, pf.priors.Mixture([pf.priors.Discrete([0]), continuous], [0.4, 0.6]))
    t, q = np.roll(data.estimate(), 1), np.random.default_rng(4).uniform(0, 1, ROW_COUNT)
    tails, locations = post.sf(t), post.quantile(q)
    for rows in (np.arange(CHECKED_ROW_COUNT), np.arange(ROW_COUNT)[::-1]):
        assert post.take(rows).sf(t[rows]) == pytest.approx(tails[rows], rel=5e-5, abs=1e-290)
        assert post.take(rows).quantile(q[rows]) == pytest.approx(
            locations[rows], rel=1e-5, abs=2e-5
        )


def test_expected_loss_of_many_rows_uses_closed_form():
    data, prior = build_case("multimodal")
    post, t = pf.posterior(data, prior), np.roll(data.x, 1)
    expected = post.take(slice(CHECKED_ROW_COUNT)).expected_loss(t[:CHECKED_ROW_COUNT])
    assert post.expected_loss(t)[:CHECKED_ROW_COUNT] == pytest.approx(expected, rel=1e-11)


def test_gauss_rules_preserve_moments_of_diffuse_concentrated_and_empty_measures():
    points = np.random.default_rng(0).random((30, 3)) * [1, 1, 1e-9]
    masses = np.exp(-40 * points)
    nodes, weights = compute_gauss_rules(np.array([0, 0, 2]), points, masses, 3, 4)
    for power in range(8):
        sums = (masses * points**power).sum(axis=0)
        expected = [sums[0] + sums[1], 0, sums[2]]
        assert (weights * nodes**power).sum(axis=0) == pytest.approx(expected, rel=1e-9, abs=0)


@pytest.mark.parametrize("limit", [5e-324, 3e-320])
def test_quadrature_terminates_at_subnormal_limit(limit):
    data = pf.Poisson([1])
    density = tabulate_log_density(Members("uniforms", [[0.0], [1.0]], [1.0]).batch.parts[0], data)
    panel_blocks = iterate_panels(data, density, (np.zeros(1), np.array([limit])))
    assert sum(1 for _ in zip(range(30), panel_blocks, strict=False)) < 30


def test_sd_includes_far_tail_that_dominates_variance():
    rng = np.random.default_rng(2)
    df = rng.uniform(1, 8, ROW_COUNT)
    data = pf.Variance(rng.lognormal(0, 5, ROW_COUNT) * rng.chisquare(df) / df, df)
    scales = np.exp(np.linspace(-20, 20, 120))
    kernels = [np.full(120, 10.0), 10 * scales]
    prior = Members("inverse_gammas", kernels, np.exp(-(np.log(scales) ** 2) / 50))
    post = pf.posterior(data, prior)
    assert post.sd()[:CHECKED_ROW_COUNT] == pytest.approx(
        post.take(slice(CHECKED_ROW_COUNT)).sd(), rel=1e-4
    )
