"""Piecewise polynomial log density of a continuous mixture.

The cost of evaluating it does not depend on the number of mixture members.
"""

from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from priorfit.data import Data
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, iterate_blocks
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK, Link
from priorfit.numerics.quadrature import (
    LEGENDRE_WEIGHTS,
    SERIES_TO_MONOMIALS,
    VALUES_TO_SERIES,
    compute_panel_nodes,
    estimate_interpolation_error,
    subdivide_panels,
)
from priorfit.priors.components import Component, Kernel
from priorfit.priors.mixture_batch import WeightedComponent

#: The relative rounding error of a logarithm after a few floating-point operations.
LOG_ROUNDING_ERROR = 2e-14
#: A smooth function exceeds its largest node value by less than this fraction of its range on a
#: panel.
OVERSHOOT_FRACTION = 0.02

# Limit on the last coefficients of a panel's series. The interpolation error is about 1% of them.
_INTERPOLATION_TOLERANCE = 1e-6
# Geometric grid of distances from the outermost initial edge, for the panels of an unbounded tail.
_TAIL_OFFSETS = 4.0 ** np.arange(250)
# Finite substitute for a logarithm of -inf, so that differences are not NaN.
MIN_LOG_VALUE = -1e300
# The spacing of floats is constant below this.
_MIN_NORMAL_FLOAT = np.finfo(float).tiny
# Tail edges are added this many at a time, until the density is below the cutoff.
_TAIL_EDGE_BLOCK = 8
# On a log or logit scale, only this many of the tail offsets are used.
_MAX_LINK_TAIL_EDGES = 40
# A v that changes by more than this in a round trip through theta has no accurate float theta.
_ROUND_TRIP_TOLERANCE = 1e-11
# A member this far below the largest, in log density, is clipped: the sum cannot resolve it.
_MIN_RELATIVE_LOG = -100


@dataclass(frozen=True, eq=False)
class LogDensity:
    """The log density of v = link.forward(theta), as a polynomial on each panel.

    The panels [`left`, `right`] are sorted, and the density is negligible outside them.
    `log_values` has shape (node_count, panel_count). The density integrates to the total weight of
    the members, not to 1.
    """

    link: Link
    support: tuple[float, float]
    left: Floats
    right: Floats
    log_values: Floats
    #: The tail index of the members, from `Component.compute_tail_index`.
    tail_index: float

    def __call__(self, v: Floats, panels: Indices) -> Floats:
        """Evaluate the log density at `v`, whose last axis corresponds to the indices `panels`."""
        left, right = self.left[panels], self.right[panels]
        x = (v - left) * (2 / (right - left)) - 1
        coefficients = self._coefficients.take(panels, axis=1)
        total = coefficients[-1] * x
        for coefficient in coefficients[-2:0:-1]:
            total += coefficient
            total *= x
        total += coefficients[0]
        return total

    def evaluate_points(self, v: Floats) -> Floats:
        """Evaluate the log density at arbitrary points. It is -inf outside the panels."""
        points = v.ravel()
        panels = np.maximum(np.searchsorted(self.left, points, side="right") - 1, 0)
        clipped = np.clip(points, self.left[panels], self.right[panels])
        return np.where(clipped == points, self(clipped, panels), -np.inf).reshape(v.shape)

    @cached_property
    def thetas(self) -> Floats:
        """The values of theta at the nodes."""
        return self.link.inverse(compute_panel_nodes(self.left, self.right))

    @cached_property
    def log_masses(self) -> tuple[Floats, Floats]:
        """A lower and an upper estimate of the logarithm of each panel's mass."""
        log_max, length = self.log_values.max(axis=0), self.right - self.left
        low = log_max + np.log(LEGENDRE_WEIGHTS @ np.exp(self.log_values - log_max) * length)
        margin = OVERSHOOT_FRACTION * np.ptp(self.log_values, axis=0)
        return low, log_max + np.log(length) + margin

    @cached_property
    def _coefficients(self) -> Floats:
        coefficients = SERIES_TO_MONOMIALS @ (
            VALUES_TO_SERIES @ (self.log_values - self.log_values[0])
        )
        coefficients[0] += self.log_values[0]
        return coefficients


