import numpy as np
import pandas as pd
import polars as pl
import pytest

import priorfit as pf

X = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]


@pytest.mark.parametrize(
    "se",
    [
        [1, 2],
        [[1, 2]] * 3,
        np.array([[1.0, 2.0]] * 3),
        {"b": 2, "a": 1},
        pd.Series({"b": 2, "a": 1}),
        pl.DataFrame({"b": [2] * 3, "a": [1] * 3}),
        pd.DataFrame({"a_se": [1] * 3, "b_se": [2] * 3}),
    ],
)
def test_se_is_matched_by_name_or_else_by_position(se):
    data = pf.MultivariateNormal(pd.DataFrame(X, columns=["a", "b"]), se)
    assert (data.x.tolist(), data.se.tolist()) == (X, [[1, 2]] * 3)


def test_float_arrays_are_not_copied_or_locked():
    x, se = np.array(X), np.ones((3, 2))
    data = pf.MultivariateNormal(x, se)
    assert np.shares_memory(data.x, x)
    assert np.shares_memory(data.se, se)
    assert x.flags.writeable


def test_se_may_have_one_value_for_each_row():
    assert pf.MultivariateNormal(X, np.array([[1], [2], [3]])).se[:, 1].tolist() == [1, 2, 3]


def test_correlation_frame_is_matched_by_name():
    matrix = pd.DataFrame([[1, 0.1, 0.2], [0.1, 1, 0.3], [0.2, 0.3, 1]], [*"cab"], [*"cab"])
    data = pf.MultivariateNormal(np.ones((2, 3)), 1, matrix, columns=[*"abc"])
    assert data.correlation[0].tolist() == [1, 0.3, 0.1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [1, 2]}, r"x must have shape \(rows, columns\)"),
        ({"x": np.zeros((2, 257))}, "257 columns.*limit of 256"),
        ({"x": [[1, np.inf]]}, r"x\[:, 1\] must be finite, but row 0"),
        ({"x": [[1, "text"]]}, "must be a number, but row 0 has 'text'"),
        ({"se": [1, 1, 1]}, r"2 columns.*shape \(3,\)"),
        ({"se": np.ones((4, 2))}, "3 rows but se.* has 4"),
        ({"se": [1, -1]}, r"se\[:, 1\] must not be negative"),
        ({"se": {"a": 1, "z": 1}, "columns": ["a", "b"]}, "se must have the columns"),
        ({"correlation": 1}, "positive definite"),
        ({"correlation": np.eye(3)}, r"shape \(2, 2\)"),
        ({"correlation": [[1, 0.2], [0.3, 1]]}, "symmetric"),
        ({"correlation": [[0.5, 0], [0, 1]]}, "1 on its diagonal"),
        ({"correlation": np.nan}, "from -1 to 1"),
        ({"reference": "z", "columns": ["a", "b"]}, "reference must be one of"),
        ({"columns": ["a", "a"]}, "2 columns named 'a'"),
    ],
)
def test_invalid_argument_is_named(arguments, message):
    with pytest.raises(pf.InputError, match=message):
        pf.MultivariateNormal(**{"x": X, "se": 1} | arguments)


def test_empirical_null_rejects_several_columns():
    with pytest.raises(pf.InputError, match="for one column"):
        pf.empirical_null(pf.MultivariateNormal(np.zeros((3, 2)), 1))
