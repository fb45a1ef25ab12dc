"""Coverage and speed of `compute_confidence_bounds`.

Run ``python benchmarks/confidence_bounds.py [JOB...]``. The data are simulated.
"""

import argparse
import time

import numpy as np

import priorfit as pf
from priorfit import priors

# Each scenario has a prior, a function that builds rows of the right precision, and rows to bound.
NORMAL_POINTS = pf.Normal([-4.0, 0.5, 3.0], [1.0, 0.5, 2.0])
SCENARIOS = {
    "all null": (priors.Discrete([0.0]), lambda n, rng: pf.Normal(np.zeros(n), 1), NORMAL_POINTS),
    "sparse, unequal": (
        priors.Discrete([0.03, 3.21, -40.0], [0.9, 0.099, 0.001]),
        lambda n, rng: pf.Normal(np.zeros(n), rng.uniform(0.5, 2, n)),
        NORMAL_POINTS,
    ),
    "wide, very unequal": (
        priors.Normal(0, 20),
        lambda n, rng: pf.Normal(np.zeros(n), rng.lognormal(0, 1.5, n)),
        NORMAL_POINTS,
    ),
    "Poisson": (
        priors.Discrete([0.0, 2.3], [0.3, 0.7]),
        lambda n, rng: pf.Poisson(np.zeros(n), rng.lognormal(0, 0.5, n)),
        pf.Poisson([0, 2, 9]),
    ),
    "binomial, constant": (
        priors.Discrete([0.21]),
        lambda n, rng: pf.Binomial(np.zeros(n), 20),
        pf.Binomial([0, 4, 12], 20),
    ),
    "binomial, unequal": (
        priors.Discrete([0.21, 0.97], [0.5, 0.5]),
        lambda n, rng: pf.Binomial(np.zeros(n), rng.integers(1, 200, n)),
        pf.Binomial([0, 10, 48], 50),
    ),
}


def simulate_rows(prior, build_rows, row_count, rng):
    return build_rows(row_count, rng).simulate(prior.sample(row_count, rng), rng)


def run_coverage(arguments):
    for name, (prior, build_rows, points) in SCENARIOS.items():
        expected = pf.posterior(points, prior).mean()
        for row_count in arguments.rows:
            rng, covered_count, widths = np.random.default_rng(row_count), 0, []
            for _ in range(arguments.replicates):
                data = simulate_rows(prior, build_rows, row_count, rng)
                lower, upper = pf.compute_confidence_bounds(data, at=points)
                covered_count += np.all((lower <= expected) & (expected <= upper))
                widths.append(upper - lower)
            print(
                f"{name:20} {row_count:>9,} rows: all covered in {covered_count} of "
                f"{arguments.replicates}, median widths {np.median(widths, axis=0).round(3)}"
            )


def run_speed(_):
    for name, (prior, build_rows, _) in SCENARIOS.items():
        times = []
        for row_count, point_count in ((1000, 20), (10**6, 20), (10**6, 10**6)):
            data = simulate_rows(prior, build_rows, row_count, np.random.default_rng(0))
            start = time.process_time()
            pf.compute_confidence_bounds(data, at=data.take(slice(point_count)))
            times.append(f"{point_count:,} of {row_count:,} in {time.process_time() - start:.2f} s")
        print(f"{name:20} {'; '.join(times)}")


JOBS = {"coverage": run_coverage, "speed": run_speed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS), help=", ".join(JOBS))
    parser.add_argument("--replicates", type=int, default=20)
    parser.add_argument("--rows", type=int, nargs="+", default=[50, 2000])
    arguments = parser.parse_args()
    for job in arguments.jobs:
        JOBS[job](arguments)
