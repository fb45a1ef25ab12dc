"""The answer about the size of the next experiment."""

from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from priorfit.errors import InputError
from priorfit.fitting.planning import ExperimentPlan
from priorfit.numerics.arrays import Floats
from priorfit.plots.axes import BLUE, ORANGE, add_legend, prepare_axes, set_log_scale
from priorfit.reports import references
from priorfit.reports.answers import Answer
from priorfit.reports.figures import render_figure
from priorfit.reports.formatting import (
    build_number_column,
    build_probability_column,
    format_level,
    format_number,
    format_probability,
)
from priorfit.reports.layout import Block, FigureGrid, Section, Table
from priorfit.reports.methods import cite_reference

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The headline names the smallest design with this fraction of the gain of perfect information.
# Power is no guide here: it stays low at any size if many effects are close to the threshold.
_TARGET_GAIN_FRACTION = 0.9
# The columns that can give the size of a design, in order of preference.
_SIZE_NAMES = {
    "sample_size": "Sample size",
    "relative_size": "Size relative to a typical row",
    "se": "Standard error",
}
# Sizes from this value up are shown as integers, like the numbers of units that they are.
_MIN_ROUNDED_SIZE = 100
#: The explanation of the gains of a plan whose effects are log ratios.
LOG_GAIN_NOTE = "The gains of the plan are logarithms of ratios: 0.01 is about 1%."


def describe_plan(plan: ExperimentPlan, group_name: str = "") -> Answer:
    """Describe, plot and tabulate a result of `plan_experiment`."""
    if not isinstance(plan, ExperimentPlan) or "gain" not in plan.columns:
        kind = repr(plan.title) if isinstance(plan, ExperimentPlan) else type(plan).__name__
        raise InputError(f"plan must be a result of plan_experiment, got {kind}")
    size_key = next(key for key in _SIZE_NAMES if key in plan.columns)
    order = np.argsort(-plan["se"] if size_key == "se" else plan[size_key])
    columns = {name: values[order] for name, values in plan.columns.items()}
    sizes = columns[size_key]
    max_gain = float(plan.settings["gain with perfect information"])
    is_sufficient = columns["gain"] >= _TARGET_GAIN_FRACTION * max_gain
    index = int(is_sufficient.argmax()) if is_sufficient.any() else len(sizes) - 1
    scope = f" in group {group_name}" if group_name else ""
    headline = (
        f"A new test{scope} with {_format_size(size_key, sizes[index])} has an expected gain of "
        f"{format_number(columns['gain'][index])}"
    )
    if not np.isnan(power := columns["power"][index]):
        headline += f", and a power of {format_probability(power)}"
    headline += "."
    if len(sizes) > 1:
        target = f"gains {format_level(_TARGET_GAIN_FRACTION)} of what perfect information would"
        headline += (
            f" It is the smallest design considered that {target}."
            if is_sufficient.any()
            else f" It is the largest design considered, and none {target}."
        )
    if note := plan.settings.get("note"):
        headline += f" However, {note}."
    blocks: list[Block] = [_build_plan_table(plan, columns, size_key)]
    if len(sizes) > 1:
        blocks.insert(0, _render_plan_figures(columns, size_key))
    clause = (
        "The expected gain, power, sign error and exaggeration of a new experiment were computed "
        "by numerical integration over the prior, for a two-sided test at level "
        f"{plan.settings['two-sided alpha']:g}"
    )
    methods = cite_reference(clause, references.GELMAN_CARLIN_2014)
    return Answer(headline, (), [Section(f"The next test{scope}", blocks)], methods)


def _format_size(size_key: str, size: float) -> str:
    text = f"{size:,.0f}" if size >= _MIN_ROUNDED_SIZE else f"{size:.3g}"
    if size_key == "relative_size":
        return f"{text} times the sample size of a typical row"
    return f"a {_SIZE_NAMES[size_key].lower()} of {text}"


def _build_plan_table(plan: ExperimentPlan, columns: dict[str, Floats], size_key: str) -> Table:
    sizes, threshold = columns[size_key], f"{plan.settings['threshold']:,.6g}"
    is_rounded = size_key == "sample_size" and sizes.min() >= _MIN_ROUNDED_SIZE
    gain_description = (
        f"The true effect minus {threshold} if the change ships, and otherwise 0, on average over "
        f"tests. A change ships if its estimate, after shrinkage, exceeds {threshold}."
    )
    table_columns = [
        build_number_column(_SIZE_NAMES[size_key], sizes.round() if is_rounded else sizes),
        build_number_column("Expected gain", columns["gain"], description=gain_description),
        build_probability_column("Chance of shipping", columns["ship_probability"]),
        build_number_column(
            "Gain if significant only",
            columns["test_gain"],
            description="The expected gain if only significant improvements ship.",
        ),
        build_probability_column(
            "Power",
            columns["power"],
            f"The chance that an effect differs significantly from {threshold} in the right "
            f"direction, among effects other than {threshold}.",
        ),
        build_probability_column(
            "Sign error",
            columns["sign_error"],
            f"The proportion of significant results with a wrong sign or an effect of {threshold}.",
        ),
        build_number_column(
            "Exaggeration",
            columns["exaggeration"],
            description="The factor by which significant raw estimates overstate the effect.",
        ),
    ]
    note = (
        f"The expected gain is {plan.settings['gain with no experiment']} with no test, and would "
        f"be {plan.settings['gain with perfect information']} with perfect information."
    )
    return Table(table_columns, note=note)


def _render_plan_figures(columns: dict[str, Floats], size_key: str) -> FigureGrid:
    draw_curves = partial(_draw_curves, columns[size_key], _SIZE_NAMES[size_key])
    gains = {"Ship by expected value": columns["gain"], "Ship if significant": columns["test_gain"]}
    rates = {"Power": columns["power"], "Sign error": columns["sign_error"]}
    gain_caption = "The average benefit of one test, under two rules for shipping."
    rate_caption = "How often a real effect is detected, and a significant result is wrong."
    return FigureGrid(
        [
            render_figure(partial(draw_curves, "Expected gain", gains), "Gain", gain_caption),
            render_figure(partial(draw_curves, "Probability", rates), "Power", rate_caption),
        ]
    )


def _draw_curves(
    sizes: Floats, size_name: str, ylabel: str, curves: dict[str, Floats], *, ax: "Axes"
) -> None:
    prepare_axes(ax, size_name, ylabel)
    for (label, values), colour in zip(curves.items(), (BLUE, ORANGE), strict=True):
        ax.plot(sizes, values, "o-", color=colour, markersize=4, label=label)
    set_log_scale(ax, "x", sizes.min(), sizes.max())
    ax.set_ylim(bottom=min(0, ax.dataLim.y0))
    add_legend(ax, "best")
