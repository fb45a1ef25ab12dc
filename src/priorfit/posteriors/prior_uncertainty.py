"""Intervals and sign rates that allow for the estimation error of a fitted prior.

Both derive from the maximum of each tail probability over several plausible priors.
`PriorUncertainty` holds those priors, as a model file stores them.
"""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from priorfit.data.base import Data, Kind
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, RowSelector, iterate_blocks
from priorfit.posteriors.arguments import mask_rows
from priorfit.posteriors.evaluator import (
    NO_ARGUMENT,
    PosteriorQuery,
    build_quantile_query,
    build_range_query,
    build_tail_query,
    compute_interval_probabilities,
    evaluate_maximum,
    evaluate_posterior,
    select_argument,
)
from priorfit.posteriors.row_priors import RowPriors
from priorfit.posteriors.sources import FixedPriorSource, NullBounds, PosteriorSource
from priorfit.priors import Discrete, Members, Mixture, Prior
from priorfit.priors.mixture_batch import MixtureBatch
from priorfit.validation import validate_float_array, validate_number

# An atom with less mass changes sign rates too little to justify a pass over the rows.
_MIN_NULL_PROPORTION = 0.01
# The weight of the fitted prior in the blurred prior of a row narrower than `resolution_limit`.
_FITTED_PRIOR_WEIGHT = 0.3
# Bounds contain the quantiles this far on either side of 1/2, so that interpolation error does
# not put the median outside them.
_MEDIAN_MARGIN = 1e-4
# The fraction of the mass near a null that a guard prior moves onto it. The rest stays, so that a
# sufficiently precise row can still be distinguished from the null.
_MOVED_FRACTION = 0.98


class NullGuard(NamedTuple):
    """A prior with mass `null_proportion` at `null`, which is otherwise `non_null_prior`."""

    null: float
    null_proportion: float
    non_null_prior: Prior


class GuardTable(NamedTuple):
    """Guard priors fitted on a grid of null values, for interpolation at any other null.

    For each of the sorted `nulls`, `weights` holds the mass of the atom at that null and then those
    of the members of `priors`.
    """

    nulls: tuple[float, ...] = ()
    weights: tuple[tuple[float, ...], ...] = ()
    priors: tuple[Prior, ...] = ()

    @classmethod
    def from_values(cls, nulls: object, weights: object, priors: object) -> "GuardTable":
        """Return the table with these entries, or raise `InputError` if they are inconsistent."""
        if not isinstance(priors, list | tuple) or not all(isinstance(p, Prior) for p in priors):
            raise InputError("the guard table's priors must be a list of priors")
        null_grid = validate_float_array("nulls", nulls)  # type: ignore[arg-type]
        weight_matrix = validate_float_array("weights", weights)  # type: ignore[arg-type]
        if not (null_grid.size or weight_matrix.size or priors):
            return cls()
        if (
            null_grid.ndim != 1
            or not np.isfinite(null_grid).all()
            or (np.diff(null_grid) < 0).any()
        ):
            raise InputError("the guard table's nulls must be finite and increasing")
        shape = len(null_grid), 1 + sum(map(count_members, priors))
        if weight_matrix.shape != shape or not ((weight_matrix >= 0) & (weight_matrix <= 1)).all():
            raise InputError(f"the guard table's weights must be in [0, 1], with shape {shape}")
        if not weight_matrix[:, 1:].any(axis=1).all():
            raise InputError("the guard table's weights must include a member for every null")
        return cls(
            tuple(null_grid.tolist()), tuple(map(tuple, weight_matrix.tolist())), tuple(priors)
        )

    def interpolate_guard(self, low: Floats, high: Floats) -> NullGuard | None:
        """Return the guard with the largest atom in [`low`, `high`], unless that is negligible."""
        if not self.nulls:
            return None
        columns, candidates = np.transpose(self.weights), np.clip(self.nulls, low, high)
        null_proportions = np.interp(candidates, self.nulls, columns[0], left=0, right=0)
        if null_proportions.max() < _MIN_NULL_PROPORTION:
            return None
        null = float(candidates[null_proportions.argmax()])
        member_weights = np.array([np.interp(null, self.nulls, column) for column in columns[1:]])
        return NullGuard(
            null, float(null_proportions.max()), mix_members(self.priors, member_weights)
        )


