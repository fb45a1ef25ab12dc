"""The Student's t likelihood, for estimates whose standard errors are estimated."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data.base import Kind
from priorfit.data.columns import MIN_DF, to_float64, validate_magnitude
from priorfit.data.normal import LocationData
from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.special_functions import LOG_SQRT_TWO_PI, compute_poisson_log_peak
from priorfit.priors.base import Seed

# Replaces an infinite df in formulas. The t density is then normal to machine precision.
_NORMAL_DF = 1e100
# Maximum argument of `expm1` in `reach`, which keeps the bounds and their squares finite.
_MAX_EXPONENT = 300.0
# Maximum half-width of `core`, in standard errors. It applies from 64 degrees of freedom.
_MAX_CORE_RADIUS = 8
# Relative difference below which shapes are equal, so that a scalar df stays a scalar.
_SHAPE_TOLERANCE = 1e-9


class StudentT(LocationData):
    """Estimates with t errors: (`x` - theta) / `se` ~ t on `df` degrees of freedom.

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    x : array_like of shape (row_count,)
        The estimates.
    se : float or array_like of shape (row_count,)
        The standard errors. A row is exact if its `se` is 0, and uninformative if it is infinite.
    df : float or array_like of shape (row_count,)
        The degrees of freedom: at least 0.1, or 0 for an uninformative row. Infinity gives normal
        errors.
    weights, sample_size : float or array_like of shape (row_count,), optional
        As for `Normal`.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> StudentT([0.3, -1.2, 4.0], se=[0.5, 1.0, 1.0], df=[4, 9, 0]).n_fitted
    2
    """

    name = "student_t"

    def __init__(
        self,
        x: ArrayLike,
        se: ArrayLike,
        df: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        sample_size: ArrayLike | None = None,
    ) -> None:
        super().__init__(weights, sample_size, x=x, se=se, df=df)

    @property
    def df(self) -> Floats:
        """The degrees of freedom of each row."""
        return np.broadcast_to(to_float64(self.columns["df"]), len(self))

    @property
    def _finite_df(self) -> Floats:
        return np.minimum(to_float64(self.columns["df"]), _NORMAL_DF)

    def validate(self) -> bool:
        is_informative = super().validate()
        return validate_magnitude("df", self.columns["df"], MIN_DF)[0] > 0 and is_informative

    def special_rows(self) -> dict[Kind, Mask]:
        masks = super().special_rows()
        is_uninformative = masks[Kind.UNINFORMATIVE] | (self._finite_df == 0)
        return {**masks, Kind.UNINFORMATIVE: is_uninformative}

    def from_estimates(
        self, estimate: Floats, width: Floats, weights: Floats | None = None
    ) -> Self:
        return self.from_validated_columns(weights, x=estimate, se=width, df=self.columns["df"])

    def shape(self) -> Floats:
        return 4 / to_float64(self.columns["df"])

    def with_shape(self, shape: Floats) -> Self:
        has_scalar_df = not self.columns["df"].ndim
        if has_scalar_df and np.allclose(shape * self._finite_df, 4, rtol=_SHAPE_TOLERANCE):
            return self
        with np.errstate(divide="ignore"):
            df = 4 / (shape if shape.any() else np.zeros(()))
        return self.from_validated_columns(
            self.columns.get("weights"), x=self.x, se=self.width(), df=df
        )

    def resolution(self) -> Floats:
        # The density has poles sqrt(df) standard errors from the real axis.
        return self.width() / np.sqrt(1 + 8 / self._finite_df)

    def core(self) -> tuple[Floats, Floats]:
        distance = self.width() * np.minimum(np.sqrt(self._finite_df), _MAX_CORE_RADIUS)
        return self.x - distance, self.x + distance

    def log_ratio(self, theta: Floats) -> Floats:
        df = self._finite_df
        log_ratios = theta - self.x
        log_ratios *= log_ratios
        log_ratios *= 1 / (df * self.width() ** 2)
        np.log1p(log_ratios, out=log_ratios)
        log_ratios *= -(df + 1) / 2
        return log_ratios

    def log_peak(self) -> Floats:
        half_df = self._finite_df / 2
        # The ratio of two gamma functions, through the remainders of Stirling's series.
        log_constant = (half_df - 0.5) * np.log1p(0.5 / half_df) - 0.5
        log_constant += compute_poisson_log_peak(half_df) - compute_poisson_log_peak(half_df + 0.5)
        return log_constant - np.log(self.width()) - LOG_SQRT_TWO_PI

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        exponent = np.minimum(2 * drop / (self._finite_df + 1), _MAX_EXPONENT)
        distance = np.sqrt(self._finite_df * np.expm1(exponent)) * self.width()
        return self.x - distance, self.x + distance

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        z = (observations - theta) / (-self.width() if upper else self.width())
        return special.stdtr(self.df, z)

    def compute_integration_scale(self) -> Floats:
        return self.resolution()

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        has_noise = (self.se < np.inf) & (self._finite_df > 0)
        noise = np.random.default_rng(rng).standard_t(np.where(has_noise, self._finite_df, 1))
        x = noise * np.where(has_noise, self.se, 0) + np.asarray(theta)
        return type(self)(x, self.width(), self.columns["df"], self.columns.get("weights"))
