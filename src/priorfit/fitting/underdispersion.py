"""Detection of underdispersion: estimates that vary less than their stated noise allows.

No prior can concentrate the estimates around one value more than their noise alone does, so
underdispersion always indicates a misspecified likelihood.
"""

import numpy as np
from scipy import special

from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.covariates.model import CovariateModel
from priorfit.data import Data, SelectedNormal, TruncatedPoisson
from priorfit.numerics.arrays import Floats
from priorfit.numerics.statistics import compute_weighted_quantiles

UNDERDISPERSION_NOTE = (
    "the estimates vary less than their stated noise allows: check that the standard errors are "
    "not overstated and that the estimates were not already shrunk"
)

# Level of each of the two one-sided tests.
_SIGNIFICANCE_LEVEL = 0.001
# Mean and variance of exp(-z**2 / 2) for a standard normal z.
_KERNEL_MEAN = 2**-0.5
_KERNEL_VARIANCE = 3**-0.5 - 0.5
# Smallest departures that are reported. Both correspond to errors overstated by 5% to 7%.
_MAX_SCORE_VARIANCE = 0.9
_MIN_KERNEL_MEAN = 0.73
# With fewer residual degrees of freedom, the normal approximation of the kernel test fails.
_MIN_RESIDUAL_DF = 4
# Distance from the ends of the support, in standard errors, beyond which the deviance of a count
# is close to chi-squared. It corresponds to an expected count of 4.
_MIN_BOUNDARY_DISTANCE = 4.0


def are_scores_underdispersed(
    squared_scores: Floats, proportions: Floats, sample_size: float, parameter_count: int
) -> bool:
    """Test whether residual scores are more concentrated than a standard normal sample.

    One test uses the variance. The other uses the mean of ``exp(-score**2 / 2)``, which detects a
    narrow centre even if a few large effects inflate the variance.

    Parameters
    ----------
    squared_scores : ndarray of shape (row_count,)
        Squared residuals, which are chi-squared(1) or larger under a correct likelihood.
    proportions : ndarray of shape (row_count,)
        Row weights that sum to 1.
    sample_size : float
        Effective number of independent rows.
    parameter_count : int
        Number of parameters that were fitted to obtain the residuals.

    Returns
    -------
    bool
        True if either test is significant and its departure is large enough to matter.
    """
    residual_df = sample_size - parameter_count
    if residual_df < _MIN_RESIDUAL_DF:
        return False
    rescaled = squared_scores * (sample_size / residual_df)
    variance = proportions @ rescaled
    if variance < _MAX_SCORE_VARIANCE and (
        special.chdtr(residual_df, variance * residual_df) < _SIGNIFICANCE_LEVEL
    ):
        return True
    kernel_mean = proportions @ np.exp(-rescaled / 2)
    z = (kernel_mean - _KERNEL_MEAN) * np.sqrt(residual_df / _KERNEL_VARIANCE)
    return bool(kernel_mean > _MIN_KERNEL_MEAN and special.ndtr(-z) < _SIGNIFICANCE_LEVEL)


def count_location_parameters(model: CovariateModel | None) -> int:
    """Return the number of terms in the location of the prior, including the intercept."""
    return 1 if model is None else 1 + len(model.location.terms)


def are_rows_underdispersed(
    data: Data, row_count: int, model: CovariateModel | None, covariates: Covariates
) -> bool:
    """Test the deviances of the fitted rows for underdispersion.

    Parameters
    ----------
    data : Data
        The rows of a fit, which may be compressed.
    row_count : int
        Number of fitted rows before compression. It caps the sample size, so that large weights
        are not counted as independent evidence.
    model : CovariateModel or None
        The fitted dependence of the prior on covariates and precision.
    covariates : dict of str to ndarray
        The covariates of `data`; empty if there are none.

    Returns
    -------
    bool
        The result of `are_scores_underdispersed`.
    """
    # Near a truncation limit the deviance is far below chi-squared at any expected count.
    if isinstance(data, TruncatedPoisson | SelectedNormal):
        return False
    # Without a model the rows are compressed, so all of them are fitted.
    fitted_rows = slice(None) if model is None else data.get_fitted_mask()
    rows = data.take_informative(fitted_rows)
    parameter_count = count_location_parameters(model)
    if model is None or parameter_count == 1:
        centres = compute_weighted_quantiles(
            rows.estimate(), rows.weights / rows.compute_effective_width(), [0.5]
        )
    else:
        transform = model.compute_transform(
            model.build_bases(rows, select_covariate_rows(covariates, fitted_rows))
        )
        centres = transform.to_theta(np.asarray(model.base_prior.quantile(0.5)))
    weights = rows.weights
    if rows.support != (-np.inf, np.inf):
        (lower, upper), stabilised = rows.get_stabilised_support(), rows.stabilise(centres)
        margin = _MIN_BOUNDARY_DISTANCE * rows.compute_effective_width()
        weights = weights * ((stabilised - margin >= lower) & (stabilised + margin <= upper))
    if not (total := weights.sum()):
        return False
    sample_size = total * min(1, row_count / rows.weights.sum())
    deviances = -2 * rows.log_ratio(centres)
    return are_scores_underdispersed(deviances, weights / total, sample_size, parameter_count)
