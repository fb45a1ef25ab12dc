"""The proportion of effects that each pair of columns shares."""

import numpy as np

from priorfit.multivariate.engine import MultivariateModel
from priorfit.numerics.arrays import Floats

# Entries in the prior sample, 16 MB, and its most rows, which give a Monte Carlo error below 0.02
# if 1% of the effects are detectable.
_SAMPLE_CELL_COUNT = 2_000_000
_MAX_DRAW_COUNT = 100_000
# An effect is detectable if it is at least this many typical standard errors in size.
_MIN_STANDARD_EFFECT = 2.0
# A proportion of fewer detectable draws than this is mostly Monte Carlo error.
_MIN_DETECTABLE_COUNT = 20


def compute_sharing(model: MultivariateModel, factor: float) -> Floats:
    """Compute `MultivariateFit.estimate_sharing` from a reproducible sample of the prior."""
    count = model.column_count
    draw_count = min(_SAMPLE_CELL_COUNT // count, _MAX_DRAW_COUNT)
    draws = model.draw_prior_samples(draw_count, np.random.default_rng(0))
    is_detectable = np.abs(draws) >= _MIN_STANDARD_EFFECT * model.standardiser.column_scales
    is_used = is_detectable.any(axis=1)
    draws, is_detectable = draws[is_used].T.copy(), is_detectable[is_used].T.copy()
    sharing, sizes, signs = np.eye(count), np.abs(draws), np.sign(draws)
    for column in range(1, count):
        is_counted = is_detectable[:column] | is_detectable[column]
        is_shared = is_counted & (signs[:column] == signs[column])
        is_shared &= sizes[:column] >= factor * sizes[column]
        is_shared &= sizes[column] >= factor * sizes[:column]
        totals = is_counted.sum(axis=1)
        proportions = is_shared.sum(axis=1) / np.where(
            totals < _MIN_DETECTABLE_COUNT, np.nan, totals
        )
        sharing[column, :column] = sharing[:column, column] = proportions
    return sharing
