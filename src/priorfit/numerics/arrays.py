"""Array types, block iteration and fast elementwise kernels."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]
RowSelector = slice | Indices | Mask

#: Rows, and matrix entries, per block. A block's temporary arrays then stay in the CPU cache.
BLOCK_ROW_COUNT = 16_384
BLOCK_ENTRY_COUNT = 65_536

# NumPy's `exp` is slow below this argument, where its result is close to underflow.
_MIN_EXPONENT = -700.0
# The product of two exponentials of this argument is still a normal float.
_MIN_FACTOR_EXPONENT = -300.0

# glibc keeps freed memory up to twice the largest allocation that it has seen freed. Without this
# one, which is never touched, each block's temporary arrays go to the system and fault in again.
np.empty(16 << 20, dtype=np.uint8)


def iterate_blocks(length: int, size: int = BLOCK_ROW_COUNT) -> Iterator[slice]:
    """Return consecutive slices of at most `size` that cover `range(length)`."""
    size = max(size, 1)
    return (slice(start, min(start + size, length)) for start in range(0, length, size))


def exponentiate_in_place(logs: Floats) -> Floats:
    """Overwrite `logs` with its exponential, with results below 1e-304 set to 0."""
    if logs.min(initial=0.0) > _MIN_EXPONENT:
        return np.exp(logs, out=logs)
    is_representable = logs > _MIN_EXPONENT
    np.exp(np.maximum(logs, _MIN_EXPONENT, out=logs), out=logs)
    logs *= is_representable
    return logs


def exponentiate_differences(logs: Floats, reference: Floats) -> Floats:
    """Overwrite `logs` with ``exp(logs - reference)``, clipped so that no product underflows."""
    logs -= reference
    return np.exp(np.maximum(logs, _MIN_FACTOR_EXPONENT, out=logs), out=logs)


def compute_min_sd(mean: Floats) -> Floats:
    """Return the minimum sd of a distribution at `mean` whose quantiles are distinct floats."""
    return 4 * np.spacing(np.abs(mean))


def compute_cumulative_sums(matrix: Floats) -> Floats:
    """Return the cumulative sums along axis 0. `np.cumsum` is much slower on a wide matrix."""
    if matrix.shape[0] > matrix.shape[1]:
        return np.cumsum(matrix, axis=0)
    sums = matrix.copy()
    for row in range(1, len(sums)):
        sums[row] += sums[row - 1]
    return sums


def find_run_starts(*keys: NDArray[Any]) -> Indices:
    """Return the first index of each run of equal entries in the jointly sorted `keys`."""
    is_run_start = np.zeros(len(keys[0]), dtype=bool)
    is_run_start[:1] = True
    for key in keys:
        is_run_start[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(is_run_start)


def select_broadcast_rows(values: Floats, rows: RowSelector) -> Floats:
    """Index the last axis of `values` by `rows`, unless that axis is broadcast."""
    return values[..., rows] if values.ndim and values.shape[-1] != 1 else values
