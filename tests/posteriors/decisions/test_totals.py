import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import priorfit as pf
from priorfit.posteriors.decisions.totals import combine_totals

STANDARD_PRIOR = pf.priors.Normal(0, 1)


def get_interval(total):
    return total.lower, total.upper


def simulate_rows(row_count, seed=0):
    rng = np.random.default_rng(seed)
    se = rng.uniform(0.5, 2, row_count)
    return pf.Normal(rng.normal(rng.laplace(0, 1, row_count), se), se)


@pytest.fixture(scope="module")
def fit():
    return pf.fit(simulate_rows(400))


def test_total_under_known_normal_prior_matches_closed_form():
    x, se, multipliers = (
        np.array([2.0, -4, 3, 9]),
        np.array([1, 2, 0.5, 1]),
        np.array([1, -2, 3, 7]),
    )
    post = pf.posterior(pf.Normal(x, se), STANDARD_PRIOR)
    total = post.estimate_total([0, 1, 2], 0.9, multipliers=multipliers)
    mean, variance = (
        (multipliers * x / (1 + se**2))[:3].sum(),
        (multipliers**2 / (1 + se**-2))[:3].sum(),
    )
    assert (total.mean, total.naive, total.row_count) == (pytest.approx(mean), 19, 3)
    assert get_interval(total) == pytest.approx(
        stats.norm(mean, variance**0.5).interval(0.9), abs=1e-3
    )


@pytest.mark.parametrize("sign", [1, -1])
def test_total_of_rates_follows_skewed_gamma_distribution(sign):
    post = pf.posterior(pf.Poisson([0, 1, 0]), pf.priors.Gamma(1, 1))
    expected = np.sort(sign * np.array(stats.gamma(4, scale=0.5).interval(0.95)))
    assert get_interval(post.estimate_total(multipliers=sign)) == pytest.approx(expected, abs=0.02)


def test_compounded_total_matches_product_of_draws():
    post = pf.posterior(pf.Normal(np.linspace(0, 0.3, 12), 0.05), pf.priors.Normal(0, 0.1))
    products = np.prod(1 + post.sample(100_000, rng=0), axis=1) - 1
    total = post.estimate_total(compound=True)
    assert total.mean == pytest.approx(np.prod(1 + post.mean()) - 1)
    assert total.naive == pytest.approx(np.prod(np.linspace(1, 1.3, 12)) - 1)
    assert get_interval(total) == pytest.approx(np.quantile(products, [0.025, 0.975]), rel=0.01)


@pytest.mark.parametrize("prior_sd", [0, 0.5, 3, 300])
def test_total_of_all_rows_has_about_the_error_of_the_raw_sum(prior_sd):
    # Under a normal prior with an estimated mean, the exact sd is sqrt(row_count) at any prior sd.
    x = np.random.default_rng(1).normal(0, np.hypot(1, prior_sd), 400)
    assert 0.9 < pf.fit(pf.Normal(x, 1), "normal").posterior().estimate_total().sd / 20 < 1.25


def test_total_of_significant_rows_covers_where_naive_total_does_not():
    rng, covered_count, naive_errors = np.random.default_rng(2), 0, []
    for _ in range(20):
        theta = (rng.random(200) < 0.2) * rng.normal(0, 1.5, 200)
        x = rng.normal(theta)
        total = pf.fit(pf.Normal(x, 1), "point_normal").posterior().estimate_total(x > 1.96)
        covered_count += total.lower <= theta[x > 1.96].sum() <= total.upper
        naive_errors.append((total.naive - theta[x > 1.96].sum()) / total.sd)
    assert covered_count >= 18
    assert np.mean(naive_errors) > 2


def test_total_is_equal_for_subsets_partitions_and_loaded_models(fit, tmp_path):
    post = fit.posterior()
    is_selected = post.decide()
    expected = post.estimate_total(is_selected)
    assert expected.mean == pytest.approx(post.mean()[is_selected].sum())
    fit.save(tmp_path / "model.json")
    loaded = pf.load(tmp_path / "model.json")
    first, second = (
        loaded.posterior(fit.data.take(rows)).compute_total_sums(is_selected[rows])
        for rows in (slice(150), slice(150, None))
    )
    for total, tolerance in (
        (post.take(is_selected).estimate_total(), 1e-9),
        (fit.posterior(fit.data.take(is_selected)).estimate_total(), 1e-9),
        (loaded.posterior(fit.data).estimate_total(is_selected), 1e-9),
        ((pickle.loads(pickle.dumps(first)) + second).estimate_total(), 0.01),
    ):
        assert (total.mean, total.sd) == pytest.approx((expected.mean, expected.sd), rel=tolerance)


