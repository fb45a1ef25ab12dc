"""The ordered map with bounded look-ahead, its serial and thread backends, and tree reduction."""

import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Self, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

# Number of items that `prefetch_items` holds, including the one in use.
_PREFETCH_COUNT = 3
# Number of values that `reduce_tree` merges in one call. A larger value gives a shallower tree,
# but keeps more values in memory.
_REDUCTION_FAN_IN = 16


class Backend:
    """An executor for `map_items`. This base class runs each task in the calling thread.

    A backend is a context manager. Its workers stop at the end of the `with` block.
    """

    #: Default limit on the number of tasks that are submitted but not yet consumed.
    max_pending = 1

    def __init__(self) -> None:
        self._exit_stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()

    def submit_task(self, function: Callable[[Item], Result], item: Item) -> Callable[[], Result]:
        """Start `function(item)`, and return a callable that waits for its result."""
        result = function(item)
        return lambda: result

    def iterate_results(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        max_pending: int | None,
        item_count: int,
    ) -> Iterator[Result]:
        """Implement `map_items`. `item_count` is 0 if it is unknown."""
        pending: deque[Callable[[], Result]] = deque()
        for item in items:
            pending.append(self.submit_task(function, item))
            del item  # An item can be a large partition: do not hold it during the yield.
            if len(pending) >= (max_pending or self.max_pending):
                yield pending.popleft()()
        while pending:
            yield pending.popleft()()


class ThreadBackend(Backend):
    """A pool of `thread_count` threads, for large arrays, on which NumPy releases the GIL.

    With one thread, tasks run in the calling thread.
    """

    def __init__(self, thread_count: int) -> None:
        super().__init__()
        self.max_pending = thread_count
        self._executor = self._exit_stack.enter_context(ThreadPoolExecutor(thread_count))

    def submit_task(self, function: Callable[[Item], Result], item: Item) -> Callable[[], Result]:
        if self.max_pending == 1:
            return super().submit_task(function, item)
        return self._executor.submit(function, item).result


class _BackgroundThreadBackend(ThreadBackend):
    """One thread other than the caller's, which runs tasks in the order of submission."""

    def __init__(self) -> None:
        super().__init__(1)
        self.max_pending = _PREFETCH_COUNT


def map_items(
    function: Callable[[Item], Result],
    items: Iterable[Item],
    backend: Backend | None = None,
    max_pending: int | None = None,
    *,
    item_count: int | None = None,
) -> Iterator[Result]:
    """Apply `function` to each item, and yield the results in the order of `items`.

    If several items fail, the exception is that of the earliest.

    Parameters
    ----------
    function : callable
        A function of one item. It must not rely on side effects, since a worker process runs a
        copy of it. For results that are independent of the backend, put random seeds in the items.
    items : iterable
        Consumed lazily, in the calling thread.
    backend : Backend, optional
        A `ThreadBackend`, `ProcessBackend` or `ClusterBackend`. The default is serial execution.
        Consume the results inside the backend's `with` block.
    max_pending : int, optional
        The maximum number of tasks that are submitted but not yet consumed, which bounds memory.
        The default depends on the backend's number of workers.
    item_count : int, optional
        The number of items, if `items` has no length. `ProcessBackend` predicts the run time
        from it.

    Returns
    -------
    iterator
        `function(item)` for each item.

    Examples
    --------
    >>> with ThreadBackend(2) as backend:
    ...     list(map_items(lambda k: k * k, range(4), backend))
    [0, 1, 4, 9]
    """
    item_count = item_count or operator.length_hint(items)
    return (backend or Backend()).iterate_results(function, items, max_pending, item_count)


@contextmanager
def prefetch_items(items: Iterator[Item]) -> Iterator[Iterator[Item]]:
    """Produce `items` in a background thread, ahead of their use. No item may be None."""
    with _BackgroundThreadBackend() as backend:
        prefetched = map_items(lambda _: next(items, None), itertools.count(), backend)
        yield iter(prefetched.__next__, None)


def reduce_tree(items: Iterable[Item], merge_items: Callable[[list[Item]], Item]) -> Item:
    """Merge one or more items in order, with few of them in memory at a time.

    >>> reduce_tree(map(str, range(20)), "".join)
    '012345678910111213141516171819'
    """
    levels: list[list[Item]] = [[]]
    for item in items:
        levels[0].append(item)
        for depth, unmerged in enumerate(levels):
            if len(unmerged) == _REDUCTION_FAN_IN:
                if unmerged is levels[-1]:
                    levels.append([])
                levels[depth + 1].append(merge_items(unmerged))
                levels[depth] = []
    remaining = [item for unmerged in reversed(levels) for item in unmerged]
    return merge_items(remaining) if len(remaining) > 1 else remaining[0]
