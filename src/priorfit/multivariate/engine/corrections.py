"""The univariate corrections of standard errors, applied to each column before a joint fit.

A standard error may share its estimate's noise, or be noisy itself. Taken literally, either makes
null rows look like effects.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy import special

from priorfit.data import Normal
from priorfit.error_model.model import ErrorModel
from priorfit.error_model.selection import select_error_model
from priorfit.errors import InputError
from priorfit.families import Auto
from priorfit.fitting.serialisation.document import Record
from priorfit.fitting.serialisation.records import decode_error_model, encode_error_model
from priorfit.multivariate.engine.rows import Cells, build_cells
from priorfit.numerics.arrays import Floats

# A Student t cell gets the normal error with the same tail probability about its column's centre,
# up to this t statistic. Larger ones are real effects, whose errors should not grow with them.
_MAX_MATCHED_STATISTIC = 6.0
# Below this t statistic the matched error is at its limit, and the ratio that gives it is 0 / 0.
_MIN_MATCHED_STATISTIC = 0.01
# The lower quartile of |z| is 0.32 in null rows. Above this value, most deviations are effects,
# which tail matching would mistake for errors and so underestimate.
_MAX_NULL_QUARTILE = 0.42
# At this t statistic, the matched error has about the variance of the Student t error.
_VARIANCE_MATCHING_STATISTIC = 1.8
# Evenly spaced rows, at least this many, select a correction. It has only a few parameters.
_MAX_ROW_COUNT = 100_000


class ColumnCorrection(NamedTuple):
    """The error model of one `column`, and the location of most of its effects.

    `error_share` is the share of an estimate's deviation from `centre` that may be error.
    """

    column: int
    error_model: ErrorModel
    centre: float
    error_share: float

    def record(self) -> dict[str, Any]:
        """Encode the correction. `decode_correction` is the inverse."""
        error_model = encode_error_model(self.error_model)
        return {**self._asdict(), "error_model": error_model}


def decode_correction(record: Record, column_count: int) -> ColumnCorrection:
    """Invert `ColumnCorrection.record`, for `column_count` input columns."""
    column = record.get_value("column", int)
    if not 0 <= column < column_count:
        raise InputError(f"corrections must be for columns 0 to {column_count - 1}, not {column}")
    error_model = decode_error_model(record.get_record("error_model"))
    if not 0 < (error_share := record.get_number("error_share")) <= 1:
        raise InputError(f"a correction's error_share must be in (0, 1], not {error_share}")
    return ColumnCorrection(int(column), error_model, record.get_number("centre"), error_share)


def format_correction_notes(corrections: tuple[ColumnCorrection, ...]) -> list[str]:
    """Return lines for a fit's summary."""
    return [
        f"column {column}: {note}"
        for column, error_model, _, _ in corrections
        for note in error_model.format_notes()
    ]


def has_heavy_tails(corrections: tuple[ColumnCorrection, ...]) -> bool:
    """Return whether any column's standard errors are noisy enough to give Student t errors."""
    return any(m.has_heavy_tails for each in corrections for m in each.error_model.noise_models)


def select_corrections(
    x: Floats, se: Floats, centre: Floats | None, sample_size: Floats | None = None
) -> tuple[ColumnCorrection, ...]:
    """Return the corrections that columns need. The default `centre` is each one's median."""
    corrections, stride = [], max(len(x) // _MAX_ROW_COUNT, 1)
    for column in range(x.shape[1]):
        cells = _extract_cells(x[::stride], se[::stride], column)
        if not (is_used := cells.is_informative).any():
            continue
        sizes = None if sample_size is None else sample_size[::stride][is_used, column]
        data = Normal(cells.x[is_used], cells.se[is_used], sample_size=sizes)
        error_model = select_error_model(data, len(data), Auto(), is_compressed=False).error_model
        if error_model is not None:
            location = np.median(data.estimate()) if centre is None else centre[column]
            quartile = np.quantile(np.abs(data.estimate() - location) / data.width(), 0.25)
            share = (_MAX_NULL_QUARTILE / max(quartile, _MAX_NULL_QUARTILE)) ** 2
            corrections.append(ColumnCorrection(column, error_model, float(location), float(share)))
    return tuple(corrections)


def apply_corrections(
    x: Floats,
    se: Floats,
    corrections: tuple[ColumnCorrection, ...],
    sample_size: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Return the corrected estimates and standard errors, as copies if any column changes."""
    if not corrections:
        return x, se
    x, se = np.array(x), np.array(se)
    for column, error_model, centre, error_share in corrections:
        if not (is_used := _extract_cells(x, se, column).is_informative).any():
            continue
        sizes = None if sample_size is None else sample_size[is_used, column]
        rows = Normal(x[is_used, column], se[is_used, column], sample_size=sizes)
        data = error_model.correct_rows(rows).data
        estimates, errors = data.estimate(), data.width()
        if (degrees := data.columns.get("df")) is not None:
            statistics = error_share * np.abs(estimates - centre) / errors
            if error_share < 1:
                statistics = np.maximum(statistics, _VARIANCE_MATCHING_STATISTIC)
            statistics = np.clip(statistics, _MIN_MATCHED_STATISTIC, _MAX_MATCHED_STATISTIC)
            errors = errors * statistics / -special.ndtri(special.stdtr(degrees, -statistics))
        x[is_used, column], se[is_used, column] = estimates, errors
    return x, se


def _extract_cells(x: Floats, se: Floats, column: int) -> Cells:
    return build_cells(x[:, column], se[:, column], None, None)
