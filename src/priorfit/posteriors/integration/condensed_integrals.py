"""Posterior moments, tails and quantiles from a condensed prior.

For a tail or a quantile, a cell is bisected until a polynomial approximates the posterior density
on it. Rows whose error bound exceeds the tolerance fall back to `PanelIntegrals`.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import Floats, Indices, Mask, iterate_blocks
from priorfit.numerics.quadrature import (
    LEGENDRE_ORDER,
    compute_antiderivative,
    compute_panel_nodes,
    estimate_interpolation_error,
    evaluate_polynomials,
    solve_polynomials,
)
from priorfit.posteriors.integration.condensed_prior import (
    CELLS_PER_BLOCK,
    CondensedPrior,
    IntegrationWindows,
)
from priorfit.posteriors.integration.likelihood_profiles import LikelihoodProfile, build_profile
from priorfit.posteriors.integration.log_density import LogDensity
from priorfit.posteriors.integration.panel_integrals import (
    PanelIntegrals,
    compute_log_joint_density,
)

#: Rows in a block: enough to amortise the overhead of the many small steps of a search.
CONDENSED_BLOCK_ROWS = 32_768

# Limit on a tail probability's relative error bound, which is usually over 10 times the error.
_TAIL_TOLERANCE = 2e-5
# Limit on the bisections that seek a cell on which the prior is smooth.
_MAX_BISECTIONS = 24
# Limit on the polynomial approximations for one row, each on a smaller cell.
_MAX_REFINEMENTS = 4
# Integration multiplies the last coefficients of a series by about this factor.
_ANTIDERIVATIVE_ERROR_FACTOR = 1 / LEGENDRE_ORDER
# Rows in a block of the fallback quadrature, which bounds its memory.
_QUADRATURE_BLOCK_ROWS = 2048
# The decrease in log-likelihood at which the window of a far tail ends.
_TAIL_LOG_CUTOFF = 17.0
# The largest decrease in log-likelihood over the first cell of a far tail.
_MAX_CELL_LOG_DECREASE = 7.5
# The exponential of a smaller value underflows to 0.
_UNDERFLOW_LOG = -750.0
# With fewer rows in far tails, quadrature replaces the construction of their windows.
_MIN_FAR_TAIL_ROWS = 64
# A variance below this fraction of E[theta^2] has lost too many digits to cancellation.
_MIN_RELATIVE_VARIANCE = 1e-9
# The variance must exceed the estimated contribution from outside the window by this factor.
_OMITTED_VARIANCE_FACTOR = 1e5


class _CellBisection:
    """For each row, a cell that is being bisected and the tail probability outside that cell."""

    def __init__(
        self, windows: IntegrationWindows, rows: Indices, entries: Indices, upper: bool
    ) -> None:
        self.windows, self.rows, self.upper = windows, rows, upper
        self.cells = windows.cells.take(entries)
        self.outer_probability, self.error = windows.compute_outer_probability(rows, entries, upper)

    def bisect_cells(
        self, subset: Indices, select_inner_half: Callable[[Indices, Indices], Mask]
    ) -> None:
        """Bisect the cells of `subset` at least once, and until the prior is smooth on each.

        `select_inner_half` maps the subset and the outer halves to a mask of the rows whose target
        point is in the inner half.
        """
        condensed_prior = self.windows.condensed_prior
        for _ in range(_MAX_BISECTIONS):
            outer_cells = condensed_prior.split_cells(self.cells[subset]) + self.upper
            is_inner = select_inner_half(subset, outer_cells)
            self.cells[subset] = cells = outer_cells + is_inner * (-1 if self.upper else 1)
            if not len(subset := subset[~condensed_prior.rules.is_smooth.take(cells)]):
                return
        self.error[subset] = np.inf

    def compute_cell_probability(self, subset: Indices, cells: Indices) -> Floats:
        """Return the posterior probability of one of `cells` for each row in `subset`."""
        rules, probabilities = self.windows.condensed_prior.rules, np.empty(len(subset))
        for block in iterate_blocks(len(subset), CELLS_PER_BLOCK):
            v, weights = (c.take(cells[block], axis=1) for c in (rules.points[2:], rules.weights))
            values = self.windows.compute_normalised_likelihood(self.rows[subset[block]], v)
            np.einsum("kn,kn->n", values, weights, out=probabilities[block])
        return probabilities

    def build_tail_polynomial(self, subset: Indices) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the tail's coefficients in x, its error, and a and b such that v = a + b * x."""
        rules, cells = self.windows.condensed_prior.rules, self.cells[subset]
        left, right = rules.points[:2].take(cells, axis=1)
        values = self.windows.compute_normalised_likelihood(
            self.rows[subset], compute_panel_nodes(left, right)
        )
        values *= rules.densities.take(cells, axis=1)
        values *= right - left
        coefficients = compute_antiderivative(values, self.upper)
        coefficients[0] += self.outer_probability[subset]
        half_length = (left - right if self.upper else right - left) / 2
        error = _ANTIDERIVATIVE_ERROR_FACTOR * estimate_interpolation_error(values)
        return coefficients, error, (left + right) / 2, half_length


