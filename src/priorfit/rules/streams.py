"""Sequential estimation: the estimate for row t uses rows 1 to t only."""

import warnings
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from priorfit.data import Data, Poisson, summarise
from priorfit.data.base import Kind
from priorfit.data.columns import to_float64
from priorfit.data.compression import Summary
from priorfit.errors import ConvergenceWarning, InputError, RowError
from priorfit.families.base import Family, resolve_family
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import BLOCK_ROW_COUNT, Floats, iterate_blocks
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import validate_data
from priorfit.priors import Prior
from priorfit.rules.base import Rule, get_constant_value, validate_likelihood
from priorfit.rules.bayes import posterior_mean
from priorfit.rules.frequency_ratios import robbins, robbins_add_one
from priorfit.rules.kernel_density import find_unique_integers
from priorfit.validation import validate_number

# Rows that a family stream buffers before it compresses them. It bounds the size of the state.
_BUFFER_CAPACITY = 4 * BLOCK_ROW_COUNT
# Rows of one update that a family stream processes at a time. It bounds temporary memory.
_ROWS_PER_BLOCK = 1 << 20


@dataclass(frozen=True)
class sequential:
    """Sequential rule, whose estimate for row t uses rows 1 to t only.

    Call it on data, or pass batches of rows to the `update` method of its `stream()`.

    Parameters
    ----------
    rule : str, Family or callable
        "robbins" for Robbins' rule, which is updated exactly after every row; or a family, for
        the posterior mean under the most recently fitted prior.
    growth : float, default 1.25
        A family is refitted whenever the total weight has grown by this factor, which must be at
        least 1. With 1 it is refitted after every row.

    Examples
    --------
    >>> import priorfit as pf
    >>> sequential("robbins")(pf.Poisson([1, 0, 0, 1, 0])).round(2)
    array([0.  , 1.  , 0.5 , 0.  , 0.67])
    """

    rule: str | Family | Rule
    growth: float = 1.25
    counts_only = False

    def __post_init__(self) -> None:
        if validate_number("growth", self.growth) < 1:
            raise RowError("growth", None, self.growth, "must be at least 1")
        self.stream()

    def stream(self) -> "RobbinsStream | FamilyStream":
        """Create an empty stream.

        Returns
        -------
        RobbinsStream or FamilyStream
            A picklable object whose `update(data)` adds rows and returns their estimates.

        Examples
        --------
        >>> import priorfit as pf
        >>> stream = sequential("robbins").stream()
        >>> stream.update(pf.Poisson([1, 0])), stream.update(pf.Poisson([0]))
        (array([0., 1.]), array([0.5]))
        """
        rule = self.rule.source if isinstance(self.rule, posterior_mean) else self.rule
        if isinstance(rule, str | Family) or callable(rule):
            if rule in ("robbins", "robbins_add_one", robbins, robbins_add_one):
                return RobbinsStream()
            if isinstance(rule, Family) or (isinstance(rule, str) and rule in Family.registry):
                return FamilyStream(rule, self.growth)
        raise InputError(
            f'a sequential rule needs "robbins" or a family, such as "npmle", not {self.rule!r}'
        )

    def __call__(self, data: Data) -> Floats:
        return self.stream().update(data)


