"""An ordered parallel map over threads, processes or a Dask cluster; tree reduction; progress."""

from priorfit.parallel.cluster import ClusterBackend
from priorfit.parallel.mapping import Backend, ThreadBackend, map_items, prefetch_items, reduce_tree
from priorfit.parallel.processes import ProcessBackend, validate_worker_count
from priorfit.parallel.progress import ProgressBar

__all__ = [
    "Backend",
    "ClusterBackend",
    "ProcessBackend",
    "ProgressBar",
    "ThreadBackend",
    "map_items",
    "prefetch_items",
    "reduce_tree",
    "validate_worker_count",
]
