"""The opening of a report: the answer to each decision, written for non-statisticians."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from priorfit.data.base import Kind
from priorfit.numerics.arrays import Floats
from priorfit.plots.replicates import draw_prior_values
from priorfit.reports.formatting import (
    format_interval,
    format_level,
    format_number,
    format_row_count,
)
from priorfit.reports.layout import Block, Methods, Metric, Paragraph
from priorfit.reports.settings import ReportSettings
from priorfit.reports.shipping import explain_shipping_anomalies
from priorfit.reports.subject import GroupReport

#: The quantiles that summarise a distribution of true values.
SUMMARY_LEVELS = (0.05, 0.5, 0.95)
# Rows that a sentence names. The table lists the others.
_MAX_NAMED_ROWS = 5
# Longer labels are truncated in a sentence. The table shows them in full.
_MAX_LABEL_LENGTH = 60
# A range that is shorter than this, relative to its ends, is rounding error.
_MIN_RELATIVE_RANGE = 1e-12


@dataclass(frozen=True)
class Answer:
    """The contribution of one question to a page. Every part is optional."""

    #: One or two sentences at the top of the page.
    headline: str = ""
    metrics: Sequence[Metric] = ()
    #: Blocks that follow the headline numbers. A `Section` among them follows the plots.
    details: Sequence[Block] = ()
    methods: Methods | None = None


def iterate_answers(groups: Sequence[GroupReport], settings: ReportSettings) -> Iterator[Answer]:
    """Yield the answer to each decision of `settings`."""
    decisions = settings.decisions
    counts = sum((group.results.counts for group in groups), Counter[str]())
    if decisions.threshold is not None:
        yield _describe_shipping(counts, settings, decisions.threshold)
    if decisions.error_rate is not None:
        yield _describe_discoveries(counts, settings, decisions.error_rate, len(groups) > 1)
    if decisions.top is not None and counts["top"]:
        yield _describe_top_rows(groups, counts["top"], decisions.top)
    if decisions.ranks and counts["ranked"]:
        yield _describe_ranks(groups, settings)


def describe_true_values(
    groups: Sequence[GroupReport], settings: ReportSettings, is_headline: bool
) -> Answer:
    """Describe the prior and the shrinkage, as a headline or as a detail."""
    true_values = f"true {settings.scale.parameter_name}s"
    row_count = sum(group.results.counts["rows"] for group in groups)
    if len(groups) > 1:
        text = f"The {true_values} of {row_count:,} rows were estimated separately in each of "
        text += f"{len(groups):,} groups."
        return Answer(text * is_headline, [Metric("Groups", f"{len(groups):,}")])
    lower, median, upper = settings.to_display(_compute_true_quantiles(groups[0]))
    median_text, range_text = format_number(median, upper - lower), format_interval(lower, upper)
    text = "With the noise removed, "
    if lower == upper:
        text += f"at least 90% of the {true_values} appear to be {median_text}."
        detail = "the fit puts at least 90% at this value"
    else:
        text += f"90% of the {true_values} lie from {range_text}."
        detail = f"90% lie from {range_text}"
    metrics = [Metric(f"Median true {settings.scale.parameter_name}", median_text, detail)]
    return Answer(text * is_headline, metrics, list(_describe_shrinkage(groups[0], settings)))


def truncate_label(label: str) -> str:
    """Shorten a label for use in a sentence."""
    return label if len(label) <= _MAX_LABEL_LENGTH else f"{label[: _MAX_LABEL_LENGTH - 1]}…"


def _compute_true_quantiles(group: GroupReport) -> Floats:
    """Return three quantiles of theta over the rows. A far tail could dominate a mean or an sd."""
    fit, plot_data = group.subject.fit, group.plot_data
    varies_by_row = fit.dependence is not None or plot_data.posterior.source.has_covariates
    if not varies_by_row or not len(plot_data.fitted_indices):
        return fit.prior.quantile(SUMMARY_LEVELS)
    draws = draw_prior_values(plot_data.sample_posterior, len(plot_data.replicates))
    weights = np.broadcast_to(plot_data.sample.weights, draws.shape)
    return np.quantile(draws, SUMMARY_LEVELS, weights=weights, method="inverted_cdf")


def _describe_shrinkage(group: GroupReport, settings: ReportSettings) -> Iterator[Paragraph]:
    plot_data = group.plot_data
    if len(plot_data.fitted_indices) < 2:
        return
    indices, weights = plot_data.sample
    ranges = []
    for values in (plot_data.input_estimates, plot_data.posterior_means):
        span = np.quantile(values[indices], [0.05, 0.95], weights=weights, method="inverted_cdf")
        lower, upper = settings.to_display(span)
        is_constant = np.isclose(lower, upper, rtol=_MIN_RELATIVE_RANGE, atol=0)
        ranges.append(
            f"equal {format_number(lower)}"
            if is_constant
            else f"run from {format_interval(lower, upper)}"
        )
    yield Paragraph(
        "Raw estimates include noise, so the most extreme ones tend to be exaggerated. Each one is "
        "adjusted here in the light of the other rows. The middle 90% of the estimates "
        f"{ranges[0]} before this adjustment, and {ranges[1]} after it."
    )


def _describe_shipping(counts: Counter[str], settings: ReportSettings, threshold: float) -> Answer:
    limit, ship_count = settings.format_constant(threshold), counts["ship"]
    rows, name = format_row_count(counts["rows"]), settings.scale.parameter_name
    if ship_count:
        subject = "its" if ship_count == 1 else "each one's"
        headline = f"Ship {ship_count:,} of {rows}: {subject} estimated {name} is above {limit}."
    else:
        headline = f"Ship none of {rows}, at a threshold of {limit}."
    if superseded_count := counts["superseded"]:
        headline += (
            " Only the choice in each test ships, which excludes "
            f"{format_row_count(superseded_count)} above the threshold."
        )
    explanations = explain_shipping_anomalies(
        counts, f'a "Chance above {limit}"', 'a low "Confidence in direction"'
    )
    return Answer(
        headline,
        [Metric("Ship", f"{ship_count:,}", f"of {rows}")],
        [Paragraph(f"{text}.") for text in explanations],
    )


def _describe_discoveries(
    counts: Counter[str], settings: ReportSettings, error_rate: float, is_grouped: bool
) -> Answer:
    above, below = settings.format_directions()
    rate, rows = format_level(error_rate), format_row_count(counts["rows"])
    is_sign_rate = settings.decisions.fdr is None
    rate_name = f"false {'sign' if is_sign_rate else 'discovery'} rate of {rate}"
    if discovery_count := counts["above"] + counts["below"]:
        error = (
            f"false, meaning {settings.format_null()}" + " or in the wrong direction" * is_sign_rate
        )
        headline = (
            f"{discovery_count:,} of {rows} "
            f"{'is a discovery' if discovery_count == 1 else 'are discoveries'}: "
            f"{counts['above']:,} {above} and {counts['below']:,} {below}. At most {rate} of "
            f"discoveries{' in each group' * is_grouped} are expected to be {error}."
        )
    else:
        headline = f"None of {rows} can be declared {above} or {below} at a {rate_name}."
    return Answer(headline, [Metric("Discoveries", f"{discovery_count:,}", f"at a {rate_name}")])


def _describe_top_rows(groups: Sequence[GroupReport], selected_count: int, top: int) -> Answer:
    if len(groups) > 1:
        return Answer(
            f"The top {top:,} of each group are {format_row_count(selected_count)} in all."
        )
    labels = groups[0].row_labels[: min(selected_count, _MAX_NAMED_ROWS)]
    names = ", ".join(map(truncate_label, labels))
    if selected_count > len(labels):
        names += f" and {selected_count - len(labels):,} more"
    if selected_count == 1:
        return Answer(f"The highest estimate is that of {names}.")
    return Answer(f"The {selected_count:,} highest estimates are those of {names}.")


def _describe_ranks(groups: Sequence[GroupReport], settings: ReportSettings) -> Answer:
    level = format_level(settings.level)
    if len(groups) > 1:
        return Answer(f"Rows are ranked within their groups, each with a {level} interval.")
    columns, ranked_count = groups[0].results.columns, groups[0].results.counts["ranked"]
    index = int(np.where(columns["kind"] == Kind.INFORMATIVE, columns["rank"], np.inf).argmin())
    best, worst = columns["rank_lower"][index], columns["rank_upper"][index]
    label = truncate_label(groups[0].row_labels[index])
    return Answer(
        f"{label} ranks highest of {format_row_count(ranked_count)}. The {level} interval for its "
        f"true rank is {best:,.0f} to {worst:,.0f}.",
        [Metric("Highest expected rank", label, f"{level} interval: {best:,.0f} to {worst:,.0f}")],
    )
