"""The empirical null: a normal distribution fitted to the central z-values."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import Data, Normal
from priorfit.errors import InputError
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats
from priorfit.numerics.quadrature import compute_legendre_rule
from priorfit.numerics.statistics import compute_weighted_quantiles
from priorfit.solvers.newton import (
    ArmijoLineSearch,
    QuadraticModel,
    compute_newton_step,
    maximise_objective,
)
from priorfit.validation import validate_number

# The smallest total weight of z-values to which a null is fitted.
_MIN_ROW_COUNT = 50
# Newton's method needs about 10 iterations if the likelihood has a maximum.
_MAX_ITERATIONS = 50
# In log-likelihood per row. The first gives the natural parameters about 10 digits, and a change
# below the second may be rounding error.
_GAIN_TOLERANCE, _ROUNDING_TOLERANCE = 1e-22, 1e-12
# If the likelihood has no maximum, the gains vanish while the steps stay longer than this.
_MAX_FINAL_STEP = 1e-6
# Gauss-Legendre nodes for the normalising constant, enough for a window of 10 sds each way.
_NODE_COUNT = 96
# The interquartile range of the standard normal distribution.
_NORMAL_IQR = 2 * float(special.ndtri(0.75))
# The smallest and largest `width`, in robust standard deviations.
_WIDTH_RANGE = 0.5, 10
# A tie is inspected if it has this fraction of the rows. A smaller one biases the sd by about 1%.
_MIN_TIE_FRACTION = 0.01
# The fraction of the rows, on each side of a tie, with whose mean count it is compared.
_NEIGHBOUR_FRACTION = 0.05
# A tie is excessive if it exceeds this multiple of its neighbours' mean count by this many Poisson
# standard deviations. The mode of z-values rounded to integers has a multiple of 1.6.
_TIE_EXCESS_FACTOR, _TIE_EXCESS_SDS = 1.75, 4.0
# With more rows than this for each distinct value, the z-values count as rounded.
_ROUNDED_TIE_SIZE = 4
# Critical value of sqrt(n) times the Kolmogorov distance from a fitted normal, at a level below
# 0.001, and the smallest distance that counts as misfit however many rows there are.
_CRITICAL_DISTANCE = 1.2
_MIN_DISTANCE = 0.02
# A wider null is indistinguishable from normally distributed effects in most of the rows.
_MAX_NULL_SD = 3.0
# The central z-values are assumed to be null, which requires a majority of null rows.
_MIN_NULL_PROPORTION = 0.5
# A null further from 0, in units of its sd or of 1 if that is larger, is a cluster of effects.
_MAX_NULL_SHIFT = 2.0


@add_summary_display
@dataclass(frozen=True, eq=False)
class EmpiricalNull:
    """The distribution N(mean, sd**2) of null z-values, as `empirical_null` returns it.

    Attributes
    ----------
    mean, sd : float
        The mean and standard deviation of null z-values.
    share : float
        The estimated proportion of null rows.
    mean_se, sd_se : float
        The standard errors of `mean` and `sd`.
    data : Normal
        The rows with `mean` standard errors subtracted and their standard errors multiplied by
        `sd`, as input for `pf.fit`.

    Examples
    --------
    >>> null = empirical_null(np.random.default_rng(0).normal(0.3, 1.5, 20_000))
    >>> round(null.share, 1), len(null.data)
    (1.0, 20000)
    """

    mean: float
    sd: float
    share: float
    mean_se: float
    sd_se: float
    data: Normal

    def corrected(self, data: Normal) -> Normal:
        """Apply the correction of this null to other rows.

        Parameters
        ----------
        data : Normal
            The rows to correct.

        Returns
        -------
        Normal
            Rows with estimates ``x - mean * se`` and standard errors ``sd * se``.

        Examples
        --------
        >>> null = empirical_null(np.random.default_rng(0).normal(0.3, 1.5, 20_000))
        >>> null.corrected(Normal([4.3], se=1)).x.round(1)
        array([4.])
        """
        return _correct_data(data, self.mean, self.sd)

    def __str__(self) -> str:
        return (
            f"empirical null: mean {self.mean:.3f} (se {self.mean_se:.2g}), "
            f"sd {self.sd:.3f} (se {self.sd_se:.2g}), {self.share:.1%} of rows"
        )


def empirical_null(z: ArrayLike | Normal, *, width: float = 2.0) -> EmpiricalNull:
    """Fit a truncated normal, by maximum likelihood, to the z-values near their median.

    Rows in the window are assumed to be null, so about 90% of all rows must be null: small true
    effects widen the fitted null. Excess ties, such as zeros for untested rows, are excluded.

    Parameters
    ----------
    z : array_like of shape (row_count,) or Normal
        At least 50 z-values, or normal data, whose z-values are x / se.
    width : float, default 2.0
        The half-width of the window in robust standard deviations, from 0.5 to 10.

    Returns
    -------
    EmpiricalNull
        The null distribution and the corrected rows.

    Raises
    ------
    InputError
        If there are too few z-values, they have no central mode, or too few rows are null.

    Examples
    --------
    >>> null = empirical_null(np.random.default_rng(0).normal(0.3, 1.5, 100_000))
    >>> round(null.mean, 1), round(null.sd, 1)
    (0.3, 1.5)
    """
    if getattr(type(z), "name", None) == "multivariate_normal":
        raise InputError("an empirical null is for one column: pass pf.Normal(x[:, j], se[:, j])")
    data = z if isinstance(z, Data) else Normal(z, 1.0)
    if not isinstance(data, Normal):
        raise InputError(f"an empirical null needs z-values or normal data, not {data.name} data")
    if not _WIDTH_RANGE[0] <= validate_number("width", width) <= _WIDTH_RANGE[1]:
        raise InputError(
            f"width must be from {_WIDTH_RANGE[0]} to {_WIDTH_RANGE[1]}, but it is {width!r}"
        )
    rows = data.take(data.get_fitted_mask())
    values, weights = rows.x / rows.width(), rows.weights
    if weights.sum() < _MIN_ROW_COUNT:
        raise InputError(
            f"an empirical null needs at least {_MIN_ROW_COUNT} z-values, "
            f"but there are {weights.sum():g}"
        )
    values, inverse = np.unique(values, return_inverse=True)
    all_weights = np.bincount(inverse, weights).astype(float, copy=False)
    weights = _trim_ties(values, all_weights)
    centre, robust_sd = _compute_median_and_scale(values, weights)
    if not (radius := width * robust_sd) or weights.sum() < _MIN_ROW_COUNT:
        centre = values[all_weights.argmax()]
        raise InputError(f"too many of the z-values are exactly {centre:g} to fit a null")
    is_in_window = np.abs(values - centre) <= radius
    if 2 < len(window := values[is_in_window]) < weights[is_in_window].sum() / _ROUNDED_TIE_SIZE:
        # Rounded values represent bins, so the window ends half a step beyond the outermost.
        low, high = window[[0, -1]] + (window[[0, -1]] - window[[1, -2]]) / 2
        centre, radius = (low + high) / 2, (high - low) / 2
    u, window_count = (values[is_in_window] - centre) / radius, float(weights[is_in_window].sum())
    (linear_term, quadratic_term), covariance = _fit_truncated_normal(
        np.array([u, u * u]) @ weights[is_in_window] / window_count
    )
    mean, sd = -linear_term / (2 * quadratic_term), np.sqrt(-0.5 / quadratic_term)
    # By the delta method, from the natural parameters.
    jacobian = np.array([[sd**2, 2 * mean * sd**2], [0, sd**3]])
    standard_errors = radius * np.sqrt(
        np.diag(jacobian @ np.linalg.inv(covariance) @ jacobian.T) / window_count
    )
    lower_cdf, upper_cdf = special.ndtr((np.array([-1, 1]) - mean) / sd)
    null_cdf = (special.ndtr((u - mean) / sd) - lower_cdf) / (upper_cdf - lower_cdf)
    null_count = window_count / (upper_cdf - lower_cdf)
    mean, sd = float(centre + radius * mean), float(radius * sd)
    _validate_null_majority(mean, sd, null_count / weights.sum(), null_cdf, weights[is_in_window])
    null_proportion = (null_count + (all_weights - weights)[is_in_window].sum()) / all_weights.sum()
    corrected = _correct_data(data, mean, sd)
    return EmpiricalNull(
        mean,
        sd,
        min(float(null_proportion), 1),
        float(standard_errors[0]),
        float(standard_errors[1]),
        corrected,
    )


def _validate_null_majority(
    mean: float, sd: float, null_proportion: float, null_cdf: Floats, weights: Floats
) -> None:
    """Raise if the fitted null describes true effects. The arrays cover the rows in the window."""
    max_distance = max(_MIN_DISTANCE, _CRITICAL_DISTANCE / np.sqrt(weights.sum()))
    if _compute_kolmogorov_distance(null_cdf, weights) > max_distance:
        problem = "the central z-values are not normally distributed"
    elif sd > _MAX_NULL_SD:
        problem = f"its sd would be {sd:.2f}, above {_MAX_NULL_SD:g}"
    elif abs(mean) > _MAX_NULL_SHIFT * max(sd, 1):
        problem = f"its mean would be {mean:.2f}, with sd {sd:.2f}"
    elif null_proportion < _MIN_NULL_PROPORTION:
        problem = f"it would hold only {null_proportion:.0%} of the rows"
    else:
        return
    raise InputError(f"too few rows are null to fit an empirical null: {problem}")


def _trim_ties(values: Floats, weights: Floats) -> Floats:
    """Reduce the weight of each excessive tie among sorted, distinct `values`.

    Rounding also makes ties, by moving rows from the surrounding values. So the weights are
    reduced only if that brings the distribution closer to a normal one.
    """
    total, cumulative = weights.sum(), np.cumsum(weights)
    trimmed = weights.copy()
    for index in np.flatnonzero(weights >= _MIN_TIE_FRACTION * total):
        neighbour_weight = _NEIGHBOUR_FRACTION * total
        bounds = (
            cumulative[index] - weights[index] - neighbour_weight,
            cumulative[index] + neighbour_weight,
        )
        first, last = np.minimum(np.searchsorted(cumulative, bounds), len(values) - 1)
        if len(neighbours := np.delete(weights[first : last + 1], index - first)):
            expected = neighbours.mean()
            if weights[index] > _TIE_EXCESS_FACTOR * expected + _TIE_EXCESS_SDS * np.sqrt(
                expected + 1
            ):
                trimmed[index] = expected
    if np.array_equal(trimmed, weights):
        return weights

    def compute_misfit(candidate: Floats) -> float:
        centre, scale = _compute_median_and_scale(values, candidate)
        if not scale:
            return np.inf
        return _compute_kolmogorov_distance(special.ndtr((values - centre) / scale), candidate)

    return min(weights, trimmed, key=compute_misfit)


def _compute_median_and_scale(values: Floats, weights: Floats) -> tuple[float, float]:
    """Return the median of sorted `values`, and the normal sd with their interquartile range."""
    low, median, high = compute_weighted_quantiles(values, weights, [0.25, 0.5, 0.75])
    return median, (high - low) / _NORMAL_IQR


def _compute_kolmogorov_distance(cdf: Floats, weights: Floats) -> float:
    """Return the largest distance of `cdf` from the steps of the empirical distribution function.

    It is 0 where `cdf` passes through a step, so that rounded values do not count as misfit.
    """
    proportions = weights / weights.sum()
    upper = np.cumsum(proportions)
    return float(np.maximum(cdf - upper, upper - proportions - cdf).max())


def _correct_data(data: Normal, mean: float, sd: float) -> Normal:
    if not isinstance(data, Normal):
        raise InputError(f"an empirical null corrects pf.Normal data, not {type(data).__name__}")
    se = data.width()
    shift = mean * np.where(np.isinf(se), 0, se)
    weights, sizes = data.columns.get("weights"), data.columns.get("sample_size")
    corrected = Normal(data.x - shift, sd * se, weights, sample_size=sizes)
    corrected.index = data.index
    return corrected


def _fit_truncated_normal(moments: Floats) -> tuple[Floats, Floats]:
    """Fit exp(a u + b u^2) on [-1, 1] to the means of u and u^2, by maximum likelihood.

    Return (a, b), and the covariance matrix of (u, u^2) under that density.
    """
    nodes, weights = compute_legendre_rule(_NODE_COUNT)
    powers = np.array([2 * nodes - 1, (2 * nodes - 1) ** 2])

    def evaluate_log_likelihood(natural: Floats) -> QuadraticModel:
        log_densities = natural @ powers
        masses = weights * np.exp(log_densities - log_densities.max())
        return QuadraticModel(
            float(natural @ moments - log_densities.max() - np.log(masses.sum())),
            moments - powers @ masses / masses.sum(),
            -np.cov(powers, aweights=masses, bias=True),
        )

    result = maximise_objective(
        evaluate_log_likelihood,
        np.zeros(2),
        tolerance=_GAIN_TOLERANCE,
        max_iterations=_MAX_ITERATIONS,
        line_search=ArmijoLineSearch(slack=_ROUNDING_TOLERANCE),
        rounding_tolerance=_ROUNDING_TOLERANCE,
    )
    natural, model = result.parameters, result.evaluation
    has_maximum = np.abs(compute_newton_step(natural, model).direction).max() < _MAX_FINAL_STEP
    if result.converged and has_maximum and abs(natural[0]) < -2 * natural[1]:
        return natural, -model.hessian
    raise InputError(
        "the z-values have no peak near their median, so they give no empirical null: "
        "most rows must be null, or the width is too small"
    )
