"""The second stage of a fit: a prior of any family for the units' effects.

The prior is fitted to each unit's deviation from what the other units predict for it. Expectation
propagation then replaces each unit's message to its parent by the normal one that has the same
effect under that prior, and the two steps alternate.
"""

from dataclasses import dataclass, replace

import numpy as np

from priorfit import families, priors
from priorfit.data import Data, summarise
from priorfit.families import Auto, Family
from priorfit.families.base import resolve_family
from priorfit.fitting import Fit, fit
from priorfit.fitting.estimation import defer_fit_warnings
from priorfit.fitting.model import format_settings
from priorfit.fitting.prior_uncertainty import LazyPriorUncertainty
from priorfit.models.units.components import ComponentEstimator
from priorfit.models.units.drift import merge_cells
from priorfit.models.units.likelihoods import (
    CellLikelihoods,
    compute_means,
    compute_predictors,
    compute_tilts,
)
from priorfit.models.units.members import Members, approximate_prior, update_members
from priorfit.models.units.mixed_model import MixedModel
from priorfit.models.units.tree import (
    Gaussians,
    Messages,
    condition_gaussians,
    divide_sums,
    sum_by_parent,
)
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.numerics.links import IDENTITY_LINK, LOGIT_LINK, Link
from priorfit.numerics.statistics import compute_hermite_rule
from priorfit.posteriors.prior_uncertainty import GuardTable, PriorUncertainty
from priorfit.priors import Prior

# Fits of the prior, and sweeps of expectation propagation after each. The loops usually end early.
_MAX_ROUNDS, _MAX_SWEEPS = 6, 6
# The weight of a new site against the previous one, after the first sweep.
_DAMPING = 0.7
# A sweep, or a round, is the last if the units' predicted values move by less than this many
# standard errors of their deviations (root mean square).
_SWEEP_TOLERANCE, _ROUND_TOLERANCE = 0.02, 0.06
# A prior has a peak if this much of its mass is within this many standard errors of its median.
# The peak must then be at the null, to within a fraction of the intercept's standard error.
_PEAK_MASS, _PEAK_RADIUS, _PEAK_TOLERANCE = 0.3, 0.25, 0.5
# A site has at least this fraction of its curvature under a normal prior. The exact curvature is
# negative for a unit between two modes of the prior.
_MIN_CURVATURE_FRACTION = 0.25
# A site has at most this multiple of the unit's own information.
_MAX_SITE_RATIO = 2.0
# The prior is resolved down to this fraction of the standard error at this quantile.
_RESOLUTION_FRACTION, _RESOLUTION_QUANTILE = 0.3, 0.1
# A normal prior on a log or logit scale is a mixture at this many quadrature nodes, whose members
# have this share of its variance.
_NORMAL_NODE_COUNT, _MEMBER_VARIANCE_SHARE = 11, 0.25
# On a log or logit scale, a median farther than this from the mean is too poorly determined to
# serve as the centre.
_MAX_MEDIAN_DISTANCE = 1.5
# Rows per block, so that the arrays of all members stay in the cache.
BLOCK_ROW_COUNT = 1024


@dataclass(frozen=True, eq=False)
class UnitEffects:
    """The prior of the units' effects, and their messages to their parents under it."""

    #: The fit to the rows of `deviations`.
    fit: Fit
    #: The likelihood of each unit's effect plus `reference`, allowing for its parents' error.
    deviations: CellLikelihoods
    #: The linear predictor that stands for no effect: 0, or for the logit link the intercept.
    reference: float
    site_precisions: Floats
    site_responses: Floats

    def approximate_prior(self, prior: Prior) -> Members:
        """Return `prior`, which is on the scale of `fit`, as members about no effect."""
        information = self.deviations.information
        precision = np.quantile(information[information > 0], 1 - _RESOLUTION_QUANTILE)
        resolution = _RESOLUTION_FRACTION / np.sqrt(precision)
        return approximate_prior(prior, self.deviations.link, self.reference, resolution)


def is_normal_family(family: str | Family) -> bool:
    """Return whether `family` selects the classical model, in which every effect is normal."""
    return family == "normal" or family == families.Normal()


