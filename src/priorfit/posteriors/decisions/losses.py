"""Posterior expectations of monotone functions of theta, including the expected linear loss.

`compute_monotone_expectation` needs only each row's cdf. Either the function or the cdf may be much
steeper than the other, so cells are split until both are resolved; each cell keeps its exact
probability. `TrapezoidRule` is faster for many smooth functions of the same posteriors. The
expected loss uses first partial moments where they have a closed form.
"""

from collections.abc import Callable
from functools import singledispatch
from typing import NamedTuple, Self

import numpy as np
from numpy.polynomial import legendre
from scipy import special

from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, Indices, Mask, iterate_blocks
from priorfit.numerics.links import IDENTITY_LINK, Link
from priorfit.numerics.special_functions import LOG_SQRT_TWO_PI
from priorfit.posteriors.evaluator import PosteriorQuery, evaluate_posterior
from priorfit.posteriors.integration.panel_integrals import PanelIntegrals, QuadratureComponent
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors.components import (
    Betas,
    Component,
    Gammas,
    InverseGammas,
    Normals,
    PointMasses,
)
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent
from priorfit.priors.truncated_normal import TruncatedNormals

#: Maps values of theta, and the row indices of their last axis, to the function's values.
MonotoneIntegrand = Callable[[Floats, Indices], Floats]

# Chebyshev-Lobatto nodes on [0, 1]. Every second one gives the coarse rule of the error estimate.
_CELL_NODES = (1 - np.cos(np.pi * np.arange(7) / 6)) / 2
# The distances of the initial knots from the centre, in standard deviations.
_KNOT_DISTANCES = 1.8, 4, 6, 9, 15, 40, 1e3, 1e6
# Limit on the refinement depth. Each split shortens a cell by a factor of 2 or 4.
_MAX_SPLITS = 40
# A row with more unconverged cells is limited by the rounding of its cdf, so its refinement stops.
_MAX_CELLS_PER_ROW = 3000
# The absolute rounding error of a difference of cdf values near 1.
_CDF_ROUNDING_ERROR = 1e-14

# The trapezoid rule is uniform in these. Its nodes, in standard deviations, are their scaled sinh:
# dense in the centre and sparse in the tails.
_SINH_ARGUMENTS = np.linspace(-3.6, 3.6, 145)[:, None]
_TRAPEZOID_NODES = 2.5 * np.sinh(_SINH_ARGUMENTS)
_TRAPEZOID_SPACINGS = 2.5 * np.cosh(_SINH_ARGUMENTS) * (_SINH_ARGUMENTS[1] - _SINH_ARGUMENTS[0])
# Divides the error of the rule on every second node. For a smooth integrand, the error of the full
# rule is about the square of that error.
_HALF_RULE_ERROR_RATIO = 30
# Nodes with a smaller fraction of the mass are skipped, and their weight counts as error.
_MIN_NODE_WEIGHT = 1e-13
# The relative tolerance of an expected loss, for a component with no closed form.
_LOSS_TOLERANCE = 1e-7
# The normal density at a larger z-score would be subnormal, which is slow to compute.
_MAX_Z = 37


def _build_stieltjes_rule(nodes: Floats) -> Floats:
    """Return B such that f @ B @ F integrates f dF, for polynomial interpolants at `nodes`."""
    series = np.linalg.inv(legendre.legvander(2 * nodes - 1, len(nodes) - 1))
    x, weights = legendre.leggauss(len(nodes))
    return (legendre.legval(x, series) * weights) @ legendre.legval(x, legendre.legder(series)).T


_FINE_RULE = _build_stieltjes_rule(_CELL_NODES)
_COARSE_RULE = _build_stieltjes_rule(_CELL_NODES[::2])


