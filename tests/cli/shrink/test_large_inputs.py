"""Streaming: output from many batches and partitions must equal that from one."""

import errno
import gzip
import io
import tempfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal
from reports.pages import read_headlines, read_table

import priorfit as pf
from priorfit import files
from priorfit.cli.shrink import analysis, input_loading, report
from priorfit.data import row_store
from priorfit.fitting import estimation, group_fitting
from priorfit.parallel import processes
from priorfit.tables import limits

NORMAL = "--estimate x --se se"
POINT_NORMAL = f"{NORMAL} --prior point_normal"
ROW_COUNT = 2400


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    se, dose, n = (
        rng.uniform(0.5, 2, ROW_COUNT),
        rng.normal(size=ROW_COUNT),
        rng.integers(1, 20, ROW_COUNT),
    )
    x = np.where(rng.random(ROW_COUNT) < 0.6, 0, rng.normal(0, 3, ROW_COUNT)) + se * rng.normal(
        size=ROW_COUNT
    )
    x[[5, 1700]], se[[6, 2000]] = np.nan, [0, np.inf]
    g = rng.choice(["a", "b", "c", "d", ""], ROW_COUNT, p=[0.6, 0.3, 0.05, 0.03, 0.02])
    columns = {"name": [f"n{k}" for k in range(ROW_COUNT)], "g": g, "x": x, "se": se, "dose": dose}
    frame = pl.DataFrame({**columns, "n": n, "k": rng.binomial(n, 0.3), "w": n % 3})
    frame = frame.with_columns(y=pl.col("x") + 2 * pl.col("dose"), seen=pl.col("k") + 1)
    frame.write_csv("in.csv")
    return frame


@pytest.fixture
def reduce_limits(monkeypatch):
    """A function that reduces every size limit, so that a short table is streamed."""

    def set_limits():
        monkeypatch.setattr(limits, "BATCH_BYTES", 20_000)
        monkeypatch.setattr(analysis, "PARTITION_ROWS", 900)
        monkeypatch.setattr(group_fitting, "_MAX_PROCESS_GROUP_ROWS", 100)
        monkeypatch.setattr(row_store, "_CHUNK_ROWS", 500)
        for module in (files, row_store):
            monkeypatch.setattr(module, "MAX_IN_MEMORY_BYTES", 1000)

    return set_limits


def assert_frames_close(actual, expected):
    assert actual.columns == expected.columns
    for name in expected.columns:
        rtol = 1e-3 if name in ("svalue", "qvalue") else 1e-5
        assert_frame_equal(actual[[name]], expected[[name]], rel_tol=rtol, abs_tol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        NORMAL,
        f"{NORMAL} --null 1",
        f"{POINT_NORMAL} --weight w --fsr 0.1 --top 40 --threshold 1 --add median prior",
        f"{POINT_NORMAL} --by g --fdr 0.1 --top 3",
        f"{NORMAL} --prior normal --beats 2222 --add rank spread robust",
        "--estimate y --se se --prior normal --covariates dose g",
        "--successes k --trials n --prior beta --null 0.3 --top 50",
        "--count seen --lowest 1 --prior npmle",
    ],
)
def test_partitioned_output_equals_unpartitioned(run_shrink, table, reduce_limits, options):
    unpartitioned = run_shrink("in.csv", options)
    reduce_limits()
    partitioned = run_shrink("in.csv", options)
    assert_frames_close(partitioned.frame, unpartitioned.frame)
    assert partitioned.stderr == unpartitioned.stderr


@pytest.mark.parametrize("name", ["out.parquet", "out.csv.gz", "out.xlsx"])
def test_every_format_is_written_from_batches(run_shrink, table, reduce_limits, monkeypatch, name):
    table.head(600).write_parquet("in.parquet", row_group_size=250, metadata={"from": "lab"})
    expected = run_shrink("in.parquet", f"{POINT_NORMAL} -o unpartitioned.parquet")
    assert expected.exit_code == 0
    reduce_limits()
    monkeypatch.setattr(limits, "BATCH_BYTES", 4000)
    assert run_shrink("in.parquet", f"{POINT_NORMAL} -o {name}").exit_code == 0
    columns = ["post_mean", "svalue"]
    actual = pf.read_table(name, columns)
    assert_frames_close(
        actual[["name", *columns]], pl.read_parquet("unpartitioned.parquet")[["name", *columns]]
    )
    assert name != "out.parquet" or pl.read_parquet_metadata(name)["from"] == "lab"


