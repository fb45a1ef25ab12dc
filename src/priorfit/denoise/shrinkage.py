"""Shrinkage of the wavelet coefficients of one tile, in units of the noise level.

The estimators return the noise instead of the signal. The noise has magnitude 1 whatever the
signal's, so single precision suffices, and coefficients that are not shrunk are preserved exactly.

In the default model, a coefficient and its neighbours have a common variance v, so their mean
square (the local energy) is about v times a chi-squared variable over its degrees of freedom. Each
sub-band has a prior for v, fitted on a grid. The noise fraction of a coefficient is
E[1 / v | local energy].
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from priorfit.denoise.inputs import Array, Rule, apply_rule
from priorfit.denoise.tiles import Region
from priorfit.denoise.transform import Subband, UndecimatedTransform
from priorfit.numerics.arrays import BLOCK_ENTRY_COUNT, Floats, iterate_blocks

# The default depth leaves about this many approximation coefficients along an axis: too few to fit
# a prior to. It is at least _MIN_DEFAULT_DEPTH levels if the axis is long enough.
_APPROXIMATION_LENGTH = 16
_MIN_DEFAULT_DEPTH = 3

# For signals, each wavelet's weight is (retained fraction + offset) ** -exponent, where the
# fraction of coefficients that it retains is averaged over about 2**levels samples.
_BLEND_LEVEL_COUNT = 6
_BLEND_OFFSET = 0.01
_BLEND_EXPONENT = 6

# The leading bits of a float32 approximate its logarithm. Discarding 20 of the 23 mantissa bits
# leaves a histogram index with 8 bins per octave.
_DISCARDED_BIT_COUNT = 20
# The range of the histogram of local energies, in units of the noise variance.
_MIN_ENERGY, _MAX_ENERGY = np.float32(2.0**-3), np.float32(2.0**14)
_FIRST_BIN = int(_MIN_ENERGY.view(np.int32)) >> _DISCARDED_BIT_COUNT
_LAST_BIN = int(_MAX_ENERGY.view(np.int32)) >> _DISCARDED_BIT_COUNT
_BIN_COUNT = _LAST_BIN - _FIRST_BIN + 1
# EM runs for a fixed number of iterations, from weight 1 on every variance but v = 1 (pure noise).
_EM_ITERATION_COUNT = 8
_INITIAL_NULL_WEIGHT = 10.0
# Added to every bin, so that every variance keeps a positive weight.
_PSEUDOCOUNT = 1e-6
# The floor on a bin's log-likelihood, relative to its maximum. It prevents underflow to 0.
_MIN_LOG_LIKELIHOOD = -200
# Sub-bands with this many coefficients are fitted on every second one along each axis, since
# neighbours have nearly equal local energies.
_MIN_SUBSAMPLED_SIZE = 32_768


class ShrinkageSettings(NamedTuple):
    """Parameters of the default method for arrays of one dimension."""

    wavelets: tuple[str, ...]
    max_depth: int
    #: The local energy is smoothed by (1, 2, 1) / 4 at each of these spacings, in units of
    #: 2**level samples: along low-pass axes, high-pass axes, and all axes of a diagonal sub-band.
    low_pass_spacings: tuple[float, ...]
    high_pass_spacings: tuple[float, ...]
    diagonal_spacings: tuple[float, ...]
    #: The degrees of freedom of the local energy.
    df: float
    #: The smallest variance in the prior's grid, apart from the noise variance 1.
    min_signal_variance: float
    #: The exponent of the signal fraction.
    shrinkage_exponent: float
    #: The weight of an empirical Wiener filter in the Haar wavelet, piloted by the first estimate.
    wiener_weight: float = 0.0


# Keyed by the number of transformed axes. The exponents and degrees of freedom were tuned on test
# signals and images.
_SETTINGS_BY_DIMENSION = {
    1: ShrinkageSettings(("haar", "sym8"), 10, (), (), (0.5,), 1.8, 8.0, 1.5),
    2: ShrinkageSettings(("sym4",), 5, (1, 2), (0.5,), (0.5, 1), 4.5, 2.0, 1.1, 0.6),
    3: ShrinkageSettings(("sym4",), 3, (1, 2), (0.5,), (0.5, 1), 8.0, 2.0, 1.1, 0.6),
}


@lru_cache(maxsize=32)
def choose_depths(shape: tuple[int, ...], levels: int | None) -> tuple[int, ...]:
    """Return the number of levels along each axis: 0 if it is short or not of the three longest.

    >>> choose_depths((2048,), None), choose_depths((1, 600, 20), None), choose_depths((64,), 9)
    ((7,), (0, 5, 3), (5,))
    """
    axes = sorted(range(len(shape)), key=lambda axis: -shape[axis])[: len(_SETTINGS_BY_DIMENSION)]
    depth_limits = [max(n.bit_length() - 2, 0) * (axis in axes) for axis, n in enumerate(shape)]
    if levels is not None:
        return tuple(min(limit, int(levels)) for limit in depth_limits)
    max_depth = get_settings(tuple(depth_limits)).max_depth
    defaults = [max(round(math.log2(n / _APPROXIMATION_LENGTH)), _MIN_DEFAULT_DEPTH) for n in shape]
    return tuple(min(*depths, max_depth) for depths in zip(depth_limits, defaults, strict=True))


def get_settings(depths: tuple[int, ...]) -> ShrinkageSettings:
    """Return the settings for the number of axes that have a positive depth."""
    return _SETTINGS_BY_DIMENSION[max(sum(depth > 0 for depth in depths), 1)]


def estimate_noise_with_priors(
    z: Array,
    core: Region,
    transform: UndecimatedTransform,
    settings: ShrinkageSettings,
    wavelets: tuple[str, ...],
) -> Array:
    """Estimate the noise in `z` with a prior for each undecimated sub-band of each wavelet."""
    is_blended = len(wavelets) > 1 and len(transform.subbands[-1].axes) == 1
    estimates, retained_fractions = [], []
    for wavelet in wavelets:
        coefficients = transform.compute_coefficients(z, wavelet)
        retained_fraction = np.zeros(transform.size, np.float32)
        for block in iterate_blocks(len(transform.subbands), BLOCK_ENTRY_COUNT // transform.size):
            subbands, details = transform.subbands[block], coefficients[1:][block]
            energy = _compute_local_energy(details, subbands, settings)
            noise_fractions = _compute_noise_fractions(
                energy.reshape(-1, *transform.shape), core, settings
            ).reshape(details.shape)
            details *= noise_fractions
            if is_blended:
                weights = np.array([subband.energy_fraction for subband in subbands], np.float32)
                retained_fraction += weights @ (1 - noise_fractions)
        estimates.append(transform.reconstruct_details(coefficients, wavelet))
        retained_fractions.append(retained_fraction)
    if is_blended:
        noise = _blend_estimates(estimates, retained_fractions, transform)
    else:
        noise = _average_estimates(estimates)
    if settings.wiener_weight:
        noise += settings.wiener_weight * (_estimate_wiener_noise(z, z - noise, transform) - noise)
    return noise


def estimate_noise_with_rule(
    z: Array, core: Region, transform: UndecimatedTransform, rule: Rule, wavelets: tuple[str, ...]
) -> Array:
    """Estimate the noise in `z` with `rule` in each undecimated sub-band. Margins have weight 0."""
    weights = np.zeros(transform.shape)
    weights[core] = 1
    estimates = []
    for wavelet in wavelets:
        coefficients = transform.compute_coefficients(z, wavelet)
        for details in coefficients[1:]:
            details[:] = _compute_rule_residuals(rule, details, weights.ravel())
        estimates.append(transform.reconstruct_details(coefficients, wavelet))
    return _average_estimates(estimates)


def estimate_decimated_noise(
    z: Array,
    depths: tuple[int, ...],
    settings: ShrinkageSettings,
    rule: Rule | None,
    wavelets: tuple[str, ...],
) -> Array:
    """Estimate the noise in `z` with `rule`, or with priors, in the decimated transform."""
    return _average_estimates(
        [_estimate_noise_recursively(z, depths, settings, rule, wavelet) for wavelet in wavelets]
    )


def _estimate_noise_recursively(
    z: Array, depths: tuple[int, ...], settings: ShrinkageSettings, rule: Rule | None, wavelet: str
) -> Array:
    """Shrink the details of one decimated level, and recurse into its approximation."""
    import pywt

    axes = [axis for axis, depth in enumerate(depths) if depth > 0]
    if not axes:
        return np.zeros_like(z)
    subbands = pywt.dwtn(z, wavelet, "symmetric", axes)
    for key, coefficients in subbands.items():
        if "d" not in key:
            remaining_depths = tuple(depth - 1 for depth in depths)
            subbands[key] = _estimate_noise_recursively(
                coefficients, remaining_depths, settings, rule, wavelet
            )
        elif rule is None:
            coefficients *= _compute_decimated_noise_fractions(coefficients, axes, settings)
        else:
            residuals = _compute_rule_residuals(rule, coefficients.ravel())
            coefficients[...] = residuals.reshape(coefficients.shape)
    return pywt.idwtn(subbands, wavelet, "symmetric", axes)[tuple(map(slice, z.shape))]


def _compute_decimated_noise_fractions(
    coefficients: Array, axes: list[int], settings: ShrinkageSettings
) -> Array:
    from scipy.ndimage import correlate1d

    energy = np.square(coefficients, dtype=np.float32)
    for axis in axes:
        energy = correlate1d(energy, [0.25, 0.5, 0.25], axis)
    core = (slice(None),) * coefficients.ndim
    return _compute_noise_fractions(energy[np.newaxis], core, settings)[0]


def _compute_rule_residuals(rule: Rule, z: Array, weights: Floats | None = None) -> Floats:
    """Return `z` minus the rule's estimates, for coefficients with standard error 1."""
    z = z.astype(float)
    if getattr(rule, "sides", 2) == 1:
        # The sign of a coefficient is arbitrary, so a one-sided rule is applied to its magnitude.
        return z - np.sign(z) * apply_rule(rule, np.abs(z), 1.0, weights)
    return z - apply_rule(rule, z, 1.0, weights)


