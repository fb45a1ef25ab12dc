"""Estimation of a prior from data.

A fit has four steps:

1. Compress the rows to a `Digest`, one partition at a time, unless they have covariates.
2. Select an error model, and correct the standard errors with it.
3. Let the family estimate the prior, which may depend on the rows' precision and covariates.
4. Attach the prior's estimation error and the diagnostic notes, and return a `Fit`.
"""

import functools
import operator
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import numpy as np

from priorfit.covariates import coefficient_table, estimation
from priorfit.covariates.columns import Covariates, convert_to_covariates
from priorfit.data import Data, Digest, SelectedNormal
from priorfit.data.dask_data import DaskData
from priorfit.data.selection_check import build_score_histogram, reject_selected_rows
from priorfit.error_model.finite_precision import (
    drop_roundoff_rows,
    find_roundoff_threshold,
    zero_roundoff_errors,
)
from priorfit.error_model.model import CorrectedRows, ErrorModel, correct_rows
from priorfit.error_model.selection import select_error_model
from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning, WeightsWarning
from priorfit.families.base import Family, resolve_family
from priorfit.fitting.model import (
    DASK_COVARIATES_MESSAGE,
    Fit,
    format_settings,
    require_fitted_rows,
)
from priorfit.fitting.prior_uncertainty import attach_prior_uncertainty
from priorfit.fitting.selected_rows import fit_selected_rows
from priorfit.fitting.underdispersion import UNDERDISPERSION_NOTE, are_rows_underdispersed
from priorfit.posteriors.arguments import validate_data
from priorfit.priors import Prior

#: The family that `fit` uses if none is given.
DEFAULT_FAMILY = "auto"
_ARE_WARNINGS_DEFERRED = ContextVar("are_warnings_deferred", default=False)


def fit(
    data: Data,
    family: str | Family = DEFAULT_FAMILY,
    *,
    covariates: Any = None,
    vary: str = "both",
    start: Fit | Prior | None = None,
    check_selection: bool = True,
) -> Fit:
    """Estimate the prior distribution of theta from the data.

    Parameters
    ----------
    data : Data
        The observations, such as ``pf.Normal(x, se)``. Their columns may be Dask collections.
        ``pf.MultivariateNormal`` data give a `MultivariateFit`, and take no other argument.
    family : str or Family, default "auto"
        A name from ``pf.families.names()``, or a family object with options. "auto" averages many
        candidate priors. Most other families give their maximum marginal likelihood member.
    covariates : data frame, dict of columns or array_like, optional
        One row for each row of `data`. The family then gives the shape of the prior, whose
        location and scale depend on the covariates. Not available for Dask data.
    vary : {"both", "location", "scale"}, default "both"
        Which parameters of the prior depend on `covariates`.
    start : Fit or Prior, optional
        A warm start: an earlier fit to data of the same likelihood, or a prior. It can shorten the
        search, and the optimum is the same within the solver's tolerance. "auto" does not use it.
    check_selection : bool, default True
        Whether to refuse estimates that were evidently selected for significance, which need
        `SelectedNormal`. Pass False if the rows were not selected by their results.

    Returns
    -------
    Fit
        The fitted prior. It keeps `data`, so ``fit.posterior()`` needs no argument.

    Raises
    ------
    InputError
        If no row can be fitted, `family` does not support the likelihood, `start` is neither a
        prior nor a fit to the same likelihood, or the rows were evidently selected.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([-0.5, 0.5, 9.0, 11.0], se=1.5)
    >>> pf.fit(data, "npmle").posterior().mean().round(2) + 0
    array([ 0.,  0., 10., 10.])
    """
    validate_vary(vary)
    if isinstance(data, DaskData) and covariates is not None:
        raise InputError(f"{DASK_COVARIATES_MESSAGE}: fit a sample that is in memory")
    template = data.template if isinstance(data, DaskData) else data
    validate_data(template)
    family = resolve_family(family, template)
    initial_prior = _get_initial_prior(start, template.name, has_covariates=covariates is not None)
    if covariates is not None:
        columns = convert_to_covariates(covariates, data)
        if check_selection:
            reject_selected_rows(build_score_histogram(data))
        return _fit_with_covariates(data, family, columns, vary, initial_prior)
    partitions = data if isinstance(data, DaskData) else [data]
    model = fit_partitions(partitions, family, start=initial_prior, check_selection=check_selection)
    assert model is not None
    return replace(model, data=data)


