"""Plots of the data against the fitted marginal distribution: histogram, funnel and Q-Q plot."""

from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import (
    BLUE,
    GREY,
    LEGEND_MARGIN,
    LIGHT_BLUE,
    ORANGE,
    add_legend,
    draw_points,
    mark_clipped_points,
    prepare_axes,
    set_log_scale,
)
from priorfit.plots.funnel_limits import compute_funnel_limits
from priorfit.plots.plot_data import Columns, PlotData, Source, as_plot_data, format_sample_note
from priorfit.plots.replicates import (
    JITTER_STREAM,
    create_rng,
    get_denominators,
    get_displayed_rows,
    get_precision_column,
    is_count_data,
    is_selected_data,
)
from priorfit.validation import validate_proportion

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Limits on the number of histogram bins, which grows with the sample size.
_MIN_BINS = 6
_MAX_BINS = 60
# Counts keep one bin per value up to this many values, however small the sample.
_MIN_COUNT_BINS = 20
# Distance from the central range, in multiples of its width, that the histogram covers.
_HISTOGRAM_OUTLIER_FACTOR = 3
# Upper limit of the histogram's y-axis relative to the largest count, leaving room for the legend.
_HISTOGRAM_LIMIT_RATIO = 1.6
# Minimum distance between ticks, as a fraction of the tallest bar, so that labels do not overlap.
_MIN_TICK_SPACING = 0.14
# Points in the Q-Q plot, and knots of its band. More points would overlap in the centre.
_MAX_QQ_POINTS = 400
# Largest absolute residual on the Q-Q plot's y-axis. Larger ones are marked on the frame.
_MAX_QQ_RESIDUAL = 6.0
# Floor on plotting positions, which keeps the normal quantile finite for a negligible weight.
_MIN_PLOTTING_POSITION = 1e-9

_PRECISION_LABELS = {"se": "Standard error", "df": "Degrees of freedom", "n": "Observations"}


def marginal_table(source: Source) -> Any:
    """Tabulate the observed and fitted histograms of the raw estimates.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.

    Returns
    -------
    DataFrame
        One row per bin, from ``lower`` to ``upper``. ``observed`` is the total weight of the fitted
        rows in the bin, and ``expected`` is its simulated expectation under the fit. The first and
        last bins are unbounded.

    Examples
    --------
    >>> import priorfit as pf
    >>> table = marginal_table(pf.fit(pf.Poisson([0, 1, 2], weights=[50, 30, 20]), "gamma"))
    >>> table["observed"].to_list()
    [0.0, 50.0, 30.0, 20.0, 0.0]
    """
    plot_data = as_plot_data(source)
    return plot_data.build_frame(_compute_histogram_columns(plot_data))


def marginal(source: Source, *, ax: "Axes | None" = None) -> "Axes":
    """Plot a histogram of the raw estimates with the counts that the fit predicts.

    The y-axis has a square-root scale, on which all bars have about the same sampling variance.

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
    >>> fit = pf.fit(pf.Normal([0.3, -1.1, 4.2, 0.8], se=1), "normal")
    >>> marginal(fit, ax=Figure().add_subplot()).get_xlabel()
    'Raw estimate'
    """
    plot_data = as_plot_data(source)
    columns, scale = _compute_histogram_columns(plot_data), plot_data.scale
    edges = columns["lower"][1:]
    observed, expected = columns["observed"][1:-1], columns["expected"][1:-1]
    clipped_weight = columns["observed"][0] + columns["observed"][-1]
    count_label = "Units" if "weights" in plot_data.data.columns else "Rows"
    ax = prepare_axes(ax, scale.estimate_label, f"{count_label} (square-root scale)")
    ax.stairs(observed, edges, fill=True, color=LIGHT_BLUE, label="Observed")
    midpoints = scale.to_values(np.convolve(scale.to_coordinates(edges), [0.5, 0.5], "valid"))
    ax.plot(midpoints, expected, ".-", color=ORANGE, linewidth=1.3, markersize=4, label="Fitted")
    scale.configure_axis(ax, "x", (edges[0], edges[-1]))
    ax.set_yscale("function", functions=(lambda y: np.sqrt(np.abs(y)) * np.sign(y), np.square))
    max_count = max(observed.max(), expected.max())
    ticks = _select_sqrt_ticks(max_count)
    ax.set_yticks(ticks, [f"{tick:,.10g}" for tick in ticks])
    ax.set_ylim(0, _HISTOGRAM_LIMIT_RATIO * max_count)
    add_legend(ax, "upper right", f"Off the scale: {clipped_weight:,.7g}" if clipped_weight else "")
    return ax


