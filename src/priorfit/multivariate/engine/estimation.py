"""`estimate_model`: the choices among models for rows of effects."""

from dataclasses import replace

import numpy as np

from priorfit.errors import InputError
from priorfit.families import Auto
from priorfit.multivariate.engine import independent
from priorfit.multivariate.engine.comparison import (
    fit_columns,
    may_prefer_column_fits,
    prefers_column_fits,
)
from priorfit.multivariate.engine.corrections import (
    ColumnCorrection,
    apply_corrections,
    format_correction_notes,
    has_heavy_tails,
    select_corrections,
)
from priorfit.multivariate.engine.guard import build_pattern_prior
from priorfit.multivariate.engine.joint import JointModel
from priorfit.multivariate.engine.model import MultivariateModel
from priorfit.multivariate.engine.rows import Cells, Standardiser, build_cells, validate_magnitudes
from priorfit.multivariate.engine.sampling import RowSample, RowSampler, compute_z_scores
from priorfit.multivariate.engine.screening import (
    screen_columns,
)
from priorfit.multivariate.engine.search import JointFit, JointSearch, Shapes, estimate_shapes
from priorfit.numerics.arrays import Floats

# With unequal errors, a row's time grows as the cube of this, and one row's matrices take 0.5 MB.
MAX_COLUMN_COUNT = 256
# Cells in a uniform sample of data that are not in memory: 64 MB of estimates and standard errors.
_UNIFORM_SAMPLE_CELL_COUNT = 4_000_000
# Cells from which the centre and the initial correlation are estimated.
_PILOT_CELL_COUNT = 400_000
# A column with fewer usable cells among them is read in full.
_MIN_PILOT_CELL_COUNT = 30
# A log standard error is outlying beyond this many median deviations, plus the next constant.
_MAX_DEVIATION_RATIO = 4.0
_MAX_LOG_DEVIATION = 2.0
# With a smaller sd of the log standard errors, their effect on the prior cannot be detected.
_MIN_SE_SPREAD = 0.05
# Cells in the sample of the univariate screen, and the least number of its rows.
_SCREEN_CELL_COUNT = 12_000
_MIN_SCREEN_ROW_COUNT = 400
# Exponents of the standard error to which effects may be proportional, after the default of 0,
# and the gain in log-likelihood for each column that one needs.
_SE_EXPONENTS = (0.5, 1.0)
_MIN_EXPONENT_GAIN = 3.0
# Standard errors whose logarithms have a smaller sd are equal, and need no correction.
_MIN_CORRECTED_SPREAD = 1e-5

_UNIDENTIFIED_NOTE = (
    "few rows are null, so correlated errors are hard to tell from shared effects: bounds allow "
    "for both, and passing the errors' correlation would sharpen the results"
)


def compute_sample_size(column_count: int) -> int:
    """Return the size of a uniform sample of rows that suffices for `estimate_model`."""
    return _UNIFORM_SAMPLE_CELL_COUNT // column_count


