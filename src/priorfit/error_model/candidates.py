"""Candidate models of the standard errors, and the search for the best of each kind.

Candidates are ranked by an approximate BIC score, whose prior is a small normal mixture.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.data import Data, StudentT
from priorfit.data.base import SAMPLE_SIZE
from priorfit.error_model.model import NoiseModel
from priorfit.error_model.moderation import fit_variance_prior
from priorfit.error_model.statistics import (
    compute_interpolated_quantiles,
    compute_kernel_log_likelihood,
    compute_smooth_quantiles,
    fit_mixture_proportions,
)
from priorfit.error_model.variance_function import (
    STABILISING_POWER,
    add_curvature,
    fit_standardised_variance_function,
    fit_variance_functions,
)
from priorfit.numerics.arrays import Floats
from priorfit.numerics.statistics import compute_weighted_sd

# The approximate prior has narrow components at these quantiles of the estimates, with an sd of
# this multiple of their spacing.
_QUANTILE_LEVELS = special.ndtr(np.linspace(-2.4, 2.4, 17))
_SD_PER_SPACING = 0.6
# It has this many wide components at the centre, with sds in geometric progression.
_WIDE_COMPONENT_COUNT = 6
# Mean shift iterations that move the centre from the median towards the mode.
_MEAN_SHIFT_ITERATION_COUNT = 3
# The optimality gap for its weights: small relative to the thresholds on scores below.
_LOG_LIKELIHOOD_TOLERANCE = 0.1
# The kernel bandwidth for log se. Compression bins it at 0.087, which a narrower one would resolve.
_LOG_SE_BANDWIDTH = 0.04
# The lower limit on the bandwidth, which keeps the likelihood of a constant log sd finite.
_MIN_BANDWIDTH = 1e-3
# If log sd has a smaller sd than this, moderation would change no result.
_MIN_MODERATED_SD = 0.01
# A z statistic below this is too small to justify a likelihood comparison.
_MIN_NOISE_Z = 2.5
# The step in curvature at which a variance function's likelihood is sampled.
_CURVATURE_STEP = 0.2
# The largest extrapolation from those samples, in steps.
_MAX_CURVATURE_STEP_COUNT = 3
# The degrees of freedom that are tried for standard errors without a stated df.
_TRIAL_DFS = (48.0, 24.0, 12.0, 6.0, 3.0)
# The largest loss in score at which a smaller, more conservative df is preferred.
_MAX_CONSERVATIVE_DF_LOSS = 1.0
# In a model with a variance function, moderation is penalised as this fraction of a parameter.
_EXPECTED_NOISE_PENALTY = 0.25
# Skewed values make a sample variance noisier than its df implies, so these fractions are tried.
_TRIAL_DF_FACTORS = (0.5, 0.25)
# With this many degrees of freedom, the noise of a standard error is negligible.
_NEGLIGIBLE_NOISE_DF = 60.0
# A model other than the one that the stated degrees of freedom imply must gain this much.
_MIN_GAIN_OVER_STATED_DF = 3.0
# A kernel density estimate can exceed the true log-likelihood of log sd by this much: in total,
# through overfitting, and per row, since real variances are never exactly chi-square.
_KERNEL_EXCESS, _KERNEL_EXCESS_PER_ROW = 6.0, 0.02


@dataclass(frozen=True, eq=False)
class _MixtureBasis:
    """Normal components with fixed `means` and `variances`, each of shape (components, 1)."""

    means: Floats
    variances: Floats

    @classmethod
    def from_estimates(cls, x: Floats, se: Floats, weights: Floats) -> "_MixtureBasis":
        """Return components that span the estimates, and a point mass at their centre."""
        means = compute_smooth_quantiles(x, weights, _QUANTILE_LEVELS)
        precisions = weights * (se.min() / se) ** 2
        centre = compute_smooth_quantiles(x, np.sqrt(precisions * weights), [0.5])
        for _ in range(_MEAN_SHIFT_ITERATION_COUNT):
            kernel_weights = precisions * np.exp(
                -(np.minimum(np.abs(x - centre) / se, 30) ** 2) / 8
            )
            centre = centre + kernel_weights @ (x - centre) / max(kernel_weights.sum(), 1e-300)
        min_sd = compute_smooth_quantiles(se, weights, [0.1])[0]
        max_sd = max(np.abs(x - centre).max(), 2 * min_sd)
        sds = np.append(0, np.geomspace(min_sd, max_sd, _WIDE_COMPONENT_COUNT))
        return cls(
            np.append(means, np.broadcast_to(centre, len(sds)))[:, None],
            np.append(_SD_PER_SPACING * np.gradient(means), sds)[:, None] ** 2,
        )

    def compute_log_likelihood(self, x: Floats, se: Floats, df: Floats, weights: Floats) -> float:
        """Return the log-likelihood at the optimal component weights, for Student t errors."""
        error_variances = se**2
        variances = error_variances + self.variances
        squares = (x - self.means) ** 2 / variances
        if np.isinf(df).all():
            log_densities = -(squares + np.log(2 * np.pi * variances)) / 2
        else:
            # Satterthwaite's approximation for the sum of a normal and a t variable.
            inverse_df = np.clip((error_variances / variances) ** 2 / df, 1e-9, 1)
            log_densities = (1 / inverse_df + 1) * np.log1p(squares * inverse_df)
            log_densities += np.log(2 * np.pi * variances) + inverse_df * (
                1 / 2 - inverse_df**2 / 20
            )
            log_densities /= -2
        return fit_mixture_proportions(log_densities, weights, _LOG_LIKELIHOOD_TOLERANCE)[0]


@dataclass(frozen=True, eq=False)
class Candidate:
    """A model of the errors of compressed `rows`, with `parameter_count` free parameters."""

    rows: Data
    model: NoiseModel
    parameter_count: float = 0

    @cached_property
    def log_sd(self) -> Floats:
        """The part of log se that the model takes as independent of the estimate's noise."""
        return self.model.compute_log_sd(self.rows)

    @cached_property
    def log_sd_likelihood(self) -> float:
        """The log-likelihood of `log_sd`, under any distribution."""
        weights = self.rows.weights
        uncorrected_log_sd = np.log(self.rows.width()) - self.model.compute_size_offset(self.rows)
        # The bins resolve the same fraction of the sd under every model.
        ratio = compute_weighted_sd(self.log_sd, weights) / max(
            compute_weighted_sd(uncorrected_log_sd, weights), _LOG_SE_BANDWIDTH * 2
        )
        return compute_kernel_log_likelihood(
            self.log_sd, weights, max(_LOG_SE_BANDWIDTH * ratio, _MIN_BANDWIDTH)
        )

    @cached_property
    def score_offset(self) -> float:
        """The BIC score for x and se, minus the log-likelihood of the symmetrised rows."""
        weights, function = self.rows.weights, self.model.variance_function
        offset = self.log_sd_likelihood - self.parameter_count * np.log(weights.sum()) / 2
        if function is not None:
            offset += weights @ function.compute_log_jacobian(
                self.rows.estimate(), self.rows.width()
            )
        return float(offset)

    @cached_property
    def approximate_score(self) -> float:
        """The BIC score, higher being better, with one approximate prior for all precisions."""
        rows = replace(self.model, has_heavy_tails=True).symmetrise_rows(self.rows).data
        x, se, df = rows.estimate(), rows.width(), rows.columns.get("df", np.array(np.inf))
        offset = self.model.compute_size_offset(self.rows)
        basis = _MixtureBasis.from_estimates(x, np.exp(self.log_sd + offset), rows.weights)
        return self.score_offset + basis.compute_log_likelihood(x, se, df, rows.weights)


