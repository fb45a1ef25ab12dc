"""Estimation of the allowances that calibrate sign rates and intervals."""

from dataclasses import replace

import numpy as np

from priorfit.multivariate.engine.identification import has_enough_null_rows
from priorfit.multivariate.engine.learning import PatternLearner
from priorfit.multivariate.engine.patterns import BACKGROUND, Pattern
from priorfit.multivariate.engine.posterior import (
    MAX_REDUNDANT_VARIANCE,
    CellPredictions,
    PatternPrior,
    PatternUncertainty,
    compute_cell_moments,
    iterate_posteriors,
)
from priorfit.multivariate.engine.rows import StandardRows
from priorfit.multivariate.engine.updates import compute_block_size
from priorfit.numerics.arrays import Floats, Mask, iterate_blocks

# The pseudo-likelihood of a null proportion gains this much from 0 to 1, so that a cell is taken
# as null unless the data show otherwise.
_NULL_BONUS = 2.0
# The candidates for a null proportion. The last is below 1, so that a large enough estimate in a
# new row is still a discovery.
_NULL_PROPORTIONS = np.array([0, 0.04, 0.12, 0.25, 0.42, 0.6, 0.8, 0.98])
# Sparse effects that are not normal make those estimates too low: this factor on their odds keeps
# the false sign rate at its nominal level in simulations where each cell is null at random.
_NULL_ODDS_FACTOR = 2.0
# A pattern may be the best of many chance fits unless its evidence exceeds this plus the logarithm
# of the column count. Its cells then get the largest null proportion.
_MIN_EVIDENCE = 3.0
# Rows with a lower responsibility say little about a component's null proportions.
_MIN_RESPONSIBILITY = 2e-3
# N cells detect a variance of about this multiple of 1 / sqrt(N), in standard units.
_DETECTION_LIMIT = 3.0
# An estimated correlation adds about this share of (columns - 1) / rows to a mean's squared error,
# or all of it without null rows, where the patterns' errors add to its own.
_IDENTIFIED_ERROR_SHARE = 0.25
# The background has the weight of this many rows, at these multiples of the largest variance.
_BACKGROUND_ROW_COUNT = 0.1
_BACKGROUND_SCALES = (4.0, 1e4)
# Lower bound on that largest variance, in standard units, for data without effects.
_MIN_BACKGROUND_VARIANCE = 10.0


def build_pattern_prior(learner: PatternLearner) -> PatternPrior:
    """Return the learned patterns and a wide background, with their estimation errors."""
    sample, patterns, uncertainties = learner.sample, [], []
    column_count = sample.rows.values.shape[1]
    # Each cell's density given the rest of its row: under the guard, relative to the fit.
    density_ratios = np.ones(sample.rows.values.shape)
    correlation_error = (column_count - 1) / learner.correlation_row_count
    if has_enough_null_rows(learner.patterns):
        correlation_error *= _IDENTIFIED_ERROR_SHARE
    is_established = learner.compute_evidence() > _MIN_EVIDENCE + np.log(column_count)
    reduced_rows, is_redundant = _mask_redundant_columns(learner)
    for index, pattern in enumerate(learner.patterns):
        if not (is_kept := pattern.weights > 0).any():
            continue
        pattern = replace(pattern, scales=pattern.scales[is_kept], weights=pattern.weights[is_kept])
        responsibilities = learner.responsibilities[index][is_kept]
        proportions = np.full((len(pattern.scales), column_count), _NULL_PROPORTIONS[-1])
        omitted_variance = 0.0
        if is_established[index] and len(pattern.mean[pattern.support]):
            predictions = _predict_cells(reduced_rows, pattern, responsibilities)
            proportions = _estimate_null_proportions(
                learner, pattern, responsibilities, predictions, density_ratios
            )
            if is_redundant.any():
                # A total is null at most as often as any of its parts.
                smallest = proportions[:, ~is_redundant].min(axis=1, keepdims=True)
                proportions[:, is_redundant] = np.minimum(proportions[:, is_redundant], smallest)
            omitted_variance = _estimate_omitted_variance(
                reduced_rows, sample.weights, pattern, responsibilities, predictions
            )
        elif is_established[index]:
            proportions = np.zeros(proportions.shape)
        design_effect = sample.compute_design_effect(responsibilities.sum(axis=0))
        cell_count = max(pattern.weight * sample.total_weight / design_effect, 1) * column_count
        excess_variance = (pattern.parameter_count + len(pattern.scales)) / cell_count
        excess_variance += omitted_variance
        patterns.append(pattern)
        uncertainties.append(
            PatternUncertainty(
                proportions,
                excess_variance + min(correlation_error, 1) * bool(pattern.rank),
                _DETECTION_LIMIT / float(np.sqrt(cell_count)),
            )
        )
    background = _build_background(patterns, sample.total_weight)
    patterns = [replace(p, weights=p.weights * (1 - background.weight)) for p in patterns]
    proportions = np.full((len(background.scales), column_count), 0.5)
    uncertainties.append(PatternUncertainty(proportions, 0.0, 0.0))
    return PatternPrior((*patterns, background), tuple(uncertainties))


