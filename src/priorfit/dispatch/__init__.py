"""The entry points that select a model by its data, or by the content of its file."""

from priorfit.dispatch.fitting import fit
from priorfit.dispatch.loading import load

__all__ = ["fit", "load"]
