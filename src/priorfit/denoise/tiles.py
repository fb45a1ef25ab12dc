"""Overlapping tiles, which bound working memory, and the extension of their boundaries.

Reflection at a boundary turns a slope into a corner, whose coefficients are shrunk like noise.
So a trend that dominates a tile is subtracted, and the slope that remains at a boundary is
continued through the margin.
"""

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from priorfit.denoise.inputs import Array
from priorfit.numerics.arrays import Floats, Indices

# Samples per channel in the core of a tile. Every undecimated sub-band has the size of the tile.
_MAX_TILE_SIZE = 400_000
# An axis is split only if it is longer than this many margins. Otherwise the margins of the parts
# would be larger than their cores.
_MIN_SPLIT_MARGIN_RATIO = 4
# Differences span this fraction of an axis: long enough to average the noise, and short enough
# that most of them contain no jump.
_LAG_FRACTION = 1 / 8
# Differences per axis. Their median has a standard error of about 0.1 noise levels.
_DIFFERENCE_COUNT = 256
# With fewer differences, noise alone often passes the test for a dominant trend.
_MIN_DIFFERENCE_COUNT = 6
# Window lengths for the boundary slope. Beyond the last, the slope's error is negligible.
_WINDOW_LENGTHS = (8, 16, 32, 64, 128)
# A polynomial fits a window if the sum of squares of the next three orthonormal terms is below
# the 99th percentile of chi-squared with three degrees of freedom.
_TEST_TERM_COUNT = 3
_LACK_OF_FIT_LIMIT = 11.34
# A slope below this many standard errors is set to 0, since reflection is then more accurate.
_SLOPE_THRESHOLD = 2.5
# In noise levels per sample. Along the face of an image, the corner of a smaller slope is
# estimated well enough, and the mean slope of a textured face is seldom larger.
_MIN_FACE_SLOPE = 0.3

Region = tuple[slice, ...]


class Tile(NamedTuple):
    """A region of an array, with a margin around it."""

    #: The region as an index of the array.
    region: Region
    #: The region as an index of the tile.
    core: Region
    #: The samples, with the channel axis first. The margin is reflected at the array's boundary.
    values: Floats
    #: For each axis, the array index from which each position of the tile was read.
    coordinates: tuple[Indices, ...]


class _SlopeEstimators(NamedTuple):
    """Local polynomial fits at a boundary, in order of increasing standard error."""

    #: Shape (window length, fits * (1 + test terms)): each fit's slope, then its test terms.
    weights: Floats
    standard_errors: list[float]


def generate_tiles(channels: Array, margins: tuple[int, ...]) -> Iterator[Tile]:
    """Yield tiles of nearly equal size whose cores partition the array."""
    shape = channels.shape[1:]
    for region in itertools.product(*map(split_range, shape, _count_tiles(shape, margins))):
        bounds = [
            (span.start - margin, span.stop + margin)
            for span, margin in zip(region, margins, strict=True)
        ]
        values = channels[:, *(slice(max(start, 0), stop) for start, stop in bounds)].astype(float)
        coordinates = []
        for axis, ((start, stop), length) in enumerate(zip(bounds, shape, strict=True), 1):
            indices = np.arange(start, stop)
            if start < 0 or stop > length:
                indices %= 2 * length
                indices = np.minimum(indices, 2 * length - 1 - indices)
                values = values.take(indices - max(start, 0), axis)
            coordinates.append(indices)
        core = tuple(
            slice(margin, length - margin)
            for margin, length in zip(margins, values.shape[1:], strict=True)
        )
        yield Tile(region, core, values, tuple(coordinates))


