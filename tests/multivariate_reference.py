"""Dense posteriors of a mixture of multivariate normals, one row at a time, and simulated rows."""

import numpy as np
from scipy import special, stats


def build_equicorrelation(order, correlation):
    return correlation + (1 - correlation) * np.eye(order)


def draw_errors(rng, se, correlation):
    root = np.linalg.cholesky(build_equicorrelation(se.shape[1], correlation))
    return se * (rng.normal(size=se.shape) @ root.T)


def draw_shared_effects(rng, row_count, loadings, share=0.3):
    return rng.normal(0, 3, (row_count, 1)) * (rng.random((row_count, 1)) < share) * loadings


def compute_row_posterior(components, x, error_covariance):
    """Return the log marginal, and each component's probability, mean and covariance.

    `components` holds (weight, mean, covariance). A NaN in `x` is a missing cell.
    """
    observed = np.flatnonzero(~np.isnan(x))
    logs, means, covariances = [], [], []
    for weight, mean, covariance in components:
        total = (covariance + error_covariance)[np.ix_(observed, observed)]
        gain = covariance[:, observed] @ np.linalg.inv(total)
        logs.append(np.log(weight))
        if len(observed):
            logs[-1] += stats.multivariate_normal.logpdf(x[observed], mean[observed], total)
        means.append(mean + gain @ (x - mean)[observed])
        covariances.append(covariance - gain @ covariance[observed])
    return special.logsumexp(logs), special.softmax(logs), np.array(means), np.array(covariances)


def compute_mixture_moments(probabilities, means, covariances):
    mean = probabilities @ means
    spread = (means - mean).T * probabilities @ (means - mean)
    return mean, spread + np.tensordot(probabilities, covariances, 1)


def score_discoveries(signed_lfsr, theta):
    """Return the numbers of false and of correct signs among the cells of s-value at most 0.05."""
    lfsr = np.abs(signed_lfsr).ravel()
    order = np.argsort(lfsr)
    selected = order[np.cumsum(lfsr[order]) <= 0.05 * np.arange(1, len(lfsr) + 1)]
    is_correct = (np.copysign(1, signed_lfsr) * theta).ravel()[selected] > 0
    return np.count_nonzero(~is_correct), np.count_nonzero(is_correct)
