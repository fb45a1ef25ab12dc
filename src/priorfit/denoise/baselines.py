"""Estimation of the baseline of a nearly black array, and of the noise level about it."""

import itertools
import math
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from priorfit.denoise.inputs import (
    Array,
    move_channels_first,
    validate_array,
    validate_sigma,
)
from priorfit.denoise.noise import find_constant_background, noise_level
from priorfit.denoise.tiles import choose_stride, impute_nearest_values, split_range
from priorfit.errors import InputError
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import Floats
from priorfit.validation import validate_integer

# Larger arrays are subsampled to this many values, which bounds the cost of each iteration.
_MAX_SAMPLE_COUNT = 1 << 18
# The median absolute deviation of a standard normal variable.
_NORMAL_MAD = 0.6744897501960817
# Bandwidths, in noise levels, of the Gaussian kernels that weight the mode and spread estimates.
_MODE_BANDWIDTH = 1.0
_SPREAD_BANDWIDTH = 1.5
# Standardised residuals are clipped here, so that kernel weights do not underflow to 0.
_MAX_KERNEL_Z = 30
# The slope, per noise level, of the tanh taper that excludes values above the baseline.
_TAPER_SLOPE = 1.5
# Limits on one iteration, for values that are not normal: the change in the mode, in noise
# levels, and the factor by which the variance grows.
_MAX_MODE_STEP = 1.0
_MAX_VARIANCE_GROWTH = 4.0
# Fixed-point iterations for the mode and spread of the array, and for the mode of one cell.
_ITERATION_COUNT = 6
_CELL_ITERATION_COUNT = 2
# If a larger fraction of the values equal the minimum, they are clipped or coarsely quantised.
_MAX_TIED_FRACTION = 0.25
# The smallest `window`, in samples.
_MIN_WINDOW = 4
# The baseline drifts if the spread about it exceeds the noise level between neighbours by this
# factor, plus about three standard errors of that ratio times the root of the sample count.
_DRIFT_TOLERANCE = 1.05
_SPREAD_RATIO_ERROR = 4.0
# A smaller window must reduce the spread by more than fitting the noise in its cells does.
_MIN_SPREAD_REDUCTION = 0.03
# A drift explains most of the variance above the noise's. Overlapping peaks do not.
_MAX_UNEXPLAINED_FRACTION = 1 / 3
# Limits on an automatic window: smaller cells fit the noise, and more cells take seconds.
_MIN_CELL_SIZE = 24
_MAX_CELL_COUNT = 4096
# Data inside a mask spread by a few noise levels, drift included. Noiseless peaks spread by
# thousands of times their apparent noise level.
_MAX_MASKED_SPREAD_RATIO = 20.0
# Depths below the baseline, in noise levels. Many shallow dips show at the first, one deep dip at
# the last.
_DIP_DEPTHS = np.arange(2.5, 8.5, 0.5)
# The significance level at each depth. A false rejection costs only the one-sided constraint.
_DIP_SIGNIFICANCE_LEVEL = 1e-3
# The noise level is raised by this fraction, for rounding and for its estimate's bias.
_SIGMA_TOLERANCE = 0.02


@add_summary_display
class Background(NamedTuple):
    """The baseline and noise level that `background` returns.

    Attributes
    ----------
    baseline : float or ndarray
        A scalar if the baseline is constant, and otherwise an array of the input's shape.
    sigma : float
        Standard deviation of the noise.

    Examples
    --------
    >>> background([9.0, 10.5, 17.0], sigma=2, baseline=10)
    Background
      baseline  10
      noise sd  2
    """

    baseline: float | Floats
    sigma: float

    def __str__(self) -> str:
        baseline: object = self.baseline
        if np.ndim(self.baseline):
            lowest, highest = np.nanmin(self.baseline), np.nanmax(self.baseline)
            baseline = f"from {lowest:.6g} to {highest:.6g}, shape {np.shape(self.baseline)}"
        return format_summary("Background", {"baseline": baseline, "noise sd": self.sigma})


