"""Conversion of a column of text to numbers, with a record of each notation that was converted."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto

import numpy as np
import polars as pl
from numpy.typing import NDArray

from priorfit.errors import InputError
from priorfit.tables.messages import format_count, format_list, quote_value
from priorfit.tables.notation import (
    DASH_PATTERN,
    MISSING_VALUE_TOKENS,
    NUMERAL_PATTERN,
    PERCENT,
    SUPPRESSION_CODE_PATTERN,
    Notation,
    extract_numeral,
    parse_template,
)
from priorfit.tables.number_format import OPPOSITE_MARK, NumberFormat, detect_thousands_mark
from priorfit.tables.options import ReadOptions

#: ``(row_index, requirement, remedy)``: build the error for a cell of the current batch.
ErrorBuilder = Callable[[int, str, str], InputError]

_DEFAULT_OPTIONS = ReadOptions()
# The number of suppression codes that a note lists.
_MAX_LISTED_CODES = 4
_PERCENT_REMEDY = "give --percent fraction to read 5% as 0.05, or --percent points to read it as 5"
_PARENTHESES_REMEDY = (
    "give --parentheses negative if they mark negative amounts, or --parentheses ignore"
)
# Matched against a column name in lower case, with spaces for punctuation.
_STANDARD_ERROR_NAME = re.compile(r"\b(s ?[ed]|sem|(std?|standard) ?(err|error|dev|deviation))s?\b")
_COUNT_NAME = re.compile(r"population|impressions|clicks|trials|count")


class ValueKind(Enum):
    """The range of a column's values, which resolves notations that are otherwise ambiguous."""

    SIGNED = auto()
    #: Brackets cannot mark a negative number.
    NON_NEGATIVE = auto()
    #: A non-negative integer, so 2,340 is not a fraction.
    COUNT = auto()


def infer_value_kind(column_name: str, default: ValueKind = ValueKind.SIGNED) -> ValueKind:
    """Return the kind of values that `column_name` implies, or else `default`."""
    words = re.sub(r"[\W_]+", " ", column_name.lower()).strip()
    if _STANDARD_ERROR_NAME.search(words):
        return ValueKind.NON_NEGATIVE
    return ValueKind.COUNT if _COUNT_NAME.fullmatch(words) else default