def build_uncorrected_candidate(rows: Data) -> Candidate:
    """Return the model that leaves the standard errors unchanged."""
    uncorrected = Candidate(rows, NoiseModel(SAMPLE_SIZE if SAMPLE_SIZE in rows.columns else None))
    if SAMPLE_SIZE in rows.columns or not np.ndim(rows.columns.get("df", 0)):
        return uncorrected
    df_candidate = Candidate(rows, NoiseModel("df"))
    return min(
        uncorrected,
        df_candidate,
        key=lambda candidate: compute_weighted_sd(candidate.log_sd, rows.weights),
    )


def add_variance_function(uncorrected: Candidate) -> Candidate | None:
    """Return the best model with a variance function, or None if se does not vary with x."""
    rows = uncorrected.rows
    x, weights, offset = rows.estimate(), rows.weights, uncorrected.model.compute_size_offset(rows)
    fits = fit_variance_functions(x, uncorrected.log_sd, offset, weights)
    candidates = [
        Candidate(rows, replace(uncorrected.model, variance_function=function), parameter_count)
        for function, parameter_count in fits
    ]
    if linear_candidates := [
        candidate for candidate in candidates if candidate.parameter_count == 1
    ]:
        candidates.append(_tune_curvature(max(linear_candidates, key=get_approximate_score)))
        if (
            function := fit_standardised_variance_function(x, rows.width(), offset, weights)
        ) is not None:
            candidates.append(
                Candidate(rows, replace(uncorrected.model, variance_function=function), 1)
            )
    return max(candidates, key=get_approximate_score, default=None)


