"""Johnstone's asymptotic approximations for small eps, with theta >= 0 and standard error 1.

They are expansions of the minimax risk, and simple rules that approximate the Bayes rule of the
geometric prior. Numbers in parentheses refer to the paper's equations. Throughout, n is the lattice
spacing and a is the offset that solve (7) and (8).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit.errors import InputError
from priorfit.minimax.risk_curve import NOISE_RADIUS
from priorfit.numerics.arrays import Floats
from priorfit.numerics.special_functions import SQRT_TWO_PI
from priorfit.rules import RowRule
from priorfit.solvers.scalar import find_scalar_root
from priorfit.validation import validate_float_array, validate_range

#: Below this eps, the squared normal tails that make up a risk underflow.
MIN_EPS = 1e-100
#: The largest eps that the paper considers. Above it an expansion gives NaN.
MAX_EXPANSION_EPS = 0.2

# An interval that contains the offset a for every eps from `MIN_EPS` to 1.
_OFFSET_BRACKET = (-2, 3)
# The largest accepted spacing, and an upper bound on its offset.
_MAX_SPACING, _MAX_OFFSET = 1e100, 25


def validate_eps(eps: float) -> float:
    """Return `eps` as a float if it is in [`MIN_EPS`, 1]."""
    return validate_range("eps, the proportion of non-zero means,", eps, MIN_EPS, 1)


def _compute_normal_density(z: Floats | float) -> Floats:
    return np.exp(-z * z / 2) / SQRT_TWO_PI


def _compute_jump_location(a: float) -> float:
    """Compute n + a = 2 Phi(a) / phi(a), by (8)."""
    return float(SQRT_TWO_PI * special.erfcx(-a / np.sqrt(2)))


def solve_spacing_and_offset(eps: float) -> tuple[float, float]:
    """Solve (7) and (8) for n and a."""
    log_eps = np.log(validate_eps(eps))
    a = find_scalar_root(
        lambda a: _compute_jump_location(a) ** 2 - a * a + 2 * log_eps, *_OFFSET_BRACKET
    )
    return _compute_jump_location(a) - a, a


def spacing(eps: float) -> float:
    """Compute the lattice spacing n that solves Johnstone's (7) and (8).

    With the offset a, they are ``phi(n + a) = eps * phi(a)`` and ``(n + a) * phi(a) = 2 * Phi(a)``.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.

    Returns
    -------
    float
        The spacing, in standard errors.

    Examples
    --------
    >>> round(spacing(0.01), 4)
    2.813
    """
    return solve_spacing_and_offset(eps)[0]


def offset(spacing: float) -> float:
    """Compute the offset a of Johnstone's (8): the Bayes rule jumps to the atom k n at k n + a.

    Parameters
    ----------
    spacing : float
        The lattice spacing n. Equation (8) has no root for n below 2.2454, and two above.

    Returns
    -------
    float
        The larger root, which is the one that corresponds to every eps up to 0.31.

    Examples
    --------
    >>> round(offset(2.81301275), 4)
    0.2306
    """
    turning_point = find_scalar_root(lambda a: 1 + a * _compute_jump_location(a), -1, 0)
    min_spacing = _compute_jump_location(turning_point) - turning_point
    n = validate_range("spacing", spacing, min_spacing, _MAX_SPACING)
    return find_scalar_root(
        lambda a: np.log((_compute_jump_location(a) - a) / n), turning_point, _MAX_OFFSET
    )


def approximate_risk(eps: float, equation: int = 10) -> float:
    """Evaluate one of Johnstone's expansions of the one-sided minimax risk.

    With n and a from `spacing` and `offset`, n0**2 = 2 log(1 / eps), b**2 = 2 log(n0 / sqrt(8 pi)):

    - 10: ``eps * (n**2 Phi(a) - pi**2 a phi(a) / 6)``, of third order
    - 12: ``eps * (n**2 Phi(a) - pi**2 a / (3 n))``, of third order
    - 13: ``eps * (n0**2 Phi(b) - 2 n0 b)``, for eps below exp(-4 pi) = 3.5e-6
    - 14: ``eps * (n0**2 - 2 n0 b - n0 / b)``, where it is also positive: below 2.1e-6
    - 15: ``eps * n0**2``, of first order

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.
    equation : {10, 12, 13, 14, 15}, default 10
        The number of the equation in the paper.

    Returns
    -------
    float
        The approximate risk, or NaN if `eps` is above 0.2 or outside the equation's domain.

    Examples
    --------
    >>> round(approximate_risk(0.01), 4), approximate_risk(0.01, 13)
    (0.0453, nan)
    """
    (n, a), n0 = solve_spacing_and_offset(eps), np.sqrt(-2 * np.log(eps))
    b = np.sqrt(2 * np.log(n0 / 2 / SQRT_TWO_PI)) if n0 > 2 * SQRT_TWO_PI else np.nan
    factors = {
        10: n * n * special.ndtr(a) - np.pi**2 / 6 * a * _compute_normal_density(a),
        12: n * n * special.ndtr(a) - np.pi**2 / 3 * a / n,
        13: n0 * (n0 * special.ndtr(b) - 2 * b),
        14: n0 * (n0 - 2 * b - 1 / b),
        15: n0**2,
    }
    if equation not in list(factors):
        raise InputError(f"equation must be 10, 12, 13, 14 or 15, but it is {equation!r}")
    is_in_domain = eps <= MAX_EXPANSION_EPS and factors[equation] > 0
    return float(eps * factors[equation]) if is_in_domain else np.nan


def approximate_soft_threshold(eps: float) -> tuple[float, float]:
    """Evaluate Johnstone's Theorem 2: the asymptotically optimal soft threshold and its risk.

    Let n0**2 = 2 log(1 / eps) and s = n0**2 - 6 log(n0) - log(2 pi).

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.

    Returns
    -------
    threshold : float
        Equation (16), sqrt(s). It is NaN above eps = 0.0172, and inaccurate near that limit.
    risk : float
        Equation (17), ``eps * (s + 3 + 18 log(n0) / n0**2)``. It is NaN above eps = 0.2.

    Examples
    --------
    >>> [round(value, 4) for value in approximate_soft_threshold(1e-4)]
    [2.8004, 0.0012]
    """
    if validate_eps(eps) > MAX_EXPANSION_EPS:
        return np.nan, np.nan
    n0 = np.sqrt(-2 * np.log(eps))
    squared_threshold = n0**2 - 6 * np.log(n0) - np.log(2 * np.pi)
    risk = eps * (squared_threshold + 3 + 18 * np.log(n0) / n0**2)
    return float(np.sqrt(squared_threshold)) if squared_threshold > 0 else np.nan, float(risk)


@dataclass(frozen=True)
class _ApproximateBayesRule(RowRule):
    eps: float
    sides = 2

    def __post_init__(self) -> None:
        validate_eps(self.eps)

    @cached_property
    def _spacing_and_offset(self) -> tuple[float, float]:
        return solve_spacing_and_offset(self.eps)

    def knots(self) -> tuple[float, ...]:
        return (abs(self._spacing_and_offset[1]),)

    def far_risk(self) -> float | None:
        return np.inf


class step_rule(_ApproximateBayesRule):
    """Johnstone's (26): -n for z below the offset a, and 0 otherwise.

    It describes one step of the lattice, with z and theta measured from the upper atom.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.

    Examples
    --------
    >>> import priorfit as pf
    >>> step_rule(0.01)(pf.Normal([0.0, 1.0], se=1)).round(3)
    array([-2.813,  0.   ])
    """

    def standard(self, z: Floats) -> Floats:
        n, a = self._spacing_and_offset
        return np.where(z < a, -n, 0.0)

    def risk(self, theta: ArrayLike) -> Floats:
        """Compute the exact risk (27), ``(n**2 + 2 n theta) Phi(a - theta) + theta**2``.

        Parameters
        ----------
        theta : float or array_like
            True values, measured from the upper atom.

        Returns
        -------
        float or ndarray
            The values, in the shape of `theta`.

        Examples
        --------
        >>> float(step_rule(0.01).risk(0).round(4))
        4.6781
        """
        (n, a), t = self._spacing_and_offset, validate_float_array("theta", theta)
        return n * (n + 2 * t) * special.ndtr(a - t) + t * t

    def risk_slope(self, theta: ArrayLike) -> Floats:
        """Compute the derivative (28) of `risk` with respect to theta.

        Parameters
        ----------
        theta : float or array_like
            True values, measured from the upper atom.

        Returns
        -------
        float or ndarray
            The values, in the shape of `theta`.

        Examples
        --------
        >>> float(step_rule(0.01).risk_slope(0).round(2))
        0.25
        """
        (n, a), t = self._spacing_and_offset, validate_float_array("theta", theta)
        density = _compute_normal_density(a - t)
        return 2 * n * special.ndtr(a - t) - n * (n + 2 * t) * density + 2 * t


class logistic_rule(_ApproximateBayesRule):
    """Johnstone's (21): ``-n / (1 + exp(n (z - a)))``.

    It is the Bayes rule for atoms at -n and 0 with masses in the ratio 1 : eps, which form one step
    of the lattice. The methods give the paper's expansions for large n, and `pf.minimax.risk` the
    exact risk.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.

    Examples
    --------
    >>> import priorfit as pf
    >>> logistic_rule(0.01)(pf.Normal([-3.0, 0.0], se=1)).round(2)
    array([-2.81, -1.85])
    """

    def standard(self, z: Floats) -> Floats:
        n, a = self._spacing_and_offset
        return -n * special.expit(n * (a - z))

    def approximate_risk(self, theta: ArrayLike) -> Floats:
        """Compute (29): the step rule's risk minus phi(u) (n + pi**2 u / 6), for u = a - theta.

        Parameters
        ----------
        theta : float or array_like
            True values, measured from the upper atom.

        Returns
        -------
        float or ndarray
            The values, in the shape of `theta`.

        Examples
        --------
        >>> float(logistic_rule(0.01).approximate_risk(0).round(4))
        3.4379
        """
        n, a = self._spacing_and_offset
        u = a - validate_float_array("theta", theta)
        return step_rule(self.eps).risk(theta) - _compute_normal_density(u) * (n + np.pi**2 / 6 * u)

    def approximate_risk_slope(self, theta: ArrayLike) -> Floats:
        """Compute (30): the step rule's risk derivative minus n u phi(u), for u = a - theta.

        Parameters
        ----------
        theta : float or array_like
            True values, measured from the upper atom.

        Returns
        -------
        float or ndarray
            The values, in the shape of `theta`.

        Examples
        --------
        >>> float(logistic_rule(0.01).approximate_risk_slope(1).round(2))
        -0.13
        """
        n, a = self._spacing_and_offset
        u = a - validate_float_array("theta", theta)
        return step_rule(self.eps).risk_slope(theta) - n * u * _compute_normal_density(u)


class staircase_rule(_ApproximateBayesRule):
    """Johnstone's (22): k n plus `logistic_rule` at z - k n, for the k >= 1 with k n + a nearest z.

    It is within about ``n exp(-n**2 / 2)`` of the geometric prior's Bayes rule.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.

    Examples
    --------
    >>> import priorfit as pf
    >>> staircase_rule(1e-6)(pf.Normal([2.0, 7.5, 12.0], se=1)).round(2)
    array([0.  , 4.53, 9.07])
    """

    sides = 1

    def standard(self, z: Floats) -> Floats:
        n, a = self._spacing_and_offset
        lower_atom = n * np.maximum(np.rint((z - a) / n) - 1, 0)
        # Adding to the lower atom avoids cancellation in the small estimates near 0.
        return lower_atom + n * special.expit(n * (z - lower_atom - n - a))

    def knots(self) -> tuple[float, ...]:
        n, a = self._spacing_and_offset
        return tuple((a + n * np.arange(0.5, 3 + 2 * NOISE_RADIUS / n, 0.5)).tolist())

    def far_risk(self) -> None:
        return None

    def approximate_risk_at_zero(self) -> float:
        """Compute (33), ``eps n phi(a)``.

        Returns
        -------
        float
            The leading term of the risk at theta = 0.

        Examples
        --------
        >>> round(staircase_rule(0.01).approximate_risk_at_zero(), 4)
        0.0109
        """
        n, a = self._spacing_and_offset
        return float(self.eps * n * _compute_normal_density(a))
