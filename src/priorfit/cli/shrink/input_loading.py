"""Loading the saved model, and the first pass over the table.

The first pass validates every row and stores the numeric columns that the fit needs. If the
table has total rows, it is repeated with their cells cleared.
"""

import functools
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np
import polars as pl

import priorfit.data
from priorfit.cli.messages import UsageError
from priorfit.cli.shrink.column_parsing import DataColumnParser
from priorfit.cli.shrink.experiment_columns import EXPERIMENT_COLUMNS, ExperimentColumnReader
from priorfit.cli.shrink.input_diagnostics import CovariateDiagnostics, ObservationDiagnostics
from priorfit.cli.shrink.likelihoods import COLUMN_OR_SCALAR_OPTIONS, SCALAR_OPTIONS
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.cli.shrink.total_rows import ADDITIVE_ARGUMENTS, LabelledRows, TotalRowDetector
from priorfit.cli.table_io import open_batches, register_distinct_column
from priorfit.covariates.columns import Categories, Covariates, encode_categories
from priorfit.covariates.predictor import Factor, Term
from priorfit.data import Data, Normal
from priorfit.data.rounding import UNROUNDED, summarise_digits
from priorfit.data.row_store import Columns, ColumnStore, GroupedRowStore
from priorfit.errors import InputError, RowError
from priorfit.fitting import Fit, GroupedFit, load_any
from priorfit.parallel import ProgressBar
from priorfit.posteriors.decisions.empirical_null import EmpiricalNull
from priorfit.tables import (
    Column,
    IncrementalLabelEncoder,
    NumberParser,
    ReadOptions,
    Table,
    TableSource,
    quote_value,
)
from priorfit.tables.notation import ALPHANUMERIC_LABEL_PATTERN, NUMERAL_PATTERN
from priorfit.tables.number_parser import infer_value_kind

#: The entry of `Fit.settings` that marks a model that was fitted with --ratio.
RATIO_SETTING = {"scale": "log ratio"}
#: Limit on the rows of one group, for options that need all of them in memory.
MAX_IN_MEMORY_ROWS = 10_000_000
# Text that resembles a number in any common notation.
_NUMBER_LIKE_PATTERN = rf"^[-+\u2212(\p{{Sc}}]*{NUMERAL_PATTERN}\s?[)%*\p{{Sc}}]*$"
# A covariate is numeric if more than this fraction of its distinct values resemble numbers.
_MIN_NUMERAL_FRACTION = 0.5
# Collection of a covariate's distinct values stops at this number, which bounds memory.
_MAX_DISTINCT_VALUES = 100_000


@dataclass(frozen=True)
class ColumnDecoder:
    """Converts stored columns to data and covariates. It is sent to worker processes."""

    constructor: Callable[..., Data]
    #: The constructor's arguments that are columns, and those that are scalars.
    column_arguments: tuple[str, ...]
    scalar_arguments: Mapping[str, object]
    #: For each covariate, the category of each stored code, or None if it is numeric.
    covariate_categories: Mapping[str, Categories | None] = field(default_factory=dict)
    empirical_null: EmpiricalNull | None = None

    @property
    def column_names(self) -> list[str]:
        """The stored columns that it reads."""
        return [*self.column_arguments, *map(_format_storage_name, self.covariate_categories)]

    @property
    def has_covariates(self) -> bool:
        """Whether there are any covariates."""
        return bool(self.covariate_categories)

    def build_data(self, columns: Columns) -> Data:
        """Return the observations in `columns`, corrected for the empirical null if any."""
        arguments = {name: columns[name] for name in self.column_arguments}
        data = self.constructor(**arguments, **self.scalar_arguments)
        if self.empirical_null is None:
            return data
        return self.empirical_null.corrected(cast(Normal, data))

    def build_covariates(self, columns: Columns) -> Covariates | None:
        """Return the covariates in `columns`, if there are any."""
        covariates: Covariates = {}
        for name, lookup in self.covariate_categories.items():
            values = columns[_format_storage_name(name)]
            covariates[name] = values if lookup is None else lookup[values]
        return covariates or None


