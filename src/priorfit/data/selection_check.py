"""Detection of tables that were filtered by significance.

Under any prior, z = x / se is a mixture of unit normals. The probabilities of three adjacent bins
of length h then satisfy middle**2 <= left * right * exp(h**2), also for |z|. A hard edge with rows
piled against it violates this bound, whereas large or bimodal effects cannot.

Overstated standard errors can also violate it. So an edge must also violate the bound for much less
noise, unless both signs occur or the edge is at the conventional 5% level.
"""

import numpy as np
from scipy import special

from priorfit.data.base import Data
from priorfit.data.normal import LocationData
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, Mask

# The histogram of |z| has bins of this length, up to `_MAX_Z`, and a last bin for larger values.
_BIN_LENGTH, _MAX_Z = 0.02, 10.0
_BIN_COUNT = round(_MAX_Z / _BIN_LENGTH) + 1
# A sample of this many rows shows any evident edge, and makes the cost independent of the size.
_MAX_SAMPLE_ROWS = 1 << 13
# The range of edges: from a two-sided p-value of 0.2 to one of 1e-15.
_MIN_EDGE, _MAX_EDGE = 1.28, 8.0
# The lengths of the three adjacent windows, in bins. Longer windows suit smaller tables.
_WINDOW_LENGTHS = (20, 35, 50)
# The likelihood-ratio statistic that the bound's violation must reach: a p-value of 4e-6.
_MIN_STATISTIC = 20.0
# The sd of z, the window lengths and the statistic (a p-value of 1e-3 at worst) of the test that
# allows for standard errors that are overstated fivefold.
_MIN_NOISE_SD, _SHARP_WINDOW_LENGTHS, _MIN_SHARP_STATISTIC = 0.2, (5, 10, 14), 10.0
# The edges of a two-sided test at the 5% level: with normal errors, and also with t errors or a
# few marginal results.
_NORMAL_EDGE_RANGE, _CONVENTIONAL_EDGE_RANGE = (1.93, 1.97), (1.75, 2.15)
# Both signs occur if the rarer one has this fraction of the rows.
_MIN_SIGN_FRACTION = 0.1
# Smaller tables are not tested.
_MIN_ROW_COUNT = 30
# The largest fraction of rows below an edge. Published tables include some marginal results.
_MAX_GAP_FRACTION = 0.08
# The occupied bins that the shortest of `_WINDOW_LENGTHS` needs above an edge. Coarsely rounded
# values, and square roots of small counts, have fewer.
_MIN_OCCUPIED_BINS = 4
# The fraction of the rows above an edge that lie within half of their median distance from it is
# 0.25 for a flat density and 0.29 for an exponential one. It is lower for a narrow cluster.
_MIN_PILE_FRACTION = 0.2
# The ratio of their upper decile distance to their median distance is 3.3 for an exponential
# density and 2.4 for a half-normal one, but below 1.9 for a flat density or a symmetric cluster.
_MIN_DECILE_RATIO = 2.3
# That decile times the edge is about 2 for pure noise, and larger with real effects. Only
# overstated standard errors give less than this.
_MIN_SCALED_DECILE = 1.0
# The number of bins above an edge that those quantiles describe.
_PILE_LENGTH = 250


class SelectionError(InputError):
    """The rows were evidently selected by their significance.

    `edge` is the apparent threshold, and `group` the quoted label of the rows' group, if any.
    """

    def __init__(self, edge: float, group: str | None = None) -> None:
        super().__init__(edge, group)
        self.edge, self.group = edge, group

    def __str__(self) -> str:
        return self.format_message(
            f"pf.SelectedNormal(x, se, threshold={self.edge:.3g})",
            "check_selection=False",
        )

    def format_message(self, declaration: str, denial: str) -> str:
        """Format the message, with an interface's ways to declare and to deny selection."""
        rows = "the rows" if self.group is None else f"the rows of group {self.group}"
        return (
            f"{rows} appear to be selected for significance: their |z| = |estimate| / se pile up "
            f"just above {self.edge:.3g}, with few or none below, so noise would be reported as "
            f"discoveries. Use the unfiltered table, or declare the threshold, as in "
            f"{declaration}. If the rows were not selected by their results, use {denial}"
        )


