"""Decoding of the "units" entry of a model file. Every value is validated."""

import datetime
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from priorfit.data.columns import MIN_DF
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.fitting.serialisation.document import Record
from priorfit.models.units.adjustment import Adjustment
from priorfit.models.units.batches import ColumnNames, LabelColumn
from priorfit.models.units.components import VarianceComponents
from priorfit.models.units.drift import Drift
from priorfit.models.units.frames import FrameFormat
from priorfit.models.units.hierarchy import Hierarchy, Level
from priorfit.models.units.likelihoods import LINKS, CellLikelihoods
from priorfit.models.units.mixed_model import MixedModel
from priorfit.models.units.model import UnitFit
from priorfit.models.units.solution import Solution
from priorfit.models.units.tree import Messages
from priorfit.models.units.unit_prior import UnitEffects
from priorfit.numerics.arrays import Floats, Indices
from priorfit.validation import validate_choice, validate_positive, validate_range

_DATE_PARSERS = {"date": datetime.date.fromisoformat, "datetime": datetime.datetime.fromisoformat}


def decode_unit_fit(record: Record, decode_fit: Callable[[Record], Fit]) -> UnitFit:
    """Decode the "units" entry of a model file. `decode_fit` decodes the fit of the prior."""
    columns = record.get_record("columns")
    optional_names = {
        key: columns.get_value(key, str) if columns.has_value(key) else None
        for key in ("time", "weights", "exposure", "se")
    }
    names = ColumnNames(
        columns.get_value("value", str),
        columns.get_strings("levels"),
        columns.get_strings("adjust"),
        **optional_names,
    )
    adjustment = _decode_adjustment(record, names)
    model = _decode_mixed_model(record, names, adjustment)
    entry, unit_count = record.get_record("effects"), len(model.hierarchy.levels[0])
    deviations = _decode_likelihoods(
        entry.get_record("likelihoods"), model.likelihoods.likelihood, unit_count
    )
    prior_fit, rows = decode_fit(entry.get_record("fit")), deviations.build_rows()
    if prior_fit.likelihood != rows.name or prior_fit.dependence or prior_fit.error_model:
        raise InputError(f"units.effects.fit must be one prior for {rows.name} data")
    effects = UnitEffects(
        replace(prior_fit, data=rows),
        deviations,
        entry.get_number("reference"),
        _get_bounded_array(entry, "site_precisions", unit_count),
        entry.get_array("site_responses", (unit_count,)),
    )
    solution = Solution(model, effects)
    with np.errstate(all="ignore"):
        variances = np.diag(solution.tree.regression.covariance)
    if not ((variances > 0) & (variances < np.inf)).all():
        raise InputError("units.cells and units.effects do not determine the coefficients")
    return UnitFit(names, adjustment, solution, FrameFormat(False, {}))


def _decode_adjustment(record: Record, names: ColumnNames) -> Adjustment:
    numeric = {
        item.get_value("column", str): (
            item.get_number("mean"),
            validate_positive("sd", item.get_number("sd")),
        )
        for item in record.get_records("numeric_terms")
    }
    factors = {}
    for item in record.get_records("factors"):
        levels = item.get_strings("levels")
        shares = _get_bounded_array(item, "shares", len(levels))
        if len(set(levels)) < len(levels) or not np.isclose(shares.sum(), 1):
            raise InputError("a factor needs distinct levels, and shares that sum to 1")
        factors[item.get_value("column", str)] = dict(zip(levels, shares.tolist(), strict=True))
    if sorted([*numeric, *factors]) != sorted(names.adjust):
        raise InputError(f"numeric_terms and factors must have the columns {list(names.adjust)}")
    return Adjustment(numeric, factors)


