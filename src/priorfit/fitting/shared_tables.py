"""Lookup tables of posterior summaries that serve every partition of the rows."""

from collections.abc import Callable, Sequence

import numpy as np

from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.data.columns import compute_range
from priorfit.fitting.model import Fit
from priorfit.numerics.arrays import Floats, Indices
from priorfit.posteriors.evaluator import (
    NO_ARGUMENT,
    LookupTable,
    SourceQuery,
    evaluate_posterior,
    fill_from_tables,
)
from priorfit.posteriors.lookup_tables import disable_lookup_tables
from priorfit.posteriors.sources import PosteriorSource
from priorfit.posteriors.summaries import Posterior, build_posterior

# If the shared tables leave less than this fraction of a partition, those rows lie where the
# summaries are too rough for any table, so no further table is tried.
_MIN_RETABULATED_FRACTION = 0.02


class SharedLookupTables:
    """Posterior summaries from lookup tables that are built once and reused for each partition.

    Rows that the tables do not cover get an ordinary posterior.

    Parameters
    ----------
    model : Fit
        The fitted model.
    sample : Data
        Rows that are typical of all the partitions.
    compute_summaries : callable
        Maps a posterior to a sequence of locations or spreads, each with one value per row.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([-2.0, 8.0], se=3)
    >>> compute_means = lambda posterior: [posterior.mean()]
    >>> SharedLookupTables(pf.fit(data, "normal"), data, compute_means)(data).round(2)
    array([[-0.2,  6.2]])
    """

    def __init__(
        self, model: Fit, sample: Data, compute_summaries: Callable[[Posterior], Sequence[Floats]]
    ) -> None:
        self._model, self._compute_summaries = model, compute_summaries
        source = model.posterior(sample).source
        source = source.select_rows(
            source.data.row_kinds() == Kind.INFORMATIVE, are_informative=True
        )
        self._output_count = len(self._summarise_rows(source.select_rows(slice(0))))
        #: The tables are valid only within the sample's range of precisions and degrees of freedom.
        self._column_ranges = {
            name: compute_range(column)
            for name, column in list(source.data.columns.items())[1:]
            if name != "weights"
        }
        self._tables: list[LookupTable] = []
        # A table of the possible rows would cover only the sample's, and is quick to build again.
        if len(source) and source.data.possible_rows() is None and not source.has_covariates:
            query = SourceQuery(self._summarise_exactly, "theta", self._output_count)
            self._tables = source.build_tables(query, NO_ARGUMENT)

    def __call__(self, data: Data) -> Floats:
        """Return the summaries of `data`, of shape (summary_count, row_count)."""
        source = self._model.posterior(data).source
        if not self._tables:
            return self._summarise_rows(source)

        def summarise_remaining(subset: PosteriorSource) -> Floats:
            block_size = min(len(source), source.block_row_count)
            if len(subset) < _MIN_RETABULATED_FRACTION * block_size:
                return self._summarise_exactly(subset)
            return self._summarise_rows(subset)

        query = SourceQuery(summarise_remaining, "theta", self._output_count)
        return evaluate_posterior(source, query, tables=[self._fill_covered_rows])

    def _fill_covered_rows(self, source: PosteriorSource, out: Floats) -> Indices:
        """Act as one lookup table: the shared ones, restricted to the sample's column ranges."""
        is_covered = np.ones(len(source), bool)
        for name, (low, high) in self._column_ranges.items():
            is_covered &= (low <= source.data.columns[name]) & (source.data.columns[name] <= high)
        if is_covered.all():
            return fill_from_tables(source, self._tables, out)
        if len(indices := np.flatnonzero(is_covered)):
            values = np.empty((len(out), len(indices)))
            remaining_indices = fill_from_tables(source.select_rows(indices), self._tables, values)
            is_covered[indices[remaining_indices]] = False
            out[:, indices] = values
        return np.flatnonzero(~is_covered)

    def _summarise_rows(self, source: PosteriorSource) -> Floats:
        return np.array(self._compute_summaries(build_posterior(source)))

    def _summarise_exactly(self, source: PosteriorSource) -> Floats:
        # The nodes of a table must not come from another table.
        with disable_lookup_tables():
            return self._summarise_rows(source)
