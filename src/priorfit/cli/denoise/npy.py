"""NumPy's NPY format."""

from io import BytesIO

import numpy as np

from priorfit.cli.denoise.document import Document, FileType, NamedArray
from priorfit.cli.denoise.request import DenoiseRequest
from priorfit.denoise.inputs import Array, ChannelAxis, find_channel_axis, validate_array
from priorfit.errors import InputError


def read_document(content: bytes, request: DenoiseRequest) -> Document:
    """Decode an NPY file, without unpickling."""
    try:
        values = np.load(BytesIO(content), allow_pickle=False)
    # A corrupt header can raise almost any exception from Python's parser.
    except Exception as error:
        raise InputError(f"the input is not an NPY array of numbers: {error}") from None
    values = validate_array(values)
    channel_axis: ChannelAxis = 2 if values.shape[2:] == (1,) else "auto"
    if request.channel_axis is not None:
        channel_axis = None if request.channel_axis == "none" else int(request.channel_axis)
    array = NamedArray("array", values, find_channel_axis(values.shape, channel_axis))
    return Document(
        FileType.NPY, [array], lambda new_values: encode_array(new_values[0], array, request)
    )


def encode_array(values: Array, template: NamedArray, request: DenoiseRequest) -> bytes:
    """Encode an array of any shape."""
    buffer = BytesIO()
    np.save(buffer, values, allow_pickle=False)
    return buffer.getvalue()
