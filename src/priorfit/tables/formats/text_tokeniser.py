"""Tokenisation of delimited text, with validation of its row lengths and quoting.

Polars pads a short row with empty cells, drops misplaced quotation marks, and names no row in its
errors. Without this validation, a row that lacks a cell would be read into the wrong columns.
"""

import re
from codecs import BOM_UTF8

import numpy as np
import polars as pl
from numpy.typing import NDArray

from priorfit.errors import InputError
from priorfit.tables.messages import ROW_NUMBERING_NOTE, format_count, quote_value
from priorfit.tables.table import rename_columns_by_index

_QUOTE, _LINE_FEED, _CARRIAGE_RETURN, _SPACE = b'"\n\r '
# Bytes of an invalid row that are decoded for the error message, which truncates them further.
_MAX_EXCERPT_BYTES = 1000


class TokenisedBlock:
    """The complete rows of a UTF-8 block that starts at a row boundary and ends at a line end."""

    def __init__(self, block: bytes, separator: str) -> None:
        self._separator = ord(separator)
        self._delimiters = [self._separator, _LINE_FEED, _CARRIAGE_RETURN]
        self._load_content(block)
        #: No cell starts with a quotation mark, so the marks are literal, as in 5" pipe.
        self.is_unquoted = not self._has_quoted_cell()
        if self.is_unquoted:
            self._quote_offsets: NDArray[np.intp] = np.empty(0, np.intp)
        elif self._find_misplaced_quotes().size:
            self._load_content(_normalise_quoting(block, separator))
        self._replace_lone_carriage_returns()
        self._row_ends = self._find_unquoted_byte(_LINE_FEED)
        self._row_starts = np.concatenate([[0], self._row_ends + 1])
        #: The last row, if the block ends inside a quoted cell.
        self.incomplete_row = self._content[self._row_starts[-1] :]

    def parse_cells(self, column_count: int, row_offset: int | None) -> pl.DataFrame:
        """Validate the rows, and return their cells as strings. Blank lines are skipped.

        `row_offset` is the number of the file's rows before this block, or None for the header.
        """
        cell_counts = self._count_cells(column_count)
        misplaced_quotes = self._find_misplaced_quotes()
        misquoted_index = None
        if misplaced_quotes.size:
            misquoted_index = int(np.searchsorted(self._row_ends, misplaced_quotes[0]))
        blank_indices: list[int] = []
        for index in np.flatnonzero(cell_counts[:misquoted_index] != column_count).tolist():
            if self._content[self._row_starts[index] : self._row_ends[index]].strip():
                cell_count = format_count(int(cell_counts[index]), "cell")
                problem = f"has {cell_count} where the header has {column_count:,}"
                remedy = "each row must have a cell for each column"
                raise self._build_row_error(index, row_offset, len(blank_indices), problem, remedy)
            blank_indices.append(index)
        if misquoted_index is not None:
            raise self.build_quoting_error(row_offset, misquoted_index, len(blank_indices))
        return self._parse_valid_rows(column_count, blank_indices)

    def build_quoting_error(
        self, row_offset: int | None, row_index: int = 0, blank_count: int = 0
    ) -> InputError:
        """Build the error for a misquoted row that has `blank_count` blank lines before it."""
        problem = "has a stray or unclosed quotation mark"
        remedy = "put quotation marks around a whole cell, and double those inside it"
        return self._build_row_error(row_index, row_offset, blank_count, problem, remedy)

    def _count_cells(self, expected_count: int) -> NDArray[np.intp]:
        """Return the number of cells in each row."""
        offsets, stride = self._find_unquoted_byte(self._separator), expected_count - 1
        # In a valid block each row contains its slice of the offsets, which avoids the search.
        if (
            offsets.size == stride * self._row_ends.size > 0
            and (offsets[::stride] >= self._row_starts[:-1]).all()
            and (offsets[stride - 1 :: stride] < self._row_ends).all()
        ):
            return np.full(self._row_ends.size, expected_count)
        return np.diff(np.searchsorted(offsets, self._row_ends), prepend=0) + 1

    def _parse_valid_rows(self, column_count: int, blank_indices: list[int]) -> pl.DataFrame:
        end = self._row_starts[-1]
        rows: memoryview | NDArray[np.uint8] = memoryview(self._content)[:end]
        if blank_indices:
            is_kept = np.ones(self._row_ends.size, bool)
            is_kept[blank_indices] = False
            rows = self._bytes[:end][np.repeat(is_kept, np.diff(self._row_starts))]
        # A dummy first line fixes the number of columns. It also stops Polars from dropping a
        # blank first row, and from mistaking a first cell such as x^2 for zlib's signature.
        dummy_line = BOM_UTF8 + bytes([self._separator]).join([b"x"] * column_count) + b"\n"
        cells = pl.read_csv(
            b"".join([dummy_line, rows]),  # type: ignore[list-item]
            has_header=False,
            infer_schema=False,
            separator=chr(self._separator),
            quote_char=None if self.is_unquoted else '"',
        )
        return rename_columns_by_index(cells.slice(1))

    def _load_content(self, content: bytes) -> None:
        self._content = content
        self._bytes = np.frombuffer(content, np.uint8)
        self._quote_offsets = self._find_byte(_QUOTE)

    def _has_quoted_cell(self) -> bool:
        if not self._quote_offsets.size:
            return False
        preceding_bytes = self._bytes[self._quote_offsets - 1]
        if np.isin(preceding_bytes, self._delimiters).any():
            return True
        indented_quote = _build_cell_start_pattern(chr(self._separator)) + b' +"'
        return _SPACE in preceding_bytes and re.search(indented_quote, self._content) is not None

    def _find_misplaced_quotes(self) -> NDArray[np.intp]:
        """Return the offsets of the opening marks of quotations that do not span a whole cell."""
        if not self._quote_offsets.size:
            return self._quote_offsets
        # A doubled mark inside a cell counts as a closing mark followed by an opening mark.
        opening, closing = self._quote_offsets[::2], self._quote_offsets[1::2]
        valid_neighbours = [*self._delimiters, _QUOTE]
        is_misplaced = ~np.isin(self._bytes[opening - 1], valid_neighbours)
        is_misplaced[: closing.size] |= ~np.isin(self._bytes[closing + 1], valid_neighbours)
        return opening[is_misplaced]

    def _replace_lone_carriage_returns(self) -> None:
        offsets = self._find_unquoted_byte(_CARRIAGE_RETURN)
        lone_offsets = offsets[self._bytes.take(offsets + 1, mode="clip") != _LINE_FEED]
        if lone_offsets.size:
            self._bytes = self._bytes.copy()
            self._bytes[lone_offsets] = _LINE_FEED
            self._content = self._bytes.tobytes()

    def _build_row_error(
        self, row_index: int, row_offset: int | None, blank_count: int, problem: str, remedy: str
    ) -> InputError:
        excerpt = self._content[self._row_starts[row_index] :][:_MAX_EXCERPT_BYTES]
        first_line = excerpt.splitlines()[0].decode(errors="ignore")
        location = "the header"
        if row_offset is not None:
            location = f"row {row_offset + row_index - blank_count + 1} {ROW_NUMBERING_NOTE}"
        return InputError(f"{location} {problem}: {quote_value(first_line)}; {remedy}")

    def _find_byte(self, value: int) -> NDArray[np.intp]:
        if value not in self._content:
            return np.empty(0, np.intp)
        return np.flatnonzero(self._bytes == value)

    def _find_unquoted_byte(self, value: int) -> NDArray[np.intp]:
        offsets = self._find_byte(value)
        if not self._quote_offsets.size:
            return offsets
        return offsets[np.searchsorted(self._quote_offsets, offsets) % 2 == 0]


