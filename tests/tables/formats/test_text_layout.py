"""Preambles, footers, aligned columns, headers and compression of published text files."""

import bz2
import io
import lzma

import polars as pl
import pytest

import priorfit as pf
from priorfit.tables import parse_table, read_batches

TABLE = "id,b,se\nA,0.2,0.1\nB,-0.1,0.2\n"
ROWS = [("A", 0.2, 0.1), ("B", -0.1, 0.2)]


def read_text(text, numbers=None):
    return pf.read_table(io.BytesIO(text.encode()), numbers)


@pytest.mark.parametrize("separator", [",", "\t", ";", " "])
@pytest.mark.parametrize(
    "footer",
    [
        '"---"\n"Dataset: Deaths, 1999 to"\n"2020."\n' + '"1. A caveat."\n"---"\n' * 40,
        "\nRates are per 100,000 people, adjusted for age.\nSecond line\n",
        "Source: Census Bureau, 2020",
        "Notes: robust errors, clustered, by state\n* p<0.05, ** p<0.01\n\n",
        "† Provisional figure\n",
        "# end of file\n",
        "(2 rows)\n",
    ],
)
def test_footer_is_skipped(footer, separator):
    for line_end in ["\n", "\r\n", "\r"]:
        text = (TABLE.replace(",", separator) + footer).replace("\n", line_end)
        assert read_text(text).rows() == ROWS


def test_padded_footer_is_skipped_below_numeric_first_column():
    assert read_text("b,se\n1,2\n,\nSource: registry,\n", ["b", "se"]).rows() == [(1, 2)]


@pytest.mark.parametrize(
    "ending",
    [
        *["C", "C,0.3", "New York City", "\nC,0.3", "\nC", "\nC,NA", "\n0.3", "*C,0.3", "#12"],
        *["C,0.3\nSource: registry", "C\n\nSource: registry", "---\nC,0.3", "C,1,2,3"],
        *["Source: registry\nC,0.3,0.1", "\nSecond table of results\nid,n\nA,1"],
    ],
)
def test_ragged_row_is_not_skipped_as_footer(ending):
    with pytest.raises(pf.InputError, match=r"cells? where the header has 3"):
        read_text(TABLE + "D,1,1\n" * 3 + ending, ["b", "se"])


def test_blank_line_does_not_start_footer_in_double_spaced_file():
    with pytest.raises(pf.InputError, match="has 1 cell"):
        read_text((TABLE + "Saint Vincent and the Grenadines").replace("\n", "\n\n"))


def test_note_in_quoted_cell_is_not_footer():
    assert read_text('b,text\n1,"a\n\nSource: b"\n').rows() == [(1, "a\n\nSource: b")]


@pytest.mark.parametrize("batch_bytes", [5, 40, 1000])
def test_preamble_and_footer_are_independent_of_batch_boundaries(batch_bytes):
    content = "##a=1,2,3\n" * 210 + TABLE + "C,,\nD,1,1\n\n---\nA note\nAnother\n"
    batches = list(read_batches(io.BytesIO(content.encode()), batch_bytes=batch_bytes))
    assert pl.concat(batch.cells for batch in batches)[:, 0].to_list() == list("ABCD")
    assert batches[-1].footer_lines == ("", "---", "A note", "Another")


@pytest.mark.parametrize(
    "preamble",
    [
        '\ufeff##x="a\n' + "##contig=<ID=1,length=2,x=3>\n" * 50_000,
        "# a, b, c\n#\n" * 200 + "# a,b,c\n",
    ],
    ids=["longer than sample", "single mark"],
)
def test_comment_preamble_is_skipped(preamble):
    for first_name in ["id", "#CHROM"]:
        table = read_text(preamble + TABLE.replace("id", first_name))
        assert (table.columns, table.rows()) == ([first_name, "b", "se"], ROWS)


