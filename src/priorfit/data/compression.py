"""Compression of any number of rows to a few thousand with nearly the same likelihood.

Widths are binned into bands, and variance-stabilised estimates into cells whose length is a
fraction of the band's width. A cell stores sums of its rows' natural statistics, so summaries of
separate blocks can be added. It is then replaced by at most four weighted rows with the same sums.

In a cell with origin t and width w, a row's statistics are its relative precision
r = (w / width)**2, stored as `excess` = r - 1, and `offset` = r * (estimate - t) / (the cell's
length). Both are of order 1 wherever the cell lies, so large estimates lose no precision.

Rows that differ in shape are also binned by shape, and a cell stores its mean shape. Rows that have
a sample size are binned by that instead, and a cell also stores its mean sample size.
"""

from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, Self, TypeVar

import numpy as np

from priorfit.data.base import SAMPLE_SIZE, Data
from priorfit.data.selection_check import build_score_histogram
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, find_run_starts

AnyData = TypeVar("AnyData", bound=Data)

# The length of a cell on the variance-stabilised scale, in widths.
_CELL_LENGTH = 0.25
# Minimum length of a cell relative to its origin. Beyond 2**53 widths from 0, a cell would be
# shorter than the spacing of floats.
_MIN_RELATIVE_CELL_LENGTH = 1e-15
# A band is the floats that share their exponent and first three mantissa bits: 8 bands an octave.
_BAND_SHIFT = 49
# Number of sums for each cell, excluding those of the shape and the sample size.
_MOMENT_COUNT = 7
# A within-cell variance of `offset` or `excess` below this is round-off.
_VARIANCE_TOLERANCE = 1e-10

# Cells near the bulk of the data are indexed directly in a dense table; others are sorted.
# Maximum number of cells in that table.
_MAX_TABLE_CELLS = 1 << 17
# Data with at most this many rows are only sorted, which avoids allocating the table.
_MAX_ROWS_WITHOUT_TABLE = 2048
# Maximum number of rows of the first block that are used to centre the table.
_MAX_PILOT_ROWS = 255
# The table extends this many bands beyond those of the first block, for the later blocks.
_BAND_MARGIN = 4
# Maximum distance from the median band, in bands (12 octaves), so that outliers add few cells.
_MAX_BAND_DISTANCE = 96
# Each band has this multiple of the pilot rows' range, in the narrowest cells, plus this margin.
_RANGE_MULTIPLE, _CELL_MARGIN = 3, 256


class _CellKeys(NamedTuple):
    """The width band, shape band and cell index of each row or cell."""

    bands: Indices
    shapes: Indices
    cells: Floats


