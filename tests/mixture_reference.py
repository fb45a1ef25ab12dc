"""Brute-force normal and Poisson likelihoods and their maxima, independent of priorfit's code."""

import numpy as np
from scipy import optimize, special, stats

import priorfit as pf

# Number of grid points that are evaluated at a time, which bounds memory use.
GRID_BLOCK_SIZE = 500
# A local maximum of the gradient function above this becomes an atom, with the initial weight.
MIN_CANDIDATE_GRADIENT, INITIAL_WEIGHT = 0.9, 1e-9
# Tolerances near machine precision, so that the optimiser finds any remaining gain.
LBFGS_OPTIONS = {"ftol": 1e-16, "gtol": 1e-12, "maxiter": 300}


def compute_log_likelihood_matrix(data, thetas):
    """Compute log-likelihoods of shape (row_count, theta_count)."""
    if isinstance(data, pf.Normal):
        return stats.norm.logpdf(data.x[:, None], thetas, data.se[:, None])
    return stats.poisson.logpmf(data.counts[:, None], data.exposure[:, None] * thetas)


def compute_log_marginals(data, prior):
    log_joint = compute_log_likelihood_matrix(data, prior.atoms) + np.log(prior.weights)
    return special.logsumexp(log_joint, axis=1)


def compute_total_log_likelihood(data, prior):
    return data.weights @ compute_log_marginals(data, prior)


def build_dense_grid(data, lower=-np.inf, upper=np.inf, points_per_se=12):
    """Build a grid, finer than the standard errors, around the estimate of every row."""
    if isinstance(data, pf.Normal):
        estimate, se = data.x, data.se
    else:
        estimate, se = data.counts / data.exposure, np.sqrt(data.counts + 1) / data.exposure
        lower = max(lower, 0)
    step = 2.0 ** np.floor(np.log2(se / points_per_se))
    offsets = np.arange(-2 * points_per_se, 2 * points_per_se + 1)[:, None]
    return np.unique(np.clip((np.round(estimate / step) + offsets) * step, lower, upper))


def compute_gradient_function(data, prior, thetas):
    """Compute D(theta), which is at most 1 everywhere if and only if `prior` is the NPMLE."""
    log_marginals = compute_log_marginals(data, prior)[:, None]
    proportions = data.weights / data.weights.sum()
    return np.concatenate(
        [
            proportions @ np.exp(compute_log_likelihood_matrix(data, block) - log_marginals)
            for block in np.array_split(thetas, len(thetas) // GRID_BLOCK_SIZE + 1)
        ]
    )


def maximise_log_likelihood(data, prior, lower=-np.inf, upper=np.inf, iteration_count=3):
    """Return the highest log-likelihood that L-BFGS on a grid attains, starting from `prior`."""
    grid = build_dense_grid(data, lower, upper)
    atoms, weights = prior.atoms, prior.weights
    max_log_likelihood = compute_total_log_likelihood(data, prior)
    proportions = data.weights / data.weights.sum()
    for _ in range(iteration_count):
        gradient = compute_gradient_function(data, pf.priors.Discrete(atoms, weights), grid)
        padded = np.pad(gradient, 1)
        is_local_maximum = (gradient >= padded[:-2]) & (gradient >= padded[2:])
        new_atoms = grid[is_local_maximum & (gradient > MIN_CANDIDATE_GRADIENT)]
        atoms = np.append(atoms, new_atoms)
        weights = np.append(weights, np.full(len(new_atoms), INITIAL_WEIGHT))
        log_matrix = compute_log_likelihood_matrix(data, atoms)
        matrix = np.exp(log_matrix - log_matrix.max(axis=1, keepdims=True))

        def compute_loss(sqrt_weights, matrix=matrix):
            density = matrix @ sqrt_weights**2
            loss_gradient = 2 * sqrt_weights * (1 - (proportions / density) @ matrix)
            return sqrt_weights @ sqrt_weights - proportions @ np.log(density), loss_gradient

        result = optimize.minimize(
            compute_loss, weights**0.5, jac=True, method="L-BFGS-B", options=LBFGS_OPTIONS
        )
        weights = result.x**2 / (result.x @ result.x) + 1e-300
        candidate = pf.priors.Discrete(atoms, weights)
        max_log_likelihood = max(max_log_likelihood, compute_total_log_likelihood(data, candidate))
    return max_log_likelihood
