"""Pointwise and worst-case risk of any separable rule, by adaptive quadrature."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.polynomial import legendre
from numpy.typing import ArrayLike

from priorfit.data import Normal
from priorfit.errors import InputError
from priorfit.markup import add_summary_display
from priorfit.minimax.risk_curve import NOISE_RADIUS, RiskCurve
from priorfit.numerics.arrays import Floats, Mask, iterate_blocks
from priorfit.numerics.quadrature import (
    LEGENDRE_NODES,
    LEGENDRE_ORDER,
    LEGENDRE_WEIGHTS,
    VALUES_TO_SERIES,
    compute_panel_nodes,
    estimate_interpolation_error,
    subdivide_panels,
)
from priorfit.rules import RowRule, resolve
from priorfit.rules.base import compute_rule_estimates
from priorfit.validation import (
    validate_float_array,
    validate_integer,
    validate_noise_sd,
    validate_range,
    validate_sides,
)

# Limit on abs(theta), in standard errors. Floats there resolve the noise to about 1e-7.
_MAX_THETA = 1e9
# The normal density underflows beyond this many standard errors.
_UNDERFLOW_RADIUS = 38.0
# A risk outside this range can be dominated by noise beyond `NOISE_RADIUS`, and is recomputed.
_MIN_TYPICAL_RISK, _MAX_TYPICAL_RISK = 1e-3, 1e12
# Values of theta per adaptive quadrature, and per interpolation. They bound temporary memory.
_INTEGRATION_BLOCK_SIZE, _INTERPOLATION_BLOCK_SIZE = 1024, 4096

# For a black-box rule, every theta up to the first limit is searched, and windows up to the second.
_DENSE_SEARCH_LIMIT, _SEARCH_LIMIT = 50.0, 1e6
# Number of geometrically spaced windows between the two limits.
_WINDOW_COUNT = 8
# Points below and above `_DENSE_SEARCH_LIMIT` at which a black-box rule's bias and sign are probed.
_LINEAR_PROBE_COUNT, _GEOMETRIC_PROBE_COUNT = 500, 4000
# The risk is taken as unbounded if it grows by this factor in the last decade of the search.
_MIN_GROWTH_FACTOR = 1.01
# Risks within this relative difference are equal up to rounding error.
_TIE_TOLERANCE = 1e-12

# Subpanels into which a panel is split when no polynomial fits the rule on it.
_SUBPANEL_COUNT = 8
# Accepted quadrature error per panel, relative to the magnitude of z and of the estimates.
_PANEL_TOLERANCE = 1e-13
# Relative noise of a rule that is interpolated from tables, or computed in single precision.
_NOISE_TOLERANCE = 1e-5
# Limit on the additional panels in one refinement level. It bounds time and memory.
_MAX_PANEL_COUNT = 200_000
# A panel's ends are sampled this far inside it, relative to z: a few units in the last place.
_RELATIVE_INSET = 1e-15
# Panels narrower than this many insets are near the resolution of floats, and are not split.
_MIN_WIDTH_IN_INSETS = 100
# Estimates above this many standard errors count as overflow, since the risk squares them.
_MAX_ESTIMATE = 1e100
# Growth of the estimates under refinement that indicates a pole. Refinement approaches a pole by
# a factor of about 1e12, and abs(z)**-0.5 is the weakest pole that is not square-integrable.
_POLE_GROWTH_FACTOR = 1e6
# Maps the values at a panel's nodes to their interpolant's values at its two ends.
_VALUES_TO_ENDPOINTS = legendre.legvander([-1.0, 1.0], LEGENDRE_ORDER - 1) @ VALUES_TO_SERIES


class RuleOverflowError(InputError):
    """The rule's estimates are too large to square."""


class RulePoleError(InputError):
    """The rule has a pole that makes its risk infinite at every theta."""


