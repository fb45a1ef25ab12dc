"""Models of raw observations of units: adjustment, nested levels and drift over time."""

from priorfit.models.units.estimation import fit_units
from priorfit.models.units.loading import decode_unit_fit
from priorfit.models.units.model import UnitFit

__all__ = ["UnitFit", "decode_unit_fit", "fit_units"]
