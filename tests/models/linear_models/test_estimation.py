import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import priorfit as pf

GROUPS = list("aaabbbcc")
AGES = np.array([31.0, 45, 28, 52, 39, 60, 33, 47])
DESIGN = {"group": GROUPS, "age": AGES}
DESIGN_ARRAY = np.column_stack([np.ones(8), AGES, *(np.equal(GROUPS, level) for level in "bc")])
SAMPLES = [f"s{index}" for index in range(8)]


def simulate_matrix(row_count=200, sample_count=8, seed=0):
    rng = np.random.default_rng(seed)
    means = rng.uniform(3, 12, (row_count, 1))
    variances = (0.03 + np.exp(-means / 3)) * 4 / rng.chisquare(4, (row_count, 1))
    return means + rng.normal(size=(row_count, sample_count)) * np.sqrt(variances)


@pytest.mark.parametrize(
    ("trend", "robust", "prior_df"),
    [(False, False, 2.447923), (True, False, 3.32053), (True, True, 3.32053)],
)
def test_matches_limma_on_all_data(shared_data, trend, robust, prior_df):
    matrix = pl.read_csv(shared_data("all_expression.csv.gz"))
    design = pl.read_csv(shared_data("all_design.csv")).select("sample", "bcr_abl").reverse()
    expected = pl.read_csv(shared_data("all_limma_t.csv.gz"))[f"t_trend{trend:d}_robust{robust:d}"]
    result = pf.fit_linear_models(matrix, design, trend=trend, robust=robust)
    assert_allclose(result.t, expected, atol=1e-6)
    assert result.prior_df == pytest.approx(prior_df, abs=1e-6)
    assert result.to_frame()["probe"].equals(matrix["probe"])
    if not trend:
        assert_allclose(result.prior_variance, 0.06291094, atol=1e-8)


@pytest.mark.parametrize("weight_shape", [(8,), (60, 8)])
def test_matches_least_squares_with_weights_and_missing_cells(weight_shape):
    matrix, rng = simulate_matrix(60), np.random.default_rng(1)
    matrix[np.arange(30), rng.integers(8, size=30)] = np.nan
    weights = rng.uniform(0.1, 5, weight_shape)
    result = pf.fit_linear_models(matrix, DESIGN, "group", weights=weights)
    for row, (values, row_weights) in enumerate(
        zip(matrix, np.broadcast_to(weights, (60, 8)), strict=True)
    ):
        is_observed = ~np.isnan(values)
        roots = np.sqrt(row_weights[is_observed])
        design, response = DESIGN_ARRAY[is_observed] * roots[:, None], values[is_observed] * roots
        coefficients, [squares], *_ = np.linalg.lstsq(design, response, rcond=None)
        [null_squares] = np.linalg.lstsq(design[:, :2], response, rcond=None)[1]
        prior_df, df = result.row_prior_df[row], is_observed.sum() - 4
        variance = (prior_df * result.prior_variance[row] + squares) / (prior_df + df)
        expected_t = coefficients / np.sqrt(variance * np.diag(np.linalg.inv(design.T @ design)))
        expected_f = (null_squares - squares) / 2 / variance
        assert_allclose(result.t[row], expected_t[2:], rtol=1e-8)
        assert result.f[row] == pytest.approx(expected_f)
        assert result.p[row] == pytest.approx(stats.f.sf(expected_f, 2, prior_df + df))


@pytest.mark.parametrize(
    ("design", "contrast"),
    [
        (DESIGN, "c - b"),
        (DESIGN, "-(2 * group[b] - group[c]*2) / 2"),
        (DESIGN, {"group[c]": 1, "group[b]": -1}),
        (DESIGN, {"label": [0, 0, -1, 1]}),
        (DESIGN_ARRAY, [0, 0, -1, 1]),
        (DESIGN_ARRAY[:, 1:], "x3 - x2"),
        (pd.DataFrame({**DESIGN, "age": 1e9 + 1e3 * AGES}), "c - b"),
        (pl.DataFrame({"age": AGES, **{n: np.equal(GROUPS, n) for n in "abc"}}), "c - b"),
    ],
)
def test_forms_of_one_contrast_agree(design, contrast):
    matrix = simulate_matrix(10)
    coefficients = np.linalg.lstsq(DESIGN_ARRAY, matrix.T, rcond=None)[0]
    result = pf.fit_linear_models(matrix, design, contrast)
    assert_allclose(result.x, coefficients[3] - coefficients[2], atol=1e-9)
    assert_allclose(result.p, 2 * stats.t.sf(abs(result.t), result.df))


