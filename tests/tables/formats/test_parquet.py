"""Preservation of column types and metadata in Parquet."""

import datetime
import decimal
import io
import json
import uuid
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from polars.testing import assert_frame_equal

from priorfit.errors import InputError
from priorfit.tables import (
    Format,
    ReadOptions,
    TableSource,
    encode_batches,
    get_output_format,
    parse_table,
    read_batches,
    validate_writable,
)
from priorfit.tables.formats import parquet
from priorfit.tables.table import concatenate_batches

FRAME = pl.DataFrame(
    {
        "id": pl.Series([2**63 + 1, None], dtype=pl.UInt64),
        "float32": pl.Series([1.5, float("nan")], dtype=pl.Float32),
        "decimal": pl.Series([decimal.Decimal("1.10"), None], dtype=pl.Decimal(10, 2)),
        "datetime": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), None],
        "enum": pl.Series(["2", "NA"], dtype=pl.Enum(["NA", "2"])),
        "nested": [[1, 2], []],
        "flag": [True, False],
        "null": [None, None],
        "": ["", None],
    }
)


def encode_frame(frame, **options):
    buffer = io.BytesIO()
    frame.write_parquet(buffer, **options)
    return buffer.getvalue()


def encode_table(table, format):
    return b"".join(block for block, _ in encode_batches([table], format))


def encode_arrow_table(table, **options):
    buffer = io.BytesIO()
    pq.write_table(table, buffer, **options)
    return buffer.getvalue()


def append_results(content):
    """Copy a file in batches of one row, with a new column."""
    batches = (
        batch.append_columns({"new": np.ones(len(batch))})
        for batch in read_batches(io.BytesIO(content), batch_bytes=1)
    )
    return io.BytesIO(b"".join(block for block, _ in encode_batches(batches, Format.PARQUET)))


@pytest.mark.parametrize(
    "frame", [FRAME, FRAME.with_columns(int128=pl.Series([2**100, None], dtype=pl.Int128))]
)
def test_round_trip_preserves_types_values_and_metadata(frame):
    table = parse_table(encode_frame(frame, metadata={"source": "lab"}))
    content = encode_table(table.append_columns({"new": np.array([1.0, np.nan])}), Format.PARQUET)
    expected = frame.hstack([pl.Series("new", [1.0, None])])
    assert_frame_equal(pl.read_parquet(io.BytesIO(content)), expected, check_exact=True)
    assert pl.read_parquet_metadata(io.BytesIO(content))["source"] == "lab"


@pytest.mark.parametrize(
    ("name", "expected"), [("float32", 1.5), ("decimal", 1.1), ("enum", 2.0), ("null", np.nan)]
)
def test_numeric_and_string_types_are_parsed_as_numbers(name, expected):
    numbers = parse_table(encode_frame(FRAME)).get_column(name).parse_numbers()
    np.testing.assert_array_equal(numbers, [expected, np.nan])


@pytest.mark.parametrize("name", ["datetime", "nested", "flag"])
def test_non_numeric_types_are_rejected(name):
    with pytest.raises(InputError, match=f"column '{name}' must hold numbers, but its type is"):
        parse_table(encode_frame(FRAME)).get_column(name).parse_numbers()


def test_labels_are_converted_to_strings():
    table = parse_table(encode_frame(FRAME))
    assert table.get_column("id").parse_labels().to_list() == [str(2**63 + 1), None]
    assert table.get_column("float32").parse_labels().to_list() == ["1.5", None]
    with pytest.raises(InputError, match="must hold labels"):
        table.get_column("nested").parse_labels()


def test_text_columns_stay_strings_in_parquet():
    content = encode_table(parse_table(b"id,,*\n007,1,2\n"), Format.PARQUET)
    assert encode_table(parse_table(content), Format.CSV) == b'id,"",*\n007,1,2\n'


def test_unsupported_columns_are_rejected_on_output():
    with pytest.raises(InputError, match="CSV cannot hold column 'nested'"):
        validate_writable(parse_table(encode_frame(FRAME)), Format.CSV)
    with pytest.raises(InputError, match="2 columns called 'a'"):
        validate_writable(parse_table(b"a,a\n1,2\n"), Format.PARQUET)


def test_truncated_file_is_rejected():
    with pytest.raises(InputError, match=r"in\.parquet is damaged Parquet"):
        parse_table(encode_frame(FRAME)[:-20], "in.parquet")


def test_extension_selects_output_format():
    names = ["a.csv", "a.TSV", "a.parquet", "a.xlsx", "a.tsv.gz", "a.txt", "-"]
    formats = [Format.CSV, Format.TSV, Format.PARQUET, Format.WORKBOOK, Format.TSV, None, None]
    assert [get_output_format(name) for name in names] == formats
    with pytest.raises(InputError, match=r"cannot write a \.parquet\.gz file"):
        get_output_format("a.parquet.gz")


