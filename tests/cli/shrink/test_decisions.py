"""The covariate, decision and report options of `priorfit shrink`."""

from pathlib import Path

import numpy as np
import pytest

import priorfit as pf

NORMAL_PRIOR = "--estimate x --se se --prior normal"


@pytest.fixture
def table(estimates):
    dose = np.random.default_rng(1).normal(size=200)
    return {**estimates, "x": estimates["x"] + dose, "dose": dose}


def test_covariate_fit_matches_library(run_shrink, table):
    result = run_shrink(table, f"{NORMAL_PRIOR} --covariates dose g --save m.json")
    covariates = {"dose": table["dose"], "g": table["g"]}
    fit = pf.fit(pf.Normal(table["x"], table["se"]), "normal", covariates=covariates)
    assert result.frame["post_mean"].to_numpy() == pytest.approx(fit.posterior().mean())
    assert "location varies with dose" in result.stderr
    for options in ("", "--covariates dose g"):
        reloaded = run_shrink(table, f"--estimate x --se se --model m.json {options}")
        assert reloaded.frame.equals(result.frame)
    del table["dose"]
    assert (
        "needs a covariate"
        in run_shrink(table, "--estimate x --se se --model m.json").error_message
    )


def test_pool_option_equals_categorical_covariate(run_shrink, table):
    table["code"] = np.where(table["g"] == "low", "007", "7")
    pooled = run_shrink(table, f"{NORMAL_PRIOR} --by g --pool --save m.json").frame["post_mean"]
    assert pooled.to_numpy() == pytest.approx(
        run_shrink(table, f"{NORMAL_PRIOR} --categorical code").frame["post_mean"]
    )
    unseen_group = run_shrink(
        {"g": ["other"], "x": [0.0], "se": [1.0]}, "--estimate x --se se --model m.json"
    )
    assert abs(unseen_group.frame["post_mean"][0]) < 0.3


def test_covariates_are_fitted_within_each_group(run_shrink, table):
    frame = run_shrink(table, f"{NORMAL_PRIOR} --by g --covariates dose").frame
    is_low = table["g"] == "low"
    fit = pf.fit(
        pf.Normal(table["x"][is_low], table["se"][is_low]),
        "normal",
        covariates=table["dose"][is_low],
    )
    assert frame["post_mean"].to_numpy()[is_low] == pytest.approx(fit.posterior().mean())


def test_shrink_rejects_malformed_numeric_covariate(run_shrink, table):
    table["dose"] = [*map(str, table["dose"][:-1].round(1)), "1..5"]
    error = run_shrink(table, f"{NORMAL_PRIOR} --covariates dose").error_message
    assert "row 200 has '1..5'" in error
    assert "--categorical" in error


def test_ignore_precision_disables_precision_dependence(run_shrink, table):
    table["x"] = table["x"] + 6 * np.log(table["se"])
    assert "depend on the rows' precision" in run_shrink(table, "--estimate x --se se").stderr
    assert "precision" not in run_shrink(table, "--estimate x --se se --ignore-precision").stderr


def test_decision_columns_match_library(run_shrink, table):
    table["x"][7] = np.nan
    options = "--fsr 0.1 --threshold -1 --top 3 --beats 2 --level 0.8"
    frame = run_shrink(
        table,
        f"{NORMAL_PRIOR} {options} --add median rank spread credibility prior predictive robust",
    ).frame
    with pytest.warns(pf.MissingRowsWarning):
        posterior = pf.fit(data := pf.Normal(table["x"], table["se"]), "normal").posterior()
        robust = pf.robust_intervals(data, 0.8)
    expected = {
        "discovery": posterior.discoveries(fsr=0.1),
        "p_above": posterior.sf(-1),
        "loss_if_shipped": posterior.expected_loss(-1),
        "loss_if_held": posterior.expected_loss(-1, ship=False),
        "ship": posterior.mean() > -1,
        "top": np.isin(np.arange(200), posterior.top(3)),
        "p_beats": posterior.beats(1),
        "post_median": posterior.median(),
        "rank": posterior.ranks(),
        "rank_upper": posterior.rank_interval(0.8)[1],
        "spread_matched": posterior.spread_matched(),
        "credibility": posterior.credibility(),
        "next_lower": posterior.predictive().interval(0.8)[0],
        "robust_upper": robust.upper,
    }
    for name, values in expected.items():
        assert frame[name][7] is None
        assert np.delete(frame[name].to_numpy(), 7) == pytest.approx(1.0 * np.delete(values, 7))
    assert frame["prior_mean"][0] == pytest.approx(posterior.prior.mean())


