"""The posteriors of cells and of contrasts, as mixtures of univariate normals."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from priorfit.multivariate.engine.posterior import (
    MIN_VARIANCE,
    MixturePosterior,
    PatternPrior,
    compute_cell_moments,
    inflate_variances,
)
from priorfit.numerics.arrays import Floats, Indices, Mask, compute_min_sd
from priorfit.posteriors.evaluator import compute_interval_probabilities
from priorfit.posteriors.prior_uncertainty import build_median_extension_query
from priorfit.priors.components import Normals, PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

# A contrast whose prior variance under a pattern is below this multiple of the pattern's excess
# variance may be exactly null there: its loadings are within about three standard errors of zero.
_MAX_NULL_VARIANCE_RATIO = 9.0
# The guard's null probability for such a contrast. It equals the largest for a cell.
_UNRESOLVED_NULL_PROPORTION = 0.98
# Bound on the guard's prior probability that non-null effects cancel in a difference.
_MAX_EQUAL_PROPORTION = 0.6
# Bound on that event's log Bayes factor, so that its product with a density ratio stays finite.
_MAX_LOG_BAYES_FACTOR = 100.0


class ScalarPosteriors(NamedTuple):
    """The posteriors of scalars, with the alternatives that calibrate their bounds.

    Attributes
    ----------
    fitted : MixtureBatch
        The posterior distributions.
    guards : tuple of MixtureBatch
        A calibrated probability at the null 0 is the maximum over these.
    blurred : tuple of MixtureBatch
        A calibrated interval contains the interval of each of these.
    """

    fitted: MixtureBatch
    guards: tuple[MixtureBatch, ...]
    blurred: tuple[MixtureBatch, ...]

    def compute_bounds(self, level: float) -> Floats:
        """Compute calibrated intervals of shape (2, row_count), which contain the medians."""
        low, high = (np.array(q) for q in compute_interval_probabilities(level))
        lower = np.min([batch.quantile(low) for batch in self.blurred], axis=0)
        upper = np.max([batch.quantile(high) for batch in self.blurred], axis=0)
        query, indices = build_median_extension_query(np.array([lower, upper]))
        return np.asarray(query.compute_values(self.fitted, indices))


class Targets(NamedTuple):
    """Scalars of shape (row_count, target_count), each ``offset + unit * t`` for a standard t.

    Attributes
    ----------
    estimates, error_variances : ndarray
        The unbiased estimate of t and its variance, which is infinite if there is none.
    units, offsets : ndarray
        A scalar with unit 0 is exact.
    """

    estimates: Floats
    error_variances: Floats
    units: Floats
    offsets: Floats


class Member(NamedTuple):
    """One component's posterior for the targets of the rows `indices`, in standard units.

    The guard multiplies its probability by `null_ratios` at zero, and else by `effect_ratios`.
    """

    indices: Indices
    probabilities: Floats
    means: Floats
    variances: Floats
    is_null: Mask
    null_ratios: Floats
    effect_ratios: Floats
    excess_variance: Floats | float
    min_variance: float


def iterate_members(
    mixture: MixturePosterior,
    prior: PatternPrior,
    contrasts: Floats | None,
    error_variances: Floats,
) -> Iterator[Member]:
    """Yield each component's posterior for all cells, or for each row's unit-length contrast."""
    error_factors = np.ones((len(mixture.rows), 1))
    if contrasts is not None:
        # A pattern is least precise in the directions in which correlated errors add up.
        inverse_se = mixture.rows.inverse_se
        sd = np.divide(1, inverse_se, out=np.zeros(inverse_se.shape), where=inverse_se > 0)
        uncorrelated = np.square(contrasts * sd).sum(axis=1, keepdims=True)
        has_estimate = np.isfinite(error_variances) & (uncorrelated > 0)
        has_estimate &= np.count_nonzero(contrasts, axis=1, keepdims=True) > 1
        np.divide(error_variances, uncorrelated, out=error_factors, where=has_estimate)
        np.clip(error_factors, 1, contrasts.shape[1], out=error_factors)
    for indices, (pattern_index, index, probabilities, posterior) in mixture.iterate_components():
        pattern, uncertainty = prior.patterns[pattern_index], prior.uncertainties[pattern_index]
        means, variances, predictions = compute_cell_moments(posterior, slice(None))
        is_null = np.ones((1, len(pattern.mean)), dtype=bool)
        is_null[:, pattern.support] = False
        null_ratios, effect_ratios = predictions.compute_guard_ratios(
            uncertainty.null_proportions[index]
        )
        excess_variance: Floats | float = uncertainty.excess_variance
        if contrasts is not None:
            weights = contrasts[indices]
            excess_variance = excess_variance * error_factors[indices]
            means = np.einsum("np,np->n", means, weights)[:, None]
            roots = posterior.roots @ (weights @ posterior.solver.loadings.T)[:, :, None]
            variances = np.maximum(np.square(roots).sum(axis=1), MIN_VARIANCE)
            # All cells are null at most as often as the one that is least probably null.
            is_used = (weights != 0) & ~is_null
            odds = np.where(is_used, null_ratios / effect_ratios, np.inf)
            cells = odds.argmin(axis=1, keepdims=True)
            null_ratios, effect_ratios = (
                np.take_along_axis(ratios, cells, axis=1) for ratios in (null_ratios, effect_ratios)
            )
            prior_variances = np.square(weights @ pattern.loadings.T).sum(axis=1) * posterior.scale
            prior_means = weights @ pattern.mean
            # Where cells are null at random, the others may be equal, so a difference can be null
            # as often. Its Bayes factor is the Savage-Dickey ratio.
            is_difference = (is_used & (weights > 0)).any(axis=1) & (is_used & (weights < 0)).any(
                axis=1
            )
            proportions = (is_used * uncertainty.null_proportions[index]).max(
                axis=1
            ) * is_difference
            proportions = np.minimum(proportions, _MAX_EQUAL_PROPORTION)
            factors = _compute_density_ratios(
                means[:, 0], variances[:, 0], prior_means, prior_variances
            )
            null_ratios = np.maximum(
                null_ratios, effect_ratios * (factors * proportions / (1 - proportions))[:, None]
            )
            prior_squares = prior_variances + prior_means**2
            is_unresolved = prior_squares[:, None] < _MAX_NULL_VARIANCE_RATIO * excess_variance
            is_unresolved &= is_used.sum(axis=1, keepdims=True) > 1
            null_ratios = np.where(is_unresolved, _UNRESOLVED_NULL_PROPORTION, null_ratios)
            effect_ratios = np.where(is_unresolved, 1 - _UNRESOLVED_NULL_PROPORTION, effect_ratios)
            is_null = ~is_used.any(axis=1, keepdims=True)
        yield Member(
            indices,
            probabilities[:, None],
            means,
            variances,
            is_null,
            null_ratios,
            effect_ratios,
            excess_variance,
            uncertainty.min_variance,
        )


def _compute_density_ratios(
    means: Floats, variances: Floats, prior_means: Floats, prior_variances: Floats
) -> Floats:
    """Return the ratio of a normal posterior's density at zero to its prior's."""
    prior_variances = np.maximum(prior_variances, variances)
    logs = prior_means**2 / prior_variances - means**2 / variances
    logs += np.log(prior_variances) - np.log(variances)
    return np.exp(np.minimum(logs / 2, _MAX_LOG_BAYES_FACTOR))


def build_scalar_posteriors(
    members: Iterable[Member], targets: Targets, slot_count: int
) -> ScalarPosteriors:
    """Combine `members`, of which each row has at most `slot_count`, into mixtures."""
    shape = targets.estimates.shape
    # A row's members fill consecutive slots, so a component costs nothing in rows that omit it.
    arrays = np.zeros((8, slot_count, *shape))
    weights, guard_weights, all_weights, means, variances, inflated, blurred_means, blurred = arrays
    null_masses, guard_null_masses = np.zeros((2, *shape))
    next_slots = np.zeros(shape[0], dtype=np.intp)
    for member in members:
        rows, probabilities = member.indices, member.probabilities
        slots = (next_slots[rows], rows)
        next_slots[rows] += 1
        error_variances = targets.error_variances[rows]
        non_null = probabilities * ~member.is_null
        null_masses[rows] += probabilities - non_null
        guard_null_masses[rows] += non_null * member.null_ratios
        weights[slots], all_weights[slots] = non_null, probabilities
        guard_weights[slots] = non_null * member.effect_ratios
        means[slots], variances[slots] = member.means, member.variances
        inflated[slots] = inflate_variances(
            member.variances, member.excess_variance, error_variances
        )
        # Independent variance in the prior moves the posterior toward the estimate.
        added = np.maximum(member.min_variance - member.variances, member.excess_variance)
        retained = 1 / (1 + added / error_variances)
        blurred_means[slots] = retained * member.means + (1 - retained) * targets.estimates[rows]
        blurred[slots] = np.maximum(
            retained * (retained * member.variances + added), member.variances
        )
    guard_null_masses += null_masses
    return ScalarPosteriors(
        _build_batch(targets, null_masses, weights, means, variances),
        (
            _build_batch(targets, null_masses, weights, means, inflated),
            _build_batch(targets, guard_null_masses, guard_weights, means, inflated),
        ),
        (_build_batch(targets, np.zeros(shape), all_weights, blurred_means, blurred),),
    )


def _build_batch(
    targets: Targets, null_masses: Floats, weights: Floats, means: Floats, variances: Floats
) -> MixtureBatch:
    """Normalise a mixture of an atom at t = 0 and normals, and convert it to data units."""
    is_exact = targets.units == 0
    null_masses, weights = np.where(is_exact, 1, null_masses), weights * ~is_exact
    totals, units = null_masses + weights.sum(axis=0), np.where(is_exact, 1, targets.units)
    means = targets.offsets + units * means
    sd = units * np.sqrt(np.where(weights > 0, variances, 1))
    sd = np.maximum(sd, compute_min_sd(means))
    normals = Normals(means.reshape(len(means), -1), sd.reshape(len(means), -1))
    parts = [WeightedComponent((weights / totals).reshape(len(means), -1), normals)]
    if null_masses.any():
        locations = targets.offsets.reshape(1, -1) if targets.offsets.any() else np.zeros((1, 1))
        atoms = WeightedComponent((null_masses / totals).reshape(1, -1), PointMasses(locations))
        parts.insert(0, atoms)
    return MixtureBatch(parts)
