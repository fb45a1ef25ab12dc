"""Dense tiles that cover the non-negligible entries of a nearly banded matrix."""

import numpy as np

from priorfit.numerics.arrays import Floats, Indices, iterate_blocks

# A smaller matrix stays in the processor's cache, where one dense product is the fastest.
_MIN_TILED_ENTRIES = 400_000
# Columns per tile of a `BandedMatrix`.
_TILE_COLUMN_COUNT = 256
# Tiles that hold more than this fraction of the entries are replaced by one dense product.
_MAX_TILED_FRACTION = 0.75


class BandedMatrix:
    """A non-negative matrix whose products may skip the entries below `negligible`.

    >>> BandedMatrix(np.eye(2), np.zeros(2)).multiply_left(np.array([3.0, 4.0]))
    array([3., 4.])
    """

    def __init__(self, matrix: Floats, negligible: Floats) -> None:
        self._matrix = matrix
        self._tiles: list[tuple[Indices, slice, Floats]] = []
        if matrix.size < _MIN_TILED_ENTRIES:
            return
        is_significant = matrix >= negligible
        # Columns with a similar number of entries and a similar argmax need the same rows.
        order = np.lexsort([matrix.argmax(axis=0), np.frexp(is_significant.sum(axis=0))[1]])
        self._inverse_order = np.argsort(order)
        for columns in iterate_blocks(len(order), _TILE_COLUMN_COUNT):
            rows = np.flatnonzero(is_significant.take(order[columns], axis=1).any(axis=1))
            self._tiles.append((rows, columns, matrix[np.ix_(rows, order[columns])]))
        if sum(block.size for *_, block in self._tiles) > _MAX_TILED_FRACTION * matrix.size:
            self._tiles = []

    def multiply_left(self, weights: Floats) -> Floats:
        """Return ``weights @ matrix``."""
        if not self._tiles:
            return weights @ self._matrix
        sums = np.empty((*weights.shape[:-1], len(self._inverse_order)))
        for rows, columns, block in self._tiles:
            np.matmul(weights.take(rows, axis=-1), block, out=sums[..., columns])
        return sums.take(self._inverse_order, axis=-1)


def partition_into_tiles(
    first: Indices, stop: Indices, overhead: int
) -> list[tuple[Indices, slice]]:
    """Partition the rows of a sparse matrix into dense tiles that contain few zeros.

    Row i fills columns ``first[i]`` to ``stop[i] - 1``. `overhead` is the number of entries that
    cost as much as one more tile. Return each tile's row indices and column slice.
    """
    tiles = []
    pending = [(np.arange(len(first)), first, stop)]
    while pending:
        rows, first, stop = pending.pop()
        row_count, tile_start, tile_stop = len(rows), int(first.min()), int(stop.max())
        sum_first, sum_stop = int(first.sum()), int(stop.sum())
        left_padding, right_padding = (
            sum_first - row_count * tile_start,
            row_count * tile_stop - sum_stop,
        )
        if left_padding + right_padding <= (sum_stop - sum_first) // 2 + overhead:
            tiles.append((rows, slice(tile_start, tile_stop)))
            continue
        is_below_mean = (
            first <= sum_first / row_count
            if left_padding > right_padding
            else stop <= sum_stop / row_count
        )
        for subset in (np.flatnonzero(~is_below_mean), np.flatnonzero(is_below_mean)):
            pending.append((rows[subset], first[subset], stop[subset]))
    return tiles
