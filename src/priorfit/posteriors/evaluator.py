"""Posterior queries, and the loop that evaluates a query for every row.

A query describes what to compute for each row. The evaluator divides the rows into blocks,
separates the missing, exact and uninformative rows, and evaluates exactly the informative rows that
no lookup table covers.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, Self

import numpy as np

from priorfit.data.base import Data, Kind
from priorfit.numerics.arrays import Floats, Indices, RowSelector, iterate_blocks
from priorfit.posteriors.bayes_rule import MOMENT_LOG_CUTOFF, PROBABILITY_LOG_CUTOFF
from priorfit.priors.mixture_batch import MixtureBatch
from priorfit.validation import validate_proportion

#: What the outputs are: values of theta, probabilities, or log densities that will be added up.
InterpolationScale = Literal["theta", "probability", "log"]
#: One array for each output.
Outputs = Sequence[Floats] | Floats
#: The argument of a query that takes none.
NO_ARGUMENT = np.zeros(())

# With more outputs than this, blocks have proportionally fewer rows, which bounds their memory.
_MAX_FULL_BLOCK_OUTPUTS = 4


class RowSource(Protocol):
    """What the evaluator needs from a `PosteriorSource`."""

    data: Data
    block_row_count: int

    def select_rows(self, rows: RowSelector, *, are_informative: bool = False) -> Self:
        """Return the source of `rows`."""

    def fill_exact_values(
        self, query: "PosteriorQuery", argument: Floats, out: Floats, *, is_table_node: bool
    ) -> None:
        """Write the outputs for informative rows to `out`, without interpolation."""

    def compute_special_values(
        self, query: "PosteriorQuery", kind: Kind, argument: Floats
    ) -> Floats:
        """Return the outputs for rows that are all exact or all uninformative."""

    def build_tables(self, query: "Query", argument: Floats) -> "list[LookupTable]":
        """Return the lookup tables that amortise their cost."""


@dataclass(frozen=True)
class PosteriorQuery:
    """A function of each row's posterior mixture.

    Attributes
    ----------
    compute_values : callable
        Maps the mixtures of some rows, and those rows' argument, to `output_count` arrays.
    interpolation_scale : {"theta", "probability", "log"} or None
        How the outputs may be interpolated. None forbids it, as random outputs must.
    output_count : int
        The number of outputs for each row.
    log_cutoff : float
        Atoms with a posterior weight below ``exp(-log_cutoff)`` may be skipped.
    is_monotone : bool
        Whether, among rows of equal width, no output decreases as the estimate increases. It also
        selects the form of the mixtures that suits many evaluations of the cdf.
    allows_condensed_prior : bool
        Whether the outputs are moments, tails or quantiles, for which a condensed prior is accurate
        enough. Adaptive quadrature over a cdf would try to resolve that prior's small errors.
    reduce_outputs : callable, optional
        Maps the outputs to one value per row after interpolation, for a result with kinks that a
        lookup table would reject.
    adjust_values : callable, optional
        Takes some rows and modifies their exact outputs in place, before interpolation.
    """

    compute_values: Callable[[MixtureBatch, Floats], Outputs]
    interpolation_scale: InterpolationScale | None
    output_count: int = 1
    log_cutoff: float = MOMENT_LOG_CUTOFF
    is_monotone: bool = False
    allows_condensed_prior: bool = False
    reduce_outputs: Callable[[Floats], Floats] | None = None
    adjust_values: Callable[[Data, Floats], None] | None = None

    def evaluate_informative_rows(
        self,
        source: RowSource,
        argument: Floats,
        out: Floats | None = None,
        *,
        is_table_node: bool = False,
    ) -> Floats:
        """Return the outputs without interpolation, in `out` if it is given."""
        out = np.empty((self.output_count, len(source.data))) if out is None else out
        source.fill_exact_values(self, argument, out, is_table_node=is_table_node)
        return out

    def evaluate_special_rows(self, source: RowSource, kind: Kind, argument: Floats) -> Floats:
        """Return the outputs for rows that are all exact or all uninformative, as `kind` says."""
        return source.compute_special_values(self, kind, argument)


@dataclass(frozen=True)
class SourceQuery:
    """A function of each row that needs more than one mixture, such as its marginal density.

    Attributes
    ----------
    compute_values : callable
        Maps the source of some informative rows to an array of shape (output_count, row_count).
    interpolation_scale : {"theta", "probability", "log"} or None
        How the outputs may be interpolated. None forbids it.
    output_count : int
        The number of outputs for each row.
    compute_special_values : callable, optional
        Replaces `compute_values` for exact and uninformative rows, and also takes their `Kind`.
    compute_node_values : callable, optional
        Replaces `compute_values` at the nodes of a lookup table, where errors must be smooth.
    reduce_outputs : callable, optional
        As for `PosteriorQuery`.
    """

    compute_values: Callable[[Any], Floats]
    interpolation_scale: InterpolationScale | None
    output_count: int = 1
    compute_special_values: Callable[[Any, Kind], Floats | float] | None = None
    compute_node_values: Callable[[Any], Floats] | None = None
    reduce_outputs: Callable[[Floats], Floats] | None = None

    def evaluate_informative_rows(
        self,
        source: RowSource,
        argument: Floats,
        out: Floats | None = None,
        *,
        is_table_node: bool = False,
    ) -> Floats:
        """Return the outputs without interpolation, in `out` if it is given."""
        if is_table_node and self.compute_node_values:
            values = self.compute_node_values(source)
        else:
            values = self.compute_values(source)
        if out is None:
            return values
        out[:] = values
        return out

    def evaluate_special_rows(
        self, source: RowSource, kind: Kind, argument: Floats
    ) -> Floats | float:
        """Return the outputs for rows that are all exact or all uninformative, as `kind` says."""
        if self.compute_special_values:
            return self.compute_special_values(source, kind)
        return self.compute_values(source)


Query = PosteriorQuery | SourceQuery
#: Takes a source of informative rows and an array of shape (output_count, row_count). Writes the
#: outputs of the rows that the table covers, and returns the indices of the other rows.
LookupTable = Callable[[Any, Floats], Indices]


def build_moment_query() -> PosteriorQuery:
    """Return the query whose outputs are the mean and the standard deviation."""
    return PosteriorQuery(
        lambda batch, _: batch.compute_moments(), "theta", 2, allows_condensed_prior=True
    )


def build_probability_query(
    compute_values: Callable[[MixtureBatch, Floats], Outputs], output_count: int = 1
) -> PosteriorQuery:
    """Return a query for probabilities that keep their relative accuracy however small they are."""
    return PosteriorQuery(
        compute_values,
        "probability",
        output_count,
        PROBABILITY_LOG_CUTOFF,
        allows_condensed_prior=True,
    )


def build_tail_query(low: Floats, high: Floats) -> PosteriorQuery:
    """Return the query whose outputs are P(theta <= `high`) and P(theta >= `low`)."""
    return build_probability_query(lambda batch, _: batch.compute_tail_probabilities(low, high), 2)


def build_range_query(low: Floats, high: Floats) -> PosteriorQuery:
    """Return the query whose output is P(`low` <= theta <= `high`)."""
    return build_probability_query(lambda batch, _: [batch.compute_interval_probability(low, high)])


def build_quantile_query(probabilities: Sequence[float]) -> PosteriorQuery:
    """Return the query whose outputs are the quantiles at `probabilities`."""
    return PosteriorQuery(
        lambda batch, _: [batch.quantile(np.asarray(q)) for q in probabilities],
        "theta",
        len(probabilities),
        compute_quantile_cutoff(np.array(probabilities)),
        is_monotone=True,
        allows_condensed_prior=True,
    )


def compute_quantile_cutoff(probabilities: Floats) -> float:
    """Return the negative log weight beyond which an atom cannot affect these quantiles."""
    tail = float(np.minimum(probabilities, 1 - probabilities).min(initial=0.5))
    return MOMENT_LOG_CUTOFF - float(np.log(tail)) if tail else np.inf


def compute_interval_probabilities(level: float) -> tuple[float, float]:
    """Return the cdf values at the ends of the equal-tailed interval with coverage `level`."""
    level = validate_proportion("level", level, 0.95)
    return (1 - level) / 2, (1 + level) / 2


def select_argument(argument: Floats, rows: RowSelector) -> Floats:
    """Return the entries of `argument` for `rows`. A scalar applies to all rows."""
    return argument[rows] if argument.ndim else argument


def evaluate_posterior(
    source: RowSource,
    query: Query,
    argument: Floats = NO_ARGUMENT,
    *,
    tables: Sequence[LookupTable] | None = None,
) -> Floats:
    """Evaluate a query for every row, by the cheapest method that is accurate.

    Parameters
    ----------
    source : PosteriorSource
        The rows and their prior.
    query : PosteriorQuery or SourceQuery
        What to compute.
    argument : ndarray of shape () or (row_count,), optional
        Passed to a `PosteriorQuery`. An argument that varies by row rules out lookup tables.
    tables : sequence of LookupTable, optional
        Tables that were built earlier for this query and prior, tried in order. By default `source`
        builds those that amortise their cost.

    Returns
    -------
    ndarray of shape (output_count, row_count)
        NaN for a missing row. There is one output if the query has `reduce_outputs`.
    """
    tables = _build_tables(source, query, argument) if tables is None else tables
    return _evaluate_blocks([(source, tables)], query, argument)


def evaluate_maximum(
    sources: Sequence[RowSource], query: Query, argument: Floats = NO_ARGUMENT
) -> Floats:
    """Evaluate the maximum of each output over several priors for the same rows.

    The maximum is taken block by block and before `query.reduce_outputs`, so memory does not grow
    with the number of `sources`. The rest is as for `evaluate_posterior`.
    """
    pairs = [(source, _build_tables(source, query, argument)) for source in sources]
    return _evaluate_blocks(pairs, query, argument)


def fill_from_tables(source: RowSource, tables: Sequence[LookupTable], out: Floats) -> Indices:
    """Apply one or more `tables` in order. Return the indices of the rows that none covers."""
    remaining_indices = tables[0](source, out)
    if len(remaining_indices) and len(tables) > 1:
        values = np.empty((len(out), len(remaining_indices)))
        subset_indices = fill_from_tables(source.select_rows(remaining_indices), tables[1:], values)
        out[:, remaining_indices] = values
        return remaining_indices[subset_indices]
    return remaining_indices


def _build_tables(source: RowSource, query: Query, argument: Floats) -> list[LookupTable]:
    if query.interpolation_scale is None or argument.ndim:
        return []
    return source.build_tables(query, argument)


def _evaluate_blocks(
    sources_with_tables: Sequence[tuple[RowSource, Sequence[LookupTable]]],
    query: Query,
    argument: Floats,
) -> Floats:
    (source, tables), *alternatives = sources_with_tables
    output_count, reduce_outputs = query.output_count, query.reduce_outputs
    values = np.empty((1 if reduce_outputs else output_count, len(source.data)))
    block_size = source.block_row_count * _MAX_FULL_BLOCK_OUTPUTS
    block_size //= max(output_count, _MAX_FULL_BLOCK_OUTPUTS)
    for block in iterate_blocks(len(source.data), block_size):
        shape = output_count, block.stop - block.start
        block_argument = select_argument(argument, block)
        out = np.empty(shape) if reduce_outputs else values[:, block]
        _fill_block(source.select_rows(block), tables, query, block_argument, out)
        for alternative, alternative_tables in alternatives:
            subset, subset_values = alternative.select_rows(block), np.empty(shape)
            _fill_block(subset, alternative_tables, query, block_argument, subset_values)
            np.maximum(out, subset_values, out=out)
            del subset_values
        if reduce_outputs:
            values[0, block] = reduce_outputs(out)
    return values


def _fill_block(
    source: RowSource, tables: Sequence[LookupTable], query: Query, argument: Floats, out: Floats
) -> None:
    """Fill `out` for rows of any kind."""
    if source.data.is_all_informative:
        _fill_informative_rows(source, tables, query, argument, out)
        return
    kinds = source.data.row_kinds()
    if len(indices := np.flatnonzero(kinds == Kind.INFORMATIVE)):
        subset = source.select_rows(indices, are_informative=True)
        values = np.empty((len(out), len(indices)))
        _fill_informative_rows(subset, tables, query, select_argument(argument, indices), values)
        out[:, indices] = values
    out[:, kinds == Kind.MISSING] = np.nan
    for kind in (Kind.EXACT, Kind.UNINFORMATIVE):
        if len(indices := np.flatnonzero(kinds == kind)):
            out[:, indices] = query.evaluate_special_rows(
                source.select_rows(indices), kind, select_argument(argument, indices)
            )


def _fill_informative_rows(
    source: RowSource, tables: Sequence[LookupTable], query: Query, argument: Floats, out: Floats
) -> None:
    """Fill `out` from the first table that covers each row, and with exact values elsewhere."""
    remaining_indices = fill_from_tables(source, tables, out) if tables else None
    if remaining_indices is None or len(remaining_indices) == len(source.data):
        query.evaluate_informative_rows(source, argument, out)
    elif len(remaining_indices):
        subset = source.select_rows(remaining_indices)
        out[:, remaining_indices] = query.evaluate_informative_rows(subset, argument)
