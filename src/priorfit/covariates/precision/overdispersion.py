"""Detecting correlated rows from the overdispersion between bands of near-equal precision.

Correlated rows, such as variants in linkage, tend to have nearly the same standard error. The mean
and variance of the estimates then differ between adjacent bands by more than independent rows
allow. The ratio is the design effect: the number of rows that carry the information of one.
"""

import numpy as np
from scipy import special

from priorfit.covariates.predictor import assign_bands
from priorfit.covariates.transform import LINKS, compute_unit_variance
from priorfit.data import Data
from priorfit.numerics.arrays import Floats, Indices
from priorfit.numerics.links import IDENTITY_LINK

# The mean of a smaller band says little about the correlation within it.
_MIN_BAND_ROWS = 4.0
# A cubic describes real dependence over about this many bands, which is two to three octaves.
_MAX_SEGMENT_BANDS = 24
_MAX_DEGREE = 3
# Bands further apart than half an octave may belong to different metrics.
_MAX_BAND_GAP = 4
# Degrees of freedom that the best of all steps removes from pure noise, by simulation.
_STEP_DF = 3.5
# Further steps count as real if they divide the chi-square by a factor that noise seldom allows.
_MAX_STEPS, _MIN_STEP_REDUCTION = 4, 6.0
# The spacing of candidate change points, in bands.
_STEP_RESOLUTION = 0.25
# A band's variance is raised towards the trend, which has the weight of this many rows.
_TREND_ROWS = 8.0
# The significance level: the probability that independent rows get a design effect.
_SIGNIFICANCE = 0.005
# A smaller design effect changes standard errors by less than a quarter.
_MIN_DESIGN_EFFECT = 1.5
# The estimate is an upper confidence limit, since small bands and the fitted step bias it down.
_CONFIDENCE = 0.9
# The trend gets one polynomial degree for this many bands.
_BANDS_PER_DEGREE = 4
# The floor on a band's mean squared residual, as a fraction of its sampling variance.
_MIN_NOISE_FRACTION = 0.25
# Prevents division by 0 for a step that the design already spans.
_MIN_STEP_NORM = 1e-9


