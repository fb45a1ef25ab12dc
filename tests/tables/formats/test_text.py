"""Round trips of CSV and TSV, and rejection of malformed text."""

import csv
import gzip
import io

import numpy as np
import pytest

from priorfit.errors import InputError
from priorfit.tables import Format, ReadOptions, encode_batches, parse_table


def rewrite_table(content, name="", format=None):
    table = parse_table(content, name, ReadOptions(keep_empty_rows=True))
    return b"".join(block for block, _ in encode_batches([table], format or table.format))


@pytest.mark.parametrize(
    "content",
    [
        b"id,x\n007,1.50\n12345678901234567890123,1e3\n",
        b'a,b,c\nNA,,""\nnull, x ,NaN\n',
        b'a,b\n"two\nlines","say ""hi"", twice"\n"x\r\ny",2\n',
        b'a,a,,"",*,^a.*$\n1,2,3,4,5,6\n',
        b'"two\nlines",b\n1,2\n',
        b"x^2,y\n1,2\n",
        b"PAR1,PAR2\n1,2\n",
        b'size\tname, in full\n5" pipe\tthe "big" one\n6\ta,b\n',
        b"a,b\n#1,2\n,\n",
        b"count\n1\n\n2\n",
        "名前,é\n😀,1\n".encode(),
    ],
)
def test_round_trip_preserves_bytes(content):
    assert rewrite_table(content) == content


@pytest.mark.parametrize(
    "content",
    [
        b"a,b\r\n1,2\r\n3,4\r\n",
        b"a,b\n1,2\n3,4",
        b"a,b\r1,2\r3,4\r",
        b'a, "b"\n1, "2" \n  \n3,4\n',
        b'"a","b"\r\n"1",2\r\n3,"4"',
        b"\n\na,b\n\n1,2\r\n\r\n3,4\n\n\n",
    ],
)
def test_line_endings_quotes_and_blank_lines_are_normalised(content):
    assert rewrite_table(content) == b"a,b\n1,2\n3,4\n"


def test_random_cells_match_csv_module():
    rng = np.random.default_rng(0)
    fragments = ["a", "0", " ", ",", '"', "\n", "\r\n", "\t", "é", ";"]
    rows = [["a", "b", "c"]] + [
        ["".join(rng.choice(fragments, rng.integers(0, 5))) for _ in range(3)] for _ in range(5000)
    ]
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    result = rewrite_table(text.getvalue().encode(), format=Format.TSV).decode()
    assert list(csv.reader(io.StringIO(result, newline=""), delimiter="\t")) == rows


def test_row_order_is_preserved_across_blocks():
    content = b"a,b\n" + b"".join(b"%d,x\n" % number for number in range(300_000))
    assert rewrite_table(content) == content


def test_literal_quotation_mark_is_quoted_on_conversion():
    assert rewrite_table(b'a\tb\n5" x\tp,q\n', format=Format.CSV) == b'a,b\n"5"" x","p,q"\n'


@pytest.mark.parametrize(
    ("content", "name", "format"),
    [
        (b"a\tb\n1\t2\n", "", Format.TSV),
        (b"a\tb\n1\t2\n", "x.csv", Format.TSV),
        (b"a\tb,c\n1,2\n", "x.CSV", Format.CSV),
        (b"a\n1,5\n", "x.tsv", Format.TSV),
        (b"a,b\n1,2\n", "x.txt", Format.CSV),
    ],
)
def test_separator_is_detected_from_extension_and_header(content, name, format):
    assert parse_table(content, name).format is format


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a,b,c\n1,2,3\n4,5\n", r"row 2 .* has 2 cells where the header has 3: '4,5'"),
        (b"a,b\n1,2,\n", "3 cells where the header has 2: give --row-names"),
        (b"a,b\n1,2\n3,4,5\n", "row 2 .* has 3 cells where the header has 2"),
        (b"a,b\n1,2\n3,4\n5\n6,7,8\n", "row 3 .* has 1 cell"),
        (b"a,b\n1,2\n3,4\n5,6,7\n8\n", "row 3 .* has 3 cells"),
        (b"x\n1,5\n2,5\n", "--decimal comma"),
        (b"1\n2,3,4\n5,6,7\n", "row 1 .* has 3 cells"),
        (b'a,b\n"x\ny",1\n\n2\n', "row 2 .* has 1 cell where"),
        (b'a,b\n1,2\n"x,3\n4,5\n', "row 2 .* unclosed quotation mark"),
        (b'a,b\n"x"y"z",2\n', "row 1 .* stray"),
        (b'"a,b\n1,2\n', "the header has a stray or unclosed"),
        (b"a,b\n1,2\ncaf\xe9,2\n", "the byte 0xe9 after 'caf'.*--encoding"),
        ("a,b\n1,2\n".encode("utf-16"), "not utf-8"),
        (gzip.compress(b"a,b\n1,2\n", mtime=0)[:-5], "damaged gzip"),
        (b"\xd0\xcf\x11\xe0\xa1", "an .xls workbook"),
        (b"", "empty"),
        (b"\r\n\n", "empty"),
    ],
)
def test_malformed_input_is_rejected(content, message):
    with pytest.raises(InputError, match=message):
        parse_table(content)


def test_gzip_output_has_no_timestamp_and_round_trips():
    content = b"a,b\n1,2\n"
    blocks = encode_batches([parse_table(content)], Format.CSV, file_name="out.csv.gz")
    compressed = b"".join(block for block, _ in blocks)
    assert gzip.decompress(compressed) == content
    assert compressed[3:8] == bytes(5), "the header has no file name and a timestamp of 0"
