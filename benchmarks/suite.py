"""The true priors of the accuracy benchmark, and data simulated from them.

`auto` was tuned on the "tuning" split only; the "held-out" split measures its accuracy. Each prior
is discrete, on a grid fine enough to approximate a density, so the oracle posterior is exact.
"""

import zlib
from typing import NamedTuple

import numpy as np
from scipy import stats

import priorfit as pf

# Bin edges for discretising priors of effects and of rates. Both are finest near 0.
EFFECT_EDGES = 6 * np.sinh(np.linspace(-4, 4, 1201))
RATE_EDGES = np.linspace(0, 12, 801) ** 2
# Number of randomly generated irregular priors in each split.
IRREGULAR_PRIOR_COUNT = 8
# Atoms with less probability are dropped, which makes the oracle posterior cheaper.
MIN_ATOM_WEIGHT = 1e-12


class TruePrior(NamedTuple):
    """A true prior. `is_smooth` means that it has a density without jumps or sharp peaks."""

    name: str
    prior: pf.priors.Discrete
    is_smooth: bool


def discretise_distribution(cdf, edges):
    return (edges[1:] + edges[:-1]) / 2, np.maximum(np.diff(cdf(edges)), 0)


def build_mixture(name, edges, *components, is_smooth=False):
    """Discretise a mixture of (weight, component) pairs: point masses or SciPy distributions."""
    atoms, weights = [], []
    for weight, component in components:
        locations, mass = (
            discretise_distribution(component.cdf, edges)
            if hasattr(component, "cdf")
            else ([component], np.ones(1))
        )
        atoms.extend(locations)
        weights.extend(weight * mass / mass.sum())
    atoms, atom_indices = np.unique(atoms, return_inverse=True)
    weights = np.bincount(atom_indices, weights)
    mask = weights > MIN_ATOM_WEIGHT
    return TruePrior(name, pf.priors.Discrete(atoms[mask], weights[mask]), is_smooth)


def build_effect_priors(split):
    def build_prior(name, *components, is_smooth=False):
        return build_mixture(name, EFFECT_EDGES, *components, is_smooth=is_smooth)

    if split == "tuning":
        return [
            build_prior("centred normal", (1, stats.norm(0, 1.5)), is_smooth=True),
            build_prior("spike and normal", (0.9, 0), (0.1, stats.norm(0, 3))),
            build_prior("Laplace", (1, stats.laplace(0, 1.2)), is_smooth=True),
            build_prior("rare needles", (0.99, 0), (0.01, 5)),
            build_prior("three points", (0.25, -3), (0.5, 0), (0.25, 2)),
            build_prior("uniform", (1, stats.uniform(-3, 6))),
            build_prior("one-sided sparse", (0.8, 0), (0.2, stats.expon(0, 2.5))),
        ]
    return [
        build_prior("shifted normal", (1, stats.norm(2, 1)), is_smooth=True),
        build_prior("spike and t", (0.8, 0), (0.2, stats.t(5, 0, 1.5))),
        build_prior("t, 3 degrees", (1, stats.t(3)), is_smooth=True),
        build_prior("two points", (0.7, -1), (0.3, 2)),
        build_prior(
            "bimodal", (0.5, stats.norm(-2, 0.8)), (0.5, stats.norm(2, 0.8)), is_smooth=True
        ),
        build_prior("skewed", (1, stats.lognorm(0.6, -2, 2)), is_smooth=True),
        build_prior("half null", (0.5, 0), (0.5, stats.norm(0, 2))),
    ]


def build_rate_priors(split):
    def build_prior(name, *components, is_smooth=False):
        return build_mixture(name, RATE_EDGES, *components, is_smooth=is_smooth)

    if split == "tuning":
        return [
            build_prior("exponential", (1, stats.expon(0, 2)), is_smooth=True),
            build_prior("uniform", (1, stats.uniform(0, 10))),
            build_prior("zero-inflated", (0.4, 0), (0.6, stats.gamma(3, 0, 1.5))),
            build_prior(
                "bimodal",
                (0.6, stats.gamma(8, 0, 0.25)),
                (0.4, stats.gamma(20, 0, 0.5)),
                is_smooth=True,
            ),
        ]
    return [
        build_prior("gamma", (1, stats.gamma(3, 0, 1.5)), is_smooth=True),
        build_prior("two points", (0.7, 1), (0.3, 6)),
        build_prior("log-normal", (1, stats.lognorm(0.7, 0, 3)), is_smooth=True),
        build_prior("narrow uniform", (1, stats.uniform(0.5, 3))),
    ]


def generate_irregular_priors(split, is_count_design):
    """Generate mixtures of point masses and scaled betas, and densities with a random logarithm."""
    priors = []
    for index in range(IRREGULAR_PRIOR_COUNT):
        rng = np.random.default_rng([index, split == "tuning", is_count_design])
        edges = np.linspace(-7, 7, 561)
        if index % 2:
            components = []
            for weight in rng.dirichlet(np.full(rng.integers(3, 7), 1.5)):
                length = np.exp(rng.uniform(np.log(0.7), np.log(6)))
                start = rng.uniform(-6, 6 - length)
                a, b = [(1, 1), (1, 2), (2, 1), (0.5, 0.5), (0.7, 4), (0, 0)][rng.integers(6)]
                components.append((weight, stats.beta(a, b, start, length) if a else start))
            prior = build_mixture("", edges, *components).prior
            atoms, weights = prior.atoms, prior.weights
        else:
            atoms = edges[np.abs(edges) < rng.uniform(3, 6.5)]
            cosines = np.cos(np.outer(atoms, rng.normal(0, 1.2, 12)) + rng.uniform(0, 7, 12))
            weights = np.exp(1.3 * cosines.sum(axis=1) / np.sqrt(6))
        atoms = ((atoms + 6.5) / 2.5) ** 2 if is_count_design else atoms
        priors.append(TruePrior(f"odd {index}", pf.priors.Discrete(atoms, weights), False))
    return priors


