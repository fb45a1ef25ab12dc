"""The page model of every report: sections that contain blocks.

Every string is plain text. The templates escape it, so no caller writes or escapes HTML.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike

from priorfit.errors import InputError

#: Maximum rows of a table. It keeps a page under about 2 MB, so that it can be sent by email.
MAX_TABLE_ROWS = 5000


@dataclass(frozen=True)
class Paragraph:
    """A paragraph. "answer" is large, "note" is small, and the last two styles are boxed."""

    text: str
    style: Literal["body", "answer", "note", "warning", "success"] = "body"
    #: Bold text that precedes `text`.
    prefix: str = ""


class Metric(NamedTuple):
    """A headline number, with its label above it and a detail, such as an interval, below."""

    label: str
    value: str
    detail: str = ""


@dataclass(frozen=True)
class MetricGrid:
    """Headline numbers, side by side."""

    metrics: Sequence[Metric]


@dataclass(frozen=True, eq=False)
class Column:
    """A table column. With `sort_keys` it is numeric; otherwise it is text, and is searched."""

    name: str
    cells: Sequence[str]
    #: One number for each cell. NaN sorts last in both directions.
    sort_keys: ArrayLike | None = None
    #: The definition that is shown below the table.
    description: str = ""


@dataclass(frozen=True, eq=False)
class Table:
    """A sortable table. A long one also has a search field and pagination."""

    columns: Sequence[Column]
    caption: str = ""
    #: Shown above the table, for example to state which rows were omitted.
    note: str = ""

    def __post_init__(self) -> None:
        lengths = sorted({len(column.cells) for column in self.columns})
        if len(lengths) != 1 or lengths[0] > MAX_TABLE_ROWS:
            raise InputError(
                f"expected columns of one length of at most {MAX_TABLE_ROWS:,}, got {lengths}"
            )


class RenderedFigure(NamedTuple):
    """An image from `figures.render_figure`. `width` and `height` are in CSS pixels."""

    data_uri: str
    title: str
    caption: str
    width: int
    height: int


@dataclass(frozen=True)
class FigureGrid:
    """Figures in two columns, or in one on a narrow screen."""

    figures: Sequence[RenderedFigure]


@dataclass(frozen=True)
class BulletList:
    """An unordered list."""

    items: Sequence[str]


class Reference(NamedTuple):
    """A publication: its `citation` in the text, such as "Stephens, 2017", and its full `entry`."""

    citation: str
    entry: str


@dataclass(frozen=True)
class Methods:
    """Text for the methods section of a paper, and the references that it cites."""

    text: str
    references: Sequence[Reference] = ()


@dataclass(frozen=True)
class Section:
    """A heading and its blocks. A top-level section is linked from the navigation bar."""

    title: str
    blocks: Sequence["Block"]


Block = Paragraph | MetricGrid | Table | FigureGrid | BulletList | Methods | Section


@dataclass(frozen=True)
class Page:
    """A report. By convention its sections are Results, Rows, Methods and Diagnostics."""

    title: str
    sections: Sequence[Section]
    subtitle: str = ""