def test_error_of_prior_dominates_total_of_many_new_rows(fit):
    post = fit.posterior(simulate_rows(8000, seed=3))
    assert post.estimate_total().sd > 3 * np.linalg.norm(post.sd())


def test_frequency_table_matches_its_expanded_rows():
    counts, frequencies = np.arange(6), np.array([900, 500, 300, 120, 60, 30])
    table = pf.fit(pf.Poisson(counts, weights=frequencies), "gamma").posterior()
    expanded = pf.fit(pf.Poisson(np.repeat(counts, frequencies)), "gamma").posterior()
    actual, expected = (post.estimate_total(post.data.estimate() > 1) for post in (table, expanded))
    assert (*get_interval(actual), actual.naive) == pytest.approx(
        (*get_interval(expected), expected.naive), rel=1e-4
    )


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_total_is_equivariant_to_scale_and_order(scale):
    data = simulate_rows(100)
    scaled = pf.Normal(scale * data.estimate()[::-1], scale * data.width()[::-1])
    actual, expected = (
        pf.fit(rows, "normal").posterior().estimate_total(rows.estimate() > 0)
        for rows in (scaled, data)
    )
    assert np.divide(get_interval(actual), scale) == pytest.approx(get_interval(expected), rel=1e-4)


def test_special_rows_are_counted_or_excluded():
    data = pf.Normal([2.0, np.nan, 5, 7], [1, 1, 0, np.inf])
    total = pf.posterior(data, pf.priors.Normal(1, 1)).estimate_total(multipliers=[1, np.nan, 1, 1])
    assert (total.mean, total.sd**2, total.naive) == pytest.approx((7.5, 1.5, 8))
    assert (total.row_count, total.missing_count) == (3, 1)
    assert "excluded as missing  1 of" in str(total)


def test_empty_selection_is_exactly_zero(fit):
    total = fit.posterior().estimate_total([])
    assert (total.mean, *get_interval(total), total.naive, total.row_count) == (0, 0, 0, 0, 0)


@pytest.mark.parametrize(
    "data",
    [
        pf.Normal([3.0], 1),
        pf.Normal([0.1, -0.3, 0.2, 1e6], 1),
        pf.Normal([0.1, -30, 0.2, 500], [1e-3, 1e3, 1, 0.1]),
        pf.StudentT([0.1, -3, 0.2, 5], 1, [3, 4, 5, 30]),
        pf.Poisson([0, 0, 0]),
        pf.Poisson([1e9, 2e9, 0, 5], [1, 1, 0, 1e-6]),
        pf.Binomial([0, 1, 1, 0], [1, 1, 1, 0]),
        pf.TruncatedPoisson([1, 1, 2, 7]),
        pf.Variance([0.5, 1.0, 3.0, 9.0], 4),
    ],
    ids=lambda data: data.name,
)
def test_totals_and_choices_are_finite_for_hard_inputs(data):
    post = pf.fit(data).posterior()
    total, best = post.estimate_total(), post.select_best()
    assert data.support[0] * len(data) <= total.lower <= total.mean <= total.upper < np.inf
    assert total.mean == pytest.approx(post.mean().sum())
    assert np.nansum(best.probability) == pytest.approx(1)


@pytest.mark.parametrize("likelihood", ["normal", "binomial"])
def test_total_of_one_level_includes_error_of_its_coefficient(likelihood):
    rng, levels = np.random.default_rng(4), np.arange(1200) % 12
    effects = rng.normal(0, 1, 12)[levels] + rng.normal(0, 0.2, 1200)
    if likelihood == "normal":
        data, family = pf.Normal(rng.normal(effects), 1), "normal"
    else:
        data, family = pf.Binomial(rng.binomial(20, stats.logistic.cdf(effects / 2)), 20), "beta"
    post = pf.fit(data, family, covariates={"level": levels.astype(str)}).posterior()
    noise_sd = 1 if likelihood == "normal" else 0.108
    for rows in (levels == 3, levels >= 0):
        assert 0.8 < post.estimate_total(rows).sd / (noise_sd * rows.sum() ** 0.5) < 1.3


