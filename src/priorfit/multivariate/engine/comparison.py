"""The choice between a joint prior and a univariate fit of each column, by estimated risk."""

from dataclasses import replace

import numpy as np

from priorfit.data import Normal
from priorfit.families import Auto
from priorfit.fitting.estimation import defer_fit_warnings, fit
from priorfit.multivariate.engine.independent import extract_column, group_columns
from priorfit.multivariate.engine.learning import PatternLearner
from priorfit.multivariate.engine.model import MultivariateModel
from priorfit.multivariate.engine.pooling import fit_pooled_columns
from priorfit.multivariate.engine.rows import Cells, RowBlock, build_cells
from priorfit.multivariate.engine.sampling import RowSample
from priorfit.multivariate.engine.screening import screen_columns
from priorfit.multivariate.engine.search import MIN_IDENTIFYING_ROW_COUNT
from priorfit.numerics.arrays import Floats

# The increase in squared error from in-sample to new rows for each parameter, in standard units,
# and the number of parameters of a univariate fit.
_PARAMETER_OPTIMISM = 1.2
_UNIVARIATE_PARAMETER_COUNT = 1.5
# The choice of a joint model's patterns and correlation counts as this many more parameters.
_SELECTION_PARAMETER_COUNT = 10.0
# Univariate fits are skipped if the screen's risk exceeds the joint model's by this share of the
# squared distance between their means, or if that distance is below the next constant for a cell.
_MIN_RISK_SHARE = 0.5
_MIN_MEAN_SQUARED_DISTANCE = 1e-3

# Under the estimates' own correlation, a joint model has the univariate means by design. It wins
# ties up to this risk for each cell, because it also describes contrasts and missing cells.
_TIE_MARGIN = 0.015
# If no pattern has this much evidence, the rows look null, and univariate fits would agree.
_MIN_EVIDENCE = 3.0

_INDEPENDENT_NOTE = (
    "a joint prior would not clearly lower the error, so each column is fitted alone"
)


def may_prefer_column_fits(
    model: MultivariateModel, learner: PatternLearner, sample: RowSample
) -> bool:
    """Return whether quick univariate fits of `sample` come close to the joint `model`."""
    if (
        sample.total_weight >= MIN_IDENTIFYING_ROW_COUNT
        and (learner.compute_evidence()[1:] < _MIN_EVIDENCE).all()
    ):
        return False
    if _is_unconfirmed(learner):
        return True
    block = sample.standardiser.standardise_rows(sample.x, sample.se)
    means, variances = _compute_joint_moments(model, sample, block)
    screen = screen_columns(block, sample.weights)
    excess = _compute_risks(block, screen.means, screen.variances)
    excess -= _compute_risks(block, means, variances)
    distance = sample.weights @ (np.square(screen.means - means) * _compute_loss_weights(block))
    return bool(
        sample.weights @ excess - _compute_optimism(learner) <= _MIN_RISK_SHARE * distance.sum()
        and distance.mean() >= _MIN_MEAN_SQUARED_DISTANCE * sample.total_weight
    )


def fit_columns(x: Floats, se: Floats, model: MultivariateModel, family: Auto) -> MultivariateModel:
    """Return a model with a univariate fit of each column, whose contrasts `model` bounds."""
    fits, pooled = [], {}
    if not (model.corrections or model.standardiser.se_exponent):
        pooled = fit_pooled_columns(x, se, model.standardiser, family)
    for column in range(model.column_count):
        if column in pooled:
            fits.append(pooled[column])
            continue
        cells = extract_column(x, se, model.standardiser, column)
        is_observed = cells.se < np.inf
        with defer_fit_warnings():
            column_fit = fit(
                Normal(cells.x[is_observed], cells.se[is_observed]), family, check_selection=False
            )
        fits.append(column_fit.without_rows(column_fit.log_likelihood))
    notes = [
        f"column {column}: {note}"
        for column, column_fit in enumerate(fits)
        if column_fit.error_model is not None
        for note in column_fit.error_model.format_notes()
    ]
    if pooled:
        notes.insert(0, f"{len(pooled)} columns with the same distribution share one prior")
    return replace(
        model,
        column_fits=tuple(fits),
        converged=all(column_fit.converged for column_fit in fits),
        notes=(_INDEPENDENT_NOTE, *notes),
    )


