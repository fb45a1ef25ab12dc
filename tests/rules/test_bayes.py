import numpy as np
import pytest
from samples import simulate
from scipy import optimize

import priorfit as pf
from priorfit import rules


@pytest.mark.parametrize("sd_ratio", [0.5, 3])
def test_james_stein_matches_formula_for_equal_errors(sd_ratio):
    x = np.random.default_rng(0).normal(0.1, 2 * sd_ratio, 30)
    for towards, centre, k in [(0, 0, 28), ("mean", x.mean(), 27)]:
        factor = max(0, 1 - 4 * k / np.sum((x - centre) ** 2))
        actual = rules.james_stein(towards)(pf.Normal(x, 2))
        np.testing.assert_allclose(actual, centre + factor * (x - centre), atol=1e-12)


@pytest.mark.parametrize("shape", ["unequal", "six orders", "outlier"])
def test_james_stein_solves_moment_equation_for_unequal_errors(shape):
    data = simulate(shape, 200)
    x, noise_variance = data.x, data.se**2

    def compute_centre(v):
        return np.average(x, weights=1 / (v + noise_variance))

    v = optimize.brentq(
        lambda v: np.sum((x - compute_centre(v)) ** 2 / (v + noise_variance)) - 197, 0, 1e12
    )
    expected = compute_centre(v) + v / (v + noise_variance) * (x - compute_centre(v))
    np.testing.assert_allclose(rules.james_stein()(data), expected, atol=1e-8)


def test_james_stein_does_not_shrink_three_rows_to_their_mean():
    np.testing.assert_array_equal(rules.james_stein()(pf.Normal([1, 2, 4], 9)), [1, 2, 4])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rules.james_stein("median"), 'towards must be a number or "mean"'),
        (lambda: rules.james_stein()([1.0]), "must be a data object"),
        (lambda: rules.james_stein()(pf.Normal([None], 1)), "no usable row"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
