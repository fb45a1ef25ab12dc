"""The coefficients of a covariate model, in the original units of the covariates."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from priorfit.covariates.model import CovariateModel
from priorfit.covariates.predictor import LinearPredictor, is_step
from priorfit.covariates.transform import LINKS, compute_centre
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK
from priorfit.priors import Prior

# The maximum number of terms of one predictor that a summary lists.
_MAX_LISTED_TERMS = 12


class Coefficient(NamedTuple):
    """The change in the location, log scale or null logit for one unit of a term."""

    part: str
    term: str
    estimate: float
    se: float


def compute_coefficients(model: CovariateModel, typical_prior: Prior) -> list[Coefficient]:
    """Return the intercept, the numeric terms' coefficients and the levels' effects.

    The intercept is the link of the prior mean where all numeric terms are 0. The effect of a level
    is its difference from the average level. A spline has a row for its value at each knot,
    which includes the linear term of its column.
    """
    location = model.location
    linked_centre = LINKS[model.likelihood].forward(np.array(compute_centre(typical_prior)))
    is_stratified = any(map(is_step, location.features))
    origin = np.array(
        [
            1,
            *(
                -feature.centre
                / feature.unit
                * (feature.form != "square" and not location.is_in_spline(feature))
                for feature in location.features
            ),
        ]
    )
    origin[1:] *= not is_stratified
    intercept = float(linked_centre + origin[1:] @ location.coefficients[1:])
    intercept_se = float(np.sqrt(max(origin @ location.covariance @ origin, 0))) or np.nan
    intercept_row = Coefficient("location", "intercept", intercept, intercept_se)
    coefficients = [intercept_row]
    for part, predictor in _get_predictors(model).items():
        coefficients += _iterate_coefficients(part, predictor)
    return coefficients


def describe_model(model: CovariateModel) -> list[str]:
    """Return the lines that describe `model` in the summary of a fit."""
    link = LINKS[model.likelihood]
    link_labels = {
        "location": "" if link is IDENTITY_LINK else " (log)" if link is LOG_LINK else " (logit)"
    }
    link_labels["null proportion"] = " (logit)"
    lines = []
    for part, predictor in _get_predictors(model).items():
        terms = [
            f"{row.term} {row.estimate:+.3g} (se {row.se:.2g})"
            for row in _iterate_feature_coefficients(part, predictor)
        ]
        for column in predictor.spline_indices:
            values = predictor.compute_spline(column)[1]
            terms.append(f"a spline in {column} (from {values.min():+.3g} to {values.max():+.3g})")
        terms += [
            f"{factor.column} ({len(factor.levels):,} levels, "
            f"sd {np.sqrt(factor.pooled_variance):.2g})"
            for factor in predictor.factors
        ]
        if len(terms) > _MAX_LISTED_TERMS:
            terms[_MAX_LISTED_TERMS:] = [f"and {len(terms) - _MAX_LISTED_TERMS} more"]
        if terms:
            lines.append(f"{part}{link_labels.get(part, ' (log)')} varies with {', '.join(terms)}")
    if model.null_proportion and not model.null_logit.terms:
        lines.append(f"{model.null_proportion:.0%} of true values are exactly 0, and do not vary")
    if model.uses_precision:
        lines.insert(0, "true values depend on the rows' precision")
    return lines or ["no covariate changes the prior"]


def _get_predictors(model: CovariateModel) -> dict[str, LinearPredictor]:
    return {"location": model.location, "scale": model.scale, "null proportion": model.null_logit}


def _iterate_coefficients(part: str, predictor: LinearPredictor) -> Iterator[Coefficient]:
    yield from _iterate_feature_coefficients(part, predictor)
    for column in predictor.spline_indices:
        knots, values, errors = (array.tolist() for array in predictor.compute_spline(column))
        is_distinct = len({f"{knot:g}" for knot in knots}) == len(knots)
        for knot, value, se in zip(knots, values, errors, strict=True):
            label = f"{knot:g}" if is_distinct else repr(knot)
            yield Coefficient(part, f"{column} spline at {label}", value, se)
    for factor in predictor.factors:
        standard_errors = np.sqrt(factor.variances).tolist()
        for level, effect, se in zip(
            factor.levels, factor.effects.tolist(), standard_errors, strict=True
        ):
            term = f"{factor.column} = {level}" if level else f"{factor.column} is missing"
            yield Coefficient(part, term, effect, se)


def _iterate_feature_coefficients(part: str, predictor: LinearPredictor) -> Iterator[Coefficient]:
    standard_errors = np.sqrt(np.maximum(np.diag(predictor.covariance), 0))
    for feature, value, se in zip(
        predictor.features, predictor.coefficients[1:], standard_errors[1:], strict=True
    ):
        if predictor.is_in_spline(feature):
            continue
        label, unit = feature.label, feature.unit ** (2 if feature.form == "square" else 1)
        if is_step(feature):
            label, unit = f"{label} above {feature.centre:.3g}", 1.0
        elif feature.limits and any(map(is_step, predictor.features)):
            label = f"{label} from {feature.limits[0]:.3g} to {feature.limits[1]:.3g}"
        yield Coefficient(part, label, float(value / unit), float(se / unit))
