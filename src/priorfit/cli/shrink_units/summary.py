"""The summary, notes and report of `priorfit shrink-units`."""

from pathlib import Path

import numpy as np

from priorfit.cli.files import CommandFiles
from priorfit.cli.shrink.output_columns import INDICATOR_COLUMNS
from priorfit.cli.shrink_units.input_loading import (
    ObservationParser,
)
from priorfit.cli.shrink_units.options import UnitOptions
from priorfit.cli.shrink_units.translation import translate_message
from priorfit.cli.streams import STANDARD_STREAM
from priorfit.cli.table_io import describe_detected_layout
from priorfit.data.row_store import Columns
from priorfit.models.units import UnitFit
from priorfit.posteriors.decisions.totals import Total
from priorfit.tables import Table, format_count


def format_summary(
    fit: UnitFit, files: CommandFiles, options: UnitOptions, table: Table, columns: Columns
) -> list[str]:
    """Return the lines that describe the fit and the output."""
    lines = [line for line in str(fit).splitlines() if not line.lstrip().startswith("note ")]
    names = dict(zip(columns, table.names[-len(columns) :], strict=True))
    lines.append(
        f"Wrote {format_count(len(table), 'row')} to {files.destination}, with "
        f"{', '.join(names.values())} ({100 * options.level:g}% intervals)"
    )
    lines += [
        f"  {names[name]} is 1 in {format_count(int(np.nansum(columns[name])), 'row')}"
        for name in filter(names.get, INDICATOR_COLUMNS)
    ]
    return lines + [f"Saved the model to {options.save}"] * (options.save is not None)


def format_input_messages(last_batch: Table, parser: ObservationParser) -> list[str]:
    """Return the notes and warnings about how the input was read."""
    notes = [*describe_detected_layout(last_batch), *parser.describe_conversions()]
    if parser.total_row_count:
        rows = format_count(parser.total_row_count, "row")
        notes.append(f"{rows} of totals: the unit is treated as missing")
    return [
        *(f"Note: {note}" for note in notes),
        *(f"Warning: {warning}" for warning in parser.describe_doubtful_labels()),
    ]


def format_fit_messages(fit: UnitFit) -> list[str]:
    """Return the fit's notes, and a warning if it did not converge."""
    warning = "Warning: the fit did not converge, so the results may be inaccurate"
    return [f"Note: {translate_message(note)}" for note in fit.notes] + [warning] * (
        not fit.converged
    )


def render_report(
    fit: UnitFit, options: UnitOptions, total: Total | None, messages: list[str]
) -> str:
    """Return the HTML page of --report."""
    from priorfit.reports.rendering import render_page
    from priorfit.reports.settings import Decisions
    from priorfit.reports.units import build_unit_page

    requested = options.decisions
    page = build_unit_page(
        fit,
        title="standard input" if options.file == STANDARD_STREAM else Path(options.file).name,
        estimand="unadjusted" if options.is_unadjusted else "adjusted",
        level=options.level,
        null=options.null,
        decisions=Decisions(
            requested.threshold,
            requested.fsr,
            requested.fdr,
            requested.top,
            "rank" in requested.add,
        ),
        total=total,
        notes=[message.removeprefix("Note: ") for message in messages],
    )
    return render_page(page)
