"""Data whose columns are Dask arrays or columns of a Dask data frame."""

import functools
import inspect
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import numpy as np

from priorfit.errors import InputError, RowError
from priorfit.parallel import reduce_tree

# The delayed columns of each partition, the partition sizes, and the frame that has their index.
_Partitioning = tuple[list[Any], tuple[float, ...], Any]
Result = TypeVar("Result")
Method = TypeVar("Method", bound=Callable[..., Any])


def has_dask_collection(values: Iterable[Any]) -> bool:
    """Return whether any of `values` is a Dask collection."""
    return "dask" in sys.modules and any(hasattr(value, "__dask_graph__") for value in values)


def dispatch_to_dask(method: Method) -> Method:
    """Make a class method that builds data return `DaskData` if it is given Dask collections.

    The method takes `digits`, which is the sum over all partitions of the class's
    `_summarise_digits`, called with the method's other arguments.
    """

    @functools.wraps(method)
    def build_data(cls: Any, *args: Any, **kwargs: Any) -> Any:
        if has_dask_collection([*args, *kwargs.values()]):
            return DaskData(getattr(cls, method.__name__), args, kwargs, cls._summarise_digits)
        return method(cls, *args, **kwargs)

    return cast(Method, build_data)


class DaskData:
    """The result of `pf.Normal` or another data constructor on Dask collections.

    Nothing is computed until it is fitted. Each partition is then converted to in-memory data, and
    validated, on its worker. Columns are aligned by position.
    """

    def __init__(
        self,
        constructor: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        summarise_digits: Callable[..., Any] | None = None,
    ) -> None:
        arguments = inspect.signature(constructor).bind(*args, **kwargs).arguments
        columns = {
            name: v for name, v in arguments.items() if has_dask_collection([v]) or np.ndim(v)
        }
        for name, values in columns.items():
            ndim = getattr(values, "ndim", 0) if has_dask_collection([values]) else np.ndim(values)
            if ndim != 1:
                raise InputError(f"{name} must be one column of numbers, but has {ndim} dimensions")
        if (first_name := next(iter(arguments))) not in columns:
            raise InputError(f"{first_name} must have a value for each row, as the Dask columns do")
        scalars = {name: value for name, value in arguments.items() if name not in columns}
        #: In-memory data with the same likelihood and settings, and no rows.
        self.template = constructor(**dict.fromkeys(columns, np.zeros(0)), **scalars)
        self._local_builder = _DataBuilder(constructor, tuple(columns), scalars)
        self._summarise_digits = summarise_digits if scalars.get("digits") is None else None
        split_columns: Callable[..., _Partitioning] = (
            _split_frames if all(map(_is_series, columns.values())) else _split_arrays
        )
        #: Unknown partition sizes are NaN. `frame` has the partitions' index, if they have one.
        self._partitions, self.partition_sizes, self.frame = split_columns(columns)

    @functools.cached_property
    def _builder(self) -> "_DataBuilder":
        """The builder of each partition. Inferring the rounding takes one more pass."""
        from dask import delayed

        builder = self._local_builder
        if self._summarise_digits is None:
            return builder
        summarise_partition = delayed(replace(builder, constructor=self._summarise_digits).__call__)
        add_summaries = delayed(functools.partial(functools.reduce, operator.add))
        digits = reduce_tree(map(summarise_partition, self._partitions), add_summaries).compute()
        return replace(builder, scalars={**builder.scalars, "digits": digits})

    def __repr__(self) -> str:
        return f"<{type(self.template).__name__} data: {len(self._partitions):,} Dask partitions>"

    def __len__(self) -> int:
        if np.isnan(total := sum(self.partition_sizes)):
            raise TypeError("the number of rows is unknown until it is computed: see fit.census")
        return int(total)

    def map_partitions(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Return a delayed `function(data, partition_index, *args)` for each partition."""
        from dask import delayed

        task = self._delay_task(function)
        starts = itertools.accumulate(self.partition_sizes, initial=0)
        return [
            delayed(_PartitionTask.apply_function)(task, partition, index, start, *args)
            for index, (partition, start) in enumerate(zip(self._partitions, starts, strict=False))
        ]

    def concatenate_partitions(self, parts: list[Any]) -> Any:
        """Concatenate delayed arrays, one per partition and of its size, into a Dask array."""
        import dask.array as da

        parts_and_sizes = zip(parts, self.partition_sizes, strict=True)
        return da.concatenate(
            [da.from_delayed(part, (size,), float) for part, size in parts_and_sizes]
        )

    def build_column(self, function: Callable[[Any], Any]) -> Any:
        """Return `function(data)` of every partition as one Dask array."""
        return self.concatenate_partitions(self.map_partitions(lambda data, _: function(data)))

    def compute_sum(self, function: Callable[[Any], Result]) -> Result:
        """Compute the sum of `function(data)` over the partitions."""
        from dask import delayed

        task = self._delay_task(function)
        sums = (
            delayed(_PartitionTask.compute_sum)(task, partition) for partition in self._partitions
        )
        total = reduce_tree(sums, delayed(_PartialSum.merge_sums)).compute()
        if isinstance(total.value, InputError):
            raise total.value
        return total.value

    def _delay_task(self, function: Callable[..., Any]) -> Any:
        """Return one graph node that holds `function`, and any model in it, for all partitions."""
        from dask import delayed

        return delayed(_PartitionTask(self._builder, function).get_self)()


@dataclass(frozen=True)
class _DataBuilder:
    """Builds in-memory data from the columns of one partition."""

    constructor: Callable[..., Any]
    names: tuple[str, ...]
    scalars: Mapping[str, Any]

    def __call__(self, columns: Iterable[Any]) -> Any:
        return self.constructor(**dict(zip(self.names, columns, strict=True)), **self.scalars)


@dataclass(frozen=True)
class _PartialSum:
    """The sum over consecutive partitions, or their first error.

    The index of an invalid row in the input is known only once the earlier sums are merged.
    """

    row_count: int
    value: Any

    @staticmethod
    def merge_sums(parts: list["_PartialSum"]) -> "_PartialSum":
        row_count, total = 0, None
        for part in parts:
            if isinstance(part.value, InputError):
                return _PartialSum(row_count, _offset_error_row(part.value, row_count))
            row_count += part.row_count
            total = part.value if total is None else total + part.value
        return _PartialSum(row_count, total)


class _PartitionTask:
    """Builds the data of a partition on a worker, and applies a function to them."""

    def __init__(self, builder: _DataBuilder, function: Callable[..., Any]) -> None:
        self._builder, self._function = builder, function

    def get_self(self) -> "_PartitionTask":
        return self

    def compute_sum(self, columns: Iterable[Any]) -> _PartialSum:
        try:
            data = self._builder(columns)
        except InputError as error:
            return _PartialSum(0, error)
        return _PartialSum(len(data), self._function(data))

    def apply_function(self, columns: Iterable[Any], index: int, start: float, *args: Any) -> Any:
        try:
            data = self._builder(columns)
        except InputError as error:
            if np.isnan(start):
                raise InputError(f"in partition {index}, {error}") from None
            raise _offset_error_row(error, int(start)) from None
        return self._function(data, index, *args)


def _offset_error_row(error: InputError, offset: int) -> InputError:
    """Add `offset` to the row index of `error`, if it has one."""
    if not isinstance(error, RowError) or error.row is None:
        return error
    return RowError(error.argument, error.row + offset, error.value, error.requirement)


def _is_series(values: Any) -> bool:
    return has_dask_collection([values]) and hasattr(values, "divisions")


def _split_frames(columns: Mapping[str, Any]) -> _Partitioning:
    import dask
    import dask.dataframe as dd

    _require_equal_counts("partitions", {name: v.npartitions for name, v in columns.items()})
    first_column = next(iter(columns.values()))
    # In one graph a file is read once, and a shuffle gives every column the same order.
    packed = dd.map_partitions(
        _pack_columns, *columns.values(), meta=first_column._meta, enforce_metadata=False
    )
    # Tuning would join the files' partitions, which then would not match those of the frame.
    with dask.config.set({"optimization.tune.active": False}):
        packed = packed.optimize()
    return packed.to_delayed(optimize_graph=False), (np.nan,) * packed.npartitions, packed


def _pack_columns(*columns: Any) -> tuple[Any, ...]:
    return columns


def _split_arrays(columns: Mapping[str, Any]) -> _Partitioning:
    import dask.array as da

    reference = next(
        v.values if _is_series(v) else v for v in columns.values() if has_dask_collection([v])
    )
    arrays = {
        name: values.values if _is_series(values) else da.asanyarray(values)
        for name, values in columns.items()
    }
    if any(np.isnan(array.size) for array in arrays.values()):
        for name in (name for name, values in columns.items() if not has_dask_collection([values])):
            raise InputError(
                f"{name} is in memory, so it cannot be paired with Dask partitions of unknown "
                "length: make it a column of the same Dask frame"
            )
        _require_equal_counts(
            "partitions", {name: array.npartitions for name, array in arrays.items()}
        )
    else:
        _require_equal_counts("rows", {name: array.size for name, array in arrays.items()})
        arrays = {name: array.rechunk(reference.chunks) for name, array in arrays.items()}
    # Without graph optimisation, tasks that several columns depend on run only once.
    blocks = [array.to_delayed(optimize_graph=False) for array in arrays.values()]
    return list(zip(*blocks, strict=True)), reference.chunks[0], None


def _require_equal_counts(unit: str, counts: Mapping[str, int]) -> None:
    (first_name, expected), *other_counts = counts.items()
    for name, count in other_counts:
        if count != expected:
            raise InputError(
                f"{first_name} has {expected:,} {unit} but {name} has {count:,}: "
                "they must be the same"
            )
