"""Aligned text tables."""

from priorfit.cli.messages import format_table


def test_table_is_plain_and_unwrapped_in_narrow_colour_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    label = "[red]:smile: " * 20 + "[/blue]"
    assert format_table([[label, "[b]1"]]) == [f"  {label}  [b]1"]


def test_alignment_uses_display_width_and_keeps_trailing_spaces():
    assert format_table([["名前", "1 "], ["a", "22*"]]) == ["  名前   1", "  a     22*"]