def fit_unit_effects(model: MixedModel, family: str | Family) -> tuple[MixedModel, UnitEffects]:
    """Fit the units' prior. The returned model has the parents' variances under that prior."""
    units = merge_cells(model.cells, model.hierarchy, model.components.drift)
    sites = units.add_variance(model.components.levels[0])
    locations, intercept, _ = _locate_units(model, sites)
    likelihoods, link = _build_unit_likelihoods(model, units, locations), model.likelihoods.link
    for round_index in range(_MAX_ROUNDS):
        reference = intercept if link is LOGIT_LINK else 0.0
        deviations = _build_deviations(likelihoods, locations, reference)
        rows = deviations.build_rows()
        if is_normal_family(family):
            prior_fit = _build_normal_fit(rows, link, reference, model.components.levels[0])
        else:
            prior_fit = _fit_prior(rows, family)
        effects = UnitEffects(prior_fit, deviations, reference, sites.precisions, sites.means[-1])
        if is_normal_family(family):
            break
        model, sites = _propagate_expectations(model, effects, likelihoods, sites, locations)
        effects = replace(effects, site_precisions=sites.precisions, site_responses=sites.means[-1])
        # The next round measures effects from the median of this prior.
        median = compute_predictors(link, np.array(prior_fit.prior.median())) - reference
        shift = float(median) if _is_interior(prior_fit.prior, link) else 0.0
        sites = sites.replace_response(sites.precisions, sites.means[-1] + shift)
        previous, (locations, intercept, intercept_se) = locations, _locate_units(model, sites)
        is_settled = _measure_movement(previous, locations, deviations) < _ROUND_TOLERANCE
        if is_settled and _has_peak(effects) and not round_index:
            offset = np.average(locations.means - previous.means, weights=deviations.information)
            is_settled = bool(abs(offset) < _PEAK_TOLERANCE * intercept_se)
        if is_settled:
            break
    if link is not IDENTITY_LINK and not is_normal_family(family):
        null = float(compute_means(link, np.array(reference)))
        effects = replace(effects, fit=_add_null_guard(effects.fit, rows, null))
    return model, effects


def _locate_units(model: MixedModel, sites: Messages) -> tuple[Gaussians, float, float]:
    """Return each unit's linear predictor without its effect, the intercept, and its error."""
    solution = model.tree.solve(sites, model.components.levels[1:])
    means, variances = solution.compute_locations(sites)
    coefficients, covariance, *_ = solution.regression
    intercept = model.origin + coefficients[0]
    return Gaussians(model.origin + means, variances), intercept, np.sqrt(covariance[0, 0])


def _build_unit_likelihoods(
    model: MixedModel, units: Messages, locations: Gaussians
) -> CellLikelihoods:
    """Return the likelihood of each unit's constant, with any drift integrated out."""
    cells, cell_units = model.likelihoods, model.hierarchy.cell_units
    if model.components.drift is None:
        return cells
    responses, precisions = model.origin + units.means[-1], units.precisions
    if cells.link is not IDENTITY_LINK:
        prior = Gaussians(locations.means, locations.variances + model.components.levels[0])
        points = condition_gaussians(prior, precisions, precisions * responses).means
        return CellLikelihoods(
            cells.likelihood, points, precisions * (responses - points), precisions
        )
    dfs = None
    if cells.dfs is not None:
        # Satterthwaite's approximation: only the noise's share of the variance is estimated.
        ratios = np.maximum(
            divide_sums(sum_by_parent(cells.information, cell_units), precisions), 1
        )
        dfs = cells.dfs[np.searchsorted(cell_units, np.arange(len(ratios)))] * ratios**2
    return CellLikelihoods("normal", responses, np.zeros(len(responses)), precisions, dfs=dfs)


def _build_deviations(
    likelihoods: CellLikelihoods, locations: Gaussians, reference: float
) -> CellLikelihoods:
    predictors = Members(np.zeros(()), locations.means, np.zeros(()))
    centres = predictors.add_error(likelihoods.link, locations.variances).centres
    return likelihoods.shift_points(reference - centres).add_variance(locations.variances)


def _fit_prior(rows: Data, family: str | Family) -> Fit:
    family = resolve_family(family, rows)
    if isinstance(family, Auto):
        # The standard errors already come from a model of the noise, and all units share a prior.
        family = replace(family, by_precision=False, correct_errors=False)
    with defer_fit_warnings():
        return fit(rows, family, check_selection=False)


def _add_null_guard(prior_fit: Fit, rows: Data, null: float) -> Fit:
    """Add the prior with the largest atom at `null`. Counts have no default null to guard."""
    uncertainty = prior_fit.doubt
    if uncertainty is None or uncertainty.guard_table.nulls or not uncertainty.allows_exact_null:
        return prior_fit
    compressed = summarise(rows).rows()
    problem = LazyPriorUncertainty.from_rows(prior_fit.prior, compressed, prior_fit.family)
    guard = problem.fit_theta_guard(null)
    weights = np.vstack([part.weights for part in guard.non_null_prior.batch.parts])[:, 0]
    table = GuardTable((null,), ((guard.null_proportion, *weights),), (guard.non_null_prior,))
    guarded = PriorUncertainty(
        uncertainty.blurred, uncertainty.resolution_limit, None, uncertainty.margin, table
    )
    return replace(prior_fit, doubt=guarded)