def _compute_local_energy(
    coefficients: Array, subbands: list[Subband], settings: ShrinkageSettings
) -> Array:
    energy = np.square(coefficients, dtype=np.float32)
    for row, subband in zip(energy, subbands, strict=True):
        _apply_binomial_filter(row, _compute_neighbour_shifts(subband, settings))
    return energy


@lru_cache(maxsize=256)
def _compute_neighbour_shifts(subband: Subband, settings: ShrinkageSettings) -> tuple[int, ...]:
    is_diagonal = all(is_high_pass for _, is_high_pass in subband.axes)
    high_pass_spacings = settings.diagonal_spacings if is_diagonal else settings.high_pass_spacings
    return tuple(
        stride * max(1, int(spacing * 2**subband.level))
        for stride, is_high_pass in subband.axes
        for spacing in (high_pass_spacings if is_high_pass else settings.low_pass_spacings)
    )


def _apply_binomial_filter(values: Array, shifts: tuple[int, ...]) -> None:
    """Filter in place by (1, 2, 1) / 4 at each shift. The ends, in the margin, are unchanged."""
    sums, radius = values, sum(shifts)
    for shift in shifts * 2:
        sums = sums[:-shift] + sums[shift:]
    np.multiply(sums, 0.25 ** len(shifts), out=values[radius : radius + len(sums)])


