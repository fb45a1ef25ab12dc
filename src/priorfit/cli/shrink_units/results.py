"""The output table of `priorfit shrink-units`, and its total."""

from dataclasses import replace

import numpy as np
import polars as pl

from priorfit.cli.shrink.options import NO_DECISIONS
from priorfit.cli.shrink.output_columns import INDICATOR_COLUMNS, compute_all_columns
from priorfit.cli.shrink.total_effect import compute_selected_sums
from priorfit.cli.shrink_units.options import UnitOptions
from priorfit.data.row_store import Columns
from priorfit.models.units import UnitFit
from priorfit.posteriors.decisions.totals import Total
from priorfit.tables import Table
from priorfit.tables.table import rename_columns_by_index


def compute_results(fit: UnitFit, options: UnitOptions) -> tuple[pl.DataFrame, Columns]:
    """Return the label columns of the units, and their numeric columns."""
    frame, decisions = fit.to_frame(options.level), options.decisions
    labels = frame.select(frame.columns[: len(fit.names.keys)])
    columns = {
        name.removesuffix("_"): frame[name].cast(pl.Float64).to_numpy()
        for name in frame.columns[labels.width :]
    }
    if options.null is None and (decisions.fsr or decisions.fdr):
        # Without a null value, a discovery is a unit that differs from a typical one.
        is_discovery = fit.posterior("effect").discoveries(
            fsr=decisions.fsr, fdr=decisions.fdr, null=fit.null
        )
        columns["discovery"] = is_discovery[fit.solution.model.hierarchy.cell_units].astype(float)
        decisions = replace(decisions, fsr=None, fdr=None)
    if options.is_unadjusted or options.null is not None or decisions != NO_DECISIONS:
        posterior = fit.posterior("unadjusted" if options.is_unadjusted else "adjusted")
        columns["estimate"] = np.where(
            np.isnan(columns["estimate"]), np.nan, posterior.input_data.estimate()
        )
        requested = compute_all_columns(
            fit.effect_fit, posterior, replace(options, decisions=decisions)
        )
        omitted_names = ("lfsr", "svalue") if options.null is None else ()
        columns |= {name: requested[name] for name in requested if name not in omitted_names}
    return labels, columns


def estimate_total(fit: UnitFit, columns: Columns, options: UnitOptions) -> Total | None:
    """Return the sum of --total, which is of the quantity in post_mean."""
    decisions = options.decisions
    if not decisions.total:
        return None
    posterior = fit.posterior("unadjusted" if options.is_unadjusted else "adjusted")
    multiplier = decisions.parse_scalar_multiplier()
    sums = compute_selected_sums(posterior, columns, multiplier, decisions.compound)
    return sums.estimate_total(options.level)


def build_output_table(last_batch: Table, labels: pl.DataFrame, columns: Columns) -> Table:
    """Build a new table in the format and the number notation of the input."""
    layout = replace(
        last_batch.layout,
        title_lines=(),
        has_row_names=False,
        is_aligned=False,
        workbook=None,
        metadata={},
    )
    labels = labels.with_columns(
        column.cast(pl.Int64)
        for column in labels
        if column.dtype.is_float() and (column == column.floor()).all()
    )
    table = Table(tuple(labels.columns), rename_columns_by_index(labels), layout)
    return table.append_columns(columns, integer_names=("n", *INDICATOR_COLUMNS))
