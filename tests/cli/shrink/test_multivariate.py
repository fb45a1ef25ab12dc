from pathlib import Path

import numpy as np
import polars as pl
import pytest
from multivariate_reference import draw_shared_effects
from numpy.testing import assert_allclose
from reports.pages import read_headlines, read_table

import priorfit as pf
from priorfit.cli.shrink.multivariate import storage

WIDE = "--estimate a b c --se s 1 1"
LONG = "--estimate x --se 1 --unit id --condition metric"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(2)
    x = draw_shared_effects(rng, 400, np.ones(3)) + rng.normal(size=(400, 3))
    x[0, 1] = np.nan
    frame = pl.DataFrame(x, [*"abc"], nan_to_null=True)
    return frame.with_columns(s=1.0, id=pl.format("u{}", pl.int_range(400)))


@pytest.fixture(scope="module")
def fit(table):
    return pf.fit(pf.MultivariateNormal(table[[*"abc"]], 1, correlation=0))


@pytest.fixture(autouse=True)
def _input_files(working_directory, table, fit):
    table.write_csv("wide.csv")
    long = table.unpivot([*"cab"], index="id", variable_name="metric", value_name="x")
    long.sample(fraction=1, shuffle=True, seed=0).write_csv("long.csv")
    fit.save("model.json")


def test_wide_table_matches_library(run_cli, table, fit):
    Path("r.csv").write_text("name,c,a,b\nc,1,0,0\na,0,1,0\nb,0,0,1\n")
    options = (
        "--correlation r.csv --contrast a=1,c=-2 --threshold 1 --top 3 --fsr 0.1 --save m.json"
    )
    result = run_cli(f"shrink {options} {WIDE} wide.csv")
    frame, post = result.frame, fit.posterior()
    assert frame[table.columns].equals(table)
    for name, values in post.to_frame().to_dict().items():
        assert_allclose(frame[name], values, rtol=1e-6, atol=1e-9)
    contrast = post.compute_contrast([1, 0, -2])
    assert frame["contrast_ship"].to_list() == contrast.decide(1).tolist()
    assert set(frame["contrast_top"].to_numpy().nonzero()[0]) == set(contrast.top(3))
    assert f"discovery is 1 in {post.discoveries(fsr=0.1).sum()} cells" in result.stderr
    assert pf.load("m.json").log_likelihood == pytest.approx(fit.log_likelihood)


def test_shuffled_long_table_in_blocks_matches_library(run_shrink, fit, monkeypatch):
    monkeypatch.setattr(storage, "_BLOCK_CELL_COUNT", 500)
    frame = run_shrink("long.csv", f"{LONG} --model model.json --contrast b=1").frame
    assert frame["id", "metric", "x"].equals(pl.read_csv("long.csv"))
    rows = frame["id"].str.slice(1).cast(int).to_numpy()
    columns, post = ["abc".index(name) for name in frame["metric"]], fit.posterior()
    assert_allclose(frame["post_mean"], post.mean()[rows, columns], atol=1e-6)
    assert_allclose(frame["svalue"], post.svalue()[rows, columns], rtol=5e-3)
    assert_allclose(frame["contrast_post_mean"], post.mean()[rows, 1], atol=1e-6)


def test_reference_and_unlabelled_rows_are_kept_without_results(run_shrink):
    result = run_shrink(Path("long.csv").read_bytes() + b",a,3\n", f"{LONG} --reference c")
    frame = result.frame
    assert frame["post_mean"].is_null().equals((frame["metric"] == "c") | frame["id"].is_null())
    assert "no unit or no condition in 1 row" in result.stderr


def test_total_row_is_left_out(run_shrink):
    text = Path("wide.csv").read_bytes() + b"9,9,9,1,Total\n"
    result = run_shrink(text, f"{WIDE} --model model.json --totals exclude")
    assert result.frame["a_post_mean"].is_null().to_list() == [False] * 400 + [True]


