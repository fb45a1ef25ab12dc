"""The answers of `--report` about chosen variants, confidence bounds, the total and the plan."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from priorfit.cli.shrink.analysis import Analysis
from priorfit.cli.shrink.experiment_columns import TEST_CODE
from priorfit.cli.shrink.experiment_summary import describe_bounds
from priorfit.cli.shrink.total_effect import describe_selection
from priorfit.data.row_store import ROW_INDEX
from priorfit.design.labels import MISSING_CODE
from priorfit.fitting.planning import ExperimentPlan
from priorfit.markup import printable
from priorfit.numerics.arrays import Indices
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.reports.answers import Answer
from priorfit.reports.experiments import describe_best_variants, describe_total
from priorfit.reports.layout import Methods, Paragraph
from priorfit.reports.planning import LOG_GAIN_NOTE, describe_plan
from priorfit.reports.settings import ReportSettings

#: Returns the labels of the input rows at increasing indices.
LabelReader = Callable[[Indices], list[str]]


def iterate_experiment_answers(
    analysis: Analysis,
    plans: Mapping[str, ExperimentPlan],
    settings: ReportSettings,
    read_labels: LabelReader,
) -> Iterator[Answer]:
    """Yield the answers. Choices and plans are those of the largest groups."""
    options = analysis.settings.options
    labels = analysis.list_largest_groups()
    if "chosen" in analysis.column_names:
        for label in labels:
            yield _describe_choices(analysis, label, settings, read_labels)
    if options.decisions.total:
        has_average = not (
            options.decisions.compound
            or options.decisions.multiplier
            or "weights" in options.columns
        )
        selection = describe_selection(
            [*analysis.settings.experiment_names, *analysis.column_names]
        )
        yield describe_total(analysis.estimate_total(), settings, selection, has_average)
        if (multiplier := options.decisions.multiplier) is not None:
            text = f'For the total, the effect of each row is multiplied by "{multiplier}".'
            yield Answer(details=[Paragraph(text)])
    if "bounds" in options.decisions.add:
        methods = Methods(
            "Simultaneous confidence bounds on the posterior means were computed over all priors "
            "whose marginal distribution is consistent with the data (F-localisation)."
        )
        yield Answer(f"{describe_bounds(analysis)}.", methods=methods)
    for label, plan in plans.items():
        yield describe_plan(plan, printable(label))
    notes = []
    if plans and analysis.arms is not None:
        notes.append("The plan is for one variant and a control, and its sizes are per arm.")
    if plans and options.is_ratio:
        notes.append(LOG_GAIN_NOTE)
    if (plans or "chosen" in analysis.column_names) and len(labels) < len(analysis.groups):
        notes.append(f"Any choices and plans are shown for the {len(labels)} largest groups.")
    if notes:
        yield Answer(details=[Paragraph(" ".join(notes))])


def _describe_choices(
    analysis: Analysis, label: str, settings: ReportSettings, read_labels: LabelReader
) -> Answer:
    """Describe the stored choices of one group."""
    names = [TEST_CODE, ROW_INDEX, "prob_best", "best_loss", "chosen"]
    columns = analysis.groups[label].sample_rows([*analysis.settings.decoder.column_names, *names])
    posterior = (
        analysis.settings.build_posterior(analysis.results[label].model, columns)
        if analysis.arms is None
        else analysis.arms[1]
    )
    codes, is_chosen = columns[TEST_CODE], columns["chosen"] == 1
    group_codes, chosen_rows = np.unique(codes[codes != MISSING_CODE]), np.flatnonzero(is_chosen)
    chosen_indices = np.full(len(group_codes), -1)
    chosen_indices[np.searchsorted(group_codes, codes[chosen_rows])] = chosen_rows
    test_labels = [analysis.test_labels[code] for code in group_codes.tolist()]
    best = BestVariants(
        columns["prob_best"],
        columns["best_loss"],
        is_chosen,
        test_labels,
        chosen_indices,
        posterior.data,
    )
    row_labels = np.full(len(codes), "", object)
    row_labels[chosen_rows] = read_labels(columns[ROW_INDEX][chosen_rows])
    return describe_best_variants(best, posterior, row_labels.tolist(), settings, printable(label))
