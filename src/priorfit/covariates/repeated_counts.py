"""Interpolation over the prior's shift and log scale factor, for counts that repeat.

Rows with the same count, and the same exposure or trials, differ only in those two parameters.
Their outputs are smooth in both, so Chebyshev patches serve each large group of such rows.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from priorfit.covariates.transform import LocationScaleTransform
from priorfit.data import Data
from priorfit.numerics.arrays import Floats, Indices, find_run_starts
from priorfit.numerics.interpolation import (
    MAX_PATCH_COUNT,
    ChebyshevInterpolator,
    PatchSettings,
    compute_cell_indices,
)
from priorfit.numerics.links import IDENTITY_LINK, Link
from priorfit.posteriors.evaluator import InterpolationScale
from priorfit.posteriors.lookup_tables import (
    are_lookup_tables_enabled,
    compute_error_unit,
    convert_from_table_scale,
    convert_to_table_scale,
)

# With fewer rows, grouping them and fitting the patches costs more than it saves.
_MIN_ROW_COUNT = 20_000
# Nodes along the shift and the log scale factor, where each varies. Unless the degree is prime, the
# last terms of a series can vanish for an output that increases in integer steps.
_NODE_COUNTS = 18, 8
# The number of last Chebyshev terms that make up the error estimate.
_ERROR_TERM_COUNT = 3
# A group is interpolated if it has this many rows per node. Each bisection multiplies that by the
# growth factor, so that refinement ends early where nothing is smooth.
_MIN_ROWS_PER_NODE, _GROWTH_FACTOR = 2, 1.45
# Absolute tolerances, in standard errors or in a logarithm, for the sum over both axes.
_TOLERANCES = {"theta": 1e-5, "probability": 5e-5, "log": 1e-5}
# The rate of a rare event can be far below a row's standard error, so the unit of a tolerance for
# theta is at most this multiple of the output itself, plus a floor that accepts an output of 0.
_MAX_RELATIVE_UNIT, _MIN_UNIT = 10, 1e-200
# The grid has at most one cell for this many rows, and this many cells per group, to bound memory.
_ROWS_PER_CELL, _MAX_GROUP_CELLS = 4, 4096
# The relative margin that keeps a group's largest coordinate inside its last cell.
_EDGE_MARGIN = 1e-9


#: Maps informative rows and their transform to outputs of shape (output_count, row_count).
TransformFunction = Callable[[Data, LocationScaleTransform], Floats]


def can_interpolate_repeats(link: Link, row_count: int) -> bool:
    """Return whether grouping saves time for `row_count` rows whose priors vary under `link`."""
    return link is not IDENTITY_LINK and row_count >= _MIN_ROW_COUNT and are_lookup_tables_enabled()


def evaluate_with_repeated_counts(
    data: Data,
    transform: LocationScaleTransform,
    compute_values: TransformFunction,
    scale: InterpolationScale,
) -> Floats:
    """Return ``compute_values(data, transform)``, interpolated wherever counts repeat enough."""
    result = interpolate_repeated_counts(data, transform, compute_values, scale)
    if result is None:
        return compute_values(data, transform)
    values, remaining_indices = result
    if len(remaining_indices):
        values[:, remaining_indices] = compute_values(
            data.take(remaining_indices), transform.take(remaining_indices)
        )
    return values


def interpolate_repeated_counts(
    data: Data,
    transform: LocationScaleTransform,
    compute_values: TransformFunction,
    scale: InterpolationScale,
) -> tuple[Floats, Indices] | None:
    """Interpolate the outputs of the rows that belong to large groups of equal counts.

    Parameters
    ----------
    data : Data
        Informative rows.
    transform : LocationScaleTransform
        Each row's shift and scale factor.
    compute_values : callable
        Gives the exact outputs at the nodes.
    scale : {"theta", "probability", "log"}
        The kind of the outputs.

    Returns
    -------
    (ndarray of shape (output_count, row_count), ndarray of int) or None
        The outputs, and the indices of the rows whose outputs are still unspecified. None if no row
        was interpolated.
    """
    if not can_interpolate_repeats(transform.link, len(data)):
        return None
    axes = [
        np.broadcast_to(v, len(data)) for v in (transform.shift, np.log(transform.scale_factor))
    ]
    a_nodes, b_nodes = (n if np.ptp(v) else 1 for n, v in zip(_NODE_COUNTS, axes, strict=True))
    min_group_size = _MIN_ROWS_PER_NODE * a_nodes * b_nodes
    order, sizes = _group_equal_rows(data, min_group_size)
    if not len(sizes):
        return None
    # Each group is one initial patch. The groups lie side by side along the first axis.
    a_cells, b_cells = _choose_patch_shape(len(order) / len(sizes), a_nodes > 1, b_nodes > 1)
    a, shift_origins, shift_steps = _scale_to_cells(axes[0][order], sizes, a_cells)
    b, log_scale_origins, log_scale_steps = _scale_to_cells(axes[1][order], sizes, b_cells)
    a += np.repeat(a_cells * np.arange(len(sizes)), sizes)
    group_rows = data.take(order[np.cumsum(sizes) - sizes])
    u = group_rows.stabilise(group_rows.estimate())
    group_units = compute_error_unit(group_rows, u, group_rows.width(), scale)
    axis_tolerance = _TOLERANCES[scale] / (2 if min(a_nodes, b_nodes) > 1 else 1)

    def sample_nodes(a: Floats, b: Floats) -> tuple[Floats, Floats]:
        # The upper edge of a patch belongs to the group of its first node.
        groups = np.repeat((a[:, 0] // a_cells).astype(np.intp), a.shape[1])
        shift = shift_origins[groups] + (a.ravel() - a_cells * groups) * shift_steps[groups]
        scale_factor = np.exp(log_scale_origins[groups] + b.ravel() * log_scale_steps[groups])
        node_transform = replace(transform, shift=shift, scale_factor=scale_factor)
        values = compute_values(group_rows.take(groups), node_transform)
        units = group_units[groups]
        if scale == "theta":
            units = np.minimum(units, _MAX_RELATIVE_UNIT * np.abs(values) + _MIN_UNIT)
        return convert_to_table_scale(values, scale), axis_tolerance * units

    cell_count = len(sizes) * a_cells * b_cells
    row_counts = np.bincount(compute_cell_indices(a, b, b_cells), minlength=cell_count)
    settings = PatchSettings(
        (a_cells, b_cells), (a_nodes, b_nodes), _ERROR_TERM_COUNT, min_group_size, _GROWTH_FACTOR
    )
    interpolator = ChebyshevInterpolator(sample_nodes, row_counts.reshape(-1, b_cells), settings)
    if not interpolator.patch_count:
        return None
    sorted_values = np.zeros((interpolator.function_count, len(order)))
    is_remaining = np.ones(len(data), bool)
    is_remaining[order] = False
    is_remaining[order[interpolator.fill_values([a, b], sorted_values)]] = True
    convert_from_table_scale(sorted_values, scale)
    values = np.empty((len(sorted_values), len(data)))
    for output, sorted_output in zip(values, sorted_values, strict=True):
        output[order] = sorted_output
    return values, np.flatnonzero(is_remaining)


def _group_equal_rows(data: Data, min_size: int) -> tuple[Indices, Indices]:
    """Return the row indices of the groups of at least `min_size` equal rows, and their sizes."""
    counts, widths = np.broadcast_arrays(data.get_observations(), data.width())
    # Sorting by any one function of both brings equal rows together. Unequal rows with the same key
    # only split their groups, which costs time and no accuracy.
    keys, sort_key = [counts, widths], counts + np.pi * np.log(widths)
    if (shapes := data.shape()) is not None and shapes.ndim:
        keys.append(shapes)
        sort_key += np.e * np.log1p(shapes)
    order = np.argsort(sort_key)
    sizes = np.diff(find_run_starts(*(key[order] for key in keys)), append=len(order))
    is_selected = sizes >= min_size
    if np.count_nonzero(is_selected) > MAX_PATCH_COUNT // 2:
        is_selected[np.argsort(sizes)[: -(MAX_PATCH_COUNT // 2)]] = False
    return order[np.repeat(is_selected, sizes)], sizes[is_selected]


def _choose_patch_shape(mean_size: float, has_shift: bool, has_scale: bool) -> tuple[int, int]:
    """Return a group's cell counts along the shift and the scale: powers of 2, or 1 if constant."""
    exponent = int(np.log2(np.clip(mean_size / _ROWS_PER_CELL, 1, _MAX_GROUP_CELLS)))
    scale_exponent = (exponent // 2 if has_shift else exponent) if has_scale else 0
    return 2 ** (exponent - scale_exponent) if has_shift else 1, 2**scale_exponent


def _scale_to_cells(
    values: Floats, sizes: Indices, cell_count: int
) -> tuple[Floats, Floats, Floats]:
    """Map each group of `values` to [0, `cell_count`). Also return each one's origin and step."""
    starts = np.cumsum(sizes) - sizes
    origins = np.minimum.reduceat(values, starts)
    steps = (np.maximum.reduceat(values, starts) - origins) * ((1 + _EDGE_MARGIN) / cell_count)
    values -= np.repeat(origins, sizes)
    values /= np.repeat(steps + (steps == 0), sizes)
    return values, origins, steps
