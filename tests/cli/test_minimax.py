"""`priorfit minimax`."""

from pathlib import Path

import pytest


def test_minimax_prints_bounds_prior_and_excess_risks(run_cli):
    result = run_cli("minimax --eps 0.01")
    rows = [line.split() for line in result.stdout.decode().splitlines()]
    lower, upper = float(rows[1][-1]), float(rows[2][-1])
    assert 0.046110117603 <= lower <= upper <= 0.046110117604
    assert ["2.97816", "0.00987168"] in rows
    assert ["soft", "1.721", "0.0522186", "13.25%"] in rows


def test_minimax_scales_two_sided_risk_by_sigma_and_plots(run_cli):
    result = run_cli("minimax --eps 0.05 --sides 2 --sigma 3 --plot rules.svg")
    assert f"{9 * 0.184116973889:.9f}"[:-1].encode() in result.stdout
    assert "garrote" in Path("rules.svg").read_text()


def test_paper_option_prints_tables_and_plots_figure(run_cli):
    result = run_cli("minimax --paper --plot figure.png")
    assert result.stdout.count(b"Table ") == 3
    assert b"0.20123*" in result.stdout
    assert b"0.15081 " in result.stdout
    assert Path("figure.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "give --eps"),
        ("--eps 0 --plot old.png", "--eps"),
        ("--eps 0.1 --sigma 0", "--sigma"),
        ("--eps 0.1 --sides 3", "sides"),
        ("--eps 0.1 --plot old.txt", ".png"),
        ("--paper --sides 2", "one side"),
    ],
)
def test_invalid_options_leave_files_unchanged(run_cli, options, message):
    Path("old.png").write_text("kept")
    assert message in run_cli(f"minimax {options}").error_message
    assert [(path.name, path.read_text()) for path in Path().iterdir()] == [("old.png", "kept")]
