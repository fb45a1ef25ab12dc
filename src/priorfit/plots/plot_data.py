"""Reproducible row samples of a posterior, and cached quantities that several plots share."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.data.base import Kind, build_frame
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.numerics.arrays import Floats, Indices
from priorfit.plots.axes import AxisScale, Span
from priorfit.plots.replicates import (
    SAMPLING_STREAM,
    compute_quantile_residuals,
    compute_raw_estimates,
    create_rng,
    get_displayed_rows,
    is_count_data,
    simulate_replicates,
)
from priorfit.posteriors import Posterior

Columns = dict[str, Any]

# Rows that are compared with the fit. The limit bounds the cost of simulating replicates.
_MAX_SAMPLE_SIZE = 4096
# Longer tables are not tested for being frequency tables, because the test sorts the rows.
_MAX_FREQUENCY_TABLE_ROWS = 16 * _MAX_SAMPLE_SIZE
# Rows sampled for a scatter plot, and extreme rows added on each side so that outliers show.
_MAX_SCATTER_POINTS = 2000
_EXTREME_POINT_COUNT = 25
# Target number of simulated estimates over all rows, and limits on the replicates per row. The
# limits give 128 and 4,096 possible ranks, which set the resolution of the residuals.
_TARGET_DRAW_COUNT = 200_000
_MIN_REPLICATES = 127
_MAX_REPLICATES = 4095
# Distance from the central range, in multiples of its width, beyond which a point is off the
# scale. Including such a point would compress all the others.
SCATTER_OUTLIER_FACTOR = 8


class RowSample(NamedTuple):
    """Indices of fitted rows, with weights that sum to 1."""

    indices: Indices
    weights: Floats

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size."""
        return float(1 / (self.weights @ self.weights))


class PlotData:
    """A posterior, with the derived quantities that plots and diagnostics need computed once."""

    def __init__(self, posterior: Posterior) -> None:
        self.posterior = posterior
        self.data = posterior.data
        self.scale = AxisScale(get_displayed_rows(posterior).name)

    @cached_property
    def estimates(self) -> Floats:
        """The raw estimate of every row, or NaN for a missing or uninformative row."""
        values = compute_raw_estimates(self.data)
        if not self.data.is_all_informative:
            values[np.isin(self.data.row_kinds(), [Kind.MISSING, Kind.UNINFORMATIVE])] = np.nan
        return values

    @cached_property
    def input_estimates(self) -> Floats:
        """`estimates`, before any correction by the fit's error model."""
        values = compute_raw_estimates(self.posterior.input_data)
        if self.scale.is_log:
            # A logarithmic axis cannot show 0, so such a row keeps the value that replaced it.
            values = np.where(values > 0, values, self.estimates)
        return np.where(np.isnan(self.estimates), np.nan, values)

    @cached_property
    def posterior_means(self) -> Floats:
        """The posterior mean of every row."""
        return self.posterior.mean()

    @cached_property
    def fitted_indices(self) -> Indices:
        """The informative rows of positive weight."""
        return np.arange(len(self.data))[self.data.get_fitted_mask()]

    @cached_property
    def observed_indices(self) -> Indices:
        """The rows that have a raw estimate."""
        return np.flatnonzero(~np.isnan(self.estimates))

    @cached_property
    def scatter_indices(self) -> Indices:
        """The rows in a scatter plot: all observed rows, or a sample and the most extreme."""
        indices = self.observed_indices
        if not len(indices):
            raise InputError("no row to draw: every row is missing or uninformative")
        if len(indices) <= _MAX_SCATTER_POINTS:
            return indices
        return np.union1d(
            sample_stratified(indices, _MAX_SCATTER_POINTS),
            select_extremes(indices, self.estimates[indices], _EXTREME_POINT_COUNT),
        )

    @cached_property
    def estimate_span(self) -> Span:
        """The range of the raw estimates, without extreme outliers."""
        estimates = self.estimates[self.scatter_indices]
        return self.scale.find_inlier_span(estimates, SCATTER_OUTLIER_FACTOR)

    @property
    def scatter_note(self) -> str:
        """The legend note of a scatter plot that omits rows."""
        return format_sample_note(len(self.scatter_indices), len(self.observed_indices))

    @cached_property
    def sample(self) -> RowSample:
        """The rows that are compared with the fit."""
        return _sample_fitted_rows(self.data, self.fitted_indices)

    @cached_property
    def sample_posterior(self) -> Posterior:
        """The posterior of the sampled rows."""
        return self.posterior.take(self.sample.indices)

    @cached_property
    def replicates(self) -> Floats:
        """Simulated estimates of the sampled rows, with shape (replicate_count, sample_size)."""
        replicate_count = np.clip(
            _TARGET_DRAW_COUNT // len(self.sample_posterior), _MIN_REPLICATES, _MAX_REPLICATES
        )
        return simulate_replicates(self.sample_posterior, int(replicate_count))

    @cached_property
    def residuals(self) -> Floats:
        """Quantile residuals of the sampled rows, which are N(0, 1) under a correct model."""
        estimates = self.estimates[self.sample.indices]
        return compute_quantile_residuals(estimates, self.replicates, self.sample_posterior)

    def build_frame(self, columns: Mapping[str, Any]) -> Any:
        """Build a data frame of the same library as the input data."""
        return build_frame(columns, self.data, by_row=False)


