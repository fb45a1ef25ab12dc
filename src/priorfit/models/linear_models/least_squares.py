"""Weighted least squares for all rows of a matrix, each with its own missing cells."""

from typing import NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats, Mask, iterate_blocks

# Entries of the largest temporary array: 8 MB.
_BLOCK_ENTRY_COUNT = 1 << 20
# Residuals and estimates below this fraction of a row's norm are rounding error.
_ROUNDING_TOLERANCE = 1e-14
# Eigenvalues of a Gram matrix, which are at most 1, are taken as 0 below this.
_RANK_TOLERANCE = 1e-11
# Makes a singular Gram matrix invertible, and is of the size of its rounding error.
_RIDGE = 1e-14
# A contrast is estimable if at most this share of its squared norm is in the null space.
_ESTIMABILITY_TOLERANCE = 1e-10


class RowFits(NamedTuple):
    """Statistics with one entry for each row on the last axis. NaN marks what is not estimable."""

    #: Estimates and their standard errors at a residual variance of 1, by contrast.
    estimates: Floats
    unscaled_se: Floats
    #: The sum of squares that the contrasts explain, divided by their rank.
    mean_squares: Floats
    variances: Floats
    df: Floats
    means: Floats
    is_constant: Mask


def compute_contrast_basis(contrasts: Floats) -> Floats:
    """Return orthonormal columns that span those of `contrasts`."""
    unit_contrasts = contrasts / np.linalg.norm(contrasts, axis=0)
    vectors, singular_values, _ = np.linalg.svd(unit_contrasts, full_matrices=False)
    return vectors[:, singular_values**2 > _RANK_TOLERANCE]


