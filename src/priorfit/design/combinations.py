"""Integer encoding of the combinations of several columns of codes."""

from collections.abc import Sequence

import numpy as np

from priorfit.numerics.arrays import Indices

# Keys are counted, not sorted, if their range is at most this multiple of the row count.
_MAX_RANGE_RATIO = 4


def encode_combinations(columns: Sequence[Indices]) -> tuple[Indices, Indices]:
    """Number the distinct rows of `columns` in lexicographic order. Codes may be -1.

    Returns
    -------
    codes : ndarray of shape (row_count,)
        The index of each row's combination.
    first_rows : ndarray of shape (combination_count,)
        The first row that has each combination.

    Examples
    --------
    >>> encode_combinations([np.array([1, 0, 1, 1]), np.array([0, 5, -1, 0])])
    (array([2, 0, 1, 2]), array([1, 2, 0]))
    """
    row_count = len(columns[0])
    codes, first_rows = np.zeros(row_count, np.intp), np.zeros(min(row_count, 1), np.intp)
    for column in columns:
        if np.array_equal(column[first_rows][codes], column):
            # The earlier columns determine this one, as a unit determines its parent.
            continue
        radix = int(column.max()) + 2
        keys = codes * radix + column + 1
        if len(first_rows) * radix <= _MAX_RANGE_RATIO * row_count:
            codes = (np.cumsum(np.bincount(keys) > 0) - 1)[keys]
        else:
            codes = np.unique(keys, return_inverse=True)[1]
        first_rows = np.full(codes.max() + 1, row_count)
        np.minimum.at(first_rows, codes, np.arange(row_count))
    return codes, first_rows
