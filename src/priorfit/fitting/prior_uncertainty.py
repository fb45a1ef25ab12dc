"""The `PriorUncertainty` of a fit whose family does not supply one."""

import copy
from collections.abc import Callable
from dataclasses import fields, replace
from functools import cached_property, partial
from typing import Any, Self

import numpy as np

from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.covariates.estimation import GUARD_ROW_COUNT, CovariateFit
from priorfit.covariates.fitting.alternation import MIN_LINK_SPREAD, CovariateProblem
from priorfit.covariates.model import CovariateModel, SpikeMixture
from priorfit.covariates.scores import compute_link_spread
from priorfit.covariates.transform import approximate_standardised_data, standardise_data
from priorfit.data import Data
from priorfit.data.compression import summarise_without_frequency_table
from priorfit.families.base import Family
from priorfit.fitting.added_variance import (
    STRATUM_PROBABILITIES,
    AddedVariances,
    NormalMembers,
    approximate_members,
    build_kernel_mixture,
    compute_moments,
    estimate_added_variances,
)
from priorfit.fitting.null_guard import GuardProblem
from priorfit.numerics.arrays import Floats
from priorfit.parallel.blas import limit_blas_threads
from priorfit.posteriors.prior_uncertainty import GuardTable, PriorUncertainty, mix_members
from priorfit.priors import Discrete, Mixture, Prior

# A member that represents fewer rows than this is not widened.
_MIN_MEMBER_ROW_COUNT = 0.01
# A member is not widened if less than this fraction of it would be replaced.
_MIN_REPLACED_FRACTION = 0.02
# The estimation error is ignored where the added variance is below both of these fractions: of a
# row's marginal variance, which takes over 10,000 rows, and of the fitted prior's variance.
_MAX_MARGINAL_FRACTION, _MAX_PRIOR_FRACTION = 1e-3, 1e-2
# A guard that raises the prior odds of the null by less than this factor is not worth a second
# pass over the rows.
_MIN_ODDS_RATIO = 1.02
# For n rows the margin is a + b / sqrt(n) times the members' added sd. These values keep the false
# sign rate below 0.06 in simulations where most or all rows equal the null.
_MARGIN_INTERCEPT, _MARGIN_SLOPE = 0.6, 3.0
# The members that widen a guard's family, in marginal sds of a row from the prior's centre. They
# explain tails and further modes, for which the fitted members would take mass from the atom.
_WIDE_OFFSETS = np.array([0, 0, 0, -2, 2, -1.5, -1, -0.5, 0.5, 1, 1.5])
_WIDE_SDS = np.array([1.25, 2.5, 5, 1, 1, 0.25, 0.25, 0.25, 0.25, 0.25, 0.25])
# The minimum fraction of the rows that is taken to inform the base prior.
_MIN_RESIDUAL_FRACTION = 0.25