@add_summary_display
@dataclass(frozen=True)
class WorstCase:
    """Result of `max_risk`.

    Attributes
    ----------
    value : float
        Worst-case risk per coordinate, ``(1 - eps) * at_zero + eps * highest``.
    at_zero, highest : float
        The risk at theta = 0, and the supremum of the risk.
    theta : float
        Location of the supremum. It is infinite if the risk is unbounded or only tends to it.
    searched : tuple of float
        The range of theta that was searched.
    """

    value: float
    at_zero: float
    highest: float
    theta: float
    searched: tuple[float, float]

    def __float__(self) -> float:
        return self.value

    def __str__(self) -> str:
        return (
            f"worst-case risk {self.value:.8g}: {self.at_zero:.6g} at 0 and {self.highest:.6g} at "
            f"theta = {self.theta:.6g}, searched from {self.searched[0]:g} to {self.searched[1]:g}"
        )


def risk(rule: Any, theta: ArrayLike, *, se: float = 1.0) -> Floats:
    """Compute a rule's mean squared error at each theta, for x ~ N(theta, se**2).

    Adaptive quadrature locates the rule's discontinuities, so they do not reduce accuracy.

    Parameters
    ----------
    rule : callable, Fit or Prior
        A separable rule, such as any function of `pf.Normal` data that acts row by row. A fit or
        a prior gives its posterior mean.
    theta : float or array_like
        True values, within 1e9 standard errors of 0.
    se : float, default 1.0
        Standard error of x.

    Returns
    -------
    float or ndarray
        The risk, in the shape of `theta`. It is infinite if the rule has a pole.

    Raises
    ------
    InputError
        If the rule is not separable, or its estimates overflow.

    Examples
    --------
    >>> import priorfit as pf
    >>> risk(pf.rules.soft(2.0), [0, 100]).round(4)
    array([0.0115, 5.    ])
    >>> float(risk(lambda data: data.x / 2, 2.0).round(10))
    1.25
    """
    se = validate_noise_sd(se, "se")
    values = validate_float_array("theta", theta)
    for invalid in values[~(np.abs(values) <= _MAX_THETA * se)][:1]:
        raise InputError(f"theta must be within 1e9 standard errors of 0, but it is {invalid}")
    unique_theta, inverse = np.unique(values / se, return_inverse=True)
    standardised = _StandardisedRule(rule, se)
    try:
        risks = _interpolate_risk(standardised, unique_theta)
        is_extreme = (risks < _MIN_TYPICAL_RISK) | (risks > _MAX_TYPICAL_RISK)
        risks[is_extreme] = _integrate_risk(
            standardised, unique_theta[is_extreme], _UNDERFLOW_RADIUS
        )
    except RulePoleError:
        risks = np.full(len(unique_theta), np.inf)
    return (risks[inverse] * se**2).reshape(values.shape)[()]