def fit_partitions(
    partitions: DaskData | Iterable[Data],
    family: str | Family,
    *,
    allow_empty: bool = False,
    start: Fit | Prior | None = None,
    check_selection: bool = False,
) -> Fit | None:
    """Fit one prior to the rows of all `partitions`, each of which is compressed separately.

    If no row can be fitted, return None if `allow_empty` is True, and raise otherwise.
    """
    if isinstance(partitions, DaskData):
        digest = partitions.compute_sum(Digest.of)
    else:
        digest = functools.reduce(operator.add, map(Digest.of, partitions))
    if allow_empty and not digest.census["fitted"]:
        return None
    if check_selection:
        reject_selected_rows(digest.score_histogram)
    return fit_digest(digest, family, start=start)


def fit_digest(
    digest: Digest, family: str | Family = DEFAULT_FAMILY, *, start: Fit | Prior | None = None
) -> Fit:
    """Estimate the prior from compressed rows.

    Parameters
    ----------
    digest : Digest
        The sum of ``Digest.of(data)`` over any number of partitions.
    family : str or Family, default "auto"
        As in `fit`.
    start : Fit or Prior, optional
        As in `fit`.

    Returns
    -------
    Fit
        The same model as `fit` gives. It holds no rows, so pass data to its methods.

    Examples
    --------
    >>> import priorfit as pf
    >>> first, second = (Digest.of(pf.Normal(x, se=3)) for x in ([-2.0], [8.0]))
    >>> fit_digest(first + second, "normal").posterior(pf.Normal([8.0], se=3)).mean().round(2)
    array([6.2])
    """
    require_fitted_rows(digest.summary.like, digest.census)
    rows = digest.summary.rows()
    _require_frequency_weights(rows, digest.census["fitted"])
    roundoff_se = find_roundoff_threshold(rows)
    rows, census = drop_roundoff_rows(rows, digest.census, roundoff_se)
    family = resolve_family(family, rows)
    initial_prior = _get_initial_prior(start, rows.name, has_covariates=False)

    error_model, estimate = select_error_model(rows, census["fitted"], family, is_compressed=True)
    corrected = correct_rows(rows, error_model)
    # Selecting the error model may already have fitted the prior.
    if isinstance(rows, SelectedNormal):
        estimate = fit_selected_rows(rows, family, initial_prior)
    elif estimate is None:
        estimate = estimation.fit_with_precision(
            corrected.data, family, corrected.log_precision, initial_prior
        )

    model = _build_fit(estimate, family, corrected, {}, error_model, rows.name, census)
    issue_fit_warnings(model)
    return replace(model, roundoff_se=roundoff_se)


@contextmanager
def defer_fit_warnings() -> Iterator[None]:
    """Leave the warnings of this thread's fits to the caller, which reads them from each `Fit`.

    Unlike `warnings.catch_warnings`, this is thread-safe.
    """
    token = _ARE_WARNINGS_DEFERRED.set(True)
    try:
        yield
    finally:
        _ARE_WARNINGS_DEFERRED.reset(token)


def validate_vary(vary: str) -> None:
    """Raise unless `vary` is a valid argument of `fit`."""
    if vary not in ("location", "scale", "both"):
        raise InputError(f'vary must be "location", "scale" or "both", but it is {vary!r}')


