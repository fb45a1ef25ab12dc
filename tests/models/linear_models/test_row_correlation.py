"""The estimate of the rows' correlation, and the fit that allows for it."""

import numpy as np
import polars as pl
import pytest

import priorfit as pf


def fit_contrast(matrix, **options):
    return pf.fit_linear_models(matrix, {"arm": np.arange(matrix.shape[1]) % 2}, "arm", **options)


def test_mean_squared_correlation_matches_equicorrelated_rows():
    rng = np.random.default_rng(0)
    matrix = 0.3**0.5 * rng.normal(size=2000) + 0.7**0.5 * rng.normal(size=(200, 2000))
    assert fit_contrast(matrix).models.mean_squared_correlation == pytest.approx(0.09, rel=0.15)


@pytest.mark.parametrize("sample_count", [4, 12, 60])
def test_independent_rows_with_weights_and_missing_cells_are_not_discounted(sample_count):
    rng = np.random.default_rng(sample_count)
    weights = rng.lognormal(0, 0.5, (1000, sample_count))
    matrix = rng.standard_t(5, weights.shape) / np.sqrt(weights)
    matrix[:200, 1::2] += 5
    matrix[rng.random(matrix.shape) < 0.05] = np.nan
    contrast = fit_contrast(matrix, weights=weights)
    assert (contrast.models.mean_squared_correlation, contrast.variance_inflation) == (0, 1)


def test_sample_offsets_give_no_false_discoveries_and_large_effects_are_found(tmp_path):
    rng = np.random.default_rng(1)
    matrix = 0.6 * rng.normal(size=12) + rng.normal(size=(2000, 12))
    matrix[:, 1::2] += 0.5 - fit_contrast(matrix).x.mean()
    matrix[:20, 1::2] += 8
    contrast = fit_contrast(matrix)
    model = pf.fit(contrast)
    posterior = model.posterior()
    is_discovery = posterior.discoveries(fsr=0.05)
    assert is_discovery[:20].all()
    assert is_discovery[20:].sum() <= 3
    assert pf.fit(pf.StudentT(contrast.x, contrast.se, contrast.df)).posterior().lfsr().mean() < 0.1
    assert contrast.variance_inflation > 1
    model.save(tmp_path / "model.json")
    reapplied = pf.load(tmp_path / "model.json").posterior(contrast)
    np.testing.assert_allclose(reapplied.mean(), posterior.mean(), atol=1e-9)
    # The weights of the mirrored rows must not reach the ranks.
    assert posterior.ranks().mean() == pytest.approx(2001 / 2, rel=0.01)


def test_correlated_rows_keep_their_covariates_and_missing_row_count():
    rng = np.random.default_rng(2)
    matrix = 0.6 * rng.normal(size=8) + rng.normal(size=(200, 8))
    matrix[0] = np.nan
    with pytest.warns(pf.MissingRowsWarning, match="1 of 200"):
        model = pf.fit(fit_contrast(matrix), covariates={"kind": ["a", "b"] * 100})
    assert "symmetric" in model.notes[0]
    assert np.isfinite(model.posterior().mean()).tolist() == [False] + [True] * 199


def test_permuted_labels_of_real_samples_give_no_discovery(shared_data):
    matrix = pl.read_csv(shared_data("all_expression.csv.gz"))[::4]
    design = {"group": np.repeat([0, 1], 6), "label": [1, 0, 0, 1, 1, 0, 0, 1, 0, 1, 1, 0]}
    contrast = pf.fit_linear_models(matrix, design, "label")
    assert contrast.models.mean_squared_correlation > 0.02
    assert not pf.fit(contrast).posterior().discoveries(fsr=0.05).any()
