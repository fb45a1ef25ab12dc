"""Simulated tables whose true values depend on precision, or only appear to.

Each simulator takes a random generator and returns a `Table`.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

import priorfit as pf


class Table(NamedTuple):
    """Estimates, their true values, and the group within which calibration is also checked."""

    data: pf.Normal
    theta: np.ndarray
    group: np.ndarray


def draw_table(rng, theta, se, group=None):
    """Add normal noise to `theta`. The default groups are the terciles of `se`."""
    if group is None:
        group = np.searchsorted(np.quantile(se, [1 / 3, 2 / 3]), se)
    return Table(pf.Normal(rng.normal(theta, se), se), theta, group)


def simulate_metrics(rng, metrics, se_ratio=2.5):
    """Simulate `metrics` of (row count, unit, null proportion, mean / unit, sd / unit)."""
    group = np.repeat(np.arange(len(metrics)), [metric[0] for metric in metrics])
    _, unit, null_proportion, mean, sd = np.array(metrics)[group].T
    se = unit * se_ratio ** rng.uniform(-0.5, 0.5, len(group))
    theta = unit * rng.normal(mean, sd) * (rng.random(len(group)) >= null_proportion)
    return draw_table(rng, theta, se, group)


def simulate_random_metrics(rng, se_ratio=2.5):
    """Simulate two to six dense, sparse or null metrics, with units at least tenfold apart."""
    units = 10 ** np.cumsum(rng.uniform(1, 1.7, rng.integers(2, 7))) / 1000
    metrics = [
        (
            rng.integers(60, 500),
            unit,
            rng.choice([0, 0, 0.5, 0.9, 1]),
            rng.choice([0, 1, 3, 10]) * rng.normal(),
            rng.choice([0.3, 1, 3]),
        )
        for unit in units
    ]
    return simulate_metrics(rng, metrics, se_ratio)


def simulate_metric_shapes(rng):
    """Simulate three metrics whose true values are heavy-tailed, bimodal and skewed."""
    group = np.repeat(np.arange(3), 400)
    samples = [
        rng.standard_t(2, 400),
        rng.normal(rng.choice([-3, 3], 400), 0.3),
        rng.exponential(2, 400),
    ]
    unit = 30.0**group
    return draw_table(
        rng, unit * np.concatenate(samples), unit * rng.uniform(0.6, 1.6, 1200), group
    )


def simulate_heavy_tails(rng, df, row_count=400):
    """Simulate three metrics whose true values are Student t, with no null row."""
    group = np.repeat(np.arange(3), row_count)
    unit = 30.0**group
    theta = unit * np.array([0.5, 1, 2])[group] * rng.standard_t(df, len(group))
    return draw_table(rng, theta, unit * rng.uniform(0.6, 1.6, len(group)), group)


def simulate_two_precisions(rng, row_count=6400, shift=2.0):
    is_precise = rng.random(row_count) < 0.5
    se = np.sqrt(np.where(is_precise, 0.1, 0.5))
    return draw_table(rng, rng.normal(shift * is_precise, se), se, 1 * is_precise)


def simulate_power_law(rng, row_count, decades, power, mean, sd, null_proportion=0.0):
    """Simulate rows whose non-null true values are se**power * N(mean, sd**2)."""
    se = 10 ** (decades * rng.uniform(-0.5, 0.5, row_count))
    is_non_null = rng.random(row_count) >= null_proportion
    return draw_table(rng, se**power * rng.normal(mean, sd, row_count) * is_non_null, se)


def simulate_null_curve(rng, compute_non_null_proportion, mean, sd, row_count=2000, power=0):
    """Simulate rows whose non-null proportion is a function of log(se)."""
    log_se = rng.uniform(np.log(0.3), np.log(3), row_count)
    is_non_null = rng.random(row_count) < compute_non_null_proportion(log_se)
    theta = np.exp(power * log_se) * rng.normal(mean, sd, row_count) * is_non_null
    return draw_table(rng, theta, np.exp(log_se))


def simulate_blocks(rng, block_count, block_size, effect_sd, log_se_sd=0.4, correlation=0.8):
    """Simulate blocks of rows with equal true values, correlated noise and nearly equal se."""
    block = np.repeat(np.arange(block_count), block_size)
    se = np.exp(log_se_sd * (rng.normal(size=block_count)[block] + rng.normal(0, 0.02, len(block))))
    theta = rng.normal(0, effect_sd, block_count)[block]
    noise = np.sqrt(correlation) * rng.normal(size=block_count)[block]
    noise += np.sqrt(1 - correlation) * rng.normal(size=len(block))
    return Table(pf.Normal(theta + se * noise, se), theta, np.zeros(len(block), int))


def build_step_function(threshold, below, above):
    return lambda log_se: np.where(log_se < threshold, below, above)


def build_logistic_function(intercept, slope):
    return lambda log_se: special.expit(intercept + slope * log_se)


def bind_arguments(simulate, *args, **kwargs):
    return lambda rng: simulate(rng, *args, **kwargs)


SCENARIOS = {
    "two_precisions": simulate_two_precisions,
    "two_precisions_small": bind_arguments(simulate_two_precisions, 400, -3.0),
    "proportional": bind_arguments(simulate_power_law, 300, 2, 1, 2, 0.5),
    "proportional_wide": bind_arguments(simulate_power_law, 1000, 5, 1, -1, 1),
    "proportional_sparse": bind_arguments(simulate_power_law, 1500, 3, 1, 3, 1, 0.8),
    "proportional_root": bind_arguments(simulate_power_law, 1000, 2, 0.5, 3, 0.7),
    "metrics_same_shape": bind_arguments(
        simulate_metrics, [(300, unit, 0, 0.5, 1) for unit in (1, 5, 100)]
    ),
    "metrics_opposite": bind_arguments(
        simulate_metrics, [(300, 1, 0, 3, 1), (300, 30, 0, -2, 0.5)]
    ),
    "metrics_precise_null": bind_arguments(
        simulate_metrics, [(300, 1, 1, 0, 0), (300, 20, 0, 2, 1)]
    ),
    "metrics_noisy_null": bind_arguments(simulate_metrics, [(300, 1, 0, 2, 1), (300, 20, 1, 0, 0)]),
    "metrics_middle_null": bind_arguments(
        simulate_metrics, [(300, 0.01, 0, 2, 2), (300, 1, 1, 0, 0), (300, 50, 0.8, 0, 4)]
    ),
    "metrics_all_null": bind_arguments(
        simulate_metrics, [(200, unit, 1, 0, 0) for unit in (1, 20, 1000)]
    ),
    "metrics_weak": bind_arguments(
        simulate_metrics, [(200, unit, 0, 0, 0.4) for unit in (1, 20, 1000)]
    ),
    "metrics_small_group": bind_arguments(
        simulate_metrics, [(1000, 1, 0.5, 0, 2), (15, 100, 0, 3, 1)]
    ),
    "metrics_large": bind_arguments(
        simulate_metrics, [(8000, 1, 0.9, 2, 1), (8000, 15, 0, -1, 0.5), (8000, 400, 1, 0, 0)]
    ),
    "metrics_shapes": simulate_metric_shapes,
    "metrics_heavy": bind_arguments(simulate_heavy_tails, 2),
    "metrics_heavy_large": bind_arguments(simulate_heavy_tails, 4, 4000),
    "metrics_weak_sparse": bind_arguments(
        simulate_metrics, [(1000, 1, 0.7, 1.5, 0.5), (1000, 20, 0, 0, 3), (500, 400, 0.9, -3, 1)]
    ),
    "metrics_random": simulate_random_metrics,
    "metrics_overlapping": bind_arguments(simulate_random_metrics, 20),
    "null_step": bind_arguments(simulate_null_curve, build_step_function(0, 0.8, 0.02), 2, 1),
    "null_step_reversed": bind_arguments(
        simulate_null_curve, build_step_function(0, 0.02, 0.8), 3, 1
    ),
    "null_step_early": bind_arguments(
        simulate_null_curve, build_step_function(-0.7, 0.9, 0.0), 2, 1
    ),
    "null_step_symmetric": bind_arguments(
        simulate_null_curve, build_step_function(0.3, 0.05, 0.7), 0, 5
    ),
    "null_smooth": bind_arguments(simulate_null_curve, build_logistic_function(-1, -2.5), 2, 1),
    "null_smooth_reversed": bind_arguments(
        simulate_null_curve, build_logistic_function(-1, 2.5), 3, 1
    ),
    "null_smooth_symmetric": bind_arguments(
        simulate_null_curve, build_logistic_function(-1, -2), 0, 4
    ),
    "null_smooth_scaled": bind_arguments(
        simulate_null_curve, build_logistic_function(-1, -2), 3, 1, power=1
    ),
    "null_smooth_small": bind_arguments(
        simulate_null_curve, build_logistic_function(-1, -2.5), 2, 1, 300
    ),
    "blocks": bind_arguments(simulate_blocks, 100, 10, 0.4),
    "blocks_null": bind_arguments(simulate_blocks, 100, 10, 0.0),
    "blocks_long": bind_arguments(simulate_blocks, 60, 50, 0.5),
    "blocks_short": bind_arguments(simulate_blocks, 300, 3, 0.5),
    "blocks_similar_se": bind_arguments(simulate_blocks, 100, 10, 0.5, 0.03),
}
