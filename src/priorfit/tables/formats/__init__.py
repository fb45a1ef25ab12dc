"""The registry of file formats.

To add a format, write a module in this package, add a member to `Format`, and add its
`FormatHandler` to `FORMAT_HANDLERS`. Compression of text belongs in `compression.py`.
"""

import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import PurePath
from typing import BinaryIO

from priorfit.errors import InputError
from priorfit.tables.formats import compression, excel, parquet, statistical, text, typed
from priorfit.tables.options import ReadOptions, WriteOptions
from priorfit.tables.table import CorruptFileError, Format, Table

_OUTPUT_ADVICE = "end the name in .csv, .tsv, .csv.gz, .tsv.gz, .parquet or .xlsx"


def _reject_batch(batch: Table, format: Format, preceding_row_count: int) -> None:
    raise InputError(f"{format.value} can be read but not written: {_OUTPUT_ADVICE}")


@dataclass(frozen=True)
class FormatHandler:
    """The file extensions of a format, and the functions that recognise, read and write it."""

    extensions: tuple[str, ...]
    #: ``(stream, extension_format, options, batch_bytes)``: yield at least one batch.
    read_batches: Callable[[BinaryIO, Format | None, ReadOptions, int], Iterator[Table]]
    #: Matches the start of a file. None for text, which has no signature.
    signature: re.Pattern[bytes] | None
    #: ``(batches, stream, format, options)``: write to `stream`, and yield a row count after
    #: each block, so that the caller can forward the bytes and report progress. None if the
    #: format is read-only.
    write_batches: (
        Callable[[Iterator[Table], BinaryIO, Format, WriteOptions], Generator[int, None, None]]
        | None
    ) = None
    #: ``(batch, format, preceding_row_count)``: raise InputError if the batch cannot be written.
    validate_batch: Callable[[Table, Format, int], None] = _reject_batch


_TEXT_HANDLER = FormatHandler((), text.read_batches, None, text.write_batches, text.validate_batch)

FORMAT_HANDLERS = {
    Format.CSV: replace(_TEXT_HANDLER, extensions=(".csv",)),
    Format.TSV: replace(_TEXT_HANDLER, extensions=(".tsv", ".tab")),
    Format.SPACE_SEPARATED: _TEXT_HANDLER,
    Format.PARQUET: FormatHandler(
        (".parquet", ".pq"),
        parquet.read_batches,
        parquet.SIGNATURE,
        parquet.write_batches,
        parquet.validate_batch,
    ),
    Format.WORKBOOK: FormatHandler(
        (".xlsx",), excel.read_batches, excel.SIGNATURE, excel.write_batches, excel.validate_batch
    ),
    Format.FEATHER: FormatHandler(
        (".feather", ".arrow", ".arrows", ".ipc"), parquet.read_feather, parquet.FEATHER_SIGNATURE
    ),
    Format.JSON_LINES: FormatHandler(
        (".jsonl", ".ndjson"), typed.read_json_lines, typed.JSON_LINES_SIGNATURE
    ),
    Format.STATA: FormatHandler(
        (".dta",), partial(statistical.read_batches, Format.STATA), statistical.STATA_SIGNATURE
    ),
    Format.SPSS: FormatHandler(
        (".sav", ".zsav"),
        partial(statistical.read_batches, Format.SPSS),
        statistical.SPSS_SIGNATURE,
    ),
    Format.SAS: FormatHandler(
        (".sas7bdat", ".xpt", ".xport"),
        partial(statistical.read_batches, Format.SAS),
        statistical.SAS_SIGNATURE,
    ),
}
FORMATS_BY_EXTENSION = {
    extension: format
    for format, handler in FORMAT_HANDLERS.items()
    for extension in handler.extensions
}

# Other programs would fail to open a CSV file that has one of these extensions.
_UNSUPPORTED_OUTPUT_EXTENSIONS = {
    *(".bz2", ".xz", ".zst", ".zip"),
    *(".xls", ".xlsm", ".xlsb", ".ods", ".json", ".por", ".rds", ".rdata", ".orc", ".avro"),
    *(
        extension
        for handler in FORMAT_HANDLERS.values()
        if handler.write_batches is None
        for extension in handler.extensions
    ),
}
_UNSUPPORTED_SIGNATURES = {
    b"FEA1\0": "Feather version 1: save it as version 2, which is Arrow IPC",
    b"**COMPRESSED**": "a SAS CPORT file: save it as .sas7bdat, or with the XPORT engine",
    b'[{"': "a JSON array: save it as JSON Lines, with one object on each line",
    b"\xd0\xcf\x11\xe0": "an .xls workbook, or one with a password: save it as .xlsx or CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: decompress it, or use gzip",
}


def detect_binary_format(leading_bytes: bytes, extension_format: Format | None) -> Format | None:
    """Identify a format by its signature, as a pipe has no extension. Return None for text."""
    for signature, description in _UNSUPPORTED_SIGNATURES.items():
        if leading_bytes.startswith(signature):
            raise InputError(f"the input is {description}")
    for format, handler in FORMAT_HANDLERS.items():
        if handler.signature and handler.signature.match(leading_bytes):
            return format
    if extension_format is Format.JSON_LINES:
        # The file may be compressed.
        return extension_format
    if extension_format is not None and extension_format.is_typed and b"\0" in leading_bytes:
        raise CorruptFileError(
            f"it lacks the signature of {extension_format.value}; if compressed, decompress it"
        )
    return None


def get_extension_format(file_name: str) -> Format | None:
    """Return the format that the extension of `file_name` denotes, or None."""
    if file_name.lower().endswith(compression.READ_ONLY_EXTENSIONS):
        file_name = PurePath(file_name).stem
    return FORMATS_BY_EXTENSION.get(_get_extension(file_name))


def get_output_format(file_name: str) -> Format | None:
    """Return the format for an output's extension, or None. Raise if it cannot be written."""
    format, extension = get_extension_format(file_name), _get_extension(file_name)
    is_compressed = compression.is_gzip(file_name)
    is_compressed_binary = is_compressed and format is not None and not format.is_text
    if extension in _UNSUPPORTED_OUTPUT_EXTENSIONS or is_compressed_binary:
        raise InputError(
            f"cannot write a {extension}{compression.GZIP_EXTENSION * is_compressed} file: "
            + _OUTPUT_ADVICE
        )
    return format


def _get_extension(file_name: str) -> str:
    return PurePath(file_name.lower().removesuffix(compression.GZIP_EXTENSION)).suffix
