"""The base class for families with a mode, and the search for an estimated mode."""

from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.errors import InputError, RowError
from priorfit.families.base import Optimum, WarmStartFamily, validate_options
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import MAX_MATRIX_ENTRIES, ImpossibleRowsError
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete, Prior
from priorfit.solvers.result import SolverResult
from priorfit.solvers.scalar import find_peak_indices, maximise_scalar_function
from priorfit.validation import validate_number

# The quantile levels of the estimates at which a mode is always tried.
_CANDIDATE_LEVELS = np.array([0, 0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98, 1])
# The number of peaks of the estimates' kernel density that are also tried, since an atom produces
# such a peak.
_DENSITY_PEAK_COUNT = 3
# The number of local maxima of the scan that are refined. Each evaluation is a fit.
_MAX_PEAK_COUNT = 2
# With at most this many rows any estimate can be the optimal mode, so all percentiles are tried.
_MAX_EXHAUSTIVE_ROW_COUNT = 30
# The quantile levels at which the kernel density is evaluated.
_PERCENTILE_LEVELS = np.linspace(0, 1, 101)
# The mode is located to this fraction of width / sqrt(total weight), the standard error of a mean.
_RESOLUTION_SES = 0.03
# The upper limit on that resolution, in row widths, for small samples.
_MAX_RESOLUTION_WIDTHS = 1e-3
# Log kernel values are clipped here, which avoids underflow.
_MIN_LOG_KERNEL = -50
# Candidates are rounded to a lattice of this spacing, in row widths, which merges near duplicates.
_CANDIDATE_STEP_WIDTHS = 0.25
# The number of kernel values computed at once, which leaves memory for temporary arrays.
_BLOCK_ENTRIES = MAX_MATRIX_ENTRIES // 8


class ModeFit(NamedTuple):
    """The optimum at one mode. `value` is its objective, up to a constant."""

    mode: float
    value: float
    optimum: Optimum


@dataclass(frozen=True)
class ModalFamily(WarmStartFamily):
    """A family with a `mode`: a number, "estimate", or None for the data's default null value.

    Where the data have no such value, None means "estimate".
    """

    mode: float | str | None = None

    def __post_init__(self) -> None:
        validate_options(self, mode=_validate_mode)

    @abstractmethod
    def _fit_at_mode(
        self, rows: Data, mode: float, is_coarse: bool, initial_prior: Prior | None = None
    ) -> ModeFit:
        """Fit the prior with this mode. A coarse fit only has to be able to rank the modes."""

    def _prepare_mode_search_rows(self, rows: Data) -> Data:
        """Return the rows on which candidate modes are compared."""
        return rows

    def _get_fixed_mode(self, data: Data) -> float | None:
        """Return the mode, or None if it is to be estimated."""
        mode = data.default_null if self.mode is None else self.mode
        if mode is None or isinstance(mode, str):
            return None
        low, high = data.support
        if not low <= mode <= high:
            raise InputError(
                f"for {data.name} data theta runs from {low:g} to {high:g}, but mode is {mode:g}"
            )
        return mode

    def fit_prior(self, rows: Data, initial_prior: Prior | None) -> Optimum:
        mode = self._get_fixed_mode(rows)
        with limit_blas_threads():
            if mode is not None:
                return self._fit_at_mode(
                    rows, mode, is_coarse=False, initial_prior=initial_prior
                ).optimum
            # The likelihood of the mode has many local maxima, so its search always starts cold.
            search = self._search_mode(self._prepare_mode_search_rows(rows))
            mode = search.evaluation.mode
            optimum = self._fit_at_mode(
                rows, mode, is_coarse=False, initial_prior=initial_prior
            ).optimum
        # An optimality gap at one mode is no bound for the others.
        return replace(optimum, gap=None).include_solver_result(search)

    def _search_mode(self, rows: Data) -> SolverResult[float]:
        def evaluate_mode(stabilised_mode: float) -> ModeFit:
            mode = float(np.clip(rows.unstabilise(np.array(stabilised_mode)), *rows.support))
            try:
                return self._fit_at_mode(rows, mode, is_coarse=True)
            except ImpossibleRowsError:
                return ModeFit(mode, -np.inf, Optimum(Discrete([mode])))

        width = row_statistics.compute_precise_row_width(rows)
        candidates = _find_candidate_modes(rows, width)
        resolution = width * min(
            _RESOLUTION_SES / rows.weights.sum() ** 0.5, _MAX_RESOLUTION_WIDTHS
        )
        resolution = max(resolution, 4 * float(np.spacing(np.abs(candidates).max())))
        return maximise_scalar_function(
            evaluate_mode, candidates, resolution=resolution, max_peak_count=_MAX_PEAK_COUNT
        )


def _find_candidate_modes(rows: Data, width: float) -> Floats:
    """Return stabilised candidate modes: quantiles of the estimates, and peaks of their density."""
    percentiles = np.unique(row_statistics.compute_estimate_quantiles(rows, _PERCENTILE_LEVELS))
    theta, kernel_density = rows.unstabilise(percentiles)[:, None], np.zeros(len(percentiles))
    # A precise row gains more log-likelihood from an atom than an imprecise one.
    gains = rows.weights * np.log(2 + (percentiles[-1] - percentiles[0]) / rows.width())
    for block in iterate_blocks(len(rows), _BLOCK_ENTRIES // len(percentiles)):
        kernel_density += (
            np.exp(np.maximum(rows.take(block).log_ratio(theta), _MIN_LOG_KERNEL)) @ gains[block]
        )
    candidates = np.concatenate(
        [
            row_statistics.compute_estimate_quantiles(rows, _CANDIDATE_LEVELS),
            percentiles[find_peak_indices(kernel_density, _DENSITY_PEAK_COUNT)],
        ]
    )
    candidates = percentiles if len(rows) <= _MAX_EXHAUSTIVE_ROW_COUNT else candidates
    centre, step = (
        rows.stabilise(np.array(row_statistics.compute_pooled_estimate(rows))),
        width * _CANDIDATE_STEP_WIDTHS,
    )
    steps = np.append(np.round((candidates - centre) / step), 0)
    return np.unique(np.clip(centre + step * steps, percentiles[0], percentiles[-1]))


def _validate_mode(name: str, value: Any) -> float | str:
    """Return `value` if it is a finite number or "estimate"."""
    if not isinstance(value, str):
        return validate_number(name, value)
    if value != "estimate":
        raise RowError(name, None, value, 'must be a number or "estimate"')
    return value
