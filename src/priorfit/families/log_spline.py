"""Efron's g-model: a prior whose logarithm is a spline."""

from dataclasses import dataclass

import numpy as np

from priorfit import priors
from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.families.base import Optimum, WarmStartFamily, validate_options
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import (
    MAX_MATRIX_ENTRIES,
    build_kernels,
    compute_log_likelihood_matrix,
    compute_row_maxima,
    validate_grid,
)
from priorfit.families.shared.warm_start import compute_component_moments
from priorfit.numerics.arrays import Floats, exponentiate_differences
from priorfit.numerics.splines import build_natural_spline_basis
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors.components import Component, PointMasses
from priorfit.solvers.newton import QuadraticModel, compute_newton_step, maximise_objective
from priorfit.solvers.result import SolverResult, SolverStatus
from priorfit.validation import build_minimum_validator, validate_integer

# The default degrees of freedom, as in deconvolveR, and the limit to which outliers can raise them.
_DEFAULT_DF, _MAX_DEFAULT_DF = 5, 25
# The usual number of cells in the default grid. The penalty is scaled to this number.
_CELL_COUNT = 100
# The default grid is linear within this many spreads of the centre, and geometric beyond.
_LINEAR_RANGE_SPREADS = 3.0
# The sd of a kernel, in cell widths. Such kernels sum to a density without visible oscillation.
_KERNEL_SD_CELLS = 0.7
# Newton's method stops at this predicted gain in log-likelihood, in total plus per unit of weight.
_TOLERANCE, _ROW_TOLERANCE = 5e-11, 5e-14
# A step that predicts less than this multiple of the tolerance may fail through rounding error.
_ROUNDING_FACTOR = 1e4
# Without a penalty, coefficients can grow without bound, and each step then gains little.
_MAX_ITERATIONS = 400
# The objective is not concave, so a warm start is used only if it is close to a maximum: its
# predicted gain must be below this per coefficient. An independent sample has about 1.
_MAX_WARM_GAIN = 5.0
# The number of cells per degree of freedom that resolves the spline, and the minimum when memory is
# limited.
_CELLS_PER_DF, _MIN_CELLS_PER_DF = 8, 3
# The iterations for the robust location and scale. A fixed count keeps them smooth in the rows.
_REWEIGHTING_ITERATIONS = 50


