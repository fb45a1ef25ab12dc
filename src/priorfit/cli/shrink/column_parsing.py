"""Parsing of the likelihood's columns, in the notations that each argument allows."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.data.row_store import Columns
from priorfit.numerics.arrays import Floats
from priorfit.tables import Column, NumberParser, Table, format_count
from priorfit.tables.number_parser import (
    ValueKind,
    infer_value_kind,
    parse_logarithm,
    validate_same_unit,
)

_COUNT_ARGUMENTS = ("counts", "successes", "trials", "sample_size")
_SIGNED_ARGUMENTS = ("x", "lower", "upper")
# The arguments that must have the same unit.
_SAME_UNIT_ARGUMENTS = (*_SIGNED_ARGUMENTS, "se")


class DataColumnParser:
    """Parses the column that `names` gives for each constructor argument, one batch at a time."""

    def __init__(self, names: Mapping[str, str], options: ShrinkOptions) -> None:
        self._names, self._options = names, options.build_read_options()
        self._parsers = {
            argument: NumberParser(self._options, _select_value_kind(argument, name))
            for argument, name in names.items()
        }
        if "log_p" in names and self._options.percent:
            # A p-value of 5% is 0.05, whatever the scale of the estimates.
            p_value_options = replace(self._options, percent="fraction")
            self._parsers["log_p"] = NumberParser(p_value_options, ValueKind.NON_NEGATIVE)
        unitless_inputs = {
            "--se is a number with no percent sign": "se" in options.columns.keys() - names,
            "--null has no percent sign": np.any(options.null),
            "--threshold has no percent sign": options.decisions.threshold,
            "the scale of --variance is unknown": "variance" in names,
        }
        self._unitless_input = next(filter(unitless_inputs.get, unitless_inputs), None)
        self._underflow_count = 0

    @property
    def suppressed_count(self) -> int:
        """The number of suppression codes in the column of observations."""
        return next(iter(self._parsers.values())).code_counts.total()

    def parse_batch(self, table: Table) -> Columns:
        """Return the numbers of each argument. For `log_p`, the column holds p-values."""
        values = {}
        for argument, parser in self._parsers.items():
            column = table.get_column(self._names[argument])
            values[argument] = column.parse_numbers(parser)
            if argument == "log_p":
                values[argument] = self._compute_log_p_values(column, values[argument])
        arguments = filter(self._parsers.get, _SAME_UNIT_ARGUMENTS)
        named_parsers = [(self._names[name], self._parsers[name]) for name in arguments]
        validate_same_unit(named_parsers, self._unitless_input, self._options)
        return values

    def describe_conversions(self) -> Iterator[str]:
        """Yield the notes for the summary, after the last batch."""
        for argument, parser in self._parsers.items():
            yield from parser.describe_conversions(self._names[argument])
        if self._underflow_count:
            p_values = format_count(self._underflow_count, "p-value")
            yield f"read {p_values} below the floating-point range on the log scale"

    def _compute_log_p_values(self, column: Column, p: Floats) -> Floats:
        if (is_invalid := (p < 0) | (p > 1)).any():
            raise column.build_cell_error(int(is_invalid.argmax()), "must be from 0 to 1")
        with np.errstate(divide="ignore"):
            log_p = np.log(p)
        # Subnormal numbers have lost digits, so they are also read from the text.
        for row in np.flatnonzero(p < np.finfo(float).tiny).tolist():
            log_p[row] = parse_logarithm(str(column.cells[row]))
            if not math.isfinite(log_p[row]) or np.signbit(p[row]):
                raise column.build_cell_error(row, "must be above 0 to imply a standard error")
            self._underflow_count += 1
        return log_p


def _select_value_kind(argument: str, column_name: str) -> ValueKind:
    if argument in _COUNT_ARGUMENTS:
        return ValueKind.COUNT
    if argument in _SIGNED_ARGUMENTS:
        return ValueKind.SIGNED
    # An exposure or weight may be an amount, whose brackets mark an invalid negative value.
    is_amount = argument in ("exposure", "weights")
    return infer_value_kind(column_name, ValueKind.SIGNED if is_amount else ValueKind.NON_NEGATIVE)
