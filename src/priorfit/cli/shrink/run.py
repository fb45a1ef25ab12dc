"""The stages of `priorfit shrink`.

The input is read twice. The first pass stores the numeric columns, from which the priors and the
output columns are computed. The second copies each row to the output with its results.
"""

from collections.abc import Iterator
from contextlib import ExitStack

from priorfit import families
from priorfit.cli.files import open_command_files, validate_paths
from priorfit.cli.messages import UsageError, print_to_stderr
from priorfit.cli.shrink.analysis import analyse_groups
from priorfit.cli.shrink.input_loading import load_input, load_model
from priorfit.cli.shrink.options import ShrinkOptions
from priorfit.cli.shrink.output_columns import INDICATOR_COLUMNS
from priorfit.cli.shrink.planning import compute_plans
from priorfit.cli.shrink.summary import format_summary
from priorfit.cli.table_io import open_batches
from priorfit.data.row_store import ColumnStore, GroupedRowStore
from priorfit.families.auto.family import Auto
from priorfit.parallel import ClusterBackend
from priorfit.tables import Table, quote_value


def run_shrink(options: ShrinkOptions) -> None:
    """Read, fit and write. Validation precedes the fit, and no file changes until the end."""
    validate_paths(options)
    family, read_options = select_family(options), options.build_read_options()
    saved_model, saved_arms = None, None
    if options.experiment.test is None:
        saved_model = load_model(options)
    else:
        from priorfit.cli.shrink import arms

        saved_arms = arms.load_arms_model(options)
    with ExitStack() as stack:
        enter = stack.enter_context
        cluster = enter(ClusterBackend(options.scheduler)) if options.scheduler else None
        files, store = enter(open_command_files(options, read_options)), enter(ColumnStore())
        source, progress = files.source, files.progress
        loaded = load_input(source, store, options, saved_model, files.validate_batch, progress)
        if options.estimates_publication_probability:
            from priorfit.cli.shrink.publication import apply_estimated_probability

            loaded = apply_estimated_probability(loaded, options.level)

        if options.experiment.test is None:
            analysis = analyse_groups(loaded, family, saved_model, options, cluster, progress)
        else:
            progress.start_stage("Shrinking")
            analysis = arms.analyse_arms(loaded, family, saved_arms, options)
        plans = compute_plans(analysis)
        summary = format_summary(source, loaded, analysis, plans)
        if files.report_file is not None:
            from priorfit.cli.shrink.report import render_report

            progress.start_stage("Drawing the report")
            report_summary = format_summary(source, loaded.drop_free_text(), analysis)
            html, line = render_report(analysis, source, report_summary, plans=plans)
            files.report_file.write(html.encode())
            summary.append(line)
        if files.model_file is not None:
            model = analysis.model if analysis.arms is None else analysis.arms[0]
            files.write_model(model.json_blocks())
        with open_batches(source) as batches:
            tables = _append_results(batches, loaded.rows, analysis.column_names)
            files.write_batches(tables, len(loaded.rows))
    print_to_stderr(*summary)


def select_family(options: ShrinkOptions) -> str | families.Family:
    """Return the family of priors that the options describe."""
    if options.prior in (None, Auto.name):
        return Auto(options.null_guard, options.by_precision, options.correct_errors)
    if options.prior not in families.names():
        choices = ", ".join(families.names())
        raise UsageError(f"--prior must be one of {choices}, not {quote_value(options.prior)}")
    return str(options.prior)


def _append_results(
    batches: Iterator[Table], rows: GroupedRowStore, column_names: list[str]
) -> Iterator[Table]:
    reader = rows.open_reader(column_names)
    for table in batches:
        yield table.append_columns(reader.read_rows(len(table)), integer_names=INDICATOR_COLUMNS)
