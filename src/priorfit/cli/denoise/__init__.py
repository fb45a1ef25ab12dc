"""`priorfit denoise`: its options and help. `run.py` runs it."""

from typing import Annotated

from cyclopts import Group, Parameter

from priorfit.cli.denoise.request import DenoiseRequest, Method, RuleName
from priorfit.cli.options import (
    COLUMN,
    DEFAULT_READING_OPTIONS,
    FLAG,
    NAME,
    NUMBER,
    PATH,
    REPEATABLE,
    TableReadingOptions,
    declare_number,
)
from priorfit.cli.streams import STANDARD_STREAM

_FILES = Parameter(group=Group.create_ordered("Files"))
_METHOD = Parameter(group=Group.create_ordered("Method"))
_WAVELETS = Parameter(group=Group.create_ordered("With --method wavelet"))
_NEARLY_BLACK = Parameter(group=Group.create_ordered("With --method nearly-black"))
_RULE = Parameter(group=Group.create_ordered("A rule in place of the default prior"))

USAGE = "priorfit denoise FILE -o OUT [--column COL] [--sigma N] ..."


def denoise(
    file: str,
    /,
    *,
    output: Annotated[str, Parameter(alias="-o"), PATH, _FILES] = STANDARD_STREAM,
    column: Annotated[tuple[str, ...], COLUMN, REPEATABLE, _FILES] = (),
    matrix: Annotated[bool, FLAG, _FILES] = False,
    header: Annotated[bool | None, _FILES] = None,
    volume: Annotated[bool, FLAG, _FILES] = False,
    channel_axis: Annotated[
        str | None, Parameter(metavar="N|none", allow_leading_hyphen=True), _FILES
    ] = None,
    unrounded: Annotated[bool, FLAG, _FILES] = False,
    method: Annotated[Method, NAME, _METHOD] = "wavelet",
    sigma: Annotated[float | None, NUMBER, _METHOD] = None,
    wavelet: Annotated[tuple[str, ...], NAME, REPEATABLE, _WAVELETS] = (),
    levels: Annotated[int | None, NUMBER, _WAVELETS] = None,
    decimated: Annotated[bool, FLAG, _WAVELETS] = False,
    baseline: Annotated[float | None, NUMBER, _NEARLY_BLACK] = None,
    window: Annotated[int | None, NUMBER, _NEARLY_BLACK] = None,
    sides: Annotated[int | None, declare_number("1|2"), _NEARLY_BLACK] = None,
    rule: Annotated[RuleName | None, NAME, _RULE] = None,
    threshold: Annotated[float | None, NUMBER, _RULE] = None,
    upper: Annotated[float | None, NUMBER, _RULE] = None,
    eps: Annotated[float | None, NUMBER, _RULE] = None,
    rate: Annotated[float | None, NUMBER, _RULE] = None,
    penalty: Annotated[float | None, NUMBER, _RULE] = None,
    prior: Annotated[str | None, NAME, _RULE] = None,
    reading: TableReadingOptions = DEFAULT_READING_OPTIONS,
) -> None:
    """Remove noise from a signal, spectrum, image or volume.

    The output has the input's shape and bit depth. Alpha channels and
    unselected columns are unchanged.

    Parameters
    ----------
    file
        A CSV, TSV, Parquet, Excel, NPY, PNG or TIFF file, or - for standard input.
    output
        Write here, not to standard output. Its extension chooses the format.
    column
        A column that holds a signal; repeat it for more. Without a header, its number from 1.
    matrix
        Treat the whole table as one grey image.
    header
        Whether a table's first line names its columns. By default it does unless it is all numbers.
    volume
        Denoise the pages of a TIFF together, not one by one.
    channel_axis
        The axis of an NPY array that holds channels. By default a last or first axis of 2 to 4.
    unrounded
        Write floating-point values, even if the input holds integers. Not for PNG.
    method
        Use nearly-black where most values are baseline: spectra and star fields.
    sigma
        Standard deviation of the noise, in the file's units. By default it is estimated.
    wavelet
        An orthogonal wavelet, such as haar, db4 or sym8. Repeat it to average several.
    levels
        The maximum number of levels of the transform.
    decimated
        Do not average over shifts.
    baseline
        The level of the baseline or sky. By default it is estimated.
    window
        Let the baseline vary over about this many samples. By default it is chosen from the data.
    sides
        1 if the signal only rises from the baseline, 2 if it may dip. By default 2 if it has dips.
    rule
        A threshold, minimax or posterior rule.
    threshold
        For soft, hard, firm and garrote: the threshold, in noise levels.
    upper
        For firm: the upper threshold.
    eps
        For minimax, or in place of --threshold: the proportion of non-zero values.
    rate
        For fdr: the false discovery rate. The default is 0.05.
    penalty
        For max-entropy: the weight of the entropy.
    prior
        For posterior-mean and posterior-median: the family of priors, such as point_laplace.
    """
    # The request has one field for each parameter, and no other local variable exists yet.
    request = DenoiseRequest(**locals())

    from priorfit.cli.denoise.run import run_denoise

    run_denoise(request)