class NumberParser:
    """Parses the consecutive batches of one column, and checks that they have the same unit.

    Without `allows_bounds`, a cell such as <5 is an error and not a suppression code.
    """

    def __init__(
        self,
        options: ReadOptions = _DEFAULT_OPTIONS,
        kind: ValueKind = ValueKind.SIGNED,
        *,
        allows_bounds: bool = True,
    ) -> None:
        self._options, self._kind, self._allows_bounds = options, kind, allows_bounds
        # The format that a thousands separator in this column implies.
        self._inferred_format: NumberFormat | None = None
        # The first cell and its value, by the description of the conversion.
        self._conversions: dict[str, tuple[str, float]] = {}
        #: The first non-zero cell with each unit. A number without a unit has the key "".
        self.cells_by_unit: dict[str, str] = {}
        #: The number of cells with each suppression code.
        self.code_counts = Counter[str]()

    def parse_cells(
        self, cells: pl.Series, number_format: NumberFormat, build_error: ErrorBuilder
    ) -> NDArray[np.float64]:
        """Parse numeric or string `cells` as floats, with NaN for missing values."""
        missing_codes = pl.Series(self._options.missing, dtype=pl.String).str.strip_chars()
        is_text = cells.dtype == pl.String
        number_format = self._inferred_format or number_format
        numbers = number_format.cast_numbers(cells) if is_text else cells.cast(pl.Float64)
        unit_rows: dict[str, pl.Series] = {}
        if numbers.null_count() > cells.null_count():
            rows = (numbers.is_null() & cells.is_not_null()).arg_true()
            text = cells.gather(rows).str.strip_chars()
            numbers.scatter(rows, values := number_format.cast_numbers(text))
            rows, text = rows.filter(values.is_null()), text.filter(values.is_null())
            is_present = ~(self._find_missing(text) | text.is_in(missing_codes.implode()))
            if is_present.any():
                rows, text = rows.filter(is_present), text.filter(is_present)
                if not number_format.is_explicit:
                    present_cells = cells.filter(~cells.is_in(missing_codes.implode()))
                    is_count = self._kind is ValueKind.COUNT
                    if mark := detect_thousands_mark(present_cells, number_format, is_count):
                        number_format = NumberFormat(OPPOSITE_MARK[mark], is_explicit=True)
                        self._inferred_format = number_format
                values, units = self._parse_notation(
                    text, number_format, lambda index, *details: build_error(rows[index], *details)
                )
                numbers.scatter(rows, values)
                unit_rows = {
                    unit: rows.filter(units == unit)
                    for unit in units.unique(maintain_order=True)
                    if unit
                }
        array = numbers.to_numpy()
        if len(missing_codes):
            numeric_codes = number_format.cast_numbers(missing_codes).to_numpy()
            array = np.where(np.isin(array, numeric_codes), np.nan, array)
        self._validate_units(cells, array, unit_rows, build_error)
        return array

    def describe_conversions(self, column_name: str) -> Iterator[str]:
        """Yield a note for each kind of cell that was not an ordinary number."""
        prefix = f"column {quote_value(column_name)} has"
        for description, (cell, value) in self._conversions.items():
            yield f"{prefix} {description}: {quote_value(cell)} is read as {value:.15g}"
        if self.code_counts:
            yield (
                f"{prefix} {format_list(list(self.code_counts), _MAX_LISTED_CODES)} in "
                f"{format_count(self.code_counts.total(), 'row')}, read as missing"
            )

    def _find_missing(self, text: pl.Series) -> pl.Series:
        """Return the mask of missing values and suppression codes, and count the codes."""
        is_missing = text.str.to_lowercase().is_in(MISSING_VALUE_TOKENS)
        if is_missing.all():
            return is_missing
        is_code = text.str.contains(SUPPRESSION_CODE_PATTERN) & ~is_missing
        if self._kind is ValueKind.COUNT:
            is_code &= ~text.str.contains(f"^{DASH_PATTERN}$")
        if not self._allows_bounds:
            is_code &= ~text.str.contains("[0-9]")
        self.code_counts.update(text.filter(is_code))
        return is_missing | is_code

    def _parse_notation(
        self, text: pl.Series, number_format: NumberFormat, build_error: ErrorBuilder
    ) -> tuple[pl.Series, pl.Series]:
        """Return the value and the unit of each stripped cell, or raise for the first invalid."""
        numeral_pattern = f"{NUMERAL_PATTERN}|(?i:inf(?:inity)?)"
        numerals = text.str.extract(numeral_pattern, 0)
        templates = text.str.replace(numeral_pattern, "#")
        values = number_format.parse_numerals(numerals)
        invalid_index = values.is_null().arg_true()[0] if values.has_nulls() else len(text)
        first_indices = templates.arg_unique()
        notations: dict[str, Notation] = {}
        for index, template in zip(first_indices, templates.gather(first_indices), strict=True):
            notation = parse_template(template)
            if notation is None or index >= invalid_index:
                invalid_index = min(index, invalid_index)
                break
            if violation := self._find_violation(notation):
                raise build_error(index, *violation)
            notations[template] = notation
        if invalid_index < len(text):
            raise build_error(invalid_index, *_explain_cell(text[invalid_index], number_format))

        signs = {template: self._get_sign(notation) for template, notation in notations.items()}
        units = templates.replace_strict({key: entry.unit for key, entry in notations.items()})
        values *= templates.replace_strict(signs)
        if self._options.percent != "points" and (is_percent := units == PERCENT).any():
            # Shifting the exponent gives the float nearest to the fraction. Division may not.
            fractions = (values.cast(pl.String) + "e-2").cast(pl.Float64, strict=False)
            values = fractions.fill_null(values / 100).zip_with(is_percent, values)
        examples = {
            description: index
            for index, notation in reversed([*zip(first_indices, notations.values(), strict=True)])
            for description in _describe_notation(notation)
        }
        is_grouped = number_format.find_grouped(numerals)
        if is_grouped.any():
            examples["thousands separators"] = is_grouped.arg_max()
        for description, index in examples.items():
            self._conversions.setdefault(description, (text[index], values[index]))
        return values, units

    def _find_violation(self, notation: Notation) -> tuple[str, str] | None:
        """Return the requirement that `notation` violates in this column, and a remedy."""
        if self._kind is ValueKind.COUNT and notation.unit == PERCENT:
            return "must hold counts, not percentages", ""
        if self._kind is not ValueKind.SIGNED:
            return None
        if notation.sign == "±":
            return "must hold numbers with one sign", ""
        # The brackets may also mark a standard error that is printed below its estimate.
        if notation.brackets and not self._options.parentheses and not _is_debit(notation):
            return "must hold numbers without brackets", _PARENTHESES_REMEDY
        return None

    def _get_sign(self, notation: Notation) -> float:
        is_negative = notation.sign == "-"
        if self._kind is ValueKind.SIGNED and notation.brackets == "()" and not notation.sign:
            is_negative = self._options.parentheses != "ignore"
        return -1.0 if is_negative else 1.0

    def _validate_units(
        self,
        cells: pl.Series,
        values: NDArray[np.float64],
        unit_rows: dict[str, pl.Series],
        build_error: ErrorBuilder,
    ) -> None:
        """Raise if the column has two currencies, or percentages and other non-zero numbers."""
        first_rows = {unit: rows[0] for unit, rows in unit_rows.items()}
        if "" not in self.cells_by_unit:
            is_unitless = (values != 0) & np.isfinite(values)
            for rows in unit_rows.values():
                is_unitless[rows.to_numpy()] = False
            if is_unitless.any():
                first_rows[""] = int(is_unitless.argmax())
        for unit, row in sorted(first_rows.items(), key=lambda item: item[1]):
            for other_unit, cell in self.cells_by_unit.items():
                units = {unit, other_unit}
                is_percent_mix = units == {"", PERCENT} and not self._options.percent
                if is_percent_mix or len(units - {""}) > 1:
                    requirement = f"must have one unit, that of {quote_value(cell)}"
                    raise build_error(row, requirement, _PERCENT_REMEDY * is_percent_mix)
            self.cells_by_unit.setdefault(unit, str(cells[row]))


