"""The rows' priors in a form whose cost does not depend on the number of their members.

Totals and comparisons within groups evaluate the likelihood on a discretised prior.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from priorfit.data.base import Data
from priorfit.numerics.arrays import (
    Floats,
    exponentiate_differences,
)
from priorfit.priors import Prior

# The knots of a `PriorTable` are the quantiles at these normal scores and the members' means. Each
# gap between them is subdivided, so that the density changes by a few percent across a bin.
_KNOT_SCORES = np.linspace(-6, 6, 49)
_SUBDIVISIONS = np.arange(6) / 6
# At most this many members add a knot, which bounds the cost for a prior with very many members.
_MAX_MEMBER_KNOTS = 256


class GridPosteriors(NamedTuple):
    """Posteriors on the cells of a grid."""

    #: Each row's cdf at the edges, of shape (edge_count, row_count).
    cdfs: Floats
    #: A typical value in each cell, of shape (edge_count - 1, column_count).
    centres: Floats
    #: Each row's mean on the grid, by which its accuracy can be checked.
    means: Floats


class PriorTable(NamedTuple):
    """A prior as a histogram. Each atom is a bin with the width of one float spacing."""

    knots: Floats
    cdf: Floats
    #: The partial first moment about `origin` at each knot.
    moments: Floats
    origin: float

    @classmethod
    def from_prior(cls, prior: Prior) -> Self:
        """Tabulate `prior`."""
        quantiles = np.asarray(prior.quantile(special.ndtr(_KNOT_SCORES)))
        means = np.concatenate([c.compute_moments()[0].ravel() for _, c in prior.batch.parts])
        knots = np.union1d(quantiles, means[:: len(means) // _MAX_MEMBER_KNOTS + 1])
        knots = knots[np.isfinite(knots)]
        knots = np.append(knots[:-1] + np.outer(_SUBDIVISIONS, np.diff(knots)), knots[-1])
        if (atoms := prior.batch.atoms) is not None:
            locations = atoms.component.support()[0].ravel()
            knots = np.concatenate([knots, locations, np.nextafter(locations, -np.inf)])
        knots = np.unique(knots)
        cdf, origin = np.maximum.accumulate(prior.cdf(knots)), float(np.median(quantiles))
        moments = np.cumsum(np.diff(cdf) * ((knots[1:] + knots[:-1]) / 2 - origin))
        return cls(knots, cdf, np.append(0, moments), origin)

    def compute_cells(self, edges: Floats) -> tuple[Floats, Floats]:
        """Return the mass and the mean of each cell between `edges`, which increase on axis 0."""
        clipped = np.clip(edges, self.knots[0], self.knots[-1])
        bins = np.maximum(np.searchsorted(self.knots, clipped.T).T - 1, 0)
        starts, next_bins = self.knots[bins], np.minimum(bins + 1, len(self.knots) - 1)
        cdf = self.cdf[bins]
        with np.errstate(invalid="ignore", divide="ignore"):
            fractions = (clipped - starts) / (self.knots[next_bins] - starts)
            increments = (self.cdf[next_bins] - cdf) * fractions
            moments = self.moments[bins] + increments * ((clipped + starts) / 2 - self.origin)
            masses = np.fmax(np.diff(cdf + increments, axis=0), 0)
            means = np.diff(moments, axis=0) / masses + self.origin
        return masses, np.fmin(np.fmax(means, edges[:-1]), edges[1:])

    def compute_posteriors(
        self, data: Data, edges: Floats, to_theta: Callable[[Floats], Floats] = np.asarray
    ) -> GridPosteriors:
        """Return the posteriors of informative rows, with the means of `to_theta`.

        Row i uses column ``i % column_count`` of `edges`. Mass outside the edges is ignored.
        """
        masses, centres = self.compute_cells(edges)
        shape = len(masses), -1, edges.shape[1]
        with np.errstate(divide="ignore", invalid="ignore"):
            row_centres = np.tile(np.clip(centres, *data.support), len(data) // edges.shape[1])
            log_joints = data.log_ratio(row_centres).reshape(shape)
            log_joints += np.log(masses)[:, None]
            joints = exponentiate_differences(log_joints, log_joints.max(axis=0))
            joints = joints.reshape(len(masses), -1)
            cdfs = np.empty((len(edges), len(data)))
            cdfs[0] = 0
            for index, values in enumerate(joints):
                np.add(cdfs[index], values, out=cdfs[index + 1])
            factors = 1 / cdfs[-1]
            cdfs *= factors
            means = np.einsum("cn,cn->n", joints, to_theta(row_centres)) * factors
        return GridPosteriors(cdfs, centres, means)


def find_main_atom(prior: Prior, default: float) -> float:
    """Return the location of the largest point mass of `prior`, or `default` if it has none."""
    if (atoms := prior.batch.atoms) is None:
        return default
    return float(atoms.component.support()[0].flat[atoms.weights.argmax()])


class RowPriors:
    """Rows whose theta is an increasing function of tau, which has the prior `base_prior`.

    In this base class tau equals theta. `PosteriorSource.build_row_priors` returns an instance.

    Parameters
    ----------
    data : Data
        The rows.
    base_prior : Prior
        The fitted prior of tau.
    get_blurred_prior : callable, optional
        Returns the same prior with the spread that the fitted rows cannot exclude.
    is_exact : bool, default False
        Whether this description reproduces the source's posteriors. Otherwise it serves only to
        estimate the error that the fitted prior adds to a total.
    """

    def __init__(
        self,
        data: Data,
        base_prior: Prior,
        get_blurred_prior: Callable[[], Prior] | None = None,
        *,
        is_exact: bool = False,
    ) -> None:
        self.data, self.base_prior, self.is_exact = data, base_prior, is_exact
        self.get_blurred_prior = get_blurred_prior or (lambda: base_prior)

    def compute_peak_locations(self) -> Floats:
        """Return the theta of the main point mass or peak of each row's prior, or any constant."""
        return np.array(find_main_atom(self.base_prior, 0.0))

    def standardise_rows(self) -> tuple[Data, Floats]:
        """Return the rows as measurements of tau, and the derivative of theta by tau at each."""
        return self.data, np.ones(())

    def compute_coefficient_loadings(self, multipliers: Floats, moments: Floats) -> Floats:
        """Return the loadings of a total on the estimation errors of any other parameters.

        The total is the sum of `multipliers` times theta, and `moments` holds each row's posterior
        mean and sd. The errors are independent and standard normal, so the squared norm of the
        result is their contribution to the total's variance. The result must be linear in
        `multipliers`, and its length must not depend on the rows, so that partitions can be added.
        """
        return np.zeros(0)

    def compute_grid_posteriors(
        self, edges: Floats, get_table: Callable[[Prior], PriorTable]
    ) -> GridPosteriors:
        """Return what `PriorTable.compute_posteriors` does. It requires `is_exact`."""
        return get_table(self.base_prior).compute_posteriors(self.data, edges)
