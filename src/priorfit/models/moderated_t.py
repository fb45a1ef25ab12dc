"""Moderated t-tests, whose standard errors use a prior fitted to the variances of all rows."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data import Data, Variance
from priorfit.data.base import Kind
from priorfit.data.columns import convert_columns, reject_rows, to_float64, validate_finite
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.numerics.quadrature import compute_legendre_rule
from priorfit.posteriors import marginal
from priorfit.posteriors.bayes_rule import apply_conjugate_update
from priorfit.posteriors.conjugate.base import CLOSED_FORMS
from priorfit.priors import Prior
from priorfit.priors.components import InverseGammas, PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

# Replaces 0 degrees of freedom. It is small enough to leave the posterior equal to the prior.
_MIN_DF = 2e-12
# Gauss-Legendre nodes for the integral over the angle in Craig's formula.
_ANGLE_NODE_COUNT = 32
# Limits on an atom of the variance and on z / sin(angle), which keep their squares finite.
_MIN_VARIANCE, _MAX_STATISTIC = 1e-150, 1e75
# Replaces infinite prior degrees of freedom. The data then have a negligible weight.
_MAX_PRIOR_DF = 1e15
# Enough rows to show what the columns hold.
_PRINTED_ROW_COUNT = 5


@add_summary_display
class ModeratedT(NamedTuple):
    """Result of `moderated_t`.

    Attributes
    ----------
    se : ndarray of shape (row_count,)
        Moderated standard errors.
    t : ndarray of shape (row_count,)
        Moderated t-statistics.
    df : ndarray of shape (row_count,)
        Their degrees of freedom.
    p : ndarray of shape (row_count,)
        Two-sided p-values.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Variance([0.9, 1.0, 1.1], df=4), "inverse_gamma")
    >>> se, t, df, p = moderated_t([0.0, 1.96, -3.0], fit)
    >>> t.round(2)
    array([ 0.  ,  1.96, -3.  ])
    """

    se: Floats
    t: Floats
    df: Floats
    p: Floats

    def __str__(self) -> str:
        title = f"Moderated t-tests of {len(self.t):,} rows"
        return format_summary(title, table=[("row", *self._fields), *list_first_rows(*self)])


def list_first_rows(*columns: Floats) -> list[tuple[float, ...]]:
    """Return the index and the values of the rows that a printed summary shows."""
    values = (column[:_PRINTED_ROW_COUNT].tolist() for column in columns)
    return [(index, *row) for index, row in enumerate(zip(*values, strict=True))]


def moderated_t(
    estimates: ArrayLike, fit: Fit, scale: ArrayLike = 1.0, data: Data | None = None
) -> ModeratedT:
    """Test each row for a zero effect, given `estimates` ~ N(effect, scale**2 * theta).

    Under a row's posterior for the precision 1 / theta, se is ``scale / sqrt(mean)``, df is
    ``2 * mean**2 / variance``, and p is the expected two-sided normal p-value. With an inverse
    gamma prior this is Smyth's moderated t-test, and p follows from t and df.

    Parameters
    ----------
    estimates : array_like of shape (row_count,)
        Estimated effects.
    fit : Fit
        A fit to the rows' sample variances, as `pf.Variance` data.
    scale : float or array_like of shape (row_count,), default 1.0
        Positive unscaled standard error, such as sqrt(1/n1 + 1/n2) for a difference of two means.
    data : Variance, optional
        The sample variances. The default is the fitted data, which a loaded fit does not hold.

    Returns
    -------
    ModeratedT
        The arrays `se`, `t`, `df` and `p`.

    Raises
    ------
    InputError
        If `fit` has another likelihood, or the row counts differ.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Variance([0.9, 1.0, 1.1], df=4), "inverse_gamma")
    >>> moderated_t([0.0, 1.96, -3.0], fit).p.round(3)
    array([1.   , 0.05 , 0.003])
    """
    if not isinstance(fit, Fit) or fit.likelihood != Variance.name:
        raise InputError(f"fit must be a fit to pf.Variance data, but it is {fit!r}")
    variances = fit.posterior(data).data
    assert isinstance(variances, Variance)
    columns, _ = convert_columns(variances=variances.s2, estimates=estimates, scale=scale)
    validate_finite("estimates", columns["estimates"], allow_negative=True)
    validate_finite("scale", columns["scale"])
    reject_rows("scale", "must be positive", lambda values: values == 0, columns["scale"])
    scales = to_float64(columns["scale"])
    z = np.broadcast_to(to_float64(columns["estimates"]) / scales, len(variances))

    precision, df, p = np.full((3, len(variances)), np.nan)
    kinds, prior = variances.row_kinds(), fit.prior
    s2 = np.where(variances.df > 0, variances.s2, prior.median())
    inexact_rows = np.flatnonzero((kinds == Kind.INFORMATIVE) | (kinds == Kind.UNINFORMATIVE))
    for block in iterate_blocks(len(inexact_rows), BLOCK_ENTRY_COUNT // prior.batch.member_count):
        rows = inexact_rows[block]
        subset = Variance.from_validated_columns(
            None, s2=s2[rows], df=np.maximum(variances.df[rows], _MIN_DF)
        )
        abs_z = np.nan_to_num(np.abs(z[rows]))
        if posterior := apply_conjugate_update(subset, prior.batch.parts):
            precision[rows], df[rows], p[rows] = _summarise_conjugate_posterior(posterior, abs_z)
        else:
            precision[rows], df[rows], p[rows] = _summarise_from_marginals(subset, prior, abs_z)
    is_exact = kinds == Kind.EXACT
    with np.errstate(divide="ignore", invalid="ignore"):
        precision[is_exact], df[is_exact] = 1 / variances.s2[is_exact], np.inf
        t = z * np.sqrt(precision)
    p[is_exact] = 2 * special.ndtr(-np.abs(t[is_exact]))
    p[np.isnan(t)] = np.nan
    return ModeratedT(scales / np.sqrt(precision), t, df, np.minimum(p, 1))


def moderate_variances(
    variances: Floats, df: Floats, prior_variances: Floats, prior_df: Floats
) -> Floats:
    """Return 1 / E(1 / theta) for each row, under an inverse gamma prior of its own.

    A row with `df` of 0 gets its prior variance.
    """
    # Dividing by the prior variance keeps the product with the prior's shape in range.
    ratios = np.where(df > 0, variances / prior_variances, 1)
    rows = Variance.from_validated_columns(None, s2=ratios, df=np.maximum(df, _MIN_DF))
    prior_shape = np.minimum(prior_df, _MAX_PRIOR_DF) / 2
    # The marginal density, which is not used, is undefined for a sample variance of 0.
    with np.errstate(divide="ignore", invalid="ignore"):
        posterior, _ = CLOSED_FORMS[Variance, InverseGammas](
            rows, InverseGammas(prior_shape, prior_shape)
        )
    assert isinstance(posterior, InverseGammas)
    return prior_variances * posterior.scale / posterior.shape


def _summarise_conjugate_posterior(
    posterior: MixtureBatch, z: Floats
) -> tuple[Floats, Floats, Floats]:
    """Compute the mean precision, degrees of freedom and p-value of each row in closed form."""
    parts = [_summarise_components(part, z) for part in posterior.parts]
    precision = sum((weights * mean).sum(axis=0) for weights, mean, _, _ in parts)
    precision_variance = sum(
        (weights * (mean**2 / shape + (mean - precision) ** 2)).sum(axis=0)
        for weights, mean, shape, _ in parts
    )
    p = sum((weights * p_values).sum(axis=0) for weights, _, _, p_values in parts)
    with np.errstate(divide="ignore", over="ignore"):
        return np.asarray(precision), 2 * np.square(precision) / precision_variance, np.asarray(p)


def _summarise_components(
    part: WeightedComponent, z: Floats
) -> tuple[Floats, Floats, Floats, Floats]:
    """Compute each mixture component's weight, mean precision, gamma shape and p-value."""
    weights, component = part
    if isinstance(component, InverseGammas):
        mean = component.shape / component.scale
        tail = special.stdtr(2 * component.shape, -z * np.sqrt(mean))
        return weights, mean, component.shape, 2 * tail
    assert isinstance(component, PointMasses)
    mean = 1 / np.maximum(component.location, _MIN_VARIANCE)
    return weights, mean, np.array(np.inf), 2 * special.ndtr(-z * np.sqrt(mean))


