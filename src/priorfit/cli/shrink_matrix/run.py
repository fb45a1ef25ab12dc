"""The stages of `priorfit shrink-matrix`. Each contrast goes through those of `priorfit shrink`."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from priorfit.cli.files import open_command_files, validate_paths
from priorfit.cli.messages import UsageError, print_to_stderr
from priorfit.cli.shrink.analysis import Analysis, analyse_groups
from priorfit.cli.shrink.experiment_columns import MULTIPLIER
from priorfit.cli.shrink.input_diagnostics import ObservationDiagnostics
from priorfit.cli.shrink.input_loading import ColumnDecoder, LoadedInput, load_model
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.cli.shrink.output_columns import INDICATOR_COLUMNS
from priorfit.cli.shrink.run import select_family
from priorfit.cli.shrink.summary import format_summary
from priorfit.cli.shrink.total_rows import LabelledRows
from priorfit.cli.shrink_matrix.input_loading import (
    DesignTable,
    MatrixTable,
    read_design,
    read_matrix,
)
from priorfit.cli.shrink_matrix.options import ModelOptions
from priorfit.cli.streams import (
    STANDARD_STREAM,
    validate_distinct_paths,
)
from priorfit.cli.table_io import open_batches
from priorfit.data import StudentT
from priorfit.data.row_store import Columns, ColumnStore, GroupedRowStore
from priorfit.errors import InputError, MissingRowsWarning
from priorfit.families import Family
from priorfit.fitting import Fit
from priorfit.models.linear_models import (
    ContrastSet,
    ModeratedContrast,
    fit_linear_models,
)
from priorfit.models.linear_models.prior_fitting import fit_contrast_prior
from priorfit.tables import Table, TableSource
from priorfit.tables.header import find_name_indices


def run_shrink_matrix(options: ShrinkOptions, model_options: ModelOptions) -> None:
    """Read, fit and write. No file changes until the end."""
    validate_paths(options)
    if model_options.design != STANDARD_STREAM:
        paths = {"--design": model_options.design, **options.auxiliary_paths}
        validate_distinct_paths(options.file, options.output, paths)
    family, saved_model = select_family(options), load_model(options)
    design = read_design(model_options, options.build_read_options())
    read_options = options.reading.build_read_options(tuple(design.sample_names))
    with open_command_files(options, read_options) as files, ExitStack() as stack:
        enter, source, progress = stack.enter_context, files.source, files.progress

        def validate_batch(table: Table, offset: int) -> None:
            files.validate_batch(table, offset)
            if options.label is not None:
                table.find_column_index(options.label)

        matrix = read_matrix(source, design.sample_names, read_options, validate_batch, progress)
        result = _fit_models(matrix, design, model_options)
        contrasts, columns = _list_contrasts(result, options)
        if options.decisions.total and result.models.mean_squared_correlation:
            raise InputError(
                "--total needs independent rows, but the rows of this matrix are correlated across "
                "samples: sum the rows of interest in each sample, and test that sum instead"
            )
        summary = [f"Linear models of {len(design.sample_names):,} samples"]
        summary += [f"  {name}: {value}" for name, value in result.describe_models().items()]
        integer_names = []
        for prefix, contrast in contrasts.items():
            loaded = _store_contrast(contrast, matrix, enter(ColumnStore()), options)
            model = _fit_prior(contrast, family) if saved_model is None else saved_model
            analysis = analyse_groups(loaded, family, model, options, None, progress)
            contrast_columns = contrast.get_test_columns()
            reader = loaded.rows.open_reader(analysis.column_names)
            contrast_columns |= reader.read_rows(len(contrast))
            columns |= {prefix + name: values for name, values in contrast_columns.items()}
            integer_names += [prefix + name for name in INDICATOR_COLUMNS]
            summary += [f"Contrast: {contrast.label}", *format_summary(source, loaded, analysis)]
        summary = _merge_summaries(summary, matrix.last_batch.make_unique_names(columns), options)
        if files.report_file is not None:
            progress.start_stage("Drawing the report")
            report_summary = format_summary(source, loaded.drop_free_text(), analysis)
            html, line = _render_report(analysis, source, report_summary, contrast, model_options)
            files.report_file.write(html.encode())
            summary.append(line)
        if files.model_file is not None:
            files.write_model(analysis.model.json_blocks())
        with open_batches(source) as batches:
            files.write_batches(_append_results(batches, columns, integer_names), len(contrast))
    print_to_stderr(*summary)


def _fit_models(
    matrix: MatrixTable, design: DesignTable, options: ModelOptions
) -> ModeratedContrast | ContrastSet:
    names, contrasts = list(design.covariates), []
    for text in options.contrasts:
        # Column names match as in every other option, ignoring case and spacing.
        indices = find_name_indices(text, names)
        contrasts.append(names[indices[0]] if len(indices) == 1 else text)
    return fit_linear_models(
        matrix.values,
        design.covariates,
        contrasts or None,
        trend=options.trend,
        robust=options.robust,
        weights=design.weights,
    )


def _fit_prior(contrast: ModeratedContrast, family: str | Family) -> Fit:
    """Fit the prior with allowance for correlated rows. The summary reports missing rows."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MissingRowsWarning)
        model = fit_contrast_prior(contrast, family)
    return model.without_rows(model.log_likelihood)