def split_range(length: int, count: int) -> list[slice]:
    """Return `count` slices of nearly equal size that partition `range(length)`."""
    return [slice(length * k // count, length * (k + 1) // count) for k in range(count)]


def choose_stride(size: int, sample_count: int) -> int:
    """Return a stride that selects at most `sample_count` of `size` values.

    It is coprime to `size`, so it favours no row or column of a flattened array.
    """
    stride = max(-(-size // sample_count), 1)
    while math.gcd(stride, size) > 1:
        stride += 1
    return stride


def find_bounding_box(channels: Array) -> Region:
    """Return an index of `channels` that excludes any border in which all values are NaN."""
    full_slice = slice(None)
    if channels.dtype.kind != "f" or not np.isnan(channels.min()):
        return (full_slice,)
    is_observed = np.asarray(~np.isnan(channels).all(axis=0))
    axes = set(range(is_observed.ndim))
    region = [full_slice]
    for axis in sorted(axes):
        indices = np.flatnonzero(is_observed.any(axis=tuple(axes - {axis})))
        region.append(slice(indices[0], indices[-1] + 1) if len(indices) else full_slice)
    return tuple(region)


def impute_nearest_values(values: Floats) -> None:
    """Replace each NaN by the nearest value in its channel, or by 0 if there is none."""
    for channel in values:
        is_missing = np.isnan(channel)
        if is_missing.all():
            channel[...] = 0
        elif is_missing.any():
            from scipy.ndimage import distance_transform_edt

            indices = distance_transform_edt(
                is_missing, return_distances=False, return_indices=True
            )
            channel[is_missing] = channel[tuple(indices[:, is_missing])]


def subtract_trend(tile: Tile) -> None:
    """Subtract from each channel, in place, the slope that dominates it along each axis.

    The slope is the median of lagged differences. It dominates if it exceeds their interquartile
    range, so a piecewise constant signal stays piecewise constant.
    """
    for channel in tile.values:
        for axis, coordinates in enumerate(tile.coordinates):
            line = channel.swapaxes(axis, -1)
            if slope := _estimate_dominant_slope(channel[tile.core].swapaxes(axis, -1)):
                line -= slope * (coordinates - coordinates[0])


def extend_boundary_slopes(z: Array, tile: Tile) -> None:
    """Add a ramp to each reflected margin of `z`, in place, that continues the boundary's slope.

    `z` is one component of `tile`, with noise of standard deviation 1. Each face of an image or
    volume has one slope.
    """
    for axis, (core, coordinates) in enumerate(zip(tile.core, tile.coordinates, strict=True)):
        margin = core.start
        length = min(core.stop - margin, _WINDOW_LENGTHS[-1])
        if not margin or length < _WINDOW_LENGTHS[0]:
            continue
        for step in (1, -1):
            indices = coordinates[::step]
            if indices[margin - 1] != indices[margin]:
                continue  # This margin holds the samples of a neighbouring tile.
            view = z.swapaxes(axis, -1)[..., ::step]
            profile = view[..., margin : margin + length]
            if profile.ndim > 1:
                profile = profile.mean(axis=tuple(range(profile.ndim - 1)), dtype=float)
            slope = _estimate_boundary_slope(profile)
            if abs(slope) > (_MIN_FACE_SLOPE if z.size > view.shape[-1] else 0):
                displacement = np.arange(-margin, 0) - step * (indices[:margin] - indices[margin])
                view[..., :margin] += slope * displacement


def _count_tiles(shape: tuple[int, ...], margins: tuple[int, ...]) -> list[int]:
    """Return the number of tiles along each axis."""
    counts, sizes = [1] * len(shape), list(shape)
    while math.prod(sizes) > _MAX_TILE_SIZE:
        axes = [
            axis
            for axis, size in enumerate(sizes)
            if size > max(_MIN_SPLIT_MARGIN_RATIO * margins[axis], 1)
        ]
        if not axes:
            break
        # Splitting an axis without a margin adds no overlap, so it takes precedence.
        axis = max(axes, key=lambda axis: (not margins[axis], sizes[axis]))
        counts[axis] += 1
        sizes[axis] = -(-shape[axis] // counts[axis])
    return counts


def _estimate_dominant_slope(values: Floats) -> float:
    """Return the slope along the last axis, or 0 if none dominates. NaN is ignored."""
    lag = math.ceil(_LAG_FRACTION * values.shape[-1])
    earlier, later = values[..., :-lag], values[..., lag:]
    stride = choose_stride(earlier.size, _DIFFERENCE_COUNT)
    differences = later.flat[::stride] - earlier.flat[::stride]
    differences.sort()
    count = int(differences.searchsorted(np.inf))
    if count < _MIN_DIFFERENCE_COUNT:
        return 0.0
    median = float(differences[count // 2] + differences[(count - 1) // 2]) / 2
    quartile_range = differences[count - 1 - count // 4] - differences[count // 4]
    return median / lag if abs(median) > quartile_range else 0.0


def _estimate_boundary_slope(profile: Array) -> float:
    """Return the slope at the start of `profile` from the most precise polynomial that fits."""
    estimators = _build_slope_estimators(len(profile))
    terms = (profile @ estimators.weights).reshape(-1, 1 + _TEST_TERM_COUNT).tolist()
    for (slope, *test_terms), error in zip(terms, estimators.standard_errors, strict=True):
        if math.hypot(*test_terms) ** 2 < _LACK_OF_FIT_LIMIT:
            return float(slope) if abs(slope) > _SLOPE_THRESHOLD * error else 0.0
    return 0.0


@lru_cache(maxsize=16)
def _build_slope_estimators(length: int) -> _SlopeEstimators:
    fits = []
    for window in (window for window in _WINDOW_LENGTHS if window <= length):
        for degree in (1, 2):
            # The axis of reflection is half a sample before the first.
            positions = (np.arange(window) + 0.5) / window
            powers = np.vander(positions, degree + 1 + _TEST_TERM_COUNT, increasing=True)
            weights = np.zeros((length, 1 + _TEST_TERM_COUNT))
            weights[:window, 0] = np.linalg.pinv(powers[:, : degree + 1])[1] / window
            weights[:window, 1:] = np.linalg.qr(powers)[0][:, degree + 1 :]
            fits.append((float(np.linalg.norm(weights[:, 0])), weights))
    fits.sort(key=lambda fit: fit[0])
    return _SlopeEstimators(np.hstack([fit[1] for fit in fits]), [fit[0] for fit in fits])
