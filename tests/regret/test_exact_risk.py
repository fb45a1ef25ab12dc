"""The Bayes risk, restricted oracles and Robbins' regret, against independent values."""

import csv
import itertools
import math
from pathlib import Path

import mpmath
import numpy as np
import pytest
from scipy import integrate, stats

import priorfit as pf
from priorfit.priors import Discrete, Exponential, Gamma, InverseGamma, Laplace, Uniform
from priorfit.regret.models import get_model

REFERENCE_LINES = Path(__file__).with_name("robbins_total_regret.csv").read_text().splitlines()
PRIORS_BY_INITIAL = {"U": Uniform(0, 2), "E": Exponential(0, 1), "G": Gamma(2, 1)}


@pytest.mark.parametrize(
    "row", list(csv.DictReader(REFERENCE_LINES)), ids=lambda row: row["prior"][0] + row["n"]
)
def test_robbins_regret_matches_reference(row):
    exact = pf.regret.robbins_exact(PRIORS_BY_INITIAL[row["prior"][0]], int(row["n"]))
    assert exact == pytest.approx(float(row["exact"]), rel=1e-10)


@pytest.mark.parametrize("n", [1, 2, 3])
@pytest.mark.parametrize("atoms", [[0.2, 1.5], [0, 1e-3], [0.4]])
def test_robbins_regret_matches_enumeration_of_data_sets(n, atoms):
    mass = stats.poisson.pmf(np.arange(22)[:, None], atoms).mean(axis=1)
    oracle = np.arange(1, 22) * mass[1:] / mass[:-1]
    regret = sum(
        math.prod(mass[y] for y in rows)
        * sum(((y + 1) * rows.count(y + 1) / rows.count(y) - oracle[y]) ** 2 for y in rows)
        for rows in itertools.product(range(21), repeat=n)
    )
    assert pf.regret.robbins_exact(Discrete(atoms), n) == pytest.approx(regret, rel=1e-10)


def test_robbins_regret_is_accurate_when_nearly_all_counts_are_zero():
    n, rate = 10**9, mpmath.mpf("1e-9")
    with mpmath.workdps(50):
        f = [mpmath.exp(-rate) * rate**y / mpmath.factorial(y) for y in range(8)]
        regret = sum(
            (y + 1) ** 2
            * mpmath.binomial(n, k) * p**k * (1 - p) ** (n - k) / k
            * ((n - k) * q * (1 - q) + (q / p) ** 2 * (k - n * p) ** 2)
            for y, p, q in ((y, f[y], f[y + 1] / (1 - f[y])) for y in range(7))
            for k in (range(1, 40) if y else range(n - 40, n + 1))
        )  # fmt: skip
    assert pf.regret.robbins_exact(Discrete([1e-9]), n) == pytest.approx(float(regret), 1e-8, 0)


def test_robbins_regret_handles_degenerate_and_heavy_tailed_priors():
    assert pf.regret.robbins_exact(Discrete([0]), 1e9) == 0
    assert pf.regret.robbins_exact(InverseGamma(1.5, 1), 100) == np.inf
    # One row is estimated as 0, so its regret is the oracle's mean square.
    wide_prior = Gamma(2, 1e-4)
    expected = wide_prior.mean() ** 2 + wide_prior.var() / (1 + 1e-4)
    assert pf.regret.robbins_exact(wide_prior, 1) == pytest.approx(expected, rel=1e-10)


@pytest.mark.parametrize("seed", range(5))
def test_mmse_matches_conjugate_formula_at_any_scale(seed):
    sd, shape, rate = 10 ** np.random.default_rng(seed).uniform([-3, -1, -5], [5, 2, 2])
    normal_mmse = pf.regret.mmse(pf.priors.Normal(100 * seed, sd), "normal")
    assert normal_mmse == pytest.approx(sd**2 / (1 + sd**2), rel=1e-9)
    poisson_mmse = pf.regret.mmse(Gamma(shape, rate), "poisson")
    assert poisson_mmse == pytest.approx(shape / rate / (1 + rate), rel=1e-9)


@pytest.mark.parametrize("half_gap", [0.1, 1.0, 3.0, 6.0])
def test_mmse_of_two_point_prior_matches_quadrature(half_gap):
    expected = mpmath.quad(
        lambda y: half_gap**2 * mpmath.sech(half_gap * y) ** 2 * mpmath.npdf(y, half_gap),
        np.arange(-12, 20, 1.0),
    )
    result = pf.regret.mmse(Discrete([-half_gap, half_gap]), "normal")
    assert result == pytest.approx(float(expected), rel=1e-8, abs=0)


def test_best_linear_rule_is_bayes_rule_for_conjugate_priors():
    for prior, model in [(pf.priors.Normal(3, 2), "normal"), (Gamma(3, 0.5), "poisson")]:
        linear_rule, data = (
            pf.regret.best("linear", prior, model),
            get_model(model).build_data(np.arange(4.0)),
        )
        assert linear_rule.risk == pytest.approx(pf.regret.mmse(prior, model))
        assert linear_rule(data) == pytest.approx(pf.posterior(data, prior).mean())
    proportional_rule = pf.regret.best("proportional", Discrete([3]), "normal")
    assert proportional_rule.parameters == pytest.approx({"intercept": 0, "slope": 0.9})


@pytest.mark.parametrize("kind", ["soft", "hard", "garrote"])
def test_best_threshold_minimises_normal_risk(kind):
    def compute_risk(threshold):
        def compute_weighted_loss(y, theta):
            estimate = getattr(pf.rules, kind)(threshold).standard(np.array([y]))[0]
            return (estimate - theta) ** 2 * math.exp(-((y - theta) ** 2) / 2) / math.tau**0.5

        points = [-threshold, threshold]
        risks = [
            integrate.quad(compute_weighted_loss, -9, 12, (theta,), points=points)[0]
            for theta in (0, 3)
        ]
        return 0.9 * risks[0] + 0.1 * risks[1]

    result = pf.regret.best(kind, Discrete([0, 3], [9, 1]), "normal")
    threshold = result.parameters["threshold"]
    assert result.risk == pytest.approx(compute_risk(threshold), rel=1e-8)
    assert result.risk < min(map(compute_risk, [0.5, threshold - 0.01, threshold + 0.01, 4]))


def test_best_threshold_minimises_poisson_risk():
    y, thresholds = np.arange(60.0), np.linspace(0, 5, 5001)[:, None]
    risks = sum(
        weight * (np.maximum(y - thresholds, 0) - theta) ** 2 @ stats.poisson.pmf(y, theta)
        for theta, weight in [(0.3, 0.95), (6, 0.05)]
    )
    result = pf.regret.best("soft", Discrete([0.3, 6], [95, 5]), "poisson")
    assert result.risk == pytest.approx(risks.min(), rel=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.regret.mmse(Gamma(1, 1), "binomial"), "'normal' or 'poisson'"),
        (lambda: pf.regret.mmse(Laplace(0, 1e20), "normal"), "outside the quadrature range"),
        (lambda: pf.regret.mmse("gamma", "normal"), "pf.priors"),
        (lambda: pf.regret.robbins_exact(Laplace(), 10), "runs from 0"),
        (lambda: pf.regret.robbins_exact(Gamma(1, 1), 2.5), "whole number"),
        (lambda: pf.regret.best("cubic", Gamma(1, 1), "normal"), "one of linear"),
        (lambda: pf.regret.best("linear", InverseGamma(2, 1), "normal"), "finite variance"),
    ],
)
def test_exact_risks_reject_invalid_arguments(call, message):
    with pytest.raises(pf.InputError, match=message):
        call()
