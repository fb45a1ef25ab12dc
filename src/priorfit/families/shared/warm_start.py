"""Initial values from a prior that need not belong to the family being fitted."""

from typing import NamedTuple

import numpy as np

from priorfit.numerics.arrays import Floats
from priorfit.priors import Discrete, Prior

# A prior with more components than this, and than there are rows, costs more than a cold start.
_MAX_COMPONENT_COUNT = 1000


class ComponentMoments(NamedTuple):
    """The mean, standard deviation and weight of each component of a mixture."""

    means: Floats
    sds: Floats
    weights: Floats


def compute_component_moments(prior: Prior) -> ComponentMoments:
    """Return the moments of the components of `prior` with a finite variance, if there are any."""
    with np.errstate(all="ignore"):
        parts = [
            np.broadcast_arrays(*component.compute_moments(), weights)
            for weights, component in prior.components()
        ]
    table = np.concatenate(parts, axis=1)[..., 0]
    means, variances, weights = table[:, np.isfinite(table).all(axis=0) & (table[2] > 0)]
    return ComponentMoments(means, np.sqrt(variances), weights)


def discretise_prior(prior: Prior | None, row_count: int) -> Discrete | None:
    """Return a starting point for the NPMLE, with an atom at the mean of each component."""
    if prior is None:
        return None
    means, _, weights = compute_component_moments(prior)
    is_usable = 0 < len(means) <= max(row_count, _MAX_COMPONENT_COUNT)
    return Discrete(means, weights) if is_usable else None
