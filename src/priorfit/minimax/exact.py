"""Bounds on the sparse minimax risk from lattice priors, and its constrained form (Bickel)."""

from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from priorfit.markup import add_summary_display, format_summary
from priorfit.minimax.expansions import MIN_EPS, solve_spacing_and_offset, validate_eps
from priorfit.minimax.lattice import LatticeRule, generate_equaliser_rules
from priorfit.minimax.risk_curve import ROUNDING_MARGIN, RiskBounds
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete
from priorfit.rules import RowRule, soft
from priorfit.solvers.scalar import find_scalar_root, maximise_scalar_function
from priorfit.validation import validate_noise_sd, validate_range, validate_sides

#: Above this eps the least favourable prior has too many atoms to list.
MAX_LATTICE_EPS = 0.999

# Target relative gap between the bounds: a few times their rounding margin.
_GAP_TOLERANCE = 1e-12
# Solutions kept for repeated calls with the same eps, as from `compare` and `bickel`.
_CACHE_SIZE = 64

# Accepted range of a geometric prior's spacing, in standard errors.
_MIN_SPACING, _MAX_SPACING = 0.5, 40
# Search grid for the spacing, as offsets from the solution of (7) and (8), and its resolution.
_SPACING_OFFSETS, _SPACING_RESOLUTION = np.array([-1.5, -0.3, 0.1, 0.4, 1.5]), 1e-7
# Search grid for the logit of the mass ratio, as offsets from that of eps / sides.
_LOGIT_RATIO_OFFSETS, _LOGIT_RATIO_RESOLUTION = np.array([-2, 0, 1, 4, 8]), 1e-5
# The search keeps the mass ratio away from 1, where the prior is improper.
_MAX_RATIO = 0.9999

# Smallest limit on R(0) / sigma**2. It keeps the corresponding eps above `MIN_EPS`.
_MIN_RISK_LIMIT = 1e-90
# Tolerances on log(R(0) / limit) in the two stages of the search for the Lagrange multiplier. The
# first also serves as the gap tolerance of the first stage, whose solutions are cheaper.
_COARSE_TOLERANCE, _FINE_TOLERANCE = 1e-4, 1e-8
# Half-width of the second stage's bracket for logit(eps), around the first stage's root.
_FINE_BRACKET_RADIUS = 0.01


@add_summary_display
@dataclass(frozen=True)
class Minimax(RiskBounds):
    """Result of `sparse`: bounds on the minimax risk, and the prior and rule that give them.

    Attributes
    ----------
    lower : float
        The Bayes risk of `prior`.
    upper : float
        The worst-case risk of `rule`.
    eps, sides, sigma : float, int, float
        The arguments that define the problem.
    rule : RowRule
        The minimax rule. It takes the noise level from the data's standard errors.
    lattice : RowRule
        The Bayes rule of the untruncated prior. Up to eps = 0.999 it is `rule`.

    Examples
    --------
    >>> import priorfit as pf
    >>> sparse(0.01).rule(pf.Normal([0.0, 5.0], se=1)).round(1)
    array([0. , 3.2])
    """

    eps: float
    sides: int
    sigma: float
    rule: RowRule = field(repr=False)
    lattice: LatticeRule = field(repr=False)

    @cached_property
    def prior(self) -> Discrete:
        """The least favourable prior, truncated where 1e-20 of its non-zero mass remains."""
        return self.lattice.build_prior(self.sigma)

    def __str__(self) -> str:
        return format_summary("Minimax risk for sparse means", self._list_entries())

    def _list_entries(self) -> dict[str, object]:
        bounds = self._format_bounds()
        return {"risk": bounds, "eps": self.eps, "sides": self.sides, "sigma": self.sigma}


def sparse(eps: float, sides: int = 1, *, sigma: float = 1.0) -> Minimax:
    """Compute the minimax risk for a sparse normal mean, with its prior and rule.

    The risk is the infimum over rules d of ``(1 - eps) R(0, d) + eps sup R(theta, d)``, for
    x ~ N(theta, sigma**2). The relative gap between the bounds is below 1e-11 for eps up to 0.2,
    1e-7 up to 0.999, and 1e-6 beyond.

    Above eps = 0.999 the prior is that for 0.999, and the lower bound follows by concavity in eps:
    at 1 the risk is sigma**2, and no prior attains it.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 1.
    sides : {1, 2}, default 1
        1 for theta >= 0, and 2 for either sign.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    Minimax
        The bounds `lower` and `upper`, the least favourable `prior` and the minimax `rule`.

    Examples
    --------
    >>> result = sparse(0.01)
    >>> round(result.lower, 10), round(result.upper, 10)
    (0.0461101176, 0.0461101176)
    >>> result.prior.atoms[:3].round(3)
    array([0.   , 2.978, 5.767])
    """
    eps, sides, sigma = validate_eps(eps), validate_sides(sides), validate_noise_sd(sigma)
    lattice = find_least_favourable_rule(min(eps, MAX_LATTICE_EPS), sides)
    rule: RowRule = lattice
    lower, upper = lattice.lower, lattice.compute_worst_case_risk(eps)
    if eps > MAX_LATTICE_EPS:
        lower = 1 - (1 - lower) * (1 - eps) / (1 - MAX_LATTICE_EPS)
        if (unshrunk_risk := compute_unshrunk_risk(eps, sides)) <= upper:
            rule, upper = soft(0, sides=sides), unshrunk_risk
    return Minimax(lower * sigma**2, upper * sigma**2, eps, sides, sigma, rule, lattice)


