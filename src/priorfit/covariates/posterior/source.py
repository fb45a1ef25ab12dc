"""The posterior source for a prior that varies by row, and its guard against null locations."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import methodcaller
from typing import Self

import numpy as np
from scipy import special

from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.covariates.model import CovariateModel, add_precision_column
from priorfit.covariates.new_rows import build_widened_model, find_unseen_rows
from priorfit.covariates.posterior.blocks import PosteriorBlock, build_blocks, has_fixed_null
from priorfit.covariates.posterior.row_priors import CovariateRowPriors
from priorfit.covariates.predictor import Basis
from priorfit.covariates.repeated_counts import can_interpolate_repeats, interpolate_repeated_counts
from priorfit.covariates.transform import LocationScaleTransform
from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.mixing.weights import best_weights
from priorfit.numerics.arrays import (
    Floats,
    Indices,
    RowSelector,
    exponentiate_differences,
    iterate_blocks,
)
from priorfit.posteriors.arguments import mask_rows
from priorfit.posteriors.evaluator import (
    InterpolationScale,
    LookupTable,
    PosteriorQuery,
    Query,
    SourceQuery,
    compute_interval_probabilities,
    evaluate_posterior,
    select_argument,
)
from priorfit.posteriors.prior_uncertainty import CalibratedSource
from priorfit.posteriors.row_priors import RowPriors
from priorfit.posteriors.sources import FixedPriorSource, NullBounds, build_sample_query
from priorfit.priors import Prior

# The location guard is skipped where it could add less than this fraction to a probability.
_NEGLIGIBLE_RATIO = 1e-4
# Rows per block of the location guard, which holds a design matrix.
_GUARD_BLOCK_ROWS = 1 << 18
# If at least this fraction of a block is widened, interpolating the other rows saves no time.
_MAX_WIDENED_FRACTION = 0.5
# The variances of the guard's non-null components, as multiples of the effects' variance.
_SLAB_VARIANCE_RATIOS = 4.0 ** np.arange(-1, 4)[:, None]
# The weights of the atom and of those components, for numeric terms.
_FEATURE_WEIGHTS = np.array([0.6, 0.1, 0.1, 0.1, 0.05, 0.05])
# A factor's guard is fitted as if up to this many more levels were known to be null.
_NULL_LEVEL_COUNT = 10.0
# Estimates within about this many standard errors of the null count towards that number.
_NEAR_NULL_Z = 2.0
# The bounds on `compute_centre_mass`, so that a precise row can still be distinguished from the
# null.
_CENTRE_MASS_LIMITS = 1e-6, 0.98


class CovariateSource(CalibratedSource):
    """Rows whose priors depend on their covariates or their precision.

    Parameters
    ----------
    data : Data
        The rows.
    prior : Prior
        The prior of a typical row.
    model : CovariateModel
        How the prior varies.
    covariates : dict
        The columns that `model` needs, with one entry for each row.
    is_plug_in : bool, default True
        If False, the distribution of a row whose location is uncertain includes that error.
    """

    # Each block builds its own tables, and holds about a dozen numbers for each row.
    block_row_count = 1 << 20

    def __init__(
        self,
        data: Data,
        prior: Prior,
        model: CovariateModel,
        covariates: Covariates,
        is_plug_in: bool = True,
    ) -> None:
        super().__init__(data, prior)
        self.model, self.covariates, self._is_plug_in = model, covariates, is_plug_in
        self._blocks: list[tuple[RowSelector, PosteriorBlock]] | None = None

    @property
    def has_covariates(self) -> bool:
        return bool(self.covariates)

    @property
    def allows_exact_null(self) -> bool:
        return (
            self.model.prior_uncertainty is None or self.model.prior_uncertainty.allows_exact_null
        )

    def compute_transform(self) -> LocationScaleTransform:
        """Return each row's fitted transform from tau to theta."""
        return self.model.compute_transform(self.model.build_bases(self.data, self.covariates))

    def build_row_priors(self) -> RowPriors:
        return CovariateRowPriors(self.data, self.model, self.covariates, self._get_blocks)

    def select_rows(self, rows: RowSelector, *, are_informative: bool = False) -> Self:
        source = super().select_rows(rows, are_informative=are_informative)
        source.covariates = select_covariate_rows(self.covariates, rows)
        return source

    def drop_observations(self) -> Self:
        source = super().drop_observations()
        source.covariates = add_precision_column(self.data, self.covariates)
        source._is_plug_in = True
        return source

    def fill_exact_values(
        self, query: PosteriorQuery, argument: Floats, out: Floats, *, is_table_node: bool
    ) -> None:
        for rows, block in self._get_blocks():
            out[:, rows] = block.distribution.evaluate_theta(query, select_argument(argument, rows))

    def compute_special_values(self, query: PosteriorQuery, kind: Kind, argument: Floats) -> Floats:
        if kind == Kind.EXACT:
            source = FixedPriorSource(self.data, self.prior)
            return source.compute_special_values(query, kind, argument)
        return query.evaluate_informative_rows(self, argument)

    def build_tables(self, query: Query, argument: Floats) -> list[LookupTable]:
        if not self.covariates:
            return super().build_tables(query, argument)
        if can_interpolate_repeats(self.model.typical_transform.link, len(self)):
            return [partial(CovariateSource._fill_repeated_counts, query=query, argument=argument)]
        return []

    def compute_moments(self) -> Floats:
        compute_moments = methodcaller("compute_moments")
        return self._evaluate_blocks(compute_moments, 2, "theta", compute_moments)

    def compute_quantiles(self, *probabilities: float) -> Floats:
        return self._evaluate_blocks(
            lambda block: block.distribution.compute_quantiles(*probabilities),
            len(probabilities),
            "theta",
            lambda source: source.compute_quantiles(*probabilities),
        )

    def compute_bounds(self, level: float) -> Floats:
        # This validates `level` even if there are no rows.
        compute_interval_probabilities(level)
        compute_bounds = methodcaller("compute_bounds", level)
        return self._evaluate_blocks(compute_bounds, 2, "theta", compute_bounds)

    def compute_log_marginal(self) -> Floats:
        # An exact row has no density here, and gives NaN.
        return self._evaluate_blocks(lambda block: block.compute_log_marginal()[None], 1, "log")[0]

    def draw_samples(self, draw_count: int, rng: np.random.Generator) -> Floats:
        if self.model.null_proportion:
            return super().draw_samples(draw_count, rng)

        def draw_block(block: PosteriorBlock) -> Floats:
            posterior = block.distribution
            query = build_sample_query(posterior.tau_data, posterior.base_prior, draw_count, rng)
            return posterior.transform.to_theta(posterior.evaluate_tau(query))

        return self._evaluate_blocks(
            draw_block, draw_count, None, lambda source: source.draw_samples(draw_count, rng)
        )

    def compute_null_probabilities(self, query: PosteriorQuery, null: NullBounds) -> Floats:
        model, unreduced_query = self.model, replace(query, reduce_outputs=None)
        maxima = self._evaluate_blocks(
            lambda block: block.compute_null_probabilities(unreduced_query, null),
            query.output_count,
            "probability",
            is_function_of_tau=has_fixed_null(model, self.data, null),
        )
        has_covariate_terms = any(
            term.column in model.required_columns for term in model.location.terms
        )
        if has_covariate_terms and model.prior_uncertainty and self.allows_exact_null:
            self._apply_location_guard(maxima, null)
        return query.reduce_outputs(maxima)[None] if query.reduce_outputs else maxima

    def _evaluate_blocks(
        self,
        compute_block: Callable[[PosteriorBlock], Floats],
        output_count: int,
        scale: InterpolationScale | None,
        compute_exact_rows: Callable[[FixedPriorSource], Floats] | None = None,
        is_function_of_tau: bool = True,
    ) -> Floats:
        """Evaluate `compute_block` for all rows. Exact rows give NaN without `compute_exact_rows`.

        If the outputs are a function of a summary of tau, and tau has lookup tables, they are not
        interpolated a second time.
        """

        def compute_values(source: CovariateSource) -> Floats:
            groups = source._get_blocks()
            if len(groups) == 1:
                return compute_block(groups[0][1])
            values = np.empty((output_count, len(source)))
            for rows, block in groups:
                values[:, rows] = compute_block(block)
            return values

        def compute_special_values(source: CovariateSource, kind: Kind) -> Floats | float:
            if kind != Kind.EXACT:
                return compute_values(source)
            if compute_exact_rows is None:
                return np.nan
            return compute_exact_rows(FixedPriorSource(source.data, source.prior))

        scale = None if is_function_of_tau and self._has_tau_tables else scale
        query = SourceQuery(compute_values, scale, output_count, compute_special_values)
        return evaluate_posterior(self, query)

    @property
    def _has_tau_tables(self) -> bool:
        """Whether the rows in terms of tau are ordinary data, which share lookup tables."""
        model = self.model
        return (
            model.typical_transform.is_linear
            and not model.null_proportion
            and self.data.is_closed_under_link_map(bool(model.scale.terms))
        )

    def _get_blocks(self) -> list[tuple[RowSelector, PosteriorBlock]]:
        """Return groups of rows with their blocks, which are built on the first call."""
        if self._blocks is not None:
            return self._blocks
        is_unseen = find_unseen_rows(self.model, self.covariates, len(self))
        if not is_unseen.any():
            self._blocks = build_blocks(self.data, self.covariates, self.model, self._is_plug_in)
            return self._blocks
        self._blocks = []
        for indices in filter(len, map(np.flatnonzero, (~is_unseen, is_unseen))):
            data = self.data.take(indices)
            covariates = select_covariate_rows(self.covariates, indices)
            model = self.model
            if is_unseen[indices[0]]:
                model, covariates = build_widened_model(model, data, covariates)
            groups = build_blocks(data, covariates, model, self._is_plug_in)
            self._blocks += [(indices[rows], block) for rows, block in groups]
        return self._blocks

    def _fill_repeated_counts(self, out: Floats, *, query: Query, argument: Floats) -> Indices:
        """Act as the lookup table that interpolates over the priors of rows with equal counts."""
        assert query.interpolation_scale is not None

        def compute_values(
            model: CovariateModel, rows: Data, transform: LocationScaleTransform
        ) -> Floats:
            source = self.replace_data(rows)
            source._blocks = [(slice(None), PosteriorBlock(rows, model, transform, transform))]
            return query.evaluate_informative_rows(source, argument, is_table_node=True)

        is_remaining = np.ones(len(self), bool)
        for rows, block in self._get_blocks():
            # A widened row has two transforms, and the interpolator follows only one.
            widened_fraction = block.is_widened.mean()
            if not block.allows_interpolation or widened_fraction >= _MAX_WIDENED_FRACTION:
                continue
            if widened_fraction:
                rows = np.arange(len(self))[rows][~block.is_widened]
                block = block.select_rows(~block.is_widened)
            compute_nodes = partial(compute_values, block.model)
            if result := interpolate_repeated_counts(
                block.data, block.transform, compute_nodes, query.interpolation_scale
            ):
                out[:, rows], remaining_indices = result
                is_block_remaining = np.zeros(len(block.data), bool)
                is_block_remaining[remaining_indices] = True
                is_remaining[rows] = is_block_remaining
        return np.flatnonzero(is_remaining)

    def _apply_location_guard(self, probabilities: Floats, null_bounds: NullBounds) -> None:
        """Mix `probabilities`, in place, with the probability that the row's location is null."""
        model = self.model
        null = np.clip(
            model.typical_transform.to_theta(np.array(model.base_prior.median())), *null_bounds
        )
        for block in iterate_blocks(len(self), _GUARD_BLOCK_ROWS):
            basis = model.build_bases(
                self.data.take(block), select_covariate_rows(self.covariates, block)
            ).location
            location_probabilities = compute_null_location_probabilities(model, basis, float(null))
            indices = np.flatnonzero(
                location_probabilities > _NEGLIGIBLE_RATIO * probabilities[:, block].min(axis=0)
            )
            rows = block.start + indices
            subset = self.select_rows(rows)
            data = subset.data
            with np.errstate(all="ignore"):
                log_odds = data.log_likelihood(null) - subset.compute_log_marginal()
            mask_rows(log_odds, data, Kind.UNINFORMATIVE, fill_value=0)
            # At a null location, a row is null if it is at the centre of the base prior.
            centre_probabilities = special.expit(
                log_odds + special.logit(compute_centre_mass(model, data))
            )
            null_probabilities = np.nan_to_num(
                location_probabilities[indices] * centre_probabilities
            )
            current = probabilities[:, rows]
            # The model's guard has already counted null rows, so they must not be added again.
            probabilities[:, rows] = (
                np.maximum(current, null_probabilities)
                if model.guard is not None and null == data.default_null
                else current + null_probabilities * (1 - current)
            )

    def _get_table_prior(self) -> Prior:
        return self.model.base_prior

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._blocks = None


