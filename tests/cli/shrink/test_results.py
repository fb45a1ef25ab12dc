"""`priorfit shrink` matches the library's results and preserves the input."""

import dataclasses
import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from priorfit import load
from priorfit.data import Normal, Poisson
from priorfit.fitting import estimation, fit, fit_digest

NORMAL = "--estimate x --se se"
RESULT_COLUMNS = ["post_mean", "post_sd", "post_lower", "post_upper", "lfsr", "svalue"]
EXAMPLES = Path(__file__).parents[3] / "examples"


def assert_columns(frame, expected):
    assert frame.columns[-len(expected) :] == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(frame[name], values, rtol=1e-12)


@pytest.mark.parametrize(
    ("options", "family", "settings"),
    [
        ("", "auto", {}),
        ("--prior npmle", "npmle", {}),
        ("--prior normal --level 0.8", "normal", {"level": 0.8}),
        ("--null -1", "auto", {"null": -1}),
        ("--prior npmle --null -1e-1", "npmle", {"null": -0.1}),
        ("--null -0.5,0.25", "auto", {"null": (-0.5, 0.25)}),
        ("--prior npmle --null=-2,-1", "npmle", {"null": (-2, -1)}),
    ],
)
def test_normal_results_match_library(run_shrink, estimates, options, family, settings):
    frame = run_shrink(estimates, f"{NORMAL} {options}").frame
    assert frame.columns == [*estimates, *RESULT_COLUMNS]
    posterior = fit(Normal(estimates["x"], estimates["se"]), family).posterior()
    assert_columns(frame, posterior.columns(**settings))


@pytest.mark.parametrize(
    ("options", "null", "result_column_count"), [("", None, 4), ("--null 2", 2, 6)]
)
def test_counts_have_sign_columns_only_with_null(run_shrink, options, null, result_column_count):
    table = {"k": [0, 3, 9, 1, 20], "t": [1.0, 2.0, 2.5, 0.5, 3.0], "w": [5, 2, 1, 0, 3]}
    frame = run_shrink(table, f"--count k --exposure t --weight w {options}").frame
    assert frame.columns == [*table, *RESULT_COLUMNS[:result_column_count]]
    assert_columns(frame, fit(Poisson(*table.values())).posterior().columns(null=null))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("experiments.csv", "--estimate lift --se se"),
        ("clinics.csv", "--count infections --exposure patient_days"),
    ],
)
def test_shrinkage_reduces_error_in_example_files(run_shrink, name, options):
    frame = run_shrink(EXAMPLES / name, options).frame
    raw = frame["lift"] if "lift" in frame else frame["infections"] / frame["patient_days"]
    truth = frame.select("^true_.*$").to_series()
    assert ((frame["post_mean"] - truth) ** 2).mean() < 0.7 * ((raw - truth) ** 2).mean()


def test_input_cells_are_unchanged(run_shrink):
    lines = [
        b"id,,n,n,x,se",
        b'007,NA,"","two\nlines",1.50,1',
        b'12345678901234567890123,,[red],"a ""b""", 2 ,1e0',
        b"1e5,x,y,z,NA,1",
    ]
    out = run_shrink(b"\n".join(lines), NORMAL).stdout
    for line in lines:
        assert out.startswith(line + b",")
        added, out = out[len(line) :].split(b"\n", 1)
        assert added.count(b",") == len(RESULT_COLUMNS)
    assert out == b""


def test_repeated_run_appends_suffixed_columns(run_shrink, estimates):
    first = run_shrink(estimates, NORMAL)
    second = run_shrink(first.stdout, f"{NORMAL} --prior normal")
    assert second.frame.columns == first.frame.columns + [f"{name}_2" for name in RESULT_COLUMNS]
    assert second.frame.select(first.frame.columns).equals(first.frame)
    assert "post_mean_2" in second.stderr


def read_frame(content, extension):
    if extension == "parquet":
        return pl.read_parquet(io.BytesIO(content))
    return pl.read_csv(content, separator={"csv": ",", "tsv": "\t"}[extension])


@pytest.mark.parametrize("source", ["csv", "tsv", "parquet"])
@pytest.mark.parametrize("target", ["csv", "tsv", "parquet", "out"])
def test_results_are_independent_of_file_formats(run_shrink, estimates, source, target):
    frame, path = pl.DataFrame(estimates), Path(f"in[1]*.{source}")
    with path.open("wb") as file:
        if source == "parquet":
            frame.write_parquet(file)
        else:
            frame.write_csv(file, separator={"csv": ",", "tsv": "\t"}[source])
    expected = run_shrink(estimates, NORMAL).frame["post_mean"]

    assert run_shrink(path, f"{NORMAL} -o result.{target}").stdout == b""
    written = read_frame(
        Path(f"result.{target}").read_bytes(), source if target == "out" else target
    )
    assert written["post_mean"].equals(expected)
    assert read_frame(run_shrink(path.read_bytes(), NORMAL).stdout, source)["post_mean"].equals(
        expected
    )


def test_output_can_replace_input(run_shrink, estimates_file):
    expected = run_shrink(estimates_file, NORMAL).stdout
    run_shrink(estimates_file, f"{NORMAL} -o {estimates_file}")
    assert estimates_file.read_bytes() == expected


def test_saved_model_reproduces_results_and_applies_to_new_rows(run_shrink, estimates):
    fitted = run_shrink(estimates, f"{NORMAL} --save m.json")
    assert run_shrink(estimates, f"{NORMAL} --model m.json").stdout == fitted.stdout
    new = run_shrink({"b": [0.3], "s": [2.0]}, "--estimate b --se s --model m.json")
    assert_columns(new.frame, load("m.json").posterior(Normal([0.3], [2.0])).columns())
    assert "from m.json, applied to 1 row" in new.stderr


def test_summary_describes_fit(run_shrink, estimates):
    model = fit(Normal(estimates["x"], estimates["se"]))
    err = run_shrink(estimates, NORMAL).stderr
    assert "auto, fitted to 200 of 200 rows" in err
    assert all(note in err for note in model.notes)
    assert f"log-likelihood {model.log_likelihood:.2f}" in err
    assert len(err.splitlines()) <= 5


@pytest.mark.parametrize("options", ["", "--by g"])
def test_non_convergence_is_reported_once(run_shrink, estimates, monkeypatch, options):
    def stop_early(data, family, **options):
        return dataclasses.replace(fit_digest(data, family, **options), converged=False)

    monkeypatch.setattr(estimation, "fit_digest", stop_early)
    assert run_shrink(estimates, f"{NORMAL} {options}").stderr.count("did not converge") == 1


@pytest.mark.parametrize(
    ("counts", "expects_warning"),
    [([3, 0, 1, 7, 2, 13], True), ([3, 0, 1, 7, 2, 12], False), ([0] * 6, False)],
)
def test_summary_warns_if_last_row_is_column_sum(run_shrink, counts, expects_warning):
    assert ("if it is a total" in run_shrink({"k": counts}, "--count k").stderr) == expects_warning
