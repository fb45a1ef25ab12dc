"""The Poisson likelihood, for event counts with known exposures."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from priorfit.data.base import Data, Kind
from priorfit.data.columns import (
    MIN_MAGNITUDE,
    reject_rows,
    reject_tiny_values,
    to_float64,
    validate_counts,
    validate_finite,
)
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.numerics.special_functions import (
    compute_gamma_tail,
    compute_poisson_log_peak,
    compute_poisson_log_ratio,
)
from priorfit.priors.base import Seed
from priorfit.priors.components import Gammas

# Maximum number of counts that `possible_rows` enumerates, which bounds the size of lookup tables.
_MAX_ENUMERATED_COUNTS = 1 << 16


class CountData(Data):
    """Integer `counts` with an `exposure`. Theta is the event rate."""

    support = (0.0, np.inf)
    kernel = Gammas

    @property
    def counts(self) -> Floats:
        """The count of each row."""
        return to_float64(self.columns["counts"])

    @property
    def exposure(self) -> Floats:
        """The exposure of each row."""
        return np.broadcast_to(self._exposure_column, len(self))

    @property
    def _exposure_column(self) -> Floats:
        return to_float64(self.columns["exposure"])

    def validate(self) -> bool:
        counts, exposure = self.columns["counts"], self.columns["exposure"]
        is_complete = not np.isnan(validate_counts("counts", counts)[0])
        if validate_finite("exposure", exposure)[0] >= MIN_MAGNITUDE:
            return is_complete
        reject_tiny_values("exposure", exposure)
        requirement = "must be 0 where the exposure is 0"
        reject_rows("counts", requirement, lambda y, e: (y > 0) & (e == 0), counts, exposure)
        return False

    def special_rows(self) -> dict[Kind, Mask]:
        return {Kind.UNINFORMATIVE: self._exposure_column == 0}

    def estimate(self) -> Floats:
        with np.errstate(invalid="ignore"):
            return self.counts / self._exposure_column

    def width(self) -> Floats:
        return 1 / np.sqrt(self._exposure_column)

    @staticmethod
    def stabilise(theta: Floats) -> Floats:
        return 2 * np.sqrt(theta)

    @staticmethod
    def unstabilise(u: Floats) -> Floats:
        return u * u / 4

    def _build_rows(self, counts: Floats, exposure: Floats, weights: Floats | None) -> Self:
        columns = {**self.columns, "counts": counts, "exposure": exposure}
        columns.pop("weights", None)
        return self.from_validated_columns(weights, **columns)

    def _enumerate_counts(self, min_count: float) -> Self | None:
        """Build a row for each count from `min_count` to the maximum.

        Return None if the exposures differ or there would be too many rows.
        """
        if self.columns["exposure"].ndim or not self._exposure_column > 0 or not len(self):
            return None
        max_count = float(np.fmax.reduce(self.columns["counts"]))
        if not max_count - min_count < min(len(self), _MAX_ENUMERATED_COUNTS):
            return None
        return self._build_rows(np.arange(min_count, max_count + 1), self._exposure_column, None)


class Poisson(CountData):
    """Event counts: `counts` ~ Poisson(theta * `exposure`).

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    counts : array_like of shape (row_count,)
        Non-negative integers.
    exposure : float or array_like of shape (row_count,), default 1
        Non-negative exposures. A row with exposure 0 must have count 0, and is uninformative.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> Poisson([0, 3, 12], exposure=[0.5, 2, 4]).estimate()
    array([0. , 1.5, 3. ])
    """

    name = "poisson"

    def __init__(
        self, counts: ArrayLike, exposure: ArrayLike = 1.0, weights: ArrayLike | None = None
    ) -> None:
        super().__init__(weights, counts=counts, exposure=exposure)

    @classmethod
    def from_estimates(cls, estimate: Floats, width: Floats, weights: Floats | None = None) -> Self:
        exposure = np.asarray(1 / width**2)
        return cls.from_validated_columns(weights, counts=estimate * exposure, exposure=exposure)

    def log_ratio(self, theta: Floats) -> Floats:
        return compute_poisson_log_ratio(self.counts, theta * self._exposure_column)

    def log_peak(self) -> Floats:
        return compute_poisson_log_peak(self.counts)

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        lower, upper = compute_mean_bounds(self.counts, drop)
        return lower / self._exposure_column, upper / self._exposure_column

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        means = self.exposure * np.asarray(theta, dtype=float)
        counts = np.random.default_rng(rng).poisson(np.nan_to_num(means))
        return type(self)(
            np.where(np.isnan(means), np.nan, counts),
            self._exposure_column,
            self.columns.get("weights"),
        )

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        return compute_gamma_tail(observations + 1, np.maximum(theta, 0) * self.exposure, not upper)

    def compute_variance_coefficients(self) -> tuple[float, float, float]:
        return 0, 1, 0

    def is_closed_under_link_map(self, has_scale_factor: bool) -> bool:
        # A shift of log(theta) multiplies the exposure.
        return not has_scale_factor

    def possible_rows(self) -> Self | None:
        return self._enumerate_counts(0)

    def positions(self) -> Indices:
        return self.columns["counts"].astype(np.intp, copy=False)


def compute_mean_bounds(counts: Floats, drop: Floats | float) -> tuple[Floats, Floats]:
    """Compute Bernstein's bounds on the means with a log-likelihood ratio above -`drop`."""
    normal_radius = np.sqrt(2 * counts) * np.sqrt(drop)
    return np.maximum(counts - normal_radius, 0), counts + normal_radius + drop
