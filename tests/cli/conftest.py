"""Fixtures that run the command in the test process."""

import io
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from priorfit.cli.process import run_command


@dataclass
class CommandResult:
    exit_code: int
    stdout: bytes
    stderr: str

    @property
    def frame(self):
        assert self.exit_code == 0, self.stderr
        return pl.read_csv(self.stdout, infer_schema_length=None)

    @property
    def error_message(self):
        """The message of a failure, which must be one line and the only output."""
        assert self.exit_code in (1, 2)
        assert self.stdout == b""
        [line] = self.stderr.splitlines()
        assert line.startswith("priorfit: error: ")
        return line


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_cli(capsysbinary):
    """Run `priorfit` in this process, with a list of arguments or a string to split."""

    def invoke_command(arguments):
        exit_code = run_command(
            arguments.split() if isinstance(arguments, str) else list(map(str, arguments))
        )
        stdout, stderr = capsysbinary.readouterr()
        return CommandResult(exit_code, stdout, stderr.decode())

    return invoke_command


@pytest.fixture
def run_shrink(run_cli, monkeypatch):
    """Run `priorfit shrink` in this process. The table is a path, or the standard input."""

    def invoke_command(table, options):
        if isinstance(table, dict):
            table = pl.DataFrame(table).write_csv().encode()
        if isinstance(table, bytes):
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(table)))
            table = "-"
        options = options.split() if isinstance(options, str) else options
        return run_cli(["shrink", table, *options])

    return invoke_command


@pytest.fixture
def estimates():
    """Columns x and se, in two groups g."""
    rng = np.random.default_rng(0)
    se = rng.uniform(0.5, 1.5, 200)
    groups = rng.choice(["low", "high"], 200)
    return {
        "g": groups,
        "x": rng.normal(np.where(groups == "low", -2, 2) + rng.normal(size=200), se),
        "se": se,
    }


@pytest.fixture
def estimates_file(estimates):
    pl.DataFrame(estimates).write_csv("in.csv")
    return Path("in.csv")
