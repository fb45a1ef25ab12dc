"""Conversion of user input to numeric and categorical covariate columns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from priorfit.data import Data
from priorfit.data.columns import convert_columns, to_float64, validate_finite
from priorfit.design.labels import encode_labels, is_library_instance
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, RowSelector
from priorfit.posteriors.arguments import validate_row_order


@dataclass(frozen=True)
class Categories:
    """A categorical column: each row's index in the sorted `levels`, or -1 if it is missing."""

    levels: tuple[str, ...]
    codes: Indices

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: RowSelector) -> "Categories":
        return Categories(self.levels, self.codes[rows])


#: Columns by name. A numeric column has NaN for missing values.
Covariates = dict[str, Floats | Categories]


def convert_to_covariates(source: Any, data: Data | None = None) -> Covariates:
    """Convert a pandas or Polars frame or series, a dict or an array to named columns.

    String and categorical columns become `Categories`; numeric and boolean columns become floats.
    An array's columns are named x1, x2 and so on. With `data`, each column must match its rows.

    >>> convert_to_covariates({"size": [1, None], "kind": ["b", "a"]})["kind"]
    Categories(levels=('a', 'b'), codes=array([1, 0]))
    """
    input_columns = split_named_columns(source)
    covariates = {name: _convert_column(name, values) for name, values in input_columns}
    if len(covariates) < len(input_columns):
        names = ", ".join(name for name, _ in input_columns)
        raise InputError(f"covariates must have distinct names: {names}")
    if not covariates:
        raise InputError("covariates has no column")
    row_count = len(next(iter(covariates.values())) if data is None else data)
    for name, values in input_columns:
        if len(covariates[name]) != row_count:
            raise InputError(
                f"there are {row_count:,} rows but covariate {name!r} has "
                f"{len(covariates[name]):,}: their lengths must be the same"
            )
        if data is not None:
            validate_row_order("covariates", values, data)
    return covariates


def select_covariate_rows(covariates: Covariates, rows: RowSelector) -> Covariates:
    """Select `rows` from every column."""
    return {name: column[rows] for name, column in covariates.items()}


def encode_categories(values: Any) -> Categories:
    """Encode `values` as categories, compared as stripped strings. An empty string is missing."""
    levels, codes = encode_labels(values, as_text=True)
    return Categories(tuple(levels), codes)


def split_named_columns(source: Any) -> list[tuple[str, Any]]:
    """Split the input into pairs of a name and an unconverted column."""
    if isinstance(source, Mapping) or is_library_instance(source, "pandas", "DataFrame"):
        return [(str(name), values) for name, values in source.items()]
    if is_library_instance(source, "polars", "DataFrame"):
        return list(source.to_dict().items())
    if is_library_instance(source, "pandas", "Series") or is_library_instance(
        source, "polars", "Series"
    ):
        return [("x1" if source.name in (None, "") else str(source.name), source)]
    array = source if isinstance(source, np.ndarray) else np.array(source, dtype=object)
    if array.ndim not in (1, 2):
        raise InputError(
            "covariates must be a data frame, a dict of columns, or an array with a row for each "
            f"row of the data, but they are a {type(source).__name__} of shape {array.shape}"
        )
    columns = [array] if array.ndim == 1 else array.T
    return [(f"x{number}", column) for number, column in enumerate(columns, 1)]


def _convert_column(name: str, values: Any) -> Floats | Categories:
    if isinstance(values, Categories):
        return values
    if isinstance(values, str) or not hasattr(values, "__len__"):
        values = [values]
    dtype_name = str(getattr(values, "dtype", "object")).lower()
    if dtype_name.startswith(("categor", "enum", "str", "<u")):
        return encode_categories(values)
    if dtype_name == "object" and any(isinstance(value, str) for value in values):
        return encode_categories(values)
    if isinstance(values, np.ndarray) and dtype_name == "bool":
        values = values.astype(float)
    label = f"covariate {name!r}"
    column = convert_columns(**{label: values})[0][label]
    validate_finite(label, column, allow_negative=True)
    return to_float64(column)
