"""The input columns of --test, --best-in, --control, --control-se, --selected and --multiplier."""

import math

import numpy as np

from priorfit.cli.options import parse_number
from priorfit.cli.shrink.experiment_options import FIRST_ROW
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.data.row_store import Columns
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Mask
from priorfit.tables import IncrementalLabelEncoder, NumberParser, Table, quote_value
from priorfit.tables.number_parser import ValueKind

#: The names of the stored columns. They cannot collide with an argument or an output column.
TEST_CODE, IS_CONTROL, CONTROL_SE = "test code", "is control", "control se"
IS_SELECTED, MULTIPLIER = "is selected", "row multiplier"
EXPERIMENT_COLUMNS = (TEST_CODE, IS_CONTROL, CONTROL_SE, IS_SELECTED, MULTIPLIER)

_TRUE_LABELS = ("1", "1.0", "1,0", "true", "t", "yes", "y")
_FALSE_LABELS = ("0", "0.0", "0,0", "false", "f", "no", "n")


class ExperimentColumnReader:
    """Parses and validates those columns, one batch at a time."""

    def __init__(self, options: ShrinkOptions) -> None:
        self._options, self._labels = options, IncrementalLabelEncoder()
        read_options = options.build_read_options()
        self._parsers = {
            CONTROL_SE: NumberParser(read_options, ValueKind.NON_NEGATIVE, allows_bounds=False),
            MULTIPLIER: NumberParser(read_options, ValueKind.SIGNED, allows_bounds=False),
        }
        #: The first invalid cell. It is not raised here, since its row may be excluded as a total.
        self.cell_error: InputError | None = None
        #: Whether each COL=VALUE has matched a row.
        self._has_match: dict[str, bool] = {}

    @property
    def test_labels(self) -> list[str]:
        """The label of each value of `TEST_CODE`."""
        return list(self._labels.codes_by_label)

    def read_batch(self, table: Table, data_columns: Columns) -> Columns:
        """Return the columns of one batch, whose likelihood columns are `data_columns`."""
        experiment, decisions, columns = (
            self._options.experiment,
            self._options.decisions,
            Columns(),
        )
        if (name := experiment.comparison_column) is not None:
            columns[TEST_CODE] = self._labels.encode_column(table.get_column(name))
        if (text := experiment.control) is not None and text != FIRST_ROW:
            columns[IS_CONTROL] = self._parse_indicator(table, text, "--control")
        if decisions.selected is not None:
            columns[IS_SELECTED] = self._parse_indicator(table, decisions.selected, "--selected")
        numeric_options = {CONTROL_SE: experiment.control_se, MULTIPLIER: decisions.multiplier}
        for key, text in numeric_options.items():
            if text is not None:
                columns[key] = self._parse_numbers(table, text, key, data_columns)
        return columns

    def validate_matches(self) -> None:
        """Raise if a COL=VALUE has matched no row, after the last batch."""
        for option, has_match in self._has_match.items():
            if not has_match:
                raise InputError(f"{option} matches no row")

    def _parse_indicator(self, table: Table, text: str, option: str) -> Mask:
        """Evaluate a column of 1 and 0, or COL=VALUE. An empty cell is false."""
        if "=" in text and not table.has_column(text):
            name, _, value = text.partition("=")
            labels = table.get_column(name).parse_labels()
            is_match = (labels == value.strip()).fill_null(False).to_numpy()
            key = f"{option} {quote_value(text)}"
            self._has_match[key] = self._has_match.get(key, False) or bool(is_match.any())
            return is_match
        column = table.get_column(text)
        labels = column.parse_labels().str.to_lowercase().fill_null(_FALSE_LABELS[0])
        if len(invalid_rows := (~labels.is_in(_TRUE_LABELS + _FALSE_LABELS)).arg_true()):
            remedy = f"to match a label, give {option} COL=VALUE"
            error = column.build_cell_error(invalid_rows[0], "must be 1 or 0", remedy)
            self.cell_error = self.cell_error or error
        return labels.is_in(_TRUE_LABELS).to_numpy()

    def _parse_numbers(self, table: Table, text: str, key: str, data_columns: Columns) -> Floats:
        """Evaluate a column or a number, which each row that has data needs."""
        number = None if table.has_column(text) else parse_number(text)
        if number is not None and math.isfinite(number):
            return np.full(len(table), number)
        column = table.get_column(text)
        values = column.parse_numbers(self._parsers[key])
        is_complete = ~np.isnan(list(data_columns.values())).any(axis=0)
        if len(invalid_rows := np.flatnonzero(is_complete & ~np.isfinite(values))):
            error = column.build_cell_error(int(invalid_rows[0]), "must be a finite number")
            self.cell_error = self.cell_error or error
        return np.asarray(values, float)
