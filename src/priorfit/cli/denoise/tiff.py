"""TIFF files, read and written page by page with each page's tags."""

import logging
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from io import BytesIO
from logging.handlers import BufferingHandler
from typing import Any, NamedTuple

import numpy as np
import tifffile
from tifffile import COMPRESSION, DATATYPE, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG

from priorfit.cli.denoise.document import PALETTE_NOTE, Document, FileType, NamedArray
from priorfit.cli.denoise.request import DenoiseRequest
from priorfit.denoise.inputs import Array
from priorfit.errors import InputError, format_missing_extra

# Tags that describe the storage of the pixels, or that `_build_write_options` passes by name.
_REWRITTEN_TAGS = {
    *("NewSubfileType", "SubfileType", "ImageWidth", "ImageLength", "ImageDepth", "BitsPerSample"),
    *("Compression", "PhotometricInterpretation", "FillOrder", "ImageDescription", "Software"),
    *("StripOffsets", "RowsPerStrip", "StripByteCounts", "SamplesPerPixel", "PlanarConfiguration"),
    *("TileWidth", "TileLength", "TileDepth", "TileOffsets", "TileByteCounts", "Predictor"),
    *("XResolution", "YResolution", "ResolutionUnit", "ColorMap", "ExtraSamples", "SampleFormat"),
    *("JPEGTables", "YCbCrCoefficients", "YCbCrSubSampling", "YCbCrPositioning", "LercParameters"),
}
# Tags that hold positions in the input file, which mean nothing in the output.
_OFFSET_TAGS = {
    *("SubIFDs", "ExifTag", "GPSTag", "InteroperabilityTag", "GlobalParametersIFD", "FreeOffsets"),
    *("FreeByteCounts", "JPEGInterchangeFormat", "JPEGInterchangeFormatLength", "CZ_LSMINFO"),
    *("UIC1tag", "UIC4tag", "OlympusSIS"),
}
# Some writers print the extreme float32 sentinel to six digits, which is this relative precision.
_NODATA_TEXT_PRECISION = 1e-5
_SUPPORTED_PHOTOMETRICS = ("MINISBLACK", "MINISWHITE", "RGB", "SEPARATED", "PALETTE")


class _Page(NamedTuple):
    image: NamedArray
    #: The arguments with which tifffile writes a page like this one.
    write_options: dict[str, Any]
    notes: list[str]
    dropped_tags: list[str]
    non_png_channels: str | None


def read_document(content: bytes, request: DenoiseRequest) -> Document:
    """Decode a TIFF file as one array per page, or with --volume as one array."""
    with _convert_tiff_errors(), tifffile.TiffFile(BytesIO(content)) as file:
        pages = [
            _read_page(page.aspage(), file.is_imagej, request.unrounded) for page in file.pages
        ]
        if not pages:
            raise InputError("the input is a TIFF file without a page")
        value_count = sum(page.image.values.size for page in pages)
        if sum(series.size for series in file.series) > value_count:
            raise InputError("the TIFF file lists fewer pages than it has images: save it as NPY")
        file_options: dict[str, Any] = {"bigtiff": file.is_bigtiff, "byteorder": file.byteorder}
        # ImageJ reads an uncompressed stack as one contiguous block.
        is_contiguous = file.is_imagej and not any(
            page.write_options["compression"] or page.write_options["tile"] for page in pages
        )
    images = [page.image for page in pages]
    if len(images) > 1:
        images = [replace(image, name=f"page {number}") for number, image in enumerate(images, 1)]

    def encode_with_values(new_values: list[Array]) -> bytes:
        buffer = BytesIO()
        page_values = new_values[0] if request.volume else new_values
        with _convert_tiff_errors(), tifffile.TiffWriter(buffer, **file_options) as writer:
            for values, page in zip(page_values, pages, strict=True):
                options = page.write_options
                if options["planarconfig"] == "separate":
                    values = np.moveaxis(values, -1, 0)
                writer.write(values, metadata=None, contiguous=is_contiguous, **options)
        return buffer.getvalue()

    arrays = [_stack_pages(images)] if request.volume else images
    notes = list(dict.fromkeys(note for page in pages for note in page.notes))
    dropped_tags = dict.fromkeys(f"{name} tag" for page in pages for name in page.dropped_tags)
    return Document(
        FileType.TIFF,
        arrays,
        encode_with_values,
        notes,
        list(dropped_tags),
        pages[0].non_png_channels,
    )


