"""Integer encoding of categorical labels from NumPy, pandas, Polars and list input."""

import sys
from typing import Any

import numpy as np

from priorfit.errors import InputError
from priorfit.numerics.arrays import Indices

#: The code of a row whose label is missing. As an index it selects the last entry of an array.
MISSING_CODE = -1


def encode_labels(
    labels: Any, *, name: str = "labels", as_text: bool = False, sort: bool = True
) -> tuple[list[Any], Indices]:
    """Encode one column of labels as its distinct levels and an integer code per row.

    Parameters
    ----------
    labels : array_like of shape (row_count,)
        A list, a NumPy array, a pandas Series, Index or Categorical, or a Polars Series.
        None, NaN, NaT and ``pandas.NA`` are missing.
    name : str, default "labels"
        The name of the argument in error messages.
    as_text : bool, default False
        If False, labels compare as Python values: 1 and 1.0 are one level, and "1" is another.
        If True, they are converted to strings without surrounding whitespace, and the empty
        string is missing.
    sort : bool, default True
        If True, sort the levels; levels that cannot be compared are sorted by type name and then
        as strings. If False, order the levels by first appearance.

    Returns
    -------
    levels : list
        The distinct labels that are not missing.
    codes : ndarray of shape (row_count,)
        The index in `levels` of each row's label, or -1 if the label is missing.

    Raises
    ------
    InputError
        If `labels` is not one-dimensional or has an unhashable element.

    Examples
    --------
    >>> encode_labels([30, 4, None, 30])
    ([4, 30], array([ 1,  0, -1,  1]))
    >>> encode_labels(["b", " a", "", "a"], as_text=True, sort=False)
    (['b', 'a'], array([ 0,  1, -1,  1]))
    """
    if is_library_instance(labels, "polars", "Series") and (as_text or _is_polars_string(labels)):
        return _encode_polars_strings(labels, as_text, sort)
    try:
        if as_text:
            levels, codes = _factorise_as_text(labels, name)
        else:
            levels, codes = _factorise(labels, name, keep_order=not sort)
    except TypeError as error:
        raise InputError(
            f"{name} must hold labels, such as text or numbers, but it holds an {error}"
        ) from None
    if sort and not as_text and isinstance(labels, np.ndarray) and labels.dtype.kind in "iu":
        # The levels of an integer array are already sorted, and none is missing.
        return levels, codes
    order = [index for index, level in enumerate(levels) if not _is_missing(level)]
    if sort:
        try:
            order.sort(key=levels.__getitem__)
        except TypeError:
            order.sort(key=lambda index: (type(levels[index]).__name__, str(levels[index])))
    return _reorder_levels(levels, codes, order)


def is_library_instance(value: Any, module_name: str, *class_names: str) -> bool:
    """Test `value` against classes of an optional library without importing that library."""
    module = sys.modules.get(module_name)
    return module is not None and isinstance(
        value, tuple(getattr(module, class_name) for class_name in class_names)
    )


def _is_polars_string(labels: Any) -> bool:
    return bool(labels.dtype == sys.modules["polars"].String)


def _encode_polars_strings(labels: Any, as_text: bool, sort: bool) -> tuple[list[Any], Indices]:
    """Encode a Polars Series as strings, with no Python loop over its rows or levels."""
    import polars as pl

    if as_text:
        labels = labels.cast(pl.String).str.strip_chars().replace("", None)
    levels = labels.drop_nulls().unique(maintain_order=not sort)
    if sort:
        levels = levels.sort()
    codes = labels.cast(pl.Enum(levels)).to_physical().cast(pl.Int64).fill_null(MISSING_CODE)
    return levels.to_list(), codes.to_numpy(writable=True)


