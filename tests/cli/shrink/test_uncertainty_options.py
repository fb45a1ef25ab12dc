"""Variances, intervals, p-values and ratios in place of standard errors."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import priorfit as pf

X, SE = np.array([-1.5, 0.2, 3.0, 0.7, 18.0]), np.array([1.0, 0.5, 2.0, 0.1, 0.6])
HALF_WIDTH = norm.ppf(0.95) * SE
TABLE = {
    "x": X,
    "se": SE,
    "v": SE**2,
    "lo": X - HALF_WIDTH,
    "hi": X + HALF_WIDTH,
    "p": 2 * norm.sf(abs(X / SE)),
}
TABLE |= {f"r{name}": np.exp(TABLE[name]) for name in ("x", "lo", "hi")}


@pytest.mark.parametrize(
    "options",
    [
        "--estimate x --variance v",
        "--estimate x --ci-lower lo --ci-upper hi --ci-level 0.9",
        "--estimate x --p-value p",
        "--ratio rx --log-se se",
        "--ratio rx --ci-lower rlo --ci-upper rhi --ci-level 0.9",
        "--ratio rx --p-value p",
    ],
)
def test_uncertainty_options_match_standard_errors(run_shrink, options):
    result = run_shrink(TABLE, f"{options} --prior normal")
    for name, values in pf.fit(pf.Normal(X, SE), "normal").posterior().columns().items():
        assert_allclose(result.frame[name], values, rtol=1e-5)
    assert ("post_ratio" in result.frame.columns) == ("--ratio" in options)
    assert "give --ratio" not in result.stderr


def test_ratio_columns_and_null_use_ratio_scale(run_shrink):
    frame = run_shrink(TABLE, "--ratio rx --log-se se --prior normal --null 2").frame
    posterior = pf.fit(pf.Normal(X, SE), "normal").posterior()
    assert_allclose(frame["lfsr"], posterior.lfsr(np.log(2)), rtol=1e-5)
    ratios = frame["post_ratio", "post_ratio_lower", "post_ratio_upper"].to_numpy().T
    assert_allclose(
        ratios, np.exp([posterior.mean(), *posterior.interval(0.95, np.log(2))]), rtol=1e-5
    )


def test_shrink_rejects_log_symmetric_intervals_without_null(run_shrink):
    options = "--estimate rx --ci-lower rlo --ci-upper rhi --prior normal"
    assert "give it as --ratio" in run_shrink(TABLE, options).error_message
    result = run_shrink(TABLE, f"{options} --null 1")
    assert result.exit_code == 0
    assert "give --ratio" in result.stderr


@pytest.mark.parametrize(
    ("name", "median", "is_rejected"),
    [
        ("effect", 1.0, True),
        ("Hazard.Ratio", 0.6, True),
        ("OR", 1.8, True),
        ("average", 0.27, False),
        ("rate", 1.8, False),
        ("HR", 70.0, False),
    ],
)
def test_shrink_distinguishes_ratios_from_positive_estimates(run_shrink, name, median, is_rejected):
    table = {name: median * np.random.default_rng(0).lognormal(0, 0.2, 200)}
    options = f"--estimate {name} --se {0.1 * median} --prior normal"
    result = run_shrink(table, options)
    assert (result.exit_code != 0) == ("--ratio" in result.stderr) == is_rejected
    assert run_shrink(table, f"{options} --null 0").exit_code == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--estimate x --variance lo", "column 'lo' must not be negative, but row 1"),
        ("--estimate x --ci-lower hi --ci-upper lo", "column 'hi' must not exceed the estimate"),
        ("--estimate x --ci-lower lo --ci-upper hi --ci-level 95", "--ci-level must be between"),
        ("--estimate x --p-value se", "column 'se' must be from 0 to 1, but row 3"),
        ("--ratio x --p-value p", "column 'x' must be above 0 for a ratio, but row 1"),
        ("--ratio rx --se se", "--ratio and --log-se"),
        ("--ratio rx --log-se se --null 0", "a ratio above 0"),
    ],
)
def test_invalid_uncertainty_options_report_cause(run_shrink, options, message):
    assert message in run_shrink(TABLE, options).error_message


def test_conversions_handle_special_rows_and_keep_pandas_index():
    x = pd.Series([0.0, 1.0, 1.0], index=list("abc"))
    data = pf.Normal.from_p_value(x, [0.9, 1, None], weights=[1, 2, 3])
    assert_allclose(data.se, [np.nan, np.inf, np.nan])
    assert (list(data.index), list(data.weights)) == (["a", "b", "c"], [1, 2, 3])
    assert pf.Normal.from_interval([2.0], [0.0], [9.0], log=True).se[0] == np.inf
    with pytest.raises(pf.InputError, match="p must be above 0"):
        pf.Normal.from_p_value([1.0], [0.0])
