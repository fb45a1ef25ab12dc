"""The options that select each likelihood.

A new likelihood needs an entry in `LIKELIHOODS`, and its options in `command.shrink`.
"""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from priorfit.cli.messages import UsageError


@dataclass(frozen=True)
class LikelihoodSpec:
    """A class in `priorfit.data`, and the constructor argument that each option supplies."""

    #: The class is named, not imported, to keep --help fast.
    class_name: str
    required: Mapping[str, str]
    optional: Mapping[str, str] = field(default_factory=dict)
    #: The alternative constructor that takes those arguments, if any.
    constructor_name: str | None = None
    #: Constructor arguments that no option supplies.
    constant_arguments: Mapping[str, object] = field(default_factory=dict)

    @property
    def arguments(self) -> dict[str, str]:
        """The constructor argument of every accepted option."""
        has_sample_size = "x" in self.required.values() and self.class_name != "SelectedNormal"
        sample_size = {"--sample-size": "sample_size"} if has_sample_size else {}
        return {**self.required, **self.optional, **sample_size}

    @property
    def is_ratio(self) -> bool:
        """Whether theta is the logarithm of the observed quantity."""
        return "--ratio" in self.required


_INTERVAL_OPTIONS = {"--ci-lower": "lower", "--ci-upper": "upper"}
_LEVEL_OPTION = {"--ci-level": "level"}
_LOG_SCALE = {"log": True}

LIKELIHOODS = [
    LikelihoodSpec("Normal", {"--estimate": "x", "--se": "se"}),
    LikelihoodSpec("StudentT", {"--estimate": "x", "--se": "se", "--df": "df"}),
    LikelihoodSpec("Poisson", {"--count": "counts"}, optional={"--exposure": "exposure"}),
    LikelihoodSpec(
        "TruncatedPoisson",
        {"--count": "counts", "--lowest": "lowest"},
        optional={"--exposure": "exposure", "--highest": "highest"},
    ),
    LikelihoodSpec("Binomial", {"--successes": "successes", "--trials": "trials"}),
    LikelihoodSpec("Variance", {"--variance": "s2", "--df": "df"}),
    LikelihoodSpec("Gamma", {"--mean": "mean", "--shape": "shape"}),
    LikelihoodSpec(
        "NegativeBinomial",
        {"--count": "counts", "--dispersion": "dispersion"},
        optional={"--exposure": "exposure"},
    ),
    LikelihoodSpec(
        "SelectedNormal",
        {"--estimate": "x", "--se": "se", "--selected-above": "threshold"},
        optional={"--sides": "sides", "--publication-probability": "publication_probability"},
    ),
    LikelihoodSpec("Normal", {"--estimate": "x", "--variance": "variance"}, {}, "from_variance"),
    LikelihoodSpec(
        "Normal", {"--estimate": "x", **_INTERVAL_OPTIONS}, _LEVEL_OPTION, "from_interval"
    ),
    LikelihoodSpec("Normal", {"--estimate": "x", "--p-value": "log_p"}, {}, "from_log_p_value"),
    LikelihoodSpec("Normal", {"--ratio": "x", "--log-se": "log_se"}, {}, "from_ratio"),
    LikelihoodSpec(
        "Normal", {"--ratio": "x", **_INTERVAL_OPTIONS}, _LEVEL_OPTION, "from_interval", _LOG_SCALE
    ),
    LikelihoodSpec(
        "Normal", {"--ratio": "x", "--p-value": "log_p"}, {}, "from_log_p_value", _LOG_SCALE
    ),
]

#: Options whose value is a column name, or a scalar if no column has that name.
COLUMN_OR_SCALAR_OPTIONS = (
    "--se",
    "--log-se",
    "--df",
    "--sample-size",
    "--exposure",
    "--trials",
    "--shape",
    "--dispersion",
)
SCALAR_OPTIONS = (
    "--lowest",
    "--highest",
    "--ci-level",
    "--selected-above",
    "--sides",
    "--publication-probability",
)


def select_likelihood(options: Mapping[str, str | None]) -> tuple[LikelihoodSpec, dict[str, str]]:
    """Return the likelihood that `options` describe, and the column for each of its arguments."""
    values = {option: value for option, value in options.items() if value is not None}
    candidates = [spec for spec in LIKELIHOODS if values.keys() <= spec.arguments.keys()]
    for spec in candidates:
        if spec.required.keys() <= values.keys():
            arguments = spec.arguments.items()
            return spec, {name: values[option] for option, name in arguments if option in values}

    if not values:
        primary = [spec for spec in LIKELIHOODS if spec.constructor_name is None]
        raise UsageError(f"name the columns to use, with {_format_alternatives(primary)}")
    supplied = " and ".join(values)
    if not candidates:
        related = [spec for spec in LIKELIHOODS if next(iter(values)) in spec.arguments]
        raise UsageError(f"{supplied} do not go together: give {_format_alternatives(related)}")
    raise UsageError(f"{supplied} needs {_format_alternatives(candidates, values)} as well")


def _format_alternatives(specs: list[LikelihoodSpec], excluded_options: Container[str] = ()) -> str:
    """List the required options of each spec, unless they are a superset of another's."""
    return ", or ".join(
        " and ".join(option for option in spec.required if option not in excluded_options)
        for spec in specs
        if not any(other.required.keys() < spec.required.keys() for other in specs)
    )
