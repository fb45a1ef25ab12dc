"""The robust empirical Bayes intervals of Armstrong, Kolesár and Plagborg-Møller."""

import warnings
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from priorfit.covariates.columns import convert_to_covariates
from priorfit.data import Normal
from priorfit.data.base import Kind, build_frame
from priorfit.design.matrix import DesignMatrix
from priorfit.errors import InputError, MissingRowsWarning, RowError
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats, Mask
from priorfit.parallel.blas import limit_blas_threads
from priorfit.posteriors.arguments import validate_data
from priorfit.robust.critical_values import (
    compute_normal_z,
    compute_parametric_noncoverage,
    compute_robust_z,
    validate_kurtosis,
    validate_level,
)
from priorfit.robust.moments import CORRECTIONS, Moments, estimate_moments
from priorfit.robust.regression import (
    RegressionFit,
    compute_prediction_variance,
    find_incomplete_rows,
    fit_regression,
    validate_regression_weights,
)
from priorfit.validation import validate_choice

# The regression overfits if its residuals understate the prior variance by more than this fraction,
# which costs about 2% in coverage.
_MAX_VARIANCE_BIAS = 0.1
# The result carries a note if the correction multiplies the raw variance by more than this.
_MAX_VARIANCE_CORRECTION = 1.1
# The number of coefficients that the printed summary lists.
_MAX_PRINTED_COEFFICIENT_COUNT = 12


