"""Measures of how well a fit's rows separate correlated errors from shared effects."""

import numpy as np

from priorfit.multivariate.engine.patterns import Pattern
from priorfit.numerics.arrays import Floats

# Null rows identify the errors' correlation if they make up this share. A row counts as null if
# its effects' variances, in standard units, sum to less than the second constant.
_MIN_NULL_SHARE = 0.25
_MAX_NULL_VARIANCE = 0.5


def has_enough_null_rows(patterns: list[Pattern]) -> bool:
    """Return whether enough rows are almost all error to identify its correlation."""
    variances, weights = _list_component_variances(patterns)
    return bool(weights[variances < _MAX_NULL_VARIANCE].sum() >= _MIN_NULL_SHARE)


def compute_size_spread(patterns: list[Pattern]) -> float:
    """Return the sd over rows of the logarithm of their estimates' sd."""
    variances, weights = _list_component_variances(patterns)
    logs = np.log1p(variances / len(patterns[0].mean)) / 2
    return float(np.sqrt(weights @ np.square(logs - weights @ logs)))


def _list_component_variances(patterns: list[Pattern]) -> tuple[Floats, Floats]:
    """Return each component's total variance over the columns, and its weight."""
    variances = np.concatenate([p.scales * np.trace(p.covariance) for p in patterns])
    return variances, np.concatenate([pattern.weights for pattern in patterns])
