"""Predictions on public data, with one prior for all rows and with the default.

The argument is the directory that contains batting_2005.csv, nhl_goals.csv and woba_2022.csv.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl
from accuracy import print_header, print_row

import priorfit as pf

SINGLE_PRIOR_FAMILY = pf.families.Auto(by_precision=False)
# Cross-validation folds for the wOBA data.
FOLD_COUNT = 10


def score_batting(table, family, covariates):
    """Return the excess squared error in the second half-season, relative to the raw averages'."""
    table = table.filter(pl.col("ab1") > 10)
    first_half, second_half = (
        np.arcsin(np.sqrt((table[f"h{half}"] + 0.25) / (table[f"ab{half}"] + 0.5))).to_numpy()
        for half in (1, 2)
    )
    data, second_at_bats = (
        pf.Normal(first_half, 0.5 / np.sqrt(table["ab1"])),
        table["ab2"].to_numpy(),
    )
    means = pf.fit(data, family, covariates=covariates and table[covariates]).posterior().mean()
    errors = [
        np.sum(
            (second_half - predictions)[second_at_bats > 10] ** 2
            - 0.25 / second_at_bats[second_at_bats > 10]
        )
        for predictions in (means, first_half)
    ]
    return errors[0] / errors[1]


def score_hockey(table, family, covariates):
    """Return the root mean squared error of next season's goals, given its number of games."""
    data = pf.Poisson(table["goals_2018"], table["games_2018"])
    rates = pf.fit(data, family, covariates=covariates and table[covariates]).posterior().mean()
    return np.sqrt(((table["games_2019"] * pl.Series(rates) - table["goals_2019"]) ** 2).mean())


def score_woba(table, family, covariates):
    """Return the cross-validated log-likelihood, as the data have no later season."""
    fold_indices = np.random.default_rng(0).permutation(len(table)) % FOLD_COUNT
    log_likelihood = 0.0
    for is_held_out in (fold_indices == k for k in range(FOLD_COUNT)):
        data = pf.Normal(table["x"], table["s"], weights=1.0 * ~is_held_out)
        fit = pf.fit(data, family, covariates=covariates and table[covariates])
        log_likelihood += fit.marginal(log=True)[is_held_out].sum()
    return log_likelihood


if __name__ == "__main__":
    print_header("Data, score", "One prior", "Default", "With a covariate")
    for name, file_stem, compute_score, covariate in [
        ("Batting, relative error", "batting_2005", score_batting, "pitcher"),
        ("Hockey goals, RMSE", "nhl_goals", score_hockey, "pos_2018"),
        ("wOBA, held-out log-likelihood", "woba_2022", score_woba, "Team"),
    ]:
        table = pl.read_csv(Path(sys.argv[1], f"{file_stem}.csv"), null_values="NA")
        configurations = [(SINGLE_PRIOR_FAMILY, None), ("auto", None), ("auto", [covariate])]
        print_row(
            name, *(f"{compute_score(table, *arguments):.4g}" for arguments in configurations)
        )
