"""Rows in standard units, with the precision matrix of each row's errors.

A column's standard unit is its typical standard error, so every result is equivariant to the
rescaling of a column.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from priorfit.errors import InputError
from priorfit.multivariate.engine.cholesky import compute_log_determinants, invert_cholesky_factors
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, Mask, iterate_blocks

# Lower bound on a standard error relative to the largest in its row, both in standard units and
# the latter at most 1. Precisions that differ by more cannot be summed without losing the smaller.
_MIN_RELATIVE_SE = 1e-5
# Bound on an estimate or a standard error in standard units, and on the latter's reciprocal. It
# keeps the fourth power of their ratio finite.
_MAX_MAGNITUDE = 1e35
# Limit on an estimate in its column's typical standard errors, which are then its rounding error.
_MAX_RELATIVE_ESTIMATE = 1e15
# Effects do not scale with an error that is this many times the smallest in its row.
_MAX_ROW_SE_RATIO = 1e4
_LOG_TWO_PI = float(np.log(2 * np.pi))


class Cells(NamedTuple):
    """Estimates and their marginal standard errors, after the reference column is subtracted.

    A missing cell has `x` 0 and infinite `se`.
    """

    x: Floats
    se: Floats

    @property
    def is_informative(self) -> Mask:
        """Whether each cell is neither missing nor exact."""
        return np.asarray((self.se > 0) & (self.se < np.inf))


def build_cells(x: Floats, se: Floats, correlation: Floats | None, reference: int | None) -> Cells:
    """Encode missing cells, and subtract the column `reference`. None means independent errors."""
    is_observed = np.isfinite(x) & np.isfinite(se)
    if reference is not None:
        is_observed = is_observed & is_observed[:, [reference]]
        se = np.where(is_observed, se, 0)
        largest = np.maximum(np.maximum(se, se[:, [reference]]), np.finfo(float).tiny)
        own, shared = se / largest, se[:, [reference]] / largest
        overlap = 0 if correlation is None else 2 * correlation[reference] * own * shared
        se = largest * np.sqrt(np.maximum(own**2 + shared**2 - overlap, 0))
        x, se = (np.delete(array, reference, axis=1) for array in (x - x[:, [reference]], se))
        is_observed = np.delete(is_observed, reference, axis=1)
    if is_observed.all():
        return Cells(x, se)
    return Cells(np.where(is_observed, x, 0), np.where(is_observed, se, np.inf))


@dataclass(frozen=True, eq=False)
class StandardRows:
    """Estimates whose errors have the precision matrix ``W = D Q D - F.T F`` in each row.

    D is ``diag(inverse_se)``, Q is `inverse_correlation`, and F is `corrections`, of shape
    (rows, rank, columns), which accounts for missing cells and a reference column. If all rows
    have the same errors, the first axis of `inverse_se`, `corrections` and `log_normalisers` has
    length 1. A missing cell has value 0 and `inverse_se` 0.
    """

    values: Floats
    inverse_se: Floats
    inverse_correlation: Floats
    corrections: Floats
    log_normalisers: Floats

    def __len__(self) -> int:
        return len(self.values)

    @property
    def has_equal_errors(self) -> bool:
        """Whether one precision matrix serves all rows."""
        return len(self.inverse_se) == 1

    @cached_property
    def has_diagonal_precisions(self) -> bool:
        """Whether the errors of every row are independent."""
        is_diagonal = np.count_nonzero(self.inverse_correlation) == len(self.inverse_correlation)
        return bool(is_diagonal) and not self.corrections.shape[1]

    @cached_property
    def scores(self) -> Floats:
        """``W @ values`` for each row."""
        return self.multiply_vectors(self.values)

    @cached_property
    def squared_norms(self) -> Floats:
        """Each row's squared Mahalanobis distance from zero."""
        return np.asarray(np.einsum("np,np->n", self.scores, self.values))

    @cached_property
    def precision_diagonals(self) -> Floats:
        """The diagonal of W."""
        diagonals = self.inverse_se**2 * np.diag(self.inverse_correlation)
        if not self.corrections.shape[1]:
            return diagonals
        return np.maximum(diagonals - np.square(self.corrections).sum(axis=1), 0)

    def take(self, indices: Indices | slice) -> "StandardRows":
        """Select rows."""
        errors = slice(None) if self.has_equal_errors else indices
        return StandardRows(
            self.values[indices],
            self.inverse_se[errors],
            self.inverse_correlation,
            self.corrections[errors],
            self.log_normalisers[errors],
        )

    def multiply_vectors(self, vectors: Floats) -> Floats:
        """Multiply each row of `vectors` by that row's W."""
        if self.has_diagonal_precisions:
            return vectors * self.precision_diagonals
        if self.has_equal_errors:
            return vectors @ self.sum_precisions(np.ones(1))
        products = (vectors * self.inverse_se) @ self.inverse_correlation * self.inverse_se
        if self.corrections.shape[1]:
            coefficients = np.einsum("nqp,np->nq", self.corrections, vectors)
            products -= np.einsum("nq,nqp->np", coefficients, self.corrections)
        return products

    def multiply_matrix(self, matrix: Floats) -> Floats:
        """Return ``matrix @ W`` for each distinct W, with shape (rows, len(matrix), columns)."""
        if self.has_diagonal_precisions:
            return matrix * self.precision_diagonals[:, None, :]
        inverse_se = self.inverse_se[:, None, :]
        products = multiply_stack(matrix * inverse_se, self.inverse_correlation)
        products *= inverse_se
        if self.corrections.shape[1]:
            coefficients = multiply_stack(self.corrections, matrix.T)
            products -= coefficients.transpose(0, 2, 1) @ self.corrections
        return products

    def project_precisions(self, matrix: Floats) -> Floats | None:
        """Return ``matrix @ W @ matrix.T`` for each W, if that is faster than `multiply_matrix`."""
        rank, is_used = len(matrix), matrix.any(axis=0)
        if rank == 1 and is_used.sum() == 1:
            return np.asarray(self.precision_diagonals @ np.square(matrix.T))[:, :, None]
        if not self.has_diagonal_precisions or len(self.inverse_se) < rank:
            return None
        products = (matrix[:, None, :] * matrix).reshape(rank**2, matrix.shape[1])
        return (self.precision_diagonals @ products.T).reshape(len(self.inverse_se), rank, rank)

    def sum_precisions(self, weights: Floats, multipliers: Floats | None = None) -> Floats:
        """Return the weighted sum over rows of W, or of ``diag(m) W diag(m)`` for `multipliers`."""
        inverse_se = self.inverse_se if multipliers is None else self.inverse_se * multipliers
        total = sum_gram_matrices(inverse_se[:, None, :], weights) * self.inverse_correlation
        if self.corrections.shape[1]:
            total -= sum_gram_matrices(self.corrections, weights, multipliers)
        return total


