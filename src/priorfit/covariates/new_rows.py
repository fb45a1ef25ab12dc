"""Covariates and priors for new rows.

A row is unseen if it has an unseen category, a missing number, or a number far outside the fitted
range. Such a row gets a smooth prior whose variance includes the uncertainty of its location.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from priorfit.covariates.columns import (
    Categories,
    Covariates,
    convert_to_covariates,
    split_named_columns,
)
from priorfit.covariates.model import CovariateModel
from priorfit.covariates.predictor import Feature, LinearPredictor
from priorfit.covariates.scores import MAX_LINK_DISTANCE
from priorfit.covariates.transform import PRECISION_ARGUMENTS, compute_centre, compute_unit_variance
from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.links import IDENTITY_LINK
from priorfit.priors import Laplace, Members, Mixture, Prior

# For counts, the sd of the smooth base prior on the link scale. The bounded scale factor can map it
# to any plausible sd.
_COUNT_LINK_SD = 0.5
# A row keeps the fitted base prior unless its added variance exceeds this fraction of the prior
# variance.
_NEGLIGIBLE_VARIANCE_RATIO = 0.01
# The smooth prior is a mixture of three components, so that the posterior of an extreme outlier
# follows its likelihood. The first row has their relative sds, and the second their weights.
_ESTIMATE_COMPONENTS = np.array([[0.92, 8, 64], [0.998, 2e-3, 1e-5]])
_COUNT_COMPONENTS = np.array([[0.9, 2, 4], [0.96, 0.03, 0.01]])
# A value is extrapolated if it lies outside the fitted range by more than this fraction of it.
_EXTRAPOLATION_MARGIN = 0.5
# The maximum extrapolated shift, and the maximum sd of its error. For estimates it is in units of
# the coefficients, and more would lose the estimate's digits. For counts it is on the link scale,
# where the widest prior must still cover the fitted rates.
_MAX_EXTRAPOLATION = 1e6
_MAX_COUNT_EXTRAPOLATION = 4.0
# The quantiles from which the sd of the base prior is computed.
_QUANTILE_PROBABILITIES = (np.arange(400) + 0.5) / 400
# Constructor arguments on which a row's prior does not depend.
_PLACEHOLDER_ARGUMENTS = {
    "student_t": {"df": 1},
    "negative_binomial": {"dispersion": 0},
    "selected_normal": {"publication_probability": 1},
}


def find_unseen_rows(model: CovariateModel, covariates: Covariates, row_count: int) -> Mask:
    """Return a mask of the rows that need the prior of `build_widened_model`."""
    variance = _compute_unobserved_variance(model, covariates, row_count)
    variance += _clip_to_fitted_range(model, covariates)[1]
    min_variance = (
        _NEGLIGIBLE_VARIANCE_RATIO
        * (model.typical_transform.scale_factor * _compute_trimmed_sd(model)) ** 2
        if variance.any()
        else 0
    )
    return variance > min_variance


def build_widened_model(
    model: CovariateModel, data: Data, covariates: Covariates
) -> tuple[CovariateModel, Covariates]:
    """Return a model and covariates that give unseen rows a smooth prior with added variance.

    Rescaling the fitted base prior is not sufficient, because its atoms would remain atoms.
    """
    clipped, extrapolation_variance = _clip_to_fitted_range(model, covariates)
    transform, clipped_transform = (
        model.compute_transform(model.build_bases(data, columns))
        for columns in (covariates, clipped)
    )
    link, centre = transform.link, np.array(compute_centre(model.base_prior))
    limit = _MAX_EXTRAPOLATION * np.abs(model.location.coefficients[1:]).sum()
    limit = limit if link is IDENTITY_LINK else _MAX_COUNT_EXTRAPOLATION
    shift = clipped_transform.shift + np.clip(
        transform.shift - clipped_transform.shift, -limit, limit
    )
    transform = replace(transform, shift=shift)
    variance = _compute_unobserved_variance(model, covariates, len(data)) + extrapolation_variance
    total_sd = np.sqrt((transform.scale_factor * _compute_trimmed_sd(model)) ** 2 + variance)
    base_prior: Prior
    if link is IDENTITY_LINK:
        unit = float(total_sd.min())
        relative_sds, weights = _ESTIMATE_COMPONENTS
        base_prior = Mixture(
            [
                Laplace(float(centre), relative_sd * unit / np.sqrt(2))
                for relative_sd in relative_sds
            ],
            weights,
        )
    else:
        unit, centre = _COUNT_LINK_SD, link.inverse(np.array(model.pivot))
        sd = unit * compute_unit_variance(link, centre)
        relative_sds, weights = _COUNT_COMPONENTS
        base_prior = Members.of(
            data.kernel.from_moments(np.full((3, 1), centre), sd * relative_sds[:, None]), weights
        )
    pivot = float(link.forward(centre))
    columns: Covariates = {
        "shift": transform.to_link_scale(centre) - pivot,
        "log_scale": np.log(total_sd / unit),
    }
    location, scale = (
        LinearPredictor((Feature(name, "value", 0, 1),), np.array([0.0, 1]), np.zeros((2, 2)))
        for name in columns
    )
    widened_model = replace(
        model,
        columns=tuple(columns),
        base_prior=base_prior,
        pivot=pivot,
        prior_uncertainty=None,
        guard=None,
    )
    widened_model = replace(widened_model, location=location, scale=scale)
    if model.null_logit.terms:
        columns["null_offset"] = transform.null_offset
        null_logit = replace(location, features=(Feature("null_offset", "value", 0, 1),))
        widened_model = replace(widened_model, columns=tuple(columns), null_logit=null_logit)
    return widened_model, columns


def match_covariates(model: CovariateModel, source: Any, data: Data) -> Covariates:
    """Return the columns of `source` that have a term, matched by name or an array's by index."""
    if not model.required_columns:
        return {}
    if source is None:
        raise InputError(
            f"the prior varies with {', '.join(model.required_columns)}: pass covariates="
        )
    columns = dict(split_named_columns(source))
    if isinstance(source, np.ndarray | list | tuple):
        if len(columns) != len(model.columns):
            raise InputError(
                f"the model has {len(model.columns)} covariates, but the array has {len(columns)}"
            )
        columns = dict(zip(model.columns, columns.values(), strict=True))
    for name in model.required_columns:
        if name not in columns:
            raise InputError(
                f"the prior varies with {name!r}, but the covariates are {', '.join(columns)}"
            )
    return convert_to_covariates({name: columns[name] for name in model.required_columns}, data)


