"""The scaled chi-squared likelihood, for sample variances of normal observations."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.columns import (
    MIN_DF,
    MIN_MAGNITUDE,
    reject_tiny_values,
    to_float64,
    validate_finite,
    validate_magnitude,
)
from priorfit.data.gamma import MIN_ESTIMATE, ScaledGammaData
from priorfit.numerics.arrays import Floats
from priorfit.priors import InverseGamma, Prior

# A variance below this fraction of the median is round-off. Identical replicates give about 1e-14
# of the true variance in single precision or by the one-pass formula, and less otherwise.
_ROUND_OFF_RATIO = 1e-9
# Bounds the probability that sampling noise alone is classed as round-off; it matters below 1 df.
_ROUND_OFF_ERROR_RATE = 1e-4
# A variance of 0 is replaced by this multiple of this quantile of the prior: low among the true
# variances, but outside a tail that the fitted rows cannot support.
_ZERO_MULTIPLE, _ZERO_QUANTILE = 0.5, 0.1
# The quantile of the prior at which its lower tail is tested.
_TAIL_QUANTILE = 1e-15


class Variance(ScaledGammaData):
    """Sample variances: `s2` ~ theta * chi2(`df`) / `df`.

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    s2 : array_like of shape (row_count,)
        Non-negative sample variances. A value of 0, due to ties or rounding, makes the likelihood
        unbounded: its row gets weight 0, so it has a posterior but is not fitted. A value below
        1e-9 of the median is round-off, and becomes 0.
    df : float or array_like of shape (row_count,)
        The degrees of freedom: at least 0.1, or 0 for an uninformative row, whose `s2` may be
        missing. A row with infinite `df` is exact.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> Variance([0.4, 2.5, 0.0, None], df=4).n_fitted
    2
    """

    name = "variance"
    column_names = ("s2", "df")
    shape_per_unit = 0.5

    def __init__(self, s2: ArrayLike, df: ArrayLike, weights: ArrayLike | None = None) -> None:
        super().__init__(weights, s2=s2, df=df)
        self._set_round_off_to_zero()
        if (is_zero := self.columns["s2"] == 0).any():
            self.columns["weights"] = self.weights * ~is_zero

    @property
    def s2(self) -> Floats:
        """The sample variance of each row."""
        return to_float64(self.columns["s2"])

    @property
    def df(self) -> Floats:
        """The degrees of freedom of each row."""
        return np.broadcast_to(self._df_column, len(self))

    @property
    def _df_column(self) -> Floats:
        return to_float64(self.columns["df"])

    def validate(self) -> bool:
        s2 = self.columns["s2"]
        min_s2 = validate_finite("s2", s2)[0]
        if not min_s2 >= MIN_MAGNITUDE:
            reject_tiny_values("s2", s2)
        min_df, max_df = validate_magnitude("df", self.columns["df"], MIN_DF)
        return min_s2 >= 0 and min_df > 0 and max_df < np.inf

    def count_degenerate_rows(self) -> dict[str, int]:
        return {"zero variances": int(np.count_nonzero((self.s2 == 0) & (self._df_column > 0)))}

    def replace_zeros(self, prior: Prior) -> Self:
        # A variance of 0 means that the spread was too small to measure. Its likelihood is
        # unbounded, so a long lower tail of `prior` would receive all of the posterior mass. An
        # inverse gamma density vanishes fast enough at 0 to need no replacement.
        # The constructor gives weights to all data that have a variance of 0.
        if isinstance(prior, InverseGamma) or "weights" not in self.columns:
            return self
        if not (is_zero := (self.s2 == 0) & (self._df_column < np.inf)).any():
            return self
        tail_theta, low_theta = prior.quantile([_TAIL_QUANTILE, _ZERO_QUANTILE])
        # At s2 = 0, the posterior mean of 1 / theta weights the prior by theta**-(df / 2 + 1).
        log_gain = (self._df_column / 2 + 1) * np.log(low_theta / max(tail_theta, MIN_ESTIMATE))
        is_degenerate = is_zero & (log_gain > np.log(_ZERO_QUANTILE / _TAIL_QUANTILE))
        replaced = self.take(slice(None))
        replaced.columns["s2"] = np.where(is_degenerate, _ZERO_MULTIPLE * low_theta, self.s2)
        replaced.index = self.index
        return replaced

    def _set_round_off_to_zero(self) -> None:
        """Set the variances that are floating-point round-off to 0."""
        s2 = self.s2
        if not len(s2) or not np.fmin.reduce(s2) < _ROUND_OFF_RATIO * np.fmax.reduce(s2):
            return
        has_noise = (s2 > 0) & (self._df_column > 0) & (self._df_column < np.inf)
        if not has_noise.any():
            return
        with np.errstate(divide="ignore"):
            ratio = np.minimum(_ROUND_OFF_RATIO, _ROUND_OFF_ERROR_RATE ** (2 / self._df_column))
        median = np.quantile(s2[has_noise], 0.5, method="higher")
        if (is_round_off := has_noise & (s2 < ratio * median)).any():
            self.columns["s2"] = np.where(is_round_off, 0, s2)
