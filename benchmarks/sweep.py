"""Time every public function and command, and list the slowest. Not on Windows.

    python benchmarks/sweep.py --sizes 10 1e3 1e5 --shapes ordinary heavy --only 'fit auto'

A job's name is its likelihood, then the operation, then any family: `Poisson interval gamma`.
Times are CPU times of single runs, on one thread. A command runs in this process, so its time
excludes the imports that startup.py measures. The exit code is 1 if a job fails.
"""

import argparse
import contextlib
import functools
import io
import itertools
import math
import os
import re
import signal
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import polars as pl
from timing import draw_sparse_effects, measure_time_unit

import priorfit as pf
from priorfit.cli.process import run_command

SHAPES = {
    "ordinary": "sparse normal effects, errors from 0.5 to 2, small counts",
    "heavy": "Cauchy effects",
    "large": "errors a hundredth as large, so counts 10,000 times as large",
    "wide": "errors over four orders of magnitude",
    "groups": "ordinary rows in groups of 100, for the jobs that take groups",
}
# The command's options for each likelihood, in the order of the class's arguments.
LIKELIHOODS = {
    "Normal": ("estimate", "se"),
    "StudentT": ("estimate", "se", "df"),
    "Poisson": ("count", "exposure"),
    "TruncatedPoisson": ("count", "exposure"),
    "Binomial": ("successes", "trials"),
    "Variance": ("variance", "df"),
}
FAMILY_CLASSES = {
    cls.name: cls
    for cls in (getattr(pf.families, name) for name in pf.families.__all__)
    if isinstance(cls, type) and hasattr(cls, "name")
}
# Largest accepted factor in time for ten times the rows: linear growth, plus 10%.
MAX_TIME_GROWTH = 11
# Below this many seconds, a ratio of times is mostly noise.
MIN_COMPARED_SECONDS = 0.05

Call = Callable[[], object]
# A name, and an untimed setup function that returns the call to time.
Job = tuple[str, Callable[[], Call]]


class Timing(NamedTuple):
    job: str
    shape: str
    row_count: int
    seconds: float
    # "" for success, "stopped" for a timeout, "refused: MESSAGE" or "failed: MESSAGE".
    status: str


class JobTimeout(BaseException):
    """A timeout that an `except Exception` clause in the job does not catch."""


class Case:
    """Simulated rows of one likelihood and shape, with a cache of fits."""

    def __init__(self, likelihood: str, shape: str, row_count: int, directory: Path) -> None:
        self.likelihood, self.row_count, self.directory = likelihood, row_count, directory
        rng = np.random.default_rng(0)
        theta = (
            rng.standard_cauchy(row_count)
            if shape == "heavy"
            else draw_sparse_effects(rng, row_count)
        )
        se = (
            10 ** rng.uniform(-2, 2, row_count)
            if shape == "wide"
            else rng.uniform(0.5, 2, row_count)
        )
        se /= 100 if shape == "large" else 1
        rate = np.abs(theta) if shape == "heavy" else rng.gamma(2, 2, row_count)
        size = np.ceil(20 / se**2).astype(int)
        match likelihood:
            case "Normal":
                columns = [rng.normal(theta, se), se]
            case "StudentT":
                columns = [theta + se * rng.standard_t(5, row_count), se, np.full(row_count, 5)]
            case "Poisson":
                columns = [rng.poisson(rate / se**2), se**-2]
            case "TruncatedPoisson":
                columns = [np.maximum(rng.poisson(rate / se**2), 1), se**-2]
            case "Binomial":
                columns = [rng.binomial(size, rate / (rate + 10)), size]
            case _:
                columns = [rate * rng.chisquare(size) / size, size]
        self.columns = dict(zip(LIKELIHOODS[likelihood], columns, strict=True))
        self.data = self.build_data()
        self.null = None if self.data.default_null is not None else 0.3
        self.covariates = rng.normal(size=(row_count, 5))
        self.groups = rng.integers(max(row_count // 100, 2), size=row_count)
        self.fit = functools.cache(functools.partial(pf.fit, self.data))

    def build_data(self) -> Any:
        return getattr(pf, self.likelihood)(*self.columns.values())

    @functools.cached_property
    def input_path(self) -> Path:
        path = self.directory / "in.csv"
        pl.DataFrame({**self.columns, "group": self.groups}).write_csv(path)
        return path

    def build_shrink_call(self, *options: object) -> Call:
        column_options = [argument for name in self.columns for argument in (f"--{name}", name)]
        column_options += ["--lowest", "1"] * (self.likelihood == "TruncatedPoisson")
        output_options = "-o", self.directory / "out.csv", "--workers", 1
        return functools.partial(
            run_cli_job, "shrink", self.input_path, *column_options, *output_options, *options
        )


def run_cli_job(*arguments: object) -> None:
    with (
        contextlib.redirect_stderr(io.StringIO()) as stderr,
        contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO())),
    ):
        if run_command([str(argument) for argument in arguments]):
            raise pf.InputError(stderr.getvalue())


