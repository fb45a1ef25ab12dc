"""The weighted least squares regression that gives each row's prior mean."""

from typing import Any, NamedTuple

import numpy as np

from priorfit.covariates.columns import Categories, Covariates
from priorfit.data import Normal
from priorfit.data.columns import convert_columns, reject_rows, to_float64, validate_finite
from priorfit.design.matrix import DesignMatrix, invert_gram_matrix
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Mask

# A larger leverage is 1 up to rounding: the row determines its own prediction.
_MAX_LEVERAGE = 1 - 1e-8
# A row is not estimable if its product with a null vector of the scaled design exceeds this.
_ESTIMABILITY_TOLERANCE = 1e-4


class RegressionFit(NamedTuple):
    """The result of `fit_regression`."""

    #: NaN for a row whose prediction is not estimable from the other rows.
    predictions: Floats
    coefficients: dict[str, float]
    standard_errors: dict[str, float]
    #: The weight of each row's own value in its in-sample prediction.
    leverage: Floats
    #: The inverse of X' W X, in the scaled units of the design matrix.
    inverse_gram: Floats


def find_incomplete_rows(covariates: Covariates, row_count: int) -> Mask:
    """Return a mask of the rows that have a missing covariate."""
    is_incomplete = np.zeros(row_count, dtype=bool)
    for column in covariates.values():
        is_incomplete |= column.codes < 0 if isinstance(column, Categories) else np.isnan(column)
    return is_incomplete


def validate_regression_weights(
    data: Normal, regression_weights: Any, is_incomplete: Mask
) -> Floats:
    """Return the weights scaled to a maximum of 1, with 0 for rows that cannot be fitted."""
    is_usable = np.zeros(len(data), dtype=bool)
    is_usable[data.get_fitted_mask()] = True
    is_usable &= ~is_incomplete
    weights = is_usable.astype(float)
    if regression_weights is not None:
        name = "regression_weights"
        # A column with the length and index of `data`, against which the weights are aligned.
        reference = data.x if data.index is None else data.index.to_series().isna()
        columns, _ = convert_columns(data=reference, regression_weights=regression_weights)
        # Unusable rows are not validated, since 1 / se**2 is infinite or missing there.
        weights = np.where(is_usable, to_float64(columns[name]), 0)
        reject_rows(name, "must not be missing", np.isnan, weights)
        validate_finite(name, np.where(np.isfinite(weights), weights.clip(None, 1), weights))
    if not weights.any():
        raise InputError(
            "no usable row: one needs an estimate, a positive and finite se, every covariate, "
            "and positive weights"
        )
    return weights / weights.max()


def fit_regression(
    design: DesignMatrix, x: Floats, weights: Floats, frequencies: Floats, leave_one_out: bool
) -> RegressionFit:
    """Regress the finite values `x` on `design`, with sandwich (HC1) standard errors.

    A collinear column has a NaN coefficient, and does not affect the predictions.
    """
    total_weights = weights * frequencies
    gram = design.compute_gram_matrix(total_weights)
    inverse, is_independent = invert_gram_matrix(gram, design.omitted_indices)
    origin = x[total_weights.argmax()] if design.has_intercept else 0.0
    response = x - origin
    solution = inverse @ design.multiply_transpose(total_weights * response)
    residuals = response - design.multiply_vector(solution)
    # One step of iterative refinement recovers the precision that the normal equations lose.
    solution += inverse @ design.multiply_transpose(total_weights * residuals)
    predictions = design.multiply_vector(solution)
    np.subtract(response, predictions, out=residuals)

    sample_size, rank = frequencies @ (total_weights > 0), int(is_independent.sum())
    unscaled_inverse = design.unscale_coefficients(inverse)
    score_covariance = design.compute_gram_matrix(frequencies * (weights * residuals) ** 2)
    variances = ((unscaled_inverse @ score_covariance) * unscaled_inverse).sum(axis=1)
    df_correction = sample_size / (sample_size - rank) if sample_size > rank else np.nan
    standard_errors = np.sqrt(np.maximum(variances, 0) * df_correction)
    coefficients = design.unscale_coefficients(solution)
    coefficients[: design.has_intercept] += origin

    # Leaving out one observation removes all of a row whose frequency is below 1.
    leverage = design.compute_quadratic_forms(inverse) * np.minimum(weights, total_weights)
    has_full_leverage = leverage > _MAX_LEVERAGE
    if leave_one_out:
        predictions -= residuals * leverage / np.where(has_full_leverage, 1, 1 - leverage)
    predictions[has_full_leverage] = np.nan
    if not is_independent.all():
        is_inestimable = _find_inestimable_rows(design, gram, inverse, is_independent)
        predictions[is_inestimable & (total_weights == 0)] = np.nan
    reported_indices = np.delete(np.arange(len(is_independent)), design.omitted_indices)

    def label_values(values: Floats) -> dict[str, float]:
        return {
            design.names[index]: float(values[index]) if is_independent[index] else np.nan
            for index in reported_indices
        }

    return RegressionFit(
        predictions + origin,
        label_values(coefficients),
        label_values(standard_errors),
        leverage,
        inverse,
    )


def compute_prediction_variance(
    design: DesignMatrix,
    regression: RegressionFit,
    weights: Floats,
    frequencies: Floats,
    variances: Floats,
) -> Floats:
    """Return the sampling variance of each row's leave-one-out prediction.

    `variances` are those of the rows about the true regression, and finite.
    """
    inverse, leverage = regression.inverse_gram, regression.leverage
    covariance = (
        inverse @ design.compute_gram_matrix(frequencies * weights**2 * variances) @ inverse
    )
    excluded_frequencies = np.where(frequencies > 0, np.minimum(frequencies, 1), 1)
    excluded_terms = leverage**2 * variances / excluded_frequencies
    remaining_terms = design.compute_quadratic_forms(covariance) - excluded_terms
    return np.maximum(remaining_terms, 0) / (1 - np.minimum(leverage, _MAX_LEVERAGE)) ** 2


def _find_inestimable_rows(
    design: DesignMatrix, gram: Floats, inverse: Floats, is_independent: Mask
) -> Mask:
    """Return a mask of the rows outside the span of the fitted rows, such as an unseen level."""
    # One null vector tests all linear dependencies: with irrational weights they cannot cancel.
    weights = np.where(is_independent, 0, np.log(np.arange(len(is_independent)) + np.pi))
    null_vector = weights - inverse @ (gram @ weights)
    return np.abs(design.multiply_vector(null_vector)) > _ESTIMABILITY_TOLERANCE