def get_approximate_score(candidate: Candidate) -> float:
    """Return the key by which candidates are ranked."""
    return candidate.approximate_score


def has_stated_df(rows: Data) -> bool:
    """Return whether the rows state how many observations each standard error is estimated from."""
    return isinstance(rows, StudentT) or SAMPLE_SIZE in rows.columns


def add_moderation(candidate: Candidate) -> Candidate:
    """Return `candidate` with moderated standard errors, unless it is better without."""
    rows, model = candidate.rows, candidate.model
    if compute_weighted_sd(candidate.log_sd, rows.weights) < _MIN_MODERATED_SD:
        return candidate
    if has_stated_df(rows):
        return _moderate_by_stated_df(candidate)
    # A standard error that shares its estimate's noise often has independent noise too.
    is_noise_expected = model.variance_function is not None
    if not is_noise_expected and _compute_noise_z(rows) < _MIN_NOISE_Z:
        return candidate
    trials: list[Candidate] = []
    parameter_count = _EXPECTED_NOISE_PENALTY if is_noise_expected else 1
    for df in _TRIAL_DFS:
        trials.append(_fit_moderation(candidate, df, parameter_count)[0])
        min_score = max(map(get_approximate_score, trials)) - _MAX_CONSERVATIVE_DF_LOSS
        if trials[-1].approximate_score < min_score:
            break
    if max(map(get_approximate_score, trials)) < candidate.approximate_score:
        return candidate
    # Too little moderation costs coverage, so the smallest plausible df is selected.
    return [trial for trial in trials if trial.approximate_score >= min_score][-1]


def _tune_curvature(linear: Candidate) -> Candidate:
    """Return the curved variance function at the vertex of a parabola through three scores."""
    function = linear.model.variance_function
    assert function is not None

    def build_curved_candidate(curvature: float) -> Candidate:
        curved_function = add_curvature(
            function, linear.rows.estimate(), linear.rows.weights, curvature
        )
        return Candidate(linear.rows, replace(linear.model, variance_function=curved_function), 2)

    below, above = build_curved_candidate(-_CURVATURE_STEP), build_curved_candidate(_CURVATURE_STEP)
    centre_score = linear.approximate_score - np.log(linear.rows.weights.sum()) / 2
    second_difference = max(
        2 * centre_score - below.approximate_score - above.approximate_score, 1e-9
    )
    vertex = np.clip(
        (above.approximate_score - below.approximate_score) / (2 * second_difference),
        -_MAX_CURVATURE_STEP_COUNT,
        _MAX_CURVATURE_STEP_COUNT,
    )
    return max(
        below, above, build_curved_candidate(_CURVATURE_STEP * vertex), key=get_approximate_score
    )


