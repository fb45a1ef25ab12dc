"""The mixed model with normal effects at every level, which is the first stage of a fit."""

from dataclasses import dataclass, replace

import numpy as np

from priorfit.errors import InputError
from priorfit.models.units.components import ComponentEstimator, VarianceComponents
from priorfit.models.units.dispersion import compute_zero_overdispersion, estimate_dispersion
from priorfit.models.units.drift import CellCavities, compute_cell_cavities, merge_cells
from priorfit.models.units.hierarchy import Hierarchy
from priorfit.models.units.identification import (
    select_terms,
    validate_count_drift,
    validate_replication,
)
from priorfit.models.units.likelihoods import (
    LINKS,
    CellLikelihoods,
    compute_means,
    compute_tilts,
)
from priorfit.models.units.observations import CellSums, Observations
from priorfit.models.units.skewness import (
    compress_upper_tails,
    estimate_location_biases,
    is_noise_skewed,
    remove_weighting_bias,
)
from priorfit.models.units.tree import Gaussians, Messages, Tree, condition_gaussians, sum_by_parent
from priorfit.models.units.variances import (
    are_variances_unequal,
    compute_sample_variances,
    moderate_variances,
)
from priorfit.numerics.arrays import Floats, Indices

# The prior precision of a standardised coefficient on a log or logit scale. A standard deviation of
# 10 keeps the estimate finite under separation, or if there is no event.
_RIDGE = 0.01
_MAX_ITERATIONS = 60
# Iterations end when the cells' means move by this many posterior standard deviations (root mean
# square), and the coefficients by this many standard errors.
_CELL_TOLERANCE, _COEFFICIENT_TOLERANCE = 3e-3, 0.03
# The relative change in the dispersion at convergence.
_DISPERSION_TOLERANCE = 0.01
# The largest change of a standardised coefficient in one scoring step.
_MAX_COEFFICIENT_STEP = 1.0
# From this iteration on, the decision whether counts are overdispersed is final.
_FINAL_TEST_ITERATION = 4
# Sample variances also differ if the noise is heavy-tailed or skewed, and then a unit's mean has
# heavier tails than their spread implies. Its degrees of freedom are multiplied by this.
_DF_FRACTION = 0.65
# Under skewed noise, a log sd below the median moves this fraction of the way to it.
_SMALL_SD_SHRINKAGE = 0.7
# A residual sum of squares below this fraction of the one before adjustment is rounding error.
_MIN_RESIDUAL_FRACTION = 1e-13


@dataclass(frozen=True, eq=False)
class MixedModel:
    """The cells' likelihoods, their normal approximations, and the variance components."""

    hierarchy: Hierarchy
    #: The indices of the adjustment terms that have a coefficient.
    terms: Indices
    #: The linear predictor that the responses in `cells` are relative to.
    origin: float
    cells: Messages
    likelihoods: CellLikelihoods
    row_counts: Floats
    #: Its noise is the dispersion for likelihoods other than the normal.
    components: VarianceComponents
    converged: bool
    notes: tuple[str, ...]
    #: The likelihoods before their correction for skewed noise, if there is one.
    raw_likelihoods: CellLikelihoods | None = None
    #: The link of each cell's mean expected value, minus the linear predictor at its mean of the
    #: terms. None if the link is linear or there are no terms.
    averaging_shifts: Floats | None = None
    #: Whether the noise is skewed and its variance is estimated for each unit.
    has_skewed_noise: bool = False

    @property
    def tree(self) -> Tree:
        """The tree of the units and their ancestors."""
        return build_tree(self.hierarchy, self.likelihoods.likelihood)

    def correct_location_bias(self, fitted: Floats) -> "MixedModel":
        """Shift the cells' means, given their `fitted` values under skewed noise."""
        raw, cells = self.likelihoods, self.cells
        shifts = estimate_location_biases(raw, self.row_counts, fitted)
        cells = cells.replace_response(cells.precisions, cells.means[-1] + shifts)
        return replace(self, cells=cells, likelihoods=raw.shift_points(shifts), raw_likelihoods=raw)


def build_tree(hierarchy: Hierarchy, likelihood: str) -> Tree:
    """Return the tree of `hierarchy`, with the prior on the coefficients for `likelihood`."""
    parents = [level.parents for level in hierarchy.levels]
    return Tree(parents, 0.0 if likelihood == "normal" else _RIDGE)


def fit_mixed_model(observations: Observations, is_classical: bool) -> MixedModel:
    """Fit the model. If `is_classical`, REML is unpenalised and the noise variance is pooled."""
    tree = build_tree(observations.hierarchy, observations.likelihood)
    estimator = ComponentEstimator(tree, observations.hierarchy, not is_classical)
    if observations.likelihood != "normal":
        return _fit_generalised_model(observations, tree, estimator)
    model = _fit_linear_model(observations, estimator)
    if is_classical or observations.names.se is not None:
        return model
    return _moderate_noise(observations, model)


