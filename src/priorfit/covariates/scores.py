"""Scores of each row's marginal likelihood with respect to the prior's location and log scale.

Where they have no closed form, they are posterior expectations computed by quadrature.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import special

from priorfit.covariates.repeated_counts import evaluate_with_repeated_counts
from priorfit.covariates.transform import (
    LINKS,
    LocationScaleTransform,
    NonlinearCounts,
    compute_unit_variance,
    standardise_data,
)
from priorfit.data import Data, StudentT
from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    Indices,
    exponentiate_in_place,
    iterate_blocks,
)
from priorfit.numerics.links import IDENTITY_LINK
from priorfit.numerics.quadrature import LEGENDRE_WEIGHTS
from priorfit.posteriors import Posterior, marginal
from priorfit.posteriors.integration.condensed_integrals import CONDENSED_BLOCK_ROWS, condense_prior
from priorfit.posteriors.integration.condensed_prior import CondensedPrior, IntegrationWindows
from priorfit.posteriors.integration.likelihood_profiles import LikelihoodProfile, build_profile
from priorfit.posteriors.integration.log_density import LogDensity, tabulate_log_density
from priorfit.posteriors.integration.panels import iterate_panels
from priorfit.priors import Prior
from priorfit.priors.mixture_batch import WeightedComponent

# The information model is fitted to an evenly spaced subsample of at most this many rows.
_MAX_SAMPLE_ROWS = 40_000
# Keeps a logarithm finite where every score is 0.
_MIN_MEAN_SQUARE = 1e-300
# The floor on the dispersion factor, which bounds a Newton step where all scores are near 0.
_MIN_DISPERSION = 1e-3
# Bounds on the link of a prior's centre, which keep its unit variance positive and finite.
_LINK_BOUNDS = -200, 30
# Keeps the information positive where the reliability rounds to 1.
_MIN_NOISE_FRACTION = 1e-16
# Candidate prior variances, as multiples of the geometric mean of the noise variances.
_VARIANCE_RATIOS = 4.0 ** np.arange(-3, 16)[:, None]
# The penalty per unit of log distance between a candidate and the variance of the base prior.
_TIE_BREAK_WEIGHT = 1e-3
# The floor on the residual degrees of freedom, as a fraction of the rows.
_MIN_RESIDUAL_FRACTION = 0.25
# The floor on the information about a location, relative to that under a normal prior.
_MIN_LOCATION_FACTOR = 0.5
# The quantiles that lie one standard deviation from the mean of a normal distribution.
_ONE_SD_PROBABILITIES = 0.16, 0.84
# For counts, link(tau) is clipped to this distance from the pivot when its spread is measured.
MAX_LINK_DISTANCE = 4
# Rows per block of adaptive quadrature, which bounds the memory of its panels.
_PANEL_BLOCK_ROWS = 4096
# With fewer rows, condensing the prior into cells costs more than it saves.
_MIN_CONDENSED_ROWS = 100
# Quadrature ignores the integrand where its logarithm is this far below its maximum.
_LOG_DENSITY_RANGE = 30.0
# The floor on a relative log weight, which prevents underflow.
_MIN_LOG_WEIGHT = -700
# A finite substitute for a log mass of -inf, so that differences are defined.
_MIN_LOG_MASS = -1e300
# The likelihoods whose score in link(theta) is linear in theta.
_CANONICAL_LIKELIHOODS = ("normal", "poisson", "binomial")


@dataclass(frozen=True)
class ScoreInformation:
    """The score and the expected information of each row, per unit of row weight."""

    score: Floats
    information: Floats
    #: The fraction of the row's marginal variance that is due to the prior.
    reliability: Floats


@dataclass(frozen=True)
class Scores:
    """The log-likelihood of informative rows, and its derivatives in shift and log scale factor."""

    rows: Data
    transform: LocationScaleTransform
    base_prior: Prior
    null_proportion: float = 0.0
    #: The effective number of coefficients of the location.
    location_df: float = 0.0

    @cached_property
    def log_likelihood(self) -> float:
        """The weighted sum of the rows' log marginal densities."""
        log_densities = self._log_marginals + self.rows.log_peak()
        if self.null_proportion:
            log_densities += special.log_expit(-self.null_logit) - special.log_expit(
                self._non_null_log_odds
            )
        return float(self.rows.weights @ log_densities)

    @cached_property
    def null_log_ratios(self) -> Floats:
        """Each row's log-likelihood ratio of the null against its transformed base prior."""
        return self.rows.log_ratio(np.array(self.rows.default_null)) - self._log_marginals

    @cached_property
    def non_null_probabilities(self) -> Floats:
        """Each row's posterior probability of not coming from the atom at the null."""
        return special.expit(self._non_null_log_odds) if self.null_proportion else np.ones(())

    @property
    def null_logit(self) -> Floats:
        """The logit of each row's prior probability of being exactly null."""
        return special.logit(self.null_proportion) + self.transform.null_offset

    @property
    def _non_null_log_odds(self) -> Floats:
        return -self.null_log_ratios - self.null_logit

    @cached_property
    def _log_marginals(self) -> Floats:
        if not self._has_moment_scores:
            return self._quadrature_values[0]
        return marginal(self._tau_data, self.base_prior, log=True) - self._tau_data.log_peak()

    @cached_property
    def location(self) -> ScoreInformation:
        """The score and information for the shift."""
        return self._estimate_information(
            self.non_null_probabilities * self._scores[0], is_scale=False
        )

    @cached_property
    def scale(self) -> ScoreInformation:
        """The score and information for the log of the scale factor."""
        return self._estimate_information(
            self.non_null_probabilities * self._scores[1], is_scale=True
        )

    @cached_property
    def _tau_data(self) -> Data:
        return standardise_data(self.rows, self.transform)

    @property
    def _has_moment_scores(self) -> bool:
        return self.transform.is_linear and self.rows.name in _CANONICAL_LIKELIHOODS

    @cached_property
    def _scores(self) -> tuple[Floats, Floats]:
        link, scale_factor = self.transform.link, self.transform.scale_factor
        if not self._has_moment_scores:
            return self._quadrature_values[1] / scale_factor, self._quadrature_values[2]
        rows, centre = self._tau_data, link.inverse(np.array(self.transform.pivot))
        posterior, precision = Posterior(rows, self.base_prior), rows.width() ** -2.0
        mean = posterior.mean()
        tau_score = (rows.estimate() - mean) * precision
        # For counts this rescales theta instead of its link, which is the same to first order.
        scale_score = (mean - centre) * tau_score - posterior.sd() ** 2 * precision
        return tau_score / scale_factor, scale_score / compute_unit_variance(link, centre)

    @cached_property
    def _quadrature_values(self) -> Floats:
        def compute_exact_values(rows: Data, transform: LocationScaleTransform) -> Floats:
            return replace(self, rows=rows, transform=transform)._integrate_scores()

        return evaluate_with_repeated_counts(self.rows, self.transform, compute_exact_values, "log")

    def _integrate_scores(self) -> Floats:
        """Return the log marginal density less `log_peak`, and the location and scale scores."""
        rows, prior, transform = self._tau_data, self.base_prior.batch, self.transform
        densities = [tabulate_log_density(part, rows) for part in prior.drop_atoms().parts]

        def compute_scaled_distance(linked_tau: Floats) -> Floats:
            distances = (
                linked_tau - transform.pivot
                if transform.max_scaled_distance == np.inf
                else np.minimum(linked_tau - transform.pivot, transform.max_scaled_distance)
            )
            # An atom at an end of the support is a fixed point of every rescaling.
            return (
                np.where(np.isinf(linked_tau), 0, distances)
                if np.isinf(linked_tau).any()
                else distances
            )

        def compute_scores(
            indices: Indices, linked_tau: Floats, theta: Floats
        ) -> tuple[Floats, Floats]:
            if isinstance(rows, StudentT):
                subset = rows.take(indices)
                residual, inverse_df = subset.x - theta, 1 / subset.df
                score = (
                    (1 + inverse_df) * residual / (subset.width() ** 2 + inverse_df * residual**2)
                )
            else:
                score = estimates.take(indices) - theta
                if not is_canonical:
                    score *= measured_rows.take(indices).compute_score_slope(theta)
            return score, score * compute_scaled_distance(linked_tau)

        is_nonlinear = isinstance(rows, NonlinearCounts)
        is_canonical = rows.name in _CANONICAL_LIKELIHOODS
        measured_rows = self.rows if is_nonlinear else rows
        estimates = measured_rows.estimate()
        values = compute_expectations(rows, prior.atoms, densities, compute_scores)
        if is_nonlinear:
            values[1:] *= transform.scale_factor / (self.rows.width() ** 2 if is_canonical else 1)
        return values

    def _estimate_information(self, score: Floats, is_scale: bool) -> ScoreInformation:
        """Return `score` with the information of a normal prior, fitted to the squared scores.

        The observed information of a single row is unsuitable: it is noisy and can be negative.
        """
        transform, weights = self.transform, self.rows.weights
        variance = self.rows.width() ** 2
        if transform.link is not IDENTITY_LINK:
            centre = transform.link.inverse(
                np.clip(transform.pivot + transform.shift, *_LINK_BOUNDS)
            )
            slopes = self.rows.compute_score_slope(centre)
            variance = 1 / (slopes * compute_unit_variance(transform.link, centre))
        variance = np.broadcast_to(variance, len(score))
        noise_variance, squared_scores = variance / transform.scale_factor**2, score**2

        def compute_normal_information(
            prior_variance: Floats, subset: slice
        ) -> tuple[Floats, Floats]:
            reliability = prior_variance / (prior_variance + noise_variance[subset])
            if is_scale:
                return reliability**2, reliability
            return (1 - reliability + _MIN_NOISE_FRACTION) / variance[subset], reliability

        subset = slice(None, None, len(score) // _MAX_SAMPLE_ROWS + 1)
        proportions = weights[subset] / weights[subset].sum()
        prior_variances = np.exp(proportions @ np.log(noise_variance[subset])) * _VARIANCE_RATIOS
        candidate_information = compute_normal_information(prior_variances, subset)[0]
        losses = (
            np.log(
                (squared_scores[subset] / candidate_information) @ proportions + _MIN_MEAN_SQUARE
            )
            + np.log(candidate_information) @ proportions
        )
        # Prefer the variance of the base prior if the rows do not identify one, as when all are
        # equally precise.
        base_variance = compute_link_spread(self.base_prior, transform) ** 2
        losses += _TIE_BREAK_WEIGHT * np.abs(
            np.log(prior_variances[:, 0] / max(base_variance, prior_variances[0, 0]))
        )
        information, reliability = compute_normal_information(
            prior_variances[losses.argmin()], slice(None)
        )
        dispersion = max(float(weights @ squared_scores / (weights @ information)), _MIN_DISPERSION)
        # Correct for the degrees of freedom that the fitted locations remove from the residuals.
        dispersion /= max(1 - self.location_df / weights.sum(), _MIN_RESIDUAL_FRACTION)
        # For a given variance, the normal prior has the minimum information about its location.
        return ScoreInformation(
            score,
            information
            * (
                dispersion
                if is_scale
                else max(dispersion, _MIN_LOCATION_FACTOR * (1 - self.null_proportion))
            ),
            reliability,
        )


def compute_link_spread(base_prior: Prior, transform: LocationScaleTransform) -> float:
    """Return a robust standard deviation of link(tau) under `base_prior`."""
    low, high = transform.link.forward(base_prior.quantile(_ONE_SD_PROBABILITIES))
    if transform.link is IDENTITY_LINK:
        return float(high - low) / 2
    bounds = transform.pivot - MAX_LINK_DISTANCE, transform.pivot + MAX_LINK_DISTANCE
    return float(np.ptp(np.clip([low, high], *bounds))) / 2


#: Maps row indices, link(tau) and theta, whose last axis runs over those rows, to integrands.
Integrands = Callable[[Indices, Floats, Floats], Sequence[Floats]]


#: Integrals over parts of the posteriors: row indices, log masses and conditional means.
PartialIntegrals = Iterator[tuple[Indices, Floats, Floats]]


def compute_expectations(
    data: Data, atoms: WeightedComponent | None, densities: list[LogDensity], integrands: Integrands
) -> Floats:
    """Return the log marginal density less `log_peak`, and each integrand's posterior mean.

    `data` must be informative. The prior is the sum of `atoms` and `densities`. The result has
    base prior (1 + integrand_count, row_count).
    """
    integrator, block_results = _Integrator(data, integrands), []
    tables = [
        condense_prior(data, density) if len(data) >= _MIN_CONDENSED_ROWS else None
        for density in densities
    ]
    for block in iterate_blocks(
        len(data), _PANEL_BLOCK_ROWS if None in tables else CONDENSED_BLOCK_ROWS
    ):
        rows = np.arange(block.start, block.stop)
        partial_integrals = [] if atoms is None else list(integrator.sum_over_atoms(rows, atoms))
        for density, table in zip(densities, tables, strict=True):
            partial_integrals += (
                integrator.integrate_over_cells(rows, table)
                if table
                else integrator.integrate_over_panels(rows, density)
            )
        row_indices, log_masses, conditional_means = (
            np.concatenate(field, axis=-1) for field in zip(*partial_integrals, strict=True)
        )
        row_indices -= block.start
        max_log_mass = np.full(len(rows), -np.finfo(float).max)
        np.maximum.at(max_log_mass, row_indices, log_masses)
        weights = np.exp(np.maximum(log_masses - max_log_mass[row_indices], _MIN_LOG_WEIGHT))
        total, *sums = (
            np.bincount(row_indices, weights * values, len(rows))
            for values in (1, *conditional_means)
        )
        block_results.append([max_log_mass + np.log(total), *(values / total for values in sums)])
    return np.concatenate(block_results, axis=1)


def compute_theta_moments(
    rows: Data,
    atoms: WeightedComponent | None,
    densities: list[LogDensity],
    transform: LocationScaleTransform | None = None,
) -> Floats:
    """Return the posterior mean and variance of theta, or of tau mapped by `transform` if set."""

    def compute_powers(indices: Indices, linked_tau: Floats, theta: Floats) -> Sequence[Floats]:
        if transform is not None:
            theta = transform.take(indices).to_theta(transform.link.inverse(linked_tau))
        return theta, theta * theta

    _, mean, second_moment = compute_expectations(rows, atoms, densities, compute_powers)
    return np.array([mean, np.maximum(second_moment - mean**2, 0)])


class _Integrator:
    """Integration against the posterior, for each representation of a part of the prior."""

    def __init__(self, data: Data, integrands: Integrands) -> None:
        self._data, self._integrands = data, integrands

    def sum_over_atoms(self, rows: Indices, atoms: WeightedComponent) -> PartialIntegrals:
        locations = atoms.component.support()[0]
        for block in iterate_blocks(len(rows), BLOCK_ENTRY_COUNT // len(locations)):
            log_masses = self._data.take(rows[block]).log_ratio(locations) + np.log(atoms.weights)
            max_log_mass = np.maximum(log_masses, _MIN_LOG_MASS, out=log_masses).max(axis=0)
            yield self._compute_partial_integral(
                rows[block],
                max_log_mass,
                locations,
                exponentiate_in_place(log_masses - max_log_mass),
            )

    def integrate_over_panels(self, rows: Indices, density: LogDensity) -> PartialIntegrals:
        for block_rows in (rows[block] for block in iterate_blocks(len(rows), _PANEL_BLOCK_ROWS)):
            for panels in iterate_panels(
                self._data.take(block_rows), density, log_cutoff=_LOG_DENSITY_RANGE
            ):
                masses = panels.values * LEGENDRE_WEIGHTS[:, None]
                yield self._compute_partial_integral(
                    block_rows[panels.row], panels.log_scale, panels.thetas, masses
                )

    def integrate_over_cells(self, rows: Indices, table: CondensedPrior) -> PartialIntegrals:
        def compute_integrands(
            indices: Indices, profile: LikelihoodProfile, linked_tau: Floats
        ) -> Sequence[Floats]:
            return self._integrands(
                rows.take(indices), linked_tau, profile.compute_theta(linked_tau)
            )

        profile = build_profile(self._data.take(rows))
        assert profile is not None
        windows = IntegrationWindows.from_profile(profile, table, compute_integrands)
        is_accurate = windows.is_accurate
        yield (
            rows[is_accurate],
            np.log(windows.total[is_accurate]),
            np.array(windows.means)[:, is_accurate],
        )
        yield from self.integrate_over_panels(rows[~is_accurate], table.prior)

    def _compute_partial_integral(
        self, rows: Indices, log_unit: Floats, tau: Floats, masses: Floats
    ) -> tuple[Indices, Floats, Floats]:
        data, total = self._data, masses.sum(axis=0)
        theta = (
            data.transform.take(rows).to_theta(tau) if isinstance(data, NonlinearCounts) else tau
        )
        values = self._integrands(rows, LINKS[data.name].forward(tau), theta)
        sums = [
            np.einsum("kn,kn->n", masses, np.broadcast_to(value, masses.shape)) for value in values
        ]
        return rows, log_unit + np.log(total), np.array(sums) / total
