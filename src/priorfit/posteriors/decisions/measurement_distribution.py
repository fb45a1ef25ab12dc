"""The distribution of a new measurement, given theta and averaged over a posterior.

A design is a `Data` object with the precision of the new measurements and placeholder observations.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import special

from priorfit.data import Binomial, Data, Normal, Poisson, TruncatedPoisson
from priorfit.data.normal import LocationData
from priorfit.data.poisson import CountData
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK
from priorfit.numerics.roots import MonotoneFunction, find_first_roots
from priorfit.numerics.special_functions import compute_beta_tail
from priorfit.posteriors.decisions.losses import (
    TrapezoidRule,
    compute_monotone_expectation,
    repeat_rows,
)
from priorfit.posteriors.decisions.variance_components import get_variance_function
from priorfit.priors.components import Component, Gammas, Normals, PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent

#: The relative tolerance of a predictive tail probability from quadrature.
_TAIL_TOLERANCE = 1e-6
#: The largest magnitude of a measurement in a search. Its square is still finite.
MAX_MEASUREMENT = 1e150
# Normal scores are clipped here, beyond the score of any positive float, to keep them finite.
_MAX_NORMAL_SCORE = 40.0
# The residual, about the relative error of the tail probability, at which a quantile search stops.
_QUANTILE_TOLERANCE = 1e-7
# The target probability is reduced by this fraction, so that a cdf that equals it up to rounding
# counts as reaching it.
_PROBABILITY_SLACK = 1e-12

#: Maps row indices and a measurement for each to residuals that increase with the measurement.
ResidualFunction = Callable[[Indices, Floats], Floats]


def build_design(data: Data, precision: dict[str, Any]) -> Data:
    """Return the design that matches `data`, except for the columns in `precision`."""
    names = [name for name in list(data.columns)[1:] if name not in ("weights", *data.settings)]
    if unknown_names := [name for name in precision if name not in names]:
        raise InputError(
            f"a new {data.name} measurement takes {' and '.join(names)}, not {unknown_names[0]}"
        )
    has_own_design = type(data).build_design is not Data.build_design
    if not has_own_design and type(data).compute_tail is Data.compute_tail:
        raise InputError(f"there is no predictive distribution for {data.name} data")
    return data.build_design(precision)


def get_measurement_range(design: Data) -> tuple[Floats, Floats]:
    """Return the smallest and largest possible measurement of each row."""
    low, high = np.full(len(design), design.support[0]), np.full(len(design), np.inf)
    if isinstance(design, TruncatedPoisson):
        return low + design.lowest, np.minimum(high, design.highest)
    return low, design.trials if isinstance(design, Binomial) else high


def get_count_scale(design: Data) -> Floats | float:
    """Return the factor from an estimate to a measurement: the exposure, the trials or 1."""
    if isinstance(design, CountData):
        return design.exposure
    return design.trials if isinstance(design, Binomial) else 1.0


def compute_predictive_sd(design: Data, mean: Floats, sd: Floats) -> Floats:
    """Return the sd of a measurement of a theta with this `mean` and `sd`, ignoring truncation."""
    if isinstance(design, TruncatedPoisson):
        design = Poisson.from_validated_columns(
            None, counts=design.counts, exposure=design.exposure
        )
    with np.errstate(invalid="ignore"):
        return get_count_scale(design) * np.sqrt(
            sd**2 + get_variance_function(design, "a prediction").compute_mean(mean, sd**2)
        )


class PredictiveTails:
    """The predictive tail probabilities of the posteriors in `batch`, for an informative design."""

    def __init__(self, batch: MixtureBatch, design: Data) -> None:
        self._batch, self._design = batch, design
        self._conjugate_type = {Normal: Normals, Poisson: Gammas}.get(type(design), ())
        self._rule = None
        if (quadrature_parts := self._select_quadrature_parts(batch)).parts:
            link = (
                {np.inf: LOG_LINK, 1: LOGIT_LINK}[design.support[1]]
                if design.support[0] == 0
                else IDENTITY_LINK
            )
            self._rule = TrapezoidRule.from_batch(quadrature_parts, link)

    def __call__(self, rows: Indices, y: Floats, upper: bool) -> Floats:
        """Return P(new <= `y`), or P(new > `y`) if `upper`, for `y` in the measurement range."""
        batch = repeat_rows(self._batch, rows)
        design = self._design.take(rows)
        total = np.zeros(len(rows))
        for weights, component in batch.parts:
            if isinstance(component, PointMasses):
                total += (weights * design.compute_tail(y, component.location, upper)).sum(axis=0)
            elif isinstance(component, self._conjugate_type):
                total += (weights * _compute_conjugate_tail(design, y, component, upper)).sum(
                    axis=0
                )
        if self._rule is None:
            return np.minimum(total, 1)

        def compute_given_theta(theta: Floats, subset: Indices) -> Floats:
            return design.take(subset).compute_tail(y[subset], theta, upper)

        integrals, is_accurate = self._rule.integrate_function(
            compute_given_theta, rows, _TAIL_TOLERANCE, total
        )
        if len(remaining_indices := np.flatnonzero(~is_accurate)):
            breakpoints = y[None, remaining_indices] if isinstance(design, LocationData) else None
            quadrature_parts = repeat_rows(self._select_quadrature_parts(batch), remaining_indices)
            integrals[remaining_indices] = compute_monotone_expectation(
                quadrature_parts,
                lambda t, subset: compute_given_theta(t, remaining_indices[subset]),
                _TAIL_TOLERANCE,
                breakpoints,
                upper,
            )
        return np.minimum(total + integrals, 1)

    def _select_quadrature_parts(self, batch: MixtureBatch) -> MixtureBatch:
        """Return the parts that are neither point masses nor conjugate."""
        parts = batch.drop_atoms().parts
        return MixtureBatch(
            [part for part in parts if not isinstance(part.component, self._conjugate_type)]
        )


def _build_normal_predictive(batch: MixtureBatch, design: Data) -> MixtureBatch | None:
    """Return the predictive distribution as a mixture of normals, or None if it is not one."""
    components = [part.component for part in batch.parts]
    if not isinstance(design, Normal) or not all(
        isinstance(c, Normals | PointMasses) for c in components
    ):
        return None
    parts = []
    for weights, component in batch.parts:
        mean, variance = component.compute_moments()
        sd = np.sqrt(variance + design.width() ** 2)
        parts.append(WeightedComponent(weights, Normals(*np.broadcast_arrays(mean, sd))))
    return MixtureBatch(parts)


def compute_truncated_moments(batch: MixtureBatch, design: TruncatedPoisson) -> Floats:
    """Return the predictive mean and sd of a truncated count, whose mean is not linear in theta."""

    def compute_moment(order: int) -> Floats:
        def compute_given_theta(theta: Floats, rows: Indices) -> Floats:
            rate = theta * design.exposure[rows]
            count, slope = design.truncation.compute_expected_count(rate)
            excess = np.maximum(count - design.lowest, 0)
            return excess if order == 1 else excess**2 + np.maximum(rate * slope, 0)

        return compute_monotone_expectation(
            batch, compute_given_theta, _TAIL_TOLERANCE / 100, upper=True
        )

    first_moment = compute_moment(1)
    return np.array(
        [design.lowest + first_moment, np.sqrt(np.maximum(compute_moment(2) - first_moment**2, 0))]
    )


def _compute_conjugate_tail(design: Any, y: Floats, component: Component, upper: bool) -> Floats:
    if isinstance(component, Normals):
        convolved = Normals(component.mean, np.hypot(component.sd, design.width()))
        return convolved.sf(y) if upper else convolved.cdf(y)
    assert isinstance(component, Gammas)
    success_probability = design.exposure / (design.exposure + component.rate)
    return compute_beta_tail(y + 1, component.shape, success_probability, not upper)


def compute_quantile(batch: MixtureBatch, design: Data, q: Floats) -> Floats:
    """Return the smallest measurement at which the predictive cdf reaches `q`."""
    if (normals := _build_normal_predictive(batch, design)) is not None:
        return normals.quantile(q)
    minimum, maximum = get_measurement_range(design)
    probability = np.where((q > 0) & (q < 1), q, 0.5)
    start, step = _estimate_quantile(batch, design, probability)
    compute_interior_residual = _build_residual_function(batch, design, probability)

    def compute_residual(rows: Indices, y: Floats) -> Floats:
        is_in_range = (y >= minimum[rows]) & (y < maximum[rows])
        values = np.where(y >= minimum[rows], np.inf, -np.inf)
        if is_in_range.any():
            values[is_in_range] = compute_interior_residual(rows[is_in_range], y[is_in_range])
        return values

    find_roots = (
        _find_integer_roots if isinstance(design, CountData | Binomial) else _find_real_roots
    )
    return np.where(
        q <= 0, minimum, np.where(q >= 1, maximum, find_roots(compute_residual, start, step))
    )


def compute_continuous_quantile(batch: MixtureBatch, design: Data, q: Floats) -> Floats:
    """Return a continuous value whose ceiling, clipped to the range, is a count's quantile.

    `q` is in (0, 1). The formula for a count's cdf is also defined between integers.
    """
    minimum, maximum = get_measurement_range(design)
    compute_interior_residual = _build_residual_function(batch, design, q)

    def compute_residual(rows: Indices, y: Floats) -> Floats:
        clipped = np.maximum(np.minimum(y, maximum[rows] - 1), minimum[rows])
        return np.clip(
            compute_interior_residual(rows, clipped), -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE
        ) + (y - clipped)

    return _find_real_roots(compute_residual, *_estimate_quantile(batch, design, q))


def _estimate_quantile(
    batch: MixtureBatch, design: Data, probability: Floats
) -> tuple[Floats, Floats]:
    """Return a normal approximation to the quantile, and an initial step for bracketing it."""
    mean, sd = batch.compute_moments()
    centre, step = get_count_scale(design) * mean, compute_predictive_sd(design, mean, sd)
    if not np.isfinite(step).all():
        centre = get_count_scale(design) * batch.quantile(np.array(0.5))
        step = np.where(np.isfinite(step), step, np.abs(centre) + design.width())
    return np.clip(
        centre + step * special.ndtri(probability), *get_measurement_range(design)
    ), step / 8


def _build_residual_function(
    batch: MixtureBatch, design: Data, probability: Floats
) -> ResidualFunction:
    compute_tails = PredictiveTails(batch, design)
    target_score = special.ndtri(probability * (1 - _PROBABILITY_SLACK))

    def compute_residual(rows: Indices, y: Floats) -> Floats:
        # Normal scores are nearly linear in y. The factor makes them relative errors of a tail.
        return (special.ndtri(compute_tails(rows, y, upper=False)) - target_score[rows]) * (
            1 + np.abs(target_score[rows])
        )

    return compute_residual


def _find_integer_roots(compute_residual: ResidualFunction, start: Floats, step: Floats) -> Floats:
    (low, high), _ = _bracket_roots(compute_residual, np.floor(start), np.floor(step) + 1)
    while len(rows := np.flatnonzero(high - low > np.maximum(np.spacing(high), 1))):
        middle = np.floor((low[rows] + high[rows]) / 2)
        is_reached = compute_residual(rows, middle) >= 0
        high[rows[is_reached]], low[rows[~is_reached]] = middle[is_reached], middle[~is_reached]
    return high


def _find_real_roots(compute_residual: ResidualFunction, start: Floats, step: Floats) -> Floats:
    def select_residual_function(rows: Indices) -> MonotoneFunction:
        return lambda y: (compute_residual(rows, y), None)

    step = np.maximum(step, np.spacing(np.abs(start)))
    (low, high), (below, above) = _bracket_roots(compute_residual, start, step)
    with np.errstate(all="ignore"):
        secant_fraction = below / (below - above)
    start = low + (high - low) * np.where(
        (secant_fraction > 0) & (secant_fraction < 1), secant_fraction, 0.5
    )
    nearer_endpoint = (
        np.where(secant_fraction < 0.5, low, high),
        np.where(secant_fraction < 0.5, below, above),
    )
    return find_first_roots(
        select_residual_function(np.arange(len(start))),
        low,
        high,
        start,
        _QUANTILE_TOLERANCE,
        select_residual_function,
        nearer_endpoint,
    )


def _bracket_roots(
    compute_residual: ResidualFunction, start: Floats, step: Floats
) -> tuple[Floats, Floats]:
    """Return points with a negative and a non-negative residual, and the residuals there."""
    ends, values = np.outer([-np.inf, np.inf], np.ones(len(start))), np.empty((2, len(start)))
    low, high = ends
    rows, trial = np.arange(len(start)), start
    while len(rows):
        value = compute_residual(rows, trial)
        side = ((value >= 0) & (trial > -MAX_MEASUREMENT) | (trial >= MAX_MEASUREMENT)).astype(
            np.intp
        )
        ends[side, rows], values[side, rows] = trial, value
        rows = np.flatnonzero(np.isinf(high - low))
        trial = np.where(np.isinf(low), high - step, low + step)[rows]
        step = step * 2
    return ends, values