def test_redundant_contrasts_leave_f_unchanged():
    matrix = simulate_matrix()
    result = pf.fit_linear_models(matrix, DESIGN, ["b - a", "c - a", "c - b"])
    assert result.numerator_df == 2
    assert_allclose(result.f, pf.fit_linear_models(matrix, DESIGN, "group").f)
    assert_allclose(result.to_frame()["c - b:t"], result["c - b"].t)
    assert "c - b" in repr(result)


def test_samples_are_matched_by_name():
    matrix, weights = simulate_matrix(), np.arange(1.0, 9)
    expected = pf.fit_linear_models(matrix, DESIGN, "b", weights=weights).t
    frame = pd.DataFrame(matrix, columns=SAMPLES).rename(index="gene {}".format)
    design = pd.DataFrame(DESIGN, index=SAMPLES).sample(frac=1, random_state=0)
    for source in (
        design,
        design.reset_index(),
        pl.DataFrame(design.reset_index().to_dict("list")),
    ):
        result = pf.fit_linear_models(frame, source, "b", weights=pd.Series(weights, SAMPLES)[::-1])
        assert_allclose(result.t, expected)
    assert result.to_frame().index.equals(frame.index)
    with pytest.raises(pf.InputError, match="only matrix has 's3'; only design has 'other'"):
        pf.fit_linear_models(frame, design.rename(index={"s3": "other"}), "b")
    with pytest.raises(pf.InputError, match="design has sample 's2' 2 times"):
        pf.fit_linear_models(frame, design.rename(index={"s3": "s2"}), "b")


@pytest.mark.parametrize(
    ("design", "contrast", "message"),
    [
        ({**DESIGN, "months": 12 * AGES}, "b", "'months' is a linear combination of 'age'"),
        ({**DESIGN, "lab": list("xxxxxxyy")}, "b", r"'lab\[y\]' is a .* of 'group\[c\]'"),
        (DESIGN, "a", "not estimable: its weights on the levels of 'group'"),
        (DESIGN, "b * c", "not a linear combination"),
        (DESIGN, "weight", "not a linear combination .* 'age'"),
        (DESIGN, "b - b", "not all 0"),
        (DESIGN, [0, 1], "2 weights, but the design has the 4 coefficients"),
        (DESIGN, None, "name a contrast of 'age', 'group'"),
        ({"group": [*GROUPS[:7], None]}, "b", "'group' has no value for sample 7"),
        ({"group": list("aaabb")}, "b", "transpose"),
        (np.eye(8), 0, "8 coefficients for 8 samples"),
    ],
)
def test_invalid_design_or_contrast_is_named(design, contrast, message):
    with pytest.raises(pf.InputError, match=message):
        pf.fit_linear_models(simulate_matrix(5), design, contrast)


def test_invalid_cell_or_weight_is_named():
    matrix = simulate_matrix(5)
    with pytest.raises(pf.InputError, match="weight of sample 2 must not be negative"):
        pf.fit_linear_models(matrix, GROUPS, "b", weights=[1, 1, -1, 1, 1, 1, 1, 1])
    with pytest.raises(pf.InputError, match="'c' is not estimable in any row"):
        pf.fit_linear_models(matrix, GROUPS, "c", weights=[1] * 6 + [0, 0])
    with pytest.raises(pf.InputError, match=r"no row .* positive residual variance"):
        pf.fit_linear_models(np.full((3, 8), 0.1), GROUPS, "b")
    matrix[3, 2] = -np.inf
    with pytest.raises(pf.InputError, match="row 3 of sample 2 has -inf"):
        pf.fit_linear_models(matrix, GROUPS, "b")


