"""Decomposition of the estimates' variance into prior variance and sampling variance.

It gives the moments of the prior without assuming its shape, and each row's credibility factor.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.data import Data, StudentT
from priorfit.data.base import Kind
from priorfit.errors import InputError
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats
from priorfit.posteriors.sources import PosteriorSource
from priorfit.validation import validate_proportion

# Iterations of the inverse-variance weights, which depend on the estimated prior variance.
_REWEIGHTING_ITERATIONS = 5
# Lower limit on the divisor that corrects a squared residual for its row's leverage.
_MIN_LEVERAGE_DIVISOR = 0.25


class VarianceFunction(NamedTuple):
    """The variance of an unbiased estimate: scale * (constant + linear theta + quadratic theta^2).

    `scale` is a scalar or has one entry per row, and is infinite for an uninformative row.
    """

    scale: Floats
    constant: float
    linear: float
    quadratic: Floats | float

    def compute_mean(self, mean: Floats | float, variance: Floats | float = 0.0) -> Floats:
        """Return the mean sampling variance over thetas with this `mean` and `variance`."""
        polynomial = self.constant + (self.linear * mean if self.linear else 0)
        polynomial = polynomial + (
            self.quadratic * (mean * mean + variance) if np.any(self.quadratic) else 0
        )
        with np.errstate(invalid="ignore"):
            is_degenerate = (self.scale == 0) | (self.scale == np.inf)
            return np.where(is_degenerate, self.scale, self.scale * np.maximum(polynomial, 0))


def get_variance_function(data: Data, purpose: str) -> VarianceFunction:
    """Return the variance function of `data.estimate()`. `purpose` is for the error message."""
    with np.errstate(divide="ignore", invalid="ignore"):
        scale = np.asarray(data.width() ** 2)
        if isinstance(data, StudentT):
            df = np.asarray(data.columns["df"], dtype=float)
            scale = np.where((scale == 0) & (df > 0), 0, scale / np.maximum(1 - 2 / df, 0))
            return VarianceFunction(np.where(df == 0, np.inf, scale), 1, 0, 0)
    if (coefficients := data.compute_variance_coefficients()) is not None:
        return VarianceFunction(scale, *coefficients)
    raise InputError(f"{purpose} needs unbiased estimates, which {data.name} data do not give")


class Estimate(NamedTuple):
    """A point estimate with its standard error and confidence interval.

    Attributes
    ----------
    value, se : float
        The estimate and its standard error.
    lower, upper : float
        The ends of the confidence interval.
    """

    value: float
    se: float
    lower: float
    upper: float


@add_summary_display
@dataclass(frozen=True)
class PriorMoments:
    """The mean and variance of theta in the population, as `Fit.prior_moments` returns them.

    Attributes
    ----------
    mean, variance : Estimate
        Each has the attributes `value`, `se`, `lower` and `upper`.
    level : float
        The confidence level of the intervals.

    Examples
    --------
    >>> import priorfit as pf
    >>> moments = pf.fit(pf.Normal([-3, 1, 2, 4], se=1), "normal").prior_moments()
    >>> round(moments.mean.value, 2), round(moments.variance.value, 2)
    (1.0, 7.67)
    """

    mean: Estimate
    variance: Estimate
    level: float

    def __str__(self) -> str:
        return "\n".join(
            f"prior {name:9}{value:.4g} ({100 * self.level:g}% interval {low:.4g} to {high:.4g})"
            for name, (value, _, low, high) in (("mean", self.mean), ("variance", self.variance))
        )


def estimate_prior_moments(data: Data, level: float, is_exchangeable: bool) -> PriorMoments:
    """Estimate the prior's mean and variance by weighted averages of unbiased estimates.

    Precise rows get more weight only if the rows are `is_exchangeable`, since otherwise that would
    bias both moments.
    """
    tail = (1 - validate_proportion("level", level, 0.95)) / 2
    kinds, purpose = data.row_kinds(), "an interval for the prior's moments"
    is_usable = (
        (kinds != Kind.MISSING)
        & (data.weights > 0)
        & np.isfinite(get_variance_function(data, purpose).scale)
    )
    data = data.take(np.flatnonzero(is_usable))
    x = data.estimate()
    frequencies = data.weights
    variance_function = get_variance_function(data, purpose)
    # The variance function at the estimate has this factor times its value at theta as its mean.
    # The factor is 0 for a single binomial trial.
    bias_factor = np.broadcast_to(1 + variance_function.quadratic * variance_function.scale, len(x))
    if frequencies.sum() <= 2 or (frequencies * (bias_factor > 0)).sum() <= 2:
        raise InputError(
            f"{purpose} needs at least 3 rows with noise of finite variance, and for "
            "binomial data with 2 trials or more"
        )
    sampling_variances = variance_function.compute_mean(x) / np.where(
        bias_factor > 0, bias_factor, np.inf
    )
    precision = np.ones(len(x))
    for _ in range(
        _REWEIGHTING_ITERATIONS if is_exchangeable and variance_function.scale.ndim else 1
    ):
        weights = precision / (frequencies @ precision)
        mean = float(frequencies @ (weights * x))
        # Correct each residual for its row's contribution to the mean.
        squared_residuals = (x - mean) ** 2 / np.maximum(
            1 - 2 * weights + frequencies @ weights**2, _MIN_LEVERAGE_DIVISOR
        )
        variance_weights = precision**2 * (bias_factor > 0)
        variance_weights /= frequencies @ variance_weights
        excess_variances = squared_residuals - sampling_variances
        variance = float(frequencies @ (variance_weights * excess_variances))
        variance_se = np.sqrt(frequencies @ (variance_weights * (excess_variances - variance)) ** 2)
        # Add a standard error: an underestimated variance would give nearly all the weight to the
        # most precise rows.
        expected_variances = (
            max(variance, 0) + variance_se + variance_function.compute_mean(mean, max(variance, 0))
        )
        if expected_variances.all():
            precision = np.min(expected_variances) / expected_variances * np.ones(len(x))
    mean_estimate = _estimate_weighted_mean(x, weights, frequencies, tail)
    variance_estimate = _estimate_weighted_mean(
        excess_variances, variance_weights, frequencies, tail
    )
    # Squared residuals are skewed, so a sample that underestimates the variance also underestimates
    # its standard error. An interval for the log of the total variance allows for that.
    total_variance = float(frequencies @ (variance_weights * squared_residuals))
    t_quantile = _compute_t_quantile(variance_weights, frequencies, tail)
    relative_se = float(np.sqrt(2 * frequencies @ variance_weights**2))
    if total_variance:
        upper = variance + total_variance * np.expm1(
            t_quantile * max(variance_estimate.se / total_variance, relative_se)
        )
        variance_estimate = variance_estimate._replace(upper=max(variance_estimate.upper, upper))
    low, high = data.support
    if not total_variance and variance_function.linear:
        # Identical counts are compatible with any mean under which they are probable.
        with np.errstate(divide="ignore"):
            half_width = -np.log(tail) / float((frequencies / variance_function.scale).sum())
        mean_estimate = mean_estimate._replace(lower=mean - half_width, upper=mean + half_width)
        variance_estimate = variance_estimate._replace(
            upper=-np.log(tail) / frequencies.sum() * float(variance_function.scale.max()) ** 2
        )
    max_variance = (high - low) ** 2 / 4
    return PriorMoments(
        _clip_estimate(mean_estimate, low, high),
        _clip_estimate(variance_estimate, 0, max_variance),
        float(level),
    )


def _compute_t_quantile(weights: Floats, frequencies: Floats, tail: float) -> float:
    """Return the upper `tail` quantile of Student's t, for the effective number of rows."""
    return float(-special.stdtrit(max(1 / (frequencies @ weights**2) - 1, 1), tail))


