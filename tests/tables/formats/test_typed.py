"""Input of Feather, JSON Lines, Stata, SPSS and SAS files."""

import datetime
import gzip
import io
import sys

import pandas as pd
import polars as pl
import pyreadstat
import pytest
from polars.testing import assert_frame_equal

import priorfit as pf
from priorfit.tables import Format, encode_batches, get_output_format, parse_table
from priorfit.tables.formats import typed

FRAME = pl.DataFrame(
    {
        "g": ["007", "b", None, "d"],
        "n": [1, 2, 3, 4],
        "b": [0.2, -0.1, 0.4, 0.05],
        "se": [0.1, 0.2, 0.15, None],
    }
)
WRITERS = {
    "feather": lambda path: FRAME.write_ipc(path, compression="zstd"),
    "arrows": FRAME.write_ipc_stream,
    "jsonl": FRAME.write_ndjson,
    "dta": lambda path: pyreadstat.write_dta(FRAME, path),
    "old.dta": lambda path: FRAME.to_pandas().to_stata(path, write_index=False, version=114),
    "sav": lambda path: pyreadstat.write_sav(FRAME, path),
    "zsav": lambda path: pyreadstat.write_sav(FRAME, path, compress=True),
    "xpt": lambda path: pyreadstat.write_xport(FRAME, path),
    "v5.xpt": lambda path: pyreadstat.write_xport(FRAME, path, file_format_version=5),
}


@pytest.fixture(params=WRITERS)
def table_path(request, tmp_path):
    path = tmp_path / f"table.{request.param}"
    WRITERS[request.param](path)
    return path


def read_columns(source, numbers=None):
    return pf.read_table(source, numbers).to_dict(as_series=False)


def test_format_is_detected_from_content(table_path):
    assert_frame_equal(pf.read_table(io.BytesIO(table_path.read_bytes())), FRAME, check_exact=True)


