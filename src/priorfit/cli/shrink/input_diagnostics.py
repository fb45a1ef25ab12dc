"""Heuristics that detect probable mistakes in a valid input table, one batch at a time."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

import numpy as np

from priorfit.covariates.predictor import Factor, Feature, Term
from priorfit.numerics.arrays import Floats
from priorfit.tables import format_count, format_list, quote_value

#: Number of labels or file names that a message lists.
MAX_LISTED_LABELS = 3

# With fewer rows, or fewer non-zero values, one value too often equals the sum of the others.
_MIN_ROWS_FOR_TOTAL = 6
_MIN_NONZERO_FOR_TOTAL = 3
# Relative tolerance between a total and the sum of its rows, for floating-point error.
_TOTAL_TOLERANCE = 1e-9
# An interval is log-symmetric if its estimate is this many times closer to the geometric mean of
# its bounds than to their arithmetic mean.
_LOG_SYMMETRY_FACTOR = 4
# With fewer rows, positive estimates too often have a median near 1 by coincidence.
_MIN_ROWS_FOR_RATIO_CENTRE = 10
# A median within this factor of 1 is evidence of ratios by itself.
_CENTRED_RATIO_FACTOR = 1.25
# A median within this factor of 1 is evidence together with the column's name or the intervals.
_PLAUSIBLE_RATIO_FACTOR = 3.0
_RATIO_FACTORS = (1.0, _CENTRED_RATIO_FACTOR, _PLAUSIBLE_RATIO_FACTOR)
# Matched against a column name in lower case, without punctuation.
_RATIO_NAME = re.compile(r"a?(or|hr|i?rr)|expcoef|relativerisk|(odds|hazard|risk|rate)ratios?")
# Distance from a covariate's fitted mean, in standard deviations, beyond which a row is reported.
_EXTRAPOLATION_LIMIT = 10


class ObservationDiagnostics:
    """Detects an unlabelled row of totals, and ratios that were passed as estimates.

    >>> diagnostics = ObservationDiagnostics()
    >>> diagnostics.add_batch({"x": np.array([1.0, 2.0, 3.0])})
    >>> diagnostics.add_batch({"x": np.array([4.0, 10.0, 20.0, np.nan])})
    >>> diagnostics.total_position
    'last'
    """

    def __init__(self) -> None:
        self._row_count = self._observed_count = self._nonzero_count = 0
        self._log_symmetric_count = 0
        self._sum = 0.0
        self._end_values: dict[str, float] = {}
        self._has_negative = False
        #: For each factor, the numbers of values below its reciprocal and above it.
        self._tail_counts = {factor: np.zeros(2, np.intp) for factor in _RATIO_FACTORS}

    def add_batch(self, columns: Mapping[str, Floats]) -> None:
        """Update the statistics with the next rows. The first column is the observation."""
        x = next(iter(columns.values()))
        observed = x[~np.isnan(x)]
        self._row_count += len(x)
        self._observed_count += len(observed)
        self._nonzero_count += int(np.count_nonzero(observed))
        if len(observed):
            self._sum += observed.sum()
            self._end_values = {"first": observed[0], **self._end_values, "last": observed[-1]}
        # One negative value rules out ratios, so most tables skip the remaining counts.
        self._has_negative = self._has_negative or bool((observed < 0).any())
        if self._has_negative:
            return
        for factor, counts in self._tail_counts.items():
            counts += np.count_nonzero(observed < 1 / factor), np.count_nonzero(observed > factor)
        if "lower" in columns:
            lower, upper = columns["lower"], columns["upper"]
            with np.errstate(all="ignore"):
                geometric_error = np.abs(np.sqrt(lower) * np.sqrt(upper) - x)
                arithmetic_error = np.abs((lower + upper) / 2 - x)
                is_log_symmetric = _LOG_SYMMETRY_FACTOR * geometric_error < arithmetic_error
            self._log_symmetric_count += int(is_log_symmetric.sum())
            self._has_negative |= bool((lower < 0).any())

    @property
    def total_position(self) -> str | None:
        """The position, "first" or "last", of a value that is the sum of the others, if any."""
        if self._row_count < _MIN_ROWS_FOR_TOTAL or self._nonzero_count < _MIN_NONZERO_FOR_TOTAL:
            return None
        for position, value in reversed(self._end_values.items()):
            if np.isclose(self._sum - value, value, _TOTAL_TOLERANCE, atol=0):
                return position
        return None

    @property
    def has_log_symmetric_intervals(self) -> bool:
        """Whether the majority of the intervals are symmetric on the log scale."""
        return not self._has_negative and 2 * self._log_symmetric_count > self._observed_count

    def find_ratio_evidence(self, column_name: str) -> str | None:
        """Return the evidence that the values are ratios, or None if there is none."""
        if self._has_negative or not self._is_median_within(_PLAUSIBLE_RATIO_FACTOR):
            return None
        if self.has_log_symmetric_intervals:
            return "its intervals are symmetric on the log scale"
        if _RATIO_NAME.fullmatch(re.sub("[^a-z]", "", column_name.lower())):
            return "it is named so and has no negative value"
        is_centred = self._is_median_within(_CENTRED_RATIO_FACTOR) and self._tail_counts[1].all()
        if is_centred and self._observed_count >= _MIN_ROWS_FOR_RATIO_CENTRE:
            return "its values are centred near 1 and none is negative"
        return None

    def _is_median_within(self, factor: float) -> bool:
        return bool(2 * self._tail_counts[factor].max() < self._observed_count)


class CovariateDiagnostics:
    """Detects missing, unseen, near-duplicate and extrapolated covariate values.

    `terms` are those of a saved model, if any.
    """

    def __init__(self, terms: Collection[Term]) -> None:
        self._missing_counts, self._extrapolated_counts = Counter[str](), Counter[str]()
        self._fitted_levels: dict[str, set[str]] = {}
        self._fitted_ranges: dict[str, tuple[float, float]] = {}
        for term in terms:
            if isinstance(term, Factor):
                self._fitted_levels.setdefault(term.column, set()).update(term.levels)
            elif term.form == "value":
                self._extend_range(term)

    def add_batch(self, name: str, values: Floats) -> None:
        """Update the counts with the next rows of the numeric covariate `name`."""
        self._missing_counts[name] += int(np.count_nonzero(np.isnan(values)))
        if name in self._fitted_ranges:
            low, high = self._fitted_ranges[name]
            is_extrapolated = (values < low) | (values > high)
            self._extrapolated_counts[name] += int(np.count_nonzero(is_extrapolated))

    def format_messages(self, levels: Mapping[str, Collection[str]]) -> Iterator[str]:
        """Yield lines for the summary. `levels` has those of each categorical covariate."""
        for name, row_count in (+self._missing_counts).items():
            yield (
                f"Note: covariate {quote_value(name)} is missing in "
                f"{format_count(row_count, 'row')}, where its mean stands in"
            )
        for name, fitted_levels in self._fitted_levels.items():
            if unseen := [level for level in levels[name] if level not in fitted_levels]:
                yield (
                    f"Note: the model has not seen {format_list(unseen, MAX_LISTED_LABELS)} in "
                    f"{quote_value(name)}, and takes a new category to be average"
                )
        for name, input_levels in levels.items():
            all_levels = [*sorted(self._fitted_levels.get(name, ())), *input_levels]
            if pair := find_similar_labels(all_levels):
                yield (
                    f"Warning: {quote_value(pair[0])} and {quote_value(pair[1])} look alike, "
                    f"but are separate categories of {quote_value(name)}"
                )
        for name, row_count in (+self._extrapolated_counts).items():
            yield (
                f"Warning: in {format_count(row_count, 'row')}, {quote_value(name)} is over "
                f"{_EXTRAPOLATION_LIMIT} standard deviations from the model's mean, so the prior "
                "is extrapolated: check the units"
            )

    def _extend_range(self, term: Feature) -> None:
        low, high = self._fitted_ranges.get(term.column, (np.inf, -np.inf))
        radius = _EXTRAPOLATION_LIMIT * term.unit
        low, high = min(low, term.centre - radius), max(high, term.centre + radius)
        self._fitted_ranges[term.column] = low, high


def find_similar_labels(labels: Iterable[str]) -> tuple[str, str] | None:
    """Return two labels that differ only in case, Unicode form or a final full stop, if any do.

    >>> find_similar_labels(["CD4+", "CD4-", "Liver", "liver."])
    ('Liver', 'liver.')
    """
    first_labels: dict[str, str] = {}
    for label in labels:
        normalised = unicodedata.normalize("NFKC", label).casefold().rstrip(".")
        if (first := first_labels.setdefault(normalised, label)) != label:
            return first, label
    return None
