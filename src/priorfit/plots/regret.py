"""Plots of total regret against the number of rows."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING

import numpy as np

from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import GREY, prepare_axes
from priorfit.regret import Comparison, Estimate, Theorem

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# A smaller regret, such as the oracle's zero, needs a symmetric logarithmic axis.
_MIN_LOG_SCALE_REGRET = 1e-9


def regret_curves(comparison: Comparison, *, ax: "Axes | None" = None) -> "Axes":
    """Plot the total regret of each rule against n, with error bars of two standard errors.

    Parameters
    ----------
    comparison : Comparison
        The result of `pf.regret.compare`.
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
    >>> table = pf.regret.compare(["robbins"], pf.priors.Gamma(2, 1), "poisson", [10, 100], rng=0)
    >>> regret_curves(table, ax=Figure().add_subplot()).get_ylabel()
    'Total regret'
    """
    if not isinstance(comparison, Comparison):
        raise InputError(f"comparison must come from pf.regret.compare, got {comparison!r}")
    ax = _draw_regret_curves(ax, comparison.sizes, comparison.regrets, "")
    ax.set_title(f"{comparison.model.capitalize()} model; prior {comparison.prior}", wrap=True)
    ax.legend(frameon=False)
    return ax


def theorem_curves(theorem: Theorem, *, ax: "Axes | None" = None) -> "Axes":
    """Plot Robbins' exact regret, its asymptotic rate, other rules' regret and the lower bound.

    The rate is defined up to a constant, so it is scaled to equal Robbins' regret at the largest n.

    Parameters
    ----------
    theorem : Theorem
        The result of `pf.regret.theorem`.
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
    >>> table = pf.regret.theorem("compact", n=[100, 1000], rules=["robbins_monotone"], rng=0)
    >>> theorem_curves(table, ax=Figure().add_subplot()).get_title()
    'Counts: priors on [0, 1]'
    """
    if not isinstance(theorem, Theorem):
        raise InputError(f"theorem must come from pf.regret.theorem, got {theorem!r}")
    sizes, constant = theorem.sizes, theorem.robbins[-1] / theorem.rate[-1]
    ax = _draw_regret_curves(ax, sizes, theorem.regrets, ", mean over hard priors")
    robbins_lines = ax.plot(sizes, theorem.robbins, "k.-", label=f"robbins, exact, {theorem.prior}")
    label = f"{constant:.3g} {theorem.formula}"
    robbins_lines += ax.plot(sizes, constant * theorem.rate, "--", color=GREY, label=label)
    bottom = ax.get_ylim()[0]
    if (theorem.lower_bound > 0).any():
        bottom = min(bottom, theorem.lower_bound[theorem.lower_bound > 0].min() / 2)
    lower_bound_region = ax.fill_between(
        sizes,
        bottom,
        theorem.lower_bound,
        facecolor="0.9",
        edgecolor=GREY,
        label="under the lower bound on worst-case regret",
    )
    ax.set(ylim=(bottom, 1.5 * ax.dataLim.ymax), title=f"Counts: {theorem.prior_class}")
    ax.legend(
        handles=[*robbins_lines, *ax.containers, lower_bound_region],
        frameon=False,
        loc="upper center",
        bbox_to_anchor=(0.5, -0.14),
    )
    return ax


def _draw_regret_curves(
    ax: "Axes | None", sizes: list[int], regrets: Mapping[str, Estimate[Floats]], label_suffix: str
) -> "Axes":
    ax = prepare_axes(ax, "Rows n", "Total regret")
    values = np.array([regret.value for regret in regrets.values()])
    ax.set(xscale="log", yscale="log" if values.min() > _MIN_LOG_SCALE_REGRET else "symlog")
    for (name, regret), marker in zip(regrets.items(), cycle("os^vD"), strict=False):
        ax.errorbar(
            sizes,
            regret.value,
            2 * regret.se,
            marker=marker,
            markersize=4,
            linewidth=1.3,
            label=name + label_suffix,
        )
    return ax
