"""The first pass over a wide or a long table, which stores a matrix row for each unit."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from priorfit.cli.files import CommandFiles
from priorfit.cli.messages import UsageError
from priorfit.cli.options import parse_number
from priorfit.cli.shrink.input_diagnostics import find_similar_labels
from priorfit.cli.shrink.multivariate.options import MultivariateOptions
from priorfit.cli.shrink.multivariate.storage import MatrixStore, list_unit_blocks
from priorfit.cli.shrink.total_rows import LabelledRows, TotalRowDetector
from priorfit.cli.table_io import describe_detected_layout, open_batches
from priorfit.data import Normal
from priorfit.data.row_store import ColumnStore
from priorfit.errors import InputError, RowError
from priorfit.multivariate import MultivariateNormal
from priorfit.multivariate.engine import MAX_COLUMN_COUNT
from priorfit.numerics.arrays import Floats, Indices
from priorfit.tables import (
    IncrementalLabelEncoder,
    NumberParser,
    ReadOptions,
    Table,
    format_count,
    quote_value,
)
from priorfit.tables.messages import ROW_NUMBERING_NOTE
from priorfit.tables.number_parser import ValueKind, validate_same_unit

# A long table's labels and cell indices are held in memory: about 50 bytes for each row.
MAX_LONG_TABLE_ROWS = 50_000_000


@dataclass
class LoadedUnits:
    """The result of the first pass.

    Attributes
    ----------
    cells : MatrixStore
        The matrices "x" and "se".
    unit_indices, column_indices : ndarray or None
        For a long table, the cell of each input row; -1 if the row has none.
    messages, report_notes : list of str
        The notes for the summary, and those for a report, which quote no label and no footer.
    """

    cells: MatrixStore
    column_names: list[str]
    row_count: int
    messages: list[str] = field(default_factory=list)
    report_notes: list[str] = field(default_factory=list)
    unit_indices: Indices | None = None
    column_indices: Indices | None = None


class EstimateParser:
    """Parses each pair of an --estimate and an --se column, one batch at a time."""

    def __init__(self, options: MultivariateOptions) -> None:
        self._options = options
        se_names = options.se * (len(options.estimate) // len(options.se))
        self._pairs = list(zip(options.estimate, se_names, strict=True))
        self.read_options: ReadOptions = options.reading.build_read_options(
            (*options.estimate, *options.se, *filter(None, [options.sample_size]))
        )
        self._parsers = {
            name: NumberParser(self.read_options, ValueKind.NON_NEGATIVE) for name in options.se
        }
        self._parsers |= {
            name: NumberParser(self.read_options, ValueKind.SIGNED) for name in options.estimate
        }
        self._size_parser = NumberParser(self.read_options, ValueKind.NON_NEGATIVE)

    def list_column_names(self, table: Table) -> list[str]:
        """Return the options' values that name a column of `table`, and are not a number."""
        options = self._options
        se_names = [
            name for name in options.se if table.has_column(name) or parse_number(name) is None
        ]
        return [*options.estimate, *dict.fromkeys(se_names)]

    def parse_batch(self, table: Table) -> tuple[Floats, Floats]:
        """Return x and se, with a column for each --estimate."""
        options, names = self._options, self.list_column_names(table)
        _reject_repeated_columns(
            table, [*names, *options.joint.unit, *filter(None, [options.joint.condition])]
        )
        values = {name: table.get_column(name).parse_numbers(self._parsers[name]) for name in names}
        x, se = np.empty((2, len(table), len(self._pairs)))
        for index, pair in enumerate(self._pairs):
            x[:, index], se[:, index] = values[pair[0]], values.get(pair[1], parse_number(pair[1]))
            unitless_inputs = {
                "--se is a number with no percent sign": pair[1] not in values,
                "--null has no percent sign": np.any(options.null),
                "--threshold has no percent sign": options.decisions.threshold,
                "--contrast weights plain numbers": options.joint.contrast,
                "--reference subtracts plain numbers": options.joint.reference,
            }
            parsers = [(name, self._parsers[name]) for name in pair]
            validate_same_unit(
                parsers, next(filter(unitless_inputs.get, unitless_inputs), None), self.read_options
            )
            try:
                Normal(x[:, index], se[:, index])
            except RowError as error:
                name = pair[error.argument == "se"]
                if name not in values:
                    raise UsageError(f"--se {error.requirement}, not {quote_value(name)}") from None
                raise table.get_column(name).build_cell_error(
                    error.row or 0, error.requirement
                ) from None
        return x, se

    def parse_sample_sizes(self, table: Table, name: str, x: Floats, se: Floats) -> Floats:
        """Return the column or number `name` of --sample-size, in the shape of `x`."""
        number = None if table.has_column(name) else parse_number(name)
        sizes = np.full(len(table), np.nan if number is None else number)
        if number is None:
            sizes = table.get_column(name).parse_numbers(self._size_parser)
        try:
            return np.asarray(MultivariateNormal(x, se, sample_size=sizes[:, None]).sample_size)
        except RowError as error:
            if number is not None:
                raise UsageError(f"--sample-size {error.requirement}, not {name}") from None
            column = table.get_column(name)
            raise column.build_cell_error(error.row or 0, error.requirement) from None

    def describe_conversions(self) -> Iterator[str]:
        """Yield the notes for the summary, after the last batch."""
        for name, parser in self._parsers.items():
            yield from parser.describe_conversions(name)


