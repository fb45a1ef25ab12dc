"""`fit_groups`, `GroupedFit` and `GroupedPosterior`."""

import warnings
from dataclasses import replace

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pytest

import priorfit as pf
from priorfit.fitting import estimation
from priorfit.parallel import processes

ROW_COUNT = 240
RNG = np.random.default_rng(0)
LABELS = RNG.choice([3, 1, 20], ROW_COUNT, p=[0.5, 0.3, 0.2])
SE, DOSE = RNG.uniform(0.5, 1.5, ROW_COUNT), RNG.normal(size=ROW_COUNT)
X = RNG.normal(0, 1 + LABELS / 5) * (RNG.random(ROW_COUNT) < 0.6) + RNG.normal(0, SE)
DATA = pf.Normal(X, SE)


@pytest.fixture(scope="module")
def fits():
    return pf.fit_groups(DATA, LABELS, "point_normal")


def assert_columns_equal(actual, expected, rows=slice(None)):
    assert list(actual) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(actual[name][rows], values, rtol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    ("build_data", "family"),
    [
        (lambda rows: pf.Normal(X[rows], SE[rows]), "auto"),
        (lambda rows: pf.Poisson(np.abs(X[rows]).round(), SE[rows]), "gamma"),
    ],
)
def test_fit_groups_equals_separate_fits(build_data, family):
    grouped = pf.fit_groups(build_data(slice(None)), LABELS, family)
    assert list(grouped) == [1, 3, 20]
    columns = grouped.posterior().columns(0.9)
    for label in grouped:
        expected = pf.fit(build_data(label == LABELS), family)
        assert grouped[label].to_json() == expected.to_json()
        assert_columns_equal(columns, expected.posterior().columns(0.9), label == LABELS)


def test_every_summary_equals_that_of_its_group(fits):
    posterior, rows = fits.posterior(), LABELS == 3
    expected = fits[3].posterior()
    names = "mean sd median interval lfsr lfdr svalue qvalue discoveries exceeds expected_loss"
    for name in [*names.split(), "decide", "credibility", "ranks", "rank_interval"]:
        actual = np.array(getattr(posterior, name)())
        np.testing.assert_array_equal(actual[..., rows], getattr(expected, name)(), err_msg=name)
    for name in ["quantile", "cdf", "sf", "exceeds", "expected_loss", "decide"]:
        actual = getattr(posterior, name)(list(SE / 2))
        np.testing.assert_array_equal(actual[rows], getattr(expected, name)(SE[rows] / 2))
    assert posterior.discoveries(fdr=0.1).dtype == bool
    np.testing.assert_array_equal(posterior.spread_matched()[rows], expected.spread_matched())
    np.testing.assert_array_equal(posterior.top(2)[3], np.flatnonzero(rows)[expected.top(2)])
    assert len(posterior.top(ROW_COUNT)[3]) == rows.sum()


def test_samples_are_seeded_and_independent_between_groups():
    posterior = pf.fit_groups(pf.Normal([-4, 4, -4, 4], 1), [0, 0, 1, 1], "normal").posterior()
    draws = posterior.sample(500, rng=0)
    np.testing.assert_array_equal(draws, posterior.sample(500, rng=0))
    assert draws.shape == (500, 4)
    assert abs(np.corrcoef(draws[:, 0], draws[:, 2])[0, 1]) < 0.2


@pytest.mark.parametrize(
    "labels",
    [
        LABELS.tolist(),
        LABELS.astype(float),
        LABELS.astype(str),
        [f" {label}" if row % 2 else label for row, label in enumerate(LABELS.tolist())],
        pd.Categorical(LABELS, categories=[20, 99, 3, 1]),
        pd.Series(LABELS.astype(str), dtype="category"),
        pl.Series(LABELS),
        pl.Series(LABELS.astype(str)).cast(pl.Categorical),
    ],
)
def test_label_types_give_same_result_before_and_after_saving(fits, labels, tmp_path):
    expected = fits.posterior().columns()
    grouped = pf.fit_groups(DATA, labels, "point_normal")
    assert len(grouped) == 3
    assert_columns_equal(grouped.posterior().columns(), expected)
    grouped.save(tmp_path / "model.json")
    loaded = pf.load_groups(tmp_path / "model.json")
    assert loaded[20].prior.sd() == fits[20].prior.sd()
    assert_columns_equal(loaded.posterior(DATA, labels).columns(), expected)
    assert_columns_equal(loaded.posterior(DATA, LABELS).columns(), expected)


