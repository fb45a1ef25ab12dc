"""The total effect of --total. (`total_rows` detects rows of the input that are totals.)"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from priorfit.cli.shrink.experiment_columns import IS_SELECTED
from priorfit.data.row_store import Columns
from priorfit.errors import InputError
from priorfit.posteriors import Posterior
from priorfit.posteriors.decisions.totals import RowSums, Total, TotalSums
from priorfit.tables import format_count

# The indicator columns that can select the rows, with their adjectives.
_ADJECTIVES = {
    IS_SELECTED: "selected",
    "chosen": "chosen",
    "ship": "shipped",
    "discovery": "discovered",
    "top": "top",
}


def list_selecting_columns(names: list[str]) -> list[str]:
    """Return the columns among `names` that must all be 1 in a row of the total."""
    return [IS_SELECTED] if IS_SELECTED in names else [key for key in _ADJECTIVES if key in names]


def describe_selection(names: list[str]) -> str:
    """Return the adjectives of the rows of the total, such as "chosen and shipped"."""
    return " and ".join(_ADJECTIVES[name] for name in list_selecting_columns(names)) or "analysed"


def compute_selected_sums(
    posterior: Posterior, columns: Columns, multipliers: ArrayLike | None, compound: bool
) -> TotalSums:
    """Return the additive form of the total of the rows that `columns` select."""
    is_selected = np.ones(len(posterior), bool)
    for name in list_selecting_columns(list(columns)):
        is_selected &= columns[name] == 1
    try:
        return posterior.compute_total_sums(is_selected, multipliers=multipliers, compound=compound)
    except InputError as error:
        if "compound=True" not in str(error):
            raise
        raise InputError(
            "--compound needs relative lifts above -1, as fractions, but a posterior mean is -1 or "
            "less: for percentages, give --multiplier 0.01"
        ) from None


def fold_prior_variance(sums: TotalSums) -> TotalSums:
    """Return equivalent sums without the arrays of the prior, which many groups would multiply."""
    added = sums.prior.compute_row_sums() if sums.prior else RowSums()
    return TotalSums(sums.rows + added, None, sums.is_compounded)


def format_total(
    total: Total, selection: str, is_ratio: bool = False, has_multipliers: bool = False
) -> Iterator[str]:
    """Yield the summary's lines. If `is_ratio`, theta is the logarithm of a ratio."""
    kind = "Compounded" if total.is_compounded else "Total"
    rows = format_count(total.row_count, "row").replace(" ", f" {selection} ")
    if not total.row_count:
        yield f"{kind} effect of {rows}: 0"
        return
    is_log = is_ratio and not total.is_compounded
    yield f"{kind} effect of {rows}{', on the log scale' * is_log}: {format_estimate(total)}"
    # With multipliers such as revenue, the exponential of the sum is not a ratio.
    if is_log and not has_multipliers and abs(total.upper) < math.log(np.finfo(float).max):
        mean, lower, upper = np.exp([total.mean, total.lower, total.upper])
        yield f"  as a product of ratios: {mean:.4g} ({lower:.4g} to {upper:.4g})"
    yield f"  the raw estimates of these rows give {_format_value(total, total.naive)}"
    if total.missing_count:
        yield f"  it omits {format_count(total.missing_count, 'row')} with no result"


def format_estimate(total: Total) -> str:
    """Format the mean and the interval of `total`."""
    mean, lower, upper = (_format_value(total, v) for v in (total.mean, total.lower, total.upper))
    return f"{mean} ({100 * total.level:g}% interval {lower} to {upper})"


def _format_value(total: Total, value: float) -> str:
    return f"{100 * value:.4g}%" if total.is_compounded else f"{value:.4g}"