@pytest.mark.parametrize("file_format", ["gzip", "parquet"])
def test_large_pipe_leaves_no_temporary_file(
    run_shrink, table, reduce_limits, tmp_path, monkeypatch, file_format
):
    expected = run_shrink("in.csv", POINT_NORMAL).frame["post_mean"]
    reduce_limits()
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    table.write_parquet(buffer := io.BytesIO())
    piped = (
        gzip.compress(Path("in.csv").read_bytes()) if file_format == "gzip" else buffer.getvalue()
    )
    assert run_shrink(piped, f"{POINT_NORMAL} -o out.csv").exit_code == 0
    np.testing.assert_allclose(pl.read_csv("out.csv")["post_mean"], expected, atol=1e-6)
    assert not list(Path("temporary").iterdir())


@pytest.mark.parametrize(
    ("row", "cause"), [("z,a,1,-2", "row 2401 has '-2'"), ("z,a,1", "row 2401 (rows count")]
)
def test_invalid_last_row_is_reported_and_changes_no_file(
    run_shrink, table, reduce_limits, row, cause
):
    content = f"{table[:, :4].write_csv()}{row}\n"
    Path("in.csv").write_text(content)
    reduce_limits()
    assert cause in run_shrink("in.csv", f"{POINT_NORMAL} -o in.csv").error_message
    assert [path.read_text() for path in Path().iterdir()] == [content]


def test_output_can_replace_input(run_shrink, table, reduce_limits):
    reduce_limits()
    expected = run_shrink("in.csv", POINT_NORMAL).stdout
    assert run_shrink("in.csv", f"{POINT_NORMAL} -o in.csv").exit_code == 0
    assert Path("in.csv").read_bytes() == expected


@pytest.mark.parametrize("name", ["out.csv", "out.parquet"])
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_write_failure_keeps_existing_output(
    run_shrink, table, reduce_limits, monkeypatch, name, error
):
    writes, write = iter(range(3)), files._NamedOutput.write

    def write_then_fail(stream, block):
        if next(writes, None) is None:
            raise error
        return write(stream, block)

    reduce_limits()
    Path(name).write_text("old")
    monkeypatch.setattr(files._NamedOutput, "write", write_then_fail)
    assert run_shrink("in.csv", f"{POINT_NORMAL} -o {name}").exit_code == (
        1 if isinstance(error, OSError) else 130
    )
    assert Path(name).read_text() == "old"
    assert len(list(Path().iterdir())) == 2


def test_unusable_temporary_directory_is_reported(run_shrink, table, reduce_limits, monkeypatch):
    reduce_limits()
    monkeypatch.setattr(tempfile, "tempdir", "absent")
    assert (
        "absent: No such file or directory for temporary"
        in run_shrink("in.csv", POINT_NORMAL).error_message
    )


def test_input_modified_between_passes_is_rejected(run_shrink, table, reduce_limits, monkeypatch):
    def modify_input(*arguments, **options):
        table.reverse().head(ROW_COUNT - 1).write_csv("in.csv")
        return pf.fitting.fit_digest(*arguments, **options)

    reduce_limits()
    monkeypatch.setattr(estimation, "fit_digest", modify_input)
    assert "the input changed" in run_shrink("in.csv", f"{POINT_NORMAL} -o out.csv").error_message
    assert not Path("out.csv").exists()


def test_in_memory_options_limit_rows_per_group(run_shrink, table, reduce_limits, monkeypatch):
    reduce_limits()
    monkeypatch.setattr(input_loading, "MAX_IN_MEMORY_ROWS", 2000)
    assert (
        "--add spread holds all"
        in run_shrink("in.csv", f"{POINT_NORMAL} --add spread").error_message
    )
    assert run_shrink("in.csv", f"{POINT_NORMAL} --add spread --by g").exit_code == 0
    monkeypatch.setattr(input_loading, "MAX_IN_MEMORY_ROWS", 1000)
    assert (
        "at most 1,000" in run_shrink("in.csv", f"{POINT_NORMAL} --add spread --by g").error_message
    )


def test_covariate_sample_is_independent_of_partitions(
    run_shrink, table, reduce_limits, monkeypatch
):
    options = "--estimate y --se se --prior normal --covariates dose"
    unsampled = run_shrink("in.csv", options)
    monkeypatch.setattr(group_fitting, "MAX_COVARIATE_ROWS", 1200)
    unpartitioned = run_shrink("in.csv", options)
    reduce_limits()
    partitioned = run_shrink("in.csv", options)
    assert "random sample" in partitioned.stderr
    assert "random sample" not in unsampled.stderr
    assert_frames_close(partitioned.frame, unpartitioned.frame)
    assert 0 < (partitioned.frame["post_mean"] - unsampled.frame["post_mean"]).abs().mean() < 0.1


def test_text_in_later_batch_makes_covariate_categorical(run_shrink, table, reduce_limits):
    sites = pl.Series(["7"] * 2000 + ["u", "v"] * 200)
    table.with_columns(site=sites).write_csv("in.csv")
    reduce_limits()
    assert (
        run_shrink("in.csv", f"{NORMAL} --prior normal --covariates site --save m.json").exit_code
        == 0
    )
    assert pf.load("m.json").dependence.location.factors[0].levels == ("7", "u", "v")


