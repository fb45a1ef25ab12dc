"""Conversion of the matrix and its weights, and matching of its samples to the design's rows."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorfit.covariates.columns import (
    Covariates,
    convert_to_covariates,
    encode_categories,
    select_covariate_rows,
    split_named_columns,
)
from priorfit.data.columns import MAX_MAGNITUDE, convert_columns, validate_finite
from priorfit.design.labels import is_library_instance
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.validation import validate_float_array

# Names in an error message, which must fit on one line.
_MAX_LISTED_NAMES = 8


@dataclass(frozen=True)
class SampleMatrix:
    """Values of shape (row_count, sample_count), with the names and labels that the input had."""

    values: Floats
    sample_names: list[str] | None
    label_columns: dict[str, Any]
    pandas_index: Any = None

    def describe_sample(self, index: int) -> str:
        """Name the sample in column `index`, for an error message."""
        return f"sample {index if self.sample_names is None else self.sample_names[index]!r}"


def format_names(names: Sequence[str]) -> str:
    """List the first few `names`, quoted."""
    text = ", ".join(map(repr, names[:_MAX_LISTED_NAMES]))
    omitted_count = len(names) - _MAX_LISTED_NAMES
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


def convert_matrix(source: Any, argument: str = "matrix") -> SampleMatrix:
    """Convert an array or a frame. The text columns of a frame are row labels."""
    if isinstance(source, Mapping) or any(
        is_library_instance(source, library, "DataFrame") for library in ("pandas", "polars")
    ):
        matrix = _convert_frame(source, argument)
    else:
        if isinstance(source, np.ma.MaskedArray):
            source = np.where(np.ma.getmaskarray(source), np.nan, source.data)
        is_numeric = isinstance(source, np.ndarray) and source.dtype.kind in "iuf"
        matrix = SampleMatrix(
            np.asarray(source) if is_numeric else validate_float_array(argument, source), None, {}
        )
    values = matrix.values
    if values.ndim != 2 or not values.size:
        raise InputError(
            f"{argument} must have one or more rows and a numeric column for each sample, but has "
            f"shape {values.shape}"
        )
    for rows in iterate_blocks(len(values)):
        if (is_invalid := np.abs(values[rows]) > np.float64(MAX_MAGNITUDE)).any():
            row, column = np.argwhere(is_invalid)[0].tolist()
            raise InputError(
                f"{argument} must be finite and at most {MAX_MAGNITUDE:g} in size, but row "
                f"{rows.start + row} of {matrix.describe_sample(column)} has "
                f"{values[rows][row, column]}: use NaN for a missing value"
            )
    return matrix


def convert_weights(weights: Any, matrix: SampleMatrix) -> Floats:
    """Return non-negative weights for each sample or cell, in the order of `matrix`."""
    if is_library_instance(weights, "pandas", "Series"):
        names, labels = _get_index_names(weights.index), None
        values = convert_columns(weights=weights)[0]["weights"]
    elif np.ndim(weights) == 1:
        names, labels, values = None, None, convert_columns(weights=weights)[0]["weights"]
    else:
        converted = convert_matrix(weights, "weights")
        names, labels, values = converted.sample_names, converted, converted.values
    if values.shape not in (matrix.values.shape, matrix.values.shape[1:]):
        raise InputError(
            f"weights must have shape {matrix.values.shape[1:]} or {matrix.values.shape}, but has "
            f"shape {values.shape}"
        )
    if labels is not None and not _have_same_row_labels(labels, matrix):
        raise InputError("weights and matrix have different row labels, or another row order")
    if names is not None and matrix.sample_names is not None:
        values = values[..., match_sample_names(matrix.sample_names, names, "weights")]
    for column in range(values.shape[-1]):
        name = f"the weight of {matrix.describe_sample(column)}"
        validate_finite(name, np.asarray(values[..., column]))
    is_unweighted = np.isnan(values)
    if is_unweighted.any() and (is_invalid := is_unweighted & ~np.isnan(matrix.values)).any():
        row, column = np.argwhere(is_invalid)[0].tolist()
        raise InputError(
            f"row {row} of {matrix.describe_sample(column)} has a value but no weight: use a "
            "weight of 0 to exclude it"
        )
    return values


def align_design(design: Any, matrix: SampleMatrix, sample: str | None) -> Covariates:
    """Return the design's columns, without that of the sample names, in the order of `matrix`."""
    raw_columns = dict(split_named_columns(design))
    columns = convert_to_covariates(design)
    if sample is not None and sample not in columns:
        raise InputError(f"design has no column {sample!r}: it has {format_names(list(columns))}")
    if sample is None and matrix.sample_names is not None:
        sample = _find_sample_column(raw_columns, matrix.sample_names)
    row_count, names = len(next(iter(columns.values()))), None
    if sample is not None:
        del columns[sample]
        names = _format_labels(raw_columns[sample])
    elif is_library_instance(design, "pandas", "DataFrame", "Series"):
        names = _get_index_names(design.index, matrix.sample_names)
    if names is not None and matrix.sample_names is not None:
        return select_covariate_rows(columns, match_sample_names(matrix.sample_names, names))
    if row_count != matrix.values.shape[1]:
        remedy = ": transpose the matrix" if row_count == len(matrix.values) else ""
        raise InputError(
            f"design has {row_count:,} rows, but matrix has {matrix.values.shape[1]:,} numeric "
            f"columns; each needs one for each sample{remedy}"
        )
    return columns


