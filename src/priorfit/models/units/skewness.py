"""Corrections of the cells' likelihoods for skewed noise.

Without them, a flexible prior takes the noise's long tail for a few large effects, and the noise's
mode for the mean.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy import special

from priorfit.models.units.likelihoods import CellLikelihoods
from priorfit.models.units.observations import CellSums
from priorfit.models.units.tree import divide_sums
from priorfit.numerics.arrays import Floats

# The mean loss of a compressed gamma variable is tabulated at these shapes, on these normal scores.
_LOG_SHAPES = np.linspace(-5, 12, 69)
_SCORES = np.linspace(-7, 7, 281)
# The limit on the factor by which the data may rescale the mean loss expected under gamma noise.
_MAX_LOSS_FACTOR = 3.0
# The intercept's error, as a multiple of the correction's mean size, for shifts and for tails.
_SHIFT_ERROR_FACTOR, _TAIL_ERROR_FACTOR = 1.0, 0.5
# With this expected number of events, half of the logarithmic growth of a ratio is bounded.
_RARE_EVENT_COUNT = 0.5
# Noise is skewed if the cells' mean skewness is this many standard errors from 0.
_MIN_SKEWNESS_Z = 3.0


def is_noise_skewed(sums: CellSums) -> bool:
    """Test whether the cells' standardised third moments have a mean other than 0."""
    has_moment = (sums.counts > 2) & (sums.squares > 0)
    counts, squares, cubes = (a[has_moment] for a in (sums.counts, sums.squares, sums.cubes))
    statistics = cubes / squares / np.sqrt(squares / sums.weights[has_moment]) * np.sqrt(counts)
    return bool(abs(statistics.sum()) > _MIN_SKEWNESS_Z * np.sqrt(statistics @ statistics))


def estimate_location_biases(cells: CellLikelihoods, counts: Floats, fitted: Floats) -> Floats:
    """Return the shifts of the cells' means that give the `fitted` values the data's mean.

    Under skewed noise a cell's variance is correlated with its mean, and Student's t discounts the
    long tail. The resulting bias is proportional to the noise's sd over the degrees of freedom.
    """
    assert cells.dfs is not None
    biases = np.sqrt(divide_sums(counts, cells.information)) / (cells.dfs + 1)
    return biases * (counts @ (cells.points - fitted) / (counts @ biases))


def estimate_correction_error(raw: CellLikelihoods, corrected: CellLikelihoods) -> float:
    """Return the variance of the intercept's error that remains after a correction for skewness.

    A correction is exact for only one shape of noise, so its error grows with its mean size.
    """
    if raw.likelihood == "normal":
        sizes = _SHIFT_ERROR_FACTOR * (corrected.points - raw.points)
    else:
        sizes = _TAIL_ERROR_FACTOR * _interpolate_mean_losses(raw.information)
    return float(np.average(sizes, weights=raw.information)) ** 2


def remove_weighting_bias(cells: CellLikelihoods, variances: Floats) -> CellLikelihoods:
    """Shift amounts or overdispersed counts by their posterior `variances` on the log scale.

    The weight of the Poisson row that represents a cell falls as its fitted value rises, which
    biases the linear predictor by that much. The bias vanishes with the overdispersion.
    """
    return cells.shift_points(_compute_quadratic_shares(cells) * variances)


def compress_upper_tails(cells: CellLikelihoods, *, is_rare_only: bool = False) -> CellLikelihoods:
    """Give amounts or overdispersed counts the lighter upper tail of Poisson rows.

    A cell's ratio to its fitted value grows only logarithmically beyond one more event than
    expected, and all ratios are rescaled to keep their mean. The change vanishes as the information
    grows, and for counts as their overdispersion does. If `is_rare_only`, it also fades out beyond
    one expected event, so that a fitted value can follow a large effect.
    """
    information = cells.information
    ratios = np.maximum(1 + divide_sums(cells.scores, information), 0)
    strengths = 1.0 if cells.likelihood == "gamma" else _compute_quadratic_shares(cells)
    strengths = strengths / (1 + is_rare_only * information**2)
    losses = strengths * _compute_losses(ratios, np.where(information > 0, information, 1))
    mean_losses = strengths * _interpolate_mean_losses(information)
    corrections = (ratios - losses) * mean_losses / (1 - mean_losses)
    factor = float(divide_sums(information @ losses, information @ corrections))
    ratios += min(factor, _MAX_LOSS_FACTOR) * corrections - losses
    return replace(cells, scores=information * (ratios - 1))


def _compute_quadratic_shares(cells: CellLikelihoods) -> Floats | float:
    """Return the share of each cell's variance that is proportional to its squared mean."""
    return 1.0 if cells.inflations is None else 1 - 1 / cells.inflations


def _compute_losses(ratios: Floats, shapes: Floats) -> Floats:
    """Return what compression subtracts from `ratios` of variance 1 / `shapes`."""
    thresholds = 1 + 1 / shapes
    excesses = np.maximum(ratios / thresholds - 1, 0)
    # Where few events are expected, a large ratio is usually one large amount, so it counts less.
    logs, rare_shares = np.log1p(excesses), 1 / (1 + shapes / _RARE_EVENT_COUNT)
    return thresholds * (excesses - logs + rare_shares * (logs - np.tanh(logs)))


def _interpolate_mean_losses(shapes: Floats) -> Floats:
    """Return the expectation of `_compute_losses` for gamma ratios."""
    with np.errstate(divide="ignore"):
        return np.interp(np.log(shapes), _LOG_SHAPES, _tabulate_mean_losses())


@cache
def _tabulate_mean_losses() -> Floats:
    shapes = np.exp(_LOG_SHAPES)[:, None]
    ratios = special.gammainccinv(shapes, special.ndtr(-_SCORES)) / shapes
    return _compute_losses(ratios, shapes) @ special.softmax(-(_SCORES**2) / 2)
