"""The scaled inverse chi-square prior of the residual variances, by moments of their logarithms.

The estimator is that of Smyth (2004). Its robust form, which uses winsorised moments and lowers
the prior degrees of freedom of outlying rows, is that of Phipson and others (2016).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.quadrature import compute_legendre_rule
from priorfit.numerics.splines import build_natural_spline_basis
from priorfit.solvers.scalar import find_scalar_root

# The published quantiles at which log variances are winsorised.
_WINSOR_LEVELS = np.array([0.05, 0.9])
# Gauss-Legendre nodes for the winsorised moments, whose integrand is smooth.
_NODE_COUNT = 64
# The range in which the prior degrees of freedom are sought. Above it they are infinite.
_MIN_PRIOR_DF, _MAX_PRIOR_DF = 0.05, 1e7
# Rows needed for a trend, and for winsorising. With fewer, their estimates are mostly noise.
_MIN_TREND_ROW_COUNT, _MIN_ROBUST_ROW_COUNT = 30, 20
# Degrees of freedom of the trend's natural spline, apart from the constant.
_SPLINE_DF = 3
# The robust trend is a lowess curve with this span and number of fits.
_LOWESS_SPAN, _LOWESS_FIT_COUNT = 0.4, 4
# The curve is interpolated between points this fraction of the covariate's range apart.
_LOWESS_SPACING = 0.01
# Residuals above this multiple of their median size get no weight, as in Cleveland (1979).
_BISQUARE_RADIUS = 6
# A trend is fitted to at most this many rows, evenly spaced in rank, which fix it within 1%.
_MAX_TREND_ROW_COUNT = 50_000
# Smallest tail probability that is used, which keeps its logarithm finite.
_MIN_TAIL = 1e-300


class VariancePrior(NamedTuple):
    """The prior degrees of freedom of a typical row, and the prior of every row."""

    df: float
    row_df: Floats
    variances: Floats


def estimate_variance_prior(
    variances: Floats, df: Floats, covariate: Floats | None, is_robust: bool
) -> VariancePrior:
    """Estimate the prior from the rows with a positive variance, and apply it to all rows."""
    is_fitted = variances > 0
    row_count = np.count_nonzero(is_fitted)
    if not row_count:
        raise InputError(
            "no row of the matrix has a positive residual variance: each is constant, is fitted "
            "exactly by the design, or has too many missing values"
        )
    if covariate is not None and (
        row_count < _MIN_TREND_ROW_COUNT or not np.ptp(covariate[is_fitted])
    ):
        covariate = None
    prior = _match_moments(variances, df, covariate, is_fitted)
    if is_robust and row_count >= _MIN_ROBUST_ROW_COUNT:
        return _match_winsorised_moments(variances, df, covariate, is_fitted, prior)
    return prior


def _match_moments(
    variances: Floats, df: Floats, covariate: Floats | None, is_fitted: Mask
) -> VariancePrior:
    half_df = df[is_fitted] / 2
    unbiased_logs = np.log(variances[is_fitted]) - _compute_log_bias(half_df)
    trend, parameter_count = np.full(len(df), unbiased_logs.mean()), 1
    if covariate is not None:
        points, logs = _sort_and_thin(covariate[is_fitted], unbiased_logs)
        has_knots = len(np.unique(np.quantile(points, np.linspace(0, 1, _SPLINE_DF + 1))))
        splines = build_natural_spline_basis(points, _SPLINE_DF if has_knots > _SPLINE_DF else 1)
        basis = np.column_stack([np.ones(len(points)), splines])
        trend = np.interp(covariate, points, basis @ np.linalg.lstsq(basis, logs, rcond=None)[0])
        parameter_count = basis.shape[1]
    if len(half_df) == 1:
        # One variance says nothing about their spread, so its row keeps the ordinary t-test.
        return VariancePrior(0.0, np.full(len(df), np.finfo(float).eps), np.exp(trend))
    residuals = unbiased_logs - trend[is_fitted]
    distinct_half_df, counts = np.unique(half_df, return_counts=True)
    excess_variance = residuals @ residuals / (len(half_df) - parameter_count)
    excess_variance -= np.average(special.polygamma(1, distinct_half_df), weights=counts)
    prior_df = _solve_for_df(lambda df: special.polygamma(1, df / 2), excess_variance)
    if np.isfinite(prior_df):
        trend += _compute_log_bias(np.array(prior_df / 2))
    elif covariate is None:
        trend[:] = np.log(np.average(variances[is_fitted], weights=half_df))
    return VariancePrior(prior_df, np.full(len(df), prior_df), np.exp(trend))


def _compute_log_bias(shape: Floats) -> Floats:
    """Return E(log G) for a gamma variable G with mean 1."""
    return special.digamma(shape) - np.log(shape)


def _solve_for_df(compute_variance: Callable[[float], float], variance: float) -> float:
    """Invert a decreasing function of the prior degrees of freedom."""
    if variance <= compute_variance(_MAX_PRIOR_DF):
        return np.inf
    if variance >= compute_variance(_MIN_PRIOR_DF):
        return _MIN_PRIOR_DF
    log_df = find_scalar_root(
        lambda log_df: np.log(variance / compute_variance(np.exp(log_df))),
        np.log(_MIN_PRIOR_DF),
        np.log(_MAX_PRIOR_DF),
        tolerance=1e-11,
    )
    return float(np.exp(log_df))


def _match_winsorised_moments(
    variances: Floats, df: Floats, covariate: Floats | None, is_fitted: Mask, pilot: VariancePrior
) -> VariancePrior:
    common_df = float(df[is_fitted].max())
    pilot_variances = pilot.variances[is_fitted]
    ratios = _convert_df(variances[is_fitted] / pilot_variances, df[is_fitted], common_df, pilot.df)
    logs, trend = np.log(ratios * pilot_variances), np.zeros(len(df))
    if covariate is not None:
        trend = np.interp(covariate, *_fit_lowess(*_sort_and_thin(covariate[is_fitted], logs)))
    residuals = logs - trend[is_fitted]
    winsorised = np.clip(residuals, *np.quantile(residuals, _WINSOR_LEVELS))
    prior_df = _solve_for_df(
        lambda df: _compute_winsorised_moments(common_df, df)[1], float(winsorised.var(ddof=1))
    )
    # Outliers can only lower the pilot's estimate.
    prior_df = max(prior_df, pilot.df)
    trend += winsorised.mean() - _compute_winsorised_moments(common_df, prior_df)[0]
    row_df = np.full(len(df), prior_df)
    row_df[is_fitted] = _discount_outliers(np.exp(logs - trend[is_fitted]), common_df, prior_df)
    return VariancePrior(prior_df, row_df, np.exp(trend))


def _convert_df(ratios: Floats, df: Floats, common_df: float, prior_df: float) -> Floats:
    """Map F statistics on `df` to those on `common_df` with the same tail probabilities."""
    prior_df = min(prior_df, _MAX_PRIOR_DF)
    # The reciprocal's lower tail is more accurate than an upper tail near 1.
    is_low, is_high = (df < common_df) & (ratios < 1), (df < common_df) & (ratios >= 1)
    lower_tails = special.fdtr(df[is_low], prior_df, ratios[is_low])
    upper_tails = special.fdtr(prior_df, df[is_high], 1 / ratios[is_high])
    converted = ratios.copy()
    with np.errstate(divide="ignore", over="ignore"):
        converted[is_low] = special.fdtri(common_df, prior_df, lower_tails)
        converted[is_high] = 1 / special.fdtri(prior_df, common_df, upper_tails)
    return np.where((converted > 0) & (converted < np.inf), converted, ratios)


def _compute_winsorised_moments(df: float, prior_df: float) -> tuple[float, float]:
    """Return the mean and variance of the winsorised logarithm of an F variable."""
    nodes, weights = compute_legendre_rule(_NODE_COUNT)
    low, high = _WINSOR_LEVELS
    levels = np.append(_WINSOR_LEVELS, low + (high - low) * nodes)
    weights = np.append([low, 1 - high], (high - low) * weights)
    logs = -np.log(special.fdtri(min(prior_df, _MAX_PRIOR_DF), df, 1 - levels))
    mean = weights @ logs
    return float(mean), float(weights @ (logs - mean) ** 2)


def _discount_outliers(ratios: Floats, df: float, prior_df: float) -> Floats:
    """Return each row's prior degrees of freedom, which are lower for an outlying variance."""
    order, row_count = np.argsort(-ratios), len(ratios)

    def compute_tails(values: Floats, denominator_df: float) -> Floats:
        tails = special.fdtrc(df, min(denominator_df, _MAX_PRIOR_DF), values)
        return np.maximum(tails, _MIN_TAIL)

    # A row is an outlier to the extent that its tail probability is below its empirical one.
    tails = compute_tails(ratios[order], prior_df)
    inlier_probabilities = np.minimum(tails * row_count / (np.arange(row_count) + 0.5), 1)
    if np.isinf(prior_df):
        is_outlier = inlier_probabilities < 1
        sorted_df = np.where(is_outlier, inlier_probabilities * row_count * df, np.inf)
    else:
        # Two steps toward the degrees of freedom under which the largest ratio is the median.
        outlier_df = prior_df
        for _ in range(2):
            outlier_df *= np.log(0.5) / np.log(compute_tails(ratios.max(), outlier_df))
        sorted_df = outlier_df + inlier_probabilities * (prior_df - outlier_df)
        running_means = np.cumsum(sorted_df) / np.arange(1, row_count + 1)
        sorted_df[: running_means.argmin() + 1] = running_means.min()
    row_df = np.empty(row_count)
    row_df[order] = np.maximum.accumulate(sorted_df)
    return row_df


