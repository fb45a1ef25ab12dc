"""Scale mixtures of normals, and of uniforms, which include all unimodal priors."""

from dataclasses import dataclass

import numpy as np

from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.families.shared.scale_grid import ScaleGridFamily
from priorfit.numerics.arrays import Floats
from priorfit.priors.components import Component, Normals, Uniforms


@dataclass(frozen=True)
class ScaleMixture(ScaleGridFamily):
    """Priors w0 * point(mode) + sum of w[k] * N(mode, sd[k]**2), for normal and Student t data.

    Parameters
    ----------
    mode : float or "estimate", optional
        The common mean of the components, 0 by default.
    null_weight : float, optional
        The objective is the log-likelihood plus (`null_weight` - 1) * log(w0). At least 1. The
        default is 10 for a fixed mode and 1 for an estimated one.
    grid : array_like of float, optional
        The sds of the components. By default the grid is refined adaptively.
    tolerance : float, default 0.02
        Refinement stops when it gains less log-likelihood than this per active component.

    Examples
    --------
    >>> import priorfit as pf
    >>> family = ScaleMixture(null_weight=1, grid=[30])
    >>> print(pf.fit(pf.Normal([0, 0, 0, 30], se=0.001), family).prior)
    0.75 x (all mass at 0) + 0.25 x (1 normals)
    """

    name = "scale_mixture"
    likelihoods = ("normal", "student_t", "selected_normal")

    def limits(self, rows: Data, mode: float) -> tuple[float, float]:
        return 0.0, np.inf

    def members(self, rows: Data, mode: float, sizes: Floats) -> Component:
        return Normals(np.full(sizes.shape, mode), sizes)


_SHAPES = ("free", "symmetric", "non-negative", "non-positive")


@dataclass(frozen=True)
class Unimodal(ScaleGridFamily):
    """A point mass at the mode, mixed with uniforms that end there, for every likelihood.

    Every unimodal prior is such a mixture.

    Parameters
    ----------
    mode : float or "estimate", optional
        By default 0 for normal and Student t data, and otherwise estimated.
    null_weight : float, optional
        The objective is the log-likelihood plus (`null_weight` - 1) * log(weight of the point
        mass). At least 1. The default is 10 for a fixed mode and 1 for an estimated one.
    grid : array_like of float, optional
        The distances from the mode to the ends of the uniforms. By default the grid is refined
        adaptively.
    tolerance : float, default 0.02
        Refinement stops when it gains less log-likelihood than this per active component.
    shape : {"free", "symmetric", "non-negative", "non-positive"}, default "free"
        "symmetric" centres the uniforms on the mode. The last two fix the sign of theta - mode.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([-3.0, 0.1, 8.0], se=1), Unimodal(shape="non-negative"))
    >>> fit.prior.support()[0]
    0.0
    """

    name = "unimodal"

    shape: str = "free"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape not in _SHAPES:
            raise InputError(f"shape must be one of {', '.join(_SHAPES)}, not {self.shape!r}")

    def bounds(self, data: Data) -> tuple[float, float]:
        mode, (low, high) = self._get_fixed_mode(data), data.support
        if mode is None:
            return low, high
        return (
            mode if self.shape == "non-negative" else low,
            mode if self.shape == "non-positive" else high,
        )

    def limits(self, rows: Data, mode: float) -> tuple[float, float]:
        max_left_scale, max_right_scale = mode - rows.support[0], rows.support[1] - mode
        if self.shape == "symmetric":
            return 0.0, min(max_left_scale, max_right_scale)
        return (
            0.0 if self.shape == "non-negative" else -max_left_scale,
            0.0 if self.shape == "non-positive" else max_right_scale,
        )

    def members(self, rows: Data, mode: float, sizes: Floats) -> Component:
        opposite_ends = -sizes if self.shape == "symmetric" else 0
        low, high = mode + np.minimum(sizes, opposite_ends), mode + np.maximum(sizes, opposite_ends)
        return Uniforms(np.maximum(low, rows.support[0]), np.minimum(high, rows.support[1]))
