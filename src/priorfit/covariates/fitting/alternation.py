"""Alternating estimation of the base prior and the coefficients.

The family fits the base prior with the coefficients fixed. Fisher scoring then fits the
coefficients with the base prior fixed.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.covariates.fitting.newton_step import compute_predictor_step
from priorfit.covariates.fitting.null_proportion import (
    MIN_NON_NULL_PROBABILITY,
    estimate_null_proportion,
    refit_null_proportion,
)
from priorfit.covariates.model import (
    Bases,
    CovariateModel,
    add_precision_column,
    get_precision_column,
)
from priorfit.covariates.scores import Scores, compute_link_spread
from priorfit.covariates.transform import (
    LocationScaleTransform,
    approximate_standardised_data,
    get_fixed_mode,
    select_pivot,
)
from priorfit.data import Data
from priorfit.data.compression import summarise_without_frequency_table
from priorfit.families.auto.family import Auto
from priorfit.families.base import Family, Optimum, fit_family
from priorfit.numerics.arrays import Floats, RowSelector
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK
from priorfit.priors import Prior
from priorfit.solvers.newton import NewtonStep, backtrack_step, maximise_objective
from priorfit.solvers.result import SolverResult, SolverStatus

# The base prior is refitted between searches, so one search need not reach the maximum.
_MAX_SCORING_ITERATIONS = 8
# A search ends with a step that predicts less than the largest of: a multiple of the tolerance, a
# gain per unit of row weight, and a fraction of the gain of any earlier step.
_FINAL_TOLERANCE_FACTOR, _FINAL_GAIN_PER_UNIT, _FINAL_GAIN_FRACTION = 10, 1e-4, 0.01
# The line search starts from a step that changes no row's log scale by more than this.
_MAX_LOG_SCALE_STEP = 2.0
# Each trial costs a pass over the rows, so there are few, and they shrink quickly.
_MAX_TRIALS, _SHRINK_FACTOR = 5, 1 / 3
# Prior precisions of a coefficient, for a covariate with standard deviation 1. The second keeps
# a fit to counts finite where some rows have no event at all.
_SCALE_RIDGE = 1.0
_COUNT_RIDGE = 0.04
# A step is accepted without a line search if it predicts less than this gain for each unit of row
# weight beyond this offset.
_UNCHECKED_GAIN_PER_UNIT, _UNCHECKED_WEIGHT_OFFSET = 2e-3, 5000
# The cap on a leverage, which keeps 1 / (1 - leverage) bounded.
_MAX_LEVERAGE = 0.75
# Larger leverages come from small levels, which have a separate guard. Removing all of that
# leverage too would cost a third of the discoveries.
_MAX_GUARD_LEVERAGE = 0.15
# The maximum number of rounds and the tolerance in log-likelihood. `auto` gets the fewest rounds,
# because they cost more and do not maximise the likelihood.
_DEFAULT_STOPPING_RULE = (50, 2e-3)
_COARSE_STOPPING_RULE = (20, 0.05)
_AUTO_STOPPING_RULE = (4, 0.5)
# `auto` does not maximise the likelihood, so its rounds may cycle. It has converged once a round
# moves the model by less log-likelihood than a confidence limit does, or than this per row.
_NEGLIGIBLE_CHANGE, _NEGLIGIBLE_ROW_CHANGE = 2.0, 1e-4
# The minimum sd of link(tau) at which counts are approximated in terms of tau.
MIN_LINK_SPREAD = 0.05
# With fewer location coefficients per row, the restricted-likelihood correction is too small to
# justify a pass over the rows.
_MIN_CORRECTED_DF_PER_ROW = 1e-4


@dataclass(frozen=True)
class ModelEvaluation:
    """A model evaluated on data: the values of its terms, and the rows' scores."""

    model: CovariateModel
    bases: Bases
    scores: Scores

    @classmethod
    def from_model(cls, rows: Data, model: CovariateModel, bases: Bases) -> "ModelEvaluation":
        """Evaluate `model` on `rows`, whose terms have the values `bases`."""
        transform, location_df = model.compute_transform(bases), model.location.effective_df
        return cls(
            model,
            bases,
            Scores(rows, transform, model.base_prior, model.null_proportion, location_df),
        )

    def evaluate_model(self, model: CovariateModel) -> "ModelEvaluation":
        """Evaluate `model`, which must have the same terms, on the same rows."""
        return self.from_model(self.scores.rows, model, self.bases)

    def compute_leverages(self, model: CovariateModel) -> Floats:
        """Return each row's leverage on the location of `model`, per unit of row weight."""
        variances = model.location.compute_variances(self.bases.location)
        return np.minimum(variances * self.scores.location.information, _MAX_LEVERAGE)

    def compute_leave_one_out_scores(self) -> Scores:
        """Return the scores with each row at the location that the other rows predict for it.

        A row is closer to a location that it helped to fit, which favours that location over an
        atom at the null.
        """
        scores = self.scores
        if not self.model.location.terms:
            return scores
        leverage = np.minimum(self.compute_leverages(self.model), _MAX_GUARD_LEVERAGE)
        derivatives = scores.location
        shift = (
            scores.transform.shift
            - leverage / (1 - leverage) * derivatives.score / derivatives.information
        )
        return replace(scores, transform=replace(scores.transform, shift=shift))

    def maximise_coefficients(self, tolerance: float) -> "ModelEvaluation":
        """Take Fisher scoring steps until the predicted gain is near `tolerance`."""
        search = _FisherScoring(self, tolerance)
        del self  # The scores hold several arrays per row, which the first step can then release.
        maximise_objective(
            lambda _: _TotalGain(0.0),
            search.evaluation.model,
            # Every step is taken, however short, as it also updates the covariances.
            tolerance=-np.inf,
            max_iterations=_MAX_SCORING_ITERATIONS,
            compute_step=search.compute_step,
            line_search=search.take_step,
        )
        return search.evaluation

    def compute_distance(self, other: CovariateModel) -> float:
        """Return a quadratic approximation of the log-likelihood distance to the model `other`.

        Intercepts are excluded, because the base prior can absorb them.
        """
        total = 0.0
        for part, basis in (("location", self.bases.location), ("scale", self.bases.scale)):
            if getattr(other, part).terms:
                values = getattr(self.model, part).compute_values(basis)
                change = values - getattr(other, part).compute_values(basis)
                weights = self.scores.rows.weights * getattr(self.scores, part).information
                total += weights @ (change - np.average(change, weights=weights)) ** 2 / 2
        return float(total)

    @property
    def _location_ridge(self) -> float:
        return 0.0 if self.scores.transform.link is IDENTITY_LINK else _COUNT_RIDGE

    def _compute_full_step(self) -> tuple[CovariateModel, Floats, float]:
        """Return the model after a full step, the correction to its scale scores, and the gain."""
        model, scores, weights = self.model, self.scores, self.scores.rows.weights
        link, correction, predicted_gain = scores.transform.link, np.zeros(()), 0.0
        # The base prior determines the intercept of a predictor without terms. If it was fitted to
        # approximate rows, a step on the exact likelihood corrects that intercept.
        is_approximate = link is not IDENTITY_LINK and bool(
            model.scale.terms or link is not LOG_LINK
        )
        if model.location.terms or is_approximate:
            derivatives = scores.location
            location, predicted_gain = compute_predictor_step(
                model.location,
                self.bases.location,
                weights * derivatives.score,
                weights * derivatives.information,
                self._location_ridge,
            )
            model = replace(model, location=location)
        if model.scale.terms or is_approximate:
            if model.location.terms:
                # As in restricted maximum likelihood, restore the variance that the fitted location
                # absorbs.
                correction = weights * self.compute_leverages(model) * scores.location.reliability
            derivatives = scores.scale
            scale, scale_gain = compute_predictor_step(
                model.scale,
                self.bases.scale,
                weights * derivatives.score + correction,
                weights * derivatives.information,
                _SCALE_RIDGE,
            )
            model, predicted_gain = replace(model, scale=scale), predicted_gain + scale_gain
        return model, correction, predicted_gain

    def _interpolate_model(self, target: CovariateModel, step_length: float) -> CovariateModel:
        location = target.location.interpolate_from(self.model.location, step_length)
        return replace(
            target,
            location=location,
            scale=target.scale.interpolate_from(self.model.scale, step_length),
        )

    def _search_line(self, target: CovariateModel, correction: Floats) -> "ModelEvaluation | None":
        """Return a model towards `target` with a higher penalised likelihood, or None.

        `correction` is the restricted-likelihood term in the scores of the scale.
        """

        def compute_objective(model: CovariateModel, scores: Scores) -> float:
            penalty = model.location.compute_penalty(self._location_ridge)
            penalty += model.scale.compute_penalty(_SCALE_RIDGE)
            adjustment = float(np.sum(correction * model.scale.compute_values(self.bases.scale)))
            return scores.log_likelihood + adjustment - penalty

        def try_step_length(step_length: float) -> "ModelEvaluation | None":
            trial = self.evaluate_model(self._interpolate_model(target, step_length))
            return trial if compute_objective(trial.model, trial.scores) > initial_value else None

        initial_value = compute_objective(self._interpolate_model(target, 0), self.scores)
        change = target.scale.compute_values(self.bases.scale) - self.model.scale.compute_values(
            self.bases.scale
        )
        return backtrack_step(
            try_step_length,
            initial_length=1 / max(float(np.abs(change).max()) / _MAX_LOG_SCALE_STEP, 1),
            shrink_factor=_SHRINK_FACTOR,
            max_trials=_MAX_TRIALS,
        )


