"""K, K1, perturbation, truncation and the Hellinger distance, under priors of every kind."""

import numpy as np
import pytest
from scipy import integrate, stats

import priorfit as pf
from priorfit.priors import Beta, Discrete, Gamma, Laplace, Mixture, Normal, Uniform
from priorfit.regret import bounds

CASES = [
    ("normal", Normal(0.5, 2), [-30.0, 0.3, 6]),
    ("normal", Laplace(0, 1), [-4.0, 0.3, 6]),
    ("normal", Mixture([Discrete([0]), Uniform(1, 3), Normal(-9, 0.1)], [8, 1, 1]), [-5.0, 0, 2]),
    ("poisson", Gamma(0.5, 0.3), [0, 1, 40]),
    ("poisson", Uniform(0, 4), [0, 3, 12]),
    ("poisson", Beta(2, 3), [0, 1, 5]),
]
parametrize_cases = pytest.mark.parametrize(("model", "prior", "y"), CASES)


def build_data(model, y):
    return pf.Normal(y, 1) if model == "normal" else pf.Poisson(y)


def evaluate_sine(theta):
    return np.sin(theta + 0.4)


@pytest.mark.parametrize(
    ("model", "prior", "distribution", "y"),
    [
        ("normal", Laplace(0, 1), stats.laplace(), 1.3),
        ("normal", Uniform(-1, 2), stats.uniform(-1, 3), -3.0),
        ("poisson", Gamma(2.5, 1), stats.gamma(2.5), 0),
        ("poisson", Beta(2, 3), stats.beta(2, 3), 4),
    ],
)
def test_operators_match_quadrature(model, prior, distribution, y):
    def integrate_joint(function):
        def evaluate_integrand(t):
            likelihood = np.exp(-((y - t) ** 2) / 2) if model == "normal" else t**y * np.exp(-t)
            return function(t) * likelihood * distribution.pdf(t)

        limits = np.clip(distribution.support(), -20, 20)
        return integrate.quad(evaluate_integrand, *limits, points=[0], epsabs=0, epsrel=1e-10)[0]

    normaliser = integrate_joint(lambda t: 1)
    expectation, mean = (
        integrate_joint(evaluate_sine) / normaliser,
        integrate_joint(lambda t: t) / normaliser,
    )
    covariance = integrate_joint(lambda t: (t - mean) * evaluate_sine(t)) / normaliser
    assert bounds.density_response(evaluate_sine, y, prior, model) == pytest.approx(
        expectation, abs=1e-9
    )
    assert bounds.rule_response(evaluate_sine, y, prior, model) == pytest.approx(
        covariance, abs=1e-9
    )


@parametrize_cases
def test_operators_on_identity_give_posterior_mean_and_variance(model, prior, y):
    posterior = pf.posterior(build_data(model, y), prior)
    mean = bounds.density_response(lambda t: t, y, prior, model)
    variance = bounds.rule_response(lambda t: t, y, prior, model)
    np.testing.assert_allclose([mean, variance], [posterior.mean(), posterior.sd() ** 2], rtol=1e-7)


def test_rule_response_equals_derivative_response_for_conjugate_priors():
    y, evaluate_derivative = np.arange(5.0), lambda t: np.cos(t + 0.4)
    np.testing.assert_allclose(
        bounds.rule_response(evaluate_sine, y, Normal(0, 2), "normal"),
        4 / 5 * bounds.density_response(evaluate_derivative, y, Normal(0, 2), "normal"),
        atol=1e-11,
    )
    np.testing.assert_allclose(
        bounds.rule_response(evaluate_sine, y, Gamma(3, 2), "poisson"),
        bounds.density_response(lambda t: t * evaluate_derivative(t), y, Gamma(3, 2), "poisson")
        / 3,
        atol=1e-11,
    )


@parametrize_cases
def test_perturbed_prior_matches_operator_predictions(model, prior, y):
    y, size = y[1:], 0.7
    data, perturbed = build_data(model, y), bounds.perturb(prior, evaluate_sine, size, model)
    density_ratio = 1 + size * bounds.density_response(evaluate_sine, y, prior, model)
    shift = size * bounds.rule_response(evaluate_sine, y, prior, model) / density_ratio
    before, after = (pf.posterior(data, source).mean() for source in (prior, perturbed))
    np.testing.assert_allclose(after - before, shift, atol=1e-6)
    ratio = pf.marginal(data, perturbed) / pf.marginal(data, prior) / density_ratio
    assert ratio[0] == pytest.approx(ratio[1], rel=1e-6)


@pytest.mark.parametrize(
    ("model", "prior"), [*(case[:2] for case in CASES), ("normal", Normal(0, 60))]
)
def test_discretised_prior_preserves_marginal(model, prior):
    assert bounds.hellinger(prior, bounds.discretise(prior, model), model) < 1e-14


def test_truncate_matches_conditional_distribution():
    truncated, distribution = (
        bounds.truncate(Normal(1, 2), 1.5, "normal"),
        stats.truncnorm(-1.25, 0.25, 1, 2),
    )
    assert (truncated.mean(), truncated.var()) == pytest.approx(
        (distribution.mean(), distribution.var()), abs=1e-12
    )
    assert bounds.truncate(Discrete([0, 1, 5], [1, 3, 4]), 1, "poisson") == Discrete([0, 1], [1, 3])


def test_hellinger_matches_closed_forms():
    # The marginals of y are N(0, 2) and N(1, 5); then Poisson; then geometric.
    affinity = np.sqrt(2 * np.sqrt(10) / 7) * np.exp(-1 / 28)
    assert bounds.hellinger(Normal(0, 1), Normal(1, 2), "normal") == pytest.approx(2 - 2 * affinity)
    distance = bounds.hellinger(Discrete([1]), Discrete([9]), "poisson")
    assert distance == pytest.approx(2 - 2 * np.exp(-2))
    affinity = np.sqrt(3 / 8) / (1 - np.sqrt(1 / 8))
    assert bounds.hellinger(Gamma(1, 1), Gamma(1, 3), "poisson") == pytest.approx(2 - 2 * affinity)
    assert bounds.hellinger(Discrete([0]), Discrete([1e4]), "normal") == pytest.approx(2)
    assert bounds.hellinger(Normal(0, 1), Normal(0, 1), "normal") == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: bounds.density_response(evaluate_sine, -1, Gamma(1, 1), "poisson"),
            "y cannot be -1",
        ),
        (
            lambda: bounds.density_response(evaluate_sine, 1, Normal(), "poisson"),
            "this prior runs from",
        ),
        (lambda: bounds.rule_response(3, 1, Normal(), "normal"), "must be callable"),
        (lambda: bounds.rule_response(lambda t: t[:2], 1, Normal(), "normal"), "for each theta"),
        (lambda: bounds.perturb(Normal(), evaluate_sine, 2, "normal"), "must not be negative"),
        (lambda: bounds.truncate(Uniform(2, 3), 1, "normal"), "no mass"),
        (lambda: bounds.regret_truncation_cost(10, 1, 0.6, 1), "at most 1/2"),
        (lambda: bounds.hellinger(Normal(), "flat", "normal"), "prior must come from"),
    ],
)
def test_perturbation_functions_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
