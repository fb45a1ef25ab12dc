from unittest.mock import Mock

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

import priorfit as pf
from priorfit import priors
from priorfit.inference import cells


def simulate_normal(row_count, seed=0):
    return pf.Normal(np.random.default_rng(seed).normal(0, 2**0.5, row_count), 1)


def test_matches_published_bounds(shared_data):
    table = pl.read_csv(shared_data("lord_cressie.csv"))
    published = table.filter(pl.col("Lower1").is_not_null(), pl.col("x") >= 2)
    data = pf.Binomial(table["x"], 20, weights=table["N1"])
    bounds = pf.compute_confidence_bounds(data, "mean", at=pf.Binomial(published["x"], 20))
    assert_allclose(bounds, [published["Lower1"], published["Upper1"]], atol=6e-4)


def test_matches_direct_optimisation():
    counts, theta = np.array([300.0, 350, 200, 150]), np.linspace(0, 1, 41)
    likelihoods = stats.binom.pmf(np.arange(4)[:, None], 3, theta)
    constraints = [
        {"type": "eq", "fun": lambda w: w.sum() - 1},
        {
            "type": "ineq",
            "fun": lambda w: (
                1 + stats.chi2.ppf(0.9, 3) / 1000 - np.sum((counts / 1000) ** 2 / (likelihoods @ w))
            ),
        },
    ]
    expected = [
        sign
        * optimize.minimize(
            lambda w, sign=sign: sign * (theta * likelihoods[1]) @ w / (likelihoods[1] @ w),
            np.full(41, 1 / 41),
            bounds=[(0, 1)] * 41,
            constraints=constraints,
            options={"ftol": 1e-9, "maxiter": 300},
        ).fun
        for sign in (1, -1)
    ]
    data = pf.Binomial(range(4), 3, weights=counts)
    bounds = pf.compute_confidence_bounds(data, at=pf.Binomial([1], 3), level=0.9)
    assert_allclose(np.ravel(bounds), expected, atol=1e-3)


@pytest.mark.parametrize(
    ("prior", "rows", "at", "threshold"),
    [
        (priors.Discrete([0.0]), pf.Normal(np.zeros(500), 1), pf.Normal([0.5, 4], 1), 0.0),
        (
            priors.Discrete([0.03, 3.2, -40], [0.9, 0.098, 0.002]),
            pf.Normal(np.zeros(1000), np.linspace(0.5, 2, 1000)),
            pf.Normal([2, -38], [0.1, 3]),
            1.0,
        ),
        (
            priors.Gamma(2, 1),
            pf.Poisson(np.zeros(900), np.linspace(1, 2, 900)),
            pf.Poisson([0, 15]),
            2.0,
        ),
        (
            priors.Beta(2, 5),
            pf.Binomial(np.zeros(900), np.arange(900) % 9 + 1),
            pf.Binomial([0, 5], 5),
            0.3,
        ),
    ],
)
def test_bounds_cover_the_true_quantities(prior, rows, at, threshold):
    rng, posterior = np.random.default_rng(1), pf.posterior(at, prior)
    for _ in range(3):
        data = rows.simulate(prior.sample(len(rows), rng), rng)
        for quantity, options, expected in (
            ("mean", {}, posterior.mean()),
            ("cdf", {"threshold": threshold}, posterior.cdf(threshold)),
        ):
            lower, upper = pf.compute_confidence_bounds(data, quantity, at=at, **options)
            assert np.all((lower <= expected) & (expected <= upper))


@pytest.mark.parametrize("atom", [0.0, 0.06, 0.37])
def test_atom_between_grid_points_is_covered_in_a_huge_sample(atom):
    x = np.arange(-6, 6, 0.0005)
    data = pf.Normal(x, 1, weights=stats.norm.pdf(x, atom) * 0.0005 * 1e7)
    lower, upper = pf.compute_confidence_bounds(data, at=pf.Normal([0.0, 1.0], 1))
    assert np.all((lower <= atom) & (atom <= upper) & (upper - lower < 0.02))


@pytest.mark.parametrize("likelihood", [pf.Poisson, pf.Binomial])
def test_cell_probabilities_match_exact_expectations(likelihood):
    sizes, counts = np.meshgrid(np.arange(20.0, 60), np.arange(61.0))
    is_possible = counts <= sizes
    sizes, counts = sizes[is_possible], counts[is_possible]
    pmf = (
        stats.poisson.pmf(counts, 0.2 * sizes)
        if likelihood is pf.Poisson
        else stats.binom.pmf(counts, sizes, 0.2)
    )
    data = likelihood(counts, sizes, weights=pmf / 40)
    histogram = cells.build_histogram(data, np.array([0.05, 0.17, 0.2, 0.31]), range(-50, 50), 0.15)
    [expected] = cells.compute_expected_weights(data, histogram, np.array([0.2]))
    assert_allclose(histogram.cell_weights, expected, atol=3e-4)


