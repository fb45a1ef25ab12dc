"""Tests with several arms, whose lifts are dependent because they share a baseline."""

from priorfit.models.arms.model import ArmsFit, decode_arms_fit, fit_arms
from priorfit.models.arms.posterior import ArmsPosterior

__all__ = ["ArmsFit", "ArmsPosterior", "decode_arms_fit", "fit_arms"]
