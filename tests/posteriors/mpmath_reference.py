"""Reference posteriors in 100-digit arithmetic, which share no code with the library."""

import mpmath
import numpy as np
from scipy import special

import priorfit as pf

mp = mpmath.MPContext()
mp.dps = 100

NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(12)
STEPS = np.concatenate([[0], np.geomspace(1e-20, 1e6, 250)])


class ReferencePosterior:
    """The posterior of one row: (estimate, se) for "normal", (count, exposure) for "poisson"."""

    def __init__(self, model, row, prior):
        self.model, self.row, self.prior = model, [mp.mpf(float(v)) for v in row], prior
        self.marginal, first, second = self.compute_moment_integrals(prior, -mp.inf, mp.inf)
        self.mean = float(first / self.marginal)
        self.sd = float(mp.sqrt(abs(second / self.marginal - (first / self.marginal) ** 2)))
        self.log_marginal = float(mp.log(self.marginal))

    def compute_interval_probability(self, low, high):
        return float(
            self.compute_moment_integrals(self.prior, mp.mpf(low), mp.mpf(high))[0] / self.marginal
        )

    def cdf(self, t):
        return self.compute_interval_probability(-mp.inf, t)

    def sf(self, t):
        return self.compute_interval_probability(
            mp.mpf(t) + abs(mp.mpf(t)) * 1e-40 + mp.mpf("1e-99999"), mp.inf
        )

    def compute_moment_integrals(self, prior, low, high):
        """Integrate 1, theta and theta**2 against likelihood times prior, over [low, high]."""
        if isinstance(prior, pf.priors.Mixture):
            terms = [self.compute_moment_integrals(part, low, high) for part in prior.parts]
            return compute_weighted_sum(prior.weights, terms)
        if isinstance(prior, pf.priors.Discrete):
            terms = [
                [self.compute_likelihood(atom) * atom**k * (low <= atom <= high) for k in range(3)]
                for atom in map(mp.mpf, prior.atoms)
            ]
            return compute_weighted_sum(prior.weights, terms)
        terms = [
            integrate_segment(
                *(a + b for a, b in zip(coefficients, self.compute_coefficients(), strict=True)),
                *ends,
            )
            for coefficients, start, stop in build_prior_segments(prior)
            if (ends := (max(low, start), min(high, stop)))[0] < ends[1]
        ]
        return compute_weighted_sum([1] * len(terms), terms)

    def compute_coefficients(self):
        """Return the log-likelihood's coefficients of 1, log(theta), theta and -theta**2."""
        if self.model == "normal":
            return compute_normal_coefficients(*self.row)
        count, exposure = self.row
        return count * mp.log(exposure) - mp.loggamma(count + 1), count, -exposure, 0

    def compute_likelihood(self, theta):
        constant, power, slope, curvature = self.compute_coefficients()
        return theta**power * mp.exp(constant + slope * theta - curvature * theta**2)


def compute_weighted_sum(weights, terms):
    return [mp.fsum(t[k] * float(w) for w, t in zip(weights, terms, strict=True)) for k in range(3)]


def compute_normal_coefficients(mean, sd):
    return -((mean / sd) ** 2) / 2 - mp.log(2 * mp.pi * sd**2) / 2, 0, mean / sd**2, 1 / sd**2 / 2


def build_prior_segments(prior):
    a, b = map(mp.mpf, prior.parameters().values())
    if prior.name == "normal":
        return [(compute_normal_coefficients(a, b), -mp.inf, mp.inf)]
    if prior.name == "uniform":
        return [((-mp.log(b - a), 0, 0, 0), a, b)]
    if prior.name == "gamma":
        return [((a * mp.log(b) - mp.loggamma(a), a - 1, -b, 0), mp.mpf(0), mp.inf)]
    return [
        ((-mp.log(2 * b) - a / b, 0, 1 / b, 0), -mp.inf, a),
        ((-mp.log(2 * b) + a / b, 0, -1 / b, 0), a, mp.inf),
    ]


def integrate_segment(constant, power, slope, curvature, low, high):
    if curvature and not power:
        return integrate_gaussian(constant, slope, curvature, low, high)
    return integrate_on_log_scale(constant, power + 1, slope, curvature, low, high)


def integrate_gaussian(constant, slope, curvature, low, high):
    mean, sd = slope / curvature / 2, 1 / mp.sqrt(2 * curvature)
    a, b = (max(-1e30, min(1e30, (end - mean) / sd)) for end in (low, high))
    mass = mp.ncdf(-a) - mp.ncdf(-b) if a > 0 else mp.ncdf(b) - mp.ncdf(a)
    first, second = mp.npdf(a) - mp.npdf(b), mass + a * mp.npdf(a) - b * mp.npdf(b)
    factor = mp.exp(constant + curvature * mean**2) * sd * mp.sqrt(2 * mp.pi)
    square = mean**2 * mass + 2 * mean * sd * first + sd**2 * second
    return factor * mass, factor * (mean * mass + sd * first), factor * square


def integrate_on_log_scale(constant, shape, slope, curvature, low, high):
    """Integrate numerically in v = log(theta / mode), after cancelling the large terms exactly."""
    mode = 2 * shape / (mp.sqrt(slope**2 + 8 * curvature * shape) - slope)
    mode = min(max(mode, low), high)
    linear, square = slope * mode, curvature * mode**2
    stops = float(mp.log(low / mode)), min(float(mp.log(high / mode)), 100)
    edges = np.unique(np.clip(np.concatenate([-STEPS, STEPS]), *stops))
    half = np.diff(edges)[:, None] / 2
    v = edges[:-1, None] + half * (1 + NODES)
    relative_offset = np.expm1(v)
    excess = np.where(
        abs(v) < 1, v**2 / 2 * special.hyp1f1(1, 3, np.clip(v, -1, 1)), relative_offset - v
    )
    logs = float(shape + linear - 2 * square) * relative_offset - float(shape) * excess
    masses = np.exp(logs - float(square) * relative_offset**2) * half * NODE_WEIGHTS
    zeroth, first, second = (mp.mpf((masses * relative_offset**k).sum()) for k in range(3))
    factor = mp.exp(constant + linear - square) * mode**shape
    return (
        factor * zeroth,
        factor * mode * (zeroth + first),
        factor * mode**2 * (zeroth + 2 * first + second),
    )
