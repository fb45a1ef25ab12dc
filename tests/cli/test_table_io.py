"""The commands preserve the layout of their input files."""

import gzip
from pathlib import Path

import numpy as np
import pytest

import priorfit as pf

NORMAL = "--estimate x --se se --prior normal"
STANDARD_CSV = b"id,x,se\n007,-1.5,0.25\n008,4,1.5\n009,2,3\n"


def convert_to_decimal_comma(content):
    return content.replace(b",", b";").replace(b".", b",")


def test_output_keeps_separator_and_decimal_mark(run_shrink):
    result = run_shrink(b"Trial 7\r\n" + convert_to_decimal_comma(STANDARD_CSV) + b";;\n", NORMAL)
    assert (
        result.stdout
        == convert_to_decimal_comma(run_shrink(STANDARD_CSV, NORMAL).stdout) + b";" * 8 + b"\n"
    )
    for note in ["begins at line 2", "decimal comma", "1 row with a missing value"]:
        assert note in result.stderr


def test_decimal_commas_are_quoted_in_comma_separated_output(run_shrink):
    run_shrink(b'x,se\n"-1,5","0,25"\n4,"1,5"\n2,3\n', f"{NORMAL} -o out.csv")
    expected = run_shrink(STANDARD_CSV, NORMAL).frame["post_mean"].to_list()
    assert pf.read_table("out.csv")["post_mean"].to_list() == expected


def test_in_place_output_keeps_title_bom_row_names_and_gzip(run_shrink):
    start = b"\xef\xbb\xbf# Trial 7\nX\tSE"
    Path("in.tsv.gz").write_bytes(gzip.compress(start + b"\na\t1\t1\nb\t5\t1\n"))
    assert "row names" in run_shrink("in.tsv.gz", f"{NORMAL} -o in.tsv.gz").stderr
    assert gzip.decompress(Path("in.tsv.gz").read_bytes()).startswith(start + b"\tpost_mean\t")
    assert pf.read_table("in.tsv.gz")["post_mean"].to_list() == pytest.approx([1.5, 4.5], abs=1e-4)


def test_workbook_round_trips_but_is_not_replaced(run_shrink):
    expected = run_shrink(STANDARD_CSV, NORMAL).frame
    run_shrink(STANDARD_CSV, f"{NORMAL} -o out.xlsx")
    reloaded = run_shrink("out.xlsx", NORMAL)
    assert b"\n007,-1.5,0.25," in reloaded.stdout
    assert reloaded.frame[expected.columns].equals(expected)
    assert reloaded.frame["post_mean_2"].equals(expected["post_mean"])
    before = Path("out.xlsx").read_bytes()
    assert "cannot be replaced" in run_shrink("out.xlsx", f"{NORMAL} -o out.xlsx").error_message
    assert Path("out.xlsx").read_bytes() == before


@pytest.mark.parametrize(
    "option", ["--encoding zlib", "--decimal x", "--separator ab", "--skip -1"]
)
def test_invalid_reading_options_are_rejected_before_reading(run_shrink, option):
    result = run_shrink("absent.csv", f"{NORMAL} {option}")
    assert f"{option.split()[0]} must" in result.error_message
    assert result.exit_code == 2


def test_denoise_accepts_table_reading_options(run_cli):
    signal = np.random.default_rng(0).normal(np.repeat([0.0, 6.0], 50)).round(2)
    rows = "".join(f"é;{y}\n" for y in signal).replace(".", ",")
    Path("in.csv").write_text(f"Trace\n;\nt;Volts\n{rows}", "cp1252")
    for name in ["out.csv", "out.xlsx"]:
        assert run_cli(f"denoise in.csv --column volts --encoding cp1252 -o {name}").exit_code == 0
        np.testing.assert_array_equal(pf.read_table(name)["Volts"], pf.denoise.wavelet(signal))
    Path("bare.csv").write_text(rows.replace("é;", ""))
    run_cli("denoise bare.csv --decimal comma -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), pf.denoise.wavelet(signal))


def test_footer_is_written_only_in_place(run_shrink):
    Path("in.csv").write_bytes(STANDARD_CSV + b"\nSource: trial 7\n")
    assert b"Source" not in run_shrink("in.csv", NORMAL).stdout
    assert "skipped 1 line of notes" in run_shrink("in.csv", f"{NORMAL} -o in.csv").stderr
    assert Path("in.csv").read_bytes().endswith(b"\n\nSource: trial 7\n")


def test_denoise_notes_converted_notation(run_cli):
    Path("in.csv").write_text("y\n" + "5%\n7%\n" * 20)
    assert "'5%' is read as 0.05" in run_cli("denoise in.csv -o out.csv").stderr
