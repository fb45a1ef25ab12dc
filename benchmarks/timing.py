"""Timers, the machine-relative time unit P, and the workload that the timing benchmarks share."""

import time
from collections.abc import Callable

import numpy as np
from scipy import special

Timer = Callable[[], float]

# Runs of which P is the minimum. Each takes about 15 ms.
UNIT_REPEATS = 15


def measure_seconds(
    function: Callable[[], object], repeats: int = 1, timer: Timer = time.perf_counter
) -> float:
    """Return the minimum duration of `repeats` calls, in wall-clock time by default."""
    durations = []
    for _ in range(repeats):
        start_time = timer()
        function()
        durations.append(timer() - start_time)
    return min(durations)


def measure_time_unit(timer: Timer = time.perf_counter) -> float:
    """Return P: the seconds that `scipy.special.ndtr` takes on a million standard normal values."""
    values = np.random.default_rng(0).standard_normal(10**6)
    return measure_seconds(lambda: special.ndtr(values), UNIT_REPEATS, timer)


def draw_sparse_effects(rng: np.random.Generator, row_count: int) -> np.ndarray:
    """Draw effects that are 0 with probability 0.9, and otherwise N(0, 9)."""
    return np.where(rng.random(row_count) < 0.9, 0, rng.normal(0, 3, row_count))