def _get_initial_prior(start: object, likelihood: str, *, has_covariates: bool) -> Prior | None:
    """Validate `start`, and return the prior from which the family's solver starts."""
    if start is None or isinstance(start, Prior):
        return start
    if not isinstance(start, Fit):
        raise InputError(f"start must be a Fit or a Prior, not {type(start).__name__}")
    if start.likelihood != likelihood:
        raise InputError(
            f"start was fitted to {start.likelihood} data, but these are {likelihood} data"
        )
    if has_covariates and start.dependence is not None:
        return start.dependence.base_prior
    return start.prior


def _fit_with_covariates(
    data: Data, family: Family, covariates: Covariates, vary: str, initial_prior: Prior | None
) -> Fit:
    """Fit the uncompressed `data`, by the same steps as `fit_digest`."""
    roundoff_se = find_roundoff_threshold(data)
    data = zero_roundoff_errors(data, roundoff_se)
    require_fitted_rows(data, data.census)
    _require_frequency_weights(data, data.n_fitted)
    error_model = select_error_model(data, data.n_fitted, family, is_compressed=False).error_model
    corrected = correct_rows(data, error_model)
    estimate = estimation.fit_with_covariates(
        corrected.data, covariates, family, vary, corrected.log_precision, initial_prior
    )
    model = _build_fit(estimate, family, corrected, covariates, error_model, data.name, data.census)
    issue_fit_warnings(model)
    return replace(model, data=data, covariates=covariates, roundoff_se=roundoff_se)


def _build_fit(
    estimate: estimation.CovariateFit,
    family: Family,
    corrected: CorrectedRows,
    covariates: Covariates,
    error_model: ErrorModel | None,
    likelihood: str,
    census: dict[str, int],
) -> Fit:
    """Add the estimation error and the notes to `estimate`. The result holds no rows."""
    rows, columns = corrected.data, corrected.covariates | covariates
    optimum, covariate_model = attach_prior_uncertainty(estimate, family, rows, columns)
    notes = [
        *(error_model.format_notes() if error_model else ()),
        *(coefficient_table.describe_model(covariate_model) if covariate_model else ()),
        *optimum.notes,
    ]
    if are_rows_underdispersed(rows, census["fitted"], covariate_model, columns):
        notes.append(UNDERDISPERSION_NOTE)
    prior, uncertainty = optimum.prior, optimum.doubt
    if covariate_model is not None:
        prior, uncertainty = covariate_model.build_prior(covariate_model.typical_transform), None
    return Fit(
        prior=prior,
        family=family,
        likelihood=likelihood,
        converged=optimum.converged,
        gap=optimum.gap,
        census=census,
        settings=format_settings(rows),
        doubt=uncertainty,
        notes=tuple(notes),
        dependence=covariate_model,
        error_model=error_model,
        solver_result=optimum.solver_result,
    )


def _require_frequency_weights(rows: Data, row_count: int) -> None:
    """Raise if the weights of `row_count` fitted rows were evidently normalised to sum to 1."""
    total = float(rows.weights[rows.get_fitted_mask()].sum())
    if total < 2 < row_count or (row_count == 2 and np.isclose(total, 1)):
        raise WeightsWarning(
            f"weights are frequencies, but those of the {row_count:,} fitted rows sum to "
            f"{total:.3g}: multiply proportions by the number of units"
        )


def issue_fit_warnings(model: Fit) -> None:
    """Warn of missing rows and non-convergence, at the first caller outside this package."""
    if _ARE_WARNINGS_DEFERRED.get():
        return
    stacklevel = 1
    while sys._getframe(stacklevel - 1).f_globals.get("__name__", "").startswith("priorfit."):
        stacklevel += 1
    if missing_count := model.census["missing"]:
        row_count = sum(model.census.values())
        message = (
            f"missing values in {missing_count:,} of {row_count:,} rows: their results are NaN"
        )
        warnings.warn(message, MissingRowsWarning, stacklevel=stacklevel)
    if not model.converged:
        result = model.solver_result
        status = "" if result is None else f" ({result.format_status()})"
        message = (
            f"the {model.family.name} fit did not converge{status}: "
            "fit.certify() bounds the log-likelihood that remains to be gained"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
