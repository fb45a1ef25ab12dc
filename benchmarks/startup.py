"""Start-up time of the package and the command. Prints a Markdown table. Not on Windows.

Each figure is the minimum CPU time of several fresh processes, with bytecode cached as it is in an
installed package. The exit code is 1 if a target is missed.
"""

import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from timing import draw_sparse_effects, measure_time_unit

# Timed runs per job, and rows in the input of `priorfit shrink`.
REPEATS = 7
ROW_COUNT = 1000


def measure_cpu_seconds(directory: Path, *arguments: object) -> float:
    """Return the minimum CPU time of Python. An untimed first run fills the bytecode cache."""
    environment = {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(directory / "bytecode"),
        "OPENBLAS_NUM_THREADS": os.environ.get("OPENBLAS_NUM_THREADS", "1"),
    }
    command, cumulative_seconds = [sys.executable, *map(str, arguments)], []
    for _ in range(REPEATS + 1):
        subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        cumulative_seconds.append(usage.ru_utime + usage.ru_stime)
    return float(np.diff(cumulative_seconds).min())


def main() -> None:
    with tempfile.TemporaryDirectory() as directory_name:
        directory, rng = Path(directory_name), np.random.default_rng(0)
        source, se = directory / "in.csv", rng.uniform(0.5, 2, ROW_COUNT)
        table = np.column_stack([rng.normal(draw_sparse_effects(rng, ROW_COUNT), se), se])
        np.savetxt(source, table, "%.6f", ",", header="x,se", comments="")
        command = "-m", "priorfit.cli"
        options = "--estimate", "x", "--se", "se", "-o", directory / "out.csv"
        time_unit = measure_time_unit(time.process_time), "P"
        scipy_import_unit = (
            measure_cpu_seconds(directory, "-c", "import scipy.special"),
            "times `import scipy.special`",
        )
        jobs = [
            ("`priorfit --help`", (*command, "--help"), 15, time_unit),
            ("`import priorfit`", ("-c", "import priorfit"), 1.3, scipy_import_unit),
            (
                f"`priorfit shrink`, {ROW_COUNT:,} rows of CSV",
                (*command, "shrink", source, *options),
                70,
                time_unit,
            ),
        ]
        print("| Job | CPU time | Relative | Target | Met |\n|---|--:|--:|--:|---|")
        has_missed_target = False
        for job, arguments, limit, (unit_seconds, unit_name) in jobs:
            seconds = measure_cpu_seconds(directory, *arguments)
            is_met = seconds <= limit * unit_seconds
            cells = (
                job,
                f"{1000 * seconds:.0f} ms",
                f"{seconds / unit_seconds:.3g} {unit_name}",
                f"{limit}",
            )
            print(f"| {' | '.join(cells)} | {'yes' if is_met else '**no**'} |", flush=True)
            has_missed_target |= not is_met
    print(f"\nP is {1000 * time_unit[0]:.1f} ms.")
    sys.exit(has_missed_target)


if __name__ == "__main__":
    main()
