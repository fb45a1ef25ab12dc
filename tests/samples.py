"""Seeded simulated data for each likelihood and for extreme scenarios."""

import numpy as np

import priorfit as pf


def draw_sparse_effects(rng, n):
    return np.where(rng.random(n) < 0.9, 0, rng.normal(0, 3, n))


def simulate(scenario, n, seed=0):
    """Return `n` rows of the named `scenario`."""
    rng = np.random.default_rng(seed)
    unequal_scales, wide_scales = rng.uniform(0.5, 2, n), 10 ** rng.uniform(-3, 3, n)
    effects = draw_sparse_effects(rng, n)
    normal_scenarios = {
        "equal": (effects, 1.0),
        "unequal": (effects, unequal_scales),
        "cauchy": (rng.standard_cauchy(n), 1.0),
        "outlier": (np.append(effects[1:], 1e6), unequal_scales),
        "six orders": (rng.normal(size=n), wide_scales),
    }
    if scenario in normal_scenarios:
        theta, se = normal_scenarios[scenario]
        return pf.Normal(rng.normal(theta, se), se)
    if scenario == "t":
        return pf.StudentT(effects + unequal_scales * rng.standard_t(6, n), unequal_scales, 6)
    if scenario == "binomial":
        trials = rng.integers(1, 40, n)
        return pf.Binomial(rng.binomial(trials, rng.beta(2, 5, n)), trials)
    if scenario == "variances":
        df = rng.integers(2, 9, n)
        return pf.Variance(rng.chisquare(df) / df / rng.gamma(3, 1, n), df)
    if scenario == "truncated":
        counts = rng.poisson(rng.gamma(1, 4, 3 * n + 30))
        return pf.TruncatedPoisson(counts[counts > 0][:n])
    rate, exposure = {
        "counts": (rng.gamma(2, 2, n), 1.0),
        "exposures": (rng.gamma(2, 2, n), unequal_scales),
        "wide exposures": (rng.gamma(2, 2, n), wide_scales),
        "huge counts": (rng.normal(1e9, 1e5, n), 1.0),
    }[scenario]
    return pf.Poisson(rng.poisson(rate * exposure), exposure)
