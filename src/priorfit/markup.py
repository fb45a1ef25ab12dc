"""Sanitising of user text, and the summaries that results show in terminals and notebooks.

Every fit imports this module, so it uses only the standard library. The report has templates.
"""

import html
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

# Control characters, bidirectional formatting characters, surrogates and two non-characters.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
# Notebooks align cells to the right by default.
_ALIGN_LEFT = ' style="text-align:left"'
# Rows of a table in a printed summary, so that it fits on one screen.
_MAX_SUMMARY_ROWS = 20

_ResultClass = TypeVar("_ResultClass", bound=type)


def printable(value: object) -> str:
    r"""Convert `value` to one line of text that is valid in UTF-8, HTML and SVG.

    >>> printable("a\nb\0") == "a b\ufffd"
    True
    """
    return _UNPRINTABLE.sub(lambda match: " " if match[0].isspace() else "\ufffd", str(value))


def format_html_table(
    header: Sequence[object], rows: Iterable[Sequence[object]], caption: str
) -> str:
    """Format an HTML table. The header, cells and caption are escaped."""
    head = f"<thead>{_format_row('th', header)}</thead>"
    body = f"<tbody>{''.join(_format_row('td', row) for row in rows)}</tbody>"
    return f"<table>{_wrap_text('caption', caption)}{head}{body}</table>"


def add_summary_display(result_class: _ResultClass) -> _ResultClass:
    """Class decorator that derives `__repr__` and `_repr_html_` from the class's `__str__`.

    It is a decorator because a named tuple cannot have a mixin.
    """

    def format_repr(self: object) -> str:
        return str(self)

    def format_html(self: object) -> str:
        return format_notebook_summary(str(self))

    for name, method in (("__repr__", format_repr), ("_repr_html_", format_html)):
        setattr(result_class, name, method)
    return result_class


def format_summary(
    title: str,
    entries: Mapping[str, object] | None = None,
    table: Sequence[Sequence[object]] = (),
    max_row_count: int = _MAX_SUMMARY_ROWS,
) -> str:
    """Format a result as a title, named values, and a table whose first row is its header.

    Floats have six significant digits. A table shows at most `max_row_count` rows.

    >>> print(format_summary("Risks", {"eps": 0.1}, [("rule", "risk"), ("soft", 1 / 3)]))
    Risks
      eps  0.1
    <BLANKLINE>
      rule      risk
      soft  0.333333
    """
    lines = [printable(title)]
    if entries:
        lines += _align_columns(list(entries.items()), str.ljust)
    if table:
        lines += ["", *_align_columns(table[: max_row_count + 1], str.rjust)]
        if (omitted_count := len(table) - 1 - max_row_count) > 0:
            lines.append(f"  and {omitted_count:,} more")
    return "\n".join(lines)


def format_notebook_summary(text: str) -> str:
    """Convert a text summary, as from `format_summary`, to HTML for a notebook.

    The first line is the caption. Each other line has an indented name and a value, or is a
    sentence. Lines after a blank line are a table, with columns separated by two or more spaces.
    """
    text, _, table_text = text.partition("\n\n")
    caption, *lines = text.split("\n")
    rows = []
    for line in lines:
        if match := re.match(r"  (\S.*?)?  +(.*)", line):
            name, value = match.groups("")
            cells = _wrap_text("th", name, _ALIGN_LEFT) + _wrap_text("td", value, _ALIGN_LEFT)
        else:
            cells = _wrap_text("td", line.strip(), f' colspan="2"{_ALIGN_LEFT}')
        rows.append(f"<tr>{cells}</tr>")
    fragment = _wrap_text("p", caption, ' style="font-weight:bold"' * bool(lines or table_text))
    if rows:
        fragment += f"<table>{''.join(rows)}</table>"
    if table_text:
        header, *body = (re.split("  +", line.strip()) for line in table_text.split("\n"))
        fragment += format_html_table(header, body, "")
    return disable_mathjax(fragment)


def disable_mathjax(fragment: str) -> str:
    """Wrap an already escaped HTML `fragment` so that MathJax ignores its dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{fragment}</div>'


def _align_columns(
    rows: Sequence[Sequence[object]], justify: Callable[[str, int], str]
) -> list[str]:
    """Format indented lines. The first column is left-aligned, and `justify` aligns the others."""
    # Single spaces within a cell keep two spaces unambiguous as the column separator.
    texts = [
        [
            " ".join(printable(f"{cell:.6g}" if isinstance(cell, float) else cell).split())
            for cell in row
        ]
        for row in rows
    ]
    first_width, *widths = (max(map(len, column)) for column in zip(*texts, strict=True))
    return [
        "  ".join(["", first.ljust(first_width), *map(justify, others, widths)]).rstrip()
        for first, *others in texts
    ]


def _format_row(cell_tag: str, values: Iterable[object]) -> str:
    return f"<tr>{''.join(_wrap_text(cell_tag, value) for value in values)}</tr>"


def _wrap_text(tag: str, value: object, attributes: str = "") -> str:
    return f"<{tag}{attributes}>{html.escape(printable(value))}</{tag}>"
