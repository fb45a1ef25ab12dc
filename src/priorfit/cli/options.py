"""Option annotations and option groups that several commands share."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated, Any

from cyclopts import Group, Parameter, Token, convert

from priorfit.cli.messages import UsageError
from priorfit.errors import InputError

if TYPE_CHECKING:
    from priorfit.tables import ReadOptions


def _convert_number(option_type: Any, tokens: Sequence[Token]) -> Any:
    """Convert a number strictly. Cyclopts would round 2.7 to 3, and ignore "none" and "null"."""
    if option_type not in (int, float):
        return convert(option_type, tokens)
    text = tokens[0].value
    with suppress(ValueError):
        number = float(text)
        if option_type is float:
            return number
        if number.is_integer():
            # Digits are converted exactly, since a seed may exceed the precision of a float.
            return int(text) if text.isdecimal() else int(number)
    raise ValueError(f"expected {'an integer' if option_type is int else 'a number'}, got {text!r}")


def parse_number(text: str) -> float | None:
    """Return the number in `text`, or None if there is none."""
    try:
        value = float(text)
    except ValueError:
        return None
    return None if math.isnan(value) else value


def declare_number(metavar: str) -> Parameter:
    """Return the annotation of a numeric option whose value the help shows as `metavar`."""
    return Parameter(metavar=metavar, converter=_convert_number)


COLUMN = Parameter(metavar="COL")
COLUMNS = Parameter(metavar="COL...", consume_multiple=True, negative="", show_default=False)
NUMBER = declare_number("N")
NAME = Parameter(metavar="NAME")
PATH = Parameter(metavar="FILE", show_default=False)
FLAG = Parameter(negative="", show_default=False)
#: A list option, without a --no-NAME form.
REPEATABLE = Parameter(negative="", show_default=False)


@Parameter(name="*", group=Group("Reading a table"))
@dataclass(frozen=True)
class TableReadingOptions:
    """The options of each command that reads a table.

    Parameters
    ----------
    sheet
        The sheet of a workbook, if more than one is plausible.
    encoding
        The encoding of a text file, such as cp1252 or utf-16.
    separator
        comma, semicolon, tab, bar or space. By default it is detected from the first lines.
    decimal
        point or comma. The other mark then separates thousands.
    skip
        The number of lines above the header. By default the header is detected.
    row_names
        Whether a header that is one cell short lacks its first cell, as in R, or its last.
    percent
        fraction reads 5% as 0.05, and points as 5. Needed if other numbers have no percent sign.
    parentheses
        negative or ignore: the meaning of (1.5) in a column that can be negative.
    missing
        A further code for a missing number, such as -999. It can be repeated.
    """

    sheet: Annotated[str | None, NAME] = None
    encoding: Annotated[str, NAME] = "utf-8"
    separator: Annotated[str | None, NAME] = None
    decimal: Annotated[str | None, NAME] = None
    skip: Annotated[int | None, NUMBER] = None
    row_names: bool | None = None
    percent: Annotated[str | None, NAME] = None
    parentheses: Annotated[str | None, NAME] = None
    missing: Annotated[tuple[str, ...], REPEATABLE, Parameter(metavar="TEXT")] = ()

    def build_read_options(
        self, numeric_columns: tuple[str, ...], *, keep_empty_rows: bool = False
    ) -> "ReadOptions":
        """Build validated options for a table whose `numeric_columns` will be parsed."""
        from priorfit.tables import ReadOptions

        try:
            return ReadOptions(
                **asdict(self), numeric_columns=numeric_columns, keep_empty_rows=keep_empty_rows
            )
        except InputError as error:
            raise UsageError(str(error)) from None


DEFAULT_READING_OPTIONS = TableReadingOptions()
