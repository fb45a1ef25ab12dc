"""`MultivariateModel`: a fitted model, which evaluates any rows in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from priorfit.fitting.model import Fit
from priorfit.fitting.serialisation.document import encode_value
from priorfit.multivariate.engine import independent
from priorfit.multivariate.engine.corrections import ColumnCorrection, apply_corrections
from priorfit.multivariate.engine.joint import (
    CellSummaries,
    JointModel,
    build_joint_posteriors,
    compute_effect_correlation,
    summarise_joint_cells,
)
from priorfit.multivariate.engine.patterns import BACKGROUND, SINGLE
from priorfit.multivariate.engine.posterior import (
    MixturePosterior,
    draw_posterior_samples,
)
from priorfit.multivariate.engine.rows import (
    Standardiser,
    build_cells,
    validate_magnitudes,
)
from priorfit.multivariate.engine.scalar_posteriors import (
    ScalarPosteriors,
)
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.posteriors import Posterior

# Cells in a block of rows, whose temporary arrays then fit in the processor's cache.
_BLOCK_CELL_COUNT = 32768
# Entries in the largest temporary array of a block: 8 MB.
_BLOCK_ENTRY_COUNT = 1 << 20
# Cells in a chunk for univariate corrections and posteriors, whose lookup tables need many rows.
_CHUNK_CELL_COUNT = 1 << 18


class PatternSummary(NamedTuple):
    """A pattern's share of the rows, and its effects' mean and covariance in data units."""

    name: str
    weight: float
    mean: Floats
    covariance: Floats


@dataclass(frozen=True, eq=False)
class MultivariateModel:
    """A prior for rows of effects, and the correlation of their errors.

    Each method takes estimates `x` and standard errors `se` of shape (row_count, columns), which
    include the reference column, if there is one. Results omit that column.

    Attributes
    ----------
    standardiser : Standardiser
    joint_models : tuple of JointModel
        The first is the fitted model. Another has a different error correlation that the data do
        not rule out, and only widens the bounds. With `column_fits`, all only widen the bounds of
        contrasts.
    column_fits : tuple of Fit, or None
        The columns' univariate fits, if independent priors were selected.
    corrections : tuple of ColumnCorrection
        The corrections of standard errors that precede `joint_models`.
    is_correlation_estimated, converged : bool
    notes : tuple of str
    """

    standardiser: Standardiser
    joint_models: tuple[JointModel, ...]
    column_fits: tuple[Fit, ...] | None
    corrections: tuple[ColumnCorrection, ...]
    is_correlation_estimated: bool
    converged: bool
    notes: tuple[str, ...]

    @property
    def correlation(self) -> Floats:
        """The correlation matrix of a row's errors."""
        return self.standardiser.correlation

    @property
    def reference(self) -> int | None:
        """The index of the column that is subtracted from the others."""
        return self.standardiser.reference

    @property
    def column_count(self) -> int:
        """The number of columns of each result."""
        return len(self.standardiser.column_scales)

    def list_patterns(self) -> list[PatternSummary]:
        """List the patterns by decreasing weight, at each column's typical standard error."""
        if self.column_fits is not None:
            return []
        units, summaries = self.standardiser.column_scales, []
        for pattern in self.joint_models[0].prior.patterns:
            if pattern.kind != BACKGROUND:
                scale = np.average(pattern.scales, weights=pattern.weights)
                covariance = scale * pattern.covariance * np.outer(units, units)
                name = pattern.kind
                if name == SINGLE:
                    name = f"column {int(np.diag(pattern.covariance).argmax())} only"
                summaries.append(
                    PatternSummary(name, pattern.weight, pattern.mean * units, covariance)
                )
        return sorted(summaries, key=lambda summary: -summary.weight)

    def build_column_posterior(self, x: Floats, se: Floats, column: int) -> Posterior:
        """Build the univariate posterior of `column`, for a model with `column_fits`."""
        assert self.column_fits is not None
        return independent.build_column_posterior(
            x, se, self.standardiser, self.column_fits, column
        )

    def compute_log_marginal(self, x: Floats, se: Floats) -> Floats:
        """Compute the log density of each row's informative cells.

        Under `column_fits` it is the sum over the columns, which ignores the error correlation.
        """
        log_densities = np.zeros(len(x))
        if self.column_fits is not None:
            for column in range(self.column_count):
                terms = self.build_column_posterior(x, se, column).source.compute_log_marginal()
                cells = independent.extract_column(x, se, self.standardiser, column)
                log_densities += np.where(cells.is_informative, terms, 0)
            return log_densities
        for rows, block_x, block_se in self._iterate_blocks(x, se):
            block = self.standardiser.standardise_rows(block_x, block_se)
            is_informative = block.cells.is_informative
            mixture = MixturePosterior(block.rows, self.joint_models[0].prior.patterns)
            jacobians = (np.log(block.units) * is_informative).sum(axis=1)
            log_densities[rows] = (mixture.log_marginals - jacobians) * is_informative.any(axis=1)
        return log_densities

    def compute_cell_summaries(self, x: Floats, se: Floats) -> CellSummaries:
        """Compute each cell's mean, sd, lfsr and lfdr."""
        mean, sd, signed_lfsr, lfdr = (np.empty((len(x), self.column_count)) for _ in range(4))
        if self.column_fits is None:
            for rows, block_x, block_se in self._iterate_blocks(x, se):
                summaries = summarise_joint_cells(self.joint_models, block_x, block_se)
                mean[rows], sd[rows], signed_lfsr[rows], lfdr[rows] = summaries
        else:
            for column in range(self.column_count):
                posterior = self.build_column_posterior(x, se, column)
                mean[:, column], sd[:, column] = posterior.mean(), posterior.sd()
                signed_lfsr[:, column] = independent.compute_signed_lfsr(posterior, mean[:, column])
                lfdr[:, column] = posterior.lfdr()
        for rows in iterate_blocks(len(x), _BLOCK_CELL_COUNT // self.column_count):
            if self.reference is None and se[rows].all():
                continue
            cells = build_cells(x[rows], se[rows], self.correlation, self.reference)
            is_exact = cells.se == 0
            exact = cells.x[is_exact]
            mean[rows][is_exact], sd[rows][is_exact], lfdr[rows][is_exact] = exact, 0, exact == 0
            signed_lfsr[rows][is_exact] = np.copysign(exact == 0, exact)
        return CellSummaries(mean, sd, signed_lfsr, lfdr)

    def compute_cell_bounds(self, x: Floats, se: Floats, level: float) -> Floats:
        """Compute calibrated intervals of shape (2, row_count, column_count), ignoring the null."""
        bounds = np.empty((2, len(x), self.column_count))
        if self.column_fits is not None:
            for column in range(self.column_count):
                source = self.build_column_posterior(x, se, column).source
                bounds[:, :, column] = source.compute_bounds(level)
            return bounds
        for rows, posteriors in self.iterate_cell_posteriors(x, se):
            bounds[:, rows] = posteriors.compute_bounds(level).reshape(2, -1, self.column_count)
        return bounds

    def iterate_cell_posteriors(
        self, x: Floats, se: Floats
    ) -> Iterator[tuple[slice, ScalarPosteriors]]:
        """Yield blocks of rows, with the posteriors of their cells in row-major order."""
        return self._iterate_scalar_posteriors(x, se, None)

    def iterate_contrast_posteriors(
        self, x: Floats, se: Floats, weights: Floats
    ) -> Iterator[tuple[slice, ScalarPosteriors]]:
        """Yield blocks of rows, with the posterior of each row's ``theta @ weights``."""
        return self._iterate_scalar_posteriors(x, se, np.asarray(weights, dtype=float))

    def draw_samples(self, x: Floats, se: Floats, size: int, rng: np.random.Generator) -> Floats:
        """Draw joint posterior samples, of shape (size, row_count, column_count)."""
        draws = np.empty((size, len(x), self.column_count))
        if self.column_fits is not None:
            independent.draw_coupled_samples(
                x, se, self.standardiser, self.column_fits, self._effect_correlation, draws, rng
            )
            return draws
        for rows, block_x, block_se in self._iterate_blocks(x, se, size * self.column_count):
            block = self.standardiser.standardise_rows(block_x, block_se)
            mixture = MixturePosterior(block.rows, self.joint_models[0].prior.patterns)
            np.multiply(draw_posterior_samples(mixture, size, rng), block.units, out=draws[:, rows])
            if (is_exact := block.cells.se == 0).any():
                draws[:, rows][:, is_exact] = block.cells.x[is_exact]
        return draws

    def draw_prior_samples(self, size: int, rng: np.random.Generator) -> Floats:
        """Draw rows of effects, of shape (size, column_count), at typical standard errors."""
        if self.column_fits is not None:
            return np.column_stack([fit.prior.sample(size, rng) for fit in self.column_fits])
        missing = np.full((1, len(self.correlation)), np.nan)
        return self.draw_samples(missing, missing, size, rng)[:, 0]

    def record(self) -> dict[str, Any]:
        """Encode the model as JSON values. `decode_model` is the inverse."""
        joint_models = [
            {
                "correlation": standardiser.correlation,
                "is_anchored": is_anchored,
                "patterns": [
                    {
                        "kind": pattern.kind,
                        "mean": pattern.mean,
                        "loadings": pattern.loadings,
                        "scales": pattern.scales,
                        "weights": pattern.weights,
                        "null_proportions": uncertainty.null_proportions,
                        "excess_variance": uncertainty.excess_variance,
                        "min_variance": uncertainty.min_variance,
                    }
                    for pattern, uncertainty in zip(
                        prior.patterns, prior.uncertainties, strict=True
                    )
                ],
            }
            for standardiser, prior, is_anchored in self.joint_models
        ]
        record = {
            "column_scales": self.standardiser.column_scales,
            "se_exponent": self.standardiser.se_exponent,
            "correlation": self.correlation,
            "is_correlation_estimated": self.is_correlation_estimated,
            "reference": self.reference,
            "joint_models": joint_models,
            "column_fits": self.column_fits and [fit.record() for fit in self.column_fits],
            "corrections": [correction.record() for correction in self.corrections],
            "converged": self.converged,
            "notes": self.notes,
        }
        return dict(encode_value(record))

    @cached_property
    def _effect_correlation(self) -> Floats:
        """The correlation of a row's effects under the joint prior, which `column_fits` lack."""
        if not self.joint_models:
            return np.eye(self.column_count)
        return compute_effect_correlation(self.joint_models[0].prior)

    def _iterate_blocks(
        self, x: Floats, se: Floats, entry_count: int = 1
    ) -> Iterator[tuple[slice, Floats, Floats]]:
        """Yield corrected blocks, for a caller that holds `entry_count` values for each row."""
        validate_magnitudes(x, se, self.standardiser)
        for chunk in iterate_blocks(len(x), _CHUNK_CELL_COUNT // self.column_count):
            chunk_x, chunk_se = apply_corrections(x[chunk], se[chunk], self.corrections)
            size = self._compute_block_size(chunk_x, chunk_se, entry_count)
            for block in iterate_blocks(len(chunk_x), size):
                rows = slice(chunk.start + block.start, chunk.start + block.stop)
                yield rows, chunk_x[block], chunk_se[block]

    def _compute_block_size(self, x: Floats, se: Floats, entry_count: int) -> int:
        max_size = _BLOCK_ENTRY_COUNT // max(entry_count, self._count_components(), 1)
        is_equal = self.standardiser.se_exponent == 1 or (se == se[0]).all()
        if not (is_equal and np.isfinite(x).all() and ((se > 0) & (se < np.inf)).all()):
            max_size = min(max_size, _BLOCK_ENTRY_COUNT // x.shape[1] ** 2)
        # Blocks of wide rows are longer, to amortise the factorisations that their rows share.
        return min(max(_BLOCK_CELL_COUNT // self.column_count, 4 * self.column_count), max_size)

    def _count_components(self) -> int:
        return sum(len(p.scales) for model in self.joint_models for p in model.prior.patterns)

    def _iterate_scalar_posteriors(
        self, x: Floats, se: Floats, weights: Floats | None
    ) -> Iterator[tuple[slice, ScalarPosteriors]]:
        entry_count = 2 * self._count_components() * (self.column_count if weights is None else 1)
        is_cell = weights is None or np.count_nonzero(weights) <= 1
        models = () if is_cell and self.column_fits is not None else self.joint_models
        for rows, block_x, block_se in self._iterate_blocks(x, se, entry_count):
            posteriors = [build_joint_posteriors(m, block_x, block_se, weights) for m in models]
            if self.column_fits is not None:
                matched = independent.build_matched_posteriors(
                    x[rows],
                    se[rows],
                    self.standardiser,
                    self.column_fits,
                    self._effect_correlation,
                    weights,
                )
                posteriors.insert(0, matched)
            guards = tuple(batch for each in posteriors for batch in each.guards)
            blurred = tuple(batch for each in posteriors for batch in each.blurred)
            yield rows, ScalarPosteriors(posteriors[0].fitted, guards, blurred)
