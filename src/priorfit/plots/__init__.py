"""Matplotlib plots. Each function draws on `ax`, or on a new figure, and returns the axes.

A plot of a univariate fit also accepts a posterior, and its `_table` function returns its data.
"""

from priorfit.plots.estimates import intervals, intervals_table, shrinkage, shrinkage_table
from priorfit.plots.goodness_of_fit import (
    calibration,
    calibration_table,
    marginal,
    marginal_table,
    precision,
    precision_table,
)
from priorfit.plots.minimax import risk_curves, rule_curves
from priorfit.plots.multivariate import patterns, sharing
from priorfit.plots.prior_density import prior, prior_table
from priorfit.plots.regret import regret_curves, theorem_curves

__all__ = [
    "calibration",
    "calibration_table",
    "intervals",
    "intervals_table",
    "marginal",
    "marginal_table",
    "patterns",
    "precision",
    "precision_table",
    "prior",
    "prior_table",
    "regret_curves",
    "risk_curves",
    "rule_curves",
    "sharing",
    "shrinkage",
    "shrinkage_table",
    "theorem_curves",
]
