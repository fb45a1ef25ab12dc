"""Detection of total and subtotal rows, from their labels and from the rows that they summarise.

The first pass over the table finds candidates by label. Only if there is one, a further pass sums
each set of rows that a candidate may summarise: its members. The memory use is proportional to the
number of candidates.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from itertools import combinations, filterfalse

import numpy as np
import polars as pl

from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.tables import Table, is_numeric_text
from priorfit.tables.table import STRING_DTYPES

#: The constructor arguments whose total is a sum.
ADDITIVE_ARGUMENTS = ("counts", "exposure", "successes", "trials", "sample_size", "df", "weights")

# The number of columns that are searched for labels, besides --by and --label. Members are matched
# on every subset of them.
_MAX_LABEL_COLUMNS = 3
# Relative tolerance between a total and the sum of its members, which may have been rounded.
_ROUNDING_TOLERANCE = 0.005
# The range of a total divided by the sum of all other rows, if it is coarsely rounded or includes
# rows that the table omits. Only a last row labelled like "Total" has the upper limit.
_MIN_INEXACT_RATIO, _MAX_INEXACT_RATIO = 0.95, 1.5
# With fewer members, an ordinary row is too often in that range.
_MIN_MEMBERS_FOR_INEXACT_SUM = 4
# Relative tolerance for a value that a spreadsheet computed.
_EXACT_TOLERANCE = 1e-7
# Counts below this are commonly suppressed, so a missing member may hide that many.
_SUPPRESSION_LIMIT = 10
# Relative tolerance between a summary's standard error and the one that its members imply.
_STANDARD_ERROR_TOLERANCE = 0.25
# Distance from the members' mean, in standard errors, that other weights can explain.
_MAX_MEAN_DISTANCE = 2
# With fewer members, both tolerances shrink in proportion, since coincidences are more frequent.
_MIN_MEMBERS_FOR_FULL_TOLERANCE = 16
# With fewer members, an ordinary row is too often as precise as their mean.
_MIN_MEMBERS_FOR_MEAN = 3
# With fewer members, a label such as "All Saints" and one matching sum are often a coincidence.
_MIN_MEMBERS_FOR_PARTIAL_LABEL = 5
# If more than this fraction of the rows with one label are totals, the remainder are too.
_MIN_CONFIRMED_FRACTION = 2 / 3
# If a smaller fraction of the similarly labelled rows match a subset of the table, and only in one
# number, those matches are coincidences.
_MIN_MATCHING_FRACTION = 1 / 3

_KEYWORDS = (
    "total[est]?|totaal|(?:ins)?gesamt(?:ergebnis)?|summe|sum|all|overall|combined|pooled|average"
    "|mean|national|nationwide|statewide"
)
_CANDIDATE_PATTERN = rf"(?i)^\W*(?:(?:grand|sub)[ -]?)?(?:{_KEYWORDS})(?:\W|$)"
_SUFFIX_PATTERN = r"(?i)\W(?:sub)?totals?\W*$"
_KEYWORD_PATTERN = rf"(?i)^\W*(?:{_KEYWORDS})\W*$"
_EXPLICIT_PATTERN = r"(?i)^\W*(?:grand|sub)[ -]?total|^\W*totals?\s*:"
# "Subtotal North" needs arithmetic, since "Subtotal colectomy" is a unit.
_QUALIFIED_SUBTOTAL_PATTERN = r"(?i)^\W*sub[ -]?total\s+\w"
# Labels of a total that are too common in ordinary rows to be candidates, except in an end row.
_END_ROW_LABEL = re.compile(
    r"|united (states|kingdom)( of america)?|u\.?s\.?a?\.?|uk"
    "|england|canada|australia|world|global",
    re.IGNORECASE,
)


class _Evidence(IntEnum):
    """The strength of a label's evidence that its row is a total."""

    NONE = 0
    #: "All ages" and "North Total", but also "All Saints".
    PARTIAL = 1
    #: "Total" and "All", which may be a company or a ticker.
    KEYWORD = 2
    #: "Grand total", "Subtotal" and "Total: search".
    EXPLICIT = 3


