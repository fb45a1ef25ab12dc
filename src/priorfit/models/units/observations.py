"""Passes over a table of observations, each of which reduces it to sums for every cell."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.design.labels import is_library_instance
from priorfit.errors import InputError
from priorfit.models.units.adjustment import AdjustmentBuilder
from priorfit.models.units.batches import (
    Batch,
    ColumnNames,
    format_column,
    is_table,
    offset_row_errors,
    read_batch,
)
from priorfit.models.units.hierarchy import HierarchyBuilder
from priorfit.models.units.likelihoods import (
    LINKS,
    compute_means,
    compute_predictors,
    compute_tilts,
    compute_working_values,
    validate_values,
)
from priorfit.models.units.tree import divide_sums
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.numerics.links import LOGIT_LINK
from priorfit.numerics.statistics import RunningMoments, compute_weighted_sd

# Rows that are processed at a time. Their temporary arrays take about 100 MB.
_MAX_BATCH_ROWS = 1 << 20
# The limit on cells times terms. A fit holds about ten arrays of this size.
_MAX_DESIGN_ENTRIES = 30_000_000
# Integers are taken as counts if their skewness is at least this multiple of sd / mean. The
# multiple is 1 for Poisson counts, more for most mixtures of them, and 0 for symmetric scores.
_MIN_COUNT_SKEWNESS = 0.7
# Integers are small up to this value. If all are small, they are ratings or counts, not amounts.
# Counts that include 0 have at least this share of small values among the positive ones.
_MAX_SMALL_INTEGER, _MIN_SMALL_COUNT_SHARE = 10, 0.1
# Values are taken as amounts if they have this skewness, this many cells have a sample variance,
# and dividing those by the squared means reduces the sd of their logs to this fraction.
_MIN_AMOUNT_SKEWNESS, _MIN_AMOUNT_CELL_COUNT, _MAX_AMOUNT_SD_RATIO = 1.0, 10, 0.9


class CellSums(NamedTuple):
    """Additive sufficient statistics of the working residuals, and of the design's terms."""

    #: The number of rows with a positive weight.
    counts: Floats
    weights: Floats
    #: Weighted means of shape (term_count + 1, cell_count): the centred terms, then the residual.
    means: Floats
    #: The weighted sum of squares of the residuals about their cell's mean.
    squares: Floats
    #: The weighted cross products of the terms and the residual about their cells' means.
    scatter: Floats
    #: For counts, the weighted mean of the working weights.
    mean_weights: Floats
    #: For normal values, the weighted sum of cubes of the residuals about their cell's mean.
    cubes: Floats


class UsedRows(NamedTuple):
    """The rows of a batch that are complete and have a positive weight."""

    cells: Indices
    values: Floats
    weights: Floats
    adjust: Covariates


@dataclass
class Census:
    """Counts of the rows of a table."""

    row_count: int = 0
    incomplete_count: int = 0
    weightless_count: int = 0