def precision_table(source: Source, *, level: float = 0.95) -> Any:
    """Tabulate raw estimates with the range that the fit predicts at their precision.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.
    level : float, default 0.95
        Probability of the predicted range.

    Returns
    -------
    DataFrame
        The rows of `shrinkage_table` that are not exact, sorted by the precision column. The
        columns are the ``row`` index, the precision (such as ``se``), the ``estimate``, and the
        smoothed ``lower``, ``median`` and ``upper`` quantiles of simulated rows of similar
        precision. Those of counts are interpolated between integers.

    Examples
    --------
    >>> import priorfit as pf
    >>> posterior = pf.posterior(pf.Normal([2.0, 0.0], se=[4, 3]), pf.priors.Normal(0, 4))
    >>> precision_table(posterior).columns
    ['row', 'se', 'estimate', 'lower', 'median', 'upper']
    """
    plot_data = as_plot_data(source)
    return plot_data.build_frame(_compute_funnel_columns(plot_data, level))


def precision(source: Source, *, level: float = 0.95, ax: "Axes | None" = None) -> "Axes":
    """Draw a funnel plot: raw estimates against precision, with the range that the fit predicts.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.
    level : float, default 0.95
        Probability of the predicted range.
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
    >>> fit = pf.fit(pf.Poisson([0, 3, 12], exposure=[0.5, 2, 4]), "gamma")
    >>> precision(fit, ax=Figure().add_subplot()).get_xlabel()
    'Exposure'
    """
    plot_data = as_plot_data(source)
    columns = _compute_funnel_columns(plot_data, level)
    precision_name, scale, span = list(columns)[1], plot_data.scale, plot_data.estimate_span
    indices, precisions, estimates, lower, median, upper = columns.values()
    xlabel = _PRECISION_LABELS.get(precision_name, precision_name.capitalize())
    ax = prepare_axes(ax, xlabel, scale.estimate_label)
    if precisions[0] == precisions[-1]:
        # All precisions are equal, so the points are jittered horizontally.
        curve_x = np.linspace(-1, 1, len(indices) + 1)[1:] - 1 / len(indices)
        point_x = create_rng(JITTER_STREAM).permutation(curve_x)
        ax.set_xticks([0], [f"{precisions[0]:,g} in every row"])
    else:
        curve_x = point_x = precisions
        set_log_scale(ax, "x", precisions[0], precisions[-1])
    curve_x, distinct = np.unique(curve_x, return_index=True)
    style: dict[str, Any] = {"color": ORANGE, "linewidth": 1.3, "zorder": 3}
    if not is_selected_data(plot_data.data):
        ax.plot(curve_x, median[distinct], label="Fitted median", **style)
    ax.plot(curve_x, lower[distinct], "--", label=f"Fitted {100 * level:g}% range", **style)
    ax.plot(curve_x, upper[distinct], "--", **style)
    notes = [plot_data.scatter_note]
    if np.ptp(weights := plot_data.data.weights[indices]):
        # The range covers a fraction of the total weight, which a few points may dominate.
        areas = 3 + 900 / len(indices) ** 0.6 * weights / weights.max()
        ax.scatter(point_x, estimates, areas, color=BLUE, alpha=0.6, linewidths=0)
        notes.append("Area shows weight")
    else:
        draw_points(ax, point_x, estimates, len(estimates), color=BLUE)
    bottom, top = np.clip([np.median(lower), np.median(upper)], *scale.pad_span(span, 1, 1))
    scale.configure_axis(ax, "y", (min(bottom, span[0]), max(top, span[1])), LEGEND_MARGIN)
    mark_clipped_points(ax, point_x, estimates)
    add_legend(ax, "upper left" if precision_name == "se" else "upper right", *notes)
    return ax


