"""The objective of a mixture fit: a power mean of the rows' marginal densities.

Let p be a row's proportion of the total weight and f its marginal density. The objective is
log(sum(p * (f / p)**a)) / a, for an exponent a below 1. As a tends to 0, that is the
log-likelihood up to a constant. The exponents 1/2 and -1 give the Hellinger and the chi-squared
distance from a frequency table. Each objective has the gradient of the log-likelihood, with p
replaced by tilted proportions.
"""

from dataclasses import dataclass

import numpy as np

from priorfit.numerics.arrays import Floats

#: The lower limit on a relative change, which keeps its `log1p` finite.
MIN_RELATIVE_CHANGE = -1 + 1e-16


@dataclass(frozen=True)
class PowerMean:
    """The power mean with this `exponent`. The exponent 0 gives the log-likelihood."""

    exponent: float = 0.0

    @property
    def curvature(self) -> float:
        """The curvature in a row's density, relative to that of the logarithm."""
        return 1 - self.exponent

    def tilt_proportions(self, proportions: Floats, density: Floats) -> Floats:
        """Return the objective's derivatives in the rows' log densities, which sum to 1."""
        if not self.exponent:
            return proportions
        terms = self._compute_terms(proportions, density)
        return terms / terms.sum()

    def compute_gain(self, tilted_proportions: Floats, log_ratios: Floats) -> float:
        """Return the objective's increase when the log densities increase by `log_ratios`."""
        if not self.exponent:
            return float(tilted_proportions @ log_ratios)
        relative_change = max(
            float(tilted_proportions @ np.expm1(self.exponent * log_ratios)), MIN_RELATIVE_CHANGE
        )
        return float(np.log1p(relative_change)) / self.exponent

    def compute_em_factors(self, gradient: Floats) -> Floats:
        """Return the factors by which an EM step multiplies the mixture weights."""
        return np.maximum(gradient, 0) ** (1 / self.curvature) if self.exponent else gradient

    def compute_mass_factor(self, proportions: Floats, density: Floats) -> float:
        """Return the optimal prior mass per unit of row weight for a connected component.

        The mass is unnormalised: only its ratios between components matter.
        """
        if not self.exponent:
            return 1
        return float(self._compute_terms(proportions, density).sum()) ** (1 / self.curvature)

    def _compute_terms(self, proportions: Floats, density: Floats) -> Floats:
        return proportions * (density / proportions) ** self.exponent


LIKELIHOOD_OBJECTIVE = PowerMean()
