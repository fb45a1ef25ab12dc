"""Numerically difficult inputs, for every likelihood and family to which each applies."""

from functools import cache

import mpmath
import numpy as np
import pandas as pd
import polars as pl
import pytest
from samples import simulate

import priorfit as pf
from priorfit.families import Family


def list_supported_families(scenario):
    return [
        name
        for name, family_class in sorted(Family.registry.items())
        if family_class.suits(simulate(scenario, 9))
    ]


# These families need quadrature or large grids under other likelihoods, where they are slow.
USUAL_SCENARIOS = {
    "gamma": ("counts", "exposures"),
    "inverse_gamma": ("variances",),
    **dict.fromkeys(["unimodal", "log_spline", "smooth_npmle"], ("equal", "unequal")),
    **dict.fromkeys(["point_exponential", "horseshoe", "quasi_cauchy"], ("equal", "unequal")),
}


def parametrize_pairs(*scenarios):
    cases = [
        pytest.param(
            scenario,
            family,
            marks=[pytest.mark.slow] * (scenario not in USUAL_SCENARIOS.get(family, scenarios)),
        )
        for scenario in scenarios
        for family in list_supported_families(scenario)
    ]
    return pytest.mark.parametrize(("scenario", "family"), cases)


EVERY_LIKELIHOOD = ("unequal", "exposures", "binomial", "t", "variances", "truncated")
every_pair = parametrize_pairs(*EVERY_LIKELIHOOD)
normal_families = pytest.mark.parametrize("family", list_supported_families("equal"))
unequal_families = pytest.mark.parametrize("family", list_supported_families("unequal"))
count_families = pytest.mark.parametrize("family", list_supported_families("counts"))
adaptive_families = pytest.mark.parametrize("family", ["npmle", "auto"])
MEAN_PRESERVING_PAIRS = [
    ("unequal", "npmle"),
    ("unequal", "normal"),
    ("exposures", "npmle"),
    ("exposures", "gamma"),
]


def summarise_fit(fit):
    """Return the mean, sd, lower bound, upper bound, lfsr and s-value, as one row each."""
    null = 0.5 if fit.data.default_null is None else None
    return np.array(list(fit.posterior().columns(null=null).values()))


def compute_summaries(data, family):
    return summarise_fit(pf.fit(data, family))


@cache
def fit_scenario(scenario, row_count, family):
    """Fit unmodified simulated rows once, for all the tests that compare with them."""
    return pf.fit(simulate(scenario, row_count), family)


def get_row_columns(data):
    """Return the per-row columns of `data`, as floats."""
    names = [name for name in data.columns if name not in data.settings]
    return [np.broadcast_to(data.columns[name], len(data)).astype(float) for name in names]


def append_row(data, *row):
    """Return `data` with one more row, whose omitted values are those of the first row."""
    columns = get_row_columns(data)
    row += tuple(column[0] for column in columns[len(row) :])
    return type(data)(*map(np.append, columns, row))


def build_free_mode_family(family):
    family_class = Family.registry[family]
    return (
        family_class(mode="estimate")
        if "mode" in family_class.__dataclass_fields__
        else family_class()
    )


@every_pair
def test_missing_rows_give_nan_and_one_warning(scenario, family):
    data = simulate(scenario, 120)
    with pytest.warns(pf.MissingRowsWarning, match="2 of 122") as caught:
        summaries = compute_summaries(append_row(append_row(data, np.nan), 1, np.nan), family)
    assert len(caught) == 1
    assert np.isnan(summaries[:, -2:]).all()
    expected = summarise_fit(fit_scenario(scenario, 120, family))
    np.testing.assert_allclose(summaries[:, :-2], expected, atol=1e-7)


@parametrize_pairs("unequal", "t")
def test_exact_row_has_a_point_mass_posterior(scenario, family):
    data = simulate(scenario, 120)
    summaries = compute_summaries(append_row(data, 77.7, 0), family)
    np.testing.assert_array_equal(summaries[:5, -1], [77.7, 0, 77.7, 77.7, np.nan])
    expected = summarise_fit(fit_scenario(scenario, 120, family))
    np.testing.assert_allclose(summaries[:5, :-1], expected[:5], atol=1e-9)


@parametrize_pairs(*EVERY_LIKELIHOOD[:-1])
def test_uninformative_row_has_the_prior_as_posterior(scenario, family):
    data = simulate(scenario, 120)
    uninformative_row = (0, 0) if data.default_null is None else (5.0, np.inf)
    fit = fit_scenario(scenario, 120, family)
    posterior = pf.fit(append_row(data, *uninformative_row), family).posterior()
    summaries = [posterior.mean()[-1], posterior.sd()[-1], posterior.cdf(0.7)[-1]]
    assert summaries == pytest.approx(
        [fit.prior.mean(), fit.prior.sd(), fit.prior.cdf(0.7)], abs=1e-8
    )


