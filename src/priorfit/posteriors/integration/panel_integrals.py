"""Posterior moments, tails and quantiles by adaptive quadrature over a continuous prior."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import Floats, Indices, Mask, RowSelector
from priorfit.numerics.quadrature import LEGENDRE_WEIGHTS, compute_antiderivative, solve_polynomials
from priorfit.numerics.roots import MonotoneFunction, find_first_roots
from priorfit.posteriors.integration.log_density import LogDensity
from priorfit.posteriors.integration.panels import (
    IntegrationLimits,
    compute_finite_log_ratio,
    compute_log_integral,
    evaluate_integrand,
    iterate_panels,
)
from priorfit.priors.components import Component

# A smaller tail probability is integrated separately, since the row's panels may omit its mass.
_MIN_TAIL_PROBABILITY = 1e-12
# A v of smaller magnitude is rounded to 0.
_MIN_ABSOLUTE_LIMIT = 1e-290
# Below this tail index, the region beyond the last panel has negligible mass but contributes to the
# moments.
_HEAVY_TAIL_INDEX = 3.0
# A theta so far above any estimate that the likelihood is a power of theta, unless it decays
# faster.
_ASYMPTOTIC_THETA = 1e100
# A smaller log-likelihood ratio at that theta implies faster decay than a power, or overflow.
_MIN_ASYMPTOTIC_LOG_RATIO = -1e4
# Relative log masses are clipped here, to avoid slow subnormal floats.
_MIN_RELATIVE_LOG = -700
# A larger tail probability is recomputed from the other side, so that its complement is accurate.
_MAX_DIRECT_TAIL = 0.9
# Relative error of the tail probability at which the search for a quantile stops.
_QUANTILE_TOLERANCE = 1e-10


def compute_log_joint_density(data: Data, prior: LogDensity, v: Floats) -> Floats:
    """Return the log of the likelihood ratio times the prior density, at one `v` for each row."""
    clipped = np.clip(v, prior.left[0], prior.right[-1])
    return compute_finite_log_ratio(data, prior.link.inverse(clipped)) + prior.evaluate_points(v)


class PosteriorIntegrals(Protocol):
    """Integrals of each row's likelihood ratio against a continuous prior.

    The variable of integration is v = ``prior.link.forward(theta)``.
    """

    data: Data
    prior: LogDensity
    #: The logarithm of each row's integral over the whole support.
    log_total: Floats

    @property
    def moments(self) -> tuple[Floats, Floats]:
        """The posterior mean and variance of theta."""

    def compute_log_density(self, rows: Indices, v: Floats) -> Floats:
        """Return the log posterior density of `v` for the row indices `rows`."""

    def compute_tail_probability(self, rows: Indices, v: Floats, upper: bool) -> Floats:
        """Return the posterior probability below `v`, or above it if `upper`."""

    def compute_quantile(self, rows: Indices, tail: Floats, upper: bool) -> Floats:
        """Return the v with probability `tail` below it, or above it if `upper`."""


class PanelIntegrals:
    """`PosteriorIntegrals` by adaptive quadrature, optionally between `limits` of v."""

    def __init__(self, data: Data, prior: LogDensity, limits: IntegrationLimits = None) -> None:
        self.data, self.prior = data, prior
        blocks = [[np.zeros(0, dtype=np.intp)] * 2 + [np.zeros(0)] * 5]
        for row, prior_panel, left, right, log_scale, thetas, values in iterate_panels(
            data, prior, limits
        ):
            mass, centre = LEGENDRE_WEIGHTS @ values, thetas[len(thetas) // 2].copy()
            thetas -= centre
            values *= thetas
            shift = LEGENDRE_WEIGHTS @ values / mass
            values *= thetas
            variance = np.maximum(LEGENDRE_WEIGHTS @ values / mass - shift**2, 0)
            blocks.append(
                [row, prior_panel, left, right, log_scale + np.log(mass), centre + shift, variance]
            )
        columns = [np.concatenate(column) for column in zip(*blocks, strict=True)]
        (
            self._row,
            self._prior_panel,
            self._left,
            self._right,
            log_masses,
            self._means,
            self._variances,
        ) = columns
        log_max = np.full(len(data), -np.finfo(float).max)
        np.maximum.at(log_max, self._row, log_masses)
        self._probabilities = np.exp(np.maximum(log_masses - log_max[self._row], _MIN_RELATIVE_LOG))
        total = self._sum_by_row(self._probabilities)
        self._probabilities /= total[self._row]
        with np.errstate(divide="ignore"):
            self.log_total: Floats = log_max + np.log(total)

    @cached_property
    def moments(self) -> tuple[Floats, Floats]:
        """The posterior mean and variance of theta."""
        mean = self._sum_by_row(self._probabilities * self._means)
        # A second pass corrects the rounding error of a mean that is large relative to the sd.
        deviations = self._means - mean[self._row]
        shift = self._sum_by_row(self._probabilities * deviations)
        variance = (
            self._sum_by_row(self._probabilities * (self._variances + deviations**2)) - shift**2
        )
        if self.prior.tail_index >= _HEAVY_TAIL_INDEX:
            return mean + shift, variance
        first, second = self._compute_tail_moments()
        with np.errstate(invalid="ignore"):
            tail_variance = np.where(np.isinf(second), np.inf, second - first * (2 * mean + first))
        return mean + shift + first, variance + tail_variance

    def _compute_tail_moments(self) -> Floats:
        """Return the first two raw moments of the power tail beyond the last panel."""
        near, far = compute_finite_log_ratio(self.data, _ASYMPTOTIC_THETA * np.array([[1], [np.e]]))
        tail_index = np.where(
            near > _MIN_ASYMPTOTIC_LOG_RATIO, self.prior.tail_index + (near - far).round(9), np.inf
        )
        end = np.full(len(self.data), -np.inf)
        np.maximum.at(end, self._row, self._right)
        orders = np.array([[1], [2]])
        log_terms = self.compute_log_density(np.arange(len(self.data)), end) + orders * end
        with np.errstate(all="ignore"):
            return np.where(tail_index > orders, np.exp(log_terms) / (tail_index - orders), np.inf)

    def compute_log_density(self, rows: Indices, v: Floats) -> Floats:
        """Return the log posterior density of `v` for the row indices `rows`."""
        return compute_log_joint_density(self.data.take(rows), self.prior, v) - self.log_total[rows]

    def compute_tail_probability(self, rows: Indices, v: Floats, upper: bool) -> Floats:
        """Return the posterior probability below `v`, or above it if `upper`."""
        keys, starts, _ = self._sorted_panels
        search_keys = rows.astype(complex)
        search_keys.imag = v
        panel_offset = np.maximum(
            np.searchsorted(keys, search_keys, side="right") - 1 - starts[rows], 0
        )
        # The smaller tail has the smaller error. It is nearly always on the side with less mass
        # outside the panel of v.
        below = self._lower_tails[rows, panel_offset]
        above = self._upper_tails[rows, panel_offset + 1]
        uses_upper = above < below
        tail = np.minimum(below, above) + self._compute_partial_probability(
            rows, panel_offset, v, uses_upper
        )
        large_indices = np.flatnonzero(tail > _MAX_DIRECT_TAIL)
        if len(large_indices):
            uses_upper[large_indices] ^= True
            tail[large_indices] = np.maximum(below, above)[large_indices]
            tail[large_indices] += self._compute_partial_probability(
                rows[large_indices],
                panel_offset[large_indices],
                v[large_indices],
                uses_upper[large_indices],
            )
        tail = np.where(uses_upper == upper, tail, 1 - tail)
        first, last = self.prior.left[0], self.prior.right[-1]
        small_indices = np.flatnonzero((tail < _MIN_TAIL_PROBABILITY) & (v > first) & (v < last))
        if len(small_indices):
            end = np.full(len(small_indices), np.inf)
            limits = (v[small_indices], end) if upper else (-end, v[small_indices])
            tail_integrals = PanelIntegrals(self.data.take(rows[small_indices]), self.prior, limits)
            tail[small_indices] = np.exp(
                tail_integrals.log_total - self.log_total[rows[small_indices]]
            )
        return np.minimum(tail, 1)

    def compute_quantile(self, rows: Indices, tail: Floats, upper: bool) -> Floats:
        """Return the v with probability `tail` below it, or above it if `upper`."""
        _, starts, order = self._sorted_panels
        sign = -1 if upper else 1
        cumulative = (self._upper_tails if upper else self._lower_tails)[rows]
        panel_offset = (sign * cumulative[:, 1:] < sign * tail[:, None] * (1 - sign * 1e-14)).sum(
            axis=1
        )
        panel_offset = np.minimum(panel_offset, np.diff(starts)[rows] - 1)
        target_mass = tail - cumulative[np.arange(len(rows)), panel_offset + upper]
        panel = order[starts[rows] + panel_offset]
        left, right = self._left[panel], self._right[panel]

        def build_residual_function(subset: RowSelector) -> MonotoneFunction:
            def compute_residual_and_slope(v: Floats) -> tuple[Floats, Floats]:
                mass = self._compute_partial_probability(
                    rows[subset], panel_offset[subset], v, upper
                )
                density = np.exp(np.minimum(self.compute_log_density(rows[subset], v), 600))
                return sign * (mass - target_mass[subset]) / tail[subset], density / tail[subset]

            return compute_residual_and_slope

        # From the root of the panel's interpolating polynomial, about one iteration suffices.
        values = evaluate_integrand(
            self.data, self.prior, rows, self._prior_panel[panel], left, right
        ).values
        fraction = np.clip(target_mass / self._probabilities[panel], _MIN_TAIL_PROBABILITY, 1)
        x, _ = solve_polynomials(
            compute_antiderivative(values, upper), fraction * (LEGENDRE_WEIGHTS @ values)
        )
        start = left + (right - left) * (1 + sign * x) / 2
        return find_first_roots(
            build_residual_function(slice(None)),
            left,
            right,
            start,
            _QUANTILE_TOLERANCE,
            build_residual_function,
        )

    def _sum_by_row(self, values: Floats) -> Floats:
        return np.bincount(self._row, values, len(self.data)).astype(float, copy=False)

    @cached_property
    def _sorted_panels(self) -> tuple[np.typing.NDArray[np.complex128], Indices, Indices]:
        """The sorted (row, left edge) keys, each row's first index, and the sorting permutation."""
        keys = self._row + 1j * self._left
        order = np.argsort(keys, kind="stable")
        return keys[order], np.searchsorted(self._row[order], np.arange(len(self.data) + 1)), order

    @cached_property
    def _padded_probabilities(self) -> Floats:
        _, starts, order = self._sorted_panels
        counts = np.diff(starts)
        table = np.zeros((len(counts), counts.max(initial=1) + 2))
        table[:, 1:-1][np.arange(table.shape[1] - 2) < counts[:, None]] = self._probabilities[order]
        return table

    @cached_property
    def _lower_tails(self) -> Floats:
        """Entry (row, k) is the probability below the row's panel k."""
        return np.cumsum(self._padded_probabilities[:, :-1], axis=1)

    @cached_property
    def _upper_tails(self) -> Floats:
        """The complement of `_lower_tails`, summed from the right."""
        return np.cumsum(self._padded_probabilities[:, :0:-1], axis=1)[:, ::-1]

    def _compute_partial_probability(
        self, rows: Indices, panel_offset: Indices, v: Floats, upper: Mask | bool
    ) -> Floats:
        """Return the probability on one side of `v` within one panel of each row."""
        _, starts, order = self._sorted_panels
        panel = order.take(starts[rows] + panel_offset, mode="clip")
        left, right = self._left[panel], self._right[panel]
        clipped = np.clip(v, left, right)
        ends = np.where(upper, clipped, left), np.where(upper, right, clipped)
        log_masses = compute_log_integral(
            self.data, self.prior, rows, self._prior_panel[panel], *ends
        )
        return np.exp(np.minimum(log_masses - self.log_total[rows], 0))


