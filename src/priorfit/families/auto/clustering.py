"""Separation of outliers and distant clusters of rows, which `auto` fits independently."""

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import Floats

# A row's theta is plausible within this many widths of its estimate.
_PLAUSIBLE_RADIUS = 5.0
# Every gap between clusters must exceed this multiple of the longest cluster. A heavy tail has no
# such gaps, so it is not split.
_MIN_GAP_RATIO = 3.0
# The largest number of clusters that one level of the recursion can produce.
_MAX_CLUSTER_COUNT = 16


def compute_plausible_intervals(rows: Data) -> tuple[Floats, Floats]:
    """Return the lower and upper limits of each row's plausible theta, on the stabilised scale."""
    estimates, radii = (
        rows.stabilise(rows.estimate()),
        _PLAUSIBLE_RADIUS * rows.compute_effective_width(),
    )
    return estimates - radii, estimates + radii


def split_into_clusters(rows: Data) -> list[Data]:
    """Split `rows` recursively at gaps that are long compared with the resulting clusters."""
    lower, upper = compute_plausible_intervals(rows)
    order = np.argsort(lower)
    lower, upper = lower[order], np.maximum.accumulate(upper[order])
    gaps = lower[1:] - upper[:-1]
    gap_indices = np.argsort(-gaps)[: _MAX_CLUSTER_COUNT - 1]
    for split_count in range(1, len(gap_indices) + 1):
        split_indices = np.sort(gap_indices[:split_count]) + 1
        lengths = upper[np.append(split_indices - 1, -1)] - lower[np.append(0, split_indices)]
        if gaps[gap_indices[split_count - 1]] > _MIN_GAP_RATIO * lengths.max():
            groups = (rows.take(np.sort(group)) for group in np.split(order, split_indices))
            return [cluster for group in groups for cluster in split_into_clusters(group)]
    return [rows]
