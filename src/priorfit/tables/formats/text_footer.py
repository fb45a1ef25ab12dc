"""Detection of the footnotes that follow the rows of a text file.

A truncated row must remain an error. So no line of a footer may resemble a row, and its first line
must be marked as a note or follow a blank line.
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence

from priorfit.tables.notation import is_missing_text, is_suppression_code
from priorfit.tables.number_format import find_valid_decimal_marks

# Bytes at the end of a block that are searched for a footer. CDC WONDER writes about 5 KiB.
_MAX_FOOTER_BYTES = 1 << 16
# Words in a sentence that has no final punctuation. A row's label usually has fewer.
_MIN_SENTENCE_WORDS = 4

_RULE = re.compile(r"[-=_`\N{EM DASH}]{3,}|\*{4,}")
_HEADING = re.compile(
    r"(?:(?:data )?sources?|(?:foot)?notes?|n\.?b|quellen?|fuente|fonte|anmerkung(?:en)?|caveats?"
    r"|abbreviations?|legend|citation|signif\. codes|last updated|generated|exported)\s*:"
    r"|(?:foot)?notes$|(?:generated|exported|downloaded|retrieved|accessed) (?:on|at|by|from) "
    r"|data (?:as of|extracted) |copyright |©|\(\d+ rows?(?: affected)?\)$",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(r"[*†‡§¹²³]+\s*\S+[\s<]|#+(?:\s|$)|##|[(\[]\w[)\]] \S+ \S")
# Commas in prose, as in "per 100,000" and "May 1, 2020".
_PROSE_NUMBER = re.compile(r"(?<=\d),000\b|, (?:19|20)\d\d\b")


def split_trailing_notes(blocks: Iterable[bytes], separator: str) -> Iterator[tuple[bytes, bytes]]:
    """Yield each block of lines with b"", or the last with its final lines that are not rows."""
    body = notes = b""
    for block in blocks:
        if notes and body:
            yield body, b""
        block = notes + block
        lines = block[-_MAX_FOOTER_BYTES:].splitlines(keepends=True)
        lines = lines[len(block) > _MAX_FOOTER_BYTES :]
        note_count = count_trailing_notes(map(bytes.decode, reversed(lines)), separator)
        notes = b"".join(lines[len(lines) - note_count :])
        body = block.removesuffix(notes)
        if not notes:
            yield body, b""
    if notes:
        yield body, notes


def count_trailing_notes(reversed_lines: Iterable[str], separator: str) -> int:
    """Count the lines at the end of a file that are blank or do not resemble a row."""
    note_count = 0
    for line in reversed_lines:
        if _resembles_row(line, separator):
            break
        note_count += 1
    return note_count


def find_footer_start(notes: Sequence[str], separator: str, is_double_spaced: bool = False) -> int:
    """Return the index at which the footer starts in the trailing `notes`, or their length.

    >>> find_footer_start(["New York", "", "Source: registry"], ",")
    1
    """
    start = 0
    for index, line in enumerate(notes):
        text = separator.join(_split_cells(line, separator)).strip(separator + " \r\n")
        if not text:
            continue
        is_sentence = len(text.split()) >= _MIN_SENTENCE_WORDS or text.endswith(":")
        follows_blank = start < index and not is_double_spaced
        is_marked = _RULE.fullmatch(text) or _HEADING.match(text) or _FOOTNOTE.match(text)
        # A line that ends in empty cells may be a row without numbers, such as "*Saint Mary,,".
        if separator != " " and line.rstrip("\r\n").endswith(separator):
            follows_blank = follows_blank and separator in notes[index - 1]
            if not (follows_blank or is_sentence or re.search("[:<=©]|^-+$", text)):
                is_marked = None
        if is_marked or (follows_blank and (is_sentence or text[0] in "*†‡")):
            return start
        start = index + 1
    return len(notes)


def _split_cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=separator), [])
    except csv.Error:
        return line.split(separator)


def _resembles_row(line: str, separator: str) -> bool:
    cells = [cell for cell in _split_cells(_PROSE_NUMBER.sub("", line), separator) if cell.strip()]
    # CDC WONDER quotes each line of its notes, and wrapping can leave only a number on one.
    if not cells or (len(cells) == 1 and (line[0] == '"' or _RULE.fullmatch(cells[0].strip()))):
        return False
    value_count = sum(
        bool(find_valid_decimal_marks(cell)) or is_missing_text(cell) or is_suppression_code(cell)
        for cell in cells[len(cells) > 1 and not find_valid_decimal_marks(cells[0]) :]
    )
    if separator == " ":
        text = line.lstrip(' "')
        is_marked = _HEADING.match(text) or _FOOTNOTE.match(text)
        return not is_marked and 3 * value_count >= len(cells)
    # In prose, a space follows each comma or semicolon.
    return value_count > 0 or not all(cell.startswith(" ") for cell in cells[1:])