def combine_cavities(cells: CellCavities, units: Gaussians, cell_units: Indices) -> Gaussians:
    """Return each cell's distribution without its own rows, given the priors of the `units`."""
    prior = Gaussians(units.means.take(cell_units, axis=1), units.variances[cell_units])
    constants = condition_gaussians(prior, cells.precisions, cells.information)
    return Gaussians(
        cells.offsets + cells.slopes * constants.means,
        cells.variances + cells.slopes**2 * constants.variances,
    )


def _build_messages(sums: CellSums, terms: Indices, coefficients: Floats) -> Messages:
    """Select the `terms` and add the intercept. `sums` has the residuals at `coefficients`."""
    columns = np.append(terms, -1)
    means = np.vstack([np.ones(len(sums.weights)), sums.means[columns]])
    scatter = np.pad(sums.scatter[np.ix_(columns, columns)], (1, 0))
    # The response is the residual plus the terms times their coefficients.
    transform = np.eye(len(means))
    transform[-1, 1:-1] = coefficients[terms]
    means[-1] = transform[-1] @ means
    return Messages(sums.weights, means, transform @ scatter @ transform.T)


def _fit_linear_model(observations: Observations, estimator: ComponentEstimator) -> MixedModel:
    coefficients = np.zeros(len(observations.adjustment.term_names))
    sums, origin = observations.compute_sums(None, coefficients), observations.compute_origin()
    terms, notes = select_terms(observations, sums)
    validate_replication(observations, sums)
    cells = _build_messages(sums, terms, coefficients)
    cells.means[-1] -= origin
    row_count = None if observations.names.se is not None else sums.counts.sum()
    if row_count is not None and len(terms) and sums.squares.any():
        _require_residual_noise(observations, cells)
    components = estimator.estimate_components(cells, row_count)
    cells = Messages(
        cells.precisions / components.noise, cells.means, cells.scatter / components.noise
    )
    likelihoods = CellLikelihoods(
        "normal", sums.means[-1], np.zeros(len(sums.counts)), cells.precisions
    )
    return MixedModel(
        observations.hierarchy,
        terms,
        origin,
        cells,
        likelihoods,
        sums.counts,
        components,
        estimator.converged,
        tuple(notes),
    )


def _require_residual_noise(observations: Observations, cells: Messages) -> None:
    gram, products = cells.scatter[:-1, :-1], cells.scatter[:-1, -1]
    explained = products @ np.linalg.lstsq(gram, products, rcond=None)[0]
    if explained >= (1 - _MIN_RESIDUAL_FRACTION) * cells.scatter[-1, -1]:
        names = observations.names
        raise InputError(
            f"the columns {list(names.adjust)} determine {names.value!r} exactly in "
            f"each {names.levels[0]!r}, so the noise variance cannot be estimated"
        )


def _moderate_noise(observations: Observations, model: MixedModel) -> MixedModel:
    """Give each unit its own noise variance, if the residuals show that they differ."""
    hierarchy, components, cells = model.hierarchy, model.components, model.cells
    units = merge_cells(cells, hierarchy, components.drift).add_variance(components.levels[0])
    coefficients = np.zeros(len(observations.adjustment.term_names))
    regression = model.tree.fit_regression(units, components.levels[1:])
    coefficients[model.terms] = regression.coefficients[1:]
    sums = observations.compute_sums(None, coefficients)
    df = sum_by_parent(np.maximum(sums.counts - 1, 0), hierarchy.cell_units)
    if not df.any():
        return model
    s2 = compute_sample_variances(
        np.zeros(()), sum_by_parent(sums.squares, hierarchy.cell_units), df
    )
    if not are_variances_unequal(s2, df):
        dfs = np.full(len(sums.counts), max(df.sum() - len(model.terms), 1))
        return replace(model, likelihoods=replace(model.likelihoods, dfs=dfs))
    sds, dfs = moderate_variances(s2, df, None)
    if has_skewed_noise := is_noise_skewed(sums):
        # A unit whose mean errs toward the short tail also has too small a sample variance.
        sds *= np.maximum(np.median(sds) / sds, 1) ** _SMALL_SD_SHRINKAGE
    dfs = _DF_FRACTION * dfs[hierarchy.cell_units]
    information = sums.weights / sds[hierarchy.cell_units] ** 2
    likelihoods = replace(model.likelihoods, information=information, dfs=dfs)
    if components.drift is not None:
        cells = cells._replace(precisions=information)
    note = "the noise variance differs between units, so each has a moderated estimate of its own"
    return replace(
        model,
        cells=cells,
        likelihoods=likelihoods,
        notes=(*model.notes, note),
        has_skewed_noise=has_skewed_noise,
    )