def test_empirical_null_is_fitted_to_sample(run_shrink, table, reduce_limits):
    sample = table.filter(np.random.default_rng(0).random(ROW_COUNT) < 900 / ROW_COUNT)
    null = pf.empirical_null(pf.Normal(sample["x"], sample["se"]))
    x, se = table["x"].to_numpy(), table["se"].to_numpy()
    corrected = pf.Normal(x - null.mean * np.where(se < np.inf, se, 0), null.sd * se)
    with pytest.warns(pf.MissingRowsWarning):
        expected = pf.fit(corrected, "point_normal").posterior().mean()
    reduce_limits()
    partitioned = run_shrink("in.csv", f"{POINT_NORMAL} --empirical-null")
    assert f"{null}, from a sample of {len(sample)}" in partitioned.stderr
    np.testing.assert_allclose(partitioned.frame["post_mean"], expected, atol=1e-6)


@pytest.mark.usefixtures("skip_rendering_of_figures")
@pytest.mark.parametrize("options", ["", "--by g"])
def test_sampled_report_counts_and_lists_all_partitions(
    run_shrink, table, reduce_limits, monkeypatch, options
):
    reduce_limits()
    monkeypatch.setattr(report, "MAX_REPORT_ROWS", 600)
    monkeypatch.setattr("priorfit.reports.row_results.MAX_TABLE_ROWS", 40)
    options += " --threshold 1 --report page.html --label name"
    result = run_shrink("in.csv", f"{POINT_NORMAL} {options}")
    assert "page.html, with plots from a sample of" in result.stderr
    text, frame = Path("page.html").read_text("utf-8"), result.frame
    assert f"Ship {frame['ship'].sum()} of" in read_headlines(text)
    listed = pl.DataFrame(read_table(text))
    assert len(listed) > 30
    for (group, *_), rows in listed.group_by("Group" if "--by" in options else pl.lit(None)):
        expected = frame if group is None else frame.filter(g=group)
        expected = expected.drop_nulls("lfsr").sort("post_mean", descending=True).head(len(rows))
        assert rows["Row"].to_list() == expected["name"].cast(pl.String).to_list()
        np.testing.assert_allclose(rows["Raw estimate"].cast(float), expected["x"], atol=0.01)


def test_grouped_output_is_independent_of_worker_count(run_shrink, table, monkeypatch):
    options = f"{POINT_NORMAL} --by n"
    serial = run_shrink("in.csv", f"{options} --workers 1 --save one.json")
    monkeypatch.setattr(processes, "MIN_PARALLEL_SECONDS", -1)
    # Without work stealing, the worker process computes every group.
    monkeypatch.setattr(processes, "_steal_batch", lambda *_: False)
    assert run_shrink("in.csv", f"{options} --workers 2 --save two.json").stdout == serial.stdout
    assert Path("one.json").read_text() == Path("two.json").read_text()


def test_empty_rows_are_kept_and_total_row_is_detected(run_shrink):
    result = run_shrink(b"id,k\na,3\n,\n\nb,0\nc,1\nd,7\ne,2\nTotal,13\n,\n", "--count k")
    assert result.frame["post_mean"].is_null().arg_true().to_list() == [1, 6, 7]
    assert "row 7 ('Total')" in result.stderr
    assert "2 rows with a missing value" in result.stderr


def test_ratio_model_requires_ratio_input(run_shrink):
    rows = {"r": [0.5, 1.2, 2.0, 3.5], "s": [0.2] * 4}
    ratio, linear = "--ratio r --log-se s", "--estimate r --se s"
    run_shrink(rows, f"{ratio} --save ratio.json")
    run_shrink(rows, f"{linear} --save linear.json")
    assert "Warning" not in run_shrink(rows, f"{ratio} --model ratio.json").stderr
    assert (
        "was fitted with --ratio" in run_shrink(rows, f"{linear} --model ratio.json").error_message
    )
    assert "was not fitted with --ratio" in run_shrink(rows, f"{ratio} --model linear.json").stderr


def test_rounding_is_inferred_from_all_partitions(run_shrink, reduce_limits):
    rng = np.random.default_rng(0)
    x = np.round(0.03 * rng.normal(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.2), 2)
    # The first partition holds only zeros, which say nothing about the number of decimals.
    table = {"x": x[np.argsort(np.abs(x))], "p": rng.uniform(0.01, 0.9, ROW_COUNT)}
    reduce_limits()
    frame = run_shrink(table, "--estimate x --p-value p --prior normal").frame
    expected = pf.fit(pf.Normal.from_p_value(**table), "normal").posterior().mean()
    assert frame["post_mean"].to_numpy() == pytest.approx(expected, rel=1e-5, abs=1e-9)
