"""The regression, the moments and the published example."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import priorfit as pf


def simulate_table(n=300, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "size": rng.normal(50, 4, n),
            "kind": rng.choice(list("abc"), n),
            "region": rng.choice(list("uv"), n),
            "se": rng.uniform(0.5, 2, n),
        }
    )
    theta = 0.2 * table["size"] + (table["kind"] == "b") + rng.laplace(size=n)
    return table.assign(x=theta + table.se * rng.normal(size=n))


def fit_intervals(table, names=("size", "kind", "region"), frequencies=None, **options):
    data = pf.Normal(table.x, table.se, frequencies)
    return pf.robust_intervals(data, covariates=table[list(names)] if names else None, **options)


def test_neighbourhood_effects_match_published_results(shared_data):
    zones = pd.read_csv(shared_data("neighborhoods_cz.csv"), index_col="czname")
    with pytest.warns(pf.MissingRowsWarning):
        result = pf.robust_intervals(
            pf.Normal(zones.theta25, zones.se25),
            0.9,
            zones.stayer25,
            regression_weights=1 / zones.se25**2,
        )
    assert result.coefficients == pytest.approx(
        {"intercept": -1.44075193, "stayer25": 0.03244676}, abs=5e-9
    )
    assert result.variance == pytest.approx(0.006243867, abs=5e-10)
    assert np.nanmean(result.half_length) == pytest.approx(0.1952, abs=5e-5)
    assert np.nanmean(result.parametric_half_length) == pytest.approx(0.1234, abs=5e-5)
    city = result.to_frame().loc["New York", ["estimate", "lower", "upper"]]
    assert list(city) == pytest.approx([-0.116, -0.180, -0.053], abs=5e-4)
    assert "0.1952 robust" in str(result)


@pytest.mark.parametrize("intercept", [True, False])
def test_regression_matches_statsmodels(intercept):
    table = simulate_table()
    result = fit_intervals(table, regression_weights=table.se**-2, intercept=intercept)
    formula = f"x ~ {int(intercept)} + kind + region + size"
    reference = smf.wls(formula, table, weights=table.se**-2).fit(cov_type="HC1")
    names = [name.replace("T.", "").lower() for name in reference.params.index]
    assert result.coefficients == pytest.approx(dict(zip(names, reference.params, strict=True)))
    assert result.coefficient_se == pytest.approx(dict(zip(names, reference.bse, strict=True)))
    np.testing.assert_allclose(result.prior_mean, reference.fittedvalues)


@pytest.mark.parametrize("correction", ["truncate", "flat_prior"])
def test_moment_estimates_are_consistent(correction):
    rng, n = np.random.default_rng(0), 300_000
    se = rng.uniform(0.5, 1.5, n)
    data = pf.Normal(rng.laplace(size=n) + se * rng.normal(size=n), se)
    result = pf.robust_intervals(data, correction=correction)
    assert (result.variance, result.kurtosis) == pytest.approx((2, 6), rel=0.03)


def test_corrections_apply_when_raw_variance_is_negative():
    x = np.random.default_rng(0).normal(0, 1.5, 50)
    result = pf.robust_intervals(pf.Normal(x, 2))
    assert result.raw_variance == pytest.approx(x.var() - 4)
    assert result.variance == pytest.approx(2 * 4 / 50)
    assert result.kurtosis >= 1 + 32 * 16 / 50 / result.variance**2 - 1e-9
    assert "within noise of 0" in str(result)
    terms = (x - x.mean()) ** 2 - 4
    mean, sd = terms.mean(), stats.sem(terms)
    flat_prior_result = pf.robust_intervals(pf.Normal(x, 2), correction="flat_prior")
    assert flat_prior_result.variance == pytest.approx(
        stats.truncnorm(-mean / sd, np.inf, mean, sd).mean()
    )


def test_leave_one_out_predicts_each_row_from_the_others():
    table = simulate_table(40)
    result = fit_intervals(table, regression_weights=table.se**-2, leave_one_out=True)
    for row in (0, 17):
        remaining_rows = table.drop(row)
        reference = smf.wls(
            "x ~ size + kind + region", remaining_rows, weights=remaining_rows.se**-2
        ).fit()
        assert result.prior_mean[row] == pytest.approx(reference.predict(table.loc[[row]]).item())


@pytest.mark.parametrize(("size", "sd"), [(3, 0.5), (30, 0.1)])
def test_leave_one_out_keeps_coverage_where_the_regression_is_noisy(size, sd):
    rng, n = np.random.default_rng(0), 500 * size
    theta, groups = rng.normal(0, sd, n), {"group": [f"g{k // size}" for k in range(n)]}
    data = pf.Normal(theta + rng.normal(size=n), 1)
    with pytest.warns(UserWarning, match="leave_one_out"):
        reference_result = pf.robust_intervals(data, 0.9, groups, leave_one_out=False)
    default_result = pf.robust_intervals(data, 0.9, groups)
    assert np.mean(np.abs(reference_result.estimate - theta) <= reference_result.half_length) < 0.6
    assert np.mean(np.abs(default_result.estimate - theta) <= default_result.half_length) > 0.88


@pytest.mark.parametrize("group_size", [10, None])
def test_default_keeps_coverage_under_concentrated_weights(group_size):
    rng, coverages = np.random.default_rng(0), []
    groups = group_size and {"group": [f"g{k // group_size}" for k in range(200)]}
    for _ in range(40):
        theta, se = rng.normal(size=200), np.exp(rng.normal(0, 1.2, 200))
        data = pf.Normal(rng.normal(theta, se), se)
        result = pf.robust_intervals(data, 0.9, groups, regression_weights=se**-2)
        coverages.append(np.mean(np.abs(result.estimate - theta) <= result.half_length))
    assert np.mean(coverages) > 0.87


def test_default_covers_high_leverage_rows():
    rng, coverages = np.random.default_rng(0), []
    groups = {"group": [f"g{min(k // 2, 20)}" for k in range(500)]}
    for _ in range(20):
        theta = rng.normal(0, 0.1, 500)
        result = pf.robust_intervals(pf.Normal(rng.normal(theta), 1), 0.9, groups)
        coverages.append((np.abs(result.estimate - theta) <= result.half_length)[:40])
    assert np.mean(coverages) > 0.87


@pytest.mark.parametrize(
    "options", [{"leave_one_out": False}, {"correction": "flat_prior"}, {"leave_one_out": True}]
)
@pytest.mark.filterwarnings("ignore:the regression's sampling error")
def test_frequencies_equal_repeated_rows(options):
    # The variance is small enough to activate the corrections, which depend on the frequencies.
    table = simulate_table().assign(x=lambda t: t.x / 5)
    counts = np.random.default_rng(0).integers(0, 4, len(table))
    rows = np.random.default_rng(1).permutation(np.repeat(np.arange(len(table)), counts))
    repeated_table = table.iloc[rows].reset_index()
    weighted = fit_intervals(table, frequencies=counts, regression_weights=1 / table.se, **options)
    expanded = fit_intervals(repeated_table, regression_weights=7 / repeated_table.se, **options)
    np.testing.assert_allclose(weighted.to_frame().iloc[rows], expanded.to_frame(), atol=1e-6)
    assert weighted.coefficient_se == pytest.approx(expanded.coefficient_se)


@pytest.mark.parametrize(("scale", "shift"), [(1e-8, 0), (1e8, 0), (1e70, 0), (1e-70, 0), (1, 1e9)])
def test_intervals_are_affine_equivariant(scale, shift):
    table = simulate_table()
    rescaled = table.assign(x=table.x * scale + shift, se=table.se * scale)
    rescaled["size"] = table["size"] * scale + shift
    np.testing.assert_allclose(
        (fit_intervals(rescaled).upper - shift) / scale, fit_intervals(table).upper, atol=1e-5
    )


def test_missing_exact_and_uninformative_rows_do_not_affect_fit():
    table = simulate_table()
    special_rows = pd.DataFrame({"x": [np.nan, 1, 7, 8], "se": [1, np.nan, 0, np.inf]})
    combined = pd.concat([table, special_rows], ignore_index=True)
    with pytest.warns(pf.MissingRowsWarning, match="2 of 304") as caught:
        result = fit_intervals(combined, (), regression_weights=combined.se**-2)
    assert len(caught) == 1
    frame, reference_result = (
        result.to_frame(),
        fit_intervals(table, (), regression_weights=table.se**-2),
    )
    np.testing.assert_allclose(frame[:300], reference_result.to_frame(), atol=1e-5)
    assert frame.loc[[300, 301]].isna().all(axis=None)
    assert list(frame.loc[302, ["estimate", "lower", "upper", "parametric_lower"]]) == [7] * 4
    assert result.estimate[303] == pytest.approx(result.coefficients["intercept"])
    cantelli = (1 + ((result.kurtosis - 1) * 19) ** 0.5) ** 0.5
    assert result.half_length[303] == pytest.approx(cantelli * result.variance**0.5)
    assert "300 fitted, 2 missing, 1 exact, 1 uninformative" in str(result)


def test_rows_without_a_prediction_are_not_shrunk():
    table, frequencies = simulate_table(), np.ones(300)
    table.loc[0, "size"], table.loc[1, "kind"] = np.nan, None
    table.loc[2, "kind"], table.loc[3, "kind"], frequencies[3:5] = "alone", "A never fitted", 0
    with pytest.warns(pf.MissingRowsWarning, match="covariates in 2 of 300"):
        result = fit_intervals(table, frequencies=frequencies)
    np.testing.assert_allclose(result.upper[:4], (table.x + 1.959964 * table.se)[:4], atol=1e-6)
    np.testing.assert_allclose(result.upper[5:], fit_intervals(table[5:]).upper, atol=1e-5)
    assert result.credibility[4] < 1
    assert (result.census["unshrunk"], result.census["weightless"]) == (4, 1)


def test_collinear_covariates_do_not_affect_intervals():
    table = simulate_table().assign(
        twice=lambda t: 2 * t["size"] + 1, constant=0.1, copy=lambda t: t.kind
    )
    result = fit_intervals(table, ("size", "twice", "constant", "kind", "copy", "region"))
    np.testing.assert_allclose(result.upper, fit_intervals(table).upper, atol=1e-9)
    dropped = [name for name, value in result.coefficients.items() if np.isnan(value)]
    assert dropped == ["twice", "constant", "copy[b]", "copy[c]"]
    assert "collinear" in str(result)


@pytest.mark.parametrize("correction", ["truncate", "flat_prior"])
@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("x", [[3.0], [1.0, 2.0], [0.0] * 20, [0.0] * 20 + [1e6]])
def test_degenerate_samples_have_positive_length(x, intercept, correction):
    result = pf.robust_intervals(pf.Normal(x, 1), correction=correction, intercept=intercept)
    assert np.isfinite([result.lower, result.upper]).all()
    assert (result.half_length > 0.5).all()
    assert result.lower[-1] <= x[-1] <= result.upper[-1]
    assert "fitted" in str(result) or "1 unshrunk" in str(result)


def test_coverage_holds_for_se_over_six_orders_of_magnitude():
    rng, n = np.random.default_rng(0), 20_000
    theta, se = rng.normal(size=n), 10 ** rng.uniform(-3, 3, n)
    data = pf.Normal(theta + se * rng.normal(size=n), se)
    result = pf.robust_intervals(data, regression_weights=(1 + se**2) ** -4)
    assert result.variance == pytest.approx(1, abs=0.05)
    assert 0.945 < np.mean(np.abs(result.estimate - theta) <= result.half_length) < 0.98


def test_frame_type_matches_input():
    table = simulate_table().set_axis([f"row {k}" for k in range(300)])
    frame = fit_intervals(table).to_frame()
    assert frame.index.equals(table.index)
    polars_table = pl.DataFrame({name: list(column) for name, column in table.items()})
    polars_result = pf.robust_intervals(
        pf.Normal(polars_table["x"], polars_table["se"]), 0.95, polars_table.drop("x", "se")
    )
    assert isinstance(polars_result.to_frame(), pl.DataFrame)
    np.testing.assert_allclose(polars_result.to_frame().to_numpy(), frame)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"level": 95}, "level"),
        ({"kurtosis": 0}, "kurtosis"),
        ({"correction": "none"}, "correction must be one of"),
        ({"intercept": "no"}, "intercept"),
        ({"regression_weights": [1, -2, 1]}, "regression_weights .* row 1 has -2"),
        ({"regression_weights": [1, np.inf, 1]}, "regression_weights must be finite"),
        ({"regression_weights": [1, None, 1]}, "regression_weights must not be missing"),
        ({"regression_weights": [1, 1]}, "lengths"),
        ({"regression_weights": 0}, "no usable row"),
        ({"regression_weights": pd.Series([1, 2, 3], [2, 1, 0])}, "different order"),
        ({"covariates": [1, 2]}, "lengths"),
        ({"covariates": {"intercept": [1, 2, 3]}}, "rename"),
        ({"data": pf.Poisson([1, 2])}, "normal errors"),
        ({"data": [1, 2]}, "data object"),
        ({"data": pf.Normal([], 1)}, "no usable row"),
        ({"data": pf.Normal(range(4000), 1), "covariates": list(map(str, range(4000)))}, "label"),
    ],
)
def test_invalid_argument_raises_input_error(options, message):
    with pytest.raises(pf.InputError, match=message):
        pf.robust_intervals(**{"data": pf.Normal(pd.Series([1.0, 2, 4]), 1), **options})
