"""Nearly black arrays, against the oracle that knows the prior, baseline and noise."""

import numpy as np
import pytest
from scipy import special

import priorfit as pf
from priorfit.denoise import background, nearly_black


def simulate_sparse_array(shape, fraction=0.02, amplitude=5.0, seed=0):
    """Return the true values, and observations with noise of standard deviation 1."""
    rng = np.random.default_rng(seed)
    truth = amplitude * (rng.random(shape) < fraction)
    return truth, rng.normal(truth)


def compute_mse(estimate, truth):
    return np.nanmean((estimate - truth) ** 2)


@pytest.mark.parametrize("sides", [1, 2])
def test_default_error_is_close_to_oracle(sides):
    truth, x = simulate_sparse_array((200, 200))
    oracle = 5 * special.expit(special.logit(0.02) + 5 * x - 12.5)
    estimate = (nearly_black(1000 + 3 * x, sides=sides) - 1000) / 3
    assert compute_mse(estimate, truth) < 1.15 * compute_mse(oracle, truth)


def test_one_sided_estimate_is_nonnegative_and_two_sided_keeps_dips():
    truth, x = simulate_sparse_array(5000, amplitude=-8.0)
    assert nearly_black(x, 1, baseline=0, sides=1).min() >= 0
    assert compute_mse(nearly_black(x, sides=2), truth) < 0.01


@pytest.mark.parametrize(("fraction", "amplitude"), [(0, 0), (0.05, 4), (0.3, 6), (0.4, 1000)])
def test_background_is_robust_to_peaks(fraction, amplitude):
    _, x = simulate_sparse_array(30_000, fraction, amplitude)
    baseline, sigma = background(7 + 2 * x)
    assert baseline == pytest.approx(7, abs=0.1)
    assert sigma == pytest.approx(2, rel=0.04)


def test_background_is_accurate_for_quantised_and_subsampled_arrays():
    counts = np.rint(20.4 + 1.2 * simulate_sparse_array(20_000, 0.01, 10)[1]).astype(np.uint8)
    baseline, sigma = background(counts)
    assert baseline == pytest.approx(20.4, abs=0.08)
    assert sigma == pytest.approx(np.sqrt(1.2**2 + 1 / 12), rel=0.06)
    image = simulate_sparse_array((1024, 1024))[1]
    image[:, ::4] += 100
    np.testing.assert_allclose(background(image), (0, 1), atol=0.03)


def test_background_detects_noise_clipped_at_baseline():
    for seed in range(4):
        clipped = simulate_sparse_array(4000, 0, seed=seed)[1].clip(0)
        assert background(clipped).sigma == pytest.approx(clipped.std(), rel=0.2)


def test_linear_baseline_is_removed():
    truth, x = simulate_sparse_array((150, 170))
    rows, columns = np.mgrid[:150, :170]
    baseline = 100 + 0.05 * rows - 0.03 * columns
    x[:30, :30] = np.nan
    assert compute_mse(nearly_black(baseline + x, window=25), baseline + truth) < 0.07
    assert compute_mse(nearly_black(baseline + x, baseline=baseline), baseline + truth) < 0.04
    assert compute_mse(nearly_black(baseline + x), baseline + truth) < 0.07


@pytest.mark.parametrize(("fraction", "depth"), [(0.0004, 10), (0.01, 10), (0.3, 10), (0.05, 3)])
def test_default_keeps_dips(fraction, depth):
    truth, x = simulate_sparse_array(5000, 0.01, 8.0)
    dips = depth * (np.arange(5000) % round(1 / fraction) == 0)
    estimate = nearly_black(100 + x - dips) - 100
    assert compute_mse(estimate, truth - dips) < (0.05 if depth == 10 else 0.25)


def test_default_is_one_sided_without_dips():
    for seed in range(5):
        _, x = simulate_sparse_array(1000, seed=seed)
        np.testing.assert_array_equal(nearly_black(x), nearly_black(x, sides=1))


@pytest.mark.parametrize("amplitude", [1, 5, 50])
def test_default_follows_drifting_baseline(amplitude):
    truth, x = simulate_sparse_array(5000, amplitude=6.0)
    drift = amplitude * np.sin(np.arange(5000) / 300)
    assert background(drift + x).sigma == pytest.approx(1, abs=0.12)
    assert compute_mse(nearly_black(drift + x), drift + truth) < 0.3


def test_constant_mask_is_not_the_baseline():
    truth, x = simulate_sparse_array((60, 60), amplitude=6.0)
    image = np.pad(100 + x, [(0, 240), (100, 140)])
    np.testing.assert_allclose(background(image), (100, 1), atol=0.06)
    estimate = nearly_black(image)
    assert compute_mse(estimate[:60, 100:160], 100 + truth) < 0.05
    assert not estimate[image == 0].any()


def test_large_values_are_not_shrunk():
    rng = np.random.default_rng(1)
    truth = np.where(rng.random(20_000) < 0.02, 10 ** rng.uniform(0, 9, 20_000), 0)
    x = rng.normal(truth)
    estimate = nearly_black(x)
    np.testing.assert_allclose(estimate[truth > 50], x[truth > 50])
    assert compute_mse(estimate, truth) < 0.04


def test_rule_receives_values_minus_baseline():
    x = np.array([[9.0, 10.5], [17.0, np.nan]]).T
    estimate = nearly_black(x, 2, baseline=10, rule=pf.rules.soft(1, sides=1))
    np.testing.assert_array_equal(estimate, [[10, 15], [10, np.nan]])


def test_minimax_rule_meets_risk_bound():
    solution = pf.minimax.sparse(0.02, sides=1)
    for amplitude in (2.0, 4.0, 8.0):
        truth, x = simulate_sparse_array(40_000, 0.02, amplitude)
        estimate = nearly_black(x, 1, baseline=0, rule=solution.rule)
        assert compute_mse(estimate, truth) < 1.15 * solution.upper


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e9), (1e-150, 0)])
def test_estimate_is_affine_equivariant(scale, shift):
    _, x = simulate_sparse_array(2000)
    rescaled = (nearly_black(scale * x + shift) - shift) / scale
    np.testing.assert_allclose(rescaled, nearly_black(x), atol=0.01)


def test_integer_and_degenerate_arrays_are_supported():
    counts = np.rint(50 + 4 * simulate_sparse_array((30, 40))[1]).astype(np.uint16)
    counts.flags.writeable = False
    np.testing.assert_allclose(nearly_black(counts), nearly_black(counts.astype("f4")))
    for noiseless in (
        3.0,
        [3.0],
        np.zeros((4, 5)),
        [np.nan] * 3,
        simulate_sparse_array(1000, 0.002)[0],
    ):
        np.testing.assert_array_equal(nearly_black(noiseless), noiseless)
    np.testing.assert_array_equal(nearly_black(counts, 0), counts)
    for n in range(1, 8):
        x = simulate_sparse_array(n, seed=n)[1]
        for options in ({}, {"sigma": 1}, {"window": 4, "sides": 2}):
            assert np.abs(nearly_black(x, **options) - x).max() <= np.ptp(x) + 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": -1}, "sigma"),
        ({"sides": 3}, "sides"),
        ({"window": 1}, "window"),
        ({"window": 8, "baseline": 0}, "not both"),
        ({"baseline": [0, 0]}, "shape"),
        ({"baseline": np.nan}, "NaN"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(pf.InputError, match=message):
        nearly_black(simulate_sparse_array(50)[1], **options)
