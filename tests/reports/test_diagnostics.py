from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from reports.simulations import (
    CORRECT_MODELS,
    MISSPECIFIED_MODELS,
    diagnose_scenario,
    simulate_scenario,
)

import priorfit as pf


def list_finding_kinds(*arguments):
    return [finding.kind for finding in pf.reports.misfit(*arguments)]


def test_misfit_rarely_flags_correct_models():
    assert (
        sum(
            bool(diagnose_scenario(*case, 300, seed))
            for case in CORRECT_MODELS
            for seed in (50, 51)
        )
        <= 1
    )


@pytest.mark.parametrize(("scenario", "family", "expected_kind"), MISSPECIFIED_MODELS)
def test_misfit_identifies_each_misspecification(scenario, family, expected_kind):
    assert expected_kind in diagnose_scenario(scenario, family, 1500, seed=50)


def test_tail_check_detects_outlier_outside_sample():
    data = simulate_scenario("normal", 50_000)
    x = data.x.copy()
    assert list_finding_kinds(pf.fit(data, "normal")) == []
    x[123] = 30
    assert list_finding_kinds(pf.fit(pf.Normal(x, data.se), "normal")) == ["tails"]


def test_large_weights_do_not_inflate_significance():
    data, weights = (
        simulate_scenario("poisson", 300),
        np.random.default_rng(1).integers(1, 5000, 300),
    )
    assert (
        list_finding_kinds(pf.fit(pf.Poisson(data.counts, data.exposure, weights), "gamma")) == []
    )


def test_frequency_table_weights_count_as_observations():
    assert (
        list_finding_kinds(
            pf.fit(pf.Poisson([0, 1, 2, 3, 4], weights=[607, 303, 76, 13, 1]), "gamma")
        )
        == []
    )
    bimodal = pf.Poisson(range(8), weights=[500, 20, 40, 80, 150, 110, 70, 30])
    assert list_finding_kinds(pf.fit(bimodal, "gamma")) == ["shape"]


def test_misfit_reports_non_convergence_and_small_sample():
    fit = replace(pf.fit(simulate_scenario("normal", 8), "normal"), converged=False)
    assert list_finding_kinds(fit) == ["convergence", "few rows"]


def test_misfit_checks_loaded_fit_against_new_rows():
    fit = replace(pf.fit(simulate_scenario("normal", 500), "normal"), data=None)
    assert list_finding_kinds(fit, fit.posterior(simulate_scenario("normal", 100, 1))) == []
    assert (
        list_finding_kinds(
            fit, fit.posterior(simulate_scenario("normal", 100, 1).shift_estimates(3))
        )
        != []
    )


def test_misfit_detects_precision_dependence_in_batting_data(shared_data):
    table = pl.read_csv(shared_data("woba_2022.csv"))
    assert "precision" in list_finding_kinds(pf.fit(pf.Normal(table["x"], table["s"]), "normal"))


@pytest.mark.parametrize(("error_factor", "expected"), [(1, []), (1.5, ["errors too small"])])
def test_sparse_effects_that_grow_with_noise_are_not_understated_errors(error_factor, expected):
    table = pl.read_csv(Path(__file__).parents[2] / "examples" / "genes.csv")
    fit = pf.fit(pf.Normal(table["log2FoldChange"], table["lfcSE"] / error_factor))
    assert list_finding_kinds(fit) == expected