def collapse_spaces(block: bytes) -> bytes:
    r"""Reduce unquoted runs of spaces to one, and remove those at the start and end of a line.

    >>> collapse_spaces(b'  1   "a  b" \n')
    b'1 "a  b"\n'
    """
    content = np.frombuffer(block, np.uint8)
    line_ends = [_LINE_FEED, _CARRIAGE_RETURN]
    for shift, neighbours in ((1, [_SPACE, *line_ends]), (-1, line_ends)):
        is_padding = (content == _SPACE) & np.roll(np.isin(content, neighbours), shift)
        if _QUOTE in block:
            is_padding &= ~np.logical_xor.accumulate(content == _QUOTE)
        content = content[~is_padding]
    return content.tobytes()


def _build_cell_start_pattern(separator: str) -> bytes:
    return b"(?<![^%b\r\n])" % re.escape(separator.encode())


def _normalise_quoting(block: bytes, separator: str) -> bytes:
    """Remove the spaces around quoted cells, and quote cells with a literal mark, as in 5" pipe."""
    delimiters = re.escape(separator.encode()) + b"\r\n"
    spaces = b"" if separator == " " else b" *+"
    quoted_cell = rb'%b("(?:[^"]++|"")*+(?:"|\Z))(?:%b(?=[%b]))?' % (spaces, spaces, delimiters)
    unquoted_cell = b'[^"%b]++"[^%b]*+' % (delimiters, delimiters)
    cell = b"%b(?:%b|%b)" % (_build_cell_start_pattern(separator), quoted_cell, unquoted_cell)
    return re.sub(cell, lambda match: match[1] or b'"%b"' % match[0].replace(b'"', b'""'), block)