def test_empirical_null_reduces_false_discoveries(run_shrink):
    z = np.random.default_rng(0).normal(0, 1.5, 3000) + 12 * (np.arange(3000) < 30)
    options = "--estimate z --se 1 --prior point_normal --fdr 0.05"
    assert run_shrink({"z": z}, options).frame["discovery"].sum() > 60
    result = run_shrink({"z": z}, f"{options} --empirical-null")
    assert 30 <= result.frame["discovery"].sum() <= 35
    assert "empirical null" in result.stderr


@pytest.mark.parametrize("options", ["", "--by g", "--label name"])
def test_report_escapes_html_in_labels(run_shrink, table, options):
    table = {"name": [f"<b>{k}</b>" for k in range(200)], **table}
    assert run_shrink(table, f"{NORMAL_PRIOR} --report page.html {options}").exit_code == 0
    page = Path("page.html").read_text(encoding="utf-8")
    top_label = table["name"][run_shrink(table, NORMAL_PRIOR).frame["post_mean"].arg_max()]
    assert top_label not in page
    assert (top_label.replace("<", "&lt;").replace(">", "&gt;") in page) == ("--label" in options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (f"{NORMAL_PRIOR} --pool", "needs --by"),
        (f"{NORMAL_PRIOR} --covariates x", "what is measured"),
        (f"{NORMAL_PRIOR} --covariates doze", "dose"),
        (f"{NORMAL_PRIOR} --fsr 0.1 --fdr 0.1", "not both"),
        (f"{NORMAL_PRIOR} --fsr 5", "between 0 and 1"),
        (f"{NORMAL_PRIOR} --add ranks", "rank"),
        (f"{NORMAL_PRIOR} --beats 201", "there are 200"),
        (f"{NORMAL_PRIOR} --beats 1 --by g", "--pool"),
        (f"{NORMAL_PRIOR} --ignore-precision", "for --prior auto"),
        (f"{NORMAL_PRIOR} --label g", "needs --report"),
        (f"{NORMAL_PRIOR} --report a --save a", "same file"),
        (f"{NORMAL_PRIOR} --empirical-null --save a", "holds no empirical null"),
        ("--count x --fsr 0.1", "needs --null"),
        ("--count x --add robust", "normal errors"),
    ],
)
def test_invalid_options_report_cause_and_write_no_file(run_shrink, table, options, message):
    assert message in run_shrink(table, options).error_message
    assert not list(Path().iterdir())


def test_robust_weights_option_matches_library(run_shrink, table):
    weights = table["se"] ** -2
    table["se"][:2], weights[:2] = [0, np.nan], 0
    frame = run_shrink(table, f"{NORMAL_PRIOR} --add robust --robust-weights").frame
    with pytest.warns(UserWarning, match="missing"):
        expected = pf.robust_intervals(
            pf.Normal(table["x"], table["se"]), regression_weights=weights
        )
    assert frame["robust_lower"].to_numpy() == pytest.approx(expected.lower, nan_ok=True)
    assert (
        "needs --add robust" in run_shrink(table, f"{NORMAL_PRIOR} --robust-weights").error_message
    )


def test_robust_interval_matches_published_new_york_value(run_shrink, shared_data):
    options = "--estimate theta25 --se se25 --covariates stayer25 --prior normal --level 0.9"
    result = run_shrink(
        shared_data("neighborhoods_cz.csv"), f"{options} --add robust --robust-weights"
    )
    [row] = result.frame.filter(czname="New York").select("^robust_.*$").rows()
    assert row == pytest.approx((-0.116, -0.180, -0.053), abs=1e-3)
