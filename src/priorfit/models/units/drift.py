"""A stationary AR(1) effect for each unit, at irregular times.

The cells of all units form one tridiagonal precision matrix, so every operation is linear.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from priorfit.models.units.hierarchy import Hierarchy
from priorfit.models.units.tree import Messages, divide_sums, sum_by_parent
from priorfit.numerics.arrays import Floats, Indices

# The largest correlation of consecutive cells, which keeps the precision matrix invertible.
_MAX_CORRELATION = 1 - 1e-8


class Drift(NamedTuple):
    """The stationary variance, and the correlation at a lag of one time step."""

    variance: float
    persistence: float

    def compute_correlations(self, lags: Floats) -> Floats:
        """Return the correlation at `lags`, in time steps. An infinite lag gives 0."""
        return np.minimum(self.persistence**lags, _MAX_CORRELATION)


class CellCavities(NamedTuple):
    """What a unit's other cells imply about each cell.

    Given them and the unit's constant b, the cell's value is normal with mean
    ``offsets + slopes * b`` and these `variances`. Their likelihood for b has these `precisions`
    and precision-weighted means, `information`. `offsets` and `information` have a row for each
    row of `Messages.means`.
    """

    offsets: Floats
    slopes: Floats
    variances: Floats
    precisions: Floats
    information: Floats


class DriftSmoother:
    """The posterior of the drift in each cell, given the cells' messages and a constant of 0."""

    def __init__(self, cells: Messages, hierarchy: Hierarchy, drift: Drift) -> None:
        self._cells, self._units, self._drift = cells, hierarchy.cell_units, drift
        lags = np.diff(hierarchy.cell_times) / hierarchy.time_step
        correlations = drift.compute_correlations(np.where(np.diff(self._units), np.inf, lags))
        inverse_innovations = 1 / (1 - correlations**2)
        # The inverse of the correlation matrix, plus the variance times the cells' precisions.
        self._off_diagonal = -correlations * inverse_innovations
        self._ratios = drift.variance * cells.precisions
        self._diagonal = 1 + self._ratios
        self._diagonal[1:] += inverse_innovations - 1
        self._diagonal[:-1] += inverse_innovations - 1
        self._pivots, multipliers, _ = lapack.dpttrf(self._diagonal, self._off_diagonal)
        right_sides = (cells.means * self._ratios).T
        self._means = lapack.dpttrs(self._pivots, multipliers, right_sides)[0].T
        self._log_determinant = float(
            np.log(self._pivots).sum() - np.log(inverse_innovations).sum()
        )

    def merge_cells(self) -> Messages:
        """Return each unit's message about its constant, with the drift integrated out."""
        cells = self._cells
        # The inverse covariance of the cells' responses, times each column.
        whitened = (cells.means - self._means) * cells.precisions
        sums = sum_by_parent(whitened, self._units)
        precisions = np.maximum(sums[0], 0)
        means = divide_sums(sums, precisions)
        means[0] = 1
        products = whitened @ (cells.means - means.take(self._units, axis=1)).T
        scatter = cells.scatter + (products + products.T) / 2
        return Messages(precisions, means, scatter, cells.log_determinant + self._log_determinant)

    def compute_cavities(self) -> CellCavities:
        """Return the leave-one-cell-out distributions."""
        cells, units = self._cells, self._units
        backward_pivots = lapack.dpttrf(self._diagonal[::-1], self._off_diagonal[::-1])[0][::-1]
        relative_precisions = self._pivots + backward_pivots - self._diagonal - self._ratios
        variances = self._drift.variance / np.maximum(relative_precisions, 1)
        offsets = self._means - variances * cells.precisions * (cells.means - self._means)
        slopes = 1 - offsets[0]
        weights = slopes * cells.precisions / (1 + variances * cells.precisions)
        totals = sum_by_parent((cells.means - self._means) * cells.precisions, units)
        information = totals.take(units, axis=1) - weights * (cells.means - offsets)
        return CellCavities(offsets, slopes, variances, np.maximum(information[0], 0), information)


def merge_cells(cells: Messages, hierarchy: Hierarchy, drift: Drift | None) -> Messages:
    """Return the units' messages, which without `drift` are those of the cells."""
    return cells if drift is None else DriftSmoother(cells, hierarchy, drift).merge_cells()


def compute_cell_cavities(
    cells: Messages, hierarchy: Hierarchy, drift: Drift | None
) -> CellCavities:
    """Return the leave-one-cell-out distributions. Without `drift` a unit has no other cell."""
    if drift is not None:
        return DriftSmoother(cells, hierarchy, drift).compute_cavities()
    zeros, columns = np.zeros(len(cells.precisions)), np.broadcast_to(0.0, cells.means.shape)
    return CellCavities(columns, zeros + 1, zeros, zeros, columns)


def interpolate_drift(
    hierarchy: Hierarchy, drift: Drift, cell_means: Floats, units: Indices, times: Floats
) -> Floats:
    """Return the expected drift of `units` at `times`, given its expected value in each cell."""
    following = hierarchy.find_next_cells(units, times)
    neighbours = np.array([following - 1, following])
    cells = np.clip(neighbours, 0, len(cell_means) - 1)
    is_neighbour = (cells == neighbours) & (hierarchy.cell_units[cells] == units)
    lags = np.abs(hierarchy.cell_times[cells] - times) / hierarchy.time_step
    before, after = drift.compute_correlations(np.where(is_neighbour, lags, np.inf))
    weights = np.array([before * (1 - after**2), after * (1 - before**2)])
    means = (weights * cell_means[cells]).sum(axis=0) / (1 - (before * after) ** 2)
    return np.where(is_neighbour[1] & (lags[1] == 0), cell_means[cells[1]], means)