def _summarise_from_marginals(
    rows: Variance, prior: Prior, z: Floats
) -> tuple[Floats, Floats, Floats]:
    """Compute the mean precision, degrees of freedom and p-value of each row for any prior.

    The posterior mean of precision**k * exp(-c * precision) is a ratio of marginal densities.
    """

    def compute_log_integral(extra_df: float, extra_squares: Floats | float) -> Floats:
        df = rows.df + extra_df
        augmented = Variance.from_validated_columns(
            None, s2=(rows.df * rows.s2 + extra_squares) / df, df=df
        )
        log_kernel_peak = -df / 2 * (np.log(augmented.estimate()) + 1)
        return marginal(augmented, prior, log=True) - augmented.log_peak() + log_kernel_peak

    log_norm, log_first, log_second = (compute_log_integral(df, 0.0) for df in (0, 2, 4))
    # Craig's formula: the p-value is the mean of exp(-z**2 / (2 * sin(angle)**2)) for angles in
    # (0, pi / 2). Squaring the nodes concentrates them near 0, where a small z makes it vary.
    p = np.zeros(len(rows))
    for node, weight in zip(*compute_legendre_rule(_ANGLE_NODE_COUNT), strict=True):
        squares = np.minimum(z / np.sin(np.pi / 2 * node**2), _MAX_STATISTIC) ** 2
        p += 2 * node * weight * np.exp(compute_log_integral(0, squares) - log_norm)
    with np.errstate(divide="ignore"):
        squared_cv = np.maximum(np.expm1(log_second + log_norm - 2 * log_first), 0)
        return np.exp(log_first - log_norm), 2 / squared_cv, p
