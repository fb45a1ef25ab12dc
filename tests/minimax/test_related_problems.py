import minimax_reference
import numpy as np
import pytest
from scipy import integrate, optimize

import priorfit as pf


def test_mallows_information_and_score_match_quadrature():
    result = pf.minimax.mallows(0.07)
    x = np.linspace(-50, 50, 5001)
    atoms, weights = result.minimax.prior.atoms[:, None], result.minimax.prior.weights
    density, slope = (
        weights @ minimax_reference.compute_normal_density(x - atoms),
        weights @ ((atoms - x) * minimax_reference.compute_normal_density(x - atoms)),
    )
    assert result.distribution.pdf(x) == pytest.approx(density, rel=1e-9, abs=1e-300)
    assert result.information == pytest.approx(
        integrate.simpson(slope**2 / density, x=x), rel=1e-11, abs=0
    )
    is_central = abs(x) < 15
    assert result.score(x[is_central]) == pytest.approx(-(slope / density)[is_central], abs=1e-10)
    assert np.isnan(result.score(np.nan))


def test_mallows_shortfall_matches_reference():
    assert pf.minimax.mallows(0.01).shortfall == pytest.approx(0.053297483514 - 0.0532959434, 1e-4)


def test_location_estimate_attains_information_bound():
    result, rng = pf.minimax.mallows(0.1), np.random.default_rng(0)
    location = [
        result.locate(7 + 2 * result.distribution.sample(200, rng), sigma=2) for _ in range(400)
    ]
    assert np.mean(location) == pytest.approx(7, abs=0.03)
    assert np.var(location) == pytest.approx(4 / 200 / result.information, rel=0.2)


def test_location_estimate_is_robust_and_affine_equivariant():
    result = pf.minimax.mallows(0.05)
    sample = np.append(np.random.default_rng(1).normal(size=200), [1e9] * 10 + [np.nan])
    location = result.locate(sample)
    assert abs(location) < 0.3
    assert result.locate(5 - 3 * sample[:200]) == pytest.approx(5 - 3 * result.locate(sample[:200]))
    assert result.locate([4.0]) == result.locate([4, 4, 4, 90]) == 4
    with pytest.raises(pf.InputError, match="no value"):
        result.locate([np.nan])


@pytest.mark.parametrize(("limit", "sides"), [(1e-7, 1), (0.05, 1), (0.12, 2)])
def test_bickel_rule_satisfies_constraint_and_attains_bound(limit, sides):
    result = pf.minimax.bickel(limit, sides)
    at_zero, supremum = minimax_reference.compute_risk_extremes(result.rule, 70)
    assert limit * (1 - 1e-7) < at_zero <= limit
    assert result.lower <= supremum == pytest.approx(result.upper, rel=1e-11, abs=0)
    assert result.upper / result.lower - 1 < 1e-7
    threshold = optimize.brentq(
        lambda t: pf.minimax.risk(pf.rules.soft(t, sides=sides), 0) - limit, 0, 9
    )
    assert result.upper < 1 + threshold**2
    assert pf.minimax.bickel(9 * limit, sides, sigma=3).risk == pytest.approx(9 * result.risk)


def test_bickel_risk_is_one_for_inactive_constraint():
    assert pf.minimax.bickel(1).upper == pf.minimax.bickel(0.5, 1).upper == 1
    assert 1 <= pf.minimax.bickel(0.9999).upper < 1 + 1e-5
    with pytest.raises(pf.InputError, match="limit"):
        pf.minimax.bickel(0)


@pytest.mark.parametrize("radius", [1e-3, 0.6, 1.05])
def test_small_interval_has_two_point_prior(radius):
    result = pf.minimax.bounded(radius)
    assert result.prior == pf.priors.Discrete([-radius, radius])
    exact = integrate.quad(
        lambda x: minimax_reference.compute_normal_density(x) / np.cosh(radius * x), -20, 20
    )[0]
    assert result.risk == pytest.approx(
        radius**2 * np.exp(-(radius**2) / 2) * exact, rel=1e-10, abs=0
    )


@pytest.mark.parametrize(
    ("radius", "atom_count"), [(1.06, 3), (1.9, 3), (2.3, 4), (5, 7), (10, 14)]
)
def test_wide_interval_bounds_match_quadrature(radius, atom_count):
    result = pf.minimax.bounded(radius)
    assert len(result.prior.atoms) == atom_count
    assert result.upper / result.lower - 1 < 1e-9
    assert result.lower == pytest.approx(
        minimax_reference.compute_bayes_risk(result.prior.atoms, result.prior.weights), 1e-11
    )
    risks = minimax_reference.compute_risks_on_grid(result.rule, np.linspace(0, radius, 100))[1]
    assert risks.max() == pytest.approx(result.upper, rel=1e-6)
    # The minimax linear rule has at most 1.25 times the minimax risk.
    assert 1 < radius**2 / (1 + radius**2) / result.risk < 1.25
    assert pf.minimax.bounded(2 * radius, sigma=2).risk == pytest.approx(4 * result.risk)


@pytest.mark.parametrize("p", [0.3, 1, 1.8])
def test_lp_ball_prior_satisfies_moment_constraint_and_asymptotics(p):
    n, ball = 10**7, pf.minimax.lp_ball(p, 60, 10**7, sigma=2)
    assert n * ball.prior.weights @ ball.prior.atoms**p == pytest.approx(60**p)
    assert ball.atom == pytest.approx(2 * pf.minimax.spacing(ball.eps))
    exact = minimax_reference.compute_bayes_risk(ball.prior.atoms / 2, ball.prior.weights)
    assert ball.bayes_risk == pytest.approx(4 * n * exact, rel=1e-10, abs=0)
    asymptotic = pf.minimax.lp_ball(p, 1, 1e80)
    assert ball.bayes_risk / ball.risk < asymptotic.bayes_risk / asymptotic.risk < 1
    assert asymptotic.elementary / asymptotic.risk == pytest.approx(1, abs=0.2)


def test_lp_ball_rejects_dense_regime():
    with pytest.raises(pf.InputError, match="below 2"):
        pf.minimax.lp_ball(2, 1, 100)
    with pytest.raises(pf.InputError, match="must be from"):
        pf.minimax.lp_ball(1, 1000, 100)
