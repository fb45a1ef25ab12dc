"""Numerically difficult and degenerate input to `priorfit shrink`."""

import numpy as np
import polars as pl
import pytest

from priorfit import load

NORMAL = "--estimate x --se se"
COUNTS = "--count k --exposure t"
BOTH_FAMILIES = pytest.mark.parametrize("family", ["npmle", "normal"])


def append_rows(table, x, se):
    return {"x": np.append(table["x"], x), "se": np.append(table["se"], se)}


def get_result_columns(frame):
    return frame[:, frame.get_column_index("post_mean") :].to_numpy()


def compute_max_standardised_error(frame, reference, se):
    return np.max(np.abs(np.asarray(frame["post_mean"]) - np.asarray(reference)) / se)


@BOTH_FAMILIES
def test_missing_rows_are_kept_and_counted_once(run_shrink, estimates_file, family):
    options = f"{NORMAL} --prior {family}"
    clean = run_shrink(estimates_file, options)
    result = run_shrink(estimates_file.read_bytes() + b"a,NA,1\nb,1,\nc,NaN,#N/A\n", options)
    assert result.stdout.endswith(b"a,NA,1,,,,,,\nb,1,,,,,,,\nc,NaN,#N/A,,,,,,\n")
    np.testing.assert_allclose(
        get_result_columns(result.frame)[:-3], get_result_columns(clean.frame)
    )
    assert result.stderr.count("missing") == 1
    assert "3 rows with a missing value" in result.stderr


@BOTH_FAMILIES
def test_zero_se_keeps_estimate_and_infinite_se_gives_prior(run_shrink, estimates, family):
    table = append_rows(estimates, [7.5, 3], [0, np.inf])
    result = run_shrink(table, f"{NORMAL} --prior {family} --save m.json")
    prior = load("m.json").prior
    assert get_result_columns(result.frame)[-2, :4].tolist() == [7.5, 0, 7.5, 7.5]
    assert get_result_columns(result.frame)[-1, :2] == pytest.approx([prior.mean(), prior.sd()])
    assert "fitted to 200 of 202 rows" in result.stderr


@pytest.mark.parametrize("family", ["npmle", "gamma"])
def test_zero_exposure_gives_prior(run_shrink, family):
    frame = run_shrink(
        b"k,t\n1,1\n9,2\n30,1\n0,0\n", f"{COUNTS} --prior {family} --save m.json"
    ).frame
    prior = load("m.json").prior
    assert get_result_columns(frame)[-1, :2] == pytest.approx([prior.mean(), prior.sd()])


@pytest.mark.parametrize(
    ("options", "row", "column", "value"),
    [
        ("--estimate a --se b", "1,-0.50", "b", "-0.50"),
        ("--estimate a --se b", "-Inf,1", "a", "-Inf"),
        ("--count a", "2.5,1", "a", "2.5"),
        ("--count a", "-1,1", "a", "-1"),
        ("--count a --exposure b", "1,-2", "b", "-2"),
        ("--count a --exposure b", "3,0", "a", "3"),
        ("--count a --weight b", "3,-1", "b", "-1"),
    ],
)
def test_invalid_value_error_names_column_and_first_row(run_shrink, options, row, column, value):
    error = run_shrink(f"a,b\n1,1\nNA,1\n{row}\n{row}\n".encode(), options).error_message
    assert f"column '{column}'" in error
    assert f"row 3 has '{value}' (rows count from 1, below the header)" in error


def test_table_without_usable_row_is_rejected(run_shrink):
    assert "no row of 'x', 'se'" in run_shrink(b"x,se\nNA,1\n1,0\n2,inf\n", NORMAL).error_message


def test_extreme_outlier_is_not_shrunk(run_shrink, estimates):
    frame = run_shrink(append_rows(estimates, 1e6, 1), NORMAL).frame
    assert frame["post_mean"][-1] == pytest.approx(1e6, abs=0.01)
    baseline_means = run_shrink(estimates, NORMAL).frame["post_mean"]
    assert compute_max_standardised_error(frame[:-1], baseline_means, estimates["se"]) < 0.05


def test_fit_converges_for_cauchy_tails(run_shrink):
    rng = np.random.default_rng(1)
    x = 5 * rng.standard_cauchy(3000) + rng.normal(size=3000)
    result = run_shrink({"x": x, "se": np.ones(3000)}, f"{NORMAL} --save m.json")
    assert np.isfinite(get_result_columns(result.frame)).all()
    assert load("m.json").converged


def test_shrink_reports_an_auto_fit_that_reaches_the_iteration_limit(
    run_shrink, estimates, monkeypatch
):
    monkeypatch.setattr("priorfit.families.auto.parametric_candidates._MAX_ITERATIONS", 0)
    monkeypatch.setattr("priorfit.families.auto.nonparametric_candidates._MAX_ITERATIONS", 0)
    result = run_shrink(estimates, f"{NORMAL} --save m.json")
    assert not load("m.json").converged
    assert "converge" in result.stderr


