"""The summaries and scalar posteriors of one block of rows under joint models, in data units."""

from typing import NamedTuple

import numpy as np

from priorfit.multivariate.engine.patterns import BACKGROUND
from priorfit.multivariate.engine.posterior import MixturePosterior, PatternPrior, summarise_cells
from priorfit.multivariate.engine.rows import RowBlock, Standardiser
from priorfit.multivariate.engine.scalar_posteriors import (
    ScalarPosteriors,
    Targets,
    build_scalar_posteriors,
    iterate_members,
)
from priorfit.numerics.arrays import Floats, compute_min_sd
from priorfit.priors.components import Normals
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

# A contrast's bounds allow for error correlations up to this size, if they are not identified.
_MAX_CORRELATION = 0.6
# Its sign rates allow for positive correlations up to this size, as among metrics of one sample.
_MAX_GUARD_CORRELATION = 0.9
# Signs are least certain if a contrast's estimate is nearly all error: up to this share of it.
_MAX_GUARD_SHRINKAGE = 0.85
# Independent variance, in standard units, that keeps the effects' correlation positive definite.
_MIN_EFFECT_VARIANCE = 1e-3


class JointModel(NamedTuple):
    """A mixture of patterns, with the error model under which it was fitted.

    It `is_anchored` if the data do not identify the error variance of every contrast.
    """

    standardiser: Standardiser
    prior: PatternPrior
    is_anchored: bool = False


class CellSummaries(NamedTuple):
    """Each cell's posterior mean and sd, and its calibrated rates at the null 0.

    `signed_lfsr` is the lfsr, negated where the effect is more probably negative.
    """

    mean: Floats
    sd: Floats
    signed_lfsr: Floats
    lfdr: Floats


def summarise_joint_cells(models: tuple[JointModel, ...], x: Floats, se: Floats) -> CellSummaries:
    """Return the first model's moments, with the largest probabilities under any of `models`."""
    blocks = [model.standardiser.standardise_rows(x, se) for model in models]
    fitted, *others = (
        summarise_cells(block.rows, model.prior, _compute_error_variances(block))
        for model, block in zip(models, blocks, strict=True)
    )
    below, above, null = fitted[2:]
    for other in others:
        below, above, null = np.maximum([below, above, null], other[2:])
    lfsr, units = np.minimum(below, above).clip(0, 1), blocks[0].units
    return CellSummaries(
        fitted.mean * units,
        np.sqrt(fitted.variance) * units,
        np.copysign(lfsr, above - below),
        np.minimum(null, lfsr),
    )


def _compute_error_variances(block: RowBlock) -> Floats:
    """Return the cells' error variances in standard units: one row, if they are equal."""
    rows = slice(0, 1) if block.rows.has_equal_errors else slice(None)
    se = np.where(block.cells.se[rows] > 0, block.cells.se[rows] / block.units[rows], np.inf)
    with np.errstate(over="ignore"):
        return np.maximum(np.square(se), np.finfo(float).tiny)


def build_joint_posteriors(
    model: JointModel, x: Floats, se: Floats, weights: Floats | None
) -> ScalarPosteriors:
    """Build the posteriors of a block's cells or, given `weights`, of its contrasts."""
    block = model.standardiser.standardise_rows(x, se)
    mixture = MixturePosterior(block.rows, model.prior.patterns)
    is_exact, contrasts = block.cells.se == 0, None
    units, offsets = block.units * ~is_exact, block.cells.x * is_exact
    if weights is None:
        error_variances = np.broadcast_to(_compute_error_variances(block), units.shape)
        targets = Targets(block.rows.values, error_variances, units, offsets)
    else:
        contrasts = units * weights
        lengths = np.hypot.reduce(contrasts, axis=1, keepdims=True, initial=0.0)
        divisors = np.where(lengths > 0, lengths, 1)
        contrasts /= divisors
        variances = model.standardiser.compute_error_variances(se, weights * ~is_exact / divisors)
        has_estimate = (block.cells.is_informative | (contrasts == 0)).all(axis=1) & (variances > 0)
        targets = Targets(
            np.einsum("np,np->n", block.rows.values, contrasts)[:, None],
            np.where(has_estimate, variances, np.inf)[:, None],
            lengths,
            (offsets @ weights)[:, None],
        )
    slot_count = int(np.count_nonzero(mixture.responsibilities, axis=0).max())
    members = iterate_members(mixture, model.prior, contrasts, targets.error_variances)
    posteriors = build_scalar_posteriors(members, targets, slot_count)
    if not model.is_anchored or contrasts is None or np.count_nonzero(contrasts, axis=1).max() < 2:
        return posteriors
    guard, blurred = (
        _build_minimax_posterior(model.prior, block, contrasts, targets, posteriors.fitted, *limits)
        for limits in ((_MAX_GUARD_SHRINKAGE, _MAX_GUARD_CORRELATION), (0.5, _MAX_CORRELATION))
    )
    return ScalarPosteriors(
        posteriors.fitted, (*posteriors.guards, guard), (*posteriors.blurred, blurred)
    )


