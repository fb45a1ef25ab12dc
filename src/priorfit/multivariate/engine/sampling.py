"""Weighted samples of rows, which bound the cost of a fit at any number of rows."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from priorfit.multivariate.engine.rows import Standardiser, StandardRows, build_cells
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, iterate_blocks

# Share of a sample that is reserved for the strongest rows, so that rare effects are all included.
_CERTAIN_SHARE = 0.15
# Other rows are sampled in proportion to 1 + t^2 / 2, for a strength t that is clipped at this.
_MAX_SAMPLED_STRENGTH = 4.0
# Each round caps inclusion probabilities at 1 and redistributes the excess.
_CAPPING_ROUND_COUNT = 8
# Bound on a z-score, which keeps the sums of their squares finite.
_MAX_Z_SCORE = 1e50


@dataclass(frozen=True, eq=False)
class RowSample:
    """Rows of the data in increasing order of strength, with their inverse sampling rates."""

    x: Floats
    se: Floats
    indices: Indices
    weights: Floats
    standardiser: Standardiser

    def __len__(self) -> int:
        return len(self.x)

    @cached_property
    def rows(self) -> StandardRows:
        """The rows in standard units."""
        return self.standardiser.standardise_rows(self.x, self.se).rows

    @cached_property
    def total_weight(self) -> float:
        """The number of rows that the sample represents."""
        return float(self.weights.sum())

    def replace_correlation(self, correlation: Floats) -> "RowSample":
        """Return the same rows with another error correlation."""
        if np.array_equal(correlation, self.standardiser.correlation):
            return self
        return replace(self, standardiser=replace(self.standardiser, correlation=correlation))

    def count_pairs(self) -> Floats:
        """Count the rows that observe each pair of columns."""
        is_observed = (self.rows.inverse_se > 0).astype(float)
        return np.asarray(is_observed.T @ is_observed * (len(self) / len(is_observed)))

    def compute_design_effect(self, responsibilities: Floats) -> float:
        """Return the factor by which sampling inflates the variance of a sum over some rows."""
        counts = self.weights * responsibilities
        return max(float(counts @ self.weights) / max(float(counts.sum()), np.finfo(float).tiny), 1)


class RowSampler:
    """Systematic samples along the rows' order of strength, which do not depend on the row order.

    A row's strength is its squared Mahalanobis distance from `centre`, in z-scores, standardised
    as a chi-squared variate.
    """

    def __init__(
        self, x: Floats, se: Floats, standardiser: Standardiser, centre: Floats, shape: Floats
    ) -> None:
        self._x, self._se = x, se
        strengths, precision = np.empty(len(x)), np.linalg.inv(shape)
        for block in iterate_blocks(len(x), BLOCK_ENTRY_COUNT // x.shape[1]):
            cells = build_cells(
                x[block], se[block], standardiser.correlation, standardiser.reference
            )
            counts = cells.is_informative.sum(axis=1)
            scores = compute_z_scores(cells.x - centre, cells.se)
            excess = np.einsum("np,np->n", scores @ precision, scores) - counts
            strengths[block] = np.where(counts, excess / np.sqrt(np.maximum(2 * counts, 1)), np.inf)
        self._order = np.argsort(strengths, kind="stable")[: np.isfinite(strengths).sum()]
        self._sizes = 1 + np.clip(strengths[self._order], 0, _MAX_SAMPLED_STRENGTH) ** 2 / 2

    def __len__(self) -> int:
        return len(self._order)

    def draw_sample(self, size: int, standardiser: Standardiser) -> RowSample:
        """Draw about `size` of the rows that have an informative cell."""
        indices, weights = self._order, np.ones(min(size, len(self)))
        if size < len(self):
            indices, weights = self._select_rows(size)
        return RowSample(self._x[indices], self._se[indices], indices, weights, standardiser)

    def _select_rows(self, size: int) -> tuple[Indices, Floats]:
        rates = self._sizes * (size / self._sizes.sum())
        rates[len(rates) - int(_CERTAIN_SHARE * size) :] = 1
        for _ in range(_CAPPING_ROUND_COUNT):
            # Rates increase with the strength, so the certain rows are the last.
            np.minimum(rates, 1, out=rates)
            uncertain = rates[: np.searchsorted(rates, 1)]
            if len(uncertain):
                uncertain *= (size - len(rates) + len(uncertain)) / uncertain.sum()
        np.minimum(rates, 1, out=rates)
        selected = np.flatnonzero(np.diff(np.floor(np.cumsum(rates) + 0.5), prepend=0))
        return self._order[selected], 1 / rates[selected]


def compute_z_scores(x: Floats, se: Floats) -> Floats:
    """Return ``x / se``, or 0 for a cell that is exact or missing."""
    with np.errstate(over="ignore"):
        return np.clip(x / np.where(se > 0, se, np.inf), -_MAX_Z_SCORE, _MAX_Z_SCORE)
