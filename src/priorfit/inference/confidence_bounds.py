"""`compute_confidence_bounds`: validation, special rows, and bounds for many rows at once."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from priorfit.data import Binomial, Data, Normal, Poisson
from priorfit.data.base import Kind
from priorfit.errors import InputError
from priorfit.fitting.model import require_fitted_rows
from priorfit.inference.confidence_set import ConfidenceSet
from priorfit.inference.row_bounds import compute_row_bounds
from priorfit.markup import add_summary_display, format_summary
from priorfit.numerics.arrays import Floats, Indices, iterate_blocks
from priorfit.parallel.blas import limit_blas_threads
from priorfit.posteriors.arguments import validate_data
from priorfit.validation import validate_choice, validate_number, validate_proportion

QUANTITIES = ("mean", "lfsr", "sf", "exceeds", "cdf")
# Up to this many distinct rows are solved one by one. More share a lattice of about this size.
_MAX_SOLVED_ROW_COUNT = 300
# The lattice has at most this many widths, spaced by about this much in their logarithm.
_MAX_WIDTH_COUNT, _LOG_WIDTH_SPACING = 6, 0.2
# Quantiles that place the lattice's nodes are computed from about this many rows.
_SAMPLE_SIZE = 100_000
# Enough rows to show what a result holds.
_MAX_PRINTED_ROW_COUNT = 10


@add_summary_display
class ConfidenceBounds(NamedTuple):
    """Result of `compute_confidence_bounds`.

    Attributes
    ----------
    lower, upper : ndarray of shape (row_count,)
        The bounds for each row.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Binomial([0, 1, 2], 2, weights=[300, 400, 300])
    >>> lower, upper = pf.compute_confidence_bounds(data)
    >>> (lower < upper).all().item()
    True
    """

    lower: Floats
    upper: Floats

    def __str__(self) -> str:
        rows = zip(range(_MAX_PRINTED_ROW_COUNT), self.lower, self.upper, strict=False)
        title = f"Confidence bounds for {len(self.lower):,} rows"
        return format_summary(title, table=[("row", "lower", "upper"), *rows])


def compute_confidence_bounds(
    data: Data,
    quantity: str = "mean",
    *,
    at: Data | None = None,
    level: float = 0.95,
    threshold: float | None = None,
) -> ConfidenceBounds:
    """Bound a posterior quantity over all priors that are consistent with the data.

    With probability `level`, the bounds contain the quantity under the true prior, for all rows
    and quantities at once. They are not intervals for a row's theta. Rows must be independent,
    and theta independent of their precision.

    Parameters
    ----------
    data : Normal, Poisson or Binomial
        The rows from which the prior is learned, with any frequency weights.
    quantity : {"mean", "lfsr", "sf", "exceeds", "cdf"}, default "mean"
        The posterior mean, the local false sign rate about `threshold`, the probability that theta
        is above `threshold` ("sf" and "exceeds"), or the probability that it is not ("cdf").
    at : Data, optional
        Rows with the likelihood of `data` at which to evaluate the quantity. The default is `data`.
        Above 300 distinct rows, each gets the envelope of the bounds at the adjacent nodes of a
        lattice, which is wider but takes a bounded time.
    level : float, default 0.95
        The confidence level.
    threshold : float, optional
        The value that a probability refers to. For normal data the default is 0.

    Returns
    -------
    ConfidenceBounds
        The arrays `lower` and `upper`, with NaN for a missing row. Where the data do not bound the
        quantity, a bound is the end of its range, which may be infinite.

    Raises
    ------
    InputError
        If the likelihood is not supported, or no prior is consistent with the data.

    Examples
    --------
    >>> import priorfit as pf
    >>> data = pf.Poisson(range(7), weights=[500, 250, 125, 63, 31, 16, 15])
    >>> lower, upper = pf.compute_confidence_bounds(data, "mean", at=pf.Poisson([0]))
    >>> lower.round(2), upper.round(2)
    (array([0.38]), array([0.66]))
    """
    at = data if at is None else at
    _validate_likelihoods(data, at)
    validate_choice("quantity", quantity, *QUANTITIES)
    level = validate_proportion("level", level, 0.95)
    threshold = _resolve_threshold(quantity, threshold, data)
    require_fitted_rows(data, data.census)
    kinds, bounds = at.row_kinds(), np.full((2, len(at)), np.nan)
    if (is_informative := kinds == Kind.INFORMATIVE).any():
        rows = at if is_informative.all() else at.take_informative(is_informative)
        with limit_blas_threads():
            bounds[:, is_informative] = _bound_rows(ConfidenceSet(data, level), rows, threshold)
    limits = data.support if threshold is None else (0.0, 1.0)
    bounds[:, kinds == Kind.UNINFORMATIVE] = np.array(limits)[:, None]
    if (is_exact := kinds == Kind.EXACT).any() and quantity != "lfsr":
        estimates = at.estimate()[is_exact]
        bounds[:, is_exact] = estimates if threshold is None else estimates > threshold
    lower, upper = bounds
    if quantity == "lfsr":
        return ConfidenceBounds(np.minimum(lower, 1 - upper), np.minimum(upper, 1 - lower))
    return ConfidenceBounds(*((1 - upper, 1 - lower) if quantity == "cdf" else bounds))


def _validate_likelihoods(data: Data, at: Data) -> None:
    validate_data(data)
    if data.name not in (Normal.name, Poisson.name, Binomial.name):
        raise InputError(
            f"confidence bounds need normal, Poisson or binomial data, but these are {data.name}"
        )
    if not isinstance(at, Data) or at.name != data.name:
        raise InputError(
            f"at must be {data.name} data, as in at=pf.{type(data).__name__}(...), but it is "
            f"{at!r:.60}"
        )


def _resolve_threshold(quantity: str, threshold: float | None, data: Data) -> float | None:
    if quantity == "mean":
        if threshold is not None:
            raise InputError('threshold is for a probability, so it does not go with "mean"')
        return None
    if threshold is None and (threshold := data.default_null) is None:
        raise InputError(f"{data.name} data have no natural threshold: pass threshold=")
    low, high = data.support
    if not low <= validate_number("threshold", threshold) <= high:
        raise InputError(f"threshold must be from {low:g} to {high:g}, but it is {threshold}")
    return float(threshold)


def _bound_rows(confidence_set: ConfidenceSet, rows: Data, threshold: float | None) -> Floats:
    """Return the bounds of informative rows, of shape (2, row_count)."""
    estimates, widths = rows.estimate(), np.broadcast_to(rows.width(), len(rows))

    def solve_row(estimate: float, width: float, *sides: int) -> list[float]:
        row = rows.from_estimates(np.array([estimate]), np.array(width))
        return compute_row_bounds(confidence_set, row, threshold, sides)

    if (distinct := _find_distinct_rows(estimates, widths)) is not None:
        keys, indices = distinct
        confidence_set.count_cells(rows.stabilise(keys.real), keys.imag)
        return np.array([solve_row(key.real, key.imag, 1, -1) for key in keys]).T[:, indices]

    # The likelihoods have monotone ratios, so under every prior the quantity increases with the
    # estimate. Between two widths it is taken to lie within the range of its values at them.
    log_range = np.log(widths.max() / widths.min())
    width_count = min(int(np.ceil(log_range / _LOG_WIDTH_SPACING)) + 1, _MAX_WIDTH_COUNT)
    width_nodes = _place_nodes(widths, width_count, np.log)
    nodes = _place_nodes(estimates, _MAX_SOLVED_ROW_COUNT // len(width_nodes), rows.stabilise)
    confidence_set.count_cells(
        np.repeat(rows.stabilise(nodes), len(width_nodes)), np.tile(width_nodes, len(nodes))
    )
    lattice = np.full((2, len(nodes) * len(width_nodes)), np.nan)
    bounds = np.empty((2, len(rows)))
    for block in iterate_blocks(len(rows)):
        neighbours = _find_neighbours(nodes, estimates[block])
        width_neighbours = _find_neighbours(width_nodes, widths[block])
        for end, side in enumerate((1, -1)):
            indices = neighbours[end] * len(width_nodes) + width_neighbours
            for index in np.unique(indices[np.isnan(lattice[end, indices])]):
                node_index, width_index = divmod(index, len(width_nodes))
                [lattice[end, index]] = solve_row(nodes[node_index], width_nodes[width_index], side)
            bounds[end, block] = side * (side * lattice[end, indices]).min(axis=0)
    return bounds


def _find_distinct_rows(
    estimates: Floats, widths: Floats
) -> tuple[NDArray[np.complex128], Indices] | None:
    """Return the distinct rows as complex numbers and each row's index, unless they are many."""
    keys = np.zeros(0, complex)
    for block in iterate_blocks(len(estimates)):
        keys = np.union1d(keys, estimates[block] + 1j * widths[block])
        if len(keys) > _MAX_SOLVED_ROW_COUNT:
            return None
    return keys, np.searchsorted(keys, estimates + 1j * widths)


def _place_nodes(values: Floats, count: int, transform: Callable[[Floats], Floats]) -> Floats:
    """Select up to `count` of `values`, evenly spaced in the sum of their rank and their size."""
    ordered = np.sort(values)
    sample = np.append(ordered[:: len(values) // _SAMPLE_SIZE + 1], ordered[-1])
    if len(distinct := np.unique(sample)) <= count:
        return distinct
    sizes = transform(sample)
    # Capping the gaps keeps a few outliers from taking the nodes.
    gaps = np.minimum(np.diff(sizes, prepend=sizes[0]), np.ptp(sizes) / count)
    positions = np.cumsum(gaps) / max(gaps.sum(), np.finfo(float).tiny)
    positions += np.linspace(0, 1, len(sample))
    indices = np.searchsorted(positions, np.linspace(0, positions[-1], count))
    return np.unique(sample[indices])


def _find_neighbours(nodes: Floats, values: Floats) -> Indices:
    """Return the indices of the last node at or below each value, and the first at or above it."""
    above = np.searchsorted(nodes, values)
    return np.array([above - (nodes[above] > values), above])
