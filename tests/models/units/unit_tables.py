"""Simulated tables of observations for the tests of unit models."""

import numpy as np
from scipy import special

NESTED = {"within": ["school", "district"], "adjust": ["x", "kind"]}


def simulate_table(seed=0, row_count=240, unit_count=36, likelihood="normal"):
    """Units within schools within districts, with a drift over irregular years."""
    rng = np.random.default_rng(seed)
    units = rng.permutation(np.arange(row_count) % unit_count)
    periods, x = rng.integers(0, 4, row_count), rng.normal(3, 1, row_count)
    kinds, weights = rng.choice(list("abc"), row_count), rng.uniform(0.5, 2, row_count)
    predictors = 0.5 * (x - 3) + 0.4 * (kinds == "b")
    for codes in (units, units // 3, units // 9):
        predictors += rng.normal(0, 0.6, unit_count)[codes]
    predictors += rng.normal(0, 0.3, (4, unit_count)).cumsum(axis=0)[periods, units]
    values = {
        "normal": predictors + rng.normal(0, 0.5 / np.sqrt(weights)),
        "binomial": rng.random(row_count) < special.expit(predictors),
        "poisson": rng.poisson(weights * np.exp(predictors)),
        "gamma": rng.gamma(2, np.exp(predictors) / 2),
    }
    return {
        "y": values[likelihood],
        "unit": units,
        "school": units // 3,
        "district": units // 9,
        "year": np.array([2000, 2001, 2002, 2005])[periods],
        "x": x,
        "kind": kinds,
        "weight": weights,
    }


def select_rows(table, rows):
    return {name: column[rows] for name, column in table.items()}
