import itertools
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from reports.simulations import simulate_scenario
from scipy import stats

import priorfit as pf
from priorfit import plots

PLOT_NAMES = ["prior", "marginal", "shrinkage", "intervals", "precision", "calibration"]


def draw_all_plots(source):
    figure = Figure((18, 3), dpi=30)
    axes = dict(zip(PLOT_NAMES, figure.subplots(1, 6), strict=True))
    for name, ax in axes.items():
        assert getattr(plots, name)(source, ax=ax) is ax
        assert ax.has_data()
        assert np.isfinite([*ax.get_xlim(), *ax.get_ylim()]).all()
    figure.draw_without_rendering()
    return axes


@pytest.mark.parametrize(
    "kind", ["sparse", "student", "poisson", "binomial", "variance", "truncated"]
)
def test_prior_axis_excludes_wide_background_for_every_likelihood(kind):
    data = simulate_scenario(kind, 10)
    axes = draw_all_plots(pf.fit(data))
    assert axes["prior"].get_xlim()[1] < 4 * np.abs(data.estimate()).max()


def test_axis_limits_ignore_special_rows_and_extreme_outlier():
    x, se = [1, 2, None, 1e9, 0, 3, -1, 0.5, 2, -2], [1, 0, 1, 1, np.inf, 1, 2, 1, 0.5, 1]
    with pytest.warns(pf.MissingRowsWarning):
        fit = pf.fit(pf.Normal(x, se, weights=[1, 1, 1, 1, 1, 0, 2, 3, 1, 1]))
    axes = draw_all_plots(fit)
    assert all(np.ptp(axes[name].get_xlim()) < 30 for name in PLOT_NAMES)
    assert "Off the scale" in axes["shrinkage"].get_legend_handles_labels()[1]
    assert plots.shrinkage_table(fit)["row"].to_list() == [0, 1, 3, 5, 6, 7, 8, 9]
    assert plots.marginal_table(fit)["observed"].sum() == 9


def test_plots_accept_identical_rows():
    axes = draw_all_plots(pf.fit(pf.Poisson([0] * 12), "npmle"))
    assert axes["prior"].get_ylabel() == "Probability"


def test_prior_table_separates_atoms_from_density():
    mixture = pf.priors.Mixture([pf.priors.Discrete([0]), pf.priors.Normal(1, 2)], [0.7, 0.3])
    _, lower, upper, mass = (column.to_numpy() for column in plots.prior_table(mixture))
    expected = np.where(
        lower == upper, 0.7, 0.3 * np.diff(stats.norm(1, 2).cdf([lower, upper]).T).T
    )
    np.testing.assert_allclose(mass, expected[0], atol=1e-12)
    assert 0.99 < mass.sum() <= 1


def test_loaded_fit_supports_only_prior_plot():
    fit = replace(pf.fit(simulate_scenario("normal", 20), "normal"), data=None)
    assert plots.prior_table(fit)["mass"].sum() > 0.99
    with pytest.raises(pf.InputError, match="holds no rows"):
        plots.marginal(fit)


def test_marginal_table_matches_negative_binomial_for_frequency_table():
    weights = [500, 300, 120, 50, 20, 10]
    table = plots.marginal_table(
        pf.posterior(pf.Poisson(range(6), weights=weights), pf.priors.Gamma(2, 3))
    )
    assert table["observed"].to_list() == [0, *weights, 0]
    expected = 1000 * stats.nbinom(2, 0.75).pmf(range(6))
    np.testing.assert_allclose(table["expected"][1:-1], expected, atol=4)


def test_residuals_and_funnel_match_normal_marginal():
    data = simulate_scenario("normal", 200)
    data = pf.Normal(np.r_[6 * np.hypot(2, data.se[0]), data.x[1:]], data.se)
    posterior = pf.posterior(data, pf.priors.Normal(0, 2))
    table = plots.calibration_table(posterior)
    expected = (data.x / np.hypot(2, data.se))[table["row"].to_numpy()]
    assert np.median(np.abs(table["observed"].to_numpy() - expected)) < 0.05
    assert table["observed"][-1] == pytest.approx(6, abs=1e-3)
    funnel = plots.precision_table(posterior, level=0.9)
    np.testing.assert_allclose(funnel["upper"], 1.645 * np.hypot(2, funnel["se"]), rtol=0.07)


def test_count_residuals_are_normal_despite_ties():
    posterior = pf.posterior(simulate_scenario("rare", 4000), pf.priors.Gamma(1, 2.5))
    assert stats.kstest(plots.calibration_table(posterior)["observed"], "norm").pvalue > 0.01


