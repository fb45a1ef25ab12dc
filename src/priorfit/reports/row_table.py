"""The table of rows, and the table of groups."""

from collections.abc import Iterator, Sequence

import numpy as np

from priorfit.data.base import Kind
from priorfit.numerics.arrays import Floats
from priorfit.reports.answers import SUMMARY_LEVELS
from priorfit.reports.diagnostics import check_fit_status
from priorfit.reports.formatting import (
    build_interval_column,
    build_number_column,
    build_probability_column,
    format_level,
    format_row_count,
)
from priorfit.reports.layout import MAX_TABLE_ROWS, Column, Table
from priorfit.reports.row_results import ResultColumns, concatenate_columns
from priorfit.reports.settings import ReportSettings
from priorfit.reports.subject import GroupReport

_ESTIMATE_NAMES = ("post_mean", "post_lower", "post_upper")
_KIND_NOTES = {Kind.MISSING: "Missing value", Kind.UNINFORMATIVE: "No data"}
_PRECISION_NAMES = {"se": "Standard error", "df": "Degrees of freedom", "n": "Observations"}
_ORDER_DESCRIPTIONS = {
    "highest": "those with the highest estimates",
    "evidence": "those with the strongest evidence of an effect",
    "extremes": "those at the top and at the bottom, half from each end",
}
# Spreads that give a rank no decimals, and an expected rank one.
_INTEGER_SPREAD, _ONE_DECIMAL_SPREAD = 10.0, 1.0
# Estimates resolve their intervals to three digits, since many are shrunk close to the null.
_RESOLUTION_FACTOR = 10


def build_row_table(groups: Sequence[GroupReport], settings: ReportSettings) -> Table:
    """Tabulate the listed rows of every group."""
    # Each group lists at least one row, so the rows of very many groups can exceed the limit.
    columns = concatenate_columns([group.results.columns for group in groups])
    columns = {name: values[:MAX_TABLE_ROWS] for name, values in columns.items()}
    labels = [label for group in groups for label in group.row_labels][:MAX_TABLE_ROWS]
    table_columns = [Column("Row", labels)]
    if len(groups) > 1:
        names = [group.subject.name for group in groups for _ in range(len(group.results))]
        table_columns.append(Column("Group", names[:MAX_TABLE_ROWS]))
    if "test" in columns:
        table_columns.append(Column("Test", columns["test"].tolist()))
    table_columns += _iterate_decision_columns(columns, settings)
    precision_names = dict.fromkeys(group.results.precision_name for group in groups)
    table_columns += _iterate_value_columns(columns, settings, " or ".join(precision_names))
    if (columns["kind"] != Kind.INFORMATIVE).any():
        kind_notes = _KIND_NOTES | {Kind.EXACT: settings.exact_row_note}
        notes = [kind_notes.get(kind, "") for kind in columns["kind"].tolist()]
        table_columns.append(Column("Note", notes))
    return Table(table_columns, note=_describe_listed_rows(groups, settings, len(labels)))


def build_group_table(groups: Sequence[GroupReport], settings: ReportSettings) -> Table:
    """Tabulate the counts and the prior of each group, or of the largest if there are too many."""
    note = ""
    if len(groups) > MAX_TABLE_ROWS:
        note = f"The {MAX_TABLE_ROWS:,} largest of {len(groups):,} groups."
        groups = sorted(groups, key=lambda group: -group.results.counts["rows"])[:MAX_TABLE_ROWS]
    count_keys = {"Rows": "rows"}
    if settings.decisions.threshold is not None:
        count_keys["Ship"] = "ship"
    if settings.decisions.error_rate is not None:
        above, below = settings.format_directions()
        count_keys |= {f"Discoveries {above}": "above", f"Discoveries {below}": "below"}
    quantiles = [group.subject.fit.prior.quantile(SUMMARY_LEVELS) for group in groups]
    lower, median, upper = settings.to_display(quantiles).T
    parameter_name = settings.scale.parameter_name
    has_dependence = any(group.subject.fit.dependence for group in groups)
    description = "For a typical row, in a group whose prior varies by row." * has_dependence
    columns = [
        Column("Group", [group.subject.name for group in groups]),
        *(
            build_number_column(name, [group.results.counts[key] for group in groups])
            for name, key in count_keys.items()
        ),
        build_number_column(f"Median true {parameter_name}", median, upper - lower),
        build_interval_column(
            f"Middle 90% of true {parameter_name}s", lower, upper, None, description
        ),
    ]
    cautions = [
        ", ".join(finding.kind for finding in check_fit_status(subject.fit, subject.posterior))
        for subject in (group.subject for group in groups)
    ]
    if any(cautions):
        columns.append(Column("Caution", cautions))
    return Table(columns, "Results by group", note)


def build_estimate_columns(columns: ResultColumns, settings: ReportSettings) -> list[Column]:
    """Build the columns of the posterior mean and its interval."""
    means, lower, upper = (settings.to_display(columns[name]) for name in _ESTIMATE_NAMES)
    level, true_value = format_level(settings.level), f"true {settings.scale.parameter_name}"
    spreads = _compute_spreads(columns, settings)
    mean_description = (
        f"The best estimate of the {true_value}. It combines the raw estimate with what the other "
        "rows show, so noisy rows move most."
    )
    interval_description = f"Contains the {true_value} in about {level} of rows."
    return [
        build_number_column("Estimate", means, spreads, mean_description),
        build_interval_column(f"{level} interval", lower, upper, spreads, interval_description),
    ]


