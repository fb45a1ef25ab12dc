"""The backend that adds worker processes once a map is predicted to be slow.

Batches of items wait in the queue of a `ThreadPoolExecutor`, each of whose threads forwards them
to one worker process. The calling process takes batches from the same queue (work stealing), so it
never waits for a worker to start. It also reruns any batch that fails on a worker. An exception
therefore has a local traceback, and a function that cannot be pickled still runs.
"""

import functools
import math
import pickle
import signal
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from time import perf_counter
from typing import Any, Self

from priorfit.parallel.blas import limit_blas_threads
from priorfit.parallel.mapping import Backend, Item, Result
from priorfit.validation import validate_integer

#: Predicted run time, in seconds, above which workers start. A shorter job ends before a new
#: process has imported NumPy and SciPy.
MIN_PARALLEL_SECONDS = 1.5
# Target run time of one batch, in seconds: long enough to amortise inter-process communication.
_BATCH_SECONDS = 0.1
# Limit on the ratio of successive batch sizes, in case the timed items were unusually fast.
_MAX_BATCH_GROWTH = 4
# Default number of pending batches per process. The surplus keeps the other processes busy during
# one slow batch.
_PENDING_BATCHES_PER_PROCESS = 4
# A worker exits after this many idle seconds, so it cannot outlive a killed parent for long.
_WORKER_IDLE_TIMEOUT = 60

_is_worker_process = False


def validate_worker_count(worker_count: int | None) -> int | None:
    """Return `worker_count` if it is None or a positive integer, and raise otherwise."""
    return None if worker_count is None else validate_integer("workers", worker_count)


@dataclass(frozen=True)
class _BatchResult:
    results: list[Any]
    elapsed_seconds: float
    #: The arguments of `warnings.warn_explicit` for each warning that a worker recorded.
    warning_records: list[tuple[str, type[Warning], str, int]] = field(default_factory=list)


@dataclass
class _Batch:
    items: list[Any]
    #: Its result is None if the batch failed on a worker.
    future: Future[_BatchResult | None]


