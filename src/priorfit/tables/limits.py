"""Size limits that bound the memory used for untrusted files. docs/files.md lists them."""

#: Bytes in a mebibyte.
MIB = 1 << 20

#: Bytes of text per batch. It sets the memory used by streaming, and rejects no file.
BATCH_BYTES = 4 * MIB

#: Bytes in one row of text. Without it, an unclosed quotation mark would buffer the whole file.
MAX_ROW_BYTES = 16 * MIB
#: Columns in a text file. Each column has a fixed cost in every batch.
MAX_COLUMNS = 100_000
#: Distinct labels in a column of groups or categories, all of which stay in memory.
MAX_LABELS = 1_000_000

#: Decompressed size divided by compressed size. Typical tables reach 3 to 20, sparse counts 100,
#: and a single repeated byte 1,000.
MAX_COMPRESSION_RATIO = 250
#: Decompressed bytes up to which any compression ratio is accepted.
COMPRESSION_CHECK_THRESHOLD_BYTES = 64 * MIB

#: Decompressed bytes in a workbook, and cells in a sheet. A sheet is read into memory at once.
MAX_WORKBOOK_BYTES = 2048 * MIB
MAX_SHEET_CELLS = 30_000_000
#: Excel's limits on the rows and columns of a sheet, and on the characters in a cell.
MAX_SHEET_ROWS = 1_048_576
MAX_SHEET_COLUMNS = 16_384
MAX_SHEET_CELL_LENGTH = 32_767


def is_decompression_bomb(compressed_bytes: int, decompressed_bytes: int) -> bool:
    """Test whether the sizes exceed both the size threshold and `MAX_COMPRESSION_RATIO`."""
    return decompressed_bytes > max(
        COMPRESSION_CHECK_THRESHOLD_BYTES, MAX_COMPRESSION_RATIO * compressed_bytes
    )
