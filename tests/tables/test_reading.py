"""Layout detection, batching and size limits when reading text files."""

import gzip
import io

import numpy as np
import pytest

import priorfit as pf
from priorfit.tables import (
    ReadOptions,
    WriteOptions,
    encode_batches,
    limits,
    parse_table,
    read_batches,
)

STANDARD_CSV = "id,x,se\n007,-1.5,0.25\n008,NA,1.125\n009,2,3\n"
DECIMAL_COMMA_CSV = STANDARD_CSV.replace(",", ";").replace(".", ",")
LAYOUT_VARIANTS = {
    "standard": STANDARD_CSV,
    "semicolons": STANDARD_CSV.replace(",", ";"),
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "spaces": STANDARD_CSV.replace(",", " "),
    "decimal commas": DECIMAL_COMMA_CSV,
    "quoted decimal commas": 'id,x,se\n007,"-1,5","0,25"\n008,#N/A,"1,125"\n009,2,3\n',
    "windows": "\ufeff" + STANDARD_CSV.replace("\n", "\r\n"),
    "title": 'Trial "7"; final, approved, signed, sealed\n\n' + STANDARD_CSV,
    "padded title": "Trial 7;;\nExported;12.03.2024;\n;;\n" + DECIMAL_COMMA_CSV,
    "two headers": ",Results,\n" + STANDARD_CSV,
    "sep line": "sep=;\n" + DECIMAL_COMMA_CSV,
    "empty rows": STANDARD_CSV.replace("008", "\n,,\n \n008") + ",,\n,,\n",
    "padded names": STANDARD_CSV.replace("x,se", " x , se"),
    "minus sign": STANDARD_CSV.replace("-", "\N{MINUS SIGN}").replace(",2,", ", 2\xa0,"),
}


def read_columns(text, numbers=None, **options):
    return pf.read_table(io.BytesIO(text.encode()), numbers, **options).to_dict(as_series=False)


@pytest.mark.parametrize("numbers", [None, ["x", "se"]])
@pytest.mark.parametrize("name", LAYOUT_VARIANTS)
def test_layout_variants_give_same_table(name, numbers):
    expected = {"id": ["007", "008", "009"], "x": [-1.5, None, 2], "se": [0.25, 1.125, 3]}
    assert read_columns(LAYOUT_VARIANTS[name], numbers) == expected


def test_read_table_handles_gzip_encoding_and_letter_case(tmp_path):
    path = tmp_path / "in.csv.gz"
    path.write_bytes(gzip.compress("Größe;X\né;0,5\n".encode("utf-16")))
    assert pf.read_table(path, "x", encoding="utf-16").rows(named=True) == [
        {"Größe": "é", "x": 0.5}
    ]


@pytest.mark.parametrize(
    "text",
    ['"","x"\n"a",1\n"b",2\n', '"x"\n"a",1\n"b",2\n', "x\na\t1\nb\t2\n", '"x"\n"a" 1\n"b" 2\n'],
)
def test_unnamed_first_column_is_read_as_row_names(text):
    assert read_columns(text, "x") == {"column_0": ["a", "b"], "x": [1, 2]}


def test_short_header_is_resolved_by_row_names_option():
    text = "a,b\n5,6,7\n5,8,9\n"
    with pytest.raises(pf.InputError, match="--no-row-names"):
        read_columns(text)
    assert read_columns(text, row_names=True)["a"] == [6, 8]
    assert read_columns(text, row_names=False)["a"] == [5, 5]


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        ("id;n\na;1,234\nb;7\n", 1234, 1.234),
        ("id;n\na;1.234\nb;7\n", 1.234, 1234),
        ('id,n\na,"1,234"\nb,7\n', 1234, 1.234),
        ("v\tn\n1,5\t1,234\n2,5\t7\n", 1234, 1.234),
    ],
)
def test_ambiguous_number_requires_decimal_option(text, point, comma):
    with pytest.raises(pf.InputError, match=r"row 1 has '1.234'.*--decimal"):
        read_columns(text, "n")
    assert read_columns(text, "n", decimal="point")["n"] == [point, 7]
    assert read_columns(text, "n", decimal=",")["n"] == [comma, 7]


