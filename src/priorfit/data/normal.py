"""The normal likelihood with known standard errors."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data.base import SAMPLE_SIZE, Data, Kind
from priorfit.data.columns import (
    MIN_MAGNITUDE,
    convert_columns,
    reject_rows,
    to_float64,
    validate_finite,
    validate_magnitude,
)
from priorfit.data.dask_data import dispatch_to_dask
from priorfit.data.reported_uncertainty import (
    ConvertedEstimates,
    convert_intervals,
    convert_log_p_values,
    convert_p_values,
    convert_ratios,
    convert_variances,
)
from priorfit.data.rounding import UNROUNDED, DigitSummary, summarise_digits
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Mask
from priorfit.numerics.special_functions import LOG_SQRT_TWO_PI
from priorfit.priors.base import Seed
from priorfit.priors.components import Normals


class EstimateData(Data):
    """Estimates `x` of a real theta, with standard errors `se`."""

    support = (-np.inf, np.inf)
    kernel = Normals
    default_null = 0.0
    uninformative_density = 0.0

    def __init__(
        self, weights: ArrayLike | None, sample_size: ArrayLike | None, **columns: ArrayLike
    ) -> None:
        if sample_size is not None:
            columns[SAMPLE_SIZE] = sample_size
        super().__init__(weights, **columns)

    @property
    def x(self) -> Floats:
        """The estimate of each row."""
        return to_float64(self.columns["x"])

    @property
    def se(self) -> Floats:
        """The standard error of each row."""
        return np.broadcast_to(self.width(), len(self))

    def validate(self) -> bool:
        is_complete = not np.isnan(validate_finite("x", self.columns["x"], allow_negative=True)[0])
        if (sizes := self.columns.get(SAMPLE_SIZE)) is not None:
            is_complete &= not np.isnan(validate_finite(SAMPLE_SIZE, sizes)[0])
            reject_rows(
                SAMPLE_SIZE,
                "must be at least 1 where se is finite and positive",
                lambda size, se: (size < 1) & (se > 0) & (se < np.inf),
                sizes,
                self.columns["se"],
            )
        min_se, max_se = validate_magnitude("se", self.columns["se"], MIN_MAGNITUDE)
        return is_complete and min_se > 0 and max_se < np.inf

    def special_rows(self) -> dict[Kind, Mask]:
        return {Kind.EXACT: self.width() == 0, Kind.UNINFORMATIVE: self.width() == np.inf}

    def estimate(self) -> Floats:
        return self.x

    def width(self) -> Floats:
        return to_float64(self.columns["se"])

    @staticmethod
    def stabilise(theta: Floats) -> Floats:
        return theta

    @staticmethod
    def unstabilise(u: Floats) -> Floats:
        return u


class LocationData(EstimateData):
    """Estimates whose errors are symmetric, scaled by `se` and independent of theta."""

    def is_closed_under_link_map(self, has_scale_factor: bool) -> bool:
        return True

    def shift_estimates(self, offset: float) -> Self:
        return self.from_estimates(self.x + offset, self.width(), self.columns.get("weights"))


class Normal(LocationData):
    """Estimates with normal errors: ``x ~ N(theta, se**2)``.

    NaN and None are missing values. Arrays are not copied, so do not modify them afterwards.

    Parameters
    ----------
    x : array_like of shape (row_count,)
        The estimates.
    se : float or array_like of shape (row_count,)
        The standard errors. A row is exact if its `se` is 0, and uninformative if it is infinite.
    weights : float or array_like of shape (row_count,), optional
        Frequency weights.
    sample_size : float or array_like of shape (row_count,), optional
        The number of observations in each estimate. It is independent of the estimate's error,
        so a fit can identify the part of `se` that is not.

    Raises
    ------
    InputError
        If a value is invalid or the lengths differ.

    Examples
    --------
    >>> Normal([0.3, -1.2, None], se=[0.5, 1.0, 1.0]).n_fitted
    2
    """

    name = "normal"

    def __init__(
        self,
        x: ArrayLike,
        se: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        sample_size: ArrayLike | None = None,
    ) -> None:
        super().__init__(weights, sample_size, x=x, se=se)

    @classmethod
    @dispatch_to_dask
    def from_variance(
        cls,
        x: ArrayLike,
        variance: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        sample_size: ArrayLike | None = None,
        digits: DigitSummary | None = None,
    ) -> Self:
        """Build data from estimates and their sampling variances.

        Parameters
        ----------
        x : array_like of shape (row_count,)
            The estimates.
        variance : float or array_like of shape (row_count,)
            The squared standard errors.
        weights, sample_size : float or array_like of shape (row_count,), optional
            As for `Normal`.
        digits : DigitSummary, optional
            The evidence of rounding in the whole table, if the arguments are a partition of it.

        Returns
        -------
        Normal
            The standard errors include any rounding error that is inferred from the digits.

        Examples
        --------
        >>> Normal.from_variance([0.3, -1.2], [0.25, 4]).se
        array([0.5, 2. ])
        """
        return cls._build_data(convert_variances(x, variance, digits), weights, sample_size)

    @classmethod
    @dispatch_to_dask
    def from_interval(
        cls,
        x: ArrayLike,
        lower: ArrayLike,
        upper: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        level: float = 0.95,
        log: bool = False,
        sample_size: ArrayLike | None = None,
        digits: DigitSummary | None = None,
    ) -> Self:
        """Build data from estimates and their confidence intervals.

        The intervals are taken to be x ± z se, where ``P(|Z| <= z) = level``.

        Parameters
        ----------
        x : array_like of shape (row_count,)
            The estimates.
        lower, upper : float or array_like of shape (row_count,)
            The bounds of the intervals, which must contain `x`.
        level : float, default 0.95
            The confidence level, in (0, 1).
        log : bool, default False
            Whether `x`, `lower` and `upper` are ratios. Theta is then the natural logarithm of
            the true ratio.
        weights, sample_size : float or array_like of shape (row_count,), optional
            As for `Normal`.
        digits : DigitSummary, optional
            The evidence of rounding in the whole table, if the arguments are a partition of it.

        Returns
        -------
        Normal
            The standard errors include any rounding error that is inferred from the digits.

        Examples
        --------
        >>> Normal.from_interval([2.0], [1.0], [4.0], log=True).se.round(4)
        array([0.3537])
        """
        estimates = convert_intervals(x, lower, upper, level, log, digits)
        return cls._build_data(estimates, weights, sample_size)

    @classmethod
    @dispatch_to_dask
    def from_p_value(
        cls,
        x: ArrayLike,
        p: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        log: bool = False,
        sample_size: ArrayLike | None = None,
        digits: DigitSummary | None = None,
    ) -> Self:
        """Build data from estimates and the p-values of two-sided z tests of theta = 0.

        The standard error is ``abs(x) / z``. An unrounded estimate that equals the null value
        implies no standard error, so its row is missing.

        Parameters
        ----------
        x : array_like of shape (row_count,)
            The estimates.
        p : float or array_like of shape (row_count,)
            The p-values, in (0, 1]. A row with p = 1 is uninformative. For values below the
            floating-point range, use `from_log_p_value`.
        log : bool, default False
            Whether `x` holds ratios. Theta is then the natural logarithm of the true ratio.
        weights, sample_size : float or array_like of shape (row_count,), optional
            As for `Normal`.
        digits : DigitSummary, optional
            The evidence of rounding in the whole table, if the arguments are a partition of it.

        Returns
        -------
        Normal
            The standard errors include any rounding error that is inferred from the digits.

        Examples
        --------
        >>> Normal.from_p_value([1.96], [0.05]).se.round(4)
        array([1.])
        """
        return cls._build_data(convert_p_values(x, p, log, digits), weights, sample_size)

    @classmethod
    @dispatch_to_dask
    def from_log_p_value(
        cls,
        x: ArrayLike,
        log_p: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        log: bool = False,
        sample_size: ArrayLike | None = None,
        digits: DigitSummary | None = None,
    ) -> Self:
        """Build data from estimates and the logarithms of two-sided p-values.

        ``from_log_p_value(x, np.log(p))`` equals ``from_p_value(x, p)``, but it also accepts
        p-values below the floating-point range.

        Parameters
        ----------
        x : array_like of shape (row_count,)
            The estimates.
        log_p : float or array_like of shape (row_count,)
            The natural logarithms of the p-values, finite and at most 0. Multiply a column of
            -log10(p) by ``-np.log(10)``.
        log : bool, default False
            Whether `x` holds ratios. Theta is then the natural logarithm of the true ratio.
        weights, sample_size : float or array_like of shape (row_count,), optional
            As for `Normal`.
        digits : DigitSummary, optional
            The evidence of rounding in the whole table, if the arguments are a partition of it.

        Returns
        -------
        Normal
            The standard errors include any rounding error that is inferred from the digits.

        Examples
        --------
        >>> log_p = np.log(3) - 420 * np.log(10)  # p = 3e-420
        >>> Normal.from_log_p_value([0.41], [log_p]).se.round(6)
        array([0.009347])
        """
        return cls._build_data(convert_log_p_values(x, log_p, log, digits), weights, sample_size)

    @classmethod
    @dispatch_to_dask
    def from_ratio(
        cls,
        x: ArrayLike,
        log_se: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        sample_size: ArrayLike | None = None,
        digits: DigitSummary | None = None,
    ) -> Self:
        """Build data from ratios. Theta is the natural logarithm of the true ratio.

        Parameters
        ----------
        x : array_like of shape (row_count,)
            The estimated ratios, which must be positive.
        log_se : float or array_like of shape (row_count,)
            The standard errors of ``log(x)``.
        weights, sample_size : float or array_like of shape (row_count,), optional
            As for `Normal`.
        digits : DigitSummary, optional
            The evidence of rounding in the whole table, if the arguments are a partition of it.

        Returns
        -------
        Normal
            The standard errors include any rounding error that is inferred from the digits.

        Examples
        --------
        >>> Normal.from_ratio([1.0, 2.0], log_se=0.3).x.round(4)
        array([0.    , 0.6931])
        """
        return cls._build_data(convert_ratios(x, log_se, digits), weights, sample_size)

    @classmethod
    def from_estimates(cls, estimate: Floats, width: Floats, weights: Floats | None = None) -> Self:
        return cls.from_validated_columns(weights, x=estimate, se=width)

    def log_ratio(self, theta: Floats) -> Floats:
        log_ratios = theta - self.x
        log_ratios *= log_ratios
        log_ratios *= -0.5 / self.width() ** 2
        return log_ratios

    def log_peak(self) -> Floats:
        return -np.log(self.width()) - LOG_SQRT_TWO_PI

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        distance = np.sqrt(2 * drop) * self.width()
        return self.x - distance, self.x + distance

    def compute_tail(self, observations: Floats, theta: Floats, upper: bool) -> Floats:
        return special.ndtr((observations - theta) / (-self.width() if upper else self.width()))

    def compute_variance_coefficients(self) -> tuple[float, float, float]:
        return 1, 0, 0

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        noise = np.random.default_rng(rng).standard_normal(len(self))
        noise *= np.where(self.se < np.inf, self.se, 0)
        return type(self)(noise + np.asarray(theta), self.width(), self.columns.get("weights"))

    @staticmethod
    def _summarise_digits(log: bool = False, **arguments: Any) -> DigitSummary:
        """Summarise the digits of one Dask partition of a constructor's arguments."""
        # `convert_columns` requires `x` first, since any other column may be a scalar.
        names = [n for n in ("x", "lower", "upper", "log_se", "variance") if n in arguments]
        try:
            columns, _ = convert_columns(**{name: arguments[name] for name in names})
        except InputError:
            # The conversion raises it again, with the row's index in the whole table.
            return UNROUNDED
        return summarise_digits(columns, log or "log_se" in columns)

    @classmethod
    def _build_data(
        cls,
        estimates: ConvertedEstimates,
        weights: ArrayLike | None,
        sample_size: ArrayLike | None,
    ) -> Self:
        x, se, index = estimates
        data = cls(x, se, weights, sample_size=sample_size)
        if index is not None:
            data.index = index
        return data
