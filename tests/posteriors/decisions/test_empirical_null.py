"""The empirical null: its accuracy, and its handling of ties, rounding and many true effects."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import priorfit as pf


@pytest.mark.parametrize("decimals", [1, 12])
@pytest.mark.parametrize("ties", [{0: 0.3}, {0: 0.7}, {0: 0.2, 1: 0.15}])
def test_excess_ties_do_not_narrow_the_null(decimals, ties):
    z = np.random.default_rng(0).normal(0.2, 1.2, 5000).round(decimals)
    tied = np.repeat(list(ties), [int(5000 * fraction) for fraction in ties.values()])
    z[: len(tied)] = tied
    null = pf.empirical_null(z)
    assert [null.mean, null.sd, null.share] == pytest.approx([0.2, 1.2, 1], abs=0.1)
    assert not pf.fit(null.data, "point_normal").posterior().discoveries(fsr=0.05).any()


@pytest.mark.parametrize("se_range", [(0.02, 0.02), (0.1, 0.1), (0.004, 0.02)])
def test_ties_from_rounding_are_kept(se_range):
    rng = np.random.default_rng(0)
    se = rng.uniform(*se_range, 30_000)
    assert pf.empirical_null(rng.normal(0, se).round(2) / se).sd == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(
    ("row_count", "effect_fraction", "effect_values"),
    [(300, 0.9, [-4, 4]), (3000, 0.6, [-6, -3, 3, 6]), (300, 1.0, [4]), (60, 1.0, range(-9, 9))],
)
def test_majority_of_effects_is_rejected(row_count, effect_fraction, effect_values):
    rng = np.random.default_rng(0)
    theta = rng.choice(effect_values, row_count) * (rng.random(row_count) < effect_fraction)
    with pytest.raises(pf.InputError, match="too few rows are null"):
        pf.empirical_null(rng.normal(theta))


def test_window_with_one_distinct_value_is_rejected():
    z = np.repeat([-2.0, -1, 0, 1, 2], [12, 48, 80, 48, 12])
    with pytest.raises(pf.InputError, match="no peak near their median"):
        pf.empirical_null(z, width=0.5)


def test_empirical_null_maximises_truncated_likelihood(shared_data):
    z = np.loadtxt(shared_data("prostate_z.csv"), skiprows=1)
    low, centre, high = np.quantile(z, [0.25, 0.5, 0.75], method="inverted_cdf")
    ends = centre + np.array([-1, 1]) * (high - low) / stats.norm.ppf(0.75)
    inside = z[(z >= ends[0]) & (z <= ends[1])]

    def compute_loss(p):
        return -stats.truncnorm.logpdf(inside, *(ends - p[0]) / p[1], *p).sum()

    optimum = optimize.minimize(
        compute_loss, [0.1, 1], method="Nelder-Mead", options={"xatol": 1e-6}
    ).x
    null = pf.empirical_null(z)
    assert_allclose([null.mean, null.sd], optimum, atol=1e-5)


def test_empirical_null_and_standard_errors_are_unbiased():
    rng = np.random.default_rng(0)
    shifts = np.repeat([0, 8], [1900, 100])
    result = [pf.empirical_null(rng.normal(0.4, 1.3, 2000) + shifts) for _ in range(200)]
    values = np.array([[n.mean, n.sd, n.share, n.mean_se, n.sd_se] for n in result])
    assert_allclose(values[:, :3].mean(axis=0), [0.4, 1.3, 0.95], atol=0.01)
    assert_allclose(values[:, 3:].mean(axis=0), values[:, :2].std(axis=0), rtol=0.15)


def test_empirical_null_of_corrected_rows_is_standard_normal():
    rng = np.random.default_rng(0)
    se = np.append(rng.uniform(1, 3, 999), np.nan)
    refitted = pf.empirical_null(pf.empirical_null(pf.Normal(rng.normal(1, 2, 1000) * se, se)).data)
    assert_allclose([refitted.mean, refitted.sd], [0, 1], atol=1e-9)


@pytest.mark.parametrize(
    ("z", "message"),
    [
        (np.arange(9.0), "at least 50"),
        (np.zeros(99), "exactly 0"),
        (np.log(np.arange(1, 999)), "no peak"),
        (pf.Poisson([1]), "not poisson"),
    ],
)
def test_empirical_null_rejects_invalid_z_values(z, message):
    with pytest.raises(pf.InputError, match=message):
        pf.empirical_null(z, width=0.7)


def test_empirical_null_corrects_other_rows():
    null = pf.empirical_null(np.random.default_rng(0).normal(0.3, 1.5, 1000))
    rows = null.corrected(pf.Normal([1.0, 4.0], se=[1, 2]))
    assert rows.x == pytest.approx([1 - null.mean, 4 - 2 * null.mean])
    assert rows.se == pytest.approx([null.sd, 2 * null.sd])
    with pytest.raises(pf.InputError, match="not Poisson"):
        null.corrected(pf.Poisson([1, 2]))
