"""Design matrices of numeric and categorical columns, and the inverse of their Gram matrices."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, Mask, iterate_blocks

# The Gram matrix is dense, so memory is quadratic and time is cubic in the column count.
_MAX_COLUMN_COUNT = 3_000
# A column is collinear if the preceding ones explain all but this fraction of its sum of squares.
_COLLINEARITY_TOLERANCE = 1e-11


class CategoricalColumn(Protocol):
    """A factor: each row's index in `levels`, or -1 if it is missing."""

    @property
    def levels(self) -> Sequence[str]:
        """The distinct labels."""

    @property
    def codes(self) -> Indices:
        """The index of each row's label."""


#: Numeric and categorical columns by name.
DesignColumns = Mapping[str, Floats | CategoricalColumn]


class DesignMatrix:
    """The intercept, the numeric covariates, and an indicator for every level of each factor.

    Indicators are stored as integer codes. Numeric columns are scaled, and centred on their
    weighted means if there is an intercept. Rows with a missing covariate must have weight 0.
    With ``rescale=False`` the scaling is omitted, so that several batches of rows are comparable.
    """

    def __init__(
        self,
        covariates: DesignColumns,
        weights: Floats,
        has_intercept: bool,
        *,
        rescale: bool = True,
    ) -> None:
        numeric_covariates = {
            name: values for name, values in covariates.items() if isinstance(values, np.ndarray)
        }
        self.has_intercept = has_intercept
        self.names = ["intercept"] * has_intercept + list(numeric_covariates)
        self._dense_columns = np.ones((len(self.names), len(weights)))
        self._centres, self._scales = np.zeros(len(self.names)), np.ones(len(self.names))
        is_fitted, proportions = weights > 0, weights / weights.sum()
        for index, values in enumerate(numeric_covariates.values(), has_intercept):
            # Subtracting an observed value first makes a constant covariate exactly 0.
            origin = values[weights.argmax()] if has_intercept else 0.0
            column = np.subtract(values, origin, out=self._dense_columns[index])
            column[np.isnan(column)] = 0
            mean = proportions @ column if has_intercept else 0.0
            column -= mean
            self._centres[index] = origin + mean
            if rescale:
                self._scales[index] = np.abs(column * is_fitted).max() or 1
                column /= self._scales[index]
        self._factors: list[tuple[slice, Indices]] = []
        #: Columns without a coefficient: reference levels, and levels that have no fitted row.
        self.omitted_indices: list[int] = []
        for name, factor in covariates.items():
            if not isinstance(factor, np.ndarray):
                self._append_factor(name, factor, weights)
        self._validate_names()

    def multiply_vector(self, coefficients: Floats) -> Floats:
        """Return X b for b = `coefficients`."""
        product = coefficients[: len(self._dense_columns)] @ self._dense_columns
        for columns, codes in self._factors:
            product += coefficients[columns][codes]
        return product

    def multiply_transpose(self, values: Floats) -> Floats:
        """Return X' v for v = `values`."""
        level_sums = [
            np.bincount(codes, values, columns.stop - columns.start)
            for columns, codes in self._factors
        ]
        return np.concatenate([self._dense_columns @ values, *level_sums])

    def compute_group_sums(self, weights: Floats, groups: Indices, group_count: int) -> Floats:
        """Return each column's weighted sum in each group, of shape (len(names), group_count)."""
        sums = np.empty((len(self.names), group_count))
        for index, column in enumerate(self._dense_columns):
            sums[index] = np.bincount(groups, weights * column, group_count)
        for columns, codes in self._factors:
            level_sums = np.bincount(codes * group_count + groups, weights, sums[columns].size)
            sums[columns] = level_sums.reshape(-1, group_count)
        return sums

    def compute_gram_matrix(self, weights: Floats) -> Floats:
        """Return X' diag(weights) X."""
        gram = np.zeros((len(self.names), len(self.names)))
        for index, column in enumerate(self._dense_columns):
            gram[index] = gram[:, index] = self.multiply_transpose(weights * column)
        for index, (rows, row_codes) in enumerate(self._factors):
            for columns, column_codes in self._factors[index:]:
                row_count, column_count = gram[rows, columns].shape
                cell_codes = row_codes * column_count + column_codes
                cell_weights = np.bincount(cell_codes, weights, row_count * column_count)
                gram[rows, columns] = cell_weights.reshape(row_count, column_count)
                gram[columns, rows] = gram[rows, columns].T
        return gram

    def compute_quadratic_forms(self, matrix: Floats) -> Floats:
        """Return x' M x for each row x, where M = `matrix` is symmetric."""
        dense_count, row_count = self._dense_columns.shape
        forms = np.empty(row_count)
        for rows in iterate_blocks(row_count):
            dense_block = self._dense_columns[:, rows]
            level_indices = [columns.start + codes[rows] for columns, codes in self._factors]
            product = matrix[:dense_count, :dense_count] @ dense_block
            for indices in level_indices:
                product += 2 * matrix[:dense_count, indices]
            forms[rows] = np.einsum("ij,ij->j", dense_block, product)
            forms[rows] += sum(matrix[i, j] for i in level_indices for j in level_indices)
        return forms

    def build_array(self) -> Floats:
        """Return X, of shape (row_count, len(names)), including the `omitted_indices` columns."""
        dense_count, row_count = self._dense_columns.shape
        array = np.zeros((row_count, len(self.names)))
        array[:, :dense_count] = self._dense_columns.T
        for columns, codes in self._factors:
            array[np.arange(row_count), columns.start + codes] = 1
        return array

    def unscale_coefficients(self, coefficients: Floats) -> Floats:
        """Convert the first axis of `coefficients` to the covariates' original units."""
        unscaled, dense_count = coefficients.copy(), len(self._dense_columns)
        unscaled[:dense_count] = (unscaled[:dense_count].T / self._scales).T
        if self.has_intercept:
            unscaled[0] -= self._centres @ unscaled[:dense_count]
        return unscaled

    def _append_factor(self, name: str, factor: CategoricalColumn, weights: Floats) -> None:
        start, codes = len(self.names), np.maximum(factor.codes, 0)
        has_coefficient = np.bincount(codes, weights, len(factor.levels)) > 0
        if self.has_intercept or self._factors:
            # The first fitted level is the reference.
            has_coefficient[has_coefficient.argmax()] = False
        self.omitted_indices += list(start + np.flatnonzero(~has_coefficient))
        self.names += [f"{name}[{level}]" for level in factor.levels]
        self._factors.append((slice(start, len(self.names)), codes))

    def _validate_names(self) -> None:
        if len(self.names) > _MAX_COLUMN_COUNT:
            raise InputError(
                f"the covariates need {len(self.names):,} coefficients, but at most "
                f"{_MAX_COLUMN_COUNT:,} are supported: check for a column of row labels, or of "
                "numbers read as text"
            )
        if len(set(self.names)) < len(self.names):
            duplicate = next(name for name in self.names if self.names.count(name) > 1)
            raise InputError(
                f"two coefficients would be named {duplicate!r}: rename that covariate"
            )


def invert_gram_matrix(gram: Floats, omitted_indices: list[int]) -> tuple[Floats, Mask]:
    """Return a generalised inverse, and a mask of the columns independent of those before them.

    The inverse is 0 in the rows and columns that are omitted or collinear.
    """
    is_independent = np.ones(len(gram), dtype=bool)
    is_independent[omitted_indices] = False
    cholesky_factor = np.zeros_like(gram)
    for k in np.flatnonzero(is_independent):
        pivot_row = gram[k, k:] - cholesky_factor[:k, k] @ cholesky_factor[:k, k:]
        is_independent[k] = pivot_row[0] > _COLLINEARITY_TOLERANCE * gram[k, k]
        if is_independent[k]:
            cholesky_factor[k, k:] = pivot_row / np.sqrt(pivot_row[0])
    submatrix = np.ix_(is_independent, is_independent)
    inverse_factor = np.linalg.inv(cholesky_factor[submatrix])
    inverse = np.zeros_like(gram)
    inverse[submatrix] = inverse_factor @ inverse_factor.T
    return inverse, is_independent
