"""Totals and the best row of each group, for Dask data."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from priorfit.data import Data
from priorfit.data.dask_data import DaskData, has_dask_collection
from priorfit.errors import InputError
from priorfit.parallel import reduce_tree
from priorfit.posteriors.decisions.best_variant import BestVariants
from priorfit.posteriors.decisions.totals import Total, TotalSums
from priorfit.posteriors.evaluator import compute_interval_probabilities
from priorfit.posteriors.summaries import Posterior


def estimate_dask_total(
    data: DaskData,
    build_posterior: Callable[[Data], Posterior],
    is_selected: Any,
    level: float,
    multipliers: Any,
    compound: bool,
) -> Total:
    """Compute `Posterior.estimate_total` one partition at a time.

    `is_selected` is None or a mask. It and `multipliers` may be Dask collections.
    """
    from dask import delayed

    compute_interval_probabilities(level)
    if is_selected is not None and not has_dask_collection([is_selected]):
        is_selected = np.asarray(is_selected)
    if is_selected is not None and (is_selected.dtype != bool or is_selected.ndim != 1):
        raise InputError("for Dask data, is_selected must be a boolean for each row")

    def compute_sums(rows: Data, mask: Any, factors: Any) -> TotalSums:
        return build_posterior(rows).compute_total_sums(
            mask, multipliers=factors, compound=compound
        )

    partitions = data.map_partitions(lambda rows, _: rows)
    masks = _split_column("is_selected", is_selected, data)
    factors = _split_column("multipliers", multipliers, data)
    sums = map(delayed(compute_sums), partitions, masks, factors)
    add_sums = delayed(functools.partial(functools.reduce, operator.add))
    total: TotalSums = reduce_tree(sums, add_sums).compute()
    return total.estimate_total(level)


def select_dask_best(
    data: DaskData, build_posterior: Callable[[Data], Posterior], group_index: Any, ascending: bool
) -> BestVariants:
    """Compute `Posterior.select_best`. A group may span partitions, so the rows are collected."""
    import dask

    parts = dask.compute(*data.map_partitions(lambda rows, _: rows))
    if has_dask_collection([group_index]):
        group_index = group_index.compute()
    columns = {
        name: np.concatenate([np.broadcast_to(part.columns[name], len(part)) for part in parts])
        for name in parts[0].columns
    }
    columns |= {name: parts[0].columns[name] for name in parts[0].settings}
    rows = parts[0].from_validated_columns(columns.pop("weights", None), **columns)
    rows.is_all_informative = all(part.is_all_informative for part in parts)
    if parts[0].index is not None:
        rows.index = parts[0].index.append([part.index for part in parts[1:]])
    return build_posterior(rows).select_best(group_index, ascending=ascending)


def _split_column(name: str, values: Any, data: DaskData) -> list[Any]:
    """Return the values of each partition of `data`. None or a scalar applies to all of them."""
    import dask.array as da

    sizes = data.partition_sizes
    if not has_dask_collection([values]) and not np.ndim(values):
        return [values] * len(sizes)
    array = values.values if hasattr(values, "divisions") else da.asarray(values)
    if not np.isnan(sum(sizes) + array.size):
        if array.shape != (sum(sizes),):
            raise InputError(
                f"{name} must have a value for each of the {sum(sizes):,} rows, "
                f"but has shape {array.shape}"
            )
        array = array.rechunk((sizes,))
    elif array.npartitions != len(sizes):
        raise InputError(
            f"data has {len(sizes):,} partitions but {name} has {array.npartitions:,}: "
            "derive it from the same Dask frame"
        )
    return list(array.to_delayed(optimize_graph=False))
