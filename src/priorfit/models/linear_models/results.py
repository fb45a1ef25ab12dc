"""The results of `fit_linear_models`: one moderated contrast, or several with their F-test."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import StudentT
from priorfit.data.base import build_frame
from priorfit.data.columns import Column
from priorfit.markup import add_summary_display, format_summary
from priorfit.models.linear_models.least_squares import RowFits
from priorfit.models.linear_models.row_correlation import estimate_variance_inflation
from priorfit.models.linear_models.variance_prior import VariancePrior
from priorfit.models.moderated_t import list_first_rows
from priorfit.numerics.arrays import Floats
from priorfit.priors.base import Seed

# `pf.fit` does not moderate rows that have at least as many degrees of freedom as observations.
# The moderated standard error holds the effect of the number of samples, so a row counts as one.
_MODERATED_SAMPLE_SIZE = 1.0


@dataclass(frozen=True)
class ModeratedModels:
    """What the contrasts of one call share."""

    fits: RowFits
    prior: VariancePrior
    moderated_variances: Floats
    total_df: Floats
    coefficient_names: list[str]
    label_columns: Mapping[str, Any]
    pandas_index: Any
    mean_squared_correlation: float


class _ModelAttributes:
    """The attributes that both result classes have."""

    models: ModeratedModels

    @property
    def prior_df(self) -> float:
        """The degrees of freedom of the variance prior, for a row that is not an outlier."""
        return self.models.prior.df

    @property
    def row_prior_df(self) -> Floats:
        """The prior degrees of freedom of each row, which are lower for outlying variances."""
        return self.models.prior.row_df

    @property
    def prior_variance(self) -> Floats:
        """The prior variance of each row. Without a trend it is the same for all."""
        return self.models.prior.variances

    @property
    def residual_variance(self) -> Floats:
        """The residual variance of each row, before moderation."""
        return self.models.fits.variances

    @property
    def residual_df(self) -> Floats:
        """The residual degrees of freedom of each row."""
        return self.models.fits.df

    @property
    def coefficient_names(self) -> list[str]:
        """The names of the design's coefficients, in the order that a contrast vector uses."""
        return self.models.coefficient_names

    def describe_models(self) -> dict[str, str]:
        """Return the entries of a printed summary.

        Returns
        -------
        dict of str to str
            The coefficients, the variance prior and the counts of special rows.

        Examples
        --------
        >>> import priorfit as pf
        >>> result = pf.fit_linear_models([[1, 2, 4, 6]], {"group": list("aabb")})
        >>> result.describe_models()["coefficients"]
        'intercept, group[b]'
        """
        fits, variances = self.models.fits, self.prior_variance
        low, high = (f"{value:.4g}" for value in (np.nanmin(variances), np.nanmax(variances)))
        counts = {
            "rows with an outlying variance": self.row_prior_df < self.prior_df / 2,
            "constant rows, which have no weight in a fit": fits.is_constant,
            "rows in which a contrast is not estimable": np.isnan(fits.mean_squares),
        }
        return {
            "coefficients": ", ".join(self.coefficient_names),
            "prior df": f"{self.prior_df:.4g}",
            "prior variance": low if low == high else f"{low} to {high}, by the trend",
            **{name: f"{mask.sum():,}" for name, mask in counts.items() if mask.any()},
        }

    def _build_frame(self, columns: dict[str, Floats], data: StudentT) -> Any:
        columns = {"average": self.models.fits.means, **columns}
        labels = {
            f"{name}_label" if name in columns else name: values
            for name, values in self.models.label_columns.items()
        }
        return build_frame({**labels, **columns}, data)