def _moderate_by_stated_df(candidate: Candidate) -> Candidate:
    rows, weights = candidate.rows, candidate.rows.weights
    df = candidate.model.compute_df(rows)
    # A row with more degrees of freedom than observations has been moderated already.
    sizes = rows.columns.get(SAMPLE_SIZE, np.array(np.inf))
    if np.average(np.broadcast_to(df >= sizes - 0.5, len(rows)), weights=weights) > 0.5:
        return candidate
    has_variance_function = candidate.model.variance_function is not None
    if _compute_harmonic_mean(df, weights) > _NEGLIGIBLE_NOISE_DF and not has_variance_function:
        return candidate
    moderated, log_likelihood = _fit_moderation(candidate, 1.0, 0)
    score_bonus = _MIN_GAIN_OVER_STATED_DF
    if not has_variance_function:
        # Standard errors that vary less than their degrees of freedom imply are not raw ones.
        overfitting_allowance = _KERNEL_EXCESS + _KERNEL_EXCESS_PER_ROW * weights.sum()
        score_bonus += min(log_likelihood + overfitting_allowance - candidate.log_sd_likelihood, 0)
    best_candidate = (
        moderated
        if moderated.approximate_score + score_bonus > candidate.approximate_score
        else candidate
    )
    for df_factor in _TRIAL_DF_FACTORS if has_variance_function else ():
        trial, _ = _fit_moderation(candidate, df_factor, 1)
        best_candidate = max(best_candidate, trial, key=get_approximate_score)
    return best_candidate


def _fit_moderation(
    candidate: Candidate, df_factor: float, added_parameter_count: float
) -> tuple[Candidate, float]:
    """Return the moderated candidate, and the log-likelihood of its log sd."""
    rows, model = candidate.rows, replace(candidate.model, df_factor=df_factor)
    df = model.compute_df(rows)
    prior, log_likelihood = fit_variance_prior(candidate.log_sd, df, rows.weights)
    moderated_df = _compute_harmonic_mean(df + prior.added_df, rows.weights)
    # Where g has a wide range, t tails would shrink the largest rows to the prior's centre.
    is_wide = (function := model.variance_function) and function.power == STABILISING_POWER
    has_heavy_tails = moderated_df < _NEGLIGIBLE_NOISE_DF and not is_wide
    model = replace(model, variance_prior=prior, has_heavy_tails=has_heavy_tails)
    return Candidate(rows, model, candidate.parameter_count + added_parameter_count), log_likelihood


def _compute_harmonic_mean(values: Floats, weights: Floats) -> float:
    return float(weights.sum() / np.sum(weights / values))


def _compute_noise_z(rows: Data) -> float:
    """Return the z statistic for errors that grow less with se than they should.

    With exact standard errors, cos(t * (x - c)) * exp(t**2 * se**2 / 2) has the same mean at every
    se, whatever the prior. Noise in se makes that mean rise with se.
    """
    x, se, weights = rows.estimate(), rows.width(), rows.weights
    unit = compute_interpolated_quantiles(se, weights, [0.5])[0]
    damping = np.exp(-(np.minimum(se / unit, 30) ** 2) / 2)
    cosines = np.cos((x - compute_interpolated_quantiles(x, weights * damping, [0.5])[0]) / unit)
    weighted = weights * damping
    residuals = cosines - damping * (weighted @ cosines) / (weighted @ damping)
    log_se = np.clip(np.log(se / unit), -1, 1)
    terms = residuals * damping * (log_se - np.average(log_se, weights=weighted * damping))
    return float(weights @ terms / np.sqrt(max(weights @ terms**2, 1e-300)))
