"""Univariate posterior sources for the cells and the contrasts of multivariate rows.

They make every summary and decision of `Posterior` available under a joint prior.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Self

import numpy as np

from priorfit.data import Normal
from priorfit.data.base import Kind
from priorfit.multivariate.data import find_missing_rows
from priorfit.multivariate.engine import CellSummaries, MultivariateModel, ScalarPosteriors
from priorfit.multivariate.engine.rows import build_cells
from priorfit.numerics.arrays import Floats, RowSelector, iterate_blocks
from priorfit.posteriors.arguments import mask_rows
from priorfit.posteriors.evaluator import (
    NO_ARGUMENT,
    LookupTable,
    PosteriorQuery,
    Query,
    compute_interval_probabilities,
    select_argument,
)
from priorfit.posteriors.prior_uncertainty import CalibratedSource
from priorfit.posteriors.sources import FixedPriorSource, NullBounds
from priorfit.priors import Discrete, Members, Mixture, Prior
from priorfit.priors.mixture_batch import MixtureBatch

# Cells in a block of rows. A temporary array of a block takes 2 MB.
BLOCK_CELL_COUNT = 1 << 18
# The quantiles that represent the scaled prior of a model with one column.
_PRIOR_ATOM_COUNT = 1000


def iterate_row_blocks(row_count: int, column_count: int) -> Iterator[slice]:
    """Yield blocks of rows of about `BLOCK_CELL_COUNT` cells, or else one empty block."""
    yield from (
        iterate_blocks(row_count, BLOCK_CELL_COUNT // column_count) if row_count else [slice(0, 0)]
    )


def extract_cells(model: MultivariateModel, x: Floats, se: Floats) -> tuple[Floats, Floats]:
    """Return each result cell's estimate and se: infinite se if missing, NaN if its row is."""
    cells = build_cells(x, se, model.correlation, model.reference)
    is_missing = find_missing_rows(x, se, model.reference)
    return np.where(is_missing[:, None], np.nan, cells.x), cells.se


def select_joint_model(model: MultivariateModel) -> MultivariateModel:
    """Return `model` with its joint prior, if it has one, in place of separate priors.

    Separate priors can estimate cells better, but say nothing of how the columns are related.
    """
    return replace(model, column_fits=None) if model.joint_models else model


def build_contrast_prior(model: MultivariateModel, weights: Floats) -> Prior:
    """Return the marginal prior of ``theta @ weights``, at the columns' typical errors."""
    if (column_fits := (model := select_joint_model(model)).column_fits) is not None:
        probabilities = (np.arange(_PRIOR_ATOM_COUNT) + 0.5) / _PRIOR_ATOM_COUNT
        return Discrete(weights[0] * np.asarray(column_fits[0].prior.quantile(probabilities)))
    missing = np.full((1, len(model.correlation)), np.nan)
    _, posteriors = next(model.iterate_contrast_posteriors(missing, missing, weights))
    parts = [part for part in posteriors.fitted.parts if part.weights.any()]
    members = [Members.of(part.component, part.weights[:, 0]) for part in parts]
    return Mixture(members, [part.weights.sum() for part in parts])


class _ScalarSource(CalibratedSource):
    """Scalars whose posteriors depend on whole rows of `x` and `se`, not only on `data`."""

    def __init__(
        self, data: Normal, prior: Prior, model: MultivariateModel, x: Floats, se: Floats
    ) -> None:
        super().__init__(data, prior)
        self._model, self._x, self._se = model, x, se

    @abstractmethod
    def _iterate_posteriors(self) -> Iterator[tuple[slice, ScalarPosteriors]]:
        """Yield consecutive blocks of the scalars, with their posteriors."""

    @property
    def has_covariates(self) -> bool:
        return True

    @property
    def allows_exact_null(self) -> bool:
        return True

    def drop_observations(self) -> Self:
        source = super().drop_observations()
        source._x = np.broadcast_to(np.nan, self._x.shape)
        return source

    def build_tables(self, query: Query, argument: Floats) -> list[LookupTable]:
        return []

    def fill_exact_values(
        self, query: PosteriorQuery, argument: Floats, out: Floats, *, is_table_node: bool
    ) -> None:
        for rows, posteriors in self._iterate_posteriors():
            outputs = query.compute_values(posteriors.fitted, select_argument(argument, rows))
            for values, output in zip(out, outputs, strict=True):
                values[rows] = output

    def compute_special_values(self, query: PosteriorQuery, kind: Kind, argument: Floats) -> Floats:
        return query.evaluate_informative_rows(self, argument)

    def compute_log_marginal(self) -> Floats:
        return FixedPriorSource(self.data, self.prior).compute_log_marginal()

    def compute_bounds(self, level: float) -> Floats:
        compute_interval_probabilities(level)
        return self._map_posteriors(lambda posteriors: posteriors.compute_bounds(level), 2)

    def compute_null_probabilities(self, query: PosteriorQuery, null: NullBounds) -> Floats:
        def compute_maximum(posteriors: ScalarPosteriors) -> Floats:
            batches = posteriors.guards + (posteriors.blurred if any(null) else ())
            values = np.max([query.compute_values(batch, NO_ARGUMENT) for batch in batches], axis=0)
            return np.asarray(query.reduce_outputs(values) if query.reduce_outputs else values)

        output_count = 1 if query.reduce_outputs else query.output_count
        return self._map_posteriors(compute_maximum, output_count)

    def _map_posteriors(
        self, compute_values: Callable[[ScalarPosteriors], Floats], output_count: int
    ) -> Floats:
        values = np.empty((output_count, len(self)))
        for rows, posteriors in self._iterate_posteriors():
            values[:, rows] = compute_values(posteriors)
        return np.asarray(mask_rows(values, self.data, Kind.MISSING))