@add_summary_display
class RobbinsStream:
    """Online Robbins' rule, (y + 1) * N(y + 1) / (N(y) + 1) / exposure with N over earlier rows.

    A row of weight above 1 represents simultaneous observations, and its weight replaces the 1 in
    the denominator. A row with exposure 0 gets the running mean rate. The state is one frequency
    per distinct count.
    """

    def __init__(self) -> None:
        self._frequencies: dict[float, float] = {}
        self._exposure: float | None = None
        self._total_weight = self._total_count = 0.0

    def update(self, data: Data) -> Floats:
        """Add the rows of `data` to the stream, and return their estimates."""
        data = validate_likelihood(data, Poisson, "Robbins' rule")
        kinds = data.row_kinds()
        informative_rows = slice(None) if data.is_all_informative else kinds == Kind.INFORMATIVE
        rows = data.take_informative(informative_rows)
        if len(rows):
            self._exposure = get_constant_value(rows, "exposure", "Robbins' rule", self._exposure)
        means = np.empty(len(rows))
        for block in iterate_blocks(len(rows)):
            subset = rows.take(block)
            means[block] = self._process_block(subset.counts, subset.weights)
        estimates = np.full(len(data), np.nan)
        estimates[informative_rows] = means
        if (uninformative_rows := np.flatnonzero(kinds == Kind.UNINFORMATIVE)).size:
            prefix_lengths = np.cumsum(kinds == Kind.INFORMATIVE)[uninformative_rows]
            weight_sums = np.cumsum(np.append(self._total_weight, rows.weights))[prefix_lengths]
            count_sums = np.cumsum(np.append(self._total_count, rows.weights * rows.counts))
            denominators = np.where(weight_sums > 0, weight_sums, np.nan)
            estimates[uninformative_rows] = count_sums[prefix_lengths] / denominators
        self._total_weight += float(rows.weights.sum())
        self._total_count += float(np.einsum("i,i", rows.weights, rows.counts))
        estimates /= self._exposure or 1.0
        return estimates

    def _get_frequencies(self, counts: Floats) -> Floats:
        frequencies = map(self._frequencies.get, counts.tolist(), repeat(0.0))
        return np.fromiter(frequencies, float, len(counts))

    def _process_block(self, counts: Floats, weights: Floats) -> Floats:
        """Estimate the mean count of each row, and add the rows to the frequency table."""
        values, groups = find_unique_integers(counts)
        stored, stored_next = self._get_frequencies(values), self._get_frequencies(values + 1)
        totals = stored + np.bincount(groups, weights)
        self._frequencies.update(zip(values.tolist(), totals.tolist(), strict=True))

        # After a stable sort by count, the earlier rows with a given count are contiguous.
        order = np.argsort(groups.astype(np.uint16), kind="stable")
        groups, weights = groups[order], weights[order]
        keys, cumulative = groups * len(order) + order, np.append(0, np.cumsum(weights))
        offsets = cumulative[np.searchsorted(groups, np.arange(len(values) + 1))]
        frequency = cumulative[:-1] - offsets[groups] + stored[groups]
        next_frequency = cumulative[np.searchsorted(keys, keys + len(order))] - offsets[groups + 1]
        next_frequency *= (np.diff(values, append=np.inf) == 1)[groups]
        next_frequency += stored_next[groups]
        ratios = np.empty(len(order))
        ratios[order] = next_frequency / (frequency + np.maximum(weights, 1))
        return ratios * (counts + 1)

    def __str__(self) -> str:
        return f"Online Robbins' rule after a total weight of {self._total_weight:,.10g}"