@dataclass(frozen=True, eq=False)
class Summary(Generic[AnyData]):
    """The occupied cells of a set of rows, as returned by `summarise`.

    ``a + b`` is the summary of both sets of rows. It raises `InputError` if their likelihoods,
    settings or coarseness differ.

    Attributes
    ----------
    like : Data
        Data with the same likelihood and settings, and no rows.
    coarseness : int
        The argument of `summarise`.
    bands, shapes : ndarray of int, of shape (cell_count,)
        Each cell's band of widths, and its band of shapes or sample sizes.
    cells : ndarray of shape (cell_count,)
        Each cell's index along the variance-stabilised scale.
    sums : ndarray of shape (sum_count, cell_count)
        The total weight; the weighted sums of offset, offset**2, offset**3, excess, excess**2 and
        offset * excess; then those of the shape and the sample size, if the rows have them.

    Examples
    --------
    >>> import priorfit as pf
    >>> summarise(pf.Normal([0.11, 0.12, 50], se=1)).sums[0]
    array([2., 1.])
    """

    like: AnyData
    coarseness: int
    bands: Indices
    shapes: Indices
    cells: Floats
    sums: Floats

    def __add__(self, other: Self) -> "Summary[AnyData]":
        if type(other.like) is not type(self.like):
            raise InputError(f"cannot merge {self.like.name} and {other.like.name} data")
        for name in self.like.settings:
            if self.like.columns[name] != other.like.columns[name]:
                raise InputError(f"cannot merge {self.like.name} data that differ in {name}")
        if (SAMPLE_SIZE in self.like.columns) != (SAMPLE_SIZE in other.like.columns):
            raise InputError("cannot merge data that have a sample_size with data that have none")
        if other.coarseness != self.coarseness:
            raise InputError("cannot merge summaries that differ in coarseness")
        return _merge_summaries([self, other])

    def rows(self) -> AnyData:
        """Build weighted rows that have the same sums in every cell.

        Returns
        -------
        Data
            At most four rows for each cell. A cell of one or two rows is reproduced exactly.

        Examples
        --------
        >>> import priorfit as pf
        >>> rows = summarise(pf.Normal([0.1, 0.1, 50], se=1)).rows()
        >>> rows.x.round(9), rows.weights
        (array([ 0.1, 50. ]), array([2., 1.]))
        """
        cell_weight = self.sums[0]
        offset, offset_square, offset_cube, excess, excess_square, cross_moment = (
            self.sums[1:_MOMENT_COUNT] / cell_weight
        )
        variance = offset_square - offset**2
        has_variance = variance > _VARIANCE_TOLERANCE
        variance = np.where(has_variance, variance, 1.0)
        # The two-point Gauss rule matches three moments of the offset.
        third_moment = offset_cube - offset * (3 * offset_square - 2 * offset**2)
        node_midpoint = np.where(has_variance, third_moment / (2 * variance), 0)
        node_radius = np.sqrt(node_midpoint**2 + variance)
        signs = np.array([[-1.0], [1.0]])
        nodes = (node_midpoint + signs * node_radius) * has_variance
        node_weights = np.where(
            has_variance, (1 - signs * node_midpoint / node_radius) / 2, signs > 0
        )
        # The excess is its regression on the offset, plus or minus the residual standard deviation.
        slope = (cross_moment - offset * excess) / variance * has_variance
        residual_variance = excess_square - excess**2 - slope**2 * variance
        has_residual = residual_variance > _VARIANCE_TOLERANCE
        residual_sd = np.sqrt(residual_variance * has_residual)
        precision = 1 + excess + slope * nodes + signs[:, None] * residual_sd
        weights = cell_weight * node_weights * np.where(has_residual, 0.5, signs[:, None] > 0)

        width = _compute_band_width(self.bands, self.coarseness)
        step = _CELL_LENGTH * self.coarseness * width
        origin, length = _compute_cell_extent(self.like, self.cells, step)
        estimate = np.clip(origin + length * (offset + nodes) / precision, *self.like.support)
        has_weight = weights > 0
        rows = self.like.from_estimates(
            estimate[has_weight], (width / np.sqrt(precision))[has_weight], weights[has_weight]
        )
        attribute_means = [
            np.broadcast_to(sums / cell_weight, has_weight.shape)[has_weight]
            for sums in self.sums[_MOMENT_COUNT:]
        ]
        sizes = {SAMPLE_SIZE: attribute_means.pop()} if SAMPLE_SIZE in self.like.columns else {}
        rows = rows.with_shape(attribute_means[0]) if attribute_means else rows
        rows.columns |= sizes
        return rows


