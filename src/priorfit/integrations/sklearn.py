"""A scikit-learn transformer that encodes each category by the posterior mean of the target."""

from decimal import Decimal
from itertools import repeat
from numbers import Integral, Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from priorfit.data import Binomial, Normal
from priorfit.data.columns import (
    convert_columns,
    reject_rows,
    to_float64,
    validate_counts,
    validate_finite,
)
from priorfit.design.labels import encode_labels, get_frame_columns, is_library_instance
from priorfit.errors import InputError, RowError, format_missing_extra
from priorfit.families.base import Family
from priorfit.fitting import fit
from priorfit.models.group_means import compute_group_statistics
from priorfit.numerics.arrays import Floats, Indices, RowSelector

try:
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.model_selection import check_cv
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.metadata_routing import get_routing_for_object
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(format_missing_extra("TargetEncoder", "sklearn")) from error

_TARGET_TYPES = ("auto", "continuous", "binary", "multiclass")
# After a feature's categories, its encoding has a row for unseen labels and one for missing values.
_EXTRA_CATEGORY_COUNT = 2


class _Target(NamedTuple):
    """A validated target. `values` are numbers if it is continuous, else indices of `classes`."""

    target_type: str
    values: Any
    classes: list[Any]
    frequencies: Floats | None

    @property
    def output_count(self) -> int:
        """The number of columns that encode one feature."""
        return len(self.classes) if self.target_type == "multiclass" else 1

    def select_rows(self, rows: RowSelector) -> Self:
        frequencies = None if self.frequencies is None else self.frequencies[rows]
        return self._replace(values=self.values[rows], frequencies=frequencies)


