"""Preposterior analysis: what a new experiment, or more data for an existing one, is worth."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from priorfit import markup
from priorfit.covariates.posterior.source import CovariateSource
from priorfit.covariates.transform import LINKS, compute_unit_variance
from priorfit.data import Data
from priorfit.data.base import SAMPLE_SIZE, Kind, build_frame
from priorfit.errors import InputError
from priorfit.fitting.planned_designs import DESIGNS, BinomialDesign, NormalDesign
from priorfit.numerics.arrays import Floats, iterate_blocks
from priorfit.numerics.statistics import compute_weighted_quantiles
from priorfit.posteriors.arguments import validate_row_values, validate_threshold
from priorfit.posteriors.sources import PosteriorSource
from priorfit.priors import Members, Mixture, Prior
from priorfit.validation import (
    validate_float_array,
    validate_number,
    validate_positive,
    validate_proportion,
)

# Distributions are discretised at quantiles with these normal scores, which resolve their tails.
_PRIOR_SCORES, _POSTERIOR_SCORES = np.linspace(-6, 6, 2000), np.linspace(-5, 5, 64)
# The default sample sizes, as multiples of the median fitted row's.
DEFAULT_RELATIVE_SIZES = 2.0 ** np.arange(-3, 6)
# A prior that varies by row is averaged over this many rows.
_POOLED_ROW_COUNT = 500
# Limits that keep each array of nodes by designs, or nodes by rows, within a few megabytes.
_MAX_DESIGN_COUNT, _BLOCK_ROWS = 500, 8192
# A number of trials within this relative error above an integer is that integer.
_ROUND_OFF = 1e-12
# The likelihood-ratio statistic against an all-null prior below which a plan gets a note. It is
# the 95% point of a chi-square with 2 df.
_MIN_NON_NULL_STATISTIC = 6.0
# A longer table is for `to_frame`.
_MAX_PRINTED_ROWS = 40


@markup.add_summary_display
@dataclass(frozen=True, eq=False)
class ExperimentPlan:
    """The table that `Fit.plan_experiment` and `Fit.plan_extension` return.

    ``plan[name]`` is a column, as an array.

    Parameters
    ----------
    title : str
        The first line of the summary.
    settings : dict
        The threshold and the other values that apply to every row.
    columns : dict of str to ndarray
        The columns, which those methods describe.
    data : Data, optional
        The rows that determine the type and index of `to_frame`.

    Examples
    --------
    >>> import priorfit as pf
    >>> plan = pf.fit(pf.Normal([-5.0, 5.0], se=3), "normal").plan_experiment(se=3)
    >>> plan["gain"].round(2)
    array([1.28])
    """

    title: str
    settings: dict[str, Any]
    columns: dict[str, Any]
    data: Data | None = field(default=None, repr=False)

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def to_frame(self) -> Any:
        """Return the table as a data frame.

        Returns
        -------
        data frame
            A pandas frame if the data came from pandas, and otherwise a Polars frame.

        Examples
        --------
        >>> import priorfit as pf
        >>> len(pf.fit(pf.Normal([-5.0, 5.0], se=3), "normal").plan_experiment().to_frame())
        9
        """
        return build_frame(self.columns, self.data, by_row="value" in self.columns)

    def __str__(self) -> str:
        def format_cell(name: str, value: Any) -> str:
            if isinstance(value, str):
                return value
            return f"{value:,.0f}" if name == SAMPLE_SIZE and value >= 1000 else f"{value:.3g}"

        columns = {name: values[:_MAX_PRINTED_ROWS] for name, values in self.columns.items()}
        cells = [[format_cell(name, value) for value in columns[name]] for name in columns]
        table = [list(columns), *zip(*cells, strict=True)]
        text = markup.format_summary(self.title, self.settings, table, _MAX_PRINTED_ROWS)
        omitted_count = len(next(iter(self.columns.values()))) - _MAX_PRINTED_ROWS
        return f"{text}\n  and {omitted_count:,} more" if omitted_count > 0 else text


def plan_experiment(
    likelihood: str,
    population: Prior | CovariateSource,
    data: Data | None,
    *,
    log_likelihood: float | None,
    sample_size: ArrayLike | None,
    se: ArrayLike | None,
    sd: float | None,
    reference_size: float | None,
    threshold: float | None,
    alpha: float,
) -> ExperimentPlan:
    """Implement `Fit.plan_experiment`, for effects from `population` and the fitted `data`.

    `log_likelihood` is that of `data` under `population`, or None if it was not fitted to them.
    """
    design_type, data_type = _get_design_type(likelihood), Data.registry[likelihood]
    if threshold is None and (threshold := data_type.default_null) is None:
        raise InputError(f"{likelihood} data have no natural threshold: pass one")
    threshold, alpha = (
        validate_number("threshold", threshold),
        validate_proportion("alpha", alpha, 0.05),
    )
    if not data_type.support[0] <= threshold <= data_type.support[1]:
        raise InputError(f"threshold must be within {data_type.support}, got {threshold:g}")
    if isinstance(population, Prior):
        theta, weights = _discretise_prior(population)
    else:
        theta, weights = _pool_row_priors(population, threshold)
    if theta.min() < data_type.support[0] or theta.max() > data_type.support[1]:
        raise InputError(f"prior must be within {data_type.support} for {likelihood} data")
    rows = None if data is None else data.take(data.get_fitted_mask())
    if rows is not None:
        width = _compute_median(rows.width(), rows)
    else:
        mean = weights @ theta
        variance = weights @ (theta - mean) ** 2 / compute_unit_variance(LINKS[likelihood], mean)
        width = float(np.sqrt(variance)) if variance > 0 else 1.0
    if design_type is NormalDesign:
        columns = _resolve_normal_sizes(rows, width, sample_size, se, sd, reference_size)
    elif any(value is not None for value in (se, sd, reference_size)):
        raise InputError(f"{likelihood} data take sample_size, and not se, sd or reference_size")
    else:
        sizes = DEFAULT_RELATIVE_SIZES / width**2
        if sample_size is not None:
            sizes = _validate_sizes(SAMPLE_SIZE, sample_size)
        columns = {SAMPLE_SIZE: _round_trials(sizes, design_type)}
    design = design_type(columns.get("se", columns.get(SAMPLE_SIZE, np.empty(0))))
    columns |= _compute_characteristics(design, theta[:, None], weights, threshold, alpha)
    settings = {
        "threshold": threshold,
        "two-sided alpha": alpha,
        "gain with no experiment": f"{max(weights @ (theta - threshold), 0):.3g}",
        "gain with perfect information": f"{weights @ np.maximum(theta - threshold, 0):.3g}",
    }
    if rows is not None and log_likelihood is not None:
        with np.errstate(divide="ignore"):
            null_log_likelihood = rows.weights @ rows.log_likelihood(np.array(threshold))
        if 2 * (log_likelihood - null_log_likelihood) < _MIN_NON_NULL_STATISTIC:
            settings["note"] = (
                f"the fitted rows are consistent with every true value being {threshold:g}, "
                "so every gain may be 0"
            )
    return ExperimentPlan("Expected results of one new experiment", settings, columns, data)


def plan_extension(
    source: PosteriorSource,
    data: Data,
    *,
    relative_size: ArrayLike | None,
    sample_size: ArrayLike | None,
    se: ArrayLike | None,
    threshold: ArrayLike | None,
) -> ExperimentPlan:
    """Implement `Fit.plan_extension`, for the posteriors in `source` of the input `data`."""
    design_type = _get_design_type(data.name)
    thresholds = np.broadcast_to(validate_threshold(threshold, data), len(data))
    precision = _resolve_added_precision(source.data, data, relative_size, sample_size, se)
    weights, kinds = _compute_score_weights(_POSTERIOR_SCORES), source.data.row_kinds()
    values, change_probabilities = np.zeros((2, len(data))) + np.where(
        kinds == Kind.MISSING, np.nan, 0
    )
    is_open = (
        (kinds != Kind.MISSING) & (kinds != Kind.EXACT) & (precision > 0) & (precision < np.inf)
    )
    open_rows = np.flatnonzero(is_open)
    for block in iterate_blocks(len(open_rows), _BLOCK_ROWS):
        rows = open_rows[block]
        theta = source.select_rows(rows).compute_quantiles(*special.ndtr(_POSTERIOR_SCORES))
        design, gains = design_type(precision[rows]), weights[:, None] * (theta - thresholds[rows])
        ships = design.compute_tail(theta, design.find_best_cutoff(theta, gains))
        # The value arises only from the outcomes that reverse the current decision.
        changes = ships - (gains.sum(axis=0) > 0)
        values[rows] = np.maximum(np.sum(gains * changes, axis=0), 0)
        change_probabilities[rows] = weights @ np.abs(changes)
    columns = {
        "added_se" if design_type is NormalDesign else "added_size": precision,
        "value": values,
        "change_probability": change_probabilities,
    }
    settings = {"rows": f"{len(data):,}", "total value": f"{np.nansum(values):.3g}"}
    return ExperimentPlan("Expected value of more data for each row", settings, columns, data)


def _get_design_type(likelihood: str) -> type[NormalDesign]:
    if likelihood not in DESIGNS:
        raise InputError(
            f"planning needs normal, Student t, Poisson or binomial data, not {likelihood} data"
        )
    return DESIGNS[likelihood]


def _compute_characteristics(
    design: NormalDesign, theta: Floats, weights: Floats, threshold: float, alpha: float
) -> dict[str, Floats]:
    """Return the operating characteristics of both decision rules, for each of `design`."""
    effects = theta[:, 0] - threshold
    gains, is_non_null = weights * effects, effects != 0
    ships = design.compute_tail(theta, design.find_best_cutoff(theta, gains[:, None]))
    tails, estimate_sizes = [], np.zeros(())
    for sign in (1, -1):
        cutoff = design.find_critical_value(np.array(threshold), alpha / 2, sign)
        tails.append(design.compute_tail(theta, cutoff, sign))
        excess = design.compute_partial_mean(theta, cutoff, sign) - threshold * tails[-1]
        estimate_sizes = estimate_sizes + sign * (weights @ excess)
    upper, lower = tails
    correct = (weights * (effects > 0)) @ upper + (weights * (effects < 0)) @ lower
    wrong = (weights * (effects <= 0)) @ upper + (weights * (effects >= 0)) @ lower
    with np.errstate(divide="ignore", invalid="ignore"):
        return {
            "gain": np.maximum(gains @ ships, max(gains.sum(), 0)),
            "ship_probability": weights @ ships,
            "test_gain": gains @ upper,
            "test_ship_probability": weights @ upper,
            "power": correct / (weights @ is_non_null),
            "sign_error": wrong / (correct + wrong),
            "exaggeration": estimate_sizes / (np.abs(gains) @ (upper + lower)),
        }


def _compute_score_weights(scores: Floats) -> Floats:
    """Return the trapezoidal weights of the quantiles at equally spaced normal `scores`."""
    return special.softmax(-(scores**2) / 2)


def _discretise_prior(prior: Prior) -> tuple[Floats, Floats]:
    """Return nodes and weights for `prior`. Its atoms are kept exactly."""
    batch, nodes, weights = prior.batch, [], []
    if batch.atoms is not None:
        nodes.append(batch.atoms.component.support()[0][:, 0])
        weights.append(batch.atoms.weights[:, 0])
    if parts := [part for part in batch.drop_atoms().parts if part.weights.any()]:
        masses = [part.weights.sum() for part in parts]
        members = [Members.of(part.component, part.weights[:, 0]) for part in parts]
        nodes.append(Mixture(members, masses).quantile(special.ndtr(_PRIOR_SCORES)))
        weights.append(sum(masses) * _compute_score_weights(_PRIOR_SCORES))
    return np.concatenate(nodes), np.concatenate(weights)


def _pool_row_priors(source: CovariateSource, threshold: float) -> tuple[Floats, Floats]:
    """Return nodes and weights for the average of the fitted rows' priors."""
    source = source.select_rows(source.data.get_fitted_mask())
    transform, model, row_weights = source.compute_transform(), source.model, source.data.weights
    keys = transform.null_offset, transform.shift, transform.scale_factor, row_weights
    order = np.lexsort(np.broadcast_arrays(*keys)[:-1])
    if len(order) > _POOLED_ROW_COUNT:
        targets = (np.arange(_POOLED_ROW_COUNT) + 0.5) / _POOLED_ROW_COUNT * row_weights.sum()
        order = order[np.searchsorted(np.cumsum(row_weights[order]), targets)]
        row_weights = np.ones(len(row_weights))
    transform, row_weights = transform.take(order), row_weights[order] / row_weights[order].sum()
    tau, tau_weights = _discretise_prior(model.base_prior)
    null_weights = row_weights * special.expit(
        special.logit(model.null_proportion) + transform.null_offset
    )
    weights = np.outer(tau_weights, row_weights - null_weights)
    with np.errstate(divide="ignore"):
        theta = np.broadcast_to(transform.to_theta(tau[:, None]), weights.shape)
    theta, weights = np.append(theta, 0), np.append(weights, null_weights.sum())
    order = np.argsort(theta)
    effects, weights = theta[order] - threshold, weights[order]
    # Merge the nodes between consecutive quantiles, but never across the threshold.
    bins = np.searchsorted(special.ndtr(_PRIOR_SCORES), np.cumsum(weights) - weights / 2)
    bins += 1 + np.sign(effects).astype(int)
    masses = np.bincount(bins, weights).astype(float)
    means = np.bincount(bins, weights * effects)[masses > 0] / masses[masses > 0]
    return np.clip(threshold + means, theta.min(), theta.max()), masses[masses > 0]


