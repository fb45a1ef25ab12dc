"""The posterior of a block of rows under a mixture of patterns, and its calibrated bounds.

A mixture of a few normals cannot make arbitrary subsets of a row exactly null, and its patterns
are estimated. Sign rates therefore also use a guard, in which each cell of each component is null
with an estimated probability. Intervals use a blurred posterior, whose variances allow for the
error of the patterns and for effects too small to detect.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.multivariate.engine.patterns import (
    BACKGROUND,
    ComponentPosterior,
    Pattern,
    PatternSolver,
)
from priorfit.multivariate.engine.rows import StandardRows
from priorfit.numerics.arrays import Floats, Indices, exponentiate_differences

# A component with a lower posterior probability in a row is omitted there. It would move the
# row's mean by less than this fraction of its estimate.
_MIN_RESPONSIBILITY = 1e-7
# Bound on the magnitude of a log density ratio, so that sums of their products stay finite.
_MAX_LOG_RATIO = 300.0
# Bound on the factor by which the guard enlarges a component's non-null effects.
_MAX_EFFECT_GROWTH = 4.0
# With correlated errors, several null cells move together like a shared effect, so the rest of the
# row is weaker evidence against a null cell than the component implies. A share of the null's
# density ratio therefore ignores the rest: this multiple of the error variance that other columns
# explain, up to the second constant. A share below the third is not worth its cost.
_MARGINAL_SHARE_FACTOR = 2.0
_MAX_MARGINAL_SHARE = 0.5
_MIN_MARGINAL_SHARE = 0.01
# Lower bound on a posterior variance in standard units, so that a point mass is a narrow normal.
MIN_VARIANCE = 1e-100
# A column is redundant if the other columns leave less than this share of its error variance.
MAX_REDUNDANT_VARIANCE = 5e-3


class PatternUncertainty(NamedTuple):
    """The allowance for the estimation error of one pattern, in standard units.

    Attributes
    ----------
    null_proportions : ndarray of shape (component_count, column_count)
        The guard's probability that a cell of a component is exactly zero.
    excess_variance : float
        The mean squared error that the estimation of the pattern adds to a posterior mean.
    min_variance : float
        The largest variance of effects that the pattern's rows would not have revealed.
    """

    null_proportions: Floats
    excess_variance: float
    min_variance: float


@dataclass(frozen=True, eq=False)
class PatternPrior:
    """A mixture of `patterns`, with the allowance for the estimation error of each."""

    patterns: tuple[Pattern, ...]
    uncertainties: tuple[PatternUncertainty, ...]


class CellPredictions(NamedTuple):
    """Two normal predictions of each cell's estimate from the rest of its row, under a component.

    The estimate is its error alone if the cell is null, and otherwise its error plus its effect.
    `residuals` and `variances` describe the latter prediction, and `effect_means` and
    `effect_variances` the effect's part in it. `null_ratios` is the ratio of the two densities.
    """

    residuals: Floats
    variances: Floats
    effect_means: Floats
    effect_variances: Floats
    null_ratios: Floats

    def compute_guard_ratios(self, null_proportions: Floats) -> tuple[Floats, Floats]:
        """Return the guard's null and non-null densities, relative to the component's.

        The component was fitted to null and non-null cells together, so the non-null effects
        are enlarged to preserve its mean and variance.
        """
        growth = np.minimum(1 / (1 - null_proportions), _MAX_EFFECT_GROWTH)
        shifts = (growth - 1) * self.effect_means
        variances = (growth - 1) * self.effect_variances - growth * shifts * self.effect_means
        np.maximum(variances, (1 / growth - 1) * self.effect_variances, out=variances)
        variances += self.variances
        logs = np.square(self.residuals - shifts) / variances
        logs -= np.square(self.residuals) / self.variances
        logs *= -0.5
        ratios = _exponentiate_log_ratios(logs) * np.sqrt(self.variances / variances)
        return null_proportions * self.null_ratios, (1 - null_proportions) * ratios


class CellMoments(NamedTuple):
    """A component's posterior means and variances for some cells, and their predictions."""

    means: Floats
    variances: Floats
    predictions: CellPredictions


