"""Moderation: empirical Bayes shrinkage of sample variances under a mixture prior."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy import special

from priorfit.data import Variance, summarise
from priorfit.error_model.statistics import compute_interpolated_quantiles, fit_mixture_proportions
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, exponentiate_differences, iterate_blocks

# Degrees of freedom of the prior's components, from the smoothest prior to nearly atoms.
_COMPONENT_DFS = 0.25 * 2.0 ** np.arange(12)
# The selected prior is the smoothest whose log-likelihood is this close to that of the roughest.
_MAX_LOG_LIKELIHOOD_LOSS = 3.0
# The component grid is coarsened by this factor until it has at most this many points.
_GRID_COARSENING_FACTOR, _MAX_COMPONENT_COUNT = 1.3, 96
# All rows gain the same df, which keeps their posteriors fast. It is this quantile of the gains.
_ADDED_DF_QUANTILE = 0.25
# Components for fewer rows than this mostly fit the noise of the smallest variances.
_MIN_CLUSTER_ROW_COUNT = 5.0
# A cluster's rows are divided among the components within this many grid steps.
_CLUSTER_RADIUS = 2.5
# A component with less weight than this, in rows, is dropped.
_NEGLIGIBLE_ROW_COUNT = 1e-3
# The optimality gap for the proportions: small relative to `_MAX_LOG_LIKELIHOOD_LOSS`.
_LOG_LIKELIHOOD_TOLERANCE = 0.05
# A diffuse component with the weight of half a row keeps an outlying variance from being shrunk.
_DIFFUSE_DF, _DIFFUSE_ROW_COUNT = 0.1, 0.5
# Rows per block, which bounds the size of the component-by-row arrays.
_BLOCK_SIZE = 4096


@dataclass(frozen=True, eq=False)
class VariancePrior:
    """A mixture of scaled inverse chi-square distributions for the rows' true variances.

    Component k has `dfs[k]` degrees of freedom and the scale exp(2 * `log_sds[k]`). A moderated
    variance has `added_df` more degrees of freedom than its row.
    """

    log_sds: Floats
    dfs: Floats
    proportions: Floats
    added_df: float

    def __post_init__(self) -> None:
        shapes = {array.shape for array in (self.log_sds, self.dfs, self.proportions)}
        if len(shapes) > 1 or self.dfs.ndim != 1 or not self.dfs.size:
            raise InputError(f"expected log_sds, dfs and proportions of one length, got {shapes}")
        positive_values = np.concatenate([self.dfs, self.proportions, [self.added_df]])
        if not (
            np.isfinite(self.log_sds).all()
            and np.all((positive_values > 0) & (positive_values < np.inf))
        ):
            raise InputError("log_sds must be finite, and dfs, proportions and added_df positive")

    def moderate_log_sd(self, log_sd: Floats, df: Floats) -> Floats:
        """Return the logs of the moderated sds, given sample sds on `df` degrees of freedom.

        Each component gives Smyth's moderated sd. These are averaged as logarithms, because an
        improbable component with a very small variance would dominate a mean of precisions.
        """
        moderated = np.empty(len(log_sd))
        for block in iterate_blocks(len(log_sd), _BLOCK_SIZE):
            row_df = df[block] if df.ndim else df
            log_densities, precisions = _compute_conjugate_update(
                log_sd[block], row_df, self.log_sds, self.dfs
            )
            log_densities += np.log(self.proportions)[:, None]
            weights = exponentiate_differences(log_densities, log_densities.max(axis=0))
            log_precision = np.einsum("kn,kn->n", weights, np.log(precisions)) / weights.sum(axis=0)
            moderated[block] = log_sd[block] - log_precision / 2
        return moderated


def fit_variance_prior(log_sd: Floats, df: Floats, weights: Floats) -> tuple[VariancePrior, float]:
    """Return the smoothest prior that fits the sample sds, and the log-likelihood of `log_sd`."""
    origin = float(np.average(log_sd, weights=weights))
    variances = np.exp(2 * np.clip(log_sd - origin, -80, 80))
    rows = summarise(
        Variance.from_validated_columns(weights, s2=variances, df=df), coarseness=2
    ).rows()
    log_sd, df, weights = np.log(rows.s2) / 2 + origin, rows.df, rows.weights
    # Half the sampling sd of log_sd, and coarser only if that would give too many components.
    step = (8 * np.average(df, weights=weights)) ** -0.5
    while len(grid := np.unique(np.rint((log_sd - origin) / step))) > _MAX_COMPONENT_COUNT:
        step *= _GRID_COARSENING_FACTOR
    grid = origin + step * grid

    @cache
    def fit_proportions(index: int) -> tuple[float, Floats]:
        log_densities, _ = _compute_conjugate_update(
            log_sd, df, grid, np.full(len(grid), _COMPONENT_DFS[index])
        )
        return fit_mixture_proportions(log_densities, weights, _LOG_LIKELIHOOD_TOLERANCE)

    lower, upper = -1, len(_COMPONENT_DFS) - 1
    min_log_likelihood = fit_proportions(upper)[0] - _MAX_LOG_LIKELIHOOD_LOSS
    while upper - lower > 1:
        middle = (lower + upper) // 2
        lower, upper = (
            (lower, middle) if fit_proportions(middle)[0] >= min_log_likelihood else (middle, upper)
        )
    log_likelihood, proportions = fit_proportions(upper)
    counts = proportions * weights.sum()
    is_near = np.abs(grid - grid[:, None]) < _CLUSTER_RADIUS * step
    is_used = (counts > _NEGLIGIBLE_ROW_COUNT) & (
        (is_near @ counts > _MIN_CLUSTER_ROW_COUNT) | (counts == counts.max())
    )
    grid, proportions = grid[is_used], proportions[is_used]
    dfs = np.full(len(grid), _COMPONENT_DFS[upper])

    log_densities, precisions = _compute_conjugate_update(log_sd, df, grid, dfs)
    responsibilities = special.softmax(log_densities + np.log(proportions)[:, None], axis=0)
    mean = (responsibilities * precisions).sum(axis=0)
    squared_cv = (responsibilities * (precisions / mean) ** 2).sum(axis=0) * (
        1 + 2 / (df + dfs[0])
    ) - 1
    # A gamma distribution on d degrees of freedom has a squared coefficient of variation of 2 / d.
    added_df = compute_interpolated_quantiles(2 / squared_cv - df, weights, [_ADDED_DF_QUANTILE])[0]
    prior = VariancePrior(
        np.append(grid, origin),
        np.append(dfs, _DIFFUSE_DF),
        np.append(proportions, _DIFFUSE_ROW_COUNT / weights.sum()),
        float(max(added_df, _DIFFUSE_DF)),
    )
    return prior, log_likelihood


def _compute_conjugate_update(
    log_sd: Floats, df: Floats, log_sds: Floats, dfs: Floats
) -> tuple[Floats, Floats]:
    """Return the log density of `log_sd`, and the posterior mean of sd**2 / variance.

    Both have shape (components, rows).
    """
    shape, prior_shape = df / 2, dfs[:, None] / 2
    log_ratio = np.clip(2 * (log_sds[:, None] - log_sd), -600, 600) + np.log(prior_shape / shape)
    rate_ratio = 1 + np.exp(log_ratio)
    log_densities = prior_shape * log_ratio - (shape + prior_shape) * np.log(rate_ratio)
    precisions = (1 + prior_shape / shape) / rate_ratio
    return log_densities + np.log(2) - special.betaln(shape, prior_shape), precisions
