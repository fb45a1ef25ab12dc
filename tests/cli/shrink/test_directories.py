"""A directory of tables is read as one table."""

from pathlib import Path

import polars as pl
import pytest

QUICK = "--estimate x --se se --prior normal"


def create_parts_directory(files):
    Path("parts").mkdir()
    for name, text in files.items():
        Path("parts", name).write_text(text)


@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_files_are_read_in_natural_sort_order(run_shrink, estimates, estimates_file, extension):
    create_parts_directory({"_SUCCESS": "", ".hidden.csv": "x", "README.md": "x"})
    frame = pl.DataFrame(estimates)
    for number, part in {1: frame[:0], 2: frame[:50], 9: frame[50:51], 10: frame[51:]}.items():
        getattr(part, f"write_{extension}")(f"parts/part-{number}.{extension}")
    result = run_shrink("parts", f"{QUICK} --by g -o out.csv")
    assert Path("out.csv").read_bytes() == run_shrink(estimates_file, f"{QUICK} --by g").stdout
    assert "200 rows in 4 files" in result.stderr
    assert "not read from the directory: 'README.md'\n" in result.stderr


@pytest.mark.parametrize(
    ("second_content", "options", "message"),
    [
        ("x,se\n1,1\n2,-1\n", "", "b.csv, column 'se' must not be negative, but row 2"),
        ("se,x\n1,1\n", "", "b.csv, the columns must be as in"),
        ("x;se\n1;1\n", "", "the separator must be as in"),
        ('x,se\n"1,5",1\n', "", "the decimal mark"),
        ("", "", "b.csv, the input is empty"),
        ("x,se\n1,1\n", "-o parts/out.csv", "write it elsewhere"),
        ("x,se\n1,1\n", "--save parts/a.csv", "write it elsewhere"),
    ],
)
def test_directory_errors_name_the_file(run_shrink, second_content, options, message):
    create_parts_directory({"a.csv": "x,se\n1.5,1\n3,1\n", "b.csv": second_content})
    assert message in run_shrink("parts", f"{QUICK} {options}").error_message
    assert sorted(path.name for path in Path("parts").iterdir()) == ["a.csv", "b.csv"]


def test_subdirectory_is_rejected(run_shrink):
    create_parts_directory({"a.csv": "x,se\n1,1\n"})
    Path("parts/year=2020").mkdir()
    assert "has the subdirectory 'year=2020'" in run_shrink("parts", QUICK).error_message