@dataclass(frozen=True)
class LoadedInput:
    """The result of the first pass."""

    rows: GroupedRowStore
    decoder: ColumnDecoder
    #: The name of the column of group labels, if there is one, and the label of each group code.
    group_column: str | None
    group_labels: list[str]
    #: The header, the layout and the footer of the table, without rows.
    last_batch: Table
    diagnostics: ObservationDiagnostics
    #: Notes and warnings about the covariates.
    covariate_messages: list[str]
    #: Notes on the cells of the likelihood's columns that were not ordinary numbers.
    conversion_notes: list[str]
    #: The number of observations that are suppression codes.
    suppressed_count: int
    #: The rows that are excluded as totals, and those that only have the label of one.
    total_rows: LabelledRows
    suspected_total_rows: LabelledRows = field(default_factory=LabelledRows)
    #: The label of each code of --test or --best-in.
    test_labels: list[str] = field(default_factory=list)
    #: An invalid cell of `ExperimentColumnReader`, which is raised once total rows are excluded.
    cell_error: InputError | None = None

    @property
    def experiment_names(self) -> list[str]:
        """The stored columns that `ExperimentColumnReader` read."""
        return [name for name in EXPERIMENT_COLUMNS if name in self.rows.column_names]

    def drop_free_text(self) -> "LoadedInput":
        """Return a copy without the row labels and the footer, which may hold personal data."""
        return replace(
            self,
            last_batch=replace(self.last_batch, footer_lines=()),
            total_rows=LabelledRows(self.total_rows.indices),
            suspected_total_rows=LabelledRows(self.suspected_total_rows.indices),
        )


def load_model(options: ShrinkOptions) -> Fit | GroupedFit | None:
    """Load the model of --model, if any, and validate it against the other options."""
    if options.model is None:
        return None
    model = load_any(options.model)
    if options.by is not None and not isinstance(model, GroupedFit):
        raise InputError(f"{options.model} has one prior for all rows, so --by does not apply")
    expected_likelihood = _get_data_class(options).name
    requested_names = {*options.covariates, *options.categorical_covariates}
    for fit in get_fits(model).values():
        for name in requested_names - set(fit.dependence.columns if fit.dependence else ()):
            raise InputError(
                f"{options.model} was fitted without the covariate {quote_value(name)}"
            )
        if fit.likelihood != expected_likelihood:
            raise InputError(
                f"{options.model} was fitted to {fit.likelihood} data, and cannot be applied to "
                f"{expected_likelihood} data ({', '.join(options.likelihood.required)})"
            )
        if is_ratio_model(fit) and not options.likelihood.is_ratio:
            raise InputError(
                f"{options.model} was fitted with --ratio, so its prior is of logarithms: "
                "give these estimates as --ratio too"
            )
    return model


def get_fits(model: Fit | GroupedFit) -> Mapping[str, Fit]:
    """Return the fits by group label. The label of an ungrouped fit is the empty string."""
    return model if isinstance(model, GroupedFit) else {"": model}


def is_ratio_model(fit: Fit) -> bool:
    """Return whether `fit` was fitted with --ratio."""
    return RATIO_SETTING.items() <= fit.settings.items()


def load_input(
    source: TableSource,
    store: ColumnStore,
    options: ShrinkOptions,
    saved_model: Fit | GroupedFit | None,
    validate_batch: Callable[[Table, int], None],
    progress: ProgressBar,
) -> LoadedInput:
    """Read `source` into `store`. `validate_batch` gets each batch and its first row's index."""
    by = options.by
    if by is None and isinstance(saved_model, GroupedFit):
        by = saved_model.by
    detector: TotalRowDetector | None = None

    def inspect_batch(table: Table, row_offset: int) -> None:
        nonlocal detector
        validate_batch(table, row_offset)
        if options.totals != "include":
            numeric_names = _get_column_names(_build_decoder(table, options), options).values()
            label_names = [options.label, options.pooled_by, options.experiment.comparison_column]
            detector = detector or TotalRowDetector(table, numeric_names, by, label_names)
            detector.add_batch(table, row_offset)

    store_rows = functools.partial(_store_rows, source, store, options, saved_model, by, progress)
    loaded = store_rows(LabelledRows(), inspect_batch)
    if detector is not None and (position := loaded.diagnostics.total_position):
        detector.add_end_row(position)
    if detector is not None and detector.has_candidates:
        progress.start_stage("Checking totals", total=source.total_bytes)
        with open_batches(source, progress) as batches:
            total_rows, suspected_rows = detector.classify_candidates(
                _iterate_summable_columns(batches, loaded.decoder, options),
                trusts_labels=options.totals == "exclude",
            )
        if len(total_rows):
            loaded = store_rows(total_rows, validate_batch)
        loaded = replace(loaded, suspected_total_rows=suspected_rows)
    if loaded.cell_error is not None:
        raise loaded.cell_error
    _reject_ratios_as_estimates(options, loaded.diagnostics)
    return loaded