def _compute_window_tails(
    windows: IntegrationWindows, rows: Indices, v: Floats, upper: bool
) -> tuple[Floats, Mask]:
    """Return the probability below `v`, or above it if `upper`, and a mask of accurate rows."""
    bisection = _CellBisection(windows, rows, windows.find_entry_at_point(rows, v), upper)
    condensed_prior = windows.condensed_prior
    results = np.zeros(len(rows))
    is_accurate = np.zeros(len(rows), dtype=bool)

    def select_inner_half(subset: Indices, outer_cells: Indices) -> Mask:
        middle = condensed_prior.rules.points[0 if upper else 1].take(outer_cells)
        is_inner = v[subset] < middle if upper else v[subset] > middle
        bisection.outer_probability[subset[is_inner]] += bisection.compute_cell_probability(
            subset[is_inner], outer_cells[is_inner]
        )
        return is_inner

    left = windows.left.take(rows)
    right = windows.right.take(rows)
    is_usable = windows.is_usable[rows]
    results[v <= left if upper else v >= right] = 1
    is_accurate[results == 1] = is_usable[results == 1]
    pending = np.flatnonzero(is_usable & (v > left) & (v < right))
    for _ in range(_MAX_REFINEMENTS):
        if not len(pending):
            break
        bisection.bisect_cells(pending, select_inner_half)
        errors = np.empty(len(pending))
        for block in iterate_blocks(len(pending), CELLS_PER_BLOCK):
            subset = pending[block]
            coefficients, errors[block], middle, half_length = bisection.build_tail_polynomial(
                subset
            )
            results[subset] = evaluate_polynomials(coefficients, (v[subset] - middle) / half_length)
        error_budget = _TAIL_TOLERANCE * results[pending] - bisection.error[pending]
        is_accurate[pending] = errors <= error_budget
        pending = pending[(errors > error_budget) & (error_budget + _TAIL_TOLERANCE * errors > 0)]
    return results, is_accurate


