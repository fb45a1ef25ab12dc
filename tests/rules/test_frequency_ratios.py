from collections import Counter

import numpy as np
import pytest
from samples import simulate
from scipy import optimize

import priorfit as pf
from priorfit import rules


@pytest.mark.parametrize("offset", [0, 10**9])
def test_robbins_matches_direct_counting(offset):
    counts = offset + np.random.default_rng(0).negative_binomial(2, 0.3, 500)
    frequencies = Counter(counts)
    expected = [(y + 1) * frequencies[y + 1] / frequencies[y] / 2 for y in counts]
    np.testing.assert_allclose(pf.rules.robbins(pf.Poisson(counts, exposure=2)), expected)


def test_robbins_handles_missing_uninformative_and_zero_weight_rows():
    data = pf.Poisson([0, 1, None, 0, 0, 5], [1, 1, 1, 0, 1, 1], weights=[3, 1, 1, 1, 0, 0])
    np.testing.assert_allclose(pf.rules.robbins(data), [1 / 3, 0, np.nan, 0.25, 1 / 3, np.nan])


def test_robbins_rejects_unequal_exposures_and_other_likelihoods():
    with pytest.raises(pf.InputError, match="one exposure for all rows, but there are 1 and 2"):
        pf.rules.robbins(pf.Poisson([1, 2], [1, 2]))
    with pytest.raises(pf.InputError, match=r"needs pf\.Poisson data"):
        pf.rules.robbins(pf.Normal([1], 1))


def test_add_one_equals_robbins_on_augmented_data():
    counts, new_counts = simulate("counts", 200).counts, np.arange(30)
    data = pf.Poisson(np.append(counts, new_counts), 2, weights=np.arange(230) < 200)
    augmented_estimates = [
        rules.robbins(pf.Poisson(np.append(counts, y), 2))[-1] for y in new_counts
    ]
    expected = np.append(rules.robbins(pf.Poisson(counts, 2)), augmented_estimates)
    np.testing.assert_allclose(rules.robbins_add_one(data), expected)


@pytest.mark.parametrize("seed", range(5))
def test_monotone_rule_minimises_empirical_risk(seed):
    counts = np.random.default_rng(seed).negative_binomial(2, 0.25, 40)
    size = counts.max() + 1
    frequencies = np.bincount(counts, minlength=size + 1)
    linear_terms = np.arange(1, size + 1) * frequencies[1:]

    def compute_empirical_risk(increments):
        f = np.cumsum(increments)
        gradient = np.cumsum(2 * (frequencies[:-1] * f - linear_terms)[::-1])[::-1]
        return frequencies[:-1] @ f**2 - 2 * linear_terms @ f, gradient

    optimum = optimize.minimize(
        compute_empirical_risk,
        np.ones(size),
        jac=True,
        bounds=optimize.Bounds(0),
        options={"ftol": 1e-15},
    )
    f = rules.robbins_monotone(pf.Poisson(np.arange(size), weights=frequencies[:-1]))
    assert np.all(np.diff(f) >= 0)
    assert compute_empirical_risk(np.diff(f, prepend=0))[0] == pytest.approx(optimum.fun, rel=1e-8)
    np.testing.assert_allclose(
        rules.robbins_monotone(pf.Poisson(counts)), np.cumsum(optimum.x)[counts], atol=1e-3
    )


def test_monotone_rule_preserves_isolated_counts():
    counts = [10**9, 3, 10**9 + 500]
    np.testing.assert_allclose(rules.robbins_monotone(pf.Poisson(counts)), counts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rules.robbins_monotone(pf.Poisson([None])), "no usable row"),
        (lambda: rules.robbins_add_one([1]), "must be a data object"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
