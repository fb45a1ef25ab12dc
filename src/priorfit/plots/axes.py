"""Setup of Matplotlib axes: scales, limits, legends and markers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import Floats

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.ticker import Locator

AxisName = Literal["x", "y"]
Span = tuple[float, float]

# Colour of reference lines, such as the diagonal.
GREY = "0.6"
# Blue and orange are distinguishable by colour-blind readers.
BLUE, LIGHT_BLUE, ORANGE, GREEN = "#1b5e9e", "#c3d9ee", "#d55e00", "#00876c"

# Scatter plots with more points are translucent, so that overlapping points show their density.
_MAX_OPAQUE_POINTS = 100
# Length of a logarithmic axis, in decades, below which its ticks are evenly spaced numbers. Powers
# of ten, and 2 and 5 times them, would be too few.
_MAX_LINEAR_TICK_DECADES = 0.8
# Ticks to try in turn until their labels fit: the maximum numbers of intervals on an axis, and the
# multiples of each power of ten on a logarithmic one.
_TICK_INTERVAL_COUNTS = (6, 5, 4, 3, 2)
_LOG_TICK_MULTIPLES = ((1, 2, 5), (1, 3))
# The multiples of a power of ten that separate evenly spaced ticks.
_TICK_STEPS = (1, 2, 2.5, 5, 10)
# Default margin at each end of an axis, as a fraction of the span, to keep markers off the frame.
_MARGIN = 0.04
# Margin above the data, as a fraction of the span, that leaves room for a legend.
LEGEND_MARGIN = 0.3
# Relative length below which a span is rounding error and is treated as a single value.
_MIN_RELATIVE_SPAN = 1e-12
# Trimmed fractions to try in turn if the central range has zero width, as with many zero counts.
_FALLBACK_TRIM_FRACTIONS = (0.01, 0.001, 0)

_PARAMETER_NAMES = {
    "poisson": "rate",
    "truncated_poisson": "rate",
    "binomial": "proportion",
    "variance": "variance",
    "gamma": "mean",
    "negative_binomial": "rate",
}


@dataclass(frozen=True)
class AxisScale:
    """Axis scale for the parameter of a likelihood: logarithmic for a scale or a ratio."""

    likelihood: str
    #: Whether the values are the exponentials of log ratios.
    is_ratio: bool = False

    @property
    def is_log(self) -> bool:
        """Whether the scale is logarithmic."""
        return self.is_ratio or Data.registry.get(self.likelihood, Data).is_scale_parameter

    @property
    def parameter_name(self) -> str:
        """The name of theta in labels, such as "rate"."""
        return "ratio" if self.is_ratio else _PARAMETER_NAMES.get(self.likelihood, "value")

    @property
    def estimate_label(self) -> str:
        """The label for an axis of raw estimates."""
        if self.likelihood in _PARAMETER_NAMES:
            return f"Observed {self.parameter_name}"
        return "Raw estimate"

    def to_coordinates(self, values: Floats | Span) -> Floats:
        """Convert values to coordinates that are linear along the axis."""
        return np.log(np.clip(values, 1e-300, 1e300)) if self.is_log else np.asarray(values)

    def to_values(self, coordinates: Floats) -> Floats:
        """Invert `to_coordinates`."""
        return np.exp(coordinates) if self.is_log else coordinates

    def find_inlier_span(
        self, values: Floats, outlier_factor: float, trim_fraction: float = 0.1
    ) -> Span:
        """Return the range of the finite values that are not outliers.

        The central range omits `trim_fraction` of the values on each side. An outlier lies outside
        it by more than `outlier_factor` times its width.
        """
        sorted_values = np.sort(values[np.isfinite(values)])
        coordinates = self.to_coordinates(sorted_values)
        max_trim_count = max(len(coordinates) - 3, 0) // 2
        for fraction in (trim_fraction, *_FALLBACK_TRIM_FRACTIONS):
            trim_count = min(int(np.ceil(fraction * len(coordinates))), max_trim_count)
            lower, upper = coordinates[trim_count], coordinates[-1 - trim_count]
            if upper > lower:
                break
        margin = outlier_factor * (upper - lower)
        inliers = sorted_values[(coordinates >= lower - margin) & (coordinates <= upper + margin)]
        return float(inliers[0]), float(inliers[-1])

    def pad_span(
        self, span: Span, lower_margin: float = _MARGIN, upper_margin: float = _MARGIN
    ) -> Span:
        """Add margins, as fractions of the length of `span`. A single value is widened first."""
        lower, upper = self.to_coordinates(span)
        if upper - lower <= _MIN_RELATIVE_SPAN * abs(upper):
            half_width = 0.5 if self.is_log else (abs(upper) / 2 or 0.5)
            lower, upper = lower - half_width, upper + half_width
        margins = (upper - lower) * np.array([-lower_margin, upper_margin])
        lower, upper = self.to_values(np.array([lower, upper]) + margins)
        return float(lower), float(upper)

    def compute_bin_edges(self, span: Span, bin_count: int) -> Floats:
        """Return the edges of bins that cover `span` and have equal widths on this scale."""
        lower, upper = self.to_coordinates(self.pad_span(span, 0, 0))
        edges = self.to_values(np.linspace(lower, upper, bin_count + 1))
        edges[0], edges[-1] = min(edges[0], span[0]), max(edges[-1], span[1])
        return edges

    def configure_axis(
        self, ax: "Axes", axis_name: AxisName, span: Span, upper_margin: float = _MARGIN
    ) -> None:
        """Apply this scale to one axis, and set its limits to the padded `span`."""
        limits = self.pad_span(span, upper_margin=upper_margin)
        if self.is_log:
            set_log_scale(ax, axis_name, *limits)
        else:
            set_tick_locator(ax, axis_name)
            ax.ticklabel_format(axis=axis_name, scilimits=(-5, 6))
        ax.set(**{f"{axis_name}lim": limits})


def prepare_axes(ax: "Axes | None", xlabel: str, ylabel: str) -> "Axes":
    """Label and return `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.figure(layout="constrained").add_subplot()
    ax.set(xlabel=xlabel, ylabel=ylabel)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def set_log_scale(ax: "Axes", axis_name: AxisName, lower: float, upper: float) -> None:
    """Make an axis logarithmic, with decimal tick labels, which render faster than powers."""
    from matplotlib import ticker

    ax.set(**{f"{axis_name}scale": "log"})
    candidates: list[ticker.Locator] = []
    if np.log10(upper) - np.log10(lower) >= _MAX_LINEAR_TICK_DECADES:
        candidates += [ticker.LogLocator(subs=subs, numticks=9) for subs in _LOG_TICK_MULTIPLES]
        candidates += [ticker.LogLocator(numticks=count + 1) for count in _TICK_INTERVAL_COUNTS]
    set_tick_locator(ax, axis_name, candidates)
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    axis.set_major_formatter("{x:,.7g}")
    axis.set_minor_locator(ticker.NullLocator())


def set_tick_locator(
    ax: "Axes", axis_name: AxisName, candidates: Sequence["Locator"] = (), is_integer: bool = False
) -> None:
    """Use the first of `candidates` whose labels fit. The default is evenly spaced ticks."""
    from matplotlib.ticker import MaxNLocator

    from priorfit.plots.ticks import NonOverlappingLocator

    candidates = candidates or [
        MaxNLocator(count, steps=_TICK_STEPS, integer=is_integer) for count in _TICK_INTERVAL_COUNTS
    ]
    axis = ax.xaxis if axis_name == "x" else ax.yaxis
    axis.set_major_locator(NonOverlappingLocator(candidates))


def add_legend(ax: "Axes", location: Any, *notes: str) -> None:
    """Add a compact legend that ends with the non-empty `notes`, as entries without a marker."""
    from matplotlib.lines import Line2D

    handles, labels = ax.get_legend_handles_labels()
    for note in filter(None, notes):
        handles.append(Line2D([], [], linestyle=""))
        labels.append(note)
    if handles:
        style: dict[str, Any] = {"fontsize": "small", "edgecolor": "0.88", "labelspacing": 0.25}
        ax.legend(handles, labels, loc=location, framealpha=0.7, **style)


def draw_points(ax: "Axes", x: Floats, y: Floats, total_count: int, **style: Any) -> None:
    """Draw markers whose size and opacity suit a plot with `total_count` points in all."""
    marker_size = float(np.clip(22 / total_count**0.3, 2.5, 6))
    alpha = 1.0 if total_count <= _MAX_OPAQUE_POINTS else 0.6
    ax.plot(x, y, "o", markersize=marker_size, markeredgewidth=0, alpha=alpha, **style)


def mark_clipped_points(ax: "Axes", x: Floats, y: Floats) -> None:
    """Mark on the frame the points outside the axis limits, which must already be set."""
    (left, right), (bottom, top) = sorted(ax.get_xlim()), sorted(ax.get_ylim())
    clipped_x, clipped_y = x.clip(left, right), y.clip(bottom, top)
    is_clipped = (clipped_x != x) | (clipped_y != y)
    if is_clipped.any():
        style: dict[str, Any] = {"color": ORANGE, "markersize": 5, "clip_on": False}
        ax.plot(clipped_x[is_clipped], clipped_y[is_clipped], "x", label="Off the scale", **style)