@add_summary_display
class FamilyStream:
    """Online posterior means under `prior`, refitted when the total weight grows by `growth`.

    The first fitted row gives the first prior. Before it, a row gets its unshrunk estimate, or NaN
    if it is uninformative. The state is a compressed summary of the rows and a bounded buffer.
    """

    def __init__(self, family: str | Family, growth: float) -> None:
        self.family, self.growth = family, growth
        self.prior: Prior | None = None
        self._total_weight = self._next_refit_weight = 0.0
        self._summary: Summary[Data] | None = None
        self._first_row: Data | None = None
        # Buffering makes the compressed runs of rows, and so their sums, independent of batching.
        self._buffer: dict[str, Floats] = {}
        self._buffered_count = 0

    def update(self, data: Data) -> Floats:
        """Add the rows of `data` to the stream, and return their estimates."""
        family = self._validate_update(data)
        estimates = np.empty(len(data))
        for block in iterate_blocks(len(data), _ROWS_PER_BLOCK):
            self._process_block(family, data.take(block), estimates[block])
        return estimates

    def _validate_update(self, data: Data) -> Family:
        """Return the resolved family, or raise without changing state if `data` is incompatible."""
        validate_data(data)
        family = resolve_family(self.family, data)
        rows = data.take_informative(data.get_fitted_mask())
        if self._first_row is None:
            if len(rows):
                self._first_row = rows.take(np.zeros(1, np.intp))
                names = [name for name in [*data.columns, "weights"] if name not in data.settings]
                self._buffer = {name: np.zeros(0) for name in names}
            return family
        if data.name != self._first_row.name:
            raise InputError(f"the stream holds {self._first_row.name} data, not {data.name} data")
        for name in data.settings:
            if data.columns[name] != self._first_row.columns[name]:
                raise InputError(
                    f"the stream has {name} = {self._first_row.columns[name]}, "
                    f"but the new rows have {data.columns[name]}"
                )
        if len(rows):
            # A family may require the same precision in all rows.
            old, new = self._first_row.columns, rows.take(slice(1)).columns
            pair = {name: np.append(old[name], new[name]) for name in old if name != "weights"}
            resolve_family(family, data.from_validated_columns(None, **pair))
        return family

    def _process_block(self, family: Family, data: Data, estimates: Floats) -> None:
        """Write the estimates for `data` into `estimates`, refitting on schedule."""
        fitted_indices = np.arange(len(data))[data.get_fitted_mask()]
        rows = data.take_informative(data.get_fitted_mask())
        total_weights = np.cumsum(np.append(self._total_weight, rows.weights))[1:]
        added_count = estimated_count = 0
        while True:
            offset = np.searchsorted(total_weights[added_count:], self._next_refit_weight)
            if (refit_index := added_count + int(offset)) >= len(rows):
                break
            pending = slice(estimated_count, int(fitted_indices[refit_index]))
            estimates[pending] = self._estimate_rows(data.take(pending))
            self._buffer_rows(rows.take(slice(added_count, refit_index + 1)))
            self._refit_prior(family)
            self._next_refit_weight = total_weights[refit_index] * self.growth
            added_count, estimated_count = refit_index + 1, pending.stop
        estimates[estimated_count:] = self._estimate_rows(data.take(slice(estimated_count, None)))
        self._buffer_rows(rows.take(slice(added_count, None)))
        if len(rows):
            self._total_weight = total_weights[-1]

    def _estimate_rows(self, data: Data) -> Floats:
        if not len(data):
            return np.zeros(0)
        if self.prior is not None:
            return Posterior(data, self.prior).mean()
        has_estimate = np.isin(data.row_kinds(), (Kind.INFORMATIVE, Kind.EXACT))
        return np.where(has_estimate, data.estimate(), np.nan)

    def _buffer_rows(self, rows: Data) -> None:
        while len(rows):
            subset = rows.take(slice(_BUFFER_CAPACITY - self._buffered_count))
            rows = rows.take(slice(len(subset), None))
            span = slice(self._buffered_count, self._buffered_count + len(subset))
            for name, column in self._buffer.items():
                if span.stop > len(column):
                    column = self._buffer[name] = np.resize(column, 2 * span.stop)
                column[span] = subset.columns.get(name, 1.0)
            self._buffered_count = span.stop
            if self._buffered_count == _BUFFER_CAPACITY:
                self._flush_buffer()

    def _flush_buffer(self) -> Summary[Data]:
        """Compress the buffered rows into the summary, and return the summary."""
        assert self._first_row is not None
        if self._buffered_count:
            columns = {name: array[: self._buffered_count] for name, array in self._buffer.items()}
            for name in list(columns)[1:]:
                # A scalar in place of a constant column enables faster code paths.
                if not np.ptp(columns[name]):
                    columns[name] = np.array(columns[name][0])
            columns = {**self._first_row.columns, **columns}
            summary = summarise(
                self._first_row.from_validated_columns(
                    to_float64(columns.pop("weights")), **columns
                )
            )
            self._summary = summary if self._summary is None else self._summary + summary
            self._buffered_count = 0
        assert self._summary is not None
        return self._summary

    def _refit_prior(self, family: Family) -> None:
        optimum = family.maximise(self._flush_buffer().rows())
        if not optimum.converged:
            message = f"a refit of the {family.name} family did not converge"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        self.prior = optimum.prior

    def __str__(self) -> str:
        entries = {"total weight": f"{self._total_weight:,.10g}", "prior": self.prior}
        return format_summary(f"Online posterior means, family {self.family}", entries)
