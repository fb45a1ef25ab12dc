"""The density of the data, with theta integrated out."""

import numpy as np

from priorfit.data.base import Data
from priorfit.data.compression import build_frequency_table
from priorfit.numerics.arrays import Floats
from priorfit.posteriors.arguments import validate_data_and_prior
from priorfit.posteriors.evaluator import NO_ARGUMENT, evaluate_posterior
from priorfit.posteriors.sources import FixedPriorSource, build_marginal_query
from priorfit.priors import Prior


def marginal(data: Data, prior: Prior, *, log: bool = False) -> Floats:
    """Compute each row's marginal density: its likelihood averaged over the prior.

    Parameters
    ----------
    data : Data
        The rows.
    prior : Prior
        The prior of every row.
    log : bool, default False
        Whether to return the logarithm, which does not underflow.

    Returns
    -------
    ndarray of shape (row_count,)
        For counts, a probability. A missing row gives NaN, and a row with se 0 gives the density
        of the prior.

    Examples
    --------
    >>> import priorfit as pf
    >>> marginal(pf.Poisson([0, 1, 2]), pf.priors.Gamma(1, 1))
    array([0.5  , 0.25 , 0.125])
    """
    validate_data_and_prior(data, prior)
    log_densities = FixedPriorSource(data, prior).compute_log_marginal()
    return log_densities if log else np.exp(log_densities, out=log_densities)


def compute_log_likelihood(data: Data, prior: Prior, *, exact: bool = False) -> float:
    """Compute the weighted sum of the log marginal densities of the rows that enter a fit.

    Parameters
    ----------
    data : Data
        The rows.
    prior : Prior
        The prior of every row.
    exact : bool, default False
        Whether to forgo lookup tables, which can change the sum over many rows by about 1e-5.

    Returns
    -------
    float
        The log-likelihood, constants included.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(compute_log_likelihood(pf.Poisson([0, 1]), pf.priors.Gamma(1, 1)), 3)
    -2.079
    """
    # A large weight would multiply its row's error, which otherwise cancels against the rest.
    allows_tables = not exact and "weights" not in data.columns
    source = FixedPriorSource(build_frequency_table(data), prior)
    query = build_marginal_query(allows_condensed_prior=False)
    tables = source.build_tables(query, NO_ARGUMENT) if allows_tables else []
    total = 0.0
    for rows in source.data.iterate_fitted_blocks(source.block_row_count):
        log_densities = evaluate_posterior(source.replace_data(rows), query, tables=tables)[0]
        total += float((rows.weights * log_densities).sum())
    return total
