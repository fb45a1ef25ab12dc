"""The options and help of `priorfit shrink`."""

from typing import Annotated

from cyclopts import Group, Parameter

from priorfit.cli.messages import UsageError
from priorfit.cli.options import (
    COLUMN,
    COLUMNS,
    DEFAULT_READING_OPTIONS,
    FLAG,
    NUMBER,
    PATH,
    TableReadingOptions,
    declare_number,
)
from priorfit.cli.shrink.experiment_options import NO_EXPERIMENT, ExperimentOptions
from priorfit.cli.shrink.likelihoods import select_likelihood
from priorfit.cli.shrink.multivariate.command import separate_file_argument, shrink_jointly
from priorfit.cli.shrink.multivariate.options import NO_JOINT_OPTIONS, JointOptions
from priorfit.cli.shrink.options import (
    NO_DECISIONS,
    DecisionOptions,
    ShrinkOptions,
    TotalsMode,
    has_log_ratios,
    parse_null,
)
from priorfit.cli.streams import STANDARD_STREAM

_ESTIMATES = Parameter(group=Group.create_ordered("Estimates with standard errors"))
_OTHER_ERRORS = Parameter(group=Group.create_ordered("In place of --se, and ratios"))
_SELECTION = Parameter(group=Group.create_ordered("Estimates that were selected by significance"))
_COUNTS = Parameter(group=Group.create_ordered("Counts"))
_PROPORTIONS = Parameter(group=Group.create_ordered("Proportions"))
_VARIANCES = Parameter(group=Group.create_ordered("Variances and amounts"))
_PRIOR = Parameter(group=Group.create_ordered("Prior"))
_OUTPUT = Parameter(group=Group.create_ordered("Output"))
_LARGE_INPUTS = Parameter(group=Group.create_ordered("Large inputs"))


_COLUMN_OR_NUMBER = Parameter(metavar="COL|N")
# The names are listed here because importing `priorfit.families` would slow down --help.
_FAMILY = Parameter(
    metavar="NAME",
    help="Family of priors: auto (the default), npmle, smooth_npmle, normal, point_normal, "
    "point_laplace, point_exponential, quasi_cauchy, horseshoe, scale_mixture, unimodal, "
    "log_spline, gamma, beta, inverse_gamma, hellinger, chi_squared or kolmogorov.",
)

USAGE = "priorfit shrink FILE --estimate|--ratio|--count|--successes|--variance COL ..."


