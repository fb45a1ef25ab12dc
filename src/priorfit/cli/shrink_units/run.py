"""The stages of `priorfit shrink-units`.

The input is parsed once, to temporary files. The fit makes its passes over those.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real

import numpy as np

from priorfit.cli.files import open_command_files, validate_paths
from priorfit.cli.messages import UsageError, print_to_stderr
from priorfit.cli.shrink.input_loading import find_text_columns
from priorfit.cli.shrink.total_effect import describe_selection, format_total
from priorfit.cli.shrink_units.input_loading import (
    ObservationParser,
    StoredObservations,
    decode_columns,
)
from priorfit.cli.shrink_units.options import UnitOptions
from priorfit.cli.shrink_units.results import build_output_table, compute_results, estimate_total
from priorfit.cli.shrink_units.summary import (
    format_fit_messages,
    format_input_messages,
    format_summary,
    render_report,
)
from priorfit.cli.shrink_units.translation import translate_library_messages
from priorfit.cli.streams import is_same_file
from priorfit.cli.table_io import open_batches
from priorfit.data.row_store import ColumnStore
from priorfit.dispatch import load
from priorfit.errors import InputError
from priorfit.models.units import UnitFit, fit_units
from priorfit.models.units.batches import ColumnNames
from priorfit.tables import Table, format_count


def run_shrink_units(options: UnitOptions) -> None:
    """Fit the units or, with --model, predict each row. No file changes until the end."""
    validate_paths(options)
    summary = _fit_table(options) if options.model is None else _predict_table(options)
    print_to_stderr(*summary)


def _fit_table(options: UnitOptions) -> list[str]:
    if is_same_file(options.file, options.output):
        raise UsageError(
            f"the output has a row for each unit, so it cannot replace the input {options.file}"
        )
    adjust = tuple(dict.fromkeys(options.adjust + options.categorical))
    levels = (str(options.unit), *options.within)
    names = ColumnNames(
        str(options.value), levels, adjust, options.time, **options.precision_columns
    )
    column_names = _list_column_names(names.value, *names.keys, *adjust, names.precision)
    read_options = options.reading.build_read_options(
        tuple(_list_column_names(names.value, names.precision))
    )
    with open_command_files(options, read_options) as files, ColumnStore() as store:
        undeclared = [name for name in adjust if name not in (*options.categorical, names.time)]
        factors = [*options.categorical, *find_text_columns(files.source, undeclared, read_options)]
        parser, row_count = ObservationParser(names, factors, read_options, options.totals), 0
        files.progress.start_stage("Reading", total=files.source.total_bytes)
        with open_batches(files.source, files.progress) as batches:
            for table in batches:
                rows = (row_count, row_count := row_count + len(table))
                store.write_columns(parser.parse_batch(table, column_names), [rows])
        if not row_count:
            raise InputError("the input has a header but no rows")
        files.progress.start_stage("Fitting")
        with translate_library_messages():
            fit = fit_units(
                StoredObservations(store, row_count, parser.build_labels()),
                names.value,
                levels[0],
                within=options.within,
                adjust=adjust,
                time=options.time,
                likelihood=options.likelihood,
                family=options.prior or "auto",
                local_labels=options.has_local_labels,
                **options.precision_columns,
            )
        frame, columns = compute_results(fit, options)
        output_table = build_output_table(table, frame, columns)
        files.validate_batch(output_table, 0)
        messages = [*format_input_messages(table, parser), *format_fit_messages(fit)]
        summary = format_summary(fit, files, options, output_table, columns)
        total = estimate_total(fit, columns, options)
        if total is not None:
            summary += format_total(total, describe_selection(list(columns)))
        if files.report_file is not None:
            files.progress.start_stage("Drawing the report")
            # The notes about a footer or a label could quote personal data that the page omits.
            notes = format_input_messages(replace(table, footer_lines=()), parser)
            page = render_report(fit, options, total, [*notes, *format_fit_messages(fit)])
            files.report_file.write(page.encode())
            summary.append(f"Wrote the report {options.report}")
        files.write_model(fit.json_blocks())
        files.write_batches([output_table], len(output_table))
    return [*summary, *messages]


def _predict_table(options: UnitOptions) -> list[str]:
    fit = load(str(options.model))
    if not isinstance(fit, UnitFit):
        raise InputError(f"{options.model} was not saved by priorfit shrink-units or fit_units")
    names, levels = fit.names, fit.solution.model.hierarchy.levels
    integer_names = [
        level.name for level in levels if all(isinstance(label, Real) for label in level.labels)
    ]
    read_options = options.reading.build_read_options(tuple(_list_column_names(names.exposure)))
    parser = ObservationParser(names, fit.adjustment.factors, read_options, options.totals)
    row_count, messages = 0, dict[str, str]()
    with open_command_files(options, read_options) as files, ColumnStore() as store:
        files.progress.start_stage("Predicting", total=files.source.total_bytes)
        with open_batches(files.source, files.progress) as batches:
            for table in batches:
                files.validate_batch(table, row_count)
                parents = filter(table.has_column, names.levels[1:])
                column_names = _list_column_names(
                    names.levels[0], *parents, names.time, *names.adjust, names.exposure
                )
                columns = parser.parse_batch(table, column_names)
                with translate_library_messages(row_count) as caught:
                    frame = decode_columns(columns, parser.build_labels(integer_names))
                    predictions = fit.predict(frame) if len(table) else np.empty(0)
                for message in caught:
                    # Later batches repeat a message with other row numbers.
                    messages.setdefault(re.sub(r"row \d+", "", message), message)
                rows = (row_count, row_count := row_count + len(table))
                store.write_columns({"prediction": predictions}, [rows])
        if not row_count:
            raise InputError("the input has a header but no rows")

        def append_predictions(batches: Iterator[Table]) -> Iterator[Table]:
            start = 0
            for batch in batches:
                rows = (start, start := start + len(batch))
                yield batch.append_columns(store.read_columns(["prediction"], [rows]))

        with open_batches(files.source) as batches:
            files.write_batches(append_predictions(batches), row_count)
    [name] = table.make_unique_names(["prediction"])
    return [
        f"Model: {options.model}, applied to {format_count(row_count, 'row')}",
        f"Wrote {files.destination}, adding {name}",
        *format_input_messages(table, parser),
        *(f"Note: {message}" for message in messages.values()),
    ]


def _list_column_names(*names: str | None) -> list[str]:
    return list(dict.fromkeys(name for name in names if name is not None))
