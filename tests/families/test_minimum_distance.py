"""The minimum-distance families, against general solvers on a fine grid of atoms."""

import numpy as np
import pytest
from samples import simulate
from scipy import optimize, stats

import priorfit as pf

FAMILY_NAMES = ["hellinger", "chi_squared", "kolmogorov"]


def simulate_case(likelihood, seed):
    """Return data, cell proportions, cell probabilities as a function of theta, and a grid."""
    rng = np.random.default_rng(seed)
    n = (40, 400, 4000)[seed]
    if likelihood == "poisson":
        counts, cells = rng.poisson(2 * rng.gamma(2, 1, n)), np.arange(120)[:, None]
        return (
            pf.Poisson(counts, 2),
            np.bincount(counts, minlength=120) / n,
            lambda theta: stats.poisson.pmf(cells, 2 * theta),
            np.linspace(0, 4, 300) ** 2,
        )
    if likelihood == "binomial":
        counts, cells = rng.binomial(12, rng.beta(0.7, 1, n)), np.arange(13)[:, None]
        return (
            pf.Binomial(counts, 12),
            np.bincount(counts, minlength=13) / n,
            lambda theta: stats.binom.pmf(cells, 12, theta),
            np.linspace(0, 1, 300),
        )
    x = 2 * (rng.normal(size=n) + rng.choice([0, 0, 0, 3], n))
    edges = np.linspace(-24, 30, 361)[:, None]
    return (
        pf.Normal(x, 2),
        np.diff(stats.norm.cdf(edges, x, 1), axis=0).mean(axis=1),
        lambda theta: np.diff(stats.norm.cdf(edges, theta, 5**0.5), axis=0),
        np.linspace(-10, 16, 200),
    )


parametrize_cases = pytest.mark.parametrize(
    ("likelihood", "seed"), [(k, s) for k in ("poisson", "binomial", "normal") for s in range(3)]
)


@parametrize_cases
@pytest.mark.parametrize(("name", "exponent"), [("hellinger", 0.5), ("chi_squared", -1)])
def test_distance_is_at_most_grid_optimum(likelihood, seed, name, exponent):
    data, p, compute_probabilities, grid = simulate_case(likelihood, seed)
    is_observed = p > 1e-13
    p, matrix = p[is_observed], compute_probabilities(grid)[is_observed]

    def evaluate_objective(weights):
        # Its minimum over unnormalised weights lies on the ray of the best prior.
        f = matrix @ weights + 1e-30
        terms = p * (f / p) ** exponent
        return weights.sum() - terms.sum() / exponent, 1 - (terms / f) @ matrix

    def compute_distance(f):
        return (1 - p @ (f / p) ** exponent) / exponent

    start = np.full(len(grid), 1 / len(grid))
    for _ in range(500):
        start *= (1 - evaluate_objective(start)[1]) ** (1 / (1 - exponent))
    weights = optimize.minimize(
        evaluate_objective,
        start,
        jac=True,
        bounds=optimize.Bounds(0),
        options={"ftol": 1e-13, "gtol": 0},
    ).x
    prior = pf.fit(data, name).prior
    f = compute_probabilities(prior.atoms)[is_observed] @ prior.weights
    assert compute_distance(f) <= compute_distance(matrix @ weights / weights.sum()) + 1e-3 / len(
        data
    )
    # By convexity, the prior is near the global optimum if no directional derivative is positive.
    terms = p * (f / p) ** exponent
    assert np.max((terms / f) @ matrix) / terms.sum() < 1.002


@parametrize_cases
def test_kolmogorov_distance_matches_linear_programme(likelihood, seed):
    data, p, compute_probabilities, grid = simulate_case(likelihood, seed)
    cdf_errors = np.cumsum(compute_probabilities(grid) - p[:, None], axis=0)
    min_distance = optimize.linprog(
        np.append(np.zeros(len(grid)), 1),
        np.column_stack([np.vstack([cdf_errors, -cdf_errors]), -np.ones(2 * len(p))]),
        np.zeros(2 * len(p)),
        [np.append(np.ones(len(grid)), 0)],
        [1],
    ).fun
    fit = pf.fit(data, "kolmogorov")
    actual = np.abs(np.cumsum(compute_probabilities(fit.prior.atoms) @ fit.prior.weights - p)).max()
    assert actual == pytest.approx(min_distance, rel=0.01)
    assert float(fit.notes[0].split()[-1]) == pytest.approx(actual, rel=0.01)


@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.parametrize("likelihood", ["poisson", "binomial"])
def test_family_passes_checker_on_counts(likelihood, name):
    pf.check_family(name, simulate_case(likelihood, 1)[0])


@pytest.mark.parametrize("name", FAMILY_NAMES)
@pytest.mark.parametrize(
    ("atoms", "trials"), [([1, 6], None), ([45, 70], None), ([900, 1000], None), ([0.4, 0.45], 999)]
)
def test_rule_matches_bayes_rule_for_billion_units(name, atoms, trials):
    counts = np.arange(1300 if trials is None else trials + 1)
    prior = pf.priors.Discrete(atoms, [3, 1])

    def build_data(weights):
        return pf.Binomial(counts, trials, weights) if trials else pf.Poisson(counts, 1, weights)

    data = build_data(np.rint(1e9 * pf.marginal(build_data(None), prior)))
    errors = pf.rules.resolve(name)(data) - pf.posterior(data, prior).mean()
    noise_variance = atoms[0] if trials is None else 0.25 / trials
    assert np.average(errors**2, weights=data.weights) < 1e-4 * noise_variance


@pytest.mark.parametrize("name", FAMILY_NAMES[:2])
def test_rule_matches_bayes_rule_for_unequal_se(name):
    rng, prior = np.random.default_rng(0), pf.priors.Discrete([0, 3], [3, 1])
    data = pf.Normal(np.zeros(50_000), rng.uniform(0.5, 2, 50_000))
    data = data.simulate(prior.sample(50_000, rng), rng)
    assert np.sum((pf.rules.resolve(name)(data) - pf.posterior(data, prior).mean()) ** 2) < 30


@pytest.mark.parametrize(("name", "power"), [("hellinger", 1), ("chi_squared", -0.5)])
def test_mass_of_separated_cluster_depends_on_its_likelihood(name, power):
    # The zeros have likelihood 1, and the forties the probability of a 40 at rate 40.
    prior = pf.fit(pf.Poisson([0, 40], weights=[7, 3]), name).prior
    odds = 3 / 7 * stats.poisson.pmf(40, 40) ** power
    assert prior.sf(20) / prior.cdf(20) == pytest.approx(odds, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "shape", "column"),
    [
        ("hellinger", "exposures", "exposure"),
        ("chi_squared", "binomial", "trials"),
        ("kolmogorov", "unequal", "se"),
    ],
)
def test_family_rejects_non_constant_column(name, shape, column):
    with pytest.raises(pf.InputError, match=f"need the same {column}, but here they run from"):
        pf.fit(simulate(shape, 20), name)


@pytest.mark.parametrize("name", FAMILY_NAMES)
def test_constant_exposure_check_ignores_unfitted_rows(name):
    data = pf.Poisson([0, 1, 4, 0, 9], [2, 2, 2, 0, 5], weights=[5, 3, 2, 1, 0])
    expected_prior = pf.fit(pf.Poisson([0, 1, 4], 2, weights=[5, 3, 2]), name).prior
    actual = pf.fit(data, name).posterior().mean()
    np.testing.assert_allclose(actual, pf.posterior(data, expected_prior).mean(), atol=1e-6)
