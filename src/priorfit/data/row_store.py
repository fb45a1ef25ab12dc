"""Numeric columns in temporary files, for inputs that are larger than memory.

Rows are appended in input order, processed by group and partition, and read back in input order.
"""

import itertools
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from threading import Lock
from typing import IO, Any, Self

import numpy as np
from numpy.typing import NDArray

from priorfit.files import MAX_IN_MEMORY_BYTES, report_temporary_directory_errors
from priorfit.numerics.arrays import Indices, find_run_starts, iterate_blocks

Columns = dict[str, NDArray[Any]]
#: Ranges of consecutive rows, each as (start, stop).
RowRanges = list[tuple[int, int]]

#: The name of the column that holds each row's index in the input.
ROW_INDEX = "row"
# Number of rows that are sorted by group at a time. A group has one row range in each chunk.
_CHUNK_ROWS = 1 << 20
# Number of rows that are read back at a time if there are no groups, and so no sorted chunks.
_READ_BLOCK_ROWS = 1 << 18


class ColumnStore:
    """Named columns with random access from any thread. Short columns stay in memory.

    The files are anonymous, so other processes cannot open them and a crash leaves none behind.

    >>> with ColumnStore() as store:
    ...     store.write_columns({"x": np.array([1.0, 2.0, 3.0])}, [(2, 3), (0, 2)])
    ...     store.read_columns(["x"], [(0, 3)])
    {'x': array([2., 3., 1.])}
    """

    def __init__(self) -> None:
        self._files: dict[str, tuple[IO[bytes], np.dtype[Any]]] = {}
        self._exit_stack, self._lock = ExitStack(), Lock()
        self._row_count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    @property
    def column_names(self) -> list[str]:
        """The columns that have been written, for any of the rows."""
        return list(self._files)

    def write_columns(self, columns: Mapping[str, NDArray[Any]], ranges: RowRanges) -> None:
        """Store each column's values in the rows of `ranges`."""
        with self._lock, report_temporary_directory_errors():
            self._row_count = max(self._row_count, *(stop for _, stop in ranges))
            for name, values in columns.items():
                file, dtype = self._files.get(name) or self._create_file(name, values.dtype)
                remaining = np.ascontiguousarray(values, dtype).data
                for start, stop in ranges:
                    file.seek(start * dtype.itemsize)
                    file.write(remaining[: stop - start])
                    remaining = remaining[stop - start :]
                file.flush()

    def read_columns(self, names: Iterable[str], ranges: RowRanges) -> Columns:
        """Return the values in the rows of `ranges`, which must have been written."""
        columns, row_count = {}, sum(stop - start for start, stop in ranges)
        with self._lock:
            for name in names:
                file, dtype = self._files[name]
                columns[name] = np.empty(row_count, dtype)
                remaining = columns[name].data
                for start, stop in ranges:
                    file.seek(start * dtype.itemsize)
                    file.readinto(remaining[: stop - start])  # type: ignore[attr-defined]
                    remaining = remaining[stop - start :]
        return columns

    def _create_file(self, name: str, dtype: np.dtype[Any]) -> tuple[IO[bytes], np.dtype[Any]]:
        file = self._exit_stack.enter_context(tempfile.SpooledTemporaryFile(MAX_IN_MEMORY_BYTES))  # noqa: SIM115
        # Move a long column to disk before its first write, which may be at a large offset.
        file.truncate(self._row_count * dtype.itemsize)
        self._files[name] = file, dtype
        return file, dtype


class RowGroup(ABC):
    """The rows of one group, in input order, in one or more partitions."""

    #: The number of rows in each partition.
    partition_sizes: list[int]

    @abstractmethod
    def read_partition(self, index: int, names: Iterable[str]) -> Columns:
        """Return the named columns of one partition."""

    @abstractmethod
    def write_partition(self, index: int, columns: Columns) -> None:
        """Add `columns` to one partition."""

    def __len__(self) -> int:
        return sum(self.partition_sizes)

    @property
    def partition_count(self) -> int:
        """The number of partitions."""
        return len(self.partition_sizes)

    def iterate_partitions(self, names: list[str]) -> Iterator[Columns]:
        """Yield the named columns of each partition."""
        return (self.read_partition(index, names) for index in range(self.partition_count))

    def sample_rows(self, names: Iterable[str], probability: float = 1.0) -> Columns:
        """Select each row with `probability`. The sample does not depend on the partitioning."""
        rng, names, samples = np.random.default_rng(0), list(names), []
        for index, size in enumerate(self.partition_sizes):
            selection = rng.random(size) < probability if probability < 1 else slice(None)
            columns = self.read_partition(index, names)
            samples.append({name: values[selection] for name, values in columns.items()})
            del columns  # Release this partition before reading the next.
        return _concatenate_columns(samples)


class InMemoryGroup(RowGroup):
    """A group of one partition, which can be sent to another process."""

    def __init__(self, columns: Columns) -> None:
        self._input_columns, self.output_columns = columns, Columns()
        self.partition_sizes = [_count_rows(columns)]

    def read_partition(self, index: int, names: Iterable[str]) -> Columns:
        columns = self._input_columns | self.output_columns
        return {name: columns[name] for name in names}

    def write_partition(self, index: int, columns: Columns) -> None:
        self.output_columns |= columns


