"""A self-contained HTML report on one fit or several groups, and misfit diagnostics."""

from priorfit.reports.diagnostics import Finding, misfit
from priorfit.reports.document import page, report
from priorfit.reports.subject import Subject

__all__ = ["Finding", "Subject", "misfit", "page", "report"]
