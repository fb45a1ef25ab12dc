"""Empirical Bayes: many noisy estimates or counts in, a better estimate of each out.

>>> import priorfit as pf
>>> fit = pf.fit(pf.Normal([-2.0, 8.0], se=3), "normal")
>>> fit.posterior().mean().round(2)
array([-0.2,  6.2])
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from priorfit import (
        denoise,
        families,
        inference,
        integrations,
        minimax,
        plots,
        priors,
        regret,
        reports,
        robust,
        rules,
    )
    from priorfit.data import (
        Binomial,
        Gamma,
        NegativeBinomial,
        Normal,
        Poisson,
        SelectedNormal,
        StudentT,
        TruncatedPoisson,
        Variance,
    )
    from priorfit.dispatch import fit, load
    from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning, WeightsWarning
    from priorfit.fitting import Fit, check_family, compare, fit_groups, load_groups
    from priorfit.inference import compute_confidence_bounds
    from priorfit.models.arms import fit_arms
    from priorfit.models.linear_models import fit_linear_models
    from priorfit.models.units import fit_units
    from priorfit.multivariate import MultivariateNormal
    from priorfit.posteriors import Posterior, empirical_null, marginal, posterior
    from priorfit.reports import report
    from priorfit.robust import robust_intervals
    from priorfit.rules import moderated_t, new_species
    from priorfit.tables import read_table

__version__ = "0.1.0"

__all__ = [
    "Binomial",
    "ConvergenceWarning",
    "Fit",
    "Gamma",
    "InputError",
    "MissingRowsWarning",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Poisson",
    "Posterior",
    "SelectedNormal",
    "StudentT",
    "TruncatedPoisson",
    "Variance",
    "WeightsWarning",
    "check_family",
    "compare",
    "compute_confidence_bounds",
    "denoise",
    "empirical_null",
    "families",
    "fit",
    "fit_arms",
    "fit_groups",
    "fit_linear_models",
    "fit_units",
    "inference",
    "integrations",
    "load",
    "load_groups",
    "marginal",
    "minimax",
    "moderated_t",
    "new_species",
    "plots",
    "posterior",
    "priors",
    "read_table",
    "regret",
    "report",
    "reports",
    "robust",
    "robust_intervals",
    "rules",
]

# Names load on first use, so that `priorfit --help` does not wait for NumPy and SciPy.
_EXPORTS_BY_PACKAGE = {
    "data": (
        "Binomial",
        "Gamma",
        "NegativeBinomial",
        "Normal",
        "Poisson",
        "SelectedNormal",
        "StudentT",
        "TruncatedPoisson",
        "Variance",
    ),
    "denoise": (),
    "dispatch": ("fit", "load"),
    "errors": ("ConvergenceWarning", "InputError", "MissingRowsWarning", "WeightsWarning"),
    "families": (),
    "fitting": ("Fit", "check_family", "compare", "fit_groups", "load_groups"),
    "inference": ("compute_confidence_bounds",),
    "integrations": (),
    "minimax": (),
    "models.arms": ("fit_arms",),
    "models.linear_models": ("fit_linear_models",),
    "models.units": ("fit_units",),
    "multivariate": ("MultivariateNormal",),
    "plots": (),
    "posteriors": ("Posterior", "empirical_null", "marginal", "posterior"),
    "priors": (),
    "regret": (),
    "reports": ("report",),
    "robust": ("robust_intervals",),
    "rules": ("moderated_t", "new_species"),
    "tables": ("read_table",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for package, names in _EXPORTS_BY_PACKAGE.items():
            if name == package or name in names:
                module = import_module(f"priorfit.{package}")
                globals()[name] = module if name == package else getattr(module, name)
                return globals()[name]
        raise AttributeError(f"module 'priorfit' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
