import math

import minimax_reference
import mpmath
import numpy as np
import pytest

import priorfit as pf

COLUMNS = {
    "a_n": "a",
    "eq10": "(10)",
    "eq13": "(13)",
    "eq14": "(14)",
    "eq15": "(15)",
    "m_eps": "m",
    "lambda_eq16": "(16)",
    "risk_eq17": "(17)",
    "lambda_exact": "threshold",
}


@pytest.fixture(scope="module")
def get_cell():
    tables = pf.minimax.tables()

    def find_cell(row):
        names = {**COLUMNS, "soft_risk": "soft" if row["table"] == "2" else "risk"}
        cells = tables[int(row["table"]) - 1].rows[float(row["eps"])]
        return cells.get(names.get(row["column"], row["column"]))

    return find_cell


def test_tables_match_reference(get_cell):
    for row in minimax_reference.read_reference("johnstone_recomputed"):
        if (row["table"], row["column"]) == ("3", "eq10"):
            actual = pf.minimax.paper_tables.TableCell(
                pf.minimax.approximate_risk(float(row["eps"]))
            )
        else:
            actual = get_cell(row)
        is_low_precision = row["column"] in ("m_up", "n_lo", "theta_max")
        expected = math.nan if row["value"] == "NA" else float(row["value"])
        assert actual.value == pytest.approx(
            expected, rel=4e-6 if is_low_precision else 1e-9, abs=0, nan_ok=True
        ), row
        assert actual.differs == (row["printed_value_status"] == "differs"), row


def test_printed_values_match_paper(get_cell):
    for row in minimax_reference.read_reference("johnstone_printed"):
        assert not row["eps"] or get_cell(row).printed == row["value"]


@pytest.mark.parametrize("eps", [1e-100, 1e-7, 0.3, 1])
def test_spacing_solves_both_equations(eps):
    n, a = pf.minimax.expansions.solve_spacing_and_offset(eps)
    assert float(mpmath.npdf(n + a) / mpmath.npdf(a) / eps) == pytest.approx(1, rel=1e-12, abs=0)
    assert (n + a) * mpmath.npdf(a) == pytest.approx(2 * mpmath.ncdf(a), rel=1e-13, abs=0)
    assert eps > 0.31 or pf.minimax.offset(n) == pytest.approx(a, abs=1e-10)


def test_expansions_give_nan_or_raise_outside_their_domains():
    for eps, equation in [(4e-6, 13), (4e-6, 14), (3.4e-6, 14), (0.5, 10), (1, 15)]:
        assert math.isnan(pf.minimax.approximate_risk(eps, equation))
    assert math.isnan(pf.minimax.approximate_soft_threshold(0.0173)[0])
    assert pf.minimax.approximate_soft_threshold(0.0172)[0] > 0
    with pytest.raises(pf.InputError, match=r"spacing must be from 2\.24"):
        pf.minimax.offset(2.2)
    with pytest.raises(pf.InputError, match="equation"):
        pf.minimax.approximate_risk(0.01, 11)


@pytest.mark.parametrize("eps", [1e-6, 1e-20, 1e-80])
def test_expansion_errors_have_order_of_theorem_1(eps):
    n, a = pf.minimax.expansions.solve_spacing_and_offset(eps)
    error_order, exact = eps * a * a / n / n, pf.minimax.sparse(eps).risk
    for equation in (10, 12):
        assert abs(pf.minimax.approximate_risk(eps, equation) - exact) < 10 * error_order
    bounds = pf.minimax.geometric(eps, spacing=n)
    assert bounds.lower <= exact <= bounds.upper < bounds.lower + 10 * error_order


@pytest.mark.parametrize("eps", [4e-3, 2e-11])
def test_staircase_rule_approximates_bayes_rule_within_bound(eps):
    n = pf.minimax.spacing(eps)
    data = pf.Normal(np.linspace(-3, 5 * n, 20001), 1)
    bayes, staircase = pf.minimax.geometric(eps, spacing=n).rule, pf.minimax.staircase_rule(eps)
    assert 0.9 < np.abs(bayes(data) - staircase(data)).max() / (n * np.exp(-n * n / 2)) < 1.001
    suprema = [pf.minimax.max_risk(rule, eps).highest for rule in (bayes, staircase)]
    assert abs(suprema[0] - suprema[1]) < n * n * np.exp(-n * n / 2)


def test_risk_formulas_of_approximate_rules_match_quadrature():
    eps, theta = 1e-90, np.array([-0.5, 0, 0.7])
    n, a = pf.minimax.expansions.solve_spacing_and_offset(eps)
    step, logistic = pf.minimax.step_rule(eps), pf.minimax.logistic_rule(eps)

    def differentiate_risk(rule):
        return (pf.minimax.risk(rule, theta + 1e-5) - pf.minimax.risk(rule, theta - 1e-5)) / 2e-5

    assert step.risk(theta) == pytest.approx(pf.minimax.risk(step, theta), rel=1e-12, abs=0)
    assert step.risk_slope(theta) == pytest.approx(differentiate_risk(step), rel=1e-6)
    exact = [
        minimax_reference.compute_risk(lambda z: -n / (1 + np.exp(min(n * (z - a), 700))), t, [a])
        for t in theta
    ]
    assert pf.minimax.risk(logistic, theta) == pytest.approx(exact, rel=1e-11, abs=0)
    difference = exact - step.risk(theta)
    assert logistic.approximate_risk(theta) - step.risk(theta) == pytest.approx(
        difference, rel=0.03
    )
    difference = differentiate_risk(logistic) - step.risk_slope(theta)
    actual = logistic.approximate_risk_slope(theta) - step.risk_slope(theta)
    assert actual == pytest.approx(difference, rel=0.25)
    staircase = pf.minimax.staircase_rule(eps)
    assert staircase.approximate_risk_at_zero() / pf.minimax.risk(staircase, 0) == pytest.approx(
        1, rel=0.01
    )
