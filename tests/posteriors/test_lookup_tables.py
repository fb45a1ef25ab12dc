"""Lookup tables and the pruning of atoms, against exact evaluation."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import priorfit as pf
from priorfit.numerics.interpolation import ChebyshevInterpolator, CubicInterpolator, PatchSettings
from priorfit.posteriors import bayes_rule, compute_log_likelihood, lookup_tables, sources
from priorfit.priors import Beta, Discrete, Gamma, Laplace, Mixture, Normal, Uniform

CUBIC_TABLE_ROW_COUNT = 40_000

ROW_COUNT = 60_000
RNG = np.random.default_rng(0)
SE, ZEROS = RNG.uniform(0.8, 1.5, ROW_COUNT), np.zeros(ROW_COUNT)
SKEWED = Mixture([Discrete([0]), Laplace(0.5, 2)], [3, 1])
RATES = Mixture([Discrete([0]), Gamma(3, 0.05)], [1, 9])
CASES = {
    "normal": (pf.Normal(ZEROS, SE), SKEWED, 0),
    "tiny": (pf.Normal(ZEROS, 1e-8 * SE), Mixture([Uniform(-1e-8, 2e-8), Normal(0, 2e-8)]), 0),
    "two_scales": (pf.Normal(ZEROS, SE * RNG.choice([1e-3, 1e3], ROW_COUNT)), Laplace(0, 1e-3), 0),
    "t": (pf.StudentT(ZEROS, SE, 5), Normal(0.3, 1), 0),
    "poisson": (pf.Poisson(ZEROS, SE), RATES, 50),
    "binomial": (pf.Binomial(ZEROS, RNG.integers(300, 900, ROW_COUNT)), Beta(20, 90), 0.2),
    "variance": (pf.Variance(SE, 9 * SE), pf.priors.InverseGamma(5, 4), 1),
}


@pytest.fixture
def interpolated_counts(monkeypatch):
    """The number of rows that each use of a table covered."""
    counts, fill_values = [], ChebyshevInterpolator.fill_values

    def fill_and_count(interpolator, coordinates, out):
        remaining_indices = fill_values(interpolator, coordinates, out)
        counts.append(out.shape[1] - len(remaining_indices))
        return remaining_indices

    monkeypatch.setattr(ChebyshevInterpolator, "fill_values", fill_and_count)
    monkeypatch.setattr(lookup_tables, "_PATCH_FIXED_COST", 0)
    return counts


def compute_summaries(data, prior, null):
    post, null = pf.posterior(data, prior), np.array(float(null))
    signs = post.lfsr(null)
    return np.array([post.mean(), post.sd(), *post.interval()]), np.array([signs, post.sf(null)])


@pytest.mark.parametrize("name", CASES)
def test_patch_table_matches_exact_values(name, interpolated_counts, monkeypatch):
    design, prior, null = CASES[name]
    data = design.simulate(prior.sample(ROW_COUNT, 1), 2)
    locations, rates = compute_summaries(data, prior, null)
    assert sum(interpolated_counts) > 0.6 * 4 * ROW_COUNT
    monkeypatch.setattr(sources, "build_lookup_tables", lambda *_: [])
    subset = data.take(slice(1500))
    exact_locations, exact_rates = compute_summaries(subset, prior, null)
    errors = (
        subset.unstabilise(subset.stabilise(subset.estimate()) + subset.width()) - subset.estimate()
    )
    assert_allclose((locations[:, :1500] - exact_locations) / errors, 0, atol=1e-6)
    assert_allclose(rates[:, :1500], exact_rates, rtol=1e-5, atol=1e-290)
    exact_posterior = pf.posterior(subset, prior)
    assert_allclose(
        exact_rates[0],
        np.minimum(exact_posterior.cdf(null), exact_posterior.sf(np.nextafter(null, -1))),
    )
    assert locations[1].min() >= 0 and rates.min() >= 0 and rates.max() <= 1


def test_patch_table_handles_special_rows_in_any_order(interpolated_counts, monkeypatch):
    monkeypatch.setattr(sources.PosteriorSource, "block_row_count", 25_000)
    monkeypatch.setattr(lookup_tables, "_SCAN_BLOCK_ROWS", 25_000)
    x = SKEWED.sample(ROW_COUNT, 1) + SE * np.random.default_rng(2).normal(size=ROW_COUNT)
    se = SE.copy()
    x[:2], se[2:4] = (np.nan, 1e6), (0, np.inf)
    order = np.argsort(x)
    post, sorted_posterior = (
        pf.posterior(pf.Normal(x[k], se[k]), SKEWED) for k in (slice(None), order)
    )
    mean = post.mean()
    assert sum(interpolated_counts) > 0.8 * ROW_COUNT
    assert_allclose(mean[:4], [np.nan, 1e6 - se[1] ** 2 / 2, x[2], SKEWED.mean()], rtol=1e-12)
    assert_allclose(mean[order], sorted_posterior.mean(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("se", [SE, 1.0])
def test_interpolated_log_likelihood_matches_sum_of_marginals(se):
    data = pf.Normal(ZEROS, se).simulate(SKEWED.sample(ROW_COUNT, 1), 2)
    assert (
        abs(compute_log_likelihood(data, SKEWED) - pf.marginal(data, SKEWED, log=True).sum()) < 1e-5
    )


def test_patches_exclude_non_smooth_and_sparse_cells():
    def sample_nodes(a, b):
        a, b = a.ravel(), b.ravel()
        return np.array([np.abs(a - 4.5 - b / 100) + np.sin(b / 9), 0.3 + 0 * a]), 1e-8 + 0 * a

    counts = np.full((16, 4), 300)
    counts[8:] = 1
    a, b = np.random.default_rng(0).random((2, 2000)) * [[16], [4]]
    out = np.empty((2, 2000))
    interpolator = ChebyshevInterpolator(
        sample_nodes, counts, PatchSettings((8, 4), (10, 8), 2, 120)
    )
    remaining_indices = interpolator.fill_values([a, b], out)
    is_uncovered = (a >= 8) | (np.floor(a) == 4)
    assert_array_equal(remaining_indices, np.flatnonzero(is_uncovered))
    assert_allclose(
        out[0, ~is_uncovered], sample_nodes(a, b)[0][0, ~is_uncovered], rtol=0, atol=1e-8
    )
    assert set(out[1, ~is_uncovered]) == {0.3}


def assert_matches_exact_evaluation(data, prior, null, errors, monkeypatch, tolerance):
    def compute_all_summaries(rows):
        post = pf.posterior(rows, prior)
        locations = [post.mean(), post.sd(), *post.interval(), post.quantile(1e-30)]
        rates = [post.lfsr(null), post.lfdr(null), post.cdf(null), post.sf(null)]
        return np.array(locations), np.array([*rates, pf.marginal(rows, prior)])

    locations, rates = compute_all_summaries(data)
    monkeypatch.setattr(pf.Poisson, "possible_rows", lambda _: None)
    monkeypatch.setattr(sources, "build_lookup_tables", lambda *_: [])
    monkeypatch.setattr(bayes_rule, "_MAX_UNPRUNED_ATOMS", np.inf)
    subset = slice(1500)
    exact_locations, exact_rates = compute_all_summaries(data.take(subset))
    assert_allclose(
        locations[:, subset] / errors, exact_locations / errors, rtol=1e-14, atol=tolerance
    )
    assert_allclose(rates[:, subset], exact_rates, rtol=tolerance, atol=1e-290)
    assert not (locations[1] < 0).any()
    assert not (locations < min(prior.support()[0], 0)).any()
    assert not ((rates[:4] < 0) | (rates[:4] > 1)).any()


@pytest.fixture
def interpolated_fractions(monkeypatch):
    """The fraction of each block of rows that a table covered."""
    fractions, fill_values = [], CubicInterpolator.fill_values

    def fill_and_count(interpolator, coordinates, out):
        remaining_indices = fill_values(interpolator, coordinates, out)
        fractions.append(1 - len(remaining_indices) / out.shape[1])
        return remaining_indices

    monkeypatch.setattr(CubicInterpolator, "fill_values", fill_and_count)
    return fractions


@pytest.mark.parametrize("prior", [Discrete([0, 1, 6, 30]), Gamma(0.3, 0.1), Uniform(1, 9)])
def test_enumerated_table_matches_exact_values(prior, monkeypatch):
    counts = np.random.default_rng(0).geometric(0.1, 600) - 1.0
    counts[3] = np.nan
    data = pf.Poisson(counts, 0.7)
    assert data.possible_rows() is not None
    assert_matches_exact_evaluation(data, prior, 1, 1, monkeypatch, 1e-9)


@pytest.mark.parametrize(
    ("prior", "se"),
    [
        (Discrete(np.linspace(-4, 5, 19)), 1),
        (Discrete([0, 0.01, 25]), 1),
        (Discrete([-1e-8, 0, 3e-8]), 1e-8),
        (Mixture([Discrete([0]), Normal(0, 3e8)], [9, 1]), 1e8),
        (Mixture([Discrete([0]), Laplace(0, 2)]), 0.7),
        (Mixture([Uniform(-3, -2), Uniform(1, 2)]), 1),
        (Normal(0, 1), 1e6),
        (Gamma(0.5, 1), 1),
    ],
)
def test_cubic_table_matches_exact_values(prior, se, monkeypatch, interpolated_fractions):
    x = prior.sample(CUBIC_TABLE_ROW_COUNT, 0) + se * np.random.default_rng(1).standard_normal(
        CUBIC_TABLE_ROW_COUNT
    )
    x[:4] = np.nan, 30 * se, -1e6 * se, 12.5 * se
    assert_matches_exact_evaluation(pf.Normal(x, se), prior, 0, se, monkeypatch, 1e-6)
    assert np.mean(interpolated_fractions) > 0.7


def test_cubic_table_is_accurate_at_large_offset(monkeypatch, interpolated_fractions):
    prior = Discrete(1e9 + np.array([-2, 0, 3]))
    x = prior.sample(CUBIC_TABLE_ROW_COUNT, 0) + np.random.default_rng(1).standard_normal(
        CUBIC_TABLE_ROW_COUNT
    )
    assert_matches_exact_evaluation(pf.Normal(x, 1), prior, 1e9, 1, monkeypatch, 1e-5)
    assert np.mean(interpolated_fractions) > 0.7


def test_quantiles_are_accurate_with_a_step_in_every_cell(monkeypatch):
    prior = Discrete(np.linspace(-3, 3, 300))
    x = prior.sample(CUBIC_TABLE_ROW_COUNT, 0) + np.random.default_rng(1).standard_normal(
        CUBIC_TABLE_ROW_COUNT
    )
    assert_matches_exact_evaluation(pf.Normal(x, 1), prior, 0, 1, monkeypatch, 1e-6)


def test_cubic_table_is_accurate_for_large_counts(monkeypatch, interpolated_fractions):
    prior = Gamma(1e9, 1)
    data = pf.Poisson(np.random.default_rng(1).poisson(prior.sample(CUBIC_TABLE_ROW_COUNT, 0)))
    assert_matches_exact_evaluation(data, prior, 1e9, 1e9**0.5, monkeypatch, 1e-6)
    assert np.mean(interpolated_fractions) > 0.7


@pytest.mark.parametrize("model", [pf.Normal, pf.Poisson])
@pytest.mark.parametrize("slab", [0, 1e-3])
def test_atom_pruning_matches_exact_values(model, slab, monkeypatch):
    rng = np.random.default_rng(0)
    atoms = Discrete(np.append(0, rng.lognormal(3, 2, 299)), 10 ** -rng.uniform(0, 60, 300))
    prior = Mixture([atoms, Gamma(2, 1)], [1, slab if model is pf.Poisson else 0])
    if model is pf.Normal:
        prior = Mixture([atoms, Normal(0, 50)], [1, slab])
    data = model(rng.lognormal(3, 2.5, 800).round(), 10 ** rng.uniform(-2, 2, 800))
    assert_matches_exact_evaluation(data, prior, atoms.atoms[5], 1, monkeypatch, 1e-8)


def test_memory_does_not_grow_with_rows_times_atoms():
    rng = np.random.default_rng(0)
    data = pf.Normal(rng.normal(size=30_000), rng.uniform(1, 2, 30_000))
    post = pf.posterior(data, Discrete(np.linspace(-3, 3, 1000)))
    tracemalloc.start()
    try:
        post.columns()
        assert tracemalloc.get_traced_memory()[1] < 30e6
    finally:
        tracemalloc.stop()