@dataclass(frozen=True, eq=False)
class QuadratureComponent(Component):
    """The posteriors of the indices `rows` of `integrals`, as a component with one member."""

    integrals: PosteriorIntegrals
    rows: Indices

    def support(self) -> tuple[Floats, Floats]:
        low, high = self.integrals.prior.support
        return np.full((1, 1), low), np.full((1, 1), high)

    def compute_moments(self) -> tuple[Floats, Floats]:
        mean, variance = self.integrals.moments
        return mean[None, self.rows], np.maximum(variance[None, self.rows], 0)

    def log_pdf(self, t: Floats) -> Floats:
        v = self._apply_link(t)
        log_jacobian = self.integrals.prior.link.log_jacobian(np.where(np.isfinite(v), v, 0))
        return (self.integrals.compute_log_density(self.rows, v) - log_jacobian)[None]

    def cdf(self, t: Floats) -> Floats:
        return self.integrals.compute_tail_probability(self.rows, self._apply_link(t), upper=False)[
            None
        ]

    def sf(self, t: Floats) -> Floats:
        return self.integrals.compute_tail_probability(self.rows, self._apply_link(t), upper=True)[
            None
        ]

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        q = np.broadcast_to(q, self.rows.shape)
        v = self.integrals.compute_quantile(self.rows, np.maximum(q, _MIN_TAIL_PROBABILITY), upper)
        return np.where(q >= _MIN_TAIL_PROBABILITY, self.integrals.prior.link.inverse(v), np.nan)[
            None
        ]

    def take(self, members: RowSelector, rows: RowSelector) -> Self:
        return replace(self, rows=self.rows[rows])

    def select_members(self, members: Indices, rows: Indices) -> Self:
        return self.take(members, rows)

    def _apply_link(self, t: Floats) -> Floats:
        v = self.integrals.prior.link.forward(t)
        # A panel that spans only a few floats could be split indefinitely.
        return np.broadcast_to(np.where(np.abs(v) < _MIN_ABSOLUTE_LIMIT, 0, v), self.rows.shape)
