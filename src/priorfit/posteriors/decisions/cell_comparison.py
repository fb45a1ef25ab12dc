"""The maximum of independent variables whose cdfs are known at the edges of shared cells.

The product of the cdfs is the cdf of the maximum. Variables that fall in one cell are taken to be
in random order, which divides a tie at a point mass equally, and has an error of second order in
the cell width elsewhere.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial

import numpy as np
from numpy.polynomial import legendre

from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, iterate_blocks

#: Maps the start and stop of a range of members to their cdfs, of shape (edge_count, member_count,
#: group_count), and a typical value in each cell, of shape (edge_count - 1, group_count).
CdfEvaluator = Callable[[int, int], tuple[Floats, Floats]]

# A cell that holds the maximum with a greater probability, as at a point mass, is integrated by
# Gauss-Legendre quadrature instead of the midpoint rule. The rule is exact for up to 32 members.
_MAX_MIDPOINT_MASS, _MAX_NODE_COUNT = 0.15, 16
# A group with more matrix entries is evaluated in parts, once for each pass, to bound the memory.
_MAX_GROUP_ENTRIES = 16 * BLOCK_ENTRY_COUNT
# Added to each cdf, so that its logarithm and reciprocal are finite.
_MIN_CDF = 1e-100


class CellComparison:
    """A block of groups with `member_count` members each, and `edge_count` edges in all.

    Arrays have the axes (edge or cell, member, group), in increasing order of `sign` * theta. A
    member is as many units as its entry in `weights`. `control_cdf` adds a unit to each group.
    """

    def __init__(
        self,
        evaluate: CdfEvaluator,
        member_count: int,
        edge_count: int,
        sign: int,
        weights: Floats | None,
        control_cdf: Floats | None,
    ) -> None:
        self._evaluate, self._member_count = evaluate, member_count
        self._sign, self._weights = sign, weights
        self._parts = list(iterate_blocks(member_count, _MAX_GROUP_ENTRIES // edge_count))
        self._first_cdfs, centres = self._evaluate_part(self._parts[0])
        self._centres = sign * centres[::sign]
        self._control_cdf = None if control_cdf is None else self._orient(control_cdf)
        self._maximum_cdf = np.ones_like(self._first_cdfs[:, 0])
        for cdfs, part_weights in self._iterate_cdfs():
            self._maximum_cdf *= _multiply_members(cdfs, part_weights)

    def compute_expected_maxima(self, first_means: Floats) -> Floats:
        """Return the mean of the first member or the control, plus the maximum's excess over it."""
        means, cdf = self._sign * first_means, self._first_cdfs[:, 0]
        if self._control_cdf is not None:
            means, cdf = np.maximum(means, 0), np.where(means > 0, cdf, self._control_cdf[:, 0])
        steps = np.diff(self._centres, axis=0)
        return means + ((cdf - self._maximum_cdf)[1:-1] * steps).sum(axis=0)

    def compute_probabilities(self) -> Floats:
        """Return each member's probability of being the maximum."""
        masses = np.diff(self._maximum_cdf, axis=0)
        is_heavy = masses > _MAX_MIDPOINT_MASS
        member_count = self._member_count + (self._control_cdf is not None)
        if self._weights is not None:
            member_count = 2 * _MAX_NODE_COUNT
        if member_count <= 2 or not is_heavy.any():
            return self._divide_masses(masses, None, 1)
        groups, heavy_cells = np.nonzero(is_heavy.T)
        ranks = np.arange(len(groups)) - np.searchsorted(groups, groups)
        cells = np.zeros((ranks.max() + 1, masses.shape[1]), np.intp)
        heavy_masses = np.zeros(cells.shape)
        cells[ranks, groups], heavy_masses[ranks, groups] = heavy_cells, masses[heavy_cells, groups]
        node_count = min((member_count + 1) // 2, _MAX_NODE_COUNT)
        light_shares = self._divide_masses(masses * ~is_heavy, None, 1)
        return light_shares + self._divide_masses(heavy_masses, cells, node_count)

    def _divide_masses(self, masses: Floats, cells: Indices | None, node_count: int) -> Floats:
        """Divide the `masses` of the maximum in `cells` (by default all) among the members.

        At a fraction u of a cell, the density of member i being the maximum is the maximum's cdf
        times the member's reversed hazard rate: its mass in the cell divided by its cdf at u.
        """
        nodes, node_weights = _build_gauss_rule(node_count)

        def compute_rates(cdfs: Floats, weights: Floats | None) -> tuple[Floats, Floats]:
            lower, upper = cdfs[:-1], cdfs[1:]
            if cells is not None:
                lower, upper = (np.take_along_axis(a, cells[:, None], 0) for a in (lower, upper))
            increments = upper - lower
            node_cdfs = nodes * increments
            node_cdfs += lower
            node_cdfs += _MIN_CDF
            if weights is not None:
                increments *= weights
            return increments / node_cdfs, node_cdfs

        total_rates, log_densities = np.zeros((2, node_count, *masses.shape))
        first_rates = None
        for cdfs, weights in self._iterate_cdfs():
            rates, node_cdfs = compute_rates(cdfs, weights)
            first_rates = rates if first_rates is None else first_rates
            total_rates += rates.sum(axis=2)
            if node_count > 1:
                log_densities += (np.log(node_cdfs) * (1 if weights is None else weights)).sum(2)
        if node_count > 1:
            densities = node_weights * np.exp(log_densities - log_densities.max(axis=0))
            factors = densities * masses / ((densities * total_rates).sum(axis=0) + _MIN_CDF)
        else:
            factors = masses / (total_rates + _MIN_CDF)
        assert first_rates is not None
        sum_shares = partial(np.einsum, "ncg,ncmg->mg", factors)
        others = (compute_rates(*pair)[0] for pair in self._iterate_parts(self._parts[1:]))
        return np.concatenate([sum_shares(first_rates), *map(sum_shares, others)])

    def _iterate_cdfs(self) -> Iterator[tuple[Floats, Floats | None]]:
        """Yield the cdfs and weights of all units. Only those of the first part are cached."""
        yield self._first_cdfs, self._get_weights(self._parts[0])
        yield from self._iterate_parts(self._parts[1:])
        if self._control_cdf is not None:
            yield self._control_cdf, None

    def _iterate_parts(self, parts: Iterable[slice]) -> Iterator[tuple[Floats, Floats | None]]:
        return ((self._evaluate_part(part)[0], self._get_weights(part)) for part in parts)

    def _get_weights(self, part: slice) -> Floats | None:
        return None if self._weights is None else self._weights[part]

    def _evaluate_part(self, part: slice) -> tuple[Floats, Floats]:
        cdfs, centres = self._evaluate(part.start, part.stop)
        return self._orient(cdfs), centres

    def _orient(self, cdfs: Floats) -> Floats:
        return cdfs if self._sign > 0 else 1 - cdfs[::-1]


def _multiply_members(cdfs: Floats, weights: Floats | None) -> Floats:
    return (cdfs if weights is None else cdfs**weights).prod(axis=1)


@cache
def _build_gauss_rule(node_count: int) -> tuple[Floats, Floats]:
    """Return Gauss-Legendre nodes on [0, 1] and weights, shaped to broadcast over a block."""
    nodes, weights = legendre.leggauss(node_count)
    return (nodes[:, None, None, None] + 1) / 2, weights[:, None, None]