def test_grouped_total_adds_independent_groups():
    data, labels = simulate_rows(90), ["a", "b", None] * 30
    with pytest.warns(pf.MissingRowsWarning):
        post = pf.fit_groups(data, labels, "normal").posterior()
    total = post.estimate_total(slice(60))
    parts = [group.estimate_total(slice(20)) for group in post.groups.values()]
    assert total.mean == pytest.approx(np.nansum(post.mean()[:60]))
    assert total.sd == pytest.approx(np.hypot(*(part.sd for part in parts)))
    assert (total.row_count, total.missing_count) == (40, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"is_selected": [1, 0, 1]}, "row index 1 more than once"),
        ({"is_selected": [True, False]}, "is_selected must be .* each of the 3 rows"),
        ({"is_selected": [0.5]}, "is_selected must be integer row indices"),
        ({"is_selected": pd.Series([True, True, False], list("cba"))}, "order"),
        ({"level": 95}, "level must be above 0 and below 1"),
        ({"multipliers": [1, np.inf, 1]}, "multipliers.*finite"),
        ({"multipliers": np.nan}, "multipliers.*finite"),
        ({"compound": True}, "row 2 has the posterior mean -2"),
    ],
)
def test_estimate_total_rejects_invalid_arguments(arguments, message):
    post = pf.posterior(pf.Normal(pd.Series([1.0, 2, -4], list("abc")), 1), STANDARD_PRIOR)
    with pytest.raises(pf.InputError, match=message):
        post.estimate_total(**arguments)


def test_incompatible_sums_cannot_be_added(fit):
    known = pf.posterior(pf.Normal([0.1], 1), STANDARD_PRIOR)
    with pytest.raises(pf.InputError, match="different priors"):
        known.compute_total_sums() + fit.posterior().compute_total_sums()
    with pytest.raises(pf.InputError, match="differ in compound"):
        combine_totals([known.compute_total_sums(), known.compute_total_sums(compound=True)])


def test_interval_extends_towards_raw_sum_if_prior_ignores_weak_shift():
    x = stats.norm.ppf((np.arange(400) + 0.5) / 400) + 0.09
    total, mirrored = (pf.fit(pf.Normal(v, 1)).posterior().estimate_total() for v in (x, -x))
    assert total.mean < 0.8 * total.naive
    assert total.upper == pytest.approx(total.naive + 1.96 * total.sd, abs=0.15 * total.sd)
    assert total.lower == pytest.approx(total.mean - 1.96 * total.sd, abs=0.15 * total.sd)
    assert -mirrored.lower == pytest.approx(total.upper, abs=0.15 * total.sd)


def test_interval_stays_moderate_for_underdispersed_rows():
    total = pf.fit(pf.Normal(np.linspace(0.001, 0.002, 100), 1)).posterior().estimate_total()
    assert total.upper < 2.5 * total.sd


def test_selected_new_rows_do_not_shift_interval_of_loaded_model(fit, tmp_path):
    fit.save(tmp_path / "model.json")
    winners = fit.data.take(fit.posterior().decide())
    total = pf.load(tmp_path / "model.json").posterior(winners).estimate_total()
    assert total.upper - total.mean == pytest.approx(total.mean - total.lower, rel=0.1)


def test_total_of_one_extreme_row_has_about_its_standard_error():
    rng = np.random.default_rng(0)
    x = np.append(9, rng.normal(rng.laplace(0, 1, 199)))
    assert 1 < pf.fit(pf.Normal(x, 1)).posterior().estimate_total([0]).sd < 1.6


def test_compounded_interval_stays_moderate_for_lift_near_minus_one():
    fit = pf.fit(pf.Normal(np.random.default_rng(0).normal(0, 0.3, 100), 0.05))
    total = fit.posterior(pf.Normal([-0.99], 0.05)).estimate_total(compound=True)
    assert -1 < total.lower < total.mean < total.upper < -0.6
