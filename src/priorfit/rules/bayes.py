"""Bayes and empirical Bayes rules: posterior summaries, and James-Stein linear shrinkage."""

from dataclasses import dataclass

import numpy as np

from priorfit.data import Data, Normal
from priorfit.errors import RowError
from priorfit.families import Family
from priorfit.fitting import DEFAULT_FAMILY, Fit, fit
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior
from priorfit.priors import Prior
from priorfit.rules.base import estimate_all_rows, select_fitted_rows, validate_likelihood
from priorfit.validation import validate_number

# Iteration limit for the James-Stein variance. Convergence is monotone, so it is only a safeguard.
_MAX_ITERATIONS = 200
# Residual of the James-Stein moment equation at convergence, relative to the sum of squares.
_RELATIVE_TOLERANCE = 1e-10


@dataclass(frozen=True)
class posterior_mean:
    """Rule that returns the posterior mean of each row.

    Parameters
    ----------
    source : str, Family, Prior or Fit, default "auto"
        A prior or a fit is used unchanged. A family is fitted to the data on every call.

    Examples
    --------
    >>> import priorfit as pf
    >>> posterior_mean("normal")(pf.Normal([-2.0, 8.0], se=3)).round(2)
    array([-0.2,  6.2])
    """

    source: str | Family | Prior | Fit = DEFAULT_FAMILY
    counts_only = True

    def __call__(self, data: Data) -> Floats:
        return _build_posterior(self.source, data).mean()


@dataclass(frozen=True)
class posterior_median:
    """Rule that returns the posterior median of each row.

    Under a prior with an atom at 0 it is a threshold rule: small estimates become exactly 0.

    Parameters
    ----------
    source : str, Family, Prior or Fit, default "point_laplace"
        A prior or a fit is used unchanged. A family is fitted to the data on every call.

    Examples
    --------
    >>> import priorfit as pf
    >>> prior = pf.priors.Mixture([pf.priors.Discrete([0]), pf.priors.Laplace(0, 2)], [9, 1])
    >>> posterior_median(prior)(pf.Normal([2.0, 6.0], se=1)).round(2)
    array([0. , 5.5])
    """

    source: str | Family | Prior | Fit = "point_laplace"
    counts_only = True

    def __call__(self, data: Data) -> Floats:
        return _build_posterior(self.source, data).median()


def _build_posterior(source: str | Family | Prior | Fit, data: Data) -> Posterior:
    if isinstance(source, Prior):
        return Posterior(data, source)
    if isinstance(source, Fit):
        return source.posterior(data)
    return fit(data, source, check_selection=False).posterior()


@dataclass(frozen=True)
class james_stein:
    """Positive-part James-Stein rule, ``c + (x - c) * max(0, 1 - k / sum(((x - c) / se)**2))``.

    With unequal standard errors the shrinkage factor is ``v / (v + se**2)``, where the variance
    v >= 0 solves ``sum((x - c)**2 / (v + se**2)) = k``. With equal standard errors the two forms
    coincide. Rows are returned unchanged unless k is positive.

    Parameters
    ----------
    towards : float or "mean", default "mean"
        The centre c. A number gives k = n - 2. "mean" is the mean with weights
        ``1 / (v + se**2)``, and gives k = n - 3.

    Examples
    --------
    >>> import priorfit as pf
    >>> james_stein(towards=0)(pf.Normal([2.0, -2.0, 2.0, 2.0], se=2))
    array([ 1., -1.,  1.,  1.])
    """

    towards: float | str = "mean"
    counts_only = True

    def __post_init__(self) -> None:
        if not isinstance(self.towards, str):
            validate_number("towards", self.towards)
        elif self.towards != "mean":
            raise RowError("towards", None, self.towards, 'must be a number or "mean"')

    def __call__(self, data: Data) -> Floats:
        rows = validate_likelihood(data, Normal, "the James-Stein rule")
        return estimate_all_rows(rows, self._estimate_informative_rows)

    def _estimate_informative_rows(self, rows: Normal) -> tuple[Floats, float]:
        fitted_rows = select_fitted_rows(rows)
        df = float(fitted_rows.weights.sum()) - (3 if self.towards == "mean" else 2)
        variance, centre = self._fit_variance_and_centre(fitted_rows, df)
        if df <= 0:
            return rows.x.copy(), centre
        noise_variance = rows.width() ** 2
        return rows.x - (rows.x - centre) * (noise_variance / (variance + noise_variance)), centre

    def _fit_variance_and_centre(self, rows: Normal, df: float) -> tuple[float, float]:
        """Solve the moment equation for the prior variance, updating the centre with it.

        The reciprocal of the sum of squares is concave in the variance, and linear with equal
        standard errors, so Newton's method converges monotonically from 0.
        """
        noise_variance, variance = rows.width() ** 2, 0.0
        min_noise_variance, frequency = float(noise_variance.min()), rows.get_weight_column()
        centre = float(rows.x[0] if isinstance(self.towards, str) else self.towards)
        for _ in range(_MAX_ITERATIONS):
            # Scaling by the most precise row keeps powers of the precision from overflowing.
            precision = (variance + min_noise_variance) / (variance + noise_variance)
            weights = np.broadcast_to(frequency * precision, len(rows))
            squares = rows.x - centre
            if self.towards == "mean":
                shift = float(np.einsum("i,i", weights, squares) / weights.sum())
                centre += shift
                squares -= shift
            squares *= squares
            squares *= weights
            sum_of_squares = float(squares.sum())
            residual = sum_of_squares - df * (variance + min_noise_variance)
            if df <= 0 or residual <= _RELATIVE_TOLERANCE * sum_of_squares:
                break
            if not noise_variance.ndim:
                return variance + residual / df, centre
            slope = float(np.einsum("i,i", squares, precision) / sum_of_squares)
            variance += residual / (df * slope)
        return variance, centre
