"""Gamma and normal integrals against mpmath."""

import mpmath
import numpy as np
import pytest
from numpy.testing import assert_allclose

from priorfit.numerics import special_functions

mp = mpmath.MPContext()
mp.dps = 80


@pytest.mark.parametrize("count", [0, 0.5, 7, 29.5, 30, 1e4, 1e9])
def test_poisson_log_probability_matches_mpmath(count):
    means = (count + 1) * np.array([1e-6, 0.99999, 1.3])
    expected = [count * mp.log(m) - m - mp.loggamma(count + 1) for m in means]
    counts = np.full(3, float(count))
    actual = special_functions.compute_poisson_log_ratio(counts, means)
    actual += special_functions.compute_poisson_log_peak(counts)
    assert_allclose(actual, np.array(expected, dtype=float), rtol=1e-11)


def test_digamma_minus_log_matches_mpmath():
    x = np.array([1e-3, 1, 29.9, 30, 1e12])
    expected = [float(mp.digamma(v) - mp.log(v)) for v in x]
    assert_allclose(special_functions.compute_digamma_minus_log(x), expected, rtol=1e-12)


@pytest.mark.parametrize("shape", [5e3, 99_999, 1e5, 1e7])
def test_gamma_tails_match_mpmath(shape):
    x = shape + np.sqrt(shape) * np.array([-30, -6, -1e-9, 0, 2, 6])
    a = mp.mpf(shape)
    cdf = [
        mp.exp(a * mp.log(v) - v - mp.loggamma(a + 1)) * mp.hyp1f1(1, a + 1, v, maxterms=10**6)
        for v in x
    ]
    for upper, expected in ((False, cdf), (True, [1 - p for p in cdf])):
        actual = special_functions.compute_gamma_tail(np.array([shape]), x, upper)
        assert_allclose(actual, np.array(expected, dtype=float), rtol=1e-10)


@pytest.mark.parametrize("length", [1e-9, 0.01, 0.2, 1.5, 9, np.inf])
@pytest.mark.parametrize(
    ("start", "backward_length"), [(0, 0), (0, 0.5), (1, 0), (11.9, 0), (13, 0), (1e6, 0)]
)
def test_gaussian_tail_moments_match_mpmath(start, backward_length, length):
    backward_length *= min(length, 9)
    low, high = mp.mpf(start) - backward_length, mp.mpf(start) + min(length, 99)
    mass = mp.ncdf(-low) - mp.ncdf(-high)
    first, second = mp.npdf(low) - mp.npdf(high), mass + low * mp.npdf(low) - high * mp.npdf(high)
    expected = [mass, first - start * mass, second - 2 * start * first + mp.mpf(start) ** 2 * mass]
    arguments = np.array([[start], [backward_length], [length]], dtype=float)
    actual = special_functions.integrate_gaussian_tail(*arguments)
    actual = np.ravel(
        [actual, *special_functions.compute_gaussian_tail_moments(*arguments, actual)]
    )
    assert_allclose(actual, [float(value / mp.npdf(start)) for value in expected], rtol=1e-9)