def validate_same_unit(
    parsers: Iterable[tuple[str, NumberParser]], unitless_input: str | None, options: ReadOptions
) -> None:
    """Raise if the named columns have two units, or need --percent to be on the same scale.

    `unitless_input` describes any other input whose scale must be that of the columns.
    """
    examples = {
        unit: f"column {quote_value(name)} has {quote_value(cell)}"
        for name, parser in parsers
        for unit, cell in parser.cells_by_unit.items()
    }
    if unitless_example := examples.pop("", None):
        unitless_input = f"{unitless_example} with no percent sign"
    if len(examples) > 1:
        raise InputError(f"{', but '.join(examples.values())}: they must have the same unit")
    if PERCENT in examples and unitless_input and not options.percent:
        raise InputError(f"{examples[PERCENT]}, but {unitless_input}: {_PERCENT_REMEDY}")


def parse_logarithm(cell: str) -> float:
    """Return the natural logarithm of a positive number that may underflow, or else -inf.

    >>> round(parse_logarithm("3e-420"), 3)
    -965.987
    """
    numeral = re.sub(DASH_PATTERN, "-", extract_numeral(cell) or "0").replace(",", ".")
    mantissa, *exponent = re.split(r"[eE]|\s*[^\d\s.-]\s*10\^?", numeral)
    if not float(mantissa):
        return -math.inf
    return math.log(float(mantissa)) + math.log(10) * sum(map(float, exponent))


def _is_debit(notation: Notation) -> bool:
    """Test for the accounting notation of a negative amount, as in ($1.20)."""
    return notation.brackets == "()" and notation.unit not in ("", PERCENT)


def _describe_notation(notation: Notation) -> Iterator[str]:
    if notation.unit:
        yield "percentages" if notation.unit == PERCENT else "currency symbols"
    if notation.brackets:
        yield "brackets"
    if notation.has_marker:
        yield "significance or footnote marks"
    if notation.sign == "±":
        yield "plus-minus signs"


def _explain_cell(cell: str, number_format: NumberFormat) -> tuple[str, str]:
    """Return the requirement that an invalid `cell` violates, and a remedy."""
    requirement, remedy = number_format.explain_invalid_cell(cell)
    option = f"--missing={quote_value(cell)}"
    # Excel's accounting format writes zero as a dash beside the currency symbol.
    if re.fullmatch(DASH_PATTERN, cell.strip("$£€¥ ")):
        remedy = f"write 0 if it means zero, or give {option} if it is a missing value"
    elif cell.startswith(("<", ">", "≤", "≥")):
        remedy = f"a bound is not a value: {option} omits such rows, which biases the prior"
    elif not remedy and not any(map(str.isdigit, cell)):
        remedy = "if it is a missing value, give it as --missing"
    return requirement, remedy
