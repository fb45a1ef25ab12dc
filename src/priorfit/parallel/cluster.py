"""The backend that runs tasks on a Dask cluster."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from priorfit.errors import InputError, format_missing_extra
from priorfit.parallel.mapping import Backend, Item, Result

# Time allowed for connecting to the scheduler, in seconds.
_CONNECT_TIMEOUT = 10
# Two tasks per worker thread let the transfer of one overlap the computation of the other.
_PENDING_TASKS_PER_THREAD = 2
# Limit on pending tasks for any cluster size, since the scheduler holds their items in memory.
_MAX_PENDING_TASKS = 32


class ClusterBackend(Backend):
    """The workers of the Dask scheduler at `address`. They need no shared file system."""

    def __init__(self, address: str) -> None:
        super().__init__()
        try:
            import dask
            import distributed
        except ImportError:
            raise InputError(format_missing_extra("a cluster", "dask")) from None

        self._address = address
        with ExitStack() as stack:
            # Each item is embedded in its task, so the scheduler can retry it on another worker.
            stack.enter_context(
                dask.config.set({"distributed.admin.large-graph-warning-threshold": "4GB"})
            )
            try:
                client = distributed.Client(address, timeout=_CONNECT_TIMEOUT, set_as_default=False)
            except (OSError, ValueError) as error:
                raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from None
            self._client = stack.enter_context(client)
            if not (thread_count := sum(client.nthreads().values())):
                raise InputError(f"the Dask scheduler at {address} has no workers")
            self.max_pending = min(_PENDING_TASKS_PER_THREAD * thread_count, _MAX_PENDING_TASKS)
            self._exit_stack = stack.pop_all()

    def submit_task(self, function: Callable[[Item], Result], item: Item) -> Callable[[], Result]:
        future = self._client.submit(_OpaqueTask(function, item), pure=False)
        return functools.partial(self._wait_for_result, future)

    def _wait_for_result(self, future: Any) -> Any:
        try:
            result = future.result()
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".splitlines()[0]
            raise InputError(f"the cluster at {self._address} failed with {summary}") from None
        if isinstance(result, InputError):
            raise result
        return result


class _OpaqueTask:
    """A call whose argument Dask cannot traverse in search of nested tasks."""

    def __init__(self, function: Callable[[Any], Any], item: Any) -> None:
        self._function, self._item = function, item
        self.__name__ = "priorfit"

    def __call__(self) -> Any:
        try:
            return self._function(self._item)
        except InputError as error:
            # If it were raised, the worker would log it as an internal failure.
            return error
