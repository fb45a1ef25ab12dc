"""Parsing of numbers in the notations of published tables."""

import io

import numpy as np
import polars as pl
import pytest

import priorfit as pf
from priorfit.tables import Column, NumberParser
from priorfit.tables.number_format import NumberFormat
from priorfit.tables.number_parser import ValueKind, parse_logarithm

MINUS, THIN_SPACE, TIMES = "\N{MINUS SIGN}", "\N{THIN SPACE}", "\N{MULTIPLICATION SIGN}"


def read_cells(cells, name="x", separator="\t", **options):
    text = "".join(f"id{separator}{cell}\n" for cell in [name, *cells])
    return pf.read_table(io.BytesIO(text.encode()), name, **options)[name].to_list()


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        *[("61%", 0.61), ("1.1 %", 0.011), ("-4,5\xa0%", -0.045), ("%12", 0.12), ("5%**", 0.05)],
        *[("$1.20", 1.2), ("-$0.30", -0.3), ("$-0.30", -0.3), (f"{MINUS}£2", -2), ("$1,234", 1234)],
        *[("1.234,50 €", 1234.5), ("EUR 3", 3), ("R$ 4,5", 4.5), ("12 kr", 12), ("+US$7", 7)],
        *[("($1,200.50)", -1200.5), ("$ (0.30)", -0.3), ("(2,5 €)", -2.5)],
        *[("0.214***", 0.214), ("-0.1 †", -0.1), ("3ᵃ", 3), ("20.5 (Unreliable)", 20.5)],
        *[("\N{EN DASH}0.5", -0.5), (f"{MINUS} 2", -2), (f"1e{MINUS}3", 0.001)],
        *[(f"1{THIN_SPACE}234", 1234), ("12,34,567", 1234567), (f"{MINUS}Inf", -np.inf)],
        *[(f"1.2 {TIMES} 10{MINUS}5", 1.2e-5), ("3x10^4", 3e4)],
    ],
)
def test_notation_is_converted(cell, expected):
    assert read_cells([cell, "NA", "0"]) == [expected, None, 0]


@pytest.mark.parametrize(
    "cell",
    [
        *["1.2.3", "1O", "l2", "0.5x", "1-4", "--1", "1..2", "5%%", "$5%", "$", "%", "#", "#1"],
        *["(1", "1)", "(1]", "((1))", "1 2", "*1", "100+", "10²", "3x104", "1e", "12k", "Rs.500"],
        *["0.2 (0.1)", "<0.001", ">100", "<5%", "±1", "Supressed", "s", "1,23,4"],
    ],
)
def test_malformed_number_is_rejected(cell):
    with pytest.raises(pf.InputError, match=r"column 'x' must hold numbers.* row 2 has"):
        read_cells(["1*", cell, "later"])


def test_suppression_codes_are_missing_with_warning():
    codes = ["Suppressed", "NOT AVAILABLE", "Unreliable", "PrivacySuppressed", "<10", "≤ 5", "**"]
    codes += ["†", "..", "…", ":", "--", "\N{EM DASH}", "[c]", "(D)", "n.a.", "Fewer than 5"]
    with pytest.warns(UserWarning, match=f"'Suppressed', .* in {len(codes)} rows"):
        assert read_cells(["1", *codes]) == [1, *[None] * len(codes)]


def test_missing_option_adds_text_and_numeric_codes():
    assert read_cells(["1", "s", "-999.0", "-999"], missing=["s", "-999"]) == [1, None, None, None]


def test_dash_in_counts_is_ambiguous():
    with pytest.raises(pf.InputError, match="write 0 if it means zero, or give --missing='-'"):
        read_cells(["1", "-"], "count")


def test_brackets_need_option_except_for_standard_errors():
    assert read_cells(["(0.05)", "[0.1]", "±0.2", "(4)**"], "Std. Error") == [0.05, 0.1, 0.2, 4]
    with pytest.raises(pf.InputError, match=r"row 2 has '\(1.5\)'.*--parentheses negative"):
        read_cells(["2", "(1.5)"])
    assert read_cells(["2", "(1.5)", "(-1)"], parentheses="negative") == [2, -1.5, -1]
    assert read_cells(["2", "(1.5)", "(-1)"], parentheses="ignore") == [2, 1.5, -1]


