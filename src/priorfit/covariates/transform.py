"""The change of variable between theta and tau, which has the same base prior in every row.

A transform maps priors from tau to theta, and standardisation maps data from theta to tau.
"""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy import special

from priorfit.data import Binomial, Data, Gamma, NegativeBinomial, Poisson, SelectedNormal
from priorfit.data.columns import to_float64
from priorfit.families import Family
from priorfit.numerics.arrays import Floats, RowSelector, select_broadcast_rows
from priorfit.numerics.links import IDENTITY_LINK, LOG_LINK, LOGIT_LINK, Link
from priorfit.numerics.special_functions import compute_poisson_log_ratio
from priorfit.posteriors.integration.likelihood_profiles import (
    LikelihoodProfile,
    build_count_profile,
    build_generic_profile,
    build_profile,
)
from priorfit.priors import Discrete, Members, Mixture, Prior
from priorfit.priors.components import (
    Component,
    Exponentials,
    Gammas,
    Normals,
    PointMasses,
    Uniforms,
)

#: The link function of each likelihood whose prior can vary.
LINKS = {
    "normal": IDENTITY_LINK,
    "student_t": IDENTITY_LINK,
    "selected_normal": IDENTITY_LINK,
    "poisson": LOG_LINK,
    "negative_binomial": LOG_LINK,
    "gamma": LOG_LINK,
    "binomial": LOGIT_LINK,
}
# The quantiles at the edges of the histogram that approximates a nonlinearly transformed component:
# steps of 0.01 in the normal score, and both extreme tails.
_HISTOGRAM_PROBABILITIES = np.concatenate(
    [[1e-300], special.ndtr(np.linspace(-7, 7, 1401)), [1 - 1e-16]]
)
# Under the log link, the distance above the pivot beyond which tau is only shifted. A power of the
# long tail of a rate would dominate its mean.
_MAX_SCALED_LOG_DISTANCE = 3.0
# The pivot is the null if that lies between the outer two of these quantiles of the prior.
_PIVOT_PROBABILITIES = 0.35, 0.5, 0.65
# The pivot is also the null if the prior has an atom there with more than this mass.
_MIN_PIVOT_NULL_MASS = 0.1
#: The data column that determines a row's precision, for each likelihood whose prior can vary.
PRECISION_ARGUMENTS = {
    "normal": "se",
    "student_t": "se",
    "selected_normal": "se",
    "poisson": "exposure",
    "negative_binomial": "exposure",
    "gamma": "shape",
    "binomial": "trials",
}
# The relative rounding error of a standard error that was divided by exp(log(se)).
_EQUALITY_TOLERANCE = 1e-12
# The floor on exposure or trials. Such a row leaves its prior unchanged, as a row with none does.
_MIN_EXPOSURE = 1e-60
# Bounds on a probability and on a rate that keep its link finite.
_PROBABILITY_BOUNDS, _RATE_BOUNDS = (1e-30, 1 - 1e-12), (1e-30, 1e30)