class LazyPriorUncertainty(PriorUncertainty):
    """A `PriorUncertainty` that computes each field from the compressed rows when it is first read.

    Means need none of the fields. A pickle is an ordinary `PriorUncertainty`, without the rows.
    """

    _prior: Prior
    _rows: Data
    _family: Family
    _get_guard_rows: Callable[[], tuple[Data, Data]] | None

    @classmethod
    def from_rows(
        cls,
        prior: Prior,
        rows: Data,
        family: Family,
        get_guard_rows: Callable[[], tuple[Data, Data]] | None = None,
    ) -> Self:
        """Return the estimation error of `prior`, which `family` fitted to `rows`.

        With covariates, `get_guard_rows` returns rows in terms of theta and in terms of tau.
        """
        uncertainty = object.__new__(cls)
        vars(uncertainty).update(
            _prior=prior,
            _rows=rows,
            _family=family,
            _get_guard_rows=get_guard_rows,
            resolution_limit=0.0,
        )
        return uncertainty

    def fit_theta_guard(self, null: float) -> SpikeMixture:
        """Return the guard whose atom is at theta = `null`, whatever a row's covariates."""
        with limit_blas_threads():
            return self._build_theta_problem().fit_guard(null)

    @cached_property
    def blurred(self) -> Prior:
        """The fitted prior, with the variance that the rows cannot exclude added to each member."""
        if self._is_error_negligible:
            return self._prior
        return self._mix_strata(STRATUM_PROBABILITIES, keeps_null=True)

    @cached_property
    def guard(self) -> Prior | None:
        """The prior with the most mass at the default null, unless that is the fitted prior."""
        null = self._rows.default_null
        if null is None or not self._bounds[0] <= null <= self._bounds[1]:
            return None
        point = np.array(null)
        fitted_mass = float(self._prior.batch.compute_interval_probability(point, point)[0])
        # With this many rows, a guard would only confirm a fitted majority of nulls.
        if fitted_mass == 1 or (fitted_mass > 0.5 and self._is_error_negligible):
            return None
        with limit_blas_threads():
            guard = self._build_guard_problem(self._rows, self._rows).fit_guard(null)
        guard_mass = guard.null_proportion
        if guard_mass * (1 - fitted_mass) <= _MIN_ODDS_RATIO * fitted_mass * (1 - guard_mass):
            return None
        return Mixture([Discrete([null]), guard.non_null_prior], [guard_mass, 1 - guard_mass])

    @cached_property
    def margin(self) -> float:
        """The stabilised distance by which the members' locations are uncertain."""
        added = self._added_variances
        shift = self._members.weights @ (self._compute_fractions()[1] * np.sqrt(added.strata[1]))
        shift *= _MARGIN_INTERCEPT + _MARGIN_SLOPE / np.sqrt(max(self._rows.weights.sum(), 1))
        # A margin of 0 would say that theta cannot equal a null value.
        return max(float(np.sqrt(shift**2 + added.unsupported)), float(np.finfo(float).tiny))

    @cached_property
    def guard_table(self) -> GuardTable:
        """Guards for nulls other than the default."""
        if self._bounds[0] == self._bounds[1]:
            return GuardTable()
        with limit_blas_threads():
            return self._build_theta_problem().fit_table(self._bounds)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PriorUncertainty) and _get_field_values(self) == _get_field_values(
            other
        )

    __hash__ = PriorUncertainty.__hash__

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Going through `__reduce__` would compute every field.
        prior = copy.deepcopy(self._prior, memo)
        return self.from_rows(prior, self._rows, self._family, self._get_guard_rows)

    def __reduce__(self) -> tuple[type[PriorUncertainty], tuple[Any, ...]]:
        return PriorUncertainty, _get_field_values(self)

    @cached_property
    def _bounds(self) -> tuple[float, float]:
        return self._family.bounds(self._rows)

    def _build_theta_problem(self) -> GuardProblem:
        if self._get_guard_rows is None:
            return self._build_guard_problem(self._rows, self._rows)
        return self._build_guard_problem(*self._get_guard_rows())

    def _build_guard_problem(self, rows: Data, standardised_rows: Data) -> GuardProblem:
        centre, variance = compute_moments(self._members)
        sd = np.sqrt(variance + self._members.weights @ self._added_variances.noise)
        weights = np.full(len(_WIDE_SDS), 1 / len(_WIDE_SDS))
        members = NormalMembers(weights, centre + sd * _WIDE_OFFSETS, (sd * _WIDE_SDS) ** 2)
        wide = build_kernel_mixture(members, self._rows, self._bounds)
        alternative = self._mix_strata(np.array([0.0, 1, 0]), keeps_null=False)
        return GuardProblem(rows, standardised_rows, alternative, wide)

    @cached_property
    def _members(self) -> NormalMembers:
        return approximate_members(self._prior, self._rows)

    @cached_property
    def _added_variances(self) -> AddedVariances:
        with limit_blas_threads():
            return estimate_added_variances(self._members, self._rows)

    @cached_property
    def _is_error_negligible(self) -> bool:
        """Whether the fitted prior can serve as the blurred one, which saves a pass over rows."""
        members, added = self._members, self._added_variances
        sampling = added.sampling
        return self._bounds[0] == self._bounds[1] or bool(
            np.all((members.variances > 0) | (members.centres == self._rows.default_null))
            and members.weights @ (sampling / (members.variances + added.noise))
            < _MAX_MARGINAL_FRACTION
            and members.weights @ sampling < _MAX_PRIOR_FRACTION * compute_moments(members)[1]
        )

    def _compute_fractions(self) -> Floats:
        """Return the fraction of each member that a wider kernel replaces, in each stratum.

        Most kinds of member have no closed convolution. A mixture of the member and a kernel has
        the same variance, and tends to the member itself as the added variance tends to 0.
        """
        members, added = self._members, self._added_variances.strata
        return np.minimum(2 * added / (members.variances + added), 1)

    def _mix_strata(self, probabilities: Floats, keeps_null: bool) -> Prior:
        """Return the widened prior, averaged over the strata with these `probabilities`."""
        members, fractions = self._members, self._compute_fractions()
        has_rows = members.weights >= _MIN_MEMBER_ROW_COUNT / max(self._rows.weights.sum(), 1)
        fractions *= (fractions >= _MIN_REPLACED_FRACTION) & has_rows
        fractions *= not self._is_error_negligible
        is_null = (members.variances == 0) & (members.centres == self._rows.default_null)
        weights = members.weights * (keeps_null | ~is_null | (members.weights @ ~is_null == 0))
        replaced = probabilities[:, None] * fractions * weights
        retained = probabilities @ (1 - fractions) * weights
        priors = [mix_members([self._prior], retained)] if retained.any() else []
        mixture_weights = [retained.sum()] * len(priors)
        is_pooled = np.ptp(self._added_variances.strata, axis=0) == 0
        replaced[:, is_pooled] = np.eye(len(replaced), 1) * replaced[:, is_pooled].sum(axis=0)
        strata, indices = np.nonzero(replaced)
        if len(indices):
            added = self._added_variances.strata[strata, indices] / fractions[strata, indices]
            kernels = NormalMembers(
                replaced[strata, indices],
                members.centres[indices],
                members.variances[indices] + added,
            )
            priors.append(build_kernel_mixture(kernels, self._rows, self._bounds))
            mixture_weights.append(replaced.sum())
        return Mixture(priors, mixture_weights)


