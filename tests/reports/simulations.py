"""Correctly specified and misspecified scenarios.

Run this file for the detection rates in docs/benchmarks.md.
"""

import warnings

import numpy as np

import priorfit as pf


def simulate_scenario(scenario, n, seed=0):
    rng = np.random.default_rng(seed)
    se, exposure, trials = rng.uniform(0.5, 2, n), rng.uniform(1, 20, n), rng.integers(5, 200, n)
    z, noise = rng.normal(size=n), se * rng.normal(size=n)
    sparse = 3 * z * (rng.random(n) < 0.1)
    return {
        "normal": lambda: pf.Normal(2 * z + noise, se),
        "sparse": lambda: pf.Normal(sparse + noise, se),
        "dependent": lambda: pf.Normal(3 * se + z + noise, se),
        "student": lambda: pf.StudentT(z + se * rng.standard_t(5, n), se, 5),
        "poisson": lambda: pf.Poisson(rng.poisson(rng.gamma(2, 1, n) * exposure), exposure),
        "rare": lambda: pf.Poisson(rng.poisson(rng.gamma(1, 0.4, n))),
        "binomial": lambda: pf.Binomial(rng.binomial(trials, rng.beta(3, 9, n)), trials),
        "variance": lambda: pf.Variance(rng.chisquare(5, n) / rng.chisquare(9, n), 5),
        "truncated": lambda: pf.TruncatedPoisson(np.ones(n)).simulate(rng.gamma(2, 1, n), rng),
        "errors 1.5 times too large": lambda: pf.Normal(sparse + noise / 1.5, se),
        "errors half the truth": lambda: pf.Normal(z + 2 * noise, se),
        "t tails": lambda: pf.Normal(2 * rng.standard_t(3, n) + noise, se),
        "two clusters": lambda: pf.Normal(3 * np.sign(z) + noise, se),
        "mean follows se": lambda: pf.Normal(se + z + noise, se),
        "spread follows se": lambda: pf.Normal(2 * se * z + noise, se),
    }[scenario]()


# Scenario and prior family.
CORRECT_MODELS = [
    ("normal", "normal"),
    ("normal", "auto"),
    ("sparse", "point_normal"),
    ("sparse", "npmle"),
    ("sparse", "auto"),
    ("dependent", "auto"),
    ("student", "normal"),
    ("poisson", "gamma"),
    ("poisson", "auto"),
    ("rare", "gamma"),
    ("binomial", "beta"),
    ("variance", "inverse_gamma"),
]
# Scenario, prior family and the expected kind of finding.
MISSPECIFIED_MODELS = [
    ("errors 1.5 times too large", "auto", "errors too large"),
    ("errors half the truth", "auto", "errors too small"),
    ("t tails", "normal", "tails"),
    ("two clusters", "normal", "shape"),
    ("mean follows se", "npmle", "precision"),
    ("spread follows se", "npmle", "precision"),
]


def diagnose_scenario(scenario, family, n, seed=0):
    fit = pf.fit(simulate_scenario(scenario, n, seed), family)
    return [finding.kind for finding in pf.reports.misfit(fit)]


if __name__ == "__main__":
    warnings.simplefilter("ignore", pf.ConvergenceWarning)
    for n in (30, 300, 3000):
        false_alarms = [
            bool(diagnose_scenario(*case, n, seed)) for case in CORRECT_MODELS for seed in range(20)
        ]
        print(f"{n} rows, sound: {sum(false_alarms)} of {len(false_alarms)}", flush=True)
        for scenario, family, finding_kind in MISSPECIFIED_MODELS:
            detection_count = sum(
                finding_kind in diagnose_scenario(scenario, family, n, seed) for seed in range(20)
            )
            print(f"{n} rows, {scenario}: {detection_count} of 20", flush=True)
