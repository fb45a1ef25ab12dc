"""Johnstone's Tables 1 to 3, recomputed and compared with the printed values."""

import math
from collections.abc import Callable
from decimal import ROUND_DOWN, ROUND_HALF_UP, Decimal
from typing import NamedTuple

from priorfit.markup import add_summary_display, format_summary
from priorfit.minimax.exact import geometric
from priorfit.minimax.expansions import (
    approximate_risk,
    approximate_soft_threshold,
    solve_spacing_and_offset,
    staircase_rule,
)
from priorfit.minimax.tuning import soft_threshold

# The printed values, with eps in the first column. They are used for comparison only.
_PRINTED_TABLE_1 = """
0.075  2.40     2.27     -0.12    2.00e-1  3.88e-1  NA       NA
0.05   2.47     2.44     -0.02    1.50e-1  2.99e-1  NA       NA
0.04   2.52     2.53     0.01     1.28e-1  2.57e-1  NA       NA
0.03   2.58     2.64     0.06     1.04e-1  2.10e-1  NA       NA
0.02   2.66     2.79     0.13     7.69e-2  1.56e-1  NA       NA
0.01   2.81     3.03     0.23     4.52e-2  9.21e-2  NA       NA
0.005  2.96     3.25     0.30     2.62e-2  5.29e-2  NA       NA
0.002  3.15     3.52     0.39     1.25e-2  2.48e-2  NA       NA
0.001  3.29     3.71     0.45     7.04e-3  1.38e-2  NA       NA
0.0001 3.73     4.29     0.59     9.78e-4  1.84e-3  NA       NA
1e-05  4.15     4.79     0.69     1.26e-4  2.30e-4  NA       NA
1e-06  4.53     5.25     0.77     1.57e-5  2.76e-5  1.39e-5  7.31e-6
1e-07  4.89     5.67     0.84     1.88e-6  3.22e-6  1.66e-6  1.51e-6
1e-08  5.23     6.06     0.90     2.19e-7  3.68e-7  1.94e-7  1.95e-7
1e-09  5.55     6.43     0.94     2.52e-8  4.14e-8  2.24e-8  2.32e-8
1e-10  5.86     6.78     0.98     2.84e-9  4.60e-9  2.54e-9  2.67e-9
1e-11  6.16     7.11     1.02     3.18e-10 5.06e-10 2.85e-10 3.02e-10
1e-12  6.45     7.43     1.05     3.51e-11 5.52e-11 3.17e-11 3.36e-11
1e-15  7.24     8.31     1.14     4.54e-14 6.90e-14 4.14e-14 4.40e-14
1e-18  7.98     9.10     1.20     5.60e-17 8.28e-17 5.16e-17 5.46e-17
"""

_PRINTED_TABLE_2 = """
0.2    0.3907   0.4100   0.4100   2.4781   4.2655
0.1    0.2481   0.2604   0.2600   2.5890   4.6248
0.05   0.1534   0.1602   0.1670   2.7018   4.9684
0.02   0.0784   0.0811   0.0873   2.8564   5.4028
0.01   0.0461   0.0474   0.0522   2.9776   5.7182
0.005  0.0267   0.0272   0.0306   3.1012   6.0227
0.002  0.0127   0.0128   0.0148   3.2662   6.4096
0.001  0.0071   0.0072   0.0084   3.3911   6.6913
"""

# Only the column for the minimax risk is legible. Its values of eps are inferred, and its first
# entry, 0.105, matches none.
_PRINTED_TABLE_3 = """
0.075  0.195
0.05   0.148
0.04   0.126
0.03   0.103
0.02   7.65e-2
0.01   4.51e-2
0.005  2.62e-2
0.002  1.25e-2
0.001  7.04e-3
0.0005 3.92e-3
0.0002 1.79e-3
0.0001 9.78e-4
5e-05  5.32e-4
"""


class TableCell(NamedTuple):
    """One entry of a table.

    Attributes
    ----------
    value : float
        The computed value, or NaN where its formula is undefined.
    printed : str or None
        The value in the paper, if it is legible.
    """

    value: float
    printed: str | None = None

    @property
    def differs(self) -> bool:
        """Whether `printed` equals neither the rounded nor the truncated `value`."""
        if self.printed is None:
            return False
        if self.printed == "NA" or math.isnan(self.value):
            return (self.printed == "NA") != math.isnan(self.value)
        printed = Decimal(self.printed)
        rounding_modes = (ROUND_DOWN, ROUND_HALF_UP)
        return all(
            Decimal(self.value).quantize(printed, mode) != printed for mode in rounding_modes
        )


@add_summary_display
class PaperTable(NamedTuple):
    """A table's `title`, and its `rows` as a mapping from eps to cells by column name."""

    title: str
    rows: dict[float, dict[str, TableCell]]

    def __str__(self) -> str:
        header = ["eps", *next(iter(self.rows.values()))]
        rows = [[eps, *(cell.value for cell in row.values())] for eps, row in self.rows.items()]
        return format_summary(self.title, table=[header, *rows], max_row_count=len(rows))


def tables() -> list[PaperTable]:
    """Recompute Johnstone's Tables 1 to 3.

    Returns
    -------
    list of PaperTable
        Each has a `title` and `rows`. ``rows[eps][column]`` holds the computed `value`, the
        `printed` value, and whether it `differs`. A column such as "(10)" holds that equation.

    Examples
    --------
    >>> cell = tables()[1].rows[0.2]["m_up"]
    >>> round(cell.value, 4), cell.printed, cell.differs
    (0.4146, '0.4100', True)
    """
    return [
        _build_table(
            "Table 1: approximations to the minimax risk", _compute_expansion_row, _PRINTED_TABLE_1
        ),
        _build_table(
            "Table 2: bounds from the geometric prior", _compute_bounds_row, _PRINTED_TABLE_2
        ),
        _build_table("Table 3: the best soft threshold", _compute_threshold_row, _PRINTED_TABLE_3),
    ]


def _build_table(
    title: str, compute_row: Callable[[float], dict[str, float]], printed_text: str
) -> PaperTable:
    """Compute a row for each line of `printed_text`, whose values belong to the last columns."""
    rows = {}
    for eps, *printed_values in map(str.split, printed_text.strip().splitlines()):
        values = compute_row(float(eps))
        printed = dict(zip(list(values)[-len(printed_values) :], printed_values, strict=True))
        rows[float(eps)] = {
            name: TableCell(value, printed.get(name)) for name, value in values.items()
        }
    return PaperTable(title, rows)


def _compute_expansion_row(eps: float) -> dict[str, float]:
    n, a = solve_spacing_and_offset(eps)
    risks = {f"({equation})": approximate_risk(eps, equation) for equation in (10, 15, 13, 14)}
    return {"n": n, "n0": math.sqrt(-2 * math.log(eps)), "a": a, **risks}


def _compute_bounds_row(eps: float) -> dict[str, float]:
    bounds = geometric(eps)
    return {
        "m_lo": bounds.lower,
        "m_up": bounds.upper,
        "soft": soft_threshold(eps).risk,
        "n_lo": bounds.spacing,
        "theta_max": bounds.worst_theta,
    }


def _compute_threshold_row(eps: float) -> dict[str, float]:
    (threshold, risk), exact = approximate_soft_threshold(eps), soft_threshold(eps)
    return {
        "(16)": threshold,
        "(17)": risk,
        "threshold": exact.threshold,
        "risk": exact.risk,
        # Unlike Table 1, this keeps the factor 1 - eps on the risk at zero.
        "m": approximate_risk(eps) - eps * staircase_rule(eps).approximate_risk_at_zero(),
    }