@pytest.mark.parametrize("n", [10, 1000])
def test_calibration_band_has_95_percent_simultaneous_coverage(n):
    band = plots.calibration_table(
        pf.posterior(simulate_scenario("normal", n), pf.priors.Normal(0, 2))
    )
    scores = np.sort(np.random.default_rng(0).normal(size=(2000, n)))
    is_covered = (scores > band["lower"].to_numpy()) & (scores < band["upper"].to_numpy())
    assert 0.93 < is_covered.all(axis=1).mean() < 0.97


def test_covariate_fit_plots_use_row_specific_priors():
    rng, dose = np.random.default_rng(0), np.linspace(0, 10, 1000)
    x = 2 * dose + rng.normal(0, 2**0.5, 1000)
    fit = pf.fit(pf.Normal(x, 1), "normal", covariates={"dose": dose})
    table = plots.calibration_table(fit)
    assert np.corrcoef(table["observed"], (x - 2 * dose)[table["row"].to_numpy()])[0, 1] > 0.98
    priors = plots.prior_table(fit)
    for name, centre in [("low", 2), ("typical", 10), ("high", 18)]:
        prior_rows = priors.filter(prior=name)
        assert np.average(prior_rows["lower"], weights=prior_rows["mass"]) == pytest.approx(
            centre, abs=0.3
        )
    draw_all_plots(fit)


def test_subsampled_tables_keep_extremes_and_ranks():
    x = np.random.default_rng(0).normal(size=30_000)
    posterior = pf.posterior(pf.Normal(x, 1), pf.priors.Normal(0, 1))
    points, ranks = plots.shrinkage_table(posterior), plots.intervals_table(posterior, level=0.9)
    assert len(points) <= 2050
    assert {x.argmin(), x.argmax()} <= set(points["row"])
    np.testing.assert_allclose(points["post_mean"], x[points["row"].to_numpy()] / 2)
    means = np.sort(x)[::-1][ranks["rank"].to_numpy() - 1] / 2
    np.testing.assert_allclose(ranks["post_upper"], stats.norm(means, 0.5**0.5).ppf(0.95))
    assert ranks["rank"][-1] == len(x)


def test_interval_labels_match_by_position_and_disable_mathtext():
    posterior = pf.posterior(pf.Normal([1.0, 2.0], 1), pf.priors.Normal(0, 1))
    labels = pd.Series([r"$\frac{$", "$5 to $6"], index=[1, 0])
    ax = plots.intervals(posterior, labels=labels, ax=Figure().add_subplot())
    ax.figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == ["$5 to $6", r"$\frac{$"]


def test_plot_errors_name_invalid_argument():
    posterior = pf.posterior(pf.Normal([1.0, 2.0], 1), pf.priors.Normal(0, 1))
    for name, value in [("top", 0), ("labels", ["a"]), ("labels", "ab"), ("level", 2)]:
        with pytest.raises(pf.InputError, match=name):
            plots.intervals_table(posterior, **{name: value})
    with pytest.raises(pf.InputError, match="a fit or a posterior"):
        plots.shrinkage(posterior.data)


def test_funnel_limits_of_counts_are_monotone_and_cover_95_percent():
    rng = np.random.default_rng(0)
    trials = np.geomspace(10, 2000, 2000).round()
    data = pf.Binomial(rng.binomial(trials.astype(int), rng.beta(40, 60, 2000)), trials)
    funnel = plots.precision_table(pf.posterior(data, pf.priors.Beta(40, 60)))
    assert np.diff(funnel["upper"]).max() < 1e-4
    assert np.diff(funnel["lower"]).min() > -1e-4
    is_covered = funnel["estimate"].is_between(funnel["lower"], funnel["upper"])
    assert is_covered.mean() == pytest.approx(0.95, abs=0.015)


@pytest.mark.parametrize("width_inches", [2.5, 4.8])
@pytest.mark.parametrize("exposures", [(1e4, 2e6), (10_000, 13_000), (1e-3, 1e7)])
def test_tick_labels_do_not_overlap(width_inches, exposures):
    exposure = np.geomspace(*exposures, 20)
    data = pf.Poisson(np.random.default_rng(0).poisson(0.0002 * exposure), exposure)
    posterior = pf.posterior(data, pf.priors.Gamma(20, 1e5))
    figure = Figure((width_inches, 5))
    for plot, ax in zip((plots.precision, plots.prior), figure.subplots(2), strict=True):
        boxes = [label.get_window_extent() for label in plot(posterior, ax=ax).get_xticklabels()]
        assert len(boxes) >= 2
        assert all(left.x1 < right.x0 for left, right in itertools.pairwise(boxes))
