"""Preservation of values, cell types and structure in workbooks."""

import datetime
import io
import sys
import zipfile
from dataclasses import replace

import numpy as np
import openpyxl
import polars as pl
import pytest
import xlsxwriter

import priorfit as pf
from priorfit.tables import Format, ReadOptions, encode_batches, limits, parse_table

DATA = [["id", "x"], ["007", 1.5], ["008", "#N/A"]]


def encode_workbook(workbook):
    buffer = io.BytesIO()
    workbook.save(buffer)
    return buffer.getvalue()


def build_workbook(**sheets):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return workbook


def read_columns(workbook, numbers=None, **options):
    return pf.read_table(io.BytesIO(encode_workbook(workbook)), numbers, **options).to_dict(
        as_series=False
    )


def encode_table(table, format):
    return b"".join(block for block, _ in encode_batches([table], format))


def convert_to_sheet(content):
    return openpyxl.load_workbook(
        io.BytesIO(encode_table(parse_table(content), Format.WORKBOOK))
    ).active


def write_estimates(edit_sheet):
    """Encode a table with XlsxWriter, after calling `edit_sheet(workbook, sheet)`."""
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer, {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("data")
        sheet.write_row("A1", ["g", "b", "se"])
        sheet.write_column("B2", [0.2, -0.1, 0.4, 0.05])
        sheet.write_column("C2", [0.1, 0.2, 0.15, 0.1])
        edit_sheet(workbook, sheet)
    return buffer.getvalue()


def append_results(content):
    table = parse_table(content).append_columns({"new": np.array([1.5, np.nan, np.inf, 0.1 + 0.2])})
    return encode_table(table, Format.WORKBOOK)


def read_parts(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {path: archive.read(path) for path in archive.namelist()}


@pytest.mark.parametrize("numbers", [None, "x"])
def test_header_is_detected_after_notes_title_and_margin(numbers):
    rows = [[], ["Trial 7"], [], *DATA[:2], [], DATA[2]]
    workbook = build_workbook(notes=[["Read me"]], data=[[None, *row] for row in rows])
    assert read_columns(workbook, numbers) == {"id": ["007", "008"], "x": [1.5, None]}


def test_ambiguous_sheet_requires_sheet_option():
    workbook = build_workbook(first=DATA, second=[["x"], ["2,5"], [0.125]])
    with pytest.raises(pf.InputError, match="'first', 'second' with --sheet"):
        read_columns(workbook, "x")
    assert read_columns(workbook, "x", sheet="Second") == {"x": [2.5, 0.125]}
    with pytest.raises(pf.InputError, match="did you mean 'second'"):
        read_columns(workbook, sheet="secnd")


def test_round_trip_preserves_cell_types_and_formats():
    row = [42, datetime.datetime(2024, 3, 1), datetime.time(9, 30), True, "1", "#DIV/0!"]
    row.append(datetime.timedelta(hours=30, seconds=5))
    workbook = build_workbook(data=[list("abcdefg"), row])
    workbook.active["A2"].number_format = "00000"
    workbook.active["B2"].number_format = "dd/mm/yyyy"
    content = encode_workbook(workbook)
    text = encode_table(parse_table(content), Format.CSV)
    assert text.endswith(b"\n00042,2024-03-01,09:30:00,TRUE,1,#DIV/0!,30:00:05\n")
    sheet = convert_to_sheet(content)
    assert sheet.title == "data"
    assert [cell.value for cell in sheet[2]] == row
    assert [cell.number_format for cell in sheet[2][:2]] == ["00000", "dd/mm/yyyy"]


def test_text_is_not_converted_to_formula_or_number():
    cells = ["=1+1", "+A1", "@x", "#REF!", "007", "1.10", "12345678901234567890", "a\x1bb"]
    content = f"=a,b,c,d,e,f,g,h,x\n{','.join(cells)},0.30000000000000004\n".encode()
    sheet = convert_to_sheet(content)
    assert {cell.data_type for cell in [*sheet[1], *sheet[2][:-1]]} == {"s"}
    assert sheet["I2"].value == 0.1 + 0.2
    reparsed = parse_table(encode_table(parse_table(content), Format.WORKBOOK))
    assert encode_table(reparsed, Format.CSV) == content


def test_unrepresentable_parquet_values_are_written_as_text():
    buffer = io.BytesIO()
    day = datetime.datetime(2024, 3, 1)
    columns = {"n": [7, 2**60], "x": [0.5, float("inf")], "d": [day, day.replace(1800)]}
    pl.DataFrame({**columns, "b": [True, None]}).write_parquet(buffer)
    assert list(convert_to_sheet(buffer.getvalue()).values)[1:] == [
        (7, 0.5, day, True),
        (str(2**60), "inf", "1800-03-01 00:00:00.000000", None),
    ]


def test_uncomputed_formula_and_oversized_cell_are_rejected():
    with pytest.raises(pf.InputError, match=r"cell B3 .* never computed"):
        read_columns(build_workbook(data=[*DATA[:2], ["a", "=B2*2"]]))
    with pytest.raises(pf.InputError, match="32,767 characters"):
        convert_to_sheet(b"a,b\n1," + b"x" * 40_000)


def test_corrupt_and_oversized_workbooks_are_rejected(monkeypatch):
    content = encode_workbook(build_workbook(data=DATA))
    with pytest.raises(pf.InputError, match="damaged workbook"):
        parse_table(content[:-30])
    sparse = build_workbook(data=DATA)
    sparse.active["XFD5000"] = 1
    with pytest.raises(pf.InputError, match="30,000,000 cells"):
        read_columns(sparse)
    monkeypatch.setattr(limits, "COMPRESSION_CHECK_THRESHOLD_BYTES", limits.MIB)
    buffer = io.BytesIO(content)
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/padding.xml", bytes(8 * limits.MIB))
    with pytest.raises(pf.InputError, match="decompresses to 8 MiB"):
        parse_table(buffer.getvalue())


def test_missing_openpyxl_error_names_extra(monkeypatch):
    content = encode_workbook(build_workbook(data=DATA))
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(pf.InputError, match=r'pip install "\.\[excel\]"'):
        parse_table(content)


def test_sheet_option_is_rejected_for_text():
    with pytest.raises(pf.InputError, match="--sheet is for workbooks"):
        parse_table(b"x\n1\n", "", ReadOptions(sheet="a"))


@pytest.mark.parametrize("value", [0, ""])
def test_formula_placeholder_is_rejected(value):
    content = write_estimates(lambda _, sheet: sheet.write_formula("B2", "=0.1+0.1", None, value))
    with pytest.raises(pf.InputError, match=r"cell B2 .* never computed"):
        parse_table(content)


def test_computed_zero_is_read():
    parts = read_parts(write_estimates(lambda _, sheet: sheet.write_formula("B2", "=1-1")))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, content in parts.items():
            archive.writestr(path, content.replace(b' fullCalcOnLoad="1"', b""))
    assert parse_table(buffer.getvalue()).cells.row(0)[1] == "0"


def test_merged_value_applies_to_its_range():
    def merge_cells(workbook, sheet):
        sheet.merge_range("A2:A3", "north", None)
        sheet.merge_range("A4:A5", "south", None)
        sheet.merge_range("A6:C6", "Source: a survey", None)

    frame = pf.read_table(io.BytesIO(write_estimates(merge_cells)), ["b", "se"])
    assert frame["g"].to_list()[:4] == ["north", "north", "south", "south"]
    assert frame["b"].drop_nulls().to_list() == [0.2, -0.1, 0.4, 0.05]


def test_output_preserves_workbook_structure():
    def add_structure(workbook, sheet):
        sheet.merge_range("A2:A3", "north", None)
        sheet.write_formula("B2", "=0.1+0.1", workbook.add_format({"num_format": "0.00"}), 0.2)
        sheet.set_column("A:A", None, None, {"hidden": True})
        sheet.set_column("B:B", 30)
        sheet.set_column("D:XFD", None, None, {"hidden": True})
        sheet.set_row(2, None, None, {"hidden": True})
        sheet.write_blank("D2", None, workbook.add_format({"num_format": "yyyy"}))
        sheet.autofilter("A1:C5")
        chart = workbook.add_chart({"type": "line"})
        chart.add_series({"values": "=data!$B$2:$B$5"})
        workbook.add_worksheet("chart").insert_chart("A1", chart)

    content = write_estimates(add_structure)
    assert parse_table(content).layout.notes == (
        "hidden columns are included: 'g'",
        "hidden rows of the sheet are used as data: 3",
    )
    output = append_results(content)
    expected_parts, parts = read_parts(content), read_parts(output)
    assert [path for path in expected_parts if parts[path] != expected_parts[path]] == [
        "xl/worksheets/sheet1.xml"
    ]
    sheet = openpyxl.load_workbook(io.BytesIO(output))["data"]
    assert [cell.value for cell in sheet["D"]] == ["new", 1.5, None, "inf", 0.1 + 0.2]
    assert (sheet["B2"].value, sheet["B2"].number_format) == ("=0.1+0.1", "0.00")
    assert parse_table(output).cells.row(0) == ("north", "0.2", "0.1", "1.5")
    assert [name for name, column in sheet.column_dimensions.items() if column.hidden] == ["A", "E"]
    assert sheet.row_dimensions[3].hidden
    assert int(sheet.column_dimensions["B"].width) == 30
    assert (str(sheet.merged_cells), sheet.auto_filter.ref) == ("A2:A3", "A1:D5")


def test_results_extend_excel_table():
    columns = [{"header": name} for name in ("g", "b", "se")]
    content = write_estimates(lambda _, sheet: sheet.add_table("A1:C5", {"columns": columns}))
    [table] = openpyxl.load_workbook(io.BytesIO(append_results(content))).active.tables.values()
    assert (table.ref, table.column_names) == ("A1:D5", ["g", "b", "se", "new"])


def test_results_align_with_rows_below_title_and_across_gaps():
    rows = [["Trial 7"], [], [None, "id", "x"], [None, "a", 1], [], [None, "b", 2]]
    table = parse_table(encode_workbook(build_workbook(data=rows)))
    output = encode_table(table.append_columns({"new": np.array([5.0, 6.0])}), Format.WORKBOOK)
    sheet = openpyxl.load_workbook(io.BytesIO(output)).active
    assert [cell.value for cell in sheet["D"]] == [None, None, "new", 5, None, 6]
    assert sheet["A1"].value == "Trial 7"


def test_replaced_column_leaves_no_stale_formula():
    def add_formulas(workbook, sheet):
        sheet.write_formula("A2", "=B2*2", None, 0.4)
        sheet.write_formula("B2", "=0.1+0.1", None, 0.2)

    table = parse_table(write_estimates(add_formulas))
    table = replace(table, cells=table.cells.with_columns(column_1=pl.Series([1.0, 2, 3, 4])))
    sheet = openpyxl.load_workbook(io.BytesIO(encode_table(table, Format.WORKBOOK))).active
    assert list(sheet.values)[:3] == [("g", "b", "se"), (0.4, 1, 0.1), (None, 2, 0.2)]


def test_escape_sequences_are_decoded_once():
    labels = ["a_x000D_b", "_x0041_", "x005F_", "c\rd"]
    content = write_estimates(lambda _, sheet: sheet.write_column("A2", labels))
    assert parse_table(content).cells.to_series().to_list() == labels
    text = encode_table(parse_table(content), Format.CSV) + b"_x005F_x0041\x1b,1,1\n"
    output = encode_table(parse_table(text), Format.WORKBOOK)
    assert b"a_x005F_x000D_b" in b"".join(read_parts(output).values())
    assert encode_table(parse_table(output), Format.CSV) == text


def test_invalid_dates_keep_number_and_format():
    def add_dates(workbook, sheet):
        date_format = workbook.add_format({"num_format": "yyyy-mm-dd"})
        sheet.write_column("A2", [20240131, 45322, 60, -1], date_format)

    content = write_estimates(add_dates)
    cells = parse_table(content).cells.to_series().to_list()
    assert cells == ["20240131", "2024-01-31", "60", "-1"]
    sheet_xml = read_parts(append_results(content))["xl/worksheets/sheet1.xml"]
    assert b'<c r="A2" s="1"><v>20240131</v>' in sheet_xml
    assert b'<c r="A4" s="1"><v>60</v>' in sheet_xml


def test_results_are_written_in_rows_that_are_not_stored():
    def add_gap(workbook, sheet):
        sheet.write("B7", 0.5)

    table = parse_table(write_estimates(add_gap), "", ReadOptions(keep_empty_rows=True))
    output = encode_table(table.append_columns({"new": np.arange(6.0)}), Format.WORKBOOK)
    sheet = openpyxl.load_workbook(io.BytesIO(output)).active
    assert [cell.value for cell in sheet["D"]] == ["new", 0, 1, 2, 3, 4, 5]


def test_macros_are_removed_from_copy():
    def add_macros(workbook, sheet):
        workbook.add_vba_project(io.BytesIO(b"macros"), is_stream=True)

    parts = read_parts(append_results(write_estimates(add_macros)))
    assert not any(b"vbaProject.bin" in path.encode() + part for path, part in parts.items())
    assert b"macroEnabled" not in parts["[Content_Types].xml"]


def test_hidden_sheets_are_named_in_note():
    content = write_estimates(lambda workbook, sheet: workbook.add_worksheet("salaries").hide())
    assert parse_table(content).layout.notes == (
        "an .xlsx output keeps the hidden sheets: 'salaries'",
    )
