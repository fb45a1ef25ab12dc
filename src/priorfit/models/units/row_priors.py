"""The errors that the cells of a unit model share, which a total over them must include."""

from typing import NamedTuple

import numpy as np

from priorfit.data import Data
from priorfit.models.units.likelihoods import CellLikelihoods, compute_means, compute_slopes
from priorfit.models.units.mixed_model import MixedModel
from priorfit.models.units.tree import Messages, sum_by_parent
from priorfit.models.units.unit_prior import UnitEffects
from priorfit.numerics.arrays import Floats, Indices
from priorfit.posteriors.row_priors import RowPriors


class SharedErrors(NamedTuple):
    """What determines the correlation between cells. Arrays have an entry for every cell."""

    model: MixedModel
    effects: UnitEffects
    units: Messages
    #: The covariance of the coefficients, and the derivatives with respect to them of each cell's
    #: prior mean and of its estimate.
    covariance: Floats
    prior_gradients: Floats
    data_gradients: Floats
    #: The variance of the intercept's error from a correction for skewed noise.
    correction_error: float
    #: Each cell's linear predictor without its unit's effect, and the effect's likelihood given it.
    locations: Floats
    deviations: CellLikelihoods
    #: The derivative of each cell's posterior mean with respect to its unit's constant.
    unit_slopes: Floats


class CellRowPriors(RowPriors):
    """The `cells` of a unit model, as measurements of their units' effects."""

    def __init__(self, data: Data, errors: SharedErrors, cells: Indices) -> None:
        fit = errors.effects.fit
        super().__init__(data, fit.prior, lambda: fit.doubt.blurred if fit.doubt else fit.prior)
        self._errors, self._cells = errors, cells

    def standardise_rows(self) -> tuple[Data, Floats]:
        errors, link = self._errors, self._errors.deviations.link
        slopes, reference_slope = (
            compute_slopes(link, compute_means(link, predictors))
            for predictors in (errors.locations[self._cells], np.array(errors.effects.reference))
        )
        return errors.deviations.build_rows().take(self._cells), slopes / reference_slope

    def compute_coefficient_loadings(self, multipliers: Floats, moments: Floats) -> Floats:
        errors, cells, (mean, sd) = self._errors, self._cells, moments
        slopes = compute_slopes(errors.deviations.link, mean)
        # These derivatives of the posterior mean are exact for a normal posterior.
        with np.errstate(divide="ignore", invalid="ignore"):
            data_weights = np.nan_to_num(np.minimum((sd / self.data.width()) ** 2 / slopes, 1))
        multipliers = multipliers * slopes
        by_prior, by_data = multipliers * (1 - data_weights), multipliers * data_weights
        gradient = errors.prior_gradients[:, cells] @ by_prior
        gradient += errors.data_gradients[:, cells] @ by_data
        eigenvalues, eigenvectors = np.linalg.eigh(errors.covariance)
        loadings = [
            gradient @ eigenvectors * np.sqrt(np.maximum(eigenvalues, 0)),
            [by_prior.sum() * np.sqrt(errors.correction_error)],
        ]
        hierarchy, (variances, drift, _) = errors.model.hierarchy, errors.model.components
        units, messages = hierarchy.cell_units[cells], errors.units
        if drift is None:
            derivatives = sum_by_parent(by_prior, units, len(messages.precisions))
        else:
            by_constant = multipliers * errors.unit_slopes[cells]
            derivatives = sum_by_parent(by_constant, units, len(messages.precisions))
            ratios = 1 + variances[0] * messages.precisions
            loadings.append(derivatives * np.sqrt(variances[0] / ratios))
            derivatives = derivatives / ratios
        # Given its parent, each node has an independent error, and follows that of its parent.
        precisions = errors.effects.site_precisions
        for level, variance in zip(hierarchy.levels, variances[1:], strict=False):
            precisions, derivatives = (
                sum_by_parent(a, level.parents) for a in (precisions, derivatives)
            )
            ratios = 1 + variance * precisions
            loadings.append(derivatives * np.sqrt(variance / ratios))
            precisions, derivatives = precisions / ratios, derivatives / ratios
        return np.concatenate(loadings)
