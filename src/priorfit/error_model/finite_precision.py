"""Corrections for the finite precision of the input columns.

Estimates that were rounded coarsely relative to their standard errors get the rounding error added.
The step is inferred here from compressed rows, during a fit, so that the model can store it and
apply it to new rows. `data.rounding` instead counts the printed digits of raw columns, to recover
standard errors from published intervals and p-values. Both apply `inflate_se_for_rounding`.

Standard errors that are floating-point round-off instead of 0, as a constant sample gives, are set
to 0. Otherwise such rows would have more weight in a fit than all the others together.
"""

import numpy as np

from priorfit.data import Data
from priorfit.data.normal import LocationData
from priorfit.data.reported_uncertainty import inflate_se_for_rounding
from priorfit.error_model.statistics import compute_interpolated_quantiles

# Compression cells are a quarter of a standard error long. Up to this se, in steps of the grid,
# each cell holds one grid value, which compression keeps exactly. Beyond it, rounding adds under
# 1% to the variance.
_MAX_SE_PER_STEP = 3.0
# An estimate is on the grid if it is within this many steps of a multiple of the step.
_GRID_TOLERANCE = 1e-4
# The proportion of the tested weight that must be on the grid. Other rows may have more digits.
_MIN_GRID_PROPORTION = 0.9
# With fewer tested rows, estimates on the grid are no evidence of rounding.
_MIN_TESTED_ROW_COUNT = 30
# The number of powers of ten that are tested, from the smallest that matters at this quantile of
# the standard errors.
_DECADE_COUNT, _PRECISE_ROW_QUANTILE = 3, 0.05
# Beyond this many steps from 0, the grid test is unreliable in floating point.
_MAX_STEP_COUNT = 1e9
# Round-off in a computation on values up to about 1e6 is below this.
_MAX_ROUNDOFF_SE = 1e-9
# Round-off lies at least this factor below every real standard error and below the typical
# estimate. No design makes one row 1e18 times as informative as the next.
_MIN_GAP_RATIO = 1e9
# With a smaller proportion of the weight, the rows above the gap are the anomaly.
_MIN_REGULAR_PROPORTION = 0.05


def find_rounding_step(rows: Data) -> float:
    """Return the largest power of ten that divides the precise rows' estimates, or 0 if none does.

    `rows` are compressed. Only steps that are not negligible relative to their se are tested.
    """
    x, se, weights = rows.estimate(), np.broadcast_to(rows.width(), len(rows)), rows.weights
    min_exponent = np.ceil(
        np.log10(
            compute_interpolated_quantiles(se, weights, [_PRECISE_ROW_QUANTILE])[0]
            / _MAX_SE_PER_STEP
        )
    )
    rounding_step = 0.0
    for step in 10.0 ** (min_exponent + np.arange(_DECADE_COUNT)):
        # An estimate of 0 is on every grid, so it is not tested.
        is_tested = (se < _MAX_SE_PER_STEP * step) & (np.abs(x) < _MAX_STEP_COUNT * step)
        is_tested &= np.abs(x) > _GRID_TOLERANCE * step
        positions, tested_weights = x[is_tested] / step, weights[is_tested]
        is_on_grid = np.abs(positions - np.rint(positions)) < _GRID_TOLERANCE
        total_weight = tested_weights.sum()
        if total_weight < _MIN_TESTED_ROW_COUNT:
            continue
        if tested_weights @ is_on_grid < _MIN_GRID_PROPORTION * total_weight:
            break
        rounding_step = float(step)
    return rounding_step


def widen_rounded_rows(rows: Data, step: float) -> Data:
    """Return informative `rows` with the error of rounding to multiples of `step` in their se."""
    if not step:
        return rows
    widened = rows.take(slice(None))
    widened.columns["se"] = np.asarray(inflate_se_for_rounding(rows.width(), np.array(step)))
    return widened


def find_roundoff_threshold(rows: Data) -> float:
    """Return the standard error below which every se in `rows` is round-off, or 0 if none is."""
    if not isinstance(rows, LocationData) or not np.any(rows.width() < _MAX_ROUNDOFF_SE):
        return 0.0
    rows = rows.take_informative(rows.get_fitted_mask())
    se = np.unique(rows.se)
    has_gap = (se[:-1] < _MAX_ROUNDOFF_SE) & (se[1:] > _MIN_GAP_RATIO * se[:-1])
    for index in np.flatnonzero(has_gap)[::-1]:
        regular_rows = rows.take(rows.se > se[index])
        if (
            regular_rows.weights.sum() >= _MIN_REGULAR_PROPORTION * rows.weights.sum()
            and np.median(np.abs(regular_rows.x)) > _MIN_GAP_RATIO * se[index]
        ):
            return float(np.sqrt(se[index] * se[index + 1]))
    return 0.0


def zero_roundoff_errors(data: Data, threshold: float) -> Data:
    """Return `data` with each standard error below `threshold` set to 0, so its row is exact."""
    if not threshold:
        return data
    zeroed = data.take(slice(None))
    zeroed.columns["se"] = np.where(data.width() < threshold, 0.0, data.width())
    zeroed.index, zeroed.is_all_informative = data.index, False
    return zeroed


def drop_roundoff_rows(
    rows: Data, row_counts: dict[str, int], threshold: float
) -> tuple[Data, dict[str, int]]:
    """Drop compressed `rows` with se below `threshold`, and count them as exact in `row_counts`."""
    if not threshold:
        return rows, row_counts
    is_roundoff = rows.width() < threshold
    # Compression keeps weights and not row counts, so the count is an estimate for weighted rows.
    proportion = rows.weights[is_roundoff].sum() / rows.weights.sum()
    roundoff_count = min(round(proportion * row_counts["fitted"]), row_counts["fitted"] - 1)
    updated_counts = {
        "fitted": row_counts["fitted"] - roundoff_count,
        "exact": row_counts["exact"] + roundoff_count,
    }
    return rows.take(~is_roundoff), row_counts | updated_counts
