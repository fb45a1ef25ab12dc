"""Null guards: priors with as much mass at a null value as the rows allow."""

from typing import NamedTuple

import numpy as np

from priorfit.covariates.model import SpikeMixture
from priorfit.data import Data
from priorfit.families.shared import row_statistics
from priorfit.families.shared.grid_mixtures import compute_log_likelihood_matrix
from priorfit.mixing.weights import (
    MIN_DENSITY,
    best_weights,
    compute_null_bonus,
    fit_weights_with_null_bonus,
)
from priorfit.numerics.arrays import Floats, exponentiate_differences
from priorfit.posteriors.prior_uncertainty import GuardTable, count_members, mix_members
from priorfit.priors import Prior

# Strength of the bonus for the null proportion, in pseudo-rows. The bonus then exceeds what a few
# parameters gain on rows that are all null.
_NULL_PSEUDO_COUNT = 5.0
# Optimality gap of the weights, in log-likelihood. Sign rates are insensitive to a smaller gain.
_TOLERANCE = 0.02
# The guard keeps this many rows' worth of the initial weights, so that every new row is possible.
_RETAINED_ROW_COUNT = 0.5
# The wide members are used if they gain this much log-likelihood, which they seldom do on rows
# from the family itself. Otherwise they would only raise the null proportion and cost power.
_MIN_WIDE_GAIN = 3.0
# Optimality gap of an upper bound on the log-likelihood. It only has to resolve `_MIN_WIDE_GAIN`.
_BOUND_TOLERANCE = 1.5
# A warm start leaves a row unexplained if its density is below what this many rows' worth of weight
# on its best member would give. Newton steps raise such a density only slowly.
_MIN_START_ROW_COUNT = 0.01
# A table's nulls are this many standard errors apart, and reach these steps beyond quantiles of
# the estimates. The quantile levels meet every atom that holds a seventh of the rows.
_GRID_STEP, _GRID_OFFSETS = 0.5, np.arange(-2, 3)
_GRID_LEVELS = (np.arange(7) + 0.5) / 7
# The intervals beside the best null are then halved, down to this many standard errors of the
# mean of all rows. The limit on the refinements suffices for 1e6 rows.
_MIN_STEP, _MAX_REFINEMENT_COUNT = 2.0, 8


class _Solution(NamedTuple):
    """Mixture weights, of the atom and then of the leading members, and their log-likelihood."""

    weights: Floats
    log_likelihood: float


class _NullFit(NamedTuple):
    """The selected solution at one null, and a warm start for the member set that it rejected."""

    null: float
    solution: _Solution
    rejected_weights: Floats

    @property
    def objective_value(self) -> float:
        """The log-likelihood plus the bonus for the null proportion."""
        weights, log_likelihood = self.solution
        return log_likelihood + float(compute_null_bonus(weights[0], _NULL_PSEUDO_COUNT))


