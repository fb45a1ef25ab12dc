"""Properties of every registered rule: names, pickling, weights and extreme inputs."""

import pickle
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from samples import simulate

import priorfit as pf
from priorfit import rules

MANUAL_PATH = Path(__file__).resolve().parents[2] / "docs" / "rules.md"
# The families, and the posterior summaries under them, have tests of their own.
FAMILY_RULES = {*pf.families.names(), "posterior_mean", "posterior_median"}
NORMAL_RULES, POISSON_RULES = (
    sorted(set(rules.names(model)) - FAMILY_RULES) for model in ("normal", "poisson")
)
COUNTS_ONLY_RULES = [
    name for name in NORMAL_RULES + POISSON_RULES if rules.resolve(name).counts_only
]
EQUIVARIANT_RULES = ["gmleb", "james_stein", "tweedie", "tweedie_polynomial", "tweedie_sinc"]


def build_data(name, values, weights=None):
    return (pf.Normal if name in NORMAL_RULES else pf.Poisson)(values, 1, weights)


def simulate_values(name, n):
    return simulate("equal" if name in NORMAL_RULES else "counts", n).estimate()


@rules.counts_only
def scale_estimates(data, factor=0.5):
    return factor * data.estimate()


@pytest.mark.parametrize("name", rules.names())
def test_named_rules_pickle_and_are_documented(name):
    rule = rules.resolve(name)
    assert pickle.loads(pickle.dumps(rule)) == rule
    assert rule.counts_only == (not name.startswith("sequential"))
    assert name in pf.families.names() or f"`{name}`" in MANUAL_PATH.read_text()


def test_manual_examples_run():
    namespace = {}
    for code in re.findall(r"```python\n(.*?)```", MANUAL_PATH.read_text(), re.DOTALL):
        exec(code, namespace)
    assert namespace["estimates"].shape == (1000,)


def test_resolve_accepts_every_specification():
    data = simulate("equal", 50)
    fit = pf.fit(data, "normal")
    for source in ("normal", fit.family, type(fit.family), fit.prior, fit):
        np.testing.assert_allclose(rules.resolve(source)(data), fit.posterior().mean())
    assert rules.resolve(scale_estimates) is scale_estimates
    assert rules.resolve(rules.james_stein) == rules.james_stein()
    assert rules.resolve("sequential_gamma") == rules.sequential("gamma")


@pytest.mark.parametrize(
    "rule", [scale_estimates, rules.counts_only(partial(scale_estimates, factor=0.5))]
)
def test_counts_only_attribute_survives_pickling(rule):
    copy = pickle.loads(pickle.dumps(rule))
    assert copy.counts_only
    np.testing.assert_array_equal(copy(pf.Poisson([4])), [2])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rules.resolve("robins"), "unknown rule 'robins': choose from .*robbins"),
        (lambda: rules.resolve(3), "rule must be a name"),
        (lambda: rules.resolve(rules.soft), "soft needs arguments"),
        (lambda: rules.names("gaussian"), "model must be one of .*normal"),
    ],
)
def test_invalid_specification_raises_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()


@pytest.mark.parametrize("name", COUNTS_ONLY_RULES)
def test_frequency_table_matches_expanded_rows(name):
    rule, values, rng = rules.resolve(name), simulate_values(name, 200), np.random.default_rng(0)
    weights = rng.integers(0, 9, 200)
    source = rng.permutation(np.repeat(np.arange(200), weights))
    expected = rule(build_data(name, values, weights))
    np.testing.assert_allclose(rule(build_data(name, values[source])), expected[source], atol=1e-6)


@pytest.mark.parametrize("name", [n for n in rules.names("poisson") if "sequential" not in n])
def test_large_frequency_table_approaches_bayes_rule(name):
    counts = np.arange(40)
    frequencies = np.random.default_rng(0).multinomial(10**9, 0.5 ** (counts + 1.0))
    actual = rules.resolve(name)(pf.Poisson(counts, weights=frequencies))
    # Under an exponential prior of mean 1 the Bayes rule is (y + 1) / 2.
    assert np.abs(actual - (counts + 1) / 2)[:6].max() < (0.3 if name == "inverse_gamma" else 0.05)


@pytest.mark.parametrize("name", NORMAL_RULES + POISSON_RULES)
def test_missing_and_zero_weight_rows_do_not_affect_other_estimates(name):
    rule, values = rules.resolve(name), simulate_values(name, 100)
    actual = rule(build_data(name, [np.nan, 3, *values], [1, 0, *np.ones(100)]))
    assert np.isnan(actual[0])
    assert np.isfinite(actual[1])
    np.testing.assert_allclose(actual[2:], rule(build_data(name, values)), atol=1e-7)


@pytest.mark.parametrize("name", EQUIVARIANT_RULES)
def test_exact_row_keeps_value_and_uninformative_row_gets_mean(name):
    rule, x = rules.resolve(name), 5 + simulate_values(name, 100)
    actual = rule(pf.Normal([77.0, 77.0, *x], [0, np.inf, *np.ones(100)]))
    assert actual[:2] == pytest.approx([77, x.mean()], abs=1e-3)
    np.testing.assert_allclose(actual[2:], rule(pf.Normal(x, 1)), atol=1e-7)


@pytest.mark.parametrize("name", NORMAL_RULES + POISSON_RULES)
@pytest.mark.parametrize("values", [[3], [0], [1, 9], [4] * 50, [0] * 50])
def test_small_or_constant_data_give_finite_estimates(name, values):
    actual = rules.resolve(name)(build_data(name, values))
    assert np.isfinite(actual).all()
    if name in EQUIVARIANT_RULES and len(set(values)) == 1:
        np.testing.assert_allclose(actual, values, atol=1e-4)


@pytest.mark.parametrize("name", EQUIVARIANT_RULES)
def test_rules_are_affine_equivariant_and_preserve_outliers(name):
    rule, x = rules.resolve(name), simulate_values(name, 2000)
    baseline = rule(pf.Normal(x, 1))
    for scale, shift in [(1e-8, 0), (1e8, 0), (1, 1e9)]:
        transformed = (rule(pf.Normal(x * scale + shift, scale)) - shift) / scale
        np.testing.assert_allclose(transformed, baseline, atol=0.01)
    for outlier in (1e6, 1e70):
        actual = rule(pf.Normal(np.append(x, outlier), 1))
        assert actual[-1] == pytest.approx(outlier, rel=1e-8)
        np.testing.assert_allclose(actual[:-1], x if name == "james_stein" else baseline, atol=0.01)