class WeightedPosterior(NamedTuple):
    """One component's posterior, with its probability in each of its rows."""

    pattern_index: int
    component_index: int
    probabilities: Floats
    posterior: ComponentPosterior


class MixturePosterior:
    """The probability of each component of `patterns` in each of `rows`."""

    def __init__(self, rows: StandardRows, patterns: tuple[Pattern, ...]) -> None:
        self.rows, self.patterns = rows, patterns
        parts: list[Floats] = []
        for pattern in patterns:
            if pattern.kind == BACKGROUND and parts and not rows.has_equal_errors:
                best = np.max([part.max(axis=0) for part in parts], axis=0)
                part = _compute_background_likelihoods(rows, pattern, best)
            else:
                part = PatternSolver(rows, pattern).compute_log_likelihoods()
            part += np.log(pattern.weights)[:, None]
            parts.append(part)
        logs = np.concatenate(parts)
        largest = logs.max(axis=0)
        self.responsibilities = exponentiate_differences(logs, largest)
        totals = self.responsibilities.sum(axis=0)
        self.log_marginals: Floats = largest + np.log(totals)
        is_kept = self.responsibilities >= _MIN_RESPONSIBILITY * totals
        # The omitted probability counts against a sign, so that a small lfsr is an upper bound.
        self.omitted: Floats = (self.responsibilities * ~is_kept).sum(axis=0) / totals
        self.responsibilities *= is_kept
        self.responsibilities /= self.responsibilities.sum(axis=0)

    def iterate_components(self) -> Iterator[tuple[Indices, WeightedPosterior]]:
        """Yield the posterior under each component, with the indices of the rows that use it."""
        start = 0
        for pattern_index, pattern in enumerate(self.patterns):
            responsibilities = self.responsibilities[start : start + len(pattern.scales)]
            start += len(pattern.scales)
            for component_index, indices, posterior in iterate_posteriors(
                self.rows, pattern, responsibilities > 0
            ):
                probabilities = responsibilities[component_index, indices]
                yield (
                    indices,
                    WeightedPosterior(pattern_index, component_index, probabilities, posterior),
                )


def _compute_background_likelihoods(rows: StandardRows, pattern: Pattern, best: Floats) -> Floats:
    """Compute the log-likelihoods, or -inf where a bound shows that they are far below `best`."""
    # The background's covariance is at least its smallest scale times the identity.
    cell_counts = np.count_nonzero(rows.inverse_se, axis=1)
    bounds = np.log(pattern.weight) - cell_counts / 2 * np.log(2 * np.pi * pattern.scales.min())
    indices = np.flatnonzero(bounds > best + np.log(_MIN_RESPONSIBILITY))
    logs = np.full((len(pattern.scales), len(rows)), -np.inf)
    if len(indices):
        logs[:, indices] = PatternSolver(rows.take(indices), pattern).compute_log_likelihoods()
    return logs


def iterate_posteriors(
    rows: StandardRows, pattern: Pattern, is_used: np.typing.NDArray[np.bool_]
) -> Iterator[tuple[int, Indices, ComponentPosterior]]:
    """Yield each component's index, the rows where `is_used` is true for it, and its posterior."""
    used_rows = np.flatnonzero(is_used.any(axis=0))
    if not len(used_rows):
        return
    if 2 * len(used_rows) > len(rows) or (rows.has_equal_errors and not pattern.mean.any()):
        solver, used_rows = PatternSolver(rows, pattern), np.arange(len(rows))
    else:
        solver, is_used = PatternSolver(rows.take(used_rows), pattern), is_used[:, used_rows]
    for index, scale in enumerate(pattern.scales):
        if len(indices := np.flatnonzero(is_used[index])):
            yield index, used_rows[indices], ComponentPosterior(solver, scale, indices)


