"""Plots of the posterior estimates of rows: shrinkage and ranked intervals."""

import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from priorfit.errors import InputError
from priorfit.markup import printable
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.plots.axes import (
    BLUE,
    GREY,
    LEGEND_MARGIN,
    AxisScale,
    add_legend,
    draw_points,
    mark_clipped_points,
    prepare_axes,
)
from priorfit.plots.plot_data import SCATTER_OUTLIER_FACTOR, Columns, PlotData, Source, as_plot_data
from priorfit.plots.replicates import get_precision_column
from priorfit.posteriors.arguments import validate_row_order
from priorfit.posteriors.decisions.rank_distribution import find_ranked_rows
from priorfit.validation import validate_integer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Labels = Sequence[Any] | None

# Colours of the precision terciles, from the least to the most precise.
_TERCILE_COLOURS = ("#e69f00", "#56a5d9", "#12355b")
# Minimum span of the shrinkage plot's y-axis, as a fraction of the span of its x-axis. Equal spans
# would show the slope, but would compress strongly shrunken estimates.
_MIN_SPAN_RATIO = 0.25
# Numbers of intervals whose labels, and whose lines, fit on the y-axis without overlap.
MAX_LABELLED_INTERVALS = 30
_MAX_INTERVALS = 120
# More labels than this need a smaller font.
_MAX_FULL_SIZE_LABELS = 20
# Margins of the y-axis: around labelled rows, in rows; and, as fractions of the number of rows,
# below labelled rows for the legend, and around unlabelled rows.
_ROW_MARGIN = 0.7
_LEGEND_MARGIN_BELOW_ROWS = 0.12
_RANK_MARGIN = 0.02
# Longer labels, in characters, are truncated to leave room for the plot.
_MAX_LABEL_LENGTH = 24


def shrinkage_table(source: Source) -> Any:
    """Tabulate the raw estimate and posterior mean of each row that has an estimate.

    Beyond 2,000 rows, the table has a fixed sample and the 25 most extreme estimates on each side.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.

    Returns
    -------
    DataFrame
        The ``row`` index, the ``estimate``, the precision (such as ``se``) and ``post_mean``.

    Examples
    --------
    >>> import priorfit as pf
    >>> shrinkage_table(pf.posterior(pf.Normal([2.0, None], 1), pf.priors.Normal(0, 1))).rows()
    [(0, 2.0, 1.0, 1.0)]
    """
    plot_data = as_plot_data(source)
    return plot_data.build_frame(_compute_shrinkage_columns(plot_data))


def shrinkage(source: Source, *, ax: "Axes | None" = None) -> "Axes":
    """Plot posterior means against raw estimates, coloured by precision.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default, a new pyplot figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    Examples
    --------
    >>> import priorfit as pf
    >>> from matplotlib.figure import Figure
    >>> fit = pf.fit(pf.Normal([0.3, -1.1, 4.2, 0.8], se=[1, 1, 0.5, 2]), "normal")
    >>> shrinkage(fit, ax=Figure().add_subplot()).get_ylabel()
    'Shrunken estimate'
    """
    plot_data = as_plot_data(source)
    columns = _compute_shrinkage_columns(plot_data)
    precision_name, scale = list(columns)[2], plot_data.scale
    _, estimates, precisions, means = columns.values()
    ax = prepare_axes(ax, scale.estimate_label, "Shrunken estimate")
    x_limits = scale.pad_span(plot_data.estimate_span)
    ax.plot(x_limits, x_limits, ":", color=GREY, linewidth=1, label="No shrinkage")
    masks = _split_into_terciles(precisions)[:: -1 if precision_name == "se" else 1]
    colours = {1: (BLUE,), 2: _TERCILE_COLOURS[::2], 3: _TERCILE_COLOURS}[len(masks)]
    for mask, colour in zip(masks, colours, strict=True):
        label = f"{precision_name} {_format_range(precisions[mask])}"
        draw_points(ax, estimates[mask], means[mask], len(estimates), color=colour, label=label)
    scale.configure_axis(ax, "x", plot_data.estimate_span)
    visible = means[(estimates >= x_limits[0]) & (estimates <= x_limits[1]) & np.isfinite(means)]
    bottom, top = scale.to_coordinates((visible.min(), visible.max()) if len(visible) else x_limits)
    padding = max(_MIN_SPAN_RATIO * np.ptp(scale.to_coordinates(x_limits)) - (top - bottom), 0) / 2
    bottom, top = scale.to_values(np.array([bottom - padding, top + padding]))
    bottom = max(bottom, min(plot_data.data.support[0], x_limits[0]))
    scale.configure_axis(ax, "y", (bottom, top), LEGEND_MARGIN)
    mark_clipped_points(ax, estimates, means)
    add_legend(ax, "upper left", plot_data.scatter_note)
    return ax


