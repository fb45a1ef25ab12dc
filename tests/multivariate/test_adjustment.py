"""Standard errors that are estimated from few observations."""

import json

import numpy as np
import pytest

import priorfit as pf
from priorfit.errors import InputError


def simulate_null_means(seed, min_size, max_size, row_count=500):
    """Return the means, standard errors and sample sizes of four correlated null metrics."""
    rng = np.random.default_rng(seed)
    sizes = rng.integers(min_size, max_size, (row_count, 1))
    values = rng.normal(size=(row_count, 4, max_size)) + rng.normal(size=(row_count, 1, max_size))
    values = np.where(np.arange(max_size) < sizes[:, :, None], values, np.nan)
    units = np.array([1e-3, 1, 20, 5e4])
    se = np.nanstd(values, axis=2, ddof=1) / np.sqrt(sizes)
    return np.nanmean(values, axis=2) * units, se * units, sizes


@pytest.fixture(scope="module", params=[False, True], ids=["default", "sample_size"])
def adjusted_fit(request):
    x, se, sizes = simulate_null_means(0, 8, 40)
    return pf.fit(pf.MultivariateNormal(x, se, sample_size=sizes if request.param else None))


@pytest.mark.parametrize(("has_sizes", "min_size"), [(False, 8), (True, 4)])
def test_noisy_errors_give_no_discoveries(has_sizes, min_size):
    largest_statistics = []
    for seed in range(3):
        x, se, sizes = simulate_null_means(seed, min_size, 4 * min_size)
        data = pf.MultivariateNormal(x, se, sample_size=sizes if has_sizes else None)
        assert not pf.fit(data).posterior().discoveries().any()
        largest_statistics.append(np.abs(x / se).max())
    assert max(largest_statistics) > 4.5


def test_exact_errors_are_unchanged():
    rng = np.random.default_rng(0)
    se = np.exp(rng.normal(0, 0.15, (500, 4)))
    assert pf.fit(pf.MultivariateNormal(rng.normal(0, se), se)).adjustment.log_se_offsets is None


def test_saved_adjustment_applies_to_reordered_rows_and_columns(adjusted_fit, tmp_path):
    data = adjusted_fit.data
    assert "standard errors" in adjusted_fit.notes[0]
    adjusted_fit.save(tmp_path / "model.json")
    document = json.loads((tmp_path / "model.json").read_text())
    document["multivariate"]["columns"] = list("abcd")
    (tmp_path / "model.json").write_text(json.dumps(document))
    sizes = None if data.sample_size is None else data.sample_size[::-1, ::-1]
    x, se = data.x[::-1, ::-1], data.se[::-1, ::-1]
    new_data = pf.MultivariateNormal(x, se, sample_size=sizes, columns=list("dcba"))
    actual = pf.load(tmp_path / "model.json").marginal(new_data, log=True)
    np.testing.assert_allclose(actual[::-1], adjusted_fit.marginal(log=True))


def test_huge_error_leaves_the_rest_of_its_row_unchanged(adjusted_fit):
    data = adjusted_fit.data
    x, se = data.x[:20].copy(), data.se[:20].copy()
    sizes = None if data.sample_size is None else data.sample_size[:20]
    se[:, 0] *= 1e8
    actual = adjusted_fit.adjustment.adjust_rows(x, se, sizes)[1]
    x[:, 0] = np.nan
    expected = adjusted_fit.adjustment.adjust_rows(x, se, sizes)[1]
    np.testing.assert_allclose(actual[:, 1:], expected[:, 1:])


def test_dask_data_carry_sample_sizes():
    array = pytest.importorskip("dask.array")
    x, se, sizes = simulate_null_means(0, 4, 16, 200)
    lazy = [array.from_array(values, chunks=(100, -1)) for values in (x, se, sizes)]
    fit = pf.fit(pf.MultivariateNormal(*lazy[:2], sample_size=lazy[2]))
    expected = pf.fit(pf.MultivariateNormal(x, se, sample_size=sizes)).posterior().sd()
    np.testing.assert_allclose(fit.posterior().sd().compute(), expected)
    with pytest.raises(InputError, match="fitted with sample_size"):
        fit.posterior(pf.MultivariateNormal(x, se))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_size": [[5, 5], [1, 5], [5, 5]]}, r"sample_size\[:, 0\].*at least 2"),
        ({"sample_size": [5, 5, 5]}, r"sample_size must be a number, or have shape \(2,\)"),
        ({"sample_size": 5, "reference": 0}, "cannot be used with reference"),
    ],
)
def test_invalid_sample_sizes_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        pf.MultivariateNormal(np.zeros((3, 2)), 1, **options)
