"""Spike-and-slab families and the horseshoe, fitted by profiling out the slab's weight."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from priorfit import priors
from priorfit.data import Data, summarise
from priorfit.families.base import Optimum, validate_options
from priorfit.families.shared.mode_search import ModalFamily, ModeFit
from priorfit.families.shared.slabs import (
    ExponentialSlab,
    HorseshoeSlab,
    LaplaceSlab,
    NormalSlab,
    QuasiCauchySlab,
    Slab,
)
from priorfit.families.shared.warm_start import compute_component_moments
from priorfit.numerics.arrays import Floats
from priorfit.solvers.result import SolverResult, SolverStatus
from priorfit.solvers.scalar import ScalarDerivatives, find_peak_indices, refine_maximum_by_newton
from priorfit.validation import validate_positive

# The spacing of the scan in log(scale): a factor of 2.
_LOG_SCALE_STEP = math.log(2)
# The number of local maxima of the scan that are refined by Newton's method.
_MAX_PEAK_COUNT = 4
# Above this row count, a mode search that needs quadrature uses more coarsely compressed rows.
_MAX_UNCOARSENED_ROW_COUNT = 500
# Limits on a row's log likelihood ratio of slab to spike. They keep the ratio minus 1 above -1 in
# floating point, and its square finite.
_MIN_LOG_RATIO, _MAX_LOG_RATIO = -35.0, 200.0
# The tolerance on the squared Newton decrement of the weight during the scan, which only ranks
# scales.
_SCAN_TOLERANCE = 0.02
# The tolerance on the log-likelihood, in total plus per unit of row weight for rounding error.
_TOLERANCE, _TOLERANCE_PER_UNIT = 1e-8, 1e-13
# The weight is solved to this fraction of that tolerance, so that the profile's derivatives are
# accurate.
_WEIGHT_TOLERANCE_RATIO = 1e-4
# The scan is regular down to se * 2**_MIN_EXPONENT. One further point detects a narrower slab.
_MIN_EXPONENT, _NARROW_SLAB_EXPONENT = -2, -5
# Newton's method may exceed the largest scanned log scale, and go below log(se / n), by these.
_UPPER_LOG_MARGIN, _LOWER_LOG_MARGIN = 2, 6
# The upper bound on log(se / scale), however large the total row weight is.
_MAX_LOG_SE_TO_SCALE = 30


@dataclass(frozen=True)
class SpikeAndSlab(ModalFamily):
    """Priors (1 - w) * point(mode) + w * slab(mode, scale), for the `slab` of a subclass."""

    likelihoods: ClassVar[tuple[str, ...] | None] = ("normal", "student_t")
    slab: ClassVar[type[Slab]]
    #: Without a spike, w is 1.
    has_spike: ClassVar[bool] = True

    scale: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_options(self, scale=validate_positive)

    def _prepare_mode_search_rows(self, rows: Data) -> Data:
        # Every trial mode needs a quadrature. With only one scale the maximum is sharp, so coarser
        # rows hardly move it.
        is_expensive = rows.name != "normal" and len(rows) > _MAX_UNCOARSENED_ROW_COUNT
        return summarise(rows, coarseness=2).rows() if is_expensive else rows

    def _fit_at_mode(
        self, rows: Data, mode: float, is_coarse: bool, initial_prior: priors.Prior | None = None
    ) -> ModeFit:
        # Centre the rows, since moments about a distant mode suffer from cancellation.
        centred_rows = rows.shift_estimates(-mode) if mode else None
        slab = self.slab(rows, mode) if centred_rows is None else self.slab(centred_rows, 0.0)
        profile = _ProfileLikelihood(slab, self.has_spike)
        if self.scale is None:
            result = profile.maximise_profile(_estimate_log_scale(slab, initial_prior))
            value, (weight, scale) = result.objective_value, result.parameters
        else:
            result, value = None, profile.evaluate_profile(math.log(self.scale)).value
            weight, scale = profile.weight, self.scale
        prior: priors.Prior = (
            priors.Discrete([mode]) if weight == 0 else slab.build_prior(mode, scale)
        )
        if 0 < weight < 1:
            prior = priors.Mixture([priors.Discrete([mode]), prior], [1 - weight, weight])
        return ModeFit(mode, value, Optimum.from_solver_result(prior, result))


@dataclass(frozen=True)
class PointNormal(SpikeAndSlab):
    """Priors (1 - w) * point(mode) + w * N(mode, scale**2), for normal and Student t data.

    If the fitted w is 0 or 1, the prior is the remaining component alone.

    Parameters
    ----------
    mode : float or "estimate", optional
        The location of the point mass and the slab, 0 by default.
    scale : float, optional
        The sd of the slab. By default it is estimated.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([0, 30, -30], se=0.001, weights=[8, 1, 1])
    >>> print(pf.fit(data, PointNormal()).prior)
    0.8 x (all mass at 0) + 0.2 x (Normal(mean=0, sd=30))
    """

    name = "point_normal"
    slab = NormalSlab


@dataclass(frozen=True)
class PointLaplace(SpikeAndSlab):
    """Priors (1 - w) * point(mode) + w * Laplace(mode, scale), for normal and Student t data.

    The slab has density exp(-abs(theta - mode) / scale) / (2 * scale).

    Parameters
    ----------
    mode : float or "estimate", optional
        The location of the point mass and the slab, 0 by default.
    scale : float, optional
        The scale of the slab. By default it is estimated.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([0, 20, -40], se=0.001, weights=[8, 1, 1])
    >>> print(pf.fit(data, PointLaplace()).prior)
    0.8 x (all mass at 0) + 0.2 x (Laplace(loc=0, scale=30))
    """

    name = "point_laplace"
    slab = LaplaceSlab


@dataclass(frozen=True)
class PointExponential(SpikeAndSlab):
    """Priors (1 - w) * point(mode) + w * (mode + an exponential variable).

    For normal, Student t and Poisson data. At mode 0 and exposure 1, counts are then zero-inflated
    geometric.

    Parameters
    ----------
    mode : float or "estimate", default 0.0
        The location of the point mass, and the lower bound of the slab.
    scale : float, optional
        The mean of the exponential variable. By default it is estimated.

    Examples
    --------
    >>> import priorfit as pf
    >>> print(pf.fit(pf.Poisson([0, 0, 0, 0, 0, 4, 5, 6]), PointExponential()).prior)
    0.531 x (all mass at 0) + 0.469 x (Exponential(loc=0, scale=4))
    """

    name = "point_exponential"
    likelihoods = ("normal", "student_t", "poisson")
    slab = ExponentialSlab

    mode: float | str | None = 0.0

    def bounds(self, data: Data) -> tuple[float, float]:
        mode = self._get_fixed_mode(data)
        return data.support if mode is None else (mode, data.support[1])


@dataclass(frozen=True)
class QuasiCauchy(SpikeAndSlab):
    """Priors (1 - w) * point(mode) + w * a quasi-Cauchy slab, for normal and Student t data.

    Johnstone and Silverman's slab is N(mode, scale**2 * (1 / b - 1)) with b ~ Beta(1/2, 1), and has
    Cauchy tails. The fitted slab is a finite mixture of normals.

    Parameters
    ----------
    mode : float or "estimate", optional
        The location of the point mass and the slab, 0 by default.
    scale : float, optional
        The scale of the slab. By default it is estimated; Johnstone and Silverman set it to the
        standard error.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([0.5, -1, 0, 0.2, 10], se=1), QuasiCauchy(scale=1))
    >>> fit.posterior().mean()[-1].round(2).item()
    9.8
    """

    name = "quasi_cauchy"
    slab = QuasiCauchySlab


@dataclass(frozen=True)
class Horseshoe(SpikeAndSlab):
    """Priors N(mode, (scale * c)**2) with c standard Cauchy, for normal and Student t data.

    This is the prior of Carvalho, Polson and Scott. Its density has a pole at the mode, but no
    atom. The fitted prior is a finite mixture of normals, or a point mass if the best scale is 0.

    Parameters
    ----------
    mode : float or "estimate", optional
        The location of the pole, 0 by default.
    scale : float, optional
        The global scale. By default it is estimated.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([0.5, -1, 0, 0.2, 10], se=1), Horseshoe())
    >>> fit.posterior().mean()[-1].round(1).item()
    9.8
    """

    name = "horseshoe"
    slab = HorseshoeSlab
    has_spike = False


def _estimate_log_scale(slab: Slab, prior: priors.Prior | None) -> float | None:
    """Return the log scale at which `slab` has the mean log sd of the components of `prior`."""

    def compute_mean_log_sd(mixture: priors.Prior) -> float:
        _, sds, weights = compute_component_moments(mixture)
        is_continuous = sds > 0
        if not is_continuous.any():
            return math.nan
        return float(np.average(np.log(sds[is_continuous]), weights=weights[is_continuous]))

    if prior is None:
        return None
    log_ratio = compute_mean_log_sd(prior) - compute_mean_log_sd(slab.build_prior(0.0, slab.se))
    return math.log(slab.se) + log_ratio if math.isfinite(log_ratio) else None


class _ProfileLikelihood:
    """The log-likelihood as a function of log(scale), maximised over the slab's weight."""

    def __init__(self, slab: Slab, has_spike: bool) -> None:
        self.slab, self.has_spike = slab, has_spike
        self.frequencies = np.ascontiguousarray(slab.rows.weights)
        self.total_weight = float(self.frequencies.sum())
        self.tolerance = _TOLERANCE + _TOLERANCE_PER_UNIT * self.total_weight
        self.spike_log_likelihoods = slab.rows.log_ratio(np.array(slab.mode))
        #: The slab's weight at the last scale tried, from which the next search starts.
        self.weight = 0.5 if has_spike else 1.0
        #: The slab's weight and the derivatives at each log scale that has been evaluated.
        self._evaluations: dict[float, tuple[float, ScalarDerivatives]] = {}

    def maximise_profile(
        self, initial_log_scale: float | None
    ) -> SolverResult[tuple[float, float]]:
        """Scan the scales, refine the highest local maxima, and return the weight and the scale.

        `initial_log_scale` starts the refinement of a local maximum if it is within one grid step
        of it and is at least as likely. So a poor start cannot change which maxima are found.
        """
        log_se, log_max_distance = math.log(self.slab.se), math.log(self.slab.max_distance)
        exponents = np.arange(
            math.ceil((log_max_distance - log_se) / _LOG_SCALE_STEP), _MIN_EXPONENT - 1, -1
        )
        grid = log_se + _LOG_SCALE_STEP * np.append(exponents, _NARROW_SLAB_EXPONENT)
        scan = [
            (self._fit_weight(log_marginals, _SCAN_TOLERANCE)[0], self.weight)
            for log_marginals in self.slab.compute_log_marginals(grid)
        ]
        values = np.array([value if weight else -np.inf for value, weight in scan])
        # Under a heavy tail, one non-null row in n can require a scale of about se / n.
        bracket_bounds = [
            grid[0] + _UPPER_LOG_MARGIN,
            *grid.tolist(),
            log_se - min(math.log1p(self.total_weight) + _LOWER_LOG_MARGIN, _MAX_LOG_SE_TO_SCALE),
        ]
        best = float(self.frequencies @ self.spike_log_likelihoods) + self.tolerance, 0.0, 0.0
        results = []
        for k in find_peak_indices(values, _MAX_PEAK_COUNT):
            self.weight = scan[k][1]
            if not self.weight:
                continue
            bounds = (
                bracket_bounds[min(k + 3, len(bracket_bounds) - 1)],
                bracket_bounds[max(k - 1, 0)],
            )
            start = bracket_bounds[k + 1] - _LOG_SCALE_STEP * _interpolate_peak_offset(
                values[:-1], k
            )
            if initial_log_scale is not None and abs(initial_log_scale - grid[k]) < _LOG_SCALE_STEP:
                is_better = self.evaluate_profile(initial_log_scale).value >= values[k]
                start = initial_log_scale if is_better and self.weight else start
            result = refine_maximum_by_newton(
                self.evaluate_profile, start, bounds, tolerance=self.tolerance
            )
            weight = self._evaluations[result.parameters][0]
            best = max(best, (result.objective_value, weight, math.exp(result.parameters)))
            results.append(result)
        status = next((r.status for r in results if not r.converged), SolverStatus.CONVERGED)
        return SolverResult(best[1:], best[0], status, sum(r.iteration_count for r in results))

    def evaluate_profile(self, log_scale: float) -> ScalarDerivatives:
        """Return the log-likelihood, minus the saturated log-likelihood, and its derivatives."""
        if log_scale not in self._evaluations:
            derivatives = self._compute_derivatives(log_scale)
            self._evaluations[log_scale] = self.weight, derivatives
        self.weight, derivatives = self._evaluations[log_scale]
        return derivatives

    def _compute_derivatives(self, log_scale: float) -> ScalarDerivatives:
        log_marginals, row_slopes, row_curvatures = self.slab.compute_derivatives(log_scale)
        value, excess_ratios = self._fit_weight(
            log_marginals, self.tolerance * _WEIGHT_TOLERANCE_RATIO
        )
        weight, frequencies = self.weight, self.frequencies
        if weight in (0, 1):
            slope, curvature = float(frequencies @ row_slopes), float(frequencies @ row_curvatures)
            return ScalarDerivatives(value, weight * slope, weight * curvature)
        inverse = 1 / (1 + weight * excess_ratios)
        slab_frequencies = frequencies * weight * (1 + excess_ratios) * inverse
        cross_terms = slab_frequencies * inverse * row_slopes
        weight_scores = excess_ratios * inverse
        curvature = float(
            slab_frequencies @ row_curvatures + (1 - weight) * (cross_terms @ row_slopes)
        )
        curvature += (cross_terms.sum() / weight) ** 2 / (
            frequencies @ (weight_scores * weight_scores)
        )
        return ScalarDerivatives(value, float(slab_frequencies @ row_slopes), curvature)

    def _fit_weight(self, log_marginals: Floats, tolerance: float) -> tuple[float, Floats]:
        """Update `weight`. Return the log-likelihood, and each row's slab / spike - 1."""
        if not self.has_spike:
            return float(self.frequencies @ log_marginals), log_marginals
        log_ratios = np.maximum(log_marginals - self.spike_log_likelihoods, _MIN_LOG_RATIO)
        excess_ratios = np.expm1(np.minimum(log_ratios, _MAX_LOG_RATIO))
        self.weight = _maximise_slab_weight(excess_ratios, self.frequencies, self.weight, tolerance)
        log_mixture = np.maximum(self.spike_log_likelihoods, log_marginals - _MAX_LOG_RATIO)
        log_mixture += np.log1p(self.weight * excess_ratios)
        return float(self.frequencies @ log_mixture), excess_ratios


