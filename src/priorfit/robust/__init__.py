"""Confidence intervals whose average coverage holds for any shape of the prior."""

from priorfit.robust.critical_values import critical_value, worst_noncoverage
from priorfit.robust.intervals import RobustIntervals, robust_intervals

__all__ = ["RobustIntervals", "critical_value", "robust_intervals", "worst_noncoverage"]