def count_members(prior: Prior) -> int:
    """Return the number of members in all parts of `prior`."""
    return sum(len(part.weights) for part in prior.batch.parts)


def mix_members(priors: Sequence[Prior], weights: Floats) -> Prior:
    """Return the mixture of the `priors`' members with new `weights`, in the order of the parts."""
    parts = [part for prior in priors for part in prior.batch.parts]
    splits = np.split(weights, np.cumsum([len(part.weights) for part in parts[:-1]], dtype=int))
    pairs = [(part, split) for part, split in zip(parts, splits, strict=True) if split.any()]
    members = [Members.of(part.component, split) for part, split in pairs]
    return Mixture(members, [split.sum() for _, split in pairs])


@dataclass(frozen=True)
class PriorUncertainty:
    """Priors that fit the data about as well as the fitted one, and give conservative bounds.

    Attributes
    ----------
    blurred : Prior
        The fitted prior, smoothed to remove the detail that the rows cannot resolve.
    resolution_limit : float
        For a row of smaller width, `blurred` is mixed with the fitted prior.
    guard : Prior or None
        The prior with the most mass at the likelihood's default null that the rows allow.
    margin : float
        For any other null, the guard is the fitted prior with its mass within this distance of
        the null, on the stabilised scale, moved onto the null.
    guard_table : GuardTable
        If not empty, the source of a second guard for such a null, which was fitted to the rows.
        A fitted prior whose family has no atom at that null has little mass within `margin`.
    """

    blurred: Prior
    resolution_limit: float
    guard: Prior | None
    margin: float
    guard_table: GuardTable = GuardTable()  # noqa: RUF009

    def __post_init__(self) -> None:
        if not isinstance(self.blurred, Prior) or not isinstance(self.guard, Prior | None):
            raise InputError("blurred and guard must be priors")
        for name, value in (("resolution_limit", self.resolution_limit), ("margin", self.margin)):
            if validate_number(name, value) < 0:
                raise InputError(f"{name} must not be negative, but it is {value!r}")
        if not isinstance(self.guard_table, list | tuple) or len(self.guard_table) != 3:
            raise InputError("guard_table must be a list of nulls, weights and priors")
        object.__setattr__(self, "guard_table", GuardTable.from_values(*self.guard_table))

    @property
    def allows_exact_null(self) -> bool:
        """Whether theta can equal a null value exactly. False under `Auto(null_guard=False)`."""
        return self.guard is not None or self.margin > 0

    def group_rows_by_blurred_prior(
        self, data: Data, fitted_prior: Prior
    ) -> list[tuple[RowSelector, Prior]]:
        """Return groups of the rows of `data`, each with its blurred prior."""
        with np.errstate(divide="ignore"):
            is_precise = np.broadcast_to(
                data.compute_effective_width() < self.resolution_limit, len(data)
            )
        if not is_precise.any():
            return [(slice(None), self.blurred)]
        # These rows can resolve detail that the smoothing removes.
        mixed_prior = Mixture(
            [self.blurred, fitted_prior], [1 - _FITTED_PRIOR_WEIGHT, _FITTED_PRIOR_WEIGHT]
        )
        return [(is_precise, mixed_prior), (~is_precise, self.blurred)]


