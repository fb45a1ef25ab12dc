"""Estimation of the errors' correlation matrix, jointly with the prior."""

import numpy as np

from priorfit.numerics.arrays import Floats, Mask

# Lower bound on an eigenvalue of an estimated correlation. Duplicate columns reach it.
_MIN_EIGENVALUE = 1e-4
# Each round of trimming uses the shape from the previous one.
_TRIMMING_ROUND_COUNT = 3
# The mean correlation is taken as zero unless it is this many standard errors from it.
_MIN_MEAN_Z_SCORE = 2.5
# An update may divide an eigenvalue of the correlation by at most the reciprocal of this.
_MIN_EIGENVALUE_RATIO = 0.2
# A pair of columns that fewer rows observe borrows from the other pairs.
_RELIABLE_PAIR_COUNT = 100


def estimate_trimmed_correlation(z_scores: Floats, is_observed: Mask, share: float) -> Floats:
    """Estimate the correlation from the `share` of rows inside an ellipsoid of its own shape.

    Truncation to such an ellipsoid leaves the shape of a normal distribution unchanged, whereas
    truncation to a box biases correlations toward zero. If no rows are null, the result is the
    correlation of the estimates, under which columns borrow no strength from each other.
    """
    counts = np.maximum(is_observed.sum(axis=1), 1)
    correlation = np.eye(z_scores.shape[1])
    for _ in range(_TRIMMING_ROUND_COUNT):
        distances = np.einsum("np,np->n", z_scores @ np.linalg.inv(correlation), z_scores) / counts
        is_kept = distances <= np.quantile(distances, share)
        kept, observed = z_scores[is_kept], is_observed[is_kept].astype(float)
        squares = np.square(kept).T @ observed
        norms = np.sqrt(squares) * np.sqrt(squares.T)
        pairwise = np.divide(kept.T @ kept, norms, out=np.zeros(norms.shape), where=norms > 0)
        np.fill_diagonal(pairwise, 1)
        pair_counts = observed.T @ observed
        pairwise, row_count = _pool_sparse_pairs(pairwise, pair_counts), float(pair_counts.mean())
        correlation = shrink_correlation(_normalise_covariance(pairwise), row_count)
    return correlation


def shrink_correlation(correlation: Floats, row_count: float) -> Floats:
    """Shrink a correlation of `row_count` rows toward equal correlations, by James-Stein."""
    order, row_count = len(correlation), max(row_count, 1.0)
    if order == 1:
        return correlation
    pair_count, identity = order * (order - 1) / 2, np.eye(order)
    mean = (correlation.sum() - order) / (2 * pair_count)
    if mean**2 * pair_count * row_count < _MIN_MEAN_Z_SCORE**2:
        mean = 0.0
    target = _normalise_covariance(identity + mean * (1 - identity))
    # With fewer rows than columns the estimate is singular, and its divergence uninformative.
    min_intensity = min((order / row_count) ** 2, 1.0)
    correlation = correlation + min_intensity * (target - correlation)
    # The Jeffreys divergence is chi-squared near the target, and large if two columns are almost
    # duplicates, which must not be shrunk.
    traces = np.trace(np.linalg.solve(correlation, target) + np.linalg.solve(target, correlation))
    statistic = row_count * (traces - 2 * order) / 2
    expected = (pair_count - 1) * (1 - min_intensity) ** 2
    if statistic <= expected + 2 * np.sqrt(2 * expected):
        return target
    return correlation + expected / statistic * (target - correlation)


def _pool_sparse_pairs(correlation: Floats, pair_counts: Floats) -> Floats:
    """Move the correlation of each pair that few rows observe toward the mean of all pairs."""
    weights = pair_counts * (1 - np.eye(len(correlation)))
    reliabilities = np.minimum(weights / np.clip(weights.max(), 1, _RELIABLE_PAIR_COUNT), 1)
    mean = (weights * correlation).sum() / max(weights.sum(), 1)
    pooled = mean + reliabilities * (correlation - mean)
    np.fill_diagonal(pooled, 1)
    return np.asarray(pooled)


class CorrelationStatistics:
    """The score and approximate Fisher information of `correlation`, summed over components."""

    def __init__(self, correlation: Floats) -> None:
        self.correlation = correlation
        self._root = np.linalg.cholesky(correlation)
        self._gradient = np.zeros(correlation.shape)
        self._information = np.eye(len(correlation))
        self._sampling_variance = self._row_count = 1.0

    @property
    def effective_row_count(self) -> float:
        """The number of null rows that would estimate the correlation as precisely."""
        return (float(np.trace(self._information)) / len(self._root)) ** 2 / self._sampling_variance

    def add_component(
        self, scatter: Floats, precision: Floats, row_count: float, design_effect: float
    ) -> None:
        """Add the sums over a component's rows of ``s s'`` and of P, both in z-scores.

        P is the precision matrix of a row's marginal distribution, and s is P times the row.
        """
        self._gradient += scatter - precision
        whitened = self._root.T @ precision @ self._root
        information = whitened @ whitened / row_count
        self._information += information
        self._sampling_variance += design_effect * float(np.trace(information)) / len(self._root)
        self._row_count += row_count

    def compute_update(self, pair_counts: Floats, *, shrinks: bool) -> Floats:
        """Take a Fisher scoring step with a unit diagonal, and shrink the result if `shrinks`."""
        # The information is bounded by a Kronecker square, whose inverse is `metric` on each side.
        eigenvalues, vectors = np.linalg.eigh(self._information)
        basis = self._root @ vectors
        metric = basis / np.sqrt(eigenvalues) @ basis.T
        step = metric @ self._gradient @ metric
        multipliers = np.linalg.solve(metric * metric, np.diag(step))
        step -= metric * multipliers @ metric
        whitened = np.linalg.solve(self._root, np.linalg.solve(self._root, step).T)
        step /= max(-np.linalg.eigvalsh(whitened)[0] / (1 - _MIN_EIGENVALUE_RATIO), 1)
        estimate = _normalise_covariance(_pool_sparse_pairs(self.correlation + step, pair_counts))
        if shrinks:
            estimate = shrink_correlation(estimate, self.effective_row_count)
        # Patterns absorb the same residuals in the same iteration, except in null rows.
        null_share = eigenvalues.mean() / self._row_count
        if null_share < 0.5:
            estimate = (estimate + self.correlation) / 2
        return estimate


def _normalise_covariance(covariance: Floats) -> Floats:
    """Return a positive definite correlation matrix for a nearly positive definite matrix."""
    eigenvalues, vectors = np.linalg.eigh(covariance)
    if eigenvalues[0] < _MIN_EIGENVALUE:
        covariance = vectors * np.maximum(eigenvalues, _MIN_EIGENVALUE) @ vectors.T
    sd = np.sqrt(np.diag(covariance))
    correlation = (covariance + covariance.T) / (2 * np.outer(sd, sd))
    np.fill_diagonal(correlation, 1)
    return np.asarray(correlation)
