"""The tree of units and their ancestors, and the cells (a unit in one period) at its leaves."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from priorfit.design.combinations import encode_combinations
from priorfit.design.labels import MISSING_CODE, encode_labels
from priorfit.errors import InputError, RowError
from priorfit.models.units.batches import (
    Batch,
    ColumnNames,
    LabelColumn,
    convert_times,
    format_column,
)
from priorfit.numerics.arrays import Floats, Indices


@dataclass(frozen=True, eq=False)
class Level:
    """The nodes of one level, sorted by label or, if labels are local, by parent and label."""

    name: str
    #: The distinct labels.
    labels: list[Any]
    #: Each node's index in `labels`.
    label_codes: Indices
    #: Each node's index in the next level. It is 0, the root, in the outermost level.
    parents: Indices

    def __len__(self) -> int:
        return len(self.parents)

    @cached_property
    def _code_by_label(self) -> dict[Any, int]:
        return {label: code for code, label in enumerate(self.labels)}

    def get_label(self, node: int) -> Any:
        """Return the label of `node`."""
        return self.labels[self.label_codes[node]]

    def find_label_codes(self, column: LabelColumn) -> Indices:
        """Return each entry's index in `labels`, or -1 if its label is missing or unseen."""
        if column.labels == self.labels:
            return column.codes
        codes = [self._code_by_label.get(label, MISSING_CODE) for label in column.labels]
        if codes and max(codes) < 0:
            label = column.labels[0]
            if all(isinstance(label, str) != isinstance(other, str) for other in self.labels):
                raise InputError(
                    f"column {self.name!r} has labels such as {label!r}, but the model has labels "
                    f"such as {self.labels[0]!r}: convert them to the same type"
                )
        return np.array([*codes, MISSING_CODE])[column.codes]


@dataclass(frozen=True, eq=False)
class Hierarchy:
    """The levels, units first, and the cells, sorted by unit and time."""

    levels: tuple[Level, ...]
    #: Whether a label identifies a node only among the children of one parent.
    has_local_labels: bool
    cell_units: Indices
    #: The name of the time column. Without one, each unit has one cell.
    time_name: str | None
    #: The labels of the distinct periods, in increasing order, and each cell's index in them.
    periods: LabelColumn

    @cached_property
    def period_times(self) -> Floats:
        """The time of each period, as a number."""
        indices = np.arange(len(self.periods.labels))
        return convert_times(
            str(self.time_name), LabelColumn(self.periods.labels, indices), indices
        )

    @cached_property
    def cell_times(self) -> Floats:
        """The time of each cell, as a number."""
        return self.period_times[self.periods.codes]

    @cached_property
    def time_step(self) -> float:
        """The median interval between consecutive periods, to which the persistence refers."""
        return float(np.median(np.diff(self.period_times))) if len(self.period_times) > 1 else 1.0

    def find_nodes(self, batch: Batch) -> list[Indices]:
        """Return the node of each key of `batch` in each level, or -1 if it is not in the tree."""
        nodes: list[Indices] = []
        parents = np.zeros(len(batch.key_rows), np.intp)
        for level in reversed(self.levels):
            if level.name in batch.keys:
                codes = level.find_label_codes(batch.keys[level.name])
            elif self.has_local_labels:
                raise InputError(f"the table has no column {level.name!r}, which local labels need")
            else:
                codes = np.full(len(parents), MISSING_CODE)
            if self.has_local_labels:
                radix = len(level.labels)
                keys = np.where((codes < 0) | (parents < 0), MISSING_CODE, parents * radix + codes)
                codes = parents = _find_sorted(level.parents * radix + level.label_codes, keys)
            nodes.insert(0, codes)
        return nodes

    def validate_parents(self, batch: Batch, nodes: list[Indices]) -> None:
        """Raise if `batch` lists a node under another parent than the fitted one."""
        for level, parent_level, children, parents in zip(
            self.levels, self.levels[1:], nodes, nodes[1:], strict=False
        ):
            if (column := batch.keys.get(parent_level.name)) is None:
                continue
            expected = level.parents[children]
            conflicts = np.flatnonzero(
                (children >= 0) & (column.codes >= 0) & (parents != expected)
            )
            if len(conflicts):
                key = conflicts[batch.key_rows[conflicts].argmin()]
                raise RowError(
                    format_column(parent_level.name),
                    int(batch.key_rows[key]),
                    column.labels[column.codes[key]],
                    f"must be {parent_level.get_label(expected[key])!r} for {level.name} "
                    f"{level.get_label(children[key])!r}, as in the fitted table",
                )

    def find_next_cells(self, units: Indices, times: Floats) -> Indices:
        """Return the first cell, in their order, that is not before each unit and time."""
        radix = len(self.period_times) + 1
        keys = units * radix + np.searchsorted(self.period_times, times)
        return np.searchsorted(self.cell_units * radix + self.periods.codes, keys)

    def find_cells(self, batch: Batch) -> Indices:
        """Return the cell of each row of a fitted `batch`, or -1 if a label is missing."""
        cells = self.find_nodes(batch)[0]
        if self.time_name is not None:
            times = convert_times(self.time_name, batch.keys[self.time_name], batch.key_rows)
            cells = np.where(cells < 0, MISSING_CODE, self.find_next_cells(cells, times))
        is_incomplete = np.any([column.codes < 0 for column in batch.keys.values()], axis=0)
        return np.where(is_incomplete, MISSING_CODE, cells)[batch.key_codes]

    def get_ancestor_labels(self, nodes: Indices, depth: int = 0) -> dict[str, LabelColumn]:
        """Return the labels of the `nodes` of level `depth`, and those of their ancestors."""
        columns = {}
        for level in self.levels[depth:]:
            columns[level.name] = LabelColumn(level.labels, level.label_codes[nodes])
            nodes = level.parents[nodes]
        return columns

    def get_cell_labels(self) -> dict[str, LabelColumn]:
        """Return the labels of each cell's unit, ancestors and period."""
        columns = self.get_ancestor_labels(self.cell_units)
        return columns if self.time_name is None else {**columns, self.time_name: self.periods}