class CalibratedSource(PosteriorSource):
    """Base class for sources whose intervals, lfsr and lfdr allow for estimation error."""

    #: The latest null and its signed lfsr, which `align_bounds` reuses. float32 halves the memory.
    _lfsr_cache: tuple[NullBounds, np.typing.NDArray[np.floating]] | None = None

    @property
    @abstractmethod
    def allows_exact_null(self) -> bool:
        """False if an atom at a point null represents a narrow peak, half on each side."""

    @abstractmethod
    def compute_null_probabilities(self, query: PosteriorQuery, null: NullBounds) -> Floats:
        """Return the maximum over the plausible priors, for a tail or range `query` at `null`."""

    def compute_lfsr(self, null: NullBounds) -> Floats:
        signed_lfsr = self._compute_signed_lfsr(null)
        return np.abs(signed_lfsr, out=signed_lfsr)

    def compute_lfdr(self, null: NullBounds) -> Floats:
        if self._is_impossible_null(null):
            return mask_rows(np.zeros(len(self)), self.data, Kind.MISSING)
        return self.compute_null_probabilities(build_range_query(*null), null)[0]

    def align_bounds(self, bounds: Floats, level: float, null: NullBounds) -> None:
        (low, high), tail = null, compute_interval_probabilities(level)[0]
        cached_null, signed_lfsr = self._lfsr_cache or (None, NO_ARGUMENT)
        # Rounding is monotonic, so float32 decides every comparison with `tail` except a tie.
        if cached_null != null or (np.abs(signed_lfsr) == np.float32(tail)).any():
            signed_lfsr = self._compute_signed_lfsr(null)
        below_null, above_null = np.nextafter(low, -np.inf), np.nextafter(high, np.inf)
        for rows in iterate_blocks(len(self)):
            (lower, upper), rates = bounds[:, rows], signed_lfsr[rows].astype(float)
            is_disjoint = (lower > high) | (upper < low)
            extended = np.flatnonzero(is_disjoint & (np.abs(rates) >= tail))
            lower[extended] = np.minimum(lower[extended], high)
            upper[extended] = np.maximum(upper[extended], low)
            clipped = np.flatnonzero(~is_disjoint & (np.abs(rates) < tail))
            is_negative = np.signbit(rates[clipped])
            for end in (lower, upper):
                end[clipped] = np.where(
                    is_negative,
                    np.minimum(end[clipped], below_null),
                    np.maximum(end[clipped], above_null),
                )

    def _compute_signed_lfsr(self, null: NullBounds) -> Floats:
        """Return the lfsr, negated where theta is more probably below the null than above it."""
        query = replace(build_tail_query(*null), reduce_outputs=_select_signed_tail)
        signed_lfsr = self.compute_null_probabilities(query, null)[0]
        if self._is_impossible_null(null):
            np.clip(signed_lfsr, -0.5, 0.5, out=signed_lfsr)
        mask_rows(signed_lfsr, self.data, Kind.EXACT)
        self._lfsr_cache = null, signed_lfsr.astype(np.float32)
        return signed_lfsr

    def _is_impossible_null(self, null: NullBounds) -> bool:
        support_low, support_high = self.data.support
        return not self.allows_exact_null and bool(support_low < null[0] == null[1] < support_high)

    def _clear_cache(self) -> None:
        self._lfsr_cache = None