def encode_array(values: Array, template: NamedArray, request: DenoiseRequest) -> bytes:
    """Encode an image or a stack, with the channels of `template` on the last axis."""
    channel_count = values.shape[-1] if template.channel_axis is not None else 1
    is_rgb = channel_count - len(template.alpha_channels) == 3
    buffer = BytesIO()
    tifffile.imwrite(
        buffer,
        values,
        photometric="rgb" if is_rgb else "minisblack",
        planarconfig="contig" if channel_count > 1 else None,
        extrasamples=["unassalpha"] if template.alpha_channels else None,
    )
    return buffer.getvalue()


@contextmanager
def _convert_tiff_errors() -> Iterator[None]:
    """Convert tifffile's exceptions and logged errors to InputError.

    For a broken link between pages, tifffile only logs an error and omits the remaining pages.
    """
    logger, handler = logging.getLogger("tifffile"), BufferingHandler(capacity=sys.maxsize)
    handler.setLevel(logging.ERROR)
    logger.addHandler(handler)
    try:
        yield
    except (InputError, MemoryError):
        raise
    # Each codec has different exception types, and a corrupt tag can raise almost any.
    except Exception as error:
        if "imagecodecs" in str(error) and find_spec("imagecodecs") is None:
            subject = "the compression or bit depth of this TIFF file"
            raise InputError(format_missing_extra(subject, "images")) from None
        raise InputError(f"the input is a damaged or unusual TIFF file: {error}") from None
    finally:
        logger.removeHandler(handler)
    if handler.buffer:
        raise InputError(f"the input is a damaged TIFF file: {handler.buffer[0].getMessage()}")


def _read_page(page: tifffile.TiffPage, is_imagej: bool, is_unrounded: bool) -> _Page:
    photometric = PHOTOMETRIC(page.photometric).name
    if photometric == "YCBCR" and page.compression == COMPRESSION.JPEG:
        photometric = "RGB"
    if photometric not in _SUPPORTED_PHOTOMETRICS:
        raise InputError(
            f"cannot denoise a TIFF page of {photometric} values: save it as RGB or grey"
        )
    if page.bitspersample == 1:
        raise InputError("cannot denoise a 1-bit TIFF page: save it as 8-bit grey")
    notes = []
    values = page.asarray()
    options = _build_write_options(page) | {"photometric": photometric}
    # ImageJ uses a palette only to display the values, which are measurements.
    if photometric == "PALETTE" and not is_imagej and page.colormap is not None:
        palette = page.colormap.T
        # Writers scale an 8-bit palette to 16 bits by a factor of 257 or 256.
        if not (palette % 257).any() or not (palette % 256).any():
            palette = (palette >> 8).astype(np.uint8)
        values = palette[values]
        options |= {"photometric": "rgb", "colormap": None}
        notes.append(PALETTE_NOTE)
    elif page.bitspersample != (item_bits := 8 * values.itemsize):
        notes.append(
            f"The {page.bitspersample}-bit values are stored in {item_bits} bits, unscaled."
        )
    dropped_tags = [tag.name for tag in page.tags.values() if _holds_offsets(tag)]
    # tifffile writes only one description. A second is usually its own record of the shape.
    if page.description1 and page.description1 != page.shaped_description:
        dropped_tags.append("second ImageDescription")
    changes_dtype = is_unrounded and values.dtype.kind != "f"
    if changes_dtype and options["colormap"] is not None:
        options |= {"photometric": "minisblack", "colormap": None}
        dropped_tags.append("ColorMap")
    # These descriptions state the original dtype or shape. Only tifffile's own is expendable.
    if (changes_dtype or PALETTE_NOTE in notes) and (page.is_shaped or page.is_ome or is_imagej):
        options["description"] = None
        if page.description and not page.is_shaped:
            dropped_tags.append("ImageDescription")
    if options["planarconfig"] == "separate":
        values = np.moveaxis(values, 0, -1)
    extra_samples = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    alpha_channels = tuple(
        channel for channel, sample_type in extra_samples if sample_type != EXTRASAMPLE.UNSPECIFIED
    )
    has_channels = page.samplesperpixel > 1 or options["photometric"] == "rgb"
    channel_axis = values.ndim - 1 if has_channels else None
    black_value = 2**page.bitspersample - 1 if photometric == "MINISWHITE" else None
    nodata_value = _parse_nodata_value(page, values)
    image = NamedArray("image", values, channel_axis, alpha_channels, nodata_value, black_value)
    return _Page(image, options, notes, dropped_tags, _describe_non_png_channels(page))


