"""Summaries of the location and precision of rows, and weighted subsets of rows.

Grids are anchored on sums that compression preserves exactly. They are therefore equivariant under
a change of units, although the compressed rows are only approximately so.
"""

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import Floats, Indices
from priorfit.numerics.statistics import compute_weighted_quantiles

# Lowering each level slightly keeps rounding error from deciding between two rows when the level
# falls on a step of the distribution function.
_LEVEL_FACTOR = 1 - 1e-9


def _compute_relative_precisions(rows: Data) -> tuple[Floats, float]:
    """Return each row's precision divided by the maximum precision, and the minimum width."""
    width = rows.compute_effective_width()
    min_width = float(width.min())
    return np.broadcast_to((min_width / width) ** 2, len(rows)), min_width


def compute_typical_width(rows: Data) -> float:
    """Return the width of a row of mean precision."""
    precision, min_width = _compute_relative_precisions(rows)
    return min_width * float(rows.weights.sum() / (rows.weights @ precision)) ** 0.5


def compute_precise_row_width(rows: Data) -> float:
    """Return the width at the precision-weighted mean precision, which precise rows dominate."""
    precision, min_width = _compute_relative_precisions(rows)
    weighted_precision = rows.weights * precision
    return min_width * float(weighted_precision.sum() / (weighted_precision @ precision)) ** 0.5


def compute_pooled_estimate(rows: Data) -> float:
    """Return the precision-weighted mean of the estimates."""
    weighted_precision = rows.weights * _compute_relative_precisions(rows)[0]
    estimate = rows.estimate()
    origin = estimate[weighted_precision.argmax()]
    return float(origin + weighted_precision @ (estimate - origin) / weighted_precision.sum())


def compute_stabilised_estimates(rows: Data) -> Floats:
    """Return the estimates on the variance-stabilised scale."""
    return rows.stabilise(rows.estimate())


def compute_precise_row_se(rows: Data, theta: float) -> float:
    """Convert `compute_precise_row_width` to a standard error of theta, at `theta`."""
    width = compute_precise_row_width(rows)
    if rows.support[0] == -np.inf:
        return width
    with np.errstate(divide="ignore"):
        centre = rows.stabilise(np.array(theta))
    bounds = np.clip(centre + np.array([-width, width]), *rows.get_stabilised_support())
    se = float(np.abs(rows.unstabilise(bounds) - theta).max())
    # Errors that are proportional to theta vanish at 0.
    return se or width * float(rows.estimate().min())


def compute_theta_range(rows: Data, widths: float) -> tuple[float, float]:
    """Return the minimum and maximum theta within `widths` row widths of an estimate."""
    centre, margin = compute_stabilised_estimates(rows), widths * rows.compute_effective_width()
    lower, upper = rows.get_stabilised_support()
    bounds = max((centre - margin).min(), lower), min((centre + margin).max(), upper)
    low, high = rows.unstabilise(np.array(bounds))
    return float(low), float(high)


def compute_estimate_quantiles(rows: Data, levels: Floats) -> Floats:
    """Return quantiles of the stabilised estimates, without interpolation."""
    return compute_weighted_quantiles(
        compute_stabilised_estimates(rows), rows.weights, levels * _LEVEL_FACTOR
    )


def take_reweighted_rows(rows: Data, indices: Indices, weights: Floats) -> Data:
    """Return the rows at `indices`, with their weights replaced by `weights`."""
    columns = dict(rows.take(indices).columns)
    columns.pop("weights", None)
    return rows.from_validated_columns(weights, **columns)


def thin_rows(rows: Data, count: int) -> Data:
    """Return about `count` weighted rows, each representing a run of adjacent estimates.

    Runs shorten towards both ends, so an outlier represents only itself.
    """
    order = np.argsort(rows.estimate(), kind="stable")
    starts = np.unique((len(rows) * np.sin(np.linspace(0, np.pi / 2, count)) ** 2).astype(np.intp))
    starts = np.union1d(starts[starts < len(rows)], [len(rows) - 1])
    weights = rows.weights[order]
    totals = np.add.reduceat(weights, starts)
    # Take the weighted median of each run, so that rows are selected in proportion to weight.
    median_indices = np.searchsorted(np.cumsum(weights), np.cumsum(totals) - totals / 2)
    return take_reweighted_rows(rows, order[np.minimum(median_indices, len(rows) - 1)], totals)
