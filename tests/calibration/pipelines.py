"""Estimates and standard errors computed from simulated raw data, as users compute them."""

from functools import partial

import numpy as np
from scipy import special

import priorfit as pf
from calibration.scoring import Replicate

# Rows in each simulated table.
ROW_COUNT = 600


def draw_sizes(rng, median, log_sd, minimum=2):
    sizes = np.rint(median * np.exp(rng.normal(0, log_sd, ROW_COUNT)))
    return np.maximum(sizes, minimum).astype(int)


def draw_effects(rng, sd, proportion=1.0):
    return rng.normal(0, sd, ROW_COUNT) * (rng.random(ROW_COUNT) < proportion)


def summarise_samples(sizes, draw_values):
    """Return each row's sample mean and its usual standard error."""
    row_index = np.repeat(np.arange(len(sizes)), sizes)
    values = draw_values(row_index)
    mean = np.bincount(row_index, values) / sizes
    sum_of_squares = np.bincount(row_index, (values - mean[row_index]) ** 2)
    return mean, np.sqrt(sum_of_squares / (sizes - 1) / sizes)


def build_normal(x, se, sizes, with_sizes):
    return pf.Normal(x, se, sample_size=sizes) if with_sizes else pf.Normal(x, se)


def simulate_rates(rng, effect_sd, median_count):
    theta = 0.01 * np.exp(draw_effects(rng, effect_sd))
    exposure = draw_sizes(rng, 100 * median_count, 0.4)
    counts = rng.poisson(theta * exposure)
    return Replicate(pf.Normal(counts / exposure, np.sqrt(counts) / exposure), theta, 0.01)


def simulate_proportions(rng, centre, logit_sd, size_sd, size_slope=0.0, with_sizes=False):
    sizes = draw_sizes(rng, 400, size_sd, 60)
    offsets = draw_effects(rng, logit_sd) + size_slope * np.log(sizes / 400)
    theta = np.where(offsets == 0, centre, special.expit(special.logit(centre) + offsets))
    x = rng.binomial(sizes, theta) / sizes
    data = build_normal(x, np.sqrt(x * (1 - x) / sizes), sizes, with_sizes)
    return Replicate(data, theta, centre, max_error_ratio=0.35 if size_slope else 1.0)


def simulate_log_odds_ratios(rng, effect_sd):
    theta, sizes = draw_effects(rng, effect_sd, 0.2), draw_sizes(rng, 200, 0.3)
    exposed = rng.binomial(sizes, special.expit(special.logit(0.1) + theta))
    unexposed = rng.binomial(10 * sizes, 0.1)
    cells = np.array([exposed, sizes - exposed, unexposed, 10 * sizes - unexposed]) + 0.5
    return Replicate(
        pf.Normal([1, -1, -1, 1] @ np.log(cells), np.sqrt(np.sum(1 / cells, 0))), theta
    )


def simulate_odds_ratios(rng):
    theta, sizes = np.exp(draw_effects(rng, 0.15)), draw_sizes(rng, 400, 0.3)
    exposed, unexposed = rng.binomial(sizes, theta / (theta + 4)), rng.binomial(sizes, 0.2)
    cells = np.array([exposed, sizes - exposed, unexposed, sizes - unexposed])
    x = np.exp([1, -1, -1, 1] @ np.log(cells))
    return Replicate(pf.Normal(x, x * np.sqrt(np.sum(1 / cells, 0))), theta, 1.0)


def simulate_risk_differences(rng):
    baseline, sizes = rng.uniform(0.01, 0.1, ROW_COUNT), draw_sizes(rng, 2000, 0.5)
    theta = baseline * draw_effects(rng, 0.25, 0.3).clip(-0.9)
    treated = rng.binomial(sizes, baseline + theta) / sizes
    control = rng.binomial(9 * sizes, baseline) / (9 * sizes)
    se = np.sqrt((treated * (1 - treated) + control * (1 - control) / 9) / sizes)
    return Replicate(pf.Normal(treated - control, se), theta)


def simulate_lifts(rng, effect_sd, size_sd):
    theta, sizes = draw_effects(rng, effect_sd, 0.3), draw_sizes(rng, 8000, size_sd, 1000)
    control, treated = rng.binomial(sizes, 0.04), rng.binomial(sizes, 0.04 * (1 + theta))
    ratio = treated / control
    return Replicate(
        pf.Normal(ratio - 1, ratio * np.sqrt(1 / control + 1 / treated - 2 / sizes)), theta
    )


def simulate_revenue_lifts(rng, effect_sd):
    theta, sizes = draw_effects(rng, effect_sd, 0.3), draw_sizes(rng, 600, 0.3)

    def draw_revenue(row_index):
        return rng.lognormal(0, 0.8, len(row_index)) * (rng.random(len(row_index)) < 0.3)

    control, control_se = summarise_samples(sizes, draw_revenue)
    treated, treated_se = (1 + theta) * np.array(summarise_samples(sizes, draw_revenue))
    ratio = treated / control
    se = ratio * np.hypot(control_se / control, treated_se / treated)
    return Replicate(pf.Normal(ratio - 1, se), theta)


