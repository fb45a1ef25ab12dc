"""Memory, time and agreement on inputs larger than memory. Prints a Markdown table.

    python benchmarks/large.py [JOB ...] [--scale 0.1]

The jobs are csv, parquet, time, groups, bytes and agreement; by default all. Inputs are simulated
in a temporary directory, which needs 25 GB free for csv. The exit code is 1 if a target is missed.
"""

import argparse
import itertools
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import dask
import dask.array as da
import distributed
import numpy as np
import polars as pl
import psutil
from distributed.protocol import serialize_bytes
from timing import draw_sparse_effects, measure_time_unit

import priorfit as pf
from priorfit.data import Digest
from priorfit.posteriors.decisions.discoveries import RateHistogram

# Rows simulated at a time, which bounds the memory of this process.
BLOCK_SIZE = 1_000_000
# Seconds between memory samples, and samples between searches for child processes. A search reads
# every process's entry, so frequent searches would slow the run.
POLL_INTERVAL = 0.05
POLLS_PER_CHILD_SEARCH = 40
LOCATION_COLUMNS = ("post_mean", "post_sd", "post_lower", "post_upper")
# The baseline for the command: read the input, and write it with six more full-precision columns.
POLARS_SCRIPT = """
import sys, polars as pl
new = [((pl.col("x") + k) / (pl.col("se") + 7)).alias(f"new_{k}") for k in range(6)]
pl.read_csv(sys.argv[1]).with_columns(new).write_csv(sys.argv[2])
"""


class JobResult(NamedTuple):
    job: str
    measurement: str
    target: str = ""
    is_met: bool | None = None


class ResourceUsage(NamedTuple):
    seconds: float
    megabytes: float


def simulate_blocks(row_count: int, group_count: int = 0) -> Iterator[pl.DataFrame]:
    """Yield blocks of sparse effects, with standard errors uniform on [0.5, 2]."""
    rng = np.random.default_rng(0)
    for start in range(0, row_count, BLOCK_SIZE):
        n = min(BLOCK_SIZE, row_count - start)
        se = rng.uniform(0.5, 2, n)
        x = draw_sparse_effects(rng, n) + se * rng.normal(size=n)
        ids = rng.integers(group_count, size=n) if group_count else np.arange(start, start + n)
        yield pl.DataFrame({"id": ids, "x": x.round(6), "se": se.round(6)})


def write_csv(path: Path, row_count: int, group_count: int = 0) -> Path:
    with path.open("wb") as file:
        for block_index, block in enumerate(simulate_blocks(row_count, group_count)):
            block.write_csv(file, include_header=not block_index)
    return path


def write_parquet(path: Path, row_count: int) -> Path:
    with tempfile.TemporaryDirectory(dir=path.parent) as parts_directory:
        for block_index, block in enumerate(simulate_blocks(row_count)):
            block.write_parquet(f"{parts_directory}/{block_index:05}.parquet")
        pl.scan_parquet(f"{parts_directory}/*.parquet").sink_parquet(path)
    return path


def run_python(*arguments: object) -> ResourceUsage:
    """Run Python, and return its duration and the peak resident memory of its process tree."""
    start_time, peak_bytes = time.perf_counter(), 0
    with tempfile.TemporaryFile() as stderr_file:
        process = psutil.Popen([sys.executable, *map(str, arguments)], stderr=stderr_file)
        process_tree = [process]
        for poll_count in itertools.count():
            if process.poll() is not None:
                break
            with suppress(psutil.Error):
                if not poll_count % POLLS_PER_CHILD_SEARCH:
                    process_tree = [process, *process.children(recursive=True)]
                peak_bytes = max(
                    peak_bytes, sum(member.memory_info().rss for member in process_tree)
                )
            time.sleep(POLL_INTERVAL)
        if process.returncode:
            stderr_file.seek(0)
            sys.exit(stderr_file.read().decode())
    return ResourceUsage(time.perf_counter() - start_time, peak_bytes / 1e6)


