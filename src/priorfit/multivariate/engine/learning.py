"""The iteration that learns a mixture of patterns, and removes those that the data do not need."""

from dataclasses import dataclass, replace

import numpy as np

from priorfit.mixing.weights import fit_mixture_weights
from priorfit.multivariate.engine.correlation import CorrelationStatistics
from priorfit.multivariate.engine.initialisation import build_nearest_canonical
from priorfit.multivariate.engine.patterns import (
    INDEPENDENT,
    LEARNED,
    NULL,
    SHARED,
    SINGLE,
    Pattern,
    PatternSolver,
)
from priorfit.multivariate.engine.sampling import RowSample
from priorfit.multivariate.engine.splitting import split_pattern
from priorfit.multivariate.engine.updates import compute_block_size, update_pattern
from priorfit.numerics.arrays import Floats, Indices, exponentiate_differences, iterate_blocks

# EM steps on the weights between two updates of the patterns, and in a trial of a smaller mixture.
_WEIGHT_STEP_COUNT = 6
# Pseudo-rows that are known to be null. They give the null the weight of negligible scales.
_NULL_PSEUDO_COUNT = 1.0
# A component with fewer expected rows is removed.
_MIN_COMPONENT_ROW_COUNT = 0.3
# Scales of one pattern are merged if their log ratio is below this over the root of the rank.
_MIN_SCALE_SEPARATION = 0.7
# Log-likelihood that a pattern must gain, plus the next constant for each parameter (Akaike's).
_PATTERN_PENALTY = 2.0
_PARAMETER_PENALTY = 1.0
# Merges are tried for the pairs of patterns whose rows overlap most, up to this many in a round.
_MAX_MERGE_TRIAL_COUNT = 4
# No merge is tried unless the patterns' cosine plus the share of rows that overlap exceeds this.
_MIN_MERGE_AFFINITY = 0.35
# No pattern is split once there are this many, besides those for single columns.
_MAX_PATTERN_COUNT = 16
# With unequal errors, a pattern of higher rank is evaluated only in rows where its responsibility
# exceeded the next constant, except in the iterations that refresh those rows.
_MAX_DENSE_RANK = 2
_MIN_ACTIVE_RESPONSIBILITY = 1e-4
# A correlation that changes by less in every entry is kept, and so are the cached likelihoods.
_CORRELATION_TOLERANCE = 1e-4
# A canonical pattern is tried in place of a learned one if their cosine exceeds this.
_MIN_CANONICAL_SIMILARITY = 0.93
# Bound on the log ratio of a trial pattern's density to the mixture's, which keeps it finite.
_MAX_LOG_RATIO = 100.0
# Lower bound on the ratio of two densities of a row, which keeps its logarithm finite.
_MIN_DENSITY_RATIO = 1e-200


@dataclass(eq=False)
class _Entry:
    """A pattern, with its log-likelihoods in the sample and the rows that it may explain."""

    pattern: Pattern
    log_likelihoods: Floats | None = None
    active_rows: Indices | None = None
    may_split: bool = True


