"""A confidence set for the prior, as chi-square tests on regions of the data.

Most data sets are one region. If widths vary greatly, or estimates span very many standard
errors, each region has its own test, and the regions share the error probability equally.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special
from scipy.interpolate import CubicSpline

from priorfit.data import Data, summarise
from priorfit.data.compression import build_frequency_table
from priorfit.errors import InputError
from priorfit.inference import cells
from priorfit.inference.fractional_programme import PearsonBall, minimise_pearson_statistic
from priorfit.numerics.arrays import Floats
from priorfit.numerics.statistics import compute_weighted_quantiles

# The grid of theta must resolve a band's smallest width and span its largest, so a band holds
# widths within this factor of its centre. Centres are a little further apart, so bands overlap.
_BAND_RADIUS, _BAND_SPACING = 3.0, 4.0
# A band needs this share of the rows near its centre. Other widths use the nearest band.
_MIN_BAND_SHARE = 0.1
# A band is split into two strata if that many rows have widths that vary by this factor.
_MIN_STRATIFIED_WEIGHT, _MIN_STRATIFIED_RATIO = 400, 1.5
# Cell sizes in widths, for one stratum and for two. Smaller cells only add degrees of freedom.
_CELL_SPACINGS = (0.5, 0.8)
# A window has cells within this many widths of its centre. Centres are that far apart.
_WINDOW_RADIUS = 12.0
# A window needs this weight near its centre. Other estimates use the nearest window.
_MIN_WINDOW_WEIGHT = 10
# The central window lies midway between these quantiles, and serves this share of its radius.
_BULK_LEVELS, _CENTRAL_SHARE = (0.01, 0.99), 0.75
# Centres are a multiple of this many widths from the mean. Both cell sizes divide it.
_ALIGNMENT = 4.0
# Grid spacing, as a fraction of a band's typical width and at most of its smallest.
_GRID_SPACING, _MAX_GRID_SPACING = 0.125, 0.35
# Cell probabilities are constant to 1e-12 at this many widths beyond the edges.
_GRID_MARGIN = 7.5
# The sample size is capped so that interpolation error stays far below the sampling error, for
# equal widths and for classes of widths.
_MAX_SAMPLE_SIZE, _MAX_CLASSIFIED_SAMPLE_SIZE = 1e7, 1e6
# The model is rejected if the best prior has a p-value below this.
_REJECTION_LEVEL = 1e-6


@dataclass(frozen=True)
class Region:
    """One test: the probabilities of its cells along a grid of locations, and their bounds."""

    locations: Floats
    interpolate_probabilities: CubicSpline
    ball: PearsonBall
    #: The prior that fits best, which sets the scale of the optimisation.
    atoms: Floats
    atom_weights: Floats


@dataclass(frozen=True)
class _Band:
    """Compressed rows with similar widths, and the precision classes that they represent."""

    rows: Data
    classes: range
    width: float

    @cached_property
    def window_centres(self) -> Floats:
        locations, weights = self.rows.stabilise(self.rows.estimate()), self.rows.weights
        spacing = _WINDOW_RADIUS * self.width
        low, high = compute_weighted_quantiles(locations, weights, _BULK_LEVELS)
        # Compression preserves the mean, so cells that are aligned with it do not depend on units.
        mean, unit = np.average(locations, weights=weights), _ALIGNMENT * self.width
        origin = mean + unit * np.rint(((low + high) / 2 - mean) / unit)
        # The central window takes the rows that are well inside it, and usually that is all.
        offsets = (locations - origin) / spacing
        offsets[np.abs(offsets) < _CENTRAL_SHARE] = 0
        steps, indices = np.unique(np.rint(offsets), return_inverse=True)
        window_weights = np.bincount(indices, weights)
        min_weight = min(_MIN_WINDOW_WEIGHT, window_weights.max())
        return origin + spacing * steps[window_weights >= min_weight]


class ConfidenceSet:
    """The priors that are consistent with `data`. The true one is, with probability `level`."""

    def __init__(self, data: Data, level: float) -> None:
        self._data = build_frequency_table(data)
        rows = summarise(self._data).rows()
        widths = np.broadcast_to(rows.width(), len(rows))
        self._unit = float(compute_weighted_quantiles(widths, rows.weights, [0.5])[0])
        self._bands = self._split_bands(rows, widths)
        self._region_count = sum(len(band.window_centres) for band in self._bands)
        self._error_probability = (1 - level) / self._region_count
        self._regions: dict[tuple[int, float], Region] = {}
        self._histograms: dict[tuple[int, float], list[cells.Histogram]] = {}

    def count_cells(self, locations: Floats, widths: Floats) -> None:
        """Build the histograms of these rows' regions, in one pass over the data per stratum."""
        keys = set(map(self._find_region_key, locations, widths)) - self._histograms.keys()
        for index in {index for index, _ in keys}:
            band = self._bands[index]
            strata, radius = self._split_strata(band), _WINDOW_RADIUS * band.width
            for stratum in strata:
                spacing = _CELL_SPACINGS[len(strata) - 1] * stratum.width
                edges_by_centre = {
                    centre: cells.select_edges(
                        stratum.rows, centre - radius, centre + radius, spacing, stratum.width
                    )
                    for band_index, centre in keys
                    if band_index == index
                }
                all_edges = np.unique(np.concatenate(list(edges_by_centre.values())))
                histogram = cells.build_histogram(
                    self._data, all_edges, stratum.classes, self._unit
                )
                for centre, edges in edges_by_centre.items():
                    self._histograms.setdefault((index, centre), []).append(
                        histogram.merge_cells(edges)
                    )

    def get_region(self, location: float, width: float) -> Region:
        """Return the test that is most informative about a row. Tests are built on first use."""
        index, centre = key = self._find_region_key(location, width)
        if key not in self._regions:
            self.count_cells(np.array([location]), np.array([width]))
            self._regions[key] = self._build_region(
                self._bands[index], centre, self._histograms[key]
            )
        return self._regions[key]

    def _find_region_key(self, location: float, width: float) -> tuple[int, float]:
        index = int(np.argmin([abs(np.log(band.width / width)) for band in self._bands]))
        centres = self._bands[index].window_centres
        return index, float(centres[np.abs(centres - location).argmin()])

    def _split_bands(self, rows: Data, widths: Floats) -> list[_Band]:
        steps, indices = np.unique(
            np.rint(np.log(widths / self._unit) / np.log(_BAND_SPACING)), return_inverse=True
        )
        shares = np.bincount(indices, rows.weights) / rows.weights.sum()
        centres = self._unit * _BAND_SPACING ** steps[(shares >= _MIN_BAND_SHARE) | (steps == 0)]
        limits = [np.array([centre / _BAND_RADIUS, centre * _BAND_RADIUS]) for centre in centres]
        if (slack := _BAND_RADIUS**2 * widths.min() / widths.max()) >= 1:
            limits = [np.array([widths.min() / slack**0.5, widths.max() * slack**0.5])]
        bands = []
        for band_limits in limits:
            first, last = cells.classify_widths(band_limits, self._unit).tolist()
            bands.append(self._select_band(rows, range(first, last + 1)))
        return bands

    def _select_band(self, rows: Data, classes: range) -> _Band:
        widths = np.broadcast_to(rows.width(), len(rows))
        row_classes = cells.classify_widths(widths, self._unit)
        is_included = (row_classes >= classes.start) & (row_classes < classes.stop)
        median = compute_weighted_quantiles(widths[is_included], rows.weights[is_included], [0.5])
        return _Band(rows.take(is_included), classes, float(median[0]))

    def _split_strata(self, band: _Band) -> list[_Band]:
        widths = band.rows.width()
        is_varied = widths.max() > _MIN_STRATIFIED_RATIO * widths.min()
        if not is_varied or band.rows.weights.sum() < _MIN_STRATIFIED_WEIGHT:
            return [band]
        middle, last = cells.classify_widths(np.array([band.width, widths.max()]), self._unit)
        boundary = int(min(middle + 1, last))
        ranges = range(band.classes.start, boundary), range(boundary, band.classes.stop)
        return [self._select_band(band.rows, classes) for classes in ranges]

    def _build_region(
        self, band: _Band, centre: float, histograms: list[cells.Histogram]
    ) -> Region:
        locations = _build_grid(band, histograms, centre)
        theta = band.rows.unstabilise(locations)
        weights = np.concatenate([histogram.cell_weights for histogram in histograms])
        expected = [cells.compute_expected_weights(band.rows, each, theta) for each in histograms]
        probabilities, proportions = np.hstack(expected) / weights.sum(), weights / weights.sum()
        is_classified = np.ptp(band.rows.width()) > np.spacing(band.width) * len(band.rows)
        max_size = _MAX_CLASSIFIED_SAMPLE_SIZE if is_classified else _MAX_SAMPLE_SIZE
        sample_size, df = min(weights.sum(), max_size), max(len(weights) - len(histograms), 1)
        spline = CubicSpline(locations, probabilities)

        midpoints = (theta[1:] + theta[:-1]) / 2
        controls = compute_control_points(probabilities, spline(band.rows.stabilise(midpoints)))
        min_limit, margin = special.chdtri([df, 1], self._error_probability)
        statistic, atom_weights = minimise_pearson_statistic(
            np.vstack([controls, probabilities[[0, -1]]]),
            proportions,
            sample_size,
            min_limit - margin,
        )
        if special.chdtrc(df, statistic) * self._region_count < _REJECTION_LEVEL:
            raise InputError(
                f"no prior is consistent with these {band.rows.name} data (the best has a "
                f"chi-square of {statistic:,.0f} on {df} degrees of freedom), so the confidence "
                "set is empty: the rows may vary less than their noise implies, be rounded, "
                "selected or correlated, have weights that do not count independent rows, or have "
                "true values that depend on their precision"
            )
        # A nearly empty set would give spuriously narrow bounds. Enlarging it keeps them valid.
        limit = max(min_limit, statistic + margin)
        ball = PearsonBall(proportions, float(limit / sample_size))
        return Region(locations, spline, ball, np.append(midpoints, theta[[0, -1]]), atom_weights)


