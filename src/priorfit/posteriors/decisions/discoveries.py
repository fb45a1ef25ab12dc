"""S-values, q-values, and discoveries: the largest set of rows with those within a limit.

`RateHistogram` serves rows that are never all in memory at once. An s-value or q-value is
S(r) / W(r), where W is the weight of the rows whose rate is at most r, and S is the weighted sum
of those rates. A histogram with fixed bins cannot bound their error: among the smallest rates, one
more row moves the mean by far more than 0.1%. So here a bin ends wherever S or W has grown by a
small factor. Each is then known to that factor at every r, and so are its sums over partitions.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.errors import InputError
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    Mask,
    find_run_starts,
    iterate_blocks,
)
from priorfit.posteriors.arguments import Null, mask_rows, validate_null
from priorfit.posteriors.sources import PosteriorSource
from priorfit.validation import validate_proportion

# The conventional error rate, used if neither `fsr` nor `fdr` is passed.
_DEFAULT_FALSE_SIGN_RATE = 0.05
# Equal rows can get rates that differ by this relative amount, and they must still count as tied.
TIE_TOLERANCE = 1e-12
# A partition's bins lose up to 2**-11, and each merge half as much as the one before: under 0.1%.
_INITIAL_PRECISION_BITS = 11
# The number of fraction bits of a float64.
_MANTISSA_BITS = 52
# Each partition has its own lookup tables, so the rates of equal rows differ by this fraction.
_INTERPOLATION_TOLERANCE = 4e-6


def select_discoveries(
    source: PosteriorSource, fsr: float | None, fdr: float | None, null: Null
) -> Mask:
    """Return a mask of the rows with svalue <= `fsr`, or with qvalue <= `fdr`."""
    data = source.data
    if fdr is None:
        limit = validate_proportion("fsr", _DEFAULT_FALSE_SIGN_RATE if fsr is None else fsr, 0.05)
        lfsr = mask_rows(source.compute_lfsr(validate_null(null, data)), data, Kind.EXACT)
        return compute_cumulative_means(lfsr, data) <= limit
    if fsr is not None:
        raise InputError("give either fsr or fdr, not both")
    limit, null_bounds = validate_proportion("fdr", fdr, 0.05), validate_null(null, data)
    lfdr = mask_rows(source.compute_lfdr(null_bounds), data, Kind.EXACT)
    qvalues = compute_cumulative_means(lfdr, data)
    is_all_zero = np.fmax.reduce(qvalues, initial=-1) == 0
    if is_all_zero and not (source.drop_observations().compute_lfdr(null_bounds) > 0).any():
        raise InputError(
            "this prior gives the null no probability, so every row would be a discovery: use "
            "fsr=, a pair null=(low, high), or a family with an atom at the null"
        )
    return qvalues <= limit


def compute_cumulative_means(rates: Floats, data: Data) -> Floats:
    """Replace each rate, in place, by the weighted mean of all the rates that are no greater.

    A rate is unchanged if those have a total weight of 0. NaN is skipped.
    """
    order = np.argsort(rates)[: len(rates) - np.count_nonzero(np.isnan(rates))]
    row_weights = data.weights
    written_count, previous_sum, previous_weight = 0, 0.0, 0.0
    for block in iterate_blocks(len(order), BLOCK_ENTRY_COUNT):
        rows = order[block]
        sorted_rates, weights = rates[rows], row_weights[rows]
        sums = previous_sum + np.cumsum(sorted_rates * weights)
        weights = previous_weight + np.cumsum(weights)
        previous_sum, previous_weight = sums[-1], weights[-1]
        next_rate = rates[order[block.stop]] if block.stop < len(order) else np.inf
        next_rates = np.append(sorted_rates[1:], next_rate)
        run_ends = np.flatnonzero(next_rates > sorted_rates * (1 + TIE_TOLERANCE))
        if not len(run_ends):
            continue
        means = np.divide(sums, weights, out=sorted_rates.copy(), where=weights > 0)
        means = np.minimum(means, sorted_rates)[run_ends]
        # The first run of ties may have begun in an earlier block.
        rates[order[written_count : block.start]] = means[0]
        rates[rows[: run_ends[-1] + 1]] = np.repeat(means, np.diff(run_ends, prepend=-1))
        written_count = block.start + int(run_ends[-1]) + 1
    return rates


@dataclass(frozen=True, eq=False)
class RateHistogram:
    """A mergeable summary of error rates, from which their cumulative means follow.

    Attributes
    ----------
    edges : ndarray of shape (bin_count,)
        The smallest rate of each bin.
    weights, sums : ndarray of shape (bin_count,)
        The cumulative weight, and the cumulative weighted sum of the rates, in each bin.
    precision_bits : int
        The number of leading fraction bits in which both totals are constant within a bin.

    Examples
    --------
    >>> rates = np.array([0.1, 0.3, 0.5])
    >>> parts = [RateHistogram.from_rates(part, np.ones(())) for part in (rates[::2], rates[1:2])]
    >>> RateHistogram.merge(parts).compute_cumulative_means(rates).round(3)
    array([0.1, 0.2, 0.3])
    """

    edges: Floats
    weights: Floats
    sums: Floats
    precision_bits: int

    @classmethod
    def from_rates(cls, rates: Floats, weights: Floats) -> "RateHistogram":
        """Summarise one partition, skipping NaN. `weights` is a scalar, or one for each rate."""
        valid_count = len(rates) - int(np.count_nonzero(np.isnan(rates)))
        if weights.ndim:
            order = np.argsort(rates)[:valid_count]
            rates, weights = rates[order], weights[order]
        else:
            rates, weights = np.sort(rates)[:valid_count], np.broadcast_to(weights, valid_count)
        weights, sums = np.cumsum(weights), np.cumsum(rates * weights)
        starts = _find_bin_starts(weights, sums, _INITIAL_PRECISION_BITS)
        edges = _compute_edges(rates, rates[starts])
        return cls(edges, weights[starts], sums[starts], _INITIAL_PRECISION_BITS)._drop_empty_bins()

    @classmethod
    def merge(cls, parts: Sequence["RateHistogram"]) -> "RateHistogram":
        """Return the histogram of the rows of all the `parts`."""
        edges = np.concatenate([part.edges for part in parts])
        order = np.argsort(edges, kind="stable")
        weights, sums = (
            np.concatenate([np.diff(getattr(p, name), prepend=0) for p in parts])[order].cumsum()
            for name in ("weights", "sums")
        )
        bits = min(max(part.precision_bits for part in parts) + 1, _MANTISSA_BITS)
        starts = _find_bin_starts(weights, sums, bits)
        return cls(edges[order[starts]], weights[starts], sums[starts], bits)._drop_empty_bins()

    def compute_cumulative_means(self, rates: Floats) -> Floats:
        """Return, for each of `rates`, the weighted mean of all the rates that are no greater.

        A rate is returned unchanged if those have a total weight of 0.
        """
        bin_means = np.full(len(self.edges) + 1, np.inf)
        np.divide(self.sums, self.weights, out=bin_means[1:], where=self.weights > 0)
        means = np.empty(len(rates))
        for block in iterate_blocks(len(rates)):
            # Searching for sorted rates is so much faster that it repays the sort.
            order = np.argsort(rates[block])
            bins = np.searchsorted(self.edges, rates[block][order], "right")
            means[block][order] = bin_means[bins]
        return np.minimum(means, rates, out=means)

    def _drop_empty_bins(self) -> "RateHistogram":
        mask = np.diff(self.edges, append=np.inf) > 0
        totals = self.weights[mask], self.sums[mask]
        return RateHistogram(self.edges[mask], *totals, self.precision_bits)


def _compute_edges(sorted_rates: Floats, first_rates: Floats) -> Floats:
    """Return the lower edge of each bin, given its first rate and all the partition's rates."""
    edges = first_rates * (1 - TIE_TOLERANCE)
    starts = np.searchsorted(sorted_rates, edges)
    stops = np.searchsorted(sorted_rates, first_rates * (1 + TIE_TOLERANCE), "right")
    # A rate that repeats here also occurs in other partitions, and all must count as tied.
    is_repeated = stops - starts > 1
    midpoints = (edges + np.where(starts > 0, sorted_rates[starts - 1], 0)) / 2
    edges[is_repeated] = np.maximum(midpoints, edges * (1 - _INTERPOLATION_TOLERANCE))[is_repeated]
    return np.minimum.accumulate(edges[::-1])[::-1]


def _find_bin_starts(weights: Floats, sums: Floats, precision_bits: int) -> Indices:
    shift = _MANTISSA_BITS - precision_bits
    return find_run_starts(*(total.view(np.int64) >> shift for total in (weights, sums)))