@dataclass(frozen=True)
class LabelledRows:
    """Rows of the input, by increasing zero-based index."""

    indices: Indices = field(default_factory=lambda: np.zeros(0, np.intp))
    labels: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.indices)

    def clear_cells(self, table: Table, row_offset: int) -> Table:
        """Return the batch that starts at `row_offset`, with null cells in these rows."""
        start, stop = np.searchsorted(self.indices, [row_offset, row_offset + len(table)])
        if start == stop:
            return table
        is_kept = np.ones(len(table), bool)
        is_kept[self.indices[start:stop] - row_offset] = False
        return replace(table, cells=table.cells.select(pl.when(pl.Series(is_kept)).then(pl.all())))


class TotalRowDetector:
    """Finds the total rows of a table whose first batch is `table`.

    The columns in `numeric_names` hold no labels. `group_name` is the column of --by, and
    `label_names` are further columns that are known to hold labels.
    """

    def __init__(
        self,
        table: Table,
        numeric_names: Collection[str],
        group_name: str | None,
        label_names: Iterable[str | None],
    ) -> None:
        numeric_indices = set(map(table.find_column_index, numeric_names))
        text_indices = [
            index
            for index, dtype in enumerate(table.cells.dtypes)
            if dtype in STRING_DTYPES and index not in numeric_indices
        ]
        if len(table):
            # An empty cell is typical of a column that labels only the totals.
            text_indices.sort(key=lambda i: i > 0 and is_numeric_text(table.cells[0, i] or "text"))
        named = [name for name in (group_name, *label_names) if name and table.has_column(name)]
        indices = [*map(table.find_column_index, named), *text_indices[:_MAX_LABEL_COLUMNS]]
        self._column_indices = {f"key {index}": index for index in indices}
        self._group_key = f"key {indices[0]}" if group_name in named else None
        self._candidate_batches: list[pl.DataFrame] = []
        # The labels and the index of the "first" and "last" rows.
        self._end_rows: dict[str, pl.DataFrame] = {}
        self._end_candidate_index = -1

    @property
    def has_candidates(self) -> bool:
        """Whether any row has the label of a total."""
        return bool(self._candidate_batches)

    def add_batch(self, table: Table, row_offset: int) -> None:
        """Collect the candidates of the batch that starts at `row_offset`."""
        labels = table.cells[:, list(self._column_indices.values())]
        labels = labels.select(pl.selectors.by_dtype(STRING_DTYPES).cast(pl.String))
        if labels.is_empty():
            return
        for position, index in {"first": 0, "last": len(table) - 1}.items():
            if position == "last" or not row_offset:
                keys = self._read_keys(replace(table, cells=table.cells[index]))
                row = pl.lit(row_offset + index, pl.Int64)
                self._end_rows[position] = keys.with_columns(row=row)
        is_candidate = pl.any_horizontal(_is_candidate(pl.all()))
        rows = labels.select(is_candidate).to_series().arg_true()
        if len(rows):
            keys = self._read_keys(table)[rows]
            self._candidate_batches.append(keys.with_columns(row=rows.cast(pl.Int64) + row_offset))

    def add_end_row(self, position: str) -> None:
        """Add the "first" or "last" row as a candidate, if its label is empty or a country."""
        if (row := self._end_rows.get(position)) is None:
            return
        first_label, *labels, index = row.row(0)
        if all(map(_END_ROW_LABEL.fullmatch, [first_label, *filterfalse(is_numeric_text, labels)])):
            self._end_candidate_index = index
            self._candidate_batches.insert(0 if index == 0 else len(self._candidate_batches), row)

    def classify_candidates(
        self, batches: Iterable[tuple[Table, Mapping[str, Floats]]], *, trusts_labels: bool
    ) -> tuple[LabelledRows, LabelledRows]:
        """Return the totals, and the other complete rows that are labelled like "Total".

        Each batch comes with its additive arguments, and with `x` and `se` if it has estimates.
        With `trusts_labels`, every candidate is a total and `batches` is not read.
        """
        candidates = self._build_candidates()
        if trusts_labels or candidates.is_empty():
            return _select_rows(candidates), LabelledRows()
        evidence = candidates["evidence"].to_numpy()
        has_suffix = candidates["label"].str.contains(_SUFFIX_PATTERN).to_numpy()
        is_partial = (evidence == _Evidence.PARTIAL) & ~has_suffix
        is_qualified = candidates["label"].str.contains(_QUALIFIED_SUBTOTAL_PATTERN).to_numpy()
        is_plausible = (evidence == _Evidence.EXPLICIT) & ~is_qualified
        sums = _MemberSums(candidates, list(self._column_indices))
        for table, values in batches:
            sums.add_batch(self._read_keys(table), values)
        statistics = sums.build_candidate_statistics()
        is_last = candidates["row"].to_numpy() == sums.row_count - 1
        is_final_keyword = is_last & (evidence == _Evidence.KEYWORD)
        max_ratios = np.where(is_plausible, np.inf, _MAX_INEXACT_RATIO * is_final_keyword)
        is_total = _is_inexact_sum(statistics, next(sums.iterate_member_sums()), max_ratios)
        is_matching = is_total.copy()
        for members in sums.iterate_member_sums():
            matches, min_counts = _compare_with_members(statistics, members)
            is_conclusive = (min_counts == 1) | (2 * members["count"] > sums.row_count)
            min_counts[is_partial & (min_counts > 1)] = _MIN_MEMBERS_FOR_PARTIAL_LABEL
            is_plausible |= matches & ~is_partial
            matches &= members["count"] >= np.maximum(min_counts, 2)
            is_matching |= matches
            is_total |= matches & is_conclusive
        label_kinds = 2 * evidence + has_suffix
        for is_similar in np.unique(label_kinds)[:, None] == label_kinds:
            if (is_matching | is_plausible)[is_similar].mean() > _MIN_MATCHING_FRACTION:
                is_total |= is_matching & is_similar
            else:
                is_plausible &= ~is_similar
        # A subtotal of one row, or of rows that the table omits, needs a confirmed total beside it.
        is_total |= is_plausible & is_total.any()
        candidates = candidates.with_columns(
            is_total=is_total, is_complete=statistics["complete"] > 0
        )
        is_majority = pl.col("is_total").mean().over("label") > _MIN_CONFIRMED_FRACTION
        is_excluded = pl.col("is_total") | is_majority
        is_suspect = ~is_excluded & pl.col("is_complete") & (pl.col("evidence") > _Evidence.PARTIAL)
        totals, suspects = candidates.filter(is_excluded), candidates.filter(is_suspect)
        return _select_rows(totals), _select_rows(suspects)

    def _read_keys(self, table: Table) -> pl.DataFrame:
        return pl.DataFrame(
            table.get_column_at(index).parse_labels().fill_null("").alias(key)
            for key, index in self._column_indices.items()
        )

    def _build_candidates(self) -> pl.DataFrame:
        """Add each candidate's strongest label and its evidence."""
        ranked_labels = []
        for key in self._column_indices:
            label = pl.col(key)
            is_candidate = _is_candidate(label) | (pl.col("row") == self._end_candidate_index)
            if key == self._group_key:
                # Several rows with this group label form a group, which has a separate prior.
                is_candidate &= label.is_unique()
            evidence = is_candidate.cast(pl.Int64) * pl.max_horizontal(
                _Evidence.PARTIAL.value,
                label.str.contains(_KEYWORD_PATTERN) * _Evidence.KEYWORD.value,
                label.str.contains(_EXPLICIT_PATTERN) * _Evidence.EXPLICIT.value,
            )
            ranked_labels.append(pl.struct(evidence=evidence, label=label))
        strongest = pl.concat_list(ranked_labels).list.sort().list.last().struct.unnest()
        candidates = pl.concat(self._candidate_batches).with_columns(strongest)
        return candidates.filter(pl.col("evidence") > _Evidence.NONE)


