"""The schedule of a joint fit, and the choice among error correlations that fit equally well."""

from typing import NamedTuple

import numpy as np

from priorfit.multivariate.engine.correlation import estimate_trimmed_correlation
from priorfit.multivariate.engine.identification import compute_size_spread, has_enough_null_rows
from priorfit.multivariate.engine.initialisation import build_initial_patterns
from priorfit.multivariate.engine.learning import PatternLearner
from priorfit.multivariate.engine.rows import Standardiser
from priorfit.multivariate.engine.sampling import RowSampler
from priorfit.numerics.arrays import Floats, Mask

# The search for patterns uses this share of the rows, and at least this many.
_SEARCH_SHARE = 0.2
_MIN_SEARCH_ROW_COUNT = 2500
# Bounds on the cells in the search and in the final steps, and on the entries of their rows'
# matrices if errors are unequal. They keep memory below 200 MB, and time to seconds.
_MAX_SEARCH_CELL_COUNT = 300_000
_MAX_FINAL_CELL_COUNT = 600_000
_MAX_ROW_COUNT = 60_000
_MAX_MATRIX_ENTRY_COUNT = 16_000_000
# Iterations of the search: the mixture is simplified after each round.
_ROUND_LENGTH = 3
_MAX_ROUND_COUNT = 12
_SPLITTING_ROUND_COUNT = 5
_RELEASING_ROUNDS = (2, 4)
_FINAL_ITERATION_COUNT = 2
# A round that gains less log-likelihood than this, plus this for each parameter, ends the search.
_ABSOLUTE_TOLERANCE = 1.0
_PARAMETER_TOLERANCE = 0.03
# Independent errors are ruled out by this loss of penalised log-likelihood, plus 1 for each column.
_MAX_PLAUSIBLE_LOSS = 10.0
# The correlation is identified if the log sd of the errors, or of the estimates, has this sd.
_MIN_IDENTIFYING_SPREAD = 0.25
# Fewer rows cannot show that it is. The estimates' own correlation is then preferred, unless a
# free one gains this much penalised log-likelihood.
MIN_IDENTIFYING_ROW_COUNT = 150
_MIN_PREFERRED_GAIN = 8.0
# Any gain suffices if the free fit has this many null rows.
_MIN_NULL_ROW_COUNT = 40
# The shares of the rows, nearest to the centre, that define the two `Shapes`.
_CORE_SHARE = 0.6
_BULK_SHARE = 0.98
# Rounds after which a fit shows whether the correlation is identified. A fit that starts from the
# estimates' own correlation holds it for as many, so that the patterns adapt to it.
_TRIAL_ROUND_COUNT = 2
# A further fit widens the bounds only if its mean correlation is higher by this much.
_MIN_CORRELATION_GAP = 0.05
# From this many rows, estimates without a detectable correlation have independent errors.
_MIN_UNCORRELATED_ROW_COUNT = 500
# Rows that show whether errors are equal.
_PROBE_ROW_COUNT = 400


class Shapes(NamedTuple):
    """The correlations of the z-scores in the rows nearest to the centre, and in nearly all."""

    core: Floats
    bulk: Floats


def estimate_shapes(z_scores: Floats, is_observed: Mask) -> Shapes:
    """Estimate both correlations."""
    shares = (_CORE_SHARE, _BULK_SHARE)
    return Shapes(*(estimate_trimmed_correlation(z_scores, is_observed, share) for share in shares))


class JointFit(NamedTuple):
    """The final state of a fit, and whether its search met the convergence criterion.

    It `is_weakly_identified` if only variation in the size of effects identifies the correlation.
    That leaves the error variance of a contrast without such variation unidentified.
    """

    learner: PatternLearner
    converged: bool
    is_weakly_identified: bool = False