def _parse_nodata_value(page: tifffile.TiffPage, values: Array) -> float | None:
    """Return the sentinel in the GDAL_NODATA tag, or None if no value of this dtype can equal it.

    tifffile's `page.nodata` is 0 for any text that it cannot convert to the dtype.
    """
    if (text := page.tags.valueof("GDAL_NODATA")) is None or not str(text).strip():
        return None
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        raise InputError(f"the TIFF tag GDAL_NODATA must be a number, but it is {text!r}") from None
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype)
        return value if value.is_integer() and limits.min <= value <= limits.max else None
    extreme = math.copysign(float(np.finfo(values.dtype).max), value)
    if math.isclose(value, extreme, rel_tol=_NODATA_TEXT_PRECISION) and (values == extreme).any():
        return extreme
    is_representable = math.isinf(value) or abs(value) <= abs(extreme)
    return float(values.dtype.type(value)) if is_representable else None


def _describe_non_png_channels(page: tifffile.TiffPage) -> str | None:
    if page.photometric == PHOTOMETRIC.SEPARATED:
        return "CMYK inks"
    colour_count = page.samplesperpixel - len(page.extrasamples)
    is_standard = colour_count in (1, 3) and page.extrasamples in ((), (EXTRASAMPLE.UNASSALPHA,))
    return None if is_standard else "extra channels other than one unassociated alpha channel"


def _holds_offsets(tag: tifffile.TiffTag) -> bool:
    return tag.name in _OFFSET_TAGS or tag.dtype in (DATATYPE.IFD, DATATYPE.IFD8)


def _copy_tag(tag: tifffile.TiffTag, byteorder: str) -> tuple[Any, ...]:
    """Return `tag` as an entry of tifffile's `extratags`."""
    code, dtype, count, content, is_written_once = tag.astuple()
    if dtype not in (DATATYPE.RATIONAL, DATATYPE.SRATIONAL):
        return code, dtype, count, content, is_written_once
    # If a rational is passed as bytes, tifffile writes twice its count.
    integers = np.frombuffer(content, byteorder + tag.dataformat[-1])
    return code, dtype, count, tuple(integers.tolist()), is_written_once


def _build_write_options(page: tifffile.TiffPage) -> dict[str, Any]:
    planar_config = "separate" if page.planarconfig == PLANARCONFIG.SEPARATE else "contig"
    resolution = tuple(page.tags.valueof(f"{axis}Resolution") for axis in "XY")
    has_resolution = all(ratio and all(ratio) for ratio in resolution)
    rewritten_tags = _REWRITTEN_TAGS
    if page.photometric == PHOTOMETRIC.YCBCR:
        # The page is written as RGB, to which the ranges of luma and chroma do not apply.
        rewritten_tags = rewritten_tags | {"ReferenceBlackWhite"}
    return {
        "planarconfig": planar_config if page.samplesperpixel > 1 else None,
        "extrasamples": page.extrasamples or None,
        "colormap": page.colormap,
        "compression": None if page.compression == COMPRESSION.NONE else "zlib",
        "description": page.description.encode() or None,
        "resolution": resolution if has_resolution else None,
        "resolutionunit": page.resolutionunit if has_resolution else None,
        "subfiletype": page.subfiletype or None,
        "software": page.software.encode() or False,
        "tile": (page.tilelength, page.tilewidth) if page.is_tiled else None,
        "extratags": [
            _copy_tag(tag, page.parent.byteorder)
            for tag in page.tags.values()
            if tag.name not in rewritten_tags and not _holds_offsets(tag)
        ],
    }


def _stack_pages(images: list[NamedArray]) -> NamedArray:
    layouts = {
        (image.values.shape, image.values.dtype, image.channel_axis, image.alpha_channels)
        for image in images
    }
    if len(layouts) > 1:
        raise InputError("--volume needs pages of one size and type, but these differ")
    values = np.stack([image.values for image in images])
    channel_axis = None if images[0].channel_axis is None else values.ndim - 1
    return replace(images[0], name="volume", values=values, channel_axis=channel_axis)
