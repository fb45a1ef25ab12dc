"""Reading of the design table, and of the matrix's column for each of its samples."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from priorfit.cli.shrink.input_diagnostics import find_similar_labels
from priorfit.cli.shrink_matrix.options import ModelOptions
from priorfit.cli.streams import read_input
from priorfit.cli.table_io import open_batches
from priorfit.covariates.columns import Categories, Covariates, encode_categories
from priorfit.errors import InputError
from priorfit.models.linear_models.samples import normalise_sample_name
from priorfit.numerics.arrays import Floats
from priorfit.parallel import ProgressBar
from priorfit.tables import (
    Column,
    NumberParser,
    ReadOptions,
    Table,
    TableSource,
    format_count,
    format_list,
    is_missing_text,
    is_numeric_text,
    parse_table,
    quote_value,
)
from priorfit.tables.messages import MAX_LISTED_NAMES
from priorfit.tables.number_parser import ValueKind, validate_same_unit

# With fewer rows, one could be the sum of the others by chance.
_MIN_TOTAL_ROW_COUNT = 5
# Relative difference allowed between a total and the sum of the rounded values.
_TOTAL_TOLERANCE = 1e-3


@dataclass(frozen=True)
class DesignTable:
    """The samples' names, their covariates and their weights, in the design's row order."""

    sample_names: list[str]
    covariates: Covariates
    weights: Floats | None


@dataclass(frozen=True)
class MatrixTable:
    """The samples' values, the last batch without its cells, and notes for the summary."""

    values: Floats
    last_batch: Table
    notes: list[str]


def read_design(options: ModelOptions, matrix_options: ReadOptions) -> DesignTable:
    """Read the design. Options that describe the layout of the matrix do not apply to it."""
    read_options = ReadOptions(encoding=matrix_options.encoding, missing=matrix_options.missing)
    content = read_input(options.design)
    try:
        return _convert_design(
            parse_table(content, options.design, read_options), options, read_options
        )
    except InputError as error:
        raise InputError(f"in the design {options.design}, {error}") from None


def read_matrix(
    source: TableSource,
    sample_names: list[str],
    read_options: ReadOptions,
    validate_batch: Callable[[Table, int], None],
    progress: ProgressBar,
) -> MatrixTable:
    """Read the column of each sample. `validate_batch` gets each batch and its row offset."""
    parsers = [NumberParser(read_options, ValueKind.SIGNED) for _ in sample_names]
    blocks, row_count, indices, notes = [], 0, list[int](), []
    progress.start_stage("Reading", total=source.total_bytes)
    with open_batches(source, progress) as batches:
        for table in batches:
            validate_batch(table, row_count)
            if not indices:
                indices = _find_sample_columns(table, sample_names)
                notes += _describe_unused_columns(table, indices)
            columns = map(table.get_column_at, indices)
            blocks.append(np.column_stack(list(map(_parse_finite_numbers, columns, parsers))))
            validate_same_unit(list(zip(sample_names, parsers, strict=True)), None, read_options)
            row_count += len(table)
    if not row_count:
        raise InputError("the input has a header but no rows")
    conversions = [
        note
        for name, parser in zip(sample_names, parsers, strict=True)
        for note in parser.describe_conversions(name)
    ]
    notes += conversions[:MAX_LISTED_NAMES]
    values = np.concatenate(blocks)
    for row in _find_total_rows(values):
        values[row] = np.nan
        notes.append(f"row {row + 1} is the sum of the others in every sample, so it is excluded")
    last_batch = replace(table, cells=table.cells.clear(), arrow_source=None)
    return MatrixTable(values, last_batch, notes)


def _find_total_rows(values: Floats) -> list[int]:
    """Return the first or last row if it is not 0, and is the sum of the others in every column."""
    if len(values) < _MIN_TOTAL_ROW_COUNT:
        return []
    half_sums = np.nansum(values, axis=0) / 2
    return [
        row
        for row in (0, len(values) - 1)
        if half_sums.any() and np.allclose(values[row], half_sums, rtol=_TOTAL_TOLERANCE, atol=0)
    ]


