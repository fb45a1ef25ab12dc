"""Priors as small mixtures on the link scale, and their update by a row's likelihood.

A member has a centre, which is the link of its mean, and a variance. It is a normal distribution
for the identity link, a gamma with shape 1 / variance for the log link, and for the logit link a
beta whose parameters' reciprocals sum to the variance. An error in the linear predictor adds to the
variance, and the update by one row has a closed form.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import special

from priorfit.data import Data, StudentT
from priorfit.models.units.likelihoods import (
    compute_means,
    compute_predictors,
    compute_slopes,
    compute_tilts,
)
from priorfit.numerics.arrays import Floats, compute_min_sd
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK, Link
from priorfit.numerics.special_functions import LOG_SQRT_TWO_PI
from priorfit.numerics.statistics import compute_hermite_rule
from priorfit.priors import Prior
from priorfit.priors.components import Betas, Component, Gammas, Kernel, Normals, PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

# Every summary takes time proportional to the number of members.
_MAX_MEMBER_COUNT = 24
# Members are merged, however few they are, if that loses less information than this.
_NEGLIGIBLE_MERGE_COST = 1e-4
# A uniform or exponential member is cut at these normal scores, and each slice becomes a member.
_SLICE_SCORES = np.array([-4.0, -2, -1, 0, 1, 1.6, 2.2, 2.8, 3.4, 4, 5])
# The sd of such a member as a fraction of the slice's width. Adjacent members overlap.
_SLICE_SD_FRACTION = 0.4
# The smallest variance on a log or logit scale. Smaller ones lose digits in `gammaln`.
_MIN_VARIANCE = 1e-10
# The smallest centre of a member on a log or logit scale, relative to the reference.
_MIN_CENTRE = -20.0
# Student's t is a scale mixture of normals with this many quadrature nodes.
_SCALE_NODE_COUNT = 5
# The nodes are interpolated from a table at these values of 1 / sqrt(df).
_INVERSE_ROOT_DFS = np.linspace(1e-4, 1.4, 281)


class Members(NamedTuple):
    """Mixtures whose arrays broadcast to the shape (member_count, row_count)."""

    log_weights: Floats
    centres: Floats
    variances: Floats

    def add_error(self, link: Link, variances: Floats, *, is_centred: bool = False) -> "Members":
        """Add a normal error to the linear predictor. If `is_centred`, the means do not change."""
        if link is IDENTITY_LINK:
            return self._replace(variances=self.variances + variances)
        # The log of a gamma variable with shape a has a variance of about 1 / (a - 1/2).
        variances = variances / (1 + variances / 2)
        tilts = 0.0 if is_centred else compute_tilts(link, compute_means(link, self.centres))
        return Members(
            self.log_weights, self.centres + tilts * variances, self.variances + variances
        )

    def normalise_weights(self) -> tuple[Floats, Floats]:
        """Return the weights scaled to sum to 1 in each row, and the log of their previous sums."""
        log_weights = np.broadcast_arrays(*self)[0]
        maxima = log_weights.max(axis=0)
        weights = np.exp(log_weights - maxima)
        totals = weights.sum(axis=0)
        weights /= totals
        return weights, maxima + np.log(totals)

    def build_batch(self, link: Link) -> tuple[MixtureBatch, Floats]:
        """Return the mixtures on the scale of theta, and the log of their weights' sums."""
        _, centres, variances = np.broadcast_arrays(*self)
        means = compute_means(link, centres)
        component: Component
        if link is IDENTITY_LINK:
            min_sds = np.maximum(compute_min_sd(means[:1]), np.sqrt(np.finfo(float).tiny))
            component = Normals(means, np.maximum(np.sqrt(variances), min_sds))
        else:
            shapes = 1 / np.maximum(variances, _MIN_VARIANCE)
            is_rate = link is LOG_LINK
            component = (
                Gammas(shapes, shapes / means)
                if is_rate
                else Betas(shapes / (1 - means), shapes / means)
            )
        weights, log_totals = self.normalise_weights()
        return MixtureBatch([WeightedComponent(weights, component)]), log_totals