def compute_unshrunk_risk(eps: float, sides: int) -> float:
    """Compute the worst-case risk of the estimate z, or of max(z, 0) if `sides` is 1."""
    return (1 - eps) * sides / 2 + eps


@lru_cache(maxsize=_CACHE_SIZE)
def find_least_favourable_rule(
    eps: float, sides: int, tolerance: float = _GAP_TOLERANCE
) -> LatticeRule:
    """Find the first equaliser rule whose bounds agree to `tolerance`, or else the tightest."""

    def compute_relative_gap(rule: LatticeRule) -> float:
        return rule.upper / rule.lower - 1

    candidates = []
    with limit_blas_threads():
        for rule in generate_equaliser_rules(eps, sides):
            if compute_relative_gap(rule) <= tolerance:
                return rule
            candidates.append(rule)
    return min(candidates, key=compute_relative_gap)


@add_summary_display
@dataclass(frozen=True)
class GeometricResult(Minimax):
    """Result of `geometric`. It has the attributes of `Minimax`, and these.

    Attributes
    ----------
    spacing : float
        The gap between atoms, in standard errors.
    ratio : float
        The ratio of the masses of successive non-zero atoms.
    """

    spacing: float
    ratio: float

    @property
    def worst_theta(self) -> float:
        """The local maximum of the risk nearest the second non-zero atom: the paper's theta_max.

        The later maxima, which `upper` includes, are slightly higher.
        """
        locations, _ = self.lattice.risk_curve.find_local_maxima(0, self.lattice.first_period_end)
        return float(locations[np.abs(locations - 2 * self.spacing).argmin()]) * self.sigma

    def __str__(self) -> str:
        entries = self._list_entries() | {"spacing": self.spacing, "mass ratio": self.ratio}
        return format_summary("Bounds on the minimax risk from a geometric prior", entries)


class _PriorEvaluation(NamedTuple):
    """The Bayes risk of a geometric prior, and its Bayes rule."""

    value: float
    rule: LatticeRule


def geometric(
    eps: float,
    sides: int = 1,
    *,
    spacing: float | Literal["best"] = "best",
    ratio: float | Literal["best"] | None = None,
    sigma: float = 1.0,
) -> GeometricResult:
    """Bound the minimax risk with Mallows' geometric prior.

    The prior has mass 1 - eps at 0, and ``eps (1 - ratio) ratio**(k - 1)`` at ``k * spacing``.
    The defaults give Johnstone's Table 2: `lower` is m_lo, `upper` is m_up and `spacing` is n_lo.
    The prior of Theorem 1 has ``spacing=pf.minimax.spacing(eps)``.

    Parameters
    ----------
    eps : float
        Proportion of non-zero means, from 1e-100 to 0.999.
    sides : {1, 2}, default 1
        1 for theta >= 0. With 2 the non-zero mass is divided equally between both signs.
    spacing : float or "best", default "best"
        Gap between atoms, from 0.5 to 40 standard errors. "best" maximises the Bayes risk.
    ratio : float or "best", optional
        Ratio of successive masses, up to 0.999. The default is `eps`, as in the paper.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    GeometricResult
        The attributes of `Minimax`, with `spacing`, `ratio` and `worst_theta`.

    Examples
    --------
    >>> result = geometric(0.01)
    >>> round(result.spacing, 4), round(result.lower, 5), round(result.upper, 5)
    (2.9776, 0.04611, 0.04775)
    """
    eps, sides = validate_range("eps", eps, MIN_EPS, MAX_LATTICE_EPS), validate_sides(sides)
    sigma = validate_noise_sd(sigma)
    spacing_grid = solve_spacing_and_offset(max(eps / sides, MIN_EPS))[0] + _SPACING_OFFSETS

    def evaluate_ratio(mass_ratio: float) -> _PriorEvaluation:
        def evaluate_spacing(gap: float) -> _PriorEvaluation:
            log_weights = np.log1p([-mass_ratio])
            rule = LatticeRule(eps, sides, np.array([gap]), log_weights, gap, np.log(mass_ratio))
            return _PriorEvaluation(rule.lower, rule)

        if spacing != "best":
            return evaluate_spacing(validate_range("spacing", spacing, _MIN_SPACING, _MAX_SPACING))
        return maximise_scalar_function(
            evaluate_spacing, spacing_grid, resolution=_SPACING_RESOLUTION
        ).evaluation

    if ratio == "best":
        rule = maximise_scalar_function(
            lambda logit: evaluate_ratio(min(float(special.expit(logit)), _MAX_RATIO)),
            special.logit(eps / sides) + _LOGIT_RATIO_OFFSETS,
            resolution=_LOGIT_RATIO_RESOLUTION,
        ).evaluation.rule
    else:
        mass_ratio = validate_range(
            "ratio", eps if ratio is None else ratio, MIN_EPS, MAX_LATTICE_EPS
        )
        rule = evaluate_ratio(mass_ratio).rule
    bounds = rule.lower * sigma**2, rule.upper * sigma**2
    return GeometricResult(
        *bounds, eps, sides, sigma, rule, rule, float(rule.spacing), float(np.exp(rule.log_ratio))
    )