def load_units(
    files: CommandFiles, stores: tuple[ColumnStore, ColumnStore], options: MultivariateOptions
) -> LoadedUnits:
    """Read the input. The first of `stores` gets its rows, and the second a long table's units."""
    parser, rows = EstimateParser(options), MatrixStore(stores[0], len(options.estimate))
    key_names = [*options.joint.unit, *filter(None, [options.joint.condition])]
    encoders = [IncrementalLabelEncoder() for _ in key_names]
    code_batches, row_count, detector = [], 0, None
    files.progress.start_stage("Reading", total=files.source.total_bytes)
    with open_batches(files.source, files.progress) as batches:
        for table in batches:
            files.validate_batch(table, row_count)
            x, se = parser.parse_batch(table)
            rows.write_units(row_count, {"x": x, "se": se})
            if options.sample_size is not None:
                sizes = parser.parse_sample_sizes(table, options.sample_size, x, se)
                rows.write_units(row_count, {"sample_size": sizes})
            if options.label is not None:
                table.find_column_index(options.label)
            if options.totals != "include":
                detector = detector or TotalRowDetector(
                    table,
                    parser.list_column_names(table),
                    options.joint.condition,
                    [options.label, *options.joint.unit],
                )
                detector.add_batch(table, row_count)
            row_count += len(table)
            if options.is_long:
                pairs = zip(encoders, map(table.get_column, key_names), strict=True)
                code_batches.append(np.array([e.encode_column(c) for e, c in pairs], np.int32))
                _validate_long_size(options, row_count, len(encoders[-1].codes_by_label))
    if not row_count:
        raise InputError("the input has a header but no rows")
    rows.set_blocks(list_unit_blocks(row_count, rows.width))
    notes = [*describe_detected_layout(table), *parser.describe_conversions()]
    loaded = LoadedUnits(
        rows,
        [table.get_column(name).name for name in options.estimate],
        row_count,
        [f"Note: {note}" for note in notes],
    )
    total_rows = _find_total_rows(files, detector, options, loaded.report_notes)
    loaded.messages += loaded.report_notes
    for row in total_rows.indices.tolist():
        rows.write_units(row, {"x": np.full(rows.width, np.nan)})
    if not options.is_long:
        return loaded
    codes = np.concatenate(code_batches, axis=1)
    if unlabelled_count := np.count_nonzero((codes < 0).any(axis=0)):
        rows_text = format_count(int(unlabelled_count), "row")
        loaded.messages.append(
            f"Warning: no unit or no condition in {rows_text}: results are empty"
        )
    codes[:, total_rows.indices] = -1
    labels = [list(encoder.codes_by_label) for encoder in encoders]
    for name, encoder in zip(key_names, encoders, strict=True):
        if pair := find_similar_labels(encoder.codes_by_label):
            similar = " and ".join(map(quote_value, pair))
            loaded.messages.append(
                f"Warning: in column {quote_value(name)}, {similar} look alike, but differ"
            )
    return _pivot_rows(loaded, stores[1], codes, labels)


def _reject_repeated_columns(table: Table, names: list[str]) -> None:
    indices = [table.find_column_index(name) for name in names]
    for name, index in zip(names, indices, strict=True):
        if indices.count(index) > 1:
            raise InputError(f"column {quote_value(name)} is given more than once: name it once")