def intervals_table(
    source: Source, *, level: float = 0.95, top: int | None = None, labels: Labels = None
) -> Any:
    """Tabulate posterior means and intervals in decreasing order of the mean.

    Missing, exact and uninformative rows are omitted. Beyond 120 rows, the table has evenly spaced
    ranks.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.
    level : float, default 0.95
        Posterior probability of each interval.
    top : int, optional
        Number of highest-ranked rows to include. By default, all are included.
    labels : sequence of length row_count, optional
        Row labels, matched by position. The default is a pandas index, or else positions from 0.

    Returns
    -------
    DataFrame
        Columns ``rank``, ``row``, ``label``, ``estimate``, ``post_mean``, ``post_lower`` and
        ``post_upper``.

    Raises
    ------
    InputError
        If an argument is invalid, or no row can be ranked.

    Examples
    --------
    >>> import priorfit as pf
    >>> posterior = pf.posterior(pf.Normal([2.0, 6.0, 4.0], se=1), pf.priors.Normal(0, 1))
    >>> intervals_table(posterior, top=2, labels=["a", "b", "c"])["label"].to_list()
    ['b', 'c']
    """
    plot_data = as_plot_data(source)
    return plot_data.build_frame(compute_interval_columns(plot_data, level, top, labels))


def intervals(
    source: Source,
    *,
    level: float = 0.95,
    top: int | None = None,
    labels: Labels = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plot posterior means and intervals, with the largest mean at the top.

    Rows are labelled if there are at most 30.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.
    level : float, default 0.95
        Posterior probability of each interval.
    top : int, optional
        Number of highest-ranked rows to include. By default, all are included.
    labels : sequence of length row_count, optional
        Row labels, matched by position. The default is a pandas index, or else positions from 0.
    ax : matplotlib.axes.Axes, optional
        Axes to draw on. By default, a new pyplot figure is created.

    Returns
    -------
    matplotlib.axes.Axes
        The axes with the plot.

    Examples
    --------
    >>> import priorfit as pf
    >>> from matplotlib.figure import Figure
    >>> posterior = pf.posterior(pf.Normal([2.0, 6.0], se=1), pf.priors.Normal(0, 1))
    >>> ax = intervals(posterior, labels=["a", "b"], ax=Figure().add_subplot())
    >>> [label.get_text() for label in ax.get_yticklabels()]
    ['b', 'a']
    """
    plot_data = as_plot_data(source)
    columns = compute_interval_columns(plot_data, level, top, labels)
    return draw_intervals(columns, plot_data.scale, level, plot_data.data.default_null, ax=ax)


def draw_intervals(
    columns: Columns, scale: AxisScale, level: float, reference: float | None, *, ax: "Axes | None"
) -> "Axes":
    """Draw the `columns` of `intervals_table`, with a vertical line at `reference`."""
    ranks, estimates, means = columns["rank"], columns["estimate"], columns["post_mean"]
    lower, upper = columns["post_lower"], columns["post_upper"]
    is_labelled = len(ranks) <= MAX_LABELLED_INTERVALS
    xlabel = f"True {scale.parameter_name}, with {100 * level:g}% interval"
    ax = prepare_axes(ax, xlabel, "" if is_labelled else "Rank")
    x_values = np.r_[means, lower, upper, estimates if is_labelled else []]
    span = scale.find_inlier_span(x_values, 2 * SCATTER_OUTLIER_FACTOR, trim_fraction=0.25)
    if reference is not None:
        # A reference far from the intervals would compress them, so it stays off the axis.
        outer_span = scale.pad_span(span, 1, 1)
        if outer_span[0] <= reference <= outer_span[1]:
            span = min(span[0], reference), max(span[1], reference)
        ax.axvline(reference, color="0.35", linewidth=1, linestyle=":")
    scale.configure_axis(ax, "x", span)
    endpoints = (np.clip(endpoint, *scale.pad_span(span)) for endpoint in (lower, upper))
    ax.hlines(ranks, *endpoints, color=BLUE, linewidth=1.5 if is_labelled else 0.8, alpha=0.55)
    if is_labelled:
        style: dict[str, Any] = {"color": "0.4", "fillstyle": "none", "markersize": 5}
        ax.plot(estimates, ranks, "o", label=scale.estimate_label, **style)
        set_row_labels(ax, columns["label"])
    else:
        from matplotlib.ticker import MaxNLocator

        round_ranks = MaxNLocator(5, integer=True).tick_values(0, ranks[-1])
        ticks = [1, *(rank for rank in round_ranks if 1 < rank <= ranks[-1])]
        ax.set_yticks(ticks, [f"{tick:,.0f}" for tick in ticks])
        ax.set_ylim((1 + _RANK_MARGIN) * ranks[-1], 1 - _RANK_MARGIN * ranks[-1])
    draw_points(ax, means, ranks, len(ranks) ** (1 if is_labelled else 2), color=BLUE)
    mark_clipped_points(ax, means, ranks)
    sample_note = f"{len(ranks)} evenly spaced ranks" if len(ranks) < ranks[-1] else ""
    add_legend(ax, "lower right", sample_note)
    return ax


def set_row_labels(ax: "Axes", labels: Sequence[str]) -> None:
    """Label the y-coordinates 1, 2, ... with user text, which is never parsed as mathtext."""
    ax.set_yticks(
        range(1, len(labels) + 1),
        [_truncate_label(label) for label in labels],
        parse_math=False,
        usetex=False,
        fontsize="small" if len(labels) <= _MAX_FULL_SIZE_LABELS else "x-small",
    )
    ax.set_ylim((1 + _LEGEND_MARGIN_BELOW_ROWS) * len(labels) + _ROW_MARGIN, 1 - _ROW_MARGIN)


def format_row_labels(indices: Indices, labels: Labels, row_count: int) -> list[str]:
    """Format the labels at the positions `indices`, or the indices if `labels` is None."""
    if labels is None:
        return [str(index) for index in indices]
    validate_labels(labels, row_count)
    positional_labels: Any = getattr(labels, "iloc", labels)
    selected_labels = (positional_labels[index] for index in indices.tolist())
    return ["" if label is None else printable(label) for label in selected_labels]


def validate_labels(labels: Sequence[Any], row_count: int) -> None:
    """Raise `InputError` unless `labels` is a sequence with one entry per row."""
    if isinstance(labels, str) or not hasattr(labels, "__getitem__"):
        raise InputError(f"labels must be a list or a column, got {type(labels).__name__}")
    if hasattr(labels, "__len__") and len(labels) != row_count:
        raise InputError(f"labels must have one entry per row ({row_count:,}), got {len(labels):,}")


def _compute_shrinkage_columns(plot_data: PlotData) -> Columns:
    indices = plot_data.scatter_indices
    precision_name, precisions = get_precision_column(plot_data.posterior.input_data)
    return {
        "row": indices,
        "estimate": plot_data.input_estimates[indices],
        precision_name: precisions[indices],
        "post_mean": plot_data.posterior.take(indices).mean(),
    }


def _split_into_terciles(values: Floats) -> list[Mask]:
    """Return a mask for each non-empty tercile, in increasing order of `values`."""
    cut_points = np.sort(values)[[(len(values) - 1) // 3, 2 * (len(values) - 1) // 3]]
    terciles = np.searchsorted(cut_points, values)
    return [terciles == tercile for tercile in np.unique(terciles)]


def _format_range(values: Floats) -> str:
    lower, upper = (f"{float(f'{value:.3g}'):,g}" for value in (values.min(), values.max()))
    return lower if lower == upper else f"{lower} to {upper}"


def _truncate_label(label: str) -> str:
    """Shorten `label` to `_MAX_LABEL_LENGTH`. A wide East Asian character counts twice."""
    widths = np.cumsum([1 + (unicodedata.east_asian_width(char) in "WF") for char in label])
    if not label or widths[-1] <= _MAX_LABEL_LENGTH:
        return label
    return label[: np.searchsorted(widths, _MAX_LABEL_LENGTH)] + "…"


def compute_interval_columns(
    plot_data: PlotData, level: float, top: int | None, labels: Labels
) -> Columns:
    """Compute the columns of `intervals_table`."""
    top = None if top is None else validate_integer("top", top)
    data = plot_data.data
    ranking = np.flatnonzero(find_ranked_rows(data))
    ranking = ranking[np.argsort(-plot_data.posterior_means[ranking])][:top]
    if not len(ranking):
        raise InputError("no row to draw: every row is missing, exact or uninformative")
    interval_count = min(len(ranking), _MAX_INTERVALS)
    positions = np.linspace(0, len(ranking) - 1, interval_count).round().astype(np.intp)
    indices = ranking[positions]
    lower, upper = plot_data.posterior.take(indices).interval(level)
    validate_row_order("labels", labels, data)
    return {
        "rank": positions + 1,
        "row": indices,
        "label": format_row_labels(indices, data.index if labels is None else labels, len(data)),
        "estimate": plot_data.input_estimates[indices],
        "post_mean": plot_data.posterior_means[indices],
        "post_lower": lower,
        "post_upper": upper,
    }
