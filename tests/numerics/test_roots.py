"""Vectorised root finding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from priorfit.numerics.roots import find_first_roots


@pytest.mark.parametrize("has_slopes", [True, False])
def test_cube_roots_are_accurate(has_slopes):
    cubes, ends = np.array([-900, -1e-3, 2, 27]), np.full(4, 10.0)

    def compute_residuals(t):
        return t**3 / abs(cubes) - np.sign(cubes), 3 * t**2 / abs(cubes) if has_slopes else None

    assert_allclose(
        find_first_roots(compute_residuals, -ends, ends, ends, 1e-13), np.cbrt(cubes), rtol=1e-12
    )


def test_jumps_are_located_exactly_at_any_magnitude():
    jumps, ends = np.array([-1e140, -3, -1e-250, 1e-250, 0.1, 7e99]), np.full(6, 1e150)

    def build_step_function(indices):
        return lambda t: (np.where(t >= jumps[indices], 0.0, -1.0), np.zeros(len(t)))

    for restrict in (None, build_step_function):
        assert_array_equal(
            find_first_roots(build_step_function(slice(None)), -ends, ends, ends, 0, restrict),
            jumps,
        )
