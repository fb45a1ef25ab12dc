"""The gamma likelihood, for positive amounts whose noise is proportional to their mean."""

from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from priorfit.data.base import Data, Kind
from priorfit.data.columns import (
    MIN_DF,
    MIN_MAGNITUDE,
    reject_rows,
    to_float64,
    validate_finite,
    validate_magnitude,
)
from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.special_functions import (
    compute_gamma_tail,
    compute_poisson_log_peak,
    compute_poisson_log_ratio,
)
from priorfit.priors.base import Seed
from priorfit.priors.components import InverseGammas

#: Replaces an observation of 0 in formulas. The likelihood of theta is then at its limit.
MIN_ESTIMATE = 1e-100
# Maximum log(upper bound / estimate) in `reach`, which keeps the bound finite.
_MAX_LOG_RATIO = 300.0
# Minimum theta / estimate in `log_ratio`, which prevents overflow as theta approaches 0.
_MIN_THETA_RATIO = 1e-200
# Minimum theta in a tail probability, which prevents 0 / 0.
_MIN_THETA = 1e-300


class ScaledGammaData(Data):
    """Gamma observations with mean theta, and a second column proportional to their shape."""

    is_scale_parameter = True
    support = (0.0, np.inf)
    kernel = InverseGammas
    uninformative_density = 0.0
    #: The names of the observation column and of the precision column.
    column_names: ClassVar[tuple[str, str]]
    #: The gamma shape for one unit of the precision column.
    shape_per_unit: ClassVar[float]

    @property
    def gamma_shape(self) -> Floats:
        """The shape of each row's gamma distribution, or a scalar for all rows."""
        return self.shape_per_unit * to_float64(self.columns[self.column_names[1]])

    def special_rows(self) -> dict[Kind, Mask]:
        return {Kind.EXACT: self.gamma_shape == np.inf, Kind.UNINFORMATIVE: self.gamma_shape == 0}

    def row_kinds(self) -> NDArray[np.int8]:
        kinds = super().row_kinds()
        if not self.is_all_informative:
            # A row with shape 0 has no observation, so a NaN there is not a missing value.
            np.copyto(kinds, int(Kind.UNINFORMATIVE), where=self.gamma_shape == 0)
        return kinds

    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        values = estimate, np.asarray(1 / self.shape_per_unit / width**2)
        columns = dict(zip(self.column_names, values, strict=True))
        return self.from_validated_columns(weights, **columns)

    def estimate(self) -> Floats:
        return np.maximum(self.get_observations(), MIN_ESTIMATE * (self.gamma_shape < np.inf))

    def width(self) -> Floats:
        return np.sqrt(1 / self.gamma_shape)

    def resolution(self) -> Floats:
        # Below its mode the likelihood decays doubly exponentially in log(theta), for any shape.
        return 1 / np.sqrt(self.gamma_shape + 4)

    @staticmethod
    def stabilise(theta: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.log(theta)

    @staticmethod
    def unstabilise(u: Floats) -> Floats:
        return np.exp(u)

    def log_ratio(self, theta: Floats) -> Floats:
        shape, estimate = self.gamma_shape, self.estimate()
        return compute_poisson_log_ratio(
            shape, shape * (estimate / np.maximum(theta, estimate * _MIN_THETA_RATIO))
        )

    def log_peak(self) -> Floats:
        shape = self.gamma_shape
        return compute_poisson_log_peak(shape) + np.log(shape) - np.log(self.estimate())

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        scaled_drop, estimate = drop / self.gamma_shape, self.estimate()
        lower = estimate / (1 + np.sqrt(2 * scaled_drop) + scaled_drop)
        return lower, estimate * np.exp(compute_max_log_ratio(scaled_drop))

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        shape = np.broadcast_to(self.gamma_shape, len(self))
        has_noise = (shape > 0) & (shape < np.inf)
        shape = np.where(has_noise, shape, self.shape_per_unit)
        noise = np.where(has_noise, np.random.default_rng(rng).standard_gamma(shape) / shape, 1)
        values = np.maximum(noise * np.asarray(theta), MIN_MAGNITUDE)
        return self.build_rows(values, {})

    def build_design(self, precision: dict[str, Any]) -> Self:
        return self.build_rows(np.ones(len(self)), {"weights": None, **precision})

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        shape = np.broadcast_to(self.gamma_shape, len(self))
        theta = np.maximum(theta, observations * _MIN_THETA_RATIO + _MIN_THETA)
        return compute_gamma_tail(shape, shape * observations / theta, upper)

    def compute_variance_coefficients(self) -> tuple[float, float, float]:
        return 0, 0, 1

    def compute_score_slope(self, theta: Floats) -> Floats:
        return self.gamma_shape / np.maximum(theta, MIN_ESTIMATE)

    def from_score_slopes(
        self, estimate: Floats, slopes: Floats, theta: Floats, original_theta: Floats
    ) -> Self:
        estimate = np.maximum(estimate, theta * np.fmin(self.estimate() / original_theta, 1) / 2)
        return self.from_estimates(estimate, (slopes * theta) ** -0.5, self.columns.get("weights"))

    def compute_integration_scale(self) -> Floats:
        return self.resolution()


class Gamma(ScaledGammaData):
    """Mean amounts: `mean` ~ Gamma with expectation theta and shape `shape`.

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    mean : array_like of shape (row_count,)
        Positive mean amounts, such as the average claim of each policy.
    shape : float or array_like of shape (row_count,)
        The inverse squared coefficient of variation of `mean`: n / cv**2 for the mean of n amounts
        that each have the coefficient of variation cv. It is at least 0.05, or 0 for an
        uninformative row, whose `mean` may be 0 or missing. A row with infinite `shape` is exact.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Gamma([100.0, 400.0], shape=[2, 8])
    >>> pf.posterior(data, pf.priors.InverseGamma(3, 400)).mean()
    array([150., 360.])
    """

    name = "gamma"
    column_names = ("mean", "shape")
    shape_per_unit = 1.0

    def __init__(self, mean: ArrayLike, shape: ArrayLike, weights: ArrayLike | None = None) -> None:
        super().__init__(weights, mean=mean, shape=shape)

    @property
    def mean(self) -> Floats:
        """The mean amount of each row."""
        return self.get_observations()

    def validate(self) -> bool:
        mean, shape = self.columns["mean"], self.columns["shape"]
        min_mean = validate_finite("mean", mean)[0]
        min_shape, max_shape = validate_magnitude("shape", shape, MIN_DF / 2)
        if not min_mean >= MIN_MAGNITUDE:
            requirement = f"must be positive (at least {MIN_MAGNITUDE:g}) where shape is not 0"
            reject_rows(
                "mean", requirement, lambda y, k: (y < MIN_MAGNITUDE) & (k > 0), mean, shape
            )
        return min_mean > 0 and min_shape > 0 and max_shape < np.inf

    def is_closed_under_link_map(self, has_scale_factor: bool) -> bool:
        return not has_scale_factor


def compute_max_log_ratio(scaled_drop: Floats) -> Floats:
    """Return an upper bound on the t > 0 that solves ``t - 1 + exp(-t) = scaled_drop``."""
    return np.minimum(scaled_drop + np.minimum(np.sqrt(2 * scaled_drop), 1), _MAX_LOG_RATIO)
