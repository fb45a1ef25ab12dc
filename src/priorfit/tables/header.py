"""Detection of the header row, and lookup of the names in it."""

import difflib
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from priorfit.errors import InputError
from priorfit.tables.messages import MAX_LISTED_NAMES, format_list, quote_value
from priorfit.tables.notation import extract_numeral, is_missing_text, is_suppression_code
from priorfit.tables.number_format import find_valid_decimal_marks

Row = Sequence[str]

#: The number of leading rows from which the header, separator and decimal mark are detected.
SAMPLE_ROW_COUNT = 200
# The number of rows at the end of that sample that give the table's width. Titles are at the top.
_BODY_SAMPLE_ROW_COUNT = 20
# The number of similar names that an error suggests for a misspelt one.
_MAX_SUGGESTIONS = 3
YEAR_PATTERN = r"(1[89]|2[01])\d\d"
# Numbers that name columns: years, quantiles and the models of a regression table.
_NUMERIC_NAME_PATTERNS = (YEAR_PATTERN, r"[\d.]+ ?%", r"\(\d\d?\)")


def fold_case_and_whitespace(name: str) -> str:
    """Normalise the letter case, whitespace and Unicode form of `name`.

    >>> fold_case_and_whitespace(" Std\\n Error ")
    'std error'
    """
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def _fold_commented_name(name: str) -> str:
    """Also remove the mark with which NumPy starts a header."""
    return fold_case_and_whitespace(name).removeprefix("# ")


def find_name_indices(name: str, names: Sequence[str]) -> list[int]:
    """Return the indices of the entries in `names` that match `name`.

    Exact matches take precedence over normalised matches, so `n` and `N` stay distinct. If
    no entry is `low_2`, it matches the second of several that are `low`.
    """
    for normalise_name in (str, str.strip, fold_case_and_whitespace, _fold_commented_name):
        expected = normalise_name(name)
        indices = [index for index, entry in enumerate(names) if normalise_name(entry) == expected]
        if indices:
            return indices
    if match := re.fullmatch(r"(.+)_([1-9][0-9]{0,5})", name):
        indices, position = find_name_indices(match[1], names), int(match[2])
        return indices[position - 1 : position] if len(indices) > 1 else []
    return []


def find_column_indices(requested_names: Iterable[str], names: Sequence[str]) -> list[int]:
    """Return the indices of the entries in `names` that match any of `requested_names`."""
    return [index for name in requested_names for index in find_name_indices(name, names)]


def find_unique_index(name: str, names: Sequence[str], noun: str, container: str) -> int:
    """Return the index of the only match for `name` in `names`, or raise InputError.

    The message uses `noun` for an entry, as in "sheet", and `container` for `names`.
    """
    indices = find_name_indices(name, names)
    if len(indices) > 1:
        aliases = [f"{name}_{position}" for position in range(1, len(indices) + 1)]
        remedy = "rename all but one"
        if find_column_indices(aliases, names) == indices:
            remedy = f"select one by its position, as {format_list(aliases, MAX_LISTED_NAMES)}"
        raise InputError(f"{len(indices)} {noun}s are called {quote_value(name)}: {remedy}")
    if indices:
        return indices[0]
    original_names = {fold_case_and_whitespace(entry): entry for entry in names}
    suggestions = difflib.get_close_matches(
        fold_case_and_whitespace(name), original_names, n=_MAX_SUGGESTIONS
    )
    hint = f"{container} has {format_list(names, MAX_LISTED_NAMES)}"
    if suggestions:
        hint = (
            f"did you mean {' or '.join(quote_value(original_names[key]) for key in suggestions)}?"
        )
    raise InputError(f"there is no {noun} {quote_value(name)}; {hint}")


def make_unique_names(new_names: Iterable[str], existing_names: Iterable[str]) -> list[str]:
    """Append to all `new_names` the first suffix ("", _2, _3, ...) that avoids a collision."""
    new_names, existing = list(new_names), set(map(fold_case_and_whitespace, existing_names))
    suffixes = itertools.chain([""], (f"_{number}" for number in itertools.count(2)))
    candidates = ([name + suffix for name in new_names] for suffix in suffixes)
    return next(
        names for names in candidates if existing.isdisjoint(map(fold_case_and_whitespace, names))
    )


@dataclass(frozen=True)
class HeaderMatch:
    """The index of the header row, with the evidence that ranks separators and sheets."""

    row_index: int
    #: The number of requested names that the row contains.
    match_count: int
    #: The most common number of cells in the data rows.
    body_width: int
    #: Whether the last sampled rows contain a number.
    has_data: bool


