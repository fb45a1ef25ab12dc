"""Time the minimax solver, Robbins' exact regret, the lower bounds and every rule.

Times are on one thread, in P: see timing.py. The exit status is 1 if a target is missed.
"""

import csv
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from speed import simulate_columns
from threadpoolctl import threadpool_limits
from timing import measure_seconds, measure_time_unit

import priorfit as pf

REFERENCE_DIRECTORY = Path(__file__).parents[1] / "tests" / "regret"
SPARSITIES = np.append(np.geomspace(1e-12, 0.01, 21), np.linspace(0.02, 0.2, 19))
# Runs of which a time is the minimum.
REPEATS = 3
# Targets for `sparse`: the time in P, and the relative width of the bracket on the risk.
MAX_SPARSE_TIME, MAX_BRACKET_WIDTH = 130, 1e-8
# Targets for `robbins_exact`: the time in P, and the relative error.
MAX_ROBBINS_TIME, MAX_ROBBINS_ERROR = 70, 1e-8
# Target for `lower_bound`, as a fraction of the reference van Trees bound.
MIN_BOUND_RATIO = 0.95
# Keyed by the first letter of their names in the reference file.
PRIORS = {"U": pf.priors.Uniform(0, 2), "E": pf.priors.Exponential(), "G": pf.priors.Gamma(2, 1)}

# The call, its duration in seconds, its result, the target, and whether the target was met.
Check = tuple[str, float, str, str, bool]


def read_reference(name: str) -> list[dict[str, str]]:
    return list(csv.DictReader((REFERENCE_DIRECTORY / name).read_text().splitlines()))


def measure_sparse_seconds(eps: float, sides: int) -> float:
    """Time the solver. Each run uses the next floating-point `eps`, which bypasses its cache."""
    durations = []
    for _ in range(REPEATS):
        eps = float(np.nextafter(eps, 0.15))
        durations.append(measure_seconds(partial(pf.minimax.sparse, eps, sides)))
    return min(durations)


def check_sparse_minimax(time_unit: float) -> Iterator[Check]:
    for sides in (1, 2):
        max_seconds, max_width = 0.0, 0.0
        for eps in SPARSITIES:
            max_seconds = max(max_seconds, measure_sparse_seconds(eps, sides))
            solution = pf.minimax.sparse(eps, sides)
            max_width = max(max_width, solution.upper / solution.lower - 1)
        yield (
            f"`sparse`, sides = {sides}: the worst of {len(SPARSITIES)} ε from 1e-12 to 0.2",
            max_seconds,
            f"bracket {max_width:.1e}",
            f"{MAX_SPARSE_TIME} P, {MAX_BRACKET_WIDTH:g}",
            max_seconds <= MAX_SPARSE_TIME * time_unit and max_width <= MAX_BRACKET_WIDTH,
        )


def check_robbins_regret(time_unit: float) -> Iterator[Check]:
    for row in read_reference("robbins_total_regret.csv"):
        if float(row["n"]) == 1e9:
            function = partial(pf.regret.robbins_exact, PRIORS[row["prior"][0]], 10**9)
            seconds, error = (
                measure_seconds(function, REPEATS),
                abs(function() / float(row["exact"]) - 1),
            )
            yield (
                f"`robbins_exact`, {row['prior']}, n = 1e9",
                seconds,
                f"relative error {error:.1e}",
                f"{MAX_ROBBINS_TIME} P, {MAX_ROBBINS_ERROR:g}",
                seconds <= MAX_ROBBINS_TIME * time_unit and error <= MAX_ROBBINS_ERROR,
            )


def check_lower_bounds() -> Iterator[Check]:
    pf.regret.lower_bound("normal", 10)  # Untimed, to complete the imports.
    for row in read_reference("bounds/regret_lower_bounds.csv"):
        if row["kappa"] == "1":
            model, n, reference_bound = (
                row["model"].split(",")[0].lower(),
                int(row["n"]),
                row["van_trees"],
            )
            function = partial(pf.regret.lower_bound, model, n)
            # A single run, because later runs could use cached results.
            seconds, bound = measure_seconds(function), function()
            yield (
                f"`lower_bound`, {model}, n = {n:,}",
                seconds,
                f"{bound:.2f}: {bound / float(reference_bound):.0%} of {reference_bound}",
                f"{MIN_BOUND_RATIO:.0%}",
                bound >= MIN_BOUND_RATIO * float(reference_bound),
            )


def print_rule_times(time_unit: float) -> None:
    normal_rules = {
        **{kind: getattr(pf.rules, kind)(2.0) for kind in ("soft", "hard", "garrote")},
        "firm": pf.rules.firm(2.0, 4.0),
        "max_entropy": pf.rules.max_entropy(1.0),
        "minimax": pf.minimax.sparse(0.1, 2).rule,
    }
    print("\n| Rule | Data | 1,000 rows | 1,000,000 rows |\n|---|---|--:|--:|")
    for kind, shape, fixed_rules in (
        (pf.Normal, "equal", normal_rules),
        (pf.Poisson, "counts", {}),
    ):
        small_data, large_data = (
            kind(*simulate_columns(shape, row_count, 0)) for row_count in (10**3, 10**6)
        )
        rule_names = [*pf.rules.names(kind.name), "sequential_npmle"]
        for name, rule in (
            fixed_rules | {name: pf.rules.resolve(name) for name in rule_names}
        ).items():
            durations = (
                measure_seconds(partial(rule, small_data), 5),
                measure_seconds(partial(rule, large_data), 2),
            )
            cells = " | ".join(f"{seconds / time_unit:.3g} P" for seconds in durations)
            print(f"| `{name}` | {kind.name} | {cells} |", flush=True)


def main() -> int:
    time_unit = measure_time_unit()
    print(f"P = {time_unit * 1e3:.1f} ms\n\n| Call | Time | Result | Target |\n|---|--:|--:|---|")
    checks = [
        *check_sparse_minimax(time_unit),
        *check_robbins_regret(time_unit),
        *check_lower_bounds(),
    ]
    for call, seconds, result, target, is_met in checks:
        verdict = "met" if is_met else "MISSED"
        print(f"| {call} | {seconds / time_unit:.3g} P | {result} | {target}: {verdict} |")
    print_rule_times(time_unit)
    return 0 if all(is_met for *_, is_met in checks) else 1


if __name__ == "__main__":
    with threadpool_limits(1):
        sys.exit(main())
