"""The posterior source for the expected values of the cells of a unit model."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from priorfit import priors
from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.models.units.likelihoods import compute_means, compute_predictors, compute_tilts
from priorfit.models.units.members import Members, update_members
from priorfit.models.units.row_priors import CellRowPriors, SharedErrors
from priorfit.models.units.unit_prior import BLOCK_ROW_COUNT, UnitEffects
from priorfit.numerics.arrays import Floats, RowSelector, iterate_blocks, select_broadcast_rows
from priorfit.numerics.links import Link
from priorfit.posteriors.evaluator import (
    LookupTable,
    PosteriorQuery,
    Query,
    SourceQuery,
    build_quantile_query,
    compute_interval_probabilities,
    evaluate_posterior,
    select_argument,
)
from priorfit.posteriors.prior_uncertainty import CalibratedSource, build_median_extension_query
from priorfit.posteriors.sources import NullBounds
from priorfit.priors import Prior
from priorfit.priors.mixture_batch import MixtureBatch

# The guard's prior odds that a cell's location equals the null, and the variance of the location
# otherwise, as a multiple of its estimate's variance. The null is then rejected from about 3.3
# standard errors.
_NULL_LOCATION_ODDS, _SLAB_VARIANCE_RATIO = 2.0, 16.0
# The guard leaves some mass outside the null, so that a precise row can be distinguished from it.
_MAX_NULL_MASS = 0.995
_ZERO = np.zeros(())


class DriftPriors(NamedTuple):
    """The normal likelihood of a unit's constant b from its other cells, and the cell given b."""

    precisions: Floats
    means: Floats
    #: The cell's linear predictor has mean ``offsets + slopes * b`` and these `variances`.
    offsets: Floats
    slopes: Floats
    variances: Floats


class CellPriors(NamedTuple):
    """What all other cells imply about each cell's linear predictor. Scalars apply to all cells."""

    #: The mean and variance of the linear predictor without the unit's effect, at the estimated
    #: coefficients.
    locations: Floats
    variances: Floats
    #: The variances and the covariance that the coefficients' error gives to the cell's prior mean
    #: and to its estimate.
    prior_errors: Floats = _ZERO
    cross_errors: Floats = _ZERO
    data_errors: Floats = _ZERO
    drift: DriftPriors | None = None

    def select_rows(self, rows: RowSelector) -> "CellPriors":
        """Return the priors of `rows`."""
        drift = self.drift and DriftPriors(*(select_broadcast_rows(a, rows) for a in self.drift))
        return CellPriors._make([*(select_broadcast_rows(a, rows) for a in self[:5]), drift])

    def build_members(self, effects: Members, link: Link) -> Members:
        """Return each cell's prior, given that of the units' `effects`."""
        members = effects._replace(centres=effects.centres + self.locations)
        members = members.add_error(link, self.variances)
        if (drift := self.drift) is None:
            return members
        log_weights, centres, variances = members
        tilts = compute_tilts(link, compute_means(link, centres))
        centres = centres - tilts * variances
        ratios, residuals = 1 + variances * drift.precisions, drift.means - centres
        scores = residuals * drift.precisions / ratios
        log_weights = log_weights - (scores * residuals + np.log(ratios)) / 2
        log_weights -= special.logsumexp(log_weights, axis=0)
        centres = drift.offsets + drift.slopes * (centres + variances * scores)
        variances = drift.slopes**2 * variances / ratios
        members = Members(log_weights, centres + tilts * variances, variances)
        return members.add_error(link, drift.variances)

    def compute_errors(self, shrinkage: Floats) -> Floats:
        """Return the variance that the coefficients add to a mean with this weight on the prior."""
        complement = 1 - shrinkage
        errors = shrinkage * (shrinkage * self.prior_errors + 2 * complement * self.cross_errors)
        return np.maximum(errors + complement**2 * self.data_errors, 0)


@dataclass(frozen=True, eq=False)
class EffectPriors:
    """The fitted and the blurred prior of the units' effects, as members."""

    effects: UnitEffects

    @property
    def link(self) -> Link:
        """The link function."""
        return self.effects.deviations.link

    @cached_property
    def fitted(self) -> Members:
        """The fitted prior."""
        return self.effects.approximate_prior(self.effects.fit.prior)

    @cached_property
    def blurred(self) -> Members:
        """The prior with the spread that the units cannot exclude."""
        uncertainty = self.effects.fit.doubt
        return self.effects.approximate_prior(uncertainty.blurred) if uncertainty else self.fitted

    @cached_property
    def null_mass(self) -> float:
        """The largest proportion of units without an effect that the data allow."""
        effects = self.effects
        rows = effects.deviations.build_rows().take(slice(1))
        null = float(compute_means(self.link, np.array(effects.reference)))
        return min(float(effects.fit.posterior(rows).before().lfdr(null)[0]), _MAX_NULL_MASS)


