"""The van Trees bound of a box of priors: its formula, and the Bayes risk that it bounds."""

import itertools

import numpy as np
import pytest
from scipy import optimize, special, stats

import priorfit as pf
from priorfit.regret import bounds
from priorfit.regret.bounds.van_trees import (
    RISK_NAMES,
    Responses,
    build_risk_terms,
    compute_linearised_bound,
)


def compute_likelihoods(box):
    """Compute P(y | theta), y by atom. Normal observations are on a grid."""
    atoms = box.base.atoms
    if box.model.name == "poisson":
        return stats.poisson.pmf(np.arange(stats.poisson.isf(1e-12, atoms.max()))[:, None], atoms)
    y = np.arange(atoms.min() - 7, atoms.max() + 7, 0.1)
    return stats.norm.pdf(y[:, None], atoms) * 0.1


def compute_marginals_and_rules(box, points):
    weights = (1 + points @ box.directions.T) * box.base.weights
    likelihoods = compute_likelihoods(box).T
    marginals = weights @ likelihoods
    return marginals, (weights * box.base.atoms) @ likelihoods / marginals


@pytest.mark.parametrize("model", ["normal", "poisson"])
@pytest.mark.parametrize("seed", range(3))
def test_bound_matches_tensor_quadrature(model, seed):
    rng, n = np.random.default_rng(seed), 300
    base = pf.priors.Discrete(rng.uniform(0, 6, 5), rng.uniform(0.3, 1, 5))
    directions = rng.normal(size=(5, 3))
    widths = rng.uniform(0.3, 1, 3)
    widths /= (np.abs(directions - base.weights @ directions) @ widths).max()
    box = bounds.PriorBox(model, base, directions, widths)

    nodes, node_weights = special.roots_legendre(14)
    node_weights = node_weights * np.cos(np.pi * nodes / 2) ** 2
    points = np.array(list(itertools.product(nodes, repeat=3))) * widths
    node_weights = np.prod(list(itertools.product(node_weights, repeat=3)), axis=1)
    # A complex step differentiates without cancellation.
    perturbed = [compute_marginals_and_rules(box, points + 1e-20j * step) for step in np.eye(3)]
    marginal_gradients = np.array([marginals[0].imag for marginals, _ in perturbed]) * 1e20
    gradients = np.array([node_weights @ rules.imag for _, rules in perturbed]) * 1e20
    marginals = perturbed[0][0].real
    information = (
        (n - 1) * (marginal_gradients * (node_weights @ (1 / marginals))) @ marginal_gradients.T
    )
    information += np.diag((np.pi / widths) ** 2)
    min_mass = node_weights @ marginals - widths @ np.abs(marginal_gradients)
    expected = n * min_mass @ (gradients * np.linalg.solve(information, gradients)).sum(axis=0)
    assert box.lower_bound(n) == pytest.approx(expected, rel=1e-6 if model == "poisson" else 1e-3)


def simulate_bayes_risks(box, n, rng, repeats=150):
    """Simulate the Bayes rule's total regret and Hellinger risk, averaged over the box's draws.

    The true prior is one of a finite set of draws known to the rule, which can only lower its risk.
    """
    points = rng.uniform(-1, 1, (8000, len(box), 12))
    is_accepted = rng.random(points.shape) < np.cos(np.pi * points / 2) ** 2
    points = np.take_along_axis(points, is_accepted.argmax(axis=2)[..., None], 2)[..., 0]
    marginals, rules = compute_marginals_and_rules(box, points * box.half_widths)

    def simulate_posteriors(size):
        counts = np.array(
            [rng.multinomial(size, marginal / marginal.sum()) for marginal in marginals[:repeats]]
        )
        return special.softmax(counts @ np.log(marginals).T, axis=1)

    posterior = simulate_posteriors(n - 1)
    mass, first_moment, second_moment = (
        posterior @ (marginals * rules**power) for power in range(3)
    )
    regrets = n * (second_moment - first_moment**2 / mass).sum(axis=1)
    risks = 2 - 2 * np.linalg.norm(simulate_posteriors(n) @ np.sqrt(marginals), axis=1)
    return regrets.mean(), risks.mean()


@pytest.mark.parametrize(
    ("model", "prior_class", "scale", "n"),
    [
        ("normal", "subgaussian", 1, 10_000),
        ("poisson", "subexponential", 1, 10_000),
        ("normal", "compact", 1, 10_000),
        ("poisson", "compact", 2, 10_000),
        ("normal", "compact", 3, 30),
        ("poisson", "compact", 50, 100),
    ],
)
def test_bounds_are_within_constant_factor_below_simulated_bayes_risk(model, prior_class, scale, n):
    rng = np.random.default_rng(0)
    regret = simulate_bayes_risks(bounds.hard_priors(model, n, prior_class, scale), n, rng)[0]
    assert 0.4 * regret < bounds.lower_bound(model, n, prior_class, scale) < regret
    box = bounds.hard_priors(model, n, prior_class, scale, risk="hellinger")
    risk = simulate_bayes_risks(box, n, rng)[1]
    assert 0.4 * risk < bounds.hellinger_lower_bound(model, n, prior_class, scale) < risk


def test_accumulative_bound_sums_individual_bounds():
    box = bounds.hard_priors("poisson", 300, "compact", 3)
    sums = np.cumsum([box.lower_bound(t) / t for t in range(1, 301)])
    assert box.lower_bound(40, "accumulative") == pytest.approx(sums[39], rel=1e-12)
    assert 0.99 * sums[-1] < box.lower_bound(300, "accumulative") <= sums[-1]


@pytest.mark.parametrize("risk", RISK_NAMES)
def test_linearised_gradient_matches_finite_differences(risk):
    rng, terms = np.random.default_rng(1), build_risk_terms(risk, 500)
    responses = Responses(np.full(20, 0.05), *rng.uniform(-1, 1, (2, 20, 4)))
    log_widths = np.log(rng.uniform(0.05, 0.2, 4))
    expected = optimize.approx_fprime(
        log_widths, lambda point: compute_linearised_bound(responses, np.exp(point), terms).bound
    )
    gradient = compute_linearised_bound(responses, np.exp(log_widths), terms).gradient
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)


def test_draws_follow_squared_cosine_distribution():
    box = bounds.PriorBox("normal", pf.priors.Discrete([-1, 1]), [[-1], [1]], [0.8])
    rng = np.random.default_rng(0)
    points = [box.draw(rng).mean() / 0.8 for _ in range(1500)]
    assert stats.kstest(points, lambda t: (1 + t + np.sin(np.pi * t) / np.pi) / 2).pvalue > 0.01


TWO_ATOMS = pf.priors.Discrete([0, 1])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((pf.priors.Normal(), [[1]], [1]), "base must be a Discrete"),
        ((TWO_ATOMS, [[-1], [1]], [1.1]), "negative prior weight"),
        ((TWO_ATOMS, [[-1], [1]], [-0.1]), "non-negative numbers"),
        ((TWO_ATOMS, [[-1, 1]], [0.1]), r"shape \(2, 1\)"),
        ((TWO_ATOMS, [[np.nan], [1]], [0.1]), "finite"),
    ],
)
def test_box_rejects_invalid_arguments(arguments, message):
    with pytest.raises(pf.InputError, match=message):
        bounds.PriorBox("normal", *arguments)


def test_box_rejects_point_outside_half_widths():
    with pytest.raises(pf.InputError, match="within half_widths"):
        bounds.PriorBox("normal", TWO_ATOMS, [[-1], [1]], [0.5]).prior([0.6])
