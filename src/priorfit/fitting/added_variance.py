"""The variance that the rows cannot exclude around each member of a fitted prior.

On the stabilised scale, each member and each row's likelihood are taken as normal. A member then
gets a flat hyperprior on its location and a nearly flat one on an additional standard deviation.
`build_kernel_mixture` converts the widened members back to a prior for theta.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.data import Data
from priorfit.data.normal import LocationData
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import build_kernels
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    compute_min_sd,
    exponentiate_differences,
    find_run_starts,
    iterate_blocks,
)
from priorfit.priors import Discrete, Members, Mixture, Prior
from priorfit.priors.components import Component, InverseGammas, Normals, PointMasses, Uniforms

#: The posterior of the additional variance is reduced to three strata with these probabilities.
STRATUM_PROBABILITIES = np.array([0.5, 0.38, 0.12])
_STRATUM_MEDIANS = np.cumsum(STRATUM_PROBABILITIES) - STRATUM_PROBABILITIES / 2
# The hyperprior of the additional sd is half-Cauchy with this scale, in marginal sds of a row. It
# is flat wherever three or more rows inform the member, and proper for one or two.
_HYPERPRIOR_SCALE = 8.0
# The additional sd is integrated over a logarithmic grid, whose ends are these multiples of the
# smallest sd that the rows could resolve and of the largest marginal sd.
_GRID_SIZE, _GRID_START, _GRID_STOP = 48, 0.1, 50.0
# Rows whose widths share a half octave are pooled, which makes the integration cheap.
_WIDTH_BINS_PER_OCTAVE = 2
# Bounds the factor n / (n - 2) on the variance of a location that one or two rows determine.
_MIN_RESIDUAL_FRACTION = 0.1
# Kernels whose sd is this fraction of their spacing add up to a density without deep troughs.
_SPACING_FRACTION = 0.35
# The rows resolve a gap between members of this many standard errors, so it is not filled.
_RESOLVED_GAP = 4.0
# A member's neighbour is the first one beyond this fraction of its own weight, which skips the
# traces of mass that some solvers leave between the atoms.
_NEIGHBOUR_FRACTION = 0.25
# The dispersion exceeds 1 by at most this many of its standard errors, so outliers add little.
_MAX_EXCESS_SDS = 3.0
# A density within this many standard errors of an atom can be part of the same peak, until the
# kurtosis of the two has about this z statistic.
_PEAK_WIDTH, _RESOLVED_PEAK_Z = 1.5, 4.0
# Squared standardised distances are capped before they are raised to a power, to prevent overflow.
_MAX_SQUARED_DISTANCE = 1e6
# Likelihoods of counts and variances are skewed, so the normal approximation overstates their
# information. This factor restores the coverage in simulations with 10 to 30 rows.
_SKEWED_INFLATION = 1.5
# Below this fraction of a row's marginal variance, only the mean of the strata matters. They are
# then made equal, so that they share one kernel.
_MAX_POOLED_VARIANCE = 0.1
# A standard normal is a mixture of centred uniforms whose half-widths have a chi distribution
# with 3 degrees of freedom. This is a four-point quadrature of that distribution.
_HALF_WIDTHS, _HALF_WIDTH_WEIGHTS = np.array([[0.85, 1.7, 2.7, 4.2], [0.33, 0.49, 0.17, 0.01]])
# On a logarithmic scale, a greater variance makes the quantiles of an inverse gamma overflow.
_MAX_LOG_VARIANCE = 9.0
# A kernel that is censored with less than this probability adds no atom at the bound.
_MIN_CENSORED_FRACTION = 1e-3
# A bound's atom gets half of the mass beyond it if the kernel's sd is 1 / this standard errors.
_CENSORING_DECAY = 1.5


class NormalMembers(NamedTuple):
    """A prior as a normal mixture on the stabilised scale. Each array has shape (member_count,)."""

    weights: Floats
    centres: Floats
    variances: Floats


def approximate_members(prior: Prior, rows: Data) -> NormalMembers:
    """Return a normal approximation to each member of `prior`, in the order of its parts."""
    parts = prior.batch.parts
    centres, variances = np.hstack([_locate_members(part.component, rows) for part in parts])
    return NormalMembers(np.concatenate([part.weights[:, 0] for part in parts]), centres, variances)


class AddedVariances(NamedTuple):
    """Stabilised variances that describe the estimation error of a prior."""

    #: The variance to add to each member, of shape (3, member_count). The first axis is that of
    #: `STRATUM_PROBABILITIES`.
    strata: Floats
    #: The part of the first stratum that is sampling error, and not ambiguity of shape.
    sampling: Floats
    #: The noise variance of the rows that inform each member.
    noise: Floats
    #: The part of a narrow prior's variance that the rows do not show.
    unsupported: float


def estimate_added_variances(members: NormalMembers, rows: Data) -> AddedVariances:
    """Return the variances that the compressed `rows` cannot exclude around `members`."""
    counts, noise = _count_informative_rows(members, rows)
    typical_noise = np.exp(np.average(np.log(noise), axis=1, weights=counts))
    centre, variance = compute_moments(members)
    dispersion, unsupported, is_symmetric = 1.0, 0.0, bool(np.isinf(rows.support).all())
    # The residuals of a wider prior depend on its shape too much to be compared with its variance.
    if variance < noise.min():
        ratio, mean_noise = _measure_dispersion(rows, centre)
        unsupported = float(np.clip(variance - (ratio - 1) * mean_noise, 0, variance))
        # The dispersion is 1 at an interior maximum of the likelihood. It can be less for one
        # atom, which is on the boundary, and more where a penalty or a constraint narrows the fit.
        # Skewness also raises it, so only symmetric likelihoods may exceed 1.
        max_dispersion = 1 + is_symmetric * _MAX_EXCESS_SDS * np.sqrt(
            2 / max(rows.weights.sum(), 1)
        )
        dispersion = float(
            np.clip(ratio / (1 + variance / mean_noise), variance > 0, max_dispersion)
        )
    added = np.empty((len(STRATUM_PROBABILITIES), len(counts)))
    for block in iterate_blocks(
        len(counts), 4 * BLOCK_ENTRY_COUNT // (_GRID_SIZE * noise.shape[1])
    ):
        marginal = members.variances[block, None] + noise[block]
        added[:, block] = _integrate_hyperprior(counts[block], marginal, dispersion)
    if not is_symmetric:
        added *= _SKEWED_INFLATION
    sampling = added[0].copy()
    added += _compute_spacing_variances(members, typical_noise)
    added += _compute_peak_variances(members, typical_noise, float(rows.weights.sum()))
    is_pooled = added[-1] < _MAX_POOLED_VARIANCE * (members.variances + typical_noise)
    added[:, is_pooled] = STRATUM_PROBABILITIES @ added[:, is_pooled]
    return AddedVariances(added, sampling, typical_noise, unsupported)


def compute_moments(members: NormalMembers) -> tuple[float, float]:
    """Return the stabilised mean and variance of the mixture."""
    centre = float(members.weights @ members.centres)
    return centre, float(members.weights @ (members.variances + (members.centres - centre) ** 2))


def _compute_spacing_variances(members: NormalMembers, noise: Floats) -> Floats:
    """Return the variance that spreads each narrow member towards its neighbours.

    Maximum likelihood replaces a smooth density by atoms one or two standard errors apart, however
    many rows there are. `noise` is the noise variance of each member's rows.
    """
    order, added = np.argsort(members.centres, kind="stable"), np.zeros(len(noise))
    for indices in (order, order[::-1]):
        weights, centres, variances = (values[indices] for values in members)
        cumulative = np.cumsum(weights)
        skipped_mass = np.minimum(_NEIGHBOUR_FRACTION * weights, (cumulative[-1] - cumulative) / 2)
        neighbours = np.minimum(
            np.searchsorted(cumulative, cumulative + skipped_mass), len(order) - 1
        )
        gaps = (centres[neighbours] - centres) ** 2
        unfilled = np.maximum(_SPACING_FRACTION**2 * gaps - variances - variances[neighbours], 0)
        unresolved = np.exp(
            -((np.minimum(gaps / noise[indices], _MAX_SQUARED_DISTANCE) / _RESOLVED_GAP**2) ** 2)
        )
        # Light neighbours are no evidence that a heavy member is spread out.
        balance = np.clip(2 * (cumulative[neighbours] - cumulative), 0, weights) / weights
        added[indices] = np.maximum(added[indices], unfilled * unresolved * balance)
    return added


def _compute_peak_variances(members: NormalMembers, noise: Floats, row_count: float) -> Floats:
    """Return the variance that merges the heaviest atom with the narrow densities around it.

    Few rows cannot tell an atom within a narrow slab from one smooth peak of the same variance.
    """
    added = np.zeros(len(noise))
    is_atom = members.variances == 0
    if is_atom.any():
        index = np.argmax(members.weights * is_atom)
        squares = members.variances + (members.centres - members.centres[index]) ** 2
        squares = np.minimum(squares / noise[index], _MAX_SQUARED_DISTANCE)
        weights = members.weights * np.exp(-((squares / _PEAK_WIDTH**2) ** 2))
        total, squares = weights.sum(), squares * ~is_atom
        variance = weights @ squares / total
        # The z statistic of the excess kurtosis, whose sampling variance is 24 / n.
        z = 3 * (weights @ squares**2 / total - variance**2) * np.sqrt(row_count * total / 24)
        added[index] = variance * noise[index] / (1 + (z / _RESOLVED_PEAK_Z) ** 2)
    return added


def _locate_members(component: Component, rows: Data) -> Floats:
    """Return the stabilised centres and variances, of shape (2, member_count)."""
    if np.isinf(rows.support).all() or isinstance(component, PointMasses | Normals):
        centre, variance = component.compute_moments()
    else:
        # Quantiles exist where moments do not, and commute with the stabilising map.
        levels = special.ndtr(np.array([-1.0, 0.0, 1.0]))
        low, centre, high = (component.quantile(np.array(level)) for level in levels)
        mean, variance = component.compute_moments()
        # A kind without an accurate quantile formula returns NaN, and its moments are finite.
        with np.errstate(invalid="ignore"):
            low = np.where(np.isnan(low), mean - np.sqrt(variance), low)
        high = np.where(np.isnan(high), mean + np.sqrt(variance), high)
        centre = np.where(np.isnan(centre), mean, centre)
        variance = ((_stabilise(high, rows) - _stabilise(low, rows)) / 2) ** 2
    return np.array(np.broadcast_arrays(_stabilise(centre, rows), variance))[:, :, 0]


def _stabilise(theta: Floats, rows: Data) -> Floats:
    low, high = rows.support
    is_logarithmic = np.isfinite(low) and np.isinf(rows.get_stabilised_support()[0])
    return rows.stabilise(np.clip(theta, low + is_logarithmic * np.finfo(float).tiny, high))


def _compute_noise_variances(rows: Data) -> Floats:
    # Heavy-tailed errors have a finer resolution, and less information than their width says.
    inflation = rows.width() / rows.resolution() if isinstance(rows, LocationData) else 1.0
    return np.broadcast_to(inflation * rows.compute_effective_width() ** 2, len(rows))


def _count_informative_rows(members: NormalMembers, rows: Data) -> tuple[Floats, Floats]:
    """Return row counts and their noise variances, both of shape (member_count, bin_count).

    A row counts fully for every member that gives it at least its posterior mean density.
    Unlike posterior probabilities, such counts do not fall when a member is split into several.
    """
    noise = _compute_noise_variances(rows)
    order = np.argsort(noise)
    noise, weights = noise[order], rows.weights[order]
    estimates = rows.stabilise(rows.estimate())[order]
    bins = np.floor(np.log2(noise / noise[0]) * _WIDTH_BINS_PER_OCTAVE / 2)
    starts = find_run_starts(bins)
    bin_indices = np.searchsorted(bins[starts], bins)
    counts, precisions = np.zeros((2, len(members.weights), len(starts)))
    for block in iterate_blocks(len(rows), 4 * BLOCK_ENTRY_COUNT // len(counts)):
        marginal = members.variances[:, None] + noise[block]
        logs = -((estimates[block] - members.centres[:, None]) ** 2 / marginal + np.log(marginal))
        logs /= 2
        densities = exponentiate_differences(logs, logs.max(axis=0))
        reference = members.weights @ densities**2 / (members.weights @ densities)
        contributions = np.minimum(densities / reference, 1) * weights[block]
        run_starts = find_run_starts(bin_indices[block])
        columns = bin_indices[block][run_starts]
        ratios = noise[starts[bin_indices[block]]] / noise[block]
        counts[:, columns] += np.add.reduceat(contributions, run_starts, axis=1)
        precisions[:, columns] += np.add.reduceat(contributions * ratios, run_starts, axis=1)
    return counts, noise[starts] * (counts / precisions)


def _measure_dispersion(rows: Data, centre: float) -> tuple[float, float]:
    """Return the mean squared standardised residual at `centre`, and the mean noise variance."""
    widths = np.sqrt(_compute_noise_variances(rows))
    # Pearson residuals are unbiased for small counts, which stabilised residuals are not.
    ends = np.clip(centre + np.array([[-0.5], [0.5]]) * widths, *rows.get_stabilised_support())
    errors = np.diff(rows.unstabilise(ends), axis=0)[0]
    residuals = rows.estimate() - rows.unstabilise(np.array(centre))
    squares = np.divide(residuals, errors, out=np.ones(len(rows)), where=errors > 0) ** 2
    weights = rows.weights * (widths.min() / widths) ** 2
    ratio, noise = np.average([squares, widths**2], axis=1, weights=weights)
    return float(ratio), float(noise)


def _integrate_hyperprior(counts: Floats, marginal: Floats, dispersion: float) -> Floats:
    """Return the strata of the added variance. Both arrays have shape (member_count, bin_count)."""
    totals = counts.sum(axis=1, keepdims=True)
    counts = counts / np.minimum(totals, 1)
    totals = np.maximum(totals, 1)
    typical = np.exp((counts * np.log(marginal)).sum(axis=1, keepdims=True) / totals)
    start = _GRID_START**2 * marginal[:, :1] / np.sqrt(totals)
    stop = _GRID_STOP**2 * marginal[:, -1:]
    extra_variances = start * (stop / start) ** np.linspace(0, 1, _GRID_SIZE)
    ratios = marginal[:, None] / (marginal[:, None] + extra_variances[:, :, None])
    log_likelihood = np.einsum("kgb,kb->kg", np.log(ratios) - dispersion * (ratios - 1), counts) / 2
    location_variance = 1 / np.einsum("kgb,kb->kg", ratios, counts / marginal)
    log_hyperprior = np.log(extra_variances) / 2 - np.log1p(
        extra_variances / (_HYPERPRIOR_SCALE**2 * typical)
    )
    logs = log_likelihood + np.log(location_variance) / 2 + log_hyperprior
    posterior = exponentiate_differences(logs, logs.max(axis=1, keepdims=True))
    cumulative = np.cumsum(posterior, axis=1)
    levels = (cumulative - posterior / 2) / cumulative[:, -1:]
    # The location omits two rows: one is the row itself, and one determines the variance.
    added = extra_variances + location_variance / np.maximum(1 - 2 / totals, _MIN_RESIDUAL_FRACTION)
    pairs = zip(levels, np.log(added), strict=True)
    return np.exp([np.interp(_STRATUM_MEDIANS, *pair) for pair in pairs]).T


def build_kernel_mixture(members: NormalMembers, rows: Data, bounds: tuple[float, float]) -> Prior:
    """Return `members` as a prior within `bounds`. A bound that is crossed gets an atom."""
    sds = np.maximum(np.sqrt(members.variances), compute_min_sd(members.centres))
    with np.errstate(divide="ignore"):
        ends = rows.stabilise(np.array(bounds))
    centres = np.clip(members.centres, *ends)
    censored = special.ndtr(np.array([ends[0] - centres, centres - ends[1]]) / sds)
    # A kernel much wider than an error would otherwise pull every nearby row onto the bound.
    censored /= 1 + (_CENSORING_DECAY * sds / row_statistics.compute_typical_width(rows)) ** 2
    censored *= censored > _MIN_CENSORED_FRACTION
    weights = members.weights * (1 - censored.sum(axis=0))
    if bounds == rows.support:
        interior: Prior = Members.of(_match_kernels(centres, sds, rows), weights)
    else:
        half_widths = np.outer(_HALF_WIDTHS, sds)
        low, high = (
            np.clip(rows.unstabilise(np.clip(centres + side * half_widths, *ends)), *bounds)
            for side in (-1, 1)
        )
        uniforms = Uniforms(low.reshape(-1, 1), high.reshape(-1, 1))
        interior = Members.of(uniforms, np.outer(_HALF_WIDTH_WEIGHTS, weights).ravel())
    atom_weights = censored @ members.weights
    if not atom_weights.any():
        return interior
    atoms = Discrete(np.array(bounds)[atom_weights > 0], atom_weights[atom_weights > 0])
    return Mixture([interior, atoms], [weights.sum(), atom_weights.sum()])


def _match_kernels(centres: Floats, sds: Floats, rows: Data) -> Component:
    """Return the likelihood's kernels with these stabilised moments."""
    if np.isinf(rows.support).all():
        return rows.kernel.from_moments(centres[:, None], sds[:, None])
    if rows.kernel is InverseGammas:
        # The moments of log(theta) are matched, since theta's would be dominated by the tail.
        shape = 1 / np.minimum(sds[:, None] ** 2, _MAX_LOG_VARIANCE) + 0.5
        return InverseGammas(shape, rows.unstabilise(centres[:, None] + special.digamma(shape)))
    # A normal that is reflected at both ends of the support is nearly uniform from this sd up.
    return build_kernels(rows, centres, np.minimum(sds, np.ptp(rows.get_stabilised_support()) / 3))
