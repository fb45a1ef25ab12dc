"""Estimation of a covariate model: its terms, coefficients and base prior."""
