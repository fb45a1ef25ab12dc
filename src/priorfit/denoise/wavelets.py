"""Wavelet denoising of signals, images and volumes, with decorrelation of their channels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from priorfit.denoise.inputs import (
    Array,
    ChannelAxis,
    find_channel_axis,
    move_channels_first,
    resolve_optional_rule,
    validate_array,
    validate_sigma,
)
from priorfit.denoise.noise import (
    ConstantBackground,
    estimate_block_noise,
    find_constant_background,
    sample_blocks,
)
from priorfit.denoise.shrinkage import (
    choose_depths,
    estimate_decimated_noise,
    estimate_noise_with_priors,
    estimate_noise_with_rule,
    get_settings,
)
from priorfit.denoise.tiles import (
    Region,
    Tile,
    extend_boundary_slopes,
    find_bounding_box,
    generate_tiles,
    impute_nearest_values,
    subtract_trend,
)
from priorfit.denoise.transform import get_transform, load_filters
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.parallel.blas import limit_blas_threads
from priorfit.validation import validate_integer

# Tiles within this many noise levels of their median are transformed in float32, whose rounding
# error is then a few thousandths of the noise level.
_MAX_FLOAT32_Z = 1e4
# Values are clipped at this many noise levels, so that their squares stay finite. The clipped
# values are used only to estimate the noise.
_MAX_Z = 1e13
# The margin of a tile is sized for a filter with at least this many taps.
_MIN_MARGIN_TAP_COUNT = 8
# Each channel of a tile is centred on the median of at most this many samples.
_MEDIAN_SAMPLE_COUNT = 64
# A channel with a smaller noise level is treated as noiseless, and returned unchanged.
_MIN_CHANNEL_SIGMA = 1e-200
# Below this fraction of the channels' noise level, a component is the rounding error of equal
# channels.
_MIN_COMPONENT_SIGMA = 1e-6
# Channels share noise if a component has less than this fraction of the noise of each. That is a
# correlation of about 0.2; below it, taking the channels as independent costs little.
_SHARED_NOISE_RATIO = 0.9


class _ChannelWhitening(NamedTuple):
    """Linear maps between channels and uncorrelated components with noise level 1.

    Noiseless directions have no component.
    """

    #: Shape (component_count, channel_count).
    forward: Floats
    #: Shape (channel_count, component_count).
    inverse: Floats


def wavelet(
    array: ArrayLike,
    sigma: ArrayLike | None = None,
    *,
    rule: Any = None,
    wavelets: str | Sequence[str] | None = None,
    levels: int | None = None,
    invariant: bool = True,
    channel_axis: ChannelAxis = "auto",
) -> Floats:
    """Estimate f from array = f + white noise, for a signal, image or volume of any shape.

    By default a wavelet coefficient, in units of the noise level, is multiplied by a power of
    E[1 - 1/v | mean square of its neighbourhood], where the local variance v has a prior fitted to
    the coefficient's sub-band.

    Parameters
    ----------
    array : array_like
        Real values of any shape. NaN and masked entries are missing.
    sigma : float or array_like of shape (channel_count,), optional
        Standard deviation of the noise. By default `noise_level` estimates it.
    rule : str, callable, family, prior or Fit, optional
        Estimator that replaces the default. It is called with each sub-band as ``pf.Normal(z, 1)``.
    wavelets : str or sequence of str, optional
        Orthogonal wavelets of PyWavelets, whose estimates are averaged. The default is "haar" and
        "sym8" for signals, and "sym4" for images and volumes.
    levels : int, optional
        Depth of the transform, limited by the length of each axis. The default leaves about 16
        approximation coefficients along an axis.
    invariant : bool, default True
        Whether to average over all shifts of the array. False uses the decimated transform.
    channel_axis : int, "auto" or None, default "auto"
        Axis of colours or channels. "auto" selects the last axis, or else the first, if it has 2
        to 4 entries and another axis has more than 4.

    Returns
    -------
    ndarray of float64
        Estimates with the shape and units of `array`. Missing entries are NaN.

    Raises
    ------
    InputError
        If `array` has an infinite value, `sigma` is negative, or a wavelet is not orthogonal.

    Examples
    --------
    >>> truth = np.repeat([0.0, 4.0, -2.0, 1.0], 250)
    >>> noisy = truth + np.random.default_rng(0).normal(size=1000)
    >>> bool(np.mean((wavelet(noisy) - truth) ** 2) < 0.05)
    True
    """
    values = validate_array(array)
    axis = find_channel_axis(values.shape, channel_axis)
    channels = move_channels_first(values, axis)
    region = find_bounding_box(channels)
    channels = channels[region]
    sigmas = None if sigma is None else validate_sigma(sigma, len(channels))
    rule = resolve_optional_rule(rule)
    levels = None if levels is None else validate_integer("levels", levels, 1)
    depths = choose_depths(channels.shape[1:], levels)
    settings = get_settings(depths)
    if wavelets is not None or rule is not None:
        settings = settings._replace(wiener_weight=0.0)
    wavelet_names = settings.wavelets if wavelets is None else _validate_wavelet_names(wavelets)
    tap_count = max(_MIN_MARGIN_TAP_COUNT, *(load_filters(name).shape[1] for name in wavelet_names))
    # Most of a wavelet's energy lies in the middle quarter of its support.
    margins = tuple(-(-tap_count * 2**depth // 8) if depth and invariant else 0 for depth in depths)

    def estimate_noise(z: Array, core: Region) -> Array:
        if not invariant:
            return estimate_decimated_noise(z, depths, settings, rule, wavelet_names)
        transform = get_transform(z.shape, depths)
        if rule is None:
            return estimate_noise_with_priors(z, core, transform, settings, wavelet_names)
        return estimate_noise_with_rule(z, core, transform, rule, wavelet_names)

    result = values.astype(float)
    with limit_blas_threads():
        background = find_constant_background(channels)
        whitening = _fit_channel_whitening(channels, sigmas, background)
        if any(depths) and len(whitening.forward):
            output = move_channels_first(result, axis)[region]
            for tile in generate_tiles(channels, margins):
                output[:, *tile.region] -= _estimate_tile_noise(tile, whitening, estimate_noise)
            if background is not None:
                np.copyto(output, channels, where=background.mask)
    return result


def _validate_wavelet_names(wavelets: str | Sequence[str]) -> tuple[str, ...]:
    names = tuple(wavelets) if isinstance(wavelets, list | tuple) else (wavelets,)
    if not names or not all(isinstance(name, str) for name in names):
        raise InputError(f"wavelets must be a name such as 'sym8', or a list, but is {wavelets!r}")
    return tuple(map(str, names))


def _estimate_tile_noise(
    tile: Tile, whitening: _ChannelWhitening, estimate_noise: Callable[[Array, Region], Array]
) -> Floats:
    """Return the noise in the core of `tile`, in the array's units. This overwrites its values."""
    subtract_trend(tile)
    impute_nearest_values(tile.values)
    flattened = tile.values.reshape(len(tile.values), -1)
    subsample = np.sort(flattened[:, :: flattened.shape[1] // _MEDIAN_SAMPLE_COUNT + 1])
    flattened -= subsample[:, subsample.shape[1] // 2, np.newaxis]
    estimates = []
    for weights in whitening.forward:
        z = np.dot(weights, flattened).reshape(tile.values.shape[1:])
        if z.min() > -_MAX_FLOAT32_Z and z.max() < _MAX_FLOAT32_Z:
            z = z.astype(np.float32)
        else:
            z.clip(-_MAX_Z, _MAX_Z, out=z)
        extend_boundary_slopes(z, tile)
        estimates.append(estimate_noise(z, tile.core)[tile.core])
    component_noise = np.array(estimates, dtype=float)
    channel_noise = np.dot(whitening.inverse, component_noise.reshape(len(estimates), -1))
    return channel_noise.reshape(-1, *component_noise.shape[1:])


def _fit_channel_whitening(
    channels: Array, sigmas: Floats | None, background: ConstantBackground | None
) -> _ChannelWhitening:
    """Find the principal components of the channels' detail, in units of their noise levels."""
    needs_blocks = len(channels) > 1 or sigmas is None
    blocks = sample_blocks(channels, background) if needs_blocks else np.empty(0)
    channel_levels = estimate_block_noise(blocks) if sigmas is None else sigmas
    is_noisy = channel_levels > _MIN_CHANNEL_SIGMA
    selection = np.eye(len(channels))[is_noisy]
    forward = selection / channel_levels[is_noisy, np.newaxis]
    inverse = selection.T * channel_levels[is_noisy]
    if len(selection) < 2:
        return _ChannelWhitening(forward, inverse)

    detail = blocks.reshape(*blocks.shape[:2], -1)
    detail = forward @ (detail - detail.mean(axis=2, keepdims=True)).reshape(len(blocks), -1)
    detail /= max(np.abs(detail).max(), 1.0)
    rotation = np.linalg.eigh(detail @ detail.T)[1]
    # The channels' noise may be correlated, as in a greyscale image stored as RGB.
    component_levels = estimate_block_noise(np.tensordot(rotation.T @ forward, blocks, 1))
    if sigmas is not None:
        measured_levels = estimate_block_noise(blocks[is_noisy]) / sigmas[is_noisy]
        component_levels = _rescale_component_levels(
            component_levels, measured_levels, blocks.shape[1]
        )
    is_retained = component_levels > _MIN_COMPONENT_SIGMA
    rotation, component_levels = rotation[:, is_retained], component_levels[is_retained]
    return _ChannelWhitening(
        (rotation / component_levels).T @ forward, inverse @ (rotation * component_levels)
    )


def _rescale_component_levels(
    component_levels: Floats, channel_levels: Floats, block_count: int
) -> Floats:
    """Return the components' noise levels, given that each channel's true level is 1.

    Both arguments are measured levels, in units of `sigma`. They determine only how the
    noise is divided among the components.
    """
    independent = np.ones(len(component_levels))
    channel_levels = channel_levels[channel_levels > 0]
    if len(channel_levels) < 2:
        return independent
    # A channel without noise accounts for one component without noise.
    smallest = np.sort(component_levels)[-len(channel_levels)]
    # Texture only raises a measured level, so the test uses the smallest ones.
    limit = _SHARED_NOISE_RATIO / (1 + block_count**-0.5) * min(channel_levels.min(), 1.0)
    if smallest >= limit:
        return independent
    return component_levels / (math.hypot(*channel_levels) / math.sqrt(len(channel_levels)))
