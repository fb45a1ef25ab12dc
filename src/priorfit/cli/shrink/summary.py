"""The summary that `priorfit shrink` writes to standard error."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest

import numpy as np

from priorfit.cli.messages import format_table
from priorfit.cli.shrink.analysis import PARTITION_ROWS, SAMPLING_RATIOS, Analysis
from priorfit.cli.shrink.experiment_summary import (
    describe_choices,
    describe_experiments,
    format_plans,
)
from priorfit.cli.shrink.input_diagnostics import MAX_LISTED_LABELS, find_similar_labels
from priorfit.cli.shrink.input_loading import LoadedInput, get_fits, is_ratio_model
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.cli.shrink.output_columns import INDICATOR_COLUMNS
from priorfit.cli.shrink.total_rows import LabelledRows
from priorfit.cli.streams import STANDARD_STREAM
from priorfit.cli.table_io import describe_detected_layout
from priorfit.families.auto.family import Auto
from priorfit.fitting import Fit, GroupedFit
from priorfit.fitting.planning import ExperimentPlan
from priorfit.fitting.underdispersion import UNDERDISPERSION_NOTE
from priorfit.tables import TableSource, format_count, format_list, quote_value

# Number of groups in the table of priors. The largest are shown.
_MAX_DISPLAYED_GROUPS = 8
# A ratio threshold up to this value is more probably a relative lift than a fall of 75% or more.
_MAX_LIFT_LIKE_THRESHOLD = 0.25
# A fit with fewer rows than this, and a smaller total weight, gets `SMALL_SAMPLE_NOTE`.
_SMALL_SAMPLE_SIZE = 10
SMALL_SAMPLE_NOTE = f"rests on under {_SMALL_SAMPLE_SIZE} rows, so the prior is uncertain"
_LOG_SCALE_NOTE = "the prior, and the new columns not named ratio, are of the natural log"
_RATE_RATIO_NOTE = "--threshold and --null are ratios of rates: 1.02 is a lift of 2%"
_SUFFIX_NOTE = "the new columns have a suffix, since the input has some of their names"
#: Notes that a report omits: it has its own check for small samples, and no output columns.
UNREPORTED_NOTES = (SMALL_SAMPLE_NOTE, _LOG_SCALE_NOTE, _RATE_RATIO_NOTE, _SUFFIX_NOTE)


def format_summary(
    source: TableSource,
    loaded: LoadedInput,
    analysis: Analysis,
    plans: Mapping[str, ExperimentPlan] | None = None,
) -> list[str]:
    """Return the lines of the summary. Their number does not grow with the rows or groups."""
    options = analysis.settings.options
    lines = _describe_model(source, len(loaded.rows), analysis)
    output_names = loaded.last_batch.make_unique_names(analysis.column_names)
    destination = "standard output" if options.output == STANDARD_STREAM else options.output
    lines.append(
        f"Wrote {destination}, adding {', '.join(output_names)} "
        f"({100 * options.level:g}% intervals)"
    )
    names = dict(zip(analysis.column_names, output_names, strict=True))
    lines += _describe_indicators(loaded, names)
    lines += describe_choices(analysis)
    lines += _explain_shipping(loaded, analysis, names)
    lines += describe_experiments(analysis)
    lines += format_plans(plans or {}, analysis)
    if options.save is not None:
        lines.append(f"Saved the model to {options.save}")
    is_renamed = output_names != analysis.column_names
    notes = [
        *describe_detected_layout(loaded.last_batch),
        *loaded.conversion_notes,
        *_iterate_run_notes(source, analysis, is_renamed),
        *_iterate_row_notes(loaded, analysis),
        *_iterate_fit_notes(options, analysis),
    ]
    warnings = [*_iterate_input_warnings(loaded, analysis), *_iterate_fit_warnings(analysis)]
    return [
        *lines,
        *(f"Note: {note}" for note in notes),
        *loaded.covariate_messages,
        *(f"Warning: {warning}" for warning in warnings),
    ]


def _describe_model(source: TableSource, row_count: int, analysis: Analysis) -> list[str]:
    options, model = analysis.settings.options, analysis.model
    fits = list(get_fits(model).values())
    rows = format_count(row_count, "row")
    if source.is_directory:
        rows += f" in {format_count(len(source.paths), 'file')}"
    if options.model is None:
        origin = f"fitted to {sum(fit.n_fitted for fit in fits):,} of {rows}"
    else:
        origin = f"from {options.model}, applied to {rows}"
    if analysis.arms is not None:
        title, *details = str(analysis.arms[0]).splitlines()
        return [f"Prior: {title.replace(' prior', '', 1)}, {origin}", *details]
    lines = [f"Prior: {fits[0].family.name}, {origin}"]
    if isinstance(model, GroupedFit):
        lines[0] += f", in {format_count(len(model), 'group')} by {quote_value(model.by)}"
        lines += _format_group_table(model, analysis)
        if labels := [
            label
            for label, fit in model.items()
            if fit.dependence and fit.dependence.uses_precision
        ]:
            lines.append(f"  true values depend on the rows' precision in {_format_groups(labels)}")
        return lines
    # The components of `auto` are not interpretable. Its notes describe what it selected.
    if not isinstance(model.family, Auto) and not model.dependence:
        lines.append(f"  {model.prior}")
    prefix = "for a typical row, " if model.dependence else ""
    lines.append(f"  {prefix}mean {model.prior.mean():.4g}, sd {model.prior.sd():.4g}")
    if options.model is None:
        lines[-1] += f", log-likelihood {model.log_likelihood:.2f}"
    lines += [f"  {note}" for note in model.notes if note != UNDERDISPERSION_NOTE]
    return [*lines, *_describe_new_species(analysis.totals)]


def _format_group_table(model: GroupedFit, analysis: Analysis) -> list[str]:
    sizes = {label: len(group) for label, group in analysis.groups.items()}
    largest = set(sorted(model, key=lambda label: -sizes[label])[:_MAX_DISPLAYED_GROUPS])
    rows = [("group", "rows", "prior mean", "prior sd")] + [
        (
            quote_value(label),
            f"{sizes[label]:,}",
            f"{fit.prior.mean():.4g}",
            f"{fit.prior.sd():.4g}",
        )
        for label, fit in model.items()
        if label in largest
    ]
    lines = format_table(rows)
    if len(model) > len(largest):
        lines.append(f"  and {len(model) - len(largest):,} more, none larger")
    return lines


def _describe_new_species(totals: Counter[str]) -> Iterator[str]:
    if forecasts := [
        f"{totals[key]:,.1f} with {ratio:.0%}"
        for ratio in SAMPLING_RATIOS
        if (key := f"species {ratio}") in totals
    ]:
        yield f"Expected new species: {', '.join(forecasts)} more sampling"


def _describe_indicators(loaded: LoadedInput, output_names: dict[str, str]) -> Iterator[str]:
    """Count the ones in each indicator column. `output_names` includes any suffix."""
    for name in filter(output_names.get, INDICATOR_COLUMNS):
        one_count = row_count = 0
        for columns in loaded.rows.build_single_group(PARTITION_ROWS).iterate_partitions([name]):
            one_count += int(np.count_nonzero(columns[name] == 1))
            row_count += int(np.count_nonzero(columns[name] >= 0))
        yield f"  {output_names[name]} is 1 in {one_count:,} of {format_count(row_count, 'row')}"


def _explain_shipping(
    loaded: LoadedInput, analysis: Analysis, output_names: dict[str, str]
) -> Iterator[str]:
    """Explain the rows whose `ship`, `p_above` and `lfsr` appear to contradict each other."""
    options = analysis.settings.options
    if (threshold := options.theta_threshold) is None:
        return
    from priorfit.reports.shipping import count_shipping_anomalies, explain_shipping_anomalies

    names: list[str] = [name for name in ("ship", "p_above", "lfsr") if name in output_names]
    # Without --null, only estimates have an lfsr, and their null is 0.
    null_upper = float(np.max(options.null or 0))
    counts = Counter[str]()
    for columns in loaded.rows.build_single_group(PARTITION_ROWS).iterate_partitions(names):
        counts.update(count_shipping_anomalies(columns, threshold >= null_upper))
    sign_description = f"a large {output_names.get('lfsr')}"
    for text in explain_shipping_anomalies(counts, output_names["p_above"], sign_description):
        yield f"  {text}"


def _iterate_run_notes(source: TableSource, analysis: Analysis, is_renamed: bool) -> Iterator[str]:
    if source.skipped_names:
        yield f"not read from the directory: {format_list(source.skipped_names, MAX_LISTED_LABELS)}"
    if any(result.is_sampled for result in analysis.results.values()):
        yield "with covariates, the prior is fitted to a random sample of the rows"
    if analysis.null_description:
        yield f"corrected for the {analysis.null_description}"
    if analysis.settings.options.is_ratio:
        yield _LOG_SCALE_NOTE
    if analysis.settings.options.is_ratio and analysis.arms is not None:
        yield _RATE_RATIO_NOTE
    if is_renamed:
        yield _SUFFIX_NOTE


def _iterate_row_notes(loaded: LoadedInput, analysis: Analysis) -> Iterator[str]:
    options, total_count = analysis.settings.options, len(loaded.total_rows)
    if total_count:
        yield (
            f"no result for {format_count(total_count, 'row')} of totals, excluded from the fit: "
            f"{_format_rows(loaded.total_rows)} (see --totals)"
        )
    # A total row is stored with missing values and no group label.
    is_grouped = analysis.settings.is_grouped
    if missing_count := analysis.totals["missing"] - total_count * (not is_grouped):
        suffix = ", or whose control has one" * (options.experiment.control is not None)
        yield f"no result for {format_count(missing_count, 'row')} with a missing value{suffix}"
    if unlabelled_count := analysis.unlabelled_count - total_count * is_grouped:
        kind = "group" if analysis.arms is None else "test"
        yield f"no result for {format_count(unlabelled_count, 'row')} with no {kind} label"
    if sizes := analysis.sizes_without_prior:
        reason = "with no row to fit" if options.model is None else "that the model lacks"
        rows = format_count(sum(sizes.values()), "row")
        yield f"no result for {rows} in {_format_groups(list(sizes))} {reason}"
    if zero_count := analysis.totals["zero variances"]:
        rows = format_count(zero_count, "row")
        yield f"a variance of 0, in {rows}, gets a result but is not fitted"
    if exact_count := analysis.totals["exact"]:
        is_variance = options.likelihood.class_name == "Variance"
        cause = "infinite df" if is_variance else "a standard error of 0"
        yield (
            f"{format_count(exact_count, 'row')} with {cause}: kept at the estimate, and left "
            "out of the fit, sign rates, decisions and rankings"
        )
    if uninformative_count := analysis.totals["uninformative"]:
        yield (
            f"{format_count(uninformative_count, 'row')} without data: given the prior, and left "
            "out of the fit and rankings"
        )


def _iterate_fit_notes(options: ShrinkOptions, analysis: Analysis) -> Iterator[str]:
    # The weight counts too, since a short frequency table can represent many units.
    small_labels = [
        label
        for label, result in analysis.results.items()
        if max(result.model.n_fitted, result.totals["weight"]) < _SMALL_SAMPLE_SIZE
    ]
    if small_labels and options.model is None:
        is_grouped = analysis.settings.is_grouped
        remedy = ": --pool lets small groups borrow strength" if is_grouped else ""
        yield f"{_format_fits(analysis.model, small_labels)} {SMALL_SAMPLE_NOTE}{remedy}"
    if options.model is not None and "bounds" in options.decisions.add:
        yield f"the bounds are learned from these rows alone, not from {options.model}"
    if options.model is not None and "robust" in options.decisions.add:
        yield f"the robust columns are learned from these rows alone, not from {options.model}"


def _iterate_input_warnings(loaded: LoadedInput, analysis: Analysis) -> Iterator[str]:
    options = analysis.settings.options
    name = quote_value(options.observation_column)
    threshold = options.decisions.threshold
    if options.is_ratio and threshold is not None and threshold <= _MAX_LIFT_LIKE_THRESHOLD:
        yield (
            f"--threshold {threshold:g} is a ratio, so it means a fall of "
            f"{100 * (1 - threshold):g}%: for a lift of {100 * threshold:g}%, give "
            f"--threshold {1 + threshold:g}"
        )
    if len(loaded.suspected_total_rows):
        yield (
            f"{_format_rows(loaded.suspected_total_rows)}: used as data, since the numbers are not "
            "a total of other rows; to exclude rows by their label, give --totals exclude"
        )
    if (position := loaded.diagnostics.total_position) and options.totals != "include":
        yield f"the {position} {name} is the sum of the others: remove its row if it is a total"
    if loaded.suppressed_count and options.model is None:
        yield (
            f"{name} is suppressed or unavailable in "
            f"{format_count(loaded.suppressed_count, 'row')}: "
            "suppressing small counts or imprecise estimates biases the prior"
        )
    if loaded.diagnostics.has_log_symmetric_intervals and not options.likelihood.is_ratio:
        yield "the intervals are symmetric on the log scale: for ratios, give --ratio"
    if pair := find_similar_labels([*analysis.groups, *analysis.sizes_without_prior]):
        yield f"{' and '.join(map(quote_value, pair))} look alike, but are separate groups"


def _iterate_fit_warnings(analysis: Analysis) -> Iterator[str]:
    options, model = analysis.settings.options, analysis.model
    fits = get_fits(model)
    if labels := [label for label, fit in fits.items() if not fit.converged]:
        yield f"{_format_fits(model, labels)} did not converge, so the results may be inaccurate"
    if options.likelihood.is_ratio and not all(map(is_ratio_model, fits.values())):
        yield f"{options.model} was not fitted with --ratio: it suits only if it is of log ratios"
    uses_precision = any(fit.dependence and fit.dependence.uses_precision for fit in fits.values())
    if uses_precision and "bounds" in options.decisions.add:
        yield "the bounds assume that true values do not depend on precision, but here they do"
    if labels := [label for label, fit in fits.items() if UNDERDISPERSION_NOTE in fit.notes]:
        yield f"in {_format_fits(model, labels)}, {UNDERDISPERSION_NOTE}"


def _format_fits(model: Fit | GroupedFit, labels: Sequence[str]) -> str:
    return f"the fit of {_format_groups(labels)}" if isinstance(model, GroupedFit) else "the fit"


def _format_rows(rows: LabelledRows) -> str:
    listed_rows = zip_longest(rows.indices[:MAX_LISTED_LABELS], rows.labels[:MAX_LISTED_LABELS])
    text = ", ".join(
        f"row {index + 1} ({quote_value(label)})" if label else f"row {index + 1}"
        for index, label in listed_rows
    )
    omitted_count = len(rows) - MAX_LISTED_LABELS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def _format_groups(labels: Sequence[str]) -> str:
    return f"{format_count(len(labels), 'group')} ({format_list(labels, MAX_LISTED_LABELS)})"
