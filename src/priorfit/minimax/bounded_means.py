"""Minimax risk for means in a bounded set: an interval, or an l_p ball."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from priorfit.errors import InputError, RowError
from priorfit.markup import add_summary_display, format_summary
from priorfit.minimax.expansions import MAX_EXPANSION_EPS, MIN_EPS, spacing
from priorfit.minimax.risk_curve import (
    NOISE_RADIUS,
    ROUNDING_MARGIN,
    RiskBounds,
    build_bayes_risk_curve,
)
from priorfit.numerics.arrays import Floats, find_run_starts
from priorfit.parallel.blas import limit_blas_threads
from priorfit.priors import Discrete
from priorfit.rules import posterior_mean
from priorfit.solvers.newton import backtrack_step
from priorfit.solvers.quadratic import HessianBlock, solve_bounded_quadratic
from priorfit.solvers.scalar import find_scalar_root
from priorfit.validation import validate_integer, validate_noise_sd, validate_number, validate_range

# Accepted range of the interval's radius, in standard errors. The work grows with the radius, and
# at the upper limit the risk is 99.9% of that for an unbounded mean.
_MIN_RADIUS, _MAX_RADIUS = 1e-50, 100.0
# Gap between the atoms of the initial prior, and the distance beyond the interval at which its
# cos**2 density vanishes, in standard errors.
_INITIAL_GAP, _INITIAL_MARGIN = 0.7, 1.5
# Relative gap between the bounds at convergence.
_GAP_TOLERANCE = 1e-11
# Limits on all iterations, and on consecutive iterations that do not reduce the gap.
_MAX_ITERATIONS, _MAX_STALLED_ITERATIONS = 60, 10
# The line search tries step lengths down to about this.
_MIN_STEP_LENGTH = 0.005
# Up to this relative gap, a prior with one atom per risk maximum is preferred to one with pairs.
_MERGED_GAP_TOLERANCE = 1e-9
# A risk maximum within this many standard errors of 0 is taken to be at 0.
_ZERO_TOLERANCE = 1e-6


@add_summary_display
@dataclass(frozen=True)
class BoundedMeanResult(RiskBounds):
    """Result of `bounded`.

    Attributes
    ----------
    lower, upper : float
        The Bayes risk of `prior`, and the maximum risk of `rule` on the interval.
    prior : Discrete
        The least favourable prior.
    """

    prior: Discrete = field(repr=False)

    @property
    def rule(self) -> posterior_mean:
        """The Bayes rule of `prior`."""
        return posterior_mean(self.prior)

    def __str__(self) -> str:
        entries = {"risk": self._format_bounds(), "least favourable prior": self.prior}
        return format_summary("Minimax risk for a bounded mean", entries)


def bounded(radius: float, *, sigma: float = 1.0) -> BoundedMeanResult:
    """Compute the minimax risk for a normal mean in [-radius, radius].

    The least favourable prior has two atoms, at the ends, up to a radius of 1.0567 sigma, and more
    beyond.

    Parameters
    ----------
    radius : float
        Bound on abs(theta), up to 100 sigma, where the risk is 99.9% of sigma**2.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    BoundedMeanResult
        The bounds `lower` and `upper`, their midpoint `risk`, the `prior` and its Bayes `rule`.

    Examples
    --------
    >>> result = bounded(1.0)
    >>> result.prior.atoms, round(result.risk, 6)
    (array([-1.,  1.]), 0.4496)
    >>> bounded(1.5).prior.atoms
    array([-1.5,  0. ,  1.5])
    """
    sigma = validate_noise_sd(sigma)
    standard_radius = (
        validate_range("radius", radius, _MIN_RADIUS * sigma, _MAX_RADIUS * sigma) / sigma
    )
    with limit_blas_threads():
        prior = _find_least_favourable_prior(standard_radius)
    # Adding 0 turns -0.0 into 0.0.
    atoms, inverse = np.unique(np.append(-prior.atoms, prior.atoms) + 0, return_inverse=True)
    masses = np.bincount(inverse, np.tile(prior.masses, 2))
    return BoundedMeanResult(
        prior.lower * (1 - ROUNDING_MARGIN) * sigma**2,
        prior.upper * (1 + ROUNDING_MARGIN) * sigma**2,
        Discrete(atoms / standard_radius * radius, masses),
    )


class _SymmetricPrior:
    """A prior on sorted `atoms` in [0, radius] and their negatives, with its risk bounds."""

    def __init__(self, radius: float, atoms: Floats, masses: Floats) -> None:
        self.radius = radius
        self.atoms, self.masses = atoms[masses > 0], masses[masses > 0] / masses.sum()
        self.curve = build_bayes_risk_curve(
            np.append(-self.atoms, self.atoms),
            np.log(np.tile(self.masses, 2)),
            -radius - NOISE_RADIUS,
            radius + NOISE_RADIUS,
        )
        self.lower = float(self.masses @ self.curve.compute_risk(self.atoms))
        self.risk_maximisers, max_risks = self.curve.find_local_maxima(0, radius)
        self.upper = float(max_risks.max())
        self.relative_gap = self.upper / self.lower - 1

    def take_newton_step(self, candidate_atoms: ArrayLike = ()) -> "_SymmetricPrior":
        """Return the prior after a Newton step on the masses of its atoms and `candidate_atoms`.

        The Bayes risk is concave in the masses, and its gradient is the risk at each atom. If the
        line search fails, the prior is returned unchanged.
        """
        atoms = np.union1d(self.atoms, candidate_atoms)
        masses = np.zeros(len(atoms))
        masses[atoms.searchsorted(self.atoms)] = self.masses
        _, probability, error = self.curve.compute_terms(atoms)
        _, mirrored_probability, mirrored_error = self.curve.compute_terms(-atoms)
        weighted_errors = (probability * error + mirrored_probability * mirrored_error) / 2
        density = masses @ (probability + mirrored_probability) / 2
        # The constant term keeps the total mass at 1 without a constraint.
        hessian = 2 * (weighted_errors / density) @ weighted_errors.T / self.lower + 1
        gradient = self.curve.compute_risk(atoms) / self.lower - 1
        step = solve_bounded_quadratic(
            [HessianBlock(0, hessian)], np.zeros(len(atoms)), gradient, -masses
        )

        def try_step_length(length: float) -> "_SymmetricPrior | None":
            trial = _SymmetricPrior(self.radius, atoms, np.maximum(masses + length * step, 0))
            return trial if trial.lower >= self.lower * (1 - ROUNDING_MARGIN) else None

        return backtrack_step(try_step_length, min_length=_MIN_STEP_LENGTH) or self

    def merge_atoms(self) -> "_SymmetricPrior":
        """Return the prior with the atoms around each maximum of the risk merged into one."""
        maximisers = self.risk_maximisers
        starts = find_run_starts(np.abs(self.atoms[:, None] - maximisers).argmin(axis=1))
        masses = np.add.reduceat(self.masses, starts)
        atoms = np.add.reduceat(self.masses * self.atoms, starts) / masses
        atoms[0] *= maximisers[np.abs(maximisers - atoms[0]).argmin()] > _ZERO_TOLERANCE
        atoms[-1] = self.radius
        return _SymmetricPrior(self.radius, atoms, masses)


def _find_least_favourable_prior(radius: float) -> _SymmetricPrior:
    """Maximise the Bayes risk, adding the risk's maximisers to the support at each iteration."""
    # The cos**2 density is asymptotically least favourable for a wide interval.
    atoms = np.linspace(radius, 0, int(radius / _INITIAL_GAP) + 1)[::-1]
    masses = np.cos(np.pi / 2 * atoms / (radius + _INITIAL_MARGIN)) ** 2
    best_prior = prior = _SymmetricPrior(radius, atoms, masses)
    stalled_count = 0
    for _ in range(_MAX_ITERATIONS):
        if best_prior.relative_gap <= _GAP_TOLERANCE or stalled_count == _MAX_STALLED_ITERATIONS:
            break
        prior = prior.take_newton_step(np.append(prior.risk_maximisers, radius))
        if prior.relative_gap < best_prior.relative_gap:
            best_prior, stalled_count = prior, 0
        else:
            stalled_count += 1
    merged_prior = best_prior.merge_atoms().take_newton_step().take_newton_step()
    max_gap = max(best_prior.relative_gap, _MERGED_GAP_TOLERANCE)
    return merged_prior if merged_prior.relative_gap <= max_gap else best_prior


