"""The `auto` family: Bayesian model averaging over parametric and nonparametric priors."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.errors import RowError
from priorfit.families.auto.clustering import split_into_clusters
from priorfit.families.auto.grid import BACKGROUND_ROW_COUNT, Candidate, KernelGrid
from priorfit.families.auto.nonparametric_candidates import (
    build_npmle_candidate,
    fit_gaussian_process_candidates,
)
from priorfit.families.auto.parametric_candidates import fit_parametric_candidates
from priorfit.families.auto.pilot import fit_pilot
from priorfit.families.auto.prior_builder import PriorBuilder
from priorfit.families.base import Family, Optimum
from priorfit.numerics.arrays import Floats
from priorfit.parallel.blas import limit_blas_threads
from priorfit.posteriors.prior_uncertainty import PriorUncertainty
from priorfit.priors import Mixture, Prior
from priorfit.solvers.result import SolverResult, SolverStatus

# A search that stops early has converged if it predicts at most this gain in log posterior. Its
# parameters are then within half a posterior sd of the mode.
_MAX_REMAINING_GAIN = 0.125
# Beyond about 1e7 rows the limit is this gain per row, which moves a posterior mean by about 1e-4
# standard errors.
_MAX_REMAINING_GAIN_PER_ROW = 1e-8
# Unconverged candidates with less than this total weight barely affect the average.
_NEGLIGIBLE_WEIGHT = 0.05
# The upper limit on `PriorUncertainty.resolution_limit`, in typical widths. Rows of typical width
# therefore use the blurred prior alone.
_MAX_RESOLUTION_LIMIT = 0.45
# The summary of a fit lists at most this many candidates, each with at least this weight.
_MAX_LISTED_COUNT, _MIN_LISTED_WEIGHT = 4, 0.02


@dataclass(frozen=True)
class Auto(Family):
    """The default family: dozens of candidate priors, averaged by their marginal likelihood.

    The candidates are parametric mixtures and nonparametric densities. Credible intervals and sign
    rates allow for the estimation error of the fitted prior.

    Parameters
    ----------
    null_guard : bool, default True
        Whether sign and null probabilities allow for small effects being exactly null. False gives
        more power, and is valid only if no effect can be exactly null.
    by_precision : bool, default True
        Whether the prior's location, scale and null proportion may vary with each row's standard
        error, exposure or trials, where the evidence supports that.
    correct_errors : bool, default True
        Whether to correct standard errors that share their estimates' noise, and to moderate those
        that are estimated from few observations.

    Raises
    ------
    InputError
        If an option is not a bool.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([0.1, -0.4, 0.3, 12.0], se=1), Auto())
    >>> fit.posterior().mean().round() + 0
    array([ 0.,  0.,  0., 12.])
    """

    name = "auto"

    null_guard: bool = True
    by_precision: bool = True
    correct_errors: bool = True

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, bool):
                raise RowError(name, None, value, "must be True or False")

    def maximise(self, rows: Data) -> Optimum:
        prior, uncertainty, weights, result, cluster_count = _fit_clusters(rows, self.null_guard)
        labels = [
            f"{weight:.0%} {name}"
            for name, weight in weights.items()
            if weight >= _MIN_LISTED_WEIGHT
        ]
        notes = [f"chose {', '.join(labels[:_MAX_LISTED_COUNT])}"]
        if cluster_count > 1:
            notes.append(
                f"those weights are for the largest of {cluster_count} distant clusters of rows, "
                "fitted separately"
            )
        return Optimum.from_solver_result(prior, result, doubt=uncertainty, notes=tuple(notes))


class _ModelAverage(NamedTuple):
    """The averaged prior, its uncertainty, and the candidates' weights in decreasing order."""

    prior: Prior
    uncertainty: PriorUncertainty
    weights: dict[str, float]
    solver_result: SolverResult[Any]
    #: The number of clusters that were fitted separately. `weights` are those of the largest.
    cluster_count: int = 1


