"""Simulated priors for rows of effects, and their exact posteriors, for multivariate.py.

The engine's constants were chosen on the development priors. The held-out priors are only scored.
"""

import itertools
import zlib
from typing import NamedTuple

import numpy as np
from scipy import linalg, special, stats


class Scenario(NamedTuple):
    """A mixture of normals, as (weight, mean, covariance), and the design of its errors."""

    name: str
    components: list
    row_count: int = 2000
    has_equal_errors: bool = True
    correlation: float = 0.0


class Dataset(NamedTuple):
    theta: np.ndarray
    x: np.ndarray
    se: np.ndarray
    correlation: np.ndarray


def build_equicorrelation(order, correlation):
    return correlation + (1 - correlation) * np.eye(order)


def build_autocorrelation(order, correlation):
    return linalg.toeplitz(correlation ** np.arange(order))


def draw_covariance(seed, order, rank):
    loadings = np.random.default_rng(seed).normal(size=(rank, order))
    return loadings.T @ loadings / rank


def build_block(order, columns, correlation=1.0):
    is_member = np.isin(np.arange(order), columns)
    return build_equicorrelation(order, correlation) * np.outer(is_member, is_member)


def build_normal(weight, covariance, mean=0.0):
    return [(weight, mean + np.zeros(len(covariance)), covariance)]


def build_student(weight, covariance, degrees):
    """Approximate a multivariate t by normals at 24 quantiles of its scale, denser in the tail."""
    edges = np.linspace(0, 1, 25) ** 2.5
    scales = degrees / stats.chi2.ppf((edges[1:] + edges[:-1]) / 2, degrees)
    pairs = zip(np.diff(edges), scales, strict=True)
    return [build_normal(weight * share, scale * covariance)[0] for share, scale in pairs]


def add_null(*parts):
    components = [component for part in parts for component in part]
    order, weight = len(components[0][1]), 1 - sum(component[0] for component in components)
    return build_normal(weight, np.zeros((order, order))) + components


def build_masked(weight, covariance, probability):
    """Make each effect zero independently, with 1 - `probability`."""
    components = []
    for mask in map(np.array, itertools.product([0, 1], repeat=len(covariance))):
        share = np.where(mask, probability, 1 - probability).prod()
        components += build_normal(weight * share, covariance * np.outer(mask, mask))
    return components


def list_development_scenarios():
    canonical = add_null(
        build_normal(0.1, 9 * np.ones((5, 5))),
        build_normal(0.1, 9 * np.eye(5)),
        build_normal(0.1, 9 * build_block(5, [0])),
    )
    factors = add_null(*(build_normal(0.08, 6 * draw_covariance(seed, 8, 1)) for seed in range(3)))
    blocks = add_null(
        build_normal(0.1, 6 * build_block(8, range(4))),
        build_normal(0.1, 6 * build_block(8, range(4, 8), 0.8)),
    )
    heavy = add_null(build_student(0.3, 2 * draw_covariance(4, 6, 2), 3))
    wishart = add_null(*(build_normal(0.2, 4 * draw_covariance(seed, 6, 8)) for seed in (5, 6)))
    return [
        Scenario("canonical", canonical),
        Scenario("three factors", factors),
        Scenario("blocks, unequal", blocks, has_equal_errors=False),
        Scenario("t3, rank 2", heavy),
        Scenario("two Wishart, unequal", wishart, has_equal_errors=False),
        Scenario("three factors, correlated", factors, correlation=0.5),
        Scenario("dense, rank 2", build_normal(1, 2 * draw_covariance(7, 6, 2))),
        Scenario("masked", add_null(build_masked(0.3, 9 * build_equicorrelation(5, 0.8), 0.6))),
    ]


def list_held_out_scenarios():
    canonical = add_null(
        build_normal(0.15, 4 * np.ones((10, 10))),
        build_normal(0.05, 6 * build_equicorrelation(10, 0.5)),
        *(build_normal(0.03, 16 * build_block(10, [column])) for column in (2, 7)),
    )
    autoregressive = add_null(build_student(0.25, 3 * build_autocorrelation(10, 0.9), 4))
    cauchy = add_null(
        build_student(0.1, draw_covariance(11, 7, 1), 1.5),
        build_student(0.1, 2 * draw_covariance(12, 7, 3), 2),
    )
    five = add_null(
        *(build_normal(0.06, 5 * draw_covariance(seed, 10, 2)) for seed in range(13, 18))
    )
    nested = add_null(*(build_normal(0.07, 8 * build_block(6, range(k), 0.95)) for k in (2, 4, 6)))
    weak = add_null(build_normal(0.5, 0.6 * draw_covariance(18, 8, 2)))
    shifted = add_null(build_normal(0.3, draw_covariance(19, 5, 2), np.linspace(0.5, 2.5, 5)))
    dense = build_student(1, draw_covariance(20, 8, 3), 5)
    return [
        Scenario("canonical, 10 columns", canonical),
        Scenario("t4, autoregressive", autoregressive),
        Scenario("t1.5 and t2, unequal", cauchy, has_equal_errors=False),
        Scenario("five of rank 2", five),
        Scenario("nested blocks, correlated", nested, correlation=0.5),
        Scenario("weak, unequal", weak, has_equal_errors=False),
        Scenario("non-zero mean", shifted),
        Scenario("dense t5, unequal", dense, has_equal_errors=False),
        Scenario("t4, 500 rows, correlated", autoregressive, 500, False, 0.3),
        Scenario("independent sparse", build_masked(1, 9 * np.eye(5), 0.15)),
    ]


