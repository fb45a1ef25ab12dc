"""The rows of an NPMLE problem, and their likelihoods as a block-sparse matrix.

Rows of similar width form a layer, whose panels are short enough that the likelihoods are close to
polynomials on each. A layer is divided into tiles: rows whose windows cover nearly the same panels.
Matrix products run tile by tile, so the dense matrix is never stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorfit.mixing.objective import LIKELIHOOD_OBJECTIVE, PowerMean
from priorfit.mixing.windows import LikelihoodWindows, PanelLayout
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.numerics.chebyshev import CHEBYSHEV_ORDER, ChebyshevPanels
from priorfit.numerics.sparse_matrices import partition_into_tiles
from priorfit.solvers.quadratic import HessianBlock

#: The relative rounding error of the log-likelihood, per unit of row weight.
ROUNDING_ERROR_PER_ROW = 1e-15
# The longest panel, in units of the resolution of any row whose window overlaps it.
_MAX_PANEL_LENGTH = 4.0
# Keeps rounding error from lowering the level of a row whose resolution is at a level's boundary.
_LEVEL_TOLERANCE = 1e-9
# The largest rounding error of an atom, in resolutions, that counts towards `rounding_error`.
_MAX_ATOM_ROUNDING_ERROR = 1e-6
# The largest row count of a tile, which bounds the size of temporary arrays.
_MAX_TILE_ROW_COUNT = 4096
# The fixed cost of one more tile, in the unit of `partition_into_tiles`: rows times panels.
_TILE_OVERHEAD = 6000
# Cache sizes, in likelihood values: at the panel nodes for a problem, and at the atoms for each
# matrix. Values beyond these limits are recomputed on each use.
_NODE_CACHE_SIZE = 8_000_000
_ATOM_CACHE_SIZE = 4_000_000


@dataclass(eq=False)
class Tile:
    """Consecutive `rows`, and the `panels` of their `layer` outside which they are negligible."""

    rows: slice
    windows: LikelihoodWindows
    layer: ChebyshevPanels
    panels: slice
    cached_likelihoods: Floats | None = None

    @property
    def node_count(self) -> int:
        """The number of interpolation nodes on the tile's panels."""
        return (self.panels.stop - self.panels.start) * CHEBYSHEV_ORDER

    def compute_node_likelihoods(self) -> Floats:
        """Return the likelihoods at the nodes, of shape (node_count, row_count)."""
        if self.cached_likelihoods is not None:
            return self.cached_likelihoods
        nodes = self.layer.nodes[self.panels].ravel()
        return self.windows.compute_likelihoods(self.windows.data.unstabilise(nodes))


