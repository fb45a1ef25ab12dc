"""Fitting of `MultivariateNormal` data, in memory or in partitions."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np

from priorfit.data import Normal
from priorfit.data.dask_data import DaskData
from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning
from priorfit.families.auto.family import Auto
from priorfit.families.base import Family
from priorfit.fitting.estimation import DEFAULT_FAMILY, defer_fit_warnings, fit
from priorfit.multivariate.adjustment import ErrorAdjustment, select_adjustment
from priorfit.multivariate.data import MultivariateNormal, find_missing_rows
from priorfit.multivariate.engine import MultivariateModel, compute_sample_size, estimate_model
from priorfit.multivariate.engine.rows import Standardiser, build_cells
from priorfit.multivariate.model import MultivariateFit, name_columns
from priorfit.numerics.arrays import Floats, Indices

# The frames between a warning and the user's call: `fit_multivariate` and `pf.fit`.
_WARNING_STACK_LEVEL = 3


def fit_multivariate(
    data: MultivariateNormal | DaskData,
    family: str | Family,
    *,
    covariates: Any,
    start: Any,
) -> MultivariateFit:
    """Implement `pf.fit` for multivariate data."""
    for name, value in {"covariates": covariates, "start": start}.items():
        if value is not None:
            raise InputError(f"{name} is not available for MultivariateNormal data: omit it")
    if isinstance(data, DaskData):
        from dask import compute

        row_counts = data.compute_sum(count_rows)
        probability = compute_sample_probability(int(row_counts.sum()), data.template.x.shape[1])
        samples = compute(*data.map_partitions(sample_rows, probability))
        result = fit_sample(data.template, np.concatenate(samples, axis=1), row_counts, family)
    else:
        result = fit_sample(data, list_matrices(data), count_rows(data), family)
    if missing_count := result.census["missing"]:
        message = (
            f"no observed cell in {missing_count:,} of {missing_count + result.n_fitted:,} rows: "
            "their results are NaN"
        )
        warnings.warn(message, MissingRowsWarning, stacklevel=_WARNING_STACK_LEVEL)
    if not result.converged:
        message = "the multivariate fit reached its iteration limit, so it may be inaccurate"
        warnings.warn(message, ConvergenceWarning, stacklevel=_WARNING_STACK_LEVEL)
    return replace(result, data=data)


def list_matrices(data: MultivariateNormal) -> list[Floats]:
    """Return x, se and, if it was given, sample_size."""
    return [data.x, data.se] + ([] if data.sample_size is None else [data.sample_size])


def count_rows(data: MultivariateNormal) -> Indices:
    """Return the numbers of fitted and of missing rows."""
    missing_count = np.count_nonzero(find_missing_rows(data.x, data.se, data.reference))
    return np.array([len(data) - missing_count, missing_count])


def compute_sample_probability(row_count: int, column_count: int) -> float:
    """Return the probability with which each row enters the sample of partitioned data."""
    return compute_sample_size(column_count) / max(row_count, 1)


def sample_rows(data: MultivariateNormal, partition_index: int, probability: float) -> Floats:
    """Return the stacked `list_matrices` of a reproducible uniform sample of one partition."""
    is_selected = np.random.default_rng(partition_index).random(len(data)) < probability
    return np.array([matrix[is_selected] for matrix in list_matrices(data)])


def fit_sample(
    template: MultivariateNormal,
    sample: Floats | list[Floats],
    row_counts: Indices,
    family: str | Family = DEFAULT_FAMILY,
) -> MultivariateFit:
    """Fit `sample`, as `list_matrices` gives it, with the names and settings of `template`."""
    (x, se, *optional), (fitted_count, missing_count) = sample, row_counts.tolist()
    if not fitted_count:
        raise InputError(f"there is no row to fit: none of {missing_count:,} has an observed cell")
    has_one_column = x.shape[1] - (template.reference is not None) == 1
    if not has_one_column and family not in (DEFAULT_FAMILY, Auto()):
        raise InputError(
            f'family must be "auto" for MultivariateNormal data, but it is {family!r}: for another '
            "family, fit each column as pf.Normal"
        )
    sample_size = optional[0] if optional else None
    with defer_fit_warnings():
        adjustment = ErrorAdjustment()
        if sample_size is not None or not has_one_column:
            adjustment = select_adjustment(x, se, sample_size, template.reference)
        if adjustment.corrections or adjustment.log_se_offsets is not None:
            # Adjusted rows are copies, which the engine may copy again, so it gets half a sample.
            rows = slice(None, None, -(-2 * len(x) // compute_sample_size(x.shape[1])))
            sizes = None if sample_size is None else sample_size[rows]
            x, se = adjustment.adjust_rows(x[rows], se[rows], sizes)
        if has_one_column:
            if sample_size is not None and family in (DEFAULT_FAMILY, Auto()):
                family = Auto(correct_errors=False)
            model = _fit_one_column(template, x, se, family)
        else:
            applied = None if sample_size is None else adjustment.corrections
            try:
                model = estimate_model(
                    x,
                    se,
                    template.correlation,
                    template.reference,
                    applied_corrections=applied,
                )
            except InputError as error:
                raise InputError(name_columns(str(error), template.column_names)) from None
    census = {"fitted": fitted_count, "missing": missing_count}
    return MultivariateFit(model, template.column_names, census, adjustment=adjustment)


def _fit_one_column(
    template: MultivariateNormal, x: Floats, se: Floats, family: str | Family
) -> MultivariateModel:
    correlation = np.eye(x.shape[1]) if template.correlation is None else template.correlation
    cells = build_cells(x, se, correlation, template.reference)
    column_fit = fit(Normal(cells.x[:, 0], cells.se[:, 0]), family, check_selection=False)
    scales = np.median(cells.se[cells.is_informative], keepdims=True)
    return MultivariateModel(
        Standardiser(scales, 0.0, correlation, template.reference),
        joint_models=(),
        column_fits=(column_fit.without_rows(column_fit.log_likelihood),),
        corrections=(),
        is_correlation_estimated=False,
        converged=column_fit.converged,
        notes=column_fit.notes,
    )
