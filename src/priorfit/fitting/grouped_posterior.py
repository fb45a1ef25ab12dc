"""The posteriors of several groups, with summaries in the row order of the input."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from priorfit import markup
from priorfit.data import Data
from priorfit.data.base import build_frame
from priorfit.errors import InputError
from priorfit.fitting.group_index import attribute_errors_to_group
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.posteriors import Posterior
from priorfit.posteriors.arguments import validate_row_order
from priorfit.posteriors.decisions.best_variant import (
    BestVariants,
    Groups,
    encode_groups,
    select_best_variants,
)
from priorfit.posteriors.decisions.group_maxima import NO_GROUP, Competitors
from priorfit.posteriors.decisions.totals import (
    RowSums,
    Total,
    TotalSums,
    combine_totals,
    validate_multipliers,
)
from priorfit.posteriors.display import format_posterior_summary
from priorfit.priors.base import Seed

# The parameters of `Posterior` methods that take a scalar or one value for each row.
_PER_ROW_PARAMETERS = ("q", "t", "threshold")


def _delegate_to_groups(name: str) -> Callable[..., Any]:
    """Build a method that calls `Posterior.<name>` on each group and combines the results."""
    method = getattr(Posterior, name)

    @functools.wraps(method)
    def compute_summary(self: "GroupedPosterior", *args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(method).bind(self, *args, **kwargs)
        arguments = dict(list(bound.arguments.items())[1:])
        return self._combine_results(self._iterate_results(name, arguments))

    return compute_summary


class GroupedPosterior:
    """The posterior of each row under the prior of its group. `GroupedFit.posterior` returns it.

    The methods are those of `Posterior`, with results in the row order of the input. A row whose
    group has no prior gets NaN, or False. Summaries that compare rows (s-values, q-values,
    discoveries, ranks, `top` and `spread_matched`) are computed within each group.
    `estimate_total` sums over all groups.

    Attributes
    ----------
    groups : dict
        The `Posterior` of each group that has a prior, by label. Use it for the other methods,
        such as ``beats`` and ``predictive``.
    row_indices : dict
        The indices in the input of each group's rows, by label.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3)
    >>> posterior = pf.fit_groups(data, ["a", "b", "a", "b"], "normal").posterior()
    >>> posterior.median().round(2)
    array([-0.2, 19.8,  6.2, 26.2])
    >>> posterior.row_indices["b"]
    array([1, 3])
    """

    def __init__(
        self,
        data: Data,
        groups: Mapping[Hashable, Posterior],
        row_indices: Mapping[Hashable, Indices],
    ) -> None:
        self._data, self.groups = data, dict(groups)
        self.row_indices = {label: row_indices[label] for label in groups}

    def __len__(self) -> int:
        return len(self._data)

    def __repr__(self) -> str:
        return (
            f"<GroupedPosterior of {len(self):,} {self._data.name} rows "
            f"in {len(self.groups):,} groups>"
        )

    def __str__(self) -> str:
        return format_posterior_summary(
            f"Posterior of {len(self):,} {self._data.name} rows",
            {"priors": f"one for each of {len(self.groups):,} groups"},
            self._data,
            self._take_first_rows,
        )

    def _repr_html_(self) -> str:
        return markup.format_notebook_summary(str(self))

    mean: Callable[..., Floats] = _delegate_to_groups("mean")
    sd: Callable[..., Floats] = _delegate_to_groups("sd")
    median: Callable[..., Floats] = _delegate_to_groups("median")
    quantile: Callable[..., Floats] = _delegate_to_groups("quantile")
    interval: Callable[..., tuple[Floats, Floats]] = _delegate_to_groups("interval")
    cdf: Callable[..., Floats] = _delegate_to_groups("cdf")
    sf: Callable[..., Floats] = _delegate_to_groups("sf")
    lfsr: Callable[..., Floats] = _delegate_to_groups("lfsr")
    lfdr: Callable[..., Floats] = _delegate_to_groups("lfdr")
    svalue: Callable[..., Floats] = _delegate_to_groups("svalue")
    qvalue: Callable[..., Floats] = _delegate_to_groups("qvalue")
    discoveries: Callable[..., Mask] = _delegate_to_groups("discoveries")
    exceeds: Callable[..., Floats] = _delegate_to_groups("exceeds")
    expected_loss: Callable[..., Floats] = _delegate_to_groups("expected_loss")
    decide: Callable[..., Mask] = _delegate_to_groups("decide")
    credibility: Callable[..., Floats] = _delegate_to_groups("credibility")
    ranks: Callable[..., Floats] = _delegate_to_groups("ranks")
    rank_interval: Callable[..., tuple[Floats, Floats]] = _delegate_to_groups("rank_interval")
    spread_matched: Callable[..., Floats] = _delegate_to_groups("spread_matched")
    columns: Callable[..., dict[str, Floats]] = _delegate_to_groups("columns")

    @functools.wraps(Posterior.to_frame)
    def to_frame(self, *args: Any, **kwargs: Any) -> Any:
        return build_frame(self.columns(*args, **kwargs), self._data)

    @functools.wraps(Posterior.sample)
    def sample(self, k: int, rng: Seed = None) -> Floats:
        # One generator serves all groups: a repeated seed would make their draws dependent.
        arguments = {"k": k, "rng": np.random.default_rng(rng)}
        return self._combine_results(self._iterate_results("sample", arguments))

    def top(self, k: int, *, by: str = "mean", ascending: bool = False) -> dict[Hashable, Indices]:
        """Select the best `k` rows of each group.

        Parameters
        ----------
        k : int
            The number of rows. A group with fewer rows that can be ranked gives all of them.
        by : {"mean", "rank", "probability"}, default "mean"
            The criterion, as in `Posterior.top`.
        ascending : bool, default False
            Whether the smallest theta is the best.

        Returns
        -------
        dict
            For each label, the indices in the input of the selected rows, best first.

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3)
        >>> pf.fit_groups(data, ["a", "b", "a", "b"], "normal").posterior().top(1)
        {'a': array([2]), 'b': array([3])}
        """
        selected = {}
        for label, posterior in self.groups.items():
            ranked_count = posterior.data.census["fitted"] + posterior.data.census["weightless"]
            count = min(k, ranked_count) if isinstance(k, int | np.integer) else k
            with attribute_errors_to_group(label):
                best = posterior.top(count, by=by, ascending=ascending)
            selected[label] = self.row_indices[label][best]
        return selected

    @functools.wraps(Posterior.estimate_total)
    def estimate_total(
        self,
        is_selected: ArrayLike | slice | None = None,
        level: float = 0.95,
        *,
        multipliers: ArrayLike | None = None,
        compound: bool = False,
    ) -> Total:
        selection = validate_multipliers(is_selected, multipliers, self._data)
        is_row_selected, row_multipliers = np.zeros(len(self), bool), np.zeros(len(self))
        is_row_selected[selection.indices] = True
        row_multipliers[selection.indices] = selection.multipliers
        parts, remaining_count = [], len(selection.indices)
        for label, posterior in self.groups.items():
            indices = self.row_indices[label]
            if (mask := is_row_selected[indices]).any():
                remaining_count -= int(mask.sum())
                with attribute_errors_to_group(label):
                    parts.append(
                        posterior.compute_total_sums(
                            mask, multipliers=row_multipliers[indices], compound=compound
                        )
                    )
        rows_without_prior = TotalSums(RowSums(missing_count=remaining_count), None, bool(compound))
        return combine_totals([*parts, rows_without_prior], level)

    def select_best(self, group_index: Any = None, *, ascending: bool = False) -> BestVariants:
        """Compare the rows that have the same label, as `Posterior.select_best` does.

        Parameters
        ----------
        group_index : array_like of shape (row_count,), optional
            The label of each row's comparison, whose rows may have different priors. The default
            is the groups of the fit.
        ascending : bool, default False
            Whether the smallest theta is best.

        Returns
        -------
        BestVariants

        Examples
        --------
        >>> import priorfit as pf
        >>> data = pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3)
        >>> pf.fit_groups(data, ["a", "b", "a", "b"], "normal").posterior().select_best().chosen
        {'a': 2, 'b': 3}
        """
        row_indices = list(self.row_indices.values())
        if group_index is None:
            groups = Groups(list(self.groups), np.full(len(self), NO_GROUP))
            for code, indices in enumerate(row_indices):
                groups.codes[indices] = code
        else:
            groups = encode_groups(group_index, self._data)
        sources = [posterior.source for posterior in self.groups.values()]
        competitors = Competitors(sources, row_indices, len(self))
        return select_best_variants(competitors, self._data, groups, ascending)

    def _take_first_rows(self, row_count: int) -> "GroupedPosterior":
        counts = {
            label: int(np.searchsorted(indices, row_count))
            for label, indices in self.row_indices.items()
        }
        # At least one group is needed to determine the type of each result.
        labels = [label for label, count in counts.items() if count] or list(counts)[:1]
        return GroupedPosterior(
            self._data.take(slice(row_count)),
            {label: self.groups[label].take(slice(counts[label])) for label in labels},
            {label: self.row_indices[label][: counts[label]] for label in labels},
        )

    def _iterate_results(
        self, method_name: str, arguments: dict[str, Any]
    ) -> Iterator[tuple[Indices, Any]]:
        """Yield each group's row indices and the result of its method."""
        per_row_arguments = {
            name: self._validate_per_row_argument(name, arguments[name])
            for name in _PER_ROW_PARAMETERS
            if np.ndim(arguments.get(name, 0))
        }
        for label, posterior in self.groups.items():
            indices = self.row_indices[label]
            selected = {name: values[indices] for name, values in per_row_arguments.items()}
            with attribute_errors_to_group(label):
                result = getattr(posterior, method_name)(**arguments | selected)
            yield indices, result

    def _validate_per_row_argument(self, name: str, values: Any) -> Any:
        if np.shape(values) != (len(self),):
            raise InputError(
                f"{name} must be one number or one for each of the {len(self):,} rows, "
                f"but has shape {np.shape(values)}"
            )
        validate_row_order(name, values, self._data)
        return np.asarray(values)

    def _combine_results(self, results: Iterator[tuple[Indices, Any]]) -> Any:
        """Scatter arrays, or tuples or dicts of arrays, along their last axis into input order."""
        outputs: dict[Any, Any] = {}
        for indices, result in results:
            arrays = result if isinstance(result, tuple) else [result]
            for key, values in result.items() if isinstance(result, dict) else enumerate(arrays):
                if key not in outputs:
                    fill_value = False if values.dtype == bool else np.nan
                    outputs[key] = np.full((*values.shape[:-1], len(self)), fill_value)
                outputs[key][..., indices] = values
        if isinstance(result, dict):
            return outputs
        return tuple(outputs.values()) if isinstance(result, tuple) else outputs[0]
