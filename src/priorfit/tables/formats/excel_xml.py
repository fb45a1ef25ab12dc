"""The XML of a workbook: the structure of a sheet, and the insertion of results into a copy.

openpyxl discards the cached values of formulas and much else when it saves a workbook. The copy
is therefore made part by part, and only the sheet of the table is rewritten.
"""

import functools
import io
import math
import re
import zipfile
from collections.abc import Iterator
from string import digits
from typing import IO, Any
from xml.sax.handler import ContentHandler

import polars as pl

from priorfit.tables.table import Table, WorkbookSource

# Cells from which a sheet may exceed the 2 GiB of a ZIP member without the ZIP64 extension.
_ZIP64_CELL_COUNT = 10_000_000
_TRUE_VALUES = ("1", "true")
# XML cannot contain control characters, so Excel escapes them, as in _x001B_. The underscore that
# starts a literal of that form is escaped too.
_CONTROL_CHARACTER = "[\0-\b\v-\x1f\ufffe\uffff]"
_UNSAFE_CHARACTER = re.compile(
    f"{_CONTROL_CHARACTER}|_(?=x[0-9A-Fa-f]{{4}}(_|{_CONTROL_CHARACTER}))"
)
_ESCAPE_SEQUENCE = re.compile("_x([0-9A-Fa-f]{4})_")
# The main content types of macro-enabled workbooks and templates, which .xlsx must not have.
_OTHER_CONTENT_TYPE = re.compile(rb"application/vnd\.[\w.-]+\.(macroEnabled|template)\.main\+xml")
_XLSX_CONTENT_TYPE = b"application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"


def escape_text(text: str) -> str:
    """Escape the text of a cell as Excel does."""
    return _UNSAFE_CHARACTER.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def unescape_text(text: str) -> str:
    """Invert `escape_text`. An escape sequence is a UTF-16 code unit."""
    if "_x" not in text:
        return text
    text = _ESCAPE_SEQUENCE.sub(lambda match: chr(int(match[1], 16)), text)
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


@functools.cache
def _parse_column(letters: str) -> int:
    from openpyxl.utils import column_index_from_string

    return column_index_from_string(letters)


@functools.cache
def _format_column(column: int) -> str:
    from openpyxl.utils import get_column_letter

    return get_column_letter(column)


def _parse_range(reference: str) -> tuple[int, int, int, int]:
    from openpyxl.utils import range_boundaries

    return range_boundaries(reference)


class _CellTracker(ContentHandler):
    """Tracks the current row and column, which count from 1 and whose attributes are optional."""

    row = column = 0
    #: The namespace prefix of the sheet's elements, with its colon.
    prefix = ""

    def parse_part(self, part: IO[bytes]) -> None:
        """Pass the XML of `part` to this handler."""
        from defusedxml import sax

        sax.parse(part, self)

    def track_element(self, name: str, attributes: Any) -> str:
        """Update the row and column at a start tag, and return the tag without its prefix."""
        if name.endswith("worksheet"):
            self.prefix = name.removesuffix("worksheet")
        # Extensions use the same tags in other namespaces, whose prefixes stay.
        tag = name.removeprefix(self.prefix)
        if tag == "row":
            self.row, self.column = int(attributes.get("r", self.row + 1)), 0
        elif tag == "c":
            address = attributes.get("r")
            self.column = _parse_column(address.rstrip(digits)) if address else self.column + 1
        return tag


class SheetStructure(_CellTracker):
    """The properties of a sheet that openpyxl omits in read-only mode."""

    def __init__(self, archive: zipfile.ZipFile, sheet_path: str, workbook_path: str) -> None:
        self.hidden_rows: list[int] = []
        self.hidden_columns: list[range] = []
        #: Each is (first column, first row, last column, last row).
        self.merged_ranges: list[tuple[int, int, int, int]] = []
        #: The last column that has a formula, or 0.
        self.last_formula_column = 0
        #: The address of the first formula that has no computed value.
        self.uncomputed_address: str | None = None
        # A library that cannot compute formulas stores 0 and marks the workbook as not computed.
        self._has_placeholders = bool(
            re.search(
                rb"""fullCalcOnLoad=["'](1|true)|calcOnSave=["'](0|false)""",
                archive.read(workbook_path),
            )
        )
        self._cell_type, self._has_formula, self._is_in_value, self._value = "n", False, False, ""
        with archive.open(sheet_path) as source:
            self.parse_part(source)

    def startElement(self, name: str, attrs: Any) -> None:
        tag = self.track_element(name, attrs)
        self._is_in_value = tag in ("v", "t")
        if tag == "c":
            self._cell_type, self._has_formula, self._value = attrs.get("t"), False, ""
        elif tag == "f":
            self._has_formula = True
            self.last_formula_column = max(self.last_formula_column, self.column)
        elif tag == "row" and attrs.get("hidden") in _TRUE_VALUES:
            self.hidden_rows.append(self.row)
        elif tag == "col" and attrs.get("hidden") in _TRUE_VALUES:
            self.hidden_columns.append(range(int(attrs["min"]), int(attrs["max"]) + 1))
        elif tag == "mergeCell":
            self.merged_ranges.append(_parse_range(attrs["ref"]))

    def characters(self, content: str) -> None:
        if self._has_formula and self._is_in_value:
            self._value += content.strip()

    def endElement(self, name: str) -> None:
        if self._has_formula and name == self.prefix + "c" and self.uncomputed_address is None:
            is_absent = not self._value and self._cell_type != "str"
            if is_absent or (self._has_placeholders and self._value == "0"):
                self.uncomputed_address = f"{_format_column(self.column)}{self.row}"


