"""Fitting each group's prior and storing its output columns.

`priorfit.fitting.group_fitting` fits and schedules the groups. An input without --by is one group.
"""

import copy
import functools
import operator
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from priorfit.cli.shrink.experiment_columns import MULTIPLIER, TEST_CODE
from priorfit.cli.shrink.input_diagnostics import MAX_LISTED_LABELS
from priorfit.cli.shrink.input_loading import RATIO_SETTING, ColumnDecoder, LoadedInput
from priorfit.cli.shrink.options import NO_DECISIONS, ShrinkOptions
from priorfit.cli.shrink.output_columns import (
    COLUMN_ORDER,
    OrderStatistics,
    compute_cumulative_rates,
    compute_locations,
    compute_row_columns,
    convert_best_columns,
    iterate_group_columns,
    mask_missing_rows,
)
from priorfit.cli.shrink.total_effect import (
    compute_selected_sums,
    fold_prior_variance,
)
from priorfit.data.base import EXCLUSION_REASONS
from priorfit.data.row_store import Columns, RowGroup
from priorfit.data.selection_check import (
    SelectionError,
    build_score_histogram,
    reject_selected_rows,
)
from priorfit.design.labels import MISSING_CODE
from priorfit.errors import InputError
from priorfit.families import Family
from priorfit.fitting import Fit, GroupedFit, group_fitting
from priorfit.fitting.shared_tables import SharedLookupTables
from priorfit.parallel import Backend, ProgressBar, map_items, reduce_tree
from priorfit.posteriors import Posterior, compute_log_likelihood
from priorfit.posteriors.decisions.empirical_null import empirical_null
from priorfit.posteriors.decisions.totals import Total, TotalSums, combine_totals
from priorfit.tables import format_list, quote_value

if TYPE_CHECKING:
    from priorfit.models.arms.model import ArmsFit
    from priorfit.models.arms.posterior import ArmsPosterior

#: Maximum rows in a partition. Each partition builds separate interpolation tables, so it is as
#: large as the memory limit allows.
PARTITION_ROWS = 2_500_000
#: The amounts of additional sampling for which new species are forecast, relative to the sample.
SAMPLING_RATIOS = (0.5, 1, 2)
# Partitions are smaller by this factor with decisions or covariates, which add columns.
_WIDE_PARTITION_FRACTION = 0.4
# Size of the sample from which a group's shared table is built. A table extends only as far into
# the tails as the number of its rows justifies.
_TABLE_SAMPLE_ROWS = 4_000_000
# The test for selection by significance gains no power from more rows than this.
_SELECTION_SAMPLE_ROWS = 8192
# Plans and totals are shown for this many groups, since each plan has a table and two figures.
_MAX_DETAILED_GROUPS = 4


@dataclass(frozen=True)
class AnalysisSettings:
    """The inputs that are the same for every group."""

    decoder: ColumnDecoder
    options: ShrinkOptions
    family: str | Family
    is_grouped: bool
    #: The stored columns that `ExperimentColumnReader` read.
    experiment_names: list[str]

    def build_posterior(self, model: Fit, columns: Columns) -> Posterior:
        """Return the posterior of the rows in `columns` under `model`."""
        covariates = self.decoder.build_covariates(columns) if model.dependence else None
        return model.posterior(self.decoder.build_data(columns), covariates=covariates)


@dataclass(frozen=True)
class GroupResult:
    """A group's model, and the totals of `_compute_totals` over its rows."""

    model: Fit
    totals: Counter[str]
    #: Whether the model was fitted to a sample of the rows.
    is_sampled: bool = False
    #: The additive form of the effect of --total.
    total_sums: TotalSums | None = None


@dataclass(frozen=True)
class Analysis:
    """The model, the names of the output columns, and counts of the rows that have no prior."""

    settings: AnalysisSettings
    model: Fit | GroupedFit
    column_names: list[str]
    #: The rows and the result of each group that has a prior. Without --by the label is "".
    groups: dict[str, RowGroup]
    results: dict[str, GroupResult]
    unlabelled_count: int
    #: The number of rows in each group that has no prior.
    sizes_without_prior: dict[str, int]
    #: A description of the empirical null, if any.
    null_description: str | None
    #: The label of each code of --test or --best-in.
    test_labels: list[str] = field(default_factory=list)
    #: With --test, the joint model and posterior. `model` is then the fit of the lifts.
    arms: "tuple[ArmsFit, ArmsPosterior] | None" = None

    def list_largest_groups(self) -> list[str]:
        """Return the labels of the groups whose results are shown separately."""
        labels = sorted(self.groups, key=lambda label: -len(self.groups[label]))
        return labels[:_MAX_DETAILED_GROUPS]

    def estimate_total(self, label: str | None = None) -> Total:
        """Return the effect of --total in one group, or by default in all."""
        results = self.results.values() if label is None else [self.results[label]]
        parts = [result.total_sums for result in results if result.total_sums is not None]
        return combine_totals(parts, self.settings.options.level)

    @functools.cached_property
    def totals(self) -> Counter[str]:
        """The totals over all groups that have a prior."""
        totals = Counter[str]()
        for result in self.results.values():
            totals.update(result.totals)
        return totals