def fit_rows(values: Floats, weights: Floats | None, basis: Floats, contrasts: Floats) -> RowFits:
    """Regress each row on `basis`. `contrasts` has shape (rank, contrast_count)."""
    row_count, contrast_count = len(values), contrasts.shape[1]
    estimates, unscaled_se = np.empty((2, contrast_count, row_count))
    mean_squares, variances, df, means = np.empty((4, row_count))
    is_constant = np.empty(row_count, bool)
    fits = RowFits(estimates, unscaled_se, mean_squares, variances, df, means, is_constant)
    weights = np.ones(len(basis)) if weights is None else weights
    contrast_basis = compute_contrast_basis(contrasts)

    def store_fits(rows: Floats | slice, block: Floats, block_weights: Floats) -> None:
        block_fits = _fit_block(block, block_weights, basis, contrasts, contrast_basis)
        for array, block_array in zip(fits, block_fits, strict=True):
            array[..., rows] = block_array  # type: ignore[index]

    for rows in iterate_blocks(row_count, _BLOCK_ENTRY_COUNT // len(basis)):
        block = values[rows].astype(float)
        is_missing = np.isnan(block)
        block[is_missing] = 0
        if weights.ndim == 1:
            store_fits(rows, block, np.nan_to_num(weights)[None])
            indices = np.flatnonzero(is_missing.any(axis=1))
        else:
            indices = np.arange(len(block))
        # Each of these rows has its own Gram matrix.
        for part in iterate_blocks(len(indices), _BLOCK_ENTRY_COUNT // basis.size):
            selected = indices[part]
            cell_weights = weights if weights.ndim == 1 else weights[rows][selected]
            cell_weights = np.where(is_missing[selected], 0.0, cell_weights).astype(float)
            store_fits(rows.start + selected, block[selected], cell_weights)
    return fits


def compute_weighted_residuals(values: Floats, weights: Floats | None, basis: Floats) -> Floats:
    """Return the residuals times the square roots of their weights, with 0 for a missing cell."""
    residuals = np.nan_to_num(values.astype(float))
    weights = np.atleast_2d(np.ones(len(basis)) if weights is None else np.nan_to_num(weights))
    if (is_missing := np.isnan(values)).any():
        weights = np.where(is_missing, 0.0, weights)
    block_size = len(values) if len(weights) == 1 else _BLOCK_ENTRY_COUNT // basis.size
    for rows in iterate_blocks(len(values), block_size):
        relative_weights = weights[rows] / weights[rows].max(axis=1, keepdims=True)
        inverses = _invert_grams(relative_weights, basis)[0]
        coordinates = _solve_normal_equations(residuals[rows], relative_weights, basis, inverses)
        residuals[rows] -= coordinates @ basis.T
    return residuals * np.sqrt(weights)


def _fit_block(
    values: Floats, weights: Floats, basis: Floats, contrasts: Floats, contrast_basis: Floats
) -> RowFits:
    """Fit rows without NaN. `weights` has one row for all, or one for each."""
    is_observed = weights > 0
    observed_counts, max_weights = is_observed.sum(axis=1), weights.max(axis=1)
    max_weights[observed_counts == 0] = 1
    weights = weights / max_weights[:, None]
    inverses, null_projections, ranks = _invert_grams(weights, basis)
    coordinates = _solve_normal_equations(values, weights, basis, inverses)
    residuals = values - coordinates @ basis.T
    residual_squares = np.einsum("rs,rs->r", residuals * weights, residuals)
    rounding_errors = _ROUNDING_TOLERANCE * np.sqrt(np.einsum("rs,rs->r", values * weights, values))
    residual_squares[residual_squares <= rounding_errors**2] = 0

    def compute_forms(matrices: Floats, vectors: Floats) -> Floats:
        return np.einsum("rik,ik->rk", matrices @ vectors, vectors)

    max_null_squares = _ESTIMABILITY_TOLERANCE * (contrasts**2).sum(axis=0)
    is_estimable = compute_forms(null_projections, contrasts) <= max_null_squares
    unscaled_se = np.sqrt(np.where(is_estimable, compute_forms(inverses, contrasts), np.nan))
    estimates = coordinates @ contrasts
    estimates[np.abs(estimates) <= rounding_errors[:, None] * unscaled_se] = 0
    estimates += 0 * unscaled_se

    is_testable, projections = is_estimable.all(axis=1), coordinates @ contrast_basis
    covariances = contrast_basis.T @ inverses @ contrast_basis
    covariances[~is_testable] = np.eye(contrast_basis.shape[1])
    precisions = np.linalg.inv(covariances).astype(float, copy=False)
    squares = (_multiply_rows(precisions, projections) * projections).sum(axis=1)
    df = (observed_counts - ranks).astype(float)
    first_values = np.take_along_axis(values, is_observed.argmax(axis=1)[:, None], axis=1)
    return RowFits(
        estimates.T,
        (unscaled_se / np.sqrt(max_weights)[:, None]).T,
        np.where(is_testable, squares * max_weights / contrast_basis.shape[1], np.nan),
        residual_squares * max_weights / np.where(df > 0, df, np.nan),
        df,
        (values * is_observed).sum(axis=1) / np.where(observed_counts, observed_counts, np.nan),
        ((values == first_values) | ~is_observed).all(axis=1) & (observed_counts > 1),
    )


def _multiply_rows(matrices: Floats, vectors: Floats) -> Floats:
    if len(matrices) == 1:
        return vectors @ matrices[0]
    return np.einsum("rij,rj->ri", matrices, vectors)


def _solve_normal_equations(
    values: Floats, weights: Floats, basis: Floats, inverses: Floats
) -> Floats:
    coordinates = _multiply_rows(inverses, (values * weights) @ basis)
    # One step of iterative refinement removes the error of the normal equations.
    coordinates += _multiply_rows(inverses, ((values - coordinates @ basis.T) * weights) @ basis)
    return coordinates


def _invert_grams(weights: Floats, basis: Floats) -> tuple[Floats, Floats, Floats]:
    """Return each Gram matrix's pseudo-inverse, the projection on its null space, and its rank."""
    grams = (basis.T * weights[:, None]) @ basis
    size = grams.shape[-1]
    inverses = np.linalg.inv(grams + _RIDGE * np.eye(size)).astype(float, copy=False)
    null_projections, ranks = np.zeros_like(grams), np.full(len(grams), float(size))
    is_singular = np.abs(inverses).max(axis=(1, 2)) * size * _RANK_TOLERANCE > 1
    eigenvalues, vectors = np.linalg.eigh(grams[is_singular])
    is_null, transposes = eigenvalues < _RANK_TOLERANCE, vectors.transpose(0, 2, 1)
    inverses[is_singular] = vectors / np.where(is_null, np.inf, eigenvalues)[:, None] @ transposes
    null_projections[is_singular] = vectors * is_null[:, None] @ transposes
    ranks[is_singular] -= is_null.sum(axis=1)
    return inverses, null_projections, ranks