def multiply_stack(stack: Floats, matrix: Floats) -> Floats:
    """Return ``stack @ matrix`` for a three-dimensional `stack`, in one BLAS call."""
    count, height, width = stack.shape
    return (stack.reshape(count * height, width) @ matrix).reshape(count, height, matrix.shape[1])


def sum_gram_matrices(stack: Floats, weights: Floats, multipliers: Floats | None = None) -> Floats:
    """Return the weighted sum of ``Z.T @ Z`` over `stack`, with Z's columns times `multipliers`."""
    roots = np.sqrt(weights.sum(keepdims=True) if len(stack) == 1 else weights)[:, None]
    scaled = stack * (roots if multipliers is None else roots * multipliers)[:, None, :]
    scaled = scaled.reshape(-1, stack.shape[2])
    return scaled.T @ scaled


class RowBlock(NamedTuple):
    """Rows in standard units, their `cells` in data units, and each cell's unit."""

    rows: StandardRows
    cells: Cells
    units: Floats


@dataclass(frozen=True, eq=False)
class Standardiser:
    """The map from data to `StandardRows`.

    A cell's unit is ``column_scale * (se / column_scale) ** se_exponent``, so an exponent of 1
    makes effects proportional to their standard errors.
    """

    column_scales: Floats
    se_exponent: float
    correlation: Floats
    reference: int | None

    @cached_property
    def _inverse_correlation(self) -> Floats:
        return np.asarray(np.linalg.inv(self.correlation), dtype=float)

    def standardise_rows(self, x: Floats, se: Floats) -> RowBlock:
        """Convert a block of rows. Exact cells become missing in the result's `rows`."""
        cells = build_cells(x, se, self.correlation, self.reference)
        is_informative = cells.is_informative
        relative_se = np.where(is_informative, cells.se / self.column_scales, 1)
        relative_se = np.clip(relative_se, 1 / _MAX_MAGNITUDE, _MAX_MAGNITUDE)
        units = self.column_scales[None, :]
        if self.se_exponent:
            # A missing cell, or one with a huge error, has the mean precision of its row's others.
            smallest = np.where(is_informative, relative_se, np.inf).min(axis=1, keepdims=True)
            is_typical = is_informative & (relative_se < _MAX_ROW_SE_RATIO * smallest)
            logs = np.log(relative_se) * is_typical
            row_means = logs.sum(axis=1) / np.maximum(is_typical.sum(axis=1), 1)
            factors = np.where(is_typical, relative_se, np.exp(row_means)[:, None])
            factors **= self.se_exponent
            units, relative_se = units * factors, relative_se / factors
        values = np.clip(cells.x * is_informative / units, -_MAX_MAGNITUDE, _MAX_MAGNITUDE)
        if self.reference is None:
            rows = self._build_rows(values, relative_se, is_informative)
        else:
            rows = self._build_difference_rows(values, se, is_informative, self.reference)
        return RowBlock(rows, cells, units)

    def compute_error_variances(self, se: Floats, coefficients: Floats) -> Floats:
        """Compute the error variance of each row's weighted sum of cells, ignoring missing ones."""
        if self.reference is not None:
            coefficients = np.insert(coefficients, self.reference, -coefficients.sum(axis=1), 1)
        scaled = coefficients * np.where(np.isfinite(se), se, 0)
        return np.asarray(np.einsum("np,np->n", scaled @ self.correlation, scaled))

    def _build_rows(self, values: Floats, se: Floats, is_observed: Mask) -> StandardRows:
        """Build the rows with error covariance ``diag(se) C diag(se)`` on their observed cells."""
        se = np.where(is_observed, se, 0)
        if (se == se[:1]).all() and (is_observed == is_observed[:1]).all():
            se, is_observed = se[:1], is_observed[:1]
        largest = np.clip(se.max(axis=1, keepdims=True), 1 / _MAX_MAGNITUDE, 1)
        se = np.where(is_observed, np.maximum(se, _MIN_RELATIVE_SE * largest), 1)
        inverse_se, precision = is_observed / se, self._inverse_correlation
        log_determinants = 2 * np.log(se).sum(axis=1) + _LOG_TWO_PI * is_observed.sum(axis=1)
        log_determinants += np.linalg.slogdet(self.correlation)[1]
        corrections = np.zeros((len(se), 0, se.shape[1]))
        if not is_observed.all() and np.count_nonzero(precision) > len(precision):
            # The observed cells' precision is a Schur complement. Rows are padded to one size.
            size = int((~is_observed).sum(axis=1).max())
            missing = np.argsort(is_observed, axis=1, kind="stable")[:, :size]
            is_padding = np.take_along_axis(is_observed, missing, axis=1)[:, :, None]
            blocks = precision[missing[:, :, None], missing[:, None, :]]
            blocks = np.where(is_padding | is_padding.transpose(0, 2, 1), np.eye(size), blocks)
            factors = invert_cholesky_factors(blocks)
            corrections = factors @ (precision[missing] * ~is_padding) * inverse_se[:, None, :]
            log_determinants += compute_log_determinants(factors)
        return StandardRows(values, inverse_se, precision, corrections, -0.5 * log_determinants)

    def _build_difference_rows(
        self, values: Floats, se: Floats, is_informative: Mask, reference: int
    ) -> StandardRows:
        """Build the differences from `reference`, by giving each row's offset a flat prior."""
        scales = np.insert(self.column_scales, reference, self.column_scales.min())
        is_observed = np.insert(is_informative, reference, is_informative.any(axis=1), axis=1)
        original = self._build_rows(values, np.minimum(se / scales, _MAX_MAGNITUDE), is_observed)
        offset = scales[reference] / scales
        coupling = original.multiply_matrix(offset[None, :])
        information = np.where(original.inverse_se.any(axis=1), coupling[:, 0] @ offset, 2 * np.pi)
        coupling /= np.sqrt(information)[:, None, None]
        kept = np.delete(np.arange(len(scales)), reference)
        return StandardRows(
            values,
            original.inverse_se[:, kept],
            original.inverse_correlation[np.ix_(kept, kept)],
            np.concatenate([original.corrections, coupling], axis=1)[:, :, kept],
            original.log_normalisers - 0.5 * (np.log(information) - _LOG_TWO_PI),
        )


def validate_magnitudes(x: Floats, se: Floats, standardiser: Standardiser) -> None:
    """Raise `InputError` for an estimate that is too large for its standard error to matter."""
    scales, reference = standardiser.column_scales, standardiser.reference
    for block in iterate_blocks(len(x), BLOCK_ENTRY_COUNT // x.shape[1]):
        cells = build_cells(x[block], se[block], standardiser.correlation, reference)
        is_large = np.abs(cells.x) / _MAX_RELATIVE_ESTIMATE > np.maximum(scales, cells.se)
        if (is_large := is_large & cells.is_informative).any():
            row, column = np.argwhere(is_large)[0]
            index = column + (reference is not None and column >= reference)
            raise InputError(
                f"an estimate must be within {_MAX_RELATIVE_ESTIMATE:g} standard errors of zero, "
                f"but row {block.start + row}, column {index} has {cells.x[row, column]:g}, and "
                f"that column's typical standard error is {scales[column]:g}"
            )
