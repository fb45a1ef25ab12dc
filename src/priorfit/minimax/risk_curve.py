"""Risk functions by quadrature, and the Bayes rule of a discrete prior, for standard error 1."""

from dataclasses import dataclass

import numpy as np

from priorfit.numerics.arrays import (
    BLOCK_ENTRY_COUNT,
    Floats,
    exponentiate_differences,
    exponentiate_in_place,
    iterate_blocks,
)
from priorfit.numerics.special_functions import SQRT_TWO_PI

#: Noise is integrated up to this many standard errors. The omitted probability is about 1e-23.
NOISE_RADIUS = 10.0
#: Relative amount by which risk bounds are widened. It is well above their rounding error.
ROUNDING_MARGIN = 1e-13

# Values of theta that share one window of nodes. A small block keeps the window narrow.
_THETAS_PER_BLOCK = 32
# Maximum spacing, in standard errors, and minimum size of the grid that is scanned for maxima.
# The risk is a convolution with the normal density, so it varies on a scale of 1.
_SCAN_STEP, _MIN_SCAN_POINTS = 0.1, 9
# Newton's method converges quadratically, so this reaches rounding error from a grid point.
_NEWTON_ITERATIONS = 5
# Keeps a Newton step defined where the slope and the curvature are both 0.
_MIN_CURVATURE = 1e-300
# Limits on the trapezoid step, and on its product with the largest gap between atoms. The second
# gives a quadrature error of exp(-2 pi**2 / 0.45), about 1e-19.
_MAX_TRAPEZOID_STEP, _MAX_STEP_GAP_PRODUCT = 0.25, 0.45


@dataclass(frozen=True)
class RiskBounds:
    """Bounds on a minimax risk: every rule has at least `lower`, and a known rule has `upper`."""

    lower: float
    upper: float

    @property
    def risk(self) -> float:
        """The midpoint of the bounds."""
        return (self.lower + self.upper) / 2

    def _format_bounds(self) -> str:
        return f"{self.lower:.12g} to {self.upper:.12g}"


@dataclass(frozen=True)
class RiskCurve:
    """R(theta) = E (rule(theta + Z) - theta)**2, from the rule's `estimates` at sorted `nodes`.

    The nodes must extend `NOISE_RADIUS` beyond each theta at which the risk is evaluated.
    """

    nodes: Floats
    weights: Floats
    estimates: Floats

    def compute_terms(
        self, theta: Floats, window: slice = slice(None)
    ) -> tuple[Floats, Floats, Floats]:
        """Compute the noise, its probability and the estimation error, as (theta, node) arrays."""
        noise = self.nodes[window] - theta[:, None]
        probability = exponentiate_in_place(-0.5 * noise * noise)
        probability *= self.weights[window] / SQRT_TWO_PI
        return noise, probability, self.estimates[window] - theta[:, None]

    def compute_risk(self, theta: Floats, radius: float = NOISE_RADIUS) -> Floats:
        """Compute the risk at sorted `theta`, integrating the noise up to `radius`."""
        risks = np.empty(len(theta))
        for block in iterate_blocks(len(theta), _THETAS_PER_BLOCK):
            limits = theta[block.start] - radius, theta[block.stop - 1] + radius
            window = slice(*self.nodes.searchsorted(limits))
            _, probability, error = self.compute_terms(theta[block], window)
            risks[block] = np.einsum("ij,ij,ij->i", probability, error, error)
        return risks

    def compute_risk_at_zero(self) -> float:
        """Compute R(0) from all nodes, since the noise's tail dominates it at a high threshold."""
        return float(self.compute_risk(np.zeros(1), np.inf)[0])

    def find_local_maxima(self, low: float, high: float) -> tuple[Floats, Floats]:
        """Find the locations and values of the risk's maxima on [low, high], ends included."""
        grid = np.linspace(low, high, int((high - low) / _SCAN_STEP) + _MIN_SCAN_POINTS)
        padded = np.pad(self.compute_risk(grid), 1, constant_values=-np.inf)
        indices = np.flatnonzero((padded[1:-1] > padded[:-2]) & (padded[1:-1] >= padded[2:]))
        theta = grid[indices]
        left, right = grid[np.maximum(indices - 1, 0)], grid[np.minimum(indices + 1, len(grid) - 1)]
        for block in iterate_blocks(len(indices), BLOCK_ENTRY_COUNT // len(self.nodes)):
            for _ in range(_NEWTON_ITERATIONS):
                _, slope, curvature = compute_risk_derivatives(*self.compute_terms(theta[block]))
                step = slope / np.maximum(-curvature, np.abs(slope) + _MIN_CURVATURE)
                theta[block] = np.clip(theta[block] + step, left[block], right[block])
        risks, grid_risks = self.compute_risk(theta), padded[indices + 1]
        return np.where(risks >= grid_risks, theta, grid[indices]), np.maximum(risks, grid_risks)


def compute_risk_derivatives(
    noise: Floats, probability: Floats, error: Floats
) -> tuple[Floats, Floats, Floats]:
    """Compute the risk and its first two derivatives in theta from `RiskCurve.compute_terms`."""
    product, squared_error = noise * error, error * error
    return (
        np.einsum("ij,ij->i", probability, squared_error),
        np.einsum("ij,ij,ij->i", probability, error, product - 2),
        np.einsum("ij,ij->i", probability, product * (product - 4) - squared_error + 2),
    )


def compute_posterior_probabilities(atoms: Floats, log_masses: Floats, z: Floats) -> Floats:
    """Compute the posterior probability of each atom (rows) at each z (columns)."""
    log_joint = z - atoms[:, None]
    log_joint *= log_joint
    log_joint *= -0.5
    log_joint += log_masses[:, None]
    probabilities = exponentiate_differences(log_joint, log_joint.max(axis=0))
    probabilities /= probabilities.sum(axis=0)
    return probabilities


def compute_posterior_means(atoms: Floats, log_masses: Floats, z: Floats) -> Floats:
    """Compute the posterior mean at each z to full precision, without interpolation."""
    means = np.empty(len(z))
    for block in iterate_blocks(len(z), BLOCK_ENTRY_COUNT // len(atoms)):
        means[block] = atoms @ compute_posterior_probabilities(atoms, log_masses, z[block])
    return means


def build_trapezoid_rule(low: float, high: float, max_gap: float) -> tuple[Floats, Floats]:
    """Build the nodes and weights that integrate a Bayes rule's risk to 1e-16.

    Between atoms a distance g apart the rule has poles at pi / g from the real line, so a step s
    leaves an error of about exp(-2 pi**2 / (g s)).
    """
    step = min(_MAX_TRAPEZOID_STEP, _MAX_STEP_GAP_PRODUCT / max_gap)
    nodes = step * np.arange(np.floor(low / step), np.ceil(high / step) + 1)
    return nodes, np.full(len(nodes), step)


def build_bayes_risk_curve(atoms: Floats, log_masses: Floats, low: float, high: float) -> RiskCurve:
    """Build the risk curve of a discrete prior's Bayes rule, with nodes on [low, high]."""
    nodes, weights = build_trapezoid_rule(low, high, np.diff(np.sort(atoms)).max())
    return RiskCurve(nodes, weights, compute_posterior_means(atoms, log_masses, nodes))
