"""The undecimated transform and the tiles, against PyWavelets and NumPy."""

import numpy as np
import pytest
import pywt

from priorfit.denoise import tiles
from priorfit.denoise.transform import UndecimatedTransform


@pytest.mark.parametrize("wavelet", ["haar", "db3", "sym8", "coif2"])
def test_subbands_match_pywavelets_up_to_shift(wavelet):
    x = np.random.default_rng(0).normal(size=256)
    coefficients = UndecimatedTransform((256,), (4,)).compute_coefficients(x, wavelet)
    for actual, expected in zip(
        coefficients, pywt.swt(x, wavelet, 4, trim_approx=True), strict=True
    ):
        shift = actual.argmax() - expected.argmax()
        np.testing.assert_allclose(actual, np.roll(expected, shift), atol=1e-10)


@pytest.mark.parametrize(
    ("shape", "depths"),
    [((101,), (3,)), ((37, 41), (3, 2)), ((3, 43), (0, 2)), ((17, 13, 19), (2, 1, 2))],
)
@pytest.mark.parametrize("wavelet", ["haar", "sym4"])
def test_transform_is_tight_frame(shape, depths, wavelet):
    x, y = np.random.default_rng(1).normal(size=(2, *shape))
    transform = UndecimatedTransform(shape, depths)
    fractions = np.array([subband.energy_fraction for subband in transform.subbands])
    coefficients, y_coefficients = (
        transform.compute_coefficients(x, wavelet),
        transform.compute_coefficients(y, wavelet),
    )
    products = (coefficients * y_coefficients).sum(axis=1)
    assert fractions @ products[1:] + fractions[0] * products[0] == pytest.approx(np.vdot(x, y))
    # Synthesis is the adjoint of analysis.
    assert np.vdot(transform.reconstruct_details(coefficients, wavelet), y) == pytest.approx(
        fractions @ products[1:]
    )


def test_tiles_partition_array_with_reflected_margins(monkeypatch):
    monkeypatch.setattr(tiles, "_MAX_TILE_SIZE", 300)
    array = np.random.default_rng(2).normal(size=(2, 53, 3, 31))
    margins = (4, 7, 2)
    padded = np.pad(array, [(0, 0), *((margin, margin) for margin in margins)], "symmetric")
    cover_counts = np.zeros(array.shape[1:])
    for region, core, values, _ in tiles.generate_tiles(array, margins):
        cover_counts[region] += 1
        bounds = [
            slice(span.start, span.stop + 2 * margin)
            for span, margin in zip(region, margins, strict=True)
        ]
        np.testing.assert_array_equal(values, padded[:, *bounds])
        np.testing.assert_array_equal(values[:, *core], array[:, *region])
        assert values[0][core].size < 400
    assert (cover_counts == 1).all()