def compute_cell_moments(posterior: ComponentPosterior, columns: Indices | slice) -> CellMoments:
    """Compute the posterior of `columns`, and each cell's predictions from the rest of its row."""
    rows = posterior.solver.rows
    means = posterior.compute_means(columns)
    covariance_roots = posterior.compute_covariance_roots(columns)
    precision_roots = posterior.compute_precision_roots(columns)
    variances = np.einsum("nap,nap->np", covariance_roots, covariance_roots)
    error_precisions = posterior.select_rows(rows.precision_diagonals[:, columns])
    is_observed = error_precisions > 0
    error_precisions = np.where(is_observed, error_precisions, 1)
    precisions = error_precisions - np.einsum("nap,nap->np", precision_roots, precision_roots)
    # A wide component cancels all digits of the precision, which has this approximate bound.
    prior_variances = posterior.scale * np.diag(posterior.solver.pattern.covariance)[columns]
    precisions = np.maximum(precisions, 1e-3 / (1 / error_precisions + prior_variances))
    error_shares = 1 - np.einsum("nap,nap->np", covariance_roots, precision_roots)
    null_variances = np.maximum(variances + error_shares**2 / precisions, MIN_VARIANCE)
    residuals = posterior.compute_scores(columns) / precisions
    null_residuals = residuals * error_shares + means
    logs = np.square(residuals) * precisions - np.square(null_residuals) / null_variances
    logs -= np.log(null_variances * precisions)
    effect_means = null_residuals - residuals
    effect_variances = np.maximum(1 / precisions - null_variances, 0)
    if not is_observed.all():
        for array in (logs, effect_means, effect_variances):
            array *= is_observed
    null_ratios = _exponentiate_log_ratios(logs / 2)
    unexplained = 1 / np.diag(rows.inverse_correlation)[columns]
    if unexplained.min(initial=1) < MAX_REDUNDANT_VARIANCE:
        # The guard must not shift a prediction that is exact, or it rules out every effect.
        effect_means *= precisions * MAX_REDUNDANT_VARIANCE < error_precisions * unexplained
    shares = np.minimum(_MARGINAL_SHARE_FACTOR * (1 - unexplained), _MAX_MARGINAL_SHARE)
    if shares.max() > _MIN_MARGINAL_SHARE:
        marginal_ratios = _compute_marginal_null_ratios(posterior, columns, prior_variances)
        null_ratios += shares * (marginal_ratios - null_ratios)
    predictions = CellPredictions(
        residuals, 1 / precisions, effect_means, effect_variances, null_ratios
    )
    return CellMoments(means, np.maximum(variances, MIN_VARIANCE), predictions)


def _compute_marginal_null_ratios(
    posterior: ComponentPosterior, columns: Indices | slice, prior_variances: Floats
) -> Floats:
    """Return the ratio of each estimate's null and fitted densities, ignoring the other cells."""
    rows = posterior.solver.rows
    inverse_se = posterior.select_rows(rows.inverse_se[:, columns])
    z_scores = rows.values[:, columns].take(posterior.indices, axis=0) * inverse_se
    variances = 1 + prior_variances * inverse_se**2
    residuals = z_scores - posterior.solver.pattern.mean[columns] * inverse_se
    return _exponentiate_log_ratios(
        (residuals**2 / variances - z_scores**2 + np.log(variances)) / 2
    )


def _exponentiate_log_ratios(logs: Floats) -> Floats:
    return np.exp(np.clip(logs, -_MAX_LOG_RATIO, _MAX_LOG_RATIO, out=logs), out=logs)


def inflate_variances(variances: Floats, excess: Floats | float, error_variances: Floats) -> Floats:
    """Add `excess` to posterior `variances`, up to the variances of the estimates themselves."""
    return np.maximum(variances, np.minimum(variances + excess, error_variances))


class CellTotals(NamedTuple):
    """Summaries of cells in standard units. The probabilities are calibrated, and include zero."""

    mean: Floats
    variance: Floats
    below: Floats
    above: Floats
    null: Floats


