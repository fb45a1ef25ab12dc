"""Likelihood windows, and the interpolation panels that cover them.

A row's window is the interval of theta outside which its likelihood is negligible. Panels divide
the stabilised scale into intervals on which the likelihoods are close to polynomials. Every panel
edge is a multiple of ``base_length * 2**level``, so the edges for a subset of the rows are a subset
of the edges for all rows.
"""

from dataclasses import dataclass, replace

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import (
    Floats,
    Indices,
    RowSelector,
    exponentiate_differences,
    find_run_starts,
)
from priorfit.numerics.chebyshev import ChebyshevPanels

#: A likelihood is treated as 0 where its logarithm is this far below its maximum.
LOG_LIKELIHOOD_CUTOFF = 32.0
# The lower limit on a row's resolution, in floating-point spacings at its mode, so that
# interpolation nodes stay distinct.
_MIN_RESOLUTION_ULPS = 64
# Up to this panel count, all rows form one layer, whatever their levels.
_MAX_SINGLE_LAYER_PANEL_COUNT = 32
# A layer of heavy-tailed rows is bisected if it exceeds both this panel count and this product of
# row count and panel count, which is proportional to the size of its likelihood matrix.
_MAX_HEAVY_TAILED_PANEL_COUNT = 64
_MAX_HEAVY_TAILED_ENTRY_COUNT = 100_000


@dataclass(frozen=True, eq=False)
class LikelihoodWindows:
    """Rows, each with the window [`lower`, `upper`] of theta on which its likelihood matters.

    `mode` maximises the row's likelihood within the bounds of the prior, and `log_ratio_at_mode`
    is the row's `log_ratio` there.
    """

    data: Data
    mode: Floats
    log_ratio_at_mode: Floats
    lower: Floats
    upper: Floats

    @classmethod
    def from_data(cls, data: Data, lower_bound: float, upper_bound: float) -> "LikelihoodWindows":
        """Compute the windows of informative rows, for a prior on [lower_bound, upper_bound]."""
        estimate = data.estimate()
        mode = np.clip(estimate, lower_bound, upper_bound)
        log_ratio = np.where(mode == estimate, 0, data.log_ratio(mode))
        lower, upper = data.reach(LOG_LIKELIHOOD_CUTOFF - log_ratio)
        return cls(
            data,
            mode,
            log_ratio,
            np.clip(lower, lower_bound, mode),
            np.clip(upper, mode, upper_bound),
        )

    def __len__(self) -> int:
        return len(self.mode)

    def select_rows(self, rows: RowSelector) -> "LikelihoodWindows":
        """Return the windows of the selected `rows`."""
        arrays = (self.mode, self.log_ratio_at_mode, self.lower, self.upper)
        return LikelihoodWindows(self.data.take(rows), *(values[rows] for values in arrays))

    def shift_to_origin(self) -> tuple["LikelihoodWindows", float]:
        """Subtract the midrange of the modes, and return the windows and the subtracted origin.

        Far from 0, floats are too coarse for the last iterations of a large fit. The origin is 0
        unless theta is a location parameter and the subtraction is exact.
        """
        min_mode, max_mode = self.mode.min(), self.mode.max()
        origin = float(min_mode + (max_mode - min_mode) / 2)
        data = self.data.shift_estimates(-origin) if max_mode - min_mode < abs(origin) / 2 else None
        if data is None:
            return self, 0.0
        return LikelihoodWindows(
            data,
            self.mode - origin,
            self.log_ratio_at_mode,
            self.lower - origin,
            self.upper - origin,
        ), origin

    def compute_resolution(self) -> Floats:
        """Return the length scale of each row's likelihood, on the stabilised scale."""
        # For an estimate far outside the bounds, the likelihood decays over much less than a width.
        steepness = np.sqrt(1 - self.log_ratio_at_mode / 2)
        min_resolution = _MIN_RESOLUTION_ULPS * np.spacing(np.abs(self.data.stabilise(self.mode)))
        return np.maximum(self.data.resolution() / steepness, min_resolution)

    def compute_likelihoods(self, theta: Floats) -> Floats:
        """Return the likelihoods at `theta` relative to the mode, with rows on a new last axis."""
        return exponentiate_differences(
            self.data.log_ratio(theta[..., None]), self.log_ratio_at_mode
        )

    def find_connected_components(self) -> tuple[Indices, Indices]:
        """Return a row order, and the start in it of each component of overlapping windows."""
        order = np.argsort(self.lower)
        max_upper = np.maximum.accumulate(self.upper[order])
        return order, np.flatnonzero(np.append(True, self.lower[order][1:] > max_upper[:-1]))