def _convert_design(table: Table, options: ModelOptions, read_options: ReadOptions) -> DesignTable:
    if not len(table):
        raise InputError("there is a header but no rows")
    sample_index = _find_name_column(table, options.sample)
    labels = _parse_complete_labels(table.get_column_at(sample_index), read_options)
    sample_names = [labels.levels[code] for code in labels.codes]
    if len(labels.levels) < len(labels):
        duplicate = labels.levels[np.bincount(labels.codes).argmax()]
        raise InputError(
            f"column {quote_value(table.names[sample_index])} must name each sample once, but "
            f"repeats {quote_value(duplicate)} (see --sample)"
        )
    weights, reserved_indices = None, {sample_index}
    if options.sample_weight is not None:
        reserved_indices.add(table.find_column_index(options.sample_weight))
        weights = _parse_complete_numbers(table.get_column(options.sample_weight), read_options)
    factor_indices = list(map(table.find_column_index, options.categorical))
    indices = [*map(table.find_column_index, options.terms), *factor_indices]
    if not options.terms:
        # An unnamed column holds row numbers, or is padding.
        indices = [
            i for i, name in enumerate(table.names) if name.strip() and i not in reserved_indices
        ]
    covariates: Covariates = {}
    for index in dict.fromkeys(indices):
        column = table.get_column(table.names[index])
        covariates[column.name] = _parse_covariate(column, index in factor_indices, read_options)
    if not covariates:
        raise InputError("there must be a column besides the sample names")
    return DesignTable(sample_names, covariates, weights)


def _find_name_column(table: Table, name: str | None) -> int:
    """Return the named column, or else the first with distinct labels that are not fractions."""
    if name is not None:
        return table.find_column_index(name)
    for index in range(len(table.names)):
        labels = table.get_column_at(index).parse_labels()
        is_measurement = labels.str.contains(r"^-?[0-9]*[.,][0-9]+$").any()
        if labels.drop_nulls().n_unique() == len(table) and not is_measurement:
            return index
    return 0


def _parse_covariate(column: Column, is_factor: bool, options: ReadOptions) -> Floats | Categories:
    labels = _parse_complete_labels(column, options)
    if is_factor or 2 * sum(map(is_numeric_text, labels.levels)) <= len(labels.levels):
        if not is_factor and (pair := find_similar_labels(list(labels.levels))):
            raise InputError(
                f"column {quote_value(column.name)} has the labels {format_list(pair, 2)}, which "
                "look alike: spell them the same, or give the column as --categorical to keep both"
            )
        return labels
    try:
        return _parse_complete_numbers(column, options)
    except InputError as error:
        raise InputError(f"{error}; if its values are labels, give it as --categorical") from None


def _parse_complete_labels(column: Column, options: ReadOptions) -> Categories:
    labels = column.parse_labels()
    for row, label in enumerate(labels):
        # "None" and "-" are ordinary names for a control level.
        is_word = label is not None and label.casefold() in ("none", "null", "-")
        if label is None or label in options.missing or (is_missing_text(label) and not is_word):
            raise column.build_cell_error(row, "must have a value for every sample")
    return encode_categories(labels)


def _parse_complete_numbers(column: Column, options: ReadOptions) -> Floats:
    values = _parse_finite_numbers(column, NumberParser(options, allows_bounds=False))
    if (is_missing := np.isnan(values)).any():
        raise column.build_cell_error(
            int(is_missing.argmax()), "must have a value for every sample"
        )
    return values


def _parse_finite_numbers(column: Column, parser: NumberParser) -> Floats:
    values = column.parse_numbers(parser)
    if (is_infinite := np.isinf(values)).any():
        raise column.build_cell_error(int(is_infinite.argmax()), "must be finite")
    return values


def _find_sample_columns(table: Table, sample_names: list[str]) -> list[int]:
    names_by_key = {normalise_sample_name(name): name for name in table.names if name.strip()}
    names = [
        name if table.has_column(name) else names_by_key.get(normalise_sample_name(name), name)
        for name in sample_names
    ]
    if absent_names := [name for name in names if not table.has_column(name)]:
        raise InputError(
            "the matrix has no column for the design's "
            f"{format_count(len(absent_names), 'sample')} "
            f"{format_list(absent_names, MAX_LISTED_NAMES)} (see --sample and --skip): its columns "
            f"are {format_list(table.names, MAX_LISTED_NAMES)}"
        )
    indices = list(map(table.find_column_index, names))
    for name, index in zip(sample_names, indices, strict=True):
        if indices.count(index) > 1:
            raise InputError(
                f"sample {quote_value(name)} and another both match column "
                f"{quote_value(table.names[index])} of the matrix"
            )
    return indices


def _describe_unused_columns(table: Table, sample_indices: list[int]) -> list[str]:
    names = [name for index, name in enumerate(table.names) if index not in sample_indices]
    listed_names = format_list(names, MAX_LISTED_NAMES)
    return [f"not in the design, so copied but not analysed: {listed_names}"] if names else []
