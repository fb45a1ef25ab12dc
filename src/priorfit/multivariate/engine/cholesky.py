"""Cholesky factorisations of many small matrices, vectorised over the matrices.

For a 10 x 10 matrix, one LAPACK call costs several times its arithmetic.
"""

import numpy as np

from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks

# Matrices up to this order are factorised entry by entry. Larger ones are split into blocks, whose
# products BLAS computes faster.
_MAX_UNBLOCKED_ORDER = 14
# Lower bound on a pivot, relative to its diagonal entry. Round-off can make it negative.
_MIN_RELATIVE_PIVOT = 1e-14


def invert_cholesky_factors(matrices: Floats) -> Floats:
    """Return lower triangular R with ``R.T @ R == inv(A)``, for A in a (count, k, k) stack."""
    order = matrices.shape[1]
    if order <= _MAX_UNBLOCKED_ORDER:
        return np.ascontiguousarray(_invert_unblocked(matrices).transpose(2, 0, 1))
    half = order // 2
    upper_left = invert_cholesky_factors(matrices[:, :half, :half])
    coupling = upper_left @ matrices[:, :half, half:]
    transposed = np.ascontiguousarray(coupling.transpose(0, 2, 1))
    complement = matrices[:, half:, half:] - transposed @ coupling
    diagonal = np.einsum("nii->ni", complement)
    min_diagonal = _MIN_RELATIVE_PIVOT * np.einsum("nii->ni", matrices)[:, half:]
    np.maximum(diagonal, min_diagonal, out=diagonal)
    lower_right = invert_cholesky_factors(complement)
    inverses = np.zeros(matrices.shape)
    inverses[:, :half, :half], inverses[:, half:, half:] = upper_left, lower_right
    inverses[:, half:, :half] = -(lower_right @ transposed @ upper_left)
    return inverses


def compute_log_determinants(inverse_factors: Floats) -> Floats:
    """Return log det A for each result of `invert_cholesky_factors`."""
    return np.asarray(-2 * np.log(np.einsum("nii->ni", inverse_factors)).sum(axis=1))


def evaluate_ridge_forms(
    matrices: Floats, vectors: Floats, ridges: Floats
) -> tuple[Floats, Floats]:
    """Return ``u @ inv(A + ridge I) @ u`` and ``log det(A + ridge I)``.

    `matrices` has shape (count, k, k) and `vectors` (count, k). Both results have shape
    (len(ridges), count).
    """
    count, order = vectors.shape
    forms, log_determinants = np.empty((2, len(ridges), count))
    if order > _MAX_UNBLOCKED_ORDER:
        for block in iterate_blocks(count, BLOCK_ENTRY_COUNT // order**2):
            for index, ridge in enumerate(ridges):
                results = _evaluate_large_forms(matrices[block], vectors[block], ridge)
                forms[index, block], log_determinants[index, block] = results
        return forms, log_determinants
    # With u as an extra row, the factorisation also does the forward substitution.
    bordered = np.empty((order + 1, order, count))
    bordered[:order], bordered[order] = matrices.transpose(1, 2, 0), vectors.T
    factor, pivots = np.empty(bordered.shape), np.empty((order, count))
    for index, ridge in enumerate(ridges):
        for j in range(order):
            column = bordered[j:, j] - np.einsum("ikn,kn->in", factor[j:, :j], factor[j, :j])
            pivots[j] = np.maximum(column[0], 0) + ridge
            np.divide(column, np.sqrt(pivots[j]), out=factor[j:, j])
        forms[index] = np.einsum("kn,kn->n", factor[order], factor[order])
        log_determinants[index] = np.log(pivots).sum(axis=0)
    return forms, log_determinants


def _evaluate_large_forms(matrices: Floats, vectors: Floats, ridge: float) -> tuple[Floats, Floats]:
    """Compute `evaluate_ridge_forms` for one ridge, by LAPACK unless round-off makes it fail."""
    count, order = vectors.shape
    bordered = np.zeros((count, order + 1, order + 1))
    bordered[:, :order, :order], bordered[:, order, :order] = matrices, vectors
    np.einsum("nii->ni", bordered)[...] += ridge
    # The corner only has to exceed the quadratic form.
    bordered[:, order, order] = np.sqrt(np.finfo(float).max)
    try:
        factors = np.linalg.cholesky(bordered)
    except np.linalg.LinAlgError:
        inverses = invert_cholesky_factors(bordered[:, :order, :order])
        forms = np.square(inverses @ vectors[:, :, None]).sum(axis=(1, 2))
        return forms, compute_log_determinants(inverses)
    log_determinants = -compute_log_determinants(factors[:, :order, :order])
    return np.square(factors[:, order, :order]).sum(axis=1), log_determinants


def _invert_unblocked(matrices: Floats) -> Floats:
    """Compute `invert_cholesky_factors` by bordering, with the stack as the last axis."""
    entries = np.ascontiguousarray(matrices.transpose(1, 2, 0))
    inverse = np.zeros(entries.shape)
    for j in range(len(entries)):
        row = np.einsum("ikn,kn->in", inverse[:j, :j], entries[j, :j])
        pivot = entries[j, j] - np.einsum("in,in->n", row, row)
        inverse[j, j] = 1 / np.sqrt(np.maximum(pivot, _MIN_RELATIVE_PIVOT * entries[j, j]))
        row *= -inverse[j, j]
        np.einsum("in,ikn->kn", row, inverse[:j, :j], out=inverse[j, :j])
    return inverse