class StoppingRule(NamedTuple):
    """The iteration limit of the alternation, and its tolerance in log-likelihood."""

    max_rounds: int
    tolerance: float


@dataclass(frozen=True)
class AlternationResult:
    """The fitted model on its rows, the family's fit of its base prior, and the solver status."""

    evaluation: ModelEvaluation
    optimum: Optimum
    #: None if the base prior was fitted only once.
    solver_result: SolverResult[CovariateModel] | None = None

    @property
    def converged(self) -> bool:
        """Whether the alternation converged."""
        return self.solver_result is None or self.solver_result.converged

    @property
    def model(self) -> CovariateModel:
        """The fitted model."""
        return self.evaluation.model


@dataclass(frozen=True)
class CovariateProblem:
    """The estimation problem: informative rows of positive weight, covariates and a family."""

    rows: Data
    covariates: Covariates
    family: Family
    is_coarse: bool = False
    #: The precision covariate of each row. None selects log(se), log(exposure) or log(trials).
    log_precision: Floats | None = None
    #: The pivot of every round. None selects it from each new base prior.
    fixed_pivot: float | None = None
    #: The factor on the selection thresholds of terms in precision.
    threshold_factor: float = 1.0
    #: The warm start of every fit of the base prior.
    initial_base_prior: Prior | None = None

    @property
    def columns(self) -> Covariates:
        """The covariates and the precision covariate."""
        if self.log_precision is None:
            return add_precision_column(self.rows, self.covariates)
        return {get_precision_column(self.rows.name): self.log_precision, **self.covariates}

    @property
    def total_weight(self) -> float:
        """The sum of the rows' weights."""
        return float(self.rows.weights.sum())

    @property
    def stopping_rule(self) -> StoppingRule:
        """The iteration limit and tolerance for this family."""
        if isinstance(self.family, Auto):
            return StoppingRule(*_AUTO_STOPPING_RULE)
        return StoppingRule(*(_COARSE_STOPPING_RULE if self.is_coarse else _DEFAULT_STOPPING_RULE))

    def evaluate_model(self, model: CovariateModel) -> ModelEvaluation:
        """Evaluate `model` on the rows of this problem."""
        columns = self.columns if model.uses_precision else self.covariates
        return ModelEvaluation.from_model(self.rows, model, model.build_bases(self.rows, columns))

    def take_rows(self, indices: RowSelector) -> "CovariateProblem":
        """Return the same problem on the rows at `indices`."""
        return replace(
            self,
            rows=self.rows.take(indices),
            covariates=select_covariate_rows(self.covariates, indices),
            log_precision=None if self.log_precision is None else self.log_precision[indices],
        )

    def subsample_rows(self, target_count: int) -> "CovariateProblem":
        """Return the problem on about `target_count` rows, unless it has at most twice as many.

        The rows are evenly spaced in the order of their estimates, so the input order has no
        effect.
        """
        if len(self.rows) <= 2 * target_count:
            return self
        step = len(self.rows) // target_count
        return self.take_rows(np.argsort(self.rows.estimate())[step // 2 :: step])

    def run_alternation(self, evaluation: ModelEvaluation) -> AlternationResult:
        """Update the base prior and the coefficients in turn, until the model stops changing."""
        max_rounds, tolerance = self.stopping_rule
        round_count, change = 0, np.inf
        while round_count < max_rounds and not change < tolerance:
            round_count += 1
            start, optimum = self.update_base_prior(evaluation)
            previous_model, change = evaluation.model, 0.0
            if previous_model.null_logit.terms:
                change = start.scores.log_likelihood - evaluation.scores.log_likelihood
                change /= (
                    max(_NEGLIGIBLE_CHANGE, _NEGLIGIBLE_ROW_CHANGE * self.total_weight) / tolerance
                )
            evaluation = start.maximise_coefficients(tolerance)
            # Reuse the information at `start`, which saves a pass over the rows.
            change = max(
                change, replace(start, model=evaluation.model).compute_distance(previous_model)
            )
        if isinstance(self.family, Auto):
            tolerance = max(_NEGLIGIBLE_CHANGE, _NEGLIGIBLE_ROW_CHANGE * self.total_weight)
        status = SolverStatus.CONVERGED if change < tolerance else SolverStatus.MAX_ITERATIONS
        # The log-likelihood would cost another pass over the rows.
        result = SolverResult(evaluation.model, np.nan, status, round_count, change)
        return AlternationResult(evaluation, optimum, result)

    def fit_base_prior(
        self,
        model: CovariateModel,
        transform: LocationScaleTransform,
        non_null_probabilities: Floats,
    ) -> Optimum:
        """Fit the family to the rows as measurements of tau.

        If `model` has an atom at the null, each row is weighted by its entry in
        `non_null_probabilities`.
        """
        rows = approximate_standardised_data(
            self.rows,
            transform,
            max(compute_link_spread(model.base_prior, transform), MIN_LINK_SPREAD),
        )
        if model.null_proportion:
            weights = rows.weights * np.maximum(non_null_probabilities, MIN_NON_NULL_PROBABILITY)
            rows = rows.from_estimates(rows.estimate(), rows.width(), weights)
        return fit_family(
            self.family, summarise_without_frequency_table(rows).rows(), self.initial_base_prior
        )

    def update_base_prior(self, evaluation: ModelEvaluation) -> tuple[ModelEvaluation, Optimum]:
        """Refit the base prior, the pivot and the null proportion, with the terms held fixed."""
        # Where possible the base prior absorbs the intercepts, so that scale factors stay near 1.
        model, scores = evaluation.model, evaluation.scores
        model = replace(model, scale=model.scale.replace_intercept(0))
        if scores.transform.link is not IDENTITY_LINK:
            model = replace(model, location=model.location.replace_intercept(0))
        transform = model.compute_transform(evaluation.bases)
        # Apply the correction of restricted maximum likelihood.
        if model.location.effective_df > _MIN_CORRECTED_DF_PER_ROW * self.total_weight:
            # A fitted location is biased towards its row, which would make the base prior too
            # narrow.
            inflation = (1 - evaluation.compute_leverages(model)) ** -0.5 - 1
            location_bias = inflation * scores.location.score / scores.location.information
            transform = replace(transform, shift=transform.shift - location_bias)
        optimum = self.fit_base_prior(model, transform, scores.non_null_probabilities)
        # Rescaling about any other pivot would also shift the rows' priors.
        mode = get_fixed_mode(self.family) if transform.link is IDENTITY_LINK else None
        mode = mode if self.fixed_pivot is None else self.fixed_pivot
        pivot = select_pivot(self.rows, optimum.prior) if mode is None else mode
        evaluation = evaluation.evaluate_model(
            replace(model, base_prior=optimum.prior, pivot=pivot)
        )
        if model.null_logit.terms:
            evaluation = self.update_null_logit(evaluation)
        elif model.null_proportion:
            proportion, _ = estimate_null_proportion(
                evaluation.scores.null_log_ratios, self.rows.weights
            )
            evaluation = evaluation.evaluate_model(
                replace(evaluation.model, null_proportion=proportion)
            )
        return evaluation, optimum

    def update_null_logit(self, evaluation: ModelEvaluation) -> ModelEvaluation:
        """Refit the null proportion and the coefficients of its logit, which must have terms."""
        assert evaluation.bases.null_logit is not None
        null_log_ratios, basis = evaluation.scores.null_log_ratios, evaluation.bases.null_logit
        return evaluation.evaluate_model(
            refit_null_proportion(evaluation.model, null_log_ratios, self.rows.weights, basis)
        )


class _TotalGain(NamedTuple):
    """The sum of the predicted gains. The objective itself changes with every step's correction."""

    value: float


class _FisherScoring:
    """The step computation and line search of `ModelEvaluation.maximise_coefficients`."""

    def __init__(self, evaluation: ModelEvaluation, tolerance: float) -> None:
        self.evaluation, total_weight = evaluation, float(evaluation.scores.rows.weights.sum())
        self.max_unchecked_gain = max(
            tolerance, _UNCHECKED_GAIN_PER_UNIT * (total_weight - _UNCHECKED_WEIGHT_OFFSET)
        )
        self.final_gain = max(
            _FINAL_TOLERANCE_FACTOR * tolerance, _FINAL_GAIN_PER_UNIT * total_weight
        )

    def compute_step(self, model: CovariateModel, total_gain: _TotalGain) -> NewtonStep:
        target, correction, gain = self.evaluation._compute_full_step()
        is_final = gain < self.final_gain
        self.final_gain = max(self.final_gain, _FINAL_GAIN_FRACTION * gain)
        return NewtonStep((target, correction), gain, is_final)

    def take_step(
        self, objective: object, model: CovariateModel, total_gain: _TotalGain, step: NewtonStep
    ) -> tuple[CovariateModel, _TotalGain] | None:
        current, (target, correction) = self.evaluation, step.direction
        is_short = step.predicted_gain < self.max_unchecked_gain
        accepted = (
            current.evaluate_model(target) if is_short else current._search_line(target, correction)
        )
        if accepted is None:
            # The coefficients stay, and only their covariances are updated.
            self.evaluation = replace(current, model=current._interpolate_model(target, 0))
            return None
        self.evaluation = accepted
        return accepted.model, _TotalGain(total_gain.value + step.predicted_gain)
