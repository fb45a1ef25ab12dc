"""The base class for mixtures of a point mass and of one shape at many scales around it."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorfit import priors
from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.families.base import Optimum, validate_options
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import (
    compute_log_likelihood_matrix,
    fit_grid,
    validate_grid,
)
from priorfit.families.shared.mode_search import ModalFamily, ModeFit
from priorfit.families.shared.warm_start import compute_component_moments
from priorfit.numerics.arrays import Floats, Mask
from priorfit.priors.components import Component, PointMasses
from priorfit.validation import build_minimum_validator, validate_positive

# The initial scales are se * sinh(k * _GRID_STEP) for integers k: evenly spaced near the mode, and
# in a ratio of sqrt(2) far from it.
_GRID_STEP = float(np.log(2)) / 2
# The default `null_weight` for a fixed mode. It is ashr's, and makes null probabilities
# conservative.
_FIXED_MODE_NULL_WEIGHT = 10.0
# The largest scale extends this many row widths beyond the most distant estimate.
_GRID_MARGIN_WIDTHS = 4


@dataclass(frozen=True)
class ScaleGridFamily(ModalFamily):
    """A mixture of a point mass at the mode and of components of every scale, with free weights.

    `ScaleMixture` documents the options. A subclass defines `limits` and `members`.
    """

    null_weight: float | None = None
    grid: tuple[float, ...] | None = None
    tolerance: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_options(
            self,
            null_weight=build_minimum_validator(1),
            grid=_validate_scales,
            tolerance=validate_positive,
        )

    @abstractmethod
    def limits(self, rows: Data, mode: float) -> tuple[float, float]:
        """Return the range of signed scales for which a component lies within the support.

        Parameters
        ----------
        rows : Data
            Compressed rows.
        mode : float
            The mode of the prior.

        Returns
        -------
        tuple of float
            The minimum and maximum scale. A negative scale extends to the left of `mode`.

        Examples
        --------
        >>> import priorfit as pf
        >>> pf.families.Unimodal().limits(pf.Poisson([1, 5]), 2.0)
        (-2.0, inf)
        """

    @abstractmethod
    def members(self, rows: Data, mode: float, sizes: Floats) -> Component:
        """Build the mixture components with the given scales.

        Parameters
        ----------
        rows : Data
            Compressed rows.
        mode : float
            The mode of the prior.
        sizes : ndarray of shape (member_count, 1)
            Non-zero signed scales within `limits`.

        Returns
        -------
        Component
            One member for each scale.

        Examples
        --------
        >>> import priorfit as pf
        >>> members = pf.families.Unimodal().members(pf.Poisson([1]), 2.0, np.array([[3.0]]))
        >>> [bound.item() for bound in members.support()]
        [2.0, 5.0]
        """

    def _fit_at_mode(
        self, rows: Data, mode: float, is_coarse: bool, initial_prior: priors.Prior | None = None
    ) -> ModeFit:
        se, limits = row_statistics.compute_precise_row_se(rows, mode), self.limits(rows, mode)
        # The ends of a component must be distinct in floating point.
        min_scale = 4 * np.spacing(abs(mode))

        def compute_scales(points: Floats) -> Floats:
            scales = np.clip(points if self.grid else se * np.sinh(_GRID_STEP * points), *limits)
            return np.copysign(np.maximum(np.abs(scales), min_scale), points)[:, None]

        def compute_log_likelihoods(points: Floats) -> Floats:
            left, right = (compute_scales(points[side]) for side in (points < 0, points > 0))
            return compute_log_likelihood_matrix(
                rows,
                self.members(rows, mode, left),
                PointMasses(np.full((np.count_nonzero(points == 0), 1), mode)),
                self.members(rows, mode, right),
            )

        if self.grid:
            grid = np.unique(np.clip(np.outer([-1, 0, 1], self.grid), *limits))
        else:
            theta_range = row_statistics.compute_theta_range(rows, _GRID_MARGIN_WIDTHS)
            max_distance = np.abs(np.array(theta_range) - mode).max()
            max_index = np.ceil(np.arcsinh(max_distance / se) / _GRID_STEP)
            index_bounds = np.arcsinh(np.array(limits) / se) / _GRID_STEP
            grid = np.unique(np.clip(np.arange(-max_index, max_index + 1), *index_bounds))
        default_null_weight = 1 if self._get_fixed_mode(rows) is None else _FIXED_MODE_NULL_WEIGHT
        penalty = (self.null_weight or default_null_weight) - 1
        tolerance = None if is_coarse or self.grid else self.tolerance
        initial_weights = None
        if initial_prior is not None:
            members = self.members(rows, mode, compute_scales(grid))
            initial_weights = _project_prior(initial_prior, members, grid == 0, mode)
        result = fit_grid(rows, compute_log_likelihoods, grid, tolerance, penalty, initial_weights)
        active = result.parameters

        is_continuous = active.points != 0
        prior: priors.Prior = priors.Discrete([mode])
        if is_continuous.any():
            members = self.members(rows, mode, compute_scales(active.points[is_continuous]))
            slab = priors.Members.of(members, active.weights[is_continuous])
            part_weights = [
                active.weights[~is_continuous].sum(),
                active.weights[is_continuous].sum(),
            ]
            prior = slab if is_continuous.all() else priors.Mixture([prior, slab], part_weights)
        gap = result.optimality_gap if self.grid and not penalty else None
        optimum = Optimum.from_solver_result(prior, result, gap=gap)
        return ModeFit(mode, result.objective_value, optimum)


def _project_prior(
    prior: priors.Prior, members: Component, is_point: Mask, mode: float
) -> Floats | None:
    """Assign the weight of each component of `prior` to the member nearest in mean and sd."""
    means, sds, weights = compute_component_moments(prior)
    if not len(weights):
        return None
    member_means, member_variances = members.compute_moments()
    member_means = np.where(is_point[:, None], mode, member_means)
    member_sds = np.where(is_point[:, None], 0, np.sqrt(member_variances))
    nearest = np.hypot(means - member_means, sds - member_sds).argmin(axis=0)
    return np.bincount(nearest, weights, len(is_point)) / weights.sum()


def _validate_scales(name: str, values: Any) -> tuple[float, ...]:
    """Return `values` as a sorted tuple of distinct, finite, non-negative numbers."""
    scales = validate_grid(name, values)
    if scales[0] < 0:
        raise InputError(f"{name} must not be negative, but it contains {scales[0]}")
    return scales
