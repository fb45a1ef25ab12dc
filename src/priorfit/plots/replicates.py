"""Replicate observations from the fitted marginal distribution, and quantile residuals."""

import numpy as np
from scipy import special

from priorfit.covariates.posterior.source import CovariateSource
from priorfit.data import Binomial, Data, SelectedNormal
from priorfit.data.poisson import CountData
from priorfit.numerics.arrays import Floats
from priorfit.posteriors import Posterior

# Fixed seed (ASCII "plot") that makes plots reproducible. It differs from the small seeds with
# which users simulate data, so replicates are independent of those data.
_SEED = 0x706C6F74
# Independent random streams, one for each use.
SAMPLING_STREAM, _PRIOR_STREAM, _NOISE_STREAM, _TIE_STREAM, JITTER_STREAM = range(5)
# Limits on a simulated theta and on an expected count. A draw from the far tail of a prior could
# otherwise exceed the range that the data classes accept.
_MAX_THETA = 1e60
_MAX_EXPECTED_COUNT = 1e14
# Number of rows whose exact tail probability is computed, which costs more than a rank.
_MAX_EXACT_TAIL_ROWS = 64
# Floor on tail probabilities, which keeps residuals finite (within about 8).
_MIN_TAIL_PROBABILITY = 1e-15


def create_rng(stream: int) -> np.random.Generator:
    """Create the deterministic generator of one random stream."""
    return np.random.default_rng([_SEED, stream])


def is_count_data(data: Data) -> bool:
    """Return whether the observations are integer counts."""
    return isinstance(data, CountData | Binomial)


def is_selected_data(data: Data) -> bool:
    """Return whether the rows were selected for significance.

    Their predictive distribution ignores the selection, so `compute_tail_probabilities` does not
    apply. Their marginal distribution can have a gap, in which its median is unstable.
    """
    return isinstance(data, SelectedNormal)


def get_displayed_rows(posterior: Posterior) -> Data:
    """Return the rows whose precisions are shown, which never hold effective counts."""
    return posterior.input_data if posterior.input_data.has_effective_counts else posterior.data


def get_precision_column(data: Data) -> tuple[str, Floats]:
    """Return the name and values of the precision column: se, exposure, trials or df."""
    name = list(data.columns)[1]
    return name, np.broadcast_to(np.asarray(data.columns[name], dtype=float), len(data))


def get_denominators(data: Data) -> Floats:
    """Return the divisor from observation to estimate: exposure, trials, or otherwise 1."""
    return get_precision_column(data)[1] if is_count_data(data) else np.ones(())


def compute_raw_estimates(data: Data) -> Floats:
    """Return the observations on the scale of theta, without any correction for truncation."""
    with np.errstate(invalid="ignore"):
        return data.get_observations() / get_denominators(data)


def compute_central_prior_quantiles(posterior: Posterior) -> Floats:
    """Approximate the 16%, 50% and 84% prior quantiles, with shape (3, row_count) or (3, 1)."""
    levels, source = [0.16, 0.5, 0.84], posterior.source
    if not isinstance(source, CovariateSource):
        if source.has_covariates:
            return source.drop_observations().compute_quantiles(*levels)
        return posterior.prior.quantile(levels)[:, None]
    if source.model.null_proportion > 0.5:
        return np.zeros((3, 1))
    return source.compute_transform().to_theta(source.model.base_prior.quantile(levels)[:, None])


def simulate_replicates(posterior: Posterior, replicate_count: int) -> Floats:
    """Draw raw estimates from the fitted marginal, with shape (replicate_count, row_count).

    Every row of `posterior` must be informative.
    """
    return simulate_estimates(posterior.data, draw_prior_values(posterior, replicate_count))