def summarise_cells(rows: StandardRows, prior: PatternPrior, error_variances: Floats) -> CellTotals:
    """Compute the moments and the probabilities of each sign, in one pass over the components."""
    mixture = MixturePosterior(rows, prior.patterns)
    # In order: the weight of the non-zero members, their mean and sum of squared deviations, and
    # the masses below and above zero; then the guard's masses below, above and at zero.
    sums = np.zeros((8, *rows.values.shape))
    null_masses = np.zeros(rows.values.shape)
    for indices, (pattern_index, index, probabilities, posterior) in mixture.iterate_components():
        pattern, uncertainty = prior.patterns[pattern_index], prior.uncertainties[pattern_index]
        columns, weights = pattern.support, probabilities[:, None]
        selection: tuple[Indices | slice, ...] = (indices,)
        if not isinstance(columns, slice):
            is_null = np.ones(len(pattern.mean))
            is_null[columns] = 0
            null_masses[indices] += weights * is_null
            if not len(columns):
                continue
            selection = (indices[:, None], columns)
        means, variances, predictions = compute_cell_moments(posterior, columns)
        limits = (
            error_variances[:, columns] if len(error_variances) == 1 else error_variances[selection]
        )
        sd = np.sqrt(inflate_variances(variances, uncertainty.excess_variance, limits))
        tails = special.ndtr(np.abs(means) / -sd) * weights
        is_positive, remainders = means > 0, weights - tails
        below = np.where(is_positive, tails, remainders)
        above = np.where(is_positive, remainders, tails)
        proportions = uncertainty.null_proportions[index, columns]
        null_ratios, effect_ratios = predictions.compute_guard_ratios(proportions)
        # Unlike indexing, `take` keeps each sum contiguous.
        selected = (
            sums.take(indices, axis=1) if len(selection) == 1 else sums[(slice(None), *selection)]
        )
        deviations = means - selected[1]
        step = deviations * (weights / (selected[0] + weights))
        selected[2] += weights * variances + selected[0] * deviations * step
        selected[0] += weights
        selected[1] += step
        selected[3] += below
        selected[4] += above
        selected[5] += below * effect_ratios
        selected[6] += above * effect_ratios
        selected[7] += weights * null_ratios
        sums[(slice(None), *selection)] = selected
    weight, mean, squares, below, above, guard_below, guard_above, guard_null = sums
    guard_null += null_masses
    guard_total = guard_below + guard_above + guard_null
    omitted = mixture.omitted[:, None]
    return CellTotals(
        weight * mean,
        squares + weight * null_masses * mean**2,
        np.maximum(below + null_masses, (guard_below + guard_null) / guard_total) + omitted,
        np.maximum(above + null_masses, (guard_above + guard_null) / guard_total) + omitted,
        np.maximum(null_masses, guard_null / guard_total),
    )


def draw_posterior_samples(
    mixture: MixturePosterior, size: int, rng: np.random.Generator
) -> Floats:
    """Draw joint samples in standard units, of shape (size, row_count, column_count)."""
    row_count, column_count = mixture.rows.values.shape
    draws = np.zeros((size, row_count, column_count))
    # Each draw's uniform variate falls in one component's share of its row's unit interval.
    uniforms, cumulative = rng.random((row_count, size)), np.zeros(row_count)
    for indices, (_, _, probabilities, posterior) in mixture.iterate_components():
        lower = cumulative[indices]
        cumulative[indices] = upper = lower + probabilities
        pattern = posterior.solver.pattern
        if not pattern.rank and not pattern.mean.any():
            continue
        variates = uniforms[indices]
        members, samples = np.nonzero((variates >= lower[:, None]) & (variates < upper[:, None]))
        factors = rng.standard_normal((len(members), pattern.rank))
        if posterior.has_equal_errors:
            factors *= np.diag(posterior.roots[0])
        else:
            # Padding each row to the same number of draws avoids a copy of its matrix for each.
            slots = np.arange(len(members)) - np.searchsorted(members, members)
            padded = np.zeros((len(indices), slots.max(initial=0) + 1, pattern.rank))
            padded[members, slots] = factors
            factors = (padded @ posterior.roots)[members, slots]
        factors += posterior.factor_means[members]
        draws[samples, indices[members]] = factors @ posterior.solver.loadings + pattern.mean
    return draws
