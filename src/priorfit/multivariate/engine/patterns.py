"""Covariance patterns, and the posterior of rows under each of a pattern's components."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from priorfit.multivariate.engine.cholesky import evaluate_ridge_forms, invert_cholesky_factors
from priorfit.multivariate.engine.rows import StandardRows, multiply_stack
from priorfit.numerics.arrays import Floats, Indices

NULL, LEARNED, BACKGROUND = "null", "learned", "background"
INDEPENDENT, SHARED, SINGLE = "independent", "shared", "single"
PATTERN_KINDS = (NULL, LEARNED, BACKGROUND, INDEPENDENT, SHARED, SINGLE)
# Relative increase of the factors' precisions, which keeps their matrix positive definite.
_RELATIVE_JITTER = 1e-13


@dataclass(frozen=True, eq=False)
class Pattern:
    """The components ``N(mean, scale * loadings.T @ loadings)`` of a prior, in standard units.

    Attributes
    ----------
    kind : str
        One of `PATTERN_KINDS`. Only a learned pattern's `mean` and `loadings` are estimated.
    mean : ndarray of shape (column_count,)
    loadings : ndarray of shape (rank, column_count)
    scales, weights : ndarray of shape (component_count,)
        The weights sum to 1 over all patterns of a prior.
    parameter_count : float
        The number of estimated parameters in `mean` and `loadings`.
    """

    kind: str
    mean: Floats
    loadings: Floats
    scales: Floats
    weights: Floats
    parameter_count: float = 0.0

    @property
    def rank(self) -> int:
        """The number of factors."""
        return len(self.loadings)

    @property
    def weight(self) -> float:
        """The total weight of the components."""
        return float(self.weights.sum())

    @cached_property
    def covariance(self) -> Floats:
        """The covariance matrix at scale 1."""
        return self.loadings.T @ self.loadings

    @cached_property
    def has_disjoint_factors(self) -> bool:
        """Whether each column loads on one factor at most."""
        return bool((np.count_nonzero(self.loadings, axis=0) <= 1).all())

    @cached_property
    def support(self) -> Indices | slice:
        """The columns in which effects are not exactly zero."""
        is_used = self.loadings.any(axis=0) | (self.mean != 0)
        return slice(None) if is_used.all() else np.flatnonzero(is_used)


class PatternSolver:
    """The terms of the likelihood and posterior of `rows` that all scales of `pattern` share.

    With ``theta = mean + f @ loadings``, the factors f have the prior N(0, scale I), the
    information matrix `information`, and the score `projections`.
    """

    def __init__(self, rows: StandardRows, pattern: Pattern) -> None:
        self.rows, self.pattern, self.loadings = rows, pattern, pattern.loadings
        if pattern.mean.any():
            residuals = rows.values - pattern.mean
            self.scores = rows.multiply_vectors(residuals)
            self.squared_norms = np.einsum("np,np->n", self.scores, residuals)
        else:
            self.scores, self.squared_norms = rows.scores, rows.squared_norms
        if rows.has_equal_errors:
            # One rotation of the factors diagonalises the information at every scale.
            eigenvalues, rotation = np.linalg.eigh(self.weighted_loadings[0] @ self.loadings.T)
            self.eigenvalues = np.maximum(eigenvalues, 0)
            self.loadings = rotation.T @ self.loadings
            self.weighted_loadings = rotation.T @ self.weighted_loadings
        self.projections = self.scores @ self.loadings.T

    @cached_property
    def information(self) -> Floats:
        """``loadings @ W @ loadings.T`` for each row."""
        information = self.rows.project_precisions(self.loadings)
        if information is None:
            information = multiply_stack(self.weighted_loadings, self.loadings.T)
        np.einsum("nii->ni", information)[...] *= 1 + _RELATIVE_JITTER
        return information

    @cached_property
    def weighted_loadings(self) -> Floats:
        """``loadings @ W`` for each distinct W."""
        return self.rows.multiply_matrix(self.loadings)

    def compute_log_likelihoods(self) -> Floats:
        """Compute the log marginal densities, of shape (component_count, row_count)."""
        ridges = 1 / self.pattern.scales
        if self.rows.has_equal_errors:
            precisions = self.eigenvalues + ridges[:, None]
            forms = (1 / precisions) @ np.square(self.projections).T
            log_determinants = np.log(precisions).sum(axis=1, keepdims=True)
        elif self.rows.has_diagonal_precisions and self.pattern.has_disjoint_factors:
            diagonals = self.rows.precision_diagonals @ np.square(self.loadings).T
            precisions = diagonals + ridges[:, None, None]
            forms = (np.square(self.projections) / precisions).sum(axis=2)
            log_determinants = np.log(precisions).sum(axis=2)
        else:
            forms, log_determinants = evaluate_ridge_forms(
                self.information, self.projections, ridges
            )
        forms -= self.squared_norms
        # Cancellation can give an extreme row a negative squared distance.
        np.minimum(forms, 0, out=forms)
        forms -= log_determinants - self.pattern.rank * np.log(ridges)[:, None]
        forms *= 0.5
        forms += self.rows.log_normalisers
        return forms


class ComponentPosterior:
    """The normal posterior of the rows `indices` of a `PatternSolver`, at one `scale`.

    Arrays that do not depend on the estimates have a first axis of length 1 if errors are equal.
    """

    def __init__(self, solver: PatternSolver, scale: float, indices: Indices) -> None:
        self.solver, self.scale, self.indices = solver, scale, indices
        self.has_equal_errors = solver.rows.has_equal_errors
        projections = solver.projections.take(indices, axis=0)
        if self.has_equal_errors:
            variances = 1 / (solver.eigenvalues + 1 / scale)
            self.roots = np.diag(np.sqrt(variances))[None]
            self.factor_means = projections * variances
        else:
            precisions = solver.information.take(indices, axis=0)
            np.einsum("nii->ni", precisions)[...] += 1 / scale
            self.roots = invert_cholesky_factors(precisions)
            whitened = np.einsum("nab,nb->na", self.roots, projections)
            self.factor_means = np.einsum("na,nab->nb", whitened, self.roots)

    def select_rows(self, array: Floats) -> Floats:
        """Select this posterior's rows from an array of the solver's, unless it is broadcast."""
        return array if len(array) == 1 else array.take(self.indices, axis=0)

    @cached_property
    def weighted_loadings(self) -> Floats:
        """``loadings @ W`` for each row."""
        return self.select_rows(self.solver.weighted_loadings)

    def compute_means(self, columns: Indices | slice) -> Floats:
        """Compute the posterior means of `columns`."""
        loadings, mean = self.solver.loadings[:, columns], self.solver.pattern.mean[columns]
        return self.factor_means @ loadings + mean

    def compute_covariance_roots(self, columns: Indices | slice) -> Floats:
        """Compute Z such that ``Z.T @ Z`` is the posterior covariance of `columns`."""
        return multiply_stack(self.roots, self.solver.loadings[:, columns])

    def compute_precision_roots(self, columns: Indices | slice) -> Floats:
        """Compute Z such that ``W - Z.T @ Z`` is the precision of the estimates' marginal."""
        return self.roots @ self.weighted_loadings[:, :, columns]

    def compute_scores(self, columns: Indices | slice) -> Floats:
        """Compute the gradient of the log marginal density in the pattern's mean."""
        scores = self.solver.scores[:, columns].take(self.indices, axis=0)
        loadings = self.weighted_loadings[:, :, columns]
        if self.has_equal_errors:
            scores -= self.factor_means @ loadings[0]
        else:
            scores -= np.einsum("na,nap->np", self.factor_means, loadings)
        return scores