Source = Fit | Posterior | PlotData


def as_plot_data(source: Source) -> PlotData:
    """Wrap a posterior, or the posterior of a fit's training rows."""
    if isinstance(source, PlotData):
        return source
    if isinstance(source, Fit) or type(source).__name__ == "UnitFit":
        return PlotData(source.posterior())  # type: ignore[union-attr]
    if isinstance(source, Posterior):
        return PlotData(source)
    if type(source).__name__.startswith("Multivariate"):
        raise InputError(
            "this plot is of one column: pass posterior.compute_contrast(weights), or use "
            "pf.plots.patterns or pf.plots.sharing"
        )
    raise InputError(f"source must be a fit or a posterior, got {type(source).__name__}")


def format_sample_note(sample_size: int, row_count: int) -> str:
    """Format the legend note for a sample, or return "" if it has every row."""
    return f"{sample_size:,} of {row_count:,} rows" if sample_size < row_count else ""


def select_extremes(indices: Indices, values: Floats, count: int) -> Indices:
    """Select the entries of `indices` with the `count` smallest and `count` largest `values`."""
    if len(indices) <= 2 * count:
        return indices
    order = np.argpartition(values, [count, len(indices) - count - 1])
    return indices[np.concatenate([order[:count], order[-count:]])]


def sample_stratified(indices: Indices, max_size: int) -> Indices:
    """Draw one entry from each of `max_size` equal, consecutive strata of `indices`.

    A fixed stride could coincide with a periodic pattern in the rows.
    """
    if len(indices) <= max_size:
        return indices
    boundaries = np.arange(max_size + 1) * len(indices) // max_size
    return indices[create_rng(SAMPLING_STREAM).integers(boundaries[:-1], boundaries[1:])]


def is_frequency_table(data: Data, fitted_indices: Indices) -> bool:
    """Return whether the weights count independently observed units.

    Otherwise a row with a large weight is one observation, and counting it repeatedly would make
    every goodness-of-fit test reject.
    """
    if (
        not is_count_data(data)
        or not data.get_weight_column().ndim
        or len(fitted_indices) > _MAX_FREQUENCY_TABLE_ROWS
    ):
        return False
    rows = data.take_informative(fitted_indices)
    noise_scales = np.broadcast_to(rows.width(), len(rows))
    # A frequency table has integer weights, few distinct precisions and no duplicate row.
    return bool(
        (rows.weights % 1 == 0).all()
        and 2 * len(np.unique(noise_scales)) <= len(rows)
        and len(np.unique(rows.estimate() + 1j * noise_scales)) == len(rows)
    )


def _sample_fitted_rows(data: Data, fitted_indices: Indices) -> RowSample:
    """Select all fitted rows, or a sample by weight. A frequency table gives one row per unit."""
    if not len(fitted_indices):
        raise InputError("no row to compare with the fit: no informative row has positive weight")
    if not data.get_weight_column().ndim:
        indices = sample_stratified(fitted_indices, _MAX_SAMPLE_SIZE)
        return RowSample(indices, np.full(len(indices), 1 / len(indices)))
    weights = data.weights[fitted_indices]
    has_frequencies = is_frequency_table(data, fitted_indices)
    if not has_frequencies and len(fitted_indices) <= _MAX_SAMPLE_SIZE:
        return RowSample(fitted_indices, weights / weights.sum())
    cumulative_weights = np.cumsum(weights)
    total_weight = cumulative_weights[-1]
    size = int(min(total_weight, _MAX_SAMPLE_SIZE)) if has_frequencies else _MAX_SAMPLE_SIZE
    offsets = (np.arange(size) + create_rng(SAMPLING_STREAM).random(size)) * (total_weight / size)
    indices = fitted_indices[np.searchsorted(cumulative_weights[:-1], offsets, side="right")]
    if has_frequencies:
        return RowSample(indices, np.full(size, 1 / size))
    indices, multiplicities = np.unique(indices, return_counts=True)
    return RowSample(indices, multiplicities / size)
