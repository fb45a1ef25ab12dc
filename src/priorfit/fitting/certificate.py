"""An upper bound on the log-likelihood that any prior could gain over a fitted one."""

from priorfit.covariates.posterior.blocks import PosteriorBlock
from priorfit.covariates.posterior.source import CovariateSource
from priorfit.data import Data, summarise
from priorfit.data.compression import build_frequency_table
from priorfit.families.base import Family
from priorfit.mixing import fit_mixing_distribution
from priorfit.posteriors import compute_log_likelihood
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors import Discrete, Prior

# Optimality gap, in log-likelihood, and iteration limit of the NPMLE that gives the bound. The
# bound is valid wherever the solver stops.
_TOLERANCE = 0.005
_MAX_ITERATIONS = 300
# This fraction of the log-likelihood is added to the bound, for the rounding error of the sum.
_RELATIVE_ROUNDING_ERROR = 1e-15


def compute_certificate(source: PosteriorSource, prior: Prior, family: Family) -> float:
    """Return the result of `Fit.certify` for the rows of `source` and the fitted `prior`."""
    rows = source.data
    if isinstance(source, CovariateSource):
        transform = source.compute_transform()
        block = PosteriorBlock(rows, source.model, transform, transform)
        if not transform.is_linear or source.model.null_proportion:
            is_fitted = rows.get_fitted_mask()
            attained = float(rows.weights[is_fitted] @ block.compute_log_marginal()[is_fitted])
            return max(_compute_upper_bound(rows, family, prior) - attained, 0.0)
        rows, prior = block.tau_data, source.model.base_prior
    attained = compute_log_likelihood(rows, prior, exact=True)
    max_gain = max(_compute_upper_bound(rows, family, prior) - attained, 0.0)
    return max_gain + _RELATIVE_ROUNDING_ERROR * abs(attained)


def _compute_upper_bound(data: Data, family: Family, initial_prior: Prior) -> float:
    """Return a log-likelihood that no prior within the bounds of `family` exceeds."""
    bounds = family.bounds(data)
    start = initial_prior if isinstance(initial_prior, Discrete) else None
    compressed = summarise(data).rows()
    result = fit_mixing_distribution(compressed, bounds, start, _TOLERANCE, _MAX_ITERATIONS)
    rows = build_frequency_table(data)
    fitted_rows = rows.take_informative(rows.get_fitted_mask())
    result = fit_mixing_distribution(
        fitted_rows, bounds, result.parameters, _TOLERANCE, _MAX_ITERATIONS
    )
    assert result.optimality_gap is not None
    return compute_log_likelihood(rows, result.parameters, exact=True) + result.optimality_gap
