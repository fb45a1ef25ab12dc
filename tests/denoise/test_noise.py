"""The estimate of the noise level, where that level is known."""

import numpy as np
import pytest
import pywt

import priorfit as pf
from priorfit.denoise import noise_level


def draw_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize(
    "shape", [(5003,), (1, 5003), (5003, 1), (97, 89), (5, 2000), (21, 22, 23), (6, 7, 8, 9, 10)]
)
def test_noise_level_is_accurate_for_pure_noise(shape):
    assert noise_level(3 * draw_noise(shape)) == pytest.approx(3, rel=0.05)


def test_short_signals_are_nearly_unbiased():
    variances = [noise_level(row) ** 2 for row in draw_noise((400, 40))]
    assert np.mean(variances) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("name", ["Blocks", "Bumps", "HeaviSine", "Doppler"])
def test_noise_level_ignores_strong_signal(name):
    signal = pywt.data.demo_signal(name, 4096)[:4096]
    assert noise_level(100 * signal / signal.std() + draw_noise(4096)) == pytest.approx(1, rel=0.08)


def test_noise_level_ignores_dominant_texture():
    image = draw_noise((200, 200))
    image[:, :140] += 3 * draw_noise((200, 140), 1)
    assert noise_level(image) == pytest.approx(1, rel=0.07)


@pytest.mark.parametrize("shape", [(10_000,), (100, 100)])
@pytest.mark.parametrize("sigma", [0.4, 0.6, 1.0, 2.0])
def test_noise_level_includes_quantisation_noise(shape, sigma):
    rounded = np.rint(100.3 + sigma * draw_noise(shape)).astype(np.uint8)
    assert noise_level(rounded) == pytest.approx(rounded.std(), rel=0.06)


def test_noise_level_ignores_saturated_and_masked_regions():
    image = np.clip(np.linspace(-100, 500, 200) + 10 * draw_noise((200, 200)), 0, 255)
    assert noise_level(image) == pytest.approx(10, rel=0.06)
    image = 100 + draw_noise((200, 200))
    image[:150] = 100
    assert noise_level(image) == pytest.approx(1, rel=0.06)


@pytest.mark.parametrize("missing_fraction", [0.005, 0.3])
def test_noise_level_ignores_missing_values(missing_fraction):
    image = draw_noise((150, 150))
    image[np.random.default_rng(1).random(image.shape) < missing_fraction] = np.nan
    assert noise_level(image) == pytest.approx(1, rel=0.05)


def test_noise_level_is_zero_without_noise():
    y, x = np.mgrid[:100, :100]
    for noiseless in (5.0, [1.0], np.full((9, 9), 7), np.repeat([0, 5, 1], 99), x**2 + y**2 < 5000):
        assert noise_level(noiseless) == 0
    assert noise_level(np.full(50, np.nan)) == 0
    assert noise_level(np.arange(100.0) ** 2 / 7) == 0


def test_noise_level_is_estimated_per_channel():
    image = draw_noise((90, 90, 3)) * [1, 2, 0]
    np.testing.assert_allclose(noise_level(image), [1, 2, 0], rtol=0.05)
    np.testing.assert_array_equal(noise_level(np.moveaxis(image, 2, 0)), noise_level(image))
    with pytest.raises(pf.InputError, match="channel_axis"):
        noise_level(image, channel_axis=3)


@pytest.mark.parametrize("scale", [1e-180, 1e70])
def test_noise_level_is_scale_equivariant(scale):
    assert noise_level(scale * draw_noise(500)) / scale == pytest.approx(
        noise_level(draw_noise(500))
    )