def test_frame_keeps_pandas_index_and_column_name():
    frame = pd.DataFrame({"x": X, "site": LABELS}, index=np.arange(ROW_COUNT)[::-1] * 2)
    data = pf.Normal(frame["x"], 1)
    grouped = pf.fit_groups(data, frame["site"], "normal")
    assert grouped.by == "site"
    result = grouped.posterior().to_frame(level=0.5)
    assert result.index.equals(frame.index)
    pd.testing.assert_frame_equal(result[LABELS == 1], grouped[1].posterior().to_frame(0.5))
    with pytest.raises(pf.InputError, match="group_index have the same pandas labels"):
        pf.fit_groups(data, frame["site"].sort_index())


def test_covariates_are_fitted_within_each_group(tmp_path):
    x = X + np.where(LABELS == 3, 4, -4) * DOSE
    data, rows = pf.Normal(x, SE), LABELS == 1
    grouped = pf.fit_groups(data, LABELS, "normal", covariates={"dose": DOSE}, vary="location")
    expected = pf.fit(
        pf.Normal(x[rows], SE[rows]), "normal", covariates={"dose": DOSE[rows]}, vary="location"
    )
    columns = grouped.posterior().columns()
    assert_columns_equal(columns, expected.posterior().columns(), rows)
    grouped.save(tmp_path / "model.json")
    loaded = pf.load_groups(tmp_path / "model.json")
    for covariates in (DOSE, {"unused": DOSE * np.inf, "dose": DOSE}):
        actual = loaded.posterior(data, LABELS, covariates=covariates).mean()
        np.testing.assert_allclose(actual, columns["post_mean"])
    with pytest.raises(pf.InputError, match="pass covariates="):
        loaded.posterior(data, LABELS)


def test_rows_without_prior_give_nan_and_one_warning():
    data = pf.Normal([1, 5, 2, 3, None, 2, None, 4], 1)
    labels = ["a", "b", None, "", "empty", "a", "b", np.nan]
    with pytest.warns(pf.MissingRowsWarning) as caught:
        grouped = pf.fit_groups(data, labels)
    assert [str(warning.message) for warning in caught] == [
        "the results of 5 of 8 rows are NaN: 1 with a missing value, 3 with no group label, "
        "1 in groups with no row to fit ('empty')"
    ]
    assert caught[0].filename == __file__
    assert list(grouped) == ["a", "b"]
    for posterior in (grouped.posterior(), grouped.posterior(data, labels)):
        assert np.flatnonzero(np.isnan(posterior.mean())).tolist() == [2, 3, 4, 6, 7]
        assert not posterior.decide()[[2, 3, 4, 6, 7]].any()


def test_unconverged_groups_give_one_warning(monkeypatch):
    fit_digest = estimation.fit_digest
    monkeypatch.setattr(
        estimation, "fit_digest", lambda *a, **k: replace(fit_digest(*a, **k), converged=False)
    )
    with pytest.warns(pf.ConvergenceWarning, match=r"3 of 3 groups \(1, 3, 20\)") as caught:
        pf.fit_groups(DATA, LABELS, "normal", workers=1)
    assert len(caught) == 1


def test_unseen_label_raises_unless_nan_is_requested(fits):
    data = pf.Normal([1.0, 2.0], 1)
    with pytest.raises(pf.InputError, match="no prior for 'new' in group_index"):
        fits.posterior(data, [3, "new"])
    assert np.isnan(fits.posterior(data, [3, "new"], on_unseen="nan").sd()).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda _: pf.fit_groups(DATA, LABELS[1:]), "240 rows but group_index has 239"),
        (lambda _: pf.fit_groups(DATA, "site"), "group_index must be one column"),
        (lambda _: pf.fit_groups(DATA, [None] * ROW_COUNT), "no group label in any row"),
        (lambda _: pf.fit_groups(X, LABELS), "pf.Normal"),
        (lambda _: pf.fit_groups(pf.Normal(da.from_array(X), 1), LABELS), "in memory"),
        (lambda _: pf.fit_groups(pf.Normal([None, 1], 1), ["a", None]), "no row with a label"),
        (lambda _: pf.fit_groups(DATA, LABELS, workers=0), "workers must be"),
        (lambda _: pf.fit_groups(DATA, LABELS, vary="shape"), "vary must be"),
        (
            lambda _: pf.fit_groups(DATA, ["tiny"] * 2 + ["z"] * 238, "normal", covariates=DOSE),
            r"usable rows.*\(group 'tiny'\)",
        ),
        (lambda fits: fits.posterior(DATA), "needs group_index"),
        (lambda fits: fits.posterior(group_index=LABELS), "new_data, which is None"),
        (lambda fits: fits.posterior(DATA, LABELS + 100), "only for 1, 3, 20"),
        (lambda fits: fits.posterior(DATA, LABELS, covariates=DOSE), "without covariates"),
        (lambda fits: fits.posterior(pf.Poisson([1]), [3]), "fitted to normal data"),
        (lambda fits: fits.posterior().cdf([0, 1]), "one for each of the 240 rows"),
        (lambda fits: type(fits)("site", fits).posterior(), "holds no rows"),
    ],
)
def test_invalid_arguments_raise_input_error(fits, call, message):
    with pytest.raises(pf.InputError, match=message):
        call(fits)


