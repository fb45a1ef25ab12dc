"""Quick univariate fits of all columns at once, for choices that precede the costly fits."""

from typing import NamedTuple

import numpy as np

from priorfit.multivariate.engine.rows import RowBlock
from priorfit.numerics.arrays import Floats, exponentiate_differences

# Each column's prior mixes an atom at zero, zero-mean normals, and normals at these quantiles.
_SCALE_COUNT = 6
_QUANTILES = (0.004, 0.02, 0.06, 0.2, 0.5, 0.8, 0.94, 0.98, 0.996)
_EM_STEP_COUNT = 25
# The variances are geometric up to this quantile of the squared effects; the last is their maximum.
_SCALE_QUANTILE = 0.995


class ColumnScreen(NamedTuple):
    """The sum of the columns' log-likelihoods, and the cells' posteriors in standard units."""

    log_likelihood: float
    means: Floats
    variances: Floats


def screen_columns(block: RowBlock, counts: Floats) -> ColumnScreen:
    """Fit a mixture of fixed normals to each column of `block`, whose rows have weight `counts`."""
    is_observed = block.cells.is_informative.T
    values, weights = block.rows.values.T, is_observed * counts
    noise = np.square(np.where(is_observed, (block.cells.se / block.units).T, 1).clip(1e-35, 1e35))
    locations, variances = _build_kernels(values, weights, noise)
    totals = variances + (noise[:, :1] if block.rows.has_equal_errors else noise)[:, None, :]
    residuals = values[:, None, :] - locations
    logs = -0.5 * (np.square(residuals) / totals + np.log(totals))
    offsets = logs.max(axis=1, keepdims=True)
    likelihoods = exponentiate_differences(logs, offsets)
    proportions = np.full((len(values), 1, locations.shape[1]), 1 / locations.shape[1])
    proportions[:, :, 0] = 1
    for _ in range(_EM_STEP_COUNT):
        ratios = weights[:, :, None] / (proportions @ likelihoods).transpose(0, 2, 1)
        proportions = proportions * (likelihoods @ ratios).transpose(0, 2, 1) + 1e-12
        proportions /= proportions.sum(axis=2, keepdims=True)
    likelihoods *= proportions.transpose(0, 2, 1)
    densities = likelihoods.sum(axis=1)
    log_densities = np.log(densities) + offsets[:, 0] - np.log(block.units.T)
    # Tweedie's formula gives the moments from the first two derivatives of the density.
    residuals /= totals
    first = np.einsum("pkn,pkn->pn", likelihoods, residuals) / densities
    residuals = np.square(residuals, out=residuals) - 1 / totals
    second = np.einsum("pkn,pkn->pn", likelihoods, residuals) / densities
    return ColumnScreen(
        float((weights * log_densities).sum()),
        (values - noise * first).T,
        (noise + noise**2 * (second - first**2)).T,
    )


def _build_kernels(values: Floats, weights: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """Return the kernels' means and variances, of shape (column_count, kernel_count, 1)."""
    order = np.argsort(values, axis=1)
    # The quantiles of the effects are those of the estimates that are not much noisier than usual.
    cumulative = np.cumsum(np.take_along_axis(weights / np.maximum(noise / 9, 1), order, 1), axis=1)
    quantiles = np.array(
        [
            column[indices[np.searchsorted(sums, np.multiply(_QUANTILES, sums[-1]))]]
            for column, indices, sums in zip(values, order, cumulative, strict=True)
        ]
    )
    gaps = np.square(np.gradient(quantiles, axis=1))
    smallest = np.quantile(noise, 0.1, axis=1) / 4
    excess = np.maximum(np.square(values) - 9 * np.maximum(noise - 1, 0), 2 * smallest[:, None])
    scales = np.geomspace(
        smallest, np.quantile(excess, _SCALE_QUANTILE, axis=1), _SCALE_COUNT, axis=1
    )
    scales[:, -1] = excess.max(axis=1)
    locations = np.hstack([np.zeros((len(values), _SCALE_COUNT + 1)), quantiles])
    variances = np.hstack([np.zeros((len(values), 1)), scales, gaps / 4])
    return locations[:, :, None], variances[:, :, None]
