"""The "units" entry of a model file. `loading` inverts these functions."""

import datetime
import math
from typing import Any

import numpy as np

from priorfit.errors import InputError
from priorfit.fitting.serialisation.document import encode_value
from priorfit.models.units.adjustment import Adjustment
from priorfit.models.units.batches import ColumnNames
from priorfit.models.units.hierarchy import Hierarchy
from priorfit.models.units.likelihoods import CellLikelihoods
from priorfit.models.units.solution import Solution


def encode_model(names: ColumnNames, adjustment: Adjustment, solution: Solution) -> dict[str, Any]:
    """Encode a fitted model as JSON values."""
    model, effects = solution.model, solution.effects
    levels, drift, noise = model.components
    record = {
        "columns": {
            "value": names.value,
            "levels": names.levels,
            "adjust": names.adjust,
            "time": names.time,
            "weights": names.weights,
            "exposure": names.exposure,
            "se": names.se,
        },
        "likelihood": model.likelihoods.likelihood,
        "converged": bool(model.converged),
        "notes": model.notes,
        "numeric_terms": [
            {"column": name, "mean": mean, "sd": sd}
            for name, (mean, sd) in adjustment.numeric.items()
        ],
        "factors": [
            {"column": name, "levels": list(shares), "shares": list(shares.values())}
            for name, shares in adjustment.factors.items()
        ],
        "fitted_terms": model.terms,
        "variances": levels,
        "drift": drift and {"variance": drift.variance, "persistence": drift.persistence},
        "noise": noise,
        "origin": model.origin,
        "hierarchy": _encode_hierarchy(model.hierarchy),
        "cells": {
            "row_counts": model.row_counts.astype(int),
            "precisions": model.cells.precisions,
            "means": model.cells.means,
            "scatter": model.cells.scatter,
            "likelihoods": _encode_likelihoods(model.likelihoods),
            "raw_likelihoods": model.raw_likelihoods and _encode_likelihoods(model.raw_likelihoods),
            "averaging_shifts": model.averaging_shifts,
        },
        "effects": {
            "fit": effects.fit.record(),
            "reference": effects.reference,
            "likelihoods": _encode_likelihoods(effects.deviations),
            "site_precisions": effects.site_precisions,
            "site_responses": effects.site_responses,
        },
    }
    return encode_value(record)


def _encode_hierarchy(hierarchy: Hierarchy) -> dict[str, Any]:
    return {
        "local_labels": hierarchy.has_local_labels,
        "levels": [
            {
                "labels": [_encode_label(level.name, label) for label in level.labels],
                "label_codes": level.label_codes,
                "parents": level.parents,
            }
            for level in hierarchy.levels
        ],
        "periods": [
            _encode_label(hierarchy.time_name, label) for label in hierarchy.periods.labels
        ],
        "cell_units": hierarchy.cell_units,
        "cell_periods": hierarchy.periods.codes,
    }


def _encode_likelihoods(likelihoods: CellLikelihoods) -> dict[str, Any]:
    return {
        "points": likelihoods.points,
        "scores": likelihoods.scores,
        "information": likelihoods.information,
        "dfs": likelihoods.dfs,
    }


def _encode_label(column: str | None, label: Any) -> Any:
    if hasattr(label, "to_timestamp"):
        label = label.to_timestamp()
    if isinstance(label, np.datetime64) and np.datetime_data(label.dtype)[0] == "ns":
        label = label.astype("datetime64[us]")
    label = label.item() if isinstance(label, np.generic) else label
    if isinstance(label, datetime.date):
        return {"datetime" if isinstance(label, datetime.datetime) else "date": label.isoformat()}
    if isinstance(label, str | int) or (isinstance(label, float) and math.isfinite(label)):
        return label
    raise InputError(
        f"column {column!r} has the label {label!r}, but a model file holds only text, finite "
        "numbers and dates"
    )
