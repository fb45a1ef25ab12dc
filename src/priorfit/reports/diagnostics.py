"""Misfit diagnostics.

A test reports a finding only if the departure is both statistically significant and large enough
to matter.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.covariates.coefficient_table import compute_coefficients
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.fitting.underdispersion import are_scores_underdispersed, count_location_parameters
from priorfit.markup import add_summary_display
from priorfit.numerics.arrays import Floats
from priorfit.plots.plot_data import PlotData, as_plot_data, is_frequency_table, select_extremes
from priorfit.plots.replicates import (
    compute_central_prior_quantiles,
    compute_quantile_residuals,
    compute_tail_probabilities,
    get_displayed_rows,
    is_count_data,
    is_selected_data,
    simulate_estimates,
)
from priorfit.posteriors import Posterior
from priorfit.reports.formatting import format_row_count

# Fewer rows than this can neither determine nor test the shape of a prior.
_MIN_ROW_COUNT = 30
# Level of each test. It is small because every report runs several tests.
_SIGNIFICANCE_LEVEL = 0.001
# The tail test uses the smallest of several dependent p-values, so its level is stricter.
_TAIL_SIGNIFICANCE_LEVEL = _SIGNIFICANCE_LEVEL / 4
# Smallest effect sizes that are reported, since large samples make any departure significant:
# the correlation of residuals with the rank of precision,
_MIN_CORRELATION = 0.06
# the Kolmogorov distance of the probability integral transforms from the uniform distribution,
_MIN_KOLMOGOROV_DISTANCE = 0.025
# the ratio of the observed to the expected number of extreme rows,
_MIN_TAIL_RATIO = 3
# and the exponent of the prior's scale as a power of the noise scale (1 if proportional).
_MIN_SCALE_EXPONENT = 0.5
# Extreme rows on each side whose exact p-value is computed.
_TAIL_CANDIDATE_COUNT = 16
# Floor on those p-values, which keeps the expected counts positive.
_MIN_P_VALUE = 1e-12
# Replicates per row for the underdispersion test, which needs only coarse ranks.
_DISPERSION_REPLICATE_COUNT = 31
# Highest degree of the Legendre polynomials in the smooth test, and its degrees of freedom.
_SMOOTH_TEST_DEGREE = 6
# Residuals are clipped to this magnitude, so that outliers do not dominate a correlation.
_RESIDUAL_CLIP_LIMIT = 3


@add_summary_display
class Finding(NamedTuple):
    """One sign of misfit.

    Attributes
    ----------
    kind : str
        One of "convergence", "few rows", "errors too large", "errors too small", "tails", "shape"
        and "precision".
    evidence : str
        What the diagnostic observed.
    advice : str
        What to check or change.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([0.3, -1.1, 4.2], se=1), "normal")
    >>> pf.reports.misfit(fit)[0].kind
    'few rows'
    """

    kind: str
    evidence: str
    advice: str

    def __str__(self) -> str:
        return f"{self.kind.capitalize()}: {self.evidence} {self.advice}"


def misfit(fit: Fit, posterior: Posterior | None = None) -> list[Finding]:
    """Test a fit for signs of misfit.

    Parameters
    ----------
    fit : Fit
        The fitted model.
    posterior : Posterior, optional
        The posterior, under `fit`, of the rows to test. The default is that of the training rows.

    Returns
    -------
    list of Finding
        One entry for each diagnostic that fails.

    Examples
    --------
    >>> import priorfit as pf
    >>> import numpy as np
    >>> x = np.random.default_rng(0).normal(size=500)
    >>> misfit(pf.fit(pf.Normal(x, se=0.5), "normal"))
    []
    >>> [finding.kind for finding in misfit(pf.fit(pf.Normal(x, se=2), "normal"))]
    ['errors too large']
    """
    if not isinstance(fit, Fit):
        raise InputError(f"fit must be a Fit, got {type(fit).__name__}")
    return run_diagnostics(fit, as_plot_data(fit if posterior is None else posterior))


def run_diagnostics(fit: Fit, plot_data: PlotData) -> list[Finding]:
    """Run every applicable diagnostic and return the findings."""
    findings = [*check_fit_status(fit, plot_data.posterior), *_check_understated_errors(fit)]
    if not len(plot_data.fitted_indices):
        return findings
    # Overstated errors distort all the other tests, and heavy tails distort the shape test.
    if underdispersion := list(_check_underdispersion(fit, plot_data)):
        return findings + underdispersion
    findings += list(_check_tails(fit, plot_data)) or _check_shape(fit, plot_data)
    findings += _check_precision_dependence(fit, plot_data)
    return findings


def check_fit_status(fit: Fit, posterior: Posterior) -> Iterator[Finding]:
    """Check convergence and sample size, which do not depend on the observed values."""
    if not fit.converged:
        yield Finding(
            "convergence",
            "The search for the prior stopped before it converged, so results may be inaccurate.",
            "Try another prior family, and see whether the results change.",
        )
    # A short frequency table can represent many units. A loaded fit has no training weights.
    data = posterior.data if fit.data is None else fit.data
    if fit.n_fitted < _MIN_ROW_COUNT and (
        not data.get_weight_column().ndim
        or data.weights[data.get_fitted_mask()].sum() < _MIN_ROW_COUNT
    ):
        yield Finding(
            "few rows",
            f"The prior rests on only {format_row_count(fit.n_fitted)}, which is too few to learn "
            "its shape or to check it.",
            "The intervals allow for the uncertainty of the prior. More rows would narrow them.",
        )


def _check_understated_errors(fit: Fit) -> Iterator[Finding]:
    """Check whether the prior's scale grows with the stated noise.

    The prior absorbs unstated noise, so this dependence is the only evidence of it.
    """
    if (dependence := fit.dependence) is None:
        return
    # Unstated noise would spread every row. If the central half of the prior is a point mass, the
    # scale describes only the other rows, and the rows at that point confirm the stated noise.
    if not np.ptp(fit.prior.quantile([0.25, 0.75])):
        return
    for parameter, term, slope, _ in compute_coefficients(dependence, fit.prior):
        # The noise scale is proportional to se, or to exposure or trials to the power -1/2.
        exponent = slope if term == "log se" else -2 * slope
        if (parameter, term) == (
            "scale",
            dependence.precision_column,
        ) and exponent > _MIN_SCALE_EXPONENT:
            yield Finding(
                "errors too small",
                "The true values seem to spread out nearly in step with the rows' noise. That can "
                "be real, but rows that are noisier than stated look exactly the same.",
                "Check for clustering or overdispersion that the stated precision ignores. If "
                "there is any, rows are shrunk too little and intervals are too narrow.",
            )


def _check_underdispersion(fit: Fit, plot_data: PlotData) -> Iterator[Finding]:
    """Test whether the estimates vary less than noise around the prior median would."""
    posterior, sample = plot_data.sample_posterior, plot_data.sample
    prior_medians = np.broadcast_to(
        compute_central_prior_quantiles(posterior)[1],
        (_DISPERSION_REPLICATE_COUNT, len(sample.indices)),
    )
    residuals = compute_quantile_residuals(
        plot_data.estimates[sample.indices], simulate_estimates(posterior.data, prior_medians)
    )
    parameter_count = count_location_parameters(fit.dependence)
    if are_scores_underdispersed(
        residuals**2, sample.weights, sample.effective_size, parameter_count
    ):
        yield Finding(
            "errors too large",
            "The estimates vary less than their noise alone should make them, even if every true "
            "value were the same.",
            "Check that the precision is not understated, as when standard deviations are given "
            "for standard errors, and that the estimates were not already shrunk or smoothed.",
        )


def _check_tails(fit: Fit, plot_data: PlotData) -> Iterator[Finding]:
    """Test whether small p-values, among all fitted rows, outnumber their Poisson expectation."""
    if is_selected_data(plot_data.data):
        return
    data, fitted_indices, posterior = plot_data.data, plot_data.fitted_indices, plot_data.posterior
    if len(fitted_indices) < len(data):
        posterior = posterior.take(fitted_indices)
    lower, median, upper = data.stabilise(compute_central_prior_quantiles(posterior))
    with np.errstate(invalid="ignore"):
        z = data.stabilise(plot_data.estimates[fitted_indices]) - median
        z /= np.hypot(posterior.data.width(), (upper - lower) / 2)
    indices = select_extremes(fitted_indices, z, _TAIL_CANDIDATE_COUNT)
    candidates = plot_data.posterior.take(indices)
    # Both tails include the probability of the observed count.
    lower_tail, upper_tail = compute_tail_probabilities(candidates, 1.0)
    if is_count_data(data):
        upper_tail = compute_tail_probabilities(candidates, 0.0)[1]
    p_values = np.clip(2 * np.minimum(lower_tail, upper_tail), _MIN_P_VALUE, 1)
    order = np.argsort(p_values)
    if is_frequency_table(data, fitted_indices):
        frequencies, total_count = data.weights[indices[order]], data.weights[fitted_indices].sum()
    else:
        frequencies, total_count = np.ones(len(indices)), len(fitted_indices)
    observed, expected = np.cumsum(frequencies), p_values[order] * total_count
    significant_ranks = np.flatnonzero(
        (observed > _MIN_TAIL_RATIO * expected)
        & (special.gammainc(observed, expected) < _TAIL_SIGNIFICANCE_LEVEL)
    )
    if len(significant_ranks):
        rank = significant_ranks[-1]
        row_count = int(observed[rank])
        expected_text = f"only {expected[rank]:.2g}" if expected[rank] > 0.01 else "almost no"
        yield Finding(
            "tails",
            f"At least {format_row_count(row_count)} {'lies' if row_count == 1 else 'lie'} so far "
            f"out that the fit expects {expected_text} such rows.",
            "Check them for mistakes. If they are right, they are shrunk too far. "
            + _get_family_advice(fit),
        )


def _check_shape(fit: Fit, plot_data: PlotData) -> Iterator[Finding]:
    """Apply Neyman's smooth test of uniformity to the probability integral transforms."""
    order = np.argsort(plot_data.residuals)
    levels, weights = special.ndtr(plot_data.residuals[order]), plot_data.sample.weights[order]
    degrees = np.arange(1, _SMOOTH_TEST_DEGREE + 1)
    moments = weights @ np.polynomial.legendre.legvander(2 * levels - 1, _SMOOTH_TEST_DEGREE)[:, 1:]
    statistic = plot_data.sample.effective_size * (2 * degrees + 1) @ moments**2
    p_value = special.chdtrc(_SMOOTH_TEST_DEGREE, statistic)
    distance = np.abs(np.cumsum(weights) - weights / 2 - levels).max()
    if p_value < _SIGNIFICANCE_LEVEL and distance > _MIN_KOLMOGOROV_DISTANCE:
        yield Finding(
            "shape",
            "The estimates do not have the distribution that the fit predicts: the proportion "
            f"below some value is off by {100 * distance:.0f} percentage points.",
            _get_family_advice(fit),
        )