def copy_workbook(table: Table, source: WorkbookSource, *, include_header: bool) -> bytes:
    """Return the workbook `source`, with the appended and replaced columns of `table`."""
    buffer = io.BytesIO()
    with (
        zipfile.ZipFile(io.BytesIO(source.content)) as original,
        zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as copy,
    ):
        writer = _SheetWriter(table, source, include_header)
        # The calculation chain must not list a removed formula, and .xlsx cannot hold macros.
        dropped = rb"vbaProject\w*\.bin" + rb"|calcChain\.xml" * writer.replaces_values
        is_large = table.cells.height * table.cells.width > _ZIP64_CELL_COUNT
        table_paths = _find_table_paths(original, source.sheet_path)
        for path in dict.fromkeys(original.namelist()):
            if re.search(dropped, path.encode()):
                continue
            if path == source.sheet_path:
                with original.open(path) as part:
                    writer.rewrite_part(part, copy.open(path, "w", force_zip64=is_large))
                continue
            content = original.read(path)
            if path in table_paths:
                content = writer.extend_excel_table(content)
            elif path.endswith((".rels", "[Content_Types].xml")):
                content = re.sub(rb"<[^<>]*(%s)[^<>]*/>" % dropped, b"", content)
                content = _OTHER_CONTENT_TYPE.sub(_XLSX_CONTENT_TYPE, content)
            elif path == source.workbook_path and writer.replaces_values:
                content = re.sub(rb' fullCalcOnLoad="\w*"', b"", content)
                content = re.sub(rb"<(\w+:)?calcPr\b", rb'\g<0> fullCalcOnLoad="1"', content)
            copy.writestr(path, content)
    return buffer.getvalue()


def _find_table_paths(archive: zipfile.ZipFile, sheet_path: str) -> list[str]:
    """Return the parts that define the Excel tables (formatted ranges) of a sheet."""
    from openpyxl.packaging.relationship import get_dependents, get_rels_path

    path = get_rels_path(sheet_path)
    relationships = get_dependents(archive, path) if path in archive.namelist() else []
    return [entry.target for entry in relationships if entry.Type.endswith("/table")]


