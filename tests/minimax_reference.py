"""Reference risks by SciPy quadrature, independent of priorfit.minimax."""

import csv
from pathlib import Path

import numpy as np
from scipy import integrate, optimize, special

import priorfit as pf


def read_reference(name):
    with (Path(__file__).parent / "reference" / f"{name}.csv").open() as file:
        return list(csv.DictReader(file))


def compute_normal_density(z):
    return np.exp(-z * z / 2) / np.sqrt(2 * np.pi)


def compute_risk(function, theta, breakpoints=()):
    """Compute the risk of a scalar function that has jumps or kinks at `breakpoints`."""
    points = sorted(
        {*np.arange(-12.0, 13, 2), *(b - theta for b in breakpoints if abs(b - theta) < 14)}
    )
    return integrate.quad(
        lambda z: (function(theta + z) - theta) ** 2 * compute_normal_density(z),
        -14,
        14,
        points=points,
        epsabs=0,
        epsrel=1e-12,
        limit=200,
    )[0]


def compute_bayes_risk(atoms, weights):
    """Compute the expected posterior variance, which stays accurate when it is tiny."""

    def evaluate_integrand(x):
        log_joint = np.log(weights) - (x - atoms) ** 2 / 2
        posterior = special.softmax(log_joint)
        variance = posterior @ (atoms - posterior @ atoms) ** 2
        return variance * np.exp(special.logsumexp(log_joint)) / np.sqrt(2 * np.pi)

    significant_atoms = atoms[weights > 1e-15 * np.sort(weights)[-2]]
    edges = np.arange(significant_atoms.min() - 12, significant_atoms.max() + 15, 3)
    return integrate.quad_vec(evaluate_integrand, edges[0], edges[-1], points=edges, epsrel=1e-13)[
        0
    ]


def compute_risks_on_grid(rule, thetas):
    """Return a smooth rule's risk function, by Simpson's rule, and its values at `thetas`."""
    x = np.arange(-15, np.max(thetas) + 15, 0.02)
    estimates = rule(pf.Normal(x, 1))

    def compute_risk_at(theta):
        return integrate.simpson(
            (estimates - theta) ** 2 * compute_normal_density(x - theta), dx=0.02
        )

    return compute_risk_at, np.array([compute_risk_at(theta) for theta in thetas])


def compute_risk_extremes(rule, max_theta):
    """Return the risk at 0, and the maximum risk on [0, max_theta)."""
    thetas = np.arange(0, max_theta, 0.25)
    compute_risk_at, risks = compute_risks_on_grid(rule, thetas)
    grid_maximisers = thetas[1:-1][(risks[1:-1] >= risks[:-2]) & (risks[1:-1] >= risks[2:])]
    options = {"method": "bounded", "options": {"xatol": 1e-7}}
    maxima = [
        -optimize.minimize_scalar(
            lambda t: -compute_risk_at(t), bounds=(t - 0.25, t + 0.25), **options
        ).fun
        for t in grid_maximisers
    ]
    return compute_risk_at(0.0), max([*maxima, risks.max()])