def _build_normal_fit(rows: Data, link: Link, reference: float, variance: float) -> Fit:
    """Return the fit whose prior is normal on the link scale, with the REML `variance`."""
    prior: Prior
    if not variance:
        prior = priors.Discrete(compute_means(link, np.array([reference])))
    elif link is IDENTITY_LINK:
        prior = priors.Normal(0, np.sqrt(variance))
    else:
        nodes, weights = compute_hermite_rule(_NORMAL_NODE_COUNT)
        share = _MEMBER_VARIANCE_SHARE * variance
        centres = reference + nodes[:, None] * np.sqrt(variance - share)
        centres += compute_tilts(link, compute_means(link, centres)) * share
        members = Members(np.zeros((1, 1)), centres, np.full((1, 1), share))
        prior = priors.Members.of(members.build_batch(link)[0].parts[0].component, weights)
    family = families.Normal()
    uncertainty = LazyPriorUncertainty.from_rows(prior, summarise(rows).rows(), family)
    settings = format_settings(rows)
    return Fit(prior, family, rows.name, True, None, rows.census, settings, uncertainty, data=rows)


def _propagate_expectations(
    model: MixedModel,
    effects: UnitEffects,
    likelihoods: CellLikelihoods,
    sites: Messages,
    locations: Gaussians,
) -> tuple[MixedModel, Messages]:
    """Update the `sites` under a fixed prior, and the parents' variances with them."""
    members = effects.approximate_prior(effects.fit.prior)
    members = members._replace(centres=members.centres + effects.reference)
    estimator = ComponentEstimator(model.tree, model.hierarchy, is_penalised=True)
    unit_variance = model.components.levels[0]
    for sweep in range(_MAX_SWEEPS):
        deviations = _build_deviations(likelihoods, locations, effects.reference)
        scores, curvatures = _differentiate_marginals(members, deviations)
        normal_curvatures = deviations.information / (1 + unit_variance * deviations.information)
        ratios = divide_sums(curvatures, normal_curvatures)
        clipped = np.where(normal_curvatures > 0, np.maximum(ratios, _MIN_CURVATURE_FRACTION), 0)
        # Rescaling restores the total curvature, which clipping has increased.
        factor = np.clip(ratios.sum() / clipped.sum(), _MIN_CURVATURE_FRACTION, 1)
        curvatures = factor * clipped * normal_curvatures
        min_complements = divide_sums(curvatures, _MAX_SITE_RATIO * likelihoods.information)
        complements = np.maximum(1 - locations.variances * curvatures, min_complements)
        precisions = curvatures / complements
        information = precisions * (locations.means - model.origin + locations.variances * scores)
        information += scores
        if sweep:
            precisions += (1 - _DAMPING) * (sites.precisions - precisions)
            information += (1 - _DAMPING) * (sites.precisions * sites.means[-1] - information)
        sites = sites.replace_response(precisions, divide_sums(information, precisions))
        variances = estimator.estimate_parent_variances(sites, model.components)
        components = model.components._replace(levels=(unit_variance, *variances.tolist()))
        model = replace(model, components=components)
        previous, locations = locations, _locate_units(model, sites)[0]
        if _measure_movement(previous, locations, deviations) < _SWEEP_TOLERANCE:
            break
    return model, sites


def _differentiate_marginals(members: Members, deviations: CellLikelihoods) -> Floats:
    """Return the score and the curvature of each unit's log marginal likelihood in its location."""
    rows, derivatives = deviations.build_rows(), np.zeros((2, len(deviations.points)))
    informative = np.flatnonzero(deviations.information)
    for block in iterate_blocks(len(informative), BLOCK_ROW_COUNT):
        indices = informative[block]
        update = update_members(members, rows.take_informative(indices), deviations.link)
        weights = update.members.normalise_weights()[0]
        scores = np.einsum("kn,kn->n", weights, update.scores)
        curvatures = np.einsum("kn,kn->n", weights, update.curvatures - update.scores**2)
        derivatives[:, indices] = scores, curvatures + scores**2
    return derivatives


def _measure_movement(old: Gaussians, new: Gaussians, deviations: CellLikelihoods) -> float:
    """Return the root mean square change of the locations and their sds, in standard errors."""
    squares = (new.means - old.means) ** 2 + (np.sqrt(new.variances) - np.sqrt(old.variances)) ** 2
    return float(np.sqrt(np.mean(squares * deviations.information)))


def _has_peak(effects: UnitEffects) -> bool:
    deviations, prior = effects.deviations, effects.fit.prior
    radius = _PEAK_RADIUS / np.sqrt(np.median(deviations.information[deviations.information > 0]))
    centre = compute_predictors(deviations.link, np.array(prior.median()))
    low, high = prior.cdf(compute_means(deviations.link, centre + np.array([-radius, radius])))
    return bool(high - low > _PEAK_MASS)


def _is_interior(prior: Prior, link: Link) -> bool:
    """Return whether the median is not close to a bound, as it is if most units have no event."""
    if link is IDENTITY_LINK:
        return True
    median, mean = compute_predictors(link, np.array([prior.median(), prior.mean()]))
    return bool(abs(median - mean) < _MAX_MEDIAN_DISTANCE)