@add_summary_display
@dataclass(frozen=True, eq=False, repr=False)
class RobustIntervals:
    """The result of `robust_intervals`. Each array has shape (row_count,).

    Attributes
    ----------
    data : Normal
        The input data.
    level : float
        The nominal average coverage.
    estimate : ndarray
        ``prior_mean + credibility * (x - prior_mean)``, the centre of both intervals.
    half_length, parametric_half_length : ndarray
        Half-lengths of the robust interval, and of the interval that assumes a normal prior.
    prior_mean : ndarray
        The regression's prediction, or NaN for a row that is not shrunk.
    credibility : ndarray
        The weight of each row's own estimate.
    coefficients, coefficient_se : dict of str to float
        Regression coefficients and their sandwich (HC1) standard errors; NaN if collinear.
    variance, kurtosis : float
        Corrected moments of ``theta - prior_mean``.
    raw_variance, raw_kurtosis : float
        The uncorrected moment estimates.
    census : dict of str to int
        The number of rows that are fitted, missing, exact, uninformative, weightless or unshrunk.
    notes : tuple of str
        Diagnostic messages.

    Examples
    --------
    >>> import priorfit as pf
    >>> result = pf.robust_intervals(pf.Normal([-4.0, 0.0, 4.0], se=1))
    >>> result.estimate.round(2), result.census["fitted"]
    (array([-3.62,  0.  ,  3.62]), 3)
    """

    data: Normal
    level: float
    estimate: Floats
    half_length: Floats
    parametric_half_length: Floats
    prior_mean: Floats
    credibility: Floats
    coefficients: dict[str, float]
    coefficient_se: dict[str, float]
    variance: float
    kurtosis: float
    raw_variance: float
    raw_kurtosis: float
    census: dict[str, int]
    notes: tuple[str, ...]

    @property
    def lower(self) -> Floats:
        """The lower endpoint of each robust interval."""
        return self._compute_endpoints(-self.half_length)

    @property
    def upper(self) -> Floats:
        """The upper endpoint of each robust interval."""
        return self._compute_endpoints(self.half_length)

    @property
    def parametric_lower(self) -> Floats:
        """The lower endpoint of each interval that assumes a normal prior."""
        return self._compute_endpoints(-self.parametric_half_length)

    @property
    def parametric_upper(self) -> Floats:
        """The upper endpoint of each interval that assumes a normal prior."""
        return self._compute_endpoints(self.parametric_half_length)

    def parametric_coverage(self) -> Floats:
        """Compute the worst-case coverage of each parametric interval.

        Returns
        -------
        ndarray of shape (row_count,)
            The minimum coverage over all priors with this `variance` and `kurtosis`.

        Examples
        --------
        >>> import priorfit as pf
        >>> result = pf.robust_intervals(pf.Normal([-4.0, 0.0, 4.0], se=1))
        >>> result.parametric_coverage().round(2)
        array([0.95, 0.95, 0.95])
        """
        with np.errstate(divide="ignore", over="ignore"):
            mean_square = (1 - self.credibility) / self.credibility
        coverage = 1 - compute_parametric_noncoverage(mean_square, self.kurtosis, self.level)
        is_degenerate = (self.half_length == 0) | (self.half_length == np.inf)
        return np.where(is_degenerate, 1.0, coverage)

    def columns(self) -> dict[str, Floats]:
        """Return the per-row results by name.

        Returns
        -------
        dict of str to ndarray
            The estimate, the endpoints of both intervals, the prior mean and the credibility.

        Examples
        --------
        >>> import priorfit as pf
        >>> result = pf.robust_intervals(pf.Normal([-4.0, 0.0, 4.0], se=1))
        >>> list(result.columns())[:3]
        ['estimate', 'lower', 'upper']
        """
        endpoints = ("lower", "upper", "parametric_lower", "parametric_upper")
        names = ("estimate", *endpoints, "prior_mean", "credibility")
        return {name: getattr(self, name) for name in names}

    def to_frame(self) -> Any:
        """Return `columns` as a data frame.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            A pandas frame with the data's index if the data came from pandas; otherwise Polars.

        Examples
        --------
        >>> import priorfit as pf
        >>> result = pf.robust_intervals(pf.Normal([-4.0, 0.0, 4.0], se=1))
        >>> result.to_frame().shape
        (3, 7)
        """
        return build_frame(self.columns(), self.data)

    def __str__(self) -> str:
        counts = ", ".join(f"{count:,} {kind}" for kind, count in self.census.items() if count)
        sections = {
            "rows": [counts],
            "coefficients": self._format_coefficients(),
            "prior variance": [f"{self.variance:.4g} (uncorrected {self.raw_variance:.4g})"],
            "prior kurtosis": [f"{self.kurtosis:.4g} (uncorrected {self.raw_kurtosis:.4g})"],
            "mean half-length": self._format_mean_half_lengths(),
            "notes": list(self.notes),
        }
        lines = [f"robust {100 * self.level:.10g}% empirical Bayes intervals"]
        for title, texts in sections.items():
            lines += [f"  {'' if index else title:18}{text}" for index, text in enumerate(texts)]
        return "\n".join(lines)

    def _compute_endpoints(self, offsets: Floats) -> Floats:
        return np.where(np.isinf(offsets), offsets, self.estimate + offsets)

    def _format_coefficients(self) -> list[str]:
        names = list(self.coefficients)[:_MAX_PRINTED_COEFFICIENT_COUNT]
        width = max(map(len, names), default=0)
        lines = []
        for name in names:
            value, se = self.coefficients[name], self.coefficient_se[name]
            text = "collinear" if np.isnan(value) else f"{value:.4g} (se {se:.2g})"
            lines.append(f"{name:{width}}  {text}")
        omitted_count = len(self.coefficients) - len(names)
        return [*lines, f"and {omitted_count:,} more"] if omitted_count else lines

    def _format_mean_half_lengths(self) -> list[str]:
        rows = self.data.get_fitted_mask()
        weights = self.data.weights[rows]
        robust, parametric, se, coverage = (
            np.average(values[rows], weights=weights)
            for values in (
                self.half_length,
                self.parametric_half_length,
                self.data.se,
                self.parametric_coverage(),
            )
        )
        return [
            f"{robust:.4g} robust, {compute_normal_z(self.level) * se:.4g} unshrunk",
            f"{parametric:.4g} parametric, which may cover only {coverage:.1%}",
        ]