def simulate_correlations(rng, effect_sd):
    theta = 0.5 + draw_effects(rng, effect_sd).clip(-0.4, 0.4)
    sizes = draw_sizes(rng, 60, 0.3, 20)
    # Bartlett's decomposition of the sample covariance matrix.
    slope = theta / np.sqrt(1 - theta**2) * np.sqrt(rng.chisquare(sizes - 1))
    t = (slope + rng.normal(size=ROW_COUNT)) / np.sqrt(rng.chisquare(sizes - 2))
    x = t / np.sqrt(1 + t**2)
    return Replicate(pf.Normal(x, (1 - x**2) / np.sqrt(sizes - 1)), theta, 0.5)


def simulate_hedges_g(rng):
    theta, sizes = 0.6 + draw_effects(rng, 0.25), draw_sizes(rng, 20, 0.3, 8)
    df = 2 * sizes - 2
    d = rng.normal(theta, np.sqrt(2 / sizes)) / np.sqrt(rng.chisquare(df) / df)
    x = d * (1 - 3 / (4 * df - 1))
    return Replicate(pf.Normal(x, np.sqrt(2 / sizes + x**2 / (4 * sizes))), theta)


def simulate_standard_deviations(rng):
    theta, sizes = np.exp(draw_effects(rng, 0.1)), draw_sizes(rng, 40, 0.2)
    x = theta * np.sqrt(rng.chisquare(sizes - 1) / (sizes - 1))
    return Replicate(pf.Normal(x, x / np.sqrt(2 * (sizes - 1))), theta, 1.0)


def simulate_lognormal_means(rng, effect_sd, size_sd, with_sizes=False):
    theta, sizes = 50 * np.exp(draw_effects(rng, effect_sd)), draw_sizes(rng, 50, size_sd, 10)
    x, se = summarise_samples(
        sizes, lambda index: theta[index] * rng.lognormal(-0.5, 1, len(index))
    )
    return Replicate(build_normal(x, se, sizes, with_sizes), theta, 50.0)


def simulate_small_sample_means(rng, with_sizes=False):
    theta, sizes = draw_effects(rng, 1.0, 0.1), draw_sizes(rng, 8, 0.2, 4)
    x, se = summarise_samples(sizes, lambda index: rng.normal(theta[index]))
    return Replicate(build_normal(x, se, sizes, with_sizes), theta)


def simulate_bootstrap_medians(rng):
    theta = np.exp(draw_effects(rng, 0.15))
    values = np.sort(theta * rng.lognormal(0, 0.8, (41, ROW_COUNT)), axis=0)
    # The exact bootstrap distribution of the median, over the order statistics.
    weights = np.diff(special.betainc(21, 21, np.arange(42) / 41))
    se = np.sqrt(weights @ (values - weights @ values) ** 2)
    return Replicate(pf.Normal(values[20], se), theta, 1.0)


def simulate_welch_tests(rng, effect_sd):
    theta, sd = draw_effects(rng, effect_sd, 0.1), np.exp(draw_effects(rng, 0.4))
    first_sizes, second_sizes = rng.integers(3, 7, (2, ROW_COUNT))
    first, first_se = summarise_samples(first_sizes, lambda i: rng.normal(theta[i], sd[i]))
    second, second_se = summarise_samples(second_sizes, lambda i: rng.normal(0, sd[i]))
    se = np.hypot(first_se, second_se)
    df = se**4 / (first_se**4 / (first_sizes - 1) + second_se**4 / (second_sizes - 1))
    return Replicate(pf.StudentT(first - second, se, df), theta)


def simulate_moderated_tests(rng):
    """Simulate tests whose variances are already moderated, as in a table from limma."""
    theta, variance = draw_effects(rng, 3.0, 0.1), 4 / rng.chisquare(4, ROW_COUNT)
    se = np.sqrt((4 + variance * rng.chisquare(4, ROW_COUNT)) / 8)
    return Replicate(pf.StudentT(rng.normal(theta, np.sqrt(variance)), se, 8), theta)


def simulate_skewed_t_tests(rng):
    theta, sizes = np.exp(draw_effects(rng, 0.2)), draw_sizes(rng, 15, 0.5, 4)
    x, se = summarise_samples(sizes, lambda index: rng.exponential(theta[index]))
    return Replicate(pf.StudentT(x, se, sizes - 1), theta, 1.0)


def simulate_claims_by_group(rng, effect_sd):
    theta, sizes = 100 * np.exp(draw_effects(rng, effect_sd)), draw_sizes(rng, 30, 0.8, 1)
    group_index = np.repeat(np.arange(ROW_COUNT), sizes)
    has_claim = rng.random(len(group_index)) < 0.4
    values = has_claim * rng.gamma(2, theta[group_index] / 0.8)
    return Replicate(pf.integrations.group_means(values, group_index), theta, 100.0)


