"""Construction of the standardised terms of a covariate column."""

from dataclasses import replace

import numpy as np

from priorfit.covariates.columns import Categories, Covariates
from priorfit.covariates.predictor import Factor, Feature, Term
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats

# A column with a value this many standard deviations from its mean is winsorised, at this many
# interdecile ranges beyond the outer deciles, before its centre and unit are computed.
_OUTLIER_DISTANCE = 6.0
# The minimum weight of missing values that gets an indicator term. With less, the coefficient would
# only reproduce the estimates of those rows.
_MIN_MISSING_COUNT = 5
# The quantiles whose range is the unit of the winsorising limits.
_CENTRAL_PROBABILITIES = 0.1, 0.9
# A text column is rejected as an identifier if its level count exceeds both this fraction of the
# rows and this number.
_MAX_LEVEL_FRACTION, _MIN_LEVEL_LIMIT = 0.9, 9


def build_terms(name: str, covariates: Covariates, weights: Floats) -> list[Term]:
    """Return the terms of column `name`, with zero effects. A constant column has no term."""
    column = covariates[name]
    if isinstance(column, Categories):
        levels = tuple((*column.levels, "")[code] for code in np.unique(column.codes))
        if len(levels) > max(_MAX_LEVEL_FRACTION * weights.sum(), _MIN_LEVEL_LIMIT):
            raise InputError(
                f"covariate {name!r} is text with {len(levels):,} different values in "
                f"{len(column):,} rows, such as {levels[0]!r} and {levels[-1]!r}: "
                "leave it out if it is an identifier, or make it numeric"
            )
        zeros = np.zeros(len(levels))
        return [Factor(name, levels, zeros, zeros, 0.0)] if len(levels) > 1 else []
    is_missing = np.isnan(column)
    forms = [("value", np.ascontiguousarray(column), weights)]
    if is_missing.any():
        forms = [("value", column[~is_missing], weights[~is_missing])]
    if weights[is_missing].sum() >= _MIN_MISSING_COUNT:
        forms.append(("missing", 1.0 * is_missing, weights))
    terms: list[Term] = []
    for form, values, row_weights in forms:
        if len(values) and (low := float(values.min())) < (high := float(values.max())):
            feature = Feature(name, form, *_compute_centre_and_unit(values, row_weights))
            terms.append(replace(feature, fitted_range=(low, high) if form == "value" else None))
    return terms


def _compute_centre_and_unit(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the weighted mean and sd of `values`, with extreme outliers winsorised.

    Outliers would inflate the unit, so that the prior of the coefficient would dominate its
    estimate.
    """

    def compute_moments(values: Floats) -> tuple[float, float]:
        centre = float(np.average(values, weights=weights))
        return centre, float(np.sqrt(np.average((values - centre) ** 2, weights=weights)))

    centre, unit = compute_moments(values)
    if max(values.max() - centre, centre - values.min()) < _OUTLIER_DISTANCE * unit:
        return centre, unit
    low, high = np.quantile(values, _CENTRAL_PROBABILITIES, method="inverted_cdf", weights=weights)
    margin = _OUTLIER_DISTANCE * (high - low)
    return (
        compute_moments(np.clip(values, low - margin, high + margin)) if margin else (centre, unit)
    )
