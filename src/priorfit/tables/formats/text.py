"""Delimited text: CSV, TSV and space-separated files.

Reading decodes the bytes into blocks of complete lines, detects the layout from the first lines,
and tokenises each block into a batch. Writing reuses the input's separator and decimal mark.
"""

import codecs
import csv
import io
import itertools
import os
import re
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO

import polars as pl

from priorfit.errors import InputError
from priorfit.tables import limits
from priorfit.tables.formats.compression import read_decompressed_blocks
from priorfit.tables.formats.text_footer import (
    count_trailing_notes,
    find_footer_start,
    split_trailing_notes,
)
from priorfit.tables.formats.text_tokeniser import TokenisedBlock, collapse_spaces
from priorfit.tables.header import (
    SAMPLE_ROW_COUNT,
    YEAR_PATTERN,
    HeaderMatch,
    detect_header,
    find_column_indices,
)
from priorfit.tables.number_format import (
    detect_number_format,
    find_valid_decimal_marks,
    is_numeric_text,
)
from priorfit.tables.options import SEPARATORS, ReadOptions, WriteOptions
from priorfit.tables.table import (
    Format,
    Layout,
    Table,
    should_drop_empty_rows,
    validate_scalar_columns,
)

# Leading bytes from which the layout is detected, extended to the end of a line.
_SAMPLE_BYTES = 1 << 20
# Rows that are encoded at a time, which bounds the size of the output buffer.
_WRITE_BLOCK_ROWS = 1 << 18
# Bytes before an undecodable byte that the error quotes, so that the user can search for them.
_ERROR_CONTEXT_BYTES = 30

_BYTE_ORDER_MARK = "\ufeff"
_EXCEL_SEPARATOR_LINE = re.compile(r'"?sep=([\t;,|])"?\s*', re.IGNORECASE)
# Comment lines. A single # may also start a header or a label, unless a space follows it.
_PREAMBLE = re.compile(rb"(?:\xef\xbb\xbf)?(?:(?:##(?![\t,;|])|#(?=[ \r\n]))[^\r\n]*+[\r\n]++)*+")
# Google Analytics labels the first row of an export in a cell beyond the last column.
_TRAILING_TOTAL_LABEL = re.compile(rb",([^\r\n]*),(Grand total)(?=[\r\n])")
_FORMATS_BY_SEPARATOR = {"\t": Format.TSV, " ": Format.SPACE_SEPARATED}


def read_batches(
    stream: BinaryIO, extension_format: Format | None, options: ReadOptions, batch_bytes: int
) -> Iterator[Table]:
    """Yield at least one batch, each from about `batch_bytes` of text, all with one layout."""
    file_bytes = max(stream.seek(0, os.SEEK_END), 1)
    blocks = _read_line_blocks(stream, options.encoding, batch_bytes)
    sample_blocks: list[bytes] = []
    sample_bytes = 0
    while sample_bytes < _SAMPLE_BYTES and (block := next(blocks, b"")):
        sample_blocks.append(block)
        is_preamble = not sample_bytes and sum(map(len, sample_blocks)) < limits.MAX_ROW_BYTES
        sample_bytes += len(block) - (_measure_preamble(block) if is_preamble else 0)
    header, layout, body_offset = _detect_layout(b"".join(sample_blocks), extension_format, options)
    while len(sample_blocks) > 1 and body_offset >= len(sample_blocks[0]):
        body_offset -= len(sample_blocks.pop(0))
    sample_blocks[0] = sample_blocks[0][body_offset:]
    match = _TRAILING_TOTAL_LABEL.match(sample_blocks[0])
    if match and match[0].count(b",") == len(header):
        sample_blocks[0] = match.expand(rb"\2,\1") + sample_blocks[0][match.end() :]

    row_offset, incomplete_row = 0, b""
    blocks = itertools.chain(sample_blocks, blocks)
    # In a single column, a note cannot be distinguished from an invalid cell.
    parts = (
        split_trailing_notes(blocks, layout.separator)
        if len(header) > 1
        else zip(blocks, itertools.repeat(b""))
    )
    for block, notes in parts:
        tokens, footer_lines = _tokenise_rows(incomplete_row + block, notes, layout)
        cells = tokens.parse_cells(len(header), row_offset)
        yield Table(
            header,
            cells,
            layout,
            row_offset,
            is_unquoted=tokens.is_unquoted,
            fraction_read=stream.tell() / file_bytes,
            footer_lines=footer_lines,
        )
        row_offset, incomplete_row = row_offset + cells.height, tokens.incomplete_row
        if len(incomplete_row) > limits.MAX_ROW_BYTES:
            break
    if incomplete_row:
        raise TokenisedBlock(incomplete_row, layout.separator).build_quoting_error(row_offset)