@dataclass(frozen=True, eq=False)
class Digest:
    """All that a fit needs from a set of rows: their summary and their row counts.

    ``a + b`` is the digest of both sets of rows. Pass it to `priorfit.fitting.fit_digest`.

    Attributes
    ----------
    summary : Summary
        The compressed fitted rows.
    census : dict of str to int
        The number of rows that are fitted, missing, exact, uninformative and weightless.

    Examples
    --------
    >>> import priorfit as pf
    >>> merged = Digest.of(pf.Normal([0.1, None], 1)) + Digest.of(pf.Normal([2.0], 1))
    >>> merged.census["fitted"], merged.census["missing"]
    (2, 1)
    """

    summary: Summary[Data]
    census: dict[str, int]
    #: The frequencies of abs(x) / se, which show whether estimates were selected for significance.
    score_histogram: Floats

    @classmethod
    def of(cls, data: Data) -> "Digest":
        """Build the digest of in-memory rows.

        Parameters
        ----------
        data : Data
            The rows, or one partition of them.

        Returns
        -------
        Digest

        Examples
        --------
        >>> import priorfit as pf
        >>> Digest.of(pf.Poisson([3, 3, 3, 3])).summary.rows().weights
        array([4.])
        """
        return cls(summarise(data), data.census, build_score_histogram(data))

    def __add__(self, other: "Digest") -> "Digest":
        census = {key: count + other.census[key] for key, count in self.census.items()}
        return Digest(
            self.summary + other.summary, census, self.score_histogram + other.score_histogram
        )


def summarise(data: AnyData, coarseness: int = 1) -> Summary[AnyData]:
    """Compress the fitted rows, in constant time for each row.

    Parameters
    ----------
    data : Data
        In-memory rows. Only informative rows with a positive weight are included.
    coarseness : {1, 2}, default 1
        With 2, cells and bands are twice as large.

    Returns
    -------
    Summary
        It can be added to other summaries. Its `rows` method gives the compressed data.

    Raises
    ------
    InputError
        If `coarseness` is neither 1 nor 2.

    Examples
    --------
    >>> import priorfit as pf
    >>> first, second = pf.Normal([0.11, 0.12, 0.13], 1), pf.Normal([0.14, 50], 1)
    >>> rows = (summarise(first) + summarise(second)).rows()
    >>> len(rows), round(float(rows.weights.sum()), 9)
    (3, 5.0)
    """
    if coarseness not in (1, 2):
        raise InputError(f"coarseness must be 1 or 2, but it is {coarseness!r}")
    return summarise_without_frequency_table(build_frequency_table(data), coarseness)


def summarise_without_frequency_table(data: AnyData, coarseness: int = 1) -> Summary[AnyData]:
    """Compress like `summarise`, but build no frequency table, so counts may be fractional."""
    no_indices = np.zeros(0, np.intp)
    template = data.take(no_indices)
    with np.errstate(divide="ignore"):
        sum_count = _MOMENT_COUNT + len(_get_attributes(template))
    empty = Summary(
        template, coarseness, no_indices, no_indices, np.zeros(0), np.zeros((sum_count, 0))
    )
    merged, pending = empty, []
    table = None
    for block in data.iterate_fitted_blocks():
        keys, terms = _bin_rows(block, coarseness)
        if table is None and len(data) > _MAX_ROWS_WITHOUT_TABLE:
            table = _DenseCellTable(empty, keys)
        remaining = table.add_rows(keys, terms) if table else np.arange(len(block))
        if len(remaining):
            columns: list[Any] = [
                values[remaining] if values.ndim else np.full(len(remaining), values)
                for values in (*keys, *_expand_terms(terms))
            ]
            pending.append(_replace_cells(empty, _CellKeys(*columns[:3]), np.array(columns[3:])))
        # Merging only when the pending cells outnumber the merged ones keeps the time near linear.
        if sum(len(part.cells) for part in pending) > max(len(merged.cells), _MAX_TABLE_CELLS):
            merged, pending = _merge_summaries([merged, *pending]), []
    return _merge_summaries([merged, *pending, table.build_summary() if table else empty])


def build_frequency_table(data: AnyData) -> AnyData:
    """Return the distinct fitted rows, weighted by frequency, or `data` without `possible_rows`."""
    distinct_rows = data.possible_rows()
    if distinct_rows is None:
        return data
    frequencies = np.zeros(len(distinct_rows))
    for block in data.iterate_fitted_blocks():
        np.add.at(frequencies, block.positions(), block.get_weight_column())
    table = distinct_rows.from_validated_columns(frequencies, **distinct_rows.columns)
    return table.take(frequencies > 0)


