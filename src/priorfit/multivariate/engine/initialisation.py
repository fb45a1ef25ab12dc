"""The patterns from which a fit starts: the canonical ones, and two that are learned."""

from dataclasses import replace

import numpy as np
from scipy import special

from priorfit.multivariate.engine.patterns import (
    INDEPENDENT,
    LEARNED,
    NULL,
    SHARED,
    SINGLE,
    Pattern,
)
from priorfit.multivariate.engine.sampling import RowSample
from priorfit.multivariate.engine.spectrum import shrink_spectrum
from priorfit.numerics.arrays import Floats

# A row is strong if a null row's distance would exceed its own with less than this probability.
_STRONG_P_VALUE = 0.01
# With fewer strong rows than this share, the strongest rows make up the share.
_MIN_STRONG_SHARE = 0.03
# Initial scales are at least this factor apart. Each is then estimated.
_MIN_SCALE_RATIO = 5.0
_MAX_SCALE_COUNT = 6
# Bound on the initial rank of the pattern for all rows. An update can raise it.
_MAX_INITIAL_RANK = 3


def build_null_pattern(column_count: int, weight: float) -> Pattern:
    """Build the point mass at zero."""
    loadings = np.zeros((0, column_count))
    return Pattern(NULL, np.zeros(column_count), loadings, np.ones(1), np.array([weight]))


def build_initial_patterns(sample: RowSample, centre: Floats) -> list[Pattern]:
    """Build the initial patterns. `centre` is the location of most effects, in standard units."""
    rows, column_count = sample.rows, len(centre)
    is_observed = np.broadcast_to(rows.inverse_se > 0, rows.values.shape)
    residuals = (rows.values - centre) * is_observed
    distances = np.einsum("np,np->n", rows.multiply_vectors(residuals), residuals)
    p_values = special.chdtrc(is_observed.sum(axis=1), np.maximum(distances, 0))
    is_strong = p_values <= max(_STRONG_P_VALUE, np.quantile(p_values, _MIN_STRONG_SHARE))
    # Estimates that are noisier than is typical are shrunk, lest their errors set the directions.
    reliabilities = np.minimum(np.broadcast_to(rows.inverse_se, is_observed.shape), 1)
    strong = (residuals * reliabilities)[is_strong]
    zeros, identity = np.zeros(column_count), np.eye(column_count)
    from_zero = rows.values * reliabilities
    smallest = 1 / float(np.quantile(rows.inverse_se[rows.inverse_se > 0], 0.75)) ** 2

    def build_pattern(kind: str, mean: Floats, loadings: Floats, values: Floats) -> Pattern:
        covariance_trace = np.square(loadings).sum()
        sizes = np.square(values @ loadings.T).sum(axis=1) / np.square(loadings @ loadings.T).sum()
        scales = _build_scale_grid(smallest * len(loadings) / covariance_trace, float(sizes.max()))
        return Pattern(kind, mean, loadings, scales, np.full(len(scales), 1 / len(scales)))

    patterns = [build_pattern(INDEPENDENT, zeros, identity, from_zero)]
    singles = []
    if column_count > 1:
        patterns.append(build_pattern(SHARED, zeros, np.ones((1, column_count)), from_zero))
        singles = [build_pattern(SINGLE, zeros, unit[None], from_zero) for unit in identity]
    loadings = _estimate_loadings(strong, column_count)
    learned = build_pattern(LEARNED, centre, loadings, strong)
    patterns.append(replace(learned, parameter_count=float(loadings.size)))
    if not centre.any():
        # A pattern for all rows, which finds effects that are small but dense, or off centre.
        typical = from_zero[distances <= np.quantile(distances, 1 - _MIN_STRONG_SHARE)]
        loadings = _estimate_loadings(typical, _MAX_INITIAL_RANK)
        patterns.append(Pattern(LEARNED, zeros, loadings, np.ones(1), np.ones(1), loadings.size))
    share = 0.5 / (len(patterns) + 1)
    return [
        build_null_pattern(column_count, 0.5 + share * (not singles)),
        *(replace(pattern, weights=pattern.weights * share) for pattern in patterns),
        *(replace(pattern, weights=pattern.weights * share / len(singles)) for pattern in singles),
    ]


def build_nearest_canonical(pattern: Pattern) -> Pattern:
    """Build the canonical pattern nearest in angle to `pattern`, with the projected scales."""
    covariance, identity = pattern.covariance, np.eye(len(pattern.mean))
    options = [
        (INDEPENDENT, identity),
        (SHARED, np.ones((1, len(identity)))),
        (SINGLE, identity[[np.diag(covariance).argmax()]]),
    ]
    products = np.array([((option @ covariance) * option).sum() for _, option in options])
    norms = np.array([np.linalg.norm(option @ option.T) for _, option in options])
    index = int((products / norms).argmax())
    kind, loadings = options[index]
    scales = pattern.scales * products[index] / norms[index] ** 2
    return Pattern(kind, np.zeros(len(identity)), loadings, scales, pattern.weights)


def _build_scale_grid(smallest: float, largest: float) -> Floats:
    """Return a geometric grid of scales, whose largest suits a row of size `largest`."""
    smallest *= 2
    span = np.log(max(largest / 2 / smallest, 1))
    count = min(int(span / np.log(_MIN_SCALE_RATIO) + 1.5), _MAX_SCALE_COUNT)
    # If the count is capped, the gaps widen toward the outliers.
    steps = np.arange(count) * np.log(_MIN_SCALE_RATIO)
    steps += (span - steps[-1]) * np.linspace(0, 1, count) ** 2
    return np.asarray(smallest * np.exp(steps))


def _estimate_loadings(values: Floats, max_rank: int) -> Floats:
    """Return the leading principal components of `values`, with outliers' lengths truncated."""
    lengths = np.maximum(np.square(values).sum(axis=1), np.finfo(float).tiny)
    values = values * np.sqrt(np.minimum(np.quantile(lengths, 0.8), lengths) / lengths)[:, None]
    eigenvalues, vectors = np.linalg.eigh(values.T @ values / len(values))
    eigenvalues, vectors = np.maximum(eigenvalues[::-1], 0), vectors[:, ::-1]
    spikes = shrink_spectrum(eigenvalues, 1.0, len(values)).spikes[:max_rank]
    if not len(spikes):
        spikes = np.array([max(eigenvalues[0] - 1, 1 / np.sqrt(len(values)))])
    return np.asarray((vectors[:, : len(spikes)] * np.sqrt(spikes)).T)