@limit_blas_threads()
def _fit_clusters(rows: Data, null_guard: bool) -> _ModelAverage:
    """Average the candidates for each cluster of compressed `rows`, and mix the results."""
    clusters = split_into_clusters(rows)
    averages = [_average_candidates(cluster, null_guard) for cluster in clusters]
    if len(averages) == 1:
        return averages[0]
    sizes = np.array([cluster.weights.sum() for cluster in clusters])
    largest = averages[sizes.argmax()]
    # Each cluster's prior includes a background, which must not reduce the weight of its rows.
    sizes += BACKGROUND_ROW_COUNT
    guards = [
        average.uncertainty.guard for average in averages if average.uncertainty.guard is not None
    ]
    uncertainty = replace(
        largest.uncertainty,
        blurred=Mixture([average.uncertainty.blurred for average in averages], sizes),
        guard=Mixture(guards, sizes) if guards else None,
    )
    prior = Mixture([average.prior for average in averages], sizes)
    results = (average.solver_result for average in averages)
    result = next((result for result in results if not result.converged), largest.solver_result)
    return _ModelAverage(prior, uncertainty, largest.weights, result, len(averages))


def _average_candidates(rows: Data, null_guard: bool) -> _ModelAverage:
    """Fit every candidate to one cluster of `rows`, and weight the candidates by their evidence."""
    grid = KernelGrid(fit_pilot(rows))
    candidates = [*fit_gaussian_process_candidates(grid), build_npmle_candidate(grid)]
    candidates += fit_parametric_candidates(
        grid, max(candidate.log_evidence for candidate in candidates)
    )
    weights = _compute_model_weights(np.array([candidate.log_evidence for candidate in candidates]))
    cell_weights = weights @ np.array([candidate.cell_weights for candidate in candidates])
    atoms = np.concatenate([candidate.atoms for candidate in candidates])
    weighted_candidates = list(zip(weights, candidates, strict=True))
    atom_weights = np.concatenate(
        [weight * candidate.atom_weights for weight, candidate in weighted_candidates]
    )
    weights_by_name: dict[str, float] = defaultdict(float)
    for weight, candidate in weighted_candidates:
        weights_by_name[candidate.name] += float(weight)

    builder, null = PriorBuilder(grid), rows.default_null
    guard = builder.fit_null_guard(null) if null_guard and null is not None else None
    _, atom_blur = builder.compute_blur_sds()
    uncertainty = PriorUncertainty(
        builder.build_blurred_prior(cell_weights, atoms, atom_weights),
        min(2 * atom_blur, _MAX_RESOLUTION_LIMIT * grid.pilot.typical_width),
        guard,
        atom_blur * null_guard,
    )
    return _ModelAverage(
        builder.build_prior(cell_weights, atoms, atom_weights),
        uncertainty,
        dict(sorted(weights_by_name.items(), key=lambda item: -item[1])),
        _summarise_solver_results(candidates, grid.pilot.total_weight),
    )


def _compute_model_weights(log_evidence: Floats) -> Floats:
    weights = np.exp(log_evidence - log_evidence.max())
    return weights / weights.sum()


def _summarise_solver_results(candidates: list[Candidate], row_count: float) -> SolverResult[Any]:
    """Return the result of the highest-weight candidate, with the status of the model average.

    If the unconverged candidates have a non-negligible total weight, it is the highest of those.
    A candidate at its iteration limit is weighted by its evidence plus its predicted gain, since
    stopping early may be the only reason for its low weight.
    """
    results = [candidate.solver_result for candidate in candidates]
    log_evidence = np.array([candidate.log_evidence for candidate in candidates])
    for index, result in enumerate(results):
        if result.status is SolverStatus.MAX_ITERATIONS:
            log_evidence[index] += result.optimality_gap or 0
    weights = _compute_model_weights(log_evidence)
    unconverged_weights = weights * [not _has_converged(result, row_count) for result in results]
    if unconverged_weights.sum() < _NEGLIGIBLE_WEIGHT:
        return replace(results[weights.argmax()], status=SolverStatus.CONVERGED)
    return results[unconverged_weights.argmax()]


def _has_converged(result: SolverResult[Any], row_count: float) -> bool:
    max_gain = max(_MAX_REMAINING_GAIN, _MAX_REMAINING_GAIN_PER_ROW * row_count)
    assert result.optimality_gap is not None
    return result.converged or result.optimality_gap <= max_gain
