"""The command as a process: pipes, signals and terminals."""

import os
import re
import shlex
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import polars as pl
import pytest

pty = pytest.importorskip("pty", reason="needs POSIX pipes, signals and terminals")

COMMAND = [sys.executable, "-m", "priorfit.cli"]
NORMAL = "--estimate x --se se"
# The command, with a fit that announces itself and then waits for standard input to close.
BLOCKING_COMMAND = [
    sys.executable,
    "-c",
    """
import sys
from priorfit.cli import main
from priorfit.fitting import estimation
fit = estimation.fit_digest
def block_and_fit(*arguments, **options):
    print("blocked", flush=True)
    sys.stdin.read()
    return fit(*arguments, **options)
estimation.fit_digest = block_and_fit
main()
""",
]


def run_bash(script):
    script = f'set -o pipefail; priorfit() {{ {shlex.join(COMMAND)} "$@"; }}; {script}'
    return subprocess.run(["bash", "-c", script], capture_output=True, timeout=120)


def run_in_terminal(executable, arguments, awaited_output=b""):
    """Return the exit code and the output. Standard input closes after `awaited_output`."""
    primary_descriptor, secondary_descriptor = pty.openpty()
    terminal_output = b""
    with subprocess.Popen(
        [*executable, "shrink", *arguments.split()],
        stdin=subprocess.PIPE,
        stdout=secondary_descriptor,
        stderr=secondary_descriptor,
        env={**os.environ, "TERM": "xterm"},
    ) as process:
        os.close(secondary_descriptor)
        # Linux ends a terminal's output with an error.
        with os.fdopen(primary_descriptor, "rb", buffering=0) as terminal, suppress(OSError):
            while chunk := terminal.read(1 << 16):
                terminal_output += chunk
                if awaited_output in terminal_output:
                    process.stdin.close()
    return process.returncode, terminal_output.decode()


def test_version_option_prints_package_version():
    assert run_bash("priorfit --version").stdout.decode() == f"priorfit {version('priorfit')}\n"


def test_help_imports_no_heavy_library():
    result = run_bash("PYTHONPROFILEIMPORTTIME=1 priorfit shrink --help")
    assert b"--estimate" in result.stdout
    imported = set(re.findall(r"\| +(\w+)", result.stderr.decode()))
    assert "cyclopts" in imported
    assert imported.isdisjoint({"numpy", "scipy", "polars"})


@pytest.mark.parametrize(
    "script",
    [
        "cat in.csv | priorfit shrink - {}",
        "cat in.csv | priorfit shrink /dev/stdin {} -o /dev/stdout",
        "priorfit shrink <(cat in.csv) {} -o >(cat)",
        "priorfit shrink in.csv {} 2>&-",
    ],
)
def test_piped_input_and_output_match_file_output(run_shrink, estimates_file, script):
    result = run_bash(script.format(NORMAL))
    assert result.returncode == 0
    assert result.stdout == run_shrink(estimates_file, NORMAL).stdout
    assert b"\x1b" not in result.stderr


def test_dev_stdout_respects_append_redirection(estimates_file):
    run_bash(f"echo first > log; priorfit shrink in.csv {NORMAL} -o /dev/stdout >> log")
    assert Path("log").read_text().startswith("first\ng,x,se,post_mean")


def test_save_does_not_replace_redirected_input(estimates_file):
    before = estimates_file.read_bytes()
    assert b"same file" in run_bash(f"priorfit shrink - {NORMAL} --save in.csv < in.csv").stderr
    assert estimates_file.read_bytes() == before


def test_polars_panic_is_reported_as_one_line(estimates):
    pl.DataFrame(estimates).write_ndjson("in.jsonl")
    # Which damage makes Polars panic changes with its version.
    script = """
import os, polars
from priorfit.cli import main
def raise_panic(*args, **kwargs):
    os.write(2, b"thread panicked\\n")
    raise polars.exceptions.PanicException("out of bounds")
polars.scan_ndjson = raise_panic
main()
"""
    result = run_bash(f"{shlex.join([sys.executable, '-c', script])} shrink in.jsonl {NORMAL}")
    assert result.returncode == 1
    assert result.stderr == b"priorfit: error: in.jsonl is damaged JSON Lines: out of bounds\n"


def test_broken_pipe_exits_silently_and_saves_model(estimates):
    pl.concat([pl.DataFrame(estimates)] * 100).write_csv("in.csv")
    result = run_bash(f"priorfit shrink in.csv {NORMAL} --save m.json | head -n 1")
    assert (result.returncode, result.stderr) == (141, b"")
    assert Path("m.json").exists()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_exits_silently_and_changes_no_file(estimates_file, signal_number):
    before = estimates_file.read_bytes()
    with subprocess.Popen(
        [*BLOCKING_COMMAND, *f"shrink in.csv {NORMAL} -o in.csv --save m.json".split()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A background job, such as a test run, inherits signals that are ignored.
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    ) as process:
        assert process.stdout.readline() == b"blocked\n"
        process.send_signal(signal_number)
        assert process.communicate()[1] == b""
    assert process.returncode == 128 + signal_number
    assert list(Path().iterdir()) == [estimates_file]
    assert estimates_file.read_bytes() == before


def test_progress_bar_is_cleared_before_rows_are_written(estimates_file):
    code, terminal_output = run_in_terminal(
        BLOCKING_COMMAND, f"in.csv {NORMAL} --by g", awaited_output=b"Shrinking"
    )
    during, after = terminal_output.split("g,x,se,post_mean")
    assert code == 0
    assert "Shrinking 2 groups" in during
    assert "\x1b[?25h" in during, "the cursor is shown again"
    assert "\x1b" not in after


def test_parquet_output_to_terminal_is_rejected(estimates):
    pl.DataFrame(estimates).write_parquet("in.parquet")
    code, terminal_output = run_in_terminal(COMMAND, f"in.parquet {NORMAL}")
    assert code == 2
    assert "name a file with -o" in terminal_output
    assert "PAR1" not in terminal_output


def test_control_characters_are_escaped_in_terminal():
    Path("in.csv").write_text("id,x,se\n\x1b]0;title\x07,1,1\n")
    code, terminal_output = run_in_terminal(COMMAND, f"in.csv {NORMAL}")
    assert code == 0
    assert r"\x1b]0;title\x07,1,1," in terminal_output


def test_help_lines_wrap_only_at_terminal_width():
    lines = run_bash("COLUMNS=400 priorfit shrink --help").stdout.decode().splitlines()
    rows = [line for line in lines if line[:1] == "│"]
    assert len(rows) > 40
    assert [row for row in rows if row.startswith("│  ")] == []