class GuardProblem:
    """Mixtures of an atom, the members of `alternative` and, if the rows need them, of `wide`.

    The atom is a value of theta for `rows`. The members are priors for `standardised_rows`, which
    differ from `rows` if there are covariates.
    """

    def __init__(self, rows: Data, standardised_rows: Data, alternative: Prior, wide: Prior):
        self._rows, self._priors = rows, (alternative, wide)
        parts = [*alternative.batch.parts, *wide.batch.parts]
        self._member_log_likelihoods = compute_log_likelihood_matrix(
            standardised_rows, *(part.component for part in parts)
        )
        self._initial_weights = np.concatenate([part.weights[:, 0] for part in parts])
        self._row_count = max(float(rows.weights.sum()), 1)

    def fit_guard(self, null: float) -> SpikeMixture:
        """Return the weight of an atom at `null`, and the reweighted members."""
        weights = self._smooth_weights(self._fit_null(null).solution.weights)
        return SpikeMixture(float(weights[0]), mix_members(self._priors, weights[1:]))

    def fit_table(self, bounds: tuple[float, float]) -> GuardTable:
        """Return guards for nulls within `bounds`, on a grid that is finest around the best one."""
        rows = self._rows
        typical_width = row_statistics.compute_typical_width(rows)
        with np.errstate(divide="ignore"):
            limits = rows.stabilise(np.array(bounds))
        quantiles = row_statistics.compute_estimate_quantiles(rows, _GRID_LEVELS)
        origin, step = np.median(quantiles), _GRID_STEP * typical_width
        grid_indices = np.round((quantiles - origin) / step)[:, None] + _GRID_OFFSETS
        locations = np.unique(np.clip(origin + step * grid_indices, *limits))
        fits: dict[float, _NullFit] = {}
        neighbour = None
        for _ in range(1 + _MAX_REFINEMENT_COUNT):
            for location in sorted(set(locations.tolist()) - fits.keys()):
                null = float(np.clip(rows.unstabilise(np.array(location)), *bounds))
                fits[location] = neighbour = self._fit_null(null, neighbour)
            if step <= _MIN_STEP * typical_width / np.sqrt(self._row_count):
                break
            step /= 2
            best_location = max(sorted(fits), key=lambda location: fits[location].objective_value)
            locations = np.clip([best_location - step, best_location + step], *limits)
            neighbour = fits[best_location]
        sorted_fits = [fits[location] for location in sorted(fits)]
        return GuardTable.from_values(
            np.maximum.accumulate([fit.null for fit in sorted_fits]),
            [self._smooth_weights(fit.solution.weights) for fit in sorted_fits],
            self._priors,
        )

    def _fit_null(self, null: float, neighbour: _NullFit | None = None) -> _NullFit:
        """Fit the weights without and with the wide members, and select one of the two sets.

        The set that a `neighbour` selected is fitted first. The other is fitted only if an upper
        bound on its log-likelihood does not exclude it.
        """
        logs = np.vstack([self._rows.log_ratio(np.array(null)), self._member_log_likelihoods])
        if neighbour is None:
            sizes = 1 + count_members(self._priors[0]), len(logs)
            starts = [np.append(1, self._initial_weights[: size - 1]) for size in sizes]
            first_start, second_start = (start / start.sum() for start in starts)
        else:
            first_start, second_start = neighbour.solution.weights, neighbour.rejected_weights
        first = self._maximise_objective(logs, first_start)
        is_first_wide = len(first_start) == len(logs)
        threshold = first.log_likelihood + (-_MIN_WIDE_GAIN if is_first_wide else _MIN_WIDE_GAIN)
        if neighbour is not None:
            second_start, upper_bound = self._bound_log_likelihood(logs, second_start)
            if upper_bound < threshold:
                return _NullFit(null, first, second_start)
        second = self._maximise_objective(logs, second_start)
        if second.log_likelihood > threshold:
            first, second = second, first
        return _NullFit(null, first, second.weights)

    def _maximise_objective(self, logs: Floats, start: Floats) -> _Solution:
        """Maximise the log-likelihood plus the null bonus over the first ``len(start)`` weights."""
        likelihoods, log_scales, start = self._prepare_problem(logs, start)
        weights = fit_weights_with_null_bonus(
            likelihoods, self._rows.weights, _NULL_PSEUDO_COUNT, _TOLERANCE, start
        )
        return _Solution(weights, self._compute_log_likelihood(weights, likelihoods, log_scales))

    def _bound_log_likelihood(self, logs: Floats, start: Floats) -> tuple[Floats, float]:
        """Return nearly optimal weights, and a log-likelihood that no such weights exceed."""
        likelihoods, log_scales, start = self._prepare_problem(logs, start)
        weights, gap = best_weights(likelihoods, self._rows.weights, _BOUND_TOLERANCE, start)
        return weights, self._compute_log_likelihood(weights, likelihoods, log_scales) + gap

    def _prepare_problem(self, logs: Floats, start: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the scaled likelihoods of the components of `start`, their log scales and a start.

        The weights of another null can be 0 for the atom, or for the only members that explain a
        row. So one row's worth of weight is added to the atom and to each such row's best member.
        """
        log_scales = logs[: len(start)].max(axis=0)
        likelihoods = exponentiate_differences(logs[: len(start)].copy(), log_scales)
        if not start.all():
            is_unexplained = start @ likelihoods < _MIN_START_ROW_COUNT / self._row_count
            counts = np.bincount(
                likelihoods[:, is_unexplained].argmax(axis=0),
                self._rows.weights[is_unexplained],
                len(start),
            ).astype(float)
            counts[0] += 1
            start = start + counts / self._row_count
            start /= start.sum()
        return likelihoods, log_scales, start

    def _compute_log_likelihood(
        self, weights: Floats, likelihoods: Floats, log_scales: Floats
    ) -> float:
        densities = np.maximum(weights @ likelihoods, MIN_DENSITY)
        return float(self._rows.weights @ (np.log(densities) + log_scales))

    def _smooth_weights(self, weights: Floats) -> Floats:
        """Add `_RETAINED_ROW_COUNT` rows of the initial weights, and pad unused members with 0."""
        retained = _RETAINED_ROW_COUNT / self._row_count * self._initial_weights[: len(weights) - 1]
        weights = weights + np.append(0, retained)
        return np.pad(weights / weights.sum(), (0, 1 + len(self._initial_weights) - len(weights)))
