"""Conversion of option values."""

import pytest

SHRINK = "shrink in.csv --estimate x --se se"


@pytest.mark.parametrize(
    ("command", "option", "value"),
    [
        *((SHRINK, option, "null") for option in ("--threshold", "--top", "--fsr", "--fdr")),
        *((SHRINK, option, "2.5") for option in ("--top", "--beats", "--workers", "--skip")),
        (SHRINK, "--threshold", "none"),
        ("denoise in.csv -o out.csv", "--sigma", "None"),
        ("denoise in.csv -o out.csv", "--sides", "1.5"),
        ("minimax", "--eps", "null"),
        ("regret", "--repeats", "10.5"),
    ],
)
def test_malformed_number_is_a_usage_error(run_cli, command, option, value):
    result = run_cli(f"{command} {option} {value}")
    assert result.exit_code == 2
    assert option in result.error_message
    assert repr(value) in result.error_message
