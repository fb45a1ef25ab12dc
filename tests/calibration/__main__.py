"""Score the pipelines: `cd tests && python -m calibration [--replicates N] [PATTERN]`."""

import argparse
import re
import sys

from calibration.pipelines import PIPELINES
from calibration.scoring import score_scenario
from calibration.units import UNIT_PIPELINES


def print_scores():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--replicates", type=int, default=20)
    options, failure_count = parser.parse_args(), 0
    print("| Pipeline | Coverage | False signs | Correct discoveries | Error (linear) | Missed |")
    print("|---|--:|--:|--:|--:|---|")
    pipelines = PIPELINES | UNIT_PIPELINES
    for name in filter(re.compile(options.pattern).search, pipelines):
        score, violations = score_scenario(pipelines[name], range(options.replicates))
        false_sign_rate = max(score.false_sign_rate, score.effect_false_sign_rate)
        failure_count += bool(violations)
        print(
            f"| {name} | {score.coverage:.1%} | {false_sign_rate:.3f} "
            f"| {score.correct_discovery_count:.0f} "
            f"| {score.error_ratio:.2f} ({score.linear_error_ratio:.2f}) "
            f"| {', '.join(violations)} |",
            flush=True,
        )
    return failure_count


if __name__ == "__main__":
    sys.exit(print_scores() > 0)
