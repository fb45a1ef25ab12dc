"""The posterior of a fitted unit model: of its coefficients, parents, units and cells."""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from priorfit.data import Data
from priorfit.models.units.drift import compute_cell_cavities, interpolate_drift, merge_cells
from priorfit.models.units.likelihoods import (
    compute_means,
    compute_predictors,
    compute_slopes,
    compute_tilts,
)
from priorfit.models.units.mixed_model import MixedModel, combine_cavities
from priorfit.models.units.row_priors import SharedErrors
from priorfit.models.units.skewness import estimate_correction_error
from priorfit.models.units.source import CellPriors, CellSource, DriftPriors, EffectPriors
from priorfit.models.units.tree import Gaussians, Messages, TreeSolution, divide_sums
from priorfit.models.units.unit_prior import BLOCK_ROW_COUNT, UnitEffects
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK


@dataclass(frozen=True, eq=False)
class Solution:
    """The two stages of a fit, with everything that follows from them computed on first use."""

    model: MixedModel
    effects: UnitEffects

    @cached_property
    def effect_priors(self) -> EffectPriors:
        """The units' prior as members."""
        return EffectPriors(self.effects)

    @cached_property
    def units(self) -> Messages:
        """Each unit's message about its constant."""
        return merge_cells(self.model.cells, self.model.hierarchy, self.model.components.drift)

    @cached_property
    def tree(self) -> TreeSolution:
        """The coefficients, and the distributions of the units' ancestors."""
        effects = self.effects
        sites = self.units.replace_response(effects.site_precisions, effects.site_responses)
        return self.model.tree.solve(sites, self.model.components.levels[1:])

    @property
    def intercept(self) -> float:
        """The linear predictor without any effect, at the mean of the adjustment terms."""
        return self.model.origin + float(self.tree.regression.coefficients[0])

    def build_source(self, is_adjusted: bool) -> CellSource:
        """Return the cells' expected values, at the terms' overall mean or over their own rows."""
        model, (regression, ancestors, _) = self.model, self.tree
        cell_units, design = model.hierarchy.cell_units, model.cells.means[:-1]
        others = compute_cell_cavities(model.cells, model.hierarchy, model.components.drift)
        constants = Gaussians(ancestors.means, ancestors.variances + model.components.levels[0])
        target = np.eye(len(design), 1) if is_adjusted else design
        # The derivatives of each cell's prior mean and estimate with respect to the coefficients.
        prior_gradients = target - combine_cavities(others, constants, cell_units).means[:-1]
        data_gradients = target - design
        shifts = self._get_averaging_shifts(is_adjusted)
        bases, drift = model.origin + regression.coefficients @ target + shifts, None
        if model.components.drift is not None:
            means = divide_sums(regression.compute_residuals(others.information), others.precisions)
            offsets = regression.compute_residuals(others.offsets) + (1 - others.slopes) * bases
            drift = DriftPriors(
                others.precisions, bases + means, offsets, others.slopes, others.variances
            )
        correction_error = 0.0
        if model.raw_likelihoods is not None:
            correction_error = estimate_correction_error(model.raw_likelihoods, model.likelihoods)
        cells = CellPriors(
            bases + regression.compute_residuals(ancestors.means)[cell_units],
            ancestors.variances[cell_units],
            regression.compute_covariances(prior_gradients, prior_gradients) + correction_error,
            regression.compute_covariances(prior_gradients, data_gradients),
            regression.compute_covariances(data_gradients, data_gradients),
            drift,
        )
        likelihoods = model.likelihoods.shift_points(
            regression.coefficients @ data_gradients + shifts
        )
        deviations = likelihoods.shift_points(self.effects.reference - cells.locations)
        errors = SharedErrors(
            model,
            self.effects,
            self.units,
            regression.covariance,
            prior_gradients,
            data_gradients,
            correction_error,
            cells.locations,
            deviations,
            others.slopes / (1 + others.variances * model.cells.precisions),
        )
        return CellSource(likelihoods.build_rows(), self.effect_priors, cells, errors)

    def build_raw_rows(self, is_adjusted: bool) -> Data:
        """Return the rows of `build_source` without any correction for skewed noise."""
        model = self.model
        offsets = self.tree.regression.coefficients[1:] @ model.cells.means[1:-1]
        likelihoods = model.raw_likelihoods or model.likelihoods
        shifts = self._get_averaging_shifts(is_adjusted) - offsets * is_adjusted
        return likelihoods.shift_points(shifts).build_rows()

    @cached_property
    def cell_moments(self) -> Floats:
        """The posterior mean and sd of each cell's adjusted value."""
        return self.build_source(is_adjusted=True).compute_moments()

    def compute_parent_moments(self, depth: int) -> Gaussians:
        """Return the posterior of the linear predictor of each node of the level `depth` > 0."""
        regression, (means, variances) = self.tree.regression, self.tree.posteriors[depth - 1]
        gradients = np.eye(len(means) - 1, 1) - means[:-1]
        return Gaussians(
            self.intercept + regression.compute_residuals(means),
            variances + regression.compute_covariances(gradients, gradients),
        )

    def predict_keys(self, nodes: list[Indices], times: Floats | None) -> Floats:
        """Return the linear predictor of each key's expected value, and its slope in the terms.

        `nodes` holds each key's node in every level, or -1. The lowest known node is used.
        """
        predictions = np.repeat(self._root_predictions, len(nodes[0]), axis=1)
        for depth in reversed(range(len(nodes))):
            keys = np.flatnonzero(nodes[depth] >= 0)
            predictions[:, keys] = self._node_predictions[depth][:, nodes[depth][keys]]
        if self.model.components.drift is not None:
            assert times is not None
            keys = np.flatnonzero(nodes[0] >= 0)
            predictions[0] += self._stationary_shift
            predictions[0, keys] = self._add_drift(
                predictions[0, keys], nodes[0][keys], times[keys]
            )
        return predictions

    def _add_drift(self, predictors: Floats, units: Indices, times: Floats) -> Floats:
        """Move the `predictors` of `units` in a distant period to their values at `times`."""
        hierarchy, drift = self.model.hierarchy, self.model.components.drift
        assert drift is not None
        interpolate = partial(interpolate_drift, hierarchy, drift, units=units, times=times)
        link, (means, sds) = self.effect_priors.link, self.cell_moments
        constants = self._node_predictions[0][0, hierarchy.cell_units] + self._stationary_shift
        predictors = predictors + interpolate(compute_predictors(link, means) - constants)
        if link is IDENTITY_LINK:
            return predictors
        # What a cell explains of the drift's variance decays with the square of the correlation,
        # but the interpolation above applies the correlation itself.
        slopes = compute_slopes(link, compute_means(link, compute_predictors(link, means)))
        explained = np.maximum(drift.variance - np.log1p((sds / slopes) ** 2), 0)
        variances = (1 - interpolate(np.ones(len(means)))) * interpolate(explained)
        return predictors + compute_tilts(link, compute_means(link, predictors)) * variances

    @cached_property
    def _stationary_shift(self) -> float:
        """The shift of log predictions for distant periods that gives them the cells' mean.

        With one row in each cell the drift includes any overdispersion. It is then far from
        lognormal, and the lognormal mean is too small.
        """
        if self.effect_priors.link is not LOG_LINK:
            return 0.0
        cell_units = self.model.hierarchy.cell_units
        stationary_means = compute_means(LOG_LINK, self._node_predictions[0][0, cell_units])
        return float(np.log(self.cell_moments[0].sum() / stationary_means.sum()))

    @cached_property
    def _root_predictions(self) -> Floats:
        variance = self._compute_lower_variance(len(self.model.hierarchy.levels))
        return self._predict_means(CellPriors(np.array([self.intercept]), np.asarray(variance)))

    @cached_property
    def _node_predictions(self) -> list[Floats]:
        """The predictions for each unit in a distant period, and for a new unit of each parent."""
        (regression, ancestors, posteriors), drift = self.tree, self.model.components.drift
        if drift is None:
            predictions = [self._summarise_moments(self.cell_moments)]
        else:
            means = self.intercept + regression.compute_residuals(self.units.means)
            given_constant = map(np.asarray, (0.0, 1.0, drift.variance))
            cells = CellPriors(
                self.intercept + regression.compute_residuals(ancestors.means),
                ancestors.variances,
                drift=DriftPriors(self.units.precisions, means, *given_constant),
            )
            predictions = [self._predict_means(cells)]
        for depth, (means, variances) in enumerate(posteriors, 1):
            locations = self.intercept + regression.compute_residuals(means)
            cells = CellPriors(locations, variances + self._compute_lower_variance(depth))
            predictions.append(self._predict_means(cells))
        return predictions

    def _get_averaging_shifts(self, is_adjusted: bool) -> Floats | float:
        shifts = self.model.averaging_shifts
        return 0.0 if is_adjusted or shifts is None else shifts

    def _compute_lower_variance(self, depth: int) -> float:
        """Return the variance of the drift, and of the parents below the level `depth`."""
        levels, drift, _ = self.model.components
        return sum(levels[1:depth]) + (drift.variance if drift else 0.0)

    def _predict_means(self, cells: CellPriors) -> Floats:
        priors, moments = self.effect_priors, np.empty((2, len(cells.locations)))
        for rows in iterate_blocks(len(cells.locations), BLOCK_ROW_COUNT):
            members = cells.select_rows(rows).build_members(priors.fitted, priors.link)
            moments[:, rows] = members.build_batch(priors.link)[0].compute_moments()
        return self._summarise_moments(moments)

    def _summarise_moments(self, moments: Floats) -> Floats:
        """Return link(E[theta]), and its derivative with respect to the linear predictor."""
        link, slopes = self.effect_priors.link, np.ones(moments.shape[1])
        predictors = compute_predictors(link, moments[0])
        if link is LOGIT_LINK:
            slopes -= moments[1] ** 2 / compute_slopes(link, compute_means(link, predictors))
        return np.array([predictors, slopes])
