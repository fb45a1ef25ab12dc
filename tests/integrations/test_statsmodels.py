"""Conversion of fitted statsmodels models to data."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy import special, stats
from statsmodels.discrete.truncated_model import HurdleCountModel
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.othermod.betareg import BetaModel

import priorfit as pf
from priorfit.integrations import from_statsmodels


@pytest.fixture(scope="module")
def table():
    rng, school = np.random.default_rng(0), np.arange(400) % 8
    dose, age = rng.normal(size=(2, 400))
    y = rng.normal(size=8)[school] + dose + rng.normal(size=400)
    counts = rng.negative_binomial(3, 0.4, 400)
    return pd.DataFrame({"y": y, "dose": dose, "age": age, "school": school, "visits": counts})


def compute_p_values(data):
    return 2 * stats.t.sf(np.abs(data.x / data.se), getattr(data, "df", np.inf))


@pytest.mark.parametrize(
    "fit_model",
    [
        lambda frame: smf.ols("y ~ dose + age", frame).fit(),
        lambda frame: smf.ols("y ~ dose + age", frame).fit(
            "pinv", "cluster", {"groups": frame.school}, True
        ),
        lambda frame: smf.glm("visits ~ dose + age", frame, family=sm.families.Poisson()).fit(),
        lambda frame: smf.negativebinomial("visits ~ dose + age", frame).fit(disp=0),
        lambda frame: smf.mixedlm("y ~ dose + age", frame, groups="school").fit(),
        lambda frame: smf.gee("y ~ dose + age", "school", frame).fit(),
        lambda frame: smf.rlm("y ~ dose + age", frame).fit(),
    ],
)
def test_slopes_reproduce_model_p_values(table, fit_model):
    result = fit_model(table)
    data = from_statsmodels(result)
    assert list(data.index) == ["dose", "age"]
    np.testing.assert_allclose(data.x, result.params[data.index])
    np.testing.assert_allclose(compute_p_values(data), result.pvalues[data.index], rtol=1e-6)


def test_terms_and_like_select_coefficients(table):
    result = smf.ols("y ~ 0 + C(school) + dose", table).fit()
    data = from_statsmodels(result, like="school", normal=True)
    frame = pf.fit(data, "normal").posterior().to_frame()
    assert list(frame.index) == [f"C(school)[{k}]" for k in range(8)]
    assert list(from_statsmodels(result, "dose").x) == [result.params["dose"]]
    array_result = sm.OLS(
        table.y.to_numpy(), sm.add_constant(table[["dose", "age"]].to_numpy())
    ).fit()
    assert list(from_statsmodels(array_result, ["x2", "const"]).x) == list(
        array_result.params[[2, 0]]
    )


def test_multinomial_terms_are_labelled_by_equation(table):
    result = smf.mnlogit("school ~ dose + age", table[table.school < 3]).fit(disp=0)
    data = from_statsmodels(result, "age", centre=False)
    assert list(data.index) == [(0, "age"), (1, "age")]
    assert list(data.se) == list(result.bse.loc["age"])
    centred = from_statsmodels(result, "age")
    assert list(centred.index) == [(outcome, "age - mean") for outcome in ("reference", 0, 1)]
    np.testing.assert_allclose(centred.x[1:] - centred.x[0], data.x)


@pytest.mark.parametrize(
    "build_model",
    [
        lambda frame, X: sm.ZeroInflatedPoisson(frame.visits, X, exog_infl=X),
        lambda frame, X: sm.ZeroInflatedNegativeBinomialP(frame.visits, X),
        lambda frame, X: HurdleCountModel(frame.visits, X, dist="negbin"),
        lambda frame, X: BetaModel(special.expit(frame.y), X, exog_precision=X),
        lambda frame, X: OrderedModel(frame.visits % 3, np.asarray(X)[:, 1:]),
        lambda frame, X: sm.tsa.SARIMAX(frame.y, np.asarray(X)[:, 1:], order=(1, 0, 0), trend="ct"),
        lambda frame, X: sm.tsa.SARIMAX(frame.y, X, order=(0, 0, 1)),
        lambda frame, X: sm.tsa.UnobservedComponents(frame.y, "llevel", exog=np.asarray(X)[:, 1:]),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_auxiliary_parameters_are_not_selected(table, build_model):
    design = sm.add_constant(table[["dose", "age"]].set_axis(["x1", "x2"], axis=1))
    result = build_model(table[:100], design[:100]).fit(disp=0)
    data = from_statsmodels(result)
    assert [name.removeprefix("beta.") for name in data.index] == ["x1", "x2"]
    np.testing.assert_array_equal(data.x, result.params[data.index])
    assert len(from_statsmodels(result, like="x1")) == 1


def test_time_series_parameters_are_selected_only_by_name(table):
    result = sm.tsa.SARIMAX(table.y[:100].to_numpy(), order=(2, 0, 0)).fit(disp=0)
    with pytest.raises(pf.InputError, match="pass terms"):
        from_statsmodels(result)
    assert list(from_statsmodels(result, like="ar.").x) == list(result.params[:2])


def test_model_collection_gives_one_row_per_model(table):
    models = {k: smf.ols("y ~ dose", rows[: 10 + k]).fit() for k, rows in table.groupby("school")}
    expected = [model.pvalues["dose"] for model in models.values()]
    for collection in (models, pd.Series(models), list(models.values()), iter(models.values())):
        data = from_statsmodels(collection, "dose")
        assert list(data.index) == list(range(8))
        np.testing.assert_allclose(compute_p_values(data), expected)
    data = from_statsmodels({**models, "other": smf.ols("y ~ age", table).fit()}, "dose")
    assert (data.n_missing, data.index[-1]) == (1, "other")


def test_invalid_model_or_term_raises_input_error(table):
    model = smf.ols("y ~ dose", table)
    for arguments, message in [
        ((model,), "fitted statsmodels model"),
        ((model.fit_regularized(alpha=0.1),), "standard errors"),
        ((model.fit(), "does"), "no term 'does'"),
        (([model.fit()],), "name the one term"),
        (([model.fit()], "does"), "no model has"),
        (([], "dose"), "no model"),
        ((smf.ols("y ~ 1", table).fit(),), "no term was selected"),
    ]:
        with pytest.raises(pf.InputError, match=message):
            from_statsmodels(*arguments)