@adaptive_families
@pytest.mark.parametrize(
    ("scenario", "row_count"), [("equal", 5000), ("unequal", 5000), ("unequal", 30)]
)
def test_outlier_is_not_shrunk_and_does_not_affect_other_rows(scenario, row_count, family):
    data = simulate(scenario, row_count)
    summaries = compute_summaries(append_row(data, 1e6, 1), family)
    assert summaries[0, -1] == pytest.approx(1e6, abs=1e-6 if family == "npmle" else 0.05)
    np.testing.assert_allclose(summaries[:4, :-1], compute_summaries(data, family)[:4], atol=1e-6)


@parametrize_pairs("unequal", "t")
def test_outlier_gives_finite_summaries(scenario, family):
    assert np.isfinite(compute_summaries(append_row(simulate(scenario, 120), 1e6), family)).all()


def test_npmle_converges_with_hundreds_of_isolated_rows():
    rng = np.random.default_rng(0)
    data = pf.Normal(30 * rng.standard_cauchy(20_000) + rng.normal(size=20_000), 1)
    assert np.count_nonzero(np.diff(np.sort(data.x)) > 8) > 200
    fit = pf.fit(data, "npmle")
    assert fit.converged
    assert fit.certify() <= 0.05
    assert np.abs(pf.fit(data).posterior().mean() - data.x).max() < 0.2


@normal_families
def test_cauchy_tails_converge(family):
    fit = pf.fit(simulate("cauchy", 2000), family)
    assert fit.converged
    assert np.isfinite(fit.posterior().mean()).all()


@unequal_families
def test_errors_over_six_orders_of_magnitude_give_near_oracle_means(family):
    data = simulate("six orders", 600)
    summaries = compute_summaries(data, family)
    oracle, oracle_sd = data.x / (1 + data.se**2), data.se / np.sqrt(1 + data.se**2)
    assert np.isfinite(summaries).all()
    # A prior on one side of its mode cannot resemble the normal one that drew these rows.
    if family not in ("point_exponential", "gamma"):
        assert np.median(np.abs(summaries[0] - oracle) / oracle_sd) < 0.15


@unequal_families
def test_tiny_estimates_with_tiny_errors_stay_on_their_scale(family):
    data = simulate("unequal", 800)
    scale = np.where(np.arange(800) < 600, 1e-6, 1)
    mixed = compute_summaries(pf.Normal(data.x * scale, data.se * scale), family)
    assert np.isfinite(mixed).all()
    assert np.all(np.abs(mixed[0, :600] / 1e-6) < np.abs(data.x[:600]).max() + 1)
    if family in ("npmle", "normal"):
        expected = compute_summaries(data.take(slice(600)), family)
        np.testing.assert_allclose(mixed[0, :600] / 1e-6, expected[0], atol=0.01)


@parametrize_pairs("equal", "unequal", "t")
def test_posterior_is_scale_equivariant(scenario, family):
    fit = fit_scenario(scenario, 300 if scenario == "t" else 4000, family)
    data, baseline = fit.data, fit.posterior()
    x, se, *other_columns = get_row_columns(data)
    mean, sd = baseline.mean(), baseline.sd()
    for scale in (1e-8, 1e8):
        transformed = pf.fit(type(data)(x * scale, se * scale, *other_columns), family).posterior()
        assert np.all(
            np.abs([transformed.mean() / scale - mean, transformed.sd() / scale - sd]) < 0.01 * se
        )


@pytest.mark.parametrize(
    "family", [name for name in list_supported_families("equal") if name not in ("auto", "gamma")]
)
def test_posterior_with_estimated_mode_is_shift_equivariant(family):
    data = simulate("unequal" if family in list_supported_families("unequal") else "equal", 2000)
    transformed = pf.fit(
        pf.Normal(data.x + 1e9, data.se), build_free_mode_family(family)
    ).posterior()
    baseline = pf.fit(data, build_free_mode_family(family)).posterior()
    assert np.all(
        np.abs([transformed.mean() - 1e9 - baseline.mean(), transformed.sd() - baseline.sd()])
        < 0.01 * data.se
    )


def test_auto_is_shift_equivariant_far_from_the_null():
    data = simulate("unequal", 2000)
    near, distant_rows = (
        pf.fit(pf.Normal(data.x + offset, data.se)).posterior().mean() - offset
        for offset in (1e3, 1e9)
    )
    assert np.all(np.abs(near - distant_rows) < 0.01 * data.se)


