"""Validation of the denoisers' arguments. Input arrays are never modified."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats

Array = NDArray[Any]
ChannelAxis = int | Literal["auto"] | None
Rule = Callable[[Any], Floats]

# The largest absolute input value. Its fourth power is still finite in float64.
MAX_MAGNITUDE = 1e75
# The longest axis that channel_axis="auto" treats as channels: RGB plus alpha.
_MAX_AUTO_CHANNEL_COUNT = 4


def validate_array(values: ArrayLike, name: str = "array") -> Array:
    """Convert `values` to a non-empty real array whose entries are finite or NaN."""
    if isinstance(values, np.ma.MaskedArray):
        values = np.where(np.ma.getmaskarray(values), np.nan, values.data)
    try:
        array = np.asarray(values)
        if array.dtype.kind in "Ob":
            array = array.astype(float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a rectangular array of numbers") from None
    if array.dtype.kind not in "iuf":
        raise InputError(f"{name} must hold real numbers, but its type is {array.dtype}")
    if not array.size:
        raise InputError(f"{name} is empty: its shape is {array.shape}")
    if array.dtype.kind == "f":
        minimum, maximum = float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None))
        if minimum < -MAX_MAGNITUDE or maximum > MAX_MAGNITUDE:
            index = np.unravel_index(
                np.argmax(np.abs(array) > np.float64(MAX_MAGNITUDE)), array.shape
            )
            entry = f"{name}[{', '.join(map(str, index))}]" if index else "it"
            raise InputError(
                f"{name} must be finite and at most {MAX_MAGNITUDE:g} in magnitude, but {entry} is "
                f"{array[index]}; use NaN for a missing value"
            )
    return array


def find_channel_axis(shape: tuple[int, ...], channel_axis: ChannelAxis) -> int | None:
    """Resolve `channel_axis` to a non-negative axis, or to None if there are no channels."""
    if channel_axis is None:
        return None
    if isinstance(channel_axis, str) and channel_axis == "auto":
        axes = [len(shape) - 1, 0] if max(shape, default=0) > _MAX_AUTO_CHANNEL_COUNT else []
        return next((axis for axis in axes if 1 < shape[axis] <= _MAX_AUTO_CHANNEL_COUNT), None)
    if not _is_integer(channel_axis) or not -len(shape) <= channel_axis < len(shape):
        raise InputError(
            f"channel_axis must be 'auto', None or an axis of an array of shape {shape}, "
            f"but it is {channel_axis!r}"
        )
    return int(channel_axis) % len(shape)


def move_channels_first(array: Array, axis: int | None) -> Array:
    """Return a view with the channel axis first, followed by at least one spatial axis."""
    view = array[np.newaxis] if axis is None else np.moveaxis(array, axis, 0)
    return view if view.ndim > 1 else view[:, np.newaxis]


def validate_sigma(sigma: ArrayLike, channel_count: int) -> Floats:
    """Return the non-negative noise levels in `sigma`, broadcast to shape (channel_count,)."""
    sigmas = validate_array(sigma, "sigma").astype(float)
    if sigmas.shape not in ((), (1,), (channel_count,)):
        alternative = f", or one for each of the {channel_count} channels" * (channel_count > 1)
        raise InputError(f"sigma must be one number{alternative}, but its shape is {sigmas.shape}")
    if not (sigmas >= 0).all():
        raise InputError(f"sigma must be 0 or more, but it is {sigmas.tolist()}")
    return sigmas * np.ones(channel_count)


def resolve_optional_rule(rule: Any) -> Rule | None:
    """Return `pf.rules.resolve(rule)`, or None if `rule` is None."""
    if rule is None:
        return None
    # Imported lazily: the default method needs no rule, and starts faster without the package.
    from priorfit.rules import resolve

    return resolve(rule)


def apply_rule(rule: Rule, x: Array, se: float, weights: Array | None = None) -> Floats:
    """Apply `rule` to `Normal(x, se, weights)`, and validate its estimates."""
    from priorfit.data import Normal
    from priorfit.rules.base import compute_rule_estimates

    return compute_rule_estimates(rule, Normal(x, se, weights=weights))


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)