@dataclass(frozen=True, eq=False)
class PanelLayout:
    """The panel lengths that the rows require, on the stabilised scale.

    Row i requires panels of length ``base_length * 2**levels[i]`` on its core, and accepts longer
    ones on the rest of its window. `windows` and `cores` have shape (2, row_count). Without heavy
    tails `cores` is None, and the requirement applies to the entire window. `bounds` is the
    interval to cover.
    """

    base_length: float
    bounds: Floats
    levels: Indices
    windows: Floats
    cores: Floats | None

    def select_rows(self, rows: Indices) -> "PanelLayout":
        """Return the layout of the selected `rows`."""
        cores = None if self.cores is None else self.cores[:, rows]
        return replace(self, levels=self.levels[rows], windows=self.windows[:, rows], cores=cores)

    def compute_edges(self) -> Floats:
        """Return panel edges that cover every window. Outside a core, panel lengths double."""
        if self.cores is None:
            return self._expand_runs(*self._find_runs(self.windows, self.levels)[:3])
        first, last, levels, order, run_starts = self._find_runs(self.cores, self.levels)
        lower = np.minimum.reduceat(self.windows[0, order], run_starts)
        upper = np.maximum.reduceat(self.windows[1, order], run_starts)
        lengths = np.ldexp(self.base_length, levels)
        core_lower, core_upper = first * lengths, last * lengths
        doublings = np.log2(
            np.maximum(np.maximum(core_lower - lower, upper - core_upper) / lengths, 1)
        )
        level_counts = np.ceil(doublings).astype(np.intp) + 1
        run_indices = np.repeat(np.arange(len(level_counts)), level_counts)
        levels = (
            levels[run_indices]
            + np.arange(len(run_indices))
            - (np.cumsum(level_counts) - level_counts)[run_indices]
        )
        lengths = np.ldexp(self.base_length, levels)
        intervals = [
            np.maximum(core_lower[run_indices] - lengths, lower[run_indices]),
            np.minimum(core_upper[run_indices] + lengths, upper[run_indices]),
        ]
        return self._expand_runs(*self._find_runs(np.array(intervals), levels)[:3])

    def build_panels(self, edges: Floats) -> ChebyshevPanels:
        """Return the panels with these `edges`, clipped to `bounds`."""
        interior_edges = edges[(edges > self.bounds[0]) & (edges < self.bounds[1])]
        return ChebyshevPanels(np.unique(np.concatenate([self.bounds, interior_edges])))

    def split_into_layers(self, panels: ChebyshevPanels) -> list[tuple[Indices, ChebyshevPanels]]:
        """Return groups of rows with their coarsest sufficient panels. `panels` serve all rows."""
        layers = [(np.arange(len(self.levels)), panels)]
        if len(panels) > _MAX_SINGLE_LAYER_PANEL_COUNT and self.levels.max() > 1:
            keys = self.levels // 2
            layers = [self._build_layer(np.flatnonzero(keys == key)) for key in np.unique(keys)]
        if self.cores is None:
            return layers
        # A heavy-tailed row overlaps every panel of its layer, so large layers are bisected.
        pending_layers, layers = layers, []
        while pending_layers:
            rows, panels = pending_layers.pop()
            if (
                len(panels) > _MAX_HEAVY_TAILED_PANEL_COUNT
                and len(rows) * len(panels) > _MAX_HEAVY_TAILED_ENTRY_COUNT
            ):
                panel_indices = panels.find_panel_indices(self.cores[:, rows].mean(axis=0))
                if np.ptp(panel_indices) > _MAX_HEAVY_TAILED_PANEL_COUNT // 4:
                    is_left = panel_indices <= (panel_indices.min() + panel_indices.max()) / 2
                    pending_layers += [
                        self._build_layer(rows[~is_left]),
                        self._build_layer(rows[is_left]),
                    ]
                    continue
            layers.append((rows, panels))
        return layers

    def _build_layer(self, rows: Indices) -> tuple[Indices, ChebyshevPanels]:
        return rows, self.build_panels(self.select_rows(rows).compute_edges())

    def _find_runs(
        self, intervals: Floats, levels: Indices
    ) -> tuple[Floats, Floats, Indices, Indices, Indices]:
        """Cover `intervals` with runs of equal panels, one for each level and first panel.

        Return each run's first and last edge as multiples of its panel length, and its level; then
        the order that sorts the intervals by run, and each run's start in that order.
        """
        lengths = np.ldexp(self.base_length, levels)
        first, last = np.floor(intervals[0] / lengths), np.ceil(intervals[1] / lengths)
        order = np.lexsort((first, levels))
        run_starts = find_run_starts(levels[order], first[order])
        last = np.maximum.reduceat(last[order], run_starts)
        return first[order[run_starts]], last, levels[order[run_starts]], order, run_starts

    def _expand_runs(self, first: Floats, last: Floats, levels: Indices) -> Floats:
        """Return the sorted, distinct edges of the runs from `_find_runs`."""
        multiples = np.minimum(
            first + np.arange((last - first).max() + 2)[:, None], np.maximum(last, first + 1)
        )
        return np.unique(np.ldexp(multiples, levels)) * self.base_length