class Update(NamedTuple):
    """The posterior under each member."""

    #: The log weights include the marginal likelihood, relative to the row's `log_peak`.
    members: Members
    #: The derivative of the log marginal likelihood with respect to the prior's centre.
    scores: Floats
    #: Minus its second derivative, or the expectation of that.
    curvatures: Floats
    #: The derivative of the posterior's centre with respect to the prior's.
    shrinkage: Floats


def approximate_prior(prior: Prior, link: Link, reference: float, resolution: float) -> Members:
    """Approximate `prior` by a few members, with centres relative to the predictor `reference`.

    Detail finer than `resolution` on the link scale is merged first.
    """
    weights, means, variances = np.hstack([_list_members(part) for part in prior.batch.parts])
    is_kept = weights > 0
    floor = (resolution * compute_slopes(link, compute_means(link, np.array(reference)))) ** 2
    weights, means, variances = _merge_members(
        weights[is_kept], means[is_kept], variances[is_kept], float(floor)
    )
    centres = compute_predictors(link, means) - reference
    if link is not IDENTITY_LINK:
        centres = np.maximum(centres, _MIN_CENTRE)
        slopes = compute_slopes(link, compute_means(link, centres + reference))
        variances = variances / slopes**2
        if link is LOGIT_LINK:
            variances /= np.maximum(1 - variances * slopes, np.sqrt(_MIN_VARIANCE))
    return Members(np.log(weights)[:, None], centres[:, None], variances[:, None])


def update_members(prior: Members, rows: Data, link: Link) -> Update:
    """Apply Bayes' rule to each member, for informative `rows`."""
    if link is IDENTITY_LINK:
        return _update_normal_members(prior, rows)
    prior = prior._replace(variances=np.maximum(prior.variances, _MIN_VARIANCE))
    return (_update_gamma_members if link is LOG_LINK else _update_beta_members)(prior, rows)


def _list_members(part: WeightedComponent) -> Floats:
    """Return the weights, means and variances of members that approximate `part`."""
    weights, component = part
    if isinstance(component, Kernel | PointMasses):
        means, variances = component.compute_moments()
        if np.isfinite(variances).all():
            return np.hstack(np.broadcast_arrays(weights, means, variances)).T
    probabilities = special.ndtr(np.union1d(_SLICE_SCORES, -_SLICE_SCORES))
    edges = component.quantile(probabilities)
    masses = np.diff(probabilities)
    slices = (
        weights * masses / masses.sum(),
        component.quantile(probabilities[:-1] + masses / 2),
        (_SLICE_SD_FRACTION * np.diff(edges)) ** 2,
    )
    return np.array([values.ravel() for values in slices])


