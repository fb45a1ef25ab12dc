"""Minimum-distance estimates of the prior: Hellinger, chi-squared and Kolmogorov."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from priorfit import mixing
from priorfit.data import Data, Normal
from priorfit.data.columns import to_float64
from priorfit.families.base import Optimum, WarmStartFamily, resolve_family
from priorfit.families.shared.frequency_tables import (
    EQUALITY_TOLERANCE,
    CountTable,
    EstimateTable,
    FrequencyTable,
)
from priorfit.families.shared.warm_start import discretise_prior
from priorfit.mixing.objective import PowerMean
from priorfit.numerics.arrays import Floats, Indices, find_run_starts, iterate_blocks
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete, Prior
from priorfit.solvers.result import SolverResult, SolverStatus

# The optimality gap of the power mean, on the scale of a log-likelihood, as for the NPMLE.
_TOLERANCE = 0.005
# The iteration limit for the power mean, as for the NPMLE.
_MAX_ITERATIONS = 300
# The iteration limit of one interior point solve.
_MAX_INTERIOR_POINT_ITERATIONS = 80
# The interior point method stops at this duality gap, relative to the NPMLE's distance.
_DUALITY_GAP_TOLERANCE = 1e-6
# A step covers at most this fraction of the distance to the boundary, to keep iterates interior.
_FRACTION_TO_BOUNDARY = 0.995
# The number of linear solves for a corrector step, including iterative refinement.
_REFINEMENT_PASSES = 3
# The maximum number of points at which the CDFs are compared. Each adds two constraints.
_MAX_CUT_POINTS = 128
# The approximate number of candidate atoms, in addition to the NPMLE's.
_CANDIDATE_COUNT = 768
# The approximate number of candidates in the first round of column generation.
_INITIAL_CANDIDATE_COUNT = 24
# Cut points more standard errors apart than this do not identify the atoms between them.
_MAX_CUT_SPACING_SES = 2.5
# The weight of the log-likelihood that breaks ties, relative to the NPMLE's distance.
_LIKELIHOOD_WEIGHT = 1e-4
# A column enters if it would gain more than this, relative to the NPMLE's distance.
_PRICING_TOLERANCE = 1e-4
# The distance is insensitive to a few outliers, so this proportion of the NPMLE is kept for them.
_NPMLE_PROPORTION = 1e-3
# The rounding error of a column's gain, per unit of likelihood weight.
_ROUNDING_TOLERANCE = 1e-13
# The iteration limit of column generation.
_MAX_PRICING_ROUNDS = 30
# If the NPMLE's distance is below this, it counts as 0 and the NPMLE is returned.
_MIN_DISTANCE = 1e-9
# Interior point weights are never exactly 0, so those below this multiple of the NPMLE's distance
# are dropped.
_MIN_RELATIVE_WEIGHT = 3e-5
# The minimum power-mean tolerance per unit of row weight, since rounding error grows with the
# total.
_TOLERANCE_PER_UNIT = 1e-10
# Cells with a smaller proportion of the data are omitted from the tie-breaking likelihood.
_MIN_CELL_PROPORTION = _MIN_DISTANCE**1.5


@dataclass(frozen=True)
class MinimumDistance(WarmStartFamily):
    """The prior, among all priors, whose marginal is closest to a frequency table of the data."""

    likelihoods: ClassVar[tuple[str, ...]] = ("normal", "poisson", "binomial")
    #: The column that must be constant across the fitted rows, by likelihood.
    constant_columns: ClassVar[dict[str, str]] = {"poisson": "exposure", "binomial": "trials"}

    @classmethod
    def objection(cls, data: Data) -> str | None:
        column = cls.constant_columns.get(data.name)
        if column is None or not data.columns[column].ndim:
            return None
        values = data.take(data.get_fitted_mask()).columns[column]
        if not len(values) or values.min() >= values.max() * (1 - EQUALITY_TOLERANCE):
            return None
        return (
            "it compares the empirical distribution with one marginal distribution, so all rows "
            f"need the same {column}, but here they run from {values.min():g} to {values.max():g}"
        )

    def fit_prior(self, rows: Data, initial_prior: Prior | None) -> Optimum:
        resolve_family(self, rows)
        table = EstimateTable(rows) if isinstance(rows, Normal) else CountTable(rows)
        return self.closest(table, initial_prior)

    @abstractmethod
    def closest(self, table: FrequencyTable, initial_prior: Prior | None = None) -> Optimum:
        """Find the prior that minimises the family's distance from a frequency table.

        Parameters
        ----------
        table : FrequencyTable
            The cells of the data, with their frequencies.
        initial_prior : Prior, optional
            A warm start. `Kolmogorov` ignores it.

        Returns
        -------
        Optimum
            A discrete prior and its convergence status.

        Examples
        --------
        >>> import priorfit as pf
        >>> rows = pf.data.summarise(pf.Poisson([1, 2], weights=[5, 5])).rows()
        >>> Hellinger().closest(CountTable(rows)).prior.atoms.round(2)
        array([1.46])
        """


@dataclass(frozen=True)
class Hellinger(MinimumDistance):
    """The prior, among all priors, that minimises the sum of (sqrt(p) - sqrt(f))**2.

    p is the proportion of the data in each cell, and f its probability under the prior. Counts need
    one exposure or one number of trials. Normal data and their model are both convolved with normal
    noise. Isolated rows get less mass than under the NPMLE.

    Examples
    --------
    >>> import priorfit as pf
    >>> pf.fit(pf.Poisson([1, 2], weights=[5, 5]), Hellinger()).prior.atoms.round(2)
    array([1.46])
    """

    name = "hellinger"

    def closest(self, table: FrequencyTable, initial_prior: Prior | None = None) -> Optimum:
        result = _maximise_power_mean(table, 0.5, initial_prior)
        return Optimum.from_solver_result(result.parameters, result)


@dataclass(frozen=True)
class ChiSquared(MinimumDistance):
    """The prior, among all priors, that minimises the sum of (p - f)**2 / f.

    This is Pearson's statistic divided by n: p is the proportion of the data in each cell, and f
    its probability under the prior. Counts need one exposure or one number of trials. Normal data
    and their model are both convolved with normal noise. Isolated rows get more mass than under
    the NPMLE.

    Examples
    --------
    >>> import priorfit as pf
    >>> pf.fit(pf.Poisson([1, 2], weights=[5, 5]), ChiSquared()).prior.atoms.round(2)
    array([1.56])
    """

    name = "chi_squared"

    def closest(self, table: FrequencyTable, initial_prior: Prior | None = None) -> Optimum:
        result = _maximise_power_mean(table, -1.0, initial_prior)
        return Optimum.from_solver_result(result.parameters, result)


@dataclass(frozen=True)
class Kolmogorov(MinimumDistance):
    """The prior, among all priors, that minimises the Kolmogorov distance max(abs(P - F)).

    P is the empirical CDF, and F the marginal CDF under the prior. All rows need the same se,
    exposure or number of trials. Normal data and their model are both convolved with normal noise.
    The minimiser is not unique, and ties are broken by the likelihood.

    Examples
    --------
    >>> import priorfit as pf
    >>> print(pf.fit(pf.Poisson([1, 2], weights=[5, 5]), Kolmogorov()).notes[0])
    Kolmogorov distance 0.208
    """

    name = "kolmogorov"
    # A CDF pooled over unequal standard errors identifies the prior too weakly.
    constant_columns: ClassVar[dict[str, str]] = {
        **MinimumDistance.constant_columns,
        "normal": "se",
    }

    @limit_blas_threads()
    def closest(self, table: FrequencyTable, initial_prior: Prior | None = None) -> Optimum:
        # The minimiser is not unique, so a warm start could select a different one.
        npmle = _maximise_power_mean(table, 0.0)
        npmle_prior = npmle.parameters
        cut_points = table.select_cut_points(_MAX_CUT_POINTS)
        empirical_cdf = table.compute_empirical_cdf(cut_points)
        group_indices, group_masses, group_cdfs = _group_atoms(table, cut_points, npmle_prior)
        distance = float(np.abs(group_cdfs @ group_masses - empirical_cdf).max())
        if distance < _MIN_DISTANCE:
            return Optimum.from_solver_result(npmle_prior, npmle, notes=("Kolmogorov distance 0",))

        candidates = _build_candidate_atoms(table, cut_points)
        cdfs = np.hstack([group_cdfs, table.compute_model_cdf(cut_points, candidates)])
        result = _fit_by_column_generation(cdfs, empirical_cdf, distance, len(group_masses))
        weights = result.parameters * (1 - _NPMLE_PROPORTION)
        weights[: len(group_masses)] += _NPMLE_PROPORTION * group_masses
        distance = float(np.abs(cdfs @ weights - empirical_cdf).max())

        group_factors = weights[: len(group_masses)] / group_masses
        npmle_masses = group_factors[group_indices] * npmle_prior.weights
        masses = np.append(npmle_masses, weights[len(group_masses) :])
        atoms, atom_indices = np.unique(
            np.append(npmle_prior.atoms, candidates)[masses > 0], return_inverse=True
        )
        prior = Discrete(atoms, np.bincount(atom_indices, masses[masses > 0]))
        return Optimum.from_solver_result(
            prior, result, notes=(f"Kolmogorov distance {distance:.3g}",)
        )


def _maximise_power_mean(
    table: FrequencyTable, exponent: float, initial_prior: Prior | None = None
) -> SolverResult[Discrete]:
    """Find the prior with the largest power mean of f / p over the units.

    p is a cell's proportion of the data, and f its probability under the prior.
    """
    cells, power = table.cells, PowerMean(exponent)
    # The solver divides each likelihood by its maximum, so that factor moves into the row's weight.
    peaks = np.exp(cells.log_peak()) * table.cell_sizes
    weights = cells.weights * peaks ** (exponent / power.curvature)
    weights *= cells.weights.sum() / weights.sum()
    rows = cells.from_estimates(cells.estimate(), cells.width(), weights)
    tolerance = max(_TOLERANCE, _TOLERANCE_PER_UNIT * weights.sum())
    start = discretise_prior(initial_prior, len(rows))
    return mixing.fit_mixing_distribution(
        rows, rows.support, start, tolerance, _MAX_ITERATIONS, power
    )


def _group_atoms(
    table: FrequencyTable, cut_points: Floats, prior: Discrete
) -> tuple[Indices, Floats, Floats]:
    """Group the atoms between adjacent cut points. Return group indices, masses and CDFs."""
    interval_indices = np.searchsorted(cut_points, prior.atoms)
    group_indices = np.searchsorted(
        interval_indices[find_run_starts(interval_indices)], interval_indices
    )
    group_masses = to_float64(np.bincount(group_indices, prior.weights))
    cdfs = np.zeros((len(group_masses), len(cut_points)))
    for block in iterate_blocks(len(group_indices), _CANDIDATE_COUNT):
        columns = table.compute_model_cdf(cut_points, prior.atoms[block]) * prior.weights[block]
        np.add.at(cdfs, group_indices[block], columns.T)
    return group_indices, group_masses, cdfs.T / group_masses


def _build_candidate_atoms(table: FrequencyTable, cut_points: Floats) -> Floats:
    """Return atoms between closely spaced cut points, and up to 2 se beyond the outer ones."""
    cells = table.cells
    se = float(cells.width().min())
    knots = cells.stabilise(cut_points)
    knots = np.concatenate(
        [knots[:1] - se * np.array([2, 1]), knots, knots[-1:] + se * np.array([1, 2])]
    )
    knots = np.clip(knots, *cells.get_stabilised_support())
    spacings = np.diff(knots)
    narrow_intervals = np.flatnonzero((spacings > 0) & (spacings < _MAX_CUT_SPACING_SES * se))
    fractions = np.linspace(0, 1, _CANDIDATE_COUNT // max(len(narrow_intervals), 1), endpoint=False)
    interior_points = knots[narrow_intervals, None] + spacings[narrow_intervals, None] * fractions
    return cells.unstabilise(np.append(interior_points, knots[-1]))


def _fit_by_column_generation(
    cdfs: Floats, empirical_cdf: Floats, npmle_distance: float, group_count: int
) -> SolverResult[Floats]:
    """Fit weights on the columns of `cdfs`, adding those whose reduced gain is a local maximum.

    The first `group_count` columns are the NPMLE's groups, which are always active.
    """
    cdf_errors = (cdfs - empirical_cdf[:, None]) / npmle_distance
    cell_proportions = np.diff(empirical_cdf, prepend=0, append=1)
    cell_probabilities = np.maximum(np.diff(cdfs, axis=0, prepend=0, append=1), 0)
    is_observed = (cell_proportions > _MIN_CELL_PROPORTION) & (
        cell_probabilities[:, :group_count].max(axis=1) > 0
    )
    # Log-likelihoods per unit differ by about the square of the distance.
    cell_probabilities = cell_probabilities[is_observed]
    likelihood_weights = _LIKELIHOOD_WEIGHT / npmle_distance**2 * cell_proportions[is_observed]
    tolerance = max(_PRICING_TOLERANCE, _ROUNDING_TOLERANCE * likelihood_weights.sum())
    column_count = cdfs.shape[1]
    is_active = np.arange(column_count) < group_count
    is_active[group_count :: (column_count - group_count) // _INITIAL_CANDIDATE_COUNT + 1] = True
    status, round_count = SolverStatus.MAX_ITERATIONS, 0
    while round_count < _MAX_PRICING_ROUNDS:
        round_count += 1
        weights = np.zeros(column_count)
        weights[is_active], cdf_duals, cell_duals = _solve_minimax_weights(
            cdf_errors[:, is_active], cell_probabilities[:, is_active], likelihood_weights
        )
        gains = cdf_duals @ cdf_errors + cell_duals @ cell_probabilities
        gains -= gains @ weights
        if gains.max() <= tolerance:
            status = SolverStatus.CONVERGED
            break
        padded = np.pad(np.where(is_active, -np.inf, gains), 1, constant_values=-np.inf)
        is_entering = (padded[1:-1] > tolerance) & (gains >= padded[:-2]) & (gains >= padded[2:])
        if not is_entering.any():
            status = SolverStatus.STALLED
            break
        is_active |= is_entering
    weights[weights < _MIN_RELATIVE_WEIGHT * npmle_distance] = 0
    weights /= weights.sum()
    distance = float(np.abs(cdfs @ weights - empirical_cdf).max())
    return SolverResult(weights, -distance, status, round_count)


def _solve_minimax_weights(
    cdf_errors: Floats, cell_probabilities: Floats, likelihood_weights: Floats
) -> tuple[Floats, Floats, Floats]:
    """Minimise max(abs(cdf_errors @ w)) - likelihood_weights @ log(cell_probabilities @ w).

    Return the weights w on the simplex, and the dual variables of the rows of `cdf_errors` and of
    `cell_probabilities`, with which further columns can be priced.

    This is Mehrotra's predictor-corrector interior point method. The primal variables are w and the
    maximum error. Each product of a slack and its dual is driven to 0, or for a row of
    `cell_probabilities` to its likelihood weight.
    """
    from scipy import linalg

    cut_count, column_count = cdf_errors.shape
    constraints = np.zeros(
        (2 * cut_count + len(cell_probabilities) + column_count, column_count + 1)
    )
    constraints[:, :-1] = np.concatenate(
        [-cdf_errors, cdf_errors, cell_probabilities, np.eye(column_count)]
    )
    constraints[: 2 * cut_count, -1] = 1
    targets = np.concatenate([np.zeros(2 * cut_count), likelihood_weights, np.zeros(column_count)])
    simplex_normal, cost = np.append(np.ones(column_count), 0), np.append(np.zeros(column_count), 1)
    initial_point = simplex_normal / column_count
    initial_point[-1] = 2 * np.abs(cdf_errors @ initial_point[:-1]).max() + 1
    slacks = constraints @ initial_point
    duals = (targets + initial_point[-1] / cut_count) / slacks
    simplex_dual, best_duals, min_kkt_error = 0.0, duals, np.inf
    for _ in range(_MAX_INTERIOR_POINT_ITERATIONS):
        complementarity = float(np.abs(slacks * duals - targets)[targets == 0].mean())
        # With large likelihood weights the last steps improve w, but rounding error degrades the
        # duals.
        kkt_error = (
            complementarity * len(slacks)
            + np.abs(duals @ constraints - cost + simplex_dual * simplex_normal).max()
        )
        if kkt_error < min_kkt_error:
            best_duals, min_kkt_error = duals.copy(), kkt_error
        if complementarity < _DUALITY_GAP_TOLERANCE / len(slacks):
            break
        # QR of the scaled constraints loses half as many digits as the normal equations would.
        factor = np.linalg.qr(constraints * np.sqrt(duals / slacks)[:, None], mode="r"), False
        normal_solution = linalg.cho_solve(factor, simplex_normal, check_finite=False)
        step_targets = targets
        for is_corrector in (False, True):
            slack_step = np.zeros(len(slacks))
            dual_step, simplex_dual_step = step_targets / slacks - duals, 0.0
            # Iterative refinement removes rounding error, which grows as the maximum error falls.
            for _ in range(_REFINEMENT_PASSES if is_corrector else 1):
                residual = (
                    (duals + dual_step) @ constraints
                    - cost
                    + (simplex_dual + simplex_dual_step) * simplex_normal
                )
                primal_step = linalg.cho_solve(factor, residual, check_finite=False)
                multiplier = -float(simplex_normal @ primal_step) / float(
                    simplex_normal @ normal_solution
                )
                primal_step += multiplier * normal_solution
                slack_change = constraints @ primal_step
                slack_step += slack_change
                simplex_dual_step += multiplier
                dual_step -= duals / slacks * slack_change
            max_relative_decrease = max(-(slack_step / slacks).min(), -(dual_step / duals).min())
            step_length = _FRACTION_TO_BOUNDARY / max(max_relative_decrease, _FRACTION_TO_BOUNDARY)
            if not is_corrector:
                second_order_term = step_length * slack_step * dual_step * (targets == 0)
                step_targets = (
                    targets + complementarity * (1 - step_length) ** 3 - second_order_term
                )
        slacks += step_length * slack_step
        duals += step_length * dual_step
        simplex_dual += step_length * simplex_dual_step
    weights = slacks[-column_count:]
    return (
        weights / weights.sum(),
        best_duals[cut_count : 2 * cut_count] - best_duals[:cut_count],
        best_duals[2 * cut_count : -column_count],
    )
