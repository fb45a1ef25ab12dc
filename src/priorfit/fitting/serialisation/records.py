"""An encoder and a decoder for each part of a fitted model.

Every key is written out, so the names of fields can change without changing the format. An
encoder leaves priors and arrays to `encode_value`. A decoder checks each entry's type and shape,
and leaves range checks to constructors. The keys of a family's options are its dataclass fields.
"""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from priorfit.covariates.model import CovariateModel, SpikeMixture
from priorfit.covariates.predictor import Factor, Feature, LinearPredictor
from priorfit.covariates.transform import LINKS
from priorfit.error_model.model import ErrorModel, NoiseModel
from priorfit.error_model.moderation import VariancePrior
from priorfit.error_model.variance_function import VarianceFunction
from priorfit.errors import InputError
from priorfit.families import Family
from priorfit.fitting.serialisation.document import Record
from priorfit.posteriors.prior_uncertainty import PriorUncertainty
from priorfit.priors import Prior

#: The likelihoods that an error model accepts and returns: it can turn one into the other.
CORRECTED_LIKELIHOODS = ("normal", "student_t")


def decode_prior(record: Record, key: str) -> Prior:
    return record.get_record(key).decode_prior()


def encode_family(family: Family) -> dict[str, Any]:
    options = {field.name: getattr(family, field.name) for field in fields(family)}
    return {"name": family.name, "options": options}


def decode_family(record: Record) -> Family:
    options = record.get_record("options")
    arguments = {key: options.decode_value(key) for key in options.entries}
    return options.construct(record.get_registered_class("name", Family.registry), **arguments)


def encode_prior_uncertainty(uncertainty: PriorUncertainty) -> dict[str, Any]:
    table = uncertainty.guard_table
    return {
        "blurred": uncertainty.blurred,
        "fine": uncertainty.resolution_limit,
        "guard": uncertainty.guard,
        "margin": uncertainty.margin,
        "guard_table": [table.nulls, table.weights, table.priors],
    }


def decode_prior_uncertainty(record: Record) -> PriorUncertainty:
    has_table = "guard_table" in record.entries
    return record.construct(
        PriorUncertainty,
        blurred=decode_prior(record, "blurred"),
        resolution_limit=record.get_number("fine"),
        guard=record.decode_optional("guard", Record.decode_prior),
        margin=record.get_number("margin"),
        guard_table=record.decode_value("guard_table") if has_table else [[], [], []],
    )


def encode_covariate_model(model: CovariateModel) -> dict[str, Any]:
    return {
        "likelihood": model.likelihood,
        "columns": model.columns,
        "shape": model.base_prior,
        "pivot": model.pivot,
        "location": _encode_predictor(model.location),
        "scale": _encode_predictor(model.scale),
        "null_share": model.null_proportion,
        "doubt": model.prior_uncertainty and encode_prior_uncertainty(model.prior_uncertainty),
        "guard": model.guard
        and {"share": model.guard.null_proportion, "rest": model.guard.non_null_prior},
        "null_logit": _encode_predictor(model.null_logit),
    }


def decode_covariate_model(record: Record, likelihoods: Sequence[str]) -> CovariateModel:
    """Decode a covariate model, which must be for one of `likelihoods`."""
    likelihood = record.get_value("likelihood", str)
    if likelihood not in likelihoods or likelihood not in LINKS:
        raise InputError(f"its prior cannot vary for the likelihood {likelihood!r}")
    base_prior = decode_prior(record, "shape")
    spike = record.construct(
        SpikeMixture, null_proportion=record.get_number("null_share"), non_null_prior=base_prior
    )
    has_null_logit = "null_logit" in record.entries
    model = record.construct(
        CovariateModel,
        likelihood=likelihood,
        columns=record.get_strings("columns"),
        base_prior=base_prior,
        pivot=record.get_number("pivot"),
        location=_decode_predictor(record.get_record("location")),
        scale=_decode_predictor(record.get_record("scale")),
        null_proportion=spike.null_proportion,
        prior_uncertainty=record.decode_optional("doubt", decode_prior_uncertainty),
        guard=record.decode_optional("guard", _decode_guard),
        null_logit=(
            _decode_predictor(record.get_record("null_logit"))
            if has_null_logit
            else LinearPredictor()
        ),
    )
    if any(
        feature.column != model.precision_column and not feature.knots
        for feature in model.null_logit.features
    ):
        raise InputError(
            f"the terms of its null_logit must be features of {model.precision_column!r}, "
            "splines or factors, but one is a feature of another column"
        )
    for term in model.terms:
        if term.column not in (*model.columns, model.precision_column):
            raise InputError(
                f"the column {term.column!r} of a term is not among its covariate columns"
            )
    return model


def _decode_guard(record: Record) -> SpikeMixture:
    return record.construct(
        SpikeMixture,
        null_proportion=record.get_number("share"),
        non_null_prior=decode_prior(record, "rest"),
    )


def _encode_predictor(predictor: LinearPredictor) -> dict[str, Any]:
    return {
        "features": [_encode_feature(feature) for feature in predictor.features],
        "coefficients": predictor.coefficients,
        "covariance": predictor.covariance,
        "factors": [_encode_factor(factor) for factor in predictor.factors],
    }


