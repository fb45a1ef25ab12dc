"""The page of one fit, with the results of any experiment decisions."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from priorfit.data import Normal
from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.fitting.planning import ExperimentPlan
from priorfit.markup import printable
from priorfit.models.arms.model import ArmsFit
from priorfit.models.arms.posterior import ArmsPosterior, describe_lifts
from priorfit.plots.estimates import Labels
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import Null
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.posteriors.decisions.totals import Total
from priorfit.reports.answers import Answer
from priorfit.reports.assembly import build_page
from priorfit.reports.experiments import describe_best_variants, describe_total
from priorfit.reports.layout import MAX_TABLE_ROWS, Methods, Page, Paragraph
from priorfit.reports.methods import INTRODUCTION, describe_prior, join_methods
from priorfit.reports.planning import LOG_GAIN_NOTE, describe_plan
from priorfit.reports.settings import Decisions, ReportSettings
from priorfit.reports.subject import GroupReport, Subject


def build_fit_page(
    fit: Fit | ArmsFit,
    posterior: Posterior,
    *,
    title: str,
    labels: Labels = None,
    level: float = 0.95,
    null: Null = None,
    decisions: Decisions | None = None,
    total: Total | bool = False,
    best: BestVariants | None = None,
    plan: ExperimentPlan | None = None,
    notes: Iterable[str] = (),
) -> Page:
    """Assemble the page of `pf.report`, whose arguments these are."""
    arms_fit = fit if isinstance(fit, ArmsFit) else None
    subject = Subject(fit.lift_fit if isinstance(fit, ArmsFit) else fit, posterior, labels=labels)
    is_ratio = arms_fit is not None and arms_fit.likelihood != Normal.name
    settings = ReportSettings.from_arguments(posterior.data, decisions, level, null, is_ratio)
    columns: dict[str, Any] = {}
    if isinstance(posterior, ArmsPosterior):
        best = posterior.select_best() if best is None else best
        test_labels = np.array([*map(printable, posterior.tests.labels), ""], object)
        columns["test"] = test_labels[posterior.tests.codes]
        settings = replace(settings, exact_row_note="Control")
    answers = []
    if best is not None:
        _validate_best(best, len(posterior))
        columns |= best.columns()
        answers.append(describe_best_variants(best, posterior, labels, settings))
    if total is not False:
        answers.append(_describe_requested_total(total, posterior, best, settings))
    if plan is not None:
        answers.append(describe_plan(plan))
        if is_ratio:
            answers.append(Answer(details=[Paragraph(LOG_GAIN_NOTE)]))
    if arms_fit is not None:
        answers.insert(0, describe_arm_effects(arms_fit, is_ratio))
    return build_page(
        [GroupReport.from_subject(subject, settings, MAX_TABLE_ROWS, columns)],
        settings,
        title=title,
        notes=notes,
        extra_answers=answers,
        model_methods=None if arms_fit is None else describe_arms_model(arms_fit, is_ratio),
    )


def _validate_best(best: object, row_count: int) -> None:
    if not isinstance(best, BestVariants):
        raise InputError(f"best must be a result of select_best, got {type(best).__name__}")
    if len(best.probability) != row_count:
        raise InputError(
            f"best must be computed from the report's {row_count:,} rows, "
            f"but it has {len(best.probability):,}"
        )


def _describe_requested_total(
    total: object, posterior: Posterior, best: BestVariants | None, settings: ReportSettings
) -> Answer:
    """Describe `total` or, if it is True, the total of the rows that are shipped or chosen."""
    if isinstance(total, Total):
        return describe_total(total, settings)
    if total is not True:
        raise InputError(
            f"total must be True, False or a result of estimate_total, got {type(total).__name__}"
        )
    threshold, masks = settings.decisions.threshold, {}
    if best is not None:
        masks["chosen"] = best.is_chosen
    if threshold is not None:
        masks["shipped"] = posterior.decide(threshold)
    if not masks:
        raise InputError(
            "total=True needs threshold or best to select the rows: for other rows, pass "
            "total=posterior.estimate_total(is_selected)"
        )
    selected = posterior.estimate_total(np.all(list(masks.values()), axis=0), settings.level)
    has_average = "weights" not in posterior.data.columns
    return describe_total(selected, settings, " and ".join(masks), has_average)


def describe_arm_effects(fit: ArmsFit, is_ratio: bool) -> Answer:
    """Define the effect that a page shows for each arm."""
    definition = describe_lifts(fit.baseline, is_ratio).removeprefix("log of the ")
    return Answer(details=[Paragraph(f"Each arm's effect is its {definition}.")])


def describe_arms_model(fit: ArmsFit, is_ratio: bool) -> Methods:
    """Describe the joint model of arms, for the methods paragraph."""
    text = (
        f"Each arm's lift, the {describe_lifts(fit.baseline, is_ratio)}, was modelled as normal "
        "around its true value. The distribution of the true lifts (the prior) was estimated from "
        f"{fit.lift_fit.n_fitted:,} lifts in {fit.test_count:,} tests, by a composite likelihood "
        "weighted for the dependence within a test."
    )
    dependence = "The posteriors of the arms of a test were linked by a Gaussian copula."
    if fit.baseline != "average":
        dependence = (
            "Each lift was refined by generalised least squares on the other arms of its test, "
            f"which share its control. {dependence}"
        )
    parts = [INTRODUCTION, Methods(text), describe_prior([fit.lift_fit]), Methods(dependence)]
    return join_methods(parts)