def build_row_prior(
    model: CovariateModel, covariates: Any, precision: Mapping[str, float]
) -> Prior:
    """Return the prior of one row, from its covariates and its se, exposure or trials."""
    precision_name = PRECISION_ARGUMENTS[model.likelihood]
    if model.uses_precision and precision_name not in precision:
        raise InputError(
            f"the prior varies with each row's {precision_name}: pass {precision_name}="
        )
    if isinstance(covariates, np.ndarray | list | tuple | int | float | str):
        covariates = np.array(covariates, dtype=object).reshape(1, -1)
    extra_arguments = _PLACEHOLDER_ARGUMENTS.get(model.likelihood, {})
    row = Data.registry[model.likelihood](
        [float(model.likelihood == "gamma")],
        **{precision_name: precision.get(precision_name, 1)},
        **extra_arguments,
    )
    columns = match_covariates(model, covariates, row)
    if find_unseen_rows(model, columns, 1).any():
        model, columns = build_widened_model(model, row, columns)
    transform = model.compute_transform(model.build_bases(row, columns))
    return model.build_prior(transform.take(np.array(0)))


def _compute_unobserved_variance(
    model: CovariateModel, covariates: Covariates, row_count: int
) -> Floats:
    """Return each row's location variance due to missing numbers and unseen levels."""
    location, variance = model.location, np.zeros(row_count)
    indicator_columns = {
        feature.column for feature in location.features if feature.form == "missing"
    }
    for feature, coefficient in zip(location.features, location.coefficients[1:], strict=True):
        if feature.column in set(model.columns) - indicator_columns:
            column = covariates[feature.column]
            if not isinstance(column, Categories):
                variance[np.isnan(column)] += coefficient**2
    for factor in location.factors:
        variance[factor.compute_codes(covariates) == len(factor.levels)] += factor.pooled_variance
    return variance


def _clip_to_fitted_range(
    model: CovariateModel, covariates: Covariates
) -> tuple[Covariates, Floats]:
    """Return `covariates` with extrapolated values clipped, and each row's extrapolation variance.

    No fitted row shows that the trend continues, so the error's sd equals the extrapolated shift.
    """
    location, clipped, variance = model.location, dict(covariates), np.zeros(())
    second_moments = location.coefficients**2 + np.diag(location.covariance)
    for feature, second_moment in zip(location.features, second_moments[1:], strict=True):
        column = covariates.get(feature.column)
        if (
            feature.limits
            or feature.knots
            or not feature.fitted_range
            or not isinstance(column, np.ndarray)
        ):
            continue
        low, high = feature.fitted_range
        margin = _EXTRAPOLATION_MARGIN * (high - low)
        if (is_extrapolated := (column < low - margin) | (column > high + margin)).any():
            nearest = column.clip(low, high)
            clipped[feature.column] = np.where(is_extrapolated, nearest, column)
            distance = np.where(is_extrapolated, column - nearest, 0) / feature.unit
            variance = (
                variance + second_moment * np.minimum(np.abs(distance), _MAX_EXTRAPOLATION) ** 2
            )
    # A spline is constant outside the fitted range, where the true curve may continue at its
    # root-mean-square slope.
    for name, indices in location.spline_indices.items():
        feature, (knots, values, _) = (
            location.features[indices[0] - 1],
            location.compute_spline(name, include_linear_term=False),
        )
        (low, high), column = feature.fitted_range or knots[[0, -1]], feature.get_column(covariates)
        distance = np.nan_to_num(np.abs(column - column.clip(low, high)) / (high - low))
        mean_square = np.sum(np.diff(values) ** 2 / np.diff(knots)) * (high - low)
        variance = variance + mean_square * np.minimum(distance, _MAX_EXTRAPOLATION) ** 2
    return clipped, variance


def _compute_trimmed_sd(model: CovariateModel) -> float:
    """Return an sd of link(tau) that includes a sparse prior's tails, but not their extremes."""
    link = model.typical_transform.link
    values = link.forward(model.base_prior.quantile(_QUANTILE_PROBABILITIES))
    if link is not IDENTITY_LINK:
        values = values.clip(model.pivot - MAX_LINK_DISTANCE, model.pivot + MAX_LINK_DISTANCE)
    return float(np.std(values))
