"""One prior for columns that have the same distribution."""

import numpy as np
import pytest
from scipy import special

import priorfit as pf
from priorfit.families import Auto
from priorfit.multivariate.engine.pooling import fit_pooled_columns
from priorfit.multivariate.engine.rows import Standardiser

UNITS = np.array([1, 1, 1e-3, 50])


@pytest.fixture(scope="module")
def sparse_rows():
    """Return estimates whose last column has four times the others' share of effects."""
    rng = np.random.default_rng(0)
    theta = rng.normal(0, 3, (3000, 4)) * (rng.random((3000, 4)) < [0.1, 0.1, 0.1, 0.4])
    return theta + rng.normal(size=theta.shape)


def test_pooled_columns_have_the_true_posterior_in_any_units(sparse_rows, tmp_path):
    data = pf.MultivariateNormal(sparse_rows * UNITS, UNITS)
    fit = pf.fit(data)
    assert "3 columns with the same distribution share one prior" in fit.notes
    log_odds = special.logit([0.1, 0.1, 0.1, 0.4]) + (0.9 * sparse_rows**2 - np.log(10)) / 2
    expected = 0.9 * sparse_rows * special.expit(log_odds)
    assert np.mean((fit.posterior().mean() / UNITS - expected) ** 2) < 0.002
    unscaled = pf.fit(pf.MultivariateNormal(sparse_rows, 1)).posterior()
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json").posterior(data)
    np.testing.assert_allclose(loaded.lfsr(), unscaled.lfsr(), atol=0.01)
    np.testing.assert_allclose(loaded.interval() / UNITS, unscaled.interval(), atol=0.05)


def test_short_columns_are_pooled_only_if_their_distributions_are_equal():
    rng, shape = np.random.default_rng(0), (15, 5)
    x = rng.normal(0, 3, shape) * (rng.random(shape) < 0.1) + rng.normal(size=shape)
    standardiser = Standardiser(np.ones(5), 0.0, np.eye(5), None)
    assert len(fit_pooled_columns(x, np.ones(shape), standardiser, Auto())) == 5
    for unequal in (x + np.array([0, 0, 0, 3, 3]), x * [1, 1, 1, 6, 6]):
        assert not fit_pooled_columns(unequal, np.ones(shape), standardiser, Auto())