def build_job(name: str, function: Callable[..., object], *args: object, **kwargs: object) -> Job:
    """Build a job that needs no setup."""
    return name, lambda: functools.partial(function, *args, **kwargs)


def generate_family_jobs(case: Case, family: str) -> Iterator[Job]:
    """Yield jobs for the fit, and for every method of the fit and its posterior."""
    null, path, levels = (
        case.null,
        case.directory / "fit.json",
        np.linspace(0.1, 0.9, case.row_count),
    )
    posterior_arguments: dict[str, tuple[object, ...]] = {
        **dict.fromkeys(["mean", "sd", "median", "interval", "credibility"], ()),
        **dict.fromkeys(["ranks", "rank_interval", "spread_matched"], ()),
        **dict.fromkeys(["cdf", "sf", "exceeds", "decide", "expected_loss"], (0.3,)),
        **dict.fromkeys(["lfsr", "lfdr", "svalue", "qvalue"], (null,)),
        **{"quantile": (levels,), "sample": (10, 0), "top": (5,), "beats": (0,)},
        "to_frame": (0.95, null),
    }
    operations: dict[str, Callable[[pf.Fit], object]] = {
        **{
            name: lambda fit, name=name, arguments=arguments: getattr(fit.posterior(), name)(
                *arguments
            )
            for name, arguments in posterior_arguments.items()
        },
        "discoveries": lambda fit: fit.posterior().discoveries(fsr=0.05, null=null),
        "predictive": lambda fit: fit.posterior().predictive().interval(),
        "marginal": pf.Fit.marginal,
        "certify": pf.Fit.certify,
        "prior_moments": pf.Fit.prior_moments,
        "save and load": lambda fit: (fit.save(path), pf.load(path)),
        "audit": lambda fit: pf.regret.audit(fit, repeats=2, rng=0, workers=1),
        "misfit": pf.reports.misfit,
        "report": lambda fit: pf.report(fit, case.directory / "report.html"),
        **{
            f"plot {name}": functools.partial(render_plot, name)
            for name in ("calibration", "intervals", "marginal", "precision", "prior", "shrinkage")
        },
    }
    if case.likelihood == "Variance":
        operations["moderated_t"] = functools.partial(pf.moderated_t, case.covariates[:, 0])
    if case.likelihood == "TruncatedPoisson":
        operations["new_species"] = lambda fit: pf.new_species(fit, 2)
    yield build_job(f"fit {family}", case.fit, family)
    for name, operation in operations.items():
        yield (
            f"{name} {family}",
            lambda operation=operation: functools.partial(operation, case.fit(family)),
        )
    yield build_job(f"covariates {family}", pf.fit, case.data, family, covariates=case.covariates)
    yield f"shrink {family}", lambda: case.build_shrink_call("--prior", family)


def render_plot(plot_name: str, *arguments: object) -> None:
    from matplotlib.figure import Figure

    figure = Figure()
    getattr(pf.plots, plot_name)(*arguments, ax=figure.add_subplot())
    figure.savefig(io.BytesIO(), format="png")


