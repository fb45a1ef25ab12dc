"""Mallows' problem: the contaminated normal with minimum Fisher information for location."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.data.columns import convert_columns, to_float64, validate_finite
from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.minimax.exact import MAX_LATTICE_EPS, GeometricResult, Minimax, geometric, sparse
from priorfit.minimax.expansions import MIN_EPS
from priorfit.numerics.arrays import Floats
from priorfit.priors import Members
from priorfit.solvers.scalar import find_scalar_root
from priorfit.validation import validate_float_array, validate_noise_sd, validate_range

# Step of the search for a sign change of the mean score, in standard deviations. The score changes
# little over this distance, so no root is skipped.
_BRACKETING_STEP = 0.125
# A mean score within this distance of 0 counts as a root.
_SCORE_TOLERANCE = 1e-12
# Standardised values are clipped here. Further out, floats cannot resolve the score's oscillation.
_MAX_Z = 1e9


@add_summary_display
@dataclass(frozen=True)
class MallowsResult:
    """Result of `mallows`.

    Attributes
    ----------
    eps : float
        The proportion of contamination.
    lower, upper : float
        Bounds on the minimum Fisher information of Z + theta, where P(theta = 0) = 1 - eps.
    minimax : Minimax
        The equivalent estimation problem. Its prior is the least favourable contamination.
    """

    eps: float
    lower: float
    upper: float
    minimax: Minimax = field(repr=False)

    @property
    def information(self) -> float:
        """The midpoint of the bounds. `locate` has asymptotic variance 1 / (n * information)."""
        return (self.lower + self.upper) / 2

    @cached_property
    def distribution(self) -> Members:
        """The normal mixture that attains the minimum information."""
        prior = self.minimax.prior
        return Members("normals", [prior.atoms, np.ones(len(prior.atoms))], prior.weights)

    @cached_property
    def guess(self) -> GeometricResult:
        """Mallows' conjectured solution: geometric contamination with optimal spacing and ratio."""
        return geometric(self.eps, 2, ratio="best")

    @property
    def shortfall(self) -> float:
        """The excess information of `guess`. It is below rounding error for eps under 1e-5."""
        return max(self.minimax.lower - self.guess.lower, 0.0)

    def score(self, z: ArrayLike) -> Floats:
        """Evaluate the score function -f'(z) / f(z), where f is the density of `distribution`.

        It is close to z near 0, and bounded and oscillating in the tails.

        Parameters
        ----------
        z : float or array_like
            Finite standardised values, or NaN.

        Returns
        -------
        float or ndarray
            The scores, in the shape of `z`.

        Examples
        --------
        >>> float(mallows(0.1).score(0.0))
        0.0
        """
        values = validate_float_array("z", z)
        validate_finite("z", values.ravel(), allow_negative=True)
        posterior_means = self.minimax.rule.standard(np.nan_to_num(values).ravel())
        return (values - posterior_means.reshape(values.shape))[()]

    def locate(self, sample: ArrayLike, sigma: float | None = None) -> float:
        """Compute the M-estimate of location: the t at which score((sample - t) / sigma) sums to 0.

        Parameters
        ----------
        sample : array_like of shape (value_count,)
            The observations. NaN is ignored.
        sigma : float, optional
            Standard deviation of the uncontaminated observations. The default is the normalised
            median absolute deviation.

        Returns
        -------
        float
            The first local maximum of the likelihood in the direction of ascent from the median.

        Examples
        --------
        >>> round(mallows(0.1).locate([9.1, 10.4, 9.8, 10.6, 10.1, 250.0], sigma=0.5), 1)
        10.2
        """
        column = convert_columns(sample=sample)[0]["sample"]
        validate_finite("sample", column, allow_negative=True)
        values = to_float64(column)[~np.isnan(column)]
        if not len(values):
            raise InputError("sample has no value other than NaN")
        median = float(np.median(values))
        if sigma is not None:
            scale = validate_noise_sd(sigma)
        elif not (scale := float(np.median(np.abs(values - median)) / special.ndtri(0.75))):
            return median
        z = np.clip((values - median) / scale, -_MAX_Z, _MAX_Z)

        def compute_mean_score(shift: float) -> float:
            return float(self.score(z - shift).mean())

        if abs(initial_score := compute_mean_score(0.0)) <= _SCORE_TOLERANCE:
            return median
        step, shift = float(np.copysign(_BRACKETING_STEP, initial_score)), 0.0
        while compute_mean_score(shift + step) * step > 0:
            shift += step
        low, high = sorted([shift, shift + step])
        root = find_scalar_root(lambda t: -compute_mean_score(t), low, high, _SCORE_TOLERANCE)
        return median + scale * root

    def __str__(self) -> str:
        entries = {"eps": self.eps, "Fisher information": f"{self.lower:.12g} to {self.upper:.12g}"}
        return format_summary("Least informative contamination", entries)


def mallows(eps: float) -> MallowsResult:
    """Minimise the Fisher information over normals of which a proportion `eps` is shifted.

    By Brown's identity, the minimum is 1 minus the two-sided minimax risk.

    Parameters
    ----------
    eps : float
        Proportion of contamination, from 1e-100 to 0.999.

    Returns
    -------
    MallowsResult
        The `information` with its bounds, the minimising `distribution`, its `score` function,
        and the robust estimator `locate`.

    Examples
    --------
    >>> result = mallows(0.1)
    >>> round(result.information, 8), round(result.shortfall, 6)
    (0.69748065, 0.000204)
    """
    minimax = sparse(validate_range("eps", eps, MIN_EPS, MAX_LATTICE_EPS), 2)
    return MallowsResult(minimax.eps, 1 - minimax.upper, 1 - minimax.lower, minimax)
