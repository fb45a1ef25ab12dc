"""The report of a joint fit, from its stored output columns."""

from pathlib import Path

import numpy as np

from priorfit.cli.files import CommandFiles
from priorfit.cli.shrink.multivariate.analysis import Analysis, list_output_names
from priorfit.cli.shrink.multivariate.input_loading import LoadedUnits
from priorfit.cli.shrink.multivariate.options import MultivariateOptions
from priorfit.cli.shrink.multivariate.storage import MatrixStore
from priorfit.cli.streams import STANDARD_STREAM
from priorfit.cli.table_io import open_batches
from priorfit.data.row_store import Columns
from priorfit.numerics.arrays import Indices
from priorfit.reports.multivariate import (
    DEFAULT_FSR,
    MultivariateResults,
    build_multivariate_page,
    describe_rate,
    select_listed_rows,
)
from priorfit.reports.rendering import render_page


def render_report(
    files: CommandFiles, loaded: LoadedUnits, analysis: Analysis, options: MultivariateOptions
) -> str:
    """Return the HTML of --report."""
    cells, contrast, decisions = analysis.cells, analysis.contrast, options.decisions
    rate_name = "svalue" if decisions.fdr is None else "qvalue"
    max_rate, unit_count = decisions.fdr or decisions.fsr or DEFAULT_FSR, cells.blocks[-1].stop
    counts, units, min_lfsr = np.zeros(cells.width), np.zeros(0, np.intp), np.zeros(0)
    for block in cells.blocks:
        counts += (cells.read_units(block, rate_name) <= max_rate).sum(axis=0)
        units = np.append(units, np.arange(block.start, block.stop))
        min_lfsr = np.append(min_lfsr, np.fmin.reduce(cells.read_units(block, "lfsr"), axis=1))
        listed = select_listed_rows(min_lfsr, cells.width)
        units, min_lfsr = units[listed], min_lfsr[listed]
    contrast_columns = {} if contrast is None else _gather_units(contrast, units)
    results = MultivariateResults(
        analysis.column_names,
        unit_count,
        counts,
        describe_rate(decisions.fsr, decisions.fdr),
        options.level,
        _read_labels(files, loaded, units, options.label),
        _gather_units(cells, units),
        {name: values[:, 0] for name, values in contrast_columns.items()},
        _describe_decisions(analysis, options, unit_count),
    )
    title = "standard input" if options.file == STANDARD_STREAM else Path(options.file).name
    return render_page(build_multivariate_page(analysis.fit, results, title, loaded.report_notes))


def _gather_units(store: MatrixStore, units: Indices) -> Columns:
    rows, columns = np.repeat(units, store.width), np.tile(np.arange(store.width), len(units))
    return {
        name: store.gather_cells(name, rows, columns).reshape(-1, store.width)
        for name in list_output_names(store)
    }


def _describe_decisions(
    analysis: Analysis, options: MultivariateOptions, unit_count: int
) -> list[str]:
    threshold = options.decisions.threshold
    if analysis.contrast is None or analysis.weights is None:
        if threshold is None:
            return []
        count = int(analysis.cells.sum_columns("ship").sum())
        return [f"{count:,} effects have a posterior mean above {threshold:g}."]
    terms = ", ".join(f"{weight:g} for {name}" for name, weight in analysis.weights.items())
    if threshold is None:
        return [f"The contrast has the weights {terms}."]
    count = int(analysis.contrast.sum_columns("ship").sum())
    return [
        f"Ship {count:,} of {unit_count:,} units: those whose expected contrast, with the weights "
        f"{terms}, is above {threshold:g}."
    ]


def _read_labels(
    files: CommandFiles, loaded: LoadedUnits, units: Indices, label_column: str | None
) -> list[str]:
    """Return the units' --label or, since labels may be personal data, their first row's number."""
    rows = units
    if loaded.unit_indices is not None:
        distinct_units, first_rows = np.unique(loaded.unit_indices, return_index=True)
        rows = first_rows[np.searchsorted(distinct_units, units)]
    labels, start = [f"row {row + 1}" for row in rows.tolist()], 0
    if label_column is None:
        return labels
    with open_batches(files.source) as batches:
        for table in batches:
            texts = table.get_column(label_column).parse_labels()
            for index in np.flatnonzero((rows >= start) & (rows < start + len(table))):
                labels[index] = texts[int(rows[index]) - start] or labels[index]
            start += len(table)
    return labels
