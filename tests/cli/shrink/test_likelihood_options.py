"""The options of `priorfit shrink` that select a likelihood."""

import re

import numpy as np
import pytest
from calibration.pipelines import PIPELINES
from numpy.testing import assert_allclose

import priorfit as pf

Y, N = [1, 2, 9, 4, 1, 1, 7, 3], [10, 4, 9, 20, 3, 8, 12, 5]
TABLE = {"y": Y, "n": N}


@pytest.mark.parametrize(
    ("options", "data", "family"),
    [
        ("--successes y --trials n", pf.Binomial(Y, N), "beta"),
        ("--successes y --trials 9", pf.Binomial(Y, 9), "npmle"),
        ("--estimate y --se 0.5 --df n", pf.StudentT(Y, 0.5, N), "npmle"),
        ("--estimate y --se n --df inf", pf.StudentT(Y, N, float("inf")), "npmle"),
        ("--variance y --df n", pf.Variance(Y, N), "inverse_gamma"),
        ("--count y --exposure 2", pf.Poisson(Y, 2), "gamma"),
        ("--count y --lowest 1 --highest 9", pf.TruncatedPoisson(Y, highest=9), "npmle"),
        ("--count y --lowest 1 --exposure n", pf.TruncatedPoisson(Y, N), "npmle"),
    ],
)
def test_likelihood_options_match_library_and_saved_model(run_shrink, options, data, family):
    fitted = run_shrink(TABLE, f"{options} --prior {family} --save model.json")
    assert_allclose(fitted.frame["post_mean"], pf.fit(data, family).posterior().mean())
    assert ("lfsr" in fitted.frame.columns) == ("--estimate" in options)
    assert run_shrink(TABLE, f"{options} --model model.json").stdout == fitted.stdout


def test_column_name_takes_precedence_over_number(run_shrink):
    frame = run_shrink({"y": Y, "10": N}, "--successes y --trials 10 --prior beta").frame
    assert_allclose(frame["post_mean"], pf.fit(pf.Binomial(Y, N), "beta").posterior().mean())


def test_summary_reports_new_species_and_zero_variances(run_shrink):
    expected = pf.new_species(pf.fit(pf.TruncatedPoisson(Y, weights=N), "npmle"), 1)
    summary = run_shrink(TABLE, "--count y --lowest 1 --weight n --prior npmle").stderr
    assert f"{expected:,.1f} with 100%" in summary
    summary = run_shrink({"v": [0, 1, 2]}, "--variance v --df 3 --prior npmle").stderr
    assert "a variance of 0, in 1 row," in summary


def test_no_null_guard_option_matches_library(run_shrink, estimates):
    options = "--estimate x --se se --prior auto"
    guarded, unguarded = (
        run_shrink(estimates, options),
        run_shrink(estimates, f"{options} --no-null-guard"),
    )
    data = pf.Normal(estimates["x"], estimates["se"])
    fit = pf.fit(data, pf.families.Auto(null_guard=False))
    assert_allclose(unguarded.frame["lfsr"], fit.posterior().lfsr())
    assert (guarded.frame["lfsr"] > unguarded.frame["lfsr"]).any()
    assert fit.notes[0] in unguarded.stderr


def test_help_lists_every_family(run_shrink):
    words = re.findall(r"\w+", run_shrink("--help", "").stdout.decode())
    assert set(pf.families.names()) <= set(words)


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ("--successes y", 2, "--successes needs --trials as well"),
        ("--df n", 2, "--df needs --estimate and --se, or --variance as well"),
        ("--count y --highest 9", 2, "needs --lowest as well"),
        ("--count y --df 3", 2, "do not go together"),
        ("--count y --lowest n", 2, "--lowest must be a number, not 'n'"),
        ("--count y --lowest 1 --highest 1", 2, "--highest must be above the lowest"),
        ("--count y --lowest 2", 1, "column 'y' must be at least 2"),
        ("--successes y --trials 2.5", 2, "--trials must be a whole number, not '2.5'"),
        ("--successes y --trials 8", 1, "must not exceed the trials, but row 3 has '9'"),
        ("--estimate y --se nan", 1, "there is no column 'nan'"),
        ("--successes y --trials n --prior gamma", 1, "does not fit binomial data"),
        ("--count y --prior npmle --no-null-guard", 2, "is for --prior auto"),
        ("--count y --model m.json --no-null-guard", 2, "does not go with --model"),
    ],
)
def test_invalid_likelihood_options_report_cause(run_shrink, options, code, message):
    result = run_shrink(TABLE, options)
    assert message in result.error_message
    assert result.exit_code == code


def test_sample_size_option_matches_library(run_shrink):
    data = PIPELINES["proportions_follow_given_size"](np.random.default_rng(0)).data
    table = {"p": data.x, "se": data.se, "n": data.columns["sample_size"]}
    options = "--estimate p --se se --sample-size n --null 0.2"
    fitted = run_shrink(table, f"{options} --save model.json --report report.html")
    assert_allclose(fitted.frame["post_mean"], pf.fit(data).posterior().mean())
    assert run_shrink(table, f"{options} --model model.json").stdout == fitted.stdout
    literal = pf.fit(data, pf.families.Auto(correct_errors=False)).posterior().mean()
    assert_allclose(run_shrink(table, f"{options} --literal-errors").frame["post_mean"], literal)
    assert (
        "sample_size" in run_shrink(table, "--estimate p --se se --model model.json").error_message
    )