def shrink(
    file: Annotated[str | None, Parameter(show_default=False)] = None,
    /,
    *,
    estimate: Annotated[tuple[str, ...], COLUMNS, _ESTIMATES] = (),
    se: Annotated[tuple[str, ...], COLUMNS, Parameter(metavar="COL|N..."), _ESTIMATES] = (),
    df: Annotated[str | None, _COLUMN_OR_NUMBER, _ESTIMATES] = None,
    sample_size: Annotated[str | None, _COLUMN_OR_NUMBER, _ESTIMATES] = None,
    ci_lower: Annotated[str | None, COLUMN, _OTHER_ERRORS] = None,
    ci_upper: Annotated[str | None, COLUMN, _OTHER_ERRORS] = None,
    ci_level: Annotated[str | None, Parameter(metavar="P"), _OTHER_ERRORS] = None,
    p_value: Annotated[str | None, COLUMN, _OTHER_ERRORS] = None,
    ratio: Annotated[str | None, COLUMN, _OTHER_ERRORS] = None,
    log_se: Annotated[str | None, _COLUMN_OR_NUMBER, _OTHER_ERRORS] = None,
    selected_above: Annotated[str | None, Parameter(metavar="Z"), _SELECTION] = None,
    sides: Annotated[str | None, Parameter(metavar="1|2"), _SELECTION] = None,
    publication_probability: Annotated[str | None, Parameter(metavar="P"), _SELECTION] = None,
    not_selected: Annotated[bool, FLAG, _SELECTION] = False,
    count: Annotated[str | None, COLUMN, _COUNTS] = None,
    exposure: Annotated[str | None, _COLUMN_OR_NUMBER, _COUNTS] = None,
    dispersion: Annotated[str | None, _COLUMN_OR_NUMBER, _COUNTS] = None,
    lowest: Annotated[str | None, NUMBER, _COUNTS] = None,
    highest: Annotated[str | None, NUMBER, _COUNTS] = None,
    successes: Annotated[str | None, COLUMN, _PROPORTIONS] = None,
    trials: Annotated[str | None, _COLUMN_OR_NUMBER, _PROPORTIONS] = None,
    variance: Annotated[str | None, COLUMN, _VARIANCES] = None,
    mean: Annotated[str | None, COLUMN, _VARIANCES] = None,
    shape: Annotated[str | None, _COLUMN_OR_NUMBER, _VARIANCES] = None,
    prior: Annotated[str | None, _FAMILY, _PRIOR] = None,
    no_null_guard: Annotated[bool, FLAG, _PRIOR] = False,
    ignore_precision: Annotated[bool, FLAG, _PRIOR] = False,
    literal_errors: Annotated[bool, FLAG, _PRIOR] = False,
    empirical_null: Annotated[bool, FLAG, _PRIOR] = False,
    covariates: Annotated[tuple[str, ...], COLUMNS, _PRIOR] = (),
    categorical: Annotated[tuple[str, ...], COLUMNS, _PRIOR] = (),
    weight: Annotated[str | None, COLUMN, _PRIOR] = None,
    by: Annotated[str | None, COLUMN, _PRIOR] = None,
    pool: Annotated[bool, FLAG, _PRIOR] = False,
    totals: Annotated[TotalsMode, Parameter(metavar="NAME"), _PRIOR] = "detect",
    save: Annotated[str | None, PATH, _PRIOR] = None,
    model: Annotated[str | None, PATH, _PRIOR] = None,
    output: Annotated[str, Parameter(alias="-o"), PATH, _OUTPUT] = STANDARD_STREAM,
    level: Annotated[float, declare_number("P"), _OUTPUT] = 0.95,
    null: Annotated[str | None, Parameter(metavar="V", allow_leading_hyphen=True), _OUTPUT] = None,
    report: Annotated[str | None, PATH, _OUTPUT] = None,
    label: Annotated[str | None, COLUMN, _OUTPUT] = None,
    workers: Annotated[int | None, NUMBER, _LARGE_INPUTS] = None,
    scheduler: Annotated[str | None, Parameter(metavar="ADDRESS"), _LARGE_INPUTS] = None,
    joint: JointOptions = NO_JOINT_OPTIONS,
    experiment: ExperimentOptions = NO_EXPERIMENT,
    decisions: DecisionOptions = NO_DECISIONS,
    reading: TableReadingOptions = DEFAULT_READING_OPTIONS,
) -> None:
    """Learn a prior from a table's rows, and append a better estimate of each row.

    Every row and column is kept. After them come post_mean, post_sd, post_lower
    and post_upper, then lfsr and svalue where there is a null value.

    Parameters
    ----------
    file
        A text, Parquet, Excel, Feather, JSON Lines, Stata, SPSS or SAS file, a directory, or -.
    estimate
        Column of estimates. Several columns, such as metrics, are shrunk jointly.
    se
        Column of their standard errors, or one number for all.
    df
        Degrees of freedom of --se, which makes the errors Student t; or of --variance.
    sample_size
        Column of the number of observations behind each estimate.
    ci_lower
        Column of the lower ends of confidence intervals.
    ci_upper
        Column of their upper ends.
    ci_level
        Their level. The default is 0.95.
    p_value
        Column of two-sided p-values from a z test.
    ratio
        In place of --estimate: odds, risk or hazard ratios, which are shrunk on the log scale.
    log_se
        Column of the standard errors of the ratios' natural logarithms, or one number for all.
    selected_above
        Rows were kept only if |estimate| / se exceeded this, such as 1.96.
    sides
        1 if only positive estimates were kept. The default is 2.
    publication_probability
        The relative chance that a row below the threshold was kept (default 0), or estimate.
    not_selected
        Accept a table that appears to be selected, as unselected.
    count
        Column of Poisson counts.
    exposure
        Column of exposures (time, population). Results are rates per unit of exposure.
    dispersion
        Makes the counts negative binomial, with variance mean + dispersion * mean^2.
    lowest
        Units with a count below this were never recorded: 1 if zeros are unseen, as for species.
    highest
        Units with a count above this were left out. Needs --lowest.
    successes
        Column of binomial successes. Results are probabilities.
    trials
        Column of their numbers of trials, or one number for all.
    variance
        With --df, a column of sample variances. With --estimate, the variance of each estimate.
    mean
        Column of positive mean amounts, such as claim sizes, with gamma errors.
    shape
        Their gamma shape: the number of amounts over the squared coefficient of variation.
    no_null_guard
        Under auto, assume that no effect is exactly null. This gives a smaller lfsr.
    ignore_precision
        Under auto, do not let the prior vary with the standard error, exposure or trials.
    literal_errors
        Under auto, take the standard errors as given, with no correction or moderation.
    empirical_null
        Correct normal estimates for a null that is shifted, or wider than their errors say.
    covariates
        Columns of numbers or text on which the prior's location and scale depend.
    categorical
        Further covariates that are categories although they look like numbers.
    weight
        Column of frequency weights: the number of units that each row represents.
    by
        Column of group labels. Each group gets its own prior.
    pool
        With --by: the groups share a shape, and small ones borrow strength from the rest.
    totals
        Rows labelled as totals: detect omits them from the fit if their numbers agree.
    save
        Save the fitted prior to this JSON file.
    model
        Use the prior saved in this file, and fit nothing.
    output
        Write to this .csv, .tsv, .csv.gz, .parquet or .xlsx file, not to standard output.
    level
        Probability between post_lower and post_upper.
    null
        Value or range LOW,HIGH that signs refer to. By default 0 for estimates, and 1 for ratios.
    report
        Write a summary, plots and checks to this HTML page.
    label
        Column that names the rows in the report. By default they are numbered.
    workers
        Number of groups or partitions to process at once. Each adds to the memory use.
    scheduler
        Send the work to the Dask cluster whose scheduler has this address.
    """
    arguments = dict(locals())
    file, estimate, se, joint = separate_file_argument(file, estimate, se, joint)
    if len(estimate) > 1 or len(se) > 1 or joint != NO_JOINT_OPTIONS:
        arguments |= {"file": file, "estimate": estimate, "se": se, "joint": joint}
        shrink_jointly(arguments, shrink.__kwdefaults__ or {})
        return
    likelihood, columns = select_likelihood(
        {
            "--estimate": next(iter(estimate), None),
            "--ratio": ratio,
            "--se": next(iter(se), None),
            "--log-se": log_se,
            "--ci-lower": ci_lower,
            "--ci-upper": ci_upper,
            "--ci-level": ci_level,
            "--p-value": p_value,
            "--df": df,
            "--sample-size": sample_size,
            "--selected-above": selected_above,
            "--sides": sides,
            "--publication-probability": publication_probability,
            "--count": count,
            "--dispersion": dispersion,
            "--exposure": exposure,
            "--lowest": lowest,
            "--highest": highest,
            "--successes": successes,
            "--trials": trials,
            "--variance": variance,
            "--mean": mean,
            "--shape": shape,
        }
    )
    if weight is not None:
        columns["weights"] = weight
    if pool and by is None:
        raise UsageError("--pool needs --by, the column of the groups")
    is_ratio = has_log_ratios(likelihood, experiment)
    options = ShrinkOptions(
        file=file,
        output=output,
        likelihood=likelihood,
        columns=columns,
        by=None if pool else by,
        pooled_by=by if pool else None,
        covariates=covariates,
        categorical=categorical,
        prior=prior,
        null_guard=not no_null_guard,
        by_precision=not ignore_precision,
        correct_errors=not literal_errors,
        empirical_null=empirical_null,
        totals=totals,
        level=level,
        null=None if null is None else parse_null(null, is_ratio),
        save=save,
        model=model,
        report=report,
        label=label,
        workers=workers,
        scheduler=scheduler,
        decisions=decisions,
        reading=reading,
        experiment=experiment,
        check_selection=not not_selected,
    )

    from priorfit.cli.shrink.run import run_shrink

    run_shrink(options)
