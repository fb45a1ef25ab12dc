"""Group labels: splitting rows by them, matching them as text, and naming them in errors."""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from priorfit.data import Data
from priorfit.data.dask_data import DaskData, has_dask_collection
from priorfit.data.selection_check import SelectionError
from priorfit.design.labels import MISSING_CODE, encode_labels
from priorfit.errors import InputError
from priorfit.numerics.arrays import Indices
from priorfit.posteriors.arguments import validate_data, validate_row_order

# Number of labels that a message lists.
_MAX_LISTED_LABELS = 3
_INTEGRAL_FLOAT_PATTERN = re.compile(r"(-?\d+)\.0+")
_TIMESTAMP_PATTERN = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:\.0+)?")


def find_group_rows(data: Data, group_index: Any) -> dict[Hashable, Indices]:
    """Return the increasing row indices of each group, by sorted label.

    A model file stores labels as text, so labels with the same text, such as 1 and "1", form one
    group. Rows with a missing label are in no group.
    """
    if isinstance(data, DaskData) or has_dask_collection([group_index]):
        raise InputError(
            "data and group_index must be in memory, but one of them is a Dask collection: "
            "for a larger file use priorfit shrink --by"
        )
    validate_data(data)
    levels, codes = encode_labels(group_index, name="group_index")
    if len(codes) != len(data):
        raise InputError(
            f"data has {len(data):,} rows but group_index has {len(codes):,}: "
            "their lengths must be the same"
        )
    validate_row_order("group_index", group_index, data)
    texts, text_codes = encode_labels(levels, as_text=True, sort=False)
    labels: dict[int, Hashable] = {}
    for level, code in zip(levels, text_codes.tolist(), strict=True):
        if code != MISSING_CODE:
            labels.setdefault(code, texts[code] if isinstance(level, str) else level)
    if not labels:
        return {}
    codes = np.append(text_codes, MISSING_CODE)[codes]
    # Rows with a missing label sort first.
    boundaries = np.cumsum(np.bincount(codes - MISSING_CODE))[:-1]
    row_indices = np.split(np.argsort(codes, kind="stable"), boundaries)[1:]
    return dict(zip(labels.values(), row_indices, strict=True))


def select_rows(data: Data, indices: Indices) -> Data:
    """Return the rows of `data` at `indices`, with their pandas index if they have one."""
    rows = data.take(indices)
    rows.index = None if data.index is None else data.index[indices]
    return rows


def normalise_label(label: object) -> str:
    """Return a key that is equal for the ways in which libraries and files spell one label.

    pandas converts an integer column with a missing value to floats, so 1 and 1.0 must match.
    Other digits are kept, since "01" and "1", or "1.10" and "1.1", can be different identifiers.

    >>> list(map(normalise_label, [" a", 1.0, True, np.datetime64("2024-01-31", "ns")]))
    ['a', '1', 'true', '2024-01-31']
    """
    text = str(label).strip()
    if text.lower() in ("true", "false"):
        return text.lower()
    if match := _INTEGRAL_FLOAT_PATTERN.fullmatch(text):
        return match[1]
    if match := _TIMESTAMP_PATTERN.fullmatch(text):
        date, time = match.groups()
        return date if time == "00:00:00" else f"{date} {time}"
    return text


def format_labels(labels: Sequence[Hashable]) -> str:
    """List the first few `labels` for a message.

    >>> format_labels(["a", 2, "c", "d", "e"])
    "'a', 2, 'c' and 2 more"
    """
    text = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS]))
    omitted_count = len(labels) - _MAX_LISTED_LABELS
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text


@contextmanager
def attribute_errors_to_group(label: Hashable | None) -> Iterator[None]:
    """Append `label`, unless it is None, to the message of an `InputError` from the block."""
    try:
        yield
    except InputError as error:
        if label is None:
            raise
        # `priorfit.tables` imports Polars, which a fit does not otherwise need.
        from priorfit.tables import quote_value

        if isinstance(error, SelectionError):
            raise SelectionError(error.edge, quote_value(label)) from None
        raise InputError(f"{error} (group {quote_value(label)})") from None
