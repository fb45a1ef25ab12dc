"""The design of the linear models: an orthonormal basis, and the names of the coefficients."""

from dataclasses import dataclass

import numpy as np

from priorfit.covariates.columns import Categories, Covariates
from priorfit.design.matrix import DesignMatrix, invert_gram_matrix
from priorfit.errors import InputError
from priorfit.models.linear_models.samples import SampleMatrix, format_names
from priorfit.numerics.arrays import Floats, Mask

# Relative size below which a residual or a regression coefficient is rounding error.
_ROUNDING_TOLERANCE = 1e-8


@dataclass(frozen=True)
class Design:
    """A design of full rank. Reference levels have a name, and a coefficient fixed at 0."""

    names: list[str]
    is_reference: Mask
    #: The indices in `names` of each factor's levels.
    factors: dict[str, list[int]]
    has_added_intercept: bool
    #: Orthonormal columns that span the design, of shape (sample_count, rank).
    basis: Floats
    #: Maps coordinates in `basis` to coefficients, of shape (len(names), rank).
    coefficient_map: Floats

    @property
    def coefficient_names(self) -> list[str]:
        """The names of the coefficients that are estimated."""
        return [self.names[index] for index in np.flatnonzero(~self.is_reference)]


def build_design(columns: Covariates, matrix: SampleMatrix, intercept: bool | None) -> Design:
    """Build the design. By default it gets an intercept unless its columns already span one."""
    sample_count = matrix.values.shape[1]
    for name, column in columns.items():
        is_missing = column.codes < 0 if isinstance(column, Categories) else np.isnan(column)
        if is_missing.any():
            raise InputError(
                f"design column {name!r} has no value for "
                f"{matrix.describe_sample(int(is_missing.argmax()))}: remove that sample or column"
            )
        if isinstance(column, Categories) and len(column.levels) == sample_count > 1:
            raise InputError(
                f"design column {name!r} has a different label for every sample, which leaves no "
                "residual degrees of freedom: if it names the samples, they must match the "
                f"matrix's column names, but it has {format_names(column.levels)}"
            )
    numeric_columns = [column for column in columns.values() if isinstance(column, np.ndarray)]
    has_intercept = not _spans_constant(numeric_columns) if intercept is None else intercept
    weights = np.ones(sample_count)
    design_matrix = DesignMatrix(columns, weights, has_intercept)
    names, array = design_matrix.names, design_matrix.build_array()
    is_reference = np.isin(np.arange(len(names)), design_matrix.omitted_indices)
    if not has_intercept and _spans_constant(numeric_columns):
        # The numeric columns hold the intercept, so the first factor needs a reference level too.
        is_reference[len(numeric_columns) : len(numeric_columns) + 1] = True
    rank = int(np.count_nonzero(~is_reference))
    if not 0 < rank < sample_count:
        raise InputError(
            f"the design has {rank:,} coefficients for {sample_count:,} samples, but needs at "
            "least one, and more samples than coefficients to estimate the variances"
        )
    _reject_collinear_columns(array, names, is_reference)
    basis, triangle = np.linalg.qr(array[:, ~is_reference])
    scaled_map = np.zeros((len(names), rank))
    scaled_map[~is_reference] = np.linalg.inv(triangle)
    factors = {
        name: [names.index(f"{name}[{level}]") for level in column.levels]
        for name, column in columns.items()
        if isinstance(column, Categories)
    }
    coefficient_map = design_matrix.unscale_coefficients(scaled_map)
    return Design(names, is_reference, factors, has_intercept, basis, coefficient_map)


def _spans_constant(columns: list[Floats]) -> bool:
    if not columns:
        return False
    array = np.column_stack([column / (np.abs(column).max() or 1) for column in columns])
    residuals = 1 - array @ np.linalg.lstsq(array, np.ones(len(array)), rcond=None)[0]
    return bool(np.abs(residuals).max() < _ROUNDING_TOLERANCE**1.5)


def _reject_collinear_columns(array: Floats, names: list[str], is_reference: Mask) -> None:
    gram = array.T @ array
    inverse, is_independent = invert_gram_matrix(gram, np.flatnonzero(is_reference).tolist())
    for index in np.flatnonzero(~is_independent & ~is_reference):
        partners = np.flatnonzero(np.abs(inverse @ gram[index]) > _ROUNDING_TOLERANCE)
        cause = "constant"
        if len(partners):
            cause = f"a linear combination of {format_names([names[i] for i in partners])}"
        raise InputError(
            f"the design is rank deficient: column {names[index]!r} is {cause}, so its effect "
            "is not estimable; remove a column"
        )
