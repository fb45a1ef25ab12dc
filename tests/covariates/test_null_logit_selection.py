"""Text covariates in the null proportion, on simulated data."""

import numpy as np

import priorfit as pf

TEAMS = np.array(["a", "b", "c"])


def test_null_proportion_follows_a_text_covariate(tmp_path):
    rng, null_proportions = np.random.default_rng(0), np.array([0.95, 0.6, 0.15])
    codes = rng.integers(0, 3, 900)
    theta = rng.choice([-4, 4], 900) * (rng.random(900) > null_proportions[codes])
    fit = pf.fit(pf.Normal(rng.normal(theta), se=1), covariates={"team": TEAMS[codes]})
    fit.save(tmp_path / "model.json")
    fit = pf.load(tmp_path / "model.json")
    assert "null proportion (logit) varies with team" in str(fit)
    *masses, unseen_mass = (
        prior.cdf(0.5) - prior.cdf(-0.5)
        for prior in (fit.prior_at({"team": team}) for team in (*TEAMS, "unseen"))
    )
    np.testing.assert_allclose(masses, null_proportions, atol=0.07)
    assert masses[2] < unseen_mass < masses[0]


def test_text_covariate_of_the_scale_stays_in_the_scale():
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 3, 600)
    theta = rng.normal(0, np.array([1.5, 4, 10])[codes])
    fit = pf.fit(pf.Normal(rng.normal(theta), se=1), covariates={"team": TEAMS[codes]})
    assert fit.dependence.scale.factors and not fit.dependence.null_logit.terms