class Observations:
    """A table, or a re-iterable source of tables. The constructor makes one pass over it."""

    def __init__(
        self, source: Any, names: ColumnNames, likelihood: str, has_local_labels: bool
    ) -> None:
        self.names, self._get_tables = names, _resolve_source(source)
        self.census = Census()
        #: The first row in which each column is missing.
        self.first_missing_rows: dict[str, int] = {}
        #: The data type of each key column, unless batches differ in it.
        self.dtypes: dict[str, Any] = {}
        self.is_pandas = False
        self._moments, self._value_range = RunningMoments(), (np.inf, -np.inf)
        self._has_fractions, self._totals = False, np.zeros(3)
        self._positive_count = self._large_count = 0
        hierarchy, adjustment = HierarchyBuilder(names, has_local_labels), AdjustmentBuilder()
        self._only_batch: Batch | None = None
        for batch in self._iterate_batches(adjustment.level_counts):
            hierarchy.add_batch(batch)
            self._survey_batch(batch, adjustment)
            self._only_batch = None if batch.start else batch
        if not self._moments.count:
            raise InputError(f"the table has no usable row: {self.describe_rows()}")
        self.hierarchy, self.adjustment = hierarchy.build_hierarchy(), adjustment.build_adjustment()
        self.likelihood = self._select_likelihood() if likelihood == "auto" else likelihood
        self._cached_rows: list[UsedRows] = []
        cell_count, term_count = len(self.hierarchy.cell_units), len(self.adjustment.term_names)
        if cell_count * term_count > _MAX_DESIGN_ENTRIES:
            raise InputError(
                f"adjust has {term_count:,} terms and there are {cell_count:,} units and periods, "
                f"but their product must be at most {_MAX_DESIGN_ENTRIES:,}"
            )

    def describe_rows(self) -> str:
        """Format the number of rows, and the reasons why some are not used."""
        census, parts = self.census, [f"{self.census.row_count:,} rows"]
        if census.incomplete_count:
            columns = ", ".join(
                f"{name!r} from row {row}" for name, row in self.first_missing_rows.items()
            )
            parts.append(f"{census.incomplete_count:,} with missing values ({columns})")
        if census.weightless_count:
            parts.append(f"{census.weightless_count:,} of weight 0")
        return ", ".join(parts)

    def has_multiplicative_noise(self) -> bool:
        """Return whether the values are skewed amounts whose sd within cells follows their mean."""
        is_skewed = self._value_range[0] >= 0 and self._moments.skewness > _MIN_AMOUNT_SKEWNESS
        is_rating = not (self._has_fractions or self._large_count)
        if not is_skewed or is_rating or self.names.se is not None:
            return False
        sums = self.compute_sums(None, np.zeros(len(self.adjustment.term_names)))
        has_spread = (sums.squares > 0) & (sums.means[-1] > 0)
        if has_spread.sum() < _MIN_AMOUNT_CELL_COUNT:
            return False
        df = sums.counts[has_spread] - 1
        log_variances = np.log(sums.squares[has_spread] / df)
        log_ratios = log_variances - 2 * np.log(sums.means[-1, has_spread])
        sds = [compute_weighted_sd(values, df) for values in (log_ratios, log_variances)]
        return sds[0] < _MAX_AMOUNT_SD_RATIO * sds[1]

    def compute_origin(self) -> float:
        """Return the link of the overall mean. Half an event keeps it finite."""
        weight_sum, value_sum, weighted_sum = self._totals
        means = {
            "poisson": max(value_sum, 0.5) / weight_sum,
            "binomial": (weighted_sum + 0.5) / (weight_sum + 1),
        }
        mean = means.get(self.likelihood, self._moments.mean)
        return float(compute_predictors(LINKS[self.likelihood], np.array(mean)))

    def compute_sums(
        self,
        cell_predictors: Floats | None,
        coefficients: Floats,
        overdispersion: float = 0.0,
        cell_variances: Floats | None = None,
    ) -> CellSums:
        """Make one pass, at the linear predictors ``cell_predictors[cell] + terms @ coefficients``.

        For normal values `cell_predictors` is None, and the residuals omit it. With the
        posterior `cell_variances` of logits, the terms' scores are expectations over them to
        second order; otherwise the coefficients would be attenuated.
        """
        adjustment, cell_count = self.adjustment, len(self.hierarchy.cell_units)
        term_count = len(adjustment.term_names)
        counts, totals, squares, weight_squares, cubes = np.zeros((5, cell_count))
        sums, products = np.zeros((term_count + 1, cell_count)), np.zeros((term_count + 1,) * 2)
        origins, correction_sums = np.zeros((2, cell_count))
        for cells, values, weights, adjust in self._iterate_used_rows():
            predictors = adjustment.compute_offsets(adjust, coefficients)
            if cell_predictors is not None:
                predictors = predictors + cell_predictors[cells]
            weights, residuals, count_weights = compute_working_values(
                self.likelihood, values, weights, predictors, overdispersion
            )
            if cell_predictors is None:
                # Subtracting one of a cell's residuals avoids cancellation in its sum of squares.
                is_new = counts[cells] == 0 if counts.any() else slice(None)
                origins[cells[is_new]] = residuals[is_new]
                residuals -= origins[cells]
            weighted = weights * residuals
            counts += np.bincount(cells, minlength=cell_count)
            totals += np.bincount(cells, weights, cell_count)
            sums[-1] += np.bincount(cells, weighted, cell_count)
            squares += np.bincount(cells, weighted * residuals, cell_count)
            if cell_predictors is None:
                cubes += np.bincount(cells, weighted * residuals * residuals, cell_count)
            if count_weights is not None:
                weight_squares += np.bincount(cells, weights * count_weights, cell_count)
            if term_count:
                design = adjustment.build_design(adjust, weights)
                sums[:-1] += design.compute_group_sums(weights, cells, cell_count)
                products[:-1, :-1] += design.compute_gram_matrix(weights)
                if cell_variances is not None and self.likelihood == "binomial":
                    tilts = compute_tilts(LOGIT_LINK, compute_means(LOGIT_LINK, predictors))
                    corrections = weights * tilts * cell_variances[cells]
                    correction_sums += np.bincount(cells, corrections, cell_count)
                    weighted -= corrections
                products[-1, :-1] += design.multiply_transpose(weighted)
        means = divide_sums(sums, totals)
        cubes -= means[-1] * (3 * squares - 2 * sums[-1] * means[-1])
        squares = np.where(counts > 1, np.maximum(squares - sums[-1] * means[-1], 0), 0)
        products[-1, :-1] += means[:-1] @ correction_sums
        products[:-1, -1] = products[-1, :-1]
        scatter = products - sums @ means.T
        scatter[-1, -1] = squares.sum()
        means[:-1] -= np.outer(adjustment.term_means, totals > 0)
        means[-1] += origins
        mean_weights = divide_sums(weight_squares, totals)
        return CellSums(counts, totals, means, squares, scatter, mean_weights, cubes)

    def compute_mean_predictors(self, cell_predictors: Floats, coefficients: Floats) -> Floats:
        """Return the link of each cell's weighted mean of expected values, in one pass."""
        link, cell_count = LINKS[self.likelihood], len(cell_predictors)
        sums, totals = np.zeros((2, cell_count))
        for cells, _, weights, adjust in self._iterate_used_rows():
            offsets = self.adjustment.compute_offsets(adjust, coefficients)
            means = compute_means(link, cell_predictors[cells] + offsets)
            sums += np.bincount(cells, weights * means, cell_count)
            totals += np.bincount(cells, weights, cell_count)
        means = np.divide(sums, totals, out=compute_means(link, cell_predictors), where=totals > 0)
        return compute_predictors(link, means)

    def _iterate_batches(self, categorical: Collection[str]) -> Iterator[Batch]:
        start = 0
        for table in self._get_tables():
            self.is_pandas = is_library_instance(table, "pandas", "DataFrame")
            for part in split_table(table):
                batch = read_batch(part, self.names, start, categorical)
                start += len(batch)
                if len(batch):
                    yield batch

    def _iterate_used_rows(self) -> Iterator[UsedRows]:
        if self._only_batch is not None:
            self._cached_rows = self._cached_rows or [self._select_used_rows(self._only_batch)]
            yield from self._cached_rows
            return
        row_count = 0
        for batch in self._iterate_batches(self.adjustment.factors):
            row_count += len(batch)
            if len((rows := self._select_used_rows(batch)).cells):
                yield rows
        if row_count != self.census.row_count:
            raise InputError(
                f"the batches had {self.census.row_count:,} rows in the first pass and "
                f"{row_count:,} in a later one: every pass must give the same rows"
            )

    def _select_used_rows(self, batch: Batch) -> UsedRows:
        with offset_row_errors(batch.start):
            name = format_column(self.names.value)
            validate_values(self.likelihood, name, batch.values, batch.weights)
        is_used = batch.find_complete_rows() & (batch.weights > 0)
        rows = slice(None) if is_used.all() else is_used
        cells = self.hierarchy.find_cells(batch)[rows]
        if (cells < 0).any():
            raise InputError(
                f"the batch from row {batch.start} has a label that the first pass did not: "
                "every pass must give the same rows"
            )
        adjust = select_covariate_rows(batch.adjust, rows)
        return UsedRows(cells, batch.values[rows], batch.weights[rows], adjust)

    def _survey_batch(self, batch: Batch, adjustment: AdjustmentBuilder) -> None:
        is_complete = batch.find_complete_rows()
        is_used = is_complete & (batch.weights > 0)
        self.census.row_count += len(batch)
        self.census.incomplete_count += int(np.count_nonzero(~is_complete))
        self.census.weightless_count += int(np.count_nonzero(is_complete & ~is_used))
        for name, is_missing in batch.missing.items():
            self.first_missing_rows.setdefault(name, batch.start + int(is_missing.argmax()))
        for name, dtype in batch.dtypes.items():
            if (known := self.dtypes.setdefault(name, dtype)) is not None and known != dtype:
                self.dtypes[name] = None
        if not is_used.any():
            return
        rows = slice(None) if is_used.all() else is_used
        values, weights = batch.values[rows], batch.weights[rows]
        with offset_row_errors(batch.start):
            adjustment.add_columns(batch.adjust, rows)
        self._moments.add_values(values)
        low, high = self._value_range
        self._value_range = min(low, values.min()), max(high, values.max())
        self._has_fractions = self._has_fractions or bool((np.floor(values) < values).any())
        self._positive_count += int(np.count_nonzero(values > 0))
        self._large_count += int(np.count_nonzero(values > _MAX_SMALL_INTEGER))
        self._totals += weights.sum(), values.sum(), np.einsum("n,n->", weights, values)

    def _select_likelihood(self) -> str:
        names, moments, (low, high) = self.names, self._moments, self._value_range
        if names.exposure is not None:
            return "poisson"
        if names.se is not None or self._has_fractions or low < 0:
            return "normal"
        if high <= 1:
            return "binomial"
        is_skewed = moments.skewness * moments.mean >= _MIN_COUNT_SKEWNESS * moments.sd
        has_small_values = self._large_count <= (1 - _MIN_SMALL_COUNT_SHARE) * self._positive_count
        is_count = low == 0 and is_skewed and has_small_values and names.weights is None
        return "poisson" if is_count else "normal"


