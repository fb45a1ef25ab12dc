"""Linear predictors for the prior's location and scale: their terms and their values."""

from collections import Counter
from dataclasses import dataclass, field, replace
from decimal import Decimal, InvalidOperation
from typing import Any, NamedTuple

import numpy as np

from priorfit.covariates.columns import Categories, Covariates, encode_categories
from priorfit.data.compression import compute_band_index
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, Mask, iterate_blocks
from priorfit.numerics.splines import locate_between_knots
from priorfit.validation import validate_number

#: The functions of a numeric column that a feature can be.
FORMS = ("value", "square", "missing", "spline")
# The widest clip limits, in standard deviations from the centre. With wider limits, a few rows
# would determine a coefficient that acts exponentially.
_MAX_CLIP_DISTANCE = 4.0
# Keeps the unshrunk effect of a level without information finite.
_MIN_RELIABILITY = 1e-6
# A step function is a linear feature whose clip limits are this far apart. A power of 2 is added
# exactly to a threshold that was rounded to a multiple of it.
_STEP_WIDTH = 2.0**-30
# The clip limits lie this many standard deviations outside the fitted range.
_CLIP_MARGIN = 0.25
# Rows per block of a Gram matrix, which bounds the size of the weighted copy.
_GRAM_BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Feature:
    """A numeric term: z = (value - centre) / unit, z**2 - 1, a missing indicator or a spline.

    Values are first clipped to `limits`, if set. A missing value counts as the centre.
    `prior_precision` is the precision of a zero-mean normal prior on the coefficient.
    `fitted_range` holds the minimum and maximum of the fitted values, if they are known.
    A component of a spline interpolates `values` linearly between `knots`, is constant outside
    them, and is 0 for a missing value. The components of one spline share their knots.
    """

    column: str
    form: str
    centre: float
    unit: float
    limits: tuple[float, float] | None = None
    prior_precision: float = 0.0
    fitted_range: tuple[float, float] | None = None
    knots: tuple[float, ...] = ()
    values: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        steps = np.diff(self.knots)
        has_valid_knots = len(steps) > 0 and steps.min() > 0
        if len(self.values) != len(self.knots) or (
            not has_valid_knots if self.form == "spline" else self.knots
        ):
            raise InputError(
                "a spline needs at least 2 increasing knots with a value each, and other forms "
                f"none; got form={self.form!r}, {len(self.knots)} knots, {len(self.values)} values"
            )
        if self.fitted_range is not None:
            minimum, maximum = self.fitted_range
            object.__setattr__(self, "fitted_range", (minimum, maximum))
        low, high = self.limits or (0, 0)
        for value in (self.centre, low, high, self.prior_precision, *(self.fitted_range or ())):
            validate_number("a feature's centre, limit, range or prior precision", value)
        if self.form not in FORMS or validate_number("a feature's unit", self.unit) <= 0:
            raise InputError(
                f"a feature needs a form in {FORMS} and a positive unit, "
                f"got form={self.form!r} and unit={self.unit!r}"
            )

    @property
    def label(self) -> str:
        """The name of the term in the coefficient table."""
        templates = {"value": "{}", "square": "{} squared", "missing": "{} is missing"}
        return templates.get(self.form, "{} spline").format(self.column)

    def compute_values(self, covariates: Covariates) -> Floats:
        """Return the value of the feature for each row."""
        column = self.get_column(covariates)
        if self.knots:
            return np.nan_to_num(np.interp(column, self.knots, self.values), copy=False)
        if self.form == "missing":
            return (np.isnan(column) - self.centre) / self.unit
        z = (column if self.limits is None else np.clip(column, *self.limits)) - self.centre
        z /= self.unit
        z = z * z - 1 if self.form == "square" else z
        z[np.isnan(z)] = 0
        return z

    def get_column(self, covariates: Covariates) -> Floats:
        """Return the feature's column of `covariates`, which must be numeric."""
        if isinstance(column := covariates[self.column], Categories):
            raise InputError(
                f"covariate {self.column!r} held numbers when the model was fitted, "
                "but now holds text"
            )
        return column

    def add_clip_limits(self, covariates: Covariates) -> "Feature":
        """Return this feature, clipped near the range of `covariates` and far from its centre."""
        column = covariates[self.column]
        if self.form == "missing" or isinstance(column, Categories):
            return self
        low = max(
            float(np.nanmin(column)) - _CLIP_MARGIN * self.unit,
            self.centre - _MAX_CLIP_DISTANCE * self.unit,
        )
        high = min(
            float(np.nanmax(column)) + _CLIP_MARGIN * self.unit,
            self.centre + _MAX_CLIP_DISTANCE * self.unit,
        )
        return replace(self, limits=(low, high))