class CellSource(CalibratedSource):
    """Cells whose priors are the units' prior, shifted and widened by what other cells imply.

    Parameters
    ----------
    data : Data
        The cells' own rows.
    effects : EffectPriors
        The prior of the units' effects.
    cells : CellPriors
        The location of each row's prior, and its uncertainty.
    errors : SharedErrors
        The errors that rows share.
    """

    def __init__(
        self, data: Data, effects: EffectPriors, cells: CellPriors, errors: SharedErrors
    ) -> None:
        super().__init__(data, _build_pooled_prior(effects, cells))
        self.effects, self.cells = effects, cells
        self._errors, self._cell_indices, self._is_blurred = errors, np.arange(len(data)), False

    @property
    def has_covariates(self) -> bool:
        return True

    @property
    def allows_exact_null(self) -> bool:
        uncertainty = self.effects.effects.fit.doubt
        return uncertainty is None or uncertainty.allows_exact_null

    def select_rows(self, rows: RowSelector, *, are_informative: bool = False) -> Self:
        source = super().select_rows(rows, are_informative=are_informative)
        source.cells = self.cells.select_rows(rows)
        source._cell_indices = self._cell_indices[rows]
        return source

    def build_row_priors(self) -> CellRowPriors:
        return CellRowPriors(self.data, self._errors, self._cell_indices)

    def build_tables(self, query: Query, argument: Floats) -> list[LookupTable]:
        return []

    def fill_exact_values(
        self, query: PosteriorQuery, argument: Floats, out: Floats, *, is_table_node: bool
    ) -> None:
        for rows, batch, _ in self._iterate_mixtures(has_data=True):
            out[:, rows] = query.compute_values(batch, select_argument(argument, rows))

    def compute_special_values(self, query: PosteriorQuery, kind: Kind, argument: Floats) -> Floats:
        # No cell is exact, since every observation has noise.
        values = np.empty((query.output_count, len(self)))
        for rows, batch, _ in self._iterate_mixtures(has_data=False):
            values[:, rows] = query.compute_values(batch, select_argument(argument, rows))
        return values

    def compute_log_marginal(self) -> Floats:
        def compute_values(source: CellSource) -> Floats:
            ratios = [values for _, _, values in source._iterate_mixtures(has_data=True)]
            return (np.concatenate(ratios) + source.data.log_peak())[None]

        with np.errstate(divide="ignore"):
            log_density = float(np.log(self.data.uninformative_density))
        query = SourceQuery(compute_values, None, 1, lambda source, kind: log_density)
        return evaluate_posterior(self, query)[0]

    def compute_bounds(self, level: float) -> Floats:
        query = build_quantile_query(compute_interval_probabilities(level))
        bounds = evaluate_posterior(self._blur_prior(), query)
        return evaluate_posterior(self, *build_median_extension_query(bounds))

    def compute_null_probabilities(self, query: PosteriorQuery, null: NullBounds) -> Floats:
        def build_function(has_data: bool) -> Callable[[CellSource], Floats]:
            return lambda source: source._compute_guarded_probabilities(query, null, has_data)

        guarded_query = SourceQuery(
            build_function(True),
            None,
            query.output_count,
            lambda source, kind: build_function(False)(source),
            reduce_outputs=query.reduce_outputs,
        )
        return evaluate_posterior(self._blur_prior(), guarded_query)

    def _compute_guarded_probabilities(
        self, query: PosteriorQuery, null: NullBounds, has_data: bool
    ) -> Floats:
        """Evaluate `query` under a prior with an atom at the null.

        The atom's mass is that of a unit without an effect, times the probability that the cell's
        location is the null. No fitted location is exactly null, even if every true one is.
        """
        values, log_marginals = np.empty((query.output_count, len(self))), np.empty(len(self))
        for rows, batch, log_marginals[rows] in self._iterate_mixtures(has_data):
            values[:, rows] = query.compute_values(batch, _ZERO)
        if not self.allows_exact_null:
            return values
        link, cells = self.effects.link, self.cells
        nulls = np.clip(compute_means(link, cells.locations), *null)
        distances = compute_predictors(link, nulls) - cells.locations
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            squared_z = np.nan_to_num(distances**2 / (cells.variances + cells.prior_errors))
            log_odds = np.log(_NULL_LOCATION_ODDS * np.sqrt(1 + _SLAB_VARIANCE_RATIO))
            log_odds -= squared_z / 2 * _SLAB_VARIANCE_RATIO / (1 + _SLAB_VARIANCE_RATIO)
            log_odds = special.logit(self.effects.null_mass * special.expit(log_odds))
            if has_data:
                log_odds += self.data.log_ratio(nulls[None])[0] - log_marginals
        return values + special.expit(log_odds) * (1 - values)

    def _blur_prior(self) -> Self:
        source = self.replace_data(self.data)
        source._is_blurred = True
        return source

    def _iterate_mixtures(self, has_data: bool) -> Iterator[tuple[slice, MixtureBatch, Floats]]:
        """Yield blocks of rows with their mixtures, and their log marginals minus `log_peak`."""
        link = self.effects.link
        effects = self.effects.blurred if self._is_blurred else self.effects.fitted
        for rows in iterate_blocks(len(self), BLOCK_ROW_COUNT):
            cells = self.cells.select_rows(rows)
            members, shrinkage = cells.build_members(effects, link), np.ones(rows.stop - rows.start)
            if has_data:
                members, _, _, shrinkage = update_members(members, self.data.take(rows), link)
            members = members.add_error(link, cells.compute_errors(shrinkage), is_centred=True)
            yield rows, *members.build_batch(link)


def _build_pooled_prior(effects: EffectPriors, cells: CellPriors) -> Prior:
    """Approximate the distribution of theta over all cells."""
    variance = np.var(cells.locations) + np.mean(cells.variances) + np.median(cells.prior_errors)
    if cells.drift is not None:
        variance += np.mean(cells.drift.variances)
    pooled = CellPriors(np.asarray(np.mean(cells.locations)), np.asarray(variance))
    batch, _ = pooled.build_members(effects.fitted, effects.link).build_batch(effects.link)
    weights, component = batch.parts[0]
    return priors.Members.of(component, weights[:, 0])