def _validate_long_size(options: MultivariateOptions, row_count: int, condition_count: int) -> None:
    if condition_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"column {quote_value(str(options.joint.condition))} has more than the limit of "
            f"{MAX_COLUMN_COUNT} conditions: check that --unit and --condition are not swapped"
        )
    if row_count > MAX_LONG_TABLE_ROWS:
        raise InputError(
            f"a long table takes at most {MAX_LONG_TABLE_ROWS:,} rows: a wide one has no limit"
        )


def _find_total_rows(
    files: CommandFiles,
    detector: TotalRowDetector | None,
    options: MultivariateOptions,
    messages: list[str],
) -> LabelledRows:
    """Return the rows of totals, judged by the first --estimate, and append to `messages`."""
    if detector is None or not detector.has_candidates:
        return LabelledRows()
    parser = EstimateParser(options)

    def iterate_values(batches: Iterator[Table]) -> Iterator[tuple[Table, dict[str, Floats]]]:
        for table in batches:
            x, se = parser.parse_batch(table)
            yield table, {"x": x[:, 0], "se": se[:, 0]}

    with open_batches(files.source) as batches:
        totals, suspects = detector.classify_candidates(
            iterate_values(batches), trusts_labels=options.totals == "exclude"
        )
    if len(totals):
        rows = format_count(len(totals), "row")
        messages.append(f"Note: {rows} of totals left out of the fit (see --totals)")
    if len(suspects):
        rows = format_count(len(suspects), "row")
        messages.append(f"Warning: {rows} labelled as totals stayed in the fit (see --totals)")
    return totals


def _pivot_rows(
    loaded: LoadedUnits, store: ColumnStore, codes: NDArray[np.int32], labels: list[list[str]]
) -> LoadedUnits:
    """Arrange a long table's rows by unit. The last row of `codes` holds the conditions."""
    if not len(rows := np.flatnonzero((codes >= 0).all(axis=0))):
        raise InputError("no row has both a unit and a condition")
    units = np.zeros(len(rows), np.intp)
    for key_codes, key_labels in zip(codes[:-1], labels, strict=False):
        keys = units * len(key_labels) + key_codes[rows]
        _, first_indices, units = np.unique(keys, return_index=True, return_inverse=True)
    # Conditions are sorted by label, so that the fit does not depend on which comes first.
    used_codes = sorted(np.unique(codes[-1, rows]).tolist(), key=labels[-1].__getitem__)
    names, width = [labels[-1][code] for code in used_codes], len(used_codes)
    column_by_code = np.zeros(len(labels[-1]), np.intp)
    column_by_code[used_codes] = np.arange(width)
    columns, unit_codes = column_by_code[codes[-1, rows]], codes[:-1, rows[first_indices]]

    def get_unit_label(unit: int) -> str:
        return " ".join(
            texts[code] for texts, code in zip(labels, unit_codes[:, unit], strict=False)
        )

    order = np.argsort(cell_indices := units * width + columns, kind="stable")
    cell_indices = cell_indices[order]
    for index in np.flatnonzero(np.diff(cell_indices) == 0)[:1]:
        first, second = order[index : index + 2]
        raise InputError(
            f"rows {rows[first] + 1:,} and {rows[second] + 1:,} both have the unit "
            f"{quote_value(get_unit_label(units[first]))} and the condition "
            f"{quote_value(names[columns[first]])}: keep one, or add a column to --unit "
            f"{ROW_NUMBERING_NOTE}"
        )
    cells = MatrixStore(store, width)
    cells.set_blocks(list_unit_blocks(len(first_indices), width))
    for index, block in enumerate(cells.blocks):
        entries = slice(*np.searchsorted(cell_indices, [block.start * width, block.stop * width]))
        for name in loaded.cells.names:
            values = np.full(cells.partition_sizes[index], np.nan)
            positions = cell_indices[entries] - block.start * width
            values[positions] = loaded.cells.gather_cells(name, rows[order[entries]], 0)
            cells.write_partition(index, {name: values})
    unit_indices, column_indices = np.full((2, loaded.row_count), -1)
    unit_indices[rows], column_indices[rows] = units, columns
    return replace(
        loaded,
        cells=cells,
        column_names=names,
        unit_indices=unit_indices,
        column_indices=column_indices,
    )