def _sort_and_thin(points: Floats, values: Floats) -> tuple[Floats, Floats]:
    # Ties are broken by value, so that the result does not depend on the order of the rows.
    order = np.lexsort((values, points))
    if len(order) > _MAX_TREND_ROW_COUNT:
        order = order[np.linspace(0, len(order) - 1, _MAX_TREND_ROW_COUNT).round().astype(np.intp)]
    return points[order], values[order]


def _fit_lowess(points: Floats, values: Floats) -> tuple[Floats, Floats]:
    """Return the vertices of a robust local linear regression on the sorted `points`."""
    spacing, anchors = _LOWESS_SPACING * np.ptp(points), [points[0]]
    while anchors[-1] < points[-1]:
        next_index = np.searchsorted(points, anchors[-1], "right")
        last_index = np.searchsorted(points, anchors[-1] + spacing, "right") - 1
        anchors.append(points[max(next_index, last_index)])
    size = int(_LOWESS_SPAN * len(points))
    window_centres = (points[:-size] + points[size:]) / 2
    windows = []
    for anchor, start in zip(anchors, np.searchsorted(window_centres, anchors), strict=True):
        radius = max(anchor - points[start], points[start + size - 1] - anchor, spacing)
        rows = slice(*np.searchsorted(points, [anchor - radius, anchor + radius]))
        offsets = (points[rows] - anchor) / radius
        kernel = 1 - np.abs(offsets * offsets * offsets)
        windows.append((rows, offsets, kernel * kernel * kernel))
    robust_weights, fitted = np.ones(len(points)), np.full(len(anchors), np.median(values))
    for _ in range(_LOWESS_FIT_COUNT):
        for index, (rows, offsets, kernel) in enumerate(windows):
            weights = kernel * robust_weights[rows]
            if (total_weight := weights.sum()) > 0:
                mean_offset = weights @ offsets / total_weight
                deviations = weights * (offsets - mean_offset)
                # The ridge makes the fit constant where the points coincide.
                slope = deviations @ values[rows] / (deviations @ offsets + 1e-9 * total_weight)
                fitted[index] = weights @ values[rows] / total_weight - slope * mean_offset
        distances = np.abs(values - np.interp(points, anchors, fitted))
        if not (radius := _BISQUARE_RADIUS * np.median(distances)):
            break
        robust_weights = (1 - np.minimum(distances / radius, 1) ** 2) ** 2
    return np.array(anchors), fitted