def analyse_groups(
    loaded: LoadedInput,
    family: str | Family,
    saved_model: Fit | GroupedFit | None,
    options: ShrinkOptions,
    cluster: Backend | None,
    progress: ProgressBar,
) -> Analysis:
    """Store the output columns of every row. They are NaN in a group that has no prior."""
    is_wide = options.decisions != NO_DECISIONS or loaded.decoder.has_covariates
    fraction = _WIDE_PARTITION_FRACTION if is_wide else 1
    groups_by_code = loaded.rows.build_groups(round(PARTITION_ROWS * fraction))
    unlabelled = [groups_by_code.pop(MISSING_CODE)] if MISSING_CODE in groups_by_code else []
    if not groups_by_code:
        raise InputError(f"column {quote_value(loaded.group_column)} has no group label in any row")
    labels = loaded.group_labels or [""]
    groups: dict[str, RowGroup] = dict(zip(labels, groups_by_code.values(), strict=True))
    saved_fits = _match_saved_fits(labels, saved_model, loaded, options)
    decoder, null_description = loaded.decoder, None
    if options.check_selection and saved_model is None:
        reject_selected_table(loaded)
    if options.empirical_null:
        all_rows = loaded.rows.build_single_group(PARTITION_ROWS)
        decoder, null_description = _fit_empirical_null(decoder, all_rows)
    settings = AnalysisSettings(
        decoder, options, family, loaded.group_column is not None, loaded.experiment_names
    )

    stage = f"Shrinking {len(groups):,} groups" if settings.is_grouped else "Shrinking"
    progress.start_stage(stage, total=sum(len(groups[label]) for label in saved_fits))
    optional_results = group_fitting.map_stored_groups(
        functools.partial(analyse_group, settings),
        {label: (groups[label], (label, fit)) for label, fit in saved_fits.items()},
        [*decoder.column_names, *settings.experiment_names],
        options.workers,
        cluster,
        progress.advance,
    )
    results = {label: result for label, result in optional_results.items() if result is not None}
    if not results:
        raise InputError(
            f"no row of {', '.join(map(quote_value, options.columns.values()))} can be fitted: "
            "each has a missing value, a weight, exposure, variance or number of trials of 0, or a "
            "standard error or df of 0 or infinity"
        )

    column_names = [name for name in COLUMN_ORDER if name in loaded.rows.column_names]
    without_prior = {label: group for label, group in groups.items() if label not in results}
    for group in [*unlabelled, *without_prior.values()]:
        for index, size in enumerate(group.partition_sizes):
            group.write_partition(index, dict.fromkeys(column_names, np.full(size, np.nan)))
    fits = {label: result.model for label, result in results.items()}
    return Analysis(
        settings=settings,
        model=fits[""] if loaded.group_column is None else GroupedFit(loaded.group_column, fits),
        column_names=column_names,
        groups={label: groups[label] for label in results},
        results=results,
        unlabelled_count=sum(map(len, unlabelled)),
        sizes_without_prior={label: len(group) for label, group in without_prior.items()},
        null_description=null_description,
        test_labels=loaded.test_labels,
    )


def analyse_group(
    settings: AnalysisSettings,
    group: RowGroup,
    label_and_saved_fit: tuple[str, Fit | None],
    backend: Backend,
    report_progress: Callable[[int], None],
) -> GroupResult | None:
    """Store a group's output columns under its saved fit, or else under a new one.

    Return None if there is no saved fit and no row can be fitted.
    """
    options, decoder = settings.options, settings.decoder
    label, saved_fit = label_and_saved_fit
    if saved_fit is not None:
        totals = _write_output_columns(settings, saved_fit, group, backend, report_progress)
        return GroupResult(saved_fit, totals, False, _sum_effects(settings, saved_fit, group))

    error_label = label if settings.is_grouped else None
    # `reject_selected_table` has checked all rows together.
    check_selection = (
        settings.is_grouped and options.check_selection and "x" in decoder.column_arguments
    )
    with _translate_selection_error():
        model = group_fitting.fit_stored_group(
            error_label, group, decoder, settings.family, check_selection
        )
    if model is None:
        return None
    if options.likelihood.is_ratio:
        model = replace(model, settings=model.settings | RATIO_SETTING)
    totals = _write_output_columns(settings, model, group, backend, report_progress)
    total_sums = _sum_effects(settings, model, group)
    if not (options.save or options.report):
        # Pickling the model on a worker would evaluate a named family's lazy prior uncertainty.
        dependence = model.dependence and replace(model.dependence, prior_uncertainty=None)
        model = replace(model, doubt=None, dependence=dependence)
    is_sampled = decoder.has_covariates and len(group) > group_fitting.MAX_COVARIATE_ROWS
    model = model.without_rows(totals.get("log_likelihood"))
    return GroupResult(model, totals, is_sampled, total_sums)


