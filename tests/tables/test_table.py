"""Column lookup, and parsing of columns as numbers and labels."""

import numpy as np
import pytest

from priorfit.errors import InputError
from priorfit.tables import IncrementalLabelEncoder, parse_table


def build_column(*cells):
    return parse_table("".join(f"0\t{cell}\n" for cell in ["x", *cells]).encode()).get_column("x")


def test_numbers_are_parsed_at_full_precision():
    cells = ["0.1234567890123456789", "+1", " 2 ", "-1E-3", ".5", "Inf", "007", '"3"']
    assert build_column(*cells).parse_numbers().tolist() == [
        float(cell.strip('"')) for cell in cells
    ]


@pytest.mark.parametrize(
    "cell", ["", '""', " ", "NA", " na ", "NaN", "N/A", "#N/A", "NULL", "None", "<NA>", ".", "\\N"]
)
def test_missing_value_tokens_are_parsed_as_nan(cell):
    np.testing.assert_array_equal(build_column("1", cell).parse_numbers(), [1, np.nan])


@pytest.mark.parametrize("cell", ["abc", "5mg", "<0.01", "1 00", "1_000", "#DIV/0!", "x", "TRUE"])
def test_non_numeric_cell_raises_with_row_number(cell):
    with pytest.raises(InputError, match=f"column 'x' must hold numbers, but row 3 has '{cell}'"):
        build_column("1", "NA", cell, "later").parse_numbers()


def test_error_message_truncates_long_cell():
    with pytest.raises(InputError) as error:
        build_column("z" * 10_000).parse_numbers()
    assert len(str(error.value)) < 200


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("estimat", "did you mean 'estimate'"),
        ("see", "did you mean ' SE'"),
        ("zzz", "has 'estimate', ' SE', 'twice', 'twice'"),
        ("twice", "2 columns are called 'twice'"),
    ],
)
def test_column_lookup_rejects_absent_or_duplicate_name(name, message):
    with pytest.raises(InputError, match=message):
        parse_table(b"estimate, SE,twice,twice\n1,2,3,4\n").get_column(name)


def test_appended_columns_get_first_unused_suffix():
    table = parse_table(b"a,b_2\n1,2\n").append_columns({"a": np.ones(1), "b": np.ones(1)})
    assert table.names == ["a", "b_2", "a_3", "b_3"]
    assert table.cells.row(0) == ("1", "2", 1.0, 1.0)


def test_label_codes_follow_first_appearance_across_batches():
    encoder = IncrementalLabelEncoder()
    assert encoder.encode_column(build_column("1", "01", "NA", "")).tolist() == [0, 1, 2, -1]
    assert encoder.encode_column(build_column(" 1 ", '""', "1.0", "01")).tolist() == [0, -1, 3, 1]
    assert encoder.encode_column(build_column("", "")).tolist() == [-1, -1]
    assert list(encoder.codes_by_label) == ["1", "01", "NA", "1.0"]
