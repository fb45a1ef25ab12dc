import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import priorfit as pf
from priorfit.multivariate import posterior as posterior_module
from priorfit.multivariate import sources

WEIGHTS = np.array([1.0, 0.5, -2.0])


def test_summaries_describe_the_distribution_of_the_samples(joint_fit):
    post = joint_fit.posterior().take(slice(8))
    draws, contrast = post.sample(20_000, rng=0), post.compute_contrast(WEIGHTS)
    assert_allclose(post.mean(), draws.mean(axis=0), atol=0.04)
    assert_allclose(post.sd(), draws.std(axis=0), atol=0.04)
    assert_allclose(post.exceeds([0, 1, -1]), (draws > [0, 1, -1]).mean(axis=0), atol=0.02)
    assert_allclose(post.expected_loss(), (-draws).clip(0).mean(axis=0), atol=0.04)
    sums = draws @ WEIGHTS
    assert_allclose(contrast.mean(), post.mean() @ WEIGHTS, atol=1e-9)
    assert_allclose(contrast.sd(), sums.std(axis=0), atol=0.08)
    assert_allclose(
        contrast.beats(3, margin=0.1)[4:], (sums > sums[:, [3]] + 0.1).mean(0)[4:], atol=0.02
    )


def test_missing_cell_is_predicted_and_exact_cell_is_kept(joint_fit):
    post = joint_fit.posterior()
    assert 6 < post.mean()[0, 1] < 9
    assert (post.mean()[2, 0], post.sd()[2, 0]) == (post.data.x[2, 0], 0)
    assert np.isnan(post.lfsr()).nonzero() == ([2], [0])


def test_contrast_ranks_a_row_with_a_missing_term(joint_fit):
    data = pf.MultivariateNormal([[1, 1, -1], [9, np.nan, -9], [3, 3, -3]], 1)
    contrast = joint_fit.posterior(data).compute_contrast([1, 1, 0])
    assert contrast.top(3).tolist() == [1, 2, 0]
    assert contrast.ranks()[1] < 1.05


def test_row_without_observed_cells_has_nan_results(joint_fit):
    data = pf.MultivariateNormal([[np.nan] * 3, [1, 1, -1]], 1)
    post = joint_fit.posterior(data)
    contrast = post.compute_contrast(WEIGHTS).columns()
    for values in (*post.columns().values(), *contrast.values(), joint_fit.marginal(data)):
        assert np.isnan(values[0]).all()
        assert np.isfinite(values[1]).all()


@pytest.mark.parametrize("null", [None, (-1, 1)])
def test_interval_excludes_null_exactly_where_lfsr_is_small(joint_fit, null):
    post, (low, high) = joint_fit.posterior().take(slice(3, 200)), null or (0, 0)
    for each in (post, post.compute_contrast(WEIGHTS)):
        lower, upper = each.interval(0.9, null)
        is_excluded = (lower > high) | (upper < low)
        assert is_excluded.any()
        assert_array_equal(is_excluded, each.lfsr(null) < 0.05)


def test_discoveries_and_contrast_decisions_match_the_truth(shared_effects, joint_fit):
    theta, post = shared_effects[0][3:], joint_fit.posterior().take(slice(3, None))
    is_discovery = post.discoveries(fsr=0.05)
    assert is_discovery.sum() > 300
    assert (post.mean() * theta <= 0)[is_discovery].mean() < 0.08
    contrast, truth = post.compute_contrast(WEIGHTS), theta @ WEIGHTS
    assert truth[contrast.top(10)].mean() > 0.9 * np.sort(truth)[-10:].mean()
    total = contrast.estimate_total(is_shipped := contrast.decide(1))
    assert total.lower < truth[is_shipped].sum() < total.upper < 1.2 * total.mean


def test_new_columns_are_matched_by_name_and_keep_their_order(joint_fit):
    frame = pd.DataFrame({"a": [4.0, 0.0], "b": [5.0, 1.0], "c": [-3.0, 2.0]}, ["p", "q"])
    expected, post = (
        joint_fit.posterior(pf.MultivariateNormal(frame[[*order]], 1)) for order in ("abc", "cab")
    )
    assert post.column_names == ("c", "a", "b")
    assert_allclose(post.mean(), expected.mean()[:, [2, 0, 1]])
    assert_allclose(post.sf([0, 1, 2]), expected.sf([1, 2, 0])[:, [2, 0, 1]])
    assert_allclose(post.sample(2, 0), expected.sample(2, 0)[:, :, [2, 0, 1]])
    assert_allclose(post.compute_contrast([1, 2, 3]).mean(), expected.mean() @ [2, 3, 1])
    assert post.to_frame().loc["q", "b_post_mean"] == expected.mean()[1, 1]


def test_results_do_not_depend_on_blocks(joint_fit, monkeypatch):
    expected = joint_fit.posterior().take(slice(30)).columns()
    monkeypatch.setattr(sources, "BLOCK_CELL_COUNT", 36)
    monkeypatch.setattr(posterior_module, "_MAX_CACHED_CELL_COUNT", 0)
    for name, values in joint_fit.posterior().take(slice(30)).columns().items():
        assert_allclose(values, expected[name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("weights", [[1, 1], [0, 0, 0], [1, np.nan, 0], {"z": 1}])
def test_invalid_weights_are_rejected(joint_fit, weights):
    with pytest.raises(pf.InputError, match="weights"):
        joint_fit.posterior().compute_contrast(weights)