def _compute_window_quantiles(
    windows: IntegrationWindows, rows: Indices, tail: Floats, upper: bool
) -> tuple[Floats, Mask]:
    """Return the v with lower (or `upper`) tail probability `tail`, and a mask of accurate rows."""
    bisection = _CellBisection(
        windows, rows, windows.find_entry_at_quantile(rows, tail, upper), upper
    )
    results, is_accurate = np.zeros(len(rows)), np.zeros(len(rows), dtype=bool)
    # Where the density is low, a small error in the tail is a large error in the quantile.
    absolute_tolerance = _TAIL_TOLERANCE / 4 * windows.profile.compute_max_cell_length().take(rows)
    bisection.error += tail * windows.relative_error.take(rows)

    def select_inner_half(subset: Indices, outer_cells: Indices) -> Mask:
        previous_probability = bisection.outer_probability[subset]
        extended_probability = previous_probability + bisection.compute_cell_probability(
            subset, outer_cells
        )
        is_inner = extended_probability < tail[subset]
        bisection.outer_probability[subset] = np.where(
            is_inner, extended_probability, previous_probability
        )
        return is_inner

    pending = np.flatnonzero(bisection.error < _TAIL_TOLERANCE * tail)
    for _ in range(_MAX_REFINEMENTS):
        if not len(pending):
            break
        bisection.bisect_cells(pending, select_inner_half)
        for block in iterate_blocks(len(pending), CELLS_PER_BLOCK):
            subset = pending[block]
            coefficients, error, middle, half_length = bisection.build_tail_polynomial(subset)
            x, slope = solve_polynomials(coefficients, tail[subset])
            results[subset] = middle + half_length * x
            max_error = np.minimum(
                _TAIL_TOLERANCE * tail[subset],
                absolute_tolerance[subset] * slope / np.abs(half_length),
            )
            is_accurate[subset] = error + bisection.error[subset] <= max_error
        pending = pending[~is_accurate[pending]]
    return results, is_accurate


def condense_prior(data: Data, prior: LogDensity) -> CondensedPrior | None:
    """Return an empty condensed prior, or None if the likelihood of `data` cannot use one."""
    profile = build_profile(data.take(slice(0)))
    if profile is None or profile.link is not prior.link:
        return None
    return CondensedPrior(prior, profile.knot)


