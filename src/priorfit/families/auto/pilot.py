"""The pilot NPMLE, whose location and scale set the grid and the hyperpriors of `auto`."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from priorfit import mixing
from priorfit.data import Data, summarise
from priorfit.numerics.arrays import Floats
from priorfit.numerics.roots import find_first_roots
from priorfit.priors import Discrete
from priorfit.solvers.result import SolverResult

# Rows that resolve more locations than this have more detail than the grid can represent. Their
# widths are then inflated, so that they resolve locations at about the second number of quantiles.
_MAX_RESOLVED_LOCATION_COUNT = 400
_INFLATED_QUANTILE_COUNT = 150
# At this distance from a row, in its widths, the resolution that it provides is half as fine.
_RESOLUTION_DECAY_DISTANCE = 2.0
# The gap between adjacent estimates counts as at most this many resolved locations.
_MAX_LOCATIONS_PER_GAP = 4
# The NPMLE's default tolerance, in log-likelihood, with a lower iteration limit to bound the time.
_TOLERANCE = 0.005
_MAX_ITERATIONS = 100
# The robust location and scale are those of a t distribution with this many degrees of freedom,
# after this many EM iterations.
_ROBUST_DF = 3
_ROBUST_ITERATION_COUNT = 25
# Candidates may have an atom at the null only if a pilot atom is within this distance of it, in
# units of the larger of `scale` and `typical_width`.
_MAX_NULL_DISTANCE = 20.0
# The absolute tolerance on the logarithm of the typical width.
_LOG_WIDTH_TOLERANCE = 1e-10
# The smallest scale, in floating-point spacings, so that the grid around the centre is not empty.
_MIN_SCALE_ULPS = 16


@dataclass(frozen=True, eq=False)
class PilotFit:
    """Rows with their pilot NPMLE. Locations and lengths are on the stabilised scale.

    Attributes
    ----------
    data : Data
        The compressed rows.
    solver_result : SolverResult
        The result of the NPMLE solver, with the pilot prior as its parameters.
    total_weight : float
        The sum of the rows' weights.
    typical_width : float
        The width of equally precise rows that would resolve as much detail as `data`.
    atoms : ndarray of shape (atom_count,)
        The atoms of the pilot prior.
    inflated_widths : ndarray of shape (atom_count,)
        The lower limit that was imposed on the widths of rows near each atom, or 0. The atom may
        represent values of theta over this distance.
    centre, scale : float
        A robust mean and sd of the pilot prior. `scale` is never below the rows' resolution.
    support : ndarray of shape (2,)
        The bounds of theta.
    """

    data: Data
    solver_result: SolverResult[Discrete]
    total_weight: float
    typical_width: float
    atoms: Floats
    inflated_widths: Floats
    centre: float
    scale: float
    support: Floats

    @property
    def prior(self) -> Discrete:
        """The pilot prior, on the scale of theta."""
        return self.solver_result.parameters

    @property
    def null(self) -> float | None:
        """The theta at which an atom is expected: the default null, or else a rate of 0.

        It is None if neither exists, or if it is far from the pilot's atoms.
        """
        null = self.data.default_null
        if null is None and np.isfinite(self.support[0]):
            null = self.data.support[0]
        if null is None:
            return None
        distance = np.abs(self.atoms - self.data.stabilise(np.array(null))).min()
        return null if distance < _MAX_NULL_DISTANCE * max(self.scale, self.typical_width) else None

    @property
    def interior_centre(self) -> float:
        """`centre`, clipped to lie strictly inside the support."""
        margin = min(self.scale, np.ptp(self.support) / 2) / 2
        return float(np.clip(self.centre, self.support[0] + margin, self.support[1] - margin))

    def convert_to_theta(self, u: Floats) -> Floats:
        """Convert stabilised values to theta, clipped to the support."""
        return np.clip(self.data.unstabilise(np.clip(u, *self.support)), *self.data.support)


def fit_pilot(rows: Data) -> PilotFit:
    """Fit the pilot NPMLE to compressed `rows`, and compute its robust location and scale."""
    result, inflated_widths = _fit_coarse_npmle(rows)
    total_weight, width = float(rows.weights.sum()), _compute_typical_width(rows)
    prior = result.parameters
    atoms, support = rows.stabilise(prior.atoms), rows.get_stabilised_support()
    # The rates of rare events are much less than one width from the bound of the support.
    bound_distance = np.abs(rows.stabilise(np.array(prior.mean())) - support).min()
    # Even without any event, the rate could be a few events divided by the total exposure.
    min_scale = min(width, np.hypot(bound_distance, 3 * width / np.sqrt(total_weight)))
    centre = float(rows.stabilise(np.array(prior.median())))
    min_scale = max(min_scale, _MIN_SCALE_ULPS * float(np.spacing(abs(centre))))
    variance = min_scale**2
    for _ in range(_ROBUST_ITERATION_COUNT):
        weights = prior.weights * (_ROBUST_DF + 1) / (_ROBUST_DF + (atoms - centre) ** 2 / variance)
        centre += weights @ (atoms - centre) / weights.sum()
        variance = weights @ (atoms - centre) ** 2 + min_scale**2
    scale = float(np.sqrt(variance))
    return PilotFit(
        rows, result, total_weight, width, atoms, inflated_widths, centre, scale, support
    )


def _fit_coarse_npmle(rows: Data) -> tuple[SolverResult[Discrete], Floats]:
    """Fit the NPMLE, with inflated widths if it would otherwise need too many atoms.

    Return the solver's result, and the lower limit on the widths at each atom.
    """
    estimates = rows.stabilise(rows.estimate())
    order = np.argsort(estimates)
    estimates, widths = estimates[order], np.broadcast_to(rows.compute_effective_width(), len(rows))
    min_widths = np.zeros(len(rows))
    if _count_resolved_locations(estimates, widths[order]) > _MAX_RESOLVED_LOCATION_COUNT:
        # The limit is half the distance that contains a fixed weight, on the denser side.
        ranks = np.cumsum(rows.weights[order]) - rows.weights[order] / 2
        rank_steps = np.array([[-1], [1]]) * rows.weights.sum() / _INFLATED_QUANTILE_COUNT
        distances = np.abs(
            np.interp(ranks + rank_steps, ranks, estimates, left=np.inf, right=np.inf) - estimates
        )
        min_widths[order] = np.nan_to_num(distances.min(axis=0), posinf=0) / 2
        widths = np.where(min_widths > widths, min_widths, rows.width())
        rows = summarise(rows.inflate_widths(widths), coarseness=2).rows()
    result = mixing.fit_mixing_distribution(rows, rows.support, None, _TOLERANCE, _MAX_ITERATIONS)
    return result, np.interp(rows.stabilise(result.parameters.atoms), estimates, min_widths[order])


def _count_resolved_locations(estimates: Floats, widths: Floats) -> float:
    """Return the range of the sorted `estimates`, in units of the local resolution.

    A precise row also refines the resolution at its imprecise neighbours.
    """
    offsets = (estimates - estimates[len(estimates) // 2]) / _RESOLUTION_DECAY_DISTANCE
    left_resolution = np.minimum.accumulate(widths - offsets) + offsets
    right_resolution = np.minimum.accumulate((widths + offsets)[::-1])[::-1] - offsets
    resolution = np.clip(np.minimum(left_resolution, right_resolution), widths.min(), widths)
    counts = np.diff(estimates) / np.minimum(resolution[1:], resolution[:-1])
    return float(np.minimum(counts, _MAX_LOCATIONS_PER_GAP).sum())


def _compute_typical_width(data: Data) -> float:
    """Return the width of equally precise rows that would resolve as much detail as `data`.

    A row's information on detail of size d is proportional to (d**2 / (d**2 + width**2))**2. The
    target for the mean information equals that of many rows, so that a few very precise rows
    cannot determine the result.
    """
    log_widths, total_weight = (
        np.log(np.broadcast_to(data.compute_effective_width(), len(data))),
        data.weights.sum(),
    )
    target = min(0.25, 3 / np.sqrt(total_weight))
    log_offset = np.log(1 / np.sqrt(target) - 1) / 2

    def compute_residual_and_slope(log_width: Floats) -> tuple[Floats, Floats]:
        reliability = special.expit(2 * (log_width[:, None] - log_offset - log_widths))
        ratio = reliability**2 @ data.weights / (total_weight * target)
        slope = 4 * reliability**2 * (1 - reliability) @ data.weights / (total_weight * target)
        return ratio - 1, slope

    lower, upper = log_widths.min(keepdims=True), log_widths.max(keepdims=True)
    roots = find_first_roots(
        compute_residual_and_slope, lower, upper, lower / 2 + upper / 2, _LOG_WIDTH_TOLERANCE
    )
    return float(np.exp(roots[0]))
