"""A/A comparisons from random splits of real data, in which every discovery is false.

`cd tests && python -m calibration.splits DIRECTORY` prints the number of runs with a discovery.
"""

import sys
from pathlib import Path

import numpy as np
import polars as pl

import priorfit as pf

# Comparisons in each simulated table, and the number of tables.
ARM_COUNT = 500
RUN_COUNT = 100
# The delta method needs some clicks in both halves.
MIN_CLICK_COUNT = 20


def read_arms(path):
    table = pl.read_csv(path).filter(pl.col("clicks") >= MIN_CLICK_COUNT)
    return table["clicks"].to_numpy(), table["impressions"].to_numpy()


def split_arms(rng, clicks, impressions):
    """Return the relative lifts between random halves of the impressions of some arms."""
    indices = rng.choice(len(clicks), ARM_COUNT, replace=False)
    clicks, impressions = clicks[indices], impressions[indices]
    sizes = np.array([impressions // 2, impressions - impressions // 2])
    treated = rng.hypergeometric(clicks, impressions - clicks, sizes[0])
    counts = np.array([treated, clicks - treated])
    ratio = np.divide(*(counts / sizes))
    return pf.Normal(ratio - 1, ratio * np.sqrt(np.sum(1 / counts - 1 / sizes, axis=0)))


def count_runs_with_discoveries(arms, run_count):
    tables = (split_arms(np.random.default_rng(seed), *arms) for seed in range(run_count))
    return sum(pf.fit(data).posterior().discoveries(fsr=0.05).any() for data in tables)


if __name__ == "__main__":
    arms = read_arms(Path(sys.argv[1], "upworthy_arms.csv.gz"))
    print(f"{count_runs_with_discoveries(arms, RUN_COUNT)} of {RUN_COUNT} runs have a discovery")