def validate_batch(batch: Table, format: Format, preceding_row_count: int) -> None:
    """Raise InputError if a column of `batch` cannot be written as text."""
    validate_scalar_columns(batch, format)


def write_batches(
    batches: Iterator[Table], stream: BinaryIO, format: Format, options: WriteOptions
) -> Generator[int, None, None]:
    """Write UTF-8 text to `stream`, and yield the row count of each block."""
    first_batch = next(batches)
    if options.include_header and first_batch.layout.has_byte_order_mark:
        stream.write(codecs.BOM_UTF8)
    if options.include_title_lines:
        stream.write("".join(f"{line}\n" for line in first_batch.layout.title_lines).encode())
    if options.include_header:
        stream.write(_encode_header(first_batch, format))
        yield 0
    for batch in itertools.chain([first_batch], batches):
        for cells in batch.cells.iter_slices(_WRITE_BLOCK_ROWS):
            stream.write(_encode_rows(batch, cells, format))
            yield cells.height
        if options.include_title_lines:
            stream.write("".join(f"{line}\n" for line in batch.footer_lines).encode())


def _measure_preamble(content: bytes) -> int:
    """Return the number of bytes in the comment lines at the start of `content`."""
    match = _PREAMBLE.match(content)
    return match.end() if match else 0


def _tokenise_rows(
    body: bytes, notes: bytes, layout: Layout
) -> tuple[TokenisedBlock, tuple[str, ...]]:
    """Return the rows of `body` and of the trailing `notes`, and the lines of any footer."""

    def tokenise_block(block: bytes) -> TokenisedBlock:
        block = collapse_spaces(block) if layout.is_aligned else block
        return TokenisedBlock(block, layout.separator)

    lines = [line.decode() for line in notes.splitlines(keepends=True)]
    start = find_footer_start(lines, layout.separator, layout.is_double_spaced)
    tokens = tokenise_block(body + "".join(lines[:start]).encode())
    if tokens.incomplete_row and lines[start:]:
        # The lines belong to a quoted cell.
        return tokenise_block(body + notes), ()
    return tokens, tuple(line.rstrip("\r\n") for line in lines[start:])


def _read_line_blocks(stream: BinaryIO, encoding: str, block_bytes: int) -> Iterator[bytes]:
    """Yield complete lines as UTF-8, about `block_bytes` at a time."""
    partial_line = b""
    for block in _transcode_to_utf8(read_decompressed_blocks(stream, block_bytes), encoding):
        block = partial_line + block
        # A carriage return in the last byte may be the first half of a CRLF.
        end = block.rfind(b"\n") + 1
        end = max(end, block.rfind(b"\r", end, -1) + 1)
        partial_line = block[end:]
        if len(partial_line) > limits.MAX_ROW_BYTES:
            raise InputError(
                f"the input has a line of over {limits.MAX_ROW_BYTES // limits.MIB} MiB, the limit"
            )
        if end:
            yield block[:end]
    if partial_line:
        yield partial_line + b"\n"


