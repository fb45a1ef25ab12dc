"""Fitting one prior to each group, from rows in memory or in a row store.

`fit_groups` and `priorfit shrink` both fit a group with `_fit_group`. For rows in memory only the
models return from the workers. For stored rows, `map_stored_groups` runs the caller's whole
computation on a group, so that a small group is sent to a worker only once.
"""

import functools
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol, TypeVar

from priorfit.covariates.columns import Covariates, convert_to_covariates, select_covariate_rows
from priorfit.data import Data
from priorfit.data.row_store import Columns, InMemoryGroup, RowGroup
from priorfit.data.selection_check import build_score_histogram, reject_selected_rows
from priorfit.errors import ConvergenceWarning, InputError, MissingRowsWarning
from priorfit.families.base import Family, resolve_family
from priorfit.fitting.estimation import (
    DEFAULT_FAMILY,
    defer_fit_warnings,
    fit,
    fit_partitions,
    validate_vary,
)
from priorfit.fitting.group_index import (
    attribute_errors_to_group,
    find_group_rows,
    format_labels,
    select_rows,
)
from priorfit.fitting.groups import GroupedFit
from priorfit.fitting.model import Fit, require_fitted_rows
from priorfit.parallel import Backend, ProcessBackend, ThreadBackend, map_items

Argument = TypeVar("Argument")
Result = TypeVar("Result")
#: Called with a group, its argument, a backend for its partitions, and a progress callback that
#: takes a number of rows. It may add columns to the group.
GroupFunction = Callable[[RowGroup, Argument, Backend, Callable[[int], None]], Result]

#: Covariates cannot be compressed, so a larger stored group is fitted to a sample of this size.
MAX_COVARIATE_ROWS = 1_000_000
# Up to this many rows, a group's run time is mostly Python code, which needs processes to use
# several cores. On larger groups NumPy releases the GIL, so threads suffice.
_MAX_PROCESS_GROUP_ROWS = 200_000
# Default number of partitions that are processed at once. Each adds to the peak memory.
_DEFAULT_THREAD_COUNT = 2


def fit_groups(
    data: Data,
    group_index: Any,
    family: str | Family = DEFAULT_FAMILY,
    *,
    covariates: Any = None,
    vary: str = "both",
    workers: int | None = None,
    check_selection: bool = True,
) -> GroupedFit:
    """Estimate a separate prior for each group of rows, as ``priorfit shrink --by`` does.

    Each group gets the result of `fit` on its rows. Rows with a missing label, and groups with no
    row that can be fitted, get no prior: their posterior summaries are NaN, with a
    `MissingRowsWarning`. To share information between small groups, pass the labels to `fit` as a
    categorical covariate instead.

    Parameters
    ----------
    data : Data
        The observations, in memory.
    group_index : array_like of shape (row_count,)
        Each row's group label: integers, strings, or a pandas or Polars column, which may be
        categorical. None, NaN and the empty string are missing. Whitespace around a string is
        ignored. The name of a column becomes ``GroupedFit.by``.
    family : str or Family, default "auto"
        As in `fit`.
    covariates : data frame, dict of columns or array_like, optional
        As in `fit`. Each group gets separate coefficients.
    vary : {"both", "location", "scale"}, default "both"
        As in `fit`.
    workers : int, optional
        The maximum number of processes. The default is one per core. A short job uses only this
        process, and the result does not depend on the number.
    check_selection : bool, default True
        As in `fit`. It applies to all rows together, and to each group.

    Returns
    -------
    GroupedFit
        A mapping from label to `Fit`, in order of the sorted labels.

    Raises
    ------
    InputError
        If `group_index` has the wrong length or no group can be fitted. An error in the fit of
        one group names that group.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3)
    >>> fits = pf.fit_groups(data, ["a", "b", "a", "b"], "normal")
    >>> round(fits["b"].prior.mean(), 2)
    23.0
    >>> fits.posterior().mean().round(2)
    array([-0.2, 19.8,  6.2, 26.2])
    """
    validate_vary(vary)
    row_indices = find_group_rows(data, group_index)
    if not row_indices:
        raise InputError("group_index has no group label in any row")
    family = resolve_family(family, data)
    columns = None if covariates is None else convert_to_covariates(covariates, data)
    require_fitted_rows(data, data.census)
    if check_selection:
        reject_selected_rows(build_score_histogram(data))
    tasks = [
        (label, select_rows(data, indices), columns and select_covariate_rows(columns, indices))
        for label, indices in row_indices.items()
    ]
    fit_task = functools.partial(_fit_task, family, vary, check_selection)
    with ProcessBackend(workers) as backend:
        models = list(map_items(fit_task, tasks, backend))
    fits = {
        label: replace(model, data=rows, covariates=group_covariates)
        for (label, rows, group_covariates), model in zip(tasks, models, strict=True)
        if model is not None
    }
    if not fits:
        raise InputError("no row with a label in group_index can be fitted")
    _issue_warnings(fits, {label: len(rows) for label, rows, _ in tasks}, len(data))
    name = getattr(group_index, "name", None)
    grouped_fit = GroupedFit("group" if name in (None, "") else str(name), fits)
    grouped_fit._fitted_rows = (data, row_indices)
    return grouped_fit


