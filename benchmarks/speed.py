"""Time priorfit against mixsqp and ashr, with peak memory and log-likelihood. Linux only.

Every run is a fresh process on one thread, reading the same simulated rows. The exit status is
1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import special
from timing import draw_sparse_effects, measure_seconds, measure_time_unit

SINGLE_THREAD_ENVIRONMENT = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
# Target for the peak memory beyond the inputs and outputs.
MEMORY_LIMIT_MB = 200
# Largest accepted shortfall of the NPMLE's log-likelihood from mixsqp's.
LOG_LIKELIHOOD_TOLERANCE = 0.05


class Job(NamedTuple):
    """A fit and its summaries. The target is a time in P, or a speed-up over the first peer."""

    family: str
    shape: str
    row_count: int
    summaries: tuple[str, ...] = ("mean", "sd")
    max_time: float | None = None
    min_speedup: float | None = None
    peers: tuple[str, ...] = ()


SIGN_SUMMARIES = ("mean", "sd", "lfsr")
ALL_SUMMARIES = (*SIGN_SUMMARIES, "interval")
# Shapes whose prior varies by row, and their time targets in P at a million rows.
COVARIATE_TARGETS = {
    "by precision": 200,
    "normal covariates": 400,
    "poisson covariates": 400,
    "binomial covariates": 400,
    "binomial (distinct) covariates": 400,
}
# The targets at 1,000 rows are half of ebnm's times on a machine where P was 15 ms. Those at ten
# million rows are eleven times the targets at a million.
JOBS = [
    Job("npmle", "equal", 10**6, max_time=5),
    Job("npmle", "unequal", 10**5, min_speedup=200, peers=("mixsqp", "ashr")),
    Job("npmle", "unequal", 10**6, max_time=20),
    Job("npmle", "counts", 10**6, max_time=2),
    Job("npmle", "equal", 10**5, peers=("mixsqp",)),
    Job("npmle", "counts", 10**5, peers=("mixsqp",)),
    Job("point_normal", "unequal", 10**6, SIGN_SUMMARIES, max_time=10),
    Job("point_laplace", "unequal", 10**6, SIGN_SUMMARIES, max_time=20),
    Job("scale_mixture", "unequal", 10**6, SIGN_SUMMARIES, max_time=30),
    Job("unimodal", "unequal", 10**5, SIGN_SUMMARIES, min_speedup=50, peers=("ashr",)),
    Job("auto", "unequal", 10**6, ALL_SUMMARIES, max_time=200),
    Job("point_normal", "unequal", 10**3, max_time=1.5 / 15),
    Job("point_laplace", "unequal", 10**3, max_time=4.5 / 15),
    Job("scale_mixture", "unequal", 10**3, max_time=5 / 15),
    Job("npmle", "unequal", 10**3, max_time=10 / 15, peers=("mixsqp",)),
    Job("unimodal", "unequal", 10**3, max_time=45 / 15),
    Job("auto", "unequal", 10**3, ALL_SUMMARIES, max_time=15, peers=("ashr",)),
    *(
        Job("auto", shape, row_count, ALL_SUMMARIES, max_time=limit if row_count == 10**6 else None)
        for shape, limit in COVARIATE_TARGETS.items()
        for row_count in (10**5, 10**6)
    ),
    Job("auto", "by precision", 10**3, ALL_SUMMARIES, max_time=15),
    *(
        Job("auto", shape, row_count, ("ranks",))
        for shape in ("unequal", "normal covariates")
        for row_count in (10**5, 10**6)
    ),
    Job("npmle", "equal", 10**7, max_time=55),
    Job("npmle", "unequal", 10**7, max_time=220),
    Job("npmle", "counts", 10**7, max_time=22),
    Job("auto", "unequal", 10**7, ALL_SUMMARIES, max_time=2200),
]


def simulate_columns(shape: str, row_count: int, seed: int) -> list[np.ndarray]:
    """Simulate sparse normal effects with equal or unequal errors, or gamma-Poisson counts."""
    rng = np.random.default_rng(seed)
    if shape.endswith("covariates"):
        return simulate_with_covariates(shape, row_count, rng)
    if shape == "counts":
        return [rng.poisson(rng.gamma(2, 2, row_count)), np.ones(())]
    theta = draw_sparse_effects(rng, row_count)
    if shape == "by precision":
        se = rng.uniform(0.5, 2, row_count)
        return [rng.normal(theta * se, se), se]
    se = rng.uniform(0.5, 2, row_count) if shape == "unequal" else np.ones(())
    return [rng.normal(theta, se), se]


def simulate_with_covariates(
    shape: str, row_count: int, rng: np.random.Generator
) -> list[np.ndarray]:
    """Simulate two data columns and five covariates, three of which shift a normal prior."""
    covariates, scale = rng.normal(size=(row_count, 5)), rng.uniform(0.5, 2, row_count)
    linear_predictor = covariates @ [1, -0.5, 0.3, 0, 0] + rng.normal(size=row_count)
    if shape.startswith("poisson"):
        return [rng.poisson(scale * np.exp(1 + linear_predictor / 3)), scale, covariates]
    if shape.startswith("binomial"):
        trials = rng.integers(5, 5000 if "distinct" in shape else 100, row_count)
        return [rng.binomial(trials, special.expit(linear_predictor / 3 - 1)), trials, covariates]
    return [rng.normal(linear_predictor, scale), scale, covariates]


def read_memory_mb(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def measure_job(job: Job, seed: int) -> dict[str, float]:
    """Run one job in this process."""
    import priorfit as pf

    def run_job(columns):
        data_classes = {"counts": pf.Poisson, "poisson": pf.Poisson, "binomial": pf.Binomial}
        data = data_classes.get(job.shape.split()[0], pf.Normal)(*columns[:2])
        fit = pf.fit(data, job.family, covariates=columns[2] if columns[2:] else None)
        posterior = fit.posterior()
        arguments = {"lfsr": [{"poisson": 3.0, "binomial": 0.3}.get(data.name)]}
        return fit, [getattr(posterior, name)(*arguments.get(name, [])) for name in job.summaries]

    run_job(simulate_columns(job.shape, 100, seed))
    columns = simulate_columns(job.shape, job.row_count, seed)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak resident size, VmHWM.
    baseline_mb = read_memory_mb("VmRSS")
    fit, outputs = run_job(columns)
    peak_mb = read_memory_mb("VmHWM")
    working_mb = peak_mb - baseline_mb - sum(np.size(output) for output in outputs) * 8 / 2**20
    del outputs
    repeats = max(round(8 - np.log10(job.row_count)), 1) ** 2
    min_seconds = measure_seconds(lambda: run_job(columns), repeats)
    return {
        "seconds": min_seconds,
        "peak": peak_mb,
        "working_memory": working_mb,
        "log_likelihood": fit.log_likelihood,
    }


def run_priorfit(index: int, seed: int) -> dict[str, float]:
    return run_json_command([sys.executable, __file__, "--job", str(index), "--seed", str(seed)])


def run_peer(rscript: str, peer: str, job: Job, seed: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "rows.bin")
        np.array(
            np.broadcast_arrays(*simulate_columns(job.shape, job.row_count, seed)), dtype=float
        ).tofile(path)
        script = Path(__file__).with_name("speed.R")
        return run_json_command(
            [rscript, str(script), peer, job.shape, str(job.row_count), str(path)]
        )


def run_json_command(command: list[str]) -> dict[str, float]:
    process = subprocess.run(
        command, env=SINGLE_THREAD_ENVIRONMENT, check=False, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{process.stderr}")
    return json.loads(process.stdout.splitlines()[-1])


def print_job_rows(
    index: int, rscript: str | None, seed: int, repeats: int, time_unit: float
) -> bool:
    """Print a job's rows of the table, and return whether it met its targets."""
    job = JOBS[index]
    runs = [run_priorfit(index, seed + repeat) for repeat in range(repeats)]
    median_seconds, max_seconds = (
        statistics.median(run["seconds"] for run in runs),
        max(run["seconds"] for run in runs),
    )
    working_mb = max(run["working_memory"] for run in runs)
    peers = {name: run_peer(rscript, name, job, seed) for name in job.peers} if rscript else {}
    checks = {f"{MEMORY_LIMIT_MB} MB": working_mb <= MEMORY_LIMIT_MB}
    if job.max_time:
        checks[f"{round(job.max_time, 2):g} P"] = median_seconds <= job.max_time * time_unit
    if job.min_speedup and peers:
        checks[f"{job.min_speedup:g}x"] = (
            peers[job.peers[0]]["seconds"] >= job.min_speedup * median_seconds
        )
    if job.family == "npmle" and "mixsqp" in peers:
        min_log_likelihood = peers["mixsqp"]["log_likelihood"] - LOG_LIKELIHOOD_TOLERANCE
        checks["log-likelihood"] = runs[0]["log_likelihood"] >= min_log_likelihood
    verdict = ", ".join(
        f"{name} {'met' if is_met else 'MISSED'}" for name, is_met in checks.items()
    )
    name = job.family + " ranks" * ("ranks" in job.summaries)
    print(
        f"| {name}, {job.shape}, {job.row_count:,} | priorfit | {median_seconds * 1e3:,.1f} ms "
        f"| {median_seconds / time_unit:.3g} P (slowest {max_seconds / time_unit:.3g}) "
        f"| {runs[0]['peak']:,.0f} ({max(working_mb, 0):.0f}) "
        f"| {runs[0]['log_likelihood']:,.3f} | {verdict} |"
    )
    for name, peer in peers.items():
        ratio = peer["seconds"] / median_seconds
        print(
            f"| | {name} | {peer['seconds']:.3g} s | {ratio:,.{int(ratio < 10)}f}x priorfit "
            f"| {peer['peak']:,.0f} | {peer['log_likelihood']:,.3f} | |"
        )
    sys.stdout.flush()
    return all(checks.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rscript", help="an Rscript with the peers; without it they are skipped")
    parser.add_argument("--family", help="run only this family's jobs")
    parser.add_argument("--shape", default="", help="run only jobs whose shape contains this")
    parser.add_argument("--seed", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3, help="data sets for each job")
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job is not None:
        print(json.dumps(measure_job(JOBS[options.job], options.seed)))
        return 0
    time_unit = measure_time_unit()
    print(f"P = {time_unit * 1e3:.1f} ms\n")
    print("| Job | Program | Time | Relative | Peak MB (working) | Log-likelihood | Targets |")
    print("|---|---|--:|--:|--:|--:|---|")
    job_indices = [
        index
        for index, job in enumerate(JOBS)
        if options.family in (None, job.family) and options.shape in job.shape
    ]
    outcomes = [
        print_job_rows(index, options.rscript, options.seed, options.repeats, time_unit)
        for index in job_indices
    ]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
