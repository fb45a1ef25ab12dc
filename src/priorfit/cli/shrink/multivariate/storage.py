"""Matrices with a row for each unit, in temporary files."""

from collections.abc import Iterable, Mapping

import numpy as np

from priorfit.data.row_store import Columns, ColumnStore, RowGroup
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks

# Cells in a block of units: about 100 MB for all the outputs of a block.
_BLOCK_CELL_COUNT = 1 << 19


def list_unit_blocks(unit_count: int, column_count: int) -> list[slice]:
    """Return the blocks of units that are held in memory one at a time."""
    return list(iterate_blocks(unit_count, _BLOCK_CELL_COUNT // column_count))


class MatrixStore(RowGroup):
    """Named matrices of `width` columns. As a `RowGroup`, it has a row for each cell."""

    def __init__(self, store: ColumnStore, width: int) -> None:
        self._store, self.width = store, width
        self.set_blocks([])

    @property
    def names(self) -> list[str]:
        """The matrices that have been written."""
        return self._store.column_names

    def set_blocks(self, blocks: list[slice]) -> None:
        """Make each of the `blocks` of units a partition."""
        self.blocks = blocks
        self.partition_sizes = [(block.stop - block.start) * self.width for block in blocks]

    def write_units(self, start: int, matrices: Mapping[str, Floats]) -> None:
        """Store `matrices` from the unit `start` on."""
        for name, values in matrices.items():
            first_cell = start * self.width
            self._store.write_columns(
                {name: values.ravel()}, [(first_cell, first_cell + values.size)]
            )

    def read_units(self, units: slice, name: str) -> Floats:
        """Return consecutive rows of the matrix `name`."""
        cells = (units.start * self.width, units.stop * self.width)
        return self._store.read_columns([name], [cells])[name].reshape(-1, self.width)

    def gather_cells(self, name: str, units: Indices, columns: Indices | int) -> Floats:
        """Return one cell for each of `units`, or NaN where a unit or a column is negative."""
        values, columns = np.full(len(units), np.nan), np.broadcast_to(columns, len(units))
        for block in self.blocks:
            is_in_block = (units >= block.start) & (units < block.stop) & (columns >= 0)
            if is_in_block.any():
                matrix = self.read_units(block, name)
                values[is_in_block] = matrix[units[is_in_block] - block.start, columns[is_in_block]]
        return values

    def read_partition(self, index: int, names: Iterable[str]) -> Columns:
        """Return the flattened cells of one block."""
        return {name: self.read_units(self.blocks[index], name).ravel() for name in names}

    def write_partition(self, index: int, columns: Columns) -> None:
        """Store the flattened cells of one block."""
        self.write_units(self.blocks[index].start, columns)

    def sum_columns(self, name: str) -> Floats:
        """Return the sum of each column of the matrix `name`, ignoring NaN."""
        return np.sum([np.nansum(self.read_units(b, name), axis=0) for b in self.blocks], axis=0)