@dataclass(frozen=True, eq=False)
class Factor:
    """A categorical term whose `effects` are drawn from N(0, `pooled_variance`).

    `variances` are the posterior variances of the effects. The level "" represents a missing value,
    and a level that is not in `levels` has effect 0. If `relative_variances` is set, it multiplies
    `pooled_variance` for each level, and `pooled_variance` is no longer estimated.
    """

    column: str
    levels: tuple[str, ...]
    effects: Floats
    variances: Floats
    pooled_variance: float
    relative_variances: Floats | None = None

    def __post_init__(self) -> None:
        moments = np.array([self.effects, self.variances], dtype=float)
        if moments.shape != (2, len(self.levels)) or not np.isfinite(moments).all():
            raise InputError(f"each level of {self.column!r} needs a finite effect and variance")
        if min(validate_number("pooled_variance", self.pooled_variance), moments[1].min()) < 0:
            raise InputError(f"the variances of {self.column!r} must not be negative")
        if (ratios := self.relative_variances) is not None and not (
            ratios.shape == self.effects.shape and np.all((ratios > 0) & (ratios < np.inf))
        ):
            raise InputError(f"each level of {self.column!r} needs a positive relative variance")

    @property
    def prior_variances(self) -> Floats:
        """The prior variance of each level's effect."""
        ratios = self.relative_variances
        return self.pooled_variance * (np.ones(len(self.levels)) if ratios is None else ratios)

    @property
    def label(self) -> str:
        """The name of the term in a summary."""
        return self.column

    def compute_codes(self, covariates: Covariates) -> Indices:
        """Return each row's index in `levels`, or ``len(levels)`` for an unseen level.

        A label that is not in `levels` matches the one level with the same numeric value, if any.
        """
        column = covariates[self.column]
        if not isinstance(column, Categories):
            distinct_values, inverse_indices = np.unique(column, return_inverse=True)
            normalised_values = [
                int(value) if value % 1 == 0 else value for value in distinct_values.tolist()
            ]
            column = encode_categories(normalised_values)[inverse_indices]
        indices = {level: index for index, level in enumerate(self.levels)}
        labels = (*column.levels, "")
        codes = np.array([indices.get(label, len(indices)) for label in labels])
        if len(unmatched_indices := np.flatnonzero(codes[:-1] == len(indices))):
            values = [_parse_level(level) for level in self.levels]
            counts = Counter(values)
            index_by_value = {
                value: index for index, value in enumerate(values) if counts[value] == 1
            }
            codes[unmatched_indices] = [
                index_by_value.get(_parse_level(labels[index]), len(indices))
                for index in unmatched_indices
            ]
        return codes[column.codes]

    def compute_unshrunk_effects(self) -> tuple[Floats, Floats]:
        """Return each level's effect as estimated without its prior, and the sampling variances."""
        reliability = np.maximum(1 - self.variances / self.prior_variances, _MIN_RELIABILITY)
        return self.effects / reliability, self.variances / reliability


Term = Feature | Factor


def assign_bands(widths: Floats) -> Indices:
    """Return the precision band of each of `widths`. Compression merges rows within a band."""
    return compute_band_index(np.ascontiguousarray(widths), coarseness=1)


def build_step(column: str, threshold: float) -> Feature:
    """Return the feature that is 0 up to `threshold` and 1 above it."""
    threshold = round(threshold / _STEP_WIDTH) * _STEP_WIDTH
    return Feature(column, "value", threshold, _STEP_WIDTH, (threshold, threshold + _STEP_WIDTH))


def is_step(feature: Feature) -> bool:
    """Return whether `feature` was created by `build_step`."""
    return feature.unit == _STEP_WIDTH and feature.limits == (
        feature.centre,
        feature.centre + _STEP_WIDTH,
    )


class Basis(NamedTuple):
    """A predictor's terms, evaluated on data.

    `matrix` has shape (1 + feature_count, row_count), and its first row is the intercept. `codes`
    has each row's level index for each factor.
    """

    matrix: Floats
    codes: list[Indices]