def _merge_members(weights: Floats, means: Floats, variances: Floats, floor: float) -> Floats:
    """Merge mutually nearest members, which preserves the mixture's mean and variance.

    The cost is Runnalls' bound on the information lost, after `floor` is added to each variance.
    It uses the square roots of the weights, so that a rare member in a tail is kept.
    """
    members = np.array([weights, means, variances])
    while (count := members.shape[1]) > 1:
        weights, means, variances = members
        totals = weights + weights[:, None]
        shares = weights / totals
        merged_variances = shares * variances + shares.T * variances[:, None]
        merged_variances += shares * shares.T * (means - means[:, None]) ** 2
        log_variances = np.log(variances + floor)
        costs = np.log(merged_variances + floor) - shares * log_variances
        costs -= shares.T * log_variances[:, None]
        costs = (costs + costs.T) * np.sqrt(totals)
        np.fill_diagonal(costs, np.inf)
        nearest, indices = costs.argmin(axis=1), np.arange(count)
        first = np.flatnonzero((nearest[nearest] == indices) & (indices < nearest))
        first = first[np.argsort(costs[first, nearest[first]])]
        negligible_count = np.count_nonzero(costs[first, nearest[first]] < _NEGLIGIBLE_MERGE_COST)
        # Only the cheaper pairs are merged in each round, as in a greedy search.
        excess_count = min(count - _MAX_MEMBER_COUNT, (len(first) + 1) // 2)
        first = first[: max(negligible_count, excess_count)]
        if not len(first):
            break
        second = nearest[first]
        members[1, first] += shares[first, second] * (means[second] - means[first])
        members[0, first], members[2, first] = (
            totals[first, second],
            merged_variances[first, second],
        )
        members = np.delete(members, second, axis=1)
    return members


def _update_normal_members(prior: Members, rows: Data) -> Update:
    log_weights, centres, variances = prior
    estimates, noise = rows.estimate(), rows.width() ** 2
    if isinstance(rows, StudentT):
        # Each member is repeated for each node of the noise variance.
        node_weights, log_factors = _tabulate_scale_nodes()
        positions = rows.df**-0.5
        log_scales = np.array([np.interp(positions, _INVERSE_ROOT_DFS, f) for f in log_factors])
        log_weights = log_weights + (np.log(node_weights)[:, None] - log_scales / 2)[:, None]
        log_weights -= LOG_SQRT_TWO_PI + np.log(noise) / 2 + rows.log_peak()
        noise = (noise * np.exp(log_scales))[:, None]
    curvatures = 1 / (variances + noise)
    shrinkage, residuals = noise * curvatures, estimates - centres
    scores = residuals * curvatures
    log_weights = log_weights + (np.log(shrinkage) - scores * residuals) / 2
    arrays = np.broadcast_arrays(
        log_weights,
        estimates - noise * scores,
        variances * shrinkage,
        scores,
        curvatures,
        shrinkage,
    )
    *posterior, scores, curvatures, shrinkage = (a.reshape(-1, len(rows)) for a in arrays)
    return Update(Members(*posterior), scores, curvatures, shrinkage)


@cache
def _tabulate_scale_nodes() -> tuple[Floats, Floats]:
    """Return the nodes' weights, and the log of each one's variance at `_INVERSE_ROOT_DFS`."""
    nodes, weights = compute_hermite_rule(_SCALE_NODE_COUNT)
    shapes = _INVERSE_ROOT_DFS**-2 / 2
    return weights, -np.log(special.gammaincinv(shapes, special.ndtr(nodes)[:, None]) / shapes)


def _update_beta_members(prior: Members, rows: Data) -> Update:
    successes, trials = rows.columns["successes"], rows.columns["trials"]
    means = compute_means(LOGIT_LINK, prior.centres)
    a, b = 1 / (prior.variances * (1 - means)), 1 / (prior.variances * means)
    new_a, new_b = a + successes, b + (trials - successes)
    log_weights = prior.log_weights + special.betaln(new_a, new_b) - special.betaln(a, b)
    log_weights -= special.xlogy(successes, successes / trials)
    log_weights -= special.xlogy(trials - successes, 1 - successes / trials)
    shrinkage = (a + b) / (new_a + new_b)
    new_means = new_a / (new_a + new_b)
    return Update(
        Members(log_weights, np.log(new_a / new_b), 1 / new_a + 1 / new_b),
        (successes - trials * means) * shrinkage,
        trials * new_means * (1 - new_means) * shrinkage,
        shrinkage,
    )


def _update_gamma_members(prior: Members, rows: Data) -> Update:
    counts, exposures = rows.columns["counts"], rows.columns["exposure"]
    shapes = 1 / prior.variances
    expected, new_shapes = exposures * compute_means(LOG_LINK, prior.centres), shapes + counts
    log_rate_ratios, shrinkage = np.log1p(expected / shapes), shapes / (shapes + expected)
    log_weights = prior.log_weights + special.gammaln(new_shapes) - special.gammaln(shapes)
    log_weights += counts * np.log(expected / shapes) - new_shapes * log_rate_ratios
    log_weights -= special.xlogy(counts, counts) - counts
    centres = prior.centres + np.log1p(counts / shapes) - log_rate_ratios
    return Update(
        Members(log_weights, centres, 1 / new_shapes),
        (counts - expected) * shrinkage,
        expected * shrinkage**2 * new_shapes / shapes,
        shrinkage,
    )
