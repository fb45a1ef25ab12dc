"""The options of a joint fit, validated before any file is opened."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from typing import Annotated, Any, Self

from cyclopts import Group, Parameter

from priorfit.cli.messages import UsageError
from priorfit.cli.options import COLUMN, COLUMNS, NAME, TableReadingOptions, parse_number
from priorfit.cli.shrink.experiment_options import NO_EXPERIMENT
from priorfit.cli.shrink.options import (
    NO_DECISIONS,
    DecisionOptions,
    Null,
    TotalsMode,
    parse_null,
    validate_level,
    validate_path_names,
)

Values = tuple[str, ...]

_SUPPORTED_DECISIONS = ("fsr", "fdr", "threshold", "top", "add")
_SUPPORTED_ADDITIONS = ("median", "lfdr")


@Parameter(name="*", group=Group("Several estimates for each unit"))
@dataclass(frozen=True)
class JointOptions:
    """The options that only a joint fit has.

    Parameters
    ----------
    unit
        For a long table: the columns that identify a unit, such as an experiment or a gene.
    condition
        For a long table: the column that names each row's metric, tissue or subject.
    correlation
        Correlation of a unit's errors: a number, or a table of the matrix. Estimated by default.
    reference
        An --estimate column or a condition, such as a control, to subtract from the others.
    contrast
        Also estimate a weighted sum, as in clicks=1,orders=5. --threshold and --top apply to it.
    """

    unit: Annotated[Values, COLUMNS] = ()
    condition: Annotated[str | None, COLUMN] = None
    correlation: Annotated[str | None, Parameter(metavar="R|FILE")] = None
    reference: Annotated[str | None, NAME] = None
    contrast: Annotated[str | None, Parameter(metavar="NAME=W,...", allow_leading_hyphen=True)] = (
        None
    )


NO_JOINT_OPTIONS = JointOptions()


@dataclass(frozen=True)
class MultivariateOptions:
    """The options of `priorfit shrink` that a joint fit supports."""

    file: str
    output: str
    estimate: tuple[str, ...]
    se: tuple[str, ...]
    sample_size: str | None
    totals: TotalsMode
    level: float
    null: Null | None
    save: str | None
    model: str | None
    report: str | None
    label: str | None
    joint: JointOptions
    decisions: DecisionOptions
    reading: TableReadingOptions

    is_ratio = False

    @classmethod
    def from_arguments(cls, arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """Select the supported `arguments`. Raise if another one differs from its default."""
        values = {field.name: arguments[field.name] for field in fields(cls)}
        unsupported = [
            name for name in defaults if name not in values and arguments[name] != defaults[name]
        ]
        if arguments["prior"] == "auto":
            unsupported.remove("prior")
        if "experiment" in unsupported:
            unsupported = [
                name
                for name, value in asdict(arguments["experiment"]).items()
                if value != getattr(NO_EXPERIMENT, name)
            ]
        decisions = values["decisions"]
        unsupported += [
            name
            for name, value in asdict(decisions).items()
            if name not in _SUPPORTED_DECISIONS and value != getattr(NO_DECISIONS, name)
        ]
        unsupported += [f"add {name}" for name in decisions.add if name not in _SUPPORTED_ADDITIONS]
        for name in unsupported:
            raise UsageError(
                f"--{name.replace('_', '-')} is not available when several estimates of each unit "
                "are shrunk jointly: omit it, or shrink one column at a time"
            )
        if values["null"] is not None:
            values["null"] = parse_null(values["null"])
        return cls(**values)

    def __post_init__(self) -> None:
        joint, estimate_count = self.joint, len(self.estimate)
        validate_level(self.level)
        validate_path_names(self.file, self.output, self.auxiliary_paths)
        self.decisions.validate_values(is_ratio=False)
        if not self.estimate or not self.se:
            raise UsageError("a joint fit needs --estimate and --se")
        if self.sample_size is not None and joint.reference is not None:
            raise UsageError("--sample-size cannot be used with --reference: omit one of them")
        if bool(joint.unit) != self.is_long:
            raise UsageError("a long table needs both --unit and --condition")
        if self.is_long and estimate_count > 1:
            raise UsageError(f"with --condition, give one --estimate column, not {estimate_count}")
        if len(self.se) != estimate_count and (
            len(self.se) > 1 or parse_number(self.se[0]) is None
        ):
            raise UsageError(
                f"--estimate has {estimate_count} value{'s' * (estimate_count > 1)} but --se has "
                f"{len(self.se)}: give a column or a number for each, or one number for all"
            )
        if not self.is_long and estimate_count == 1:
            raise UsageError(
                "--correlation, --reference and --contrast need several --estimate columns, or "
                "--unit and --condition"
            )
        for option, value in {"--save": self.save, "--correlation": joint.correlation}.items():
            if self.model is not None and value is not None:
                raise UsageError(f"{option} does not go with --model, which fits nothing")
        if self.decisions.top and joint.contrast is None:
            raise UsageError("--top ranks units by one number, so it needs --contrast")
        if self.label is not None and self.report is None:
            raise UsageError("--label names the rows in a report, so it needs --report")
        self.parse_contrast()

    @property
    def is_long(self) -> bool:
        """Whether the table has a row for each unit and condition."""
        return self.joint.condition is not None

    @property
    def correlation_path(self) -> str | None:
        """The file of --correlation, unless that is a number."""
        text = self.joint.correlation
        return text if text is not None and parse_number(text) is None else None

    @property
    def auxiliary_paths(self) -> dict[str, str | None]:
        """The files other than the input and the output, by option."""
        paths = {"--save": self.save, "--model": self.model, "--report": self.report}
        return paths | {"--correlation": self.correlation_path}

    def parse_contrast(self) -> dict[str, float] | list[float] | None:
        """Return the weights of --contrast by name or, for a wide table, by position."""
        if (text := self.joint.contrast) is None:
            return None
        names, _, numerals = zip(*(term.rpartition("=") for term in text.split(",")), strict=True)
        names = tuple(name.strip() for name in names)
        weights = [w for w in map(parse_number, numerals) if w is not None and math.isfinite(w)]
        if len(weights) == len(names) and any(weights):
            if all(names) and len(set(names)) == len(names):
                return dict(zip(names, weights, strict=True))
            if not any(names) and not self.is_long:
                return weights
        raise UsageError(
            "--contrast must be NAME=WEIGHT pairs with distinct names and a weight other than 0, "
            f"such as clicks=1,orders=5, not {text!r}"
        )