@add_summary_display
@dataclass(frozen=True)
class LpBallResult:
    """Result of `lp_ball`. Each risk is a total over the n coordinates.

    Attributes
    ----------
    eps, atom : float
        The mass of the non-zero atom, and its location mu.
    risk : float
        The minimax risk to first order, ``n eps mu**2``.
    elementary : float
        Its closed form ``n sigma**2 m (2 log(1 / m))**(1 - p / 2)``, which converges more slowly.
    bayes_risk : float
        The exact Bayes risk of `prior`, times n.
    prior : Discrete
        The asymptotically least favourable two-point prior.
    """

    eps: float
    atom: float
    risk: float
    elementary: float
    bayes_risk: float
    prior: Discrete = field(repr=False)

    def __str__(self) -> str:
        entries = {
            "first-order risk": self.risk,
            "closed form": self.elementary,
            "Bayes risk": self.bayes_risk,
            "two-point prior": f"mass {self.eps:.6g} at {self.atom:.6g}, and the rest at 0",
        }
        return format_summary("Total minimax risk over an lp ball", entries)


def lp_ball(p: float, radius: float, n: int, *, sigma: float = 1.0) -> LpBallResult:
    """Compute the first-order minimax risk for n means >= 0 with sum(theta**p) <= radius**p.

    Let m = (radius / sigma)**p / n. As m tends to 0, the prior with mass 1 - eps at 0 and eps at mu
    is least favourable, where eps (mu / sigma)**p = m and mu / sigma is the `spacing` for eps.

    Parameters
    ----------
    p : float
        The exponent of the norm, in (0, 2).
    radius : float
        The radius of the ball. It must be small enough for eps to be at most 0.2.
    n : int
        The number of means.
    sigma : float, default 1.0
        Standard deviation of the noise.

    Returns
    -------
    LpBallResult
        The two-point `prior`, the first-order total `risk`, and the prior's exact `bayes_risk`.

    Examples
    --------
    >>> result = lp_ball(1, radius=100, n=10**6)
    >>> round(result.atom, 3), round(result.risk, 1)
    (3.989, 398.9)
    """
    if not 0 < validate_number("p", p) < 2:
        raise RowError("p", None, p, "must be above 0 and below 2, where the ball is sparse")
    sigma, dimension = validate_noise_sd(sigma), float(validate_integer("n", n, max_exponent=300))
    log_moment = p * np.log(validate_range("radius", radius, 1e-300, 1e300) / sigma) - np.log(
        dimension
    )

    def compute_log_moment(log_eps: float) -> float:
        return log_eps + p * np.log(spacing(np.exp(log_eps)))

    bracket = np.log([2 * MIN_EPS, MAX_EXPANSION_EPS])
    min_log_moment, max_log_moment = map(compute_log_moment, bracket)
    if not min_log_moment <= log_moment <= max_log_moment:
        raise InputError(
            f"for p = {p:g}, (radius / sigma)**p / n must be from {np.exp(min_log_moment):.2g} to "
            f"{np.exp(max_log_moment):.3g}, but it is about 10**{log_moment / np.log(10):.3g}"
        )
    eps = float(np.exp(find_scalar_root(lambda t: compute_log_moment(t) - log_moment, *bracket)))
    atoms, masses = np.array([0, spacing(eps)]), np.array([1 - eps, eps])
    high = atoms[1] + 2 * NOISE_RADIUS
    curve = build_bayes_risk_curve(atoms, np.log(masses), -NOISE_RADIUS, high)
    total_variance = dimension * sigma**2
    log_factor = max(-2 * log_moment, 0) ** (1 - p / 2) or np.nan
    return LpBallResult(
        eps,
        float(sigma * atoms[1]),
        float(total_variance * eps * atoms[1] ** 2),
        float(total_variance * np.exp(log_moment) * log_factor),
        float(total_variance * masses @ curve.compute_risk(atoms, np.inf)),
        Discrete(sigma * atoms, masses),
    )