class MixtureProblem:
    """Rows with at least two distinct modes, arranged in tiles for fitting a mixture.

    The atoms of every optimal mixture lie within `bounds`, the range of the modes. `u` denotes a
    point on the stabilised scale.
    """

    def __init__(
        self, windows: LikelihoodWindows, objective: PowerMean = LIKELIHOOD_OBJECTIVE
    ) -> None:
        self.objective = objective
        self.stabilise, self.unstabilise = windows.data.stabilise, windows.data.unstabilise
        self.bounds = np.array([windows.mode.min(), windows.mode.max()])
        lower, upper = (
            self.stabilise(np.clip(theta, *self.bounds)) for theta in (windows.lower, windows.upper)
        )
        resolution = windows.compute_resolution()
        base_length = _MAX_PANEL_LENGTH * resolution.min()
        levels = np.log2(
            resolution * (_MAX_PANEL_LENGTH / base_length) * (1 + _LEVEL_TOLERANCE)
        ).astype(np.intp)
        core = windows.data.core()
        self.has_heavy_tails = core is not None
        cores = None if core is None else np.clip(self.stabilise(np.array(core)), lower, upper)
        layout = PanelLayout(
            base_length, self.stabilise(self.bounds), levels, np.array([lower, upper]), cores
        )
        edges = layout.compute_edges()
        self.panels = layout.build_panels(edges)
        unclipped_indices = np.searchsorted(edges[1:-1], self.panels.edges[:-1], side="right")
        self._panel_resolutions = np.diff(edges)[unclipped_indices] / _MAX_PANEL_LENGTH

        layers = layout.split_into_layers(self.panels)
        self.layers = [layer for _, layer in layers]
        tile_specs = [
            (rows[tile[block]], layer, panels)
            for rows, layer in layers
            for tile, panels in partition_into_tiles(
                layer.find_panel_indices(lower[rows]),
                np.searchsorted(layer.edges[1:-1], upper[rows]).clip(
                    layer.find_panel_indices(lower[rows])
                )
                + 1,
                _TILE_OVERHEAD,
            )
            for block in iterate_blocks(len(tile), _MAX_TILE_ROW_COUNT)
        ]
        self.windows = windows.select_rows(np.concatenate([rows for rows, _, _ in tile_specs]))
        self.total_weight = float(self.windows.data.weights.sum())
        self.row_proportions = self.windows.data.weights / self.total_weight
        #: The change in log-likelihood that rounding the atoms to floats can cause.
        self.rounding_error = ROUNDING_ERROR_PER_ROW * self.total_weight + float(
            np.sqrt(
                windows.data.weights
                @ np.minimum(np.spacing(abs(upper)) / resolution, _MAX_ATOM_ROUNDING_ERROR) ** 2
            )
        )
        self.tiles: list[Tile] = []
        start, cache_capacity = 0, _NODE_CACHE_SIZE
        for rows, layer, panels in tile_specs:
            row_slice = slice(start, start := start + len(rows))
            self.tiles.append(
                tile := Tile(row_slice, self.windows.select_rows(row_slice), layer, panels)
            )
            if (cache_capacity := cache_capacity - len(rows) * tile.node_count) >= 0:
                tile.cached_likelihoods = tile.compute_node_likelihoods()
        intervals = np.array(
            [tile.layer.edges[[tile.panels.start, tile.panels.stop]] for tile in self.tiles]
        )
        #: The stabilised interval that each tile covers, of shape (2, tile_count).
        self.tile_intervals = intervals.T

    def tilt_proportions(self, density: Floats) -> Floats:
        """Return the rows' tilted proportions. For the likelihood they are `row_proportions`."""
        return self.objective.tilt_proportions(self.row_proportions, density)

    def get_resolution(self, u: Floats) -> Floats:
        """Return the approximate width of the narrowest row whose window contains each `u`."""
        return self._panel_resolutions[self.panels.find_panel_indices(u)]

    def convert_to_theta(self, u: Floats) -> Floats:
        """Convert stabilised points to theta, mapping the outer edges exactly to `bounds`."""
        first_edge, last_edge = self.panels.edges[[0, -1]]
        theta = np.clip(self.unstabilise(np.maximum(u, first_edge)), *self.bounds)
        return np.where(
            u <= first_edge, self.bounds[0], np.where(u >= last_edge, self.bounds[1], theta)
        )

    def find_local_maxima(self, coefficients: Floats, min_value: float) -> Floats:
        """Return the local maxima, near or above `min_value`, of a weighted sum of likelihoods."""
        sums = {layer: np.zeros((len(layer), CHEBYSHEV_ORDER)) for layer in self.layers}
        for tile in self.tiles:
            values = tile.compute_node_likelihoods() @ coefficients[tile.rows]
            sums[tile.layer][tile.panels] += values.reshape(-1, CHEBYSHEV_ORDER)
        panels, node_values = _sum_piecewise_polynomials(list(sums.items()))
        return self.convert_to_theta(panels.find_local_maxima(node_values, min_value))