def max_risk(
    rule: Any, eps: float, sides: int | None = None, *, n: int | None = None, se: float = 1.0
) -> WorstCase:
    """Compute a rule's worst-case risk per coordinate, ``(1 - eps) R(0) + eps sup R(theta)``.

    For a `pf.rules.RowRule` the supremum covers all theta. Any other rule is searched up to 50
    standard errors, and in windows up to 1e6: around its largest bias, and at geometrically
    increasing distances. Risk that is still growing there is reported as infinite.

    Parameters
    ----------
    rule : callable, Fit or Prior
        A separable rule, as for `risk`.
    eps : float
        Proportion of non-zero means, in [0, 1].
    sides : {1, 2}, optional
        1 for theta >= 0, and 2 for either sign. The default is 1 if the rule is never negative.
    n : int, optional
        Restrict the worst case to vectors of this length, with floor(n * eps) non-zero means.
    se : float, default 1.0
        Standard error of x.

    Returns
    -------
    WorstCase
        The worst-case risk `value`, its terms `at_zero` and `highest`, the maximiser `theta`, and
        the range `searched`.

    Examples
    --------
    >>> import priorfit as pf
    >>> round(max_risk(pf.rules.hard(3.0), 0.01).value, 4)
    0.0794
    >>> print(max_risk(lambda data: data.x / 2, 0.01))
    worst-case risk inf: 0.25 at 0 and inf at theta = inf, searched from -1e+06 to 1e+06
    """
    eps, se = validate_range("eps", eps, 0, 1), validate_noise_sd(se, "se")
    if n is not None:
        # The factor keeps a product such as 100 * 0.29 from rounding to just below an integer.
        eps = float(np.floor(validate_integer("n", n, max_exponent=300) * eps * (1 + 1e-15)) / n)
    standardised = _StandardisedRule(rule, se)
    sides = _infer_sides(standardised) if sides is None else validate_sides(sides)
    suprema = [_find_supremum(standardised, sign) for sign in [1.0, -1.0][:sides]]
    # The positive side takes ties, so rounding does not choose between symmetric maxima.
    is_positive = suprema[0][0] >= suprema[-1][0] * (1 - _TIE_TOLERANCE)
    supremum, theta = suprema[0] if is_positive else suprema[-1]
    try:
        at_zero = float(_integrate_risk(standardised, np.zeros(1), _UNDERFLOW_RADIUS)[0])
    except (RuleOverflowError, RulePoleError):
        at_zero = supremum = np.inf
    value = ((1 - eps) * at_zero if eps < 1 else 0) + (eps * supremum if eps else 0)
    limit = np.inf if standardised.row_rule else _SEARCH_LIMIT * se
    searched = (-limit if sides == 2 else 0.0, limit)
    return WorstCase(value * se**2, at_zero * se**2, supremum * se**2, theta * se, searched)


