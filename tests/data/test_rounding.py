"""Rounded estimates, intervals and variances, checked against simulated true values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import priorfit as pf

Z_95 = norm.ppf(0.975)


def simulate_estimates(seed, non_null_fraction=0.2, row_count=3000):
    rng = np.random.default_rng(seed)
    se = rng.uniform(0.004, 0.02, row_count)
    theta = rng.normal(0, 0.036, row_count) * (rng.random(row_count) < non_null_fraction)
    return theta, rng.normal(theta, se), se


def round_significant(values, digit_count):
    return np.array([float(f"{value:.{digit_count - 1}e}") for value in values])


FORMATS = {
    "ratio with 2 decimals": (lambda x: np.exp(x).round(2), True),
    "ratio with 3 digits": (lambda x: round_significant(np.exp(x), 3), True),
    "difference with 2 decimals": (lambda x: x.round(2), False),
}


def build_rounded_data(form, format_number, log, x, se):
    if form == "interval":
        bounds = format_number(x - Z_95 * se), format_number(x + Z_95 * se)
        return pf.Normal.from_interval(format_number(x), *bounds, log=log)
    if form == "p":
        p = round_significant(2 * norm.sf(np.abs(x / se)), 2)
        return pf.Normal.from_p_value(format_number(x), p, log=log)
    if log:
        return pf.Normal.from_ratio(format_number(x), se)
    return pf.Normal.from_variance(format_number(x), se**2)


@pytest.mark.parametrize("form", ["interval", "p", "se"])
@pytest.mark.parametrize("number_format", FORMATS)
def test_rounded_estimates_control_the_false_sign_rate(form, number_format):
    theta, x, se = simulate_estimates(0, row_count=40_000)
    data = build_rounded_data(form, *FORMATS[number_format], x, se)
    posterior = pf.fit(data, "point_normal").posterior()
    is_discovery = posterior.discoveries(fsr=0.05)
    assert is_discovery.sum() > 2800
    assert np.mean((posterior.mean() * theta <= 0)[is_discovery]) < 0.06


@pytest.mark.parametrize("form", ["interval", "p", "se"])
def test_rounded_null_estimates_give_no_discovery(form):
    _, x, se = simulate_estimates(1, non_null_fraction=0)
    data = build_rounded_data(form, *FORMATS["ratio with 2 decimals"], x, se)
    assert data.n_missing == 0
    assert not pf.fit(data).posterior().discoveries(fsr=0.05).any()


def test_rounded_standard_errors_give_no_discovery():
    _, x, se = simulate_estimates(1, non_null_fraction=0)
    data = pf.Normal.from_ratio(np.exp(x).round(2), se.round(2))
    assert (se.round(2) == 0).any()
    assert data.n_fitted == len(x)
    assert not pf.fit(data).posterior().discoveries(fsr=0.05).any()


def test_variances_rounded_to_zero_are_not_exact():
    theta, x, se = simulate_estimates(1)
    data = pf.Normal.from_variance(x.round(2), (se**2).round(4))
    assert data.n_fitted == len(x)
    assert np.mean(np.abs(data.x - theta) < Z_95 * data.se) > 0.94


def test_intervals_cover_when_rounding_exceeds_the_error():
    rng = np.random.default_rng(0)
    theta, se = rng.normal(0, 0.02, 3000), rng.uniform(0.001, 0.005, 3000)
    data = build_rounded_data(
        "interval", *FORMATS["ratio with 2 decimals"], rng.normal(theta, se), se
    )
    assert data.n_fitted == 3000
    lower, upper = pf.fit(data).posterior().interval(0.9)
    assert np.mean((lower <= theta) & (theta <= upper)) > 0.87


@pytest.mark.parametrize("format_number", [np.asarray, lambda x: x.round(4), np.float32])
def test_negligible_rounding_leaves_standard_errors_unchanged(format_number):
    _, x, se = simulate_estimates(2)
    assert_array_equal(pf.Normal.from_ratio(format_number(np.exp(x)), se).se, se)
    lower, upper = (format_number(x + sign * Z_95 * se).astype(float) for sign in (-1, 1))
    data = pf.Normal.from_interval(format_number(x), lower, upper)
    assert_allclose(data.se, (upper - lower) / (2 * Z_95), rtol=1e-14)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("step", [1e-9, 0.01, 1000.0])
def test_rounding_adds_the_variance_of_a_uniform_error(dtype, step):
    x = np.random.default_rng(0).integers(-50, 50, 200) * step
    x[:3] += 0.123 * step
    se = pf.Normal.from_variance(x.astype(dtype), step**2).se
    assert_allclose(se[3:], step * np.sqrt(1 + 1 / 12))
    assert_allclose(se[:3], step, rtol=1e-6)


def test_equal_interval_bounds_are_exact_among_wide_intervals():
    x = np.random.default_rng(0).normal(size=50).round(3)
    half_width = np.append(0, np.full(49, 0.25))
    assert pf.Normal.from_interval(x, x - half_width, x + half_width).census["exact"] == 1


def simulate_replicates(decimals=1):
    rng = np.random.default_rng(0)
    variances = 0.5 / rng.chisquare(10, 3000)
    values = (rng.normal(size=(3, 3000)) * np.sqrt(variances)).round(decimals)
    return variances, values.mean(axis=0), values.var(axis=0, ddof=1)


def test_zero_variances_are_moderated_like_small_ones():
    variances, means, s2 = simulate_replicates()
    is_zero = s2 < 1e-20
    fit = pf.fit(pf.Variance(s2, 2))
    assert_allclose(fit.posterior().mean()[is_zero], variances[is_zero].mean(), rtol=0.35)
    tests = pf.moderated_t(means, fit, scale=3**-0.5)
    assert is_zero.sum() > 30
    assert_allclose(3 * tests.se[is_zero] ** 2, variances[is_zero].mean(), rtol=0.3)
    assert (tests.p[is_zero] < 0.001).sum() <= 1


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_round_off_variances_are_treated_as_zero(unit):
    s2 = simulate_replicates(decimals=12)[2]
    is_tied = np.arange(3000) % 10 == 0
    exact, inexact = (
        pf.fit(pf.Variance(unit * np.where(is_tied, value, s2), 2), "inverse_gamma")
        for value in (0, 1e-14)
    )
    assert inexact.n_fitted == 2700
    assert_array_equal(inexact.posterior().mean(), exact.posterior().mean())


def test_widely_spread_variances_are_not_round_off():
    rng = np.random.default_rng(0)
    assert pf.Variance(10 ** rng.uniform(-6, 6, 500), 4).n_fitted == 500
    assert pf.Variance(rng.chisquare(0.3, 500), 0.3).n_fitted == 500
    assert pf.Variance([0.5, 1, 2, 1e15], 4).n_fitted == 4


@pytest.mark.parametrize("form", ["interval", "p", "se"])
def test_dask_infers_rounding_from_all_partitions(form):
    da = pytest.importorskip("dask.array")
    _, x, se = simulate_estimates(0, row_count=600)
    # Sorting leaves partitions whose estimates are all 0.
    order = np.argsort(np.abs(x))
    x, se = x[order], se[order]
    constructor, columns = {
        "interval": (pf.Normal.from_interval, np.round([x, x - Z_95 * se, x + Z_95 * se], 2)),
        "p": (pf.Normal.from_p_value, [x.round(2), 2 * norm.sf(np.abs(x / se))]),
        "se": (pf.Normal.from_variance, [x.round(2), se**2]),
    }[form]
    lazy = constructor(*(da.from_array(column, chunks=99) for column in columns))
    assert_array_equal(lazy.build_column(lambda data: data.se).compute(), constructor(*columns).se)


def test_dask_infers_rounding_with_scalar_uncertainty():
    da = pytest.importorskip("dask.array")
    x = simulate_estimates(0, row_count=200)[1].round(2)
    for constructor, values in ((pf.Normal.from_variance, x), (pf.Normal.from_ratio, x + 1)):
        lazy = constructor(da.from_array(values, chunks=99), 1e-4)
        expected = constructor(values, 1e-4).se
        assert_array_equal(lazy.build_column(lambda data: data.se).compute(), expected)