@parametrize_pairs("exposures", "variances")
@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_rates_and_variances_are_scale_equivariant(scenario, family, scale):
    data = simulate(scenario, 1000)
    values, sizes = get_row_columns(data)
    baseline = fit_scenario(scenario, 1000, family).posterior().mean()
    if scenario == "exposures":
        transformed, error = pf.Poisson(values, sizes / scale), np.sqrt(values + 1) / sizes
    else:
        transformed, error = pf.Variance(values * scale, sizes), baseline * np.sqrt(2 / sizes)
    assert np.all(
        np.abs(pf.fit(transformed, family).posterior().mean() / scale - baseline) < 0.01 * error
    )


@every_pair
def test_tiny_or_constant_data_give_finite_summaries(scenario, family):
    data_class, other_columns = (
        type(simulate(scenario, 1)),
        {"binomial": [9], "t": [1, 6], "variances": [6]},
    )
    min_value = 1 if scenario in ("variances", "truncated") else 0
    for values in ([3], [min_value], [1, 9], [4] * 50, [min_value] * 50):
        summaries = compute_summaries(data_class(values, *other_columns.get(scenario, [1])), family)
        assert np.isfinite(summaries).all()
        assert np.all(summaries[3] > summaries[2])
        if family == "auto":
            assert np.all(summaries[1] > 0)
        # At the maximum of these families' likelihoods, the posterior means average to the data's.
        if (scenario, family) in MEAN_PRESERVING_PAIRS:
            assert summaries[0].mean() == pytest.approx(np.mean(values), abs=1e-6)


@normal_families
def test_rare_signals_are_detected(family):
    theta = np.where(np.arange(100_000) < 50, 6.0, 0)
    data = pf.Normal(np.random.default_rng(0).normal(theta), 1)
    fit = pf.fit(data, family)
    assert fit.prior.sd() > 0
    # A normal prior has no heavy tails for the signals, and a smooth spline has no atom at 0.
    if family not in ("normal", "log_spline"):
        means = fit.posterior().mean()
        assert np.median(means[:50]) > 5
        assert np.mean(np.abs(means[50:]) > 1) < 1e-3


@pytest.mark.parametrize("row_count", [1, 50_000])
def test_sign_probabilities_at_z_30_match_the_closed_form(row_count):
    prior = pf.priors.Mixture([pf.priors.Discrete([0]), pf.priors.Normal(0, 3)], [0.9, 0.1])
    posterior = pf.posterior(pf.Normal(np.linspace(30, 29, row_count), 1), prior)
    null, slab = 0.9 * mpmath.npdf(30), 0.1 * mpmath.npdf(30, 0, mpmath.sqrt(10))
    expected = float((null + slab * mpmath.ncdf(0, 27, mpmath.sqrt(0.9))) / (null + slab))
    for rate in (posterior.lfsr(), posterior.svalue()):
        assert rate[0] == pytest.approx(expected, rel=1e-5, abs=0)
        assert np.all((rate > 0) & (rate <= 1))


@normal_families
def test_fitted_sign_probabilities_at_z_30_are_positive(family):
    summaries = compute_summaries(append_row(simulate("equal", 300), 30), family)
    # A gamma prior has no mass at or below 0.
    assert np.all(((summaries[4:] > 0) | (family == "gamma")) & (summaries[4:] <= 1))
    assert summaries[4, -1] < 1e-40


@normal_families
def test_signs_refer_to_the_null_and_not_to_the_mode(family):
    data = pf.Normal(np.random.default_rng(0).normal(10, 1.2, 500), 1)
    posterior = pf.fit(data, build_free_mode_family(family)).posterior()
    assert posterior.lfsr().max() < 1e-6
    assert posterior.lfsr(null=10).max() > 0.2


@parametrize_pairs("huge counts", "wide exposures")
def test_extreme_counts_and_exposures_give_near_oracle_means(family, scenario):
    data = simulate(scenario, 1000)
    summaries = compute_summaries(data, family)
    is_flat = (scenario, family) == ("huge counts", "point_exponential")
    gamma_shape, rate = (1e8, 0.1) if scenario == "huge counts" else (2, 0.5)
    gamma_shape, rate = gamma_shape + data.counts, rate + data.exposure
    assert np.isfinite(summaries).all()
    assert summaries.min() >= 0
    error = np.median(np.abs(summaries[0] - gamma_shape / rate) / (np.sqrt(gamma_shape) / rate))
    if is_flat:
        # An exponential from 0 is flat over these counts, so it does not shrink them. The oracle
        # shrinks by 1/11, which is a median of 0.6745 / sqrt(10) posterior sds.
        assert error == pytest.approx(0.6745 / np.sqrt(10), rel=0.1)
    else:
        assert error < 0.15