def _list_contrasts(
    result: ModeratedContrast | ContrastSet, options: ShrinkOptions
) -> tuple[dict[str, ModeratedContrast], Columns]:
    """Return the contrasts by the prefix of their columns, and the columns that they share."""
    if isinstance(result, ModeratedContrast):
        return {"": result}, {}
    for option in filter(options.auxiliary_paths.get, options.auxiliary_paths):
        raise UsageError(
            f"{option} takes one contrast, but there are {len(result)}: {list(result)}"
        )
    contrasts = {f"{label}:": contrast for label, contrast in result.items()}
    return contrasts, {"f": result.f, "p": result.p}


def _store_contrast(
    contrast: ModeratedContrast, matrix: MatrixTable, store: ColumnStore, options: ShrinkOptions
) -> LoadedInput:
    """Store the contrast as the first pass of `priorfit shrink` stores a table's columns."""
    rows = GroupedRowStore(store, has_row_index=options.report is not None)
    inputs = contrast.inflated_rows.columns
    columns = {name: np.full(len(contrast), values) for name, values in inputs.items()}
    if (multiplier := options.decisions.parse_scalar_multiplier()) is not None:
        columns[MULTIPLIER] = np.full(len(contrast), multiplier)
    rows.append_rows(columns, None)
    return LoadedInput(
        rows=rows,
        decoder=ColumnDecoder(StudentT, tuple(inputs), {}),
        group_column=None,
        group_labels=[],
        last_batch=matrix.last_batch,
        diagnostics=ObservationDiagnostics(),
        covariate_messages=[],
        conversion_notes=matrix.notes,
        suppressed_count=0,
        total_rows=LabelledRows(),
    )


def _merge_summaries(lines: list[str], names: list[str], options: ShrinkOptions) -> list[str]:
    """List the output columns once, and move the distinct notes and warnings to the end."""
    notes = dict.fromkeys(line for line in lines if line.startswith(("Note:", "Warning:")))
    destination = "standard output" if options.output == STANDARD_STREAM else options.output
    return [
        *(line for line in lines if line not in notes and not line.startswith("Wrote ")),
        f"Wrote {destination}, adding {', '.join(names)} ({100 * options.level:g}% intervals)",
        *notes,
    ]


def _render_report(
    analysis: Analysis,
    source: TableSource,
    summary: list[str],
    contrast: ModeratedContrast,
    options: ModelOptions,
) -> tuple[str, str]:
    from priorfit.cli.shrink.report import render_report
    from priorfit.reports import references
    from priorfit.reports.answers import Answer
    from priorfit.reports.methods import cite_reference

    clause = (
        f"The contrast {contrast.label} was estimated in each row by least squares, with the "
        f"coefficients {', '.join(contrast.coefficient_names)}. Residual variances were moderated "
        f"with {contrast.prior_df:.3g} prior degrees of freedom"
        + ", a trend in the row's mean" * options.trend
        + ", robustly against outlying variances" * options.robust
    )
    answer = Answer(methods=cite_reference(clause, references.SMYTH_2004))
    return render_report(analysis, source, summary, [answer])


def _append_results(
    batches: Iterator[Table], columns: Columns, integer_names: list[str]
) -> Iterator[Table]:
    offset = 0
    for table in batches:
        batch = {name: values[offset : offset + len(table)] for name, values in columns.items()}
        offset += len(table)
        yield table.append_columns(batch, integer_names)