def test_estimates_are_accurate_for_se_over_six_orders_of_magnitude(run_shrink):
    rng = np.random.default_rng(2)
    se, theta = 10 ** rng.uniform(-3, 3, 500), rng.choice([0.0, 1.0], 500)
    frame = run_shrink({"x": rng.normal(theta, se), "se": se}, NORMAL).frame
    assert np.isfinite(get_result_columns(frame)).all()
    assert compute_max_standardised_error(frame, theta, se) < 4


@BOTH_FAMILIES
@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1, 1e9)])
def test_estimates_are_affine_equivariant(run_shrink, estimates, family, scale, shift):
    options = f"{NORMAL} --prior {family}"
    transformed = {"x": estimates["x"] * scale + shift, "se": estimates["se"] * scale}
    expected = run_shrink(estimates, options).frame["post_mean"] * scale + shift
    assert (
        compute_max_standardised_error(
            run_shrink(transformed, options).frame, expected, transformed["se"]
        )
        < 0.01
    )


@pytest.mark.parametrize(
    ("table", "options"),
    [
        (table, f"{NORMAL} --prior {family}")
        for table in [b"x,se\n1,1\n", b"x,se\n1,1\n5,2\n", b"x,se\n" + b"2,1\n" * 20]
        for family in ["npmle", "normal"]
    ]
    + [
        (table, f"--count k --prior {family}")
        for table in [b"k\n3\n", b"k\n" + b"0\n" * 20]
        for family in ["npmle", "gamma"]
    ],
)
def test_tiny_and_constant_tables_give_finite_results(run_shrink, table, options):
    assert np.isfinite(get_result_columns(run_shrink(table, options).frame)).all()


def test_sparse_effects_are_recovered(run_shrink):
    x = np.random.default_rng(3).normal(size=100_000)
    x[:50] += 6
    means = run_shrink({"x": x, "se": np.ones(x.size)}, NORMAL).frame["post_mean"]
    assert means[:50].median() > 5
    assert means[50:].abs().mean() < 0.05


def test_tiny_probabilities_do_not_underflow_in_output(run_shrink, estimates):
    frame = run_shrink(append_rows(estimates, 30, 1), f"{NORMAL} --prior normal").frame
    assert 0 < frame["lfsr"][-1] < 1e-100
    assert frame["svalue"][-1] == pytest.approx(frame["lfsr"][-1], rel=1e-9, abs=0)
    assert frame["lfsr"].is_between(0, 1).all()


def test_lfsr_is_relative_to_null_value(run_shrink, estimates):
    table = {"x": estimates["x"] + 20, "se": estimates["se"]}
    assert run_shrink(table, f"{NORMAL} --prior normal").frame["lfsr"].max() < 1e-6
    assert run_shrink(table, f"{NORMAL} --prior normal --null 20").frame["lfsr"].max() > 0.4


@pytest.mark.parametrize("family", ["npmle", "gamma"])
def test_estimates_are_accurate_for_huge_counts_and_exposures(run_shrink, family):
    rng = np.random.default_rng(4)
    t, rate = 10 ** rng.uniform(3, 9, 200), rng.gamma(20, 0.05, 200)
    frame = run_shrink({"k": rng.poisson(rate * t), "t": t}, f"{COUNTS} --prior {family}").frame
    assert frame["post_lower"].min() >= 0
    assert compute_max_standardised_error(frame, rate, np.sqrt(rate / t)) < 5


def test_saved_model_gives_finite_results_for_extreme_row(run_shrink, estimates):
    run_shrink(estimates, f"{NORMAL} --save m.json")
    assert np.isfinite(
        get_result_columns(run_shrink(b"x,se\n1e6,1\n", f"{NORMAL} --model m.json").frame)
    ).all()


def test_results_are_deterministic_and_permutation_invariant(run_shrink, estimates):
    first = run_shrink(estimates, NORMAL)
    assert run_shrink(estimates, NORMAL).stdout == first.stdout
    order = np.random.default_rng(5).permutation(200)
    shuffled = {name: values[order] for name, values in estimates.items()}
    expected = first.frame["post_mean"][order]
    assert (
        compute_max_standardised_error(run_shrink(shuffled, NORMAL).frame, expected, shuffled["se"])
        < 1e-6
    )


def test_frequency_weights_equal_repeated_rows(run_shrink):
    k, w = np.arange(6), np.array([50, 30, 0, 9, 4, 2])
    table = run_shrink({"k": k, "w": w}, "--count k --weight w --null 1").frame
    rows = run_shrink({"k": np.repeat(k, w)}, "--count k --null 1").frame
    assert np.isfinite(get_result_columns(table)).all()
    np.testing.assert_allclose(
        np.repeat(get_result_columns(table), w, axis=0), get_result_columns(rows), atol=1e-6
    )


def test_integer_and_float32_columns_match_float64_results(run_shrink):
    table = {"x": [1, -4, None, 9], "se": [0.5, 1.25, 1.0, 2.0]}
    pl.DataFrame(table, schema={"x": pl.Int8, "se": pl.Float32}).write_parquet("in.parquet")
    run_shrink("in.parquet", f"{NORMAL} -o out.parquet")
    frame = pl.read_parquet("out.parquet")
    assert frame.dtypes[:2] == [pl.Int8, pl.Float32]
    np.testing.assert_array_equal(
        get_result_columns(frame), get_result_columns(run_shrink(table, NORMAL).frame)
    )
