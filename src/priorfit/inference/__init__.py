"""Confidence bounds on posterior quantities that hold for every prior, and replicability."""

from priorfit.inference.confidence_bounds import ConfidenceBounds, compute_confidence_bounds
from priorfit.inference.replicability import (
    RateEstimate,
    Replicability,
    estimate_publication_probability,
    estimate_replicability,
)

__all__ = [
    "ConfidenceBounds",
    "RateEstimate",
    "Replicability",
    "compute_confidence_bounds",
    "estimate_publication_probability",
    "estimate_replicability",
]