@pytest.mark.parametrize("cell", ["1,234,567.5", "1.234.567,5", "1 234 567,5", "1'234'567.5"])
def test_unambiguous_thousands_separators_are_parsed(cell):
    assert read_columns(f"id;n\na;{cell}\n", "n")["n"] == [1234567.5]


@pytest.mark.parametrize("cells", [("0,5", "0.5"), ("0.5", "0,5"), ("0,5", "1.234")])
def test_mixed_decimal_marks_are_rejected(cells):
    with pytest.raises(pf.InputError, match=r"row 2 has .*--decimal"):
        read_columns("id;n\na;{}\nb;{}\n".format(*cells), "n")


def test_data_row_is_not_detected_as_header():
    with pytest.raises(pf.InputError, match="no column 'x'"):
        read_columns("id,n\na,1\nx,2\nb,3\n", "x")
    assert read_columns("Sales\nid,2019,2020\na,1,2\n")["2020"] == [2]
    assert read_columns("Rows,2\nid,n\na,1\n", skip=1) == {"id": ["a"], "n": [1]}


def test_empty_row_is_missing_when_all_columns_are_used():
    assert read_columns("x,se\n1,2\n,\n3,4\n", ["x", "se"])["x"] == [1, None, 3]


def test_duplicate_names_and_long_identifiers_are_preserved():
    assert read_columns("a,a\n12345678901234567,1\n") == {"a": ["12345678901234567"], "a_2": [1]}


ROWS = ["a;1,5", '"two\r\nlines; ""q""";-2', '5" pipe;NA', "", ";", ' "b" ;0,25']


@pytest.mark.parametrize("batch_bytes", [7, 64, 1000])
@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
def test_rows_are_independent_of_batch_boundaries(batch_bytes, line_ending):
    content = line_ending.join(["Title", "id;x", *ROWS * 8]).encode()
    batches = list(
        read_batches(io.BytesIO(content), "", ReadOptions(numeric_columns=("x",)), batch_bytes)
    )
    ids = [cell for batch in batches for cell in batch.get_column("id").cells]
    assert ids == ["a", 'two\r\nlines; "q"', '5" pipe', None, "b"] * 8
    numbers = np.concatenate([batch.get_column("x").parse_numbers() for batch in batches])
    np.testing.assert_array_equal(numbers, [1.5, -2, np.nan, np.nan, 0.25] * 8)
    blocks = [
        encode_batches([batch], batch.format, WriteOptions(batch is batches[0]))
        for batch in batches
    ]
    reparsed = parse_table(b"".join(block for part in blocks for block, _ in part))
    assert reparsed.get_column("id").cells.to_list() == list(filter(None, ids))


@pytest.mark.parametrize("row", [b"a;0.5\n", b"a;0,5;1\n", b'"a;0,5\n'])
def test_invalid_row_in_later_batch_raises_with_row_number(row):
    stream = io.BytesIO(b"id;x\n" + b"a;0,5\n" * 5000 + row)
    with pytest.raises(pf.InputError, match="row 5001"):
        [batch.get_column("x").parse_numbers() for batch in read_batches(stream, batch_bytes=4096)]


def test_size_limits_are_enforced(monkeypatch):
    monkeypatch.setattr(limits, "COMPRESSION_CHECK_THRESHOLD_BYTES", limits.MIB)
    with pytest.raises(pf.InputError, match="decompresses to over 250 times"):
        parse_table(gzip.compress(b"0,0\n" * limits.MIB))
    with pytest.raises(pf.InputError, match="a line of over 16 MiB"):
        parse_table(b"x" * (limits.MAX_ROW_BYTES + 1))
    with pytest.raises(pf.InputError, match="100,001 columns"):
        parse_table(b"x," * limits.MAX_COLUMNS + b"x\n")
