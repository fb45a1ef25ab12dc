"""Posterior sources: rows with their priors, from which every summary is computed.

Their methods take validated arguments. `Posterior` is the public interface to a source.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np

from priorfit.data.base import Data, Kind
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, RowSelector, iterate_blocks
from priorfit.numerics.interpolation import interpolate_monotone_steps
from priorfit.posteriors.bayes_rule import (
    MOMENT_LOG_CUTOFF,
    has_closed_form,
    iterate_exact_posteriors,
)
from priorfit.posteriors.evaluator import (
    NO_ARGUMENT,
    LookupTable,
    Outputs,
    PosteriorQuery,
    Query,
    SourceQuery,
    build_moment_query,
    build_probability_query,
    build_quantile_query,
    build_range_query,
    build_tail_query,
    compute_interval_probabilities,
    compute_quantile_cutoff,
    evaluate_posterior,
    select_argument,
)
from priorfit.posteriors.lookup_tables import (
    NO_INDICES,
    build_enumerated_table,
    build_lookup_tables,
    find_varying_columns,
)
from priorfit.posteriors.row_priors import RowPriors
from priorfit.priors import Prior
from priorfit.priors.components import PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

#: The ends (low, high) of a null interval, as scalar arrays. They are equal for a point null.
NullBounds = tuple[Floats, Floats]

# Below this many rows times mixture members, evaluating every row costs less than sorting them to
# find the steps of a monotone output.
_MIN_STEP_SEARCH_ENTRIES = 16 * BLOCK_ENTRY_COUNT


class PosteriorSource(ABC):
    """Rows with the prior of each, and the posterior summaries that follow from them.

    A subclass implements `fill_exact_values`, `compute_special_values` and `compute_log_marginal`.
    Each summary has a general implementation, which a subclass may override.

    Parameters
    ----------
    data : Data
        The rows.
    prior : Prior
        The prior of every row or, if priors vary by row, of a typical row.
    """

    #: Rows per block of the evaluator, which bounds the memory beyond inputs and outputs.
    block_row_count = 1 << 19

    def __init__(self, data: Data, prior: Prior) -> None:
        self.data, self.prior = data.drop_sample_size(), prior

    def __len__(self) -> int:
        return len(self.data)

    @property
    def has_covariates(self) -> bool:
        """Whether a row's posterior depends on more than its entries in `data`."""
        return False

    def replace_data(self, data: Data) -> Self:
        """Return the source of other rows under the same model, with the same covariates."""
        source = copy.copy(self)
        source.data = data
        source._clear_cache()
        return source

    def select_rows(self, rows: RowSelector, *, are_informative: bool = False) -> Self:
        """Return the source of `rows`. Set `are_informative` only if none is a special row."""
        return self.replace_data(
            (self.data.take_informative if are_informative else self.data.take)(rows)
        )

    def drop_observations(self) -> Self:
        """Return the source whose posteriors are the priors of these rows."""
        estimates = self.data.unstabilise(np.ones(len(self)))
        with np.errstate(invalid="ignore"):
            data = self.data.from_estimates(
                estimates, np.array(np.inf), self.data.columns.get("weights")
            )
        data.index, data.is_all_informative = self.data.index, False
        return self.replace_data(data)

    @abstractmethod
    def fill_exact_values(
        self, query: PosteriorQuery, argument: Floats, out: Floats, *, is_table_node: bool
    ) -> None:
        """Write the outputs of `query` for informative rows to `out`, without interpolation.

        If `is_table_node`, the outputs will be interpolated, so their errors must be smooth.
        """

    @abstractmethod
    def compute_special_values(self, query: PosteriorQuery, kind: Kind, argument: Floats) -> Floats:
        """Return the outputs of `query` for rows that are all exact or all uninformative."""

    @abstractmethod
    def compute_log_marginal(self) -> Floats:
        """Return each row's log marginal density."""

    def build_tables(self, query: Query, argument: Floats) -> list[LookupTable]:
        """Return the lookup tables that amortise their cost, for a scalar `argument`."""
        assert query.interpolation_scale is not None

        def compute_values(rows: Data, is_table_node: bool = False) -> Floats:
            source = self.replace_data(rows)
            return query.evaluate_informative_rows(source, argument, is_table_node=is_table_node)

        return build_lookup_tables(
            self.data,
            self._get_table_prior().batch,
            query.interpolation_scale,
            partial(compute_values, is_table_node=True),
            compute_values,
        )

    def build_row_priors(self) -> RowPriors:
        """Describe the rows' priors. The default approximates each of them by `prior`."""
        return RowPriors(self.data, self.prior)

    def compute_moments(self) -> Floats:
        """Return the mean and the standard deviation, of shape (2, row_count)."""
        return evaluate_posterior(self, build_moment_query())

    def compute_quantiles(self, *probabilities: float) -> Floats:
        """Return quantiles of shape (len(probabilities), row_count), in one pass."""
        return evaluate_posterior(self, build_quantile_query(probabilities))

    def compute_quantile(self, q: Floats) -> Floats:
        """Return one quantile of each row. `q` is a scalar or has one probability per row."""
        if not q.ndim:
            return self.compute_quantiles(float(q))[0]
        query = PosteriorQuery(
            lambda batch, q: [batch.quantile(q)],
            "theta",
            log_cutoff=compute_quantile_cutoff(q),
            is_monotone=True,
            allows_condensed_prior=True,
        )
        return evaluate_posterior(self, query, q)[0]

    def compute_tail_probability(self, t: Floats, *, upper: bool) -> Floats:
        """Return P(theta > `t`) if `upper`, else P(theta <= `t`). It is NaN where `t` is."""
        query = build_probability_query(lambda batch, t: [batch.sf(t) if upper else batch.cdf(t)])
        if not (is_missing := np.isnan(t)).any():
            return evaluate_posterior(self, query, t)[0]
        probabilities = evaluate_posterior(self, query, np.where(is_missing, 0.0, t))[0]
        np.copyto(probabilities, np.nan, where=is_missing)
        return probabilities

    def compute_bounds(self, level: float) -> Floats:
        """Return the interval before `align_bounds`, of shape (2, row_count).

        These bounds are continuous in the data, so a table can interpolate them.
        """
        return self.compute_quantiles(*compute_interval_probabilities(level))

    def align_bounds(self, bounds: Floats, level: float, null: NullBounds) -> None:
        """Make `bounds` agree with the lfsr at `null`, in place. A known prior's already do."""
        return

    def compute_lfsr(self, null: NullBounds) -> Floats:
        """Return the local false sign rate, which is not yet masked at exact rows."""
        query = replace(build_tail_query(*null), reduce_outputs=partial(np.min, axis=0))
        return evaluate_posterior(self, query)[0]

    def compute_lfdr(self, null: NullBounds) -> Floats:
        """Return the local false discovery rate, which is not yet masked at exact rows."""
        return evaluate_posterior(self, build_range_query(*null))[0]

    def draw_samples(self, draw_count: int, rng: np.random.Generator) -> Floats:
        """Return independent draws, of shape (draw_count, row_count)."""
        return evaluate_posterior(self, build_sample_query(self.data, self.prior, draw_count, rng))

    def map_mixtures(
        self,
        compute_values: Callable[[MixtureBatch, Indices], Outputs],
        output_count: int = 1,
        *,
        has_many_cdf_calls: bool = False,
    ) -> Floats:
        """Apply `compute_values` to the mixtures and row indices of each group of rows.

        No table is used. `has_many_cdf_calls` selects mixtures that suit a quantile search.
        """
        query = PosteriorQuery(
            lambda batch, indices: compute_values(batch, indices.astype(np.intp)),
            None,
            output_count,
            is_monotone=has_many_cdf_calls,
        )
        return evaluate_posterior(self, query, np.arange(float(len(self))))

    def evaluate_smooth_probability(
        self, compute_probability: Callable[[MixtureBatch], Floats], tolerance_factor: int
    ) -> Floats:
        """Evaluate a positive probability that comes from quadrature and is monotone in the row.

        Its root of order `tolerance_factor` is interpolated, which multiplies the tolerance by that
        factor. A table of the probability itself would reject the quadrature's own small errors.
        """
        query = PosteriorQuery(
            lambda batch, _: [compute_probability(batch) ** (1 / tolerance_factor)],
            "probability",
            is_monotone=True,
        )
        return evaluate_posterior(self, query)[0] ** tolerance_factor

    def _get_table_prior(self) -> Prior:
        """Return the prior whose members determine the cost of an exact evaluation."""
        return self.prior

    def _clear_cache(self) -> None:
        """Discard whatever a copy of this source has cached for the original's rows."""
        return