def generate_tuning_priors(is_count_design, round_count=4):
    """Generate further tuning priors from the common families, with random parameters."""
    priors = []
    for index in range(round_count):
        rng = np.random.default_rng([index, is_count_design, 7])
        mixtures = (draw_rate_mixtures if is_count_design else draw_effect_mixtures)(rng.uniform)
        priors += [
            build_mixture(
                f"{name} {index}", RATE_EDGES if is_count_design else EFFECT_EDGES, *components
            )
            for name, components in mixtures.items()
        ]
    return priors


def draw_effect_mixtures(draw_uniform):
    null_weight, weight, location = (
        draw_uniform(0.6, 0.95),
        draw_uniform(0.3, 0.7),
        draw_uniform(-3, -0.5),
    )
    return {
        "centred": [(1, stats.norm(0, draw_uniform(0.7, 3)))],
        "shifted": [(1, stats.norm(draw_uniform(1, 4), draw_uniform(0.7, 2.5)))],
        "spike": [(null_weight, 0), (1 - null_weight, stats.norm(0, draw_uniform(1.5, 4)))],
        "spike, t": [
            (null_weight, 0),
            (1 - null_weight, stats.t(draw_uniform(2.5, 8), 0, draw_uniform(1, 3))),
        ],
        "Laplace": [(1, stats.laplace(0, draw_uniform(0.6, 2)))],
        "t": [(1, stats.t(draw_uniform(2.5, 6), 0, draw_uniform(0.6, 2)))],
        "needles": [(1, 0), (draw_uniform(0.01, 0.08), draw_uniform(3, 6))],
        "points": [(weight, location), (1 - weight, location + draw_uniform(2.5, 5))],
        "modes": [
            (weight, stats.norm(location, draw_uniform(0.4, 1))),
            (1 - weight, stats.norm(location + draw_uniform(3, 6), draw_uniform(0.4, 1))),
        ],
        "uniform": [(1, stats.uniform(location, draw_uniform(3, 8)))],
        "skewed": [(1, stats.gamma(draw_uniform(1.5, 4), location, draw_uniform(0.6, 1.5)))],
        "one-sided": [(null_weight, 0), (1 - null_weight, stats.expon(0, draw_uniform(1.5, 4)))],
    }


def draw_rate_mixtures(draw_uniform):
    weight, location = draw_uniform(0.3, 0.7), draw_uniform(0.5, 3)
    return {
        "exponential": [(1, stats.expon(0, draw_uniform(0.7, 5)))],
        "gamma": [(1, stats.gamma(draw_uniform(1.5, 6), 0, draw_uniform(0.5, 2.5)))],
        "uniform": [(1, stats.uniform(location * (weight > 0.5), draw_uniform(2, 12)))],
        "points": [(weight, location), (1 - weight, location + draw_uniform(3, 9))],
        "zero-inflated": [
            (weight, 0),
            (1 - weight, stats.gamma(draw_uniform(2, 5), 0, draw_uniform(0.7, 2))),
        ],
        "log-normal": [(1, stats.lognorm(draw_uniform(0.4, 0.9), 0, draw_uniform(1, 5)))],
        "modes": [
            (weight, stats.gamma(6, 0, location / 6)),
            (1 - weight, stats.gamma(25, 0, draw_uniform(7, 15) / 25)),
        ],
    }


def build_true_priors(design, kind, split):
    """Return the "common" or "odd" (irregular) priors of a design and split."""
    is_count_design = design not in ("equal", "unequal")
    priors = (
        generate_irregular_priors(split, is_count_design)
        if kind == "odd"
        else (build_rate_priors if is_count_design else build_effect_priors)(split)
    )
    if (kind, split) == ("common", "tuning"):
        priors += generate_tuning_priors(is_count_design)
    if design != "binomial":
        return priors
    return [
        true_prior._replace(
            prior=pf.priors.Discrete(
                -np.expm1(-true_prior.prior.atoms / 15), true_prior.prior.weights
            )
        )
        for true_prior in priors
    ]


def simulate_data(design, true_prior, n, repeat):
    """Return true values and their data. The arguments determine the seed."""
    rng = np.random.default_rng([zlib.crc32(f"{design} {true_prior.name}".encode()), n, repeat])
    theta, scales = true_prior.prior.sample(n, rng), rng.uniform(0.5, 2, n)
    if design == "binomial":
        trials = rng.integers(5, 41, n)
        return theta, pf.Binomial(rng.binomial(trials, theta), trials)
    scale = scales if design in ("unequal", "exposures") else 1.0
    if design in ("equal", "unequal"):
        return theta, pf.Normal(rng.normal(theta, scale), scale)
    return theta, pf.Poisson(rng.poisson(theta * scale), scale)