def calibration_table(source: Source) -> Any:
    """Tabulate the sorted quantile residuals with their expected values and a confidence band.

    A row's residual, or score, is ``ndtri(P(replicate < estimate))`` under its fitted prior, with
    ties broken at random. Beyond 4,096 rows, a fixed sample is used.

    Parameters
    ----------
    source : Fit or Posterior
        A fit, which supplies its training rows, or the posterior of any rows.

    Returns
    -------
    DataFrame
        The ``row`` index, the ``expected`` normal quantile, the ``observed`` residual, and the
        ``lower`` and ``upper`` limits of a band with about 95% simultaneous coverage.

    Examples
    --------
    >>> import priorfit as pf
    >>> posterior = pf.posterior(pf.Normal([10.0, -5.0], se=3), pf.priors.Normal(0, 4))
    >>> calibration_table(posterior)["observed"].round().to_list()
    [-1.0, 2.0]
    """
    plot_data = as_plot_data(source)
    return plot_data.build_frame(_compute_qq_columns(plot_data))


def calibration(source: Source, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a normal Q-Q plot of the quantile residuals, with a simultaneous 95% band.

    Departures at the ends indicate heavier tails than the prior's. A slope below 1 indicates
    underdispersion, as when standard errors are overstated.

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
    >>> fit = pf.fit(pf.Normal([0.3, -1.1, 4.2, 0.8], se=1), "normal")
    >>> calibration(fit, ax=Figure().add_subplot()).get_ylabel()
    'Observed score'
    """
    plot_data = as_plot_data(source)
    _, expected, observed, lower, upper = _compute_qq_columns(plot_data).values()
    ax = prepare_axes(ax, "Expected score", "Observed score")
    grid = np.linspace(expected[0], expected[-1], _MAX_QQ_POINTS)
    subset = np.unique(np.searchsorted(expected, grid).clip(max=len(observed) - 1))
    x, y = expected[subset], observed[subset]
    ax.fill_between(x, lower[subset], upper[subset], color="0.9", label="Range of chance (95%)")
    ax.axline((0, 0), (1, 1), color=GREY, linewidth=1, linestyle=":")
    draw_points(ax, x, y, len(subset), color=BLUE)
    x_limit = 1.08 * max(np.abs(x).max(), 1)
    y_limit = min(1.08 * max(np.abs(y).max(), x_limit, 2.5), _MAX_QQ_RESIDUAL)
    ax.set(xlim=(-x_limit, x_limit), ylim=(-y_limit, y_limit))
    mark_clipped_points(ax, x, y)
    add_legend(ax, "upper left", format_sample_note(len(observed), len(plot_data.fitted_indices)))
    return ax


def _compute_histogram_columns(plot_data: PlotData) -> Columns:
    sample_weights, replicates = plot_data.sample.weights, plot_data.replicates
    edges = np.r_[-np.inf, _compute_histogram_edges(plot_data), np.inf]
    weights = plot_data.data.weights[plot_data.fitted_indices]
    estimates = plot_data.estimates[plot_data.fitted_indices]
    observed = _sum_weights_by_bin(estimates, edges, weights if np.ptp(weights) else weights[0])
    replicate_weights = (
        np.tile(sample_weights, len(replicates)) if np.ptp(sample_weights) else sample_weights[0]
    )
    expected = _sum_weights_by_bin(replicates.ravel(), edges, replicate_weights)
    expected = expected * (weights.sum() / len(replicates))
    return {"lower": edges[:-1], "upper": edges[1:], "observed": observed, "expected": expected}


def _compute_histogram_edges(plot_data: PlotData) -> Floats:
    data, indices = plot_data.sample_posterior.data, plot_data.sample.indices
    bin_count = int(np.clip(2.5 * len(indices) ** 0.4, _MIN_BINS, _MAX_BINS))
    # The range of a short table includes rows whose weight is too small to be sampled.
    if len(plot_data.fitted_indices) <= _MAX_BINS:
        indices = plot_data.fitted_indices
    span = plot_data.scale.find_inlier_span(plot_data.estimates[indices], _HISTOGRAM_OUTLIER_FACTOR)
    if is_count_data(data) and not np.ptp(denominators := get_denominators(data)):
        # Every bin must contain the same number of possible counts.
        min_count, max_count = (round(limit * denominators[0]) for limit in span)
        step = (max_count - min_count) // max(bin_count, _MIN_COUNT_BINS) + 1
        offsets = step * np.arange((max_count - min_count) // step + 2.0)
        return (min_count - 0.5 + offsets) / denominators[0]
    edges = plot_data.scale.compute_bin_edges(span, bin_count)
    edges[-1] = np.nextafter(edges[-1], np.inf)
    return edges


def _sum_weights_by_bin(values: Floats, edges: Floats, weights: Floats) -> Floats:
    """Compute a histogram. `weights` is a scalar or has one entry per value."""
    if np.ndim(weights):
        bin_indices = np.searchsorted(edges[1:-1], values, side="right")
        return np.bincount(bin_indices, weights, len(edges) - 1).astype(float)
    return np.histogram(values, edges)[0] * weights


def _select_sqrt_ticks(max_count: float) -> list[float]:
    """Select round tick values that are well separated on a square-root scale."""
    ticks = [0.0]
    powers_of_ten = 10 ** (np.floor(np.log10(max_count)) + np.arange(-2, 2))
    for tick in np.outer(powers_of_ten, [1, 2, 5]).flat:
        is_separated = np.sqrt(tick) - np.sqrt(ticks[-1]) > _MIN_TICK_SPACING * np.sqrt(max_count)
        is_in_range = (tick >= 1 or max_count < 1) and tick <= _HISTOGRAM_LIMIT_RATIO * max_count
        if is_separated and is_in_range:
            ticks.append(float(tick))
    return ticks


def _compute_funnel_columns(plot_data: PlotData, level: float) -> Columns:
    tail = (1 - validate_proportion("level", level, 0.95)) / 2
    precision_name, precisions = get_precision_column(get_displayed_rows(plot_data.posterior))
    indices = plot_data.scatter_indices
    indices = indices[(precisions[indices] > 0) & (precisions[indices] < np.inf)]
    if not len(indices):
        indices = np.unique(plot_data.sample.indices)
    indices = indices[np.argsort(precisions[indices], kind="stable")]
    lower, median, upper = compute_funnel_limits(plot_data, precisions[indices], tail)
    return {
        "row": indices,
        precision_name: precisions[indices],
        "estimate": plot_data.estimates[indices],
        "lower": lower,
        "median": median,
        "upper": upper,
    }


def _compute_qq_columns(plot_data: PlotData) -> Columns:
    order = np.argsort(plot_data.residuals)
    weights, sample_size = plot_data.sample.weights[order], plot_data.sample.effective_size
    positions = np.cumsum(weights) - weights / 2
    expected = special.ndtri(positions.clip(_MIN_PLOTTING_POSITION, 1 - _MIN_PLOTTING_POSITION))
    # Every order statistic has the same pointwise tail probability. This formula, obtained by
    # simulation, gives a simultaneous error rate of about 5%.
    tail = 0.025 / (1 + 1.25 * np.log(sample_size) ** 1.8)
    knots = expected
    if len(knots) > _MAX_QQ_POINTS:
        knots = np.linspace(knots[0], knots[-1], _MAX_QQ_POINTS)
    ranks = special.ndtr(knots) * sample_size + 0.5
    lower, upper = (
        special.ndtri(special.betaincinv(ranks, sample_size + 1 - ranks, q))
        for q in (tail, 1 - tail)
    )
    return {
        "row": plot_data.sample.indices[order],
        "expected": expected,
        "observed": plot_data.residuals[order],
        "lower": np.interp(expected, knots, lower),
        "upper": np.interp(expected, knots, upper),
    }