def _describe_listed_rows(
    groups: Sequence[GroupReport], settings: ReportSettings, listed_count: int
) -> str:
    row_count = sum(group.results.counts["rows"] for group in groups)
    text = f"All {format_row_count(row_count)}." if row_count > 1 else "The only row."
    if listed_count < row_count:
        text = f"This table is limited to {MAX_TABLE_ROWS:,} rows, and lists {listed_count:,} of "
        text += f"{row_count:,}: {_ORDER_DESCRIPTIONS[settings.row_order]}"
        if len(groups) > 1:
            text += f", up to {max(len(group.results) for group in groups):,} from each group"
        if len(groups) > MAX_TABLE_ROWS:
            text += f", for the first {MAX_TABLE_ROWS:,} groups"
        text += ". Sorting and searching apply to the listed rows only."
    if groups[0].listed_labels is None:
        text += " Rows are numbered from 1, in the order of the data."
    return text


def _iterate_decision_columns(columns: ResultColumns, settings: ReportSettings) -> Iterator[Column]:
    decisions = settings.decisions
    if "chosen" in columns:
        yield Column("Choice", np.where(columns["chosen"] == 1, "Chosen", "").tolist())
    if decisions.threshold is not None:
        is_decided = ~np.isin(columns["kind"], [Kind.MISSING, Kind.EXACT])
        actions = np.where(is_decided, np.where(columns["ship"] == 1, "Ship", "Hold"), "")
        yield Column("Decision", actions.tolist())
    if decisions.error_rate is not None:
        above, below = (text.capitalize() for text in settings.format_directions())
        description = (
            "The error rate applies to the discoveries as a whole, so the interval of one of the "
            "weakest may include the null."
        )
        directions = np.array(["", above, below])[columns["direction"]]
        yield Column("Discovery", directions.tolist(), description=description)
    if decisions.top is not None:
        yield Column(f"Top {decisions.top:,}", np.where(columns["top"] == 1, "Top", "").tolist())
    if decisions.ranks:
        description = "The average of the ranks that the row could have. Rank 1 is the highest."
        yield build_number_column(
            "Expected rank", columns["rank"], _ONE_DECIMAL_SPREAD, description
        )
        name = f"Rank, {format_level(settings.level)} interval"
        yield build_interval_column(
            name, columns["rank_lower"], columns["rank_upper"], _INTEGER_SPREAD
        )


def _compute_spreads(columns: ResultColumns, settings: ReportSettings) -> Floats:
    """Return the differences that each row's displayed numbers must resolve."""
    means, lower, upper = (settings.to_display(columns[name]) for name in _ESTIMATE_NAMES)
    estimates = settings.to_display(columns["estimate" if "estimate" in columns else "post_mean"])
    with np.errstate(invalid="ignore"):
        # The interval of a row that is almost surely null has no width.
        spreads = np.where(upper > lower, upper - lower, np.abs(estimates - means))
    return spreads / _RESOLUTION_FACTOR


def _iterate_value_columns(
    columns: ResultColumns, settings: ReportSettings, precision_name: str
) -> Iterator[Column]:
    spreads, true_value = (
        _compute_spreads(columns, settings),
        f"true {settings.scale.parameter_name}",
    )
    means, estimates = (settings.to_display(columns[name]) for name in ("post_mean", "estimate"))
    log_suffix = " (log)" if settings.scale.is_ratio else ""
    yield from build_estimate_columns(columns, settings)
    if "prob_best" in columns:
        yield build_probability_column("Chance of being best", columns["prob_best"])
    if "mean_lower" in columns:
        lower, upper = (settings.to_display(columns[name]) for name in ("mean_lower", "mean_upper"))
        description = (
            "Confidence bounds on the posterior mean under the true prior, whatever its shape. "
            f"They are not an interval for the {true_value}."
        )
        yield build_interval_column("Bounds on the estimate", lower, upper, spreads, description)
    if (threshold := settings.decisions.threshold) is not None:
        limit = settings.format_constant(threshold)
        description = f"The probability that the {true_value} exceeds {limit}."
        yield build_probability_column(f"Chance above {limit}", columns["p_above"], description)
        loss_spreads = spreads / means if log_suffix else spreads
        for action, side in (("shipped", "falls short of"), ("held", "exceeds")):
            description = (
                f"The expected amount by which the {true_value} {side} {limit}{log_suffix}."
            )
            name, losses = f"Loss if {action}{log_suffix}", columns[f"loss_if_{action}"]
            yield build_number_column(name, losses, loss_spreads, description)
    yield from _iterate_evidence_columns(columns, settings)
    yield build_number_column(settings.scale.estimate_label, estimates, spreads)
    name = _PRECISION_NAMES.get(precision_name, precision_name.capitalize())
    yield build_number_column(name + log_suffix, columns["precision"])
    if (columns["weight"] != 1).any():
        description = "The number of units that the row represents in the fit, ranks and totals."
        yield build_number_column("Weight", columns["weight"], description=description)


def _iterate_evidence_columns(columns: ResultColumns, settings: ReportSettings) -> Iterator[Column]:
    if settings.null is None:
        return
    above, below = settings.format_directions()
    description = (
        f"The probability that the true {settings.scale.parameter_name} is {above} or that it is "
        f"{below}, whichever is larger. It is low for a row that may well be "
        f"{settings.format_null()}. It is 1 minus the local false sign rate."
    )
    yield build_probability_column("Confidence in direction", 1 - columns["lfsr"], description)
    if settings.row_order == "evidence":
        rate, name = ("sign", "s") if settings.decisions.fdr is None else ("discovery", "q")
        description = f"The false {rate} rate among this row and all rows with stronger evidence."
        yield build_probability_column(f"{name}-value", columns[f"{name}value"], description)
