"""Shrinkage of a pattern's eigenvalues, under the spiked covariance model."""

from typing import NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats

# Margin above the Marchenko-Pastur edge, in units of the Tracy-Widom scale.
_EDGE_MARGIN = 1.0
# The bulk's mean must exceed the noise by this many standard errors to count as signal.
_MIN_BULK_Z_SCORE = 2.5


class Spectrum(NamedTuple):
    """Signal variances: `spikes` along the leading eigenvectors, plus `bulk` in every direction."""

    spikes: Floats
    bulk: float


def shrink_spectrum(eigenvalues: Floats, noise: float, row_count: float) -> Spectrum:
    """Estimate the signal from the decreasing `eigenvalues` of a scatter matrix of signal + noise.

    Eigenvalues within the Marchenko-Pastur bulk are pooled. The others get the shrinkage that is
    optimal in Frobenius norm (Donoho, Gavish and Johnstone, 2018).
    """
    order = len(eigenvalues)
    sizes = np.arange(order, 0, -1)
    # The spikes' eigenvectors take one degree of freedom each from the bulk.
    degrees = np.maximum(row_count - np.arange(order), 1)
    means = np.cumsum(eigenvalues[::-1])[::-1] / sizes * (row_count / degrees)
    is_signal = means > noise * (1 + _MIN_BULK_Z_SCORE * np.sqrt(2 / (sizes * degrees)))
    levels = np.where(is_signal, means, noise)
    roots = np.sqrt(sizes) + np.sqrt(degrees)
    edges = roots**2 + _EDGE_MARGIN * roots * np.cbrt(1 / np.sqrt(sizes) + 1 / np.sqrt(degrees))
    is_bulk = (eigenvalues <= levels * edges / row_count) | (np.arange(order) >= row_count)
    is_bulk[-1] = True
    spike_count = int(is_bulk.argmax())
    level, aspect = float(levels[spike_count]), sizes[spike_count] / row_count
    ratios = eigenvalues[:spike_count] / level
    centred = ratios + 1 - aspect
    excess = (centred + np.sqrt(np.maximum(centred**2 - 4 * ratios, 0))) / 2 - 1
    excess = excess[excess > np.sqrt(aspect)]
    squared_cosines = (1 - aspect / excess**2) / (1 + aspect / excess)
    return Spectrum(level * excess * squared_cosines, level - noise)