class _MemberSums:
    """Sums of row statistics over each set of rows that a candidate may summarise.

    A set is the rows that have the candidate's labels in a subset of the `keys` columns, or the run
    of rows before or after it. The sums are kept by label evidence, so that a set can omit
    subtotals but include a company named "Total".
    """

    def __init__(self, candidates: pl.DataFrame, keys: list[str]) -> None:
        self._candidates = candidates.with_columns(table=0)
        #: The number of rows that have been added.
        self.row_count = 0
        subsets = (subset for n in range(len(keys)) for subset in combinations(keys, n))
        self._sums_by_keys = {("table", *subset): pl.DataFrame() for subset in subsets}
        self._run_sums: list[pl.DataFrame] = []
        self._candidate_statistics: list[pl.DataFrame] = []

    def add_batch(self, keys: pl.DataFrame, values: Mapping[str, Floats]) -> None:
        """Add the next rows, with their labels and numbers."""
        rows = np.arange(self.row_count, self.row_count + len(keys))
        self.row_count += len(keys)
        candidate_rows = self._candidates["row"].to_numpy()
        # Run i consists of the rows after candidate i - 1, up to and including candidate i.
        runs = np.searchsorted(candidate_rows, rows)
        is_candidate = candidate_rows.take(runs, mode="clip") == rows
        evidence = self._candidates["evidence"].to_numpy().take(runs, mode="clip") * is_candidate
        has_label = keys.select(pl.any_horizontal(pl.all() != "")).to_series().to_numpy()
        statistics = pl.DataFrame(_compute_row_statistics(values, has_label))
        self._candidate_statistics.append(statistics.filter(is_candidate))
        frame = keys.hstack(statistics).with_columns(table=0, run=runs, evidence=evidence)
        sums = pl.col(statistics.columns).sum()
        self._run_sums.append(frame.group_by("run").agg(sums))
        for subset, previous in self._sums_by_keys.items():
            members = frame.join(self._candidates, on=subset, how="semi")
            members = members.select(*subset, "evidence", *statistics.columns)
            members = pl.concat([previous, members], how="diagonal")
            self._sums_by_keys[subset] = members.group_by(*subset, "evidence").agg(sums)

    def build_candidate_statistics(self) -> dict[str, Floats]:
        """Return the statistics of the candidates' rows."""
        return {column.name: column.to_numpy() for column in pl.concat(self._candidate_statistics)}

    def iterate_member_sums(self) -> Iterator[dict[str, Floats]]:
        """Yield, for each definition of the members, their sums for every candidate.

        The first definition is all the rows that are not candidates.
        """
        statistics = pl.concat(self._candidate_statistics)
        names, candidate_values = statistics.columns, statistics.to_numpy()
        evidence = self._candidates["evidence"].to_numpy()
        run_frame = pl.concat(self._run_sums)
        run_sums = np.zeros((len(evidence) + 1, len(names)))
        np.add.at(run_sums, run_frame["run"].to_numpy(), run_frame.select(names).to_numpy())
        for max_evidence in np.unique([_Evidence.NONE, *np.unique(evidence)]):
            is_member = evidence <= max_evidence
            for subset, sums in self._sums_by_keys.items():
                sums = sums.filter(pl.col("evidence") <= max_evidence)
                sums = sums.group_by(subset).agg(pl.col(names).sum())
                sums = self._candidates.join(sums, on=subset, how="left", maintain_order="left")
                values = sums.select(names).fill_null(0).to_numpy()
                yield dict(
                    zip(names, (values - is_member[:, None] * candidate_values).T, strict=True)
                )
            # The candidates that are not members delimit the runs.
            delimiters = np.flatnonzero(~is_member)
            merged_sums = np.add.reduceat(run_sums, [0, *(delimiters + 1)])
            merged_sums[:-1] -= candidate_values[delimiters]
            for adjacent_sums in (merged_sums[:-1], merged_sums[1:]):
                values = np.zeros_like(candidate_values)
                values[delimiters] = adjacent_sums
                yield dict(zip(names, values.T, strict=True))


