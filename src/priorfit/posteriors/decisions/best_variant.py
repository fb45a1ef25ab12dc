"""The choice of the best row in each group, with its probability and expected loss."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from priorfit import markup
from priorfit.data.base import Data, build_frame
from priorfit.design.labels import encode_labels
from priorfit.errors import InputError
from priorfit.numerics.arrays import Floats, Indices, Mask
from priorfit.posteriors.arguments import validate_row_order
from priorfit.posteriors.decisions.group_maxima import (
    NO_GROUP,
    Competitors,
    compute_group_maxima,
    find_group_leaders,
)

# A summary lists at most this many groups.
_DISPLAYED_GROUP_COUNT = 10


class Groups(NamedTuple):
    """The distinct labels, and each row's index into them, or -1 if it has no label."""

    labels: list[Any]
    codes: Indices


def encode_groups(group_index: Any, data: Data, name: str = "group_index") -> Groups:
    """Encode one label for each row of `data`. If `group_index` is None, all rows are group 0."""
    if group_index is None:
        return Groups([0], np.zeros(len(data), np.intp))
    labels, codes = encode_labels(group_index, name=name)
    if len(codes) != len(data):
        raise InputError(
            f"data has {len(data):,} rows but {name} has {len(codes):,}: "
            "their lengths must be the same"
        )
    validate_row_order(name, group_index, data)
    return Groups(labels, codes)


@markup.add_summary_display
@dataclass(frozen=True, eq=False)
class BestVariants:
    """The comparison of the rows in each group. `Posterior.select_best` returns it.

    Attributes
    ----------
    probability : ndarray of shape (row_count,)
        The probability that the row has the best theta of its group. Tied rows share it equally.
        For a row of frequency weight w, it is the probability that one of its w units is best.
    expected_loss : ndarray of shape (row_count,)
        The expected distance from the row's theta to the best theta of its group.
    is_chosen : ndarray of bool, of shape (row_count,)
        True for the row with the least expected loss, and so the best posterior mean, of its group.
        Among equal means it is the first. It need not be the row with the highest `probability`.
    labels : list
        The label of each group, in sorted order.
    chosen_indices : ndarray of int, of shape (group_count,)
        The index of each group's chosen row. It is -1 if no row competes, or if the choice is a
        control that has no row.

    Examples
    --------
    >>> import priorfit as pf
    >>> post = pf.posterior(pf.Normal([0.0, 2.0], se=1), pf.priors.Normal(0, 1))
    >>> post.select_best(["a", "a"]).chosen
    {'a': 1}
    """

    probability: Floats
    expected_loss: Floats
    is_chosen: Mask
    labels: list[Any]
    chosen_indices: Indices
    _data: Data

    @cached_property
    def chosen(self) -> dict[Hashable, int]:
        """The index of the chosen row, by the label of each group that has one."""
        pairs = zip(self.labels, self.chosen_indices.tolist(), strict=True)
        return {label: index for label, index in pairs if index >= 0}

    def columns(self) -> dict[str, Any]:
        """Return the results for each row by name.

        Returns
        -------
        dict of str to ndarray of shape (row_count,)

        Examples
        --------
        >>> import priorfit as pf
        >>> post = pf.posterior(pf.Normal([0.0, 2.0], se=1), pf.priors.Normal(0, 1))
        >>> list(post.select_best().columns())
        ['prob_best', 'best_loss', 'chosen']
        """
        return {
            "prob_best": self.probability,
            "best_loss": self.expected_loss,
            "chosen": self.is_chosen,
        }

    def to_frame(self) -> Any:
        """Return `columns` as a data frame.

        Returns
        -------
        pandas.DataFrame or polars.DataFrame
            pandas, with the index of the data, if they came from pandas.

        Examples
        --------
        >>> import priorfit as pf
        >>> post = pf.posterior(pf.Normal([0.0, 2.0], se=1), pf.priors.Normal(0, 1))
        >>> post.select_best().to_frame().shape
        (2, 3)
        """
        return build_frame(self.columns(), self._data)

    def __str__(self) -> str:
        indices, entries = self.chosen_indices[self.chosen_indices >= 0], {}
        if len(indices):
            probabilities = self.probability[indices]
            entries["mean P(best) of the chosen rows"] = f"{probabilities.mean():.3g}"
            entries["mean expected loss"] = f"{self.expected_loss[indices].mean():.4g}"
            if improbable_count := np.count_nonzero(probabilities < 0.5):
                entries["chosen with P(best) below 1/2"] = (
                    f"{improbable_count:,}: the choice has the least expected loss, but the "
                    "other rows together are more likely to be best"
                )
        if len(indices) < len(self.labels):
            entries["groups with no chosen row"] = f"{len(self.labels) - len(indices):,}"
        if excluded_count := np.count_nonzero(np.isnan(self.probability)):
            entries["rows that do not compete"] = f"{excluded_count:,}"
        groups = np.flatnonzero(self.chosen_indices >= 0)[:_DISPLAYED_GROUP_COUNT]
        if len(groups) < len(indices):
            entries["table"] = f"the first {len(groups)} groups; to_frame() gives every row"
        table = [
            (
                str(self.labels[group]),
                row,
                f"{self.probability[row]:.3f}",
                f"{self.expected_loss[row]:.4g}",
            )
            for group, row in zip(groups, indices.tolist(), strict=False)
        ]
        noun = "group" if len(self.labels) == 1 else "groups"
        return markup.format_summary(
            f"Best of {len(self.probability):,} rows in {len(self.labels):,} {noun}",
            entries,
            [("group", "chosen row", "P(best)", "expected loss"), *table] if table else (),
        )


def build_best_variants(
    data: Data,
    groups: Groups,
    scores: Floats,
    probabilities: Floats,
    expected_maxima: Floats,
    min_score: float = -np.inf,
) -> BestVariants:
    """Choose the row with the largest of `scores`, the signed posterior means, in each group.

    A row whose probability is NaN does not compete. `min_score` is that of a control without a row.
    """
    codes = np.where(np.isnan(probabilities), NO_GROUP, groups.codes)
    chosen_indices = find_group_leaders(scores, codes, len(groups.labels))
    maxima = np.append(np.fmax(expected_maxima, np.append(scores, np.nan)[chosen_indices]), np.nan)
    if min_score > -np.inf:
        chosen_indices[~(np.append(scores, np.nan)[chosen_indices] > min_score)] = -1
    is_chosen = np.zeros(len(data), bool)
    is_chosen[chosen_indices[chosen_indices >= 0]] = True
    with np.errstate(invalid="ignore"):
        losses = maxima[codes] - scores
    return BestVariants(
        np.clip(probabilities, 0, 1), losses, is_chosen, groups.labels, chosen_indices, data
    )


def select_best_variants(
    competitors: Competitors, data: Data, groups: Groups, ascending: bool
) -> BestVariants:
    """Compare the independent rows of each group. `data` holds all rows of `competitors`."""
    is_competing = np.zeros(len(data), bool)
    is_competing[data.get_fitted_mask()] = True
    codes = np.where(is_competing & ~np.isnan(competitors.means), groups.codes, NO_GROUP)
    sign, weights = -1 if ascending else 1, data.weights if "weights" in data.columns else None
    maxima = compute_group_maxima(competitors, codes, len(groups.labels), sign, weights=weights)
    return build_best_variants(data, groups, sign * competitors.means, *maxima)
