"""Piecewise polynomial interpolation of smooth functions at Chebyshev points."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from priorfit.numerics.arrays import Floats, Indices

#: Points on each panel. They fit a normal curve on a panel 4 sd long to about 1e-10.
CHEBYSHEV_ORDER = 20

# The Chebyshev points on [-1, 1], and the matrix that maps values there to a Chebyshev series.
_NODES = -np.cos(np.pi * np.arange(CHEBYSHEV_ORDER) / (CHEBYSHEV_ORDER - 1))
_VALUES_TO_SERIES = np.linalg.inv(chebyshev.chebvander(_NODES, CHEBYSHEV_ORDER - 1)).T
# The grid on which each panel is searched for sign changes of the slope.
_SEARCH_GRID = np.linspace(-1, 1, 65)
_GRID_SPACING = _SEARCH_GRID[1] - _SEARCH_GRID[0]


def _build_derivative_matrix(order: int) -> Floats:
    """Return the matrix that maps a panel's values to a derivative on the search grid."""
    return _VALUES_TO_SERIES @ chebyshev.chebval(
        _SEARCH_GRID, chebyshev.chebder(np.eye(CHEBYSHEV_ORDER), order)
    )


_VALUES_TO_SLOPES, _VALUES_TO_CURVATURES = _build_derivative_matrix(1), _build_derivative_matrix(2)


@dataclass(frozen=True, eq=False)
class ChebyshevPanels:
    """Adjacent intervals. A function on them has shape (panel_count, CHEBYSHEV_ORDER)."""

    edges: Floats

    def __len__(self) -> int:
        return len(self.edges) - 1

    @cached_property
    def lengths(self) -> Floats:
        """The length of each panel."""
        return np.diff(self.edges)

    @cached_property
    def nodes(self) -> Floats:
        """The interpolation nodes of each panel."""
        return self.edges[:-1, None] + self.lengths[:, None] * ((_NODES + 1) / 2)

    def find_panel_indices(self, points: Floats) -> Indices:
        """Return the index of the panel that contains each point."""
        return np.searchsorted(self.edges[1:-1], points, side="right")

    def build_interpolation_matrix(self, points: Floats, panels: slice, stencil: Floats) -> Any:
        """Return the sparse matrix that maps the values on `panels` to stencils at `points`.

        `points` has a row for each cluster of close points. `stencil` has a matrix for each
        cluster, whose rows are linear combinations of the values at its points.
        """
        from scipy.sparse import csr_array

        panel_indices = np.clip(
            self.find_panel_indices(points.mean(axis=1)), panels.start, panels.stop - 1
        )
        polynomials = chebyshev.chebvander(
            self._standardise_points(panel_indices[:, None], points), CHEBYSHEV_ORDER - 1
        )
        entries = (stencil @ polynomials).reshape(-1, CHEBYSHEV_ORDER) @ _VALUES_TO_SERIES.T
        offsets = np.repeat(panel_indices - panels.start, stencil.shape[1]) * CHEBYSHEV_ORDER
        columns = offsets[:, None] + np.arange(CHEBYSHEV_ORDER)
        return csr_array(
            (entries.ravel(), columns.ravel(), CHEBYSHEV_ORDER * np.arange(len(entries) + 1)),
            shape=(len(entries), (panels.stop - panels.start) * CHEBYSHEV_ORDER),
        )

    def refine_values(self, values: Floats, finer: "ChebyshevPanels") -> Floats:
        """Interpolate `values` at the nodes of `finer`, whose edges include these edges."""
        panel_indices = self.find_panel_indices(finer.edges[:-1])
        series = (values @ _VALUES_TO_SERIES)[panel_indices].T[:, :, None]
        points = self._standardise_points(panel_indices[:, None], finer.nodes)
        return np.asarray(chebyshev.chebval(points, series, tensor=False), dtype=float)

    def find_local_maxima(self, values: Floats, min_value: float) -> Floats:
        """Locate every local maximum, including the ends, on panels that reach `min_value`."""
        candidates = np.flatnonzero(values.max(axis=1) >= min_value)
        values = values[candidates] - values[candidates, :1]
        slopes, curvatures = (
            (values @ _VALUES_TO_SLOPES).ravel(),
            (values @ _VALUES_TO_CURVATURES).ravel(),
        )
        is_increasing = slopes > 0
        crossings = np.flatnonzero(is_increasing[:-1] & ~is_increasing[1:])
        panel, grid_index = np.divmod(crossings, len(_SEARCH_GRID))
        # The zero of the slope: a secant, then a Newton step on its cubic Hermite interpolant.
        slope_change = slopes[crossings + 1] - slopes[crossings]
        t = -slopes[crossings] / slope_change
        left_residual, right_residual = (
            curvatures[crossings] * _GRID_SPACING - slope_change,
            curvatures[crossings + 1] * _GRID_SPACING - slope_change,
        )
        t = np.clip(
            t - t * (1 - t) * (left_residual * (1 - t) - right_residual * t) / slope_change, 0, 1
        )
        fraction = np.minimum((grid_index + t) * (_GRID_SPACING / 2), 1)
        maxima = self.edges[candidates[panel]] + self.lengths[candidates[panel]] * fraction
        is_start_maximum = len(candidates) and candidates[0] == 0 and not is_increasing[0]
        is_end_maximum = len(candidates) and candidates[-1] == len(self) - 1 and is_increasing[-1]
        return np.concatenate(
            [
                self.edges[:1] if is_start_maximum else [],
                maxima,
                self.edges[-1:] if is_end_maximum else [],
            ]
        )

    def _standardise_points(self, panel_indices: Indices, points: Floats) -> Floats:
        """Map `points` linearly so that their panels become [-1, 1]."""
        return 2 * (points - self.edges[panel_indices]) / self.lengths[panel_indices] - 1