def _check_precision_dependence(fit: Fit, plot_data: PlotData) -> Iterator[Finding]:
    """Test whether the residuals, or their magnitudes, correlate with the rank of the noise."""
    noise_scales, sample = get_displayed_rows(plot_data.sample_posterior).width(), plot_data.sample
    if not np.ptp(noise_scales):
        return
    sorted_scales = np.sort(noise_scales)
    # Twice the midranks, up to a constant.
    noise_ranks = np.searchsorted(sorted_scales, noise_scales)
    noise_ranks += np.searchsorted(sorted_scales, noise_scales, "right")
    residuals = plot_data.residuals.clip(-_RESIDUAL_CLIP_LIMIT, _RESIDUAL_CLIP_LIMIT)
    effects = []
    for values, negative_effect, positive_effect in [
        (residuals, "lie lower", "lie higher"),
        (np.abs(residuals), "vary less", "vary more"),
    ]:
        correlation = _compute_correlation(noise_ranks.astype(float), values, sample.weights)
        p_value = 2 * special.ndtr(-abs(correlation) * np.sqrt(max(sample.effective_size - 1, 0)))
        if p_value < _SIGNIFICANCE_LEVEL and abs(correlation) > _MIN_CORRELATION:
            effects.append(positive_effect if correlation > 0 else negative_effect)
    if effects:
        advice = (
            "Add covariates, or fit unlike rows as separate groups."
            if fit.family.name == "auto"
            else 'The "auto" prior can allow for it.'
        )
        yield Finding(
            "precision",
            f"Compared with precise rows, noisy rows {' and '.join(effects)} than the fit expects.",
            "Either true values depend on precision, or the stated precision is off. Estimates "
            f"are then biased for both kinds of row. {advice}",
        )


def _compute_correlation(x: Floats, y: Floats, weights: Floats) -> float:
    """Compute the Pearson correlation for `weights` that sum to 1, or 0 for a constant input."""
    x, y = x - weights @ x, y - weights @ y
    scale = np.sqrt((weights @ x**2) * (weights @ y**2))
    return float(weights @ (x * y) / scale) if scale else 0.0


def _get_family_advice(fit: Fit) -> str:
    if fit.family.name in ("auto", "npmle"):
        return "Check that the noise is of the stated kind, and that these rows suit this model."
    return f'The "{fit.family.name}" prior may be too rigid: try "auto".'
