"""The grid of narrow kernels on which every candidate prior is a vector of weights.

Each candidate is mixed with a background component of wide kernels, so that no outlier can give it
a likelihood of 0.
"""

from typing import Any, NamedTuple

import numpy as np

from priorfit.data import Data, summarise
from priorfit.families.auto.clustering import compute_plausible_intervals
from priorfit.families.auto.pilot import PilotFit
from priorfit.numerics.arrays import Floats, exponentiate_differences, exponentiate_in_place
from priorfit.numerics.sparse_matrices import BandedMatrix
from priorfit.posteriors.bayes_rule import compute_member_marginals
from priorfit.priors.components import Component
from priorfit.solvers.result import SolverResult

#: A kernel's sd, in cell lengths. Adjacent kernels then sum to a density that is flat to 0.1%.
KERNEL_SD = 0.65
#: The weight of the background component, in rows.
BACKGROUND_ROW_COUNT = 0.5

# The largest number of cells, which bounds the cost of evaluating a candidate.
_MAX_CELL_COUNT = 320
# The increase in cell length per unit of distance from an anchor: initially, and at most.
_INITIAL_GROWTH_RATE, _MAX_GROWTH_RATE = 0.15, 0.7
# While there are too many cells, these factors multiply the anchors' cell lengths, their lower
# limits and the growth rate. The limits grow slowest, so the finest cells are coarsened last.
_LENGTH_FACTOR, _MIN_LENGTH_FACTOR, _GROWTH_RATE_FACTOR = 1.4, 1.1, 1.15
# The cell length at the pilot's centre, in units of the pilot's scale.
_CENTRAL_CELL_LENGTH = 0.06
# The shortest cell, in floating-point spacings, so that rounding does not distort the cells.
_MIN_CELL_LENGTH_ULPS = 1e3
# The number of final edges that are shifted so that the grid ends within the support.
_TAPERED_EDGE_COUNT = 6
# A pilot atom's isolation is its distance to this many nearest rows on one side.
_NEIGHBOUR_ROW_COUNT = 25.0
# The number of background cells towards an infinite bound, and at most towards a finite one.
_UNBOUNDED_BACKGROUND_CELL_COUNT = 9
_BOUNDED_BACKGROUND_CELL_COUNT = 24
# The ratio of the lengths of adjacent background cells.
_BACKGROUND_LENGTH_RATIO = 8.0
# The ratio of the weights of adjacent background cells, towards a finite bound.
_BOUNDED_BACKGROUND_WEIGHT_RATIO = 0.3
# A background kernel's sd, in cell lengths: the widest that fits any cell of a bounded support.
_BACKGROUND_KERNEL_SD = 0.48
# On a logarithmic stabilised scale, one kernel cannot span more than about this many units.
_MAX_LOGARITHMIC_CELL_LENGTH = 2.0
# Above this product of row count and cell count, the rows are compressed again, with widths of at
# least the given fraction of the local cell length.
_MAX_ENTRY_COUNT = 250_000
_MIN_WIDTH_PER_CELL_LENGTH = 0.4
# A likelihood below this multiple of the background's is lost in rounding when the two are added.
_NEGLIGIBLE_LIKELIHOOD_RATIO = 1e-20
# Added to the background density, to keep logarithms finite.
_MIN_BACKGROUND_DENSITY = 1e-100
# The limit on the absolute log of a scaled likelihood, which prevents overflow and underflow.
_MAX_LOG_LIKELIHOOD = 300


class Candidate(NamedTuple):
    """A fitted prior, as weights on the grid's cells and on atoms.

    `log_evidence` is its log marginal likelihood plus its log prior weight.
    """

    name: str
    log_evidence: float
    solver_result: SolverResult[Any]
    cell_weights: Floats
    atoms: Floats = np.zeros(0)
    atom_weights: Floats = np.zeros(0)


