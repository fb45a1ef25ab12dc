"""The counts over all rows, and the rows that a report lists. Partitions can be merged."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from priorfit.data.base import Kind
from priorfit.numerics.arrays import Floats, Indices
from priorfit.plots.replicates import compute_raw_estimates, get_precision_column
from priorfit.posteriors import Posterior
from priorfit.posteriors.decisions.discoveries import compute_cumulative_means
from priorfit.posteriors.decisions.rank_distribution import find_ranked_rows
from priorfit.reports.layout import MAX_TABLE_ROWS
from priorfit.reports.settings import ReportSettings
from priorfit.reports.shipping import count_shipping_anomalies

#: Columns with the names and meanings of the output of `priorfit shrink`, and: "row", the row's
#: index; "kind", its `Kind`; "estimate", "precision" and "weight", its input; and "direction", the
#: sign of a discovery, or 0. For arms, "test" holds the label of the row's test.
ResultColumns = dict[str, Any]


@dataclass(frozen=True, eq=False)
class RowResults:
    """The results of the rows that have one prior."""

    #: The listed rows, in display order.
    columns: ResultColumns
    #: Totals over all rows, listed or not.
    counts: Counter[str]
    precision_name: str

    def __len__(self) -> int:
        return len(self.columns["row"])

    @classmethod
    def from_posterior(
        cls,
        posterior: Posterior,
        settings: ReportSettings,
        row_limit: int,
        known_columns: Mapping[str, Any] | None = None,
    ) -> Self:
        """Summarise `posterior`, and list at most `row_limit` rows.

        `known_columns` are results that the caller has already computed. For one partition of a
        group, they must include every column that depends on the other rows.
        """
        columns = dict(known_columns or {})
        _add_selection_columns(columns, posterior, settings)
        counts = _count_rows(columns, settings)
        indices = _select_listed_rows(columns, settings, row_limit)
        columns = {"row": indices} | {name: values[indices] for name, values in columns.items()}
        posterior = posterior.take(indices)
        _add_display_columns(columns, posterior, settings)
        return cls(columns, counts, get_precision_column(posterior.input_data)[0])

    @classmethod
    def merge_partitions(
        cls, parts: Sequence[Self], settings: ReportSettings, row_limit: int
    ) -> Self:
        """Return the results of all rows of `parts`, which are in input order."""
        columns = concatenate_columns([part.columns for part in parts])
        indices = _select_listed_rows(columns, settings, row_limit)
        counts = sum((part.counts for part in parts), Counter[str]())
        listed = {name: values[indices] for name, values in columns.items()}
        return cls(listed, counts, parts[0].precision_name)


def concatenate_columns(parts: Sequence[ResultColumns]) -> ResultColumns:
    """Join the rows of `parts`, which have the same columns."""
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def compute_row_limit(group_sizes: Sequence[int]) -> int:
    """Return the most rows to list from each group, so that their sum fits in one table.

    >>> compute_row_limit([10, 4000, 9000])
    2495
    """
    remaining_count = MAX_TABLE_ROWS
    for position, size in enumerate(sorted(group_sizes)):
        if size > (limit := remaining_count // (len(group_sizes) - position)):
            return max(limit, 1)
        remaining_count -= size
    return MAX_TABLE_ROWS


def _add_selection_columns(
    columns: ResultColumns, posterior: Posterior, settings: ReportSettings
) -> None:
    """Add the absent columns that are needed for every row, to count or to order the rows."""
    decisions, null, data = settings.decisions, settings.null, posterior.data
    columns["kind"] = data.row_kinds()
    if "post_mean" not in columns:
        columns["post_mean"] = posterior.mean()
    if null is not None and "lfsr" not in columns:
        columns["lfsr"] = posterior.lfsr(null)
    if decisions.threshold is not None and "ship" not in columns:
        columns["ship"] = posterior.decide(decisions.threshold)
        columns["p_above"] = posterior.exceeds(decisions.threshold)
    if decisions.threshold is not None and "chosen" in columns:
        # At most one row of a test can ship, although several may exceed the threshold.
        is_above_threshold, is_chosen = columns["ship"] == 1, columns["chosen"] == 1
        columns["superseded"] = is_above_threshold & ~is_chosen
        columns["ship"] = is_above_threshold & is_chosen
    if decisions.fdr is not None and "discovery" not in columns:
        columns["discovery"] = posterior.discoveries(fdr=decisions.fdr, null=null)
        columns["qvalue"] = posterior.qvalue(null)
    if decisions.fsr is not None:
        if "svalue" not in columns:
            columns["svalue"] = compute_cumulative_means(columns["lfsr"].copy(), data)
        columns["discovery"] = columns["svalue"] <= decisions.fsr
    if null is not None and "discovery" in columns:
        columns["direction"] = np.zeros(len(data), np.int8)
        if (is_discovery := columns["discovery"] == 1).any():
            discoveries = posterior.take(is_discovery)
            is_above = discoveries.sf(null[1]) > discoveries.cdf(np.nextafter(null[0], -np.inf))
            columns["direction"][is_discovery] = np.where(is_above, 1, -1)
    if decisions.top is not None and "top" not in columns:
        columns["top"] = np.zeros(len(data), bool)
        if top_count := min(decisions.top, int(find_ranked_rows(data).sum())):
            columns["top"][posterior.top(top_count)] = True
    if decisions.ranks and "rank" not in columns:
        columns["rank"] = posterior.ranks()
        columns["rank_lower"], columns["rank_upper"] = posterior.rank_interval(settings.level)


def _add_display_columns(
    columns: ResultColumns, posterior: Posterior, settings: ReportSettings
) -> None:
    """Add the absent columns that are needed only for the listed rows."""
    data, threshold = posterior.input_data, settings.decisions.threshold
    has_estimate = np.isin(columns["kind"], [Kind.INFORMATIVE, Kind.EXACT])
    columns["estimate"] = np.where(has_estimate, compute_raw_estimates(data), np.nan)
    columns["precision"] = get_precision_column(data)[1]
    columns["weight"] = np.broadcast_to(data.weights, len(data))
    if "post_lower" not in columns:
        bounds = posterior.interval(settings.level, settings.null)
        columns["post_lower"], columns["post_upper"] = bounds
    if threshold is not None and "loss_if_shipped" not in columns:
        columns["loss_if_shipped"] = posterior.expected_loss(threshold)
        columns["loss_if_held"] = posterior.expected_loss(threshold, ship=False)


def _count_rows(columns: ResultColumns, settings: ReportSettings) -> Counter[str]:
    masks: ResultColumns = {
        name: columns[name] == 1 for name in ("ship", "superseded", "top") if name in columns
    }
    masks["ranked"] = columns["kind"] == Kind.INFORMATIVE
    if "direction" in columns:
        masks |= {"above": columns["direction"] > 0, "below": columns["direction"] < 0}
    counts = Counter({name: int(np.count_nonzero(mask)) for name, mask in masks.items()})
    counts["rows"] = len(columns["kind"])
    if (threshold := settings.decisions.threshold) is not None:
        is_above_null = settings.null is not None and threshold >= settings.null[1]
        counts.update(count_shipping_anomalies(columns, is_above_null))
    return counts


def _select_listed_rows(
    columns: ResultColumns, settings: ReportSettings, row_limit: int
) -> Indices:
    """Return the indices to list, in order. Rows that are not ranked come last."""
    keys: Floats = -columns["post_mean"]
    if settings.row_order == "evidence":
        keys = columns["qvalue" if settings.decisions.fsr is None else "lfsr"]
    elif settings.row_order == "extremes" and settings.decisions.ranks:
        keys = columns["rank"]
    is_ranked = columns["kind"] == Kind.INFORMATIVE
    indices = np.flatnonzero(is_ranked)
    if len(indices) > row_limit:
        last_count = row_limit // 2 if settings.row_order == "extremes" else 0
        indices = indices[_find_first_and_last(keys[indices], row_limit - last_count, last_count)]
    indices = indices[np.argsort(keys[indices], kind="stable")]
    return np.concatenate([indices, np.flatnonzero(~is_ranked)[: row_limit - len(indices)]])


def _find_first_and_last(keys: Floats, first_count: int, last_count: int) -> Indices:
    """Return the increasing indices of the first and last entries of a stable sort of `keys`."""
    positions = [first_count - 1, len(keys) - max(last_count, 1)]
    low, high = np.partition(keys, positions)[positions]
    candidates = np.flatnonzero(~((keys > low) & (keys < high)))
    order = candidates[np.argsort(keys[candidates], kind="stable")]
    return np.sort(np.concatenate([order[:first_count], order[len(order) - last_count :]]))
