"""The `RowPriors` of a covariate model, including the estimation error of its coefficients."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from priorfit.covariates.columns import Covariates
from priorfit.covariates.model import Bases, CovariateModel
from priorfit.covariates.posterior.blocks import PosteriorBlock
from priorfit.covariates.predictor import Basis, LinearPredictor
from priorfit.covariates.scores import compute_link_spread
from priorfit.covariates.transform import (
    LocationScaleTransform,
    approximate_standardised_data,
    compute_unit_variance,
)
from priorfit.data import Data
from priorfit.data.base import Kind
from priorfit.numerics.arrays import Floats, RowSelector
from priorfit.posteriors.row_priors import GridPosteriors, PriorTable, RowPriors, find_main_atom
from priorfit.priors import Discrete, Mixture, Prior

# The minimum spread of the base prior on the link scale, so that its precision is finite.
_MIN_LINK_SPREAD = 1e-3


class CovariateRowPriors(RowPriors):
    """Rows whose priors are transforms of the base prior of `model`.

    `get_blocks` returns groups of the rows, each with its `PosteriorBlock`.
    """

    def __init__(
        self,
        data: Data,
        model: CovariateModel,
        covariates: Covariates,
        get_blocks: Callable[[], list[tuple[RowSelector, PosteriorBlock]]],
    ) -> None:
        def add_null_atom(prior: Prior) -> Prior:
            if not (proportion := model.null_proportion):
                return prior
            atom = Discrete([float(model.typical_transform.to_tau(np.zeros(())))])
            return Mixture([atom, prior], [proportion, 1 - proportion])

        def get_blurred_prior() -> Prior:
            uncertainty = model.prior_uncertainty
            return add_null_atom(uncertainty.blurred if uncertainty else model.base_prior)

        super().__init__(data, add_null_atom(model.base_prior), get_blurred_prior, is_exact=True)
        self._model, self._covariates, self._get_blocks = model, covariates, get_blocks

    def compute_peak_locations(self) -> Floats:
        prior = self._model.base_prior
        with np.errstate(divide="ignore"):
            return self._transform.to_theta(np.array(find_main_atom(prior, prior.median())))

    def standardise_rows(self) -> tuple[Data, Floats]:
        data, transform = self.data, self._transform
        spread = max(compute_link_spread(self._model.base_prior, transform), _MIN_LINK_SPREAD)
        with np.errstate(divide="ignore", invalid="ignore"):
            rows = approximate_standardised_data(data, transform, spread)
            rows.is_all_informative = data.is_all_informative
            if transform.is_linear:
                return rows, transform.slope
            tau = transform.link.inverse(np.array(transform.pivot))
            theta_slopes = compute_unit_variance(transform.link, transform.to_theta(tau))
            slopes = theta_slopes / compute_unit_variance(transform.link, tau)
        if "trials" in rows.columns:
            # New rows can be simulated only with whole numbers of trials.
            trials = np.maximum(np.round(rows.columns["trials"]), 1)
            with np.errstate(invalid="ignore"):
                rows.columns |= {"successes": rows.estimate() * trials, "trials": trials}
        if not data.is_all_informative:
            is_informative = data.row_kinds() == Kind.INFORMATIVE
            for name, column in rows.columns.items():
                rows.columns[name] = np.where(is_informative, column, data.columns[name])
        return rows, transform.scale_factor * slopes

    def compute_coefficient_loadings(self, multipliers: Floats, moments: Floats) -> Floats:
        data, transform, (mean, sd) = self.data, self._transform, moments
        kinds, link = data.row_kinds(), transform.link
        is_used = (multipliers != 0) & (kinds != Kind.EXACT)
        # These derivatives of the posterior mean are exact for a normal posterior.
        with np.errstate(all="ignore"):
            unit_variances = compute_unit_variance(link, mean)
            data_weights = np.minimum(sd**2 * data.compute_score_slope(mean) / unit_variances, 1)
            data_weights = np.where(kinds == Kind.INFORMATIVE, data_weights, 0)
            by_location = unit_variances * (1 - data_weights)
            distances = link.forward(mean) - transform.pivot - transform.shift
            by_scale = by_location * distances + np.nan_to_num(
                data_weights * (data.estimate() - mean)
            )
        pairs = (
            (self._model.location, self._bases.location, by_location),
            (self._model.scale, self._bases.scale, by_scale),
        )
        return np.concatenate(
            [
                _compute_loadings(
                    predictor,
                    basis,
                    multipliers * np.where(is_used & np.isfinite(slopes), slopes, 0),
                )
                for predictor, basis, slopes in pairs
            ]
        )

    def compute_grid_posteriors(
        self, edges: Floats, get_table: Callable[[Prior], PriorTable]
    ) -> GridPosteriors:
        row_edges = np.tile(edges, len(self.data) // edges.shape[1])
        cdfs, means = np.empty(row_edges.shape), np.empty(len(self.data))
        for rows, block in self._get_blocks():
            posterior, block_edges = block.distribution, row_edges[:, rows]
            uncertainty = posterior.prior_uncertainty
            table = get_table(uncertainty.blurred if uncertainty else posterior.base_prior)
            with np.errstate(divide="ignore", invalid="ignore"):
                tau_edges = posterior.transform.to_tau(np.clip(block_edges, *self.data.support))
            values, _, block_means = table.compute_posteriors(
                posterior.tau_data, tau_edges, posterior.transform.to_theta
            )
            if (masses := posterior.null_probabilities) is not None:
                values += masses * ((block_edges >= posterior.null) - values)
                block_means += masses * (posterior.null - block_means)
            cdfs[:, rows], means[rows] = values, block_means
        return GridPosteriors(cdfs, (edges[:-1] + edges[1:]) / 2, means)

    @cached_property
    def _bases(self) -> Bases:
        return self._model.build_bases(self.data, self._covariates)

    @cached_property
    def _transform(self) -> LocationScaleTransform:
        return self._model.compute_transform(self._bases)


def _compute_loadings(predictor: LinearPredictor, basis: Basis, derivatives: Floats) -> Floats:
    """Return the loadings of a total that has these `derivatives` by each row's `predictor`.

    A change that is common to all rows is a change in the base prior, so it is left out here.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(predictor.covariance[1:, 1:])
    gradient = np.nan_to_num(basis.matrix[1:]) @ derivatives
    loadings = [np.sqrt(np.maximum(eigenvalues, 0)) * (gradient @ eigenvectors)]
    for factor, codes in zip(predictor.factors, basis.codes, strict=True):
        # The last entry is for the levels that were not fitted.
        gradient = np.bincount(codes, derivatives, len(factor.levels) + 1).astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            information = np.fmax(1 / factor.variances - 1 / factor.prior_variances, 0)
        if 0 < (total := information.sum()) < np.inf:
            gradient[:-1] -= gradient[:-1].sum() * information / total
        loadings.append(gradient * np.sqrt(np.append(factor.variances, factor.pooled_variance)))
    return np.concatenate(loadings)
