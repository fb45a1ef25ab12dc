"""Calibration and speed of `fit_linear_models`.

Run ``python benchmarks/linear_models.py [JOB...]``. The job `permutations` needs --data, the
directory with all_expression.csv.gz and all_design.csv.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import polars as pl
from scipy import stats

import priorfit as pf

ROW_COUNT = 2000


def simulate_matrix(scenario, group_size, rng):
    """Return a matrix of two groups, the group of each sample, and the true differences."""
    levels, groups = rng.uniform(3, 12, ROW_COUNT), np.repeat([0, 1], group_size)
    variances = (0.03 + np.exp(-levels / 3)) * 4 / rng.chisquare(4, ROW_COUNT)
    if scenario.startswith("lognormal"):
        variances = 0.1 * rng.lognormal(0, 1, ROW_COUNT)
    if scenario.startswith("outlying"):
        variances *= np.where(rng.random(ROW_COUNT) < 0.03, 30, 1)
    effects = rng.normal(0, 1, ROW_COUNT) * (rng.random(ROW_COUNT) < 0.15)
    effects *= not scenario.endswith("null")
    noise = rng.normal(size=(ROW_COUNT, len(groups))) * np.sqrt(variances)[:, None]
    if scenario == "missing":
        noise[rng.random(noise.shape) < 0.1] = np.nan
    return levels[:, None] + effects[:, None] * (groups - 0.5) + noise, groups, effects


def score_posterior(data, effects):
    """Return coverage, false sign proportion, discovery count and error beyond linear shrinkage."""
    if not (is_present := np.isfinite(data.x)).all():
        data, effects = data.take(is_present), effects[is_present]
    posterior = pf.fit(data).posterior()
    lower, upper = posterior.interval(0.9)
    is_discovery, means = posterior.svalue() <= 0.05, posterior.mean()
    false_count = np.sum(is_discovery & (means * effects <= 0))
    linear_means = data.x * effects.var() / (effects.var() + data.se**2)
    excess = np.sum((means - effects) ** 2) - np.sum((linear_means - effects) ** 2)
    return (
        np.mean((lower <= effects) & (effects <= upper)),
        false_count / max(is_discovery.sum(), 1),
        is_discovery.sum(),
        excess / np.sum((data.x - effects) ** 2),
    )


def print_scores(label, scores):
    coverage, false_signs, discoveries, excess = np.mean(scores, axis=0)
    print(
        f"{label:22} coverage {coverage:.3f}  false signs {false_signs:.3f}  "
        f"discoveries {discoveries:6.1f}  excess error {excess:+.3f}"
    )


def run_calibration(arguments):
    scenarios = ["trend", "missing", "lognormal", "outlying", "null", "lognormal null"]
    for scenario in scenarios:
        for group_size in (2, 3, 6):
            scores = []
            for seed in range(arguments.replicates):
                rng = np.random.default_rng([seed, group_size, len(scenario)])
                matrix, groups, effects = simulate_matrix(scenario, group_size, rng)
                scores.append(score_posterior(pf.fit_linear_models(matrix, groups), effects))
            print_scores(f"{scenario}, {group_size} + {group_size}", scores)


def run_permutations(arguments):
    matrix = pl.read_csv(arguments.data / "all_expression.csv.gz")
    groups = pl.read_csv(arguments.data / "all_design.csv")["bcr_abl"].to_numpy()
    rng, scores, spiked_scores, test_results = np.random.default_rng(0), [], [], []
    for _ in range(arguments.replicates):
        # Each new group has half of each true group, so the true difference cancels.
        labels = np.empty(len(groups))
        for group in (0, 1):
            labels[groups == group] = rng.permutation(np.sum(groups == group)) % 2
        data = pf.fit_linear_models(matrix, {"group": groups, "label": labels}, "label")
        scores.append(score_posterior(data, np.zeros(len(data))))
        effects = rng.normal(0.5, 0.7, len(data)) * (rng.random(len(data)) < 0.1)
        spiked = matrix[:, 1:].to_numpy() + np.outer(effects, labels)
        data = pf.fit_linear_models(spiked, {"group": groups, "label": labels}, "label")
        spiked_scores.append(score_posterior(data, effects))
        test_results.append(np.sum(stats.false_discovery_control(data.p) <= 0.05))
    print_scores("permuted labels", scores)
    print_scores("with added effects", spiked_scores)
    print("discoveries", [int(score[2]) for score in scores])
    print("Benjamini-Hochberg discoveries with added effects", np.mean(test_results))


def run_speed(_):
    rng = np.random.default_rng(0)
    for row_count, sample_count, missing_share in (
        (1000, 6, 0),
        (20_000, 12, 0),
        (20_000, 500, 0),
        (20_000, 100, 0.1),
        (1_000_000, 12, 0),
    ):
        matrix = rng.normal(size=(row_count, sample_count)) * rng.lognormal(0, 0.5, (row_count, 1))
        matrix[rng.random(matrix.shape) < missing_share] = np.nan
        design = {"group": np.arange(sample_count) % 2, "age": rng.normal(size=sample_count)}
        pf.fit_linear_models(matrix[:50], design, "group")
        start = time.process_time()
        pf.fit_linear_models(matrix, design, "group")
        seconds = time.process_time() - start
        print(f"{row_count:,} x {sample_count}, {missing_share:.0%} missing: {seconds:.3f} s")


JOBS = {"calibration": run_calibration, "permutations": run_permutations, "speed": run_speed}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["calibration", "speed"], help=", ".join(JOBS))
    parser.add_argument("--replicates", type=int, default=5)
    parser.add_argument("--data", type=Path)
    arguments = parser.parse_args()
    for job in arguments.jobs:
        JOBS[job](arguments)