def robust_intervals(
    data: Normal,
    level: float = 0.95,
    covariates: Any = None,
    *,
    regression_weights: ArrayLike | None = None,
    kurtosis: float | None = None,
    correction: str = "truncate",
    intercept: bool = True,
    leave_one_out: bool | Literal["auto"] = "auto",
) -> RobustIntervals:
    """Compute intervals whose average coverage is `level` for any shape of the prior.

    Each x is shrunk toward its regression on `covariates`, and keeps the fraction
    ``w = v / (v + se**2)`` of its residual, where v is the variance of theta about the regression.
    The half-length is ``critical_value(se**2 / v, kurtosis, level) * w * se``. Neither v nor the
    kurtosis may depend on se or the covariates.

    Parameters
    ----------
    data : Normal
        Estimates and standard errors. Its `weights` are frequencies.
    level : float, default 0.95
        Coverage, averaged over rows.
    covariates : data frame, series, dict or array_like, optional
        Predictors of theta. Text and categorical columns are factors whose first level is the
        reference. At most 3,000 coefficients are supported.
    regression_weights : array_like of shape (row_count,), optional
        Weights for the regression and the moments, such as ``1 / se**2``. Equal by default.
    kurtosis : float, optional
        Kurtosis of theta about the regression. Estimated by default; infinity uses only v.
    correction : {"truncate", "flat_prior"}, default "truncate"
        The finite-sample correction that keeps v above 0 and the kurtosis above 1.
    intercept : bool, default True
        Whether the regression has an intercept.
    leave_one_out : bool or "auto", default "auto"
        Whether each row is shrunk toward the regression on the other rows, which preserves coverage
        with many coefficients. "auto" does so only if the regression overfits.

    Returns
    -------
    RobustIntervals
        The estimates, intervals, coefficients and moments.

    Raises
    ------
    InputError
        If `data` is not `Normal`, or no row can be fitted.

    Examples
    --------
    >>> import priorfit as pf
    >>> result = robust_intervals(pf.Normal([-4.0, -1.0, 0.0, 1.0, 4.0], se=1), level=0.9)
    >>> round(result.variance, 2), result.lower.round(2)
    (5.8, array([-4.93, -2.37, -1.52, -0.67,  1.89]))
    """
    _validate_arguments(data, correction, intercept, leave_one_out)
    level = validate_level(level)
    kurtosis = None if kurtosis is None else validate_kurtosis(kurtosis)
    columns = {} if covariates is None else convert_to_covariates(covariates, data)
    is_incomplete = find_incomplete_rows(columns, len(data))
    is_missing = data.row_kinds() == Kind.MISSING
    weights = validate_regression_weights(data, regression_weights, is_incomplete)
    x, se, frequencies = data.x, data.se, np.where(weights > 0, data.weights, 0)
    total_weights = weights * frequencies

    def fit_moments(leave_one_out: bool) -> tuple[RegressionFit, Mask, Moments]:
        response = np.where(weights > 0, x, 0)
        regression = fit_regression(design, response, weights, frequencies, leave_one_out)
        regression.predictions[is_incomplete | is_missing] = np.nan
        # A row with leverage 1 has no prediction, and so no residual.
        is_fitted = (weights > 0) & ~np.isnan(regression.predictions)
        if not is_fitted.any():
            return regression, is_fitted, Moments(np.inf, np.inf, np.nan, np.nan)
        rows = slice(None) if is_fitted.all() else is_fitted
        residuals = x[rows] - regression.predictions[rows]
        moments = estimate_moments(
            residuals, se[rows], weights[rows], frequencies[rows], correction
        )
        return regression, is_fitted, moments

    notes = []
    with limit_blas_threads():
        design = DesignMatrix(columns, total_weights, intercept)
        regression, is_fitted, moments = fit_moments(leave_one_out is True)
        if leave_one_out is not True and is_fitted.any():
            # Leaving a row out of an unweighted mean barely changes its interval.
            baseline_leverage = 0.0 if columns else 1 / frequencies.sum()
            is_overfitted = _is_overfitted(
                regression.leverage[is_fitted] - baseline_leverage,
                se[is_fitted],
                total_weights[is_fitted],
                moments.variance,
            )
            if is_overfitted and leave_one_out == "auto":
                leave_one_out = True
                regression, is_fitted, moments = fit_moments(True)
            elif is_overfitted:
                notes.append(
                    "the regression's sampling error is large relative to the prior variance, so "
                    "the intervals may be too short: omit leave_one_out=False"
                )
                warnings.warn(notes[-1], stacklevel=2)
        variances = np.broadcast_to(moments.variance, len(data))
        if leave_one_out is True and is_fitted.any():
            # The estimated variance includes the mean sampling variance of the predictions. A row
            # with high leverage adds its excess over that mean.
            row_variances = np.where(weights > 0, moments.variance + se**2, 0)
            prediction_variances = compute_prediction_variance(
                design, regression, weights, frequencies, row_variances
            )
            mean = np.average(prediction_variances[is_fitted], weights=total_weights[is_fitted])
            variances = variances + np.maximum(prediction_variances - mean, 0)
    if kurtosis is not None:
        moments = moments._replace(kurtosis=kurtosis)
    if (
        moments.variance > _MAX_VARIANCE_CORRECTION * moments.raw_variance
        or moments.raw_variance <= 0
    ):
        notes.append("the variance is within noise of 0, so the lengths depend on its correction")
    _warn_about_missing_rows(data, int(np.count_nonzero(is_incomplete & ~is_missing)))
    prior_mean = regression.predictions
    estimate, half_length, parametric_half_length, credibility = _compute_intervals(
        x, np.where(is_missing, np.nan, se), prior_mean, variances, moments.kurtosis, level
    )
    return RobustIntervals(
        data=data,
        level=level,
        estimate=estimate,
        half_length=half_length,
        parametric_half_length=parametric_half_length,
        prior_mean=prior_mean,
        credibility=credibility,
        coefficients=regression.coefficients,
        coefficient_se=regression.standard_errors,
        **moments._asdict(),
        census=_count_rows(data, is_fitted, np.isnan(prior_mean)),
        notes=tuple(notes),
    )


