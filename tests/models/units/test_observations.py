"""Containers, labels, batches and invalid input."""

import datetime

import numpy as np
import pandas as pd
import polars as pl
import pytest
from models.units.unit_tables import NESTED, select_rows, simulate_table
from numpy.testing import assert_allclose

import priorfit as pf
from priorfit.models.units import observations


def fit_table(table, **arguments):
    return pf.fit_units(table, **{"value": "y", "unit": "unit", "family": "normal", **arguments})


def replace_entry(table, name, row, value):
    column = table[name].tolist()
    column[row] = value
    return {**table, name: column}


@pytest.mark.parametrize("likelihood", ["normal", "binomial", "poisson", "gamma"])
def test_batches_give_same_fit_as_whole_table(likelihood, monkeypatch):
    table = simulate_table(likelihood=likelihood)
    table = select_rows(table, np.argsort(table["kind"]))
    arguments = {**NESTED, "time": "year", "likelihood": likelihood}
    expected = fit_table(table, **arguments).predict(table)
    batches = [pl.DataFrame(table)[rows] for rows in (slice(0), slice(7), slice(7, None))]
    monkeypatch.setattr(observations, "_MAX_BATCH_ROWS", 150)
    fit = fit_table(lambda: iter(batches), **arguments)
    assert_allclose(fit.predict(table), expected, atol=1e-4)


def test_source_must_repeat_its_rows():
    table = simulate_table()
    with pytest.raises(pf.InputError, match="is an iterator"):
        fit_table(iter([table]))
    batches = iter([table, table])
    with pytest.raises(pf.InputError, match="480 rows in the first pass and 0 in a later one"):
        fit_table(lambda: batches)


def test_labels_keep_their_types():
    table, keys = simulate_table(), ["unit", "school", "year"]
    dates = [datetime.date(year, 1, 1) for year in table["year"]]
    frame = pl.DataFrame({**table, "year": dates}).cast({"unit": pl.UInt8, "school": pl.String})
    frame = frame.cast({"school": pl.Categorical})
    result = fit_table(frame, within="school", time="year").to_frame()
    assert result.select(keys).schema == frame.select(keys).schema
    frame = pd.DataFrame({**table, "year": pd.to_datetime(dates)})
    frame = frame.astype({"unit": "Int16", "school": "category"})
    fit = fit_table(frame, within="school", time="year")
    expected = frame[keys].drop_duplicates().sort_values(keys, ignore_index=True)
    pd.testing.assert_frame_equal(fit.to_frame()[keys], expected)
    assert fit.posterior().to_frame().index.names == ["unit", "year"]


def test_unit_under_two_parents_is_rejected_in_fit_and_prediction():
    table = select_rows(simulate_table(), np.argsort(simulate_table()["unit"]))
    changed = replace_entry(table, "school", 3, 7)
    with pytest.raises(pf.InputError, match=r"'school'.*0 is first under 0.*row 3 has 7"):
        fit_table(changed, within="school")
    with pytest.raises(pf.InputError, match=r"'school' must be 0 for unit 0.*row 3 has 7"):
        fit_table(table, within="school").predict(changed)


def test_local_labels_equal_unique_labels():
    table = simulate_table()
    local = {**table, "unit": table["unit"] % 3, "school": table["school"] % 3}
    fit = fit_table(local, **NESTED, local_labels=True)
    assert_allclose(fit.predict(local), fit_table(table, **NESTED).predict(table))


@pytest.mark.parametrize("name", ["y", "unit", "school", "x", "kind", "year", "weight"])
def test_missing_value_excludes_its_row_with_warning(name):
    table, arguments = simulate_table(), {**NESTED, "weights": "weight"}
    arguments["time"] = "year" if name == "year" else None
    with pytest.warns(pf.MissingRowsWarning, match=f"1 with missing values \\('{name}' from row 5"):
        fit = fit_table(replace_entry(table, name, 5, None), **arguments)
    expected = fit_table(select_rows(table, np.arange(240) != 5), **arguments)
    assert_allclose(fit.predict(table), expected.predict(table), atol=1e-6)


@pytest.mark.parametrize("likelihood", ["normal", "binomial", "gamma"])
def test_unit_without_usable_row_is_predicted_from_its_parent(likelihood):
    table = simulate_table(likelihood=likelihood)
    table["weight"] = 1.0 * (table["unit"] != 0)
    fit = fit_table(table, within="school", weights="weight", likelihood=likelihood, family="auto")
    row = fit.to_frame().row(0, named=True)
    assert (row["n"], row["estimate"]) == (0, None)
    assert row["post_mean"] == pytest.approx(fit.predict({"unit": [-1], "school": [0]})[0])
    assert "7 of weight 0" in fit.notes[-1]