@add_summary_display
class ModeratedContrast(_ModelAttributes, StudentT):
    """One contrast in every row, as Student t data for `pf.fit`.

    Attributes
    ----------
    label : str
        The contrast's name.
    x, se, df : ndarray of shape (row_count,)
        The estimates, their moderated standard errors, and the residual plus prior degrees of
        freedom.

    Examples
    --------
    >>> import priorfit as pf
    >>> result = pf.fit_linear_models([[1, 2, 4, 6], [3, 5, 4, 5]], {"group": list("aabb")})
    >>> result.label, result.x.round(2)
    ('group[b] - group[a]', array([3.5, 0.5]))
    """

    def __init__(self, models: ModeratedModels, label: str, contrast_index: int) -> None:
        fits = models.fits
        super().__init__(
            fits.estimates[contrast_index],
            fits.unscaled_se[contrast_index] * np.sqrt(models.moderated_variances),
            models.total_df,
            # An estimate of exactly 0 with no noise would be mistaken for evidence on the prior.
            1.0 - fits.is_constant if fits.is_constant.any() else None,
            sample_size=_MODERATED_SAMPLE_SIZE,
        )
        self.models, self.label, self.index = models, label, models.pandas_index

    @classmethod
    def from_validated_columns(cls, weights: Floats | None, **columns: Column) -> Self:
        # Selected or compressed rows no longer match `models`.
        return StudentT.from_validated_columns(weights, **columns)  # type: ignore[return-value]

    def simulate(self, theta: ArrayLike, rng: Seed = None) -> Self:
        return self.take(slice(None)).simulate(theta, rng)

    @cached_property
    def variance_inflation(self) -> float:
        """The factor by which noise that the rows share may have raised the variance of `t`."""
        is_used = ~self.models.fits.is_constant
        return estimate_variance_inflation(
            self.t[is_used], self.models.total_df[is_used], self.models.mean_squared_correlation
        )

    @cached_property
    def inflated_rows(self) -> StudentT:
        """The data whose posteriors `pf.fit` gives: squared errors times `variance_inflation`."""
        rows = self.take(slice(None))
        rows.columns["se"], rows.index = self.se * np.sqrt(self.variance_inflation), self.index
        return rows

    @property
    def t(self) -> Floats:
        """The moderated t-statistic of each row."""
        return self.x / self.se

    @cached_property
    def p(self) -> Floats:
        """The two-sided p-value of each row."""
        return 2 * special.stdtr(self.df, -np.abs(self.t))

    @property
    def f(self) -> Floats:
        """The moderated F-statistic of each row, which for one contrast is the square of `t`."""
        return self.t**2

    def to_frame(self) -> Any:
        """Tabulate the rows, in their input order.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            The matrix's text columns, then average, estimate, se, df, t and p. It is a pandas
            frame if the matrix was one.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.fit_linear_models([[1, 2, 4, 6]], {"group": list("aabb")}).to_frame().columns
        ['average', 'estimate', 'se', 'df', 't', 'p']
        """
        return self._build_frame(self.get_test_columns(), self)

    def get_test_columns(self) -> dict[str, Floats]:
        """Return the arrays of the t-test.

        Returns
        -------
        dict of str to ndarray
            The estimate, se, df, t and p of each row.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.fit_linear_models([[1, 2, 4, 6]], [0, 0, 1, 1]).get_test_columns()["estimate"]
        array([3.5])
        """
        se, df = np.array(self.se), np.array(self.df)
        return {"estimate": self.x, "se": se, "df": df, "t": self.t, "p": self.p}

    def __str__(self) -> str:
        columns = self.get_test_columns()
        return format_summary(
            f"Moderated contrast {self.label} in {len(self):,} rows",
            self.describe_models(),
            [("row", *columns), *list_first_rows(*columns.values())],
        )


@add_summary_display
class ContrastSet(_ModelAttributes, Mapping[str, ModeratedContrast]):
    """Several contrasts by label, each of which is data for `pf.fit`, and their joint F-test.

    Attributes
    ----------
    f : ndarray of shape (row_count,)
        The moderated F-statistic for the hypothesis that every contrast is 0.
    numerator_df : int
        The number of linearly independent contrasts.
    df : ndarray of shape (row_count,)
        The denominator degrees of freedom.

    Examples
    --------
    >>> import priorfit as pf
    >>> result = pf.fit_linear_models([[1, 2, 4, 6, 8, 9]], {"dose": list("aabbcc")})
    >>> list(result), result.f.round(2)
    (['dose[b] - dose[a]', 'dose[c] - dose[a]'], array([24.5]))
    """

    def __init__(self, models: ModeratedModels, labels: list[str], numerator_df: int) -> None:
        self.models, self.numerator_df, self.df = models, numerator_df, models.total_df
        self.f = models.fits.mean_squares / models.moderated_variances
        self._contrasts = {
            label: ModeratedContrast(models, label, index) for index, label in enumerate(labels)
        }

    def __getitem__(self, label: str) -> ModeratedContrast:
        if label not in self._contrasts:
            raise KeyError(f"no contrast is labelled {label!r}: the labels are {list(self)}")
        return self._contrasts[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._contrasts)

    def __len__(self) -> int:
        return len(self._contrasts)

    @property
    def t(self) -> Floats:
        """The moderated t-statistics, of shape (row_count, contrast_count)."""
        return np.column_stack([contrast.t for contrast in self.values()])

    @cached_property
    def p(self) -> Floats:
        """The p-value of each row's F-test."""
        return special.fdtrc(self.numerator_df, self.df, self.f)

    def to_frame(self) -> Any:
        """Tabulate the rows, in their input order.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            The matrix's text columns, average, f and p, then the columns of each contrast's
            t-test, named as in ``LABEL:estimate``.

        Examples
        --------
        >>> import priorfit as pf
        >>> result = pf.fit_linear_models([[1, 2, 4, 6, 8, 9]], list("aabbcc"), ["b", "c"])
        >>> result.to_frame().columns[:5]
        ['average', 'f', 'p', 'b:estimate', 'b:se']
        """
        columns = {"f": self.f, "p": self.p}
        for label, contrast in self.items():
            columns |= {f"{label}:{n}": v for n, v in contrast.get_test_columns().items()}
        return self._build_frame(columns, next(iter(self.values())))

    def __str__(self) -> str:
        return format_summary(
            f"Moderated F-test of {len(self)} contrasts in {len(self.f):,} rows",
            {"contrasts": "; ".join(self), **self.describe_models()},
            [("row", "f", "df", "p"), *list_first_rows(self.f, self.df, self.p)],
        )