def run_shrink(source: Path, output: Path, *options: object) -> ResourceUsage:
    output.unlink(missing_ok=True)
    columns = ["--estimate", "x", "--se", "se"]
    return run_python("-m", "priorfit.cli", "shrink", source, *columns, "-o", output, *options)


def measure_peak_memory(source: Path, row_count: int, format_name: str) -> Iterator[JobResult]:
    output = source.with_stem("out")
    usage = run_shrink(source, output)
    scan = pl.scan_csv if format_name == "CSV" else pl.scan_parquet
    output_row_count = (
        scan(output).select(pl.col("svalue").count()).collect(engine="streaming").item()
    )
    measurement = f"{usage.megabytes:,.0f} MB, {usage.seconds:,.0f} s"
    is_met = usage.megabytes < 1000 and output_row_count == row_count
    yield JobResult(
        f"{row_count:,} rows of {format_name}, peak memory", measurement, "under 1,000 MB", is_met
    )


def benchmark_csv(directory: Path, scale: float) -> Iterator[JobResult]:
    row_count = round(10**8 * scale)
    return measure_peak_memory(write_csv(directory / "in.csv", row_count), row_count, "CSV")


def benchmark_parquet(directory: Path, scale: float) -> Iterator[JobResult]:
    row_count = round(10**8 * scale)
    return measure_peak_memory(
        write_parquet(directory / "in.parquet", row_count), row_count, "Parquet"
    )


def benchmark_against_polars(directory: Path, scale: float) -> Iterator[JobResult]:
    row_count, priorfit_output, polars_output = (
        round(10**7 * scale),
        directory / "ours.csv",
        directory / "theirs.csv",
    )
    source, durations = write_csv(directory / "in.csv", row_count), []
    for _ in range(2):
        polars_output.unlink(missing_ok=True)
        polars_seconds = run_python("-c", POLARS_SCRIPT, source, polars_output).seconds
        # Flush Polars' output now, so that the write-back does not count towards the command.
        os.sync()
        durations.append([polars_seconds, run_shrink(source, priorfit_output).seconds])
    polars_seconds, command_seconds = np.min(durations, axis=0)
    time_unit = measure_time_unit()
    size_ratio = polars_output.stat().st_size / priorfit_output.stat().st_size
    overhead = (command_seconds - polars_seconds) / time_unit
    measurement = (
        f"{overhead:,.0f} P more: {command_seconds:.1f} s against {polars_seconds:.1f} s, "
        f"whose file is {size_ratio:.2f} times as large; P is {1000 * time_unit:.1f} ms"
    )
    yield JobResult(
        f"{row_count:,} rows of CSV, beside Polars", measurement, "800 P more", overhead <= 800
    )


def benchmark_groups(directory: Path, scale: float) -> Iterator[JobResult]:
    group_count = round(10**4 * scale)
    source = write_csv(directory / "in.csv", 100 * group_count, group_count)
    serial, parallel = (
        run_shrink(source, directory / f"{workers}.csv", "--by", "id", "--workers", workers)
        for workers in (1, 2)
    )
    is_identical = (directory / "1.csv").read_bytes() == (directory / "2.csv").read_bytes()
    speedup = serial.seconds / parallel.seconds
    measurement = (
        f"{serial.seconds:,.0f} s on one core and {parallel.seconds:,.0f} s on two "
        f"({speedup:.2f} times), {parallel.megabytes:,.0f} MB; "
        f"{'the same' if is_identical else 'DIFFERENT'} output"
    )
    job = f"`--by` with {group_count:,} groups of 100 rows"
    yield JobResult(job, measurement, "1.5 times faster on two", speedup >= 1.5 and is_identical)


