import numpy as np
import pytest

from priorfit.design.combinations import encode_combinations


@pytest.mark.parametrize("level_count", [1, 3, 1000])
def test_combinations_match_unique_rows(level_count):
    columns = np.random.default_rng(0).integers(-1, level_count, (3, 200))
    columns[1] = columns[0] // 2
    _, first_rows, codes = np.unique(columns, axis=1, return_index=True, return_inverse=True)
    actual_codes, actual_rows = encode_combinations(list(columns))
    assert np.array_equal(actual_codes, codes.ravel())
    assert np.array_equal(actual_rows, first_rows)
