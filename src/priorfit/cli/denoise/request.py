"""The options of `priorfit denoise`, and the validation that needs no file."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from priorfit.cli.messages import UsageError
from priorfit.cli.options import TableReadingOptions

Method = Literal["wavelet", "nearly-black"]
RuleName = Literal[
    "soft",
    "hard",
    "firm",
    "garrote",
    "minimax",
    "universal",
    "sure",
    "fdr",
    "max-entropy",
    "posterior-mean",
    "posterior-median",
]

_RULE_OPTIONS = ("threshold", "upper", "eps", "rate", "penalty", "prior")
# For each rule, the valid combinations of options.
_VALID_RULE_OPTIONS: dict[str | None, list[tuple[str, ...]]] = {
    **{name: [("threshold",), ("eps",)] for name in ("soft", "hard", "garrote")},
    "firm": [("threshold", "upper"), ("eps",)],
    "minimax": [("eps",)],
    "universal": [()],
    "sure": [()],
    "fdr": [("rate",), ()],
    "max-entropy": [("penalty",)],
    "posterior-mean": [("prior",), ()],
    "posterior-median": [("prior",), ()],
}
# The smallest valid value of each numeric option. All must be finite.
_MINIMUM_VALUES = {"sigma": 0, "levels": 1, "window": 4, "baseline": -math.inf}


@dataclass(frozen=True)
class DenoiseRequest:
    """The parameters of the `denoise` command, whose help describes them."""

    file: str
    output: str
    column: tuple[str, ...]
    matrix: bool
    header: bool | None
    volume: bool
    channel_axis: str | None
    unrounded: bool
    method: Method
    sigma: float | None
    wavelet: tuple[str, ...]
    levels: int | None
    decimated: bool
    baseline: float | None
    window: int | None
    sides: int | None
    rule: RuleName | None
    threshold: float | None
    upper: float | None
    eps: float | None
    rate: float | None
    penalty: float | None
    prior: str | None
    reading: TableReadingOptions

    def __post_init__(self) -> None:
        if self.method == "wavelet":
            self.reject_options(("baseline", "window", "sides"), "needs --method nearly-black")
        else:
            self.reject_options(("wavelet", "levels", "decimated"), "needs --method wavelet")
        if self.matrix:
            self.reject_options(
                ["column"], "cannot be combined with --matrix, which takes every column"
            )
        if self.baseline is not None:
            self.reject_options(
                ["window"], "estimates a baseline, so it cannot be combined with --baseline"
            )
        self._validate_numeric_options()
        self._validate_rule_options()

    def reject_options(self, fields: Iterable[str], reason: str) -> None:
        """Raise UsageError, ending in `reason`, if the option for any of `fields` was set."""
        for field in fields:
            value = getattr(self, field)
            if field == "header" and value is not None:
                raise UsageError(f"--{'' if value else 'no-'}header {reason}")
            if value is not None and value is not False and value != ():
                raise UsageError(f"--{field.replace('_', '-')} {reason}")

    def _validate_numeric_options(self) -> None:
        for name, minimum in _MINIMUM_VALUES.items():
            value = getattr(self, name)
            if value is not None and not (math.isfinite(value) and value >= minimum):
                requirement = f"at least {minimum}" if math.isfinite(value) else "finite"
                raise UsageError(f"--{name} must be {requirement}, but it is {value}")
        if self.sides not in (None, 1, 2):
            raise UsageError(f"--sides must be 1 or 2, but it is {self.sides}")
        if self.channel_axis is not None and not re.fullmatch(r"none|-?\d+", self.channel_axis):
            raise UsageError(
                f"--channel-axis must be an integer or none, but it is {self.channel_axis!r}"
            )

    def _validate_rule_options(self) -> None:
        if self.rule is None:
            self.reject_options(_RULE_OPTIONS, "needs --rule")
            return
        valid_combinations = _VALID_RULE_OPTIONS[self.rule]
        if (
            tuple(name for name in _RULE_OPTIONS if getattr(self, name) is not None)
            not in valid_combinations
        ):
            descriptions = (
                " and ".join(f"--{name}" for name in combination) or "no setting"
                for combination in valid_combinations
            )
            raise UsageError(f"--rule {self.rule} takes {', or '.join(descriptions)}")
