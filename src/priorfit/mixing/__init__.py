"""Solvers for the NPMLE and for mixture weights, each with a bound on its optimality gap."""

from priorfit.mixing.npmle import fit_mixing_distribution

__all__ = ["fit_mixing_distribution"]
