"""The result of fitting a separate prior to each group of rows."""

import os
from collections.abc import Hashable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np

from priorfit import markup
from priorfit.covariates import new_rows
from priorfit.covariates.columns import Covariates, select_covariate_rows
from priorfit.data import Data
from priorfit.errors import InputError
from priorfit.fitting.group_index import (
    attribute_errors_to_group,
    find_group_rows,
    format_labels,
    normalise_label,
    select_rows,
)
from priorfit.fitting.grouped_posterior import GroupedPosterior
from priorfit.fitting.model import Fit
from priorfit.fitting.planning import ExperimentPlan
from priorfit.fitting.serialisation.document import iterate_document_blocks, write_document
from priorfit.numerics.arrays import Indices
from priorfit.validation import validate_choice

# Number of groups in the printed summary.
_MAX_DISPLAYED_GROUPS = 20


class GroupedFit(Mapping[Any, Fit]):
    """A mapping from group label to `Fit`. `fit_groups` and `load_groups` return it.

    A model file stores labels as text, so a loaded model has string keys. Lookup also accepts the
    original label: ``fits[7]`` finds the group "7".

    Parameters
    ----------
    by : str
        The name of the column of labels.
    fits : mapping
        The `Fit` of each group, by label.

    Attributes
    ----------
    by : str
        The column that ``priorfit shrink --model`` reads by default.

    Examples
    --------
    >>> import priorfit as pf
    >>> fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), [7, 9, 7, 9], "normal")
    >>> {label: round(fit.prior.mean(), 2) for label, fit in fits.items()}
    {7: 3.0, 9: 23.0}
    """

    def __init__(self, by: str, fits: Mapping[Any, Fit]) -> None:
        self.by, self._fits = by, dict(fits)
        self._fits_by_text = {
            label if isinstance(label, str) else str(label): fit for label, fit in fits.items()
        }
        self._fits_by_key = {normalise_label(label): fit for label, fit in fits.items()}
        #: The fitted data and each group's row indices. Only `fit_groups` sets it.
        self._fitted_rows: tuple[Data, dict[Hashable, Indices]] | None = None

    def __getitem__(self, label: Any) -> Fit:
        if label in self._fits:
            return self._fits[label]
        fit = self._fits_by_text.get(str(label)) or self._fits_by_key.get(normalise_label(label))
        if fit is None:
            raise KeyError(label)
        return fit

    def __iter__(self) -> Iterator[Any]:
        return iter(self._fits)

    def __len__(self) -> int:
        return len(self._fits)

    def __repr__(self) -> str:
        return f"<GroupedFit: {len(self):,} groups by {self.by!r}>"

    def posterior(
        self,
        new_data: Data | None = None,
        group_index: Any = None,
        *,
        covariates: Any = None,
        on_unseen: str = "raise",
    ) -> GroupedPosterior:
        """Compute the posterior of each row under the prior of its group.

        Parameters
        ----------
        new_data : Data, optional
            The rows. The default is the fitted rows, which a loaded model does not hold.
        group_index : array_like of shape (row_count,), optional
            The group label of each row of `new_data`. A row with a missing label gets NaN.
        covariates : data frame, dict of columns or array_like, optional
            The covariates of `new_data`, if the priors depend on any.
        on_unseen : {"raise", "nan"}, default "raise"
            What to do with a label that has no prior. A group with no row that could be fitted
            always gets NaN, as it does in `fit_groups`.

        Returns
        -------
        GroupedPosterior
            Its summaries are in the row order of the input.

        Raises
        ------
        InputError
            If the lengths differ, or a label has no prior and `on_unseen` is "raise".

        Examples
        --------
        >>> import priorfit as pf
        >>> fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), [7, 9, 7, 9], "normal")
        >>> fits.posterior(pf.Normal([8.0, 8.0], se=3), [9, 7]).mean().round(2)
        array([13.4,  6.2])
        """
        validate_choice("on_unseen", on_unseen, "raise", "nan")
        if new_data is None:
            if group_index is not None or covariates is not None:
                raise InputError("group_index and covariates describe new_data, which is None")
            if self._fitted_rows is None:
                raise InputError(
                    "a loaded model holds no rows: pass the data and their labels, as in "
                    "fits.posterior(data, group_index)"
                )
            data, row_indices = self._fitted_rows
            posteriors = {label: fit.posterior() for label, fit in self.items()}
            return GroupedPosterior(data, posteriors, row_indices)
        if group_index is None:
            raise InputError(f"new_data needs group_index, each row's label in {self.by!r}")

        row_indices = find_group_rows(new_data, group_index)
        if on_unseen == "raise":
            self._reject_unseen_labels(new_data, row_indices)
        if not any(map(self.__contains__, row_indices)):
            # A group without rows gives each summary its shape and type.
            row_indices = {next(iter(self)): np.arange(0)}
        # Groups whose priors use the same covariates share one conversion of those columns.
        converted: dict[tuple[tuple[str, ...], ...], Covariates] = {}
        posteriors = {}
        for label in filter(self.__contains__, row_indices):
            fit, indices, group_covariates = self[label], row_indices[label], covariates
            if fit.dependence is not None:
                key = (tuple(fit.dependence.columns), tuple(fit.dependence.required_columns))
                if key not in converted:
                    converted[key] = new_rows.match_covariates(fit.dependence, covariates, new_data)
                group_covariates = select_covariate_rows(converted[key], indices) or None
            with attribute_errors_to_group(label):
                rows = select_rows(new_data, indices)
                posteriors[label] = fit.posterior(rows, covariates=group_covariates)
        return GroupedPosterior(new_data, posteriors, row_indices)

    def plan_experiment(self, sample_size: Any = None, **options: Any) -> dict[Any, ExperimentPlan]:
        """Plan a new experiment in each group.

        Parameters
        ----------
        sample_size, **options : optional
            As for `Fit.plan_experiment`.

        Returns
        -------
        dict
            The `ExperimentPlan` of each group, by its label.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([-5.0, 5.0, -9.0, 9.0], se=3)
        >>> plans = pf.fit_groups(data, ["a", "a", "b", "b"], "normal").plan_experiment(se=3)
        >>> plans["a"]["gain"].round(2)
        array([1.28])
        """
        return {label: fit.plan_experiment(sample_size, **options) for label, fit in self.items()}

    def to_json(self) -> str:
        """Return the text of the model file.

        Returns
        -------
        str
            The JSON document that `save` writes.

        Examples
        --------
        >>> import json
        >>> import priorfit as pf
        >>> fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), [7, 9, 7, 9], "normal")
        >>> list(json.loads(fits.to_json())["groups"])
        ['7', '9']
        """
        return "".join(self.json_blocks())

    def json_blocks(self) -> Iterator[str]:
        """Yield the text of the model file in blocks, which bounds memory for many groups.

        Returns
        -------
        iterator of str
            Blocks whose concatenation is the file that `save` writes.

        Examples
        --------
        >>> import json
        >>> import priorfit as pf
        >>> fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), [7, 9, 7, 9], "normal")
        >>> len(json.loads("".join(fits.json_blocks()))["groups"])
        2
        """
        return iterate_document_blocks(by=self.by, groups=self._fits_by_text)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write every group's model, without its rows, to one JSON file.

        Parameters
        ----------
        path : str or path-like
            The file, which `load_groups` and ``priorfit shrink --model`` read. A failure leaves
            an existing file unchanged.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> import priorfit as pf
        >>> fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), [7, 9, 7, 9], "normal")
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fits.save(path := pathlib.Path(directory, "groups.json"))
        ...     pf.load_groups(path)
        <GroupedFit: 2 groups by 'group'>
        """
        write_document(path, self.json_blocks())

    def _reject_unseen_labels(self, data: Data, row_indices: Mapping[Hashable, Indices]) -> None:
        unseen_labels = [
            label
            for label, indices in row_indices.items()
            if label not in self and data.take(indices).n_fitted
        ]
        if unseen_labels:
            raise InputError(
                f"the model has no prior for {format_labels(unseen_labels)} in group_index, "
                f"only for {format_labels(list(self))}: "
                'pass on_unseen="nan" to give those rows NaN'
            )

    def __str__(self) -> str:
        rows = [
            (
                label,
                f"{fit.n_fitted:,}",
                *(f"{q:.4g}" for q in fit.prior.quantile([0.05, 0.5, 0.95])),
            )
            for label, fit in islice(self.items(), _MAX_DISPLAYED_GROUPS)
        ]
        title = f"Priors of {len(self):,} groups by {self.by!r}"
        suffix = f": the first {len(rows)}" if len(rows) < len(self) else ""
        header = ("group", "rows", "prior 5%", "median", "95%")
        return markup.format_summary(title + suffix, table=[header, *rows])

    def _repr_html_(self) -> str:
        return markup.format_notebook_summary(str(self))