class _SheetWriter(_CellTracker):
    """Copies the XML of a sheet, and inserts the columns of a table that are not strings."""

    def __init__(self, table: Table, source: WorkbookSource, include_header: bool) -> None:
        assert table.sheet_rows is not None
        self._header_row = table.sheet_rows[0] if include_header else None
        self._last_column = source.columns[-1]
        appended_count = table.cells.width - len(source.columns)
        self._new_columns = range(source.free_column, source.free_column + appended_count)
        self._new_names = table.names[len(source.columns) :]
        is_changed = [dtype != pl.String for dtype in table.cells.dtypes]
        columns = [*source.columns, *self._new_columns]
        changed_columns = [column for index, column in enumerate(columns) if is_changed[index]]
        #: Whether input cells change, so that the cached values of formulas become stale.
        self.replaces_values = len(changed_columns) > appended_count
        self._rows: Iterator[tuple[int, dict[int, Any]]] = (
            (row, dict(zip(changed_columns, values, strict=True)))
            for row, values in zip(
                table.sheet_rows[int(include_header) :],
                table.cells[:, is_changed].iter_rows(),
                strict=False,
            )
        )
        self._next_row = next(self._rows, None)
        # The values still to be written in the current row, by column.
        self._pending: dict[int, Any] = {}
        self._header_style: dict[str, str] = {}
        # The element whose content is being omitted.
        self._skipped_name: str | None = None

    def rewrite_part(self, part: IO[bytes], output: IO[bytes]) -> None:
        """Write the sheet `part` to `output`, and close it."""
        from xml.sax.saxutils import XMLGenerator

        with io.TextIOWrapper(output, "utf-8", newline="") as text:
            self._generator = XMLGenerator(text, "UTF-8", short_empty_elements=True)
            self._generator.startDocument()
            self.parse_part(part)

    def extend_excel_table(self, content: bytes) -> bytes:
        """Add the new columns to an adjacent Excel table, so that sorting it moves them too."""
        from openpyxl.worksheet.table import Table as ExcelTable
        from openpyxl.worksheet.table import TableColumn
        from openpyxl.xml.functions import fromstring, tostring

        definition = ExcelTable.from_tree(fromstring(content))
        reference = self._extend_range(definition.ref)
        if reference == definition.ref:
            return content
        definition.ref = reference
        if definition.autoFilter is not None:
            definition.autoFilter.ref = self._extend_range(definition.autoFilter.ref)
        first_id = max(column.id for column in definition.tableColumns) + 1
        for column_id, name in enumerate(self._new_names, first_id):
            definition.tableColumns.append(TableColumn(column_id, name=escape_text(name)))
        return tostring(definition.to_tree())

    def startElement(self, name: str, attrs: Any) -> None:
        if self._skipped_name is not None:
            return
        tag, attributes = self.track_element(name, attrs), dict(attrs)
        if tag == "row":
            attributes.pop("spans", None)
            attributes["r"] = str(self.row)
            self._write_absent_rows()
            if self.row == self._header_row:
                self._pending = dict(zip(self._new_columns, self._new_names, strict=True))
            elif self._next_row is not None and self._next_row[0] == self.row:
                self._pending, self._next_row = self._next_row[1], next(self._rows, None)
        elif tag == "c":
            style = {"s": attributes["s"]} if "s" in attributes else {}
            if self.row == self._header_row and self.column <= self._last_column:
                self._header_style = style
            if self.column in self._pending:
                self._skipped_name = name
            self._write_pending_cells(
                self.column, style if self.column <= self._last_column else {}
            )
            attributes["r"] = f"{_format_column(self.column)}{self.row}"
        elif tag == "f" and self.replaces_values:
            self._skipped_name = name
        elif tag == "dimension" and self._new_columns:
            _, first_row, last_column, last_row = _parse_range(attributes["ref"])
            last_letter = _format_column(max(last_column, self._new_columns[-1]))
            attributes["ref"] = f"A{first_row}:{last_letter}{last_row}"
        elif tag == "autoFilter" and "ref" in attributes:
            attributes["ref"] = self._extend_range(attributes["ref"])
        elif tag == "col" and attributes.get("hidden") in _TRUE_VALUES and self._new_columns:
            # The results must be visible, even if all columns beyond the table are hidden.
            first, last = int(attributes["min"]), int(attributes["max"])
            start, stop = self._new_columns.start, self._new_columns.stop
            for low, high in ((first, min(last, start - 1)), (max(first, stop), last)):
                if low <= high:
                    self._write_element(["col"], attributes | {"min": str(low), "max": str(high)})
            if start <= first <= last < stop:
                # A sheet is invalid if its list of columns is empty.
                self._write_element(["col"], attributes | {"hidden": "0"})
            self._skipped_name = name
        if self._skipped_name is None:
            self._generator.startElement(name, attributes)  # type: ignore[arg-type]

    def endElement(self, name: str) -> None:
        if self._skipped_name is None:
            if name == self.prefix + "row":
                self._write_pending_cells(math.inf, {})
            self._generator.endElement(name)
        elif name == self._skipped_name:
            self._skipped_name = None

    def characters(self, content: str) -> None:
        if self._skipped_name is None:
            # A parser would read a literal carriage return as a line feed.
            self._generator.characters(content.replace("\r", "_x000D_"))

    def _extend_range(self, reference: str) -> str:
        """Extend a range over adjacent new columns if it starts at the header."""
        first_column, first_row, last_column, last_row = _parse_range(reference)
        if first_row != self._header_row or last_column + 1 not in self._new_columns[:1]:
            return reference
        first_letter, last_letter = map(_format_column, (first_column, self._new_columns[-1]))
        return f"{first_letter}{first_row}:{last_letter}{last_row}"

    def _write_absent_rows(self) -> None:
        """Write the table's rows that precede the current row, but are blank and not stored."""
        current_row = self.row
        while self._next_row is not None and self._next_row[0] < current_row:
            (self.row, self._pending), self._next_row = self._next_row, next(self._rows, None)
            attributes: Any = {"r": str(self.row)}
            self._generator.startElement(self.prefix + "row", attributes)
            self._write_pending_cells(math.inf, {})
            self._generator.endElement(self.prefix + "row")
        self.row = current_row

    def _write_pending_cells(self, last_column: float, last_style: dict[str, str]) -> None:
        """Write the pending cells up to `last_column`. That column's cell gets `last_style`."""
        while self._pending and (column := next(iter(self._pending))) <= last_column:
            value = self._pending.pop(column)
            attributes = {"r": f"{_format_column(column)}{self.row}"}
            if self.row == self._header_row:
                attributes |= self._header_style
            elif column == last_column:
                attributes |= last_style
            if value is None:
                self._write_element(["c"], attributes)
            elif isinstance(value, str) or not math.isfinite(value):
                attributes["t"] = "inlineStr"
                self._write_element(["c", "is", "t"], attributes, escape_text(str(value)))
            else:
                self._write_element(["c", "v"], attributes, repr(value))

    def _write_element(self, tags: list[str], attributes: Any, text: str = "") -> None:
        """Write nested elements around `text`. The outermost has `attributes`."""
        for tag in tags:
            self._generator.startElement(self.prefix + tag, attributes)
            attributes = {}
        self._generator.characters(text)
        for tag in reversed(tags):
            self._generator.endElement(self.prefix + tag)
