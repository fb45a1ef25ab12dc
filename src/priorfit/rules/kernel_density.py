"""Kernel estimates of a density and its derivative, in time near linear in the row count."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import chebyshev
from scipy import special

from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.numerics.special_functions import SQRT_TWO_PI
from priorfit.parallel.blas import limit_blas_threads

# Central-difference step for a kernel's derivative, in bin widths. It is near the cube root of
# machine epsilon, which balances truncation and rounding errors.
_FINITE_DIFFERENCE_STEP = 1e-5
# Terms per variable of the polynomial (a quintic) that replaces a kernel within a pair of bins.
_TERM_COUNT = 6
# Chebyshev nodes on [-1/2, 1/2], and the map from values there to monomial coefficients.
_CHEBYSHEV_NODES = np.cos(np.pi * (np.arange(_TERM_COUNT) + 0.5) / _TERM_COUNT) / 2
_VALUES_TO_COEFFICIENTS = np.linalg.inv(np.vander(_CHEBYSHEV_NODES, increasing=True))
# Bins per matrix product. It bounds the memory of the sliding windows.
_BINS_PER_BLOCK = 128
# Approximate size of the subsample whose median centres the direct-address table.
_MEDIAN_SAMPLE_SIZE = 64
# The direct-address table has this many slots per value, up to a limit that bounds its memory.
_SLOTS_PER_VALUE, _MAX_SLOT_COUNT = 4, 1 << 16
# Up to this magnitude, adding a slot index to a float is exact.
_MAX_EXACT_INTEGER = 2.0**52


@dataclass(frozen=True)
class Kernel(ABC):
    """A kernel of bandwidth 1, with defaults for `n` observations of standard error 1.

    The constants in the defaults approximately minimised the simulated regret on seven priors,
    with 30 to 10**6 rows.
    """

    n: float
    #: The kernel is 0 or negligible beyond this distance.
    support_radius: ClassVar[float]
    variance: ClassVar[float] = 0.0

    @abstractmethod
    def evaluate(self, u: Floats) -> Floats:
        """Evaluate the kernel at `u`."""

    @property
    @abstractmethod
    def default_bandwidth(self) -> float:
        """The default bandwidth, in standard errors."""

    @property
    def bin_width(self) -> float:
        """A length over which a quintic approximates the kernel."""
        return 0.5

    @property
    def floor_count(self) -> float:
        """The number of tied observations whose peak density is the default density floor."""
        return 1.0

    def evaluate_with_derivative(self, u: Floats) -> Floats:
        """Evaluate the kernel and its derivative, stacked along a new first axis."""
        step = _FINITE_DIFFERENCE_STEP * self.bin_width
        derivative = (self.evaluate(u + step) - self.evaluate(u - step)) / (2 * step)
        return np.array([self.evaluate(u), derivative])


class GaussianKernel(Kernel):
    """The standard normal density."""

    support_radius = 9.0
    variance = 1.0

    def evaluate(self, u: Floats) -> Floats:
        return np.exp(-u * u / 2) / SQRT_TWO_PI

    @property
    def default_bandwidth(self) -> float:
        return 1.65 * self.n ** (-1 / 7)


class SincKernel(Kernel):
    """sin(u) / (pi * u), tapered to 0 over the outer half of its support.

    Without the taper, the side lobes of a large cluster would dominate the density at an isolated
    observation, however distant.
    """

    support_radius = 64.0

    def evaluate(self, u: Floats) -> Floats:
        taper = np.clip(2 - 2 * np.abs(u) / self.support_radius, 0, 1)
        return np.sinc(u / np.pi) / np.pi * taper**3 * (10 + taper * (6 * taper - 15))

    @property
    def default_bandwidth(self) -> float:
        return 1 / np.sqrt(1.5 * np.log(2 + self.n / 15))

    @property
    def bin_width(self) -> float:
        return 1.0

    @property
    def floor_count(self) -> float:
        return 3 * self.n**0.25


class PolynomialKernel(Kernel):
    """(1 - u**2)**4 times the polynomial that makes moments 1 to `order` - 1 vanish."""

    support_radius = 1.0

    @property
    def order(self) -> int:
        """The order of the first non-zero moment. It grows like log(n)."""
        return 2 * int(np.clip(np.log10(self.n), 1, 12))

    @cached_property
    def _chebyshev_coefficients(self) -> Floats:
        # Over polynomials p that are orthonormal for the weight, the sum of p(0) * p(u)
        # reproduces the value at 0 of any polynomial of their degrees.
        nodes, weights = special.roots_legendre(self.order + 4)
        basis = chebyshev.chebvander(nodes, self.order - 1)
        gram = basis.T * (weights * (1 - nodes**2) ** 4) @ basis
        return np.linalg.solve(gram, chebyshev.chebvander(0.0, self.order - 1)[0])

    def evaluate(self, u: Floats) -> Floats:
        u = np.clip(u, -1, 1)
        return (1 - u * u) ** 4 * chebyshev.chebval(u, self._chebyshev_coefficients)

    @property
    def default_bandwidth(self) -> float:
        return 0.92 * (self.order + 4) / np.sqrt(np.log(self.n + 2))

    @property
    def bin_width(self) -> float:
        return 0.25 / (self.order + 4)

    @property
    def floor_count(self) -> float:
        return self.n ** (1 / 6)


KERNELS: dict[str, type[Kernel]] = {
    "gaussian": GaussianKernel,
    "sinc": SincKernel,
    "polynomial": PolynomialKernel,
}


def find_unique_integers(values: Floats) -> tuple[Floats, Indices]:
    """Compute `np.unique(values, return_inverse=True)` for integer-valued floats.

    Values near the median go through a direct-address table, and only the outliers are sorted.
    """
    sample = np.sort(values[:: len(values) // _MEDIAN_SAMPLE_SIZE + 1])
    slot_count = min(_SLOTS_PER_VALUE * len(values), _MAX_SLOT_COUNT)
    start = sample[len(sample) // 2] - slot_count // 2
    slots = values - start
    outlier_rows = np.flatnonzero((slots < 0) | (slots >= slot_count))
    if 2 * len(outlier_rows) > len(values) or abs(start) > _MAX_EXACT_INTEGER:
        return np.unique(values, return_inverse=True)
    slots[outlier_rows] = slot_count
    inverse = slots.astype(np.intp)
    is_occupied = np.zeros(slot_count + 1, dtype=bool)
    is_occupied[inverse] = True
    outliers, outlier_inverse = np.unique(values[outlier_rows], return_inverse=True)
    occupied_slots = np.flatnonzero(is_occupied[:-1])
    low_count = int(np.searchsorted(outliers, start))
    inverse = (np.cumsum(is_occupied) + (low_count - 1)).take(inverse)
    inverse[outlier_rows] = outlier_inverse + len(occupied_slots) * (outlier_inverse >= low_count)
    unique = np.concatenate([outliers[:low_count], start + occupied_slots, outliers[low_count:]])
    return unique, inverse


@limit_blas_threads()
def compute_kernel_sums(
    points: Floats, weights: Floats, evaluate_kernels: Callable[[Floats], Floats], radius: int
) -> Floats:
    """Compute sum_j weights[j] * kernel(points[i] - points[j]) for each kernel and each i.

    `evaluate_kernels` stacks the kernels along a new first axis. They must be smooth over a
    distance of 1, and 0 beyond `radius`. Each occupied unit bin stores the moments of its points,
    and the moments of its neighbours give a local polynomial expansion of the sum. The cost does
    not depend on the range of `points`.
    """
    floors = np.floor(points)
    bins, bin_indices = find_unique_integers(floors)
    offsets = np.subtract(points, floors, out=floors)
    offsets -= 0.5
    moments = np.zeros((_TERM_COUNT, len(bins)))
    for rows in iterate_blocks(len(points)):
        term = np.broadcast_to(weights, len(points))[rows].copy()
        for moment in moments:
            np.add.at(moment, bin_indices[rows], term)
            term *= offsets[rows]
    expansions = _compute_local_expansions(bins, moments.T, evaluate_kernels, radius)
    sums = np.empty((len(expansions), len(points)))
    for rows in iterate_blocks(len(points)):
        for output, expansion in zip(sums[:, rows], expansions, strict=True):
            output[:] = expansion[-1].take(bin_indices[rows])
            for coefficients in expansion[-2::-1]:
                output *= offsets[rows]
                output += coefficients.take(bin_indices[rows])
    return sums


def _compute_local_expansions(
    bins: Floats, moments: Floats, evaluate_kernels: Callable[[Floats], Floats], radius: int
) -> Floats:
    """Expand the sums in powers of the offset within a bin, with shape (kernels, terms, bins)."""
    # Shortening the gaps that exceed the kernel's radius changes no sum.
    positions = np.cumsum(np.minimum(np.diff(bins, prepend=bins[0]), radius + 1)).astype(np.intp)
    lags = np.arange(radius, -radius - 1, -1)[:, None, None]
    kernel_values = evaluate_kernels(lags + _CHEBYSHEV_NODES[:, None] - _CHEBYSHEV_NODES)
    transfer = _VALUES_TO_COEFFICIENTS @ kernel_values @ _VALUES_TO_COEFFICIENTS.T
    transfer = transfer.transpose(0, 2, 1, 3).reshape(-1, len(lags) * _TERM_COUNT)
    expansions = np.empty((len(transfer), len(bins)))
    for block in iterate_blocks(len(bins), _BINS_PER_BLOCK):
        start, stop = positions[block.start] - radius, positions[block.stop - 1] + radius + 1
        neighbours = slice(*np.searchsorted(positions, [start, stop]))
        dense_moments = np.zeros((stop - start, _TERM_COUNT))
        dense_moments[positions[neighbours] - start] = moments[neighbours]
        windows = sliding_window_view(dense_moments.ravel(), transfer.shape[1])[::_TERM_COUNT]
        expansions[:, block] = transfer @ windows[positions[block] - radius - start].T
    return expansions.reshape(-1, _TERM_COUNT, len(bins))
