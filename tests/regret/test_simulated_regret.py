"""Simulated regret, against closed forms."""

import numpy as np
import pytest
from scipy import stats

import priorfit as pf
from priorfit import regret
from priorfit.priors import Discrete, Gamma, InverseGamma, Mixture, Normal, Uniform

POINT_MASS_AT_ZERO = Discrete([0])
SERIAL_OPTIONS = {"rng": 0, "workers": 1}


def is_consistent(estimate, expected, max_relative_se=0.1):
    """Test that the error is within four standard errors, and that these are small."""
    return np.all(np.abs(estimate.value - expected) < 4 * estimate.se) and np.all(
        estimate.se < max_relative_se * np.abs(expected)
    )


def estimate_grand_mean(data):
    return np.full(len(data), np.average(data.estimate(), weights=data.weights))


@pytest.mark.parametrize(
    ("prior", "n", "repeats"),
    [
        (Uniform(0, 2), 10, 2000),
        (Gamma(1, 1), 10**9, 2000),
        (Discrete([1e5]), 1000, 50),
        (Gamma(2, 1e-3), 100, 100),
        (InverseGamma(4, 3), 10**9, 40),
        (Mixture([Gamma(2, 1), Gamma(1, 1e-3)], [1, 1e-7]), 10**9, 50),
    ],
    ids=str,
)
def test_simulated_robbins_regret_matches_exact_value(prior, n, repeats):
    result = regret.total(
        pf.rules.robbins, prior, model="poisson", n=n, repeats=repeats, **SERIAL_OPTIONS
    )
    assert is_consistent(result, regret.robbins_exact(prior, n), 0.05)


def test_rule_without_counts_only_receives_shuffled_rows():
    def apply_robbins_to_rows(data):
        assert len(data) == 300
        assert (np.diff(data.counts) < 0).any()
        return pf.rules.robbins(data)

    result = regret.total(
        apply_robbins_to_rows, Gamma(2, 1), "poisson", 300, repeats=500, **SERIAL_OPTIONS
    )
    assert is_consistent(result, regret.robbins_exact(Gamma(2, 1), 300))


def test_standard_errors_are_calibrated():
    runs = [
        regret.total(estimate_grand_mean, POINT_MASS_AT_ZERO, "normal", 5, repeats=50, rng=seed)
        for seed in range(30)
    ]
    assert np.mean([run.se**2 for run in runs]) == pytest.approx(2 / 50, rel=0.25)
    assert np.std([run.value for run in runs]) == pytest.approx(0.2, rel=0.35)


def test_oracle_rule_has_zero_regret_and_standard_error():
    result = regret.total(Gamma(2, 1), Gamma(2, 1), "poisson", 10**9, repeats=5, **SERIAL_OPTIONS)
    assert max(result.value, result.se) < 1e-15


def test_rule_may_modify_its_input():
    def halve_in_place(data):
        data.x[:] /= 2
        return data.x

    assert regret.total(
        halve_in_place, Normal(0, 1), "normal", 50, against="linear", **SERIAL_OPTIONS
    ).value == (pytest.approx(0, abs=1e-20))


def test_regret_against_restricted_oracle_matches_risk_difference():
    prior = Discrete([0, 4], [9, 1])
    raw_regret = regret.total(
        lambda data: data.x, prior, "normal", 200, against="soft", **SERIAL_OPTIONS
    )
    assert is_consistent(raw_regret, 200 * (1 - regret.best("soft", prior, "normal").risk))
    bayes_regret = regret.total(prior, prior, "normal", 200, against="linear", **SERIAL_OPTIONS)
    assert is_consistent(bayes_regret, 200 * (regret.mmse(prior, "normal") - 1.44 / 2.44))


@pytest.mark.parametrize("rule", [lambda data: data.x > 1, lambda data: data.x - 1])
def test_decision_regret_matches_closed_form(rule):
    # The oracle is y / 2 for y ~ N(0, 2), and the two disagree from 0 to 1.
    expected = 100 * (stats.norm.pdf(0, 0, 2**0.5) - stats.norm.pdf(1, 0, 2**0.5))
    assert is_consistent(
        regret.decision(rule, Normal(0, 1), "normal", 100, **SERIAL_OPTIONS), expected
    )


def test_individual_regret_matches_closed_form_in_sample_and_held_out():
    options = {"repeats": 500, **SERIAL_OPTIONS}
    assert is_consistent(
        regret.individual(estimate_grand_mean, POINT_MASS_AT_ZERO, "normal", 3, **options), 1 / 3
    )
    assert is_consistent(
        regret.individual(
            estimate_grand_mean, POINT_MASS_AT_ZERO, "normal", 3, held_out=True, **options
        ),
        1 / 2,
    )


def test_held_out_add_one_rule_matches_in_sample_robbins():
    arguments = ("robbins_add_one", Uniform(0, 2), "poisson", 50)
    result = regret.individual(*arguments, held_out=True, repeats=1000, **SERIAL_OPTIONS)
    assert is_consistent(result, regret.robbins_exact(Uniform(0, 2), 50) / 50)