class UncertainPriorSource(CalibratedSource, FixedPriorSource):
    """Rows that share a fitted prior, whose estimation error `uncertainty` describes.

    Each tail probability at the null is the maximum under the fitted, blurred and guard priors.
    An interval comes from the blurred prior, extended to the median and aligned with the lfsr.
    Every other summary comes from the fitted prior.
    """

    def __init__(self, data: Data, prior: Prior, uncertainty: PriorUncertainty) -> None:
        super().__init__(data, prior)
        self.uncertainty = uncertainty

    @property
    def allows_exact_null(self) -> bool:
        return self.uncertainty.allows_exact_null

    def build_row_priors(self) -> RowPriors:
        return RowPriors(self.data, self.prior, lambda: self.uncertainty.blurred, is_exact=True)

    def compute_bounds(self, level: float) -> Floats:
        def adjust_bounds(rows: Data, bounds: Floats) -> None:
            query, indices = build_median_extension_query(bounds)
            bounds[:] = evaluate_posterior(self.replace_data(rows), query, indices)

        query = build_quantile_query(compute_interval_probabilities(level))
        return self.evaluate_blurred(replace(query, adjust_values=adjust_bounds))

    def compute_null_probabilities(self, query: PosteriorQuery, null: NullBounds) -> Floats:
        (low, high), guard, default_null = null, self.uncertainty.guard, self.data.default_null
        priors = [self.prior]
        if default_null is None or not low <= default_null <= high:
            guard = self._build_margin_guard(null) if self.uncertainty.margin else None
            if fitted_guard := self.uncertainty.guard_table.interpolate_guard(low, high):
                location, weight, remainder = fitted_guard
                priors.append(Mixture([Discrete([location]), remainder], [weight, 1 - weight]))
        elif guard is not None and low == high:
            # This guard was fitted to the data, so the blurred prior would add only a third pass.
            return evaluate_maximum([self, FixedPriorSource(self.data, guard)], query)
        priors += [] if guard is None else [guard]
        return self.evaluate_blurred(query, NO_ARGUMENT, priors)

    def evaluate_blurred(
        self,
        query: PosteriorQuery,
        argument: Floats = NO_ARGUMENT,
        other_priors: Sequence[Prior] = (),
    ) -> Floats:
        """Return the maximum of each output under the blurred prior and the `other_priors`."""

        def evaluate_group(data: Data, blurred_prior: Prior, group_argument: Floats) -> Floats:
            distinct_priors = {id(prior): prior for prior in (blurred_prior, *other_priors)}
            sources = [FixedPriorSource(data, prior) for prior in distinct_priors.values()]
            return evaluate_maximum(sources, query, group_argument)

        groups = self.uncertainty.group_rows_by_blurred_prior(self.data, self.prior)
        if len(groups) == 1:
            return evaluate_group(self.data, groups[0][1], argument)
        values = np.empty((1 if query.reduce_outputs else query.output_count, len(self)))
        for rows, prior in groups:
            data = self.data.take(rows)
            values[:, rows] = evaluate_group(data, prior, select_argument(argument, rows))
        return values

    def _build_margin_guard(self, null: NullBounds) -> Prior:
        """Return the fitted prior, with its mass within the margin of `null` moved onto it."""
        data, ends = self.data, np.clip(null, *self.data.support)
        with np.errstate(divide="ignore"):
            outer_ends = data.stabilise(ends) + self.uncertainty.margin * np.array([-1, 1])
        outer_ends = data.unstabilise(np.clip(outer_ends, *data.get_stabilised_support()))
        bands = np.sort([outer_ends, ends], axis=0).T
        parts: list[Prior] = []
        part_weights, moved_weights = [], np.zeros(2)
        for weights, component in self.prior.batch.parts:
            fractions = np.hstack([component.compute_interval_probability(*band) for band in bands])
            fractions *= _MOVED_FRACTION / np.maximum(fractions.sum(axis=1, keepdims=True), 1)
            moved_weights += weights[:, 0] @ fractions
            remaining_weights = weights[:, 0] * (1 - fractions.sum(axis=1))
            if remaining_weights.any():
                parts.append(Members.of(component, remaining_weights))
                part_weights.append(remaining_weights.sum())
        has_mass = moved_weights > 0
        parts += [Discrete([end]) for end in ends[has_mass]]
        return Mixture(parts, [*part_weights, *moved_weights[has_mass]])


def build_median_extension_query(bounds: Floats) -> tuple[PosteriorQuery, Floats]:
    """Return the query, with its argument, that widens `bounds` to contain each row's median.

    `bounds` has shape (2, row_count). The median lies within one sd of the mean, so most rows need
    neither a tail probability nor a quantile search.
    """
    tail = 0.5 - _MEDIAN_MARGIN

    def extend_bounds(batch: MixtureBatch, row_indices: Floats) -> Floats:
        extended = bounds[:, row_indices.astype(np.intp)]
        lower, upper = extended
        mean, sd = batch.compute_moments()
        with np.errstate(invalid="ignore"):
            low_rows, high_rows = (
                np.flatnonzero(~(distance > sd)) for distance in (mean - lower, upper - mean)
            )
        if len(low_rows):
            below = batch.take(low_rows).cdf(np.nextafter(lower[low_rows], -np.inf))
            if len(rows := low_rows[below > tail]):
                lower[rows] = np.minimum(lower[rows], batch.take(rows).quantile(np.array(tail)))
        if len(high_rows):
            above = batch.take(high_rows).sf(upper[high_rows])
            if len(rows := high_rows[above > tail]):
                upper[rows] = np.maximum(upper[rows], batch.take(rows).quantile(np.array(1 - tail)))
        return extended

    query = PosteriorQuery(extend_bounds, None, 2, allows_condensed_prior=True)
    return query, np.arange(float(bounds.shape[1]))


def _select_signed_tail(tails: Floats) -> Floats:
    below, above = tails
    return np.copysign(np.minimum(below, above), above - below)
