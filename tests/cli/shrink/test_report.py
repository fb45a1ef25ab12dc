"""The decisions of `priorfit shrink` in its report and its summary."""

from pathlib import Path

import numpy as np
import pytest
from reports.pages import read_headlines, read_methods, read_table

pytestmark = pytest.mark.usefixtures("skip_rendering_of_figures")

NORMAL = "--estimate x --se se"


def read_page():
    return Path("page.html").read_text("utf-8")


def test_report_agrees_with_output_columns(run_shrink):
    rng = np.random.default_rng(0)
    estimates = {"x": rng.normal(np.repeat([0, 3], [150, 50])), "se": np.ones(200)}
    options = "--prior point_normal --threshold 0 --fdr 0.1 --top 3 --add rank --report page.html"
    result = run_shrink(estimates, f"{NORMAL} {options}")
    frame = result.frame.sort("post_mean", descending=True)
    headlines, table = read_headlines(read_page()), read_table(read_page())
    assert f"Ship {frame['ship'].sum()} of" in headlines
    assert f"{frame['discovery'].sum()} of {len(frame)} rows are discoveries" in headlines
    for name, column in [("Discovery", "discovery"), ("Top 3", "top")]:
        assert [int(bool(cell)) for cell in table[name]] == frame[column].to_list()
    np.testing.assert_allclose(np.array(table["Expected rank"], float), frame["rank"], atol=0.051)
    unlikely_count = len(frame.filter((frame["ship"] == 1) & (frame["p_above"] < 0.5)))
    assert f"{unlikely_count} rows ship with p_above under 50%" in result.stderr
    assert read_page().count(f"{unlikely_count} rows ship with") == 1


def test_report_shows_ratios_on_their_own_scale(run_shrink):
    ratios = np.array([0.5, 1.0, 4.0])
    table = {"r": ratios, "low": ratios / 1.5, "high": ratios * 1.5}
    options = "--ratio r --ci-lower low --ci-upper high --prior normal --threshold 1.5"
    frame = run_shrink(table, f"{options} --report page.html").frame
    cells = read_table(read_page())
    assert read_headlines(read_page()) == "Ship 1 of 3 rows: its estimated ratio is above 1.5."
    for name, expected in [("Estimate", frame["post_ratio"]), ("Raw estimate", ratios)]:
        np.testing.assert_allclose(np.array(cells[name], float)[::-1], expected, atol=0.01)
    assert "natural logarithms" in read_methods(read_page())


def test_summary_explains_large_lfsr_with_certain_p_above(run_shrink):
    schools = {"x": [28, 8, -3, 7, -1, 1, 18, 12], "se": [15, 10, 16, 11, 9, 11, 10, 18]}
    summary = run_shrink(schools, f"{NORMAL} --prior normal --threshold 0").stderr
    assert "8 rows have p_above over 90% but a large lfsr" in summary
    assert "under 50%" not in summary
