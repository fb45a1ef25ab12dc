import minimax_reference
import mpmath
import numpy as np
import pytest
from scipy import optimize

import priorfit as pf
from priorfit.minimax import max_risk, risk

THETA = [0.0, 0.3, -2.2, 3.0, 7.5]
CUSTOM_RULES = {
    "hard": (lambda x: x * (abs(x) > 2.0001), [-2.0001, 2.0001]),
    "near an edge": (lambda x: x * (x > 1 + 1e-7), [1 + 1e-7]),
    "rounded": (np.round, np.arange(-20, 25) + 0.5),
    "firm": (
        lambda x: np.sign(x) * np.clip(1.5 * (abs(x) - 1.1), 0, abs(x)),
        [-3.3, -1.1, 1.1, 3.3],
    ),
    "smooth": (lambda x: x * np.tanh(x) ** 2, []),
}


@pytest.mark.parametrize("name", CUSTOM_RULES)
def test_custom_rule_risk_matches_quadrature(name):
    function, breakpoints = CUSTOM_RULES[name]
    expected = [minimax_reference.compute_risk(function, theta, breakpoints) for theta in THETA]
    assert risk(lambda data: function(data.x), THETA) == pytest.approx(expected, rel=1e-10, abs=0)


def test_tiny_risks_have_full_relative_precision():
    for threshold in (7.0, 20.5):
        exact = 2 * (mpmath.ncdf(-threshold) + threshold * mpmath.npdf(threshold))
        assert risk(pf.rules.hard(threshold), 0) / float(exact) == pytest.approx(
            1, rel=1e-11, abs=0
        )


def test_interpolated_risk_matches_direct_integration():
    theta = np.random.default_rng(0).normal(0, 3, (100, 50))
    rule = pf.rules.garrote(1.5)
    risks = risk(rule, theta, se=2)
    assert risks.shape == theta.shape
    assert risks[0, :9] == pytest.approx(risk(rule, theta[0, :9], se=2), rel=1e-11, abs=0)
    assert risk(rule, []).shape == (0,)
    assert risk(pf.rules.soft(2), 1e8) == pytest.approx(5, rel=1e-6)


def test_normal_fit_risk_matches_closed_form():
    fit = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
    theta = np.array([-4.0, 3.0, 50.0])
    shrinkage_factor = 16 / (16 + 4)
    assert risk(fit, theta, se=2) == pytest.approx(
        4 * shrinkage_factor**2 + (1 - shrinkage_factor) ** 2 * (theta - 3) ** 2
    )
    assert max_risk(fit, 0.1).value == np.inf


def test_auto_fit_risk_matches_simulation():
    rng = np.random.default_rng(0)
    fit = pf.fit(pf.Normal(rng.normal(rng.choice([0, 4], 300, p=[0.9, 0.1])), 1))
    errors = fit.posterior(pf.Normal(rng.normal(4, 1, 200_000), 1)).mean() - 4
    assert risk(fit, 4) == pytest.approx(np.mean(errors**2), rel=0.02)


def test_risk_accepts_single_precision_rule():
    single = risk(lambda data: (data.x / 3).astype(np.float32), 2.0)
    assert single == pytest.approx(1 / 9 + 16 / 9, rel=1e-6)


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize(
    "build_rule",
    [
        lambda s: pf.rules.soft(1.3, sides=s),
        lambda s: pf.rules.hard(2.5, sides=s),
        lambda s: pf.rules.hard(140.0, sides=s),
        lambda s: pf.rules.firm(1.5, 4.0, sides=s),
        lambda s: pf.rules.garrote(2.0, sides=s),
        lambda s: pf.minimax.sparse(0.02, s).rule,
    ],
)
def test_black_box_search_matches_row_rule_supremum(build_rule, sides):
    rule = build_rule(sides)
    expected, black_box = max_risk(rule, 0.02), max_risk(lambda data: rule(data), 0.02)
    assert black_box.value == pytest.approx(expected.value, rel=1e-8)
    assert expected.searched == (0 if sides == 1 else -np.inf, np.inf)
    assert black_box.searched == (0 if sides == 1 else -1e6, 1e6)
    assert risk(rule, np.linspace(0, 150, 600)).max() <= expected.highest * (1 + 1e-11)