def test_conditional_regret_matches_closed_form():
    y = np.array([0.0, 3.0])
    result = regret.conditional(
        estimate_grand_mean, POINT_MASS_AT_ZERO, "normal", 4, y, repeats=500, **SERIAL_OPTIONS
    )
    assert is_consistent(result, (3 + y**2) / 16)
    table_rule = pf.rules.counts_only(lambda data: estimate_grand_mean(data))
    result = regret.conditional(
        table_rule, Discrete([2]), "poisson", 4, [2, 9], repeats=500, **SERIAL_OPTIONS
    )
    assert is_consistent(result, np.array([6, 6 + 49]) / 16)
    held_out = regret.conditional(
        table_rule, Discrete([2]), "poisson", 4, 9, held_out=True, **SERIAL_OPTIONS
    )
    assert is_consistent(held_out, 2 / 3, 0.15)
    assert isinstance(held_out.value, float)


def test_accumulative_regret_of_batch_and_causal_means_is_harmonic_sum():
    def estimate_running_mean(data):
        return np.cumsum(data.x) / np.arange(1, len(data) + 1)

    estimate_running_mean.causal = True
    harmonic_sum = (1 / np.arange(1, 201)).sum()
    for rule in (estimate_grand_mean, estimate_running_mean):
        assert is_consistent(
            regret.accumulative(rule, POINT_MASS_AT_ZERO, "normal", 200, **SERIAL_OPTIONS),
            harmonic_sum,
        )
    last_row_regret = regret.individual(
        estimate_running_mean, POINT_MASS_AT_ZERO, "normal", 200, repeats=400, **SERIAL_OPTIONS
    )
    assert is_consistent(last_row_regret, 1 / 200)


@pytest.mark.parametrize("rule", ["robbins", "sequential_robbins"])
def test_accumulative_robbins_regret_sums_individual_regrets(rule):
    expected = sum(regret.robbins_exact(Gamma(1, 1), t) / t for t in range(1, 21))
    result = regret.accumulative(rule, Gamma(1, 1), "poisson", 20, repeats=300, **SERIAL_OPTIONS)
    assert is_consistent(result, expected)


def test_hellinger_risk_is_parameter_count_over_four_n():
    result = regret.hellinger_risk(
        "gamma", Gamma(2, 1), "poisson", 10**6, repeats=100, **SERIAL_OPTIONS
    )
    assert is_consistent(result, 2 / (4 * 10**6), 0.15)


def test_comparison_cells_equal_total_regret():
    arguments = (Gamma(2, 1), "poisson")
    table = regret.compare(
        ["robbins", estimate_grand_mean], *arguments, [100, 10], repeats=5, rng=3
    )
    rows = table.to_frame().rows()
    assert [row[:2] for row in rows[1:3]] == [("robbins", 100), ("estimate_grand_mean", 10)]
    for (_, n, value, se), rule in zip(
        rows, ["robbins"] * 2 + [estimate_grand_mean] * 2, strict=True
    ):
        expected = regret.total(rule, *arguments, n, repeats=5, rng=3)
        assert (value, se) == pytest.approx((expected.value, expected.se))


@pytest.mark.parametrize(
    ("rule", "overrides", "message"),
    [
        (lambda data: np.where(data.x > 0, np.nan, 0), {}, "returned nan for a row at "),
        (lambda data: data.x[1:], {}, r"each of the 20 rows, but returned shape \(19,\)"),
        (lambda data: data.x[:, None], {}, r"shape \(20, 1\)"),
        (lambda data: None, {}, "a NoneType that is not"),
        (lambda data: [[1], [1, 2]], {}, "a list that is not"),
        (lambda data: data.counts, {}, "failed on normal data.*AttributeError"),
        ("robbins", {}, "not for the normal model"),
        ("robins", {}, "unknown rule"),
        (estimate_grand_mean, {"n": 10**13}, "GB of memory"),
        (estimate_grand_mean, {"n": 10**13, "model": "poisson"}, "counts_only"),
        (estimate_grand_mean, {"n": 0}, "n must be a whole number"),
        (estimate_grand_mean, {"repeats": 1}, "repeats must be a whole number from 2"),
        (estimate_grand_mean, {"workers": 0}, "workers must be"),
        (estimate_grand_mean, {"rng": "seed"}, "rng must be"),
    ],
)
def test_total_rejects_invalid_rules_and_options(rule, overrides, message):
    with pytest.raises(pf.InputError, match=message):
        regret.total(rule, Gamma(1, 1), **{"model": "normal", "n": 20, "rng": 0, **overrides})


def test_decision_conditional_and_individual_reject_invalid_arguments():
    with pytest.raises(pf.InputError, match="pass null="):
        regret.decision("robbins", Gamma(1, 1), "poisson", 10)
    with pytest.raises(pf.InputError, match=r"non-negative integers, but it has 0\.5"):
        regret.conditional("robbins", Gamma(1, 1), "poisson", 10, [1, 0.5])
    with pytest.raises(pf.InputError, match=r"must use data\.weights"):
        regret.individual(
            lambda data: data.x - data.x.mean(), POINT_MASS_AT_ZERO, "normal", 10, held_out=True
        )
