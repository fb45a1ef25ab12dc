"""Invalid options and files give a one-line error and change no file."""

import os
from pathlib import Path

import pytest

from priorfit.fitting import estimation

NORMAL = "--estimate x --se se"


def snapshot_directory():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "--estimate and --se, or --count"),
        ("--estimate x", "--estimate needs --se"),
        ("--exposure t", "--exposure needs --count"),
        (f"{NORMAL} --count k", "do not go together"),
        (f"{NORMAL} --exposure t", "do not go together"),
        (f"{NORMAL} --se other", "--se"),
        (f"{NORMAL} --levle 0.9", "--levle"),
        (f"{NORMAL} --level 95", "between 0 and 1"),
        (f"{NORMAL} --level nan", "between 0 and 1"),
        (f"{NORMAL} --level [/red]", "[/red]"),
        (f"{NORMAL} --null 1,-1", "LOW <= HIGH"),
        (f"{NORMAL} --null 1,2,3", "'1,2,3'"),
        (f"{NORMAL} --null nan", "'nan'"),
        (f"{NORMAL} --prior npml", "npmle"),
        (f"{NORMAL} --model m.json --prior normal", "--prior does not go with --model"),
        (f"{NORMAL} --model m.json --save n.json", "--save does not go with --model"),
        (f"{NORMAL} --save -", "--save needs the name of a file"),
    ],
)
def test_invalid_options_are_rejected_before_reading(run_shrink, options, message):
    result = run_shrink("absent.csv", options)
    assert message in result.error_message
    assert result.exit_code == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--estimate xx --se se", "no column 'xx'; did you mean 'x'?"),
        (f"{NORMAL} --by gg", "did you mean 'g'?"),
        ("--estimate g --se se", "column 'g' must hold numbers, but row 1"),
        (f"{NORMAL} -o absent/out.csv", "absent/out.csv: No such file"),
        (f"{NORMAL} --save absent/m.json", "absent/m.json: No such file"),
        (f"{NORMAL} -o .", "Is a directory"),
        (f"{NORMAL} -o absent/", "Is a directory"),
        (f"{NORMAL} -o out.xls", "cannot write a .xls file"),
        (f"{NORMAL} --model absent.json", "absent.json"),
        (f"{NORMAL} --model damaged.json", "damaged.json"),
        (f"{NORMAL} --save ./in.csv", "--save and the input are the same file"),
        (f"{NORMAL} --save link.csv", "--save and the input are the same file"),
        (f"{NORMAL} --save new -o ./new", "--save and the output are the same file"),
        (f"{NORMAL} --model model -o model", "--model and the output are the same file"),
        (f"{NORMAL} --model model --by g", "one prior for all rows"),
        ("--count x --model model", "fitted to normal data"),
    ],
)
def test_invalid_columns_and_paths_are_rejected_before_fitting(
    run_shrink, estimates_file, monkeypatch, options, message
):
    run_shrink(estimates_file, f"{NORMAL} --save model")
    Path("damaged.json").write_text('{"format":')
    Path("link.csv").symlink_to(estimates_file)
    before = snapshot_directory()
    monkeypatch.setattr(estimation, "fit_digest", lambda *_: pytest.fail("the fit began"))
    assert message in run_shrink(estimates_file, options).error_message
    assert snapshot_directory() == before


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("absent\x1b[2J\n.csv", r"absent\x1b[2J\n.csv: No such file"),
        (".", "holds no .csv"),
        (b"", "empty"),
        (b"x,se\n", "no rows"),
        (b"x,se\n1,1\n2\n", "row 2"),
        (b'x,se\n"[bold]\x1b[2J\n",1\n', r"'[bold]\x1b[2J\n'"),
    ],
)
def test_unreadable_input_reports_cause(run_shrink, table, message):
    assert message in run_shrink(table, NORMAL).error_message


def test_incompatible_family_is_rejected(run_shrink):
    assert "normal" in run_shrink(b"k\n1\n2\n", "--count k --prior normal").error_message


@pytest.mark.parametrize("output", ["old.csv", "in.csv", "new.csv"])
def test_invalid_last_row_changes_no_file(run_shrink, estimates_file, output):
    estimates_file.write_text(estimates_file.read_text() + "low,1,-1\n")
    Path("old.csv").write_text("old")
    Path("old.json").write_text("old")
    before = snapshot_directory()
    assert (
        "row 201"
        in run_shrink(estimates_file, f"{NORMAL} -o {output} --save old.json").error_message
    )
    assert snapshot_directory() == before


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("options", ["-o /dev/full --save old", "-o old --save /dev/full"])
def test_full_disk_changes_no_file(run_shrink, estimates_file, options):
    Path("old").write_text("old")
    before = snapshot_directory()
    assert "No space left" in run_shrink(estimates_file, f"{NORMAL} {options}").error_message
    assert snapshot_directory() == before


def test_read_only_file_is_not_replaced(run_shrink, estimates_file, monkeypatch):
    # Tests often run as root, which ignores file permissions.
    monkeypatch.setattr(os, "access", lambda *_: False)
    before = snapshot_directory()
    assert "Permission denied" in run_shrink(estimates_file, f"{NORMAL} -o in.csv").error_message
    assert snapshot_directory() == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 40 + "]" * 40, "nested more than 32 levels"),
        ("[" * 100_000, "nested more than 32 levels"),
        ('{"sd": NaN}', "the number nan"),
        ('{"sd": 1e200}', "the number 1e+200"),
    ],
    ids=["deep", "very_deep", "nan", "huge"],
)
def test_invalid_model_content_is_rejected(run_shrink, estimates_file, text, message):
    Path("m.json").write_text(text)
    assert message in run_shrink(estimates_file, f"{NORMAL} --model m.json").error_message


def test_oversized_model_file_is_rejected(run_shrink, estimates_file):
    Path("m.json").touch()
    os.truncate("m.json", 1 << 31)
    assert (
        "limit of 1,024 MiB" in run_shrink(estimates_file, f"{NORMAL} --model m.json").error_message
    )
