"""Adaptive Gauss-Legendre quadrature of the likelihood ratio times a tabulated prior.

Panels are split until each row's integrand is smooth on them. The integrand need not be unimodal:
under a t likelihood it can have two modes.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre

from priorfit.data import Data
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, iterate_blocks
from priorfit.numerics.links import LOGIT_LINK
from priorfit.numerics.quadrature import (
    LEGENDRE_ORDER,
    LEGENDRE_WEIGHTS,
    VALUES_TO_SERIES,
    compute_panel_nodes,
    estimate_interpolation_error,
    subdivide_panels,
)
from priorfit.posteriors.integration.log_density import (
    LOG_ROUNDING_ERROR,
    MIN_LOG_VALUE,
    OVERSHOOT_FRACTION,
    LogDensity,
    compute_float_coarseness,
    compute_member_log_densities,
    tabulate_log_density,
)
from priorfit.priors.components import Component
from priorfit.priors.mixture_batch import WeightedComponent

#: The lower and upper limit of v for each row, or None for the entire support.
IntegrationLimits = tuple[Floats, Floats] | None

# Panels with less than exp(-cutoff) of a row's mass may be omitted. This is below rounding error.
_DEFAULT_LOG_CUTOFF = 50.0
# Relative interpolation error on a panel. The error of the Gauss rule is about its square.
_INTERPOLATION_TOLERANCE = 3e-5
# The number of subpanels into which an inaccurate panel is split.
_SPLIT_COUNT = 4
# Relative log values of the integrand are clipped here, to avoid slow subnormal floats.
_MIN_INTEGRAND_LOG = -600
# A panel whose log integrand has a larger range is split, even if its error may be rounding error.
_MAX_LOG_RANGE = 30
# The log cutoff for marginal densities under separate members, which need only about 7 digits.
_MEMBER_LOG_CUTOFF = 25.0
# Products of two values above exp of this are normal floats, many times faster than subnormal ones.
_MIN_MEMBER_LOG = -300.0
# Nodes in a block of the responsibility matrix. Each block stores only the members that matter.
_NODES_PER_BLOCK = 256


class Panels(NamedTuple):
    """Intervals [`left`, `right`] of v, each for one `row` and inside one `prior_panel`.

    The integrand at the nodes, times the panel's length, is ``values * exp(log_scale)``.
    """

    row: Indices
    prior_panel: Indices
    left: Floats
    right: Floats
    log_scale: Floats
    thetas: Floats
    values: Floats

    def take(self, indices: Indices) -> "Panels":
        """Return the panels at `indices`."""
        return Panels(*(np.take(column, indices, axis=-1) for column in self))  # type: ignore[arg-type]


def iterate_panels(
    data: Data,
    prior: LogDensity,
    limits: IntegrationLimits = None,
    log_cutoff: float = _DEFAULT_LOG_CUTOFF,
) -> Iterator[Panels]:
    """Yield blocks of panels that cover each row's mass between the `limits` of v.

    Panels with less than exp(-`log_cutoff`) of that mass may be omitted.
    """
    row, prior_panel, min_log_mass = _find_candidate_panels(data, prior, limits, log_cutoff)
    left = prior.left[prior_panel]
    right = prior.right[prior_panel]
    are_prior_panels = limits is None
    if limits is not None:
        left, right = np.maximum(left, limits[0][row]), np.minimum(right, limits[1][row])
    while len(row):
        max_log_mass = np.full(len(row), -np.inf)
        for block in iterate_blocks(len(row), BLOCK_ENTRY_COUNT // (2 * LEGENDRE_ORDER)):
            columns = row[block], prior_panel[block], left[block], right[block]
            panels, log_likelihood, log_prior = _evaluate_panels(
                data, prior, *columns, are_prior_panels
            )
            mass = LEGENDRE_WEIGHTS @ panels.values
            np.maximum.at(min_log_mass, panels.row, panels.log_scale + np.log(mass))
            error = estimate_interpolation_error(panels.values) / mass
            inaccurate = np.flatnonzero(
                (error > _INTERPOLATION_TOLERANCE) | (panels.log_scale <= MIN_LOG_VALUE)
            )
            if len(inaccurate):
                factors = (
                    log_likelihood.take(inaccurate, axis=1),
                    log_prior.take(inaccurate, axis=1),
                )
                bounds = _bound_log_masses(
                    data, prior, panels.take(inaccurate), error[inaccurate], *factors
                )
                max_log_mass[block][inaccurate] = bounds
                panels = panels.take(np.flatnonzero(max_log_mass[block] == -np.inf))
            yield panels
        split_indices = np.flatnonzero(max_log_mass > min_log_mass[row] - log_cutoff)
        parent, left, right = subdivide_panels(
            left[split_indices], right[split_indices], _SPLIT_COUNT
        )
        is_nonempty = left < right
        parent = split_indices[parent[is_nonempty]]
        left = left[is_nonempty]
        right = right[is_nonempty]
        row, prior_panel, are_prior_panels = row[parent], prior_panel[parent], False


def evaluate_integrand(
    data: Data, prior: LogDensity, row: Indices, prior_panel: Indices, left: Floats, right: Floats
) -> Panels:
    """Evaluate the integrand on subintervals of panels from `iterate_panels`."""
    return _evaluate_panels(data, prior, row, prior_panel, left, right, are_prior_panels=False)[0]


def compute_log_integral(
    data: Data, prior: LogDensity, row: Indices, prior_panel: Indices, left: Floats, right: Floats
) -> Floats:
    """Return the log integrals over subintervals of panels from `iterate_panels`."""
    panels = evaluate_integrand(data, prior, row, prior_panel, left, right)
    return panels.log_scale + np.log(LEGENDRE_WEIGHTS @ panels.values)


def compute_finite_log_ratio(data: Data, theta: Floats) -> Floats:
    """Return ``data.log_ratio(theta)``, clipped because panels span the entire range of floats."""
    with np.errstate(over="ignore"):
        log_ratios = data.log_ratio(theta)
    return np.maximum(log_ratios, MIN_LOG_VALUE, out=log_ratios)


def _bound_log_masses(
    data: Data,
    prior: LogDensity,
    panels: Panels,
    error: Floats,
    log_likelihood: Floats,
    log_prior: Floats,
) -> Floats:
    """Return upper bounds on the log masses of inaccurate panels; -inf if splitting is useless."""
    rows, left, right = data.take(panels.row), panels.left, panels.right
    # The nodes can miss the likelihood's mode, or the start of a steep decrease.
    nearest = np.clip(rows.estimate(), prior.link.inverse(left), prior.link.inverse(right))
    max_node_likelihood, max_node_prior = log_likelihood.max(axis=0), log_prior.max(axis=0)
    max_log_ratio = np.maximum(compute_finite_log_ratio(rows, nearest), max_node_likelihood)
    has_underflow = max_node_likelihood <= MIN_LOG_VALUE
    max_log_mass = np.minimum(
        np.where(has_underflow, np.inf, panels.log_scale + (max_log_ratio - max_node_likelihood)),
        max_log_ratio + max_node_prior + np.log(right - left),
    )
    max_log_mass += OVERSHOOT_FRACTION * np.ptp(log_prior, axis=0)
    coarseness = compute_float_coarseness(left, right, prior.link)
    rounding_error = LOG_ROUNDING_ERROR * (
        np.abs(max_log_ratio) + np.abs(max_node_prior) + 10 * coarseness
    )
    if prior.link is LOGIT_LINK:
        # Near theta = 1, floats are so sparse that the likelihood is a step function.
        rounding_error += (
            LOG_ROUNDING_ERROR * 0.01 * np.abs(max_log_ratio) * np.exp(np.minimum(left, 40))
        )
    has_small_range = (
        np.ptp(log_likelihood + log_prior, axis=0) < _MAX_LOG_RANGE + 10 * rounding_error
    )
    is_final = (
        (error < rounding_error) & has_small_range & ~has_underflow
        | (coarseness > 1 / LOG_ROUNDING_ERROR)
        | (max_log_ratio <= MIN_LOG_VALUE)
    )
    return np.where(is_final, -np.inf, max_log_mass + rounding_error)


def _find_candidate_panels(
    data: Data, prior: LogDensity, limits: IntegrationLimits, log_cutoff: float
) -> tuple[Indices, Indices, Floats]:
    """Return the non-negligible pairs (row, prior panel), and lower bounds on rows' log masses."""
    edges = np.union1d(prior.left, prior.right)
    first, (min_log_prior, max_log_prior) = np.searchsorted(edges, prior.left), prior.log_masses
    mode = prior.link.forward(data.estimate())
    rows, prior_panels, min_log_mass = [], [], np.empty(len(data))
    for block in iterate_blocks(len(data), BLOCK_ENTRY_COUNT // len(edges)):
        log_ratios = compute_finite_log_ratio(data.take(block), prior.link.inverse(edges)[:, None])
        left, right = log_ratios[first], log_ratios[first + 1]
        high, low = np.maximum(left, right), np.minimum(left, right, out=left)
        mode_panel = np.maximum(np.searchsorted(prior.left, mode[block]) - 1, 0)
        np.maximum.at(high, (mode_panel, np.arange(len(mode_panel))), 0)
        high += max_log_prior[:, None]
        low += min_log_prior[:, None]
        if limits is not None:
            start, stop = limits[0][block], limits[1][block]
            low[(prior.left[:, None] < start) | (prior.right[:, None] > stop)] = -np.inf
            high[(prior.right[:, None] <= start) | (prior.left[:, None] >= stop)] = -np.inf
        min_log_mass[block] = np.maximum(low.max(axis=0), MIN_LOG_VALUE)
        # The rounding error can exceed `log_cutoff`.
        threshold = (
            min_log_mass[block] - log_cutoff - LOG_ROUNDING_ERROR * np.abs(min_log_mass[block])
        )
        row, prior_panel = np.nonzero((high >= threshold).T)
        rows.append(row + block.start)
        prior_panels.append(prior_panel)
    return (
        np.concatenate(rows),
        np.concatenate(prior_panels),
        min_log_mass - LOG_ROUNDING_ERROR * np.abs(min_log_mass),
    )


def _evaluate_panels(
    data: Data,
    prior: LogDensity,
    row: Indices,
    prior_panel: Indices,
    left: Floats,
    right: Floats,
    are_prior_panels: bool,
) -> tuple[Panels, Floats, Floats]:
    """Return the integrand at the nodes, the log-likelihood ratio and the log prior density."""
    if are_prior_panels:
        thetas = prior.thetas.take(prior_panel, axis=1)
        log_prior = prior.log_values.take(prior_panel, axis=1)
    else:
        nodes = compute_panel_nodes(left, right)
        thetas, log_prior = prior.link.inverse(nodes), prior(nodes, prior_panel)
    log_likelihood = compute_finite_log_ratio(data.take(row), thetas)
    values = log_likelihood + log_prior
    log_max = values.max(axis=0)
    values -= log_max
    np.exp(np.maximum(values, _MIN_INTEGRAND_LOG, out=values), out=values)
    with np.errstate(divide="ignore"):
        log_scale = log_max + np.log(right - left)
    panels = Panels(row, prior_panel, left, right, log_scale, thetas, values)
    return panels, log_likelihood, log_prior


def integrate_member_marginals(data: Data, component: Component) -> Floats:
    """Return the log mean likelihood ratio under each member, shaped (member_count, row_count).

    A member's marginal density is that of the sum of all members, times the posterior mean of its
    responsibility: its fraction of their total density. Responsibilities do not depend on the row,
    so one quadrature and one matrix product serve all members.
    """
    member_count = len(component.support()[0])
    prior = tabulate_log_density(WeightedComponent(np.ones((member_count, 1)), component), data)
    nodes = compute_panel_nodes(prior.left, prior.right).T.ravel()
    log_mixture = prior.log_values.T.ravel()
    responsibility_blocks = []
    for block in iterate_blocks(len(nodes), _NODES_PER_BLOCK):
        log_values = (
            compute_member_log_densities(component, prior.link, nodes[block]) - log_mixture[block]
        )
        # Most members are narrow, so their responsibility is negligible in most blocks.
        active_members = np.flatnonzero(log_values.max(axis=1) > -2 * _MEMBER_LOG_CUTOFF)
        responsibility_blocks.append(
            (block, active_members, np.exp(np.clip(log_values[active_members], _MIN_MEMBER_LOG, 0)))
        )
    log_values = np.empty((member_count, len(data)))
    for rows in iterate_blocks(len(data), 6 * BLOCK_ENTRY_COUNT // len(nodes)):
        masses, log_scale = _compute_node_masses(data.take(rows), prior)
        sums = np.zeros((member_count, len(masses)))
        for block, active_members, responsibilities in responsibility_blocks:
            sums[active_members] += responsibilities @ masses[:, block].T
        log_values[:, rows] = (
            np.log(np.maximum(sums, np.exp(_MIN_MEMBER_LOG), out=sums)) + log_scale
        )
    return log_values


def _compute_node_masses(data: Data, prior: LogDensity) -> tuple[Floats, Floats]:
    """Return each row's quadrature weights at the prior's nodes, and their log scale factor."""
    panel_blocks = list(iterate_panels(data, prior, log_cutoff=_MEMBER_LOG_CUTOFF))
    log_max = np.full(len(data), -np.finfo(float).max)
    for panels in panel_blocks:
        np.maximum.at(log_max, panels.row, panels.log_scale)
    masses = np.zeros((len(data), len(prior.left), LEGENDRE_ORDER))
    for row, prior_panel, left, right, log_scale, _, values in panel_blocks:
        values *= LEGENDRE_WEIGHTS[:, None]
        values *= np.exp(np.maximum(log_scale - log_max[row], _MIN_MEMBER_LOG / 4))
        start, stop = prior.left[prior_panel], prior.right[prior_panel]
        if np.array_equal(left, start) and np.array_equal(right, stop):
            masses[row, prior_panel] = values.T
            continue
        # Assign a subpanel's mass to the nodes of its prior panel, by the transposed interpolation.
        x = (compute_panel_nodes(left, right) - start) * (2 / (stop - start)) - 1
        moments = np.einsum("np,npk->pk", values, legendre.legvander(x, LEGENDRE_ORDER - 1))
        first_nodes = (row * len(prior.left) + prior_panel) * LEGENDRE_ORDER
        flat_indices = first_nodes[:, None] + np.arange(LEGENDRE_ORDER)
        np.add.at(masses.reshape(-1), flat_indices.ravel(), (moments @ VALUES_TO_SERIES).ravel())
    return masses.reshape(len(data), -1), log_max