class FixedPriorSource(PosteriorSource):
    """Rows that share one known prior."""

    def fill_exact_values(
        self, query: PosteriorQuery, argument: Floats, out: Floats, *, is_table_node: bool
    ) -> None:
        # A condensed prior's quantiles and moments are smooth enough for a table; tails are not.
        is_condensed = query.allows_condensed_prior and (
            not is_table_node or query.interpolation_scale == "theta"
        )
        for rows, batch, _ in iterate_exact_posteriors(
            self.data, self.prior.batch, query.log_cutoff, query.is_monotone, is_condensed
        ):
            _store_outputs(out, rows, query.compute_values(batch, select_argument(argument, rows)))
        if query.adjust_values:
            query.adjust_values(self.data, out)

    def compute_special_values(self, query: PosteriorQuery, kind: Kind, argument: Floats) -> Floats:
        prior, groups = self.prior.batch, []
        if kind == Kind.EXACT:
            atoms = PointMasses(self.data.estimate()[None])
            groups.append(
                (slice(None), MixtureBatch([WeightedComponent(np.ones((1, len(self))), atoms)]))
            )
        elif query.interpolation_scale is not None and not argument.ndim:
            # The outputs are the same for every row, so the prior is evaluated once.
            groups.append((slice(None), prior))
        else:
            for rows in iterate_blocks(len(self), BLOCK_ENTRY_COUNT // prior.member_count):
                parts = [
                    WeightedComponent(
                        np.broadcast_to(weights, (len(weights), rows.stop - rows.start)), component
                    )
                    for weights, component in prior.parts
                ]
                groups.append((rows, MixtureBatch(parts)))
        values = np.empty((query.output_count, len(self)))
        for rows, batch in groups:
            outputs = query.compute_values(batch, select_argument(argument, rows))
            if query.adjust_values:
                outputs = np.array(outputs)
                query.adjust_values(self.data.take(rows).take(slice(batch.row_count)), outputs)
            _store_outputs(values, rows, outputs)
        return values

    def build_tables(self, query: Query, argument: Floats) -> list[LookupTable]:
        tables = super().build_tables(query, argument)
        is_monotone = isinstance(query, PosteriorQuery) and query.is_monotone
        if tables and is_monotone and find_varying_columns(self.data) == [0]:
            tables.append(partial(_fill_monotone_steps, query, argument))
        return tables

    def build_row_priors(self) -> RowPriors:
        return RowPriors(self.data, self.prior, is_exact=True)

    def compute_log_marginal(self) -> Floats:
        query = build_marginal_query(allows_condensed_prior=True)
        tables: list[LookupTable] | None = None
        if (possible_rows := self.data.possible_rows()) is not None:
            log_densities = _compute_log_densities(self.replace_data(possible_rows))
            tables = [build_enumerated_table(log_densities)]
        elif "weights" in self.data.columns:
            # Weighted rows are those of a fit, whose sums would magnify interpolation errors.
            tables = []
        return evaluate_posterior(self, query, NO_ARGUMENT, tables=tables)[0]


def build_sample_query(
    data: Data, prior: Prior, draw_count: int, rng: np.random.Generator
) -> PosteriorQuery:
    """Return the query whose outputs are `draw_count` independent draws from each posterior."""
    # A draw from a closed form needs no search, so a condensed prior would not be faster.
    return PosteriorQuery(
        lambda batch, _: batch.sample(draw_count, rng),
        None,
        draw_count,
        allows_condensed_prior=not has_closed_form(data, prior.batch.parts),
    )


def build_marginal_query(*, allows_condensed_prior: bool) -> SourceQuery:
    """Return the query for the log marginal densities of a `FixedPriorSource`."""
    return SourceQuery(
        partial(_compute_log_densities, is_condensed=allows_condensed_prior),
        "log",
        compute_special_values=_compute_special_log_densities,
        compute_node_values=_compute_log_densities,
    )


def _compute_log_densities(source: FixedPriorSource, is_condensed: bool = False) -> Floats:
    data, log_densities = source.data, np.empty((1, len(source)))
    for rows, _, log_mean_ratios in iterate_exact_posteriors(
        data, source.prior.batch, MOMENT_LOG_CUTOFF, False, is_condensed
    ):
        log_densities[0, rows] = log_mean_ratios + data.take(rows).log_peak()
    return log_densities


def _compute_special_log_densities(source: FixedPriorSource, kind: Kind) -> Floats:
    data = source.data
    with np.errstate(divide="ignore"):
        return np.log(
            source.prior.pdf(data.estimate()) if kind == Kind.EXACT else data.uninformative_density
        )


def _fill_monotone_steps(
    query: Query, argument: Floats, source: FixedPriorSource, out: Floats
) -> Indices:
    """Act as the lookup table for step functions of the estimate.

    Under many atoms a quantile jumps in most cells of a cubic table, but between few rows.
    """
    if len(source) * source.prior.batch.member_count <= _MIN_STEP_SEARCH_ENTRIES:
        return np.arange(len(source))

    def compute_values(indices: Indices) -> Floats:
        subset = source.select_rows(indices)
        return query.evaluate_informative_rows(subset, argument, is_table_node=True)

    out[:] = interpolate_monotone_steps(compute_values, source.data.estimate())
    return NO_INDICES


def _store_outputs(out: Floats, rows: RowSelector, outputs: Outputs) -> None:
    if isinstance(outputs, np.ndarray):
        out[:, rows] = outputs
        return
    for values, output in zip(out, outputs, strict=True):
        values[rows] = output
