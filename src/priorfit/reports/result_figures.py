"""The plots of results and of diagnostics in a report."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from priorfit import plots
from priorfit.data.base import Kind
from priorfit.plots.axes import BLUE, draw_points, prepare_axes, set_tick_locator
from priorfit.plots.estimates import (
    MAX_LABELLED_INTERVALS,
    compute_interval_columns,
    draw_intervals,
    set_row_labels,
)
from priorfit.plots.plot_data import Columns, PlotData
from priorfit.plots.replicates import get_displayed_rows, get_precision_column
from priorfit.reports.figures import render_figure
from priorfit.reports.formatting import format_level
from priorfit.reports.layout import RenderedFigure
from priorfit.reports.settings import ReportSettings
from priorfit.reports.subject import GroupReport

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Rows in the plot of the leading rows, if not all can be labelled.
_LEADING_ROW_COUNT = 15


def iterate_result_figures(
    group: GroupReport, settings: ReportSettings, is_grouped: bool
) -> Iterator[RenderedFigure]:
    """Plot the leading rows. A single group also gets its ranks, or all of its rows."""
    listed, ranked_count = group.results.columns, group.results.counts["ranked"]
    row_count = int(np.sum(listed["kind"] == Kind.INFORMATIVE))
    if not row_count:
        return
    if ranked_count > MAX_LABELLED_INTERVALS or row_count < ranked_count:
        # With a short listing from both extremes, only the first half are leading rows.
        is_split = settings.row_order == "extremes" and row_count < ranked_count
        row_count = min((row_count + 1) // 2 if is_split else row_count, _LEADING_ROW_COUNT)
    columns = {name: values[:row_count] for name, values in listed.items()}
    columns["label"] = group.row_labels[:row_count]
    if "test" in columns:
        # Labels of arms, such as "B", repeat in every test. Truncation keeps the start.
        columns["label"] = [
            label if test in ("", label) else f"{label} in {test}"
            for test, label in zip(columns["test"], columns["label"], strict=True)
        ]
    title = "Estimates" if row_count == ranked_count else _format_leading_title(settings, row_count)
    prefix = f"Group {group.subject.name}: " if is_grouped else ""
    title = prefix + title.lower() if prefix else title
    caption = "Dots are adjusted estimates, and lines their intervals."
    if (reference := settings.reference_value) is not None:
        caption += f" A dotted line marks {settings.format_constant(reference)}."
    positions = {"rank": np.arange(1, row_count + 1)}
    yield render_figure(partial(_draw_estimates, columns | positions, settings), title, caption)
    if settings.decisions.ranks:
        caption = "Where intervals overlap widely, the order of the rows is uncertain."
        draw_plot = partial(_draw_ranks, columns, settings.level)
        yield render_figure(draw_plot, f"{prefix}ranks" if prefix else "Ranks", caption)
    elif not is_grouped and ranked_count > MAX_LABELLED_INTERVALS:
        columns = compute_interval_columns(group.plot_data, settings.level, None, None)
        title = "All rows" if group.subject.share == 1 else "A sample of all rows"
        caption = "In order of their estimates. Where intervals overlap, the order is uncertain."
        yield render_figure(partial(_draw_estimates, columns, settings), title, caption)


def iterate_diagnostic_figures(plot_data: PlotData, level: float) -> Iterator[RenderedFigure]:
    """Render each diagnostic plot for which `plot_data` has suitable rows."""
    caption = "How they are distributed once the noise is removed."
    yield render_figure(partial(plots.prior, plot_data), "True values (the prior)", caption)
    if len(plot_data.observed_indices):
        caption = "The further a row is from the dotted line, the more its estimate has moved."
        yield render_figure(partial(plots.shrinkage, plot_data), "Shrinkage", caption)
    if not len(plot_data.fitted_indices):
        return
    caption = "The line should follow the bars."
    yield render_figure(partial(plots.marginal, plot_data), "Data and fit", caption)
    caption = "A good fit keeps the dots in the grey band."
    yield render_figure(partial(plots.calibration, plot_data), "Calibration", caption)
    if np.ptp(get_precision_column(get_displayed_rows(plot_data.sample_posterior))[1]):
        caption = f"At every precision, about {format_level(level)} of rows should lie between "
        draw_plot = partial(plots.precision, plot_data, level=level)
        yield render_figure(draw_plot, "Funnel plot", caption + "the dashed lines.")


def _format_leading_title(settings: ReportSettings, row_count: int) -> str:
    if settings.row_order == "evidence":
        return f"The {row_count} rows with the strongest evidence"
    return f"The top {row_count} rows"


def _draw_estimates(columns: Columns, settings: ReportSettings, *, ax: "Axes") -> None:
    names = ("estimate", "post_mean", "post_lower", "post_upper")
    columns = columns | {name: settings.to_display(columns[name]) for name in names}
    reference = settings.reference_value
    reference = None if reference is None else float(settings.to_display(reference))
    draw_intervals(columns, settings.scale, settings.level, reference, ax=ax)


def _draw_ranks(columns: Columns, level: float, *, ax: "Axes") -> None:
    prepare_axes(ax, f"Expected rank, with {format_level(level)} interval", "")
    positions = np.arange(1.0, len(columns["rank"]) + 1)
    ax.hlines(positions, columns["rank_lower"], columns["rank_upper"], color=BLUE, alpha=0.55)
    draw_points(ax, columns["rank"], positions, len(positions), color=BLUE)
    set_row_labels(ax, columns["label"])
    set_tick_locator(ax, "x", is_integer=True)
    ax.xaxis.set_major_formatter("{x:,.0f}")