class CondensedIntegrals:
    """`PosteriorIntegrals` from a condensed prior, with adaptive quadrature as the fallback."""

    def __init__(self, data: Data, condensed_prior: CondensedPrior) -> None:
        profile = build_profile(data)
        assert profile is not None
        self.data = data
        self.prior = condensed_prior.prior
        self._condensed_prior = condensed_prior
        self._profile = profile
        self._windows = IntegrationWindows.from_profile(profile, condensed_prior)
        self._is_accurate = self._windows.is_accurate
        self.log_total: Floats = np.log(self._windows.total)
        for subset, integrals in self._build_panel_integrals(np.flatnonzero(~self._is_accurate)):
            self.log_total[subset] = integrals.log_total

    @cached_property
    def moments(self) -> tuple[Floats, Floats]:
        """The posterior mean and variance of theta."""

        def compute_powers(_: Indices, __: LikelihoodProfile, v: Floats) -> Sequence[Floats]:
            theta = self.prior.link.inverse(v)
            return theta, theta * theta

        windows = IntegrationWindows.from_profile(
            self._profile, self._condensed_prior, compute_powers
        )
        mean, second_moment = windows.means
        variance = second_moment - mean**2
        # Under a heavy tail, negligible mass can still dominate the variance.
        ends = self.prior.link.inverse(np.array([windows.left, windows.right]))
        omitted_variance = (windows.omitted_fractions * (ends - mean) ** 2).sum(axis=0)
        min_variance = np.maximum(
            _MIN_RELATIVE_VARIANCE * second_moment, _OMITTED_VARIANCE_FACTOR * omitted_variance
        )
        is_accurate = self._is_accurate & (variance >= min_variance)
        for subset, integrals in self._build_panel_integrals(np.flatnonzero(~is_accurate)):
            mean[subset], variance[subset] = integrals.moments
        return mean, variance

    def compute_log_density(self, rows: Indices, v: Floats) -> Floats:
        """Return the log posterior density of `v` for the row indices `rows`."""
        return compute_log_joint_density(self.data.take(rows), self.prior, v) - self.log_total[rows]

    def compute_tail_probability(self, rows: Indices, v: Floats, upper: bool) -> Floats:
        """Return the posterior probability below `v`, or above it if `upper`."""
        results = ((v <= self.prior.left[0]) == upper).astype(float)
        pending = np.flatnonzero((v > self.prior.left[0]) & (v < self.prior.right[-1]))
        if len(pending):
            results[pending], is_accurate = _compute_window_tails(
                self._windows, rows[pending], v[pending], upper
            )
            pending = pending[~(is_accurate & self._is_accurate[rows[pending]])]
        if len(pending) >= _MIN_FAR_TAIL_ROWS:
            results[pending], is_accurate = self._compute_far_tail(rows[pending], v[pending], upper)
            pending = pending[~is_accurate]
        self._fill_by_quadrature(
            results,
            rows,
            pending,
            lambda integrals, local_rows, subset: integrals.compute_tail_probability(
                local_rows, v[subset], upper
            ),
        )
        return np.minimum(results, 1)

    def compute_quantile(self, rows: Indices, tail: Floats, upper: bool) -> Floats:
        """Return the v with probability `tail` below it, or above it if `upper`."""
        results, is_accurate = _compute_window_quantiles(self._windows, rows, tail, upper)
        pending = np.flatnonzero(~(is_accurate & self._is_accurate[rows]))
        self._fill_by_quadrature(
            results,
            rows,
            pending,
            lambda integrals, local_rows, subset: integrals.compute_quantile(
                local_rows, tail[subset], upper
            ),
        )
        return results

    def _compute_far_tail(self, rows: Indices, v: Floats, upper: bool) -> tuple[Floats, Mask]:
        """Compute tails from windows that start at `v`, with cells scaled to the slope there."""
        profile, sign = self._profile.take(rows), 1 if upper else -1
        cell_length, log_likelihood = profile.compute_max_cell_length() + 1e-300, profile(v)
        log_scale = np.where(sign * (v - profile.compute_mode()) > 0, log_likelihood, 0)
        with np.errstate(all="ignore"):
            slope = np.fmax(
                (log_likelihood - profile(v + sign * cell_length / 64)) * 64 / cell_length, 1e-300
            )
            distance = sign * (
                profile.compute_bounds(_TAIL_LOG_CUTOFF - np.minimum(log_scale, 0))[upper] - v
            )
            distance = np.fmin(
                distance,
                sign * (self._condensed_prior.find_tail_cutoff(v, 2 * _TAIL_LOG_CUTOFF, upper) - v),
            )
            end = v + sign * np.fmin(distance, _TAIL_LOG_CUTOFF / slope)
            has_underflow = log_scale - self.log_total[rows] < _UNDERFLOW_LOG
            cell_length = np.where(
                has_underflow, 0, np.minimum(cell_length, _MAX_CELL_LOG_DECREASE / slope)
            )
        windows = IntegrationWindows(
            profile,
            self._condensed_prior,
            (np.fmin(v, end), np.fmax(v, end), cell_length),
            log_scale,
        )
        probabilities, is_accurate = _compute_window_tails(windows, np.arange(len(rows)), v, upper)
        # These windows cover only a tail, so a v outside them gives no valid probability.
        is_accurate &= (v > windows.left) & (v < windows.right)
        log_tails = (
            np.log(np.maximum(probabilities * windows.total, 1e-300))
            + log_scale
            - self.log_total[rows]
        )
        return np.exp(np.minimum(log_tails, 0)), is_accurate | has_underflow

    def _build_panel_integrals(self, rows: Indices) -> list[tuple[Indices, PanelIntegrals]]:
        row_blocks = (rows[block] for block in iterate_blocks(len(rows), _QUADRATURE_BLOCK_ROWS))
        return [
            (block_rows, PanelIntegrals(self.data.take(block_rows), self.prior))
            for block_rows in row_blocks
        ]

    def _fill_by_quadrature(
        self,
        results: Floats,
        rows: Indices,
        pending: Indices,
        compute_values: Callable[[PanelIntegrals, Indices, Indices], Floats],
    ) -> None:
        """Overwrite `results` at the indices `pending` with values from adaptive quadrature."""
        for block in iterate_blocks(len(pending), _QUADRATURE_BLOCK_ROWS):
            distinct_rows, local_rows = np.unique(rows[pending[block]], return_inverse=True)
            integrals = PanelIntegrals(self.data.take(distinct_rows), self.prior)
            results[pending[block]] = compute_values(integrals, local_rows, pending[block])
