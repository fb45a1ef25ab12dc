"""Speed, accuracy and calibration of multivariate shrinkage, beside mashr.

Regret is the sum over cells of (estimate - oracle posterior mean)**2. Times are CPU seconds for the
fit, means, sds and lfsr. mashr is slow, so its results are cached; delete the cache to time it
again. priorfit always estimates the errors' correlation. mashr is told when they are independent.
"""

import argparse
import hashlib
import itertools
import subprocess
import time
import tracemalloc
from pathlib import Path
from typing import NamedTuple

import multivariate_suite as suite
import numpy as np
from scipy import special
from threadpoolctl import threadpool_limits
from timing import measure_seconds

import priorfit as pf
from priorfit.multivariate.engine import estimate_model

ROOT = Path(__file__).parents[1]
SPEED_JOBS = [(10_000, 10, True), (10_000, 10, False), (5_000, 44, True), (5_000, 44, False)]
RAW_DESIGNS = [("normal", 20), ("normal", 200), ("mixed", 200), ("lift", 400)]
INTERVAL_ROW_COUNT = 200


class Summaries(NamedTuple):
    mean: np.ndarray
    sd: np.ndarray
    lfsr: np.ndarray


def run_mashr(options, x, se, estimates_correlation=False):
    """Return mashr's means and CPU seconds, or NaN without a cached result or --rscript."""
    mode = "estimate" if estimates_correlation else "identity"
    digest = hashlib.sha256(np.array([x, se], dtype=np.float32).tobytes() + mode.encode())
    directory = options.cache / digest.hexdigest()[:16]
    if not (directory / "seconds.txt").exists():
        if not options.rscript:
            return np.full(x.shape, np.nan), np.nan
        directory.mkdir(parents=True, exist_ok=True)
        for name, values in (("x", x), ("se", se)):
            np.savetxt(directory / f"{name}.csv", values, delimiter=",")
        script = Path(__file__).with_suffix(".R")
        subprocess.run([options.rscript, script, directory, mode], check=True)
    seconds = float((directory / "seconds.txt").read_text())
    return np.loadtxt(directory / "mean.csv", delimiter=","), seconds


def summarise_cells(x, se):
    posterior = pf.fit(pf.MultivariateNormal(x, se)).posterior()
    return Summaries(posterior.mean(), posterior.sd(), posterior.lfsr())


def score_discoveries(lfsr, signs, theta):
    """Return the share of null or wrongly signed cells at s-value 0.05, and the number correct."""
    order = np.argsort(lfsr, axis=None)
    count = np.count_nonzero(np.cumsum(lfsr.ravel()[order]) <= 0.05 * np.arange(1, lfsr.size + 1))
    correct_count = np.count_nonzero((signs * theta).ravel()[order[:count]] > 0)
    return (count - correct_count) / max(count, 1), correct_count


def score_calibration(theta, x, se, sample_size=None):
    """Return 90% intervals' coverage and width, and the scores of the discoveries."""
    posterior = pf.fit(pf.MultivariateNormal(x, se, sample_size=sample_size)).posterior()
    rows = slice(INTERVAL_ROW_COUNT)
    lower, upper = posterior.take(rows).interval(0.9)
    is_covered = (lower <= theta[rows]) & (theta[rows] <= upper)
    scores = score_discoveries(posterior.lfsr(), np.sign(posterior.mean()), theta)
    return is_covered.mean(), np.mean(upper - lower), *scores


def report_times(options, name, x, se):
    repeats = 3 if x.shape[1] < 20 else 1
    seconds = measure_seconds(lambda: summarise_cells(x, se), repeats, time.process_time)
    peer_seconds = run_mashr(options, x, se)[1]
    print(f"{name:24}{seconds:9.2f}{peer_seconds:9.1f}{peer_seconds / seconds:7.0f}")


def report_speed(options):
    print(f"{'job':24}{'priorfit':>9}{'mashr':>9}{'ratio':>7}")
    for job in SPEED_JOBS:
        scenario = suite.build_speed_scenario(*job)
        _, x, se, _ = suite.simulate_data(scenario)
        report_times(options, scenario.name, x, se)


def report_independent(options):
    """Time columns that share nothing: each effect is 0 with probability 0.9, else N(0, 9)."""
    print(f"{'job':24}{'priorfit':>9}{'mashr':>9}{'ratio':>7}")
    for row_count, column_count, has_equal_errors in SPEED_JOBS:
        rng, shape = np.random.default_rng(0), (row_count, column_count)
        se = np.ones(shape) if has_equal_errors else rng.uniform(0.5, 2, shape)
        x = rng.normal(0, 3, shape) * (rng.random(shape) < 0.1) + rng.normal(0, se)
        name = f"{row_count} x {column_count}, {'equal' if has_equal_errors else 'unequal'}"
        report_times(options, name, x, se)


