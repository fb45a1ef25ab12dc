"""Exact posteriors for a block of rows whose priors vary, computed in terms of tau.

Intervals and sign rates allow for the estimation error of the location and scale coefficients.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.covariates.columns import Covariates
from priorfit.covariates.model import Bases, CovariateModel, SpikeMixture
from priorfit.covariates.posterior.transformed_mixtures import add_atom, transform_mixtures
from priorfit.covariates.scores import compute_link_spread, compute_theta_moments
from priorfit.covariates.transform import LocationScaleTransform, NonlinearCounts, standardise_data
from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.numerics.arrays import Floats, Mask, RowSelector
from priorfit.numerics.links import LOGIT_LINK
from priorfit.posteriors.evaluator import (
    NO_ARGUMENT,
    PosteriorQuery,
    build_moment_query,
    build_quantile_query,
    compute_interval_probabilities,
    evaluate_posterior,
    select_argument,
)
from priorfit.posteriors.integration.log_density import tabulate_log_density
from priorfit.posteriors.prior_uncertainty import (
    PriorUncertainty,
    UncertainPriorSource,
    build_median_extension_query,
)
from priorfit.posteriors.sources import FixedPriorSource, NullBounds
from priorfit.priors import Prior
from priorfit.priors.mixture_batch import MixtureBatch

# A location is uncertain if its error variance exceeds this fraction of the base prior's variance.
# Below that, ignoring the error understates a posterior sd by less than 5%.
_MAX_NEGLIGIBLE_VARIANCE_RATIO = 0.1
# A null is widened by at most this many of a row's standard errors, so that a precise row can
# still be distinguished from it.
_MAX_MARGIN = 0.5
# A shift changes the link of the mean by the same amount, except under the logit link. There the
# derivative is below 1, and this many Newton steps reach the accuracy of the quadrature.
_LOGIT_NEWTON_STEPS = 3
# A lower bound on that derivative, which keeps a Newton step finite.
_MIN_LOGIT_SLOPE = 0.1
# A smaller relative increase of a scale factor is rounding error.
_SCALE_FACTOR_TOLERANCE = 1e-12
# This much relative widening is ignored, so that large fits to counts can be interpolated.
_NEGLIGIBLE_WIDENING = 0.01


def widen_transform(
    model: CovariateModel, transform: LocationScaleTransform, bases: Bases
) -> tuple[LocationScaleTransform, Mask]:
    """Return `transform` with scale factors that allow for the errors in the coefficients.

    Also return a mask, or one flag for all rows, of the rows whose location is uncertain. An error
    counts twice, since fitting it also removed that much of the base prior's variance.
    """
    is_uncertain = np.zeros((), bool)
    if model.prior_uncertainty is None:
        return transform, is_uncertain
    relative_variance = model.scale.compute_variances(bases.scale)
    if model.location.terms and (
        blurred_spread := compute_link_spread(
            model.prior_uncertainty.blurred, model.typical_transform
        )
    ):
        ratios = (
            model.location.compute_variances(bases.location)
            / (transform.scale_factor * blurred_spread) ** 2
        )
        relative_variance += ratios
        is_uncertain = ratios > _MAX_NEGLIGIBLE_VARIANCE_RATIO
    factor = np.maximum(np.sqrt(1 + 2 * relative_variance) - _NEGLIGIBLE_WIDENING, 1)
    if np.all(factor == 1):
        return transform, is_uncertain
    widened = model.build_transform(transform.shift, np.log(transform.scale_factor * factor))
    return replace(transform, scale_factor=widened.scale_factor), is_uncertain


def has_fixed_null(model: CovariateModel, data: Data, null: NullBounds) -> bool:
    """Return whether `null` is a point that every row's transform maps to itself."""
    is_unshifted = not model.location.terms and not model.location.coefficients[0]
    return is_unshifted and bool(null[0] == null[1] == model.pivot == data.default_null)