def test_sign_rate_is_bounded_only_by_evidence():
    at, rng = pf.Normal([4.0], 1), np.random.default_rng(2)
    noise = rng.normal(size=5000)
    assert pf.compute_confidence_bounds(pf.Normal(noise, 1), "lfsr", at=at).upper > 0.999
    data = pf.Normal(noise + rng.normal(0, 2, 5000), 1)
    lower, upper = pf.compute_confidence_bounds(data, "lfsr", at=at)
    assert lower <= pf.posterior(at, priors.Normal(0, 2)).lfsr() <= upper < 0.01


def test_bounds_narrow_with_more_rows_and_a_lower_level():
    def compute_width(row_count, level):
        return np.ptp(
            pf.compute_confidence_bounds(
                simulate_normal(row_count), at=pf.Normal([1], 1), level=level
            )
        )

    assert compute_width(300, 0.95) > compute_width(30_000, 0.95) > compute_width(30_000, 0.5)


def test_one_row_bounds_nothing():
    assert_array_equal(pf.compute_confidence_bounds(pf.Normal([1.0], 1)), [[-np.inf], [np.inf]])
    lower, upper = pf.compute_confidence_bounds(pf.Poisson(np.zeros(50)))
    assert np.all(lower == 0) and np.all(upper > 0)


def test_invariance_to_order_units_and_frequency_tables():
    data, x = simulate_normal(2000), np.array([-1.0, 2.5])
    expected = pf.compute_confidence_bounds(data, at=pf.Normal(x, 1))
    for scale, shift in ((1e-8, 0), (1e8, 0), (1, 1e9)):
        rows, at = (pf.Normal(values * scale + shift, scale) for values in (data.x[::-1], x))
        bounds = np.array(pf.compute_confidence_bounds(rows, at=at))
        assert_allclose((bounds - shift) / scale, expected, atol=0.01)
    counts, at = np.random.default_rng(3).negative_binomial(2, 0.4, 3000), pf.Poisson([0, 4])
    table = pf.Poisson(np.arange(counts.max() + 1), weights=np.bincount(counts))
    expanded = pf.compute_confidence_bounds(pf.Poisson(counts), at=at)
    assert_allclose(pf.compute_confidence_bounds(table, at=at), expanded, atol=1e-4)


@pytest.mark.parametrize("max_se", [1, 1.4])
def test_lattice_bounds_contain_exact_bounds(monkeypatch, max_se):
    data = pf.Normal(simulate_normal(1000).x, np.linspace(1, max_se, 1000))
    monkeypatch.setattr("priorfit.inference.confidence_bounds._MAX_SOLVED_ROW_COUNT", 36)
    lower, upper = pf.compute_confidence_bounds(data)
    exact = pf.compute_confidence_bounds(data, at=data.take(slice(None, None, 100)))
    assert np.all((lower[::100] <= exact.lower + 1e-3) & (exact.upper <= upper[::100] + 1e-3))
    assert np.median((upper - lower)[::100] / (exact.upper - exact.lower)) < 1.6


def test_special_rows():
    at = pf.Normal([np.nan, 2, 2], [1, 0, np.inf])
    bounds = pf.compute_confidence_bounds(simulate_normal(100), at=at)
    assert_array_equal(bounds, [[np.nan, 2, -np.inf], [np.nan, 2, np.inf]])
    assert "3 rows" in repr(bounds)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (pf.Normal(simulate_normal(2000).x / 3, 1), {}, "confidence set is empty"),
        (pf.StudentT([1.0], 1, 3), {}, "need normal, Poisson or binomial data"),
        (pf.Poisson([1]), {"at": [1, 2]}, "at must be poisson data"),
        (pf.Poisson([1]), {"quantity": "sf"}, "no natural threshold"),
        (pf.Binomial([1], 2), {"quantity": "sf", "threshold": 30}, "from 0 to 1"),
        (pf.Poisson([1]), {"quantity": "median"}, "quantity must be one of"),
        (pf.Poisson([1]), {"level": 95}, "level"),
        (pf.Poisson([np.nan]), {}, "no usable row"),
    ],
)
def test_invalid_input_is_named(data, options, message):
    with pytest.raises(pf.InputError, match=message):
        pf.compute_confidence_bounds(data, **options)


def test_windows_share_one_pass_over_the_data(monkeypatch):
    data, x = pf.Normal(np.random.default_rng(4).normal(0, 20, 3000), 1), [-25.0, 0, 14, 30]
    expected = [pf.compute_confidence_bounds(data, at=pf.Normal([value], 1)) for value in x]
    monkeypatch.setattr(cells, "build_histogram", spy := Mock(wraps=cells.build_histogram))
    bounds = pf.compute_confidence_bounds(data, at=pf.Normal(x, 1))
    assert_allclose(bounds, np.hstack(expected), atol=1e-6)
    assert spy.call_count == 1