class KernelGrid:
    """The cells of the grid, and each row's likelihood under their kernels and the background.

    `edges`, `midpoints` and `lengths` are on the stabilised scale. `cell_likelihoods` has shape
    (cell_count, row_count). Each row's likelihoods are scaled by its largest under any kernel.
    """

    def __init__(self, pilot: PilotFit) -> None:
        self.pilot = pilot
        self.edges = _compute_cell_edges(pilot)
        self.theta_edges = pilot.convert_to_theta(self.edges)
        self.midpoints, self.lengths = (self.edges[1:] + self.edges[:-1]) / 2, np.diff(self.edges)
        self.rows = self._coarsen_rows(pilot.data)
        self.frequencies = np.array(self.rows.weights)
        self.kernels = _build_kernels(self.rows, self.theta_edges)
        self.background_kernels, self.background_weights = _build_background(pilot)

        log_likelihoods = compute_member_marginals(self.rows, self.kernels)
        background_logs = compute_member_marginals(self.rows, self.background_kernels)
        self._log_scales = np.maximum(log_likelihoods.max(axis=0), background_logs.max(axis=0))
        self.cell_likelihoods = exponentiate_differences(log_likelihoods, self._log_scales)
        background_odds = BACKGROUND_ROW_COUNT / pilot.total_weight
        self.background_density = (
            background_odds
            * self.background_weights
            @ exponentiate_in_place(background_logs - self._log_scales)
            + _MIN_BACKGROUND_DENSITY
        )
        self.banded_cell_likelihoods = self.build_banded_matrix(self.cell_likelihoods)

    def build_banded_matrix(self, likelihoods: Floats) -> BandedMatrix:
        """Drop negligible `likelihoods` for fast products. A precise row overlaps few kernels."""
        return BandedMatrix(likelihoods, _NEGLIGIBLE_LIKELIHOOD_RATIO * self.background_density)

    def compute_atom_likelihoods(self, atoms: Floats) -> Floats:
        """Return the likelihoods under point masses at `atoms`, with rows on a new last axis."""
        logs = self.rows.log_ratio(atoms[..., None])
        logs -= self._log_scales
        return np.exp(np.clip(logs, -_MAX_LOG_LIKELIHOOD, _MAX_LOG_LIKELIHOOD, out=logs), out=logs)

    def compute_log_likelihood(self, densities: Floats) -> Floats:
        """Return the log-likelihood, up to a constant, for marginal densities on the last axis."""
        return np.log(densities + self.background_density) @ self.frequencies

    def compute_gradient_and_information(
        self, density: Floats, jacobian: Floats
    ) -> tuple[Floats, Floats]:
        """Return the log-likelihood's gradient and the empirical Fisher information.

        `jacobian` is the derivative of `density`, of shape (parameter_count, row_count).
        """
        scores = jacobian * (np.sqrt(self.frequencies) / (density + self.background_density))
        return scores @ np.sqrt(self.frequencies), scores @ scores.T

    def _coarsen_rows(self, rows: Data) -> Data:
        """Compress `rows` to the grid's resolution, if the likelihood matrix would be too large."""
        if len(rows) * len(self.lengths) <= _MAX_ENTRY_COUNT:
            return rows
        estimates = rows.stabilise(rows.estimate())
        min_widths = _MIN_WIDTH_PER_CELL_LENGTH * np.interp(estimates, self.midpoints, self.lengths)
        return summarise(
            rows.inflate_widths(np.maximum(rows.width(), min_widths)), coarseness=2
        ).rows()


def _compute_cell_edges(pilot: PilotFit) -> Floats:
    """Return stabilised edges: dense where the pilot prior has mass, and sparse elsewhere."""
    width, atom_count = pilot.typical_width, len(pilot.atoms)
    required_points = np.concatenate(
        [pilot.atoms, np.clip(pilot.centre, *compute_plausible_intervals(pilot.data))]
    )
    margin = 2 * width + 2 * pilot.scale
    lower, upper = np.clip(
        [required_points.min() - margin, required_points.max() + margin], *pilot.support
    )
    # The shortest cell is a quarter of a width at 3,000 rows, and shrinks slowly with more.
    min_length = width * min(0.25 * (pilot.total_weight / 3000) ** -0.125, 0.35)
    min_length = max(min_length, _MIN_CELL_LENGTH_ULPS * np.spacing(max(abs(lower), abs(upper))))
    # The anchors are the pilot's atoms, its centre and the finite bounds of the support. Within
    # its radius, an anchor requires cells of its length, which is at least its minimum length.
    bounds = pilot.support[np.isfinite(pilot.support)]
    anchors = np.concatenate([pilot.atoms, [pilot.centre], bounds])
    radii = np.concatenate([np.full(atom_count, width), [3 * pilot.scale], 0 * bounds])
    lengths = np.maximum(
        _INITIAL_GROWTH_RATE * _compute_isolation(pilot), pilot.inflated_widths / 2
    )
    lengths = np.concatenate([lengths, [_CENTRAL_CELL_LENGTH * pilot.scale], 0 * bounds])
    min_lengths = np.full(len(anchors), min_length)
    min_lengths[atom_count + 1 :] = min(min_length / 2, pilot.scale / 8)
    growth_rate = _INITIAL_GROWTH_RATE
    while True:
        lengths, edges = np.maximum(lengths, min_lengths), [lower]
        while edges[-1] < upper and len(edges) <= _MAX_CELL_COUNT:
            distances = np.maximum(np.abs(anchors - edges[-1]) - radii, 0)
            edges.append(edges[-1] + (lengths + growth_rate * distances).min())
        if edges[-1] >= upper:
            break
        lengths = np.where(lengths > min_lengths, _LENGTH_FACTOR * lengths, 0)
        min_lengths = _MIN_LENGTH_FACTOR * min_lengths
        growth_rate = min(_GROWTH_RATE_FACTOR * growth_rate, _MAX_GROWTH_RATE)
    taper = np.linspace(0, 1, min(len(edges), _TAPERED_EDGE_COUNT))
    tapered_edges = np.array(edges)
    tapered_edges[-len(taper) :] -= taper * max(edges[-1] - pilot.support[1], 0)
    return tapered_edges


