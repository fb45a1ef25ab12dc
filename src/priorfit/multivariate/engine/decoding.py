"""Decoding of a saved `MultivariateModel`, with validation of every value."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from priorfit.errors import InputError
from priorfit.fitting.model import Fit
from priorfit.fitting.serialisation.document import Record
from priorfit.multivariate.engine.corrections import decode_correction
from priorfit.multivariate.engine.estimation import MAX_COLUMN_COUNT
from priorfit.multivariate.engine.joint import JointModel
from priorfit.multivariate.engine.model import MultivariateModel
from priorfit.multivariate.engine.patterns import PATTERN_KINDS, Pattern
from priorfit.multivariate.engine.posterior import PatternPrior, PatternUncertainty
from priorfit.multivariate.engine.rows import Standardiser
from priorfit.numerics.arrays import Floats

# Tolerance for the sum of the weights, and for a correlation's symmetry and unit diagonal.
_TOLERANCE = 1e-6
# Bound on a pattern's mean and sd in standard units, above any that a fit produces.
_MAX_STANDARD_MAGNITUDE = 1e45


def decode_model(record: Record, decode_fit: Callable[[Record], Fit]) -> MultivariateModel:
    """Invert `MultivariateModel.record`. `decode_fit` inverts `Fit.record`."""
    scales = record.get_array("column_scales")
    _require(
        0 < len(scales) <= MAX_COLUMN_COUNT, "column_scales", f"1 to {MAX_COLUMN_COUNT} values"
    )
    _require(bool((scales > 0).all()), "column_scales", "positive")
    exponent = record.get_number("se_exponent")
    _require(0 <= exponent <= 1, "se_exponent", "in [0, 1]")
    reference = record.get_value("reference", int) if record.has_value("reference") else None
    if reference is not None:
        is_index = 0 <= reference <= len(scales) and not isinstance(reference, bool)
        _require(is_index, "reference", f"an index from 0 to {len(scales)}")
        _require(exponent == 0, "se_exponent", "0 if there is a reference")
    order = len(scales) + (reference is not None)
    standardiser = Standardiser(scales, exponent, _decode_correlation(record, order), reference)
    joint_models = tuple(
        JointModel(
            replace(standardiser, correlation=_decode_correlation(entry, order)),
            _decode_prior(entry, len(scales)),
            entry.get_value("is_anchored", bool),
        )
        for entry in record.get_records("joint_models")
    )
    fits = None
    if record.has_value("column_fits"):
        fits = tuple(decode_fit(entry) for entry in record.get_records("column_fits"))
        is_valid = len(fits) == len(scales) and all(fit.likelihood == "normal" for fit in fits)
        _require(is_valid, "column_fits", f"{len(scales)} fits to normal data")
    _require(bool(joint_models or fits), "joint_models", "non-empty without column_fits")
    if joint_models:
        is_same = np.array_equal(joint_models[0].standardiser.correlation, standardiser.correlation)
        _require(is_same, "correlation", "that of the first of joint_models")
    corrections = tuple(
        decode_correction(entry, order) for entry in record.get_records("corrections")
    )
    uses_sample_size = any(each.error_model.uses_sample_size for each in corrections)
    _require(not uses_sample_size, "corrections", "independent of sample sizes")
    return MultivariateModel(
        standardiser,
        joint_models,
        fits,
        corrections,
        record.get_value("is_correlation_estimated", bool),
        record.get_value("converged", bool),
        record.get_strings("notes"),
    )


def _decode_correlation(record: Record, order: int) -> Floats:
    matrix = record.get_array("correlation", (order, order))
    deviation = max(np.abs(matrix - matrix.T).max(), np.abs(np.diag(matrix) - 1).max())
    _require(deviation <= _TOLERANCE, "correlation", "symmetric, with a unit diagonal")
    _require(np.linalg.eigvalsh(matrix)[0] > 0, "correlation", "positive definite")
    return matrix


def _decode_prior(record: Record, column_count: int) -> PatternPrior:
    patterns, uncertainties = [], []
    for entry in record.get_records("patterns"):
        kind = entry.get_registered_class("kind", {name: name for name in PATTERN_KINDS})
        rank, scales = len(entry.get_value("loadings", list)), entry.get_array("scales")
        _require(rank <= column_count, "loadings", f"at most {column_count} vectors")
        loadings = np.zeros((0, column_count))
        if rank:
            loadings = entry.get_array("loadings", (rank, column_count))
        weights, mean = (
            entry.get_array("weights", scales.shape),
            entry.get_array("mean", (column_count,)),
        )
        _require(
            len(scales) > 0 and scales.min() >= _MAX_STANDARD_MAGNITUDE**-4, "scales", "positive"
        )
        _require(weights.min() > 0, "weights", "positive")
        size = max(np.abs(mean).max(), np.abs(loadings).max(initial=0) * np.sqrt(scales.max()))
        _require(
            size <= _MAX_STANDARD_MAGNITUDE,
            "patterns",
            f"at most {_MAX_STANDARD_MAGNITUDE:g} in size",
        )
        proportions = entry.get_array("null_proportions", (len(scales), column_count))
        _require(proportions.min() >= 0 and proportions.max() < 1, "null_proportions", "in [0, 1)")
        variances = {key: entry.get_number(key) for key in ("excess_variance", "min_variance")}
        for key, variance in variances.items():
            _require(variance >= 0, key, "at least 0")
        patterns.append(Pattern(kind, mean, loadings, scales, weights))
        uncertainties.append(PatternUncertainty(proportions, **variances))
    total = sum(pattern.weight for pattern in patterns)
    _require(
        abs(total - 1) <= _TOLERANCE, "weights", f"summing to 1 over all patterns, not {total}"
    )
    return PatternPrior(tuple(patterns), tuple(uncertainties))


def _require(condition: bool, key: str, requirement: str) -> None:
    if not condition:
        raise InputError(f"the multivariate model's {key} must be {requirement}")
