"""Lookup tables, which give the outputs of many rows from a few exact evaluations.

A two-dimensional table lies on a `TableGrid`. Its second coordinate is the log width, divided into
bands that span a factor of about two. The first and last cells along the first coordinate collect
the rows that are outside the grid.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from priorfit.data.base import Data, Kind
from priorfit.data.negative_binomial import NegativeBinomial
from priorfit.numerics.arrays import Floats, Indices, exponentiate_in_place, iterate_blocks
from priorfit.numerics.interpolation import (
    SAMPLES_PER_CELL,
    ChebyshevInterpolator,
    CubicInterpolator,
    PatchSettings,
    compute_cell_indices,
)
from priorfit.posteriors.bayes_rule import estimate_nanoseconds_per_row
from priorfit.posteriors.evaluator import InterpolationScale, LookupTable, RowSource
from priorfit.priors.mixture_batch import MixtureBatch

#: Maps informative rows to their exact outputs, of shape (output_count, row_count).
ExactFunction = Callable[[Data], Floats]

#: What a table returns when it covers every row.
NO_INDICES = np.zeros(0, dtype=np.intp)

# Absolute tolerances, in standard errors or in a logarithm. They are this tight so that a row's
# outputs do not depend on how many other rows are evaluated with it.
_CUBIC_TOLERANCE = 2e-7
_PATCH_TOLERANCES = {"theta": 1e-6, "probability": 2e-6, "log": 1e-6}
# Replaces log(0) in a table. Its exponential underflows to 0.
_LOG_OF_ZERO = -800.0

# A cubic table has this many cells per row width, and at most this many in all.
_CUBIC_CELLS_PER_WIDTH, _MAX_CUBIC_CELLS = 48, 1 << 15
# It is built only if it can span this many widths with this many rows per exact evaluation.
_MIN_CUBIC_WIDTHS, _MIN_ROWS_PER_CUBIC_NODE = 8, 4
# Its range is chosen from a subsample of about this many rows.
_RANGE_SAMPLE_SIZE = 4096

# The cost of a two-dimensional table: nanoseconds per interpolated row, nanoseconds to set it up,
# and the smallest typical number of exact evaluations.
_PATCH_ROW_COST, _PATCH_FIXED_COST, _MIN_PATCH_NODES = 70, 5e6, 3000
# A patch is fitted if it has this many rows per node, and at least this many rows.
_MIN_ROWS_PER_PATCH_NODE, _MIN_PATCH_ROWS = 1.5, 48
# Nodes per patch along the estimate and the log width, and along a coordinate that varies alone.
_SURFACE_NODE_COUNTS, _CURVE_NODE_COUNT = (12, 10), 20
# Chebyshev terms in the error estimate. An oscillation between the nodes spreads over all terms,
# and on a curve two terms alone can be small by coincidence.
_SURFACE_ERROR_TERMS, _CURVE_ERROR_TERMS = 2, 7
# The largest span of a band in log width, its number of cells, and the largest number of bands.
_BAND_LOG_SPAN, _CELLS_PER_BAND, _MAX_BANDS = 0.7, 16, 40
# Counts below this are interpolated separately, each along the width alone.
_SMALL_COUNT_LIMIT = 64
# Cells per row width along the estimate.
_CELLS_PER_WIDTH = 16
# The length of an initial patch in cells. Its nodes are then less than a width apart, so no
# variation of the outputs falls between them.
_PATCH_LENGTH = 8 * _CELLS_PER_WIDTH
# Limits on a grid's memory: its cells, and its initial patches on each side of the centre.
_MAX_GRID_CELLS, _MAX_PATCHES_PER_SIDE = 1 << 19, 128
# Within those limits, each side has this many initial patches, and one more for so many rows.
_MIN_PATCHES_PER_SIDE, _ROWS_PER_EXTRA_PATCH = 4, 1000
# Rows per block when scanning the data, which bounds the temporary arrays.
_SCAN_BLOCK_ROWS = 1 << 16

_ARE_TABLES_ENABLED = ContextVar("are_lookup_tables_enabled", default=True)


@contextmanager
def disable_lookup_tables() -> Iterator[None]:
    """Evaluate every row exactly within this context, in the current thread."""
    token = _ARE_TABLES_ENABLED.set(False)
    try:
        yield
    finally:
        _ARE_TABLES_ENABLED.reset(token)


def are_lookup_tables_enabled() -> bool:
    """Return False within `disable_lookup_tables`."""
    return _ARE_TABLES_ENABLED.get()


def build_lookup_tables(
    data: Data,
    prior: MixtureBatch,
    scale: InterpolationScale,
    compute_node_values: ExactFunction,
    compute_row_values: ExactFunction,
) -> list[LookupTable]:
    """Build the tables that amortise their cost. They do not depend on the row order.

    Parameters
    ----------
    data : Data
        The rows that the tables should cover.
    prior : MixtureBatch
        Determines the cost of an exact evaluation, and the centre of the grid.
    scale : {"theta", "probability", "log"}
        The kind of the outputs.
    compute_node_values : ExactFunction
        Gives the outputs at the nodes of a table.
    compute_row_values : ExactFunction
        Gives outputs that are not interpolated, so its errors need not be smooth.

    Returns
    -------
    list of LookupTable
        To be tried in order.
    """
    if not are_lookup_tables_enabled():
        return []
    row_cost, possible_rows = estimate_nanoseconds_per_row(data, prior.parts), data.possible_rows()
    patch_cost = len(data) * _PATCH_ROW_COST + _PATCH_FIXED_COST + _MIN_PATCH_NODES * row_cost
    if possible_rows is not None and len(possible_rows) * row_cost < 2 * patch_cost:
        return [build_enumerated_table(compute_node_values(possible_rows))]
    if table := _build_cubic_table(data, compute_node_values, scale):
        return [table]
    if len(data) * row_cost < patch_cost:
        return []
    if max(find_varying_columns(data)) > 1:
        # No grid has a third coordinate, but counts often repeat with all their parameters.
        # Subclasses with further columns are excluded: those columns are not in the key.
        has_key = type(data) is NegativeBinomial
        return [_build_distinct_row_table(compute_row_values)] if has_key else []
    min_width, max_width, has_counts = np.inf, 0.0, data.support[0] == 0
    for rows in _iterate_informative_blocks(data):
        width = rows.width()
        min_width, max_width = min(min_width, width.min()), max(max_width, width.max())
        observations = rows.get_observations()
        has_counts = has_counts and np.array_equal(observations, observations.round())
    if min_width > max_width:
        return []
    grids: list[TableGrid] = [CountGrid(data, min_width, max_width)] if has_counts else []
    centre = float(prior.quantile(np.array(0.5))[0])
    grids.append(EstimateGrid(data, min_width, max_width, centre))
    tables = [
        table
        for grid, row_counts in zip(grids, _count_rows_per_cell(data, grids), strict=True)
        if (table := _build_patch_table(grid, row_counts, compute_node_values, scale))
    ]
    return [*tables, _build_distinct_row_table(compute_row_values)] if has_counts else tables


def build_enumerated_table(possible_values: Floats) -> LookupTable:
    """Return the table of `possible_values`: the outputs for each of `data.possible_rows()`."""

    def fill_rows(source: RowSource, out: Floats) -> Indices:
        for block in iterate_blocks(len(source.data)):
            indices = source.data.take(block).positions()
            for table_values, values in zip(possible_values, out, strict=True):
                table_values.take(indices, out=values[block], mode="wrap")
        return NO_INDICES

    return fill_rows


def find_varying_columns(data: Data) -> list[int]:
    """Return the indices of the columns, other than the weights, that differ between rows."""
    columns = enumerate(data.columns.items())
    return [index for index, (name, column) in columns if column.ndim and name != "weights"]


def compute_error_unit(data: Data, u: Floats, width: Floats, scale: InterpolationScale) -> Floats:
    """Return the unit of a tolerance: for theta, the standard error at stabilised estimate `u`."""
    if scale != "theta":
        return np.ones(u.shape)
    start = np.maximum(u - width / 2, data.get_stabilised_support()[0])
    return data.unstabilise(start + width) - data.unstabilise(start)


def convert_to_table_scale(values: Floats, scale: InterpolationScale) -> Floats:
    """Return the logarithms of probabilities, to keep their relative accuracy; others unchanged."""
    if scale != "probability":
        return values
    with np.errstate(divide="ignore"):
        return np.maximum(np.log(values), _LOG_OF_ZERO)


def convert_from_table_scale(values: Floats, scale: InterpolationScale) -> None:
    """Invert `convert_to_table_scale` in place, for `values` of shape (output_count, row_count)."""
    if scale == "probability":
        for block in iterate_blocks(values.shape[1]):
            exponentiate_in_place(np.fmin(values[:, block], 0, out=values[:, block]))


class TableGrid(ABC):
    """Coordinates (a, b), in cells, for rows that an observation and a width determine."""

    #: The number of cells along each coordinate.
    shape: tuple[int, int]
    settings: PatchSettings

    def __init__(self, data: Data, min_width: float, max_width: float) -> None:
        self._data, self._min_width = data, min_width
        # The margin keeps the widest row inside the last band.
        span = min(float(np.log(max_width / min_width)) * (1 + 1e-9), _MAX_BANDS * _BAND_LOG_SPAN)
        self._band_count = max(int(np.ceil(span / _BAND_LOG_SPAN)), 1)
        self._cells_per_band = _CELLS_PER_BAND if span else 1
        self._log_width_step = span / (self._band_count * self._cells_per_band)

    def compute_coordinates(self, rows: Data) -> tuple[Floats, Floats]:
        """Return the coordinates of informative `rows`."""
        a, b = np.empty(len(rows)), np.zeros(len(rows))
        for block in iterate_blocks(len(rows)):
            subset, block_b = rows.take(block), b[block]
            if self._log_width_step:
                log_widths = np.log(subset.width() / self._min_width)
                np.multiply(log_widths, 1 / self._log_width_step, out=block_b)
            outside_indices = np.flatnonzero(block_b >= self.shape[1])
            block_b[outside_indices] = 0
            block_a = self._compute_first_coordinate(subset, block_b)
            np.clip(block_a, 0, self.shape[0] - 1, out=a[block])
            a[block][outside_indices] = 0
        return a, b

    @abstractmethod
    def build_node_rows(self, a: Floats, b: Floats) -> Data:
        """Return the rows at nodes of shape (patch_count, nodes_per_patch), flattened.

        Some may have an estimate outside the support.
        """

    @abstractmethod
    def _compute_first_coordinate(self, rows: Data, b: Floats) -> Floats: ...

    def _compute_width(self, b: Floats) -> Floats:
        return self._min_width * np.exp(b * self._log_width_step)

    def _build_settings(self, patch_length: int, node_counts: tuple[int, int]) -> PatchSettings:
        return PatchSettings(
            (patch_length, self._cells_per_band),
            node_counts,
            _SURFACE_ERROR_TERMS if min(node_counts) > 1 else _CURVE_ERROR_TERMS,
            max(_MIN_ROWS_PER_PATCH_NODE * node_counts[0] * node_counts[1], _MIN_PATCH_ROWS),
        )


class CountGrid(TableGrid):
    """One cell for each small count. An atom at 0 makes the outputs jump between counts 0 and 1."""

    def __init__(self, data: Data, min_width: float, max_width: float) -> None:
        super().__init__(data, min_width, max_width)
        self.shape = _SMALL_COUNT_LIMIT + 2, self._band_count * self._cells_per_band
        node_count = _CURVE_NODE_COUNT if self._log_width_step else 1
        self.settings = self._build_settings(1, (1, node_count))

    def build_node_rows(self, a: Floats, b: Floats) -> Data:
        rows = self._data.from_estimates(np.zeros(a.size), self._compute_width(b.ravel()))
        columns = dict(rows.columns)
        columns[next(iter(columns))] = np.floor(a.ravel()) - 1
        return self._data.from_validated_columns(None, **columns)

    def _compute_first_coordinate(self, rows: Data, b: Floats) -> Floats:
        return rows.get_observations() + 1.0


class EstimateGrid(TableGrid):
    """The stabilised estimate around `centre`, scaled by the smallest width of each band."""

    def __init__(self, data: Data, min_width: float, max_width: float, centre: float) -> None:
        super().__init__(data, min_width, max_width)
        b_cell_count = self._band_count * self._cells_per_band
        half_length = _PATCH_LENGTH * min(
            len(data) // _ROWS_PER_EXTRA_PATCH + _MIN_PATCHES_PER_SIDE,
            _MAX_GRID_CELLS // (2 * _PATCH_LENGTH * b_cell_count),
            _MAX_PATCHES_PER_SIDE,
        )
        self.shape = 2 * (half_length + _PATCH_LENGTH), b_cell_count
        node_counts = _SURFACE_NODE_COUNTS if self._log_width_step else (_CURVE_NODE_COUNT, 1)
        self.settings = self._build_settings(_PATCH_LENGTH, node_counts)
        band_starts = self._cells_per_band * np.arange(float(self._band_count))
        self._cell_lengths = self._compute_width(band_starts) / _CELLS_PER_WIDTH
        with np.errstate(divide="ignore"):
            u_min, u_centre = data.stabilise(np.array([data.support[0], centre]))
        # Patches that are symmetric about 0 preserve the ties between x and -x.
        starts = np.round(u_centre / self._cell_lengths / _PATCH_LENGTH) * _PATCH_LENGTH
        self._origins = np.maximum(starts - half_length, u_min / self._cell_lengths) - _PATCH_LENGTH

    def build_node_rows(self, a: Floats, b: Floats) -> Data:
        # The upper edge of a patch belongs to the band of its first node.
        bands = (b[:, :1] // self._cells_per_band).astype(np.intp)
        u = ((a + self._origins[bands]) * self._cell_lengths[bands]).ravel()
        return self._data.from_estimates(self._data.unstabilise(u), self._compute_width(b.ravel()))

    def _compute_first_coordinate(self, rows: Data, b: Floats) -> Floats:
        bands = (b * (1 / self._cells_per_band)).astype(np.intp)
        a = rows.stabilise(rows.estimate()) / self._cell_lengths.take(bands)
        a -= self._origins.take(bands)
        return a


def _build_distinct_row_table(compute_values: ExactFunction) -> LookupTable:
    """Return the table that evaluates each distinct row once."""

    def fill_rows(source: RowSource, out: Floats) -> Indices:
        keys = source.data.get_observations() + 1j * source.data.width()
        if (shapes := source.data.shape()) is not None and shapes.ndim:
            keys = np.unique(keys, return_inverse=True)[1] + 1j * shapes
        _, distinct_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
        out[:] = compute_values(source.data.take(distinct_indices))[:, inverse]
        return NO_INDICES

    return fill_rows


def _build_cubic_table(
    data: Data, compute_values: ExactFunction, scale: InterpolationScale
) -> LookupTable | None:
    """Interpolate over the densest range of the estimates, if all rows have the same width."""
    cell_count = min(len(data) // (_MIN_ROWS_PER_CUBIC_NODE * SAMPLES_PER_CELL), _MAX_CUBIC_CELLS)
    if cell_count < _MIN_CUBIC_WIDTHS * _CUBIC_CELLS_PER_WIDTH or find_varying_columns(data) != [0]:
        return None
    sample = data.take(slice(None, None, len(data) // _RANGE_SAMPLE_SIZE + 1))
    sample = sample.take_informative(sample.row_kinds() == Kind.INFORMATIVE)
    if not len(sample):
        return None
    width = sample.width()
    step = float(width) / _CUBIC_CELLS_PER_WIDTH
    estimates = np.sort(data.stabilise(sample.estimate()))
    stops = np.searchsorted(estimates, estimates + cell_count * step, side="right")
    densest_start = int((stops - np.arange(len(estimates))).argmax())
    estimates = estimates[densest_start : stops[densest_start]]
    # Cells that are symmetric about 0 preserve the ties between x and -x.
    start = step * float(np.floor((estimates[0] - 2 * width) / step))
    start = max(start, float(data.get_stabilised_support()[0]))
    cell_count = int((estimates[-1] + 2 * width - start) / step) + 1

    def sample_nodes(u: Floats) -> Floats:
        rows = data.from_estimates(data.unstabilise(u), width)
        return convert_to_table_scale(compute_values(rows), scale)

    tolerance = _CUBIC_TOLERANCE * float(compute_error_unit(data, np.array(start), width, scale))
    interpolator = CubicInterpolator(sample_nodes, start, step, cell_count, tolerance)

    def fill_rows(source: RowSource, out: Floats) -> Indices:
        remaining_indices = [NO_INDICES]
        for block in iterate_blocks(len(source.data)):
            u = data.stabilise(source.data.take(block).estimate())
            remaining_indices.append(block.start + interpolator.fill_values([u], out[:, block]))
            convert_from_table_scale(out[:, block], scale)
        return np.concatenate(remaining_indices)

    return fill_rows


def _build_patch_table(
    grid: TableGrid, row_counts: Indices, compute_values: ExactFunction, scale: InterpolationScale
) -> LookupTable | None:
    """Interpolate over both coordinates of `grid`, wherever `row_counts` are large enough."""

    def sample_nodes(a: Floats, b: Floats) -> tuple[Floats, Floats]:
        rows = grid.build_node_rows(a, b)
        valid_indices = np.flatnonzero(rows.estimate() <= rows.support[1])
        rows = rows.take(valid_indices)
        valid_values = convert_to_table_scale(compute_values(rows), scale)
        values, units = np.full((len(valid_values), a.size), np.nan), np.full(a.size, np.nan)
        values[:, valid_indices] = valid_values
        u = rows.stabilise(rows.estimate())
        units[valid_indices] = compute_error_unit(rows, u, rows.width(), scale)
        return values, _PATCH_TOLERANCES[scale] * units

    interpolator = ChebyshevInterpolator(sample_nodes, row_counts, grid.settings)

    def fill_rows(source: RowSource, out: Floats) -> Indices:
        remaining_indices = interpolator.fill_values(grid.compute_coordinates(source.data), out)
        out[:, remaining_indices] = 0
        convert_from_table_scale(out, scale)
        return remaining_indices

    return fill_rows if interpolator.patch_count else None


def _count_rows_per_cell(data: Data, grids: list[TableGrid]) -> list[Indices]:
    """Count the rows in each cell of each grid, omitting those that lie on an earlier grid."""
    row_counts = [np.zeros(grid.shape, dtype=np.intp) for grid in grids]
    for rows in _iterate_informative_blocks(data):
        for grid, counts in zip(grids, row_counts, strict=True):
            a, b = grid.compute_coordinates(rows)
            np.add.at(counts.reshape(-1), compute_cell_indices(a, b, grid.shape[1]), 1)
            if grid is not grids[-1]:
                rows = rows.take(np.flatnonzero((a == 0) | (a == grid.shape[0] - 1)))
    for grid, counts in zip(grids, row_counts, strict=True):
        patch_length = grid.settings.shape[0]
        counts[:patch_length] = counts[-patch_length:] = 0
    return row_counts


def _iterate_informative_blocks(data: Data) -> Iterator[Data]:
    """Yield the informative rows, whatever their weights, in blocks."""
    for block in iterate_blocks(len(data), _SCAN_BLOCK_ROWS):
        rows = data.take(block)
        if not rows.is_all_informative:
            rows = rows.take_informative(rows.row_kinds() == Kind.INFORMATIVE)
        if len(rows):
            yield rows