class LikelihoodMatrix:
    """The likelihoods of a problem's rows, with one column for each of the sorted `points`.

    With a finite-difference `stencil` of shape (atom_count, 3, 3), each atom has three `points`
    and three columns: the stencil's linear combinations of the likelihood at those points. A tile
    with more atoms than nodes is stored as its likelihoods at the nodes and a sparse interpolation
    basis, so the cost of a wide row does not depend on the number of atoms in its window.
    """

    def __init__(
        self, problem: MixtureProblem, points: Floats, stencil: Floats | None = None
    ) -> None:
        self._points, self._stencil = points, stencil
        columns_per_atom = 1 if stencil is None else 3
        self._shape = len(problem.row_proportions), len(points) * columns_per_atom
        u = problem.stabilise(points).reshape(len(points), columns_per_atom)
        atom_u = u[:, columns_per_atom // 2]
        starts = np.searchsorted(atom_u, problem.tile_intervals[0]).tolist()
        stops = np.searchsorted(atom_u, problem.tile_intervals[1], side="right").tolist()
        # For each non-empty block: its tile, atoms, columns, basis and cached entries.
        self._blocks: list[tuple[Tile, slice, slice, Any, Floats | None]] = []
        cache_capacity = _ATOM_CACHE_SIZE
        for tile, start, stop in zip(problem.tiles, starts, stops, strict=True):
            atoms, column_count = slice(start, stop), (stop - start) * columns_per_atom
            if not column_count:
                continue
            basis = entries = None
            if column_count > tile.node_count and len(points) > tile.node_count // 2:
                combinations = np.ones((column_count, 1, 1)) if stencil is None else stencil[atoms]
                basis = tile.layer.build_interpolation_matrix(u[atoms], tile.panels, combinations)
            elif (cache_capacity := cache_capacity - column_count * len(tile.windows)) >= 0:
                entries = self._compute_entries(tile, atoms)
            columns = slice(start * columns_per_atom, stop * columns_per_atom)
            self._blocks.append((tile, atoms, columns, basis, entries))

    def multiply(self, weights: Floats) -> Floats:
        """Return the matrix times `weights`, with one value for each row."""
        product = np.zeros(self._shape[0])
        for rows, columns, basis, entries in self._iterate_blocks():
            product[rows] = (
                weights[columns] if basis is None else weights[columns] @ basis
            ) @ entries
        return product

    def multiply_transposed(self, coefficients: Floats) -> Floats:
        """Return the transposed matrix times `coefficients`, with one value for each column."""
        product = np.zeros(self._shape[1])
        for rows, columns, basis, entries in self._iterate_blocks():
            block_product = entries @ coefficients[rows]
            product[columns] += block_product if basis is None else basis @ block_product
        return product

    def compute_gram_blocks(self, row_scales: Floats) -> list[HessianBlock]:
        """Return blocks that sum to the columns' Gram matrix, with each row times its scale.

        With a stencil, only the first two columns of each atom are included.
        """
        blocks: dict[tuple[int, ...], HessianBlock] = {}
        for rows, columns, basis, entries in self._iterate_blocks():
            start = columns.start
            if self._stencil is not None:
                start, is_included = start // 3 * 2, np.arange(columns.stop - start) % 3 < 2
                basis, entries = (
                    (None, entries[is_included]) if basis is None else (basis[is_included], entries)
                )
            scaled = entries * row_scales[rows]
            block = HessianBlock(start, scaled @ scaled.T, basis)
            key = (start, block.stop) if basis is None else (rows.start,)
            if key in blocks:
                blocks[key].core[:] += block.core
            else:
                blocks[key] = block
        return list(blocks.values())

    def _iterate_blocks(self) -> Iterator[tuple[slice, slice, Any, Floats]]:
        """Yield each block's rows, columns, interpolation basis or None, and transposed entries."""
        for tile, atoms, columns, basis, entries in self._blocks:
            if entries is None:
                entries = (
                    self._compute_entries(tile, atoms)
                    if basis is None
                    else tile.compute_node_likelihoods()
                )
            yield tile.rows, columns, basis, entries

    def _compute_entries(self, tile: Tile, atoms: slice) -> Floats:
        likelihoods = tile.windows.compute_likelihoods(self._points[atoms])
        if self._stencil is None:
            return likelihoods
        return (self._stencil[atoms] @ likelihoods).reshape(-1, len(tile.windows))


def _sum_piecewise_polynomials(
    terms: list[tuple[ChebyshevPanels, Floats]],
) -> tuple[ChebyshevPanels, Floats]:
    """Sum functions that are given as panels and node values, on the union of their panels.

    Pairwise summation refines each term a few times, instead of every term to the finest panels.
    """
    if len(terms) == 1:
        return terms[0]
    middle = len(terms) // 2
    left_panels, left_values = _sum_piecewise_polynomials(terms[:middle])
    right_panels, right_values = _sum_piecewise_polynomials(terms[middle:])
    union = ChebyshevPanels(np.union1d(left_panels.edges, right_panels.edges))
    return union, (
        left_panels.refine_values(left_values, union)
        + right_panels.refine_values(right_values, union)
    )
