"""Options for reading and writing a table."""

from dataclasses import dataclass

from priorfit.errors import InputError
from priorfit.tables.messages import quote_value
from priorfit.tables.number_format import DECIMAL_MARKS

#: In order of precedence: an earlier separator is less likely to occur inside a cell.
SEPARATORS = {"tab": "\t", "semicolon": ";", "comma": ",", "bar": "|", "space": " "}
_NOTATION_CHOICES = {"percent": ("fraction", "points"), "parentheses": ("negative", "ignore")}


@dataclass(frozen=True)
class ReadOptions:
    """Options for reading a table. An option that is None is detected from the first rows.

    `separator` and `decimal` accept a name or a character, and store the character.
    """

    encoding: str = "utf-8"
    separator: str | None = None
    decimal: str | None = None
    #: The number of lines, or of a sheet's rows, above the header.
    skip: int | None = None
    #: Whether a header that is one cell short lacks its first cell (True) or its last (False).
    row_names: bool | None = None
    sheet: str | None = None
    #: How 5% is read: "fraction" (0.05) or "points" (5). If None, a mix of scales is an error.
    percent: str | None = None
    #: How (1.5) is read where it could be negative: "negative" or "ignore". If None, an error.
    parentheses: str | None = None
    #: Further cells that denote a missing number.
    missing: tuple[str, ...] = ()
    #: The columns that will be parsed as numbers, used to detect the header and the decimal mark.
    numeric_columns: tuple[str, ...] = ()
    #: Whether to keep rows of empty cells, as a signal requires.
    keep_empty_rows: bool = False

    def __post_init__(self) -> None:
        try:
            "a".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                "--encoding must name a text encoding, such as cp1252 or utf-16, "
                f"not {quote_value(self.encoding)}"
            ) from None
        if self.skip is not None and self.skip < 0:
            raise InputError(f"--skip must not be negative, but it is {self.skip}")
        for field, choices in _NOTATION_CHOICES.items():
            if (value := getattr(self, field)) not in (None, *choices):
                raise InputError(
                    f"--{field} must be {' or '.join(choices)}, not {quote_value(value)}"
                )
        for field, characters in (("separator", SEPARATORS), ("decimal", DECIMAL_MARKS)):
            value = getattr(self, field)
            character = characters.get("tab" if value == r"\t" else value, value)
            if value is not None and character not in characters.values():
                raise InputError(
                    f"--{field} must be one of {', '.join(characters)}, not {quote_value(value)}"
                )
            object.__setattr__(self, field, character)


@dataclass(frozen=True)
class WriteOptions:
    """Options for writing a table. A format ignores those that it cannot represent."""

    include_header: bool = True
    #: Whether to write the lines that the input had above its header and below its rows.
    include_title_lines: bool = False
