"""Link functions, which map the ends of a support, and any pole there, to infinity."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.numerics.arrays import Floats

# Range of log(theta) in which theta, and the square of its upper end, are normal floats.
_MIN_LOG, _MAX_LOG = -600.0, 300.0
# Above this logit, theta is within a few float spacings of 1.
_MAX_LOGIT = 34.0


class Link(NamedTuple):
    """A change of variable with ``v = forward(theta)`` and ``theta = inverse(v)``."""

    forward: Callable[[Floats], Floats]
    inverse: Callable[[Floats], Floats]
    #: The logarithm of d theta / d v, as a function of v.
    log_jacobian: Callable[[Floats], Floats]
    #: The range of v outside which floats cannot distinguish theta from an end of the support.
    safe_range: tuple[float, float]
    #: The name of the module constant that holds this link.
    name: str

    def __reduce__(self) -> str:
        # Links are compared by identity, so pickling and copying must return the constant.
        return self.name


def _compute_log(theta: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.log(np.maximum(theta, 0))


IDENTITY_LINK = Link(np.asarray, np.asarray, np.zeros_like, (-np.inf, np.inf), "IDENTITY_LINK")
LOG_LINK = Link(
    _compute_log,
    lambda v: np.exp(np.minimum(v, _MAX_LOG)),
    np.asarray,
    (_MIN_LOG, _MAX_LOG),
    "LOG_LINK",
)
LOGIT_LINK = Link(
    lambda theta: special.logit(np.clip(theta, 0, 1)),
    special.expit,
    lambda v: special.log_expit(v) + special.log_expit(-v),
    (_MIN_LOG, _MAX_LOGIT),
    "LOGIT_LINK",
)
