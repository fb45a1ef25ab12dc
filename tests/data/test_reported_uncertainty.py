"""Standard errors from p-values below the floating-point range."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm

import priorfit as pf

LOG_TINY_P = np.log(3) - 420 * np.log(10)


@pytest.mark.parametrize("z", [0.01, 2.0, 43.862963, 300.0, 1e4])
def test_log_p_value_recovers_z_statistic(z):
    with mpmath.workdps(40):
        log_p = float(mpmath.log(mpmath.erfc(z / mpmath.sqrt(2))))
    assert_allclose(pf.Normal.from_log_p_value([-0.41], [log_p]).se, 0.41 / z, rtol=1e-11)


def test_log_p_value_handles_underflowing_ordinary_and_special_rows():
    log_p = [LOG_TINY_P, np.log(0.31), np.log(0.004), 0, None]
    data = pf.Normal.from_log_p_value([0.41, 0.02, -0.05, 0.01, 0.3], log_p)
    assert_allclose(data.se, [0.00934729, 0.0197001, 0.0173722, np.inf, np.nan], rtol=3e-6)


@pytest.mark.parametrize("log", [False, True])
def test_log_p_value_matches_p_value_on_rounded_rows(log):
    rng = np.random.default_rng(0)
    se = rng.uniform(0.004, 0.02, 200)
    x = np.append(rng.normal(0, 0.02, 199), 0.41)
    p = np.array([float(f"{value:.0e}") for value in 2 * norm.sf(np.abs(x / se)[:-1])])
    x = (np.exp(x) if log else x).round(2)
    data = pf.Normal.from_log_p_value(x, np.append(np.log(p), LOG_TINY_P), log=log)
    assert_array_equal(data.se[:-1], pf.Normal.from_p_value(x[:-1], p, log=log).se)
    assert data.n_fitted == 200 - np.count_nonzero(p == 1)


@pytest.mark.parametrize(
    ("log_p", "message"),
    [
        (0.05, "log_p must not be positive, but row 1 has 0.05"),
        (-np.inf, "log_p must be finite to imply a standard error, but row 1 has -inf"),
        (-1e300, "log_p must imply a standard error of .* row 1"),
    ],
)
def test_log_p_value_rejects_invalid_values(log_p, message):
    with pytest.raises(pf.InputError, match=message):
        pf.Normal.from_log_p_value([1.0, 1.0], [-1.0, log_p])
