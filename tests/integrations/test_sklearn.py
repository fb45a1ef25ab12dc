"""The target encoder: scikit-learn's estimator checks, target leakage, and accuracy."""

import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import optimize, stats
from sklearn import config_context, preprocessing
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GroupKFold, ShuffleSplit, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

import priorfit as pf
from priorfit.integrations import TargetEncoder


def simulate_dataset(target_type="continuous", n=1200, category_count=150, seed=0):
    rng = np.random.default_rng(seed)
    codes, effects = rng.integers(category_count, size=n), rng.normal(0, 0.5, category_count)
    y = effects[codes] + rng.normal(size=n)
    cuts = {"binary": [0.5], "multiclass": [-0.5, 0.5]}
    y = np.digitize(y, cuts[target_type]) if target_type in cuts else y
    return codes[:, None], y.astype(str) if target_type == "multiclass" else y


@estimator_checks.parametrize_with_checks([TargetEncoder()])
def test_encoder_passes_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize(
    "name",
    [
        "check_dataframe_column_names_consistency",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_set_output_transform",
    ],
)
def test_encoder_passes_feature_name_checks(name):
    getattr(estimator_checks, name)("TargetEncoder", TargetEncoder())


def test_balanced_categories_match_analysis_of_variance():
    rng = np.random.default_rng(0)
    table = rng.normal(size=(200, 1)) + rng.normal(size=(200, 30))
    means, noise_variance = table.mean(axis=1), table.var(axis=1, ddof=1).mean() / 30
    expected = means.mean() + (1 - noise_variance / means.var()) * (means - means.mean())
    encoder = TargetEncoder().fit(np.repeat(np.arange(200), 30)[:, None], table.ravel())
    assert encoder.transform(np.arange(200)[:, None]).ravel() == pytest.approx(expected, abs=1e-4)


def test_binary_target_matches_beta_binomial_fit():
    X, y = simulate_dataset("binary")
    n, k = np.bincount(X.ravel()), np.bincount(X.ravel(), y)
    solution = optimize.minimize(lambda t: -stats.betabinom.logpmf(k, n, *np.exp(t)).sum(), [1, 1])
    a, b = np.exp(solution.x)
    encoder = TargetEncoder().fit(X, np.array(["no", "yes"])[y])
    expected = [*((a + k) / (a + b + n)), a / (a + b)]
    assert encoder.transform(np.arange(151)[:, None]).ravel() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("target_type", ["continuous", "binary", "multiclass"])
def test_each_fold_is_encoded_by_a_fit_to_the_others(target_type):
    X, y = simulate_dataset(target_type)
    groups, weights = np.arange(len(y)) % 7, np.arange(len(y)) % 3
    encoded = TargetEncoder(cv=GroupKFold(3)).fit_transform(X, y, weights, groups)
    for train, test in GroupKFold(3).split(X, y, groups):
        rows = np.repeat(train, weights[train])
        expected = TargetEncoder().fit(X[rows], y[rows]).transform(X[test])
        np.testing.assert_allclose(encoded[test], expected, atol=1e-6)


def test_cross_fitted_encoding_is_independent_of_row_target():
    X, y = simulate_dataset()
    perturbed_y = np.append(50, y[1:])
    before, after = (TargetEncoder().fit_transform(X, target) for target in (y, perturbed_y))
    assert before[0] == after[0]
    assert (before != after).mean() == pytest.approx(0.8)


@pytest.mark.parametrize("target_type", ["continuous", "binary", "multiclass"])
def test_held_out_error_is_below_scikit_learns(target_type):
    X, y = simulate_dataset(target_type, n=30_000, category_count=500)
    outcome = np.eye(3)[y.astype(int)] if target_type == "multiclass" else y[:, None]
    priorfit_mse, sklearn_mse = (
        np.mean((encoder.fit(X[:2000], y[:2000]).transform(X[2000:]) - outcome[2000:]) ** 2)
        for encoder in (TargetEncoder(), preprocessing.TargetEncoder())
    )
    assert priorfit_mse < 0.97 * sklearn_mse