def _is_candidate(label: pl.Expr) -> pl.Expr:
    # Separately, each pattern is anchored at one end, so most labels fail at their first byte.
    return label.str.contains(_CANDIDATE_PATTERN) | label.str.contains(_SUFFIX_PATTERN)


def _select_rows(candidates: pl.DataFrame) -> LabelledRows:
    return LabelledRows(candidates["row"].to_numpy(), candidates["label"].to_list())


def _compute_row_statistics(values: Mapping[str, Floats], has_label: Mask) -> dict[str, Floats]:
    """Compute the additive statistics of each row. Those of a missing value are 0."""
    is_finite = {name: np.isfinite(column) for name, column in values.items()}
    statistics = {
        "count": has_label | np.any(list(is_finite.values()), axis=0),
        "complete": np.all(list(is_finite.values()), axis=0),
    }
    for name in values.keys() & ADDITIVE_ARGUMENTS:
        statistics[name] = np.where(is_finite[name], values[name], 0)
        statistics[f"{name} count"] = is_finite[name]
    if "x" in values:
        is_valid = is_finite["x"] & is_finite["se"] & (values["se"] > 0)
        x, se = np.where(is_valid, values["x"], 0), np.where(is_valid, values["se"], 0)
        precision = np.where(is_valid, se, np.inf) ** -2
        statistics |= {"x": x, "x count": is_valid, "|x|": np.abs(x), "variance": se**2}
        statistics |= {"x^2": x**2, "precision": precision, "weighted x": precision * x}
    return {name: statistics[name].astype(float) for name in sorted(statistics)}


