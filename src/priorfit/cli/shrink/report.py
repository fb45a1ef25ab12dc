"""The HTML page of `--report`. Its counts and its table come from the stored output columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from priorfit.cli.shrink.analysis import Analysis
from priorfit.cli.shrink.experiment_columns import TEST_CODE
from priorfit.cli.shrink.experiment_report import iterate_experiment_answers
from priorfit.cli.shrink.input_loading import get_fits
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.cli.shrink.summary import UNREPORTED_NOTES
from priorfit.cli.streams import STANDARD_STREAM
from priorfit.cli.table_io import open_batches
from priorfit.data.row_store import ROW_INDEX, RowGroup
from priorfit.fitting import Fit
from priorfit.fitting.planning import ExperimentPlan
from priorfit.markup import printable
from priorfit.numerics.arrays import Indices
from priorfit.reports import references
from priorfit.reports.answers import Answer
from priorfit.reports.assembly import build_page
from priorfit.reports.fit_page import describe_arm_effects, describe_arms_model
from priorfit.reports.layout import Methods
from priorfit.reports.methods import cite_reference
from priorfit.reports.rendering import render_page
from priorfit.reports.row_results import RowResults, compute_row_limit
from priorfit.reports.settings import Decisions, ReportSettings
from priorfit.reports.subject import GroupReport, Subject
from priorfit.tables import TableSource

#: With more rows than this, plots and diagnostics use a random sample of about this size.
MAX_REPORT_ROWS = 1_000_000
# Minimum expected sample size of a group, so that small groups still appear.
_MIN_GROUP_SAMPLE_ROWS = 100
# The output columns that a report can use.
_REPORTED_COLUMNS = (
    *("post_mean", "post_lower", "post_upper", "lfsr", "svalue", "qvalue", "discovery", "top"),
    *("p_above", "loss_if_shipped", "loss_if_held", "ship", "rank", "rank_lower", "rank_upper"),
    *("prob_best", "chosen", "mean_lower", "mean_upper"),
)


def render_report(
    analysis: Analysis,
    source: TableSource,
    summary: Sequence[str],
    extra_answers: Sequence[Answer] = (),
    plans: Mapping[str, ExperimentPlan] | None = None,
) -> tuple[str, str]:
    """Return the page, with the notes and warnings of `summary`, and a summary line about it."""
    options, fits = analysis.settings.options, get_fits(analysis.model)
    group_sizes = [len(group) for group in analysis.groups.values()]
    subjects = [
        _sample_group(analysis, fits[label], label, MAX_REPORT_ROWS / sum(group_sizes))
        for label in analysis.groups
    ]
    settings, row_limit = _build_settings(options, subjects[0]), compute_row_limit(group_sizes)
    results = [_summarise_group(analysis, subject, settings, row_limit) for subject in subjects]
    labels = _read_listed_labels(source, options.label, results)
    groups = list(map(GroupReport, subjects, results, labels))
    title = "standard input" if options.file == STANDARD_STREAM else Path(options.file).name
    notes = [
        line
        for line in summary
        if line.startswith(("Note:", "Warning:"))
        and not any(note in line for note in UNREPORTED_NOTES)
    ]
    read_labels = partial(_name_rows, source, options.label)
    answers = [
        *extra_answers,
        *iterate_experiment_answers(analysis, plans or {}, settings, read_labels),
        *(Answer(methods=text) for text in _iterate_methods(analysis)),
    ]
    model_methods = None
    if analysis.arms is not None:
        answers.insert(0, describe_arm_effects(analysis.arms[0], options.is_ratio))
        model_methods = describe_arms_model(analysis.arms[0], options.is_ratio)
    page = build_page(
        groups,
        settings,
        title=title,
        notes=notes,
        extra_answers=answers,
        model_methods=model_methods,
    )
    sample_size = sum(len(subject.posterior) for subject in subjects)
    is_sampled = sample_size < sum(group_sizes)
    suffix = f", with plots from a sample of {sample_size:,} rows" if is_sampled else ""
    return render_page(page), f"Wrote the report {options.report}{suffix}"


def _build_settings(options: ShrinkOptions, subject: Subject) -> ReportSettings:
    requested = options.decisions
    decisions = Decisions(
        options.theta_threshold,
        requested.fsr,
        requested.fdr,
        requested.top,
        "rank" in requested.add,
    )
    settings = ReportSettings.from_arguments(
        subject.posterior.data, decisions, options.level, options.null, options.is_ratio
    )
    if options.experiment.control is not None:
        settings = replace(settings, exact_row_note="Control")
    return settings


def _iterate_methods(analysis: Analysis) -> Iterator[Methods]:
    """Describe the steps that the command took outside the fit."""
    if analysis.null_description:
        clause = (
            "Before the fit, estimates and standard errors were corrected for an empirical null"
        )
        yield cite_reference(clause, references.EFRON_2004)
    if analysis.settings.options.model is not None:
        yield Methods("The prior was fitted in an earlier analysis, and was not refitted.")
    if any(result.is_sampled for result in analysis.results.values()):
        yield Methods("The prior was fitted to a random sample of the rows.")


def _sample_group(analysis: Analysis, fit: Fit, label: str, probability: float) -> Subject:
    if analysis.arms is not None:
        return Subject(fit, analysis.arms[1], label)
    group = analysis.groups[label]
    probability = max(probability, _MIN_GROUP_SAMPLE_ROWS / len(group))
    sample = group.sample_rows(analysis.settings.decoder.column_names, probability)
    posterior = analysis.settings.build_posterior(fit, sample)
    return Subject(fit, posterior, label, share=len(posterior) / len(group))


def _summarise_group(
    analysis: Analysis, subject: Subject, settings: ReportSettings, row_limit: int
) -> RowResults:
    """Summarise every partition of a group, so that counts and listed rows are exact."""
    group: RowGroup = analysis.groups[subject.name]
    output_names = [name for name in _REPORTED_COLUMNS if name in analysis.column_names]
    parts = []
    for index in range(group.partition_count):
        posterior = subject.posterior
        if len(posterior) < len(group) or group.partition_count > 1:
            inputs = group.read_partition(index, analysis.settings.decoder.column_names)
            posterior = analysis.settings.build_posterior(subject.fit, inputs)
        columns = group.read_partition(index, [*output_names, ROW_INDEX])
        columns["row"] = columns.pop(ROW_INDEX)
        if TEST_CODE in analysis.settings.experiment_names:
            test_labels = np.array([*map(printable, analysis.test_labels), ""], object)
            columns["test"] = test_labels[group.read_partition(index, [TEST_CODE])[TEST_CODE]]
        parts.append(RowResults.from_posterior(posterior, settings, row_limit, columns))
    return RowResults.merge_partitions(parts, settings, row_limit)


def _read_listed_labels(
    source: TableSource, column_name: str | None, results: Sequence[RowResults]
) -> Sequence[list[str] | None]:
    """Return the labels of each group's listed rows."""
    if column_name is None:
        # Any column may hold personal data, so none is shown unless --label names it.
        return [None] * len(results)
    row_indices = np.sort(np.concatenate([result.columns["row"] for result in results]))
    labels = _read_row_labels(source, column_name, row_indices)
    labels_by_row = dict(zip(row_indices.tolist(), labels, strict=True))
    return [[labels_by_row[row] for row in result.columns["row"].tolist()] for result in results]


def _name_rows(source: TableSource, column_name: str | None, row_indices: Indices) -> list[str]:
    if column_name is None:
        return [f"Row {index + 1}" for index in row_indices.tolist()]
    return _read_row_labels(source, column_name, row_indices)


def _read_row_labels(source: TableSource, column_name: str, row_indices: Indices) -> list[str]:
    """Return the labels of the input rows at the increasing `row_indices`."""
    labels, offset = list[str](), 0
    with open_batches(source) as batches:
        for table in batches:
            start, stop = np.searchsorted(row_indices, [offset, offset + len(table)])
            column = table.get_column(column_name).parse_labels()
            labels += column.gather(row_indices[start:stop] - offset).fill_null("").to_list()
            offset += len(table)
    return labels
