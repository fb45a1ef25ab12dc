"""Coefficients that share an error: exact centring, and calibration on simulated raw data."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import priorfit as pf
from priorfit.integrations import from_statsmodels


@pytest.fixture(scope="module")
def observations():
    rng = np.random.default_rng(0)
    group = np.repeat(list("abcdef"), [3, 40, 10, 25, 5, 17])
    return pd.DataFrame({"group": group, "y": rng.normal(size=100), "dose": rng.normal(size=100)})


@pytest.mark.parametrize("term", ["group", "C(group, Treatment('d'))"])
def test_centred_contrasts_are_deviations_from_grand_mean(observations, term):
    result = smf.ols(f"y ~ {term}", observations).fit()
    data = from_statsmodels(result)
    order = np.argsort(data.index)
    groups = observations.groupby("group").y
    assert list(data.index[order]) == [f"{term}[{level}] - mean" for level in "abcdef"]
    np.testing.assert_allclose(data.x[order], groups.mean() - observations.y.mean(), atol=1e-4)
    expected_se = np.sqrt(result.scale * (1 / groups.size() - 1 / 100))
    np.testing.assert_allclose(data.se[order], expected_se, rtol=1e-4)


def test_indicator_columns_are_centred_like_formula_terms(observations):
    indicators = pd.get_dummies(observations.group, drop_first=True, dtype=float)
    design = sm.add_constant(indicators.assign(dose=observations.dose))
    data = from_statsmodels(sm.OLS(observations.y, design).fit())
    expected = from_statsmodels(smf.ols("y ~ group + dose", observations).fit())
    np.testing.assert_allclose([data.x, data.se], [expected.x, expected.se])
    assert list(data.index[[0, 1, -1]]) == ["reference of b - mean", "b - mean", "dose"]


def test_interaction_contrasts_are_centred_separately(observations):
    result = smf.ols("y ~ group * dose", observations).fit()
    data = from_statsmodels(result, like=":dose")
    assert list(data.index) == [f"group[{level}]:dose - mean" for level in "abcdef"]
    np.testing.assert_allclose(data.x[1:] - data.x[0], result.params.filter(like=":dose"))


def test_single_contrast_and_uncentred_contrasts_are_unchanged(observations):
    result = smf.ols("y ~ group", observations).fit()
    assert list(from_statsmodels(result, "group[T.b]").x) == [result.params["group[T.b]"]]
    assert list(from_statsmodels(result, centre=False).x) == list(result.params[1:])


def test_level_without_observations_is_missing(observations):
    frame = observations.assign(group=pd.Categorical(observations.group, list("abcdefg")))
    with pytest.warns():
        data = from_statsmodels(smf.ols("y ~ group", frame).fit())
        pf.fit(data, "normal")
    expected = from_statsmodels(smf.ols("y ~ group", observations).fit())
    np.testing.assert_allclose(data.x, [*expected.x, np.nan])


def test_shared_error_without_factor_is_rejected():
    rng = np.random.default_rng(0)
    proportions = rng.dirichlet(np.ones(21), 200)[:, 1:]
    result = sm.OLS(rng.normal(size=200), sm.add_constant(proportions)).fit()
    with pytest.raises(pf.InputError, match="positively correlated"):
        from_statsmodels(result)


@pytest.mark.parametrize("effect_sd", [0, 0.4])
def test_centred_contrasts_are_calibrated(effect_sd):
    rng = np.random.default_rng(0)
    group = np.repeat(np.arange(50), 8)
    design = sm.add_constant(np.eye(50)[group, 1:])
    coverages, false_sign_rates = [], []
    for _ in range(25):
        effects = rng.normal(0, effect_sd, 50)
        truth = effects - effects.mean()
        data = from_statsmodels(sm.OLS(rng.normal(effects[group]), design).fit(), normal=True)
        posterior = pf.fit(data).posterior()
        lower, upper = posterior.interval(0.9)
        coverages.append(np.mean((lower <= truth) & (truth <= upper)))
        is_wrong = (posterior.mean() * truth <= 0)[posterior.svalue() <= 0.05]
        false_sign_rates.append(is_wrong.sum() / max(len(is_wrong), 1))
    assert np.mean(coverages) >= 0.87
    assert np.mean(false_sign_rates) <= 0.06