@dataclass(frozen=True)
class LogSpline(WarmStartFamily):
    """Priors with weights proportional to exp(Q @ a) on a grid, for every likelihood.

    Q is a natural cubic spline basis with `df` centred columns of unit norm. The fit maximises
    the log-likelihood minus `penalty` * norm(a).

    Parameters
    ----------
    grid : array_like of float, optional
        Values of theta, on which the prior is then discrete. By default the prior is a mixture of
        about 100 kernels across the estimates on the variance-stabilised scale, and Q is
        symmetrised so that the penalty is invariant under reflection. Distant outliers add kernels.
    df : int, optional
        The degrees of freedom of the spline. The default is 5; without `grid`, distant outliers
        raise it to at most 25.
    penalty : float, default 1.0
        The non-negative coefficient of the penalty, which shrinks towards equal weights.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Poisson([0, 1, 2, 3, 9], weights=[30, 35, 20, 10, 5])
    >>> prior = pf.fit(data, LogSpline(grid=range(1, 11), df=3)).prior
    >>> prior.atoms[prior.weights.argmax()].item()
    1.0
    """

    name = "log_spline"

    grid: tuple[float, ...] | None = None
    df: int | None = None
    penalty: float = 1.0

    def __post_init__(self) -> None:
        validate_options(
            self, grid=validate_grid, df=validate_integer, penalty=build_minimum_validator(0)
        )
        if self.grid and len(self.grid) <= (self.df or _DEFAULT_DF):
            raise InputError(
                f"grid needs more points than df, which is {self.df or _DEFAULT_DF}, "
                f"but it has {len(self.grid)}"
            )

    def fit_prior(self, rows: Data, initial_prior: priors.Prior | None) -> Optimum:
        members, basis = (
            self._build_fixed_grid(rows) if self.grid else self._build_default_grid(rows)
        )
        log_likelihoods = compute_log_likelihood_matrix(rows, members)
        with limit_blas_threads():
            start = None if initial_prior is None else _project_prior(initial_prior, members, basis)
            likelihoods = exponentiate_differences(
                log_likelihoods, compute_row_maxima(log_likelihoods)
            )
            result = _fit_coefficients(likelihoods, rows, basis, self.penalty, start)
        weights = _compute_weights(basis, result.parameters)
        if self.grid:
            return Optimum.from_solver_result(priors.Discrete(self.grid, weights), result)
        return Optimum.from_solver_result(priors.Members.of(members, weights), result)

    def _build_fixed_grid(self, rows: Data) -> tuple[Component, Floats]:
        grid, (low, high) = np.array(self.grid), rows.support
        if grid[0] < low or grid[-1] > high:
            raise InputError(
                f"for {rows.name} data theta runs from {low:g} to {high:g}, "
                f"but grid runs from {grid[0]:g} to {grid[-1]:g}"
            )
        return PointMasses(grid[:, None]), _build_standardised_basis(grid, self.df or _DEFAULT_DF)

    def _build_default_grid(self, rows: Data) -> tuple[Component, Floats]:
        estimates = row_statistics.compute_stabilised_estimates(rows)
        typical_width = row_statistics.compute_typical_width(rows)
        centre, spread = _estimate_location_and_scale(rows, typical_width)
        # A distant but imprecise row does not extend the grid.
        margin = 3 * np.maximum(rows.compute_effective_width() - 2 * spread, 0)
        low = min((estimates + margin).min(), centre - spread)
        high = max((estimates - margin).max(), centre + spread)
        linear_range = _LINEAR_RANGE_SPREADS * spread
        bounds = np.arcsinh(
            (np.clip([low, high], *rows.get_stabilised_support()) - centre) / linear_range
        )
        df = self.df or int(np.clip(2 * (bounds[1] - bounds[0]), _DEFAULT_DF, _MAX_DEFAULT_DF))
        cell_count = max(
            min(max(_CELL_COUNT, _CELLS_PER_DF * df), MAX_MATRIX_ENTRIES // len(rows)),
            _MIN_CELLS_PER_DF * df,
        )
        step = (bounds[1] - bounds[0]) / cell_count
        midpoints = bounds[0] + step * (np.arange(cell_count) + 0.5)
        widths = _KERNEL_SD_CELLS * linear_range * step * np.cosh(midpoints)
        # Scaled so that the penalty does not depend on the number of cells.
        basis_scale = np.sqrt(cell_count / _CELL_COUNT)
        basis = _symmetrise_basis(_build_standardised_basis(midpoints, df)) * basis_scale
        return build_kernels(rows, centre + linear_range * np.sinh(midpoints), widths), basis


def _build_standardised_basis(points: Floats, df: int) -> Floats:
    basis = build_natural_spline_basis(points, df)
    basis -= basis.mean(axis=0)
    return basis / np.linalg.norm(basis, axis=0)


def _symmetrise_basis(basis: Floats) -> Floats:
    """Reparameterise a basis on evenly spaced points so that the penalty is reflection-invariant.

    The coefficients of `build_natural_spline_basis` treat the two ends differently, so the fit
    would otherwise depend on the sign of theta.
    """
    left_vectors, singular_values, _ = np.linalg.svd(
        np.hstack([basis, basis[::-1]]), full_matrices=False
    )
    return (left_vectors * singular_values)[:, : basis.shape[1]] / np.sqrt(2)


def _estimate_location_and_scale(rows: Data, min_spread: float) -> tuple[float, float]:
    """Return M-estimates of the centre and spread of the stabilised estimates, with t weights.

    Unlike quantiles, these are smooth in the rows, so compression hardly changes them.
    """
    estimates, noise_variance = (
        row_statistics.compute_stabilised_estimates(rows),
        rows.compute_effective_width() ** 2,
    )
    low, centre, high = row_statistics.compute_estimate_quantiles(rows, np.array([0.25, 0.5, 0.75]))
    spread = max(high - low, min_spread)
    for _ in range(_REWEIGHTING_ITERATIONS):
        residuals = estimates - centre
        # Downweight rows whose standard errors exceed the spread: they hardly inform it.
        informative_weights = rows.weights / (1 + (noise_variance / (4 * spread**2)) ** 2)
        robust_weights = informative_weights / (1 + (residuals / spread) ** 2 / 4)
        centre += robust_weights @ residuals / robust_weights.sum()
        spread = max(np.sqrt(robust_weights @ residuals**2 / robust_weights.sum()), min_spread)
    return float(centre), float(spread)


def _compute_weights(basis: Floats, coefficients: Floats) -> Floats:
    log_weights = basis @ coefficients
    weights = exponentiate_differences(log_weights, log_weights.max())
    return weights / weights.sum()


def _project_prior(prior: priors.Prior, members: Component, basis: Floats) -> Floats | None:
    """Return the least-squares coefficients for the log density of `prior` at the members."""
    means, _, weights = compute_component_moments(prior)
    locations, indices = np.unique(means, return_inverse=True)
    if len(locations) <= basis.shape[1]:
        return None
    member_means = members.compute_moments()[0][:, 0]
    with np.errstate(all="ignore"):
        log_densities = np.log(np.bincount(indices, weights) / np.gradient(locations))
        log_weights = np.interp(member_means, locations, log_densities)
        log_weights += np.log(np.gradient(member_means))
    if not np.isfinite(log_weights).all():
        return None
    # The columns of the basis are centred, so the normalising constant has no effect.
    return np.asarray(np.linalg.lstsq(basis, log_weights)[0], dtype=float)


def _fit_coefficients(
    likelihoods: Floats, rows: Data, basis: Floats, penalty: float, warm_start: Floats | None
) -> SolverResult[Floats]:
    """Maximise the penalised log-likelihood over the spline coefficients."""
    frequencies, total_weight = np.array(rows.weights), float(rows.weights.sum())

    def evaluate_objective(coefficients: Floats) -> QuadraticModel:
        weights = _compute_weights(basis, coefficients)
        centred, density = basis - weights @ basis, weights @ likelihoods
        scores = (centred.T * weights) @ likelihoods / density
        weighted_gradient = weights * (likelihoods @ (frequencies / density) - total_weight)
        value, gradient = float(frequencies @ np.log(density)), scores @ frequencies
        hessian = (centred.T * weighted_gradient) @ centred - (scores * frequencies) @ scores.T
        if norm := float(np.linalg.norm(coefficients)):
            direction = coefficients / norm
            value, gradient = value - penalty * norm, gradient - penalty * direction
            hessian -= penalty / norm * (np.eye(len(direction)) - np.outer(direction, direction))
        return QuadraticModel(value, gradient, hessian)

    zero = np.zeros(basis.shape[1])
    at_zero = evaluate_objective(zero)
    # The penalty is not differentiable at 0, which is a maximum unless the likelihood rises faster.
    if (slope := np.linalg.norm(at_zero.gradient)) <= penalty:
        return SolverResult(zero, at_zero.value, SolverStatus.CONVERGED, 0)
    start = at_zero.gradient / slope
    if warm_start is not None:
        model = evaluate_objective(warm_start)
        is_near_maximum = (
            model.value > at_zero.value
            and np.linalg.eigvalsh(model.hessian).max() < 0
            and compute_newton_step(warm_start, model).predicted_gain < _MAX_WARM_GAIN * len(zero)
        )
        start = warm_start if is_near_maximum else start
    tolerance = _TOLERANCE + _ROW_TOLERANCE * total_weight
    return maximise_objective(
        evaluate_objective,
        start,
        tolerance=tolerance,
        max_iterations=_MAX_ITERATIONS,
        rounding_tolerance=_ROUNDING_FACTOR * tolerance,
    )
