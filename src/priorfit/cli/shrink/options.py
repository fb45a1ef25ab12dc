"""The options of `priorfit shrink`, validated before any file is opened."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Group, Parameter

from priorfit.cli.messages import UsageError
from priorfit.cli.options import FLAG, TableReadingOptions, declare_number, parse_number
from priorfit.cli.shrink.experiment_options import NO_EXPERIMENT, ExperimentOptions
from priorfit.cli.shrink.likelihoods import LikelihoodSpec
from priorfit.cli.streams import STANDARD_STREAM

if TYPE_CHECKING:
    from priorfit.tables import ReadOptions

Null = float | tuple[float, float]
TotalsMode = Literal["detect", "include", "exclude"]
ExtraColumn = Literal[
    "median", "lfdr", "rank", "spread", "credibility", "prior", "predictive", "robust", "bounds"
]

# The likelihoods that arms and confidence bounds support. A plan also supports StudentT.
_BASIC_LIKELIHOODS = ("Normal", "Poisson", "Binomial")
# The values of --add that do not assume independent rows.
_ARM_ADDITIONS = ("median", "lfdr", "prior")


@Parameter(name="*", group=Group("Decisions"))
@dataclass(frozen=True)
class DecisionOptions:
    """The options that add columns, and the total effect.

    Parameters
    ----------
    fsr
        Flag discoveries at this false sign rate, such as 0.05.
    fdr
        Flag discoveries at this false discovery rate.
    threshold
        Add the probability of exceeding this value, whether to ship, and both expected losses.
    top
        Flag this many rows with the highest means.
    beats
        Add the probability of beating the row with this number, counting from 1.
    add
        More columns: median, lfdr, rank, spread, credibility, prior, predictive, robust or bounds.
    robust_weights
        With --add robust, weight the rows by 1/se^2. It helps if noise outweighs the effects.
    total
        Sum the effects of the rows that pass every decision, with an interval.
    selected
        With --total, sum these rows instead: a column of 1 and 0, or COL=VALUE.
    multiplier
        With --total, multiply each effect by this, such as revenue per unit of lift.
    compound
        With --total, compound relative lifts. For percentages add --multiplier 0.01.
    """

    fsr: Annotated[float | None, declare_number("P")] = None
    fdr: Annotated[float | None, declare_number("P")] = None
    threshold: Annotated[float | None, declare_number("V")] = None
    top: Annotated[int | None, declare_number("K")] = None
    beats: Annotated[int | None, declare_number("ROW")] = None
    add: Annotated[
        tuple[ExtraColumn, ...],
        Parameter(
            metavar="NAME...",
            consume_multiple=True,
            negative="",
            show_choices=False,
            show_default=False,
        ),
    ] = ()
    robust_weights: Annotated[bool, FLAG] = False
    total: Annotated[bool, FLAG] = False
    selected: Annotated[str | None, Parameter(metavar="COL")] = None
    multiplier: Annotated[str | None, Parameter(metavar="COL|N")] = None
    compound: Annotated[bool, FLAG] = False

    def validate_values(self, is_ratio: bool) -> None:
        """Reject values that are invalid for every table."""
        if self.fsr is not None and self.fdr is not None:
            raise UsageError("give --fsr or --fdr, not both")
        if self.robust_weights and "robust" not in self.add:
            raise UsageError("--robust-weights needs --add robust")
        total_options = {
            "--selected": self.selected is not None,
            "--multiplier": self.multiplier is not None,
            "--compound": self.compound,
        }
        if not self.total and (option := find_option_in_use(total_options)):
            raise UsageError(f"{option} needs --total")
        for option, rate in {"--fsr": self.fsr, "--fdr": self.fdr}.items():
            if rate is not None and not 0 < rate < 1:
                raise UsageError(f"{option} must be between 0 and 1, such as 0.05, not {rate:g}")
        for option, count in {"--top": self.top, "--beats": self.beats}.items():
            if count is not None and count < 1:
                raise UsageError(f"{option} must be 1 or more, not {count}")
        lower_bound = 0 if is_ratio else -math.inf
        if self.threshold is not None and not lower_bound < self.threshold < math.inf:
            expected = "a ratio above 0" if is_ratio else "a finite number"
            raise UsageError(f"--threshold must be {expected}, not {self.threshold:g}")

    def parse_scalar_multiplier(self) -> float | None:
        """Return --multiplier, for a command whose results have no input columns to refer to."""
        if self.selected is not None:
            raise UsageError("--selected is for priorfit shrink: select with a decision option")
        if self.multiplier is None:
            return None
        if (value := parse_number(self.multiplier)) is None or math.isinf(value):
            raise UsageError(f"--multiplier must be a finite number here, not {self.multiplier!r}")
        return value

    @property
    def option_requiring_null(self) -> str | None:
        """The first option in use that refers to the null value, if any."""
        return find_option_in_use(
            {"--fsr": self.fsr, "--fdr": self.fdr, "--add lfdr": "lfdr" in self.add}
        )

    @property
    def option_requiring_all_rows(self) -> str | None:
        """The first option in use that cannot be computed one partition at a time, if any."""
        names = ("rank", "spread", "robust", "bounds")
        additions = {f"--add {name}": name in self.add for name in names}
        return find_option_in_use({**additions, "--beats": self.beats is not None})


NO_DECISIONS = DecisionOptions()


@dataclass(frozen=True)
class ShrinkOptions:
    """All options of `priorfit shrink`."""

    file: str
    output: str
    likelihood: LikelihoodSpec
    #: The column name or number for each argument of the data class, the observation first.
    columns: Mapping[str, str]
    by: str | None
    #: With --pool, the column of --by. It is a covariate of a single fit, and `by` is None.
    pooled_by: str | None
    covariates: tuple[str, ...]
    categorical: tuple[str, ...]
    prior: str | None
    null_guard: bool
    by_precision: bool
    correct_errors: bool
    empirical_null: bool
    totals: TotalsMode
    level: float
    null: Null | None
    save: str | None
    model: str | None
    report: str | None
    label: str | None
    workers: int | None
    scheduler: str | None
    decisions: DecisionOptions
    reading: TableReadingOptions
    #: Whether to reject rows that were evidently selected by their significance.
    check_selection: bool = True
    experiment: ExperimentOptions = NO_EXPERIMENT

    def __post_init__(self) -> None:
        validate_level(self.level)
        if self.workers is not None and self.workers < 1:
            raise UsageError(f"--workers must be 1 or more, not {self.workers}")
        if self.scheduler is not None and not self.scheduler.strip():
            raise UsageError("--scheduler needs an address, such as tcp://127.0.0.1:8786")
        if self.scheduler and self.workers:
            raise UsageError("--workers is for this machine, so it does not go with --scheduler")
        self.decisions.validate_values(self.is_ratio)
        self.experiment.validate_values()
        auto_options = {
            "--no-null-guard": not self.null_guard,
            "--ignore-precision": not self.by_precision,
            "--literal-errors": not self.correct_errors,
        }
        fit_options = {"--prior": self.prior, "--save": self.save, **auto_options}
        if self.model is not None and (option := find_option_in_use(fit_options)):
            raise UsageError(f"{option} does not go with --model, which fits nothing")
        if self.prior not in (None, "auto") and (option := find_option_in_use(auto_options)):
            raise UsageError(f"{option} is for --prior auto, not {self.prior!r}")
        validate_path_names(self.file, self.output, self.auxiliary_paths)
        self._validate_arms()
        self._validate_combinations()
        self._validate_requested_results()

    @property
    def auxiliary_paths(self) -> dict[str, str | None]:
        """The files other than the input and the output, by option."""
        return {"--save": self.save, "--model": self.model, "--report": self.report}

    @property
    def is_ratio(self) -> bool:
        """Whether theta is the logarithm of a ratio."""
        return has_log_ratios(self.likelihood, self.experiment)

    @property
    def theta_threshold(self) -> float | None:
        """The value of --threshold on the scale of theta."""
        threshold = self.decisions.threshold
        return math.log(threshold) if threshold is not None and self.is_ratio else threshold

    @property
    def point_null(self) -> float | None:
        """The null value on the scale of theta, unless it is a range or there is none."""
        if self.null is None:
            return 0.0 if self._has_signed_effects else None
        return None if isinstance(self.null, tuple) else self.null

    @property
    def option_requiring_all_rows(self) -> str | None:
        """The first option in use that holds all the rows of a group in memory, if any."""
        comparisons = {"--test": self.experiment.test, "--best-in": self.experiment.best_in}
        return find_option_in_use(comparisons) or self.decisions.option_requiring_all_rows

    @property
    def _has_signed_effects(self) -> bool:
        return "x" in self.columns or self.experiment.test is not None

    @property
    def estimates_publication_probability(self) -> bool:
        """Whether the publication probability is to be estimated from the rows."""
        return self.columns.get("publication_probability") == "estimate"

    @property
    def observation_column(self) -> str:
        """The name of the column of estimates, counts, successes or variances."""
        return next(iter(self.columns.values()))

    @property
    def categorical_covariates(self) -> list[str]:
        """The covariates that --categorical or --pool declares to be categorical."""
        return [*self.categorical, *filter(None, [self.pooled_by])]

    def build_read_options(self) -> "ReadOptions":
        """Build the validated options for reading the table."""
        return self.reading.build_read_options(tuple(self.columns.values()))

    def _validate_combinations(self) -> None:
        class_name, decisions = self.likelihood.class_name, self.decisions
        normal_options = {
            "--empirical-null": self.empirical_null,
            "--add robust": "robust" in decisions.add,
        }
        if class_name != "Normal" and (option := find_option_in_use(normal_options)):
            raise UsageError(f"{option} needs estimates with normal errors")
        selection_conflicts = {
            "--not-selected": not self.check_selection,
            "--covariates": self.covariates,
            "--categorical": self.categorical,
            "--pool": self.pooled_by,
        }
        if class_name == "SelectedNormal" and (option := find_option_in_use(selection_conflicts)):
            raise UsageError(f"{option} does not go with --selected-above")
        has_null = self.null is not None or self._has_signed_effects
        if not has_null and (option := decisions.option_requiring_null):
            raise UsageError(f"{option} needs --null for these data")
        if class_name == "Binomial" and not self.is_ratio:
            for option, value in {"--threshold": decisions.threshold, "--null": self.null}.items():
                bounds = value if isinstance(value, tuple) else (value or 0,)
                if not 0 <= bounds[0] <= bounds[-1] <= 1:
                    raise UsageError(f"with --successes, {option} is a probability: 0.3 for 30%")
        if self.estimates_publication_probability and self.model:
            raise UsageError("with --model, give --publication-probability as the saved number")
        if self.empirical_null and (self.save or self.model):
            raise UsageError("a saved model holds no empirical null, so it cannot go with one")
        if decisions.beats is not None and self.by is not None:
            raise UsageError("--beats compares rows under one prior: leave out --by, or add --pool")
        if self.label is not None and self.report is None:
            raise UsageError("--label names the rows in a report, so it needs --report")
        name = self.observation_column
        if name.casefold() in map(str.casefold, self.covariates + self.categorical):
            raise UsageError(f"{name!r} is what is measured, so it cannot be a covariate")

    def _validate_arms(self) -> None:
        if self.experiment.test is None:
            return
        if self.likelihood.class_name not in _BASIC_LIKELIHOODS or self.likelihood.is_ratio:
            raise UsageError(
                "--test needs --successes and --trials, Poisson --count, or --estimate with normal "
                "errors"
            )
        if self.experiment.control_se is not None and "x" not in self.columns:
            raise UsageError("--control-se is for lifts in --estimate: for counts, give --control")
        conflicts = {
            "--by": self.by or self.pooled_by,
            "--covariates": self.covariates,
            "--categorical": self.categorical,
            "--weight": "weights" in self.columns,
            "--empirical-null": self.empirical_null,
            "--scheduler": self.scheduler,
            **{f"--add {name}": name not in _ARM_ADDITIONS for name in self.decisions.add},
        }
        if option := find_option_in_use(conflicts):
            raise UsageError(
                f"{option} does not go with --test, whose arms are dependent and share one prior"
            )

    def _validate_requested_results(self) -> None:
        """Reject a total, bounds or a plan that the likelihood or the prior cannot provide."""
        class_name, decisions, experiment = (
            self.likelihood.class_name,
            self.decisions,
            self.experiment,
        )
        if decisions.compound and self.likelihood.is_ratio:
            raise UsageError("with --ratio, --total gives the product of ratios: omit --compound")
        if decisions.compound and not self._has_signed_effects:
            raise UsageError("--compound needs relative lifts: give --estimate, or --test")
        if "bounds" in decisions.add:
            if class_name not in _BASIC_LIKELIHOODS:
                raise UsageError("--add bounds needs normal, Poisson or binomial data")
            if self.covariates or self.categorical_covariates:
                raise UsageError("--add bounds needs one prior: omit covariates and --pool")
        if not experiment.plan:
            return
        if class_name not in (*_BASIC_LIKELIHOODS, "StudentT"):
            raise UsageError("--plan needs normal, Student t, Poisson or binomial data")
        if decisions.threshold is None and not self._has_signed_effects:
            raise UsageError("--plan needs --threshold for these data")
        if "x" not in self.columns:
            if experiment.reference_size is not None:
                raise UsageError("--reference-size is for estimates: counts have their own sizes")
        elif experiment.plan_sizes and not (
            experiment.reference_size or "sample_size" in self.columns
        ):
            raise UsageError("for estimates, --plan-sizes needs --sample-size or --reference-size")


def has_log_ratios(likelihood: LikelihoodSpec, experiment: ExperimentOptions) -> bool:
    """Return whether theta is a log ratio: that of --ratio, or the lift of an arm of counts."""
    has_counts = likelihood.class_name in ("Poisson", "Binomial")
    return likelihood.is_ratio or (has_counts and experiment.test is not None)


def validate_level(level: float) -> None:
    """Raise unless `level` is a valid value of --level."""
    if not 0 < level < 1:
        raise UsageError(f"--level must be between 0 and 1, such as 0.95, not {level:g}")


def validate_path_names(file: str, output: str, auxiliary_paths: Mapping[str, str | None]) -> None:
    """Raise if a path is empty, or if one of `auxiliary_paths` is a standard stream."""
    for option, path in {"FILE": file, "--output": output, **auxiliary_paths}.items():
        if path == "" or (path == STANDARD_STREAM and option in auxiliary_paths):
            raise UsageError(f"{option} needs the name of a file, not {path!r}")


def find_option_in_use(values: Mapping[str, object]) -> str | None:
    """Return the first option whose value is true, if any."""
    return next(filter(values.get, values), None)


def parse_null(text: str, is_ratio: bool = False) -> Null:
    """Convert the value of --null to the scale of theta.

    >>> parse_null("-1"), parse_null("-0.1,0.1")
    (-1.0, (-0.1, 0.1))
    """
    try:
        bounds = [float(part) for part in text.split(",")]
    except ValueError:
        bounds = []
    if len(bounds) not in (1, 2) or not all(map(math.isfinite, bounds)) or bounds[0] > bounds[-1]:
        raise UsageError(f"--null must be a number, or LOW,HIGH with LOW <= HIGH, not {text!r}")
    if is_ratio:
        if bounds[0] <= 0:
            raise UsageError(
                f"with --ratio or arms of counts, --null is a ratio above 0 such as 1, not {text!r}"
            )
        bounds = [math.log(bound) for bound in bounds]
    return bounds[0] if len(bounds) == 1 else (bounds[0], bounds[1])
