"""Prior distributions for theta."""

from priorfit.priors.base import Prior
from priorfit.priors.distributions import (
    Beta,
    Discrete,
    Exponential,
    Gamma,
    InverseGamma,
    Laplace,
    Members,
    Mixture,
    Normal,
    Uniform,
)

__all__ = [
    "Beta",
    "Discrete",
    "Exponential",
    "Gamma",
    "InverseGamma",
    "Laplace",
    "Members",
    "Mixture",
    "Normal",
    "Prior",
    "Uniform",
]