def _decode_mixed_model(record: Record, names: ColumnNames, adjustment: Adjustment) -> MixedModel:
    likelihood = validate_choice("likelihood", record.get_value("likelihood", str), *LINKS)
    hierarchy = _decode_hierarchy(record.get_record("hierarchy"), names)
    terms = _get_indices(record, "fitted_terms", len(adjustment.term_names))
    _require_increasing("fitted_terms", terms)
    drift = record.decode_optional(
        "drift",
        lambda item: Drift(
            validate_range("variance", item.get_number("variance"), 0),
            validate_range("persistence", item.get_number("persistence"), 0, 1),
        ),
    )
    if (drift is None) != (names.time is None) or (drift and drift.persistence == 1):
        raise InputError("a model has a drift, with persistence below 1, if it has a time column")
    components = VarianceComponents(
        tuple(_get_bounded_array(record, "variances", len(names.levels)).tolist()),
        drift,
        validate_range("noise", record.get_number("noise"), 0),
    )
    entry, cell_count, size = record.get_record("cells"), len(hierarchy.cell_units), len(terms) + 2
    cells = Messages(
        _get_bounded_array(entry, "precisions", cell_count),
        entry.get_array("means", (size, cell_count)),
        entry.get_array("scatter", (size, size)),
    )
    return MixedModel(
        hierarchy,
        terms,
        record.get_number("origin"),
        cells,
        _decode_likelihoods(entry.get_record("likelihoods"), likelihood, cell_count),
        _get_bounded_array(entry, "row_counts", cell_count),
        components,
        record.get_value("converged", bool),
        record.get_strings("notes"),
        entry.decode_optional(
            "raw_likelihoods", lambda item: _decode_likelihoods(item, likelihood, cell_count)
        ),
        entry.get_array("averaging_shifts", (cell_count,))
        if entry.has_value("averaging_shifts")
        else None,
    )


def _decode_hierarchy(record: Record, names: ColumnNames) -> Hierarchy:
    items, is_local = record.get_records("levels"), record.get_value("local_labels", bool)
    if not items or len(items) != len(names.levels):
        raise InputError(f"hierarchy.levels must have an entry for each of {list(names.levels)}")
    levels: list[Level] = []
    for name, item in zip(reversed(names.levels), reversed(items), strict=True):
        labels, parent_count = _get_labels(item, "labels"), len(levels[0]) if levels else 1
        codes = _get_indices(item, "label_codes", len(labels), is_complete=True)
        parents = _get_indices(item, "parents", parent_count, len(codes), is_complete=True)
        _require_increasing("label_codes", codes + is_local * len(labels) * parents)
        levels.insert(0, Level(name, labels, codes, parents))
    units = _get_indices(record, "cell_units", len(levels[0]), is_complete=True)
    periods = _get_labels(record, "periods")
    codes = _get_indices(record, "cell_periods", len(periods), len(units))
    _require_increasing("cell_periods", units * len(periods) + codes)
    if names.time is None and len(periods) != 1:
        raise InputError("hierarchy.periods must have one entry if there is no time column")
    hierarchy = Hierarchy(tuple(levels), is_local, units, names.time, LabelColumn(periods, codes))
    _require_increasing("periods", hierarchy.period_times)
    return hierarchy


def _decode_likelihoods(record: Record, likelihood: str, count: int) -> CellLikelihoods:
    dfs = _get_bounded_array(record, "dfs", count, MIN_DF) if record.has_value("dfs") else None
    information = _get_bounded_array(record, "information", count)
    if not information.any():
        raise InputError("likelihoods.information must have a positive entry")
    points, scores = (record.get_array(key, (count,)) for key in ("points", "scores"))
    return CellLikelihoods(likelihood, points, scores, information, dfs=dfs)


def _get_bounded_array(record: Record, key: str, count: int, minimum: float = 0.0) -> Floats:
    values = record.get_array(key, (count,))
    if (values < minimum).any():
        raise InputError(f"{key} must be at least {minimum:g}, but it has {values.min():g}")
    return values


def _get_indices(
    record: Record, key: str, limit: int, count: int | None = None, *, is_complete: bool = False
) -> Indices:
    """Return indices below `limit`. If `is_complete`, each one must occur."""
    values = record.get_array(key, None if count is None else (count,))
    if ((values < 0) | (values >= limit) | (values % 1 != 0)).any():
        raise InputError(f"{key} must be whole numbers from 0 to {limit - 1}")
    if is_complete and len(np.unique(values)) < limit:
        raise InputError(f"{key} must include every number from 0 to {limit - 1}")
    return values.astype(np.intp)


def _get_labels(record: Record, key: str) -> list[Any]:
    labels = [_decode_label(key, label) for label in record.get_value(key, list)]
    if not labels or len(set(labels)) < len(labels):
        raise InputError(f"{key} must be distinct, and not empty")
    return labels


def _decode_label(key: str, label: Any) -> Any:
    if isinstance(label, str | int | float):
        return label
    if isinstance(label, dict) and len(label) == 1 and (kind := next(iter(label))) in _DATE_PARSERS:
        return _DATE_PARSERS[kind](label[kind])
    raise InputError(f"{key} must be text, numbers or dates, but it has {label!r:.60}")


def _require_increasing(key: str, values: Floats | Indices) -> None:
    if (np.diff(values) <= 0).any():
        raise InputError(f"{key} must be in increasing order")
