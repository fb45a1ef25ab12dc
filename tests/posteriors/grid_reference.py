"""Reference posteriors on a fine grid, from SciPy's distributions."""

from typing import Any, NamedTuple

import numpy as np
from scipy import stats

import priorfit as pf
from priorfit import priors
from priorfit.priors.components import Normals

X, SE = np.array([-1.5, 0.2, 0.3, 2.5, 4.0]), np.array([1.0, 0.05, 2.0, 0.7, 1.5])
COUNTS, SIZES = np.array([0, 1, 4, 9, 3]), np.array([2, 5, 6, 12, 40])
S2, DF = np.array([0.3, 0.8, 1.0, 2.5, 6.0]), np.array([3, 8, 30, 5, 12])
# An informative, a missing, an exact and an uninformative row.
SPECIAL_ROWS = pf.Normal([1.0, np.nan, 2.0, 5.0], se=[1, 1, 0, np.inf])
CENTRES = np.linspace(-3, 4, 70)

# Each entry has the data, the observations, and their distribution given a column of thetas.
LIKELIHOODS = {
    "normal": (pf.Normal(X, SE), X, lambda t: stats.norm(t, SE)),
    "t": (pf.StudentT(X, SE, 5), X, lambda t: stats.t(5, t, SE)),
    "poisson": (pf.Poisson(COUNTS, SIZES), COUNTS, lambda t: stats.poisson(t * SIZES)),
    "binomial": (pf.Binomial(COUNTS, SIZES), COUNTS, lambda t: stats.binom(SIZES, t)),
    "variance": (pf.Variance(S2, DF), S2, lambda t: stats.gamma(DF / 2, scale=2 * t / DF)),
}
REAL_GRID, UNIT_GRID = np.linspace(-15, 15, 30_001), np.linspace(0, 1, 20_001)
POSITIVE_GRID = np.geomspace(1e-6, 1e4, 30_001)
# Each entry has the likelihood, the prior, the grid's edges, the continuous cdf and the atoms.
CASES = {
    "conjugate": ("normal", priors.Normal(0.5, 2), REAL_GRID, stats.norm(0.5, 2).cdf, {}),
    "atoms": (
        "normal",
        priors.Discrete([0, 0.3, 3]),
        REAL_GRID,
        np.zeros_like,
        {0: 1, 0.3: 1, 3: 1},
    ),
    "spike and slab": (
        "normal",
        priors.Mixture([priors.Discrete([0]), priors.Laplace(0, 2)], [0.5, 0.5]),
        REAL_GRID,
        stats.laplace(0, 2).cdf,
        {0: 1},
    ),
    "uniform": ("normal", priors.Uniform(-1, 3), REAL_GRID, stats.uniform(-1, 4).cdf, {}),
    "kernels": (
        "normal",
        priors.Members.of(Normals(CENTRES[:, None], np.full((70, 1), 0.2)), np.ones(70)),
        REAL_GRID,
        lambda t: stats.norm.cdf(t[:, None], CENTRES, 0.2).sum(axis=1),
        {},
    ),
    "t": ("t", priors.Normal(0, 2), REAL_GRID, stats.norm(0, 2).cdf, {}),
    "gamma": ("poisson", priors.Gamma(1.5, 2), POSITIVE_GRID, stats.gamma(1.5, scale=0.5).cdf, {}),
    "flat rate": ("poisson", priors.Uniform(0, 1), UNIT_GRID, lambda t: t, {}),
    "beta": ("binomial", priors.Beta(2, 3), UNIT_GRID, stats.beta(2, 3).cdf, {}),
    "variance": (
        "variance",
        priors.InverseGamma(4, 5),
        POSITIVE_GRID,
        stats.invgamma(4, scale=5).cdf,
        {},
    ),
}


class GridPosterior(NamedTuple):
    """`theta` is an increasing column, and `mass` has a column of probabilities for each row."""

    post: pf.Posterior
    theta: np.ndarray
    mass: np.ndarray
    is_atom: np.ndarray
    observed: np.ndarray
    sampling_distribution: Any


def compute_grid_posterior(case):
    """Return the library's posterior and the reference posterior for a key of `CASES`."""
    likelihood, prior, edges, cdf, atoms = CASES[case]
    data, observed, build_distribution = LIKELIHOODS[likelihood]
    theta = np.append((edges[1:] + edges[:-1]) / 2, list(atoms))
    order = np.argsort(theta)
    mass = np.append(np.diff(cdf(edges)), list(atoms.values()))[order, None]
    sampling_distribution = build_distribution(theta[order, None])
    mass = mass * (
        sampling_distribution.pmf
        if hasattr(sampling_distribution, "pmf")
        else sampling_distribution.pdf
    )(observed)
    is_atom = (order >= len(edges) - 1)[:, None]
    post = pf.posterior(data, prior)
    return GridPosterior(
        post, theta[order, None], mass / mass.sum(axis=0), is_atom, observed, sampling_distribution
    )


def compute_win_matrix(reference):
    """Return the matrix of P(theta i > theta j), for independent draws."""
    below = np.cumsum(reference.mass, axis=0) - reference.mass * np.where(reference.is_atom, 1, 0.5)
    return reference.mass.T @ below