class _StandardisedRule:
    """A rule as a function of z, with z and the estimates in units of the standard error `se`."""

    def __init__(self, rule: Any, se: float) -> None:
        self.row_rule = rule if isinstance(rule, RowRule) else None
        self._rule: Callable[[Normal], Any] = resolve(rule)
        self._se = se
        if self.row_rule is None:
            self._validate_separability()

    def __call__(self, z: Floats) -> Floats:
        if self.row_rule is not None:
            return self.row_rule.standard(z.ravel()).reshape(z.shape)
        with np.errstate(over="ignore"):
            data = Normal(z.ravel() * self._se, self._se)
            values = compute_rule_estimates(self._rule, data, allow_infinite=True) / self._se
        for row in np.flatnonzero(np.abs(values) > _MAX_ESTIMATE)[:1]:
            raise RuleOverflowError(f"the rule's estimate overflows at x = {data.x[row]:g}")
        return values.reshape(z.shape)

    def build_risk_curve(self, cells: Floats) -> RiskCurve:
        """Build an adaptive quadrature on the unit intervals that start at the integers `cells`."""
        knots = np.array(self.row_rule.knots() if self.row_rule else ())
        edges = np.unique(np.concatenate([cells, cells + 1, knots, -knots]))
        is_requested = np.isin(np.floor(edges[:-1]), cells)
        left, right = edges[:-1][is_requested], edges[1:][is_requested]
        levels: list[list[Floats]] = []
        max_panel_count = _MAX_PANEL_COUNT + _SUBPANEL_COUNT * len(left)
        while len(left):
            if len(left) > max_panel_count:
                raise InputError(
                    "the rule has too many discontinuities: integrating its risk needs more than "
                    f"{max_panel_count:,} panels"
                )
            nodes, values, is_unresolved = self._sample_panels(left, right, bool(levels))
            if not levels:
                initial_magnitude = max(np.abs(values).max(), np.abs(nodes).max())
            elif np.abs(values).max() > _POLE_GROWTH_FACTOR * initial_magnitude:
                location = nodes.flat[np.abs(values).argmax()]
                raise RulePoleError(f"the rule has a pole near z = {location:g}")
            weights = LEGENDRE_WEIGHTS[:, None] * (right - left)
            levels.append([array[:, ~is_unresolved].ravel() for array in (nodes, weights, values)])
            _, left, right = subdivide_panels(
                left[is_unresolved], right[is_unresolved], _SUBPANEL_COUNT
            )
        nodes, weights, values = map(np.concatenate, zip(*levels, strict=True))
        order = np.argsort(nodes, kind="stable")
        return RiskCurve(nodes[order], weights[order], values[order])

    def _sample_panels(
        self, left: Floats, right: Floats, are_subpanels: bool
    ) -> tuple[Floats, Floats, Mask]:
        """Return each panel's nodes and values, and a mask of the panels that need splitting."""
        magnitude, widths = np.maximum(np.abs(right), 1), right - left
        # The nodes alone would miss a jump near an end. A jump exactly at an end causes no error.
        inset = _RELATIVE_INSET * magnitude
        nodes = compute_panel_nodes(left, right)
        samples = self(np.vstack([nodes, left + inset, right - inset]))
        values = samples[:LEGENDRE_ORDER]
        endpoint_errors = np.abs(_VALUES_TO_ENDPOINTS @ values - samples[LEGENDRE_ORDER:])
        errors = estimate_interpolation_error(values) + endpoint_errors.sum(axis=0)
        magnitude = np.maximum(magnitude, np.abs(values).max(axis=0))
        is_unresolved = errors * widths > _PANEL_TOLERANCE * magnitude
        is_unresolved &= widths > _MIN_WIDTH_IN_INSETS * inset
        if are_subpanels:
            # A jump affects one subpanel, whereas numerical noise affects the majority.
            is_widespread = is_unresolved.reshape(-1, _SUBPANEL_COUNT).mean(axis=1) > 0.5
            is_small = errors < _NOISE_TOLERANCE * magnitude
            is_unresolved &= ~(np.repeat(is_widespread, _SUBPANEL_COUNT) & is_small)
        return nodes, values, is_unresolved

    def _validate_separability(self) -> None:
        """Raise if reversing some test rows and adding others changes their estimates."""
        z = np.linspace(-7.9, 8.3, 41)
        expected = self(z)
        extra_z = np.concatenate([np.linspace(-0.3, 0.4, 300), np.full(9, 11.0)])
        actual = self(np.concatenate([extra_z, z[::-1]]))[: len(extra_z) - 1 : -1]
        if np.abs(expected - actual).max() > 10 * _NOISE_TOLERANCE * max(1, np.abs(expected).max()):
            raise InputError(
                "the rule's estimate for a row depends on the other rows, so it has no risk curve: "
                "pass a fitted model or a fixed threshold, or simulate it with pf.regret.total"
            )


def _infer_sides(rule: _StandardisedRule) -> int:
    """Return 1 if the rule is never negative, and 2 otherwise."""
    if rule.row_rule is not None:
        return rule.row_rule.sides
    try:
        return 1 if rule(-_build_probe_grid()).min() >= 0 else 2
    except RuleOverflowError:
        return 2


def _find_supremum(rule: _StandardisedRule, sign: float) -> tuple[float, float]:
    """Find the supremum of the risk over theta of the given sign, and its location."""
    if (row_rule := rule.row_rule) is None:
        try:
            return _search_black_box_supremum(rule, sign)
        except (RuleOverflowError, RulePoleError):
            return np.inf, sign * np.inf
    limit = np.inf if sign < 0 and row_rule.sides == 1 else row_rule.far_risk()
    if limit == np.inf:
        return np.inf, sign * np.inf
    maximum = _find_maximum_near(rule, sign, np.array([0, *row_rule.knots()]))
    # Where the risk only tends to its limit, rounding can put a maximum slightly above it.
    if limit is None or maximum[0] > limit * (1 + _TIE_TOLERANCE):
        return maximum
    return limit, sign * np.inf


