"""The notation around a published number, and the codes that replace a number.

A cell is split into its numeral and a template, in which ``#`` replaces the numeral. A column has
few distinct templates, so each is interpreted once.
"""

import functools
import re
from typing import NamedTuple

#: The spellings of a missing number in R, pandas, Excel, databases, Stata and SAS, in lower case.
MISSING_VALUE_TOKENS = ["", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "."]
#: The characters that word processors and PDF files use for a minus sign.
MINUS_SIGNS = (
    "\N{MINUS SIGN}\N{EN DASH}\N{FIGURE DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}"
    "\N{FULLWIDTH HYPHEN-MINUS}"
)
#: The thousands separators that are never a decimal mark.
GROUP_SEPARATORS = (
    " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}\N{FIGURE SPACE}"
    "\N{RIGHT SINGLE QUOTATION MARK}"
)
PERCENT = "%"

# The public patterns are valid for both `re` and Polars.
#: A dash, which means zero in some tables and a missing value in others.
DASH_PATTERN = f"[-{MINUS_SIGNS}\N{EM DASH}]"
#: The "x 10" of scientific notation in print, which precedes a caret or a minus sign.
POWER_OF_TEN_PATTERN = "\\s*[x\N{MULTIPLICATION SIGN}]\\s*10"
#: Digits with any separators and exponent, but no sign. `NumberFormat` validates the separators.
NUMERAL_PATTERN = (
    f"[.,]?[0-9](?:[0-9.,{GROUP_SEPARATORS}]*[0-9])?[.,]?"
    f"(?:(?:[eE]|{POWER_OF_TEN_PATTERN}\\^)[-+{MINUS_SIGNS}]?[0-9]+"
    f"|{POWER_OF_TEN_PATTERN}[-{MINUS_SIGNS}][0-9]+)?"
)
_SUPPRESSION_WORDS = (
    "(data |value |privacy ?)?(suppressed|withheld|redacted|masked|censored|unavailable|missing)"
    "|(data )?not (available|applicable|reported|published|shown|disclosed|calculated|estimable)"
    "|confidential|unreliable|unknown|no data|insufficient data|too few( to report)?"
    r"|n\.? ?[adpr]\.?|n/[adprs]|supp\.?|dsu?|lne"
)
#: A label such as the gene GBP1, which is an amount only in a column that is named as numeric.
ALPHANUMERIC_LABEL_PATTERN = r"^\s*[A-Z]{3}[0-9]+\s*$"
#: A whole cell that replaces a withheld or unavailable value. An unbracketed letter may be a typo,
#: and a bound such as <0.001 marks an extreme value, so neither is a code.
SUPPRESSION_CODE_PATTERN = (
    rf"(?i)^(?:[(\[]?(?:{_SUPPRESSION_WORDS})[)\]]?\**|[(\[][a-z*][)\]]"
    rf"|[*†‡§^~]+|\.{{2,3}}|…|:|{DASH_PATTERN}+"
    r"|(?:<=?|≤|(?:less|fewer) than)\s*[1-9][0-9]*\**)$"
)

_CURRENCY = (
    "[A-Z]{0,2}[$£¥]|[€₹₩₽₺₪₫₱₦฿₴]"
    "|USD|EUR|GBP|JPY|CNY|CHF|CAD|AUD|NZD|SEK|NOK|DKK|PLN|CZK|HUF|INR|BRL|MXN|ZAR|KRW|SGD|HKD"
)
# Significance stars, daggers, superscript letters, and the flag of CDC WONDER.
_MARKERS = r"(?:[*\N{ASTERISK OPERATOR}†‡§¶ᵃᵇᶜᵈᵉ]|\((?i:unreliable)\))*"
_SIGN = f"[-+±{MINUS_SIGNS}]?"
_TEMPLATE_PATTERN = re.compile(
    rf"(?P<prefix>[(\[]?{_SIGN}(?P<leading_unit>{_CURRENCY}|%)?[(\[]?{_SIGN})#"
    rf"(?P<suffix>[)\]]?(?P<trailing_unit>{_CURRENCY}|%|kr\.?|zł|Kč|Ft|円|元)?"
    rf"(?P<inner_markers>{_MARKERS})[)\]]?)(?P<outer_markers>{_MARKERS})"
)
_NUMERAL = re.compile(NUMERAL_PATTERN)
_SUPPRESSION_CODE = re.compile(SUPPRESSION_CODE_PATTERN)
# The number of templates whose interpretation is cached. Text labels produce many invalid ones.
_TEMPLATE_CACHE_SIZE = 256


class Notation(NamedTuple):
    """The symbols around a numeral. Each string is empty if the cell has no such symbol."""

    #: "-", "+" or "±".
    sign: str
    #: A currency or `PERCENT`.
    unit: str
    #: "()" or "[]".
    brackets: str
    has_marker: bool


@functools.lru_cache(_TEMPLATE_CACHE_SIZE)
def parse_template(template: str) -> Notation | None:
    """Interpret a cell whose numeral is replaced by ``#``. Return None if it is not a number.

    >>> parse_template("(-$#)**"), parse_template("#mg")
    (Notation(sign='-', unit='$', brackets='()', has_marker=True), None)
    """
    match = _TEMPLATE_PATTERN.fullmatch("".join(template.split()))
    if match is None or (match["leading_unit"] and match["trailing_unit"]):
        return None
    sign = re.sub(DASH_PATTERN, "-", "".join(re.findall(_SIGN, match["prefix"])))
    suffix = match["suffix"].replace(match["inner_markers"], "")
    brackets = re.sub(r"[^][()]", "", match["prefix"] + suffix)
    if len(sign) > 1 or brackets not in ("", "()", "[]"):
        return None
    unit = match["leading_unit"] or match["trailing_unit"] or ""
    return Notation(sign, unit, brackets, bool(match["inner_markers"] or match["outer_markers"]))


def extract_numeral(cell: str) -> str | None:
    """Return the numeral of `cell`, or None unless the rest of the cell is valid notation."""
    match = _NUMERAL.search(cell)
    if match is None or not parse_template(f"{cell[: match.start()]}#{cell[match.end() :]}"):
        return None
    return match[0]


def is_missing_text(cell: str) -> bool:
    """Test whether `cell` denotes a missing number."""
    return cell.strip().lower() in MISSING_VALUE_TOKENS


def is_suppression_code(cell: str) -> bool:
    """Test whether `cell` replaces a withheld or unavailable number."""
    return bool(_SUPPRESSION_CODE.match(cell.strip()))
