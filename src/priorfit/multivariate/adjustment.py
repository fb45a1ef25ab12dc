"""Adjustments for estimated standard errors, which precede the fit and every posterior.

A standard error that is too small by chance makes a null cell look like an effect. Given sample
sizes, each column gets the univariate moderation. Without them, one column seldom reveals that
noise, but the columns of a row share a sample size, so together they do.
"""

from typing import Any, NamedTuple

import numpy as np

from priorfit.errors import InputError
from priorfit.fitting.serialisation.document import Record, encode_value
from priorfit.multivariate.engine.corrections import (
    ColumnCorrection,
    apply_corrections,
    decode_correction,
    format_correction_notes,
    select_corrections,
)
from priorfit.multivariate.engine.rows import Standardiser
from priorfit.multivariate.engine.screening import screen_columns
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks

# Cells in the evenly spaced rows that test for noise.
_SAMPLE_CELL_COUNT = 12_000
# Fewer rows with two usable cells cannot reveal noise.
_MIN_ROW_COUNT = 10
# The range of the residual log standard errors' sd that is tested. The lower end is the noise of
# about 300 degrees of freedom, which is harmless, and the upper end that of about 5.
_MIN_RESIDUAL_SD, _MAX_RESIDUAL_SD = 0.03, 0.3
# The gain in log-likelihood that shows noise. It is low because errors are only ever raised.
_MIN_GAIN = 1.0
# The noise that a row's errors share remains, and gives Student t tails. On d degrees of freedom
# the residuals' variance is about 1 / (4 d), and this multiple of it inflates errors by 1 + 1 / d.
_TAIL_FACTOR = 4.0
# A standard error is raised by at most this factor, since a far smaller one is not due to chance.
_MAX_INFLATION = 2.5
# Estimates beyond this many standard errors say nothing about the noise.
_MAX_Z_SCORE = 1e6

_FLOOR_NOTE = (
    "standard errors look noisy, so those that are small for their row were raised: "
    "pass sample_size if it is known"
)


class ErrorAdjustment(NamedTuple):
    """A map from the given estimates and standard errors to those that the prior applies to.

    Attributes
    ----------
    log_se_offsets : ndarray of shape (column_count,), or None
        Each column's median log se. If given, a log se is raised to its column's offset plus its
        row's mean deviation from the offsets, and further if its row's deviations vary widely.
    corrections : tuple of ColumnCorrection
        The columns' error models, which need sample sizes.
    """

    log_se_offsets: Floats | None = None
    corrections: tuple[ColumnCorrection, ...] = ()

    def adjust_rows(
        self, x: Floats, se: Floats, sample_size: Floats | None
    ) -> tuple[Floats, Floats]:
        """Return the adjusted `x` and `se`, which are copies only if they change."""
        if self.corrections and sample_size is None:
            raise InputError("the model was fitted with sample_size: pass it with the data")
        if self.log_se_offsets is not None:
            raised = np.empty(se.shape)
            for rows in iterate_blocks(len(x), BLOCK_ENTRY_COUNT // x.shape[1]):
                residuals = _compute_residuals(x[rows], se[rows], self.log_se_offsets)
                squares = np.square(residuals).sum(axis=1, keepdims=True)
                counts = np.maximum(np.count_nonzero(residuals, axis=1, keepdims=True), 1)
                logs = np.maximum(-residuals, 0) + _TAIL_FACTOR * squares / counts
                raised[rows] = se[rows] * np.exp(np.minimum(logs, np.log(_MAX_INFLATION)))
            se = raised
        return apply_corrections(x, se, self.corrections, sample_size)

    def format_notes(self) -> list[str]:
        """Return lines for a fit's summary."""
        notes = format_correction_notes(self.corrections)
        return notes if self.log_se_offsets is None else [_FLOOR_NOTE, *notes]

    def record(self) -> dict[str, Any]:
        """Encode the adjustment as JSON values. `decode_adjustment` is the inverse."""
        corrections = [correction.record() for correction in self.corrections]
        return dict(
            encode_value({"log_se_offsets": self.log_se_offsets, "corrections": corrections})
        )


def select_adjustment(
    x: Floats, se: Floats, sample_size: Floats | None, reference: int | None
) -> ErrorAdjustment:
    """Select the adjustment of rows of shape (row_count, column_count)."""
    if sample_size is not None:
        return ErrorAdjustment(None, select_corrections(x, se, None, sample_size))
    stride = max(x.size // _SAMPLE_CELL_COUNT, 1)
    x, se = x[::stride], se[::stride]
    is_usable = (se > 0) & (se < np.inf) & (np.abs(x) / _MAX_Z_SCORE < se)
    is_paired = is_usable & (is_usable.sum(axis=1, keepdims=True) > 1)
    if is_paired.any(axis=1).sum() < _MIN_ROW_COUNT or not is_usable.any(axis=0).all():
        return ErrorAdjustment()
    x, se = np.where(is_usable, x, np.nan), np.where(is_usable, se, np.nan)
    offsets = np.nanmedian(np.log(se), axis=0)
    residuals = _compute_residuals(x, se, offsets)
    if not _MIN_RESIDUAL_SD < residuals[is_paired].std() < _MAX_RESIDUAL_SD:
        return ErrorAdjustment()
    scales = np.exp(offsets if reference is None else np.delete(offsets, reference))
    standardiser = Standardiser(scales, 0.0, np.eye(len(offsets)), reference)
    given, smoothed = (
        screen_columns(standardiser.standardise_rows(x, errors), np.ones(len(x))).log_likelihood
        for errors in (se, se * np.exp(-residuals))
    )
    return ErrorAdjustment(offsets if smoothed - given > _MIN_GAIN else None)


def decode_adjustment(record: Record, column_count: int) -> ErrorAdjustment:
    """Invert `ErrorAdjustment.record`, for `column_count` input columns."""
    offsets = None
    if record.has_value("log_se_offsets"):
        offsets = record.get_array("log_se_offsets", (column_count,))
    entries = record.get_records("corrections")
    return ErrorAdjustment(offsets, tuple(decode_correction(e, column_count) for e in entries))


def _compute_residuals(x: Floats, se: Floats, offsets: Floats) -> Floats:
    """Return each log se less its column's offset and its row's mean, or 0 if it is unusable."""
    is_usable = np.isfinite(x) & (se > 0) & (se < np.inf)
    deviations = (np.log(np.where(is_usable, se, 1)) - offsets) * is_usable
    # A huge error, which some programs give to a missing cell, must not raise its whole row.
    rows = np.arange(len(x))
    middle = np.maximum(is_usable.sum(axis=1) - 1, 0) // 2
    medians = np.sort(np.where(is_usable, deviations, np.inf), axis=1)[rows, middle]
    is_usable &= np.abs(deviations - medians[:, None]) < 2 * np.log(_MAX_INFLATION)
    means = (deviations * is_usable).sum(axis=1) / np.maximum(is_usable.sum(axis=1), 1)
    return np.asarray((deviations - means[:, None]) * is_usable)