def _transcode_to_utf8(blocks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    try:
        yield from map(str.encode, codecs.iterdecode(blocks, encoding))
    except UnicodeError as error:
        detail = str(error)
        if isinstance(error, UnicodeDecodeError):
            context = error.object[max(error.start - _ERROR_CONTEXT_BYTES, 0) : error.start]
            context = context.rpartition(b"\n")[2]
            detail = f"it has the byte {error.object[error.start]:#04x}"
            detail += f" after {context.decode(encoding, 'ignore')!r}" if context else ""
        raise InputError(
            f"the input is not {encoding} text ({detail}): name its encoding with --encoding, "
            "such as cp1252 or utf-16 for a file from Excel"
        ) from None


@dataclass(frozen=True)
class _ParsedSample:
    """The first non-blank rows of a file, split at one candidate separator."""

    separator: str
    rows: list[list[str]]
    #: The half-open range of line indices that each row occupies.
    line_ranges: list[tuple[int, int]]
    header: HeaderMatch
    is_aligned: bool

    @property
    def names(self) -> list[str]:
        return self.rows[self.header.row_index]

    @property
    def data_rows(self) -> list[list[str]]:
        column_count = self.column_count
        return [row for row in self.rows[self.header.row_index + 1 :] if len(row) == column_count]

    @property
    def is_double_spaced(self) -> bool:
        """Whether a blank line precedes most data rows."""
        ranges = self.line_ranges[self.header.row_index :]
        gap_count = sum(above[1] < below[0] for above, below in itertools.pairwise(ranges))
        return 2 * gap_count > len(ranges)

    @property
    def column_count(self) -> int:
        """The length of the header, plus one if the data rows have one more cell."""
        body = self.rows[self.header.row_index + 1 :]
        is_header_short = body and len(body[0]) == self.header.body_width == len(self.names) + 1
        return len(self.names) + bool(is_header_short)


def _detect_layout(
    content: bytes, extension_format: Format | None, options: ReadOptions
) -> tuple[tuple[str | None, ...], Layout, int]:
    """Return the header, the layout and the byte offset of the first data row.

    `content` is the start of the file in UTF-8, and ends at a line end.
    """
    preamble_bytes = _measure_preamble(content)
    comments = content[:preamble_bytes].removeprefix(codecs.BOM_UTF8).rstrip().splitlines()
    # NumPy writes the header as a comment, so the last one is a candidate unless it has two marks.
    comment_count = len(comments) - bool(comments and not comments[-1].startswith(b"##"))
    lines = _split_sample_lines(
        content[: content.find(b"\n", preamble_bytes + _SAMPLE_BYTES) + 1 or None],
        (options.skip or comment_count) + SAMPLE_ROW_COUNT,
    )
    has_byte_order_mark = bool(lines) and lines[0].startswith(_BYTE_ORDER_MARK)
    if has_byte_order_mark:
        lines[0] = lines[0].removeprefix(_BYTE_ORDER_MARK)
    sample = _select_separator(lines, comment_count, extension_format, options)
    numeric_names = [name for name in sample.names if find_valid_decimal_marks(name)]
    if comment_count and not all(re.fullmatch(YEAR_PATTERN, name) for name in numeric_names):
        # These names look like data, so the header and the first rows may start with # too.
        alternative = _select_separator(lines, 0, extension_format, options)
        has_text_names = not any(map(find_valid_decimal_marks, alternative.names))
        if has_text_names and len(alternative.names) == len(sample.names):
            sample = alternative
    separator, column_count = sample.separator, sample.column_count
    if column_count > limits.MAX_COLUMNS:
        raise InputError(
            f"the input has {column_count:,} columns; the limit is {limits.MAX_COLUMNS:,}"
        )

    header_start, header_stop = sample.line_ranges[sample.header.row_index]
    header = _parse_header("".join(lines[header_start:header_stop]), sample)
    if sample.is_aligned and len(header) == column_count:
        _validate_first_name_alignment(sample, lines)
    has_row_names = len(header) < column_count and _has_row_names(sample, lines, options)
    if len(header) < column_count:
        header = (None, *header) if has_row_names else (*header, None)
    names = [name or "" for name in header]
    # With commas as separators, only a quoted cell can contain a decimal comma.
    allows_decimal_comma = separator != "," or '"' in "".join(lines[header_stop:])
    columns = list(zip(*sample.data_rows, strict=True)) if allows_decimal_comma else []
    number_format = detect_number_format(
        columns or [()] * len(names),
        find_column_indices(options.numeric_columns, names),
        options.decimal,
        separator,
    )
    layout = Layout(
        _FORMATS_BY_SEPARATOR.get(separator, Format.CSV),
        separator,
        number_format,
        title_lines=tuple(line.rstrip("\r\n") for line in lines[:header_start]),
        is_aligned=sample.is_aligned,
        is_double_spaced=sample.is_double_spaced,
        has_row_names=has_row_names,
        drops_empty_rows=should_drop_empty_rows(names, options),
        has_byte_order_mark=has_byte_order_mark,
    )
    preamble = _BYTE_ORDER_MARK * has_byte_order_mark + "".join(lines[:header_stop])
    return header, layout, len(preamble.encode())


def _split_sample_lines(content: bytes, max_line_count: int) -> list[str]:
    with io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="") as lines:
        return list(itertools.islice(lines, min(max_line_count, len(content))))