class PatternLearner:
    """The state of a fit: a sample with its error correlation, and a mixture of patterns."""

    def __init__(
        self, sample: RowSample, patterns: list[Pattern], learns_correlation: bool
    ) -> None:
        self.sample, self.learns_correlation = sample, learns_correlation
        self._entries = [_Entry(pattern) for pattern in patterns]
        # An anchored fit started from the estimates' own correlation, and does not shrink it.
        self.is_anchored, self.correlation_row_count = False, np.inf
        self.update_weights()

    @property
    def patterns(self) -> list[Pattern]:
        """The current patterns. The first is the null."""
        return [entry.pattern for entry in self._entries]

    def replace_sample(self, sample: RowSample) -> None:
        """Continue the fit on other rows."""
        self.sample, self._entries = sample, [_Entry(pattern) for pattern in self.patterns]
        self.update_weights()

    def compute_penalised_likelihood(self) -> float:
        """Return the log-likelihood less the penalties of the patterns."""
        return self.log_likelihood - float(self._compute_penalties().sum())

    def compute_evidence(self) -> Floats:
        """Return each pattern's log-likelihood gain over null rows, less its penalty."""
        ratios, weights = self._compute_density_ratios()
        densities = np.maximum(1 + weights[:, None] * (ratios[0] - ratios), _MIN_DENSITY_RATIO)
        gains = -np.log(densities) @ self.sample.weights
        return np.asarray(gains - self._compute_penalties())

    def update_weights(self, *, is_exact: bool = False) -> None:
        """Update the weights by EM steps or to their maximum, and compute the responsibilities."""
        logs = np.concatenate([self._get_log_likelihoods(entry) for entry in self._entries])
        self._offsets = logs.max(axis=0)
        likelihoods = exponentiate_differences(logs, self._offsets)
        weights = np.concatenate([pattern.weights for pattern in self.patterns])
        counts = self.sample.weights
        if is_exact:
            padded = np.hstack([likelihoods, np.eye(len(weights), 1)])
            start = (weights + 1e-3 * weights.mean()) / (1 + 1e-3)
            frequencies = np.append(counts, _NULL_PSEUDO_COUNT)
            weights = fit_mixture_weights(padded, frequencies, 0.1, start).parameters
        for _ in range(0 if is_exact else _WEIGHT_STEP_COUNT):
            weights = weights * (likelihoods @ (counts / (weights @ likelihoods)))
            weights[0] += _NULL_PSEUDO_COUNT
            weights /= weights.sum()
        densities = weights @ likelihoods
        self.log_likelihood = float(counts @ (np.log(densities) + self._offsets))
        self._offsets += np.log(densities)
        likelihoods *= weights[:, None]
        likelihoods /= densities
        splits = np.cumsum([len(pattern.scales) for pattern in self.patterns])[:-1]
        self.responsibilities: list[Floats] = np.split(likelihoods, splits)
        for entry, part in zip(self._entries, np.split(weights, splits), strict=True):
            entry.pattern = replace(entry.pattern, weights=part)

    def update_patterns(self, *, refreshes_rows: bool) -> None:
        """Take one step for every pattern and for the correlation, then update the weights."""
        sample, correlation = self.sample, self.sample.standardiser.correlation
        statistics = CorrelationStatistics(correlation) if self.learns_correlation else None
        entries = []
        for previous, responsibilities in zip(self._entries, self.responsibilities, strict=True):
            pattern = previous.pattern
            is_kept = pattern.weights * sample.total_weight >= _MIN_COMPONENT_ROW_COUNT
            if pattern.kind != NULL:
                if not is_kept.any():
                    continue
                pattern = replace(
                    pattern, scales=pattern.scales[is_kept], weights=pattern.weights[is_kept]
                )
                responsibilities = responsibilities[is_kept]
            entry = _Entry(
                _merge_scales(update_pattern(sample, pattern, responsibilities, statistics))
            )
            entry.may_split = previous.may_split
            is_sparse = pattern.rank > _MAX_DENSE_RANK and not sample.rows.has_equal_errors
            if is_sparse and not refreshes_rows:
                is_active = responsibilities.sum(axis=0) > _MIN_ACTIVE_RESPONSIBILITY
                entry.active_rows = np.flatnonzero(is_active)
            entries.append(entry)
        self._entries = entries
        if statistics is not None:
            self.correlation_row_count = statistics.effective_row_count
            estimate = statistics.compute_update(sample.count_pairs(), shrinks=not self.is_anchored)
            if np.abs(estimate - correlation).max() > _CORRELATION_TOLERANCE:
                self.sample = sample.replace_correlation(estimate)
        self.update_weights()

    def split_patterns(self) -> bool:
        """Split each pattern whose rows seem to mix two shapes. Return whether any was split."""
        entries: list[_Entry] = []
        for entry, responsibilities in zip(self._entries, self.responsibilities, strict=True):
            parts = []
            if entry.may_split and len(entries) < _MAX_PATTERN_COUNT + len(entry.pattern.mean):
                parts = split_pattern(self.sample, entry.pattern, responsibilities)
            entries += [_Entry(part, active_rows=entry.active_rows) for part in parts] or [entry]
        if is_split := len(entries) > len(self._entries):
            self._entries = entries
            self.update_weights()
        return is_split

    def release_canonical_patterns(self) -> bool:
        """Learn the shape of each canonical pattern that fits badly. Return whether any did."""
        is_released = False
        for index, pattern in enumerate(self.patterns):
            if pattern.kind in (INDEPENDENT, SHARED):
                learned = replace(pattern, kind=LEARNED)
                responsibilities = self.responsibilities[index]
                entry = _Entry(update_pattern(self.sample, learned, responsibilities, None))
                gain, saving = self._compute_replacement_gain((index,), entry)
                # One step, with the rows held fixed, achieves only part of the final gain.
                if gain > _PATTERN_PENALTY and 2 * gain + saving > _PATTERN_PENALTY:
                    self._entries[index], is_released = entry, True
                    self.update_weights()
        return is_released

    def simplify_mixture(self, penalty_factor: float = 1.0) -> bool:
        """Merge and delete patterns that gain less than their penalties. Return whether any did."""
        initial_count = len(self._entries)
        self._merge_patterns(penalty_factor)
        self._delete_patterns(penalty_factor)
        self._substitute_canonical_patterns()
        return len(self._entries) < initial_count

    def _get_log_likelihoods(self, entry: _Entry) -> Floats:
        if entry.log_likelihoods is None:
            rows, pattern, active = self.sample.rows, entry.pattern, entry.active_rows
            entry.log_likelihoods = np.full((len(pattern.scales), len(rows)), -np.inf)
            row_count = len(rows) if active is None else len(active)
            for block in iterate_blocks(row_count, compute_block_size(rows, pattern.rank)):
                indices = block if active is None else active[block]
                subset = rows if block.stop - block.start == len(rows) else rows.take(indices)
                solver = PatternSolver(subset, pattern)
                entry.log_likelihoods[:, indices] = solver.compute_log_likelihoods()
        return entry.log_likelihoods

    def _compute_penalties(self) -> Floats:
        return np.array(
            [self._compute_scaled_penalty(index) for index in range(len(self._entries))]
        )

    def _compute_scaled_penalty(self, index: int) -> float:
        design_effect = self.sample.compute_design_effect(self.responsibilities[index].sum(axis=0))
        return _compute_penalty(self._entries[index].pattern) * design_effect

    def _compute_density_ratios(self) -> tuple[Floats, Floats]:
        """Return each pattern's density relative to the mixture's, and the patterns' weights."""
        weights = np.maximum([pattern.weight for pattern in self.patterns], np.finfo(float).tiny)
        totals = np.array([rows.sum(axis=0) for rows in self.responsibilities])
        return totals / weights[:, None], weights

    def _refit_weights(self, ratios: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Run EM from each row of `weights`. Return the gains in log-likelihood and the weights."""
        counts, weights = self.sample.weights, weights / weights.sum(axis=1, keepdims=True)
        for _ in range(_WEIGHT_STEP_COUNT):
            weights = weights * ((counts / (weights @ ratios + _MIN_DENSITY_RATIO)) @ ratios.T)
            weights /= weights.sum(axis=1, keepdims=True)
        return np.log(weights @ ratios + _MIN_DENSITY_RATIO) @ counts, weights

    def _delete_patterns(self, penalty_factor: float) -> None:
        """Delete patterns by backward elimination, with each pattern's scales held fixed."""
        if len(self._entries) == 1:
            return
        ratios, weights = self._compute_density_ratios()
        penalties = penalty_factor * self._compute_penalties()
        (baseline,), (weights,) = self._refit_weights(ratios, weights[None])
        gains, _ = self._refit_weights(ratios, (weights + 1e-12) * (1 - np.eye(len(weights))))
        margins = gains - baseline + penalties
        is_kept = np.ones(len(weights), dtype=bool)
        for index in np.argsort(-margins):
            if margins[index] > 0 and index:
                # An earlier deletion may have made this pattern necessary.
                start = (weights + 1e-12) * is_kept * (np.arange(len(weights)) != index)
                (gain,), (trial,) = self._refit_weights(ratios, start[None])
                if gain - baseline + penalties[index] > 0:
                    baseline, weights, is_kept[index] = gain, trial, False
        if not is_kept.all():
            for entry, weight in zip(self._entries, weights, strict=True):
                entry.pattern = _rescale_weights(entry.pattern, weight)
            self._entries = [self._entries[index] for index in np.flatnonzero(is_kept)]
            self.update_weights()

    def _compute_replacement_gain(
        self, indices: tuple[int, ...], entry: _Entry
    ) -> tuple[float, float]:
        """Return the gain in log-likelihood and the penalty saved, if `entry` replaces patterns."""
        ratios, weights = self._compute_density_ratios()
        pattern, pooled = entry.pattern, weights[[*indices]] @ ratios[[*indices]]
        if not self.sample.rows.has_equal_errors and pattern.rank > _MAX_DENSE_RANK:
            entry.active_rows = np.flatnonzero(pooled > _MIN_ACTIVE_RESPONSIBILITY)
        logs = np.minimum(self._get_log_likelihoods(entry) - self._offsets, _MAX_LOG_RATIO)
        ratios = np.vstack([ratios, pattern.weights @ np.exp(logs) / pattern.weight])
        starts = np.array([[*weights, 0], [*weights, pattern.weight]])
        starts[1, [*indices]] = 0
        (baseline, gain), _ = self._refit_weights(ratios, starts)
        saving = sum(self._compute_scaled_penalty(index) for index in indices)
        saving -= _compute_penalty(pattern) * self.sample.compute_design_effect(pooled)
        return float(gain - baseline), saving

    def _substitute_canonical_patterns(self) -> None:
        """Replace learned patterns by the canonical ones that they resemble, at a small loss."""
        for index, pattern in enumerate(self.patterns):
            if pattern.kind == LEARNED and pattern.rank:
                canonical = build_nearest_canonical(pattern)
                if _compute_similarity(pattern, canonical) > _MIN_CANONICAL_SIMILARITY:
                    entry = _Entry(canonical)
                    if sum(self._compute_replacement_gain((index,), entry)) > 0:
                        self._entries[index] = entry
                        self.update_weights()

    def _merge_patterns(self, penalty_factor: float) -> None:
        """Merge disjoint pairs of patterns, each with a learned one, whose rows overlap."""
        ratios, weights = self._compute_density_ratios()
        patterns = self.patterns
        totals = ratios * weights[:, None]
        overlaps = (totals * self.sample.weights) @ totals.T
        overlaps /= np.minimum.outer(weights, weights) * self.sample.total_weight
        similarities = {
            (first, second): _compute_similarity(patterns[first], patterns[second])
            for second in range(len(patterns))
            for first in range(1, second)
            if _may_merge(patterns[first], patterns[second])
        }
        pairs = [
            pair
            for pair, value in similarities.items()
            if value + overlaps[pair] > _MIN_MERGE_AFFINITY
        ]
        pairs.sort(
            key=lambda pair: -overlaps[pair] * similarities[pair] / weights[[*pair]].max() ** 0.5
        )
        merged: set[int] = set()
        new_entries, trial_count = [], 0
        for pair in pairs:
            if merged.intersection(pair) or trial_count == _MAX_MERGE_TRIAL_COUNT:
                continue
            trial_count += 1
            entry = _Entry(_pool_patterns(*(patterns[i] for i in pair)), may_split=False)
            gain, saving = self._compute_replacement_gain(pair, entry)
            if gain + penalty_factor * saving > 0:
                merged.update(pair)
                new_entries.append(entry)
        if merged:
            kept = [entry for index, entry in enumerate(self._entries) if index not in merged]
            self._entries = kept + new_entries
            self.update_weights()


def _compute_penalty(pattern: Pattern) -> float:
    if pattern.kind == NULL:
        return 0.0
    # A pattern for a single column is the best of one for each column.
    multiplicity = np.log(len(pattern.mean)) / 2 if pattern.kind == SINGLE else 0.0
    return float(_PATTERN_PENALTY + multiplicity + _PARAMETER_PENALTY * pattern.parameter_count)


def _may_merge(first: Pattern, second: Pattern) -> bool:
    if LEARNED in (first.kind, second.kind):
        return bool(first.rank and second.rank)
    return first.kind == second.kind and np.array_equal(first.loadings, second.loadings)


def _rescale_weights(pattern: Pattern, weight: float) -> Pattern:
    return replace(pattern, weights=pattern.weights * (weight / max(pattern.weight, 1e-300)))


def _compute_similarity(first: Pattern, second: Pattern) -> float:
    """Return the cosine of the angle between two covariance matrices."""
    norms = np.linalg.norm(first.covariance) * np.linalg.norm(second.covariance)
    return float((first.covariance * second.covariance).sum() / norms)


def _merge_scales(pattern: Pattern) -> Pattern:
    """Pool the components whose scales are too close to distinguish."""
    if not pattern.rank:
        return replace(pattern, scales=np.ones(1), weights=pattern.weights.sum(keepdims=True))
    order = np.argsort(pattern.scales)
    scales, weights = pattern.scales[order], np.maximum(pattern.weights[order], 1e-300)
    is_start = np.diff(np.log(scales), prepend=-np.inf) > _MIN_SCALE_SEPARATION / np.sqrt(
        pattern.rank
    )
    starts = np.flatnonzero(is_start)
    totals = np.add.reduceat(weights, starts)
    return replace(
        pattern, scales=np.add.reduceat(weights * scales, starts) / totals, weights=totals
    )


def _pool_patterns(first: Pattern, second: Pattern) -> Pattern:
    """Return one pattern with the components of both: the canonical one, or else their average."""
    pair = sorted((first, second), key=lambda pattern: pattern.kind == LEARNED)
    shares = np.array([pattern.weight for pattern in pair]) + 1e-300
    shares /= shares.sum()
    traces = np.array([np.trace(pattern.covariance) for pattern in pair])
    pooled = pair[0]
    if pooled.kind == LEARNED:
        average = sum(s / t * p.covariance for s, t, p in zip(shares, traces, pair, strict=True))
        eigenvalues, vectors = np.linalg.eigh(average)
        rank = min(first.rank + second.rank, len(eigenvalues))
        loadings = (vectors[:, -rank:] * np.sqrt(np.maximum(eigenvalues[-rank:], 0))).T
        mean = shares @ [pattern.mean for pattern in pair]
        parameter_count = max(first.parameter_count, second.parameter_count)
        pooled = replace(pooled, mean=mean, loadings=loadings, parameter_count=parameter_count)
    scales = np.concatenate([p.scales * trace for p, trace in zip(pair, traces, strict=True)])
    weights = np.concatenate([pattern.weights for pattern in pair])
    scales /= np.trace(pooled.covariance)
    return _merge_scales(replace(pooled, scales=scales, weights=weights))
