"""Every prior against scipy.stats."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import priorfit as pf
from priorfit.priors import Discrete, Gamma, Laplace, Mixture, Normal, Uniform

CONTINUOUS_PRIORS = [
    (Normal(1, 2), stats.norm(1, 2)),
    (Normal(-3e8, 1e8), stats.norm(-3e8, 1e8)),
    (Uniform(0, 4), stats.uniform(0, 4)),
    (Gamma(0.01, 3), stats.gamma(0.01, scale=1 / 3)),
    (Gamma(1, 1e8), stats.expon(scale=1e-8)),
    (Gamma(2e5, 7), stats.gamma(2e5, scale=1 / 7)),
    (Laplace(2, 0.5), stats.laplace(2, 0.5)),
]
PROBABILITIES = np.array([0, 1e-300, 1e-9, 0.1, 0.5, 0.7, 0.975, 1 - 1e-12, 1])


def evaluate_mixture(references, weights, method, t):
    return sum(w * getattr(r, method)(t) for r, w in zip(references, weights, strict=True))


@pytest.mark.parametrize(
    ("prior", "reference"), CONTINUOUS_PRIORS, ids=[repr(p) for p, _ in CONTINUOUS_PRIORS]
)
def test_continuous_priors_match_scipy(prior, reference):
    assert_allclose(
        [prior.mean(), prior.sd(), prior.var(), prior.median(), *prior.support()],
        [
            reference.mean(),
            reference.std(),
            reference.var(),
            reference.median(),
            *reference.support(),
        ],
    )
    t = reference.mean() + reference.std() * np.array([[-30, -3, -0.05], [0, 1.1, 30]])
    for method in ("pdf", "cdf", "sf"):
        assert_allclose(getattr(prior, method)(t), getattr(reference, method)(t), rtol=1e-8)
    expected = np.where(
        PROBABILITIES > 0.5, reference.isf(1 - PROBABILITIES), reference.ppf(PROBABILITIES)
    )
    assert_allclose(prior.quantile(PROBABILITIES), expected, rtol=1e-10)
    assert_allclose([prior.quantile(q) for q in PROBABILITIES], expected, rtol=1e-10)
    assert stats.kstest(prior.sample(4000, rng=0), reference.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    "prior", [prior for prior, _ in CONTINUOUS_PRIORS] + [Discrete([0, 1])], ids=repr
)
def test_summaries_handle_infinite_missing_and_empty_arguments(prior):
    t = [-np.inf, -1e308, np.nan, 1e308, np.inf]
    assert_array_equal(prior.cdf(t), [0, 0, np.nan, 1, 1])
    assert_array_equal(prior.sf(t), [1, 1, np.nan, 0, 0])
    assert_array_equal(prior.pdf(t), [0, 0, np.nan, 0, 0])
    assert prior.cdf([]).shape == prior.quantile([]).shape == prior.sample(0).shape == (0,)


def test_discrete_accepts_unsorted_repeated_and_zero_weight_atoms():
    prior = Discrete([3, -9, 1, 3, 0, 50], [1, 0, 2, 3, 2, 0])
    assert prior.support() == (0, 3)
    assert_allclose([prior.mean(), prior.var()], [1.75, 4.75 - 1.75**2])
    assert_allclose(prior.cdf([-1, 0, 0.5, 1, 3]), [0, 0.25, 0.25, 0.5, 1])
    assert_allclose(prior.sf([-1, 0, 1, 3]), [1, 0.75, 0.5, 0])
    assert_array_equal(prior.pdf([-9, 0, 0.5]), [0, np.inf, 0])
    assert_array_equal(prior.quantile([0, 1e-300, 0.25, 0.26, 0.5, 0.51, 1]), [0, 0, 0, 1, 1, 3, 3])
    values, counts = np.unique(prior.sample(100_000, rng=0), return_counts=True)
    assert_array_equal(values, [0, 1, 3])
    assert_allclose(counts / 100_000, [0.25, 0.25, 0.5], atol=0.006)


def test_quantile_tolerates_round_off_in_cumulative_weights():
    assert Discrete([1, 2, 3], [0.7, 0.1, 0.2]).quantile(0.8) == 2
    assert Discrete([1, 2], [0.9999, 0.0001]).quantile(0.9999) == 1
    atoms = Discrete(np.arange(300), np.random.default_rng(0).random(300))
    for prior in (atoms, Mixture([atoms, Normal(150, 80)])):
        assert_array_equal(prior.quantile(prior.cdf(atoms.atoms)), atoms.atoms)


def test_normal_with_zero_sd_is_point_mass():
    prior = Normal(2, 0)
    assert (prior.sd(), prior.cdf(2), prior.sf(2), prior.quantile(0.1)) == (0, 1, 0, 2)


def test_nested_mixture_matches_weighted_references():
    inner = Mixture([Normal(-4, 0.01), Laplace(1, 2), Normal(99, 1)], [1, 3, 0])
    prior = Mixture([inner, Gamma(0.5, 1), Uniform(2, 3)], [2, 1, 1])
    parts = [stats.norm(-4, 0.01), stats.laplace(1, 2), stats.gamma(0.5), stats.uniform(2, 1)]
    weights = [1 / 8, 3 / 8, 1 / 4, 1 / 4]
    mean, second_moment = (evaluate_mixture(parts, weights, "moment", order) for order in (1, 2))
    assert_allclose([prior.mean(), prior.var()], [mean, second_moment - mean**2])
    t = np.array([-200, -4, 0.3, 2.5, 200])
    for method in ("pdf", "cdf", "sf"):
        assert_allclose(
            getattr(prior, method)(t), evaluate_mixture(parts, weights, method, t), rtol=1e-10
        )
    q = PROBABILITIES[1:-1]
    assert_allclose(evaluate_mixture(parts, weights, "cdf", prior.quantile(q)), q, rtol=1e-9)
    assert_allclose(evaluate_mixture(parts, weights, "sf", prior.quantile(q)), 1 - q, rtol=1e-9)
    draws = prior.sample(4000, rng=0)
    assert stats.kstest(draws, lambda t: evaluate_mixture(parts, weights, "cdf", t)).pvalue > 1e-3


@pytest.mark.parametrize("outlier_weight", [0.5, 1e-3, 1e-12, 1e-100])
def test_mixture_quantiles_are_accurate_in_extreme_tails(outlier_weight):
    prior = Mixture([Normal(0, 1), Normal(-5, 300)], [1 - outlier_weight, outlier_weight])
    q = 10.0 ** -np.arange(1, 301, 13)
    parts = [stats.norm(0, 1), stats.norm(-5, 300)]
    assert_allclose(evaluate_mixture(parts, prior.weights, "cdf", prior.quantile(q)), q, rtol=1e-9)


@pytest.mark.parametrize(
    ("parts", "weights", "expected"),
    [
        ([Uniform(0, 1), Uniform(2, 3)], [1, 1], {0.25: 0.5, 0.5: 1, 0.75: 2.5}),
        ([Uniform(0, 1), Uniform(0, 2), Uniform(5, 6)], [0.7, 0.1, 0.2], {0.8: 2, 0.9: 5.5}),
        ([Uniform(-3, -2), Uniform(-9, -8), Gamma(1, 1)], [0.2, 0.1, 0.7], {0.1: -8, 0.3: -2}),
        ([Uniform(0, 1), Discrete([3])], [0.3, 0.7], {0.3: 1, 0.31: 3, 1: 3}),
        ([Discrete([-3]), Uniform(0, 1)], [0.6, 0.4], {0: -3, 0.6: -3, 0.8: 0.5}),
        ([Discrete([1]), Uniform(0, 4)], [1, 1], {0.1: 0.8, 0.125: 1, 0.625: 1, 0.75: 2}),
        ([Discrete([0]), Laplace(0, 1)], [1, 1], {0.125: -np.log(2), 0.3: 0, 0.75: 0}),
        ([Discrete([0]), Normal(0, 1)], [1, 1], {1e-300: stats.norm.ppf(2e-300), 0.5: 0}),
    ],
)
def test_quantiles_handle_atoms_and_support_gaps(parts, weights, expected):
    prior = Mixture(parts, weights)
    assert_allclose(prior.quantile(list(expected)), list(expected.values()), rtol=1e-9)
    assert_allclose([prior.quantile(q) for q in expected], list(expected.values()), rtol=1e-9)


def test_seed_determines_samples():
    prior = Mixture([Discrete([0]), Laplace()])
    assert_array_equal(prior.sample(9, rng=3), prior.sample(9, np.random.default_rng(3)))
    assert not np.array_equal(prior.sample(9, rng=3), prior.sample(9, rng=4))


def test_priors_copy_arguments_and_compare_by_value():
    atoms = np.array([0.0, 1.0])
    prior = Mixture([Discrete(atoms), Gamma(2, 3)], [1, 3])
    atoms[0] = 5
    assert {prior} == {Mixture([Discrete([0, 1]), Gamma(2, 3)], [0.25, 0.75])}
    assert Normal(0, 1) != Laplace(0, 1)
    assert str(prior) == "0.25 x (2 atoms from 0 to 1) + 0.75 x (Gamma(shape=2, rate=3))"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Normal(0, -1), "sd must not be negative, but it is -1"),
        (lambda: Normal(np.nan, 1), "mean must be one finite number"),
        (lambda: Normal([0, 1], 1), "mean must be one finite number"),
        (lambda: Uniform(1, 1), "low must be below high"),
        (lambda: Gamma(0, 1), "shape must be positive"),
        (lambda: Gamma(1, np.inf), "rate must be one finite number"),
        (lambda: Laplace(0, "1"), "scale must be one finite number"),
        (lambda: Discrete([]), "atoms must list one or more numbers"),
        (lambda: Discrete(["a"]), "atoms must be numbers"),
        (lambda: Discrete([0, np.inf]), "atoms must be finite, but row 1 has inf"),
        (lambda: Discrete([0, 1], [1]), "2 atoms but 1 weights"),
        (lambda: Discrete([0, 1], [1, -1]), "weights must not be negative, but row 1"),
        (lambda: Discrete([0, 1], [0, 0]), "weights must not all be 0"),
        (lambda: Mixture([]), "parts must be one or more priors"),
        (lambda: Mixture([1.0]), "parts must be one or more priors"),
        (lambda: Mixture(Normal()), "parts must be one or more priors"),
        (lambda: Normal().quantile([0.5, 1.5]), "q must be from 0 to 1, but it is 1.5"),
        (lambda: Normal().quantile(np.nan), "q must be from 0 to 1"),
        (lambda: Normal().cdf("a"), "t must be numbers"),
        (lambda: Normal().sample(-1), "size must be a whole number"),
        (lambda: Normal().sample(2.5), "size must be a whole number"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