@dataclass(frozen=True, eq=False)
class LinearPredictor:
    """An intercept and a coefficient for each feature, their covariance, and any factors."""

    features: tuple[Feature, ...] = ()
    coefficients: Floats = field(default_factory=lambda: np.zeros(1))
    covariance: Floats = field(default_factory=lambda: np.zeros((1, 1)))
    factors: tuple[Factor, ...] = ()

    def __post_init__(self) -> None:
        size = len(self.features) + 1
        if self.coefficients.shape != (size,) or self.covariance.shape != (size, size):
            raise InputError(
                f"expected coefficients of shape {(size,)} and covariance of shape {(size, size)} "
                f"for an intercept and {len(self.features)} features, "
                f"got {self.coefficients.shape} and {self.covariance.shape}"
            )
        if not (np.isfinite(self.coefficients).all() and np.isfinite(self.covariance).all()):
            raise InputError("a predictor's coefficients and covariance must be finite")
        for column, indices in self.spline_indices.items():
            if len({self.features[index - 1].knots for index in indices}) > 1:
                raise InputError(f"the components of the spline in {column!r} differ in knots")

    @property
    def spline_indices(self) -> dict[str, list[int]]:
        """The indices of the coefficients of each spline, by its column."""
        indices: dict[str, list[int]] = {}
        for index, feature in enumerate(self.features, 1):
            if feature.knots:
                indices.setdefault(feature.column, []).append(index)
        return indices

    def compute_spline(
        self, column: str, include_linear_term: bool = True
    ) -> tuple[Floats, Floats, Floats]:
        """Return the knots of the spline in `column`, and its values and standard errors there.

        The spline and the column's linear term are confounded: only their sum is interpretable.
        """
        knots = np.array(self.features[self.spline_indices[column][0] - 1].knots)
        forms = ("spline", "value") if include_linear_term else ("spline",)
        components = np.zeros((len(self.coefficients), len(knots)))
        for component, feature in zip(components[1:], self.features, strict=True):
            if feature.column == column and feature.form in forms:
                component[:] = feature.compute_values({column: knots})
        variances = np.sum(self.covariance @ components * components, axis=0)
        return knots, self.coefficients @ components, np.sqrt(np.maximum(variances, 0))

    def is_in_spline(self, feature: Feature) -> bool:
        """Return whether the values of `compute_spline` include `feature`."""
        return feature.form in ("spline", "value") and feature.column in self.spline_indices

    @property
    def terms(self) -> tuple[Term, ...]:
        """The features and the factors."""
        return (*self.features, *self.factors)

    @property
    def effective_df(self) -> float:
        """The effective number of coefficients without the intercept. Shrunk levels count less."""
        factor_dfs = [
            np.sum(1 - factor.variances / factor.prior_variances)
            for factor in self.factors
            if factor.pooled_variance
        ]
        return len(self.features) + float(sum(factor_dfs))

    def build_basis(self, covariates: Covariates, row_count: int) -> Basis:
        """Evaluate the terms on `covariates`."""
        matrix = np.ones((len(self.coefficients), row_count))
        for values, feature in zip(matrix[1:], self.features, strict=True):
            if not feature.knots:
                values[:] = feature.compute_values(covariates)
        # The components of a spline share one search for each row's interval.
        for indices in self.spline_indices.values():
            first = self.features[indices[0] - 1]
            column = first.get_column(covariates)
            intervals, fractions = locate_between_knots(column, np.array(first.knots))
            missing_rows = np.flatnonzero(np.isnan(column))
            for index in indices:
                values = np.array(self.features[index - 1].values)
                matrix[index] = values[intervals] + fractions * np.diff(values)[intervals]
                matrix[index, missing_rows] = 0
        return Basis(matrix, [factor.compute_codes(covariates) for factor in self.factors])

    def compute_values(self, basis: Basis) -> Floats:
        """Return the predictor for each row, or a scalar if it has no term."""
        if not self.terms:
            return np.asarray(self.coefficients[0])
        values = self.coefficients @ basis.matrix
        for factor, codes in zip(self.factors, basis.codes, strict=True):
            values += np.append(factor.effects, 0)[codes]
        return values

    def compute_variances(self, basis: Basis) -> Floats:
        """Return the estimation variance of each row's value, excluding the intercept's."""
        variances = np.empty(basis.matrix.shape[1])
        for rows in iterate_blocks(len(variances)):
            matrix = basis.matrix[1:, rows]
            variances[rows] = np.einsum("kn,kn->n", self.covariance[1:, 1:] @ matrix, matrix)
        # Round-off, or an edited model file, can make the covariance indefinite.
        np.maximum(variances, 0, out=variances)
        for factor, codes in zip(self.factors, basis.codes, strict=True):
            variances += np.append(factor.variances, factor.pooled_variance)[codes]
        return variances

    def add_term(self, term: Term) -> "LinearPredictor":
        """Return a copy with `term` appended. A feature gets the coefficient 0."""
        if isinstance(term, Factor):
            return replace(self, factors=(*self.factors, term))
        padded_arrays = np.pad(self.coefficients, (0, 1)), np.pad(self.covariance, (0, 1))
        return LinearPredictor((*self.features, term), *padded_arrays, self.factors)

    def select_coefficients(self, is_kept: Mask) -> "LinearPredictor":
        """Return a copy with only the coefficients in `is_kept`, which includes the intercept."""
        kept = np.flatnonzero(is_kept)
        return LinearPredictor(
            tuple(self.features[index - 1] for index in kept[1:]),
            self.coefficients[kept],
            self.covariance[np.ix_(kept, kept)],
            self.factors,
        )

    def remove_column(self, column: str) -> "LinearPredictor":
        """Return a copy without the terms of `column`."""
        is_kept = np.array([True, *(feature.column != column for feature in self.features)])
        factors = tuple(factor for factor in self.factors if factor.column != column)
        return replace(self.select_coefficients(is_kept), factors=factors)

    def replace_intercept(self, intercept: float) -> "LinearPredictor":
        """Return a copy whose intercept is `intercept`."""
        return replace(self, coefficients=np.append(intercept, self.coefficients[1:]))

    def interpolate_from(self, start: "LinearPredictor", step_length: float) -> "LinearPredictor":
        """Return the predictor at the fraction `step_length` of the line from `start` to self."""
        factors = tuple(
            replace(new, effects=old.effects + step_length * (new.effects - old.effects))
            for old, new in zip(start.factors, self.factors, strict=True)
        )
        coefficients = start.coefficients + step_length * (self.coefficients - start.coefficients)
        return replace(self, coefficients=coefficients, factors=factors)

    def compute_penalty(self, ridge: float) -> float:
        """Return the negative log prior of the coefficients and effects, less a constant."""
        squares = [np.sum(factor.effects**2 / factor.prior_variances) for factor in self.factors]
        return float(self.get_precisions(ridge) @ self.coefficients**2 + sum(squares)) / 2

    def get_precisions(self, ridge: float) -> Floats:
        """Return the prior precision of each coefficient; the intercept's is 0."""
        return np.array([0, *(ridge + feature.prior_precision for feature in self.features)])