@dataclass(frozen=True)
class LocationScaleTransform:
    """link(theta) = pivot + shift + scale_factor * (link(tau) - pivot), for tau of the base prior.

    `shift`, `scale_factor` and `null_offset` are each a scalar, or have one entry for each row.
    `null_offset` is added to the logit of the prior probability that theta is exactly null.
    """

    link: Link
    pivot: float
    shift: Floats
    scale_factor: Floats
    null_offset: Floats = field(default_factory=lambda: np.zeros(()))

    @cached_property
    def is_linear(self) -> bool:
        """Whether theta is a linear function of tau."""
        is_unscaled = bool(np.all(self.scale_factor == 1))
        return self.link is IDENTITY_LINK or (
            is_unscaled and (self.link is LOG_LINK or not self.shift.any())
        )

    @property
    def slope(self) -> Floats:
        """The derivative of theta with respect to tau, valid only if `is_linear`."""
        return self.scale_factor if self.link is IDENTITY_LINK else np.exp(self.shift)

    def to_theta(self, tau: Floats) -> Floats:
        """Return theta at `tau`."""
        if self.link is not IDENTITY_LINK and self.is_linear:
            return tau * self.slope
        return self.link.inverse(self.to_link_scale(tau))

    def to_link_scale(self, tau: Floats) -> Floats:
        """Return link(theta) at `tau`."""
        distance = self.link.forward(tau) - self.pivot
        scaled_distance = self.scale_factor * np.minimum(
            distance, self.max_scaled_distance
        ) + self._compute_excess(distance, self.max_scaled_distance)
        return scaled_distance + (self.pivot + self.shift)

    def to_tau(self, theta: Floats) -> Floats:
        """Return tau at `theta`, which inverts `to_theta`."""
        if self.link is not IDENTITY_LINK and self.is_linear:
            return theta / self.slope
        scaled_distance = self.link.forward(theta) - (self.pivot + self.shift)
        max_scaled_distance = self.scale_factor * self.max_scaled_distance
        distance = np.minimum(
            scaled_distance, max_scaled_distance
        ) / self.scale_factor + self._compute_excess(scaled_distance, max_scaled_distance)
        return self.link.inverse(distance + self.pivot)

    @property
    def max_scaled_distance(self) -> float:
        """The distance above the pivot, on the link scale, up to which tau is rescaled."""
        return _MAX_SCALED_LOG_DISTANCE if self.link is LOG_LINK else np.inf

    def _compute_excess(
        self, distance: Floats, max_scaled_distance: Floats | float
    ) -> Floats | float:
        return np.maximum(distance - max_scaled_distance, 0) if self.link is LOG_LINK else 0.0

    def take(self, rows: RowSelector) -> "LocationScaleTransform":
        """Return the transform of `rows`."""
        shift = select_broadcast_rows(self.shift, rows)
        stretch = select_broadcast_rows(self.scale_factor, rows)
        null_offset = select_broadcast_rows(self.null_offset, rows)
        return replace(self, shift=shift, scale_factor=stretch, null_offset=null_offset)

    def transform_prior(self, base_prior: Prior) -> Prior:
        """Return the distribution of theta for one row.

        It is exact if `is_linear`. Otherwise each continuous part becomes a histogram of 1,400
        bins.
        """
        if np.all(self.shift == 0) and np.all(self.scale_factor == 1):
            return base_prior
        parts: list[Prior] = []
        for part in base_prior.batch.parts:
            weights = part.weights[:, 0]
            if (transformed := self.transform_component(part.component)) is not None:
                is_discrete = isinstance(transformed, PointMasses)
                parts.append(
                    Discrete(transformed.support()[0][:, 0], weights)
                    if is_discrete
                    else Members.of(transformed, weights)
                )
            else:
                probabilities = _HISTOGRAM_PROBABILITIES
                edges = self.to_theta(Members.of(part.component, weights).quantile(probabilities))
                parts.append(_build_histogram(edges, np.diff(probabilities)))
        part_weights = [part.weights.sum() for part in base_prior.batch.parts]
        return parts[0] if len(parts) == 1 else Mixture(parts, part_weights)

    def transform_component(self, part: Component) -> Component | None:
        """Return `part` in terms of theta, or None if its type is not closed under the map."""
        if isinstance(part, PointMasses):
            return PointMasses(self.to_theta(part.location))
        if not self.is_linear:
            return None
        if isinstance(part, Normals):
            return Normals(self.to_theta(part.mean), part.sd * self.slope)
        if isinstance(part, Uniforms):
            return Uniforms(self.to_theta(part.low), self.to_theta(part.high))
        if isinstance(part, Exponentials):
            return Exponentials(self.to_theta(part.origin), part.scale * self.slope)
        if isinstance(part, Gammas) and self.link is LOG_LINK:
            return Gammas(part.shape, part.rate / self.slope)
        return None


def get_fixed_mode(family: Family) -> float | None:
    """Return the mode that all priors of `family` share, or None if it is not fixed."""
    mode = getattr(family, "mode", None)
    return mode if isinstance(mode, float) else None


def compute_centre(prior: Prior) -> float:
    """Return the mean of `prior`, or its median if the mean is not finite."""
    return prior.mean() if np.isfinite(prior.mean()) else prior.median()


