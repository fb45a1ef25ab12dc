"""Denoising of nearly black arrays, such as line spectra and star fields."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit.denoise.baselines import BackgroundFit, fit_background
from priorfit.denoise.inputs import Array, Rule, apply_rule, resolve_optional_rule, validate_array
from priorfit.numerics.arrays import Floats

# Values further from the baseline, in noise levels, are not shrunk. Shrinkage would gain little,
# and each of them would add an atom to the NPMLE.
_MAX_SHRUNK_Z = 40.0


def nearly_black(
    array: ArrayLike,
    sigma: float | None = None,
    *,
    rule: Any = None,
    baseline: ArrayLike | None = None,
    window: int | None = None,
    sides: int | None = None,
) -> Floats:
    """Estimate baseline + theta from array = baseline + theta + noise, where most theta are 0.

    Each value is replaced by its posterior mean under the nonparametric maximum likelihood prior
    of all the values. The prior does not depend on position.

    Parameters
    ----------
    array : array_like
        Real values of any shape. NaN and masked entries are missing.
    sigma : float, optional
        Standard deviation of the noise. By default `background` estimates it.
    rule : str, callable, family, prior or Fit, optional
        Estimator that replaces the default. It is called once, with the flattened
        ``pf.Normal(array - baseline, sigma)``.
    baseline : float or array_like, optional
        A scalar, or an array of the same shape as `array`. By default `background` estimates it.
    window : int, optional
        Approximate side, in samples, of the cells in which a varying baseline is estimated. By
        default a window is selected if the baseline drifts.
    sides : {1, 2}, optional
        1 constrains the prior to theta >= 0, and 2 leaves it unconstrained. The default is 2 if
        the array dips below its baseline by more than noise explains, and otherwise 1.

    Returns
    -------
    ndarray of float64
        Estimates with the shape and units of `array`. Missing entries are NaN.

    Raises
    ------
    InputError
        If `array` has an infinite value, or both `baseline` and `window` are specified.

    Examples
    --------
    >>> spectrum = np.random.default_rng(0).normal(10, 1, 2000)
    >>> spectrum[::100] += 8
    >>> nearly_black(spectrum)[99:102].round()
    array([10., 18., 10.])
    """
    values = validate_array(array)
    rule = resolve_optional_rule(rule)
    return shrink_to_baseline(values, fit_background(values, sigma, baseline, window, sides), rule)


def shrink_to_baseline(values: Array, background: BackgroundFit, rule: Rule | None) -> Floats:
    """Apply `rule`, or the default posterior mean, to the values minus their baseline."""
    baseline, sigma, sides, mask = background
    result = values.astype(float, order="C")
    is_usable = ~np.isnan(result)
    if mask is not None:
        is_usable &= ~mask
    if not sigma or not is_usable.any():
        return result
    result -= baseline
    x = result.reshape(-1) if is_usable.all() else result[is_usable]
    if rule is None:
        _shrink_with_npmle(x, sigma, sides)
    else:
        x[:] = apply_rule(rule, x, sigma)
    if len(x) < result.size:
        result[is_usable] = x
    result += baseline
    if mask is not None:
        np.copyto(result, values, where=mask)
    return result


def _shrink_with_npmle(x: Floats, sigma: float, sides: int) -> None:
    """Overwrite `x` with its posterior means."""
    from priorfit.data import Normal
    from priorfit.families import NPMLE
    from priorfit.fitting import fit

    clip_limit = _MAX_SHRUNK_Z * sigma
    outlier_indices = np.flatnonzero((x > clip_limit) | ((sides == 2) & (x < -clip_limit)))
    outliers = x[outlier_indices]
    x.clip(-clip_limit, clip_limit, out=x)
    x /= sigma
    means = (
        fit(Normal(x, 1.0), NPMLE(lower=0) if sides == 1 else NPMLE(), check_selection=False)
        .posterior()
        .mean()
    )
    np.multiply(means, sigma, out=x)
    x[outlier_indices] = outliers
