"""Fitting priors, and saving and loading the result."""

from priorfit.fitting.comparison import compare
from priorfit.fitting.estimation import DEFAULT_FAMILY, fit, fit_digest
from priorfit.fitting.family_checks import FamilyCheckError, check_family
from priorfit.fitting.group_fitting import fit_groups
from priorfit.fitting.grouped_posterior import GroupedPosterior
from priorfit.fitting.groups import GroupedFit
from priorfit.fitting.loading import load_any, load_groups
from priorfit.fitting.model import Fit

__all__ = [
    "DEFAULT_FAMILY",
    "FamilyCheckError",
    "Fit",
    "GroupedFit",
    "GroupedPosterior",
    "check_family",
    "compare",
    "fit",
    "fit_digest",
    "fit_groups",
    "load_any",
    "load_groups",
]
