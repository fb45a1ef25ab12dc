"""Answers about experiments: the total effect, and the best variant of each test."""

from collections.abc import Iterator

import numpy as np

from priorfit.data.base import Kind
from priorfit.markup import printable
from priorfit.models.arms.posterior import ArmsPosterior
from priorfit.plots.estimates import Labels
from priorfit.posteriors import Posterior
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.posteriors.decisions.totals import Total
from priorfit.reports import references
from priorfit.reports.answers import Answer, truncate_label
from priorfit.reports.formatting import (
    build_number_column,
    build_probability_column,
    format_level,
    format_number,
    format_probability,
    format_row_count,
)
from priorfit.reports.layout import (
    MAX_TABLE_ROWS,
    Column,
    Methods,
    Metric,
    Paragraph,
    Section,
    Table,
)
from priorfit.reports.methods import cite_reference, join_methods
from priorfit.reports.row_table import build_estimate_columns
from priorfit.reports.settings import ReportSettings
from priorfit.reports.subject import format_listed_labels


def describe_total(
    total: Total, settings: ReportSettings, selection: str = "selected", has_average: bool = False
) -> Answer:
    """Describe the total over rows that are `selection`, such as "shipped".

    A total of all rows has the `selection` "analysed".
    `has_average` adds the mean effect of a row, which needs a sum without multipliers or weights.
    """
    level, is_ratio = format_level(total.level), settings.scale.is_ratio
    factor, suffix = (100, "%") if total.is_compounded else (1, "")
    mean, lower, upper, naive = (
        format_number(factor * value, factor * (total.upper - total.lower)) + suffix
        for value in (total.mean, total.lower, total.upper, total.naive)
    )
    name = "total effect" + " on the log scale" * is_ratio
    name = "compounded effect" if total.is_compounded else name
    rows = format_row_count(total.row_count).replace(" ", f" {selection} ")
    if not total.row_count:
        return Answer(f"No row is {selection}, so the {name} is 0.")
    metrics = [Metric(name.capitalize(), mean, f"{level} interval: {lower} to {upper}")]
    headline = f"The {name} of the {rows} is {mean} ({level} interval: {lower} to {upper})."
    if has_average:
        values = np.array([total.mean, total.lower, total.upper]) / total.row_count
        values = settings.to_display(values)
        average, low, high = (format_number(value, values[2] - values[1]) for value in values)
        label = "Geometric mean ratio" if is_ratio else "Average effect"
        metrics.append(Metric(label, average, f"{level} interval: {low} to {high}"))
        if is_ratio:
            # A sum of logarithms means little to most readers.
            headline = f"The average ratio of the {rows} is {average} ({level} interval: {low} "
            headline += f"to {high})."
    text = f"The {name} is {mean}, where the raw estimates of the same rows would give {naive}."
    if selection != "analysed" and abs(total.naive) > abs(total.mean):
        text += (
            " Raw estimates overstate the effect of rows that were selected for their results "
            "(the winner's curse)."
        )
    if total.missing_count:
        text += f" The total omits {format_row_count(total.missing_count)} with missing values."
    return Answer(
        headline,
        metrics,
        [Paragraph(text)],
        _describe_total_methods(total, selection),
    )


def describe_best_variants(
    best: BestVariants,
    posterior: Posterior,
    labels: Labels,
    settings: ReportSettings,
    group_name: str = "",
) -> Answer:
    """Describe and tabulate the choice in each test. `best` is a result of `posterior`."""
    test_indices = np.flatnonzero(best.chosen_indices >= 0)
    row_indices, test_count = best.chosen_indices[test_indices], len(best.labels)
    tests = f"{test_count:,} test{'s' * (test_count != 1)}"
    prefix = f"Group {truncate_label(group_name)}: " if group_name else ""
    suffix = f" of group {truncate_label(group_name)}" if group_name else ""
    if not len(row_indices):
        return Answer(f"{prefix}No variant is chosen in {tests}.")
    chosen, probabilities = posterior.take(row_indices), best.probability[row_indices]
    is_control = (chosen.data.row_kinds() == Kind.EXACT) & isinstance(posterior, ArmsPosterior)
    names = [
        label + " (control)" * is_control_row
        for label, is_control_row in zip(
            format_listed_labels(row_indices, labels, len(posterior)),
            is_control.tolist(),
            strict=True,
        )
    ]
    variant_count, chance = int(np.sum(~is_control)), format_probability(probabilities.mean())
    if test_count == 1:
        headline = f"Choose {truncate_label(names[0])}. Its chance of being the best is {chance}."
    else:
        scope = f"each of {tests}"
        if variant_count < test_count:
            scope = f"{variant_count:,} of {tests}"
        headline = f"A variant is chosen in {scope}"
        if is_control.any():
            headline += f", and the control in {is_control.sum():,}"
        headline += f". On average, a choice has a {chance} chance of being the best of its test."
    means = chosen.mean()
    listed = np.argsort(-means, kind="stable")[:MAX_TABLE_ROWS]
    lower, upper = chosen.take(listed).interval(settings.level, settings.null)
    estimates = {"post_mean": means[listed], "post_lower": lower, "post_upper": upper}
    loss_description = "The expected shortfall of the choice from the best variant of its test."
    columns = [
        Column("Test", [printable(best.labels[index]) for index in test_indices[listed].tolist()]),
        Column("Choice", [names[index] for index in listed.tolist()]),
        *build_estimate_columns(estimates, settings),
        build_probability_column("Chance of being best", probabilities[listed]),
        build_number_column(
            "Expected loss" + " (log)" * settings.scale.is_ratio,
            best.expected_loss[row_indices[listed]],
            description=loss_description,
        ),
    ]
    note = " ".join(_iterate_table_notes(len(row_indices), test_count))
    return Answer(
        prefix + headline,
        [Metric("Variants chosen", f"{variant_count:,}", f"in {tests}{suffix}")],
        [
            *_explain_improbable_choices(int(np.sum(probabilities < 0.5)), suffix),
            Section(f"The choice in each test{suffix}", [Table(columns, note=note)]),
        ],
        Methods(
            "In each test we chose the variant with the least posterior expected loss. Its "
            "probability of being best was computed by numerical integration of the posteriors."
        ),
    )


def _describe_total_methods(total: Total, selection: str) -> Methods:
    operation = "compounding" if total.is_compounded else "summing"
    clause = (
        f"The total effect of the {selection} rows was estimated by {operation} their posterior "
        "means, which under a correct prior are not biased by selection on the results"
    )
    interval = Methods(
        f"Its {format_level(total.level)} interval combines the posterior variances with the "
        "delta-method variance from the estimation of the prior, with a correction for skewness."
    )
    return join_methods([cite_reference(clause, references.EFRON_2011), interval])


def _explain_improbable_choices(choice_count: int, group_suffix: str) -> Iterator[Paragraph]:
    if choice_count:
        yield Paragraph(
            f"In {choice_count:,} test{'s' * (choice_count != 1)}{group_suffix}, the choice has a "
            "chance under 50% of being the best. It has the least expected loss, although the "
            "other variants together are more likely to include the best."
        )


def _iterate_table_notes(choice_count: int, test_count: int) -> Iterator[str]:
    if choice_count > MAX_TABLE_ROWS:
        yield f"The {MAX_TABLE_ROWS:,} choices with the highest estimates, of {choice_count:,}."
    if choice_count < test_count:
        yield (
            f"Not listed: {test_count - choice_count:,} of the tests, in which no variant has data "
            "or is expected to beat the control."
        )
