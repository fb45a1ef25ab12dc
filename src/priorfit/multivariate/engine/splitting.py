"""The test for a pattern whose rows mix two covariance matrices, and its division into both."""

from dataclasses import replace

import numpy as np

from priorfit.multivariate.engine.patterns import LEARNED, Pattern
from priorfit.multivariate.engine.posterior import iterate_posteriors
from priorfit.multivariate.engine.sampling import RowSample
from priorfit.multivariate.engine.updates import compute_block_size, update_pattern
from priorfit.numerics.arrays import Floats, iterate_blocks

# Rows with a lower responsibility for the pattern do not enter the test.
_MIN_RESPONSIBILITY = 0.1
# The test uses this many principal components of the effects at most, and this many rows for each
# at least.
_MAX_DIMENSION = 8
_MIN_ROWS_PER_DIMENSION = 8
# A component with less than this fraction of the largest variance is mostly noise.
_MIN_VARIANCE_RATIO = 0.01
_WHITENING_STEP_COUNT = 3
# Each part of a split keeps this share of the other's rows, so that rows can change sides.
_MIN_MEMBERSHIP = 0.03
# The statistic must reach this fraction of the Marchenko-Pastur edge. A merge undoes a bad split.
_EDGE_FRACTION = 0.9


def split_pattern(sample: RowSample, pattern: Pattern, responsibilities: Floats) -> list[Pattern]:
    """Return two patterns for the rows of `pattern`, or none if one normal shape describes them.

    For one elliptical distribution, whitened rows have uniform directions z. A mixture gives some
    quadratic form ``z @ A @ z`` an excess variance, and that form's sign separates its parts.
    """
    totals = responsibilities.sum(axis=0)
    indices = np.flatnonzero(totals > _MIN_RESPONSIBILITY)
    if pattern.kind != LEARNED or pattern.rank < 2 or len(indices) < 2 * _MIN_ROWS_PER_DIMENSION:
        return []
    weights = totals[indices]
    effects = np.zeros((len(indices), len(pattern.mean)))
    scale = np.exp(np.average(np.log(pattern.scales), weights=pattern.weights))
    typical = replace(pattern, scales=np.array([scale]))
    for block in iterate_blocks(len(indices), compute_block_size(sample.rows, pattern.rank)):
        rows = sample.rows.take(indices[block])
        for _, _, posterior in iterate_posteriors(
            rows, typical, np.ones((1, len(rows)), dtype=bool)
        ):
            effects[block] = posterior.compute_means(slice(None)) - pattern.mean
    directions = _whiten_directions(effects, weights)
    dimension = directions.shape[1]
    if dimension < 2:
        return []
    first, second = np.triu_indices(dimension)
    products = directions[:, first] * directions[:, second] * np.where(first == second, 1, 2**0.5)
    products -= weights @ products / weights.sum()
    variances, forms = np.linalg.eigh((products.T * weights) @ products / weights.sum())
    aspect = (len(first) - 1) * np.square(weights).sum() / weights.sum() ** 2
    edge = 2 / (dimension * (dimension + 2)) * (1 + np.sqrt(aspect)) ** 2
    if variances[-1] < _EDGE_FRACTION * edge:
        return []
    memberships = np.full(len(totals), 0.5)
    memberships[indices] = np.where(
        products @ forms[:, -1] > 0, 1 - _MIN_MEMBERSHIP, _MIN_MEMBERSHIP
    )
    parts = []
    for membership in (memberships, 1 - memberships):
        selected = responsibilities * membership
        part = replace(pattern, weights=selected @ sample.weights / sample.total_weight)
        parts.append(update_pattern(sample, part, selected, None))
    return sorted(parts, key=lambda part: -part.weight)


def _whiten_directions(effects: Floats, weights: Floats) -> Floats:
    """Return unit vectors in the leading subspace, whitened by Tyler's estimate of the shape."""
    max_dimension = min(_MAX_DIMENSION, int(weights.sum() / _MIN_ROWS_PER_DIMENSION))
    directions = _normalise_rows(effects)
    for step in range(_WHITENING_STEP_COUNT):
        variances, vectors = np.linalg.eigh((directions.T * weights) @ directions)
        is_kept = variances > _MIN_VARIANCE_RATIO ** (1 + step) * variances[-1]
        is_kept[: max(len(variances) - max_dimension, 0)] = False
        directions = _normalise_rows(directions @ vectors[:, is_kept] / np.sqrt(variances[is_kept]))
        if directions.shape[1] < 2:
            break
    return directions


def _normalise_rows(vectors: Floats) -> Floats:
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, np.finfo(float).tiny))
