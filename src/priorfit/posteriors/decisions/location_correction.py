"""A one-step correction of a total for an error in the location of the fitted prior.

`auto` favours priors that are centred on 0, which biases every posterior mean in one direction if
the effects are weak and asymmetric. For normal rows, the score of a shift of the prior is
(estimate - posterior mean) / se^2, and the derivative of a posterior mean by that shift is
1 - (sd / se)^2. One Newton step from the fitted prior estimates the bias of any total. For all rows
with equal standard errors, it nearly recovers their raw sum, which is unbiased.
"""

from dataclasses import dataclass

import numpy as np

from priorfit.data import Data, Normal
from priorfit.data.base import Kind
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.posteriors.sources import PosteriorSource

# Rows per block, which bounds the memory of their moments.
_BLOCK_ROW_COUNT = 1 << 19


@dataclass(frozen=True)
class LocationSums:
    """The derivative of a total by a shift of the prior, and that shift's score and information."""

    gradient: float = 0.0
    score: float = 0.0
    #: Two estimates of the information: the sum of squared scores, which is too small for
    #: underdispersed rows, and the observed information, which can be negative.
    squared_score: float = 0.0
    information: float = 0.0
    #: Whether `score` is known to come from the fitted rows.
    is_fitted: bool = False

    def __add__(self, other: "LocationSums") -> "LocationSums":
        return LocationSums(
            self.gradient + other.gradient,
            self.score + other.score,
            self.squared_score + other.squared_score,
            self.information + other.information,
            self.is_fitted and other.is_fitted,
        )

    def compute_correction(self, has_fitted_row_count: bool) -> float:
        """Return the change in the total, or 0 for new rows, whose results may be selected."""
        information = max(self.squared_score, self.information)
        if not ((self.is_fitted or has_fitted_row_count) and 0 < information < np.inf):
            return 0.0
        return self.gradient * (self.score / information)


def compute_location_gradient(rows: Data, multipliers: Floats, sds: Floats) -> float:
    """Return the derivative of the sum of `multipliers` times the posterior means by the shift."""
    if not isinstance(rows, Normal):
        return 0.0
    kinds = rows.row_kinds()
    with np.errstate(all="ignore"):
        data_weights = np.where(kinds == Kind.INFORMATIVE, (sds / rows.width()) ** 2, 0)
    return float(multipliers @ np.where(kinds == Kind.EXACT, 0, 1 - data_weights))


def compute_location_sums(
    reference: PosteriorSource, gradient: float, is_fitted: bool
) -> LocationSums:
    """Sum the scores of the rows of `reference`. All sums are 0 unless those rows are normal."""
    if not isinstance(reference.data, Normal):
        return LocationSums()
    indices = np.arange(len(reference))[reference.data.get_fitted_mask()]
    score = squared_score = information = 0.0
    for block in iterate_blocks(len(indices), _BLOCK_ROW_COUNT):
        source = reference.select_rows(indices[block])
        rows, (means, sds) = source.data, source.compute_moments()
        with np.errstate(all="ignore"):
            scores = (rows.estimate() - means) / rows.width() / rows.width()
            score += float(rows.weights @ scores)
            squared_score += float(rows.weights @ scores**2)
            information += float(
                rows.weights @ ((1 - (sds / rows.width()) ** 2) / rows.width() ** 2)
            )
    return LocationSums(gradient, score, squared_score, information, is_fitted)