# For each component: the weights and log cutoff of its last tabulation, and the result.
_DENSITY_CACHE: WeakKeyDictionary[Component, tuple[Floats, float, LogDensity]] = WeakKeyDictionary()


def tabulate_log_density(part: WeightedComponent, data: Data) -> LogDensity:
    """Tabulate the density of the single-row `part`, wherever a posterior of `data` has mass."""
    weights, component = part
    centres = component.compute_moments()[0][:, 0]
    centre = centres[np.where(np.isfinite(centres), weights[:, 0], 0).argmax()]
    # Likelihood ratios are at most 1. So the posterior is negligible where the log prior has
    # decreased by much more than the log-likelihood ratio has at the prior's centre.
    max_deficit = -data.log_ratio(np.array([centre if np.isfinite(centre) else 1.0])).min(initial=0)
    log_cutoff = 1e4 ** float(np.ceil(np.log10(min(2 * max_deficit, 1e290) + 2e3) / 4))
    cached = _DENSITY_CACHE.get(component)
    if cached is None or cached[1] < log_cutoff or not np.array_equal(cached[0], weights):
        cached = _DENSITY_CACHE[component] = (
            weights,
            log_cutoff,
            _build_log_density(part, log_cutoff),
        )
    return cached[2]


def compute_member_log_densities(component: Component, link: Link, v: Floats) -> Floats:
    """Return each member's log density of `v`, with shape (member_count, point_count)."""

    def evaluate_members(v: Floats) -> Floats:
        with np.errstate(over="ignore"):
            log_values = component.log_pdf(link.inverse(v))
        return np.maximum(
            log_values if link is IDENTITY_LINK else log_values + link.log_jacobian(v),
            MIN_LOG_VALUE,
        )

    def round_to_representable(v: Floats) -> Floats:
        return link.forward(link.inverse(np.clip(v, *link.safe_range)))

    rounded = round_to_representable(v)
    log_values = evaluate_members(rounded)
    inexact_indices = np.flatnonzero(np.abs(v - rounded) > _ROUND_TRIP_TOLERANCE)
    if len(inexact_indices):
        # Where theta is not representable, extrapolate linearly: the density is a power of the
        # distance from the end of the support, so its logarithm is linear in v.
        rounded, inner = (
            rounded[inexact_indices],
            round_to_representable(rounded[inexact_indices] - np.sign(rounded[inexact_indices])),
        )
        decrease = np.clip(evaluate_members(inner) - log_values[:, inexact_indices], 0, 1e100)
        log_values[:, inexact_indices] -= decrease * (
            (v[inexact_indices] - rounded) / (rounded - inner)
        )
    return log_values


