"""The Newton step of a linear predictor, with the variance estimate of each factor."""

from dataclasses import replace

import numpy as np

from priorfit.covariates.predictor import (
    Basis,
    Factor,
    LinearPredictor,
    build_incidence_matrix,
    compute_gram_matrix,
)
from priorfit.numerics.arrays import Floats, Indices
from priorfit.solvers.fixed_point import find_fixed_point

# The variance of a factor's levels only sets their shrinkage, so six digits are ample.
_LOG_VARIANCE_TOLERANCE = 1e-6
_MAX_VARIANCE_ITERATIONS = 100
# The pseudo-inverse treats eigenvalues below this fraction of the largest as 0.
_RANK_TOLERANCE = 1e-12
# A level with less than this fraction of the largest information counts as unobserved.
_MIN_RELATIVE_INFORMATION = 1e-12


def compute_predictor_step(
    predictor: LinearPredictor, basis: Basis, score: Floats, information: Floats, ridge: float
) -> tuple[LinearPredictor, float]:
    """Return the predictor after a full Newton step, and the predicted log-likelihood gain.

    `score` and `information` are each row's first and negated second derivative with respect to
    its predictor value. `ridge` is added to each feature's prior precision. Factors are
    eliminated through the Schur complement.
    """
    matrix = basis.matrix
    prior_precisions = predictor.get_precisions(ridge)
    hessian = compute_gram_matrix(matrix, information) + np.diag(prior_precisions)
    gradient = matrix @ score - prior_precisions * predictor.coefficients
    if predictor.factors:
        factor_system = _FactorSystem(predictor.factors, basis.codes, score, information)
        cross_information = factor_system.incidence @ (matrix * information).T
        solved_cross_information = factor_system.solve(cross_information)
        hessian -= cross_information.T @ solved_cross_information
        gradient -= solved_cross_information.T @ factor_system.gradient
    covariance = _invert_symmetric(hessian)
    step = covariance @ gradient
    factors = (
        factor_system.compute_updated_factors(cross_information @ step) if predictor.factors else ()
    )
    updated = LinearPredictor(
        predictor.features, predictor.coefficients + step, covariance, factors
    )
    return updated, float(
        np.sum(information * (updated.compute_values(basis) - predictor.compute_values(basis)) ** 2)
    ) / 2


def _invert_symmetric(matrix: Floats) -> Floats:
    """Return the pseudo-inverse of `matrix`, computed after scaling it to a unit diagonal."""
    norms = np.sqrt(np.maximum(np.diag(matrix), np.finfo(float).tiny))
    return (
        np.linalg.pinv(matrix / norms / norms[:, None], _RANK_TOLERANCE, hermitian=True)
        / norms
        / norms[:, None]
    )


class _FactorSystem:
    """The sparse block of the Newton system that holds the factors' levels."""

    def __init__(
        self, factors: tuple[Factor, ...], codes: list[Indices], score: Floats, information: Floats
    ) -> None:
        from scipy import sparse
        from scipy.sparse.linalg import splu

        self._starts = np.cumsum([0, *(len(factor.levels) for factor in factors)])
        self.incidence = build_incidence_matrix(factors, codes)
        level_scores, self._level_information = self.incidence @ score, self.incidence @ information
        self._factors = [
            replace(
                factor,
                pooled_variance=_estimate_pooled_variance(
                    factor.effects, factor_scores, factor_information
                ),
            )
            if factor.relative_variances is None
            else factor
            for factor, factor_scores, factor_information in zip(
                factors,
                self._split_by_factor(level_scores),
                self._split_by_factor(self._level_information),
                strict=True,
            )
        ]
        self._prior_precisions = 1 / np.concatenate(
            [factor.prior_variances for factor in self._factors]
        )
        self._effects = np.concatenate([factor.effects for factor in factors])
        self.gradient = level_scores - self._prior_precisions * self._effects
        hessian = (self.incidence * information) @ self.incidence.T + sparse.diags_array(
            self._prior_precisions
        )
        self.solve = splu(sparse.csc_array(hessian), "MMD_AT_PLUS_A", diag_pivot_thresh=0).solve

    def compute_updated_factors(self, gradient_offset: Floats) -> tuple[Factor, ...]:
        """Return the updated factors. `gradient_offset` is due to the step of the features."""
        effects = self._split_by_factor(self._effects + self.solve(self.gradient - gradient_offset))
        variances = self._split_by_factor(1 / (self._level_information + self._prior_precisions))
        parts = zip(self._factors, effects, variances, strict=True)
        return tuple(
            replace(factor, effects=effect, variances=variance)
            for factor, effect, variance in parts
        )

    def _split_by_factor(self, values: Floats) -> list[Floats]:
        return np.split(values, self._starts[1:-1])


def _estimate_pooled_variance(effects: Floats, scores: Floats, level_information: Floats) -> float:
    """Estimate the variance of the levels' true effects from their unshrunk estimates.

    The estimate maximises the marginal likelihood times the standard deviation, so it is positive.
    """
    is_observed = level_information > _MIN_RELATIVE_INFORMATION * level_information.max()
    sampling_variances = 1 / level_information[is_observed]
    squares = (effects[is_observed] + scores[is_observed] * sampling_variances) ** 2

    def update_log_variance(log_variance: float) -> float:
        variance = np.exp(log_variance)
        precision = 1 / (sampling_variances + variance)
        return log_variance + np.log((squares @ precision**2 + 1 / variance) / precision.sum())

    result = find_fixed_point(
        update_log_variance,
        np.log(np.average(squares + sampling_variances, weights=level_information[is_observed])),
        tolerance=_LOG_VARIANCE_TOLERANCE,
        max_iterations=_MAX_VARIANCE_ITERATIONS,
    )
    return float(np.exp(result.parameters))