def _interpolate_peak_offset(values: Floats, peak: int) -> float:
    """Return the offset in grid steps from index `peak` to the vertex of the local parabola."""
    if not 0 < peak < len(values) - 1:
        return 0.0
    left_drop, right_drop = (values[peak] - values[[peak - 1, peak + 1]]).tolist()
    curvature = left_drop + right_drop
    return (left_drop - right_drop) / curvature / 2 if 0 < curvature < math.inf else 0.0


def _maximise_slab_weight(
    excess_ratios: Floats, frequencies: Floats, start: float, tolerance: float
) -> float:
    """Return the w in [0, 1] that maximises the sum of frequencies * log(1 + w * excess_ratios)."""
    # This is the innermost loop, run at every scale of every trial mode, so it uses Python floats.
    # On 1,000 rows `find_first_roots` takes about 6 times as long, since it works on arrays of
    # brackets. Neither it nor `refine_maximum_by_newton` has the pole-free step below.
    if frequencies @ excess_ratios <= 0:
        return 0.0
    if frequencies @ (excess_ratios / (1 + excess_ratios)) >= 0:
        return 1.0
    low, high, weight = 0.0, 1.0, start if 0 < start < 1 else 0.5
    while True:
        scores = excess_ratios / (1 + weight * excess_ratios)
        slope, curvature = float(frequencies @ scores), float(frequencies @ (scores * scores))
        low, high = (weight, high) if slope > 0 else (low, weight)
        # Newton's step for w * (1 - w) * slope, which lacks the slope's poles near 0 and 1.
        divisor = curvature - slope * (1 / weight - 1 / (1 - weight))
        next_weight = weight + slope / divisor if divisor > 0 else low
        is_in_bracket = low < next_weight < high
        if slope * slope <= tolerance * curvature:
            return next_weight if is_in_bracket else weight
        next_weight = next_weight if is_in_bracket else (low + high) / 2
        if not low < next_weight < high:
            return weight
        weight = next_weight
