import minimax_reference
import numpy as np
import pytest

import priorfit as pf

SIDES = {"one": 1, "two": 2}


@pytest.mark.parametrize(
    "row", minimax_reference.read_reference("minimax_risk"), ids=lambda r: r["sides"] + r["eps"]
)
def test_risks_match_reference(row):
    eps, sides = float(row["eps"]), SIDES[row["sides"]]
    result = pf.minimax.sparse(eps, sides)
    assert (
        float(row["lower"]) - 1e-12 <= result.lower <= result.upper <= float(row["upper"]) + 1e-12
    )
    assert result.lattice.supremum_risk == pytest.approx(float(row["equalised_risk"]), abs=1e-7)
    soft = pf.minimax.soft_threshold(eps, sides)
    assert soft.risk == pytest.approx(float(row["soft_threshold_risk"]), abs=1e-10)

    fixed_ratio, free_ratio = (
        pf.minimax.geometric(eps, sides, ratio=ratio) for ratio in (None, "best")
    )
    assert fixed_ratio.lower == pytest.approx(float(row["geometric_ratio_eps_risk"]), abs=1e-10)
    assert fixed_ratio.spacing == pytest.approx(float(row["geometric_ratio_eps_spacing"]), abs=1e-5)
    assert free_ratio.lower == pytest.approx(float(row["geometric_free_risk"]), abs=1e-10)
    assert free_ratio.spacing == pytest.approx(float(row["geometric_free_spacing"]), abs=1e-4)
    assert free_ratio.ratio == pytest.approx(float(row["geometric_free_ratio"]), rel=1e-3)


def test_least_favourable_atoms_match_reference():
    for row in minimax_reference.read_reference("least_favourable_atoms"):
        eps, sides, k = float(row["eps"]), SIDES[row["sides"]], int(row["k"])
        prior = pf.minimax.sparse(eps, sides).prior
        index = np.flatnonzero(prior.atoms == 0)[0] + k
        assert prior.atoms[index] == pytest.approx(float(row["location"]), abs=1e-4)
        conditional_mass = sides * prior.weights[index] / eps
        assert conditional_mass == pytest.approx(float(row["mass_given_nonzero"]), rel=1e-4)


@pytest.mark.parametrize("sides", [1, 2])
@pytest.mark.parametrize("eps", [1e-12, 3e-8, 4e-4, 0.033, 0.17, 0.45])
def test_bounds_match_independent_quadrature(eps, sides):
    result = pf.minimax.sparse(eps, sides)
    assert result.prior.weights[result.prior.atoms == 0] == pytest.approx(1 - eps, rel=1e-12, abs=0)
    assert result.prior.atoms.min() == (0 if sides == 1 else -result.prior.atoms.max())
    assert result.lower == pytest.approx(
        minimax_reference.compute_bayes_risk(result.prior.atoms, result.prior.weights),
        rel=1e-11,
        abs=0,
    )
    at_zero, supremum = minimax_reference.compute_risk_extremes(result.rule, 90)
    assert result.upper == pytest.approx((1 - eps) * at_zero + eps * supremum, rel=1e-11, abs=0)


def test_bounds_agree_to_eleven_digits_up_to_eps_one_fifth():
    rng = np.random.default_rng(0)
    eps_values = [1e-100, *10 ** rng.uniform(-60, -12, 3), *10 ** rng.uniform(-12, -1, 12)]
    for eps in [*eps_values, *rng.uniform(0.1, 0.2, 4)]:
        result = pf.minimax.sparse(eps, int(rng.integers(1, 3)))
        assert 0 < result.upper / result.lower - 1 < 1e-11


@pytest.mark.parametrize("sides", [1, 2])
def test_bounds_hold_as_eps_tends_to_one(sides):
    results = [pf.minimax.sparse(eps, sides) for eps in (0.8, 0.999, 0.9999, 1)]
    for result in results:
        assert 0 <= result.upper - result.lower < (1e-7 if result.eps <= 0.999 else 1e-6)
        assert pf.minimax.max_risk(result.rule, result.eps).value == pytest.approx(
            result.upper, rel=1e-11, abs=0
        )
    assert np.all(np.diff([result.risk for result in results]) > 0)
    assert results[-1].lower == results[-1].upper == 1


def test_solution_is_scale_equivariant():
    unit, scaled = pf.minimax.sparse(0.03, 2), pf.minimax.sparse(0.03, 2, sigma=5)
    assert (scaled.lower, scaled.upper) == pytest.approx((25 * unit.lower, 25 * unit.upper))
    data = pf.Normal(np.linspace(-60, 60, 50), 5)
    assert scaled.rule(data) == pytest.approx(pf.posterior(data, scaled.prior).mean(), abs=1e-10)


def test_rule_extends_lattice_beyond_truncated_prior():
    result = pf.minimax.sparse(0.01)
    large_x = np.array([1e3, 1e6, 1e12, 1e70])
    assert np.all(np.abs(result.rule(pf.Normal(large_x, 1)) - large_x) < 3)
    assert result.rule(pf.Normal([-1e70], 1)) == pytest.approx(0)
    assert pf.minimax.max_risk(result.rule, 0.01).value == pytest.approx(
        result.upper, rel=1e-12, abs=0
    )
    assert pf.minimax.max_risk(result.prior, 0.01).value == np.inf


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": 0}, "eps"),
        ({"eps": 1.5}, "eps"),
        ({"eps": np.nan}, "eps"),
        ({"eps": "0.1"}, "eps"),
        ({"eps": 0.1, "sides": 3}, "sides"),
        ({"eps": 0.1, "sigma": 0}, "sigma"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    for function in (pf.minimax.sparse, pf.minimax.soft_threshold, pf.minimax.geometric):
        with pytest.raises(pf.InputError, match=message):
            function(**options)