class TargetEncoder(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Encode each category by the posterior mean of the target, under a prior for each feature.

    With the default normal prior N(m, v), n rows with mean y and noise variance s2 are encoded as
    ``m + (y - m) * v / (v + s2 / n)``. With the default Beta(a, b) prior for classes, k of n rows
    are encoded as ``(a + k) / (a + b + n)``. Missing values form a category, and unseen categories
    get the prior mean.

    Use `fit_transform`, which is cross-fitted, for the rows that train a model.
    ``fit(X, y).transform(X)`` leaks each row's target into its encoding.

    Parameters
    ----------
    family : str or Family, optional
        Any prior family that `pf.fit` accepts. The default is "normal" for a continuous target and
        "beta" for classes.
    target_type : {"auto", "continuous", "binary", "multiclass"}, default "auto"
        "auto" treats floats other than 0 and 1, and more than two distinct integers, as continuous.
    cv : int, splitter or iterable of splits, default 5
        Folds for `fit_transform`. An integer gives shuffled folds, stratified for classes. Other
        splits must put each row in exactly one test fold.
    random_state : int, RandomState or None, default 0
        Seed of the shuffle if `cv` is an integer.

    Attributes
    ----------
    categories_ : list of ndarray
        The sorted categories of each feature.
    encodings_ : list of ndarray of shape (category_count + 2, output_count)
        The encodings of each feature. The last two rows are for unseen and for missing values.
    target_type_ : str
        The type of the target, with "auto" resolved.
    classes_ : ndarray or None
        The class labels, or None for a continuous target.

    Examples
    --------
    >>> X, y = [["a"]] * 4 + [["b"]] * 4, [1.0, 3.0, 1.0, 3.0, 5.0, 7.0, 5.0, 7.0]
    >>> TargetEncoder().fit(X, y).transform([["a"], ["b"], ["new"]]).round(2).ravel()
    array([2.24, 5.76, 4.  ])
    """

    def __init__(
        self,
        family: str | Family | None = None,
        *,
        target_type: str = "auto",
        cv: Any = 5,
        random_state: Any = 0,
    ) -> None:
        self.family = family
        self.target_type = target_type
        self.cv = cv
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Estimate each category's encoding from all rows.

        Parameters
        ----------
        X : array_like or data frame of shape (row_count, feature_count)
            Categorical features.
        y : array_like of shape (row_count,)
            The target.
        sample_weight : array_like of shape (row_count,), optional
            Integer frequency of each row.
        groups : array_like of shape (row_count,), optional
            Ignored; accepted for consistency with `fit_transform`.

        Returns
        -------
        TargetEncoder
            This encoder, fitted.

        Examples
        --------
        >>> TargetEncoder().fit([["a"], ["b"]] * 2, [1.0, 5.0, 3.0, 7.0]).categories_
        [array(['a', 'b'], dtype=object)]
        """
        self._fit_encodings(X, y, sample_weight)
        return self

    def fit_transform(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None
    ) -> Floats:
        """Fit the encoder, and encode each row from the other folds only, including the prior.

        Parameters
        ----------
        X : array_like or data frame of shape (row_count, feature_count)
            Categorical features.
        y : array_like of shape (row_count,)
            The target.
        sample_weight : array_like of shape (row_count,), optional
            Integer frequency of each row.
        groups : array_like of shape (row_count,), optional
            Group labels for the `cv` splitter.

        Returns
        -------
        ndarray of shape (row_count, feature_count * output_count)
            Cross-fitted encodings. `output_count` is the number of classes of a multiclass target,
            and otherwise 1.

        Examples
        --------
        >>> TargetEncoder(cv=2).fit_transform([["a"], ["b"]] * 4, np.arange(8.0)).shape
        (8, 1)
        """
        feature_codes, target = self._fit_encodings(X, y, sample_weight)
        encoded = np.empty((len(target.values), len(feature_codes), target.output_count))
        for train, test in self._build_splits(target, groups):
            train_target = target.select_rows(train)
            frequencies = train_target.frequencies
            if not len(train) or (frequencies is not None and not frequencies.any()):
                raise InputError(
                    "cross-fitting needs rows of positive weight outside every fold, "
                    f"but one has none (n_samples = {len(encoded)})"
                )
            for index, codes in enumerate(feature_codes):
                category_count = len(self.encodings_[index])
                means = _fit_category_means(train_target, codes[train], category_count, self.family)
                encoded[test, index] = means[codes[test]]
        return encoded.reshape(len(encoded), -1)

    def transform(self, X: Any) -> Floats:
        """Encode new rows with the encodings that were fitted to all training rows.

        Parameters
        ----------
        X : array_like or data frame of shape (row_count, feature_count)
            Categorical features.

        Returns
        -------
        ndarray of shape (row_count, feature_count * output_count)
            The encodings, with the columns of `fit_transform`.

        Examples
        --------
        >>> encoder = TargetEncoder().fit([["a"], ["b"]] * 2, [1.0, 5.0, 3.0, 7.0])
        >>> encoder.transform([["unseen"]]).round(2)
        array([[4.]])
        """
        check_is_fitted(self)
        blocks = []
        for (labels, codes), categories, means in zip(
            self._encode_features(X, reset=False), self.categories_, self.encodings_, strict=True
        ):
            unseen_index = len(categories)
            index_by_category = dict(zip(categories, range(unseen_index), strict=True))
            # The final entry maps the code -1 to the encoding of missing values.
            indices = [*map(index_by_category.get, labels, repeat(unseen_index)), -1]
            blocks.append(means[indices][codes])
        return np.hstack(blocks)

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the names of the output columns.

        Parameters
        ----------
        input_features : array_like of str, optional
            Feature names. The default is those seen in `fit`, or else "x0", "x1" and so on.

        Returns
        -------
        ndarray of str
            The feature names, or "{feature}_{class}" for each class of a multiclass target.

        Examples
        --------
        >>> encoder = TargetEncoder().fit([["a"], ["b"]] * 2, [1.0, 5.0, 3.0, 7.0])
        >>> encoder.get_feature_names_out(["shop"])
        array(['shop'], dtype=object)
        """
        check_is_fitted(self)
        names = super().get_feature_names_out(input_features)
        if self.target_type_ != "multiclass":
            return names
        return np.array([f"{name}_{label}" for name in names for label in self.classes_], object)

    def get_metadata_routing(self) -> Any:
        """Request `groups` if the `cv` splitter does, unless `set_fit_request` overrides that.

        Returns
        -------
        sklearn.utils.metadata_routing.MetadataRequest
            The metadata that each method requests.

        Examples
        --------
        >>> from sklearn.model_selection import GroupKFold
        >>> TargetEncoder(cv=GroupKFold()).get_metadata_routing().fit.requests["groups"]
        True
        """
        routing = super().get_metadata_routing()
        if routing.fit.requests.get("groups") is None:
            uses_groups = get_routing_for_object(self.cv).consumes("split", ["groups"])
            routing.fit.add_request(param="groups", alias=bool(uses_groups))
        return routing

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.allow_nan = True
        return tags

    def _fit_encodings(self, X: Any, y: Any, sample_weight: Any) -> tuple[list[Indices], _Target]:
        """Set the fitted attributes, and return each feature's codes and the validated target."""
        if y is None:
            raise InputError("TargetEncoder requires y to be passed, but the target y is None")
        features = self._encode_features(X, reset=True)
        is_categorical = str(getattr(y, "dtype", "")) == "category"
        # scikit-learn would convert a series of nullable integers to floats.
        y = y.to_numpy() if is_library_instance(y, "pandas", "Series") else y
        y, row_count = column_or_1d(y, warn=True), len(features[0][1])
        if len(y) != row_count:
            raise InputError(f"X has {row_count:,} rows but y has {len(y):,}: they must be equal")
        frequencies = _validate_sample_weight(sample_weight, row_count)
        target = _validate_target(y, self.target_type, frequencies, is_categorical)
        feature_codes, encodings = [], []
        for labels, codes in features:
            category_count = len(labels) + _EXTRA_CATEGORY_COUNT
            # The modulus maps the missing code -1 to the last category.
            feature_codes.append(codes % category_count)
            encodings.append(
                _fit_category_means(target, feature_codes[-1], category_count, self.family)
            )
        self.encodings_ = encodings
        self.categories_ = [np.fromiter(labels, object, len(labels)) for labels, _ in features]
        self.target_type_ = target.target_type
        self.classes_: Any = np.array(target.classes) if target.classes else None
        return feature_codes, target

    def _encode_features(self, X: Any, reset: bool) -> list[tuple[list[Any], Indices]]:
        # A frame is read by column, since one array would convert every label to an object.
        columns = get_frame_columns(X)
        if columns is None:
            dtype = object if isinstance(X, list | tuple) else None
            X = check_array(X, dtype=dtype, ensure_all_finite=False, estimator=self)
            columns = list(X.T)
        elif not all(X.shape):
            raise InputError(f"X must have a row and a column, but it has shape {X.shape}")
        validate_data(self, X, reset=reset, skip_check_array=True)
        return [
            encode_labels(column, name=f"column {index} of X")
            for index, column in enumerate(columns)
        ]

    def _build_splits(self, target: _Target, groups: Any) -> list[tuple[Indices, Indices]]:
        row_count = len(target.values)
        if not isinstance(self.cv, Integral):
            try:
                splitter = check_cv(self.cv)
            except ValueError:
                requirement = "must be a number of folds, a splitter or a list of splits"
                raise RowError("cv", None, self.cv, requirement) from None
            splits = list(splitter.split(np.empty((row_count, 0)), target.values, groups))
            test_indices = np.sort(np.concatenate([[], *(test for _, test in splits)]))
            if not np.array_equal(test_indices, np.arange(row_count)):
                raise InputError("cv must put each row in exactly one test fold")
            if any(np.isin(test, train).any() for train, test in splits):
                raise InputError("cv trains on rows that it tests, which would leak their targets")
            return splits
        fold_count = int(self.cv)
        if fold_count < 2:
            raise RowError("cv", None, self.cv, "must be at least 2")
        if groups is not None:
            raise InputError("groups needs a splitter that uses them, such as cv=GroupKFold()")
        order = check_random_state(self.random_state).permutation(row_count)
        if target.classes:
            # Round-robin assignment in order of class stratifies the folds.
            class_codes = target.values.astype(np.min_scalar_type(len(target.classes)))
            order = order[np.argsort(class_codes[order], kind="stable")]
        fold_indices = np.empty(row_count, dtype=np.min_scalar_type(fold_count))
        fold_indices[order] = np.arange(row_count) % fold_count
        return [
            (np.flatnonzero(fold_indices != fold), np.flatnonzero(fold_indices == fold))
            for fold in range(min(fold_count, row_count))
        ]


def _validate_sample_weight(sample_weight: Any, row_count: int) -> Floats | None:
    if sample_weight is None:
        return None
    name = "sample_weight"
    column = convert_columns(X=np.empty(row_count), sample_weight=sample_weight)[0][name]
    frequencies = np.broadcast_to(to_float64(column), row_count)
    reject_rows(name, "must not be missing", np.isnan, frequencies)
    validate_counts(f"{name}, which is a frequency,", frequencies)
    if not frequencies.any():
        raise InputError("every sample_weight is zero")
    return frequencies


def _validate_target(
    y: Any, target_type: str, frequencies: Floats | None, is_categorical: bool
) -> _Target:
    """Convert `y` to numbers or class codes, inferring a `target_type` of "auto" from its dtype.

    `is_categorical` is True if `y` came from a categorical column, whose numbers are labels.
    """
    if target_type not in _TARGET_TYPES:
        raise RowError(
            "target_type", None, target_type, f"must be one of {', '.join(_TARGET_TYPES)}"
        )
    if y.dtype == object and all(isinstance(value, Real | Decimal) for value in y):
        is_integer = all(isinstance(value, Integral) for value in y)
        y = np.array(y.tolist()) if is_integer else y.astype(float)
    if target_type == "auto" and not is_categorical and _is_continuous(y, frequencies):
        target_type = "continuous"
    if target_type == "continuous":
        values = to_float64(convert_columns(y=y)[0]["y"])
        reject_rows("y", "must not be missing or NaN", np.isnan, values)
        validate_finite("y", values, allow_negative=True)
        return _Target(target_type, values, [], frequencies)
    classes, codes = encode_labels(y, name="y")
    reject_rows(
        "y", "must not be missing or NaN", lambda _, code: code < 0, np.full(len(y), np.nan), codes
    )
    if frequencies is not None:
        is_observed = np.bincount(codes, frequencies) > 0
        classes = [classes[index] for index in np.flatnonzero(is_observed)]
        codes = np.maximum(np.cumsum(is_observed) - 1, 0)[codes]
    if target_type == "auto":
        target_type = "binary" if len(classes) <= 2 else "multiclass"
    if target_type == "binary" and len(classes) > 2:
        raise InputError(f"target_type is 'binary', but y has {len(classes):,} classes")
    return _Target(target_type, codes, classes, frequencies)


def _is_continuous(y: Any, frequencies: Floats | None) -> bool:
    """Return whether `y` holds floats other than 0 and 1, or more than two distinct integers."""
    if y.dtype.kind == "f":
        return not ((y == 0) | (y == 1)).all()
    if y.dtype.kind not in "iu":
        return False
    observed = y if frequencies is None else y[frequencies > 0]
    return bool(((observed != observed.min()) & (observed != observed.max())).any())


def _fit_category_means(
    target: _Target, codes: Indices, category_count: int, family: str | Family | None
) -> Floats:
    """Return posterior means of shape (category_count, output_count); the prior mean if empty."""
    if target.target_type == "continuous":
        return _fit_continuous_means(target, codes, category_count, family or "normal")[:, None]
    class_count = len(target.classes)
    cell_codes = target.values * category_count + codes
    counts = np.bincount(cell_codes, target.frequencies, class_count * category_count)
    counts = counts.reshape(class_count, category_count)
    trials = counts.sum(axis=0)
    probabilities = np.column_stack(
        [
            fit(Binomial(successes, trials), family or "beta").posterior().mean()
            for successes in counts[-target.output_count :]
        ]
    )
    if target.target_type == "multiclass":
        probabilities /= probabilities.sum(axis=1, keepdims=True)
    return probabilities


def _fit_continuous_means(
    target: _Target, codes: Indices, category_count: int, family: str | Family
) -> Floats:
    sizes, means, sums_of_squares = compute_group_statistics(
        target.values, codes, category_count, target.frequencies
    )
    sample_size, within_sum_of_squares, is_observed = sizes.sum(), sums_of_squares.sum(), sizes > 0
    if not within_sum_of_squares and np.ptp(means[is_observed]) == 0:
        return np.full(category_count, means[is_observed][0])
    between_sum_of_squares = sizes @ (means - sizes @ means / sample_size) ** 2
    total_variance = (within_sum_of_squares + between_sum_of_squares) / (sample_size - 1)
    # The total variance counts for one degree of freedom, so that all variation is noise in a
    # column of identifiers, which has no residual degrees of freedom.
    df = sample_size - is_observed.sum() + 1
    noise_variance = (within_sum_of_squares + total_variance) / df
    with np.errstate(divide="ignore"):
        return (
            fit(Normal(means, np.sqrt(noise_variance / sizes)), family, check_selection=False)
            .posterior()
            .mean()
        )