def _compute_median(values: Floats, rows: Data) -> float:
    return float(compute_weighted_quantiles(np.broadcast_to(values, len(rows)), rows.weights, 0.5))


def _validate_sizes(name: str, values: ArrayLike) -> Floats:
    sizes = np.atleast_1d(validate_float_array(name, values))
    if sizes.ndim > 1 or not 0 < len(sizes) <= _MAX_DESIGN_COUNT:
        raise InputError(f"{name} must have 1 to {_MAX_DESIGN_COUNT} values, got {sizes.shape}")
    return np.array([validate_positive(name, size) for size in sizes.tolist()])


def _round_trials(sizes: Floats, design_type: type[NormalDesign]) -> Floats:
    """Return `sizes`, rounded up to whole trials for a binomial design."""
    return np.ceil(sizes * (1 - _ROUND_OFF)) if design_type is BinomialDesign else sizes


def _resolve_normal_sizes(
    rows: Data | None,
    median_se: float,
    sample_size: ArrayLike | None,
    se: ArrayLike | None,
    sd: float | None,
    reference_size: float | None,
) -> dict[str, Floats]:
    """Return the column "se", after the sample sizes or, failing those, the relative sizes."""
    if se is not None and sample_size is not None:
        raise InputError("pass sample_size or se, but not both")
    if sd is not None and reference_size is not None:
        raise InputError("pass sd or reference_size, but not both")
    if sd is not None:
        sd = validate_positive("sd", sd)
    elif reference_size is not None:
        if rows is None:
            raise InputError("reference_size needs fitted rows in memory: pass sd instead")
        sd = median_se * np.sqrt(validate_positive("reference_size", reference_size))
    elif rows is not None and SAMPLE_SIZE in rows.columns:
        sd = _compute_median(rows.width() * np.sqrt(rows.columns[SAMPLE_SIZE], dtype=float), rows)
    if sample_size is not None:
        if sd is None:
            raise InputError(
                "sample_size needs sd, where se = sd / sqrt(sample_size), or reference_size, "
                "the sample size of a fitted row with the median se"
            )
        sizes = _validate_sizes(SAMPLE_SIZE, sample_size)
        return {SAMPLE_SIZE: sizes, "se": sd / np.sqrt(sizes)}
    errors = (
        median_se / np.sqrt(DEFAULT_RELATIVE_SIZES) if se is None else _validate_sizes("se", se)
    )
    if sd is not None:
        return {SAMPLE_SIZE: (sd / errors) ** 2, "se": errors}
    return (
        {"se": errors}
        if rows is None
        else {"relative_size": (median_se / errors) ** 2, "se": errors}
    )