def build_score_histogram(data: Data) -> Floats:
    """Return the frequencies of |z| for positive and negative z, which add over partitions.

    Data without a z give zeros.
    """
    if not isinstance(data, LocationData):
        return np.zeros((2, _BIN_COUNT))
    stride = len(data) // _MAX_SAMPLE_ROWS + 1
    sample = data.take(slice(None, None, stride))
    sample = sample.take(sample.get_fitted_mask())
    indices = np.minimum(np.abs(sample.x) / sample.width() / _BIN_LENGTH, _BIN_COUNT - 1)
    indices = indices.astype(np.intp) + _BIN_COUNT * (sample.x < 0)
    counts = np.bincount(indices, sample.weights, 2 * _BIN_COUNT)
    return stride * counts.astype(float).reshape(2, _BIN_COUNT)


def reject_selected_rows(histogram: Floats) -> None:
    """Raise `SelectionError` if `histogram`, from `build_score_histogram`, has a hard edge."""
    if (total := histogram.sum()) < _MIN_ROW_COUNT:
        return
    counts = histogram.sum(axis=0) * min(1, _MAX_SAMPLE_ROWS / total)
    cumulative = np.append(0, np.cumsum(counts))
    edges = _find_candidate_edges(counts, cumulative)
    if not len(edges):
        return
    statistics = np.max([_test_edges(cumulative, edges, n, 1) for n in _WINDOW_LENGTHS], axis=0)
    sharp_statistics = np.max(
        [_test_edges(cumulative, edges, n, _MIN_NOISE_SD) for n in _SHARP_WINDOW_LENGTHS], axis=0
    )
    has_both_signs = histogram.sum(axis=1).min() >= _MIN_SIGN_FRACTION * total
    is_normal, is_conventional = (
        has_both_signs | ((low < edges * _BIN_LENGTH) & (edges * _BIN_LENGTH < high))
        for low, high in (_NORMAL_EDGE_RANGE, _CONVENTIONAL_EDGE_RANGE)
    )
    is_pile = (
        _has_pile(cumulative, edges)
        & (statistics >= _MIN_STATISTIC)
        & (is_conventional | (sharp_statistics >= _MIN_SHARP_STATISTIC))
    )
    # With high power the density is not highest at the edge, but the edge is still a discontinuity.
    is_step = is_normal & (cumulative[edges] == 0) & (sharp_statistics >= _MIN_STATISTIC)
    is_selected = is_pile | is_step
    if is_selected.any():
        raise SelectionError(float(edges[(statistics * is_selected).argmax()] * _BIN_LENGTH))


def _find_candidate_edges(counts: Floats, cumulative: Floats) -> Indices:
    """Return the occupied bins with few rows below them, and finely spaced values above them."""
    edges = np.arange(round(_MIN_EDGE / _BIN_LENGTH), round(_MAX_EDGE / _BIN_LENGTH))
    occupied = np.append(0, np.cumsum(counts > 0))
    return edges[
        (cumulative[edges] <= _MAX_GAP_FRACTION * cumulative[-1])
        & (counts[edges] > 0)
        & (occupied[edges + min(_WINDOW_LENGTHS)] - occupied[edges] >= _MIN_OCCUPIED_BINS)
    ]


def _test_edges(cumulative: Floats, edges: Indices, length: int, noise_sd: float) -> Floats:
    """Return each edge's likelihood-ratio statistic against a mixture of normals of `noise_sd`."""
    observed = np.diff(cumulative[edges + length * np.arange(-1, 3)[:, None]], axis=0)
    left, middle, right = observed
    bound = np.exp((length * _BIN_LENGTH / noise_sd) ** 2)
    # The constrained maximum moves t rows from the middle to each side, until the bound is met.
    linear_term = 4 * middle + bound * (left + right)
    excess = np.maximum(middle**2 - bound * left * right, 0)
    shift = 2 * excess / (linear_term + np.sqrt(linear_term**2 - 4 * (4 - bound) * excess))
    expected = observed + np.array([[1], [-2], [1]]) * shift
    return np.asarray(2 * special.rel_entr(observed, expected).sum(axis=0))


def _has_pile(cumulative: Floats, edges: Indices) -> Mask:
    """Return whether the density above each edge is highest at the edge, and has a long tail."""
    below, positions = cumulative[edges], np.arange(len(cumulative))
    above = cumulative[np.minimum(edges + _PILE_LENGTH, _BIN_COUNT - 1)] - below
    median, decile = np.interp(below + above * [[0.5], [0.9]], cumulative, positions) - edges
    pile = np.interp(edges + median / 2, positions, cumulative) - below
    return (
        (pile >= _MIN_PILE_FRACTION * above)
        & (decile >= _MIN_DECILE_RATIO * median)
        & (decile * _BIN_LENGTH**2 * edges >= _MIN_SCALED_DECILE)
    )
