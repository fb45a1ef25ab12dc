"""Gauss quadrature, and the polynomials that interpolate a function on Gauss-Legendre panels."""

from functools import cache

import numpy as np
from numpy.polynomial import legendre

from priorfit.numerics.arrays import Floats, Indices, RowSelector
from priorfit.numerics.roots import MonotoneFunction, find_first_roots

#: Nodes on each panel of an adaptive rule.
LEGENDRE_ORDER = 16
# Floor on a Lanczos norm, which is 0 for a measure with fewer atoms than nodes.
_MIN_NORM = 1e-150
# For fewer polynomials, the many small steps of Horner's rule cost more than a Vandermonde matrix.
_MIN_HORNER_COUNT = 256
# Tolerance of `solve_polynomials`, relative to the level.
_ROOT_TOLERANCE = 1e-8
# The grid on which a root is bracketed, and the powers of its points.
_ROOT_GRID = np.linspace(-1, 1, 17)
_ROOT_GRID_POWERS = np.vander(_ROOT_GRID, LEGENDRE_ORDER + 1, increasing=True)


@cache
def compute_legendre_rule(order: int) -> tuple[Floats, Floats]:
    """Return the Gauss-Legendre nodes and weights on [0, 1]."""
    nodes, weights = legendre.leggauss(order)
    return (nodes + 1) / 2, weights / 2


LEGENDRE_NODES, LEGENDRE_WEIGHTS = compute_legendre_rule(LEGENDRE_ORDER)
#: Maps values at the nodes to a Legendre series on [-1, 1].
VALUES_TO_SERIES = np.linalg.inv(legendre.legvander(2 * LEGENDRE_NODES - 1, LEGENDRE_ORDER - 1))
#: Maps that series to monomial coefficients.
SERIES_TO_MONOMIALS = np.transpose(
    [
        np.pad(legendre.leg2poly(np.eye(k + 1)[k]), (0, LEGENDRE_ORDER - 1 - k))
        for k in range(LEGENDRE_ORDER)
    ]
)


def _build_antiderivative_matrix() -> Floats:
    monomials = SERIES_TO_MONOMIALS / np.arange(1, LEGENDRE_ORDER + 1)[:, None] / 2
    constant_term = (-1.0) ** np.arange(LEGENDRE_ORDER) @ monomials
    return np.vstack([constant_term, monomials]) @ VALUES_TO_SERIES


# These map values at the nodes to the monomial coefficients of the integral from each end.
_LEFT_ANTIDERIVATIVE = _build_antiderivative_matrix()
_RIGHT_ANTIDERIVATIVE = _LEFT_ANTIDERIVATIVE[:, ::-1].copy()


def compute_panel_nodes(left: Floats, right: Floats) -> Floats:
    """Return the nodes of each panel, of shape (LEGENDRE_ORDER, panel_count)."""
    nodes = LEGENDRE_NODES[:, None] * (right - left)
    nodes += left
    return nodes


def estimate_interpolation_error(values: Floats) -> Floats:
    """Estimate each panel's interpolation error by the last two terms of its Legendre series."""
    return np.abs(VALUES_TO_SERIES[-2:] @ values).sum(axis=0)


def subdivide_panels(
    left: Floats, right: Floats, subpanel_count: int
) -> tuple[Indices, Floats, Floats]:
    """Split each panel equally. Return each subpanel's parent index and its ends, in order."""
    edges = left[:, None] + (right - left)[:, None] * (
        np.arange(subpanel_count + 1) / subpanel_count
    )
    edges[:, -1] = right
    return (
        np.repeat(np.arange(len(left)), subpanel_count),
        edges[:, :-1].ravel(),
        edges[:, 1:].ravel(),
    )


def compute_gauss_rules(
    measure_indices: Indices, points: Floats, masses: Floats, measure_count: int, order: int
) -> tuple[Floats, Floats]:
    """Compute the Gauss rule of each discrete measure, which keeps its first 2 * `order` moments.

    Column j of `points` and `masses` belongs to measure ``measure_indices[j]``. Return nodes and
    weights of shape (order, measure_count). A measure without mass gets weights of 0.
    """

    def compute_inner_products(a: Floats, b: Floats) -> Floats:
        return np.bincount(measure_indices, np.einsum("kn,kn->n", a, b), measure_count).astype(
            float, copy=False
        )

    # Lanczos's recurrence, which unlike moments stays accurate for a concentrated measure.
    jacobi, previous, current = (
        np.zeros((measure_count, order, order)),
        np.zeros(()),
        np.sqrt(masses),
    )
    totals = compute_inner_products(current, current)
    for k in range(order):
        norm = np.sqrt(compute_inner_products(current, current))
        current /= np.maximum(norm, _MIN_NORM)[measure_indices]
        next_vector = points * current
        jacobi[:, k, k] = centre = compute_inner_products(next_vector, current)
        next_vector -= centre[measure_indices] * current
        if k:
            jacobi[:, k, k - 1] = norm
            next_vector -= norm[measure_indices] * previous
        previous, current = current, next_vector
    nodes, vectors = np.linalg.eigh(jacobi)
    return nodes.T, vectors[:, 0].T ** 2 * totals


def compute_antiderivative(values: Floats, from_right: bool) -> Floats:
    """Integrate the interpolant of `values` from one end of a panel of length 1.

    Return the monomial coefficients in x, which runs from -1 at that end to 1 at the other.
    """
    return (_RIGHT_ANTIDERIVATIVE if from_right else _LEFT_ANTIDERIVATIVE) @ values


def evaluate_polynomials(coefficients: Floats, x: Floats) -> Floats:
    """Evaluate the polynomial in each column of `coefficients` at the matching entry of `x`."""
    if len(x) < _MIN_HORNER_COUNT:
        return np.einsum("kn,nk->n", coefficients, np.vander(x, len(coefficients), increasing=True))
    total = coefficients[-1] * x
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    return total + coefficients[0]


def solve_polynomials(coefficients: Floats, level: Floats) -> tuple[Floats, Floats]:
    """Return the x in [-1, 1] where each increasing polynomial reaches `level`, and its slope."""
    coefficients = coefficients / level
    coefficients[0] -= 1
    derivatives = coefficients[1:] * np.arange(1.0, len(coefficients))[:, None]

    def build_residual_function(indices: RowSelector) -> MonotoneFunction:
        subset, subset_derivatives = coefficients[:, indices], derivatives[:, indices]
        return lambda x: (
            evaluate_polynomials(subset, x),
            evaluate_polynomials(subset_derivatives, x),
        )

    ones = np.ones(len(level))
    x = find_first_roots(
        build_residual_function(slice(None)),
        -ones,
        ones,
        _estimate_roots(coefficients),
        _ROOT_TOLERANCE,
        build_residual_function,
    )
    return x, evaluate_polynomials(derivatives, x) * level


def _estimate_roots(coefficients: Floats) -> Floats:
    """Return the secant root in the cell of `_ROOT_GRID` where each polynomial changes sign."""
    values, columns = _ROOT_GRID_POWERS @ coefficients, np.arange(coefficients.shape[1])
    cell = np.count_nonzero(values[1:-1] < 0, axis=0)
    left_values, right_values = values[cell, columns], values[cell + 1, columns]
    fraction = np.divide(
        left_values,
        left_values - right_values,
        out=np.zeros(len(cell)),
        where=left_values < right_values,
    )
    return _ROOT_GRID[cell] + fraction * (_ROOT_GRID[1] - _ROOT_GRID[0])
