"""Construction of the fitted, blurred and null guard priors from weights on cells and atoms."""

from dataclasses import dataclass

import numpy as np

from priorfit.families.auto.grid import BACKGROUND_ROW_COUNT, KERNEL_SD, KernelGrid
from priorfit.mixing.weights import fit_weights_with_null_bonus
from priorfit.numerics.arrays import Floats, compute_min_sd
from priorfit.numerics.statistics import compute_transformed_moments
from priorfit.priors import Discrete, Members, Mixture, Prior

# If all rows appear null, the guard is fitted as if there were this many extra null rows.
_NULL_ROW_COUNT = 10.0
# The guard's optimality gap, in log-likelihood. At this gap, sign rates no longer depend on the
# solver's iterates.
_GUARD_TOLERANCE = 1e-6
# A kernel with less weight than this, in rows, is dropped. The background covers its cell.
_NEGLIGIBLE_ROW_COUNT = 1e-7
# An atom with less weight than this is ignored, so that cell means do not divide by 0.
_NEGLIGIBLE_ATOM_WEIGHT = 1e-100
# An interior atom becomes a kernel whose sd is at least the first fraction of its cell's length,
# or the second fraction of its distance to a bound if that is smaller.
_ATOM_SD_PER_CELL_LENGTH, _ATOM_SD_PER_BOUND_DISTANCE = 1e-3, 0.1
# A kernel's variance is at most this fraction of the largest that its mean and the support allow.
_MAX_VARIANCE_FRACTION = 0.9
# The smallest sd of a blurred kernel, in cell lengths. The density then has no ripple that a
# lookup table of quantiles would have to resolve.
_MIN_BLURRED_KERNEL_SD = 0.9
# The largest blur variance, in squared typical widths. It makes the prior almost flat.
_MAX_BLUR_VARIANCE = 25.0
# The largest fraction of a kernel's mass that blurring moves to a nearby bound of the support.
_MAX_BOUNDARY_FRACTION = 0.3
# Gauss-Hermite nodes for the moments of a blurred kernel: exact for the quadratic scale of counts.
_NODE_COUNT = 3