@every_pair
def test_new_row_far_outside_the_prior_gives_finite_summaries(scenario, family):
    data = simulate(scenario, 120)
    other_columns = {"binomial": [10**12], "t": [1, 6], "variances": [1000]}.get(scenario, [1])
    distant_rows = type(data)(
        [10**4, 10**7 if scenario != "binomial" else 10**12 - 10**6], *other_columns
    )
    summaries = fit_scenario(scenario, 120, family).posterior(distant_rows).columns(null=0.5)
    assert np.isfinite(list(summaries.values())).all()
    if family == "auto":
        np.testing.assert_allclose(summaries["post_mean"], distant_rows.estimate(), rtol=0.01)


@count_families
def test_positive_count_after_fitting_only_zeros_gives_finite_summaries(family):
    summaries = pf.fit(pf.Poisson([0, 0]), family).posterior(pf.Poisson([3])).columns()
    assert np.isfinite(list(summaries.values())).all()


@every_pair
def test_summaries_are_deterministic_and_invariant_to_row_order(scenario, family):
    fit = fit_scenario(scenario, 300 if scenario == "t" else 2500, family)
    data, summaries = fit.data, summarise_fit(fit)
    order = np.random.default_rng(1).permutation(len(data))
    shuffled = type(data)(*(column[order] for column in get_row_columns(data)))
    np.testing.assert_allclose(
        compute_summaries(shuffled, family), summaries[:, order], rtol=0, atol=5e-7
    )
    np.testing.assert_array_equal(compute_summaries(data, family), summaries)


@parametrize_pairs("equal", "counts", *EVERY_LIKELIHOOD)
def test_frequency_table_equals_its_expanded_rows(scenario, family):
    data = simulate(scenario, 60 if scenario == "t" else 300)
    weights = np.random.default_rng(1).integers(0, 20 if scenario == "t" else 100, len(data))
    table = compute_summaries(type(data)(*get_row_columns(data), weights=weights), family)
    expanded = compute_summaries(
        type(data)(*(np.repeat(column, weights) for column in get_row_columns(data))), family
    )
    location, width = data.stabilise(data.estimate()), data.width()
    errors = np.abs(data.unstabilise(location + width) - data.estimate())
    errors = np.maximum(errors, np.abs(data.unstabilise(location - width) - data.estimate()))
    differences = np.abs(np.repeat(table, weights, axis=1) - expanded)
    assert np.all(differences[:4] <= 1e-6 * np.repeat(errors, weights))
    assert np.all(differences[4:] <= 1e-6)
    assert np.isfinite(table).all()


@cache
def build_integer_case(scenario):
    """Return a data class, integer columns for it, and the summaries of their float64 copies."""
    rng, example = np.random.default_rng(0), simulate(scenario, 1)
    columns = [rng.integers(low, low + 120, 40) for low in (1, 130, 3, 0)][
        : len(get_row_columns(example)) + 1
    ]
    # Every family sees the same compressed rows, so one family is enough.
    expected = compute_summaries(
        type(example)(*(column.astype(float) for column in columns)), "npmle"
    )
    return type(example), columns, expected


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda v: np.broadcast_to(v.astype(float), len(v)),
        lambda v: v.astype(np.uint8),
        lambda v: v.astype(np.float32),
        lambda v: v.astype(">f8"),
        lambda v: np.repeat(v, 2).astype(float)[::2],
        lambda v: pd.Series(v, dtype="Int64"),
        lambda v: pd.Series(v, dtype="Float64"),
        pl.Series,
    ],
)
@pytest.mark.parametrize("scenario", EVERY_LIKELIHOOD)
def test_array_types_give_equal_summaries_and_are_not_modified(convert, scenario):
    data_class, columns, expected = build_integer_case(scenario)
    converted = [convert(column.copy()) for column in columns]
    np.testing.assert_array_equal(compute_summaries(data_class(*converted), "npmle"), expected)
    np.testing.assert_array_equal([np.asarray(column) for column in converted], columns)


@pytest.mark.parametrize("covariates", [None, {"dose": [0, 1, 2]}])
def test_fit_rejects_normalised_weights(covariates):
    x, proportions = [-2.0, 0.0, 3.0], np.array([0.1, 0.7, 0.2])
    with pytest.raises(pf.InputError, match=r"frequencies.* 3 fitted rows sum to 1:"):
        pf.fit(pf.Normal(x, 1, weights=proportions), covariates=covariates)
    with pytest.raises(pf.WeightsWarning, match="2 fitted rows"):
        pf.fit(pf.Normal(x[:2], 1, weights=[0.4, 0.6]))
    assert pf.fit(pf.Normal(x, 1, weights=10 * proportions)).n_fitted == 3
