"""Gamma and inverse gamma priors: the negative binomial and moderated t models."""

from dataclasses import dataclass

import numpy as np

from priorfit import priors
from priorfit.data import Data, Poisson
from priorfit.data.gamma import ScaledGammaData
from priorfit.families.base import Optimum, WarmStartFamily
from priorfit.families.normal import Normal
from priorfit.families.shared import row_statistics
from priorfit.families.shared.conjugate import fit_gamma_prior
from priorfit.families.shared.parametric import GammaParameterisation, fit_parametric_prior

# A gamma whose mean is this many sds from 0 is replaced by its normal limit: its skewness is
# negligible, and quadrature on the log scale begins to lose precision.
_NORMAL_LIMIT_SDS = 1e6


@dataclass(frozen=True)
class Gamma(WarmStartFamily):
    """Gamma priors for a rate, a variance or a positive effect.

    Poisson counts are then negative binomial. For truncated counts the prior is that of the
    observed units. If the rows are not overdispersed, the maximum is on the boundary of the family,
    and the fitted prior is `Discrete` with one atom.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(pf.fit(pf.Poisson([0, 0, 1, 2, 12]), "gamma").prior.mean(), 6)
    3.0
    """

    name = "gamma"
    likelihoods = (
        "poisson",
        "truncated_poisson",
        "variance",
        "normal",
        "student_t",
        "gamma",
        "negative_binomial",
    )

    def bounds(self, data: Data) -> tuple[float, float]:
        return 0.0, np.inf

    def fit_prior(self, rows: Data, initial_prior: priors.Prior | None) -> Optimum:
        if not isinstance(rows, Poisson):
            return _fit_normal_limit(rows) or fit_parametric_prior(
                rows, GammaParameterisation(1), initial_prior
            )
        initial_shape = initial_prior.shape if isinstance(initial_prior, priors.Gamma) else None
        shape, mean, result = fit_gamma_prior(
            rows.counts, rows.exposure, rows.weights, initial_shape
        )
        prior = priors.Discrete([mean]) if shape == np.inf else priors.Gamma(shape, shape / mean)
        return Optimum.from_solver_result(prior, result)


@dataclass(frozen=True)
class InverseGamma(WarmStartFamily):
    """Inverse gamma priors for a variance, or for a rate with a heavy tail.

    Sample variances then have a scaled F distribution. If the rows are not overdispersed, the
    maximum is on the boundary of the family, and the fitted prior is `Discrete` with one atom.

    Examples
    --------
    >>> import priorfit as pf
    >>> print(pf.fit(pf.Variance([0.9, 1.0, 1.1], df=4), "inverse_gamma").prior)
    all mass at 1
    """

    name = "inverse_gamma"
    likelihoods = ("variance", "poisson", "truncated_poisson", "gamma", "negative_binomial")

    def fit_prior(self, rows: Data, initial_prior: priors.Prior | None) -> Optimum:
        if not isinstance(rows, ScaledGammaData):
            return fit_parametric_prior(rows, GammaParameterisation(-1), initial_prior)
        # In the precision 1 / theta, the likelihood is that of a count of df / 2.
        shapes = np.broadcast_to(rows.gamma_shape, len(rows))
        initial_shape = (
            initial_prior.shape if isinstance(initial_prior, priors.InverseGamma) else None
        )
        shape, precision, result = fit_gamma_prior(
            shapes, shapes * rows.get_observations(), rows.weights, initial_shape
        )
        if shape == np.inf:
            return Optimum.from_solver_result(priors.Discrete([1 / precision]), result)
        return Optimum.from_solver_result(priors.InverseGamma(shape, shape / precision), result)


def _fit_normal_limit(rows: Data) -> Optimum | None:
    """Return the normal optimum if it is so far from 0 that it equals the gamma one, else None."""
    se = row_statistics.compute_precise_row_width(rows)
    if (
        not Normal.suits(rows)
        or row_statistics.compute_pooled_estimate(rows) < _NORMAL_LIMIT_SDS * se
    ):
        return None
    optimum = Normal().maximise(rows)
    return optimum if optimum.prior.mean() > _NORMAL_LIMIT_SDS * optimum.prior.sd() > 0 else None