@dataclass(frozen=True, eq=False)
class TransformedPosterior:
    """The posterior of tau, with its transformation to theta.

    Attributes
    ----------
    tau_data : Data
        The rows as measurements of tau.
    base_prior : Prior
        The prior of tau.
    transform : LocationScaleTransform
        Maps tau to theta.
    null : float
        The location of an atom of theta that the transform does not move.
    null_probabilities : ndarray of shape (row_count,), optional
        Each row's posterior mass at that atom, if the prior has one.
    prior_uncertainty : PriorUncertainty, optional
        If given, its blurred prior replaces `base_prior`.
    """

    tau_data: Data
    base_prior: Prior
    transform: LocationScaleTransform
    null: float
    null_probabilities: Floats | None
    prior_uncertainty: PriorUncertainty | None = None

    def evaluate_tau(self, query: PosteriorQuery, argument: Floats = NO_ARGUMENT) -> Floats:
        """Evaluate `query` on each row's posterior of tau."""
        if self.prior_uncertainty is None:
            return evaluate_posterior(
                FixedPriorSource(self.tau_data, self.base_prior), query, argument
            )
        source = UncertainPriorSource(self.tau_data, self.base_prior, self.prior_uncertainty)
        return source.evaluate_blurred(query, argument)

    def evaluate_theta(self, query: PosteriorQuery, argument: Floats = NO_ARGUMENT) -> Floats:
        """Evaluate `query` on each row's posterior of theta."""

        def compute_values(batch: MixtureBatch, row_indices: Floats) -> Floats:
            rows = row_indices.astype(np.intp)
            batch = transform_mixtures(batch, self.transform.take(rows))
            if self.null_probabilities is not None:
                batch = add_atom(batch, self.null, self.null_probabilities[rows])
            values = query.compute_values(batch, select_argument(argument, rows))
            return np.broadcast_to(values, (query.output_count, len(rows)))

        tau_query = replace(query, compute_values=compute_values, interpolation_scale=None)
        return self.evaluate_tau(tau_query, np.arange(float(len(self.tau_data))))

    def compute_moments(self) -> Floats:
        """Return the mean and sd of theta, of shape (2, row_count)."""
        moments = self.compute_non_null_moments()
        if (mass := self.null_probabilities) is not None:
            distance = self.null - moments[0]
            moments[0] += mass * distance
            moments[1] = np.sqrt((1 - mass) * (moments[1] ** 2 + mass * distance**2))
        return moments

    def compute_non_null_moments(self) -> Floats:
        """Return the mean and sd of theta given that it comes from the base prior."""
        transform = self.transform
        if not isinstance(self.tau_data, NonlinearCounts) and transform.is_linear:
            moments = self.evaluate_tau(build_moment_query())
            moments[0] = transform.to_theta(moments[0])
            moments[1] *= transform.slope
            return moments
        moments = np.empty((2, len(self.tau_data)))
        groups = (
            None
            if self.prior_uncertainty is None
            else self.prior_uncertainty.group_rows_by_blurred_prior(self.tau_data, self.base_prior)
        )
        for rows, prior in groups or [(slice(None), self.base_prior)]:
            if len(data := self.tau_data.take(rows)):
                densities = [
                    tabulate_log_density(part, data) for part in prior.batch.drop_atoms().parts
                ]
                group_transform = transform.take(rows) if groups else None
                moments[:, rows] = compute_theta_moments(
                    data, prior.batch.atoms, densities, group_transform
                )
        np.sqrt(moments[1], out=moments[1])
        return moments

    def compute_quantiles(self, *probabilities: float) -> Floats:
        """Return quantiles of theta, of shape (len(probabilities), row_count)."""
        query = build_quantile_query(probabilities)
        if self.null_probabilities is None:
            return self.transform.to_theta(self.evaluate_tau(query))
        return self.evaluate_theta(query)

    def extend_to_median(self, bounds: Floats) -> Floats:
        """Return `bounds`, of shape (2, row_count), widened to contain each row's median."""
        return self.evaluate_theta(*build_median_extension_query(bounds))

    def match_mean(self, target: Floats) -> "TransformedPosterior":
        """Return this posterior, shifted on the link scale to the non-null mean `target`."""
        shifted, link = self, self.transform.link
        for _ in range(_LOGIT_NEWTON_STEPS if link is LOGIT_LINK else 1):
            mean, sd = shifted.compute_non_null_moments()
            with np.errstate(divide="ignore", invalid="ignore"):
                step = link.forward(target) - link.forward(mean)
                if link is LOGIT_LINK:
                    step /= np.maximum(1 - sd**2 / (mean * (1 - mean)), _MIN_LOGIT_SLOPE)
            shift = shifted.transform.shift + np.where(np.isfinite(step), step, 0)
            shifted = replace(self, transform=replace(self.transform, shift=shift))
        return shifted


