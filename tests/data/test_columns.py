"""Conversion and validation of input columns."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import priorfit as pf
from priorfit.errors import RowError


@pytest.mark.parametrize(
    ("build_data", "argument", "row", "value"),
    [
        (lambda: pf.Normal([1, 2, 3], [1, -0.5, -2]), "se", 1, -0.5),
        (lambda: pf.Normal([1, 2], -1), "se", None, -1),
        (lambda: pf.Normal([np.nan, 2, -np.inf], 1), "x", 2, -np.inf),
        (lambda: pf.Normal([1, 1e200], 1), "x", 1, 1e200),
        (lambda: pf.Normal([1, 2], [1, 1e-200]), "se", 1, 1e-200),
        (lambda: pf.Normal([1, "two"], 1), "x", 1, "two"),
        (lambda: pf.Normal([1, 2], 1, weights=[1, -3]), "weights", 1, -3),
        (lambda: pf.Normal([1, 2], 1, weights=[np.inf, 1]), "weights", 0, np.inf),
        (lambda: pf.Normal([1, 2, np.inf], [1, -1, 1]), "se", 1, -1),
        (lambda: pf.Poisson([1, 2.5, 3]), "counts", 1, 2.5),
        (lambda: pf.Poisson([1, 2, -3]), "counts", 2, -3),
        (lambda: pf.Poisson([1, 2.5, -3]), "counts", 1, 2.5),
        (lambda: pf.Poisson([0, 4], [0, 0]), "counts", 1, 4),
        (lambda: pf.Poisson([0, 4], 0), "counts", 1, 4),
        (lambda: pf.Poisson([0, 4], [1, -1]), "exposure", 1, -1),
        (lambda: pf.Poisson([0, 4], [1, np.inf]), "exposure", 1, np.inf),
        (lambda: pf.Poisson(np.append(np.zeros(300_000), 0.5)), "counts", 300_000, 0.5),
    ],
)
def test_row_error_reports_argument_first_invalid_row_and_value(build_data, argument, row, value):
    with pytest.raises(RowError) as exception_info:
        build_data()
    error = exception_info.value
    assert (error.argument, error.row, error.value) == (argument, row, value)
    assert str(error).startswith(argument)
    assert repr(error.value) in str(error)


@pytest.mark.parametrize(
    ("build_data", "message"),
    [
        (lambda: pf.Normal([1, 2, 3], [1, 1]), "x has 3 rows but se has 2"),
        (lambda: pf.Poisson([1, 2], weights=[1]), "counts has 2 rows but weights has 1"),
        (lambda: pf.Normal(np.ones((3, 2)), 1), r"x must be one column.*\(3, 2\)"),
        (lambda: pf.Normal([[1], [1, 2]], 1), "x must be one column"),
        (lambda: pf.Normal(np.array(["2020-01-01"], "M8[D]"), 1), "x must be numbers"),
        (lambda: pf.fit(pf.Normal([], 1)), "no usable row in x and se: they are empty"),
        (lambda: pf.fit(pf.Normal([np.nan, 1], [1, 0])), "no usable row.*1 missing, 1 exact"),
        (lambda: pf.fit(pf.Poisson([1], weights=[0])), "no usable row.*1 of weight 0"),
        (lambda: pf.fit([1, 2]), "must be a data object"),
    ],
)
def test_invalid_columns_raise_input_error(build_data, message):
    with pytest.raises(pf.InputError, match=message):
        build_data()


def test_misaligned_pandas_indexes_are_rejected():
    x = pd.Series([1.0, 2.0], index=["a", "b"])
    with pytest.raises(pf.InputError, match="different order"):
        pf.Normal(x, x[::-1])


@pytest.mark.parametrize(
    "column",
    [
        [3, None, 5],
        (3.0, float("nan"), Decimal(5)),
        np.ma.masked_array([3, 4, 5], [False, True, False]),
        pd.Series([3, None, 5], dtype="Int64"),
        pd.Series([3, None, 5], dtype="Float32"),
        pd.Series([3, pd.NA, 5], dtype=object),
        pl.Series([3, None, 5]),
        pl.Series([Decimal(3), None, Decimal(5)]),
    ],
)
def test_missing_value_representations_convert_to_nan(column):
    np.testing.assert_array_equal(pf.Poisson(column).counts, [3, np.nan, 5])
    assert pf.Poisson(column).n_missing == 1
    assert pf.Normal([1, 2, 3], column).n_fitted == 2
    assert pf.Normal([1, 2, 3], 1, weights=column).n_missing == 1