def generate_data_jobs(case: Case) -> Iterator[Job]:
    """Yield the jobs that need no prior family."""
    yield build_job("data", case.build_data)
    yield build_job("compare", pf.compare, case.data)
    yield "read_table", lambda: functools.partial(pf.read_table, case.input_path)
    for name in pf.rules.names():
        yield build_job(f"rule {name}", lambda name=name: pf.rules.resolve(name)(case.data))
    if case.likelihood != "Normal":
        return
    x, image_size = case.columns["estimate"], math.isqrt(case.row_count)
    yield build_job("robust_intervals", pf.robust_intervals, case.data)
    yield build_job("empirical_null", pf.empirical_null, x / case.columns["se"])
    for name in ("wavelet", "nearly_black", "background", "noise_level"):
        yield build_job(f"denoise {name} signal", getattr(pf.denoise, name), x)
        image = x[: image_size**2].reshape(image_size, image_size)
        yield build_job(f"denoise {name} image", getattr(pf.denoise, name), image)
    options = "--column", "estimate", "-o", case.directory / "out.csv"
    yield (
        "denoise command",
        lambda: functools.partial(run_cli_job, "denoise", case.input_path, *options),
    )


def generate_group_jobs(case: Case) -> Iterator[Job]:
    yield "shrink --by", lambda: case.build_shrink_call("--by", "group")
    yield "shrink --by --pool", lambda: case.build_shrink_call("--by", "group", "--pool")
    if case.likelihood == "Normal":
        yield build_job(
            "group_means", pf.integrations.group_means, case.data.estimate(), case.groups
        )


def generate_theory_jobs(row_count: int) -> Iterator[Job]:
    """Yield the jobs that take a sample size or a sparsity instead of data."""
    regret, prior, simulation_options = (
        pf.regret,
        pf.priors.Gamma(2, 1),
        {"repeats": 2, "workers": 1},
    )
    for name in ("total", "individual", "accumulative"):
        function = getattr(regret, name)
        yield build_job(
            f"regret {name}", function, "robbins", prior, "poisson", row_count, **simulation_options
        )
    yield build_job("regret robbins_exact", regret.robbins_exact, prior, row_count)
    yield build_job("regret lower_bound", regret.lower_bound, "poisson", row_count)
    options = "--model", "poisson", "--prior", "gamma(2, 1)", "--repeats", 2, "--workers", 1
    yield build_job("regret command", run_cli_job, "regret", *options, "--n", row_count)
    for name in ("sparse", "soft_threshold", "mallows", "compare"):
        yield build_job(f"minimax {name}", getattr(pf.minimax, name), 1 / row_count)
    yield build_job("minimax command", run_cli_job, "minimax", "--eps", 1 / row_count)


def generate_jobs(shape: str, row_count: int, directory: Path) -> Iterator[Job]:
    for likelihood in LIKELIHOODS:
        case = Case(likelihood, shape, row_count, directory)
        families = (name for name in pf.families.names() if FAMILY_CLASSES[name].suits(case.data))
        ungrouped_jobs = itertools.chain(
            generate_data_jobs(case), *(generate_family_jobs(case, name) for name in families)
        )
        for name, set_up in generate_group_jobs(case) if shape == "groups" else ungrouped_jobs:
            yield f"{likelihood} {name}", set_up
    if shape == "ordinary":
        yield from generate_theory_jobs(row_count)


def measure_job(set_up: Callable[[], Call], timeout: float) -> tuple[float, str]:
    """Return the CPU time and status of a job. Its setup has a separate, equal timeout."""

    def check_timeout(*_: object) -> None:
        if time.process_time() - start_time > timeout:
            raise JobTimeout

    signal.signal(signal.SIGALRM, check_timeout)
    start_time, status = time.process_time(), ""
    try:
        # A timer of CPU time would round the process's clock to the kernel's ticks.
        signal.setitimer(signal.ITIMER_REAL, timeout, timeout / 10)
        call = set_up()
        start_time = time.process_time()
        call()
    except JobTimeout:
        status = "stopped"
    except Exception as error:
        kind = "refused" if isinstance(error, pf.InputError) else f"failed: {type(error).__name__}"
        status = f"{kind}: {' '.join(str(error).split())}"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    return time.process_time() - start_time, status


