"""Plots of separable estimation rules and their risk functions."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np

from priorfit.data import Normal
from priorfit.minimax import risk
from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import GREY, Span, prepare_axes
from priorfit.rules import resolve
from priorfit.rules.base import compute_rule_estimates
from priorfit.validation import validate_noise_sd, validate_range

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Points per curve, enough for the jump of a thresholding rule to appear vertical.
_GRID_SIZE = 1000
# Largest absolute endpoint of a span, in standard errors. It rejects infinite spans.
_MAX_ENDPOINT = 1e6


def rule_curves(
    rules: Mapping[str, Any], span: Span = (-2, 12), *, se: float = 1.0, ax: "Axes | None" = None
) -> "Axes":
    """Plot the estimate of each rule against the observation x.

    Parameters
    ----------
    rules : mapping of str to rule
        Rules by legend label. Each must estimate a row from that row's observation alone.
    span : tuple of float, default (-2, 12)
        Range of x, in standard errors.
    se : float, default 1.0
        Standard error of the observation.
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
    >>> rule_curves({"soft": pf.rules.soft(2)}, ax=Figure().add_subplot()).get_ylabel()
    'Estimate'
    """
    x = _build_grid(span, se)
    curves = {
        name: compute_rule_estimates(resolve(rule), Normal(x, se)) for name, rule in rules.items()
    }
    ax = prepare_axes(ax, "Observed value x", "Estimate")
    ax.plot(x, x, color=GREY, linewidth=0.8, linestyle=":")
    _draw_curves(ax, x, curves)
    return ax


def risk_curves(
    rules: Mapping[str, Any], span: Span = (0, 14), *, se: float = 1.0, ax: "Axes | None" = None
) -> "Axes":
    """Plot the mean squared error of each rule against the true value theta.

    Parameters
    ----------
    rules : mapping of str to rule
        Rules by legend label. Each must estimate a row from that row's observation alone.
    span : tuple of float, default (0, 14)
        Range of theta, in standard errors.
    se : float, default 1.0
        Standard error of the observation.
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
    >>> risk_curves({"soft": pf.rules.soft(2)}, ax=Figure().add_subplot()).get_ylabel()
    'Mean squared error'
    """
    theta = _build_grid(span, se)
    curves = {name: risk(rule, theta, se=se) for name, rule in rules.items()}
    ax = prepare_axes(ax, "True value θ", "Mean squared error")
    ax.axhline(se**2, color=GREY, linewidth=0.8, linestyle=":")
    _draw_curves(ax, theta, curves)
    ax.set_ylim(bottom=0)
    return ax


def _build_grid(span: Span, se: float) -> Floats:
    lower = validate_range("the start of the span", span[0], -_MAX_ENDPOINT, _MAX_ENDPOINT)
    upper = validate_range("the end of the span", span[1], lower, _MAX_ENDPOINT)
    return np.linspace(lower, upper, _GRID_SIZE) * validate_noise_sd(se, "se")


def _draw_curves(ax: "Axes", x: Floats, curves: Mapping[str, Floats]) -> None:
    # Different line styles keep overlapping curves visible.
    for (name, values), style in zip(curves.items(), cycle(["-", "--", "-."]), strict=False):
        ax.plot(x, values, style, label=name, linewidth=1.3)
    ax.legend(frameon=False)
