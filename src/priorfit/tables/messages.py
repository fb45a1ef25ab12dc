"""Formatting of table contents for error messages and summaries."""

from collections.abc import Sequence

ROW_NUMBERING_NOTE = "(rows count from 1, below the header)"
#: The number of column or sheet names that an error message lists, to keep it on one line.
MAX_LISTED_NAMES = 12
# Characters of a cell that a message quotes. A cell can be megabytes long.
_MAX_QUOTED_LENGTH = 60


def quote_value(value: object) -> str:
    """Format `value` as a one-line Python literal, truncating a long string."""
    if isinstance(value, str) and len(value) > _MAX_QUOTED_LENGTH:
        value = value[:_MAX_QUOTED_LENGTH] + "..."
    return repr(value)


def format_list(values: Sequence[str], max_count: int) -> str:
    """Format the leading entries of `values`, followed by the number of omitted entries.

    >>> print(format_list(["a", "b", "c"], 2))
    'a', 'b' and 1 more
    """
    text = ", ".join(quote_value(value) for value in values[:max_count])
    return text if len(values) <= max_count else f"{text} and {len(values) - max_count:,} more"


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}{'s' * (count != 1)}"


def summarise_error(error: BaseException) -> str:
    """Return the first line of a library's error. Later lines advise on the library's arguments."""
    return str(error).partition("\n")[0]