def _store_rows(
    source: TableSource,
    store: ColumnStore,
    options: ShrinkOptions,
    saved_model: Fit | GroupedFit | None,
    by: str | None,
    progress: ProgressBar,
    total_rows: LabelledRows,
    inspect_batch: Callable[[Table, int], None],
) -> LoadedInput:
    """Make one pass over `source`, and store `total_rows` as missing values."""
    rows = GroupedRowStore(store, has_row_index=by is not None or options.report is not None)
    covariate_reader = _CovariateReader(source, options, saved_model)
    experiment_reader = ExperimentColumnReader(options)
    labels, diagnostics, group_sizes = (
        IncrementalLabelEncoder(),
        ObservationDiagnostics(),
        np.zeros(1, np.intp),
    )
    decoder, parser, group_codes, digits = None, None, None, UNROUNDED
    progress.start_stage("Reading", total=source.total_bytes)
    with open_batches(source, progress) as batches:
        for table in batches:
            inspect_batch(table, len(rows))
            table = total_rows.clear_cells(table, len(rows))
            decoder = decoder or _build_decoder(table, options)
            parser = parser or _build_parser(decoder, options)
            columns = _read_data_columns(table, parser, decoder, options)
            diagnostics.add_batch(columns)
            if options.likelihood.constructor_name:
                digits += summarise_digits(columns, options.likelihood.is_ratio)
            if options.label is not None:
                table.find_column_index(options.label)  # Raises if the column does not exist.
            if by is not None:
                group_codes = labels.encode_column(_get_group_column(table, by, options))
            covariates = covariate_reader.read_batch(table, columns)
            experiment_columns = experiment_reader.read_batch(table, columns)
            rows.append_rows(columns | covariates | experiment_columns, group_codes)
            if option := options.option_requiring_all_rows:
                previous_sizes, group_sizes = group_sizes, np.array([len(rows)])
                if group_codes is not None:
                    labelled_codes = group_codes[group_codes >= 0]
                    group_sizes = np.bincount(
                        labelled_codes, minlength=len(labels.codes_by_label) + 1
                    )
                    group_sizes[: len(previous_sizes)] += previous_sizes
                _validate_group_size(option, int(group_sizes.max()))
    if decoder is None or parser is None or not len(rows):
        raise InputError("the input has a header but no rows")
    experiment_reader.validate_matches()
    if options.likelihood.constructor_name:
        # Every group and partition must infer the same rounding.
        decoder = replace(decoder, scalar_arguments={**decoder.scalar_arguments, "digits": digits})
    return LoadedInput(
        rows=rows,
        decoder=replace(decoder, covariate_categories=covariate_reader.build_categories()),
        group_column=None if by is None else table.get_column(by).name,
        group_labels=list(labels.codes_by_label),
        last_batch=Table(
            table.header,
            table.cells.clear(),
            table.layout,
            dropped_row_count=table.dropped_row_count,
            footer_lines=table.footer_lines,
        ),
        diagnostics=diagnostics,
        covariate_messages=covariate_reader.format_messages(),
        conversion_notes=list(parser.describe_conversions()),
        suppressed_count=parser.suppressed_count,
        total_rows=total_rows,
        test_labels=experiment_reader.test_labels,
        cell_error=experiment_reader.cell_error,
    )


def _build_decoder(table: Table, options: ShrinkOptions) -> ColumnDecoder:
    """Determine which arguments are columns of `table`, and which are scalars."""
    likelihood, option_names = options.likelihood, _get_option_names(options)
    texts = dict(options.columns)
    if options.estimates_publication_probability:
        # Every row is valid under this value, which the estimate later replaces.
        texts["publication_probability"] = "1"
    scalars = {
        argument: value
        for argument, text in texts.items()
        if (value := _parse_scalar(option_names.get(argument), text, table)) is not None
    }
    data_class, method_name = _get_data_class(options), likelihood.constructor_name
    return ColumnDecoder(
        data_class if method_name is None else getattr(data_class, method_name),
        tuple(argument for argument in options.columns if argument not in scalars),
        {**scalars, **likelihood.constant_arguments},
    )


