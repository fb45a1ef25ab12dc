"""The summary's lines about arms, chosen variants, confidence bounds, the total and the plan."""

from collections.abc import Iterator, Mapping

import numpy as np

from priorfit.cli.shrink.analysis import Analysis
from priorfit.cli.shrink.total_effect import describe_selection, format_estimate, format_total
from priorfit.data.row_store import Columns
from priorfit.fitting.planning import ExperimentPlan
from priorfit.tables import format_count, quote_value


def describe_experiments(analysis: Analysis) -> Iterator[str]:
    """Yield the lines of --add bounds and --total."""
    options = analysis.settings.options
    if "bounds" in options.decisions.add:
        yield describe_bounds(analysis)
    if options.decisions.total:
        selection = describe_selection(
            [*analysis.settings.experiment_names, *analysis.column_names]
        )
        yield from format_total(
            analysis.estimate_total(),
            selection,
            options.is_ratio,
            options.decisions.multiplier is not None,
        )
        if analysis.settings.is_grouped:
            labels = analysis.list_largest_groups()
            for label in labels:
                yield f"  {quote_value(label)}: {format_estimate(analysis.estimate_total(label))}"
            yield from _count_omitted_groups(analysis, len(labels))


def format_plans(plans: Mapping[str, ExperimentPlan], analysis: Analysis) -> Iterator[str]:
    """Yield the table of each plan."""
    options = analysis.settings.options
    for label, plan in plans.items():
        title, *lines = str(plan).splitlines()
        title += f" in {quote_value(label)}" * analysis.settings.is_grouped
        title += " with a variant and a control (sizes per arm)" * (analysis.arms is not None)
        yield title + ", on the log scale" * options.is_ratio
        yield from lines
    if plans:
        yield from _count_omitted_groups(analysis, len(plans))


def describe_bounds(analysis: Analysis) -> str:
    """State what the columns of --add bounds mean, and count the rows that they resolve."""
    options = analysis.settings.options
    text = (
        f"With {100 * options.level:g}% confidence, the bounds hold each row's posterior mean "
        "under the true prior, whatever its shape"
    )
    reference = options.theta_threshold
    reference = options.point_null if reference is None else reference
    if reference is None:
        return text
    above_count = below_count = 0
    for columns in _iterate_columns(analysis, ["mean_lower", "mean_upper"]):
        above_count += int(np.count_nonzero(columns["mean_lower"] > reference))
        below_count += int(np.count_nonzero(columns["mean_upper"] < reference))
    return (
        f"{text}: it is above {reference:.6g}{' (log scale)' * options.is_ratio} in "
        f"{format_count(above_count, 'row')}, and below in {below_count:,}"
    )


def describe_choices(analysis: Analysis) -> Iterator[str]:
    """Yield the lines that qualify the count of chosen rows, if there is one."""
    if "chosen" not in analysis.column_names:
        return
    choice_count = improbable_count = 0
    probability_sum = loss_sum = 0.0
    for columns in _iterate_columns(analysis, ["chosen", "prob_best", "best_loss"]):
        is_chosen = columns["chosen"] == 1
        choice_count += int(np.count_nonzero(is_chosen))
        improbable_count += int(np.count_nonzero(columns["prob_best"][is_chosen] < 0.5))
        probability_sum += columns["prob_best"][is_chosen].sum()
        loss_sum += columns["best_loss"][is_chosen].sum()
    if choice_count:
        yield (
            f"  on average, a chosen row is the best with probability "
            f"{probability_sum / choice_count:.2f}, and has an expected loss of "
            f"{loss_sum / choice_count:.3g}"
        )
    if improbable_count:
        yield (
            f"  that probability is below 0.5 in {format_count(improbable_count, 'chosen row')}: "
            "each has the least expected loss, though the best is probably another row"
        )
    if "ship" in analysis.column_names:
        ship_count = sum(
            int(np.count_nonzero((columns["chosen"] == 1) & (columns["ship"] == 1)))
            for columns in _iterate_columns(analysis, ["chosen", "ship"])
        )
        yield (
            f"  chosen and ship are both 1 in {format_count(ship_count, 'row')}: ship alone "
            "ignores the other rows of a test"
        )


def _iterate_columns(analysis: Analysis, names: list[str]) -> Iterator[Columns]:
    for group in analysis.groups.values():
        yield from group.iterate_partitions(names)


def _count_omitted_groups(analysis: Analysis, listed_count: int) -> Iterator[str]:
    if omitted_count := len(analysis.groups) - listed_count:
        yield f"  not shown: {format_count(omitted_count, 'group')}, none larger"
