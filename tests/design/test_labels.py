import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from priorfit.design.labels import encode_labels
from priorfit.errors import InputError

CONTAINERS = {
    "list": list,
    "object array": lambda labels: np.array(labels, dtype=object),
    "pandas": pd.Series,
    "pandas categorical": lambda labels: pd.Series(labels, dtype="category"),
    "polars": pl.Series,
    "polars categorical": lambda labels: pl.Series(labels, dtype=pl.Categorical),
}


def encode_to_lists(labels, **options):
    levels, codes = encode_labels(labels, **options)
    assert codes.dtype == np.intp
    return levels, codes.tolist()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, (["", " b", "a", "b"], [3, -1, 2, 1, 0])),
        ({"sort": False}, (["b", "a", " b", ""], [0, -1, 1, 2, 3])),
        ({"as_text": True}, (["a", "b"], [1, -1, 0, 1, -1])),
        ({"as_text": True, "sort": False}, (["b", "a"], [0, -1, 1, 0, -1])),
    ],
)
def test_string_encoding_is_independent_of_container(container, options, expected):
    labels = CONTAINERS[container](["b", None, "a", " b", ""])
    assert encode_to_lists(labels, **options) == expected


@pytest.mark.parametrize("container", [list, np.array, pd.Series, pl.Series])
@pytest.mark.parametrize("large", [10, 10**17 + 1])
def test_integer_levels_keep_type_and_requested_order(container, large):
    labels = container([large, 9, large])
    levels, codes = encode_to_lists(labels)
    assert (levels, codes, type(levels[0])) == ([9, large], [1, 0, 1], int)
    assert encode_to_lists(labels, sort=False) == ([large, 9], [0, 1, 0])
    assert encode_to_lists(labels, as_text=True) == ([str(large), "9"], [0, 1, 0])


@pytest.mark.parametrize("as_text", [False, True])
def test_missing_labels_have_code_minus_one(as_text):
    labels = [None, np.nan, pd.NA, pd.NaT, "a"]
    assert encode_to_lists(labels, as_text=as_text) == (["a"], [-1, -1, -1, -1, 0])
    assert encode_to_lists([], as_text=as_text) == ([], [])


def test_equal_values_of_different_types_are_distinct_only_as_text():
    assert encode_to_lists(["1", 1, 1.0]) == ([1, "1"], [1, 0, 0])
    assert encode_to_lists(["1", 1, 1.0], as_text=True) == (["1", "1.0"], [0, 0, 1])


@pytest.mark.parametrize(
    ("labels", "message"), [(np.zeros((2, 2)), "one column"), ([{}, {}], "unhashable")]
)
def test_invalid_labels_raise_with_argument_name(labels, message):
    with pytest.raises(InputError, match=f"groups must .*{message}"):
        encode_labels(labels, name="groups")


def test_list_input_imports_no_data_frame_library():
    script = (
        "import sys; from priorfit.design.labels import encode_labels;"
        "encode_labels(['a'], as_text=True); assert not {'pandas', 'polars'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
