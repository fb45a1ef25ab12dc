"""Translation of the library's argument names and row indices for the command line."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning
from priorfit.tables.messages import ROW_NUMBERING_NOTE

# Quoted text, which is the user's, or a row index or an argument name of the library.
_LIBRARY_TERM_PATTERN = re.compile(
    r"""(?<!\w)('[^']*'|"[^"]*")|\brow (\d+)"""
    r"|\b(local_labels|weights|se|exposure|adjust|within)\b(?! each)|(?<=omit )(time)"
)
_OPTION_NAMES = {"local_labels": "--local-labels", "weights": "--weight"}


def translate_message(message: str, row_offset: int = 0) -> str:
    """Rewrite a message of the library with the command's option names and row numbers."""

    def translate_term(match: re.Match[str]) -> str:
        quoted_text, row_index, argument = match[1], match[2], match[3] or match[4]
        if row_index is not None:
            return f"row {int(row_index) + row_offset + 1}"
        return quoted_text or _OPTION_NAMES.get(argument, f"--{argument}")

    has_rows = any(match[2] for match in _LIBRARY_TERM_PATTERN.finditer(message))
    return _LIBRARY_TERM_PATTERN.sub(translate_term, message) + f" {ROW_NUMBERING_NOTE}" * has_rows


@contextmanager
def translate_library_messages(row_offset: int = 0) -> Iterator[list[str]]:
    """Translate an error, and collect the translated warnings in the yielded list."""
    messages: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        for category in (MissingRowsWarning, ConvergenceWarning):
            warnings.simplefilter("always", category)
        try:
            yield messages
        except InputError as error:
            raise InputError(translate_message(str(error), row_offset)) from None
    messages += [translate_message(str(warning.message), row_offset) for warning in caught]