def estimate_design_effect(rows: Data, log_precision: Floats | None = None) -> float:
    """Return the factor by which correlation inflates the variance of sums over `rows`.

    The result is 1 unless the overdispersion is significant. Smooth dependence on precision and
    a few steps do not count as overdispersion. `log_precision` replaces the log of the widths.
    """
    widths = rows.width() if log_precision is None else np.exp(log_precision)
    bands = assign_bands(widths := np.broadcast_to(widths, len(rows)))
    bands -= bands.min()
    occupied = np.flatnonzero(np.bincount(bands, rows.weights) >= _MIN_BAND_ROWS)
    totals = np.zeros(3)
    for run in np.split(occupied, np.flatnonzero(np.diff(occupied) > _MAX_BAND_GAP) + 1):
        if len(run) <= _MAX_DEGREE + 1:
            continue
        for segment in np.array_split(run, -(-len(run) // _MAX_SEGMENT_BANDS)):
            indices = np.flatnonzero(np.isin(bands, segment, kind="table"))
            codes = np.searchsorted(segment, bands[indices])
            totals += _test_segment(rows.take(indices), codes, np.log(widths[indices]))
    statistic, one_step_statistic, df = totals
    if not df or special.chdtrc(df, statistic) > _SIGNIFICANCE:
        return 1.0
    if statistic < _MIN_DESIGN_EFFECT * df:
        return 1.0
    # Further steps only guard the test. If they leave overdispersion, they were fitted to it.
    return float(one_step_statistic / special.chdtri(df, _CONFIDENCE))


def _test_segment(rows: Data, codes: Indices, log_precision: Floats) -> Floats:
    """Return the sums of `_test_residuals` for the bands' means and variances."""
    weights, estimate = rows.weights, rows.estimate()
    counts = np.bincount(codes, weights)

    def average_bands(values: Floats) -> Floats:
        return np.bincount(codes, weights * values) / counts

    positions = average_bands(log_precision)
    positions = 2 * (positions - positions[0]) / np.ptp(positions) - 1
    design = np.vander(positions, min(_MAX_DEGREE, len(counts) // _BANDS_PER_DEGREE) + 1)
    means, link = average_bands(estimate), LINKS[rows.name]
    centre = counts @ means / counts.sum()
    sampling_variances = average_bands(1 / rows.compute_score_slope(centre))
    sampling_variances *= compute_unit_variance(link, centre)
    if not sampling_variances.all():
        return np.zeros(3)

    def fit_variance_trend(variances: Floats) -> Floats:
        root_counts = np.sqrt(counts)
        return np.exp(
            design
            @ np.linalg.lstsq(design * root_counts[:, None], root_counts * np.log(variances))[0]
        )

    variances = average_bands((estimate - means[codes]) ** 2) * counts / (counts - 1)
    # The floor covers standard errors that are a function of the estimate.
    variances = np.maximum(variances, sampling_variances)
    shortfall = np.maximum(fit_variance_trend(variances) - variances, 0)
    variances += shortfall * _TREND_ROWS / (counts + _TREND_ROWS)
    mean_test, fitted_means = _test_residuals(means, variances / counts, design)
    if link is not IDENTITY_LINK:
        # Compression does not preserve the variance of small counts.
        return mean_test

    squares = (estimate - fitted_means[codes]) ** 2
    variances = np.maximum(average_bands(squares), _MIN_NOISE_FRACTION * sampling_variances)
    # The log of a mean square has variance (kurtosis - 1) / count, and a normal kurtosis is 3.
    # Heavy tails leave most bands without an outlier, so the kurtosis is pooled.
    squares /= fit_variance_trend(variances)[codes]
    pooled_variance = max(
        np.average((squares - average_bands(squares)[codes]) ** 2, weights=weights), 2
    )
    # A jump of the mean inside a band adds the product of its differences from the two adjacent
    # bands to its variance. That addition counts as a further error.
    differences = np.diff(fitted_means)
    jump_variances = np.pad(np.maximum(differences[1:] * differences[:-1], 0), 1)
    error_variances = pooled_variance / counts + np.minimum(jump_variances / variances, 1) ** 2
    return mean_test + _test_residuals(np.log(variances), error_variances, design)[0]


def _test_residuals(values: Floats, variances: Floats, design: Floats) -> tuple[Floats, Floats]:
    """Fit `design` and the best steps to `values`, and return the test and the fitted values.

    The test is the residual chi-square, the same after only one step, and their df.
    """
    standard_errors, band_count = np.sqrt(variances), len(values)
    basis = np.linalg.qr(design / standard_errors[:, None])[0]
    residuals = (values - values[0]) / standard_errors
    residuals -= basis @ (residuals @ basis)
    # A change point inside a band gives that band an intermediate mean.
    ramps = np.arange(band_count)[:, None] - np.arange(0, band_count - 1, _STEP_RESOLUTION)
    steps = np.clip(ramps, 0, 1) / standard_errors[:, None]
    steps -= basis @ (basis.T @ steps)
    df = float(band_count - design.shape[1])
    fits = [residuals]
    for _ in range(min(_MAX_STEPS, int(df / 2) - 2)):
        norms = np.linalg.norm(steps, axis=0) + _MIN_STEP_NORM / standard_errors.max()
        best_index = np.abs(fits[-1] @ steps / norms).argmax()
        direction = steps[:, best_index] / norms[best_index]
        fits.append(fits[-1] - direction * (fits[-1] @ direction))
        steps -= np.outer(direction, direction @ steps)
    one_step = residuals = fits[min(1, len(fits) - 1)]
    if one_step @ one_step > _MIN_STEP_REDUCTION * (fits[-1] @ fits[-1]):
        residuals = fits[-1]
    # Smooth misfit, which many rows reveal, has small successive differences, and noise does not.
    statistics = [min(fit @ fit, np.sum(np.diff(fit) ** 2) / 2) for fit in (residuals, one_step)]
    df -= _STEP_DF * (len(fits) > 1)
    return np.array([*statistics, df]), values - residuals * standard_errors