def _estimate_weighted_mean(
    values: Floats, weights: Floats, frequencies: Floats, tail: float
) -> Estimate:
    """Return a weighted mean with its sandwich standard error and a skewness-adjusted interval."""
    value = float(frequencies @ (weights * values))
    influences = (
        weights * (values - value) / np.sqrt(np.maximum(1 - weights, _MIN_LEVERAGE_DIVISOR))
    )
    if not (max_influence := float(np.abs(influences).max())):
        return Estimate(value, 0, value, value)
    influences /= max_influence
    norm = float(np.sqrt(frequencies @ influences**2))
    t_quantile = _compute_t_quantile(weights, frequencies, tail)
    # The first Cornish-Fisher term for a studentised mean.
    skewness_correction = (
        float(frequencies @ (influences * influences * influences))
        / norm**3
        * (2 * t_quantile**2 + 1)
        / 6
    )
    se = norm * max_influence
    return Estimate(
        value,
        se,
        value - se * (t_quantile - min(skewness_correction, 0)),
        value + se * (t_quantile + max(skewness_correction, 0)),
    )


def _clip_estimate(estimate: Estimate, low: float, high: float) -> Estimate:
    value, lower, upper = np.clip([estimate.value, estimate.lower, estimate.upper], low, high)
    return Estimate(float(value), float(estimate.se), float(lower), float(upper))


def compute_credibility(source: PosteriorSource) -> Floats:
    """Return Var(theta) / (Var(theta) + E[Var(estimate | theta)]) under each row's prior."""
    variance_function = get_variance_function(source.data, "credibility")
    mean, sd = source.drop_observations().compute_moments()
    variance = sd**2
    with np.errstate(divide="ignore", invalid="ignore"):
        # If the noise grows as theta squared, the ratio is finite under an infinite prior variance.
        odds = np.where(
            np.isinf(variance),
            variance_function.scale * variance_function.quadratic,
            variance_function.compute_mean(mean, variance) / variance,
        )
    factor = np.where((variance == 0) | np.isinf(variance_function.scale), 0, 1 / (1 + odds))
    kinds = source.data.row_kinds()
    factor[kinds == Kind.EXACT], factor[kinds == Kind.MISSING] = 1, np.nan
    return factor