def _decode_predictor(record: Record) -> LinearPredictor:
    covariance_shape = (len(record.get_value("covariance", list)),) * 2
    return record.construct(
        LinearPredictor,
        features=tuple(map(_decode_feature, record.get_records("features"))),
        coefficients=record.get_array("coefficients"),
        covariance=record.get_array("covariance", covariance_shape),
        factors=tuple(map(_decode_factor, record.get_records("factors"))),
    )


def _encode_feature(feature: Feature) -> dict[str, Any]:
    return {
        "column": feature.column,
        "form": feature.form,
        "centre": feature.centre,
        "unit": feature.unit,
        "limits": feature.limits,
        "prior_precision": feature.prior_precision,
        "fitted_range": feature.fitted_range,
        **({"knots": feature.knots, "values": feature.values} if feature.knots else {}),
    }


def _decode_feature(record: Record) -> Feature:
    is_spline = record.get_value("form", str) == "spline"
    has_precision = "prior_precision" in record.entries
    has_range = record.has_value("fitted_range", is_required=False)
    return record.construct(
        Feature,
        column=record.get_value("column", str),
        form=record.get_value("form", str),
        centre=record.get_number("centre"),
        unit=record.get_number("unit"),
        limits=record.get_interval("limits") if record.has_value("limits") else None,
        prior_precision=record.get_number("prior_precision") if has_precision else 0.0,
        fitted_range=record.get_interval("fitted_range") if has_range else None,
        knots=tuple(record.get_array("knots").tolist()) if is_spline else (),
        values=tuple(record.get_array("values").tolist()) if is_spline else (),
    )


def _encode_factor(factor: Factor) -> dict[str, Any]:
    return {
        "column": factor.column,
        "levels": factor.levels,
        "effects": factor.effects,
        "variances": factor.variances,
        "pooled": factor.pooled_variance,
        "relative_variances": factor.relative_variances,
    }


def _decode_factor(record: Record) -> Factor:
    has_ratios = record.has_value("relative_variances", is_required=False)
    return record.construct(
        Factor,
        column=record.get_value("column", str),
        levels=record.get_strings("levels"),
        effects=record.get_array("effects"),
        variances=record.get_array("variances"),
        pooled_variance=record.get_number("pooled"),
        relative_variances=record.get_array("relative_variances") if has_ratios else None,
    )


def encode_error_model(model: ErrorModel) -> dict[str, Any]:
    return {
        "noise_models": [_encode_noise_model(noise_model) for noise_model in model.noise_models],
        "edges": model.edges,
        "rounding_step": model.rounding_step,
    }


def decode_error_model(record: Record) -> ErrorModel:
    return record.construct(
        ErrorModel,
        noise_models=tuple(map(_decode_noise_model, record.get_records("noise_models"))),
        edges=record.get_array("edges"),
        rounding_step=record.get_number("rounding_step"),
    )


def _encode_noise_model(model: NoiseModel) -> dict[str, Any]:
    function, prior = model.variance_function, model.variance_prior
    return {
        "size_column": model.size_column,
        "variance_function": function and _encode_variance_function(function),
        "variance_prior": prior and _encode_variance_prior(prior),
        "df_factor": model.df_factor,
        "has_heavy_tails": model.has_heavy_tails,
        "common_log_sd": model.common_log_sd,
        "pilot_prior": model.pilot_prior,
        "pilot_dependence": model.pilot_dependence
        and encode_covariate_model(model.pilot_dependence),
    }


def _decode_noise_model(record: Record) -> NoiseModel:
    function = record.decode_optional("variance_function", _decode_variance_function)
    has_size, has_common_sd = record.has_value("size_column"), record.has_value("common_log_sd")
    return record.construct(
        NoiseModel,
        size_column=record.get_value("size_column", str) if has_size else None,
        variance_function=function,
        variance_prior=record.decode_optional("variance_prior", _decode_variance_prior),
        df_factor=record.get_number("df_factor"),
        has_heavy_tails=record.get_value("has_heavy_tails", bool),
        common_log_sd=record.get_number("common_log_sd") if has_common_sd else None,
        pilot_prior=None if function is None else decode_prior(record, "pilot_prior"),
        pilot_dependence=record.decode_optional(
            "pilot_dependence", lambda entry: decode_covariate_model(entry, CORRECTED_LIKELIHOODS)
        ),
    )


def _encode_variance_function(function: VarianceFunction) -> dict[str, Any]:
    return {
        "knots": function.knots,
        "log_factors": function.log_factors,
        "power": function.power,
        "is_standardised": function.is_standardised,
    }


def _decode_variance_function(record: Record) -> VarianceFunction:
    return record.construct(
        VarianceFunction,
        knots=record.get_array("knots"),
        log_factors=record.get_array("log_factors"),
        power=record.get_number("power"),
        is_standardised=record.get_value("is_standardised", bool),
    )


def _encode_variance_prior(prior: VariancePrior) -> dict[str, Any]:
    return {
        "log_sds": prior.log_sds,
        "dfs": prior.dfs,
        "proportions": prior.proportions,
        "added_df": prior.added_df,
    }


def _decode_variance_prior(record: Record) -> VariancePrior:
    return record.construct(
        VariancePrior,
        log_sds=record.get_array("log_sds"),
        dfs=record.get_array("dfs"),
        proportions=record.get_array("proportions"),
        added_df=record.get_number("added_df"),
    )
