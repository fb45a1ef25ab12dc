"""Minimax lower bounds on regret, and the priors and operators from which they are built."""

from priorfit.regret.bounds.assouad import PriorCube
from priorfit.regret.bounds.lower_bounds import (
    accumulative_range,
    compound_lower_bound,
    hard_priors,
    hellinger_lower_bound,
    hellinger_rate,
    lower_bound,
    regret_rate,
    sequential_lower_bound,
)
from priorfit.regret.bounds.orthogonal_systems import Hermite, Laguerre
from priorfit.regret.bounds.perturbations import (
    density_response,
    discretise,
    hellinger,
    hellinger_truncation_cost,
    perturb,
    regret_truncation_cost,
    rule_response,
    truncate,
)
from priorfit.regret.bounds.van_trees import PriorBox

__all__ = [
    "Hermite",
    "Laguerre",
    "PriorBox",
    "PriorCube",
    "accumulative_range",
    "compound_lower_bound",
    "density_response",
    "discretise",
    "hard_priors",
    "hellinger",
    "hellinger_lower_bound",
    "hellinger_rate",
    "hellinger_truncation_cost",
    "lower_bound",
    "perturb",
    "regret_rate",
    "regret_truncation_cost",
    "rule_response",
    "sequential_lower_bound",
    "truncate",
]
