"""Conversion of the coefficients of fitted statsmodels models to data."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from priorfit.data import Normal, StudentT
from priorfit.design.labels import is_library_instance
from priorfit.errors import InputError
from priorfit.integrations.statsmodels_contrasts import (
    Coefficients,
    Factor,
    centre_factors,
    compute_variance_inflation,
    find_formula_factors,
    find_indicator_factors,
)
from priorfit.numerics.arrays import Floats

# Correlation that raises the variance of the mean z by more than this factor makes a fit report
# discoveries when every coefficient is 0.
_MAX_INFLATION = 3.0
# The number of names that an error message lists.
_MAX_LISTED_NAME_COUNT = 8
# Intercepts and deterministic time trends, alone or for one equation or regime, and the cut
# points of an ordinal GEE.
_INTERCEPT_PATTERN = re.compile(r"(Intercept|intercept|const)(\[.*\])?|I\(y>.*\)")
_TREND_PATTERN = re.compile(r"drift|trend(_squared|\.\d+)?|s\(\d+,\d+\)")


def from_statsmodels(
    results: Any,
    terms: str | Iterable[str] | None = None,
    *,
    like: str | None = None,
    normal: bool = False,
    centre: bool = True,
) -> StudentT | Normal:
    """Convert regression coefficients and their standard errors to data for `pf.fit`.

    Parameters
    ----------
    results : fitted statsmodels model, or a dict, series or list of them
        For one model the rows are its terms. For a collection the rows are the models, and a model
        without the term is a missing row.
    terms : str or iterable of str, optional
        Names of the terms. The default for one model is the slopes of its mean equation. A
        collection requires exactly one name.
    like : str, optional
        For one model, select the terms whose names contain this string, instead of `terms`.
    normal : bool, default False
        Whether to return `Normal` data even if statsmodels uses t tests.
    centre : bool, default True
        Whether to convert levels of a factor that have a common error, such as treatment contrasts,
        to deviations from the precision-weighted mean of all levels, labelled "... - mean". False
        returns the coefficients unchanged.

    Returns
    -------
    StudentT or Normal
        `StudentT` if statsmodels uses t tests and `normal` is False. `index` holds the labels.

    Raises
    ------
    InputError
        If no term is selected, or if `centre` is True and strongly correlated coefficients remain.

    Examples
    --------
    >>> import statsmodels.api as sm
    >>> models = {"a": sm.OLS([1, 2, 3], np.ones(3)), "b": sm.OLS([4, 6, 8], np.ones(3))}
    >>> data = from_statsmodels({name: model.fit() for name, model in models.items()}, "const")
    >>> list(data.index), data.x.round(2), data.se.round(2), data.df
    (['a', 'b'], array([2., 6.]), array([0.58, 1.15]), array([2., 2.]))
    """
    is_collection = isinstance(results, Iterable) and not isinstance(results, str)
    labels, x, se, df = (
        _extract_term_from_models(results, terms, like)
        if is_collection
        else _extract_terms_from_model(results, terms, like, centre)
    )
    data = Normal(x, se) if normal or np.isinf(df).all() else StudentT(x, se, df)
    data.index = labels
    return data


def _extract_terms_from_model(
    result: Any, terms: Any, like: str | None, centre: bool
) -> tuple[Any, Floats, Floats, Floats]:
    labels, x, se, df = _read_parameters(result, "results")
    import pandas as pd

    names = _get_parameter_names(result)
    columns = _find_design_columns(result.model, names)
    for index, column in columns.items():
        if column is not None and not result.model.exog[:, column].any():
            # A level without observations gets a coefficient of 0, with an error near 0.
            x[index :: len(names)] = se[index :: len(names)] = np.nan
    # Each equation of a multinomial model or vector autoregression repeats the terms.
    offsets = range(0, len(labels), len(names))
    term_indices = _select_terms(result.model, names, columns, terms, like)
    selected_indices = [offset + index for offset in offsets for index in term_indices]
    coefficients = Coefficients(labels, x, _get_covariance(result, se))
    factors = _find_factors(result.model, labels, names, columns) if centre else []
    labels, x, covariance = centre_factors(coefficients, factors, selected_indices)
    inflation = compute_variance_inflation(covariance)
    if centre and inflation > _MAX_INFLATION:
        raise InputError(
            f"the errors of {_format_names(labels)} are positively correlated: their mean has "
            f"{inflation:.1f} times the variance that a fit to independent rows assumes. Centre "
            "the regressors that they interact with, select fewer terms, or pass centre=False "
            "to use them unchanged"
        )
    return pd.Index(labels), x, np.sqrt(covariance.diagonal()), np.full(len(x), df)


def _select_terms(
    model: Any, names: list[Any], columns: dict[int, int | None], terms: Any, like: str | None
) -> list[int]:
    if terms is not None and like is not None:
        raise InputError("pass terms or like, but not both")
    if terms is not None:
        requested_terms = [terms] if isinstance(terms, str) else list(terms)
        indices: dict[Any, list[int]] = {}
        for index, name in enumerate(names):
            indices.setdefault(name, []).append(index)
        for term in requested_terms:
            if term not in indices:
                raise InputError(f"the model has no term {term!r}: it has {_format_names(names)}")
        selected_indices = [index for term in requested_terms for index in indices[term]]
    elif like is not None:
        matches = [index for index, name in enumerate(names) if like in str(name)]
        selected_indices = [index for index in matches if index in columns] or matches
    else:
        selected_indices = _select_slopes(model, names, columns)
    if not selected_indices:
        raise InputError(
            f"no term was selected from {_format_names(names)}: pass terms to select parameters "
            "that are not regression slopes"
        )
    return selected_indices


def _get_covariance(result: Any, se: Floats) -> Floats:
    """Return the covariance in the order of `se`, with NaN variances where `se` is NaN."""
    try:
        covariance = np.array(result.cov_params(), dtype=float)
    except ValueError:
        raise InputError(
            "results has no covariance of its parameters, so no standard errors: "
            "check that the model converged"
        ) from None
    if is_library_instance(result.model, "statsmodels.tsa.vector_ar.var_model", "VAR"):
        # This covariance is ordered by term and then by equation.
        order = np.arange(len(se)).reshape(np.shape(result.params)).T.ravel()
        covariance = covariance[np.ix_(order, order)]
    covariance = np.nan_to_num(covariance[: len(se), : len(se)], posinf=0, neginf=0)
    np.fill_diagonal(covariance, se**2)
    return covariance


def _find_factors(
    model: Any, labels: list[Any], names: list[Any], columns: dict[int, int | None]
) -> list[Factor]:
    if len(labels) > len(names):
        if not is_library_instance(
            model, "statsmodels.discrete.discrete_model", "MultinomialModel"
        ):
            return []
        # The equations are contrasts with one reference outcome.
        return [
            Factor(list(range(index, len(labels), len(names))), ("reference", name), True)
            for index, name in enumerate(names)
        ]
    factors = list(find_formula_factors(dict(enumerate(names)), model))
    grouped_indices = {index for factor in factors for index in factor.indices}
    regressors = {
        index: model.exog[:, column]
        for index, column in columns.items()
        if column is not None and index not in grouped_indices
    }
    return [*factors, *find_indicator_factors(regressors, names)]


def _extract_term_from_models(
    results: Any, term: Any, like: str | None
) -> tuple[Any, Floats, Floats, Floats]:
    if not isinstance(term, str) or like is not None:
        raise InputError(
            "for several models, name the one term to take from each, "
            "as in from_statsmodels(models, 'treated')"
        )
    is_series = is_library_instance(results, "pandas", "Series")
    pairs = results.items() if is_series or isinstance(results, Mapping) else enumerate(results)
    labels, rows, has_term = [], [], False
    for label, result in pairs:
        names, x, se, df = _read_parameters(result, f"model {label!r}")
        labels.append(label)
        if term in names:
            index, has_term = names.index(term), True
            rows.append((x[index], se[index], df))
        else:
            rows.append((np.nan, np.nan, df))
    if not rows:
        raise InputError("results contains no model")
    if not has_term:
        raise InputError(f"no model has a term {term!r}: the last has {_format_names(names)}")
    import pandas as pd

    x, se, df_values = np.array(rows).T
    return results.index if is_series else pd.Index(labels), x, se, df_values


def _read_parameters(result: Any, description: str) -> tuple[list[Any], Floats, Floats, float]:
    """Return names, estimates, standard errors and degrees of freedom (infinite for z tests)."""
    try:
        params, bse = result.params, result.bse
    except (AttributeError, NotImplementedError, ValueError):
        raise InputError(
            f"{description} must be a fitted statsmodels model with standard errors, as "
            f"model.fit() returns, but it is a {type(result).__name__}"
        ) from None
    x, se = np.asarray(params, dtype=float), np.asarray(bse, dtype=float)
    names = _get_parameter_names(result)
    if x.ndim == 2:
        equations = getattr(params, "columns", range(x.shape[1]))
        names = [(equation, name) for equation in equations for name in names]
    df = np.inf
    if getattr(result, "use_t", False):
        # Clustered standard errors have fewer degrees of freedom than the residuals.
        df = float(getattr(result, "df_resid_inference", result.df_resid))
    return names, x.T.flatten(), se.T.flatten(), df


def _get_parameter_names(result: Any) -> list[Any]:
    """Return the name of each row of `result.params`."""
    if is_library_instance(result.params, "pandas", "Series", "DataFrame"):
        return list(result.params.index)
    model, parameter_count = result.model, len(result.params)
    for owner in (model, getattr(model, "data", None)):
        names = getattr(owner, "param_names", None)
        if names is not None and len(names) == parameter_count:
            return list(names)
    names = list(model.exog_names or ())
    return names + [f"parameter {index}" for index in range(len(names), parameter_count)]


def _find_design_columns(model: Any, names: list[Any]) -> dict[int, int | None]:
    """Map the index of each coefficient of the mean equation to its column of `model.exog`.

    The column is None if the model builds that regressor itself. Intercepts are included.
    """
    column_count = 0 if getattr(model, "exog", None) is None else np.shape(model.exog)[-1]
    if hasattr(model, "ssm"):
        return _find_state_space_columns(model, names)
    if hasattr(model, "k_regimes"):
        indices = np.arange(len(names))[model.parameters["exog"]]
        return dict.fromkeys(indices.tolist())
    if _is_time_series(model):
        # Every parameter of an autoregression is a coefficient. Other such models have no names.
        return dict.fromkeys(range(len(names) if model.exog_names else 0))
    # The parameters of the zero part come first in zero-inflated and hurdle models.
    start = getattr(model, "k_inflate", 0)
    if hasattr(model, "model1"):
        start = column_count + getattr(model, "k_extra1", 0)
    # A GAM's smooth terms follow its linear ones.
    column_count = getattr(model, "k_exog_linear", column_count)
    return {start + column: column for column in range(column_count)}


def _select_slopes(model: Any, names: list[Any], columns: dict[int, int | None]) -> list[int]:
    """Return the keys of `columns` that are neither intercepts nor deterministic trends."""
    is_time_series = _is_time_series(model)

    def is_slope(index: int, column: int | None) -> bool:
        name = str(names[index])
        if _INTERCEPT_PATTERN.fullmatch(name):
            return False
        if is_time_series and _TREND_PATTERN.fullmatch(name):
            return False
        if column is None:
            return True
        regressor = model.exog[:, column]
        # ARIMA puts its trend terms in the first columns of the design.
        is_trend = hasattr(model, "_spec_arima") and column < model.k_trend
        return not (is_trend or (regressor[0] != 0 and np.ptp(regressor) == 0))

    return [index for index, column in columns.items() if is_slope(index, column)]


def _is_time_series(model: Any) -> bool:
    return is_library_instance(model, "statsmodels.tsa.base.tsa_model", "TimeSeriesModel")


def _find_state_space_columns(model: Any, names: list[Any]) -> dict[int, int | None]:
    columns = {name: column for column, name in enumerate(model.exog_names or ())}
    return {
        index: columns.get(name)
        for index, name in enumerate(names)
        if name in columns or str(name).startswith("beta.")
    }


def _format_names(names: list[Any]) -> str:
    text = ", ".join(map(repr, names[:_MAX_LISTED_NAME_COUNT]))
    omitted_count = len(names) - _MAX_LISTED_NAME_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