class ContrastSource(_ScalarSource):
    """Each row's weighted sum of effects.

    In `data`, a missing term counts as 0 and its prior second moment as error variance. The row
    then stays informative, so that it is ranked with the others.
    """

    def __init__(self, model: MultivariateModel, x: Floats, se: Floats, weights: Floats) -> None:
        estimates, errors = np.empty((2, len(x)))
        is_used = weights != 0
        # The variances are those of a contrast of about unit size, so that they cannot overflow.
        scale = np.abs(weights * model.standardiser.column_scales).max()
        moments = np.diag(np.square(model.standardiser.column_scales))
        for pattern in select_joint_model(model).list_patterns():
            moments += pattern.weight * (pattern.covariance + np.outer(pattern.mean, pattern.mean))
        for rows in iterate_row_blocks(*x.shape):
            cell_x, cell_se = extract_cells(model, x[rows], se[rows])
            estimates[rows] = cell_x[:, is_used] @ weights[is_used]
            is_observed = np.isfinite(cell_se)
            variances = model.standardiser.compute_error_variances(
                se[rows], weights / scale * is_observed
            )
            missing_weights = weights / scale * ~is_observed
            variances = variances + ((missing_weights @ moments) * missing_weights).sum(axis=1)
            errors[rows] = np.where(
                is_observed.any(axis=1), scale * np.sqrt(variances.clip(0)), np.inf
            )
        prior = build_contrast_prior(model, weights)
        super().__init__(Normal(estimates, errors), prior, model, x, se)
        self._weights = weights

    def select_rows(self, rows: RowSelector, *, are_informative: bool = False) -> Self:
        source = super().select_rows(rows, are_informative=are_informative)
        source._x, source._se = self._x[rows], self._se[rows]
        return source

    def _iterate_posteriors(self) -> Iterator[tuple[slice, ScalarPosteriors]]:
        return self._model.iterate_contrast_posteriors(self._x, self._se, self._weights)


class CellSource(_ScalarSource):
    """The cells of a block of rows, in row-major order. Selections must keep that order."""

    def __init__(self, model: MultivariateModel, x: Floats, se: Floats, prior: Prior) -> None:
        data = Normal(*(values.ravel() for values in extract_cells(model, x, se)))
        super().__init__(data, prior, model, x, se)
        self._cell_indices = np.arange(len(data))
        self._summaries: CellSummaries | None = None

    def select_rows(self, rows: RowSelector, *, are_informative: bool = False) -> Self:
        source = super().select_rows(rows, are_informative=are_informative)
        source._cell_indices = self._cell_indices[rows]
        return source

    def compute_moments(self) -> Floats:
        return np.array([self._get_summary("mean"), self._get_summary("sd")])

    def compute_lfdr(self, null: NullBounds) -> Floats:
        return super().compute_lfdr(null) if any(null) else self._get_summary("lfdr")

    def _compute_signed_lfsr(self, null: NullBounds) -> Floats:
        if any(null):
            return super()._compute_signed_lfsr(null)
        return np.asarray(mask_rows(self._get_summary("signed_lfsr"), self.data, Kind.EXACT))

    def _get_summary(self, name: str) -> Floats:
        """Return a copy of one field of `CellSummaries`, all of which come from one pass."""
        if self._summaries is None:
            self._summaries = self._model.compute_cell_summaries(self._x, self._se)
        values = getattr(self._summaries, name).ravel()[self._cell_indices]
        return np.asarray(mask_rows(values, self.data, Kind.MISSING))

    def _clear_cache(self) -> None:
        super()._clear_cache()
        self._summaries = None

    def _iterate_posteriors(self) -> Iterator[tuple[slice, ScalarPosteriors]]:
        column_count = self._model.column_count
        row_indices, columns = np.divmod(self._cell_indices, column_count)
        rows, row_ranks = np.unique(row_indices, return_inverse=True)
        for block, posteriors in self._model.iterate_cell_posteriors(self._x[rows], self._se[rows]):
            cells = slice(*np.searchsorted(row_ranks, [block.start, block.stop]).tolist())
            indices = (row_ranks[cells] - block.start) * column_count + columns[cells]
            if len(indices) < (block.stop - block.start) * column_count:
                fitted, guards, blurred = posteriors
                posteriors = ScalarPosteriors(
                    fitted.take(indices), _take_each(guards, indices), _take_each(blurred, indices)
                )
            yield cells, posteriors


def _take_each(batches: Sequence[MixtureBatch], rows: RowSelector) -> tuple[MixtureBatch, ...]:
    return tuple(batch.take(rows) for batch in batches)
