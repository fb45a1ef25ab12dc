"""Formatting of the numbers in a report, singly and as table columns."""

import math

import numpy as np
from numpy.typing import ArrayLike

from priorfit.reports.layout import Column

# Limits on the significant digits of a number. Double precision guarantees 15.
_MIN_DIGITS = 3
_MAX_DIGITS = 15
# Numbers with a smaller decimal exponent use scientific notation.
_MIN_FIXED_EXPONENT = -5
# A column has one number of decimals if its spreads differ by less than this factor. Otherwise the
# imprecise rows would show many meaningless digits.
_MAX_ALIGNED_SPREAD_RATIO = 1000
# Probabilities this close to 0 or 1 are shown as bounds, since no fit supports more precision.
_MIN_PROBABILITY = 0.001


def format_number(value: float, spread: float = 0.0) -> str:
    """Format `value` with three significant digits, or enough to resolve `spread` to two digits.

    >>> format_number(1234567.891, 0.5), format_number(0.012345), format_number(float("nan"))
    ('1,234,567.89', '0.0123', '')
    """
    if math.isnan(value):
        return ""
    if not value or math.isinf(value):
        return f"{value + 0:g}"
    exponent = _get_exponent(value)
    digits = exponent - _get_exponent(spread) + 2 if 0 < spread < math.inf else _MIN_DIGITS
    digits = min(max(digits, _MIN_DIGITS), _MAX_DIGITS)
    if _MIN_FIXED_EXPONENT <= exponent < _MAX_DIGITS:
        return f"{value:,.{max(digits - 1 - exponent, 0)}f}"
    return f"{value:.{digits}g}"


def format_numbers(values: ArrayLike, spreads: ArrayLike | None = None) -> list[str]:
    """Format a column, with aligned decimals if `spreads`, such as interval widths, allow it.

    The default spreads are a tenth of the magnitudes.

    >>> format_numbers([12.3456, -0.0001, float("nan")], [0.5, 2, 1])
    ['12.35', '0.00', '']
    """
    numbers = np.asarray(values, dtype=float)
    widths = np.broadcast_to(np.abs(numbers) / 10 if spreads is None else spreads, numbers.shape)
    positive_widths = widths[(widths > 0) & (widths < np.inf)]
    if len(positive_widths):
        narrow, wide = np.quantile(positive_widths, [0.1, 0.9], method="lower")
        exponent, largest = _get_exponent(narrow), np.abs(numbers[np.isfinite(numbers)])
        if (
            wide < _MAX_ALIGNED_SPREAD_RATIO * narrow
            and exponent >= _MIN_FIXED_EXPONENT
            and largest.max(initial=0) < 10**_MAX_DIGITS
        ):
            decimals = max(1 - exponent, 0)
            return ["" if math.isnan(x) else f"{x:z,.{decimals}f}" for x in numbers.tolist()]
    return list(map(format_number, numbers.tolist(), widths.tolist()))


def format_interval(lower: float, upper: float) -> str:
    """Format an interval with enough digits to resolve its width, such as "2.25 to 10.1"."""
    return " to ".join(format_number(endpoint, upper - lower) for endpoint in (lower, upper))


def format_probability(probability: float) -> str:
    """Format a probability as a percentage.

    >>> [format_probability(value) for value in (0.00001, 0.0512, 1.0)]
    ['<0.1%', '5.1%', '>99.9%']
    """
    if math.isnan(probability):
        return ""
    if probability < _MIN_PROBABILITY:
        return f"<{_MIN_PROBABILITY:.1%}"
    if probability > 1 - _MIN_PROBABILITY:
        return f">{1 - _MIN_PROBABILITY:.1%}"
    return f"{probability:.1%}"


def format_level(level: float) -> str:
    """Format a nominal level or rate, such as "95%" or "97.5%"."""
    return f"{100 * level:.10g}%"


def format_row_count(row_count: int) -> str:
    """Format a count with its noun, such as "1 row" or "1,200 rows"."""
    return f"{row_count:,} row{'s' * (row_count != 1)}"


def build_number_column(
    name: str, values: ArrayLike, spreads: ArrayLike | None = None, description: str = ""
) -> Column:
    """Build a numeric column. Without `spreads`, a column of integers has no decimals."""
    numbers = np.asarray(values, dtype=float)
    if spreads is None and not (numbers[np.isfinite(numbers)] % 1).any():
        spreads = 10.0
    return Column(name, format_numbers(numbers, spreads), numbers, description)


def build_interval_column(
    name: str,
    lower: ArrayLike,
    upper: ArrayLike,
    spreads: ArrayLike | None = None,
    description: str = "",
) -> Column:
    """Build a column of intervals that sorts by `lower`. The default spreads are the widths."""
    spreads = np.subtract(upper, lower) if spreads is None else spreads
    endpoints = zip(format_numbers(lower, spreads), format_numbers(upper, spreads), strict=True)
    return Column(name, [low and f"{low} to {high}" for low, high in endpoints], lower, description)


def build_probability_column(name: str, values: ArrayLike, description: str = "") -> Column:
    """Build a column of percentages."""
    numbers = np.asarray(values, dtype=float)
    return Column(name, list(map(format_probability, numbers.tolist())), numbers, description)


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))