class BackgroundFit(NamedTuple):
    """A `Background`, and the other properties of the array that `nearly_black` uses."""

    baseline: float | Floats
    sigma: float
    #: 1 if the signal only rises from the baseline, 2 if it also dips.
    sides: int
    #: The samples of a constant region around the noisy data, or None.
    mask: Array | None


def background(
    array: ArrayLike,
    sigma: float | None = None,
    *,
    baseline: ArrayLike | None = None,
    window: int | None = None,
    sides: int | None = None,
) -> Background:
    """Estimate the baseline and noise level of an array whose values are mostly baseline.

    The baseline is the mode of the values, which is less sensitive to peaks than the median.

    Parameters
    ----------
    array : array_like
        Real values of any shape. NaN and masked entries are missing.
    sigma : float, optional
        Known standard deviation of the noise, which is returned instead of an estimate.
    baseline : float or array_like, optional
        Known baseline, which is returned instead of an estimate: a scalar, or an array of the same
        shape as `array`.
    window : int, optional
        Approximate side, in samples, of the cells whose modes are interpolated linearly. At least
        4. By default a window is selected if the baseline drifts.
    sides : {1, 2}, optional
        1 estimates the noise from the values below the baseline, and 2 from all values near it.
        The default is 2 if the array has dips, and otherwise 1.

    Returns
    -------
    Background
        The named tuple ``(baseline, sigma)``.

    Raises
    ------
    InputError
        If both `baseline` and `window` are specified.

    Examples
    --------
    >>> sky = np.random.default_rng(0).normal(100, 2, 20_000)
    >>> sky[::20] += 50
    >>> [round(value) for value in background(sky)]
    [100, 2]
    """
    fitted = fit_background(validate_array(array), sigma, baseline, window, sides)
    return Background(fitted.baseline, fitted.sigma)


def fit_background(
    values: Array,
    sigma: float | None,
    baseline: ArrayLike | None,
    window: int | None,
    sides: int | None,
) -> BackgroundFit:
    """Validate the arguments of `background`, and estimate those that are None."""
    # The rules load SciPy, which wavelet denoising does not need.
    from priorfit.validation import validate_sides

    if sides is not None:
        validate_sides(sides)
    window = None if window is None else validate_integer("window", window, _MIN_WINDOW)
    if baseline is not None and window is not None:
        raise InputError("pass baseline, or a window in which to estimate it, but not both")
    sigma = None if sigma is None else float(validate_sigma(sigma, 1)[0])
    local_sigma = float(noise_level(values, channel_axis=None))
    mask = _find_mask(values, local_sigma)
    if mask is not None:
        values = np.where(mask, np.nan, values)

    fitted_baseline: float | Floats
    if baseline is not None:
        fitted_baseline = _validate_baseline(baseline, values.shape)
    elif window is not None:
        fitted_baseline = _fit_varying_baseline(values, window, sigma)
    else:
        fitted_baseline = _estimate_drift(values, local_sigma)
    residuals = _sample_residuals(values, fitted_baseline)
    if not len(residuals):
        return BackgroundFit(fitted_baseline, sigma or 0.0, sides or 1, mask)

    estimate_parameters = partial(
        _estimate_centre_and_sigma, residuals, sigma, local_sigma, baseline is None
    )
    centre, fitted_sigma = estimate_parameters(sides or 2)
    if sides is None:
        deviations = np.subtract(values, fitted_baseline + centre, dtype=float)
        sides = 2 if _has_dips(deviations, fitted_sigma) else 1
        if sides == 1:
            centre, fitted_sigma = estimate_parameters(1)
    return BackgroundFit(fitted_baseline + centre, fitted_sigma, sides, mask)