def benchmark_message_sizes(_: Path, scale: float) -> Iterator[JobResult]:
    for row_count in (round(10**k * scale) for k in (5, 6, 7)):
        frame = pl.concat(simulate_blocks(row_count))
        data = pf.Normal(frame["x"], frame["se"])
        fit = pf.fit(data)
        histogram = RateHistogram.from_rates(fit.posterior().lfsr(), data.get_weight_column())
        digest_kb, model_kb, histogram_kb = (
            len(serialize_bytes(message, compression=None)) / 1000
            for message in (Digest.of(data), fit.without_rows(), histogram)
        )
        measurement = (
            f"{digest_kb:,.0f} kB to fit, {histogram_kb:,.0f} kB for s-values; "
            f"the model is {model_kb:,.0f} kB"
        )
        yield JobResult(
            f"Sent for a Dask partition of {row_count:,} rows ({16e-6 * row_count:g} MB)",
            measurement,
        )


def benchmark_agreement(directory: Path, scale: float) -> Iterator[JobResult]:
    row_count = round(6 * 10**6 * scale)
    frame = pl.concat(simulate_blocks(row_count))
    x, se = frame["x"].to_numpy(), frame["se"].to_numpy()
    expected = pf.fit(pf.Normal(x, se)).posterior().columns()
    source, output = write_parquet(directory / "in.parquet", row_count), directory / "out.parquet"

    def compare_columns(name: str, actual: dict[str, np.ndarray]) -> JobResult:
        location_error = max(np.max(np.abs(actual[k] - expected[k]) / se) for k in LOCATION_COLUMNS)
        rate_error = max(np.max(np.abs(actual[k] / expected[k] - 1)) for k in ("lfsr", "svalue"))
        measurement = f"{location_error:.0e} errors; lfsr and s-values {rate_error:.3%}"
        job = f"{name} beside memory, {row_count:,} rows"
        return JobResult(
            job, measurement, "10⁻⁴ errors; 0.1%", location_error <= 1e-4 and rate_error <= 1e-3
        )

    def read_output() -> dict[str, np.ndarray]:
        return {column.name: column.to_numpy() for column in pl.read_parquet(output)}

    run_shrink(source, output)
    yield compare_columns("Streaming", read_output())
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(n_workers=2, **options) as cluster, cluster.get_client():
        run_shrink(source, output, "--scheduler", cluster.scheduler_address)
        yield compare_columns("`--scheduler`", read_output())
        boundaries = np.unique(
            [0, 1, row_count, *np.random.default_rng(0).integers(row_count, size=9)]
        )
        with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1GB"}):
            arrays = (da.from_array(values, (tuple(np.diff(boundaries)),)) for values in (x, se))
            [actual] = dask.compute(pf.fit(pf.Normal(*arrays)).posterior().columns())
        yield compare_columns(f"Dask, in {len(boundaries) - 1} uneven partitions,", actual)


JOBS: dict[str, Callable[[Path, float], Iterator[JobResult]]] = {
    "csv": benchmark_csv,
    "parquet": benchmark_parquet,
    "time": benchmark_against_polars,
    "groups": benchmark_groups,
    "bytes": benchmark_message_sizes,
    "agreement": benchmark_agreement,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=", ".join(JOBS))
    parser.add_argument(
        "--scale", type=float, default=1.0, help="a multiplier for row and group counts"
    )
    options = parser.parse_args()
    for unknown in set(options.jobs) - set(JOBS):
        parser.error(f"unknown job {unknown!r}")
    print("| Job | Measured | Target | Met |\n|---|---|---|---|", flush=True)
    has_missed_target = False
    for name in options.jobs or JOBS:
        with tempfile.TemporaryDirectory() as directory:
            for result in JOBS[name](Path(directory), options.scale):
                verdict = "" if result.is_met is None else "yes" if result.is_met else "**no**"
                print(f"| {' | '.join([*result[:3], verdict])} |", flush=True)
                has_missed_target |= verdict == "**no**"
    sys.exit(has_missed_target)


if __name__ == "__main__":
    main()
