"""The output columns of the rows that have one prior.

A column depends on a single row, on order statistics that merge across partitions, or on all the
rows of the group at once.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol, Self, cast

import numpy as np

from priorfit.cli.shrink.options import DecisionOptions, Null
from priorfit.covariates.columns import Covariates
from priorfit.data import Data, Normal
from priorfit.data.row_store import Columns, InMemoryGroup, RowGroup
from priorfit.error_model.finite_precision import zero_roundoff_errors
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.fitting.shared_tables import SharedLookupTables
from priorfit.numerics.arrays import Floats, Mask
from priorfit.parallel import Backend, map_items
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import validate_null
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.posteriors.decisions.discoveries import RateHistogram, compute_cumulative_means
from priorfit.posteriors.decisions.rank_distribution import find_ranked_rows

#: Every output column, in order.
COLUMN_ORDER = (
    *("post_mean", "post_sd", "post_lower", "post_upper", "lfsr", "svalue"),
    *("post_ratio", "post_ratio_lower", "post_ratio_upper", "lfdr", "qvalue", "discovery"),
    *("p_above", "loss_if_shipped", "loss_if_held", "ship", "top", "p_beats", "post_median"),
    *("rank", "rank_lower", "rank_upper", "spread_matched", "credibility", "prior_mean"),
    *("next_lower", "next_upper", "robust_estimate", "robust_lower", "robust_upper"),
    *("prob_best", "best_loss", "chosen", "mean_lower", "mean_upper", "lfsr_lower", "lfsr_upper"),
    *("p_above_lower", "p_above_upper"),
)
#: The columns whose values are 1 or 0.
INDICATOR_COLUMNS = ("discovery", "ship", "top", "chosen")

# A stored column that is not written: `post_mean`, or NaN for a row that is not ranked.
_RANKED_MEAN = "ranked mean"
# The log-scale column of which each ratio column is the exponential.
_RATIO_COLUMNS = {
    "post_ratio": "post_mean",
    "post_ratio_lower": "post_lower",
    "post_ratio_upper": "post_upper",
}
# The column that holds the cumulative mean of each local rate.
_CUMULATIVE_RATE_COLUMNS = {"lfsr": "svalue", "lfdr": "qvalue"}


class ColumnOptions(Protocol):
    """The options that determine the output columns."""

    @property
    def level(self) -> float:
        """The level of the intervals."""

    @property
    def null(self) -> Null | None:
        """The value or range that signs refer to."""

    @property
    def decisions(self) -> DecisionOptions:
        """The options that add columns."""

    @property
    def is_ratio(self) -> bool:
        """Whether theta is the logarithm of a ratio."""


def compute_all_columns(model: Fit, posterior: Posterior, options: ColumnOptions) -> Columns:
    """Compute every output column of rows that are all in memory."""
    columns = compute_row_columns(posterior, options, None)
    columns |= compute_cumulative_rates(columns, posterior.data)
    group = InMemoryGroup(columns)
    statistics = OrderStatistics.from_partition(columns, posterior.data, options.decisions)
    statistics.write_columns(group, options.decisions, Backend())
    columns |= group.output_columns
    for name, values in iterate_group_columns(model, posterior, None, options):
        columns[name] = mask_missing_rows(values, columns["post_mean"])
    return {name: columns[name] for name in COLUMN_ORDER if name in columns}


def compute_locations(level: float, posterior: Posterior) -> list[Floats]:
    """Return the first four columns, before the interval is aligned with the lfsr.

    They are continuous in the data, so a table can interpolate them.
    """
    return [posterior.mean(), posterior.sd(), *posterior.source.compute_bounds(level)]


def compute_row_columns(
    posterior: Posterior,
    options: ColumnOptions,
    wait_for_table: Callable[[], SharedLookupTables] | None,
) -> Columns:
    """Compute the columns that depend on a single row."""
    columns, level, null = {}, options.level, options.null
    if has_null := null is not None or posterior.data.default_null is not None:
        columns["lfsr"] = posterior.lfsr(null)
    if wait_for_table is None:
        locations = [posterior.mean(), posterior.sd(), *posterior.interval(level, null)]
    else:
        tabulated = wait_for_table()(posterior.input_data)
        if has_null:
            posterior.source.align_bounds(tabulated[2:], level, validate_null(null, posterior.data))
        locations = list(tabulated)
    columns |= zip(COLUMN_ORDER, locations, strict=False)
    if options.is_ratio:
        with np.errstate(over="ignore"):
            columns |= {name: np.exp(columns[log]) for name, log in _RATIO_COLUMNS.items()}
    for name, values in _iterate_decision_columns(posterior, options):
        columns[name] = mask_missing_rows(values, columns["post_mean"])
    if options.decisions.top:
        is_ranked = find_ranked_rows(posterior.data)
        columns[_RANKED_MEAN] = np.where(is_ranked, columns["post_mean"], np.nan)
    return columns


def compute_cumulative_rates(columns: Columns, data: Data) -> Columns:
    """Compute the exact s-values and q-values of a group that has a single partition."""
    return {
        name: compute_cumulative_means(columns[rate_name].copy(), data)
        for rate_name, name in _CUMULATIVE_RATE_COLUMNS.items()
        if rate_name in columns
    }


def iterate_group_columns(
    model: Fit, posterior: Posterior, covariates: Covariates | None, options: ColumnOptions
) -> Iterator[tuple[str, Floats]]:
    """Yield the name and values of each column that needs all the rows of the group."""
    decisions, level = options.decisions, options.level
    if (row_number := decisions.beats) is not None:
        if row_number > len(posterior):
            raise InputError(f"--beats names row {row_number}, but there are {len(posterior):,}")
        if np.isnan(posterior.take([row_number - 1]).mean()).any():
            raise InputError(
                f"--beats names row {row_number}, which has a missing value or is a total"
            )
        yield "p_beats", posterior.beats(row_number - 1)
    if "rank" in decisions.add:
        yield "rank", posterior.ranks()
        yield from zip(("rank_lower", "rank_upper"), posterior.rank_interval(level), strict=True)
    if "spread" in decisions.add:
        yield "spread_matched", posterior.spread_matched()
    if "robust" in decisions.add:
        from priorfit.robust import robust_intervals

        data = cast(Normal, zero_roundoff_errors(posterior.input_data, model.roundoff_se))
        weights = _compute_precisions(data) if decisions.robust_weights else None
        intervals = robust_intervals(
            data, level, covariates, regression_weights=weights, leave_one_out="auto"
        )
        yield "robust_estimate", intervals.estimate
        yield "robust_lower", intervals.lower
        yield "robust_upper", intervals.upper
    if "bounds" in decisions.add:
        yield from _iterate_bound_columns(posterior.input_data, options)


def convert_best_columns(best: BestVariants) -> Columns:
    """Return the columns of `best` as floats, with NaN in the rows that do not compete."""
    return {
        name: mask_missing_rows(values, best.probability) for name, values in best.columns().items()
    }


def mask_missing_rows(values: Floats | Mask, reference: Floats) -> Floats:
    """Convert `values` to floats, with NaN where `reference` is NaN."""
    return np.where(np.isnan(reference), np.nan, values)


@dataclass(frozen=True)
class OrderStatistics:
    """A mergeable summary of partitions, from which s-values, q-values and --top follow."""

    rate_histograms: dict[str, RateHistogram]
    #: The `top_count` largest posterior means, in increasing order.
    largest_means: Floats
    top_count: int

    @classmethod
    def from_partition(cls, columns: Columns, data: Data, decisions: DecisionOptions) -> Self:
        """Summarise the output `columns` of one partition."""
        histograms = {
            rate_name: RateHistogram.from_rates(columns[rate_name], data.get_weight_column())
            for rate_name, name in _CUMULATIVE_RATE_COLUMNS.items()
            if rate_name in columns and name not in columns
        }
        count = decisions.top or 0
        return cls(histograms, _find_largest(columns.get(_RANKED_MEAN, np.zeros(0)), count), count)

    @classmethod
    def merge_partitions(cls, parts: Sequence[Self]) -> Self:
        """Return the summary of all the rows of `parts`."""
        histograms = {
            name: RateHistogram.merge([part.rate_histograms[name] for part in parts])
            for name in parts[0].rate_histograms
        }
        means, count = np.concatenate([part.largest_means for part in parts]), parts[0].top_count
        return cls(histograms, _find_largest(means, count), count)

    def write_columns(self, group: RowGroup, decisions: DecisionOptions, backend: Backend) -> None:
        """Add the columns to `group`, which must hold those of `compute_row_columns`."""
        for rate_name, histogram in self.rate_histograms.items():
            rates = (columns[rate_name] for columns in group.iterate_partitions([rate_name]))
            for index, means in enumerate(
                map_items(histogram.compute_cumulative_means, rates, backend)
            ):
                group.write_partition(index, {_CUMULATIVE_RATE_COLUMNS[rate_name]: means})
        if (max_rate := decisions.fsr or decisions.fdr) is not None:
            name = "svalue" if decisions.fsr else "qvalue"
            for index, columns in enumerate(group.iterate_partitions([name])):
                is_discovery = mask_missing_rows(columns[name] <= max_rate, columns[name])
                group.write_partition(index, {"discovery": is_discovery})
        if self.top_count:
            self._write_top_column(group)

    def _write_top_column(self, group: RowGroup) -> None:
        cutoff = self.largest_means.min(initial=np.inf)
        # Of the rows that are tied at the cutoff, the earliest are selected.
        remaining_ties = np.count_nonzero(self.largest_means == cutoff)
        for index, columns in enumerate(group.iterate_partitions([_RANKED_MEAN])):
            means = columns[_RANKED_MEAN]
            is_selected, tied = means > cutoff, np.flatnonzero(means == cutoff)[:remaining_ties]
            is_selected[tied] = True
            remaining_ties -= len(tied)
            group.write_partition(index, {"top": mask_missing_rows(is_selected, means)})


def _iterate_bound_columns(data: Data, options: ColumnOptions) -> Iterator[tuple[str, Floats]]:
    from priorfit.inference import compute_confidence_bounds

    null = data.default_null if options.null is None else options.null
    queries: dict[str, tuple[str, float | None]] = {"mean": ("mean", None)}
    if null is not None and not isinstance(null, tuple):
        queries["lfsr"] = ("lfsr", null)
    if (threshold := options.decisions.threshold) is not None:
        queries["p_above"] = ("sf", float(np.log(threshold)) if options.is_ratio else threshold)
    for name, (quantity, value) in queries.items():
        bounds = compute_confidence_bounds(data, quantity, level=options.level, threshold=value)
        yield from zip((f"{name}_lower", f"{name}_upper"), bounds, strict=True)


def _find_largest(values: Floats, count: int) -> Floats:
    return np.sort(values[~np.isnan(values)])[-count:].copy() if count else np.zeros(0)


def _compute_precisions(data: Normal) -> Floats:
    """Return 1 / se**2, or 0 for a row that is exact or missing."""
    se = data.width()
    return np.where(se > 0, se, np.inf) ** -2


def _iterate_decision_columns(
    posterior: Posterior, options: ColumnOptions
) -> Iterator[tuple[str, Floats | Mask]]:
    decisions, null = options.decisions, options.null
    if decisions.fdr is not None or "lfdr" in decisions.add:
        yield "lfdr", (lfdr := posterior.lfdr(null))
        if decisions.fdr is not None and not (lfdr > 0).any():
            try:
                posterior.discoveries(fdr=decisions.fdr, null=null)
            except InputError:
                raise InputError(
                    "this prior gives the null no probability, so every row would be a discovery: "
                    "use --fsr, a range --null LOW,HIGH, or a --prior with an atom at the null"
                ) from None
    if decisions.threshold is not None:
        is_ratio = options.is_ratio
        threshold = np.log(decisions.threshold) if is_ratio else decisions.threshold
        yield "p_above", posterior.exceeds(threshold)
        yield "loss_if_shipped", posterior.expected_loss(threshold)
        yield "loss_if_held", posterior.expected_loss(threshold, ship=False)
        yield "ship", posterior.decide(threshold)
    if "median" in decisions.add:
        yield "post_median", posterior.median()
    if "credibility" in decisions.add:
        yield "credibility", posterior.credibility()
    if "prior" in decisions.add:
        yield "prior_mean", posterior.before().mean()
    if "predictive" in decisions.add:
        bounds = posterior.predictive().interval(options.level)
        yield from zip(("next_lower", "next_upper"), bounds, strict=True)
