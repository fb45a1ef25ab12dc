"""Reference binomial, t, variance and truncated Poisson likelihoods, and simulated data."""

import mpmath as mp
import numpy as np
from scipy import special, stats

import priorfit as pf

SCENARIOS = [
    "binomial",
    "t",
    "cauchy",
    "mixed df",
    "variance",
    "one df",
    "zero truncated",
    "doubly truncated",
]


def simulate_data(scenario, row_count, seed=0):
    rng = np.random.default_rng(seed)
    scale, df = rng.uniform(0.5, 2, row_count), rng.integers(1, 30, row_count)
    if scenario == "binomial":
        return pf.Binomial(rng.binomial(3 * df, rng.beta(0.6, 0.8, row_count)), 3 * df)
    if scenario in ("variance", "one df"):
        df = df if scenario == "variance" else 1
        return pf.Variance(rng.lognormal(size=row_count) * rng.chisquare(df, row_count) / df, df)
    if scenario in ("zero truncated", "doubly truncated"):
        lowest, highest = (1, np.inf) if scenario == "zero truncated" else (2, 12)
        exposure = rng.uniform(0.5, 2, 9 * row_count)
        counts = rng.poisson(rng.gamma(1, 5, 9 * row_count) * exposure)
        observed = np.flatnonzero((counts >= lowest) & (counts <= highest))[:row_count]
        return pf.TruncatedPoisson(
            counts[observed], exposure[observed], lowest=lowest, highest=highest
        )
    df = {"t": 4, "cauchy": 1, "mixed df": np.where(df > 25, np.inf, df)}[scenario]
    theta = rng.normal(0, 3, row_count) * (rng.random(row_count) < 0.3)
    return pf.StudentT(theta + scale * rng.standard_t(np.minimum(df, 1e9), row_count), scale, df)


def compute_log_likelihood_matrix(data, thetas):
    """Compute log-likelihoods of shape (row_count, theta_count)."""
    if isinstance(data, pf.Binomial):
        return stats.binom.logpmf(data.successes[:, None], data.trials[:, None], thetas)
    if isinstance(data, pf.StudentT):
        return stats.t.logpdf(data.x[:, None], data.df[:, None], thetas, data.se[:, None])
    if isinstance(data, pf.Variance):
        df = data.df[:, None]
        return stats.chi2.logpdf(data.s2[:, None], df, scale=thetas / df)
    means = np.maximum(data.exposure[:, None] * thetas, 1e-30)
    if data.highest == np.inf:
        log_normaliser = stats.poisson.logsf(data.lowest - 1, means)
    else:
        counts = np.arange(data.lowest, data.highest + 1)[:, None, None]
        log_normaliser = special.logsumexp(stats.poisson.logpmf(counts, means), axis=0)
    return stats.poisson.logpmf(data.counts[:, None], means) - log_normaliser


def compute_truncated_log_probability(count, mean, lowest, highest):
    """Sum the non-negligible terms within the limits, in 50-digit arithmetic."""
    with mp.workdps(50):
        mean = mp.mpf(mean)
        mode = int(min(max(mean, lowest), highest))
        total = mp.mpf(1)
        for step in (-1, 1):
            k, term = mode, mp.mpf(1)
            while lowest <= k + step <= highest and term > 1e-18:
                term *= mean / (k + 1) if step > 0 else k / mean
                k, total = k + step, total + term
        log_odds = (count - mode) * mp.log(mean) + mp.loggamma(mode + 1) - mp.loggamma(count + 1)
        return float(log_odds - mp.log(total))