def _build_background(patterns: list[Pattern], row_count: float) -> Pattern:
    """Build wide independent effects, which keep an outlying new row from being shrunk."""
    largest = max(
        float((p.scales.max() * np.diag(p.covariance) + p.mean**2).max()) for p in patterns
    )
    scales = max(largest, _MIN_BACKGROUND_VARIANCE) * np.array(_BACKGROUND_SCALES)
    weights = np.full(len(scales), _BACKGROUND_ROW_COUNT / (row_count + 1) / len(scales))
    column_count = len(patterns[0].mean)
    return Pattern(BACKGROUND, np.zeros(column_count), np.eye(column_count), scales, weights)


def _mask_redundant_columns(learner: PatternLearner) -> tuple[StandardRows, Mask]:
    """Return the sample's rows without the columns that are linear in the others, and their mask.

    With a total beside its parts, the rest of a row predicts each cell exactly, so the residuals
    of those predictions reveal neither null cells nor variance that a pattern omits.
    """
    sample = learner.sample
    correlation = sample.standardiser.correlation
    columns = np.arange(len(correlation))
    while sample.standardiser.reference is None:
        precisions = np.diag(np.linalg.inv(correlation[np.ix_(columns, columns)]))
        if precisions.max() * MAX_REDUNDANT_VARIANCE < 1:
            break
        columns = np.delete(columns, precisions.argmax())
    if len(columns) == len(correlation):
        return sample.rows, np.zeros(sample.rows.values.shape[1], dtype=bool)
    is_redundant = np.isin(np.arange(len(correlation)), columns, invert=True)
    x = np.where(is_redundant, np.nan, sample.x)
    return sample.standardiser.standardise_rows(x, sample.se).rows, is_redundant


def _predict_cells(
    rows: StandardRows, pattern: Pattern, responsibilities: Floats
) -> dict[int, CellPredictions]:
    """Return, by component, the predictions in the rows for which it has some responsibility."""
    columns = pattern.support
    parts: list[list[CellPredictions]] = [[] for _ in pattern.scales]
    is_used = responsibilities > _MIN_RESPONSIBILITY
    for block in iterate_blocks(len(rows), compute_block_size(rows, pattern.rank)):
        block_rows = rows if block.stop - block.start == len(rows) else rows.take(block)
        for index, _, posterior in iterate_posteriors(block_rows, pattern, is_used[:, block]):
            parts[index].append(compute_cell_moments(posterior, columns).predictions)
    return {
        index: CellPredictions(*map(np.concatenate, zip(*part, strict=True)))
        for index, part in enumerate(parts)
        if part
    }


def _estimate_omitted_variance(
    rows: StandardRows,
    row_weights: Floats,
    pattern: Pattern,
    responsibilities: Floats,
    component_predictions: dict[int, CellPredictions],
) -> float:
    """Estimate independent variance that a low-rank `pattern` lacks, by one step of scoring.

    Eigenvalue shrinkage drops factors that are each too weak to detect, though their sum is not.
    """
    columns = pattern.support
    if pattern.rank >= len(pattern.mean[columns]):
        return 0.0
    is_observed = np.broadcast_to(rows.inverse_se > 0, rows.values.shape)[:, columns]
    score = information = 0.0
    for index, predictions in component_predictions.items():
        is_used = responsibilities[index] > _MIN_RESPONSIBILITY
        counts = (row_weights * responsibilities[index])[is_used]
        precisions = is_observed[is_used] / predictions.variances
        score += counts @ (np.square(predictions.residuals * precisions) - precisions).sum(axis=1)
        information += counts @ np.square(precisions).sum(axis=1)
    return float(score / information) if score > 0 else 0.0


def _estimate_null_proportions(
    learner: PatternLearner,
    pattern: Pattern,
    responsibilities: Floats,
    component_predictions: dict[int, CellPredictions],
    density_ratios: Floats,
) -> Floats:
    """Maximise each column's penalised pseudo-likelihood, for one component at a time."""
    sample, columns = learner.sample, pattern.support
    proportions = np.zeros((len(pattern.scales), len(pattern.mean)))
    proportions[:, columns] = _NULL_PROPORTIONS[-1]
    for index, predictions in component_predictions.items():
        indices = np.flatnonzero(responsibilities[index] > _MIN_RESPONSIBILITY)
        selection = indices if isinstance(columns, slice) else (indices[:, None], columns)
        shares, counts = responsibilities[index, indices, None], sample.weights[indices]
        others = np.maximum(density_ratios[selection] - shares, 0)
        bonus = _NULL_BONUS * np.sqrt(sample.compute_design_effect(responsibilities[index]))
        objectives = [
            counts @ np.log(others + shares * np.add(*predictions.compute_guard_ratios(candidate)))
            + bonus * candidate
            for candidate in _NULL_PROPORTIONS
        ]
        proportions[index, columns] = estimates = _NULL_PROPORTIONS[np.argmax(objectives, axis=0)]
        guard_ratios = np.add(*predictions.compute_guard_ratios(estimates))
        density_ratios[selection] = others + shares * guard_ratios
    odds = _NULL_ODDS_FACTOR * proportions / (1 - proportions)
    return np.minimum(odds / (1 + odds), _NULL_PROPORTIONS[-1])
