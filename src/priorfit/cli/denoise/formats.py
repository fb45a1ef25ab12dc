"""The registry of file types, and conversion between them.

Each type has a module with `read_document` and `encode_array`, which is imported on first use.
"""

from importlib import import_module
from pathlib import PurePath
from typing import Any

import numpy as np

from priorfit.cli.denoise.document import Document, FileType
from priorfit.cli.denoise.request import DenoiseRequest
from priorfit.cli.messages import UsageError
from priorfit.cli.options import DEFAULT_READING_OPTIONS
from priorfit.cli.streams import is_same_file
from priorfit.denoise.inputs import Array
from priorfit.errors import InputError

_SIGNATURES = {
    FileType.NPY: (b"\x93NUMPY",),
    FileType.PNG: (b"\x89PNG\r\n\x1a\n",),
    FileType.TIFF: (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
}
_UNSUPPORTED_SIGNATURES = {
    "JPEG": (b"\xff\xd8\xff",),
    "GIF": (b"GIF87a", b"GIF89a"),
    "FITS": (b"SIMPLE  =",),
}
_FILE_TYPES_BY_EXTENSION = {
    # Repeated from `priorfit.tables.formats`, whose import would load Polars for images too.
    **dict.fromkeys((".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx"), FileType.TABLE),
    ".npy": FileType.NPY,
    ".png": FileType.PNG,
    ".tif": FileType.TIFF,
    ".tiff": FileType.TIFF,
}
# An output with one of these extensions has the input's type.
_GENERIC_EXTENSIONS = ("", ".txt", ".dat", ".out")
_TYPE_SPECIFIC_OPTIONS = {
    FileType.TABLE: ("column", "matrix", "header"),
    FileType.NPY: ("channel_axis",),
    FileType.TIFF: ("volume",),
}
# Bytes per value in the widest type that all formats but PNG can store.
_MAX_ITEM_BYTES = 8
# PNG stores at most RGBA, with 16 bits per channel.
_MAX_PNG_CHANNELS, _MAX_PNG_ITEM_BYTES = 4, 2


def get_output_type(path: str) -> FileType | None:
    """Return the type that the extension of `path` requests, or None for the input's type."""
    extension = PurePath(path).suffix.lower()
    if extension not in _FILE_TYPES_BY_EXTENSION and extension not in _GENERIC_EXTENSIONS:
        raise UsageError(
            f"cannot write a {extension} file: end the name in .csv, .tsv, .parquet, .xlsx, "
            ".npy, .png or .tif"
        )
    return _FILE_TYPES_BY_EXTENSION.get(extension)


def read_document(content: bytes, request: DenoiseRequest) -> Document:
    """Decode `content`, whose type is detected from its signature, as a pipe has no extension."""
    for name, signatures in _UNSUPPORTED_SIGNATURES.items():
        if content.startswith(signatures):
            raise InputError(f"the input is {name}: save it as CSV, NPY, PNG or TIFF")
    input_type = next(
        (key for key, signatures in _SIGNATURES.items() if content.startswith(signatures)),
        FileType.TABLE,
    )
    extension_type = _FILE_TYPES_BY_EXTENSION.get(PurePath(request.file).suffix.lower(), input_type)
    if input_type is FileType.TABLE and extension_type is not input_type:
        raise InputError(f"the input is named as {extension_type.value}, but lacks its signature")
    for file_type, options in _TYPE_SPECIFIC_OPTIONS.items():
        if file_type is not input_type:
            reason = f"is for {file_type.value}, but the input is {input_type.value}"
            request.reject_options(options, reason)
    if input_type is not FileType.TABLE and request.reading != DEFAULT_READING_OPTIONS:
        raise UsageError(f"the options for reading a table do not apply to {input_type.value}")
    return _import_codec(input_type).read_document(content, request)


def validate_conversion(document: Document, output_type: FileType, request: DenoiseRequest) -> None:
    """Raise UsageError unless `output_type` can store the values of `document` losslessly."""
    is_png = output_type is FileType.PNG
    if is_png:
        request.reject_options(["unrounded"], "needs a floating-point output: .tif, .npy or .csv")
    if document.dropped_metadata and is_same_file(request.file, request.output):
        raise UsageError(
            f"replacing the input would lose its {', '.join(document.dropped_metadata)}: "
            "name another file with -o"
        )
    if output_type is document.file_type:
        return
    first_array, is_stack = document.arrays[0], len(document.arrays) > 1
    values, channel_axis = first_array.values, first_array.channel_axis
    channel_count = 1 if channel_axis is None else values.shape[channel_axis]
    spatial_axis_count = values.ndim - (channel_axis is not None) + is_stack
    if len({(array.values.shape, array.values.dtype) for array in document.arrays}) > 1:
        unsupported = "pages that differ in size or type"
    elif output_type is FileType.TABLE and values.ndim + is_stack not in (1, 2):
        unsupported = "anything but a signal or one grey image"
    elif values.itemsize > _MAX_ITEM_BYTES:
        unsupported = f"values of type {values.dtype}"
    elif output_type is FileType.TIFF and spatial_axis_count < 2:
        unsupported = "a signal"
    elif is_png and (spatial_axis_count != 2 or channel_count > _MAX_PNG_CHANNELS):
        unsupported = f"anything but one image of at most {_MAX_PNG_CHANNELS} channels"
    elif is_png and document.non_png_channels:
        unsupported = document.non_png_channels
    elif is_png and (values.dtype.kind != "u" or values.itemsize > _MAX_PNG_ITEM_BYTES):
        unsupported = f"values of type {values.dtype}, only uint8 and uint16"
    else:
        # A missing extra is thus reported before the computation.
        _import_codec(output_type)
        return
    raise UsageError(f"{output_type.value} cannot hold {unsupported}: keep the input's format")


def describe_losses(document: Document, output_type: FileType) -> list[str]:
    """Return a note for each part of `document` that the output lacks."""
    if output_type is document.file_type:
        names = ", ".join(document.dropped_metadata)
        return [f"Not copied to the output: {names}."] if names else []
    if (nodata_value := document.arrays[0].nodata_value) is None:
        return []
    return [
        f"Pixels with the no-data value {nodata_value:g} are written as ordinary values, since "
        f"{output_type.value} does not keep that marker."
    ]


def encode_document(
    document: Document, new_values: list[Array], output_type: FileType, request: DenoiseRequest
) -> bytes:
    """Encode `document` with `new_values`. A conversion to another type writes only the values."""
    if output_type is document.file_type:
        return document.encode_with_values(new_values)
    template = document.arrays[0]
    if output_type in (FileType.PNG, FileType.TIFF) and template.channel_axis is not None:
        new_values = [np.moveaxis(values, template.channel_axis, -1) for values in new_values]
    # Pages are stacked along the first axis, and columns along the last.
    stack_axis = int(document.file_type is FileType.TABLE)
    values = new_values[0] if len(new_values) == 1 else np.stack(new_values, stack_axis)
    return _import_codec(output_type).encode_array(values, template, request)


def _import_codec(file_type: FileType) -> Any:
    return import_module(f"priorfit.cli.denoise.{file_type.name.lower()}")
