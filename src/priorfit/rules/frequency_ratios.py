"""Robbins' rule and its variants: Poisson rates from the frequency of each count."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from priorfit.data import Data, Poisson
from priorfit.data.base import Kind
from priorfit.data.columns import to_float64
from priorfit.data.compression import build_frequency_table
from priorfit.numerics.arrays import Floats
from priorfit.rules.base import (
    counts_only,
    get_constant_value,
    select_fitted_rows,
    validate_likelihood,
)
from priorfit.rules.kernel_density import find_unique_integers


class _FrequencyTable(NamedTuple):
    """The observed counts in ascending order, and the total weight of each."""

    counts: Floats
    frequencies: Floats

    def get_frequencies(self, counts: Floats) -> Floats:
        indices = np.minimum(np.searchsorted(self.counts, counts), len(self.counts) - 1)
        return np.where(self.counts[indices] == counts, self.frequencies[indices], 0)

    def compute_ratios(self, counts: Floats, pseudocount: float = 0.0) -> Floats:
        numerator = (counts + 1) * self.get_frequencies(counts + 1)
        denominator = self.get_frequencies(counts) + pseudocount
        return numerator / np.where(denominator > 0, denominator, np.nan)

    def compute_isotonic_ratios(self, counts: Floats) -> Floats:
        from scipy.optimize import isotonic_regression

        observed, frequencies = self
        # If y is observed and y - 1 is not, the empirical risk decreases in f(y - 1). The
        # constraint then gives f(y - 1) = f(y), so the term for y - 1 is added to that for y.
        pooled_terms = observed * frequencies * (self.get_frequencies(observed - 1) == 0)
        ratios = self.compute_ratios(observed) + pooled_terms / frequencies
        isotonic_ratios = isotonic_regression(ratios, weights=frequencies).x
        is_unobserved = self.get_frequencies(counts) == 0
        indices = np.searchsorted(observed, counts + is_unobserved, side="right") - 1
        return isotonic_ratios[np.maximum(indices, 0)]


@counts_only
def robbins(data: Poisson) -> Floats:
    """Estimate each rate by Robbins' formula, ``(y + 1) * N(y + 1) / N(y) / exposure``.

    N(y) is the total weight of the rows with count y. This is equation (5) of Polyanskiy and Wu.

    Parameters
    ----------
    data : Poisson
        Counts with a common exposure.

    Returns
    -------
    ndarray of shape (row_count,)
        The estimated rates. The largest count gets 0, and a row with exposure 0 the mean rate.
        A missing row gives NaN, as does a row of weight 0 whose count was not observed.

    Examples
    --------
    >>> import priorfit as pf
    >>> robbins(pf.Poisson([0, 1, 2], weights=[8, 4, 1]))
    array([0.5, 0.5, 0. ])
    """
    return _estimate_rates(data, _FrequencyTable.compute_ratios)


@counts_only
def robbins_add_one(data: Poisson) -> Floats:
    """Estimate rates, with ``(y + 1) * N(y + 1) / (N(y) + 1) / exposure`` for new rows.

    A new row has weight 0, and gets the estimate of `robbins` as if it alone were added to the
    data. A fitted row is already counted in N(y), and gets the estimate of `robbins`.

    Parameters
    ----------
    data : Poisson
        Counts with a common exposure.

    Returns
    -------
    ndarray of shape (row_count,)
        The estimated rates.

    Examples
    --------
    >>> import priorfit as pf
    >>> robbins_add_one(pf.Poisson([0, 1, 0, 7], weights=[3, 2, 0, 0])).round(2)
    array([0.67, 0.  , 0.5 , 0.  ])
    """
    estimates = robbins(data)
    if (is_new := data.weights == 0).any():
        rates = _estimate_rates(data, lambda table, counts: table.compute_ratios(counts, 1.0))
        estimates[is_new] = rates[is_new]
    return estimates


@counts_only
def robbins_monotone(data: Poisson) -> Floats:
    """Estimate rates by the non-decreasing f that minimises ``sum(f(y)**2 - 2 * y * f(y - 1))``.

    Up to a constant, the sum is an unbiased estimate of a fixed rule's squared error, and Robbins'
    rule is its unconstrained minimiser. Every Bayes rule is non-decreasing, so the constraint
    removes only noise.

    Parameters
    ----------
    data : Poisson
        Counts with a common exposure.

    Returns
    -------
    ndarray of shape (row_count,)
        f(y) / exposure. An unobserved y takes the value at the largest observed count up to
        y + 1, or else at the smallest observed count.

    Examples
    --------
    >>> import priorfit as pf
    >>> robbins_monotone(pf.Poisson([0, 1, 2], weights=[8, 2, 2]))
    array([0.25, 1.  , 1.  ])
    """
    return _estimate_rates(data, _FrequencyTable.compute_isotonic_ratios)


def _estimate_rates(
    data: Data, estimate_means: Callable[[_FrequencyTable, Floats], Floats]
) -> Floats:
    """Estimate each row's rate, calling `estimate_means` once on the distinct counts."""
    data = validate_likelihood(data, Poisson, "Robbins' rule")
    kinds = data.row_kinds()
    informative_rows = slice(None) if data.is_all_informative else kinds == Kind.INFORMATIVE
    rows = data.take_informative(informative_rows)
    fitted_rows = select_fitted_rows(build_frequency_table(rows))
    exposure = get_constant_value(rows, "exposure", "Robbins' rule")
    observed, inverse = find_unique_integers(fitted_rows.counts)
    table = _FrequencyTable(observed, to_float64(np.bincount(inverse, fitted_rows.weights)))
    if (support := rows.possible_rows()) is None:
        counts, inverse = find_unique_integers(rows.counts)
    else:
        counts, inverse = support.counts, rows.positions()
    rates = (estimate_means(table, counts) / exposure).take(inverse)
    if data.is_all_informative:
        return rates
    estimates = np.full(len(data), np.nan)
    estimates[informative_rows] = rates
    mean_count = np.average(observed, weights=table.frequencies)
    estimates[kinds == Kind.UNINFORMATIVE] = mean_count / exposure
    return estimates
