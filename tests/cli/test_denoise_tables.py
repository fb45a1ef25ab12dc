"""`priorfit denoise` on tables and NPY arrays, and its options."""

from pathlib import Path

import numpy as np
import polars as pl
import pytest

import priorfit as pf
from priorfit.denoise import nearly_black, wavelet

SIGNAL = np.random.default_rng(0).normal(np.repeat([0.0, 6.0, 2.0], 100)).round(3)
IMAGE = np.random.default_rng(1).normal(np.add.outer(np.arange(20), np.arange(30)) // 15 * 5)


def write_lines(lines, name="in.csv"):
    Path(name).write_text("".join(f"{line}\n" for line in lines))


def test_unselected_columns_are_unchanged(run_cli):
    write_lines(["t,y,note", *(f'{index:04d},{y},"a, {index}"' for index, y in enumerate(SIGNAL))])
    assert "--column ('t', 'y', 'note')" in run_cli("denoise in.csv").error_message
    result = run_cli("denoise in.csv --column y")
    np.testing.assert_array_equal(result.frame["y"], wavelet(SIGNAL))
    for index, line in enumerate(result.stdout.decode().splitlines()[1:]):
        assert line.startswith(f"{index:04d},")
        assert line.endswith(f',"a, {index}"')
    assert f"noise level {pf.denoise.noise_level(SIGNAL):.4g} (estimated)" in result.stderr


def test_multiple_columns_with_missing_values_are_denoised(run_cli):
    incomplete_signal = np.where(np.arange(300) % 50 == 0, np.nan, SIGNAL)
    pl.DataFrame({"a": incomplete_signal, "b": 10 * SIGNAL}).write_parquet("in.parquet")
    result = run_cli("denoise in.parquet --column a --column b -o out.tsv")
    frame = pl.read_csv("out.tsv", separator="\t")
    np.testing.assert_array_equal(frame["a"].to_numpy(), wavelet(incomplete_signal))
    np.testing.assert_array_equal(frame["b"], wavelet(10 * SIGNAL))
    assert "6 missing" in result.stderr


@pytest.mark.parametrize("lines", [SIGNAL, [",".join(map(str, SIGNAL))]], ids=["column", "row"])
def test_headerless_signal_keeps_first_value(run_cli, lines):
    write_lines(lines)
    assert "first line is taken as data" in run_cli("denoise in.csv -o out.csv").stderr
    np.testing.assert_array_equal(np.loadtxt("out.csv", delimiter=","), wavelet(SIGNAL))


def test_headerless_columns_are_selected_by_number_or_as_matrix(run_cli):
    np.savetxt("in.csv", IMAGE, delimiter=",")
    assert "--matrix" in run_cli("denoise in.csv").error_message
    assert "from 1 to 30" in run_cli("denoise in.csv --column 31").error_message
    run_cli("denoise in.csv --matrix -o out.csv")
    np.testing.assert_array_equal(np.loadtxt("out.csv", delimiter=","), wavelet(IMAGE))
    run_cli("denoise in.csv --column 2 -o out.csv")
    expected = IMAGE.copy()
    expected[:, 1] = wavelet(IMAGE[:, 1])
    np.testing.assert_array_equal(np.loadtxt("out.csv", delimiter=","), expected)


def test_ambiguous_first_line_requires_header_option(run_cli):
    write_lines(["0,1", *(f"{y},{y}" for y in SIGNAL)])
    assert "--header or --no-header" in run_cli("denoise in.csv --column 1").error_message
    frame = run_cli("denoise in.csv --column 1 --header").frame
    np.testing.assert_array_equal(frame["1"], wavelet(SIGNAL))
    write_lines(f"day {index},{y}" for index, y in enumerate(SIGNAL))
    assert "--no-header" in run_cli("denoise in.csv --column 2").error_message
    run_cli("denoise in.csv --column 2 --no-header -o out.npy")
    np.testing.assert_array_equal(np.load("out.npy"), wavelet(SIGNAL))


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        (["y", 1, "x", 3], "", "row 2 has 'x' (rows count from 1, below the header)"),
        ([1, 2, "inf"], "", "row 3 has 'inf' (rows count from 1)"),
        (["y"], "", "no rows"),
        (["y", "NA", "NA"], "", "holds no number"),
        (["t,y", "1,2"], "--column z", "no column 'z'"),
        ([",a,b", "0,2,3", "1,5,6"], "--matrix", "seems to label the rows"),
    ],
)
def test_invalid_table_leaves_output_unchanged(run_cli, lines, options, message):
    write_lines(lines)
    write_lines(["old"], "out.csv")
    assert message in run_cli(f"denoise in.csv -o out.csv {options}").error_message
    assert Path("out.csv").read_text() == "old\n"
    assert len(list(Path().iterdir())) == 2


@pytest.mark.parametrize("dtype", ["f2", "f4", ">f8", "i2", "u1", "i8"])
def test_npy_dtype_is_preserved(run_cli, dtype):
    values = (100 + 5 * IMAGE).astype(dtype)
    np.save("in.npy", values)
    run_cli("denoise in.npy -o out.npy")
    expected = wavelet(values) if values.dtype.kind == "f" else np.rint(wavelet(values))
    np.testing.assert_array_equal(np.load("out.npy"), expected.astype(dtype), strict=True)
    run_cli("denoise in.npy -o out.csv --unrounded")
    np.testing.assert_allclose(np.loadtxt("out.csv", delimiter=","), wavelet(values), rtol=1e-3)


def test_channel_axis_option_is_applied(run_cli):
    values = np.stack([IMAGE, IMAGE[::-1], -IMAGE[:, ::-1]], axis=1)
    np.save("in.npy", values)
    for option, axis in [("-2", 1), ("none", None)]:
        run_cli(f"denoise in.npy -o out.npy --channel-axis {option}")
        np.testing.assert_array_equal(np.load("out.npy"), wavelet(values, channel_axis=axis))


