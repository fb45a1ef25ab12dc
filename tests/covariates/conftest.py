from functools import cache

import numpy as np
import pytest
from scipy import special

import priorfit as pf


@cache
def _simulate_example(scenario, row_count=400):
    """Return data, covariates and theta. The location depends on a and g, and the scale on b."""
    rng = np.random.default_rng(0)
    a, b, z, u = *rng.normal(size=(3, row_count)), rng.uniform(-1, 1, row_count)
    covariates = {"a": a, "b": b, "g": rng.choice(["x", "y", "z"], row_count)}
    linear_predictor = 0.6 * a + 0.8 * (covariates["g"] == "y") + 0.5 * np.exp(0.6 * b) * z
    if scenario == "poisson":
        theta = np.exp(1 + linear_predictor / 2)
        return pf.Poisson(rng.poisson(theta * 6 * 2**u), 6 * 2**u), covariates, theta
    if scenario == "binomial":
        theta, trials = special.expit(linear_predictor - 1), rng.integers(20, 90, row_count)
        return pf.Binomial(rng.binomial(trials, theta), trials), covariates, theta
    theta = (
        linear_predictor * (rng.random(row_count) < 0.5) * 3
        if scenario == "half null"
        else linear_predictor
    )
    se = 0.3 * 2**u
    if scenario == "student_t":
        return pf.StudentT(theta + se * rng.standard_t(6, row_count), se, 6), covariates, theta
    return pf.Normal(rng.normal(theta, se), se), covariates, theta


@cache
def _fit_example(scenario, family):
    data, covariates, _ = _simulate_example(scenario)
    return pf.fit(data, family, covariates=covariates)


@pytest.fixture
def simulate_example():
    return _simulate_example


@pytest.fixture
def fit_example():
    return _fit_example
