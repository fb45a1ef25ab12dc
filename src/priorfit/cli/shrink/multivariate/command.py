"""The entry to `priorfit shrink` for several estimates of each unit."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from priorfit.cli.messages import UsageError
from priorfit.cli.shrink.multivariate.options import JointOptions, MultivariateOptions, Values
from priorfit.cli.streams import STANDARD_STREAM


def separate_file_argument(
    file: str | None, estimate: Values, se: Values, joint: JointOptions
) -> tuple[str, Values, Values, JointOptions]:
    """Recover FILE if an option with several values has consumed it, as in ``--se s FILE``."""
    lists = [list(estimate), list(se), list(joint.unit)]
    if file is None:
        candidates = [values for values in lists if len(values) > 1]
        if not candidates:
            raise UsageError("FILE is required: name a table, or - for standard input")
        values = max(candidates, key=lambda v: (_is_input(v[-1]), "." in v[-1], len(v)))
        file = values.pop()
    return file, tuple(lists[0]), tuple(lists[1]), replace(joint, unit=tuple(lists[2]))


def shrink_jointly(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
    """Run a joint fit with the `arguments` of `shrink`, and refuse any that it would ignore."""
    options = MultivariateOptions.from_arguments(arguments, defaults)

    from priorfit.cli.shrink.multivariate.run import run_shrink_multivariate

    run_shrink_multivariate(options)


def _is_input(text: str) -> bool:
    return text == STANDARD_STREAM or os.path.exists(text)  # noqa: PTH110 (it never raises)
