"""The prior of rows that were selected by significance.

Selection makes theta depend on se: among noisy rows only larger effects, and more null ones, pass
the threshold. One prior for theta is then miscalibrated. Selection acts on z alone, so the pairs
(theta / se, z) are exchangeable, and the prior is fitted on that scale.
"""

from dataclasses import replace

import numpy as np

from priorfit.covariates.estimation import CovariateFit
from priorfit.covariates.model import CovariateModel, get_precision_column
from priorfit.covariates.predictor import Feature, LinearPredictor
from priorfit.covariates.transform import standardise_data
from priorfit.data import Data, summarise
from priorfit.families.base import Family, fit_family
from priorfit.priors import Discrete, Prior

# Standard errors whose logarithms span less than this are equal, up to rounding in compression.
_MIN_LOG_SE_RANGE = 1e-6
# The prior's scale follows log(se) this far beyond the fitted range, so it is finite at se = inf.
_LOG_SE_MARGIN = 1.0


def fit_selected_rows(rows: Data, family: Family, initial_prior: Prior | None) -> CovariateFit:
    """Fit a prior to compressed `SelectedNormal` rows. Its scale is proportional to a row's se."""
    log_se = np.broadcast_to(np.log(rows.width()), len(rows))
    if np.ptp(log_se) < _MIN_LOG_SE_RANGE:
        return CovariateFit(fit_family(family, rows, initial_prior), None)
    centre = float(np.average(log_se, weights=rows.weights))
    limits = float(log_se.min()) - _LOG_SE_MARGIN, float(log_se.max()) + _LOG_SE_MARGIN
    feature = Feature(get_precision_column(rows.name), "value", centre, 1.0, limits)
    scale = replace(
        LinearPredictor().add_term(feature),
        coefficients=np.array([0.0, 1.0]),
        covariance=np.zeros((2, 2)),
    )
    model = CovariateModel(rows.name, (), Discrete([0.0]), 0.0, scale=scale)
    standardised = standardise_data(rows, model.compute_transform(model.build_bases(rows, {})))
    optimum = fit_family(family, summarise(standardised).rows(), initial_prior)
    return CovariateFit(
        optimum, replace(model, base_prior=optimum.prior, prior_uncertainty=optimum.doubt)
    )