def select_pivot(rows: Data, prior: Prior) -> float:
    """Return the link of the null if `prior` concentrates there, and otherwise of its centre."""
    link, null = LINKS[rows.name], rows.default_null
    if null is None:
        # Half an event keeps the link finite.
        if rows.is_scale_parameter:
            return float(link.forward(np.array(prior.median())))
        total_size = rows.weights @ np.broadcast_to(rows.width() ** -2.0, len(rows))
        return float(
            link.forward(np.array((compute_centre(prior) * total_size + 0.5) / (total_size + 1)))
        )
    low, median, high = prior.quantile(_PIVOT_PROBABILITIES)
    return (
        null
        if low <= null <= high or compute_null_mass(rows, prior) > _MIN_PIVOT_NULL_MASS
        else float(median)
    )


def compute_null_mass(rows: Data, prior: Prior) -> float:
    """Return the mass of `prior` exactly at the likelihood's default null."""
    null, atoms = rows.default_null, prior.batch.atoms
    if null is None or atoms is None:
        return 0.0
    return float(atoms.weights[atoms.component.support()[0] == null].sum())


def standardise_data(data: Data, transform: LocationScaleTransform) -> Data:
    """Return data whose likelihood at tau equals that of `data` at theta, up to a constant."""
    columns: dict[str, Any] = dict(data.columns)
    data_type, precision_name = type(data), PRECISION_ARGUMENTS[data.name]
    if transform.link is IDENTITY_LINK:
        columns["x"] = transform.to_tau(data.get_observations())
        columns["se"] = np.asarray(data.width() / transform.scale_factor)
        if isinstance(data, SelectedNormal):
            columns["se"] = _merge_equal_values(columns["se"])
    elif transform.is_linear and isinstance(data, Gamma):
        columns["mean"] = data.mean / transform.slope
    elif transform.is_linear:
        columns[precision_name] = np.asarray(columns[precision_name] * transform.slope)
    else:
        data_type = _NONLINEAR_TYPES[data.name]
        if isinstance(data, Gamma):
            columns["mean"] = np.where(data.gamma_shape == 0, np.exp(transform.pivot), data.mean)
        columns[precision_name] = np.asarray(
            np.maximum(to_float64(columns[precision_name]), _MIN_EXPOSURE)
        )
        columns["shift"] = np.broadcast_to(transform.shift, len(data))
        columns["scale_factor"] = np.broadcast_to(transform.scale_factor, len(data))
        columns["pivot"] = np.asarray(transform.pivot)
    rows = data_type.from_validated_columns(columns.pop("weights", None), **columns)
    rows.is_all_informative = data.is_all_informative
    return rows


def approximate_standardised_data(
    data: Data, transform: LocationScaleTransform, spread: float
) -> Data:
    """Return informative rows of the same type as `data` that approximate its likelihood in tau.

    They are exact if `transform` is linear. Otherwise their log-likelihoods have the true first and
    second derivatives at the approximate posterior mean, for a prior sd of link(tau) of `spread`.
    """
    if transform.is_linear:
        return standardise_data(data, transform)
    link = transform.link
    bounds = _PROBABILITY_BOUNDS if link is LOGIT_LINK else _RATE_BOUNDS
    centre = np.clip(link.inverse(transform.pivot + transform.shift), *bounds)
    size = data.compute_score_slope(centre)
    prior_size = 1 / (transform.scale_factor * spread) ** 2 / compute_unit_variance(link, centre)
    theta = np.clip((size * data.estimate() + prior_size * centre) / (size + prior_size), *bounds)
    tau = np.clip(transform.to_tau(theta), *bounds)
    size = data.compute_score_slope(theta)
    score = transform.scale_factor * size * (data.estimate() - theta)
    size = (
        transform.scale_factor**2
        * size
        * compute_unit_variance(link, theta)
        / compute_unit_variance(link, tau)
    )
    # If the matching count is outside the support, preserve the score and increase the curvature.
    size = np.maximum(size, -score / tau)
    if link is LOGIT_LINK:
        size = np.maximum(size, score / (1 - tau))
    estimate = np.clip(tau + score / size, *data.support)
    return data.from_score_slopes(estimate, size, tau, theta)


def compute_unit_variance(link: Link, theta: Floats) -> Floats:
    """Return the variance of an estimate with width 1, which equals d theta / d link(theta)."""
    if link is IDENTITY_LINK:
        return np.ones(())
    return theta * (1 - theta) if link is LOGIT_LINK else theta