def _search_black_box_supremum(rule: _StandardisedRule, sign: float) -> tuple[float, float]:
    probes = sign * _build_probe_grid()
    max_bias_location = abs(probes[np.abs(rule(probes) - probes).argmax()])
    inner_limit = _SEARCH_LIMIT / 10
    inner_centres = [
        *np.arange(0, _DENSE_SEARCH_LIMIT, NOISE_RADIUS),
        *np.geomspace(_DENSE_SEARCH_LIMIT, inner_limit, _WINDOW_COUNT),
        min(max_bias_location, inner_limit),
    ]
    outer_centres = [min(max_bias_location, _SEARCH_LIMIT), _SEARCH_LIMIT]
    inner = _find_maximum_near(rule, sign, np.array(inner_centres))
    outer = _find_maximum_near(rule, sign, np.array(outer_centres))
    is_growing = outer[0] > _MIN_GROWTH_FACTOR * inner[0] and abs(outer[1]) > _SEARCH_LIMIT / 2
    return (np.inf, sign * np.inf) if is_growing else max(inner, outer)


def _build_probe_grid() -> Floats:
    # 0 is excluded, because a formula such as z * (1 - 1 / z**2) is undefined there.
    linear = np.linspace(0, _DENSE_SEARCH_LIMIT, _LINEAR_PROBE_COUNT)[1:]
    geometric = np.geomspace(_DENSE_SEARCH_LIMIT, _SEARCH_LIMIT, _GEOMETRIC_PROBE_COUNT)
    return np.concatenate([linear, geometric])


def _find_maximum_near(
    rule: _StandardisedRule, sign: float, centres: Floats
) -> tuple[float, float]:
    """Find the maximum of the risk within `NOISE_RADIUS` of sign * centres, and its location."""
    cells = _find_cells_near(centres, NOISE_RADIUS)
    cells = cells[cells >= 0]
    maxima: list[tuple[float, float]] = []
    for run in np.split(cells, np.flatnonzero(np.diff(cells) > 1) + 1):
        low, high = sorted([sign * run[0], sign * (run[-1] + 1)])
        curve = rule.build_risk_curve(np.arange(low - NOISE_RADIUS, high + NOISE_RADIUS))
        locations, risks = curve.find_local_maxima(low, high)
        maxima += zip(risks.tolist(), locations.tolist(), strict=True)
    return max(maxima)


def _find_cells_near(theta: Floats, radius: float) -> Floats:
    """Return the left ends of the unit intervals within `radius` of any theta."""
    return np.unique(np.unique(np.floor(theta))[:, None] + np.arange(-radius, radius + 1))


def _integrate_risk(rule: _StandardisedRule, theta: Floats, radius: float) -> Floats:
    """Compute the risk at sorted `theta`, integrating the noise up to `radius`."""
    risks = np.empty(len(theta))
    for block in iterate_blocks(len(theta), _INTEGRATION_BLOCK_SIZE):
        curve = rule.build_risk_curve(_find_cells_near(theta[block], radius))
        risks[block] = curve.compute_risk(theta[block], radius)
    return risks


def _interpolate_risk(rule: _StandardisedRule, theta: Floats) -> Floats:
    """Compute the risk at sorted `theta`, by a polynomial per unit interval if they are dense."""
    cells, cell_indices = np.unique(np.floor(theta), return_inverse=True)
    if len(theta) <= 2 * LEGENDRE_ORDER * len(cells):
        return _integrate_risk(rule, theta, NOISE_RADIUS)
    node_risks = _integrate_risk(rule, (cells[:, None] + LEGENDRE_NODES).ravel(), NOISE_RADIUS)
    coefficients, risks = (
        VALUES_TO_SERIES @ node_risks.reshape(-1, LEGENDRE_ORDER).T,
        np.empty(len(theta)),
    )
    for block in iterate_blocks(len(theta), _INTERPOLATION_BLOCK_SIZE):
        indices = cell_indices[block]
        local_theta = 2 * (theta[block] - cells[indices]) - 1
        risks[block] = legendre.legval(local_theta, coefficients[:, indices], tensor=False)
    return risks