def _fit_generalised_model(
    observations: Observations, tree: Tree, estimator: ComponentEstimator
) -> MixedModel:
    """Alternate passes over the rows, expectation propagation over the cells, and REML."""
    hierarchy, likelihood = observations.hierarchy, observations.likelihood
    origin, cell_count = observations.compute_origin(), len(hierarchy.cell_units)
    coefficients = np.zeros(len(observations.adjustment.term_names))
    # These linear predictors are at the mean of the adjustment terms.
    points = np.full(cell_count, origin)
    cavities, dispersion = Gaussians(points, np.ones(cell_count)), 0.0
    sums = observations.compute_sums(points, coefficients)
    terms, notes = select_terms(observations, sums)
    validate_replication(observations, sums)
    # The overdispersion and the linear predictors at which `sums` were computed.
    pass_dispersion, pass_points, is_converged = 0.0, points, False
    if likelihood == "gamma" and (pass_dispersion := compute_zero_overdispersion(sums, origin)):
        sums = observations.compute_sums(points, coefficients, pass_dispersion)
    for iteration in range(_MAX_ITERATIONS):
        previous_dispersion = dispersion
        is_tested = iteration < _FINAL_TEST_ITERATION
        if is_tested or dispersion:
            dispersion = estimate_dispersion(
                observations, sums, pass_points, pass_dispersion, len(terms), is_tested
            )
        offsets = coefficients @ sums.means[:-1]
        likelihoods, scale = _build_likelihoods(
            likelihood, sums, pass_points + offsets, dispersion, pass_dispersion
        )
        raw_likelihoods = None
        if likelihood == "gamma" or likelihoods.inflations is not None:
            raw_likelihoods = likelihoods
            likelihoods = compress_upper_tails(likelihoods, is_rare_only=True)
        precisions, responses = likelihoods.match_moments(
            Gaussians(cavities.means + offsets, cavities.variances)
        )
        cells = _build_messages(sums, terms, coefficients)
        cells = cells._replace(scatter=cells.scatter / scale)
        cells = cells.replace_response(precisions, responses - origin)
        components = estimator.update_components(cells)

        units = merge_cells(cells, hierarchy, components.drift).add_variance(components.levels[0])
        regression, (unit_means, unit_variances), _ = tree.solve(units, components.levels[1:])
        means, variances = combine_cavities(
            compute_cell_cavities(cells, hierarchy, components.drift),
            Gaussians(unit_means, unit_variances + components.levels[0]),
            hierarchy.cell_units,
        )
        step = regression.coefficients[1:] - coefficients[terms]
        errors = np.sqrt(np.diag(regression.covariance)[1:])
        fraction = 1 / max(np.abs(step).max(initial=0) / _MAX_COEFFICIENT_STEP, 1)
        coefficients[terms] += fraction * step
        # A shortened step leaves the rest of each cell's fitted value in its linear predictor.
        intercepts = origin + regression.coefficients[0] + (1 - fraction) * step @ cells.means[1:-1]
        cavities = Gaussians(intercepts + regression.compute_residuals(means), variances)
        responses = intercepts + regression.compute_residuals(cells.means)
        posterior = condition_gaussians(cavities, precisions, precisions * responses)
        tilts = compute_tilts(LINKS[likelihood], compute_means(LINKS[likelihood], posterior.means))
        previous_points, points = points, posterior.means + tilts * posterior.variances
        movement = np.mean((points - previous_points) ** 2)
        is_converged = bool(
            movement
            <= _CELL_TOLERANCE**2 * (posterior.variances.mean() + regression.covariance[0, 0])
            and (np.abs(step) <= _COEFFICIENT_TOLERANCE * errors).all()
            and abs(dispersion - previous_dispersion) <= _DISPERSION_TOLERANCE * dispersion
            and estimator.converged
        )
        if is_converged:
            break
        # Without terms or dispersion the sums determine each cell's likelihood at any point.
        if len(terms) or dispersion or not iteration:
            pass_points = points
            pass_dispersion = dispersion if likelihood == "poisson" else pass_dispersion
            sums = observations.compute_sums(
                points, coefficients, pass_dispersion, posterior.variances
            )
    if likelihood == "poisson" and not sums.squares.any():
        validate_count_drift(observations.names, components.drift)
    components = components._replace(noise=dispersion)
    if raw_likelihoods is not None:
        likelihoods = remove_weighting_bias(
            compress_upper_tails(raw_likelihoods), posterior.variances
        )
    averaging_shifts = None
    if len(terms):
        averaging_shifts = observations.compute_mean_predictors(points, coefficients)
        averaging_shifts -= points + coefficients @ sums.means[:-1]
    return MixedModel(
        hierarchy,
        terms,
        origin,
        cells,
        likelihoods,
        sums.counts,
        components,
        is_converged,
        tuple(notes),
        raw_likelihoods,
        averaging_shifts,
    )


def _build_likelihoods(
    likelihood: str, sums: CellSums, points: Floats, dispersion: float, pass_dispersion: float
) -> tuple[CellLikelihoods, float]:
    """Return the cells' likelihoods, and the divisor of the working weights."""
    scale = dispersion if dispersion and likelihood != "poisson" else 1.0
    information = sums.weights / scale
    inflations = 1 / (1 - pass_dispersion * sums.mean_weights) if pass_dispersion else None
    scores = information * sums.means[-1]
    return CellLikelihoods(likelihood, points, scores, information, inflations), scale