def compute_control_points(node_values: Floats, midpoint_values: Floats) -> Floats:
    """Return the Bezier control point of the parabola through each interval's three values.

    A smooth curve lies in the convex hull of these points and its ends, whereas it lies outside
    that of its nodes. So priors on the control points include those with atoms between the nodes.
    """
    return 2 * midpoint_values - (node_values[1:] + node_values[:-1]) / 2


def _build_grid(band: _Band, histograms: list[cells.Histogram], centre: float) -> Floats:
    """Return locations that resolve the cell probabilities, out to where they are constant."""
    widths = np.concatenate([histogram.precisions for histogram in histograms]) ** -0.5
    edges = np.concatenate([histogram.edges for histogram in histograms])
    edges = band.rows.stabilise(np.clip(edges, *band.rows.support))
    low, high = (edges.min(), edges.max()) if len(edges) else (centre, centre)
    spacing = min(_GRID_SPACING * band.width, _MAX_GRID_SPACING * widths.min())
    distances = [spacing]
    while distances[-1] < _GRID_MARGIN * widths.max():
        # Far from the edges, only the larger widths still vary.
        distances.append(distances[-1] + max(spacing, _GRID_SPACING * distances[-1] / 3))
    interior = np.linspace(low, high, int(np.ceil((high - low) / spacing)) + 1)
    locations = np.concatenate([low - np.array(distances), interior, high + np.array(distances)])
    first, last = band.rows.get_stabilised_support()
    ends = [
        end for end in (first, last) if locations.min() - spacing < end < locations.max() + spacing
    ]
    is_interior = (locations > first + spacing / 4) & (locations < last - spacing / 4)
    return np.unique(np.append(locations[is_interior], ends))