def _is_overfitted(leverage: Floats, se: Floats, weights: Floats, variance: float) -> bool:
    """Return whether in-sample residuals understate `variance` by over `_MAX_VARIANCE_BIAS`."""
    bias = np.average(leverage * (variance + se**2), weights=weights)
    return bool(bias > _MAX_VARIANCE_BIAS * variance)


def _compute_intervals(
    x: Floats, se: Floats, prior_mean: Floats, variances: Floats, kurtosis: float, level: float
) -> tuple[Floats, Floats, Floats, Floats]:
    """Return the estimate, the robust and parametric half-lengths, and the credibility."""
    with np.errstate(invalid="ignore"):
        mean_square = se**2 / variances
    unshrunk_indices = np.flatnonzero(np.isnan(prior_mean) & ~np.isnan(se))
    mean_square[unshrunk_indices] = 0
    credibility = 1 / (1 + mean_square)
    with np.errstate(invalid="ignore"):
        posterior_sd = se * np.sqrt(credibility)
    is_uninformative = mean_square == np.inf
    posterior_sd[is_uninformative] = np.sqrt(variances[is_uninformative])
    estimate = prior_mean + credibility * (x - prior_mean)
    np.copyto(estimate, x, where=mean_square == 0)
    estimate[unshrunk_indices[se[unshrunk_indices] == np.inf]] = np.nan
    z = compute_normal_z(level)
    # Rows with no bias or no noise would extend the interpolation table to its full range.
    is_degenerate = (mean_square == 0) | (mean_square == np.inf)
    robust_z = compute_robust_z(np.where(is_degenerate, np.nan, mean_square), kurtosis, level)
    robust_z[mean_square == 0] = z
    robust_z[is_uninformative] = compute_robust_z(mean_square[is_uninformative], kurtosis, level)
    return estimate, robust_z * posterior_sd, z * posterior_sd, credibility


def _validate_arguments(
    data: Normal, correction: str, intercept: object, leave_one_out: object
) -> None:
    validate_data(data)
    if not isinstance(data, Normal):
        raise InputError(
            f"robust intervals need normal errors, but these are {data.name} data: "
            "pass pf.Normal(estimates, se) if the errors are close to normal"
        )
    validate_choice("correction", correction, *CORRECTIONS)
    if not isinstance(intercept, bool):
        raise RowError("intercept", None, intercept, "must be True or False")
    if not isinstance(leave_one_out, bool | str) or leave_one_out not in (True, False, "auto"):
        raise RowError("leave_one_out", None, leave_one_out, "must be True or False, or 'auto'")


def _warn_about_missing_rows(data: Normal, incomplete_count: int) -> None:
    messages = [
        f"missing {subject} in {count:,} of {len(data):,} rows: {consequence}"
        for count, subject, consequence in [
            (data.n_missing, "values", "their results are NaN"),
            (incomplete_count, "covariates", "they are not shrunk"),
        ]
        if count
    ]
    if messages:
        warnings.warn("; ".join(messages), MissingRowsWarning, stacklevel=3)


def _count_rows(data: Normal, is_fitted: Mask, is_unshrunk: Mask) -> dict[str, int]:
    is_informative = data.row_kinds() == Kind.INFORMATIVE
    return {
        "fitted": int(np.count_nonzero(is_fitted)),
        **{kind: data.census[kind] for kind in ("missing", "exact", "uninformative")},
        "weightless": int(np.count_nonzero(is_informative & ~is_fitted & ~is_unshrunk)),
        "unshrunk": int(np.count_nonzero(is_informative & is_unshrunk)),
    }
