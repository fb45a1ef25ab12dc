"""The separable and permutation-invariant oracles, against a sum over all permutations."""

import itertools

import numpy as np
import pytest
from scipy import stats

import priorfit as pf
from priorfit import regret

SERIAL_OPTIONS = {"rng": 0, "workers": 1}


def enumerate_permutation_means(y, theta, model):
    permutations = np.array(list(itertools.permutations(theta)))
    log_likelihoods = (
        stats.norm.logpdf(y, permutations)
        if model == "normal"
        else stats.poisson.logpmf(y, permutations)
    )
    weights = np.exp(log_likelihoods.sum(axis=1) - log_likelihoods.sum(axis=1).max())
    return weights @ permutations / weights.sum()


@pytest.mark.parametrize("model", ["normal", "poisson"])
@pytest.mark.parametrize("seed", range(8))
def test_exact_permutation_mean_matches_enumeration(model, seed):
    rng = np.random.default_rng(seed)
    theta = rng.choice([0, 0.5, 1, 2.5, 60], 1 + seed % 7)
    y = rng.normal(theta) if model == "normal" else rng.poisson(theta)
    result = regret.permutation_mean(y, np.sort(theta), model)
    assert result.value == pytest.approx(
        enumerate_permutation_means(y, theta, model), rel=1e-10, abs=1e-12
    )
    assert not result.se.any()


def test_exact_permutation_mean_is_stable_for_outlying_observations():
    y, theta = [900.0, 900.5, -700.0], [0.0, 1.0, 2.0]
    result = regret.permutation_mean(y, theta, "normal").value
    assert result == pytest.approx(enumerate_permutation_means(y, theta, "normal"), abs=1e-9)


@pytest.mark.parametrize(
    ("model", "theta"),
    [
        ("normal", np.repeat([0, 3.5], [290, 10])),
        ("normal", np.linspace(0, 4, 11)),
        ("poisson", np.repeat([0, 1, 5], 30)),
    ],
)
def test_markov_chains_match_exact_permutation_mean(model, theta):
    rng = np.random.default_rng(1)
    y = rng.normal(theta) if model == "normal" else rng.poisson(theta)
    exact = regret.permutation_mean(y, theta, model).value
    estimates = [
        regret.permutation_mean(y, theta, model, exact=False, rng=seed) for seed in range(6)
    ]
    errors, standard_errors = np.array(
        [(estimate.value - exact, estimate.se) for estimate in estimates]
    ).transpose(1, 0, 2)
    assert 0.5 < (errors**2).sum() / (standard_errors**2).sum() < 2
    assert np.all(
        np.abs(errors.mean(axis=0)) < 5 * np.sqrt((standard_errors**2).mean(axis=0) / 6) + 1e-3
    )


def test_compound_risk_of_two_values_matches_closed_form():
    # Given the values -1 and 1, the difference of the rows is one observation of higher precision.
    expected = regret.mmse(pf.priors.Discrete([-(2**0.5), 2**0.5]), "normal")
    for exact in (True, False):
        repeats = 1500 if exact else 200
        result = regret.compound_risk(
            [-1, 1], "normal", oracle="permutation", exact=exact, repeats=repeats, **SERIAL_OPTIONS
        )
        assert abs(result.value - expected) < 4 * result.se < 0.25
    assert regret.compound_risk([-1, 1], "normal").value > expected + 0.4


@pytest.mark.parametrize("oracle", ["separable", "permutation"])
@pytest.mark.parametrize(("model", "raw_risk"), [("normal", 6), ("poisson", 7)])
def test_compound_regret_equals_rule_risk_minus_oracle_risk(oracle, model, raw_risk):
    options = {"weights": [3, 1, 2], "oracle": oracle, "repeats": 500, **SERIAL_OPTIONS}
    result = regret.compound(lambda data: data.estimate(), [0, 1, 3], model, **options)
    oracle_risk = regret.compound_risk([0, 1, 3], model, **options)
    assert abs(result.value + oracle_risk.value - raw_risk) < 4 * (result.se + oracle_risk.se) < 1.5


def test_compound_regret_uses_frequency_table_for_billion_rows():
    raw_rule = pf.rules.counts_only(lambda data: data.counts)
    options = {"weights": [6e8, 4e8], "repeats": 20, **SERIAL_OPTIONS}
    result = regret.compound(raw_rule, [1, 4], "poisson", **options)
    expected = 2.2e9 - regret.compound_risk([1, 4], "poisson", **options).value
    assert abs(result.value - expected) < 4 * result.se < 1e-3 * expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: regret.compound_risk([], "normal"), "one or more finite"),
        (lambda: regret.compound_risk([-1, 1], "poisson"), "runs from 0"),
        (lambda: regret.compound_risk([1, 2], "normal", weights=[1, 0.5]), "non-negative integers"),
        (
            lambda: regret.compound_risk([1, 2], "normal", oracle="best"),
            "one of separable, permutation",
        ),
        (lambda: regret.permutation_mean([1], [1, 2], "normal"), "2 finite numbers"),
        (
            lambda: regret.permutation_mean([1, 1], [0, 2], "poisson"),
            "impossible under every permutation",
        ),
        (lambda: regret.permutation_mean([1.5, 1], [1, 2], "poisson"), "whole"),
        (lambda: regret.permutation_mean(range(40), range(40), "normal", exact=True), "terms"),
    ],
)
def test_compound_functions_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