def compute_band_index(values: Floats, coarseness: int) -> Indices:
    """Return the band of each positive value: 8 an octave, or 4 at `coarseness` 2."""
    return np.asarray(values).view(np.int64) >> _BAND_SHIFT + coarseness - 1


class _DenseCellTable(Generic[AnyData]):
    """Directly indexed sums for the cells around those of the first block of rows.

    The last column of `sums` receives the rows that are outside the table, and is discarded.
    """

    def __init__(self, empty_summary: Summary[AnyData], first_keys: _CellKeys) -> None:
        self.empty_summary, cells = empty_summary, first_keys.cells
        coarseness = empty_summary.coarseness
        bands = np.broadcast_to(first_keys.bands, len(cells))
        self.first_shape = int(first_keys.shapes.min())
        self.shape_count = int(first_keys.shapes.max()) - self.first_shape + 1
        pilot = slice(None, None, len(cells) // _MAX_PILOT_ROWS + 1)
        locations = np.sort(cells[pilot] * _compute_band_width(bands[pilot], coarseness))
        median_band = int(np.median(bands[pilot]))
        self.first_band = max(int(bands.min()) - _BAND_MARGIN, median_band - _MAX_BAND_DISTANCE)
        last_band = min(int(bands.max()) + _BAND_MARGIN, median_band + _MAX_BAND_DISTANCE)
        band_count = last_band + 1 - self.first_band
        if bands.strides == (0,):
            self.first_band, band_count = median_band, 1
        widths = _compute_band_width(self.first_band + np.arange(band_count), coarseness)
        target_count = _RANGE_MULTIPLE * (locations[-1] - locations[0]) / widths[0] + _CELL_MARGIN
        max_count = _MAX_TABLE_CELLS // (band_count * self.shape_count)
        self.cells_per_band = int(min(target_count, max_count))
        median_cells = np.floor(locations[len(locations) // 2] / widths)
        self.first_cells = median_cells - self.cells_per_band // 2
        cell_count = band_count * self.shape_count * self.cells_per_band
        self.sums = np.zeros((len(empty_summary.sums), cell_count + 1))
        self.shared_excess: Floats | None = None

    def add_rows(self, keys: _CellKeys, terms: list[Floats]) -> Indices:
        """Add the rows whose cells are in the table, and return the indices of the others."""
        band_index, shape_index = keys.bands - self.first_band, keys.shapes - self.first_shape
        cell_index = keys.cells - self.first_cells.take(band_index, mode="clip")
        is_outside = (cell_index < 0) | (cell_index >= self.cells_per_band)
        if band_index.ndim:
            is_outside |= (band_index < 0) | (band_index >= len(self.first_cells))
        if shape_index.ndim:
            is_outside |= (shape_index < 0) | (shape_index >= self.shape_count)
        outside_rows = np.flatnonzero(is_outside)
        cell_index[outside_rows] = 0
        flat_index = cell_index.astype(np.intp)
        flat_index += (band_index * self.shape_count + shape_index) * self.cells_per_band
        flat_index[outside_rows] = -1
        if len(terms) < _MOMENT_COUNT:
            *terms, self.shared_excess = terms
        for sums, term in zip(self.sums, terms, strict=False):
            np.add.at(sums, flat_index, term)
        return outside_rows

    def build_summary(self) -> Summary[AnyData]:
        """Return the summary of the occupied cells."""
        flat_index = np.flatnonzero(self.sums[0, :-1])
        sums = self.sums[:, flat_index]
        if self.shared_excess is not None:
            sums = np.array(_expand_terms([*sums[:4], self.shared_excess]))
        outer_index, cell_index = np.divmod(flat_index, self.cells_per_band)
        band_index, shape_index = np.divmod(outer_index, self.shape_count)
        cells = self.first_cells[band_index] + cell_index
        keys = _CellKeys(self.first_band + band_index, self.first_shape + shape_index, cells)
        return _replace_cells(self.empty_summary, keys, sums)


def _compute_band_width(bands: Indices, coarseness: int) -> Floats:
    """Return the width at the midpoint of each band."""
    shift = _BAND_SHIFT + coarseness - 1
    return np.asarray(bands << shift | 1 << shift - 1).view(np.float64)


def _compute_cell_extent(likelihood: Data, cells: Floats, step: Floats) -> tuple[Floats, Floats]:
    """Return the origin and length, on the scale of theta, of cells of stabilised length `step`."""
    start = cells * step
    origin = likelihood.unstabilise(start)
    length = likelihood.unstabilise(start + step) - origin
    return origin, np.maximum(length, np.abs(origin) * _MIN_RELATIVE_CELL_LENGTH)


def _bin_rows(block: Data, coarseness: int) -> tuple[_CellKeys, list[Floats]]:
    """Return each row's cell and its terms of the sums.

    For a scalar width and no attributes, the terms are in the short form of `_expand_terms`.
    """
    width, estimate = np.asarray(block.width()), block.estimate()
    bands = compute_band_index(width, coarseness)
    band_width = _compute_band_width(bands, coarseness)
    step = _CELL_LENGTH * coarseness * band_width
    cells = np.floor(block.stabilise(estimate) / step)
    origin, length = _compute_cell_extent(block, cells, step)
    precision = (band_width / width) ** 2
    offset = (estimate - origin) * (precision / length)
    weights = block.get_weight_column()
    linear_term = weights * offset if "weights" in block.columns else offset
    square_term = linear_term * offset
    terms = [weights, linear_term, square_term, square_term * offset, precision - 1]
    if not (attributes := _get_attributes(block)):
        keys = _CellKeys(bands, np.zeros((), np.intp), cells)
        return keys, _expand_terms(terms) if width.ndim else terms
    keys = _CellKeys(bands, compute_band_index(1.0 + attributes[-1], coarseness), cells)
    return keys, [*_expand_terms(terms), *(weights * values for values in attributes)]


def _get_attributes(rows: Data) -> list[Floats]:
    """Return those of the shape and the sample size that `rows` have. The last sets the band."""
    attributes = rows.shape(), rows.columns.get(SAMPLE_SIZE)
    return [np.asarray(values, dtype=float) for values in attributes if values is not None]


def _expand_terms(terms: list[Floats]) -> list[Floats]:
    """Return all terms, given either all or the first four and the unweighted excess."""
    if len(terms) >= _MOMENT_COUNT:
        return terms
    weights, linear_term, square_term, cube_term, excess = terms
    excess_term = weights * excess
    offset_terms = linear_term, square_term, cube_term
    return [weights, *offset_terms, excess_term, excess_term * excess, linear_term * excess]


def _replace_cells(summary: Summary[AnyData], keys: _CellKeys, sums: Floats) -> Summary[AnyData]:
    return replace(summary, sums=sums, **keys._asdict())


def _merge_summaries(summaries: list[Summary[AnyData]]) -> Summary[AnyData]:
    bands = np.concatenate([summary.bands for summary in summaries])
    shapes = np.concatenate([summary.shapes for summary in summaries])
    cells = np.concatenate([summary.cells for summary in summaries])
    sums = np.concatenate([summary.sums for summary in summaries], axis=1)
    order = np.lexsort((cells, shapes, bands))
    bands, shapes, cells = bands[order], shapes[order], cells[order]
    starts = find_run_starts(bands, shapes, cells)
    sums = np.add.reduceat(sums.take(order, axis=1), starts, axis=1)
    keys = _CellKeys(bands[starts], shapes[starts], cells[starts])
    return _replace_cells(summaries[0], keys, sums)
