"""The critical value against a linear program over all distributions on a grid."""

import numpy as np
import pytest
from scipy import optimize, stats

import priorfit as pf
from priorfit.robust import critical_value, worst_noncoverage
from priorfit.robust.critical_values import solve_critical_value


def solve_least_favourable_distribution(critical, mean_square, kurtosis):
    """Return the maximum noncoverage, and the atoms and weights of the bias that attain it."""
    bias = np.append(np.linspace(0, critical + 8, 1200), np.sqrt([mean_square]))
    if kurtosis < np.inf:
        bias = np.append(bias, np.sqrt(kurtosis * mean_square))
    square = bias**2 / mean_square
    constraints = {} if kurtosis == np.inf else {"A_ub": [square**2 / kurtosis], "b_ub": [1]}
    noncoverage = stats.norm.sf(critical - bias) + stats.norm.cdf(-critical - bias)
    solution = optimize.linprog(
        -1e3 * noncoverage, A_eq=[square**0, square], b_eq=[1, 1], **constraints
    )
    return -solution.fun / 1e3, bias, solution.x.clip(0) / solution.x.clip(0).sum()


@pytest.mark.parametrize("seed", range(40))
def test_critical_value_matches_linear_program(seed):
    rng = np.random.default_rng(seed)
    mean_square = 10 ** rng.uniform(-2, 2.5)
    kurtosis = np.inf if seed % 5 == 0 else 1 + 10 ** rng.uniform(-1.5, 2.5)
    level = rng.choice([0.3, 0.68, 0.9, 0.95, 0.99])
    critical = critical_value(mean_square, kurtosis, level)
    max_noncoverage = solve_least_favourable_distribution(critical, mean_square, kurtosis)[0]
    assert (1 - level) * (1 - 1e-3) <= max_noncoverage <= (1 - level) * (1 + 1e-6)
    perturbed_critical = critical * rng.uniform(0.5, 1.3)
    expected = solve_least_favourable_distribution(perturbed_critical, mean_square, kurtosis)[0]
    assert worst_noncoverage(perturbed_critical, mean_square, kurtosis) == pytest.approx(
        expected, 2e-3, 1e-7
    )


@pytest.mark.parametrize(
    ("mean_square", "kurtosis", "kurtosis_argument"),
    [(1, np.inf, np.inf), (4, np.inf, None), (2, 5, None)],
)
def test_average_coverage_is_nominal_under_the_least_favourable_prior(
    mean_square, kurtosis, kurtosis_argument
):
    rng, n = np.random.default_rng(1), 400_000
    critical = critical_value(mean_square, kurtosis)
    _, bias, weights = solve_least_favourable_distribution(critical, mean_square, kurtosis)
    theta = rng.choice(bias, n, p=weights) * rng.choice([-1, 1], n) / mean_square
    result = pf.robust_intervals(
        pf.Normal(theta + rng.normal(size=n), 1), kurtosis=kurtosis_argument
    )
    error = np.abs(result.estimate - theta)
    assert np.mean(error <= result.half_length) == pytest.approx(0.95, abs=0.006)


def test_parametric_coverage_is_attained_by_least_favourable_prior():
    rng, n = np.random.default_rng(2), 400_000
    max_noncoverage, bias, weights = solve_least_favourable_distribution(
        1.96 * np.sqrt(5), 4, np.inf
    )
    theta = rng.choice(bias, n, p=weights) * rng.choice([-1, 1], n) / 4
    result = pf.robust_intervals(pf.Normal(theta + rng.normal(size=n), 1), kurtosis=np.inf)
    is_covered = (result.parametric_lower <= theta) & (theta <= result.parametric_upper)
    assert 1 - max_noncoverage < 0.89
    assert is_covered.mean() == pytest.approx(1 - max_noncoverage, abs=0.004)
    assert result.parametric_coverage() == pytest.approx(1 - max_noncoverage, abs=0.002)
    assert np.mean((result.lower <= theta) & (theta <= result.upper)) > 0.95


def test_unit_kurtosis_gives_noncentral_chi_squared_quantile():
    mean_squares = np.array([1e-3, 0.5, 7, 400])
    assert critical_value(mean_squares, 1) == pytest.approx(
        stats.ncx2.ppf(0.95, 1, mean_squares) ** 0.5, 1e-7
    )


def test_critical_value_has_correct_limits():
    assert critical_value(0) == pytest.approx(stats.norm.ppf(0.975), 1e-9)
    assert critical_value(1e40) == pytest.approx(1e20 / 0.05**0.5, 1e-6)
    assert critical_value(1e40, 3) == pytest.approx(1e20 * (1 + (2 * 19) ** 0.5) ** 0.5, 1e-6)
    np.testing.assert_equal(critical_value([np.inf, np.nan]), [np.inf, np.nan])
    assert critical_value([]).shape == (0,)
    assert worst_noncoverage(2, [0, 0]) == pytest.approx(2 * stats.norm.sf(2))


@pytest.mark.parametrize(
    ("kurtosis", "level"), [(1e50, 0.95), (3, 0.9), (1.01, 0.99), (19.9, 0.95), (700, 0.999)]
)
def test_interpolated_critical_value_matches_exact_solution(kurtosis, level):
    mean_squares = np.exp(np.random.default_rng(0).uniform(-12, 12, 100_000))
    values = critical_value(mean_squares, kurtosis, level)
    exact = solve_critical_value(mean_squares[:1500], kurtosis, 1 - level)
    np.testing.assert_allclose(values[:1500], exact, rtol=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((-1,), "mean_square"),
        ((1, 0.5), "kurtosis"),
        ((1, np.nan), "kurtosis"),
        ((1, 3, 95), "level"),
    ],
)
def test_invalid_argument_raises_input_error(arguments, message):
    with pytest.raises(pf.InputError, match=message):
        critical_value(*arguments)