def test_degenerate_rows_get_results_and_leave_the_priors_unchanged():
    matrix, nan = simulate_matrix(), np.nan
    clean = pf.fit_linear_models(matrix, GROUPS, "b")
    extra_rows = [[7.1] * 8, [0] * 8, [nan] * 8, [1, *[nan] * 6, 5]]
    result = pf.fit_linear_models(np.vstack([matrix, extra_rows]), GROUPS, "b")
    assert_allclose(result.t, [*clean.t, 0, 0, nan, nan])
    with pytest.warns(pf.MissingRowsWarning, match="2 of 204"):
        means = pf.fit(result).posterior().mean()
    assert_allclose(means[:200], pf.fit(clean).posterior().mean(), atol=1e-6)
    assert np.isfinite(means[200:202]).all()


def test_row_without_residual_df_gets_the_prior_variance():
    matrix = simulate_matrix()
    matrix[0] = [1, np.nan, np.nan, 4, *[np.nan] * 4]
    result = pf.fit_linear_models(matrix, GROUPS, "b")
    assert result.t[0] == pytest.approx(3 / np.sqrt(2 * result.prior_variance[0]))
    assert result.df[0] == result.prior_df


def test_single_row_has_the_ordinary_t_test():
    [row] = simulate_matrix(1)
    expected = stats.ttest_ind(row[4:], row[:4])
    result = pf.fit_linear_models([row], [0] * 4 + [1] * 4)
    assert_allclose([result.t[0], result.p[0]], [expected.statistic, expected.pvalue])


def test_result_is_equivariant_to_scale_shift_and_row_order():
    matrix = simulate_matrix()
    expected = pf.fit_linear_models(matrix, DESIGN, "b").t
    for transformed in (1e-8 * matrix, 1e8 * matrix, matrix + 1e7):
        assert_allclose(
            pf.fit_linear_models(transformed[::-1], DESIGN, "b").t[::-1], expected, atol=1e-5
        )


def test_robust_prior_resists_outlying_variances():
    rng = np.random.default_rng(2)
    matrix = rng.normal(size=(4000, 8)) * np.sqrt(10 / rng.chisquare(10, (4000, 1)))
    matrix[:80] *= 20
    matrix += rng.uniform(0, 100, (4000, 1))
    matrix[rng.random(matrix.shape) < 0.05] = np.nan
    robust, plain = (pf.fit_linear_models(matrix, GROUPS, "b", robust=r) for r in (True, False))
    assert plain.prior_df < 5 < 7 < robust.prior_df < 13
    assert np.median(robust.row_prior_df[:80]) < 2


def test_equal_variances_give_a_finite_result():
    rng = np.random.default_rng(3)
    matrix = stats.zscore(rng.normal(size=(100, 8)), axis=1, ddof=1) + rng.normal(size=(100, 1))
    result = pf.fit_linear_models(matrix, np.ones(8))
    assert result.prior_df == np.inf
    assert_allclose(result.df, 700)
    assert_allclose(result.se, 8**-0.5, rtol=0.15)


def test_fit_does_not_moderate_again():
    for seed in range(3):
        result = pf.fit_linear_models(simulate_matrix(500, 12, seed), np.repeat([0, 1], 6))
        rows = pf.fit(result).posterior().data
        assert_allclose([rows.se, rows.df], [result.se, result.df])


@pytest.mark.parametrize(("group_size", "effect_share"), [(2, 0.2), (3, 0), (6, 0.2)])
def test_posterior_is_calibrated(group_size, effect_share):
    rng, groups = np.random.default_rng(4), np.repeat([-0.5, 0.5], group_size)
    effects = rng.normal(0, 1.5, 2000) * (rng.random(2000) < effect_share)
    matrix = simulate_matrix(2000, 2 * group_size, 5) + effects[:, None] * groups
    posterior = pf.fit(pf.fit_linear_models(matrix, groups)).posterior()
    lower, upper = posterior.interval(0.9)
    is_discovery = posterior.svalue() <= 0.05
    assert np.mean((lower <= effects) & (effects <= upper)) >= 0.87
    # One replicate's proportion has a standard deviation of about 0.02.
    assert np.sum(is_discovery & (posterior.mean() * effects <= 0)) <= 0.09 * is_discovery.sum()
    assert is_discovery.sum() >= 300 * effect_share


def test_factor_with_one_level_is_named_in_the_error():
    with pytest.raises(pf.InputError, match="'group' has only one level"):
        pf.fit_linear_models(simulate_matrix(), {"group": ["a"] * 8})