def _compute_isolation(pilot: PilotFit) -> Floats:
    """Return each atom's distance to its neighbours or the centre, divided by its row count."""
    counts = pilot.total_weight * pilot.prior.weights
    cumulative = np.cumsum(counts)
    left_indices = np.searchsorted(cumulative, cumulative - _NEIGHBOUR_ROW_COUNT, side="right")
    right_indices = np.minimum(
        np.searchsorted(cumulative, cumulative - counts + _NEIGHBOUR_ROW_COUNT), len(counts) - 1
    )
    distances = np.abs(pilot.atoms[np.array([left_indices, right_indices])] - pilot.atoms)
    distances[0, cumulative < _NEIGHBOUR_ROW_COUNT] = np.inf
    distances[1, cumulative[-1] - cumulative + counts < _NEIGHBOUR_ROW_COUNT] = np.inf
    return np.minimum(distances.min(axis=0), np.abs(pilot.atoms - pilot.centre)) / counts


def _build_kernels(data: Data, theta_edges: Floats, relative_sd: float = KERNEL_SD) -> Component:
    """Return one kernel centred in each cell, with an sd of `relative_sd` cell lengths."""
    lengths = np.diff(theta_edges)[:, None]
    return data.kernel.from_moments(theta_edges[:-1, None] + lengths / 2, relative_sd * lengths)


def _build_background(pilot: PilotFit) -> tuple[Component, Floats]:
    """Return kernels of geometrically varying widths and their weights, for outlying rows.

    The weights decay like the tail of a t distribution: slowly enough that an outlier is not
    shrunk, and fast enough that they add little to the prior's variance.
    """
    data, centre = pilot.data, pilot.convert_to_theta(np.array(pilot.interior_centre))
    ratios = _BACKGROUND_LENGTH_RATIO ** np.arange(_UNBOUNDED_BACKGROUND_CELL_COUNT)
    is_logarithmic = np.isfinite(data.support[0]) and np.isinf(pilot.support[0])
    step = min(2 * pilot.scale, _MAX_LOGARITHMIC_CELL_LENGTH if is_logarithmic else np.inf)
    side_edges, side_weights = [], []
    for sign, bound, stabilised_bound in zip((-1, 1), data.support, pilot.support, strict=True):
        if np.isinf(bound):
            offset = pilot.convert_to_theta(np.array(pilot.interior_centre + sign * step)) - centre
            side_edges.append(centre + offset * ratios)
            side_weights.append(np.minimum(1, 25 / ratios**3))
            continue
        edges = bound + (centre - bound) / (
            3 * _BACKGROUND_LENGTH_RATIO ** np.arange(_BOUNDED_BACKGROUND_CELL_COUNT)
        )
        is_resolved = np.abs(data.stabilise(edges) - stabilised_bound) > pilot.typical_width / 2
        side_edges.append(
            np.append(edges[is_resolved], bound) if np.isfinite(stabilised_bound) else edges
        )
        side_weights.append(_BOUNDED_BACKGROUND_WEIGHT_RATIO ** np.arange(len(side_edges[-1])))
    edges = np.concatenate([side_edges[0][::-1], [centre], side_edges[1]])
    weights = np.concatenate([side_weights[0][::-1], side_weights[1]])
    return _build_kernels(data, edges, _BACKGROUND_KERNEL_SD), weights / weights.sum()
