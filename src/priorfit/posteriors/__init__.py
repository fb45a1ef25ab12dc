"""Posteriors and marginal densities, for any data under any prior."""

from priorfit.posteriors.dask_posterior import posterior
from priorfit.posteriors.decisions.empirical_null import empirical_null
from priorfit.posteriors.marginal_density import compute_log_likelihood, marginal
from priorfit.posteriors.summaries import Posterior

__all__ = ["Posterior", "compute_log_likelihood", "empirical_null", "marginal", "posterior"]
