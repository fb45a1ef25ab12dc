"""Inference of the precision to which a column of published numbers was rounded."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from priorfit.data.columns import Column, to_float64
from priorfit.numerics.arrays import Floats, Indices

# Number of values that are inspected in each column, to estimate the `_GRID_FRACTION` quantile.
_MAX_SAMPLE_COUNT = 1024
# With fewer values, short decimal expansions are no evidence of rounding.
_MIN_VALUE_COUNT = 10
# Fraction of the values that must lie on the inferred grid. The others may be more precise.
_GRID_FRACTION = 0.9
# Fraction of the values that must lack decimals to show rounding to significant digits. Fewer can
# be the tail of a column with fixed decimals that ends at a power of ten.
_MIN_TRUNCATED_FRACTION = 0.05
# Ratios are conventionally printed with two decimals or more, so few rows suffice for them.
_MIN_RATIO_DECIMALS = 2
# Significant digits that can be distinguished from round-off, with the relative tolerance.
_FLOAT64_DIGITS, _FLOAT64_TOLERANCE = 12, 1e-15
_FLOAT32_DIGITS, _FLOAT32_TOLERANCE = 6, 1.2e-7
# The digit count of a value that has no short decimal expansion.
_UNROUNDED_DIGITS = 17
# Keeps powers of ten finite. It is beyond the range of valid estimates.
_MAX_EXPONENT = 100
# A resolution below this multiple of the standard error adds under 1% to the variance.
_NEGLIGIBLE_RESOLUTION = 0.35

#: The number of values with each pair of decimal exponent and significant digit count.
DigitCounts = Counter[tuple[int, int]]
# The key under which values equal to the null (0, or a ratio of 1) are counted.
_NULL_KEY = (0, 0)


@dataclass(frozen=True)
class DigitSummary:
    """The evidence of rounding in a set of rows. ``a + b`` summarises both sets of rows."""

    #: The digit counts of the estimates.
    estimates: DigitCounts
    #: The digit counts of the interval bounds, standard errors or variances.
    uncertainties: DigitCounts
    #: The smallest positive interval width or standard error.
    min_spread: float

    def __add__(self, other: "DigitSummary") -> "DigitSummary":
        return DigitSummary(
            self.estimates + other.estimates,
            self.uncertainties + other.uncertainties,
            min(self.min_spread, other.min_spread),
        )


#: The summary under which no value counts as rounded, and the identity of addition.
UNROUNDED = DigitSummary(Counter(), Counter(), np.inf)


def summarise_digits(columns: dict[str, Column], log: bool) -> DigitSummary:
    """Summarise the digits of the estimates and of their uncertainties.

    Parameters
    ----------
    columns : dict of str to ndarray
        The column ``x``, and optionally ``lower`` and ``upper``, ``se``, ``log_se`` or
        ``variance``. Others are ignored.
    log : bool
        Whether the values are ratios.

    Returns
    -------
    DigitSummary
    """
    null = float(log)
    estimates = _count_column_digits(columns["x"], null)
    if "lower" in columns:
        lower, upper = columns["lower"], columns["upper"]
        counts = _count_column_digits(lower, null) + _count_column_digits(upper, null)
        with np.errstate(invalid="ignore"):
            spreads = to_float64(upper) - to_float64(lower)
    elif (se := columns.get("se", columns.get("log_se"))) is not None and se.ndim:
        counts, spreads = _count_column_digits(se, 0), to_float64(se)
    elif (variance := columns.get("variance")) is not None and variance.ndim:
        counts, spreads = _count_column_digits(variance, 0), np.sqrt(np.abs(to_float64(variance)))
    else:
        return DigitSummary(estimates, Counter(), np.inf)
    return DigitSummary(estimates, counts, float(spreads.min(initial=np.inf, where=spreads > 0)))


def compute_resolution(values: Floats, counts: DigitCounts, log: bool, se: Floats) -> Floats:
    """Compute the width of each value's rounding interval, on the scale of theta.

    Parameters
    ----------
    values : ndarray of shape (row_count,) or ()
        Numbers as they were printed.
    counts : DigitCounts
        The digit counts of the whole column, of which `values` may be one partition.
    log : bool
        Whether the values are ratios, so that theta is their logarithm.
    se : ndarray of shape (row_count,) or ()
        Standard errors on the scale of theta.

    Returns
    -------
    ndarray of shape (row_count,) or ()
        0 for a value that is not rounded, or whose rounding is negligible beside `se`.
    """
    if (number_format := _infer_format(counts, log)) is None:
        return np.zeros(())
    with np.errstate(divide="ignore", invalid="ignore"):
        resolution = number_format.compute_resolution(values, log)
        is_significant = resolution > _NEGLIGIBLE_RESOLUTION * se
    if not is_significant.any():
        return np.zeros(())
    values, is_significant = np.broadcast_arrays(np.atleast_1d(values), is_significant)
    # A value with more digits than the rest of its column was rounded less.
    extra_digits = number_format.count_extra_digits(values)
    return np.where(is_significant, resolution / 10**extra_digits, 0)


def quantise_ratio(ratios: Floats) -> Floats:
    """Round ratios to the nearest power of sqrt(2).

    A printed step divided by the exact ratio would make the standard error a smooth function of
    the estimate, which a fit would mistake for a dependence of theta on precision.
    """
    return np.exp2(np.round(2 * np.log2(ratios)) / 2)


class _NumberFormat(NamedTuple):
    """Values have at most `decimals` decimals and, if given, `significant_digits` digits."""

    decimals: int
    significant_digits: int | None = None

    def compute_resolution(self, values: Floats, log: bool) -> Floats:
        """Return the spacing of the printable numbers around each value, on the scale of theta."""
        step = 10.0**-self.decimals
        if self.significant_digits is None:
            return step / quantise_ratio(values) if log else np.asarray(step)
        relative_step = 10.0 ** (1 - self.significant_digits)
        if log:
            # The bound for all ratios. The exact spacing jumps tenfold at the null, so the
            # standard error would reveal the sign of the estimate.
            return np.asarray(relative_step)
        # Rounding to significant digits never produces 0.
        steps = np.maximum(step, relative_step * 10 ** _compute_exponents(values))
        return np.where(values == 0, 0, steps)

    def count_extra_digits(self, values: Floats) -> Floats:
        """Return how many more digits than this format each value has."""
        with np.errstate(all="ignore"):
            decimals = np.broadcast_to(float(self.decimals), len(values))
            if self.significant_digits is not None:
                decimals = self.significant_digits - 1 - _compute_exponents(values)
            scaled = np.abs(values) * 10**decimals
            # Counting digits is slow, and most values are on the grid.
            is_off_grid = np.abs(scaled - np.round(scaled)) > _FLOAT32_TOLERANCE * scaled
        exponents, digits = _count_digits(values[is_off_grid])
        extra_digits = np.zeros(len(values))
        extra_digits[is_off_grid] = np.maximum(digits - 1 - exponents - decimals[is_off_grid], 0)
        return extra_digits


def _infer_format(counts: DigitCounts, log: bool) -> _NumberFormat | None:
    """Return the coarsest format that explains the digit counts, or None if there is none."""
    keys = [key for key in counts if key != _NULL_KEY]
    if not keys:
        is_all_null = counts[_NULL_KEY] >= _MIN_VALUE_COUNT
        return _NumberFormat(_MIN_RATIO_DECIMALS) if log and is_all_null else None
    exponents, digits = np.array(keys).T
    frequencies = np.array([counts[key] for key in keys])
    decimals = np.where(digits == _UNROUNDED_DIGITS, np.inf, digits - 1 - exponents)
    order = np.argsort(decimals)
    cumulative = np.cumsum(frequencies[order])
    grid_decimals = decimals[order[np.searchsorted(cumulative, _GRID_FRACTION * cumulative[-1])]]
    if grid_decimals == np.inf:
        return None
    if cumulative[-1] < _MIN_VALUE_COUNT:
        return _NumberFormat(max(int(grid_decimals), _MIN_RATIO_DECIMALS)) if log else None
    max_digits = int(digits[decimals <= grid_decimals].max())
    # Values too large to show all the decimals within `max_digits` digits.
    truncated_count = frequencies[max_digits - 1 - exponents < grid_decimals].sum()
    has_fixed_digits = truncated_count >= max(
        _MIN_VALUE_COUNT, _MIN_TRUNCATED_FRACTION * cumulative[-1]
    )
    return _NumberFormat(int(grid_decimals), max_digits if has_fixed_digits else None)


def _count_column_digits(column: Column, null: float) -> DigitCounts:
    """Count digits in an evenly spaced sample, scaled to the size of the column."""
    column = np.atleast_1d(column)
    stride = len(column) // _MAX_SAMPLE_COUNT + 1
    sample = to_float64(column[::stride])
    null_count = stride * int(np.count_nonzero(sample == null))
    is_usable = np.isfinite(sample) & (sample != null) & (sample != 0)
    if stride > 1 and 2 * np.count_nonzero(is_usable) < len(sample):
        usable_values = column[np.isfinite(column) & (column != null) & (column != 0)]
        return _count_column_digits(usable_values, null) + Counter({_NULL_KEY: null_count})
    exponents, digits = _count_digits(sample[is_usable])
    counts = Counter(zip(exponents.tolist(), digits.tolist(), strict=True))
    return Counter({_NULL_KEY: null_count} | {key: stride * n for key, n in counts.items()})


def _compute_exponents(values: Floats) -> Floats:
    # The factor keeps a power of ten that was stored just below its value in the correct decade.
    exponents = np.floor(np.log10(np.abs(values) * (1 + _FLOAT32_TOLERANCE)))
    return np.clip(exponents, -_MAX_EXPONENT, _MAX_EXPONENT)


def _count_digits(values: Floats) -> tuple[Indices, Indices]:
    """Return the decimal exponents and significant digit counts of finite, non-zero values."""
    exponents = _compute_exponents(values)
    mantissas = np.abs(values) / 10.0**exponents
    with np.errstate(over="ignore"):
        is_float32 = values.astype(np.float32) == values
    digits = np.full(len(values), _UNROUNDED_DIGITS)
    for max_digits, tolerance in (
        (_FLOAT64_DIGITS, _FLOAT64_TOLERANCE),
        (_FLOAT32_DIGITS, _FLOAT32_TOLERANCE * is_float32),
    ):
        scaled = np.minimum(mantissas, 10) * 10.0 ** (max_digits - 1)
        integers = np.round(scaled)
        is_short = np.abs(scaled - integers) < tolerance * scaled
        short_values = integers[is_short].astype(np.int64)
        zero_counts = sum(short_values % 10**power == 0 for power in range(1, max_digits))
        digits[is_short] = np.minimum(digits[is_short], max_digits - zero_counts)
    return exponents.astype(np.intp), digits