@dataclass(frozen=True, eq=False)
class PriorBuilder:
    """Builds priors on a grid. The last component of each prior is the grid's background."""

    grid: KernelGrid

    def compute_blur_sds(self) -> tuple[float, float]:
        """Return the sd of the detail that the rows cannot resolve, for densities and for atoms.

        The coefficients give nominal 90% intervals at least 87% coverage in simulations.
        """
        pilot = self.grid.pilot
        decay = min(1, (3000 / pilot.total_weight) ** 0.25)
        density_variance = min(22 / pilot.total_weight + 0.03 * decay, _MAX_BLUR_VARIANCE)
        atom_variance = max(
            min(3.5 / np.sqrt(pilot.total_weight) + 0.04 * decay, _MAX_BLUR_VARIANCE),
            density_variance,
        )
        unit = min(pilot.typical_width, pilot.scale)
        # Even the location of a very narrow prior has a sampling error.
        min_variance = 3 * pilot.typical_width**2 / max(pilot.total_weight, 1)
        density_sd, atom_sd = np.sqrt(
            np.maximum(unit**2 * np.array([density_variance, atom_variance]), min_variance)
        )
        return float(density_sd), float(atom_sd)

    def build_prior(self, cell_weights: Floats, atoms: Floats, atom_weights: Floats) -> Prior:
        """Return the prior with these weights.

        Atoms at the null or at a bound of the support are kept. The others become narrow kernels.
        """
        grid, (lower, upper) = self.grid, self.grid.rows.support
        is_exact = (atoms == lower) | (atoms == upper) | (atoms == grid.rows.default_null)
        mean, variance, mass = _bin_atoms(
            grid.theta_edges, atoms[~is_exact], atom_weights[~is_exact]
        )
        min_sd = _ATOM_SD_PER_CELL_LENGTH * np.interp(
            mean, grid.theta_edges[1:], np.diff(grid.theta_edges)
        )
        min_sd = np.minimum(
            min_sd, _ATOM_SD_PER_BOUND_DISTANCE * np.minimum(mean - lower, upper - mean)
        )
        cell_mean, cell_variance = (values[:, 0] for values in grid.kernels.compute_moments())
        mean, variance = np.append(cell_mean, mean), np.append(cell_variance, variance + min_sd**2)
        return self._assemble_mixture(
            mean, variance, np.append(cell_weights, mass), atoms[is_exact], atom_weights[is_exact]
        )

    def build_blurred_prior(
        self, cell_weights: Floats, atoms: Floats, atom_weights: Floats
    ) -> Prior:
        """Return the prior with these weights, convolved with a normal on the stabilised scale."""
        grid, rows, pilot = self.grid, self.grid.rows, self.grid.pilot
        density_blur, atom_blur = self.compute_blur_sds()
        u, variance, mass = _bin_atoms(grid.edges, rows.stabilise(atoms), atom_weights)
        u, mass = np.append(grid.midpoints, u), np.append(cell_weights, mass)
        cell_sd = np.maximum(
            np.hypot(KERNEL_SD * grid.lengths, density_blur), _MIN_BLURRED_KERNEL_SD * grid.lengths
        )
        sd = np.append(cell_sd, np.sqrt(variance + atom_blur**2))
        if np.isfinite(rows.support).any() and atom_blur > pilot.typical_width / 2:
            u, sd, mass = self._split_wide_kernels(u, sd, mass, atom_blur)
        # Quadrature transforms the moments to the scale of theta, reflecting at its bounds.
        mean, variance = compute_transformed_moments(rows.unstabilise, u, sd, _NODE_COUNT)
        # The credible interval of a continuous distribution never includes a bound of the support,
        # so part of the mass near a bound becomes an atom there.
        is_finite, width = np.isfinite(pilot.support), pilot.typical_width
        radius = max(1.5 * atom_blur, min(width, 2 * pilot.scale))
        distances = (u - pilot.support[is_finite, None]) / radius
        # A blur wider than a row must also attenuate these atoms and the background.
        attenuation = width / float(np.hypot(width, atom_blur))
        moved_mass = _MAX_BOUNDARY_FRACTION * attenuation * mass * np.exp(-(distances**2))
        atoms, atom_weights = np.array(rows.support)[is_finite], moved_mass.sum(axis=1)
        mass -= moved_mass.sum(axis=0)
        return self._assemble_mixture(mean, variance, mass, atoms, atom_weights, attenuation)

    def fit_null_guard(self, null: float) -> Prior:
        """Fit the NPMLE on the grid and an atom at `null`, with a bonus for that atom's weight."""
        grid, atoms = self.grid, np.array([null])
        likelihoods = (
            np.vstack([grid.compute_atom_likelihoods(atoms), grid.cell_likelihoods])
            + grid.background_density
        )
        likelihoods /= likelihoods.max(axis=0)
        # The bonus is for effects near the null, so it decays if the pilot has none.
        pilot = grid.pilot
        near_null_count = float(
            pilot.total_weight
            * pilot.prior.weights
            @ np.exp(-(((pilot.atoms - null) / (3 * pilot.typical_width)) ** 2))
        )
        null_row_count = _NULL_ROW_COUNT * (near_null_count + 0.05) / (near_null_count + 1)
        weights = fit_weights_with_null_bonus(
            likelihoods, grid.frequencies, null_row_count, _GUARD_TOLERANCE
        )
        return self.build_prior(weights[1:], atoms, weights[:1])

    def _split_wide_kernels(
        self, u: Floats, sd: Floats, mass: Floats, blur_sd: float
    ) -> tuple[Floats, Floats, Floats]:
        """Replace each wide normal kernel at `u` by a mixture of narrow ones.

        Where the stabilising transform is nonlinear, no single conjugate kernel has its shape.
        """
        rows, narrow_sd = self.grid.rows, self.grid.pilot.typical_width / 2
        is_split = (sd > narrow_sd) & (sd < 2 * blur_sd)
        z = np.linspace(-4, 4, 2 * int(8 * blur_sd / narrow_sd) + 1)[:, None]
        nodes = u[is_split] + z * np.sqrt(sd[is_split] ** 2 - narrow_sd**2)
        nodes = rows.stabilise(rows.unstabilise(nodes.ravel()))
        node_masses = np.exp(-(z**2) / 2) / np.exp(-(z**2) / 2).sum() * mass[is_split]
        edges = np.append(
            np.unique(np.floor(nodes / narrow_sd)) * narrow_sd - narrow_sd * 1e-9, np.inf
        )
        nodes, variance, node_masses = _bin_atoms(edges, nodes, node_masses.ravel())
        return (
            np.append(u[~is_split], nodes),
            np.append(sd[~is_split], np.sqrt(variance + narrow_sd**2)),
            np.append(mass[~is_split], node_masses),
        )

    def _assemble_mixture(
        self,
        mean: Floats,
        variance: Floats,
        mass: Floats,
        atoms: Floats,
        atom_weights: Floats,
        background_factor: float = 1.0,
    ) -> Prior:
        """Mix the atoms, kernels with this `mean`, `variance` and `mass`, and the background."""
        rows, total_weight = self.grid.rows, self.grid.pilot.total_weight
        is_retained = mass * total_weight > _NEGLIGIBLE_ROW_COUNT
        mean, mass = mean[is_retained, None], mass[is_retained]
        max_variance = _MAX_VARIANCE_FRACTION * (mean - rows.support[0]) * (rows.support[1] - mean)
        parts: list[tuple[Prior, float]] = []
        if atom_weights.sum() > 0:
            atoms, indices = np.unique(atoms, return_inverse=True)
            parts.append((Discrete(atoms, np.bincount(indices, atom_weights)), atom_weights.sum()))
        if is_retained.any():
            sd = np.maximum(np.sqrt(variance[is_retained, None]), compute_min_sd(mean))
            kernels = rows.kernel.from_moments(mean, np.minimum(sd, np.sqrt(max_variance)))
            parts.append((Members.of(kernels, mass), mass.sum()))
        weights = np.array([weight for _, weight in parts])
        row_counts = np.append(
            total_weight * weights / weights.sum(), background_factor * BACKGROUND_ROW_COUNT
        )
        background = Members.of(self.grid.background_kernels, self.grid.background_weights)
        return Mixture([*(part for part, _ in parts), background], row_counts)


def _bin_atoms(edges: Floats, atoms: Floats, weights: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the mean, variance and mass of the atoms in each non-empty bin between `edges`."""
    is_retained = (weights > _NEGLIGIBLE_ATOM_WEIGHT) & (atoms >= edges[0]) & (atoms <= edges[-1])
    atoms, weights = atoms[is_retained], weights[is_retained]
    _, first_indices, bins = np.unique(
        np.searchsorted(edges, atoms), return_index=True, return_inverse=True
    )
    mass = np.bincount(bins, weights).astype(float)
    origins = atoms[first_indices]
    mean = origins + np.bincount(bins, weights * (atoms - origins[bins])) / mass
    return mean, np.bincount(bins, weights * (atoms - mean[bins]) ** 2) / mass, mass
