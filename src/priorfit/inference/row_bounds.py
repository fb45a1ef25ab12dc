"""The range of a row's posterior mean or tail probability over a confidence set of priors."""

import numpy as np

from priorfit.data import Data
from priorfit.inference.confidence_set import ConfidenceSet, Region, compute_control_points
from priorfit.inference.fractional_programme import minimise_ratio
from priorfit.numerics.arrays import Floats

# The grid covers a row's likelihood down to this log ratio, which is 12 standard errors.
_GRID_DROP = 72.0
# Beyond the grid, mass has less effect than at its end, provided that the bound lies inside the
# interval for this log ratio. Otherwise the bound is the end of the parameter space.
_BOUND_DROP = 50.0
# Grid spacing as a fraction of the row's width, where the region's own grid is coarser.
_GRID_SPACING = 0.25
# Limits on the likelihood relative to the marginal density, which keep the Newton matrix finite.
_MIN_LIKELIHOOD, _MIN_MARGINAL = 1e-100, 1e-12


def compute_row_bounds(
    confidence_set: ConfidenceSet, row: Data, threshold: float | None, sides: tuple[int, ...]
) -> list[float]:
    """Bound the posterior mean of one `row`, or with `threshold` the probability of exceeding it.

    `sides` holds 1 for the lower bound and -1 for the upper bound.
    """
    estimate, width = row.estimate().item(), row.width().item()
    location = float(row.stabilise(np.array(estimate)))
    region = confidence_set.get_region(location, width)
    nodes = _build_nodes(region, row, threshold)
    midpoints = (nodes[1:] + nodes[:-1]) / 2
    # The ends and the threshold are vertices of the convex hull, since the curve breaks there.
    vertices = np.append(nodes[[0, -1]], [] if threshold is None else [threshold, threshold])
    points = np.concatenate([nodes, midpoints, vertices])

    def build_columns(values: Floats) -> Floats:
        at_nodes, at_midpoints, at_vertices = np.split(values, [len(nodes), 2 * len(nodes) - 1])
        return np.concatenate([compute_control_points(at_nodes, at_midpoints), at_vertices])

    locations = np.clip(row.stabilise(points), *region.locations[[0, -1]])
    probabilities = build_columns(region.interpolate_probabilities(locations))
    with np.errstate(divide="ignore"):
        marginal = np.exp(row.log_ratio(region.atoms)) @ region.atom_weights
        likelihoods = np.exp(row.log_ratio(points)) / max(marginal, _MIN_MARGINAL)
    likelihoods = np.maximum(likelihoods, _MIN_LIKELIHOOD)
    denominators, column_theta = build_columns(likelihoods), points[len(nodes) :]
    # Far in the tails, where the likelihood is negligible, a parabola does not follow it.
    is_tail = denominators < likelihoods[len(nodes) :] / 2
    denominators[is_tail] = likelihoods[len(nodes) :][is_tail]
    if threshold is not None:
        is_above = column_theta > threshold
        is_above[-1] = True
        # An atom just above the threshold is indistinguishable from one at it, and likewise below.
        numerators, origin, unit = denominators * is_above, 0.0, 1.0
        inner_limits = limits = (0.0, 1.0)
    else:
        origin, unit = estimate, float(np.ptp(row.reach(0.5)))
        numerators = build_columns(likelihoods * (points - origin) / unit)
        numerators[is_tail] = (denominators * (column_theta - origin) / unit)[is_tail]
        low, high = row.reach(_BOUND_DROP)
        inner_limits, limits = (low.item(), high.item()), row.support
    bounds = []
    for side in sides:
        with np.errstate(over="ignore"):
            ratio = minimise_ratio(side * numerators, denominators, probabilities, region.ball)
        bound, end = origin + side * unit * ratio, int(side < 0)
        is_inside = side * (bound - inner_limits[end]) > 0
        bounds.append(float(np.clip(bound, *limits)) if is_inside else limits[end])
    return bounds


def _build_nodes(region: Region, row: Data, threshold: float | None) -> Floats:
    """Return values of theta that resolve both the region's cells and the row's likelihood."""
    low, high = row.stabilise(np.concatenate(row.reach(_GRID_DROP)))
    spacing = _GRID_SPACING * row.width().item()
    own = np.linspace(low, high, int(np.ceil((high - low) / spacing)) + 1)
    region_spacings = np.diff(region.locations, prepend=-np.inf, append=np.inf)
    is_needed = region_spacings[np.searchsorted(region.locations, own)] > spacing
    nodes = row.unstabilise(np.append(region.locations, own[is_needed]))
    return np.unique(nodes if threshold is None else np.append(nodes, threshold))
