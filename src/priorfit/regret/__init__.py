"""Regret of a rule against an oracle that knows the prior, and minimax lower bounds on it."""

from priorfit.regret import bounds
from priorfit.regret.audits import Audit, audit
from priorfit.regret.bounds import hellinger, lower_bound
from priorfit.regret.comparisons import Comparison, compare
from priorfit.regret.compound_regret import compound, compound_risk, permutation_mean
from priorfit.regret.exact_risk import Best, best, mmse, robbins_exact
from priorfit.regret.monte_carlo import Estimate
from priorfit.regret.simulated_regret import (
    accumulative,
    conditional,
    decision,
    hellinger_risk,
    individual,
    total,
)
from priorfit.regret.theorems import Theorem, theorem
from priorfit.regret.worst_prior import Worst, worst

__all__ = [
    "Audit",
    "Best",
    "Comparison",
    "Estimate",
    "Theorem",
    "Worst",
    "accumulative",
    "audit",
    "best",
    "bounds",
    "compare",
    "compound",
    "compound_risk",
    "conditional",
    "decision",
    "hellinger",
    "hellinger_risk",
    "individual",
    "lower_bound",
    "mmse",
    "permutation_mean",
    "robbins_exact",
    "theorem",
    "total",
    "worst",
]