def build_incidence_matrix(factors: tuple[Factor, ...], codes: list[Indices]) -> Any:
    """Return the sparse indicators of the levels of `factors`, as (level_count, row_count)."""
    from scipy import sparse

    starts = np.cumsum([0, *(len(factor.levels) for factor in factors)])
    level_indices = np.column_stack(codes) + starts[:-1]
    column_pointers = np.arange(0, level_indices.size + 1, len(factors))
    return sparse.csc_array(
        (np.ones(level_indices.size), level_indices.ravel(), column_pointers),
        shape=(starts[-1], len(level_indices)),
    )


def compute_gram_matrix(matrix: Floats, weights: Floats) -> Floats:
    """Return ``(matrix * weights) @ matrix.T``, without a full weighted copy of `matrix`."""
    sums = np.zeros((len(matrix), len(matrix)))
    for rows in iterate_blocks(len(weights), _GRAM_BLOCK_ROWS):
        sums += (matrix[:, rows] * weights[rows]) @ matrix[:, rows].T
    return sums


def _parse_level(label: str) -> Decimal | str:
    """Return the number that `label` spells, with booleans as 0 and 1, or else `label` itself."""
    try:
        value = Decimal({"false": "0", "true": "1"}.get(label.lower(), label))
    except InvalidOperation:
        return label
    return value if value.is_finite() else label