class PosteriorBlock:
    """Rows that are not exact, with their fitted transform and one widened for its error."""

    #: Whether the outputs of a row that is not widened depend only on the row and its transform.
    allows_interpolation = True

    def __init__(
        self,
        data: Data,
        model: CovariateModel,
        transform: LocationScaleTransform,
        widened_transform: LocationScaleTransform,
    ) -> None:
        self.data, self.model, self.transform = data, model, transform
        self._widened_transform = widened_transform
        self._default_null = data.default_null or 0.0

    def select_rows(self, rows: RowSelector) -> "PosteriorBlock":
        """Return the block of `rows`."""
        transforms = self.transform.take(rows), self._widened_transform.take(rows)
        return PosteriorBlock(self.data.take(rows), self.model, *transforms)

    @cached_property
    def is_widened(self) -> Mask:
        """Which rows have a prior that was widened for the error in the coefficients."""
        threshold = self.transform.scale_factor * (1 + _SCALE_FACTOR_TOLERANCE)
        return np.broadcast_to(self._widened_transform.scale_factor > threshold, len(self.data))

    @cached_property
    def fitted(self) -> TransformedPosterior:
        """The posterior under the fitted prior."""
        model, null_probabilities = self.model, None
        if model.null_proportion:
            null_probabilities = self._compute_atom_mass(
                SpikeMixture(model.null_proportion, model.base_prior)
            )
        return TransformedPosterior(
            self.tau_data, model.base_prior, self.transform, self._default_null, null_probabilities
        )

    @cached_property
    def tau_data(self) -> Data:
        """The rows as measurements of tau, under the fitted transform."""
        return standardise_data(self.data, self.transform)

    @property
    def distribution(self) -> TransformedPosterior:
        """The posterior used for every summary except intervals and sign rates."""
        return self.fitted

    def compute_moments(self) -> Floats:
        """Return the mean and sd of theta, of shape (2, row_count)."""
        return self.fitted.compute_moments()

    def compute_bounds(self, level: float) -> Floats:
        """Return the interval before its alignment with the lfsr, of shape (2, row_count)."""
        model, probabilities = self.model, compute_interval_probabilities(level)
        if model.prior_uncertainty is None:
            return self.fitted.compute_quantiles(*probabilities)
        if model.null_proportion:
            blurred = self._build_blurred_posterior(self.fitted.null_probabilities)
            return self.fitted.extend_to_median(blurred.compute_quantiles(*probabilities))
        tau_data = standardise_data(self.data, self._widened_transform)
        tau_bounds = UncertainPriorSource(
            tau_data, model.base_prior, model.prior_uncertainty
        ).compute_bounds(level)
        bounds = self._widened_transform.to_theta(tau_bounds)
        # The bounds contain the median under the widened transform, which differs on these rows.
        if len(rows := np.flatnonzero(self.is_widened)):
            bounds[:, rows] = self.select_rows(rows).fitted.extend_to_median(bounds[:, rows])
        return bounds

    def compute_log_marginal(self) -> Floats:
        """Return each row's log marginal density under the fitted prior."""
        log_densities = self._compute_base_log_marginal(self.model.base_prior)
        if not self.model.null_proportion:
            return log_densities
        null_logit = special.logit(self.model.null_proportion) + self.transform.null_offset
        with np.errstate(invalid="ignore"):
            log_sums = np.logaddexp(log_densities, null_logit + self._null_log_likelihood)
            return log_sums + special.log_expit(-null_logit)

    def compute_null_probabilities(self, query: PosteriorQuery, null: NullBounds) -> Floats:
        """Return the maximum over the plausible priors, for a tail or range `query` at `null`."""
        model, fitted, (low, high) = self.model, self.fitted, null
        prior_uncertainty = model.prior_uncertainty
        has_default_null = self.data.default_null is not None and low <= self._default_null <= high
        # The blurred prior adds little to a guard, unless the coefficients' error widened it.
        needs_blurred, atom_mass = self.is_widened, fitted.null_probabilities
        if has_default_null and model.guard is not None:
            guard_mass = self._compute_atom_mass(model.guard)
            atom_mass = np.maximum(guard_mass, 0 if atom_mass is None else atom_mass)
            guarded = replace(fitted, null_probabilities=atom_mass)
            maxima = self._evaluate_at_null(guarded, query, null)
        elif (
            has_default_null
            and prior_uncertainty is not None
            and prior_uncertainty.guard is not None
        ):
            guarded = replace(fitted, base_prior=prior_uncertainty.guard, null_probabilities=None)
            maxima = np.maximum(
                self._evaluate_at_null(fitted, query, null),
                self._evaluate_at_null(guarded, query, null),
            )
        elif not has_default_null and prior_uncertainty is not None and prior_uncertainty.margin:
            maxima = self._evaluate_at_widened_null(query, null, prior_uncertainty.margin)
            if guard := prior_uncertainty.guard_table.interpolate_guard(low, high):
                guard_mass = self._compute_atom_mass(
                    SpikeMixture(guard.null_proportion, guard.non_null_prior), guard.null
                )
                guarded = replace(fitted, null=guard.null, null_probabilities=guard_mass)
                maxima = np.maximum(maxima, guarded.evaluate_theta(query))
            with np.errstate(divide="ignore"):
                needs_blurred = needs_blurred | (
                    prior_uncertainty.margin > _MAX_MARGIN * self.tau_data.width()
                )
        else:
            maxima = self._evaluate_at_null(fitted, query, null)
            needs_blurred = np.ones(len(self.data), bool)
        rows = np.flatnonzero(needs_blurred)
        if prior_uncertainty is not None and len(rows):
            block = self if len(rows) == len(self.data) else self.select_rows(rows)
            blurred = block._build_blurred_posterior(None if atom_mass is None else atom_mass[rows])
            blurred_values = block._evaluate_at_null(blurred, query, null)
            maxima[:, rows] = np.maximum(maxima[:, rows], blurred_values)
        return maxima

    def _evaluate_at_null(
        self, posterior: TransformedPosterior, query: PosteriorQuery, null: NullBounds
    ) -> Floats:
        """Evaluate a tail or range `query`, on the scale of tau if that has the same null."""
        if posterior.null_probabilities is None and has_fixed_null(self.model, self.data, null):
            return posterior.evaluate_tau(query)
        return posterior.evaluate_theta(query)

    def _evaluate_at_widened_null(
        self, query: PosteriorQuery, null: NullBounds, margin: float
    ) -> Floats:
        """Evaluate a tail or range `query` under the fitted prior, with `null` widened by `margin`.

        The margin is the distance on the scale of tau that the fit does not resolve.
        """
        data, ends = self.data, np.broadcast_to(np.array(null)[:, None], (2, len(self.data)))
        with np.errstate(divide="ignore", invalid="ignore"):
            steps = data.width() * np.fmin(margin / self.tau_data.width(), _MAX_MARGIN)
            outer_ends = data.stabilise(ends) + np.array([[-1], [1]]) * steps
            outer_ends = data.unstabilise(np.clip(outer_ends, *data.get_stabilised_support()))
        low, high = np.fmin(outer_ends[0], ends[0]), np.fmax(outer_ends[1], ends[1])
        del outer_ends, steps

        def compute_values(batch: MixtureBatch, row_indices: Floats) -> list[Floats]:
            rows = row_indices.astype(np.intp)
            if query.output_count == 1:
                return [batch.compute_interval_probability(low[rows], high[rows])]
            return [
                batch.cdf(high[rows]),
                batch.compute_interval_probability(low[rows], np.array(np.inf)),
            ]

        widened_query = replace(query, compute_values=compute_values)
        return self.fitted.evaluate_theta(widened_query, np.arange(float(len(data))))

    def _build_blurred_posterior(self, null_probabilities: Floats | None) -> TransformedPosterior:
        """Return the posterior under the blurred base prior and the widened transform."""
        model, transform = self.model, self._widened_transform
        tau_data = standardise_data(self.data, transform)
        return TransformedPosterior(
            tau_data,
            model.base_prior,
            transform,
            self._default_null,
            null_probabilities,
            model.prior_uncertainty,
        )

    @cached_property
    def _null_log_likelihood(self) -> Floats:
        with np.errstate(all="ignore"):
            return self.data.log_likelihood(np.array(self._default_null))

    def _compute_base_log_marginal(self, base_prior: Prior) -> Floats:
        log_densities = FixedPriorSource(self.tau_data, base_prior).compute_log_marginal()
        # Standardising a continuous observation, unlike a count, has a Jacobian.
        if self.tau_data.support[0] < 0:
            log_densities -= np.log(self.transform.scale_factor)
        elif self.data.is_scale_parameter and self.transform.is_linear:
            log_densities -= self.transform.shift
        return log_densities

    def _compute_atom_mass(self, spike: SpikeMixture, null: float | None = None) -> Floats:
        """Return each row's posterior mass at the atom, which is at `null` or the default null."""
        with np.errstate(all="ignore"):
            if null is None:
                log_likelihood = self._null_log_likelihood
            else:
                log_likelihood = self.data.log_likelihood(np.array(null))
            log_ratios = log_likelihood - self._compute_base_log_marginal(spike.non_null_prior)
        log_ratios[self.data.row_kinds() == Kind.UNINFORMATIVE] = 0
        return special.expit(
            log_ratios + special.logit(spike.null_proportion) + self.transform.null_offset
        )