def test_constant_and_collinear_columns_are_left_out():
    table = simulate_table()
    table |= {"one": np.full(240, 0.1), "twice": 2 * table["x"], "text": np.full(240, "a")}
    fit = fit_table(table, adjust=["one", "x", "twice", "text"])
    assert fit.notes[0].endswith(": 'one', 'twice', 'text'")
    assert fit.coefficients()["estimate"].is_null().to_list() == [False, True, False, True]
    assert_allclose(fit.predict(table), fit_table(table, adjust="x").predict(table), atol=1e-6)


@pytest.mark.parametrize("level", ["unit", "school"])
def test_factor_that_determines_a_level_is_rejected(level):
    table = simulate_table()
    table["copy"] = table[level].astype(str)
    with pytest.raises(pf.InputError, match=f"column 'copy' is collinear with '{level}'"):
        fit_table(table, within="school", adjust=["x", "copy"])


def test_prediction_reports_missing_values_and_unseen_categories():
    table = simulate_table()
    fit = fit_table(table, **NESTED)
    new = {"unit": [0] * 4, "x": [3.0] * 4, "kind": ["a", "b", "c", "z"]}
    with pytest.warns(pf.MissingRowsWarning, match="'kind' has a category .* row 3"):
        predictions = fit.predict(new)
    shares = [np.mean(table["kind"] == kind) for kind in "abc"]
    assert predictions[3] == pytest.approx(predictions[:3] @ shares)
    with pytest.warns(pf.MissingRowsWarning, match="'x' has missing values, first in row 1"):
        predictions = fit.predict({"unit": [0, 0], "x": [3.0, None], "kind": ["a", "a"]})
    assert np.isnan(predictions).tolist() == [False, True]
    with pytest.raises(pf.InputError, match="convert them to the same type"):
        fit.predict({"unit": ["0"], "x": [3.0], "kind": ["a"]})


@pytest.mark.parametrize(
    ("entry", "arguments", "message"),
    [
        (("y", np.inf), {}, "column 'y' must be finite, but row 105 has inf"),
        (("y", "n/a"), {}, "column 'y' must be a number, but row 105 has 'n/a'"),
        (("y", 0.5), {"likelihood": "poisson"}, "whole number .*, but row 105 has 0.5"),
        (("weight", -1), {"weights": "weight"}, "'weight' must not be negative, but row 105"),
        (("weight", 0), {"se": "weight"}, "'weight' must be positive, but row 105"),
        (("year", "late"), {"time": "year"}, "numbers or dates, but row 105 has 'late'"),
        (("x", "n/a"), {"adjust": "x"}, "column 'x' .* row 105 has 'n/a'"),
        (("x", np.inf), {"adjust": "x"}, "'x' must be finite, but row 105"),
    ],
)
def test_invalid_entry_is_reported_with_its_row_in_whole_table(entry, arguments, message):
    table = simulate_table(likelihood="poisson")
    second = replace_entry(select_rows(table, slice(100, None)), entry[0], 5, entry[1])
    with pytest.raises(pf.InputError, match=message):
        fit_table([select_rows(table, slice(100)), second], **arguments)


@pytest.mark.parametrize(
    ("changes", "arguments", "message"),
    [
        ({}, {"unit": "teacher"}, "no column 'teacher'; its columns are 'y', 'unit'"),
        ({}, {"within": "unit"}, "'unit' is named twice"),
        ({}, {"within": ["district", "school"]}, "from the innermost level"),
        ({}, {"weights": "weight", "se": "weight"}, "at most one of"),
        ({}, {"weights": [1, 2]}, "weights must be the name of a column"),
        ({}, {"likelihood": "poisson", "weights": "weight"}, "takes exposure"),
        ({}, {"likelihood": "binomial"}, "from 0 to 1"),
        ({}, {"family": "unknown"}, "family must be"),
        ({"x": [1.0]}, {"adjust": "x"}, "lengths must be the same"),
        ({"unit": np.arange(240)}, {}, "noise variance cannot be estimated"),
        ({"y": np.full(240, np.nan)}, {}, "no usable row"),
        ({"year": np.zeros(240)}, {"time": "year"}, "drift cannot be estimated"),
        ({"y": np.arange(240.0) - 1, "x": np.arange(240)}, {"adjust": "x"}, "exactly"),
    ],
)
def test_invalid_model_is_rejected(changes, arguments, message):
    with pytest.raises(pf.InputError, match=message):
        fit_table(simulate_table() | changes, **arguments)
