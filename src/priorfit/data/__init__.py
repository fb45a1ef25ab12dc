"""Observations and their likelihoods, with one module for each likelihood."""

from priorfit.data.base import Data
from priorfit.data.binomial import Binomial
from priorfit.data.compression import Digest, Summary, summarise
from priorfit.data.gamma import Gamma
from priorfit.data.negative_binomial import NegativeBinomial
from priorfit.data.normal import Normal
from priorfit.data.poisson import Poisson
from priorfit.data.selected_normal import SelectedNormal
from priorfit.data.student_t import StudentT
from priorfit.data.truncated_poisson import TruncatedPoisson
from priorfit.data.variance import Variance

__all__ = [
    "Binomial",
    "Data",
    "Digest",
    "Gamma",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "SelectedNormal",
    "StudentT",
    "Summary",
    "TruncatedPoisson",
    "Variance",
    "summarise",
]