def run_sweep(options: argparse.Namespace, directory: Path) -> Iterator[Timing]:
    for shape in options.shapes:
        # After a timeout, skip the job at larger sizes, and any job that depends on that fit.
        timed_out_jobs: set[str] = set()
        for row_count in sorted(options.sizes):
            for name, set_up in generate_jobs(shape, row_count, directory):
                name_parts = name.split()
                dependencies = {name, f"{name_parts[0]} fit {name_parts[-1]}"}
                if re.search(options.only, name) and not dependencies & timed_out_jobs:
                    timing = Timing(name, shape, row_count, *measure_job(set_up, options.limit))
                    if timing.status == "stopped":
                        timed_out_jobs.add(name)
                    yield timing


def find_superlinear_pairs(timings: list[Timing]) -> Iterator[tuple[Timing, Timing]]:
    """Yield consecutive sizes of a job whose time grows faster than `MAX_TIME_GROWTH` allows."""
    valid_timings = sorted(timing for timing in timings if timing.status in ("", "stopped"))
    for small, large in itertools.pairwise(valid_timings):
        max_seconds = small.seconds * MAX_TIME_GROWTH ** math.log10(
            large.row_count / small.row_count
        )
        if small[:2] == large[:2] and large.seconds > max(max_seconds, MIN_COMPARED_SECONDS):
            yield small, large


def print_timings(title: str, timings: list[Timing], time_unit: float) -> None:
    if timings:
        print(f"\n{title}\n\n| Job | Shape | Rows | Seconds | P | |\n|---|---|--:|--:|--:|---|")
    for job, shape, row_count, seconds, status in timings:
        print(
            f"| {job} | {shape} | {row_count:,} | {seconds:.3f} "
            f"| {seconds / time_unit:,.1f} | {status} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shapes_help = "; ".join(f"{shape}: {text}" for shape, text in SHAPES.items())
    parser.add_argument(
        "--sizes", nargs="+", type=lambda text: int(float(text)), default=[10, 10**3, 10**6]
    )
    parser.add_argument(
        "--shapes", nargs="+", choices=SHAPES, default=list(SHAPES), help=shapes_help
    )
    parser.add_argument(
        "--only", default="", metavar="PATTERN", help="a regular expression for the jobs' names"
    )
    parser.add_argument(
        "--limit", type=float, default=30, help="CPU seconds after which a job is stopped"
    )
    parser.add_argument(
        "--top", type=int, default=20, help="how many of the slowest jobs to list for each size"
    )
    parser.add_argument(
        "--each",
        action="store_true",
        help="also write each time to standard error when it is measured",
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    timings, time_unit = [], measure_time_unit(time.process_time)
    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(KeyboardInterrupt):
        for timing in run_sweep(options, Path(directory)):
            timings.append(timing)
            if options.each:
                print(*timing, sep="\t", file=sys.stderr)
    rejected_count = sum(t.status.startswith("refused") for t in timings)
    print(
        f"{len(timings):,} jobs, of which {rejected_count:,} refused their input. "
        f"P is {time_unit:.4f} s."
    )
    for row_count in sorted(options.sizes):
        slowest = sorted((t for t in timings if t.row_count == row_count), key=lambda t: -t.seconds)
        print_timings(f"The slowest at {row_count:,} rows:", slowest[: options.top], time_unit)
    print_timings(
        "Steeper than linear, in pairs:",
        [t for pair in find_superlinear_pairs(timings) for t in pair],
        time_unit,
    )
    print_timings(
        "Failed:", failed := [t for t in timings if t.status.startswith("failed")], time_unit
    )
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