def test_saved_model_matches_headers_in_any_case_and_reports_missing_values(run_shrink, fit):
    result = run_shrink(b"C,A,B\n3,1,\n,,\n1,1,1\n", "--estimate c a b --se 1 --model model.json")
    expected = fit.posterior(pf.MultivariateNormal([[1, np.nan, 3]], 1)).mean()[0, 1]
    assert result.frame["B_post_mean"][0] == pytest.approx(expected)
    assert "1 missing estimate: each is predicted" in result.stderr


def test_input_file_may_follow_options_with_several_values(run_cli):
    for options in ("--estimate a --se s", "--se s --estimate a"):
        assert len(run_cli(f"shrink --prior normal {options} wide.csv").frame) == 400


@pytest.mark.usefixtures("skip_rendering_of_figures")
def test_report_states_the_decision(run_shrink):
    options = f"{LONG} --model model.json --contrast a=1,b=1 --threshold 0 --report r.html"
    frame = run_shrink("long.csv", f"{options} --label id").frame.unique("id")
    page = Path("r.html").read_text()
    assert f"Ship {frame['contrast_ship'].sum()} of 400 units" in read_headlines(page)
    rows = read_table(page, 1)
    shipped = {
        unit
        for unit, text in zip(rows["Unit"], rows["Contrast: decision"], strict=True)
        if text == "ship"
    }
    assert shipped == set(frame.filter(contrast_ship=1)["id"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--estimate a b --se s", "--estimate has 2 values but --se has 1"),
        ("--estimate a a --se 1", "'a' is given more than once"),
        ("--estimate a b --se b c", "'b' is given more than once"),
        ("--estimate a b --se s c", "must not be negative"),
        ("--estimate a --se 1 --unit id", "both --unit and --condition"),
        ("--estimate a --se 1 --reference b", "need several --estimate"),
        ("--estimate a --se 1 --unit s --condition id", "limit of 256 conditions"),
        ("--estimate a b --se 1 --model model.json", "has the columns"),
        ("--estimate a --se 1 --model model.json", "several columns"),
        (f"{WIDE} --by id", "--by is not available"),
        (f"{WIDE} --prior npmle", "--prior is not available"),
        (f"{WIDE} --add rank", "--add rank is not available"),
        (f"{WIDE} --top 3", "needs --contrast"),
        (f"{WIDE} --contrast z=1", "--contrast names 'z'"),
        (f"{WIDE} --contrast a=x", "NAME=WEIGHT"),
        (f"{WIDE} --correlation -0.9", "positive definite"),
    ],
)
def test_invalid_options_leave_no_output(run_shrink, options, message):
    assert message in run_shrink("wide.csv", f"{options} -o out.csv").error_message
    assert not Path("out.csv").exists()


def test_duplicate_pair_is_named(run_shrink):
    result = run_shrink(b"id,metric,x\np,a,1\nq,a,2\np,b,3\nq,a,4\n", LONG)
    assert "rows 2 and 4 both have the unit 'q' and the condition 'a'" in result.error_message


def test_sample_sizes_of_a_long_table_match_library(run_cli, run_shrink):
    rng = np.random.default_rng(0)
    sizes = rng.integers(5, 12, (80, 2))
    x, se = rng.normal(size=sizes.shape), np.sqrt(rng.chisquare(sizes - 1) / (sizes - 1))
    units, conditions = np.indices(sizes.shape).reshape(2, -1)
    columns = {"id": units, "metric": conditions, "x": x.ravel(), "s": se.ravel()}
    pl.DataFrame(columns | {"n": sizes.ravel()}).write_csv("sizes.csv")
    options = "--estimate x --se s --unit id --condition metric"
    frame = run_shrink("sizes.csv", f"{options} --sample-size n --save sizes.json").frame
    expected = pf.fit(pf.MultivariateNormal(x, se, sample_size=sizes)).posterior().sd()
    assert_allclose(frame["post_sd"], expected.ravel(), rtol=1e-4)
    for extra, message in [
        ("--model sizes.json", "pass --sample-size"),
        ("--sample-size 1", "--sample-size must be finite and at least 2"),
        ("--sample-size id", "at least 2"),
    ]:
        assert message in run_cli(f"shrink sizes.csv {options} {extra}").stderr
