"""Adapters for statsmodels, PyDESeq2 and scikit-learn."""

from typing import TYPE_CHECKING

from priorfit.integrations.pydeseq2 import from_pydeseq2
from priorfit.integrations.statsmodels import from_statsmodels
from priorfit.models.group_means import group_means

if TYPE_CHECKING:
    from priorfit.integrations.sklearn import TargetEncoder as TargetEncoder

# TargetEncoder is omitted, so that a star import works without scikit-learn.
__all__ = ["from_pydeseq2", "from_statsmodels", "group_means"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "TargetEncoder":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from priorfit.integrations.sklearn import TargetEncoder

        return TargetEncoder