def test_truncated_file_error_names_file(table_path):
    content = table_path.read_bytes()
    table_path.write_bytes(content[: len(content) * 2 // 3 | 1])
    with pytest.raises(pf.InputError, match=f"{table_path.name} is damaged"):
        pf.read_table(table_path)


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_IN_MEMORY_CELLS", "10 cells"), ("MAX_IN_MEMORY_BYTES", "0 MiB")]
)
def test_size_limits_are_enforced(table_path, monkeypatch, limit, message):
    monkeypatch.setattr(typed, limit, 10)
    with pytest.raises(pf.InputError, match=f"exceeds the limit of {message}"):
        pf.read_table(table_path)


@pytest.mark.parametrize("extension", ["dta", "sav", "sas7bdat", "xpt", "feather", "ndjson"])
def test_read_only_format_is_rejected_as_output(extension):
    with pytest.raises(pf.InputError, match=f"cannot write a .{extension} file"):
        get_output_format(f"out.{extension}")


def test_missing_signature_error_names_format(tmp_path):
    (tmp_path / "table.sas7bdat").write_bytes(bytes(100))
    with pytest.raises(pf.InputError, match=r"table\.sas7bdat is damaged SAS"):
        pf.read_table(tmp_path / "table.sas7bdat")


def test_missing_pyreadstat_error_names_format_and_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(pf.InputError, match=r'Stata input needs .* "\.\[readstat\]"'):
        pf.read_table(io.BytesIO(b"<stata_dta>"))


def test_json_lines_keep_late_keys_and_types(tmp_path):
    content = b"\xef\xbb\xbf" + b'{"b": 1}\r\n' * 500 + b'\n{"b": 0.5, "g": "NaN"}\n{"b": NaN}'
    (tmp_path / "table.jsonl.gz").write_bytes(gzip.compress(content))
    frame = pf.read_table(tmp_path / "table.jsonl.gz")
    assert frame.tail(3).rows() == [(1.0, None), (0.5, "NaN"), (None, None)]


def test_spss_user_missing_values_and_labels(tmp_path):
    frame = pd.DataFrame({"g": [1, 2, 9], "scale": [1, 2, 3], "n": [0, 1, -99]}, dtype=float)
    labels = {"g": {1: "north", 2: "south"}, "scale": {1: "low"}, "n": {0: "none", 1: "one"}}
    missing_ranges = {"g": [9], "n": [{"lo": -100, "hi": -1}]}
    path = tmp_path / "table.sav"
    pyreadstat.write_sav(frame, path, variable_value_labels=labels, missing_ranges=missing_ranges)
    expected = {"g": ["north", "south", None], "scale": [1, 2, 3], "n": [0, 1, None]}
    assert read_columns(path, "n") == expected


def test_stata_extended_missing_values_and_dates(tmp_path):
    frame = pd.DataFrame({"b": [0.5, "a"], "day": [0, 366], "month": [770, -1]})
    pyreadstat.write_dta(
        frame,
        tmp_path / "table.dta",
        missing_user_values={"b": ["a"]},
        variable_value_labels={"b": {"a": "refused"}},
        variable_format={"day": "%tdMon_DD,_CCYY", "month": "%tm"},
    )
    assert read_columns(tmp_path / "table.dta") == {
        "b": [0.5, None],
        "day": [datetime.date(1960, 1, 1), datetime.date(1961, 1, 1)],
        "month": ["2024m3", "1959m12"],
    }


def test_sas_date_formats_of_any_width_are_converted(tmp_path):
    frame = pd.DataFrame({"day": [366.0], "time": [60.0]})
    formats = {"day": "MONYY7.", "time": "DATETIME16."}
    pyreadstat.write_xport(frame, tmp_path / "table.xpt", variable_format=formats)
    expected = {"day": [datetime.date(1961, 1, 1)], "time": [datetime.datetime(1960, 1, 1, 0, 1)]}
    assert read_columns(tmp_path / "table.xpt") == expected


def test_json_infinity_is_parsed():
    content = io.BytesIO(b'{"b": -Infinity}\n{"b": 0.5}\n')
    assert read_columns(content, "b") == {"b": [float("-inf"), 0.5]}


@pytest.mark.parametrize("writer", ["to_parquet", "to_feather"])
def test_pandas_range_index_and_periods_are_read(tmp_path, writer):
    frame = pd.DataFrame({"month": pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M")})
    getattr(frame.set_axis(pd.RangeIndex(2020, 2026, 2, name="year")), writer)(tmp_path / "table")
    assert pf.read_table(tmp_path / "table").to_dict(as_series=False) == {
        "month": ["2024-01", None, "2024-03"],
        "year": [2020, 2022, 2024],
    }


@pytest.mark.parametrize("writer", ["write_ipc", "write_ipc_stream"])
@pytest.mark.parametrize("dtype", [pl.Int128, pl.Categorical, pl.Enum(["2", "3", "1"])])
def test_feather_keeps_polars_types(tmp_path, writer, dtype):
    frame = pl.DataFrame({"g": ["1", None, "2"]}).cast(dtype)
    getattr(frame, writer)(tmp_path / "table")
    assert_frame_equal(pf.read_table(tmp_path / "table"), frame)


def test_json_lines_truncated_within_line_are_rejected():
    with pytest.raises(pf.InputError, match="damaged"):
        pf.read_table(io.BytesIO(b'{"b": 1}\n' * 300 + b'{"b": 2'))


def test_empty_json_object_is_rejected_in_parquet_output():
    with pytest.raises(pf.InputError, match="Parquet cannot hold"):
        list(encode_batches([parse_table(b'{"b": 1, "g": {}}')], Format.PARQUET))


@pytest.mark.parametrize(("offset", "expected_hour"), [("+02:00", 12), ("+05:30", 6)])
def test_feather_fixed_offset_keeps_instant(tmp_path, offset, expected_hour):
    timestamp = pd.Timestamp(f"2024-01-01T12:00{offset}")
    pd.DataFrame({"time": [timestamp]}).to_feather(tmp_path / "table")
    value = pf.read_table(tmp_path / "table").item()
    assert (value, value.hour) == (timestamp, expected_hour)