class HierarchyBuilder:
    """Collects the distinct keys of successive batches, in memory proportional to their number."""

    def __init__(self, names: ColumnNames, has_local_labels: bool) -> None:
        self._names, self._has_local_labels = names, has_local_labels
        self._code_by_label: dict[str, dict[Any, int]] = {name: {} for name in names.keys}
        # Each array has a row of label codes for each key column, then a row of table rows.
        self._blocks: list[Indices] = []

    def add_batch(self, batch: Batch) -> None:
        """Record the keys of `batch` that have no missing label."""
        if (time_name := self._names.time) is not None:
            convert_times(time_name, batch.keys[time_name], batch.key_rows)
        columns = []
        for name, known in self._code_by_label.items():
            labels, codes = batch.keys[name]
            global_codes = [known.setdefault(label, len(known)) for label in labels]
            columns.append(np.array([*global_codes, MISSING_CODE])[codes])
        block = np.array([*columns, batch.key_rows])
        self._blocks.append(block[:, (block >= 0).all(axis=0)])
        if sum(block.shape[1] for block in self._blocks[1:]) > self._blocks[0].shape[1]:
            self._merge_blocks()

    def build_hierarchy(self) -> Hierarchy:
        """Return the tree, or raise if a node is listed under two parents."""
        self._merge_blocks()
        *code_columns, rows = self._blocks[0]
        columns = {
            name: _sort_labels(list(known), codes)
            for (name, known), codes in zip(self._code_by_label.items(), code_columns, strict=True)
        }
        levels: list[Level] = []
        parents = np.zeros(len(rows), np.intp)
        for name in reversed(self._names.levels):
            labels, codes = columns[name]
            nodes, first_keys = encode_combinations(
                [parents, codes] if self._has_local_labels else [codes]
            )
            level = Level(name, labels, codes[first_keys], parents[first_keys])
            if len(conflicts := np.flatnonzero(level.parents[nodes] != parents)):
                key, first_key = conflicts[0], first_keys[nodes[conflicts[0]]]
                raise RowError(
                    format_column(levels[0].name),
                    int(rows[key]),
                    levels[0].get_label(parents[key]),
                    f"must have one value for each {name!r} (list within from the innermost level "
                    f"to the outermost, and set local_labels if labels repeat under different "
                    f"parents): label {labels[codes[key]]!r} is first under "
                    f"{levels[0].get_label(parents[first_key])!r}",
                )
            levels.insert(0, level)
            parents = nodes
        time_name = self._names.time
        labels, codes = ([0], np.zeros_like(rows)) if time_name is None else columns[time_name]
        first_keys = encode_combinations([parents, codes])[1]
        periods = LabelColumn(labels, codes[first_keys])
        hierarchy = Hierarchy(
            tuple(levels), self._has_local_labels, parents[first_keys], time_name, periods
        )
        if (np.diff(hierarchy.period_times) <= 0).any():
            raise InputError(f"column {time_name!r} must hold only numbers or only dates")
        return hierarchy

    def _merge_blocks(self) -> None:
        """Keep the first occurrence of each key, in the order of the table's rows."""
        keys = np.hstack(self._blocks)
        keys = keys[:, encode_combinations(list(keys[:-1]))[1]]
        self._blocks = [keys[:, np.argsort(keys[-1])]]


def _sort_labels(labels: list[Any], codes: Indices) -> LabelColumn:
    """Return the `labels` that occur in `codes`, sorted, with each entry's new code."""
    is_used = np.bincount(codes, minlength=len(labels)) > 0
    sorted_labels, ranks = encode_labels(np.fromiter(labels, object, len(labels))[is_used])
    return LabelColumn(sorted_labels, ranks[np.cumsum(is_used) - 1][codes])


def _find_sorted(sorted_keys: Indices, keys: Indices) -> Indices:
    indices = np.minimum(np.searchsorted(sorted_keys, keys), len(sorted_keys) - 1)
    return np.where(sorted_keys[indices] == keys, indices, MISSING_CODE)