@np.errstate(all="ignore")
def _is_inexact_sum(
    row: Mapping[str, Floats], members: Mapping[str, Floats], max_ratios: Floats
) -> Mask:
    """Test whether each candidate is nearly the sum of its members, or up to `max_ratios` times."""
    ratios = np.array([row[name] / members[name] for name in row.keys() & ADDITIVE_ARGUMENTS])
    is_in_range = [(ratio >= _MIN_INEXACT_RATIO) & (ratio <= max_ratios) for ratio in ratios]
    has_evidence = (members["count"] >= _MIN_MEMBERS_FOR_INEXACT_SUM) & bool(is_in_range)
    return has_evidence & np.all(is_in_range, axis=0)


@np.errstate(all="ignore")
def _compare_with_members(
    row: Mapping[str, Floats], members: Mapping[str, Floats]
) -> tuple[Mask, Indices]:
    """Return whether each candidate summarises its members, and how many would make it credible."""
    is_consistent = np.ones(len(row["count"]), bool)
    match_counts = np.zeros(len(is_consistent), np.intp)
    is_nonzero, is_weight_sum = ~is_consistent, ~is_consistent
    for name in row.keys() & ADDITIVE_ARGUMENTS:
        total, value_count = members[name], members[f"{name} count"]
        mean, excess = total / value_count, row[name] - total
        max_excess = (members["count"] - value_count) * np.fmax(mean, _SUPPRESSION_LIMIT)
        tolerance = _ROUNDING_TOLERANCE * total
        is_sum = (-tolerance <= excess) & (excess <= tolerance + max_excess)
        # Counts by cause share one population.
        is_shared = (name == "exposure") & np.isclose(row[name], mean, _EXACT_TOLERANCE, atol=0)
        # In a frequency table, only the weights add up. A total's weight may also be arbitrary.
        if name == "weights":
            is_weight_sum = is_sum & (total > value_count) & (max_excess == 0)
            match_counts += is_weight_sum
            continue
        is_consistent &= is_sum | is_shared | (row[f"{name} count"] == 0)
        is_nonzero |= is_sum & (total > 0)
        match_counts += is_sum & (total > 0) & (max_excess == 0)
    matches = (is_consistent & is_nonzero) | is_weight_sum
    min_counts = np.where(match_counts > 1, 1, 2)
    # A sum with missing members is only a bound.
    min_counts[match_counts == 0] = _MIN_MEMBERS_FOR_MEAN
    if "x" in row:
        min_counts[~matches] = _MIN_MEMBERS_FOR_MEAN
        matches |= _is_summary_estimate(row, members)
    return matches, min_counts


def _is_summary_estimate(row: Mapping[str, Floats], members: Mapping[str, Floats]) -> Mask:
    """Test for the members' sum, mean or precision-weighted mean, with its standard error."""
    x, se, count = row["x"], np.sqrt(row["variance"]), members["x count"]
    total, total_se = members["x"], np.sqrt(members["variance"])
    tolerance_scale = np.minimum(count / _MIN_MEMBERS_FOR_FULL_TOLERANCE, 1)

    def has_standard_error(expected_se: Floats) -> Mask:
        return np.abs(se / expected_se - 1) <= tolerance_scale * _STANDARD_ERROR_TOLERANCE

    def is_mean(mean: Floats, mean_se: Floats) -> Mask:
        is_near = np.abs(x - mean) <= tolerance_scale * _MAX_MEAN_DISTANCE * se
        return is_near & has_standard_error(mean_se) & (count >= _MIN_MEMBERS_FOR_MEAN)

    def is_exact(value: Floats) -> Mask:
        return np.isclose(x, value, _EXACT_TOLERANCE, atol=0) & (x != 0) & (count > 1)

    is_sum = np.abs(x - total) <= _ROUNDING_TOLERANCE * members["|x|"]
    return (
        (is_sum & has_standard_error(total_se))
        | is_mean(total / count, total_se / count)
        | is_mean(members["weighted x"] / members["precision"], members["precision"] ** -0.5)
        | is_exact(total)
        # If the values are all equal, each is the mean of the others.
        | (is_exact(total / count) & ~np.isclose(members["x^2"], count * x**2, atol=0))
    )