def compute_effect_correlation(prior: PatternPrior) -> Floats:
    """Return the correlation of the effects that are small enough to be shrunk.

    Larger components count as if their variance were that of the errors, since the prior
    contributes little to their posterior errors.
    """
    covariance = _compute_prior_moments(prior, max_variance=1.0)[1]
    covariance += _MIN_EFFECT_VARIANCE * np.eye(len(covariance))
    sd = np.sqrt(np.diag(covariance))
    return np.asarray(covariance / np.outer(sd, sd))


def _compute_prior_moments(
    prior: PatternPrior, max_variance: float = np.inf
) -> tuple[Floats, Floats]:
    """Return the mean and covariance, with each component scaled down to `max_variance`."""
    patterns = [pattern for pattern in prior.patterns if pattern.kind != BACKGROUND]
    weights = np.array([pattern.weight for pattern in patterns])
    mean = weights @ np.array([pattern.mean for pattern in patterns]) / weights.sum()
    covariance = np.zeros((len(mean), len(mean)))
    for pattern in patterns:
        offset = np.outer(pattern.mean - mean, pattern.mean - mean)
        for weight, scale in zip(pattern.weights, pattern.scales, strict=True):
            part = scale * pattern.covariance + offset
            covariance += weight * part / max(part.max() / max_variance, 1)
    return mean, covariance


def _build_minimax_posterior(
    prior: PatternPrior,
    block: RowBlock,
    contrasts: Floats,
    targets: Targets,
    fitted: MixtureBatch,
    max_shrinkage: float,
    max_positive_correlation: float,
) -> MixtureBatch:
    """Build the contrasts' normal posteriors under the least favourable error variance.

    Only the variance T of a contrast's estimate is identified. Shrinking the estimate by half has
    the squared error T / 4, however T divides between effect and error. Less shrinkage suffices
    if the error cannot be half of T. Rows without an estimate keep their `fitted` moments.
    """
    mean, covariance = _compute_prior_moments(prior)
    has_estimate = np.isfinite(targets.error_variances[:, 0])
    totals = np.einsum("np,np->n", contrasts @ covariance, contrasts)
    totals += np.where(has_estimate, targets.error_variances[:, 0], 1)
    terms = contrasts * np.where(block.cells.is_informative, block.cells.se, 0) / block.units
    uncorrelated = np.square(terms).sum(axis=1)
    largest = uncorrelated + np.maximum(
        _MAX_CORRELATION * (np.abs(terms).sum(axis=1) ** 2 - uncorrelated),
        max_positive_correlation * (terms.sum(axis=1) ** 2 - uncorrelated),
    )
    shrinkage = np.minimum(largest / totals, max_shrinkage)
    means = (1 - shrinkage) * targets.estimates[:, 0] + shrinkage * (contrasts @ mean)
    units, sd = targets.units[:, 0], np.sqrt(totals * shrinkage * (1 - shrinkage))
    moments = (targets.offsets[:, 0] + units * means, units * sd)
    means, sd = np.where(has_estimate, moments, fitted.compute_moments())
    normals = Normals(means[None], np.maximum(sd, compute_min_sd(means))[None])
    return MixtureBatch([WeightedComponent(np.ones((1, len(means)), dtype=float), normals)])
