"""Measure the regret and calibration of priors whose dependence on a covariate is not linear.

Usage: python benchmarks/splines.py [--rows 2000] [--seeds 1] [--first-seed 0] [SCENARIO ...]

Regret is the mean squared distance to the oracle's posterior mean, over the oracle's risk.
Estimates and standard errors come from 50 simulated observations for each row.
"""

import argparse
import time

import numpy as np
from scipy import special, stats

import priorfit as pf

OBSERVATION_COUNT = 50
# Each maps a standard normal z to the covariate, the slab's mean and sd, and the null proportion.
SCENARIOS = {
    "linear": lambda z: (z, z, 0.7, 0),
    "irrelevant": lambda z: (z, 0, 2.5, 0.7),
    "sine": lambda z: (z, 1.5 * np.sin(2.5 * z), 0.7, 0),
    "step": lambda z: (z, 3.0 * (z > 0.3), 0.7, 0),
    "u_shape": lambda z: (z, z**2, 0.7, 0),
    "skewed": lambda z: (np.exp(2 * z), z, 0.7, 0),
    "scale": lambda z: (z, 0, np.exp(np.cos(2.5 * z)), 0),
    "null_proportion": lambda z: (z, 0, 3, special.expit(1.5 - 2.5 * z)),
    "null_u_shape": lambda z: (z, 2.5, 1, special.expit(3 - 2 * z**2)),
    "null_text": lambda z: ((z // 1).astype(str), 0, 3, special.expit(1 - 2 * (z // 1))),
    "all_null": lambda z: (z, 0, 1, 1),
}


def measure_scenario(name, row_count, seed):
    """Return the regret, 90% coverage, discovery count, false sign count and CPU seconds."""
    rng = np.random.default_rng(seed)
    covariate, mean, sd, null_proportion = SCENARIOS[name](rng.normal(size=row_count))
    theta = rng.normal(mean, sd, row_count) * (rng.random(row_count) >= null_proportion)
    samples = rng.normal(theta, OBSERVATION_COUNT**0.5, (OBSERVATION_COUNT, row_count))
    x, se = samples.mean(axis=0), stats.sem(samples)
    slab = (1 - null_proportion) * stats.norm.pdf(x, mean, np.hypot(sd, 1))
    oracle = slab / (slab + null_proportion * stats.norm.pdf(x)) * (mean + sd**2 * x) / (1 + sd**2)
    start = time.process_time()
    fit = pf.fit(pf.Normal(x, se), covariates={"x": covariate})
    seconds, posterior = time.process_time() - start, fit.posterior()
    estimate, (lower, upper) = posterior.mean(), posterior.interval(0.9)
    regret = np.mean((estimate - oracle) ** 2) / (np.mean((oracle - theta) ** 2) or 1)
    is_discovery = posterior.discoveries(fsr=0.05)
    false_count = np.sum(is_discovery & (estimate * theta <= 0))
    coverage = np.mean((lower <= theta) & (theta <= upper))
    return regret, coverage, is_discovery.sum(), false_count, seconds


def main():
    """Print one line for each scenario."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenarios", nargs="*", default=list(SCENARIOS))
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for name in arguments.scenarios:
        results = [measure_scenario(name, arguments.rows, seed) for seed in seeds]
        regret, coverage, count, false_count, seconds = np.mean(results, axis=0)
        print(
            f"{name:16} regret {regret:.3f}  coverage {coverage:.3f}  discoveries {count:6.1f}  "
            f"false sign rate {false_count / (count or 1):.3f}  {seconds:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    main()
