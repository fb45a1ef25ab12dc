"""The linear response of a sum of posterior means to a perturbation of the prior.

The prior is discretised to kernels with weights p[k], which a perturbation multiplies by
exp(eta[k]). The derivative of a posterior mean with respect to eta[k] is the posterior covariance
of theta with the indicator of kernel k. The variance that the prior's estimation error adds to a
sum with gradient g is then g' (I + P)^-1 g, where I is the Fisher information of the fitted rows
about eta and P is the precision of a hyperprior. Nothing is refitted.
"""

from typing import NamedTuple, Self

import numpy as np
from scipy import special

from priorfit.data.base import Data, Kind
from priorfit.data.compression import summarise_without_frequency_table
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    exponentiate_differences,
    iterate_blocks,
)
from priorfit.priors import Prior

# The kernels lie at the prior's quantiles for these normal scores. They reach a tail probability
# of 1e-7, so that they cover the largest few of 1e7 rows.
_SCORE_STEP = 0.125
_NORMAL_SCORES = _SCORE_STEP * np.arange(-42, 43)
# A kernel's sd, as a fraction of the distance to the nearest other. At this overlap their sum is
# nearly flat, so that a row more precise than the grid is not attracted to a kernel's centre.
_KERNEL_SD_RATIO = 0.6
# Rows simulated from each kernel for the Fisher information. Its Monte Carlo error changes an
# interval's width by about 1%.
_SIMULATED_ROW_COUNT = 32
# The number of rows from which the quantiles of the widths are taken.
_MAX_SORTED_WIDTHS = 1 << 14
# Compression costs more than it saves below this many rows.
_MIN_COMPRESSED_ROW_COUNT = 2000
# The hyperprior has the covariance of a Dirichlet process. For a maximum likelihood prior its
# concentration is small, since nothing but the data limits that prior's error.
_PLUG_IN_CONCENTRATION = 1.0
# For `auto` the concentration is this multiple of the square root of the row count, because its
# average favours simple priors. The linear response omits the resulting bias, so its variance is
# multiplied by a factor. Both were set for coverage on the development job of benchmarks/totals.py.
_CONCENTRATION_FACTOR, _VARIANCE_FACTOR = 0.55, 1.5


class Response(NamedTuple):
    """Sums over rows: the gradient of the mean, and the second and third cumulants."""

    gradient: Floats
    variance: float
    third_cumulant: float


