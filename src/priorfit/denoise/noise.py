"""Estimation of the white noise level from the smoothest blocks of an array.

A constant background, such as a mask or padding, is detected so that its blocks can be excluded.
"""

import math
from functools import lru_cache, reduce
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided, sliding_window_view
from numpy.typing import ArrayLike

from priorfit.denoise.inputs import (
    Array,
    ChannelAxis,
    find_channel_axis,
    move_channels_first,
    validate_array,
)
from priorfit.denoise.tiles import choose_stride, find_bounding_box
from priorfit.numerics.arrays import Floats

# The side of a block in samples, keyed by the number of axes that it spans.
_BLOCK_SIDES = {1: 16, 2: 8, 3: 4}
# The number of sampled blocks is capped, so that the cost does not grow with the array.
_MAX_BLOCK_COUNT = 4096
# A selection of blocks must keep this number and this fraction of them, for a stable estimate.
_MIN_BLOCK_COUNT = 32
_MIN_BLOCK_FRACTION = 0.05
# Fewer blocks without a repeated value can be a coincidence in a noiseless array.
_MIN_OBJECT_BLOCK_COUNT = 4
# A block is flat if at least this fraction of its samples equal their predecessor.
_FLAT_REPEAT_FRACTION = 2 / 3
# Blocks that contain the array's minimum or maximum are excluded only if this fraction remains.
_MIN_UNCLIPPED_FRACTION = 1 / 4
# The energy of a block of noise exceeds this multiple of the median with probability below 0.001.
_OUTLIER_ENERGY_RATIO = 4.0
# A noise level below this fraction of the median absolute value is rounding error.
_ROUNDING_TOLERANCE = 4 * np.finfo(float).eps

# A smaller background does not disturb the selection of blocks in `estimate_block_noise`.
_MIN_BACKGROUND_FRACTION = 0.25
# Enough samples to find a value that has that frequency.
_PROBE_COUNT = 64
# Rounded noise can equal the background by chance. Text and line art equal it more often.
_MAX_COINCIDENT_FRACTION = 0.2
# Of the blocks that touch a solid object, more than this fraction lie inside it. Of those that
# touch noiseless text or lines, fewer do.
_MIN_INTERIOR_FRACTION = 0.05


class ConstantBackground(NamedTuple):
    """Boolean arrays with the axes of one channel."""

    #: The samples of every block in which each channel has only its background value.
    mask: Array
    #: The first corners of the complete blocks that lie inside an object.
    object_corners: Array


def noise_level(array: ArrayLike, *, channel_axis: ChannelAxis = "auto") -> float | Floats:
    """Estimate the standard deviation of white noise in a signal, image or volume.

    Small blocks are expanded in orthonormal polynomials. The estimate is the root mean square of
    the high-degree terms, in blocks whose middle-degree terms are consistent with noise. The two
    sets of terms are independent under normal noise, so the selection adds no bias. Flat, clipped
    and incomplete blocks are excluded if enough others remain. On a constant background, the
    estimate is the noise level of the objects.

    Parameters
    ----------
    array : array_like
        Real values of any shape. NaN and masked entries are missing.
    channel_axis : int, "auto" or None, default "auto"
        Axis of colours or channels. "auto" selects the last axis, or else the first, if it has 2
        to 4 entries and another axis has more than 4.

    Returns
    -------
    float or ndarray of shape (channel_count,)
        The noise level in the units of `array`; one for each channel if there is a channel axis.

    Examples
    --------
    >>> t = np.linspace(0, 1, 4000)
    >>> noisy = np.sin(40 * t) + (t > 0.5) + np.random.default_rng(0).normal(0, 0.3, 4000)
    >>> round(noise_level(noisy), 1)
    0.3
    """
    values = validate_array(array)
    axis = find_channel_axis(values.shape, channel_axis)
    channels = move_channels_first(values, axis)
    channels = channels[find_bounding_box(channels)]
    sigmas = estimate_block_noise(sample_blocks(channels, find_constant_background(channels)))
    return float(sigmas[0]) if axis is None else sigmas


