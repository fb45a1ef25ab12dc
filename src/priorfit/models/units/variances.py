"""Moderation of the noise variances of groups of observations."""

from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.data import Variance
from priorfit.error_model.variance_function import fit_variance_functions
from priorfit.fitting import fit
from priorfit.models.moderated_t import moderated_t
from priorfit.numerics.arrays import Floats

# A standard deviation below this fraction of the group's mean is rounding error.
_ROUNDING_TOLERANCE = 4 * np.finfo(float).eps
# A mean-variance trend is fitted only if this many groups have a positive sample variance.
_MIN_TREND_GROUP_COUNT = 10
# The log-likelihood that a trend must gain beyond its BIC penalty, so that few are spurious.
_MIN_TREND_GAIN = 2.0
# Variances are moderated, not pooled, if their dispersion exceeds that of equal variances by this
# many standard errors.
_MIN_HETEROGENEITY_Z = 2.0


class ModeratedVariances(NamedTuple):
    """The standard deviation of one observation in each group, with its degrees of freedom."""

    sds: Floats
    dfs: Floats


def compute_sample_variances(means: Floats, sums_of_squares: Floats, df: Floats) -> Floats:
    """Return each group's sample variance, or 0 where that is undefined or rounding error."""
    s2 = sums_of_squares / np.maximum(df, 1)
    # Rounding error would otherwise be evidence of a very small variance.
    s2[s2 <= (_ROUNDING_TOLERANCE * means) ** 2] = 0
    return s2


def are_variances_unequal(s2: Floats, df: Floats) -> bool:
    """Apply the score test of equal variances against an inverse gamma distribution of them."""
    if not (df @ s2):
        return False
    deviations = df * (s2 * (df.sum() / (df @ s2)) - 1)
    # For chi-squared x with d degrees of freedom, (x - d)**2 - 2x has variance 8d(d + 2).
    score = deviations @ deviations - 2 * df.sum()
    return bool(score > _MIN_HETEROGENEITY_Z * np.sqrt(8 * df @ (df + 2)))


def moderate_variances(s2: Floats, df: Floats, means: Floats | None) -> ModeratedVariances:
    """Shrink the sample variances `s2` under an inverse gamma prior.

    With `means`, the prior's scale is a function of them if BIC finds a trend.
    """
    relative_sd = None if means is None else _fit_sd_trend(means, s2, df)
    if relative_sd is None:
        relative_sd = np.ones(len(s2))
    else:
        # A constant group, such as all zeros, is uninformative if the trend vanishes at its mean.
        df = np.where(s2 > 0, df, 0)
    variance_fit = fit(Variance(s2 / relative_sd**2, df), "inverse_gamma")
    sds, _, moderated_df, _ = moderated_t(np.zeros(len(s2)), variance_fit, relative_sd)
    return ModeratedVariances(sds, np.minimum(moderated_df, df.sum()))


def _fit_sd_trend(means: Floats, s2: Floats, df: Floats) -> Floats | None:
    """Return each group's sd relative to that at the median mean, or None if BIC finds no trend."""
    has_spread = s2 > 0
    if (group_count := int(has_spread.sum())) < _MIN_TREND_GROUP_COUNT:
        return None
    x, s2, df = means[has_spread], s2[has_spread], df[has_spread]

    def compute_log_likelihood(log_factor: Floats) -> float:
        variances = Variance(s2 * np.exp(-2 * log_factor), df)
        return fit(variances, "inverse_gamma").log_likelihood - 2 * float(log_factor.sum())

    # The log of a sample variance is biased by an amount that depends on its df.
    log_sd = (np.log(s2) - special.digamma(df / 2) + np.log(df / 2)) / 2
    couplings = fit_variance_functions(x, log_sd, -np.log1p(df) / 2, np.ones(group_count))
    if not couplings:
        return None
    scores = [
        compute_log_likelihood(function.compute_log_factor(x))
        - parameter_count * np.log(group_count) / 2
        for function, parameter_count in couplings
    ]
    if max(scores) < compute_log_likelihood(np.zeros(group_count)) + _MIN_TREND_GAIN:
        return None
    return np.exp(couplings[np.argmax(scores)].function.compute_log_factor(means))