def _compute_noise_fractions(energy: Array, core: Region, settings: ShrinkageSettings) -> Array:
    """Return each coefficient's noise fraction. This overwrites the float32 array `energy`.

    The first axis indexes sub-bands. The priors are fitted to the `core` of the other axes.
    """
    subband_count = len(energy)
    bins = energy.clip(_MIN_ENERGY, _MAX_ENERGY, out=energy).view(np.int32)
    bins >>= _DISCARDED_BIT_COUNT
    offsets = np.arange(subband_count, dtype=np.int32) * _BIN_COUNT - _FIRST_BIN
    bins += offsets.reshape(-1, *[1] * len(core))
    step = 2 if energy[0].size >= _MIN_SUBSAMPLED_SIZE else 1
    core_bins = bins[:, *(slice(span.start, span.stop, step) for span in core)]
    counts = np.bincount(core_bins.ravel(), minlength=subband_count * _BIN_COUNT)
    histograms = counts.reshape(subband_count, _BIN_COUNT).astype(float)
    return _fit_noise_fraction_table(histograms, settings).take(bins, mode="wrap")


def _fit_noise_fraction_table(histograms: Floats, settings: ShrinkageSettings) -> Array:
    """Fit a prior to each row of `histograms` by EM, and return each bin's noise fraction."""
    variances, likelihood = _build_likelihood_matrix(settings.df, settings.min_signal_variance)
    weights = np.ones((len(histograms), len(variances)))
    weights[:, 0] = _INITIAL_NULL_WEIGHT
    histograms += _PSEUDOCOUNT
    for _ in range(_EM_ITERATION_COUNT):
        weights *= (histograms / (weights @ likelihood)) @ likelihood.T
    signal_fractions = (weights * (1 - 1 / variances)) @ likelihood / (weights @ likelihood)
    noise_fractions = 1 - signal_fractions**settings.shrinkage_exponent
    # The last bin is unbounded, so any positive fraction would allow an unbounded change.
    noise_fractions[:, -1] = 0
    return noise_fractions.astype(np.float32)