def test_hard_threshold_worst_case_matches_scipy():
    function, breakpoints = CUSTOM_RULES["hard"]
    optimum = optimize.minimize_scalar(
        lambda t: -minimax_reference.compute_risk(function, t, breakpoints), bracket=(1, 2, 4)
    )
    actual = max_risk(pf.rules.hard(2.0001), 0.1)
    assert (actual.highest, actual.theta) == pytest.approx((-optimum.fun, optimum.x), rel=1e-6)
    assert float(actual) == pytest.approx(
        0.9 * minimax_reference.compute_risk(function, 0, breakpoints) - 0.1 * optimum.fun
    )


def test_unbounded_risk_is_infinite():
    entropy = pf.rules.max_entropy(0.5)
    for rule in (
        entropy,
        lambda d: entropy(d),
        lambda d: 0.9999 * d.x,
        lambda d: d.x.clip(-900, 900),
    ):
        assert max_risk(rule, 0.01).value == np.inf
    assert max_risk(pf.rules.soft(1, sides=1), 0.01, sides=2).theta == -np.inf
    assert max_risk(entropy, 0).value == pytest.approx(risk(entropy, 0))


@pytest.mark.parametrize("function", [np.exp, np.sinh, lambda x: x**41])
def test_overflowing_rule_has_infinite_worst_case_risk(function):
    worst_case = max_risk(lambda data: function(data.x), 0.1)
    assert worst_case.value == np.inf
    assert worst_case.at_zero == pytest.approx(risk(lambda data: function(data.x), 0))
    with pytest.raises(pf.InputError, match="overflows"):
        risk(lambda data: function(data.x), 1e4)


@pytest.mark.parametrize("location", [0, 1.2345])
def test_risk_is_infinite_for_pole_and_finite_for_large_jump(location):
    def apply_rule_with_pole(data):
        return data.x - 1 / (data.x - location)

    assert risk(apply_rule_with_pole, [0, 2]).tolist() == [np.inf, np.inf]
    assert (
        max_risk(apply_rule_with_pole, 0.1).value
        == max_risk(apply_rule_with_pole, 0).value
        == max_risk(apply_rule_with_pole, 1).value
        == np.inf
    )
    assert risk(lambda data: 1e9 * (data.x > location), location) == pytest.approx(0.5e18)


def test_max_risk_accepts_rule_undefined_at_zero():
    actual = max_risk(lambda data: data.x * (abs(data.x) > 2) * (1 - 4 / data.x**2), 0.1)
    assert actual.value == pytest.approx(max_risk(pf.rules.garrote(2), 0.1).value)


def test_finite_n_rounds_non_zero_count_down():
    rule = pf.rules.soft(2)
    at_zero, limit = risk(rule, 0), max_risk(rule, 0.29).value
    assert max_risk(rule, 0.29, n=3).value == pytest.approx(at_zero)
    assert max_risk(rule, 0.29, n=10).value == pytest.approx(0.8 * at_zero + 0.2 * 5)
    assert max_risk(rule, 0.29, n=100).value == pytest.approx(limit)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ("npmle", "depends on the other rows"),
        (pf.rules.fdr(), "depends on the other rows"),
        (lambda x: x - 1, "takes a data object"),
        (lambda data: data.x[:-1], "one number for each"),
        (lambda data: np.where(data.x > 3, np.nan, 0), "returned nan"),
        (lambda data: data.x + 1j, "real numbers"),
    ],
)
def test_invalid_rules_raise_input_error(rule, message):
    with pytest.raises(pf.InputError, match=message):
        risk(rule, 0)


@pytest.mark.parametrize("kind", ["soft", "hard", "firm", "garrote"])
@pytest.mark.parametrize(("eps", "sides"), [(1e-5, 1), (0.05, 2)])
def test_tuned_thresholds_are_locally_optimal(kind, eps, sides):
    optimum = pf.minimax.tune(kind, eps, sides)
    assert optimum.risk == pytest.approx(max_risk(optimum.rule, eps).value, rel=1e-11, abs=0)
    assert optimum.risk > pf.minimax.sparse(eps, sides).upper
    rng, knots = np.random.default_rng(0), np.array(optimum.rule.knots())
    for scale in [0.01] * 5 + [0.3] * 10:
        perturbed_knots = np.sort(knots * np.exp(rng.normal(0, scale, len(knots))))
        perturbed_rule = getattr(pf.rules, kind)(*perturbed_knots, sides=sides)
        assert max_risk(perturbed_rule, eps).value > optimum.risk * (1 - 1e-7)