def find_constant_background(channels: Array) -> ConstantBackground | None:
    """Return the constant background of an array whose first axis holds channels, if any."""
    stride = choose_stride(channels[0].size, _PROBE_COUNT)
    constants = []
    for channel in channels:
        probes = channel.flat[::stride]
        probes.sort()
        run_length = max(int(_MIN_BACKGROUND_FRACTION * len(probes)), 1)
        is_frequent = probes[run_length:] == probes[:-run_length]
        if not is_frequent.any():
            return None
        candidates = probes[run_length:][is_frequent]
        constants.append(candidates[len(candidates) // 2])

    is_equal = np.ones(channels.shape[1:], dtype=bool)
    for channel, constant in zip(channels, constants, strict=True):
        is_equal &= channel == constant
    block_shape = _choose_block_shape(is_equal.shape)
    block_size = np.prod(block_shape)
    equal_counts = _count_in_blocks(is_equal, block_shape)
    padding = [(side - 1, side - 1) for side in block_shape]
    mask = _count_in_blocks(np.pad(equal_counts == block_size, padding), block_shape) > 0
    if mask.mean() < _MIN_BACKGROUND_FRACTION:
        return None
    is_excluded = mask | np.isnan(channels).any(axis=0)
    corners = _count_in_blocks(is_excluded, block_shape) == 0
    corners &= equal_counts <= _MAX_COINCIDENT_FRACTION * block_size
    if np.count_nonzero(corners) < _MIN_INTERIOR_FRACTION * np.count_nonzero(~is_excluded):
        corners[...] = False
    return ConstantBackground(mask, corners)


def sample_blocks(channels: Array, background: ConstantBackground | None) -> Floats:
    """Sample evenly spaced blocks, as an array of shape (channel_count, block_count, *sides).

    Blocks with a NaN in any channel are excluded, except that an all-NaN channel is set to 0.
    If objects on a constant `background` contain complete blocks, only those are sampled.
    """
    if background is not None and background.object_corners.any():
        return _sample_object_blocks(channels, background.object_corners)
    blocks = _sample_grid_blocks(channels)
    is_missing = np.isnan(blocks)
    if not is_missing.any():
        return blocks
    is_missing = is_missing.reshape(*blocks.shape[:2], -1)
    is_empty_channel = is_missing.all(axis=(1, 2))
    blocks[is_empty_channel] = 0
    is_missing_sample = np.asarray(is_missing[~is_empty_channel].any(axis=0))
    is_complete = np.asarray(~is_missing_sample.any(axis=1))
    if is_complete.mean() >= _MIN_BLOCK_FRACTION:
        return blocks[:, is_complete]
    # Too few blocks are complete, so the observed samples are concatenated into a signal.
    observed = blocks.reshape(len(blocks), -1)[:, ~is_missing_sample.ravel()]
    return _sample_grid_blocks(observed) if observed.size else np.zeros((len(blocks), 1, 1))


def estimate_block_noise(blocks: Floats) -> Floats:
    """Estimate each channel's noise level from the output of `sample_blocks`."""
    return np.array([_estimate_channel_noise(channel_blocks) for channel_blocks in blocks])


def _estimate_channel_noise(blocks: Floats) -> float:
    middle_basis, high_basis = _build_polynomial_bases(blocks.shape[1:])
    rows = _exclude_degenerate_blocks(blocks.reshape(len(blocks), -1))
    rounding_error = _ROUNDING_TOLERANCE * np.sort(np.abs(rows[:, 0]))[len(rows) // 2]
    rows = rows - rows[:, :1]
    scale = np.abs(rows).max()
    if not scale:
        return 0.0
    rows /= scale
    energy = _compute_mean_squares(rows @ high_basis)
    if middle_basis.size and len(rows) > _MIN_BLOCK_COUNT:
        texture = _compute_mean_squares(rows @ middle_basis)
        min_count = max(_MIN_BLOCK_COUNT, int(_MIN_BLOCK_FRACTION * len(rows)))
        min_threshold = np.partition(texture, min_count)[min_count]
        # One standard deviation above the mean of `texture` under noise of variance 1.
        threshold_ratio = 1 + math.sqrt(2 / middle_basis.shape[1])
        # Texture can inflate the estimate from all blocks, so the threshold is refined once.
        threshold = max(min_threshold, threshold_ratio * _compute_trimmed_mean(energy))
        pilot_variance = _compute_trimmed_mean(energy[texture <= threshold])
        energy = energy[texture <= max(min_threshold, threshold_ratio * pilot_variance)]
    sigma = float(scale * math.sqrt(_compute_trimmed_mean(energy)))
    return sigma if sigma > rounding_error else 0.0


@lru_cache(maxsize=32)
def _choose_block_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of the blocks in which the noise of an array of `shape` is measured."""
    longest = sorted(range(len(shape)), key=lambda axis: -shape[axis])[: len(_BLOCK_SIDES)]
    spanned = [axis for axis in longest if shape[axis] >= min(_BLOCK_SIDES.values())] or longest
    side = _BLOCK_SIDES[len(spanned)]
    return tuple(min(length, side) if axis in spanned else 1 for axis, length in enumerate(shape))


def _sample_object_blocks(channels: Array, corners: Array) -> Floats:
    indices = np.flatnonzero(corners)
    indices = indices[:: choose_stride(len(indices), _MAX_BLOCK_COUNT)]
    block_shape = _choose_block_shape(channels.shape[1:])
    windows = (sliding_window_view(channel, block_shape) for channel in channels)
    selected = np.unravel_index(indices, corners.shape)
    return np.array([window[selected] for window in windows], dtype=float)


@lru_cache(maxsize=32)
def _choose_block_grid(shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the number of blocks along each axis, and the step between them."""
    sides = _choose_block_shape(shape)
    # High-degree terms are concentrated at a block's centre, so blocks overlap if they are few.
    steps = [max(side // 2, 1) for side in sides]
    while True:
        counts = [(n - side) // step + 1 for n, side, step in zip(shape, sides, steps, strict=True)]
        if math.prod(counts) <= _MAX_BLOCK_COUNT:
            return tuple(counts), tuple(steps)
        axis = counts.index(max(counts))
        steps[axis] += steps[axis] // 4 + 1


def _sample_grid_blocks(channels: Array) -> Floats:
    sides = _choose_block_shape(channels.shape[1:])
    counts, steps = _choose_block_grid(channels.shape[1:])
    channel_stride, *strides = channels.strides
    block_strides = [stride * step for stride, step in zip(strides, steps, strict=True)]
    view = as_strided(
        channels, (len(channels), *counts, *sides), (channel_stride, *block_strides, *strides)
    )
    return view.astype(float, order="C").reshape(len(channels), -1, *sides)


def _exclude_degenerate_blocks(rows: Floats) -> Floats:
    """Exclude flattened blocks whose noise is reduced by a mask, a border or saturation."""
    is_repeat = rows[:, 1:] == rows[:, :-1]
    if not is_repeat.any():
        return rows
    repeat_fraction = is_repeat.mean(axis=1)
    is_varying = repeat_fraction < _FLAT_REPEAT_FRACTION
    if is_varying.mean() < _MIN_BLOCK_FRACTION:
        # The edges of noiseless shapes have repeats, but the interior of a noisy object has none.
        is_noisy = repeat_fraction == 0
        min_count = max(
            _MIN_OBJECT_BLOCK_COUNT, _MIN_INTERIOR_FRACTION * np.sum(repeat_fraction < 1)
        )
        return rows[is_noisy] if is_noisy.sum() >= min_count else rows
    if 2 * is_varying.sum() < np.count_nonzero(repeat_fraction < 1):
        # Most blocks have many repeats, so the noise is smaller than the quantisation step.
        return rows[repeat_fraction < 1]
    is_unclipped = is_varying & (rows.min(axis=1) > rows.min()) & (rows.max(axis=1) < rows.max())
    if is_unclipped.sum() >= _MIN_UNCLIPPED_FRACTION * is_varying.sum():
        return rows[is_unclipped]
    return rows[is_varying]


def _count_in_blocks(flags: Array, block_shape: tuple[int, ...]) -> Array:
    """Count the true values in the block at every offset. A block has at most 64 samples."""
    counts = flags.view(np.uint8)
    for axis, side in enumerate(block_shape):
        source = counts.swapaxes(0, axis)
        length = len(source) - side + 1
        total = source[:length].copy(order="K")
        for offset in range(1, side):
            total += source[offset : offset + length]
        counts = total.swapaxes(0, axis)
    return counts


@lru_cache(maxsize=16)
def _build_polynomial_bases(sides: tuple[int, ...]) -> tuple[Floats, Floats]:
    """Return the orthonormal polynomials of middle and of high degree on a block, as columns."""
    bases = [np.linalg.qr(np.vander(np.linspace(-1, 1, n), increasing=True))[0] for n in sides]
    degrees = reduce(np.add.outer, [np.arange(n) / n for n in sides]).ravel()
    basis = reduce(np.kron, bases)[:, np.argsort(degrees, kind="stable")]
    size = len(basis)
    high_degree_start = size - min(size // 2, max(8, size // 4))
    return basis[:, max(size // 5, 1) : high_degree_start].copy(), basis[
        :, high_degree_start:
    ].copy()


def _compute_mean_squares(terms: Floats) -> Floats:
    return np.einsum("ij,ij->i", terms, terms) / terms.shape[1]


def _compute_trimmed_mean(energy: Floats) -> float:
    """Return the mean without outliers. A median would be discrete on quantised data."""
    ordered = np.sort(energy)
    median = ordered[(len(ordered) - 1) // 2]
    inlier_count = int(ordered.searchsorted(_OUTLIER_ENERGY_RATIO * median, "right"))
    return float(ordered[:inlier_count].sum()) / inlier_count