def _estimate_centre_and_sigma(
    residuals: Floats, sigma: float | None, local_sigma: float, is_centre_free: bool, sides: int
) -> tuple[float, float]:
    """Return the mode of `residuals`, or 0 if the centre is fixed, and the noise level about it."""
    centre = float(np.median(residuals)) if is_centre_free else 0.0
    spread = _compute_mad_scale(residuals - centre) if sigma is None else sigma
    if sigma is None and (not spread or np.mean(residuals == residuals.min()) > _MAX_TIED_FRACTION):
        # Many values are equal: they are clipped or rounded coarsely, or have no noise.
        return centre, local_sigma
    for _ in range(_ITERATION_COUNT if spread else 0):
        if is_centre_free:
            centre = _update_mode(residuals, centre, spread)
        if sigma is None:
            spread = _update_spread(residuals - centre, spread, sides)
    return centre, spread


def _find_mask(values: Array, local_sigma: float) -> Array | None:
    """Return the constant region around noisy data. The baseline of noiseless peaks is not one."""
    constant_region = find_constant_background(move_channels_first(values, None))
    if constant_region is None or not constant_region.object_corners.any():
        return None
    mask = constant_region.mask.reshape(values.shape)
    spread = _measure_spread(values[~mask], 0.0)
    return mask if spread < _MAX_MASKED_SPREAD_RATIO * local_sigma else None


def _estimate_drift(values: Array, local_sigma: float) -> float | Floats:
    """Return the smoothest baseline about which the spread is that of the noise: 0 if constant."""
    sample_count = min(values.size, _MAX_SAMPLE_COUNT)
    tolerance = _DRIFT_TOLERANCE + _SPREAD_RATIO_ERROR / math.sqrt(sample_count)
    constant_spread = _measure_spread(values, 0.0)
    if not local_sigma or constant_spread <= tolerance * local_sigma:
        return 0.0
    selected_window, selected_spread = None, constant_spread
    window = max(values.shape) // 2
    max_cell_count = min(_MAX_CELL_COUNT, values.size / _MIN_CELL_SIZE)
    while window and math.prod(_count_cells(n, window) for n in values.shape) <= max_cell_count:
        spread = _measure_spread(values, _fit_varying_baseline(values, window, None))
        if spread < (1 - _MIN_SPREAD_REDUCTION) * selected_spread:
            selected_window, selected_spread = window, spread
        elif selected_spread <= tolerance * local_sigma:
            break
        window //= 2
    excess, constant_excess = (
        (spread / local_sigma) ** 2 - 1 for spread in (selected_spread, constant_spread)
    )
    if selected_window is None or excess > _MAX_UNEXPLAINED_FRACTION * constant_excess:
        return 0.0
    return _fit_varying_baseline(values, selected_window, None)


def _measure_spread(values: Array, baseline: float | Floats) -> float:
    """Return the standard deviation of the values that are near their mode, about `baseline`."""
    residuals = _sample_residuals(values, baseline)
    return _estimate_centre_and_sigma(residuals, None, 0.0, True, 1)[1] if len(residuals) else 0.0


def _sample_residuals(values: Array, baseline: float | Floats) -> Floats:
    baselines = np.broadcast_to(baseline, values.shape)
    residuals = _subsample_values(values) - _subsample_values(baselines)
    return residuals[~np.isnan(residuals)]


def _count_cells(length: int, window: int) -> int:
    return max(round(length / window), 1)


def _validate_baseline(argument: ArrayLike, shape: tuple[int, ...]) -> float | Floats:
    baseline = validate_array(argument, "baseline").astype(float, copy=False)
    if baseline.shape not in ((), shape):
        raise InputError(
            f"baseline must be one number or have the array's shape {shape}, "
            f"but its shape is {baseline.shape}"
        )
    if np.isnan(baseline).any():
        raise InputError("baseline must not contain NaN")
    return baseline if baseline.ndim else float(baseline)


def _subsample_values(values: Array) -> Floats:
    """Return all values, or a systematic sample that favours no row or column."""
    step = choose_stride(values.size, _MAX_SAMPLE_COUNT)
    return (values.ravel() if step == 1 else values.flat[::step]).astype(float)