def compute_null_location_probabilities(model: CovariateModel, basis: Basis, null: float) -> Floats:
    """Return the probability, under the guard, that the centre of each row's prior is `null`.

    Under the fitted model no location is exactly null. If many are, their noisy estimates look like
    discoveries. The guard is a second prior for the locations, with an atom at the null. For a
    factor the atom is as large as the levels' estimates allow; for numeric terms its probability is
    fixed.

    `basis` holds the rows' location terms. The result is the maximum over each factor and the
    numeric terms together.
    """
    location, typical_transform = model.location, model.typical_transform
    offset = float(
        typical_transform.to_link_scale(np.array(model.base_prior.median()))
        - typical_transform.link.forward(np.array(null))
    )
    probabilities = np.zeros(basis.matrix.shape[1])
    if not np.isfinite(offset):
        return probabilities
    row_offsets = offset + location.compute_values(basis) - location.coefficients[0]
    row_variances = location.compute_variances(basis)
    if location.features:
        variances = row_variances + location.covariance[0, 0]
        variance = location.coefficients[1:] @ location.coefficients[1:] + offset**2
        slab_variances = variance * _SLAB_VARIANCE_RATIOS
        log_likelihoods = _compute_log_likelihoods(
            row_offsets, row_offsets, variances, slab_variances
        )
        probabilities = _compute_null_probabilities(log_likelihoods, _FEATURE_WEIGHTS)
    for factor, codes in zip(location.factors, basis.codes, strict=True):
        effects, variances = factor.compute_unshrunk_effects()
        slab_variances = factor.pooled_variance * _SLAB_VARIANCE_RATIOS
        log_likelihoods = _compute_log_likelihoods(
            offset + effects, effects, variances, slab_variances
        )
        near_count = np.exp(-((offset + effects) ** 2) / variances / (2 * _NEAR_NULL_Z**2)).sum()
        weights, _ = best_weights(
            np.hstack(
                [
                    exponentiate_differences(log_likelihoods, log_likelihoods.max(axis=0)),
                    np.eye(len(log_likelihoods), 1),
                ]
            ),
            np.append(np.ones(len(effects)), _NULL_LEVEL_COUNT * near_count / (near_count + 1)),
        )
        rows = np.flatnonzero(codes < len(effects))
        levels = codes[rows]
        log_likelihoods = _compute_log_likelihoods(
            row_offsets[rows] + (effects - factor.effects)[levels],
            effects[levels],
            row_variances[rows] + (variances - factor.variances)[levels],
            slab_variances,
        )
        probabilities[rows] = np.fmax(
            probabilities[rows], _compute_null_probabilities(log_likelihoods, weights)
        )
    return probabilities


def compute_centre_mass(model: CovariateModel, data: Data) -> float:
    """Return the base prior's mass that is indistinguishable from an atom at its median."""
    assert model.prior_uncertainty is not None
    ends = data.stabilise(
        np.array(model.base_prior.median())
    ) + model.prior_uncertainty.margin * np.array([-1, 1])
    low, high = data.unstabilise(np.clip(ends, *data.get_stabilised_support()))
    return float(
        np.clip(
            model.base_prior.batch.compute_interval_probability(low, high)[0], *_CENTRE_MASS_LIMITS
        )
    )


def _compute_null_probabilities(log_likelihoods: Floats, weights: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return special.softmax(log_likelihoods + np.log(weights)[:, None], axis=0)[0]


def _compute_log_likelihoods(
    null_distances: Floats, effects: Floats, variances: Floats, slab_variances: Floats
) -> Floats:
    """Return log-likelihoods, less a constant: under the null, and then under each slab."""
    total_variances = variances + slab_variances
    null_deviance = null_distances**2 / variances + np.log(variances)
    return -np.vstack([null_deviance, effects**2 / total_variances + np.log(total_variances)]) / 2
