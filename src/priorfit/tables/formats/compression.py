"""Compression of text files."""

import bz2
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, BinaryIO, cast

from priorfit.errors import InputError
from priorfit.tables import limits

GZIP_EXTENSION = ".gz"
#: The extensions of the compression formats that can be read but not written.
READ_ONLY_EXTENSIONS = (".xz", ".bz2")
# The signature and the reader of each format. "BZh9" alone could start a column name.
_DECOMPRESSORS: dict[str, tuple[bytes, Callable[[BinaryIO], Any]]] = {
    "gzip": (b"\x1f\x8b", gzip.open),
    "xz": (b"\xfd7zXZ\0", lzma.open),
    "bzip2": (b"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
}
# The length of the longest signature.
_SIGNATURE_BYTES = 10
# The fastest level. Slower levels barely compress digits any further.
_GZIP_LEVEL = 1


def is_gzip(file_name: str) -> bool:
    """Test whether `file_name` has the gzip extension."""
    return file_name.lower().endswith(GZIP_EXTENSION)


def read_decompressed_blocks(stream: BinaryIO, block_bytes: int) -> Iterator[bytes]:
    """Yield the content of a seekable `stream`, decompressed if it is gzip, xz or bzip2."""
    stream.seek(0)
    leading_bytes = stream.read(_SIGNATURE_BYTES)
    stream.seek(0)
    names = (name for name, entry in _DECOMPRESSORS.items() if re.match(entry[0], leading_bytes))
    if (name := next(names, None)) is None:
        yield from iter(lambda: stream.read(block_bytes), b"")
        return
    try:
        with _DECOMPRESSORS[name][1](stream) as decompressed:
            while block := decompressed.read(block_bytes):
                if limits.is_decompression_bomb(stream.tell(), decompressed.tell()):
                    raise InputError(
                        f"the input decompresses to over {limits.MAX_COMPRESSION_RATIO} times its "
                        "size, the limit: if it is a valid table, decompress it first"
                    )
                yield block
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"the input is damaged {name}: {error}") from None


def open_compressor(stream: BinaryIO, file_name: str) -> AbstractContextManager[BinaryIO]:
    """Wrap `stream` in the compressor that the extension of `file_name` requests, if any."""
    if not is_gzip(file_name):
        return nullcontext(stream)
    # An empty name and a zero timestamp make the output deterministic.
    return cast(BinaryIO, gzip.GzipFile("", "wb", _GZIP_LEVEL, stream, mtime=0))