def detect_header(
    rows: Sequence[Row], requested_names: Sequence[str], *, is_first_row: bool = False
) -> HeaderMatch:
    """Find the header among non-blank `rows`. With `is_first_row`, only score the first row.

    >>> detect_header([["Trial 7", ""], ["x", "se"], ["0.1", "2"]], ["X"])
    HeaderMatch(row_index=1, match_count=1, body_width=2, has_data=True)
    """
    # An option such as --se 1 may give a number, which any row could contain.
    names = {
        fold_case_and_whitespace(name)
        for name in requested_names
        if extract_numeral(name) != name.lstrip("+-")
    }

    def count_matches(index: int) -> int:
        return len(names.intersection(map(fold_case_and_whitespace, rows[index]))) if names else 0

    last_rows = rows[-_BODY_SAMPLE_ROW_COUNT:]
    numeric_rows = [row for row in last_rows if _has_number(row)]
    body = numeric_rows or last_rows
    width = Counter(map(len, body)).most_common(1)[0][0]
    if is_first_row or (count_matches(0) == len(names) > 1 and len(rows[0]) == width):
        return HeaderMatch(0, count_matches(0), width, bool(numeric_rows))

    max_non_empty = max(map(_count_non_empty, body))

    def is_data_row(row: Row) -> bool:
        return len(row) == width and 2 * _count_non_empty(row) > max_non_empty and _has_number(row)

    # A name above a column of occasional remarks is weak evidence, since a remark looks the same.
    full_rows = [row for row in body if len(row) == width]
    is_populated = [
        2 * _count_non_empty(cells) > len(cells) for cells in zip(*full_rows, strict=True)
    ]

    def score_row(index: int) -> tuple[int, bool, int, bool]:
        row = rows[index]
        # R and pandas leave the first column unnamed.
        cells = itertools.compress(reversed(row[1:]), reversed(is_populated))
        name_count = sum(not (is_missing_text(cell) or is_suppression_code(cell)) for cell in cells)
        is_comment = row[0].startswith("# ")
        return count_matches(index), len(row) in (width, width - 1), name_count, not is_comment

    data_index = next((index for index, row in enumerate(rows) if is_data_row(row)), None)
    if data_index is None:
        header_index = max(range(len(rows)), key=lambda index: score_row(index)[:2])
    else:
        header_index = max(range(data_index), key=score_row, default=0)
        if not count_matches(header_index) and _is_title_above_numeric_header(
            rows[header_index], rows[data_index : data_index + 2], requested_names
        ):
            header_index = data_index
        # A header of years looks like data. Below the first data row, a single matching name
        # could be an ordinary cell, so two are required.
        for index in range(data_index, len(rows) if names else 0):
            if count_matches(index) > max(count_matches(header_index), int(index > data_index)):
                header_index = index
    if any(map(_is_numeric_row, rows[:header_index])):
        # A purely numeric row is data, so it must not be skipped as a title.
        header_index = 0
    return HeaderMatch(header_index, count_matches(header_index), width, bool(numeric_rows))


def _is_title_above_numeric_header(
    title: Row, first_data_rows: Sequence[Row], requested_names: Sequence[str]
) -> bool:
    """Test whether the first row that looks like data is the header, and `title` is not."""
    row, *next_rows = first_data_rows
    is_too_short = len(title) < len(row) - 1
    is_padded = len(title) == len(row) and _count_non_empty(title) == 1 and bool(title[0].strip())
    if not (is_too_short or is_padded) or (row[0].strip() and not _has_text(row)):
        return False
    numbers = {index: cell.strip() for index, cell in enumerate(row) if _has_number([cell])}
    if len(title) == 1 and all(map(str.isdecimal, numbers.values())):
        return True
    cells_below = [cell for below in next_rows for i, cell in enumerate(below) if i in numbers]
    return any(
        all(re.fullmatch(pattern, cell) for cell in numbers.values())
        and not all(re.fullmatch(pattern, cell.strip()) for cell in cells_below)
        for pattern in _NUMERIC_NAME_PATTERNS
    ) or (bool(requested_names) and requested_names[0] in numbers.values())


def _is_numeric_row(row: Row) -> bool:
    """Test whether `row` has only numbers, other than the labels (1), (2) of regression models."""
    return _has_number(row) and not _has_text(row) and not row[-1].startswith("(")


def _count_non_empty(row: Row) -> int:
    return sum(1 for cell in row if cell.strip())


def _has_number(row: Row) -> bool:
    return any(map(find_valid_decimal_marks, row))


def _has_text(row: Row) -> bool:
    return any(cell.strip() and not find_valid_decimal_marks(cell) for cell in row)
