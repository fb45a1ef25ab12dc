"""The report on a multivariate fit."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from priorfit.errors import InputError
from priorfit.multivariate import MultivariateFit, MultivariateNormal, MultivariatePosterior
from priorfit.numerics.arrays import Floats, Indices
from priorfit.plots import multivariate as plots
from priorfit.posteriors.arguments import Null
from priorfit.reports import references
from priorfit.reports.figures import render_figure
from priorfit.reports.formatting import (
    build_interval_column,
    build_number_column,
    build_probability_column,
    format_level,
)
from priorfit.reports.layout import (
    Block,
    BulletList,
    Column,
    FigureGrid,
    Methods,
    Page,
    Paragraph,
    Reference,
    Section,
    Table,
)
from priorfit.reports.rendering import write_page

URBUT_2019 = Reference(
    "Urbut et al., 2019",
    "Urbut, S. M., Wang, G., Carbonetto, P. and Stephens, M. (2019). Flexible statistical methods "
    "for estimating and testing effects in genomic studies with multiple conditions. Nature "
    "Genetics 51(1), 187-195.",
)
# The false sign rate of the discoveries, unless another rate is requested.
DEFAULT_FSR = 0.05
# The cells in the table of rows, which bound the page's size at about 2 MB.
_MAX_LISTED_CELLS = 10_000
# The matrix of error correlations is shown up to this order, which fits the page's width.
_MAX_CORRELATION_COLUMNS = 12


@dataclass(frozen=True)
class MultivariateResults:
    """What a report shows of the rows.

    Attributes
    ----------
    discovery_counts : ndarray
        For each of `column_names`, over all `row_count` rows.
    rate : str
        The error rate of the discoveries, from `describe_rate`.
    cells, contrast : dict of ndarray
        The output columns of the listed rows, which have the `labels`. `contrast` may be empty.
    """

    column_names: Sequence[str]
    row_count: int
    discovery_counts: Floats
    rate: str
    level: float
    labels: Sequence[str]
    cells: Mapping[str, Floats]
    contrast: Mapping[str, Floats]
    headlines: Sequence[str] = ()


def describe_rate(fsr: float | None, fdr: float | None) -> str:
    """Describe the error rate of the discoveries."""
    kind = "sign" if fdr is None else "discovery"
    return f"a false {kind} rate of {format_level(fdr or fsr or DEFAULT_FSR)}"


def select_listed_rows(min_lfsr: Floats, column_count: int) -> Indices:
    """Return the rows of least `min_lfsr` that the table has room for, in that order."""
    return np.argsort(min_lfsr, kind="stable")[: _MAX_LISTED_CELLS // max(column_count, 2)]


def write_multivariate_report(
    fit: MultivariateFit,
    path: str | os.PathLike[str],
    data: MultivariateNormal | None = None,
    *,
    labels: Any = None,
    title: str = "Empirical Bayes report",
    level: float = 0.95,
    null: Null = None,
    fsr: float | None = None,
    fdr: float | None = None,
) -> None:
    """Implement `pf.report` for a multivariate fit."""
    if not isinstance(posterior := fit.posterior(data), MultivariatePosterior):
        raise InputError("a report needs data in memory: pass a sample of the Dask data")
    texts = None if labels is None else list(labels)
    if texts is not None and len(texts) != len(posterior):
        raise InputError(f"labels must have {len(posterior):,} entries, but has {len(texts):,}")
    names = posterior.column_names
    rows = select_listed_rows(np.fmin.reduce(posterior.lfsr(null), axis=1), len(names))
    results = MultivariateResults(
        names,
        len(posterior),
        posterior.discoveries(fsr=fsr, fdr=fdr, null=null).sum(axis=0, dtype=float),
        describe_rate(fsr, fdr),
        level,
        [str(row + 1 if texts is None else texts[row]) for row in rows],
        posterior.take(rows).columns(level, null),
        {},
    )
    write_page(build_multivariate_page(fit, results, title), path)


def build_multivariate_page(
    fit: MultivariateFit, results: MultivariateResults, title: str, notes: Sequence[str] = ()
) -> Page:
    """Build the page on `fit` and its `results`."""
    names, counts = results.column_names, results.discovery_counts
    headline = f"{int(counts.sum()):,} effects are discoveries at {results.rate}."
    summary: list[Block] = [
        *(Paragraph(text, "answer") for text in [*results.headlines, headline]),
        Table([Column("Column", names), build_number_column("Discoveries", counts)]),
        _render_figures(fit),
    ]
    sections = [
        Section("Results", summary),
        Section("Rows", [_build_row_table(results)]),
        Section("Methods", [_describe_methods(fit)]),
        Section("Diagnostics", _build_diagnostics(fit, notes)),
    ]
    subtitle = f"{results.row_count:,} units, {len(names)} columns"
    subtitle += "" if fit.reference is None else f", each minus {fit.reference}"
    return Page(title, sections, subtitle=subtitle)


def _render_figures(fit: MultivariateFit) -> FigureGrid:
    pattern_figure = render_figure(
        partial(plots.patterns, fit),
        "Patterns of effects",
        "Each row is a component of the prior, and shows the typical size of its true effects. "
        "Effects of opposite colours move in opposite directions.",
    )
    if not fit.patterns:
        return FigureGrid([pattern_figure])
    sharing_figure = render_figure(
        partial(plots.sharing, fit, 0.0),
        "Sharing between columns",
        "Among units with a true effect of at least two standard errors in either column, the "
        "share whose two effects have the same sign.",
    )
    return FigureGrid([pattern_figure, sharing_figure])


def _build_row_table(results: MultivariateResults) -> Table:
    columns, interval = [Column("Unit", results.labels)], f"{format_level(results.level)} interval"
    outputs = [("Contrast", results.contrast)] if results.contrast else []
    outputs += [
        (name, {key: values[:, index] for key, values in results.cells.items()})
        for index, name in enumerate(results.column_names)
    ]
    for name, values in outputs:
        lower, upper = values["post_lower"], values["post_upper"]
        columns += [
            build_number_column(name, values["post_mean"], upper - lower, "Posterior mean"),
            build_interval_column(f"{name}: {interval}", lower, upper),
            build_probability_column(f"{name}: lfsr", values["lfsr"], "Local false sign rate"),
        ]
        if "ship" in values:
            decisions = [{1: "ship", 0: "hold"}.get(value, "") for value in values["ship"].tolist()]
            columns.append(Column(f"{name}: decision", decisions))
    note = f"{len(results.labels):,} of {results.row_count:,} units, by increasing least lfsr."
    return Table(columns, note=note)


def _describe_methods(fit: MultivariateFit) -> Methods:
    origin = "estimated from the data" if fit.model.is_correlation_estimated else "fixed"
    sentences = [
        f"Each unit's errors were multivariate normal, with a correlation that was {origin}."
    ]
    cited = [references.STEPHENS_2017]
    if fit.reference is not None:
        sentences.append(f"Effects are differences from {fit.reference}, whose error they share.")
    if fit.patterns:
        cited.insert(0, URBUT_2019)
        sentences.append(
            "The joint prior was a mixture of multivariate normals, with canonical and learned "
            f"covariance patterns on a grid of scales ({URBUT_2019.citation}), fitted by "
            "penalised marginal likelihood."
        )
    if fit.has_separate_priors:
        sentences.append("Each column's estimates used a univariate prior, fitted to that column.")
    sentences.append(
        "Estimates are posterior means. Intervals and local false sign rates "
        f"({references.STEPHENS_2017.citation}) allow for the error in the estimated prior."
    )
    return Methods(" ".join(sentences), cited)


def _build_diagnostics(fit: MultivariateFit, notes: Sequence[str]) -> list[Block]:
    blocks: list[Block] = [
        Paragraph("The fit converged.", "success")
        if fit.converged
        else Paragraph("The fit did not converge, so the results may be inaccurate.", "warning")
    ]
    if remarks := [*fit.notes, *notes]:
        blocks.append(BulletList(remarks))
    if len(correlation := fit.correlation) <= _MAX_CORRELATION_COLUMNS:
        names = fit.input_names or list(map(str, range(len(correlation))))
        columns = [build_number_column(*pair, 0.1) for pair in zip(names, correlation, strict=True)]
        blocks.append(Table([Column("Column", names), *columns], "Correlation of the errors"))
    return blocks
