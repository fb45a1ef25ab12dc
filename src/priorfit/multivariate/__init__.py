"""Shrinkage of rows that have several estimates, such as an experiment's metrics."""

from priorfit.multivariate.data import MultivariateNormal
from priorfit.multivariate.model import MultivariateFit
from priorfit.multivariate.posterior import MultivariatePosterior

__all__ = ["MultivariateFit", "MultivariateNormal", "MultivariatePosterior"]
