"""A linear model for each row of a matrix, with variances moderated across the rows."""

from priorfit.models.linear_models.estimation import fit_linear_models
from priorfit.models.linear_models.results import ContrastSet, ModeratedContrast

__all__ = ["ContrastSet", "ModeratedContrast", "fit_linear_models"]