def prefers_column_fits(
    separate: MultivariateModel, joint: MultivariateModel, learner: PatternLearner, rows: Cells
) -> bool:
    """Return whether `separate` has the lower risk. `learner` sampled the uncorrected `rows`."""
    sample = learner.sample
    block = sample.standardiser.standardise_rows(sample.x, sample.se)
    x, se = rows.x[sample.indices], rows.se[sample.indices]
    cells = build_cells(x, se, joint.correlation, joint.reference)
    mean, sd = np.empty((2, *cells.x.shape))
    assert separate.column_fits is not None
    for columns in group_columns(separate.column_fits):
        data = Normal(*(values[:, columns].ravel() for values in cells))
        posterior = separate.column_fits[columns[0]].posterior(data)
        mean[:, columns] = posterior.mean().reshape(len(x), -1)
        sd[:, columns] = posterior.sd().reshape(len(x), -1)
    excess = _compute_risks(block, mean / block.units, np.square(sd / block.units))
    joint_means, joint_variances = _compute_joint_moments(joint, sample, block)
    excess -= _compute_risks(block, joint_means, joint_variances)
    gain = float(sample.weights @ excess)
    if _is_unconfirmed(learner):
        gain = min(gain, 0)
    # The expected gain from predicting each missing cell from the rest of its row.
    differences = np.square(joint_means - mean / block.units) * np.isinf(block.cells.se)
    gain += float(sample.weights @ differences.sum(axis=1))
    return gain <= _compute_optimism(learner)


def _is_unconfirmed(learner: PatternLearner) -> bool:
    """Return whether the fit rests on a correlation that the rows are too few to confirm."""
    return learner.is_anchored and learner.sample.total_weight < MIN_IDENTIFYING_ROW_COUNT


def _compute_optimism(learner: PatternLearner) -> float:
    """Return the amount by which the fitted rows favour the joint model."""
    count = sum(p.parameter_count + 2 * len(p.scales) for p in learner.patterns[1:])
    count -= _UNIVARIATE_PARAMETER_COUNT * len(learner.patterns[0].mean)
    optimism = _PARAMETER_OPTIMISM * (count + _SELECTION_PARAMETER_COUNT)
    if _is_unconfirmed(learner):
        return max(optimism, _PARAMETER_OPTIMISM * _SELECTION_PARAMETER_COUNT)
    if learner.is_anchored:
        optimism -= _TIE_MARGIN * learner.sample.total_weight * len(learner.patterns[0].mean)
    return optimism


def _compute_joint_moments(
    model: MultivariateModel, sample: RowSample, block: RowBlock
) -> tuple[Floats, Floats]:
    """Return the means and variances of the cells of `sample`, in standard units."""
    fitted = replace(model, joint_models=model.joint_models[:1], corrections=())
    mean, sd, _, _ = fitted.compute_cell_summaries(sample.x, sample.se)
    return mean / block.units, np.square(sd / block.units)


def _compute_risks(block: RowBlock, means: Floats, variances: Floats) -> Floats:
    """Return Stein's unbiased estimate of each row's squared error, up to a constant.

    It holds for correlated errors too, under a joint prior and under univariate ones. Cells that
    are noisier than their column's typical one count in their own standard errors.
    """
    terms = np.square(block.rows.values - means) + 2 * variances
    return np.asarray((terms * _compute_loss_weights(block)).sum(axis=1))


def _compute_loss_weights(block: RowBlock) -> Floats:
    """Return the weight of each cell's squared error in standard units."""
    relative_se = np.maximum(block.cells.se, block.units) / block.units
    return block.cells.is_informative / relative_se / relative_se
