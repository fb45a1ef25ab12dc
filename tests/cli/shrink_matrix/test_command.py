from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose

import priorfit as pf

SAMPLES = [f"0{number}" for number in range(1, 9)]
DESIGN = {"sample": SAMPLES, "arm": ["control", "treated"] * 4, "batch": [1, 1, 2, 2, 3, 3, 3, 3]}
COMMAND = "shrink-matrix matrix.csv --design design.csv "


@pytest.fixture
def matrix():
    rng = np.random.default_rng(0)
    values = rng.normal(8, 1, (120, 1)) + rng.normal(size=(120, 8)) * rng.uniform(
        0.2, 0.5, (120, 1)
    )
    values[:30, 1::2] += 2
    values[40], values[41, 3] = 5, np.nan
    genes = [f"gene {index}" for index in range(120)]
    frame = pl.DataFrame(
        {"gene": genes, **dict(zip(SAMPLES, values.T, strict=True))}, nan_to_null=True
    )
    frame.write_csv("matrix.csv")
    pl.DataFrame(DESIGN).reverse().write_csv("design.csv")
    return frame


def test_output_matches_the_library(run_cli, matrix):
    result = run_cli(COMMAND + "--contrast treated-control --fsr 0.05 --top 3")
    expected = pf.fit_linear_models(matrix, DESIGN, "arm")
    posterior, frame = pf.fit(expected).posterior(), result.frame
    assert frame.select(matrix.columns).equals(matrix)
    assert_allclose(frame["t"], expected.t, atol=1e-8)
    assert_allclose(frame["post_mean"], posterior.mean(), atol=1e-4)
    assert frame["discovery"].to_list() == posterior.discoveries(fsr=0.05).tolist()
    assert frame["top"].sum() == 3
    assert "coefficients: intercept, batch, arm[treated]" in result.stderr


def test_several_contrasts_add_an_f_test(run_cli, matrix):
    options = "--categorical batch --contrast batch --no-trend --no-robust --prior normal"
    frame = run_cli(COMMAND + options).frame
    design = {**DESIGN, "batch": list(map(str, DESIGN["batch"]))}
    expected = pf.fit_linear_models(matrix, design, "batch", trend=False, robust=False)
    assert_allclose(frame["f"], expected.f, atol=1e-8)
    assert "batch[3] - batch[1]:post_mean" in frame.columns
    assert "one contrast" in run_cli(f"{COMMAND}{options} --save model.json").error_message


def test_saved_model_and_report(run_cli, matrix):
    options = "--terms arm --sample-weight batch "
    first = run_cli(COMMAND + options + "--save model.json --report page.html --label gene").frame
    expected = pf.fit_linear_models(matrix, DESIGN["arm"], weights=DESIGN["batch"])
    assert_allclose(first["t"], expected.t, atol=1e-8)
    assert_allclose(run_cli(COMMAND + options + "--model model.json").frame["lfsr"], first["lfsr"])
    assert "Residual variances were moderated" in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("sample", "99", "no column for the design's 1 sample '99'"),
        ("sample", "02", "repeats '02'"),
        ("arm", "NA", "'arm' must have a value for every sample, but row 1"),
        ("arm", "Control", "look alike"),
        ("batch", "l", "--categorical"),
    ],
)
def test_invalid_design_is_named(run_cli, matrix, column, value, message):
    pl.DataFrame({**DESIGN, column: [value, *map(str, DESIGN[column][1:])]}).write_csv("design.csv")
    assert message in run_cli(COMMAND + "--contrast arm").error_message


def test_total_row_is_excluded(run_cli, matrix):
    pl.concat([matrix, matrix.sum()]).write_csv("matrix.csv")
    pl.DataFrame(DESIGN).select("arm", "batch", "sample").write_csv("design.csv")
    result = run_cli(COMMAND + "--contrast ARM --prior normal")
    assert_allclose(
        result.frame["t"][:-1], pf.fit_linear_models(matrix, DESIGN, "arm").t, atol=1e-8
    )
    assert result.frame["t"][-1] is None
    assert "row 121 is the sum of the others" in result.stderr


def test_output_cannot_replace_the_design(run_cli, matrix):
    assert "same file" in run_cli(COMMAND + "--contrast arm -o design.csv").error_message


def test_correlated_rows_match_the_library(run_cli, matrix):
    offsets = np.random.default_rng(1).normal(0, 0.5, len(SAMPLES))
    matrix = matrix.with_columns(pl.col(name) + offsets[i] for i, name in enumerate(SAMPLES))
    matrix.write_csv("matrix.csv")
    result = run_cli(COMMAND + "--contrast arm")
    expected = pf.fit(pf.fit_linear_models(matrix, DESIGN, "arm")).posterior()
    assert_allclose(result.frame["post_sd"], expected.sd(), atol=1e-4)
    assert "rows are correlated" in result.stderr
    assert "needs independent rows" in run_cli(COMMAND + "--contrast arm --total").error_message


def test_total_sums_the_top_rows(run_cli, matrix):
    result = run_cli(COMMAND + "--contrast arm --prior normal --top 5 --total --multiplier 2")
    expected = 2 * result.frame.filter(top=1)["post_mean"].sum()
    assert f"Total effect of 5 top rows: {expected:.4g}" in result.stderr