def simulate_mixed_metrics(rng):
    """Simulate null lifts with baselines of 2% and 30%, whose standard errors form two clusters."""
    baseline, sizes = rng.choice([0.02, 0.3], ROW_COUNT), draw_sizes(rng, 5000, 0.3)
    control, treated = rng.binomial(sizes, baseline, (2, ROW_COUNT))
    ratio = treated / control
    se = ratio * np.sqrt(1 / control + 1 / treated - 2 / sizes)
    return Replicate(pf.Normal(ratio - 1, se), np.zeros(ROW_COUNT))


def simulate_unequal_arms(rng):
    """Simulate null differences in rare event rates, with 20% treated and varied baselines."""
    baseline, sizes = 0.015 * np.exp(draw_effects(rng, 0.6)), draw_sizes(rng, 1200, 0.2)
    treated = rng.binomial(sizes, baseline) / sizes
    control = rng.binomial(4 * sizes, baseline) / (4 * sizes)
    se = np.sqrt((treated * (1 - treated) + control * (1 - control) / 4) / sizes)
    return Replicate(pf.Normal(treated - control, se), np.zeros(ROW_COUNT))


def simulate_real_dependence(rng, slope):
    """Simulate exact, log-normal standard errors on which theta depends."""
    se = np.exp(draw_effects(rng, 0.5))
    theta = slope * np.log(se) + draw_effects(rng, 0.5)
    return Replicate(pf.Normal(rng.normal(theta, se), se), theta, max_error_ratio=0.15)


PIPELINES = {
    "rates_null": partial(simulate_rates, effect_sd=0, median_count=25),
    "rates": partial(simulate_rates, effect_sd=0.2, median_count=40),
    "proportions_varied_sizes_null": partial(
        simulate_proportions, centre=0.08, logit_sd=0, size_sd=0.6
    ),
    "proportions_near_one": partial(simulate_proportions, centre=0.92, logit_sd=0.2, size_sd=0.3),
    "proportions_full_range": partial(simulate_proportions, centre=0.5, logit_sd=1, size_sd=0.05),
    "proportions_follow_size": partial(
        simulate_proportions, centre=0.2, logit_sd=0.06, size_sd=0.7, size_slope=0.25
    ),
    "proportions_follow_given_size": partial(
        simulate_proportions,
        centre=0.2,
        logit_sd=0.06,
        size_sd=0.7,
        size_slope=0.25,
        with_sizes=True,
    ),
    "log_odds_ratios_null": partial(simulate_log_odds_ratios, effect_sd=0),
    "log_odds_ratios": partial(simulate_log_odds_ratios, effect_sd=0.6),
    "odds_ratios": simulate_odds_ratios,
    "risk_differences": simulate_risk_differences,
    "lifts_equal_sizes_null": partial(simulate_lifts, effect_sd=0, size_sd=0),
    "lifts_varied_sizes_null": partial(simulate_lifts, effect_sd=0, size_sd=0.7),
    "lifts_varied_sizes": partial(simulate_lifts, effect_sd=0.15, size_sd=0.7),
    "revenue_lifts_null": partial(simulate_revenue_lifts, effect_sd=0),
    "revenue_lifts": partial(simulate_revenue_lifts, effect_sd=0.2),
    "correlations_null": partial(simulate_correlations, effect_sd=0),
    "correlations": partial(simulate_correlations, effect_sd=0.12),
    "hedges_g": simulate_hedges_g,
    "standard_deviations": simulate_standard_deviations,
    "lognormal_means_null": partial(simulate_lognormal_means, effect_sd=0, size_sd=0),
    "lognormal_means_varied_sizes_null": partial(
        simulate_lognormal_means, effect_sd=0, size_sd=0.7
    ),
    "lognormal_means": partial(simulate_lognormal_means, effect_sd=0.2, size_sd=0.7),
    "lognormal_means_given_size": partial(
        simulate_lognormal_means, effect_sd=0.2, size_sd=0.7, with_sizes=True
    ),
    "small_sample_means": simulate_small_sample_means,
    "small_sample_means_given_size": partial(simulate_small_sample_means, with_sizes=True),
    "bootstrap_medians": simulate_bootstrap_medians,
    "welch_tests_null": partial(simulate_welch_tests, effect_sd=0),
    "welch_tests": partial(simulate_welch_tests, effect_sd=3),
    "moderated_tests": simulate_moderated_tests,
    "skewed_t_tests": simulate_skewed_t_tests,
    "claims_by_group_null": partial(simulate_claims_by_group, effect_sd=0),
    "claims_by_group": partial(simulate_claims_by_group, effect_sd=0.4),
    "lognormal_means_wide": partial(simulate_lognormal_means, effect_sd=1, size_sd=0.3),
    "mixed_metrics_null": simulate_mixed_metrics,
    "unequal_arms_null": simulate_unequal_arms,
    "real_dependence": partial(simulate_real_dependence, slope=-1.5),
}
