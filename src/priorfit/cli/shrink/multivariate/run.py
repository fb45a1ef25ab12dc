"""The stages of `priorfit shrink` for several estimates of each unit.

The input is read twice: to store its numbers, and to copy each row to the output with its results.
"""

from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np

from priorfit.cli.files import CommandFiles, open_command_files, validate_paths
from priorfit.cli.messages import print_to_stderr
from priorfit.cli.shrink.multivariate.analysis import (
    Analysis,
    analyse_units,
    list_output_names,
    load_model,
)
from priorfit.cli.shrink.multivariate.input_loading import EstimateParser, LoadedUnits, load_units
from priorfit.cli.shrink.multivariate.options import MultivariateOptions
from priorfit.cli.shrink.output_columns import INDICATOR_COLUMNS
from priorfit.cli.table_io import open_batches
from priorfit.data.row_store import Columns, ColumnStore
from priorfit.multivariate.posterior import flatten_columns
from priorfit.tables import Table, format_count


def run_shrink_multivariate(options: MultivariateOptions) -> None:
    """Read, fit and write. No file changes until the end."""
    validate_paths(options)
    saved_model = load_model(options)
    with ExitStack() as stack:
        files = stack.enter_context(
            open_command_files(options, EstimateParser(options).read_options)
        )
        rows, units, cells, contrast = (stack.enter_context(ColumnStore()) for _ in range(4))
        loaded = load_units(files, (rows, units), options)
        analysis = analyse_units(loaded, (cells, contrast), saved_model, options, files.progress)
        summary = _format_summary(files, loaded, analysis, options)
        if files.report_file is not None:
            from priorfit.cli.shrink.multivariate.report import render_report

            files.progress.start_stage("Drawing the report")
            files.report_file.write(render_report(files, loaded, analysis, options).encode())
            summary.append(f"Wrote the report {options.report}")
        if options.save is not None:
            files.write_model(analysis.fit.json_blocks())
        with open_batches(files.source) as batches:
            files.write_batches(_append_results(batches, loaded, analysis), loaded.row_count)
    print_to_stderr(*summary, *loaded.messages)


def _append_results(
    batches: Iterator[Table], loaded: LoadedUnits, analysis: Analysis
) -> Iterator[Table]:
    start = 0
    for table in batches:
        columns = _read_results(slice(start, start := start + len(table)), loaded, analysis)
        integer_names = [name for name in columns if name.rpartition("_")[2] in INDICATOR_COLUMNS]
        yield table.append_columns(columns, integer_names=integer_names)


def _read_results(rows: slice, loaded: LoadedUnits, analysis: Analysis) -> Columns:
    """Return the output columns of consecutive input `rows`."""
    cells, names = analysis.cells, analysis.column_names
    if loaded.unit_indices is None or loaded.column_indices is None:
        units = np.arange(rows.start, rows.stop)
        matrices = {name: cells.read_units(rows, name) for name in list_output_names(cells)}
        columns = flatten_columns(matrices, names)
    else:
        units = loaded.unit_indices[rows]
        # The reference has no results.
        lookup = np.array([names.index(n) if n in names else -1 for n in loaded.column_names])
        indices = lookup[loaded.column_indices[rows]]
        columns = {
            name: cells.gather_cells(name, units, indices) for name in list_output_names(cells)
        }
    if (contrast := analysis.contrast) is not None:
        prefix = "contrast"
        while prefix in names and loaded.unit_indices is None:
            prefix += "_sum"
        for name in list_output_names(contrast):
            columns[f"{prefix}_{name}"] = contrast.gather_cells(name, units, 0)
    return columns


def _format_summary(
    files: CommandFiles, loaded: LoadedUnits, analysis: Analysis, options: MultivariateOptions
) -> list[str]:
    lines = [line for line in str(analysis.fit).splitlines() if line]
    if options.model is not None:
        lines[0] += f", from {options.model}"
    elif options.is_long:
        lines[1] = lines[1].replace("rows ", "units", 1)
    added = ", ".join(list_output_names(analysis.cells))
    added += "" if options.is_long else " after each estimate's name"
    added += ", and columns that start with contrast_" * (analysis.contrast is not None)
    lines.append(
        f"Wrote {format_count(loaded.row_count, 'row')} to {files.destination}, adding {added} "
        f"({100 * options.level:g}% intervals)"
    )
    for store, prefix, noun in [
        (analysis.cells, "", "cell"),
        (analysis.contrast, "contrast_", "unit"),
    ]:
        for name in INDICATOR_COLUMNS:
            if store is not None and name in store.names:
                count = int(store.sum_columns(name).sum())
                lines.append(f"  {prefix}{name} is 1 in {format_count(count, noun)}")
    lines += _describe_missing_values(loaded, analysis)
    if options.save is not None:
        lines.append(f"Saved the model to {options.save}")
    if not analysis.fit.converged:
        lines.append("Warning: the fit did not converge, so the results may be inaccurate")
    return lines


def _describe_missing_values(loaded: LoadedUnits, analysis: Analysis) -> list[str]:
    unit_count = cell_count = 0
    for block in loaded.cells.blocks:
        has_result = ~np.isnan(analysis.cells.read_units(block, "post_mean")[:, 0])
        x, se = (loaded.cells.read_units(block, name)[has_result] for name in ("x", "se"))
        unit_count += int(np.count_nonzero(~has_result))
        cell_count += int(np.count_nonzero(np.isnan(x) | np.isnan(se)))
    predictor = "its column's prior" if analysis.fit.has_separate_priors else "its unit's others"
    estimates = format_count(cell_count, "missing estimate")
    notes = {
        f"no result for {format_count(unit_count, 'unit')} with no usable estimate": unit_count,
        f"{estimates}: each is predicted from {predictor}": cell_count,
    }
    return [f"Note: {note}" for note, count in notes.items() if count]
