"""Families of priors. Every module of this package is imported, which registers its families."""

from importlib import import_module
from pkgutil import iter_modules

from priorfit.families.auto.family import Auto
from priorfit.families.base import Family, Optimum, names
from priorfit.families.beta import Beta
from priorfit.families.gamma import Gamma, InverseGamma
from priorfit.families.log_spline import LogSpline
from priorfit.families.minimum_distance import ChiSquared, Hellinger, Kolmogorov
from priorfit.families.normal import Normal
from priorfit.families.npmle import NPMLE
from priorfit.families.scale_mixture import ScaleMixture, Unimodal
from priorfit.families.smooth_npmle import SmoothNPMLE
from priorfit.families.spike_and_slab import (
    Horseshoe,
    PointExponential,
    PointLaplace,
    PointNormal,
    QuasiCauchy,
)

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = [
    "NPMLE",
    "Auto",
    "Beta",
    "ChiSquared",
    "Family",
    "Gamma",
    "Hellinger",
    "Horseshoe",
    "InverseGamma",
    "Kolmogorov",
    "LogSpline",
    "Normal",
    "Optimum",
    "PointExponential",
    "PointLaplace",
    "PointNormal",
    "QuasiCauchy",
    "ScaleMixture",
    "SmoothNPMLE",
    "Unimodal",
    "names",
]
