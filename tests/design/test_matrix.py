import numpy as np

from priorfit.covariates.columns import convert_to_covariates
from priorfit.design.matrix import DesignMatrix, invert_gram_matrix


def test_products_match_dense_array():
    rng = np.random.default_rng(0)
    columns = convert_to_covariates({"x": rng.normal(size=30), "kind": rng.choice(list("abc"), 30)})
    weights = rng.uniform(1, 2, 30)
    design = DesignMatrix(columns, weights, True)
    array, coefficients = design.build_array(), rng.normal(size=5)
    assert design.names == ["intercept", "x", "kind[a]", "kind[b]", "kind[c]"]
    np.testing.assert_allclose(design.multiply_vector(coefficients), array @ coefficients)
    np.testing.assert_allclose(
        design.compute_gram_matrix(weights), array.T * weights @ array, atol=1e-12
    )


def test_inverse_excludes_collinear_column():
    array = np.random.default_rng(0).normal(size=(9, 3))
    array[:, 2] = array[:, 0] - array[:, 1]
    inverse, is_independent = invert_gram_matrix(array.T @ array, [])
    assert is_independent.tolist() == [True, True, False]
    np.testing.assert_allclose(inverse[:2, :2], np.linalg.inv(array[:, :2].T @ array[:, :2]))
