"""The input of a report: a fit with its rows, and their computed results."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from priorfit.errors import InputError
from priorfit.fitting import Fit
from priorfit.numerics.arrays import Indices
from priorfit.plots.estimates import Labels, format_row_labels, validate_labels
from priorfit.plots.plot_data import PlotData
from priorfit.posteriors import Posterior
from priorfit.reports.row_results import ResultColumns, RowResults
from priorfit.reports.settings import ReportSettings


@dataclass(frozen=True, eq=False)
class Subject:
    """A fit and the rows to show for it in a report.

    Parameters
    ----------
    fit : Fit
        The fitted model.
    posterior : Posterior
        The posterior of the rows to show.
    name : str, default ""
        The name of the group.
    labels : sequence of length row_count, optional
        Labels of the rows of `posterior`. The default is numbers from 1.
    share : float, default 1.0
        The fraction of all rows that `posterior` holds. Below 1, the report describes it as a
        sample.

    Raises
    ------
    InputError
        If an argument has the wrong type, length or range.

    Examples
    --------
    >>> import priorfit as pf
    >>> fit = pf.fit(pf.Normal([0.3, -1.1, 4.2], se=1), "normal")
    >>> Subject(fit, fit.posterior(), "North", ["a", "b", "c"]).share
    1.0
    """

    fit: Fit
    posterior: Posterior
    name: str = ""
    labels: Sequence[Any] | None = None
    share: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.fit, Fit) or not isinstance(self.posterior, Posterior):
            type_names = f"{type(self.fit).__name__} and {type(self.posterior).__name__}"
            raise InputError(f"a Subject needs a fit and a posterior, got {type_names}")
        if not isinstance(self.share, int | float) or not 0 <= self.share <= 1:
            raise InputError(f"share must be from 0 to 1, got {self.share!r}")
        if self.labels is not None:
            validate_labels(self.labels, len(self.posterior))


@dataclass(frozen=True, eq=False)
class GroupReport:
    """A subject with its results. They may cover rows that the subject's sample omits."""

    subject: Subject
    results: RowResults
    #: The labels of the listed rows, or None to number them.
    listed_labels: Sequence[str] | None

    @classmethod
    def from_subject(
        cls,
        subject: Subject,
        settings: ReportSettings,
        row_limit: int,
        known_columns: ResultColumns | None = None,
    ) -> Self:
        """Compute the results of the rows of `subject`, apart from the `known_columns`."""
        results = RowResults.from_posterior(subject.posterior, settings, row_limit, known_columns)
        if subject.labels is None:
            return cls(subject, results, None)
        labels = format_row_labels(results.columns["row"], subject.labels, len(subject.posterior))
        return cls(subject, results, labels)

    @cached_property
    def row_labels(self) -> Sequence[str]:
        """The label of each listed row."""
        if self.listed_labels is not None:
            return self.listed_labels
        return _format_row_numbers(self.results.columns["row"])

    @cached_property
    def plot_data(self) -> PlotData:
        """The subject's rows, with the quantities that plots and diagnostics share."""
        return PlotData(self.subject.posterior)


def format_listed_labels(indices: Indices, labels: Labels, row_count: int) -> list[str]:
    """Format the labels at `indices` or, if `labels` is None, the row numbers."""
    if labels is None:
        return _format_row_numbers(indices)
    return format_row_labels(indices, labels, row_count)


def _format_row_numbers(indices: Indices) -> list[str]:
    return [f"Row {index + 1}" for index in indices.tolist()]