class RowDecoder(Protocol):
    """Converts stored columns to data and covariates, in any process."""

    @property
    def column_names(self) -> list[str]:
        """The stored columns that it reads."""

    @property
    def has_covariates(self) -> bool:
        """Whether `build_covariates` returns any."""

    def build_data(self, columns: Columns) -> Data:
        """Return the observations in `columns`."""

    def build_covariates(self, columns: Columns) -> Covariates | None:
        """Return the covariates in `columns`, if there are any."""


def fit_stored_group(
    label: str | None,
    group: RowGroup,
    decoder: RowDecoder,
    family: str | Family,
    check_selection: bool = False,
) -> Fit | None:
    """Fit a group one partition at a time. Return None if none of its rows can be fitted.

    An error names `label`, unless it is None.
    """
    if not decoder.has_covariates:
        partitions = map(decoder.build_data, group.iterate_partitions(decoder.column_names))
        return _fit_group(label, partitions, family, check_selection)
    columns = group.sample_rows(decoder.column_names, MAX_COVARIATE_ROWS / len(group))
    covariates = decoder.build_covariates(columns)
    return _fit_group(label, [decoder.build_data(columns)], family, check_selection, covariates)


def map_stored_groups(
    function: GroupFunction[Argument, Result],
    tasks: Mapping[str, tuple[RowGroup, Argument]],
    column_names: list[str],
    worker_count: int | None,
    cluster: Backend | None,
    report_progress: Callable[[int], None],
) -> dict[str, Result]:
    """Apply `function` to the group and argument of each task, and return the results by label.

    A group of one partition is sent to a worker with its `column_names`, and the columns that
    `function` adds are stored on return. A larger group stays here, and its partitions run in
    parallel. Work goes to `cluster`, or if that is None to `worker_count` processes or threads.
    """
    results: dict[str, Result] = {}

    def map_groups(labels: list[str], backend: Backend) -> None:
        items = (
            (group.read_partition(0, column_names), argument)
            for group, argument in map(tasks.__getitem__, labels)
        )
        run_group = functools.partial(_run_in_memory, function)
        outputs = map_items(run_group, items, backend, item_count=len(labels))
        for label in labels:
            group = tasks[label][0]
            columns, results[label] = next(outputs)
            group.write_partition(0, columns)
            del columns  # Release them before waiting for the next group.
            report_progress(len(group))

    sizes = {label: len(group) for label, (group, _) in tasks.items() if group.partition_count == 1}
    with _suppress_fit_warnings():
        if cluster is None:
            max_rows = _MAX_PROCESS_GROUP_ROWS if len(sizes) > 1 else float("inf")
            with ProcessBackend(worker_count) as processes:
                map_groups([label for label, size in sizes.items() if size <= max_rows], processes)
        with ThreadBackend(worker_count or _DEFAULT_THREAD_COUNT) as threads:
            backend = cluster or threads
            map_groups([label for label in sizes if label not in results], backend)
            for label, (group, argument) in tasks.items():
                if label not in results:
                    results[label] = function(group, argument, backend, report_progress)
    return {label: results[label] for label in tasks}


def _run_in_memory(
    function: GroupFunction[Argument, Result], task: tuple[Columns, Argument]
) -> tuple[Columns, Result]:
    group = InMemoryGroup(task[0])
    with _suppress_fit_warnings():
        result = function(group, task[1], Backend(), lambda _: None)
    return group.output_columns, result


def _fit_task(
    family: Family, vary: str, check_selection: bool, task: tuple[Hashable, Data, Covariates | None]
) -> Fit | None:
    label, rows, covariates = task
    with defer_fit_warnings():
        return _fit_group(label, [rows], family, check_selection, covariates, vary)


def _fit_group(
    label: Hashable | None,
    partitions: Iterable[Data],
    family: str | Family,
    check_selection: bool,
    covariates: Covariates | None = None,
    vary: str = "both",
) -> Fit | None:
    """Return the model without its rows, or None. `covariates` require a single partition."""
    with attribute_errors_to_group(label):
        if covariates is None:
            return fit_partitions(
                partitions, family, allow_empty=True, check_selection=check_selection
            )
        [rows] = partitions
        if not rows.n_fitted:
            return None
        return fit(
            rows, family, covariates=covariates, vary=vary, check_selection=check_selection
        ).without_rows()


@contextmanager
def _suppress_fit_warnings() -> Iterator[None]:
    """Ignore, in all threads, the warnings that the caller reports once for all stored groups."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", MissingRowsWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def _issue_warnings(
    fits: Mapping[Hashable, Fit], group_sizes: Mapping[Hashable, int], row_count: int
) -> None:
    unfitted_labels = [label for label in group_sizes if label not in fits]
    row_counts = {
        "with a missing value": sum(model.census["missing"] for model in fits.values()),
        "with no group label": row_count - sum(group_sizes.values()),
        f"in groups with no row to fit ({format_labels(unfitted_labels)})": sum(
            group_sizes[label] for label in unfitted_labels
        ),
    }
    if causes := [f"{count:,} {cause}" for cause, count in row_counts.items() if count]:
        total = sum(row_counts.values())
        message = f"the results of {total:,} of {row_count:,} rows are NaN: {', '.join(causes)}"
        warnings.warn(message, MissingRowsWarning, stacklevel=3)
    if unconverged := [label for label, model in fits.items() if not model.converged]:
        message = (
            f"the fit did not converge in {len(unconverged):,} of {len(fits):,} groups "
            f"({format_labels(unconverged)}): certify() bounds each one's log-likelihood gap"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