def draw_prior_values(posterior: Posterior, replicate_count: int) -> Floats:
    """Draw theta from each row's prior, with shape (replicate_count, row_count)."""
    rng = create_rng(_PRIOR_STREAM)
    shape, draw_count = (replicate_count, len(posterior)), replicate_count * len(posterior)
    if isinstance(source := posterior.source, CovariateSource):
        base_draws = source.model.base_prior.sample(draw_count, rng).reshape(shape)
        transform = source.compute_transform()
        null_logits = special.logit(source.model.null_proportion) + transform.null_offset
        is_null = rng.random(shape) < special.expit(null_logits)
        return np.where(is_null, 0, transform.to_theta(base_draws))
    if source.has_covariates:
        return source.drop_observations().draw_samples(replicate_count, rng)
    return posterior.prior.sample(draw_count, rng).reshape(shape)


def simulate_estimates(data: Data, theta: Floats) -> Floats:
    """Draw a raw estimate at each entry of `theta`, whose columns are the rows of `data`."""
    limit = _MAX_EXPECTED_COUNT / data.exposure if isinstance(data, CountData) else _MAX_THETA
    theta = np.clip(theta, -limit, 1 if isinstance(data, Binomial) else limit)
    tiled_data = data.take(np.tile(np.arange(len(data)), len(theta)))
    simulated_data = tiled_data.simulate(theta.ravel(), create_rng(_NOISE_STREAM))
    return compute_raw_estimates(simulated_data).reshape(theta.shape)


def compute_tail_probabilities(
    posterior: Posterior, tie_fraction: Floats | float
) -> tuple[Floats, Floats]:
    """Compute the lower and upper marginal tail probabilities of each row's observation.

    For counts, `tie_fraction` of the probability of the observed count is assigned to the lower
    tail, and the remainder to the upper tail.
    """
    data, observations = posterior.data, posterior.data.get_observations()
    excluded_names = (next(iter(data.columns)), "weights", *data.settings)
    design = {name: column for name, column in data.columns.items() if name not in excluded_names}
    predictive = posterior.before().predictive(**design)
    lower_tail = predictive.cdf(observations)
    if is_count_data(data):
        strict_lower_tail = predictive.cdf(observations - 1)
        lower_tail = tie_fraction * lower_tail + (1 - tie_fraction) * strict_lower_tail
    return lower_tail, 1 - lower_tail


def compute_quantile_residuals(
    estimates: Floats, replicates: Floats, posterior: Posterior | None = None
) -> Floats:
    """Convert each estimate's rank among its replicates to a randomised quantile residual.

    The residuals are N(0, 1) if estimates and replicates have the same distribution. Ties are
    broken at random. With `posterior`, an estimate outside the range of its replicates uses its
    exact tail probability, so that an extreme outlier has an extreme residual.
    """
    rng, rank_count = create_rng(_TIE_STREAM), len(replicates) + 1
    tie_fractions, jitter = rng.random((2, len(estimates)))
    tie_counts = (replicates == estimates).sum(axis=0)
    ranks = (replicates < estimates).sum(axis=0) + rng.binomial(tie_counts, tie_fractions)
    levels = (ranks + jitter) / rank_count
    residuals = special.ndtri(np.clip(levels, _MIN_TAIL_PROBABILITY, 1 - _MIN_TAIL_PROBABILITY))
    outliers = np.flatnonzero((ranks == 0) | (ranks == rank_count - 1))
    if posterior is None or not len(outliers) or is_selected_data(posterior.data):
        return residuals
    lower, upper = np.quantile(replicates[:, outliers], [0.05, 0.95], axis=0)
    distances = np.abs(estimates[outliers] - (lower + upper) / 2) / (upper - lower + 1e-100)
    outliers = outliers[np.argsort(-distances)[:_MAX_EXACT_TAIL_ROWS]]
    is_lowest = ranks[outliers] == 0
    both_tails = compute_tail_probabilities(posterior.take(outliers), tie_fractions[outliers])
    tail = np.where(is_lowest, *both_tails).clip(_MIN_TAIL_PROBABILITY, 0.5)
    # Apply the distribution function of the minimum of `rank_count` uniform values, so that the
    # level stays uniform within the extreme rank.
    tail = -np.expm1(rank_count * np.log1p(-tail)) / rank_count
    residuals[outliers] = np.where(is_lowest, 1, -1) * special.ndtri(tail)
    return residuals
