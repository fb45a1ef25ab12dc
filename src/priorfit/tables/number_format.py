"""Parsing of numbers with a decimal point or comma, and detection of the decimal mark."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import polars as pl

from priorfit.tables.notation import (
    GROUP_SEPARATORS,
    MINUS_SIGNS,
    POWER_OF_TEN_PATTERN,
    extract_numeral,
    is_missing_text,
)

DECIMAL_MARKS = {"point": ".", "comma": ","}
OPPOSITE_MARK = {".": ",", ",": "."}

# Characters in a number. The limit keeps the patterns fast on a cell of a million digits.
_MAX_NUMBER_LENGTH = 400

_MARK_NAMES = {mark: name for name, mark in DECIMAL_MARKS.items()}
# Valid under both decimal marks, with values that differ by a factor of 1,000.
_AMBIGUOUS_PATTERN = "^[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_INFINITY_PATTERN = re.compile(r"\s*[-+]?inf(inity)?\s*", re.IGNORECASE)
# The second alternative is the Indian grouping, as in 12,34,567.
_GROUPED_NUMERAL_PATTERNS = {
    mark: f"^[1-9]([0-9]{{0,2}}([{opposite}{GROUP_SEPARATORS}][0-9]{{3}})+"
    f"|[0-9]?({re.escape(opposite)}[0-9]{{2}})+[{opposite}][0-9]{{3}})([{mark}][0-9]*)?$"
    for mark, opposite in OPPOSITE_MARK.items()
}
_NUMERAL_PATTERNS = {
    mark: re.compile(
        f"^([0-9]+[{mark}]?[0-9]*|[{mark}][0-9]+)($|[eE]|{POWER_OF_TEN_PATTERN})|{grouped}"
    )
    for mark, grouped in _GROUPED_NUMERAL_PATTERNS.items()
}


def find_valid_decimal_marks(cell: str) -> list[str]:
    """Return the decimal marks under which `cell` is a finite number, in any notation.

    >>> [find_valid_decimal_marks(cell) for cell in ["0,123", "1,234", "1,234.5", "1.2.3"]]
    [[','], ['.', ','], ['.'], []]
    """
    cell = cell.strip()
    numeral = extract_numeral(cell) if len(cell) <= _MAX_NUMBER_LENGTH else None
    if numeral is None:
        return []
    return [mark for mark, pattern in _NUMERAL_PATTERNS.items() if pattern.match(numeral)]


def is_numeric_text(cell: str) -> bool:
    """Test whether `cell` is a number under either decimal mark, infinite or missing."""
    return (
        bool(find_valid_decimal_marks(cell))
        or is_missing_text(cell)
        or bool(_INFINITY_PATTERN.fullmatch(cell))
    )


@dataclass(frozen=True)
class NumberFormat:
    """A decimal mark, and whether it resolves ambiguous cells such as 1.234 and 1,234."""

    decimal_mark: str = "."
    #: The mark is certain, so it is the decimal mark even before exactly three digits.
    is_certain: bool = True
    #: The user specified the mark, so the opposite mark before three digits separates thousands.
    is_explicit: bool = False

    def cast_numbers(self, text: pl.Series) -> pl.Series:
        """Parse the cells that are ordinary, unambiguous numbers. The others become null."""
        numbers = self._cast_to_float(text)
        if self.is_certain:
            return numbers
        return numbers.set(text.str.contains(_AMBIGUOUS_PATTERN).fill_null(False), None)

    def parse_numerals(self, numerals: pl.Series) -> pl.Series:
        """Parse matches of `NUMERAL_PATTERN`. Invalid and ambiguous ones become null."""
        cell, mark = pl.first(), self.decimal_mark
        ungrouped = cell.str.replace_all(f"[{OPPOSITE_MARK[mark]}{GROUP_SEPARATORS}]", "")
        normalised = pl.when(self.find_grouped(numerals)).then(ungrouped).otherwise(cell)
        if not self.is_explicit:
            has_certain_mark = cell.str.contains(mark, literal=True) & self.is_certain
            is_unambiguous = has_certain_mark | ~cell.str.contains(_AMBIGUOUS_PATTERN)
            normalised = pl.when(is_unambiguous).then(normalised)
        normalised = normalised.str.replace(f"[{MINUS_SIGNS}]", "-")
        normalised = normalised.str.replace(rf"{POWER_OF_TEN_PATTERN}\^?", "e")
        return self._cast_to_float(numerals.to_frame().select(normalised).to_series())

    def find_grouped(self, numerals: pl.Series) -> pl.Series:
        """Return the mask of the numerals that have thousands separators."""
        return numerals.str.contains(_GROUPED_NUMERAL_PATTERNS[self.decimal_mark])

    def explain_invalid_cell(self, cell: str) -> tuple[str, str]:
        """Return the requirement that an invalid `cell` violates, and a remedy or ""."""
        valid_marks = find_valid_decimal_marks(cell)
        if len(valid_marks) == len(DECIMAL_MARKS):
            cell_mark = "." if "." in (extract_numeral(cell) or "") else ","
            return "must hold unambiguous numbers", (
                f"give --decimal {_MARK_NAMES[cell_mark]} if that is a fraction, "
                f"or --decimal {_MARK_NAMES[OPPOSITE_MARK[cell_mark]]} if it is in the thousands"
            )
        if valid_marks:
            return f"must hold numbers with a decimal {_MARK_NAMES[self.decimal_mark]}", (
                "use one decimal mark throughout, and give "
                f"--decimal {_MARK_NAMES[valid_marks[0]]} if this cell's mark is the correct one"
            )
        return "must hold numbers", ""

    def suggest_thousands_option(self, cell: str) -> str:
        """Return the remedy for a `cell` such as 2.340 that must be an integer, or ""."""
        if not re.match(_AMBIGUOUS_PATTERN, cell.strip()):
            return ""
        other_name = _MARK_NAMES[OPPOSITE_MARK[self.decimal_mark]]
        return f"give --decimal {other_name} if it is in the thousands"

    def _cast_to_float(self, text: pl.Series) -> pl.Series:
        if self.decimal_mark == ",":
            # Swap the marks, so that a cell with a point fails the cast.
            text = text.str.replace_many([",", "."], [".", ","])
        return text.cast(pl.Float64, strict=False)


def detect_thousands_mark(
    cells: pl.Series, number_format: NumberFormat, is_count: bool
) -> str | None:
    """Return the point or comma that the `cells` of one column show to separate thousands."""

    def has_match(pattern: str) -> bool:
        return cells.str.contains(pattern).any()

    # Beside fractions, 0, 1 and 100 are common reference values, and <100 is a code.
    integers = cells.str.extract("^[^0-9.,<≤a-z]*([1-9][0-9]{2})[^0-9.,%]*$")
    has_integer = (integers != "100").any()
    for mark, opposite in OPPOSITE_MARK.items():
        is_excluded = number_format.is_certain and number_format.decimal_mark == mark
        is_decimal = has_match(f"[{mark}]([0-9]{{1,2}}|[0-9]{{4,}})[^0-9.,]*$|^[^0-9]*0[{mark}]")
        group = f"[0-9][{mark}][0-9]{{3}}"
        if is_excluded or is_decimal or not has_match(group):
            continue
        if (
            has_match(f"{group}[{mark}{opposite}][0-9]")
            # A program that writes 410 without decimals does not write the fraction 2.340.
            or (has_integer and has_match(f"[0-9][{mark}][0-9]{{2}}0"))
            or (mark == "," and has_match(r"^[^0-9A-Z]*(US)?[$£¥][^0-9]*[0-9]+,[0-9]{3}"))
            # Only 41,000 could also be an integer that is written with three decimals.
            or (is_count and (number_format.is_certain or has_match(f"[{mark}]0*[1-9]")))
        ):
            return mark
    return None


def detect_number_format(
    columns: Sequence[Iterable[str | None]],
    numeric_indices: Sequence[int],
    decimal_mark: str | None,
    separator: str = ",",
) -> NumberFormat:
    """Detect the number format from the first cells of `columns`, unless `decimal_mark` is set.

    `numeric_indices` are the indices of the columns that will be parsed as numbers.
    """
    if decimal_mark is not None:
        return NumberFormat(decimal_mark, is_explicit=True)
    for index in numeric_indices:
        if mark := _find_first_unambiguous_mark(columns[index]):
            return NumberFormat(mark)
    # Other columns may hold version numbers or lists, so they are never conclusive for the
    # columns in `numeric_indices`.
    uses_all_columns = not numeric_indices
    marks = set(map(_detect_column_mark, columns)) if separator != "," or uses_all_columns else ()
    if "," in marks and "." not in marks:
        return NumberFormat(",", is_certain=uses_all_columns)
    # Locales that separate cells with semicolons write thousands as 1.234.
    return NumberFormat(is_certain=separator != ";" or ("." in marks and uses_all_columns))


def _find_first_unambiguous_mark(cells: Iterable[str | None]) -> str | None:
    for cell in cells:
        marks = find_valid_decimal_marks(cell) if cell and ("," in cell or "." in cell) else []
        if len(marks) == 1:
            return marks[0]
    return None


def _detect_column_mark(column: Iterable[str | None]) -> str | None:
    """Return the decimal mark of a column, or None unless all its cells are numbers or missing."""
    cells = [cell for cell in column if cell and not is_missing_text(cell)]
    mark = _find_first_unambiguous_mark(cells)
    return mark if mark and all(mark in find_valid_decimal_marks(cell) for cell in cells) else None
