"""A limit of one BLAS thread.

The matrices here are small. Extra BLAS threads gain nothing on them, and on a busy machine they
spin, which makes a fit several times slower.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from threading import Lock

from threadpoolctl import ThreadpoolController

_lock = Lock()
_active_limit = ExitStack()
_context_count = 0


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, and restore the process's setting when the last context exits."""
    global _context_count
    with _lock:
        if not _context_count:
            _active_limit.enter_context(_find_blas_libraries(len(sys.modules)).limit(limits=1))
        _context_count += 1
    try:
        yield
    finally:
        with _lock:
            _context_count -= 1
            if not _context_count:
                _active_limit.close()


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> ThreadpoolController:
    """Scan the loaded shared libraries, which takes longer than a small fit.

    `module_count` is only the cache key: an import can load another BLAS library.
    """
    return ThreadpoolController().select(user_api="blas")