class KernelGrid(NamedTuple):
    """A prior as kernels, whose `centres` and `sds` are on the variance-stabilised scale."""

    centres: Floats
    sds: Floats
    weights: Floats

    @classmethod
    def from_prior(cls, prior: Prior, likelihood: Data) -> Self:
        """Discretise `prior`. An atom that holds several quantiles is a kernel with sd 0."""
        with np.errstate(divide="ignore"):
            quantiles = likelihood.stabilise(
                np.asarray(prior.quantile(special.ndtr(_NORMAL_SCORES)))
            )
        is_finite = np.isfinite(quantiles)
        centres, indices, counts = np.unique(
            quantiles[is_finite], return_inverse=True, return_counts=True
        )
        weights = np.bincount(indices, np.exp(-(_NORMAL_SCORES[is_finite] ** 2) / 2))
        gaps = np.diff(centres, prepend=-np.inf, append=np.inf)
        sds = np.where(counts > 1, 0, _KERNEL_SD_RATIO * np.minimum(gaps[:-1], gaps[1:]))
        return cls(centres, sds, weights / weights.sum())

    def compute_response(self, rows: Data, weights: Floats, multipliers: Floats) -> Response:
        """Return the response of the sum of `multipliers` times theta. A row is `weights` units."""
        kinds, total = rows.row_kinds(), np.zeros(len(self.centres) + 2)
        # The gradient is linear in a row's multiplier, and the cumulant of order k has its power k.
        power_indices = np.append(np.zeros(len(self.centres), np.intp), [1, 2])

        def compute_factors(indices: Indices) -> Floats:
            values = multipliers[indices]
            return weights[indices] * np.array([values, values * values, values * values * values])

        if len(indices := np.flatnonzero((kinds == Kind.UNINFORMATIVE) & (multipliers != 0))):
            thetas = rows.unstabilise(self.centres)[:, None]
            responses = _compute_row_responses(self.weights[:, None], thetas)[:, 0]
            total += responses * compute_factors(indices).sum(axis=1)[power_indices]
        for sign in (1, -1):
            indices = np.flatnonzero((kinds == Kind.INFORMATIVE) & (sign * multipliers > 0))
            subset, factors = rows.take_informative(indices), compute_factors(indices)
            if len(subset) >= _MIN_COMPRESSED_ROW_COUNT:
                # This keeps the gradient. For the cumulants, multipliers are taken to be unrelated
                # to the estimates.
                subset.columns["weights"] = sign * factors[0]
                subset = summarise_without_frequency_table(subset).rows()
                factors = np.outer(factors.sum(axis=1), subset.weights / subset.weights.sum())
            for block in iterate_blocks(len(subset), BLOCK_ENTRY_COUNT // len(self.centres)):
                responses = _compute_row_responses(*self._update_kernels(subset.take(block)))
                total += (responses * factors[power_indices, block]).sum(axis=1)
        return Response(total[:-2], *total[-2:].tolist())

    def compute_information(self, rows: Data) -> Floats:
        """Return the expected Fisher information about eta of one row with the precision of `rows`.

        It does not depend on their estimates, so they may have been selected by their results.
        """
        kernel_count = len(self.centres)
        fitted = rows.take_informative(rows.get_fitted_mask())
        if not len(fitted):
            return np.zeros((kernel_count, kernel_count))
        fitted = fitted.take(slice(None, None, len(fitted) // _MAX_SORTED_WIDTHS + 1))
        order = np.argsort(np.broadcast_to(fitted.compute_effective_width(), len(fitted)))
        cumulative_weights = np.cumsum(fitted.weights[order])
        levels = (np.arange(_SIMULATED_ROW_COUNT) + 0.5) / _SIMULATED_ROW_COUNT
        indices = order[np.searchsorted(cumulative_weights, levels * cumulative_weights[-1])]
        thetas = np.repeat(rows.unstabilise(self.centres), _SIMULATED_ROW_COUNT)
        simulated = fitted.take(np.tile(indices, kernel_count)).simulate(thetas, rng=0)
        is_informative = simulated.row_kinds() == Kind.INFORMATIVE
        row_weights = np.repeat(self.weights, _SIMULATED_ROW_COUNT)[is_informative]
        probabilities = self._update_kernels(simulated.take_informative(is_informative))[0]
        scores = probabilities - self.weights[:, None]
        return (scores * (row_weights / _SIMULATED_ROW_COUNT)) @ scores.T

    def compute_variance(
        self, gradient: Floats, information: Floats, row_count: float, is_averaged: bool
    ) -> float:
        """Return the variance of a linear function of eta, given `row_count` fitted units."""
        concentration, factor = _PLUG_IN_CONCENTRATION, 1.0
        if is_averaged:
            concentration = _CONCENTRATION_FACTOR * np.sqrt(max(row_count, 1))
            factor = _VARIANCE_FACTOR
        roots = np.sqrt(self.weights)
        precision = information / np.outer(roots, roots) + concentration * np.eye(len(roots))
        scaled_gradient = gradient / roots
        return factor * max(float(scaled_gradient @ np.linalg.solve(precision, scaled_gradient)), 0)

    def _update_kernels(self, rows: Data) -> tuple[Floats, Floats]:
        """Return the kernels' posterior probabilities and means, of shape (kernels, rows)."""
        with np.errstate(divide="ignore", invalid="ignore"):
            estimates, noise = rows.stabilise(rows.estimate()), rows.compute_effective_width() ** 2
            shrinkage = noise / (noise + self.sds[:, None] ** 2)
            offsets = self.centres[:, None] - estimates
            # A normal likelihood that is convolved with a kernel equals itself at a smaller offset.
            log_joints = rows.log_ratio(rows.unstabilise(estimates + np.sqrt(shrinkage) * offsets))
        log_joints = np.maximum(log_joints, -np.finfo(float).max)
        log_joints += np.log(self.weights[:, None] * np.sqrt(shrinkage))
        joints = exponentiate_differences(log_joints, log_joints.max(axis=0))
        return joints / joints.sum(axis=0), rows.unstabilise(estimates + shrinkage * offsets)


def _compute_row_responses(probabilities: Floats, thetas: Floats) -> Floats:
    """Stack each row's gradient, variance and third cumulant, of shape (kernels + 2, rows)."""
    deviations = thetas - (probabilities * thetas).sum(axis=0)
    covariances = probabilities * deviations
    squares = covariances * deviations
    return np.vstack([covariances, squares.sum(axis=0), (squares * deviations).sum(axis=0)])
