"""PNG files, through libpng. Pillow would truncate 16-bit colour to 8 bits."""

import struct
from collections.abc import Iterator

import numpy as np

from priorfit.cli.denoise.document import PALETTE_NOTE, Document, FileType, NamedArray
from priorfit.cli.denoise.request import DenoiseRequest
from priorfit.denoise.inputs import Array
from priorfit.errors import InputError, format_missing_extra

try:
    import imagecodecs
except ImportError:
    raise InputError(format_missing_extra("a PNG file", "images")) from None

# Colour space, resolution, orientation and text, which remain valid when the pixels change.
_PRESERVED_CHUNK_TYPES = {
    *(b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP", b"mDCV", b"cLLI"),
    *(b"pHYs", b"sCAL", b"oFFs", b"pCAL", b"eXIf", b"tEXt", b"zTXt", b"iTXt"),
}
# Byte offsets of the ends of the signature and of the IHDR chunk, and of two IHDR fields.
_SIGNATURE_END, _HEADER_END = 8, 33
_BIT_DEPTH_OFFSET, _COLOUR_TYPE_OFFSET = 24, 25
# The IHDR colour type of an indexed image.
_PALETTE_COLOUR_TYPE = 3
# Bytes in a chunk's length, type and checksum fields.
_CHUNK_OVERHEAD_BYTES = 12


def read_document(content: bytes, request: DenoiseRequest) -> Document:
    """Decode a PNG file, keeping its metadata chunks for the output."""
    try:
        values = imagecodecs.png_decode(content)
    except (imagecodecs.PngError, ValueError) as error:
        raise InputError(f"the input is a damaged PNG file: {error}") from None
    chunks = list(_iterate_chunks(content))
    if any(chunk_type == b"acTL" for chunk_type, _ in chunks):
        raise InputError("the input is an animated PNG: save its frames as the pages of a TIFF")
    notes = []
    if content[_COLOUR_TYPE_OFFSET] == _PALETTE_COLOUR_TYPE:
        notes.append(PALETTE_NOTE)
    elif (bit_depth := content[_BIT_DEPTH_OFFSET]) < 8:
        notes.append(f"The {bit_depth}-bit values are scaled to 8 bits.")
    metadata = b"".join(
        chunk for chunk_type, chunk in chunks if chunk_type in _PRESERVED_CHUNK_TYPES
    )
    channel_count = values.shape[2] if values.ndim == 3 else 1
    alpha_channels = () if channel_count % 2 else (channel_count - 1,)
    image = NamedArray("image", values, 2 if channel_count > 1 else None, alpha_channels)

    def encode_with_values(new_values: list[Array]) -> bytes:
        encoded = encode_array(new_values[0], image, request)
        return encoded[:_HEADER_END] + metadata + encoded[_HEADER_END:]

    return Document(FileType.PNG, [image], encode_with_values, notes)


def encode_array(values: Array, template: NamedArray, request: DenoiseRequest) -> bytes:
    """Encode an image whose channel axis, if any, is the last."""
    if template.black_value is not None:
        # PNG always displays 0 as black.
        is_alpha = np.isin(np.arange(values.shape[-1]), template.alpha_channels)
        values = np.where(
            is_alpha, values, template.black_value - values.clip(0, template.black_value)
        )
    return bytes(imagecodecs.png_encode(np.ascontiguousarray(values, f"u{values.itemsize}")))


def _iterate_chunks(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the type and the bytes of each complete chunk."""
    start, chunk_type = _SIGNATURE_END, b""
    while chunk_type != b"IEND" and start + _CHUNK_OVERHEAD_BYTES <= len(content):
        length, chunk_type = struct.unpack_from(">I4s", content, start)
        stop = start + length + _CHUNK_OVERHEAD_BYTES
        if stop <= len(content):
            yield chunk_type, content[start:stop]
        start = stop