class StoredGroup(RowGroup):
    """A group in a `ColumnStore`, divided into partitions of about equal size."""

    def __init__(
        self, store: ColumnStore, starts: Indices, stops: Indices, max_partition_rows: int
    ) -> None:
        self._store, self._stops, self._lengths = store, stops, stops - starts
        row_count = int(self._lengths.sum())
        count = math.ceil(row_count / max_partition_rows)
        # With an even number of partitions, two cores finish together.
        count += count > 1 and count % 2
        self._boundaries = [row_count * index // count for index in range(count + 1)]
        self.partition_sizes = [b - a for a, b in itertools.pairwise(self._boundaries)]

    def read_partition(self, index: int, names: Iterable[str]) -> Columns:
        return self._store.read_columns(names, self._find_ranges(index))

    def write_partition(self, index: int, columns: Columns) -> None:
        self._store.write_columns(columns, self._find_ranges(index))

    def _find_ranges(self, index: int) -> RowRanges:
        """Return the rows of the store that hold partition `index`."""
        ends = np.cumsum(self._lengths)
        start, stop = self._boundaries[index : index + 2]
        ranges = np.array([ends - self._lengths, ends]).clip(start, stop)
        ranges = (ranges + self._stops - ends)[:, ranges[0] < ranges[1]]
        return list(zip(*ranges.tolist(), strict=True))


class RowReader:
    """Returns consecutive rows of a stream of chunks, in batches of any size."""

    def __init__(self, chunks: Iterator[Columns]) -> None:
        self._chunks, self._buffer = chunks, next(chunks)

    def read_rows(self, row_count: int) -> Columns:
        """Return the next `row_count` rows, which must exist."""
        parts = []
        while True:
            parts.append({name: values[:row_count] for name, values in self._buffer.items()})
            self._buffer = {name: values[row_count:] for name, values in self._buffer.items()}
            row_count -= _count_rows(parts[-1])
            if not row_count:
                return _concatenate_columns(parts)
            self._buffer = next(self._chunks)


class GroupedRowStore:
    """The rows of a `ColumnStore`, indexed by group.

    With `has_row_index`, each row gets the column `ROW_INDEX`. Grouped rows require it.
    """

    def __init__(self, store: ColumnStore, *, has_row_index: bool) -> None:
        self._store, self._has_row_index = store, has_row_index
        self._pending: list[tuple[Columns, Indices]] = []
        self._chunks: RowRanges = []
        #: Arrays of shape (3, range_count): the group code, start and stop of each row range.
        self._group_ranges: list[Indices] = []
        self._stored_count = self._row_count = 0

    def __len__(self) -> int:
        return self._row_count

    @property
    def column_names(self) -> list[str]:
        """The columns that have been written, for any of the rows."""
        return self._store.column_names

    def append_rows(self, columns: Columns, group_codes: Indices | None) -> None:
        """Add rows. If `group_codes` is None, all rows are in group 0."""
        start = self._row_count
        self._row_count += _count_rows(columns)
        if self._has_row_index:
            columns = {**columns, ROW_INDEX: np.arange(start, self._row_count)}
        if group_codes is None:
            self._store.write_columns(columns, [(start, self._row_count)])
            self._group_ranges = [np.array([[0], [0], [self._row_count]])]
            self._stored_count = self._row_count
            return
        self._pending.append((columns, group_codes))
        if self._row_count - self._stored_count >= _CHUNK_ROWS:
            self._store_pending_rows()

    def build_groups(self, max_partition_rows: int) -> dict[int, StoredGroup]:
        """Return the groups by their code, in increasing order."""
        self._store_pending_rows()
        ranges = np.hstack(self._group_ranges)
        codes, starts, stops = ranges[:, np.argsort(ranges[0], kind="stable")]
        self._group_ranges = [ranges]
        return {
            int(codes[a]): StoredGroup(self._store, starts[a:b], stops[a:b], max_partition_rows)
            for a, b in itertools.pairwise([*find_run_starts(codes), len(codes)])
        }

    def build_single_group(self, max_partition_rows: int) -> StoredGroup:
        """Return all rows as one group, in storage order."""
        self._store_pending_rows()
        return StoredGroup(self._store, np.array([0]), np.array([len(self)]), max_partition_rows)

    def open_reader(self, names: list[str]) -> RowReader:
        """Return a reader of the named columns, in input order."""
        return RowReader(self._iterate_chunks(names))

    def _iterate_chunks(self, names: list[str]) -> Iterator[Columns]:
        read_columns = self._store.read_columns
        if not self._chunks:
            for rows in iterate_blocks(self._row_count, _READ_BLOCK_ROWS):
                yield read_columns(names, [(rows.start, rows.stop)])
        for start, stop in self._chunks:
            ranges, order = [(start, stop)], np.empty(stop - start, np.intp)
            order[read_columns([ROW_INDEX], ranges)[ROW_INDEX] - start] = np.arange(len(order))
            yield {name: read_columns([name], ranges)[name][order] for name in names}

    def _store_pending_rows(self) -> None:
        if self._row_count == self._stored_count:
            return
        columns = _concatenate_columns([columns for columns, _ in self._pending])
        codes = np.concatenate([codes for _, codes in self._pending])
        # NumPy uses a radix sort for narrow integer types.
        order = np.argsort(codes.astype(np.min_scalar_type(-codes.max() - 2)), kind="stable")
        chunk, codes = (self._stored_count, self._row_count), codes[order]
        self._store.write_columns({name: columns[name][order] for name in columns}, [chunk])
        starts = find_run_starts(codes)
        boundaries = chunk[0] + np.append(starts, len(codes))
        self._group_ranges.append(np.array([codes[starts], boundaries[:-1], boundaries[1:]]))
        self._chunks.append(chunk)
        self._pending, self._stored_count = [], self._row_count


def _count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def _concatenate_columns(parts: list[Columns]) -> Columns:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
