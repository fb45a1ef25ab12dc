"""Transformation of posterior mixtures from tau to theta."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from priorfit.covariates.scores import compute_theta_moments
from priorfit.covariates.transform import LocationScaleTransform, NonlinearCounts
from priorfit.numerics.arrays import Floats, Indices, RowSelector
from priorfit.numerics.quadrature import LEGENDRE_WEIGHTS
from priorfit.posteriors.decisions.losses import compute_partial_moment
from priorfit.posteriors.integration.panel_integrals import QuadratureComponent
from priorfit.posteriors.integration.panels import iterate_panels
from priorfit.priors.components import Component, PointMasses
from priorfit.priors.mixture_batch import MixtureBatch, WeightedComponent


def transform_mixtures(batch: MixtureBatch, transform: LocationScaleTransform) -> MixtureBatch:
    """Return each row's mixture for tau as a mixture for theta."""
    return MixtureBatch(
        [
            WeightedComponent(
                weights,
                transform.transform_component(component)
                or _TransformedComponent(component, transform),
            )
            for weights, component in batch.parts
        ]
    )


def add_atom(batch: MixtureBatch, location: float, probabilities: Floats) -> MixtureBatch:
    """Mix each row's mixture with an atom at `location` that has the row's probability."""
    parts = [
        WeightedComponent(part_weights * (1 - probabilities), component)
        for part_weights, component in batch.drop_atoms().parts
    ]
    weights, locations = probabilities[None], np.full((1, 1), location)
    if batch.atoms is not None:
        atom_locations = np.broadcast_to(
            batch.atoms.component.support()[0], batch.atoms.weights.shape
        )
        locations = np.vstack([np.full(len(probabilities), location), atom_locations])
        order = np.argsort(locations, axis=0, kind="stable")
        weights = np.vstack([weights, batch.atoms.weights * (1 - probabilities)])
        weights, locations = (np.take_along_axis(table, order, 0) for table in (weights, locations))
    return MixtureBatch([WeightedComponent(weights, PointMasses(locations)), *parts])


@dataclass(frozen=True, eq=False)
class _TransformedComponent(Component):
    """A continuous component of tau, in terms of theta."""

    tau_component: Component
    transform: LocationScaleTransform

    def support(self) -> tuple[Floats, Floats]:
        low, high = self.tau_component.support()
        return self.transform.to_theta(low), np.where(
            high == np.inf, high, self.transform.to_theta(high)
        )

    def compute_moments(self) -> tuple[Floats, Floats]:
        return self._moments

    def log_pdf(self, t: Floats) -> Floats:
        link, tau = self.transform.link, self.transform.to_tau(t)
        with np.errstate(invalid="ignore"):
            log_jacobian = link.log_jacobian(link.forward(tau)) - link.log_jacobian(link.forward(t))
        is_scaled = link.forward(tau) - self.transform.pivot <= self.transform.max_scaled_distance
        log_jacobian = np.nan_to_num(log_jacobian) - is_scaled * np.log(self.transform.scale_factor)
        return self.tau_component.log_pdf(tau) + log_jacobian

    def cdf(self, t: Floats) -> Floats:
        return self.tau_component.cdf(self.transform.to_tau(t))

    def sf(self, t: Floats) -> Floats:
        return self.tau_component.sf(self.transform.to_tau(t))

    def quantile(self, q: Floats, upper: bool = False) -> Floats:
        return self.transform.to_theta(self.tau_component.quantile(q, upper))

    def take(self, members: RowSelector, rows: RowSelector) -> Self:
        return type(self)(self.tau_component.take(members, rows), self.transform.take(rows))

    def select_members(self, members: Indices, rows: Indices) -> Self:
        return type(self)(
            self.tau_component.select_members(members, rows), self.transform.take(rows)
        )

    @cached_property
    def _moments(self) -> tuple[Floats, Floats]:
        transform, tau_component = self.transform, self.tau_component
        if not isinstance(tau_component, QuadratureComponent) or not isinstance(
            tau_component.integrals.data, NonlinearCounts
        ):
            mean, variance = tau_component.compute_moments()
            return transform.to_theta(mean), variance * transform.slope**2
        rows = tau_component.integrals.data.take(tau_component.rows)
        mean, variance = compute_theta_moments(
            rows, None, [tau_component.integrals.prior], transform
        )[:, None]
        return mean, variance


@compute_partial_moment.register
def _compute_transformed_partial_moment(
    part: _TransformedComponent, t: Floats, upper: bool
) -> Floats | None:
    tau_component, transform = part.tau_component, part.transform
    if transform.is_linear:
        moments = compute_partial_moment(tau_component, transform.to_tau(t), upper)
        return None if moments is None else moments * transform.slope
    if not isinstance(tau_component, QuadratureComponent):
        return None
    integrals, t = tau_component.integrals, np.broadcast_to(t, tau_component.rows.shape)
    v, end = integrals.prior.link.forward(transform.to_tau(t)), np.full(len(t), np.inf)
    log_totals, sums = integrals.log_total[tau_component.rows], np.zeros(len(t))
    for panels in iterate_panels(
        integrals.data.take(tau_component.rows), integrals.prior, (v, end) if upper else (-end, v)
    ):
        row_indices = panels.row
        distances = np.abs(transform.take(row_indices).to_theta(panels.thetas) - t[row_indices])
        relative_units = np.exp(panels.log_scale - log_totals[row_indices])
        sums += np.bincount(
            row_indices, relative_units * (LEGENDRE_WEIGHTS @ (panels.values * distances)), len(t)
        )
    return sums[None]
