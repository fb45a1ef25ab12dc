import numpy as np
import pytest
from scipy import optimize, stats

import priorfit as pf
from priorfit.rules import fdr, firm, garrote, hard, max_entropy, soft, sure, universal

FIXED_RULES = [soft(1.5), hard(1.5), firm(1, 3), garrote(1.5)]
ADAPTIVE_RULES = [
    universal(),
    sure(),
    sure(hybrid=False, sides=1),
    fdr(0.1),
    fdr(0.2, "soft", sides=1),
]


def simulate_sparse_data(seed, n=300):
    rng = np.random.default_rng(seed)
    se = rng.uniform(0.5, 2, n)
    return pf.Normal(rng.normal(rng.choice([0, 0, 0, 4, -5], n), 1) * se, se)


def test_fixed_thresholds_match_formulas():
    data = pf.Normal([-8.0, -4, -1, 0, 3, 4, 10], se=2)
    assert list(soft(1.5)(data)) == [-5, -1, 0, 0, 0, 1, 7]
    assert list(hard(1.5)(data)) == [-8, -4, 0, 0, 0, 4, 10]
    assert list(firm(1, 3)(data)) == [-8, -3, 0, 0, 1.5, 3, 10]
    assert garrote(1.5)(data) == pytest.approx([-6.875, -1.75, 0, 0, 0, 1.75, 9.1])
    assert list(soft(1.5, sides=1)(data)) == [0, 0, 0, 0, 0, 1, 7]


def test_degenerate_thresholds_give_identity_or_hard_rule():
    x = np.array([0.0, -0.0, 1e-300, -2, 2, 3])
    for rule in (soft(0), hard(0), garrote(0), firm(0, 0), firm(0, 1)):
        assert np.array_equal(rule(pf.Normal(x, 1)), x)
    assert np.array_equal(firm(2, 2)(pf.Normal(x, 1)), hard(2)(pf.Normal(x, 1)))


@pytest.mark.parametrize("rule", [*FIXED_RULES, *ADAPTIVE_RULES, max_entropy(1)], ids=repr)
def test_estimates_are_invariant_to_special_rows_scale_and_order(rule):
    data = simulate_sparse_data(0)
    baseline = rule(data)
    mixed = rule(pf.Normal([*data.x, np.nan, 0.25, 9, 1], [*data.se, 1, 0, np.inf, np.nan]))
    assert np.array_equal(mixed, [*baseline, np.nan, 0.25, 0, np.nan], equal_nan=True)
    assert rule(pf.Normal(1e-8 * data.x[::-1], 1e-8 * data.se[::-1])) * 1e8 == pytest.approx(
        baseline[::-1], abs=1e-12
    )


@pytest.mark.parametrize("rule", ADAPTIVE_RULES, ids=repr)
def test_weights_are_frequencies(rule):
    data, weights = simulate_sparse_data(1), np.random.default_rng(2).integers(0, 4, 300)
    expanded = pf.Normal(np.repeat(data.x, weights), np.repeat(data.se, weights))
    weighted = rule.chosen(pf.Normal(data.x, data.se, weights))
    assert weighted.threshold == pytest.approx(rule.chosen(expanded).threshold)
    assert np.isfinite(rule(pf.Normal([0.0], 1)))


@pytest.mark.parametrize("seed", range(4))
def test_sure_minimises_the_unbiased_estimate(seed):
    data = simulate_sparse_data(seed)
    z = np.abs(data.x / data.se)

    def compute_sure(t):
        return np.sum(1 - 2 * (z <= t) + np.minimum(z, t) ** 2)

    optimum = min([0, *z[z <= np.sqrt(2 * np.log(300))]], key=compute_sure)
    assert sure().chosen(data).threshold == optimum


def test_sure_uses_universal_threshold_for_pure_noise():
    noise = pf.Normal(np.random.default_rng(0).normal(size=1000), 1)
    assert (
        sure().chosen(noise) == universal("soft").chosen(noise) == soft(np.sqrt(2 * np.log(1000)))
    )


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("scale", [1, 0.5, 0.3])
def test_fdr_keeps_what_benjamini_and_hochberg_reject(sides, scale):
    data = simulate_sparse_data(3)
    z = scale * data.x / data.se
    p = stats.norm.sf(z) if sides == 1 else 2 * stats.norm.sf(abs(z))
    is_rejected = fdr(0.1, sides=sides)(pf.Normal(z, 1)) != 0
    assert np.array_equal(is_rejected, stats.false_discovery_control(p) <= 0.1)


def test_max_entropy_minimises_its_objective():
    for z in (-2.0, 0.0, 3.0, 40.0):
        optimum = optimize.minimize_scalar(
            lambda t, z=z: (t - z) ** 2 + 2 * 0.7 * t * np.log(t),
            bounds=(0, 50),
            options={"xatol": 1e-10},
        )
        assert max_entropy(0.7)(pf.Normal([z], 1)) == pytest.approx(optimum.x, rel=1e-6)


def test_posterior_median_sets_small_estimates_to_zero():
    data = simulate_sparse_data(4)
    estimates, z = pf.rules.posterior_median()(data), abs(data.x / data.se)
    assert np.all(estimates[z < 0.5] == 0)
    assert np.all(estimates[z > 4] * data.x[z > 4] > 0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: soft(-1), "must not be negative"),
        (lambda: hard(np.nan), "finite"),
        (lambda: firm(2, 1), "upper"),
        (lambda: soft(1, sides=0), "sides"),
        (lambda: fdr(1), "rate"),
        (lambda: universal("firm"), "kind"),
        (lambda: max_entropy(0), "penalty"),
        (lambda: soft(1)(pf.Poisson([1])), "standard errors"),
        (lambda: soft(1)([1.0]), "data object"),
        (lambda: sure()(pf.Normal([np.nan], 1)), "no usable row"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