def _match_saved_fits(
    labels: list[str],
    saved_model: Fit | GroupedFit | None,
    loaded: LoadedInput,
    options: ShrinkOptions,
) -> dict[str, Fit | None]:
    """Return each group's saved fit, or None if it is to be fitted. Omit unseen groups."""
    if not isinstance(saved_model, GroupedFit):
        return dict.fromkeys(labels, saved_model)
    if not any(label in saved_model for label in labels):
        raise InputError(
            f"{options.model} has a prior for no group in column "
            f"{quote_value(loaded.group_column)}: it has "
            f"{format_list(list(saved_model), MAX_LISTED_LABELS)}; "
            f"the column has {format_list(labels, MAX_LISTED_LABELS)}"
        )
    return {label: saved_model[label] for label in labels if label in saved_model}


def reject_selected_table(loaded: LoadedInput) -> None:
    """Raise if the estimates of the whole table were evidently selected by their significance."""
    decoder, rows = loaded.decoder, loaded.rows.build_single_group(PARTITION_ROWS)
    if "x" not in decoder.column_arguments:
        return
    sample = rows.sample_rows(decoder.column_arguments, _SELECTION_SAMPLE_ROWS / len(rows))
    with _translate_selection_error():
        reject_selected_rows(build_score_histogram(decoder.build_data(sample)))


@contextmanager
def _translate_selection_error() -> Iterator[None]:
    """Restate a `SelectionError` in terms of the command's options."""
    try:
        yield
    except SelectionError as error:
        declaration = f"--estimate COL --se COL --selected-above {error.edge:.3g}"
        raise InputError(error.format_message(declaration, "--not-selected")) from None


def _fit_empirical_null(decoder: ColumnDecoder, rows: RowGroup) -> tuple[ColumnDecoder, str]:
    """Return a decoder that corrects for the empirical null of `rows`, and its description."""
    columns = rows.sample_rows(decoder.column_arguments, PARTITION_ROWS / len(rows))
    sample = decoder.build_data(columns)
    null = empirical_null(sample)  # type: ignore[arg-type]
    suffix = f", from a sample of {len(sample):,}" if len(sample) < len(rows) else ""
    # The decoder is sent to every worker, so it must not carry the sample.
    null = replace(null, data=null.data.take(np.arange(1)))
    return replace(decoder, empirical_null=null), f"{null}{suffix}"


def _write_output_columns(
    settings: AnalysisSettings,
    model: Fit,
    group: RowGroup,
    backend: Backend,
    report_progress: Callable[[int], None],
) -> Counter[str]:
    """Add the output columns to `group`, and return the totals over its rows."""
    options, decoder, totals = settings.options, settings.decoder, Counter[str]()
    # A posterior caches tables on its prior. A copy releases them, which matters for many groups.
    model = copy.deepcopy(model)

    wait_for_table = None
    # With corrected standard errors the summaries are not smooth enough to interpolate. The table
    # is too large to send to a cluster, whose workers build one per partition.
    is_smooth = not decoder.has_covariates and model.error_model is None
    if group.partition_count > 1 and is_smooth and not options.scheduler:
        build_table = functools.partial(_build_table, settings, model)
        wait_for_table = backend.submit_task(build_table, group)

    def iterate_statistics() -> Iterator[OrderStatistics]:
        analyse_partition = functools.partial(
            _analyse_partition, settings, model, wait_for_table, group.partition_count == 1
        )
        partitions = group.iterate_partitions(decoder.column_names)
        outputs = map_items(analyse_partition, partitions, backend)
        for index, size in enumerate(group.partition_sizes):
            columns, statistics, partition_totals = next(outputs)
            group.write_partition(index, columns)
            del columns  # Release them before waiting for the next partition.
            totals.update(partition_totals)
            report_progress(size)
            yield statistics

    statistics = reduce_tree(iterate_statistics(), OrderStatistics.merge_partitions)
    statistics.write_columns(group, options.decisions, backend)
    if options.option_requiring_all_rows:
        _write_group_columns(settings, model, group)
    return totals


