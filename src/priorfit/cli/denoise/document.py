"""The arrays in an input file, independent of its format."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

import numpy as np

from priorfit.denoise.inputs import Array
from priorfit.numerics.arrays import Floats

PALETTE_NOTE = "The palette is replaced by full colour, since denoising makes new colours."


class FileType(Enum):
    """A type of file. The member's name is that of its module, and the value is for messages."""

    TABLE = "a table"
    NPY = "an NPY file"
    PNG = "a PNG file"
    TIFF = "a TIFF file"


@dataclass(frozen=True)
class NamedArray:
    """An array that is denoised as a unit: a column, an image, a page or a volume."""

    name: str
    values: Array
    channel_axis: int | None = None
    #: The indices of the opacity channels. If there are any, the channel axis is the last.
    alpha_channels: tuple[int, ...] = ()
    #: The sentinel for a missing value.
    nodata_value: float | None = None
    #: The value that is displayed as black, if 0 is displayed as white.
    black_value: int | None = None

    def extract_measurements(self) -> Array:
        """Return the values without alpha channels, and with NaN in place of `nodata_value`."""
        values = self.values
        if self.alpha_channels:
            values = np.delete(values, self.alpha_channels, -1)
        if self.nodata_value is not None:
            values = np.where(values == self.nodata_value, np.nan, values)
        return values

    def restore_encoding(self, estimates: Floats, is_unrounded: bool) -> Array:
        """Give `estimates` the dtype, sentinel and alpha of `values`, overwriting `estimates`."""
        dtype = self.values.dtype
        if dtype.kind != "f" and is_unrounded:
            dtype = np.promote_types(dtype, np.float32)
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        minimum, maximum = float(limits.min), float(limits.max)
        if dtype.kind != "f" and maximum > limits.max:
            # The largest 64-bit integer rounds up to a float that overflows its type.
            maximum = np.nextafter(maximum, 0)
        estimates.clip(minimum, maximum, out=estimates)
        if self.nodata_value is not None:
            _encode_missing_values(estimates, self.nodata_value, dtype, (minimum, maximum))
        if dtype.kind != "f":
            np.rint(estimates, out=estimates)
        if not self.alpha_channels:
            return estimates.astype(dtype, copy=False)
        result = self.values.astype(dtype)
        result[..., np.delete(np.arange(result.shape[-1]), self.alpha_channels)] = estimates
        return result


def _encode_missing_values(
    estimates: Floats, nodata_value: float, dtype: np.dtype[Any], limits: tuple[float, float]
) -> None:
    """Replace NaN by `nodata_value` in place, and keep other estimates from rounding to it."""
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            below, above = np.nextafter(
                dtype.type(nodata_value), np.array([-np.inf, np.inf], dtype)
            )
        collides = estimates.astype(dtype) == nodata_value
    else:
        below, above = nodata_value - 1, nodata_value + 1
        collides = np.rint(estimates) == nodata_value
    is_below = (estimates[collides] < nodata_value) & (below >= limits[0]) | (above > limits[1])
    estimates[collides] = np.where(is_below, below, above)
    estimates[np.isnan(estimates)] = nodata_value


@dataclass(frozen=True)
class Document:
    """The arrays in a file, and a function that encodes the file with new values."""

    file_type: FileType
    arrays: list[NamedArray]
    #: Takes new values for each of `arrays`, and preserves the rest of the file's content.
    encode_with_values: Callable[[list[Array]], bytes]
    #: Notes for the user on how the file was read.
    notes: list[str] = field(default_factory=list)
    #: The metadata that `encode_with_values` cannot copy, so the output must not replace the input.
    dropped_metadata: list[str] = field(default_factory=list)
    #: A description of the channels, if a PNG viewer would interpret them differently.
    non_png_channels: str | None = None