@pytest.mark.parametrize("cells", [["61%", "48"], ["48", "61%"]])
def test_mixed_percentages_need_option(cells):
    with pytest.raises(pf.InputError, match=f"'{cells[0]}', but row 2 has '{cells[1]}'.*--percent"):
        read_cells(cells)
    assert sorted(read_cells(cells, percent="points")) == [48, 61]
    assert sorted(read_cells(cells, percent="fraction")) == [0.61, 48]


@pytest.mark.parametrize(("first", "second"), [("61%", "48"), ("48", "61%"), ("$1", "€1")])
def test_units_are_compared_across_batches(first, second):
    parser = NumberParser()
    Column("x", pl.Series([first])).parse_numbers(parser)
    with pytest.raises(pf.InputError, match=r"must have one unit.* row 2 has"):
        Column("x", pl.Series([second]), row_offset=1).parse_numbers(parser)


@pytest.mark.parametrize(
    ("cells", "name", "separator", "expected"),
    [
        (["2,341", "7"], "count", "\t", [2341, 7]),
        (["2.341", "7"], "count", ";", [2341, 7]),
        (["41,000", "88,000"], "Population", "\t", [41000, 88000]),
        (["41,000", "900"], "x", "\t", [41000, 900]),
        (["1,234", "1,234,567"], "x", "\t", [1234, 1234567]),
        (["1.234", "1.234,5"], "x", ";", [1234, 1234.5]),
        (["41,000", "2,5"], "count", ";", [41, 2.5]),
    ],
)
def test_thousands_mark_is_inferred_from_column(cells, name, separator, expected):
    assert read_cells(cells, name, separator) == expected


def test_counts_with_three_zero_decimals_are_ambiguous():
    with pytest.raises(pf.InputError, match="--decimal"):
        read_cells(["41.000", "88.000"], "count", ";")


def test_percentage_is_rejected_as_count():
    with pytest.raises(pf.InputError, match="counts, not percentages"):
        Column("k", pl.Series(["100%"])).parse_numbers(NumberParser(kind=ValueKind.COUNT))


def test_type_inference_converts_notation_but_not_labels():
    content = b"model,stars,rate,b,se\n(1),*,61%,0.2**,(0.1)\n(2),**,48%,0.3,(0.2)\n"
    assert pf.read_table(io.BytesIO(content)).row(0) == ("(1)", "*", 0.61, 0.2, 0.1)


def test_parquet_text_is_converted():
    file = io.BytesIO()
    pl.DataFrame({"x": ["61,5 %", None]}).write_parquet(file)
    assert pf.read_table(io.BytesIO(file.getvalue()), "x")["x"].to_list() == [0.615, None]


@pytest.mark.parametrize("cell", ["3e-420", "3,0E-420*", f"30 {TIMES} 10{MINUS}421", "3x10^-420"])
def test_logarithm_is_parsed_below_float_range(cell):
    assert parse_logarithm(cell) == pytest.approx(np.log(3) - 420 * np.log(10), rel=1e-14)


@pytest.mark.parametrize("cell", ["0", "1", "100", "<500", "-999"])
def test_reference_value_or_code_does_not_imply_thousands(cell):
    with pytest.raises(pf.InputError, match="--decimal"):
        read_cells(["1,250", "2,500", cell], separator=";", missing="-999")


def test_inferred_thousands_mark_is_not_decimal_mark_in_later_batch():
    parser, number_format = NumberParser(), NumberFormat(is_certain=False)
    first_batch = Column("x", pl.Series(["41.000", "900"]), number_format)
    assert first_batch.parse_numbers(parser).tolist() == [41000, 900]
    with pytest.raises(pf.InputError, match="decimal comma"):
        Column("x", pl.Series(["0.5"]), number_format).parse_numbers(parser)


@pytest.mark.parametrize("cells", [["GBP1", "GBP2"], ["CAD1", "GBP2"], ["<1", "2"], ["5%", "7"]])
def test_type_inference_keeps_labels_and_mixed_units_as_text(cells):
    content = "x,b\n{},1\n{},2\n".format(*cells)
    assert pf.read_table(io.BytesIO(content.encode()))["x"].to_list() == cells
