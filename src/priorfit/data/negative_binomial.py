"""The negative binomial likelihood, for overdispersed counts with a known dispersion."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.columns import MIN_DF, reject_rows, to_float64, validate_finite
from priorfit.data.gamma import compute_max_log_ratio
from priorfit.data.poisson import CountData, Poisson, compute_mean_bounds
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices
from priorfit.numerics.special_functions import (
    compute_beta_tail,
    compute_poisson_log_peak,
    compute_poisson_log_ratio,
)
from priorfit.priors.base import Seed

# Replaces a dispersion of 0. The likelihood then equals the Poisson one up to rounding.
_MIN_DISPERSION = 1e-18
# The beta tail of a smaller dispersion loses accuracy, and differs negligibly from the limit.
_MIN_TAIL_DISPERSION = 1e-12
# The inverse of the minimum gamma shape, for which the likelihood's tail is equally heavy.
_MAX_DISPERSION = 2 / MIN_DF
# Compression bins rows by 1 + shape. This factor makes the bins logarithmic in the dispersion.
_SHAPE_PER_DISPERSION = 2.0**30
# Compressed rows keep a scalar dispersion if their mean dispersions equal it to this tolerance.
_SHAPE_TOLERANCE = 1e-9
# Maximum expected count in `log_ratio`, which prevents overflow in the heavy upper tail.
_MAX_MEAN = 1e250
# The log-likelihood drop that delimits the `core`: two standard deviations of a normal likelihood.
_CORE_DROP = 2.0


class NegativeBinomial(CountData):
    """Overdispersed counts, with mean m = theta * `exposure` and variance m + `dispersion` * m**2.

    The dispersion is noise that a repeated measurement would not share. Variation of theta between
    rows belongs to the prior. NaN and None are missing values. Arrays are not copied, so do not
    modify them afterwards.

    Parameters
    ----------
    counts : array_like of shape (row_count,)
        Non-negative integers.
    exposure : float or array_like of shape (row_count,), default 1
        Non-negative exposures. A row with exposure 0 and count 0 is uninformative.
    dispersion : float or array_like of shape (row_count,)
        From 0, which gives the Poisson likelihood, to 20. The total of n equally exposed counts
        that each have dispersion a has dispersion a / n.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.NegativeBinomial([0, 12], exposure=1, dispersion=0.5)
    >>> pf.posterior(data, pf.priors.Discrete([2, 6])).mean().round(2)
    array([2.8 , 5.88])
    """

    name = "negative_binomial"

    def __init__(
        self,
        counts: ArrayLike,
        exposure: ArrayLike = 1.0,
        dispersion: ArrayLike | None = None,
        weights: ArrayLike | None = None,
    ) -> None:
        if dispersion is None:
            raise InputError("dispersion is required: a number, or one for each row")
        super().__init__(weights, counts=counts, exposure=exposure, dispersion=dispersion)

    @property
    def dispersion(self) -> Floats:
        """The dispersion of each row."""
        return np.broadcast_to(to_float64(self.columns["dispersion"]), len(self))

    @property
    def _positive_dispersion(self) -> Floats:
        return np.maximum(to_float64(self.columns["dispersion"]), _MIN_DISPERSION)

    def validate(self) -> bool:
        is_informative, dispersion = super().validate(), self.columns["dispersion"]
        is_complete = not np.isnan(validate_finite("dispersion", dispersion)[0])
        requirement = f"must be at most {_MAX_DISPERSION:g}"
        reject_rows("dispersion", requirement, lambda v: v > _MAX_DISPERSION, dispersion)
        return is_informative and is_complete

    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        exposure = np.asarray(1 / width**2)
        return self._build_rows(estimate * exposure, exposure, weights)

    def shape(self) -> Floats:
        return _SHAPE_PER_DISPERSION * to_float64(self.columns["dispersion"])

    def with_shape(self, shape: Floats) -> Self:
        is_scalar = not self.columns["dispersion"].ndim
        if is_scalar and np.allclose(shape, self.shape(), rtol=_SHAPE_TOLERANCE):
            return self
        rows = self.take(slice(None))
        rows.columns["dispersion"] = shape / _SHAPE_PER_DISPERSION
        return rows

    def compute_effective_width(self) -> Floats:
        return self.width() * np.sqrt(1 + self._positive_dispersion * self.counts)

    def resolution(self) -> Floats:
        # In log(theta) the curvature is at most that of a gamma likelihood of shape 1 / dispersion.
        dispersion = self._positive_dispersion
        return self.width() * np.sqrt(1 + dispersion * self.counts / (1 + 4 * dispersion))

    def core(self) -> tuple[Floats, Floats]:
        return self.reach(_CORE_DROP)

    def log_ratio(self, theta: Floats) -> Floats:
        # The likelihood is binomial in mean / (mean + size), a product of two Poisson likelihoods.
        counts, dispersion = self.counts, self._positive_dispersion
        mean = np.minimum(theta * self._exposure_column, _MAX_MEAN)
        factor, size = (1 + dispersion * counts) / (1 + dispersion * mean), 1 / dispersion
        log_ratios = compute_poisson_log_ratio(counts, mean * factor)
        log_ratios += compute_poisson_log_ratio(size, size * factor)
        return log_ratios

    def log_peak(self) -> Floats:
        counts, size = self.counts, 1 / self._positive_dispersion
        size_term = compute_poisson_log_peak(size) - compute_poisson_log_peak(size + counts)
        return compute_poisson_log_peak(counts) + size_term - np.log1p(counts / size)

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        # Each Poisson factor of `log_ratio` bounds the difference mean * factor - counts.
        counts, dispersion = self.counts, self._positive_dispersion
        size, log_ratio = 1 / dispersion, compute_max_log_ratio(drop * dispersion)
        lower, upper = compute_mean_bounds(counts, drop)
        decrease = np.minimum(counts - lower, np.sqrt(2 * size * drop) + drop)
        increase = np.minimum(upper - counts, -size * np.expm1(-log_ratio))
        lower = (counts - decrease) / (1 + dispersion * decrease)
        upper = (counts + increase) / np.maximum(1 - dispersion * increase, np.exp(-log_ratio))
        return lower / self._exposure_column, upper / self._exposure_column

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        rng = np.random.default_rng(rng)
        size = np.broadcast_to(1 / self._positive_dispersion, len(self))
        rates = np.asarray(theta, dtype=float) * rng.standard_gamma(size) / size
        poisson = Poisson.from_validated_columns(
            None, counts=self.counts, exposure=self._exposure_column
        )
        return self.build_rows(poisson.simulate(rates, rng).counts, {})

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        dispersion = np.maximum(self.dispersion, _MIN_TAIL_DISPERSION)
        odds = dispersion * np.clip(theta * self.exposure, 0, _MAX_MEAN)
        return compute_beta_tail(observations + 1, 1 / dispersion, odds / (1 + odds), not upper)

    def compute_variance_coefficients(self) -> tuple[float, float, Floats]:
        return 0, 1, self.dispersion * self.exposure

    def compute_score_slope(self, theta: Floats) -> Floats:
        exposure = self._exposure_column
        return exposure / (1 + self._positive_dispersion * exposure * theta)

    def from_score_slopes(
        self, estimate: Floats, slopes: Floats, theta: Floats, original_theta: Floats
    ) -> Self:
        # Each row keeps its ratio of excess variance to Poisson variance.
        excess = self.dispersion * self.exposure * original_theta
        exposure = slopes * (1 + excess)
        rows = self._build_rows(estimate * exposure, exposure, self.columns.get("weights"))
        rows.columns["dispersion"] = excess / (exposure * theta)
        return rows

    def compute_integration_scale(self) -> Floats:
        return (self.counts / (1 + self._positive_dispersion * self.counts) + 4) ** -0.5

    def is_closed_under_link_map(self, has_scale_factor: bool) -> bool:
        return not has_scale_factor

    def possible_rows(self) -> Self | None:
        dispersion = self.columns["dispersion"]
        return None if dispersion.ndim or np.isnan(dispersion) else self._enumerate_counts(0)

    def positions(self) -> Indices:
        return self.columns["counts"].astype(np.intp, copy=False)