def build_speed_scenario(row_count, order, has_equal_errors):
    components = add_null(
        build_normal(0.08, 9 * np.ones((order, order))),
        build_normal(0.06, 9 * draw_covariance(1, order, 3)),
        build_normal(0.03, 9 * np.eye(order)),
        build_normal(0.03, 16 * build_block(order, [0])),
    )
    name = f"{row_count} x {order}, {'equal' if has_equal_errors else 'unequal'}"
    return Scenario(name, components, row_count, has_equal_errors)


def simulate_data(scenario, repeat=0):
    rng = np.random.default_rng([zlib.crc32(scenario.name.encode()), repeat])
    weights = [component[0] for component in scenario.components]
    labels = rng.choice(len(weights), scenario.row_count, p=weights)
    theta = rng.normal(size=(scenario.row_count, len(scenario.components[0][1])))
    for label, (_, mean, covariance) in enumerate(scenario.components):
        eigenvalues, vectors = np.linalg.eigh(covariance)
        root = vectors * np.sqrt(np.maximum(eigenvalues, 0)) @ vectors.T
        theta[labels == label] = mean + theta[labels == label] @ root * (np.diag(covariance) > 0)
    se = np.ones(theta.shape) if scenario.has_equal_errors else rng.uniform(0.5, 2, theta.shape)
    correlation = build_equicorrelation(theta.shape[1], scenario.correlation)
    errors = rng.normal(size=theta.shape) @ np.linalg.cholesky(correlation).T
    return Dataset(theta, theta + se * errors, se, correlation)


def compute_oracle(scenario, data):
    """Return the posterior weights, means and sds under each component of the true prior."""
    se = data.se[:1] if scenario.has_equal_errors else data.se
    noise = se[:, :, None] * data.correlation * se[:, None, :]
    logs, means, sds = [], [], []
    for weight, mean, covariance in scenario.components:
        precision, residuals = np.linalg.inv(noise + covariance), data.x - mean
        scores = (precision @ residuals[:, :, None])[:, :, 0]
        log_determinant = np.linalg.slogdet(precision)[1]
        logs.append(np.log(weight) + (log_determinant - (scores * residuals).sum(axis=1)) / 2)
        means.append(mean + scores @ covariance)
        variances = np.einsum("nij,nji->ni", covariance @ precision, noise)
        sds.append(np.broadcast_to(np.sqrt(np.maximum(variances, 0)), data.x.shape))
    return special.softmax(logs, axis=0)[:, :, None], np.array(means), np.array(sds)


def summarise_oracle(scenario, data):
    """Return the oracle's posterior means and lfsr."""
    weights, means, sds = compute_oracle(scenario, data)
    is_null = (sds == 0) & (means == 0)
    below = special.ndtr(-means / np.maximum(sds, 1e-100))
    tails = [(weights * np.where(is_null, 1, tail)).sum(axis=0) for tail in (below, 1 - below)]
    return (weights * means).sum(axis=0), np.minimum(*tails)


def simulate_experiments(kind, user_count, effect_share, rng, row_count=600):
    """Return true values, estimates, standard errors and sample sizes from per-user data.

    Each user's four metrics have latent correlation 0.6, and the last never changes. Unless `kind`
    is "normal", the first is binary and the second log-normal. "lift" gives relative changes.
    """
    sizes = np.maximum(user_count * np.exp(rng.normal(0, 0.5, row_count)), 4).astype(int)
    starts, labels = np.cumsum(sizes) - sizes, np.repeat(np.arange(row_count), sizes)
    effects = rng.normal(size=(row_count, 1)) + rng.normal(0, 0.4, (row_count, 4))
    effects *= (rng.random((row_count, 1)) < effect_share) * np.sqrt(18 / user_count)
    effects[:, 3] = 0
    root, arms = np.linalg.cholesky(build_equicorrelation(4, 0.6)), []
    for shifts in (0 * effects, effects):
        values = rng.normal(size=(len(labels), 4)) @ root.T + shifts[labels]
        expected = shifts.copy()
        if kind != "normal":
            values[:, 0], expected[:, 0] = values[:, 0] > 0.8, special.ndtr(shifts[:, 0] - 0.8)
            values[:, 1], expected[:, 1] = (
                np.exp(0.7 * values[:, 1]),
                np.exp(0.7 * shifts[:, 1] + 0.245),
            )
            values[:, 2:], expected[:, 2:] = values[:, 2:] + 5, shifts[:, 2:] + 5
        means = np.add.reduceat(values, starts) / sizes[:, None]
        squares = np.add.reduceat((values - means[labels]) ** 2, starts)
        arms.append((expected, means, squares / (sizes * (sizes - 1))[:, None]))
    (control_expected, control, control_variance), (expected, treated, variance) = arms
    if kind != "lift":
        se = np.sqrt(variance + control_variance)
        return expected - control_expected, treated - control, se, 2 * sizes[:, None]
    control = np.where(control > 0, control, np.nan)
    se = np.sqrt(variance + control_variance * (treated / control) ** 2) / control
    return expected / control_expected - 1, treated / control - 1, se, 2 * sizes[:, None]


def list_calibration_scenarios():
    """Cases whose error correlation is not given to the fit."""
    priors = {
        "all null": build_normal(1, np.zeros((6, 6))),
        "sparse shared": add_null(build_normal(0.2, 6 * build_equicorrelation(6, 0.9))),
        "null at random": add_null(build_masked(0.4, 12 * build_equicorrelation(6, 0.7), 0.5)),
        "dense independent": build_normal(1, 1.5 * np.eye(6)),
        "dense shared": build_normal(1, 2 * build_equicorrelation(6, 0.7)),
    }
    return [
        Scenario(
            f"{name}, {'equal' if is_equal else 'unequal'}, {correlation}",
            prior,
            600,
            is_equal,
            correlation,
        )
        for name, prior in priors.items()
        for is_equal in (True, False)
        for correlation in (0.0, 0.5)
    ]
