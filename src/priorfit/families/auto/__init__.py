"""The default family: candidate priors averaged by their marginal likelihood."""