def test_result_does_not_depend_on_worker_count(fits, monkeypatch):
    monkeypatch.setattr(processes, "MIN_PARALLEL_SECONDS", -1)
    monkeypatch.setattr(processes, "_steal_batch", lambda *_: False)
    parallel = pf.fit_groups(DATA, LABELS, "point_normal", workers=2)
    assert parallel.to_json() == fits.to_json()
    assert_columns_equal(parallel.posterior().columns(), fits.posterior().columns())


def test_null_groups_give_no_discoveries():
    data = pf.Normal(np.random.default_rng(1).normal(size=1500), 1)
    posterior = pf.fit_groups(data, np.arange(1500) % 5, workers=1).posterior()
    assert not posterior.discoveries().any()
    assert np.sqrt(np.mean(posterior.mean() ** 2)) < 0.15


@pytest.mark.filterwarnings("ignore::priorfit.MissingRowsWarning")
def test_asos_metrics_equal_separate_fits(shared_data):
    tests = pl.read_csv(shared_data("asos_ab_tests.csv"), null_values="NA")
    data = pf.Normal(tests["diff"], tests["se"])
    columns = pf.fit_groups(data, tests["metric_id"], "point_laplace").posterior().columns()
    for (metric,), rows in tests.group_by("metric_id"):
        expected = pf.fit(pf.Normal(rows["diff"], rows["se"]), "point_laplace").posterior()
        assert_columns_equal(columns, expected.columns(), (tests["metric_id"] == metric).to_numpy())


@pytest.mark.parametrize(
    ("labels", "spellings"),
    [
        ([0.5, 1.0], ["0.5", "1"]),
        ([True, False], ["true", "FALSE"]),
        (pd.to_datetime(["2024-01-01", "2024-02-01"]), ["2024-01-01", "2024-02-01"]),
        (["2024-01-01", "2024-02-01"], np.array(["2024-01-01", "2024-02-01"], "datetime64[ns]")),
    ],
)
def test_loaded_model_matches_other_spellings_of_its_labels(tmp_path, labels, spellings):
    data = pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3)
    pf.fit_groups(data, [*labels, *labels], "normal").save(tmp_path / "model.json")
    posterior = pf.load_groups(tmp_path / "model.json").posterior(data, np.tile(spellings, 2))
    np.testing.assert_allclose(posterior.mean(), [-0.2, 19.8, 6.2, 26.2], atol=1e-6)


def test_identifiers_with_other_digits_do_not_match():
    fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), ["1", "1.1"] * 2, "normal")
    assert [label in fits for label in ("01", "1.10", "1.1")] == [False, False, True]


@pytest.mark.parametrize("family", ["normal", "auto"])
@pytest.mark.parametrize("labels", [["c"], [None, None], []])
def test_batch_without_a_seen_label_gets_nan(family, labels):
    fits = pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), ["a", "b"] * 2, family)
    posterior = fits.posterior(pf.Normal(np.ones(len(labels)), se=3), labels, on_unseen="nan")
    for values in (*posterior.columns().values(), *posterior.sample(2, 0), posterior.ranks()):
        np.testing.assert_array_equal(values, np.full(len(labels), np.nan))
    assert posterior.discoveries(fsr=0.1).tolist() == [False] * len(labels)


def test_grouped_fit_leaves_the_warning_filters_of_other_threads_alone(monkeypatch):
    filters_during_fits, fit_digest = [], estimation.fit_digest

    def record_filters(*args, **kwargs):
        filters_during_fits.append(list(warnings.filters))
        return fit_digest(*args, **kwargs)

    monkeypatch.setattr(estimation, "fit_digest", record_filters)
    pf.fit_groups(pf.Normal([-2.0, 18.0, 8.0, 28.0], se=3), ["a", "b"] * 2, "normal")
    assert filters_during_fits == [list(warnings.filters)] * 2
