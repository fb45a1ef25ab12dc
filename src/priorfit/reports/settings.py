"""The questions that a report answers, and the settings that all of its sections share."""

from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import AxisScale
from priorfit.posteriors.arguments import Null, validate_null
from priorfit.validation import validate_integer, validate_number, validate_proportion

# The conventional false sign rate, at which discoveries are counted if no decision is requested.
_DEFAULT_FALSE_SIGN_RATE = 0.05

RowOrder = Literal["highest", "evidence", "extremes"]


@dataclass(frozen=True)
class Decisions:
    """The decisions to report. The fields are the arguments of `pf.report` of the same names."""

    threshold: float | None = None
    fsr: float | None = None
    fdr: float | None = None
    top: int | None = None
    ranks: bool = False

    def __post_init__(self) -> None:
        if self.fsr is not None and self.fdr is not None:
            raise InputError(f"give fsr or fdr, not both: got fsr={self.fsr} and fdr={self.fdr}")
        for name, rate in (("fsr", self.fsr), ("fdr", self.fdr)):
            if rate is not None:
                validate_proportion(name, rate, _DEFAULT_FALSE_SIGN_RATE)
        if self.threshold is not None:
            validate_number("threshold", self.threshold)
        if self.top is not None:
            validate_integer("top", self.top)
        if not isinstance(self.ranks, bool | np.bool_):
            raise InputError(f"ranks must be True or False, got {self.ranks!r}")

    @property
    def error_rate(self) -> float | None:
        """The rate at which discoveries are selected, if they are."""
        return self.fdr if self.fsr is None else self.fsr

    @property
    def row_order(self) -> RowOrder:
        """Which rows are listed: the highest means, the lowest error rates, or both extremes."""
        if self.threshold is not None or self.top is not None:
            return "highest"
        return "extremes" if self.error_rate is None or self.ranks else "evidence"


@dataclass(frozen=True)
class ReportSettings:
    """Validated settings. `null` and the threshold are on the scale of theta."""

    decisions: Decisions
    level: float
    #: The ends of the null interval, or None if there is no null.
    null: tuple[float, float] | None
    row_order: RowOrder
    #: The scale on which results are shown.
    scale: AxisScale
    #: Whether the user requested any decision.
    has_requests: bool
    #: The note on a row whose standard error is 0.
    exact_row_note: str = "Exact"

    @classmethod
    def from_arguments(
        cls,
        data: Data,
        decisions: Decisions | None = None,
        level: float = 0.95,
        null: Null = None,
        is_ratio: bool = False,
    ) -> Self:
        """Resolve the defaults for `data`. If `is_ratio`, theta is shown as exp(theta)."""
        decisions, null_bounds = decisions or Decisions(), None
        row_order, has_requests = decisions.row_order, decisions != Decisions()
        if not (null is None and data.default_null is None and decisions.error_rate is None):
            low, high = validate_null(null, data)
            null_bounds = float(low), float(high)
            if not has_requests:
                decisions = replace(decisions, fsr=_DEFAULT_FALSE_SIGN_RATE)
        level = validate_proportion("level", level, 0.95)
        return cls(
            decisions, level, null_bounds, row_order, AxisScale(data.name, is_ratio), has_requests
        )

    @property
    def reference_value(self) -> float | None:
        """The value of theta that plots mark: the threshold, or else a point null."""
        value = self.decisions.threshold
        if value is None and self.null is not None and self.null[0] == self.null[1]:
            value = self.null[0]
        return value

    def to_display(self, values: ArrayLike) -> Floats:
        """Convert values of theta to the scale on which results are shown."""
        with np.errstate(over="ignore"):
            return np.asarray(np.exp(values) if self.scale.is_ratio else values, dtype=float)

    def format_constant(self, value: float) -> str:
        """Format a threshold or a null value as the user gave it."""
        # The exponential of a round logarithm has no short exact form.
        return f"{float(self.to_display(value)):,.{6 if self.scale.is_ratio else 10}g}"

    def format_null(self) -> str:
        """Format the null, as in "exactly 0" or "between -1 and 1"."""
        low, high = map(self.format_constant, self.null or ())
        return f"exactly {low}" if low == high else f"between {low} and {high}"

    def format_directions(self) -> tuple[str, str]:
        """Format the two sides of the null, as in "above 0" and "below 0"."""
        low, high = map(self.format_constant, self.null or ())
        return f"above {high}", f"below {low}"