def _build_table(settings: AnalysisSettings, model: Fit, group: RowGroup) -> SharedLookupTables:
    decoder, probability = settings.decoder, _TABLE_SAMPLE_ROWS / len(group)
    sample = decoder.build_data(group.sample_rows(decoder.column_names, probability))
    return SharedLookupTables(
        model, sample, functools.partial(compute_locations, settings.options.level)
    )


def _analyse_partition(
    settings: AnalysisSettings,
    model: Fit,
    wait_for_table: Callable[[], SharedLookupTables] | None,
    is_only_partition: bool,
    input_columns: Columns,
) -> tuple[Columns, OrderStatistics, dict[str, float]]:
    posterior = settings.build_posterior(model, input_columns)
    totals = _compute_totals(settings, model, posterior)
    columns = compute_row_columns(posterior, settings.options, wait_for_table)
    if is_only_partition:
        columns |= compute_cumulative_rates(columns, posterior.data)
    statistics = OrderStatistics.from_partition(columns, posterior.data, settings.options.decisions)
    return columns, statistics, totals


def _compute_totals(
    settings: AnalysisSettings, model: Fit, posterior: Posterior
) -> dict[str, float]:
    """Compute the additive statistics of one partition, for the summary and the model file."""
    options, data = settings.options, posterior.data
    totals: dict[str, float] = {kind: data.census[kind] for kind in EXCLUSION_REASONS}
    totals["weight"] = float(data.weights[data.get_fitted_mask()].sum())
    if options.model is None and (options.save or options.report or not settings.is_grouped):
        # `Fit.log_likelihood_of` would correct the standard errors a second time.
        if model.dependence is None:
            totals["log_likelihood"] = compute_log_likelihood(data, model.prior)
        else:
            fitted, log_densities = data.get_fitted_mask(), posterior.source.compute_log_marginal()
            totals["log_likelihood"] = float(data.weights[fitted] @ log_densities[fitted])
    totals |= posterior.input_data.count_degenerate_rows()
    if data.is_zero_truncated and data.n_fitted and not settings.is_grouped:
        from priorfit.rules import new_species

        forecasts = zip(SAMPLING_RATIOS, new_species(model, SAMPLING_RATIOS, data), strict=True)
        totals |= {f"species {ratio}": count for ratio, count in forecasts}
    return totals


def _write_group_columns(settings: AnalysisSettings, model: Fit, group: RowGroup) -> None:
    input_columns = group.sample_rows(settings.decoder.column_names)
    posterior = settings.build_posterior(model, input_columns)
    covariates = settings.decoder.build_covariates(input_columns)
    boundaries = np.cumsum(group.partition_sizes)[:-1]
    for name, values in iterate_group_columns(model, posterior, covariates, settings.options):
        for index, partition_values in enumerate(np.split(values, boundaries)):
            means = group.read_partition(index, ["post_mean"])["post_mean"]
            group.write_partition(index, {name: mask_missing_rows(partition_values, means)})
    if settings.options.experiment.best_in is not None:
        codes = group.sample_rows([TEST_CODE])[TEST_CODE]
        best = posterior.select_best(np.where(codes == MISSING_CODE, np.nan, codes))
        for name, values in convert_best_columns(best).items():
            for index, partition_values in enumerate(np.split(values, boundaries)):
                group.write_partition(index, {name: partition_values})


def _sum_effects(settings: AnalysisSettings, model: Fit, group: RowGroup) -> TotalSums | None:
    """Return the sums of --total, for a group whose output columns are stored."""
    decisions, decoder = settings.options.decisions, settings.decoder
    if not decisions.total:
        return None
    is_stored = {
        "chosen": settings.options.experiment.best_in is not None,
        "ship": decisions.threshold is not None,
        "discovery": bool(decisions.fsr or decisions.fdr),
        "top": bool(decisions.top),
    }
    names = [*decoder.column_names, *settings.experiment_names, *filter(is_stored.get, is_stored)]
    # A copy releases the tables that a posterior caches on its prior.
    model = copy.deepcopy(model)
    parts = (
        compute_selected_sums(
            settings.build_posterior(model, columns),
            columns,
            columns.get(MULTIPLIER),
            decisions.compound,
        )
        for columns in group.iterate_partitions(names)
    )
    return fold_prior_variance(functools.reduce(operator.add, parts))