def match_sample_names(
    sample_names: Sequence[str], other_names: Sequence[str], argument: str = "design"
) -> Indices:
    """Return the index in `other_names` of each of `sample_names`. The two sets must be equal."""
    keys, other_keys = list(sample_names), list(other_names)
    if set(keys) != set(other_keys):
        keys, other_keys = (list(map(normalise_sample_name, n)) for n in (keys, other_keys))
    for source, names, source_keys in (
        ("matrix", sample_names, keys),
        (argument, other_names, other_keys),
    ):
        key, count = Counter(source_keys).most_common(1)[0]
        if count > 1:
            raise InputError(f"{source} has sample {names[source_keys.index(key)]!r} {count} times")
    indices, key_set = {key: index for index, key in enumerate(other_keys)}, set(keys)
    unmatched_names = {
        "matrix": [n for n, key in zip(sample_names, keys, strict=True) if key not in indices],
        argument: [n for n, key in zip(other_names, other_keys, strict=True) if key not in key_set],
    }
    if problems := [
        f"only {source} has {format_names(names)}"
        for source, names in unmatched_names.items()
        if names
    ]:
        raise InputError(f"matrix and {argument} must have the same samples: {'; '.join(problems)}")
    return np.array([indices[key] for key in keys], np.intp)


def normalise_sample_name(name: str) -> str:
    """Remove the leading zeros of an integer, which a CSV reader drops from a column of names."""
    name = name.strip()
    return str(int(name)) if name.isdecimal() else name


def _convert_frame(source: Any, argument: str) -> SampleMatrix:
    names, columns, label_columns = [], [], {}
    for name, values in split_named_columns(source):
        dtype_name = str(getattr(values, "dtype", "object")).lower()
        is_text = dtype_name.startswith(("categor", "enum", "str", "<u")) or (
            dtype_name == "object" and all(isinstance(v, str) for v in values if _is_present(v))
        )
        if is_text:
            label_columns[name] = values
        else:
            names.append(name)
            columns.append(values)
    arguments = {f"{argument} column {i} ({names[i]!r})": c for i, c in enumerate(columns)}
    converted = convert_columns(**arguments)[0] if arguments else {}
    values = np.array(list(converted.values()), dtype=float).T
    if not is_library_instance(source, "pandas", "DataFrame"):
        return SampleMatrix(values, names, label_columns)
    has_names = list(source.columns) != list(range(source.shape[1]))
    return SampleMatrix(values, names if has_names else None, label_columns, source.index)


def _is_present(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and np.isnan(value))


def _have_same_row_labels(first: SampleMatrix, second: SampleMatrix) -> bool:
    indexes = first.pandas_index, second.pandas_index
    if all(index is not None for index in indexes) and not indexes[0].equals(indexes[1]):
        return False
    return all(
        _format_labels(labels) == _format_labels(second.label_columns[name])
        for name, labels in first.label_columns.items()
        if name in second.label_columns
    )


def _format_labels(values: Any) -> list[str]:
    categories = encode_categories(values)
    levels = [*categories.levels, ""]
    return [levels[code] for code in categories.codes]


def _get_index_names(index: Any, sample_names: Sequence[str] | None = None) -> list[str] | None:
    """Return the labels of a pandas index, or None if they are only row numbers."""
    names = _format_labels(index)
    if index.dtype.kind not in "iu" or index.name is not None:
        return names
    keys = {normalise_sample_name(name) for name in sample_names or ()}
    return names if keys == set(names) else None


def _find_sample_column(columns: Mapping[str, Any], sample_names: Sequence[str]) -> str | None:
    """Return the first column in which most values are distinct names of the matrix's samples."""
    keys = set(map(normalise_sample_name, sample_names))
    for name, values in columns.items():
        labels = set(map(normalise_sample_name, _format_labels(values)))
        if 2 * len(labels & keys) > len(values):
            return name
    return None
