"""The nonparametric maximum likelihood estimate among smooth priors."""

from dataclasses import dataclass

import numpy as np

from priorfit import priors
from priorfit.data import Data, Normal
from priorfit.families.base import Optimum, WarmStartFamily, validate_options
from priorfit.families.npmle import NPMLE
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import (
    MAX_MATRIX_ENTRIES,
    WeightedGrid,
    build_kernels,
    compute_log_likelihood_matrix,
    fit_blocks,
    fit_grid,
    partition_locations,
)
from priorfit.numerics.arrays import Floats
from priorfit.parallel.blas import limit_blas_threads
from priorfit.solvers.result import SolverResult
from priorfit.validation import validate_positive

# Smoothing moves an atom of the NPMLE by fewer kernel widths than this.
_MAX_ATOM_SHIFT = 3
# Grid refinement and EM stop when they gain less log-likelihood than this per atom.
_TOLERANCE = 2e-4
# Bounds on the size limit of a block of atoms, when the likelihood matrix is too large for one fit.
_MIN_BLOCK_ATOMS, _MAX_BLOCK_ATOMS = 4, 64


@dataclass(frozen=True)
class SmoothNPMLE(WarmStartFamily):
    """The maximum likelihood mixture of kernels of one width, for every likelihood.

    For normal and Student t data a kernel is N(centre, width**2), with any centre. Otherwise it is
    the conjugate distribution.

    Parameters
    ----------
    width : float, optional
        The sd of a kernel on the variance-stabilised scale, which is 2 * sqrt(theta) for counts.
        The default is half the standard error of a row of mean precision.

    Examples
    --------
    >>> import priorfit as pf
    >>> prior = pf.fit(pf.Normal([-0.5, 0.5], se=1), SmoothNPMLE(width=2)).prior
    >>> round(prior.sd(), 6)
    2.0
    """

    name = "smooth_npmle"

    width: float | None = None

    def __post_init__(self) -> None:
        validate_options(self, width=validate_positive)

    def fit_prior(self, rows: Data, initial_prior: priors.Prior | None) -> Optimum:
        width = self.width or row_statistics.compute_typical_width(rows) / 2
        # A normal kernel is equivalent to adding its variance to that of a normal error.
        is_normal = type(rows) is Normal
        if is_normal:
            rows = rows.inflate_widths(np.hypot(rows.width(), width))
        # Otherwise the NPMLE only determines the grid, which a warm start could change.
        npmle = NPMLE().fit_prior(rows, initial_prior if is_normal else None)
        assert isinstance(npmle.prior, priors.Discrete)
        centres = rows.stabilise(npmle.prior.atoms)
        if is_normal:
            smoothed = priors.Members.of(build_kernels(rows, centres, width), npmle.prior.weights)
            return Optimum.from_solver_result(smoothed, npmle.solver_result, gap=npmle.gap)
        with limit_blas_threads():
            return _fit_kernel_mixture(rows, centres, npmle.prior.weights, width)


def _fit_kernel_mixture(rows: Data, atoms: Floats, masses: Floats, width: float) -> Optimum:
    """Fit a mixture of kernels on a grid around the NPMLE's stabilised `atoms`."""
    origin = rows.stabilise(np.array(row_statistics.compute_pooled_estimate(rows)))
    bounds = (rows.get_stabilised_support() - origin) / width
    shifts = np.arange(-_MAX_ATOM_SHIFT, _MAX_ATOM_SHIFT + 1)
    neighbours = np.clip(np.round((atoms - origin) / width)[:, None] + shifts, *bounds)
    capacity = MAX_MATRIX_ENTRIES // len(rows)
    blocks = [np.arange(len(atoms))]
    if len(np.unique(neighbours)) > capacity:
        blocks = partition_locations(
            atoms, min(max(capacity // neighbours.shape[1], _MIN_BLOCK_ATOMS), _MAX_BLOCK_ATOMS)
        )
    fits: dict[int, SolverResult[WeightedGrid]] = {}

    def build_mixture(points: Floats, weights: Floats) -> priors.Prior:
        members = build_kernels(rows, origin + width * points, width)
        return priors.Members.of(members, weights / weights.sum())

    def refit_block(k: int, block_rows: Data) -> priors.Prior:
        def compute_log_likelihoods(points: Floats) -> Floats:
            return compute_log_likelihood_matrix(
                block_rows, build_kernels(rows, origin + width * points, width)
            )

        fits[k] = fit_grid(
            block_rows, compute_log_likelihoods, np.unique(neighbours[blocks[k]]), _TOLERANCE
        )
        return build_mixture(*fits[k].parameters)

    if len(blocks) == 1:
        return Optimum.from_solver_result(refit_block(0, rows), fits[0])
    block_priors = [
        build_mixture((atoms[block] - origin) / width, masses[block]) for block in blocks
    ]
    block_weights = np.array([masses[block].sum() for block in blocks])
    result = fit_blocks(rows, block_priors, block_weights, refit_block, _TOLERANCE * len(atoms))
    points = np.concatenate([fit.parameters.points for fit in fits.values()])
    weights = np.concatenate(
        [result.parameters[k] * fit.parameters.weights for k, fit in fits.items()]
    )
    optimum = Optimum.from_solver_result(build_mixture(points, weights), result)
    return optimum.include_solver_result(min(fits.values(), key=lambda fit: fit.converged))
