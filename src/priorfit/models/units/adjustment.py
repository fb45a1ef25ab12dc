"""The adjustment columns of a unit model, encoded identically in every batch."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from priorfit.covariates.columns import Categories, Covariates
from priorfit.design.labels import MISSING_CODE
from priorfit.design.matrix import DesignMatrix
from priorfit.errors import InputError, RowError
from priorfit.numerics.arrays import Floats, Indices, RowSelector
from priorfit.numerics.statistics import RunningMoments

# Each evaluation of the likelihood takes time proportional to the square of the term count.
_MAX_TERM_COUNT = 1_000
_NUMBER = re.compile(r"[-+.\deE]+")


@dataclass(frozen=True, eq=False)
class Adjustment:
    """The terms of the design: the numeric columns, then an indicator for each level of a factor.

    Every term is centred on its mean over the fitted rows, so an intercept is a value at that mean.
    """

    #: The mean and the standard deviation of each numeric column.
    numeric: dict[str, tuple[float, float]]
    #: The levels of each categorical column, with the proportion of the rows that has each.
    factors: dict[str, dict[str, float]]

    @cached_property
    def term_names(self) -> list[str]:
        """The name of each term."""
        levels = [f"{name}[{level}]" for name, shares in self.factors.items() for level in shares]
        return [*self.numeric, *levels]

    @cached_property
    def term_columns(self) -> list[str]:
        """The column from which each term derives."""
        return [*self.numeric, *(name for name, shares in self.factors.items() for _ in shares)]

    @cached_property
    def term_means(self) -> Floats:
        """The mean of each column of `build_design`."""
        shares = [share for shares in self.factors.values() for share in shares.values()]
        return np.array([0.0] * len(self.numeric) + shares)

    @cached_property
    def term_scales(self) -> Floats:
        """The divisor of each term."""
        scales = [scale for _, scale in self.numeric.values()]
        return np.array(scales + [1.0] * (len(self.term_names) - len(scales)))

    @cached_property
    def reference_terms(self) -> list[int]:
        """The index of each factor's first level, which has no coefficient."""
        return [self.term_columns.index(name) for name in self.factors]

    def build_design(self, columns: Covariates, weights: Floats) -> DesignMatrix:
        """Return the design of complete rows whose levels were fitted. Indicators are uncentred."""
        terms: Covariates = {name: self._standardise(columns, name) for name in self.numeric}
        for name, shares in self.factors.items():
            terms[name] = Categories(tuple(shares), self.find_level_codes(columns, name))
        return DesignMatrix(terms, weights, has_intercept=False, rescale=False)

    def compute_offsets(self, columns: Covariates, coefficients: Floats) -> Floats:
        """Return the centred terms times `coefficients`. An unseen level contributes 0."""
        offsets = np.zeros(())
        for name, coefficient in zip(self.numeric, coefficients, strict=False):
            offsets = offsets + coefficient * self._standardise(columns, name)
        for (name, shares), start in zip(self.factors.items(), self.reference_terms, strict=True):
            terms = slice(start, start + len(shares))
            effects = coefficients[terms] - coefficients[terms] @ self.term_means[terms]
            offsets = offsets + np.append(effects, 0)[self.find_level_codes(columns, name)]
        return offsets

    def find_level_codes(self, columns: Covariates, name: str) -> Indices:
        """Return each row's level of the factor `name`, or -1 if it is missing or unseen."""
        column = columns[name]
        assert isinstance(column, Categories)
        code_by_level = {level: code for code, level in enumerate(self.factors[name])}
        codes = [code_by_level.get(level, MISSING_CODE) for level in column.levels]
        return np.array([*codes, MISSING_CODE])[column.codes]

    def _standardise(self, columns: Covariates, name: str) -> Floats:
        column, (mean, scale) = columns[name], self.numeric[name]
        if isinstance(column, Categories):
            raise _build_type_error(name, column)
        return (column - mean) / scale


class AdjustmentBuilder:
    """Collects the moments and the levels of the adjustment columns of successive batches."""

    def __init__(self) -> None:
        self._moments: dict[str, RunningMoments] = {}
        self.level_counts: dict[str, Counter[str]] = {}

    def add_columns(self, columns: Covariates, rows: RowSelector) -> None:
        """Record the `rows` of `columns`, of which there is at least one."""
        for name, column in columns.items():
            if not isinstance(column, Categories):
                self._moments.setdefault(name, RunningMoments()).add_values(column[rows])
                continue
            if name in self._moments:
                raise _build_type_error(name, column)
            counts = np.bincount(column.codes[rows], minlength=len(column.levels))
            totals = self.level_counts.setdefault(name, Counter())
            totals += dict(zip(column.levels, counts.tolist(), strict=True))
            if len(self._moments) + sum(map(len, self.level_counts.values())) > _MAX_TERM_COUNT:
                raise InputError(
                    f"adjust supports at most {_MAX_TERM_COUNT:,} terms, but column {name!r} has "
                    f"{len(totals):,} levels: check for row labels, or numbers read as text"
                )

    def build_adjustment(self) -> Adjustment:
        """Return the encoding of the recorded columns."""
        numeric = {name: (item.mean, item.sd or 1.0) for name, item in self._moments.items()}
        factors = {
            name: {level: counts[level] / counts.total() for level in sorted(counts)}
            for name, counts in self.level_counts.items()
        }
        return Adjustment(numeric, factors)


def _build_type_error(name: str, column: Categories) -> InputError:
    """Return the error for text in a numeric column, at the first entry that is not a number."""
    is_text = np.array([*(not _NUMBER.fullmatch(level) for level in column.levels), False])
    rows = np.flatnonzero(is_text[column.codes] if is_text.any() else column.codes >= 0)
    if not len(rows):
        return InputError(f"column {name!r} must hold numbers, as it did before, but it is text")
    row, requirement = int(rows[0]), "must hold numbers, as it did before"
    return RowError(f"column {name!r}", row, column.levels[column.codes[row]], requirement)