def report_accuracy(options):
    scenarios = (
        suite.list_development_scenarios if options.development else suite.list_held_out_scenarios
    )
    print(f"{'prior':28}{'regret':>8}{'mashr':>8}{'ratio':>7}")
    ratios = []
    for scenario in scenarios():
        data = suite.simulate_data(scenario)
        oracle_means = suite.summarise_oracle(scenario, data)[0]
        peer_means = run_mashr(options, data.x, data.se, scenario.correlation != 0)[0]
        regret, peer_regret = (
            np.sum((means - oracle_means) ** 2)
            for means in (summarise_cells(data.x, data.se).mean, peer_means)
        )
        ratios.append(regret / peer_regret)
        print(f"{scenario.name:28}{regret:8.0f}{peer_regret:8.0f}{ratios[-1]:7.2f}")
    print(f"{'geometric mean':44}{np.exp(np.mean(np.log(ratios))):7.2f}")


def report_gtex(options):
    """Score z + noise against z - noise, which is independent of it given the true effects."""
    z = np.loadtxt(
        options.data / "gtex_z_1000x44.csv", delimiter=",", skiprows=1, usecols=range(1, 45)
    )
    noise, se = np.random.default_rng(0).normal(size=z.shape), np.full(z.shape, np.sqrt(2))
    error, peer_error = (
        np.mean((means - (z - noise)) ** 2) - 2
        for means in (summarise_cells(z + noise, se).mean, run_mashr(options, z + noise, se)[0])
    )
    print(f"squared error {error:.3f}, mashr {peer_error:.3f}, ratio {error / peer_error:.2f}")
    is_held_out, se = np.arange(len(z)) % 5 == 4, np.ones(z.shape)
    model = estimate_model(z[~is_held_out], se[~is_held_out], np.eye(z.shape[1]))
    log_likelihood = model.compute_log_marginal(z[is_held_out], se[is_held_out]).mean()
    print(f"held-out log-likelihood for each row {log_likelihood:.2f}, udr -79.68, mashr -81.52")


def report_calibration(options):
    print(f"{'case':36}{'coverage':>9}{'width':>7}{'false':>7}{'found':>7}{'oracle':>7}")
    for scenario in suite.list_calibration_scenarios():
        scores = []
        for repeat in range(options.repeats):
            data = suite.simulate_data(scenario, repeat)
            coverage, width, *discoveries = score_calibration(*data[:3])
            means, lfsr = suite.summarise_oracle(scenario, data)
            # The oracle's interval has a closed form if the prior is one normal.
            sds = (
                suite.compute_oracle(scenario, data)[2] if len(scenario.components) == 1 else np.nan
            )
            width /= 2 * special.ndtri(0.95) * np.mean(sds) or np.nan
            scores.append(
                [coverage, width, *discoveries, score_discoveries(lfsr, means, data.theta)[1]]
            )
        print(
            f"{scenario.name:36}"
            + "{:9.3f}{:7.2f}{:7.3f}{:7.0f}{:7.0f}".format(*np.mean(scores, axis=0))
        )


def report_raw(options):
    print(
        f"{'metrics':8}{'users':>6}{'effects':>8}{'sizes':>6}{'coverage':>9}{'false':>7}{'found':>7}"
    )
    for (kind, user_count), share in itertools.product(RAW_DESIGNS, (0.0, 0.3)):
        datasets = [
            suite.simulate_experiments(kind, user_count, share, np.random.default_rng(repeat))
            for repeat in range(options.repeats)
        ]
        for has_sizes in (False, True):
            scores = [score_calibration(*dataset[: 3 + has_sizes]) for dataset in datasets]
            coverage, _, false_share, found = np.mean(scores, axis=0)
            print(
                f"{kind:8}{user_count:6}{share:8.0%}{has_sizes!s:>6}"
                f"{coverage:9.3f}{false_share:7.3f}{found:7.0f}"
            )


def report_large(_options):
    for job in [(10**6, 10, True), (10**6, 10, False), (2000, 200, True), (1000, 200, False)]:
        scenario = suite.build_speed_scenario(*job)
        _, x, se, _ = suite.simulate_data(scenario)
        tracemalloc.start()
        start_time = time.process_time()
        model = estimate_model(x, se)
        fit_time, fit_peak = time.process_time(), tracemalloc.get_traced_memory()[1]
        tracemalloc.reset_peak()
        output_bytes = sum(array.nbytes for array in model.compute_cell_summaries(x, se))
        peak = tracemalloc.get_traced_memory()[1] - output_bytes
        tracemalloc.stop()
        print(
            f"{scenario.name:24} fit {fit_time - start_time:.1f} s, {fit_peak / 1e6:.0f} MB; "
            f"summaries {time.process_time() - fit_time:.1f} s, {peak / 1e6:.0f} MB + outputs"
        )


JOBS = {
    "speed": report_speed,
    "independent": report_independent,
    "accuracy": report_accuracy,
    "gtex": report_gtex,
    "calibration": report_calibration,
    "raw": report_raw,
    "large": report_large,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["speed", "accuracy"])
    parser.add_argument("--rscript", help="the Rscript of an R installation with mashr")
    parser.add_argument("--cache", type=Path, default=ROOT / "build" / "multivariate")
    parser.add_argument("--data", type=Path, default=ROOT.parent / "shared" / "data")
    parser.add_argument("--repeats", type=int, default=10, help="for calibration and raw")
    parser.add_argument("--development", action="store_true", help="score the development priors")
    options = parser.parse_args()
    with threadpool_limits(1):
        for name in options.jobs:
            print(f"\n{name}")
            JOBS[name](options)


if __name__ == "__main__":
    main()
