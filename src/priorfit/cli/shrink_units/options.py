"""The options of `priorfit shrink-units`, validated before any file is opened."""

from dataclasses import dataclass
from typing import Literal

from priorfit.cli.messages import UsageError
from priorfit.cli.options import (
    TableReadingOptions,
)
from priorfit.cli.shrink.options import (
    NO_DECISIONS,
    DecisionOptions,
    Null,
    TotalsMode,
    find_option_in_use,
    validate_level,
    validate_path_names,
)

Likelihood = Literal["auto", "normal", "binomial", "poisson", "gamma"]


@dataclass(frozen=True)
class UnitOptions:
    """All options of `priorfit shrink-units`."""

    file: str
    output: str
    value: str | None
    unit: str | None
    within: tuple[str, ...]
    adjust: tuple[str, ...]
    categorical: tuple[str, ...]
    time: str | None
    #: The column for each of the arguments `weights`, `exposure` and `se` that is in use.
    precision_columns: dict[str, str]
    likelihood: Likelihood
    prior: str | None
    has_local_labels: bool
    totals: TotalsMode
    is_unadjusted: bool
    level: float
    null: Null | None
    save: str | None
    model: str | None
    report: str | None
    decisions: DecisionOptions
    reading: TableReadingOptions
    is_ratio: bool = False

    def __post_init__(self) -> None:
        validate_level(self.level)
        validate_path_names(self.file, self.output, self.auxiliary_paths)
        self.decisions.validate_values(self.is_ratio)
        if len(self.precision_columns) > 1:
            raise UsageError("give at most one of --weight, --exposure and --se")
        for name in ("robust", "bounds"):
            if name in self.decisions.add:
                raise UsageError(f"--add {name} is for priorfit shrink")
        self.decisions.parse_scalar_multiplier()
        if self.null is None and "lfdr" in self.decisions.add:
            raise UsageError("--add lfdr needs --null")
        if self.model is None and not (self.value and self.unit):
            raise UsageError("give --value and --unit, the columns of observations and of units")
        fit_options = {
            "--value": self.value,
            "--unit": self.unit,
            "--within": self.within,
            "--adjust": self.adjust,
            "--categorical": self.categorical,
            "--time": self.time,
            "--weight, --exposure or --se": self.precision_columns,
            "--likelihood": self.likelihood != "auto",
            "--prior": self.prior,
            "--local-labels": self.has_local_labels,
            "--unadjusted": self.is_unadjusted,
            "--null": self.null is not None,
            "--save": self.save,
            "--report": self.report,
            "a decision option": self.decisions != NO_DECISIONS,
        }
        if self.model is not None and (option := find_option_in_use(fit_options)):
            raise UsageError(f"{option} does not go with --model, which only predicts each row")

    @property
    def auxiliary_paths(self) -> dict[str, str | None]:
        """The files other than the input and the output, by option."""
        return {"--save": self.save, "--model": self.model, "--report": self.report}