class UncertainLocationBlock(PosteriorBlock):
    """Rows whose location error is not negligible relative to the sd of the base prior.

    The fitted base prior alone would understate their sd, down to 0 if it is an atom. Their
    posterior under the blurred, widened prior has the correct sd. It counts a fitted row twice,
    since the row also moved its fitted location, so it is shifted to the mean under the fitted
    prior. It gives the intervals and, unless `is_plug_in`, the rows' distribution.
    """

    allows_interpolation = False

    def __init__(self, block: PosteriorBlock, is_plug_in: bool) -> None:
        super().__init__(block.data, block.model, block.transform, block._widened_transform)
        self._is_plug_in = is_plug_in

    @cached_property
    def is_widened(self) -> Mask:
        return np.ones(len(self.data), bool)

    @property
    def distribution(self) -> TransformedPosterior:
        return self.fitted if self._is_plug_in else self._recentred

    def compute_moments(self) -> Floats:
        moments = self.fitted.compute_moments()
        if not self._is_plug_in:
            moments[1] = self._recentred.compute_moments()[1]
        return moments

    def compute_bounds(self, level: float) -> Floats:
        bounds = self._recentred.compute_quantiles(*compute_interval_probabilities(level))
        return self.fitted.extend_to_median(bounds) if self._is_plug_in else bounds

    def _build_blurred_posterior(self, null_probabilities: Floats | None) -> TransformedPosterior:
        return replace(self._recentred, null_probabilities=null_probabilities)

    @cached_property
    def _recentred(self) -> TransformedPosterior:
        target = self.fitted.compute_non_null_moments()[0]
        return super()._build_blurred_posterior(self.fitted.null_probabilities).match_mean(target)


def build_blocks(
    data: Data, covariates: Covariates, model: CovariateModel, is_plug_in: bool
) -> list[tuple[RowSelector, PosteriorBlock]]:
    """Return groups of rows with their blocks, separating the rows whose location is uncertain."""
    bases = model.build_bases(data, covariates)
    transform = model.compute_transform(bases)
    widened_transform, is_uncertain = widen_transform(model, transform, bases)
    block = PosteriorBlock(data, model, transform, widened_transform)
    if not is_uncertain.any():
        return [(slice(None), block)]
    groups: list[tuple[RowSelector, PosteriorBlock]] = [
        (is_uncertain, UncertainLocationBlock(block.select_rows(is_uncertain), is_plug_in)),
        (~is_uncertain, block.select_rows(~is_uncertain)),
    ]
    return [(rows, group) for rows, group in groups if len(group.data)]
