"""The page of a model of raw observations."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from priorfit.markup import printable
from priorfit.models.units import UnitFit
from priorfit.plots.replicates import get_displayed_rows
from priorfit.posteriors.arguments import Null
from priorfit.posteriors.decisions.totals import Total
from priorfit.reports.answers import Answer
from priorfit.reports.assembly import build_page, compute_group_reports
from priorfit.reports.experiments import describe_total
from priorfit.reports.formatting import build_number_column, format_level
from priorfit.reports.layout import Column, Methods, Metric, Page, Paragraph, Section, Table
from priorfit.reports.methods import INTRODUCTION, describe_prior, join_methods
from priorfit.reports.settings import Decisions, ReportSettings
from priorfit.reports.subject import Subject

_DISTRIBUTIONS = {
    "normal": "normal, with an identity link",
    "binomial": "binomial, with a logit link",
    "poisson": "Poisson, with a log link",
    "gamma": "gamma, with a log link",
}
# The false sign rate of the comparison with a typical unit, unless another rate is requested.
_DEFAULT_FALSE_SIGN_RATE = 0.05


def build_unit_page(
    fit: UnitFit,
    *,
    title: str,
    estimand: str = "adjusted",
    level: float = 0.95,
    null: Null = None,
    decisions: Decisions | None = None,
    total: Total | None = None,
    notes: Iterable[str] = (),
) -> Page:
    """Assemble the page. Without `null`, a discovery is a unit that differs from a typical one."""
    posterior, decisions, answers = fit.posterior(estimand), decisions or Decisions(), []
    if null is None:
        answers.append(_describe_atypical_units(fit, decisions))
        decisions = replace(decisions, fsr=None, fdr=None)
    settings = ReportSettings.from_arguments(get_displayed_rows(posterior), decisions, level, null)
    if null is None:
        settings = replace(settings, null=None, decisions=decisions)
    if total is not None:
        answers.append(describe_total(total, settings))
    answers.append(Answer(details=list(_iterate_model_details(fit, estimand))))
    subject = Subject(fit.effect_fit, posterior, labels=_format_unit_labels(fit))
    return build_page(
        compute_group_reports([subject], settings),
        settings,
        title=title,
        notes=notes,
        extra_answers=answers,
        model_methods=_describe_unit_model(fit),
    )


def _format_unit_labels(fit: UnitFit) -> list[str]:
    """Name each row by its unit and period, and by its parents if the labels are local."""
    hierarchy = fit.solution.model.hierarchy
    columns = [
        np.array([f"{name} {printable(label)}" for label in labels], object)[codes]
        for name, (labels, codes) in hierarchy.get_cell_labels().items()
        if hierarchy.has_local_labels or name not in fit.names.levels[1:]
    ]
    return [", ".join(parts) for parts in zip(*columns, strict=True)]


def _describe_atypical_units(fit: UnitFit, decisions: Decisions) -> Answer:
    rate = decisions.error_rate or _DEFAULT_FALSE_SIGN_RATE
    kind, rates = ("sign", {"fsr": rate}) if decisions.fdr is None else ("discovery", {"fdr": rate})
    effects, (unit, *parents) = fit.posterior("effect"), fit.names.levels
    is_discovery = effects.discoveries(null=fit.null, **rates)
    above_count = int(np.count_nonzero(is_discovery & (effects.mean() > fit.null)))
    discovery_count = int(np.count_nonzero(is_discovery))
    reference = f"a typical {unit}" + (f" of the same {parents[0]}" if parents else "")
    rate_name = f"false {kind} rate of {format_level(rate)}"
    headline = f"None of the {len(effects):,} units can be told apart from {reference}."
    if discovery_count:
        headline = (
            f"Of {len(effects):,} units, {above_count:,} can be declared above {reference} and "
            f"{discovery_count - above_count:,} below."
        )
    return Answer(
        headline,
        [Metric("Differ from typical", f"{discovery_count:,}", f"at a {rate_name}")],
        methods=Methods(f"Units were compared with {reference} at a {rate_name}."),
    )


def _iterate_model_details(fit: UnitFit, estimand: str) -> Iterator[Paragraph | Section]:
    names = fit.names
    text = f"Each row estimates the expected {names.value} of one {names.levels[0]}"
    text += f" in one {names.time}" * (names.time is not None)
    text += f", for each unit of {names.exposure}" * (names.exposure is not None)
    if names.adjust:
        reference = "overall average" if estimand == "adjusted" else "unit's own values"
        text += f", at the {reference} of {', '.join(names.adjust)}"
    yield Paragraph(f"{text}.")
    components, terms = fit.variance_components(), fit.coefficients()
    scale_note = "" if fit.likelihood == "normal" else "Values are on the scale of the link."
    component_columns = [
        Column("Source", list(components["component"])),
        build_number_column("Standard deviation", components["sd"]),
    ]
    term_columns = [
        Column("Term", list(terms["term"])),
        build_number_column("Estimate", terms["estimate"]),
        build_number_column("Standard error", terms["se"]),
    ]
    yield Section("Sources of variation", [Table(component_columns, note=scale_note)])
    if names.adjust:
        yield Section("Adjustment", [Table(term_columns, note=scale_note)])


def _describe_unit_model(fit: UnitFit) -> Methods:
    names, (unit, *parents) = fit.names, fit.names.levels
    distribution = _DISTRIBUTIONS[fit.likelihood]
    if fit.likelihood == "poisson" and fit.dispersion:
        distribution = "negative binomial, with a log link"
    terms = [f'a random effect of "{unit}"', *(f'a normal effect of "{name}"' for name in parents)]
    terms += [f'a fixed effect of "{name}"' for name in names.adjust]
    if names.time is not None:
        terms.append(f'a stationary first-order autoregression over "{names.time}" in each unit')
    row_count = int(fit.solution.model.row_counts.sum())
    text = (
        f'The {row_count:,} observations of "{names.value}" were modelled as {distribution}. '
        f"The linear predictor had these terms: {'; '.join(terms)}. The distribution of the "
        f'effects of "{unit}" (the prior) was estimated from {fit.effect_fit.n_fitted:,} units.'
    )
    return join_methods([INTRODUCTION, Methods(text), describe_prior([fit.effect_fit])])