@pytest.mark.parametrize("target_type", ["continuous", "binary"])
def test_identifiers_are_encoded_as_the_mean(target_type):
    X, y = np.arange(1200)[:, None], simulate_dataset(target_type)[1]
    assert TargetEncoder().fit(X, y).transform(X) == pytest.approx(y.mean())


def test_auto_family_has_lower_error_for_sparse_effects():
    rng = np.random.default_rng(0)
    X, effects = np.repeat(np.arange(300), 4)[:, None], 3.0 * (np.arange(300) < 30)
    y = effects[X.ravel()] + rng.normal(size=len(X))
    auto_mse, normal_mse = (
        np.mean((TargetEncoder(family).fit(X, y).transform(X[::4]).ravel() - effects) ** 2)
        for family in ("auto", None)
    )
    assert auto_mse < normal_mse / 3


@pytest.mark.parametrize(
    "build_features",
    [
        lambda values: [[label] for label in values],
        lambda values: pd.DataFrame({"a": values}),
        lambda values: pd.DataFrame({"a": pd.Categorical(values)}),
        lambda values: pd.DataFrame({"a": values}).convert_dtypes(),
        lambda values: pl.DataFrame({"a": values}),
    ],
)
@pytest.mark.parametrize("labels", [["a", "b", None, "c"], [1, 2, None, 3], [0.5, 2.0, None, 3.0]])
def test_missing_is_a_category_and_unseen_is_the_mean(build_features, labels):
    y = np.repeat([0.0, 3.0, 9.0], 20) + np.tile([-0.01, 0.01], 30)
    encoder = TargetEncoder().fit(
        build_features([label for label in labels[:3] for _ in range(20)]), y
    )
    assert encoder.transform(build_features(labels)).ravel() == pytest.approx(
        [0, 3, 9, 4], abs=0.01
    )
    assert encoder.transform(build_features(labels[:2])).ravel() == pytest.approx([0, 3], abs=0.01)


@pytest.mark.parametrize(
    ("y", "target_type"),
    [
        ([0.0, 1.0] * 3, "binary"),
        ([True, False] * 3, "binary"),
        (["same"] * 6, "binary"),
        ([2.5] * 6, "continuous"),
        ([1.0, 2.0, 3.0] * 2, "continuous"),
        (np.array([0.5, 1, 2] * 2, dtype=object), "continuous"),
        (pd.Series([0.5, 1, 2] * 2, dtype="Float64"), "continuous"),
        ([1, 2, 3] * 2, "continuous"),
        ([1, 2] * 3, "binary"),
        (pd.Series([1, 2, 3] * 2, dtype="Int64"), "continuous"),
        (pd.Series([1, 2, 3] * 2, dtype="category"), "multiclass"),
        (pd.Series([*"abcabc"], dtype="category"), "multiclass"),
        (pl.Series([*"abcabc"]), "multiclass"),
    ],
)
def test_target_type_is_inferred_from_dtype(y, target_type):
    X = pl.DataFrame({"a": pl.Series([*"uuuvvw"], dtype=pl.Categorical), "b": [None] * 6})
    encoder = TargetEncoder(cv=2)
    assert np.isfinite(encoder.fit_transform(X, y)).all()
    assert encoder.target_type_ == target_type


@pytest.mark.parametrize("rate", [0.5, 3, 100])
def test_count_target_is_encoded_as_its_mean(rate):
    X, _ = simulate_dataset()
    counts = np.random.default_rng(0).poisson(rate * (1 + X.ravel() % 2))
    expected = TargetEncoder().fit_transform(X, counts.astype(float))
    np.testing.assert_array_equal(TargetEncoder().fit_transform(X, counts), expected)
    assert TargetEncoder(target_type="multiclass").fit_transform(X, counts % 3).shape[1] == 3