class JointSearch:
    """Fits that search for patterns in a sample of the rows, and refine them in a larger one."""

    def __init__(self, sampler: RowSampler, standardiser: Standardiser, centre: Floats) -> None:
        self._sampler, self._centre, column_count = sampler, centre, len(centre)
        self._final_size = min(_MAX_FINAL_CELL_COUNT // column_count, _MAX_ROW_COUNT, len(sampler))
        if not sampler.draw_sample(_PROBE_ROW_COUNT, standardiser).rows.has_equal_errors:
            self._final_size = min(self._final_size, _MAX_MATRIX_ENTRY_COUNT // column_count**2)
        size = max(int(_SEARCH_SHARE * len(sampler)), _MIN_SEARCH_ROW_COUNT)
        size = min(size, _MAX_SEARCH_CELL_COUNT // column_count, _MAX_ROW_COUNT // 3)
        self._sample = sampler.draw_sample(min(size, self._final_size), standardiser)

    def fit_known_correlation(self) -> JointFit:
        """Fit the patterns under the correlation of the standardiser."""
        correlation = self._sample.standardiser.correlation
        return self._finish_fit(self._start_fit(correlation, learns_correlation=False))

    def fit_unknown_correlation(self, shapes: Shapes, se_spread: float) -> list[JointFit]:
        """Return the plausible fits, best first. `se_spread` is the sd of a column's log errors.

        Null rows identify the correlation, and so does variation in the size of the effects or
        the errors. Without either, only the sum of their covariances is identified. The estimates'
        own correlation then gives each cell about its univariate posterior, which is calibrated
        whatever the truth. Independent errors are preferred to it only if the effects then vanish
        in some direction, which would otherwise be a coincidence.
        """
        is_diagonal = all(np.count_nonzero(shape) == len(shape) for shape in shapes)
        if is_diagonal and len(self._sampler) >= _MIN_UNCORRELATED_ROW_COUNT:
            # Correlated errors and effects would have to cancel, in small rows and large ones.
            return [self.fit_known_correlation()]
        learner = self._start_fit(shapes.core, learns_correlation=True)
        if len(self._sampler) < MIN_IDENTIFYING_ROW_COUNT:
            fits = [self._finish_fit(learner), self._finish_fit(self._start_anchored_fit(shapes))]
            first, second = (fit.learner.compute_penalised_likelihood() for fit in fits)
            null_count = fits[0].learner.patterns[0].weight * len(self._sampler)
            min_gain = 0 if null_count >= _MIN_NULL_ROW_COUNT else _MIN_PREFERRED_GAIN
            return fits if first > second + min_gain else fits[::-1]
        if has_enough_null_rows(learner.patterns):
            free = self._finish_fit(learner)
            if has_enough_null_rows(learner.patterns):
                return [free]
        else:
            free = None
        is_identified = (
            max(se_spread, compute_size_spread(learner.patterns)) > _MIN_IDENTIFYING_SPREAD
        )
        free = free or self._finish_fit(learner)
        if is_identified:
            best, *others = _rank_fits(free, self.fit_known_correlation(), is_identified)
            is_weak = se_spread <= _MIN_IDENTIFYING_SPREAD
            return [best._replace(is_weakly_identified=is_weak), *others]
        anchored = self._finish_fit(self._start_anchored_fit(shapes))
        fits = _rank_fits(anchored, self.fit_known_correlation(), is_identified)
        # The free fit has the correlation that makes the effects simplest, which may be higher.
        mean_correlations = [
            fit.learner.sample.standardiser.correlation[
                np.triu_indices(len(self._centre), 1)
            ].mean()
            for fit in (free, *fits)
        ]
        is_higher = mean_correlations[0] > max(mean_correlations[1:]) + _MIN_CORRELATION_GAP
        return [*fits, free] if is_higher else fits

    def _start_anchored_fit(self, shapes: Shapes) -> PatternLearner:
        """Start a fit from the estimates' own correlation, which only the data can move."""
        learner = self._start_fit(shapes.bulk, learns_correlation=False)
        learner.learns_correlation = len(self._sampler) >= MIN_IDENTIFYING_ROW_COUNT
        learner.is_anchored = True
        return learner

    def _start_fit(self, correlation: Floats, *, learns_correlation: bool) -> PatternLearner:
        sample = self._sample.replace_correlation(correlation)
        patterns = build_initial_patterns(sample, self._centre)
        learner = PatternLearner(sample, patterns, learns_correlation)
        for round_count in range(1, _TRIAL_ROUND_COUNT + 1):
            _run_round(learner, round_count)
        return learner

    def _finish_fit(self, learner: PatternLearner) -> JointFit:
        converged, objective = False, -np.inf
        mean_weight = self._sample.total_weight / len(self._sample)
        for round_count in range(_TRIAL_ROUND_COUNT + 1, _MAX_ROUND_COUNT + 1):
            previous = objective
            objective, is_restructured = _run_round(learner, round_count)
            parameter_count = sum(pattern.parameter_count for pattern in learner.patterns)
            tolerance = _ABSOLUTE_TOLERANCE + _PARAMETER_TOLERANCE * parameter_count
            converged = bool(objective - previous < tolerance * mean_weight)
            if converged and not is_restructured:
                break
        if len(self._sample) < self._final_size:
            learner.replace_sample(
                self._sampler.draw_sample(self._final_size, learner.sample.standardiser)
            )
        for _ in range(_FINAL_ITERATION_COUNT):
            learner.update_patterns(refreshes_rows=False)
        learner.update_weights(is_exact=True)
        return JointFit(learner, converged)


def _run_round(learner: PatternLearner, round_count: int) -> tuple[float, bool]:
    """Return the penalised likelihood, and whether the round changed the set of patterns."""
    for iteration in range(_ROUND_LENGTH):
        learner.update_patterns(refreshes_rows=not iteration and not round_count % 2)
    # A pattern that is still far from its optimum needs to gain only part of its penalty.
    is_simplified = learner.simplify_mixture(min(round_count / (_TRIAL_ROUND_COUNT + 1), 1))
    objective = learner.compute_penalised_likelihood()
    is_split = round_count <= _SPLITTING_ROUND_COUNT and learner.split_patterns()
    is_released = round_count in _RELEASING_ROUNDS and learner.release_canonical_patterns()
    return objective, is_simplified or is_split or is_released


def _rank_fits(free: JointFit, rival: JointFit, is_identified: bool) -> list[JointFit]:
    """Return the plausible fits, best first, of a `free` correlation and of independent errors."""
    sample = free.learner.sample
    column_count = len(sample.standardiser.correlation)
    loss = free.learner.compute_penalised_likelihood()
    loss -= rival.learner.compute_penalised_likelihood()
    loss *= len(sample) / sample.total_weight
    off_diagonal = sample.standardiser.correlation[np.triu_indices(column_count, 1)]
    if not off_diagonal.any():
        return [rival if loss < 0 else free]
    loss -= len(np.unique(off_diagonal.round(12))) / 2
    margin = _MAX_PLAUSIBLE_LOSS + column_count
    if loss > margin:
        return [free]
    if is_identified:
        return [rival] if loss < -margin else [rival, free] if loss < 0 else [free, rival]
    singular_share = sum(p.weight for p in rival.learner.patterns if p.rank < column_count)
    return [rival, free] if loss < _MAX_PLAUSIBLE_LOSS and singular_share > 0.5 else [free, rival]