def _parse_scalar(option: str | None, text: str, table: Table) -> float | None:
    """Return the number in `text`, or None if it names a column."""
    if option not in SCALAR_OPTIONS and (
        option not in COLUMN_OR_SCALAR_OPTIONS or table.has_column(text)
    ):
        return None
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if math.isnan(value) and option in SCALAR_OPTIONS:
        raise UsageError(f"{option} must be a number, not {quote_value(text)}")
    return None if math.isnan(value) else value


def _get_column_names(decoder: ColumnDecoder, options: ShrinkOptions) -> dict[str, str]:
    return {argument: options.columns[argument] for argument in decoder.column_arguments}


def _build_parser(decoder: ColumnDecoder, options: ShrinkOptions) -> DataColumnParser:
    return DataColumnParser(_get_column_names(decoder, options), options)


def _iterate_summable_columns(
    batches: Iterator[Table], decoder: ColumnDecoder, options: ShrinkOptions
) -> Iterator[tuple[Table, Columns]]:
    """Yield each batch with its additive arguments, and any estimates and standard errors."""
    parser = _build_parser(decoder, options)
    for table in batches:
        columns = parser.parse_batch(table)
        values = {name: columns[name] for name in ADDITIVE_ARGUMENTS if name in columns}
        if "x" in columns:
            data = cast(Normal, decoder.build_data(columns))
            values |= {"x": data.x, "se": np.broadcast_to(data.se, len(table))}
        yield table, values


def _read_data_columns(
    table: Table, parser: DataColumnParser, decoder: ColumnDecoder, options: ShrinkOptions
) -> Columns:
    """Parse and validate the likelihood's columns. An error names the option or the cell."""
    values = parser.parse_batch(table)
    try:
        decoder.build_data(values)
    except RowError as error:
        argument = error.argument
        if argument in decoder.scalar_arguments and argument in options.columns:
            option, text = _get_option_names(options)[argument], options.columns[argument]
            raise UsageError(f"{option} {error.requirement}, not {quote_value(text)}") from None
        if error.row is None or argument not in values:
            raise
        column, remedy = table.get_column(options.columns[argument]), ""
        if "whole" in error.requirement or "integer" in error.requirement:
            remedy = column.number_format.suggest_thousands_option(str(column.cells[error.row]))
        raise column.build_cell_error(error.row, error.requirement, remedy) from None
    return values


def _get_option_names(options: ShrinkOptions) -> dict[str, str]:
    return {argument: option for option, argument in options.likelihood.arguments.items()}


def _get_data_class(options: ShrinkOptions) -> type[Data]:
    return getattr(priorfit.data, options.likelihood.class_name)


def _get_group_column(table: Table, by: str, options: ShrinkOptions) -> Column:
    try:
        return table.get_column(by)
    except InputError as error:
        if options.model is None:
            raise
        raise InputError(f"{options.model} has a prior for each group, but {error}") from None


def _reject_ratios_as_estimates(
    options: ShrinkOptions, diagnostics: ObservationDiagnostics
) -> None:
    """Raise if --estimate holds ratios, whose signs would be tested against 0 instead of 1."""
    if "--estimate" not in options.likelihood.required or options.null is not None:
        return
    if options.experiment.test is not None and options.experiment.control_se is None:
        return  # These are the arms' means, and only their differences are compared with 0.
    name = options.observation_column
    if evidence := diagnostics.find_ratio_evidence(name):
        raise InputError(
            f"column {quote_value(name)} looks like odds, risk or hazard ratios, since {evidence}: "
            "give it as --ratio, or keep --estimate and give the null value, as in --null 0"
        )


def _validate_group_size(option: str, row_count: int) -> None:
    if row_count > MAX_IN_MEMORY_ROWS:
        raise InputError(
            f"{option} holds all the rows that share a prior in memory, and takes at most "
            f"{MAX_IN_MEMORY_ROWS:,}: leave it out, or split the rows with --by"
        )


def _format_storage_name(covariate: str) -> str:
    """Return a column name that cannot collide with an argument or an output column."""
    return f"covariate {covariate}"