def _select_separator(
    lines: list[str], comment_count: int, extension_format: Format | None, options: ReadOptions
) -> _ParsedSample:
    """Parse `lines` with each candidate separator, and return the most consistent result."""
    declaration = _EXCEL_SEPARATOR_LINE.fullmatch(lines[0]) if lines else None
    skip = options.skip if options.skip is not None else comment_count + bool(declaration)
    default = "\t" if extension_format is Format.TSV else ";" if options.decimal == "," else ","
    text = "".join(lines[skip:])
    if not text.strip():
        raise InputError(f"the input is empty{f' after line {skip}' if skip else ''}")
    candidates = [
        separator for separator in SEPARATORS.values() if separator in text or separator == default
    ]
    if options.decimal == "," and all(map(is_numeric_text, lines[skip:])):
        # A single column of numbers, whose decimal commas would be mistaken for separators.
        candidates = [default]
    if explicit_separator := options.separator or (declaration and declaration[1]):
        candidates = [explicit_separator]

    def score_sample(sample: _ParsedSample) -> tuple[int, ...]:
        header_width, body_width = len(sample.names), sample.header.body_width
        is_not_space = sample.separator != " "
        if header_width == body_width > 1 and is_not_space:
            # Exact fits tie, so the order of SEPARATORS decides: 1,5;2,5 is two numbers.
            return sample.header.match_count, True
        return (
            sample.header.match_count,
            False,
            body_width >= header_width > 1 and body_width - header_width <= 1,
            header_width > 1 and is_not_space,
            sample.separator == default != ",",
            body_width == header_width + 1 and (is_not_space or '" ' in text),
            sample.separator == default,
        )

    samples = [
        sample
        for separator in candidates
        if (sample := _parse_best_sample(lines, skip, separator, options))
    ]
    if not samples:
        raise InputError("the input has no header: its first lines are empty cells or too long")
    return max(samples, key=score_sample)


def _parse_best_sample(
    lines: list[str], skip: int, separator: str, options: ReadOptions
) -> _ParsedSample | None:
    """Parse the lines above any footer. Consecutive spaces are either padding or empty cells."""
    row_stop = len(lines) - count_trailing_notes(reversed(lines[skip:]), separator)
    if row_stop > skip:
        lines = lines[: row_stop + find_footer_start(lines[row_stop:], separator)]
    samples = [_parse_sample(lines, skip, separator, options, is_aligned=False)]
    if separator == " " and any(re.search(r"^ |  | \r?$", line) for line in lines[skip:]):
        lines = lines[:skip] + [collapse_spaces(line.encode()).decode() for line in lines[skip:]]
        samples.append(_parse_sample(lines, skip, separator, options, is_aligned=True))
    return max(
        filter(None, samples),
        key=lambda sample: (
            sample.header.match_count,
            len(sample.data_rows),
            # Only pandas' index column may be unnamed.
            all(sample.names[1:]) and len(sample.names) == sample.column_count,
            sample.is_aligned,
        ),
        default=None,
    )


def _parse_sample(
    lines: list[str], skip: int, separator: str, options: ReadOptions, *, is_aligned: bool
) -> _ParsedSample | None:
    reader = csv.reader(lines[skip:], delimiter=separator, skipinitialspace=separator != " ")
    rows, line_ranges, line_index = [], [], skip
    # The csv module rejects a cell of over 128 KiB. The preceding rows are a sufficient sample.
    with suppress(csv.Error):
        for row in reader:
            if any(map(str.strip, row)) or (options.keep_empty_rows and len(row) > 1):
                rows.append(row)
                line_ranges.append((line_index, skip + reader.line_num))
            line_index = skip + reader.line_num
    if not rows:
        return None
    header = detect_header(rows, options.numeric_columns, is_first_row=options.skip is not None)
    names = rows[header.row_index]
    if separator == " " and names[0] == "#" and len(names) == header.body_width + 1:
        # This is NumPy's comment mark and not a name.
        del names[0]
    return _ParsedSample(separator, rows, line_ranges, header, is_aligned)