def _resolve_added_precision(
    corrected: Data,
    data: Data,
    relative_size: ArrayLike | None,
    sample_size: ArrayLike | None,
    se: ArrayLike | None,
) -> Floats:
    """Return the se, exposure or trials of each row's additional data."""
    arguments = {"relative_size": relative_size, SAMPLE_SIZE: sample_size, "se": se}
    given = {name: value for name, value in arguments.items() if value is not None}
    if len(given) > 1:
        raise InputError(f"pass only one of {' and '.join(given)}")
    ((name, argument),) = (given or {"relative_size": 1.0}).items()
    values = np.broadcast_to(validate_row_values(name, argument, data), len(data))
    if (is_invalid := ~((values > 0) & (values < np.inf))).any():
        row = is_invalid.argmax()
        raise InputError(f"{name} must be positive and finite, but row {row} has {values[row]:g}")
    with np.errstate(divide="ignore", invalid="ignore"):
        if (design_type := DESIGNS[data.name]) is not NormalDesign:
            if name == "se":
                raise InputError(f"{data.name} data take relative_size or sample_size, and not se")
            return _round_trials(
                values if name == SAMPLE_SIZE else values / data.width() ** 2, design_type
            )
        if name == SAMPLE_SIZE:
            if SAMPLE_SIZE not in data.columns:
                raise InputError("the data have no sample_size: pass relative_size or se instead")
            values = values / data.columns[SAMPLE_SIZE]
        return values.copy() if name == "se" else corrected.width() / np.sqrt(values)