class _CovariateReader:
    """Reads the covariates of the options, or of a saved model, as numbers or integer codes."""

    def __init__(
        self, source: TableSource, options: ShrinkOptions, saved_model: Fit | GroupedFit | None
    ) -> None:
        self._model_path, read_options = options.model, options.build_read_options()
        terms = [] if saved_model is None else _list_covariate_terms(saved_model)
        self._diagnostics = CovariateDiagnostics(terms)
        if saved_model is None:
            is_categorical = dict.fromkeys(options.covariates, False)
            is_categorical |= dict.fromkeys(options.categorical_covariates, True)
            undeclared = [name for name in is_categorical if not is_categorical[name]]
            is_categorical |= dict.fromkeys(
                find_text_columns(source, undeclared, read_options), True
            )
        else:
            is_categorical = {term.column: isinstance(term, Factor) for term in terms}
        #: None for a numeric covariate.
        self._labels = {
            name: IncrementalLabelEncoder() if is_categorical[name] else None
            for name in is_categorical
        }
        self._parsers = _build_covariate_parsers(list(is_categorical), read_options)

    def read_batch(self, table: Table, data_columns: Columns) -> Columns:
        """Return the covariates of one batch, whose likelihood columns are `data_columns`."""
        columns, names_by_index = {}, dict[int, str]()
        for name, labels in self._labels.items():
            try:
                column = table.get_column(name)
            except InputError as error:
                prefix = f"{self._model_path} needs a covariate, but " if self._model_path else ""
                raise InputError(f"{prefix}{error}") from None
            register_distinct_column(table, name, names_by_index)
            try:
                values = (
                    labels.encode_column(column)
                    if labels
                    else column.parse_numbers(self._parsers[name])
                )
            except InputError as error:
                if labels or self._model_path:
                    raise
                remedy = "if its values are categories, give it as --categorical"
                raise InputError(f"{error}; {remedy}") from None
            columns[_format_storage_name(name)] = values
            if not labels:
                if len(infinite_rows := np.flatnonzero(np.isinf(values))):
                    raise column.build_cell_error(int(infinite_rows[0]), "must be finite")
                is_complete = ~np.isnan(list(data_columns.values())).any(axis=0)
                self._diagnostics.add_batch(name, np.asarray(values, float)[is_complete])
        return columns

    def format_messages(self) -> list[str]:
        """Return the notes and warnings for the summary, after the last batch."""
        levels = {name: labels.codes_by_label for name, labels in self._labels.items() if labels}
        notes = [
            f"Note: {note}"
            for name, parser in self._parsers.items()
            for note in parser.describe_conversions(name)
        ]
        return [*notes, *self._diagnostics.format_messages(levels)]

    def build_categories(self) -> dict[str, Categories | None]:
        """Return the category of each code, after the last batch. Code -1 is missing."""
        return {
            name: encode_categories(pl.Series([*labels.codes_by_label, None], dtype=pl.String))
            if labels
            else None
            for name, labels in self._labels.items()
        }


def _list_covariate_terms(model: Fit | GroupedFit) -> list[Term]:
    """Return the terms of `model` that are of covariates, and not of the rows' precision."""
    return [
        term
        for dependence in filter(None, (fit.dependence for fit in get_fits(model).values()))
        for term in dependence.terms
        if term.column in dependence.required_columns
    ]


def _build_covariate_parsers(names: list[str], options: ReadOptions) -> dict[str, NumberParser]:
    # The mean would replace a bound such as <5, which is far from it.
    return {
        name: NumberParser(options, infer_value_kind(name), allows_bounds=False) for name in names
    }


def find_text_columns(source: TableSource, names: list[str], options: ReadOptions) -> list[str]:
    """Return the columns among `names` that are categorical. This takes a pass over `source`."""
    if not names:
        return []
    distinct_values: dict[str, set[str]] = {name: set() for name in names}
    parsers, unparsable_names = _build_covariate_parsers(names, options), set()
    with open_batches(source) as batches:
        for table in batches:
            for name, values in distinct_values.items():
                column = table.get_column(name)
                try:
                    column.parse_numbers(parsers[name])
                except InputError:
                    unparsable_names.add(name)
                if len(values) < _MAX_DISTINCT_VALUES:
                    values.update(column.parse_labels().drop_nulls().unique().to_list())
    # Suppression codes such as * and - may also be the names of categories.
    unparsable_names.update(
        name
        for name, parser in parsers.items()
        if parser.code_counts
        or any(re.match(ALPHANUMERIC_LABEL_PATTERN, cell) for cell in parser.cells_by_unit.values())
    )
    # One malformed value in a numeric column must be an error, and not make it categorical.
    return [
        name
        for name in names
        if name in unparsable_names and not _is_mostly_numeric(distinct_values[name])
    ]


def _is_mostly_numeric(values: set[str]) -> bool:
    is_numeral = pl.Series(list(values), dtype=pl.String).str.contains(_NUMBER_LIKE_PATTERN)
    return is_numeral.sum() > _MIN_NUMERAL_FRACTION * len(values)