class NonlinearCounts(Data):
    """Counts or amounts whose theta is nonlinear in tau. They support only posterior integrals."""

    link: ClassVar[Link]
    original_type: ClassVar[type[Data]]

    @cached_property
    def transform(self) -> LocationScaleTransform:
        """The transform from tau to theta."""
        columns = self.columns
        return LocationScaleTransform(
            self.link, float(columns["pivot"]), columns["shift"], columns["scale_factor"]
        )

    @cached_property
    def original_data(self) -> Data:
        """The same rows as measurements of theta."""
        excluded_names = ("shift", "scale_factor", "pivot", "weights")
        columns = {name: v for name, v in self.columns.items() if name not in excluded_names}
        return self.original_type.from_validated_columns(None, **columns)

    def estimate(self) -> Floats:
        return self.transform.to_tau(self.original_data.estimate())

    def log_ratio(self, theta: Floats) -> Floats:
        return self.original_data.log_ratio(self.transform.to_theta(theta))

    def log_peak(self) -> Floats:
        return self.original_data.log_peak()

    def reach(self, drop: Floats | float) -> tuple[Floats, Floats]:
        low, high = self.original_data.reach(drop)
        return self.transform.to_tau(low), self.transform.to_tau(high)

    def possible_rows(self) -> None:
        return None


def _merge_equal_values(values: Floats) -> Floats:
    """Give one value to those that equal the median up to rounding, so that they share tables."""
    if not (is_regular := (values > 0) & (values < np.inf)).any():
        return values
    median = np.median(values[is_regular])
    is_equal = np.abs(values - median) <= _EQUALITY_TOLERANCE * median
    return np.asarray(median) if is_equal.all() else np.where(is_equal, median, values)


def _build_histogram(edges: Floats, masses: Floats) -> Prior:
    """Return a mixture of uniforms. A bin of zero width gives its mass to the next bin."""
    bin_indices = np.flatnonzero(np.diff(edges) > 0)
    if not len(bin_indices):
        return Discrete(edges[:1])
    cumulative_masses = np.append(np.cumsum(masses)[bin_indices[:-1]], masses.sum())
    return Members(
        "uniforms",
        [edges[bin_indices], edges[bin_indices + 1]],
        np.diff(cumulative_masses, prepend=0),
    )


@build_profile.register
def _build_nonlinear_profile(rows: NonlinearCounts) -> LikelihoodProfile:
    transform = rows.transform
    if (lengths := rows.original_data.compute_integration_scale()) is not None:
        return build_generic_profile(
            rows,
            lengths / np.maximum(transform.scale_factor, 1),
            lambda subset, tau: subset.transform.to_theta(tau),
        )
    intercept = transform.pivot + transform.shift - transform.scale_factor * transform.pivot
    return build_count_profile(
        rows, intercept, transform.scale_factor, transform.pivot + transform.max_scaled_distance
    )


class _NonlinearPoisson(NonlinearCounts, Poisson):
    link, original_type = LOG_LINK, Poisson


class _NonlinearBinomial(NonlinearCounts, Binomial):
    link, original_type = LOGIT_LINK, Binomial

    def log_ratio(self, theta: Floats) -> Floats:
        # Computing the failure probability as 1 - theta would lose its digits where theta is near
        # 1.
        logit = self.transform.to_link_scale(theta)
        success_log_ratios = compute_poisson_log_ratio(
            self.successes, self.trials * self.link.inverse(logit)
        )
        return success_log_ratios + compute_poisson_log_ratio(
            self.failures, self.trials * self.link.inverse(-logit)
        )


class _NonlinearNegativeBinomial(NonlinearCounts, NegativeBinomial):
    link, original_type = LOG_LINK, NegativeBinomial


class _NonlinearGamma(NonlinearCounts, Gamma):
    link, original_type = LOG_LINK, Gamma


_NONLINEAR_TYPES: dict[str, type[NonlinearCounts]] = {
    data_type.name: data_type
    for data_type in (
        _NonlinearPoisson,
        _NonlinearBinomial,
        _NonlinearNegativeBinomial,
        _NonlinearGamma,
    )
}