class ProcessBackend(Backend):
    """At most `worker_count` processes, including this one. The default is one per core.

    Lambdas and closures work, and a script needs no `__main__` guard. Workers stop at the end of
    the `with` block, so they never run a stale copy of a reloaded module. Their warnings are
    issued again in this process. BLAS uses one thread in every process.

    >>> from priorfit.parallel import map_items
    >>> with ProcessBackend() as backend:
    ...     list(map_items(lambda k: k * k, range(4), backend))
    [0, 1, 4, 9]
    """

    def __init__(self, worker_count: int | None = None) -> None:
        super().__init__()
        self._process_count = 1 if _is_worker_process else validate_worker_count(worker_count)
        self._dispatcher: ThreadPoolExecutor | None = None
        self._executor: Any = None
        self._serial_seconds = 0.0
        self._warning_registry: dict[Any, Any] = {}

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(limit_blas_threads())
        return self

    def iterate_results(
        self,
        function: Callable[[Item], Result],
        items: Iterable[Item],
        max_pending: int | None,
        item_count: int,
    ) -> Iterator[Result]:
        iterator, can_parallelise = iter(items), self._process_count != 1
        start_time, previous_seconds = perf_counter(), self._serial_seconds
        for index, item in enumerate(iterator):
            # The mean time per item predicts this map; earlier maps predict later ones.
            elapsed_seconds = perf_counter() - start_time
            self._serial_seconds = previous_seconds + elapsed_seconds
            remaining_count = item_count - index - 1
            predicted_seconds = (
                previous_seconds + elapsed_seconds * remaining_count / max(index, 1)
                if item_count
                else self._serial_seconds
            )
            is_slow = self._dispatcher is not None or predicted_seconds > MIN_PARALLEL_SECONDS
            if can_parallelise and remaining_count and is_slow:
                total_count = remaining_count + 1 if item_count else math.inf
                if pickled_function := self._start_workers(function, total_count):
                    remaining = chain([item], iterator)
                    yield from self._iterate_batches(
                        function, pickled_function, remaining, max_pending, total_count
                    )
                    return
                can_parallelise = False
            yield function(item)
        self._serial_seconds = previous_seconds + perf_counter() - start_time

    def _start_workers(self, function: Callable[..., Any], item_count: float) -> bytes | None:
        """Start the workers if necessary. Return the pickled function, or None to run serially."""
        import cloudpickle
        import loky

        # Some functions cannot be pickled, and some systems cannot start processes.
        with suppress(Exception):
            pickled_function: bytes = cloudpickle.dumps(function)
            if self._dispatcher is None:
                process_count = int(min(self._process_count or loky.cpu_count(), item_count))
                if process_count == 1:
                    return None
                self._executor = loky.ProcessPoolExecutor(
                    process_count - 1,
                    timeout=_WORKER_IDLE_TIMEOUT,
                    initializer=_initialise_worker,
                    env={"OPENBLAS_NUM_THREADS": "1"},
                )
                self._exit_stack.callback(self._stop_workers)
                # A thread takes no batch until a worker has started and imported the function.
                start_up = self._executor.submit(_run_pickled_batch, pickled_function, [])
                self._dispatcher = ThreadPoolExecutor(
                    process_count - 1, initializer=_wait_until_finished, initargs=(start_up,)
                )
                self._process_count = process_count
            return pickled_function
        return None

    def _stop_workers(self) -> None:
        if self._dispatcher is not None:
            self._dispatcher.shutdown(wait=False, cancel_futures=True)
        with warnings.catch_warnings():
            # Without psutil or pgrep, loky warns that it cannot list a worker's child processes.
            warnings.simplefilter("ignore")
            self._executor.shutdown(kill_workers=True)

    def _iterate_batches(
        self,
        function: Callable[[Item], Result],
        pickled_function: bytes,
        items: Iterator[Item],
        max_pending: int | None,
        remaining_count: float,
    ) -> Iterator[Result]:
        assert self._dispatcher is not None and self._process_count is not None
        max_pending = max_pending or _PENDING_BATCHES_PER_PROCESS * self._process_count
        pending: deque[_Batch] = deque()
        batch_size = 1.0
        while True:
            while len(pending) < max_pending:
                # Batches shrink towards the end, so that all processes finish together.
                size_limit = max(min(batch_size, remaining_count / max_pending), 1)
                if not (batch_items := list(islice(items, math.ceil(size_limit)))):
                    break
                remaining_count -= len(batch_items)
                future = self._dispatcher.submit(self._run_on_worker, pickled_function, batch_items)
                pending.append(_Batch(batch_items, future))
            if not pending:
                return
            if not pending[0].future.done() and _steal_batch(function, pending):
                continue
            batch = pending.popleft()
            outcome = batch.future.result() or _run_batch(function, batch.items)
            for record in outcome.warning_records:
                warnings.warn_explicit(*record, registry=self._warning_registry)
            growth = _BATCH_SECONDS / max(
                outcome.elapsed_seconds, _BATCH_SECONDS / _MAX_BATCH_GROWTH
            )
            batch_size = len(batch.items) * growth
            yield from outcome.results

    def _run_on_worker(self, pickled_function: bytes, items: list[Any]) -> _BatchResult | None:
        with suppress(Exception):
            return self._executor.submit(_run_pickled_batch, pickled_function, items).result()
        return None


def _steal_batch(function: Callable[[Any], Any], pending: Iterable[_Batch]) -> bool:
    """Run the earliest batch that no worker has started. Return whether there was one."""
    for batch in pending:
        if batch.future.cancel():
            batch.future = Future()
            try:
                batch.future.set_result(_run_batch(function, batch.items))
            except Exception as error:
                # It is raised in its turn, since an earlier batch may also fail.
                batch.future.set_exception(error)
            return True
    return False


def _run_batch(function: Callable[[Any], Any], items: list[Any]) -> _BatchResult:
    start_time = perf_counter()
    results = [function(item) for item in items]
    return _BatchResult(results, perf_counter() - start_time)


def _wait_until_finished(future: Future[Any]) -> None:
    with suppress(Exception):
        future.result()


def _initialise_worker() -> None:
    global _is_worker_process
    _is_worker_process = True
    # A terminal sends SIGINT to the whole process group, and only the parent must handle it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


_unpickle_function = functools.lru_cache(maxsize=1)(pickle.loads)


def _run_pickled_batch(pickled_function: bytes, items: list[Any]) -> _BatchResult:
    function = _unpickle_function(pickled_function)
    with warnings.catch_warnings(record=True) as caught, limit_blas_threads():
        warnings.simplefilter("always")
        outcome = _run_batch(function, items)
    outcome.warning_records.extend(
        (str(warning.message), warning.category, warning.filename, warning.lineno)
        for warning in caught
    )
    return outcome
