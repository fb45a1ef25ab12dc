"""Calibration and speed of the gamma, negative binomial and selected normal likelihoods.

Usage: python benchmarks/likelihoods.py [calibration] [speed] [--replicates N] [--rows N ...]
"""

import argparse
import time

import numpy as np
from scipy import special

import priorfit as pf
from priorfit.inference import estimate_publication_probability

UNIT_COUNT = 500


def draw_means(rng, scenario, count):
    if scenario == "equal":
        return np.ones(count)
    if scenario == "sparse":
        return np.where(rng.random(count) < 0.1, 3.0, 1.0)
    return rng.lognormal(0, 0.5, count)


def simulate_claims(rng, scenario, distribution):
    """Summarise raw claims, with their coefficient of variation estimated within units."""
    theta, sizes = 1000 * draw_means(rng, scenario, UNIT_COUNT), rng.integers(2, 20, UNIT_COUNT)
    units = np.repeat(np.arange(UNIT_COUNT), sizes)
    if distribution == "gamma":
        noise = rng.gamma(0.7, 1 / 0.7, len(units))
    else:
        noise = rng.lognormal(-0.5, 1, len(units))
    claims = theta[units] * noise
    means = np.bincount(units, claims) / sizes
    variances = np.bincount(units, (claims - means[units]) ** 2) / (sizes - 1)
    # The denominator is unbiased for theta**2.
    cv2 = (sizes - 1) @ variances / ((sizes - 1) @ (means**2 - variances / sizes))
    return pf.Gamma(means, sizes / cv2), theta, 1000.0


def simulate_counts(rng, scenario, distribution):
    """Sum raw overdispersed counts, with their dispersion estimated within units."""
    theta, sizes = 8 * draw_means(rng, scenario, UNIT_COUNT), rng.integers(2, 10, UNIT_COUNT)
    units = np.repeat(np.arange(UNIT_COUNT), sizes)
    if distribution == "gamma":
        noise = rng.gamma(2, 0.5, len(units))
    else:
        noise = rng.lognormal(-0.18, 0.6, len(units))
    counts = rng.poisson(theta[units] * noise)
    totals = np.bincount(units, counts)
    means = totals / sizes
    variances = np.bincount(units, (counts - means[units]) ** 2) / (sizes - 1)
    dispersion = (sizes - 1) @ (variances - means) / ((sizes - 1) @ (means**2 - variances / sizes))
    return pf.NegativeBinomial(totals, sizes, dispersion / sizes), theta, 8.0


def simulate_studies(rng, scenario, selection):
    """Select among studies whose standard errors are unequal."""
    count = 100 * UNIT_COUNT
    se = rng.lognormal(0, 0.4, count)
    theta = {"equal": 0, "sparse": 3 * (rng.random(count) < 0.2), "smooth": 1}[scenario]
    theta = theta * rng.laplace(0, 1, count)
    x = theta + se * rng.normal(size=count)
    sides, probability = (1 if selection == "one-sided" else 2), 0.2 * (selection == "estimated")
    is_significant = (abs(x) if sides == 2 else x) > 1.96 * se
    rows = np.flatnonzero(is_significant | (rng.random(count) < probability))[:UNIT_COUNT]
    x, se = x[rows], se[rows]
    if probability:
        probability = estimate_publication_probability(pf.Normal(x, se)).value
    return (
        pf.SelectedNormal(x, se, sides=sides, publication_probability=probability),
        theta[rows],
        0,
    )


def report_calibration(replicate_count):
    jobs = [
        (simulate_claims, ("gamma", "lognormal")),
        (simulate_counts, ("gamma", "lognormal")),
        (simulate_studies, ("two-sided", "one-sided", "estimated")),
    ]
    print("job, 90% coverage, false sign rate at s <= 0.05, discovered fraction, error / raw error")
    for simulate, variants in jobs:
        for variant in variants:
            for scenario in ("equal", "sparse", "smooth"):
                rng, results = np.random.default_rng(2027), []
                for _ in range(replicate_count):
                    data, theta, null = simulate(rng, scenario, variant)
                    columns = pf.fit(data).posterior().columns(level=0.9, null=null)
                    mean, _, lower, upper, _, svalue = columns.values()
                    is_discovery, raw = svalue <= 0.05, getattr(data, "x", data.estimate())
                    is_wrong = np.sign(mean - null) != np.sign(theta - null)
                    results.append(
                        [
                            np.mean((lower <= theta) & (theta <= upper)),
                            is_wrong[is_discovery].sum() / max(is_discovery.sum(), 1),
                            is_discovery.mean(),
                            np.mean((mean - theta) ** 2) / np.mean((raw - theta) ** 2),
                        ]
                    )
                print(data.name, variant, scenario, np.mean(results, axis=0).round(3), flush=True)


def measure_seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def report_speed(row_counts):
    rng = np.random.default_rng(0)
    z = rng.normal(size=10**6)
    unit = min(measure_seconds(lambda: special.ndtr(z)) for _ in range(5))
    for count in row_counts:
        ones, sizes = np.ones(count), rng.integers(1, 20, count).astype(float)
        rates, se = rng.lognormal(1, 0.5, count), rng.uniform(0.5, 2, count)
        effects = rng.normal(0, 3, count) * (rng.random(count) < 0.5)
        jobs = {
            "gamma": (pf.Gamma(ones, sizes), rates),
            "negative binomial, one dispersion": (pf.NegativeBinomial(ones, sizes, 0.2), rates),
            "negative binomial, by row": (pf.NegativeBinomial(ones, sizes, 0.5 / sizes), rates),
            "selected normal": (pf.SelectedNormal(2 * se, se), effects),
        }
        for name, (design, theta) in jobs.items():
            data, fits = design.simulate(theta, rng), []
            fit_time = measure_seconds(lambda data=data, fits=fits: fits.append(pf.fit(data)))
            null = 3.0 if data.default_null is None else None
            summary_time = measure_seconds(lambda f=fits[0], n=null: f.posterior().columns(null=n))
            print(
                f"{name}, {count:,} rows: fit {fit_time / unit:.0f} P, "
                f"summaries {summary_time / unit:.0f} P",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["calibration", "speed"])
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 10**6])
    arguments = parser.parse_args()
    if "calibration" in arguments.jobs:
        report_calibration(arguments.replicates)
    if "speed" in arguments.jobs:
        report_speed(arguments.rows)
