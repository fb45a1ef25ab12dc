"""Closed-form posteriors. Every module of this package is imported, to register its formulas."""

from importlib import import_module
from pkgutil import iter_modules

from priorfit.posteriors.conjugate.base import CLOSED_FORMS, ClosedForm, ConjugateUpdate

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")

__all__ = ["CLOSED_FORMS", "ClosedForm", "ConjugateUpdate"]
