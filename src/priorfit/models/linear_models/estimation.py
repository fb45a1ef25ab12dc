"""`fit_linear_models`: from a matrix and a design to moderated contrasts."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.columns import MIN_DF, convert_columns, reject_rows, to_float64, validate_finite
from priorfit.errors import InputError, RowError
from priorfit.models.linear_models.contrasts import parse_contrasts
from priorfit.models.linear_models.design import build_design
from priorfit.models.linear_models.least_squares import compute_contrast_basis, fit_rows
from priorfit.models.linear_models.results import ContrastSet, ModeratedContrast, ModeratedModels
from priorfit.models.linear_models.row_correlation import estimate_mean_squared_correlation
from priorfit.models.linear_models.samples import align_design, convert_matrix, convert_weights
from priorfit.models.linear_models.variance_prior import estimate_variance_prior
from priorfit.models.moderated_t import moderate_variances
from priorfit.numerics.arrays import Floats


def fit_linear_models(
    matrix: Any,
    design: Any,
    contrast: Any = None,
    *,
    trend: bool | ArrayLike = True,
    robust: bool = True,
    weights: Any = None,
    sample: str | None = None,
    intercept: bool | None = None,
) -> ModeratedContrast | ContrastSet:
    """Fit a linear model to each row of a matrix, and moderate the variances across the rows.

    Parameters
    ----------
    matrix : array_like or data frame of shape (row_count, sample_count)
        Values with roughly normal errors, such as log expression. NaN is a missing cell. The text
        columns of a frame are row labels.
    design : array_like, dict or data frame
        One row for each sample. A text or categorical column is a factor, whose first level in
        sorted order is the reference. If both arguments name their samples, they are matched by
        name; otherwise by position.
    contrast : str, int, array_like, dict or list, optional
        A coefficient's name or index, an expression such as ``"(B + C) / 2 - A"``, a weight for
        each coefficient, or a dict of weights by name. A factor's name compares each level with
        the first. A list, the rows of an array, or a dict by label gives several contrasts. The
        default is the design's only term.
    trend : bool or array_like of shape (row_count,), default True
        Whether the prior variance depends on the row's mean, or a covariate to use instead.
    robust : bool, default True
        Whether to estimate the prior robustly, and to moderate outlying variances less.
    weights : array_like or data frame, optional
        Relative precisions, for each sample or each cell. A weight of 0 excludes a cell.
    sample : str, optional
        The design's column of sample names. By default it is the column that holds the matrix's
        column names, or else a pandas index.
    intercept : bool, optional
        Whether to add an intercept. By default one is added unless the design's numeric columns
        already span it.

    Returns
    -------
    ModeratedContrast or ContrastSet
        One contrast is data for `pf.fit`, with attributes `t`, `p`, `prior_df` and
        `prior_variance`. Several are a mapping from labels to such data, with a moderated `f`.
        A row in which missing cells make a contrast non-estimable has NaN for it.

    Raises
    ------
    InputError
        If the samples do not match, the design is rank deficient, or a contrast is not estimable.

    Examples
    --------
    >>> import priorfit as pf
    >>> matrix = [[1.0, 2.0, 4.0, 6.0], [3.0, 5.0, 4.0, 5.0], [2.0, 3.0, 2.0, 1.0]]
    >>> result = pf.fit_linear_models(matrix, {"group": ["a", "a", "b", "b"]}, "b - a")
    >>> result.t.round(2)
    array([ 3.5,  0.5, -1. ])
    """
    for name, value in {"robust": robust, "intercept": intercept or False}.items():
        if not isinstance(value, bool | np.bool_):
            raise RowError(name, None, value, "must be True or False")
    samples = convert_matrix(matrix)
    model_design = build_design(align_design(design, samples, sample), samples, intercept)
    contrasts = parse_contrasts(contrast, model_design)
    coordinates = model_design.coefficient_map.T @ np.column_stack(list(contrasts.values()))
    cell_weights = None if weights is None else convert_weights(weights, samples)
    fits = fit_rows(samples.values, cell_weights, model_design.basis, coordinates)
    for label, estimates in zip(contrasts, fits.estimates, strict=True):
        if np.isnan(estimates).all():
            raise InputError(
                f"contrast {label!r} is not estimable in any row: the samples that it needs have "
                "only missing values or weights of 0"
            )
    covariate = _select_trend_covariate(trend, fits.means)
    prior = estimate_variance_prior(fits.variances, fits.df, covariate, robust)
    variances = moderate_variances(fits.variances, fits.df, prior.variances, prior.row_df)
    correlation = estimate_mean_squared_correlation(
        samples.values, cell_weights, model_design.basis, variances, fits.variances > 0
    )
    models = ModeratedModels(
        fits,
        prior,
        variances,
        # The prior cannot hold more information than all the rows together.
        np.clip(fits.df + prior.row_df, MIN_DF, fits.df[fits.variances > 0].sum()),
        model_design.coefficient_names,
        samples.label_columns,
        samples.pandas_index,
        correlation,
    )
    if len(contrasts) == 1:
        return ModeratedContrast(models, next(iter(contrasts)), 0)
    return ContrastSet(models, list(contrasts), compute_contrast_basis(coordinates).shape[1])


def _select_trend_covariate(trend: bool | ArrayLike, means: Floats) -> Floats | None:
    if isinstance(trend, bool | np.bool_):
        return means if trend else None
    covariate = convert_columns(matrix=means, trend=trend)[0]["trend"]
    if not covariate.ndim:
        raise RowError("trend", None, trend, "must be True, False or one number for each row")
    validate_finite("trend", covariate, allow_negative=True)
    reject_rows(
        "trend", "must not be missing", lambda v, m: np.isnan(v) > np.isnan(m), covariate, means
    )
    return to_float64(covariate)
