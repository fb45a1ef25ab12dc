"""Linear and natural cubic splines."""

import numpy as np

from priorfit.numerics.arrays import Floats, Indices


def build_natural_spline_basis(points: Floats, df: int) -> Floats:
    """Return `df` columns that, with a constant, span the natural cubic splines on sorted `points`.

    The knots are at equally spaced quantiles of `points`. The columns are the B-splines after the
    first, rotated by the Householder reflections that isolate the second derivatives at the two
    ends. A penalty on coefficients depends on that choice, which is the one that R's `ns` makes.
    """
    points = (points - points[0]) / (points[-1] - points[0])
    knots = np.pad(np.quantile(points, np.linspace(0, 1, df + 1)), 3, mode="edge")
    end_curvatures = _evaluate_b_splines(np.array([0.0, 1.0]), knots, derivative_order=2)[:, 1:]
    rotation = np.linalg.qr(end_curvatures.T, mode="complete").Q
    return _evaluate_b_splines(points, knots)[:, 1:] @ rotation[:, 2:]


def locate_between_knots(points: Floats, knots: Floats) -> tuple[Indices, Floats]:
    """Return each point's interval index and its fraction of that interval, clipped to [0, 1]."""
    indices = np.searchsorted(knots[1:-1], points, side="right")
    return indices, (np.clip(points, knots[0], knots[-1]) - knots[indices]) / np.diff(knots)[
        indices
    ]


def _evaluate_b_splines(points: Floats, knots: Floats, derivative_order: int = 0) -> Floats:
    """Evaluate cubic B-splines by the Cox-de Boor recurrence, as (point_count, spline_count)."""
    interval_indices = np.searchsorted(knots[:-4], points, side="right") - 1
    values = np.eye(len(knots) - 1)[interval_indices]
    for degree in (1, 2, 3):
        spans = knots[degree:] - knots[:-degree]
        values = values / np.where(spans > 0, spans, np.inf)
        if degree > 3 - derivative_order:
            values = degree * (values[:, :-1] - values[:, 1:])
        else:
            left_distances = points[:, None] - knots[: -degree - 1]
            right_distances = knots[degree + 1 :] - points[:, None]
            values = left_distances * values[:, :-1] + right_distances * values[:, 1:]
    return values