@add_summary_display
@dataclass(frozen=True)
class BickelResult(RiskBounds):
    """Result of `bickel`.

    Attributes
    ----------
    lower, upper : float
        Bounds on the constrained minimax risk. `upper` is the maximum risk of `rule`.
    at_zero : float
        The risk of `rule` at theta = 0.
    eps : float
        The Lagrange multiplier: the proportion of non-zero means for which `rule` is minimax.
    rule : RowRule
        A rule that satisfies the constraint.
    """

    at_zero: float
    eps: float
    rule: RowRule = field(repr=False)

    def __str__(self) -> str:
        entries = {"risk": self._format_bounds(), "risk at 0": self.at_zero, "eps": self.eps}
        return format_summary("Minimax risk under a limit on the risk at 0", entries)


def bickel(limit: float, sides: int = 2, *, sigma: float = 1.0) -> BickelResult:
    """Solve Bickel's problem, Johnstone's (5): minimise sup R(theta) subject to R(0) <= `limit`.

    Parameters
    ----------
    limit : float
        Maximum mean squared error at theta = 0, at least 1e-90 sigma**2. From sigma**2 (half that
        if `sides` is 1) the constraint is inactive and the rule does not shrink.
    sides : {1, 2}, default 2
        1 for theta >= 0, and 2 for either sign.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    BickelResult
        The bounds `lower` and `upper`, the `rule`, its risk `at_zero`, and the multiplier `eps`.

    Examples
    --------
    >>> result = bickel(0.1)
    >>> round(result.at_zero, 8), round(result.risk, 4)
    (0.1, 2.1284)
    """
    sides, variance = validate_sides(sides), validate_noise_sd(sigma) ** 2
    limit = validate_range("limit", limit, _MIN_RISK_LIMIT * variance, np.inf) / variance
    if limit >= sides / 2:
        return BickelResult(variance, variance, sides / 2 * variance, 1.0, soft(0, sides=sides))
    evaluated_rules: list[LatticeRule] = []

    def solve_lagrangian(logit_eps: float, gap_tolerance: float) -> LatticeRule:
        eps = min(float(special.expit(logit_eps)), MAX_LATTICE_EPS)
        evaluated_rules.append(find_least_favourable_rule(eps, sides, gap_tolerance))
        return evaluated_rules[-1]

    def compute_violation(rule: LatticeRule) -> float:
        return float(np.log(rule.risk_at_zero / limit))

    def find_logit_eps(low: float, high: float, gap_tolerance: float, tolerance: float) -> float:
        return find_scalar_root(
            lambda logit: compute_violation(solve_lagrangian(logit, gap_tolerance)),
            low,
            high,
            tolerance,
        )

    logit_eps = max_logit = float(special.logit(MAX_LATTICE_EPS))
    low, high = np.log(limit) - 2, min(float(special.logit(2 * limit / sides)) + 3, max_logit)
    if high < max_logit or compute_violation(solve_lagrangian(max_logit, _COARSE_TOLERANCE)) > 0:
        coarse_logit = find_logit_eps(low, high, _COARSE_TOLERANCE, _COARSE_TOLERANCE)
        low, high = coarse_logit - _FINE_BRACKET_RADIUS, coarse_logit + _FINE_BRACKET_RADIUS
        logit_eps = find_logit_eps(low, min(high, max_logit), _GAP_TOLERANCE, _FINE_TOLERANCE)
    rule = solve_lagrangian(logit_eps, _GAP_TOLERANCE)
    # By weak duality, every evaluated prior gives a lower bound.
    dual_bounds = ((other.lower - (1 - other.eps) * limit) / other.eps for other in evaluated_rules)
    lower = max(1.0, *dual_bounds)
    # Slightly more prior mass at 0 removes the remaining violation of the constraint.
    while (violation := compute_violation(rule)) > -ROUNDING_MARGIN:
        logit_step = (violation + 10 * ROUNDING_MARGIN) / (1 - rule.eps)
        rule = replace(rule, eps=float(special.expit(special.logit(rule.eps) - logit_step)))
    upper = rule.supremum_risk * (1 + ROUNDING_MARGIN)
    return BickelResult(
        lower * variance, upper * variance, rule.risk_at_zero * variance, rule.eps, rule
    )