def _factorise_as_text(labels: Any, name: str) -> tuple[list[Any], Indices]:
    """Factorise the stripped string form of `labels`, in order of first appearance."""
    is_string_array = isinstance(labels, np.ndarray) and labels.dtype.kind == "U"
    if is_string_array or is_library_instance(labels, "pandas", "Series", "Index", "Categorical"):
        levels, codes = _factorise(labels, name, keep_order=True)
    else:
        # Convert before factorising: 1, 1.0 and True are equal values but distinct strings.
        levels, codes = _factorise_list([_convert_to_text(label) for label in labels])
    # The final empty string is the entry that MISSING_CODE selects.
    stripped = [_convert_to_text(level).strip() or None for level in [*levels, ""]]
    text_levels, text_codes = _factorise_list(stripped)
    return text_levels, text_codes[codes]


def _convert_to_text(label: Any) -> str:
    if type(label) is str:
        return label
    return "" if _is_missing(label) else str(label)


def _factorise(labels: Any, name: str, keep_order: bool) -> tuple[list[Any], Indices]:
    """Return levels and codes. A missing label is either a level or has `MISSING_CODE`.

    With `keep_order` the levels are in order of first appearance; otherwise in any order.
    """
    if is_library_instance(labels, "pandas", "Series", "Index", "Categorical"):
        codes, levels = labels.factorize()
        return levels.tolist(), codes
    if is_library_instance(labels, "polars", "Series"):
        if not labels.dtype.is_numeric() and not labels.dtype.is_nested():
            levels = labels.drop_nulls().unique(maintain_order=keep_order)
            codes = labels.replace_strict(levels, np.arange(len(levels)), default=MISSING_CODE)
            return levels.to_list(), codes.to_numpy().astype(np.intp)
        # NumPy would receive integers with nulls as floats, which round long identifiers.
        is_nullable_integer = labels.dtype.is_integer() and labels.has_nulls()
        labels = labels.to_list() if is_nullable_integer else labels.to_numpy()
    array = labels if isinstance(labels, np.ndarray) else np.array(labels, dtype=object)
    if array.ndim != 1:
        raise InputError(f"{name} must be one column of labels, but has shape {array.shape}")
    if array.dtype.kind not in "biufmM":
        return _factorise_list(array.tolist())
    levels, codes = _factorise_numeric_array(array)
    if keep_order:
        first_rows = np.unique(codes, return_index=True)[1]
        return _reorder_levels(levels, codes, np.argsort(first_rows).tolist())
    return levels, codes


def _factorise_numeric_array(array: Any) -> tuple[list[Any], Indices]:
    if array.dtype.kind in "iu" and len(array) and int(array.max()) - int(array.min()) < len(array):
        # Integers in a narrow range are counted in linear time instead of sorted.
        minimum = array.min()
        offsets = np.subtract(array, minimum, dtype=np.intp, casting="unsafe")
        is_present = np.bincount(offsets) > 0
        integers = [int(minimum) + offset for offset in np.flatnonzero(is_present).tolist()]
        return integers, (np.cumsum(is_present) - 1)[offsets]
    levels, codes = np.unique(array, return_inverse=True)
    # `tolist` would convert nanosecond dates and durations to integers.
    return list(levels) if array.dtype.kind in "mM" else levels.tolist(), codes


def _factorise_list(labels: list[Any]) -> tuple[list[Any], Indices]:
    code_by_level = {level: code for code, level in enumerate(dict.fromkeys(labels))}
    codes = np.fromiter(map(code_by_level.__getitem__, labels), np.intp, len(labels))
    return list(code_by_level), codes


def _reorder_levels(
    levels: list[Any], codes: Indices, order: list[int]
) -> tuple[list[Any], Indices]:
    """Keep the levels at the indices in `order`. Rows of other levels get `MISSING_CODE`."""
    new_codes = np.full(len(levels) + 1, MISSING_CODE)
    new_codes[order] = np.arange(len(order))
    return [levels[index] for index in order], new_codes[codes]


def _is_missing(label: Any) -> bool:
    try:
        return label is None or bool(label != label)
    except TypeError:  # pandas.NA has no truth value.
        return True


def get_frame_columns(frame: Any) -> list[Any] | None:
    """Return the columns of a pandas or Polars data frame, or None for any other object."""
    if is_library_instance(frame, "pandas", "DataFrame"):
        return [column for _, column in frame.items()]
    return frame.get_columns() if is_library_instance(frame, "polars", "DataFrame") else None
