"""Wavelet denoising of trends, objects on a constant background, and shared channel noise."""

import numpy as np
import pytest

from priorfit.denoise import noise_level, wavelet


def simulate_squared_error(truth, replicate_count, **options):
    """Return each sample's mean squared error under noise of standard deviation 1."""
    replicates = np.random.default_rng(0).normal(truth, 1, (replicate_count, *truth.shape))
    return np.mean([(wavelet(noisy, **options) - truth) ** 2 for noisy in replicates], axis=0)


@pytest.mark.parametrize("length", [64, 1000])
@pytest.mark.parametrize("slope", [0.03, 0.3, -1, 3, 1e8])
def test_linear_trend_has_low_error_at_every_sample(length, slope):
    assert simulate_squared_error(slope * np.arange(length), 30).max() < 0.45


@pytest.mark.parametrize("options", [{"invariant": False}, {"rule": "sure"}, {"wavelets": "haar"}])
def test_linear_trend_has_low_error_under_other_methods(options):
    assert simulate_squared_error(np.arange(500.0), 15, **options).max() < 0.45


def test_linear_trend_has_low_error_beside_missing_values():
    truth = np.arange(1000.0)
    truth[300:330] = np.nan
    assert np.nanmax(simulate_squared_error(truth, 30)) < 0.45


@pytest.mark.parametrize("scale", [0.3, 1, 10])
@pytest.mark.parametrize("exponent", [1, 2])
def test_boundary_slope_has_low_error_without_global_trend(scale, exponent):
    truth = scale * 500 * np.abs(np.linspace(-1, 1, 1000)) ** exponent / exponent
    assert simulate_squared_error(truth, 30)[[0, -1]].max() < 0.5


@pytest.mark.parametrize("shape", [(64, 80), (20, 20, 20)])
@pytest.mark.parametrize("slope", [1, 1e5])
def test_plane_is_denoised_as_well_as_constant(shape, slope):
    plane = slope * np.indices(shape).sum(axis=0, dtype=float)
    constant_error = simulate_squared_error(0 * plane, 2).mean()
    assert simulate_squared_error(plane, 2).mean() < 1.5 * constant_error


@pytest.mark.parametrize(
    ("shape", "side"), [((200, 200), 40), ((400, 400), 30), ((20_000,), 600), ((40, 40, 40), 12)]
)
@pytest.mark.parametrize(("constant", "rounded"), [(0, False), (-77.7, False), (150, True)])
def test_object_on_constant_background_is_denoised(shape, side, constant, rounded):
    truth = np.full(shape, float(constant))
    region = (slice(13, 13 + side),) * len(shape)
    truth[region] = 150
    noisy = truth.copy()
    noisy[region] = np.random.default_rng(0).normal(truth[region], 10)
    noisy = noisy.round().astype(np.uint8) if rounded else noisy
    assert noise_level(noisy) == pytest.approx(10, rel=0.15)
    estimate = wavelet(noisy)
    assert np.sum((estimate - truth) ** 2) < 0.3 * np.sum((noisy - truth) ** 2)
    np.testing.assert_array_equal(estimate[13 + side :], constant)


def test_object_noise_level_ignores_constant_regions():
    image = np.repeat(np.arange(10.0), 20) * np.ones((200, 1))
    image[50:86, 50:86] += np.random.default_rng(0).normal(0, 3, (36, 36))
    assert noise_level(image) == pytest.approx(3, rel=0.15)


def test_noiseless_spikes_and_lines_are_not_noise():
    rng = np.random.default_rng(0)
    spikes = np.where(rng.random(5000) < 0.01, rng.uniform(1, 9, 5000), 0)
    lines = np.zeros((200, 200))
    lines[50:52] = rng.uniform(1, 9, (2, 200))
    for noiseless in (spikes, lines):
        np.testing.assert_array_equal(wavelet(noiseless), noiseless)


@pytest.mark.parametrize("correlation", [0, 0.5, 1])
@pytest.mark.parametrize("gains", [(1, 1, 1), (1, 0.5, 2)])
def test_true_sigma_is_as_accurate_as_estimated_sigma(correlation, gains):
    rng = np.random.default_rng(0)
    rows, columns = np.mgrid[:96, :96]
    truth = (5.0 * (np.hypot(rows - 40, columns - 50) < 25))[..., np.newaxis] * gains
    noise = np.sqrt(correlation) * rng.normal(size=(96, 96, 1))
    noisy = truth + (noise + np.sqrt(1 - correlation) * rng.normal(size=truth.shape)) * gains
    known_sigma_mse, estimated_sigma_mse = (
        np.mean((wavelet(noisy, sigma) - truth) ** 2) for sigma in (gains, None)
    )
    assert known_sigma_mse < 1.05 * estimated_sigma_mse


def test_known_sigma_applies_to_equal_channels_as_to_one():
    grey = np.random.default_rng(0).normal(size=(64, 64))
    estimate = wavelet(np.dstack([grey, grey, grey, np.full_like(grey, 255)]), 0.5)
    np.testing.assert_allclose(estimate[..., 0], wavelet(grey, 0.5), atol=0.01)
