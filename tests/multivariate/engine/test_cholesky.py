import numpy as np
import pytest

from priorfit.multivariate.engine import cholesky


@pytest.mark.parametrize("order", [1, 5, 15, 37])
def test_factorisations_match_lapack(order):
    rng = np.random.default_rng(order)
    roots, vectors = rng.normal(size=(4, order, order)), rng.normal(size=(4, order))
    matrices, ridges = roots @ roots.transpose(0, 2, 1), np.array([0.1, 30.0])
    forms, log_determinants = cholesky.evaluate_ridge_forms(matrices, vectors, ridges)
    for index, ridge in enumerate(ridges):
        shifted = matrices + ridge * np.eye(order)
        inverses, factors = np.linalg.inv(shifted), cholesky.invert_cholesky_factors(shifted)
        np.testing.assert_allclose(factors.transpose(0, 2, 1) @ factors, inverses, atol=1e-10)
        np.testing.assert_allclose(log_determinants[index], np.linalg.slogdet(shifted)[1])
        np.testing.assert_allclose(
            forms[index], np.einsum("ni,nij,nj->n", vectors, inverses, vectors)
        )


@pytest.mark.parametrize("order", [4, 20])
def test_numerically_singular_matrices_give_finite_forms(order):
    results = cholesky.evaluate_ridge_forms(
        np.ones((2, order, order)), np.ones((2, order)), np.array([1e-30])
    )
    assert np.isfinite(results).all()
