"""The undecimated wavelet transform, which holds the coefficients of every shift of an array.

The array is flattened to one circular sequence, so a step along any axis is a circular shift and
each filter is a matrix product. Wrap-around affects only the margins of a tile. The transform in
PyWavelets needs lengths that are multiples of 2**levels, and is slower.
"""

import itertools
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from priorfit.denoise.inputs import Array
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats

# Entries of the shifted copies in one matrix product: few enough to stay in the CPU cache.
_MAX_PRODUCT_ENTRY_COUNT = 65_536
# The tolerance on the sum of a high-pass filter, which must be 0. PyWavelets lists "dmey" as
# orthogonal, but it is only approximately so, and gives a constant non-zero detail coefficients.
_HIGH_PASS_SUM_TOLERANCE = 1e-8


class Subband(NamedTuple):
    """A sub-band of detail coefficients."""

    #: The decomposition level, where 0 is the finest.
    level: int
    #: For each axis that this level splits: its stride in samples, and whether it is high-pass.
    axes: tuple[tuple[int, bool], ...]
    #: The fraction of the energy of white noise that is in this sub-band.
    energy_fraction: float


@lru_cache(maxsize=32)
def load_filters(name: str) -> Floats:
    """Return the low-pass and high-pass filters of an orthogonal wavelet, as rows."""
    import pywt

    try:
        wavelet = pywt.Wavelet(name)
    except (ValueError, TypeError):
        wavelet = None
    if (
        wavelet is None
        or not wavelet.orthogonal
        or abs(sum(wavelet.rec_hi)) > _HIGH_PASS_SUM_TOLERANCE
    ):
        raise InputError(
            f"{name!r} is not an orthogonal wavelet: use haar, db1 to db38, sym2 to sym20, "
            "or coif1 to coif17"
        )
    return np.array([wavelet.rec_lo, wavelet.rec_hi])


class UndecimatedTransform:
    """The transform of arrays of one shape, with `depths[axis]` levels along each axis.

    Every sub-band has the size of the array, and white noise has the same variance in each.
    """

    def __init__(self, shape: tuple[int, ...], depths: tuple[int, ...]) -> None:
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        self.shape = shape
        self.size = math.prod(shape)
        #: Ordered from coarse to fine.
        self.subbands: list[Subband] = []
        self._level_shifts: list[list[int]] = []
        energy_fraction = 1.0
        for level in range(max(depths)):
            split_strides = [
                stride for stride, depth in zip(strides, depths, strict=True) if depth > level
            ]
            energy_fraction /= 2 ** len(split_strides)
            _, *orientations = itertools.product(
                *([(stride, False), (stride, True)] for stride in split_strides)
            )
            self.subbands[:0] = [Subband(level, axes, energy_fraction) for axes in orientations]
            self._level_shifts.append([stride << level for stride in split_strides])

    def compute_coefficients(self, samples: Array, wavelet: str) -> Array:
        """Return a row of approximation coefficients, followed by one row for each sub-band."""
        taps = load_filters(wavelet).astype(samples.dtype)
        origin = taps.shape[1] // 2
        coefficients = np.empty((len(self.subbands) + 1, self.size), samples.dtype)
        coefficients[-1] = samples.ravel()
        stop = len(coefficients)
        for shifts in self._level_shifts:
            # A level's input is in its last row. Its first row becomes the next level's input.
            rows = coefficients[stop - (1 << len(shifts)) : stop]
            for split_count, shift in enumerate(shifts):
                input_count = 1 << split_count
                for index in range(input_count):
                    output_start = len(rows) - 2 * (input_count - index)
                    source = rows[len(rows) - input_count + index, np.newaxis]
                    output = rows[output_start : output_start + 2]
                    _apply_circular_filters(source, taps, shift, origin, output)
            stop -= len(rows) - 1
        return coefficients

    def reconstruct_details(self, coefficients: Array, wavelet: str) -> Array:
        """Invert the transform with the approximation set to 0. This overwrites `coefficients`."""
        taps = (load_filters(wavelet)[:, ::-1] / 2).astype(coefficients.dtype).reshape(1, -1)
        origin = taps.size // 4 - 1
        coefficients[0] = 0
        start = 0
        for shifts in reversed(self._level_shifts):
            rows = coefficients[start : start + (1 << len(shifts))]
            for split_count, shift in reversed(list(enumerate(shifts))):
                for index in range(1 << split_count):
                    stop = len(rows) - 2 * index
                    output = rows[len(rows) - 1 - index, np.newaxis]
                    _apply_circular_filters(rows[stop - 2 : stop], taps, shift, origin, output)
            start += len(rows) - 1
        return coefficients[-1].reshape(self.shape).copy()


@lru_cache(maxsize=32)
def get_transform(shape: tuple[int, ...], depths: tuple[int, ...]) -> UndecimatedTransform:
    """Return the cached transform for `shape` and `depths`."""
    return UndecimatedTransform(shape, depths)


def _apply_circular_filters(
    signals: Array, taps: Array, shift: int, origin: int, out: Array
) -> None:
    """Set out[r, i] = sum over c and k of taps[r, c, k] * signals[c, i + (k - origin) * shift]."""
    signal_count, size = signals.shape
    tap_count = taps.shape[1] // signal_count
    left_padding, right_padding = origin * shift, (tap_count - 1 - origin) * shift
    padded = np.concatenate(
        (signals[:, size - left_padding :], signals, signals[:, :right_padding]), axis=1
    )
    row_stride, sample_stride = padded.strides
    strides = (row_stride, sample_stride * shift, sample_stride)
    shifted: np.ndarray[Any, Any] = np.ndarray(
        (signal_count, tap_count, size), signals.dtype, padded, 0, strides
    )
    block_size = _MAX_PRODUCT_ENTRY_COUNT // taps.shape[1]
    for start in range(0, size, block_size):
        block = shifted[:, :, start : start + block_size].copy().reshape(taps.shape[1], -1)
        np.matmul(taps, block, out=out[:, start : start + block_size])