def estimate_model(
    x: Floats,
    se: Floats,
    correlation: Floats | None = None,
    reference: int | None = None,
    *,
    applied_corrections: tuple[ColumnCorrection, ...] | None = None,
) -> MultivariateModel:
    """Estimate the prior of rows of effects and, unless it is given, their errors' correlation.

    Parameters
    ----------
    x, se : ndarray of shape (row_count, column_count)
        Estimates and standard errors. A cell is missing unless both are finite, and exact if its
        standard error is 0.
    correlation : ndarray of shape (column_count, column_count), optional
        The positive definite correlation matrix of a row's errors.
    reference : int, optional
        A column to subtract from the others. Without `correlation`, errors are then independent.
    applied_corrections : tuple of ColumnCorrection, optional
        The corrections, if any, that the caller has selected and applied. No others are made.

    Returns
    -------
    MultivariateModel

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> effects = rng.normal(0, 3, (300, 1)) * (rng.random((300, 1)) < 0.3)
    >>> x = effects + rng.normal(size=(300, 4))
    >>> [pattern.name for pattern in estimate_model(x, np.ones(x.shape)).list_patterns()]
    ['null', 'shared']
    """
    if x.shape[1] > MAX_COLUMN_COUNT:
        raise InputError(f"x has {x.shape[1]} columns, but the limit is {MAX_COLUMN_COUNT}")
    is_estimated = correlation is None and reference is None and x.shape[1] > 1
    correlation = np.eye(x.shape[1]) if correlation is None else correlation
    scales, se_spread = _compute_column_scales(x, se, correlation, reference)
    standardiser = Standardiser(scales, 0.0, correlation, reference)
    validate_magnitudes(x, se, standardiser)
    centre, shapes = _estimate_centre_and_shapes(x, se, standardiser)
    corrections: tuple[ColumnCorrection, ...] = ()
    correct_errors = applied_corrections is None
    if correct_errors and reference is None and se_spread > _MIN_CORRECTED_SPREAD:
        corrections = select_corrections(x, se, centre)
    rows = Cells(x, se)
    if corrections:
        # Corrected rows are copies, so their number is bounded.
        stride = -(-len(x) // compute_sample_size(x.shape[1]))
        rows = Cells(x[::stride], se[::stride])
    corrected = apply_corrections(*rows, corrections)
    if corrections:
        scales, se_spread = _compute_column_scales(*corrected, correlation, reference)
        standardiser = replace(standardiser, column_scales=scales)
        centre, shapes = _estimate_centre_and_shapes(*corrected, standardiser)
    sampler = RowSampler(*corrected, standardiser, centre, shapes.core)
    screen_size = max(_SCREEN_CELL_COUNT // len(scales), _MIN_SCREEN_ROW_COUNT)
    screen_sample = sampler.draw_sample(screen_size, standardiser)
    if se_spread > _MIN_SE_SPREAD and reference is None:
        standardiser = _select_se_exponent(screen_sample)
    search = JointSearch(sampler, standardiser, centre / scales)
    if is_estimated:
        # Variation in noisy standard errors identifies the correlation only with a bias.
        if has_heavy_tails(applied_corrections or corrections):
            se_spread = 0.0
        fits = search.fit_unknown_correlation(shapes, se_spread * (1 - standardiser.se_exponent))
    else:
        fits = [search.fit_known_correlation()]
    model = _build_joint_model(fits, corrections, is_estimated)
    screen_sample = replace(screen_sample, standardiser=model.standardiser)
    if not may_prefer_column_fits(model, fits[0].learner, screen_sample):
        return model
    separate = fit_columns(x, se, model, Auto(correct_errors=correct_errors))
    return separate if prefers_column_fits(separate, model, fits[0].learner, rows) else model


def _build_joint_model(
    fits: list[JointFit], corrections: tuple[ColumnCorrection, ...], is_estimated: bool
) -> MultivariateModel:
    joint_models = tuple(
        JointModel(
            learner.sample.standardiser,
            build_pattern_prior(learner),
            learner.is_anchored or is_weakly_identified,
        )
        for learner, _, is_weakly_identified in fits
    )
    standardiser = joint_models[0].standardiser
    notes = format_correction_notes(corrections)
    if exponent := standardiser.se_exponent:
        notes.append(f"effects scale with their standard errors, to the power {exponent:g}")
    if len(fits) > 1:
        notes.append(_UNIDENTIFIED_NOTE)
    return MultivariateModel(
        standardiser, joint_models, None, corrections, is_estimated, fits[0].converged, tuple(notes)
    )


def _compute_column_scales(
    x: Floats, se: Floats, correlation: Floats, reference: int | None
) -> tuple[Floats, float]:
    """Return each column's typical standard error, and the typical sd of their logarithms.

    Both omit outlying errors, such as the huge ones that some programs give to missing cells.
    """
    stride = max(x.size // _PILOT_CELL_COUNT, 1)
    pilot = build_cells(x[::stride], se[::stride], correlation, reference)
    means, variances = np.zeros((2, pilot.x.shape[1]))
    for column, is_used in enumerate(pilot.is_informative.T):
        errors = pilot.se[is_used, column]
        if stride > 1 and len(errors) < _MIN_PILOT_CELL_COUNT:
            standardiser = Standardiser(means, 0.0, correlation, reference)
            cells = independent.extract_column(x, se, standardiser, column)
            errors = cells.se[cells.is_informative]
        if not len(errors):
            index = column + (reference is not None and column >= reference)
            raise InputError(
                f"column {index} has no usable cell: each is missing or has a standard error of 0"
            )
        logs = np.log(errors)
        deviations = np.abs(logs - np.median(logs))
        logs = logs[deviations <= _MAX_DEVIATION_RATIO * np.median(deviations) + _MAX_LOG_DEVIATION]
        means[column], variances[column] = logs.mean(), logs.var()
    return np.exp(means), float(np.sqrt(variances.mean()))


def _estimate_centre_and_shapes(
    x: Floats, se: Floats, standardiser: Standardiser
) -> tuple[Floats, Shapes]:
    """Return the columns' medians, or zero if rows are as near to it, and the rows' shapes."""
    stride = max(x.size // _PILOT_CELL_COUNT, 1)
    cells = build_cells(x[::stride], se[::stride], standardiser.correlation, standardiser.reference)
    is_informative = cells.is_informative
    medians = np.array(
        [
            np.median(column[is_used]) if is_used.any() else 0.0
            for column, is_used in zip(cells.x.T, is_informative.T, strict=True)
        ]
    )
    if not (is_used := is_informative.any(axis=1)).any():
        return medians, Shapes(np.eye(len(medians)), np.eye(len(medians)))
    centres = (0 * medians, medians)
    scores = [compute_z_scores(cells.x - centre, cells.se)[is_used] for centre in centres]
    from_zero, from_medians = (np.quantile(np.square(z).sum(axis=1), 0.25) for z in scores)
    index = int(from_medians * (1.2 + 4 / is_used.sum()) < from_zero and is_used.sum() > 4)
    return centres[index], estimate_shapes(scores[index], is_informative[is_used])


def _select_se_exponent(sample: RowSample) -> Standardiser:
    """Select the power of the standard errors to which effects are proportional."""

    def compute_log_likelihood(standardiser: Standardiser) -> float:
        block = standardiser.standardise_rows(sample.x, sample.se)
        return screen_columns(block, sample.weights).log_likelihood

    best = sample.standardiser
    margin = _MIN_EXPONENT_GAIN * len(best.column_scales) * sample.total_weight / len(sample)
    threshold = compute_log_likelihood(best)
    value = threshold
    for exponent in _SE_EXPONENTS:
        candidate = replace(best, se_exponent=exponent)
        previous, value = value, compute_log_likelihood(candidate)
        if value < previous:
            break
        if value > threshold + margin:
            best = candidate
    return best
