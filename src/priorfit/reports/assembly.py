"""Assembly of the page for univariate posteriors: results, rows, methods and diagnostics."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from priorfit.reports.answers import Answer, describe_true_values, iterate_answers
from priorfit.reports.diagnostics import Finding, run_diagnostics
from priorfit.reports.formatting import format_row_count
from priorfit.reports.layout import (
    Block,
    BulletList,
    FigureGrid,
    Methods,
    MetricGrid,
    Page,
    Paragraph,
    Section,
)
from priorfit.reports.methods import describe_inference, describe_model, join_methods
from priorfit.reports.result_figures import iterate_diagnostic_figures, iterate_result_figures
from priorfit.reports.row_results import compute_row_limit
from priorfit.reports.row_table import build_group_table, build_row_table
from priorfit.reports.settings import ReportSettings
from priorfit.reports.subject import GroupReport, Subject

# Groups that get plots and diagnostics. The limit bounds the rendering time and the file size.
_MAX_DETAILED_GROUPS = 4
_WARNING_PREFIX = "Warning:"
_NO_FINDINGS_TEXT = (
    "The checks cannot detect rows that are correlated or were selected for their results, and "
    "can miss standard errors that are too small."
)


def compute_group_reports(
    subjects: Sequence[Subject], settings: ReportSettings
) -> list[GroupReport]:
    """Compute the results of each subject."""
    row_limit = compute_row_limit([len(subject.posterior) for subject in subjects])
    return [GroupReport.from_subject(subject, settings, row_limit) for subject in subjects]


def build_page(
    groups: Sequence[GroupReport],
    settings: ReportSettings,
    *,
    title: str,
    notes: Iterable[str] = (),
    extra_answers: Sequence[Answer] = (),
    model_methods: Methods | None = None,
) -> Page:
    """Assemble the page.

    `extra_answers` follow those to the decisions of `settings`. `model_methods` replaces the
    description of the likelihood and the prior. A note that starts with "Warning:" is highlighted.
    """
    detailed = sorted(groups, key=lambda group: -group.subject.fit.n_fitted)[:_MAX_DETAILED_GROUPS]
    findings = {group: run_diagnostics(group.subject.fit, group.plot_data) for group in detailed}
    answers = _collect_answers(groups, settings, extra_answers)
    fits = [group.subject.fit for group in groups]
    methods = [
        model_methods or describe_model(fits, settings.scale.is_ratio),
        describe_inference(groups[0].subject.posterior, settings),
        *(answer.methods for answer in answers),
    ]
    cautions = list(_iterate_cautions(groups, findings, notes))
    sections = [
        Section("Results", list(_iterate_results(groups, detailed, settings, answers, cautions))),
        Section("Rows", [build_row_table(groups, settings)]),
        Section("Methods", [join_methods(methods)]),
        Section("Diagnostics", list(_iterate_diagnostics(groups, findings, settings))),
    ]
    row_count = sum(group.results.counts["rows"] for group in groups)
    subtitle = f"Empirical Bayes analysis of {format_row_count(row_count)}"
    if len(groups) > 1:
        subtitle += f" in {len(groups):,} groups"
    elif groups[0].subject.name:
        subtitle += f": {groups[0].subject.name}"
    return Page(title, sections, subtitle)


def _collect_answers(
    groups: Sequence[GroupReport], settings: ReportSettings, extra_answers: Sequence[Answer]
) -> list[Answer]:
    """Order the answers. Those that nobody requested are headlines only if there is no other."""
    decided = list(iterate_answers(groups, settings))
    requested = [*(decided if settings.has_requests else []), *extra_answers]
    has_headline = any(answer.headline for answer in requested)
    unrequested = [] if settings.has_requests else decided
    if has_headline:
        unrequested = [Answer(details=[Paragraph(answer.headline)]) for answer in unrequested]
    overview = describe_true_values(groups, settings, is_headline=not has_headline)
    return [*requested, overview, *unrequested]


def _iterate_cautions(
    groups: Sequence[GroupReport],
    findings: Mapping[GroupReport, Sequence[Finding]],
    notes: Iterable[str],
) -> Iterator[Paragraph]:
    for group, group_findings in findings.items():
        if evidence := " ".join(finding.evidence for finding in group_findings):
            prefix = f"Caution for group {group.subject.name}:" if len(groups) > 1 else "Caution:"
            yield Paragraph(f"{evidence} See Diagnostics.", "warning", prefix)
    for note in map(str, notes):
        if note.startswith(_WARNING_PREFIX):
            yield Paragraph(note.removeprefix(_WARNING_PREFIX), "warning", _WARNING_PREFIX)
        else:
            yield Paragraph(note, "note")
    if any(
        group.results.counts["rows"] == len(group.subject.posterior) and group.subject.share < 1
        for group in groups
    ):
        yield Paragraph("These results describe a sample of the rows.", "warning")


def _iterate_results(
    groups: Sequence[GroupReport],
    detailed: Sequence[GroupReport],
    settings: ReportSettings,
    answers: Sequence[Answer],
    cautions: Sequence[Paragraph],
) -> Iterator[Block]:
    yield from (Paragraph(answer.headline, "answer") for answer in answers if answer.headline)
    yield MetricGrid([metric for answer in answers for metric in answer.metrics])
    yield from (caution for caution in cautions if caution.style == "warning")
    details = [block for answer in answers for block in answer.details]
    yield from (block for block in details if not isinstance(block, Section))
    yield from (caution for caution in cautions if caution.style != "warning")
    if is_grouped := len(groups) > 1:
        yield build_group_table(groups, settings)
    if len(detailed) < len(groups):
        yield Paragraph(f"The plots show the {len(detailed)} largest groups.", "note")
    figures = [iterate_result_figures(group, settings, is_grouped) for group in detailed]
    yield FigureGrid([figure for group_figures in figures for figure in group_figures])
    yield from (block for block in details if isinstance(block, Section))


def _iterate_diagnostics(
    groups: Sequence[GroupReport],
    findings: Mapping[GroupReport, Sequence[Finding]],
    settings: ReportSettings,
) -> Iterator[Block]:
    if len(findings) < len(groups):
        yield Paragraph(f"Only the {len(findings)} largest groups are checked and plotted.")
    if settings.scale.is_ratio:
        yield Paragraph("Values in this section are natural logarithms, so 0 is a ratio of 1.")
    for group, group_findings in findings.items():
        blocks = list(_iterate_group_diagnostics(group, group_findings, settings.level))
        yield from [Section(f"Group {group.subject.name}", blocks)] if len(groups) > 1 else blocks


def _iterate_group_diagnostics(
    group: GroupReport, findings: Sequence[Finding], level: float
) -> Iterator[Block]:
    subject, plot_data = group.subject, group.plot_data
    for kind, evidence, advice in findings:
        # The caution under Results has stated the row count.
        text = advice if kind == "few rows" else f"{evidence} {advice}"
        yield Paragraph(text, "warning", f"{kind.capitalize()}.")
    if not len(plot_data.fitted_indices):
        yield Paragraph("No row here can be compared with the fit.")
    elif not findings:
        yield Paragraph(_NO_FINDINGS_TEXT, "success", "No sign of misfit.")
    if subject.share < 1:
        rows = format_row_count(len(subject.posterior))
        yield Paragraph(f"This section uses a sample of {rows}, {100 * subject.share:.3g}% of all.")
    yield FigureGrid(list(iterate_diagnostic_figures(plot_data, level)))
    yield Paragraph("", prefix="Model details")
    yield BulletList([f"Prior family: {subject.fit.family.name}", *subject.fit.notes])
