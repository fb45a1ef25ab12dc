"""Tests of the manual's examples, tutorial output and links."""

import doctest
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from priorfit.cli.process import run_command

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted((ROOT / "docs" / "tutorials").glob("*.md"))
# This tutorial reads a public data set that the project does not include.
METRICS_TUTORIAL = ROOT / "docs" / "tutorials" / "metrics.md"
TUTORIALS.remove(METRICS_TUTORIAL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


@pytest.fixture(autouse=True)
def _working_directory_with_examples(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_tutorial_output_matches_text(page):
    session = doctest.DocTestParser().get_doctest(
        "".join(extract_code_blocks(page, "pycon")), {}, page.stem, "", 0
    )
    failure_count, example_count = doctest.DocTestRunner().run(session)
    assert example_count > 5
    assert not failure_count


@pytest.mark.parametrize("page", [ROOT / "README.md", *TUTORIALS], ids=lambda page: page.stem)
def test_documented_commands_succeed(page):
    lines = "".join(extract_code_blocks(page, "sh")).splitlines()
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("priorfit")
    ]
    assert commands
    assert [run_command(command) for command in commands] == [0] * len(commands)


@pytest.mark.parametrize("page", [*PAGES, *TUTORIALS, METRICS_TUTORIAL], ids=lambda page: page.stem)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target_path = page.parent / target if target else page
        assert target_path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", target_path.read_text("utf-8"), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings
            ]


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if extract_code_blocks(page, "python")],
    ids=lambda page: page.stem,
)
def test_python_examples_run(page):
    # Use a subprocess, because some examples register a new family or likelihood.
    command = [sys.executable, "-W", "error", "-c", "".join(extract_code_blocks(page, "python"))]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stderr) == (0, "")


def test_metrics_tutorial_on_public_data(shared_data):
    shutil.copy(shared_data("asos_ab_tests.csv"), ".")
    test_tutorial_output_matches_text(METRICS_TUTORIAL)
    test_documented_commands_succeed(METRICS_TUTORIAL)
