"""Minimax estimation of a sparse normal mean: Johnstone's theory, and its exact solution."""

from priorfit.minimax.bounded_means import bounded, lp_ball
from priorfit.minimax.comparison import compare
from priorfit.minimax.contamination import mallows
from priorfit.minimax.exact import Minimax, bickel, geometric, sparse
from priorfit.minimax.expansions import (
    approximate_risk,
    approximate_soft_threshold,
    logistic_rule,
    offset,
    spacing,
    staircase_rule,
    step_rule,
)
from priorfit.minimax.paper_tables import tables
from priorfit.minimax.rule_risk import max_risk, risk
from priorfit.minimax.tuning import soft_threshold, tune

__all__ = [
    "Minimax",
    "approximate_risk",
    "approximate_soft_threshold",
    "bickel",
    "bounded",
    "compare",
    "geometric",
    "logistic_rule",
    "lp_ball",
    "mallows",
    "max_risk",
    "offset",
    "risk",
    "soft_threshold",
    "spacing",
    "sparse",
    "staircase_rule",
    "step_rule",
    "tables",
    "tune",
]