def _get_field_values(uncertainty: PriorUncertainty) -> tuple[Any, ...]:
    return tuple(getattr(uncertainty, field.name) for field in fields(uncertainty))


def attach_prior_uncertainty(
    estimate: CovariateFit, family: Family, rows: Data, covariates: Covariates
) -> CovariateFit:
    """Return `estimate` with a `LazyPriorUncertainty`, unless `family` supplied an uncertainty.

    `rows` and `covariates` are those that were fitted. Without covariates, `rows` are compressed.
    """
    optimum, model = estimate
    if optimum.doubt is not None:
        return estimate
    if model is None:
        uncertainty = LazyPriorUncertainty.from_rows(optimum.prior, rows, family)
        return CovariateFit(replace(optimum, doubt=uncertainty), None)
    is_fitted = rows.get_fitted_mask()
    problem = CovariateProblem(
        rows.take_informative(is_fitted), select_covariate_rows(covariates, is_fitted), family
    )
    model = _attach_to_covariate_model(model, problem)
    return CovariateFit(replace(optimum, doubt=model.prior_uncertainty), model)


@limit_blas_threads()
def _attach_to_covariate_model(model: CovariateModel, problem: CovariateProblem) -> CovariateModel:
    rows, null = problem.rows, problem.rows.default_null
    transform = model.compute_transform(model.build_bases(rows, problem.covariates))
    spread = max(compute_link_spread(model.base_prior, transform), MIN_LINK_SPREAD)
    compressed = summarise_without_frequency_table(
        approximate_standardised_data(rows, transform, spread)
    ).rows()
    # A fitted coefficient removes one row, and also that row's part of the residual variance.
    fraction = max(
        1 - 2 * model.location.effective_df / problem.total_weight, _MIN_RESIDUAL_FRACTION
    )
    compressed.columns["weights"] = fraction * compressed.weights
    get_guard_rows = partial(_build_guard_rows, model, problem.subsample_rows(GUARD_ROW_COUNT))
    uncertainty = LazyPriorUncertainty.from_rows(
        model.base_prior, compressed, problem.family, get_guard_rows
    )
    # The base prior's guard has its atom at a value of tau, which the transform moves off the null.
    if null is not None and model.guard is None and (model.location.terms or model.pivot != null):
        return replace(
            model, prior_uncertainty=uncertainty, guard=uncertainty.fit_theta_guard(null)
        )
    return replace(model, prior_uncertainty=uncertainty)


def _build_guard_rows(model: CovariateModel, sample: CovariateProblem) -> tuple[Data, Data]:
    """Return the rows of `sample`, and the same standardised at their leave-one-out locations."""
    transform = sample.evaluate_model(model).compute_leave_one_out_scores().transform
    return sample.rows, standardise_data(sample.rows, transform)