def _parse_header(text: str, sample: _ParsedSample) -> tuple[str | None, ...]:
    if sample.is_aligned:
        text = collapse_spaces(text.encode()).decode()
    if sample.separator == " " and sample.names[0] != "#":
        text = text.removeprefix("# ")
    if '"' not in text:
        return tuple(name or None for name in text.rstrip("\r\n").split(sample.separator))
    tokens = TokenisedBlock(text.encode(), sample.separator)
    if tokens.incomplete_row:
        raise tokens.build_quoting_error(None)
    return tokens.parse_cells(len(sample.names), None).row(0)


def _validate_first_name_alignment(sample: _ParsedSample, lines: list[str]) -> None:
    """Raise if the first name is above the second column, as in R's "Estimate Std. Error"."""
    header, *rows = (
        [match.span() for match in re.finditer(r"\S+", lines[start])]
        for start, _ in sample.line_ranges[sample.header.row_index :]
    )
    start, stop = header[0]
    if rows and all(row[1:] and row[0][1] <= start and row[1][0] < stop for row in rows):
        raise InputError(
            "the first column has no name, so another name must contain a space: "
            "put quotation marks around that name"
        )


def _has_row_names(sample: _ParsedSample, lines: list[str], options: ReadOptions) -> bool:
    """Test whether a short header lacks its first cell.

    Raise InputError if the evidence is inconclusive, since a wrong guess would shift every name.
    """
    if options.row_names is not None:
        return options.row_names
    first_cells = [row[0].strip() for row in sample.data_rows]
    is_quoted = lines[sample.line_ranges[sample.header.row_index + 1][0]].startswith('"')
    is_sequence = all(cell == str(number) for number, cell in enumerate(first_cells, 1))
    # With commas as separators, integers may be the integer parts of decimal numbers.
    is_row_number = (
        is_sequence and len(first_cells) > 2
        if sample.separator == ","
        # A last column with empty cells is more likely the unnamed one.
        else all(map(str.isdecimal, first_cells)) and all(row[-1] for row in sample.data_rows)
    )
    is_label = is_quoted or is_row_number or not any(map(find_valid_decimal_marks, first_cells))
    is_unique = len(set(first_cells)) == len(first_cells)
    if is_label and is_unique and any(row[-1].strip() for row in sample.data_rows):
        return True
    decimal_hint = ", or --decimal comma if a comma is part of a number" * (len(sample.names) == 1)
    raise InputError(
        f"the rows have {sample.column_count} cells where the header has "
        f"{sample.column_count - 1}: give --row-names if the first column is the unnamed one, "
        f"or --no-row-names if the last is{decimal_hint}"
    )


def _encode_header(batch: Table, format: Format) -> bytes:
    layout = batch.layout
    names = batch.header[1:] if layout.has_row_names and format is batch.format else batch.header
    cells = pl.DataFrame(
        [pl.Series(str(index), [name], pl.String) for index, name in enumerate(names)]
    )
    # A name may need quoting even if no data cell does.
    needs_quoting = re.compile(rf'\A\Z|\A *"|[\r\n{layout.separator}]')
    if any(needs_quoting.search(name) for name in names if name is not None):
        batch = replace(batch, is_unquoted=False)
    return _encode_rows(batch, cells, format)


def _encode_rows(batch: Table, cells: pl.DataFrame, format: Format) -> bytes:
    """Encode `cells` with the decimal mark and the quoting of `batch`."""
    decimal_mark = batch.layout.number_format.decimal_mark
    if decimal_mark == ",":
        fractional = pl.selectors.float() | pl.selectors.decimal()
        cells = cells.with_columns(fractional.cast(pl.String).str.replace(".", ",", literal=True))
    separator = _select_output_separator(batch.layout, format)
    # Appended numbers need quoting if the comma is both the separator and the decimal mark.
    is_unquoted = batch.is_unquoted and separator == batch.layout.separator != decimal_mark
    buffer = io.BytesIO()
    cells.write_csv(
        buffer,
        include_header=False,
        separator=separator,
        quote_style="never" if is_unquoted else "necessary",
    )
    return buffer.getvalue()


def _select_output_separator(layout: Layout, format: Format) -> str:
    if format is layout.format:
        return layout.separator
    if format is Format.TSV:
        return "\t"
    return ";" if layout.number_format.decimal_mark == "," else ","