def _compute_mad_scale(residuals: Floats) -> float:
    return float(np.median(np.abs(residuals))) / _NORMAL_MAD


def _evaluate_kernel(z: Floats, bandwidth: float) -> Floats:
    return np.exp(-0.5 * (z.clip(-_MAX_KERNEL_Z, _MAX_KERNEL_Z) / bandwidth) ** 2)


def _update_mode(values: Floats, centre: float, spread: float) -> float:
    z = (values - centre) / spread
    weights = _evaluate_kernel(z, _MODE_BANDWIDTH)
    # A mean-shift step, scaled to reach the mode of normal values in one iteration.
    step = float(weights @ z / weights.sum()) * (1 + _MODE_BANDWIDTH**-2)
    return centre + spread * min(max(step, -_MAX_MODE_STEP), _MAX_MODE_STEP)


def _update_spread(residuals: Floats, spread: float, sides: int) -> float:
    z = (residuals / spread).clip(-_MAX_KERNEL_Z, _MAX_KERNEL_Z)
    weights = _evaluate_kernel(z, _SPREAD_BANDWIDTH)
    if sides == 1:
        # With a hard cutoff at 0, the result on quantised values would depend on their offset.
        weights *= 1 - np.tanh(_TAPER_SLOPE * z)
    if not weights @ z**2:
        return spread
    # Kernel weighting reduces a normal variance of 1 to 1 / (1 + bandwidth**-2).
    variance = float(weights @ z**2 / weights.sum()) * (1 + _SPREAD_BANDWIDTH**-2)
    return spread * math.sqrt(min(variance, _MAX_VARIANCE_GROWTH))


def _fit_varying_baseline(values: Array, window: int, sigma: float | None) -> Floats:
    """Interpolate linearly between the modes of cells whose side is about `window`."""
    from scipy.interpolate import make_interp_spline

    cell_slices = [split_range(n, _count_cells(n, window)) for n in values.shape]
    modes = [_estimate_cell_mode(values[cell], sigma) for cell in itertools.product(*cell_slices)]
    surface = np.reshape(modes, (1, *map(len, cell_slices)))
    impute_nearest_values(surface)
    surface = surface[0]
    for axis, (cells, n) in enumerate(zip(cell_slices, values.shape, strict=True)):
        if len(cells) > 1:
            midpoints = [(cell.start + cell.stop - 1) / 2 for cell in cells]
            surface = make_interp_spline(midpoints, surface, 1, axis=axis)(np.arange(n))
    return np.broadcast_to(surface, values.shape)


def _estimate_cell_mode(cell: Array, sigma: float | None) -> float:
    values = cell[~np.isnan(cell)].astype(float)
    if not len(values):
        return np.nan
    centre = float(np.median(values))
    # A slope across the cell spreads its values beyond the noise.
    spread = max(_compute_mad_scale(values - centre), sigma or 0.0)
    for _ in range(_CELL_ITERATION_COUNT if spread else 0):
        centre = _update_mode(values, centre, spread)
    return centre


def _has_dips(residuals: Floats, sigma: float) -> bool:
    """Return whether the lower tail of `residuals` is heavier than that of N(0, `sigma`**2)."""
    from scipy import special

    sample_count = int(np.count_nonzero(~np.isnan(residuals)))
    if not sample_count or not sigma:
        return False
    # The last term is about one standard error of an estimated noise level.
    limits = -_DIP_DEPTHS * sigma * (1 + _SIGMA_TOLERANCE + 1 / math.sqrt(sample_count))
    counts = np.sort(residuals[residuals < limits[0]]).searchsorted(limits)
    p_values = special.bdtrc(counts - 1, sample_count, special.ndtr(-_DIP_DEPTHS))
    return bool(p_values.min() < _DIP_SIGNIFICANCE_LEVEL)