def test_invalid_npy_is_rejected(run_cli):
    np.save("in.npy", np.array([{}], dtype=object))
    assert "not an NPY array of numbers" in run_cli("denoise in.npy -o out.npy").error_message
    np.save("in.npy", [0, 1, np.inf])
    assert "array[2] is inf" in run_cli("denoise in.npy -o out.npy").error_message
    Path("in.npy").write_bytes(Path("in.npy").read_bytes()[:-3])
    assert "not an NPY array" in run_cli("denoise in.npy -o out.npy").error_message


NEARLY_BLACK = "--method nearly-black"


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--sigma 0", lambda x: x),
        (
            "--sigma 2 --wavelet db2 --wavelet haar --levels 2 --decimated",
            lambda x: wavelet(x, 2, wavelets=["db2", "haar"], levels=2, invariant=False),
        ),
        ("--rule sure", lambda x: wavelet(x, rule=pf.rules.sure())),
        ("--rule fdr --rate 0.2", lambda x: wavelet(x, rule=pf.rules.fdr(0.2))),
        ("--rule firm --threshold 2 --upper 3", lambda x: wavelet(x, rule=pf.rules.firm(2, 3))),
        ("--rule soft --eps 0.1", lambda x: wavelet(x, rule=pf.minimax.tune("soft", 0.1, 2).rule)),
        (f"{NEARLY_BLACK} --sides 2 --window 50", lambda x: nearly_black(x, sides=2, window=50)),
        (
            f"{NEARLY_BLACK} --baseline -1 --rule minimax --eps 0.01",
            lambda x: nearly_black(x, baseline=-1, rule=pf.minimax.sparse(0.01, 1).rule),
        ),
        (
            f"{NEARLY_BLACK} --rule max-entropy --penalty 2",
            lambda x: nearly_black(x, rule=pf.rules.max_entropy(2)),
        ),
        (
            f"{NEARLY_BLACK} --rule posterior-median",
            lambda x: nearly_black(x, rule=pf.rules.posterior_median("point_exponential")),
        ),
    ],
)
def test_options_match_library_arguments(run_cli, options, expected):
    write_lines(["y", *SIGNAL])
    np.testing.assert_allclose(run_cli(f"denoise in.csv {options}").frame["y"], expected(SIGNAL))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--sigma -1", "--sigma must be at least 0"),
        ("--sigma nan", "--sigma must be finite"),
        ("--baseline 0", "--baseline needs --method nearly-black"),
        (f"{NEARLY_BLACK} --levels 2", "--levels needs --method wavelet"),
        ("--threshold 0", "--threshold needs --rule"),
        ("--rule soft", "--rule soft takes --threshold, or --eps"),
        ("--rule sure --eps 0.1", "--rule sure takes no setting"),
        ("--rule fdr --rate 2", "--rule fdr: rate must be"),
        ("--volume", "--volume is for a TIFF file"),
        ("-o out.jpg", "cannot write a .jpg file"),
        ("-o out.png", "a PNG file cannot hold"),
    ],
)
def test_invalid_options_exit_with_usage_error(run_cli, options, message):
    write_lines(["y", *SIGNAL])
    result = run_cli(f"denoise in.csv {options}")
    assert result.exit_code == 2
    assert message in result.error_message


@pytest.mark.parametrize("name", ["nmr.csv", "plethysmography.csv"])
def test_real_signal_residuals_match_noise_level(run_cli, shared_data, name):
    raw = pl.read_csv(shared_data(name))["y"].to_numpy()
    smooth = run_cli(["denoise", shared_data(name)]).frame["y"].to_numpy()
    # The usual estimate, from the finest Haar coefficients.
    sigma = np.median(np.abs(np.diff(raw))) / np.sqrt(2) / 0.6745
    assert 0.5 * sigma < np.std(raw - smooth) < 1.2 * sigma
    assert np.median(np.abs(np.diff(smooth))) < 0.4 * np.median(np.abs(np.diff(raw)))
    assert smooth.max() > raw.max() - 4 * sigma


def test_nearly_black_keeps_peak_of_real_spectrum(run_cli, shared_data):
    raw = pl.read_csv(shared_data("nmr.csv"))["y"].to_numpy()
    estimates = (
        run_cli(["denoise", shared_data("nmr.csv"), *NEARLY_BLACK.split()]).frame["y"].to_numpy()
    )
    assert estimates.max() == pytest.approx(raw.max(), rel=0.05)
    # The first 150 values are baseline alone.
    assert estimates[:150].std() < 0.3 * raw[:150].std()


def test_baseline_drift_is_reported_only_if_not_modelled(run_cli):
    write_lines(["y", *np.random.default_rng(2).normal(np.linspace(0, 20, 2000))])
    assert "seems to drift" in run_cli(f"denoise in.csv {NEARLY_BLACK} --baseline 10").stderr
    summary = run_cli(f"denoise in.csv {NEARLY_BLACK}").stderr
    assert "mean baseline" in summary
    assert "seems to drift" not in summary


@pytest.mark.parametrize("rule", ["", "--rule hard --threshold 4"])
def test_nearly_black_keeps_negative_peaks(run_cli, rule):
    truth = np.where(np.arange(1000) % 100 == 0, -10.0, 0.0)
    write_lines(["y", *np.random.default_rng(0).normal(truth)])
    result = run_cli(f"denoise in.csv {NEARLY_BLACK} {rule}")
    assert "dips kept" in result.stderr
    assert np.mean((np.array(result.stdout.split()[1:], dtype=float) - truth) ** 2) < 0.05
