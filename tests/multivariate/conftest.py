"""Simulated rows whose first three columns share their effects, and one fit to them."""

import numpy as np
import pytest
from multivariate_reference import draw_shared_effects

import priorfit as pf


@pytest.fixture(scope="session")
def shared_effects():
    """The true effects, and data with unequal errors, named columns and a few special cells."""
    rng = np.random.default_rng(5)
    theta = draw_shared_effects(rng, 600, np.array([1.0, 1.0, -1.0]))
    se = np.tile([1.0, 0.7, 1.2], (600, 1))
    x = theta + se * rng.normal(size=theta.shape)
    x[0], x[1, 1], se[2, 0] = [8, np.nan, -8], np.nan, 0
    return theta, pf.MultivariateNormal(x, se, correlation=0, columns=["a", "b", "c"])


@pytest.fixture(scope="session")
def joint_fit(shared_effects):
    fit = pf.fit(shared_effects[1])
    assert not fit.has_separate_priors
    return fit