@lru_cache(maxsize=8)
def _build_likelihood_matrix(df: float, min_variance: float) -> tuple[Floats, Floats]:
    """Return the variance grid, and the likelihood by variance and bin, up to a factor per bin."""
    midpoint_bits = np.arange(_FIRST_BIN, _LAST_BIN + 1) << _DISCARDED_BIT_COUNT
    midpoint_bits += 1 << (_DISCARDED_BIT_COUNT - 1)
    octaves = np.arange(np.log2(float(_MAX_ENERGY) / min_variance) + 1)
    variances = np.append(1.0, min_variance * 2**octaves)
    ratios = midpoint_bits.astype(np.int32).view(np.float32) / variances[:, np.newaxis]
    log_likelihood = df / 2 * (np.log(ratios) - ratios)
    log_likelihood -= log_likelihood.max(axis=0)
    return variances, np.exp(np.maximum(log_likelihood, _MIN_LOG_LIKELIHOOD))


def _estimate_wiener_noise(z: Array, pilot: Array, transform: UndecimatedTransform) -> Array:
    """Estimate the noise under a prior N(0, pilot coefficient**2) on each Haar coefficient."""
    coefficients = transform.compute_coefficients(z, "haar")
    pilot_coefficients = transform.compute_coefficients(pilot, "haar")
    for details, variance in zip(coefficients[1:], pilot_coefficients[1:], strict=True):
        variance *= variance
        variance += 1
        details /= variance
    return transform.reconstruct_details(coefficients, "haar")


def _blend_estimates(
    estimates: list[Array], retained_fractions: list[Array], transform: UndecimatedTransform
) -> Array:
    """Average one-dimensional estimates with local weights that favour the sparsest wavelet."""
    [(stride, _)] = transform.subbands[-1].axes
    level_count = min(_BLEND_LEVEL_COUNT, len(transform.subbands))
    shifts = tuple(stride << level for level in range(level_count))
    smoothed = np.array(retained_fractions)
    for row in smoothed:
        _apply_binomial_filter(row, shifts)
    weights = ((smoothed + _BLEND_OFFSET) ** -_BLEND_EXPONENT).reshape(-1, *transform.shape)
    return (weights * estimates).sum(axis=0) / weights.sum(axis=0)


def _average_estimates(estimates: list[Array]) -> Array:
    return estimates[0] if len(estimates) == 1 else np.mean(estimates, axis=0)