def split_table(table: Any) -> Iterator[Any]:
    """Yield consecutive parts of `table`, so that memory does not grow with its length."""
    if isinstance(table, Mapping):
        lengths = {len(column) if hasattr(column, "__len__") else 0 for column in table.values()}
        row_count = max(lengths) if len(lengths) == 1 else 0
    else:
        row_count = len(table) if is_table(table) else 0
    if row_count <= _MAX_BATCH_ROWS:
        yield table
        return
    for rows in iterate_blocks(row_count, _MAX_BATCH_ROWS):
        if isinstance(table, Mapping):
            yield {name: _slice_rows(column, rows) for name, column in table.items()}
        else:
            yield _slice_rows(table, rows)


def _slice_rows(container: Any, rows: slice) -> Any:
    return container.iloc[rows] if hasattr(container, "iloc") else container[rows]


def _resolve_source(source: Any) -> Callable[[], Iterable[Any]]:
    """Return a function that starts a pass over the tables of `source`."""
    if isinstance(source, Iterator):
        raise InputError(
            "table is an iterator, but the fit makes several passes: pass a list of batches, or "
            "a function that returns a new iterator"
        )
    if callable(source):
        return source
    if is_table(source) or isinstance(source, str | np.ndarray) or not isinstance(source, Iterable):
        return lambda: [source]
    return lambda: source
