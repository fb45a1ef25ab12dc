"""Weighted quantiles and standard deviations, and the moments of a transformed normal variable."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import ArrayLike

from priorfit.numerics.arrays import Floats


def compute_weighted_quantiles(
    values: Floats, weights: Floats, levels: ArrayLike, *, interpolate: bool = False
) -> Floats:
    """Compute quantiles of weighted values.

    Parameters
    ----------
    values, weights : ndarray of shape (value_count,)
        The values, in any order, and their non-negative weights.
    levels : array_like
        Probabilities in [0, 1].
    interpolate : bool, default False
        If False, invert the empirical distribution function, so each quantile is one of `values`.
        If True, interpolate linearly between mid-ranks, which is continuous in `weights`.

    Returns
    -------
    ndarray
        The quantiles, with the shape of `levels`.

    Examples
    --------
    >>> values, weights = np.array([4.0, 0.0]), np.array([1.0, 3.0])
    >>> compute_weighted_quantiles(values, weights, [0.5])
    array([0.])
    >>> compute_weighted_quantiles(values, weights, [0.5], interpolate=True)
    array([1.])
    """
    order = np.argsort(values)
    cumulative = np.cumsum(weights[order])
    ranks = np.asarray(levels) * cumulative[-1]
    if interpolate:
        return np.interp(ranks, cumulative - weights[order] / 2, values[order])
    return values[order[np.searchsorted(cumulative, ranks)]]


def compute_weighted_sd(values: Floats, weights: Floats) -> float:
    """Return the weighted standard deviation."""
    deviations = values - weights @ values / weights.sum()
    return float(np.sqrt(weights @ deviations**2 / weights.sum()))


def compute_transformed_moments(
    transform: Callable[[Floats], Floats], means: Floats, sds: Floats | float, node_count: int
) -> tuple[Floats, Floats]:
    """Compute the mean and variance of a function of normal variables, by Gauss-Hermite quadrature.

    Parameters
    ----------
    transform : callable
        An elementwise function.
    means : ndarray of shape (variable_count,)
        The means of the normal variables.
    sds : float or ndarray of shape (variable_count,)
        Their standard deviations.
    node_count : int
        The number of quadrature nodes.

    Returns
    -------
    mean, variance : ndarray of shape (variable_count,)
        The moments of the transformed variables.

    Examples
    --------
    >>> np.round(compute_transformed_moments(np.square, np.zeros(1), 1.0, 3), 6)
    array([[1.],
           [2.]])
    """
    nodes, weights = compute_hermite_rule(node_count)
    values = transform(means + nodes[:, None] * sds)
    # Deviations from a central node keep their digits where the mean is large.
    centre = values[node_count // 2]
    deviations = values - centre
    shift = weights @ deviations
    return centre + shift, weights @ (deviations - shift) ** 2


@cache
def compute_hermite_rule(node_count: int) -> tuple[Floats, Floats]:
    """Return the nodes and weights of Gauss-Hermite quadrature for the standard normal."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(node_count)
    return nodes, weights / weights.sum()


class RunningMoments:
    """The mean, standard deviation and skewness of values that arrive in batches."""

    def __init__(self) -> None:
        self.count = 0
        self._origin, self._power_sums = 0.0, np.zeros(3)

    def add_values(self, values: Floats) -> None:
        """Include `values`, of which there is at least one."""
        if not self.count:
            # Powers about an observed value keep their digits, and are 0 for a constant.
            self._origin = float(values[0])
        deviations = values - self._origin
        squares = deviations * deviations
        self._power_sums += deviations.sum(), squares.sum(), squares @ deviations
        self.count += len(values)

    @property
    def mean(self) -> float:
        """The mean."""
        return self._origin + float(self._power_sums[0]) / self.count

    @property
    def sd(self) -> float:
        """The standard deviation, with `count` as the divisor."""
        first, second, _ = self._power_sums / self.count
        return float(np.sqrt(max(second - first**2, 0)))

    @property
    def skewness(self) -> float:
        """The standardised third central moment, or 0 for constant values."""
        first, second, third = self._power_sums / self.count
        return float(third - 3 * first * second + 2 * first**3) / (self.sd**3 or np.inf)