def compute_monotone_expectation(
    batch: MixtureBatch,
    function: MonotoneIntegrand,
    tolerance: float,
    breakpoints: Floats | None = None,
    upper: bool = False,
    negligible_probability: float = 0.0,
) -> Floats:
    """Return E[`function`(theta)] for each row, to about the relative `tolerance`.

    `function` is non-negative. `breakpoints`, of shape (any, row_count or 1), are points at which
    it is not smooth. With `upper`, the upper tail keeps its relative accuracy instead of the lower.
    A tail with less than `negligible_probability` is not refined.
    """
    total, rows = np.zeros(batch.row_count), np.arange(batch.row_count)
    if batch.atoms is not None:
        weights, points = batch.atoms
        values = function(np.broadcast_to(points.support()[0], weights.shape), rows)
        total += (weights * values).sum(axis=0)
    if not (continuous := batch.drop_atoms()).parts:
        return total
    continuous, mass = continuous.normalise_weights()

    def evaluate_cdf(t: Floats, rows: Indices) -> Floats:
        cdf_values = np.empty(t.shape)
        for block in iterate_blocks(len(rows), BLOCK_ENTRY_COUNT // continuous.member_count):
            subset = repeat_rows(continuous, rows[block])
            for points, out in zip(t[:, block], cdf_values[:, block], strict=True):
                out[:] = -subset.sf(points) if upper else subset.cdf(points)
        return cdf_values * mass[rows]

    limits = np.outer([-1, 0] if upper else [0, 1], mass)
    knots, cdf_values = _find_knots(continuous, evaluate_cdf, limits, negligible_probability)
    if breakpoints is not None:
        breakpoints = np.clip(breakpoints, knots.min(axis=0), knots.max(axis=0))
        knots = np.vstack([knots, breakpoints])
        cdf_values = np.vstack([cdf_values, evaluate_cdf(breakpoints, rows)])
    knots, cdf_values = np.sort(knots, axis=0), np.sort(cdf_values, axis=0)
    # Mass beyond the outermost knots, or within rounding of them, is assigned to them.
    outer_masses = cdf_values[0] - limits[0], limits[1] - cdf_values[-1]
    total += (np.maximum(outer_masses, 0) * function(knots[[0, -1]], rows)).sum(axis=0)
    ends, cdf_values = (np.array([a[:-1].ravel(), a[1:].ravel()]) for a in (knots, cdf_values))
    row = np.tile(rows, len(knots) - 1)
    for split_count in range(_MAX_SPLITS + 1 if len(row) else 0):
        # Evaluate just inside each end, so that a discontinuity at a knot affects neither cell.
        values = function(np.nextafter(ends, ends[::-1]), row)
        probabilities = cdf_values[1] - cdf_values[0]
        trapezoid_values = probabilities * values.mean(axis=0)
        lower_bounds = total + np.bincount(row, probabilities * values.min(axis=0), len(total))
        max_errors = tolerance * np.maximum(
            lower_bounds[row], 0
        ) + _CDF_ROUNDING_ERROR * values.max(axis=0)
        is_inaccurate = (probabilities * np.abs(values[1] - values[0]) > max_errors) & (
            split_count < _MAX_SPLITS
        )
        is_inaccurate &= np.bincount(row)[row] <= _MAX_CELLS_PER_ROW
        total += np.bincount(row[~is_inaccurate], trapezoid_values[~is_inaccurate], len(total))
        if not is_inaccurate.any():
            break
        row = row[is_inaccurate]
        ends = ends[:, is_inaccurate]
        cdf_values = cdf_values[:, is_inaccurate]
        values = values[:, is_inaccurate]
        t = ends[0] + _CELL_NODES[1:-1, None] * (ends[1] - ends[0])
        cdf_values = np.vstack([cdf_values[0], evaluate_cdf(t, row), cdf_values[1]])
        values = np.vstack([values[0], function(t, row), values[1]])
        increments = cdf_values - cdf_values[0]
        fine = (values * (_FINE_RULE @ increments)).sum(axis=0)
        coarse = (values[::2] * (_COARSE_RULE @ increments[::2])).sum(axis=0)
        is_inaccurate = np.abs(fine - coarse) > max_errors[is_inaccurate]
        total += np.bincount(row[~is_inaccurate], fine[~is_inaccurate], len(total))
        if not is_inaccurate.any():
            break
        t = np.vstack([ends[0], t, ends[1]])
        ends, cdf_values = (_split_into_thirds(a[:, is_inaccurate]) for a in (t, cdf_values))
        row = np.tile(row[is_inaccurate], 3)
    return np.maximum(total, 0)


def repeat_rows(batch: MixtureBatch, rows: Indices) -> MixtureBatch:
    """Select `rows`, without the broadcasting of a single-row batch that quadrature cannot use."""
    return MixtureBatch(
        [
            WeightedComponent(weights[:, rows], component.take(slice(None), rows))
            for weights, component in batch.parts
        ]
    )


def _split_into_thirds(node_values: Floats) -> Floats:
    """Return the values at the ends of the three cells between a cell's even-numbered nodes."""
    return np.array([node_values[:-1:2].ravel(), node_values[2::2].ravel()])


def _find_knots(
    batch: MixtureBatch,
    evaluate_cdf: MonotoneIntegrand,
    cdf_limits: Floats,
    negligible_probability: float,
) -> tuple[Floats, Floats]:
    """Return knots for each row and `evaluate_cdf` at them, whose range is `cdf_limits`.

    Knots are added outwards only until the remaining mass is negligible, since far tails are slow.
    """
    centre, scale = batch.compute_moments()
    if not np.isfinite(scale).all():
        centre = batch.quantile(np.array(0.5))
        scale = batch.quantile(np.array(0.9)) - batch.quantile(np.array(0.1))
    knots, cdf_values = [centre], [evaluate_cdf(centre[None], np.arange(batch.row_count))[0]]
    for side, cdf_limit in zip((-1, 1), cdf_limits, strict=True):
        t, cdf_value = knots[0], cdf_values[0]
        for distance in _KNOT_DISTANCES:
            if not len(
                rows := np.flatnonzero(side * (cdf_limit - cdf_value) > negligible_probability)
            ):
                break
            t, cdf_value = t.copy(), cdf_value.copy()
            t[rows] = np.clip(centre + side * distance * scale, *batch.support())[rows]
            cdf_value[rows] = evaluate_cdf(t[None, rows], rows)[0]
            knots.append(t)
            cdf_values.append(cdf_value)
    return np.array(knots), np.array(cdf_values)


class TrapezoidRule(NamedTuple):
    """Nodes and weights of shape (node_count, row_count), and the error of each row's mass."""

    thetas: Floats
    weights: Floats
    mass_errors: Floats

    @classmethod
    def from_batch(cls, batch: MixtureBatch, link: Link) -> Self:
        """Build the rule on the scale of `link` for continuous parts, whose weights it keeps."""
        normalised, mass = batch.normalise_weights()
        with np.errstate(all="ignore"):
            centre, sd = normalised.compute_moments()
            centre = link.forward(centre)
            if link is not IDENTITY_LINK:
                sd = np.fmin(sd * np.exp(-link.log_jacobian(centre)), 2)
            is_finite = np.isfinite(centre + sd)
            v = np.where(is_finite, centre + sd * _TRAPEZOID_NODES, 0)
            thetas = link.inverse(v)
            weights = np.array([batch.pdf(t) for t in thetas])
            weights *= np.exp(link.log_jacobian(v)) * _TRAPEZOID_SPACINGS * sd
        weights[~(is_finite & (weights > _MIN_NODE_WEIGHT * mass) & (weights < 2 * mass))] = 0
        return cls(thetas, weights, np.abs(weights.sum(axis=0) - mass))

    def integrate_function(
        self, function: MonotoneIntegrand, rows: Indices, tolerance: float, other_terms: Floats
    ) -> tuple[Floats, Mask]:
        """Integrate a `function` with values in [0, 1], which takes thetas and indices into `rows`.

        Also return whether each integral plus `other_terms` is within the relative `tolerance`.
        """
        weights = self.weights[:, rows]
        node, indices = np.nonzero(weights)
        terms = weights[node, indices] * function(self.thetas[node, rows[indices]], indices)
        even, odd = np.bincount(2 * indices + node % 2, terms, 2 * len(rows)).reshape(-1, 2).T
        error = (
            np.abs(even - odd) / _HALF_RULE_ERROR_RATIO + self.mass_errors[rows] + _MIN_NODE_WEIGHT
        )
        total: Floats = np.add(even, odd, dtype=float)
        return total, error <= tolerance * (total + other_terms)


def compute_expected_loss(source: PosteriorSource, threshold: Floats, *, upper: bool) -> Floats:
    """Return E[max(theta - `threshold`, 0)] if `upper`, else E[max(`threshold` - theta, 0)]."""

    def compute_values(batch: MixtureBatch, t: Floats) -> list[Floats]:
        return [sum((_compute_part_loss(part, t, upper) for part in batch.parts), np.zeros(1))]

    query = PosteriorQuery(compute_values, "theta")
    loss = evaluate_posterior(source, query, np.nan_to_num(threshold))[0]
    np.copyto(loss, np.nan, where=np.isnan(threshold))
    return np.maximum(loss, 0, out=loss)


def _compute_part_loss(part: WeightedComponent, t: Floats, upper: bool) -> Floats:
    moments = compute_partial_moment(part.component, t, upper)
    if moments is not None:
        return (part.weights * np.where(part.weights > 0, moments, 0)).sum(axis=0)
    t, sign = np.broadcast_to(t, part.weights.shape[1]), 1 if upper else -1

    def compute_loss(theta: Floats, rows: Indices) -> Floats:
        return np.maximum(sign * (theta - t[rows]), 0)

    return compute_monotone_expectation(
        MixtureBatch([part]), compute_loss, _LOSS_TOLERANCE, t[None], upper
    )


@singledispatch
def compute_partial_moment(component: Component, t: Floats, upper: bool) -> Floats | None:
    """Return each member's E[max(t - theta, 0)], or its mirror if `upper`; None if no formula."""
    return None


@compute_partial_moment.register
def _compute_point_moment(points: PointMasses, t: Floats, upper: bool) -> Floats:
    return np.maximum(points.location - t if upper else t - points.location, 0)


@compute_partial_moment.register
def _compute_normal_moment(normals: Normals, t: Floats, upper: bool) -> Floats:
    z = (t - normals.mean) / (-normals.sd if upper else normals.sd)
    density = np.exp(-0.5 * np.minimum(np.abs(z), _MAX_Z) ** 2 - LOG_SQRT_TWO_PI)
    return normals.sd * (z * special.ndtr(z) + density)


@compute_partial_moment.register
def _compute_truncated_normal_moment(normals: TruncatedNormals, t: Floats, upper: bool) -> Floats:
    tail = normals.sf(t) if upper else normals.cdf(t)
    # Where the tail probability is 0, any non-empty interval gives the same result.
    clipped = np.clip(t, normals.low, normals.high)
    truncation_point = np.where(tail > 0, clipped, normals.low if upper else normals.high)
    ends = (truncation_point, normals.high) if upper else (normals.low, truncation_point)
    tail_part = TruncatedNormals(normals.centre, normals.sd, *ends)
    return tail * np.abs(tail_part.compute_moments()[0] - t)


@compute_partial_moment.register
def _compute_gamma_moment(gammas: Gammas, t: Floats, upper: bool) -> Floats:
    return _compute_from_size_bias(gammas, Gammas(gammas.shape + 1, gammas.rate), t, upper)


@compute_partial_moment.register
def _compute_beta_moment(betas: Betas, t: Floats, upper: bool) -> Floats:
    return _compute_from_size_bias(betas, Betas(betas.a + 1, betas.b), t, upper)


@compute_partial_moment.register
def _compute_inverse_gamma_moment(
    inverse_gammas: InverseGammas, t: Floats, upper: bool
) -> Floats | None:
    if inverse_gammas.shape.min() > 1:
        return _compute_from_size_bias(
            inverse_gammas, InverseGammas(inverse_gammas.shape - 1, inverse_gammas.scale), t, upper
        )
    if not upper:
        return None
    has_infinite_mean = inverse_gammas.shape <= 1
    finite_mean_gammas = InverseGammas(
        np.where(has_infinite_mean, 2, inverse_gammas.shape), inverse_gammas.scale
    )
    biased = InverseGammas(finite_mean_gammas.shape - 1, finite_mean_gammas.scale)
    return np.where(
        has_infinite_mean, np.inf, _compute_from_size_bias(finite_mean_gammas, biased, t, upper)
    )


@compute_partial_moment.register
def _compute_quadrature_moment(integrated: QuadratureComponent, t: Floats, upper: bool) -> Floats:
    integrals, rows = integrated.integrals, integrated.rows
    v = np.broadcast_to(integrals.prior.link.forward(t), rows.shape)
    end = np.full(len(rows), np.inf)
    tail_part = PanelIntegrals(
        integrals.data.take(rows), integrals.prior, (v, end) if upper else (-end, v)
    )
    tail = np.exp(tail_part.log_total - integrals.log_total[rows])
    return (tail * np.abs(tail_part.moments[0] - t))[None]


def _compute_from_size_bias(
    original: Component, biased: Component, t: Floats, upper: bool
) -> Floats:
    """Return the partial moment of `original`. `biased` has its density times theta, normalised."""
    mean = original.compute_moments()[0]
    if upper:
        return mean * biased.sf(t) - t * original.sf(t)
    return t * original.cdf(t) - mean * biased.cdf(t)