def _build_log_density(part: WeightedComponent, log_cutoff: float) -> LogDensity:
    """Bisect panels until each is accurate or has a log density below -`log_cutoff`."""
    weights, component = part
    low, high = component.support()
    support = float(low.min()), float(high.max())
    # Only kernels have poles or fractional powers at the ends of their support.
    links_by_support = (
        {(0.0, np.inf): LOG_LINK, (0.0, 1.0): LOGIT_LINK} if isinstance(component, Kernel) else {}
    )
    link, log_weights = links_by_support.get(support, IDENTITY_LINK), np.log(weights)

    def compute_log_density(v: Floats) -> Floats:
        total = np.empty(v.size)
        for block in iterate_blocks(v.size, BLOCK_ENTRY_COUNT // len(weights)):
            log_values = compute_member_log_densities(component, link, v.ravel()[block])
            log_values += log_weights
            log_max = log_values.max(axis=0)
            log_values -= log_max
            np.exp(np.maximum(log_values, _MIN_RELATIVE_LOG, out=log_values), out=log_values)
            total[block] = log_max + np.log(log_values.sum(axis=0))
        return total.reshape(v.shape)

    initial_edges = _find_initial_edges(component, link)
    edges = [initial_edges]
    for end, limit, sign in zip(initial_edges[[0, -1]], support, (-1, 1), strict=True):
        if np.isinf(link.forward(np.array(limit))):
            tail_edges = end + sign * (
                np.ptp(initial_edges) / 4 * _TAIL_OFFSETS
                if link is IDENTITY_LINK
                else _TAIL_OFFSETS[:_MAX_LINK_TAIL_EDGES]
            )
            for edge_block in iterate_blocks(len(tail_edges), _TAIL_EDGE_BLOCK):
                edges.append(tail_edges[edge_block])
                if compute_log_density(edges[-1][-1:])[0] < -log_cutoff:
                    break
    sorted_edges = np.unique(np.concatenate(edges))
    left, right, accepted = sorted_edges[:-1], sorted_edges[1:], []
    tolerance, max_panel_count = _INTERPOLATION_TOLERANCE, 4 * len(left) + 512
    while len(left):
        log_values = compute_log_density(compute_panel_nodes(left, right))
        if len(left) > max_panel_count:
            # An error that persists as the panels multiply is rounding error.
            tolerance *= 100
        log_max, log_range = log_values.max(axis=0), np.ptp(log_values, axis=0)
        # On a steep slope, only the largest node values bound the maximum.
        overshoot = np.minimum(
            OVERSHOOT_FRACTION * log_range, log_max - np.sort(log_values, axis=0)[-3]
        )
        is_needed = log_max + overshoot > -log_cutoff
        rounding_error = LOG_ROUNDING_ERROR * (
            np.abs(log_max) + log_range * compute_float_coarseness(left, right, link)
        )
        is_smooth = (
            estimate_interpolation_error(log_values - log_max) <= tolerance + rounding_error
        ) & (log_max - log_range > MIN_LOG_VALUE)
        accepted.append(
            [values[..., is_needed & is_smooth] for values in (left, right, log_values)]
        )
        needs_split = (
            is_needed
            & ~is_smooth
            & (compute_float_coarseness(left, right, link) < 1 / LOG_ROUNDING_ERROR)
        )
        _, left, right = subdivide_panels(left[needs_split], right[needs_split], 2)
    left, right, log_values = (
        np.concatenate(values, axis=-1) for values in zip(*accepted, strict=True)
    )
    order = np.argsort(left)
    log_values = log_values.take(order, axis=1)
    return LogDensity(
        link, support, left[order], right[order], log_values, component.compute_tail_index()
    )


def compute_float_coarseness(left: Floats, right: Floats, link: Link) -> Floats:
    """Return the spacing of floats relative to each panel's length, in units of that on [0, 1]."""
    magnitude = np.maximum(np.maximum(-left, right), _MIN_NORMAL_FLOAT)
    return (magnitude + (link is not IDENTITY_LINK)) / (right - left)


def _find_initial_edges(component: Component, link: Link) -> Floats:
    """Return edges at each discontinuity, and around each mode so that the nodes resolve it."""
    low, high = (link.forward(end[:, 0]) for end in component.support())
    mean, variance = (values[:, 0] for values in np.broadcast_arrays(*component.compute_moments()))
    with np.errstate(all="ignore"):
        centre, sd = link.forward(mean), np.sqrt(variance)
        if link is not IDENTITY_LINK:
            sd = np.fmin(sd * np.exp(-link.log_jacobian(centre)), 1)
            centre = np.where(np.isfinite(centre), centre, 0)
        # Use multiples of powers of two, so that neighbouring members have common edges.
        step = 2 ** np.floor(np.log2(8 * sd))
        peak_edges = np.clip(
            step * (np.round(centre / step) + np.arange(-3, 4)[:, None]), low, high
        )
    edges = np.concatenate([low, high, peak_edges[:, np.isinf(high - low)].ravel()])
    return np.unique(edges[np.isfinite(edges)])
