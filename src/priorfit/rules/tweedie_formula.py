"""Tweedie's formula, x + se**2 * f'(x) / f(x), with an estimate of f that is bounded below."""

from dataclasses import dataclass

import numpy as np

from priorfit.data import Data, Normal
from priorfit.errors import InputError, RowError
from priorfit.families import NPMLE
from priorfit.fitting import fit
from priorfit.numerics.arrays import Floats
from priorfit.numerics.special_functions import SQRT_TWO_PI
from priorfit.posteriors import marginal
from priorfit.rules.base import (
    estimate_all_rows,
    get_constant_value,
    select_fitted_rows,
    validate_likelihood,
)
from priorfit.rules.kernel_density import KERNELS, compute_kernel_sums
from priorfit.validation import validate_positive, validate_range

# The standard normal density at 0.
_NORMAL_PEAK_DENSITY = 1 / SQRT_TWO_PI
# Accepted range of the kernel bandwidth, in standard errors.
_MIN_BANDWIDTH, _MAX_BANDWIDTH = 1e-6, 1e6


@dataclass(frozen=True)
class gmleb:
    """Jiang and Zhang's regularised rule, ``z + f'(z) / max(f(z), floor)`` with z = x / se.

    f is the marginal density under the NPMLE. The rule equals the posterior mean wherever f
    exceeds `floor`, and leaves rows far from every atom almost unchanged.

    Parameters
    ----------
    floor : float, optional
        Positive lower bound on the density of z. The default is ``1 / (n * sqrt(2 pi))``. The
        NPMLE gives each fitted observation at least that density, so it affects only new rows.

    Examples
    --------
    >>> import priorfit as pf
    >>> gmleb()(pf.Normal([-0.5, 0.5, 1.0, 12.0], se=1, weights=[9, 9, 0, 0])).round(2) + 0
    array([ 0.,  0.,  0., 12.])
    """

    floor: float | None = None
    counts_only = True

    def __post_init__(self) -> None:
        if self.floor is not None:
            validate_positive("floor", self.floor)

    def __call__(self, data: Data) -> Floats:
        rows = validate_likelihood(data, Normal, "the GMLEB rule")
        return estimate_all_rows(rows, self._estimate_informative_rows)

    def _estimate_informative_rows(self, rows: Normal) -> tuple[Floats, float]:
        n = float(select_fitted_rows(rows).weights.sum())
        floor = _NORMAL_PEAK_DENSITY / max(n, 1) if self.floor is None else self.floor
        npmle_fit = fit(rows, NPMLE(), check_selection=False)
        estimates = npmle_fit.posterior().mean()
        # This lower bound on a row's density under the NPMLE avoids evaluating most densities.
        density_bound = _NORMAL_PEAK_DENSITY * rows.get_weight_column() / n
        if (density_bound < floor).any():
            mask = np.broadcast_to(density_bound < floor, len(rows))
            subset = rows.take(mask)
            damping = np.minimum(marginal(subset, npmle_fit.prior) * subset.width() / floor, 1)
            estimates[mask] = subset.x + damping * (estimates[mask] - subset.x)
        return estimates, npmle_fit.prior.mean()


@dataclass(frozen=True)
class tweedie:
    """Tweedie's formula, ``z + f'(z) / max(f(z), floor)``, with a kernel density estimate f.

    All rows need the same se, and z = x / se. A row with infinite se gets the mean of the data.
    The correction is clipped to sqrt(2 log n) standard errors, where n is the total weight.

    Parameters
    ----------
    kernel : {"gaussian", "sinc", "polynomial"}, default "gaussian"
        The kernel.
    bandwidth : float, optional
        Bandwidth in standard errors, from 1e-6 to 1e6. The default depends on `kernel` and n.
    floor : float, optional
        Positive lower bound on the density of z. The default depends on `kernel` and n.
    sharpen : float, default 0.5
        The Gaussian kernel widens f and so attenuates f' / f, which is therefore multiplied by
        ``1 + sharpen * bandwidth**2``. 0 gives the uncorrected formula, and 1 is exact for a
        prior with one atom.

    Examples
    --------
    >>> import priorfit as pf
    >>> tweedie(bandwidth=1.0, sharpen=0)(pf.Normal([0.0, 1.0, 1e6], se=1)).round(2).tolist()
    [0.38, 0.62, 1000000.0]
    """

    kernel: str = "gaussian"
    bandwidth: float | None = None
    floor: float | None = None
    sharpen: float = 0.5
    counts_only = True

    def __post_init__(self) -> None:
        if not isinstance(self.kernel, str) or self.kernel not in KERNELS:
            raise InputError(f"kernel must be one of {', '.join(KERNELS)}, not {self.kernel!r}")
        if self.bandwidth is not None and not (
            _MIN_BANDWIDTH <= validate_positive("bandwidth", self.bandwidth) <= _MAX_BANDWIDTH
        ):
            raise RowError("bandwidth", None, self.bandwidth, "must be from 1e-6 to 1e6")
        validate_range("sharpen", self.sharpen, 0)
        if self.floor is not None:
            validate_positive("floor", self.floor)

    def __call__(self, data: Data) -> Floats:
        rows = validate_likelihood(data, Normal, "a kernel rule")
        return estimate_all_rows(rows, self._estimate_informative_rows)

    def _estimate_informative_rows(self, rows: Normal) -> tuple[Floats, float]:
        n = float(select_fitted_rows(rows).weights.sum())
        se = get_constant_value(rows, "se", "a kernel rule")
        kernel = KERNELS[self.kernel](max(n, 1.0))
        bandwidth, bin_width = self.bandwidth or kernel.default_bandwidth, kernel.bin_width
        density, derivative = compute_kernel_sums(
            rows.x / (se * bandwidth * bin_width),
            rows.get_weight_column() / (n * bandwidth),
            lambda lag: kernel.evaluate_with_derivative(lag * bin_width),
            int(kernel.support_radius / bin_width) + 1,
        )
        peak_density = float(kernel.evaluate(np.zeros(()))) / (kernel.n * bandwidth)
        np.maximum(density, self.floor or peak_density * kernel.floor_count, out=density)
        correction = np.divide(derivative, density, out=derivative)
        correction *= se * (1 / bandwidth + self.sharpen * kernel.variance * bandwidth)
        max_correction = se * np.sqrt(2 * np.log(kernel.n))
        np.clip(correction, -max_correction, max_correction, out=correction)
        return rows.x + correction, float(np.sum(rows.x * rows.get_weight_column())) / n
