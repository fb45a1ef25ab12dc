"""The options and help of `priorfit shrink-units`."""

from typing import Annotated

from cyclopts import Group, Parameter

from priorfit.cli.options import (
    COLUMN,
    COLUMNS,
    DEFAULT_READING_OPTIONS,
    FLAG,
    NAME,
    PATH,
    TableReadingOptions,
    declare_number,
)
from priorfit.cli.shrink.options import (
    NO_DECISIONS,
    DecisionOptions,
    TotalsMode,
    parse_null,
)
from priorfit.cli.shrink_units.options import Likelihood, UnitOptions
from priorfit.cli.streams import STANDARD_STREAM

_OBSERVATIONS = Parameter(group=Group.create_ordered("Observations"))
_MODEL = Parameter(group=Group.create_ordered("Model"))
_OUTPUT = Parameter(group=Group.create_ordered("Output"))

USAGE = "priorfit shrink-units FILE --value COL --unit COL ..."


def shrink_units(
    file: str,
    /,
    *,
    value: Annotated[str | None, COLUMN, _OBSERVATIONS] = None,
    unit: Annotated[str | None, COLUMN, _OBSERVATIONS] = None,
    within: Annotated[tuple[str, ...], COLUMNS, _OBSERVATIONS] = (),
    local_labels: Annotated[bool, FLAG, _OBSERVATIONS] = False,
    adjust: Annotated[tuple[str, ...], COLUMNS, _OBSERVATIONS] = (),
    categorical: Annotated[tuple[str, ...], COLUMNS, _OBSERVATIONS] = (),
    time: Annotated[str | None, COLUMN, _OBSERVATIONS] = None,
    weight: Annotated[str | None, COLUMN, _OBSERVATIONS] = None,
    exposure: Annotated[str | None, COLUMN, _OBSERVATIONS] = None,
    se: Annotated[str | None, COLUMN, _OBSERVATIONS] = None,
    totals: Annotated[TotalsMode, NAME, _OBSERVATIONS] = "detect",
    likelihood: Annotated[Likelihood, NAME, _MODEL] = "auto",
    prior: Annotated[str | None, NAME, _MODEL] = None,
    save: Annotated[str | None, PATH, _MODEL] = None,
    model: Annotated[str | None, PATH, _MODEL] = None,
    output: Annotated[str, Parameter(alias="-o"), PATH, _OUTPUT] = STANDARD_STREAM,
    unadjusted: Annotated[bool, FLAG, _OUTPUT] = False,
    level: Annotated[float, declare_number("P"), _OUTPUT] = 0.95,
    null: Annotated[str | None, Parameter(metavar="V", allow_leading_hyphen=True), _OUTPUT] = None,
    report: Annotated[str | None, PATH, _OUTPUT] = None,
    decisions: DecisionOptions = NO_DECISIONS,
    reading: TableReadingOptions = DEFAULT_READING_OPTIONS,
) -> None:
    """Estimate each unit from a table with a row for each observation.

    The output has a row for each unit, or each unit and period. post_mean is its
    expected value for an average observation. effect compares it with a typical unit
    of the same parent, and --fsr refers to that comparison unless --null is given.

    Parameters
    ----------
    file
        A text, Parquet, Excel, Feather, JSON Lines, Stata, SPSS or SAS file, a directory, or -.
    value
        Column of observations: numbers, counts, or 0 and 1 (also true and false, yes and no).
    unit
        Column of unit labels, such as teachers or policies.
    within
        Columns of the units' parents, from the innermost level to the outermost.
    local_labels
        Labels repeat under different parents, as classes 1, 2 and 3 do in every school.
    adjust
        Columns of numbers or text whose effect on each observation is removed.
    categorical
        Further adjustment columns that are categories although they look like numbers.
    time
        Column of numbers or ISO dates. Each unit's effect then drifts between periods.
    weight
        Column of precision weights. For proportions, the numbers of trials.
    exposure
        Column of exposures for counts. Results are rates per unit of exposure.
    se
        Column of known standard errors of the values.
    totals
        Rows whose label is a total: detect refuses them.
    likelihood
        The distribution of an observation. Use gamma for positive, skewed amounts.
    prior
        Family of priors for the units' effects. The default is auto; normal is the mixed model.
    save
        Save the model, which includes the units' labels, to this JSON file.
    model
        Fit nothing, and append to each row its prediction under the model in this file.
    output
        Write to this .csv, .tsv, .csv.gz, .parquet or .xlsx file, not to standard output.
    unadjusted
        Give each unit's expected value at its own means of the adjustment columns.
    level
        Probability between post_lower and post_upper.
    null
        Value or range LOW,HIGH with which to compare post_mean. It adds lfsr and svalue.
    report
        Write a summary, plots and checks to this HTML page. It shows the units' labels.
    """
    precisions = {"weights": weight, "exposure": exposure, "se": se}
    options = UnitOptions(
        file=file,
        output=output,
        value=value,
        unit=unit,
        within=within,
        adjust=adjust,
        categorical=categorical,
        time=time,
        precision_columns={key: name for key, name in precisions.items() if name is not None},
        likelihood=likelihood,
        prior=prior,
        has_local_labels=local_labels,
        totals=totals,
        is_unadjusted=unadjusted,
        level=level,
        null=None if null is None else parse_null(null),
        save=save,
        model=model,
        report=report,
        decisions=decisions,
        reading=reading,
    )

    from priorfit.cli.shrink_units.run import run_shrink_units

    run_shrink_units(options)
