"""Heat maps of a multivariate fit: its patterns, and the sharing of effects between columns."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from priorfit import markup
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import prepare_axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from priorfit.multivariate import MultivariateFit

# The patterns of most weight that a plot shows.
_MAX_PATTERN_COUNT = 10
# With more columns than these, the cells' numbers and then the tick labels would overlap.
_MAX_ANNOTATED_COLUMNS = 8
_MAX_TICK_LABELS = 24
# Longer labels are truncated, so that they leave room for the plot.
_MAX_LABEL_LENGTH = 26
# Tick labels are rotated if together they have more characters than fit along the axis.
_MAX_HORIZONTAL_CHARACTERS = 30
# A cell whose value is beyond this fraction of the colour scale is dark, so its text is white.
_DARK_FRACTION = 0.6


def patterns(fit: "MultivariateFit", *, ax: "Axes | None" = None) -> "Axes":
    """Plot the prior's patterns of most weight, one in each row.

    A cell is the root mean square of the pattern's effects in that column, in typical standard
    errors. Its sign is relative within the row: opposite signs are negatively correlated effects.

    Parameters
    ----------
    fit : MultivariateFit
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import priorfit as pf
    >>> from matplotlib.figure import Figure
    >>> fit = pf.fit(pf.MultivariateNormal([[-9, -8], [1, 0], [8, 9]], se=1, correlation=0))
    >>> pf.plots.patterns(fit, ax=Figure().add_subplot()).get_ylabel()
    'Pattern (share of rows)'
    """
    _validate_fit(fit)
    scales, labels, rows = fit.model.standardiser.column_scales, [], []
    for pattern in fit.patterns[:_MAX_PATTERN_COUNT]:
        moments = pattern.covariance + np.outer(pattern.mean, pattern.mean)
        moments /= np.outer(scales, scales)
        signs = np.where(moments[np.diag(moments).argmax()] < 0, -1, 1)
        rows.append(signs * np.sqrt(np.diag(moments)))
        name = re.sub(r"^column .(.*). only$", r"only \1", pattern.name)
        labels.append(f"{_format_label(name)} ({pattern.weight:.1%})")
    if not rows and fit.model.column_fits is not None:
        priors = [column_fit.prior for column_fit in fit.model.column_fits]
        rows = [np.array([np.hypot(prior.mean(), prior.sd()) for prior in priors]) / scales]
        labels = ["univariate prior"]
    ax, values = prepare_axes(ax, "", "Pattern (share of rows)"), np.array(rows)
    limit = float(np.abs(values[np.isfinite(values)]).max(initial=1))
    _draw_heat_map(
        ax,
        values,
        labels,
        fit.column_names,
        (-limit, limit),
        "Effect size (standard errors)",
        "z.1f",
    )
    return ax


def sharing(fit: "MultivariateFit", factor: float = 0.5, *, ax: "Axes | None" = None) -> "Axes":
    """Plot `MultivariateFit.estimate_sharing`. Pairs with almost no effects are grey.

    Parameters
    ----------
    fit : MultivariateFit
    factor : float, default 0.5
        The least ratio of two shared effects. 0 compares only signs.
    ax : matplotlib.axes.Axes, optional

    Returns
    -------
    matplotlib.axes.Axes

    Examples
    --------
    >>> import priorfit as pf
    >>> from matplotlib.figure import Figure
    >>> fit = pf.fit(pf.MultivariateNormal([[-9, -8], [1, 0], [8, 9]], se=1, correlation=0))
    >>> pf.plots.sharing(fit, ax=Figure().add_subplot()).images[0].get_array().shape
    (2, 2)
    """
    _validate_fit(fit)
    values, ax = fit.estimate_sharing(factor), prepare_axes(ax, "", "")
    labels = list(map(_format_label, fit.column_names))
    legend = "Share of effects with the same sign" + " and similar size" * bool(factor)
    _draw_heat_map(ax, values, labels, fit.column_names, (0, 1), legend, ".2f")
    return ax


def _validate_fit(fit: object) -> None:
    if getattr(fit, "likelihood", None) != "multivariate_normal":
        raise InputError(f"fit must be a MultivariateFit, but it is a {type(fit).__name__}")


def _format_label(name: str) -> str:
    text = markup.printable(name)
    return text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"


def _draw_heat_map(
    ax: "Axes",
    values: Floats,
    row_labels: Sequence[str],
    column_names: Sequence[str],
    limits: tuple[float, float],
    legend: str,
    number_format: str,
) -> None:
    from matplotlib import colormaps

    low, high = limits
    colours = colormaps["RdBu" if low < 0 else "Blues"].with_extremes(bad="0.85")
    image = ax.imshow(
        values.clip(low, high), colours, vmin=low, vmax=high, aspect="auto", interpolation="nearest"
    )
    colour_bar = ax.figure.colorbar(image, ax=ax)
    colour_bar.set_label(legend, fontsize="small")
    column_labels = list(map(_format_label, column_names))
    is_rotated = max(map(len, column_labels)) * len(column_labels) > _MAX_HORIZONTAL_CHARACTERS
    for axis, labels, angle in (
        (ax.xaxis, column_labels, 90 * is_rotated),
        (ax.yaxis, row_labels, 0),
    ):
        step = -(-len(labels) // _MAX_TICK_LABELS)
        size = "small" if len(labels) <= _MAX_PATTERN_COUNT else "x-small"
        ticks = range(0, len(labels), step)
        axis.set_ticks(ticks, labels[::step], parse_math=False, rotation=angle, fontsize=size)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    if len(column_names) <= _MAX_ANNOTATED_COLUMNS:
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if abs(value) > _DARK_FRACTION * high else "black"
            text = "" if np.isnan(value) else format(value, number_format)
            ax.text(column, row, text, ha="center", va="center", color=colour, fontsize="x-small")
