"""One Fisher scoring step for a pattern's scales, covariance and mean.

With equal errors and one scale, the step for the covariance is the truncated eigenvalue update
of Yang, Carbonetto, Gerard and Stephens. Scoring extends it to unequal errors and several scales.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.multivariate.engine.correlation import CorrelationStatistics
from priorfit.multivariate.engine.patterns import (
    BACKGROUND,
    LEARNED,
    SINGLE,
    ComponentPosterior,
    Pattern,
)
from priorfit.multivariate.engine.posterior import iterate_posteriors
from priorfit.multivariate.engine.rows import StandardRows, sum_gram_matrices
from priorfit.multivariate.engine.sampling import RowSample
from priorfit.multivariate.engine.spectrum import Spectrum, shrink_spectrum
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks

# A row with a lower responsibility for a component is left out of that component's update.
_MIN_RESPONSIBILITY = 2e-3
# Entries in the matrices of one block of rows: 8 MB for each of about ten temporary arrays.
_BLOCK_ENTRY_COUNT = 1 << 20
# Bound on the factor by which one step changes a scale.
_MAX_SCALE_CHANGE = 4.0
# Number of quantiles that represent the precisions of a pattern's cells.
_PRECISION_QUANTILE_COUNT = 64
# A mean is kept if its chi-squared statistic exceeds its expectation by this many sds.
_MIN_MEAN_Z_SCORE = 4.0
# Ridge on a sum of precisions, relative to its diagonal, for directions that no row observes.
_RELATIVE_RIDGE = 1e-9
# A pattern with fewer expected rows is not updated.
_MIN_ROW_COUNT = 1e-3
# The test for a column without effects uses this many of a pattern's leading directions, and this
# many EM steps. A column with a p-value below the third constant is never dropped.
_MAX_TESTED_RANK = 3
_SUPPORT_STEP_COUNT = 5
_MIN_NULL_P_VALUE = 0.003
# Prior count of null columns in a pattern. It is small, since a lone small loading is rarely zero.
_NULL_COLUMN_PSEUDO_COUNT = 0.1
# The choice to drop a column from a pattern counts as this many parameters.
_NULL_COLUMN_COST = 0.3


def compute_block_size(rows: StandardRows, rank: int) -> int:
    """Return the number of rows that a solver for a pattern of `rank` may hold."""
    if rows.has_equal_errors:
        return len(rows)
    return max(_BLOCK_ENTRY_COUNT // (max(rank, 1) * rows.values.shape[1]), 1)


class _PatternStatistics:
    """Sums over the rows of each component of `pattern`, weighted by their responsibilities."""

    def __init__(self, pattern: Pattern, correlation: CorrelationStatistics | None) -> None:
        self.pattern, self.correlation = pattern, correlation
        column_count = len(pattern.mean)
        self.row_counts, self.factor_squares, self.degrees = np.zeros((3, len(pattern.scales)))
        self.gradient, self.precision = np.zeros((2, column_count, column_count))
        self.mean_gradient = np.zeros(column_count)

    def add_rows(
        self, index: int, posterior: ComponentPosterior, counts: Floats, design_effect: float
    ) -> None:
        """Add rows of the component `index`, which stand for `counts` rows of the data."""
        row_count = float(counts.sum())
        variances = np.einsum("nab,nab->n", posterior.roots, posterior.roots)
        self.row_counts[index] += row_count
        self.factor_squares[index] += (counts @ np.square(posterior.factor_means)).sum()
        self.degrees[index] += (counts * (self.pattern.rank - variances / posterior.scale)).sum()
        if self.pattern.kind != LEARNED and self.correlation is None:
            return
        rows = posterior.solver.rows
        if not rows.has_equal_errors:
            rows = rows.take(posterior.indices)
        scores = posterior.compute_scores(slice(None))
        roots = posterior.compute_precision_roots(slice(None))
        if self.pattern.kind == LEARNED or rows.has_equal_errors:
            scatter = sum_gram_matrices(scores[:, None, :], counts)
            precision = rows.sum_precisions(counts) - sum_gram_matrices(roots, counts)
            self.gradient += posterior.scale * (scatter - precision)
            self.precision += precision
            self.mean_gradient += counts @ scores
        if self.correlation is None:
            return
        se = 1 / np.where(rows.inverse_se > 0, rows.inverse_se, np.inf)
        if rows.has_equal_errors:
            scatter, precision = scatter * (se.T @ se), precision * (se.T @ se)
        else:
            scatter = sum_gram_matrices(scores[:, None, :], counts, se)
            precision = rows.sum_precisions(counts, se) - sum_gram_matrices(roots, counts, se)
        self.correlation.add_component(scatter, precision, row_count, design_effect)


def update_pattern(
    sample: RowSample,
    pattern: Pattern,
    responsibilities: Floats,
    correlation: CorrelationStatistics | None,
) -> Pattern:
    """Update `pattern`, and add its rows to the statistics of the `correlation`, if given."""
    # Each component's score has mean zero, so omitting rare patterns only costs a little precision.
    if pattern.kind == BACKGROUND:
        return pattern
    if pattern.kind == SINGLE and pattern.weight * len(pattern.mean) < 0.5:
        correlation = None
    statistics, rows = _PatternStatistics(pattern, correlation), sample.rows
    design_effects = [sample.compute_design_effect(row) for row in responsibilities]
    for block in iterate_blocks(len(rows), compute_block_size(rows, pattern.rank)):
        block_rows = rows if block.stop - block.start == len(rows) else rows.take(block)
        selected = responsibilities[:, block]
        for index, indices, posterior in iterate_posteriors(
            block_rows, pattern, selected > _MIN_RESPONSIBILITY
        ):
            counts = selected[index, indices] * sample.weights[block][indices]
            statistics.add_rows(index, posterior, counts, design_effects[index])
    if statistics.row_counts.sum() < _MIN_ROW_COUNT:
        return pattern
    # MacKay's fixed point for a variance component converges much faster than EM.
    is_updated = statistics.degrees > _MIN_ROW_COUNT * _MIN_RESPONSIBILITY
    degrees = np.where(is_updated, statistics.degrees, 1)
    changes = np.where(is_updated, statistics.factor_squares / (degrees * pattern.scales), 1)
    log_changes = np.log(np.clip(changes, 1 / _MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE))
    if pattern.kind != LEARNED:
        return replace(pattern, scales=pattern.scales * np.exp(log_changes))
    # The step for the covariance already changes the overall scale.
    information = degrees**2 / np.maximum(statistics.row_counts, _MIN_ROW_COUNT) * is_updated
    if information.any():
        log_changes -= np.average(log_changes, weights=information)
    design_effect = sample.compute_design_effect(responsibilities.sum(axis=0))
    counts = responsibilities.sum(axis=0) * sample.weights
    loadings, parameter_count = _update_covariance(rows, statistics, counts, design_effect)
    mean, mean_parameter_count = _update_mean(statistics, design_effect)
    return replace(
        pattern,
        mean=mean,
        loadings=loadings,
        scales=pattern.scales * np.exp(log_changes),
        parameter_count=parameter_count + mean_parameter_count,
    )


class _CovarianceEstimate(NamedTuple):
    """An unconstrained estimate ``directions @ diag(eigenvalues) @ directions.T``, and its signal.

    It varies like the scatter matrix of `row_count` rows, whose errors have the covariance
    ``noise * directions @ directions.T``.
    """

    directions: Floats
    eigenvalues: Floats
    noise: float
    row_count: float
    spectrum: Spectrum


def _update_covariance(
    rows: StandardRows, statistics: _PatternStatistics, counts: Floats, design_effect: float
) -> tuple[Floats, float]:
    """Return the new loadings and their number of parameters."""
    mean_precision = _add_ridge(rows.sum_precisions(counts) / counts.sum())
    precisions = _summarise_precisions(rows, counts)
    columns = np.arange(len(mean_precision))
    estimate = _estimate_covariance(statistics, columns, mean_precision, precisions, design_effect)
    if len(support := _select_support(estimate)) < len(columns):
        estimate = _estimate_covariance(
            statistics, support, mean_precision, precisions, design_effect
        )
    spikes, bulk = estimate.spectrum
    signal = np.full(len(support) if bulk else len(spikes), bulk)
    signal[: len(spikes)] += spikes
    loadings = np.zeros((len(signal), len(columns)))
    loadings[:, support] = (estimate.directions[:, : len(signal)] * np.sqrt(signal)).T
    parameter_count = len(spikes) * (len(support) - (len(spikes) - 1) / 2) + (bulk > 0)
    return loadings, parameter_count + _NULL_COLUMN_COST * (len(columns) - len(support))


def _estimate_covariance(
    statistics: _PatternStatistics,
    columns: Indices,
    mean_precision: Floats,
    precisions: Floats,
    design_effect: float,
) -> _CovarianceEstimate:
    """Take a scoring step for the covariance of `columns`, with the other effects fixed at zero."""
    pattern, block = statistics.pattern, np.ix_(columns, columns)
    root = np.linalg.cholesky(mean_precision[block])
    variances, vectors = np.linalg.eigh(root.T @ pattern.covariance[block] @ root)
    variances = np.maximum(variances, 0)
    # In this basis the mean error covariance is the identity, and the pattern is diagonal.
    basis = np.linalg.solve(root.T, vectors)
    scaled_precisions = np.outer(pattern.scales, precisions)[:, :, None]
    sensitivities = scaled_precisions / (1 + scaled_precisions * variances)
    stack = sensitivities * np.sqrt(statistics.row_counts / precisions.size)[:, None, None]
    information = stack.reshape(-1, len(columns)).T @ stack.reshape(-1, len(columns))
    estimate = np.diag(variances) + basis.T @ statistics.gradient[block] @ basis / information
    leading = statistics.row_counts @ sensitivities[:, :, -1].mean(axis=1)
    row_count = leading**2 / information[-1, -1]
    noise = max(np.sqrt(row_count / information[0, 0]) - variances[0], 1 / pattern.scales.max())
    row_count = max(row_count / design_effect, 1)
    eigenvalues, vectors = np.linalg.eigh(estimate)
    spectrum = shrink_spectrum(eigenvalues[::-1] + noise, noise, row_count)
    directions = basis @ vectors[:, ::-1]
    return _CovarianceEstimate(directions, eigenvalues[::-1], noise, row_count, spectrum)


def _select_support(estimate: _CovarianceEstimate) -> Indices:
    """Return the columns whose effects are more probably non-zero than zero.

    Each column has a Wald statistic for its loadings and its own variance. The statistics are
    modelled as a mixture of a chi-squared distribution and a multiple of it.
    """
    directions, eigenvalues, noise, row_count, (spikes, _) = estimate
    if not (rank := min(len(spikes), _MAX_TESTED_RANK)):
        return np.arange(len(directions))
    shares = np.square(directions) / np.square(directions).sum(axis=1, keepdims=True)
    leading = eigenvalues[:rank] / noise
    statistics = row_count * (shares[:, :rank] @ (leading**2 / (leading + 1)))
    statistics += row_count / 2 * np.maximum(shares[:, rank:] @ eigenvalues[rank:] / noise, 0) ** 2
    null_probabilities, null_proportions = np.zeros(len(statistics)), np.full(len(statistics), 0.5)
    for _ in range(_SUPPORT_STEP_COUNT):
        inflation = max(np.average(statistics, weights=1 + 1e-9 - null_probabilities) / rank, 1)
        log_odds = (rank * np.log(inflation) - statistics * (1 - 1 / inflation)) / 2
        null_probabilities = special.expit(log_odds + special.logit(null_proportions))
        # Each column's prior comes from the other columns.
        null_counts = null_probabilities.sum() - null_probabilities + _NULL_COLUMN_PSEUDO_COUNT
        null_proportions = null_counts / (len(statistics) + 1)
    is_null = (null_probabilities > 0.5) & (statistics < special.chdtri(rank, _MIN_NULL_P_VALUE))
    return np.flatnonzero(~is_null | (statistics == statistics.max()))


def _summarise_precisions(rows: StandardRows, counts: Floats) -> Floats:
    """Return quantiles of the cells' precisions, relative to their columns' means."""
    if rows.has_equal_errors:
        return np.ones(1)
    levels = (np.arange(_PRECISION_QUANTILE_COUNT) + 0.5) / _PRECISION_QUANTILE_COUNT
    cumulative = np.cumsum(counts)
    diagonals = rows.precision_diagonals
    means = np.maximum(counts @ diagonals / cumulative[-1], np.finfo(float).tiny)
    cells = np.sort(diagonals[np.searchsorted(cumulative, levels * cumulative[-1])] / means, None)
    quantiles = cells.reshape(_PRECISION_QUANTILE_COUNT, -1).mean(axis=1)
    return np.asarray(quantiles / quantiles.mean()) if quantiles.any() else np.ones(1)


def _update_mean(statistics: _PatternStatistics, design_effect: float) -> tuple[Floats, float]:
    """Return the new mean, after James-Stein shrinkage, and its number of parameters."""
    precision, degrees = _add_ridge(statistics.precision), len(statistics.precision)
    mean = statistics.pattern.mean + np.linalg.solve(precision, statistics.mean_gradient)
    statistic = mean @ precision @ mean / design_effect
    if not statistic > degrees + _MIN_MEAN_Z_SCORE * np.sqrt(2 * degrees) + _MIN_MEAN_Z_SCORE:
        return np.zeros(degrees), 0.0
    return mean * (1 - degrees / statistic), float(degrees)


def _add_ridge(precision: Floats) -> Floats:
    diagonal = np.maximum(np.diag(precision), 0)
    floor = _RELATIVE_RIDGE * (diagonal.max() or 1.0)
    return precision + np.diag(_RELATIVE_RIDGE * np.maximum(diagonal, floor))
