"""The options and help of `priorfit shrink-matrix`."""

from typing import Annotated

from cyclopts import Group, Parameter

from priorfit.cli.messages import UsageError
from priorfit.cli.options import (
    COLUMN,
    COLUMNS,
    DEFAULT_READING_OPTIONS,
    FLAG,
    NAME,
    PATH,
    REPEATABLE,
    TableReadingOptions,
    declare_number,
)
from priorfit.cli.shrink.likelihoods import select_likelihood
from priorfit.cli.shrink.options import NO_DECISIONS, DecisionOptions, ShrinkOptions, parse_null
from priorfit.cli.shrink_matrix.options import ModelOptions
from priorfit.cli.streams import STANDARD_STREAM

_DESIGN = Parameter(group=Group.create_ordered("Design"))
_PRIORS = Parameter(group=Group.create_ordered("Priors"))
_OUTPUT = Parameter(group=Group.create_ordered("Output"))


USAGE = "priorfit shrink-matrix FILE --design FILE --contrast TEXT ..."


def shrink_matrix(
    file: str,
    /,
    *,
    design: Annotated[str, PATH, _DESIGN],
    contrast: Annotated[
        tuple[str, ...], REPEATABLE, Parameter(metavar="TEXT", allow_leading_hyphen=True), _DESIGN
    ] = (),
    sample: Annotated[str | None, COLUMN, _DESIGN] = None,
    terms: Annotated[tuple[str, ...], COLUMNS, _DESIGN] = (),
    categorical: Annotated[tuple[str, ...], COLUMNS, _DESIGN] = (),
    sample_weight: Annotated[str | None, COLUMN, _DESIGN] = None,
    no_trend: Annotated[bool, FLAG, _PRIORS] = False,
    no_robust: Annotated[bool, FLAG, _PRIORS] = False,
    prior: Annotated[str | None, NAME, _PRIORS] = None,
    no_null_guard: Annotated[bool, FLAG, _PRIORS] = False,
    ignore_precision: Annotated[bool, FLAG, _PRIORS] = False,
    save: Annotated[str | None, PATH, _PRIORS] = None,
    model: Annotated[str | None, PATH, _PRIORS] = None,
    output: Annotated[str, Parameter(alias="-o"), PATH, _OUTPUT] = STANDARD_STREAM,
    level: Annotated[float, declare_number("P"), _OUTPUT] = 0.95,
    null: Annotated[str | None, Parameter(metavar="V", allow_leading_hyphen=True), _OUTPUT] = None,
    report: Annotated[str | None, PATH, _OUTPUT] = None,
    label: Annotated[str | None, COLUMN, _OUTPUT] = None,
    decisions: DecisionOptions = NO_DECISIONS,
    reading: TableReadingOptions = DEFAULT_READING_OPTIONS,
) -> None:
    """Fit a linear model to each row of a matrix, and append its shrunken contrast.

    Every row and column is kept. After them come the moderated t-test (estimate, se,
    df, t and p), then the columns of priorfit shrink. Several contrasts add f and p,
    and their columns are named as in CONTRAST:post_mean.

    Parameters
    ----------
    file
        A table with a column for each sample, such as log expression by gene, or -.
    design
        A table with a row for each sample. Its text columns are factors.
    contrast
        A design column, or an expression in its levels such as "treated - control". Repeatable.
    sample
        The design's column of sample names. The default is the first with distinct labels.
    terms
        The design columns to use. The default is all of them.
    categorical
        Design columns that are factors although they look like numbers.
    sample_weight
        The design's column of relative precisions of the samples.
    no_trend
        Do not let the prior variance depend on a row's mean.
    no_robust
        Moderate outlying variances as much as the others.
    prior
        Family of priors for the contrast, as in priorfit shrink. The default is auto.
    no_null_guard
        Under auto, assume that no effect is exactly null. This gives a smaller lfsr.
    ignore_precision
        Under auto, do not let the prior vary with the standard error.
    save
        Save the contrast's fitted prior to this JSON file.
    model
        Use the contrast's prior saved in this file. Variances are still moderated.
    output
        Write to this .csv, .tsv, .csv.gz, .parquet or .xlsx file, not to standard output.
    level
        Probability between post_lower and post_upper.
    null
        Value or range LOW,HIGH that signs refer to. The default is 0.
    report
        Write a summary, plots and checks to this HTML page.
    label
        Column that names the rows in the report. By default they are numbered.
    """
    if not design or design == file == STANDARD_STREAM:
        raise UsageError(f"--design needs the name of a file, not {design!r}")
    decisions.parse_scalar_multiplier()
    likelihood, columns = select_likelihood({"--estimate": "estimate", "--se": "se", "--df": "df"})
    options = ShrinkOptions(
        file=file,
        output=output,
        likelihood=likelihood,
        columns=columns,
        by=None,
        pooled_by=None,
        covariates=(),
        categorical=(),
        prior=prior,
        null_guard=not no_null_guard,
        by_precision=not ignore_precision,
        correct_errors=True,
        empirical_null=False,
        totals="include",
        level=level,
        null=None if null is None else parse_null(null),
        save=save,
        model=model,
        report=report,
        label=label,
        workers=None,
        scheduler=None,
        decisions=decisions,
        reading=reading,
        check_selection=False,
    )
    model_options = ModelOptions(
        design, contrast, sample, terms, categorical, sample_weight, not no_trend, not no_robust
    )

    from priorfit.cli.shrink_matrix.run import run_shrink_matrix

    run_shrink_matrix(options, model_options)