@pytest.mark.parametrize("store_schema", [True, False])
def test_types_that_polars_lacks_are_copied(store_schema):
    offset_type, decimal_type = pa.timestamp("us", "+05:30"), pa.decimal256(50, 2)
    identifier, amount = uuid.UUID(int=2**127 + 1), decimal.Decimal("1" * 45 + ".25")
    columns = {
        "uuid": pa.array([identifier.bytes, None], pa.uuid()),
        "json": pa.array(["{}", "[1]"], pa.json_()),
        "offset": pa.array([0, None], offset_type),
        "decimal": pa.array([amount, None], decimal_type),
        "list": pa.array([[1], []], pa.list_(offset_type)),
        "struct": pa.array([{"a": amount}, None], pa.struct([("a", decimal_type)])),
        "map": pa.array([[("a", 1)], []], pa.map_(pa.string(), offset_type)),
        "date": pa.array([0, 86_400_000], pa.date64()),
        "seconds": pa.array([1, 2], pa.time32("s")),
    }
    content = encode_arrow_table(pa.table(columns), store_schema=store_schema)
    original, output = pq.ParquetFile(io.BytesIO(content)), pq.ParquetFile(append_results(content))
    assert output.read().drop_columns("new") == original.read()
    assert [output.schema.column(index).logical_type.type for index in (0, 1)] == ["UUID", "JSON"]
    epoch = datetime.datetime.fromtimestamp(0, datetime.UTC)
    assert parse_table(content).cells.row(0)[:4] == (str(identifier), "{}", epoch, str(amount))


@pytest.mark.parametrize(
    "timestamps",
    [
        pa.array([datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1), None]),
        pa.array([1, None], pa.timestamp("ns")),
    ],
)
def test_int96_timestamps_keep_their_values(timestamps):
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    content = encode_arrow_table(pa.table({"t": timestamps}), **options)
    assert pq.read_table(append_results(content))["t"].combine_chunks() == timestamps


def test_pandas_categories_and_index_are_preserved():
    levels = pd.Categorical(["high", "low", "high"], ["low", "mid", "high"], ordered=True)
    frame = pd.DataFrame({"g": levels}, index=pd.Index(["a", "b", "c"], name="id"))
    output = pd.read_parquet(append_results(frame.to_parquet()))
    pd.testing.assert_frame_equal(output, frame.assign(new=1.0))


def test_replaced_column_is_written_with_its_new_type():
    table = parse_table(pd.DataFrame({"x": pd.array([1, 2], "Int64")}).to_parquet())
    table = replace(table, cells=pl.DataFrame({"column_0": [0.5, 1.5]}))
    output = pd.read_parquet(io.BytesIO(encode_table(table, Format.PARQUET)))
    assert output["x"].tolist() == [0.5, 1.5]


def test_spark_schema_includes_new_columns():
    key = "org.apache.spark.sql.parquet.row.metadata"
    entry = {"name": "b", "type": "double", "nullable": True, "metadata": {}}
    spark_schema = json.dumps({"type": "struct", "fields": [entry]})
    table, buffer = pa.table({"b": [0.5]}), io.BytesIO()
    with pq.ParquetWriter(buffer, table.schema, store_schema=False) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({key: spark_schema, "org.apache.spark.version": "3.5.1"})
    metadata = pq.read_schema(append_results(buffer.getvalue())).metadata
    assert metadata[b"org.apache.spark.version"] == b"3.5.1"
    assert json.loads(metadata[key.encode()])["fields"] == [entry, entry | {"name": "new"}]


@pytest.mark.parametrize("step", [1, -1])
def test_null_column_of_one_part_is_promoted(tmp_path, step):
    parts = [["x", "y"], [None, None]][::step]
    for index, labels in enumerate(parts):
        pd.DataFrame({"g": labels, "b": [0.5, 1]}).to_parquet(tmp_path / f"{index}.parquet")
    with TableSource(str(tmp_path), ReadOptions()) as source, source.open_batches() as batches:
        content = b"".join(block for block, _ in encode_batches(batches, Format.PARQUET))
    assert pl.read_parquet(content)["g"].to_list() == parts[0] + parts[1]


def test_concatenated_batches_keep_types_and_metadata():
    original = pa.table({"id": pa.array([bytes(16)] * 3, pa.uuid())}, metadata={"from": "lab"})
    batches = read_batches(io.BytesIO(encode_arrow_table(original)), batch_bytes=1)
    content = encode_table(concatenate_batches(list(batches)), Format.PARQUET)
    output = pq.read_table(io.BytesIO(content))
    assert output == original
    assert output.schema.metadata == {b"from": b"lab"}


def test_nested_categories_and_offsets_are_copied():
    categories = pa.DictionaryArray.from_arrays([2, 0], ["low", "mid", "high"], ordered=True)
    source = pa.table(
        {
            "struct": pa.StructArray.from_arrays([categories], ["level"]),
            "pair": pa.array([[1, 2]] * 2, pa.list_(pa.timestamp("us", "+05:30"), 2)),
        }
    )
    buffer = io.BytesIO()
    pq.write_table(source, buffer)
    blocks = encode_batches([parse_table(buffer.getvalue())], Format.PARQUET)
    output = pq.ParquetFile(io.BytesIO(b"".join(block for block, _ in blocks))).read()
    assert output.equals(pq.ParquetFile(buffer).read())


def test_range_index_continues_across_batches_and_stays_index():
    frame = pd.DataFrame({"b": [0.5] * 50}, pd.RangeIndex(1970, 2020, name="year"))
    batches = list(parquet.read_batches(io.BytesIO(frame.to_parquet()), None, ReadOptions(), 200))
    assert len(batches) > 1
    content = b"".join(block for block, _ in encode_batches(batches, Format.PARQUET))
    pd.testing.assert_frame_equal(pd.read_parquet(io.BytesIO(content)), frame)
