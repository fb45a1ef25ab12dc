"""The array-level core of multivariate shrinkage: estimation, and posteriors in blocks of rows."""

from priorfit.multivariate.engine.decoding import decode_model
from priorfit.multivariate.engine.estimation import (
    MAX_COLUMN_COUNT,
    compute_sample_size,
    estimate_model,
)
from priorfit.multivariate.engine.joint import CellSummaries
from priorfit.multivariate.engine.model import MultivariateModel, PatternSummary
from priorfit.multivariate.engine.scalar_posteriors import ScalarPosteriors

__all__ = [
    "MAX_COLUMN_COUNT",
    "CellSummaries",
    "MultivariateModel",
    "PatternSummary",
    "ScalarPosteriors",
    "compute_sample_size",
    "decode_model",
    "estimate_model",
]