@pytest.mark.parametrize(
    "text",
    [
        " id     b   se \n  A   0.2  0.1 \n  B  -0.1  0.2 \n",
        "id b se\r\nA  0.2 0.1\r\nB -0.1 0.2\r\n",
        '     b  se\n"A"  0.2 0.1\n"B" -0.1 0.2\n---\nSignif. codes:  0 *** 0.001 ** 0.01\n',
        " b se\nA 0.2 0.1\nB -0.1 0.2\n",
    ],
)
def test_aligned_columns_are_split(text):
    assert read_text(text).rows() == read_text(text, ["b", "se"]).rows() == ROWS


def test_consecutive_spaces_are_empty_cell_if_not_aligned():
    assert read_text("id b se\nA  0.1\nB 1 2\n").rows() == [("A", None, 0.1), ("B", 1, 2)]


def test_aligned_row_with_blank_cell_is_rejected():
    with pytest.raises(pf.InputError, match=r"row 2 .* has 2 cells"):
        read_text("id    b   se\nA   0.2  0.1\nB        0.2\nC   0.1  0.1\n", ["b", "se"])


def test_row_with_missing_values_and_remark_is_not_header():
    table = read_text("id,b,se,\nA,NA,NA,pending\nB,0.2,0.1,\nC,0.4,0.2,\n")
    assert (table.columns[:3], table.height) == (["id", "b", "se"], 3)


def test_short_header_is_not_skipped_as_title():
    with pytest.raises(pf.InputError, match="4 cells where the header has 2"):
        read_text("b,se\nA,0.2,0.1,x\nB,0.1,0.2,y\nC,0.3,0.1,z\n")


@pytest.mark.parametrize("title", ["Sales", "Sales,,"])
@pytest.mark.parametrize("header", ["id,2023,2024", "id,2.5%,97.5%", "id,(1),(2)"])
def test_numeric_header_is_detected_below_title(title, header):
    table = read_text(f"{title}\n{header}\na,1,2\nb,3,4\n")
    assert (table.columns, table.height) == (header.split(","), 2)


def test_duplicate_names_are_selected_by_position():
    text = "low,low\n1,2\n"
    assert read_text(text, ["low_2", "low_1"]).to_dicts() == [{"low_1": 1, "low_2": 2}]
    with pytest.raises(pf.InputError, match="rename all but one"):
        read_text("low,low,low_2\n1,2,3\n", "low")


@pytest.mark.parametrize(("module", "name"), [(lzma, "xz"), (bz2, "bzip2")])
def test_compressed_text_is_read(module, name):
    content = module.compress(TABLE.encode())
    assert pf.read_table(io.BytesIO(content)).rows() == ROWS
    with pytest.raises(pf.InputError, match=f"damaged {name}"):
        parse_table(content[:-8])


@pytest.mark.parametrize("label", ["*Saint Mary", "# of visits", "Copyright Office", "Notes"])
def test_last_row_without_numbers_is_not_footer(label):
    assert read_text(f"{TABLE}{label},,\n").rows() == [*ROWS, (label, None, None)]


def test_rows_and_header_that_start_with_comment_mark_are_not_preamble():
    table = read_text("# id,b,se\n# 1,0.2,0.1\n# 2,0.3,0.1\nC,0.4,0.1\n")
    assert table["b"].to_list() == [0.2, 0.3, 0.4]


@pytest.mark.parametrize("separator", [",", " "])
def test_numpy_header_is_read(separator):
    text = "# b,se\n0.2,0.1\n0.3,0.4\n".replace(",", separator)
    assert read_text(text, ["b", "se"]).rows() == [(0.2, 0.1), (0.3, 0.4)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "  Estimate Std. Error\n1      0.2        0.1\n2      0.3        0.2\n",
            "contain a space",
        ),
        ("id\tb\tse\n4\t0.2\t0.1\t\n17\t0.3\t0.2\t0.5\n9\t0.1\t0.3\t\n", "--no-row-names"),
    ],
)
def test_header_that_would_shift_names_is_rejected(text, message):
    with pytest.raises(pf.InputError, match=message):
        read_text(text)


def test_comment_is_not_header_above_years():
    assert read_text("# source, x, y\n# more\nid,2023,2024\na,1,2\nb,3,4\n")["2024"].to_list() == [
        2,
        4,
    ]
