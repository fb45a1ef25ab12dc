"""The public functions that write a report."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.fitting.planning import ExperimentPlan
from priorfit.models.arms.model import ArmsFit
from priorfit.models.units import UnitFit
from priorfit.multivariate import MultivariateFit
from priorfit.plots.axes import AxisScale
from priorfit.plots.estimates import Labels
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import Null
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.posteriors.decisions.totals import Total
from priorfit.reports.assembly import build_page, compute_group_reports
from priorfit.reports.fit_page import build_fit_page
from priorfit.reports.multivariate import write_multivariate_report
from priorfit.reports.rendering import render_page, write_page
from priorfit.reports.settings import Decisions, ReportSettings
from priorfit.reports.subject import Subject
from priorfit.reports.units import build_unit_page


def page(
    subjects: Iterable[Subject],
    *,
    title: str,
    level: float = 0.95,
    null: Null = None,
    notes: Iterable[str] = (),
    threshold: float | None = None,
    fsr: float | None = None,
    fdr: float | None = None,
    top: int | None = None,
    ranks: bool = False,
) -> str:
    """Render a report as an HTML page that needs no other file and makes no request.

    Titles, names, labels and notes are shown as text, never interpreted as markup.

    Parameters
    ----------
    subjects : iterable of Subject
        One subject, or one per group. All groups are listed, and the four largest are plotted and
        checked for misfit.
    title : str
        The title of the page.
    level : float, default 0.95
        Probability of the posterior intervals and of the predicted range in the funnel plot.
    null : float or tuple of float, optional
        The null value or interval for sign probabilities and discoveries. The default is that of
        the likelihood. Both are omitted if it has none.
    notes : iterable of str, default ()
        Paragraphs to show with the results.
    threshold, fsr, fdr, top, ranks : optional
        The decisions to report, as for `pf.report`. Each is made within each group.

    Returns
    -------
    str
        The HTML document.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([0.3, -1.1, 4.2], se=1), "normal")
    >>> "<h1>A &amp; B</h1>" in page([Subject(fit, fit.posterior())], title="A & B")
    True
    """
    subjects = list(subjects)
    if not subjects or not all(isinstance(subject, Subject) for subject in subjects):
        raise InputError("subjects must contain at least one pf.reports.Subject, and nothing else")
    decisions = Decisions(threshold, fsr, fdr, top, ranks)
    # There is a default null only if the likelihood of every subject has one.
    datasets = sorted(
        (s.posterior.data for s in subjects), key=lambda d: d.default_null is not None
    )
    settings = ReportSettings.from_arguments(datasets[0], decisions, level, null)
    if len({data.name for data in datasets}) > 1:
        settings = replace(settings, scale=AxisScale(""))
    groups = compute_group_reports(subjects, settings)
    notes = [notes] if isinstance(notes, str) else notes
    return render_page(build_page(groups, settings, title=title, notes=notes))


def report(
    fit: Fit | ArmsFit | UnitFit | MultivariateFit,
    path: str | os.PathLike[str],
    data: Any = None,
    *,
    covariates: Any = None,
    labels: Labels = None,
    title: str = "Empirical Bayes report",
    level: float = 0.95,
    null: Null = None,
    threshold: float | None = None,
    fsr: float | None = None,
    fdr: float | None = None,
    top: int | None = None,
    ranks: bool = False,
    total: Total | bool = False,
    best: BestVariants | None = None,
    plan: ExperimentPlan | None = None,
) -> None:
    """Write a self-contained HTML report on a fit.

    It opens with the answers to the requested decisions. A sortable table of up to 5,000 rows, a
    methods paragraph and diagnostics follow.

    Parameters
    ----------
    fit : Fit, ArmsFit, UnitFit or MultivariateFit
        The fitted model. For groups, use `pf.reports.page`. For arms of counts, `null` and
        `threshold` are log ratios, and the report shows ratios. A `UnitFit` labels its own
        units, and takes no `data`, `labels`, `best` or `plan`. A `MultivariateFit` takes only
        `data`, `labels`, `title`, `level`, `null`, `fsr` and `fdr`.
    path : str or path-like
        The output file. It is replaced atomically, so a failure leaves an existing file unchanged.
    data : Data, optional
        The rows to show. The default is the training data.
    covariates : DataFrame or mapping, optional
        The covariates of `data`, if the prior depends on any.
    labels : sequence of length row_count, optional
        Row labels, matched by position. The default is numbers from 1, even for pandas data,
        since an index may hold personal data.
    title : str, default "Empirical Bayes report"
        The title of the page.
    level : float, default 0.95
        Probability of the posterior intervals and of the predicted range in the funnel plot.
    null : float or tuple of float, optional
        The null value or interval for sign probabilities and discoveries. The default is that of
        the likelihood. Both are omitted if it has none.
    threshold : float, optional
        Report which rows to ship: those whose posterior mean exceeds this value.
    fsr, fdr : float, optional
        Report the discoveries at this false sign rate, or at this false discovery rate. If no
        decision is requested and there is a null, the default is ``fsr=0.05``.
    top : int, optional
        Report this many rows with the highest posterior means.
    ranks : bool, default False
        Report each row's expected rank, with an interval.
    total : bool or Total, default False
        A result of `Posterior.estimate_total`, or True for the total effect of the rows that are
        shipped under `threshold` and chosen by `best`. True needs at least one of those.
    best : BestVariants, optional
        A result of `Posterior.select_best` for the same rows. For an `ArmsFit`, the default is the
        best arm of each test.
    plan : ExperimentPlan, optional
        A result of `Fit.plan_experiment`.

    Examples
    --------
    >>> import priorfit as pf
    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "report.html")
    ...     report(pf.fit(pf.Normal([0.3, -1.1, 4.2], se=1), "normal"), path)
    ...     path.read_bytes()[:15]
    b'<!doctype html>'
    """
    decisions = Decisions(threshold, fsr, fdr, top, ranks)
    if isinstance(fit, MultivariateFit):
        _reject_arguments(fit, covariates=covariates, threshold=threshold, top=top, plan=plan)
        _reject_arguments(fit, ranks=ranks or None, total=total or None, best=best)
        write_multivariate_report(
            fit, path, data, labels=labels, title=title, level=level, null=null, fsr=fsr, fdr=fdr
        )
        return
    if isinstance(fit, UnitFit):
        _reject_arguments(
            fit, data=data, covariates=covariates, labels=labels, best=best, plan=plan
        )
        if total is not False and not isinstance(total, Total):
            raise InputError(f"for a UnitFit, total must be from estimate_total, got {total!r}")
        unit_page = build_unit_page(
            fit, title=title, level=level, null=null, decisions=decisions, total=total or None
        )
        write_page(unit_page, path)
        return
    if isinstance(fit, ArmsFit):
        _reject_arguments(fit, data=data, covariates=covariates)
        posterior: Posterior = fit.posterior()
    elif isinstance(fit, Fit):
        posterior = fit.posterior(data, covariates=covariates)
    else:
        raise InputError(
            f"fit must be a Fit, an ArmsFit or a UnitFit, got {type(fit).__name__}: for groups, "
            "use pf.reports.page"
        )
    fit_page = build_fit_page(
        fit,
        posterior,
        title=title,
        labels=labels,
        level=level,
        null=null,
        decisions=decisions,
        total=total,
        best=best,
        plan=plan,
    )
    write_page(fit_page, path)


def _reject_arguments(fit: object, **arguments: object) -> None:
    """Raise `InputError` if any of `arguments`, which do not apply to `fit`, is given."""
    if names := [name for name, value in arguments.items() if value is not None]:
        raise InputError(
            f"{', '.join(names)} cannot be passed if fit has type {type(fit).__name__}"
        )
