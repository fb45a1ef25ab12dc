"""Posteriors under independent priors for the columns, each of which is a univariate fit.

A cell's posterior uses its own estimate alone, so it is calibrated at any error correlation. That
correlation still couples the cells' estimation errors. Contrasts and joint samples give two cells
the correlation of their errors, times each one's ratio of posterior sd to standard error. The rest
of each posterior variance is due to shrinkage, and has the correlation of the effects. That is
exact for normal priors and right to first order for others.
"""

from collections.abc import Sequence

import numpy as np

from priorfit.data import Normal
from priorfit.fitting.model import Fit
from priorfit.multivariate.engine.posterior import MIN_VARIANCE
from priorfit.multivariate.engine.rows import Cells, Standardiser, build_cells
from priorfit.multivariate.engine.scalar_posteriors import (
    Member,
    ScalarPosteriors,
    Targets,
    build_scalar_posteriors,
)
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks
from priorfit.posteriors import Posterior

# Draws are reordered to have the ranks of a Gaussian copula, which needs about this many of them.
_MIN_DRAW_COUNT = 32
# The level of the cells' calibrated intervals that a contrast's blurred variance reproduces, and
# the width of that interval under a standard normal.
_MATCHED_LEVEL = 0.9
_MATCHED_WIDTH = 3.29


def extract_column(x: Floats, se: Floats, standardiser: Standardiser, column: int) -> Cells:
    """Return one column's cells, as vectors."""
    reference, correlation = standardiser.reference, None
    indices = [column]
    if reference is not None:
        indices = [column + (column >= reference), reference]
        correlation = standardiser.correlation[np.ix_(indices, indices)]
    cells = build_cells(
        x[:, indices], se[:, indices], correlation, None if reference is None else 1
    )
    return Cells(cells.x[:, 0], cells.se[:, 0])


def build_column_posterior(
    x: Floats, se: Floats, standardiser: Standardiser, fits: Sequence[Fit], column: int
) -> Posterior:
    """Build the univariate posterior of `column`."""
    return fits[column].posterior(Normal(*extract_column(x, se, standardiser, column)))


def group_columns(fits: Sequence[Fit]) -> list[list[int]]:
    """Return the indices of the columns that share each distinct `Fit` object."""
    groups: dict[int, list[int]] = {}
    for column, column_fit in enumerate(fits):
        groups.setdefault(id(column_fit), []).append(column)
    return list(groups.values())


def compute_signed_lfsr(posterior: Posterior, mean: Floats) -> Floats:
    """Return the lfsr at the null 0, negated where theta is more probably negative."""
    compute = getattr(posterior.source, "_compute_signed_lfsr", None)
    if compute is None:
        return np.copysign(posterior.lfsr(), mean)
    return np.asarray(compute((0.0, 0.0)))


def build_matched_posteriors(
    x: Floats,
    se: Floats,
    standardiser: Standardiser,
    fits: Sequence[Fit],
    effect_correlation: Floats,
    weights: Floats | None,
) -> ScalarPosteriors:
    """Approximate a contrast, or each cell, by the normal with the same mean and variance."""
    cells = build_cells(x, se, standardiser.correlation, standardiser.reference)
    means, sd, blurred_sd = np.zeros((3, *cells.x.shape))
    null_probabilities = np.ones(cells.x.shape)
    for column in range(len(fits)) if weights is None else np.flatnonzero(weights):
        posterior = build_column_posterior(x, se, standardiser, fits, int(column))
        means[:, column], sd[:, column] = posterior.mean(), posterior.sd()
        lower, upper = posterior.interval(_MATCHED_LEVEL)
        blurred_sd[:, column] = np.maximum((upper - lower) / _MATCHED_WIDTH, sd[:, column])
        null_probabilities[:, column] = np.nan_to_num(posterior.lfdr(), nan=1.0)
    if weights is not None:
        is_known = (cells.se == 0) & (cells.x != 0) & (weights != 0)
        null_probabilities = np.where(is_known, 0, null_probabilities).min(axis=1, keepdims=True)
        means = (means @ weights)[:, None]
        sd, blurred_sd = (
            _compute_contrast_sd(
                se, standardiser, cells, spread * weights, spread, effect_correlation
            )
            for spread in (sd, blurred_sd)
        )
    units = np.where(sd > 0, sd, 1)
    excess = np.maximum(np.square(blurred_sd / units) - 1, 0)
    member = Member(
        np.arange(len(x)),
        np.ones((1, 1)),
        means / units,
        np.maximum(np.square(sd / units), MIN_VARIANCE),
        np.zeros((1, 1), dtype=bool),
        null_probabilities,
        1 - null_probabilities,
        excess,
        0.0,
    )
    targets = Targets(0 * means, np.full(means.shape, np.inf), sd, np.where(sd > 0, 0, means))
    return build_scalar_posteriors([member], targets, 1)


def draw_coupled_samples(
    x: Floats,
    se: Floats,
    standardiser: Standardiser,
    fits: Sequence[Fit],
    effect_correlation: Floats,
    draws: Floats,
    rng: np.random.Generator,
) -> None:
    """Fill `draws`, of shape (size, row_count, column_count), with joint samples."""
    size, reference = len(draws), standardiser.reference
    is_coupled = len(fits) > 1
    count = max(size, _MIN_DRAW_COUNT) if is_coupled else size
    root, effect_root = map(np.linalg.cholesky, (standardiser.correlation, effect_correlation))
    for block in iterate_blocks(len(x), 16 * BLOCK_ENTRY_COUNT // max(count * len(fits), 1)):
        cells = build_cells(x[block], se[block], standardiser.correlation, reference)
        if is_coupled:
            errors = rng.standard_normal((count, *x[block].shape)) @ root.T
            errors *= np.where(np.isfinite(se[block]), se[block], 0)
            if reference is not None:
                errors = np.delete(errors - errors[:, :, [reference]], reference, axis=2)
            errors /= np.where(cells.is_informative, cells.se, np.inf)
            effects = rng.standard_normal(errors.shape) @ effect_root.T
        for column in range(len(fits)):
            posterior = build_column_posterior(x[block], se[block], standardiser, fits, column)
            samples = posterior.sample(count, rng)
            if is_coupled:
                share = _compute_error_shares(posterior.sd(), cells.se[:, column])
                latent = share * errors[:, :, column]
                latent += np.sqrt(1 - share**2) * effects[:, :, column]
                np.put_along_axis(samples, latent.argsort(axis=0), np.sort(samples, axis=0), 0)
            draws[:, block, column] = samples[:size]


def _compute_error_shares(sd: Floats, se: Floats) -> Floats:
    """Return the correlation of each cell's estimation error with its measurement error."""
    return np.minimum(sd / np.where(se > 0, se, np.inf), 1)


def _compute_contrast_sd(
    se: Floats,
    standardiser: Standardiser,
    cells: Cells,
    terms: Floats,
    sd: Floats,
    effect_correlation: Floats,
) -> Floats:
    """Return the sd of a contrast whose cells have the weighted sds `terms`."""
    shares = _compute_error_shares(sd, cells.se)
    coefficients = terms * shares / np.where(cells.is_informative, cells.se, np.inf)
    variances = standardiser.compute_error_variances(se, coefficients)
    remainders = terms * np.sqrt(1 - shares**2)
    variances += np.einsum("np,np->n", remainders @ effect_correlation, remainders)
    return np.sqrt(np.maximum(variances, 0))[:, None]
