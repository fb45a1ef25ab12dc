"""The options that `priorfit shrink-matrix` adds to those of `priorfit shrink`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ModelOptions:
    """The options that describe the linear models."""

    design: str
    contrasts: tuple[str, ...]
    sample: str | None
    terms: tuple[str, ...]
    categorical: tuple[str, ...]
    sample_weight: str | None
    trend: bool
    robust: bool
