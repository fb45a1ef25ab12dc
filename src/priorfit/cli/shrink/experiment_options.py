"""The options of `priorfit shrink` that compare variants, and plan the next experiment."""

import math
from dataclasses import dataclass
from typing import Annotated

from cyclopts import Group, Parameter

from priorfit.cli.messages import UsageError
from priorfit.cli.options import COLUMN, FLAG, declare_number

#: The value of --control that selects the first row of each test.
FIRST_ROW = "first"
# The limit of `Fit.plan_experiment`, which applies here before the fit.
_MAX_PLAN_SIZE_COUNT = 500


@Parameter(name="*", group=Group("Experiments"))
@dataclass(frozen=True)
class ExperimentOptions:
    """The options for tables of experiments.

    Parameters
    ----------
    test
        Each row is an arm of the test in this column. Estimates lifts, and chooses the best arm.
    control
        The control arm of each test: a column of 1 and 0, COL=VALUE, or first.
    control_se
        If the rows are lifts over a shared control: the standard error of the control's mean.
    best_in
        Choose the best of the independent rows that have the same label in this column.
    plan
        Tabulate the expected gain and power of a new experiment against its size.
    plan_sizes
        The sizes for --plan, as in 1000,5000. The default is 1/8 to 32 times the median.
    reference_size
        For --plan without --sample-size: the size of a row with the median standard error.
    """

    test: Annotated[str | None, COLUMN] = None
    control: Annotated[str | None, Parameter(metavar="COL|first")] = None
    control_se: Annotated[str | None, Parameter(metavar="COL|N")] = None
    best_in: Annotated[str | None, COLUMN] = None
    plan: Annotated[bool, FLAG] = False
    plan_sizes: Annotated[str | None, Parameter(metavar="N,...")] = None
    reference_size: Annotated[float | None, declare_number("N")] = None

    def validate_values(self) -> None:
        """Reject values that are invalid for every table and likelihood."""
        for option, value in {"--control": self.control, "--control-se": self.control_se}.items():
            if value is not None and self.test is None:
                raise UsageError(f"{option} needs --test, the column that names each arm's test")
        if self.control is not None and self.control_se is not None:
            raise UsageError("give --control for rows of arms or --control-se for lifts, not both")
        if self.test is not None and self.best_in is not None:
            raise UsageError("--test chooses the best arm of each test: omit --best-in")
        plan_options = {"--plan-sizes": self.plan_sizes, "--reference-size": self.reference_size}
        for option, setting in plan_options.items():
            if setting is not None and not self.plan:
                raise UsageError(f"{option} needs --plan")
        if self.reference_size is not None and not 0 < self.reference_size < math.inf:
            raise UsageError(f"--reference-size must be above 0, not {self.reference_size:g}")
        if self.plan and self.test is not None and self.control is self.control_se is None:
            raise UsageError("--plan is for one variant and a control, so --test needs --control")
        self.parse_plan_sizes()

    @property
    def comparison_column(self) -> str | None:
        """The column whose labels identify the rows that compete."""
        return self.best_in if self.test is None else self.test

    def parse_plan_sizes(self) -> list[float] | None:
        """Return the numbers of --plan-sizes, if it is in use."""
        if self.plan_sizes is None:
            return None
        numerals = self.plan_sizes.split(",")
        try:
            sizes = [float(numeral) for numeral in numerals]
        except ValueError:
            sizes = []
        # A part such as 050 comes from a thousands separator, as in 1,050.
        has_separator = any(numeral[:1] == "0" and numeral[1:2].isdigit() for numeral in numerals)
        is_valid = not has_separator and all(0 < size < math.inf for size in sizes)
        if not (is_valid and 0 < len(sizes) <= _MAX_PLAN_SIZE_COUNT):
            raise UsageError(
                f"--plan-sizes must be 1 to {_MAX_PLAN_SIZE_COUNT} numbers above 0, without "
                f"thousands separators, such as 1000,5000, not {self.plan_sizes!r}"
            )
        return sizes


NO_EXPERIMENT = ExperimentOptions()