@pytest.mark.parametrize("routing", [True, False])
def test_pipeline_passes_groups_to_splitter(routing):
    X, y = simulate_dataset()
    groups = np.arange(len(y)) % 7
    encoded = TargetEncoder(cv=GroupKFold(3)).fit_transform(X, y, groups=groups)
    model = make_pipeline(TargetEncoder(cv=GroupKFold(3)), LinearRegression())
    with config_context(enable_metadata_routing=routing):
        model.fit(X, y, **{"groups" if routing else "targetencoder__groups": groups})
    assert model[-1].coef_ == pytest.approx(LinearRegression().fit(encoded, y).coef_)


@pytest.mark.parametrize("inner_cv", [3, GroupKFold(3)])
def test_groups_are_routed_in_nested_cross_validation(inner_cv):
    X, y = simulate_dataset()
    model = make_pipeline(TargetEncoder(cv=inner_cv), LinearRegression())
    metadata = {"groups": np.arange(len(y)) % 8}
    with config_context(enable_metadata_routing=True):
        scores = cross_validate(model, X, y, cv=GroupKFold(2), params=metadata, error_score="raise")
    assert scores["test_score"].mean() > 0


def test_set_output_preserves_names_and_index():
    X, y = simulate_dataset("multiclass")
    frame = pd.DataFrame({"shop": X.ravel(), "day": "Monday"}, index=np.arange(len(y))[::-1])
    encoder = TargetEncoder().set_output(transform="pandas")
    encoded = encoder.fit_transform(frame, np.array(["x", "y", "z"])[y.astype(int)])
    assert list(encoded) == ["shop_x", "shop_y", "shop_z", "day_x", "day_y", "day_z"]
    assert encoded.index.equals(frame.index)
    np.testing.assert_allclose(encoded.iloc[:, :3].sum(axis=1), 1)
    assert encoder.set_output(transform="polars").transform(frame).columns == list(encoded)


def test_pipeline_slope_is_close_to_one():
    X, y = simulate_dataset(n=20_000, category_count=4000)
    model = make_pipeline(TargetEncoder(), LinearRegression()).fit(X, y)
    assert model[-1].coef_ == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({"cv": 1}, {}, "cv must be at least 2"),
        ({"cv": "five"}, {}, "cv"),
        ({"cv": ShuffleSplit(2)}, {}, "exactly one test fold"),
        ({"cv": [(np.arange(30), np.arange(30))]}, {}, "trains on"),
        ({"family": "gaussian"}, {}, "unknown family"),
        ({"target_type": "ordinal"}, {}, "target_type"),
        ({"target_type": "binary"}, {}, "30 classes"),
        ({}, {"y": [np.nan, *range(29)]}, "missing"),
        ({}, {"y": [None, *"a" * 29]}, "missing"),
        ({}, {"y": [1.0]}, "30 rows"),
        ({}, {"sample_weight": np.full(30, 0.5)}, "whole number"),
        ({}, {"groups": np.arange(30)}, "GroupKFold"),
    ],
)
def test_invalid_argument_raises_input_error(options, arguments, message):
    X, y = simulate_dataset(n=30, category_count=3)
    with pytest.raises(pf.InputError, match=message):
        TargetEncoder(**options).fit_transform(**{"X": X, "y": y, **arguments})


def test_only_encoder_requires_optional_libraries():
    script = """
import sys
class ImportBlocker:
    def find_spec(self, name, path=None, target=None):
        if name in ("sklearn", "pandas", "statsmodels"):
            raise ModuleNotFoundError(name)
sys.meta_path.insert(0, ImportBlocker())
import priorfit as pf
from priorfit.integrations import *
pf.robust_intervals(group_means([1, 2, 4, 6], [0, 0, 1, 1], normal=True))
assert not {"scipy.stats", "scipy.optimize"} & set(sys.modules)
pf.integrations.TargetEncoder
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[sklearn]"' in process.stderr.splitlines()[-1]
